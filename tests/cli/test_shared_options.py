"""Options that several commands share behave identically in each."""

import gzip

import fsspec
import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from daskgen import cli

GROUPS = (cli.main, cli.main.commands["pedigree"])


@pytest.fixture
def working_directory(calls, ingest_calls, tmp_path, monkeypatch):
    """A directory with a store of FID_IID IDs, and a table with separate FID and IID columns."""
    ids = [f"s{i}" for i in range(301)]
    ingest_calls(calls, samples=[f"f_{name}" for name in ids])
    rows = np.arange(301)
    table = {"FID": "f", "IID": ids, "group": np.where(rows < 150, "A", "B"), "sex": 1 + rows % 2}
    pd.DataFrame(table | {"y": np.sin(rows)}).to_csv(tmp_path / "t.csv", index=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("sex", ["sex", "t.csv"])
def test_ancestry_markers_labels_and_sex_join_by_family_id(working_directory, run_command, sex):
    labels = "--labels", "t.csv", "--label", "group"
    run_command("ancestry-markers", "cohort.vcz", *labels, "--sex", sex, "-n", 5, "-o", "out")
    assert len(pd.read_table("out.markers.tsv")) == 5


def test_project_labels_join_by_family_id(working_directory, run_command):
    run_command("pca", "cohort.vcz", "-k", 2, "--model", "additive", "--zarr", "fit", "-o", "out")
    labels = "--labels", "t.csv", "--label", "group"
    run_command("project", "cohort.vcz", "--reference", "fit", *labels, "-o", "out", "--overwrite")
    assert set(pd.read_table("out.ancestry.tsv").nearest) == {"A", "B"}


def test_sex_option_invalid_value_lists_accepted_forms(working_directory, run_command):
    scan = "gwas", "cohort.vcz", "--pheno", "t.csv", "--trait", "y", "--family", "linear", "-o", "a"
    run_command(*scan, "--sex", "t.csv", "--coding", "dominant")
    assert "a column or a file" in run_command(
        *scan, "--sex", "absent.csv", "--overwrite", fails=True
    )
    assert "--sex pheno.tsv" in run_command(
        "qc", "cohort.vcz", "--sex", "sex", "-o", "a", fails=True
    )


def test_plot_options_all_have_no_plot_flag():
    commands = [command for group in GROUPS for command in group.commands.values()]
    flags = [p.secondary_opts for command in commands for p in command.params if p.name == "plot"]
    assert len(flags) >= 9
    assert all(flag == ["--no-plot"] for flag in flags)


def test_partition_missing_option_marks_values_missing(tmp_path, run_command):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=list("abc"))
    table.iloc[4, 1] = np.nan
    for name, cell, extra in (("x", "NA", ()), ("y", "-99", ("--missing", "-99"))):
        table.rename_axis("IID").to_csv(path := tmp_path / f"{name}.csv", na_rep=cell)
        output = run_command("partition", path, "--threshold", 0.5, *extra, "-o", path, fails=True)
        assert "'b' has missing values" in output
    with pytest.raises(dg.DaskgenError, match="store NaN"):
        dg.read_features(tmp_path, missing=[-99])


def test_simulate_url_output_writes_vcf(tmp_path, run_command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for out in ("a.vcf.gz", "memory://simulated/a.vcf.gz"):
        run_command("simulate", "--samples", 20, "--variants", 100, "-o", out)
    memory = fsspec.filesystem("memory")
    assert memory.find("/simulated") == ["/simulated/a.vcf.gz"]
    assert [path.name for path in tmp_path.iterdir()] == ["a.vcf.gz"]
    written = gzip.decompress(memory.cat("/simulated/a.vcf.gz"))
    assert written == gzip.decompress((tmp_path / "a.vcf.gz").read_bytes())
    memory.rm("/simulated", recursive=True)
