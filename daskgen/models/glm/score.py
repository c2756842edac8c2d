"""The score test of a variant against a null fit of any family."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from daskgen.batching import iter_slices
from daskgen.models.glm.base import (
    FamilyOptions,
    VariantBatch,
    VariantStatus,
    compute_residual_variance,
    iter_augmented_predictors,
)
from daskgen.models.glm.effects import EffectRefiner
from daskgen.stats.pvalues import LOG_10, compute_normal_neg_log10_p, compute_normal_quantile
from daskgen.stats.saddlepoint import ScoreDistribution
from daskgen.stats.sample_likelihoods import SampleLikelihood
from daskgen.typing import Array

SADDLEPOINT_MIN_Z = 2.0  # below this |z| the normal approximation is equally accurate
_BLOCK_ELEMENTS = 1 << 17
_REFIT_SCALE_POWERS = np.array([1, 0.5, 1])  # for (beta, se, LRT) with random effects fixed

# Maps predictors x samples to the last predictor's effect, standard error and LRT statistic.
RefitFunction = Callable[[Array], tuple[float, float, float] | None]


@dataclass(frozen=True)
class NullFit:
    """One trait, fitted on the covariates. A variant's score is `g @ residuals`."""

    trait: str
    columns: Array  # predictors x samples
    residuals: Array
    weights: Array  # the information about each sample's linear predictor
    dispersion: float = 1.0  # residual variance divided by the weights
    # Information of nuisance parameters: with each sample's predictor, and among themselves.
    nuisance: tuple[Array, Array] | None = None

    @cached_property
    def basis(self) -> Array:
        """The covariates, orthonormal under the weights."""
        weights = np.maximum(self.weights, 1e-14 * self.weights.max())
        triangle = np.linalg.qr((self.columns * np.sqrt(weights)).T, mode="r")
        return (np.linalg.inv(triangle).T @ self.columns).T

    def compute_projection_vectors(self) -> Array:
        """Return vectors whose squared products with g sum to the information the null explains."""
        weighted_basis = self.basis * self.weights[:, None]
        if self.nuisance is None:
            return weighted_basis
        cross, nuisance_information = self.nuisance
        covariate_information = cross @ self.basis
        cholesky_factor = np.linalg.cholesky(
            nuisance_information - covariate_information @ covariate_information.T
        )
        return np.hstack(
            [
                weighted_basis,
                np.linalg.solve(
                    cholesky_factor, cross - covariate_information @ weighted_basis.T
                ).T,
            ]
        )

    def compute_saddlepoint_p(
        self,
        tails: ScoreDistribution,
        variants: VariantBatch,
        rows: Array,
        scores: Array,
        variances: Array,
    ) -> Array:
        """Return the saddlepoint -log10 p of `rows`. `variants` holds the projection products."""

        def adjust_genotypes(block_rows: Array) -> Array:
            fitted = variants.products[block_rows, : len(self.columns)] @ self.basis.T
            return np.subtract(variants.unpack(block_rows), fitted, out=fitted)

        batches = iter_slices(len(rows), _BLOCK_ELEMENTS // len(self.residuals))
        blocks = (adjust_genotypes(rows[batch]) for batch in batches)
        return -tails.compute_log_p(blocks, scores, variances) / LOG_10


@dataclass(frozen=True)
class TraitFit(NullFit):
    """A null fit with the distribution of its scores, and the means to refit an effect."""

    tails: ScoreDistribution = field(kw_only=True)
    refit: RefitFunction = field(kw_only=True)
    likelihood: SampleLikelihood = field(kw_only=True)
    # Maps `columns` with one more predictor to its null fit, or to None if that does not converge.
    augment: Callable[[Array], NullFit | None] | None = field(default=None, kw_only=True)


class ScoreTest:
    """The score test of one trait, with saddlepoint correction and refitted effects."""

    outputs: ClassVar[tuple[str, ...]] = ("beta", "se", "neg_log10_p", "lrt_neg_log10_p")
    n_limbs: ClassVar[int] = 2

    def __init__(self, fit: TraitFit, options: FamilyOptions) -> None:
        self.traits, self.weights = (fit.trait,), fit.weights[:, None]
        self._fit, self._options = fit, options
        self._refiner = EffectRefiner(fit) if options.refit_below else None

    @property
    def vectors(self) -> Array:
        return np.column_stack([self._fit.residuals, self._fit.compute_projection_vectors()])

    def test(self, variants: VariantBatch) -> dict[str, Array]:
        information, status = compute_residual_variance(
            variants.squares[:, 0], variants.products[:, 1:]
        )
        return self._compute_results(variants, information, information, status)

    def _compute_results(
        self, variants: VariantBatch, information: Array, residual_information: Array, status: Array
    ) -> dict[str, Array]:
        """Return the outputs. `residual_information` excludes what any random effects absorb."""
        fit, scores, information_fraction = (
            self._fit,
            variants.products[:, 0],
            residual_information / information,
        )
        beta, se = scores / residual_information, np.sqrt(fit.dispersion / residual_information)
        neg_log10_p = compute_normal_neg_log10_p(beta / se)
        if self._options.saddlepoint:
            tail_rows = np.flatnonzero(np.abs(beta / se) > SADDLEPOINT_MIN_Z)
            projected_batch = replace(variants, products=variants.products[:, 1:])
            rescaled_scores, variances = (
                scores / np.sqrt(information_fraction),
                information * fit.dispersion,
            )
            neg_log10_p[tail_rows] = fit.compute_saddlepoint_p(
                fit.tails,
                projected_batch,
                tail_rows,
                rescaled_scores[tail_rows],
                variances[tail_rows],
            )
            se[tail_rows] = np.abs(beta[tail_rows]) / np.maximum(
                compute_normal_quantile(neg_log10_p[tail_rows]), 0.01
            )

        lrt_statistic = np.full(len(scores), np.nan)
        is_hit = 10**-neg_log10_p < self._options.refit_below
        if self._refiner:
            effects = self._refiner.refine(variants, information, ~is_hit & ~np.isnan(beta))
            effects.apply(beta, se, status, neg_log10_p, information_fraction)
        for row, columns in iter_augmented_predictors(
            fit.columns, variants, np.flatnonzero(is_hit)
        ):
            refit = fit.refit(columns)
            status[row] = VariantStatus.REFITTED if refit else VariantStatus.REFIT_FAILED
            if refit:
                beta[row], se[row], lrt_statistic[row] = np.divide(
                    refit, information_fraction[row] ** _REFIT_SCALE_POWERS
                )
        results = (
            beta,
            se,
            neg_log10_p,
            compute_normal_neg_log10_p(np.sqrt(lrt_statistic)),
            status,
        )
        return {k: v[:, None] for k, v in zip((*self.outputs, "status"), results, strict=True)}
