"""A study's directory under kills, corruption, a full disk and the output policy."""

import errno
import json
import os
import pickle
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from daskgen.pipeline import checkpoints, demo, figures, inputs, quality_control, steps, study
from reference import make_sample_ids, write_vcf

pytestmark = pytest.mark.slow

WORK = ".daskgen-study"


@pytest.fixture(autouse=True)
def skip_figures(monkeypatch):
    for name in (
        "render_genome_plots",
        "render_regional_plots",
        "render_quality_plots",
        "render_ancestry_plots",
        "render_pedigree_plot",
        "build_interactive_figures",
    ):
        monkeypatch.setattr(figures, name, lambda *_: {})


def write_genotypes(path, seed):
    calls = (np.random.default_rng(seed).random((300, 40, 2)) < 0.4).astype(np.int8)
    return write_vcf(path, calls)


@pytest.fixture
def run_study(tmp_path):
    """A function that runs a study of tmp_path/a.vcf in tmp_path/out."""
    columns = dict(zip("xy", np.random.default_rng(0).normal(size=(2, 40)), strict=True))
    table = pd.DataFrame(columns, pd.Index(make_sample_ids(40), name="IID"))
    table.to_csv(tmp_path / "pheno.tsv", sep="\t")
    defaults = {
        "genotypes": write_genotypes(tmp_path / "a.vcf", seed=0),
        "pheno": table,
        "traits": "y",
        "n_components": 1,
        "out": tmp_path / "out",
    }
    return lambda **options: dg.study(**defaults | options)


def read_results(directory):
    """The published files. The report and the GWAS-SSF metadata hold a date, so they are blank."""
    return {
        path.name: b"" if path.suffix in (".html", ".yaml") else path.read_bytes()
        for path in directory.iterdir()
        if path.is_file()
    }


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def restore_snapshot(snapshot, directory):
    shutil.rmtree(directory)
    shutil.copytree(snapshot, directory)


def intercept_renames(patch, callback):
    """Call `callback(destination)` before each rename."""

    def rename(original, source, destination):
        callback(Path(destination))
        original(source, destination)

    for name in ("rename", "replace"):
        patch.setattr(os, name, partial(rename, getattr(os, name)))


def test_study_interrupted_after_store_appears_resumes(run_study, tmp_path, monkeypatch, caplog):
    def interrupt(_):
        if (tmp_path / "out" / "genotypes.vcz").exists():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        intercept_renames(patch, interrupt)
        run_study()
    assert run_study().sizes["variants"] == 300
    assert "Ingest: already done." in caplog.messages


@pytest.mark.parametrize("is_replacing", [False, True])
def test_study_killed_at_any_rename_resumes(is_replacing, run_study, tmp_path, monkeypatch):
    out, snapshots, previous = tmp_path / "out", [], {}
    options = {"overwrite": is_replacing, "n_components": 0, "max_kinship": 0.5}
    if is_replacing:
        run_study(traits="x")
        previous = read_results(out)
        write_genotypes(tmp_path / "a.vcf", seed=1)

    def take_snapshot(destination):
        if destination.parent in (out, out / WORK) and "backup" not in destination.name:
            snapshots.append(shutil.copytree(out, tmp_path / f"snapshot-{len(snapshots)}"))

    with monkeypatch.context() as patch:
        intercept_renames(patch, take_snapshot)
        run_study(**options)
    expected = read_results(out)
    assert len(snapshots) > 15
    for snapshot in snapshots:
        visible = read_results(snapshot)
        assert visible.items() <= expected.items() or visible.items() <= previous.items()
        assert "report.html" not in visible or visible in (expected, previous)
        restore_snapshot(snapshot, out)
        run_study(**options)
        assert read_results(out) == expected
        assert not [path for path in (out / WORK).iterdir() if path.suffix in (".vcz", ".files")]


