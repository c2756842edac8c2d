"""Extraction of plot inputs from analysis results."""

import numpy as np
import xarray as xr

from daskgen.errors import DaskgenError, check_choice, format_examples
from daskgen.typing import Array


def require_variable(result: xr.Dataset, name: str, analysis: str) -> xr.DataArray:
    """Return variable `name` without computing it; raise if `result` is not from `analysis`."""
    if not isinstance(result, xr.Dataset) or name not in result:
        raise DaskgenError(f"result must be the result of {analysis}(): a Dataset with {name}.")
    return result[name]


def load_trait_scores(result: xr.Dataset, trait: str | None) -> tuple[str, Array]:
    """Return the trait's name and each variant's -log10 p, which is NaN if untested."""
    return load_trait_values(result, "variant_neg_log10_p", trait)


def load_trait_values(result: xr.Dataset, name: str, trait: str | None) -> tuple[str, Array]:
    """Return the trait's name and its column of variable `name`."""
    scores = require_variable(result, name, "gwas")
    if "traits" not in scores.dims:  # the caller selected one trait
        scores = scores.expand_dims("traits")
    names = [str(name) for name in scores["traits"].to_numpy()]
    if trait is None:
        if len(names) != 1:
            raise DaskgenError(
                f"Choose a trait with trait=; the result has {format_examples(names, 10)}."
            )
        trait = names[0]
    check_choice("trait", trait, names)
    return trait, scores.isel(traits=names.index(trait)).to_numpy()


def compute_max_score(scores: Array, max_y: float | None) -> float:
    """Return the largest finite score, at least 1, capped at `max_y`."""
    if max_y is not None and not max_y > 0:
        raise DaskgenError(f"max_y must be positive; got {max_y!r}.")
    max_score = float(np.max(scores, where=np.isfinite(scores), initial=1.0))
    return max_score if max_y is None else min(max_score, max_y)
