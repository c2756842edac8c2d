"""Named sets of variants, from a membership table, intervals or windows."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.batching import ceil_div
from daskgen.dataset.alleles import match_variants
from daskgen.dataset.contigs import get_normalized_contigs, normalize_contigs
from daskgen.dataset.labels import (
    CONTIG_SHIFT,
    check_genotypes,
    compute_genome_positions,
    get_contig_ids,
    load_array,
    to_string_array,
)
from daskgen.dataset.select import VARIANT_KEY, build_mask, build_variant_table
from daskgen.errors import DaskgenError, format_examples
from daskgen.io.tables.variant_sets import read_sets
from daskgen.log import logger
from daskgen.typing import Array

type SetsLike = (
    str | os.PathLike[str] | int | pd.DataFrame | pd.Series | Mapping[str, Iterable[str]]
)

_WINDOW = re.compile(r"(\d+(?:\.\d+)?) ?(bp|kb|mb|)(?:/(\d+(?:\.\d+)?) ?(bp|kb|mb|))?", re.I)
_UNITS = {"": 1, "bp": 1, "kb": 1_000, "mb": 1_000_000}
_MAX_MEMBERS = 500_000_000


@dataclass(frozen=True)
class VariantSets:
    """Set i is named `names[i]` and holds the variants `rows[starts[i]:starts[i + 1]]`.

    Rows ascend within a set. Sets may overlap and may be empty.
    """

    names: Array
    starts: Array
    rows: Array
    weights: Array | None = None  # for each of `rows`, if the table has them
    annotations: Array | None = None

    def __len__(self) -> int:
        return len(self.names)

    @property
    def sizes(self) -> Array:
        return np.diff(self.starts)

    @property
    def set_indices(self) -> Array:
        """The set index of each entry of `rows`."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def reduce_by_set(self, function: np.ufunc, values: Array, empty_value: int) -> Array:
        """Reduce integer `values`, one per entry of `rows`, by set with the ufunc `function`."""
        out, nonempty_sets = np.full(len(self), empty_value), np.flatnonzero(self.sizes)
        out[nonempty_sets] = function.reduceat(values, self.starts[nonempty_sets])
        return out

    def find_common_value(self, values: Array, default: int) -> Array:
        """Return, for each set, the value that all its members share, or `default`."""
        minima, maxima = (
            self.reduce_by_set(ufunc, values, default) for ufunc in (np.minimum, np.maximum)
        )
        return np.where(minima == maxima, minima, default)

    def take(self, indices: Array) -> VariantSets:
        """Return the sets at `indices`, in that order."""
        sizes = self.sizes[indices]
        member_indices = concatenate_ranges(self.starts[indices], sizes)
        extras = (
            None if values is None else values[member_indices]
            for values in (self.weights, self.annotations)
        )
        return VariantSets(
            self.names[indices], np.r_[0, np.cumsum(sizes)], self.rows[member_indices], *extras
        )


def resolve_variant_sets(ds: xr.Dataset, sets: SetsLike) -> VariantSets:
    """Find the variants of each set. Empty sets are kept, and named in a warning.

    Parameters
    ----------
    ds
        Genotypes.
    sets
        - A file or DataFrame with the columns `set` (or `gene`) and either `variant_id`, or
          `chromosome` and `position` with or without `ref` and `alt`; optionally `weight` and
          `annotation`. The files of SKAT, GMMAT and REGENIE, which have no header, are read too.
        - A .bed file; or a table of `chromosome`, `start`, `end` and optionally `set`, with 1-based
          closed intervals. Intervals with the same name form one set.
        - A mapping from names to variant IDs, or a Series of names indexed by variant ID.
        - Windows: ``50`` variants or ``"20kb"``; with a step, ``"50/25"`` or ``"20kb/10kb"``.
    """
    check_genotypes(ds)
    if isinstance(sets, Integral | str) and (window := _WINDOW.fullmatch(str(sets))):
        return _build_windows(ds, window)
    table = read_sets(_to_table(sets))
    if "start" in table:
        table_rows, rows = _match_intervals(ds, table["contig"], table["start"], table["end"])
    elif "ref" in table and "variant_allele" in ds:
        table_rows, rows = _match_alleles(ds, table)
    elif "position" in table:
        table_rows, rows = _match_intervals(
            ds, table["contig"], table["position"], table["position"]
        )
    else:
        if table.attrs.get("may_be_swapped") and _is_variant_column_first(ds, table):
            table = table.rename(columns={"set": "id", "id": "set"})
        table_rows, rows = _match_names(ds, table["id"])
    if len(rows) == 0:
        raise _make_no_match_error(ds, table)
    if "start" not in table and (n_matched := np.count_nonzero(np.bincount(table_rows))) < len(
        table
    ):
        logger.info(f"Matched {n_matched:,} of {len(table):,} set members to the genotypes.")

    codes, names = pd.factorize(table["set"])
    keys = codes[table_rows] * ds.sizes["variants"] + rows
    keys, first_indices = np.unique(keys, return_index=True)
    result = VariantSets(
        to_string_array(names),
        np.searchsorted(keys, np.arange(len(names) + 1) * ds.sizes["variants"]),
        rows[first_indices],
        *(
            table[column].to_numpy()[table_rows[first_indices]] if column in table else None
            for column in ("weight", "annotation")
        ),
    )
    if len(empty_names := result.names[result.sizes == 0]):
        logger.warning(
            f"{len(empty_names):,} of the {len(result):,} sets are empty, since the genotypes have "
            f"none of their variants: {format_examples(empty_names, 10)}."
        )
    return result


