"""GPU-specific tests, in addition to those parametrized over every backend."""

import pickle
import sys

import dask
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import daskgen as dg
from daskgen.engine import gram
from daskgen.engine.blocks import count_codes
from daskgen.engine.encoding import TransposedProduct
from daskgen.engine.gpu_encoding import GpuBatch
from daskgen.io.store.packing import pack_calls
from daskgen.kernels import gpu
from daskgen.kernels.gpu_factors import split_digits
from reference import (
    compute_dosages,
    encode_calls,
    make_dataset,
    make_phenotypes,
    make_random_calls,
)

pytestmark = pytest.mark.slow


@given(st.integers(1, 7), st.floats(-1, 1))
def test_digit_decomposition_round_trips(n_digits, fraction):
    integers = np.array([int(fraction * 127 * 256 ** (n_digits - 1))])
    assert split_digits(integers, n_digits) @ 256 ** np.arange(n_digits) == integers


def test_gpu_integer_products_are_exact(on_gpu):
    factors = np.random.default_rng(0).integers(-128, 128, (2, 160, 4096), np.int8)

    @gpu.run_on_gpu
    def multiply():
        device_factors = gpu.load_cupy().asarray(factors)
        return gpu.sum_products((part[:64], part[64:]) for part in device_factors)

    expected = sum(part[:64].astype(float) @ part[64:].T for part in factors)
    np.testing.assert_array_equal(gpu.copy_to_host(multiply()), expected)


def test_gpu_gram_scaled_singletons_preserve_precision(on_gpu):
    calls = np.zeros((400, 3000, 2), np.int8)
    calls[np.arange(390), np.arange(390), 0] = 1
    calls[390:] = np.random.default_rng(0).random((10, 3000, 2)) < 0.3
    x, matrix = (
        encode_calls(calls, scale=True),
        dg.GenotypeMatrix(make_dataset(calls), dg.Coding(scale=True)),
    )
    actual = matrix.gram(slice(380, 420), slice(380, 420))
    np.testing.assert_allclose(actual, x[380:420] @ x[380:420].T, rtol=0, atol=1e-6 * 400)


def test_gpu_low_memory_uses_small_tiles_with_same_result(on_gpu, calls, monkeypatch):
    ds = make_dataset(np.tile(calls, (1, 2, 1)))
    with dask.config.set({"daskgen.gpu": False}):
        grm, king = dg.grm(ds).stat_genomic_relationship, dg.king(ds).stat_kinship
    monkeypatch.setattr(gpu, "query_memory", lambda: (1 << 20, 1 << 30))
    shapes, zeros = [], gpu.allocate_zeros
    monkeypatch.setattr(
        gpu, "allocate_zeros", lambda shape, *extra: shapes.append(shape) or zeros(shape, *extra)
    )
    actual = dg.grm(ds).stat_genomic_relationship.values
    np.testing.assert_allclose(actual, grm, rtol=0, atol=2e-6)
    np.testing.assert_array_equal(actual, actual.T)
    np.testing.assert_array_equal(dg.king(ds).stat_kinship, king)
    assert max(map(max, shapes)) < ds.sizes["samples"]


@pytest.mark.parametrize("free_bytes, upload_count", [(3, 1), (1, 2)])
def test_gpu_calls_are_cached_when_memory_allows(
    on_gpu, calls, monkeypatch, free_bytes, upload_count
):
    monkeypatch.setattr(gpu, "query_memory", lambda: (free_bytes, 4))
    packed = pack_calls(calls)
    batch = GpuBatch(packed, count_codes(packed, 301), np.tile([0.0, 1, 2, 0], (600, 1)))
    uploads = [gpu.run_on_gpu(batch.load_variant_major)() for _ in range(2)]
    assert len(set(map(id, uploads))) == upload_count
    sums = TransposedProduct(np.ones((301, 1)), 3)(pickle.loads(pickle.dumps(batch)))
    np.testing.assert_allclose(sums[:, 0], np.nansum(compute_dosages(calls), axis=0), atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"mixed_method": "dense"}, {"mixed_method": "implicit"}])
def test_gwas_gpu_matches_cpu(on_gpu, ingest_calls, options):
    ds, table = (
        ingest_calls(make_random_calls(400, 301, seed=2), contigs=("1", "2")),
        make_phenotypes(301),
    )

    def run_gwas():
        grm = ds if options else None
        result = dg.gwas(ds, table.asthma, table.age, family="logistic", grm=grm, **options)
        return result.variant_neg_log10_p

    with dask.config.set({"daskgen.gpu": False}):
        expected = run_gwas()
    np.testing.assert_allclose(run_gwas(), expected, rtol=1e-4, atol=1e-5)


def test_gpu_option_enables_gpu(on_gpu, calls, ingest_calls, run_command, tmp_path, monkeypatch):
    ingest_calls(calls)
    requests = []
    monkeypatch.setattr(gram, "query_gpu_task_memory", lambda _: requests.append(1) or 1 << 30)
    with dask.config.set({"daskgen.gpu": False}):
        for options in ([], ["--gpu"]):
            run_command(
                "grm", tmp_path / "cohort.vcz", "-o", tmp_path / f"a{len(options)}", *options
            )
            assert len(requests) == len(options)
    files = (np.fromfile(tmp_path / f"a{i}.grm.bin", "<f4") for i in range(2))
    np.testing.assert_allclose(*files, rtol=0, atol=2e-6)


def test_gpu_unavailable_raises(calls, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(gpu, "load_cupy", gpu.load_cupy.__wrapped__)
    with (
        dask.config.set({"daskgen.gpu": True}),
        pytest.raises(dg.DaskgenError, match="extra `gpu`"),
    ):
        dg.grm(make_dataset(calls))
    with dask.config.set({"daskgen.gpu": "no"}), pytest.raises(dg.DaskgenError, match="or False"):
        dg.grm(make_dataset(calls))
