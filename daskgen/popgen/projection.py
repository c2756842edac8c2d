"""Project samples onto reference principal components, with a correction for shrinkage."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.batching import ceil_div
from daskgen.dataset.alleles import (
    VariantMatches,
    drop_variant_ids,
    find_variants_by_position,
    match_tables,
)
from daskgen.dataset.genotypes import describe_source, get_source_field, make_subset_source
from daskgen.dataset.labels import (
    check_genotypes,
    get_sample_ids,
    load_array,
    make_provenance_attrs,
    make_string_variable,
)
from daskgen.dataset.pca_scores import FITTED_VARIABLE, SCORES_VARIABLE
from daskgen.dataset.select import build_variant_table, select
from daskgen.engine.blocks import count_codes, is_dosage_block
from daskgen.engine.coding import GENETIC_MODELS, Coding
from daskgen.engine.encoding import EncodedBatch, EncodingPlan, ProductAccumulator
from daskgen.engine.genotype_matrix import EncodedMatrix, Encoder
from daskgen.engine.resources import get_current_workers
from daskgen.engine.sources import iter_batches
from daskgen.engine.tasks import compute_tasks, create_task, sum_pairwise
from daskgen.errors import DaskgenError, check_range, format_examples
from daskgen.kernels.packed import LOW_BITS, MISSING
from daskgen.kernels.products import EXACT_LIMBS
from daskgen.kinship.grm_input import get_pair_samples
from daskgen.kinship.king import KINSHIP_VARIABLE, THIRD_DEGREE, king_pairs
from daskgen.linalg.lanczos import Eigenpairs
from daskgen.log import logger
from daskgen.typing import Array

MEAN_VARIABLE, ADDED_VARIANCE_VARIABLE = "variant_pca_mean", "sample_pca_added_variance"
WEIGHTS_VARIABLE, SHRINKAGE_VARIABLE = "sample_pca_component", "sample_pca_shrinkage"
_COPIED_VARIABLES = (
    "sample_pca_explained_variance",
    "sample_pca_explained_variance_ratio",
    SHRINKAGE_VARIABLE,
)
_MAX_CROSS_BUILD_OVERLAP = 0.02  # different genome builds share a smaller fraction of positions
_MIN_STRAND_MATCHES = 20
_MAX_KING_VARIANTS = 16_384
_NEGLIGIBLE_SHRINKAGE = 0.99
_PROBE_ELEMENTS = 4000  # samples x probes, per component
_MAX_PROBES = 16


def check_kinship(kinship: xr.Dataset | None) -> None:
    if kinship is not None and not (isinstance(kinship, xr.Dataset) and "pair_sample_0" in kinship):
        raise DaskgenError(
            "kinship must be a result of king_pairs or pc_relate_pairs; got a "
            f"{type(kinship).__name__} without pair_sample_0."
        )


def correct_shrinkage(
    scores: Array,
    is_fitted: Array,
    shrinkage: Array,
    ds: xr.Dataset,
    rows: Array,
    kinship: xr.Dataset | None,
) -> Array:
    """Rescale projected `scores` to the scale of the fitted ones. `rows` are the variants used.

    A fraction 1 - shrinkage of a fitted sample's score is its own influence on the component. A
    relative already shares twice their kinship of it, and rescaling that part would overshoot.
    """
    relative_scores = np.zeros_like(scores)
    if is_fitted.any() and not is_fitted.all() and shrinkage.min() < _NEGLIGIBLE_SHRINKAGE:
        if kinship is None:
            logger.info(
                "Running KING to find relatives of the fitted samples; pass kinship= to skip this."
            )
            thinned_rows = rows[:: ceil_div(len(rows), _MAX_KING_VARIANTS)]
            kinship = king_pairs(
                select(ds, variants=thinned_rows), _compute_min_kinship(len(thinned_rows))
            )
        ids, *pair_indices = get_pair_samples(kinship, "kinship")
        first_samples, second_samples = pd.Index(get_sample_ids(ds)).get_indexer(ids)[
            np.array(pair_indices)
        ]
        values = load_array(kinship[KINSHIP_VARIABLE].data)
        min_kinship = _compute_min_kinship(kinship.attrs.get("n_variants", _MAX_KING_VARIANTS))
        for projected_indices, fitted_indices in (
            (first_samples, second_samples),
            (second_samples, first_samples),
        ):
            pairs = (
                (projected_indices >= 0)
                & (fitted_indices >= 0)
                & ~is_fitted[projected_indices]
                & is_fitted[fitted_indices]
                & (values > min_kinship)
            )
            np.add.at(
                relative_scores,
                projected_indices[pairs],
                2 * values[pairs, None] * scores[fitted_indices[pairs]],
            )
    return np.where(
        is_fitted[:, None], scores, (scores - (1 - shrinkage) * relative_scores) / shrinkage
    )


def _compute_min_kinship(n_variants: int) -> float:
    """Return a kinship threshold above the sampling noise of `n_variants` variants."""
    return float(np.clip(4 / np.sqrt(n_variants), THIRD_DEGREE, 0.5))


def estimate_shrinkage(
    gram_operator: Callable[[Array], Array], eigenpairs: Eigenpairs, seed: int
) -> Array:
    """Return, per component, the ratio of a projected sample's score to a fitted sample's.

    This is the population eigenvalue over the sample eigenvalue. It is derived from the remaining
    spectrum, modeled as Marchenko-Pastur with the mean and variance estimated by random probes.
    Probes weight samples as the component does, because populations differ in variance.
    """
    vectors, (n_samples, k) = eigenpairs.vectors, eigenpairs.vectors.shape
    n_probes = int(np.clip(_PROBE_ELEMENTS // n_samples, 1, _MAX_PROBES))
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (n_samples, n_probes * k))
    probes = signs * np.tile(np.abs(vectors), n_probes)
    probes -= probes.mean(axis=0)
    probes -= vectors @ (vectors.T @ probes)
    products = gram_operator(probes)
    products -= vectors @ (vectors.T @ products)
    squared_norms, first_moment, second_moment = (
        np.einsum("ij,ij->j", a, b).reshape(n_probes, k).sum(axis=0)
        for a, b in ((probes, probes), (probes, products), (products, products))
    )

    ratio = np.ones(k)
    has_noise = (
        (squared_norms > 1e-12)
        & (first_moment > 1e-9 * eigenpairs.values[0] * squared_norms)
        & (eigenpairs.values > 0)
    )
    eigenvalue, mean = (
        eigenpairs.values[has_noise],
        first_moment[has_noise] / squared_norms[has_noise],
    )
    # variance over mean
    dispersion = np.maximum(second_moment[has_noise] / first_moment[has_noise] - mean, 1e-6 * mean)
    # eigenvalue = spike + mean * spike / (spike - dispersion). Within the noise bulk the root is
    # complex, and its modulus gives projected samples the variance of the fitted ones.
    half_sum = (eigenvalue - mean + dispersion) / 2
    spike = np.abs(half_sum + np.emath.sqrt(half_sum**2 - eigenvalue * dispersion))
    ratio[has_noise] = np.minimum(spike / eigenvalue, 1)
    return ratio


def project(
    ds: xr.Dataset,
    reference: xr.Dataset,
    *,
    min_overlap: float = 0.25,
    kinship: xr.Dataset | None = None,
    field: str = "auto",
) -> xr.Dataset:
    """Project samples onto the principal components of a reference.

    Variants are matched by position and alleles, correcting allele swaps and strand flips. A/T and
    C/G variants are dropped, unless no other variant is swapped or flipped. Scores are corrected
    for unmatched variants, missing calls and shrinkage, so they are comparable with fitted scores.

    Parameters
    ----------
    ds
        Genotypes, on the reference's build. LD pruning is not needed.
    reference
        A result of `pca` with `loadings=True`.
    min_overlap
        The minimum fraction of the reference's variants that must match.
    kinship
        A result of `king_pairs`. Relatives of fitted samples shrink less than others, so they must
        be identified. By default KING finds them, at a cost that grows as samples squared.
    field
        "DS" for dosages, "GT" for hard calls, or "auto": dosages if there are any.

    Returns
    -------
    A Dataset of

    - `sample_pca_projection` (samples, components), NaN for a sample without any call;
    - `sample_pca_fitted` (samples): those that were in the fit, and keep their scores from it;
    - `sample_pca_added_variance` (components): the noise that unmatched variants add to a typical
      score;
    - the reference's `sample_pca_explained_variance`, `..._ratio` and `sample_pca_shrinkage`.

    The attributes `n_matched`, `n_swapped`, `n_flipped` and `n_ambiguous` count variants.

    Raises
    ------
    DaskgenError
        If `reference` has no loadings, or the fraction of its variants that match is below
        `min_overlap`.

    References
    ----------
    Lee, Zou and Wright (2010), Ann Stat 38:3605, on the shrinkage of projected scores.

    Examples
    --------
    >>> reference = dg.pca(dg.select(ds, samples=slice(150)), 2, loadings=True)
    >>> dg.project(ds, reference)["sample_pca_projection"].shape
    (200, 2)
    """
    check_genotypes(ds)
    check_kinship(kinship)
    check_range("min_overlap", min_overlap, 0, 1)
    if not isinstance(reference, xr.Dataset) or MEAN_VARIABLE not in reference:
        raise DaskgenError(
            "reference must be a result of pca with loadings=True, or a store written by `daskgen "
            "pca --zarr STORE`."
        )
    if "variant_allele" not in ds or "variant_allele" not in reference:
        raise DaskgenError(
            "ds and reference must both contain variant_allele, because projection matches alleles."
        )
    model, ids = ProjectionModel.from_reference(reference), get_sample_ids(ds)
    matches = _match_reference_variants(
        build_variant_table(drop_variant_ids(reference), model.variant_mask), ds, min_overlap
    )
    projection = model.project_samples(ds, matches.row, matches.swapped, field)

    scores, shrinkage = projection.scores.copy(), load_array(reference[SHRINKAGE_VARIABLE].data)
    is_fitted, fitted_scores = _identify_fitted_samples(ids, projection, reference)
    scores[is_fitted] = fitted_scores
    scores = correct_shrinkage(
        scores, is_fitted, shrinkage, ds, matches.row[matches.row >= 0], kinship
    )
    call_fraction = np.median(np.nan_to_num(projection.call_fraction, nan=1), axis=0)
    added_variance = projection.sampling_variance * (1 / call_fraction - 1).clip(0) / shrinkage**2
    attrs = make_provenance_attrs(
        "project",
        **{name: reference.attrs[name] for name in ("scale", "coding", "n_variants", "n_fitted")},
        min_overlap=min_overlap,
        field=projection.field,
        n_matched=(matches.row >= 0).sum(),
        n_swapped=matches.swapped.sum(),
        n_flipped=matches.flipped.sum(),
        n_ambiguous=matches.ambiguous.sum(),
    )
    variables = {
        SCORES_VARIABLE: (("samples", "components"), scores),
        FITTED_VARIABLE: ("samples", is_fitted),
    }
    reference_variables = {
        name: ("components", load_array(reference[name].data)) for name in _COPIED_VARIABLES
    }
    reference_variables[ADDED_VARIANCE_VARIABLE] = "components", added_variance
    return xr.Dataset(
        variables | reference_variables, {"sample_id": make_string_variable("samples", ids)}, attrs
    )


def _match_reference_variants(
    query: pd.DataFrame, ds: xr.Dataset, min_overlap: float
) -> VariantMatches:
    candidates = find_variants_by_position(drop_variant_ids(ds), query["position"])
    raw_matches = match_tables(query, candidates, across_strands=True)
    matches = raw_matches.drop_ambiguous()
    has_strand_evidence = (matches.row >= 0).sum() >= _MIN_STRAND_MATCHES or (
        raw_matches.row >= 0
    ).all()
    if has_strand_evidence and not (raw_matches.swapped | raw_matches.flipped).any():
        matches = raw_matches.accept_ambiguous()
    overlap = (matches.row >= 0).mean()
    if overlap == 0 or overlap < min_overlap:
        hint = "Fit the reference on the variants that both have, or lower min_overlap."
        if overlap + matches.ambiguous.mean() < _MAX_CROSS_BUILD_OVERLAP:
            hint = f"They may be on another build: if so, lift one over. Otherwise: {hint}"
        raise DaskgenError(
            f"The genotypes overlap too little with the reference: {overlap:.1%} of its variants "
            f"match, and min_overlap is {min_overlap:.0%} ({matches}). {hint}"
        )
    logger.info(f"Of the reference, {matches}.")
    return matches


@dataclass(frozen=True)
class ProjectedScores:
    """Scores corrected for unmatched variants and missing calls, but not for shrinkage."""

    scores: Array
    matched_fraction: Array  # per component, the fraction of squared weights on matched variants
    call_fraction: Array  # the same fraction, on each sample's called variants
    sampling_variance: Array  # per component, the score variance due to allele sampling
    field: str


@dataclass(frozen=True)
class ProjectionModel:
    """The coding and weights of the reference PCA's variants in `variant_mask`."""

    variant_mask: Array
    values: Array  # the values of genotypes 0, 1, 2 and missing
    variance: Array  # of the values
    weights: Array

    @classmethod
    def from_reference(cls, reference: xr.Dataset) -> ProjectionModel:
        levels, mean = (
            GENETIC_MODELS[reference.attrs["coding"]],
            load_array(reference[MEAN_VARIABLE].data),
        )
        variance = mean * (1 - mean / levels[2])
        variant_mask = variance > 1e-8
        required_bytes = int(variant_mask.sum()) * (32 * reference.sizes["components"] + 400)
        get_current_workers().reserve_client_memory(
            required_bytes, "Projection", "fit the reference on pruned variants"
        )
        mean, variance = mean[variant_mask], variance[variant_mask]
        factor = variance**-0.5 if reference.attrs["scale"] else np.ones(len(mean))
        values = np.column_stack([(value - mean) * factor for value in (*levels, mean)])
        return cls(
            variant_mask,
            values,
            variance * factor**2,
            load_array(reference[WEIGHTS_VARIABLE].data[variant_mask]),
        )

    def project_samples(
        self, ds: xr.Dataset, row: Array, swapped: Array, field: str
    ) -> ProjectedScores:
        """Project the samples of `ds`. `row` is each model variant's row in `ds`, or -1."""
        rows, order = np.unique(row, return_index=True)
        rows, order = rows[rows >= 0], order[rows >= 0]
        values = np.where(swapped[:, None], self.values[:, [2, 1, 0, 3]], self.values)[order]
        weights = self.weights[order]
        matrix = EncodedMatrix(make_subset_source(ds, rows, field), Coding(), get_current_workers())
        logger.info(f"Projection uses {describe_source(matrix.source)}, on {matrix.workers}.")
        tasks = [
            create_task(
                _sum_variant_range,
                matrix.source.read_range(variant_range),
                values=values[variant_range.start : variant_range.stop],
                weights=weights[variant_range.start : variant_range.stop],
                encoder=matrix.encoder,
            )
            for variant_range in matrix.split_ranges()
        ]
        workers = matrix.limit_workers(2 * weights.shape[1])
        sums, missing_fraction = compute_tasks([sum_pairwise(tasks)], "Projecting", workers)[0]
        matched_fraction = np.einsum("ij,ij->j", weights, weights)
        call_fraction = np.where(
            matched_fraction - missing_fraction > 1e-7, matched_fraction - missing_fraction, np.nan
        )
        scores = np.where(self.weights.any(axis=0), sums / call_fraction, 0)
        if n_unscored := np.isnan(scores).any(axis=1).sum():
            logger.warning(
                f"{n_unscored:,} samples have no call at the matched variants; their scores are "
                "NaN."
            )
        sampling_variance = self.variance @ self.weights**2
        return ProjectedScores(
            scores,
            matched_fraction,
            call_fraction,
            sampling_variance,
            get_source_field(matrix.source),
        )


