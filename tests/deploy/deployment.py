"""Hosts, daemons and the small study that the deployment tests share."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
DEPLOY = REPOSITORY / "deploy"
SURVEY = Path(__file__).with_name("survey.py")
TIMEOUT_SECONDS = 180  # A command or wait that takes longer is considered hung.


def require_programs(*programs):
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"{program} is not installed")


def wait_until(is_ready):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not is_ready():
        assert time.monotonic() < deadline, "never became ready"
        time.sleep(0.2)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@dataclass(frozen=True)
class Host:
    """Runs commands on this machine, or in the namespace that the prefix `entry` enters."""

    entry: tuple = ()
    environment: dict = field(default_factory=dict)

    def with_environment(self, **variables):
        return replace(self, environment=self.environment | variables)

    def _build_arguments(self, command):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        variables = {"PATH": path} | {name: str(value) for name, value in self.environment.items()}
        return {"args": list(map(str, (*self.entry, *command))), "env": os.environ | variables}

    def run_unchecked(self, *command, **options):
        options |= self._build_arguments(command)
        return subprocess.run(**options, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)

    def run(self, *command, fails=False, **options):
        process = self.run_unchecked(*command, **options)
        assert bool(process.returncode) == fails, process.stdout + process.stderr
        return process.stdout + process.stderr

    @contextmanager
    def start_daemon(self, *command):
        with subprocess.Popen(**self._build_arguments(command)) as process:
            try:
                yield process
            finally:
                process.terminate()
                try:
                    process.wait(20)
                except subprocess.TimeoutExpired:
                    process.kill()


@contextmanager
def create_linked_hosts(*addresses):
    """Create two network namespaces that are connected through eth0 and otherwise isolated."""
    require_programs("ip", "unshare", "nsenter")
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    parent_namespace = Path("/proc/self/ns/net").readlink()
    with ExitStack() as stack:
        keepalive_command = ("unshare", "--net", "sleep", "infinity")
        pids = [stack.enter_context(Host().start_daemon(*keepalive_command)).pid for _ in addresses]
        wait_until(
            lambda: all(Path(f"/proc/{pid}/ns/net").readlink() != parent_namespace for pid in pids)
        )
        hosts = [Host(("nsenter", f"--target={pid}", "--net")) for pid in pids]
        hosts[0].run(*f"ip link add eth0 type veth peer name eth0 netns {pids[1]}".split())
        for host, address in zip(hosts, addresses, strict=True):
            commands = f"link set lo up\nlink set eth0 up\naddr add {address}/24 dev eth0\n"
            host.run("ip", "-batch", "-", input=commands)
        yield hosts


@dataclass(frozen=True)
class ReferenceStudy:
    """The inputs of deploy/study.sh, and its results on the threaded scheduler."""

    directory: Path

    def build_command(self, prefix):
        inputs = self.directory / "chr*.vcf", self.directory / "phenotypes.tsv"
        return DEPLOY / "study.sh", *inputs, "height", prefix

    def assert_same_results(self, prefix):
        reference_prefix = self.directory / "threads"
        for suffix in ("eigenvec", "height.tsv"):
            tables = (pd.read_csv(f"{p}.{suffix}", sep="\t") for p in (prefix, reference_prefix))
            pd.testing.assert_frame_equal(*tables, rtol=1e-4, atol=1e-6)
        actual, expected = (
            np.fromfile(f"{p}.grm.bin", np.float32) for p in (prefix, reference_prefix)
        )
        assert len(actual) == 60 * 61 // 2
        np.testing.assert_allclose(actual, expected, atol=1e-6)
