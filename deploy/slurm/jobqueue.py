"""Submit Dask workers as SLURM jobs, and run a command with DASK_SCHEDULER_ADDRESS set."""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import click
from dask_jobqueue import SLURMCluster
from distributed import Security

NODE_LOCAL = str(Path(__file__).resolve().with_name("node-local.sh"))
LOOPBACK = "127.0.0.1:0"


def create_slurm_cluster(jobs: int, cores: int, memory: str, **options: Any) -> SLURMCluster:
    """One worker a job, over TLS, with HTTP ports on loopback. `options` are SLURMCluster's."""
    # Keys in files reach the job scripts as paths. dask-jobqueue would copy keys held in memory,
    # such as those of `security=True`, into the working directory.
    security = Security(require_encryption=True)
    if security.get_tls_config_for_role("worker")["cert"] is None:
        raise click.UsageError(
            "DASK_CONFIG must name the dask.yaml that make-certificate.sh wrote."
        )
    return SLURMCluster(
        n_workers=jobs,
        cores=cores,
        memory=memory,
        processes=1,
        security=security,
        interface=os.environ.get("DASKGEN_INTERFACE"),
        python=shlex.join([NODE_LOCAL, sys.executable]),
        scheduler_options={"dashboard_address": LOOPBACK},
        worker_extra_args=["--dashboard-address", LOOPBACK],
        **options,
    )


@click.command(
    help=__doc__, context_settings={"allow_interspersed_args": False, "show_default": True}
)
@click.option("--jobs", default=4, help="Workers, each a job.")
@click.option("--cores", default=8, help="Of each job.")
@click.option("--memory", default="32GB", help="Of each job.")
@click.option("--walltime", default="8:00:00")
@click.option("--queue", help="The partition.")
@click.option("--account")
@click.argument("command", nargs=-1, required=True)
def main(command: tuple[str, ...], jobs: int, **options: Any) -> None:
    with create_slurm_cluster(jobs, **options) as cluster:
        cluster.wait_for_workers(jobs)
        environment = os.environ | {"DASK_SCHEDULER_ADDRESS": cluster.scheduler_address}
        status = subprocess.call([NODE_LOCAL, *command], env=environment)
    sys.exit(status)


if __name__ == "__main__":
    main()
