import json
import logging
import os
import traceback
import uuid

import distributed
import fsspec
import numpy as np
import pytest
import xarray as xr
from deployment import Host, find_free_port, wait_until

import daskgen as dg
from daskgen.engine.resources import use_scheduler
from daskgen.io.location import Location
from daskgen.io.store.staging import StagingArea
from reference import make_phenotypes

pytestmark = pytest.mark.services

KEYS = {"key": "dummy-key-4821", "secret": "dummy-secret-9377", "token": "dummy-token-5150"}


def assert_no_credential(*objects):
    assert [secret for secret in KEYS.values() if secret in repr(objects)] == []


def make_storage_options(port):
    return KEYS | {
        "endpoint_url": f"http://127.0.0.1:{port}",
        "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}},
    }


@pytest.fixture(scope="module")
def options():
    pytest.importorskip("moto")
    port = find_free_port()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        with Host().start_daemon("moto_server", "-H", "127.0.0.1", "-p", port):
            wait_until(lambda: Host().run("ss", "-Hltn", f"sport = {port}"))
            yield make_storage_options(port)


@pytest.fixture
def s3(options):
    return fsspec.filesystem("s3", use_listings_cache=False, **options)


@pytest.fixture
def bucket(s3, study):
    """A new bucket that holds the study's VCFs."""
    url = f"s3://{uuid.uuid4().hex}"
    s3.mkdir(url)
    for path in study.directory.glob("*.vcf"):
        s3.put_file(str(path), f"{url}/{path.name}")
    return url


@pytest.fixture
def local_dataset(study):
    return dg.open_store(study.directory / "threads.vcz")


@pytest.fixture(autouse=True)
def credential_log_check(caplog, capfd):
    caplog.set_level(logging.INFO)
    yield
    assert_no_credential([r.getMessage() for r in caplog.get_records("call")], capfd.readouterr())


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
def test_s3_inputs_stores_and_results_match_local(bucket, options, s3, local_dataset, scheduler):
    height, remote = make_phenotypes(60)["height"], {"storage_options": options}
    with use_scheduler(scheduler, 1, "4GB"):
        ds = dg.ingest(f"{bucket}/chr*.vcf", f"{bucket}/cohort.vcz", **remote)
        pcs = dg.pca(ds, 2)
        grm = dg.grm(ds, out=f"{bucket}/grm", **remote)
        hits = dg.gwas(ds, height, pcs, family="linear", out=f"{bucket}/hits", **remote)
    xr.testing.assert_equal(ds, local_dataset)
    for actual, expected in [
        (pcs.sample_pca_projection, dg.pca(local_dataset, 2).sample_pca_projection),
        (grm.stat_genomic_relationship, dg.grm(local_dataset).stat_genomic_relationship),
        (hits.variant_beta, dg.gwas(local_dataset, height, pcs, family="linear").variant_beta),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    names = sorted(Location.from_path(bucket, options).list_names())
    assert names == ["chr1.vcf", "chr2.vcf", "cohort.vcz", "grm", "hits"]
    for result in (ds, pcs, grm, hits):
        graph = dict(result.__dask_graph__() or {})
        assert_no_credential(result, result.attrs, result._repr_html_(), graph)
    assert_no_credential(s3.cat([path for path in s3.find(bucket) if "/.z" in path]))


def test_commands_read_storage_options_from_environment(
    bucket, options, study, run_command, tmp_path, monkeypatch
):
    monkeypatch.setenv("DASKGEN_STORAGE_OPTIONS", json.dumps(options))
    output = run_command("ingest", f"{bucket}/chr*.vcf", "-o", f"{bucket}/cohort.vcz")
    output += run_command(
        "grm", f"{bucket}/cohort.vcz", "--zarr", f"{bucket}/g", "-o", tmp_path / "g"
    )
    assert (tmp_path / "g.grm.bin").read_bytes() == (
        study.directory / "threads.grm.bin"
    ).read_bytes()
    output += run_command("ingest", "--help")
    monkeypatch.setenv("DASKGEN_STORAGE_OPTIONS", json.dumps(options)[:-1])
    assert_no_credential(output, run_command("info", f"{bucket}/cohort.vcz", fails=True))


@pytest.mark.parametrize("step", ["publish", "copy_to_destination"])
def test_ingest_interrupted_overwrite_resumes(
    bucket, options, local_dataset, step, monkeypatch, caplog
):
    def ingest(pattern, **extra):
        return dg.ingest(f"{bucket}/{pattern}", f"{bucket}/c.vcz", storage_options=options, **extra)

    def interrupt(*_, **__):
        raise InterruptedError

    ingest("chr2.vcf")
    with pytest.raises(dg.DaskgenError, match="--overwrite"):
        ingest("chr*.vcf")
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(StagingArea, step, interrupt)
        ingest("chr*.vcf", overwrite=True)
    if step == "publish":
        old = dg.open_store(f"{bucket}/c.vcz", storage_options=options)
        np.testing.assert_array_equal(old.call_genotype, local_dataset.call_genotype[150:])
    else:
        with pytest.raises(dg.DaskgenError):
            dg.open_store(f"{bucket}/c.vcz", storage_options=options)
    xr.testing.assert_equal(ingest("chr*.vcf", overwrite=True), local_dataset)
    assert "resuming" in caplog.text


@pytest.mark.parametrize("has_owner", [False, True])
def test_only_one_of_two_simultaneous_claims_succeeds(bucket, options, has_owner, monkeypatch):
    store, get_etag, winners = Location.from_path(f"{bucket}/c.vcz", options), Location.get_etag, []
    if has_owner:
        StagingArea.claim(store, "0" * 32)

    def claim_after_read(location):
        monkeypatch.setattr(Location, "get_etag", get_etag)
        etag = get_etag(location)
        winners.append(StagingArea.claim(store, "1" * 32))
        return etag

    monkeypatch.setattr(Location, "get_etag", claim_after_read)
    with pytest.raises(dg.DaskgenError, match="Another run"):
        StagingArea.claim(store, "2" * 32)
    assert winners[0].is_owned()


def test_empty_directory_marker_is_no_output(bucket, options, s3, local_dataset):
    s3.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key="c.vcz/", Body=b"")
    ds = dg.ingest(f"{bucket}/chr*.vcf", f"{bucket}/c.vcz", storage_options=options)
    xr.testing.assert_equal(ds, local_dataset)
    assert s3.find(f"{bucket}/c.vcz.partial") == []


