import subprocess
import sys

import dask
import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from daskgen.cli.commands import association, kinship
from reference import compute_reference_grm, make_phenotypes, write_vcf

pytestmark = pytest.mark.slow

TABLE = make_phenotypes(301).assign(batch=np.arange(301) % 4, note=-9)
SCAN = ["gwas", "cohort.vcz", "--pheno", "pheno.csv", "-o", "out"]
LINEAR = [*SCAN, "--family", "linear"]


@pytest.fixture
def ds(calls, ingest_calls, small_chunks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("pheno.csv")
    return ingest_calls(calls, contigs=("1", "2"))


def test_gwas_command_matches_function(ds, run_command, caplog):
    run_command("pca", "cohort.vcz", "-k", 3, "-o", "results/pca")
    run_command(
        *(
            *SCAN,
            "--trait",
            "Asthma",
            "--family",
            "logistic",
            "--covar",
            "age",
            "--refit-below",
            0.01,
        ),
        *("--categorical", "batch", "--covar-file", "results/pca.eigenvec"),
    )
    assert "intercept, age, batch=1, batch=2, batch=3, PC1, PC2, PC3" in caplog.text
    assert f"{TABLE.asthma.sum()} cases" in caplog.text
    covariates = [TABLE.age, TABLE.batch.astype("category"), dg.pca(ds, 3)]
    hits = dg.gwas(ds, TABLE.asthma, covariates, family="logistic", refit_below=0.01).isel(traits=0)
    table = pd.read_table("out.asthma.tsv")
    assert table.iloc[400, [0, 1, 2, 3, 8]].tolist() == [2, 401, "C", "A", "v400"]
    assert set(table.status) == {"tested", "refitted", "no_calls", "low_mac"}
    columns = ["beta", "standard_error", "effect_allele_frequency", "neg_log_10_p_value", "n"]
    expected = hits[[f"variant_{n}" for n in ("beta", "se", "frequency", "neg_log10_p", "n")]]
    np.testing.assert_allclose(
        table[columns].values.T, expected.to_dataarray(), rtol=1e-4, atol=1e-5
    )


def test_filter_options_select_samples_and_variants(ds, run_command, calls, tmp_path):
    lists = {
        "keep": range(200),
        "remove": range(150, 301),
        "extract": range(500),
        "exclude": range(320),
    }
    for name, numbers in lists.items():
        (tmp_path / name).write_text("".join(f"{'sv'[name[0] == 'e']}{i}\n" for i in numbers))
    filters = [word for name in lists for word in (f"--{name}", name)] + ["--region", "2:1-450"]
    assert "variants: 130\nsamples: 150" in run_command("info", "cohort.vcz", *filters)
    run_command("grm", "cohort.vcz", *filters, "-o", "out")
    expected = compute_reference_grm(calls[320:450, :150])[np.tril_indices(150)]
    np.testing.assert_allclose(np.fromfile("out.grm.bin", "<f4"), expected, atol=1e-6)


def test_commands_large_job_via_zarr_write_same_files(ds, run_command, tmp_path, monkeypatch):
    def collect_outputs():
        run_command("grm", "cohort.vcz", "-o", "out", "--overwrite")
        run_command("grm", "cohort.vcz", "--sparse", 0.2, "-o", "out.sparse", "--overwrite")
        run_command(*LINEAR, "--trait", "height,age", "--overwrite")
        return {path.name: path.read_bytes() for path in tmp_path.glob("out*")}

    expected = collect_outputs()
    monkeypatch.setattr(association, "_SCAN_CHECKPOINT_COST", 0)
    monkeypatch.setattr(kinship, "_GRM_CHECKPOINT_COST", 0)
    assert collect_outputs() == expected and len(expected) == 7
    pairs = dg.sparse_grm(ds, 0.2)[["pair_sample_0", "pair_sample_1", "stat_genomic_relationship"]]
    np.testing.assert_allclose(np.loadtxt("out.sparse.grm.sp").T, pairs.to_dataarray(), 1e-5)


def test_pca_loadings_unsplit_alleles_match_function(ds, run_command, calls, tmp_path):
    write_vcf(tmp_path / "many.vcf", calls, alts="C,T")
    run_command("ingest", "many.vcf", "-o", "many.vcz", "--no-split-multiallelics")
    run_command("pca", "many.vcz", "-k", 2, "--loadings", "-o", "out")
    table = pd.read_table("out.loadings.tsv")
    assert set(table.effect_allele) == {"C,T"}
    expected = dg.pca(ds, 2, loadings=True).sample_pca_component
    np.testing.assert_allclose(table[["PC1", "PC2"]], expected, rtol=1e-5)


def test_gwas_trait_name_is_escaped_in_file_name(ds, run_command, tmp_path):
    TABLE.rename(columns={"height": "../kg/m²"}).to_csv("pheno.csv")
    run_command(*LINEAR, "--trait", "../kg/m²")
    assert [path.name for path in tmp_path.glob("out*")] == ["out...%2Fkg%2Fm².tsv"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ingest", "cohort.vcf", "-o", "cohort.vcz"], "--overwrite"),
        (["ingest", "absent.vcf", "-o", "new.vcz"], "no such file"),
        (["ingest", "pheno.csv", "-o", "new.vcz"], "not a VCF"),
        (["ingest", "cohort.vcz", "-o", "new.vcz"], "directory"),
        (["info", "cohort.vcf"], "not a finished Zarr store"),
        (["info", "cohort.vcz", "--region", "1:9999"], "keeps none"),
        (["info", "cohort.vcz", "--keep", "absent"], "absent"),
        (["pca", "cohort.vcz", "-k", 0, "-o", "out"], "number of components"),
        (["pca", "cohort.vcz", "-o", "pheno.csv/out"], "Not a directory"),
        (["pca", "cohort.vcz", "-o", "out", "--memory", "lots"], "such as 8GB"),
        (["pca", "cohort.vcz", "-o", "out", "--scheduler", "slurm"], "--scheduler takes"),
        ([*LINEAR, "--trait", "weight"], "no column 'weight'; it has 'age'"),
        ([*LINEAR, "--trait", "note"], "--missing=-9"),
        ([*LINEAR, "--trait", "note", "--not-missing=-9"], "constant"),
        ([*LINEAR, "--trait", "height", "--id-column", "age"], "0 of 301 genotyped samples"),
        ([*SCAN, "--family", "logistic", "--trait", "batch"], "batch"),
    ],
)
def test_commands_invalid_arguments_print_error(ds, run_command, arguments, message):
    assert message in run_command(*arguments, fails=True)


