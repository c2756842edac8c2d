"""Set tests against the SKAT and GMMAT manuals, which do not collapse rare variants."""

import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from reference import make_dataset, make_sample_ids

UNCORRECTED_OPTIONS = {"collapse_mac": 0, "saddlepoint": False}


@pytest.fixture(scope="module")
def skat_directory(shared_data):
    return shared_data / "association" / "skat"


def load_example(path, rows=slice(None), contig="1"):
    table = pd.read_csv(path).iloc[rows]
    table.index = make_sample_ids(len(table))
    counts = table.filter(regex=r"^g\d").to_numpy().T
    return make_dataset(np.dstack([counts > 0, counts > 1]).astype(np.int8), [contig]), table


def compute_p_value(ds, table, trait, **options):
    result = dg.set_test(
        ds, table[trait], 1000, table[["x1", "x2"]], **UNCORRECTED_OPTIONS | options
    )
    return 10 ** -result.set_neg_log10_p.item()


def test_set_test_matches_skat_example(skat_directory):
    ds, table = load_example(skat_directory / "SKAT.example.csv.gz")
    assert compute_p_value(ds, table, "y_c", family="linear", test="skat") == pytest.approx(
        0.00287706, 1e-5
    )
    for options, expected, tolerance in [
        ({"test": "skat"}, 0.1401991, 1e-5),
        ({"test": "burden"}, 0.06095529, 1e-5),
        ({"rho": 0.9}, 0.06031026, 1e-5),
        ({"test": "skat", "maf_weights": (0.5, 0.5)}, 0.4931639, 1e-5),
        ({"approximate": True}, 0.1008976, 1e-3),
        ({}, 0.1008976, 0.05),
    ]:
        actual = compute_p_value(ds, table, "y_b", family="logistic", **options)
        assert actual == pytest.approx(expected, tolerance)
    ds.call_genotype[:3, 0] = -1
    assert compute_p_value(ds, table, "y_b", family="logistic", test="skat") == pytest.approx(
        0.1401982, 1e-5
    )


def test_set_test_small_sample_matches_skat(skat_directory):
    ds, table = load_example(skat_directory / "SKAT.example.csv.gz", np.r_[:100, 1000:1100])
    options = {"family": "logistic", "test": "skat"}
    assert compute_p_value(ds, table, "y_b", **options) == pytest.approx(0.147093, 1e-5)
    assert compute_p_value(ds, table, "y_b", **options, saddlepoint=True) == pytest.approx(
        0.1511284, 0.1
    )  # SKAT uses mid-p values


def test_set_test_x_chromosome_matches_skat(skat_directory):
    ds, table = load_example(skat_directory / "SKAT.example.ChrX.csv.gz", contig="X")
    males = ds.call_genotype.values[:, table.Gender == 1]
    ds.call_genotype.values[:, table.Gender == 1] = males.max(axis=2, keepdims=True)
    options = {"family": "logistic", "sex": table.Gender, "approximate": True}
    assert compute_p_value(
        ds.assign_attrs(build="GRCh38").assign(variant_position=ds.variant_position + 10**7),
        table,
        "y",
        **options,
    ) == pytest.approx(0.9156629, 1e-3)


def test_set_test_missing_calls_match_skat(skat_directory, tmp_path):
    ds = dg.ingest(skat_directory / "Example1.bed", tmp_path / "a.vcz")
    y, covariates = (
        dg.read_table(skat_directory / "Example1.fam").PHENO1,
        dg.read_table(skat_directory / "Example1.Cov"),
    )
    sets = pd.read_table(skat_directory / "Example1.SetID", sep=" ", names=["set", "snp"])
    weights = pd.read_table(
        skat_directory / "Example1_Weight.txt", sep=" ", names=["snp", "weight"]
    )
    expected = pd.read_table(skat_directory / "expected_Example1.tsv")
    for column, arguments in [
        ("p_no_covariates", [skat_directory / "Example1.SetID"]),
        ("p_X1_X2", [sets, covariates]),
        ("p_X1_X2_custom_weights", [sets.merge(weights), covariates]),
    ]:
        result = dg.set_test(ds, y, *arguments, family="linear", test="skat", **UNCORRECTED_OPTIONS)
        np.testing.assert_allclose(10**-result.set_neg_log10_p, expected[column], rtol=1e-4)
    assert result.set_id.values.tolist() == expected["set"].tolist()


def test_set_test_families_match_skat(skat_directory):
    ds, table = load_example(skat_directory / "SKAT.fam.example.csv.gz")
    kinship = pd.read_csv(skat_directory / "SKAT.fam.example.K.csv.gz").to_numpy()
    options = {"family": "linear", "grm": pd.DataFrame(kinship, table.index, table.index)}
    result = dg.set_test(
        ds, table.y, 100, table[["x1", "x2"]], approximate=True, **UNCORRECTED_OPTIONS | options
    )
    assert 10 ** -result.set_skat_neg_log10_p.item() == pytest.approx(0.2123192, 1e-4)
    assert 10 ** -result.set_neg_log10_p.item() == pytest.approx(0.352943, 1e-3)


def test_set_test_matches_smmat(shared_data, tmp_path):
    directory = shared_data / "association" / "gmmat"
    ds, table = (
        dg.ingest(directory / "geno.bed", tmp_path / "a.vcz"),
        dg.read_table(directory / "pheno.txt"),
    )
    grm = pd.read_table(directory / "GRM.txt.bz2").to_numpy()
    names = ["set", "chr", "pos", "ref", "alt", "weight"]
    sets = pd.read_table(directory / "SetID.withweights.txt", names=names)
    # SMMAT counts the table's ALT allele, even if it is the major allele.
    rows = pd.Index(ds.variant_position.values).get_indexer(sets.pos)
    is_alt_minor = dg.variant_stats(ds).variant_allele_frequency.values[rows, 1] <= 0.5
    sets["weight"] *= np.where(
        is_alt_minor == (ds.variant_allele.values[rows, 1] == sets.alt), 1, -1
    )
    result = dg.set_test(
        *(ds, table.disease, sets, table[["age", "sex"]]),
        family="logistic",
        grm=pd.DataFrame(grm, table.index, table.index),
        maf_weights=(1, 25),
        rho=(0, 0.01, 0.04, 0.09, 0.16, 0.25, 0.5, 1),
        approximate=True,
        max_missing=1,
        **UNCORRECTED_OPTIONS,
    )
    expected = pd.read_table(directory / "expected_SMMAT.tsv")
    np.testing.assert_allclose(10**-result.set_burden_neg_log10_p, expected.burden_p, rtol=1e-4)
    np.testing.assert_allclose(10**-result.set_skat_neg_log10_p, expected.skat_p, rtol=1e-4)
    # SMMAT uses a different approximation of the final integral.
    np.testing.assert_allclose(10**-result.set_neg_log10_p, expected.skato_p, rtol=0.03)
    assert result.set_rho.values.tolist() == expected.skato_rho.tolist()
