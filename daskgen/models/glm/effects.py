"""Effect estimates close to those of a full fit, each by the cheapest accurate method.

In order of cost: the one-step estimate; a closed-form correction for the score's skewness; a fit in
one dimension over the carriers; and the full fit.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from daskgen.batching import iter_slices
from daskgen.engine.blocks import count_codes, is_dosage_block
from daskgen.models.glm.base import VariantBatch, VariantStatus, iter_augmented_predictors
from daskgen.models.glm.carriers import CarrierList, iter_carrier_lists
from daskgen.stats.pvalues import compute_normal_quantile
from daskgen.typing import Array

if TYPE_CHECKING:
    from daskgen.models.glm.score import TraitFit

# In standard errors:
_TOLERANCE = 0.1  # the largest predicted error of an accepted estimate
_STEP_TOLERANCE = 0.1  # Newton's method stops after a shorter step
# On the scale of the linear predictor:
_MAX_CLOSED_FORM_SHIFT, _MAX_STEP, _DIFFERENCE_STEP = 1.5, 1.5, 0.05
_MAX_ITERATIONS = 20
_BLOCK_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class RefinedEffects:
    """Each variant's new effect. `beta` is NaN if the one-step estimate is not replaced."""

    beta: Array
    se: Array
    has_failed: Array  # the likelihood has no finite maximum

    def apply(
        self,
        beta: Array,
        se: Array,
        status: Array,
        neg_log10_p: Array,
        information_fraction: Array,
    ) -> None:
        """Update the one-step `beta`, `se` and `status` in place.

        A fit's Wald statistic overstates the evidence from few carriers, so the standard error is
        the value between the fit's and the one-step's that best matches `neg_log10_p`.
        `information_fraction` is the fraction that any random effects leave.
        """
        rows = np.flatnonzero(~np.isnan(self.beta))
        beta[rows] = self.beta[rows] / information_fraction[rows]
        bounds = self.se[rows] / np.sqrt(information_fraction[rows]), se[rows]
        z = np.maximum(compute_normal_quantile(neg_log10_p[rows]), 1e-9)
        se[rows] = np.clip(np.abs(beta[rows]) / z, np.minimum(*bounds), np.maximum(*bounds))
        status[rows], status[self.has_failed] = VariantStatus.REFITTED, VariantStatus.REFIT_FAILED


