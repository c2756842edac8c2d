"""Run a scan as a task graph, with results in memory or in Zarr."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from dask.delayed import Delayed

from daskgen.association.retest import HitRetest, retest_in_memory, retest_in_zarr
from daskgen.association.scan import ScanSpec, scan_variant_range
from daskgen.batching import ceil_div
from daskgen.dataset.contigs import ContigKind
from daskgen.dataset.labels import LABEL_BYTES
from daskgen.dataset.output import MAX_OPEN_FILES
from daskgen.dataset.ploidy import PloidyModel
from daskgen.dataset.results import ResultWriter
from daskgen.engine.blas import limit_blas_threads
from daskgen.engine.checkpoint import ResumableJob
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.result_columns import (
    can_defer,
    concatenate_columns,
    concatenate_columns_lazily,
    split_cache_sized_ranges,
)
from daskgen.engine.sources import split_by_label
from daskgen.engine.tasks import broadcast_value, compute_tasks, create_task
from daskgen.io.store.zarr_array import ZarrArray
from daskgen.models.glm import VariantStatus
from daskgen.typing import AnyVariable, Array

_DIMS = ("variants", "traits")
_ATTRS = {
    "status": {
        "flag_values": [int(status) for status in VariantStatus],
        "flag_meanings": " ".join(status.name.lower() for status in VariantStatus),
    }
}


@dataclass(frozen=True, repr=False)
class ScanModels:
    """Tasks that return `ModelGroups`, and the key of the group that tests each variant."""

    groups: Mapping[int, Delayed]
    group_keys: Array  # for each variant, a key of `groups`
    outputs: tuple[str, ...]
    vector_count: int  # sample-length vectors held per task
    retest: HitRetest | None = None  # set if the variances of rare variants are approximate
    are_fitted: bool = False  # whether the tasks return precomputed models
    tester: Any = None  # see `ScanSpec.tester`
    # The names in the result of each input trait that has several effects.
    result_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)  # for the result
    trait_values: pd.DataFrame = field(default_factory=pd.DataFrame)  # result variables by trait


@dataclass(frozen=True, repr=False)
class ScanGraph:
    matrix: EncodedMatrix
    scan: ScanSpec
    models: ScanModels
    ploidy: PloidyModel

    def _build_task(self, scan: Delayed, rows: range) -> Delayed:
        group_keys = self.models.group_keys
        segments: list[tuple[range, ContigKind, int]] = [
            (segment, kind, int(group_keys[segment.start]))
            for ploidy_segment, kind in self.ploidy.split_by_kind(rows)
            for segment in split_by_label(group_keys, ploidy_segment)
        ]
        keys = list(dict.fromkeys(key for _, _, key in segments))
        return create_task(
            scan_variant_range,
            self.matrix.source.read_range(rows),
            scan,
            *(self.models.groups[key] for key in keys),
            encoder=self.matrix.encoder,
            segments=[(segment, kind, keys.index(key)) for segment, kind, key in segments],
        )

    def build_lazy_results(self) -> dict[str, AnyVariable]:
        """Return lazy results, unless deferring the tests would repeat work or exceed memory."""
        matrix, scan, models = self.matrix, self.scan, self.models
        is_one_pass = models.are_fitted and len(scan.traits) <= MAX_OPEN_FILES
        if not (is_one_pass and can_defer(matrix, models.vector_count)):
            return self.compute_results()
        broadcast_scan, variant_ranges = (
            broadcast_value(scan),
            split_cache_sized_ranges(matrix, scan.bytes_per_variant),
        )
        templates = {
            name: np.empty((0, len(scan.traits)), dtype) for name, dtype in scan.dtypes.items()
        }
        return _to_variables(
            concatenate_columns_lazily(
                [self._build_task(broadcast_scan, rows) for rows in variant_ranges],
                variant_ranges,
                templates,
            )
        )

    def compute_results(self) -> dict[str, AnyVariable]:
        matrix, scan = self.matrix, self.scan
        n_variants = matrix.shape[1]
        matrix.reserve_client_memory(
            n_variants * (2 * scan.bytes_per_variant + LABEL_BYTES),
            f"A result for {n_variants:,} variants x {len(scan.traits):,} traits",
            "have the workers write it with out=",
        )
        broadcast_scan = broadcast_value(scan)
        tasks_per_thread = max(4, len(self.models.groups) // matrix.workers.threads)
        tasks = [
            self._build_task(broadcast_scan, rows) for rows in matrix.split_ranges(tasks_per_thread)
        ]
        results = concatenate_columns(
            compute_tasks(tasks, "GWAS", matrix.limit_workers(self.models.vector_count))
        )
        if self.models.retest is not None:
            with limit_blas_threads():
                retest_in_memory(results, matrix, scan, self.models.retest)
        return _to_variables(results)

    def write_zarr(
        self, job: ResumableJob, labels: Mapping[str, AnyVariable], attrs: dict[str, Any]
    ) -> xr.Dataset:
        scan, n_variants, writer = self.scan, self.matrix.shape[1], ResultWriter(job)
        chunk_length = job.record_choice(
            "rows", self.matrix.choose_step_rows(scan.bytes_per_variant)
        )
        sizes = dict(zip(_DIMS, (n_variants, len(scan.traits)), strict=True))
        arrays = {
            name: writer.declare_array(
                f"variant_{name}", sizes, (chunk_length, 16), dtype, _ATTRS.get(name)
            )
            for name, dtype in scan.dtypes.items()
        }
        broadcast_scan = broadcast_value(scan)
        chunks = {f"variants-{chunk}": chunk for chunk in range(ceil_div(n_variants, chunk_length))}

        def build_chunk_task(name: str) -> Delayed:
            rows = range(n_variants)[chunks[name] * chunk_length :][:chunk_length]
            return job.create_step(
                name,
                _write_chunk,
                self._build_task(broadcast_scan, rows),
                arrays=arrays,
                chunk=chunks[name],
            )

        job.run_steps(dict.fromkeys(chunks, build_chunk_task), "GWAS")
        if self.models.retest is not None:
            with limit_blas_threads():
                retest_in_zarr(arrays, self.matrix, scan, self.models.retest)
        return writer.publish(labels, attrs, chunk_length)


def _to_variables(results: Mapping[str, Any]) -> dict[str, AnyVariable]:
    return {f"variant_{k}": xr.Variable(_DIMS, v, _ATTRS.get(k)) for k, v in results.items()}


def _write_chunk(results: dict[str, Array], arrays: dict[str, ZarrArray], chunk: int) -> None:
    for name, values in results.items():
        arrays[name].write(values, chunk)
