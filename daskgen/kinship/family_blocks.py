"""A sparse relationship matrix as dense family blocks, stacked by family size."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from daskgen.typing import Array


class FamilyBlocks:
    """The families of a sparse matrix: its connected components."""

    def __init__(self, values: sparse.csr_array) -> None:
        from scipy.sparse.csgraph import connected_components

        self.values, self._family = values, connected_components(values, directed=False)[1]
        self.sizes = np.bincount(self._family)
        self.n_pairs = int(self.sizes @ self.sizes)

    @cached_property
    def blocks(self) -> list[tuple[Array, Array]]:
        """For each family size: the members (families x size), and the families' matrices."""
        order, blocks = np.argsort(self._family, kind="stable"), []
        family_sizes = self.sizes[self._family[order]]
        for size in np.unique(self.sizes):
            members = order[family_sizes == size]
            entries = self.values[members][:, members].tocoo()
            matrices = np.zeros((len(members) // size, size, size))
            matrices[entries.row // size, entries.row % size, entries.col % size] = entries.data
            blocks.append((members.reshape(-1, size), matrices))
        return blocks

    def assemble(self, stacks: Sequence[Array]) -> sparse.csr_array:
        """Return the sparse matrix with `stacks` substituted for the matrices of `blocks`."""
        triplets = [
            [
                array.ravel()
                for array in np.broadcast_arrays(stack, members[:, :, None], members[:, None, :])
            ]
            for (members, _), stack in zip(self.blocks, stacks, strict=True)
        ]
        data, rows, columns = map(np.concatenate, zip(*triplets, strict=True))
        return sparse.csr_array((data, (rows, columns)), self.values.shape)
