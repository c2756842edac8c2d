"""Time every command and function on cohorts of many shapes, and rank them against the plain one.

A command runs in this process, so that its time is that of its public function and its files: on
threads, and on worker processes that are already started. `--whole` starts the program each time.
A function that has no command is timed alone, once its arguments are made.
"""

import argparse
import logging
import sys
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from dask.system import CPU_COUNT

from benchmarks.measure import DEFAULT_CACHE, measure_command, print_cells, print_header, time_call
from benchmarks.survey_calls import CALLS, Call, CallInputs
from benchmarks.survey_jobs import JOBS, Job, build_arguments
from benchmarks.survey_shapes import SHAPES, Inputs, Shape, estimate_pairwise_cost, prepare_inputs
from daskgen.cli import main as commands
from daskgen.engine.resources import use_scheduler
from daskgen.errors import DaskgenError

_MAX_PAIRWISE_SAMPLES = 10_000
_ALL: dict[str, Job | Call] = {**JOBS, **CALLS}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.survey", description=__doc__)
    add = parser.add_argument
    add("--jobs", nargs="+", choices=list(_ALL), default=list(_ALL), metavar="JOB")
    add("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    add("--on", nargs="+", choices=["threads", "workers"], default=["threads", "workers"])
    add("--whole", action="store_true", help="commands: include starting Python and importing")
    add("--cache", type=Path, default=DEFAULT_CACHE, help="where workloads are kept")
    add("--scale", type=float, default=1, help="multiply the calls of the large shapes")
    return parser.parse_args()


def time_command(job: Job, data: Inputs, out: Path, scheduler: str, use_subprocess: bool) -> float:
    arguments = build_arguments(job, data, out)
    if not job.arguments.startswith(("ssf", "pedigree read")):  # which use no workers
        arguments += ["--scheduler", scheduler]
    if use_subprocess:
        return measure_command([sys.executable, "-m", "daskgen", *arguments]).seconds
    with redirect_stdout(StringIO()):
        return time_call(lambda: commands(arguments, standalone_mode=False))[1]


def time_function(call: Call, arguments: CallInputs, scheduler: str) -> float:
    with use_scheduler(scheduler, None, None):
        return time_call(call.prepare(arguments))[1]


def time_jobs(data: Inputs, scheduler: str, options: argparse.Namespace) -> dict[str, float]:
    """Return each job's seconds on one shape. Pairwise jobs skip cohorts with too many samples."""
    times, arguments = {}, CallInputs(data)
    with TemporaryDirectory(dir=options.cache) as out:
        for name in options.jobs:
            job = _ALL[name]
            has_too_many_samples = (
                job.work is estimate_pairwise_cost and data.shape.n_samples > _MAX_PAIRWISE_SAMPLES
            )
            if has_too_many_samples or data.name not in job.shapes:
                continue
            try:
                if isinstance(job, Job):
                    times[name] = time_command(job, data, Path(out), scheduler, options.whole)
                else:
                    times[name] = time_function(job, arguments, scheduler)
                print(f"{data.name}, {name}: {times[name]:.2f} s", file=sys.stderr)
            except (click.ClickException, DaskgenError) as error:
                print(f"{name} on {data.name}: {error}", file=sys.stderr)
    return times


def print_report(
    times: dict[str, dict[str, float]], shapes: dict[str, Shape], jobs: list[str]
) -> None:
    """Print seconds, and the worst shape's time over that predicted from the `plain` shape."""

    def compute_slowdown(job: str) -> tuple[float, str]:
        rates = {s: t[job] / _ALL[job].work(shapes[s]) for s, t in times.items() if job in t}
        rates.pop("small", None)
        baseline_rate = rates.get("plain")
        return (
            max((rate / baseline_rate, s) for s, rate in rates.items())
            if baseline_rate
            else (0, "")
        )

    print_header(["Job", *times, "Worst"])
    for job in sorted(jobs, key=compute_slowdown, reverse=True):
        cells = (
            f"{shape_times[job]:.2f}" if job in shape_times else ""
            for shape_times in times.values()
        )
        ratio, shape = compute_slowdown(job)
        print_cells([job, *cells, f"{ratio:.1f}, {shape}" if ratio else ""])


def main() -> None:
    options = parse_options()
    logging.getLogger("daskgen").setLevel(logging.ERROR)
    cohorts = {name: prepare_inputs(name, options.scale, options.cache) for name in options.shapes}
    for backend in options.on:
        with ExitStack() as stack:
            scheduler = "threads"
            if backend == "workers":
                from distributed import LocalCluster

                cluster = LocalCluster(
                    n_workers=CPU_COUNT, threads_per_worker=1, dashboard_address=None
                )
                scheduler = stack.enter_context(cluster).scheduler_address
            # The warm-up run imports every module.
            time_jobs(prepare_inputs("small", options.scale, options.cache), scheduler, options)
            times = {name: time_jobs(data, scheduler, options) for name, data in cohorts.items()}
        print(f"\nSeconds on {CPU_COUNT} {backend}")
        print_report(times, {name: data.shape for name, data in cohorts.items()}, options.jobs)


if __name__ == "__main__":
    main()
