"""Pedigree likelihoods by variable elimination on a factor graph.

Each gene of each individual at each locus is a variable. With linked loci, so is the indicator of
each meiosis at each locus (Fishelson and Geiger, 2002).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from daskgen.pedigree.allele_elimination import (
    LUMPED_ALLELE,
    Alleles,
    InconsistentGenotypesError,
    eliminate_genotypes,
    find_possible_alleles,
    lump_alleles,
)
from daskgen.pedigree.families import FamilyStructure
from daskgen.stats.elimination_order import CASES, find_greedy_order
from daskgen.stats.variable_elimination import TensorFactor, compute_log_sum
from daskgen.typing import Array

SINGLE_LANE = np.zeros((0, 1), np.int32)
NO_INTERVALS = np.zeros((1, 0, 2))
# By a called founder's allele count: gene orderings (diploid, haploid), and indicator x gamete.
_GENE_ORDER_COUNTS = np.array([[1.0, 2, 1], [1, 0, 1]])
_GAMETES = np.eye(2)[[[0, 0], [0, 1], [1, 1]]]


class AlleleTable(NamedTuple):
    """Values over alleles. If `selector_row` >= 0, that row gives each lane's index on axis 0."""

    values: Array
    selector_row: int = -1


@dataclass(frozen=True)
class LocusModel:
    """The priors, penetrances and transmission model of one locus in one family."""

    priors: Sequence[AlleleTable]  # per node; only the founders' are used
    penetrances: Sequence[AlleleTable | None]  # for each member: alleles x alleles
    x_linked: bool = False
    mutation: Array | None = None  # (2 sexes, parental allele, gamete allele)
    # The probability that a parent transmits the first of two alleles to `biased_nodes`.
    bias: AlleleTable | None = None
    biased_nodes: frozenset[int] = frozenset()
    # At one SNP among linked loci: founder node -> the selector row with its second-allele count.
    # Its haplotypes are exchangeable, so its genes are not summed over and have no prior.
    called_founders: Mapping[int, int] = field(default_factory=dict)


def compute_log_likelihood(
    shape: FamilyStructure,
    models: Sequence[LocusModel],
    memory: int,
    thetas: Array = NO_INTERVALS,
    selectors: Array = SINGLE_LANE,
) -> Array:
    """Return (lanes, cases) log-likelihoods of the loci in `models`, which are in map order.

    A lane is a column of `selectors`. `thetas` has shape (cases, intervals, 2 sexes).
    """
    network = _PedigreeFactorGraph(shape, len(thetas))
    try:
        indicators = [network.add_locus(model, len(models) > 1) for model in models]
    except InconsistentGenotypesError:
        return np.full((selectors.shape[1], len(thetas)), -np.inf)
    for interval, fractions in enumerate(thetas.transpose(1, 2, 0)):
        # At the first locus, each meiosis indicator has prior probability 1/2.
        nonrecombinant, recombinant = (
            np.eye(2) / (1 if interval else 2),
            (1 - np.eye(2)) / (1 if interval else 2),
        )
        tables = [
            np.multiply.outer(1 - t, nonrecombinant) + np.multiply.outer(t, recombinant)
            for t in fractions
        ]
        for (side, left_indicator), (_, right_indicator) in zip(
            *indicators[interval : interval + 2], strict=True
        ):
            network.factors.append(
                TensorFactor((CASES, left_indicator, right_indicator), tables[side])
            )
    ranks = _compute_peeling_order(shape.parents)
    individual_ranks = tuple(ranks[node] for node in network.owners)
    orderings = individual_ranks, (), tuple(network.layers)
    return compute_log_sum(network.factors, network.sizes, selectors, orderings, memory)


@lru_cache(maxsize=2048)
def _compute_peeling_order(parents: tuple[tuple[int, int] | None, ...]) -> dict[int, int]:
    """Return each node's rank in the Elston-Stewart elimination order."""
    trios = [tuple(n + 1 for n in (node, *(pair or ()))) for node, pair in enumerate(parents)]
    order = find_greedy_order(trios, [2] * (len(parents) + 1))
    return {node - 1: rank for rank, node in enumerate(order)}


