"""Partition beside the R package, the spanning tree beside genieclust's, and the paper's size.

python -m benchmarks.partition [--rows r,agreement,tree,paper] [--scale 0.05] [--r-library PATH]
"""

import argparse
import logging
import os
import statistics
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dask.array as da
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
    time_call,
)
from daskgen.engine.tasks import compute_tasks
from daskgen.reduction.clusters import build_tree_task
from daskgen.reduction.features import BLOCK_FEATURES, BlockedFeatures
from daskgen.typing import Array

N_SAMPLES, OMICS, PAPER, COMPARED = 705, 100_000, 449_580, 19_428  # the last two are the paper's
PAPER_SECONDS = 4374.40 * 60
REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "data" / "partition"
# The runs that R repeats by default: each partitioner, and the ICC runs that favor R most.
RERUN = (
    *("sim_blocks__icc__0.6", "sim_blocks__icc__0.8", "baxter_otu__icc__0.5"),
    *("baxter_otu__icc__0.6", "sim_blocks__icc_spearman__0.5", "sim_blocks__minr2__0.6"),
    *("sim_blocks__pc1__0.6", "sim_blocks__stdmi__0.3", "sim_blocks__kmeans__0.5"),
)


def cache_workload(n_features: int, options: argparse.Namespace) -> Path:
    n_features = max(round(n_features * options.scale), 100)
    path = options.cache / f"omics-{n_features}.zarr"
    if not path.exists():
        table = dg.simulate.omics(N_SAMPLES, n_features)
        table.data = da.from_array(table.data, (-1, BLOCK_FEATURES), name=False)
        temporary_path = path.with_suffix(".tmp")
        table.to_dataset().to_zarr(temporary_path, mode="w", consolidated=False)
        temporary_path.rename(path)
    return path


def list_groups(fit: xr.Dataset) -> list[str]:
    return dg.mapping_key(fit).mapping.map(";".join).tolist()


def rerun_r(table: Path, partitioner: str, threshold: float, library: Path | None) -> list[float]:
    command = ["Rscript", Path(__file__).with_suffix(".R"), table, partitioner, str(threshold)]
    environment = os.environ | ({} if library is None else {"R_LIBS": str(library)})
    output = subprocess.check_output(list(map(str, command)), env=environment, text=True)
    return list(map(float, output.split()))


def compare_with_r(options: argparse.Namespace) -> None:
    """In process, from a data frame. R's recorded times are CPU seconds on another machine."""
    runs = pd.read_csv(options.reference / "runs.csv")
    runs = runs[(runs.cpu_s > 5) | (runs.partitioner == "kmeans") & (runs.cpu_s > 1)]
    runs = runs[~runs.partitioner.str.startswith("super")]
    names = ["Run", "daskgen, ms", "R recorded, s", "Ratio", "R rerun, s", "Ratio", "Same key"]
    print_header(names)
    for record in runs.head(max(round(len(runs) * options.scale), 1)).to_dict("records"):
        name = "{table}__{partitioner}__{threshold}".format_map(record)
        path, threshold = options.reference / f"{record['table']}.csv.gz", record["threshold"]
        method = {"partitioner": record["partitioner"].split("_")[0]}
        method["correlation"] = "spearman" if "spearman" in name else "pearson"
        run_partition = partial(dg.partition, pd.read_csv(path), threshold, **method)
        key = pd.read_csv(options.reference / "keys" / f"{name}.csv").members.tolist()
        key_status = "yes" if list_groups(run_partition()) == key else "no"
        key_status = {"pc1": "R's signs", "kmeans": "R's seed"}.get(
            record["partitioner"], key_status
        )
        seconds = statistics.median(time_call(run_partition)[1] for _ in range(5))
        rerun_cells = ["", ""]
        if not options.alone and (options.rerun_all or name in RERUN) and "signfixed" not in name:
            r_seconds, count = rerun_r(path, record["partitioner"], threshold, options.r_library)
            rerun_cells = [f"{r_seconds:.1f}", f"{r_seconds / seconds:,.0f}"]
            key_status += f" (the rerun has {count:.0f} features)" * (count != len(key))
        recorded = [f"{record['cpu_s']:.1f}", f"{record['cpu_s'] / seconds:,.0f}"]
        print_cells(
            [name.replace("__", " "), f"{1e3 * seconds:.1f}", *recorded, *rerun_cells, key_status]
        )


