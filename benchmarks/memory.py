"""Run every command, and the inputs of `memory_cases`, under a small budget; report peak RSS.

The exit status is 1 if a command exceeds the budget or ends in a traceback.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from dask.utils import parse_bytes

from benchmarks.measure import DEFAULT_CACHE, print_cells, print_header
from benchmarks.memory_cases import CASES, write_inputs
from benchmarks.survey_jobs import JOBS, build_arguments
from benchmarks.survey_shapes import SHAPES, prepare_inputs
from daskgen.errors import DaskgenError

# A child inherits its parent's peak RSS, so a small process starts the command and reports it.
_LAUNCHER = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
sys.exit(status)
"""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    add, names = parser.add_argument, [*JOBS, *CASES]
    add("--jobs", nargs="+", choices=names, default=names, metavar="JOB")
    add("--memory", default="700MB", help="the budget")
    add("--shape", choices=list(SHAPES), default="plain", help="the survey's cohort")
    add("--cache", type=Path, default=DEFAULT_CACHE, help="where workloads are kept")
    return parser.parse_args()


def list_commands(options: argparse.Namespace, out: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each job's name and arguments, after writing its inputs."""
    for name in options.jobs:
        if name in CASES:
            write_inputs(options.cache / "memory")
            directories = {"in": options.cache / "memory", "out": out}
            yield name, [*CASES[name].format_map(directories).split(), "--overwrite"]
        elif options.shape in JOBS[name].shapes:
            try:
                yield (
                    name,
                    build_arguments(
                        JOBS[name], prepare_inputs(options.shape, 1, options.cache), out
                    ),
                )
            except DaskgenError as error:
                print_cells([name, "", f"skipped: {error}"])


def main() -> None:
    options, has_failure = parse_options(), False
    print_header(["Job", f"Peak MB, of {options.memory}", "Outcome"])
    options.cache.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=options.cache) as out:
        for name, arguments in list_commands(options, Path(out)):
            command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", "daskgen", *arguments]
            if arguments[:2] != ["pedigree", "read"]:  # which takes no resource options
                command += ["--memory", options.memory]
            process = subprocess.run(command, capture_output=True, text=True, check=False)
            peak_bytes = int(process.stdout)
            is_over_budget = peak_bytes > parse_bytes(options.memory)
            has_failure |= is_over_budget or "Traceback" in process.stderr
            outcome = process.stderr.strip().rpartition("\n")[2] if process.returncode else "done"
            print_cells(
                [name, f"{peak_bytes / 1e6:.0f}", "OVER BUDGET: " * is_over_budget + outcome]
            )
    sys.exit(has_failure)


if __name__ == "__main__":
    main()
