"""Parse selected INFO and FORMAT fields from VCF records."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from daskgen.errors import DaskgenError
from daskgen.io.fields import VcfField, concatenate_padded, get_missing_and_fill
from daskgen.io.formats.vcf_text import CorruptTextError
from daskgen.kernels.vcf_parser import read_numbers
from daskgen.typing import Array

_ALWAYS_STORED = {"GT", "DS", "FORMAT/GT", "FORMAT/DS"}
_RESERVED_KEYS = "allele|contig|filter|id|id_mask|length|position|quality|genotype(_mask|_phased)?"
_VALID_KEY = re.compile(rf"(?!({_RESERVED_KEYS})$)[\w.+()-]+")
_PADDING = b"\n" + bytes(16)  # the kernel reads ahead


def select_fields(names: str | Iterable[str], declared: Sequence[VcfField]) -> tuple[VcfField, ...]:
    """Resolve `names` among the `declared` fields.

    An unqualified name matches both INFO and FORMAT.
    """
    selected: dict[str, VcfField] = {}
    for name in [names] if isinstance(names, str) else names:
        name = re.sub("^FMT/", "FORMAT/", str(name))
        matches = [field for field in declared if name in (field.key, str(field))]
        if not matches and name not in _ALWAYS_STORED:
            declared_names = ", ".join(dict.fromkeys(map(str, declared))) or "none"
            raise DaskgenError(
                f"The input has no field {name!r}. Its header declares: {declared_names}."
            )
        for field in matches:
            if not _VALID_KEY.fullmatch(field.key):
                raise DaskgenError(f"{field} cannot be stored: its key is reserved or invalid.")
            if str(field) not in _ALWAYS_STORED:
                selected.setdefault(str(field), field)
    return tuple(selected.values())


class FieldReader:
    """Accumulates the field values of records, with one row per ALT allele if `split`."""

    def __init__(self, fields: Sequence[VcfField], n_samples: int, split: bool) -> None:
        self.n_samples, self.split = n_samples, split
        self._rows: dict[VcfField, list[Array]] = {field: [] for field in fields}

    def add_lines(self, text: bytes) -> None:
        """Add VCF records whose fixed columns have been validated."""
        for line in filter(bytes.strip, text.split(b"\n")):
            contig, position, _, _, alt, _, _, *remaining_columns = line.rstrip(b"\r\t").split(
                b"\t", 9
            )
            self.add_record(contig + b":" + position, alt, *remaining_columns)

    def add_record(
        self, name: bytes, alt: bytes, info: bytes = b"", keys: bytes = b"", calls: bytes = b""
    ) -> None:
        n_alleles = alt.count(b",") + 2
        for field, rows in self._rows.items():
            try:
                values, counts = self._parse_field(field, info, keys.split(b":"), calls)
                max_values = {"1": 1, "A": n_alleles - 1, "R": n_alleles}.get(field.number)
                if max_values and values.shape[1] > max_values:
                    raise ValueError(f"has more values than Number={field.number} allows")
            except ValueError as error:
                record = repr(name[:80].decode(errors="replace"))[1:-1]
                raise CorruptTextError(f"in record {record}, {field} {error}") from None
            is_split = self.split and n_alleles > 2
            split_values = (
                _split_by_alt(values, counts, field.number, n_alleles) if is_split else values[None]
            )
            rows.append(split_values if field.per_call else split_values[:, 0])

    def _parse_field(
        self, field: VcfField, info: bytes, keys: list[bytes], calls: bytes
    ) -> tuple[Array, Array]:
        key = field.key.encode()
        if field.per_call:
            if key not in keys or self.n_samples == 0:
                missing = get_missing_and_fill(field.dtype)[0]
                return np.tile(missing, (self.n_samples, 1)), np.ones(self.n_samples, int)
            if not field.dtype.hasobject:
                return _parse_numbers(calls, keys.index(key), self.n_samples, field)
            key_index = keys.index(key)
            return _parse_strings(
                [
                    b"".join(call.split(b":")[key_index : key_index + 1])
                    for call in calls.split(b"\t")
                ],
                field,
            )
        match = re.search(rb"(?:^|;)%b(?:=([^;]*)|;|$)" % re.escape(key), info)
        if field.type == "Flag":
            return np.array([[bool(match)]]), np.ones(1, int)
        cell = (match and match[1]) or b"."
        return (
            _parse_strings([cell], field)
            if field.dtype.hasobject
            else _parse_numbers(cell, 0, 1, field)
        )

    def pop_arrays(self) -> dict[str, Array]:
        """Return and clear the accumulated values, by array name."""
        arrays = {field.array_name: concatenate_padded(rows) for field, rows in self._rows.items()}
        self._rows = {field: [] for field in self._rows}
        return arrays


def _parse_numbers(
    columns: bytes, key_index: int, n_rows: int, field: VcfField
) -> tuple[Array, Array]:
    text, counts = np.frombuffer(columns + _PADDING, np.uint8), np.empty(n_rows, np.int64)
    width, max_length = 0, 1
    while max_length > width:
        numbers = np.full((n_rows, width := max_length), np.nan)
        max_length = read_numbers(text, key_index, numbers, counts)
    is_missing = np.isnan(numbers)
    numbers[is_missing] = 0
    with np.errstate(invalid="ignore", over="ignore"):
        values = numbers.astype(field.dtype)
    if max_length < 0 or (field.type == "Integer" and (values != numbers).any()):
        raise ValueError(f"has a value that is not of Type={field.type}")
    missing, fill = get_missing_and_fill(field.dtype)
    values[is_missing], values[np.arange(width) >= counts[:, None]] = missing, fill
    return values, counts


def _parse_strings(cells: list[bytes], field: VcfField) -> tuple[Array, Array]:
    texts = (cell.decode(errors="replace") or "." for cell in cells)
    lists = [text.split(",") if field.list_dim else [text] for text in texts]
    counts = np.array([len(items) for items in lists])
    width = int(counts.max())
    return np.array([items + [""] * (width - len(items)) for items in lists], object), counts


def _split_by_alt(values: Array, counts: Array, number: str, n_alleles: int) -> Array:
    """Select the values for REF and each ALT allele in turn.

    A list of the wrong length becomes missing.
    """
    alt = np.arange(1, n_alleles)
    ref, het = 0 * alt, alt * (alt + 1) // 2
    indices_by_length = {
        "A": {n_alleles - 1: [alt - 1]},
        "R": {n_alleles: [ref, alt]},
        "G": {n_alleles: [ref, alt], n_alleles * (n_alleles + 1) // 2: [ref, het, het + alt]},
    }.get(number)
    if indices_by_length is None:
        return np.broadcast_to(values, (len(alt), *values.shape))
    split_values = np.empty(
        (len(alt), len(values), max(map(len, indices_by_length.values()))), values.dtype
    )
    split_values[..., :1], split_values[..., 1:] = get_missing_and_fill(values.dtype)
    for length, indices in indices_by_length.items():
        if (has_length := counts == length).any():
            split_values[:, has_length, : len(indices)] = values[has_length][
                :, np.array(indices)
            ].transpose(2, 0, 1)
    return split_values
