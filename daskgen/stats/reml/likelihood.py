"""The likelihood of vec Y ~ N(vec XB, sum of Sigma_i (x) V_i), for any matrices V_i.

Every array has a leading axis of fits, which share X and the V_i. The last V_i is the identity.
The parameters are the lower triangles of the Sigma_i, one component after another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np

from daskgen.typing import Array

LOG_2PI = float(np.log(2 * np.pi))


@dataclass
class RemlState:
    """The log likelihood with B profiled out, and its derivatives.

    With P the inverse covariance (for REML, projected off X) and vec R = P vec Y, `quadratic` is
    R' V_i R and `trace` holds tr(V_i P_ab). Both are fits x components x traits x traits.
    """

    log_likelihood: Array
    quadratic: Array
    trace: Array
    coefficients: Array  # fits x covariates x traits
    coefficient_covariance: Array  # fits x (covariates x traits) x (covariates x traits)
    average: Array  # the mean of the observed and expected information, if requested
    expected: Array  # the expected information, if requested

    @property
    def gradient(self) -> Array:
        return (self.quadratic - self.trace) / 2

    @property
    def observed(self) -> Array:
        return 2 * self.average - self.expected


class VarianceLikelihood(Protocol):
    """X has orthonormal columns, and each V_i a mean diagonal of 1."""

    ranks: Array  # of the V_i, or upper bounds

    def evaluate(self, sigma: Array, fits: Array, information: Sequence[str] = ()) -> RemlState:
        """Evaluate `fits`, with each requested `information`: "average" or "expected"."""


@cache
def build_symmetric_basis(n_traits: int) -> Array:
    """Return the derivative of a symmetric matrix with respect to each lower-triangle entry."""
    rows, columns = np.tril_indices(n_traits)
    basis, entries = np.zeros((len(rows), n_traits, n_traits)), np.arange(len(rows))
    basis[entries, rows, columns] = basis[entries, columns, rows] = 1
    return basis


class DenseLikelihood:
    """The likelihood for any number of components, which inverts the full covariance matrix."""

    def __init__(
        self, components: Sequence[Array], response: Array, covariates: Array, reml: bool
    ) -> None:
        """`components` have any scale and exclude the identity. `response` is fits x n x d."""
        self._components, self._response, self._reml = components, response, reml
        self.matrix_scales = np.array(
            [*(v.diagonal().mean(dtype=np.float64) for v in components), 1]
        )
        self._covariates = np.kron(np.eye(response.shape[2]), covariates)
        self.ranks = np.full(len(self.matrix_scales), len(covariates))

    def evaluate(self, sigma: Array, fits: Array, information: Sequence[str] = ()) -> RemlState:
        states = [
            self._evaluate_fit(s, self._response[f], information)
            for s, f in zip(sigma, fits, strict=True)
        ]
        return RemlState(*map(np.array, zip(*states, strict=True)))

    def _multiply_components(self, values: Array) -> list[Array]:
        """Compute `V_i @ values` for every component."""
        scaled_components = zip(self._components, self.matrix_scales, strict=False)
        return [*((v @ values) / scale for v, scale in scaled_components), values]

    def _invert_covariance(self, sigma: Array) -> tuple[Array, float]:
        """Return the inverse covariance and its log determinant (infinite if singular)."""
        from scipy.linalg import lapack

        n, d = self._response.shape[1:]
        blocks = np.zeros((d, n, d, n))
        for a, b in zip(*np.tril_indices(d), strict=True):
            for v, weight in zip(
                self._components, sigma[:, a, b] / self.matrix_scales, strict=False
            ):
                blocks[a, :, b] += weight * v
            blocks[a, range(n), b, range(n)] += sigma[-1, a, b]
        factor, status = lapack.dpotrf(blocks.reshape(n * d, -1).T, overwrite_a=True)
        if status:
            return np.eye(n * d), np.inf
        log_determinant = 2 * np.log(factor.diagonal()).sum()
        inverse = lapack.dpotri(factor, overwrite_c=True)[0].T
        inverse += np.tril(inverse, -1).T
        return inverse, log_determinant

    def _evaluate_fit(
        self, sigma: Array, response: Array, information: Sequence[str]
    ) -> tuple[Array, ...]:
        (n, d), x, y = response.shape, self._covariates, response.T.ravel()
        inverse, log_determinant = self._invert_covariance(sigma)
        weighted_x = inverse @ x
        covariance = np.linalg.inv(x.T @ weighted_x)
        coefficients = covariance @ (weighted_x.T @ y)
        projected_y = inverse @ y - weighted_x @ coefficients
        deviance = len(y) * LOG_2PI + log_determinant + y @ projected_y
        projected_y = projected_y.reshape(d, n).T
        products = np.array(self._multiply_components(projected_y))

        average = expected = np.empty(0)
        if "average" in information:
            working_variates = np.einsum(
                "pab,inb->anip", build_symmetric_basis(d), products
            ).reshape(n * d, -1)
            fixed_products = weighted_x.T @ working_variates
            average = (
                working_variates.T @ (inverse @ working_variates)
                - fixed_products.T @ covariance @ fixed_products
            ) / 2
        if self._reml:
            deviance -= x.shape[1] * LOG_2PI + np.linalg.slogdet(covariance)[1]
            inverse -= weighted_x @ (covariance @ weighted_x.T)
        blocks = inverse.reshape(d, n, d, n)
        traces = [np.einsum("anbm,nm->ab", blocks, v) for v in self._components]
        trace = (
            np.array([*traces, np.einsum("anbn->ab", blocks)]) / self.matrix_scales[:, None, None]
        )
        if "expected" in information:
            expected = self._compute_expected_information(blocks)
        coefficient_covariance = covariance.reshape((d, len(covariance) // d) * 2).transpose(
            1, 0, 3, 2
        )
        return (
            -deviance / 2,
            projected_y.T @ products,
            trace,
            coefficients.reshape(d, -1).T,
            coefficient_covariance,
            average,
            expected,
        )

    def _compute_expected_information(self, blocks: Array) -> Array:
        d, n = blocks.shape[:2]
        products = [
            p.reshape(blocks.shape) for p in self._multiply_components(blocks.reshape(d, n, -1))
        ]
        basis, m = build_symmetric_basis(d), len(products)
        traces = np.empty((m, m, d, d, d, d))  # tr(V_i P_bc V_j P_ea)
        for i, j in zip(*np.tril_indices(m), strict=True):
            traces[i, j] = np.einsum("bncm,eman->abce", products[i], products[j])
            traces[j, i] = traces[i, j].transpose(2, 3, 0, 1)
        expected = np.einsum("pab,ijabce,qce->ipjq", basis, traces, basis, optimize=True)
        return expected.reshape(m * len(basis), -1) / 2
