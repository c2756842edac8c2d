"""Time cross-validated IHT against abess and cv.glmnet, and one fit to a million variants.

python -m benchmarks.iht --abess PYTHON [--fraction X] [--families linear logistic]

Each side runs in a process of its own, on the same cores, and times only its fit. The peers start
with their matrix in memory; daskgen's time includes reading the store.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

import daskgen as dg
from benchmarks.measure import DEFAULT_CACHE, measure_command, print_cells, print_header
from benchmarks.workloads import Workload
from daskgen.batching import iter_slices
from daskgen.engine.blocks import unpack_block
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.engine.sources import resolve_source

TOOL_SCRIPT = Path(__file__).with_name("iht_sides.py")
GLMNET = Path(__file__).with_name("iht_glmnet.R")
# Both peers need a dense float64 matrix, and copy it for folds and for their own solvers.
PEER_BYTES_PER_GENOTYPE = 110  # each peaked at about 100, on 3,162 x 5,000
N_CAUSAL = 10


def _compute_max_fraction(scale: float) -> float:
    """The largest multiple of 1% of the variants that the peers can hold."""
    full = dg.simulate.workload("array")
    needed = full.n_samples * full.n_variants * scale**1.5 * PEER_BYTES_PER_GENOTYPE
    return min(int(100 * psutil.virtual_memory().available / needed) / 100, 1.0)


def _write_dense(store: Path, file: Path) -> None:
    """Write the standardized, mean-imputed genotypes in variant-major order."""
    coding, calls = dg.Coding(scale=True), dg.open_store(store)["call_genotype"].data
    matrix = EncodedMatrix(resolve_source(calls), coding, get_current_workers())
    packed = matrix.map_batches(lambda rows, _: rows.copy())
    values = np.nan_to_num(matrix.map_batches(lambda _, counts: coding(counts)))
    with file.open("wb") as out:
        for rows in iter_slices(len(packed), 1000):
            unpack_block(packed[rows], values[rows], matrix.shape[0]).tofile(out)


def _write_trait(workload: Workload, family: str, seed: int, directory: Path) -> set[int]:
    """A table of the trait, then the covariates. Returns the rows of the causal variants."""
    table = dg.simulate.covariates(workload.cohort)
    trait = dg.simulate.trait(
        dg.open_store(workload.store), family=family, n_causal=N_CAUSAL, covariates=table, seed=seed
    )
    table = (table - table.mean()) / table.std()
    table.insert(0, "trait", trait.values)
    table.to_csv(directory / "pheno.tsv", sep="\t", index_label="IID")
    return set(trait.causal.index)


def _run_and_print_row(
    label: list[str],
    command: list[object],
    directory: Path,
    causal: set[int],
    daskgen_seconds: float,
) -> float:
    """Run a tool, which writes its seconds and selected variants. Return daskgen's seconds."""
    try:
        cost = measure_command(command)
    except (subprocess.CalledProcessError, FileNotFoundError) as error:
        print_cells([*label, "failed", "", "", "", ""])
        print(error, getattr(error, "output", ""), file=sys.stderr)
        return daskgen_seconds
    for name, (seconds, *rows) in json.loads((directory / "result.json").read_text()).items():
        daskgen_seconds = daskgen_seconds or seconds
        cells = [
            f"{seconds:.2f}",
            f"{seconds / daskgen_seconds:.1f}",
            f"{cost.peak_bytes / 1e9:.2f}",
        ]
        counts = [str(len(causal & set(rows))), str(len(set(rows) - causal))]
        print_cells([*label[:-1], name, *cells, *counts])
    return daskgen_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--abess", default=sys.executable, help="a Python that has abess")
    parser.add_argument("--fraction", type=float, help="of array's variants; default: what fits")
    parser.add_argument("--families", nargs="+", choices=["linear", "logistic"], default=["linear"])
    tools = ["abess", "glmnet", "million"]
    parser.add_argument(
        "--rows", nargs="*", choices=tools, default=tools, help="to run besides daskgen"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="shrink everything, for a trial")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0, help="for the trait")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    fraction = options.fraction or _compute_max_fraction(options.scale)
    options.cache.mkdir(parents=True, exist_ok=True)

    print_header(["Data", "Trait", "Program", "Seconds", "Ratio", "Peak GB", "True", "False"])
    for variant_fraction in [fraction, 10][: 1 + ("million" in options.rows)]:
        with TemporaryDirectory(dir=options.cache) as name:
            directory = Path(name)
            workload = Workload("array", 1, options.scale, directory, "plink2")
            n_variants = round(workload.cohort.n_variants * variant_fraction)
            workload.cohort = replace(workload.cohort, n_variants=n_variants)
            is_large = variant_fraction == 10
            peers = [] if is_large else [tool for tool in tools[:2] if tool in options.rows]
            if peers:
                _write_dense(workload.store, directory / "x.bin")
            shape = f"{workload.cohort.n_samples:,} x {n_variants:,}"
            for family in options.families:
                causal, daskgen_seconds = (
                    _write_trait(workload, family, options.seed, directory),
                    0.0,
                )
                common = [directory, family, options.threads]
                k = N_CAUSAL if is_large else 0
                commands = {
                    "daskgen": [sys.executable, TOOL_SCRIPT, "daskgen", *common, workload.store, k],
                    "abess": [options.abess, TOOL_SCRIPT, "abess", *common],
                    "glmnet": ["Rscript", GLMNET, *common],
                }
                for tool in ["daskgen", *peers]:
                    label = [shape + f", k = {k}" * is_large, family, tool]
                    daskgen_seconds = _run_and_print_row(
                        label, commands[tool], directory, causal, daskgen_seconds
                    )


if __name__ == "__main__":
    main()
