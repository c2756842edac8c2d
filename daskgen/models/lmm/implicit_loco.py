"""Derive the LOCO fits, and their score variances, from a genome-wide fit.

All chromosomes share each genotype pass with a few variants whose exact variances calibrate the
others (Loh et al., 2015). A single ratio is wrong for variants correlated with population
structure, so a variant's projection on the leading eigenvectors is weighted separately.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from daskgen.engine.tasks import show_progress
from daskgen.engine.threaded_linalg import (
    compute_crossproduct,
    dot_columns,
    map_threaded,
    subtract_product,
)
from daskgen.linalg.krylov import solve_conjugate_gradient
from daskgen.linalg.orthonormal import orthonormalize_columns
from daskgen.log import logger
from daskgen.models.lmm.lanczos_reml import ProjectedGrm
from daskgen.models.lmm.score import MixedNull
from daskgen.typing import Array

VECTORS_PER_PASS = 32  # 22 autosomes, the whole genome and the initial calibration variants
MAX_EIGENVECTORS = 15
_INITIAL_VARIANT_COUNT, _MAX_EXTRA_ROUNDS = 9, 3
_RATIO_ERROR = 0.003  # at a chi-square of 30, 5% of the p-value
_Z_ERROR = 0.01  # upper bound, as a standard deviation
_FORM_TOLERANCE = 0.03  # its square bounds the error of a variant's variance
_WEIGHT_FLOOR = 1e-5  # below this, solver error dominates the change in log odds


@dataclass(frozen=True, repr=False)
class GenomeWideFit:
    """One trait's fit with no chromosome left out, in the coordinates of `adjusted_grm`."""

    trait: str
    tau: float
    monte_carlo_se: float
    target: Array
    solution: Array  # (I + tau A)^-1 target
    adjusted_grm: ProjectedGrm
    values: Array  # A's leading eigenvalues
    vectors: Array
    bulk_edge: float  # the largest of the other eigenvalues
    working_response: Array | None  # binary: the working response, with any offset


@dataclass(frozen=True, repr=False)
class LocoSystem:
    """I + tau A, for the GRM of the variants outside a LOCO group. Group -1 excludes nothing."""

    tau: float
    weights: Array | None  # the sample weights of A
    retained_fractions: Array  # per LOCO group, the fraction of variants retained
    bulk_mean: float  # the mean of the non-leading eigenvalues
    values: Array
    vectors: Array
    bulk_edge: float

    @classmethod
    def from_fit(cls, fit: GenomeWideFit) -> LocoSystem:
        adjusted_grm = fit.adjusted_grm
        weights = None if fit.working_response is None else adjusted_grm.sqrt_weights[:, 0] ** 2
        bulk_mean = max(adjusted_grm.trace - fit.values.sum(), 0) / max(
            adjusted_grm.size - len(fit.values), 1
        )
        retained_fractions = 1 - np.append(adjusted_grm.grm.group_fractions, 0)
        return cls(
            fit.tau, weights, retained_fractions, bulk_mean, fit.values, fit.vectors, fit.bulk_edge
        )

    def solve(
        self, adjusted_grm: ProjectedGrm, loco_groups: Array, targets: Array, tolerances: Array
    ) -> Array:
        groups = np.arange(adjusted_grm.grm.n_groups)
        group_weights = (
            self.tau
            / self.retained_fractions[loco_groups]
            * np.not_equal.outer(groups, loco_groups)
        )
        # Deflate only to the bulk edge: an eigenvector within the excluded group has already lost
        # its eigenvalue, and further deflation would create a near-zero one.
        deflation = (1 + self.tau * self.bulk_edge) / (1 + self.tau * self.values[:, None]) - 1

        def apply_preconditioner(vectors: Array, _: Array) -> Array:
            return subtract_product(
                vectors, self.vectors, -deflation * compute_crossproduct(self.vectors, vectors)
            )

        with show_progress("LOCO", None, " passes") as bar:

            def apply_operator(vectors: Array, columns: Array) -> Array:
                if bar is not None:
                    bar.update()
                products = adjusted_grm.matmul(vectors, group_weights[:, columns])
                return np.add(products, vectors, out=products)

            return solve_conjugate_gradient(
                apply_operator, apply_preconditioner, targets, tolerances
            )

    def compute_variance_ratios(
        self, adjusted_grm: ProjectedGrm, loco_groups: Array, variants: Array
    ) -> Array:
        """Return the fraction of each variant's information that the random effects leave."""
        squares = dot_columns(variants, variants)
        tolerances = _FORM_TOLERANCE * np.sqrt(squares / (1 + self.tau * self.bulk_mean))
        return (
            dot_columns(variants, self.solve(adjusted_grm, loco_groups, variants, tolerances))
            / squares
        )


