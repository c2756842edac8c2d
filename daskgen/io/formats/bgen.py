"""Read BGEN files with the bgen package."""

import logging
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, pairwise

import numpy as np
from bgen import BgenReader
from bgen.reader import BgenVar

from daskgen.errors import DaskgenError, InvalidInputError
from daskgen.io.calls import CallPlanes
from daskgen.io.formats import base
from daskgen.io.formats.base import (
    GenotypeInput,
    ReadOptions,
    check_sample_ids,
    require_local_path,
    translate_library_errors,
)
from daskgen.io.formats.plink_metadata import read_oxford_samples
from daskgen.io.location import Location
from daskgen.io.memory_budget import get_max_record_bytes
from daskgen.io.records import GenotypeHeader, VariantRecords
from daskgen.io.tables.cell_escapes import join_family_ids
from daskgen.kernels.vcf_parser import MAX_POSITION
from daskgen.typing import Array

HARD_CALL_DISTANCE = 0.1  # as in plink2
SAMPLES_PER_TASK = 500  # each task skips earlier variants, so splitting pays only for large ones


def _open_reader(file: Location) -> BgenReader:
    """Open `file` without letting bgen add a root log handler, which duplicates messages."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        return BgenReader(require_local_path(file), delay_parsing=True)
    finally:
        logging.root.removeHandler(handler)


def open_bgen(file: Location, sample_file: Location | None, ref_is_last: bool) -> GenotypeInput:
    prefix = file.read(0, 20)
    if len(prefix) < 20 or prefix[16:] not in (b"bgen", bytes(4)):
        raise InvalidInputError(f"{file} is not a BGEN file.")
    n_variants, n_samples = struct.unpack_from("<II", prefix, 8)
    with translate_library_errors(file), _open_reader(file) as reader:
        embedded_ids = tuple(reader.samples) if reader.header.has_sample_ids else ()
    sample_path = sample_file or replace(file, url=file.url[:-4] + "sample")
    if sample_file or sample_path.exists():
        files, header = [file, sample_path], read_oxford_samples(sample_path)
        if len(header.samples) != n_samples:
            raise InvalidInputError(
                f"{file} holds {n_samples:,} samples, but {sample_path} lists "
                f"{len(header.samples):,}."
            )
        _check_sample_order(
            file, sample_path, embedded_ids, header, is_explicit=sample_file is not None
        )
    elif embedded_ids:
        check_sample_ids(file, embedded_ids)
        files, header = [file], GenotypeHeader(embedded_ids, {})
    else:
        raise DaskgenError(
            f"{file} holds no sample IDs, and {sample_path} does not exist. Specify its .sample "
            "file with --sample-file (sample_file=)."
        )
    max_partitions = min(
        n_variants * n_samples // base.MIN_PARTITION_CALLS, n_samples // SAMPLES_PER_TASK
    )
    edges = np.linspace(0, n_variants, min(max(max_partitions, 1), 256) + 1).astype(int).tolist()

    def make_partitions(request: ReadOptions) -> list[_BgenPartition]:
        return [
            _BgenPartition(file, range(*bounds), ref_is_last, request.sample_order)
            for bounds in pairwise(edges)
        ]

    return GenotypeInput(files, header, make_partitions)


def _check_sample_order(
    file: Location,
    sample_path: Location,
    embedded_ids: tuple[str, ...],
    header: GenotypeHeader,
    is_explicit: bool,
) -> None:
    """Raise if the .sample file reorders the samples. Only an explicit one may rename them."""
    if not embedded_ids:
        return
    families = header.families or ("0",) * len(embedded_ids)
    joined_ids = tuple(join_family_ids(families, header.samples))
    id_forms = (header.samples, families, joined_ids)
    if embedded_ids not in id_forms and (
        not is_explicit or any(set(embedded_ids) == set(id_form) for id_form in id_forms)
    ):
        raise DaskgenError(
            f"{sample_path} does not list the samples of {file} in its order. Remove it, or, if it "
            "renames them, specify it with --sample-file (sample_file=)."
        )


@dataclass(frozen=True)
class _BgenPartition:
    file: Location
    rows: range
    ref_is_last: bool
    sample_order: Array | None

    def __call__(self) -> Iterator[VariantRecords]:
        with translate_library_errors(self.file), _open_reader(self.file) as reader:
            header, size = reader.header, self.file.read_signature()[0]
            variants = islice(reader, self.rows.start, self.rows.stop)
            batch_size, end = min(base.SEGMENT_CALLS // header.nsamples + 1, 1 << 14), size
            has_declared_sizes = header.layout == 2 and header.compression is not None
            max_bytes = get_max_record_bytes()
            while batch := list(islice(variants, batch_size)):
                if has_declared_sizes and max(map(_get_decompressed_size, batch)) > max_bytes:
                    raise InvalidInputError(
                        f"{self.file}: a variant expands to more than {max_bytes:,} bytes. If the "
                        "file is valid, raise --memory."
                    )
                end = batch[-1].next_variant_offset
                yield self._decode_batch(batch).reorder_samples(self.sample_order)
            if self.rows.stop == header.nvariants and end != size:
                raise ValueError(f"it has {size} bytes, and its variants end at {end}")

    def _decode_batch(self, variants: list[BgenVar]) -> VariantRecords:
        sites = VariantRecords.from_sites(*zip(*map(self._parse_site, variants), strict=True))
        decoded = (_decode_variant(variant, self.ref_is_last) for variant in variants)
        alleles, phased, dosages = zip(*decoded, strict=True)
        calls = CallPlanes.from_alleles(np.array(alleles), np.array(phased))
        return replace(sites, calls=calls, dosages=np.concatenate(dosages))

    def _parse_site(self, variant: BgenVar) -> tuple[bytes, int, bytes, bytes]:
        alleles = variant.alleles
        alleles = [alleles[-1], *alleles[:-1]] if self.ref_is_last else alleles
        name = next((name for name in (variant.rsid, variant.varid) if name not in ("", ".")), ".")
        contig = re.sub(r"^0(?=\w$)", "", variant.chrom) or "0"
        error_message = None
        if variant.ploidy.max() > 2:
            error_message = "calls with more than two alleles are read only from VCF and BCF"
        elif variant.pos > MAX_POSITION:
            error_message = f"the position is above {MAX_POSITION:,}"
        elif re.search("[\t\n]", name + contig) or re.search("[\t\n,]", "".join(alleles)):
            error_message = "a name contains a tab or a line break, or an allele contains a comma"
        if error_message:
            raise InvalidInputError(f"{self.file}, variant {name!r}: {error_message}.")
        return contig.encode(), variant.pos, name.encode(), ",".join(alleles).encode()


def _get_decompressed_size(variant: BgenVar) -> int:
    """Return the size that a compressed layout-2 variant declares, which bgen allocates."""
    data, offset = variant.copy_data(), 0
    for _ in range(3):  # the ID, the rsID and the contig
        offset += 2 + int.from_bytes(data[offset : offset + 2], "little")
    offset += 6  # the position and the allele count
    for _ in variant.alleles:
        offset += 4 + int.from_bytes(data[offset : offset + 4], "little")
    return int.from_bytes(data[offset + 4 : offset + 8], "little")


@cache
def _build_allele_counts(n_alleles: int) -> Array:
    """Return allele counts (alleles x diploid genotypes) in BGEN's genotype order."""
    identity = np.eye(n_alleles)
    return sum(identity[:, alleles] for alleles in np.tril_indices(n_alleles))  # type: ignore[return-value]


