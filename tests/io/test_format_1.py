"""Stores and results that daskgen 0.1.0 wrote open whole. See tests/fixtures/README.md."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import daskgen as dg

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "format-1.tar.xz"
STORES = ["split.vcz", "unsplit.vcz", "plink.vcz"]
RESULTS = [f"{n}.zarr" for n in ("gwas", "pca", "grm", "sparse_grm", "king_pairs", "partition")]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    shutil.unpack_archive(ARCHIVE, directory, filter="data")
    return directory


@pytest.fixture(scope="module")
def expected(directory):
    """Arrays by store or analysis name, then by variable name."""
    groups = {}
    with np.load(directory / "expected.npz") as arrays:
        for key, values in arrays.items():
            group, name = key.split("/")
            groups.setdefault(group, {})[name] = values
    return groups


def assert_variables_close(result, expected_arrays):
    for name, values in expected_arrays.items():
        assert_allclose(result[name].values, values, rtol=1e-5, atol=1e-6, err_msg=name)


def compute_frequencies(ds, field):
    """ALT frequencies of the variants on the first contig, from a pass over the genotypes."""
    trait = pd.Series(np.sin(np.arange(ds.sizes["samples"])), ds.sample_id.values, name="trait")
    ds = dg.select(ds, variants=ds.variant_contig.values == 0)
    return dg.gwas(ds, trait, family="linear", field=field).variant_frequency.values[:, 0]


@pytest.mark.parametrize("name", STORES + RESULTS)
def test_open_store_returns_every_array_and_attribute(directory, expected, name):
    ds = dg.open_store(directory / name)
    metadata = json.loads((directory / "expected.json").read_text())[name]
    assert ds.attrs == metadata["attrs"]
    assert set(ds.variables) == set(metadata["variables"])
    for key, variable in ds.variables.items():
        assert metadata["variables"][key] == {
            "dims": list(variable.dims),
            "dtype": str(variable.dtype),
            "attrs": variable.attrs,
            "is_coordinate": key in ds.coords,
        }, key
        values, expected_values = variable.values, expected[name][key]
        if values.dtype.kind == "f":  # Missing values and padding are NaNs with different bits.
            bits = f"u{values.itemsize}"
            values, expected_values = values.view(bits), expected_values.view(bits)
        assert values.tolist() == expected_values.tolist(), key


def test_open_store_calls_match_source_vcf(directory):
    ds = dg.open_store(directory / "unsplit.vcz")
    lines = (directory / "inputs" / "cohort.vcf").read_text(encoding="utf-8").splitlines()
    header, *records = (line.split("\t") for line in lines if not line.startswith("##"))
    assert ds.sample_id.values.tolist() == header[9:]
    assert ds.variant_id.values.tolist() == [record[2] for record in records]
    calls = [cell.partition(":")[0] for record in records for cell in record[9:]]
    alleles = [call.replace(".", "-1").replace("|", "/").split("/") for call in calls]
    padded = np.array([[*call, "-2"][:2] for call in alleles], int)
    assert_array_equal(ds.call_genotype.values.reshape(-1, 2), padded)
    is_diploid = padded[:, 1] != -2
    is_phased = np.array(["|" in call for call in calls])
    assert_array_equal(ds.call_genotype_phased.values.ravel()[is_diploid], is_phased[is_diploid])


@pytest.mark.parametrize("name", STORES)
def test_packed_cache_matches_calls(directory, expected, name):
    ds = dg.open_store(directory / name)
    in_memory = ds.assign(call_genotype=(ds.call_genotype.dims, expected[name]["call_genotype"]))
    xr.testing.assert_allclose(dg.variant_stats(ds), dg.variant_stats(in_memory))
    xr.testing.assert_allclose(dg.sample_stats(ds), dg.sample_stats(in_memory))


def test_dosage_cache_matches_dosages(directory, expected):
    ds = dg.open_store(directory / "split.vcz")
    in_memory = ds.assign(call_DS=(ds.call_DS.dims, expected["split.vcz"]["call_DS"]))
    assert_allclose(compute_frequencies(ds, "DS"), compute_frequencies(in_memory, "DS"), rtol=1e-6)


@pytest.mark.parametrize(("cache", "field"), [("packed", "GT"), ("dosages", "DS")])
def test_analysis_reads_cache(directory, tmp_path, cache, field):
    """A zeroed cache has valid checksums, so it changes the result only if it is read."""
    store = shutil.copytree(directory / "split.vcz", tmp_path / "split.vcz")
    assert compute_frequencies(dg.open_store(store), field).min() > 0.1
    zarr.open_array(store / "daskgen" / cache, config={"write_empty_chunks": True})[:] = 0
    assert_array_equal(compute_frequencies(dg.open_store(store), field), 0)


def test_project_accepts_saved_pca(directory, expected):
    ds, reference = (dg.open_store(directory / name) for name in ("plink.vcz", "pca.zarr"))
    assert_variables_close(dg.project(ds, reference), expected["project"])


@pytest.mark.parametrize("name", ["grm.zarr", "gcta"])
def test_heritability_accepts_saved_grm(directory, expected, name):
    trait = dg.read_table(directory / "inputs" / "traits.tsv")["height"]
    grm = directory / name if name == "gcta" else dg.open_store(directory / name)
    assert_variables_close(dg.heritability(trait, grm), expected["heritability"])


def test_clump_accepts_saved_gwas(directory, expected):
    ds, hits = (dg.open_store(directory / name) for name in ("plink.vcz", "gwas.zarr"))
    assert_variables_close(dg.clump(ds, hits, p1=0.05, p2=0.3, r2=0.2), expected["clump"])


def test_unrelated_accepts_saved_pairs(directory, expected):
    is_kept = dg.unrelated(dg.open_store(directory / "king_pairs.zarr"), 0.15).to_numpy()
    first, second = (expected["king_pairs.zarr"][f"pair_sample_{index}"] for index in (0, 1))
    assert not (is_kept[first] & is_kept[second]).any()
    # The set is maximal: each removed sample has a kept relative.
    assert set(np.flatnonzero(~is_kept)) == {*first[is_kept[second]], *second[is_kept[first]]}


def test_apply_partition_accepts_saved_result(directory, expected):
    features = dg.read_features(directory / "inputs" / "features.tsv")
    result = dg.apply_partition(features, dg.open_store(directory / "partition.zarr"))
    assert_allclose(result.reduced, expected["partition.zarr"]["reduced"], atol=1e-12)


def test_apply_partition_command_accepts_saved_fit(directory, run_command, tmp_path):
    features, fit = directory / "inputs" / "features.tsv", directory / "partition.fit.json"
    run_command("apply-partition", features, "--fit", fit, "-o", tmp_path / "new")
    pd.testing.assert_frame_equal(
        pd.read_table(tmp_path / "new.reduced.tsv"),
        pd.read_table(directory / "partition.reduced.tsv"),
    )
