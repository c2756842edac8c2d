import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import daskgen as dg
from reference import compute_dosages, make_dataset, make_phenotypes


@pytest.fixture
def ds(calls, small_chunks, ingest_calls):
    return ingest_calls(calls, contigs=("chr1", "chr2", "HLA:1"))


@given(st.integers(0, 99), st.floats(0.02, 1), st.floats(0.1, 1))
@pytest.mark.slow
def test_select_matches_isel(ds, calls, seed, variant_fraction, sample_fraction):
    rng = np.random.default_rng(seed)
    variants, samples = rng.random(600) < variant_fraction, rng.random(301) < sample_fraction
    variants[seed], variants[200:350] = True, False
    selected = dg.select(ds, variants=variants, samples=samples)
    for name in ("call_genotype", "variant_allele", "sample_id"):
        expected = (
            ds[name].compute().isel(variants=variants, samples=samples, missing_dims="ignore")
        )
        np.testing.assert_array_equal(selected[name], expected)
    missing = np.isnan(compute_dosages(calls[variants][:, samples])).sum(axis=0)
    np.testing.assert_array_equal(dg.GenotypeMatrix(selected).counts()[:, 3], missing)


@pytest.mark.parametrize(
    "selector",
    [
        ["s7", "s2", "absent"],
        {"s2", "s7"},
        [7, 2],
        np.isin(np.arange(301), [2, 7]),
        xr.DataArray(np.isin(np.arange(301), [2, 7]), dims="samples").chunk(),
        pd.Index(["s7", "s2"]),
        pd.Series({"s7": True, "s1": False, "s2": True}),
        pd.Series({"s7": True, "s1": None, "s2": True}),
        xr.DataArray(
            [True, False, True], {"sample_id": ("samples", ["s7", "s1", "s2"])}, "samples"
        ),
    ],
)
def test_select_accepts_all_sample_selector_types(calls, selector):
    selected = dg.select(make_dataset(calls), samples=selector)
    assert selected.sample_id.values.tolist() == ["s2", "s7"]


def test_select_filters_by_region_and_variant_id(ds):
    def select_positions(**options):
        return dg.select(ds, **options).variant_position.values.tolist()

    assert select_positions(region="chr2") == list(range(201, 401))
    assert select_positions(region=["2:399-", "chr1:0,005-6", "HLA:1:500"]) == [5, 6, 399, 400, 500]
    assert select_positions(region="HLA:1", variants=["v3", "v599", "."]) == [600]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"region": "chr9"}, "such as 'chr1', 'chr2'"),
        ({"region": "chr1:9-3"}, "not a region"),
        ({"region": "chr1:900-999"}, "keeps none of the 600 variants"),
        ({"samples": []}, "keeps none of the 301 samples"),
        ({"samples": ["S1"]}, "0 samples match the 1 IDs.*'s0'.*'S1'"),
        ({"samples": pd.Series({"s7": 1, "s1": 0})}, "column == 1"),
        ({"samples": [301]}, "below 301"),
        ({"variants": [True, False]}, "cannot select from 600"),
    ],
)
def test_select_invalid_selection_raises(ds, options, message):
    with pytest.raises(dg.DaskgenError, match=message):
        dg.select(ds, **options)


def test_info_summarizes_contigs(ds):
    table = dg.info(ds)
    assert table.loc["chr2"].tolist() == [200, 201, 400]
    assert (table.attrs["variants"], table.attrs["samples"]) == (600, 301)


def test_gwas_duplicate_samples_raises(calls):
    with pytest.raises(dg.DaskgenError, match=r"duplicate sample IDs \('s1'\)"):
        dg.gwas(
            make_dataset(calls).isel(samples=[1, 1, 2]),
            make_phenotypes(301).height,
            family="linear",
        )


def test_grm_polyploid_calls_raise_unless_excluded(calls, ingest_calls):
    triploid = np.pad(calls[:20], [(0, 0), (0, 0), (0, 1)], constant_values=-2)
    triploid[0, 0] = 1
    ds = ingest_calls(triploid)
    with pytest.raises(dg.DaskgenError, match="more than two alleles"):
        dg.grm(ds)
    hets = dg.GenotypeMatrix(dg.select(ds, variants=slice(1, None))).counts()[:, 1]
    np.testing.assert_array_equal(hets, (compute_dosages(calls[1:20]) == 1).sum(axis=0))
