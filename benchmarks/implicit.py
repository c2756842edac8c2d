"""The mixed scan and heritability without a GRM: beside BOLT-LMM, calibration, and a biobank.

python -m benchmarks.implicit [--rows scan heritability calibration biobank] [--scale 0.05]
"""

import argparse
import logging
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cached_property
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
    summarize_costs,
)
from benchmarks.workloads import Workload
from daskgen.dataset.genotypes import make_genotype_source
from daskgen.engine.coding import Coding
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.stats.pvalues import compute_normal_quantile
from daskgen.typing import Array

ROWS = ("scan", "heritability", "calibration", "biobank")
HERITABILITY, N_CAUSAL, SIGNIFICANT = 0.5, 500, 5e-8
LEVELS = (1e-2, 1e-3, 1e-4)


def simulate_polygenic_traits(
    ds: xr.Dataset, n_traits: int, causal: Array, seed: int = 0
) -> pd.DataFrame:
    """Traits of variance 1, of which the `causal` variants explain `HERITABILITY`."""
    generator, effects = np.random.default_rng(seed), np.zeros((ds.sizes["variants"], n_traits))
    effects[causal] = generator.normal(
        0, (HERITABILITY / len(causal)) ** 0.5, (len(causal), n_traits)
    )
    genetic = EncodedMatrix(
        make_genotype_source(ds), Coding(scale=True), get_current_workers()
    ).matmul(effects)
    noise = generator.normal(0, (1 - HERITABILITY) ** 0.5, genetic.shape)
    return pd.DataFrame(genetic + noise, ds.sample_id.values).add_prefix("y")


def is_on_odd_chromosome(ds: xr.Dataset) -> Array:
    return ds.variant_contig.values % 2 == 0


@dataclass(frozen=True)
class Study:
    """A workload, with a trait whose causal variants are on the odd chromosomes."""

    workload: Workload
    directory: Path

    @cached_property
    def ds(self) -> xr.Dataset:
        return dg.open_store(self.workload.store)

    @cached_property
    def causal(self) -> Array:
        odd = np.flatnonzero(is_on_odd_chromosome(self.ds))
        return np.random.default_rng(0).choice(odd, N_CAUSAL, replace=False)

    @cached_property
    def pheno(self) -> Path:
        table, y = (
            dg.simulate.covariates(self.workload.cohort),
            simulate_polygenic_traits(self.ds, 1, self.causal).y0,
        )
        table = table.assign(linear=y + table.sex / 2, logistic=1 * (y > y.quantile(0.9)))
        table = table.rename_axis("IID").reset_index()
        table.insert(0, "FID", 0)
        table.to_csv(
            path := self.directory / "pheno.tsv", sep="\t", index=False, float_format="%.8g"
        )
        return path

    def run_command(self, name: str, trait: str, *extra: str, repeats: int = 0) -> Cost:
        """Run a command. With `repeats`, return their median cost after a warm-up run."""
        command = [DASKGEN, name, self.workload.store, *extra]
        command += ["--pheno", self.pheno, "--trait", trait, "--covar", self.workload.covariates]
        arguments = [*command, "-o", self.directory / "daskgen", "--overwrite"]
        costs = [measure_command(arguments) for _ in range(repeats + 1)][bool(repeats) :]
        return summarize_costs(costs)

    def run_scan(self, family: str, *extra: str, repeats: int = 0) -> tuple[Cost, Array]:
        """The cost, and each variant's z score."""
        cost = self.run_command("gwas", family, "--family", family, *extra, repeats=repeats)
        hits = pd.read_table(self.directory / f"daskgen.{family}.tsv")
        sizes = compute_normal_quantile(hits.neg_log_10_p_value.to_numpy())
        return cost, np.sign(hits.beta.to_numpy()) * sizes

    def run_heritability(self, *extra: str, repeats: int = 0) -> tuple[Cost, str]:
        cost = self.run_command("heritability", "linear", *extra, repeats=repeats)
        row = pd.read_table(self.directory / "daskgen.heritability.tsv").iloc[0]
        errors = f"SE {row.heritability_se:.4f}, Monte Carlo {row.heritability_monte_carlo_se:.4f}"
        return cost, f"{row.heritability:.3f} ({errors})"

    def run_bolt(self, program: str) -> tuple[Cost, Array, str]:
        """The cost, the z scores for ALT, and the log."""
        stats, log = self.directory / "bolt.stats", self.directory / "bolt.log"
        command = [program, "--bfile", self.workload.bed, "--lmmInfOnly", "--statsFile", stats]
        command += ["--phenoFile", self.pheno, "--phenoCol", "linear", "--covarFile", self.pheno]
        command += [f"--qCovarCol={name}" for name in self.workload.covariates.split(",")]
        command += [f"--numThreads={CPU_COUNT}"]
        # Otherwise the idle threads of OpenMP and of BLAS spin, and it takes over twice as long.
        passive_wait_env = ["env", "OMP_WAIT_POLICY=passive", "OPENBLAS_THREAD_TIMEOUT=4"]
        cost = measure_command(["sh", "-c", 'exec "$@" >"$0"', log, *passive_wait_env, *command])
        table = pd.read_table(stats).set_index("SNP").reindex(self.ds.variant_id.values)
        is_alt = table.ALLELE1.to_numpy() == self.ds.variant_allele.values[:, 1]
        return cost, np.where(is_alt, 1, -1) * (table.BETA / table.SE).to_numpy(), log.read_text()

    def print_scan(self, name: str, cost: Cost, z: Array, *extra: str) -> None:
        causal, null = z[self.causal], z[~is_on_odd_chromosome(self.ds)]
        matches = np.abs(causal) > compute_normal_quantile(np.array([-np.log10(SIGNIFICANT)]))
        power = [f"{np.nanmean(causal**2):.2f}", str(matches.sum()), f"{np.nanmean(null**2):.3f}"]
        print_cells([name, *format_cost_cells(cost), *power, *extra])


