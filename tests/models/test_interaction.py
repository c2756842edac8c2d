"""Calibration and power of the interaction and joint tests."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special, stats

import daskgen as dg
from reference import make_dataset, make_phenotypes

pytestmark = pytest.mark.slow


def draw_calls(rng, frequencies, shape):
    return (rng.random((*shape, 2), np.float32) < np.expand_dims(frequencies, -1)).astype(np.int8)


def run_interaction(calls, y, covariates, **options):
    """Return the interaction and joint p-values, as variants x traits."""
    index = make_phenotypes(len(y)).index
    tables = pd.DataFrame(y, index).add_prefix("y"), pd.DataFrame(covariates, index)
    hits = dg.gwas(make_dataset(calls), *tables, interaction="exposure", refit_below=0, **options)
    return [10 ** -hits[f"variant_{test}_neg_log10_p"].values for test in ("interaction", "joint")]


def test_interaction_slope_differs_by_ancestry_is_calibrated():
    rng = np.random.default_rng(0)
    ancestry, exposure = rng.integers(0, 2, 2000), rng.normal(size=2000)
    calls = draw_calls(rng, rng.uniform(0.1, 0.5, (2000, 2))[:, ancestry], (2000, 2000))
    y = exposure * 0.6 * ancestry + rng.normal(size=2000) + 0.2 * exposure * calls[0].sum(axis=1)
    inputs = calls, y, {"ancestry": ancestry, "exposure": exposure}
    for p in run_interaction(*inputs, family="linear"):
        assert p[0] < 1e-4
        assert 0.03 < np.mean(p[1:] < 0.05) < 0.065 and np.sum(p[1:] < 1e-3) <= 6
    assert np.sum(run_interaction(*inputs, family="linear", robust=False)[0] < 1e-3) > 200


@pytest.mark.parametrize("family", ["logistic", "ordinal"])
def test_interaction_strong_main_effect_is_calibrated(family):
    rng = np.random.default_rng(0)
    exposure, calls = rng.normal(size=5000), draw_calls(rng, 0.1, (1, 5000))
    g = calls[0].sum(axis=1)
    predictor = np.log(3.5) * g + 1.5 * exposure - 1
    slopes = np.append(np.zeros(40), -0.8)  # only the last trait has an interaction
    latent = predictor[:, None] + np.outer(g * exposure, slopes) + rng.logistic(size=(5000, 41))
    y = np.digitize(latent, [0] if family == "logistic" else [0, 1])
    p = run_interaction(calls, y, {"exposure": exposure}, family=family)[0][0]
    assert np.sum(p[:40] < 0.05) <= 5 and p[40] < 1e-3
    textbook = run_interaction(calls, y, {"exposure": exposure}, family=family, robust=False)[0][0]
    assert np.sum(textbook[:40] < 0.05) > 10


def test_joint_test_few_cases_has_likelihood_ratio_power():
    rng = np.random.default_rng(0)
    exposure, calls = rng.normal(size=5000), draw_calls(rng, 0.15, (1, 5000))
    g = calls[0].sum(axis=1)
    risk = special.expit(-5.1 + 0.3 * exposure + g * (0.7 + 0.45 * exposure))
    y = rng.random((5000, 40)) < risk[:, None]
    p = run_interaction(calls, y, {"exposure": exposure}, family="logistic")[1][0]
    null = np.vander(exposure, 3)
    statistics = [
        2
        * np.subtract(
            *(sm.Logit(trait, x).fit(disp=0).llf for x in (np.c_[null, g, g * exposure], null))
        )
        for trait in 1.0 * y.T
    ]
    expected_count = np.sum(stats.chi2.sf(statistics, 2) < 1e-4)
    assert 10 < expected_count < 38
    assert np.sum(p < 1e-4) >= 0.85 * expected_count


@pytest.mark.parametrize(("frequency", "min_ratio"), [(0.25, 0.7), (0.005, 0)])
def test_interaction_few_cases_is_calibrated(frequency, min_ratio):
    rng = np.random.default_rng(0)
    exposure, calls = rng.normal(size=4000), draw_calls(rng, frequency, (2500, 4000))
    y = rng.random((4000, 8)) < special.expit(0.3 * exposure - 4.6)[:, None]
    for p in run_interaction(calls, y, {"exposure": exposure}, family="logistic"):
        assert min_ratio < np.mean(p < 0.01) / 0.01 < 1.3
        assert np.sum(p < 1e-3) < 35  # 20 are expected
