from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import daskgen as dg
import reference
from daskgen.imputation import impute as impute_module
from daskgen.imputation import plan, sites

EXAMPLE = Path("/usr/share/doc/shapeit4/examples/test")
METHODS = ["haplotypes", "regression", "als"]


def simulate_mosaics(n_variants, n_samples, seed=0):
    """Simulate haplotypes that copy 12 founders and switch about every 2,000 variants."""
    rng = np.random.default_rng(seed)
    founders = rng.random((n_variants, 12)) < rng.uniform(0.05, 0.7, (n_variants, 1))
    segment_ids = np.cumsum(rng.random((n_variants, 2 * n_samples)) < 1 / 2000, axis=0)
    founder_indices = np.take_along_axis(
        rng.integers(12, size=segment_ids.shape), segment_ids, axis=0
    )
    return (
        np.take_along_axis(founders, founder_indices, axis=1)
        .astype(np.int8)
        .reshape(n_variants, -1, 2)
    )


def make_cohort(calls, phased=True, **options):
    ds = reference.make_dataset(calls, **options)
    return ds.assign(
        variant_position=100 * ds.variant_position,
        variant_allele=ds.variant_allele.astype(object),
        call_genotype_phased=(("variants", "samples"), np.full(calls.shape[:2], phased)),
    )


def compute_r2(dosages, calls):
    x, y = (a - a.mean(axis=1, keepdims=True) for a in (dosages, calls.sum(axis=2)))
    with np.errstate(invalid="ignore"):
        return (x * y).sum(axis=1) ** 2 / (x * x).sum(axis=1).clip(1e-9) / (y * y).sum(axis=1)


CALLS = simulate_mosaics(600, 170)
TRUTH, PANEL = CALLS[:, :70], make_cohort(CALLS[:, 70:])
TYPED = np.arange(600) % 4 == 1


def make_target():
    return make_cohort(np.sort(TRUTH), False).isel(variants=TYPED).copy(deep=True)


@pytest.fixture
def run_impute(tmp_path):
    def impute_and_compute(ds, reference=PANEL, **options):
        out = tmp_path / "out.vcz"
        return dg.impute(ds, out, reference=reference, overwrite=True, **options).compute()

    return impute_and_compute


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return dg.impute(make_target(), tmp_path_factory.mktemp("imputed") / "a.vcz", reference=PANEL)


def test_impute_output_has_panel_variants_dosages_calls_and_flags(result):
    for name in ("variant_position", "variant_id", "variant_allele"):
        np.testing.assert_array_equal(result[name], PANEL[name])
    dosages, calls = result.call_DS.values, result.call_genotype.values
    assert dosages.min() == 0 and dosages.max() == 2
    assert np.abs(calls.sum(axis=2) - dosages).max() <= 0.5
    np.testing.assert_array_equal(dosages[TYPED], TRUTH[TYPED].sum(axis=2))
    np.testing.assert_array_equal(result.variant_IMP, ~TYPED)
    p = dosages.mean(axis=1, dtype=float) / 2
    expected = np.minimum(dosages.var(axis=1) / (2 * p * (1 - p)).clip(1e-9), 1)
    np.testing.assert_allclose(result.variant_R2, np.where(TYPED, 1, expected), atol=0.03)
    assert result.attrs["imputation_method"] == "haplotypes"


@pytest.mark.parametrize(
    ("method", "phased", "min_r2"),
    [
        ("haplotypes", True, 0.97),
        ("regression", True, 0.93),
        ("auto", False, 0.9),
        ("als", True, 0.85),
    ],
)
def test_impute_all_methods_recover_mosaics(run_impute, method, phased, min_r2):
    panel = PANEL if phased else make_cohort(np.sort(CALLS[:, 70:]), False)
    out = run_impute(make_target(), panel, method=method)
    assert np.nanmean(compute_r2(out.call_DS.values, TRUTH)[~TYPED]) > min_r2


@pytest.mark.parametrize("method", METHODS)
def test_impute_without_panel_fills_sporadic_calls(run_impute, method):
    calls, masked = CALLS.copy(), np.random.default_rng(1).random(CALLS.shape[:2]) < 0.03
    calls[masked] = -1
    out = run_impute(make_cohort(calls), None, method=method)
    assert np.mean((out.call_genotype.sum("ploidy").values != CALLS.sum(axis=2))[masked]) < 0.02
    np.testing.assert_array_equal(out.call_genotype_phased, ~masked)
    assert not out.variant_IMP.any()