SCAN_COLUMNS = ["Seconds", "Peak MB", "Causal chi-square", "Causal found", "Null chi-square"]


def parse_log_value(pattern: str, log: str) -> str:
    matches = re.search(pattern, log)
    if matches is None:
        raise ValueError(f"BOLT-LMM's log lacks {pattern!r}.")
    return matches[1]


def benchmark_scan(study: Study, bolt: tuple[Cost, Array, str] | None, repeats: int) -> None:
    cost, z = study.run_scan("linear", "--mixed", "--mixed-method", "implicit", repeats=repeats)
    print_header(["Scan of array", *SCAN_COLUMNS, "Over daskgen", "z gap: SD, largest"])
    study.print_scan("daskgen, mixed", cost, z, "1", "")
    if bolt is not None:
        name, differences = parse_log_value(r"(BOLT-LMM, v[\d.]+)", bolt[2]), bolt[1] - z
        agreement = f"{np.nanstd(differences):.3f}, {np.nanmax(np.abs(differences)):.3f}"
        study.print_scan(name, *bolt[:2], f"{bolt[0].seconds / cost.seconds:.1f}", agreement)
    study.print_scan("daskgen, plain", *study.run_scan("linear"), "", "")
    logistic = study.run_scan("logistic", "--mixed", "--mixed-method", "implicit", repeats=1)
    study.print_scan("daskgen, mixed logistic", *logistic, "", "")


def benchmark_heritability(
    study: Study, bolt: tuple[Cost, Array, str] | None, repeats: int
) -> None:
    cost, estimate = study.run_heritability("--method", "stochastic", repeats=repeats)
    print_header(["Heritability on array", "Seconds", "Peak MB", "Estimate"])
    print_cells(["daskgen", *format_cost_cells(cost), estimate])
    if bolt is not None:
        seconds = float(parse_log_value(r"fitting variance components = ([\d.]+)", bolt[2]))
        h2 = parse_log_value(r"heritability: h2g = ([\d.]+)", bolt[2])
        print_cells(["BOLT-LMM, that step alone", f"{seconds:.2f}", "", h2])


def benchmark_coverage(ds: xr.Dataset, n_traits: int) -> None:
    """Each batch of traits uses different probe vectors."""
    traits, size = simulate_polygenic_traits(ds, n_traits, np.arange(ds.sizes["variants"])), 17
    exact = dg.heritability(traits, ds, method="exact")
    batches = [
        dg.heritability(traits.iloc[:, index : index + size], ds, method="stochastic", seed=index)
        for index in range(0, n_traits, size)
    ]
    genetic = HERITABILITY * float(exact.variance_share[0, 0] / exact.variance[0, 0])
    residual = (1 - HERITABILITY) * float(exact.variance_share[0, 1] / exact.variance[0, 1])
    truth = genetic / (genetic + residual)  # on the scale of this GRM
    print_header(
        [f"{n_traits} traits", "Truth", "Mean", "SD", "Mean SE", "95% intervals that cover"]
        + [f"{name} (RMS)" for name in ("Gap from exact", "Monte Carlo error")]
    )
    for name, fit in (("exact", exact), ("stochastic", xr.concat(batches, "traits"))):
        estimates, errors = fit.heritability.values, fit.heritability_se.values
        differences = estimates - exact.heritability.values, fit.heritability_monte_carlo_se.values
        cells = [
            f"{value:.4f}" for value in (truth, estimates.mean(), estimates.std(), errors.mean())
        ]
        cells.append(f"{np.mean(np.abs(estimates - truth) < 1.96 * errors):.1%}")
        print_cells([name, *cells, *(f"{np.sqrt(np.mean(gap**2)):.4f}" for gap in differences)])


