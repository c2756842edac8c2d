"""Match variants between two sources by position and alleles."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.contigs import normalize_contig, normalize_contigs
from daskgen.dataset.labels import load_array
from daskgen.dataset.select import build_variant_table
from daskgen.typing import Array

STRANDS = ("auto", "same", "unknown")
COMPLEMENT = str.maketrans("ACGT", "TGCA")  # for `str.translate`
_BASES = frozenset("ACGT")


@dataclass(frozen=True)
class VariantMatches:
    """For each query variant: its row in the genotypes (-1 if unmatched) and the type of match."""

    row: Array
    swapped: Array  # REF and ALT are exchanged
    flipped: Array  # on the other strand
    ambiguous: Array  # A/T or C/G: the strand cannot be determined

    def drop_ambiguous(self) -> VariantMatches:
        row, swapped = np.where(self.ambiguous, -1, self.row), self.swapped & ~self.ambiguous
        return replace(self, row=row, swapped=swapped)

    def accept_ambiguous(self) -> VariantMatches:
        return replace(self, ambiguous=np.zeros_like(self.ambiguous))

    def __str__(self) -> str:
        return (
            f"{(self.row >= 0).sum():,} of {len(self.row):,} variants match, "
            f"{self.swapped.sum():,} with REF and ALT swapped and {self.flipped.sum():,} on the "
            f"other strand; {self.ambiguous.sum():,} A/T and C/G variants were dropped"
        )


def match_variants(query: pd.DataFrame, ds: xr.Dataset, *, across_strands: bool) -> VariantMatches:
    """Match `query`, a `build_variant_table` result, against `ds`. Contig names are normalized.

    With `across_strands`, alleles also match their complements. Strand-ambiguous (A/T and C/G)
    variants are then unmatched, since a strand flip is indistinguishable from an allele swap.
    """
    target = find_variants_by_position(drop_variant_ids(ds), query["position"])
    return match_tables(query, target, across_strands=across_strands).drop_ambiguous()


def match_tables(
    query: pd.DataFrame, target: pd.DataFrame, *, across_strands: bool
) -> VariantMatches:
    """Match like `match_variants`, but match strand-ambiguous variants as written."""
    n = len(target)
    # Strings are factorized once, so that each lookup uses one integer key.
    contig, _ = _factorize_columns([target["contig"], query["contig"]], normalize_contig)
    position, _ = pd.factorize(np.r_[target["position"], query["position"].to_numpy()])
    site, _ = pd.factorize(contig * len(position) + position)
    codes, allele_names = _factorize_columns(
        [table[column] for column in ("ref", "alt") for table in (target, query)], str.upper
    )
    refs, alts = codes.reshape(2, -1)
    pair_codes, unique_pairs = pd.factorize(refs[:n] * (len(allele_names) + 1) + alts[:n])
    keys, first_rows = np.unique(site[:n] * (len(unique_pairs) + 1) + pair_codes, return_index=True)
    index, rows = pd.Index(keys), np.append(target.index[first_rows], -1)

    ref, alt = refs[n:], alts[n:]
    complement = pd.Index(allele_names).get_indexer(
        pd.Index([x.translate(COMPLEMENT) if x in _BASES else None for x in allele_names])
    )
    complement_ref, complement_alt = complement[ref], complement[alt]
    lengths = np.fromiter(map(len, allele_names), int)
    ambiguous = (complement_ref == alt) & across_strands
    orientations = [
        (ref, alt),
        (alt, ref),
        (complement_ref, complement_alt),
        (complement_alt, complement_ref),
    ]
    row, orientation = np.full(len(query), -1), np.zeros(len(query), int)
    for i, (ref_codes, alt_codes) in enumerate(orientations[: 4 if across_strands else 2]):
        # An insertion and the deletion that undoes it are different variants, not a swap.
        unmatched = np.flatnonzero((row < 0) & ((i == 0) | (lengths[ref] == lengths[alt])))
        # Code -1, an allele missing from `target`, gives a key that matches nothing.
        pair_codes = pd.Index(unique_pairs).get_indexer(
            pd.Index(ref_codes[unmatched] * (len(allele_names) + 1) + alt_codes[unmatched])
        )
        row[unmatched] = rows[
            index.get_indexer(pd.Index(site[n:][unmatched] * (len(unique_pairs) + 1) + pair_codes))
        ]
        orientation[unmatched] = i * (row[unmatched] >= 0)
    return VariantMatches(row, orientation % 2 == 1, orientation >= 2, ambiguous & (row >= 0))


def drop_variant_ids(ds: xr.Dataset) -> xr.Dataset:
    """Drop variant_id, the slowest label to read, for a variant table that does not need it."""
    return ds.drop_vars("variant_id", errors="ignore")


def find_variants_by_position(ds: xr.Dataset, positions: pd.Series) -> pd.DataFrame:
    """Return the variant table of the variants at any of `positions`, on any contig."""
    stored_positions = pd.Index(load_array(ds["variant_position"].data).astype(np.int64))
    return build_variant_table(ds, stored_positions.isin(positions.to_numpy()))


def normalize_variants(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with normalized contig names and upper-case alleles."""
    alleles = {name: table[name].astype(str).str.upper() for name in ("ref", "alt")}
    return table.assign(contig=pd.Index(normalize_contigs(table["contig"]), dtype=str), **alleles)


def _factorize_columns(
    columns: list[pd.Series], normalize: Callable[[str], str]
) -> tuple[Array, list[str]]:
    """Return a code per cell of the concatenated `columns`, and each code's normalized name."""
    code_by_name: dict[str, int] = {}
    parts = []
    for column in columns:
        codes, names = pd.factorize(column, use_na_sentinel=False)
        shared_codes = [
            code_by_name.setdefault(normalize(str(name)), len(code_by_name))
            for name in names.tolist()
        ]
        parts.append(np.array(shared_codes, np.int64)[codes])
    return np.concatenate(parts), list(code_by_name)
