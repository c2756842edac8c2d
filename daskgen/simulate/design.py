"""The parameters of a simulated cohort, and the contigs, ancestry and families they determine."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from daskgen.errors import DaskgenError, check_range
from daskgen.typing import Array


class GenotypingPlatform(NamedTuple):
    """The marker density, LD and missing rate of a genotyping technology."""

    missing_rate: float
    segment_length: int  # variants between recombination hotspots
    spacing: int  # base pairs between variants


PLATFORMS = {
    "array": GenotypingPlatform(0.005, 64, 5_000),
    "sequence": GenotypingPlatform(0.0, 1_024, 35),
}

_AUTOSOME_MEGABASES = (
    248, 242, 198, 190, 182, 171, 159, 145, 138, 134, 135,
    133, 114, 107, 102, 90, 83, 80, 59, 64, 47, 51,
)  # fmt: skip
_MAX_CONTIG_LENGTH = 500_000_000  # within the limit of a tabix index


class SimulatedContig(NamedTuple):
    """A chromosome, with variants `spacing` base pairs apart on average."""

    number: int
    first_variant: int
    n_variants: int
    spacing: int

    @property
    def name(self) -> str:
        return str(self.number)

    @property
    def length(self) -> int:
        return self.n_variants * self.spacing


@dataclass(frozen=True)
class CohortDesign:
    """All the parameters that determine a cohort's calls."""

    n_samples: int
    n_variants: int
    kind: str
    seed: int
    missing_rate: float
    n_populations: int
    n_contigs: int
    related_fraction: float

    def __post_init__(self) -> None:
        for option, minimum in (("n_samples", 2), ("n_variants", 1), ("n_populations", 1)):
            check_range(option, getattr(self, option), minimum, 1e10, integer=True)
        check_range("seed", self.seed, 0, 2**63, integer=True)
        check_range("n_contigs", self.n_contigs, 1, len(_AUTOSOME_MEGABASES), integer=True)
        check_range("related_fraction", self.related_fraction, 0, 1)
        if not 0 <= self.missing_rate < 1:
            raise DaskgenError(f"missing_rate must be from 0 to below 1; got {self.missing_rate}.")

    @property
    def sample_id(self) -> tuple[str, ...]:
        """The samples' IDs, in order."""
        return tuple(f"S{number}" for number in range(1, self.n_samples + 1))

    @property
    def contigs(self) -> list[SimulatedContig]:
        """The nonempty contigs, with variants in proportion to the human autosomes' lengths."""
        cumulative_lengths = np.cumsum([0, *_AUTOSOME_MEGABASES[: self.n_contigs]])
        bounds = cumulative_lengths * self.n_variants // cumulative_lengths[-1]
        sizes = np.diff(bounds).tolist()
        spacing = max(1, min(PLATFORMS[self.kind].spacing, _MAX_CONTIG_LENGTH // max(sizes)))
        return [
            SimulatedContig(index + 1, int(bounds[index]), size, spacing)
            for index, size in enumerate(sizes)
            if size
        ]


FAMILY_SIZE = 4  # two parents, then their two children

# Dirichlet weights of ancestry: with six populations, the main one averages 87%.
_MAIN_WEIGHT = 5.0
_OTHER_WEIGHT = 0.15


class SimulatedSamples(NamedTuple):
    """The ancestry and family membership of each sample."""

    ancestry: Array  # (samples, populations); rows sum to one
    population: Array  # each sample's largest ancestry component
    family_members: Array  # (families, FAMILY_SIZE) consecutive samples, aligned to that size


@lru_cache(maxsize=2)
def draw_samples(design: CohortDesign) -> SimulatedSamples:
    """Draw the samples of `design`. The result is cached because every task needs it."""
    rng = np.random.default_rng(design.seed)
    n_samples, n_populations = design.n_samples, design.n_populations
    n_families = int(design.related_fraction * n_samples / FAMILY_SIZE)
    families = np.sort(rng.permutation(n_samples // FAMILY_SIZE)[:n_families])
    members = FAMILY_SIZE * families[:, None] + np.arange(FAMILY_SIZE)

    origin = rng.permutation(n_samples) % n_populations
    origin[members] = origin[members[:, :1]]
    is_origin = origin[:, None] == np.arange(n_populations)
    ancestry = rng.gamma(np.where(is_origin, _MAIN_WEIGHT, _OTHER_WEIGHT))
    ancestry /= ancestry.sum(axis=1, keepdims=True)
    ancestry[members[:, 2:]] = ancestry[members[:, :2]].mean(axis=1, keepdims=True)
    return SimulatedSamples(ancestry, ancestry.argmax(axis=1), members)
