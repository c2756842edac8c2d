"""A simulated cohort with dosages as an imputation server gives them."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pgenlib

from daskgen.dataset.store_builder import build_store
from daskgen.io.records import GenotypeHeader, VariantRecords
from daskgen.kernels.packed import pack_planes, unpack_codes
from daskgen.simulate.design import CohortDesign
from daskgen.simulate.genotypes import GenomeSegment, split_genome
from daskgen.typing import Array

_SEGMENT_CALLS = 1 << 25
_CHUNK_BYTES = 1 << 18
_SHIFTS = 1 << 16


@cache
def _draw_dosage_errors(n_samples: int) -> Array:
    """Rows of errors in thousandths: half are none, most others small, and a few large."""
    random, size = np.random.default_rng(0), n_samples + _SHIFTS
    scale = random.choice([0, 15, 200], size, p=[0.5, 0.42, 0.08])
    errors = np.rint(random.laplace(0, scale)).clip(-999, 999).astype(np.float32)
    return np.lib.stride_tricks.sliding_window_view(errors, n_samples)


def _iter_rows(segment: GenomeSegment) -> Iterator[VariantRecords]:
    for chunk in segment.iter_batches(_CHUNK_BYTES):
        rows = VariantRecords.from_biallelic(**chunk._asdict())
        values = np.tile([0.0, 1000, 2000, np.nan], (len(rows), 1))
        units = unpack_codes(pack_planes(rows.calls.low, None), values, chunk.n_samples)
        dosages = _draw_dosage_errors(chunk.n_samples)[rows.position % _SHIFTS] + units.astype(
            np.float32
        )
        yield replace(rows, dosages=(2000 - abs(2000 - abs(dosages))) / 1000)  # reflected inwards


def write_store(cohort: CohortDesign, path: Path) -> None:
    header = GenotypeHeader(
        cohort.sample_id, {contig.name: contig.length for contig in cohort.contigs}
    )
    partitions = [partial(_iter_rows, segment) for segment in split_genome(cohort, _SEGMENT_CALLS)]
    build_store(path, header, partitions, overwrite=True)


def write_pgen(cohort: CohortDesign, prefix: Path) -> None:
    Path(f"{prefix}.psam").write_text("\n".join(["#IID", *cohort.sample_id, ""]))
    path, shape = os.fsencode(f"{prefix}.pgen"), (cohort.n_samples, cohort.n_variants)
    with (
        pgenlib.PgenWriter(path, *shape, nonref_flags=False, dosage_present=True) as pgen,
        Path(f"{prefix}.pvar").open("w") as pvar,
    ):
        print("#CHROM\tPOS\tID\tREF\tALT", file=pvar)
        for segment in split_genome(cohort, _SEGMENT_CALLS):
            for rows in _iter_rows(segment):
                pgen.append_dosages_batch(rows.dosages)
                ids, alleles = rows.ids.decode().split(), rows.alleles.decode().split()
                for position, name, pair in zip(rows.position, ids, alleles, strict=True):
                    print(rows.labels[0][0], position, name, *pair.split(","), sep="\t", file=pvar)
