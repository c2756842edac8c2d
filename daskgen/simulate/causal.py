"""Selection of a trait's causal variants, at random or by name."""

from collections.abc import Iterable

import numpy as np
import xarray as xr

from daskgen.dataset.genotypes import make_subset_source
from daskgen.dataset.labels import to_string_array
from daskgen.dataset.select import (
    build_mask,
    build_variant_table,
    format_variant_keys,
    get_variant_names,
)
from daskgen.engine.blocks import count_samples, unpack_block
from daskgen.engine.coding import Coding
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.errors import DaskgenError, format_examples
from daskgen.typing import Array

_COUNT_CODING = Coding(center=False)
_MIN_CAUSAL_MAF = 0.05
_CANDIDATE_CALLS = 2**24  # calls read per batch when searching for common variants


def load_named_variants(ds: xr.Dataset, names: Iterable[object]) -> tuple[Array, Array]:
    """Return the rows and dosages of the variants named by ID or CONTIG:POSITION:REF:ALT."""
    requested = to_string_array(np.array(list(names), object))
    if len(requested) == 0 or len(set(requested)) < len(requested):
        raise DaskgenError(
            f"Variant names must be unique and nonempty; got [{format_examples(requested)}]."
        )
    mask = build_mask(ds, "variants", requested)
    table = build_variant_table(ds, mask)
    matches: dict[str, list[int]] = {}
    for index, aliases in enumerate(zip(table["id"], format_variant_keys(table), strict=True)):
        for name in set(aliases):
            matches.setdefault(name, []).append(index)
    for name in requested:
        if len(indices := matches.get(name, [])) != 1:
            raise DaskgenError(
                f"{name!r} matches {len(indices)} variants; expected 1. Use an ID or "
                "CONTIG:POSITION:REF:ALT."
            )
    selected_indices = [matches[name][0] for name in requested]
    return np.flatnonzero(mask)[selected_indices], _load_dosages(ds, mask)[selected_indices]


def draw_common_variants(
    ds: xr.Dataset, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the rows and dosages of `count` random variants with MAF >= `_MIN_CAUSAL_MAF`."""
    n_variants, n_samples = ds.sizes["variants"], ds.sizes["samples"]
    order = rng.permutation(n_variants)
    dosages_by_row: dict[int, Array] = {}
    n_tried = 0
    while len(dosages_by_row) < count:
        if n_tried >= n_variants:
            raise DaskgenError(
                f"n_causal is {count}, but only {len(dosages_by_row)} variants have a MAF of at "
                f"least {_MIN_CAUSAL_MAF:.0%}. Lower n_causal."
            )
        batch_size = min(max(2 * count, n_tried), max(1, _CANDIDATE_CALLS // n_samples))
        candidates = order[n_tried : n_tried + batch_size]
        n_tried += batch_size
        mask = np.zeros(n_variants, bool)
        mask[candidates] = True
        dosages = _load_dosages(ds, mask)
        for row, dosage in zip(candidates, dosages[candidates.argsort().argsort()], strict=True):
            if (
                len(dosages_by_row) < count
                and abs(dosage.mean() / 2 - 0.5) <= 0.5 - _MIN_CAUSAL_MAF
            ):
                dosages_by_row[row] = dosage.copy()
    rows = np.array(sorted(dosages_by_row), int)
    return rows, np.array([dosages_by_row[row] for row in rows]).reshape(count, n_samples)


def name_variants(ds: xr.Dataset, rows: Array) -> Array:
    """Return the ID of each of `rows`, or CONTIG:POSITION:REF:ALT if it is missing or ambiguous."""
    mask = np.zeros(ds.sizes["variants"], bool)
    mask[rows] = True
    names = get_variant_names(ds, mask) if len(rows) else []
    return np.array(names, object)[np.searchsorted(np.unique(rows), rows)]


def _load_dosages(ds: xr.Dataset, mask: Array) -> Array:
    """Load (variants, samples) values as `gwas` does: dosages if present, and mean-imputed."""
    return EncodedMatrix(
        make_subset_source(ds, mask, "auto"), _COUNT_CODING, get_current_workers()
    ).map_batches(_unpack_dosages)


def _unpack_dosages(block: Array, counts: Array) -> Array:
    return unpack_block(block, np.nan_to_num(_COUNT_CODING(counts)), count_samples(counts))
