"""Block Lanczos, and the leading eigenpairs of a semidefinite operator by thick restarts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskgen.engine.blas import limit_blas_threads
from daskgen.engine.tasks import show_progress
from daskgen.engine.threaded_linalg import compute_crossproduct, matmul_threaded, subtract_product
from daskgen.errors import DaskgenError, check_range
from daskgen.typing import Array

MatmulFunction = Callable[[Array], Array]
MAX_LANCZOS_PASSES = 2000
MIN_TOLERANCE = 1e-10
_ROUNDING_TOLERANCE = 1e-12  # relative to the largest eigenvalue


class KrylovSpace:
    """An orthonormal basis of a block Krylov space, and the projection of `operator` onto it.

    The basis has up to `capacity` columns of `dtype`. It stays orthogonal to the orthonormal
    columns of `deflation_basis`, as `start` must be.
    """

    def __init__(
        self,
        operator: MatmulFunction,
        start: Array,
        capacity: int,
        dtype: type,
        deflation_basis: Array,
    ) -> None:
        self._operator, self._deflation_basis = operator, deflation_basis
        self._buffer: Array = np.empty((len(start), capacity), dtype, order="F")
        self._projected, self.size = np.zeros((0, 0)), 0
        self.next_block = self._orthonormalize(start)

    @property
    def basis(self) -> Array:
        return self._buffer[:, : self.size]

    def expand(self, first_coupled: int) -> tuple[Array, Array, Array]:
        """Append `next_block` to the basis, with one call of the operator.

        The block's image must be orthogonal to the basis columns before `first_coupled`. Returns
        the descending Ritz values, the rotation from the basis to the Ritz vectors, and the Ritz
        residuals in the coordinates of the new `next_block`.
        """
        start, self.size = self.size, self.size + self.next_block.shape[1]
        self.basis[:, start:] = self.next_block
        coupled_basis, image = self.basis[:, first_coupled:], self._operator(self.next_block)
        overlap = compute_crossproduct(coupled_basis, image)
        self._projected = np.pad(self._projected, (0, self.size - start))
        self._projected[first_coupled:, start:] = overlap
        image = subtract_product(image, coupled_basis, overlap)
        self.next_block = self._orthonormalize(image)
        values, rotation = (part[..., ::-1] for part in np.linalg.eigh(self._projected, "U"))
        return values, rotation, compute_crossproduct(self.next_block, image) @ rotation[start:]

    def restart(self, values: Array, rotation: Array) -> None:
        """Shrink the basis to the Ritz vectors with these `values` and `rotation` columns."""
        self._buffer[:, : len(values)] = self.basis @ rotation
        self._projected, self.size = np.diag(values), len(values)

    def _orthonormalize(self, vectors: Array) -> Array:
        """Return orthonormal columns that extend both bases to span `vectors`."""
        n_remaining = len(vectors) - self._deflation_basis.shape[1] - self.size
        if n_remaining < vectors.shape[1]:  # any basis of the remaining dimensions suffices
            vectors = np.random.default_rng(0).standard_normal((len(vectors), n_remaining))
        squared_norms, eigenvectors = np.linalg.eigh(compute_crossproduct(vectors, vectors))
        if (squared_norms > 1e-8 * squared_norms.max(initial=0)).all():
            block = matmul_threaded(vectors, eigenvectors / np.sqrt(squared_norms))
        else:  # QR is slower but completes a rank-deficient block, possibly inside the space.
            block = np.linalg.qr(vectors)[0]
        for _ in range(3):
            for basis in (self._deflation_basis, self.basis):
                subtract_product(block, basis, compute_crossproduct(basis, block), out=block)
            squared_norms, eigenvectors = np.linalg.eigh(compute_crossproduct(block, block))
            block = matmul_threaded(
                block, eigenvectors / np.sqrt(np.maximum(squared_norms, 1e-30)) @ eigenvectors.T
            )
            if (squared_norms > 0.5).all():
                break
        return block


@dataclass(frozen=True)
class Eigenpairs:
    """Eigenpairs in descending order. A residual is |A u - value * u| / value."""

    values: Array
    vectors: Array
    residuals: Array
    n_passes: int


def compute_basis_size(k: int, block_size: int) -> int:
    """Return the maximum number of basis vectors in `find_leading_eigenpairs`."""
    return max(4 * k, 128) + 2 * block_size


def check_lanczos_arguments(
    k: int, limit: int, tolerance: float, seed: int, limit_reason: str
) -> None:
    check_range("seed", seed, 0, 2**63, integer=True)
    check_range("tolerance", tolerance, MIN_TOLERANCE, 0.5)
    if not isinstance(k, int | np.integer) or not 1 <= k <= limit:
        raise DaskgenError(
            f"The number of components must be a whole number from 1 to {limit:,}, "
            f"given {limit_reason}; got {k!r}."
        )


def find_leading_eigenpairs(
    operator: MatmulFunction,
    size: int,
    k: int,
    *,
    tolerance: float,
    block_size: int,
    seed: int,
    low_precision_operator: MatmulFunction | None = None,
    label: str | None = None,
) -> Eigenpairs:
    """Iterate until each of the `k` residuals is within `tolerance`.

    A faster `low_precision_operator`, if given, runs the iteration. The result is then verified
    with `operator`, which continues the iteration if necessary.
    """
    rng = np.random.default_rng(seed)
    with limit_blas_threads(), show_progress(label, None, " passes") as bar:
        if size <= compute_basis_size(k, block_size) + block_size:
            return _apply_rayleigh_ritz(operator, np.eye(size), k, 0)
        start, n_passes = rng.standard_normal((size, block_size)), 0
        if low_precision_operator is not None:
            eigenpairs = _run_thick_restart(
                low_precision_operator, start, k, 0.95 * tolerance, 0, bar
            )
            eigenpairs = _apply_rayleigh_ritz(operator, eigenpairs.vectors, k, eigenpairs.n_passes)
            if eigenpairs.residuals.max() <= tolerance:
                return eigenpairs
            start, n_passes = np.hstack([eigenpairs.vectors, start[:, k:]]), eigenpairs.n_passes
        return _run_thick_restart(operator, start, k, tolerance, n_passes, bar)


def _compute_relative_residuals(errors: Array, values: Array) -> Array:
    is_noise = errors <= _ROUNDING_TOLERANCE * values[0]
    return np.where(
        is_noise & (errors >= MIN_TOLERANCE * values), 0, errors / np.maximum(values, 1e-300)
    )


def _build_eigenpairs(values: Array, vectors: Array, errors: Array, n_passes: int) -> Eigenpairs:
    """Orient each vector to have positive skewness, which is independent of method and rounding."""
    skew = np.einsum("ij,ij,ij->j", vectors, vectors, vectors)
    magnitudes = np.abs(vectors)
    first_large_entry = vectors[
        (magnitudes > 0.37 * magnitudes.max(axis=0)).argmax(axis=0), np.arange(len(values))
    ]
    signs = np.sign(np.where(np.abs(skew) > 1e-9, skew, first_large_entry))
    return Eigenpairs(
        np.maximum(values, 0),
        vectors * signs,
        _compute_relative_residuals(errors, values),
        n_passes,
    )


def _apply_rayleigh_ritz(
    operator: MatmulFunction, basis: Array, k: int, n_passes: int
) -> Eigenpairs:
    images = operator(basis)
    values, rotation = (part[..., ::-1][..., :k] for part in np.linalg.eigh(basis.T @ images))
    vectors = basis @ rotation
    errors = np.linalg.norm(images @ rotation - vectors * values, axis=0)
    return _build_eigenpairs(values, vectors, errors, n_passes + 1)


def _run_thick_restart(
    operator: MatmulFunction,
    start: Array,
    k: int,
    tolerance: float,
    n_previous_passes: int,
    bar: Any,
) -> Eigenpairs:
    size, block_size = start.shape
    capacity = compute_basis_size(k, block_size)
    space = KrylovSpace(operator, start, capacity, np.float64, np.empty((size, 0)))
    for n_passes in range(n_previous_passes + 1, MAX_LANCZOS_PASSES):
        values, rotation, ritz_residuals = space.expand(first_coupled=0)
        errors = np.linalg.norm(ritz_residuals[:, :k], axis=0)
        max_residual = _compute_relative_residuals(errors, values[:k]).max()
        if bar is not None:
            bar.set_postfix_str(f"residual {max_residual:.1e}", refresh=False)
            bar.update()
        if space.size >= k and max_residual <= tolerance:
            return _build_eigenpairs(values[:k], space.basis @ rotation[:, :k], errors, n_passes)
        if space.size + block_size > capacity:
            n_retained = (capacity - block_size) // 2
            space.restart(values[:n_retained], rotation[:, :n_retained])
    raise DaskgenError(
        f"Lanczos did not reach a residual of {tolerance:g} in {MAX_LANCZOS_PASSES:,} passes. "
        "Request fewer components or a larger tolerance."
    )
