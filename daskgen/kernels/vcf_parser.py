"""Parse VCF records into bit planes and columns."""

import math

import numpy as np

from daskgen.kernels.jit import inline, kernel
from daskgen.kernels.simd import (
    count_trailing_zeros,
    get_16_bits,
    get_32_bits,
    get_byte,
    get_word,
    match_alleles,
    match_bytes,
    popcount,
    set_16_bits,
    set_32_bits,
    set_byte,
)
from daskgen.typing import Array

MAX_ALLELES = 32767
MAX_POSITION = 2**31 - 1

# Parser statuses. From INVALID_COLUMNS on, the record at the returned offset is invalid.
DONE, BUFFER_FULL, NEEDS_PLOIDY, NEEDS_DOSAGES = range(4)
INVALID_COLUMNS, INVALID_POSITION, INVALID_ALLELES, INVALID_QUALITY, INVALID_FORMAT = range(4, 9)
(
    INVALID_GENOTYPE,
    INVALID_ALLELE_INDEX,
    INVALID_DOSAGE,
    TOO_FEW_SAMPLES,
    TOO_MANY_SAMPLES,
    UNEXPECTED_HEADER,
) = range(9, 15)

# Indices into `state`: the used size of each output, and counters.
ROWS, ID_BYTES, ALLELE_BYTES, LABEL_BYTES, LAST_LABEL, HIGH, DOSAGE_ROWS = range(7)
PHASED_CALLS, ANY_NEGATIVE, MAX_PLOIDY, SAMPLE, N_STATE = range(7, 12)
# The columns of `numbers`.
POSITION, LENGTH, N_ALLELES, NEW_LABEL, N_NUMBERS = range(5)

_TAB, _NEWLINE, _RETURN, _HASH, _PLUS, _COMMA, _MINUS, _DOT = b"\t\n\r#+,-."
_SLASH, _BAR, _COLON, _SEMICOLON, _ZERO, _E = b"/|:;0e"
_GT, _DS, _END, _INF, _NAN = (
    int.from_bytes(word, "little") for word in (b"GT", b"DS", b"END=", b"inf", b"nan")
)
_UNPHASED_CALL, _PHASED_CALL = (int.from_bytes(call, "little") for call in (b"0/0\t", b"0|0\t"))
_ALL_LANES = 0xFFFFFFFF
_UNPHASED_START, _PHASED_START, _ZERO_TEXT = (
    int.from_bytes(word, "little") for word in (b"0/0:", b"0|0:", b"0.000000")
)
_BYTE_ONES = 0x0101010101010101


@inline
def _find_column_end(text: Array, offset: int) -> int:
    while True:
        matches = match_bytes(text, offset, _TAB) | match_bytes(text, offset, _NEWLINE)
        if matches:
            return offset + count_trailing_zeros(matches)
        offset += 32


@inline
def _is_field_end(text: Array, offset: int) -> bool:
    byte = get_byte(text, offset)
    if byte == _RETURN:
        return get_byte(text, offset + 1) == _NEWLINE
    return (byte == _TAB) | (byte == _COLON) | (byte == _NEWLINE)


@inline
def _parse_integer(text: Array, offset: int) -> tuple[int, int]:
    """Parse the digits at `offset`, saturating below 10**18. Return the value and its end."""
    value = 0
    while 0 <= get_byte(text, offset) - _ZERO <= 9:
        value = 10 * min(value, 10**16) + get_byte(text, offset) - _ZERO
        offset += 1
    return value, offset


@kernel
def _parse_float(text: Array, start: int) -> tuple[float, int]:
    """Parse a float, or NaN for a dot. Return it and its end offset; `start` if invalid."""
    sign = get_byte(text, start)
    offset = start + ((sign == _MINUS) | (sign == _PLUS))
    word = (get_word(text, offset) | 0x202020) & 0xFFFFFF
    value, scale, n_digits = 0.0, 0, 0
    if word == _NAN:
        return math.nan, offset + 3
    if word == _INF:
        value, offset = (
            math.inf,
            offset + (8 if get_byte(text, offset + 3) | 0x20 == ord("i") else 3),
        )
        return -value if sign == _MINUS else value, offset
    in_fraction = 0
    while True:
        byte = get_byte(text, offset)
        if byte == _DOT and not in_fraction:
            in_fraction = 1
        elif 0 <= byte - _ZERO <= 9:
            value, scale, n_digits = 10 * value + (byte - _ZERO), scale + in_fraction, n_digits + 1
        else:
            break
        offset += 1
    if n_digits == 0:
        return math.nan, start + (sign == _DOT)
    if get_byte(text, offset) | 0x20 == _E:
        exponent_sign = get_byte(text, offset + 1)
        exponent, offset = _parse_integer(
            text, offset + 1 + ((exponent_sign == _MINUS) | (exponent_sign == _PLUS))
        )
        scale += exponent if exponent_sign == _MINUS else -exponent
    return (-value if sign == _MINUS else value) / 10.0**scale, offset


