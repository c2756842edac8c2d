"""Exact tests that one variance component is zero, for a normal trait.

With the covariates projected out, `squares` holds the trait's squared coordinates along the
kernel's eigenvectors, whose eigenvalues are `values`. `residual_ss` is its sum of squares in the
other `df` dimensions.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from daskgen.batching import iter_slices
from daskgen.stats.chi2_mixtures import compute_mixture_log_p
from daskgen.typing import Array

_GRID_SIZE = 64
_N_DRAWS, _DRAWS_PER_BATCH = 6_000, 2_000


@dataclass(frozen=True)
class RotatedTrait:
    values: Array
    squares: Array
    residual_ss: float
    df: int


def run_score_test(trait: RotatedTrait) -> tuple[float, float]:
    """Return the statistic r'Vr / r'r and its log p."""
    ratio = trait.values @ trait.squares / (trait.residual_ss + trait.squares.sum())
    extra_term = (-ratio, trait.df) if trait.df else (0, 0)
    return ratio, compute_mixture_log_p(trait.values - ratio, 0, extra_term=extra_term)[0]


def run_variance_lrt(
    trait: RotatedTrait, seed: int, unrestricted: tuple[int, Array] | None = None
) -> tuple[float, float]:
    """Return the RLRT and its log p; the LRT if `unrestricted` is (n, the kernel's spectrum).

    The null distribution is that of Crainiceanu and Ruppert (2004). Conditional on the trait's
    direction in the kernel's eigenvectors, the test is an F test, so only directions are drawn.
    They are importance-sampled from alternatives whose typical statistic is near the observed one,
    so a small p is about as precise as a large one.
    """
    values, n_free = trait.values, trait.df + len(trait.values)
    n, spectrum = unrestricted or (n_free, values)

    def compute_log_determinants(ratios: Array, spectrum: Array) -> Array:
        return np.log1p(ratios[:, None] * spectrum).sum(axis=1)

    def compute_statistic(ratios: Array) -> float:
        unexplained = trait.squares @ (1 / (1 + values[:, None] * ratios)) + trait.residual_ss
        gains = n * np.log((trait.squares.sum() + trait.residual_ss) / unexplained)
        return _interpolate_maximum(gains[None] - compute_log_determinants(ratios, spectrum))[0]

    def compute_typical_statistic(ratios: Array) -> Array:
        return np.maximum(
            n * np.log1p(ratios * values.sum() / n_free)
            - compute_log_determinants(ratios, spectrum),
            0,
        )

    ratios = np.geomspace(3e-3, 1e20, 12 * _GRID_SIZE) / np.linalg.norm(values)
    statistic = compute_statistic(ratios)
    if statistic < 1e-8:
        return 0.0, 0.0
    max_typical = np.maximum.accumulate(compute_typical_statistic(ratios))
    last_index = min(int(np.searchsorted(max_typical, 10 * (statistic + 5))), len(ratios) - 1)
    ratios = np.geomspace(ratios[0], ratios[last_index], _GRID_SIZE)
    distance = np.log((compute_typical_statistic(ratios) + 1) / (statistic + 1)) ** 2
    proposal_weights = np.exp((distance.min() - distance) * (2 + len(values) / 2))
    counts = np.round(_N_DRAWS * proposal_weights / proposal_weights.sum()).astype(int)
    proposal_ratios, has_draws = np.repeat(ratios, counts), counts > 0
    offsets = np.log(counts[has_draws]) - compute_log_determinants(ratios[has_draws], values) / 2
    # At each ratio, the observed statistic is reached at this unexplained fraction of the squares.
    critical_fraction = np.exp(
        -(max(compute_statistic(ratios), 1e-8) + compute_log_determinants(ratios, spectrum)) / n
    )

    rng, log_p = np.random.default_rng(seed), -np.inf
    for batch in iter_slices(len(proposal_ratios), _DRAWS_PER_BATCH):
        variances = 1 + proposal_ratios[batch, None] * values
        squares = variances * rng.standard_normal(variances.shape, np.float32) ** 2
        unexplained = (
            squares @ (1 / (1 + values[:, None] * ratios)) / squares.sum(axis=1, keepdims=True)
        )
        max_residual_fraction = _interpolate_maximum(
            (critical_fraction - unexplained) / (1 - unexplained)
        )
        density = special.logsumexp(
            offsets - len(values) / 2 * np.log(unexplained[:, has_draws]), axis=1
        )
        terms = (
            _compute_log_beta_cdf(max_residual_fraction, trait.df / 2, len(values) / 2) - density
        )
        log_p = np.logaddexp.reduce(terms, initial=log_p)
    # The likelihood ratio bounds a p that no draw reached.
    return statistic, min(log_p if log_p > -np.inf else -statistic / 2, 0)


def _compute_log_beta_cdf(x: Array, a: float, b: float) -> Array:
    """Compute log P(Beta(a, b) < x). Where that underflows, its series is nearly geometric."""
    if a == 0:
        return np.where(x > 0, 0, -np.inf)
    x = x.clip(0, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        direct_log_p = np.log(special.betainc(a, b, x))
        log_leading_term = a * np.log(x) + b * np.log1p(-x) - np.log(a) - special.betaln(a, b)
        return np.where(
            direct_log_p > -600, direct_log_p, log_leading_term - np.log1p(-x * (a + b) / (a + 1))
        )


def _interpolate_maximum(curves: Array) -> Array:
    """Return each row's maximum, from a parabola through the three points around its peak."""
    peak_index = curves.argmax(axis=1)
    rows, middle = np.arange(len(curves)), peak_index.clip(1, curves.shape[1] - 2)
    left, center, right = (curves[rows, middle + step] for step in (-1, 0, 1))
    correction = (right - left) ** 2 / np.maximum(8 * (2 * center - left - right), 1e-300)
    return curves[rows, peak_index] + np.where(peak_index == middle, correction, 0)
