"""Products of packed columns against those of unpacked columns."""

import numpy as np
import pytest

from daskgen.kernels.packed import pack_bits
from daskgen.prediction.columns import DenseColumns, PackedColumns, WeightedGramCache


def build_columns(n_samples):
    rng = np.random.default_rng(n_samples)
    codes = rng.choice(4, (19, n_samples), p=[0.5, 0.25, 0.15, 0.1])
    packed = pack_bits(np.stack([codes & 1, codes >> 1], axis=-1).reshape(len(codes), -1) > 0)
    values = rng.normal(size=(19, 1)) + rng.normal(size=(19, 1)) * np.arange(4)
    values[:, 3] = rng.normal(size=19)
    dense = rng.normal(size=(2, n_samples))
    unpacked = np.vstack([dense, np.take_along_axis(values, codes, axis=1)])
    return PackedColumns(dense, packed, values), unpacked, rng


@pytest.mark.parametrize("n_samples", [5, 64, 97, 3111, 17_001])
def test_packed_products_match_numpy(n_samples):
    packed, x, rng = build_columns(n_samples)
    factors, vectors = rng.normal(size=(2, len(x))), rng.random((2, n_samples))
    weights, gram = vectors[0], x @ x.T
    for columns in (packed, packed.to_dense()):
        np.testing.assert_allclose(columns.combine_columns(factors), factors @ x, atol=1e-10)
        np.testing.assert_allclose(columns.compute_dot_products(vectors), vectors @ x.T, atol=1e-9)
        np.testing.assert_allclose(columns.compute_weighted_squares(weights), x**2 @ weights)
        for n_first in (2, 7, len(x)):
            actual = columns.compute_weighted_products(weights, n_first)
            np.testing.assert_allclose(actual, x * weights @ x[:n_first].T, atol=1e-9)
    for n_cached in (0, 2, 9):
        actual = packed.extend_gram(gram[:n_cached, :n_cached])
        np.testing.assert_allclose(actual, gram, atol=1e-9)


def test_weighted_gram_cache_is_reused_only_within_tolerance():
    packed, x, rng = build_columns(200)
    first, second = rng.random((2, 200))
    perturbed = first + 0.01 * second
    for cache in (WeightedGramCache(packed), WeightedGramCache(DenseColumns(x))):
        for weights, tolerance, indices, effective_weights in [
            (first, 0, [0, 1, 5], first),
            (perturbed, 0.05, [1, 3, 5, 20], first * perturbed.sum() / first.sum()),
            (perturbed, 0, [0, 1, 3], perturbed),
            (second, 0.05, [0, 1, 3], second),
        ]:
            actual = cache.compute_gram(weights, np.array(indices), tolerance)
            np.testing.assert_allclose(actual, x[indices] * effective_weights @ x[indices].T)
