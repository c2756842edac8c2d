"""Split position-sorted variants into ranges that LD pruning or clumping handles independently."""

from itertools import pairwise

import numpy as np
import xarray as xr

from daskgen.dataset.genotypes import make_subset_source
from daskgen.engine.resources import Workers, get_current_workers
from daskgen.engine.sources import GenotypeSource
from daskgen.typing import Array

_MIN_VARIANTS_PER_TASK = 2000


def split_at_gaps(is_gap: Array, min_size: int) -> list[range]:
    """Split after each variant i with `is_gap[i]`, once a range has `min_size` variants."""
    edges = [0]
    for start in (np.flatnonzero(is_gap) + 1).tolist():
        if start - edges[-1] >= min_size:
            edges.append(start)
    return [range(*edge) for edge in pairwise([*edges, len(is_gap) + 1])]


def plan_ld_regions(
    ds: xr.Dataset, rows: Array, positions: Array, window: int, description: str
) -> tuple[GenotypeSource, list[range], Workers]:
    """Return the calls at `rows`, ranges over `window` apart, and workers that fit a range each.

    `positions` are the ascending genome positions of `rows`. `description` is for memory errors.
    """
    source = make_subset_source(ds, rows)
    variant_ranges = split_at_gaps(np.diff(positions) > window, _MIN_VARIANTS_PER_TASK)
    required_bytes = source.read_buffer_bytes + max(map(len, variant_ranges)) * source.n_samples
    return source, variant_ranges, get_current_workers().limit_threads(required_bytes, description)
