"""Mixed null fits that never form the GRM."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import special

from daskgen.batching import iter_slices
from daskgen.engine.blas import limit_blas_threads
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.kinship.grm_operator import ImplicitGrm
from daskgen.log import logger
from daskgen.models.design import Design
from daskgen.models.glm.base import build_orthonormal_basis
from daskgen.models.glm.logistic import fit_logistic_nulls
from daskgen.models.lmm.exact_variance import CalibratedFits
from daskgen.models.lmm.implicit_loco import (
    MAX_EIGENVECTORS,
    VECTORS_PER_PASS,
    GenomeWideFit,
    LocoSystem,
    fit_loco_nulls,
)
from daskgen.models.lmm.lanczos_reml import (
    MAX_HERITABILITY,
    TRAITS_PER_BATCH,
    ProjectedGrm,
    estimate_lanczos_bytes,
    fit_spectrum,
)
from daskgen.models.lmm.loco import GRM_CODING, LocoGenotypes, MixedNullFits, make_loco_group_error
from daskgen.models.lmm.pql import iterate_pql
from daskgen.typing import Array

N_PROBES = 7  # with one trait, a full tile of the product kernel
_MAX_VARIANCE_RATIO = MAX_HERITABILITY / (1 - MAX_HERITABILITY)
_LOG_ODDS_TOLERANCE = 0.02  # each LOCO fit then takes one more Newton step


def fit_implicit_nulls(
    genome: LocoGenotypes, design: Design, loco_groups: Sequence[int], *, binary: bool, seed: int
) -> tuple[MixedNullFits, CalibratedFits]:
    """Fit each trait on the whole genome, then solve again for each of `loco_groups`."""
    matrix = EncodedMatrix(genome.build_source(), GRM_CODING, get_current_workers())
    n_samples, n_traits = design.response.shape
    block_size = N_PROBES + (1 if binary else min(n_traits, TRAITS_PER_BATCH))
    loco_sample_bytes = 80 * (len(loco_groups) + VECTORS_PER_PASS) + 16 * (
        genome.n_loco_groups + 1
    ) * (MAX_EIGENVECTORS + 1)
    solver_bytes = max(estimate_lanczos_bytes(n_samples, block_size), n_samples * loco_sample_bytes)
    nulls_bytes = n_samples * n_traits * (len(loco_groups) + 2) * (16 + 4 * MAX_EIGENVECTORS)
    description = f"A mixed model of {n_samples:,} samples x {n_traits:,} traits"
    matrix.reserve_client_memory(
        solver_bytes + nulls_bytes, description, "scan fewer traits at once"
    )
    grm = ImplicitGrm(matrix, genome.loco_groups, VECTORS_PER_PASS)
    if grm.totals.n_variants == 0 or np.count_nonzero(grm.group_fractions) < 2:
        raise make_loco_group_error()

    nulls, equations, errors = [], [], []
    with limit_blas_threads():
        for fit in (_iter_logistic_fits if binary else _iter_linear_fits)(grm, design, seed):
            if np.isclose(
                fit.tau * fit.adjusted_grm.trace / fit.adjusted_grm.size, _MAX_VARIANCE_RATIO
            ):
                logger.warning(
                    f"{fit.trait}: the genetic variance is at its upper boundary, "
                    f"{MAX_HERITABILITY:.0%} of the total variance. Check for duplicate samples, "
                    "or a trait derived from the genotypes."
                )
            equations.append(LocoSystem.from_fit(fit))
            nulls.append(fit_loco_nulls(fit, equations[-1], loco_groups, seed))
            errors.append(fit.monte_carlo_se)
    scale = grm.totals.sum_of_squares / grm.totals.n_variants / n_samples
    nulls_by_group = dict(zip(loco_groups, zip(*nulls, strict=True), strict=True))
    null_fits = MixedNullFits(nulls_by_group, [system.tau for system in equations], scale, errors)
    return null_fits, CalibratedFits(genome, design, equations, nulls_by_group)


def _fit_genome_wide(
    adjusted_grm: ProjectedGrm,
    names: Sequence[str],
    traits: Array,
    seed: int,
    working_response: Array | None = None,
) -> list[GenomeWideFit]:
    """Run REML on `traits`, or on a binary trait's `working_response` minus its offset."""
    targets, binary = (
        adjusted_grm.adjust_vectors(traits - traits.mean(axis=0)),
        working_response is not None,
    )
    fit = fit_spectrum(
        adjusted_grm, targets, n_probes=N_PROBES, seed=seed, unit_residual_variance=binary
    )
    solutions, eigenpairs = fit.solve_traits(), fit.compute_leading_eigenpairs(MAX_EIGENVECTORS)
    if binary and fit.ratios.any():
        # Compute the random effects from K, so that small weights do not amplify solver error.
        solutions = targets - fit.ratios * adjusted_grm.matmul(solutions)
    solutions = np.where(fit.ratios > 0, solutions, targets)
    errors = [fit.spectrum.estimate_ratio_error(i, binary) for i in range(len(names))]
    return [
        GenomeWideFit(*fit_fields, adjusted_grm, *eigenpairs, working_response)
        for fit_fields in zip(
            names, fit.ratios.tolist(), errors, targets.T, solutions.T, strict=True
        )
    ]


def _iter_linear_fits(grm: ImplicitGrm, design: Design, seed: int) -> Iterator[GenomeWideFit]:
    adjusted_grm = ProjectedGrm(grm, build_orthonormal_basis(design.covariates))
    for batch in iter_slices(len(design.traits), TRAITS_PER_BATCH):
        yield from _fit_genome_wide(
            adjusted_grm, design.traits[batch], design.response[:, batch], seed
        )


def _iter_logistic_fits(grm: ImplicitGrm, design: Design, seed: int) -> Iterator[GenomeWideFit]:
    for y, glm_fit in zip(design.response.T, fit_logistic_nulls(design), strict=True):
        start = special.logit(np.clip(y - glm_fit.residuals, 1e-10, 1 - 1e-10))
        yield _fit_pql(grm, design, glm_fit.trait, y, start, seed)


def _fit_pql(
    grm: ImplicitGrm, design: Design, trait: str, y: Array, start: Array, seed: int
) -> GenomeWideFit:
    """Fit a binary trait by PQL. All iterations use the same probes, so a fixed point exists."""
    covariates = build_orthonormal_basis(design.covariates)
    latest_fit: list[GenomeWideFit] = []

    def project(working_response: Array, weights: Array) -> Array:
        adjusted_grm = ProjectedGrm(grm, covariates, weights)
        latest_fit[:] = _fit_genome_wide(
            adjusted_grm, [trait], working_response[:, None], seed, working_response + design.offset
        )
        return adjusted_grm.sqrt_weights[:, 0] * latest_fit[0].solution

    iterate_pql(trait, y, start, design.offset, project, _LOG_ODDS_TOLERANCE)
    return latest_fit[0]
