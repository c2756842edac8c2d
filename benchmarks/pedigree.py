"""Pedigree kinship beside sgkit, and a two-point scan beside a loop over its markers.

python -m benchmarks.pedigree [--sgkit-python PATH] [--rows kinship,scan,scaling,maternal]
"""

import argparse
import logging
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import daskgen as dg
from benchmarks.measure import DEFAULT_CACHE, print_cells, print_header
from daskgen.stats.variable_elimination import clear_plan_cache
from daskgen.typing import Array

ROWS = ("kinship", "scan", "scaling", "maternal")
N_INDIVIDUALS, N_FAMILIES, N_SNPS, N_LOOPED = 10_000, 200, 10_000, 40
DISEASE = dg.pedigree.Disease("status", (0.01, 0.9, 0.9), 0.01)
COLUMNS = ["family", "person", "father", "mother", "sex", "status", "is_typed"]


def draw_families(count: int) -> pd.DataFrame:
    """Two to five children. A quarter have grandchildren, and a fifth an untyped parent or two."""
    random, rows = np.random.default_rng(0), []
    for family in range(count):
        n_untyped = random.choice(3, p=[0.8, 0.1, 0.1])
        individuals = [("dad", "0", "0", 1, n_untyped < 1), ("mum", "0", "0", 2, n_untyped < 2)]
        individuals += [
            (f"c{k}", "dad", "mum", 1 + k % 2, True) for k in range(random.integers(2, 6))
        ]
        if family % 4 == 0:
            individuals += [("wife", "0", "0", 2, True)]
            individuals += [
                (f"g{k}", "c0", "wife", 1 + k % 2, True) for k in range(random.integers(2, 4))
            ]
        for name, father, mother, sex, is_typed in individuals:
            is_affected = name in ("dad", "c0") or (father != "0" and random.random() < 0.45)
            rows.append((f"F{family}", name, father, mother, sex, 1 + is_affected, is_typed))
    return pd.DataFrame(rows, columns=COLUMNS)


def build_workload(
    n_families: int, n_snps: int, cache: Path
) -> tuple[dg.pedigree.Pedigree, xr.Dataset]:
    table, store = draw_families(n_families), cache / f"pedigree-{n_families}-{n_snps}.vcz"
    pedigree = dg.pedigree.read(table)
    if not store.exists():
        cache.mkdir(parents=True, exist_ok=True)
        dg.pedigree.drop_into_store(pedigree, n_snps, store, missing_rate=0.005)
    return pedigree, dg.select(dg.open_store(store), samples=table["is_typed"].to_numpy(bool))


