import json
import os
import shutil
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
from deployment import DEPLOY, REPOSITORY, SURVEY, create_linked_hosts, require_programs, wait_until
from numba.core.caching import UserProvidedCacheLocator

from daskgen import kernels

pytestmark = pytest.mark.services

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def login_node(tmp_path_factory, make_certificate):
    require_programs("munged", "slurmctld", "slurmd", "sbatch")
    directory = tmp_path_factory.mktemp("slurm")
    name = socket.gethostname().split(".")[0]
    (directory / "slurm.conf").write_text(CONFIGURATION.format(host=name, directory=directory))
    with ExitStack() as stack:
        host = stack.enter_context(create_linked_hosts("192.0.2.1", "192.0.2.2"))[
            0
        ].with_environment(
            SLURM_CONF=directory / "slurm.conf",
            DASK_CONFIG=make_certificate(),
            DASKGEN_INTERFACE="eth0",
            TMPDIR=directory,
        )
        host.run("ip", "addr", "add", "127.0.0.2/8", "dev", "lo")  # or SLURM resolves no address
        host.run("mungekey", "--create", f"--keyfile={directory}/key")
        files = (f"--{kind}-file={directory}/{kind}" for kind in ("key", "pid", "seed"))
        # --force, since munged wants every user to be able to reach its socket.
        stack.enter_context(
            host.start_daemon("munged", "-F", "--force", f"-S{directory}/munge", *files)
        )
        wait_until((directory / "munge").exists)
        stack.enter_context(host.start_daemon("slurmctld", "-D", "-c"))
        stack.enter_context(host.start_daemon("slurmd", "-D"))
        wait_until(lambda: host.run_unchecked("sinfo", "-h", "-o%t").stdout == "idle\n")
        yield host
        host.run("scancel", "--me")
        wait_until(lambda: not host.run("squeue", "-h"))


def copy_compiled_kernels(cache):
    source = Path(kernels.__file__)
    subdirectory = UserProvidedCacheLocator.get_suitable_cache_subpath(str(source))
    shutil.copytree(source.with_name("__pycache__"), cache / subdirectory)


@pytest.mark.parametrize("launcher", ["batch", "jobqueue"])
def test_slurm_study_runs_over_tls(login_node, study, tmp_path, launcher):
    cache = login_node.environment["TMPDIR"] / f"daskgen-{os.getuid()}" / "numba"
    copy_compiled_kernels(cache)
    job_command = ("bash", "-ec", f'python {SURVEY} {tmp_path}/survey; "$@"', "-")
    job_command += study.build_command(tmp_path / "slurm")
    if launcher == "batch":
        sizes = "--ntasks=2", "--cpus-per-task=1", "--mem-per-cpu=2G"
        submit = "sbatch", *sizes, f"--output={tmp_path}/slurm.out", "deploy/slurm/cluster.sbatch"
        login_node.run(*submit, *job_command, cwd=REPOSITORY)
        wait_until(lambda: not login_node.run("squeue", "-h"))
        output = (tmp_path / "slurm.out").read_text()
        assert "JobState=COMPLETED" in login_node.run("scontrol", "show", "job"), output
    else:
        sizes = "--jobs=2", "--cores=1", "--memory=2GB"
        output = login_node.run(
            "python", DEPLOY / "slurm/jobqueue.py", *sizes, *job_command, cwd=tmp_path
        )
        wait_until(lambda: not login_node.run("squeue", "-h"))

    study.assert_same_results(tmp_path / "slurm")
    assert "2 workers (2 threads)" in output
    survey = json.loads((tmp_path / "survey").read_text())
    assert survey["caches"] == [str(cache)] * 2
    assert survey["exposed"] == survey["tls"]
    assert len(survey["tls"]) == 5
    key = login_node.environment["DASK_CONFIG"].with_name("key.pem").read_bytes().split(b"\n")[1]
    written = [*tmp_path.rglob("*"), *login_node.environment["TMPDIR"].rglob("*")]
    assert key not in output.encode()
    assert [path for path in written if path.is_file() and key in path.read_bytes()] == []


def test_slurm_launchers_without_certificate_fail(login_node, tmp_path):
    host = login_node.with_environment(DASK_CONFIG="")
    for script in ("bash", "cluster.sbatch"), ("python", "jobqueue.py"):
        output = host.run(script[0], DEPLOY / "slurm" / script[1], "true", fails=True, cwd=tmp_path)
        assert "make-certificate.sh" in output