@inline
def _append_text(
    buffer: Array, buffer_size: int, text: Array, start: int, stop: int, terminator: int
) -> int:
    for i in range(stop - start):
        set_byte(buffer, buffer_size + i, get_byte(text, start + i))
    set_byte(buffer, buffer_size + stop - start, terminator)
    return buffer_size + stop - start + 1


@inline
def _set_bit(plane: Array, bit: int) -> None:
    set_byte(plane, bit >> 3, get_byte(plane, bit >> 3) | 1 << (bit & 7))


@inline
def _read_gt_only_calls(
    text: Array,
    offset: int,
    sample: int,
    stop_sample: int,
    is_phased: bool,
    planes: tuple[Array, ...],
) -> tuple[int, int]:
    """Read, 16 at a time, the calls before `stop_sample` of the form "0|1" or "./.".

    Returns the first sample not read, and the union of the missing alleles' bits.
    """
    low, negative, phased = planes
    reference_call = _PHASED_CALL if is_phased else _UNPHASED_CALL
    phase = 0xFFFF if is_phased else 0
    any_missing = 0
    while True:
        zeros, ones, dots = match_alleles(text, offset, reference_call)
        if sample & 15 == 0:
            while zeros | ones | dots == _ALL_LANES and sample + 16 <= stop_sample:
                set_32_bits(low, sample >> 2, ones | dots)
                set_16_bits(phased, sample >> 3, phase)
                if dots:
                    set_32_bits(negative, sample >> 2, dots)
                    any_missing = 1
                offset, sample = offset + 64, sample + 16
                zeros, ones, dots = match_alleles(text, offset, reference_call)
        lane, group = sample & 15, sample >> 4
        count = min(
            count_trailing_zeros(~(zeros | ones | dots)) >> 1, 16 - lane, stop_sample - sample
        )
        if count == 0:
            return sample, any_missing
        dots &= (1 << 2 * count) - 1
        ones &= (1 << 2 * count) - 1
        set_32_bits(low, 4 * group, get_32_bits(low, 4 * group) | (ones | dots) << 2 * lane)
        set_32_bits(negative, 4 * group, get_32_bits(negative, 4 * group) | dots << 2 * lane)
        new_phase = (phase & ((1 << count) - 1)) << lane
        set_16_bits(phased, 2 * group, get_16_bits(phased, 2 * group) | new_phase)
        any_missing |= dots
        offset, sample = offset + 4 * count, sample + count


@inline
def _parse_millionths(word: int, length: int) -> int:
    """Parse 1 to 8 bytes, a digit and optional decimals, as millionths; -1 if invalid."""
    digits = (word ^ _ZERO_TEXT) & ~(-256 << 8 * (length - 1))
    if digits & ~(15 * _BYTE_ONES - 0xF00) or (digits + 6 * _BYTE_ONES) & 16 * _BYTE_ONES:
        return -1
    digits = digits & ~0xFF | (digits & 0xFF) << 8
    digits = (10 * digits + (digits >> 8)) & 0x00FF00FF00FF00FF
    digits = (100 * digits + (digits >> 16)) & 0x0000FFFF0000FFFF
    return 10_000 * (digits & 0xFFFF) + (digits >> 32)


@kernel
def _read_multifield_calls(
    text: Array,
    offset: int,
    samples: tuple[int, int],
    is_phased: bool,
    field: int,
    planes: tuple[Array, ...],
    dosages: Array,
) -> tuple[int, int]:
    """Read a range of samples while they start like "0|1:", and any DS is short and unsigned.

    Returns the first sample not read, and its offset.
    """
    low, _, phased = planes
    expected = _PHASED_START if is_phased else _UNPHASED_START
    for sample in range(samples[0], samples[1]):
        alleles = get_32_bits(text, offset) ^ expected
        tabs = match_bytes(text, offset, _TAB)
        end = offset + count_trailing_zeros(tabs)
        if not tabs or match_bytes(text, offset, _NEWLINE):
            end = _find_column_end(text, offset)
        if alleles & ~0x10001 or get_byte(text, end) != _TAB:
            return sample, offset
        if field > 0:
            delimiters = match_bytes(text, offset, _COLON) | tabs
            for _key in range(field - 1):
                delimiters &= delimiters - 1
            field_start, field_stop = (
                count_trailing_zeros(delimiters) + 1,
                count_trailing_zeros(delimiters & (delimiters - 1)),
            )
            if not (
                0 < field_stop - field_start <= 8 and field_stop < 32 and offset + field_stop <= end
            ):
                return sample, offset
            value = _parse_millionths(
                get_word(text, offset + field_start), field_stop - field_start
            )
            if value < 0:
                return sample, offset
            dosages[0, np.uint64(sample)] = value / 1e6
        bits = (alleles | alleles >> 15) & 3
        set_byte(low, sample >> 2, get_byte(low, sample >> 2) | bits << 2 * (sample & 3))
        if is_phased:
            _set_bit(phased, sample)
        offset = end + 1
    return samples[1], offset


