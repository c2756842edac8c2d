"""The exact mixed scan beside GEMMA's score test, its other routes, and its calibration.

python -m benchmarks.mixed [--scale 0.01] [--rows exact,routes,calibration] [--alone]
"""

import argparse
import logging
import math
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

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
from daskgen.models.lmm.dispatch import MAX_DENSE_SAMPLES
from daskgen.simulate.cohorts import Cohort
from daskgen.typing import Array

ROWS = ("exact", "routes", "calibration")
GEMMA_BATCH = 20_000  # variants that it rotates at once
LEVELS = (1e-2, 1e-3, 1e-4, 1e-5)


def cache_cohort(cohort: Cohort, options: argparse.Namespace) -> Path:
    """The prefix of a cohort's files, of which the store is made here."""
    options.cache.mkdir(parents=True, exist_ok=True)
    prefix: Path = options.cache / f"mixed-{cohort.n_samples}x{cohort.n_variants}"
    if not Path(f"{prefix}.vcz").exists():
        cohort.to_store(f"{prefix}.vcz")
    return prefix


def build_scaled_cohort(n_samples: int, n_variants: int, related: float, scale: float) -> Cohort:
    sizes = max(round(n_samples * math.sqrt(scale)), 500), max(round(n_variants * scale), 4000)
    return dg.simulate.cohort(*sizes, related_fraction=related)


def simulate_liabilities(ds: xr.Dataset, cohort: Cohort, count: int) -> pd.DataFrame:
    """Of variance 1: 40% from every variant of the odd chromosomes, and 5% from ancestry."""
    random, ancestry = np.random.default_rng(0), cohort.samples.ancestry_1
    is_causal = ds.variant_contig.values[:, None] % 2 == 0
    effects = random.normal(size=(cohort.n_variants, count)) * is_causal
    genetic = dg.GenotypeMatrix(ds, dg.Coding(scale=True)) @ effects
    values = genetic * math.sqrt(0.4) / genetic.std(axis=0)
    values += random.normal(0, math.sqrt(0.55), values.shape)
    table = pd.DataFrame(values, ancestry.index).add_prefix("y")
    return table.add(ancestry * math.sqrt(0.05) / ancestry.std(), axis=0)


def write_traits(prefix: Path, cohort: Cohort) -> tuple[pd.DataFrame, list[str]]:
    """The table, and the start of a command that scans it."""
    y = simulate_liabilities(dg.open_store(f"{prefix}.vcz"), cohort, 1).y0
    table = dg.simulate.covariates(cohort, 2).assign(linear=y, logistic=1 * (y > y.quantile(0.9)))
    table.to_csv(f"{prefix}.tsv", sep="\t", index_label="IID", float_format="%.8g")
    return table, [
        DASKGEN,
        "gwas",
        f"{prefix}.vcz",
        "--pheno",
        f"{prefix}.tsv",
        "--covar",
        "age,sex",
    ]


def warm_up(command: list[str]) -> None:
    """Compile the kernels, on few variants."""
    measure_command([*command, "--region", "1", "--region", "2", "--region", "3", "--region", "4"])


def run_gemma(
    prefix: Path, table: pd.DataFrame, options: argparse.Namespace, directory: Path
) -> tuple[Cost, pd.DataFrame, int]:
    """Time one full batch and a few variants, and extrapolate linearly to all variants."""
    ds = dg.open_store(f"{prefix}.vcz")
    n_variants = ds.sizes["variants"]
    if not (text := Path(f"{prefix}.cXX.txt")).exists():
        np.savetxt(directory / "k", dg.grm(ds).stat_genomic_relationship.values, "%.7g", "\t")
        shutil.move(directory / "k", text)
    np.savetxt(directory / "y", table.linear)
    np.savetxt(directory / "c", np.c_[np.ones(len(table)), table.age, table.sex])
    sizes, costs = (100, min(options.gemma_variants, n_variants)), []
    for size in sizes[sizes[1] == n_variants :]:
        dg.export(dg.select(ds, variants=slice(size)), directory / f"{size}.bed")
        inputs = [
            "-bfile",
            directory / f"{size}",
            "-p",
            directory / "y",
            "-c",
            directory / "c",
            "-k",
            text,
        ]
        output = ["-lmm", "3", "-outdir", directory, "-o", "gemma"]
        costs.append(measure_command([options.gemma, *inputs, *output]))
    seconds_per_variant = (costs[-1].seconds - costs[0].seconds) / (sizes[1] - sizes[0])
    cost = Cost(
        costs[-1].seconds + seconds_per_variant * (n_variants - sizes[1]), costs[-1].peak_bytes
    )
    return cost, pd.read_table(directory / "gemma.assoc.txt", index_col="rs"), sizes[1]


def benchmark_exact(options: argparse.Namespace, directory: Path) -> None:
    cohort = build_scaled_cohort(6670, 100_000, 0.2, options.scale)
    prefix = cache_cohort(cohort, options)
    if not Path(f"{prefix}.grm.id").exists():
        measure_command([DASKGEN, "grm", f"{prefix}.vcz", "-o", str(prefix), "--overwrite"])
    table, command = write_traits(prefix, cohort)
    command += ["--family", "linear", "--trait", "linear", "--grm", str(prefix)]
    command += ["-o", str(directory / "daskgen"), "--overwrite"]
    warm_up(command)
    actual = measure_command(command)
    cells = [f"{cohort.n_samples:,} x {cohort.n_variants:,}", *format_cost_cells(actual)]
    names = ["Exact scan", "daskgen, s", "Peak MB"]
    if not options.alone:
        cost, expected, n_run = run_gemma(prefix, table, options, directory)
        hits = pd.read_table(directory / "daskgen.linear.tsv", index_col="variant_id").loc[
            expected.index
        ]
        # GEMMA's score statistic is n r^2, at the variance ratio of maximum likelihood.
        t, n = (hits.beta / hits.standard_error).to_numpy(), len(table)
        p = special.fdtrc(1, n - 4, n * t**2 / (t**2 + n - 4))
        difference = np.abs(np.log10(p / expected.p_score)).max()
        names += ["GEMMA, s", "Peak MB", "Its variants", "Ratio", "Largest gap in -log10 p"]
        cells += [
            *format_cost_cells(cost),
            f"{n_run:,}",
            f"{cost.seconds / actual.seconds:.1f}",
            f"{difference:.1e}",
        ]
    print_header(names)
    print_cells(cells)


