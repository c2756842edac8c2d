"""The fast path for writing diploid VCF records. `text.format_records` handles all others."""

import numpy as np

from daskgen.kernels.jit import inline, kernel
from daskgen.kernels.simd import get_byte, set_16_bits, set_32_bits, set_byte
from daskgen.typing import Array

_TAB, _NEWLINE, _DOT, _ZERO, _SLASH, _BAR, _COLON = b"\t\n.0/|:"
_DECIMAL_SCALE = 10_000  # four decimals
_DIGITS = np.arange(_DECIMAL_SCALE)[:, None] // [1000, 100, 10, 1] % 10
_FRACTION = (_DIGITS + _ZERO).astype(np.uint8).view("<u4").ravel()
_FRACTION_BYTES = ((_DIGITS > 0) * [2, 3, 4, 5]).max(axis=1).astype(np.uint8)  # with the point


@inline
def _format_call(calls: Array, phased: Array, call: int) -> int:
    """Return a tab and the call as a word. A missing allele (byte 255) wraps to a dot."""
    first, second = get_byte(calls, 2 * call), get_byte(calls, 2 * call + 1)
    first, second = (first + _ZERO - (first >> 7)) & 255, (second + _ZERO - (second >> 7)) & 255
    return _TAB | first << 8 | (_BAR if get_byte(phased, call) else _SLASH) << 16 | second << 24


@kernel
def format_diploid_records(
    sites: Array, calls: Array, phased: Array, values: Array, out: Array
) -> int:
    """Write each line of `sites`, then its calls, whose int8 alleles run from -1 to 9.

    `values` has a number for each call, or no columns. Returns the number of bytes, or -1 at a
    number that is not NaN or a digit with up to four decimals.
    """
    offset = source = 0
    n_samples = calls.shape[1]
    for row in range(len(calls)):
        while get_byte(sites, source) != _NEWLINE:
            set_byte(out, offset, get_byte(sites, source))
            offset, source = offset + 1, source + 1
        source, start = source + 1, row * n_samples
        if values.shape[1] == 0:
            for sample in range(n_samples):
                set_32_bits(out, offset + 4 * sample, _format_call(calls, phased, start + sample))
            offset += 4 * n_samples
        for sample in range(values.shape[1]):
            set_32_bits(out, offset, _format_call(calls, phased, start + sample))
            scaled = np.float64(values[row, sample]) * _DECIMAL_SCALE
            if np.isnan(scaled):
                set_16_bits(out, offset + 4, _COLON | _DOT << 8)
                offset += 6
                continue
            rounded = np.rint(scaled)
            # Within this tolerance, the six significant digits are those of the rounded value.
            if not (abs(scaled - rounded) <= 2e-7 * rounded and rounded < 10 * _DECIMAL_SCALE):
                return -1
            integer_part, fraction = divmod(np.uint32(rounded), np.uint32(_DECIMAL_SCALE))
            set_32_bits(
                out, offset + 4, _COLON | (_ZERO + np.int64(integer_part)) << 8 | _DOT << 16
            )
            set_32_bits(out, offset + 7, np.int64(_FRACTION[fraction]))
            offset += 6 + _FRACTION_BYTES[fraction]
        set_byte(out, offset, _NEWLINE)
        offset += 1
    return offset
