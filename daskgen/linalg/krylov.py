"""Block Krylov solvers for (I + ratio A) x = b, in which many vectors share each product with A."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from daskgen.engine.threaded_linalg import dot_columns, map_row_blocks, matmul_threaded
from daskgen.errors import DaskgenError
from daskgen.linalg.lanczos import KrylovSpace, MatmulFunction
from daskgen.typing import Array

MAX_SOLVER_PASSES = 500


@dataclass(frozen=True)
class RitzPairs:
    """The Ritz pairs of A in a Krylov space, in descending order.

    For starting vectors a and b, the sum of f(values) times their two columns of
    `start_coordinates` is the Gauss quadrature of a' f(A) b for any f, so one space serves every
    ratio.
    """

    values: Array
    start_coordinates: Array  # pairs x starting vectors: inner products
    ritz_residuals: Array  # block x pairs: A u - value * u, in an orthonormal basis
    is_complete: bool  # the space has full dimension, so these are all of A's eigenpairs
    _basis: Array
    _rotation: Array

    def combine_vectors(self, coefficients: Array) -> Array:
        """Multiply the Ritz vectors by `coefficients`, giving samples x columns."""
        basis_coefficients = (self._rotation @ coefficients).astype(self._basis.dtype)
        return matmul_threaded(self._basis, basis_coefficients)


def iter_block_lanczos(
    operator: MatmulFunction, start: Array, deflation_basis: Array, capacity: int
) -> Iterator[RitzPairs]:
    """Yield the Ritz pairs after each pass, expanding the space up to `capacity` vectors.

    The space stays orthogonal to the orthonormal columns of `deflation_basis`, as `start` must be.
    """
    dimension = len(deflation_basis) - deflation_basis.shape[1]
    capacity = min(capacity, dimension)
    space = KrylovSpace(operator, start, capacity, np.float32, deflation_basis)
    start_projection, previous_block_start = space.next_block.T @ start, 0
    while space.size < space.size + space.next_block.shape[1] <= capacity:
        # An image is orthogonal, up to rounding, to all blocks but the last two.
        first_coupled, previous_block_start = previous_block_start, space.size
        values, rotation, ritz_residuals = space.expand(first_coupled)
        yield RitzPairs(
            np.maximum(values, 0),
            rotation[: len(start_projection)].T @ start_projection,
            ritz_residuals,
            space.size == dimension,
            space.basis,
            rotation,
        )


def solve_conjugate_gradient(
    operator: Callable[[Array, Array], Array],
    precondition: Callable[[Array, Array], Array],
    targets: Array,
    tolerances: Array,
) -> Array:
    """Solve a positive definite system for each column of `targets`.

    `operator` and `precondition` take vectors and their column indices, so each column may have its
    own matrix. `tolerances` bounds each column's residual norm.
    """
    solutions = np.zeros(targets.shape, order="F")  # filled a few columns at a time
    residuals, active = targets.copy(), np.arange(len(tolerances))
    iterates, directions = np.zeros((2, *targets.shape))  # of the active columns
    previous_rho = np.ones(len(active))
    for _ in range(MAX_SOLVER_PASSES):
        is_unconverged = dot_columns(residuals, residuals) > tolerances[active] ** 2
        if not is_unconverged.all():
            solutions[:, active[~is_unconverged]] = iterates[:, ~is_unconverged]
            active, previous_rho = active[is_unconverged], previous_rho[is_unconverged]
            iterates, residuals, directions = (
                part.compress(is_unconverged, axis=1) for part in (iterates, residuals, directions)
            )
        if len(active) == 0:
            return solutions
        preconditioned = precondition(residuals, active)
        rho = dot_columns(residuals, preconditioned)
        _scale_and_add(directions, rho / previous_rho, preconditioned)
        images, previous_rho = operator(directions, active), rho
        steps = rho / dot_columns(directions, images)
        _add_scaled(iterates, directions, steps)
        _add_scaled(residuals, images, -steps)
    raise DaskgenError(
        f"The mixed model's equations were not solved in {MAX_SOLVER_PASSES} passes. This happens "
        "when the genotypes explain nearly all of a trait's variance. Check that the trait is not "
        "a copy of a genotype."
    )


def _scale_and_add(out: Array, scales: Array, addend: Array) -> None:
    map_row_blocks(
        lambda rows: np.add(out[rows] * scales, addend[rows], out=out[rows]), out, addend
    )


def _add_scaled(out: Array, addend: Array, scales: Array) -> None:
    map_row_blocks(
        lambda rows: np.add(out[rows], addend[rows] * scales, out=out[rows]), out, addend
    )
