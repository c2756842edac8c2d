"""PCA of log Bayes factors, which reveals subgroups among cases."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.genotypes import make_autosomal_matrix, make_subset_source
from daskgen.dataset.labels import (
    LABEL_BYTES,
    check_genotypes,
    get_sample_ids,
    get_variant_labels,
    make_provenance_attrs,
    make_string_variable,
)
from daskgen.dataset.pca_scores import SCORES_VARIABLE
from daskgen.dataset.samples import make_sample_index
from daskgen.dataset.select import select
from daskgen.dataset.variant_sets import SetsLike
from daskgen.engine.coding import Coding, compute_alt_frequency
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.errors import DaskgenError, check_choice, check_range
from daskgen.linalg.lanczos import check_lanczos_arguments, compute_basis_size
from daskgen.log import logger
from daskgen.models.design import Covariates
from daskgen.popgen.ancestry_components import compute_covariate_basis, find_ancestry_components
from daskgen.popgen.ld import ld_prune
from daskgen.popgen.svd import compute_block_size
from daskgen.subtypes.bayes_factors import UNKNOWN, LbfOptions
from daskgen.subtypes.collapsing import Ontology, build_hierarchy
from daskgen.subtypes.cross_validation import compute_auc, compute_held_out_scores, draw_folds
from daskgen.subtypes.decomposition import LbfFit, LbfModel
from daskgen.subtypes.inputs import read_covariates, read_status, read_variables
from daskgen.subtypes.permutations import (
    BYTES_PER_STATISTIC,
    MIN_MIXTURE_PERMUTATIONS,
    build_strata,
    compute_permutation_p,
)
from daskgen.subtypes.scheduling import FitFunction, FitScheduler, PartitionPlan
from daskgen.typing import Array

_REFIT_TOLERANCE_FACTOR = 10  # folds and permutations, relative to the main fit


def build_sample_variables(
    full_fit: LbfFit, fold_fits: list[LbfFit], labels: Array, sample_folds: Array, covariates: Array
) -> dict[str, Any]:
    scores = np.empty((len(labels), len(full_fit.values)))
    scores[labels != UNKNOWN] = full_fit.scores
    if full_fit.projected_scores is not None:
        scores[labels == UNKNOWN] = full_fit.projected_scores
    held_out, auc = compute_held_out_scores(full_fit, fold_fits, labels, sample_folds, covariates)
    logger.info(
        f"On held-out samples, the components predict the status with an AUC of {auc[-1]:.2f}."
    )
    return {
        SCORES_VARIABLE: (("samples", "components"), scores),
        "sample_pca_held_out": (("samples", "components"), held_out[:, :-1]),
        "sample_held_out_marker": ("samples", held_out[:, -1]),
        "sample_status": ("samples", labels),
        "sample_fold": ("samples", sample_folds),
        "sample_pca_explained_variance": (
            "components",
            full_fit.values / (len(full_fit.vectors) - 1),
        ),
        "sample_pca_explained_variance_ratio": (
            "components",
            full_fit.values / full_fit.sum_of_squares,
        ),
        "marker_loading": ("components", full_fit.marker.clip(0)),
        "fitted_auc": ("components", compute_auc(scores, labels)),
        "held_out_auc": ("components", auc[:-1]),
        "held_out_marker_auc": ((), auc[-1]),
    }


def build_column_variables(
    kind: str, statistics: dict[str, Array], rows: Array, n_rows: int
) -> dict[str, Any]:
    """Return each statistic per component and for the marker projection; zero outside `rows`."""
    arrays: dict[str, Any] = {}
    for suffix, statistic in statistics.items():
        values = np.zeros((n_rows, statistic.shape[1]))
        values[rows] = statistic
        arrays[f"{kind}_loading{suffix}"] = (f"{kind}s", "components"), values[:, :-1]
        arrays[f"{kind}_projected{suffix or '_loading'}"] = f"{kind}s", values[:, -1]
    return arrays


def lbf_pca(
    ds: xr.Dataset,
    status: pd.Series | pd.DataFrame,
    n_components: int = 10,
    *,
    covariates: Covariates = None,
    adjust_ancestry: bool = True,
    variables: pd.Series | pd.DataFrame | None = None,
    distributions: Mapping[str, str] | None = None,
    sets: SetsLike | None = None,
    ontology: Ontology | None = None,
    aggregate: str = "mean",
    scale: bool = True,
    marker: str = "active",
    prior: float = 1.0,
    missing: str = "mean",
    min_maf: float = 0.01,
    r2: float = 0.2,
    window_kb: float = 500,
    folds: int = 5,
    permutations: int = 0,
    tolerance: float = 1e-3,
    seed: int = 0,
) -> xr.Dataset:
    """Compute principal components of log Bayes factors (LBF), to find subgroups among cases.

    Each autosomal hard call is replaced by the log ratio of its frequency in cases to that in
    controls. These factors are fitted to the labels, so in-sample scores separate even random
    labels: evaluate the held-out scores instead.

    Parameters
    ----------
    ds
        Genotypes.
    status
        Cases and controls, indexed by sample ID and coded as for `gwas`. Samples without a status
        are projected onto the components, and are not used to fit them.
    n_components
        The number of components.
    covariates
        As for `gwas`. They are regressed out of every column and of the status. A sample that lacks
        one is not fitted, and its scores are NaN.
    adjust_ancestry
        Add as covariates the significant principal components that `covariates` do not explain.
        The attribute `n_ancestry_components` counts them.
    variables
        Non-genetic variables, indexed by sample ID.
    distributions
        For any of those: "categorical", "normal", "pooled-normal" (one variance for both groups),
        "poisson" or "exponential". By default text and two-valued columns are categorical, and
        the rest normal.
    sets
        Decompose genes, not variants: a membership table, BED intervals or windows, as `set_test`
        takes them.
    ontology
        With `sets`, decompose terms: a table of `term` and `gene`, a .gmt file, or a mapping from
        terms to the names of sets.
    aggregate
        A set's factor is the "mean", "sum" or "variance" of its members' factors. A term's
        variance is that of its genes' means.
    scale
        Decompose the correlation matrix; otherwise the covariance, which favors large effects.
    marker
        The status is one more column ("active"), or only gets loadings ("passive").
    prior
        Added to the count of each level in each group; 0.5 is Jeffreys's prior.
    missing
        A missing value gets the column's "mean" factor, "zero", or the factor of a "level" of its
        own, which shows missingness that differs between the groups.
    min_maf
        Exclude variants with a lower minor allele frequency.
    r2, window_kb
        Only variants that `ld_prune` retains with these are decomposed, since LD blocks would
        dominate the components. The others also get loadings. With `r2=1`, or with `sets`, nothing
        is pruned.
    folds
        The number of cross-validation folds for the held-out scores.
    permutations
        The number of refits with permuted status, for p-values.
    tolerance
        Above 1,000 samples, the maximum residual, relative to each eigenvalue. Folds and
        permutations use ten times this value.
    seed
        The seed of the folds, the permutations and the starting vectors.

    Returns
    -------
    A Dataset of

    - `sample_pca_projection`, `sample_pca_explained_variance` and `..._ratio`, as from `pca`;
    - `sample_pca_held_out` (samples, components): scores from a fit without the sample's fold;
    - `sample_status` (1 case, 0 control, -1 unknown) and `sample_fold`;
    - `fitted_auc`, `held_out_auc` (components): the probability that a case scores above a control;
    - `variant_pruned_in`, unless there are `sets`;
    - `sample_held_out_marker`, the status that all components together predict for a held-out
      sample, and its `held_out_marker_auc`;
    - `sample_pca_component` and `sample_pca_loading` (variants or sets, components): the unit
      vectors, and those times the component's standard deviation. Excluded columns have zeros,
      and those pruned away have only loadings;
    - `variable_loading` (variables, components), and `marker_loading`, which is never negative;
    - for each KIND of column (`variant`, `set`, `variable`), `KIND_projected_loading`: the length
      of its loadings along the marker's;
    - with permutations, `KIND_loading_neg_log10_p` (with components) and
      `KIND_projected_neg_log10_p`; from 100 on, also `KIND_loading_mixture_neg_log10_p` and
      `KIND_projected_mixture_neg_log10_p`, whose far tails are extrapolated.

    Raises
    ------
    DaskgenError
        If there are fewer cases or controls than `folds`, a variable does not fit its distribution,
        the covariates determine the status, or no column differs between cases and controls.

    Examples
    --------
    >>> dg.lbf_pca(ds, pheno["asthma"], n_components=2)["sample_pca_held_out"].shape
    (200, 2)
    """
    lbf_options, k = LbfOptions(prior, missing, bool(scale), min_maf), n_components
    check_choice("aggregate", aggregate, ("mean", "sum", "variance"))
    check_choice("marker", marker, ("active", "passive"))
    check_range("folds", folds, 2, 1000, integer=True)
    check_range("permutations", permutations, 0, 1e6, integer=True)
    check_range("r2", r2, 0, 1)
    check_range("seed", seed, 0, 2**63, integer=True)
    if sets is None and (ontology is not None or aggregate != "mean"):
        raise DaskgenError("ontology and aggregate require sets; got sets=None.")
    check_genotypes(ds)
    ids = get_sample_ids(ds)
    samples = make_sample_index(ids, "genotypes")
    covariate_names, covariate_matrix, is_complete = read_covariates(samples, covariates)
    name, labels = read_status(samples, status, folds, is_complete)
    lbf_variables = read_variables(samples, variables, distributions or {}, name, labels)
    matrix, variant_mask = make_autosomal_matrix(
        ds, Coding(), get_current_workers(), "LBF PCA", "GT"
    )
    components = np.empty((len(ids), 0))
    if adjust_ancestry:
        frequency = np.full(ds.sizes["variants"], np.nan)
        frequency[slice(None) if variant_mask is None else variant_mask] = matrix.map_batches(
            _compute_frequency, "Counting"
        )
        components = find_ancestry_components(ds, frequency, covariate_matrix, seed)
    covariate_matrix = np.hstack([covariate_matrix, components])
    predicted_status = _predict_status(covariate_matrix, labels, name)

    kind, n_genetic, hierarchy = "variant", matrix.shape[1], None
    if sets is None:
        active, passive = _split_by_pruning(ds, variant_mask, labels, r2, window_kb, min_maf)
    else:
        set_ids, hierarchy = build_hierarchy(ds, sets, ontology, aggregate, variant_mask)
        kind, n_genetic = "set", len(set_ids)
        active, passive = np.ones(n_genetic, bool), np.zeros(n_genetic, bool)
    n_columns = int(active.sum()) + len(lbf_variables) + (marker == "active")
    n_training = int((labels != UNKNOWN).sum()) * (folds - 1) // folds
    shape = f"{n_training:,} samples in a fold's fit and {n_columns:,} columns to decompose"
    check_lanczos_arguments(k, min(n_training - 1, n_columns), tolerance, seed, shape)
    result_bytes = (n_genetic + len(lbf_variables)) * (
        LABEL_BYTES + (k + 1) * (BYTES_PER_STATISTIC if permutations else 40)
    )
    result_bytes += len(ids) * (
        12 * compute_basis_size(k, compute_block_size(k)) + 8 * k * (folds + 4)
    )
    description = f"LBF PCA of {len(ids):,} samples x {n_genetic + len(lbf_variables):,} columns"
    matrix.reserve_client_memory(result_bytes, description, "select fewer variants or components")
    sizes = max(k, compute_block_size(k)), result_bytes, 1 + folds + permutations
    if hierarchy is None:
        build_matrix = partial(EncodedMatrix, coding=Coding(), workers=matrix.workers)
        passive_matrix = build_matrix(make_subset_source(ds, passive)) if passive.any() else None
        matrix = build_matrix(make_subset_source(ds, active))
        plan = PartitionPlan.from_variants(matrix, passive_matrix, *sizes)
    else:
        plan = PartitionPlan.from_sets(ds, matrix, hierarchy, *sizes)
    use_low_precision = matrix.encoder.use_fast_kernels and hierarchy is None
    model = LbfModel(
        plan.builders,
        plan.passive,
        lbf_variables,
        covariate_matrix,
        lbf_options,
        marker == "active",
        k,
        use_low_precision,
        seed,
    )
    scheduler, refit_tolerance = (
        FitScheduler(model, plan),
        min(_REFIT_TOLERANCE_FACTOR * tolerance, 0.5),
    )

    sample_folds = draw_folds(labels, folds, seed)
    jobs = [partial(_fit_and_project, labels=labels, tolerance=tolerance, loadings=True)] + [
        partial(
            _fit_and_project,
            labels=np.where(sample_folds == f, UNKNOWN, labels),
            tolerance=refit_tolerance,
            loadings=False,
        )
        for f in range(folds)
    ]
    full_fit, *fold_fits = scheduler.run(jobs, "LBF PCA")
    arrays = build_sample_variables(full_fit, fold_fits, labels, sample_folds, covariate_matrix)
    for variable_name in (SCORES_VARIABLE, "sample_pca_held_out", "sample_held_out_marker"):
        arrays[variable_name][1][~is_complete] = np.nan
    statistics = {"": full_fit.statistics}
    if permutations:
        strata = build_strata(labels, predicted_status)
        p_values = compute_permutation_p(
            scheduler, labels, strata, full_fit.statistics, permutations, refit_tolerance, seed
        )
        names = ["_neg_log10_p", "_mixture_neg_log10_p"]
        statistics |= zip(
            names[: 1 + (permutations >= MIN_MIXTURE_PERMUTATIONS)], p_values, strict=False
        )

    column_statistics = {suffix: values[:n_genetic] for suffix, values in statistics.items()}
    rows = np.r_[np.flatnonzero(active), np.flatnonzero(passive)]
    arrays |= build_column_variables(kind, column_statistics, rows, len(active))
    dims, loadings = arrays["sample_pca_loading"] = arrays.pop(f"{kind}_loading")
    component_sd = np.sqrt(arrays["sample_pca_explained_variance"][1])
    arrays["sample_pca_component"] = (
        dims,
        loadings * active[:, None] / np.where(component_sd > 0, component_sd, 1),
    )
    if sets is None:
        arrays |= {"variant_pruned_in": ("variants", active), **get_variant_labels(ds, lazy=False)}
    else:
        arrays["set_id"] = make_string_variable("sets", set_ids)
    if lbf_variables:
        column_statistics = {suffix: values[n_genetic:] for suffix, values in statistics.items()}
        arrays |= build_column_variables(
            "variable", column_statistics, np.arange(len(lbf_variables)), len(lbf_variables)
        )
        arrays["variable_id"] = make_string_variable("variables", [v.name for v in lbf_variables])
    attrs = make_provenance_attrs(
        "lbf_pca",
        status=name,
        covariates=", ".join(covariate_names),
        adjust_ancestry=int(adjust_ancestry),
        n_ancestry_components=components.shape[1],
        level=kind if ontology is None else "term",
        **({"r2": r2, "window_kb": window_kb} if sets is None else {"aggregate": aggregate}),
        scale=int(scale),
        marker=marker,
        prior=prior,
        missing=missing,
        min_maf=min_maf,
        folds=folds,
        permutations=permutations,
        tolerance=tolerance,
        seed=seed,
        n_columns=full_fit.n_columns,
        n_fitted=len(full_fit.vectors),
    )
    return xr.Dataset(arrays, {"sample_id": make_string_variable("samples", ids)}, attrs)


def _compute_frequency(_: Array, counts: Array) -> Array:
    return compute_alt_frequency(counts)


def _predict_status(covariates: Array, labels: Array, name: str) -> Array:
    """Return the least-squares fit of the labeled samples' centered status on `covariates`."""
    is_labeled = labels != UNKNOWN
    basis = compute_covariate_basis(covariates, is_labeled)[0]
    centered_status = labels[is_labeled] - labels[is_labeled].mean()
    predicted_status = basis @ (basis.T @ centered_status)
    if np.allclose(predicted_status, centered_status, atol=1e-6):
        raise DaskgenError(
            f"The covariates determine the status {name!r}. Remove the covariate that was derived "
            "from it."
        )
    return predicted_status


def _split_by_pruning(
    ds: xr.Dataset,
    variant_mask: Array | None,
    labels: Array,
    r2: float,
    window_kb: float,
    min_maf: float,
) -> tuple[Array, Array]:
    """Split `variant_mask` into decomposed and passive variants, regardless of case status."""
    variant_mask = np.ones(ds.sizes["variants"], bool) if variant_mask is None else variant_mask
    active = variant_mask.copy()
    if r2 < 1:
        labeled_ds = select(ds, variants=variant_mask, samples=labels != UNKNOWN)
        is_pruned_in = ld_prune(labeled_ds, r2=r2, window_kb=window_kb, min_maf=min_maf).values
        if is_pruned_in.any():  # otherwise no variant is polymorphic, which the fit reports
            active[variant_mask] = is_pruned_in
    return active, variant_mask & ~active


def _fit_and_project(fit: FitFunction, labels: Array, tolerance: float, loadings: bool) -> LbfFit:
    return fit(labels, tolerance=tolerance, loadings=loadings, project=True)