class EffectRefiner:
    """Replaces the inaccurate one-step estimates of one trait."""

    def __init__(self, fit: TraitFit) -> None:
        self._fit, self._likelihood = fit, fit.likelihood
        self._basis = np.ascontiguousarray(fit.basis)
        samples, total = np.arange(len(fit.weights)), fit.weights.sum()
        lower, null, upper = (
            fit.likelihood.compute_terms(samples, np.full(len(samples), shift))
            for shift in (-_DIFFERENCE_STEP, 0, _DIFFERENCE_STEP)
        )
        self._total_weight = total
        self._null_residuals, self._is_penalized = null.residuals, null.weight_slopes is not None
        slopes = (upper.weights - lower.weights) / (2 * _DIFFERENCE_STEP)
        curvatures = (upper.weights - 2 * null.weights + lower.weights) / _DIFFERENCE_STEP**2
        # The third and fourth derivatives of the log-likelihood, relative to the second.
        self._slope = slopes.sum() / null.weights.sum()
        self._curvature = curvatures.sum() / null.weights.sum()
        # The variation among samples, which the closed form ignores.
        weights = np.maximum(fit.weights, 1e-9 * fit.weights.max())
        self._slope_sd = np.sqrt(((slopes - self._slope * weights) ** 2 / weights).sum() / total)
        weight_errors = null.weights - fit.weights
        self._weight_error_sd = np.sqrt(weight_errors @ weight_errors / total / fit.dispersion)
        self._rms_weight = np.sqrt(fit.weights @ fit.weights / total)

    def refine(self, variants: VariantBatch, information: Array, mask: Array) -> RefinedEffects:
        """Refine the variants in `mask`. The products are the score and the projections."""
        scores = variants.products[:, 0]
        beta, new_information, needs_fit = self._apply_closed_form(variants, information, mask)
        has_failed = np.zeros(len(beta), bool)
        coefficients = variants.products[:, 1 : 1 + self._basis.shape[1]]
        for rows, carriers in iter_carrier_lists(
            variants, np.flatnonzero(needs_fit), len(self._basis)
        ):
            if not self._is_penalized:
                signed = carriers.differences * self._likelihood.boundaries[carriers.samples]
                is_finite = np.abs(carriers.sum_by_variant(signed)) < (
                    1 - 1e-9
                ) * carriers.sum_by_variant(np.abs(carriers.differences))
                has_failed[rows], beta[rows[~is_finite]] = ~is_finite, np.nan
                rows, carriers = rows[is_finite], carriers.select(is_finite)
            if len(rows):
                beta[rows], new_information[rows] = self._fit_carriers(
                    carriers, scores[rows], information[rows], coefficients[rows], beta[rows]
                )
        se = np.sqrt(self._fit.dispersion / np.where(np.isnan(beta), np.nan, new_information))
        remaining_rows = np.flatnonzero(needs_fit & np.isnan(beta) & ~has_failed)
        for row, columns in iter_augmented_predictors(self._fit.columns, variants, remaining_rows):
            if refit := self._fit.refit(columns):
                beta[row], se[row], _ = refit
            has_failed[row] = not refit
        return RefinedEffects(beta, se, has_failed)

    def _apply_closed_form(
        self, variants: VariantBatch, information: Array, mask: Array
    ) -> tuple[Array, Array, Array]:
        """Return the estimates, their information, and the mask of those that need a fit.

        The estimate is the maximum of a Poisson likelihood with the score's variance and skewness,
        corrected to first order for the kurtosis.
        """
        se = np.sqrt(self._fit.dispersion / information)
        z = variants.products[:, 0] / information / se
        third, fourth = _compute_moment_ratios(variants, len(self._basis))
        scale, skewness = np.sqrt(fourth) * se, self._slope * third * se
        penalized_z = z + self._is_penalized * skewness / 2
        growth = np.maximum(1 + skewness * penalized_z, 0.05)
        corrected_z = np.divide(
            np.log(growth), skewness, out=penalized_z, where=np.abs(skewness) > 1e-6
        )
        size = np.maximum(np.abs(z), np.abs(corrected_z))
        genotype_variance = variants.squares[:, 0] / self._total_weight
        kurtosis = (self._curvature * fourth - 3 * self._slope**2 * genotype_variance) * se**2
        excess = kurtosis - skewness**2  # over the Poisson likelihood's
        corrected_z += excess * corrected_z * (3 * self._is_penalized - corrected_z**2) / 6 / growth
        explained = np.maximum(1 - information / variants.squares[:, 0], 0)
        sampling_error = 3 * scale * self._rms_weight / np.sqrt(self._fit.dispersion)
        skewness_error = scale * (
            3 * explained * abs(self._slope)
            + self._slope_sd * (2 * np.sqrt(explained) + sampling_error)
        )
        error = (
            skewness_error * np.maximum(size**2 - self._is_penalized, self._is_penalized) / 2
            + np.abs(excess) * (size**3 / 6 + size / 2) * scale * size / 2
            + 3 * self._weight_error_sd * scale * size
        )
        needs_fit = mask & (
            (error > _TOLERANCE) | (scale * np.maximum(size, 1) > _MAX_CLOSED_FORM_SHIFT)
        )
        is_replaced = needs_fit | (mask & (error + np.abs(corrected_z - z) > _TOLERANCE))
        return np.where(is_replaced, corrected_z * se, np.nan), information * growth, needs_fit

    def _fit_carriers(
        self,
        carriers: CarrierList,
        scores: Array,
        information: Array,
        coefficients: Array,
        start: Array,
    ) -> tuple[Array, Array]:
        """Maximize along each covariate-adjusted genotype; return the effects and information.

        The log-likelihood is exact for `carriers`, and quadratic for the other samples. An effect
        is NaN if it does not converge, or if refitting the covariates would change it.
        """
        fit, samples, total = self._fit, carriers.samples, carriers.sum_by_variant
        basis = self._basis.take(samples, axis=0)
        g = carriers.genotypes - np.einsum("ij,ij->i", basis, carriers.expand(coefficients))
        null_weights, null_residuals = fit.weights[samples], self._null_residuals[samples]
        squares = g * g
        other_information = np.maximum(information - total(null_weights * squares), 0)
        other_scores = scores + total(
            carriers.differences * (null_residuals - fit.residuals[samples]) - g * null_residuals
        )
        max_step = _MAX_STEP * np.sqrt(total(squares) / total(squares * squares))
        beta = np.clip(start, -2 * max_step, 2 * max_step)
        step, residuals, weights = np.zeros(len(beta)), np.empty(len(g)), np.empty(len(g))
        is_active, active, new_information = np.ones(len(beta), bool), carriers, information.copy()
        entries: Array | slice = slice(None)
        with np.errstate(all="ignore"):
            for _ in range(_MAX_ITERATIONS):
                rows, x = np.flatnonzero(is_active), g[entries]
                terms = self._likelihood.compute_terms(
                    active.samples, x * active.expand(beta[rows])
                )
                residuals[entries], weights[entries] = terms.residuals, terms.weights
                curvature = other_information[rows] + active.sum_by_variant(terms.weights * x * x)
                gradient = other_scores[rows] - beta[rows] * other_information[rows]
                gradient += active.sum_by_variant(terms.residuals * x)
                if terms.weight_slopes is not None:
                    slope = active.sum_by_variant(terms.weight_slopes * x * x * x)
                    gradient += slope / curvature / 2
                step[rows] = gradient / np.maximum(curvature, np.abs(gradient) / max_step[rows])
                beta[rows], new_information[rows] = beta[rows] + step[rows], curvature
                is_active[rows] = ~(
                    (curvature > 0)
                    & (gradient**2 < _STEP_TOLERANCE**2 * fit.dispersion * curvature)
                )
                if not is_active.any():
                    break
                active = active.select(is_active[rows])
                entries = np.flatnonzero(carriers.expand(is_active))

            # The change in the effect from one Newton step in the covariates' coefficients.
            nonlinear = residuals - null_residuals + null_weights * g * carriers.expand(beta - step)
            cross = (weights - null_weights) * g
            if self._is_penalized:
                nonlinear += cross * g / carriers.expand(2 * new_information)
            change = -np.einsum(
                "ij,ij->i", total(basis * nonlinear[:, None]), total(basis * cross[:, None])
            )
            is_accurate = ~is_active & (
                change**2 < _TOLERANCE**2 * fit.dispersion * new_information
            )
            return np.where(is_accurate, beta + change / new_information, np.nan), new_information


def _compute_moment_ratios(variants: VariantBatch, sample_count: int) -> tuple[Array, Array]:
    """Return the third and fourth moments of each centered genotype, divided by the second."""
    packed, values = variants.genotypes.packed, variants.genotypes.values
    moments = np.empty((3, len(packed)))
    if is_dosage_block(packed):
        for block in iter_slices(len(packed), max(_BLOCK_ELEMENTS // sample_count, 1)):
            g = variants.unpack(np.arange(block.start, block.stop))
            squares = g * g
            moments[:, block] = [np.vecdot(*p) for p in ((g, g), (squares, g), (squares, squares))]
    else:
        terms = count_codes(packed, sample_count) * values
        for moment in moments:
            terms *= values
            moment[:] = terms @ np.ones(4)
    third, fourth = moments[1:] / np.maximum(moments[0], 1e-300)
    return third, fourth
