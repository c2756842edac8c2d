"""Genome-wide sparse regression by iterative hard thresholding (IHT)."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.genotypes import describe_source, get_source_field, make_subset_source
from daskgen.dataset.labels import (
    LABEL_BYTES,
    check_genotypes,
    get_sample_ids,
    get_variant_labels,
    load_array,
    make_provenance_attrs,
    make_string_variable,
    to_string_array,
)
from daskgen.dataset.select import build_variant_table, format_variant_keys, select
from daskgen.engine.blas import limit_blas_threads
from daskgen.engine.blocks import sum_squares
from daskgen.engine.coding import Coding, compute_alt_frequency
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.errors import DaskgenError, check_choice, check_range, format_examples
from daskgen.log import logger
from daskgen.models.design import Covariates, Design, Traits, build_family_designs
from daskgen.models.glm import EXPONENTIAL_FAMILIES
from daskgen.popgen.ancestry_components import find_ancestry_components
from daskgen.prediction.cross_validation import DEFAULT_KS, LossCurve, cross_validate, draw_folds
from daskgen.prediction.iht_model import IhtModel
from daskgen.prediction.working_set import (
    STANDARDIZED_CODING,
    IhtFold,
    SparsityConstraints,
    WorkingSetSearch,
)
from daskgen.typing import Array

MAX_EFFECTS = 1000
_MAX_SIZE_UPDATES = 20


def parse_k_values(k: int | Iterable[int]) -> list[int]:
    """Return the value or values of `k`, validated, unique and ascending."""
    is_iterable = isinstance(k, Iterable) and not isinstance(k, str)
    ks: list[Any] = list(k) if is_iterable else [k]  # type: ignore[arg-type]
    for value in ks or [k]:
        check_range("k", value, 0, MAX_EFFECTS, integer=True)
    return sorted(set(map(int, ks)))


def parse_prior_weights(ds: xr.Dataset, weights: Any) -> Array:
    """Return a weight per variant; 1 for variants that a Series omits."""
    raw_weights = _align_to_variants(ds, weights, "weights")
    values = pd.to_numeric(raw_weights, errors="coerce").astype(float)
    is_invalid = raw_weights.notna() & ~(np.isfinite(values) & (values >= 0))
    if is_invalid.any():
        raise DaskgenError(
            "weights must be finite, nonnegative numbers; got "
            f"{format_examples(raw_weights[is_invalid])}."
        )
    return values.fillna(1.0).to_numpy()


def encode_groups(ds: xr.Dataset, groups: Any) -> Array:
    """Return an integer group code per variant. An ungrouped variant gets its own group."""
    codes = pd.factorize(_align_to_variants(ds, groups, "groups"))[0]
    return np.where(codes < 0, len(codes) + np.arange(len(codes)), codes)


def _align_to_variants(ds: xr.Dataset, values: Any, option_name: str) -> pd.Series:
    n_variants = ds.sizes["variants"]
    if not isinstance(values, pd.Series) or values.index.equals(pd.RangeIndex(n_variants)):
        array = load_array(values.data) if isinstance(values, xr.DataArray) else np.asarray(values)
        if array.shape != (n_variants,):
            raise DaskgenError(
                f"{option_name} must have a value for each of the {n_variants:,} variants, or be a "
                f"Series indexed by variant ID; got the shape {array.shape}."
            )
        return pd.Series(array)
    names = pd.Index(to_string_array(values.index))
    if not names.is_unique:
        raise DaskgenError(
            f"The index of {option_name} has duplicate variant IDs: "
            f"{format_examples(names[names.duplicated()])}."
        )
    ids = (
        to_string_array(load_array(ds["variant_id"].data))
        if "variant_id" in ds
        else np.empty(0, object)
    )
    indices = names.get_indexer(pd.Index(ids))
    if not (n_matched := np.count_nonzero(indices >= 0)):
        raise DaskgenError(
            f"No variant has an ID in the index of {option_name}. The genotypes have IDs such as "
            f"{format_examples(ids)}; {option_name} has {format_examples(names)}."
        )
    logger.info(f"The {option_name} match {n_matched:,} of the {n_variants:,} variants by ID.")
    return pd.Series(values.to_numpy(object)[indices]).where(indices >= 0)


def iht(
    ds: xr.Dataset,
    trait: Traits,
    covariates: Covariates = None,
    *,
    family: str,
    k: int | Iterable[int] | None = None,
    folds: int = 5,
    weights: Any = None,
    groups: Any = None,
    n_groups: int | None = None,
    debias: bool = True,
    adjust_ancestry: bool = True,
    min_maf: float = 0.01,
    field: str = "auto",
    seed: int = 0,
) -> xr.Dataset:
    """Fit a sparse multi-variant regression by iterative hard thresholding (IHT).

    Variants are ranked by their standardized effect, and effects are not shrunk. Missing calls are
    mean-imputed.

    Parameters
    ----------
    ds
        Genotypes.
    trait
        A Series indexed by sample ID. The columns of a DataFrame are fitted jointly, as linear
        traits with correlated errors, in the samples that have them all.
    covariates
        As for `gwas`. They and an intercept are always fitted, and do not count towards `k`.
    family
        "linear", "logistic", or with a log link "poisson", "negative-binomial", "gamma" or
        "inverse-gaussian".
    k
        The number of nonzero effects, or several values for cross-validation to select from. The
        default is 0 to 20, extended while the loss decreases. The smallest k within one standard
        error of the minimum loss is selected.
    folds
        The number of cross-validation folds.
    weights
        Prior weights: variants are ranked by weight x effect, and a weight of 0 excludes one. An
        array over the variants, a Series indexed by variant ID (others get 1), or "maf" for
        1 / (2 sqrt(p(1 - p))).
    groups, n_groups
        Each variant's group, as an array or a Series, and how many groups the fit may use. Then
        `k` is the number of effects in each group.
    debias
        Refit by maximum likelihood whenever the support stops changing, and then try swapping one
        variant. If False, only gradient steps are taken.
    adjust_ancestry
        Add as covariates the significant principal components that `covariates` do not explain,
        named `ancestry_PC1` and so on. The attribute `n_ancestry_components` counts them.
    min_maf
        Exclude variants with a lower minor allele frequency among the samples used.
    field
        "DS" for dosages, "GT" for hard calls, or "auto": dosages if there are any.
    seed
        The seed of the fold assignment and of the principal components' starting vectors.

    Returns
    -------
    A Dataset with the variants' labels and the following. With several traits, effects and the
    variance explained also have the dimension `traits`.

    - `variant_beta` (variants): the effect of one ALT allele on the linear predictor, so in units
      of the trait, or as a log odds ratio or log ratio of means. Zero for unselected variants;
    - `variant_beta_standardised`: that times sqrt(2p(1 - p)), with p from `variant_frequency`;
    - `covariate_beta` (covariates): in their own units. The intercept is for no ALT alleles;
    - `variance_explained`: the variance of the mean that the variants predict, with covariates at
      their average, over that of the trait. It is measured in the samples that were fitted;
    - `k`, `converged`, `log_likelihood`;
    - `dispersion` (linear, gamma, inverse Gaussian), `size` (negative binomial), or with several
      traits `residual_covariance` (traits, traits_1);
    - after cross-validation, over `cv_k`: `cv_loss`, the mean held-out deviance; `cv_loss_se`, the
      standard error of its excess over the minimum; and `cv_converged`.

    Raises
    ------
    DaskgenError
        If `k` exceeds what the variants or samples support, the null model does not converge, or
        variants or covariates separate cases from controls.

    References
    ----------
    Chu et al. (2020), GigaScience 9:giaa044.

    Examples
    --------
    >>> fit = dg.iht(ds, pheno["height"], family="linear", k=3)
    >>> int((fit["variant_beta"] != 0).sum())
    3
    """
    check_genotypes(ds)
    check_choice("family", family, EXPONENTIAL_FAMILIES)
    check_range("folds", folds, 2, 100, integer=True)
    check_range("min_maf", min_maf, 0, 0.5)
    check_range("seed", seed, 0, 2**63, integer=True)
    ks = list(DEFAULT_KS) if k is None else parse_k_values(k)
    use_cross_validation = len(ks) > 1
    if (groups is None) != (n_groups is None) or (groups is not None and weights is not None):
        raise DaskgenError("groups and n_groups must be passed together, and without weights.")
    if n_groups is not None:
        check_range("n_groups", n_groups, 1, MAX_EFFECTS, integer=True)
    if isinstance(weights, str):
        check_choice("weights", weights, ["maf"])

    design = _build_design(ds, trait, covariates, family)
    sample_ds = select(ds, samples=design.samples)
    full_matrix = EncodedMatrix(
        make_subset_source(sample_ds, None, field), STANDARDIZED_CODING, get_current_workers()
    )
    variant_weights = (
        None if weights is None or isinstance(weights, str) else parse_prior_weights(ds, weights)
    )
    codes = None if groups is None else encode_groups(ds, groups)
    n_variants, n_traits = ds.sizes["variants"], len(design.traits)
    description = f"A result for {n_variants:,} variants"
    full_matrix.reserve_client_memory(
        n_variants * (LABEL_BYTES + 16 * n_traits + 64), description, "select fewer variants"
    )

    frequency, flags = full_matrix.map_batches(
        partial(_compute_frequencies, min_maf=min_maf), "Counting"
    ).T
    n_given_columns = len(design.columns)
    if adjust_ancestry:
        design = _add_ancestry_components(design, sample_ds, frequency, seed)
    model, is_eligible = IhtModel.from_design(design, family), flags > 0
    if isinstance(weights, str):
        variant_weights = 0.5 / np.sqrt(np.where(is_eligible, frequency * (1 - frequency), 1))
    elif variant_weights is not None:
        is_eligible &= variant_weights > 0
    rows = np.flatnonzero(is_eligible)
    constraints = SparsityConstraints(
        None
        if variant_weights is None
        else variant_weights[rows] / variant_weights[rows].max(initial=0),
        None if codes is None else codes[rows],
        n_groups or 0,
        debias,
    )
    cv_folds = draw_folds(model.assign_strata(folds), folds, seed) if use_cross_validation else []
    max_k = _compute_max_k(
        model, cv_folds, len(rows), constraints, 1 if k is None else ks[-1], min_maf
    )
    ks = [value for value in ks if value <= max_k]

    matrix = EncodedMatrix(
        make_subset_source(sample_ds, is_eligible, field), STANDARDIZED_CODING, full_matrix.workers
    )
    logger.info(
        f"IHT uses {describe_source(matrix.source)}, on {matrix.workers}. It excludes "
        f"{n_variants - len(rows):,} variants that are monomorphic, have a MAF below {min_maf:g} "
        "or have a weight of 0."
    )
    with limit_blas_threads():
        model = model.fit_null()
        search = WorkingSetSearch(
            sample_ds, rows, matrix, model.likelihood, model.covariates, constraints
        )
        search.reserve_memory(max(len(cv_folds), 1), len(ks) + 1, ks[-1])
        curve = (
            cross_validate(search, cv_folds, ks, max_k if k is None else 0)
            if use_cross_validation
            else None
        )
        selected_k = curve.best_k if curve else ks[0]
        variables = _fit_all_samples(search, model, selected_k, frequency)
    _log_fit(variables, design, curve)
    attrs = make_provenance_attrs(
        "iht",
        family=family,
        trait=", ".join(design.traits),
        field=get_source_field(matrix.source),
        min_maf=min_maf,
        debias=int(debias),
        adjust_ancestry=int(adjust_ancestry),
        n_ancestry_components=len(design.columns) - n_given_columns,
        weights="none" if weights is None else weights if isinstance(weights, str) else "given",
        **({"n_groups": n_groups} if n_groups else {}),
        **({"folds": folds} if use_cross_validation else {}),
        **({"seed": seed} if use_cross_validation or adjust_ancestry else {}),
        effect_allele="ALT",
        n_samples=matrix.shape[0],
        n_variants=len(rows),
    )
    labels = {
        "traits": make_string_variable("traits", design.traits),
        "covariates": make_string_variable("covariates", design.columns),
    }
    result = xr.Dataset(variables | _build_cv_variables(curve, model.loss_scale), labels, attrs)
    result = result.assign(get_variant_labels(ds, lazy=False))
    return result if n_traits > 1 else result.isel(traits=0)


def _build_design(ds: xr.Dataset, trait: Traits, covariates: Covariates, family: str) -> Design:
    if isinstance(trait, pd.DataFrame) and len(names := [c for c in trait if c != "FID"]) > 1:
        if family != "linear":
            raise DaskgenError(
                f"Only linear traits can be fitted jointly; got family={family!r}. Fit "
                f"{format_examples(names)} one at a time."
            )
        trait = trait[trait.drop(columns="FID", errors="ignore").notna().all(axis=1)]
        if trait.empty:
            raise DaskgenError(
                f"No sample has all of {format_examples(names)}. Fit them one at a time."
            )
    return build_family_designs(
        get_sample_ids(ds), trait, covariates, family, {}, (), inverse_normal=False
    )[0]


def _add_ancestry_components(design: Design, ds: xr.Dataset, frequency: Array, seed: int) -> Design:
    components = find_ancestry_components(ds, frequency, design.covariates, seed)
    names = (f"ancestry_PC{index + 1}" for index in range(components.shape[1]))
    return replace(
        design,
        covariates=np.hstack([design.covariates, components]),
        columns=(*design.columns, *names),
    )


def _compute_frequencies(packed: Array, counts: Array, min_maf: float) -> Array:
    """Return each variant's ALT frequency, and 1 if it is polymorphic and passes `min_maf`."""
    values = Coding(min_maf=min_maf)(counts)
    is_eligible = sum_squares(packed, counts, np.nan_to_num(values)) > 1e-6
    return np.column_stack([compute_alt_frequency(counts), is_eligible])


