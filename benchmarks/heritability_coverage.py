"""Coverage of the 95% confidence intervals of heritability and Mendelian randomization.

python -m benchmarks.heritability_coverage [--scale 0.2] [--rows one joint several stochastic grm]
"""

import argparse
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import daskgen as dg
from benchmarks.heritability import make_study
from benchmarks.measure import DEFAULT_CACHE, print_cells, print_header
from daskgen.stats.instrumental_variables import InstrumentEffects
from daskgen.stats.reml.fit import VarianceComponentFit, fit_spectral
from daskgen.typing import Array
from daskgen.variance.estimates import HeritabilityEstimates, compute_correlation

REPLICATES, N_SMALL = 2000, 300


def benchmark_one_grm(cache: Path, replicates: int) -> None:
    """Replicates are drawn already rotated, where their values are independent."""
    study = make_study(0.1, cache)
    rng, values = np.random.default_rng(2), study.spectrum.eigenvalues / study.matrix.scale
    n, scales = len(values), np.ones(2)
    covariates = study.spectrum.rotate(np.c_[np.ones(n), study.covariates])
    names = [str(i) for i in range(2 * replicates)]

    def draw_pairs(h2: float, correlation: float) -> Array:
        """Samples x replicates x 2 traits."""
        pairs = rng.standard_normal((n, replicates, 2))
        pairs[..., 1] = correlation * pairs[..., 0] + np.sqrt(1 - correlation**2) * pairs[..., 1]
        return pairs * np.sqrt(h2 * values + 1 - h2)[:, None, None]

    def fit_pairs(pairs: Array, design: Array) -> VarianceComponentFit:
        groups = np.arange(2 * replicates).reshape(-1, 2)
        return fit_spectral(values, pairs.reshape(n, -1), design, groups=groups)

    def print_coverage(title: str, truth: float, estimates: Array, is_covered: Array) -> None:
        median, rate = np.nanmedian(estimates), is_covered.mean()
        print_cells([title, f"{truth:g}", f"{median:.3f}", f"{len(is_covered):,}", f"{rate:.1%}"])

    print_header(["95% interval", "Truth", "Median estimate", "Replicates", "Coverage"])
    for h2 in (0, 0.1, 0.3, 0.6):
        estimated = HeritabilityEstimates(names, ["genetic", "residual"], False)
        fit = fit_spectral(values, draw_pairs(h2, 0).reshape(n, -1), covariates, interval=True)
        estimated.add_traits(fit, np.arange(len(names))[:, None], scales, n)
        result = estimated.to_dataset({})
        estimate = result.heritability.values
        is_covered = (result.heritability_lower <= h2) & (h2 <= result.heritability_upper)
        print_coverage("Heritability", h2, estimate, is_covered.values)
        if h2 == 0:
            is_accepted = result.heritability_neg_log10_p.values < -np.log10(0.05)
            print_coverage("Heritability, the test of zero", 0, estimate, is_accepted)
    for correlation in (0, 0.5):
        fit = fit_pairs(draw_pairs(0.3, correlation), covariates)
        estimate, error, _ = compute_correlation(fit, scales, np.array([True, False]), 0, 1)
        is_covered = abs(estimate - correlation) < 1.96 * error
        print_coverage(
            "Genetic correlation, at heritability 0.3", correlation, estimate, is_covered
        )
    for k, strength in ((1, 1), (1, 100), (10, 1), (10, 30)):
        instruments = rng.standard_normal((n, k)) * np.sqrt(values)[:, None]
        pairs = draw_pairs(0.3, 0.8)
        pairs[..., 1] += instruments.sum(axis=1, keepdims=True) * np.sqrt(strength / n)
        pairs[..., 0] += 0.5 * pairs[..., 1]
        fit = fit_pairs(pairs, np.c_[instruments, covariates])
        parts = zip(fit.coefficients[:, :k], fit.coefficient_covariance[:, :k, :, :k], strict=True)
        fits = [InstrumentEffects(*part, n - k - covariates.shape[1]) for part in parts]
        sets = [item.compute_confidence_set(0.95) for item in fits]
        estimate, error = np.array([item.estimate_effect() for item in fits[: replicates // k]]).T
        mean_f = np.mean([item.compute_f_statistic() for item in fits])
        title = f"Causal effect, {k} at mean F = {mean_f:.0f}"
        is_covered = np.array([((s[:, 0] < 0.5) & (s[:, 1] > 0.5)).any() for s in sets])
        print_coverage(f"{title}: Anderson-Rubin", 0.5, estimate, is_covered)
        print_coverage(f"{title}: Wald", 0.5, estimate, abs(estimate - 0.5) < 1.96 * error)


def build_small_cohort(cache: Path) -> xr.Dataset:
    """So few samples that a standard error is about 0.15, and the bounds matter."""
    store = cache / "heritability-coverage.vcz"
    dg.simulate.cohort(N_SMALL, 2200, related_fraction=0.4).to_store(store, overwrite=True)
    return dg.open_store(store)


def draw_traits(grms: list[xr.Dataset], heritabilities: list[float], count: int) -> pd.DataFrame:
    covariance = (1 - sum(heritabilities)) * np.eye(N_SMALL)
    for grm, h2 in zip(grms, heritabilities, strict=True):
        matrix = grm.stat_genomic_relationship.values
        covariance += h2 * matrix / (matrix.diagonal().mean() - matrix.mean())
    values = np.linalg.cholesky(covariance) @ np.random.default_rng(3).normal(size=(N_SMALL, count))
    return pd.DataFrame(values, grms[0].sample_id.values).add_prefix("y")


def report_coverage(
    title: str,
    sets: list[xr.Dataset],
    truths: list[list[float]],
    fit: Callable[[pd.DataFrame, Any, int], xr.Dataset],
    count: int,
    batch_size: int,
) -> None:
    """`fit` takes some traits, the GRMs of the sets of genotypes, and a seed."""
    grms = [dg.grm(ds) for ds in sets]
    print_header([title, "Replicates", "Coverage", "Of the estimate ± 1.96 standard errors"])
    for heritabilities in truths:
        traits, truth = draw_traits(grms, heritabilities, count), sum(heritabilities)
        fits = [
            fit(traits.iloc[:, i : i + batch_size], grms, i) for i in range(0, count, batch_size)
        ]
        names = [f"heritability{end}" for end in ("", "_se", "_lower", "_upper")]
        estimated, error, low, high = np.hstack(
            [[item[name].values for name in names] for item in fits]
        )
        covered = (low <= truth) & (truth <= high), abs(estimated - truth) <= 1.96 * error
        label = " + ".join(f"{h2:g}" for h2 in heritabilities)
        print_cells([label, f"{count:,}", *(f"{np.mean(hits):.1%}" for hits in covered)])


def split_variants(ds: xr.Dataset, count: int) -> list[xr.Dataset]:
    indices = np.array_split(np.arange(ds.sizes["variants"]), count)
    return [dg.select(ds, variants=rows) for rows in indices]


def benchmark_joint_fit(cache: Path, replicates: int) -> None:
    def fit_traits(traits: pd.DataFrame, grms: Any, _: int) -> xr.Dataset:
        return dg.heritability(traits, grms, correlations="joint")

    truths = [[0.0], [0.05], [0.2], [0.5]]
    report_coverage(
        "Four traits jointly",
        [build_small_cohort(cache)],
        truths,
        fit_traits,
        replicates // 8 * 4,
        4,
    )


def benchmark_several_grms(cache: Path, replicates: int) -> None:
    def fit_traits(traits: pd.DataFrame, grms: Any, _: int) -> xr.Dataset:
        return dg.heritability(traits, grms)

    ds, count = build_small_cohort(cache), replicates // 2
    truths = [[0.0, 0.0], [0.1, 0.0], [0.1, 0.1], [0.3, 0.2]]
    report_coverage("Two GRMs", split_variants(ds, 2), truths, fit_traits, count, count)
    report_coverage(
        "Six GRMs", split_variants(ds, 6), [[0.01] * 6, [0.05] * 6], fit_traits, count, count
    )


def benchmark_stochastic_fit(cache: Path, replicates: int) -> None:
    def make_fitter(sets: list[xr.Dataset]) -> Callable[[pd.DataFrame, Any, int], xr.Dataset]:
        return lambda traits, _, seed: dg.heritability(traits, sets, method="stochastic", seed=seed)

    ds = build_small_cohort(cache)
    report_coverage(
        "No GRM formed", [ds], [[0.05], [0.2], [0.5]], make_fitter([ds]), replicates // 2, 17
    )
    halves = split_variants(ds, 2)
    report_coverage(
        "Two, neither formed", halves, [[0.1, 0]], make_fitter(halves), replicates // 10, 1
    )


def benchmark_grm_exclusions(cache: Path, replicates: int) -> None:
    """Compare variant exclusions from Mendelian randomization's GRM, under confounding."""
    store, rng = cache / "heritability-instrument.vcz", np.random.default_rng(4)
    dg.simulate.cohort(1000, 22_000, related_fraction=0.4).to_store(store, overwrite=True)
    ds = dg.open_store(store)
    contig, position = ds.variant_contig.values, ds.variant_position.values
    counts = ds.call_genotype[:1000].values.clip(0).sum(axis=2)
    row = counts.var(axis=1).argmax()
    is_far = (contig != contig[row]) | (abs(position - position[row]) > 1e6)
    masks = {"Nothing": contig >= 0, "Within 1 Mb": is_far, "The chromosome": contig != contig[row]}
    spectra = {
        name: np.linalg.eigh(dg.grm(dg.select(ds, variants=mask)).stat_genomic_relationship.values)
        for name, mask in masks.items()
    }
    # Variants beside the instrument that affect the outcome would make it invalid, so none does.
    values, vectors = spectra["Within 1 Mb"]
    genetic = vectors * np.sqrt(values.clip(0)) @ rng.standard_normal((1000, 2 * replicates))
    pairs = (genetic + rng.standard_normal(genetic.shape)).reshape(1000, -1, 2)
    pairs[..., 1] = 0.8 * pairs[..., 0] + 0.6 * pairs[..., 1] + 0.3 * counts[row, :, None]
    pairs[..., 0] += 0.5 * pairs[..., 1]
    arrays = pairs.reshape(1000, -1), np.c_[counts[row], np.ones(1000)]
    print_header(["Left out of the GRM", "Mean F", "Replicates", "Coverage"])
    for name, (values, vectors) in spectra.items():
        y, x = (vectors.T @ array for array in arrays)
        fit = fit_spectral(values.clip(0), y, x, groups=np.arange(2 * replicates).reshape(-1, 2))
        estimates = zip(
            fit.coefficients[:, :1], fit.coefficient_covariance[:, :1, :, :1], strict=True
        )
        fits = [InstrumentEffects(*part, 998) for part in estimates]
        covered = [
            f.compute_neg_log10_p(f.compute_anderson_rubin(0.5), 1) < -np.log10(0.05) for f in fits
        ]
        strength = np.mean([f.compute_f_statistic() for f in fits])
        print_cells([name, f"{strength:.1f}", f"{replicates:,}", f"{np.mean(covered):.1%}"])


def main() -> None:
    rows = {
        "one": benchmark_one_grm,
        "joint": benchmark_joint_fit,
        "several": benchmark_several_grms,
        "stochastic": benchmark_stochastic_fit,
        "grm": benchmark_grm_exclusions,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--scale", type=float, default=1, help="shrink the number of replicates")
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    options = parser.parse_args()
    logging.getLogger("daskgen").setLevel(logging.ERROR)
    options.cache.mkdir(parents=True, exist_ok=True)
    for name in options.rows:
        rows[name](options.cache, max(round(REPLICATES * options.scale), 40))


if __name__ == "__main__":
    main()
