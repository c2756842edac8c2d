"""Killed clients and workers, full disks, concurrent writers and small memory budgets."""

import errno
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
import zarr
from distributed import Client, WorkerPlugin
from fsspec.implementations.local import LocalFileSystem

import daskgen as dg
from daskgen.dataset import ingest
from daskgen.io.memory_budget import get_memory_budget
from daskgen.io.store.staging import StagingArea
from reference import compute_reference_grm, make_dataset, make_phenotypes, write_vcf

pytestmark = pytest.mark.slow

HEIGHT = make_phenotypes(301).height
JOBS = {
    "ingest": lambda ds, out, **extra: dg.ingest(out.with_name("cohort.vcf"), out, **extra),
    "grm": lambda ds, out, **extra: dg.grm(ds, out=out, **extra),
    "sparse_grm": lambda ds, out, **extra: dg.sparse_grm(ds, out=out, **extra),
    "gwas": lambda ds, out, trait=HEIGHT, **extra: dg.gwas(
        ds, trait, family="linear", out=out, **extra
    ),
}


@pytest.fixture
def ds(calls, small_chunks, ingest_calls, monkeypatch):
    monkeypatch.setattr(ingest, "MIN_SPAN_BYTES", 100_000)
    return ingest_calls(calls)


@pytest.fixture
def steps(monkeypatch):
    """The names of the completed steps. A function in `before[n]` is called before step n."""

    class Steps(list):
        before = {}  # noqa: RUF012

    performed, perform = Steps(), StagingArea.run_step

    def record(stage, name, *arguments):
        performed.before.pop(len(performed), lambda: None)()
        result = perform(stage, name, *arguments)
        performed.append(name)
        return result

    monkeypatch.setattr(StagingArea, "run_step", record)
    with dask.config.set(scheduler="sync"):
        yield performed


def interrupt():
    raise KeyboardInterrupt


def run_until_step(count, steps, job, *arguments, **options):
    steps.clear()
    steps.before[count] = interrupt
    with pytest.raises(KeyboardInterrupt):
        job(*arguments, **options)


@pytest.mark.parametrize("fraction", [0.3, 0.9])
@pytest.mark.parametrize("name", JOBS)
def test_job_interrupted_resumes_from_checkpoint(ds, steps, tmp_path, name, fraction):
    expected, all_steps = JOBS[name](ds, tmp_path / "uninterrupted"), sorted(steps)
    run_until_step(int(fraction * len(all_steps)), steps, JOBS[name], ds, tmp_path / "out")
    with pytest.raises(dg.DaskgenError, match="There is no store"):
        dg.open_store(tmp_path / "out")
    with dask.config.set(scheduler="threads", num_workers=3):
        xr.testing.assert_identical(JOBS[name](ds, tmp_path / "out"), expected)
    assert sorted(steps) == all_steps and not (tmp_path / "out.partial").exists()


def rewrite_calls(ds, directory):
    zarr.open_array(directory / "cohort.vcz" / "call_genotype", mode="r+")[:64, 0] = 1
    return ds, {}


def rewrite_vcf(ds, directory):
    write_vcf(directory / "cohort.vcf", ds.call_genotype.values[::-1])
    return ds, {}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("ingest", rewrite_vcf),
        ("ingest", lambda ds, _: (ds, {"split_multiallelics": False})),
        ("grm", rewrite_calls),
        ("grm", lambda ds, _: (ds, {"min_maf": 0.1})),
        ("grm", lambda ds, _: (dg.select(ds, variants=slice(1, None)), {})),
        ("grm", lambda ds, _: (ds.isel(samples=slice(None, None, -1)), {})),
        ("sparse_grm", lambda ds, _: (ds, {"threshold": 0.2})),
        ("gwas", lambda ds, _: (ds, {"trait": HEIGHT + (HEIGHT.index == "s9")})),
        ("gwas", lambda ds, _: (ds, {"covariates": make_phenotypes(301).age})),
        ("gwas", lambda ds, _: (ds, {"min_mac": 20})),
    ],
)
def test_job_changed_input_or_options_invalidates_checkpoint(ds, steps, tmp_path, name, change):
    run_until_step(5, steps, JOBS[name], ds, tmp_path / "out")
    changed, options = change(ds, tmp_path)
    steps.clear()
    result, n_steps = JOBS[name](changed, tmp_path / "out", **options), len(steps)
    xr.testing.assert_identical(result, JOBS[name](changed, tmp_path / "fresh", **options))
    assert len(steps) == 2 * n_steps


