"""The ploidy of imputed calls: two, one (X in males) or zero (Y in females)."""

from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from daskgen.dataset.contigs import ContigKind, classify_variants, infer_genome_build
from daskgen.dataset.labels import CONTIG_SHIFT
from daskgen.dataset.ploidy import PloidyModel
from daskgen.dataset.sex import MALE
from daskgen.imputation.sites import ImputationSites
from daskgen.io.calls import CallPlanes
from daskgen.kernels.packed import LOW_BITS, pack_bits
from daskgen.typing import Array

_SEX_CHROMOSOMES = (ContigKind.X, ContigKind.Y)


@dataclass(frozen=True)
class ImputedPloidy:
    """Each variant's `ContigKind`, and bit planes of male and haploid samples' first alleles."""

    kinds: Array
    males: Array
    written_haploid: Array

    @classmethod
    def from_sites(
        cls, ds: xr.Dataset, sites: ImputationSites, contigs: list[str], attrs: dict[str, str]
    ) -> ImputedPloidy:
        site_variables = {
            "contig_id": ("contigs", contigs),
            "variant_contig": ("variants", sites.contig),
            "variant_position": ("variants", sites.position),
        }
        attrs = attrs | ({"build": build} if (build := infer_genome_build(ds)) else {})
        kinds = classify_variants(xr.Dataset(site_variables, attrs=attrs), strict=False)
        flags = np.zeros((2, ds.sizes["samples"]), bool)
        if kinds is None:
            kinds = np.full(len(sites), ContigKind.AUTOSOME, np.int8)
        elif np.isin(kinds, _SEX_CHROMOSOMES).any():
            ploidy = PloidyModel.from_dataset(ds.assign_attrs(attrs))
            flags[0], flags[1] = ploidy.sex == MALE, ploidy.evidence and ploidy.evidence.haploid
        return cls(kinds, *pack_bits(np.repeat(flags, 2, axis=1)) & LOW_BITS)

    def __getitem__(self, rows: slice) -> ImputedPloidy:
        return replace(self, kinds=self.kinds[rows])

    def find_nearest_typed(self, sites: ImputationSites) -> Array:
        """Return the target row of the nearest typed variant of the same contig and kind, or -1."""
        is_segment_start = (np.diff(sites.contig, prepend=-1) != 0) | (
            np.diff(self.kinds, prepend=-1) != 0
        )
        segment, typed_indices = np.cumsum(is_segment_start), np.flatnonzero(sites.is_typed)
        sort_keys = (segment << CONTIG_SHIFT) + sites.position
        nearest = typed_indices[
            np.searchsorted(
                (sort_keys[typed_indices[1:]] + sort_keys[typed_indices[:-1]]) // 2, sort_keys
            )
        ]
        rows = np.where(segment[nearest] == segment, sites.target_row[nearest], -1)
        return np.where(sites.is_typed, sites.target_row, rows)

    def compute_haploid_mask(self, padding: Array) -> Array:
        """Return the first bits of haploid calls: padded calls, and males' calls on X and Y."""
        return (padding >> 1) & LOW_BITS | np.isin(self.kinds, _SEX_CHROMOSOMES)[
            :, None
        ] * self.males

    def apply_ploidy(
        self, hard_calls: CallPlanes, hundredths: Array, padding: Array, observed: Array
    ) -> CallPlanes:
        """Restrict the diploid `hard_calls` to each sample's ploidy, where no call was `observed`.

        `padding` is that of the nearest typed variant. A male coded as diploid stays diploid, but
        is made homozygous.
        """
        is_y, is_sex_chromosome = (
            (self.kinds == ContigKind.Y)[:, None],
            np.isin(self.kinds, _SEX_CHROMOSOMES)[:, None],
        )
        if not is_sex_chromosome.any() and not padding.any():
            return hard_calls
        padding = padding | (is_sex_chromosome * self.written_haploid << 1) & ~observed
        haploid_mask = self.compute_haploid_mask(padding)
        haploid_mask |= haploid_mask << 1
        low = (
            hard_calls.low & ~haploid_mask
            | pack_bits(np.repeat(hundredths > 100, 2, axis=1)) & haploid_mask
        )
        all_bits = pack_bits(np.ones(2 * hard_calls.n_samples, bool))
        missing_mask = is_y * (all_bits & ~(self.males | self.males << 1)) & ~observed
        return replace(
            hard_calls, low=(low | missing_mask) & ~padding, negative=padding | missing_mask
        )
