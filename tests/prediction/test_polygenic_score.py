import gzip

import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from daskgen import iht, polygenic_score
from reference import compute_dosages, impute_means, make_dataset, make_sample_ids, write_vcf

RNG = np.random.default_rng(0)
CALLS = (RNG.random((40, 200, 2)) < 0.4).astype(np.int8)
CALLS[RNG.random((40, 200)) < 0.03] = -1
X, BETA = impute_means(compute_dosages(CALLS)), RNG.normal(size=40).round(3)
IS_REF = np.arange(40) % 3 == 0
EXPECTED = np.where(IS_REF, 2 - X, X) @ BETA
DS = make_dataset(CALLS)
TABLE = pd.DataFrame(
    {
        "rsID": [f"v{i}" for i in range(40)],
        "chr_name": "chr1",
        "chr_position": np.arange(40) + 1,
        "effect_allele": np.where(IS_REF, "A", "C"),
        "other_allele": np.where(IS_REF, "C", "A"),
        "effect_weight": BETA,
    }
).sample(frac=1, random_state=0)
RATIOS = np.exp(TABLE.effect_weight)


@pytest.fixture(params=["all labels", "some labels"])
def lookup_mode(request, monkeypatch):
    if request.param == "some labels":
        monkeypatch.setattr("daskgen.prediction.polygenic_score._FULL_READ_FRACTION", np.inf)


def format_tsv(table, **options):
    return table.to_csv(**{"sep": "\t", "index": False} | options)


def compute_scores(ds, weights, **options):
    return polygenic_score(ds, weights, **options).sample_score.values[:, 0]


MINIMAL_TABLE = TABLE[["rsID", "effect_allele", "effect_weight"]]
SSF = ["variant_id", "chromosome", "base_pair_location", "effect_allele", "other_allele"]
FILES = {
    "catalog": "###PGS CATALOG SCORING FILE\n#pgs_id=PGS1\n#weight_type=beta\n" + format_tsv(TABLE),
    "harmonised": format_tsv(
        TABLE.assign(rsID="", chr_position=41 - TABLE.chr_position, hm_chr=1).assign(
            hm_pos=TABLE.chr_position, is_dominant=False
        )
    ),
    "another build": format_tsv(TABLE.assign(chr_position=TABLE.chr_position + 1000)),
    "no other allele": format_tsv(TABLE.drop(columns=["rsID", "other_allele"])),
    "other strand": format_tsv(TABLE.replace({"A": "t", "C": "g"})),
    "ssf": format_tsv(
        TABLE.iloc[:, :5].set_axis(SSF, axis=1).assign(odds_ratio=RATIOS, p_value="#NA")
    ),
    "plink": format_tsv(MINIMAL_TABLE, sep=" ", header=False),
    "plink2": format_tsv(MINIMAL_TABLE.set_axis(["#ID", "A1", "BETA"], axis=1)),
    "long names": format_tsv(
        MINIMAL_TABLE.assign(rsID=[f"1:{position}:A:C" for position in TABLE.chr_position])
    ),
    "spreadsheet": "\ufeffMy score\r\n\r\n" + format_tsv(TABLE, sep=";", decimal=","),
}


@pytest.mark.parametrize("name", FILES)
def test_polygenic_score_reads_weight_file_formats(name, tmp_path, lookup_mode):
    (tmp_path / "w.gz").write_bytes(gzip.compress(FILES[name].encode()))
    np.testing.assert_allclose(compute_scores(DS, tmp_path / "w.gz"), EXPECTED, atol=1e-9)


def test_polygenic_score_matches_plink2(plink2, run_command, tmp_path):
    vcf, weights = write_vcf(tmp_path / "a.vcf", CALLS), tmp_path / "weights"
    weights.write_text(FILES["plink"])
    plink2("--vcf", vcf, "--score", weights, "cols=+scoresums", "--out", tmp_path / "plink")
    dg.ingest(vcf, tmp_path / "a.vcz")
    run_command("score", tmp_path / "a.vcz", "--weights", weights, "-o", tmp_path / "ours")
    expected = dg.read_table(tmp_path / "plink.sscore")["SCORE1_SUM"]
    actual = dg.read_table(tmp_path / "ours.scores.tsv")["weight"]
    pd.testing.assert_series_equal(actual, expected, check_names=False, atol=1e-4)


def test_polygenic_score_supports_dosages_and_multiple_columns(backend):
    ds = DS.assign(call_DS=(("variants", "samples"), (X.T / 2).astype(np.float32)))
    table = TABLE.assign(half=TABLE.effect_weight / 2).set_index("rsID")
    result = polygenic_score(ds, table, columns=["effect_weight", "half"]).sample_score
    expected = np.where(IS_REF, 2 - X / 2, X / 2) @ BETA
    np.testing.assert_allclose(result, np.outer(expected, [1, 0.5]), atol=1e-5)


