"""A sparse relationship matrix as independent family blocks, inverted in batches of equal size."""

import numpy as np
from scipy import sparse

from daskgen.batching import iter_slices
from daskgen.engine.blocks import BlockSampleSelector, unpack_block
from daskgen.engine.encoding import TransposedProduct
from daskgen.kernels.quadratic_forms import add_pair_products
from daskgen.kinship.family_blocks import FamilyBlocks
from daskgen.models.glm.base import VariantBatch
from daskgen.models.lmm.pql import IndefiniteCovarianceError
from daskgen.typing import Array

_BLOCK_ELEMENTS = 1 << 17


class FamilyCovariance:
    """A block-diagonal K, with one block per family."""

    tolerance = 1e-6

    def __init__(self, families: FamilyBlocks) -> None:
        self._families, self.values = families, families.values
        self.scale = float(self.values.diagonal().mean())

    def multiply(self, vectors: Array) -> Array:
        return self.values @ vectors

    def build_solver(self, weights: Array, tau: float) -> FamilySolver:
        trace, inverses = 0.0, []
        for members, matrices in self._families.blocks:
            covariances = tau * matrices + np.eye(members.shape[1]) / weights[members][:, None]
            try:
                inverse_factor = np.linalg.inv(np.linalg.cholesky(covariances))
            except np.linalg.LinAlgError:
                raise IndefiniteCovarianceError from None
            inverses.append(inverse_factor.mT @ inverse_factor)
            trace += float(np.vdot(inverses[-1], matrices))
        return FamilySolver(self._families.assemble(inverses), trace)


class FamilySolver:
    def __init__(self, inverse: sparse.csr_array, trace: float) -> None:
        self._inverse, self._trace = inverse, trace

    def solve(self, vectors: Array) -> Array:
        return self._inverse @ vectors

    def compute_trace(self) -> float:
        return self._trace

    def build_quadratic_form(self) -> SparseForm:
        return SparseForm(self._inverse)


class SparseForm:
    """Computes `g @ matrix @ g`, unpacking only the samples that have relatives."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self._matrix, self._diagonal = matrix, TransposedProduct(matrix.diagonal()[:, None], 2)
        pairs = sparse.tril(matrix, -1, format="coo")
        related, indices = np.unique(np.r_[pairs.row, pairs.col], return_inverse=True)
        self._related = BlockSampleSelector(np.isin(np.arange(matrix.shape[0]), related))
        row_indices, column_indices = np.split(indices.astype(np.uint32), 2)
        self._pairs = row_indices, column_indices, 2 * pairs.data

    def __call__(self, variants: VariantBatch | Array) -> Array:
        if not isinstance(variants, VariantBatch):
            return np.einsum("ij,ji->i", variants, self._matrix @ variants.T)
        batch, n_related = variants.genotypes, self._related.size
        out = self._diagonal.multiply_squared(batch.encoded_batch)[:, 0].copy()
        if n_related:
            packed = self._related(batch.packed)
            for rows in iter_slices(len(out), _BLOCK_ELEMENTS // n_related):
                g = unpack_block(packed[rows], batch.values[rows], n_related)
                add_pair_products(g, *self._pairs, out[rows])
        return out
