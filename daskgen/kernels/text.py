"""Bulk text encoding: Zarr's strings, tab-separated tables, and VCF calls."""

import math

import numpy as np
from numba import types

from daskgen.kernels.jit import inline, kernel
from daskgen.kernels.simd import (
    I1,
    I64,
    count_trailing_zeros,
    define_intrinsic,
    emit_store,
    get_32_bits,
    get_byte,
    get_word,
    match_bytes,
    set_32_bits,
    set_byte,
    shift_right,
)
from daskgen.typing import Array

_TAB, _NEWLINE, _MINUS, _DOT, _ZERO, _E, _PLUS = b"\t\n-.0e+"
_SLASH, _BAR, _COLON, _COMMA = b"/|:,"
_POWERS = np.r_[10.0 ** np.arange(-300, 309), np.inf]
_SIGNIFICANT_DIGITS = 6
_ZEROS = int.from_bytes(b"00000000", "little")
_ZERO_DOT = int.from_bytes(b"0.000000", "little")
MAX_NUMBER_BYTES = 20
PADDING_BYTES = 32  # text is copied in words, which can overrun its end by this much

# How `format_table` writes a column.
TEXT, INTEGER, FLOAT = range(3)

_set_word = define_intrinsic(types.void, emit_store)
_get_float_bits = define_intrinsic(types.int64, lambda builder, value: builder.bitcast(value, I64))
_count_leading_zeros = define_intrinsic(
    types.int64, lambda builder, word: builder.ctlz(word, I1(0))
)


@kernel
def encode_strings(lines: Array, separator: int, width: int, out: Array) -> int:
    """Write lines of separated items as `vlen-utf8`, each padded to `width` items.

    `out` is zeroed. Its first four bytes, the item count, are left to the caller.
    """
    start, offset, n_items = 4, 8, 0
    for byte in lines:
        if (byte == _NEWLINE) | (byte == separator):
            set_32_bits(out, start, offset - start - 4)
            n_items += 1
            if byte == _NEWLINE:
                offset, n_items = offset + 4 * (width - n_items), 0
            start, offset = offset, offset + 4
        else:
            set_byte(out, offset, byte)
            offset += 1
    return start


@kernel
def decode_strings(encoded: Array, count: int, out: Array) -> int:
    """Write `count` items of `vlen-utf8` as lines, an empty item as a dot.

    `out` must be as long as `encoded`.

    Returns the bytes written, or -1 if `encoded` is truncated.
    """
    source, offset = 4, 0
    for _ in range(count):
        if source + 4 > len(encoded):
            return -1
        size, source = get_32_bits(encoded, source), source + 4
        if source + size > len(encoded):
            return -1
        if size <= 8 and source + 8 <= len(encoded):
            _set_word(out, offset, get_word(encoded, source) if size else _DOT)
        else:
            set_byte(out, offset, _DOT)
            for i in range(size):
                set_byte(out, offset + i, get_byte(encoded, source + i))
        source, offset = source + size, offset + max(size, 1) + 1
        set_byte(out, offset - 1, _NEWLINE)
    return offset


@kernel
def skip_strings(encoded: Array, source: int, count: int) -> int:
    """Return the offset after `count` items of `vlen-utf8` from `source`; -1 if truncated."""
    for _ in range(count):
        if source + 4 > len(encoded):
            return -1
        source += 4 + get_32_bits(encoded, source)
    return source if source <= len(encoded) else -1


@inline
def _split_eight_digits(value: int) -> int:
    """Return the digits of a `value` below 1e8, one per byte, the first in the lowest byte."""
    high = (value * 109951163) >> 40  # each product and shift is a division
    word = high | (value - 10_000 * high) << 32
    high = ((word * 10486) >> 20) & 0x7F0000007F
    word = high | (word - 100 * high) << 16
    high = ((word * 103) >> 10) & 0x000F000F000F000F
    return high | (word - 10 * high) << 8


@inline
def _write_short_integer(out: Array, offset: int, value: int) -> int:
    digits = _split_eight_digits(value)
    n_leading_zeros = count_trailing_zeros(digits | 1 << 56) >> 3
    _set_word(out, offset, (digits | _ZEROS) >> 8 * n_leading_zeros)
    return offset + 8 - n_leading_zeros


