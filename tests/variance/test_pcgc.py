"""Liability-scale heritability in case-control samples."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import daskgen as dg
from daskgen.kinship.eigendecomposition import RelationshipMatrix
from daskgen.stats.pcgc import fit_pcgc
from daskgen.variance.exact_reml import make_liability_component
from reference import compute_reference_grm, make_dataset, make_sample_ids

pytestmark = pytest.mark.slow


def simulate_case_control(seed, n, m, h2=0.5, prevalence=0.01, case_fraction=0.5, slope=0.0):
    """Return the GRM, case status and a covariate of a sample from a liability threshold model."""
    rng, n_cases = np.random.default_rng(seed), round(n * case_fraction)
    genetic, residual, covariate = rng.normal(size=(3, round(1.5 * n / prevalence)))
    liability = np.sqrt(h2) * genetic + np.sqrt(1 - h2) * residual + slope * covariate
    is_case = liability > stats.norm.isf(prevalence) * np.hypot(1, slope)
    rows = np.r_[np.flatnonzero(is_case)[:n_cases], np.flatnonzero(~is_case)[: n - n_cases]]
    # Normal genotypes, conditional on each sample's genetic value.
    x, effects = rng.standard_normal((n, m), np.float32), rng.normal(size=m)
    effects /= np.linalg.norm(effects)
    x += np.outer(genetic[rows] - x @ effects, effects)
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    return x @ x.T / m, is_case[rows], covariate[rows]


@pytest.mark.parametrize(
    "h2, case_fraction, slope", [(0.5, 0.5, 0), (0.5, 0.5, 0.7), (0.3, 0.2, 0), (0, 0.5, 0.7)]
)
def test_pcgc_is_unbiased_and_interval_covers(h2, case_fraction, slope):
    fits = []
    for seed in range(50):
        grm, is_case, covariate = simulate_case_control(
            seed, 500, 500, h2, 0.01, case_fraction, slope
        )
        basis = np.linalg.qr(np.c_[np.ones(500), covariate])[0]
        components = [make_liability_component(RelationshipMatrix(grm))]
        fits.append(fit_pcgc(components, is_case, basis, prevalence=0.01, seed=0))
    estimates, errors = np.array([(fit.heritability, fit.se) for fit in fits]).T
    assert estimates.mean() == pytest.approx(h2, abs=0.03)
    assert np.mean(abs(estimates - h2) < 1.96 * errors) >= 0.9
    assert errors.mean() < 1.5 * estimates.std()


def test_heritability_oversampled_cases_use_pcgc():
    grm, is_case, _ = simulate_case_control(0, 1000, 700)
    ids = make_sample_ids(1000)
    trait, labeled_grm = pd.Series(is_case, ids), pd.DataFrame(grm, ids, ids)
    actual = dg.heritability(trait, labeled_grm, prevalence=0.01).squeeze()
    reml = dg.heritability(trait, labeled_grm, prevalence=0.01, pcgc=False).squeeze()
    assert actual.heritability_pcgc and not reml.heritability_pcgc
    assert reml.heritability_upper < actual.heritability_lower < 0.5 < actual.heritability_upper
    # Without covariates, PCGC is Haseman-Elston regression times the factor of Lee et al.
    z, pairs = 2.0 * is_case - 1, np.triu_indices(1000, 1)
    slope = stats.linregress(grm[pairs], np.outer(z, z)[pairs]).slope
    assert actual.heritability.item() == pytest.approx(
        slope * (0.0099 / 0.0266521) ** 2 / 0.25, rel=0.01
    )
    assert not dg.heritability(trait, labeled_grm, prevalence=0.4).heritability_pcgc


def test_pcgc_stochastic_matches_exact():
    rng, n = np.random.default_rng(0), 400
    calls = (rng.random((600, n, 2)) < rng.uniform(0.1, 0.5, (600, 1, 1))).astype(np.int8)
    liability = rng.multivariate_normal(np.zeros(n), compute_reference_grm(calls) + np.eye(n))
    table = pd.DataFrame({"ill": 1.0 * (liability > 0), "height": liability + rng.normal(size=n)})
    table = table.set_axis(make_sample_ids(n))
    table.iloc[:30, 0] = np.nan
    ds, age = make_dataset(calls), pd.Series(rng.normal(size=n), table.index)
    for grm in (ds, [dg.select(ds, variants=slice(i, None, 2)) for i in (0, 1)]):
        exact, stochastic = (
            dg.heritability(table, grm, age, prevalence=0.05, method=method)
            for method in ("exact", "stochastic")
        )
        assert stochastic.heritability_pcgc.values.tolist() == [True, False]
        error = stochastic.heritability_monte_carlo_se[0]
        assert abs(stochastic.heritability - exact.heritability)[0] < 4 * error < 0.03
        assert abs(stochastic.heritability_se / exact.heritability_se - 1)[0] < 0.05
