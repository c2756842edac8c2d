"""Genome-wide IHT with working sets, in few genotype passes.

Each fold iterates on its own small working set, so held-out samples never select variants. A pass,
shared by all unfinished fits, confirms that no other variant would enter, or adds it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import xarray as xr

from daskgen.batching import iter_slices
from daskgen.dataset.genotypes import get_source_field, make_subset_source
from daskgen.engine import blocks
from daskgen.engine.coding import Coding
from daskgen.engine.genotype_matrix import EncodedMatrix, compute_row_bytes
from daskgen.engine.resources import get_current_workers, get_local_workers
from daskgen.engine.screening import VariantQuota, find_top_variants
from daskgen.engine.tasks import compute_tasks, create_task, show_progress
from daskgen.kernels.packed import count_words
from daskgen.prediction.columns import (
    DenseColumns,
    PackedColumns,
    WeightedGramCache,
    factorize_gram,
)
from daskgen.prediction.iht_solver import IhtProblem
from daskgen.prediction.likelihood import IhtEvaluation, IhtLikelihood
from daskgen.typing import Array

STANDARDIZED_CODING = Coding(scale=True)
_MAX_ROUNDS = 50
_MAX_VECTORS_PER_PASS = 128
_MIN_CANDIDATES = 4
_LD_PROXY_COUNT, _MAX_REFINED_VARIANTS = 8, 100  # proxies per variant; variants per fit
_PACKED_MIN_ASPECT_RATIO = 4  # above this many samples per column, columns stay packed
_MAX_COLD_START_K = 20  # a fit with a larger k is warm-started from the next smaller k
_MEMORY_HINT = "lower k"


@dataclass(frozen=True)
class SparsityConstraints:
    """The thresholding rules. Arrays are indexed by the variants of the matrix."""

    weights: Array | None
    groups: Array | None
    n_groups: int
    debias: bool

    def count_effects(self, k: int) -> int:
        return k * max(self.n_groups, 1)


@dataclass
class IhtFit:
    """A fit in progress. `effects` lists the covariates, then the fold's working set."""

    k: int
    effects: Array
    precision: Array = field(default_factory=lambda: np.empty(0))
    residuals: Array | None = None  # traits x training samples, until a pass has screened them
    monitored_groups: list[int] = field(default_factory=list)
    is_stale: bool = True  # the working set gained a variant that may enter this fit
    converged: bool = False


@dataclass
class IhtFold:
    training_mask: Array  # a mask over the samples
    variants: Array = field(default_factory=lambda: np.empty(0, np.int64))  # the working set
    fits: dict[int, IhtFit] = field(default_factory=dict)
    is_exhaustive: bool = False
    gram: Array = field(default_factory=lambda: np.empty((0, 0)))  # of linear traits and columns

    @cached_property
    def subset(self) -> blocks.BlockSampleSelector:
        return blocks.BlockSampleSelector(self.training_mask)

    def add_variants(self, index_lists: list[Array]) -> None:
        new_variants = np.setdiff1d(np.concatenate(index_lists), self.variants)
        self.variants = np.concatenate([self.variants, new_variants])