def test_export_obeys_output_policy(bucket, options, s3, local_dataset):
    ds = dg.select(local_dataset, region="1")
    dg.export(ds, f"{bucket}/a.bed", storage_options=options)
    with pytest.raises(dg.DaskgenError, match="--overwrite"):
        dg.export(local_dataset, f"{bucket}/a.bed", storage_options=options)
    dg.export(local_dataset, f"{bucket}/a.bed", overwrite=True, storage_options=options)
    assert s3.cat(f"{bucket}/a.bim").count(b"\n") == local_dataset.sizes["variants"]
    stored = dg.ingest(f"{bucket}/a.bed", f"{bucket}/c.vcz", storage_options=options)
    with pytest.raises(dg.DaskgenError, match="is inside the input"):
        dg.export(stored, f"{bucket}/c.vcz/a.vcf", storage_options=options)


def test_s3_failed_write_preserves_old_object(bucket, options):
    file = Location.from_path(f"{bucket}/file", options)
    with file.open_write() as stream:
        stream.write(b"old")
    with pytest.raises(dg.DaskgenError, match="Cannot write"), file.open_write() as stream:
        stream.write(b"half")
        raise OSError
    assert file.read() == b"old"


@pytest.mark.parametrize("error_kind", ["bucket", "connection", "newline", "option", "password"])
def test_s3_errors_name_store_without_credentials(bucket, options, study, error_kind):
    closed_address = f"127.0.0.1:{find_free_port()}"
    invalid_options = (
        options
        | {
            "bucket": {},
            "connection": {"endpoint_url": f"http://{closed_address}"},
            "newline": {"key": KEYS["key"] + "\n"},
            "option": {"secret_key": KEYS["secret"]},
            "password": {"endpoint_url": f"http://user:{KEYS['secret']}@{closed_address}"},
        }[error_kind]
    )
    store = f"{bucket}{'-absent' * (error_kind == 'bucket')}/cohort.vcz"
    with pytest.raises(dg.DaskgenError, match=store) as write_error:
        dg.ingest(study.directory / "chr1.vcf", store, storage_options=invalid_options)
    with pytest.raises(dg.DaskgenError, match=store) as read_error:
        dg.open_store(store, storage_options=invalid_options)
    assert_no_credential([traceback.format_exception(e.value) for e in (write_error, read_error)])


def test_s3_worker_failure_logs_no_credentials(bucket, options, s3):
    ds = dg.ingest(f"{bucket}/chr1.vcf", f"{bucket}/cohort.vcz", storage_options=options)
    s3.rm([path for path in s3.find(f"{bucket}/cohort.vcz") if path.endswith(".0")])
    with use_scheduler("processes", 1, "4GB"):
        client = distributed.get_client()
        client.run(lambda: logging.getLogger("distributed.worker").setLevel(logging.INFO))
        with pytest.raises(dg.DaskgenError, match="is missing") as failure:
            dg.pca(ds, 2)
        logs = client.get_worker_logs(), client.get_scheduler_logs(), client.get_events()
    assert "Compute Failed" in repr(logs)
    assert_no_credential(logs, traceback.format_exception(failure.value))
