"""Ploidy by contig kind and sex, and the allele counts that depend on it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.contigs import ContigKind, classify_variants
from daskgen.dataset.sex import FEMALE, MALE, UNKNOWN, SexEvidence, get_reported_sex
from daskgen.engine.counts import MaskedCodeCounter
from daskgen.engine.sources import split_by_label
from daskgen.typing import Array

X_CODING = "males 0/2 outside the pseudo-autosomal regions"


@dataclass(frozen=True)
class PloidyModel:
    """Each variant's `ContigKind` (None if all are autosomal) and each sample's sex.

    A sample whose X calls are haploid is male. Other samples have their reported sex or, if that is
    unknown, their inferred sex.
    """

    kinds: Array | None
    sex: Array
    evidence: SexEvidence | None = None

    @classmethod
    def from_dataset(cls, ds: xr.Dataset, sex: pd.Series | None = None) -> PloidyModel:
        kinds, reported_codes = classify_variants(ds), get_reported_sex(ds, sex)
        if kinds is None or not ((kinds == ContigKind.X) | (kinds == ContigKind.Y)).any():
            return cls(kinds, reported_codes)
        evidence = SexEvidence.from_dataset(ds, kinds)
        resolved_sex = np.where(reported_codes == UNKNOWN, evidence.sex, reported_codes)
        return cls(kinds, np.where(evidence.haploid, MALE, resolved_sex), evidence)

    def split_by_kind(self, rows: range) -> list[tuple[range, ContigKind]]:
        """Split `rows` into segments of one `ContigKind`."""
        if self.kinds is None:
            return [(rows, ContigKind.AUTOSOME)]
        return [
            (segment, ContigKind(self.kinds[segment.start]))
            for segment in split_by_label(self.kinds, rows)
        ]

    @property
    def has_x(self) -> bool:
        return self.kinds is not None and bool((self.kinds == ContigKind.X).any())

    def make_sex_covariate(self, samples: Array, design: Array) -> Array | None:
        """Return a male indicator to fit on X, or None if it is nearly collinear with `design`.

        `samples` is the mask of the design's rows. Unknown sex is treated as female (diploid).
        """
        male = (self.sex[samples] == MALE).astype(np.float64)
        residual = male - design @ np.linalg.lstsq(design, male)[0]
        return male if residual @ residual > 0.1 * len(male) * male.var() + 1e-9 else None


class AlleleCounter:
    """Counts genotypes and alleles in blocks of one `ContigKind`, over a sample mask."""

    def __init__(self, kind: ContigKind, sex: Array, samples: Array | None = None) -> None:
        samples = np.ones(len(sex), bool) if samples is None else samples
        if kind == ContigKind.Y:
            samples = samples & (sex == MALE if (sex == MALE).any() else sex != FEMALE)
        is_haploid = {
            ContigKind.X: sex == MALE,
            ContigKind.Y: True,
            ContigKind.MITOCHONDRIAL: True,
        }.get(kind, False)
        is_diploid_by_kind = {
            ContigKind.X: sex == FEMALE,
            ContigKind.AUTOSOME: True,
            ContigKind.PSEUDO_AUTOSOMAL: True,
        }
        self.counter, self.haploid_counter = (
            MaskedCodeCounter(samples),
            MaskedCodeCounter(samples & is_haploid),
        )
        self._diploid_counter = MaskedCodeCounter(samples & is_diploid_by_kind.get(kind, False))

    def _count_subset(self, counter: MaskedCodeCounter, block: Array, counts: Array) -> Array:
        if counter.size == self.counter.size:
            return counts
        return counter(block) if counter.size else np.zeros_like(counts)

    def count_diploid(self, block: Array, counts: Array) -> Array:
        """Return the genotype counts of the samples known to be diploid."""
        return self._count_subset(self._diploid_counter, block, counts)

    def count_alleles(self, block: Array, counts: Array) -> Array:
        """Return allele counts, variants x (REF, ALT).

        A haploid sample's heterozygous call is half of each.
        """
        weighted_counts = counts - self._count_subset(self.haploid_counter, block, counts) / 2
        return 2 * weighted_counts[:, [0, 2]] + weighted_counts[:, [1]]

    def compute_alt_frequency(self, block: Array) -> Array:
        return compute_frequencies(self.count_alleles(block, self.counter(block)))[:, 1]


def compute_frequencies(allele_counts: Array) -> Array:
    total = allele_counts[:, :1] + allele_counts[:, 1:]
    return allele_counts / np.where(total > 0, total, np.nan)
