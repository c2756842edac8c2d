import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import daskgen as dg
from reference import make_dataset, make_sample_ids


@pytest.mark.slow
def test_study_mice_keeps_relatives_and_finds_mhc(mice, tmp_path, stub_report):
    result = dg.study(mice.ds, mice.traits, traits="CD8", out=tmp_path).sel(traits="CD8")
    is_phenotyped = mice.traits.CD8.notna().to_numpy()
    assert result.trait_is_mixed and result.sizes["samples"] == 1940
    calls = mice.ds.call_genotype.values.sum(axis=2)
    for index in np.flatnonzero(is_phenotyped & ~result.sample_used.values):
        concordance = (calls[:, result.sample_used.values] == calls[:, [index]]).mean(axis=0)
        assert concordance.max() > 0.99  # only second copies of one animal are excluded
    lead = result.isel(variants=int(result.variant_neg_log10_p.argmax("variants")))
    assert mice.ds.contig_id.values[int(lead.variant_contig)] == "17"
    assert 30e6 < lead.variant_position < 40e6 and lead.variant_neg_log10_p > 20


@pytest.mark.parametrize("option", ["--region", "--extract"])
def test_study_selection_takes_components_from_genome(
    option, ingest_calls, run_command, tmp_path, stub_report
):
    rng, population = np.random.default_rng(0), np.arange(300) % 2
    frequency = (0.5 + rng.normal(0, 0.05, (2000, 2)))[:, population, None]
    calls = (rng.random((2000, 300, 2)) < frequency).astype(np.int8)
    ingest_calls(calls, contigs=("1", "2"))
    y = 3 * population + rng.normal(size=300)
    pd.DataFrame({"IID": make_sample_ids(300), "y": y}).to_csv(tmp_path / "y.csv", index=False)
    (tmp_path / "list").write_text("\n".join(f"v{i}" for i in range(60)))
    run_command(
        *("study", tmp_path / "cohort.vcz", "--pheno", tmp_path / "y.csv", "--trait", "y", "-k", 1),
        *(option, "1:1-60" if option == "--region" else tmp_path / "list", "-o", tmp_path / "out"),
    )
    hits = pd.read_table(tmp_path / "out" / "gwas.y.tsv")
    all_counts = calls.sum(axis=2)
    p = all_counts.mean(axis=1, keepdims=True) / 2
    component = np.linalg.svd((all_counts - 2 * p) / np.sqrt(p * (1 - p)), False)[2][0]
    expected = [
        sm.OLS(y, np.column_stack([counts, component, np.ones(300)])).fit().tvalues[0]
        for counts in all_counts[:60]
    ]
    np.testing.assert_allclose(hits.beta / hits.standard_error, expected, atol=0.1)


def test_study_region_matches_full_study_with_separate_checkpoint(
    ingest_calls, tmp_path, stub_report
):
    rng = np.random.default_rng(1)
    ds = ingest_calls((rng.random((400, 80, 2)) < 0.4).astype(np.int8), contigs=("1", "2"))
    table = pd.DataFrame({"y": rng.normal(size=80)}, make_sample_ids(80))
    options = {"traits": "y", "n_components": 2, "out": tmp_path / "out"}
    expected = dg.study(ds, table, **options).variant_beta.values[200:]
    with pytest.raises(dg.DaskgenError, match="overwrite"):
        dg.study(ds, table, region="2", **options)
    actual = dg.study(ds, table, region="2", overwrite=True, **options).variant_beta
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_study_inbred_families_use_calibrated_mixed_model(tmp_path, stub_report):
    rng, family = np.random.default_rng(2), np.arange(300) // 5
    parents = rng.random((2, 8000, 60)) < rng.uniform(0.2, 0.8, (8000, 1))
    alleles = np.where(rng.random((8000, 300)) < 0.5, *parents[:, :, family]).astype(np.int8)
    alleles, untyped_alleles = alleles[:6000], alleles[6000:]
    ds = make_dataset(np.stack([alleles, alleles], axis=2), tuple(map(str, range(1, 7))))
    ds["variant_position"] = "variants", 10**6 * (1 + np.arange(6000) % 1000)
    y = rng.normal(0, 0.05, 2000) @ untyped_alleles + rng.normal(size=300)
    table = pd.DataFrame({"y": y}, make_sample_ids(300))
    result = dg.study(ds, table, traits="y", species="other", out=tmp_path)
    assert result.trait_is_mixed.all() and result.sample_used.all()
    assert len(pd.read_table(tmp_path / "relatives.tsv")) == 600
    assert 0.9 < result.trait_lambda.item() < 1.1