@pytest.mark.parametrize(
    "pattern",
    [
        f"{WORK}/gwas-*/variant_beta/0.0",
        f"{WORK}/ingest.json",
        "genotypes.vcz/call_genotype/0.0.0",
        *(
            pytest.param(pattern, marks=pytest.mark.slow)
            for pattern in (
                f"{WORK}/gwas-*/variant_beta/.zarray",
                f"{WORK}/gwas-*/variant_status/.zattrs",
                f"{WORK}/kinship-*/sample_id/0",
                f"{WORK}/qc-*.npz",
                f"{WORK}/files.json",
                f"{WORK}/published.json",
                "genotypes.vcz/variant_position/0",
                "genotypes.vcz/sample_id/.zarray",
                "genotypes.vcz/daskgen/.zattrs",
            )
        ),
    ],
)
def test_lost_or_corrupt_checkpoint_file_is_recomputed(pattern, run_study, tmp_path):
    out = tmp_path / "out"
    run_study()
    expected = read_results(out)
    for corrupt in (Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])):
        (path,) = out.glob(pattern)
        corrupt(path)
        (out / "gwas.y.tsv").unlink()
        run_study()
        assert read_results(out) == expected


def test_corrupt_input_store_is_reported_and_kept(run_study, tmp_path):
    dg.ingest(tmp_path / "a.vcf", store := tmp_path / "a.vcz")
    (store / "variant_position" / "0").unlink()
    before = read_tree(store)
    with pytest.raises(dg.DaskgenError, match="is missing"):
        run_study(genotypes=store)
    assert read_tree(store) == before


@pytest.mark.parametrize("name", ["report.html", "gwas.y.tsv", "files.json", "pedigree kinship"])
def test_full_disk_keeps_previous_results(name, run_study, tmp_path, monkeypatch):
    def fail_write(destination):
        if destination.name.startswith(name):
            raise OSError(errno.ENOSPC, "No space left on device")

    out = tmp_path / "out"
    pedigree = pd.DataFrame({"IID": make_sample_ids(40), "PAT": "0", "MAT": "0"})
    run_study(traits="x")
    previous = read_results(out)
    with monkeypatch.context() as patch, pytest.raises(dg.DaskgenError, match="No space left"):
        intercept_renames(patch, fail_write)
        run_study(pedigree=pedigree, overwrite=True)
    assert read_results(out) == previous
    assert not list(out.glob(f"{WORK}/draft*")) and not list(out.rglob("*.tmp"))


def test_changed_request_requires_overwrite(run_study, tmp_path):
    out = tmp_path / "out"
    run_study()
    before = read_tree(out)
    for options in (
        {"traits": "x"},
        {"covariates": "x"},
        {"significance": 1e-3},
        {"qc": {"min_maf": 0.3}},
        {"build": "GRCh38"},
        {"metadata": {"sample_size": 7}},
        {"subset": lambda ds: dg.select(ds, samples=slice(30))},
        {"genotypes": write_genotypes(tmp_path / "b.vcf", seed=1)},
    ):
        with pytest.raises(dg.DaskgenError, match="--overwrite"):
            run_study(**options)
        assert read_tree(out) == before
    run_study()
    assert read_tree(out) == before


def test_study_rerun_is_independent_of_path_spelling(run_study, tmp_path):
    run_study()
    before = read_tree(tmp_path / "out")
    (link := tmp_path / "link").symlink_to(tmp_path)
    run_study(genotypes=link / "out" / ".." / "a.vcf", out=link / "out")
    assert read_tree(tmp_path / "out") == before


def test_study_keys_hash_no_daskgen_class(run_study, monkeypatch):
    """Otherwise renaming a class or module would invalidate users' checkpoints."""
    pickles, hash_inputs = [], checkpoints.hash_inputs

    def record_inputs(*values):
        pickles.append(pickle.dumps(values))
        return hash_inputs(*values)

    for module in (checkpoints, inputs, quality_control, steps, study):
        monkeypatch.setattr(module, "hash_inputs", record_inputs)
    run_study()
    assert pickles and not any(b"daskgen." in data for data in pickles)


def test_overwrite_removes_stale_results_and_keeps_user_files(run_study, tmp_path):
    out = tmp_path / "out"
    run_study()
    (out / WORK / "draft").mkdir()
    user_files = [out / "notes.txt", out / "loci.y.tsv", out / WORK / "draft" / "notes.txt"]
    for path in user_files:
        path.write_text("user data")
    run_study(traits="x", n_components=0, overwrite=True)
    assert [path.name for path in out.glob("*.y.*")] == ["loci.y.tsv.edited-1"]
    assert not list(out.glob("pca.*"))
    user_files[1] = out / "loci.y.tsv.edited-1"
    assert {path.read_text() for path in user_files} == {"user data"}


