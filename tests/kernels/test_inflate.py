import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskgen.kernels import inflate


def make_bgzf_block(text, level=6, strategy=zlib.Z_DEFAULT_STRATEGY, memory_level=8):
    compressor = zlib.compressobj(level, wbits=-15, memLevel=memory_level, strategy=strategy)
    body = compressor.compress(text) + compressor.flush()
    header = bytes.fromhex("1f8b08040000000000ff060042430200") + struct.pack("<H", len(body) + 25)
    return header + body + struct.pack("<II", zlib.crc32(text), len(text))


def inflate_data(data, capacity=1 << 19):
    padded = np.frombuffer(bytearray(data) + bytes(inflate.PADDING_BYTES), np.uint8)
    text = np.full(capacity + inflate.MAX_BLOCK_BYTES + 2 * inflate.PADDING_BYTES, 255, np.uint8)
    scratch = np.zeros(inflate.SCRATCH_SHAPE, np.int32)
    _, size, crc, is_corrupt = inflate.inflate_blocks(
        padded, 0, len(data), len(data), text, 0, capacity, scratch
    )
    assert (text[-inflate.PADDING_BYTES :] == 255).all()
    return text[:size].tobytes(), crc, is_corrupt


repeats = st.lists(st.tuples(st.binary(max_size=90), st.integers(1, 200)), max_size=12).map(
    lambda parts: b"".join(part * count for part, count in parts)[:60_000]
)
strategies = st.sampled_from(
    [zlib.Z_DEFAULT_STRATEGY, zlib.Z_FIXED, zlib.Z_RLE, zlib.Z_HUFFMAN_ONLY]
)


@given(st.lists(repeats, max_size=4), st.integers(0, 9), strategies, st.integers(1, 9))
def test_inflate_zlib_output_round_trips(texts, level, strategy, memory_level):
    expected = b"".join(texts)
    data = b"".join(make_bgzf_block(text, level, strategy, memory_level) for text in texts)
    assert inflate_data(data) == (expected, zlib.crc32(expected), False)


@pytest.mark.parametrize("period", [1, 2, 3, 4, 5, 8, 31, 63, 64, 65, 257, 300, 32_000])
@pytest.mark.slow
def test_inflate_any_match_distance_round_trips(period):
    text = (np.random.default_rng(period).bytes(period) * 65_000)[:65_000]
    assert inflate_data(make_bgzf_block(text))[0] == text


def test_inflate_codes_longer_than_table_round_trip():
    text = np.random.default_rng(0).geometric(0.4, 60_000).astype(np.uint8).tobytes()
    assert inflate_data(make_bgzf_block(text, strategy=zlib.Z_HUFFMAN_ONLY))[0] == text


def test_inflate_corruption_is_detected():
    rng = np.random.default_rng(0)
    text = b"".join(rng.choice([b"0|0\t", b"0|1\t", b"1|1\t"], 5000, p=[0.9, 0.08, 0.02]))
    data = make_bgzf_block(text)
    for _ in range(3000):
        corrupt = bytearray(data)
        corrupt[rng.integers(len(data))] ^= 1 << rng.integers(8)
        result, crc, is_corrupt = inflate_data(corrupt, capacity=1)
        assert is_corrupt or result in (b"", text) or zlib.crc32(result) != crc