def _compute_max_k(
    model: IhtModel,
    folds: list[IhtFold],
    n_variants: int,
    constraints: SparsityConstraints,
    requested_k: int,
    min_maf: float,
) -> int:
    """Return the largest k that can be fitted; raise if `requested_k` exceeds it."""
    (n_traits, n_samples), names = model.likelihood.y.shape, format_examples(model.design.traits)
    n_training = min([n_samples, *(int(fold.training_mask.sum()) for fold in folds)])
    limits = {
        f"only {n_variants:,} variants vary with a MAF of {min_maf:g} or more (min_maf)": (
            n_variants * n_traits
        ),
        f"a fit has only {n_training:,} samples": n_training - len(model.covariates) - n_traits - 1,
        f"IHT fits at most {MAX_EFFECTS:,} effects": MAX_EFFECTS,
    }
    for cause, limit in limits.items():
        if max(constraints.count_effects(requested_k), 1) > limit:
            group_suffix = f" in each of {constraints.n_groups:,} groups" * bool(
                constraints.n_groups
            )
            raise DaskgenError(
                f"k = {requested_k:,}{group_suffix} is too large for {names}: {cause}."
            )
    return min(limits.values()) // constraints.count_effects(1)


def _fit_all_samples(
    search: WorkingSetSearch, model: IhtModel, k: int, frequency: Array
) -> dict[str, Any]:
    """Fit all samples, and return the result variables."""
    full_fold, n_fixed = IhtFold(np.ones(search.matrix.shape[0], bool)), len(model.covariates)
    search.fit([full_fold], [k])
    search.refine_support(full_fold, k)
    for _ in range(_MAX_SIZE_UPDATES):
        fit = full_fold.fits[k]
        active_indices = np.flatnonzero(fit.effects[:, n_fixed:].any(axis=0))
        support = replace(full_fold, variants=full_fold.variants[active_indices])
        effects = fit.effects[:, np.r_[:n_fixed, n_fixed + active_indices]]
        columns = search.select_columns(support.variants, full_fold).to_dense()
        problem = search.build_problem(support, k, columns)
        state = problem.evaluate(effects)
        if (updated_model := model.update_size(state.evaluation.mu)) is model:
            break
        model, search.likelihood, fit.is_stale = updated_model, updated_model.likelihood, True
        search.fit([full_fold], [k])
    else:
        fit.converged = False

    rows = search.rows[support.variants]
    if len(unbounded_rows := rows[problem.find_unbounded_effects(state)]):
        names = format_variant_keys(
            build_variant_table(search.ds, np.isin(np.arange(len(frequency)), unbounded_rows))
        )
        raise DaskgenError(
            f"With k = {k}, the variants {format_examples(names)} separate the values of "
            f"{model.design.traits[0]!r}, so their effects are infinite. Lower k, raise min_maf, "
            "or exclude them."
        )
    summary = model.summarize_fit(state, columns.values, frequency[rows])
    for name in ("variant_beta", "variant_beta_standardised"):
        all_effects = np.zeros((len(frequency), len(effects)))
        all_effects[rows] = summary[name]
        summary[name] = (("variants", "traits"), all_effects)
    logger.debug(f"IHT made {search.n_passes} passes over the genotypes.")
    return summary | {
        "variant_frequency": ("variants", frequency),
        "k": k,
        "converged": fit.converged,
    }


def _build_cv_variables(curve: LossCurve | None, unit: float) -> dict[str, Any]:
    if curve is None:
        return {}
    values = {"k": curve.ks, "loss": curve.loss * unit, "loss_se": curve.standard_error * unit}
    return {f"cv_{n}": ("cv_k", v) for n, v in (values | {"converged": curve.converged}).items()}


def _log_fit(variables: dict[str, Any], design: Design, curve: LossCurve | None) -> None:
    n_selected = np.count_nonzero(variables["variant_beta"][1].any(axis=1))
    fractions = ", ".join(f"{fraction:.1%}" for fraction in variables["variance_explained"][1])
    cv_message = f"Cross-validation chose k = {curve.best_k}. " if curve else ""
    logger.info(
        f"{cv_message}The {n_selected:,} variants of the fit explain {fractions} of the variance."
    )
    if not variables["converged"]:
        logger.warning(
            f"The fit to {format_examples(design.traits)} did not converge. Try a smaller k."
        )