def test_polygenic_score_counts_every_weight(lookup_mode):
    ds = make_dataset(CALLS[:8].copy())
    ds.call_genotype[4] = -1
    alleles = ["A T", "A C", "AT A", "A C", "A C", "A C", "A C", "A G"]
    ds["variant_allele"] = ("variants", "alleles"), np.array([pair.split() for pair in alleles])
    ds["variant_position"] = "variants", [1, 2, 3, 4, 5, 6, 7, 7]
    rows = ["1 T A", "2 C A", "3 AT A", "4 C A", "4 A C", "5 A C", "6 G A", "7 G A", "9 C A"]
    table = pd.DataFrame(map(str.split, rows), columns=["pos", "A1", "A2"]).assign(chr=1, beta=1)
    result = polygenic_score(ds, table)
    counts = {"weights": 9, "used": 4, "swapped": 1, "absent": 2, "repeated": 2, "uncalled": 1}
    assert {name: result.attrs[f"n_{name}"] for name in counts} == counts
    unambiguous_score = X[:, 1] + 2 - X[:, 2] + X[:, 7]
    np.testing.assert_allclose(result.sample_score[:, 0], X[:, 0] + unambiguous_score)
    np.testing.assert_allclose(compute_scores(ds, table, strand="unknown"), unambiguous_score)

    table.loc[1, ["A1", "A2"]] = "G", "T"  # makes the strand of the A/T variant ambiguous
    result = polygenic_score(ds, table)
    assert (result.attrs["n_flipped"], result.attrs["n_ambiguous"]) == (1, 1)
    np.testing.assert_allclose(result.sample_score[:, 0], unambiguous_score)
    np.testing.assert_allclose(
        compute_scores(ds, table, strand="same"), X[:, 0] + unambiguous_score - X[:, 1]
    )


def test_polygenic_score_applies_iht_fit_to_swapped_alleles():
    y = pd.Series(X[:, 3] - X[:, 20] + np.cos(np.arange(200)) / 3, make_sample_ids(200), name="y")
    fit = iht(DS, y, family="linear", k=2)
    swapped_ds = make_dataset(np.where(CALLS < 0, CALLS, 1 - CALLS))
    swapped_ds["variant_allele"] = swapped_ds.variant_allele[:, ::-1]
    result = polygenic_score(swapped_ds.isel(variants=slice(2, 30)), fit)
    np.testing.assert_allclose(result.sample_score.sel(scores="y"), X @ fit.variant_beta.values)


@pytest.mark.parametrize(
    "column", ["effect_allele_frequency", "allelefrequency_effect", "EAF", "A1_FREQ"]
)
def test_polygenic_score_imputes_with_effect_allele_frequency(column, backend, tmp_path):
    frequency = np.linspace(0.05, 0.9, 40).round(3)
    table = TABLE.assign(**{column: frequency[TABLE.index]}).replace({"A": "T", "C": "G"})
    (tmp_path / "w").write_text(format_tsv(table, sep=";", decimal=","))
    counts = np.where(IS_REF, 2 - compute_dosages(CALLS), compute_dosages(CALLS))
    expected = np.where(np.isnan(counts), 2 * frequency, counts) @ BETA
    np.testing.assert_allclose(compute_scores(DS, tmp_path / "w"), expected, atol=1e-6)
    index = np.isnan(counts).sum(axis=1).argmax()
    single = polygenic_score(dg.select(DS, samples=[index]), table)
    assert single.sample_score.item() == pytest.approx(expected[index], abs=1e-6)
    assert single.attrs["n_imputed_from_weights"] == np.isnan(counts[index]).sum() > 0
    np.testing.assert_allclose(
        compute_scores(DS, table, frequencies="samples"), EXPECTED, atol=1e-6
    )


def test_polygenic_score_of_single_sample_equals_score_in_cohort():
    rng = np.random.default_rng(3)
    calls = (rng.random((1500, 200, 2)) < rng.uniform(0.1, 0.9, (1500, 1, 1))).astype(np.int8)
    calls[rng.random((1500, 200)) < 0.02] = -1
    ds, y = make_dataset(calls), pd.Series(rng.normal(size=200), make_sample_ids(200), name="y")
    hits = dg.gwas(ds, y, family="linear")
    hits["variant_beta"] = abs(hits.variant_beta)
    expected = impute_means(compute_dosages(calls)) @ hits.variant_beta.values.ravel()
    np.testing.assert_allclose(compute_scores(ds, hits), expected)
    single_ds = dg.select(ds, samples=[0])
    assert compute_scores(single_ds, hits)[0] == pytest.approx(expected[0])
    biased_score = compute_scores(single_ds, hits, frequencies="samples")[0]
    assert expected[0] - biased_score > 0.5 * expected.std()


