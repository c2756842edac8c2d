"""The kernels of a refit, against NumPy."""

import numpy as np
import pytest
from scipy import special

from daskgen.kernels.regression import compute_firth_terms, compute_logistic_terms


@pytest.mark.parametrize(("n_columns", "n_samples"), [(1, 9), (4, 512), (9, 1300)])
def test_logistic_and_firth_kernels_match_numpy(n_columns, n_samples):
    rng = np.random.default_rng(0)
    x, beta = rng.normal(size=(n_columns, n_samples)), rng.normal(size=n_columns)
    y, offset = 1.0 * (rng.random(n_samples) < 0.3), np.linspace(-40, 40, n_samples)
    predictor, mu = np.clip(beta @ x + offset, -30, 30), np.empty(n_samples)
    objective, gradient, information = compute_logistic_terms(x, y, beta, offset, mu)
    weights = special.expit(predictor) * special.expit(-predictor)
    np.testing.assert_allclose(mu, special.expit(predictor), rtol=1e-13)
    np.testing.assert_allclose(objective, np.sum(y * predictor - np.logaddexp(0, predictor)), 1e-13)
    np.testing.assert_allclose(gradient, x @ (y - mu))
    np.testing.assert_allclose(information, x * weights @ x.T)

    leverage, firth_gradient = compute_firth_terms(
        x, mu, np.linalg.inv(np.linalg.cholesky(information))
    )
    expected = weights * (x * np.linalg.solve(information, x)).sum(axis=0)
    np.testing.assert_allclose(leverage, expected, atol=1e-13)
    np.testing.assert_allclose(firth_gradient, x @ (expected * (0.5 - mu)), atol=1e-12)
