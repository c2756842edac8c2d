"""Time one side's kinship of a saved pedigree, in a process of its own.

python pedigree_sides.py daskgen|sgkit PARENTS.npy ROWS.npy
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

N_ROWS = 200  # of the matrix, to compare


def prepare_daskgen(names: Any, parents: Any) -> Callable[[], Any]:
    import pandas as pd

    import daskgen as dg

    table = pd.DataFrame({"person": names, "father": parents[:, 0], "mother": parents[:, 1]})
    return lambda: dg.pedigree.kinship(table, sparse=False)["stat_kinship"].values


def prepare_sgkit(names: Any, parents: Any) -> Callable[[], Any]:
    import sgkit  # type: ignore[import-not-found,unused-ignore]
    import xarray as xr

    ds = xr.Dataset(
        {"sample_id": ("samples", names), "parent_id": (("samples", "parents"), parents)}
    )
    return lambda: sgkit.pedigree_kinship(ds)["stat_pedigree_kinship"].values


def main(tool: str, source: str, target: str) -> None:
    indices = np.load(source)
    names = np.array([*(f"P{index}" for index in range(len(indices))), "."])
    compute_kinship, seconds = (
        {"daskgen": prepare_daskgen, "sgkit": prepare_sgkit}[tool](names[:-1], names[indices]),
        [],
    )
    for _ in range(4):
        start = time.perf_counter()
        rows = compute_kinship()[:: len(indices) // N_ROWS + 1].copy()
        seconds.append(time.perf_counter() - start)
    np.save(target, rows)
    print(np.median(seconds[1:]))  # the first compiles


if __name__ == "__main__":
    main(*sys.argv[1:])
