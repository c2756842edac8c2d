"""Time the help, and small commands: the first run, which compiles kernels, and later ones."""

import argparse
import os
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import DASKGEN, DEFAULT_CACHE, measure_command, print_cells, print_header
from benchmarks.survey_jobs import JOBS, build_arguments
from benchmarks.survey_shapes import prepare_inputs

_JOBS = ("export VCF", "ingest VCF", "pca", "gwas linear", "gwas logistic", "gwas mixed", "study")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    cache = parser.parse_args().cache
    data = prepare_inputs("small", 1, cache)
    print_header(["Command, on 1,000 x 10,000", "First run, s", "Later, s"])
    later = statistics.median(measure_command([DASKGEN, "--help"]).seconds for _ in range(3))
    print_cells(["--help", "", f"{later:.2f}"])
    with TemporaryDirectory(dir=cache) as scratch:
        directories = [Path(scratch, str(repeat)) for repeat in range(4)]
        for name in _JOBS:
            os.environ["NUMBA_CACHE_DIR"] = str(Path(scratch, name))
            runs = (
                measure_command([DASKGEN, *build_arguments(JOBS[name], data, out)])
                for out in directories
            )
            first, *remaining = (repeat.seconds for repeat in runs)
            print_cells([name, f"{first:.1f}", f"{statistics.median(remaining):.2f}"])


if __name__ == "__main__":
    main()