def test_overwrite_refuses_store_with_user_file(run_study, tmp_path):
    run_study()
    (tmp_path / "out" / "genotypes.vcz" / "notes.txt").write_text("user data")
    before = read_tree(tmp_path / "out")
    with pytest.raises(dg.DaskgenError, match=r"notes\.txt"):
        run_study(genotypes=write_genotypes(tmp_path / "b.vcf", seed=1), overwrite=True)
    assert read_tree(tmp_path / "out") == before


def test_inputs_are_never_replaced(run_study, run_command, tmp_path):
    out = tmp_path / "out"
    run_study()
    nested_vcf = write_genotypes(out / "genotypes.vcz" / "b.vcf", seed=1)
    before = read_tree(out)
    for options in (
        {"genotypes": nested_vcf},
        {"pheno": out / "samples.tsv", "traits": "heterozygosity", "family": "linear"},
        {"genotypes": out / "genotypes.vcz", "out": out / "genotypes.vcz" / "study"},
    ):
        with pytest.raises(dg.DaskgenError, match="the input"):
            run_study(overwrite=True, **options)
    arguments = [tmp_path / "a.vcf", "--pheno", tmp_path / "pheno.tsv", "--trait", "x", "-o", out]
    output = run_command(
        "study", *arguments, "--keep", out / "used.y.id", "--overwrite", fails=True
    )
    assert "is the input" in output
    assert read_tree(out) == before


def test_directory_of_first_release_is_recognized(run_study, tmp_path):
    """Its records have no copies, no request and no previous store."""
    out = tmp_path / "out"
    run_study()
    expected, store = read_results(out), read_tree(out / "genotypes.vcz")
    for path in out.glob(f"{WORK}/*.backup.json"):
        path.unlink()
    for name, keys in {"published": ["key", "names"], "ingest": ["key", "store"]}.items():
        path = out / WORK / f"{name}.json"
        path.write_text(json.dumps({key: json.loads(path.read_text())[key] for key in keys}))
    with pytest.raises(dg.DaskgenError, match="--overwrite"):
        run_study()
    run_study(overwrite=True)
    assert read_results(out) == expected and read_tree(out / "genotypes.vcz") == store


@pytest.fixture
def small_demo(monkeypatch):
    simulate_cohort = dg.simulate.cohort
    monkeypatch.setattr(demo.simulate, "cohort", lambda *_, **__: simulate_cohort(120, 600, seed=1))


@pytest.mark.usefixtures("small_demo")
def test_demo_resumes_and_keeps_edited_inputs(run_command, tmp_path):
    run_command("demo", "-o", tmp_path)
    before = read_tree(tmp_path)
    run_command("demo", "-o", tmp_path)
    assert read_tree(tmp_path) == before
    (pheno := tmp_path / "cohort.pheno.tsv").write_text("user data")
    assert "--overwrite" in run_command("demo", "-o", tmp_path, fails=True)
    assert pheno.read_text() == "user data"
    run_command("demo", "-o", tmp_path, "--overwrite")
    assert pheno.read_bytes() == before[pheno]
    assert (tmp_path / "cohort.pheno.tsv.edited-1").read_text() == "user data"


@pytest.mark.parametrize("name", ["cohort.vcf.gz", "report.html", "genotypes.vcz"])
def test_demo_refuses_user_files_before_any_work(name, run_command, tmp_path):
    (tmp_path / name).write_text("user data")
    assert f"holds '{name}'" in run_command("demo", "-o", tmp_path, "--overwrite", fails=True)
    assert list(read_results(tmp_path)) == [name]
    assert (tmp_path / name).read_text() == "user data"


def test_demo_refuses_another_study_before_any_work(run_study, run_command, tmp_path):
    run_study()
    before = read_tree(tmp_path / "out")
    assert "--overwrite" in run_command("demo", "-o", tmp_path / "out", fails=True)
    assert read_tree(tmp_path / "out") == before