@pytest.mark.parametrize("method", METHODS)
def test_impute_preserves_observed_calls(run_impute, ingest_calls, small_chunks, method):
    calls = reference.make_random_calls(150, 133, seed=2)
    ds = ingest_calls(
        calls, contigs=("1", "2"), phased=np.indices(calls.shape[:2]).sum(axis=0) % 3 > 0
    )
    panel = reference.make_dataset(reference.make_random_calls(150, 9, seed=3), contigs=("1", "2"))
    panel["call_genotype_phased"] = ("variants", "samples"), np.ones((150, 9), bool)
    out = run_impute(ds, panel.isel(variants=slice(20, 120)), method=method)
    observed = (calls != -1).all(axis=2)
    for name in ("call_genotype", "call_genotype_phased"):
        np.testing.assert_array_equal(out[name].values[observed], ds[name].values[observed])
    np.testing.assert_array_equal(out.call_DS.values[observed], (calls > 0).sum(axis=2)[observed])
    assert (out.call_genotype != -1).all() and ((out.call_DS >= 0) & (out.call_DS <= 2)).all()
    np.testing.assert_array_equal(out.variant_IMP, ~observed.any(axis=1))


def test_impute_corrects_swaps_and_flips_and_drops_ambiguous(run_impute, caplog):
    ds, panel = make_target(), PANEL.copy(deep=True)
    panel.variant_allele[[1, 5]] = ds.variant_allele[:2] = ["A", "T"]
    expected = run_impute(ds.isel(variants=slice(2, None)), panel)
    # The A/T variants' calls agree with the prediction from LD.
    assert run_impute(ds, panel).attrs["n_ambiguous"] == 0
    assert run_impute(ds, panel, strand="unknown").attrs["n_ambiguous"] == 2
    ds.variant_allele[10:15], ds.variant_allele[15:18] = ["C", "A"], ["G", "T"]
    ds.variant_allele[20:24] = ["T", "G"]
    ds.call_genotype[10:18] = np.sort(1 - ds.call_genotype.values[10:18])
    ds.call_genotype[:2] = 1
    out = run_impute(ds.assign(contig_id=("contigs", ["chr1"])), panel)
    for name in ("call_DS", "variant_allele", "variant_IMP", "contig_id"):
        np.testing.assert_array_equal(out[name], expected[name])
    np.testing.assert_array_equal(np.sort(out.call_genotype), expected.call_genotype)
    counts = [out.attrs[f"n_{name}"] for name in ("matched", "swapped", "flipped", "ambiguous")]
    assert counts == [148, 8, 7, 2]
    assert "8 with REF and ALT swapped and 7 on the other strand; 2 A/T" in caplog.text


def test_impute_target_only_variants_are_kept_and_filled(run_impute):
    calls = TRUTH.copy()
    calls[41, :5] = -1
    ds = make_cohort(calls, contigs=("1", "2")).isel(variants=TYPED)
    in_panel = (np.arange(600) % 40 != 1) & (np.arange(600) < 300)
    out = run_impute(ds, PANEL.isel(variants=in_panel))
    np.testing.assert_array_equal(out.variant_id, PANEL.variant_id[in_panel | TYPED])
    np.testing.assert_array_equal(out.call_genotype[41].sum("ploidy"), TRUTH[41].sum(axis=1))
    assert out.contig_id[out.variant_contig[-1]] == "2" and out.attrs["n_target_only"] == 83


@pytest.mark.parametrize("n_samples", [1, 2, 3])
def test_impute_few_samples_are_filled(run_impute, n_samples):
    calls = TRUTH[:50, :n_samples].copy()
    calls[::7, 0] = -1
    out = run_impute(make_cohort(calls), None)
    assert (out.call_genotype >= 0).all() and ((out.call_DS >= 0) & (out.call_DS <= 2)).all()


def test_impute_contig_order_follows_panel(run_impute):
    panel = make_cohort(CALLS[:, 70:], contigs=("1", "2"))
    ds = make_cohort(TRUTH, contigs=("1", "2")).isel(variants=TYPED)
    xr.testing.assert_equal(run_impute(ds.roll(variants=75), panel), run_impute(ds, panel))


@pytest.mark.parametrize("method", METHODS)
def test_impute_far_from_typed_variants_returns_panel_frequency(run_impute, method):
    panel = make_cohort(CALLS[:, 70:], contigs=("1", "2"))
    panel.variant_position[200:] += 600_000
    out = run_impute(make_target().isel(variants=slice(50)), panel, method=method).isel(
        variants=slice(200, None)
    )
    means = 2 * CALLS[200:, 70:].mean(axis=(1, 2))
    assert np.abs(out.call_DS.values - means[:, None]).max() < 0.0051
    assert (out.variant_R2 == 0).all() and out.variant_IMP.all()


