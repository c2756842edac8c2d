import dask.array as da
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from scipy import special, stats

import daskgen as dg
from daskgen.models.glm import VariantStatus
from reference import (
    compute_column_means,
    compute_dosages,
    compute_saddlepoint_p,
    fit_firth_bfgs,
    fit_least_squares,
    impute_means,
    make_dataset,
    make_phenotypes,
    residualize_genotypes,
)

STATISTICS = ["variant_beta", "variant_se", "variant_neg_log10_p"]
TABLE = make_phenotypes(301)
COVARIATES = TABLE[["age", "sex"]]


def counts_to_calls(x):
    """Convert variants x samples ALT counts to diploid calls."""
    return np.stack([x > 0, x > 1], axis=2).astype(np.int8)


def test_gwas_linear_matches_least_squares(calls, backend):
    table = TABLE.assign(site=pd.Categorical(np.resize(list("abc"), 301)))
    table.loc[::7, "height"] = np.nan
    included = table.height.notna().values
    hits = dg.gwas(make_dataset(calls), table.height, table[["age", "site"]], family="linear").isel(
        traits=0
    )
    x = compute_dosages(calls)[included]
    n, alts = (~np.isnan(x)).sum(axis=0), np.nansum(x, axis=0)
    tested = np.minimum(alts, 2 * n - alts) >= 5
    covariates = np.c_[table.age, table.site == "b", table.site == "c"][included]
    expected = fit_least_squares(x[:, tested], table.height.values[included], covariates)
    np.testing.assert_allclose(
        hits[STATISTICS].to_dataarray()[:, tested], expected, rtol=1e-8, atol=1e-10
    )
    assert hits[STATISTICS].to_dataarray()[:, ~tested].isnull().all()
    np.testing.assert_array_equal(hits.variant_n, n)
    np.testing.assert_allclose(hits.variant_frequency, compute_column_means(x) / 2)
    reasons = np.select(
        [tested, n == 0], [VariantStatus.TESTED, VariantStatus.NO_CALLS], VariantStatus.LOW_MAC
    )
    np.testing.assert_array_equal(hits.variant_status, reasons)


def test_gwas_logistic_matches_saddlepoint_score_test(calls, backend):
    options = {"family": "logistic", "min_mac": 30, "refit_below": 0}
    hits = dg.gwas(make_dataset(calls), TABLE.asthma, COVARIATES, **options).isel(traits=0)
    uncorrected = dg.gwas(
        make_dataset(calls), TABLE.asthma, COVARIATES, saddlepoint=False, **options
    )
    design, tail_count = sm.add_constant(COVARIATES.values), 0
    null = sm.GLM(TABLE.asthma.values, design, sm.families.Binomial()).fit(tol=1e-13)
    for row in np.flatnonzero(hits.variant_status == VariantStatus.TESTED):
        x = impute_means(compute_dosages(calls[row : row + 1]))
        statistic, p = np.ravel(tuple(null.score_test(x))[:2])
        assert 10 ** -uncorrected.variant_neg_log10_p.values[row, 0] == pytest.approx(p, rel=1e-5)
        if statistic > 4:
            g, tail_count = residualize_genotypes(x[:, 0], null.mu, design), tail_count + 1
            p = compute_saddlepoint_p(g, null.mu, g @ null.resid_response)
        assert 10 ** -hits.variant_neg_log10_p.values[row] == pytest.approx(p, rel=1e-4)
    assert tail_count > 5
    wald = 2 * stats.norm.sf(abs(hits.variant_beta / hits.variant_se))
    np.testing.assert_allclose(wald, 10**-hits.variant_neg_log10_p, rtol=1e-8)