def benchmark_agreement(options: argparse.Namespace) -> None:
    """The paper's measure is the fraction of Super Partition's variables that Partition has too."""
    table = dg.simulate.omics(N_SAMPLES, max(round(COMPARED * options.scale), 100))
    count, size = table.sizes["features"], max(round(4000 * options.scale), 20)
    names = ["Features", "Threshold", "Partition's variables", "Super Partition's"]
    print_header([*names, "Variables in both", "Features in these"])
    for threshold in (0.5, 0.6, 0.8):
        partition_groups = set(list_groups(dg.partition(table, threshold)))
        super_groups = set(list_groups(dg.super_partition(table, threshold, cluster_size=size)))
        covered = sum(members.count(";") + 1 for members in partition_groups & super_groups)
        sizes = [
            f"{count:,}",
            str(threshold),
            f"{len(partition_groups):,}",
            f"{len(super_groups):,}",
        ]
        print_cells(
            [
                *sizes,
                f"{len(partition_groups & super_groups) / len(super_groups):.1%}",
                f"{covered / count:.1%}",
            ]
        )


def compute_edge_lengths(points: Array) -> Array:
    features = BlockedFeatures.from_data(points.T)
    return np.sqrt(
        compute_tasks([build_tree_task(features, np.arange(len(points)))])[0].edges.weights
    )


def compare_with_genieclust(options: argparse.Namespace) -> None:
    """In process. The peer's time on the first features is scaled by the number of pairs."""
    points = np.ascontiguousarray(dg.read_features(cache_workload(OMICS, options)).values.T)
    subset = points[: round(len(points) * options.fraction)]
    expected = compute_edge_lengths(subset)  # compiles
    seconds = time_call(partial(compute_edge_lengths, points))[1]
    names = ["Features", "daskgen, s", "Features for genieclust", "Its seconds", "Scaled"]
    print_header([*names, "Ratio", "Largest relative gap in an edge"])
    peer = [""] * 5
    if not options.alone:
        from quitefastmst import mst_euclid  # genieclust's tree

        tree, peer_seconds = time_call(partial(mst_euclid, subset))
        scaled, gap = (
            peer_seconds * (len(points) / len(subset)) ** 2,
            np.abs(tree[0] / expected - 1).max(),
        )
        peer = [
            f"{len(subset):,}",
            f"{peer_seconds:.1f}",
            f"{scaled:,.0f}",
            f"{scaled / seconds:,.0f}",
        ]
        peer.append(f"{gap:.0e}")
    print_cells([f"{len(points):,}", f"{seconds:.2f}", *peer])


def benchmark_command(n_features: int, options: argparse.Namespace) -> None:
    """From Zarr to the text files, at the paper's threshold."""
    with TemporaryDirectory(dir=options.cache) as directory:
        # the first compiles
        for path in (cache_workload(5000, options), cache_workload(n_features, options)):
            arguments = [path, "--threshold", 0.5, "--memory", "6GB", "-o", Path(directory, "a")]
            cost = measure_command([DASKGEN, "super-partition", "--overwrite", *arguments])
        key = pd.read_table(Path(directory, "a.key.tsv"))
    count = (key.mapping.str.count(";") + 1).sum()
    names = ["Features", "Variables", "Least information", "Seconds", "Peak MB"]
    print_header([*names, "Published time over daskgen"])
    sizes = [f"{count:,}", f"{len(key):,}", f"{key.information.min():.5f}"]
    ratio = f"{PAPER_SECONDS / cost.seconds:,.0f}" if count == PAPER else ""
    print_cells([*sizes, *format_cost_cells(cost), ratio])


ROWS: dict[str, Callable[[Any], None]] = {
    "r": compare_with_r,
    "agreement": benchmark_agreement,
    "tree": compare_with_genieclust,
    "omics": partial(benchmark_command, OMICS),
    "paper": partial(benchmark_command, PAPER),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--scale", type=float, default=1, help="shrink the workloads")
    parser.add_argument("--rows", default="r,agreement,tree,omics", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--alone", action="store_true", help="run no peer")
    parser.add_argument("--reference", type=Path, default=REFERENCE, help="R's tables and keys")
    parser.add_argument("--r-library", type=Path, help="where the R package is installed")
    parser.add_argument("--rerun-all", action="store_true", help="repeat every run in R")
    parser.add_argument("--fraction", type=float, default=0.12, help="of features, for genieclust")
    options = parser.parse_args()
    if unknown := set(options.rows.split(",")) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    logging.getLogger("daskgen").setLevel(logging.ERROR)
    options.cache.mkdir(parents=True, exist_ok=True)
    for row in options.rows.split(","):
        ROWS[row](options)


if __name__ == "__main__":
    main()