def test_main_error_exits_without_traceback():
    process = subprocess.run(
        [sys.executable, "-m", "daskgen", "info", "absent"], capture_output=True, text=True
    )
    assert (process.returncode, process.stdout) == (1, "") and process.stderr.startswith(
        "Error: There is no store"
    )


def test_progress_bars_shown_only_when_enabled(ds, run_command):
    assert "100%" not in run_command(*LINEAR, "--trait", "height")
    with dask.config.set({"daskgen.progress": True}):
        assert "GWAS: 100%" in run_command(*LINEAR, "--trait", "height", "--overwrite")
        assert "residual" in run_command("pca", "cohort.vcz", "--method", "lanczos", "-o", "out")


def test_simulate_vcf_matches_store(run_command, tmp_path):
    for name in ("a.vcf.gz", "b.vcz"):
        run_command(
            "simulate", "--samples", 50, "--variants", 90, "--seed", 3, "-o", tmp_path / name
        )
    calls = dg.ingest(tmp_path / "a.vcf.gz", tmp_path / "a.vcz").call_genotype
    assert calls.shape == (90, 50, 2) and calls.equals(
        dg.open_store(tmp_path / "b.vcz").call_genotype
    )


def test_demo_finds_causal_variants(run_command, tmp_path):
    assert "Found 10 of 10 planted variants" in run_command("demo", "-o", tmp_path)
    assert "<h2>asthma</h2>" in (tmp_path / "report.html").read_text()


def test_id_lists_accept_empty_files_and_plink_pairs(calls, ingest_calls, run_command, tmp_path):
    ingest_calls(calls[:2, :3], samples=["F1_a", "F1_b", "F2_c"])
    (tmp_path / "keep").write_text("F1 b 0 0 1 -9\nF2 c 0 0 2 -9\n")
    (tmp_path / "none").touch()
    lists = [
        "--keep",
        tmp_path / "keep",
        "--remove",
        tmp_path / "none",
        "--exclude",
        tmp_path / "none",
    ]
    assert "variants: 2\nsamples: 2" in run_command("info", tmp_path / "cohort.vcz", *lists)
