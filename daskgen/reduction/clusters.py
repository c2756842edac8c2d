"""Clustering of features into sets small enough to partition."""

import numpy as np
from dask.delayed import Delayed

from daskgen.batching import ceil_div, iter_slices
from daskgen.engine.resources import Workers
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.kernels import spanning_tree as trees
from daskgen.reduction.blocks import FeatureSelection
from daskgen.reduction.features import BlockedFeatures
from daskgen.reduction.kmeans import cluster_by_kmeans
from daskgen.reduction.reducers import split_by_label
from daskgen.reduction.spanning_tree import (
    SpanningForest,
    build_spanning_tree,
    estimate_tree_task_bytes,
)
from daskgen.typing import Array

GINI_THRESHOLD = 0.05
_MIN_GENIE_PART = 50  # a Genie split with a smaller part is rejected
_MAX_KMEANS_FRACTION = 0.8  # a k-means split with a larger oversized part is rejected
_MAX_CENTERS = 100  # per split; oversized parts are split again


def cluster_by_genie(endpoints: Array, n_clusters: int) -> Array:
    """Label each node from a spanning tree's edges in ascending weight (Gagolewski, 2016)."""
    n = len(endpoints) + 1
    scratch, fenwick = np.zeros((3, n + 1), np.int64), np.zeros((n + 1, 2), np.int64)
    roots = np.empty(n, np.int64)
    trees.run_genie(endpoints, n_clusters, GINI_THRESHOLD, scratch, fenwick, roots)
    return np.unique(roots, return_inverse=True)[1]


def build_tree_task(features: BlockedFeatures, rows: Array) -> Delayed:
    """Return a task for the minimum spanning tree of the features at ascending `rows`."""
    row_batches = [rows[batch] for batch in iter_slices(len(rows), features.block_size)]
    blocks = (
        features.blocks
        if len(rows) == len(features.ids)
        else [features.build_task(r, FeatureSelection.to_compact_block) for r in row_batches]
    )
    is_packed = features.packed_bytes is not None
    return build_spanning_tree(blocks, list(map(len, row_batches)), features.n_samples, is_packed)


def cluster_features(
    features: BlockedFeatures, limit: int, seed: int, workers: Workers
) -> list[Array]:
    """Return clusters of at most `limit` features, in arbitrary order."""
    accepted: list[Array] = []
    if len(features.ids) > limit:
        required_bytes = estimate_tree_task_bytes(
            features.block_size, len(features.ids), features.n_samples
        )
        workers = workers.limit_threads(
            required_bytes, f"The spanning tree of {features.n_samples:,} samples"
        )
    pending, is_first = [np.arange(len(features.ids))], True
    while True:
        accepted += [rows for rows in pending if len(rows) <= limit]
        if not (pending := [rows for rows in pending if len(rows) > limit]):
            return accepted
        tasks = [
            create_task(
                _split_by_genie,
                build_tree_task(features, rows),
                rows=rows,
                limit=limit,
                is_first=is_first,
            )
            for rows in pending
        ]
        outcomes = compute_tasks(tasks, "Spanning tree" if is_first else None, workers)
        accepted += [rows for parts, _ in outcomes for rows in parts]
        rejected = [rows for _, parts in outcomes for rows in parts]
        tasks = [
            features.build_task(np.sort(r), _split_by_kmeans, rows=r, limit=limit, seed=seed)
            for r in rejected
        ]
        pending = [rows for parts in compute_tasks(tasks, None, workers) for rows in parts]
        is_first = False


def _split_by_genie(
    tree: SpanningForest, rows: Array, limit: int, is_first: bool
) -> tuple[list[Array], list[Array]]:
    """Return the clusters within `limit`, and those that Genie cannot split, in dendrogram order.

    A cluster is a subtree, and that subtree is the cluster's own minimum spanning tree.
    """
    accepted, rejected, pending = [], [], [(np.arange(len(rows)), tree.edges.endpoints)]
    while pending:
        nodes, endpoints = pending.pop()
        if len(nodes) <= limit:
            accepted.append(rows[nodes])
            continue
        labels = cluster_by_genie(endpoints, ceil_div(len(nodes), limit))
        if not is_first and np.bincount(labels).min() < _MIN_GENIE_PART:
            rejected.append(rows[nodes[np.argsort(tree.dendrogram.positions[nodes])]])
            continue
        is_first, parts, local_indices = (
            False,
            split_by_label(labels),
            np.empty(len(nodes), np.int64),
        )
        endpoints = endpoints[labels[endpoints[:, 0]] == labels[endpoints[:, 1]]]
        endpoints = endpoints[np.argsort(labels[endpoints[:, 0]], kind="stable")]
        for part in parts:
            local_indices[part] = np.arange(len(part))
            pending.append((nodes[part], local_indices[endpoints[: len(part) - 1]]))
            endpoints = endpoints[len(part) - 1 :]
    return accepted, rejected


def _split_by_kmeans(values: FeatureSelection, rows: Array, limit: int, seed: int) -> list[Array]:
    """Split by k-means. If one part dominates, split `rows` evenly, keeping neighbors together."""
    count = ceil_div(len(rows), limit)
    labels = cluster_by_kmeans(values, min(count, _MAX_CENTERS), seed)  # in ascending row order
    parts = [np.sort(rows)[part] for part in split_by_label(labels)]
    if (largest := max(map(len, parts))) > limit and largest > _MAX_KMEANS_FRACTION * len(rows):
        parts = np.array_split(rows, count)
    return list(map(np.sort, parts))