class _LocoProjections:
    """The genome-wide solution and leading eigenvectors, evaluated under each LOCO GRM."""

    def __init__(self, fit: GenomeWideFit, equations: LocoSystem) -> None:
        self.equations = equations
        group_products = fit.adjusted_grm.matmul_by_group(np.c_[fit.solution, fit.vectors])
        total_products, pending_products = sum(group_products), dict(enumerate(group_products))
        del group_products

        def exclude_group(loco_group: int) -> tuple[Array, Array, Array]:
            products = (
                total_products - pending_products.pop(loco_group, 0)
            ) / equations.retained_fractions[loco_group]
            target_residual = fit.target - fit.solution - fit.tau * products[:, 0]
            # The eigenvectors are biased toward the group's own variants, especially in regions
            # such as inversions. Their products with the LOCO GRM, minus the bulk, are not.
            products = products[:, 1:] - equations.bulk_mean * fit.vectors
            values, rotation = np.linalg.eigh(np.dot(fit.vectors.T, products))
            axes = orthonormalize_columns(products @ rotation[:, ::-1].copy())
            return target_residual, axes, fit.tau * np.maximum(values[::-1], 0)

        n_groups = len(equations.retained_fractions)
        results = map_threaded(exclude_group, range(n_groups), n_groups * fit.vectors.size)
        target_residuals, self.axes, excess = zip(*results, strict=True)
        self.target_residuals = np.array(target_residuals).T  # of the genome-wide solution
        self.excess = np.array(excess)  # groups x axes: variance in excess of the bulk

    def decompose_squares(self, loco_groups: Array, variants: Array) -> Array:
        """Return each variant's sum of squares along each axis of its group, then the remainder."""
        axis_squares = (
            np.array([g @ self.axes[f] for f, g in zip(loco_groups, variants.T, strict=True)]) ** 2
        )
        return np.c_[
            axis_squares, np.maximum(dot_columns(variants, variants) - axis_squares.sum(axis=1), 0)
        ]


def fit_loco_nulls(
    fit: GenomeWideFit, equations: LocoSystem, loco_groups: Sequence[int], seed: int
) -> list[MixedNull]:
    """Return the null fit for each of `loco_groups`, at the genome-wide tau."""
    if fit.tau == 0:
        return [_build_null(fit, fit.solution, fit.vectors[:, :0], np.empty(0), 1.0)] * len(
            loco_groups
        )
    system = _LocoProjections(fit, equations)
    solutions, ratios = _solve_loco(fit, system, np.array(loco_groups, int), seed)

    def build_group_null(index: int) -> MixedNull:
        loco_group, solution = loco_groups[index], solutions[:, index].copy()
        return _build_null(
            fit, solution, system.axes[loco_group], system.excess[loco_group], ratios[loco_group]
        )

    return map_threaded(
        build_group_null, range(len(loco_groups)), len(loco_groups) * fit.vectors.size
    )


