"""The commands on 1000 Genomes data, compared with bcftools, plink2 and NumPy."""

import gzip

import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree

import daskgen as dg
from reference import (
    compute_dosages,
    compute_reference_grm,
    fit_least_squares,
    read_bcftools_records,
    read_store_records,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def genomes(shared_data):
    return shared_data / "1000g"


@pytest.fixture(scope="module")
def stores(genomes, run_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("genomes")
    run_command("ingest", genomes / "phase3_subset" / "*.vcf.gz", "-o", directory / "phase3_subset")
    run_command("ingest", genomes / "example" / "1kg_example.vcf.gz", "-o", directory / "example")
    return directory


def test_ingest_phase3_matches_bcftools_split(genomes, stores, bcftools, tmp_path):
    ds = dg.open_store(stores / "phase3_subset")
    assert dg.info(ds).index.tolist() == [*map(str, range(1, 23)), "X"]
    for contig in dg.info(ds).index:
        path = genomes / "phase3_subset" / f"1KG_phase3_subset_chr{contig}.vcf.gz"
        uncompressed_path = tmp_path / "plain.vcf"
        uncompressed_path.write_bytes(gzip.decompress(path.read_bytes()))
        assert read_store_records(dg.select(ds, region=contig)) == read_bcftools_records(
            bcftools, uncompressed_path, split=True
        )


@pytest.mark.parametrize("method", ["gram", "lanczos"])
@pytest.mark.parametrize("name", ["example", "phase3_subset"])
def test_pca_four_components_separate_super_populations(
    genomes, stores, run_command, tmp_path, name, method
):
    run_command("pca", stores / name, "--method", method, "-o", tmp_path / "pca")
    vectors = dg.read_table(tmp_path / "pca.eigenvec")
    labels = dg.read_table(genomes / "example" / "1kg_example_samples.tsv").super_population
    codes, points = labels[vectors.index].cat.codes.values, vectors.values[:, :4]
    votes = [
        np.bincount(codes[neighbors[1:]]).argmax()
        for neighbors in KDTree(points).query(points, 6)[1]
    ]
    assert np.mean(votes == codes) >= (0.98 if name == "example" else 0.97)
    if name == "example":
        expected = genomes / "expected" / "1kg_example.plink2"
        np.testing.assert_allclose(
            np.loadtxt(tmp_path / "pca.eigenval"), np.loadtxt(f"{expected}.eigenval"), 1e-4
        )
        plink_values = dg.read_table(f"{expected}.eigenvec").filter(like="PC").values[:, :4]
        np.testing.assert_allclose(abs(points), abs(plink_values), atol=1e-5)


def test_grm_matches_numpy_and_plink2(genomes, stores, run_command, plink2, tmp_path):
    run_command("grm", stores / "phase3_subset", "-o", tmp_path / "all")
    ds = dg.open_store(stores / "phase3_subset")
    autosomes = ds.contig_id.values[ds.variant_contig.values] != "X"
    expected = compute_reference_grm(ds.call_genotype.values[autosomes])[np.tril_indices(1126)]
    assert abs(np.fromfile(tmp_path / "all.grm.bin", "<f4") - expected).max() < 1e-6

    run_command("grm", stores / "example", "-o", tmp_path / "ours")
    vcf = genomes / "example" / "1kg_example.vcf.gz"
    plink2("--vcf", vcf, "--double-id", "--make-grm-bin", "--out", tmp_path / "theirs")
    for suffix in ("grm.bin", "grm.N.bin"):
        actual, plink_values = (
            np.fromfile(tmp_path / f"{side}.{suffix}", "<f4") for side in ("ours", "theirs")
        )
        np.testing.assert_allclose(actual, plink_values, atol=1e-6)
    assert (tmp_path / "ours.grm.id").read_text() == (tmp_path / "theirs.grm.id").read_text()


def test_gwas_linear_matches_numpy_and_plink2(genomes, stores, run_command, plink2, tmp_path):
    annotations = genomes / "phase3_subset" / "annot.tsv"
    options = ["--trait", "outcome", "--covar", "sex,Population", "--family", "linear"]
    options += ["--no-saddlepoint", "--no-variance-weights"]
    run_command(
        "gwas", stores / "example", "--pheno", annotations, *options, "-o", tmp_path / "ours"
    )
    actual = pd.read_table(tmp_path / "ours.outcome.tsv")
    actual = actual[["beta", "standard_error", "neg_log_10_p_value"]].values.T
    ds = dg.open_store(stores / "example")
    table = pd.read_table(annotations, index_col=0).loc[ds.sample_id.values].rename_axis("#IID")
    covariates = pd.get_dummies(table[["sex", "Population"]], drop_first=True, dtype=int)
    expected = fit_least_squares(
        compute_dosages(ds.call_genotype.values), table.outcome.values, covariates.values
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)

    table[["outcome"]].to_csv(tmp_path / "trait", sep="\t")
    covariates.to_csv(tmp_path / "covariates", sep="\t")
    plink2(
        *("--vcf", genomes / "example" / "1kg_example.vcf.gz", "--out", tmp_path / "theirs"),
        *("--pheno", tmp_path / "trait", "--covar", tmp_path / "covariates"),
        *("--glm", "hide-covar", "omit-ref", "log10"),
    )
    plink_values = pd.read_table(tmp_path / "theirs.outcome.glm.linear").filter(
        regex="^(BETA|SE|.*LOG10_P)$"
    )
    np.testing.assert_allclose(actual, plink_values.values.T, rtol=2e-5)
