"""The null-model interface of the scan, and linear algebra shared by its implementations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar, Protocol

import numpy as np

from daskgen.engine.encoding import AnyBatch
from daskgen.linalg.orthonormal import orthonormalize_columns
from daskgen.typing import Array

_COLLINEARITY_TOLERANCE = 1e-8  # minimum fraction of a variant's variance unexplained by covariates


class VariantStatus(IntEnum):
    """The outcome of testing one variant against one trait."""

    TESTED = 0
    REFITTED = 1
    REFIT_FAILED = 2
    NO_CALLS = 3
    LOW_MAC = 4
    COLLINEAR = 5


@dataclass(frozen=True)
class GenotypeBatch:
    """A batch in the kernels' input formats, for models that need more than the products."""

    packed: Array
    values: Array
    encoded_batch: AnyBatch


@dataclass(frozen=True)
class VariantBatch:
    """A batch of centered genotypes g: the input of a null model's test."""

    products: Array  # g @ vectors
    squares: Array  # g**2 @ weights; g @ g if the model has no weights
    unpack: Callable[[Array], Array]  # maps row indices to their g
    genotypes: GenotypeBatch


class NullModel(Protocol):
    """Traits fitted on covariates in one sample set."""

    outputs: ClassVar[tuple[str, ...]]  # in addition to "status"
    n_limbs: ClassVar[int]  # the precision of the products, in units of 15 bits

    @property
    def traits(self) -> tuple[str, ...]: ...

    @property
    def vectors(self) -> Array: ...

    @property
    def weights(self) -> Array | None: ...

    def test(self, variants: VariantBatch) -> dict[str, Array]:
        """Return each output as variants x traits."""


@dataclass(frozen=True)
class FamilyOptions:
    family: str
    link: str
    saddlepoint: bool
    refit_below: float
    interaction: str | None
    robust: bool
    variance_weights: bool = True


def build_orthonormal_basis(covariates: Array) -> Array:
    """Return orthonormal columns that span `covariates`; the first is constant."""
    centered = covariates - covariates.mean(axis=0)
    centered[:, 0] = 1
    return orthonormalize_columns(centered)


def build_predictors(covariates: Array) -> Array:
    """Return orthogonal rows of unit mean square that span `covariates`; the first is all ones."""
    columns = np.ascontiguousarray(build_orthonormal_basis(covariates).T) * np.sqrt(len(covariates))
    columns[0] = 1
    return columns


def iter_augmented_predictors(
    columns: Array, variants: VariantBatch, rows: Array
) -> Iterator[tuple[int, Array]]:
    """Yield each of `rows` and `columns` with that variant appended. The buffer is reused."""
    augmented = np.pad(columns, ((0, 1), (0, 0))) if len(rows) else columns
    for row in rows.tolist():
        augmented[-1] = variants.unpack(np.array([row]))[0]
        yield row, augmented


def compute_residual_variance(squares: Array, explained: Array) -> tuple[Array, Array]:
    """Return the variance unexplained by the covariates (NaN if collinear) and the status."""
    variance = squares - np.einsum("ij,ij->i", explained, explained)
    is_testable = variance > _COLLINEARITY_TOLERANCE * squares
    status = np.where(is_testable, VariantStatus.TESTED, VariantStatus.COLLINEAR)
    return np.where(is_testable, variance, np.nan), status
