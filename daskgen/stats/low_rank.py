"""Products with the inverse of A = I + sum(ratio[j]**2 * Z[j].T @ Z[j]), for low-rank factors Z[j].

The algebra uses the cross products of the factors' rows, so its cost is independent of the sample
count. If the rows outnumber the samples, it works in sample space instead.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from daskgen.batching import iter_slices
from daskgen.kernels.sparse import pad_rows
from daskgen.typing import Array

_BLOCK_SAMPLES = 1024  # so that the factors are never copied in full


class LowRankFactors:
    """A trait and indexed factors: those of `previous`, then `new_factors`. Caches cross products.

    `map_function` is a `map` that may use threads.
    """

    def __init__(
        self,
        y: Array,
        new_factors: Sequence[Array],
        previous: LowRankFactors | None = None,
        map_function: Callable[..., Iterable[Any]] = map,
    ) -> None:
        self.y, self._previous, self.map_function = y, previous, map_function
        self._new_rows = np.empty((sum(map(len, new_factors)), len(y)))
        self._crossproduct_cache: dict[int, Array] = {}
        self.rows: list[Array] = np.split(
            self._new_rows, np.cumsum([len(z) for z in new_factors])[:-1]
        )

        def store_factor(j: int) -> tuple[Array, Array]:
            self.rows[j][:] = z = new_factors[j]
            return np.dot(z, z.T), np.dot(z, y)

        grams, scores = zip(*map_function(store_factor, range(len(new_factors))), strict=True)
        self.grams: list[Array] = list(grams)
        self.scores: Array = np.concatenate(scores)
        if previous is not None:
            self.rows, self.grams = previous.rows + self.rows, previous.grams + self.grams
            self.scores = np.r_[previous.scores, self.scores]
        self._starts = np.cumsum([0, *map(len, self.rows)])

    def __len__(self) -> int:
        return len(self.rows)

    def get_row_slice(self, j: int) -> slice:
        """Return the slice of factor `j` in the rows of all factors."""
        return slice(self._starts[j], self._starts[j + 1])

    def compute_crossproduct(self, j: int, rows: Array) -> Array:
        """Multiply `rows`, the rows of factor `j`, by the rows of all factors."""
        if j not in self._crossproduct_cache:
            self._crossproduct_cache[j] = (self._new_rows @ rows.T).T
        parts = [] if self._previous is None else [self._previous.compute_crossproduct(j, rows)]
        return np.hstack([*parts, self._crossproduct_cache[j]])


class ActiveFactorSet:
    """The factors that make up A."""

    def __init__(self, factors: LowRankFactors, indices: Sequence[int]) -> None:
        self.factors, self.indices = factors, tuple(indices)
        self.sizes = [len(factors.rows[j]) for j in indices]
        self.membership = np.repeat(np.eye(len(indices)), self.sizes, axis=1)  # factors x rows
        self._row_indices = np.r_[(*map(factors.get_row_slice, indices), slice(0))]
        self.scores, self.is_wide = (
            factors.scores[self._row_indices],
            sum(self.sizes) > len(factors.y),
        )

    @cached_property
    def crossproduct(self) -> Array:
        parts = [self.factors.compute_crossproduct(j, self.factors.rows[j]) for j in self.indices]
        return np.vstack([np.empty((0, len(self.factors.scores))), *parts])

    @cached_property
    def rows(self) -> Array:
        return self._stack_rows(slice(None))

    def _stack_rows(self, samples: slice) -> Array:
        rows = self.factors.rows
        return np.vstack([rows[0][:0, samples], *(rows[j][:, samples] for j in self.indices)])

    @cached_property
    def _gram(self) -> Array:
        return self.crossproduct.take(self._row_indices, axis=1)

    def compute_update(self, ratios: Array) -> Array:
        """Return A - I if the set is wide; else a smaller matrix with the same eigenvalues."""
        row_ratios = ratios @ self.membership
        if self.is_wide:
            rows = self.rows * row_ratios[:, None]
            return rows.T @ rows
        out = self._gram * row_ratios
        out *= row_ratios[:, None]
        return out

    def invert(self, ratios: Array) -> WoodburyInverse:
        return (_SampleSpaceInverse if self.is_wide else WoodburyInverse)(self, ratios)

    def bound_inverse(self, ratios: Array, max_rank: int) -> tuple[Array, float]:
        """Return up to `max_rank` padded vectors E, and c, such that (I - EE') / c <= A^-1."""
        values, vectors = np.linalg.eigh(self.compute_update(ratios))
        cutoff = values[-max_rank - 1].clip(0) if max_rank < len(values) else 0.0
        is_retained = values > cutoff + 1e-9
        vectors = vectors[:, is_retained] * np.sqrt(
            (values[is_retained] - cutoff) / (1 + values[is_retained])
        )
        if self.is_wide:
            return pad_rows(vectors), 1 + cutoff
        vectors = pad_rows(
            vectors * (ratios @ self.membership)[:, None] / np.sqrt(values[is_retained])
        )
        out = np.empty((len(self.factors.y), vectors.shape[1]))

        def fill_block(samples: slice) -> None:
            np.matmul(self._stack_rows(samples).T, vectors, out=out[samples])

        list(self.factors.map_function(fill_block, list(iter_slices(len(out), _BLOCK_SAMPLES))))
        return out, 1 + cutoff


class WoodburyInverse:
    """The inverse of A, by Woodbury's identity."""

    def __init__(self, active_set: ActiveFactorSet, ratios: Array) -> None:
        self._active_set, self._y, self._row_ratios = (
            active_set,
            active_set.factors.y,
            ratios @ active_set.membership,
        )
        matrix = active_set.compute_update(ratios)
        matrix.flat[:: len(matrix) + 1] += 1
        self._inverse_cholesky = _invert_lower_triangular(np.linalg.cholesky(matrix))
        self.log_det = -2 * np.log(self._inverse_cholesky.diagonal()).sum()  # of A

    @cached_property
    def _whitened_trait(self) -> Array:
        return self._inverse_cholesky @ (self._row_ratios * self._active_set.scores)

    def compute_quadratic_form(self) -> float:
        """Compute y' A^-1 y."""
        return float(self._y @ self._y - self._whitened_trait @ self._whitened_trait)

    def compute_residuals(self) -> Array:
        """Compute A^-1 y."""
        effects, rows = (
            self._row_ratios * (self._whitened_trait @ self._inverse_cholesky),
            self._active_set.factors.rows,
        )
        parts = np.split(effects, np.cumsum(self._active_set.sizes))
        return self._y - sum(
            factor_effects @ rows[j]
            for factor_effects, j in zip(parts, self._active_set.indices, strict=False)
        )

    def compute_active_products(self) -> tuple[Array, Array]:
        """Compute Z A^-1 Z' and Z A^-1 y for the rows of the active factors."""
        inner = self._inverse_cholesky.T @ self._inverse_cholesky
        inner.flat[:: len(inner) + 1] -= 1
        inner *= -1 / self._row_ratios
        inner *= 1 / self._row_ratios[:, None]
        return inner, self._whitened_trait @ self._inverse_cholesky / self._row_ratios

    def iter_factor_products(self, indices: Sequence[int]) -> Iterator[tuple[Array, Array]]:
        """Yield Z A^-1 Z' and Z A^-1 y for each factor at `indices`."""
        factors, row_slices = (
            self._active_set.factors,
            [self._active_set.factors.get_row_slice(j) for j in indices],
        )
        crossproduct = self._active_set.crossproduct.take(np.r_[(*row_slices, slice(0))], axis=1)
        explained = crossproduct.T @ (self._inverse_cholesky * self._row_ratios).T
        for j, row_slice in zip(indices, row_slices, strict=True):
            whitened_rows, explained = np.split(explained, [len(factors.rows[j])])
            yield (
                factors.grams[j] - whitened_rows @ whitened_rows.T,
                factors.scores[row_slice] - whitened_rows @ self._whitened_trait,
            )


class _SampleSpaceInverse(WoodburyInverse):
    @cached_property
    def _whitened_trait(self) -> Array:
        return self._inverse_cholesky @ self._y

    def compute_quadratic_form(self) -> float:
        return float(self._whitened_trait @ self._whitened_trait)

    def compute_residuals(self) -> Array:
        return self._whitened_trait @ self._inverse_cholesky

    def compute_active_products(self) -> tuple[Array, Array]:
        return self._compute_row_products(self._active_set.rows)

    def iter_factor_products(self, indices: Sequence[int]) -> Iterator[tuple[Array, Array]]:
        return (self._compute_row_products(self._active_set.factors.rows[j]) for j in indices)

    def _compute_row_products(self, rows: Array) -> tuple[Array, Array]:
        whitened = rows @ self._inverse_cholesky.T
        return whitened @ whitened.T, whitened @ self._whitened_trait


def _invert_lower_triangular(lower: Array) -> Array:
    """Invert by recursive halving, so that matrix products do most of the work."""
    if len(lower) <= 32:
        return np.linalg.inv(lower)
    half, out = len(lower) // 2, np.zeros_like(lower)
    out[:half, :half] = _invert_lower_triangular(lower[:half, :half])
    out[half:, half:] = _invert_lower_triangular(lower[half:, half:])
    out[half:, :half] = -out[half:, half:] @ lower[half:, :half] @ out[:half, :half]
    return out
