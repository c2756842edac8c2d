"""Lloyd's k-means on features, and the search for the smallest k that passes the threshold."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse

from daskgen.batching import ceil_div
from daskgen.reduction.blocks import FeatureBlock, iter_block_slices
from daskgen.reduction.method import MergedGroups, PartitionMethod
from daskgen.reduction.reducers import split_by_label
from daskgen.typing import Array

_MAX_ITERATIONS = 10
_MAX_LINEAR_FAILURES = 4


def _run_lloyd(
    compute_products: Callable[[Any], Array], count: int, n_centers: int, seed: int
) -> Array:
    """Return consecutive cluster labels for `count` points, starting from random points as centers.

    `compute_products` takes centers as sparse weights on the points, and returns (centers, points)
    dot products. It is called only for the centers that moved.
    """
    members = np.random.default_rng(seed).permutation(count)[:n_centers]
    moved = center_indices = np.arange(n_centers)
    similarity, labels = np.empty((count, n_centers)), np.full(count, -1)
    labels[members] = center_indices
    for _ in range(_MAX_ITERATIONS):
        weights = 1 / np.bincount(center_indices)[center_indices]
        dots = compute_products(
            sparse.csr_array((weights, (center_indices, members)), (len(moved), count))
        )
        dots -= np.bincount(center_indices, weights * dots[center_indices, members])[:, None] / 2
        similarity[:, moved if len(moved) < n_centers else slice(None)] = dots.T
        previous, labels = labels, similarity.argmax(axis=1)
        changed = labels != previous
        members = np.flatnonzero(np.isin(labels, np.r_[labels[changed], previous[changed]]))
        if not len(members):
            break
        moved, center_indices = np.unique(labels[members], return_inverse=True)
    return np.unique(labels, return_inverse=True)[1]


def cluster_by_kmeans(values: FeatureBlock, n_centers: int, seed: int) -> Array:
    """Return each row's cluster label. Memory use suits few centers and any number of rows."""
    parts = list(iter_block_slices(*values.shape))
    origin = values[parts[0]].mean(axis=0, dtype=np.float64)

    def compute_products(weights: Any) -> Array:
        centers = sum(weights[:, part] @ (values[part] - origin) for part in parts)
        return np.hstack([centers @ (values[part] - origin).T for part in parts])

    return _run_lloyd(compute_products, len(values), n_centers, seed)


def search_kmeans(
    values: Array, thresholds: list[float], method: PartitionMethod, max_failures: int
) -> Iterator[MergedGroups]:
    """Yield the merged groups at each threshold, in ascending order of information."""
    measure, count = method.build_measure(values), len(values)
    centered = values - values.mean(axis=0)
    gram = centered @ centered.T

    @cache
    def find_groups(k: int) -> list[list[int]]:
        if k == count:
            return []
        labels = _run_lloyd(lambda weights: weights @ gram, count, k, method.seed)
        rows = np.flatnonzero(np.bincount(labels)[labels] > 1)
        clusters = split_by_label(np.unique(labels[rows], return_inverse=True)[1])
        return [rows[indices].tolist() for indices in clusters]

    for threshold in thresholds:

        def passes_threshold(k: int, threshold: float = threshold) -> bool:
            return all(measure(rows) > threshold for rows in find_groups(k))

        search = _search_binary if method.search == "binary" else _search_linear
        k = search(passes_threshold, max(round(threshold * count), 1), count, max_failures)
        yield sorted(((rows, measure(rows)) for rows in find_groups(k)), key=lambda group: group[1])


def _search_binary(
    passes_threshold: Callable[[int], bool], k: int, count: int, max_failures: int
) -> int:
    """Return a k that passes while k - 1 fails. k = `count` always passes."""
    low, high, failures = 1, count, 0
    while failures <= max_failures:
        if not passes_threshold(k):
            low, k, failures = k, ceil_div(k + high, 2), failures + 1
        elif k == 1 or not passes_threshold(k - 1):
            return k
        else:
            high, k, failures = k, (low + k) // 2, 0
    return count


def _search_linear(
    passes_threshold: Callable[[int], bool], k: int, count: int, max_failures: int
) -> int:
    if not passes_threshold(k):
        return next(filter(passes_threshold, range(k + 1, min(k + max_failures + 1, count))), count)
    best, failures = k, 0
    while k > 1 and failures < _MAX_LINEAR_FAILURES:
        k -= 1
        best, failures = (k, failures) if passes_threshold(k) else (best, failures + 1)
    return best
