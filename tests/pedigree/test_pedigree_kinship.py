import dask
import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from pedigree_reference import (
    compute_reference_kinship,
    enumerate_inheritance,
    make_nuclear_families,
    make_pedigree_table,
    make_random_family,
)


def read_published_example(directory, name, expected):
    pedigree = dg.pedigree.read(directory / f"openmendel/kinship/{name}_pedigree.csv")
    table = pd.read_csv(directory / f"openmendel/kinship/{name}_{expected}")
    indices = [pd.Index(pedigree.ids).get_indexer(table[f"Person{k}"].astype(str)) for k in (1, 2)]
    return pedigree, table, tuple(indices)


@pytest.mark.parametrize(
    "files", [("small", "expected.csv"), ("ped29a", "expected_theoretical.csv")]
)
def test_kinship_and_delta7_match_published(shared_data, files):
    pedigree, table, indices = read_published_example(shared_data, *files)
    result = dg.pedigree.kinship(pedigree, delta7=True)
    np.testing.assert_array_equal(result.stat_kinship.values[indices], table.Kinship)
    # The published formula is invalid under inbreeding, but the published gene drops are valid.
    delta7, inbreeding = result.stat_delta7.values[indices], result.sample_inbreeding.values
    is_outbred = inbreeding[indices[0]] + inbreeding[indices[1]] == 0
    np.testing.assert_array_equal(delta7[is_outbred], table.Delta7[is_outbred])
    if not is_outbred.all():
        np.testing.assert_allclose(delta7, table.delta7, atol=0.04)


def test_jacquard_matches_published(shared_data):
    pedigree, table, (i, j) = read_published_example(shared_data, "small", "expected.csv")
    result = dg.pedigree.jacquard(pedigree)
    pairs = zip(result.pair_sample_0.values, result.pair_sample_1.values, strict=True)
    actual = dict(zip(pairs, result.stat_jacquard.values, strict=True))
    actual |= {(b, a): row[[0, 1, 4, 5, 2, 3, 6, 7, 8]] for (a, b), row in actual.items()}
    rows = [actual.get(pair, np.eye(9)[8]) for pair in zip(i, j, strict=True)]
    # the reference used 1,000 drops
    np.testing.assert_allclose(rows, table.loc[:, "delta1":], atol=0.04)


def test_compare_matches_published(shared_data):
    pedigree, table, (i, j) = read_published_example(
        shared_data, "ped29a", "expected_comparison.csv.gz"
    )
    empirical_kinship = dg.pedigree.kinship(pedigree).astype(float)
    empirical_kinship.stat_kinship.values[i, j] = empirical_kinship.stat_kinship.values[j, i] = (
        table.empiric_kinship
    )
    result = dg.pedigree.compare(pedigree, empirical_kinship, top=500).isel(pairs=slice(500))
    np.testing.assert_allclose(result.stat_z, table.fishers_zscore[:500], atol=1e-9)
    first = [result.pair_sample_0[0], result.pair_sample_1[0]]
    assert set(result.sample_id.values[first]) == {"26732", "264"}


@pytest.mark.parametrize("seed", range(6))
def test_kinship_any_row_order_matches_enumeration(seed):
    rng, x_linked = np.random.default_rng(seed), seed % 2 == 1
    table = make_random_family(rng, 3, 4)
    expected, shuffled = compute_reference_kinship(table, x_linked), rng.permutation(7)
    dense = dg.pedigree.kinship(table.iloc[shuffled], x_linked=x_linked)
    np.testing.assert_array_equal(dense.stat_kinship, expected[np.ix_(shuffled, shuffled)])
    sparse = dg.pedigree.kinship(table, x_linked=x_linked, sparse=True)
    assert sparse.sizes["pairs"] == np.count_nonzero(np.tril(expected))
    np.testing.assert_array_equal(
        sparse.stat_kinship, expected[sparse.pair_sample_0, sparse.pair_sample_1]
    )
    inbreeding = np.where(x_linked & (table.sex == "M"), np.nan, 2 * expected.diagonal() - 1)
    np.testing.assert_array_equal(sparse.sample_inbreeding, inbreeding)


