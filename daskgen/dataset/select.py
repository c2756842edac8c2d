"""Select variants and samples while preserving the fast path to packed genotypes."""

import json
import operator
import re
import uuid
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.contigs import normalize_contig
from daskgen.dataset.labels import (
    check_genotypes,
    find_stored_array,
    get_contig_ids,
    get_sample_ids,
    load_array,
    to_array,
    to_string_array,
)
from daskgen.dataset.stored_calls import register_phase
from daskgen.engine.origins import get_origin, register_origin
from daskgen.engine.sources import StoredSource
from daskgen.engine.tasks import broadcast_value, compute_tasks, create_task
from daskgen.errors import DaskgenError, format_examples
from daskgen.io.fields import join_alt_alleles
from daskgen.log import logger
from daskgen.typing import AnyVariable, Array

_GENOTYPE_VARIABLES = (
    *("call_genotype", "call_DS", "sample_id", "variant_contig", "variant_position"),
    *("contig_id", "contig_length"),
)
VARIANT_KEY = re.compile(r"^(.+?):(\d{1,10}):([A-Za-z]+):(.*)$")  # CONTIG:POSITION:REF:ALT
_REGION_PATTERN = re.compile(r"(.+):([\d,]+)(-([\d,]*))?")


def select(
    ds: xr.Dataset,
    *,
    variants: Any = None,
    samples: Any = None,
    region: str | Iterable[str] | None = None,
) -> xr.Dataset:
    """Select variants and samples, in their order in `ds`.

    Unlike `isel`, this preserves the fast path to the packed genotypes.

    Parameters
    ----------
    ds
        Genotypes.
    variants, samples
        IDs, a boolean mask, integer indices or a slice. A boolean Series or DataArray that is
        labeled by sample ID is joined by ID. CONTIG:POSITION:REF:ALT also identifies a variant.
        IDs that are not in `ds` are logged and ignored.
    region
        ``"chr2"``, ``"chr2:1000"``, ``"chr2:1000-2000"``, ``"chr2:1000-"``, or a list of these.
        Regions are 1-based closed intervals, compared with each variant's position.

    Returns
    -------
    xarray.Dataset
        A lazy Dataset with the variables of `ds`.

    Raises
    ------
    DaskgenError
        If a selector is invalid, or selects no variants or no samples.

    Examples
    --------
    >>> dg.select(ds, variants=slice(100), samples=[0, 1, 2]).call_genotype.shape
    (100, 3, 2)
    """
    check_genotypes(ds)
    masks = {}
    if variants is not None:
        masks["variants"] = build_mask(ds, "variants", variants)
    if region is not None:
        masks["variants"] = build_region_mask(ds, region) & masks.get("variants", True)
    if samples is not None:
        masks["samples"] = build_mask(ds, "samples", samples)
    for dim, mask in masks.items():
        if not mask.any():
            raise DaskgenError(
                f"The selection keeps none of the {len(mask):,} {dim}. Relax the filters."
            )
    masks = {dim: mask for dim, mask in masks.items() if not mask.all()}
    if not masks:
        return ds.copy()
    variables = {name: _subset_variable(variable, masks) for name, variable in ds.variables.items()}
    coords = {name: variables.pop(name) for name in ds.coords}
    selected = xr.Dataset(variables, coords, ds.attrs)
    selected.encoding = dict(ds.encoding)
    if source := get_origin(ds["call_genotype"].data).source:
        subset_source = source.select(masks.get("variants"), masks.get("samples"))
        has_stored_dosages = "call_DS" in ds and get_origin(ds["call_DS"].data).source is source
        register_source(
            selected,
            subset_source if has_stored_dosages else replace(subset_source, dosage_reader=None),
        )
        register_phase(selected, ds)
    return selected


def select_calls(ds: xr.Dataset, variants: Array | None) -> xr.Dataset:
    """Select `variants` from only the arrays that reading genotypes needs."""
    return select(ds[[name for name in _GENOTYPE_VARIABLES if name in ds]], variants=variants)


def register_source(ds: xr.Dataset, source: StoredSource) -> None:
    """Record that the genotype arrays of `ds` hold exactly what `source` reads."""
    register_origin(ds["call_genotype"].data, source=source)
    if source.dosage_reader:
        register_origin(ds["call_DS"].data, source=source)


def _subset_variable(variable: AnyVariable, masks: dict[str, Array]) -> AnyVariable:
    data = variable.data
    for axis, dim in enumerate(variable.dims):
        if dim in masks:
            compress = _compress_lazily if isinstance(data, da.Array) else np.compress
            data = compress(masks[dim], data, axis)
    if data is not variable.data and (stored := find_stored_array(variable.data)):
        register_origin(data, selected_from=stored)
    return xr.Variable(variable.dims, data, variable.attrs, fastpath=True)


