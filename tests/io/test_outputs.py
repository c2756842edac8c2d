"""The output policy of public functions, and its behavior under signals and concurrent runs."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import daskgen as dg
from daskgen.io.formats import gcta
from daskgen.io.location import Location
from daskgen.io.outputs import open_checkpoint_directory, open_outputs
from daskgen.io.store.staging import StagingArea, check_destination
from daskgen.kinship.grm_input import open_user_grm
from reference import write_vcf

SUFFIXES = (".data", ".id")
KILLED_WRITER = """
import os, signal, sys
from daskgen.io.location import Location
from daskgen.io.outputs import open_outputs

remaining, rename = int(sys.argv[1]), os.rename
def rename_or_kill(*paths):
    global remaining
    if not remaining:
        os.kill(os.getpid(), signal.SIGKILL)
    remaining -= 1
    rename(*paths)
os.rename = rename_or_kill
with open_outputs(Location.from_path("a"), (".data", ".id"), overwrite=True) as prefix:
    prefix.with_suffix(".data").write(b"killed")
    prefix.with_suffix(".id").write(b"killed")
"""
TERMINATED_EXPORT = """
import os, signal, time
from daskgen import cli
from daskgen.dataset import export

def terminate(*_):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
export._format_fam = terminate
cli.run()
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_output(content, name="a", **options):
    with open_outputs(
        Location.from_path(name), SUFFIXES, **{"overwrite": False} | options
    ) as prefix:
        for suffix in SUFFIXES:
            prefix.with_suffix(suffix).write(content)


def read_directory():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


def run_killed_writer(rename_count):
    process = subprocess.run([sys.executable, "-c", KILLED_WRITER, str(rename_count)])
    assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("rename_count", range(4))
def test_sigkill_during_overwrite_is_rolled_back(rename_count):
    write_output(b"old")
    run_killed_writer(rename_count)
    contents = read_directory()
    assert "a.id" not in contents or contents["a.id"] == contents["a.data"]
    with pytest.raises(dg.DaskgenError, match="--overwrite"):
        write_output(b"new")
    assert read_directory() == {"a.data": b"old", "a.id": b"old"}


def test_rerun_after_sigkill_needs_no_overwrite():
    run_killed_writer(3)
    assert Path("a.data").exists() and not Path("a.id").exists()
    write_output(b"new")
    assert read_directory() == {"a.data": b"new", "a.id": b"new"}


def test_rollback_keeps_file_changed_since_sigkill():
    run_killed_writer(3)
    Path("a.data").write_bytes(b"edited by the user")
    with pytest.raises(dg.DaskgenError, match="--overwrite"):
        write_output(b"new")
    assert read_directory() == {"a.data": b"edited by the user"}


def test_abandoned_temporary_directory_is_removed_by_another_output():
    run_killed_writer(4)
    write_output(b"new", "b")
    assert sorted(read_directory()) == ["a.data", "a.id", "b.data", "b.id"]


def test_sigterm_removes_temporary_files(calls, ingest_calls):
    ingest_calls(calls)
    arguments = ["export", "cohort.vcz", "-o", "out/a.bed"]
    process = subprocess.run([sys.executable, "-c", TERMINATED_EXPORT, *arguments])
    assert process.returncode == 128 + signal.SIGTERM
    assert list(Path("out").iterdir()) == []


def test_concurrent_run_is_refused_only_for_same_files():
    with open_outputs(Location.from_path("a"), SUFFIXES, overwrite=False) as prefix:
        prefix.with_suffix(".id").write(b"first")
        with pytest.raises(dg.DaskgenError, match="Another run"):
            write_output(b"second", overwrite=True)
        write_output(b"other", "b")
    assert read_directory() == {"a.id": b"first", "b.data": b"other", "b.id": b"other"}


def test_file_created_during_run_is_kept():
    outputs = open_outputs(Location.from_path("a"), SUFFIXES, overwrite=False)
    with pytest.raises(dg.DaskgenError, match="--overwrite"), outputs as prefix:
        prefix.with_suffix(".id").write(b"new")
        Path("a.id").write_bytes(b"foreign")
    assert read_directory() == {"a.id": b"foreign"}


def test_overwrite_special_file_or_symbolic_link_raises():
    os.mkfifo("a.id")
    with pytest.raises(dg.DaskgenError, match="not a regular file"):
        write_output(b"new", overwrite=True)
    Path("target").write_bytes(b"old")
    Path("b.id").symlink_to("target")
    with pytest.raises(dg.DaskgenError, match=r"symbolic link.*/target"):
        write_output(b"new", "b", overwrite=True)
    assert Path("a.id").is_fifo() and Path("b.id").is_symlink()


def test_overwrite_preserves_file_mode():
    write_output(b"old")
    Path("a.id").chmod(0o600)
    write_output(b"new", overwrite=True)
    assert Path("a.id").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["king.kin0", "results/king.kin0"])