@kernel
def _read_dosages(text: Array, offset: int, field: int, dosages: Array, sample: int) -> bool:
    """Read a sample's DS into a row for each ALT. A list of another length is left missing."""
    while field:
        byte = get_byte(text, offset)
        if (byte == _TAB) | (byte == _NEWLINE):
            return True
        field -= byte == _COLON
        offset += 1
    count = 0
    while True:
        value, offset = _parse_float(text, offset)
        if count < len(dosages):
            dosages[count, sample] = value
        count += 1
        if get_byte(text, offset) != _COMMA:
            break
        offset += 1
    if count != len(dosages):
        for alt in range(len(dosages)):
            dosages[alt, sample] = math.nan
    return _is_field_end(text, offset)


@kernel
def read_numbers(text: Array, field: int, values: Array, counts: Array) -> int:
    """Read one field of each tab-separated column, truncated to the row length of `values`.

    Returns the length of the longest list, or -1 if a value is not a number.
    """
    offset, max_length = 0, 1
    for column in range(len(values)):
        n_fields_to_skip, count = field, 0
        while (
            n_fields_to_skip
            and get_byte(text, offset) != _TAB
            and get_byte(text, offset) != _NEWLINE
        ):
            n_fields_to_skip -= get_byte(text, offset) == _COLON
            offset += 1
        while True:
            value, offset = _parse_float(text, offset)
            if count < values.shape[1]:
                values[column, count] = value
            count += 1
            if get_byte(text, offset) != _COMMA:
                break
            offset += 1
        if not _is_field_end(text, offset):
            return -1
        counts[column], max_length = count, max(max_length, count)
        while get_byte(text, offset) != _TAB and get_byte(text, offset) != _NEWLINE:
            offset += 1
        offset += get_byte(text, offset) == _TAB
    return max_length