class WorkingSetSearch:
    """Runs IHT fits on the standardized genotypes of the variants of `ds` at `rows`."""

    def __init__(
        self,
        ds: xr.Dataset,
        rows: Array,
        matrix: EncodedMatrix,
        likelihood: IhtLikelihood,
        covariates: Array,
        constraints: SparsityConstraints,
    ) -> None:
        self.ds, self.rows, self.matrix = ds, rows, matrix
        self.likelihood, self.covariates, self.constraints = likelihood, covariates, constraints
        self.n_passes = 0
        self._packed: dict[int, Array] = {}
        self._vector_count, self._reserved_bytes = _MAX_VECTORS_PER_PASS, 0
        self._column_bytes = 8 * matrix.shape[0]

    def reserve_memory(self, n_folds: int, n_fits: int, k: int) -> None:
        """Reserve memory for `n_fits` fits per fold, and cache genotypes in the remainder."""
        matrix, n_traits = self.matrix, len(self.likelihood.y)
        n_vectors, n_columns = (
            n_folds * n_fits * n_traits,
            8 * self.constraints.count_effects(k) + 100,
        )
        while (
            self._vector_count > 8
            and matrix.estimate_task_bytes(self._vector_count) > matrix.workers.task_memory / 4
        ):
            self._vector_count //= 2
        min_bytes = self._estimate_resident_bytes(
            n_vectors, n_folds * n_columns
        ) + self._estimate_task_bytes(n_columns, k)
        preferred_bytes = min_bytes + self._estimate_task_bytes(2 * n_columns, k) * min(
            get_local_workers().threads, n_folds
        )
        self._reserved_bytes = max(
            min_bytes, min(preferred_bytes, matrix.workers.client_memory // 2)
        )
        matrix.reserve_client_memory(
            self._reserved_bytes, f"IHT of {matrix.shape[0]:,} samples with k = {k}", _MEMORY_HINT
        )
        matrix.cache_batches(min(self._vector_count, n_vectors))

    def _estimate_resident_bytes(self, n_vectors: int, n_columns: int) -> int:
        vectors = n_vectors + 2 * min(n_vectors, self._vector_count) + len(self.covariates)
        return vectors * self._column_bytes + n_columns * compute_row_bytes(self.matrix.source)

    def _estimate_task_bytes(self, n_columns: int, k: int) -> int:
        n_extra_vectors = (
            4 * len(self.covariates)
            + 3 * self.constraints.count_effects(k)
            + 24 * len(self.likelihood.y)
        )
        # refinement copies every column
        n_copies = 2 if self.constraints.count_effects(k) <= _MAX_REFINED_VARIANTS else 1
        # two packed copies: of all samples, and of the fold's samples
        packed_bytes = 2 * n_columns * compute_row_bytes(self.matrix.source)
        return (n_copies * n_columns + n_extra_vectors) * self._column_bytes + packed_bytes

    def fit(self, folds: Sequence[IhtFold], ks: Sequence[int]) -> None:
        """Fit each of `ks` in every fold."""
        family, y = self.likelihood.family, self.likelihood.y
        for fold in folds:
            if 0 not in fold.fits:
                start = np.zeros((len(y), len(self.covariates)))
                start[:, 0] = family.apply_link(y[:, fold.training_mask].mean(axis=1))
                fold.fits[0] = IhtFit(0, start)
        # Fit the largest k first: its passes use few vectors and find most variants of the others.
        with show_progress("IHT", None, "pass") as bar:
            for stage in ([], [max(ks)], ks):
                for fold in folds:
                    null_effects = fold.fits[0].effects
                    fold.fits |= {k: IhtFit(k, null_effects) for k in stage if k not in fold.fits}
                candidate_count = (
                    2 * self.constraints.count_effects(max(ks)) + 8
                    if len(stage) < 2
                    else _MIN_CANDIDATES
                )
                for _ in self._iter_passes(folds, candidate_count, max(ks)):
                    if bar is not None:
                        bar.update()

    def refine_support(self, fold: IhtFold, k: int) -> None:
        """Refit with the variants in highest LD with the fit's variants as swap candidates."""
        fit = fold.fits[k]
        active_variants = fold.variants[
            np.flatnonzero(fit.effects[:, len(self.covariates) :].any(axis=0))
        ]
        if not (
            self.constraints.debias
            and self.constraints.groups is None
            and len(active_variants) <= _MAX_REFINED_VARIANTS
        ):
            return
        for batch in iter_slices(len(active_variants), self._vector_count):
            columns = self.select_columns(active_variants[batch], fold)
            vectors = columns.to_dense().values[len(self.covariates) :].T
            fold.add_variants(
                find_top_variants(
                    self.matrix, vectors, [VariantQuota(1 + _LD_PROXY_COUNT)] * vectors.shape[1]
                )
            )
            self.n_passes += 1
        self._load_genotypes(fold.variants)
        fold.is_exhaustive = fit.is_stale = True
        self.fit([fold], [k])

    def _iter_passes(
        self, folds: Sequence[IhtFold], candidate_count: int, max_k: int
    ) -> Iterator[None]:
        for _ in range(_MAX_ROUNDS):
            self._solve_folds([f for f in folds if any(fit.is_stale for fit in f.fits.values())])
            pending_fits = [
                (fold, fit)
                for fold in folds
                for fit in fold.fits.values()
                if fit.residuals is not None
            ]
            if not pending_fits or max_k == 0:
                return
            working_sets = {id(fold): fold.variants for fold in folds}
            for batch in iter_slices(
                len(pending_fits), self._vector_count // len(self.likelihood.y)
            ):
                self._screen_variants(pending_fits[batch], working_sets, candidate_count, max_k)
                yield
            self._load_genotypes(np.concatenate([fold.variants for fold in folds]))
        for _, fit in pending_fits:
            fit.converged, fit.is_stale = fit.converged and not fit.is_stale, False

    def _screen_variants(
        self,
        fits: list[tuple[IhtFold, IhtFit]],
        working_sets: dict[int, Array],
        candidate_count: int,
        max_k: int,
    ) -> None:
        constraints, n_traits = self.constraints, len(self.likelihood.y)
        vectors, quotas = np.zeros((len(fits), n_traits, self.matrix.shape[0]), np.float32), []
        for vector, (fold, fit) in zip(vectors, fits, strict=True):
            for row, residuals in zip(vector, np.asarray(fit.residuals), strict=True):
                row[fold.training_mask] = residuals
            fit.residuals = None
            per_group = 0 if constraints.groups is None else 2 * (fit.k or max_k)
            quotas += [
                VariantQuota(
                    max(candidate_count, constraints.count_effects(per_group)),
                    per_group,
                    fit.monitored_groups,
                )
            ] * n_traits
        columns = vectors.reshape(len(quotas), -1).T
        candidates = find_top_variants(
            self.matrix, columns, quotas, constraints.weights, constraints.groups
        )
        self.n_passes += 1
        for i, (fold, fit) in enumerate(fits):
            index_lists = candidates[i * n_traits : (i + 1) * n_traits]
            # Without groups, a variant can enter only if the top-ranked inactive variant does.
            top_candidates = np.concatenate(
                [rows[: None if constraints.n_groups else 1] for rows in index_lists]
            )
            fit.is_stale = fit.k > 0 and not np.isin(top_candidates, working_sets[id(fold)]).all()
            fold.add_variants(index_lists)

    def _load_genotypes(self, variants: Array) -> None:
        """Read the genotypes of those `variants` that are not yet cached."""
        new_variants = np.setdiff1d(variants, list(self._packed))
        if len(new_variants):
            source = make_subset_source(
                self.ds, self.rows[new_variants], get_source_field(self.matrix.source)
            )
            packed = EncodedMatrix(source, STANDARDIZED_CODING, get_current_workers()).map_batches(
                _copy_packed_rows
            )
            self._packed.update(zip(new_variants.tolist(), packed, strict=True))

    def _solve_folds(self, folds: list[IhtFold]) -> None:
        if not folds:
            return
        n_vectors = sum(len(fold.fits) for fold in folds) * len(self.likelihood.y)
        resident_bytes = self._estimate_resident_bytes(n_vectors, len(self._packed))
        resident_bytes += sum(fold.gram.nbytes for fold in folds)
        task_bytes = max(
            self._estimate_task_bytes(len(fold.variants), max(fold.fits)) for fold in folds
        )
        if resident_bytes + task_bytes > self._reserved_bytes:
            self.matrix.reserve_client_memory(
                resident_bytes + task_bytes - self._reserved_bytes,
                "IHT's working set",
                _MEMORY_HINT,
            )
            self._reserved_bytes = resident_bytes + task_bytes
        if len(folds) == 1:  # run on this thread, which can parallelize its products
            self._solve_fold(folds[0])
            return
        workers = get_local_workers()
        workers = workers.reserve_client_memory(
            workers.memory - (self._reserved_bytes - resident_bytes), "IHT", _MEMORY_HINT
        )
        tasks = [create_task(self._solve_fold, fold=fold) for fold in folds]
        compute_tasks(tasks, None, workers.limit_threads(task_bytes, "IHT's working set"))

    def _solve_fold(self, fold: IhtFold) -> None:
        n_traits, n_samples = len(self.likelihood.y), int(fold.training_mask.sum())
        is_tall = n_samples > _PACKED_MIN_ASPECT_RATIO * (
            n_traits + len(self.covariates) + len(fold.variants)
        )
        columns = self.select_columns(fold.variants, fold)
        if is_tall and self.likelihood.family.name == "linear":
            self._solve_from_gram(fold, columns)
            return
        stays_packed = is_tall and not blocks.is_dosage_block(columns.packed)
        problem = self.build_problem(fold, 0, columns if stays_packed else columns.to_dense())
        for fit, evaluation in self._iter_changed_fits(fold, problem):
            fit.residuals = (evaluation.residuals / evaluation.scales).astype(np.float32)

    def _solve_from_gram(self, fold: IhtFold, columns: PackedColumns) -> None:
        """Solve linear fits from the Gram matrix of traits and columns, a sufficient statistic."""
        traits = self.likelihood.select_samples(fold.training_mask).y
        n_traits, n_samples = traits.shape
        columns = replace(columns, dense=np.vstack([traits, columns.dense]))
        fold.gram = columns.extend_gram(fold.gram)
        y, x = np.split(factorize_gram(fold.gram), [n_traits])
        likelihood = replace(self.likelihood, y=y, original_sample_count=n_samples)
        problem = replace(self.build_problem(fold, 0, DenseColumns(x)), likelihood=likelihood)
        if changed_fits := list(self._iter_changed_fits(fold, problem)):
            factors = [
                evaluation.precision
                / evaluation.scales
                @ np.hstack([np.eye(n_traits), -fit.effects])
                for fit, evaluation in changed_fits
            ]
            residuals = np.split(
                _combine_nonzero_columns(columns, np.vstack(factors)), len(changed_fits)
            )
            for (fit, _), fit_residuals in zip(changed_fits, residuals, strict=True):
                fit.residuals = fit_residuals.astype(np.float32)

    def _iter_changed_fits(
        self, fold: IhtFold, template: IhtProblem
    ) -> Iterator[tuple[IhtFit, IhtEvaluation]]:
        """Solve the stale fits, and yield those that need another screening pass."""
        for previous_fit, fit in pairwise(fold.fits[k] for k in [0, *sorted(fold.fits)]):
            if not fit.is_stale:
                continue
            if fit.k > _MAX_COLD_START_K and not fit.precision.size:
                fit.effects = previous_fit.effects
            problem, start = (
                replace(template, k=fit.k),
                pad_effects(fit.effects, len(template.columns)),
            )
            state, fit.converged = problem.solve(start, self.constraints.debias)
            monitored_groups = problem.find_top_groups(state) if fit.k else []
            has_changed = ((state.effects != 0) != (start != 0)).any() or not fit.precision.size
            has_changed |= not set(monitored_groups) <= set(fit.monitored_groups)
            fit.effects, fit.precision = state.effects, state.evaluation.precision
            fit.monitored_groups, fit.is_stale = monitored_groups, False
            if has_changed:
                yield fit, state.evaluation

    def build_problem(
        self, fold: IhtFold, k: int, columns: DenseColumns | PackedColumns
    ) -> IhtProblem:
        constraints, variants = self.constraints, fold.variants
        return IhtProblem(
            self.likelihood.select_samples(fold.training_mask),
            WeightedGramCache(columns),
            len(self.covariates),
            k,
            np.ones(len(variants))
            if constraints.weights is None
            else constraints.weights[variants],
            None if constraints.groups is None else constraints.groups[variants],
            constraints.n_groups,
            fold.is_exhaustive,
        )

    def select_columns(self, variants: Array, fold: IhtFold) -> PackedColumns:
        """Return the covariates followed by `variants`, in the fold's training samples."""
        dense = self.covariates.compress(fold.training_mask, axis=1)
        if not len(variants):
            return PackedColumns(
                dense, np.empty((0, count_words(dense.shape[1])), np.int64), np.empty((0, 4))
            )
        packed = np.array([self._packed[row] for row in variants.tolist()])
        values = STANDARDIZED_CODING(blocks.count_codes(packed, len(fold.training_mask)))
        return PackedColumns(dense, fold.subset(packed), values)

    def compute_held_out_losses(self, folds: Sequence[IhtFold], ks: Sequence[int]) -> Array:
        """Return the loss of each sample, for each k, under the fit that held that sample out."""
        losses = np.empty((len(ks), self.matrix.shape[0]))
        for fold in folds:
            likelihood = self.likelihood.select_samples(~fold.training_mask)
            columns = self.select_columns(fold.variants, IhtFold(~fold.training_mask))
            fits = [fold.fits[k] for k in ks]
            effects = np.vstack([pad_effects(fit.effects, len(columns)) for fit in fits])
            predictors = np.split(_combine_nonzero_columns(columns, effects), len(fits))
            for row, fit, predictor in zip(losses, fits, predictors, strict=True):
                row[~fold.training_mask] = likelihood.compute_losses(predictor, fit.precision)
        return losses


def pad_effects(effects: Array, n_columns: int) -> Array:
    """Pad `effects` with zeros for the variants since added to the working set."""
    return np.pad(effects, [(0, 0), (0, n_columns - effects.shape[1])])


def _combine_nonzero_columns(columns: PackedColumns, factors: Array) -> Array:
    nonzero_indices = np.flatnonzero(factors.any(axis=0))
    return columns.take(nonzero_indices).combine_columns(factors[:, nonzero_indices])


def _copy_packed_rows(packed: Array, _: Array) -> Array:
    return packed.copy()  # a view would keep its whole block alive
