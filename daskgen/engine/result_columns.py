"""Per-variant result columns, assembled from tasks that each cover one variant range."""

import operator
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.typing import Array

type ResultColumns = dict[str, Array]
_MAX_CHUNK_ROWS, _MAX_CHUNK_BYTES = 1 << 16, 1 << 22  # of a lazy result


def concatenate_columns(parts: list[ResultColumns]) -> ResultColumns:
    """Concatenate the columns of `parts`, which are emptied to release memory."""
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


def can_defer(matrix: EncodedMatrix, n_vectors: int) -> bool:
    """Return whether a pass can stay lazy, to run later on all of this process's threads."""
    return (
        matrix.workers.client is None
        and matrix.estimate_task_bytes(n_vectors) <= matrix.workers.task_memory
    )


def split_cache_sized_ranges(matrix: EncodedMatrix, row_bytes: int) -> list[range]:
    """Split the variants into ranges whose results, at `row_bytes` each, fit in the CPU cache."""
    n_ranges = matrix.shape[1] // min(_MAX_CHUNK_ROWS, _MAX_CHUNK_BYTES // row_bytes)
    return matrix.split_ranges(max(n_ranges // matrix.workers.threads, 4))


def concatenate_columns_lazily(
    tasks: Sequence[Delayed], variant_ranges: Sequence[range], templates: Mapping[str, Array]
) -> dict[str, da.Array]:
    """Build a Dask array for each column, with one chunk per task.

    `templates` gives each column's dtype and trailing shape.
    """
    task_layer = HighLevelGraph.merge(*(part.dask for part in tasks)).to_dict()
    columns, token = {}, uuid.uuid4().hex
    for column, template in templates.items():
        name, trailing_shape = f"{column}-{token}", template.shape[1:]
        column_layer: dict[Any, Any] = {
            (name, i, *(0 for _ in trailing_shape)): (operator.itemgetter(column), part.key)
            for i, part in enumerate(tasks)
        }
        graph = HighLevelGraph(
            {token: task_layer, name: column_layer}, {token: set(), name: {token}}
        )
        chunks = (tuple(map(len, variant_ranges)), *((size,) for size in trailing_shape))
        columns[column] = da.Array(graph, name, chunks, meta=template[:0])
    return columns
