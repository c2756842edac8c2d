"""Fit vec Y ~ N(vec XB, sum of Sigma_i (x) V_i) by REML or ML. The last V_i is the identity."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from daskgen.errors import check_choice
from daskgen.stats.reml.likelihood import LOG_2PI, DenseLikelihood, VarianceLikelihood
from daskgen.stats.reml.optimize import (
    ALGORITHMS,
    ConeFace,
    compute_h2_interval,
    compute_profile_likelihood,
    maximize_variance_likelihood,
)
from daskgen.stats.reml.spectral import SpectralLikelihood
from daskgen.typing import Array

_INITIAL_H2_GRID = (0.02, 0.2, 0.5, 0.8, 0.98)


@dataclass(frozen=True)
class VarianceComponentFit:
    """Fits of d traits each. The first axis of every array is the fit.

    Attributes
    ----------
    sigma
        fits x components x d x d, in the units of the traits and of the matrices as given.
    sigma_covariance
        fits x (components x d x d) x (components x d x d): the inverse of the observed information,
        or of the expected at a boundary. It is huge for components that are not identifiable.
    score
        Like `sigma`: the gradient of the log likelihood, which is zero except at a boundary.
    coefficients, coefficient_covariance
        fits x covariates x d, and fits x (covariates x d) x (covariates x d).
    log_likelihood, null_log_likelihood
        At the estimates, and with the residual component alone. REML's is the likelihood of
        orthonormal contrasts, as in GEMMA.
    at_boundary
        fits x components: whether Sigma_i is singular. For one trait, its variance is zero.
    converged, n_iterations
        A fit that did not converge raises no error; the caller reports it.
    ratio_interval
        fits x 2: the 95% likelihood interval of genetic over residual variance, if requested.
        Several matrices count as one here, mixed by `mixture_weights`.
    """

    sigma: Array
    sigma_covariance: Array
    score: Array
    coefficients: Array
    coefficient_covariance: Array
    log_likelihood: Array
    null_log_likelihood: Array
    at_boundary: Array
    converged: Array
    n_iterations: Array
    ratio_interval: Array

    @classmethod
    def concatenate(cls, fits: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(fit).values() for fit in fits), strict=True)))

    @property
    def sigma_se(self) -> Array:
        return np.sqrt(np.einsum("fiabiab->fiab", self.sigma_covariance))

    def compute_standard_error(self, gradient: Array) -> Array:
        """Apply the delta method to functions of `sigma`.

        `gradient` is fits x functions x components x d x d.
        """
        flat_gradient = gradient.reshape(*gradient.shape[:2], -1)
        covariance = self.sigma_covariance.reshape(len(flat_gradient), flat_gradient.shape[2], -1)
        return np.sqrt(((flat_gradient @ covariance) * flat_gradient).sum(axis=2).clip(0))

    def compute_monte_carlo_error(self, gradient: Array) -> Array:
        """Return the part of `compute_standard_error` that is due to random probes."""
        return np.zeros(gradient.shape[:2])


def fit_spectral(
    eigenvalues: Array,
    response: Array,
    covariates: Array,
    *,
    groups: Array | None = None,
    reml: bool = True,
    algorithm: str = "fisher",
    counts: Array | None = None,
    interval: bool = False,
) -> VarianceComponentFit:
    """Fit one matrix, V = U diag(eigenvalues) U', and the residual.

    Parameters
    ----------
    eigenvalues
        Nonnegative, in any order.
    response, covariates
        U'Y (samples x traits) and U'X (samples x columns, of full rank, with any intercept).
    groups
        fits x d: the columns of `response` that each fit takes. By default each is fitted alone.
        Given X, those of a fit must be linearly independent.
    reml
        False gives maximum likelihood.
    algorithm
        "fisher" or "average" (scoring with the expected or the average information), "mm" or "em".
    counts
        In a quadrature, the multiplicity of each row's eigenvalue. By default 1.
    interval
        Also find `ratio_interval`, if a fit has one trait.
    """
    size = len(response) if counts is None else round(counts.sum())
    data = _StandardizedData(response, covariates, groups, reml, size)
    model = SpectralLikelihood(
        eigenvalues, data.response, data.covariates, data.groups, reml, counts
    )
    return data.fit(model, model.matrix_scales, algorithm, _INITIAL_H2_GRID, interval)


def fit_dense(
    components: Sequence[Array],
    response: Array,
    covariates: Array,
    *,
    groups: Array | None = None,
    reml: bool = True,
    algorithm: str = "average",
) -> VarianceComponentFit:
    """Fit any positive semidefinite matrices and the residual, as `fit_spectral` but unrotated.

    An iteration takes (n d)^3 operations, and `estimate_dense_bytes` of memory.
    """
    data = _StandardizedData(response, covariates, groups, reml, len(response))
    grouped_response = data.response.T[data.groups].mT
    model = DenseLikelihood(components, grouped_response, data.covariates, reml)
    return data.fit(model, model.matrix_scales, algorithm, [0.5])


def estimate_dense_bytes(n_samples: int, n_traits: int, n_matrices: int) -> int:
    """Estimate the memory that `fit_dense` needs in addition to its arguments."""
    return 8 * n_samples**2 * ((n_matrices + 2) * n_traits**2 + 1)


class _StandardizedData:
    """Orthonormal covariates, and traits residualized on them and scaled to variance 1."""

    def __init__(
        self, response: Array, covariates: Array, groups: Array | None, reml: bool, size: int
    ) -> None:
        response = response.reshape(len(response), -1)
        self.groups = np.arange(response.shape[1])[:, None] if groups is None else groups
        self.covariates, self._r_factor = np.linalg.qr(covariates)
        self._ols_coefficients = self.covariates.T @ response
        residuals = response - self.covariates @ self._ols_coefficients
        self._df = size - reml * covariates.shape[1]
        self._residual_sd = np.sqrt(np.einsum("nt,nt->t", residuals, residuals) / self._df)
        self.response = residuals / self._residual_sd

    def _compute_correlation(self) -> Array:
        if self.groups.shape[1] == 1:
            return np.ones((len(self.groups), 1, 1))
        full_correlation = self.response.T @ self.response / self._df
        return full_correlation[self.groups[:, :, None], self.groups[:, None]]

    def _choose_start(
        self, model: VarianceLikelihood, correlation: Array, h2_starts: Sequence[float]
    ) -> Array:
        """Choose the most likely of `h2_starts`, since the likelihood can have several maxima."""
        m, fits, size = len(model.ranks), np.arange(len(correlation)), correlation.shape[1]
        splits = np.array([[h2 / (m - 1)] * (m - 1) + [1 - h2] for h2 in h2_starts])
        starts = splits[:, None, :, None, None] * correlation[:, None]
        if len(h2_starts) == 1 or size > 1:
            return starts[len(h2_starts) // 2]
        grid = np.repeat(h2_starts, len(fits))
        total, log_likelihood, _ = compute_profile_likelihood(
            model, grid, np.tile(fits, len(h2_starts)), self._df
        )
        best_indices = log_likelihood.reshape(len(h2_starts), -1).argmax(axis=0) * len(fits) + fits
        return np.concatenate(starts)[best_indices] * total[best_indices, None, None, None]

    def fit(
        self,
        model: VarianceLikelihood,
        matrix_scales: Array,
        algorithm: str,
        h2_starts: Sequence[float],
        interval: bool = False,
    ) -> VarianceComponentFit:
        check_choice("algorithm", algorithm, ALGORITHMS)
        correlation, (n_fits, d) = self._compute_correlation(), self.groups.shape
        start = self._choose_start(model, correlation, h2_starts)
        sigma, n_iterations, converged = maximize_variance_likelihood(model, start, algorithm)
        state = model.evaluate(sigma, np.arange(n_fits), ["average", "expected"])
        at_boundary = ConeFace(sigma, state.gradient, state.expected).is_at_bound.any(axis=2)
        observed = state.observed
        is_regular = ~at_boundary.any(axis=1) & (np.linalg.eigvalsh(observed)[:, 0] > 0)
        values, eigenvectors = np.linalg.eigh(
            np.where(is_regular[:, None, None], observed, state.expected)
        )
        covariance = (
            eigenvectors / np.maximum(values, 1e-15 * values[:, -1:])[:, None]
        ) @ eigenvectors.mT
        h2_bounds = np.full((n_fits, 2), np.nan)
        if interval and d == 1:
            h2_bounds = compute_h2_interval(model, sigma, state.log_likelihood, self._df)

        # Restore the caller's units, and expand the lower triangles to full matrices.
        residual_sd = self._residual_sd[self.groups]
        scale = (residual_sd[:, :, None] * residual_sd[:, None])[:, None] / matrix_scales[
            :, None, None
        ]
        high, low = np.maximum(*np.indices((d, d))), np.minimum(*np.indices((d, d)))
        indices = np.add.outer(
            np.arange(len(matrix_scales)) * d * (d + 1), high * (high + 1) + 2 * low
        )
        indices, flat_scale = indices.ravel() // 2, scale.reshape(n_fits, -1)
        covariance = (
            covariance[:, indices[:, None], indices] * flat_scale[:, :, None] * flat_scale[:, None]
        )
        r_inverse = np.linalg.inv(self._r_factor)
        coefficients = (
            state.coefficients * residual_sd[:, None] + self._ols_coefficients.T[self.groups].mT
        )
        coefficient_covariance = state.coefficient_covariance.transpose(0, 2, 4, 1, 3)
        coefficient_covariance = (r_inverse @ coefficient_covariance @ r_inverse.T) * scale[
            :, -1, :, :, None, None
        ]
        jacobian = self._df * np.log(residual_sd).sum(axis=1)
        null_log_likelihood = (
            -self._df / 2 * (d * (LOG_2PI + 1) + np.linalg.slogdet(correlation)[1])
        )
        return VarianceComponentFit(
            sigma * scale,
            covariance.reshape(sigma.shape + sigma.shape[1:]),
            state.gradient / scale,
            r_inverse @ coefficients,
            coefficient_covariance.transpose(0, 3, 1, 4, 2),
            state.log_likelihood - jacobian,
            null_log_likelihood - jacobian,
            at_boundary,
            converged,
            n_iterations,
            h2_bounds / (1 - h2_bounds) / matrix_scales[0],
        )