def _decode_variant(variant: BgenVar, ref_is_last: bool) -> tuple[Array, Array, Array]:
    """Return a variant's hard calls, their phase flags and the dosages of each ALT allele."""
    n_alleles, ploidy = len(variant.alleles), variant.ploidy
    probabilities = np.ascontiguousarray(variant.probabilities.T, float)
    is_phased, is_diploid = variant.is_phased, ploidy == 2
    dosages = probabilities[:n_alleles]
    if is_diploid.any():
        if is_phased:
            diploid_dosages = dosages + probabilities[n_alleles:]
        else:
            diploid_dosages = _build_allele_counts(n_alleles) @ probabilities
        dosages = np.where(is_diploid, diploid_dosages, dosages)
    dosages = np.roll(np.where(ploidy > 0, dosages, np.nan), int(ref_is_last), axis=0)
    counts = np.rint(dosages)
    is_called = abs(dosages - counts).sum(axis=0) <= 2 * HARD_CALL_DISTANCE + 1e-6
    first_allele, second_allele = np.zeros((2, len(ploidy)), np.int16)
    cumulative_count = np.zeros(len(ploidy))
    for count in counts[:-1]:
        cumulative_count += count
        first_allele += cumulative_count < 1
        second_allele += cumulative_count < 2
    phased = np.zeros(len(ploidy), bool)
    if is_phased:
        haplotype = np.roll(probabilities[:n_alleles], int(ref_is_last), axis=0)
        lower_probability, upper_probability = np.take_along_axis(
            haplotype, np.array([first_allele, second_allele]), axis=0
        )
        phased = is_called & is_diploid & (np.maximum(lower_probability, upper_probability) >= 0.75)
        is_swapped = phased & (upper_probability > lower_probability)
        first_allele, second_allele = (
            np.where(is_swapped, second_allele, first_allele),
            np.where(is_swapped, first_allele, second_allele),
        )
    alleles = np.column_stack([first_allele, second_allele])
    alleles[~is_called], alleles[ploidy == 1, 1] = -1, -2
    alt_dosages = dosages[1:] if n_alleles > 1 else 0 * dosages
    # 8-bit probabilities are multiples of 1 / 255, which the store caches only if exact.
    quantized = np.rint(alt_dosages * 255) / 255
    return (
        alleles,
        phased,
        np.where(abs(alt_dosages - quantized) < 5e-7, quantized, alt_dosages).astype(np.float32),
    )
