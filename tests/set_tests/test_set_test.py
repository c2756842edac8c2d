import dask
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import daskgen as dg
from daskgen.stats.chi2_mixtures import compute_mixture_log_p
from reference import compute_dosages, impute_means, make_dataset, make_phenotypes

TABLE = make_phenotypes(301)
TABLE.loc[["s3", "s77"], "height"] = np.nan
USED = TABLE.height.notna().to_numpy()
DESIGN = np.c_[np.ones(301), TABLE.age][USED]
PROJECTION = np.eye(299) - DESIGN @ np.linalg.pinv(DESIGN)
RESIDUALS = PROJECTION @ TABLE.height[USED]
SETS = {
    "near": [f"v{i}" for i in range(20, 60)],
    "overlapping": [f"v{i}" for i in range(50, 75)],
    "scattered": [f"v{i}" for i in [*range(0, 150, 7), 590, 599]],
}


def run_linear_set_test(ds, sets=SETS, **options):
    return dg.set_test(ds, TABLE.height, sets, TABLE.age, family="linear", **options)


def build_reference_columns(x, ids, max_maf=0.5):
    """Return weighted minor allele counts, with the collapsed column first, and ACAT weights."""
    x = x[USED][:, [int(name[1:]) for name in ids]]
    x = x[:, np.isnan(x).mean(axis=0) <= 0.15]
    x = np.where(np.nanmean(x, axis=0) > 1, 2 - x, x)
    maf, mac = np.nanmean(x, axis=0) / 2, np.nansum(x, axis=0)
    weights, is_included = stats.beta.pdf(maf, 1, 25), (mac >= 0.5) & (maf <= max_maf)
    pooling = np.c_[is_included & (mac <= 10), np.eye(len(mac))[:, is_included & (mac > 10)]]
    pooling = pooling[:, pooling.any(axis=0)]
    return impute_means(x) * weights @ pooling, weights**2 * maf * (1 - maf) @ pooling


@pytest.mark.parametrize("form", ["memory", "store", "dosages"])
def test_set_test_matches_dense_reference(calls, ingest_calls, small_chunks, form):
    ds, x = ingest_calls(calls) if form == "store" else make_dataset(calls), compute_dosages(calls)
    if form == "dosages":
        x = np.abs(x - np.random.default_rng(0).choice([0, 1 / 8], x.shape, p=[0.98, 0.02]))
        ds = make_dataset(calls.clip(-1))  # a haploid call's dosage would be doubled
        ds["call_DS"] = ("variants", "samples"), x.T.astype(np.float32)
    result = run_linear_set_test(ds, test="acat-o", max_maf=[0.5, 0.05])
    assert result.set_id.values.tolist() == np.repeat(list(SETS), 2).tolist()
    variance = RESIDUALS @ RESIDUALS / 297
    for i in range(6):
        row = result.isel(sets=i)
        g, acat_weights = build_reference_columns(
            x, SETS[row.set_id.item()], row.set_max_maf.item()
        )
        scores, covariance = RESIDUALS @ g, variance * g.T @ PROJECTION @ g
        single = stats.chi2.sf(scores**2 / covariance.diagonal(), 1).clip(0, 0.999)
        expected = {
            "burden_": stats.chi2.sf(scores.sum() ** 2 / covariance.sum(), 1),
            "skat_": np.exp(
                compute_mixture_log_p(np.linalg.eigvalsh(covariance), scores @ scores)[0]
            ),
            "acat_": stats.cauchy.sf(np.average(stats.cauchy.isf(single), weights=acat_weights)),
        }
        expected[""] = stats.cauchy.sf(stats.cauchy.isf(list(expected.values())).mean())
        for name, p in expected.items():
            assert 10 ** -row[f"set_{name}neg_log10_p"].item() == pytest.approx(p, 1e-5)


