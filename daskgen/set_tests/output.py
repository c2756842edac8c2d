"""Write set-test and set-selection results as tables."""

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.output import write_spreadsheet_table
from daskgen.io.location import Location
from daskgen.log import logger

_COLUMN_NAMES = {"id": "set", "contig": "chromosome", "se": "standard_error"}


def _to_table(result: xr.Dataset, dim: str) -> pd.DataFrame:
    """Return the variables over `dim`, with the column names of the other output tables."""
    columns = {}
    for name, variable in result.variables.items():
        if variable.dims == (dim,):
            short_name = str(name).partition("_")[2].replace("neg_log10_p", "neg_log_10_p_value")
            columns[_COLUMN_NAMES.get(short_name, short_name)] = variable.values
    return pd.DataFrame(columns)


def write_set_tests(result: xr.Dataset, prefix: Location) -> None:
    table = _to_table(result, "sets")
    table["status"] = np.array(result["set_status"].attrs["flag_meanings"].split())[table["status"]]
    write_spreadsheet_table(table, prefix.with_suffix(".sets.tsv"))
    logger.info(f"Wrote {prefix}.sets.tsv.")


def write_selection(result: xr.Dataset, prefix: Location) -> None:
    """Write one row per set, and one row per penalty with the variance of each entered set."""
    write_spreadsheet_table(_to_table(result, "sets"), prefix.with_suffix(".selection.tsv"))
    path = _to_table(result, "penalties")
    path["chosen"] = path.index == result.attrs["chosen"]
    entry_penalties = result["set_entry_penalty"].values
    entered_sets = np.argsort(-entry_penalties, kind="stable")[
        : np.count_nonzero(entry_penalties > 0)
    ]
    names = [f"variance_{name}" for name in result["set_id"].values[entered_sets]]
    variances = pd.DataFrame(result["path_variance"].values[:, entered_sets], columns=names)
    write_spreadsheet_table(pd.concat([path, variances], axis=1), prefix.with_suffix(".path.tsv"))
    logger.info(f"Wrote {prefix}.selection.tsv and .path.tsv.")
