"""The task graph over all sets: each task takes a partition of sets and reads its variants once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr
from dask.delayed import Delayed

from daskgen.batching import ceil_div
from daskgen.dataset.genotypes import make_genotype_source, make_subset_source
from daskgen.dataset.ploidy import PloidyModel
from daskgen.dataset.variant_sets import VariantSets
from daskgen.engine.blocks import BlockSampleSelector
from daskgen.engine.genotype_matrix import compute_row_bytes
from daskgen.engine.resources import Workers
from daskgen.engine.tasks import broadcast_value, compute_tasks, create_task
from daskgen.set_tests.collapsing import BATCH_COLUMNS, MAX_SET_COLUMNS, ColumnOptions, SetGenotypes
from daskgen.set_tests.columns import BLOCK_ELEMENTS, SetColumns
from daskgen.typing import Array

_PARTITION_BYTES = 1 << 26
_PARTITION_SETS = 2_000
_MEMBER_BYTES = 100
_MAX_RANGES = 64  # per task; the variants between scattered members are read too


@dataclass(frozen=True, repr=False)
class SetScan:
    """Variant sets, each with a MAF mask, in a subset of the samples."""

    ds: xr.Dataset
    field: str
    sets: VariantSets
    max_maf: Array
    samples: Array
    ploidy: PloidyModel
    column_options: ColumnOptions
    workers: Workers

    def take(self, set_indices: Array) -> SetScan:
        return replace(self, sets=self.sets.take(set_indices), max_maf=self.max_maf[set_indices])

    def map_into(
        self, out: Array, function: Callable[[SetColumns], Array], label: str, reserved_bytes: int
    ) -> None:
        """Write `function`'s row for each nonempty set to `out`. It may use `reserved_bytes`."""
        self.map_into_by_key(
            out,
            {0: broadcast_value(function)},
            np.zeros(len(self.sets), int),
            label,
            reserved_bytes,
        )

    def map_into_by_key(
        self,
        out: Array,
        functions: Mapping[int, Delayed],
        keys: Array,
        label: str,
        reserved_bytes: int,
    ) -> None:
        """Like `map_into`, but each set's entry in `keys` selects its task in `functions`."""
        sets = self.sets
        if len(sets.rows) == 0:
            return
        variant_mask = np.zeros(self.ds.sizes["variants"], bool)
        variant_mask[sets.rows] = True
        source = (
            make_genotype_source(self.ds, self.field)
            if variant_mask.all()
            else make_subset_source(self.ds, variant_mask, self.field)
        )
        variant_rows = np.flatnonzero(variant_mask)
        kinds = None if self.ploidy.kinds is None else self.ploidy.kinds[variant_rows]
        sets = replace(sets, rows=np.searchsorted(variant_rows, sets.rows), annotations=None)

        variant_bytes, max_set_size = compute_row_bytes(source), int(sets.sizes.max())
        partition_bytes = min(_PARTITION_BYTES, self.workers.task_memory // 16)
        required_bytes = (
            reserved_bytes + source.read_buffer_bytes + 5 * partition_bytes + 200 * source.n_samples
        )
        n_columns = min(max_set_size, MAX_SET_COLUMNS)
        required_bytes += max_set_size * 8 * variant_bytes + 100 * n_columns * max(
            n_columns, BATCH_COLUMNS
        )
        required_bytes += 16 * BLOCK_ELEMENTS
        workers = self.workers.limit_threads(required_bytes, f"A set of {max_set_size:,} variants")
        partitions = _partition_sets(
            sets, keys, partition_bytes // (variant_bytes + _MEMBER_BYTES), 4 * workers.threads
        )
        broadcast_context = broadcast_value(
            _ScanContext(self.samples, self.ploidy.sex[self.samples], self.column_options)
        )
        tasks = []
        for set_indices in partitions:
            partition_sets = sets.take(set_indices)
            rows, local_rows = np.unique(partition_sets.rows, return_inverse=True)
            max_gap = max(len(variant_rows) // _MAX_RANGES, 256)
            row_groups = np.split(rows, np.flatnonzero(np.diff(rows) > max_gap) + 1)
            tasks.append(
                create_task(
                    _process_partition,
                    broadcast_context,
                    functions[keys[set_indices[0]]],
                    *(
                        source.read_range(range(row_group[0], row_group[-1] + 1))
                        for row_group in row_groups
                    ),
                    row_indices=[row_group - row_group[0] for row_group in row_groups],
                    kinds=None if kinds is None else kinds[rows],
                    sets=replace(partition_sets, rows=local_rows),
                    max_maf=self.max_maf[set_indices],
                )
            )
        for set_indices, task_results in zip(
            partitions, compute_tasks(tasks, label, workers), strict=True
        ):
            for batch, results in task_results:
                out[set_indices[batch]] = results


@dataclass(frozen=True, repr=False)
class _ScanContext:
    samples: Array
    sex: Array
    column_options: ColumnOptions


def _partition_sets(
    sets: VariantSets, keys: Array, max_rows: int, min_partitions: int
) -> list[Array]:
    """Sort nonempty sets by key and position, and split them into partitions of similar work."""
    nonempty_sets = np.flatnonzero(sets.sizes)
    order = nonempty_sets[np.lexsort((sets.rows[sets.starts[nonempty_sets]], keys[nonempty_sets]))]
    offsets = np.cumsum(sets.sizes[order]) - sets.sizes[order]
    n_partitions = max(min_partitions, len(order) // _PARTITION_SETS)
    partition_size = max(min(ceil_div(len(sets.rows), n_partitions), max_rows), 1)
    return np.split(
        order, np.flatnonzero(np.diff(offsets // partition_size) | np.diff(keys[order])) + 1
    )


def _read_rows(
    block_streams: Sequence[Iterable[Array]],
    row_indices: Sequence[Array],
    subset: BlockSampleSelector,
) -> Array:
    out, offset = np.empty(0), 0
    for blocks, rows in zip(block_streams, row_indices, strict=True):
        for block in blocks:
            count = int(np.searchsorted(rows, len(block)))
            selected_block = subset(block if count == len(block) else block[rows[:count]])
            if offset == 0:
                out = np.empty(
                    (sum(map(len, row_indices)), selected_block.shape[1]), selected_block.dtype
                )
            out[offset : offset + count] = selected_block
            rows, offset = rows[count:] - len(block), offset + count
    return out


def _process_partition(
    context: _ScanContext,
    function: Callable[[SetColumns], Array],
    *block_streams: Iterable[Array],
    row_indices: Sequence[Array],
    kinds: Array | None,
    sets: VariantSets,
    max_maf: Array,
) -> list[tuple[Array, Array]]:
    genotypes = SetGenotypes(
        _read_rows(block_streams, row_indices, BlockSampleSelector(context.samples)),
        kinds,
        context.sex,
        context.column_options,
    )
    return [(batch, function(columns)) for batch, columns in genotypes.iter_batches(sets, max_maf)]
