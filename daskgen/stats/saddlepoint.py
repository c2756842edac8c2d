"""Two-sided saddlepoint p-values for score tests.

The approximation is Barndorff-Nielsen's, as Dey and colleagues (2017) applied it to association.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.polynomial import Polynomial
from scipy import special

from daskgen.batching import ceil_div
from daskgen.kernels.saddlepoint import SERIES_ORDER, solve_tails
from daskgen.typing import Array

# A score with a lower variance, in lattice steps, takes few values. The uncorrected approximation
# is then about a mid-p, which is too small; a continuity correction restores the full tail.
LATTICE_VARIANCE = 2.0
# On a lattice, a score beyond two standard deviations exceeds 0.8 steps. A smaller one comes from
# fractional dosages or small weights, and the correction would dominate it.
_MIN_LATTICE_STEPS = 0.75


def compute_log_tail(
    t: Array, exponent: Array, curvature: Array, is_lattice: Array | bool = False
) -> Array:
    """Compute one tail's log probability from the result of `solve_saddlepoint`."""
    w = np.sqrt(2 * exponent)
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        v = np.where(is_lattice, 2 * np.sinh(np.abs(t) / 2), np.abs(t)) * np.sqrt(curvature)
        approximation = special.log_ndtr(-w - np.log(v / w) / w)
    # The formula fails at the boundary of the score's range, where Chernoff's bound is used
    # instead.
    return np.where(np.isfinite(approximation), np.minimum(approximation, -exponent), -exponent)


class ScoreDistribution(ABC):
    """The null distribution of `g @ residuals`, in the representation of `kernels.saddlepoint`."""

    sample_parameters: Array
    table: Array
    radius: float
    unit = 1.0  # of the residuals, in the cumulants and the table
    step = 1.0  # between the scores that one allele can give; 0 if they are continuous

    @abstractmethod
    def compute_cumulants(self) -> Array:
        """Return the cumulant generating function of each residual, as powers x samples."""

    @cached_property
    def _cumulants(self) -> Array:
        return self.compute_cumulants()

    def compute_log_p(self, blocks: Iterable[Array], scores: Array, variances: Array) -> Array:
        """Compute the two-sided log p-value of the score of each row g of `blocks`."""
        is_lattice, step = variances < LATTICE_VARIANCE * self.step**2, self.step or self.unit
        is_lattice &= np.abs(scores) > _MIN_LATTICE_STEPS * step
        distance = np.maximum(np.abs(scores) - is_lattice * step / 2, 0.1 * np.sqrt(variances))
        scores, variances = np.copysign(distance, scores) / self.unit, variances / self.unit**2
        scratch = np.empty(SERIES_ORDER + 1), np.empty((len(self.sample_parameters), 2))
        rows, solutions = slice(0, 0), np.empty((len(scores), 2, 3))
        for g in blocks:
            rows = slice(rows.stop, rows.stop + len(g))
            inputs = (
                np.ascontiguousarray(g),
                self.sample_parameters,
                self._cumulants,
                self.table,
                self.radius,
            )
            solve_tails(*inputs, scores[rows], variances[rows], *scratch, solutions[rows])
        t, exponent, curvature = solutions.T
        step /= self.unit
        tails = compute_log_tail(t * step, exponent, curvature / step**2, is_lattice)
        return np.minimum(np.logaddexp(*tails), 0)


class BernoulliScoreDistribution(ScoreDistribution):
    """The residuals are `y - mu`, for outcomes with probabilities `mu`."""

    radius = 0.75  # The series converges to pi, so its error is below 1e-5.

    def __init__(self, mu: Array) -> None:
        self.sample_parameters, self.table = np.ascontiguousarray(mu), np.empty((0, 0, 4))

    def compute_cumulants(self) -> Array:
        mu, cumulants = (
            self.sample_parameters,
            np.zeros((SERIES_ORDER + 1, len(self.sample_parameters))),
        )
        cumulant, weight = Polynomial([0, 1]), mu * (1 - mu)
        for order in range(2, SERIES_ORDER + 1):
            cumulants[order] = weight * cumulant.deriv()(mu) / math.factorial(order)
            cumulant = Polynomial([0, 1, -1]) * cumulant.deriv()
        return cumulants


