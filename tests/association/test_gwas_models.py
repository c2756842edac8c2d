"""Genetic models, conditioning, interactions, offsets and the inverse normal transform."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import daskgen as dg
from daskgen.models.glm import VariantStatus
from reference import (
    compute_dosages,
    fit_least_squares,
    impute_means,
    make_dataset,
    make_phenotypes,
)

TABLE = make_phenotypes(301)
COVARIATES = TABLE[["age", "sex"]]
STATISTICS = ["variant_beta", "variant_se", "variant_neg_log10_p"]
OFFSET = pd.Series(np.random.default_rng(1).normal(size=301), TABLE.index, name="exposure")


def add_dosages(ds):
    calls = ds.call_genotype.values
    ploidy = np.where(calls[:, :, 1] == -2, 1, 2)
    return ds.assign(call_DS=(("variants", "samples"), compute_dosages(calls).T * ploidy / 2))


def find_common_variants(calls):
    x = compute_dosages(calls)
    return np.flatnonzero(np.all([(x == code).sum(axis=0) > 30 for code in range(3)], axis=0))


@pytest.mark.parametrize(("model", "min_alt_count"), [("dominant", 1), ("recessive", 2)])
def test_gwas_genetic_model_recodes_calls_and_applies_min_mac(calls, backend, model, min_alt_count):
    x, ds = compute_dosages(calls), make_dataset(calls)
    coded = np.where(np.isnan(x), np.nan, x >= min_alt_count)
    tested = np.minimum((coded == 0).sum(axis=0), (coded == 1).sum(axis=0)) >= 5
    expected = fit_least_squares(coded[:, tested], TABLE.height.values, COVARIATES.values)
    for data in (ds, add_dosages(ds)):
        hits = dg.gwas(data, TABLE.height, COVARIATES, family="linear", model=model).squeeze()
        np.testing.assert_array_equal(hits.variant_status == VariantStatus.TESTED, tested)
        np.testing.assert_allclose(hits[STATISTICS].to_dataarray()[:, tested], expected, 1e-7, 1e-9)
    recoded = make_dataset(np.repeat(np.nan_to_num(coded.T, nan=-1)[..., None], 2, 2).astype("i1"))
    actual, additive = (
        dg.gwas(
            data, TABLE.asthma, COVARIATES, family="poisson", model=name, refit_below=0
        ).squeeze()
        for data, name in ((ds, model), (recoded, "additive"))
    )
    np.testing.assert_allclose(
        actual.variant_beta[tested], 2 * additive.variant_beta[tested], 0, 1e-6
    )


def test_gwas_condition_adds_variants_as_covariates(calls, ingest_calls):
    rows, trait = find_common_variants(calls)[[1, 4]], TABLE.height.iloc[20:]
    extra = pd.DataFrame(impute_means(compute_dosages(calls[rows])[20:]), trait.index)
    expected = dg.gwas(make_dataset(calls), trait, [COVARIATES, extra], family="linear")
    for ds in (ingest_calls(calls), add_dosages(make_dataset(calls))):
        names = [f"v{row}" for row in rows[::-1]]
        hits = dg.gwas(ds, trait, COVARIATES, family="linear", condition=names)
        assert (hits.variant_status[rows] == VariantStatus.COLLINEAR).all()
        np.testing.assert_allclose(hits.variant_beta, expected.variant_beta, 1e-6, 1e-8)


def test_gwas_offset_and_inverse_normal_match_reference(calls):
    ds = make_dataset(calls[find_common_variants(calls)[:5]])
    hits = dg.gwas(ds, TABLE.height, family="linear", offset=OFFSET[::-1], inverse_normal=True)
    scores = stats.norm.ppf((stats.rankdata(TABLE.height - OFFSET) - 3 / 8) / 301.25)
    expected = dg.gwas(ds, pd.Series(scores, TABLE.index), family="linear")
    np.testing.assert_allclose(hits.variant_beta, expected.variant_beta)

    hits = dg.gwas(ds, TABLE.asthma, family="logistic", offset=OFFSET, saddlepoint=False)
    null = sm.GLM(TABLE.asthma.values, np.ones(301), sm.families.Binomial(), OFFSET.values).fit()
    expected = [
        null.score_test(x[:, None])[1]
        for x in impute_means(compute_dosages(ds.call_genotype.values)).T
    ]
    np.testing.assert_allclose(10**-hits.variant_neg_log10_p, expected, rtol=1e-5)


def test_gwas_interaction_matches_product_score_test(calls, backend):
    ds = make_dataset(calls[find_common_variants(calls)[:4]])
    options = {"interaction": "age", "robust": False}
    linear = dg.gwas(ds, TABLE.height, COVARIATES, family="linear", **options).squeeze()
    logistic = dg.gwas(ds, TABLE.asthma, COVARIATES, family="logistic", **options).squeeze()
    robust = dg.gwas(ds, TABLE.height, COVARIATES, family="linear", interaction="age").squeeze()
    design = sm.add_constant(COVARIATES.values)
    null = sm.GLM(TABLE.asthma.values, design, sm.families.Binomial()).fit(tol=1e-12)
    robust_design = np.c_[design, COVARIATES.values * TABLE.age.values[:, None]]
    residuals = sm.OLS(TABLE.height.values, robust_design).fit().resid
    band = (stats.rankdata(TABLE.age) - 0.5) * 8 // 301
    banded = pd.Series(residuals**2).groupby(band).transform("mean").values
    for row, x in enumerate(impute_means(compute_dosages(ds.call_genotype.values)).T):
        predictors = np.c_[x, x * TABLE.age]
        joint = 10 ** -logistic.variant_joint_neg_log10_p.values[row]
        assert joint == pytest.approx(np.ravel(null.score_test(predictors)[1])[0], rel=1e-5)
        beta = sm.OLS(TABLE.height.values, np.c_[design, predictors]).fit().params[-1]
        assert linear.variant_interaction_beta[row] == pytest.approx(beta, rel=1e-5)
        h = sm.OLS(predictors[:, 1], np.c_[robust_design, x]).fit().resid
        se = np.sqrt(max(h**2 @ residuals**2, h**2 @ banded)) / (h @ h)
        assert robust.variant_interaction_se[row] == pytest.approx(se, rel=1e-5)


def test_gwas_robust_interaction_heteroscedastic_trait_is_calibrated():
    rng, table = np.random.default_rng(2), make_phenotypes(1500)
    ds = make_dataset((rng.random((2000, 1500, 2)) < 0.2).astype(np.int8))
    trait = (table.height - 170) * np.exp((table.age - 50) / 20)
    for robust, low, high in ((True, 0.03, 0.06), (False, 0.1, 1)):
        options = {"family": "linear", "interaction": "age", "robust": robust}
        hits = dg.gwas(ds, trait, table.age, **options)
        for name in ("variant_interaction_neg_log10_p", "variant_joint_neg_log10_p"):
            assert low < np.mean(10 ** -hits[name].values < 0.05) < high


def test_gwas_command_model_options_match_function(calls, ingest_calls, run_command, tmp_path):
    ds, lead = ingest_calls(calls), f"v{find_common_variants(calls)[0]}"
    table = TABLE.assign(exposure=OFFSET, start=TABLE.age, end=TABLE.age + TABLE.height / 10)
    table = table.assign(relapse=table.end - 3, relapsed=table.asthma.values[::-1])
    table.to_csv(tmp_path / "pheno.tsv", sep="\t")
    run_command(
        *("gwas", tmp_path / "cohort.vcz", "--pheno", tmp_path / "pheno.tsv", "--family", "cox"),
        *("--trait", "end,relapse", "--event", "asthma,relapsed", "--entry", "start"),
        *("--offset", "exposure", "--covar", "sex", "--interaction", "sex", "--model", "dominant"),
        *("--condition", lead, "-o", tmp_path / "study", "--zarr", tmp_path / "study.zarr"),
    )
    columns = {"event": table.relapsed, "entry": table.start, "offset": OFFSET}
    options = {"interaction": "sex", "model": "dominant", "condition": lead}
    hits = dg.gwas(ds, table.relapse, table.sex, family="cox", **columns, **options).squeeze()
    written = pd.read_table(tmp_path / "study.relapse.tsv")
    np.testing.assert_allclose(written.neg_log_10_p_value, hits.variant_neg_log10_p, 1e-4)
    joint = hits.variant_joint_neg_log10_p
    np.testing.assert_allclose(written.joint_neg_log_10_p_value, joint, 1e-4)
    attrs = dg.open_store(tmp_path / "study.zarr").attrs
    assert (attrs["model"], attrs["interaction"], attrs["entry"]) == ("dominant", "sex", "start")


def test_gwas_every_option_changes_checkpoint_key(calls, ingest_calls, monkeypatch, tmp_path):
    def raise_job_name(destination, name, *_):
        raise InterruptedError(name)

    ds, lead = ingest_calls(calls), f"v{find_common_variants(calls)[0]}"
    monkeypatch.setattr("daskgen.dataset.results.ResumableJob", raise_job_name)
    cox = {"family": "cox", "event": TABLE.asthma}
    variations = [
        *({}, {"model": "dominant"}, {"condition": lead}, {"inverse_normal": True}),
        *({"interaction": "age"}, {"interaction": "sex"}, {"interaction": "sex", "robust": False}),
        *({"family": "ordinal"}, {"family": "ordinal", "link": "probit"}),
        *(cox, cox | {"event": 1 - TABLE.asthma}, cox | {"offset": OFFSET}),
        *(cox | {"offset": 2 * OFFSET}, cox | {"entry": TABLE.sex}),
    ]
    names = []
    for options in [*variations, cox]:
        with pytest.raises(InterruptedError) as raised:
            options = {"family": "linear", "out": tmp_path / "out.zarr"} | options
            dg.gwas(ds, TABLE.height // 10, COVARIATES, **options)
        names.append(str(raised.value))
    assert len(set(names)) == len(variations)
