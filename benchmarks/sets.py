"""Time SKAT-O beside R's SKAT, the other tests and set selection; measure type I error.

python -m benchmarks.sets [--rows skat-o others level] [--scale 0.01] [--rscript PATH]
"""

import argparse
import logging
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import xarray as xr
from dask.system import CPU_COUNT

import daskgen as dg
from benchmarks.measure import (
    DASKGEN,
    DEFAULT_CACHE,
    Cost,
    format_cost_cells,
    measure_command,
    print_cells,
    print_header,
)

N_SAMPLES, N_SETS, MEDIAN_SIZE = 5_000, 5_000, 70
PEER_SETS, LEVEL_SETS, LEVEL_ROUNDS = 100, 1_000, 8
ROWS = ("skat-o", "others", "level")
LEVELS = (0.05, 0.01, 1e-3, 1e-4)


@dataclass(frozen=True)
class Exome:
    """Sequenced samples, in genes whose numbers of variants are log-normal."""

    store: Path
    sets: Path
    pheno: Path
    covariates: str

    @classmethod
    def from_cache(cls, cache: Path, scale: float) -> Exome:
        n_samples, n_sets = max(round(N_SAMPLES * scale**0.5), 500), max(round(N_SETS * scale), 20)
        random = np.random.default_rng(0)
        sizes = np.round(random.lognormal(np.log(MEDIAN_SIZE), 0.6, n_sets)).astype(int)
        cohort = dg.simulate.cohort(n_samples, int(sizes.sum()), kind="sequence")
        table = dg.simulate.covariates(cohort)
        cache.mkdir(parents=True, exist_ok=True)
        store, sets, pheno = (
            cache / f"exome-{scale:g}.{end}" for end in ("vcz", "SetID", "pheno.tsv")
        )
        exome = cls(store, sets, pheno, ",".join(table.columns))
        if not exome.pheno.exists():
            cohort.to_store(exome.store, overwrite=True)
            ds, genes = dg.open_store(exome.store), np.repeat(np.arange(n_sets), sizes)
            members = pd.DataFrame({"set": [f"G{i}" for i in genes], "id": ds.variant_id.values})
            members.to_csv(exome.sets, sep="\t", header=False, index=False)
            causal = dg.select(ds, variants=np.isin(genes, random.choice(n_sets, 10, False)))
            counts = (causal.call_genotype.values > 0).sum(axis=2)
            rare = counts[counts.mean(axis=1) < 0.04]
            genetic = random.normal(0.2, 0.4, len(rare)) @ rare + table.ancestry_1
            table["linear"] = genetic + random.normal(size=n_samples)
            table["logistic"] = (table.linear > table.linear.quantile(0.7)).astype(int)
            table.to_csv(exome.pheno, sep="\t", index_label="IID", float_format="%.8g")
        return exome

    def run_command(self, name: str, trait: str, out: Path, *extra_arguments: str) -> Cost:
        command = [DASKGEN, name, self.store, "--sets", self.sets]
        command += ["--pheno", self.pheno, "--trait", trait, "--covar", self.covariates, "-o", out]
        return measure_command([*command, "--overwrite", *extra_arguments])


