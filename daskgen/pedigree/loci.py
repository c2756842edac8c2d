"""Locus definitions: alleles, frequencies, map positions and penetrances."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from daskgen.dataset.contigs import ContigKind, classify_contig, classify_variants, normalize_contig
from daskgen.dataset.labels import make_string_variable, to_string_array
from daskgen.errors import DaskgenError
from daskgen.typing import AnyVariable, Array

UNTYPED_TOKENS = ("", "0/0", "./.", "0|0", ".|.", "0", "-9", "?")  # unless an allele or phenotype
MORGANS_PER_BASE = 1e-8
GENOTYPE_PATTERN = re.compile(r"([^/|]+?)\s*[/|]\s*([^/|]+)")


@dataclass(frozen=True, eq=False)
class Locus:
    """A gene or a marker."""

    name: str
    alleles: tuple[str, ...]
    frequencies: Array  # populations x alleles
    chromosome: str = "autosome"
    morgans: tuple[float, float] = (np.nan, np.nan)  # in males and in females
    basepairs: float = np.nan
    phenotypes: dict[str, Array] = field(default_factory=dict)  # penetrances, alleles x alleles

    @property
    def x_linked(self) -> bool:
        return classify_contig(normalize_contig(self.chromosome)) == ContigKind.X

    @property
    def map_position(self) -> Array:
        """Male and female positions in Morgans; if unknown, at 1 cM per Mb; otherwise NaN."""
        return np.where(np.isnan(self.morgans), self.basepairs * MORGANS_PER_BASE, self.morgans)

    def parse_genotype(self, cell: str) -> Array | None:
        """Return the symmetric (alleles, alleles) indicator of genotype `cell`; None if invalid."""
        match = GENOTYPE_PATTERN.fullmatch(cell)
        pair = match.groups() if match else (cell, cell) if self.x_linked else ()
        if not pair or not set(pair) <= set(self.alleles):
            return None
        penetrance = np.zeros((len(self.alleles),) * 2)
        first, second = map(self.alleles.index, pair)
        penetrance[first, second] = penetrance[second, first] = 1
        return penetrance

    def find_penetrance(self, cell: str) -> Array | None:
        """Look up `cell` as a phenotype (ignoring case if unambiguous), or else as a genotype."""
        if cell in self.phenotypes:
            return self.phenotypes[cell]
        matches = [table for name, table in self.phenotypes.items() if name.lower() == cell.lower()]
        genotype = self.parse_genotype(cell)
        return matches[0] if genotype is None and len(matches) == 1 else genotype


def apply_haldane_map(morgans: Array) -> Array:
    """Convert a distance in Morgans to a recombination fraction with Haldane's map function."""
    return -np.expm1(-2 * np.abs(morgans)) / 2


def group_by_chromosome(loci: Sequence[Locus]) -> list[list[int]]:
    """Return each chromosome's locus indices in map order, starting with the first locus's.

    An unmapped locus forms its own group.
    """
    groups: dict[object, list[int]] = {}
    for index, locus in enumerate(loci):
        groups.setdefault(
            index if np.isnan(locus.map_position[0]) else locus.chromosome, []
        ).append(index)
    return [
        sorted(indices, key=lambda index: loci[index].map_position.sum())
        for indices in groups.values()
    ]


def load_contig_kinds(ds: xr.Dataset) -> Array:
    """Return each variant's `ContigKind`."""
    kinds = classify_variants(ds)
    return np.full(ds.sizes["variants"], ContigKind.AUTOSOME, np.int8) if kinds is None else kinds


def build_inheritance_masks(ds: xr.Dataset) -> tuple[Array, Array]:
    """Return the masks of autosomal (including pseudoautosomal) and X-linked variants."""
    kinds = load_contig_kinds(ds)
    is_autosomal = np.isin(kinds, (ContigKind.AUTOSOME, ContigKind.PSEUDO_AUTOSOMAL))
    if not (is_autosomal | (is_x_linked := kinds == ContigKind.X)).any():
        raise DaskgenError(f"None of the {len(kinds):,} variants is on an autosome or on X.")
    return is_autosomal, is_x_linked


def build_locus_labels(loci: Sequence[Locus]) -> dict[str, AnyVariable]:
    max_alleles = max(2, *(len(locus.alleles) for locus in loci))
    alleles = [[*locus.alleles, *[""] * (max_alleles - len(locus.alleles))] for locus in loci]
    return {
        "variant_id": make_string_variable("variants", [locus.name for locus in loci]),
        "variant_allele": xr.Variable(
            ("variants", "alleles"), to_string_array(alleles), fastpath=True
        ),
    }