def test_gwas_firth_refit_handles_separation():
    rng = np.random.default_rng(0)
    table = make_phenotypes(1500).assign(asthma=rng.random(1500) < 0.05)
    y = table.asthma.values * 1.0
    x = np.array(
        [rng.binomial(2, 0.15 + 0.2 * y), y * (np.cumsum(y) <= 6), rng.binomial(2, 0.3, 1500)]
    )
    inputs = make_dataset(counts_to_calls(x)), table.asthma, table.sex
    hits = dg.gwas(*inputs, family="logistic").isel(traits=0)
    unrefitted = dg.gwas(*inputs, family="logistic", refit_below=0).isel(traits=0)
    assert hits.variant_status.values.tolist() == [VariantStatus.REFITTED] * 3
    np.testing.assert_array_equal(hits.variant_neg_log10_p, unrefitted.variant_neg_log10_p)
    assert np.isnan(hits.variant_lrt_neg_log10_p[2]) and unrefitted.variant_beta[1] > 15
    beta, se, _ = fit_firth_bfgs(np.c_[np.ones(1500), table.sex, x[2]], y)
    assert hits.variant_beta.values[2] == pytest.approx(beta, abs=0.1 * se)
    for row in (0, 1):
        beta, se, ratio = fit_firth_bfgs(np.c_[np.ones(1500), table.sex, x[row]], y)
        actual = [
            hits[name].values[row]
            for name in ("variant_beta", "variant_se", "variant_lrt_neg_log10_p")
        ]
        np.testing.assert_allclose(actual, [beta, se, -np.log10(stats.chi2.sf(ratio, 1))], 1e-4)


def test_gwas_imbalanced_cases_rare_variants_are_calibrated():
    rng = np.random.default_rng(0)
    n, m = 5000, 20_000
    calls = np.zeros((m, n, 2), np.int8)
    rows = np.repeat(np.arange(m), np.exp(rng.uniform(np.log(5), np.log(500), m)).astype(int))
    calls[rows, rng.integers(0, n, len(rows)), rng.integers(0, 2, len(rows))] = 1
    table = make_phenotypes(n)
    risk = special.expit(-4.7 + 0.05 * (table.age.values - 50))
    traits = pd.DataFrame(rng.random((n, 5)) < risk[:, None], table.index)

    def compute_tail_inflation(**options):
        hits = dg.gwas(
            make_dataset(calls), traits, table.age, family="logistic", refit_below=0, **options
        )
        tested = hits.variant_neg_log10_p.values[hits.variant_status.values == 0]
        return np.array([(tested > level).mean() * 10**level for level in (2, 3, 4)])

    assert (compute_tail_inflation() < [1.1, 1.2, 1.5]).all() and compute_tail_inflation()[0] > 0.3
    assert compute_tail_inflation(saddlepoint=False)[2] > 10


def test_gwas_effect_allele_is_alt_when_major():
    x = np.random.default_rng(0).binomial(2, 0.8, (1, 301))
    hits = dg.gwas(make_dataset(counts_to_calls(x)), TABLE.height / 100 + x[0], family="linear")
    assert (
        hits.variant_beta.item() == pytest.approx(1, abs=0.05)
        and hits.variant_frequency.item() > 0.7
    )


def test_gwas_multiallelic_and_haploid_calls_are_counted(ingest_calls, tmp_path):
    calls = np.random.default_rng(0).integers(0, 3, (1, 301, 2))
    calls[:, ::3, 1] = -2
    split = ingest_calls(calls, alts="C,G")
    unsplit = dg.ingest(tmp_path / "cohort.vcf", tmp_path / "whole.vcz", split_multiallelics=False)
    diploid = np.where(calls == -2, calls[..., :1], calls)[0]
    for ds, counted in [(split, [diploid == 1, diploid == 2]), (unsplit, [diploid > 0])]:
        expected = [np.polyfit(alleles.sum(axis=1), TABLE.height, 1)[0] for alleles in counted]
        np.testing.assert_allclose(
            dg.gwas(ds, TABLE.height, family="linear").variant_beta[:, 0], expected
        )


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_gwas_p_value_does_not_underflow(family):
    rng = np.random.default_rng(0)
    x = rng.binomial(2, 0.5, (1, 8000))
    trait = x[0] + rng.normal(0, 0.4, 8000)
    trait = pd.Series(trait if family == "linear" else trait > 1, make_phenotypes(8000).index)
    assert (
        400
        < dg.gwas(make_dataset(counts_to_calls(x)), trait, family=family).variant_neg_log10_p.item()
        < 4000
    )


