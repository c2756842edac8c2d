"""Stores exchanged with sgkit, bio2zarr and vcztools."""

import os
import subprocess

import numpy as np
import pytest

import daskgen as dg
from reference import (
    compute_dosages,
    compute_reference_grm,
    impute_means,
    make_phenotypes,
    make_random_calls,
    read_store_records,
    write_vcf,
)

pytestmark = pytest.mark.services


@pytest.fixture
def run_pinned_sgkit(tmp_path):
    """Evaluate an expression of `ds` in sgkit's own environment, which has Zarr 2."""
    if "SGKIT_PYTHON" not in os.environ:
        pytest.skip("SGKIT_PYTHON is not set")

    def evaluate_expression(store, expression):
        script = f"""
import sys, numpy, sgkit, zarr
assert zarr.__version__.startswith("2.")
ds = sgkit.load_dataset(sys.argv[1])
numpy.savez(sys.argv[2], **{{name: array.values for name, array in {expression}.items()}})
"""
        output = tmp_path / "arrays.npz"
        subprocess.run([os.environ["SGKIT_PYTHON"], "-c", script, store, output], check=True)
        return np.load(output)

    return evaluate_expression


@pytest.fixture
def store(calls, small_chunks, ingest_calls, tmp_path):
    ingest_calls(calls, contigs=("1", "2"), phased=calls[..., 0] == 1)
    return tmp_path / "cohort.vcz"


def test_pc_relate_matches_sgkit(run_pinned_sgkit, ingest_calls, tmp_path):
    calls = make_random_calls(300, 80, seed=2, missing=False)
    calls[np.random.default_rng(0).random(calls.shape[:2]) < 0.03] = -1
    ds = ingest_calls(calls)
    pcs = dg.pca(ds, 2)
    scores = f"(('samples', 'components'), {pcs.sample_pca_projection.values.tolist()})"
    expression = f"sgkit.pc_relate(ds.assign(sample_pca_projection={scores}), merge=False)"
    expected = run_pinned_sgkit(tmp_path / "cohort.vcz", expression)["pc_relate_phi"]
    np.testing.assert_allclose(dg.pc_relate(ds, pcs).stat_kinship, expected, atol=1e-5)


def test_store_opens_in_pinned_sgkit(store, calls, run_pinned_sgkit):
    arrays = run_pinned_sgkit(store, "sgkit.variant_stats(ds)")
    np.testing.assert_array_equal(arrays["call_genotype"], calls)
    np.testing.assert_array_equal(arrays["call_genotype_mask"], calls < 0)
    np.testing.assert_array_equal(arrays["variant_contig"], np.repeat([0, 1], 300))
    np.testing.assert_array_equal(arrays["variant_allele_count"][:, 1], (calls == 1).sum((1, 2)))


def test_vcztools_reads_store_regions(store, vcztools):
    lines = vcztools("view", "-H", "-r", "2:350-420", store).splitlines()
    records = [(*line.split("\t")[:5], line.split("\t")[9:]) for line in lines]
    assert records == read_store_records(dg.open_store(store))[349:420]


def test_sgkit_reads_store(store, calls):
    sgkit = pytest.importorskip("sgkit")
    ds = sgkit.variant_stats(sgkit.load_dataset(store))
    np.testing.assert_array_equal(ds.variant_allele_count[:, 1], (calls == 1).sum(axis=(1, 2)))


def test_analyses_accept_sgkit_datasets(tmp_path):
    sgkit = pytest.importorskip("sgkit")
    ds = sgkit.simulate_genotype_call_dataset(200, 60, n_contig=2, seed=1)
    calls = ds.call_genotype.values
    sgkit.save_dataset(ds.chunk(variants=70, samples=25), tmp_path / "s.zarr")
    trait = make_phenotypes(60).height.set_axis(ds.sample_id.values)
    ds["call_alternate_allele_count"] = (("variants", "samples"), calls.sum(axis=2))
    sgkit_result = sgkit.pca(ds, n_components=3).compute()
    for genotypes in (
        ds,
        sgkit.load_dataset(tmp_path / "s.zarr"),
        dg.open_store(tmp_path / "s.zarr"),
    ):
        np.testing.assert_allclose(
            dg.grm(genotypes).stat_genomic_relationship, compute_reference_grm(calls), atol=1e-6
        )
        actual = dg.pca(genotypes, 3)  # sgkit divides by sqrt(p(1 - p))
        np.testing.assert_allclose(
            abs(actual.sample_pca_projection) * 2**0.5,
            abs(sgkit_result.sample_pca_projection),
            atol=2e-3,
        )
        hits = dg.gwas(genotypes, trait, family="linear")
        slopes = [np.polyfit(g, trait, 1)[0] for g in impute_means(compute_dosages(calls)).T]
        np.testing.assert_allclose(hits.variant_beta[:, 0], slopes)


def test_open_store_reads_bio2zarr_store(tmp_path, calls, bcftools, vcf2zarr):
    calls = np.where(calls == -2, 0, calls)[:200]
    calls[:50] = 0  # chunks that Zarr 3 leaves out
    path = write_vcf(tmp_path / "a.vcf", calls)
    meta = '##contig=<ID=1>\n##FORMAT=<ID=GT,Number=1,Type=String,Description="">\n#CHROM'
    path.write_text(path.read_text().replace("#CHROM", meta))
    bcftools("view", "-Oz", "-o", tmp_path / "a.vcf.gz", path)
    bcftools("index", tmp_path / "a.vcf.gz")
    options = ["-Q", "-p", "0", "-l", "50", "-w", "70"]
    vcf2zarr("convert", *options, tmp_path / "a.vcf.gz", tmp_path / "b.vcz")
    ds = dg.open_store(tmp_path / "b.vcz")
    np.testing.assert_array_equal(ds.call_genotype, calls)
    selected = dg.select(ds, samples=slice(3, None), variants=slice(40, None))
    alt_counts = dg.GenotypeMatrix(selected).counts()[:, 1:3] @ [1, 2]
    np.testing.assert_array_equal(alt_counts, np.nansum(compute_dosages(calls[40:, 3:]), axis=0))