def _compress_lazily(mask: Array, array: da.Array, axis: int) -> da.Array:
    """Apply `mask` to each chunk along `axis`, dropping the chunks that become empty."""
    chunk_masks = np.split(mask, np.cumsum(array.chunks[axis])[:-1])
    counts = np.array([np.count_nonzero(chunk_mask) for chunk_mask in chunk_masks])
    nonempty_chunks = np.flatnonzero(counts)
    if len(nonempty_chunks) < len(chunk_masks):
        array = array.blocks[(slice(None),) * axis + (nonempty_chunks,)]
    name = f"mask-{uuid.uuid4().hex}"
    graph = {(name, i): chunk_masks[chunk] for i, chunk in enumerate(nonempty_chunks)}
    masks = da.Array(graph, name, (array.chunks[axis],), meta=mask[:0])
    axes = tuple(range(array.ndim))
    return da.blockwise(
        *(np.compress, axes, masks, (axis,), array, axes),
        axis=axis,
        name=f"select-{uuid.uuid4().hex}",
        adjust_chunks={axis: tuple(counts[nonempty_chunks].tolist())},
        align_arrays=False,
        meta=array._meta,
    )


def build_mask(ds: xr.Dataset, dim: str, selector: Any, *, must_match: bool = True) -> Array:
    """Return a boolean mask over `dim` from any `selector` that `select` accepts."""
    size = ds.sizes[dim]
    selector = _convert_labeled_mask(selector) if dim == "samples" else selector
    if isinstance(selector, str | set | frozenset):
        selector = [selector] if isinstance(selector, str) else sorted(selector)
    values = np.arange(size)[selector] if isinstance(selector, slice) else to_array(selector).copy()
    values = np.atleast_1d(values)
    if values.dtype == bool:
        if values.shape != (size,):
            raise DaskgenError(f"A mask of shape {values.shape} cannot select from {size:,} {dim}.")
        return values
    if values.dtype.kind in "OSUT":
        return _match_ids(ds, dim, to_string_array(values), must_match)
    mask = np.zeros(size, bool)
    if values.size and not (
        values.dtype.kind in "iu" and -size <= values.min() <= values.max() < size
    ):
        if values.dtype.kind in "iu":
            values = values[(values < -size) | (values >= size)]
        raise DaskgenError(
            f"{dim} must be integer indices below {size:,}, or IDs as strings; got "
            f"{values.ravel()[:3].tolist()}."
        )
    mask[values.astype(np.intp)] = True
    return mask


def _convert_labeled_mask(selector: Any) -> Any:
    """Convert a mask labeled by sample ID to the selected IDs, to avoid joining by position."""
    if isinstance(selector, xr.DataArray) and "sample_id" in selector.coords and selector.ndim == 1:
        selector = pd.Series(
            load_array(selector.data), to_string_array(selector["sample_id"].values)
        )
    if not isinstance(selector, pd.Series):
        return selector
    has_ids, kind = selector.index.inferred_type != "integer", pd.api.types.infer_dtype(selector)
    if kind == "boolean" and has_ids:
        return to_string_array(selector.index[selector.astype("boolean").fillna(False)])
    if kind == "boolean" or (has_ids and pd.api.types.is_numeric_dtype(selector)):
        raise DaskgenError(
            "A Series that selects samples must hold booleans, such as `column == 1`, and be "
            "indexed by sample ID strings."
        )
    return selector


def _is_member(ids: Array, requested_ids: set[str]) -> Array:
    return np.fromiter((name in requested_ids for name in to_string_array(ids)), bool, len(ids))


def _match_ids(ds: xr.Dataset, dim: str, requested_ids: Array, must_match: bool) -> Array:
    if dim == "variants" and "variant_id" not in ds:
        raise DaskgenError("ds has no variant_id, so variants cannot be selected by ID.")
    names = set(requested_ids) - ({"."} if dim == "variants" else set())
    if dim == "variants" and "." in requested_ids:
        logger.warning("The variant ID '.' is ignored. Use CONTIG:POSITION:REF:ALT instead.")
    ids = get_sample_ids(ds) if dim == "samples" else ds["variant_id"].data
    if isinstance(ids, da.Array):
        membership = broadcast_value(_IdSet(names))
        tasks = [create_task(operator.call, membership, block) for block in ids.to_delayed()]
        mask = np.concatenate(compute_tasks(tasks))
    else:
        mask = _is_member(ids, names)
    if dim == "variants":
        mask = mask | _match_variant_keys(ds, names)
    elif "sample_family_id" in ds and not mask.any():
        mask = _is_member(
            to_string_array(load_array(ds["sample_family_id"].data)) + "_" + ids, names
        )
    if (match_count := np.count_nonzero(mask)) < len(names):
        genotype_examples = format_examples(to_string_array(load_array(ids[:4])))
        message = (
            f"{match_count:,} {dim} match the {len(names):,} IDs given. The genotypes have IDs "
            f"such as {genotype_examples}; the list has {format_examples(requested_ids)}."
        )
        if must_match and match_count == 0:
            raise DaskgenError(message)
        logger.info(message)
    return mask


