"""The variance component model on NumPy arrays, against its explicit dense likelihood."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, optimize

from daskgen.stats.reml.fit import fit_dense, fit_spectral
from daskgen.stats.reml.optimize import run_accelerated_updates
from daskgen.stats.reml.spectral import SpectralLikelihood


def simulate_problem(n, d, n_matrices, seed, genetic=1.0):
    rng = np.random.default_rng(seed)
    roots = [rng.normal(size=(n, n // 2)) * np.sqrt(2 / n) * (i + 1) for i in range(n_matrices)]
    x = np.c_[np.ones(n), rng.normal(10, 3, n)]
    y = genetic * sum(root @ rng.normal(size=(n // 2, d)) for root in roots)
    y = (y + rng.normal(size=(n, d))) @ (np.triu(np.ones((d, d))) * 10.0 ** np.arange(d))
    return [root @ root.T for root in roots], y + x @ rng.normal(size=(2, d)), x


def rotate_to_eigenbasis(matrix, *arrays):
    values, vectors = np.linalg.eigh(matrix)
    return np.where(values < 1e-10, 0, values), *(vectors.T @ array for array in arrays)


def compute_reference_likelihood(sigma, matrices, y, x, reml):
    """Return the log likelihood (of contrasts for REML), the coefficients and their covariance."""
    (n, d), vector = y.shape, y.T.ravel()
    omega = sum(np.kron(s, v) for s, v in zip(sigma, [*matrices, np.eye(n)], strict=True))
    design = np.kron(np.eye(d), x)
    covariance = np.linalg.inv(design.T @ np.linalg.solve(omega, design))
    beta = covariance @ design.T @ np.linalg.solve(omega, vector)
    contrasts = linalg.null_space(design.T) if reml else np.eye(n * d)
    r, omega = contrasts.T @ (vector - design @ beta), contrasts.T @ omega @ contrasts
    deviance = np.linalg.slogdet(2 * np.pi * omega)[1] + r @ np.linalg.solve(omega, r)
    covariance = covariance.reshape(d, -1, d, x.shape[1]).transpose(1, 0, 3, 2)
    return -deviance / 2, beta.reshape(d, -1).T, covariance


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("d, n_matrices", [(1, 1), (2, 1), (1, 3), (2, 2)])
def test_reml_fit_matches_likelihood_maximum_and_curvature(d, n_matrices, reml):
    matrices, y, x = simulate_problem(70, d, n_matrices, seed=3)
    options = {"groups": np.arange(d)[None], "reml": reml}
    if n_matrices == 1:
        fit = fit_spectral(*rotate_to_eigenbasis(matrices[0], y, x), **options)
    else:
        fit = fit_dense(matrices, y, x, **options)
    assert fit.converged[0] and not fit.at_boundary.any()
    sigma = fit.sigma[0]
    max_log_likelihood, beta, covariance = compute_reference_likelihood(sigma, matrices, y, x, reml)
    assert fit.log_likelihood[0] == pytest.approx(max_log_likelihood, abs=1e-8)
    np.testing.assert_allclose(fit.coefficients[0], beta, rtol=1e-7)
    np.testing.assert_allclose(fit.coefficient_covariance[0], covariance, rtol=1e-7)
    residuals = y - x @ np.linalg.lstsq(x, y)[0]
    null = [*sigma[:-1] * 0, residuals.T @ residuals / (70 - 2 * reml)]
    assert fit.null_log_likelihood[0] == pytest.approx(
        compute_reference_likelihood(null, matrices, y, x, reml)[0]
    )
    # Along C a, where C is the covariance, the gradient is zero and the curvature is a' C a.
    for weights in np.random.default_rng(0).normal(size=(3, *sigma.shape)) / fit.sigma_se[0]:
        step = 1e-3 * np.tensordot(fit.sigma_covariance[0], weights, 3)
        up, down = (
            compute_reference_likelihood(sigma + s * step, matrices, y, x, reml)[0] for s in (1, -1)
        )
        assert abs(up - down) < 1e-7
        variance = fit.compute_standard_error(weights[None, None]).item() ** 2
        assert (2 * max_log_likelihood - up - down) / 1e-6 == pytest.approx(variance, rel=1e-3)


@pytest.mark.parametrize("d, genetic", [(1, 1), (3, 1), (2, 0)])
def test_reml_algorithms_and_likelihood_forms_agree(d, genetic):
    matrices, y, x = simulate_problem(60, d, 1, seed=1, genetic=genetic)
    groups = np.arange(d)[None]
    expected = fit_dense(matrices, y, x, groups=groups, algorithm="fisher")
    for algorithm in ("fisher", "average", "mm", "em"):
        fit = fit_spectral(
            *rotate_to_eigenbasis(matrices[0], y, x), groups=groups, algorithm=algorithm
        )
        assert fit.converged[0] and (fit.at_boundary == expected.at_boundary).all()
        assert np.abs((fit.sigma - expected.sigma) / expected.sigma_se).max() < 1e-4
        np.testing.assert_allclose(fit.sigma_se, expected.sigma_se, rtol=1e-4)


@pytest.mark.parametrize("algorithm", ["mm", "em"])
def test_reml_mm_and_em_converge_to_interior_maximum(algorithm):
    matrices, y, x = simulate_problem(200, 2, 1, seed=1)
    values, y, x = rotate_to_eigenbasis(matrices[0], y / y.std(axis=0), np.linalg.qr(x)[0])
    values, groups = values / values.mean(), np.array([[0, 1]])
    model = SpectralLikelihood(values, y, x, groups, True)
    sigma, n_iterations = run_accelerated_updates(
        model, np.tile(np.eye(2), (1, 2, 1, 1)), algorithm
    )
    np.testing.assert_allclose(sigma, fit_spectral(values, y, x, groups=groups).sigma, rtol=1e-3)
    assert n_iterations[0] < 30


@given(st.integers(0, 10**6), st.sampled_from([0, 0.3, 1, 30]), st.integers(1, 3))
def test_reml_fit_is_local_maximum(seed, genetic, d):
    """Boundaries too: no genetic variance, no residual, and perfect correlations."""
    rng = np.random.default_rng(seed)
    values = rng.lognormal(0, 1, 40)
    y = rng.normal(size=(40, d)) * genetic * np.sqrt(values[:, None]) + rng.normal(size=(40, d))
    x = rng.normal(size=(40, 1))
    fit = fit_spectral(values, y, x, groups=np.arange(d)[None])
    assert fit.converged[0] and np.linalg.eigvalsh(fit.sigma).min() > -1e-10 * y.var()
    model = SpectralLikelihood(values, y, x / np.linalg.norm(x), np.arange(d)[None], True)
    eigenvalues, axes = np.linalg.eigh(fit.sigma[0] * model.matrix_scales[:, None, None])
    roots = axes * np.sqrt(eigenvalues.clip(0))[:, None]
    roots = roots + 0.003 * y.std() * rng.normal(size=(200, 2, d, d))
    nearby = model.evaluate(roots @ roots.mT, np.zeros(200, int)).log_likelihood
    assert nearby.max() < fit.log_likelihood[0] + 1e-3


def test_reml_batch_matches_per_trait_search():
    rng = np.random.default_rng(0)
    values = np.r_[np.zeros(500), rng.lognormal(0, 3, 2500)]
    y = rng.normal(size=(3000, 3)) * np.sqrt(np.outer(values, [1e-3, 1, 300]) + 1)
    x = rng.normal(size=(3000, 1))
    fit = fit_spectral(values, y, x, reml=False)

    def compute_deviance(log_ratio, trait):
        w = 1 / (np.exp(log_ratio) * values + 1)
        r = trait - x[:, 0] * (w * x[:, 0] @ trait) / (w @ x[:, 0] ** 2)
        return 3000 * (np.log(2 * np.pi * (w @ r**2) / 3000) + 1) - np.log(w).sum()

    for i, trait in enumerate(y.T):
        best = optimize.minimize_scalar(compute_deviance, (-8, 8), args=(trait,))
        assert fit.log_likelihood[i] == pytest.approx(-best.fun / 2, abs=1e-6)
        assert np.divide(*fit.sigma[i].ravel()) == pytest.approx(np.exp(best.x), rel=1e-5)


def test_reml_uninformative_data_converges():
    rng = np.random.default_rng(0)
    values, y, x = rng.gamma(1, 1, 30), rng.normal(size=(30, 60)), rng.normal(size=(30, 2))
    fit = fit_spectral(values, y, x, groups=np.arange(60).reshape(-1, 6))
    assert fit.converged.all() and fit.n_iterations.max() < 60


@pytest.mark.parametrize("genetic", [0, 1])
def test_reml_interval_bounds_match_likelihood_ratio(genetic):
    matrices, y, x = simulate_problem(60, 1, 1, seed=1, genetic=genetic)
    fit = fit_spectral(*rotate_to_eigenbasis(matrices[0], y, x), interval=True)
    assert (fit.ratio_interval[0, 0] == 0) == (genetic == 0)

    def compute_likelihood_drop(log_scale, ratio):
        sigma = np.exp(log_scale) * np.reshape([ratio, 1], (2, 1, 1))
        return fit.log_likelihood[0] - compute_reference_likelihood(sigma, matrices, y, x, True)[0]

    for ratio in fit.ratio_interval[fit.ratio_interval > 0]:
        best = optimize.minimize_scalar(compute_likelihood_drop, args=(ratio,))
        assert 2 * best.fun == pytest.approx(3.841459, abs=1e-4)
