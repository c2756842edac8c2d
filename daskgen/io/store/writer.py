"""Write the chunks and metadata of a store."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypedDict

import deflate
import numpy as np
import zstandard

from daskgen.batching import iter_slices
from daskgen.io.calls import CallPlanes
from daskgen.io.fields import MISSING_FLOAT, concatenate_padded
from daskgen.io.location import Location
from daskgen.io.records import GenotypeHeader, VariantRecords, find_line_starts
from daskgen.io.store.bit_planes import BitPlane, encode_planes
from daskgen.io.store.layout import (
    CACHE_SIGNATURES,
    DOSAGE_CACHE,
    FORMAT_VERSION,
    PACKED_CACHE,
    SUBGROUP,
    StoreLayout,
    parse_filter_names,
)
from daskgen.io.store.packing import normalize_dosages
from daskgen.io.store.zarr_array import ZSTD, ZarrArray, write_group
from daskgen.kernels.dosages import quantize_dosages
from daskgen.kernels.packed import pack_planes
from daskgen.kernels.text import encode_strings
from daskgen.typing import Array
from daskgen.version import __version__

_BLOCK_VALUES = 1 << 17


class ChunkSummary(TypedDict):
    """The entries that one variant chunk adds to the store's indexes."""

    regions: list[list[int]]
    stamps: list[list[list[int]]]  # sample chunks x source arrays x (size, version, CRC-32)


def write_variants(
    layout: StoreLayout, chunk: int, parts: Sequence[VariantRecords]
) -> ChunkSummary:
    """Write one chunk of variants of every array."""
    arrays = layout.arrays
    n_samples, ploidy = arrays["call_genotype"].shape[1:]
    signatures = []
    if n_samples:
        calls = CallPlanes.concatenate([part.calls.rearrange(max(ploidy, 2)) for part in parts])
        signatures.append(_write_calls(arrays, chunk, calls.rearrange(ploidy)))
        packed = pack_planes(calls.low, calls.negative) if PACKED_CACHE in arrays else None
        if packed is not None:
            _write_cache(arrays, PACKED_CACHE, chunk, packed)
        if "call_DS" in arrays:
            signatures.append(_write_dosages(arrays, chunk, parts, calls, packed))
    for field in layout.fields:
        array = arrays[field.array_name]
        width = array.shape[-1] if field.list_dim else 1
        field_values = concatenate_padded([part.fields[field.array_name] for part in parts], width)
        array.write(field_values if field.list_dim else field_values[..., 0], chunk)
    by_sample_chunk = [list(chunk_signatures) for chunk_signatures in zip(*signatures, strict=True)]
    return ChunkSummary(regions=_write_fixed_columns(layout, chunk, parts), stamps=by_sample_chunk)


