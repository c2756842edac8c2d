"""Every analysis returns the same result for any scheduler and chunking."""

import json

import dask
import numpy as np
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import daskgen as dg
from analyses import ANALYSES, NOT_ANALYSES
from daskgen.engine import genotype_matrix, gram, tasks
from daskgen.engine.resources import get_current_workers
from daskgen.io.store import layout
from reference import make_random_calls, write_vcf

pytestmark = pytest.mark.slow


def assert_datasets_close(actual, expected):
    """Assert equality up to rounding error, which is that of float32 for relationship matrices."""
    assert set(actual.variables) == set(expected.variables)
    for name, variable in expected.variables.items():
        if variable.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], variable, rtol=1e-6, atol=1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], variable, err_msg=name)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """One cohort, in one chunk and in many."""
    directory = tmp_path_factory.mktemp("schedulers")
    vcf = write_vcf(
        directory / "cohort.vcf", make_random_calls(600, 301, seed=3), contigs=("1", "2", "3")
    )
    dg.ingest(vcf, directory / "unchunked.vcz")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "MAX_ROWS", 64)
        patch.setattr(layout, "CHUNK_BYTES", 64 * 2 * 100)
        dg.ingest(vcf, directory / "chunked.vcz")
    return directory


@pytest.fixture(scope="module")
def cluster():
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=2, threads_per_worker=1, worker_dashboard_address="127.0.0.1:0", **loopback
    ) as local_cluster:
        yield local_cluster


def test_analyses_cover_every_public_name():
    assert {name.split()[0] for name in ANALYSES} | NOT_ANALYSES == set(dg.__all__)


@pytest.mark.parametrize("name", ANALYSES)
def test_analysis_is_independent_of_scheduler_and_chunks(
    name, stores, cluster, tmp_path, monkeypatch
):
    def run_analysis(label, ds):
        (tmp_path / label).mkdir()
        with dask.config.set({"daskgen.kernels": "fast"}):
            return ANALYSES[name](ds, tmp_path / label).compute()

    with dask.config.set(num_workers=1):
        expected = run_analysis("one thread", dg.open_store(stores / "unchunked.vcz"))
    assert isinstance(expected, xr.Dataset) and expected.data_vars
    monkeypatch.setattr(genotype_matrix, "MAX_BATCH_ROWS", 64)
    monkeypatch.setattr(gram, "MAX_EDGE", 128)
    chunked = dg.open_store(stores / "chunked.vcz")
    with dask.config.set(num_workers=3):
        assert_datasets_close(run_analysis("threads", chunked), expected)
        assert_datasets_close(
            run_analysis("rechunked", chunked.chunk(variants=170, samples=77)), expected
        )
    with Client(cluster):
        assert_datasets_close(run_analysis("processes", chunked), expected)


def test_cluster_is_logged_and_reads_on_workers(stores, cluster, caplog, monkeypatch):
    ds = dg.open_store(stores / "chunked.vcz")
    monkeypatch.setattr("daskgen.io.store.reader.GenotypeReader.read", None)
    with Client(cluster) as client:
        dg.pca(ds, method="lanczos")
        dg.grm(ds)
        dg.grm(ds.persist())
        assert client.status == "running"
    assert caplog.text.count("on 2 workers (2 threads)") == 3


@pytest.mark.parametrize("scheduler", ["processes", "address", "file"])
def test_commands_accept_scheduler_option(
    stores, cluster, run_command, tmp_path, scheduler, caplog
):
    if scheduler == "file":
        scheduler = tmp_path / "scheduler.json"
        scheduler.write_text(json.dumps({"address": cluster.scheduler_address}))
    scheduler = cluster.scheduler_address if scheduler == "address" else scheduler
    run_command(
        "grm",
        stores / "chunked.vcz",
        "-o",
        tmp_path / "a",
        "--scheduler",
        scheduler,
        "--threads",
        2,
    )
    run_command("grm", stores / "chunked.vcz", "-o", tmp_path / "b", "--threads", 3)
    assert "on 2 workers" in caplog.text and "on 3 threads" in caplog.text
    np.testing.assert_allclose(
        *(np.fromfile(tmp_path / f"{n}.grm.bin", "<f4") for n in "ab"), atol=1e-6
    )


def test_select_long_id_list_runs_on_workers(stores, cluster):
    ds = dg.open_store(stores / "chunked.vcz")
    requested = ds["variant_id"].values[::3].tolist()
    with Client(cluster):
        selected = dg.select(ds, variants=[*requested, 'an "odd"\nname'])
    assert selected["variant_id"].values.tolist() == requested


@pytest.mark.filterwarnings("error:Sending large graph")
def test_persist_emits_no_large_graph_warning(cluster):
    with Client(cluster), dask.config.set({"distributed.admin.large-graph-warning-threshold": 1}):
        persisted = tasks.persist_tasks(
            [tasks.broadcast_value(np.arange(3))], get_current_workers()
        )
        assert tasks.compute_tasks(persisted)[0].tolist() == [0, 1, 2]
