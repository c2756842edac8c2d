"""Results that workers write directly to Zarr, returned as lazy Datasets."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from daskgen.batching import iter_slices
from daskgen.dataset.labels import to_string_array
from daskgen.dataset.store import open_store
from daskgen.engine.checkpoint import ResumableJob, hash_inputs
from daskgen.engine.origins import get_origin
from daskgen.engine.resources import Workers
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.errors import DaskgenError
from daskgen.io.location import Location, PathLike, StorageOptions
from daskgen.io.outputs import check_store_output, get_locations
from daskgen.io.store.writer import write_identity
from daskgen.io.store.zarr_array import ZarrArray, write_group
from daskgen.typing import AnyVariable, Array

_LABEL_ROWS = 1 << 16


@dataclass(frozen=True)
class ResultDestination:
    """The `out` and `overwrite` arguments of an analysis."""

    directory: Location
    overwrite: bool

    @classmethod
    def from_options(
        cls,
        out: PathLike | None,
        overwrite: bool,
        options: StorageOptions,
        *,
        inputs: Iterable[Any],
    ) -> ResultDestination | None:
        if out is None:
            return None
        directory = Location.from_path(out, options)
        if (directory / "call_genotype").exists():
            raise DaskgenError(
                f"{directory} holds genotypes, which a result cannot replace. Set another out."
            )
        check_store_output(directory, overwrite=overwrite, inputs=get_locations(inputs, options))
        return cls(directory, overwrite)

    def start_job(self, workers: Workers, *inputs: Any) -> ResumableJob:
        """Resume the job with the same `inputs`, or start a new one."""
        return ResumableJob(self.directory, hash_inputs(*inputs), self.overwrite, workers)


class ResultWriter:
    """Declares a job's arrays, writes the labels and publishes the result."""

    def __init__(self, job: ResumableJob) -> None:
        self.job = job
        self._arrays: list[ZarrArray] = []

    def declare_array(
        self,
        name: str,
        sizes: Mapping[str, int],
        chunks: tuple[int, ...],
        dtype: Any,
        attrs: Mapping[str, Any] | None = None,
    ) -> ZarrArray:
        """Declare an array whose chunks the job's steps will write."""
        shape = tuple(sizes.values())
        chunks = tuple(max(min(chunk, size), 1) for chunk, size in zip(chunks, shape, strict=True))
        directory = self.job.stage.group / name
        directory.make_directory()
        self._arrays.append(
            ZarrArray(directory, tuple(sizes), shape, chunks, np.dtype(dtype), {}, attrs or {})
        )
        return self._arrays[-1]

    def publish(
        self,
        labels: Mapping[str, AnyVariable],
        attrs: Mapping[str, Any],
        chunk_rows: int = _LABEL_ROWS,
    ) -> xr.Dataset:
        """Write `labels` in chunks of `chunk_rows`, publish the result and open it."""
        write_tasks = []
        for name, label in labels.items():
            dtype = object if label.dtype.kind in "OSUT" else label.dtype
            sizes = {str(dim): size for dim, size in label.sizes.items()}
            array = self.declare_array(name, sizes, (chunk_rows, *label.shape[1:]), dtype)
            chunks_per_task = max(_LABEL_ROWS // array.chunks[0], 1)
            stored = get_origin(label.data).stored_array
            if stored and stored.is_native_text:
                chunks = range(array.grid[0])
                write_tasks += [
                    create_task(_copy_text_chunks, source=stored, array=array, chunks=chunks[batch])
                    for batch in iter_slices(len(chunks), chunks_per_task)
                ]
            elif isinstance(label.data, da.Array):
                blocks = (
                    label.data.rechunk(
                        (chunks_per_task * array.chunks[0], *label.shape[1:]), method="tasks"
                    )
                    .to_delayed()
                    .ravel()
                )
                write_tasks += [
                    create_task(_write_values, block, array=array, first_chunk=i * chunks_per_task)
                    for i, block in enumerate(blocks)
                ]
            else:
                _write_values(label.values, array, 0)
        compute_tasks(write_tasks, None, self.job.workers)
        write_identity(
            self.job.stage.group, (array.directory.url.rpartition("/")[2] for array in self._arrays)
        )
        write_group(self.job.stage.group, attrs, self._arrays)
        self.job.publish(self._arrays)
        destination = self.job.stage.destination
        return open_store(destination.url, storage_options=destination.options)


def _copy_text_chunks(source: ZarrArray, array: ZarrArray, chunks: range) -> None:
    for chunk in chunks:
        array.copy_text(source, chunk)


def _write_values(values: Array, array: ZarrArray, first_chunk: int) -> None:
    array.write(to_string_array(values) if array.dtype.hasobject else values, first_chunk)
