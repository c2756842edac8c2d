"""Calibration and power of linear tests for non-normal and heteroscedastic traits."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import daskgen as dg
from daskgen.models.glm.base import build_orthonormal_basis
from daskgen.models.glm.variance_function import fit_variance_weights
from reference import make_dataset, make_sample_ids

pytestmark = pytest.mark.slow

N_SAMPLES = 2000
IDS = make_sample_ids(N_SAMPLES)
IS_MINORITY = np.arange(N_SAMPLES) < 300
ANCESTRY = pd.Series(IS_MINORITY.astype(float), IDS, name="ancestry")
TEXTBOOK = {"saddlepoint": False, "variance_weights": False}


def draw_genotypes(rng, frequencies, n_variants):
    """Return a dataset and its variants x samples ALT counts."""
    calls = rng.random((2, n_variants, N_SAMPLES), np.float32) < frequencies
    calls = np.moveaxis(calls, 0, 2).astype(np.int8)
    return make_dataset(calls), calls[..., 0] + calls[..., 1]


def scan_traits(ds, values, covariates=None, **options):
    traits = pd.DataFrame(values, IDS).add_prefix("y")
    return dg.gwas(ds, traits, covariates, family="linear", **options)


def count_hits(result, alpha):
    return int((result.variant_neg_log10_p > -np.log10(alpha)).sum())


@pytest.fixture(scope="module")
def rare():
    rng = np.random.default_rng(1)
    return draw_genotypes(rng, np.geomspace(7, 200, 4000)[:, None] / (2 * N_SAMPLES), 4000)


@pytest.fixture(scope="module")
def stratified():
    rng = np.random.default_rng(2)
    return draw_genotypes(rng, np.where(IS_MINORITY, 0.3, 0.02), 2000)


NULL_TRAITS = {
    "log-normal": lambda rng, shape: rng.lognormal(size=shape),
    "t4": lambda rng, shape: rng.standard_t(4, shape),
    "sorted-status": lambda rng, shape: np.sort(1.0 + (rng.random(shape) < 0.05), axis=0)[
        np.arange(shape[0])[:, None] - 100 * np.arange(shape[1]), np.arange(shape[1])
    ],
}


@pytest.mark.parametrize("name", NULL_TRAITS)
def test_gwas_non_normal_null_traits_are_calibrated(rare, name):
    y = NULL_TRAITS[name](np.random.default_rng(3), (N_SAMPLES, 20))
    result, textbook = scan_traits(rare[0], y), scan_traits(rare[0], y, **TEXTBOOK)
    expected = 1e-3 * int(result.variant_beta.count())
    assert count_hits(textbook, 1e-5) > 10
    assert 0.4 * expected < count_hits(result, 1e-3) < 1.3 * expected
    assert count_hits(result, 1e-5) <= 3
    assert count_hits(result, 5e-8) == 0
    assert result.attrs["saddlepoint_traits"] == ", ".join(result.traits.values)
    assert "saddlepoint_traits" not in textbook.attrs
    np.testing.assert_array_equal(result.variant_beta, textbook.variant_beta)


def test_gwas_saddlepoint_p_matches_resampled_residuals(rare):
    rng = np.random.default_rng(4)
    y = rng.lognormal(size=N_SAMPLES)
    p = 10 ** -scan_traits(rare[0], y).variant_neg_log10_p.values[:, 0]
    residuals = y - y.mean()
    for row in np.flatnonzero((p > 1e-3) & (p < 1e-2))[-5:]:
        g = rare[1][row][rare[1][row] > 0]
        scores = rng.choice(residuals, (50_000, len(g))) @ g
        expected = np.mean(np.abs(scores) >= abs(rare[1][row] @ residuals))
        assert p[row] == pytest.approx(expected, rel=0.4)


def test_gwas_normal_homoscedastic_traits_keep_t_test(stratified):
    y = np.random.default_rng(5).normal(size=(N_SAMPLES, 50))
    result = scan_traits(stratified[0], y, ANCESTRY)
    assert result.identical(scan_traits(stratified[0], y, ANCESTRY, **TEXTBOOK))


def test_gwas_skewed_traits_gain_power_at_equal_error_rate(rare):
    rng = np.random.default_rng(6)
    causal = np.arange(2500, 4000, 25)
    noise = rng.lognormal(size=(N_SAMPLES, len(causal)))
    y = noise + rare[1][causal].T * 11 / np.sqrt(rare[1][causal].sum(axis=1))
    discoveries = []
    for options in ({}, TEXTBOOK):
        neg_log10_p = scan_traits(rare[0], y, **options).variant_neg_log10_p.values
        threshold = np.nanquantile(np.delete(neg_log10_p, causal, axis=0), 1 - 1e-4)
        discoveries.append((neg_log10_p[causal].diagonal() > threshold).sum())
    assert discoveries[0] > discoveries[1]


@pytest.mark.parametrize("name", ["normal", "log-normal", "status"])
def test_gwas_minority_with_larger_variance_is_calibrated(stratified, name):
    rng, shape = np.random.default_rng(7), (N_SAMPLES, 40)
    scale = np.where(IS_MINORITY, 1.5, 1)[:, None]
    y = {
        "normal": rng.normal(size=shape) * scale,
        "log-normal": rng.lognormal(sigma=0.5, size=shape) * scale,
        "status": 1.0 + (rng.random(shape) < 0.05 * scale**3),
    }[name]
    result = scan_traits(stratified[0], y, ANCESTRY)
    assert count_hits(scan_traits(stratified[0], y, ANCESTRY, **TEXTBOOK), 1e-3) > 300
    assert 0.7 * 80 < count_hits(result, 1e-3) < 1.3 * 80


def test_gwas_weighted_trait_matches_statsmodels(stratified):
    rng = np.random.default_rng(8)
    covariates = ANCESTRY.to_frame().assign(age=rng.normal(size=N_SAMPLES))
    y = rng.normal(size=(N_SAMPLES, 3))
    y[:, 1] *= np.exp(covariates.values @ [0.4, 0.2])
    result = scan_traits(stratified[0], y, covariates)
    assert result.attrs["weighted_traits"] == "y1"
    design = sm.add_constant(covariates.values)
    residuals = sm.OLS(y[:, 1], design).fit().resid
    weights = fit_variance_weights(residuals[:, None], build_orthonormal_basis(design))[0]
    gamma = sm.families.Gamma(sm.families.links.Log())
    expected = 1 / sm.GLM(residuals**2, design, gamma).fit().mu
    np.testing.assert_allclose(weights, expected / expected.mean(), rtol=0.05)
    for column, column_weights in enumerate([1.0, weights, 1.0]):
        fit = sm.WLS(y[:, column], np.c_[design, stratified[1][0]], column_weights).fit()
        actual = result[["variant_beta", "variant_se", "variant_neg_log10_p"]].to_dataarray()
        expected = fit.params[-1], fit.bse[-1], -np.log10(fit.pvalues[-1])
        np.testing.assert_allclose(actual[:, 0, column], expected, rtol=1e-7)


def test_gwas_weights_gain_power_at_equal_error_rate(stratified):
    noise = np.random.default_rng(9).normal(size=(N_SAMPLES, 60))
    y = noise * np.where(IS_MINORITY, 2, 1)[:, None] + 0.35 * stratified[1][:60].T
    discoveries = []
    for options in ({}, TEXTBOOK):
        neg_log10_p = scan_traits(stratified[0], y, ANCESTRY, **options).variant_neg_log10_p.values
        discoveries.append((neg_log10_p.diagonal() > np.quantile(neg_log10_p[60:], 0.999)).sum())
    assert discoveries[0] > discoveries[1]


def test_variance_weights_of_singleton_category_are_bounded():
    design = np.c_[np.ones(N_SAMPLES), IS_MINORITY, np.arange(N_SAMPLES) == 500]
    y = np.random.default_rng(10).normal(size=N_SAMPLES) * np.where(IS_MINORITY, 2, 1)
    residuals = sm.OLS(y, design).fit().resid[:, None]
    assert fit_variance_weights(residuals, build_orthonormal_basis(design))[0].max() < 1.3


@pytest.mark.parametrize("sigma", [0, 0.5])
def test_set_test_minority_with_larger_variance_is_calibrated(stratified, sigma):
    rng, shape = np.random.default_rng(11), (6, N_SAMPLES)
    noise = rng.lognormal(sigma=sigma, size=shape) if sigma else rng.normal(size=shape)
    traits = [pd.Series(y * np.where(IS_MINORITY, 2, 1), IDS) for y in noise]
    options = {"sets": 5, "covariates": ANCESTRY, "family": "linear", "maf_weights": (1, 1)}
    results = [dg.set_test(stratified[0], y, **options) for y in traits]
    textbook = dg.set_test(stratified[0], traits[0], **options, **TEXTBOOK)
    rate = np.mean([result.set_neg_log10_p > -np.log10(0.05) for result in results])
    assert 0.7 * 0.05 < rate < 1.3 * 0.05
    assert (textbook.set_neg_log10_p > -np.log10(0.05)).mean() > 0.15
    assert (results[0].attrs["variance_weights"], textbook.attrs["variance_weights"]) == (1, 0)


def test_set_test_weighted_burden_matches_gwas(stratified):
    noise = np.random.default_rng(12).normal(size=N_SAMPLES)
    y = pd.Series(noise * np.where(IS_MINORITY, 2, 1), IDS)
    ds = stratified[0].isel(variants=slice(20))
    sets = dg.set_test(ds, y, 1, ANCESTRY, family="linear", test="burden")
    variants = dg.gwas(ds, y, ANCESTRY, family="linear")
    np.testing.assert_allclose(sets.set_beta, variants.variant_beta[:, 0], rtol=1e-6)


def test_gwas_chrx_with_larger_male_variance_is_calibrated():
    rng, is_male = np.random.default_rng(13), np.arange(N_SAMPLES) % 2 == 0
    calls = (rng.random((2000, N_SAMPLES, 2), np.float32) < 0.3).astype(np.int8)
    calls[:, is_male, 1] = calls[:, is_male, 0]
    ds = make_dataset(calls, ["X"]).assign(variant_position=("variants", 10**7 + np.arange(2000)))
    y = rng.normal(size=(N_SAMPLES, 50)) * np.where(is_male, 2, 1)[:, None]
    sex = pd.Series(np.where(is_male, "male", "female"), IDS)
    assert count_hits(scan_traits(ds, y, sex=sex, **TEXTBOOK), 1e-3) > 200
    assert 70 < count_hits(scan_traits(ds, y, sex=sex), 1e-3) < 130


def test_gwas_mixed_skewed_null_traits_are_calibrated():
    rng, n_pairs, n_traits = np.random.default_rng(14), 300, 10
    frequencies = np.geomspace(5, 50, 4000)[:, None, None, None] / (4 * n_pairs)
    parents = rng.random((4000, n_pairs, 2, 2)) < frequencies
    is_first = rng.random((4000, 2 * n_pairs, 2)) < 0.5
    calls = np.where(is_first, *np.moveaxis(parents.repeat(2, axis=1), 3, 0)).astype(np.int8)
    ids = make_sample_ids(2 * n_pairs)
    grm = pd.DataFrame(np.kron(np.eye(n_pairs), [[1, 0.5], [0.5, 1]]), ids, ids)
    genetic = np.linalg.cholesky(grm) @ rng.normal(size=(len(ids), n_traits))
    traits = pd.DataFrame(1.5 * genetic + rng.lognormal(size=genetic.shape), ids).add_prefix("y")
    result, textbook = (
        dg.gwas(make_dataset(calls), traits, family="linear", grm=grm, saddlepoint=saddlepoint)
        for saddlepoint in (True, False)
    )
    expected = 1e-3 * int(result.variant_beta.count())
    assert count_hits(textbook, 1e-3) > 2 * expected
    assert 0.5 * expected < count_hits(result, 1e-3) < 1.5 * expected
    assert count_hits(result, 1e-5) <= 2
    assert result.attrs["saddlepoint_traits"] == ", ".join(traits)
    # Fewer than 8 traits do not share an eigendecomposition, and take another code path.
    subset = dg.gwas(make_dataset(calls), traits.iloc[:, :2], family="linear", grm=grm)
    np.testing.assert_allclose(
        subset.variant_neg_log10_p, result.variant_neg_log10_p[:, :2], rtol=1e-3, atol=1e-3
    )