def test_jacquard_inbred_pair_matches_theory():
    table = make_pedigree_table("a 0 0 M", "b 0 0 F", "c a b M", "d a b F", "e c d M", "f c d F")
    actual = dg.pedigree.jacquard(table, n_drops=40_000).stat_jacquard.values[-2]
    np.testing.assert_allclose(actual, np.array([2, 1, 4, 1, 4, 1, 7, 10, 2]) / 32, atol=0.01)
    all_ibd_probability = np.mean(
        [len(set(genes[4:].ravel())) == 1 for genes in enumerate_inheritance(table)[1]]
    )
    assert all_ibd_probability == 2 / 32


@pytest.mark.parametrize("seed", range(6))
def test_delta7_inbred_matches_enumeration(seed):
    rng = np.random.default_rng(seed)
    table = make_random_family(rng, 2 + seed % 2, 5)
    genes = np.sort(enumerate_inheritance(table)[1])
    is_same = (genes[:, :, None] == genes[:, None]).all(axis=3)
    expected = (is_same & (genes[..., :1] != genes[..., 1:])).mean(axis=0)
    shuffled = rng.permutation(len(table))
    dense = dg.pedigree.kinship(table.iloc[shuffled], delta7=True)
    assert dense.sample_inbreeding.any()
    np.testing.assert_array_equal(dense.stat_delta7, expected[np.ix_(shuffled, shuffled)])
    two_families = pd.concat([table, table.assign(family="G")])
    sparse = dg.pedigree.kinship(two_families, delta7=True, sparse=True)
    i, j = sparse.pair_sample_0 % len(table), sparse.pair_sample_1 % len(table)
    np.testing.assert_array_equal(sparse.stat_delta7, expected[i, j])


def test_delta7_twins_and_unknown_parents_match_gene_drop():
    rows = ["a 0 0 F", "b 0 a F", "c 0 a F", "d 0 b M", "e d c F", "f d c F", "g d e M", "h d f M"]
    table = make_pedigree_table(*rows).assign(twin=[0, 1, 1, 0, 2, 2, 0, 0])
    exact = dg.pedigree.kinship(table, delta7=True, sparse=True).stat_delta7
    dropped = dg.pedigree.jacquard(table, n_drops=40_000).stat_jacquard.sel(states=7)
    np.testing.assert_allclose(exact, dropped, atol=0.01)


def test_delta7_too_many_states_raises(monkeypatch):
    monkeypatch.setattr("daskgen.pedigree.dominance._MAX_STATES", 1000)
    with pytest.raises(dg.DaskgenError, match="Use jacquard"):
        dg.pedigree.kinship(make_random_family(np.random.default_rng(0), 4, 30), delta7=True)


def test_kinship_handles_single_parent_and_twin_parents():
    table = make_pedigree_table("a 0 0 F", "b 0 a F", "c 0 a F", "d 0 b M", "e 0 c M")
    half = dg.pedigree.kinship(table, delta7=True)
    assert half.stat_kinship[1, 2] == 1 / 8 and half.stat_delta7[1, 2] == 0
    twins = dg.pedigree.kinship(table.assign(twin=["", "T", "T", "", ""]))
    assert twins.stat_kinship[1, 2] == 1 / 2 and twins.stat_kinship[3, 4] == 1 / 8


def test_kinship_many_families_is_sparse_and_dense_raises():
    pedigree = dg.pedigree.read(make_nuclear_families(2500, 2))
    with dask.config.set({"daskgen.memory": "500MB"}):
        assert dg.pedigree.kinship(pedigree).sizes["pairs"] == 2500 * 9
        with pytest.raises(dg.DaskgenError, match="10,000 x 10,000 individuals needs"):
            dg.pedigree.kinship(pedigree, sparse=False)
