"""A study's traits and covariates: reading, sample alignment and choice of family."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from daskgen.dataset.samples import match_rows, take_columns, to_sample_table
from daskgen.errors import DaskgenError, check_choice, format_examples
from daskgen.io.location import PathLike
from daskgen.io.tables.samples import match_column, read_table
from daskgen.log import logger, suppress_info_logs
from daskgen.models.design import build_family_designs
from daskgen.models.glm import FAMILIES, SINGLE_PREDICTOR_FAMILIES
from daskgen.models.phenotypes import MAX_CATEGORY_COUNT, parse_binary_trait, parse_variable

type ColumnLike = str | pd.Series | pd.DataFrame
type FamilySpec = str | Mapping[str, str] | None


def read_columns(
    pheno: PathLike | pd.DataFrame,
    column_specs: Mapping[str, ColumnLike | Sequence[ColumnLike] | None],
) -> dict[str, list[pd.DataFrame]]:
    """Return the tables for each argument in `column_specs`. A string names a column of `pheno`."""
    items = {argument_name: _to_list(spec) for argument_name, spec in column_specs.items()}
    names = [item for specs in items.values() for item in specs if isinstance(item, str)]
    if isinstance(pheno, str | os.PathLike):
        pheno = read_table(pheno, columns=list(dict.fromkeys(names)))
    table = to_sample_table(pheno, "phenotypes").rename(columns=str)

    def resolve_column(item: ColumnLike, argument_name: str) -> pd.DataFrame:
        if not isinstance(item, str):
            return to_sample_table(item, argument_name).rename(columns=str)
        if (name := match_column(table.columns, item)) is None:
            raise DaskgenError(
                f"{argument_name}: pheno has no column {item!r}; it has "
                f"{format_examples(table, 20)}."
            )
        return table[[name, *["FID"] * ("FID" in table and name != "FID")]]

    return {
        argument_name: [resolve_column(item, argument_name) for item in specs]
        for argument_name, specs in items.items()
    }


def _to_list(spec: ColumnLike | Sequence[ColumnLike] | None) -> list[ColumnLike]:
    if isinstance(spec, str | pd.Series | pd.DataFrame):
        return [spec]
    return [] if spec is None else list(spec)


def align_tables(tables: list[pd.DataFrame], samples: pd.Index, argument_name: str) -> pd.DataFrame:
    """Join `tables` by column, with one row per genotyped sample."""
    columns: list[pd.Series] = []
    rows, previous = None, None
    for table in tables:
        if rows is None or previous is None or not table.index.equals(previous.index):
            rows, previous = match_rows(samples, table, argument_name), table
        columns += take_columns(table, rows)
    names = pd.Index([column.name for column in columns])
    if names.has_duplicates:
        raise DaskgenError(
            f"{argument_name} repeats {format_examples(names[names.duplicated()])}. Give each "
            "column once."
        )
    return pd.DataFrame({column.name: column.set_axis(samples) for column in columns}, samples)


def choose_families(tables: list[pd.DataFrame], family: FamilySpec) -> dict[str, str]:
    """Return each trait's family: as declared, or else inferred if its values are unambiguous."""
    traits = {str(n): column for table in tables for n, column in table.items() if n != "FID"}
    if not traits:
        raise DaskgenError("traits must name at least one column.")
    declared = dict.fromkeys(traits, family) if isinstance(family, str) else {}
    for trait_name, value in ({} if isinstance(family, str) else family or {}).items():
        if (name := match_column(list(traits), trait_name)) is None:
            raise DaskgenError(f"family has the key {trait_name!r}, which is not among the traits.")
        declared[name] = value
    for value in declared.values():
        check_choice("family", value, SINGLE_PREDICTOR_FAMILIES)
    return {name: declared.get(name) or _infer_family(column) for name, column in traits.items()}


