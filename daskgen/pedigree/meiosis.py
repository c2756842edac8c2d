"""Transmission of genes through a pedigree."""

from dataclasses import dataclass

import numpy as np

from daskgen.dataset.sex import MALE
from daskgen.pedigree.model import Pedigree
from daskgen.typing import Array


@dataclass(frozen=True, repr=False)
class DescentGraph:
    """Gene flow in a pedigree. Individual i has paternal gene 2i and maternal gene 2i + 1."""

    sources: Array
    depth: Array
    is_copy: Array  # identical twin of an earlier individual
    is_hemizygous: Array  # has only the maternal gene, stored twice

    @classmethod
    def from_pedigree(
        cls, pedigree: Pedigree, x_linked: bool, individuals: Array | None = None
    ) -> DescentGraph:
        """Build the graph of `individuals` (default: all), which must be complete kindreds."""
        individuals = np.arange(len(pedigree)) if individuals is None else individuals
        if x_linked:
            pedigree.check_sex_is_known()
        local_indices = np.full(len(pedigree) + 1, -1)
        local_indices[individuals] = np.arange(len(individuals))
        is_hemizygous = x_linked & (pedigree.sex[individuals] == MALE)
        sources, is_copy = (
            local_indices[pedigree.sources[individuals]],
            pedigree.twin[individuals] != individuals,
        )
        return cls(sources, pedigree.depth[individuals], is_copy, is_hemizygous)

    def transmit_genes(self, genes: Array, meiosis_indicators: Array) -> Array:
        """Overwrite each gene with a known source in `genes`, of shape (individuals, 2, sites).

        `meiosis_indicators` has the same shape, and is true where a parent transmits their maternal
        gene.
        """
        order = np.argsort(self.depth, kind="stable")
        for individuals in np.split(order, np.flatnonzero(np.diff(self.depth[order])) + 1):
            for side in (0, 1):
                children = individuals[self.sources[individuals, side] >= 0]
                parent_genes = genes[self.sources[children, side]]
                is_second = np.where(
                    self.is_copy[children, None], side == 1, meiosis_indicators[children, side]
                )
                genes[children, side] = np.where(is_second, parent_genes[:, 1], parent_genes[:, 0])
            hemizygous = individuals[self.is_hemizygous[individuals]]
            genes[hemizygous, 0] = genes[hemizygous, 1]
        return genes

    def trace_founder_genes(self, meiosis_indicators: Array) -> Array:
        """Return the founder gene that each gene is a copy of."""
        gene_ids = np.arange(2 * len(self.depth), dtype=np.int32).reshape(-1, 2, 1)
        return self.transmit_genes(
            gene_ids.repeat(meiosis_indicators.shape[2], axis=2), meiosis_indicators
        )


def draw_meiosis_indicators(
    seed: tuple[int, ...], n_individuals: int, morgans: Array, lengths: Array
) -> Array:
    """Draw (individuals, 2, sites) indicators at ascending `morgans`, of shape (sites, 2 sexes).

    Crossovers are a Poisson process over the full chromosome `lengths`, so every range of sites
    sees the same crossovers.
    """
    meiosis_indicators = np.empty((n_individuals, 2, len(morgans)), bool)
    for side in (0, 1):
        rng = np.random.default_rng([*seed, side])
        counts = rng.poisson(lengths[side], n_individuals)
        individual = np.repeat(np.arange(n_individuals), counts)
        site = np.searchsorted(morgans[:, side], rng.uniform(0, lengths[side], len(individual)))
        switches = np.zeros((n_individuals, len(morgans) + 1), bool)
        switches[:, 0] = rng.random(n_individuals) < 0.5
        np.logical_xor.at(switches, (individual, site), True)
        meiosis_indicators[:, side] = np.logical_xor.accumulate(switches[:, :-1], axis=1)
    return meiosis_indicators
