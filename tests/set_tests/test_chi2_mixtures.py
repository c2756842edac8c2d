from math import prod

import numpy as np
import pytest
from scipy import special, stats

from daskgen.kernels.chi2_mixtures import SCRATCH_SIZE, _compute_log_tail
from daskgen.stats.chi2_mixtures import (
    combine_cauchy_log_p,
    compute_mixture_log_p,
    compute_mixture_quantiles,
)
from daskgen.stats.pvalues import LOG_10, compute_chi2_neg_log10_p
from daskgen.stats.skat_o import compute_skat_o_log_p
from daskgen.stats.variance_tests import RotatedTrait, run_score_test, run_variance_lrt

RHO = np.array([0, 0.01, 0.04, 0.09, 0.25, 0.5, 1])


def compute_skat_o(scores, root, approximate=False):
    log_p, rho_log_p = compute_skat_o_log_p(scores[None], (root @ root.T)[None], RHO, approximate)
    return log_p[0], rho_log_p[0]


@pytest.mark.parametrize("df", [1, 2, 7, 100, 3000])
def test_mixture_equal_weights_match_chi_square(df):
    q = np.r_[df * np.geomspace(1e-6, 1e4, 60), df, df + np.sqrt(df) * np.linspace(-0.9, 5, 9)]
    expected = -LOG_10 * compute_chi2_neg_log10_p(q, df)
    np.testing.assert_allclose(
        compute_mixture_log_p(np.full(df, 3e-7), 3e-7 * q), expected, 1e-9, 1e-6
    )


@pytest.mark.parametrize("weights", [(5, 1, 0.2, 1e-4), (1, -0.5, 0.1, -3), (1e-3, -1)])
def test_mixture_paired_weights_match_exponential_sum(weights):
    q = np.r_[0, np.geomspace(1e-3, 1e3, 25)] * max(weights)
    expected = sum(
        prod(w / (w - v) for v in weights if v != w) * np.exp(-q / (2 * w))
        for w in weights
        if w > 0
    )
    np.testing.assert_allclose(
        compute_mixture_log_p(np.repeat(weights, 2), q), np.log(expected), atol=1e-6
    )


@pytest.mark.parametrize("shift", [0.1, 9, 400])
def test_mixture_noncentral_terms_match_scipy(shift):
    q = stats.ncx2.isf([0.999, 0.9, 0.5, 0.3, 1e-3, 1e-12], 3, shift)
    terms = np.full(3, 2.0), np.array([1.5, 0, 0.5]), float(shift), 0.0, 0.0
    actual = [_compute_log_tail(*terms, 2 * quantile, np.empty(SCRATCH_SIZE))[0] for quantile in q]
    np.testing.assert_allclose(actual, stats.ncx2.logsf(q, 3, shift), atol=1e-6)


@pytest.mark.parametrize(("m", "df"), [(1, 1), (1, 50), (5, 100_000), (300, 3), (400, 500)])
def test_score_test_equal_eigenvalues_match_f_test(m, df):
    for p in (0.999, 0.6, 0.4, 1e-3, 1e-5):
        ratio = stats.f.isf(p, m, df)
        _, log_p = run_score_test(RotatedTrait(np.full(m, 2.0), np.full(m, ratio), df, df))
        assert log_p == pytest.approx(np.log(p), abs=1e-4)


@pytest.mark.parametrize(("m", "df"), [(1, 20), (30, 2000)])
@pytest.mark.parametrize("ratio", [2, 10, 150, 2000])
def test_lrt_equal_eigenvalues_match_f_test(m, df, ratio):
    _, log_p = run_variance_lrt(RotatedTrait(np.full(m, 2.0), np.full(m, ratio), df, df), 0)
    x = df / (df + m * ratio)  # the incomplete beta function, through its series
    series = special.hyp2f1((df + m) / 2, 1, df / 2 + 1, x) / (df / 2)
    exact = np.log(series) + (df * np.log(x) + m * np.log1p(-x)) / 2 - special.betaln(df / 2, m / 2)
    assert log_p == pytest.approx(exact, abs=0.03)


