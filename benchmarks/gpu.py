"""Analyses of 50,000 x 200,000 on the GPU and on the same machine's cores, with answers compared.

Each runs in this process, after a run on a small cohort that compiles its kernels.
"""

import argparse
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import dask
import numpy as np
import pandas as pd
import xarray as xr
from dask.system import CPU_COUNT

import daskgen as dg
from benchmarks.measure import DEFAULT_CACHE, print_cells, print_header, time_call
from daskgen.batching import ceil_div
from daskgen.typing import Array

_SHAPE = 50_000, 200_000
_WARM_UP = 2_000, 10_000
_COMPARED_VALUES = 50_000_000


class Study(NamedTuple):
    ds: xr.Dataset
    covariates: pd.DataFrame
    linear: pd.Series
    logistic: pd.Series
    many_traits: pd.DataFrame  # 100 traits


def build_study(n_samples: int, n_variants: int, cache: Path) -> Study:
    cohort = replace(dg.simulate.workload("array"), n_samples=n_samples, n_variants=n_variants)
    if not (path := cache / f"array-{n_samples}x{n_variants}.vcz").exists():
        cohort.to_store(path)
    ds, covariates = dg.open_store(path), dg.simulate.covariates(cohort)
    linear, logistic = (
        dg.simulate.trait(ds, family=family, n_causal=10, covariates=covariates).values
        for family in ("linear", "logistic")
    )
    many_traits = pd.DataFrame(
        np.random.default_rng(0).normal(size=(n_samples, 100)), covariates.index
    )
    return Study(ds, covariates, linear, logistic, many_traits.add_prefix("y"))


def make_scan_job(traits: str, family: str) -> Callable[[Study], xr.DataArray]:
    return lambda s: (
        dg.gwas(s.ds, getattr(s, traits), s.covariates, family=family).variant_neg_log10_p
    )


JOBS: dict[str, Callable[[Study], xr.DataArray]] = {
    "grm": lambda s: dg.grm(s.ds).stat_genomic_relationship,
    "king": lambda s: dg.king(s.ds).stat_kinship,
    "pca": lambda s: dg.pca(s.ds, method="lanczos").sample_pca_explained_variance,
    "linear": make_scan_job("linear", "linear"),
    "100-traits": make_scan_job("many_traits", "linear"),
    "logistic": make_scan_job("logistic", "logistic"),
    "iht": lambda s: dg.iht(s.ds, s.linear, s.covariates, family="linear").variant_beta,
}


def time_job(job: str, small: Study, large: Study, gpu: bool) -> tuple[float, Array]:
    """Return the seconds and the result, subsampled by rows if it is large."""
    with dask.config.set({"daskgen.gpu": gpu}):
        JOBS[job](small)
        values, seconds = time_call(lambda: JOBS[job](large).values)
    return seconds, values[:: ceil_div(values.size, _COMPARED_VALUES)].copy()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--scale", type=float, default=1, help="multiply both axes")
    parser.add_argument("--alone", action="store_true", help="run only on the GPU")
    options = parser.parse_args()
    logging.getLogger("daskgen").setLevel(logging.ERROR)
    options.cache.mkdir(parents=True, exist_ok=True)
    n_samples, n_variants = (round(size * options.scale) for size in _SHAPE)
    studies = (
        build_study(*_WARM_UP, options.cache),
        build_study(n_samples, n_variants, options.cache),
    )
    print_header(["Job", "GPU, s", f"{CPU_COUNT} cores, s", "Ratio", "Largest difference"])
    for job in options.rows:
        seconds, actual = time_job(job, *studies, gpu=True)
        cells = [job, f"{seconds:.2f}"]
        if not options.alone:
            cpu_seconds, expected = time_job(job, *studies, gpu=False)
            difference = np.nanmax(np.abs(actual - expected)) / np.nanmax(np.abs(expected))
            cells += [f"{cpu_seconds:.2f}", f"{cpu_seconds / seconds:.1f}", f"{difference:.0e}"]
        print_cells(cells)


if __name__ == "__main__":
    main()