@pytest.mark.parametrize(("family", "name"), [("linear", "height"), ("logistic", "asthma")])
def test_gwas_is_independent_of_row_order_and_other_traits(calls, backend, family, name):
    rng = np.random.default_rng(0)
    traits = pd.DataFrame(
        {k: rng.permutation(TABLE[name]) for k in "abc"}, TABLE.index, dtype=float
    )
    traits.loc[rng.random(301) < 0.4, "b"] = np.nan
    ds = make_dataset(calls)
    joint_result = dg.gwas(
        ds, traits.sample(frac=1, random_state=0), COVARIATES[::-1], family=family
    )
    assert joint_result.traits.values.tolist() == ["a", "b", "c"]
    for trait, values in traits.items():
        single_result = dg.gwas(
            ds.isel(samples=values.notna().values), values.dropna(), COVARIATES, family=family
        )
        xr.testing.assert_allclose(
            joint_result.sel(traits=[trait]), single_result, rtol=1e-8, atol=1e-10
        )


@pytest.mark.parametrize(("family", "name"), [("linear", "height"), ("logistic", "asthma")])
def test_gwas_collinear_variant_sets_status(backend, family, name):
    x = np.array([TABLE.sex * 2, np.ones(301), TABLE.age > 50])
    ds = make_dataset(counts_to_calls(x))
    hits = dg.gwas(ds, TABLE[name], COVARIATES, family=family, refit_below=0).isel(traits=0)
    assert hits.variant_status.values.tolist() == [
        VariantStatus.COLLINEAR,
        VariantStatus.COLLINEAR,
        VariantStatus.TESTED,
    ]
    assert hits.variant_beta.isnull().values.tolist() == [True, True, False]


def test_gwas_batch_without_cases_is_ignored_and_separation_raises(calls):
    ds, in_batch = make_dataset(np.abs(calls.clip(-1, 1))), (TABLE.asthma == 0) & (TABLE.age > 60)
    hits = dg.gwas(ds, TABLE.asthma, in_batch.rename("batch"), family="logistic", min_mac=40)
    batch_excluded = dg.gwas(ds, TABLE.asthma[~in_batch], family="logistic", min_mac=40)
    tested = batch_excluded.variant_status.values == VariantStatus.TESTED
    np.testing.assert_allclose(
        hits.variant_neg_log10_p.values[tested],
        batch_excluded.variant_neg_log10_p.values[tested],
        atol=1e-3,
    )
    with pytest.raises(dg.DaskgenError, match="separate the cases of 'old'"):
        dg.gwas(ds, (TABLE.age > 55).rename("old"), COVARIATES, family="logistic")


def test_gwas_accepts_pca_covariates(calls):
    ds = make_dataset(calls)
    components = dg.pca(ds.isel(samples=slice(None, None, -1)), 2)
    hits = dg.gwas(ds, TABLE.height, [TABLE.age, components], family="linear", min_mac=100).isel(
        traits=0
    )
    tested = hits.variant_status.values == VariantStatus.TESTED
    covariates = np.c_[TABLE.age, components.sample_pca_projection.values[::-1]]
    expected = fit_least_squares(compute_dosages(calls[tested]), TABLE.height.values, covariates)
    np.testing.assert_allclose(hits.variant_beta[tested], expected[0], 1e-8)
    assert hits.attrs["covariates"] == "intercept, age, PC1, PC2"


def test_gwas_out_matches_in_memory_result(calls, small_chunks, ingest_calls, tmp_path):
    ds = dg.select(ingest_calls(calls), variants=slice(3, None, 2))
    traits = pd.DataFrame(np.random.default_rng(0).normal(size=(301, 20)), TABLE.index)
    lazy = dg.gwas(ds, traits, family="linear", out=tmp_path / "hits.zarr")
    assert (
        isinstance(lazy.variant_beta.data, da.Array) and min(lazy.variant_beta.data.numblocks) > 1
    )
    xr.testing.assert_identical(lazy.compute(), dg.gwas(ds, traits, family="linear").compute())
    xr.testing.assert_identical(lazy, dg.open_store(tmp_path / "hits.zarr"))


@pytest.mark.parametrize("is_list", [False, True])
def test_gwas_out_is_covariate_store_raises(calls, tmp_path, is_list):
    ds, path = make_dataset(calls), tmp_path / "pca.zarr"
    expected = dg.pca(ds, 2, out=path).compute()
    covariates = [TABLE.age, dg.open_store(path)] if is_list else dg.open_store(path)
    with pytest.raises(dg.DaskgenError, match="input"):
        dg.gwas(ds, TABLE.height, covariates, family="linear", out=path, overwrite=True)
    xr.testing.assert_identical(dg.open_store(path).compute(), expected)