class _IdSet:
    """A set of IDs that is pickled as one JSON string and rebuilt lazily on the worker."""

    def __init__(self, ids_or_json: set[str] | str) -> None:
        self._ids_or_json = ids_or_json

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return _IdSet, (self._json,)

    @cached_property
    def _json(self) -> str:
        return (
            self._ids_or_json
            if isinstance(self._ids_or_json, str)
            else json.dumps(list(self._ids_or_json))
        )

    @cached_property
    def _ids(self) -> set[str]:
        return (
            set(json.loads(self._ids_or_json))
            if isinstance(self._ids_or_json, str)
            else self._ids_or_json
        )

    def __call__(self, ids: Array) -> Array:
        return _is_member(ids, self._ids)


def build_region_mask(ds: xr.Dataset, regions: str | Iterable[str]) -> Array:
    codes = {name: code for code, name in enumerate(get_contig_ids(ds))}
    normalized_codes = {normalize_contig(name): code for name, code in reversed(codes.items())}
    contig = load_array(ds["variant_contig"].data)
    position = load_array(ds["variant_position"].data)
    mask = np.zeros(len(contig), bool)
    for region in [regions] if isinstance(regions, str | int) else regions:
        name, start, stop = str(region).strip(), 0, np.inf
        if name not in codes and (match := _REGION_PATTERN.fullmatch(name)):
            name, start = match[1], int("0" + match[2].replace(",", ""))
            stop = (
                int("0" + match[4].replace(",", "")) if match[4] else np.inf if match[3] else start
            )
        code = codes.get(name, normalized_codes.get(normalize_contig(name)))
        if code is None or stop < start:
            raise DaskgenError(
                f"{region!r} is not a region. Use CONTIG or CONTIG:START-END, with a contig such "
                f"as {format_examples(codes)}."
            )
        mask |= (contig == code) & (position >= start) & (position <= stop)
    return mask


def _take_variants(variable: xr.DataArray, mask: Array) -> Array:
    if not mask.any():
        return np.empty((0, *variable.shape[1:]), variable.dtype)
    return load_array(_subset_variable(variable.variable, {"variants": mask}).data)


def build_variant_table(ds: xr.Dataset, mask: Array) -> pd.DataFrame:
    """Return the contig, position, REF, ALT and ID of the variants in `mask`, indexed by row."""
    names = [f"variant_{name}" for name in ("contig", "position", "allele", "id")]
    contig, position, alleles, *ids = (
        _take_variants(ds[name], mask) for name in names if name in ds
    )
    alleles = to_string_array(alleles)
    columns = {
        "contig": get_contig_ids(ds)[contig],
        "position": position.astype(np.int64),
        "ref": alleles[:, 0],
        "alt": join_alt_alleles(alleles),
        "id": to_string_array(ids[0]) if ids else ".",
    }
    return pd.DataFrame(columns, np.flatnonzero(mask))


def format_variant_keys(table: pd.DataFrame) -> pd.Series:
    """Return CONTIG:POSITION:REF:ALT for each row of a `build_variant_table` result."""
    contig, position, ref, alt = (
        table[name].astype(str) for name in ("contig", "position", "ref", "alt")
    )
    return contig + ":" + position + ":" + ref + ":" + alt


def format_display_names(table: pd.DataFrame) -> pd.Series:
    """Return each row's ID, or CONTIG:POSITION:REF:ALT if it has none."""
    return table["id"].where(table["id"] != ".", format_variant_keys(table))


def get_variant_names(ds: xr.Dataset, variant_mask: Array) -> list[str]:
    """Return names that `select` accepts for the variants in `variant_mask`.

    The name is CONTIG:POSITION:REF:ALT if the ID is missing or is shared with an unselected
    variant, as after splitting a multi-allelic record.
    """
    ids = (
        to_string_array(load_array(ds["variant_id"].data))
        if "variant_id" in ds
        else np.full(len(variant_mask), ".", object)
    )
    names = ids[variant_mask]
    is_ambiguous = _is_member(names, {"."} | set(ids[~variant_mask]).intersection(names))
    if is_ambiguous.any():
        ambiguous_mask = np.zeros(len(variant_mask), bool)
        ambiguous_mask[np.flatnonzero(variant_mask)[is_ambiguous]] = True
        names[is_ambiguous] = format_variant_keys(build_variant_table(ds, ambiguous_mask)).to_numpy(
            object
        )
    return names.tolist()


def _match_variant_keys(ds: xr.Dataset, names: set[str]) -> Array:
    matches = (VARIANT_KEY.fullmatch(name) for name in names if ":" in name)
    positions = [int(match[2]) for match in matches if match]
    if not positions or "variant_allele" not in ds:
        return np.zeros(ds.sizes["variants"], bool)
    mask = np.isin(load_array(ds["variant_position"].data), positions)
    mask[mask.copy()] = format_variant_keys(build_variant_table(ds, mask)).isin(names).to_numpy()
    return mask
