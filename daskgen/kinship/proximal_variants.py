"""Exclude the variants under study, and those in LD with them, from a GRM."""

import numpy as np
import xarray as xr

from daskgen.dataset.contigs import get_normalized_contigs
from daskgen.dataset.labels import load_array
from daskgen.dataset.select import select
from daskgen.errors import DaskgenError
from daskgen.typing import Array

_EXCLUSION_RADIUS = 1_000_000  # base pairs


def exclude_proximal_variants(
    genotypes: xr.Dataset, ds: xr.Dataset, target_mask: Array
) -> xr.Dataset:
    """Drop the variants of `genotypes` near `target_mask` of `ds`, matching by position only."""
    names, (contig, position) = get_normalized_contigs(genotypes), _load_positions(genotypes)
    target_contig, target_position = (values[target_mask] for values in _load_positions(ds))
    is_distal = np.ones(len(contig), bool)
    for name, center in zip(
        get_normalized_contigs(ds)[target_contig], target_position, strict=True
    ):
        proximal_indices = np.flatnonzero(np.abs(position - center) <= _EXCLUSION_RADIUS)
        is_distal[proximal_indices[(names == name)[contig[proximal_indices]]]] = False
    if not is_distal.any():
        raise DaskgenError(
            "All variants are within 1 Mb of those being studied, which leaves none for a GRM. "
            "Pass genome-wide genotypes or a matrix as grm."
        )
    return select(genotypes, variants=is_distal)


def _load_positions(ds: xr.Dataset) -> tuple[Array, Array]:
    return load_array(ds["variant_contig"].data), load_array(ds["variant_position"].data).astype(
        np.int64
    )
