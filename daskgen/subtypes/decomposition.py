"""Decompose the log Bayes factor matrix under one labeling of the samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import linalg

from daskgen.engine.blas import limit_blas_threads
from daskgen.engine.resources import Workers
from daskgen.engine.tasks import (
    broadcast_value,
    compute_tasks,
    create_task,
    persist_tasks,
    sum_pairwise,
)
from daskgen.errors import DaskgenError
from daskgen.kernels.products import EXACT_LIMBS
from daskgen.popgen.ancestry_components import compute_covariate_basis, residualize_columns
from daskgen.popgen.svd import find_genotype_eigenpairs
from daskgen.subtypes.bayes_factors import UNKNOWN, LbfOptions
from daskgen.subtypes.inputs import LbfVariable
from daskgen.subtypes.partitions import ColumnPartition, DensePartition
from daskgen.typing import Array

MAX_GRAM_SAMPLES = 1000  # up to this count, forming ZZ' is faster than Lanczos
_UNREFINED_MIN_TOLERANCE = 1e-2  # from here, 15-bit results need no refinement


@dataclass(frozen=True, repr=False)
class LbfFit:
    """The components of the labeled samples. Components beyond the matrix's rank are zero."""

    vectors: Array  # fitted samples x components, of unit length
    values: Array  # the eigenvalues of ZZ'
    marker: Array  # the marker's loadings
    n_columns: int  # non-constant columns
    sum_of_squares: float  # after the covariates, if the fit was projected
    loadings: Array | None  # of the partitions in order, then of the variables
    projected_scores: Array | None  # the scores of the unlabeled samples

    @property
    def scores(self) -> Array:
        return self.vectors * np.sqrt(self.values)

    @property
    def statistics(self) -> Array:
        """The loadings, with their projection on the marker's loadings as a last column."""
        assert self.loadings is not None
        direction = self.marker / (np.linalg.norm(self.marker) or 1)
        return np.column_stack([self.loadings, self.loadings @ direction])


class _PartitionedMatrix:
    """The column partitions of one matrix, held in this task or persisted on the workers."""

    def __init__(
        self, model: LbfModel, block_streams: Sequence[Any], labels: Array, workers: Workers | None
    ) -> None:
        self._workers, count = workers, len(model.builders)
        self._options = options = {"labels": labels, "lbf_options": model.lbf_options}
        self._passive = list(zip(model.passive, block_streams[count:], strict=True))
        pairs = zip(model.builders, block_streams[:count], strict=True)
        self._partitions: list[Any]
        if workers is None:
            self._partitions = [build(blocks, **options) for build, blocks in pairs]
        else:
            self._partitions = persist_tasks(
                [create_task(build, blocks, **options) for build, blocks in pairs], workers
            )

    def _build_tasks(self, method: str, arguments: tuple[Any, ...]) -> list[Any]:
        broadcast_values = broadcast_value(arguments)
        return [
            create_task(_call_method, partition, broadcast_values, method=method)
            for partition in self._partitions
        ]

    def compute_weights(self, vectors: Array, n_limbs: int) -> list[Array]:
        """Return `Z.T @ vectors` for each active partition, then each passive one."""
        options: dict[str, Any] = {**self._options, "n_limbs": n_limbs}
        if self._workers is None:
            active_weights = [
                partition.compute_weights(vectors, n_limbs) for partition in self._partitions
            ]
            return active_weights + [
                compute_passive(blocks, vectors, **options)
                for compute_passive, blocks in self._passive
            ]
        broadcast_values = broadcast_value(vectors)
        tasks = [
            create_task(compute_passive, blocks, broadcast_values, **options)
            for compute_passive, blocks in self._passive
        ]
        return compute_tasks(
            self._build_tasks("compute_weights", (vectors, n_limbs)) + tasks, None, self._workers
        )

    def sum_method_results(self, method: str, *arguments: Any) -> Array:
        if self._workers is None:
            return reduce(
                np.add,
                (_call_method(partition, arguments, method) for partition in self._partitions),
            )
        return compute_tasks(
            [sum_pairwise(self._build_tasks(method, arguments))], None, self._workers
        )[0]


def _call_method(partition: ColumnPartition, arguments: tuple[Any, ...], method: str) -> Array:
    return getattr(partition, method)(*arguments)


