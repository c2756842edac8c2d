"""The samples x variants matrix of encoded genotypes, and the task graphs that operate on it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial, reduce
from itertools import pairwise

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from daskgen import config
from daskgen.batching import ceil_div
from daskgen.engine.blocks import count_codes, is_dosage_block, sum_squares
from daskgen.engine.coding import CodingFunction, compute_alt_frequency
from daskgen.engine.encoding import (
    AnyBatch,
    EncodedBatch,
    EncodingPlan,
    ProductAccumulator,
    TransposedProduct,
)
from daskgen.engine.gpu_encoding import GpuBatch, query_gpu_task_memory
from daskgen.engine.resources import Workers
from daskgen.engine.sources import GenotypeSource, compute_block_row_bytes, iter_batches
from daskgen.engine.tasks import (
    broadcast_value,
    compute_tasks,
    create_task,
    persist_tasks,
    sum_pairwise,
)
from daskgen.errors import DaskgenError
from daskgen.kernels.products import EXACT_LIMBS
from daskgen.kernels.register_tiles import HAS_INTEGER_DOT
from daskgen.typing import Array

BATCH_BYTES = 1 << 23
GPU_BATCH_BYTES = 1 << 25
_GPU_CACHED_BATCH_BYTES = 1 << 28
MAX_BATCH_ROWS = 1 << 14
_FAST_KERNEL_MIN_GENOTYPES = 1 << 24  # below this, BLAS is as fast as loading the kernels
_RANGE_BYTES = 1 << 29  # of packed genotypes: a few seconds of products
_MAX_DIRECT_BYTES = 1 << 24  # of vectors that the client sends and sums itself
_MAX_RANGES = 10_000
_STEP_BYTES = 1 << 26


@dataclass(frozen=True)
class VariantTotals:
    """Sums over the variants that a coding includes."""

    n_variants: int = 0
    heterozygosity: float = 0.0  # 2p(1 - p)
    sum_of_squares: float = 0.0  # of the values

    def __add__(self, other: VariantTotals) -> VariantTotals:
        return VariantTotals(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Encoder:
    """Converts packed blocks to encoded batches, inside a task."""

    coding: CodingFunction
    n_samples: int
    use_fast_kernels: bool
    batch_rows: int
    gpu: bool = False

    def encode_batch(self, packed: Array, counts: Array, values: Array) -> AnyBatch:
        # Dosages take longer to transfer to the GPU than to multiply.
        if self.gpu and not is_dosage_block(packed):
            return GpuBatch(packed, counts, values)
        return EncodedBatch.from_packed(
            EncodingPlan.from_values(counts, values, self.use_fast_kernels), packed, counts
        )

    def iter_encoded(self, blocks: Iterable[Array]) -> Iterator[AnyBatch]:
        """Yield encoded batches with a row for every variant, including the excluded ones."""
        for packed in iter_batches(blocks, self.batch_rows):
            counts = count_codes(packed, self.n_samples)
            yield self.encode_batch(packed, counts, self.coding(counts))

    def iter_included(
        self, blocks: Iterable[Array]
    ) -> Iterator[tuple[Array, Array, Array, VariantTotals]]:
        """Yield packed rows, counts, values and totals of the variants that the coding includes."""
        for packed in iter_batches(blocks, self.batch_rows):
            counts = count_codes(packed, self.n_samples)
            values = self.coding(counts)
            is_included = ~np.isnan(values[:, 0])
            if not is_included.all():
                packed, counts, values = (
                    packed[is_included],
                    counts[is_included],
                    values[is_included],
                )
            if len(packed):
                frequency = compute_alt_frequency(counts)
                squares = sum_squares(packed, counts, values).sum()
                totals = VariantTotals(
                    len(packed), 2 * np.nansum(frequency * (1 - frequency)), squares
                )
                yield packed, counts, values, totals

    def iter_included_encoded(
        self, blocks: Iterable[Array]
    ) -> Iterator[tuple[AnyBatch, VariantTotals]]:
        for packed, counts, values, totals in self.iter_included(blocks):
            yield self.encode_batch(packed, counts, values), totals

    def iter_grouped_encoded(
        self, blocks: Iterable[Array], groups: Array | None
    ) -> Iterator[tuple[int, AnyBatch, VariantTotals]]:
        """Yield as `iter_included_encoded`, with each batch inside one of `groups`."""
        for index, packed in enumerate(iter_batches(blocks, self.batch_rows)):
            batch_groups = np.zeros(1, int) if groups is None else groups[index * self.batch_rows :]
            unique_groups = np.unique(batch_groups := batch_groups[: len(packed)]).tolist()
            for group in unique_groups:
                group_block = packed if len(unique_groups) == 1 else packed[batch_groups == group]
                for batch, totals in self.iter_included_encoded([group_block]):
                    yield group, batch, totals


@dataclass(frozen=True, repr=False)
class EncodedRange:
    """The encoded batches of one variant range, cached in worker memory."""

    batches: list[AnyBatch]
    groups: list[int]  # of each batch
    totals: VariantTotals
    nbytes: int

    def __sizeof__(self) -> int:
        return self.nbytes if self.batches else 0


def should_use_fast_kernels(source: GenotypeSource) -> bool:
    setting = config.KERNELS.get()
    is_large = source.n_variants * source.n_samples >= _FAST_KERNEL_MIN_GENOTYPES
    return setting == "fast" or (setting == "auto" and HAS_INTEGER_DOT and is_large)


def is_gpu_enabled() -> bool:
    setting = config.GPU.get()
    if setting not in (False, True):
        raise DaskgenError(f"daskgen.gpu must be True or False; got {setting!r}.")
    return bool(setting)


def compute_row_bytes(source: GenotypeSource) -> int:
    return compute_block_row_bytes(source.n_samples, source.has_dosages)


def choose_batch_rows(source: GenotypeSource, gpu: bool = False) -> int:
    """Choose a power of two that depends only on the shape and gives many batches."""
    batch_bytes, min_rows = (4 * BATCH_BYTES, 8) if source.has_dosages else (BATCH_BYTES, 256)
    batch_bytes = GPU_BATCH_BYTES if gpu else batch_bytes
    rows = min(batch_bytes // compute_row_bytes(source), MAX_BATCH_ROWS)
    rows = max(min(rows, source.n_variants // 32), min(rows, 512), min(min_rows, MAX_BATCH_ROWS))
    return 1 << (rows.bit_length() - 1)


def split_variant_ranges(
    source: GenotypeSource, workers: Workers, alignment: int, n_ranges: int
) -> list[range]:
    """Split the variants at multiples of `alignment`, into `n_ranges` or more if possible."""
    n_units = ceil_div(source.n_variants, alignment)
    if not source.is_streaming:  # all blocks of a range are in memory at once
        n_ranges = max(
            n_ranges,
            ceil_div(source.n_variants * compute_row_bytes(source), workers.task_memory // 8),
        )
    n_ranges = min(n_ranges, n_units)
    edges = [
        min(i * n_units // n_ranges * alignment, source.n_variants) for i in range(n_ranges + 1)
    ]
    return [range(*edge) for edge in pairwise(edges)]


class EncodedMatrix:
    """Encoded genotypes, samples x variants. Variants that the coding excludes are zero."""

    def __init__(self, source: GenotypeSource, coding: CodingFunction, workers: Workers) -> None:
        self.source, self.workers = source, workers
        self.shape = source.n_samples, source.n_variants
        use_fast_kernels, gpu = should_use_fast_kernels(source), is_gpu_enabled()
        self.encoder = Encoder(
            coding, source.n_samples, use_fast_kernels, choose_batch_rows(source, gpu), gpu
        )
        self._cached_tasks: list[Delayed] = []
        self._cached_ranges: list[range] = []

    def reserve_client_memory(self, byte_count: int, description: str, hint: str) -> None:
        """Reserve `byte_count` bytes of client memory for a result, or raise DaskgenError."""
        self.workers = self.workers.reserve_client_memory(byte_count, description, hint)

    @property
    def fits_in_memory(self) -> bool:
        return self.shape[1] * compute_row_bytes(self.source) < self.workers.memory / 2

    def estimate_task_bytes(self, n_vectors: int) -> int:
        """Estimate the memory of a task with one batch and `n_vectors` sample vectors."""
        batch_bytes = self.encoder.batch_rows * (
            5 * compute_row_bytes(self.source) + 40 * n_vectors + 200
        )
        return self.source.read_buffer_bytes + batch_bytes + 48 * n_vectors * self.shape[0]

    def limit_workers(self, n_vectors: int) -> Workers:
        description = f"A pass over {self.shape[0]:,} samples"
        return self.workers.limit_threads(self.estimate_task_bytes(n_vectors), description)

    def split_ranges(self, per_thread: int = 1) -> list[range]:
        """Split the variants into ranges for tasks: at least `per_thread` for each thread."""
        threads = self.workers.threads
        min_per_thread = ceil_div(
            self.shape[1] * compute_row_bytes(self.source), _RANGE_BYTES * threads
        )
        n_ranges = min(threads * max(per_thread, min_per_thread), max(_MAX_RANGES, threads))
        return split_variant_ranges(self.source, self.workers, self.encoder.batch_rows, n_ranges)

    def choose_step_rows(self, result_bytes: int) -> int:
        """Choose the variants per step of a resumable job, given `result_bytes` per variant."""
        batch_rows = self.encoder.batch_rows
        max_range_rows = len(max(self.split_ranges(max(16 // self.workers.threads, 4)), key=len))
        max_fitting_rows = min(_STEP_BYTES, self.workers.task_memory // 8) // result_bytes
        return batch_rows * max(
            min(ceil_div(max_range_rows, batch_rows), max_fitting_rows // batch_rows), 1
        )

    def map_batches(
        self, function: Callable[[Array, Array], Array], label: str | None = None
    ) -> Array:
        """Concatenate the results of `function(packed, counts)` over the batches of variants."""
        tasks = [
            create_task(
                _map_range,
                self.source.read_range(variant_range),
                function=function,
                encoder=self.encoder,
            )
            for variant_range in self.split_ranges(4)
        ]
        return np.concatenate(compute_tasks(tasks, label, self.limit_workers(0)))

    def matmul(self, vectors: Array) -> Array:
        """Compute `X @ vectors`."""
        tasks = [
            create_task(
                _multiply_range,
                self.source.read_range(variant_range),
                vectors=vectors[variant_range.start : variant_range.stop],
                encoder=self.encoder,
            )
            for variant_range in self.split_ranges()
        ]
        return compute_tasks([sum_pairwise(tasks)], None, self.limit_workers(vectors.shape[1]))[0]

    def transposed_matmul_lazily(
        self, vectors: Array, variant_mask: Array | None = None
    ) -> da.Array:
        """Build `X.T @ vectors` as a Dask array.

        `variant_mask` locates the variants in a larger set, whose other rows are zero.
        """
        self.workers = self.limit_workers(vectors.shape[1])
        broadcast_vectors, variant_ranges = broadcast_value(vectors), self.split_ranges(4)
        variant_mask = np.ones(self.shape[1], bool) if variant_mask is None else variant_mask
        masks = np.split(
            variant_mask,
            np.flatnonzero(variant_mask)[
                [variant_range.start for variant_range in variant_ranges[1:]]
            ],
        )
        parts = []
        for variant_range, mask in zip(variant_ranges, masks, strict=True):
            part = create_task(
                _multiply_range_transposed,
                self.source.read_range(variant_range),
                broadcast_vectors,
                encoder=self.encoder,
                variant_mask=mask,
            )
            parts.append(da.from_delayed(part, (len(mask), vectors.shape[1]), np.float64))
        return da.concatenate(parts)

    def transposed_matmul(self, vectors: Array) -> Array:
        """Compute `X.T @ vectors`."""
        return self.compute(self.transposed_matmul_lazily(vectors))

    def compute(self, collection: da.Array | Delayed, label: str | None = None) -> Array:
        return compute_tasks([collection], label, self.workers)[0]

    def gram_matmul(self, vectors: Array, n_limbs: int = EXACT_LIMBS) -> Array:
        """Compute `X @ (X.T @ vectors)` in one pass. Each limb gives 15 bits of precision."""
        range_tasks = self._cached_tasks or [
            self.source.read_range(rows) for rows in self.split_ranges()
        ]
        step = partial(_multiply_range_gram, encoder=self.encoder, n_limbs=n_limbs)
        return self.sum_over_ranges([(step, range_task) for range_task in range_tasks], vectors)

    def sum_over_ranges(
        self, steps: Sequence[tuple[Callable[..., Array], Delayed]], vectors: Array
    ) -> Array:
        """Sum `function(blocks, vectors)` over `steps`: pairs of a function and its range task."""
        workers = self.limit_workers(vectors.shape[1])
        if len(steps) * vectors.nbytes <= _MAX_DIRECT_BYTES:  # saves two scheduler round trips
            tasks = [
                create_task(function, range_task, vectors=vectors) for function, range_task in steps
            ]
            return reduce(np.add, compute_tasks(tasks, None, workers))
        broadcast_vectors = broadcast_value(vectors)
        tasks = [
            create_task(function, range_task, broadcast_vectors) for function, range_task in steps
        ]
        return compute_tasks([sum_pairwise(tasks)], None, workers)[0]

    def cache_batches(
        self, n_vectors: int, groups: Array | None = None, memory_fraction: float = 1.0
    ) -> VariantTotals:
        """Cache the variant ranges that fit on the workers, for products with `n_vectors`.

        The other ranges are reread in each pass. No cached batch spans two of `groups`, and the
        cache takes at most `memory_fraction` of the available memory. Returns the coding's totals.
        """
        workers = self.limit_workers(n_vectors)
        available_bytes = (
            0.8
            * memory_fraction
            * (workers.memory - workers.threads * self.estimate_task_bytes(n_vectors))
        )
        encoder = self.encoder
        if encoder.gpu and not self.source.has_dosages:  # Python overhead is 1 ms per batch
            batch_bytes = min(
                query_gpu_task_memory(workers) // 24,
                workers.task_memory // 16,
                _GPU_CACHED_BATCH_BYTES,
            )
            n_rows = batch_bytes // (compute_row_bytes(self.source) + 100 * n_vectors)
            encoder = replace(encoder, batch_rows=max(encoder.batch_rows, n_rows))

        def create_encode_task(variant_range: range, retain: bool) -> Delayed:
            range_groups = (
                None if groups is None else groups[variant_range.start : variant_range.stop]
            )
            return create_task(
                _encode_range,
                self.source.read_range(variant_range),
                encoder=encoder,
                retain=retain,
                groups=range_groups,
            )

        def summarize_ranges(range_tasks: list[Delayed]) -> tuple[VariantTotals, Array]:
            summaries = compute_tasks(
                [create_task(_summarize_range, range_task) for range_task in range_tasks],
                "Reading",
                workers,
            )
            totals, byte_counts = zip(*summaries, strict=True)
            return sum(totals, VariantTotals()), np.cumsum(byte_counts)

        # Upper bound: the dense and sparse encodings total 3x the packed bytes.
        if self.shape[1] * (3 * compute_row_bytes(self.source) + 128) >= available_bytes:
            self._cached_ranges = variant_ranges = self.split_ranges(8)
            totals, cumulative_bytes = summarize_ranges(
                [create_encode_task(variant_range, False) for variant_range in variant_ranges]
            )
            n_cached = int(np.searchsorted(cumulative_bytes, available_bytes))
            if n_cached < len(variant_ranges):
                self._cached_tasks = persist_tasks(
                    [
                        create_encode_task(variant_range, True)
                        for variant_range in variant_ranges[:n_cached]
                    ],
                    workers,
                )
                self._cached_tasks += [
                    self.source.read_range(variant_range)
                    for variant_range in variant_ranges[n_cached:]
                ]
                return totals
        self._cached_ranges = self.split_ranges()
        self._cached_tasks = persist_tasks(
            [create_encode_task(variant_range, True) for variant_range in self._cached_ranges],
            workers,
        )
        return summarize_ranges(self._cached_tasks)[0]

    def list_cached_ranges(self) -> list[tuple[range, Delayed]]:
        """After `cache_batches`, list each range with a task for its `EncodedRange` or blocks."""
        return list(zip(self._cached_ranges, self._cached_tasks, strict=True))


def _map_range(
    blocks: Iterable[Array], function: Callable[[Array, Array], Array], encoder: Encoder
) -> Array:
    packed_batches = iter_batches(blocks, encoder.batch_rows)
    return np.concatenate(
        [function(packed, count_codes(packed, encoder.n_samples)) for packed in packed_batches]
    )


def _multiply_range(blocks: Iterable[Array], vectors: Array, encoder: Encoder) -> Array:
    sums = ProductAccumulator(encoder.n_samples, vectors.shape[1], EXACT_LIMBS)
    for batch in encoder.iter_encoded(blocks):
        sums.add(batch, vectors[: len(batch)])
        vectors = vectors[len(batch) :]
    return sums.compute_total()


def _multiply_range_transposed(
    blocks: Iterable[Array], vectors: Array, encoder: Encoder, variant_mask: Array
) -> Array:
    out = np.zeros((len(variant_mask), vectors.shape[1]))
    out[variant_mask] = np.concatenate(
        list(map(TransposedProduct(vectors, EXACT_LIMBS), encoder.iter_encoded(blocks)))
    )
    return out


def _multiply_range_gram(
    blocks: Iterable[Array] | EncodedRange, vectors: Array, encoder: Encoder, n_limbs: int
) -> Array:
    transposed_product = TransposedProduct(vectors, n_limbs)
    sums = ProductAccumulator(encoder.n_samples, vectors.shape[1], n_limbs)
    for batch in (
        blocks.batches
        if isinstance(blocks, EncodedRange)
        else (batch for batch, _ in encoder.iter_included_encoded(blocks))
    ):
        sums.add(batch, transposed_product(batch))
    return sums.compute_total()


def _encode_range(
    blocks: Iterable[Array], encoder: Encoder, retain: bool, groups: Array | None
) -> EncodedRange:
    encoded_batches, batch_groups, totals, nbytes = [], [], VariantTotals(), 0
    for group, batch, batch_totals in encoder.iter_grouped_encoded(blocks, groups):
        encoded_batches += [batch] * retain
        batch_groups += [group] * retain
        totals, nbytes = totals + batch_totals, nbytes + batch.nbytes
    return EncodedRange(encoded_batches, batch_groups, totals, nbytes)


def _summarize_range(encoded_range: EncodedRange) -> tuple[VariantTotals, int]:
    return encoded_range.totals, encoded_range.nbytes
