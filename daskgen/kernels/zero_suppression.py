"""Compression of a bit plane by omitting its zero words, which rare variants make common."""

import numpy as np

from daskgen.batching import ceil_div
from daskgen.kernels.jit import kernel
from daskgen.typing import Array


def compress_plane(plane: Array) -> Array:
    """Return bit masks of the nonzero words of `plane`, followed by those words."""
    out = np.empty(plane.size + _count_masks(plane), np.int64)
    return out[: _compress_words(plane.ravel(), _count_masks(plane), out)]


def decompress_plane(compressed: Array, plane: Array) -> None:
    """Fill the contiguous `plane` from the output of `compress_plane`."""
    _decompress_words(np.append(compressed, 0), _count_masks(plane), plane.ravel())


def _count_masks(plane: Array) -> int:
    return ceil_div(plane.size, 64)


@kernel
def _compress_words(words: Array, n_masks: int, out: Array) -> int:
    offset = n_masks
    for group in range(n_masks):
        mask = np.int64(0)
        for i in range(min(64, len(words) - 64 * group)):
            word = out[np.uint64(offset)] = words[np.uint64(64 * group + i)]
            mask |= np.int64(word != 0) << i
            offset += word != 0
        out[group] = mask
    return offset


@kernel
def _decompress_words(compressed: Array, n_masks: int, words: Array) -> None:
    offset = n_masks
    for group in range(n_masks):
        mask = compressed[group]
        for i in range(min(64, len(words) - 64 * group)):
            is_nonzero = (mask >> i) & 1
            words[np.uint64(64 * group + i)] = compressed[np.uint64(offset)] & -is_nonzero
            offset += is_nonzero
