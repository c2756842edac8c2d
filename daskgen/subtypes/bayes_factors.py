"""Log Bayes factors: the log likelihood ratio of a value in cases versus controls."""

from dataclasses import dataclass

import numpy as np

from daskgen.engine.coding import Coding
from daskgen.errors import check_choice, check_range
from daskgen.popgen.ancestry_components import residualize_columns
from daskgen.typing import Array

CASE, CONTROL, UNKNOWN = 1, 0, -1
DISTRIBUTIONS = ("categorical", "normal", "pooled-normal", "poisson", "exponential")
_MIN_SD = 1e-9  # a smaller standard deviation is rounding error


@dataclass(frozen=True)
class LbfOptions:
    """The options that convert values to columns of the LBF matrix."""

    prior: float = 1.0
    missing: str = "mean"
    scale: bool = True
    min_maf: float = 0.0

    def __post_init__(self) -> None:
        check_range("prior", self.prior, 1e-12, 1e3)
        check_choice("missing", self.missing, ("mean", "zero", "level"))
        check_range("min_maf", self.min_maf, 0, 0.5)

    def compute_level_factors(self, cases: Array, controls: Array) -> Array:
        """Return factors from counts of shape variables x levels, whose last level is missing.

        A level that no fitted sample has carries no evidence, and takes the variable's mean.
        """
        counted_levels = slice(None if self.missing == "level" else -1)
        factors, counts = np.zeros(cases.shape), cases + controls
        for sign, group_counts in (
            (1, cases[:, counted_levels]),
            (-1, controls[:, counted_levels]),
        ):
            total = group_counts.sum(axis=1, keepdims=True)
            factors[:, counted_levels] += sign * np.log(
                (group_counts + self.prior) / (total + 2 * self.prior)
            )
        if self.missing == "mean":
            counts[:, -1] = 0
        return np.where(counts > 0, factors, _compute_weighted_mean(factors, counts))

    def compute_genotype_factors(self, cases: Array, controls: Array) -> Array:
        """Like `compute_level_factors`, with a row of NaN for a variant below `min_maf`."""
        is_rare = np.isnan(Coding(min_maf=self.min_maf)(cases + controls)[:, :1])
        return np.where(is_rare, np.nan, self.compute_level_factors(cases, controls))

    def compute_genotype_values(self, cases: Array, controls: Array) -> Array:
        """Return the matrix coding: standardized factors, or NaN for an excluded variant."""
        factors, counts = self.compute_genotype_factors(cases, controls), cases + controls
        factors -= _compute_weighted_mean(factors, counts)
        squares = np.einsum("ij,ij,ij->i", counts, factors, factors)
        return factors * self._compute_multipliers(squares, counts[0].sum(), np.nan)

    def standardize_rows(self, factors: Array, fit_mask: Array) -> None:
        """Standardize rows in place over the samples in `fit_mask`. Constant rows become zero."""
        weights = fit_mask.astype(np.float64)
        factors -= (factors @ weights / weights.sum())[:, None]
        squares = np.einsum("ij,ij,j->i", factors, factors, weights)
        factors *= self._compute_multipliers(squares, weights.sum(), 0.0)

    def _compute_multipliers(self, squares: Array, n_fitted: float, constant_fill: float) -> Array:
        sd = np.sqrt(squares / (n_fitted - 1))
        multiplier = 1 / np.maximum(sd, _MIN_SD) if self.scale else 1.0
        return np.where(sd > _MIN_SD, multiplier, constant_fill)[:, None]

    def compute_variable_factors(self, values: Array, distribution: str, labels: Array) -> Array:
        """Return each sample's factor. Categories are coded from 0, and NaN is missing."""
        is_observed = ~np.isnan(values)
        if distribution == "categorical":
            n_levels = int(values[is_observed].max(initial=0)) + 1
            codes = np.where(is_observed, values, n_levels).astype(np.intp)
            cases, controls = (
                np.bincount(codes[labels == group], minlength=n_levels + 1)[None]
                for group in (CASE, CONTROL)
            )
            return self.compute_level_factors(cases, controls)[0, codes]
        cases, controls = (values[is_observed & (labels == group)] for group in (CASE, CONTROL))
        if min(len(cases), len(controls)) < 2:
            return np.zeros(len(values))
        factors = np.nan_to_num(
            self._compute_log_density_ratio(values, distribution, cases, controls)
        )
        if self.missing == "mean":
            factors[~is_observed] = factors[is_observed & (labels != UNKNOWN)].mean()
        elif self.missing == "level":
            factors += self.compute_variable_factors(1.0 * is_observed, "categorical", labels)
        return factors

    def _compute_log_density_ratio(
        self, x: Array, distribution: str, cases: Array, controls: Array
    ) -> Array:
        m1, m0 = cases.mean(), controls.mean()
        if distribution == "poisson":
            m1, m0 = m1 + self.prior / len(cases), m0 + self.prior / len(controls)
            return x * np.log(m1 / m0) - (m1 - m0)
        if distribution == "exponential":
            return np.log(m0 / m1) - x * (1 / m1 - 1 / m0)
        v1, v0 = (group.var(ddof=1) * (np.ptp(group) > 0) for group in (cases, controls))
        if distribution == "normal" and min(v1, v0) > 0:
            return (np.log(v0 / v1) - (x - m1) ** 2 / v1 + (x - m0) ** 2 / v0) / 2
        all_values = np.r_[cases, controls]
        if np.ptp(all_values) == 0:
            return np.zeros(len(x))
        pooled_variance = (v1 * (len(cases) - 1) + v0 * (len(controls) - 1)) / (len(all_values) - 2)
        return (m1 - m0) * (x - (m1 + m0) / 2) / (pooled_variance or all_values.var())

    def build_marker(self, labels: Array, basis: Array) -> Array:
        """Return the case status, with `basis` regressed out and standardized; zero if unknown."""
        fit_mask = labels != UNKNOWN
        column = self.compute_variable_factors(
            np.where(fit_mask, labels, np.nan), "categorical", labels
        )
        column[fit_mask] = residualize_columns(column[fit_mask], basis)
        self.standardize_rows(column[None], fit_mask)
        return column * fit_mask


def _compute_weighted_mean(factors: Array, counts: Array) -> Array:
    return (np.einsum("ij,ij->i", factors, counts) / counts.sum(axis=1).clip(1))[:, None]