def test_polygenic_score_without_frequencies_requires_min_sample_count():
    with pytest.raises(dg.DaskgenError, match=r"cannot be imputed.*50 samples; got 49"):
        polygenic_score(dg.select(DS, samples=slice(49)), TABLE)
    index = np.flatnonzero((CALLS >= 0).all(axis=(0, 2)))[0]
    assert compute_scores(dg.select(DS, samples=[index]), TABLE) == pytest.approx(EXPECTED[index])
    partial_table = TABLE.assign(eaf=np.where(TABLE.index < 10, "0.5", "NR"))
    attrs = polygenic_score(DS, partial_table).attrs
    assert (attrs["n_imputed_from_weights"], attrs["n_imputed_from_samples"]) == (10, 30)


def test_iht_and_score_commands_match_api(run_command, ingest_calls, tmp_path):
    ds, store = ingest_calls(CALLS), tmp_path / "cohort.vcz"
    noise = np.random.default_rng(2).normal(0, 0.3, (200, 3))
    table = pd.DataFrame(noise, make_sample_ids(200), ["a", "b", "age"])
    table[["a", "b"]] += X[:, [3, 20]]
    table.to_csv(tmp_path / "pheno.csv", index_label="IID")
    (tmp_path / "genes").write_text("variant_id group weight\nv3 g1 2\nv4 g1 1\n")
    common = ["iht", store, "--pheno", tmp_path / "pheno.csv", "--family", "linear"]
    common += ["--covar", "age", "-o", tmp_path / "fit"]
    run_command(*common, "--trait", "a", "-k", 2, "--groups", tmp_path / "genes", "--n-groups", 1)
    assert list(pd.read_table(tmp_path / "fit.weights.tsv").variant_id) == ["v3", "v4"]
    assert "range" in run_command(*common, "--trait", "a", "-k", "many", fails=True)

    run_command(
        *common,
        "--trait",
        "a,b",
        "-k",
        "1-3",
        "--plot",
        "--weights",
        tmp_path / "genes",
        "--overwrite",
    )
    assert list(pd.read_table(tmp_path / "fit.fit.tsv").k) == [2, 2]
    assert len(pd.read_table(tmp_path / "fit.loss.tsv")) == 3
    assert (tmp_path / "fit.loss.png").read_bytes().startswith(b"\x89PNG")
    run_command("score", store, "--weights", tmp_path / "fit.weights.tsv", "-o", tmp_path / "fit")
    fit = iht(ds, table[["a", "b"]], table.age, family="linear", k=2)
    written = dg.read_table(tmp_path / "fit.scores.tsv")[["a", "b"]]
    np.testing.assert_allclose(written, X @ fit.variant_beta.values, atol=1e-5)
    index = np.flatnonzero(CALLS[3, :, 0] < 0)[0]
    single = polygenic_score(dg.select(ds, samples=[index]), tmp_path / "fit.weights.tsv")
    np.testing.assert_allclose(single.sample_score[0], written.iloc[index], atol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_tsv(TABLE.drop(columns="effect_allele")), "needs a column effect_allele"),
        (format_tsv(TABLE.drop(columns="effect_weight")), "no column effect_weight"),
        (format_tsv(TABLE.drop(columns=["rsID", "chr_name"])), "needs a column variant_id"),
        (format_tsv(TABLE[:0]), "no variants"),
        (format_tsv(TABLE.assign(effect_weight=0)), "zero or missing"),
        (format_tsv(TABLE.assign(chr_position=1.5)), "line 2.*whole number"),
        (format_tsv(TABLE.assign(EAF=40)), "line 2.*EAF is 40.*from 0 to 1"),
        (format_tsv(TABLE.assign(is_recessive="TRUE")), "line 2.*additive"),
        (format_tsv(TABLE.assign(rsID="rs1", chr_name=2)), "Only 0 of 40.*genome build"),
        (format_tsv(TABLE.rename(columns={"effect_weight": "OR"})), "must be positive"),
        ("#weight_type=OR\n" + format_tsv(TABLE.assign(effect_weight=RATIOS)), "Say which"),
        ("v1 A 0.5\nv2 A high\n", "line 2|'high'"),
        ("v1 A 0.5\nv2 A\n", "line 2: found 2 cells where the table has 3 columns"),
        ("", "empty"),
    ],
    ids=lambda value: value[:12],
)
def test_polygenic_score_invalid_weights_raise(text, message, tmp_path):
    (tmp_path / "w").write_text(text)
    with pytest.raises(dg.DaskgenError, match=message):
        polygenic_score(DS, tmp_path / "w")