def move_to_sex_chromosome(ds, name="X"):
    """Move `ds` to the contig `name`, with the first 100 variants in the pseudoautosomal region."""
    ds = shift_positions(ds, 2_699_520 - 10_050).assign(contig_id=("contigs", [name]))
    return ds.assign_attrs(build="GRCh37").copy(deep=True)


@pytest.mark.parametrize("second_allele", ["absent", "missing", "the same"])
def test_impute_male_chrx_is_haploid_in_any_encoding(run_impute, second_allele):
    truth, panel = TRUTH.copy(), move_to_sex_chromosome(PANEL)
    truth[100:, :30, 1] = {"absent": -2, "missing": -1, "the same": TRUTH[100:, :30, 0]}[
        second_allele
    ]
    panel.call_genotype[100:, :50, 1] = -2
    ds = move_to_sex_chromosome(make_cohort(truth, False)).isel(variants=TYPED)
    ds["sample_sex"] = "samples", np.where(np.arange(70) < 30, 1, 2).astype(np.int8)
    ds.call_genotype[40::5, :5] = ds.call_genotype[90:, 5] = -1
    out = run_impute(ds, panel)
    calls, dosages, is_doubled = (
        out.call_genotype.values,
        out.call_DS.values,
        second_allele == "the same",
    )
    assert (calls[:100] >= 0).all() and (calls[:, 30:] >= 0).all()
    assert (calls[100:, :30, 1] == (calls[100:, :30, 0] if is_doubled else -2)).all()
    assert np.mean(calls[100:, :30, 0] != TRUTH[100:, :30, 0]) < 0.02
    assert np.abs(dosages[100:, :30] / (1 + is_doubled) - TRUTH[100:, :30, 0]).mean() < 0.03
    assert np.mean(calls[:100].sum(axis=2) != TRUTH[:100].sum(axis=2)) < 0.02


def test_impute_female_chry_remains_missing(run_impute):
    calls, masked = TRUTH[100:200].copy(), np.indices((100, 70)).sum(axis=0) % 20 == 0
    calls[:, :30, 1], calls[:, 30:], calls[masked, 0] = -2, -1, -1
    ds = move_to_sex_chromosome(shift_positions(make_cohort(calls), 10**6), "Y")
    ds["sample_sex"] = "samples", np.where(np.arange(70) < 30, 1, 2).astype(np.int8)
    out = run_impute(ds, None)
    assert (out.call_genotype[:, 30:] == -1).all() and out.call_DS[:, 30:].isnull().all()
    errors = np.abs(out.call_DS.values[:, :30] - TRUTH[100:200, :30, 0])
    assert errors[~masked[:, :30]].max() == 0 and errors[masked[:, :30]].mean() < 0.1


@pytest.mark.parametrize("n_samples", [1, 70])
def test_impute_flipped_ambiguous_variant_is_dropped(run_impute, n_samples):
    """This holds even if no other variant is flipped and the allele frequency is near 0.5."""
    ds, panel = make_target().isel(samples=slice(n_samples)), PANEL.copy(deep=True)
    rows, flipped_rows = np.arange(1, 600, 12), np.arange(1, 600, 24)
    panel.variant_allele[rows] = ds.variant_allele[::3] = ["A", "T"]
    ds.call_genotype[::6] = np.sort(1 - ds.call_genotype.values[::6])
    out = run_impute(ds, panel)
    assert (
        out.variant_IMP[flipped_rows].all()
        and np.abs(CALLS[flipped_rows].mean(axis=(1, 2)) - 0.5).min() < 0.03
    )
    assert out.attrs["n_ambiguous"] == (25 if n_samples > 1 else 50)
    errors = out.call_genotype.values.sum(axis=2) != TRUTH[:, :n_samples].sum(axis=2)
    assert errors[rows].mean() < 0.03


def test_impute_matches_split_sites_by_allele_and_ignores_target_dosages(run_impute, result):
    panel, ds = PANEL.copy(deep=True), make_target()
    for row, alt in ((4, "G"), (6, "T")):  # at the position of a typed A/C variant
        panel.variant_position[row], panel.variant_allele[row] = 600, ["A", alt]
    ds["call_DS"] = ("variants", "samples"), np.full((150, 70), 0.7, np.float32)
    out = run_impute(ds, panel)
    assert out.variant_IMP[4:7].values.tolist() == [True, False, True]
    np.testing.assert_allclose(out.call_DS, result.call_DS, atol=0.02)


