"""The arrays of a store and their chunk sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskgen.batching import ceil_div
from daskgen.io.fields import VcfField
from daskgen.io.location import Location
from daskgen.io.records import GenotypeHeader
from daskgen.io.store.bit_planes import BLOSC_CONFIG
from daskgen.io.store.partition import PartitionSummary
from daskgen.io.store.zarr_array import CACHE_ENCODING, ZarrArray
from daskgen.kernels.dosages import SCALES
from daskgen.kernels.packed import count_words

FORMAT_VERSION = 1
SUBGROUP = "daskgen"
PACKED_CACHE, DOSAGE_CACHE, CACHE_SIGNATURES = (
    f"{SUBGROUP}/{name}" for name in ("packed", "dosages", "stamps")
)

# With these sizes, the 81 million variants of 1000 Genomes take about 60,000 files.
ROW_BYTES = 1 << 24  # of packed genotypes, for one chunk of variants and all samples
MIN_ROWS, MAX_ROWS = 512, 1 << 16
CHUNK_BYTES = 100 << 20  # of a call array's chunk, decoded
_VALUE_ROW_BYTES = 1 << 26
_PLANE_ENCODING = {"compressor": BLOSC_CONFIG}
# Encode only long matches, since short ones are slow to decode.
_DOSAGE_ENCODING = {"compressor": {"id": "zstd", "level": -200}}
_BLOCK_BYTES = 1 << 23


def _floor_power_of_two(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)


def _choose_chunk_variants(n_samples: int, n_variants: int, value_bytes: int) -> int:
    """Return the variants per chunk.

    `value_bytes` is the size of one call's dosage and other fields.
    """
    rows = min(
        max(_floor_power_of_two(ROW_BYTES // (8 * count_words(n_samples) or 1)), MIN_ROWS), MAX_ROWS
    )
    if value_bytes and n_samples:
        rows = min(
            rows, max(_floor_power_of_two(_VALUE_ROW_BYTES // (value_bytes * n_samples)), 16)
        )
    return min(rows, max(n_variants, 1))


def estimate_writer_bytes(header: GenotypeHeader) -> int:
    """Estimate the memory that a task needs to write one chunk of variants."""
    n_samples = len(header.samples)
    packed_bytes = _choose_chunk_variants(n_samples, MAX_ROWS, 0) * 8 * count_words(n_samples)
    field_bytes = 3 * _VALUE_ROW_BYTES * any(field.per_call for field in header.fields)
    return (100 << 20) + 8 * packed_bytes + field_bytes


def _choose_chunk_samples(n_samples: int, bytes_per_sample: int) -> int:
    """Return the samples per chunk: a multiple of eight, so that bit planes are byte-aligned."""
    n_chunks = max(ceil_div(n_samples * bytes_per_sample, CHUNK_BYTES), 1)
    return 8 * max(ceil_div(n_samples, 8 * n_chunks), 1)


def _choose_block_variants(block_rows: int, row_bytes: int, n_variants: int) -> int:
    """Return the variants per cache block, halved while blocks are too few for many cores."""
    while block_rows % 2 == 0 and block_rows * row_bytes > _BLOCK_BYTES:
        if n_variants // block_rows > 1000:
            break
        block_rows //= 2
    return block_rows


@dataclass(frozen=True)
class StoreLayout:
    """The array metadata shared by all tasks that write a store."""

    arrays: dict[str, ZarrArray]
    contigs: dict[str, int]  # indices into contig_id
    filters: dict[str, int]
    fields: tuple[VcfField, ...] = ()

    @property
    def n_files(self) -> int:
        """The number of chunk and metadata files, including region_index and both groups."""
        return sum(array.n_chunks + 2 for array in self.arrays.values()) + 3 + 2 * 3

    @classmethod
    def from_summaries(
        cls, directory: Location, header: GenotypeHeader, summaries: Sequence[PartitionSummary]
    ) -> StoreLayout:
        labels = [label for summary in summaries for label in summary["labels"]]
        contigs = dict.fromkeys([*header.contigs, *(contig for contig, _ in labels)])
        used_filters = (name for _, names in labels for name in parse_filter_names(names))
        filters = dict.fromkeys(["PASS", *header.filters, *used_filters])
        sizes = {
            "variants": sum(summary["n_rows"] for summary in summaries),
            "samples": len(header.samples),
            "ploidy": max(summary["max_ploidy"] for summary in summaries) or 2,
            "alleles": max(summary["max_alleles"] for summary in summaries),
            "contigs": len(contigs),
            "filters": len(filters),
            "words": count_words(len(header.samples)),
            "stamp": 3,
        }
        n_samples, n_variants = sizes["samples"], sizes["variants"]
        has_dosages = any(summary["has_dosages"] for summary in summaries)
        call_type = np.min_scalar_type(-sizes["alleles"])
        sizes["alt_alleles"] = sizes["alleles"] - 1
        value_bytes = [4 * has_dosages]
        for field in header.fields:
            width = max(summary["field_widths"].get(field.array_name, 1) for summary in summaries)
            if dim := field.list_dim:
                min_width = int(field.number) if field.number.isdecimal() else 1
                width = sizes[dim] = max(sizes.get(dim, min_width), width)
            value_bytes.append(field.per_call * field.dtype.itemsize * width)
        chunk_variants = _choose_chunk_variants(n_samples, n_variants, sum(value_bytes))
        call_bytes = max(sizes["ploidy"] * call_type.itemsize, *value_bytes)
        chunk_samples = _choose_chunk_samples(n_samples, chunk_variants * call_bytes)
        sizes |= {
            "variant_chunks": ceil_div(n_variants, chunk_variants),
            "sample_chunks": ceil_div(n_samples, chunk_samples),
            "stamped": 1 + has_dosages,
        }
        arrays = {}

        def add_array(
            name: str, dims: str, dtype: Any, encoding: Any = None, **chunks: int
        ) -> None:
            axes = tuple(dims.split())
            chunks = {"variants": chunk_variants, **chunks}
            arrays[name] = ZarrArray(
                directory / name,
                axes,
                tuple(sizes[axis] for axis in axes),
                tuple(chunks.get(axis, sizes[axis] or 1) for axis in axes),
                np.dtype(dtype),
                encoding or {},
            )

        add_array("sample_id", "samples", object, samples=chunk_samples)
        if header.families:
            add_array("sample_family_id", "samples", object, samples=chunk_samples)
        if header.sexes:
            add_array("sample_sex", "samples", np.int8, samples=chunk_samples)
        add_array("contig_id", "contigs", object)
        if any(header.contigs.values()):
            add_array("contig_length", "contigs", np.int64)
        add_array("filter_id", "filters", object)
        add_array("filter_description", "filters", object)
        add_array("variant_contig", "variants", np.min_scalar_type(-len(contigs) - 1))
        add_array("variant_position", "variants", np.int32)
        add_array("variant_length", "variants", np.int32)
        add_array("variant_id", "variants", object)
        add_array("variant_id_mask", "variants", bool)
        add_array("variant_allele", "variants alleles", object)
        add_array("variant_quality", "variants", np.float32)
        add_array("variant_filter", "variants filters", bool)
        add_array(
            "call_genotype",
            "variants samples ploidy",
            call_type,
            _PLANE_ENCODING,
            samples=chunk_samples,
        )
        add_array(
            "call_genotype_mask",
            "variants samples ploidy",
            bool,
            _PLANE_ENCODING,
            samples=chunk_samples,
        )
        add_array(
            "call_genotype_phased", "variants samples", bool, _PLANE_ENCODING, samples=chunk_samples
        )
        if has_dosages:
            add_array("call_DS", "variants samples", np.float32, samples=chunk_samples)
        for field in header.fields:
            name, dims = field.array_name, "variants samples" if field.per_call else "variants"
            add_array(name, f"{dims} {field.list_dim or ''}", field.dtype, samples=chunk_samples)
            attrs = {"description": field.description, "number": field.number}
            arrays[name] = replace(arrays[name], attrs=attrs)
        if sizes["ploidy"] <= 2:
            block_rows = _choose_block_variants(chunk_variants, n_samples // 4, n_variants)
            add_array(PACKED_CACHE, "variants words", np.int64, CACHE_ENCODING, variants=block_rows)
            add_array(
                CACHE_SIGNATURES,
                "variant_chunks sample_chunks stamped stamp",
                np.int64,
                variant_chunks=256,
            )
            scales = [
                scale
                for scale in SCALES
                if all(scale in summary["dosage_scales"] for summary in summaries)
            ]
            if has_dosages and scales:
                block_rows = _choose_block_variants(chunk_variants, n_samples, n_variants)
                add_array(
                    DOSAGE_CACHE,
                    "variants samples",
                    np.uint16,
                    _DOSAGE_ENCODING,
                    variants=block_rows,
                )
                arrays[DOSAGE_CACHE] = replace(arrays[DOSAGE_CACHE], attrs={"scale": scales[0]})
        contig_indices, filter_indices = (
            {name: i for i, name in enumerate(ordered_names)}
            for ordered_names in (contigs, filters)
        )
        return cls(arrays, contig_indices, filter_indices, header.fields)


def parse_filter_names(column: str) -> list[str]:
    return [name for name in column.split(";") if name not in ("", ".")]
