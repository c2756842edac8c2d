from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import daskgen as dg
from daskgen.kinship import unrelated
from reference import compute_reference_king, make_dataset, make_sample_ids


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.slow
def test_king_matches_reference(calls, backend, tiled, request):
    if tiled:
        request.getfixturevalue("small_chunks")
    calls = calls.copy()
    calls[:, 7], calls[100:, 8] = 0, -1  # no heterozygous call; hundreds of missing ones
    expected = compute_reference_king(calls)
    np.testing.assert_allclose(dg.king(make_dataset(calls)).stat_kinship, expected, atol=1e-6)
    pairs = dg.king_pairs(make_dataset(calls), 0.05001)
    rows, columns = np.nonzero(np.tril(expected > 0.05001, -1))
    assert len(rows) > 10
    np.testing.assert_array_equal(
        pairs[["pair_sample_0", "pair_sample_1"]].to_dataarray(), [rows, columns]
    )


def test_king_command_matches_plink2_and_finds_families(run_command, plink2, tmp_path):
    cohort = dg.simulate.cohort(200, 20_000, related_fraction=0.2, missing_rate=0.03)
    cohort.to_vcf(tmp_path / "a.vcf.gz")
    cohort.to_store(tmp_path / "a.vcz")
    children = cohort.samples.father.dropna().index
    (tmp_path / "cases").write_text("\n".join(children))
    run_command("king", tmp_path / "a.vcz", "--cases", tmp_path / "cases", "-o", tmp_path / "ours")
    table = ["--make-king-table", "--king-table-filter", 0.0442]
    plink2("--vcf", tmp_path / "a.vcf.gz", *table, "--out", tmp_path / "theirs")
    actual, expected = (pd.read_table(tmp_path / f"{side}.kin0") for side in ("ours", "theirs"))
    pd.testing.assert_frame_equal(actual, expected[actual.columns], rtol=1e-5)
    assert (actual.KINSHIP > 0.177).sum() == 5 * len(children) // 2
    unrelated_ids = (tmp_path / "ours.unrelated.id").read_text().split()
    assert (
        unrelated_ids == cohort.samples.index.difference(children, sort=False).tolist()
    )  # keeping two parents gives a larger set than keeping their child


@pytest.mark.parametrize("tiled", [False, True])
def test_king_inbred_lines_match_reference(backend, tiled, request):
    if tiled:
        request.getfixturevalue("small_chunks")
    rng = np.random.default_rng(0)
    alleles = (rng.random((3000, 130)) < rng.uniform(0.1, 0.9, (3000, 1))).astype(np.int8)
    alleles[:, 1] = alleles[:, 0]
    alleles[:, 129] = np.where(rng.random(3000) < 0.5, alleles[:, 2], alleles[:, 3])
    alleles[rng.random(alleles.shape) < rng.uniform(0, 0.3, 130)] = -1
    ds = make_dataset(np.stack([alleles, alleles], axis=2))
    x = np.where(alleles < 0, np.nan, 2.0 * alleles)
    distance = np.array([np.nanmean((x - x[:, [i]]) ** 2, axis=0) for i in range(130)])
    expected = 0.5 - distance / (4 * np.nanvar(x, axis=1, ddof=1).mean())
    actual = dg.king(ds)
    assert actual.attrs["method"] == "inbred"
    np.testing.assert_allclose(actual.stat_kinship, expected, atol=1e-3)
    pairs = dg.king_pairs(ds, 0.0884)
    indices = pairs[["pair_sample_0", "pair_sample_1"]].to_dataarray().values.T
    assert indices.tolist() == [[1, 0], [129, 2], [129, 3]]
    np.testing.assert_allclose(pairs.stat_kinship, [0.5, 0.25, 0.25], atol=0.03)
    assert dg.king(ds, method="robust").stat_kinship.isnull().all()


def make_kinship_dataset(related):
    matrix = np.where(related | related.T, 0.25, 0) + np.eye(len(related)) / 2
    return xr.Dataset(
        {
            "stat_kinship": (("samples_0", "samples_1"), matrix),
            "sample_id": ("samples", make_sample_ids(len(related))),
        }
    )


@given(st.integers(0, 999), st.floats(0.05, 0.6))
@pytest.mark.slow
def test_unrelated_maximizes_size_then_cases(seed, density):
    rng = np.random.default_rng(seed)
    related, cases = np.tril(rng.random((11, 11)) < density, -1), rng.random(11) < 0.4
    keep = dg.unrelated(
        make_kinship_dataset(related), cases=pd.Series(cases, make_sample_ids(11))[::-1]
    ).values
    subsets = (list(s) for size in range(1, 12) for s in combinations(range(11), size))
    best = max((len(s), cases[s].sum()) for s in subsets if not related[np.ix_(s, s)].any())
    assert not related[np.ix_(keep, keep)].any() and (keep.sum(), cases[keep].sum()) == best


def test_unrelated_large_component_returns_maximal_set():
    size = 10 * unrelated.MAX_EXACT_COMPONENT_SIZE
    related = np.tril(np.random.default_rng(0).random((size, size)) < 0.02, -1)
    keep = dg.unrelated(make_kinship_dataset(related)).values
    has_kept_relative = (related | related.T)[:, keep].any(axis=1)
    np.testing.assert_array_equal(has_kept_relative, ~keep)


def test_unrelated_pairs_with_higher_threshold_raise(calls):
    with pytest.raises(dg.DaskgenError, match=r"only pairs above 0\.2"):
        dg.unrelated(dg.king_pairs(make_dataset(calls), 0.2))


def test_kinship_subset_uses_selected_samples(calls):
    ds = make_dataset(calls[:, [0, 1, 2, 3, 4, 5, 5]])
    full, selected = dg.king(ds), ["s6", "s0", "s5"]
    part = full.sel(samples_0=selected, samples_1=selected[::-1])
    cases = pd.DataFrame({"FID": "F", "ill": [1, 0, 0]}, selected)
    assert dg.unrelated(part, 0.4, cases=cases).to_dict() == {"s6": True, "s0": True, "s5": False}
    founders = pd.DataFrame({"PAT": "0", "MAT": "0"}, make_sample_ids(7))
    actual = dg.pedigree.compare(founders, part).isel(pairs=0)
    pair = actual.sample_id.values[[actual.pair_sample_0, actual.pair_sample_1]]
    assert set(pair) == {"s5", "s6"} and actual.stat_kinship == 0.5
    with pytest.raises(dg.DaskgenError, match="same sample IDs on two axes"):
        dg.unrelated(full.sel(samples_0=selected))
    with pytest.raises(dg.DaskgenError, match="pair indices of the kinship are out of range"):
        dg.unrelated(dg.king_pairs(ds).isel(samples=[0, 5, 6]))
