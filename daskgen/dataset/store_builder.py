"""Build a store from partitions: write each to an intermediate file, then write aligned chunks."""

import uuid
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, pairwise

from dask.delayed import Delayed

from daskgen.batching import ceil_div
from daskgen.engine import checkpoint
from daskgen.engine.checkpoint import ResumableJob
from daskgen.engine.resources import get_current_workers
from daskgen.engine.tasks import broadcast_value
from daskgen.errors import InvalidInputError
from daskgen.io.location import Location, PathLike, StorageOptions
from daskgen.io.records import GenotypeHeader, VariantRecords
from daskgen.io.store.layout import StoreLayout, estimate_writer_bytes
from daskgen.io.store.partition import (
    PARTITION_FORMAT,
    DeferredCallsPartition,
    PartitionSummary,
    RecordPartition,
    read_partition,
    write_partition,
)
from daskgen.io.store.writer import ChunkSummary, finalize_store, write_variants
from daskgen.log import logger

_MAX_WRITE_TASKS = 20_000


def build_store(
    store: PathLike,
    header: GenotypeHeader,
    partitions: Sequence[RecordPartition],
    *,
    overwrite: bool = False,
    split: bool = True,
    fingerprint: str | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Write the records of `partitions` in order.

    An interrupted job with the same `fingerprint` resumes.
    """
    destination = Location.from_path(store, storage_options)
    workers = get_current_workers().limit_threads(
        estimate_writer_bytes(header), "Writing the store"
    )
    job_fingerprint = checkpoint.hash_inputs(fingerprint or uuid.uuid4().hex, PARTITION_FORMAT)
    job = ResumableJob(destination, job_fingerprint, overwrite, workers)
    files = [job.stage.scratch / str(i) for i in range(len(partitions))]
    steps = {
        f"read-{i}": partial(
            job.create_step, function=_save_partition, partition=partition, file=file, split=split
        )
        for i, (partition, file) in enumerate(zip(partitions, files, strict=True))
    }
    try:
        summaries: list[PartitionSummary] = job.run_steps(steps, "Reading")
        layout = StoreLayout.from_summaries(job.stage.group, header, summaries)
        chunk_summaries = _write_chunks(job, layout, partitions, files, summaries)
    except InvalidInputError:
        job.stage.discard()
        raise
    finalize_store(job.stage.group, layout, header, chunk_summaries)
    job.publish(layout.arrays.values())

    if n_multiallelic := sum(summary["n_multiallelic"] for summary in summaries):
        treatment = "split into one row for each ALT" if split else "kept as written"
        logger.info("%s multi-allelic records were %s.", f"{n_multiallelic:,}", treatment)
    n_variants, n_samples, _ = layout.arrays["call_genotype"].shape
    logger.info(
        f"Wrote {n_variants:,} variants x {n_samples:,} samples to {destination}, "
        f"in {layout.n_files:,} files, on {workers}."
    )


def _save_partition(partition: RecordPartition, file: Location, split: bool) -> PartitionSummary:
    return write_partition(file, partition(), split)


def _write_chunks(
    job: ResumableJob,
    layout: StoreLayout,
    partitions: Sequence[RecordPartition],
    files: list[Location],
    summaries: list[PartitionSummary],
) -> list[ChunkSummary]:
    for array in layout.arrays.values():
        array.directory.make_directory()
    genotypes = layout.arrays["call_genotype"]
    chunk_rows, n_chunks, n_variants = genotypes.chunks[0], genotypes.grid[0], genotypes.shape[0]
    starts = [0, *accumulate(summary["n_rows"] for summary in summaries)]
    chunks_per_task = max(min(n_chunks // 32, 16), ceil_div(n_chunks, _MAX_WRITE_TASKS), 1)
    broadcast_layout = broadcast_value(layout)

    def make_reader(i: int, start: int, stop: int) -> RecordPartition:
        rows, partition = range(start - starts[i], stop - starts[i]), partitions[i]
        read_saved = partial(read_partition, files[i], summaries[i]["index"], rows)
        if isinstance(partition, DeferredCallsPartition):
            return partial(_attach_deferred_calls, read_saved, partition, rows, chunk_rows)
        return read_saved

    def build_task(name: str, chunk: int) -> Delayed:
        start, stop = chunk * chunk_rows, min((chunk + chunks_per_task) * chunk_rows, n_variants)
        partition_indices = range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
        readers = [make_reader(i, start, stop) for i in partition_indices]
        return job.create_step(
            name, _write_chunk_range, broadcast_layout, chunk=chunk, readers=readers
        )

    steps = {
        f"write-{first_chunk}": partial(build_task, chunk=first_chunk)
        for first_chunk in range(0, n_chunks, chunks_per_task)
    }
    return [chunk for task_summaries in job.run_steps(steps, "Writing") for chunk in task_summaries]


def _attach_deferred_calls(
    read_saved: RecordPartition, source: DeferredCallsPartition, rows: range, chunk_rows: int
) -> Iterator[VariantRecords]:
    """Add calls to the saved sites, one chunk at a time. `rows` starts at a chunk boundary."""
    first_row = max(rows.start, 0)
    for sites in read_saved():
        chunk_boundaries = range(
            (rows.start - first_row - 1) % chunk_rows + 1, len(sites), chunk_rows
        )
        for start, stop in pairwise([0, *chunk_boundaries, len(sites)]):
            calls = source.read_calls(range(first_row + start, first_row + stop))
            yield replace(sites.slice(start, stop), calls=calls)
        first_row += len(sites)


def _write_chunk_range(
    layout: StoreLayout, chunk: int, readers: list[RecordPartition]
) -> list[ChunkSummary]:
    """Regroup the records into chunks, starting at index `chunk`, and write them."""
    chunk_rows = layout.arrays["call_genotype"].chunks[0]
    summaries: list[ChunkSummary] = []
    parts: list[VariantRecords] = []
    remaining_rows = chunk_rows
    for records in chain.from_iterable(read_records() for read_records in readers):
        while len(records) >= remaining_rows:
            summaries.append(
                write_variants(
                    layout, chunk + len(summaries), [*parts, records.slice(0, remaining_rows)]
                )
            )
            records = records.slice(remaining_rows, len(records))
            parts, remaining_rows = [], chunk_rows
        if len(records):
            parts.append(records)
            remaining_rows -= len(records)
    if parts:
        summaries.append(write_variants(layout, chunk + len(summaries), parts))
    return summaries
