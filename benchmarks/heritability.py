"""Heritability of 13 traits and their 78 pairs beside GEMMA.

python -m benchmarks.heritability [--scale 0.05] [--rows speed whole] [--alone]

In `speed`, neither side's clock includes reading or decomposing the GRM, and both include rotating
by its eigenvectors. GEMMA reads daskgen's decomposition, and is timed from the end of that until it
prints its REML estimates, less the time to clear the buffer of its scan. It runs a few of the fits,
and their mean stands for the rest.
"""

import argparse
import ctypes
import logging
import mmap
import os
import re
import statistics
import subprocess
import time
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from unittest.mock import patch

import numpy as np
import pandas as pd
import xarray as xr

import daskgen as dg
from benchmarks.measure import BLAS_OVERRIDES, DEFAULT_CACHE, print_cells, print_header
from daskgen.engine.blas import use_all_blas_threads
from daskgen.io.tables.tsv import format_rows
from daskgen.kinship.eigendecomposition import Eigendecomposition, RelationshipMatrix
from daskgen.kinship.grm_input import UserGrm, open_user_grm
from daskgen.typing import Array

N_SAMPLES, N_VARIANTS, N_TRAITS = 6670, 20_000, 13
GEMMA_BUFFER_COLUMNS = 20_000


@dataclass(frozen=True)
class Study:
    grm: xr.Dataset
    matrix: RelationshipMatrix
    spectrum: Eigendecomposition
    traits: pd.DataFrame
    covariates: pd.DataFrame


def make_study(scale: float, cache: Path) -> Study:
    """Families and admixture; correlated traits with heritabilities from 0.15 to 0.65."""
    n_samples = max(round(N_SAMPLES * scale**0.5), 300)
    cohort = dg.simulate.cohort(
        n_samples, max(round(N_VARIANTS * scale), 2000), related_fraction=0.2
    )
    store = cache / f"heritability-{scale:g}.vcz"
    cohort.to_store(store, overwrite=True)
    grm = dg.grm(dg.open_store(store))
    ids = pd.Index(grm.sample_id.values, name="IID")
    matrix, start = open_user_grm(grm).take(ids.to_numpy()), time.perf_counter()
    spectrum = matrix.decompose()
    print(f"The eigenvectors of {n_samples:,} samples took {time.perf_counter() - start:.1f} s.")
    rng, heritabilities = np.random.default_rng(0), np.linspace(0.15, 0.65, N_TRAITS)
    mixing = np.eye(N_TRAITS) + 0.2 * rng.normal(size=(2, N_TRAITS, N_TRAITS))
    mixing /= np.linalg.norm(mixing, axis=1, keepdims=True)
    genetic, noise = rng.normal(size=(2, n_samples, N_TRAITS)) @ mixing
    genetic = spectrum.unrotate(np.sqrt(spectrum.eigenvalues)[:, None] * genetic)
    columns = {"age": rng.normal(size=n_samples), "sex": rng.integers(0, 2, n_samples)}
    covariates = pd.DataFrame(columns, ids)
    values = genetic * np.sqrt(heritabilities) + noise * np.sqrt(1 - heritabilities)
    values += covariates.to_numpy() @ rng.normal(0, 0.3, (2, N_TRAITS))
    return Study(grm, matrix, spectrum, pd.DataFrame(values, ids).add_prefix("y"), covariates)


def time_daskgen(study: Study, correlations: str, repeats: int) -> tuple[float, xr.Dataset]:
    """Time the public call, with the GRM and its eigendecomposition precomputed."""

    def rotate_columns(_: RelationshipMatrix, columns: Array) -> tuple[Array, Array]:
        with use_all_blas_threads(len(columns)):
            return study.spectrum.eigenvalues, study.spectrum.rotate(columns)

    seconds = []
    with (
        patch.object(UserGrm, "take", return_value=study.matrix),
        patch.object(RelationshipMatrix, "rotate_columns", rotate_columns),
    ):
        for _ in range(repeats + 1):
            start = time.perf_counter()
            result = dg.heritability(
                study.traits, study.grm, study.covariates, correlations=correlations
            )
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), result


def write_for_gemma(study: Study, directory: Path) -> None:
    order = np.argsort(study.spectrum.eigenvalues)
    with (directory / "u").open("wb") as file:
        for start in range(0, len(order), 512):
            file.write(format_rows(list(study.spectrum.vectors[start : start + 512, order].T)))
    np.savetxt(directory / "eigenvalues", study.spectrum.eigenvalues[order])
    np.savetxt(directory / "p", study.traits)
    np.savetxt(directory / "c", np.c_[np.ones(len(order)), study.covariates])
    (directory / "g").write_text(f"v,A,G,{','.join(str(i % 3) for i in range(len(order)))}\n")
    os.mkfifo(directory / "d")


def run_gemma(program: str, directory: Path, traits: tuple[int, ...]) -> tuple[float, str]:
    """Return the seconds of GEMMA's null fit and its output. It reads the eigenvalues last."""
    command = [program, *(argument for name in "gpcdu" for argument in (f"-{name}", name))]
    command += ["-lmm", "3", "-n", *(str(trait + 1) for trait in traits)]
    final_marker, write_times = "se(pve)" if len(traits) == 1 else "REMLE likelihood", []

    def write_eigenvalues() -> None:
        with (directory / "d").open("wb") as pipe:
            pipe.write((directory / "eigenvalues").read_bytes())
        write_times.append(time.perf_counter())

    Thread(target=write_eigenvalues, daemon=True).start()
    environment = {key: value for key, value in os.environ.items() if key not in BLAS_OVERRIDES}
    with subprocess.Popen(
        command, cwd=directory, env=environment, text=True, stdout=subprocess.PIPE
    ) as process:
        output = ""
        for line in process.stdout or ():
            output += line
            if final_marker in line:
                seconds = time.perf_counter() - write_times[0]
                process.kill()
                return seconds, output
    raise subprocess.CalledProcessError(process.returncode, command, output)


