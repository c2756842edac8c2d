"""Mixed null models of set tests, and the score covariance that they give a set's columns."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from dask.delayed import Delayed

from daskgen.dataset.labels import get_sample_ids
from daskgen.dataset.variant_sets import VariantSets
from daskgen.engine.tasks import broadcast_value, create_task
from daskgen.kernels.sparse import pad_rows
from daskgen.kinship.grm_input import GrmInput, UserGrm, is_genotypes
from daskgen.models.design import Design
from daskgen.models.glm.base import FamilyOptions, build_orthonormal_basis, build_predictors
from daskgen.models.glm.score import NullFit
from daskgen.models.lmm.dispatch import (
    MixedModelFitter,
    MixedOptions,
    check_method,
    log_zero_variance,
)
from daskgen.models.lmm.exact import fit_with_user_grm
from daskgen.models.lmm.loco import NO_LOCO_GROUP
from daskgen.models.lmm.pql import MixedFit
from daskgen.models.lmm.score import MixedNull
from daskgen.set_tests.columns import SetColumns, split_into_blocks
from daskgen.set_tests.null_model import ScoreDistributionFactory, SetNull, SetNullFitter
from daskgen.typing import Array

_BYTES_PER_PAIR = 30  # a dense LOCO GRM and its Cholesky factor


def build_mixed_fitter(
    ds: xr.Dataset, grm: GrmInput | UserGrm, family: str, *, method: str, seed: int, field: str
) -> SetNullFitter:
    if not isinstance(grm, UserGrm) and is_genotypes(grm):
        family_options = FamilyOptions(
            family, "logit", saddlepoint=True, refit_below=0, interaction=None, robust=False
        )
        mixed_options = MixedOptions(
            method, wald=False, seed=seed, field=field, storage_options=None
        )
        return _LocoFitter(family, MixedModelFitter(ds, grm, family_options, mixed_options))
    check_method(method, from_genotypes=False)
    return _UserGrmFitter(family, get_sample_ids(ds), grm)


class _UserGrmFitter(SetNullFitter):
    def __init__(self, family: str, ids: Array, grm: GrmInput | UserGrm) -> None:
        super().__init__(family)
        self._ids, self._grm = ids, grm

    @property
    def attrs(self) -> dict[str, Any]:
        return {"related": 1, "leave_one_out": 0}

    def fit(
        self, design: Design, loco_groups: Sequence[int], tails: ScoreDistributionFactory
    ) -> dict[int, Delayed]:
        (mixed_fit,) = fit_with_user_grm(design, self._ids, self._grm, binary=self.is_binary)
        if mixed_fit.tau == 0:
            log_zero_variance(design.traits[0])
        covariance = partial(_compute_projected_covariance, project=mixed_fit.project)
        return dict.fromkeys(
            loco_groups, broadcast_value(_build_set_null(design, mixed_fit, tails, covariance))
        )


class _LocoFitter(SetNullFitter):
    """Leaves a set's chromosome out of the GRM. A set on several chromosomes uses the full GRM."""

    def __init__(self, family: str, models: MixedModelFitter) -> None:
        super().__init__(family)
        self._models = models

    @property
    def attrs(self) -> dict[str, Any]:
        return {"related": 1} | {k: v for k, v in self._models.attrs.items() if k != "wald"}

    def assign_loco_groups(self, sets: VariantSets) -> Array:
        return sets.find_common_value(self._models.loco_groups[sets.rows], NO_LOCO_GROUP)

    def estimate_task_bytes(self, design: Design) -> int:
        n_samples, is_dense = len(design.response), self.attrs["mixed_method"] == "dense"
        grm_bytes = _BYTES_PER_PAIR * n_samples**2 if is_dense else 400 * n_samples
        return super().estimate_task_bytes(design) + grm_bytes

    def fit(
        self, design: Design, loco_groups: Sequence[int], tails: ScoreDistributionFactory
    ) -> dict[int, Delayed]:
        broadcast_design, nulls = (
            broadcast_value(design),
            self._models.fit_nulls(design, loco_groups),
        )
        return {
            loco_group: create_task(_build_loco_null, broadcast_design, group_nulls, tails=tails)
            for loco_group, group_nulls in nulls.items()
        }


def _build_loco_null(
    design: Design, nulls: Sequence[MixedNull], tails: ScoreDistributionFactory
) -> SetNull:
    (null,) = nulls
    if null.quadratic is None:
        vectors = pad_rows(null.explained.astype(np.float64))
        covariance = partial(_compute_calibrated_covariance, explained=vectors, ratio=null.ratio)
    else:
        covariance = partial(
            _compute_exact_covariance, null=null, basis=build_orthonormal_basis(design.covariates)
        )
    return _build_set_null(design, null, tails, covariance)


def _build_set_null(
    design: Design,
    mixed_fit: MixedFit | MixedNull,
    tails: ScoreDistributionFactory,
    covariance: Callable[[SetColumns, Array], Array],
) -> SetNull:
    y, columns, mu = design.response[:, 0], build_predictors(design.covariates), mixed_fit.mu
    if mu is None:
        ols_residuals = y - (columns @ y / len(y)) @ columns
        weights, dispersion = (
            np.ones(len(y)),
            ols_residuals @ mixed_fit.residuals / (len(y) - len(columns)),
        )
    else:
        weights, dispersion = mu * (1 - mu), 1.0
    fit = NullFit(design.traits[0], columns, mixed_fit.residuals, weights, dispersion)
    return SetNull(fit, tails and tails(fit, y, mu), covariance)


def _compute_projected_covariance(
    columns: SetColumns, glm_covariance: Array, project: Callable[[Array], Array]
) -> Array:
    covariance = np.empty_like(glm_covariance)
    for block_indices in split_into_blocks(np.arange(columns.size), columns.n_samples):
        projected = pad_rows(project(columns.to_dense(block_indices).T))
        covariance[:, block_indices] = columns.multiply(projected)[0, :, : len(block_indices)]
    return (covariance + covariance.T) / 2


def _compute_exact_covariance(
    columns: SetColumns, _: Array, null: MixedNull, basis: Array
) -> Array:
    """Project out covariates first, or rounding in the form dominates nearly collinear columns."""
    form: Any = null.quadratic
    g = columns.to_dense()
    g -= (g @ basis) @ basis.T
    explained = g @ null.explained
    return form.compute_gram(g) - explained @ explained.T


def _compute_calibrated_covariance(
    columns: SetColumns, glm_covariance: Array, explained: Array, ratio: float
) -> Array:
    products = columns.multiply(explained)[0]
    return ratio * (glm_covariance - products @ products.T)