def benchmark_calibration(ds: xr.Dataset, rare: xr.Dataset, n_traits: int) -> None:
    """Ancestry is not a covariate, and the tested variants are on chromosomes with no effects."""
    odd = is_on_odd_chromosome(ds)
    traits = simulate_polygenic_traits(ds, n_traits, np.flatnonzero(odd))
    is_rare = np.abs(dg.variant_stats(rare).variant_allele_frequency.values[:, 1] - 0.5) > 0.49
    panels = {
        "common": dg.select(ds, variants=~odd),
        "MAF under 1%": dg.select(rare, variants=is_rare & ~is_on_odd_chromosome(rare)),
    }
    print_header(
        ["Trait", "Variants", "Model", "Tests", "Mean chi-square"]
        + [f"Rate over {level:g}" for level in LEVELS]
    )
    for cases in (0, 0.1, 0.01):
        y, family = (
            (traits > traits.quantile(1 - cases), "logistic") if cases else (traits, "linear")
        )
        for (name, panel), grm in ((p, g) for p in panels.items() for g in (None, ds)):
            method = "auto" if grm is None else "implicit"
            hits = dg.gwas(panel, y, family=family, grm=grm, mixed_method=method, refit_below=0)
            logs = hits.variant_neg_log10_p.values
            logs = logs[np.isfinite(logs)]
            cells = [f"{cases:.0%} cases" if cases else "linear", name]
            cells += ["plain" if grm is None else "mixed", f"{len(logs):,}"]
            cells += [f"{np.mean(compute_normal_quantile(logs) ** 2):.3f}"]
            print_cells(cells + [f"{np.mean(10**-logs < level) / level:.2f}" for level in LEVELS])


def benchmark_biobank(study: Study, memory: str) -> None:
    print_header([f"Biobank, in {memory}", *SCAN_COLUMNS, "Estimate"])
    study.print_scan("mixed scan", *study.run_scan("linear", "--mixed", "--memory", memory), "")
    cost, estimate = study.run_heritability("--memory", memory)
    print_cells(["heritability", *format_cost_cells(cost), "", "", "", estimate])


def simulate_related_cohort(
    directory: Path, n_samples: int, n_variants: int, scale: float, kind: str
) -> xr.Dataset:
    """Simulate a cohort with half of its samples in families, the same for each `kind`."""
    cohort = dg.simulate.cohort(n_samples, n_variants, kind=kind, related_fraction=0.5)
    n_samples, n_variants = max(round(n_samples * scale**0.5), 1000), round(n_variants * scale)
    cohort = replace(cohort, n_samples=n_samples, n_variants=max(n_variants, 5000))
    cohort.to_store(store := directory / f"{kind}-{n_samples}.vcz", overwrite=True)
    return dg.open_store(store)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--scale", type=float, default=1, help="shrink the workloads")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS[:3])
    parser.add_argument("--alone", action="store_true", help="run no peer")
    parser.add_argument("--repeats", type=int, default=3, help="the median counts")
    parser.add_argument("--memory", default="8GB", help="the budget for biobank")
    parser.add_argument("--bolt", default="bolt")
    parser.add_argument("--plink2", default="plink2", help="converts the genotypes for BOLT-LMM")
    options = parser.parse_args()
    logging.getLogger("daskgen").setLevel(logging.WARNING)
    rows, scale = options.rows, options.scale
    with TemporaryDirectory() as name:
        directory = Path(name)

        def build_study(workload: str) -> Study:
            (directory / workload).mkdir()
            files = Workload(workload, 1, scale, options.cache, options.plink2)
            return Study(files, directory / workload)

        array = build_study("array")
        bolt = array.run_bolt(options.bolt) if "scan" in rows and not options.alone else None
        if "scan" in rows:
            benchmark_scan(array, bolt, options.repeats)
        if "heritability" in rows:
            benchmark_heritability(array, bolt, options.repeats)
            benchmark_coverage(
                simulate_related_cohort(directory, 2500, 20_000, scale, "array"),
                17 * max(round(20 * scale), 2),
            )
        if "calibration" in rows:
            common = simulate_related_cohort(directory, 5000, 30_000, scale, "array")
            rare = simulate_related_cohort(directory, 5000, 120_000, scale, "sequence")
            benchmark_calibration(common, rare, max(round(8 * scale), 2))
        if "biobank" in rows:
            benchmark_biobank(build_study("biobank"), options.memory)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error}\n{error.output}")
