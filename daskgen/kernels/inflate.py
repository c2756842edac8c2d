"""Decompression of consecutive BGZF blocks (RFC 1951; SAM specification, section 4.1).

Genotype text is nearly all long matches, many at a distance of one call (four bytes). These are
written 64 bytes at a time, and the GIL is acquired once per sequence of blocks.
"""

import numpy as np

from daskgen.kernels.jit import inline, kernel
from daskgen.kernels.simd import (
    copy_64_bytes,
    fill_64_bytes,
    get_32_bits,
    get_byte,
    get_word,
    set_byte,
)
from daskgen.typing import Array

MAX_BLOCK_BYTES = 65536
PADDING_BYTES = 1024  # bytes that may be read past the input's end, or written past the text's
SCRATCH_SHAPE = (3, 1536)

# A Huffman code's scratch row: a lookup table on its first bits, then the data for longer codes.
_TABLE_BITS = 9
_COUNTS, _STARTS, _SORTED, _LENGTHS = 512, 528, 560, 1024
_MAX_BITS = 15

# A table entry is value << 16 | the code's length << 12 | type | that length plus the extra bits.
# Zero means that the code is not in the table.
_LITERAL, _MATCH, _END = 1 << 8, 1 << 9, 1 << 10


def _build_match_entries(base_value: int, extra_bits: list[int]) -> list[int]:
    values = base_value + np.cumsum([0] + [1 << bits for bits in extra_bits[:-1]])
    return [int(v) << 16 | _MATCH | bits for v, bits in zip(values, extra_bits, strict=True)]


