"""Decomposition of a pedigree into families with independent likelihoods."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from daskgen.dataset.sex import MALE
from daskgen.errors import format_examples
from daskgen.pedigree.model import Pedigree
from daskgen.typing import Array

MAX_GROUP_SIZE = 256  # families in a group


class FamilyStructure(NamedTuple):
    """The topology of a family. Identical twins are one node, and parents precede children.

    A node has two parents or none, so an unknown parent also has a node.
    """

    parents: tuple[tuple[int, int] | None, ...]
    is_male: tuple[bool, ...]  # all False unless the locus is X-linked
    nodes: tuple[int, ...]  # for each member

    @property
    def founders(self) -> list[int]:
        return [node for node, parents in enumerate(self.parents) if parents is None]


@dataclass(frozen=True, repr=False)
class PedigreeFamily:
    """The members with data and their ancestors. Other members do not affect the likelihood."""

    shape: FamilyStructure
    members: Array  # pedigree indices
    name: str
    names: Array
    ancestry: Array  # nodes x populations

    @property
    def is_singleton(self) -> bool:
        """Whether this is one individual with neither parents nor twins."""
        return len(self.members) == len(self.shape.parents) == 1

    def format_label(self, members: list[int] | None = None) -> str:
        """Name the family, and optionally some `members`, for use in a message."""
        family = f"family {self.name!r}" if self.name else f"the family of {self.names[0]!r}"
        return (
            family if members is None else f"{format_examples(self.names[members], 12)} in {family}"
        )


@dataclass(frozen=True, repr=False)
class FamilyGroup:
    """Families of equal structure as array rows, which serialize much faster than objects."""

    shape: FamilyStructure
    members: Array
    name: Array
    names: Array
    ancestry: Array  # common to all the families

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> PedigreeFamily:
        return PedigreeFamily(
            self.shape, self.members[index], self.name[index], self.names[index], self.ancestry
        )

    def __iter__(self) -> Iterator[PedigreeFamily]:
        return map(self.__getitem__, range(len(self)))

    def take_first(self) -> FamilyGroup:
        return replace(self, members=self.members[:1], name=self.name[:1], names=self.names[:1])


def _select_informative_members(
    pedigree: Pedigree, has_data: Array, x_linked: bool, rank: Array | None
) -> Array:
    """Return the individuals with data and their ancestors, family by family.

    Siblings are sorted by `rank`, so that more families have equal structure.
    """
    is_needed = np.append(has_data, False)
    for level in range(pedigree.depth.max(), 0, -1):
        is_needed[pedigree.sources[is_needed[:-1] & (pedigree.depth == level)]] = True
    if x_linked:
        pedigree.check_sex_is_known(is_needed[:-1])
    individuals = np.flatnonzero(is_needed[:-1])
    sex = pedigree.sex * (x_linked | pedigree.is_founder)
    is_parent = np.isin(np.arange(len(pedigree)), pedigree.parents[individuals])
    keys = (sex if rank is None else rank, is_parent, sex, pedigree.depth, pedigree.kindred)
    return individuals[np.lexsort([key[individuals] for key in keys])]


def group_families(
    pedigree: Pedigree, has_data: Array, x_linked: bool, rank: Array | None = None
) -> list[FamilyGroup]:
    """Group families by structure, ancestry and `rank`, largest first so that limits fail early."""
    individuals, ancestry = (
        _select_informative_members(pedigree, has_data, x_linked, rank),
        pedigree.ancestry,
    )
    starts = np.flatnonzero(np.diff(pedigree.kindred[individuals], prepend=-1))
    sizes, local_indices = np.diff(starts, append=len(individuals)), np.full(len(pedigree) + 1, -1)
    local_indices[individuals] = np.arange(len(individuals)) - starts.repeat(sizes)
    columns = [
        local_indices[pedigree.parents],
        local_indices[pedigree.twin],
        x_linked & (pedigree.sex == MALE),
    ]
    attributes = np.column_stack([*columns, ancestry, *([] if rank is None else [rank])])[
        individuals
    ]
    starts_by_key: dict[tuple[int, bytes], list[int]] = {}
    for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
        starts_by_key.setdefault((size, attributes[start : start + size].tobytes()), []).append(
            start
        )

    groups = []
    for (size, _), family_starts in sorted(starts_by_key.items(), key=lambda entry: -entry[0][0]):
        members = individuals[np.add.outer(family_starts, np.arange(size))]
        shape, sources = _build_structure(pedigree, members[0], x_linked)
        for part in np.split(members, range(MAX_GROUP_SIZE, len(family_starts), MAX_GROUP_SIZE)):
            names = pedigree.family[part[:, 0]], pedigree.person[part]
            groups.append(FamilyGroup(shape, part, *names, ancestry[sources]))
    return groups


def _build_structure(
    pedigree: Pedigree, members: Array, x_linked: bool
) -> tuple[FamilyStructure, list[int]]:
    """Return the structure of `members`, and for each node the individual whose ancestry it has."""
    node_indices: dict[int, int] = {}
    # (parents, is_male, ancestry source)
    nodes: list[tuple[tuple[int, int] | None, bool, int]] = []

    def iter_parent_nodes(individual: int, parents: list[int]) -> Iterator[int]:
        for side, parent in enumerate(parents):
            if parent < 0:
                nodes.append((None, x_linked and side == 0, individual))
            yield len(nodes) - 1 if parent < 0 else node_indices[parent]

    columns = members, pedigree.twin[members], pedigree.parents[members], pedigree.sex[members]
    for individual, twin, parents, sex in zip(
        *(column.tolist() for column in columns), strict=True
    ):
        if twin == individual:
            pair = None
            if max(parents) >= 0:
                father, mother = iter_parent_nodes(individual, parents)
                pair = father, mother
            nodes.append((pair, x_linked and sex == MALE, individual))
        node_indices[individual] = len(nodes) - 1 if twin == individual else node_indices[twin]
    pairs, is_male, individuals = zip(*nodes, strict=True)
    return FamilyStructure(pairs, is_male, tuple(node_indices.values())), list(individuals)
