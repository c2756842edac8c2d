"""How time and memory follow workers, data and the budget. Prints Markdown tables.

python -m benchmarks.scaling workers variants budget wide genome [--cache DIR]
"""

import argparse
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

import daskgen as dg
from benchmarks.measure import (
    DEFAULT_CACHE,
    Cost,
    format_cost_cells,
    measure_command,
    print_cells,
    print_header,
    time_call,
)
from daskgen.engine.resources import use_scheduler
from daskgen.simulate import Cohort

PAPER = "--coding carrier --no-scale --min-maf 0 -k 3"
PAPER_VARIANTS = 81_271_844


def run_daskgen(arguments: str) -> Cost:
    return measure_command([sys.executable, "-m", "daskgen", *arguments.split()])


@contextmanager
def create_study_directory(cohort: Cohort, cache: Path) -> Iterator[Path]:
    """Create a directory with the cohort's store, and a table of covariates and two traits."""
    with TemporaryDirectory(dir=cache) as name:
        directory = Path(name)
        cohort.to_store(directory / "store")
        table, generator = dg.simulate.covariates(cohort), np.random.default_rng(0)
        table["linear"] = generator.normal(size=len(table))
        table["logistic"] = (generator.random(len(table)) < 0.1).astype(int)
        table.to_csv(directory / "pheno", sep="\t", float_format="%.6g")
        yield directory


def build_commands(directory: Path, cohort: Cohort) -> dict[str, str]:
    store, covariates = (
        f"{directory}/store -o {directory}/out --overwrite",
        ",".join(dg.simulate.covariates(cohort).columns),
    )
    scan = f"gwas {store} --pheno {directory}/pheno --covar {covariates}"
    return {
        "pca gram": f"pca {store} --method gram {PAPER}",
        "pca lanczos": f"pca {store} --method lanczos {PAPER}",
        "pca": f"pca {store}",
        "pca -k 5": f"pca {store} -k 5",
        "grm": f"grm {store}",
        "grm sparse": f"grm {store} --sparse 0.25",
        "gwas linear": f"{scan} --trait linear --family linear",
        "gwas logistic": f"{scan} --trait logistic --family logistic",
    }


def benchmark_workers(cache: Path) -> None:
    """In process, after a first call, so that starting the workers is not counted."""
    cohort = dg.simulate.workload("array")
    with create_study_directory(cohort, cache) as directory:
        cohort.to_vcf(directory / "array.vcf.gz", level=6)
        ds, table = dg.open_store(directory / "store"), dg.read_table(directory / "pheno")
        covariates = table.drop(columns=["linear", "logistic"])
        traits = (
            table[["logistic"] * 10]
            .set_axis(range(10), axis=1)
            .apply(np.random.default_rng(0).permutation)
        )
        half = dg.select(ds, samples=slice(5000))
        jobs: dict[str, Callable[[], object]] = {
            "ingest": partial(
                dg.ingest, directory / "array.vcf.gz", directory / "again", overwrite=True
            ),
            "pca": partial(dg.pca, ds),
            "grm, 5,000 samples": partial(dg.grm, half),
            "gwas, 10 logistic traits": partial(dg.gwas, ds, traits, covariates, family="logistic"),
        }
        seconds: dict[str, list[float]] = {name: [] for name in jobs}
        for scheduler, threads in (("processes", 1), ("processes", 2), ("threads", 2)):
            with use_scheduler(scheduler, threads, None):
                for name, job in jobs.items():
                    seconds[name].append(min(time_call(job)[1] for _ in range(2)))
    print_header(["Job", "1 worker", "2 workers", "2 threads", "Speed-up", "Workers / threads"])
    for name, (one_worker, two_workers, threaded) in seconds.items():
        figures = (
            f"{figure:.2f}"
            for figure in (
                one_worker,
                two_workers,
                threaded,
                one_worker / two_workers,
                two_workers / threaded,
            )
        )
        print_cells([name, *figures])


def _run_commands(cohort: Cohort, cache: Path, names: list[str], memory: str) -> dict[str, Cost]:
    with create_study_directory(cohort, cache) as directory:
        lines = build_commands(directory, cohort)
        return {name: run_daskgen(f"{lines[name]} --memory {memory}") for name in names}


def benchmark_variants(cache: Path) -> None:
    """`sequence`, then ten times its variants (12.5 GB packed), both within 1 GB."""
    names, small = (
        ["pca gram", "pca lanczos", "grm", "gwas linear"],
        dg.simulate.workload("sequence"),
    )
    runs = [_run_commands(small, cache, names, "1GB") for _ in range(3)]
    large = _run_commands(replace(small, n_variants=10 * small.n_variants), cache, names, "1GB")
    print_header(["Command", "2M: seconds", "GB", "20M: seconds", "GB", "Ratio"])
    for name in names:
        first = Cost(*map(median, zip(*(costs[name] for costs in runs), strict=True)))
        ratio = f"{large[name].seconds / first.seconds:.1f}"
        print_cells(
            [name, *format_cost_cells(first, "GB"), *format_cost_cells(large[name], "GB"), ratio]
        )


def _print_costs(title: str, costs: dict[str, Cost]) -> None:
    print_header([title, "Seconds", "Peak GB"])
    for name, cost in costs.items():
        print_cells([name, *format_cost_cells(cost, "GB")])


def benchmark_budget(cache: Path) -> None:
    """Results and inputs several times larger than a budget of 1 GB."""
    costs = _run_commands(dg.simulate.cohort(25_000, 10_000), cache, ["grm", "grm sparse"], "1GB")
    with TemporaryDirectory(dir=cache) as directory:
        dg.simulate.workload("sequence").to_vcf(Path(directory, "in.vcf.gz"), level=6)
        costs["ingest of sequence"] = run_daskgen(
            f"ingest {directory}/in.vcf.gz -o {directory}/s --memory 1GB"
        )
    _print_costs("25,000 x 10,000 in 1 GB", costs)


def benchmark_wide(cache: Path) -> None:
    names = ["pca -k 5", "gwas linear", "gwas logistic"]
    _print_costs(
        "500,000 x 20,000 in 4 GB",
        _run_commands(dg.simulate.cohort(500_000, 20_000), cache, names, "4GB"),
    )


def benchmark_genome(cache: Path) -> None:
    """The size of 1000 Genomes, or what the disk holds."""
    count = min(PAPER_VARIANTS, shutil.disk_usage(cache).free // 400)
    cohort = replace(dg.simulate.workload("sequence"), n_variants=count)
    _print_costs(
        f"2,504 x {count:,} in 4 GB",
        _run_commands(cohort, cache, ["pca gram", "pca lanczos"], "4GB"),
    )


def main() -> None:
    parts = {
        "workers": benchmark_workers,
        "variants": benchmark_variants,
        "budget": benchmark_budget,
        "wide": benchmark_wide,
        "genome": benchmark_genome,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    for name in options.parts:
        parts[name](options.cache)


if __name__ == "__main__":
    main()
