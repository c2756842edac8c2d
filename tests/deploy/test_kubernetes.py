import json
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from deployment import DEPLOY, create_linked_hosts, require_programs, wait_until

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def validate_manifest(tmp_path_factory):
    """Return a function that submits a manifest to an API server with the Dask operator's CRDs."""
    require_programs("etcd", "kube-apiserver", "kubectl", "openssl")
    if "DASK_OPERATOR" not in os.environ:
        pytest.skip("DASK_OPERATOR does not name a directory with dask-kubernetes in it")
    [definitions] = Path(os.environ["DASK_OPERATOR"]).rglob("crds")
    directory = tmp_path_factory.mktemp("kubernetes")
    (directory / "tokens").write_text("dummy,tester,1,system:masters\n")
    kubectl = (
        *(
            "kubectl",
            f"--kubeconfig={os.devnull}",
            f"--cache-dir={directory}/cache",
            "--token=dummy",
        ),
        *("--server=https://127.0.0.1:6443", f"--certificate-authority={directory}/apiserver.crt"),
    )
    server = (
        *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", f"--cert-dir={directory}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
        *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=198.51.100.0/24"),
        *(f"--token-auth-file={directory}/tokens", "--service-account-issuer=https://localhost"),
        *(f"--service-account-{kind}-file={directory}/key" for kind in ("key", "signing-key")),
    )
    with ExitStack() as stack:
        host = stack.enter_context(create_linked_hosts("192.0.2.1", "192.0.2.2"))[0]
        host.run("openssl", "genrsa", "-out", directory / "key")
        stack.enter_context(host.start_daemon("etcd", f"--data-dir={directory}/etcd"))
        stack.enter_context(host.start_daemon(*server))
        wait_until(lambda: host.run_unchecked(*kubectl, "get", "namespace/default").returncode == 0)
        host.run(*kubectl, "create", "serviceaccount", "default")
        host.run(*kubectl, "apply", "--server-side", "-f", definitions)
        host.run(*kubectl, "wait", "--for=condition=Established", "crd", "--all")
        apply = *kubectl, "apply", "--dry-run=server", "--validate=strict", "-f", "-"
        yield lambda text, fails=False: host.run(*apply, input=text, fails=fails)


def read_manifest(name):
    return (DEPLOY / "kubernetes" / f"{name}.yaml").read_text()


def extract_resources(text):
    """Return the pods and service that the operator would create; its CRDs validate little."""
    spec = yaml.safe_load(text)["spec"]
    cluster = spec["cluster"]["spec"] if "job" in spec else spec
    specs = {("Pod", component): pod["spec"] for component, pod in cluster.items()}
    specs["Service", "scheduler"] = cluster["scheduler"]["service"]
    if "job" in spec:
        specs["Pod", "job"] = spec["job"]["spec"]
    items = [
        {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": part}
        for (kind, name), part in specs.items()
    ]
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})


@pytest.mark.parametrize(("name", "resource_count"), [("cluster", 3), ("job", 4)])
def test_api_server_accepts_manifest_and_resources(validate_manifest, name, resource_count):
    assert f"dask{name}.kubernetes.dask.org/daskgen" in validate_manifest(read_manifest(name))
    assert (
        validate_manifest(extract_resources(read_manifest(name))).count("created (server dry run)")
        == resource_count
    )


def test_api_server_invalid_manifest_is_rejected(validate_manifest):
    misspelled_manifest = read_manifest("cluster").replace("replicas:", "replica:")
    assert "unknown field" in validate_manifest(misspelled_manifest, fails=True)
    unmounted_manifest = read_manifest("job").replace(
        "name: data, mountPath", "name: absent, mountPath"
    )
    assert 'Not found: "absent"' in validate_manifest(
        extract_resources(unmounted_manifest), fails=True
    )


def test_job_cluster_spec_matches_persistent_cluster():
    persistent_cluster = yaml.safe_load(read_manifest("cluster"))["spec"]
    job = yaml.safe_load(read_manifest("job").replace("daskgen-study", "daskgen"))["spec"]
    jupyter = persistent_cluster["scheduler"]["spec"]["containers"].pop()
    assert job["cluster"]["spec"] == persistent_cluster
    assert "--ip=127.0.0.1" in jupyter["args"]
    assert [port["port"] for port in persistent_cluster["scheduler"]["service"]["ports"]] == [8786]