def test_impute_many_windows_batches_and_chunks_match_one(
    run_impute, result, small_chunks, monkeypatch
):
    monkeypatch.setattr(sites, "WINDOW_TYPED_VARIANTS", 40)
    monkeypatch.setattr(sites, "WINDOW_FLANK", 48)
    monkeypatch.setattr(plan, "BATCH_SAMPLES", 32)
    out = run_impute(
        make_target().chunk(variants=37, samples=50), PANEL.chunk(variants=170, samples=33)
    )
    assert np.abs(out.call_DS - result.call_DS).values.mean() < 0.005


def test_impute_uses_mean_of_all_batches(run_impute, monkeypatch):
    monkeypatch.setattr(plan, "BATCH_SAMPLES", 32)
    monkeypatch.setattr(plan, "_MAX_MERGED_BATCHES", 1)
    calls = np.zeros((1, 64, 2), np.int8)
    calls[:, :32], calls[:, 32:48] = -1, 1
    assert (run_impute(make_cohort(calls), None).call_DS[0, :32] == 1).all()


def test_impute_interrupted_resumes(result, ingest_calls, tmp_path, monkeypatch, caplog):
    ds, panel = (
        ingest_calls(TRUTH[:99], "target"),
        ingest_calls(CALLS[:, 70:], "panel", phased=True),
    )
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(impute_module, "write_chunk", lambda *_, **__: 1 / 0)
        dg.impute(ds, tmp_path / "out.vcz", reference=panel)
    monkeypatch.setattr(impute_module, "_impute_and_save", None)
    assert dg.impute(ds, tmp_path / "out.vcz", reference=panel).sizes["variants"] == 600
    assert "resuming" in caplog.text


def test_impute_dosages_reach_gwas_and_vcf_export(result, tmp_path, bcftools):
    trait = reference.make_phenotypes(70).height
    direct, unstored = (dg.gwas(ds, trait, family="linear") for ds in (result, result.compute()))
    np.testing.assert_allclose(direct.variant_beta, unstored.variant_beta, rtol=1e-5)
    dg.export(result, tmp_path / "out.vcf.gz")
    text = bcftools("query", "-f", r"%IMP %R2[ %DS]\n", tmp_path / "out.vcf.gz")
    table = np.array([line.split() for line in text.splitlines()])
    np.testing.assert_array_equal(table[:, 0] == "1", ~TYPED)
    np.testing.assert_allclose(table[:, 1].astype(float), result.variant_R2, atol=1e-6)
    np.testing.assert_allclose(table[:, 2:].astype(float), result.call_DS, atol=1e-6)


def shift_positions(ds, offset):
    return ds.assign(variant_position=ds.variant_position + offset)


@pytest.mark.parametrize(
    ("ds", "panel", "options", "message"),
    [
        (
            make_target().assign_attrs(build="GRCh37"),
            PANEL.assign_attrs(build="GRCh38"),
            {},
            "build",
        ),
        (make_target(), shift_positions(PANEL, 1234), {}, "another genome build"),
        (make_target(), shift_positions(PANEL, 10**7), {}, "no shared variants.*1:200-59800"),
        (make_target(), PANEL.assign(contig_id=("contigs", ["2"])), {}, "no shared variants"),
        (make_target().roll(variants=1), PANEL, {}, "target.*not sorted"),
        (make_target().roll(variants=1), None, {}, "not sorted"),
        (make_target(), PANEL.roll(variants=1), {}, "panel.*not sorted"),
        (make_target().pad(alleles=(0, 1), constant_values="G"), None, {}, "several ALT"),
        (make_target(), make_target(), {"method": "haplotypes"}, "needs a phased panel"),
        (make_target(), PANEL, {"method": "beagle"}, "method must be one of"),
        (make_target(), "absent.vcz", {}, "no store"),
    ],
)
def test_impute_invalid_input_raises(run_impute, tmp_path, ds, panel, options, message):
    with pytest.raises(dg.DaskgenError, match=message):
        run_impute(ds, panel, **options)
    assert not list(tmp_path.iterdir())


def test_impute_insufficient_memory_raises(run_impute):
    with dask.config.set({"daskgen.memory": "320MB"}), pytest.raises(dg.DaskgenError, match="GB"):
        run_impute(make_target())


