"""Linear mixed models in the eigenbasis of K, where changing tau needs no new factorization.

The eigendecomposition and per-variant rotation are amortized over many traits or values of tau.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.polynomial import polynomial

from daskgen.batching import iter_slices
from daskgen.kinship.eigendecomposition import Eigendecomposition
from daskgen.models.design import Design
from daskgen.models.glm.base import VariantBatch, build_orthonormal_basis, compute_residual_variance
from daskgen.models.glm.linear import compute_trait_residuals, run_t_test
from daskgen.models.glm.residual_tails import ResidualTails, find_non_normal_columns
from daskgen.models.lmm.pql import MAX_H2_BY_BINARY, make_convergence_error
from daskgen.stats.reml.fit import fit_spectral
from daskgen.typing import Array

SPECTRAL_MIN_TRAITS = 8  # from here one eigendecomposition beats per-trait factorizations
# Sums over samples are smooth in log tau, so they are taken on a grid and interpolated.
_TAU_GRID = np.geomspace(1e-5, 1e4, 53)
_STENCIL = np.arange(-3, 4)
_INVERSE_VANDERMONDE = np.linalg.inv(np.vander(_STENCIL, increasing=True))
_BLOCK_ROWS = 256


@dataclass(frozen=True, repr=False)
class SpectralNulls:
    """The null fits of all traits of a design."""

    spectrum: Eigendecomposition
    taus: Array

    @classmethod
    def fit(cls, design: Design, spectrum: Eigendecomposition) -> SpectralNulls:
        y = compute_trait_residuals(design, basis := build_orthonormal_basis(design.covariates))
        fit = fit_spectral(spectrum.eigenvalues, spectrum.rotate(y), spectrum.rotate(basis))
        if not fit.converged.all():
            raise make_convergence_error(design.traits[fit.converged.argmin()])
        (genetic, residual), max_h2 = fit.sigma[:, :, 0, 0].T, MAX_H2_BY_BINARY[False]
        max_tau = max_h2 / (1 - max_h2) / spectrum.eigenvalues.mean()
        taus = np.where(fit.at_boundary[:, 0], 0, np.minimum(genetic / residual, max_tau))
        return cls(spectrum, taus)


class _SpectralTest(ABC):
    """Generalized least squares at several values of tau, each for a subset of the traits."""

    outputs: ClassVar[tuple[str, ...]] = ("beta", "se", "neg_log10_p")
    n_limbs: ClassVar[int] = 3
    weights = None

    def __init__(
        self, design: Design, spectrum: Eigendecomposition, taus: Array, traits: Iterable[slice]
    ) -> None:
        self.traits, self._spectrum = design.traits, spectrum
        self.vectors = build_orthonormal_basis(design.covariates)
        y = compute_trait_residuals(design, self.vectors)
        x, y = spectrum.rotate(self.vectors), spectrum.rotate(y)
        self._df = len(x) - x.shape[1] - 1
        self._precisions = 1 / (1 + np.outer(spectrum.eigenvalues, taus))
        self._determinants = -np.log(self._precisions).sum(axis=0)
        explained, residuals, squares = [], [], []
        for index, responses in enumerate(y[:, trait_slice] for trait_slice in traits):
            precision = self._precisions[:, [index]]
            cholesky_factor = np.linalg.cholesky(x.T @ (precision * x))
            self._determinants[index] += 2 * np.log(cholesky_factor.diagonal()).sum()
            explained.append(np.linalg.solve(cholesky_factor, (precision * x).T).T)
            residuals.append(precision * responses - explained[-1] @ (explained[-1].T @ responses))
            squares.append(np.einsum("nt,nt->t", responses, residuals[-1]))
        self._explained, self._residuals = np.hstack(explained), np.hstack(residuals)
        self._squares = np.array(squares)

    @abstractmethod
    def _select_estimates(
        self, beta: Array, residual_squares: Array, variances: Array
    ) -> tuple[Array, Array]:
        """Reduce variants x taus x traits arrays to effects and errors, variants x traits."""

    def _iter_rotated_blocks(
        self, variants: VariantBatch, rows: Array
    ) -> Iterator[tuple[Array, Array]]:
        for block_rows in (rows[batch] for batch in iter_slices(len(rows), _BLOCK_ROWS)):
            g = variants.unpack(block_rows) - variants.products[block_rows] @ self.vectors.T
            yield block_rows, self._spectrum.rotate(g.T).T

    def test(self, variants: VariantBatch) -> dict[str, Array]:
        information, status = compute_residual_variance(variants.squares[:, 0], variants.products)
        beta, se = np.full((2, len(status), len(self.traits)), np.nan)
        for rows, g in self._iter_rotated_blocks(variants, np.flatnonzero(~np.isnan(information))):
            shape = len(g), len(self._squares), -1
            explained = np.square(g @ self._explained).reshape(shape).sum(axis=2)
            variances = (np.square(g) @ self._precisions - explained)[:, :, None]
            scores = (g @ self._residuals).reshape(shape)
            residual_squares = np.maximum(
                self._squares - scores**2 / variances, 1e-15 * self._squares
            )
            beta[rows], se[rows] = self._select_estimates(
                scores / variances, residual_squares, variances
            )
        return run_t_test(beta, se, self._df, status)


class SpectralLinearTest(_SpectralTest):
    """Tests each trait at the tau of its null model."""

    def __init__(self, design: Design, nulls: SpectralNulls, saddlepoint: bool) -> None:
        trait_slices = (slice(trait, trait + 1) for trait in range(len(nulls.taus)))
        super().__init__(design, nulls.spectrum, nulls.taus, trait_slices)
        residuals = compute_trait_residuals(design, self.vectors)
        columns = find_non_normal_columns(residuals) if saddlepoint else []
        if columns:
            residuals[:, columns] = nulls.spectrum.unrotate(self._residuals[:, columns])
        responses = {column: design.response[:, column] for column in columns}
        self._tails = ResidualTails(residuals, responses, None, self._df)

    def test(self, variants: VariantBatch) -> dict[str, Array]:
        results, explained = super().test(variants), variants.products
        information, _ = compute_residual_variance(variants.squares[:, 0], explained)
        self._tails.correct_results(results, variants, information, explained, self.vectors)
        return results

    def _select_estimates(
        self, beta: Array, residual_squares: Array, variances: Array
    ) -> tuple[Array, Array]:
        return beta[:, :, 0], np.sqrt(residual_squares / (self._df * variances))[:, :, 0]


class LinearWaldTest(_SpectralTest):
    """GEMMA's Wald test: each variant is tested at its own REML estimate of tau."""

    def __init__(self, design: Design, spectrum: Eigendecomposition) -> None:
        taus = _TAU_GRID / spectrum.eigenvalues.mean()
        super().__init__(design, spectrum, taus, [slice(None)] * len(taus))

    def _select_estimates(
        self, beta: Array, residual_squares: Array, variances: Array
    ) -> tuple[Array, Array]:
        deviance = (
            self._determinants[:, None] + np.log(variances) + self._df * np.log(residual_squares)
        )
        best_index = deviance.argmin(axis=1)
        center = best_index.clip(-_STENCIL[0], len(_TAU_GRID) - 1 - _STENCIL[-1])

        def fit_polynomial(values: Array) -> Array:
            stencil_values = np.take_along_axis(values, center[:, None] + _STENCIL[:, None], 1)
            return np.tensordot(_INVERSE_VANDERMONDE, stencil_values, (1, 1))

        gradient = polynomial.polyder(fit_polynomial(deviance))
        low, high = ((best_index - center + side).clip(*_STENCIL[[0, -1]]) for side in (-1.0, 1.0))
        for _ in range(24):
            midpoint = (low + high) / 2
            is_increasing = polynomial.polyval(midpoint, gradient, tensor=False) > 0
            low, high = (
                np.where(is_increasing, low, midpoint),
                np.where(is_increasing, midpoint, high),
            )
        log_error = np.log(residual_squares / (self._df * variances)) / 2
        beta, log_error = (
            polynomial.polyval(midpoint, fit_polynomial(v), tensor=False) for v in (beta, log_error)
        )
        return beta, np.exp(log_error)