def test_burden_single_variant_matches_minor_allele_effect(calls):
    ds = make_dataset(calls[:60])
    single = dg.gwas(ds, TABLE.height, TABLE.age, family="linear").squeeze()
    result = run_linear_set_test(ds, 1, test="burden", max_missing=1)
    expected = single.variant_beta.values * np.where(single.variant_frequency > 0.5, -1, 1)
    is_finite = np.isfinite(expected)
    np.testing.assert_allclose(result.set_beta[is_finite], expected[is_finite], rtol=1e-6)


@pytest.mark.parametrize("test", ["lrt", "rlrt"])
def test_likelihood_ratio_matches_dense_fit(calls, test):
    g, _ = build_reference_columns(compute_dosages(calls), SETS["near"])
    rng = np.random.default_rng(3)
    y = g @ rng.normal(size=g.shape[1]) / 25 + rng.normal(size=299)
    values, vectors = np.linalg.eigh(g @ g.T)

    def compute_deviance(log_ratio):
        scale = 1 + np.exp(log_ratio) * values.clip(0)
        x, z = (vectors.T @ DESIGN) / np.sqrt(scale)[:, None], vectors.T @ y / np.sqrt(scale)
        rss, total = np.linalg.lstsq(x, z)[1][0], np.log(scale).sum()
        if test == "lrt":
            return 299 * np.log(rss) + total
        return 297 * np.log(rss) + total + np.linalg.slogdet(x.T @ x)[1]

    expected = (
        compute_deviance(-60) - optimize.minimize_scalar(compute_deviance, bounds=(-15, 0)).fun
    )
    trait, sets = pd.Series(y, TABLE.index[USED]), {"near": SETS["near"]}
    result = dg.set_test(make_dataset(calls), trait, sets, TABLE.age, family="linear", test=test)
    assert expected > 3 and result.set_statistic.item() == pytest.approx(expected, 1e-4)


def simulate_null_sets(n_samples, n_sets, size, max_frequency):
    rng = np.random.default_rng(0)
    frequency = np.exp(
        rng.uniform(np.log(0.5 / n_samples), np.log(max_frequency), (n_sets * size, 1, 1))
    )
    alleles = rng.random((n_sets * size, n_samples, 2), np.float32) < frequency
    return make_dataset(alleles.view(np.int8))


@pytest.mark.parametrize(("test", "n_samples"), [("skat-o", 200), ("acat-o", 200), ("score", 15)])
def test_set_test_null_p_values_are_uniform(test, n_samples):
    table = make_phenotypes(n_samples)
    options = {"family": "linear", "test": test, "maf_weights": (1, 5), "collapse_mac": 3}
    result = dg.set_test(
        simulate_null_sets(n_samples, 400, 8, 0.3), table.height, 8, table.age, **options
    )
    p = 10 ** -result.set_neg_log10_p.dropna("sets").values
    assert 0.02 < (p < 0.05).mean() < 0.08 and 0.4 < (p < 0.5).mean() < 0.6


def test_set_test_ultra_rare_unbalanced_controls_type_1_error():
    ds, cases = simulate_null_sets(1000, 500, 8, 0.012), make_phenotypes(1000).age.rank() <= 10
    hits = [
        (
            dg.set_test(ds, cases, 8, family="logistic", test="skat", **options).set_neg_log10_p > 3
        ).sum()
        for options in ({}, {"saddlepoint": False, "collapse_mac": 0})
    ]
    assert hits[0] <= 1 and hits[1] >= 5


def test_set_test_dense_and_sparse_columns_agree(monkeypatch):
    ds, table = simulate_null_sets(1100, 6, 20, 0.9), make_phenotypes(1100)
    results = []
    for threshold in (0, np.inf):
        monkeypatch.setattr("daskgen.set_tests.collapsing._DENSE_MIN_FRACTION", threshold)
        result = dg.set_test(
            ds, table.height > table.height.median(), 20, table.age, family="logistic"
        )
        results.append(result.set_neg_log10_p)
    np.testing.assert_allclose(*results, rtol=1e-8)