@dataclass(frozen=True, repr=False)
class LbfModel:
    """All inputs of the decomposition except the genotypes and the labels."""

    builders: Sequence[Callable[..., ColumnPartition]]  # one per decomposed genotype partition
    passive: Sequence[Callable[..., Array]]  # one per passive partition, which only gets loadings
    variables: Sequence[LbfVariable]
    covariates: Array  # samples x columns, regressed out of every column of Z
    lbf_options: LbfOptions
    has_marker: bool
    n_components: int
    use_low_precision: bool
    seed: int

    def fit(
        self,
        block_streams: Sequence[Any],
        workers: Workers | None,
        labels: Array,
        *,
        tolerance: float,
        loadings: bool,
        project: bool,
    ) -> LbfFit:
        """Estimate the factors from `labels` and decompose them; locally if `workers` is None."""
        with limit_blas_threads():
            partitions, fit_mask = (
                _PartitionedMatrix(self, block_streams, labels, workers),
                labels != UNKNOWN,
            )
            basis, unlabeled_coordinates = compute_covariate_basis(self.covariates, fit_mask)
            marker = self.lbf_options.build_marker(labels, basis)
            columns = [
                self.lbf_options.compute_variable_factors(
                    variable.values, variable.distribution, labels
                )
                for variable in self.variables
            ]
            dense = DensePartition.from_factors(
                np.array([*columns, marker * self.has_marker]), labels, self.lbf_options
            )
            n_columns, squares = (
                partitions.sum_method_results("compute_totals") + dense.compute_totals()
            )
            if n_columns == self.has_marker and loadings and project:
                raise DaskgenError(
                    "No variant, set or variable differs between cases and controls, among those "
                    f"with a minor allele frequency of {self.lbf_options.min_maf:g} or more. Lower "
                    "min_maf (--min-maf), or select more variants."
                )
            is_unrefined = (
                self.use_low_precision
                and tolerance >= _UNREFINED_MIN_TOLERANCE
                and fit_mask.sum() > MAX_GRAM_SAMPLES
            )
            n_limbs = 1 if is_unrefined else EXACT_LIMBS
            values, vectors = self._decompose(partitions, dense, basis, tolerance, n_limbs)
            values = values * (values > 1e-12 * values[0])
            vectors = _orient_vectors(vectors, marker[fit_mask]) * (values > 0)

            scaled_vectors, column_loadings, projected_scores = (
                vectors / np.sqrt(len(vectors) - 1),
                None,
                None,
            )
            if loadings:
                variable_loadings = dense.compute_weights(scaled_vectors, n_limbs)[:-1]
                column_loadings = np.vstack(
                    [*partitions.compute_weights(scaled_vectors, n_limbs), variable_loadings]
                )
            basis_images = basis
            if project and basis.shape[1]:
                basis_images = _apply_gram(partitions, dense, basis, n_limbs)
                squares -= np.vdot(basis, basis_images)
            if project and not fit_mask.all():
                inverse = vectors / np.sqrt(np.where(values > 0, values, 1))
                projected_scores = (
                    partitions.sum_method_results("project_unlabeled", inverse, n_limbs)
                    + dense.project_unlabeled(inverse, n_limbs)
                    - unlabeled_coordinates @ (basis_images.T @ inverse)
                )
        return LbfFit(
            vectors,
            values,
            marker[fit_mask] @ scaled_vectors,
            int(n_columns),
            squares,
            column_loadings,
            projected_scores,
        )

    def _decompose(
        self,
        partitions: _PartitionedMatrix,
        dense: DensePartition,
        basis: Array,
        tolerance: float,
        n_limbs: int,
    ) -> tuple[Array, Array]:
        """Return the leading eigenpairs of ZZ', with `basis` regressed out of Z."""
        size, k = dense.labeled_values.shape[1], self.n_components
        if size <= MAX_GRAM_SAMPLES:
            gram = partitions.sum_method_results("compute_gram") + dense.compute_gram()
            gram = residualize_columns(residualize_columns(gram, basis).T, basis)
            values, vectors = linalg.eigh(gram, subset_by_index=(size - k, size - 1))
            return values[::-1], vectors[:, ::-1]

        def apply_gram(vectors: Array, n_limbs: int) -> Array:
            products = _apply_gram(partitions, dense, residualize_columns(vectors, basis), n_limbs)
            return residualize_columns(products, basis)

        eigenpairs = find_genotype_eigenpairs(
            partial(apply_gram, n_limbs=n_limbs),
            size,
            k,
            tolerance=tolerance,
            seed=self.seed,
            allow_low_precision=self.use_low_precision and n_limbs > 1,
        )
        return eigenpairs.values, residualize_columns(eigenpairs.vectors, basis)


def _apply_gram(
    partitions: _PartitionedMatrix, dense: DensePartition, vectors: Array, n_limbs: int
) -> Array:
    products = partitions.sum_method_results("apply_gram", vectors, n_limbs)
    return products + dense.apply_gram(vectors, n_limbs)


def _orient_vectors(vectors: Array, marker: Array) -> Array:
    """Orient each vector toward the cases or, if orthogonal to `marker`, by a large entry."""
    cosines, magnitudes = marker @ vectors / np.linalg.norm(marker), np.abs(vectors)
    leading_entries = vectors[
        (magnitudes > 0.37 * magnitudes.max(axis=0)).argmax(axis=0), range(len(cosines))
    ]
    return vectors * np.sign(np.where(np.abs(cosines) > 1e-9, cosines, leading_entries))