@kernel
def _read_calls(
    text: Array,
    offset: int,
    shape: tuple[int, int, int],
    layout: tuple[bool, bool, int],
    planes: tuple[Array, ...],
    high: Array,
    dosages: Array,
    state: Array,
) -> tuple[int, int]:
    """Read one record's sample columns. Returns a status, and the offset of the line's end."""
    n_samples, ploidy, n_alleles = shape
    has_genotype, only_genotype, dosage_field = layout
    low, negative, phased = planes
    is_gt_only = only_genotype and ploidy == 2
    is_multifield = has_genotype and not only_genotype and ploidy == 2
    is_multifield &= dosage_field < 0 or len(dosages) == 1
    is_phased = get_byte(text, offset + 1) == _BAR
    sample = 0
    while True:
        if is_gt_only and get_byte(text, offset + 3) == _TAB:
            next_sample, missing = _read_gt_only_calls(
                text, offset, sample, n_samples - 1, is_phased, planes
            )
            if next_sample > sample:
                state[ANY_NEGATIVE] |= missing
                state[MAX_PLOIDY] = 2
            offset, sample = offset + 4 * (next_sample - sample), next_sample
        elif is_multifield and get_byte(text, offset + 3) == _COLON:
            next_sample, offset = _read_multifield_calls(
                text, offset, (sample, n_samples - 1), is_phased, dosage_field, planes, dosages
            )
            if next_sample > sample:
                state[MAX_PLOIDY] = max(state[MAX_PLOIDY], 2)
            sample = next_sample
        state[SAMPLE] = sample
        start, bit = offset, sample * ploidy
        n_called = n_bars = 0
        if has_genotype:
            byte = get_byte(text, offset)
            offset += (byte == _BAR) | (byte == _SLASH)  # VCF 4.4 may mark the first allele's phase
            while True:
                if n_called == ploidy:
                    return NEEDS_PLOIDY, offset
                allele, end = _parse_integer(text, offset)
                if end == offset:
                    if get_byte(text, offset) != _DOT:
                        return INVALID_GENOTYPE, offset
                    _set_bit(negative, bit + n_called)
                    state[ANY_NEGATIVE] = 1
                    allele, end = 1, offset + 1
                elif allele >= n_alleles:
                    return INVALID_ALLELE_INDEX, offset
                elif allele > 1:
                    n_high = state[HIGH]
                    high[n_high, 0], high[n_high, 1] = state[ROWS], bit + n_called
                    high[n_high, 2], state[HIGH] = allele, n_high + 1
                if allele:
                    _set_bit(low, bit + n_called)
                n_called, offset = n_called + 1, end
                byte = get_byte(text, offset)
                if byte != _BAR and byte != _SLASH:
                    break
                is_phased = byte == _BAR
                n_bars, offset = n_bars + is_phased, offset + 1
            if not _is_field_end(text, offset):
                return INVALID_GENOTYPE, offset
            if n_bars and n_bars == n_called - 1:
                _set_bit(phased, sample)
        for slot in range(n_called, ploidy):
            _set_bit(negative, bit + slot)
            state[ANY_NEGATIVE] = 1
            if not has_genotype and slot < 2:
                _set_bit(low, bit + slot)
        state[MAX_PLOIDY] = max(state[MAX_PLOIDY], n_called if has_genotype else 2)
        if dosage_field >= 0 and not _read_dosages(text, start, dosage_field, dosages, sample):
            return INVALID_DOSAGE, offset
        if get_byte(text, offset) != _TAB:
            if only_genotype and get_byte(text, offset) == _COLON:
                return INVALID_GENOTYPE, offset
            offset = _find_column_end(text, offset)
        sample += 1
        if get_byte(text, offset) == _NEWLINE:
            state[SAMPLE] = sample
            return DONE if sample == n_samples else TOO_FEW_SAMPLES, offset
        offset += 1
        if sample == n_samples:  # a tab may trail the last column
            offset += get_byte(text, offset) == _RETURN
            return DONE if get_byte(text, offset) == _NEWLINE else TOO_MANY_SAMPLES, offset


@inline
def _read_format(text: Array, start: int, stop: int) -> tuple[int, int, int]:
    """Return the indices of GT and DS (-1 if absent), and the number of keys: 0 if one is empty."""
    genotype = dosage = -1
    n_keys = 0
    for offset in range(start, stop):
        if offset == start or get_byte(text, offset - 1) == _COLON:
            if _is_field_end(text, offset):
                return genotype, dosage, 0
            if _is_field_end(text, offset + 2):
                key = get_word(text, offset) & 0xFFFF
                genotype = n_keys if key == _GT and genotype < 0 else genotype
                dosage = n_keys if key == _DS else dosage
            n_keys += 1
    return genotype, dosage, n_keys


@inline
def _count_alleles(text: Array, ref: int, alt: int, stop: int) -> int:
    """Count the alleles in REF and ALT; zero if one is empty or REF is a list."""
    count = 1
    for offset in range(ref, stop):
        if get_byte(text, offset) == _COMMA:
            if offset <= alt or offset == stop - 1 or get_byte(text, offset + 1) == _COMMA:
                return 0
            count += 1
    return count if stop == alt + 1 and get_byte(text, alt) == _DOT else count + 1


@inline
def _parse_info_end(text: Array, start: int, stop: int) -> int:
    for base in range(start, stop, 32):
        matches = match_bytes(text, base, ord("E"))
        while matches:
            offset = base + count_trailing_zeros(matches)
            starts_key = offset == start or get_byte(text, offset - 1) == _SEMICOLON
            if offset < stop and starts_key and get_32_bits(text, offset) == _END:
                return _parse_integer(text, offset + 4)[0]
            matches &= matches - 1
    return -1


