"""Read PLINK 2 filesets with pgenlib."""

import os
import struct
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pgenlib

from daskgen.batching import ceil_div
from daskgen.errors import InvalidInputError
from daskgen.io.calls import CallPlanes
from daskgen.io.formats import base
from daskgen.io.formats.base import (
    GenotypeInput,
    ReadOptions,
    require_local_path,
    translate_library_errors,
)
from daskgen.io.formats.plink_metadata import VariantSpan, read_plink_samples, scan_variants
from daskgen.io.location import Location
from daskgen.io.records import VariantRecords
from daskgen.typing import Array

_INDEX_BLOCK = 1 << 16  # variants
_DOSAGE_TRACKS = 0x60


def open_pgen(pgen: Location) -> GenotypeInput:
    def find_companion(*suffixes: str) -> Location:
        files = [replace(pgen, url=require_local_path(pgen)[:-4] + suffix) for suffix in suffixes]
        return next((file for file in files if file.exists()), files[0])

    pvar, psam = find_companion("pvar", "pvar.zst", "bim"), find_companion("psam", "fam")
    prefix = pgen.read(0, 12)
    if len(prefix) < 12 or prefix[:2] != b"\x6c\x1b" or prefix[2] < 2:
        raise InvalidInputError(f"{pgen} is not a PGEN file.")
    n_variants, n_samples = struct.unpack_from("<II", prefix, 3)
    sample_header = read_plink_samples(psam)
    span_rows = max(base.MIN_PARTITION_CALLS // len(sample_header.samples), n_variants // 256, 1)
    variant_header, spans = scan_variants(pvar, span_rows)
    for file, listed_count, stored_count, axis_name in (
        (psam, len(sample_header.samples), n_samples, "samples"),
        (pvar, spans[-1].rows.stop, n_variants, "variants"),
    ):
        if listed_count != stored_count:
            raise InvalidInputError(
                f"{pgen} holds {stored_count:,} {axis_name}, but {file} lists {listed_count:,}."
            )
    with translate_library_errors(pgen):
        has_dosages = _scan_index(pgen, n_variants, *prefix[2::9])

    def make_partitions(request: ReadOptions) -> list[_PgenPartition]:
        return [_PgenPartition(pgen, span, n_variants, has_dosages, request) for span in spans]

    header = replace(
        sample_header,
        contigs=variant_header.contigs,
        filters=variant_header.filters,
        fields=variant_header.fields,
    )
    return GenotypeInput([pgen, pvar, psam], header, make_partitions)


def _scan_index(pgen: Location, n_variants: int, mode: int, control: int) -> bool:
    """Validate the file size and return whether the file has dosages; pgenlib does neither."""
    if mode not in (0x10, 0x11) or control & 8:  # no standard index
        return mode in (0x03, 0x04, 0x20, 0x21)
    type_bits, length_bytes = (8 if control & 4 else 4), (control & 3) + 1
    has_dosages, end = False, 0
    with pgen.open_read() as file:
        file.seek(12)
        offsets = np.frombuffer(file.read(8 * ceil_div(n_variants, _INDEX_BLOCK)), "<u8")
        for block, offset in enumerate(offsets.tolist()):
            count = min(n_variants - block * _INDEX_BLOCK, _INDEX_BLOCK)
            record_types = np.frombuffer(file.read(ceil_div(count * type_bits, 8)), np.uint8)
            has_dosages |= type_bits == 8 and bool((record_types & _DOSAGE_TRACKS).any())
            lengths = np.frombuffer(file.read(count * length_bytes), np.uint8).reshape(count, -1)
            end = offset + int(lengths.sum(axis=0, dtype=int) @ 256 ** np.arange(length_bytes))
            file.read(count * (control >> 4 & 3) + ceil_div(count, 8) * (control >> 6 == 3))
    size = pgen.read_signature()[0]
    if size < end or (size > end and mode == 0x10):
        raise ValueError(f"it has {size} bytes, and its index implies {end}")
    return has_dosages


@dataclass(frozen=True)
class _PgenPartition:
    pgen: Location
    span: VariantSpan
    n_variants: int  # in the file
    has_dosages: bool
    request: ReadOptions

    def __call__(self) -> Iterator[VariantRecords]:
        sites = self.span.read(self.request.fields, self.request.split)
        first_row = self.span.rows.start
        # Other tasks' variants are not read, so their numbers of alleles do not matter.
        offsets = np.full(self.n_variants + 1, 2, np.uintp)
        offsets[0], offsets[first_row + 1 :][: len(sites)] = 0, np.maximum(sites.n_alleles, 2)
        np.cumsum(offsets, out=offsets)
        field_rows = (
            sites.compute_alt_offsets() if self.request.split else np.arange(len(sites) + 1)
        )
        path = os.fsencode(self.pgen.url)
        with (
            translate_library_errors(self.pgen),
            closing(pgenlib.PgenReader(path, allele_idx_offsets=offsets)) as reader,
        ):
            batch_size = base.SEGMENT_CALLS // reader.get_raw_sample_ct() + 1
            for start in range(0, len(sites), batch_size):
                stop = min(start + batch_size, len(sites))
                field_slice = slice(*field_rows[[start, stop]])
                fields = {name: values[field_slice] for name, values in sites.fields.items()}
                records = replace(sites.slice(start, stop), fields=fields)
                yield self._attach_calls(records, reader, first_row + start).reorder_samples(
                    self.request.sample_order
                )

    def _attach_calls(
        self, records: VariantRecords, reader: pgenlib.PgenReader, start: int
    ) -> VariantRecords:
        shape = len(records), reader.get_raw_sample_ct()
        alleles, phased = np.empty((*shape, 2), np.int32), np.empty(shape, bool)
        flat_alleles = alleles.reshape(len(records), -1)
        reader.read_alleles_and_phasepresent_range(
            start, start + len(records), flat_alleles, phased
        )
        if (flat_alleles.max(axis=1) >= np.maximum(records.n_alleles, 2)).any():
            raise InvalidInputError(
                f"{self.pgen} calls alleles that {self.span.file} does not list."
            )
        np.maximum(alleles, -1, out=alleles)
        if has_phase := reader.hardcall_phase_present():  # pgenlib omits some homozygotes' phase
            phased |= (alleles[..., 0] == alleles[..., 1]) & (alleles[..., 0] > 0)
        calls = CallPlanes.from_alleles(alleles, phased if has_phase else False)
        dosages = _read_dosages(records, alleles, reader, start) if self.has_dosages else None
        return replace(records, calls=calls, dosages=dosages)


def _read_dosages(
    records: VariantRecords, alleles: Array, reader: pgenlib.PgenReader, start: int
) -> Array:
    """Return one row per ALT allele.

    PGEN has no multi-allelic dosages, so those come from hard calls.
    """
    alt_offsets = records.compute_alt_offsets()
    dosages = np.empty((alt_offsets[-1], alleles.shape[1]), np.float32)
    for i, alt_dosages in enumerate(np.split(dosages, alt_offsets[1:-1])):
        if len(alt_dosages) == 1:
            reader.read_dosages(start + i, alt_dosages[0])
        else:
            alt_dosages[:] = (alleles[i] == np.arange(1, len(alt_dosages) + 1)[:, None, None]).sum(
                axis=2
            )
            alt_dosages[:, alleles[i, :, 0] < 0] = -1
    dosages[dosages < 0] = np.nan
    return dosages