@pytest.mark.parametrize("name", JOBS)
def test_job_lost_chunks_prevent_publish(ds, steps, tmp_path, name):
    expected, n_steps = JOBS[name](ds, tmp_path / "uninterrupted"), len(steps)
    run_until_step(n_steps - 1, steps, JOBS[name], ds, tmp_path / "out")
    for path in (tmp_path / "out.partial").rglob("[0-9]*"):  # whichever steps finished
        if path.is_file() and "receipts" not in path.parts:
            path.unlink()
    with pytest.raises(dg.DaskgenError, match="Run the command again"):
        JOBS[name](ds, tmp_path / "out")
    xr.testing.assert_identical(JOBS[name](ds, tmp_path / "out"), expected)


@pytest.mark.parametrize("step_index", [1, 9])
@pytest.mark.parametrize("same_input", [True, False])
def test_concurrent_writers_later_wins_and_earlier_raises(
    ds, calls, steps, tmp_path, step_index, same_input
):
    expected = calls if same_input else calls[:70]
    concurrent_input = (
        tmp_path / "cohort.vcf" if same_input else write_vcf(tmp_path / "concurrent.vcf", expected)
    )
    steps.before[step_index] = lambda: dg.ingest(concurrent_input, tmp_path / "out")
    with pytest.raises(dg.DaskgenError, match=r"[Aa]nother run"):
        JOBS["ingest"](ds, tmp_path / "out")
    np.testing.assert_array_equal(dg.open_store(tmp_path / "out").call_genotype, expected)


@pytest.mark.parametrize("n_writes", [3, 12, 30])
@pytest.mark.parametrize("name", JOBS)
def test_job_full_disk_preserves_old_store(ds, tmp_path, monkeypatch, name, n_writes):
    old, opened_paths, open_file = (
        JOBS[name](ds, tmp_path / "out").compute(),
        [],
        LocalFileSystem._open,
    )

    def open_until_full(system, path, mode="rb", **options):
        file = open_file(system, path, mode, **options)
        opened_paths.extend([path] * ("w" in mode))
        if "w" in mode and len(opened_paths) > n_writes:
            file.close()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return file

    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "_open", open_until_full)
        with pytest.raises(dg.DaskgenError, match="No space left on device"):
            JOBS[name](ds, tmp_path / "out", overwrite=True)
    xr.testing.assert_identical(dg.open_store(tmp_path / "out"), old)
    xr.testing.assert_identical(JOBS[name](ds, tmp_path / "out", overwrite=True), old)


def test_job_killed_client_resumes(ds, calls, tmp_path):
    program = textwrap.dedent("""
        import itertools, os, sys
        from daskgen.cli import main
        from daskgen.engine import gram
        from daskgen.io.store.zarr_array import ZarrArray

        gram.MAX_EDGE, write, count = 96, ZarrArray.write_chunk, itertools.count()
        die = lambda: os.kill(os.getpid(), 9)
        if sys.argv.pop() == "die":
            ZarrArray.write_chunk = lambda *a: die() if next(count) == 9 else write(*a)
        main()
    """)
    command = [
        sys.executable,
        "-c",
        program,
        "grm",
        "cohort.vcz",
        "-o",
        "out",
        "--zarr",
        "out.zarr",
    ]
    first, second = (
        subprocess.run([*command, mode], cwd=tmp_path, capture_output=True, text=True)
        for mode in ("die", "live")
    )
    assert first.returncode == -signal.SIGKILL and re.search(
        r"resuming, with \d of 10", second.stderr
    )
    expected = compute_reference_grm(calls)[np.tril_indices(301)]
    np.testing.assert_allclose(np.fromfile(tmp_path / "out.grm.bin", "<f4"), expected, atol=1e-6)


