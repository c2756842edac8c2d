"""Build validated design matrices from traits and covariates indexed by sample ID."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from daskgen.dataset.pca_scores import extract_pca_scores
from daskgen.dataset.samples import (
    describe_overlap,
    make_sample_index,
    match_rows,
    take_columns,
    to_sample_table,
)
from daskgen.errors import DaskgenError, format_examples
from daskgen.log import logger
from daskgen.models.glm.registry import FAMILIES, TraitKind
from daskgen.models.phenotypes import (
    MAX_CATEGORY_COUNT,
    SampleVariable,
    parse_binary_trait,
    parse_categorical_trait,
    parse_count_trait,
    parse_covariate,
    parse_numeric_variable,
    parse_positive_trait,
    parse_quantitative_trait,
)
from daskgen.typing import Array

if TYPE_CHECKING:
    from daskgen.dataset.ploidy import PloidyModel

type Traits = pd.Series | pd.DataFrame
type CovariateSource = pd.Series | pd.DataFrame | xr.Dataset | xr.DataArray
type Covariates = CovariateSource | Sequence[CovariateSource] | None

# A column is collinear if the others leave less than this fraction of its variance unexplained.
_MIN_UNEXPLAINED_FRACTION = 1e-9
_MAX_LOGGED = 5


@dataclass(frozen=True)
class Design:
    """The traits that share one set of samples, with the covariates of those samples.

    Attributes
    ----------
    traits
        The names of the columns of `response`.
    samples
        A mask over the genotyped samples. The rows of both matrices are in genotype order.
    response
        Used samples x traits, float64. A binary trait is 0 for controls and 1 for cases.
    covariates
        Used samples x columns, float64, of full rank, with the intercept first.
    columns
        The names of the columns of `covariates`; an indicator's is ``name=level``.
    levels
        For each categorical trait, the label of each code.
    extras
        Any "offset", "event" and "entry", for the used samples.
    """

    traits: tuple[str, ...]
    samples: Array
    response: Array
    covariates: Array
    columns: tuple[str, ...]
    levels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    extras: Mapping[str, Array] = field(default_factory=dict)

    @property
    def offset(self) -> Array | float:
        """The offset, centered because the intercept absorbs its mean."""
        offset = self.extras.get("offset")
        return 0.0 if offset is None else offset - offset.mean()

    def get_covariate(self, name: str) -> Array:
        """Return the single column of the numeric or two-level covariate `name`."""
        matches = [i for i, c in enumerate(self.columns) if i and f"{c}=".startswith(f"{name}=")]
        if len(matches) != 1:
            raise DaskgenError(
                "interaction must name one covariate that is numeric or has two categories; got "
                f"{name!r}, and the model has {format_examples(self.columns, 12)}."
            )
        return self.covariates[:, matches[0]]


def split_columns(table: Traits, argument_name: str) -> list[pd.DataFrame]:
    """Return one table per column of `table`, each including the FID column if present."""
    full_table = _to_named_table(table, argument_name, argument_name)
    is_fid, indices = full_table.columns == "FID", np.arange(full_table.shape[1])
    return [full_table.loc[:, is_fid | (indices == index)] for index in indices[~is_fid]]


def get_trait_names(traits: Traits) -> list[str]:
    """Return the trait names in input order. An unnamed Series is called "trait"."""
    return [str(name) for name in _to_trait_table(traits).columns if name != "FID"]


def build_designs(
    sample_id: Array,
    traits: Traits,
    covariates: Covariates,
    *,
    binary: bool,
    parse_trait: Callable[[pd.Series], SampleVariable] | None = None,
    extras: Mapping[str, pd.DataFrame] | None = None,
    variants: Sequence[SampleVariable] = (),
) -> list[Design]:
    """Join traits and covariates to the genotyped samples, and check that they can be fitted.

    Parameters
    ----------
    sample_id
        The IDs of the genotyped samples.
    traits
        Indexed by sample ID. A column named FID helps to match IDs and is never fitted.
    covariates
        Tables like `traits`, a PCA result, or a list of these. Text, categorical and boolean
        columns become indicators, against their first level.
    binary
        Whether the traits are case-control.
    parse_trait
        Parses a trait that is not binary. By default any number is valid.
    extras
        A table of one column for any of "offset", "event" and "entry".
    variants
        Further covariates, over the genotyped samples, whose missing values are mean-imputed.

    Returns
    -------
    list of Design
        One per sample set. A trait uses the samples in which it and every covariate are observed.
    """
    samples = make_sample_index(sample_id, "genotypes")
    trait_columns, overlaps = _align_columns(samples, [_to_trait_table(traits)], "traits")
    covariate_columns, covariate_overlaps = _align_columns(
        samples, to_covariate_tables(covariates), "covariates"
    )
    _check_names(trait_columns, covariate_columns)
    predictors = [parse_covariate(column) for column in covariate_columns]
    coded_traits = [
        parse_binary_trait(c) if binary else ((parse_trait or parse_quantitative_trait)(c), "")
        for c in trait_columns
    ]
    extra_variables = {}
    for argument_name, table in (extras or {}).items():
        (column,), extra_overlaps = _align_columns(samples, [table], argument_name)
        extra_variables[argument_name] = (
            _parse_event(column)
            if argument_name == "event"
            else parse_numeric_variable(column, argument_name)
        )
        covariate_overlaps += extra_overlaps

    is_complete = np.ones(len(samples), dtype=bool)
    for predictor in [*predictors, *extra_variables.values()]:
        is_complete &= ~np.isnan(predictor.values)
    groups: dict[bytes, list[SampleVariable]] = {}
    for trait, _ in coded_traits:
        groups.setdefault((is_complete & ~np.isnan(trait.values)).tobytes(), []).append(trait)
    designs = [
        _build_design(
            group,
            predictors,
            np.frombuffer(mask, dtype=bool).copy(),
            overlaps + covariate_overlaps,
            extra_variables,
            variants,
        )
        for mask, group in groups.items()
    ]
    _log_traits(designs, {trait.name: coding for trait, coding in coded_traits})
    _log_covariates(designs, predictors)
    return designs


def _parse_event(column: pd.Series) -> SampleVariable:
    event, coding = parse_binary_trait(column)
    logger.info(
        f"{event.name}: {coding.replace('= case', '= event').replace('= control', '= censored')}."
    )
    return event


def _impute_mean(variant: SampleVariable, sample_mask: Array) -> SampleVariable:
    is_called = ~np.isnan(variant.values)
    mean = (
        variant.values[sample_mask & is_called].mean() if (sample_mask & is_called).any() else 0.0
    )
    return SampleVariable(variant.name, np.where(is_called, variant.values, mean))


def _to_named_table(values: object, source: str, default_name: str) -> pd.DataFrame:
    if isinstance(values, pd.Series) and values.name is None:
        values = values.rename(default_name)
    return to_sample_table(values, source)


def _to_trait_table(traits: Traits) -> pd.DataFrame:
    return _to_named_table(traits, "traits", "trait")


def to_covariate_tables(covariates: Covariates) -> list[pd.DataFrame]:
    sources = covariates if isinstance(covariates, list | tuple) else [covariates]
    return [
        _to_pca_table(source)
        if isinstance(source, xr.Dataset | xr.DataArray)
        else _to_named_table(source, "covariates", f"covariate{number}")
        for number, source in enumerate(sources, 1)
        if source is not None
    ]


def _to_pca_table(result: xr.Dataset | xr.DataArray) -> pd.DataFrame:
    if (table := extract_pca_scores(result)) is None:
        raise DaskgenError(
            "An xarray object in covariates must be a PCA result: sample_pca_projection (samples, "
            "components) with sample_id. Pass other covariates as pandas objects indexed by "
            "sample ID."
        )
    return table


def _align_columns(
    samples: pd.Index, tables: list[pd.DataFrame], source: str
) -> tuple[list[pd.Series], list[str]]:
    """Return the columns of `tables` in the order of `samples`, and messages on missing samples."""
    columns, overlaps = [], []
    for table in tables:
        rows = match_rows(samples, table, source)
        columns += take_columns(table, rows)
        if (rows < 0).any():
            overlaps.append(describe_overlap(samples, table, rows, source))
    return columns, overlaps


def _check_names(traits: list[pd.Series], covariates: list[pd.Series]) -> None:
    if not traits:
        raise DaskgenError("No trait was given: traits has no columns.")
    names = {
        argument_name: Counter(str(column.name) for column in columns)
        for argument_name, columns in (("traits", traits), ("covariates", covariates))
    }
    for argument_name, counts in names.items():
        if duplicates := [name for name, count in counts.items() if count > 1]:
            raise DaskgenError(
                f"Among the {argument_name}, {format_examples(duplicates)} repeats. Column names "
                "must be unique."
            )
    if common_names := names["traits"] & names["covariates"]:
        raise DaskgenError(
            f"{format_examples(common_names)} is both a trait and a covariate. Remove it from the "
            "covariates."
        )


def _build_design(
    traits: list[SampleVariable],
    predictors: list[SampleVariable],
    sample_mask: Array,
    overlaps: list[str],
    extras: Mapping[str, SampleVariable],
    variants: Sequence[SampleVariable],
) -> Design:
    predictors = predictors + [_impute_mean(variant, sample_mask) for variant in variants]
    n_used = int(sample_mask.sum())
    levels = {p.name: np.unique(p.values[sample_mask]) for p in predictors if p.levels is not None}
    n_columns = (
        1
        + len(predictors)
        + sum(max(len(observed_levels) - 2, 0) for observed_levels in levels.values())
    )
    if n_used < n_columns + 2:  # plus one for the variant and one residual degree of freedom
        raise _make_sample_size_error(
            traits[0], [*predictors, *extras.values()], n_used, n_columns, overlaps
        )

    sample_description = f"the {n_used:,} samples used for {traits[0].name!r}"
    names, columns = ["intercept"], [np.ones(n_used)]
    for predictor in predictors:
        values = predictor.values[sample_mask]
        if values.min() == values.max():
            raise DaskgenError(
                f"The covariate {predictor.name!r} is constant among {sample_description}. Remove "
                "it."
            )
        if predictor.levels is None:
            names.append(predictor.name)
            columns.append(values)
        else:
            for code in levels[predictor.name][1:]:
                names.append(f"{predictor.name}={predictor.levels[int(code)]}")
                columns.append(values == code)
    design = Design(
        traits=tuple(trait.name for trait in traits),
        samples=sample_mask,
        response=np.array([trait.values[sample_mask] for trait in traits]).T,
        covariates=np.array(columns, dtype=np.float64).T.copy(),
        columns=tuple(names),
        levels={trait.name: trait.levels for trait in traits if trait.levels},
        extras={
            argument_name: variable.values[sample_mask]
            for argument_name, variable in extras.items()
        },
    )
    _check_variation(design, sample_description)
    return design


def _make_sample_size_error(
    trait: SampleVariable,
    predictors: list[SampleVariable],
    n_used: int,
    n_columns: int,
    overlaps: list[str],
) -> DaskgenError:
    causes = list(overlaps)
    most_missing_variable = max(
        [trait, *predictors], key=lambda variable: np.isnan(variable.values).sum()
    )
    if n_missing := np.isnan(most_missing_variable.values).sum():
        causes.append(
            f"{most_missing_variable.name!r} is missing for {n_missing:,} of the genotyped samples."
        )
    causes += [
        f"{predictor.name!r} has {len(predictor.levels):,} categories."
        for predictor in predictors
        if predictor.levels and len(predictor.levels) > n_columns / 2 > 1
    ]
    return DaskgenError(
        f"Too few samples: {n_used:,} have {trait.name!r} and every covariate, and the model needs "
        f"{n_columns + 2:,}. " + " ".join([*causes, "Add samples or remove covariates."])
    )


def _standardize_columns(matrix: Array) -> Array:
    centered = matrix - matrix.mean(axis=0)
    centered /= np.sqrt(np.einsum("ij,ij->j", centered, centered))
    return centered


def _check_variation(design: Design, sample_description: str) -> None:
    """Raise if a trait is constant, or any column is collinear with earlier covariates."""
    for name, value_range in zip(design.traits, np.ptp(design.response, axis=0), strict=True):
        if value_range == 0:
            raise DaskgenError(
                f"The trait {name!r} is constant among its {len(design.response):,} samples. Check "
                "its coding, or remove it from traits."
            )
    names = np.array(design.columns[1:])
    covariates = _standardize_columns(design.covariates[:, 1:])
    correlation = covariates.T @ covariates

    def format_involved_columns(weights: Array) -> str:
        return format_examples(
            names[: len(weights)][np.abs(weights) > 1e-3 * np.abs(weights).max()], 10
        )

    # Build the inverse Cholesky factor row by row, to identify the first collinear column.
    whitener = np.zeros_like(correlation)
    for index, name in enumerate(design.columns[1:]):
        projection = whitener[:index, :index] @ correlation[:index, index]
        weights = projection @ whitener[:index, :index]
        unexplained_fraction = 1 - projection @ projection
        if unexplained_fraction < _MIN_UNEXPLAINED_FRACTION:
            raise DaskgenError(
                f"The covariate {name!r} is collinear with {format_involved_columns(weights)} "
                f"among {sample_description}. Remove one of them."
            )
        whitener[index, : index + 1] = np.append(-weights, 1) / np.sqrt(unexplained_fraction)

    projections = whitener @ (covariates.T @ _standardize_columns(design.response))
    for name, projection in zip(design.traits, projections.T, strict=True):
        if 1 - projection @ projection < _MIN_UNEXPLAINED_FRACTION:
            raise DaskgenError(
                f"The trait {name!r} is wholly explained by "
                f"{format_involved_columns(projection @ whitener)}. Remove the covariates that it "
                "was derived from."
            )


def _log_traits(designs: list[Design], codings: dict[str, str]) -> None:
    """Log one line per trait, or one per coding above `_MAX_LOGGED` traits."""
    entries: dict[str, list[str]] = {}
    for design in designs:
        n_used = len(design.response)
        for name, n_cases in zip(design.traits, design.response.sum(axis=0), strict=True):
            entry = f"{name}: N = {n_used:,}"
            if codings[name]:
                entry += f", {n_cases:,.0f} cases, {n_used - n_cases:,.0f} controls"
            entries.setdefault(codings[name], []).append(entry)
    for coding, group in entries.items():
        if not coding and len(designs) == 1 and len(group) > _MAX_LOGGED:
            lines = [f"{len(group):,} traits: N = {len(designs[0].response):,} each"]
        else:
            lines = ["; ".join(group)] if len(group) > _MAX_LOGGED else group
        for line in lines:
            logger.info(f"{line} ({coding})." if coding else f"{line}.")


def _log_covariates(designs: list[Design], predictors: list[SampleVariable]) -> None:
    traits_by_columns: dict[tuple[str, ...], list[str]] = {}
    for design in designs:
        traits_by_columns.setdefault(design.columns, []).extend(design.traits)
    for columns, traits in list(traits_by_columns.items())[:_MAX_LOGGED]:
        trait_suffix = f" for {format_examples(traits)}" if len(traits_by_columns) > 1 else ""
        logger.info(f"Design columns{trait_suffix}: {', '.join(columns)}.")
    for predictor in predictors:
        values = predictor.values[~np.isnan(predictor.values)]
        if predictor.levels is None and (values == values.round()).all():
            n_distinct = len(np.unique(values))
            if 2 < n_distinct <= min(2 * MAX_CATEGORY_COUNT, len(values) / 3):
                logger.info(
                    f"The covariate {predictor.name!r} has only {n_distinct} distinct integer "
                    "values and is fitted as numeric. If they are group codes, make it "
                    "categorical."
                )


_TRAIT_PARSERS: dict[TraitKind, Callable[[pd.Series], SampleVariable]] = {
    "count": parse_count_trait,
    "positive": parse_positive_trait,
    "grade": partial(parse_categorical_trait, ordered=True, max_levels=20),
    "category": partial(parse_categorical_trait, ordered=False, max_levels=10),
}


def build_family_designs(
    sample_id: Array,
    traits: Traits,
    covariates: Covariates,
    family: str,
    extras: dict[str, Traits],
    variants: Sequence[SampleVariable],
    inverse_normal: bool,
) -> list[Design]:
    """Build the designs for `family`. Each table in `extras` has one column, or one per trait."""
    tables = {
        argument_name: split_columns(table, argument_name)
        for argument_name, table in extras.items()
    }
    trait_tables = split_columns(traits, "trait") if tables else []
    for argument_name, columns in tables.items():
        if len(columns) not in (1, len(trait_tables)):
            raise DaskgenError(
                f"{argument_name} has {len(columns)} columns for {len(trait_tables)} traits. Pass "
                "one column for all traits, or one per trait in the same order."
            )
    are_shared = all(len(columns) == 1 for columns in tables.values())
    designs, trait_kind = [], FAMILIES[family].values
    for i, trait_table in enumerate([traits] if are_shared else trait_tables):
        designs += build_designs(
            sample_id,
            trait_table,
            covariates,
            binary=trait_kind == "status",
            parse_trait=_TRAIT_PARSERS.get(trait_kind),
            extras={
                argument_name: columns[i % len(columns)]
                for argument_name, columns in tables.items()
            },
            variants=variants,
        )
    return (
        [_transform_response(d, inverse_normal) for d in designs] if family == "linear" else designs
    )


def _transform_response(design: Design, inverse_normal: bool) -> Design:
    """Subtract any offset, then apply Blom's transform (average ranks) if `inverse_normal`."""
    if not inverse_normal and "offset" not in design.extras:
        return design
    response = design.response - np.reshape(design.offset, (-1, 1))
    if inverse_normal:
        ranks = pd.DataFrame(response).rank().to_numpy()
        response = special.ndtri((ranks - 0.375) / (len(ranks) + 0.25))
    design = replace(design, response=response)
    _check_variation(design, f"the {len(response):,} samples used")
    return design


def add_sex_covariate(design: Design, ploidy: PloidyModel) -> Design:
    """Return the design for X and Y, where both genotypes and traits may differ by sex."""
    male = (
        None
        if ploidy.evidence is None
        else ploidy.make_sex_covariate(design.samples, design.covariates)
    )
    if male is None:
        return design
    within_sex_range = sum(np.ptp(design.response[male == code], axis=0) for code in (0, 1))
    if not np.all(within_sex_range):
        raise DaskgenError(
            f"The trait {design.traits[np.argmin(within_sex_range)]!r} is constant within each "
            "sex, so X and Y cannot be tested for it. Select the autosomes."
        )
    return replace(
        design, covariates=np.c_[design.covariates, male], columns=(*design.columns, "male")
    )
