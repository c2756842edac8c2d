"""The registry of fast paths: which Dask arrays are known to hold a store's data.

The key is an array's name, which every operation on the array changes, so an edited array has no
origin and is computed by Dask. An entry lasts as long as the array's graph.
"""

import weakref
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import dask.array as da

from daskgen.log import logger

if TYPE_CHECKING:
    from daskgen.engine.sources import StoredSource
    from daskgen.io.store.zarr_array import ZarrArray


@dataclass(frozen=True)
class ArrayOrigin:
    """What is known about a Dask array. A field that does not apply is None."""

    stored_array: ZarrArray | None = None  # the stored array that it equals
    selected_from: ZarrArray | None = None  # the stored array that `select` took it from
    source: StoredSource | None = None  # for calls or dosages: the source that reads them
    phase_source: StoredSource | None = None  # for a selected phase: the source of its calls


_UNKNOWN_ORIGIN = ArrayOrigin()
_origins: dict[str, ArrayOrigin] = {}


def get_origin(data: Any) -> ArrayOrigin:
    """Return the origin of `data`. All its fields are None unless `data` was registered."""
    name = data.name if isinstance(data, da.Array) else ""
    return _origins.get(name, _UNKNOWN_ORIGIN)


def register_origin(data: da.Array, **fields: Any) -> None:
    """Set `fields` of the `ArrayOrigin` of `data`."""
    _origins[data.name] = replace(get_origin(data), **fields)
    weakref.finalize(data.dask.layers[data.name], _origins.pop, data.name, None)


def log_fallback(variable: str) -> None:
    logger.debug("%s has no fast path to a store, so it is read through Dask.", variable)
