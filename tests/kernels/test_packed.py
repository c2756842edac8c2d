import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from daskgen.io.store.packing import concatenate_samples, pack_calls
from daskgen.io.tables.tsv import StringColumn, format_rows
from daskgen.kernels.gram import FactoredWeights
from daskgen.kernels.packed import SampleSelector, count_codes, unpack_codes
from reference import compute_dosages, make_random_calls

seeds, widths = st.integers(0, 1000), st.integers(1, 200)


@given(seeds, widths)
def test_pack_calls_preserves_alt_counts(seed, n_samples):
    calls = make_random_calls(20, n_samples, seed)
    calls[calls == 1] = 1 + seed % 3
    packed, expected = pack_calls(calls), np.nan_to_num(compute_dosages(calls).T, nan=3)
    np.testing.assert_array_equal(
        unpack_codes(packed, np.tile(range(4), (20, 1)), n_samples), expected
    )
    counts = (expected[..., None] == np.arange(4)).sum(axis=1)
    np.testing.assert_array_equal(count_codes(packed, n_samples), counts)


@given(seeds, widths, st.floats(0, 1))
def test_sample_subset_matches_packed_subset(seed, n_samples, fraction):
    calls = make_random_calls(5, n_samples, seed)
    keep = np.random.default_rng(seed).random(n_samples) <= fraction
    np.testing.assert_array_equal(
        SampleSelector(keep)(pack_calls(calls)), pack_calls(calls[:, keep])
    )


@given(seeds, st.lists(widths, min_size=1, max_size=4))
def test_join_samples_matches_packed_concatenation(seed, sizes):
    calls = make_random_calls(5, sum(sizes), seed)
    parts = [pack_calls(part) for part in np.split(calls, np.cumsum(sizes)[:-1], axis=1)]
    np.testing.assert_array_equal(concatenate_samples(parts, sizes), pack_calls(calls))


def test_weights_rounding_error_is_below_1e_6():
    weights = np.r_[np.exp(np.random.default_rng(0).uniform(-20, 20, 200_000)), 2, 2 - 1e-15]
    quantized = FactoredWeights.from_weights(weights)
    assert abs(quantized.rounded / weights - 1).max() < 9e-7 and len(quantized.rows) < 1.1 * len(
        weights
    )
    assert quantized.factors.max() < 2**15 and quantized.factors.prod(axis=1).max() < 2**22


def test_format_rows_floats_match_printf():
    rng = np.random.default_rng(0)
    values = rng.normal(size=20_000) * 10.0 ** rng.integers(-290, 300, 20_000)
    values[::2] = rng.normal(size=10_000) * 10.0 ** rng.integers(-6, 8, 10_000)
    values = np.r_[values, 0, 1, 0.5, 100, 1e6, 999_999.7, 1e-4, 9.9999999e-5, 1e-5, 1e300]
    values = np.r_[values, 10 ** rng.uniform(-323, -285, 300), 5e-324]
    assert format_rows([values]).decode().split() == [f"{value:.6g}" for value in values]


def test_format_rows_all_lengths_across_blocks_match_python():
    rng, count = np.random.default_rng(0), 12_000
    powers = 10 ** np.arange(16)
    integers = np.r_[powers - 1, powers, 10**17, (10 ** rng.uniform(0, 15, count - 33)).astype(int)]
    tens = 10.0 ** np.arange(-300, 309)
    floats = np.r_[tens, np.nextafter(tens, 0), tens * 0.9999996, 1.7e308]
    floats = np.r_[floats, rng.normal(size=count) * 10 ** rng.uniform(-6, 8, count)][:count]
    strings = ["x" * size for size in rng.integers(0, 40, count)]
    expected = "".join(
        f"{a}\t{b:.6g}\t{c}\n" for a, b, c in zip(integers, floats, strings, strict=True)
    )
    assert format_rows([integers, floats, StringColumn.from_strings(strings)]).decode() == expected


def test_format_rows_mixed_types_and_missing_values():
    columns = [
        StringColumn.from_strings(["é", "", "x y"]),
        np.array([0, -7, 2**40]),
        np.array([np.nan, -np.inf, 2]),
    ]
    columns.append(StringColumn.from_strings(["no", "yes"], np.array([1, 1, 0])))
    expected = "é\t0\tNA\tyes\n\t-7\t-Inf\tyes\nx y\t1099511627776\t2\tno\n"
    assert format_rows(columns).decode() == expected