def _sum_variant_range(
    blocks: Iterable[Array], values: Array, weights: Array, encoder: Encoder
) -> Array:
    """Return each sample's weighted sum, and the summed squared weights of its missing calls."""
    sums, missing_weights = (
        ProductAccumulator(encoder.n_samples, weights.shape[1], EXACT_LIMBS) for _ in range(2)
    )
    for i, block in enumerate(iter_batches(blocks, encoder.batch_rows)):
        rows = slice(i * encoder.batch_rows, (i + 1) * encoder.batch_rows)
        counts = count_codes(block, encoder.n_samples)
        sums.add(
            EncodedBatch.from_packed(
                EncodingPlan.from_values(counts, values[rows], encoder.use_fast_kernels),
                block,
                counts,
            ),
            weights[rows],
        )
        if (has_missing := counts[:, MISSING] > 0).any():
            indicators = _encode_missingness(block[has_missing])
            counts = count_codes(indicators, encoder.n_samples)
            plan = EncodingPlan.from_values(
                counts, np.tile([0.0, 1, 2, 0], (len(indicators), 1)), encoder.use_fast_kernels
            )
            missing_weights.add(
                EncodedBatch.from_packed(plan, indicators, counts), weights[rows][has_missing] ** 2
            )
    return np.stack([sums.compute_total(), missing_weights.compute_total()])