def test_set_test_skewed_trait_controls_type_1_error():
    ds, trait = simulate_null_sets(1000, 500, 4, 0.012), np.exp(make_phenotypes(1000).age / 8)
    corrected, uncorrected = (
        dg.set_test(
            ds, trait, 4, family="linear", test="skat", saddlepoint=use_saddlepoint
        ).set_neg_log10_p
        for use_saddlepoint in (True, False)
    )
    assert (corrected > 3).sum() <= 1 and (uncorrected > 3).sum() >= 4


def test_saddlepoint_near_constant_trait_is_unit_invariant():
    ds = simulate_null_sets(400, 4, 3, 0.01)
    probability = 0.08 + 0.4 * ds.call_genotype.values[:3].sum(axis=(0, 2))
    y = pd.Series(1.0 * (np.random.default_rng(0).random(400) < probability), ds.sample_id.values)
    unscaled, *rescaled = (
        dg.set_test(ds, (y * unit).rename("y"), 3, family="linear").set_neg_log10_p
        for unit in (1, 1e-3, 1e3)
    )
    assert unscaled[0] > 2
    np.testing.assert_allclose(rescaled, [unscaled, unscaled], 1e-6)
    small_offset, large_offset = (
        dg.gwas(ds, (y + base).rename("y"), family="gamma", min_mac=1).variant_neg_log10_p
        for base in (0.2, 1000)
    )
    assert small_offset.max() > 1.5
    np.testing.assert_allclose(large_offset, small_offset, 1e-3)


def test_saddlepoint_low_variance_dosages_skip_continuity_correction():
    rng, ds = np.random.default_rng(0), make_dataset(np.zeros((100, 3000, 2), np.int8))
    ds["call_DS"] = ("variants", "samples"), rng.random((100, 3000), np.float32) / 250
    y = pd.Series(rng.random(3000) < 0.1, ds.sample_id.values, name="ill")
    corrected, uncorrected = (
        dg.gwas(ds, y, family="logistic", saddlepoint=use_saddlepoint).variant_neg_log10_p[:, 0]
        for use_saddlepoint in (True, False)
    )
    assert uncorrected.max() > 1.5
    np.testing.assert_allclose(corrected, uncorrected, atol=0.02)
    sets = dg.set_test(ds, y, 1, family="logistic", test="burden")
    np.testing.assert_allclose(sets.set_neg_log10_p, uncorrected, atol=0.02)


@pytest.mark.parametrize("test", ["acat-o", "skat-o", "score"])
def test_set_test_is_invariant_to_weight_scale(calls, test):
    table = pd.DataFrame({"set": "near", "variant_id": SETS["near"]})
    unit_weights, tiny_weights = (
        run_linear_set_test(make_dataset(calls), table.assign(weight=weight), test=test)
        for weight in (1, 1e-200)
    )
    for name in ("set_neg_log10_p", "set_beta"):
        np.testing.assert_allclose(tiny_weights[name], unit_weights[name], 1e-6)


def test_set_test_grm_corrects_for_relatedness():
    """Families of ten share their rare alleles and much of the trait."""
    family = np.arange(300) // 10
    ds = make_dataset(simulate_null_sets(30, 200, 5, 0.2).call_genotype.values[:, family])
    trait = TABLE.age[:300] + 15 * np.random.default_rng(5).normal(size=30)[family]
    grm = pd.DataFrame(1.0 * (family == family[:, None]), trait.index, trait.index)
    for y, kind in ((trait, "linear"), (trait > trait.median(), "logistic")):
        corrected, uncorrected = (
            dg.set_test(ds, y, 5, family=kind, test="skat", grm=matrix).set_neg_log10_p
            for matrix in (grm, None)
        )
        assert (corrected > 2).mean() < 0.04 and (uncorrected > 2).mean() > 0.15


def test_set_test_strong_signal_does_not_underflow():
    ds = simulate_null_sets(3000, 1, 30, 0.05)
    trait = make_phenotypes(3000).height + 60 * ds.call_genotype.values.sum(axis=(0, 2))
    result = dg.set_test(ds, trait, 30, family="linear", saddlepoint=False).squeeze()
    best = max(result.set_burden_neg_log10_p, result.set_skat_neg_log10_p)
    assert 400 < best - np.log10(7) <= result.set_neg_log10_p < 700