@kernel
def parse_records(
    text: Array,
    offset: int,
    stop: int,
    n_samples: int,
    ploidy: int,
    planes: tuple[Array, ...],
    text_buffers: tuple[Array, ...],
    numbers: Array,
    quality: Array,
    high: Array,
    dosages: Array,
    columns: Array,
    state: Array,
) -> tuple[int, int]:
    """Append the records in text[offset:stop], which ends with a newline, to zeroed outputs.

    `planes` and `high` are the calls' bit planes and their allele indices above 1. `text_buffers`
    take lines of text: IDs, alleles, and CHROM with FILTER wherever either changes. `columns` is
    scratch for ten offsets. Returns a status, and the offset of the first record not read.
    """
    ids, alleles, labels = text_buffers
    low, negative, phased = planes
    while offset < stop:
        end = offset
        while (get_byte(text, end) == _RETURN) | (get_byte(text, end) == _TAB):
            end += 1
        if get_byte(text, end) == _NEWLINE:
            offset = end + 1
            continue
        if get_byte(text, offset) == _HASH:
            return UNEXPECTED_HEADER, offset
        columns[0] = offset
        for column in range(9 if n_samples else 8):
            end = _find_column_end(text, columns[column])
            if column < 7 and (end == columns[column] or get_byte(text, end) == _NEWLINE):
                return INVALID_COLUMNS, offset
            if n_samples and get_byte(text, end) == _NEWLINE:
                state[SAMPLE] = 0
                return TOO_FEW_SAMPLES, offset
            columns[column + 1] = end + 1

        position, digits_end = _parse_integer(text, columns[1])
        if digits_end != columns[2] - 1 or position > MAX_POSITION:
            return INVALID_POSITION, offset
        n_alleles = _count_alleles(text, columns[3], columns[4], columns[5] - 1)
        if not 0 < n_alleles <= MAX_ALLELES:
            return INVALID_ALLELES, offset
        score, digits_end = _parse_float(text, columns[5])
        if digits_end != columns[6] - 1:
            return INVALID_QUALITY, offset

        row, first_dosage = state[ROWS], state[DOSAGE_ROWS]
        last_dosage = first_dosage + max(n_alleles - 1, 1)
        text_bytes = max(state[ID_BYTES], state[ALLELE_BYTES], state[LABEL_BYTES])
        if (
            row == len(numbers)
            or text_bytes + columns[7] - offset > len(ids)
            or state[HIGH] + n_samples * ploidy > len(high)
            or 0 < len(dosages) < last_dosage
        ):
            return BUFFER_FULL, offset

        if n_samples:
            genotype, dosage, n_keys = _read_format(text, columns[8], columns[9] - 1)
            if genotype > 0 or n_keys == 0:
                return INVALID_FORMAT, offset
            if dosage >= 0 and len(dosages) == 0:
                return NEEDS_DOSAGES, offset
            status, end = _read_calls(
                text,
                columns[9],
                (n_samples, ploidy, max(n_alleles, 2)),  # valid files call allele 1 if ALT is "."
                (genotype == 0, genotype == 0 and n_keys == 1, dosage),
                (low[row], negative[row], phased[row]),
                high,
                dosages[first_dosage:last_dosage],
                state,
            )
            if status != DONE:
                return status, offset
            n_phased = 0
            for word in range(0, phased.shape[1], 4):
                n_phased += popcount(get_32_bits(phased, row * phased.shape[1] + word))
            state[PHASED_CALLS] += n_phased
        elif get_byte(text, end) != _NEWLINE:
            end = _find_column_end(text, end + 1)  # FORMAT may stand without samples
            if get_byte(text, end) != _NEWLINE:
                return TOO_MANY_SAMPLES, offset

        end_position = _parse_info_end(text, columns[7], columns[8] - 1)
        has_valid_end = position <= end_position <= MAX_POSITION
        numbers[row, POSITION], numbers[row, N_ALLELES], quality[row] = position, n_alleles, score
        numbers[row, LENGTH] = (
            end_position - position + 1 if has_valid_end else columns[4] - columns[3] - 1
        )
        state[ID_BYTES] = _append_text(
            ids, state[ID_BYTES], text, columns[2], columns[3] - 1, _NEWLINE
        )
        buffer_size = _append_text(
            alleles, state[ALLELE_BYTES], text, columns[3], columns[4] - 1, _COMMA
        )
        if n_alleles == 1:
            set_byte(alleles, buffer_size - 1, _NEWLINE)
        else:
            buffer_size = _append_text(
                alleles, buffer_size, text, columns[4], columns[5] - 1, _NEWLINE
            )
        state[ALLELE_BYTES] = buffer_size

        start, previous_start = state[LABEL_BYTES], state[LAST_LABEL]
        buffer_size = _append_text(labels, start, text, offset, columns[1] - 1, _TAB)
        buffer_size = _append_text(labels, buffer_size, text, columns[6], columns[7] - 1, _NEWLINE)
        is_new_label = buffer_size - start != start - previous_start
        for i in range(0 if is_new_label else buffer_size - start):
            is_new_label |= get_byte(labels, start + i) != get_byte(labels, previous_start + i)
        if is_new_label:
            state[LAST_LABEL], state[LABEL_BYTES] = start, buffer_size
        numbers[row, NEW_LABEL] = is_new_label

        state[ROWS], state[DOSAGE_ROWS] = row + 1, last_dosage
        offset = end + 1
    return DONE, offset
