"""Genotype elimination and set recoding, which reduce the alleles summed over for each gene."""

from collections.abc import Sequence

import numpy as np

from daskgen.pedigree.families import FamilyStructure
from daskgen.typing import Array

Alleles = tuple[int, ...]
AlleleRanges = list[tuple[Alleles, Alleles]]  # (paternal, maternal) alleles for each node

LUMPED_ALLELE = -1  # last in a range; represents all unlisted alleles
_MAX_ELIMINATION_ALLELES = 24  # limit for enumerating a couple's genotypes


class InconsistentGenotypesError(Exception):
    """Some gene has no allele that is consistent with the data."""


def find_possible_alleles(
    shape: FamilyStructure,
    priors: Sequence[Array],
    penetrances: Sequence[Sequence[Array]],
    is_hemizygous: Sequence[bool],
    has_mutation: bool,
) -> AlleleRanges:
    """Return each node's alleles that are consistent with its parents and phenotypes."""
    ranges: AlleleRanges = []
    all_alleles = tuple(range(priors[0].shape[-1]))
    for node, parents in enumerate(shape.parents):
        paternal = maternal = all_alleles
        if parents is None and len(all_alleles) > 2:
            is_present = np.atleast_2d(priors[node]).any(axis=0)
            paternal = maternal = tuple(np.flatnonzero(is_present).tolist())
        elif parents is not None and not has_mutation:
            paternal, maternal = (tuple(sorted({*ranges[p][0], *ranges[p][1]})) for p in parents)
        for table in penetrances[node]:
            penetrance = table.tolist()
            pairs = [
                (a, b)
                for b in maternal
                for a in ((b,) if is_hemizygous[node] else paternal)
                if penetrance[a][b]
            ]
            if not pairs:
                raise InconsistentGenotypesError
            paternal, maternal = (tuple(sorted(set(side))) for side in zip(*pairs, strict=True))
        ranges.append((maternal if is_hemizygous[node] else paternal, maternal))
    return ranges


def eliminate_genotypes(
    shape: FamilyStructure,
    possible: AlleleRanges,
    penetrances: Sequence[Sequence[Array]],
    is_hemizygous: Sequence[bool],
) -> AlleleRanges:
    """Remove from `possible` the alleles that descendants rule out (Lange and Goradia, 1987)."""
    n_alleles = 1 + max(max(*first, *second) for first, second in possible)
    if n_alleles > _MAX_ELIMINATION_ALLELES:
        return possible
    allowed = np.zeros((len(possible), n_alleles, n_alleles), bool)
    sibships: dict[tuple[int, int], list[int]] = {}
    for node, parents in enumerate(shape.parents):
        paternal, maternal = possible[node]
        allowed[node][
            (maternal, maternal) if is_hemizygous[node] else np.ix_(paternal, maternal)
        ] = 1
        for table in penetrances[node]:
            allowed[node] &= table[:n_alleles, :n_alleles] > 0
        if parents is not None:
            sibships.setdefault(parents, []).append(node)

    ranges = list(possible)
    for couple, children in reversed(sibships.items()):
        if all(penetrances[parent] for parent in couple):
            continue
        father, mother = (np.argwhere(allowed[parent]) for parent in couple)
        is_compatible = np.ones((len(father), len(mother)), bool)
        for child in children:
            child_allowed = allowed[child]
            if is_hemizygous[child]:
                child_allowed = np.broadcast_to(child_allowed.diagonal(), child_allowed.shape)
            is_compatible &= child_allowed[father].any(axis=1)[:, mother].any(axis=2)
        if not is_compatible.any():
            raise InconsistentGenotypesError
        for parent, remaining in zip(
            couple, (father[is_compatible.any(1)], mother[is_compatible.any(0)]), strict=True
        ):
            allowed[parent] = False
            allowed[parent][*remaining.T] = True
            paternal, maternal = (tuple(np.unique(side).tolist()) for side in remaining.T)
            ranges[parent] = paternal, maternal
    return ranges


def lump_alleles(
    shape: FamilyStructure,
    possible: AlleleRanges,
    is_observed: Sequence[bool],
    is_hemizygous: Sequence[bool],
) -> AlleleRanges:
    """Restrict each unobserved gene to the alleles it can transmit to the nearest observed nodes.

    This is the set recoding of O'Connell and Weeks (1995); it does not change the likelihood.
    """
    ranges, required = list(possible), [set[int]() for _ in possible]
    for node, parents in reversed(list(enumerate(shape.parents))):
        if not is_observed[node]:
            paternal, maternal = (
                _recode_alleles(alleles, required[node]) for alleles in possible[node]
            )
            ranges[node] = paternal, maternal
        for side in (1,) if is_hemizygous[node] else (0, 1):
            if parents is not None:
                required[parents[side]].update(ranges[node][side])
    return ranges


def _recode_alleles(possible: Alleles, required: set[int]) -> Alleles:
    retained = tuple(allele for allele in possible if allele in required)
    return retained if retained == possible else (*retained, LUMPED_ALLELE)
