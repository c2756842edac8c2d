"""Kruskal's algorithm, and Genie's clustering of a spanning tree."""

import numpy as np

from daskgen.kernels.jit import inline, kernel
from daskgen.typing import Array


@inline
def _find_root(parents: Array, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def build_spanning_forest(
    endpoints: Array,
    weights: Array,
    scratch: Array,
    is_tree_edge: Array,
    order: Array,
    heights: Array,
) -> None:
    """Mark the edges, sorted by ascending weight, that form the minimum spanning forest.

    `order` gets the leaves of its dendrogram, and `heights` the height between each leaf and the
    previous one. The longest edge on the path between two leaves is the maximum height between
    them.
    """
    parents, last_leaves, successors, merge_edges = scratch[0], scratch[1], scratch[2], scratch[3]
    for node in range(len(order)):
        parents[node], last_leaves[node], successors[node], merge_edges[node] = node, node, -1, -1
    for edge in range(len(weights)):
        a, b = _find_root(parents, endpoints[edge, 0]), _find_root(parents, endpoints[edge, 1])
        is_tree_edge[edge] = a != b
        if a != b:
            a, b = min(a, b), max(a, b)
            parents[b], merge_edges[b] = a, edge
            successors[last_leaves[a]] = b
            last_leaves[a] = last_leaves[b]
    index = 0
    for root in range(len(order)):
        node = root if parents[root] == root else -1
        while node >= 0:
            order[index], heights[index] = (
                node,
                weights[merge_edges[node]] if node != root else np.inf,
            )
            node = successors[node]
            index += 1


@inline
def _update_fenwick(fenwick: Array, size: int, delta: int, n_clusters: int, total: int) -> int:
    """Add or remove a cluster; return the sum of its absolute size differences from the others."""
    count = size_sum = 0
    index = size
    while index:
        count, size_sum = count + fenwick[index, 0], size_sum + fenwick[index, 1]
        index &= index - 1
    index = size
    while index < len(fenwick):
        fenwick[index, 0] += delta
        fenwick[index, 1] += delta * size
        index += index & -index
    return size * (2 * count - n_clusters) + total - 2 * size_sum


@kernel
def run_genie(
    endpoints: Array, n_clusters: int, gini: float, scratch: Array, fenwick: Array, parents: Array
) -> None:
    """Merge along tree edges of ascending weight. `parents` gets each cluster's lowest node.

    `scratch` is 3 x (nodes + 1), and `fenwick` is (nodes + 1) x 2; both start as zeros.
    """
    n = len(parents)
    sizes, counts, successors = scratch[0], scratch[1], scratch[2]
    for node in range(n):
        parents[node], sizes[node], successors[node] = node, 1, node + 1
    successors[n], counts[1] = 0, n  # a list of the unused edges, whose head is n
    _update_fenwick(fenwick, 1, n, 0, 0)
    # no edge up to `last_skipped` touches a smallest cluster
    size_difference_sum, min_size, last_skipped = 0, 1, n
    for n_remaining in range(n, n_clusters, -1):
        exceeds_gini = size_difference_sum > gini * (n_remaining - 1) * n
        previous = last_skipped if exceeds_gini else n
        while True:
            edge = successors[previous]
            a, b = _find_root(parents, endpoints[edge, 0]), _find_root(parents, endpoints[edge, 1])
            if not exceeds_gini or min(sizes[a], sizes[b]) == min_size:
                break
            previous = edge
        successors[previous] = successors[edge]
        if exceeds_gini or edge == last_skipped:
            last_skipped = previous
        size = sizes[a] + sizes[b]
        size_difference_sum -= _update_fenwick(fenwick, sizes[a], -1, n_remaining, n)
        size_difference_sum -= _update_fenwick(fenwick, sizes[b], -1, n_remaining - 1, n - sizes[a])
        size_difference_sum += _update_fenwick(fenwick, size, 1, n_remaining - 2, n - size)
        counts[sizes[a]] -= 1
        counts[sizes[b]] -= 1
        counts[size] += 1
        parents[max(a, b)], sizes[min(a, b)] = min(a, b), size
        while counts[min_size] == 0:
            min_size, last_skipped = min_size + 1, n
    for node in range(n):
        parents[node] = _find_root(parents, node)
