"""Selection of independent markers that distinguish every pair of populations.

The probability of confusing two populations is at most the product of their markers' Bhattacharyya
coefficients. Markers are chosen greedily to reduce the sum of these bounds.
"""

from itertools import combinations

import numpy as np

from daskgen.typing import Array

_POOL_VALUES = 1 << 23
_RANK_DEPTH_FACTOR = 16  # length of each pair's ranking, in panel sizes
_MAX_STEPS = 500


def compute_angles(frequency: Array, sizes: Array) -> Array:
    """Compute arcsin sqrt(p) as populations x variants, with a pseudocount of 0.5 per allele."""
    smoothed_frequency = (2 * sizes * frequency + 0.5) / (2 * sizes + 1)
    return np.ascontiguousarray(np.arcsin(np.sqrt(smoothed_frequency)).T)


def rank_by_best_pair(angles: Array, panel_size: int) -> Array:
    """Order the variants by their best rank for any pair of populations."""
    depth = min(_RANK_DEPTH_FACTOR * panel_size, angles.shape[1])
    best_rank = np.full(angles.shape[1], depth)
    for first, second in combinations(angles, 2):
        similarity = -np.nan_to_num(np.abs(first - second), copy=False)
        top_variants = np.sort(np.argpartition(similarity, depth - 1)[:depth])
        top_variants = top_variants[np.argsort(similarity[top_variants], kind="stable")]
        best_rank[top_variants] = np.minimum(best_rank[top_variants], np.arange(depth))
    return np.argsort(best_rank, kind="stable")


def compute_pool_size(n_populations: int, panel_size: int) -> int:
    """Return the number of top-ranked variants to choose from."""
    n_pairs = n_populations * (n_populations - 1) // 2
    return min(panel_size * n_pairs, max(2 * panel_size, _POOL_VALUES // n_pairs))


def select_balanced_panel(angles: Array, panel_size: int) -> Array:
    """Return the indices of the selected variants, in order of selection."""
    first, second = np.triu_indices(len(angles), 1)
    gains = np.nan_to_num(np.sin(angles[first] - angles[second]) ** 2).T  # 1 - coefficient
    log_bounds, is_available = np.zeros(len(first)), np.ones(len(gains), bool)
    panel_size, selected_batches = min(panel_size, len(gains)), []
    for step in np.array_split(np.arange(panel_size), min(panel_size, _MAX_STEPS)):
        value = np.where(is_available, gains @ np.exp(log_bounds - log_bounds.max()), -1)
        selected_batches.append(
            best_variants := np.argsort(-value.round(12), kind="stable")[: len(step)]
        )
        log_bounds += np.log1p(-gains[best_variants]).sum(axis=0)
        is_available[best_variants] = False
    return np.concatenate(selected_batches)