def test_imputation_accuracy_matches_explicit_masking(run_impute):
    ds = make_cohort(TRUTH, False).isel(variants=TYPED)
    report = dg.imputation_accuracy(ds, reference=PANEL, fraction=0.3, method="regression")
    masked = np.isin(PANEL.variant_id, report.variant_id)
    out = run_impute(make_cohort(TRUTH, False).isel(variants=TYPED & ~masked), method="regression")
    assert masked.sum() == report.bin_n_variants.sum() == 45
    np.testing.assert_allclose(
        report.variant_r2, compute_r2(out.call_DS.values, TRUTH)[masked], atol=2e-3
    )
    np.testing.assert_allclose(report.variant_estimated_r2, out.variant_R2[masked], atol=0.01)
    is_error = out.call_genotype.values.sum(axis=2) != TRUTH.sum(axis=2)
    np.testing.assert_allclose(report.variant_error_rate, is_error[masked].mean(axis=1))
    line = dg.plot.accuracy_by_frequency(report).lines[1]
    np.testing.assert_array_equal(line.get_xydata().T, [report.bin_maf, report.bin_r2])


def test_imputation_commands_write_outputs(run_command, ingest_calls, tmp_path):
    ingest_calls(TRUTH[:300], "target"), ingest_calls(CALLS[:, 70:], "panel", phased=True)
    arguments = [tmp_path / "target.vcz", "-o", tmp_path / "out"]
    run_command("impute", *arguments, "--reference", tmp_path / "panel.vcz")
    assert dg.open_store(tmp_path / "out").variant_IMP.values.sum() == 300
    assert "exists" in run_command("impute", *arguments, fails=True)
    run_command("imputation-accuracy", *arguments)
    table = pd.read_table(tmp_path / "out.accuracy.tsv")
    assert table.error_rate.iloc[-1] < 0.05 < 0.3 < table.baseline_error_rate.iloc[-1]
    assert (tmp_path / "out.accuracy.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not EXAMPLE.is_dir(), reason="shapeit4-example is not installed")
def test_impute_real_data_matches_beagle_and_gwas_is_calibrated(tmp_path):
    panel, scaffold, truth = (
        dg.ingest(EXAMPLE / f"{name}.vcf.gz", tmp_path / name)
        for name in ("reference", "scaffold", "unphased")
    )
    out = dg.impute(scaffold, tmp_path / "out", reference=panel)
    variant_keys = [
        pd.MultiIndex.from_arrays([d.variant_position.values, *d.variant_allele.values.T])
        for d in (out, panel)
    ]
    out = dg.select(out, variants=variant_keys[0].isin(variant_keys[1]))
    frequency = panel.call_genotype.values.mean(axis=(1, 2))
    maf, true_r2 = (
        np.minimum(frequency, 1 - frequency),
        compute_r2(out.call_DS.values, truth.call_genotype.values),
    )
    included = out.variant_IMP.values & (maf > 0) & ~np.isnan(true_r2)
    assert true_r2[included & (maf >= 0.05)].mean() > 0.941  # both thresholds are Beagle 5.4's
    assert true_r2[included & (maf < 0.05)].mean() > 0.566
    estimate = out.variant_R2.values[included]
    assert np.corrcoef(estimate, true_r2[included])[0, 1] > 0.78
    assert abs(np.mean(estimate - true_r2[included])) < 0.07
    # all variants, as an R2 filter sees them
    all_estimates, true_r2 = out.variant_R2.values, np.nan_to_num(true_r2)
    for low, high in ((0.3, 0.6), (0.6, 0.8), (0.8, 1)):
        rows = out.variant_IMP.values & (all_estimates >= low) & (all_estimates <= high)
        assert abs(np.mean(all_estimates[rows] - true_r2[rows])) < 0.07

    traits = pd.DataFrame(np.random.default_rng(0).normal(size=(203, 30)), out.sample_id.values)
    hits = dg.gwas(
        dg.select(out, variants=included & (maf >= 0.01)), traits.add_prefix("y"), family="linear"
    )
    p = 10.0**-hits.variant_neg_log10_p.values
    assert stats.chi2.isf(np.nanmedian(p), 1) / 0.4549 == pytest.approx(1, abs=0.08)
    assert np.mean(p < 0.05) == pytest.approx(0.05, abs=0.01)


@pytest.mark.parametrize(("method", "max_error_rate"), [("haplotypes", 0.008), ("auto", 0.018)])
def test_impute_published_masked_calls_have_low_error(
    shared_data, tmp_path, method, max_error_rate
):
    masked, full = (
        dg.ingest(shared_data / f"openmendel/impute/target.{name}.vcf.gz", tmp_path / name)
        for name in ("typedOnly.masked", "full")
    )
    rows = np.searchsorted(full.variant_position.values, masked.variant_position.values)
    hard_calls = dg.impute(masked, tmp_path / "out", method=method).call_genotype.values.sum(axis=2)
    is_error = hard_calls != full.call_genotype.values[rows].sum(axis=2)
    # Beagle's error rate is 0.0064
    assert is_error.sum() / (masked.call_genotype.values[..., 0] < 0).sum() < max_error_rate
