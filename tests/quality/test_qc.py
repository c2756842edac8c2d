import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from daskgen.engine.origins import get_origin
from reference import make_dataset, make_sample_ids


def draw_calls(frequency, seed=0):
    draws = np.random.default_rng(seed).random((*frequency.shape, 2), np.float32)
    return (draws < frequency[..., None]).astype(np.int8)


def simulate_panmictic_calls(n_variants=300, n_samples=200):
    return draw_calls(np.full((n_variants, n_samples), 0.3))


def get_exclusion_reasons(filtered):
    return dg.exclusions(filtered).set_index("id").reason.to_dict()


def test_qc_excludes_artifacts_and_keeps_minority_ancestry():
    rng = np.random.default_rng(1)
    major = rng.uniform(0.2, 0.8, 2000)
    frequency = np.column_stack([major, rng.beta(2 * major, 2 * (1 - major))])
    frequency[0] = 0, 1  # a fixed difference: no heterozygotes, but no genotyping error
    calls = draw_calls(frequency[:, (np.arange(400) >= 380).astype(int)])
    calls[3:, 0, 1] = calls[3:, 0, 0]
    calls[3:, 1] = np.column_stack([calls[3:, 1:3].min((1, 2)), calls[3:, 1:3].max((1, 2))])
    calls[100:400, 3] = -1
    calls[:, 5] = calls[:, 4]  # twins
    calls[1] = 0, 1
    calls[2, :, 1] = calls[2, :, 0]
    calls[3, :40] = -1
    calls[4, 100:115] = -1
    ds, cases = make_dataset(calls), pd.Series(np.arange(400) // 30 == 3, make_sample_ids(400))
    assert dg.variant_stats(ds).variant_hwe_p_value[0] < 1e-20
    assert dg.sample_stats(ds).sample_inbreeding[380:].mean() > 0.2
    filtered = dg.qc(ds, cases=cases[::-1])
    assert get_exclusion_reasons(filtered) == {
        "s0": "heterozygosity",
        "s1": "heterozygosity",
        "s3": "call_rate",
        "v1": "hardy_weinberg",
        "v2": "hardy_weinberg",
        "v3": "call_rate",
        "v4": "missingness_by_status",
    }
    assert filtered.call_genotype.shape == (1996, 397, 2)


def test_qc_hwe_threshold_scales_with_sample_count():
    counts = [(4750, 10500, 4750), (4000, 12000, 4000), (6000, 8000, 6000), (5000, 10000, 5000)]
    ds = make_dataset(
        np.array([np.repeat([[0, 0], [0, 1], [1, 1]], c, 0) for c in counts], np.int8)
    )
    assert dg.variant_stats(ds).variant_hwe_p_value[0] < 1e-10
    assert get_exclusion_reasons(dg.qc(ds)) == {"v1": "hardy_weinberg", "v2": "hardy_weinberg"}
    assert get_exclusion_reasons(dg.qc(ds, hwe_p=0)) == {}


def test_qc_result_is_packed_and_records_exclusions(calls, ingest_calls):
    ds = ingest_calls(calls)
    filtered = dg.qc(ds, min_maf=0.05, min_mac=40)
    table = dg.exclusions(dg.select(filtered, variants=slice(5), samples=slice(5)))
    assert get_origin(filtered.call_genotype.data).source is not None
    assert list(table) == ["kind", "id", "reason", "value"]
    assert (table.value[table.reason == "maf"] < 0.05).all() and "mac" in set(table.reason)
    for kind in ("sample", "variant"):
        all_ids = [*table.id[table.kind == kind], *filtered[f"{kind}_id"].values]
        assert sorted(all_ids) == sorted(ds[f"{kind}_id"].values)
    assert dg.qc(filtered).sizes["qc_variants"] == filtered.sizes["variants"]


def test_qc_applies_filter_depth_and_quality_thresholds():
    ds = make_dataset(simulate_panmictic_calls())
    depth, quality = np.full((2, 300, 200), 30)
    depth[0, :50], depth[1], quality[2, :3] = 3, -1, 5
    flags = np.zeros((300, 2), bool)
    flags[5, 1] = flags[6:, 0] = True
    dims = ("variants", "samples")
    ds = ds.assign(
        call_DP=(dims, depth), call_GQ=(dims, quality), call_DS=ds.call_genotype.sum("ploidy") * 1.0
    )
    ds = ds.assign(
        variant_filter=(("variants", "filters"), flags), filter_id=("filters", ["PASS", "q"])
    )
    for dataset in (ds, ds.chunk(variants=70, samples=64)):
        filtered = dg.qc(dataset)
        assert get_exclusion_reasons(filtered) == {"v0": "call_rate", "v5": "filter"}
        assert (filtered.call_genotype < 0).sum() == 6 and filtered.call_DS[1, :3].isnull().all()
    assert get_exclusion_reasons(dg.qc(ds, min_dp=0, pass_only=False)) == {}


def test_qc_low_imputation_r2_excludes_variant():
    calls = simulate_panmictic_calls()
    dosage = calls.sum(axis=2, dtype=np.float32)
    dosage[:100] = 0.6 + 0.8 * (dosage[:100] - 0.6)
    dosage[0] = 0.6 + 0.5 * (dosage[0] - 0.6)
    calls[:100][np.abs(dosage - np.rint(dosage))[:100] > 0.1] = -1  # too uncertain for a hard call
    ds = make_dataset(calls).assign(call_DS=(("variants", "samples"), dosage))
    mean = dosage.mean(axis=1)
    expected = dosage.var(axis=1) / (mean * (1 - mean / 2))
    np.testing.assert_allclose(dg.variant_stats(ds).variant_imputation_r2, expected, rtol=1e-4)
    assert get_exclusion_reasons(dg.qc(ds)) == {"v0": "imputation_r2"}
    stored = np.r_[0.9, 0.1, np.full(298, np.nan)]
    assert get_exclusion_reasons(dg.qc(ds.assign(variant_R2=("variants", stored)))) == {
        "v1": "imputation_r2"
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_maf": 0.7}, "between 0 and 0.5"),
        ({"min_mac": 1000}, "No variant passes"),
        ({"cases": np.ones(200, bool)}, "joined by ID"),
        ({"cases": pd.Series([1, 2], ["s0", "s1"])}, "booleans"),
        ({"sex": pd.Series(["M", "W"], ["s0", "s1"])}, "male/female"),
        ({"sex": pd.Series([0, 1], ["s0", "s1"])}, "who is male"),
    ],
)
def test_qc_invalid_options_raise(options, message):
    with pytest.raises(dg.DaskgenError, match=message):
        dg.qc(make_dataset(simulate_panmictic_calls(20)), **options)


