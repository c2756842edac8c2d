"""Time each family's whole command on `array`, many linear traits, and Cox beside R's coxph.

python -m benchmarks.families [--scale 0.01]
"""

import argparse
import logging
import shutil
import subprocess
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
    measure_command,
    print_cells,
    print_header,
    summarize_costs,
)
from benchmarks.workloads import Workload
from daskgen.models.glm import FAMILIES, VariantStatus
from daskgen.stats.pvalues import compute_normal_neg_log10_p

N_LINEAR, N_COXPH = 100, 20


def draw_traits(table: pd.DataFrame) -> pd.DataFrame:
    """A trait of each family from the linear one, so that all have its hits to refit."""
    generator = np.random.default_rng(0)
    z = ((table.linear - table.linear.mean()) / table.linear.std()).to_numpy()
    mean, time = np.exp(z / 2), -special.log_ndtr(z)
    end = generator.uniform(0, 1, len(z))
    traits = {
        "poisson": generator.poisson(2 * mean),
        "negative-binomial": generator.poisson(generator.gamma(5, mean)),
        "gamma": generator.gamma(5, mean),
        "inverse-gaussian": generator.wald(mean, 5),
        "ordinal": np.digitize(z, [-0.5, 0.5, 1.3]),
        "multinomial": np.digitize(z, [0, 1]),
        "cox": np.ceil(3650 * np.minimum(time, end)),
        "event": (time < end).astype(int),
    }
    return table.assign(**traits)


def time_scan(arguments: list[object], repeats: int) -> Cost:
    command = [DASKGEN, "gwas", *arguments]
    measure_command(command)  # compiles
    return summarize_costs([measure_command(command) for _ in range(repeats)])


def print_cost(name: str, cost: Cost, baseline: Cost, *extra_cells: str) -> None:
    ratio = cost.seconds / baseline.seconds
    print_cells(
        [name, f"{cost.seconds:.2f}", f"{ratio:.2f}", f"{cost.peak_bytes / 1e6:,.0f}", *extra_cells]
    )


def compare_with_coxph(
    ds: xr.Dataset, table: pd.DataFrame, covariates: list[str], cost: Cost, directory: Path
) -> None:
    """R fits the top hits, in process. daskgen's time is the command's, over all variants."""
    arguments = table.cox, table[covariates]
    hits = dg.gwas(ds, *arguments, family="cox", event=table.event).squeeze()
    strongest = np.argsort(-hits.variant_neg_log10_p.fillna(0).values)[:N_COXPH]
    subset = dg.select(ds, variants=strongest)
    actual = dg.gwas(subset, *arguments, family="cox", event=table.event, refit_below=1).squeeze()
    calls = subset.call_genotype.values
    counts = pd.DataFrame(np.where((calls < 0).any(axis=2), np.nan, (calls > 0).sum(axis=2)).T)
    inputs = counts.fillna(counts.mean()).add_prefix("g_").set_index(subset.sample_id.values)
    inputs = inputs.join(table[[*covariates, "event"]].assign(time=table.cox))
    inputs.to_csv(directory / "coxph.tsv", sep="\t", index=False)
    script = Path(__file__).with_name("coxph.R")
    subprocess.run(
        ["Rscript", script, directory / "coxph.tsv", directory / "coxph.csv"], check=True
    )
    expected = pd.read_csv(directory / "coxph.csv")
    expected["lrt_neg_log10_p"] = compute_normal_neg_log10_p(np.sqrt(expected.ratio.values))
    is_refitted = actual.variant_status.values == VariantStatus.REFITTED
    differences = [
        f"{np.abs(actual[f'variant_{name}'].values - expected[name].values)[is_refitted].max():.1e}"
        for name in ("beta", "se", "lrt_neg_log10_p")
    ]
    r_seconds, per_variant = expected.seconds.median(), cost.seconds / ds.sizes["variants"]
    print_header(
        ["Variants in R", "coxph, ms each", "daskgen, ms each", "Ratio"]
        + [f"Largest gap in {name}" for name in ("beta", "se", "-log10 p")]
    )
    times = [
        f"{1e3 * r_seconds:.1f}",
        f"{1e3 * per_variant:.4f}",
        f"{r_seconds / per_variant:,.0f}",
    ]
    print_cells([str(is_refitted.sum()), *times, *differences])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--scale", type=float, default=1, help="shrink the workload")
    parser.add_argument("--repeats", type=int, default=3, help="the median counts")
    options = parser.parse_args()
    logging.getLogger("daskgen").setLevel(logging.WARNING)
    workload = Workload("array", 1, options.scale, options.cache, "plink2")
    table = draw_traits(pd.read_table(workload.pheno, index_col="IID"))
    with TemporaryDirectory() as name:
        directory = Path(name)
        pheno, wide_path = directory / "pheno.tsv", directory / "wide.tsv"
        table.to_csv(pheno, sep="\t", float_format="%.8g")
        common = [workload.store, "--covar", workload.covariates, "-o", directory / "out"]
        common += ["--overwrite"]

        costs = {}
        print_header(["Family", "Seconds", "Over logistic", "Peak MB", "Refits"])
        for family in dict.fromkeys(["logistic", *FAMILIES]):
            arguments = [*common, "--pheno", pheno, "--family", family, "--trait", family]
            arguments += ["--event", "event"] * (family == "cox")
            costs[family] = time_scan(arguments, options.repeats)
            status = pd.read_table(
                next(directory.glob(f"out.{family}.*")), usecols=["status"]
            ).status
            n_refits = status.str.startswith("refit").sum()
            print_cost(family, costs[family], costs["logistic"], f"{n_refits:,}")

        noise = np.random.default_rng(1).normal(table.linear, 1, (N_LINEAR, len(table)))
        linear_traits = pd.DataFrame(noise.T, table.index).add_prefix("y")
        table.join(linear_traits).to_csv(wide_path, sep="\t", float_format="%.8g")
        arguments = [
            *common,
            "--pheno",
            wide_path,
            "--family",
            "linear",
            "--trait",
            ",".join(linear_traits.columns),
        ]
        print_header(["Linear traits", "Seconds", "Over one", "Peak MB"])
        print_cost("1", costs["linear"], costs["linear"])
        print_cost(str(N_LINEAR), time_scan(arguments, options.repeats), costs["linear"])

        if shutil.which("Rscript") is None:
            print("\nR is not installed, so coxph was not run.")
        else:
            ds, covariates = dg.open_store(workload.store), workload.covariates.split(",")
            compare_with_coxph(ds, table, covariates, costs["cox"], directory)


if __name__ == "__main__":
    main()
