import os
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import svds

import daskgen as dg
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.engine.sources import resolve_source
from reference import compute_dosages, encode_calls, impute_means, make_dataset, make_random_calls

CODINGS = [
    {},
    {"center": False},
    {"scale": True, "min_maf": 0.01},
    {"model": "carrier"},
    {"model": "recessive", "scale": True},
]


def assert_close(actual, expected, tolerance):
    assert abs(actual - expected).max() <= tolerance * abs(expected).max()


def assert_operations_match(matrix, x):
    rng = np.random.default_rng(0)
    right, left = rng.normal(size=(x.shape[1], 3)), rng.normal(size=(len(x), 11))
    assert_close(matrix @ right, x @ right, 1e-11)
    assert_close(matrix.T @ left, x.T @ left, 1e-11)
    assert_close(matrix.gram_times(left), x @ (x.T @ left), 1e-11)
    assert_close(matrix.gram(), x @ x.T, 1e-6)


@pytest.mark.parametrize("options", CODINGS)
def test_operations_match_numpy(calls, backend, options):
    assert_operations_match(
        dg.GenotypeMatrix(make_dataset(calls), dg.Coding(**options)), encode_calls(calls, **options)
    )


@pytest.mark.parametrize("options", CODINGS[1:3])
@pytest.mark.slow
def test_operations_across_chunks_and_tiles_match_numpy(
    calls, backend, options, small_chunks, ingest_calls
):
    matrix, x = (
        dg.GenotypeMatrix(ingest_calls(calls), dg.Coding(**options)),
        encode_calls(calls, **options),
    )
    assert_operations_match(matrix, x)
    assert_close(matrix.gram(slice(5, 140), slice(100, None, 2)), x[5:140] @ x[100::2].T, 1e-6)


@given(st.integers(0, 99), st.integers(1, 70), st.integers(2, 600), st.sampled_from(CODINGS))
@pytest.mark.slow
def test_fast_kernels_any_shape_match_numpy(seed, n_variants, n_samples, options):
    calls = make_random_calls(n_variants, n_samples, seed)
    calls[0] = np.arange(2 * n_samples).reshape(-1, 2) % 7 > 1  # so that something varies
    with dask.config.set({"daskgen.kernels": "fast"}):
        matrix = dg.GenotypeMatrix(make_dataset(calls), dg.Coding(**options))
        assert_operations_match(matrix, encode_calls(calls, **options))


@pytest.mark.parametrize("shape", [(9000, 40), (40, 70_000)])
def test_integer_sums_do_not_overflow(shape):
    calls = np.ones((*shape, 2), np.int8)
    calls[:, ::8] = 0
    calls[0, 1] = 0
    x, ones = compute_dosages(calls), np.ones(max(shape))
    with dask.config.set({"daskgen.kernels": "fast"}):
        matrix = dg.GenotypeMatrix(make_dataset(calls))
        np.testing.assert_allclose(matrix @ ones[: shape[0]], x.sum(axis=1), atol=1e-8)
        np.testing.assert_allclose(matrix.T @ ones[: shape[1]], x.sum(axis=0))
        scaled = dg.GenotypeMatrix(make_dataset(calls[:, :40]), dg.Coding(scale=True))
        z = encode_calls(calls[:, :40], scale=True)
        assert_close(scaled.gram(), z @ z.T, 1e-6)


def test_coding_accepts_custom_function(calls, backend):
    values = np.array([0.3, -1, 4, 7])
    matrix = dg.GenotypeMatrix(
        make_dataset(calls), lambda counts: np.tile(values, (len(counts), 1))
    )
    assert_operations_match(
        matrix, values[np.nan_to_num(compute_dosages(calls), nan=3).astype(int)]
    )


def test_counts_map_and_svds_match_numpy(calls):
    matrix, x = dg.GenotypeMatrix(make_dataset(calls)), compute_dosages(calls)
    expected = [(x == 0).sum(0), (x == 1).sum(0), (x == 2).sum(0), np.isnan(x).sum(0)]
    np.testing.assert_array_equal(matrix.counts().T, expected)
    filled = np.nan_to_num(impute_means(x))
    np.testing.assert_allclose(matrix.map(lambda block: block.std(axis=1)), filled.std(axis=0))
    singular = svds(matrix, 2, return_singular_vectors=False, v0=np.ones(min(matrix.shape)))
    np.testing.assert_allclose(np.sort(singular)[::-1], np.linalg.svd(filled)[1][:2])


@pytest.mark.parametrize("memory", [1 << 32, 131_700_000], ids=["cached", "streamed"])
def test_gram_product_cached_and_streamed_match_numpy(
    calls, backend, small_chunks, ingest_calls, memory
):
    workers = get_current_workers()
    workers = type(workers)(workers.scheduler, None, 1, 2, memory, memory)
    matrix = EncodedMatrix(
        resolve_source(ingest_calls(calls).call_genotype.data), dg.Coding(min_maf=0.05), workers
    )
    x, vectors = encode_calls(calls, min_maf=0.05), np.random.default_rng(0).normal(size=(301, 4))
    totals = matrix.cache_batches(4)
    assert totals.n_variants == x.any(axis=0).sum()
    assert totals.sum_of_squares == pytest.approx((x**2).sum())
    for n_limbs, tolerance in [(1, 3e-4), (2, 1e-8), (3, 1e-12)]:
        assert_close(matrix.gram_matmul(vectors, n_limbs), x @ (x.T @ vectors), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("features", ["", "+avx,+avx2"], ids=["baseline", "avx2"])
def test_kernels_older_cpus_match_numpy(features, tmp_path):
    if features and "avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this processor lacks AVX2")
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    tests = [f"{__file__}::test_operations_match_numpy", "-k", "fast"]
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests],
        env=os.environ | environment | {"NUMBA_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert f"{len(CODINGS)} passed" in process.stdout, process.stdout


def test_matmul_non_finite_vector_raises(calls):
    with pytest.raises(dg.DaskgenError, match="600 rows of finite real numbers"):
        dg.GenotypeMatrix(make_dataset(calls)) @ np.full(600, np.nan)
