"""The exact leave-one-chromosome-out (LOCO) test with a dense GRM.

Tau is estimated once, under the genome-wide GRM. Each chromosome then needs one Cholesky
factorization, in a task that runs when the scan reaches that chromosome.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from dask.delayed import Delayed

from daskgen.engine.blas import use_all_blas_threads
from daskgen.engine.genotype_matrix import EncodedMatrix, should_use_fast_kernels
from daskgen.engine.gram import GramBlock, TiledGram
from daskgen.engine.resources import Workers, get_current_workers
from daskgen.engine.tasks import compute_tasks, create_task, persist_tasks, sum_pairwise
from daskgen.errors import DaskgenError
from daskgen.kinship.eigendecomposition import Eigendecomposition
from daskgen.models.design import Design
from daskgen.models.lmm.dense import DenseCovariance
from daskgen.models.lmm.loco import (
    GRM_CODING,
    NO_LOCO_GROUP,
    LocoGenotypes,
    MixedNullFits,
    make_loco_group_error,
)
from daskgen.models.lmm.pql import MixedTrait, build_mixed_traits
from daskgen.models.lmm.score import MixedNull
from daskgen.models.lmm.spectral import SPECTRAL_MIN_TRAITS, SpectralNulls
from daskgen.typing import Array

_BYTES_PER_PAIR = 60  # a group's Gram matrix, the total, their difference and a factor


def fit_dense_nulls(
    genome: LocoGenotypes, design: Design, loco_groups: Sequence[int], *, binary: bool
) -> MixedNullFits:
    n_samples, workers = len(design.response), get_current_workers()
    n_pairs = n_samples**2
    description = f'A dense GRM of {n_samples:,} samples (mixed_method="implicit" forms none)'
    # An eigendecomposition costs a dozen or more factorizations, and each LOCO group needs one.
    is_spectral = not binary and len(design.traits) >= 2 * SPECTRAL_MIN_TRAITS
    fit_bytes_per_pair = 40 if is_spectral else 8 * len(design.traits)
    workers = workers.limit_threads((_BYTES_PER_PAIR + fit_bytes_per_pair) * n_pairs, description)
    group_grams = list(_iter_group_grams(genome, workers))
    if 4 * n_pairs * len(group_grams) < workers.memory / 4:  # otherwise each is computed twice
        group_grams = persist_tasks(group_grams, workers)
    (total_gram,) = persist_tasks([sum_pairwise(group_grams)], workers)
    if is_spectral:
        ((taus, scale),) = compute_tasks(
            [create_task(_fit_spectral_taus, total_gram, design=design)], "Null model", workers
        )
        fit = partial(create_task, _build_spectral_nulls, total_gram, taus=taus)
    else:
        fits = _fit_genome_wide_traits(total_gram, build_mixed_traits(design, binary), workers)
        traits, taus, (scale, *_) = zip(*fits, strict=True)
        fit = partial(create_task, _fit_group_nulls, total_gram, traits=traits, taus=taus)
    return MixedNullFits(
        {f: fit() if f == NO_LOCO_GROUP else fit(group_grams[f]) for f in loco_groups}, taus, scale
    )


def _iter_group_grams(genome: LocoGenotypes, workers: Workers) -> Iterator[Delayed]:
    """Yield one Gram matrix task per LOCO group. Groups run in parallel, so none is split."""
    single_thread = replace(workers, threads=1, memory=workers.task_memory)
    use_fast_kernels = should_use_fast_kernels(genome.build_source())
    for loco_group in range(genome.n_loco_groups):
        matrix = EncodedMatrix(genome.build_source(loco_group), GRM_CODING, single_thread)
        matrix.encoder = replace(matrix.encoder, use_fast_kernels=use_fast_kernels)
        yield create_task(
            _to_float32, TiledGram(matrix, edge=matrix.shape[0]).create_tile_task((0, 0))
        )


def _to_float32(tile: GramBlock) -> GramBlock:
    return replace(tile, values=tile.values.astype(np.float32))


def _build_covariance(
    total_gram: GramBlock, group_gram: GramBlock | None = None
) -> DenseCovariance:
    values = total_gram.values - (0 if group_gram is None else group_gram.values)
    n_variants = total_gram.totals.n_variants - (
        0 if group_gram is None else group_gram.totals.n_variants
    )
    if n_variants == 0:
        raise make_loco_group_error()
    if total_gram.totals.sum_of_squares == 0:
        raise DaskgenError(
            "The genotypes for the mixed model's GRM do not vary among a trait's samples: every "
            "variant is monomorphic or all heterozygous. Pass other genotypes (grm=, --grm-store)."
        )
    values /= n_variants
    return DenseCovariance(values)


def _fit_genome_wide_traits(
    total_gram: Delayed, traits: Sequence[MixedTrait], workers: Workers
) -> list[tuple[MixedTrait, float, float]]:
    if workers.client is None and len(traits) == 1:  # a single task would use only one core
        (tile,) = compute_tasks([total_gram], None, workers)
        with use_all_blas_threads(len(tile.values)):
            return [_fit_genome_wide_trait(tile, traits[0])]
    return compute_tasks(
        [create_task(_fit_genome_wide_trait, total_gram, trait=t) for t in traits],
        "Null model",
        workers,
    )


def _fit_genome_wide_trait(
    total_gram: GramBlock, trait: MixedTrait
) -> tuple[MixedTrait, float, float]:
    covariance = _build_covariance(total_gram)
    fit = trait.fit(covariance)
    return replace(trait, predictor=fit.predictor), fit.tau, covariance.scale


def _fit_group_nulls(
    total_gram: GramBlock,
    group_gram: GramBlock | None = None,
    *,
    traits: Sequence[MixedTrait],
    taus: Sequence[float],
) -> list[MixedNull]:
    covariance = _build_covariance(total_gram, group_gram)
    return [
        MixedNull.from_exact_fit(trait.fit_fixed_tau(covariance, tau))
        for trait, tau in zip(traits, taus, strict=True)
    ]


def _compute_spectrum(covariance: DenseCovariance) -> Eigendecomposition:
    """Eigendecompose with NumPy, which releases the GIL."""
    eigenvalues, vectors = np.linalg.eigh(covariance.values)
    return Eigendecomposition(eigenvalues.astype(np.float64).clip(0), vectors)


def _fit_spectral_taus(total_gram: GramBlock, design: Design) -> tuple[Array, float]:
    covariance = _build_covariance(total_gram)
    return SpectralNulls.fit(design, _compute_spectrum(covariance)).taus, covariance.scale


def _build_spectral_nulls(
    total_gram: GramBlock, group_gram: GramBlock | None = None, *, taus: Array
) -> SpectralNulls:
    return SpectralNulls(_compute_spectrum(_build_covariance(total_gram, group_gram)), taus)
