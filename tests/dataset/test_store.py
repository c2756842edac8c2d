"""The store: compatibility with xarray and Zarr, the packed cache, and corruption."""

import json
import os
import shutil
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
import zarr

import daskgen as dg
from daskgen.io.location import Location
from daskgen.io.records import GenotypeHeader
from daskgen.io.store.layout import StoreLayout
from reference import compute_dosages, compute_reference_grm, make_phenotypes, write_vcf


def count_alt_alleles(ds):
    return dg.GenotypeMatrix(ds).counts()[:, 1:3] @ [1, 2]


def count_expected_alleles(calls):
    return np.nansum(compute_dosages(calls), axis=0)


@pytest.fixture
def store(calls, small_chunks, ingest_calls, tmp_path):
    ingest_calls(calls, contigs=("1", "2"), phased=calls[..., 0] == 1)
    return tmp_path / "cohort.vcz"


def test_open_store_matches_xarray(store, calls):
    expected = xr.open_zarr(store, mask_and_scale=False, concat_characters=False)
    actual = dg.open_store(store)
    assert set(expected) == {*actual, "region_index"}
    assert min(actual.call_genotype.data.numblocks[:2]) > 1
    np.testing.assert_array_equal(expected.call_genotype, calls)
    for name in actual:
        np.testing.assert_array_equal(
            np.array(expected[name].values.tolist()), actual[name].values.tolist()
        )
    np.testing.assert_array_equal(actual.call_genotype[500:20:-7, 5, :1], calls[500:20:-7, 5, :1])


@pytest.mark.filterwarnings("ignore")
def test_open_store_reads_zarr_format_3(store, calls, tmp_path):
    dg.open_store(store).to_zarr(tmp_path / "three.zarr", zarr_format=3)
    matrix = dg.grm(dg.open_store(tmp_path / "three.zarr")).stat_genomic_relationship
    np.testing.assert_allclose(matrix, compute_reference_grm(calls), atol=1e-5)


def test_packed_cache_is_used_after_copy_and_select(store, calls, monkeypatch):
    copy = shutil.copytree(store, store.with_name("copy"), copy_function=shutil.copyfile)
    monkeypatch.setattr("daskgen.io.store.reader.pack_calls", None)
    monkeypatch.setattr("daskgen.engine.sources.pack_calls", None)
    ds = dg.select(
        dg.select(dg.open_store(copy), variants=slice(1, None, 3)), samples=slice(9, 200)
    )
    np.testing.assert_array_equal(
        count_alt_alleles(ds.copy()), count_expected_alleles(calls[1::3, 9:200])
    )


def test_packed_cache_is_bypassed_for_modified_dataset(store, calls):
    ds = dg.open_store(store)
    changed = ds.copy()
    changed["call_genotype"] = ds.call_genotype.copy(data=ds.call_genotype.data[::-1])
    edited = dg.open_store(store)
    edited.call_genotype.data[0] = 1
    for genotypes, expected in [
        (changed, calls[::-1]),
        (edited, np.r_[np.ones_like(calls[:1]), calls[1:]]),
        (ds.isel(samples=[5, 3, 200]), calls[:, [5, 3, 200]]),
        (xr.concat([ds, ds], "variants", data_vars="minimal"), np.r_[calls, calls]),
        (ds.compute(), calls),
    ]:
        np.testing.assert_array_equal(
            count_alt_alleles(genotypes), count_expected_alleles(expected)
        )


def test_packed_cache_externally_rewritten_chunks_are_repacked(store, calls):
    edited = calls.copy()
    edited[70, 150] = 1 - edited[70, 150].clip(0)
    zarr.open_array(store / "call_genotype", mode="r+")[70] = edited[70]
    np.testing.assert_array_equal(
        count_alt_alleles(dg.open_store(store)), count_expected_alleles(edited)
    )


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


CORRUPTIONS = [
    flip_bit,
    Path.unlink,
    lambda path: os.truncate(path, 30),
    lambda path: os.truncate(path, 0),
]


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
@pytest.mark.parametrize(
    "chunk", ["daskgen/packed/1.0", "daskgen/stamps/0.0.0.0", "daskgen/packed/.zarray"]
)
@pytest.mark.slow
def test_packed_cache_corruption_does_not_change_results(store, calls, corrupt_file, chunk):
    corrupt_file(store / chunk)
    np.testing.assert_array_equal(
        count_alt_alleles(dg.open_store(store)), count_expected_alleles(calls)
    )


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
@pytest.mark.parametrize("chunk", ["call_genotype/1.1.0", "variant_position/2", "variant_id/0"])
def test_store_corrupt_chunk_raises(store, corrupt_file, chunk):
    corrupt_file(store / chunk)
    with pytest.raises(dg.DaskgenError, match=f"{chunk} is (missing|corrupt)"):
        dg.gwas(dg.open_store(store), make_phenotypes(301).height, family="linear").compute()


def test_open_store_invalid_store_raises(store, tmp_path):
    with pytest.raises(dg.DaskgenError, match="There is no store"):
        dg.open_store(tmp_path / "nothing")
    with pytest.raises(dg.DaskgenError, match="not a finished Zarr store"):
        dg.open_store(tmp_path / "cohort.vcf")
    attrs = store / "daskgen" / ".zattrs"
    attrs.write_text(json.dumps(json.loads(attrs.read_text()) | {"format_version": 99}))
    with pytest.raises(dg.DaskgenError, match="newer daskgen"):
        dg.open_store(store)


def test_open_store_and_select_are_lazy(store):
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        assert dg.select(
            dg.open_store(store), variants=[1, 5], samples="s3"
        ).call_genotype.shape == (2, 1, 2)


def test_store_layout_1000_genomes_has_under_100_000_files():
    part = {"n_rows": 84_800_000, "labels": [], "max_ploidy": 2, "max_alleles": 2}
    header = GenotypeHeader(tuple(map(str, range(2504))), {"1": None})
    layout = StoreLayout.from_summaries(
        Location("s"), header, [part | {"has_dosages": False, "dosage_scales": []}]
    )
    assert layout.n_files < 70_000


def test_store_overwrite_keeps_results_and_invalidates_open_datasets(store, calls):
    ds = dg.open_store(store)
    hits = dg.gwas(ds, make_phenotypes(301).height, family="linear", min_mac=np.int64(5))
    dg.ingest(write_vcf(store.with_name("other.vcf"), calls, alts="T"), store, overwrite=True)
    assert set(hits.variant_allele.values[:, 1]) == {"C"}
    with pytest.raises(dg.DaskgenError, match="replaced since it was opened"):
        ds.variant_allele.compute()


def test_open_store_reads_results_saved_by_xarray(store, tmp_path):
    hits = dg.gwas(dg.open_store(store), make_phenotypes(301).height, family="linear", min_mac=200)
    hits = hits.isel(variants=hits.variant_status.values[:, 0] == 0)
    hits.to_zarr(tmp_path / "hits.zarr", zarr_format=2)
    np.testing.assert_array_equal(
        dg.open_store(tmp_path / "hits.zarr").variant_status, hits.variant_status
    )


def test_ingest_follows_output_symlink(calls, ingest_calls, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "cohort.vcz").symlink_to("disk")
    ingest_calls(calls[:2])
    assert dg.open_store(tmp_path / "disk").sizes["variants"] == 2


def test_ingest_logs_correct_file_count(caplog, calls, small_chunks, ingest_calls, tmp_path):
    ingest_calls(calls)
    n_files = sum(path.is_file() for path in (tmp_path / "cohort.vcz").rglob("*"))
    assert f"in {n_files} files" in caplog.text
