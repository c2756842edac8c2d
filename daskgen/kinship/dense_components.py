"""Independent sets in the components of a graph that have too many edges for Python sets."""

import numpy as np

from daskgen.typing import Array

_MIN_MEAN_DEGREE = 64
_EXCLUDED = np.iinfo(np.int64).max


def solve_dense_components(first: Array, second: Array, weights: Array) -> tuple[Array, Array]:
    """Masks of the vertices in dense components, and of a maximal independent set among those.

    `first` and `second` are the ends of each edge. Vertices are selected greedily: the lowest
    degree first, then the highest of `weights`.
    """
    vertex_count = len(weights)
    is_dense, is_selected = np.zeros((2, vertex_count), bool)
    degrees = sum(np.bincount(ends, minlength=vertex_count) for ends in (first, second))
    if np.max(degrees) <= _MIN_MEAN_DEGREE:
        return is_dense, is_selected

    from scipy.sparse import csgraph, csr_array

    graph = csr_array((np.ones(len(first), bool), (first, second)), (vertex_count,) * 2)
    graph = graph + graph.T
    # csgraph copies any data that is not float64, and transposes a graph that is not directed.
    graph.data = np.broadcast_to(1.0, graph.nnz)
    _, components = csgraph.connected_components(graph, connection="strong")
    degrees = np.diff(graph.indptr)
    is_dense = (np.bincount(components, degrees) > _MIN_MEAN_DEGREE * np.bincount(components))[
        components
    ]

    def get_neighbors(vertex: int) -> Array:
        neighbors = graph.indices[graph.indptr[vertex] : graph.indptr[vertex + 1]]
        return neighbors[priorities[neighbors] != _EXCLUDED]

    step = int(np.ptp(weights)) + 1
    priorities = np.where(is_dense, step * degrees.astype(np.int64) - weights, _EXCLUDED)
    while priorities[vertex := int(priorities.argmin())] != _EXCLUDED:
        is_selected[vertex], removed = True, get_neighbors(vertex)
        priorities[vertex] = priorities[removed] = _EXCLUDED
        for neighbor in removed.tolist():
            priorities[get_neighbors(neighbor)] -= step
    return is_dense, is_selected
