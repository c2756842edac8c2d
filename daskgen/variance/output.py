"""Write heritability and Mendelian randomization results as tables."""

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.output import write_spreadsheet_table
from daskgen.io.location import Location
from daskgen.log import logger


def _write_tables(tables: dict[str, pd.DataFrame], prefix: Location) -> None:
    for suffix, table in tables.items():
        write_spreadsheet_table(table, prefix.with_suffix(f".{suffix}.tsv"))
    logger.info(f"Wrote {prefix}{', '.join(f'.{suffix}.tsv' for suffix in tables)}.")


def _to_table(result: xr.Dataset, labels: dict[str, str]) -> pd.DataFrame:
    """Return a table of the variables whose dimensions are exactly the keys of `labels`."""
    names = [name for name in result.data_vars if result[name].dims == tuple(labels)]
    table = result[names].to_dataframe(list(labels)).reset_index().rename(columns=labels)
    for name in {"status", "pair_status"} & set(names):
        table[name] = np.array(result[name].attrs["flag_meanings"].split())[table[name]]
    return table.rename(columns=lambda name: name.removeprefix("pair_"))


def write_heritability(result: xr.Dataset, prefix: Location) -> None:
    tables = {
        "heritability": _to_table(result, {"traits": "trait"}),
        "components": _to_table(result, {"traits": "trait", "components": "component"}),
    }
    if "traits_0" in result.dims:
        is_upper = ~np.tri(result.sizes["traits"], dtype=bool).ravel()
        pairs = _to_table(result, {"traits_0": "trait_0", "traits_1": "trait_1"})
        tables["correlations"] = pairs[is_upper]
    _write_tables(tables, prefix)


def write_mendelian_randomization(result: xr.Dataset, prefix: Location) -> None:
    bounds = zip(result["confidence_lower"].values, result["confidence_upper"].values, strict=True)
    row = {name: result.attrs[name] for name in ("outcome", "exposure")}
    row |= {str(name): value.item() for name, value in result.items() if not value.dims}
    row["confidence_set"] = " ".join(f"[{low:.6g}, {high:.6g}]" for low, high in bounds) or "empty"
    instruments = _to_table(result, {"instruments": "instrument"})
    _write_tables({"effect": pd.DataFrame([row]), "instruments": instruments}, prefix)
