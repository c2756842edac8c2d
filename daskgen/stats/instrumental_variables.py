"""Causal effect estimation from instruments' effects on an outcome and an exposure."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import linalg, optimize, special

from daskgen.stats.pvalues import compute_chi2_neg_log10_p
from daskgen.typing import Array

_INITIAL_GRID_SIZE, _GRID_SIZE, _N_REFINEMENTS = 361, 9, 12
_N_QUADRATURE_NODES = 200


@cache
def _get_quadrature() -> tuple[Array, Array]:
    """Return Gauss-Legendre nodes on (0, pi / 2), and weights up to a constant factor."""
    nodes, weights = special.roots_legendre(_N_QUADRATURE_NODES)
    return (nodes + 1) * np.pi / 4, weights


def compute_conditional_neg_log10_p(statistic: float, strength: float, k: int) -> float:
    """Return the likelihood ratio's tail for `k` > 1 instruments, given their `strength`.

    It is a chi-square tail with k degrees of freedom at `strength` 0, and with 1 in the limit.
    """
    if statistic <= 0:
        return 0.0
    angles, weights = _get_quadrature()
    weights = weights * np.cos(angles) ** (k - 2)
    thresholds = (statistic + strength) / (1 + strength * np.sin(angles) ** 2 / statistic)
    log_tails = -np.log(10) * compute_chi2_neg_log10_p(thresholds, k)
    return max(0.0, float(-special.logsumexp(log_tails, b=weights / weights.sum()) / np.log(10)))


@dataclass(frozen=True)
class InstrumentEffects:
    """`effects` is instruments x (outcome, exposure), and `covariance` has those axes twice."""

    effects: Array
    covariance: Array
    residual_df: int

    def _compute_contrast(self, weights: Array) -> tuple[Array, Array]:
        """Return the effects on a weighted sum of the two traits, and their covariance."""
        return self.effects @ weights, weights @ (self.covariance @ weights)

    def _compute_statistic(self, weights: Array) -> float:
        values, covariance = self._compute_contrast(weights)
        return float(values @ np.linalg.solve(covariance, values))

    def compute_anderson_rubin(self, effect: float) -> float:
        """Test that outcome - effect x exposure is independent of the instruments, however weak."""
        return self._compute_statistic(np.array([1, -effect]))

    def compute_f_statistic(self) -> float:
        """Compute the F statistic of the instruments on the exposure."""
        return self._compute_statistic(np.array([0.0, 1])) / len(self.effects)

    def compute_neg_log10_p(self, statistic: float, df: int) -> float:
        """Compute the F tail by Bartlett's transformation to a chi-square."""
        chi_square = (self.residual_df + df / 2 - 1) * np.log1p(statistic / self.residual_df)
        return float(compute_chi2_neg_log10_p(np.array(chi_square), df))

    @property
    def _effect_scale(self) -> float:
        """A typical effect size in the traits' units."""
        outcome, exposure = np.einsum("kaka->a", self.covariance)
        return float(np.sqrt(outcome / exposure))

    def estimate_effect(self) -> tuple[float, float]:
        """Return the effect that minimizes the statistic, and its standard error.

        With one instrument this is the Wald ratio.
        """
        if len(self.effects) == 1:
            effect = self.effects[0, 0] / self.effects[0, 1]
        else:
            angles, scale = (
                np.linspace(-np.pi / 2, np.pi / 2, _INITIAL_GRID_SIZE),
                self._effect_scale,
            )
            for _ in range(_N_REFINEMENTS):
                best_angle = min(
                    angles, key=lambda angle: self.compute_anderson_rubin(scale * np.tan(angle))
                )
                angles = best_angle + (angles[1] - angles[0]) * np.linspace(-1, 1, _GRID_SIZE)
            effect = scale * np.tan(best_angle)
        weights = np.array([1, -effect])
        values, covariance = self._compute_contrast(weights)
        # The part of the effects on the exposure that is independent of `values`.
        orthogonal_effects = self.effects[:, 1] - self.covariance[:, 1] @ weights @ linalg.solve(
            covariance, values
        )
        return float(effect), float(
            orthogonal_effects @ np.linalg.solve(covariance, orthogonal_effects)
        ) ** -0.5

    def compute_clr_neg_log10_p(self, effect: float) -> float:
        """Test `effect` by the conditional likelihood ratio (CLR), for two or more instruments.

        This is Kleibergen's form, which allows any `covariance`. It equals Moreira's statistic
        if `covariance` is a Kronecker product, as it is for unrelated samples.
        """
        k, scale = len(self.effects), self._effect_scale
        angle = np.arctan(effect / scale)
        null_weights = np.array([np.cos(angle) / scale, -np.sin(angle)])
        other_weights = np.array([np.sin(angle) / scale, np.cos(angle)])
        values, covariance = self._compute_contrast(null_weights)
        other_values, other_covariance = self._compute_contrast(other_weights)
        cross_covariance = other_weights @ (self.covariance @ null_weights)
        slopes = np.linalg.solve(covariance, cross_covariance.T).T
        # Under the null hypothesis, these estimate the instruments' effects independently of
        # `values`.
        direction = other_values - slopes @ values
        strength = direction @ np.linalg.solve(
            other_covariance - slopes @ cross_covariance.T, direction
        )
        weighted_direction = np.linalg.solve(covariance, direction)
        score_statistic = (values @ weighted_direction) ** 2 / (direction @ weighted_direction)
        anderson_rubin = self._compute_statistic(null_weights)
        excess = anderson_rubin - strength
        ratio = (excess + np.sqrt(excess**2 + 4 * score_statistic * strength)) / 2
        # Bartlett's transformation, as in `compute_neg_log10_p`: the covariance is an estimate.
        statistic = (self.residual_df + k / 2 - 1) * np.log1p(
            ratio / (self.residual_df + anderson_rubin - ratio)
        )
        return compute_conditional_neg_log10_p(statistic, strength, k)

    def compute_clr_confidence_set(self, level: float, estimate: float) -> Array:
        """Return the intervals (rows) that the CLR test accepts. They may be unbounded.

        The search grid includes `estimate`, because the set may be narrower than the grid's step.
        """
        scale, critical = self._effect_scale, -np.log10(1 - level)

        def compute_margin(angle: float) -> float:
            return float(critical - self.compute_clr_neg_log10_p(scale * np.tan(angle)))

        grid = np.linspace(-np.pi / 2, np.pi / 2, _INITIAL_GRID_SIZE)
        angles = np.union1d(grid, np.arctan(estimate / scale))
        is_accepted = np.array([compute_margin(angle) >= 0 for angle in angles])
        bounds = [
            scale * np.tan(optimize.brentq(compute_margin, angles[index], angles[index + 1]))
            for index in np.flatnonzero(np.diff(is_accepted))
        ]
        is_bound = np.r_[is_accepted[0], np.ones(len(bounds), bool), is_accepted[-1]]
        return np.r_[-np.inf, bounds, np.inf][is_bound].reshape(-1, 2)

    def compute_confidence_set(self, level: float) -> Array:
        """Return the intervals (rows) that the Anderson-Rubin test accepts.

        There may be none, and they may be unbounded.
        """
        k, scale = len(self.effects), self._effect_scale
        critical = self.residual_df * np.expm1(
            special.chdtri(k, 1 - level) / (self.residual_df + k / 2 - 1)
        )
        # At an endpoint, critical x covariance - values values' is singular: a quadratic
        # eigenproblem.
        terms = critical * self.covariance - np.multiply.outer(self.effects, self.effects)
        row_scales = np.outer(np.einsum("kk->k", self.covariance[:, 0, :, 0]) ** -0.5, [1, scale])
        terms = terms * np.multiply.outer(row_scales, row_scales)
        linear, identity, zero = terms[:, 0, :, 1] + terms[:, 1, :, 0], np.eye(k), np.zeros((k, k))
        roots = linalg.eigvals(
            np.block([[zero, identity], [-terms[:, 0, :, 0], linear]]),
            np.block([[identity, zero], [zero, terms[:, 1, :, 1]]]),
        )
        roots = np.unique(roots[np.isfinite(roots) & (roots.imag == 0)].real)
        angles = np.r_[-np.pi / 2, np.arctan(roots), np.pi / 2]
        midpoints = scale * np.tan((angles[1:] + angles[:-1]) / 2)
        is_accepted = np.array(
            [0, *(self.compute_anderson_rubin(midpoint) <= critical for midpoint in midpoints), 0]
        )
        return np.r_[-np.inf, scale * roots, np.inf][np.diff(is_accepted) != 0].reshape(-1, 2)
