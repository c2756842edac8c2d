"""Write IHT fits and polygenic scores as tables."""

import pandas as pd
import xarray as xr

from daskgen.dataset.output import format_table, get_plink_id_columns
from daskgen.io.location import Location
from daskgen.log import logger
from daskgen.prediction.polygenic_score import build_weights_table

_FIT_VARIABLES = ("k", "converged", "log_likelihood", "variance_explained", "dispersion", "size")


def write_fit(fit: xr.Dataset, prefix: Location) -> None:
    """Write the nonzero variant effects, the fit summary, and any cross-validation curve."""
    _write_table(build_weights_table(fit), prefix.with_suffix(".weights.tsv"))
    trait_fits = (
        [fit.isel(traits=i) for i in range(fit.sizes["traits"])] if "traits" in fit.dims else [fit]
    )
    rows = []
    for trait_fit in trait_fits:
        row = {"trait": trait_fit["traits"].item()} | {
            n: trait_fit[n].item() for n in _FIT_VARIABLES if n in trait_fit
        }
        effects = zip(
            trait_fit["covariates"].values, trait_fit["covariate_beta"].values, strict=True
        )
        rows.append(row | {f"beta_{name}": value for name, value in effects})
    _write_table(pd.DataFrame(rows), prefix.with_suffix(".fit.tsv"))
    if "cv_loss" in fit:
        names = ("k", "loss", "loss_se", "converged")
        _write_table(
            pd.DataFrame({n: fit[f"cv_{n}"].values for n in names}), prefix.with_suffix(".loss.tsv")
        )
    logger.info(f"Wrote {prefix}.weights.tsv and .fit.tsv{', and .loss.tsv' * ('cv_loss' in fit)}.")


def write_scores(scores: xr.Dataset, prefix: Location) -> None:
    ids = pd.DataFrame(get_plink_id_columns(scores["sample_id"].values.tolist()))
    values = pd.DataFrame(scores["sample_score"].values, columns=scores["scores"].values)
    _write_table(pd.concat([ids, values], axis=1), prefix.with_suffix(".scores.tsv"))
    logger.info(f"Wrote {prefix}.scores.tsv.")


def _write_table(table: pd.DataFrame, file: Location) -> None:
    file.write(format_table(table, ""))
