"""One side of benchmarks.iht: iht_sides.py daskgen|abess DIRECTORY FAMILY THREADS [STORE K]."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd


def run_daskgen(table: pd.DataFrame, family: str, threads: int, store: str, k: str) -> list[float]:
    import dask

    import daskgen as dg

    trait, covariates = table["trait"], table.drop(columns="trait")
    with dask.config.set({"num_workers": threads, "daskgen.memory": "4GB"}):
        with dask.config.set({"daskgen.kernels": "fast"}):  # loads the libraries and the kernels
            subset = dg.select(dg.open_store(store), variants=slice(200))
            dg.iht(subset, trait, covariates, family=family, k=1)
        start = time.perf_counter()
        fit = dg.iht(dg.open_store(store), trait, covariates, family=family, k=int(k) or None)
    return [time.perf_counter() - start, *np.flatnonzero(fit["variant_beta"]).tolist()]


def run_abess(table: pd.DataFrame, family: str, threads: int, directory: Path) -> list[float]:
    from abess.linear import LinearRegression, LogisticRegression

    covariates = table.drop(columns="trait").to_numpy()
    n_fixed = covariates.shape[1]
    x = np.vstack([covariates.T, np.fromfile(directory / "x.bin").reshape(-1, len(table))]).T
    model = (LinearRegression if family == "linear" else LogisticRegression)(
        support_size=list(range(n_fixed + 1, n_fixed + 21)),
        always_select=list(range(n_fixed)),
        cv=5,
        thread=threads,
    )
    start = time.perf_counter()
    model.fit(x, table["trait"].to_numpy())
    return [time.perf_counter() - start, *np.flatnonzero(model.coef_[n_fixed:]).tolist()]


if __name__ == "__main__":
    side, directory, family, threads, *rest = sys.argv[1:]
    table = pd.read_table(Path(directory, "pheno.tsv"), index_col=0, dtype={"IID": str})
    if side == "daskgen":
        result = run_daskgen(table, family, int(threads), *rest)
    else:
        result = run_abess(table, family, int(threads), Path(directory))
    Path(directory, "result.json").write_text(json.dumps({side: result}))
