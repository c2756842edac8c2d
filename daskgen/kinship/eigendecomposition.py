"""An in-memory relationship matrix and its eigendecomposition, dense or by family block."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from daskgen.engine.blas import use_all_blas_threads as use_all_blas_threads
from daskgen.engine.resources import get_local_workers
from daskgen.errors import DaskgenError
from daskgen.kinship.family_blocks import FamilyBlocks
from daskgen.log import logger
from daskgen.typing import Array

# Above this order, float32 halves the time and the memory, and moves a heritability by about 1e-6.
MAX_FLOAT64_ORDER = 2048
MAX_ROTATED_COLUMNS = 200  # rotating more columns costs as much as forming the eigenvectors
_MAX_EVD_ORDER = 32_000  # the divide-and-conquer workspace size is a 32-bit integer
# These three are relative to the mean of the diagonal.
_ZERO_TOLERANCE = 1e-6  # a smaller eigenvalue is zero
_NEGATIVE_TOLERANCE = 0.01  # dense: covers float32, text and GCTA's per-pair variant counts
_MEAN_NEGATIVE_TOLERANCE = 0.02  # sparse: allows for thresholding
GRM_MEMORY_HINT = "use fewer samples, a sparse GRM, or the genotypes in place of their GRM"


@dataclass(frozen=True, repr=False)
class Eigendecomposition:
    """K = U diag(eigenvalues) U'.

    `eigenvalues` is float64, nonnegative and unordered. `vectors` is U: an array (float32 above
    `MAX_FLOAT64_ORDER`), or a float64 CSR array of family blocks.
    """

    eigenvalues: Array
    vectors: Any

    def rotate(self, values: Array) -> Array:
        """Return `U.T @ values`, for `values` with one row per sample. float64 is preserved."""
        if values.dtype != np.float64 or self.vectors.dtype == np.float64:
            return _multiply_matrix(self.vectors.T, values)
        # Center first: a large mean would exhaust float32 precision.
        columns = values.reshape(len(values), -1)
        means = columns.mean(axis=0)
        rotated = _multiply_matrix(self.vectors.T, np.c_[columns - means, np.ones(len(values))])
        return (rotated[:, :-1] + rotated[:, -1:] * means).reshape(values.shape)

    def unrotate(self, values: Array) -> Array:
        """Return `U @ values`, the inverse of `rotate`."""
        return _multiply_matrix(self.vectors, values)

    def to_sparse_matrix(self) -> sparse.csr_array:
        """Reconstruct K from the family blocks."""
        return sparse.csr_array(self.vectors.multiply(self.eigenvalues) @ self.vectors.T)

    def __sizeof__(self) -> int:
        is_sparse = sparse.issparse(self.vectors)
        return 12 * self.vectors.nnz if is_sparse else self.vectors.nbytes


def _multiply_matrix(matrix: Any, values: Array) -> Array:
    product = matrix @ values.astype(matrix.dtype, copy=False)
    return product.astype(np.result_type(values.dtype, np.float32), copy=False)


@dataclass(frozen=True, repr=False)
class RelationshipMatrix:
    """A symmetric sample matrix: an array, or a CSR array that stores both triangles."""

    values: Any
    name: str = "GRM"

    @property
    def is_sparse(self) -> bool:
        return sparse.issparse(self.values)

    @cached_property
    def row_sums(self) -> Array:
        return self.values.sum(axis=1)

    @cached_property
    def scale(self) -> float:
        """The variance across samples per unit of this component, as in GEMMA."""
        return self.compute_scale(np.ones(self.values.shape[0], bool))

    def compute_scale(self, mask: Array) -> float:
        """Return the mean diagonal minus the mean entry, for the samples in `mask`."""
        sums = self.row_sums if mask.all() else self.values @ mask.astype(self.values.dtype)
        return float((self.values.diagonal() - sums / mask.sum())[mask].mean(dtype=np.float64))

    def select_samples(self, mask: Array) -> RelationshipMatrix:
        if mask.all():
            return self
        rows = np.flatnonzero(mask)
        values = self.values[rows][:, rows] if self.is_sparse else self.values[np.ix_(rows, rows)]
        return RelationshipMatrix(values, self.name)

    @cached_property
    def _mean_diagonal(self) -> float:
        return float(self.values.diagonal().mean(dtype=np.float64))

    def decompose(self) -> Eigendecomposition:
        """Eigendecompose in this process; raise if the matrix is not positive semidefinite."""
        eigenvalues, vectors = (
            self._decompose_families() if self.is_sparse else self._decompose_dense(self.values)
        )
        return Eigendecomposition(self._clip_eigenvalues(eigenvalues), vectors)

    def rotate_columns(self, columns: Array) -> tuple[Array, Array]:
        """Return the eigenvalues and `U.T @ columns`; for few columns, faster than `decompose`."""
        order = len(columns)
        if self.is_sparse or order <= MAX_FLOAT64_ORDER or columns.shape[1] > MAX_ROTATED_COLUMNS:
            spectrum = self.decompose()
            with use_all_blas_threads(order):
                return spectrum.eigenvalues, spectrum.rotate(columns)
        from daskgen.linalg.band_eigen import rotate_to_eigenbasis

        self._check_memory(8 * order**2)
        with use_all_blas_threads(order):
            eigenvalues, rotated = rotate_to_eigenbasis(self.values, columns)
        return self._clip_eigenvalues(eigenvalues), rotated

    def _check_memory(self, n_bytes: int) -> None:
        description = f"Decomposing {len(self.values):,} samples' {self.name}"
        get_local_workers().reserve_client_memory(
            self.values.nbytes + n_bytes, description, GRM_MEMORY_HINT
        )

    def to_dense(self) -> Array:
        """Return a dense, positive semidefinite array, or raise. The caller reserves its memory."""
        if self.is_sparse:
            return self.decompose().to_sparse_matrix().toarray()
        from scipy import linalg

        shifted = self.values.astype(np.float32)
        shifted.flat[:: len(shifted) + 1] += _NEGATIVE_TOLERANCE * self._mean_diagonal
        with use_all_blas_threads(len(shifted)):
            if linalg.lapack.spotrf(shifted.T, overwrite_a=True, clean=False)[1]:
                raise self._make_indefinite_error(
                    f"below {-_NEGATIVE_TOLERANCE * self._mean_diagonal:.2g}"
                )
        return self.values

    def _decompose_dense(self, values: Array) -> tuple[Array, Array]:
        from scipy import linalg

        order, workers = len(values), get_local_workers()
        dtype = np.dtype(np.float64 if order <= MAX_FLOAT64_ORDER else np.float32)
        matrix_bytes, input_bytes = dtype.itemsize * order**2, values.nbytes
        self._check_memory(2 * matrix_bytes)
        # Divide and conquer is fastest, but needs memory for one more matrix.
        can_use_evd = (
            input_bytes + 3 * matrix_bytes <= workers.client_memory and order <= _MAX_EVD_ORDER
        )
        with use_all_blas_threads(order):
            return linalg.eigh(  # type: ignore[no-any-return, unused-ignore]
                np.array(values, dtype, order="C").T,
                driver="evd" if can_use_evd else "evr",
                overwrite_a=True,
                check_finite=False,
            )

    def _decompose_families(self) -> tuple[Array, Any]:
        """Decompose equal-sized families in batches; store eigenvalues at the members' indices."""
        families = FamilyBlocks(self.values)
        get_local_workers().reserve_client_memory(
            48 * families.n_pairs,
            f"The sparse {self.name}, whose largest family has {families.sizes.max():,} members,",
            "raise its threshold, so that only close relatives are connected",
        )
        eigenvalues, vectors = np.empty(self.values.shape[0]), []
        for members, matrices in families.blocks:
            with use_all_blas_threads(members.shape[1]):
                eigenvalues[members], block_vectors = np.linalg.eigh(matrices)
            vectors.append(block_vectors)
        return eigenvalues, families.assemble(vectors)

    def _clip_eigenvalues(self, eigenvalues: Array) -> Array:
        min_eigenvalue, mean_diagonal = eigenvalues.min(), self._mean_diagonal
        if min_eigenvalue < -_NEGATIVE_TOLERANCE * mean_diagonal:
            if (
                not self.is_sparse
                or -eigenvalues.clip(max=0).mean() > _MEAN_NEGATIVE_TOLERANCE * mean_diagonal
            ):
                raise self._make_indefinite_error(f"of {min_eigenvalue:.3g}")
            logger.info(
                f"The sparse {self.name} is not positive semidefinite, because its threshold "
                "removed pairs within a family. Negative eigenvalues, down to "
                f"{min_eigenvalue:.3g}, are set to zero."
            )
        return np.where(
            eigenvalues < _ZERO_TOLERANCE * mean_diagonal, 0, eigenvalues.astype(np.float64)
        )

    def _make_indefinite_error(self, value_description: str) -> DaskgenError:
        return DaskgenError(
            f"The {self.name} is not positive semidefinite: it has an eigenvalue "
            f"{value_description}, so it is not a covariance matrix. Use grm with its standard "
            "method, sparse_grm with a higher threshold, or pedigree.kinship; KING and "
            "method-of-moments estimates are often indefinite."
        )
