"""lbf_pca under random labels and with a planted subgroup; marker panels; whole commands.

python -m benchmarks.subtypes [--rows null planted markers commands] [--scale 0.05]
"""

import argparse
import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import daskgen as dg
from benchmarks.measure import (
    DASKGEN,
    DEFAULT_CACHE,
    format_cost_cells,
    measure_command,
    print_cells,
    print_header,
)
from benchmarks.workloads import Workload
from daskgen.typing import Array

ROWS = ("null", "planted", "markers", "commands")
GENOMES = Path(__file__).resolve().parents[2] / "shared" / "data" / "1000g" / "example"
N_PERMUTATIONS, N_MARKERS, N_COMPONENTS = 199, 50, 5
# Samples, variants, populations, the fraction of cases, label sets, and options.
NULLS: dict[str, tuple[int, int, int, float, int, dict[str, Any]]] = {
    "one population": (200, 2000, 1, 0.5, 100, {}),
    "six populations": (300, 2000, 6, 0.5, 60, {}),
    "10% cases": (300, 2000, 6, 0.1, 60, {}),
    "genes of 10 variants": (200, 2000, 6, 0.5, 100, {"sets": 10}),
    "by Lanczos": (1100, 1000, 6, 0.5, 40, {}),
}


def simulate_cohort(cache: Path, n_samples: int, n_variants: int, n_populations: int) -> xr.Dataset:
    path = cache / f"subtypes-{n_samples}-{n_variants}-{n_populations}.vcz"
    dg.simulate.cohort(n_samples, n_variants, n_populations=n_populations).to_store(path, True)
    return dg.open_store(path)


def format_mean_and_se(values: Any) -> str:
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.3f}"


def benchmark_random_labels(cache: Path, scale: float) -> None:
    """The fitted AUC is the best component's. One label set in 20 gets permutations."""
    print_header(
        [
            *("Random labels", "Labellings", "Fitted AUC", "Held-out AUC", "Held-out marker AUC"),
            *("Tests", "p <= 0.05", "p <= 0.01", "Mixture p < 1e-3", "Mixture p < 1e-4"),
        ]
    )
    for name, (
        n_samples,
        n_variants,
        n_populations,
        case_fraction,
        count,
        options,
    ) in NULLS.items():
        ds, auc_values, tests = simulate_cohort(cache, n_samples, n_variants, n_populations), [], []
        for seed in range(max(round(count * scale), 2)):
            is_case = np.random.default_rng(seed).permutation(n_samples) < case_fraction * n_samples
            status, shuffles = (
                pd.Series(is_case, ds.sample_id.values),
                N_PERMUTATIONS * (seed % 20 == 0),
            )
            fit = dg.lbf_pca(ds, status, N_COMPONENTS, permutations=shuffles, seed=seed, **options)
            auc_values.append(
                [fit.fitted_auc.max(), fit.held_out_auc.mean(), fit.held_out_marker_auc]
            )
            if shuffles:
                kind = "set" if options else "variant"
                used = fit.sample_pca_loading.values.any(axis=1)
                tests.append(
                    10
                    ** -np.array(
                        [stack_neg_log10_p(fit, kind, suffix)[used] for suffix in ("", "_mixture")]
                    )
                )
        counted, mixture = np.concatenate(tests, axis=1)
        rates = [counted <= 0.05001, counted <= 0.01001, mixture < 1e-3, mixture < 1e-4]
        cells = [*map(format_mean_and_se, np.transpose(auc_values)), f"{counted.size:,}"]
        print_cells([name, str(len(auc_values)), *cells, *(f"{rate.mean():.2g}" for rate in rates)])


def stack_neg_log10_p(fit: xr.Dataset, kind: str, suffix: str) -> Array:
    return np.column_stack(
        [fit[f"{kind}_{n}{suffix}_neg_log10_p"] for n in ("loading", "projected")]
    )


def benchmark_subgroup(cache: Path, scale: float) -> None:
    """Half of 200 cases have 40 of 2,000 linked variants drawn anew, 0.3 more frequent."""
    ds = dg.select(simulate_cohort(cache, 400, 20_000, 1), variants=slice(2000)).load()
    print_header(["Planted subgroup", "Held-out AUC against other cases", "Of the 40 top loadings"])
    for name, r2 in (("the default", 0.2), ("r2=1", 1.0)):
        results = [
            evaluate_subgroup_recovery(ds, r2, seed) for seed in range(max(round(20 * scale), 2))
        ]
        print_cells([name, *map(format_mean_and_se, np.transpose(results))])


def evaluate_subgroup_recovery(ds: xr.Dataset, r2: float, seed: int) -> tuple[float, float]:
    is_case, subgroup = np.arange(400) % 2 == 1, np.arange(400) % 4 == 1
    random, calls = np.random.default_rng(seed), ds.call_genotype.values.copy()
    frequency = (calls > 0).mean(axis=(1, 2))
    rows = random.choice(np.flatnonzero(frequency < 0.5), 40, replace=False)
    draws = random.random((40, subgroup.sum(), 2)) < frequency[rows, None, None] + 0.3
    calls[np.ix_(rows, subgroup)] = draws
    ds = ds.assign(call_genotype=(ds.call_genotype.dims, calls))
    fit = dg.lbf_pca(ds, pd.Series(is_case, ds.sample_id.values), N_COMPONENTS, r2=r2, seed=seed)
    k = fit.marker_loading.values.argmax()
    scores = fit.sample_pca_held_out.values[:, k]
    largest = np.argsort(-fit.sample_pca_loading.values[:, k])[:40]
    auc = np.greater.outer(scores[subgroup], scores[is_case & ~subgroup]).mean()
    return auc, np.isin(largest, rows).mean()


