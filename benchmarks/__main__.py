"""Time daskgen's commands against its peers, and print a Markdown table.

A ratio is the peer's wall time over daskgen's. The exit status is 1 if a peer failed or gave
another answer.
"""

import argparse
import platform
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

from dask.system import CPU_COUNT

from benchmarks.measure import DEFAULT_CACHE, print_cells, print_header
from benchmarks.rows import build_rows
from benchmarks.runner import COLUMNS, Runner
from benchmarks.tools import find_tools
from benchmarks.workloads import Workload


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = list(build_rows("plink2"))
    add = parser.add_argument
    add("--rows", nargs="+", choices=names, default=names, metavar="ROW", help=", ".join(names))
    add(
        "--cache",
        type=Path,
        default=DEFAULT_CACHE,
        help="where workloads are kept; empty it after changing the simulator (%(default)s)",
    )
    add("--plink2", default="plink2", metavar="PATH", help="a build with qt-residualize")
    add("--pcaone", default="PCAone", metavar="PATH")
    add("--sgkit-python", default=sys.executable, metavar="PATH", help="a Python that has sgkit")
    add("--repeats", type=int, default=3, help="runs of a command, up to 30 s; the median counts")
    add("--threads", type=int, default=CPU_COUNT, help="for both sides (%(default)s)")
    add("--scale", type=float, default=1, help="shrink the workloads, to try the harness: 0.01")
    add("--alone", action="store_true", help="run no peers")
    options = parser.parse_args()
    if min(options.repeats, options.threads, options.scale) <= 0:
        parser.error("--repeats, --threads and --scale must be positive")
    return options


def get_processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(models, platform.machine())


def main() -> int:
    options = parse_options()
    tools = find_tools(options.plink2, options.pcaone, options.sgkit_python)
    if "daskgen" not in tools:
        sys.exit(f"No working daskgen command is installed beside {sys.executable}.")
    workload = partial(Workload, scale=options.scale, cache=options.cache, plink2=options.plink2)
    runner = Runner(
        tools, cache(workload), options.cache, options.threads, options.repeats, options.alone
    )
    print(f"{get_processor_name()}, {options.threads} threads, scale {options.scale:g}, ", end="")
    print(f"median of {options.repeats}. Python {platform.python_version()}; ", end="")
    print("; ".join(f"{name} {tool.version}" for name, tool in tools.items()), end=".\n")
    print_header(COLUMNS)
    for name in options.rows:
        row = build_rows(options.plink2)[name]
        for cells in runner.iter_lines(row):
            print_cells([name, row.workload, *cells])
    return int(runner.failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error}\n{error.output or ''}")