def time_with_planning(function: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """The median time, with the planning of eliminations counted in each run."""
    seconds = []
    for _ in range(repeats):
        clear_plan_cache()
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


def simulate_random_mating(n_individuals: int) -> Array:
    """Ten generations that mate at random, so that nearly every pair is related."""
    random, size = np.random.default_rng(0), n_individuals // 20 * 2
    generation_start = (np.arange(n_individuals) // size - 1)[:, None] * size
    parents = generation_start + 2 * random.integers(0, size // 2, (n_individuals, 2)) + [0, 1]
    return np.where(generation_start < 0, -1, parents)


def benchmark_kinship(options: argparse.Namespace) -> None:
    """Each side starts from names in memory, and ends with the whole matrix."""
    n_individuals, script = (
        max(int(N_INDIVIDUALS * options.scale), 40),
        Path(__file__).with_name("pedigree_sides.py"),
    )
    pythons = {"daskgen": sys.executable} | (
        {} if options.alone else {"sgkit": options.sgkit_python}
    )
    first = np.arange(n_individuals)[:, None] // 5 * 5
    small = np.where(np.arange(n_individuals)[:, None] % 5 < 2, -1, first + np.arange(2))
    print_header(
        [f"Kinship of {n_individuals:,} people", "daskgen, s", "sgkit, s", "Ratio", "Largest gap"]
    )
    for name, parents in (
        ("Ten generations", simulate_random_mating(n_individuals)),
        ("Families of five", small),
    ):
        with TemporaryDirectory() as directory:
            source, target, seconds, rows = (
                f"{directory}/parents.npy",
                f"{directory}/rows.npy",
                [],
                [],
            )
            np.save(source, parents)
            for tool, python in pythons.items():
                # -P keeps this directory's modules from shadowing installed libraries.
                seconds.append(
                    float(subprocess.check_output([python, "-P", script, tool, source, target]))
                )
                rows.append(np.load(target))
        peer = [
            f"{seconds[-1]:.2f}",
            f"{seconds[-1] / seconds[0]:.1f}",
            f"{np.abs(rows[0] - rows[-1]).max():.1e}",
        ]
        print_cells([name, f"{seconds[0]:.2f}", *(["-"] * 3 if options.alone else peer)])


def _scale_sizes(options: argparse.Namespace) -> tuple[int, int]:
    return max(int(N_FAMILIES * options.scale), 4), max(int(N_SNPS * options.scale), N_LOOPED)


def _time_scan(
    n_families: int, n_snps: int, options: argparse.Namespace
) -> tuple[float, xr.Dataset]:
    pedigree, ds = build_workload(n_families, n_snps, options.cache)
    dg.pedigree.two_point(pedigree, DISEASE, dg.select(ds, variants=slice(50)))  # compiles
    return time_with_planning(
        partial(dg.pedigree.two_point, pedigree, DISEASE, ds), options.repeats
    )


def benchmark_scan(options: argparse.Namespace) -> None:
    """The loop has its plans made and its calls in memory, and is scaled from some of the SNPs."""
    n_families, n_snps = _scale_sizes(options)
    seconds, full = _time_scan(n_families, n_snps, options)
    peer = ["-"] * 3
    if not options.alone:
        pedigree, ds = build_workload(n_families, n_snps, options.cache)
        rows = np.linspace(0, n_snps - 1, N_LOOPED).astype(int)
        subset = dg.select(ds, variants=rows).compute()
        run_two_point = partial(dg.pedigree.two_point, pedigree, DISEASE)
        singles = [subset.isel(variants=[index]) for index in range(N_LOOPED)]
        for single in singles[:10]:
            run_two_point(single)
        start = time.perf_counter()
        lods = np.concatenate([run_two_point(single)["variant_lod"].values for single in singles])
        looped = (time.perf_counter() - start) * n_snps / N_LOOPED
        gap = np.abs(lods - full["variant_lod"].values[rows]).max()
        peer = [f"{looped:,.0f}", f"{looped / seconds:,.0f}", f"{gap:.1e}"]
    print_header(
        ["Two-point scan", "Scan, s", f"Loop, s (from {N_LOOPED} SNPs)", "Ratio", "Largest gap"]
    )
    print_cells([f"{n_snps:,} SNPs x {n_families} families", f"{seconds:.2f}", *peer])


def benchmark_scaling(options: argparse.Namespace) -> None:
    n_families, n_snps = _scale_sizes(options)
    print_header(["Families", "SNPs", "Seconds", "Over the first"])
    first = None
    for families, snps in (
        (n_families, n_snps),
        (10 * n_families, n_snps),
        (n_families, 10 * n_snps),
    ):
        seconds, _ = _time_scan(families, snps, argparse.Namespace(cache=options.cache, repeats=1))
        first = first or seconds
        print_cells([f"{families:,}", f"{snps:,}", f"{seconds:.2f}", f"{seconds / first:.1f}"])


def benchmark_maternal(options: argparse.Namespace) -> None:
    """How often each test rejects, for null traits of which a family shares half the variance."""
    pedigree, ds = build_workload(*_scale_sizes(options), options.cache)
    random, family = np.random.default_rng(0), pd.factorize(pedigree.family)[0]
    values = random.normal(size=(family.max() + 1, 10))[family] + random.normal(
        size=(len(family), 10)
    )
    traits = pd.DataFrame(values, pedigree.ids).add_prefix("y")
    terms = {"Child": "", "Mother": "maternal_", "Product": "interaction_", "Joint": "joint_"}
    print_header(["Share below 0.05, 0.001", *terms])
    for name, table in (("linear", traits), ("logistic", traits > 1.5)):
        result = dg.gwas(ds, table, family=name, pedigree=pedigree, maternal=True)
        scores = [result[f"variant_{term}neg_log10_p"].values for term in terms.values()]
        p_values = [10 ** -term_scores[~np.isnan(term_scores)] for term_scores in scores]
        print_cells(
            [name, *(f"{np.mean(p < 0.05):.3f}, {np.mean(p < 1e-3):.4f}" for p in p_values)]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--scale", type=float, default=1, help="shrink the workloads")
    parser.add_argument("--rows", default=",".join(ROWS), help="any of " + ", ".join(ROWS))
    parser.add_argument("--alone", action="store_true", help="run no peer")
    parser.add_argument("--repeats", type=int, default=3, help="the median counts")
    parser.add_argument("--sgkit-python", default=sys.executable, help="a Python that has sgkit")
    options = parser.parse_args()
    logging.getLogger("daskgen").setLevel(logging.WARNING)
    runs = dict(
        zip(
            ROWS,
            (benchmark_kinship, benchmark_scan, benchmark_scaling, benchmark_maternal),
            strict=True,
        )
    )
    if unknown := set(options.rows.split(",")) - set(runs):
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")
    for name in options.rows.split(","):
        runs[name](options)


if __name__ == "__main__":
    main()