def run_peer(exome: Exome, rscript: str, family: str, directory: Path) -> tuple[pd.Series, float]:
    """R's p-values for evenly spaced sets, and its time for all, with a process on every core."""
    members = pd.read_table(exome.sets, names=["set", "id"])
    names = members["set"].unique()
    selected = names[:: max(len(names) // PEER_SETS, 1)]
    script = [rscript, str(Path(__file__).with_name("skat.R"))]
    parts = [directory / f"part{i}" for i in range(min(CPU_COUNT, len(selected)))]
    for i, part in enumerate(parts):
        if not part.with_suffix(".SSD").exists():  # its own format, which is not timed
            part_members = members[members["set"].isin(selected[i :: len(parts)])]
            part_members.to_csv(part.with_suffix(".SetID"), sep="\t", header=False, index=False)
            dg.export(
                dg.select(dg.open_store(exome.store), variants=part_members.id), f"{part}.bed"
            )
            measure_command([*script, "prepare", str(part), f"{part}.SetID", str(part)])

    def run_skat(part: Path) -> tuple[pd.DataFrame, float]:
        arguments = ["test", str(part), str(exome.pheno), family, exome.covariates, f"{part}.csv"]
        start, one_thread = time.perf_counter(), os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        subprocess.run([*script, *arguments], env=one_thread, check=True, capture_output=True)
        seconds, table = time.perf_counter() - start, pd.read_csv(f"{part}.csv", index_col="SetID")
        return table, seconds + table.seconds.iloc[0] * (len(names) / len(selected) - 1)

    with ThreadPoolExecutor(len(parts)) as pool:
        tables, seconds = zip(*pool.map(run_skat, parts), strict=True)
    return pd.concat(tables)["P.value"], float(np.mean(seconds))


def compare_skat_o(exome: Exome, rscript: str | None, directory: Path) -> None:
    """R collapses nothing and has no saddlepoint, so the rows compared do without both."""
    uncorrected = ["--collapse-mac", "0", "--no-saddlepoint"]
    forms = {
        "defaults": [],
        "R's model": uncorrected,
        "R's approximations": [*uncorrected, "--approximate"],
    }
    gap_names = ["Gap in -log10 p: median", "largest where p > 0.001", "largest"]
    exome.run_command("set-test", "logistic", directory / "out", "--family", "logistic")  # compiles
    print_header(
        [
            "Trait",
            "SKAT-O with",
            "Seconds",
            "Peak MB",
            "R, seconds",
            "Ratio",
            "Sets in R",
            *gap_names,
        ]
    )
    for family in ("linear", "logistic"):
        expected, seconds = run_peer(exome, rscript, family, directory) if rscript else (None, 0)
        for form, options in forms.items():
            cost = exome.run_command(
                "set-test", family, directory / "out", "--family", family, *options
            )
            cells = ["-"] * 6
            if expected is not None:
                actual = pd.read_table(directory / f"out.{family}.sets.tsv", index_col="set")
                differences = (actual.neg_log_10_p_value[expected.index] + np.log10(expected)).abs()
                cells[:3] = f"{seconds:.0f}", f"{seconds / cost.seconds:.1f}", str(len(expected))
                if options:
                    cells[3:] = [
                        f"{x:.1e}"
                        for x in (
                            differences.median(),
                            differences[expected > 1e-3].max(),
                            differences.max(skipna=False),
                        )
                    ]
            print_cells([family, form, *format_cost_cells(cost), *cells])


def time_other_tests(exome: Exome, directory: Path) -> None:
    print_header(["Linear trait", "Seconds", "Peak MB"])
    commands = [
        ("set-test", "--family", "linear", "--test", t) for t in ("burden", "skat", "acat-o")
    ]
    for name, *options in [*commands, ("select-sets", "--penalty", "lasso")]:
        cost = exome.run_command(name, "linear", directory / "out", *options)
        print_cells([f"{name} {options[-1]}", *format_cost_cells(cost)])


def measure_type_1_error(scale: float, directory: Path) -> None:
    """Null traits against windows of 50 sequence variants in 2,000 samples."""
    n_sets, random = max(round(LEVEL_SETS * scale), 20), np.random.default_rng(1)
    cohort = dg.simulate.cohort(2_000, 50 * n_sets, kind="sequence", n_populations=1)
    cohort.to_store(directory / "null.vcz")
    ds, table = dg.open_store(directory / "null.vcz"), dg.simulate.covariates(cohort, 2)
    print_header(["Trait", "Test", "Sets", *(f"Rate at {level:g}, over it" for level in LEVELS)])

    mean = 0.05 * (table.age - 55) + 0.5 * (table.sex - 0.5)
    traits = {
        "normal": lambda: mean + random.normal(size=len(mean)),
        "log-normal": lambda: mean + random.lognormal(size=len(mean)),
        "10% cases": lambda: mean + random.logistic(size=len(mean)) > 2.3,
        "1% cases": lambda: mean + random.logistic(size=len(mean)) > 4.7,
    }
    for name, draw in traits.items():
        family = "logistic" if name.endswith("cases") else "linear"
        for test, parts in {"skat-o": ["burden", "skat"], "acat-o": ["acat"]}.items():
            rounds = [
                dg.set_test(ds, draw(), 50, table, family=family, test=test)
                for _ in range(LEVEL_ROUNDS)
            ]
            results = xr.concat(rounds, "sets")
            for part in [*parts, test]:
                column = "set_neg_log10_p" if part == test else f"set_{part}_neg_log10_p"
                p = 10 ** -results[column].dropna("sets").values
                rates = [f"{(p < x).mean() / x:.2f} ({(p < x).sum():,})" for x in LEVELS]
                print_cells([name, part, f"{len(p):,}", *rates])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--scale", type=float, default=1, help="shrink the workload")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--alone", action="store_true", help="leave out the peer")
    parser.add_argument("--rscript", default="Rscript", help="of an R that has the package SKAT")
    parser.add_argument("--r-library", help="an additional directory of R packages")
    options = parser.parse_args()
    logging.getLogger("daskgen").setLevel(logging.ERROR)
    if options.r_library:
        os.environ["R_LIBS"] = options.r_library
    with TemporaryDirectory() as name:
        if "skat-o" in options.rows:
            exome = Exome.from_cache(options.cache, options.scale)
            compare_skat_o(exome, None if options.alone else options.rscript, Path(name))
        if "others" in options.rows:
            time_other_tests(Exome.from_cache(options.cache, options.scale), Path(name))
        if "level" in options.rows:
            measure_type_1_error(options.scale, Path(name))


if __name__ == "__main__":
    main()