def test_overwrite_store_with_foreign_file_raises(name):
    cohort = dg.simulate.cohort(5, 30)
    cohort.to_store("a.vcz")
    cohort.to_store("a.vcz", overwrite=True)
    (path := Path("a.vcz", name)).parent.mkdir(exist_ok=True)
    path.write_text("notes")
    with pytest.raises(dg.DaskgenError, match="would delete"):
        cohort.to_store("a.vcz", overwrite=True)
    assert path.read_text() == "notes"


def test_export_overwrite_removes_stale_indexes(calls, ingest_calls):
    ds = ingest_calls(calls)
    for suffix in ("", ".tbi", ".csi"):
        Path(f"out.vcf.gz{suffix}").write_bytes(b"old")
    dg.export(ds, "out.vcf.gz", overwrite=True)
    assert [path.name for path in Path().glob("out.*")] == ["out.vcf.gz"]


def test_undeclared_file_raises():
    outputs = open_outputs(Location.from_path("a"), SUFFIXES, overwrite=False)
    with pytest.raises(RuntimeError, match="not declared"), outputs as prefix:
        prefix.with_suffix(".other").write(b"")


@pytest.mark.parametrize("name", ["absent/../a", "link/a", "hard"])
def test_output_spelling_does_not_hide_input(name):
    write_output(b"input")
    Path("link").symlink_to(".")
    Path("hard.id").hardlink_to("a.id")
    with pytest.raises(dg.DaskgenError, match="is the input"):
        write_output(b"new", name, overwrite=True, inputs=["a.id"])


@pytest.mark.parametrize("name", ["notes", "owner", "publishing", f"{'0' * 32}/notes", ""])
def test_foreign_staging_directory_is_refused(name):
    path = Path("store.partial", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("notes")
    with pytest.raises(dg.DaskgenError, match="did not stage"):
        check_destination(Location.from_path("store"), overwrite=True)


def test_discard_keeps_foreign_file_in_staging_directory():
    stage = StagingArea.claim(Location.from_path("store"), "0" * 32)
    Path("store.partial/notes").write_text("notes")
    stage.discard()
    assert stage.root.list_names() == ["notes"]


def test_checkpoint_directory_survives_failure_and_foreign_one_is_refused():
    with (
        pytest.raises(KeyboardInterrupt),
        open_checkpoint_directory(Location.from_path("a")) as directory,
    ):
        (directory / "step").write(b"done")
        raise KeyboardInterrupt
    with open_checkpoint_directory(Location.from_path("a")) as directory:
        assert (directory / "step").read() == b"done"
    assert read_directory() == {}
    directory.write(b"notes")
    refusal = pytest.raises(dg.DaskgenError, match="did not create")
    with refusal, open_checkpoint_directory(Location.from_path("a")):
        pass


def test_functions_refuse_to_modify_inputs(calls, ingest_calls):
    ds = dg.select(ingest_calls(calls), samples=np.arange(301) < 50)
    write_vcf(Path("cohort.vcz/in.vcf"), calls)
    dg.simulate.omics(20, 6).to_dataset(name="values").to_zarr("features.zarr", zarr_format=2)
    features = dg.read_features("features.zarr")
    Path("family.fam").write_text("f a 0 0 1 1\n")
    for function, *arguments, options in (
        (dg.ingest, "cohort.vcz/in.vcf", "cohort.vcz", {}),
        (dg.impute, ds, "cohort.vcz", {}),
        (dg.export, ds, "cohort.vcz/in.vcf", {}),
        (dg.pedigree.drop_into_store, "family.fam", ds, "cohort.vcz", {}),
        (dg.grm, ds, {"out": "cohort.vcz/grm"}),
        (dg.partition, features, 0.5, {"out": "features.zarr"}),
        (dg.partition, "features.zarr", 0.5, {"out": "features.zarr"}),
    ):
        with pytest.raises(dg.DaskgenError, match="the input"):
            function(*arguments, **options, overwrite=True)


def test_sparse_grm_replaces_dense_grm_whole(calls, ingest_calls, run_command):
    ingest_calls(calls)
    run_command("grm", "cohort.vcz", "-o", "a")
    sparse = ("grm", "cohort.vcz", "--sparse", 0.05, "-o", "a")
    assert "a.grm.bin" in run_command(*sparse, fails=True)
    run_command(*sparse, "--overwrite")
    assert sorted(path.name for path in Path().glob("a.*")) == ["a.grm.id", "a.grm.sp"]


def test_reader_refuses_dense_and_sparse_files_of_different_matrices():
    prefix, indices = Location.from_path("a"), np.arange(2)
    gcta.write_dense_grm(prefix, ["a", "b"], [(0, 0, np.diag([1.1, 0.9]))], 10)
    gcta.write_sparse_grm(prefix, ["a", "b"], indices, indices, np.array([1.1, 0.9]))
    assert not open_user_grm("a").is_sparse
    gcta.write_sparse_grm(prefix, ["c", "d"], indices, indices, np.array([1.1, 1.2]))
    with pytest.raises(dg.DaskgenError, match="different matrices"):
        open_user_grm("a")