@pytest.mark.parametrize("restricted", [True, False])
def test_lrt_unequal_eigenvalues_match_monte_carlo(restricted):
    rng, values = np.random.default_rng(0), np.array([0.01, 0.3, 1, 2, 20])
    n, spectrum = (25, values) if restricted else (28, 1.5 * values)
    squares, null_ss = rng.chisquare(1, (20_000, 5)), rng.chisquare(20, (20_000, 1))
    scales = np.geomspace(1e-4, 1e4, 100)[:, None]
    residual_ss = squares @ (1 / (1 + scales * values)).T + null_ss
    gains = n * np.log((squares.sum(axis=1, keepdims=True) + null_ss) / residual_ss)
    statistics = (gains - np.log1p(scales * spectrum).sum(axis=1)).max(axis=1)
    for rank in (400, 3000):
        index = np.argsort(-statistics)[rank]
        trait = RotatedTrait(values, squares[index], null_ss[index, 0], 20)
        _, log_p = run_variance_lrt(trait, 0, None if restricted else (n, spectrum))
        assert np.exp(log_p) == pytest.approx(rank / 20_000, rel=0.1)


@pytest.mark.parametrize("size", [20, 100, 500])
def test_lrt_two_eigenvalues_match_angular_integral(size):
    values, df = np.array([0.3, 2]), 1000
    statistic, log_p = run_variance_lrt(RotatedTrait(values, size * np.array([3.0, 4]), df, df), 0)
    scales = 1 + np.geomspace(1e-2, 1e5, 1000)[:, None] * values
    angles = (np.arange(400) + 0.5) * np.pi / 800
    residual_ss = 1 / scales @ [np.cos(angles) ** 2, np.sin(angles) ** 2]
    threshold = np.exp(-(statistic + np.log(scales).sum(axis=1, keepdims=True)) / (df + 2))
    tails = df / 2 * np.log(((threshold - residual_ss) / (1 - residual_ss)).max(axis=0))
    assert log_p == pytest.approx(special.logsumexp(tails, b=1 / 400), abs=0.03)


@pytest.mark.parametrize("size", [25, 150, 2000])
def test_score_test_paired_eigenvalues_match_partial_fractions(size):
    values, df = np.array([3, 1.7, 0.9, 0.2]), 2000
    trait = RotatedTrait(np.repeat(values, 2), size * np.repeat([2, 1, 0.5, 0.1], 2), df, df)
    ratio, log_p = run_score_test(trait)
    weights = values - ratio
    factors = [prod(w / (w - v) for v in weights if v != w) for w in weights[weights > 0]]
    expected = special.logsumexp(-df / 2 * np.log1p(ratio / weights[weights > 0]), b=factors)
    assert log_p == pytest.approx(expected, abs=1e-6)


def test_mixture_quantiles_invert_tail():
    weights = np.random.default_rng(0).gamma(0.2, size=(6, 20))
    for log_p in (-1e-3, -0.7, -20, -2000):
        actual = compute_mixture_log_p(weights, compute_mixture_quantiles(weights, log_p))
        np.testing.assert_allclose(actual, log_p, atol=1e-5)


def test_cauchy_combination_matches_definition():
    p, weights = np.array([0.02, 4e-4, 0.2, 0.1, 0.8]), np.arange(1.0, 6)
    expected = stats.cauchy.sf(weights @ np.tan((0.5 - p) * np.pi) / 15)
    assert combine_cauchy_log_p(np.log(p), weights) == pytest.approx(np.log(expected))
    for small in (1e-17, 1e-20, 1e-300):
        actual = combine_cauchy_log_p(np.log([small, 3 * small, 0.5]), np.ones(3))
        assert actual == pytest.approx(np.log(2.25 * small), abs=1e-9)
    assert combine_cauchy_log_p(np.array([-2000, 0.0]), np.ones(2)) == pytest.approx(
        -2000 + np.log(2)
    )


