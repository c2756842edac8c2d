"""Batches of consecutive variants in the compact form that readers pass to the store writer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from daskgen.io.calls import CallPlanes
from daskgen.io.fields import VcfField
from daskgen.typing import Array


@dataclass(frozen=True)
class GenotypeHeader:
    """The metadata of a store that is known before its variants are read."""

    samples: tuple[str, ...]
    contigs: dict[str, int | None]  # lengths
    filters: dict[str, str] = field(default_factory=dict)  # descriptions
    meta: tuple[tuple[str, str], ...] = (("fileformat", "VCFv4.3"),)
    attrs: dict[str, str] = field(default_factory=dict)  # for the store, such as its species
    fields: tuple[VcfField, ...] = ()  # declared by a file, or selected for a store
    families: tuple[str, ...] = ()  # for each sample, or none
    sexes: tuple[int, ...] = ()  # 1 male, 2 female, 0 unknown


def _join_lines(*columns: Array) -> bytes:
    """Join byte-string `columns` into lines of comma-separated items."""
    n_rows = len(columns[0])
    separators = [b","] * (len(columns) - 1) + [b"\n"]
    cells = [
        np.ascontiguousarray(array).view(np.uint8).reshape(n_rows, array.itemsize)
        for column, separator in zip(columns, separators, strict=True)
        for array in (column, np.full(n_rows, separator))
    ]
    table = np.hstack(cells)
    return table[table != 0].tobytes()


def find_line_starts(lines: bytes) -> Array:
    """Return the offset of each line, followed by the total length."""
    return np.r_[0, np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n")) + 1]


@dataclass(frozen=True)
class VariantRecords:
    """The calls and fixed columns of consecutive variants."""

    calls: CallPlanes
    labels: list[tuple[str, str]]  # distinct pairs of CHROM and FILTER
    label: Array  # each row's index in `labels`
    position: Array
    length: Array
    quality: Array
    n_alleles: Array
    ids: bytes  # one line per row
    alleles: bytes  # one line per row: REF and ALTs, comma-separated
    # Rows x samples; readers give one row per ALT. A full chunk may instead be uint8 hundredths,
    # with no missing values and haploid dosages doubled.
    dosages: Array | None = None
    max_ploidy: int = 2  # of the calls as written
    # By array name, with lists on the last axis. The reader has already split these if requested.
    fields: dict[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.position)

    @staticmethod
    def from_biallelic(
        haplotypes: Array,
        *,
        n_samples: int,
        missing: tuple[Array, Array],
        phased: bool,
        contig: str,
        position: Array,
        ids: Array,
        ref: Array,
        alt: Array,
    ) -> VariantRecords:
        """Build diploid records from an ALT bit plane and the `missing` (rows, samples)."""
        low, negative = haplotypes.view(np.int64), None
        rows, samples = missing
        if len(rows):
            negative = np.zeros_like(low)
            bits = (3 << 2 * (samples % 4)).astype(np.uint8)
            np.add.at(negative.view(np.uint8), (rows, samples // 4), bits)
            low = low | negative
        n_variants = len(position)
        return VariantRecords(
            CallPlanes(n_samples, 2, low, negative, phased),
            labels=[(contig, "PASS")],
            label=np.zeros(n_variants, np.int32),
            position=position.astype(np.int32),
            length=np.strings.str_len(ref).astype(np.int32),
            quality=np.full(n_variants, np.nan, np.float32),
            n_alleles=np.full(n_variants, 2, np.int32),
            ids=_join_lines(ids),
            alleles=_join_lines(ref, alt),
        )

    @staticmethod
    def from_sites(
        contigs: Sequence[bytes],
        position: Sequence[int] | Array,
        ids: Sequence[bytes],
        alleles: Sequence[bytes],
        filters: Sequence[bytes] | None = None,
    ) -> VariantRecords:
        """Build records without samples. Each entry of `alleles` is comma-separated."""
        n_variants, label_indices = len(ids), dict[tuple[bytes, bytes], int]()
        pairs = zip(contigs, filters or [b"."] * n_variants, strict=True)
        label = [label_indices.setdefault(pair, len(label_indices)) for pair in pairs]
        id_lines, allele_lines = (b"\n".join(column) + b"\n" for column in (ids, alleles))
        (id_lines + allele_lines).decode()  # raises unless it is UTF-8
        text, starts = np.frombuffer(allele_lines, np.uint8), find_line_starts(allele_lines)
        allele_ends = np.flatnonzero((text == ord(",")) | (text == ord("\n")))  # of alleles
        first_alleles = np.searchsorted(allele_ends, starts)
        return VariantRecords(
            CallPlanes.from_alleles(np.empty((n_variants, 0, 2), np.int8), False),
            labels=[(contig.decode(), names.decode()) for contig, names in label_indices],
            label=np.array(label, np.int32),
            position=np.array(position, np.int32),
            length=(allele_ends[first_alleles[:-1]] - starts[:-1]).astype(np.int32),
            quality=np.full(n_variants, np.nan, np.float32),
            n_alleles=np.diff(first_alleles).astype(np.int32),
            ids=id_lines,
            alleles=allele_lines,
        )

    def _take_rows(self, rows: slice | Array, ids: bytes, alleles: bytes) -> VariantRecords:
        columns = ("label", "position", "length", "quality", "n_alleles")
        selected_columns = {name: getattr(self, name)[rows] for name in columns}
        return replace(
            self, calls=self.calls.take(rows), ids=ids, alleles=alleles, **selected_columns
        )

    def slice(self, start: int, stop: int) -> VariantRecords:
        if stop - start == len(self):
            return self
        ids, alleles = (
            text[slice(*find_line_starts(text)[[start, stop]])] for text in (self.ids, self.alleles)
        )
        dosages = None if self.dosages is None else self.dosages[start:stop]
        fields = {name: values[start:stop] for name, values in self.fields.items()}
        return replace(
            self._take_rows(slice(start, stop), ids, alleles), dosages=dosages, fields=fields
        )

    def compute_alt_offsets(self) -> Array:
        """Return each record's first row, then the total, given one row per ALT allele."""
        return np.r_[0, np.cumsum(np.maximum(self.n_alleles - 1, 1))]

    def split_alts(self) -> VariantRecords:
        """Return one row per ALT allele, in which the other ALT alleles count as REF."""
        multiallelic = np.flatnonzero(self.n_alleles > 2)
        if len(multiallelic) == 0:
            return self
        ids, alleles = self.ids.split(b"\n"), self.alleles.split(b"\n")
        for row in multiallelic:
            ref, *alts = alleles[row].split(b",")
            ids[row] = b"\n".join([ids[row]] * len(alts))
            alleles[row] = b"\n".join(ref + b"," + alt for alt in alts)
        alt_offsets = self.compute_alt_offsets()
        source_rows = np.repeat(np.arange(len(self)), np.diff(alt_offsets))
        split_records = self._take_rows(source_rows, b"\n".join(ids), b"\n".join(alleles))

        low, negative = split_records.calls.low, split_records.calls.negative
        later_alt_rows = np.flatnonzero(np.arange(len(source_rows)) != alt_offsets[source_rows])
        low[later_alt_rows] &= 0 if negative is None else negative[later_alt_rows]
        row, bit, allele = self.calls.high.T
        for target_rows in (alt_offsets[row], alt_offsets[row] + allele - 1):
            np.bitwise_xor.at(low, (target_rows, bit >> 6), np.int64(1) << (bit & 63))
        return replace(split_records, n_alleles=np.minimum(split_records.n_alleles, 2))

    def sum_alt_dosages(self) -> VariantRecords:
        """Give each record one dosage: its expected count of non-REF alleles."""
        if self.dosages is None or len(self.dosages) == len(self):
            return self
        sums = [
            self.dosages[start:stop].sum(axis=0)
            for start, stop in pairwise(self.compute_alt_offsets())
        ]
        return replace(self, dosages=np.array(sums))

    def reorder_samples(self, order: Array | None) -> VariantRecords:
        """Return the records with sample `order[i]` at index i."""
        if order is None:
            return self
        return replace(
            self,
            calls=self.calls.rearrange(self.calls.ploidy, order),
            dosages=None if self.dosages is None else self.dosages[:, order],
            fields={
                name: values[:, order] if values.ndim == 3 else values
                for name, values in self.fields.items()
            },
        )
