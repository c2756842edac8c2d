import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from daskgen.dataset.output import build_clump_table
from daskgen.popgen import ld
from reference import compute_dosages, compute_pairwise_r2, is_common, make_dataset, write_vcf


@pytest.fixture(scope="module")
def store_directory(tmp_path_factory):
    store_directory = tmp_path_factory.mktemp("linkage")
    dg.simulate.cohort(333, 900, missing_rate=0.05, n_contigs=3).to_store(store_directory / "s.vcz")
    return store_directory


@pytest.mark.parametrize(("r2", "window_kb"), [(0.2, 500), (0.05, 30), (0.6, 1e5)])
@pytest.mark.slow
def test_ld_prune_result_is_maximal_and_below_r2(
    store_directory, small_chunks, monkeypatch, r2, window_kb
):
    monkeypatch.setattr(ld, "_MIN_TASK_VARIANTS", 400)
    ds = dg.open_store(store_directory / "s.vcz")
    keep = dg.ld_prune(ds, r2=r2, window_kb=window_kb, min_maf=0.05).values
    calls, contig, position = (
        ds.call_genotype.values,
        ds.variant_contig.values,
        ds.variant_position.values,
    )
    in_window = (contig == contig[:, None]) & (
        abs(position - position[:, None]) <= window_kb * 1000
    )
    blocked = np.tril(in_window & (compute_pairwise_r2(calls) > r2), -1)[:, keep].any(axis=1)
    np.testing.assert_array_equal(keep, ~blocked & is_common(compute_dosages(calls), 0.05))
    assert 20 < keep.sum() < 850


def test_ld_prune_unsorted_variants_raises(calls):
    with pytest.raises(dg.DaskgenError, match="1:2 is out of order"):
        dg.ld_prune(make_dataset(calls).isel(variants=[0, 2, 1]))
    with pytest.raises(dg.DaskgenError, match="1:2 is out of order"):
        dg.ld_prune(make_dataset(calls, ["1", "2"]).isel(variants=[0, 400, 1]))


def test_prune_command_list_round_trips_ambiguous_ids(calls, run_command, tmp_path):
    path = write_vcf(tmp_path / "a.vcf", calls[:90], alts="C,G")
    path.write_text(path.read_text().replace("\tv1\t", "\t.\t").replace("\tv4\t", "\t.\t"))
    ds = dg.ingest(path, tmp_path / "a.vcz")
    run_command("prune", tmp_path / "a.vcz", "-o", tmp_path / "list")
    expected = dg.select(ds, variants=dg.ld_prune(ds))
    assert dg.select(ds, variants=(tmp_path / "list").read_text().split()).equals(expected)
    assert f"variants: {expected.sizes['variants']}\n" in run_command(
        "info", tmp_path / "a.vcz", "--extract", tmp_path / "list"
    )


def test_clump_matches_definition(store_directory, run_command, tmp_path):
    ds = dg.open_store(store_directory / "s.vcz")
    trait = dg.simulate.trait(ds, heritability=0.8).values.rename("y")
    hits = dg.gwas(ds, trait, family="linear")
    result = dg.clump(
        ds, hits.isel(variants=slice(5, None)), p1=1e-3, p2=0.2, r2=0.1, window_kb=100
    )

    p, r2 = (
        10 ** -hits.variant_neg_log10_p.values[:, 0],
        compute_pairwise_r2(ds.call_genotype.values),
    )
    contig, position, ids = (
        ds.variant_contig.values,
        ds.variant_position.values,
        ds.variant_id.values,
    )
    unassigned, expected = (p <= 0.2) & (np.arange(900) >= 5), []
    for lead in np.argsort(p):
        if unassigned[lead] and p[lead] <= 1e-3:
            members = (
                unassigned
                & (contig == contig[lead])
                & (abs(position - position[lead]) < 1e5)
                & (r2[lead] >= 0.1)
            )
            expected.append((ids[lead], ids[members].tolist(), r2[lead, members]))
            unassigned &= ~members
    assert len(expected) > 5 and result.variant_clump.max() == len(expected) - 1
    for number, (lead, members, correlations) in enumerate(expected):
        actual = result.isel(variants=result.variant_clump.values == number)
        assert actual.variant_id.values.tolist() == members
        assert actual.variant_id.values[actual.variant_is_lead.values].tolist() == [lead]
        np.testing.assert_allclose(actual.variant_r2, correlations)

    trait.to_csv(tmp_path / "pheno")
    options = [
        "--pheno",
        tmp_path / "pheno",
        "--trait",
        "y",
        "--family",
        "linear",
        "-o",
        tmp_path / "out",
    ]
    run_command("gwas", store_directory / "s.vcz", *options)
    for p1 in (1e-4, 1e-200):
        run_command(
            "clump",
            "--overwrite",
            store_directory / "s.vcz",
            "--hits",
            tmp_path / "out.y.tsv",
            "--p1",
            p1,
            "-o",
            tmp_path / "out",
        )
        clumps = dg.clump(ds, hits, p1=p1)
        table = pd.read_table(tmp_path / "out.clumps.tsv")
        assert set(table.variant_id) == set(clumps.variant_id.values[clumps.variant_is_lead.values])
        assert table.n_variants.sum() == clumps.sizes["variants"] and table.empty == (p1 < 1e-4)


# Each lead and its number of members, from plink2 2.0.0-a.7.4 --clump-unphased --clump-r2 0.2.
PLINK2_CLUMPS = """
v549:12 v2651:10 v2162:1 v1804:6 v626:1 v2547:12 v736:4 v2786:14 v2511:4 v2618:2 v2685:2 v2541:0
v2562:0 v2642:10 v2655:0 v2521:0 v657:11 v574:3 v2756:1 v730:6 v1417:2 v2568:0 v2592:4 v2554:0
v1371:8 v2778:4 v565:2 v2708:1 v722:1 v1190:1 v2161:0 v2623:2
"""


def test_clump_matches_plink2(tmp_path):
    dg.simulate.cohort(600, 3000, seed=4, missing_rate=0.02).to_store(tmp_path / "s.vcz")
    ds = dg.open_store(tmp_path / "s.vcz")
    hits = dg.gwas(ds, dg.simulate.trait(ds, heritability=0.8).values, family="linear")
    table = build_clump_table(dg.clump(ds, hits, r2=0.2))
    actual = table.variant_id + ":" + (table.n_variants - 1).astype(str)
    assert actual.tolist() == PLINK2_CLUMPS.split()