@pytest.mark.slow
def test_qc_multi_ancestry_1000_genomes_passes(shared_data, run_command, tmp_path, caplog):
    directory, store, out = (
        shared_data / "1000g" / "phase3_subset",
        tmp_path / "a.vcz",
        tmp_path / "a",
    )
    ds, table = dg.ingest(directory / "*.vcf.gz", store), dg.read_table(directory / "annot.tsv")
    run_command("qc", store, "--sex", directory / "annot.tsv", "-o", out)
    dropped = pd.read_table(f"{out}.exclusions.tsv")
    assert dropped.reason[dropped.kind == "sample"].tolist() == ["sex_mismatch"]
    variants = dropped.id[dropped.kind == "variant"].tolist()
    assert len(variants) < 80 < 600 < (dg.variant_stats(ds).variant_hwe_p_value < 1e-6).sum()

    failed = dg.select(ds, variants=variants)
    groups = table.groupby("Population", observed=True).groups.values()
    population_p_values = [
        dg.variant_stats(dg.select(failed, samples=ids)).variant_hwe_p_value for ids in groups
    ]
    assert (np.nanmin(population_p_values, axis=0) < 0.05).mean() > 0.9

    list_options = ("--keep", f"{out}.samples.id", "--extract", f"{out}.variants.id")
    run_command("sex-check", store, *list_options, "--sex", directory / "annot.tsv", "-o", out)
    assert f"keep {26_250 - len(variants):,} of 26,250 variants and 1,125 of" in caplog.text
    sexes = pd.read_table(f"{out}.sex.tsv")
    assert (sexes.inferred_sex == sexes.reported_sex).all()
