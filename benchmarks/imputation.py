"""Impute beside Beagle: time and memory, accuracy on real data, and the calibration of GWAS.

python -m benchmarks.imputation [speed scaling shapeit4 second sporadic calibration] [--scale 0.1]

Needs Debian's beagle and shapeit4-example, and msprime.
"""

import argparse
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

import daskgen as dg
from benchmarks import imputation_data as data
from benchmarks.imputation_data import (
    Case,
    compute_maf,
    convert_to_bref3,
    get_store_path,
    get_vcf_path,
)
from benchmarks.measure import (
    DASKGEN,
    DEFAULT_CACHE,
    Cost,
    format_cost_cells,
    measure_command,
    print_cells,
    print_header,
)
from daskgen.typing import Array

ROWS = ("speed", "scaling", "shapeit4", "second", "sporadic", "calibration")
N_PANEL, N_TARGETS, LENGTH = 2_000, 2_000, 10_000_000
SCORES = ["r2, MAF 5% or more", "0.5% to 5%", "All under 5%", "Without constants", "Estimate: r"]
SCORES += ["Bias", "Bias, 0.3 to 0.8", "Bias, above"]
_BLOCK_VARIANTS = 8192


@dataclass(frozen=True)
class Runner:
    directory: Path
    skip_peers: bool

    def run_daskgen(self, case: Case, *options: object) -> tuple[Cost, xr.Dataset]:
        out = self.directory / "daskgen.vcz"
        command = [DASKGEN, "impute", get_store_path(case.target)]
        command += ["--reference", get_store_path(case.panel)] if case.panel else []
        cost = measure_command([*command, "-o", out, "--overwrite", *options])
        return cost, dg.open_store(out)

    def run_beagle(self, case: Case) -> tuple[Cost, xr.Dataset]:
        """Run Beagle with its defaults. Reading its output is not timed."""
        out, threads = self.directory / "beagle", len(os.sched_getaffinity(0))
        command = ["beagle", f"gt={get_vcf_path(case.target)}", f"out={out}", f"nthreads={threads}"]
        cost = measure_command(
            command + ([f"ref={convert_to_bref3(case.panel)}"] if case.panel else [])
        )
        fields = ["INFO/DR2"] if case.panel else []
        return cost, dg.ingest(
            get_vcf_path(out), get_store_path(out), fields=fields, overwrite=True
        )


def build_variant_keys(ds: xr.Dataset) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([ds.variant_position.values, *ds.variant_allele.values.T])


def compute_r2(dosages: Array, calls: Array) -> Array:
    """Zero where the dosages are constant, and NaN where the calls are."""
    x, y = (a - a.mean(axis=1, keepdims=True) for a in (dosages, calls.astype(np.float32)))
    xx, yy, xy = (np.einsum("ij,ij->i", a, b) for a, b in ((x, x), (y, y), (x, y)))
    return np.where(yy > 0, xy**2 * (xx > 1e-6) / (xx * yy).clip(1e-12), np.nan)


def format_accuracy_cells(case: Case, result: xr.Dataset) -> list[str]:
    """Over the untyped variants that vary in the panel and in the targets, by the panel's MAF.

    The last two biases are of the variants that a filter keeps: r2 is 0 where the targets do not
    vary.
    """
    assert case.panel is not None
    panel, target, truth = (
        dg.open_store(get_store_path(p)) for p in (case.panel, case.target, case.truth)
    )
    result = dg.select(result, variants=build_variant_keys(result).isin(build_variant_keys(panel)))
    assert (
        build_variant_keys(result).equals(build_variant_keys(truth))
        and (result.sample_id == truth.sample_id).all()
    )
    calls = truth.call_genotype.sum("ploidy", dtype=np.int8).values
    r2 = np.concatenate(
        [
            compute_r2(
                result.call_DS[index : index + _BLOCK_VARIANTS].values,
                calls[index : index + _BLOCK_VARIANTS],
            )
            for index in range(0, len(calls), _BLOCK_VARIANTS)
        ]
    )
    maf = compute_maf(panel)
    untyped = (maf > 0) & ~build_variant_keys(panel).isin(build_variant_keys(target))
    estimate = result["variant_R2" if "variant_R2" in result else "variant_DR2"].values.ravel()
    excess = estimate - np.nan_to_num(r2)
    passing = (estimate >= 0.3) & (estimate < 0.8), estimate >= 0.8
    used = untyped & ~np.isnan(r2)
    bins = maf >= 0.05, (maf < 0.05) & (maf >= 0.005), maf < 0.05, (maf < 0.05) & (r2 > 0)
    return [
        *(f"{r2[used & rows].mean():.3f}" for rows in bins),
        f"{np.corrcoef(estimate[used], r2[used])[0, 1]:.2f}",
        *(f"{excess[untyped & rows].mean():+.3f}" for rows in (used, *passing)),
    ]


def benchmark_speed(runner: Runner, case: Case) -> None:
    sizes = runner.run_daskgen(case)[1].sizes  # compiles
    print(f"\n{sizes['samples']:,} targets x {sizes['variants']:,} variants")
    print_header(["Program", "Seconds", "Peak MB", "Over daskgen", *SCORES])
    actual, result = runner.run_daskgen(case)
    print_cells(["daskgen", *format_cost_cells(actual), "1", *format_accuracy_cells(case, result)])
    if not runner.skip_peers:
        cost, result = runner.run_beagle(case)
        ratio = f"{cost.seconds / actual.seconds:.1f}"
        print_cells(
            ["Beagle", *format_cost_cells(cost), ratio, *format_accuracy_cells(case, result)]
        )


