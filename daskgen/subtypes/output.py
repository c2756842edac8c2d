"""Write a PCA of log Bayes factors as tables."""

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.output import OutputColumns, write_spreadsheet_table, write_variant_tables
from daskgen.dataset.pca_scores import SCORES_VARIABLE
from daskgen.dataset.streaming import VariantBlock
from daskgen.io.location import Location
from daskgen.log import logger
from daskgen.typing import Array


def _split_components(values: Array, suffix: str = "") -> dict[str, Array]:
    return {f"PC{i + 1}{suffix}": column for i, column in enumerate(values.T)}


def _build_loading_columns(result: xr.Dataset, kind: str) -> dict[str, Array]:
    """Return the columns of a table of loadings."""
    loadings = result["variable_loading" if kind == "variable" else "sample_pca_loading"]
    columns = _split_components(loadings.values)
    columns["projected"] = result[f"{kind}_projected_loading"].values
    for suffix in ("_neg_log10_p", "_mixture_neg_log10_p"):
        if f"{kind}_loading{suffix}" in result:
            columns |= _split_components(result[f"{kind}_loading{suffix}"].values, suffix)
            columns[f"projected{suffix}"] = result[f"{kind}_projected{suffix}"].values
    return columns


def write_subtypes(result: xr.Dataset, prefix: Location) -> None:
    """Write tables of the samples, the components and each kind of column."""
    samples = {
        "IID": result["sample_id"].values,
        "status": np.array(["control", "case", "NA"])[result["sample_status"].values],
        **_split_components(result[SCORES_VARIABLE].values),
        **_split_components(result["sample_pca_held_out"].values, "_held_out"),
        "held_out_marker": result["sample_held_out_marker"].values,
    }
    names = ["sample_pca_explained_variance", "sample_pca_explained_variance_ratio"]
    names += ["marker_loading", "fitted_auc", "held_out_auc"]
    components = {"component": np.arange(result.sizes["components"]) + 1}
    components |= {name.removeprefix("sample_pca_"): result[name].values for name in names}
    tables = {"scores": samples, "components": components}
    for kind, name in (("set", "loadings"), ("variable", "variables")):
        if f"{kind}_id" in result:
            tables[name] = {
                kind: result[f"{kind}_id"].values,
                **_build_loading_columns(result, kind),
            }
    for name, table in tables.items():
        write_spreadsheet_table(pd.DataFrame(table), prefix.with_suffix(f".{name}.tsv"))
    if "variants" in result.dims:
        statistics = {"pruned_in": result["variant_pruned_in"].values.astype(np.int64)}
        statistics |= _build_loading_columns(result, "variant")

        def build_columns(block: VariantBlock) -> list[OutputColumns]:
            ids = block["variant_id"]
            return [{"variant_id": ids, **{name: block[name] for name in statistics}}]

        flat_result = result.assign(
            {name: ("variants", values) for name, values in statistics.items()}
        )
        write_variant_tables(
            flat_result, list(statistics), build_columns, [prefix.with_suffix(".loadings.tsv")]
        )
    suffixes = ", ".join(f".{name}.tsv" for name in {**tables, "loadings": None})
    logger.info(f"Wrote {prefix}{suffixes}.")
