"""Generation of a cohort's calls in independent genome segments."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskgen.kernels import simulation
from daskgen.simulate.design import (
    FAMILY_SIZE,
    PLATFORMS,
    CohortDesign,
    SimulatedContig,
    draw_samples,
)
from daskgen.typing import Array

_FST_RANGE = (0.12, 0.03)  # unequal drift separates the leading eigenvalues
_MAX_BATCH_VARIANTS = 100_000
_MAX_SEGMENT_VARIANTS = 1_000_000


class SimulatedBatch(NamedTuple):
    """Consecutive variants. The fields are the parameters of `VariantRecords.from_biallelic`."""

    haplotypes: Array
    n_samples: int
    missing: tuple[Array, Array]
    phased: bool
    contig: str
    position: Array
    ids: Array
    ref: Array
    alt: Array


@dataclass(frozen=True)
class GenomeSegment:
    """Variants `start` to `stop` of a contig, where `start` is at a recombination hotspot."""

    design: CohortDesign
    contig: SimulatedContig
    start: int
    stop: int

    def iter_batches(self, max_bytes: int) -> Iterator[SimulatedBatch]:
        """Yield the variants in order, in batches of at most about `max_bytes`."""
        design, contig = self.design, self.contig
        model = _build_model(design, contig)
        mosaic = simulation.allocate_mosaic(model)
        n_words = mosaic.founder_masks.shape[1]
        variant_bytes = 8 * n_words + 16 * design.missing_rate * design.n_samples
        step = max(1, min(int(max_bytes / variant_bytes), _MAX_BATCH_VARIANTS))
        id_width = len(f"v{design.n_variants}")
        for start in range(self.start, self.stop, step):
            count = min(step, self.stop - start)
            haplotypes = np.zeros((count, n_words), np.uint64)
            simulation.fill_haplotypes(haplotypes, start, model, mosaic)
            missing = simulation.drop_calls(haplotypes, start, model, float(design.missing_rate))
            position, *bases = simulation.draw_sites(
                model.key, start, start + count, contig.spacing
            )
            ref, alt = (codes.view("S1") for codes in bases)
            id_codes = simulation.format_variant_ids(
                contig.first_variant + start + 1, count, id_width
            )
            ids = id_codes.view(f"S{id_width}")[:, 0]
            sites = (contig.name, position, ids, ref, alt)
            yield SimulatedBatch(haplotypes, design.n_samples, missing, model.is_sequenced, *sites)


def split_genome(design: CohortDesign, n_calls: int) -> list[GenomeSegment]:
    """Split the genome into segments of about `n_calls` calls, which does not affect the calls."""
    ld_block_length = PLATFORMS[design.kind].segment_length
    step = ld_block_length * max(
        1, min(n_calls // design.n_samples, _MAX_SEGMENT_VARIANTS) // ld_block_length
    )
    return [
        GenomeSegment(design, contig, start, min(start + step, contig.n_variants))
        for contig in design.contigs
        for start in range(0, contig.n_variants, step)
    ]


def _build_model(design: CohortDesign, contig: SimulatedContig) -> simulation.ContigModel:
    ancestry, population, family_members = draw_samples(design)
    nonchild_samples = np.delete(np.arange(design.n_samples), family_members[:, 2:].ravel())
    nonchild_samples = nonchild_samples[np.argsort(population[nonchild_samples], kind="stable")]
    seeds = np.random.SeedSequence([design.seed, contig.number])
    return simulation.ContigModel(
        key=seeds.generate_state(1, np.uint64)[0],
        n_variants=contig.n_variants,
        segment_length=PLATFORMS[design.kind].segment_length,
        is_sequenced=design.kind == "sequence",
        drift=np.linspace(*_FST_RANGE, design.n_populations),
        cumulative_ancestry=ancestry.cumsum(axis=1, dtype=np.float32),
        nonchild_samples=nonchild_samples,
        population_bounds=np.searchsorted(
            population[nonchild_samples], np.arange(design.n_populations + 1)
        ),
        families=family_members[:, 0] // FAMILY_SIZE,
    )