_MAX_STRATA, _MIN_STRATUM_SIZE = 8, 250
_KNOTS = 64  # on each side of zero
_MAX_SCALED_RESIDUAL = 8.0  # suits the range of the knots
_SERIES_TOLERANCE = 1e-3


class EmpiricalScoreDistribution(ScoreDistribution):
    """The null distribution of `g @ residuals` from the empirical one (Bi and colleagues, 2020).

    Each residual is modeled as a draw from those of samples with a similar linear predictor, so the
    tails stay calibrated when the model's are not, as for overdispersed counts.
    """

    def __init__(self, residuals: Array, predictor: Array, *, step: float) -> None:
        self.step, self.unit = step, np.abs(residuals).max() / _MAX_SCALED_RESIDUAL
        strata = _split_strata(predictor.round(9))
        grid = np.arange(1 - _KNOTS, _KNOTS) / _KNOTS
        knots = grid / (1 - np.abs(grid))
        self.sample_parameters, series, tables = np.empty(len(residuals)), [], []
        for stratum, members in enumerate(strata):
            self.sample_parameters[members] = stratum
            centered = (residuals[members] - residuals[members].mean()) / self.unit
            series.append(_compute_cgf_series(centered))
            tables.append(_tabulate_cgf(centered, knots))
        self._series, self.table = np.transpose(series), np.array(tables)
        values = self.table[:, :, 1]
        error = np.abs(np.polynomial.polynomial.polyval(knots, self._series) - values)
        is_inaccurate = (error > _SERIES_TOLERANCE * values.mean(axis=0) + 1e-12).any(axis=0)
        self.radius = 0.75 * np.abs(knots[is_inaccurate]).min(initial=_KNOTS)

    def compute_cumulants(self) -> Array:
        return np.ascontiguousarray(self._series[:, self.sample_parameters.astype(np.intp)])


def _split_strata(predictor: Array) -> list[Array]:
    """Return the sample indices of each quantile stratum of `predictor`.

    Ties share a stratum. Splitting them by index would stratify on the outcome if the samples are
    sorted by it.
    """
    n_strata = min(max(len(predictor) // _MIN_STRATUM_SIZE, 1), _MAX_STRATA)
    order, edges = np.argsort(predictor, kind="stable"), [0]
    sorted_values = predictor[order]
    for part in np.array_split(sorted_values, n_strata)[1:]:
        for side in ("left", "right"):
            edge = int(np.searchsorted(sorted_values, part[0], side))
            if min(edge - edges[-1], len(order) - edge) >= _MIN_STRATUM_SIZE // 2:
                edges.append(edge)
    return np.split(order, edges[1:])


def find_lattice_step(y: Array, min_fraction: float) -> float:
    """Return the gap from the mode of `y` to the nearest other value.

    The result is 0 unless the mode's frequency exceeds `min_fraction`.
    """
    values, counts = np.unique(y, return_counts=True)
    gaps = np.abs(values - values[counts.argmax()])
    return float(gaps[gaps > 0].min()) if min_fraction * len(y) < counts.max() < len(y) else 0.0


def _compute_cgf_series(values: Array) -> Array:
    """Compute the power series coefficients of the cumulant generating function."""
    powers = np.vander(values, SERIES_ORDER + 1, increasing=True).mean(axis=0)
    moments = powers / [math.factorial(order) for order in range(SERIES_ORDER + 1)]
    series = np.zeros(SERIES_ORDER + 1)
    for order in range(2, SERIES_ORDER + 1):
        lower_orders = np.arange(order)
        series[order] = (
            moments[order]
            - (lower_orders * series[lower_orders]) @ moments[order - lower_orders] / order
        )
    return series


def _tabulate_cgf(values: Array, knots: Array) -> Array:
    """Return a row per knot: the knot, the cumulant generating function and its two derivatives."""
    peak = np.maximum(knots * values.max(), knots * values.min())
    sums = np.zeros((len(knots), 3))
    for part in np.array_split(values, ceil_div(len(values), 2048)):
        tilted = np.exp(np.maximum(np.outer(knots, part) - peak[:, None], -100))
        sums += tilted @ np.vander(part, 3, increasing=True)
    total, mean, square = sums[:, 0], sums[:, 1] / sums[:, 0], sums[:, 2] / sums[:, 0]
    value = np.log(total / len(values)) + peak
    return np.column_stack([knots, value, mean, np.maximum(square - mean**2, 0)])