def benchmark_scaling(runner: Runner, case: Case) -> None:
    assert case.panel is not None
    target, panel = (
        dg.open_store(get_store_path(case.target)),
        dg.open_store(get_store_path(case.panel)),
    )
    print_header(["Targets", "Variants", "Budget", "Seconds", "Peak MB"])
    for copies, region_divisor, budget in (
        (1, 2, ""),
        (1, 1, ""),
        (2, 1, ""),
        (4, 1, ""),
        (4, 1, "1.5GB"),
    ):
        region = f"1:1-{int(panel.variant_position[-1]) // region_divisor}"
        replicated = xr.concat([target.compute()] * copies, "samples", data_vars="minimal")
        replicated["sample_id"] = "samples", [f"S{i}" for i in range(replicated.sizes["samples"])]
        prefixes = [
            data.save_dataset(
                dg.select(ds, region=region),
                prefix.with_name(f"{prefix.name}-{tag}"),
                phased=phased,
            )
            for ds, prefix, tag, phased in (
                (replicated, case.target, f"{copies}-{region_divisor}", False),
                (panel, case.panel, region_divisor, True),
            )
        ]
        options = ["--memory", budget] if budget else []
        cost, result = runner.run_daskgen(Case("", prefixes[0], prefixes[1], case.truth), *options)
        shape = [f"{result.sizes[axis]:,}" for axis in ("samples", "variants")]
        print_cells([*shape, budget, *format_cost_cells(cost)])


def benchmark_accuracy(runner: Runner, cases: Iterable[Case]) -> None:
    print_header(["Typed", "Method", *SCORES])
    for case in cases:
        assert case.panel is not None
        target, out = dg.open_store(get_store_path(case.target)), runner.directory / "daskgen.vcz"
        for method in ("haplotypes", "regression", "als"):
            actual = dg.impute(
                target, out, reference=get_store_path(case.panel), method=method, overwrite=True
            )
            print_cells([case.name, method, *format_accuracy_cells(case, actual)])
        if not runner.skip_peers:
            print_cells(
                [case.name, "Beagle", *format_accuracy_cells(case, runner.run_beagle(case)[1])]
            )


def benchmark_sporadic(runner: Runner, case: Case) -> None:
    target, truth = (
        dg.open_store(get_store_path(case.target)),
        dg.open_store(get_store_path(case.truth)),
    )
    truth = dg.select(truth, variants=build_variant_keys(truth).isin(build_variant_keys(target)))
    calls, missing = truth.call_genotype.values.sum(axis=2), target.call_genotype.values[..., 0] < 0
    predictions = {}
    for method in ("haplotypes", "regression", "als"):
        actual = dg.impute(target, runner.directory / "daskgen.vcz", method=method, overwrite=True)
        predictions[method] = actual.call_genotype.values.sum(axis=2)
    predictions["the mean"] = np.rint(np.mean(calls, axis=1, where=~missing, keepdims=True))
    if not runner.skip_peers:
        predictions["Beagle"] = runner.run_beagle(case)[1].call_genotype.values.sum(axis=2)
    print_header(["Method", f"Wrong among {missing.sum():,} masked calls"])
    for name, prediction in predictions.items():
        print_cells([name, f"{np.mean((prediction != calls)[missing]):.2%}"])


def benchmark_calibration(runner: Runner, case: Case) -> None:
    """Null traits, tested at imputed variants with a minor allele count of ten or more."""
    result = runner.run_daskgen(case)[1]
    rng, ids = np.random.default_rng(0), result.sample_id.values
    frequency = result.call_DS.mean("samples").values / 2
    count = 2 * len(ids) * np.minimum(frequency, 1 - frequency)
    result = dg.select(result, variants=result.variant_IMP.values & (count >= 10))
    print_header(["Family", "Tests", "Lambda", "p < 0.05", "p < 0.001", "p < 0.0001"])
    noise = pd.DataFrame(rng.normal(size=(len(ids), 400)), ids).add_prefix("y")
    for family, traits in (("linear", noise), ("logistic", (noise > 1).astype(int))):
        p = 10.0 ** -dg.gwas(result, traits, family=family).variant_neg_log10_p.values
        p = p[np.isfinite(p)]
        inflation = stats.chi2.isf(np.median(p), 1) / stats.chi2.isf(0.5, 1)
        rates = [f"{np.mean(p < level):.2g}" for level in (0.05, 1e-3, 1e-4)]
        print_cells([family, f"{len(p):,}", f"{inflation:.3f}", *rates])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default speed")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--scale", type=float, default=1, help="shorten the simulated chromosome")
    parser.add_argument("--alone", action="store_true", help="leave Beagle out")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="public data")
    parser.add_argument(
        "--example", type=Path, default=Path("/usr/share/doc/shapeit4/examples/test")
    )
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")
    logging.getLogger("daskgen").setLevel(logging.WARNING)
    cache = options.cache / "imputation"
    cache.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as directory:
        runner = Runner(Path(directory), options.alone)
        for row in options.rows or ["speed"]:
            if row == "shapeit4":
                benchmark_accuracy(runner, data.iter_shapeit4_cases(cache, options.example))
            elif row == "second":
                benchmark_accuracy(runner, data.iter_chr15_cases(cache, options.data))
            elif row == "sporadic":
                benchmark_sporadic(runner, data.build_sporadic_case(cache, options.data))
            else:
                case = data.simulate_case(cache, N_PANEL, N_TARGETS, int(LENGTH * options.scale))
                {
                    "speed": benchmark_speed,
                    "scaling": benchmark_scaling,
                    "calibration": benchmark_calibration,
                }[row](runner, case)


if __name__ == "__main__":
    main()
