"""Schedule many fits on the workers: one task per fit for small data, otherwise many."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import xarray as xr
from dask.delayed import Delayed

from daskgen.dataset.genotypes import make_subset_source
from daskgen.engine.genotype_matrix import EncodedMatrix, compute_row_bytes
from daskgen.engine.resources import Workers
from daskgen.engine.tasks import (
    broadcast_value,
    compute_tasks,
    create_task,
    persist_tasks,
    show_progress,
)
from daskgen.subtypes.collapsing import SetHierarchy, build_set_partition
from daskgen.subtypes.decomposition import MAX_GRAM_SAMPLES, LbfFit, LbfModel
from daskgen.subtypes.partitions import ColumnPartition, VariantPartition, compute_passive_weights
from daskgen.typing import Array

FitFunction = Callable[..., LbfFit]  # `LbfModel.fit` with the genotypes and workers bound

MAX_SINGLE_TASK_GENOTYPES = 1 << 26  # up to this size, one task runs a whole fit
_CHUNK_VARIANTS, _CHUNK_BYTES = 1 << 13, 1 << 27


@dataclass(frozen=True, repr=False)
class PartitionPlan:
    """Genotype partitions, the builder of each, and where the fits run."""

    block_streams: list[Delayed]
    builders: list[Callable[..., ColumnPartition]]
    passive: list[Callable[..., Array]]  # for the trailing partitions, which only get loadings
    workers: Workers
    one_task_per_fit: bool

    @classmethod
    def from_variants(
        cls,
        matrix: EncodedMatrix,
        passive_matrix: EncodedMatrix | None,
        vector_count: int,
        result_bytes: int,
        n_fits: int,
    ) -> PartitionPlan:
        """Plan partitions of `matrix`, which is decomposed, and of `passive_matrix`."""
        (n_samples, n_variants), n_passive = (
            matrix.shape,
            0 if passive_matrix is None else passive_matrix.shape[1],
        )
        pass_bytes = max(
            pass_matrix.estimate_task_bytes(vector_count)
            for pass_matrix in (matrix, passive_matrix or matrix)
        )
        pass_bytes += 32 * min(n_samples, MAX_GRAM_SAMPLES) ** 2
        workers = matrix.workers.limit_threads(pass_bytes, f"A pass over {n_samples:,} samples")
        # Upper bound: the encodings of two tables total 4x the packed bytes.
        cache_bytes = n_variants * (4 * compute_row_bytes(matrix.source) + 300)
        packed_bytes = (n_variants + n_passive) * compute_row_bytes(matrix.source)
        one_task_per_fit = _is_single_task_fit(
            n_samples * (n_variants + n_passive), n_fits, workers
        )
        one_task_per_fit &= (
            pass_bytes + cache_bytes + packed_bytes + result_bytes <= workers.task_memory
        )
        available_bytes = 0.8 * (workers.memory - workers.threads * pass_bytes)
        variant_ranges = (
            [range(n_variants)]
            if one_task_per_fit
            else matrix.split_ranges(1 if cache_bytes < available_bytes else 8)
        )
        is_iterated = n_samples > MAX_GRAM_SAMPLES
        builders: list[Callable[..., ColumnPartition]] = [
            partial(
                VariantPartition,
                encoder=matrix.encoder,
                cache=is_iterated
                and cache_bytes * variant_range.stop / n_variants < available_bytes,
            )
            for variant_range in variant_ranges
        ]
        block_streams = [
            matrix.source.read_range(variant_range) for variant_range in variant_ranges
        ]
        passive: list[Callable[..., Array]] = []
        if passive_matrix is not None:
            for variant_range in (
                [range(n_passive)] if one_task_per_fit else passive_matrix.split_ranges(2)
            ):
                block_streams.append(passive_matrix.source.read_range(variant_range))
                passive.append(partial(compute_passive_weights, encoder=passive_matrix.encoder))
        return cls(block_streams, builders, passive, workers, one_task_per_fit)

    @classmethod
    def from_sets(
        cls,
        ds: xr.Dataset,
        matrix: EncodedMatrix,
        hierarchy: SetHierarchy,
        vector_count: int,
        result_bytes: int,
        n_fits: int,
    ) -> PartitionPlan:
        n_samples, workers = matrix.shape[0], matrix.workers
        dense_bytes = 8 * n_samples * hierarchy.n_sets
        # Ontology terms share genes, so each additional chunk rereads most variants.
        chunks_by_size = hierarchy.levels[0].nnz // _CHUNK_VARIANTS * (len(hierarchy.levels) == 1)
        block_streams, max_chunk_bytes = [], 0
        builders: list[Callable[..., ColumnPartition]] = []
        for rows, chunk in hierarchy.iter_chunks(
            max(workers.threads, chunks_by_size, dense_bytes // _CHUNK_BYTES)
        ):
            block_streams.append(make_subset_source(ds, rows).read_range(range(len(rows))))
            builders.append(partial(build_set_partition, hierarchy=chunk))
            chunk_bytes = (
                len(rows) * (3 * compute_row_bytes(matrix.source) + 1000)
                + 8 * n_samples * chunk.n_sets
            )
            max_chunk_bytes = max(max_chunk_bytes, chunk_bytes)
        pass_bytes = (
            matrix.estimate_task_bytes(vector_count)
            + 32 * min(n_samples, MAX_GRAM_SAMPLES) ** 2
            + max_chunk_bytes
        )
        description = f"A matrix of {hierarchy.n_sets:,} sets x {n_samples:,} samples"
        one_task_per_fit = _is_single_task_fit(n_samples * hierarchy.levels[0].nnz, n_fits, workers)
        packed_bytes = hierarchy.levels[0].nnz * compute_row_bytes(matrix.source)
        one_task_per_fit &= (
            pass_bytes + 2 * dense_bytes + packed_bytes + result_bytes <= workers.task_memory
        )
        if workers.client is None:
            workers = workers.reserve_client_memory(dense_bytes, description, "use fewer sets")
        else:
            pass_bytes += dense_bytes // workers.threads
        return cls(
            block_streams,
            builders,
            [],
            workers.limit_threads(pass_bytes, description),
            one_task_per_fit,
        )


def _is_single_task_fit(n_genotypes: int, n_fits: int, workers: Workers) -> bool:
    """Return whether each fit should be one task, which avoids a barrier after every pass."""
    return n_genotypes <= MAX_SINGLE_TASK_GENOTYPES * (32 if n_fits >= 8 * workers.threads else 1)


class FitScheduler:
    """Runs jobs, each of which takes a `FitFunction`."""

    def __init__(self, model: LbfModel, plan: PartitionPlan) -> None:
        self._model, self._plan, self._block_streams = model, plan, plan.block_streams
        # concurrent jobs
        self.concurrency = plan.workers.threads if plan.one_task_per_fit else 1
        if plan.one_task_per_fit:
            self._block_streams = persist_tasks(
                [create_task(list, blocks) for blocks in plan.block_streams], plan.workers
            )

    def run[T](self, jobs: Sequence[Callable[[FitFunction], T]], label: str | None) -> Iterator[T]:
        workers = self._plan.workers
        if self._plan.one_task_per_fit:
            broadcast_model = broadcast_value(self._model)
            tasks = [
                create_task(_run_job, broadcast_model, *self._block_streams, job=job)
                for job in jobs
            ]
            yield from compute_tasks(tasks, label, workers)
            return
        with show_progress(label, len(jobs), "fit") as bar:
            for job in jobs:
                yield job(partial(self._model.fit, self._block_streams, workers))
                if bar is not None:
                    bar.update()


def _run_job(
    model: LbfModel, *block_streams: list[Array], job: Callable[[FitFunction], Any]
) -> Any:
    return job(partial(model.fit, block_streams, None))
