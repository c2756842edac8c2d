"""Matrix-free stochastic REML against exact REML from an eigendecomposition."""

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import linalg, optimize

import daskgen as dg
from daskgen.kinship import grm_operator
from daskgen.models.lmm import lanczos_reml
from daskgen.models.lmm.lanczos_reml import SpectralQuadrature
from daskgen.variance.stochastic_reml import fit_quadrature_nodes
from reference import compute_reference_grm, encode_calls, make_dataset, make_sample_ids

N_SAMPLES = 500


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Genotypes with relatives and structure, their GRM, and a covariate."""
    store = tmp_path_factory.mktemp("stochastic") / "cohort.vcz"
    dg.simulate.cohort(N_SAMPLES, 1500, related_fraction=0.4, n_contigs=3).to_store(store)
    ds = dg.open_store(store)
    age = pd.Series(np.random.default_rng(0).normal(50, 9, N_SAMPLES), ds.sample_id.values)
    return ds, compute_reference_grm(ds.call_genotype.values), age.rename("age")


@pytest.fixture
def low_precision(monkeypatch):
    """Force the 15-bit vectors that large cohorts use."""
    monkeypatch.setattr(grm_operator, "LOW_PRECISION_MIN_GENOTYPES", 0)


def simulate_traits(cohort, genetic, residual, seed):
    _, kinship, age = cohort
    rng, root = np.random.default_rng(seed), np.linalg.cholesky(kinship + 1e-9 * np.eye(N_SAMPLES))
    effects, noise = (
        rng.multivariate_normal(np.zeros(len(part)), part, N_SAMPLES)
        for part in (genetic, residual)
    )
    return pd.DataFrame(root @ effects + noise, age.index).add(age, axis=0).add_prefix("y")


def fit_stochastic(ds, traits, covariates=None, **options):
    return dg.heritability(traits, ds, covariates, method="stochastic", **options)


def rotate_contrasts(kinship, covariates, traits):
    null_basis = linalg.null_space(np.c_[np.ones(len(kinship)), covariates].T)
    values, vectors = np.linalg.eigh(null_basis.T @ kinship @ null_basis)
    return values.clip(0), (null_basis @ vectors).T @ np.asarray(traits)


def compute_exact_heritability(kinship, covariates, y):
    values, rotated = rotate_contrasts(kinship, covariates, y)

    def compute_deviance(h2):
        variances = h2 * values + 1 - h2
        return np.log(variances).sum() + len(values) * np.log(rotated**2 @ (1 / variances))

    h2 = optimize.fminbound(compute_deviance, 0, 0.99, xtol=1e-9)
    scale = kinship.diagonal().mean() - kinship.mean()
    return h2 * scale / (h2 * scale + 1 - h2)


def test_stochastic_reml_error_matches_monte_carlo_se(cohort):
    ds, kinship, age = cohort
    traits = simulate_traits(cohort, np.diag([0.3, 0.7e6]), np.diag([0.7, 0.3e6]), seed=1)
    expected = [compute_exact_heritability(kinship, age, traits[name]) for name in traits]
    fits = xr.concat(
        [fit_stochastic(ds, traits, age, seed=seed, n_probes=7) for seed in range(6)], "seeds"
    )
    errors = fits.heritability_monte_carlo_se
    assert 0.5 < np.linalg.norm(fits.heritability - expected) / np.linalg.norm(errors) < 1.7
    assert (errors < fits.heritability_se / 3).all()


def test_stochastic_reml_standard_errors_are_calibrated(cohort):
    ds, _, age = cohort
    actual = fit_stochastic(
        ds, simulate_traits(cohort, 0.5 * np.eye(60), 0.5 * np.eye(60), seed=2), age, n_probes=7
    )
    z_scores = (actual.variance - 0.5) / actual.variance_se
    assert (abs(z_scores.mean("traits")) < 0.45).all() and (
        abs(z_scores.std("traits") - 1) < 0.25
    ).all()


def test_stochastic_reml_uses_per_trait_samples(cohort):
    ds, kinship, age = cohort
    traits = simulate_traits(cohort, 0.5 * np.eye(2), 0.5 * np.eye(2), seed=3)
    traits.iloc[:150, 1] = np.nan
    actual = fit_stochastic(ds, traits.iloc[::-1], age)
    assert actual.n_samples.values.tolist() == [500, 350]
    expected = compute_exact_heritability(kinship[150:, 150:], age[150:], traits.y1[150:])
    assert abs(actual.heritability[1] - expected) < 4 * actual.heritability_monte_carlo_se[1] < 0.05


def assert_near_exact(actual, exact, name, tolerance):
    error = exact[f"{name}_se"]
    assert (abs(actual[name] - exact[name]) <= tolerance * error + 1e-12).all()
    np.testing.assert_allclose(actual[f"{name}_se"], error, rtol=0.25)


@pytest.mark.parametrize("correlations", ["pairs", "joint"])
def test_stochastic_reml_correlations_match_exact(cohort, correlations):
    ds, _, age = cohort
    traits = simulate_traits(cohort, 0.2 * np.eye(3) + 0.3, 0.6 * np.eye(3) - 0.1, seed=4) * [
        1e-4,
        1,
        1e4,
    ]
    actual = fit_stochastic(ds, traits, age, correlations=correlations)
    exact = dg.heritability(traits, ds, age, correlations=correlations, method="exact")
    for name in ("heritability", "genetic_correlation", "residual_correlation"):
        assert_near_exact(actual, exact, name, tolerance=0.3)
    np.testing.assert_allclose(actual.log_likelihood, exact.log_likelihood, atol=2)
    assert (
        0
        < actual.genetic_correlation_monte_carlo_se[0, 1]
        < actual.genetic_correlation_se[0, 1] / 4
    )


def test_stochastic_reml_multiple_components_match_exact(cohort):
    ds, _, age = cohort
    parts = {name: dg.select(ds, region=name) for name in "123"}
    parts["3"] = parts["3"].isel(samples=slice(None, None, -1))
    x = encode_calls(ds.call_genotype.values, scale=True)
    rng, sizes = np.random.default_rng(7), np.array([0.04, 0.02, 0])[ds.variant_contig.values]
    y = 100 * (age + x @ rng.normal(0, sizes) + rng.normal(size=N_SAMPLES)).rename("y")
    actual, exact = fit_stochastic(parts, y, age), dg.heritability(y, parts, age, method="exact")
    for name in ("heritability", "variance", "variance_share"):
        assert_near_exact(actual, exact, name, tolerance=0.5)
    np.testing.assert_allclose(actual.log_likelihood, exact.log_likelihood, atol=2)
    assert actual.status == exact.status and actual.heritability_monte_carlo_se > 0


def test_stochastic_reml_few_samples_is_exact(calls, backend):
    calls = calls[:, :40]
    kinship, rng = compute_reference_grm(calls), np.random.default_rng(3)
    y = pd.Series(rng.multivariate_normal(np.zeros(40), kinship + np.eye(40)), make_sample_ids(40))
    actual = fit_stochastic(make_dataset(calls), y)
    expected = compute_exact_heritability(kinship, np.empty((40, 0)), y)
    assert actual.heritability.item() == pytest.approx(expected, abs=1e-3)
    assert actual.heritability_monte_carlo_se < 1e-9


def test_stochastic_reml_reaches_boundaries(cohort):
    ds, kinship, age = cohort
    vectors = np.linalg.eigh(kinship)[1]
    traits = pd.DataFrame({"none": vectors[:, 1:50].sum(axis=1), "all": vectors[:, -1]}, age.index)
    actual = fit_stochastic(ds, traits)
    assert actual.heritability[0] == 0 and actual.heritability[1] > 0.98
    assert (actual.status == 1).all() and np.isfinite(actual.heritability_se).all()


def test_stochastic_reml_seeded_result_is_independent_of_threads(cohort, low_precision):
    ds, _, age = cohort
    y, actual = simulate_traits(cohort, [[0.5]], [[0.5]], seed=5), []
    for threads, seed in ((1, 1), (3, 1), (1, 2)):
        with dask.config.set({"num_workers": threads, "daskgen.kernels": "fast"}):
            actual.append(fit_stochastic(ds, y, age, seed=seed).heritability.item())
    assert abs(actual[0] - actual[1]) < 1e-6 < abs(actual[0] - actual[2])


def test_stochastic_reml_invalid_input_raises(cohort, monkeypatch):
    ds, _, age = cohort
    y = simulate_traits(cohort, [[0.5]], [[0.5]], seed=6)
    with pytest.raises(dg.DaskgenError, match="n_probes must be"):
        fit_stochastic(ds, y, n_probes=1)
    with pytest.raises(dg.DaskgenError, match="No variant varies"):
        fit_stochastic(ds.assign(call_genotype=0 * ds.call_genotype), y)
    single_variant = ds.isel(variants=[0]).compute()
    single_variant["call_genotype"] = single_variant.call_genotype.clip(0)
    with pytest.raises(dg.DaskgenError, match="do not vary"):
        fit_stochastic(
            single_variant,
            y,
            pd.Series(single_variant.call_genotype.values[0].sum(axis=1), age.index),
        )
    with (
        dask.config.set({"daskgen.memory": "320MB"}),
        pytest.raises(dg.DaskgenError, match="needs"),
    ):
        fit_stochastic(ds, y)
    monkeypatch.setattr(lanczos_reml, "MAX_REML_PASSES", 3)
    with pytest.raises(dg.DaskgenError, match="did not converge"):
        fit_stochastic(ds, y, age)


def test_stochastic_reml_interval_ignores_near_zero_nodes():
    """With more samples than variants, the trait's and the probes' null nodes differ slightly."""
    counts, squares = np.array([4000.0, 100, 45_900]), np.array([54_000.0, 46_000, 0])
    intervals = [
        fit_quadrature_nodes(
            SpectralQuadrature(np.array([12.5, *small]), counts[None], np.sqrt(squares)[:, None]),
            counts,
            interval=True,
        ).ratio_interval
        for small in ([0, 0], [8e-4, 2e-4])
    ]
    np.testing.assert_allclose(*intervals, rtol=0.02)