def compute_error_rate(counts: pd.DataFrame, groups: Array, is_known: Array) -> float:
    """Return the fraction of held-out samples whose most likely population is wrong."""
    training, held_out = counts[is_known].groupby(groups[is_known]), counts[~is_known].to_numpy()
    p = (training.sum() + 1) / (2 * training.count() + 2)
    likelihood = held_out @ np.log(p.to_numpy()).T + (2 - held_out) @ np.log(1 - p.to_numpy()).T
    return (p.index.to_numpy()[likelihood.argmax(axis=1)] != groups[~is_known]).mean()


def benchmark_markers(cache: Path, scale: float, directory: Path) -> None:
    """Markers are chosen, and frequencies counted, in a random half of the samples."""
    if not directory.is_dir():
        print(
            f"\n{directory} does not exist, so markers were skipped. Set its path with --genomes."
        )
        return
    ds = dg.ingest(directory / "1kg_example.vcf.gz", cache / "1kg_example.vcz", overwrite=True)
    labels = dg.read_table(directory / "1kg_example_samples.tsv").loc[ds.sample_id.values]
    groups, counts = labels["super_population"], pd.DataFrame(ds.call_genotype.values.sum(axis=2).T)
    strategies: dict[str, dict[str, Any]] = {
        "balanced (the default)": {},
        "balanced and pruned": {"r2": 0.2},
        "best ranks": {"balance": False},
    }
    errors: dict[str, list[float]] = {name: [] for name in [*strategies, "at random"]}
    for seed in range(max(round(20 * scale), 2)):
        random = np.random.default_rng(seed)
        is_known = random.permutation(len(groups)) % 2 == 0
        masks = [
            dg.ancestry_markers(
                ds, groups[is_known], N_MARKERS, **strategy
            ).variant_is_marker.values
            for strategy in strategies.values()
        ]
        masks.append(random.permutation(counts.shape[1]) < N_MARKERS)
        for error_rates, mask in zip(errors.values(), masks, strict=True):
            error_rates.append(
                compute_error_rate(counts.loc[:, mask], groups.to_numpy(str), is_known)
            )
    print_header([f"{N_MARKERS} markers in 1000 Genomes", "Held-out samples misclassified"])
    for name, error_rates in errors.items():
        print_cells([name, format_mean_and_se(error_rates)])


def benchmark_commands(cache: Path, scale: float) -> None:
    workload = Workload("array", 1, scale, cache, "plink2")
    warm_up = Workload("array", 1, min(scale, 0.07), cache, "plink2")
    print_header(["Command on array", "Seconds", "Peak MB"])
    with TemporaryDirectory() as directory:
        labels = Path(directory, "labels.tsv")
        workload.cohort.samples["population"].to_csv(labels, sep="\t")
        status = ["lbf-pca", "--pheno", workload.pheno, "--status", "logistic"]
        choice = ["ancestry-markers", "--labels", labels]
        rows: dict[str, list[Any]] = {
            "lbf-pca": status,
            "lbf-pca, 20 permutations": [*status, "--permutations", 20],
            "lbf-pca, genes of 50 variants": [*status, "--sets", 50],
            "ancestry-markers": choice,
            "ancestry-markers, pruned": [*choice, "--r2", 0.2],
            "simulate-trait, 100 polygenic replicates": [
                *("simulate-trait", "--polygenic", 0.3, "--replicates", 100)
            ],
            "power, 1,000 linear traits": ["power", "--variant=v1", "--effects=.05,.1,.15,.2"],
        }
        for name, arguments in rows.items():
            command = [DASKGEN, *arguments, "--overwrite", "-o", Path(directory, "a")]
            measure_command([*command, warm_up.store])  # compiles
            cost = measure_command([*command, workload.store])
            print_cells([name, *format_cost_cells(cost)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--scale", type=float, default=1, help="shrink replicates and `array`")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--genomes", type=Path, default=GENOMES, help="the 1000 Genomes example")
    parser.add_argument("--alone", action="store_true", help="no effect: there is no peer")
    options = parser.parse_args()
    logging.getLogger("daskgen").setLevel(logging.WARNING)
    options.cache.mkdir(parents=True, exist_ok=True)
    if "null" in options.rows:
        benchmark_random_labels(options.cache, options.scale)
    if "planted" in options.rows:
        benchmark_subgroup(options.cache, options.scale)
    if "markers" in options.rows:
        benchmark_markers(options.cache, options.scale, options.genomes)
    if "commands" in options.rows:
        benchmark_commands(options.cache, options.scale)


if __name__ == "__main__":
    main()
