"""Intermediate files of parsed records, kept until their row offsets in the store are known."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, NotRequired, TypedDict

import deflate
import numpy as np
from numcodecs import LZ4

from daskgen.errors import InvalidInputError
from daskgen.io.calls import CallPlanes
from daskgen.io.location import Location, MissingFileError
from daskgen.io.records import VariantRecords
from daskgen.kernels.dosages import (
    SCALES,
    dequantize_dosages,
    find_lossless_scales,
    quantize_dosages,
)
from daskgen.kernels.zero_suppression import compress_plane, decompress_plane
from daskgen.typing import Array

PARTITION_FORMAT = 2  # a job resumes only from files of the same version
_CODEC = LZ4(acceleration=8)
_FIELD_PREFIX = "field:"
_PLANE_NAMES = ("low", "negative")

RecordPartition = Callable[[], Iterable[VariantRecords]]


@dataclass(frozen=True)
class DeferredCallsPartition:
    """A partition whose calls are readable by row index, so its intermediate file omits them."""

    read_sites: RecordPartition  # diploid, at most biallelic records without samples
    read_calls: Callable[[range], CallPlanes]

    def __call__(self) -> Iterable[VariantRecords]:
        return self.read_sites()


class PartitionSummary(TypedDict):
    """The metadata of a partition file that the store writer needs."""

    n_rows: int
    index: int  # byte offset of the segment index
    labels: list[tuple[str, str]]
    max_ploidy: int
    max_alleles: int
    has_dosages: bool
    dosage_scales: list[int]  # scales at which the dosages are exact in 16 bits
    n_multiallelic: int  # records, before any split
    field_widths: NotRequired[dict[str, int]]  # the longest list of each array


def _compress_array(name: str, array: Array, scales: list[int]) -> tuple[Any, int]:
    """Return the compressed bytes, and the scale of dosages that are exact in 16 bits (or 0)."""
    if name in _PLANE_NAMES:
        return compress_plane(array).view(np.uint8), 0
    if name == "dosages" and scales:
        quantized = quantize_dosages(array, scales[0])
        if np.array_equal(
            dequantize_dosages(quantized, scales[0]).view(np.int32), array.view(np.int32)
        ):
            return _CODEC.encode(quantized), scales[0]
    return _CODEC.encode(array), 0


def _decompress_array(
    name: str, data: memoryview, shape: list[int], dtype: str, scale: int
) -> Array:
    array = np.empty(shape, np.uint16 if scale else dtype)
    if array.size and name in _PLANE_NAMES:
        decompress_plane(np.frombuffer(data, np.int64), array)
    elif array.size:
        _CODEC.decode(data, array)
    return dequantize_dosages(array, scale) if scale else array


def _serialize_records(records: VariantRecords, scales: list[int]) -> bytes:
    """Serialize `records` as a JSON line followed by the compressed arrays that it describes."""
    values = {
        record_field.name: getattr(part, record_field.name)
        for part in (records.calls, records)
        for record_field in fields(part)
    }
    del values["calls"], values["fields"]
    for name, field_values in records.fields.items():
        values[_FIELD_PREFIX + name] = (
            [field_values.shape, field_values.tolist()]
            if field_values.dtype.hasobject
            else field_values
        )
    blobs = []
    for name, value in values.items():
        if isinstance(value, bytes | np.ndarray):
            array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
            array = np.ascontiguousarray(array)
            blob, scale = _compress_array(name, array, scales) if array.size else (b"", 0)
            dtype = None if isinstance(value, bytes) else array.dtype.str
            values[name] = {"dtype": dtype, "shape": array.shape, "size": len(blob), "scale": scale}
            blobs.append(blob)
    return b"".join([json.dumps(values).encode(), b"\n", *blobs])


def _deserialize_records(data: bytes) -> VariantRecords:
    offset = data.index(b"\n") + 1
    values: dict[str, Any] = json.loads(data[:offset])
    for name, value in values.items():
        if isinstance(value, dict):
            blob = memoryview(data)[offset : (offset := offset + value["size"])]
            array = _decompress_array(
                name, blob, value["shape"], value["dtype"] or "u1", value["scale"]
            )
            values[name] = array if value["dtype"] else array.tobytes()
    values["labels"] = [tuple(label) for label in values["labels"]]
    values["fields"] = {
        name.removeprefix(_FIELD_PREFIX): (
            np.array(value[1], object).reshape(value[0]) if isinstance(value, list) else value
        )
        for name in list(values)
        if name.startswith(_FIELD_PREFIX) and (value := values.pop(name)) is not None
    }
    return VariantRecords(
        CallPlanes(
            **{call_field.name: values.pop(call_field.name) for call_field in fields(CallPlanes)}
        ),
        **values,
    )


def write_partition(
    file: Location, segments: Iterable[VariantRecords], split: bool
) -> PartitionSummary:
    """Write a reader's `segments` to `file`, splitting multi-allelic records if `split`."""
    summary = PartitionSummary(
        n_rows=0,
        index=0,
        labels=[],
        max_ploidy=0,
        max_alleles=2,
        has_dosages=False,
        dosage_scales=list(SCALES),
        n_multiallelic=0,
    )
    labels: dict[tuple[str, str], None] = {}
    widths = summary["field_widths"] = {}
    starts = [(0, 0)]  # each segment's first row and byte
    with file.open_write() as stream:
        for records in segments:
            rows = records.split_alts() if split else records.sum_alt_dosages()
            summary["max_ploidy"] = max(summary["max_ploidy"], rows.max_ploidy)
            summary["max_alleles"] = int(rows.n_alleles.max(initial=summary["max_alleles"]))
            if rows.dosages is not None:
                summary["has_dosages"] = True
                summary["dosage_scales"] = find_lossless_scales(
                    rows.dosages, summary["dosage_scales"]
                )
            data = _serialize_records(rows, summary["dosage_scales"])
            summary["n_rows"] += len(rows)
            summary["index"] += stream.write(data) + stream.write(_compute_checksum(data))
            starts.append((summary["n_rows"], summary["index"]))
            summary["n_multiallelic"] += int((records.n_alleles > 2).sum())
            for name, field_values in rows.fields.items():
                widths[name] = max(widths.get(name, 1), field_values.shape[-1])
            labels |= dict.fromkeys(rows.labels)
        data = json.dumps(starts).encode()
        stream.write(data + _compute_checksum(data))
    summary["labels"] = list(labels)
    return summary


def read_partition(file: Location, index_offset: int, rows: range) -> Iterator[VariantRecords]:
    """Yield the `rows` of a partition file, one segment at a time."""
    for (first_row, start), (end_row, stop) in pairwise(
        json.loads(_read_verified(file, index_offset, None)[:-4])
    ):
        if first_row < rows.stop and end_row > rows.start:
            segment = _deserialize_records(_read_verified(file, start, stop))
            yield segment.slice(max(rows.start - first_row, 0), min(rows.stop, end_row) - first_row)


def _compute_checksum(data: bytes | memoryview) -> bytes:
    return deflate.crc32(data).to_bytes(4)


def _read_verified(file: Location, start: int, stop: int | None) -> bytes:
    """Read a byte range and verify its CRC-32. The result includes the four checksum bytes."""
    with suppress(MissingFileError):
        data = file.read(start, stop)
        if _compute_checksum(memoryview(data)[:-4]) == data[-4:]:
            return data
    raise InvalidInputError(f"The intermediate file {file} is corrupt. Run the command again.")