def _write_cache(arrays: dict[str, ZarrArray], name: str, chunk: int, block: Array) -> None:
    arrays[name].write(block, chunk * arrays["call_genotype"].chunks[0] // arrays[name].chunks[0])


def _write_with_signature(file: Location, data: bytes) -> list[int]:
    file.write(data)
    return [*file.read_signature(), deflate.crc32(data)]


def _write_dosages(
    arrays: dict[str, ZarrArray],
    chunk: int,
    parts: Sequence[VariantRecords],
    calls: CallPlanes,
    packed: Array | None,
) -> list[list[int]]:
    """Write call_DS and its cache in blocks, compressing each while it is in the CPU cache."""
    array, cache, haploid = arrays["call_DS"], arrays.get(DOSAGE_CACHE), calls.find_haploid()
    quantized = np.empty((len(calls) if cache else 0, calls.n_samples), np.uint16)

    def iter_blocks() -> Iterator[Array]:
        for rows, block in _iter_dosage_blocks(parts, calls.n_samples):
            is_haploid = haploid[rows] if isinstance(haploid, np.ndarray) else haploid
            if block.dtype == np.uint8:
                quantized[rows] = block * np.uint16(arrays[DOSAGE_CACHE].attrs["scale"] // 100)
                yield block / (np.float32(100) * (1 + is_haploid.view(np.uint8)))
                continue
            if cache and packed is not None:
                completed_block = normalize_dosages(block, packed[rows], is_haploid)
                quantized[rows] = quantize_dosages(completed_block, cache.attrs["scale"])
            yield _mark_missing(block.copy())

    encoded_chunks = _encode_blocks(array, iter_blocks())
    if cache:
        _write_cache(arrays, DOSAGE_CACHE, chunk, quantized)
    return [
        _write_with_signature(array.get_chunk_file((chunk, i)), data)
        for i, data in enumerate(encoded_chunks)
    ]


def _iter_dosage_blocks(
    parts: Sequence[VariantRecords], n_samples: int
) -> Iterator[tuple[slice, Array]]:
    block_rows, offset = _BLOCK_VALUES // n_samples + 1, 0
    for part in parts:
        missing_dosages = np.broadcast_to(np.float32("nan"), (len(part), n_samples))
        for rows in iter_slices(len(part), block_rows):
            block = (missing_dosages if part.dosages is None else part.dosages)[rows]
            yield slice(offset, offset := offset + len(block)), block


def _encode_blocks(array: ZarrArray, blocks: Iterable[Array]) -> list[bytes]:
    """Return the compressed files of one row of chunks, from consecutive row `blocks`."""
    (remaining_rows, chunk_samples), item_size = array.chunks, array.dtype.itemsize
    encoders = [
        zstandard.ZstdCompressor(1, write_checksum=True).compressobj(
            item_size * remaining_rows * chunk_samples
        )
        for _ in range(array.grid[1])
    ]
    frames: list[list[bytes]] = [[] for _ in encoders]
    for block in blocks:
        remaining_rows -= len(block)
        for i, (encoder, frame) in enumerate(zip(encoders, frames, strict=True)):
            values = block[:, i * chunk_samples : (i + 1) * chunk_samples]
            if values.shape[1] < chunk_samples:
                values = np.hstack(
                    [values, np.zeros((len(block), chunk_samples - values.shape[1]), block.dtype)]
                )
            frame.append(encoder.compress(np.ascontiguousarray(values, array.dtype).data))
    padding = bytes(item_size * remaining_rows * chunk_samples)
    return [
        b"".join([*frame, encoder.compress(padding), encoder.flush()])
        for encoder, frame in zip(encoders, frames, strict=True)
    ]


def _mark_missing(values: Array) -> Array:
    np.copyto(values.view(np.int32), MISSING_FLOAT, where=np.isnan(values))
    return values


def _slice_plane(plane: Array, array: ZarrArray, sample_chunk: int) -> Array:
    """Return the bytes of `plane` in one sample chunk, padded to the chunk's shape."""
    row_bytes = int(np.prod(array.chunks[1:])) // 8
    part = plane.view(np.uint8)[:, sample_chunk * row_bytes : (sample_chunk + 1) * row_bytes]
    if part.shape == (array.chunks[0], row_bytes):
        return part.ravel()
    padded = np.zeros((array.chunks[0], row_bytes), np.uint8)
    padded[: part.shape[0], : part.shape[1]] = part
    return padded.ravel()


def _write_calls(arrays: dict[str, ZarrArray], chunk: int, calls: CallPlanes) -> list[list[int]]:
    genotypes, mask = arrays["call_genotype"], arrays["call_genotype_mask"]
    phased = arrays["call_genotype_phased"]
    signatures = []
    for sample_chunk in range(genotypes.grid[1]):
        low = _slice_plane(calls.low, genotypes, sample_chunk)
        negative = BitPlane(
            0 if calls.negative is None else _slice_plane(calls.negative, genotypes, sample_chunk)
        )
        planes = _build_allele_planes(low, negative, calls, genotypes, sample_chunk)
        file = genotypes.get_chunk_file((chunk, sample_chunk, 0))
        signatures.append(_write_with_signature(file, encode_planes(planes, len(low))))
        mask.get_chunk_file((chunk, sample_chunk, 0)).write(
            encode_planes([(negative, 1), (BitPlane(0), 7)], len(low))
        )
        phase = calls.phased
        plane = (
            255 * phase if isinstance(phase, bool) else _slice_plane(phase, phased, sample_chunk)
        )
        data = encode_planes([(BitPlane(plane), 1), (BitPlane(0), 7)], len(low) // calls.ploidy)
        phased.get_chunk_file((chunk, sample_chunk)).write(data)
    return signatures


def _build_allele_planes(
    low: Array, negative: BitPlane, calls: CallPlanes, array: ZarrArray, sample_chunk: int
) -> list[tuple[BitPlane, int]]:
    """Return the planes of a call_genotype chunk.

    ALT alleles after the first need additional bits.
    """
    high, unphased = calls.high, calls.phased is False
    n_bits, row_bits = 8 * array.dtype.itemsize, array.chunks[1] * array.chunks[2]
    row, bit, allele = high[high[:, 1] // row_bits == sample_chunk].T.astype(np.int64)
    n_planes = int(allele.max(initial=1)).bit_length()
    low = low.copy() if len(allele) else low  # it may be a view of the calls
    planes = [low, *(np.zeros_like(low) | negative.bits for _ in range(1, n_planes))]
    bit_offsets = row * row_bits + bit % row_bits
    for i, plane in enumerate(planes):
        flipped_bits = bit_offsets[(allele >> i) & 1 != (i == 0)]
        np.bitwise_xor.at(plane, flipped_bits >> 3, (1 << (flipped_bits & 7)).astype(np.uint8))
    return [
        *((BitPlane(plane, unphased=unphased), 1) for plane in planes),
        (negative, n_bits - n_planes),
    ]


def _write_strings(array: ZarrArray, chunk: int, lines: bytes, n_rows: int) -> None:
    chunk_rows, width = array.chunks[0], int(np.prod(array.chunks[1:]))
    out = np.zeros(len(lines) + 4 * chunk_rows * width + 8, np.uint8)
    separator = ord(",") if array.ndim == 2 else ord("\n")
    size = encode_strings(np.frombuffer(lines, np.uint8), separator, width, out)
    out[:4].view("<u4")[0] = chunk_rows * width
    data = ZSTD.encode(out[: size + 4 * width * (chunk_rows - n_rows)])
    array.get_chunk_file((chunk, 0)[: array.ndim]).write(data)


def _write_fixed_columns(
    layout: StoreLayout, chunk: int, parts: Sequence[VariantRecords]
) -> list[list[int]]:
    """Write the fixed columns, and return their rows of region_index."""
    contigs, filters = [], []
    for part in parts:
        flags = np.zeros((len(part.labels), len(layout.filters)), bool)
        for i, (_, names) in enumerate(part.labels):
            flags[i, [layout.filters[name] for name in parse_filter_names(names)]] = True
        filters.append(flags[part.label])
        contigs.append(np.array([layout.contigs[contig] for contig, _ in part.labels])[part.label])
    contig = np.concatenate(contigs)
    position, length, quality = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("position", "length", "quality")
    )
    ids = b"".join(part.ids for part in parts)
    starts = find_line_starts(ids)
    is_missing_id = (np.diff(starts) == 2) & (np.frombuffer(ids, np.uint8)[starts[:-1]] == ord("."))
    columns = {
        "variant_contig": contig,
        "variant_position": position,
        "variant_length": length,
        "variant_quality": _mark_missing(quality),
        "variant_filter": np.concatenate(filters),
        "variant_id_mask": is_missing_id,
    }
    for name, values in columns.items():
        layout.arrays[name].write(values, chunk)
    _write_strings(layout.arrays["variant_id"], chunk, ids, len(contig))
    alleles = b"".join(part.alleles for part in parts)
    _write_strings(layout.arrays["variant_allele"], chunk, alleles, len(contig))

    region_starts = np.flatnonzero(np.diff(contig, prepend=-1))
    end = np.minimum(position.astype(np.int64) + length - 1, np.iinfo(np.int32).max)
    regions = [
        np.full(len(region_starts), chunk),
        contig[region_starts],
        np.minimum.reduceat(position, region_starts),
        np.maximum.reduceat(position, region_starts),
        np.maximum.reduceat(end, region_starts),
        np.diff(region_starts, append=len(contig)),
    ]
    return np.column_stack(regions).tolist()


def finalize_store(
    directory: Location, layout: StoreLayout, header: GenotypeHeader, chunks: Sequence[ChunkSummary]
) -> None:
    """Write the arrays that have no variants dimension, and the metadata."""
    regions = np.array([row for chunk in chunks for row in chunk["regions"]]).reshape(-1, 6)
    dims, chunk_shape = ("region_index_values", "region_index_fields"), (len(regions) or 1, 6)
    index = ZarrArray(
        directory / "region_index", dims, regions.shape, chunk_shape, np.dtype(np.int32)
    )
    index.directory.make_directory()
    arrays = {**layout.arrays, "region_index": index}
    descriptions = {"PASS": "All filters passed"} | header.filters
    contents = {
        "sample_id": header.samples,
        "sample_family_id": header.families,
        "sample_sex": header.sexes,
        "contig_id": list(layout.contigs),
        "contig_length": [header.contigs.get(name) or -1 for name in layout.contigs],
        "filter_id": list(layout.filters),
        "filter_description": [descriptions.get(name, "") for name in layout.filters],
        "region_index": regions,
        CACHE_SIGNATURES: [chunk["stamps"] for chunk in chunks],
    }
    for name in contents.keys() & arrays.keys():
        arrays[name].write(np.array(contents[name], arrays[name].dtype).reshape(arrays[name].shape))

    cache_arrays = [
        arrays.pop(name)
        for name in (PACKED_CACHE, DOSAGE_CACHE, CACHE_SIGNATURES)
        if name in arrays
    ]
    genotypes = arrays["call_genotype"]
    write_identity(
        directory, arrays, cache_arrays, grid=[genotypes.shape[:2], genotypes.chunks[:2]]
    )
    attrs = {
        "vcf_zarr_version": "0.5",
        "source": f"daskgen-{__version__}",
        "vcf_meta_information": header.meta,
        **header.attrs,
    }
    write_group(directory, attrs, arrays.values())


def write_identity(
    directory: Location, names: Iterable[str], cache_arrays: Sequence[ZarrArray] = (), **attrs: Any
) -> None:
    """Write the daskgen subgroup: the store ID, and the arrays `names` that have every chunk."""
    identity = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex, "arrays": sorted(names)}
    (directory / SUBGROUP).make_directory()
    write_group(directory / SUBGROUP, identity | attrs, cache_arrays)