class _PedigreeFactorGraph:
    """A factor graph whose genes range only over feasible alleles that descendants distinguish."""

    def __init__(self, shape: FamilyStructure, n_cases: int) -> None:
        self._shape, self._layer = shape, 0
        self.factors: list[TensorFactor] = []
        # Per variable: its size, its node, and its rank in locus-by-locus elimination.
        self.sizes, self.owners, self.layers = [n_cases], [0], [0]
        self._alleles: dict[int, Alleles] = {}
        self._biased_tables: dict[tuple[Alleles, ...], Array] = {}  # cached across meioses

    def _add_variable(self, node: int, alleles: Alleles | None) -> int:
        """Add a gene variable, or a meiosis indicator if `alleles` is None; return its index."""
        if alleles is not None:
            self._alleles[len(self.sizes)] = alleles
        self.sizes.append(2 if alleles is None else len(alleles))
        self.owners.append(node)
        self.layers.append(self._layer + (alleles is None))
        return len(self.sizes) - 1

    def _add_factor(self, table: AlleleTable, *genes: int) -> None:
        values = table.values
        if len(genes) > 1 and genes[0] == genes[-1]:  # hemizygous male
            values, genes = values.diagonal(axis1=-2, axis2=-1), genes[:1]
        for axis, gene in enumerate(genes, -len(genes)):
            if self.sizes[gene] < values.shape[axis]:
                values = values.take(self._alleles[gene], axis)
        self.factors.append(TensorFactor(genes, values, table.selector_row))

    def _add_prior(self, prior: AlleleTable, gene: int, possible: Alleles) -> None:
        *explicit_alleles, last = self._alleles[gene]
        if last != LUMPED_ALLELE:
            return self._add_factor(prior, gene)
        lumped_priors = prior.values[
            ..., [allele for allele in possible if allele not in explicit_alleles]
        ]
        values = np.concatenate(
            [prior.values[..., explicit_alleles], lumped_priors.sum(-1, keepdims=True)], -1
        )
        return self.factors.append(TensorFactor((gene,), values, prior.selector_row))

    def add_locus(self, model: LocusModel, is_linked: bool) -> list[tuple[int, int]]:
        """Add the factors of `model`; return (parental side, indicator variable) per meiosis."""
        shape, genes, indicators = self._shape, list[tuple[int, int]](), []
        observed: list[list[AlleleTable]] = [[] for _ in shape.parents]
        for node, table in zip(shape.nodes, model.penetrances, strict=True):
            observed[node] += [] if table is None else [table]
        is_hemizygous = [model.x_linked and is_male for is_male in shape.is_male]
        fixed_tables = [
            [table.values for table in tables if table.selector_row < 0] for tables in observed
        ]
        priors, has_mutation = [prior.values for prior in model.priors], model.mutation is not None
        ranges = possible = find_possible_alleles(
            shape, priors, fixed_tables, is_hemizygous, has_mutation
        )
        if priors[0].shape[-1] > 2 and not has_mutation and model.bias is None:
            possible = (
                eliminate_genotypes(shape, possible, fixed_tables, is_hemizygous)
                if is_linked
                else possible
            )
            ranges = lump_alleles(shape, possible, list(map(bool, observed)), is_hemizygous)
        for node, parents in enumerate(shape.parents):
            if node in model.called_founders:
                ranges[node] = (0,), (0,)
            second = self._add_variable(node, ranges[node][1])
            first = second if is_hemizygous[node] else self._add_variable(node, ranges[node][0])
            genes.append((first, second))
            if node in model.called_founders:
                self.factors.append(
                    TensorFactor(
                        (),
                        _GENE_ORDER_COUNTS[int(is_hemizygous[node])],
                        model.called_founders[node],
                    )
                )
                continue
            for table in observed[node]:
                self._add_factor(table, first, second)
            for side in (1,) if is_hemizygous[node] else (0, 1):
                gene = genes[node][side]
                if parents is None:
                    self._add_prior(model.priors[node], gene, possible[node][side])
                    continue
                parent_genes = genes[parents[side]]
                if parents[side] in model.called_founders:
                    indicator = self._add_called_meiosis(
                        node, parent_genes, gene, model.called_founders[parents[side]]
                    )
                else:
                    indicator = self._add_meiosis(model, node, side, parent_genes, gene, is_linked)
                indicators += [] if indicator is None else [(side, indicator)]
        self._layer += 2
        return indicators

    def _add_called_meiosis(
        self, node: int, parent_genes: tuple[int, int], gene: int, selector_row: int
    ) -> int | None:
        """Add a meiosis in a called founder, and return its indicator variable, if any."""
        if parent_genes[0] == parent_genes[1]:
            self.factors.append(TensorFactor((gene,), _GAMETES[:, 0], selector_row))
            return None
        indicator = self._add_variable(node, None)
        self.factors.append(TensorFactor((indicator, gene), _GAMETES, selector_row))
        return indicator

    def _add_meiosis(
        self,
        model: LocusModel,
        node: int,
        side: int,
        parent_genes: tuple[int, int],
        gene: int,
        is_linked: bool,
    ) -> int | None:
        first, second, gamete_alleles = (
            self._alleles[variable] for variable in (*parent_genes, gene)
        )
        if model.mutation is None:
            transmission = _build_transmission_table(first, second, gamete_alleles)
        else:
            rows = (
                model.mutation[side][np.ix_(alleles, gamete_alleles)] for alleles in (first, second)
            )
            transmission = np.stack(np.broadcast_arrays(next(rows)[:, None], next(rows)))
        if parent_genes[0] == parent_genes[1]:
            self.factors.append(TensorFactor((parent_genes[0], gene), transmission[0, :, 0]))
        elif is_linked:
            indicator = self._add_variable(node, None)
            self.factors.append(TensorFactor((indicator, *parent_genes, gene), transmission))
            return indicator
        elif model.bias is not None and node in model.biased_nodes:
            if (key := (first, second, gamete_alleles)) not in self._biased_tables:
                probability = model.bias.values.take(first, -2).take(second, -1)
                self._biased_tables[key] = _mix_transmissions(probability, transmission)
            self.factors.append(
                TensorFactor(
                    (*parent_genes, gene), self._biased_tables[key], model.bias.selector_row
                )
            )
        else:
            self.factors.append(
                TensorFactor((*parent_genes, gene), (transmission[0] + transmission[1]) / 2)
            )
        return None


def _mix_transmissions(probability: Array, transmission: Array) -> Array:
    """Return (lanes, parent's two alleles, gamete), transmitting the first with `probability`."""
    # Flatten to long rows, which vectorize better.
    rows = probability.reshape(len(probability), -1).repeat(transmission.shape[-1], axis=1)
    rows *= (transmission[0] - transmission[1]).ravel()
    rows += transmission[1].ravel()
    return rows.reshape(-1, *transmission.shape[1:])


@lru_cache(maxsize=4096)
def _build_transmission_table(first: Alleles, second: Alleles, gamete_alleles: Alleles) -> Array:
    """Return the table over (meiosis indicator, parent's two alleles, gamete allele)."""
    father, mother = (
        np.equal.outer(
            [allele if allele in gamete_alleles else LUMPED_ALLELE for allele in alleles],
            gamete_alleles,
        )
        for alleles in (first, second)
    )
    return np.stack(np.broadcast_arrays(father[:, None], mother)).astype(np.float64)