def benchmark_loco_methods(options: argparse.Namespace, directory: Path) -> None:
    """Compare the dense and implicit LOCO methods at the size where the default switches."""
    cohort = build_scaled_cohort(MAX_DENSE_SAMPLES, 50_000, 0.2, options.scale)
    _, scan = write_traits(cache_cohort(cohort, options), cohort)
    size = f"{cohort.n_samples:,} x {cohort.n_variants:,}"
    print_header([f"--mixed, {size}", "Seconds", "Peak MB", "Largest gap from dense in -log10 p"])
    for family in ("linear", "logistic"):
        results = []
        for method in ("dense", "implicit"):
            command = [
                *scan,
                "--family",
                family,
                "--trait",
                family,
                "-o",
                str(directory / "daskgen"),
                "--overwrite",
            ]
            command += ["--mixed", "--mixed-method", method]
            warm_up(command)
            cost = measure_command(command)
            results.append(pd.read_table(directory / f"daskgen.{family}.tsv").neg_log_10_p_value)
            difference = (results[-1] - results[0]).abs().max()
            print_cells([f"{family}, {method}", *format_cost_cells(cost), f"{difference:.2f}"])


def simulate_rare_variants(ds: xr.Dataset, cohort: Cohort, count: int) -> xr.Dataset:
    """Null variants on a chromosome of their own, with MAF 0.1 to 2%, passed down in families."""
    random, samples = np.random.default_rng(1), cohort.samples
    frequency = np.exp(random.uniform(math.log(0.001), math.log(0.02), (count, 1, 1)))
    calls = (random.random((count, len(samples), 2), np.float32) < frequency).astype(np.int8)
    for haplotype, parent in enumerate(("father", "mother")):
        parents = samples.index.get_indexer(pd.Index(samples[parent]))
        children = np.flatnonzero(parents >= 0)
        parent_calls = calls[:, parents[children]]
        calls[:, children, haplotype] = np.where(
            random.random(parent_calls.shape[:2]) < 0.5, *parent_calls.T.mT
        )
    rare = ds[["sample_id", "variant_position"]].isel(variants=slice(count))
    return rare.assign(
        call_genotype=(ds.call_genotype.dims, calls),
        variant_contig=("variants", np.zeros(count, int)),
        contig_id=("contigs", ["rare"]),
    )


def print_levels(name: str, hits: xr.Dataset) -> None:
    p: Array = 10 ** -hits.variant_neg_log10_p.values.ravel()
    p = p[~np.isnan(p)]
    inflation = special.chdtri(1, np.median(p)) / special.chdtri(1, 0.5)
    rates = [f"{(p < level).mean() / level:.2f}" for level in LEVELS]
    print_cells([name, f"{len(p):,}", f"{inflation:.2f}", *rates])


def benchmark_calibration(options: argparse.Namespace, _: Path) -> None:
    """Tests of the even chromosomes, which no trait depends on. Ancestry is not a covariate."""
    cohort = build_scaled_cohort(3000, 30_000, 0.6, options.scale)
    ds = dg.open_store(f"{cache_cohort(cohort, options)}.vcz")
    linear = simulate_liabilities(ds, cohort, options.traits)
    common = dg.select(ds, variants=ds.variant_contig.values % 2 == 1)
    rare, grm = simulate_rare_variants(ds, cohort, cohort.n_variants // 2), dg.grm(ds)
    print_header(["Null tests", "Count", "Lambda", *(f"Rate / {level:g}" for level in LEVELS)])
    for prevalence in (None, 0.1, 0.01):
        name, family = (
            ("linear",) * 2 if prevalence is None else (f"{prevalence:.0%} cases", "logistic")
        )
        traits = linear if prevalence is None else linear > linear.quantile(1 - prevalence)
        runs = {
            "no mixed model": (common, None),
            "given GRM": (common, grm),
            "left out": (common, ds),
            "rare variants": (rare, ds),
        }
        for route, (tested, source) in runs.items():
            hits = dg.gwas(tested, traits, family=family, grm=source, refit_below=0)
            print_levels(f"{name}, {route}", hits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--scale", type=float, default=1, help="shrink the workloads")
    parser.add_argument("--rows", default="exact", help=f"some of {','.join(ROWS)}")
    parser.add_argument("--alone", action="store_true", help="leave GEMMA out")
    parser.add_argument("--gemma", default="gemma")
    parser.add_argument("--gemma-variants", type=int, default=GEMMA_BATCH)
    parser.add_argument("--traits", type=int, default=4, help="calibration: the replicates")
    options = parser.parse_args()
    logging.getLogger("daskgen").setLevel(logging.ERROR)
    rows = dict(
        zip(ROWS, (benchmark_exact, benchmark_loco_methods, benchmark_calibration), strict=True)
    )
    for row in options.rows.split(","):
        if row not in rows:
            parser.error(f"--rows takes {', '.join(ROWS)}")
        with TemporaryDirectory() as directory:
            rows[row](options, Path(directory))


if __name__ == "__main__":
    main()
