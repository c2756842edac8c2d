"""The implicit mixed-model scan, against generalized least squares and the dense method."""

import dask
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import daskgen as dg
from reference import encode_calls, make_dataset, make_sample_ids

N_SAMPLES, N_CONTIGS, VARIANTS_PER_CONTIG = 480, 8, 250
CONTIGS = [str(number + 1) for number in range(N_CONTIGS)]
INVERSION = slice(0, 100)


@pytest.fixture(scope="module")
def cohort():
    """Sibling pairs in two populations, with a segment of one chromosome in near-perfect LD."""
    rng, n_variants = np.random.default_rng(0), N_CONTIGS * VARIANTS_PER_CONTIG
    population = np.arange(N_SAMPLES) >= N_SAMPLES // 2
    frequency = rng.uniform(0.2, 0.8, (n_variants, 1)) + rng.normal(0, 0.07, (n_variants, 2))
    # much more differentiated than the other variants
    frequency[VARIANTS_PER_CONTIG::VARIANTS_PER_CONTIG] = 0.1, 0.9
    calls = rng.random((n_variants, N_SAMPLES, 2)) < frequency[:, population.astype(int), None]
    is_shared = rng.random((n_variants, N_SAMPLES // 2, 2)) < 0.5
    calls[:, 1::2] = np.where(is_shared, calls[:, ::2], calls[:, 1::2])
    calls[INVERSION] = calls[0] ^ (rng.random((100, N_SAMPLES, 2)) < 0.01)
    calls = calls.astype(np.int8)
    calls[rng.random(calls.shape[:2]) < 0.01] = -1
    x = encode_calls(calls, scale=True)
    effects = rng.normal(size=(n_variants, 2)) / np.sqrt(n_variants)
    traits = pd.DataFrame(x @ effects + rng.normal(size=(N_SAMPLES, 2)), make_sample_ids(N_SAMPLES))
    age = pd.Series(rng.normal(size=N_SAMPLES), traits.index, name="age")
    return calls, traits.add(population + age / 2, axis=0).add_prefix("y"), age


def run_mixed_gwas(calls, traits, age, family="linear", method="implicit", tested=None, **options):
    ds = make_dataset(calls, CONTIGS)
    tested = ds if tested is None else tested
    return dg.gwas(tested, traits, age, family=family, grm=ds, mixed_method=method, **options)


def compute_z_scores(hits):
    return np.sign(hits.variant_beta.values) * stats.norm.isf(10**-hits.variant_neg_log10_p / 2)


def fit_gls(g, covariance, y, age):
    inverse, fixed = np.linalg.inv(covariance), np.c_[np.ones(len(y)), age]
    p = inverse - inverse @ fixed @ np.linalg.solve(fixed.T @ inverse @ fixed, fixed.T @ inverse)
    scores, information = g.T @ p @ y, np.einsum("ij,ij->j", g, p @ g)
    dispersion = (y @ p @ y - scores**2 / information) / (len(y) - 3)
    return scores / information, np.sqrt(dispersion / information)


def test_implicit_loco_matches_gls(cohort):
    calls, traits, age = cohort
    hits = run_mixed_gwas(calls, traits, age)
    x, g = encode_calls(calls, scale=True), encode_calls(calls)
    for column, name in enumerate(traits):
        beta_errors, se_errors = np.empty((2, len(calls)))
        for contig_rows in np.split(np.arange(len(calls)), N_CONTIGS):
            loco_genotypes, tau = np.delete(x, contig_rows, axis=1), hits.trait_tau.values[column]
            covariance = np.eye(N_SAMPLES) + tau * loco_genotypes @ loco_genotypes.T / len(
                loco_genotypes.T
            )
            beta, se = fit_gls(g[:, contig_rows], covariance, traits[name].values, age)
            beta_errors[contig_rows] = (hits.variant_beta.values[contig_rows, column] - beta) / se
            se_errors[contig_rows] = hits.variant_se.values[contig_rows, column] / se - 1
        assert beta_errors.std() < 0.04 and abs(np.median(se_errors)) < 0.005
        # A single variance ratio would be wrong severalfold for the inversion and differentiated
        # variants.
        assert np.abs(se_errors).max() < 0.06


@pytest.mark.parametrize(("family", "case_fraction"), [("linear", 0), ("logistic", 0.05)])
def test_implicit_matches_dense(cohort, family, case_fraction):
    calls, traits, age = cohort
    y = traits.y0 > traits.y0.quantile(1 - case_fraction) if case_fraction else traits.y0
    actual, dense = (
        run_mixed_gwas(calls, y, age, family, method) for method in ("implicit", "dense")
    )
    assert dense.trait_tau > 0
    assert abs(actual.trait_tau - dense.trait_tau) < 4 * actual.trait_tau_monte_carlo_se + 0.02
    assert np.std(compute_z_scores(actual) - compute_z_scores(dense)) < 0.08
    assert np.mean(compute_z_scores(actual) ** 2) == pytest.approx(
        np.mean(compute_z_scores(dense) ** 2), rel=0.04
    )


@pytest.mark.slow
def test_implicit_null_variants_with_structure_are_calibrated(cohort):
    calls, traits, age = cohort
    rng, x = np.random.default_rng(1), encode_calls(calls[: len(calls) // 2], scale=True)
    y = x @ rng.normal(size=(len(x.T), 4)) / 22 + rng.normal(size=(N_SAMPLES, 4))
    y = pd.DataFrame(y + 2 * (np.arange(N_SAMPLES) >= N_SAMPLES // 2)[:, None], traits.index)
    null = make_dataset(calls, CONTIGS).isel(variants=slice(len(calls) // 2, None))
    assert np.mean(compute_z_scores(dg.gwas(null, y, age, family="linear")) ** 2) > 2
    actual, dense = (
        np.mean(compute_z_scores(run_mixed_gwas(calls, y, age, method=method, tested=null)) ** 2)
        for method in ("implicit", "dense")
    )
    # So few variants capture the structure only roughly, which slightly inflates both methods.
    assert actual == pytest.approx(dense, abs=0.02) and 0.9 < actual < 1.15


def test_implicit_variants_outside_grm_match_gls_variance(cohort):
    calls, traits, age = cohort
    grm_calls, tested_calls = calls[::5], calls[-VARIANTS_PER_CONTIG:][1::5]
    tested = make_dataset(tested_calls, CONTIGS[-1:])
    hits = run_mixed_gwas(grm_calls, traits.y0, age, tested=tested)
    loco_genotypes = encode_calls(grm_calls[: -VARIANTS_PER_CONTIG // 5], scale=True)
    covariance = np.eye(
        N_SAMPLES
    ) + hits.trait_tau.item() * loco_genotypes @ loco_genotypes.T / len(loco_genotypes.T)
    _, se = fit_gls(encode_calls(tested_calls), covariance, traits.y0.values, age)
    assert np.median(hits.variant_se.values[:, 0] / se) == pytest.approx(1, abs=0.006)


@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.slow
def test_implicit_rare_hits_use_exact_variance(cohort, family, tmp_path):
    calls, traits, age = cohort
    rare = np.zeros((N_CONTIGS, N_SAMPLES, 2), np.int8)
    for row, step in enumerate([1, 2] * (N_CONTIGS // 2)):  # pairs of siblings, or one of each
        rare[row, 20 + 40 * row + step * np.arange(14), 0] = 1
    y = traits.add(encode_calls(rare[:2]).sum(axis=1) * 3, axis=0)
    y = y.assign(y1=y.y1[10:])
    if family == "logistic":
        y = (y > y.quantile(0.85)).astype(float).where(y.notna())
    options = {"tested": make_dataset(rare, CONTIGS), "family": family}
    actual = run_mixed_gwas(calls, y, age, **options)
    is_hit = actual.variant_neg_log10_p.values > 5
    assert is_hit[:2].any(axis=1).all() and not is_hit[2:].any()
    dense = run_mixed_gwas(calls, y, age, method="dense", **options)
    np.testing.assert_allclose(
        compute_z_scores(actual)[is_hit], compute_z_scores(dense)[is_hit], rtol=0.03
    )
    stored = run_mixed_gwas(calls, y, age, **options, out=tmp_path / "hits")
    for name in ("variant_beta", "variant_neg_log10_p", "variant_status"):
        np.testing.assert_allclose(stored[name], actual[name], rtol=1e-9)
    for row in range(2 if family == "linear" else 0):
        loco_genotypes = encode_calls(
            np.delete(calls, np.s_[row * VARIANTS_PER_CONTIG : (row + 1) * VARIANTS_PER_CONTIG], 0),
            scale=True,
        )
        covariance = np.eye(N_SAMPLES) + actual.trait_tau.values[
            0
        ] * loco_genotypes @ loco_genotypes.T / len(loco_genotypes.T)
        _, se = fit_gls(encode_calls(rare[[row]]), covariance, y.y0.values, age)
        assert actual.variant_se.values[row, 0] == pytest.approx(se.item(), rel=1e-3)


def test_implicit_common_recessive_hits_use_exact_variance(cohort, monkeypatch):
    calls, traits, age = cohort
    monkeypatch.setattr("daskgen.association.retest.MAX_RARE_CARRIERS", 0)
    g, x = (
        encode_calls(calls[[-1]], "recessive"),
        encode_calls(calls[:-VARIANTS_PER_CONTIG], scale=True),
    )
    y, tested = traits.y0 + g[:, 0], make_dataset(calls[[-1]], CONTIGS[-1:])
    hit = run_mixed_gwas(calls, y, age, tested=tested, model="recessive")
    covariance = np.eye(N_SAMPLES) + hit.trait_tau.item() * x @ x.T / len(x.T)
    _, se = fit_gls(g, covariance, y.values, age)
    assert hit.variant_se.item() == pytest.approx(se.item(), rel=1e-3)


def test_implicit_zero_tau_matches_fixed_effects_scan(cohort):
    calls, traits, age = cohort
    y = pd.Series(np.arange(N_SAMPLES) % 2, traits.index)  # siblings always differ
    for family in ("linear", "logistic"):
        mixed = run_mixed_gwas(calls, y, age, family)
        fixed_effects = dg.gwas(make_dataset(calls), y, age, family=family)
        assert mixed.trait_tau == 0
        np.testing.assert_allclose(
            compute_z_scores(mixed), compute_z_scores(fixed_effects), atol=1e-3
        )


def test_implicit_is_independent_of_threads_and_tested_contigs(cohort):
    calls, traits, age = cohort
    last_contig = make_dataset(calls, CONTIGS).isel(variants=slice(-VARIANTS_PER_CONTIG, None))
    with dask.config.set({"daskgen.kernels": "fast", "num_workers": 1}):
        full = run_mixed_gwas(calls, traits.y0, age, seed=3)
    with dask.config.set({"daskgen.kernels": "fast", "num_workers": 3}):
        part = run_mixed_gwas(calls, traits.y0, age, tested=last_contig, seed=3)
    np.testing.assert_allclose(
        compute_z_scores(part), compute_z_scores(full)[-VARIANTS_PER_CONTIG:], atol=1e-5
    )


def test_implicit_noiseless_trait_warns_of_boundary(cohort, caplog):
    calls, traits, age = cohort
    calls = calls[::10, :100]
    run_mixed_gwas(calls, pd.Series(encode_calls(calls).sum(axis=1), traits.index[:100]), age)
    assert "upper boundary" in caplog.text


def test_implicit_single_polymorphic_contig_raises(cohort):
    calls, traits, age = cohort
    calls = calls.copy()
    calls[VARIANTS_PER_CONTIG:] = 0
    with pytest.raises(dg.DaskgenError, match="fewer than two have variants"):
        run_mixed_gwas(calls, traits.y0, age)
