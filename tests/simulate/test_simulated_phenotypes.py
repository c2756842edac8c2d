import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from daskgen import simulate
from daskgen.dataset.store import open_store
from daskgen.errors import DaskgenError

COHORT = simulate.cohort(8000, 400, kind="sequence", missing_rate=0.005, n_contigs=4)


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    store = tmp_path_factory.mktemp("phenotypes") / "cohort.vcz"
    COHORT.to_store(store)
    return open_store(store)


def test_covariates_include_ancestry_and_have_full_rank():
    table = simulate.covariates(COHORT)
    ancestry = [f"ancestry_{n}" for n in range(1, 6)]
    assert list(table) == ["age", "sex", *ancestry, *(f"measure_{n}" for n in range(1, 6))]
    assert set(table["sex"]) == {0, 1}
    pd.testing.assert_frame_equal(table[ancestry], COHORT.samples[ancestry])
    assert np.linalg.matrix_rank(sm.add_constant(table)) == 13
    pd.testing.assert_frame_equal(simulate.covariates(COHORT, n=2), table[["age", "sex"]])


@pytest.mark.parametrize(("family", "model"), [("linear", sm.OLS), ("logistic", sm.Logit)])
def test_trait_effects_are_recovered_by_regression(ds, family, model):
    covariates = simulate.covariates(COHORT)
    trait = simulate.trait(ds, family=family, n_causal=5, heritability=0.3, covariates=covariates)
    calls = ds.call_genotype.values[trait.causal.index]
    dosages = pd.DataFrame(np.where(calls < 0, np.nan, calls).sum(axis=2).T, covariates.index)
    dosages = dosages.fillna(dosages.mean())
    fit = model(trait.values, sm.add_constant(dosages.join(covariates))).fit()

    effects = trait.causal["effect"].to_numpy()
    assert (abs(fit.params.iloc[1:6] - effects) < 3.5 * fit.bse.iloc[1:6]).all()
    assert (abs(effects) > 4 * fit.bse.iloc[1:6]).all()
    np.testing.assert_allclose(trait.causal["frequency"], dosages.mean() / 2)
    assert trait.causal["frequency"].between(0.05, 0.95).all()
    assert trait.causal["variant_id"].tolist() == [f"v{row + 1}" for row in trait.causal.index]
    if family == "linear":
        assert (dosages @ effects).var(ddof=0) == pytest.approx(0.3)
        assert fit.rsquared == pytest.approx(0.37, abs=0.04)
    else:
        assert trait.values.value_counts().to_dict() == {0: 7200, 1: 800}


def test_trait_is_seeded_and_joins_covariates_by_id(ds):
    covariates = simulate.covariates(COHORT)
    values = simulate.trait(ds, covariates=covariates).values
    reordered = simulate.trait(ds.compute(), covariates=covariates[::-1]).values
    pd.testing.assert_series_equal(values, reordered)
    assert abs(values.corr(simulate.trait(ds, seed=1).values)) < 0.3


def test_trait_without_causal_variants_has_unit_variance(ds):
    trait = simulate.trait(ds, n_causal=0)
    assert trait.causal.empty
    assert trait.values.var() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "beta"}, "linear, logistic"),
        ({"n_causal": 300}, "n_causal is 300"),
        ({"heritability": 1}, "heritability must"),
        ({"prevalence": 0}, "prevalence must"),
        ({"covariates": pd.DataFrame({"age": [50]}, index=["S1"])}, "'S2', 'S3'"),
        ({"covariates": pd.DataFrame({"age": [50, 60]}, index=["S1", "S1"])}, "repeat.*'S1'"),
    ],
)
def test_trait_invalid_options_raise(ds, options, message):
    with pytest.raises(DaskgenError, match=message):
        simulate.trait(ds, **options)