def _to_table(sets: SetsLike) -> Path | pd.DataFrame:
    if isinstance(sets, str | os.PathLike):
        return Path(sets).expanduser()
    if isinstance(sets, pd.Series):
        assigned = sets.dropna()
        return pd.DataFrame({"set": assigned.to_numpy(), "variant_id": assigned.index.to_numpy()})
    if isinstance(sets, Mapping):
        pairs = [
            (name, member)
            for name, ids in sets.items()
            for member in ([ids] if isinstance(ids, str) else list(ids) or ["."])
        ]
        return pd.DataFrame(pairs, columns=["set", "variant_id"])
    if isinstance(sets, pd.DataFrame):
        return sets
    raise DaskgenError(
        "sets must be a file, a DataFrame, a mapping from names to variant IDs, or the size of "
        f"windows, such as 50 (variants) or '20kb'; got {sets!r}."
    )


def _make_no_match_error(ds: xr.Dataset, table: pd.DataFrame) -> DaskgenError:
    first_variants = build_variant_table(ds, np.arange(ds.sizes["variants"]) < 3)
    if "id" in table:
        genotype_examples, set_examples = first_variants["id"], table["id"]
    else:
        genotype_examples = first_variants["contig"] + ":" + first_variants["position"].astype(str)
        position = table["start" if "start" in table else "position"]
        set_examples = table["contig"][:4] + ":" + position[:4].astype(str)
    return DaskgenError(
        "Every set is empty. The genotypes have variants such as "
        f"{format_examples(genotype_examples)}; the sets have {format_examples(set_examples)}. "
        "Use the same IDs and genome build."
    )


def concatenate_ranges(starts: Array, sizes: Array) -> Array:
    """Concatenate `arange(start, start + size)` for each entry of `starts` and `sizes`."""
    if sizes.sum() > _MAX_MEMBERS:
        raise DaskgenError(
            f"The sets have {sizes.sum():,} members in total; the limit is "
            f"{_MAX_MEMBERS:,}. Reduce their overlap."
        )
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


def _match_intervals(
    ds: xr.Dataset, contig: pd.Series, start: pd.Series, end: pd.Series
) -> tuple[Array, Array]:
    """Return (interval index, variant row) arrays for every variant inside an interval."""
    codes, unique_contigs = pd.factorize(get_normalized_contigs(ds))
    genome_position = codes[load_array(ds["variant_contig"].data)].astype(np.int64) << CONTIG_SHIFT
    genome_position += load_array(ds["variant_position"].data)
    order = np.argsort(genome_position, kind="stable")
    genome_position = genome_position[order]
    contig_offset = pd.Index(unique_contigs).get_indexer(pd.Index(normalize_contigs(contig)))
    if len(missing_contigs := contig[contig_offset < 0].unique()):
        logger.info(f"The genotypes lack the sets' contigs {format_examples(missing_contigs, 5)}.")
    contig_offset = contig_offset.astype(np.int64) << CONTIG_SHIFT
    starts = np.searchsorted(genome_position, contig_offset + start.to_numpy())
    sizes = np.maximum(
        np.searchsorted(genome_position, contig_offset + end.to_numpy(), "right") - starts, 0
    )
    rows = order[concatenate_ranges(starts, sizes)]
    return np.repeat(np.arange(len(sizes)), sizes), rows


def _match_alleles(ds: xr.Dataset, table: pd.DataFrame) -> tuple[Array, Array]:
    rows = match_variants(table, ds, across_strands=False).row
    return np.flatnonzero(rows >= 0), rows[rows >= 0]