def time_buffer_clear(n_bytes: int) -> float:
    with mmap.mmap(-1, n_bytes, mmap.MAP_PRIVATE) as buffer:
        start = time.perf_counter()
        ctypes.memset(ctypes.addressof(ctypes.c_char.from_buffer(buffer)), 0, n_bytes)
        return time.perf_counter() - start


def compute_max_differences(actual: xr.Dataset, traits: tuple[int, ...], output: str) -> Array:
    """Return the largest differences in h2 or the six (co)variances, and in standard errors."""
    if len(traits) == 1:
        matches = re.findall(r"(?:pve estimate|se\(pve\)) *= *(\S+)", output)
        estimates = [actual.heritability.values[traits], actual.heritability_se.values[traits]]
        return np.abs(np.array(matches, float) - estimates)
    blocks = re.findall(r"(?:null model|se\(V.\)): *\n([-+.e\d\s]+)", output)
    expected = np.array([block.split() for block in blocks], float).reshape(2, 2, 3)
    lower = [0, 1, 1], [0, 0, 1]
    pair = np.array([actual.covariance.values[lower].T, actual.covariance_se.values[lower].T])
    return np.abs(expected.swapaxes(0, 1) - pair).max(axis=(1, 2))


def benchmark_speed(study: Study, options: argparse.Namespace) -> None:
    single_seconds, singles = time_daskgen(study, "none", options.repeats)
    total_seconds, pairs = time_daskgen(study, "pairs", options.repeats)
    n_pairs = N_TRAITS * (N_TRAITS - 1) // 2
    rows = [f"{N_TRAITS} traits alone", f"Those, and their {n_pairs} pairs"]
    if options.alone:
        print_header(["Fits", "daskgen, s"])
        for row, seconds in zip(rows, (single_seconds, total_seconds), strict=True):
            print_cells([row, f"{seconds:.3f}"])
        return
    columns = ["Fits", "daskgen, s", "GEMMA, s", "GEMMA ran", "Ratio"]
    total, rng = 0.0, np.random.default_rng(1)
    with TemporaryDirectory(dir=options.cache) as name:
        write_for_gemma(study, Path(name))
        print_header([*columns, "Largest gap in estimate", "In standard error"])
        for size, (row, seconds) in enumerate(
            zip(rows, (single_seconds, total_seconds), strict=True), 1
        ):
            fits, times, gaps = list(combinations(range(N_TRAITS), size)), [], []
            for index in rng.permutation(len(fits))[: options.gemma_fits]:
                gemma_seconds, output = run_gemma(options.gemma, Path(name), fits[index])
                actual = singles
                if size == 2:
                    gemma_seconds -= time_buffer_clear(8 * len(study.traits) * GEMMA_BUFFER_COLUMNS)
                    pair_traits = study.traits.iloc[:, list(fits[index])]
                    pair = Study(
                        study.grm, study.matrix, study.spectrum, pair_traits, study.covariates
                    )
                    actual = time_daskgen(pair, "joint", 1)[1]
                    actual.covariance.values[1, 0] = pairs.covariance.values[fits[index]]
                times.append(gemma_seconds)
                gaps.append(compute_max_differences(actual, fits[index], output))
            total += statistics.mean(times) * len(fits)
            fit_count = f"{len(times)} of {len(fits)}"
            cells = [row, f"{seconds:.3f}", f"{total:.1f}", fit_count, f"{total / seconds:,.0f}"]
            print_cells(cells + [f"{gap:.1e}" for gap in np.max(gaps, axis=0)])


def benchmark_end_to_end(study: Study) -> None:
    """Time the call including the decomposition, which needs no eigenvectors for so few traits."""
    start = time.perf_counter()
    result = dg.heritability(study.traits, study.grm, study.covariates, correlations="pairs")
    seconds = time.perf_counter() - start
    gap = abs(result.heritability - time_daskgen(study, "none", 1)[1].heritability).max().item()
    print_header(["With the decomposition", "daskgen, s", "Largest gap from using eigenvectors"])
    print_cells([f"{N_TRAITS} traits and their pairs", f"{seconds:.1f}", f"{gap:.1e}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--scale", type=float, default=1, help="shrink the workload")
    parser.add_argument("--rows", nargs="+", choices=["speed", "whole"])
    parser.add_argument("--alone", action="store_true", help="run no peer")
    parser.add_argument("--repeats", type=int, default=5, help="the median counts")
    parser.add_argument("--gemma", default="gemma", help="the program")
    parser.add_argument("--gemma-fits", type=int, default=3, help="of traits, and of pairs")
    options = parser.parse_args()
    logging.getLogger("daskgen").setLevel(logging.ERROR)
    options.cache.mkdir(parents=True, exist_ok=True)
    study = make_study(options.scale, options.cache)
    if "speed" in (options.rows or ["speed"]):
        benchmark_speed(study, options)
    if "whole" in (options.rows or ["whole"]):
        benchmark_end_to_end(study)


if __name__ == "__main__":
    main()
