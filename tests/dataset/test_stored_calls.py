"""The bit-plane reader is used only where its calls equal the Dataset's arrays."""

import numpy as np
import pytest
from numcodecs import Blosc

import daskgen as dg
from daskgen.dataset.stored_calls import PHASE_VARIABLE, make_call_readers
from daskgen.io.calls import CallPlanes
from daskgen.io.store import bit_planes
from daskgen.io.store.call_reader import CallChunkReader
from reference import make_random_calls

CALLS = make_random_calls(150, 213, seed=2)


def assert_calls_match(ds):
    parts = [read() for read in make_call_readers(ds)]
    assert tuple(map(len, parts)) == ds.call_genotype.chunks[0]
    calls = CallPlanes.concatenate(parts)
    np.testing.assert_array_equal(calls.to_alleles(), ds.call_genotype)
    np.testing.assert_array_equal(calls.unpack_phase(), ds[PHASE_VARIABLE])


@pytest.mark.parametrize("phased_fraction", [0, 0.5, 1])
def test_stored_calls_nested_selections_match_dataset(
    ingest_calls, small_chunks, monkeypatch, phased_fraction
):
    monkeypatch.setattr(bit_planes, "_PLANE_BYTES", 500)
    rng, calls = np.random.default_rng(0), CALLS.clip(-1) if phased_fraction == 1 else CALLS
    ds = ingest_calls(calls, phased=rng.random(calls.shape[:2]) < phased_fraction)
    monkeypatch.setattr(CallPlanes, "from_alleles", None)  # so the general reader is not used
    assert_calls_match(ds)
    subset = dg.select(ds, samples=rng.random(213) < 0.6, variants=np.r_[3:50, 130:150])
    assert_calls_match(subset)
    assert_calls_match(dg.select(subset, samples=slice(1, None, 2)))


def test_stored_calls_modified_phase_disables_fast_path(ingest_calls):
    ds = ingest_calls(CALLS, phased=True)
    first, second = (dg.select(ds, samples=slice(i, i + 9)) for i in (0, 9))
    changed = ds.assign({PHASE_VARIABLE: ~ds[PHASE_VARIABLE]})
    for item in (
        first.assign({PHASE_VARIABLE: second[PHASE_VARIABLE]}),
        changed,
        dg.select(changed, samples=[1]),
    ):
        assert make_call_readers(item) == []


def test_stored_calls_foreign_chunks_fall_back_and_corrupt_chunks_raise(ingest_calls, tmp_path):
    ds = ingest_calls(CALLS)
    read: CallChunkReader = make_call_readers(ds)[0]
    file, values = tmp_path / "cohort.vcz/call_genotype/0.0.0", read.genotypes.read_chunk((0, 0, 0))
    original_bytes = file.read_bytes()
    file.write_bytes(Blosc("zstd", 1, Blosc.BITSHUFFLE).encode(np.where(values == 1, 2, values)))
    assert_calls_match(ds)
    assert read().to_alleles().max() == 2
    error_count = 0
    for offset in range(20, len(original_bytes), len(original_bytes) // 9):
        file.write_bytes(
            original_bytes[:offset]
            + bytes([original_bytes[offset] ^ 85])
            + original_bytes[offset + 1 :]
        )
        try:
            np.testing.assert_array_equal(read().to_alleles(), CALLS)  # some bits mean nothing
        except dg.DaskgenError as error:
            error_count += "corrupt" in str(error)
    assert error_count > 6


def test_stored_calls_multiallelic_match_dataset(tmp_path, ingest_calls):
    ingest_calls(np.where(CALLS == 1, 1 + np.arange(213)[:, None] % 3, CALLS), alts="C,G,T")
    assert_calls_match(
        dg.ingest(tmp_path / "cohort.vcf", tmp_path / "a.vcz", split_multiallelics=False)
    )