def test_job_killed_worker_gives_same_result(ds, tmp_path):
    class WorkerKiller(WorkerPlugin):
        """Kills the first worker that finishes five tasks while the trigger file exists."""

        def __init__(self, trigger):
            self.trigger, self.count = trigger, 0

        def transition(self, key, start, finish, **_):
            self.count = (self.count + (finish == "memory")) * os.path.exists(self.trigger)  # noqa: PTH110
            if self.count >= 5:
                self.count = 0
                try:
                    os.unlink(self.trigger)  # noqa: PTH108
                except FileNotFoundError:
                    return
                os.kill(os.getpid(), 9)

    jobs = JOBS | {"pca": lambda ds, _: dg.pca(ds, 2, method="lanczos")}
    expected = {name: job(ds, tmp_path / f"{name}-threads").compute() for name, job in jobs.items()}
    addresses = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", **addresses) as client:
        client.register_plugin(WorkerKiller(str(tmp_path / "trigger")))
        for name, job in jobs.items():
            (tmp_path / "trigger").touch()
            result = job(ds, tmp_path / name)
            assert not (tmp_path / "trigger").exists()
            xr.testing.assert_allclose(result.compute(), expected[name], atol=1e-6)


def make_uncomputable_dataset(n_samples, n_variants=1000):
    """Build a Dataset whose calls fail the test if they are computed."""
    ds = make_dataset(np.zeros((n_variants, 1, 2), np.int8)).drop_dims("samples")
    calls = dask.array.zeros((n_variants, n_samples, 2), chunks=(100, 10_000, 2), dtype=np.int8)
    calls = calls.map_blocks(lambda _: pytest.fail("computed"), meta=calls._meta)
    ids = make_phenotypes(n_samples).index.to_numpy(object)
    return ds.assign(
        call_genotype=(("variants", "samples", "ploidy"), calls), sample_id=("samples", ids)
    )


@pytest.mark.parametrize(
    ("job", "hint"),
    [
        (lambda: dg.grm(make_uncomputable_dataset(50_000)), "needs 16.7GB.*--memory 16.7GB.*out="),
        (lambda: dg.pca(make_uncomputable_dataset(20_000), method="gram"), "--method lanczos"),
        (lambda: dg.pca(make_uncomputable_dataset(200_000), 200), "fewer components"),
        (
            lambda: dg.gwas(
                make_uncomputable_dataset(20, 100_000),
                make_phenotypes(20).height.to_frame().dot(np.ones((1, 300))),
                family="linear",
            ),
            "out=",
        ),
    ],
)
def test_job_over_memory_budget_raises_before_compute(job, hint):
    with dask.config.set({"daskgen.memory": "1GB"}), pytest.raises(dg.DaskgenError, match=hint):
        job()


def test_memory_error_suggests_sufficient_budget(calls):
    ds, memory = make_dataset(np.tile(calls, (1, 8, 1))), "320MB"
    for _ in range(2):  # for the result, then for the tasks
        with dask.config.set({"daskgen.memory": memory}):
            try:
                dg.grm(ds)
            except dg.DaskgenError as error:
                memory = re.search(r"--memory (\S+),", str(error))[1]
    assert memory != "320MB"
    with dask.config.set({"daskgen.memory": memory}):
        matrix = dg.grm(ds).stat_genomic_relationship[:301, :301]
    np.testing.assert_allclose(matrix, compute_reference_grm(calls), atol=1e-6)


def test_memory_budget_defaults_to_cgroup_limit(monkeypatch):
    files = {
        "/proc/self/cgroup": "0::/slurm/job_7/step_0\n",
        "/sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max\n",
        "/sys/fs/cgroup/slurm/job_7/memory.max": "1234000000\n",
    }

    def read_text(path):
        if str(path) not in files:
            raise FileNotFoundError
        return files[str(path)]

    monkeypatch.setattr(Path, "read_text", read_text)
    assert get_memory_budget() == 1_234_000_000
