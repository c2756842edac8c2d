"""Choose the variants from which relatedness and ancestry are estimated."""

import numpy as np
import xarray as xr

from daskgen.dataset.contigs import ContigKind, classify_contigs
from daskgen.dataset.genotypes import make_subset_source
from daskgen.dataset.labels import load_array
from daskgen.engine.coding import Coding, compute_alt_frequency
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.typing import Array

_BIN_COUNT, _MIN_BIN_COVERAGE = 100, 0.8


def find_common_autosomal_variants(ds: xr.Dataset, min_maf: float) -> Array:
    """Return the mask of the autosomal variants with a MAF of at least `min_maf`."""
    mask: Array = (classify_contigs(ds) == ContigKind.AUTOSOME)[
        load_array(ds["variant_contig"].data)
    ]
    if mask.any():
        source = make_subset_source(ds, mask.copy(), "auto")
        matrix = EncodedMatrix(source, Coding(), get_current_workers())
        mask[mask.copy()] = matrix.map_batches(_compute_maf) >= min_maf
    return mask


def is_genome_wide(ds: xr.Dataset, variants: Array, min_maf: float, min_count: int) -> bool:
    """Whether the mask `variants` represents the common autosomal variants of `ds`.

    It must have `min_count` of them, or half if that is fewer, and some in 80 of 100 consecutive
    bins of equal size.
    """
    is_listed = variants[find_common_autosomal_variants(ds, min_maf)]
    if not is_listed.any() or is_listed.sum() < min(min_count, len(is_listed) / 2):
        return False
    bins = np.array_split(is_listed, min(_BIN_COUNT, len(is_listed)))
    return bool(np.mean([is_in_bin.any() for is_in_bin in bins]) >= _MIN_BIN_COVERAGE)


def _compute_maf(_: Array, counts: Array) -> Array:
    frequency = compute_alt_frequency(counts)
    return np.minimum(frequency, 1 - frequency)