def _match_names(ds: xr.Dataset, names: pd.Series) -> tuple[Array, Array]:
    """Return (table row, variant row) arrays.

    An ID shared by split variants matches all of them.
    """
    table_rows = rows = np.empty(0, np.intp)
    parts = (
        names[[name.count(":") > 2 for name in names.tolist()]].str.extract(VARIANT_KEY).dropna()
    )
    if len(parts) and "variant_allele" in ds:
        parts.columns = pd.Index(["contig", "position", "ref", "alt"])
        matched, rows = _match_alleles(ds, parts.astype({"position": np.int64}))
        table_rows = parts.index.to_numpy()[matched]
    unmatched_names = names.drop(table_rows.tolist())
    if len(unmatched_names) and "variant_id" in ds:
        mask = np.ones(ds.sizes["variants"], bool)
        if 4 * len(unmatched_names) < len(mask):  # else the list is about as large as all the IDs
            mask = build_mask(
                ds, "variants", to_string_array(unmatched_names.unique()), must_match=False
            )
        candidates = pd.DataFrame({"id": _load_variant_ids(ds, mask), "row": np.flatnonzero(mask)})
        pairs = pd.DataFrame({"id": unmatched_names, "line": unmatched_names.index})[
            unmatched_names != "."
        ].merge(candidates, on="id")
        table_rows, rows = np.r_[table_rows, pairs["line"]], np.r_[rows, pairs["row"]]
    return table_rows, rows


def _load_variant_ids(ds: xr.Dataset, mask: Array) -> Array:
    return (
        to_string_array(load_array(ds["variant_id"].data[mask]))
        if mask.any()
        else np.empty(0, object)
    )


def _is_variant_column_first(ds: xr.Dataset, table: pd.DataFrame) -> bool:
    """Return whether the first column holds variants, which have more distinct names than sets."""
    n_first, n_second = table["set"].nunique(), table["id"].nunique()
    if min(n_first, n_second) * 2 <= max(n_first, n_second):
        return n_first > n_second
    return len(_match_names(ds, table["set"])[0]) > len(_match_names(ds, table["id"])[0])


def _build_windows(ds: xr.Dataset, window: re.Match[str]) -> VariantSets:
    """Build sliding windows within each contig, omitting those without variants."""
    unit, step_unit = window[2].lower(), (window[4] or window[2]).lower()
    size = round(float(window[1]) * _UNITS[unit])
    step = round(float(window[3]) * _UNITS[step_unit]) if window[3] else size
    if not 1 <= step <= size < 2**31 or bool(unit) != bool(step_unit):
        raise DaskgenError(
            f"{window[0]!r} is not a window. Use SIZE or SIZE/STEP with STEP <= SIZE, both in "
            "variants (50/25) or both in base pairs (20kb/10kb)."
        )
    genome_position = compute_genome_positions(ds)
    position = load_array(ds["variant_position"].data).astype(np.int64)
    edges = np.r_[
        0, np.flatnonzero(np.diff(genome_position >> CONTIG_SHIFT)) + 1, len(genome_position)
    ]
    contigs = get_contig_ids(ds)[load_array(ds["variant_contig"].data)[edges[:-1]]]
    names, starts, sizes = [], [], []
    for contig, start, stop in zip(contigs, edges, edges[1:], strict=False):
        positions = position[start:stop]
        if unit:
            first_window = np.maximum(ceil_div(positions - size, step), 0)
            last_window = np.maximum(positions - 1, 0) // step
            first_window[1:] = np.maximum(first_window[1:], last_window[:-1] + 1)
            start_bp = (
                concatenate_ranges(first_window, np.maximum(last_window - first_window + 1, 0))
                * step
                + 1
            )
            end_bp = start_bp + size - 1
            start_rows, stop_rows = (
                np.searchsorted(positions, start_bp),
                np.searchsorted(positions, end_bp, "right"),
            )
        else:
            start_rows = np.arange(0, max(len(positions) - size + step, 1), step)
            stop_rows = np.minimum(start_rows + size, len(positions))
            start_bp, end_bp = positions[start_rows], positions[stop_rows - 1]
        names += [
            f"{contig}:{window_start}-{window_end}"
            for window_start, window_end in zip(start_bp.tolist(), end_bp.tolist(), strict=True)
        ]
        starts.append(start + start_rows)
        sizes.append(stop_rows - start_rows)
    counts = np.concatenate(sizes)
    rows = concatenate_ranges(np.concatenate(starts), counts)
    return VariantSets(np.array(names, object), np.r_[0, np.cumsum(counts)], rows)
