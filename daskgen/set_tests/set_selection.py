"""Select variant sets by penalizing their variance components in a joint model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.genotypes import get_source_field, make_genotype_source
from daskgen.dataset.labels import make_provenance_attrs
from daskgen.dataset.ploidy import PloidyModel
from daskgen.dataset.variant_sets import SetsLike, resolve_variant_sets
from daskgen.engine.resources import get_current_workers
from daskgen.errors import DaskgenError, check_choice, check_range
from daskgen.log import logger
from daskgen.models.design import Covariates, Traits
from daskgen.models.glm.linear import fit_least_squares_nulls
from daskgen.set_tests import inputs
from daskgen.set_tests.null_model import warn_if_non_normal
from daskgen.set_tests.path_search import PathSearch
from daskgen.set_tests.scan import SetScan
from daskgen.stats.penalized_reml import PENALTIES, PathSolution, Penalty
from daskgen.typing import Array

_DEFAULT_GAMMA = {"mcp": 3.0, "scad": 3.7}
_RARE_MAF = 0.05


def select_sets(
    ds: xr.Dataset,
    trait: Traits,
    sets: SetsLike,
    covariates: Covariates = None,
    *,
    penalty: str = "lasso",
    gamma: float | None = None,
    max_sets: int = 20,
    n_penalties: int = 100,
    max_maf: float = 0.5,
    maf_weights: tuple[float, float] | None = None,
    collapse_mac: float = 10,
    max_missing: float = 0.15,
    inverse_normal: bool = False,
    sex: pd.Series | None = None,
    field: str = "auto",
) -> xr.Dataset:
    """Select the variant sets that jointly explain a quantitative trait, by penalized REML.

    Each set is a variance component. Sets enter as the penalty on the components' standard
    deviations decreases. The model with the lowest extended BIC is selected and refitted by REML.

    Parameters
    ----------
    ds, trait, sets, covariates
        As for `set_test`. The samples should be unrelated.
    penalty
        "lasso", "mcp", "scad" or "ridge". MCP and SCAD do not shrink large components.
    gamma
        MCP and SCAD: the penalty is flat beyond `gamma` times its strength. By default 3 and 3.7.
    max_sets
        The maximum number of sets in a model; the path ends before exceeding it.
    n_penalties
        The number of penalty strengths, from the one at which no set enters to 0.001 times that.
    maf_weights
        As for `set_test`, but flat by default if `max_maf` is above 0.05.
    max_maf, collapse_mac, max_missing, inverse_normal, sex, field
        As for `set_test`.

    Returns
    -------
    A Dataset with the sets' labels and

    - over `sets`: `set_selected`; `set_variance`, in the chosen and refitted model; and
      `set_entry_penalty`, the strength at which a set first entered, or NaN;
    - over `penalties`: `path_penalty`, `path_n_sets`, `path_residual_variance`,
      `path_log_likelihood` (minus the null model's), `path_bic`, and, over `sets` too,
      `path_variance`;
    - the attributes `chosen` (an index into `penalties`) and `residual_variance`.

    A set's variance is its contribution to the trait's variance, in squared trait units.

    Raises
    ------
    DaskgenError
        If no set has a usable variant, or the path exceeds 20,000 variants or the memory budget.

    References
    ----------
    Kim et al. (2021), Ann Appl Stat 15:1652 (VCSEL).

    Examples
    --------
    >>> dg.select_sets(ds, pheno["height"], 50, max_sets=3, n_penalties=10)["set_selected"].dims
    ('sets',)
    """
    check_choice("penalty", penalty, PENALTIES)
    if gamma is not None:
        if penalty not in _DEFAULT_GAMMA:
            raise DaskgenError(f"gamma is for the penalties mcp and scad; got penalty={penalty!r}.")
        check_range("gamma", gamma, 1.01 if penalty == "mcp" else 2.01, 1e6)
    check_range("max_sets", max_sets, 1, 1_000, integer=True)
    check_range("n_penalties", n_penalties, 2, 1_000, integer=True)
    check_range("max_maf", max_maf, 0, 0.5)
    source = make_genotype_source(ds, field)
    resolved_sets = resolve_variant_sets(ds, sets)
    if maf_weights is None and max_maf > _RARE_MAF:
        maf_weights = (1, 1)
    column_options = inputs.build_column_options(
        resolved_sets, maf_weights, collapse_mac, max_missing
    )
    workers = get_current_workers().reserve_client_memory(
        len(resolved_sets) * (4_000 + 24 * n_penalties),
        f"A path for {len(resolved_sets):,} sets",
        "use fewer sets",
    )
    ploidy = PloidyModel.from_dataset(ds, sex)
    design = inputs.build_single_trait_design(ds, trait, covariates, "linear", inverse_normal)
    design = inputs.find_sex_adjusted_sets(ds, resolved_sets, design, ploidy)[1]
    (fit,) = fit_least_squares_nulls(design)
    warn_if_non_normal(fit, "the selection")
    maf_limits = np.full(len(resolved_sets), float(max_maf))
    scan = SetScan(
        ds, field, resolved_sets, maf_limits, design.samples, ploidy, column_options, workers
    )
    logger.info(f"Selecting among {len(resolved_sets):,} sets by {penalty}, on {workers}.")
    standardized_fit = replace(
        fit, residuals=fit.residuals / np.sqrt(fit.dispersion), dispersion=1.0
    )
    penalty_template = Penalty(penalty, 1, gamma or _DEFAULT_GAMMA.get(penalty, 0))
    path = PathSearch(scan, standardized_fit).run(penalty_template, n_penalties, max_sets)

    def compute_variances(states: list[PathSolution]) -> Array:
        """Return variances as states x sets, with the residual variance last."""
        out = np.zeros((len(states), len(resolved_sets) + 1))
        for row, state in zip(out, states, strict=True):
            row[[*path.working_sets[list(state.active)], -1]] = state.s**2 * fit.dispersion
        return out

    path_variances, (final_variances,) = (
        compute_variances(path.states),
        compute_variances([path.refits[path.best_index]]),
    )
    is_active, likelihoods = (
        path_variances[:, :-1] > 0,
        np.array([p.log_likelihood for p in path.states]),
    )
    entry_penalties = np.where(
        is_active.any(axis=0), path.strengths[is_active.argmax(axis=0)], np.nan
    )
    if len(path.states) < n_penalties and path.bic[-1] == path.bic.min():
        logger.warning(
            "The last model of the path has the lowest BIC, so more sets may have an effect. "
            f"Raise max_sets from {max_sets}."
        )
    variables = {
        "set_selected": ("sets", final_variances[:-1] > 0),
        "set_variance": ("sets", final_variances[:-1]),
        "set_entry_penalty": ("sets", entry_penalties),
        "path_penalty": ("penalties", path.strengths),
        "path_n_sets": ("penalties", is_active.sum(axis=1)),
        "path_residual_variance": ("penalties", path_variances[:, -1]),
        "path_log_likelihood": ("penalties", likelihoods - likelihoods[0]),
        "path_bic": ("penalties", path.bic),
        "path_variance": (("penalties", "sets"), path_variances[:, :-1]),
    }
    attrs = make_provenance_attrs(
        "select_sets",
        **inputs.build_scan_attrs(design, column_options, get_source_field(source), inverse_normal),
        penalty=penalty,
        **({"gamma": penalty_template.gamma} if penalty in _DEFAULT_GAMMA else {}),
        chosen=path.best_index,
        residual_variance=final_variances[-1],
        max_maf=max_maf,
    )
    labels = inputs.build_set_labels(ds, resolved_sets)
    return xr.Dataset({**labels, **variables}, attrs=attrs).set_coords("set_id")