def _infer_family(column: pd.Series) -> str:
    trait = parse_variable(column, "trait")
    values = np.unique(trait.values[~np.isnan(trait.values)])
    family = None
    if len(values) == 2 and (trait.levels is not None or set(values) == {0, 1}):
        family, reason = "logistic", parse_binary_trait(column)[1]
    elif trait.levels is None and len(values) > MAX_CATEGORY_COUNT:
        may_be_counts = 0 <= values[0] <= 1 and (values == values.round()).all()
        family, reason = None if may_be_counts else "linear", f"{len(values):,} different numbers"
    if family is None:
        observed_values = trait.levels or [f"{value:g}" for value in values[:7]]
        raise DaskgenError(
            f"Cannot infer the family of trait {trait.name!r} from its values "
            f"({format_examples(observed_values, 6) or 'none'}). Set --family (family=) to one "
            f"of: {', '.join(SINGLE_PREDICTOR_FAMILIES)}."
        )
    logger.info(f"Inferred family {family} for trait {trait.name!r} ({reason}).")
    return family


@dataclass(frozen=True)
class StudyPhenotypes:
    """Phenotype tables with one row per genotyped sample."""

    traits: pd.DataFrame
    covariates: pd.DataFrame
    event: pd.DataFrame
    sex: pd.Series | None
    families: dict[str, str]

    def validate(self, n_components: int) -> None:
        """Raise now any error that the scans would otherwise raise after the other steps."""
        component_names = {f"PC{i + 1}" for i in range(n_components)}
        if conflicts := [
            name for name in (*self.covariates, *self.traits) if name in component_names
        ]:
            raise DaskgenError(
                f"The columns {format_examples(conflicts)} have the names of principal components "
                "that the study computes. Omit them, or use only yours with -k 0 (n_components=0)."
            )
        if self.event.shape[1] != any(map(self.build_family_arguments, self.families.values())):
            raise DaskgenError(
                "--event (event=) must be one column with the cox family, and omitted otherwise; "
                f"got {list(self.event)}."
            )
        ids = self.traits.index.to_numpy(object)
        for family in dict.fromkeys(self.families.values()):
            traits = self.traits[
                [name for name, trait_family in self.families.items() if trait_family == family]
            ]
            with suppress_info_logs():
                build_family_designs(
                    ids,
                    traits,
                    self.covariates,
                    family,
                    self.build_family_arguments(family),
                    [],
                    False,
                )

    def build_family_arguments(self, family: str) -> dict[str, Any]:
        """Return the additional `gwas` arguments that `family` needs."""
        return {"event": self.event} if "event" in FAMILIES[family].options else {}

    def encode_case_status(self, name: str) -> pd.Series | None:
        """Return 1 for cases, 0 for controls and NaN if missing; None for a non-binary trait."""
        if FAMILIES[self.families[name]].values != "status":
            return None
        return _encode_status(self.traits[name])

    def encode_event_status(self) -> pd.Series:
        """Return 1 for events, 0 for censored samples and NaN if missing."""
        return _encode_status(self.event.iloc[:, 0])

    def find_missing_reasons(self, name: str) -> pd.Series:
        """Return why each sample cannot be tested for trait `name`, or '' if it can."""
        is_missing = [self.traits[name].isna(), self.covariates.isna().any(axis=1)]
        if self.build_family_arguments(self.families[name]):
            is_missing[0] |= self.event.isna().any(axis=1)
        reasons = np.select(is_missing, ["missing_trait", "missing_covariate"], "")
        return pd.Series(reasons, self.traits.index, dtype=object)


def _encode_status(column: pd.Series) -> pd.Series:
    return pd.Series(parse_binary_trait(column)[0].values, column.index, name=column.name)


def build_table_key(table: pd.DataFrame | pd.Series | None) -> object:
    """Return built-in values that fully describe `table`, for a fingerprint."""
    return [
        (name, str(column.dtype), column.index.tolist(), _serialize_column(column))
        for name, column in pd.DataFrame(table).items()
    ]


def _serialize_column(column: pd.Series) -> object:
    variable = parse_variable(column, "column")
    return variable.levels, variable.values.tobytes()
