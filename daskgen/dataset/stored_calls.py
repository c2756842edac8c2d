"""The fast path to a Dataset's alleles and phase when they are known to be a store's arrays."""

from dataclasses import replace

import numpy as np
import xarray as xr

from daskgen.engine.origins import get_origin, log_fallback, register_origin
from daskgen.engine.sources import StoredSource
from daskgen.io.store.call_reader import CallChunkReader
from daskgen.io.store.zarr_array import ZarrArray

PHASE_VARIABLE = "call_genotype_phased"


def _find_stored_phase(ds: xr.Dataset, source: StoredSource) -> ZarrArray | None:
    """Return the stored array that holds the phase under the masks of `source`, or None."""
    origin = get_origin(ds[PHASE_VARIABLE].data)
    if origin.phase_source:
        return origin.selected_from if origin.phase_source is source else None
    array, calls = origin.stored_array, source.reader.calls
    has_same_grid = array and (array.shape, array.chunks) == (calls.shape[:2], calls.chunks[:2])
    return array if has_same_grid else None


def register_phase(selected: xr.Dataset, ds: xr.Dataset) -> None:
    """Record that the phase of `selected` was subset from `ds` with the same masks as its calls."""
    source, subset_source = (
        get_origin(dataset["call_genotype"].data).source for dataset in (ds, selected)
    )
    if (
        source
        and subset_source
        and PHASE_VARIABLE in ds
        and (array := _find_stored_phase(ds, source))
    ):
        register_origin(
            selected[PHASE_VARIABLE].data, selected_from=array, phase_source=subset_source
        )


def make_call_readers(ds: xr.Dataset) -> list[CallChunkReader]:
    """Return a reader for each variant chunk, or none if the fast path does not apply."""
    source = get_origin(ds["call_genotype"].data).source
    if source is None or ds.sizes["ploidy"] != 2:
        log_fallback("call_genotype")
        return []
    phased = _find_stored_phase(ds, source) if PHASE_VARIABLE in ds else None
    if PHASE_VARIABLE in ds and phased is None:
        log_fallback(PHASE_VARIABLE)
        return []
    array = replace(source.reader.calls, guard=source.reader.check_store)
    samples = None if source.samples is None else np.packbits(source.samples)
    if source.variants is None:
        return [CallChunkReader(array, phased, i, None, samples) for i in range(array.grid[0])]
    masks = np.split(source.variants, range(array.chunks[0], array.shape[0], array.chunks[0]))
    return [
        CallChunkReader(array, phased, i, np.packbits(mask), samples)
        for i, mask in enumerate(masks)
        if mask.any()
    ]