@inline
def _write_integer(out: Array, offset: int, value: int) -> int:
    if value < 10**8:
        return _write_short_integer(out, offset, value)
    unit = 10**8 if value < 10**16 else 10**16
    offset = _write_short_integer(out, offset, value // unit)
    while unit > 1:
        value, unit = value % unit, unit // 10**8
        _set_word(out, offset, _split_eight_digits(value // unit) | _ZEROS)
        offset += 8
    return offset


@inline
def _write_float(out: Array, offset: int, value: float) -> int:
    """Write a positive, finite value as "%.6g" does."""
    is_tiny = value < 1e-290  # subnormal, or nearly
    value *= 1e100 if is_tiny else 1.0
    exponent = (((_get_float_bits(value) >> 52) - 1023) * 78913) >> 18  # log10(2) in 18 bits
    exponent += value >= _POWERS[np.uint64(301 + exponent)]
    half = exponent >> 1
    scaled = value * _POWERS[np.uint64(300 - half)] * _POWERS[np.uint64(305 + half - exponent)]
    rounded, exponent = int(scaled + 0.5), exponent - 100 * is_tiny
    if rounded >= 10**_SIGNIFICANT_DIGITS:
        rounded, exponent = 10 ** (_SIGNIFICANT_DIGITS - 1), exponent + 1
    digits = _split_eight_digits(rounded) >> 8 * (8 - _SIGNIFICANT_DIGITS)
    # without final zeros
    count, digits = 8 - (_count_leading_zeros(digits | 1) >> 3), digits | _ZEROS
    is_scientific = not -4 <= exponent < _SIGNIFICANT_DIGITS
    n_integer_digits = 1 if is_scientific else exponent + 1
    if n_integer_digits <= 0:
        _set_word(out, offset, _ZERO_DOT)
        _set_word(out, offset + 2 - n_integer_digits, digits)
        return offset + 2 - n_integer_digits + count
    _set_word(out, offset, digits)
    _set_word(out, offset + n_integer_digits, shift_right(digits, 8 * n_integer_digits) << 8 | _DOT)
    offset += count + 1 if count > n_integer_digits else n_integer_digits
    if is_scientific:
        set_32_bits(out, offset, _E | (_MINUS if exponent < 0 else _PLUS) << 8 | _ZERO << 16)
        offset = _write_short_integer(out, offset + 2 + (abs(exponent) < 10), abs(exponent))
    return offset


@kernel
def format_table(column_types: Array, cells: Array, text: Array, out: Array) -> int:
    """Write the rows of `cells` (columns x rows), NaN as NA. Return the number of bytes.

    A text cell holds an offset into `text`, where a newline ends its value. `text` and `out` need
    `PADDING_BYTES` of padding.
    """
    offset = 0
    for row in range(cells.shape[1]):
        for column, column_type in enumerate(column_types):
            value = cells[column, row]
            set_byte(out, offset, _MINUS)
            offset, value = offset + (value < 0), abs(value)
            if column_type == TEXT:
                source, size = int(value), 8
                while size == 8:
                    size = count_trailing_zeros(match_bytes(text, source, _NEWLINE) | 1 << 8)
                    _set_word(out, offset, get_word(text, source))
                    offset, source = offset + size, source + size
            elif not value < math.inf:
                set_32_bits(out, offset, 0x666E49 if value > 0 else 0x414E)  # "Inf", "NA"
                offset += 3 if value > 0 else 2
            elif column_type == INTEGER or value == 0:
                offset = _write_integer(out, offset, int(value))
            else:
                offset = _write_float(out, offset, value)
            set_byte(out, offset, _TAB)
            offset += 1
        set_byte(out, offset - 1, _NEWLINE)
    return offset


@kernel
def format_records(
    sites: Array, calls: Array, phased: Array, values: Array, edges: Array, out: Array
) -> int:
    """Write VCF records: each line of `sites`, then its calls. Returns the number of bytes.

    A call's field i is `values[row, sample, edges[i] : edges[i + 1]]`, in which NaN is missing
    and minus infinity is padding.
    """
    offset = source = 0
    for row in range(len(calls)):
        while get_byte(sites, source) != _NEWLINE:
            set_byte(out, offset, get_byte(sites, source))
            offset, source = offset + 1, source + 1
        source += 1
        for sample in range(calls.shape[1]):
            separator = _BAR if phased[row, sample] else _SLASH
            for slot in range(calls.shape[2]):
                allele = calls[row, sample, slot]
                if slot and allele == -2:
                    break
                set_byte(out, offset, separator if slot else _TAB)
                set_byte(out, offset + 1, _DOT if allele < 0 else _ZERO + allele)
                offset = offset + 2 if allele < 10 else _write_integer(out, offset + 1, allele)
            for field in range(len(edges) - 1):
                for i in range(edges[field], edges[field + 1]):
                    value, is_first = values[row, sample, i], i == edges[field]
                    if value == -math.inf and not is_first:
                        break
                    set_byte(out, offset, _COLON if is_first else _COMMA)
                    offset += 1
                    if not abs(value) < math.inf:
                        set_byte(out, offset, _DOT)
                        offset += 1
                        continue
                    if value < 0:
                        set_byte(out, offset, _MINUS)
                        offset, value = offset + 1, -value
                    if value < 2**31 and value == int(value):
                        offset = _write_integer(out, offset, int(value))
                    else:
                        offset = _write_float(out, offset, value)
        set_byte(out, offset, _NEWLINE)
        offset += 1
    return offset
