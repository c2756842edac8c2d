"""Principal component scores as a table, for downstream analyses."""

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.labels import load_array, to_string_array
from daskgen.dataset.samples import make_sample_index, to_sample_table
from daskgen.errors import DaskgenError, check_range

SCORES_VARIABLE, FITTED_VARIABLE = "sample_pca_projection", "sample_pca_fitted"


def extract_pca_scores(result: xr.Dataset | xr.DataArray) -> pd.DataFrame | None:
    """Return the scores as columns PC1, PC2, ... by sample ID; None if `result` is not a PCA."""
    if isinstance(result, xr.Dataset):
        scores, ids = result.get(SCORES_VARIABLE), result.get("sample_id")
    else:
        scores, ids = result, result.coords.get("sample_id")
    if scores is None or ids is None or set(scores.dims) != {"samples", "components"}:
        return None
    return pd.DataFrame(
        load_array(scores.transpose("samples", "components").data),
        index=pd.Index(to_string_array(load_array(ids.data)), name="sample_id"),
        columns=[f"PC{i + 1}" for i in range(scores.sizes["components"])],
    )


def build_score_table(
    components: xr.Dataset | pd.DataFrame, n_components: int | None
) -> pd.DataFrame:
    """Return the first `n_components` scores of `components`, indexed by sample ID."""
    if (
        isinstance(components, xr.Dataset)
        and (scores := extract_pca_scores(components)) is not None
    ):
        table = scores
    elif isinstance(components, pd.DataFrame):
        table = to_sample_table(components, "components").drop(columns="FID", errors="ignore")
    else:
        raise DaskgenError(
            "components must be a result of pca or project, or a table of scores; got "
            f"{type(components).__name__}."
        )
    if table.empty or any(dtype.kind not in "iuf" for dtype in table.dtypes):
        raise DaskgenError(
            "components must be a non-empty table of numbers only, such as an .eigenvec."
        )
    if n_components is not None:
        check_range("n_components", n_components, 1, table.shape[1], integer=True)
    table = table.iloc[:, :n_components].astype(float).replace([np.inf, -np.inf], np.nan)
    return table.set_axis(make_sample_index(table.index, "components").rename("sample_id"))