def _encode_missingness(block: Array) -> Array:
    if is_dosage_block(block):
        return np.isnan(block).astype(block.dtype)
    return block & (block >> 1) & LOW_BITS


def _identify_fitted_samples(
    ids: Array, projection: ProjectedScores, reference: xr.Dataset
) -> tuple[Array, Array]:
    """Return a mask of the samples in the fit, by ID and concordance, and their fitted scores."""
    in_fit = load_array(reference[FITTED_VARIABLE].data)
    rows = pd.Index(get_sample_ids(reference)[in_fit]).get_indexer(pd.Index(ids))
    is_matched = rows >= 0
    scores, call_fraction = (
        load_array(reference[SCORES_VARIABLE].data)[in_fit][rows[is_matched]],
        projection.call_fraction[is_matched],
    )
    # Allow for noise from unmatched variants, a few discordant calls, and shrinkage of the fitted
    # scores by missing calls.
    expected_variance = (
        projection.sampling_variance * (1 / call_fraction - 0.98)
        + (scores * (projection.matched_fraction / call_fraction - 1)) ** 2
    )
    errors = np.nan_to_num((projection.scores[is_matched] - scores) ** 2 / expected_variance)
    is_concordant = errors.mean(axis=1) < 9
    if not is_concordant.all():
        logger.warning(
            f"{(~is_concordant).sum():,} samples share an ID with a fitted sample but not its "
            f"genotypes ({format_examples(ids[is_matched][~is_concordant])}). They are projected "
            "as new samples."
        )
    is_matched[np.flatnonzero(is_matched)[~is_concordant]] = False
    return is_matched, scores[is_concordant]