_LITERALS = [byte << 16 | _LITERAL for byte in range(256)]
_MATCH_LENGTHS = [
    *_build_match_entries(3, [max(0, i // 4 - 1) for i in range(28)]),
    258 << 16 | _MATCH,
]
_LITERAL_ENTRIES = np.array([*_LITERALS, _END, *_MATCH_LENGTHS, 0, 0], np.int32)
_DISTANCE_ENTRIES = np.array(
    [*_build_match_entries(1, [max(0, i // 2 - 1) for i in range(30)]), 0, 0], np.int32
)
_LENGTH_ORDER = np.array([16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15])
_FIXED_LENGTHS = np.repeat([8, 9, 7, 8, 5], [144, 112, 24, 8, 32])
_BIT_REVERSAL = np.array([int(f"{i:09b}"[::-1], 2) for i in range(1 << _TABLE_BITS)], np.int32)


@inline
def _peek_bits(data: Array, bit: int) -> int:
    """Return at least 57 bits of the stream, starting at `bit`."""
    return get_word(data, bit >> 3) >> (bit & 7)


@kernel
def _build_huffman_table(lengths: Array, symbol_entries: Array, code: Array) -> bool:
    """Fill a scratch row from the symbols' code `lengths`; False if they are oversubscribed."""
    for i in range(_MAX_BITS + 1):
        code[_COUNTS + i] = 0
    for length in lengths:
        if length:
            code[_COUNTS + length] += 1
    n_free_codes, start = 1, 0
    for length in range(1, _MAX_BITS + 1):
        n_free_codes = 2 * n_free_codes - code[_COUNTS + length]
        if n_free_codes < 0:
            return False
        code[_STARTS + length] = start
        start += code[_COUNTS + length]
    for symbol, length in enumerate(lengths):
        if length:
            entry = symbol_entries[symbol] + (length << 12 | length)
            code[np.uint32(_SORTED + code[_STARTS + length])] = entry
            code[_STARTS + length] += 1

    code[0] = word = index = 0
    for length in range(1, _TABLE_BITS + 1):
        half = 1 << (length - 1)
        for i in range(0, half, 16):  # a longer table repeats the shorter one
            copy_64_bytes(code, 4 * i, 4 * (half + i))
        word <<= 1
        for _ in range(code[_COUNTS + length]):
            slot = _BIT_REVERSAL[np.uint32(word << (_TABLE_BITS - length))]
            code[np.uint32(slot)] = code[np.uint32(_SORTED + index)]
            word += 1
            index += 1
    return True


@inline
def _look_up_symbol(code: Array, bits: int) -> int:
    """Return the entry of the first symbol in `bits`; zero if its code is long or invalid."""
    return get_32_bits(code, 4 * (bits & ((1 << _TABLE_BITS) - 1)))


@kernel
def _search_symbol(code: Array, bits: int) -> int:
    """Decode as `_look_up_symbol` does, for a code of any length."""
    rank = index = 0
    for length in range(1, _MAX_BITS + 1):
        rank = 2 * rank + ((bits >> (length - 1)) & 1)
        count = code[_COUNTS + length]
        if rank < count:
            return get_32_bits(code, 4 * (_SORTED + index + rank))
        rank -= count
        index += count
    return 0


@inline
def _decode_value(entry: int, bits: int) -> int:
    """Return the value of `entry` plus its extra bits."""
    return (entry >> 16) + ((bits & ((1 << (entry & 63)) - 1)) >> ((entry >> 12) & 15))


@kernel
def _read_huffman_tables(data: Array, bit: int, is_dynamic: bool, scratch: Array) -> int:
    """Build a deflate block's two Huffman tables. Return the next bit offset, or -1 if invalid."""
    lengths = scratch[2, _LENGTHS:]
    n_literals, n_distances = 288, 32
    if is_dynamic:
        bits = _peek_bits(data, bit)
        n_literals, n_distances = 257 + (bits & 31), 1 + ((bits >> 5) & 31)
        n_code_lengths = 4 + ((bits >> 10) & 15)
        bit += 14
        for i in range(19):
            lengths[_LENGTH_ORDER[i]] = (
                _peek_bits(data, bit + 3 * i) & 7 if i < n_code_lengths else 0
            )
        bit += 3 * n_code_lengths
        length_code = scratch[2]
        if not _build_huffman_table(lengths[:19], _LITERAL_ENTRIES, length_code):
            return -1
        i = 0
        while i < n_literals + n_distances:
            bits = _peek_bits(data, bit)
            entry = _look_up_symbol(length_code, bits)
            symbol = entry >> 16
            if entry == 0 or (symbol == 16 and i == 0):
                return -1
            bit += entry & 15
            if symbol < 16:
                lengths[np.uint32(i)] = symbol
                i += 1
                continue
            n_extra_bits = 2 if symbol == 16 else 3 if symbol == 17 else 7
            repeat = (11 if symbol == 18 else 3) + (
                (bits >> (entry & 15)) & ((1 << n_extra_bits) - 1)
            )
            value = lengths[i - 1] if symbol == 16 else 0
            for j in range(0, repeat, 16):
                fill_64_bytes(lengths, 4 * (i + j), value)
            bit += n_extra_bits
            i += repeat
    else:
        for i in range(n_literals + n_distances):
            lengths[i] = _FIXED_LENGTHS[i]
    distances = lengths[n_literals : n_literals + n_distances]
    if not _build_huffman_table(lengths[:n_literals], _LITERAL_ENTRIES, scratch[0]):
        return -1
    return bit if _build_huffman_table(distances, _DISTANCE_ENTRIES, scratch[1]) else -1


@inline
def _copy_match(text: Array, offset: int, distance: int, length: int) -> None:
    """Copy an LZ77 match. Up to 320 bytes from `offset` are overwritten."""
    if distance == 4:
        call = get_32_bits(text, offset - 4)
        for i in range(0, 320, 64):
            fill_64_bytes(text, offset + i, call)
        return
    stop = offset + length
    while True:  # a short period doubles until a vector fits in it
        copy_64_bytes(text, offset - distance, offset)
        offset += min(distance, 64)
        if offset >= stop:
            return
        distance <<= distance < 64


@kernel
def _inflate_stream(
    data: Array, start: int, stop: int, text: Array, text_start: int, text_stop: int, scratch: Array
) -> bool:
    """Inflate data[start:stop] into exactly text[text_start:text_stop]."""
    bit, last_bit, offset = 8 * start, 8 * stop, text_start
    literals, distances = scratch[0], scratch[1]
    is_final = False
    while not is_final:
        header = _peek_bits(data, bit)
        is_final, block_type = header & 1 == 1, (header >> 1) & 3
        if bit > last_bit or block_type == 3:
            return False
        if block_type == 0:
            source = ((bit + 10) >> 3) + 4
            size = get_32_bits(data, source - 4) & 0xFFFF
            if source + size > stop or offset + size > text_stop:
                return False
            for i in range(size):
                set_byte(text, offset + i, get_byte(data, source + i))
            bit, offset = 8 * (source + size), offset + size
            continue
        bit = _read_huffman_tables(data, bit + 3, block_type == 2, scratch)
        if bit < 0:
            return False
        # A match takes at most 48 bits, so the next look-up need not wait for the next peek.
        entry = _look_up_symbol(literals, _peek_bits(data, bit))
        while True:
            if bit > last_bit or offset > text_stop:
                return False
            bits = _peek_bits(data, bit)
            if entry & _MATCH:
                length, length_bits = _decode_value(entry, bits), entry & 63
                bits >>= length_bits
                entry = _look_up_symbol(distances, bits)
                if entry == 0:
                    entry = _search_symbol(distances, bits)
                distance, distance_bits = _decode_value(entry, bits), entry & 63
                if not entry & _MATCH or distance > offset - text_start:
                    return False
                entry = _look_up_symbol(literals, bits >> distance_bits)
                _copy_match(text, offset, distance, length)
                bit, offset = bit + length_bits + distance_bits, offset + length
            elif entry & _LITERAL:
                set_byte(text, offset, entry >> 16)
                bit, offset = bit + (entry & 63), offset + 1
                entry = _look_up_symbol(literals, bits >> (entry & 63))
            elif entry & _END:
                bit += entry & 63
                break
            else:
                entry = _search_symbol(literals, bits)
                if not entry & (_MATCH | _LITERAL | _END):
                    return False
    return offset == text_stop


@inline
def _multiply_polynomials(a: int, b: int) -> int:
    """Multiply two polynomials modulo the CRC-32 polynomial."""
    product = 0
    for i in range(32):
        product ^= b & -((a >> (31 - i)) & 1)
        b = (b >> 1) ^ (0xEDB88320 & -(b & 1))
    return product


@inline
def _compute_crc_shift(size: int) -> int:
    """Compute the factor that advances a CRC by `size` bytes."""
    factor, square = 1 << 31, 1 << 23
    while size:
        if size & 1:
            factor = _multiply_polynomials(factor, square)
        square = _multiply_polynomials(square, square)
        size >>= 1
    return factor


@inline
def _read_block_size(data: Array, offset: int, size: int) -> int:
    """Return the size of the block at `offset`; 0 if it ends past `size`, -1 if invalid."""
    if offset + 18 > size:
        return 0
    if get_32_bits(data, offset) != 0x04088B1F:
        return -1
    body = offset + 12 + (get_32_bits(data, offset + 10) & 0xFFFF)
    if body > size:
        return 0
    field = offset + 12
    while field + 6 <= body:
        if get_32_bits(data, field) == 0x00024342:  # "BC", two bytes long
            length = (get_32_bits(data, field + 4) & 0xFFFF) + 1
            return -1 if offset + length < body + 8 else length if offset + length <= size else 0
        field += 4 + (get_32_bits(data, field) >> 16)
    return -1


@kernel
def find_block(data: Array, size: int) -> int:
    """Return the offset of the first complete block, or -1. A false match fails its checksum."""
    for offset in range(size):
        if _read_block_size(data, offset, size) > 0:
            return offset
    return -1


@kernel
def inflate_blocks(
    data: Array,
    offset: int,
    stop: int,
    size: int,
    text: Array,
    text_size: int,
    capacity: int,
    scratch: Array,
) -> tuple[int, int, int, bool]:
    """Append to `text`, up to `capacity`, the complete blocks that start in data[offset:stop].

    Returns the next block's offset, the text's length, the expected CRC-32 of the new text, and
    whether it stopped at a corrupt block.
    """
    crc, factor, factor_size = 0, 1 << 31, 0
    while offset < stop and text_size < capacity:
        length = _read_block_size(data, offset, size)
        if length <= 0:
            return offset, text_size, crc, length < 0
        body = offset + 12 + (get_32_bits(data, offset + 10) & 0xFFFF)
        trailer = offset + length - 8
        n_bytes = get_32_bits(data, trailer + 4)
        if n_bytes > MAX_BLOCK_BYTES or not _inflate_stream(
            data, body, trailer, text, text_size, text_size + n_bytes, scratch
        ):
            return offset, text_size, crc, True
        if n_bytes != factor_size:
            factor, factor_size = _compute_crc_shift(n_bytes), n_bytes
        crc = _multiply_polynomials(crc, factor) ^ get_32_bits(data, trailer)
        offset, text_size = offset + length, text_size + n_bytes
    return offset, text_size, crc, False
