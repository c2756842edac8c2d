"""Read sample and variant labels from any VCF Zarr Dataset, and attach them to results."""

import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from daskgen.engine.origins import get_origin
from daskgen.engine.resources import get_current_workers, get_local_workers
from daskgen.engine.tasks import compute_tasks
from daskgen.errors import DaskgenError, format_examples
from daskgen.io.store.zarr_array import ZarrArray
from daskgen.typing import AnyVariable, Array
from daskgen.version import __version__

_GENOTYPE_DIMS = ("variants", "samples", "ploidy")
CONTIG_SHIFT = 33  # bits of a genome-wide position below the contig index
LABEL_BYTES = 120  # in-memory size per variant
VARIANT_LABELS = ("variant_contig", "variant_position", "variant_id", "variant_allele")
_MAX_LOCAL_VALUES = 1 << 21


def find_stored_array(data: Any) -> ZarrArray | None:
    """Return the stored array that `data` equals or was selected from, or None."""
    origin = get_origin(data)
    return origin.stored_array or origin.selected_from


def load_array(data: Any) -> Array:
    """Return `data` as a NumPy array, computing it on the current workers if it is lazy."""
    if not isinstance(data, da.Array):
        return np.asarray(data)
    workers, stored = get_current_workers(), find_stored_array(data)
    if workers.client is not None and stored and math.prod(stored.shape) <= _MAX_LOCAL_VALUES:
        workers = get_local_workers()  # a small array is faster to read locally
    return compute_tasks([data], None, workers)[0]


def to_array(values: Any) -> Array:
    """As `np.asarray`, but strings stay objects: a fixed width pads each to the longest."""
    if isinstance(values, Sequence):
        objects = np.array(values, object)
        if any(isinstance(item, str | bytes) for item in objects.flat):
            return objects
    return np.asarray(values)


def to_string_array(values: Any) -> Array:
    """Convert `values` of any dtype to an object array of `str`."""
    values = to_array(values)
    items = values.ravel().tolist()
    if set(map(type, items)) - {str}:
        items = [item.decode() if isinstance(item, bytes) else str(item) for item in items]
    elif values.dtype == object:
        return values
    return np.array(items, object).reshape(values.shape)


def check_genotypes(ds: Any) -> None:
    if not isinstance(ds, xr.Dataset):
        raise DaskgenError(
            f"Genotypes must be an xarray Dataset, not a {type(ds).__name__}. Use open_store."
        )
    for name in ("call_genotype", "sample_id", "variant_contig", "variant_position"):
        if name not in ds:
            raise DaskgenError(f"The genotypes lack the variable {name}.")
    for name in ("sample_id", "contig_id", "variant_contig", "variant_position"):
        if name in ds and ds[name].ndim != 1:
            raise DaskgenError(
                f"{name} must have one dimension; got {ds[name].dims}. "
                'Pass data_vars="minimal" to xarray.concat.'
            )
    calls = ds["call_genotype"]
    if calls.dims != _GENOTYPE_DIMS or calls.dtype.kind not in "iu":
        raise DaskgenError(
            f"call_genotype must hold integers over {_GENOTYPE_DIMS}, with -1 for missing; "
            f"it holds {calls.dtype} over {calls.dims}."
        )
    if calls.size == 0:
        raise DaskgenError(
            f"call_genotype is empty: {calls.shape[0]:,} variants and {calls.shape[1]:,} samples."
        )


def get_sample_ids(ds: xr.Dataset) -> Array:
    ids = to_string_array(load_array(ds["sample_id"].data))
    if len(set(ids)) < len(ids):
        names, counts = np.unique(ids, return_counts=True)
        raise DaskgenError(
            f"The genotypes have duplicate sample IDs ({format_examples(names[counts > 1])}). "
            "Make sample_id unique."
        )
    return ids


def get_contig_ids(ds: xr.Dataset) -> Array:
    if "contig_id" not in ds and "contigs" not in ds.attrs:
        raise DaskgenError("The genotypes lack the variable contig_id.")
    return to_string_array(
        load_array(ds["contig_id"].data) if "contig_id" in ds else ds.attrs["contigs"]
    )


def compute_genome_positions(ds: xr.Dataset) -> Array:
    """Return ascending genome-wide positions, with contigs further apart than any window.

    Raises if the variants are not sorted.
    """
    contig, position = (
        load_array(ds["variant_contig"].data),
        load_array(ds["variant_position"].data),
    )
    is_first = np.r_[True, contig[1:] != contig[:-1]]
    genome_position = (np.cumsum(is_first) << CONTIG_SHIFT) + position
    contig_starts = np.flatnonzero(is_first)
    repeated_starts = np.delete(
        contig_starts, np.unique(contig[contig_starts], return_index=True)[1]
    )
    for row in np.r_[np.flatnonzero(np.diff(genome_position) < 0) + 1, repeated_starts][:1]:
        raise DaskgenError(
            f"The variants are not sorted: {get_contig_ids(ds)[contig[row]]}:{position[row]} is "
            "out of order. Ingest the files in order, or sort them with `bcftools sort`."
        )
    return genome_position


def make_string_variable(dim: str, values: Any) -> AnyVariable:
    return xr.Variable(dim, to_string_array(values), fastpath=True)


def get_variant_labels(ds: xr.Dataset, *, lazy: bool) -> dict[str, AnyVariable]:
    """Return the variant labels for a result. Unless `lazy`, they are loaded into memory."""
    labels = {name: ds.variables[name].copy(deep=False) for name in VARIANT_LABELS if name in ds}
    if "variant_id" not in labels:
        labels["variant_id"] = make_string_variable(
            "variants", np.full(ds.sizes["variants"], ".", object)
        )
    arrays = {} if lazy else {name: label.data for name, label in labels.items()}
    for name, data in zip(arrays, compute_tasks(list(arrays.values())), strict=True):
        labels[name] = xr.Variable(labels[name].dims, data, fastpath=True)
    return labels | {"contig_id": make_string_variable("contigs", get_contig_ids(ds))}


def set_sample_coordinates(result: xr.Dataset) -> xr.Dataset:
    """Make sample_id a coordinate, so that variables extracted from `result` retain it."""
    return result.set_coords(["sample_id"] if "sample_id" in result else [])


def make_provenance_attrs(analysis: str, **parameters: Any) -> dict[str, Any]:
    """Return a result's attributes: the analysis, its `parameters` and the daskgen version."""
    native_parameters = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in parameters.items()
    }
    return {"analysis": analysis, **native_parameters, "daskgen_version": __version__}
