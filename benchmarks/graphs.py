"""Build, without running them, the graphs for 500,000 samples x 100 million variants.

    python -m benchmarks.graphs

The store has its metadata and no calls. The scheduler has 1,000 threads of 4 GB each; it runs the
graphs that only prepare, and stops at the first that would read genotypes.
"""

import logging
import pickle
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dask
import numpy as np
import pandas as pd
import xarray as xr

import daskgen as dg
from benchmarks.measure import print_cells, print_header
from daskgen.io.location import Location
from daskgen.io.records import GenotypeHeader
from daskgen.io.store.layout import StoreLayout
from daskgen.io.store.partition import PartitionSummary
from daskgen.io.store.writer import ChunkSummary, finalize_store

N_SAMPLES, N_VARIANTS = 500_000, 100_000_000


class GraphBuiltError(Exception):
    """Stops the scheduler. `args` holds the graph's task count and serialized size in bytes."""


def _run_scan(ds: xr.Dataset, out: Path) -> object:
    values = np.random.default_rng(0).normal(size=(N_SAMPLES, 13))
    table = pd.DataFrame(values, ds.sample_id.values)
    return dg.gwas(ds, table[0], table.drop(columns=0), family="linear", out=out)


JOBS: dict[str, Callable[[xr.Dataset, Path], object]] = {
    "pca, each pass": lambda ds, _: dg.pca(ds),
    "grm(out=)": lambda ds, out: dg.grm(ds, out=out),
    "sparse_grm(out=)": lambda ds, out: dg.sparse_grm(ds, out=out),
    "gwas(out=), 12 covariates": _run_scan,
}


def write_metadata(store: Path) -> StoreLayout:
    header = GenotypeHeader(tuple(f"s{i}" for i in range(N_SAMPLES)), {"1": None})
    sizes = PartitionSummary(
        n_rows=N_VARIANTS,
        index=0,
        labels=[],
        max_ploidy=2,
        max_alleles=2,
        has_dosages=False,
        dosage_scales=[],
        n_multiallelic=0,
    )
    layout = StoreLayout.from_summaries(Location.from_path(store), header, [sizes])
    for array in layout.arrays.values():
        array.directory.make_directory()
    n_chunks, n_columns, _ = layout.arrays["call_genotype"].grid
    chunks = [ChunkSummary(regions=[], stamps=[[[0, 0, 0]]] * n_columns)] * n_chunks
    finalize_store(Location.from_path(store), layout, header, chunks)
    return layout


def _intercept_graph(graph: Any, keys: Any, **_: Any) -> Any:
    tasks = dict(graph.__dask_graph__() if hasattr(graph, "__dask_graph__") else graph)
    if any("StoredRange" in str(key) for key in tasks):
        raise GraphBuiltError(len(tasks), len(pickle.dumps(tasks)))
    return dask.get(tasks, keys)


def build_graph(name: str, directory: Path) -> None:
    """Build job `name`'s graph. Run it in a separate process, so peak memory is the client's."""
    logging.getLogger("daskgen").setLevel(logging.WARNING)
    start = time.perf_counter()
    with dask.config.set(
        {"scheduler": _intercept_graph, "num_workers": 1000, "daskgen.memory": "4TB"}
    ):
        try:
            JOBS[name](dg.open_store(directory / "store"), directory / "out")
        except GraphBuiltError as error:
            n_tasks, n_bytes = error.args
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            seconds = time.perf_counter() - start
            print_cells(
                [name, f"{n_tasks:,}", f"{n_bytes / 1e6:.0f}", f"{peak:.2f}", f"{seconds:.0f}"]
            )


def main() -> None:
    with TemporaryDirectory() as directory:
        print(f"The store has {write_metadata(Path(directory, 'store')).n_files:,} files.")
        print_header(["Graph", "Tasks", "MB", "Client's peak GB", "Seconds to build"])
        for name in JOBS:
            subprocess.run([sys.executable, "-m", "benchmarks.graphs", name, directory], check=True)


if __name__ == "__main__":
    build_graph(sys.argv[1], Path(sys.argv[2])) if sys.argv[1:] else main()