def _solve_loco(
    fit: GenomeWideFit, system: _LocoProjections, loco_groups: Array, seed: int
) -> tuple[Array, Array]:
    """Return the solutions for `loco_groups`, and the variance ratio of every group."""
    adjusted_grm, n_variants = fit.adjusted_grm, fit.adjusted_grm.grm.totals.n_variants
    count = min(_INITIAL_VARIANT_COUNT + _MAX_EXTRA_ROUNDS * VECTORS_PER_PASS, n_variants)
    indices = np.random.default_rng(seed).choice(n_variants, count, replace=False)
    solution_norm, target_residuals = (
        np.linalg.norm(fit.solution),
        system.target_residuals[:, loco_groups],
    )
    tolerance = _FORM_TOLERANCE * np.sqrt(solution_norm / np.linalg.norm(fit.target))
    solutions, calibrations = [], []
    for round_indices in np.split(indices, range(_INITIAL_VARIANT_COUNT, count, VECTORS_PER_PASS)):
        variants, variant_groups = adjusted_grm.grm.read_variants(np.sort(round_indices))
        variants = adjusted_grm.adjust_vectors(variants)
        tolerances = np.r_[
            [_Z_ERROR * solution_norm] * len(loco_groups),
            tolerance * dot_columns(variants, variants) ** 0.5,
        ]
        targets = np.hstack([target_residuals, variants])
        round_solutions = system.equations.solve(
            adjusted_grm, np.r_[loco_groups, variant_groups], targets, tolerances
        )
        solutions.append(fit.solution[:, None] + round_solutions[:, : len(loco_groups)])
        calibrations.append(
            (
                variant_groups,
                system.decompose_squares(variant_groups, variants),
                dot_columns(variants, round_solutions[:, len(loco_groups) :]),
            )
        )
        loco_groups, target_residuals = loco_groups[:0], target_residuals[:, :0]
        variant_groups, squares, variances = map(np.concatenate, zip(*calibrations, strict=True))
        excess = np.pad(system.excess[variant_groups], ((0, 0), (0, 1)))
        absorbed, relative_sd = _calibrate_variances(
            variances, squares, excess, variant_groups, system.equations
        )
        if (error := relative_sd / np.sqrt(len(variant_groups))) <= _RATIO_ERROR:
            break
    logger.info(
        f"{fit.trait}: {len(variant_groups)} variants calibrate the score variance, with a Monte "
        f"Carlo error of {error:.2%}; individual variants deviate by about {relative_sd:.1%}."
    )
    return solutions[0], 1 / (1 + absorbed)


def _calibrate_variances(
    variances: Array, squares: Array, excess: Array, loco_groups: Array, equations: LocoSystem
) -> tuple[Array, float]:
    """Fit `variances` as the row sums of `squares / (1 + absorbed[loco_groups] + excess)`.

    With infinitely many variants, `absorbed` is tau times the bulk mean in every group; with few,
    it is proportional to their number. The Marchenko-Pastur law interpolates. Return `absorbed` per
    group, and the relative scatter of the variances about the fit.
    """
    retained_fractions, max_absorbed = (
        equations.retained_fractions,
        max(equations.tau * equations.bulk_mean, 1e-300),
    )
    if not variances.sum() > 0:  # the covariates explain them all
        return np.zeros(len(retained_fractions)), 1.0
    total_absorbed = 0.0
    for _ in range(20):  # Newton's method on the total's reciprocal, which is nearly linear
        shape = retained_fractions / (
            1 - min(total_absorbed / max_absorbed, 1) * (1 - retained_fractions)
        )
        divisors = 1 + total_absorbed * shape[loco_groups, None] + excess
        expected = (squares / divisors).sum(axis=1)
        derivative = (squares / divisors**2).sum() / expected.sum() ** 2
        total_absorbed = max(
            total_absorbed + (1 / variances.sum() - 1 / expected.sum()) / max(derivative, 1e-300), 0
        )
    scatter = np.linalg.norm(variances - expected) / np.sqrt(max(len(variances) - 1, 1))
    return total_absorbed * shape, float(scatter / expected.mean())


def _build_null(
    fit: GenomeWideFit, solution: Array, axes: Array, excess: Array, ratio: float
) -> MixedNull:
    roots, mu = fit.adjusted_grm.sqrt_weights, None
    residuals, axes, excess = roots[:, 0] * solution, axes[:, excess > 0], excess[excess > 0]
    absorbed = excess / (1 / ratio + excess)
    if fit.working_response is not None:
        weights = roots[:, 0] ** 2
        change = roots[:, 0] * (fit.solution - solution) / (weights + _WEIGHT_FLOOR)
        mu = special.expit(
            np.clip(fit.working_response - fit.solution / roots[:, 0] + change, -25, 25)
        )
        # The test derives its weights from `mu`, so orthonormalize the axes under those weights.
        updated_roots = np.sqrt(mu * (1 - mu))[:, None]
        joint_basis = orthonormalize_columns(
            np.hstack([fit.adjusted_grm.basis, axes]) * (updated_roots / roots)
        )
        axes, roots = joint_basis[:, fit.adjusted_grm.basis.shape[1] :], updated_roots
    return MixedNull(residuals, (axes * roots * np.sqrt(absorbed)).astype(np.float32), ratio, mu)
