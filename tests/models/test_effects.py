"""Effects of variants that are not hits, against full fits."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special

import daskgen as dg
from daskgen.models.glm import VariantStatus
from reference import fit_firth_bfgs, make_dataset, make_phenotypes

SAMPLE_COUNT, VARIANT_COUNT = 2000, 60
RNG = np.random.default_rng(0)
IS_MINORITY = RNG.random(SAMPLE_COUNT) < 0.2
COVARIATES = pd.DataFrame(
    {"minority": 1.0 * IS_MINORITY, "score": RNG.normal(size=SAMPLE_COUNT)},
    make_phenotypes(SAMPLE_COUNT).index,
)
DESIGN = sm.add_constant(COVARIATES.values)
PREDICTOR = COVARIATES.values @ [0.6, 0.7]
FREQUENCIES = np.geomspace(0.002, 0.3, VARIANT_COUNT)[:, None] * (1 + IS_MINORITY)
CALLS = (RNG.random((VARIANT_COUNT, SAMPLE_COUNT, 2)) < FREQUENCIES[..., None]).astype(np.int8)
CALLS[::4] = 1 - CALLS[::4]


def run_gwas(y, ds=None, **options):
    trait = pd.Series(y, COVARIATES.index, name="y")
    return dg.gwas(ds or make_dataset(CALLS), trait, COVARIATES, min_mac=3, **options).squeeze()


@pytest.mark.parametrize("field", ["GT", "DS"])
def test_gwas_logistic_effects_match_firth(field):
    rng, ds = np.random.default_rng(1), make_dataset(CALLS[::5])
    y, x = rng.random(SAMPLE_COUNT) < special.expit(PREDICTOR - 4.2), CALLS[::5].sum(axis=2)
    if field == "DS":
        x = np.abs(x - rng.beta(0.05, 2, x.shape)).astype(np.float32)
        ds = ds.assign(call_DS=(("variants", "samples"), x))
    hits = run_gwas(y, ds, family="logistic")
    one_step = run_gwas(y, ds, family="logistic", refit_below=0)
    beta, se, _ = np.transpose([fit_firth_bfgs(np.c_[DESIGN, g], 1.0 * y) for g in x])
    assert (np.abs(hits.variant_beta.values - beta) / se).max() < 0.2
    assert (np.abs(one_step.variant_beta.values - beta) / se).max() > 0.4
    np.testing.assert_array_equal(hits.variant_neg_log10_p, one_step.variant_neg_log10_p)
    is_changed = hits.variant_beta != one_step.variant_beta
    np.testing.assert_array_equal(hits.variant_status == VariantStatus.REFITTED, is_changed)


def test_gwas_poisson_effects_match_statsmodels():
    y = np.random.default_rng(1).poisson(np.exp(PREDICTOR - 3))
    hits, x = run_gwas(y, family="poisson"), CALLS.sum(axis=2)
    is_separated = np.array([not y[g != np.median(g)].any() for g in x])
    np.testing.assert_array_equal(hits.variant_status == VariantStatus.REFIT_FAILED, is_separated)
    assert is_separated.any()
    for g, beta in zip(x[~is_separated], hits.variant_beta.values[~is_separated], strict=True):
        full = sm.GLM(y, np.c_[DESIGN, g], sm.families.Poisson()).fit()
        assert beta == pytest.approx(full.params[-1], abs=0.2 * full.bse[-1])


@pytest.mark.parametrize(
    "family", ["negative-binomial", "gamma", "inverse-gaussian", "ordinal", "cox"]
)
def test_gwas_effects_match_full_refits(family):
    rng = np.random.default_rng(1)
    skewed = rng.exponential(np.exp(PREDICTOR))
    draws = {
        "negative-binomial": rng.poisson(skewed),
        "inverse-gaussian": rng.wald(np.exp(PREDICTOR / 2), 2),
        "cox": np.minimum(skewed, 0.2),
    }
    y = np.digitize(skewed, [2, 4]) if family == "ordinal" else skewed
    options = {"event": pd.Series(skewed < 0.2, COVARIATES.index)} if family == "cox" else {}
    one_step, default, full = (
        run_gwas(draws.get(family, y), family=family, refit_below=threshold, **options)
        for threshold in (0, 1e-4, 1)
    )
    se = full.variant_se.where(full.variant_status == VariantStatus.REFITTED)
    assert default.variant_beta.notnull().equals(full.variant_beta.notnull())
    assert (np.abs(default.variant_beta - full.variant_beta) / se).max() < 0.2
    assert (np.abs(one_step.variant_beta - full.variant_beta) / se).max() > 0.2
