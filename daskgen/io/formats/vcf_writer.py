"""Format variants as VCF text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from daskgen.io.fields import FILL_FLOAT, VcfField, join_alt_alleles
from daskgen.io.formats.vcf_header import FIXED_COLUMNS
from daskgen.kernels.text import format_records
from daskgen.kernels.vcf_writer import format_diploid_records
from daskgen.typing import Array

_NUMBER_BYTES = 14
_ESCAPES = str.maketrans({c: f"%{ord(c):02X}" for c in ";=\t\r\n"})


@dataclass(frozen=True)
class VcfWriter:
    """Formats arrays that have VCF Zarr names, with strings as `str` objects."""

    contigs: dict[str, int | None]  # lengths
    filters: dict[str, str]  # descriptions
    fields: tuple[VcfField, ...]

    def format_header(self, samples: Sequence[str], source: str) -> bytes:
        lines = ["##fileformat=VCFv4.2", f"##source={source}"]
        for name, length in self.contigs.items():
            lines.append(f"##contig=<ID={name}{f',length={length}' if length else ''}>")
        for name, description in self.filters.items():
            lines.append(f"##FILTER=<ID={name},Description={_quote_description(description)}>")
        fixed_fields = (
            VcfField("INFO", "END", "1", "Integer", "Last position"),
            VcfField("FORMAT", "GT", "1", "String", "Genotype"),
        )
        for field in {str(field): field for field in (*fixed_fields, *self.fields)}.values():
            lines.append(
                f"##{field.category}=<ID={field.key},Number={field.number},Type={field.type},"
                f"Description={_quote_description(field.description)}>"
            )
        return "\n".join([*lines, "\t".join([*FIXED_COLUMNS, *samples]), ""]).encode()

    def format_batch(self, arrays: Mapping[str, Array]) -> bytes:
        calls = np.ascontiguousarray(arrays["call_genotype"])
        phased = arrays.get("call_genotype_phased", np.zeros(calls.shape[:2], bool))
        phased = np.ascontiguousarray(phased, bool)
        format_values = [
            _get_format_values(field, arrays) for field in self.fields if field.per_call
        ]
        field_offsets = np.cumsum([0, *(part.shape[2] for part in format_values)])
        sites, max_allele = np.frombuffer(self._format_sites(arrays), np.uint8), calls.max()
        size = (
            calls.size * (1 + len(str(max_allele)))
            + phased.size * field_offsets[-1] * _NUMBER_BYTES
        )
        out = np.empty(len(sites) + size + 32, np.uint8)
        is_simple_diploid = calls.shape[2] == 2 and max_allele < 10 and calls.min() >= -1
        if (
            is_simple_diploid
            and field_offsets[-1] < 2
            and all(part.dtype == np.float32 for part in format_values)
        ):
            values = format_values[0] if format_values else np.empty((len(calls), 0), np.float32)
            values = np.ascontiguousarray(values.reshape(len(calls), -1))
            alleles = calls.astype(np.int8, copy=False)
            if (size := format_diploid_records(sites, alleles, phased, values, out)) >= 0:
                return out[:size].tobytes()
        numbers = np.dstack([np.empty((*phased.shape, 0)), *map(_to_floats, format_values)])
        return out[: format_records(sites, calls, phased, numbers, field_offsets, out)].tobytes()

    def _format_sites(self, arrays: Mapping[str, Array]) -> bytes:
        position, alleles = arrays["variant_position"], arrays["variant_allele"]
        n_variants, refs = len(position), alleles[:, 0].tolist()
        numbers = _to_floats(arrays.get("variant_quality", np.full(n_variants, np.nan)))
        unique_qualities, codes = np.unique(numbers, return_inverse=True)
        quality = np.array([*map(_format_number, unique_qualities.tolist())], object)[codes]
        flags = arrays.get("variant_filter", np.zeros((n_variants, 0), bool)).T
        filters = [
            np.array(["", name], object)[has_filter.astype(np.intp)]
            for name, has_filter in zip(self.filters, flags, strict=False)
        ]
        info = [
            _format_info(info_field, arrays[info_field.array_name])
            for info_field in self.fields
            if not info_field.per_call
        ]
        if "variant_length" in arrays and "variant_END" not in arrays:
            length, ends = arrays["variant_length"], [""] * n_variants
            for row in np.flatnonzero(length != np.fromiter(map(len, refs), int)):
                ends[row] = f"END={int(position[row]) + int(length[row]) - 1}"
            info.append(ends)
        format_keys = ":".join(["GT", *(field.key for field in self.fields if field.per_call)])
        columns = (
            np.array(list(self.contigs), object)[arrays["variant_contig"]].tolist(),
            map(str, position.tolist()),
            [name or "." for name in arrays["variant_id"].tolist()],
            refs,
            [alt or "." for alt in join_alt_alleles(alleles).tolist()],
            quality.tolist(),
            _join_entries([column.tolist() for column in filters], n_variants),
            _join_entries(info, n_variants),
            [format_keys + "\n"] * n_variants,
        )
        return "".join(map("\t".join, zip(*columns, strict=True))).encode()


def _join_entries(columns: list[list[str]], n_rows: int) -> list[str]:
    """Join each row's entries with semicolons; a row without entries is "."."""
    columns = [column for column in columns if any(column)] or [[""] * n_rows]
    if len(columns) == 1:
        return [entry or "." for entry in columns[0]]
    return [";".join(filter(None, row)) or "." for row in zip(*columns, strict=True)]


def _get_format_values(field: VcfField, arrays: Mapping[str, Array]) -> Array:
    """Return a FORMAT field as variants x samples x values."""
    values = arrays[field.array_name]
    if field.key == "DS" and values.ndim == 2:  # a sum over ALTs is not VCF's DS
        is_sum = (arrays["variant_allele"][:, 2:] != "").any(axis=1)
        values = np.where(is_sum[:, None], np.nan, _to_floats(values)) if is_sum.any() else values
    return values.reshape(*values.shape[:2], -1)


def _quote_description(description: str) -> str:
    return '"' + " ".join(description.replace("\\", "").replace('"', "'").split()) + '"'


def _to_floats(values: Array) -> Array:
    """Convert `values` to float64, with NaN for missing and -inf for padding."""
    with np.errstate(invalid="ignore"):  # the stored NaNs are signaling NaNs
        numbers = values.astype(np.float64)
    if values.dtype.kind == "i":
        numbers[values == -1], numbers[values == -2] = np.nan, -np.inf
    elif values.dtype == np.float32:
        numbers[values.view(np.int32) == FILL_FLOAT] = -np.inf
    return numbers


def _format_number(value: float) -> str:
    if value != value:
        return "."
    return str(int(value)) if abs(value) < 2**31 and value.is_integer() else f"{value:.7g}"


def _format_info(field: VcfField, values: Array) -> list[str]:
    """Return each variant's INFO entry for `field`, or "" if it has no value."""
    if field.type == "Flag":
        return [field.key * flag for flag in values.tolist()]
    values = values.reshape(len(values), -1)
    if field.dtype.hasobject:
        cells = (",".join(filter(None, row)).translate(_ESCAPES) for row in values.tolist())
    else:
        rows = _to_floats(values).tolist()
        cells = (",".join(_format_number(x) for x in row if x != -np.inf) for row in rows)
    return [f"{field.key}={cell}" if cell.strip(".,") else "" for cell in cells]
