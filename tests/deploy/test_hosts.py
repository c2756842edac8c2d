"""A scheduler and a worker on two hosts, started as the Kubernetes manifests start them."""

import json
from contextlib import ExitStack

import pytest
import yaml
from deployment import DEPLOY, SURVEY, Host, create_linked_hosts, wait_until

pytestmark = pytest.mark.services

ADDRESS = "tls://192.0.2.1:8786"


def read_pod_command(component):
    cluster = yaml.safe_load((DEPLOY / "kubernetes/cluster.yaml").read_text())["spec"]
    command = " ".join(cluster[component]["spec"]["containers"][0]["args"])
    command = command.replace("$(DASK_SCHEDULER_ADDRESS)", ADDRESS)
    return [*command.replace("$(DASK_WORKER_NAME)", component).split(), "--interface=eth0"]


@pytest.fixture(scope="module")
def unshared_directory(tmp_path_factory):
    """A directory over which the worker's host mounts a private file system."""
    return tmp_path_factory.mktemp("unshared")


@pytest.fixture(scope="module")
def scheduler_file(tmp_path_factory):
    return tmp_path_factory.mktemp("scheduler") / "scheduler.json"


@pytest.fixture(scope="module")
def head_node(make_certificate, unshared_directory, scheduler_file):
    variables = {"DASK_CONFIG": make_certificate(), "DASK_SCHEDULER_ADDRESS": ADDRESS}
    private_mount = (
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && exec "$@"',
        unshared_directory,
    )
    with ExitStack() as stack:
        hosts = stack.enter_context(create_linked_hosts("192.0.2.1", "192.0.2.2"))
        head, node = (host.with_environment(**variables) for host in hosts)
        scheduler = *read_pod_command("scheduler"), f"--scheduler-file={scheduler_file}"
        stack.enter_context(head.start_daemon(*scheduler))
        stack.enter_context(node.start_daemon(*private_mount, *read_pod_command("worker")))
        wait_until(scheduler_file.exists)
        yield head


def test_study_two_hosts_exposes_only_tls(head_node, study, tmp_path):
    assert "1 worker (8 threads)" in head_node.run(*study.build_command(tmp_path / "hosts"))
    study.assert_same_results(tmp_path / "hosts")
    head_node.run("python", SURVEY, tmp_path / "survey")
    survey = json.loads((tmp_path / "survey").read_text())
    assert survey["exposed"] == survey["tls"]
    assert len(survey["tls"]) == 3


def test_worker_inaccessible_store_reports_path(
    head_node, study, unshared_directory, scheduler_file
):
    store, scheduler_option = unshared_directory / "cohort.vcz", f"--scheduler={scheduler_file}"
    ingest = "daskgen", "ingest", study.directory / "chr1.vcf", "-o", store
    write_output = head_node.run(*ingest, scheduler_option, fails=True)
    head_node.run(*ingest)
    read_output = head_node.run(
        "daskgen", "pca", store, "-o", unshared_directory / "pca", scheduler_option, fails=True
    )
    assert f"A worker cannot see {store}.partial" in write_output
    assert f"A worker cannot see the store {store}" in read_output
    assert "Traceback" not in write_output + read_output


def test_client_without_certificate_is_rejected(head_node, study, make_certificate):
    info = "daskgen", "info", study.directory / "threads.vcz", "--scheduler", ADDRESS
    assert "no certificate is set" in head_node.with_environment(DASK_CONFIG="").run(
        *info, fails=True
    )

    # This client trusts the scheduler, so it is the scheduler that refuses.
    untrusted_client = head_node.with_environment(
        DASK_CONFIG=make_certificate(),
        DASK_DISTRIBUTED__COMM__TLS__CA_FILE=head_node.environment["DASK_CONFIG"].with_name(
            "cert.pem"
        ),
        DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT="2s",
    )
    assert "Cannot connect to the Dask scheduler" in untrusted_client.run(*info, fails=True)
    anonymous_client = "openssl", "s_client", "-quiet", "-connect", ADDRESS.removeprefix("tls://")
    assert "certificate required" in head_node.run(*anonymous_client, input="", fails=True)


def test_process_scheduler_with_tls_config_runs(study, make_certificate, tmp_path):
    grm = "daskgen", "grm", study.directory / "threads.vcz", "-o", tmp_path / "g", "--threads=1"
    assert "1 worker" in Host().with_environment(DASK_CONFIG=make_certificate()).run(
        *grm, "--scheduler=processes"
    )


def test_make_certificate_key_is_private_and_not_overwritten(make_certificate):
    directory = make_certificate().parent
    key = (directory / "key.pem").read_text()
    assert {path.stat().st_mode & 0o077 for path in (directory, *directory.iterdir())} == {0}
    Host().run(DEPLOY / "make-certificate.sh", directory, fails=True)
    assert (directory / "key.pem").read_text() == key
