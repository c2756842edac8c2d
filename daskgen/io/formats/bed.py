"""Read PLINK 1 filesets."""

from dataclasses import replace
from functools import partial

import numpy as np

from daskgen.batching import ceil_div
from daskgen.errors import InvalidInputError
from daskgen.io.calls import CallPlanes
from daskgen.io.formats.base import GenotypeInput, ReadOptions
from daskgen.io.formats.plink_metadata import VariantSpan, read_plink_samples, scan_variants
from daskgen.io.location import Location
from daskgen.io.records import VariantRecords
from daskgen.io.store.partition import DeferredCallsPartition
from daskgen.kernels.bed import decode_bed_rows
from daskgen.kernels.packed import count_words
from daskgen.typing import Array

MAGIC = b"\x6c\x1b\x01"
SPAN_ROWS = 1 << 15


def open_bed(bed: Location) -> GenotypeInput:
    bim, fam = (replace(bed, url=bed.url[:-3] + suffix) for suffix in ("bim", "fam"))
    size = bed.read_signature()[0]
    if size < len(MAGIC) or bed.read(0, len(MAGIC)) != MAGIC:
        raise InvalidInputError(
            f"{bed} is not a variant-major PLINK .bed file. If it is sample-major, rewrite it "
            "with `plink2 --make-bed`."
        )
    header, (_, spans) = read_plink_samples(fam), scan_variants(bim, SPAN_ROWS)
    n_samples, n_variants = len(header.samples), spans[-1].rows.stop
    if size != (expected_size := len(MAGIC) + n_variants * ceil_div(n_samples, 4)):
        raise InvalidInputError(
            f"{bed} has {size} bytes, but the {n_variants:,} variants of its .bim and the "
            f"{n_samples:,} samples of its .fam imply {expected_size}. It is truncated, or the "
            "three files are from different filesets."
        )

    def make_partitions(request: ReadOptions) -> list[DeferredCallsPartition]:
        read_calls = partial(_read_calls, bed, n_samples, request.sample_order)
        return [
            DeferredCallsPartition(partial(_read_sites, span), partial(read_calls, span.rows.start))
            for span in spans
        ]

    return GenotypeInput([bed, bim, fam], header, make_partitions)


def _read_sites(span: VariantSpan) -> list[VariantRecords]:
    records = span.read()
    if (records.n_alleles > 2).any():
        variant_number = span.rows[int(records.n_alleles.argmax())] + 1
        raise InvalidInputError(
            f"{span.file}, variant {variant_number:,}: a .bed file holds only two alleles."
        )
    return [records]


def _read_calls(
    bed: Location, n_samples: int, sample_order: Array | None, first_row: int, rows: range
) -> CallPlanes:
    row_bytes = ceil_div(n_samples, 4)
    data = np.empty(len(rows) * row_bytes + 8, np.uint8)
    with bed.open_read() as file:
        file.seek(len(MAGIC) + (first_row + rows.start) * row_bytes)
        if file.readinto(data[:-8].data) != len(data) - 8:  # type: ignore[attr-defined]
            raise InvalidInputError(f"{bed} has changed while it was being read.")
    low, negative = (np.empty((len(rows), count_words(n_samples)), np.int64) for _ in range(2))
    has_missing = decode_bed_rows(data, n_samples, low, negative)
    return CallPlanes(n_samples, 2, low, negative if has_missing else None, False).rearrange(
        2, sample_order
    )
