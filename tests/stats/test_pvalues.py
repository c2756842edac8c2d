import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import daskgen as dg
from daskgen.kernels.saddlepoint import solve_saddlepoint
from daskgen.stats.pvalues import compute_normal_neg_log10_p, compute_student_neg_log10_p
from daskgen.stats.saddlepoint import BernoulliScoreDistribution, compute_log_tail
from reference import compute_dosages, compute_saddlepoint_p, residualize_genotypes


def compute_kernel_p(g, mu, score):
    variance = np.array([g**2 @ (mu * (1 - mu))])
    return np.exp(
        BernoulliScoreDistribution(mu).compute_log_p([g[None]], np.array([score]), variance)
    )[0]


@pytest.mark.parametrize("df", [1, 3, 50, 200, 2490, 10_000, 500_000])
@pytest.mark.parametrize("t", [0, 1e-3, 0.7, 2, 6, 20, 36, 40, 300, 1e5])
@pytest.mark.slow
def test_student_tail_matches_quadrature(df, t):
    distribution = stats.t(df)
    width = (df + t * t) / ((df + 1) * max(t, 1))
    area = integrate.quad(
        lambda x: np.exp(distribution.logpdf(t + width * x) - distribution.logpdf(t)), 0, np.inf
    )[0]
    expected = -(np.log(2 * area * width) + distribution.logpdf(t)) / np.log(10)
    assert compute_student_neg_log10_p(np.array([-t]), df)[0] == pytest.approx(
        expected, rel=1e-7, abs=1e-8
    )


def test_normal_tail_does_not_underflow():
    mills = 100**2 / 2 + np.log(100 * np.sqrt(np.pi / 2)) + 1e-4
    np.testing.assert_allclose(
        compute_normal_neg_log10_p(np.array([0, 100])), [0, mills / np.log(10)]
    )


@pytest.mark.parametrize("frequency", [0.01, 0.05, 0.4])
@pytest.mark.parametrize("z", [-6, -2.1, 2.1, 5, 15])
def test_saddlepoint_matches_reference(frequency, z):
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(6000), rng.normal(size=6000)])
    mu = special.expit(design @ [-3, 1])
    g = residualize_genotypes(rng.binomial(2, frequency, 6000), mu, design)
    score = z * np.sqrt(g**2 @ (mu * (1 - mu)))
    assert compute_kernel_p(g, mu, score) == pytest.approx(
        compute_saddlepoint_p(g, mu, score), rel=2e-3
    )


@pytest.mark.parametrize(
    ("prevalence", "carriers", "cases"),
    [(0.001, 5, 1), (0.01, 5, 2), (0.01, 5, 5), (0.01, 20, 3), (0.01, 100, 7), (0.1, 8, 6)],
)
def test_saddlepoint_rare_variants_approximate_exact_tail(prevalence, carriers, cases):
    n = 100_000
    mu, g = np.full(n, prevalence), (np.arange(n) < carriers) - carriers / n
    exact = stats.hypergeom.sf(cases - 1, n, round(n * prevalence), carriers)
    assert 0.8 < compute_kernel_p(g, mu, cases - carriers * prevalence) / exact < 1.5


def test_saddlepoint_matches_saige_example(shared_data, tmp_path):
    root = shared_data / "association" / "saige"
    null = dg.read_table(root / "null_model_fitted.csv")
    table = dg.read_table(root / "Prev_0.1_nfam_1000.pheno_positive_pheno.txt").loc[null.index]
    ds = dg.ingest(root / "nfam_1000_MAF0.2_nMarker1_nseed200.vcf.gz", tmp_path / "s.vcz")
    x = pd.Series(compute_dosages(ds.call_genotype.values)[:, 0], ds.sample_id.values)[
        null.index
    ].values
    mu, design = null.mu.values, np.column_stack([np.ones(1000), table.x1, table.x2])
    g, weight = residualize_genotypes(x, mu, design), mu * (1 - mu)
    score, ratio = g @ (null.y.values - mu), 0.9001834
    assert (score, g**2 @ weight) == pytest.approx((24.39421, 23.54400), rel=1e-5)
    score /= np.sqrt(ratio)
    assert compute_kernel_p(g, mu, score) == pytest.approx(2.9706e-07, rel=1e-4)

    # SAIGE uses the exact CGF for carriers and a normal approximation for noncarriers.
    series, exact = np.array([0, 0, (g**2 * weight)[x == 0].sum() / 2]), np.c_[g, mu][x > 0]
    table = BernoulliScoreDistribution(mu).table
    tails = np.array(
        [solve_saddlepoint(sign * score, sign * 50.0, series, exact, table) for sign in (1, -1)]
    )
    assert np.exp(compute_log_tail(*tails.T)).sum() == pytest.approx(3.62898e-07, rel=1e-4)