def test_set_test_applies_annotation_masks_and_reports_status(calls, caplog):
    calls = calls.copy()
    calls[0], calls[1] = 0, TABLE.sex.to_numpy()[:, None]
    members = [("fixed", "v0"), ("absent", "rs1"), ("sex", "v1")]
    table = pd.DataFrame(members + [("A", v) for v in SETS["near"]], columns=["set", "snp"])
    table["annotation"] = ["LoF"] * 23 + ["missense"] * 20
    run_set_test = lambda sets, **options: dg.set_test(  # noqa: E731
        make_dataset(calls), TABLE.height, sets, TABLE.sex, family="linear", **options
    )
    result = run_set_test(table, annotations=["lof", "lof+missense"])
    assert result.set_status.values.tolist() == [2, 2, 1, 1, 3, 3, 0, 0]
    assert all(repr(name) in caplog.text for name, _ in members)
    explicit_sets = run_set_test({"lof": SETS["near"][:20], "both": SETS["near"]})
    np.testing.assert_allclose(result.set_neg_log10_p[6:], explicit_sets.set_neg_log10_p)
    with pytest.raises(dg.DaskgenError, match="annotated 'stop'"):
        run_set_test(table, annotations="stop")


def test_set_test_is_independent_of_thread_count(calls):
    results = []
    for threads in (1, 5):
        with dask.config.set(num_workers=threads):
            results.append(run_linear_set_test(make_dataset(calls), "100/60", test="skat"))
    assert results[0].equals(results[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": "rlrt", "family": "logistic"}, "for the linear family"),
        ({"test": "skat", "rho": 0.5}, "for the test skat-o"),
        ({"max_maf": [0.01, 5]}, "max_maf must be"),
        ({"max_maf": []}, "max_maf must be"),
        ({"maf_weights": 3}, "two numbers"),
        ({"annotations": "lof"}, "column annotation"),
        ({"trait": TABLE}, "one trait at a time"),
        ({"mixed_method": "dense"}, "is for a mixed model"),
        ({"grm": np.eye(301)}, "no sample IDs"),
    ],
)
def test_set_test_invalid_options_raise(calls, options, message):
    with pytest.raises(dg.DaskgenError, match=message):
        dg.set_test(
            make_dataset(calls), **{"trait": TABLE.age, "sets": 50, "family": "linear"} | options
        )


def test_set_commands_match_api(calls, ingest_calls, run_command, tmp_path):
    ds = ingest_calls(calls)
    TABLE.to_csv(tmp_path / "pheno.tsv", sep="\t", na_rep="NA")
    (tmp_path / "genes.bed").write_text("chr1\t0\t40\t=A\nchr1\t40\t90\tB\nchr9\t1\t2\tC\n")
    common = [tmp_path / "cohort.vcz", "--pheno", tmp_path / "pheno.tsv", "--trait", "height"]
    common += ["--covar", "age", "--sets", tmp_path / "genes.bed", "-o", tmp_path / "out"]
    run_command("grm", tmp_path / "cohort.vcz", "-o", tmp_path / "all")
    run_command("set-test", *common, "--family", "linear", "--grm", tmp_path / "all")
    written = pd.read_table(tmp_path / "out.height.sets.tsv")
    expected = run_linear_set_test(ds, tmp_path / "genes.bed", grm=dg.grm(ds))
    np.testing.assert_allclose(written.neg_log_10_p_value, expected.set_neg_log10_p, rtol=1e-4)
    assert written["set"].tolist() == ["'=A", "B", "C"] and written.status[2] == "empty"
    run_command("select-sets", *common, "--penalty", "mcp")
    assert pd.read_table(tmp_path / "out.height.path.tsv").chosen.sum() == 1
    assert not pd.read_table(tmp_path / "out.height.selection.tsv").selected.any()