@pytest.mark.parametrize("size", [0.5, 2, 6, 14, 24])
@pytest.mark.parametrize(
    "root",
    [
        [[2, 0, 0], [0.5, 0.7, 0], [-0.3, 0.4, 1]],
        [[1, 0, 0], [0, 1, 0], [0, 0, 1.2]],  # equal eigenvalues
        # one eigenvector orthogonal to the burden direction
        [[1.5, 0.5, 0], [0.5, 1.5, 0], [0.3, 0.3, 1], [0.3, 0.3, 1]],
    ],
)
def test_skat_o_matches_spherical_integral(root, size):
    """Along each direction, the squared norm of the scores is chi-square with 3 df."""
    z_nodes, quadrature_weights = np.polynomial.legendre.leggauss(120)
    angles, radii = (np.arange(120) + 0.5) * np.pi / 120, np.sqrt(1 - z_nodes**2)
    parts = (radii, np.cos(angles)), (radii, np.sin(angles)), (z_nodes, np.ones(120))
    root, quadrature_weights = np.array(root), np.repeat(quadrature_weights, 120) / 240
    directions, scores = (
        root @ [np.outer(*p).ravel() for p in parts],
        root @ [size, size, -size / 2],
    )
    forms = np.outer(1 - RHO, (directions**2).sum(axis=0)) + np.outer(
        RHO, directions.sum(axis=0) ** 2
    )

    def compute_log_tail(x):
        factor = special.erfcx(np.sqrt(x / 2)) + np.sqrt(2 * x / np.pi)
        return special.logsumexp(-x / 2, axis=-1, b=quadrature_weights * factor)

    log_p, rho_log_p = compute_skat_o(scores, root)
    statistics = (1 - RHO) * (scores @ scores) + RHO * scores.sum() ** 2
    np.testing.assert_allclose(rho_log_p, compute_log_tail(statistics[:, None] / forms), atol=1e-3)
    rho_kernels = [root.T @ ((1 - rho) * np.eye(len(root)) + rho) @ root for rho in RHO]
    quantiles = compute_mixture_quantiles(np.linalg.eigvalsh(rho_kernels).clip(0), rho_log_p.min())
    # The grid resolves the corners of the region less well as the peak narrows.
    assert log_p == pytest.approx(
        compute_log_tail((quantiles[:, None] / forms).min(axis=0)), abs=1e-3 + size**2 / 1e5
    )


def test_skat_o_matches_monte_carlo():
    rng = np.random.default_rng(1)
    root = rng.normal(size=(12, 12)) * rng.gamma(1, size=(12, 1))
    draws = rng.normal(size=(200_000, 12)) @ root.T
    forms = np.outer((draws**2).sum(axis=1), 1 - RHO) + np.outer(draws.sum(axis=1) ** 2, RHO)
    for scores in 1.5 * draws[:4]:
        log_p, rho_log_p = compute_skat_o(scores, root)
        fraction = (
            (forms > np.quantile(forms, 1 - np.exp(rho_log_p.min()), axis=0)).any(axis=1).mean()
        )
        assert np.exp(log_p) == pytest.approx(fraction, rel=0.03)


def test_skat_o_degenerate_sets_lie_between_min_p_and_bonferroni():
    rng = np.random.default_rng(2)
    for _ in range(80):
        size, rank = rng.integers(1, 12, 2)
        root = rng.choice([-1, 0, 1, 1], (size, rank)) * 10 ** rng.uniform(
            -rng.choice([0, 6]), 0, (size, 1)
        )
        root[0, 0] = 1
        scores = root @ rng.normal(size=rank) * 10 ** rng.uniform(-3, 2.5)
        log_p, rho_log_p = compute_skat_o(scores, root, approximate=rng.random() < 0.3)
        assert rho_log_p.min() <= log_p <= min(rho_log_p.min() + np.log(7), 0) + 1e-9
