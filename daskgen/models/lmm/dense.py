"""A dense relationship matrix, solved by Cholesky factorization."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy.linalg import get_lapack_funcs

from daskgen.batching import iter_slices
from daskgen.engine.encoding import to_cpu_batch
from daskgen.kernels.cholesky import factorize_cholesky, invert_triangular
from daskgen.kernels.quadratic_forms import TriangularPanel, add_squares
from daskgen.models.glm.base import VariantBatch
from daskgen.models.lmm.pql import IndefiniteCovarianceError
from daskgen.typing import Array

_FLOAT32_MIN_SAMPLES = 800  # with fewer samples, a float64 factorization is cheap
_FLOAT32_MAX_EIGENVALUE = 1e4  # of V; above this, float32 is too inaccurate
_PANEL_ROWS = 256
_BLOCK_ROWS = 512


class DenseCovariance:
    """A dense K, kept in its input precision."""

    def __init__(self, values: Array) -> None:
        self.values = values if len(values) >= _FLOAT32_MIN_SAMPLES else values.astype(np.float64)
        self.scale = float(values.diagonal().mean(dtype=np.float64))
        self.tolerance = 1e-3 if len(values) >= _FLOAT32_MIN_SAMPLES else 1e-6

    @cached_property
    def _norm(self) -> float:
        """A bound on the largest eigenvalue."""
        return float(np.sqrt(np.einsum("ij,ij->i", self.values, self.values).sum()))

    def multiply(self, vectors: Array) -> Array:
        return (self.values @ vectors.astype(self.values.dtype)).astype(np.float64)

    def build_solver(self, weights: Array, tau: float) -> DenseSolver:
        use_float32 = len(weights) >= _FLOAT32_MIN_SAMPLES
        use_float32 = use_float32 and tau * self._norm * weights.max() < _FLOAT32_MAX_EIGENVALUE
        return DenseSolver(self.values, weights, tau, np.float32 if use_float32 else np.float64)


class DenseSolver:
    """Holds the Cholesky factor of V, inverted in place once a trace or a scan needs it."""

    def __init__(self, values: Array, weights: Array, tau: float, dtype: type) -> None:
        self._weights, self._tau, self._diagonal = weights, tau, values.diagonal().copy()
        matrix = np.multiply(values, tau, dtype=dtype, order="C")
        matrix.flat[:: len(matrix) + 1] += 1 / weights
        if not factorize_cholesky(matrix):
            raise IndefiniteCovarianceError
        self._triangle, self._is_inverted = matrix, False

    def _invert_factor(self) -> Array:
        if not self._is_inverted:
            invert_triangular(self._triangle)
            self._is_inverted = True
        return self._triangle

    def solve(self, vectors: Array) -> Array:
        triangle, vectors = self._triangle, vectors.astype(self._triangle.dtype)
        if self._is_inverted:
            return (triangle.T @ (triangle @ vectors)).astype(np.float64)
        (solve,) = get_lapack_funcs(["potrs"], [triangle])
        return solve(triangle.T, vectors, lower=False)[0].astype(np.float64)

    def compute_trace(self) -> float:
        if self._tau == 0:
            return float(self._weights @ self._diagonal)
        inverse, diagonal = self._invert_factor(), np.zeros(len(self._weights))
        for rows in iter_slices(len(inverse), _PANEL_ROWS):
            panel = inverse[rows, : rows.stop]
            diagonal[: rows.stop] += np.square(panel, dtype=np.float64).sum(axis=0)
        return float((1 - diagonal / self._weights).sum() / self._tau)

    def build_quadratic_form(self) -> TriangularForm:
        return TriangularForm(self._invert_factor())


class TriangularForm:
    """Computes `|T @ g|^2` for lower triangular T, to about 1e-5, in n^2 / 2 int16 products.

    A rare variant reads only the columns of its carriers.
    """

    def __init__(self, triangle: Array) -> None:
        self._panels = [
            TriangularPanel(triangle[rows, : rows.stop])
            for rows in iter_slices(len(triangle), _PANEL_ROWS)
        ]

    def __sizeof__(self) -> int:
        return sum(2 * panel.digits.nbytes for panel in self._panels)

    def __call__(self, variants: VariantBatch | Array) -> Array:
        if not isinstance(variants, VariantBatch):
            return self._evaluate_rows(variants)
        encoded_batch = to_cpu_batch(variants.genotypes.encoded_batch)
        plan, out = encoded_batch.plan, np.zeros(len(encoded_batch))
        sparse_buffer = np.empty(_PANEL_ROWS, np.float32)
        for panel in self._panels if len(plan.unpacked_rows) < len(encoded_batch) else ():
            products = np.empty((2, 2))[:, :1]  # the array layout that the kernel is compiled for
            if len(plan.dense_rows):
                products = panel.vectors.multiply(encoded_batch.levels).T
            sparse_encoding = encoded_batch.starts, encoded_batch.entries, plan.deltas
            factor = panel.digits, panel.scales, panel.sums
            add_squares(
                products,
                plan.dense_index,
                plan.step,
                plan.base,
                *sparse_encoding,
                *factor,
                sparse_buffer,
                out,
            )
        for rows, values in encoded_batch.iter_unpacked(_BLOCK_ROWS):
            out[rows] = self._evaluate_rows(values)
        return out

    def compute_gram(self, g: Array) -> Array:
        """Return the bilinear form of every pair of rows of `g`."""
        return sum(
            (product @ product.T for product in self._iter_panel_products(g)),
            np.zeros((len(g), len(g))),
        )

    def _evaluate_rows(self, g: Array) -> Array:
        return sum(
            (np.vecdot(product, product) for product in self._iter_panel_products(g)),
            np.zeros(len(g)),
        )

    def _iter_panel_products(self, g: Array) -> Iterator[Array]:
        """Yield `g @ T.T`, one panel at a time."""
        g = g.astype(np.float32)
        for panel in self._panels:
            yield g[:, : panel.n_samples] @ panel.digits.astype(np.float32) * panel.scales
