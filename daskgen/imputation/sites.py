"""The output variants, their rows in the target and the panel, and their division into windows."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import pairwise

import numpy as np
import xarray as xr

from daskgen.dataset.labels import compute_genome_positions, load_array
from daskgen.errors import DaskgenError
from daskgen.typing import Array

SITE_BYTES = 80  # client memory per variant
WINDOW_TYPED_VARIANTS = 2048
WINDOW_FLANK = 128  # typed variants on either side of a window


@dataclass(frozen=True)
class ImputationSites:
    """Each variant's rows in the panel and in the target, or -1."""

    contig: Array
    position: Array
    panel_row: Array
    target_row: Array
    swapped: Array  # REF and ALT are swapped in the target

    def __len__(self) -> int:
        return len(self.position)

    def __getitem__(self, rows: slice | Array) -> ImputationSites:
        return ImputationSites(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def is_typed(self) -> Array:
        return self.target_row >= 0

    @property
    def in_panel(self) -> Array:
        return self.panel_row >= 0


@dataclass(frozen=True)
class ImputationWindow:
    """A `core` of consecutive variants, flanked by typed variants."""

    sites: ImputationSites
    core: slice
    start: int  # the core's first row among all the sites

    def mask_variants(self, target_rows: Array) -> ImputationWindow:
        """Return the window with the variants at `target_rows` marked as untyped."""
        rows = self.sites.target_row
        retained_rows = np.where(np.isin(rows, target_rows), -1, rows)
        return replace(self, sites=replace(self.sites, target_row=retained_rows))


def read_sites(ds: xr.Dataset, description: str) -> ImputationSites:
    """Validate `ds` as a target or panel and return its sites. `description` names it in errors."""
    if "variant_allele" not in ds:
        raise DaskgenError(f"{description} has no variable 'variant_allele'.")
    if ds.sizes["ploidy"] > 2:
        raise DaskgenError(
            f"{description} must have a ploidy of at most 2; got {ds.sizes['ploidy']}."
        )
    alleles = ds["variant_allele"].data
    empty = b"" if alleles.dtype.kind == "S" else ""
    if alleles.shape[1] > 2 and load_array((alleles[:, 2:] != empty).any()):
        raise DaskgenError(
            f"{description} has variants with several ALT alleles. Ingest it with multiallelic "
            "variants split (the default)."
        )
    try:
        compute_genome_positions(ds)
    except DaskgenError as error:
        raise DaskgenError(f"{description} is invalid. {error}") from None
    contig, position = (load_array(ds[f"variant_{name}"].data) for name in ("contig", "position"))
    rows = np.arange(len(position), dtype=np.int32)
    return ImputationSites(
        contig.astype(np.int32), position, np.full_like(rows, -1), rows, rows < 0
    )


def iter_windows(sites: ImputationSites, max_rows: int) -> Iterator[ImputationWindow]:
    """Yield even windows within contigs, bounded by `max_rows` and `WINDOW_TYPED_VARIANTS`."""
    contig_starts = np.flatnonzero(np.diff(sites.contig, prepend=-1))
    for first, end in pairwise([*contig_starts.tolist(), len(sites)]):
        contig = sites[first:end]
        is_typed = contig.is_typed
        typed_row_sets = [
            np.flatnonzero(is_typed & (contig.in_panel == in_panel)) for in_panel in (True, False)
        ]
        cumulative_cost = np.cumsum(np.where(is_typed, 1 / WINDOW_TYPED_VARIANTS, 1 / max_rows))
        cost_cuts = np.linspace(0, cumulative_cost[-1], int(cumulative_cost[-1]) + 2)[1:-1]
        for start, stop in pairwise(
            sorted({0, *np.searchsorted(cumulative_cost, cost_cuts).tolist(), len(cumulative_cost)})
        ):
            left_flank = [
                rows[: np.searchsorted(rows, start)][-WINDOW_FLANK:] for rows in typed_row_sets
            ]
            right_flank = [
                rows[np.searchsorted(rows, stop) :][:WINDOW_FLANK] for rows in typed_row_sets
            ]
            rows = np.sort(np.concatenate([*left_flank, np.arange(start, stop), *right_flank]))
            offset = sum(map(len, left_flank))
            yield ImputationWindow(
                contig[rows], slice(offset, offset + stop - start), first + start
            )
