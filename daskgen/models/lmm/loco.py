"""The genotypes of the GRM, partitioned into leave-one-chromosome-out (LOCO) groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from dask.delayed import Delayed

from daskgen.dataset.contigs import find_autosomal_variants, get_normalized_contigs
from daskgen.dataset.genotypes import make_genotype_source
from daskgen.dataset.labels import get_contig_ids, get_sample_ids, load_array
from daskgen.dataset.select import select, select_calls
from daskgen.engine.coding import Coding
from daskgen.engine.sources import GenotypeSource
from daskgen.errors import DaskgenError, format_examples
from daskgen.log import logger
from daskgen.models.lmm.score import MixedNull
from daskgen.models.lmm.spectral import SpectralNulls
from daskgen.typing import Array

NO_LOCO_GROUP = -1  # no variants are left out
MAX_LOCO_GROUPS = 40
GRM_CODING = Coding(scale=True, min_maf=0.01)  # the coding of the standard GRM
MIN_GRM_VARIANTS = 5000  # in families, 2,000 variants give a mean null chi-square of 1.09


def make_loco_group_error() -> DaskgenError:
    return DaskgenError(
        "The leave-one-chromosome-out (LOCO) model needs two chromosomes, but fewer than two have "
        f"variants with MAF of at least {GRM_CODING.min_maf:g}. Pass genome-wide genotypes (grm=, "
        "--grm-store), or a matrix (grm=, --grm)."
    )


@dataclass(frozen=True, repr=False)
class MixedNullFits:
    """A design's null fits: per LOCO group, one fit per trait or a task that computes them."""

    nulls: Mapping[int, Sequence[MixedNull] | SpectralNulls | Delayed]
    tau: Sequence[float]  # per trait: genetic variance, divided by any residual variance
    scale: float = 1.0  # the relationship matrix's mean diagonal
    monte_carlo_se: Sequence[float] | None = None  # of tau


@dataclass(frozen=True, repr=False)
class LocoGenotypes:
    """Autosomal genotypes and each variant's LOCO group: a chromosome or a group of contigs."""

    ds: xr.Dataset
    loco_groups: Array
    field: str

    @classmethod
    def from_dataset(cls, ds: xr.Dataset, field: str) -> LocoGenotypes:
        ds = select_calls(ds, find_autosomal_variants(ds, "The mixed model's GRM"))
        contig, names = load_array(ds["variant_contig"].data), get_normalized_contigs(ds)
        chromosome, unique_names = pd.factorize(names[contig])
        if len(unique_names) < 2:
            raise DaskgenError(
                "The leave-one-chromosome-out (LOCO) model needs two chromosomes, but the "
                "genotypes for its GRM have only one autosome "
                f"({format_examples(get_contig_ids(ds)[contig[:1]])}). Pass genome-wide genotypes "
                "(grm=, --grm-store), or a matrix (grm=, --grm)."
            )
        if len(contig) < MIN_GRM_VARIANTS:
            logger.warning(
                f"The GRM has only {len(contig):,} variants, too few to account fully for "
                "relatedness, so the tests may be inflated. Pass genome-wide genotypes (grm=, "
                "--grm-store)."
            )
        if len(unique_names) > MAX_LOCO_GROUPS:  # scaffolds: adjacent contigs share a group
            sizes = np.bincount(chromosome)
            midpoints = (np.cumsum(sizes) - sizes / 2) / len(contig)
            chromosome = pd.factorize((midpoints * MAX_LOCO_GROUPS).astype(int))[0][chromosome]
        return cls(ds, chromosome, field if "call_DS" in ds else "auto")

    @property
    def n_loco_groups(self) -> int:
        return int(self.loco_groups.max()) + 1

    def assign_loco_groups(self, tested_ds: xr.Dataset) -> Array:
        """Return each tested variant's LOCO group; `NO_LOCO_GROUP` if the GRM lacks its contig."""
        grm_contigs, first_indices = np.unique(
            load_array(self.ds["variant_contig"].data), return_index=True
        )
        group_by_contig = dict(
            zip(
                get_normalized_contigs(self.ds)[grm_contigs],
                self.loco_groups[first_indices],
                strict=True,
            )
        )
        names, contig = get_contig_ids(tested_ds), load_array(tested_ds["variant_contig"].data)
        loco_groups = np.array(
            [
                group_by_contig.get(name, NO_LOCO_GROUP)
                for name in get_normalized_contigs(tested_ds)
            ],
            np.int8,
        )
        tested_contigs = np.unique(contig)
        if len(unmatched_contigs := tested_contigs[loco_groups[tested_contigs] == NO_LOCO_GROUP]):
            logger.info(
                f"Variants on {format_examples(names[unmatched_contigs])} are tested under the "
                "whole GRM."
            )
        return loco_groups[contig]

    def select_samples(self, ids: Array) -> LocoGenotypes:
        """Select the samples `ids`, in that order."""
        indices = pd.Index(get_sample_ids(self.ds)).get_indexer(pd.Index(ids))
        ds = select(self.ds, samples=np.sort(indices))
        if (np.diff(indices) < 0).any():
            ds = ds.isel(samples=np.argsort(np.argsort(indices)))
        return LocoGenotypes(ds, self.loco_groups, self.field)

    def build_source(self, loco_group: int = NO_LOCO_GROUP) -> GenotypeSource:
        """Return the source of the variants in `loco_group`, by default of all variants."""
        variant_mask = None if loco_group == NO_LOCO_GROUP else self.loco_groups == loco_group
        return make_genotype_source(select(self.ds, variants=variant_mask), self.field)
