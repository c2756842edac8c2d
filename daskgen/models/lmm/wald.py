"""The mixed-model Wald test of a binary trait."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from daskgen.errors import DaskgenError
from daskgen.models.glm.base import (
    VariantBatch,
    VariantStatus,
    compute_residual_variance,
    iter_augmented_predictors,
)
from daskgen.models.lmm.pql import GeneticCovariance, MixedTrait
from daskgen.stats.pvalues import compute_normal_neg_log10_p
from daskgen.typing import Array


class LogisticWaldTest:
    """GMMAT's Wald test: a full PQL fit for every variant."""

    outputs: ClassVar[tuple[str, ...]] = ("beta", "se", "neg_log10_p")
    n_limbs: ClassVar[int] = 3
    weights = None

    def __init__(self, trait: MixedTrait, covariance: GeneticCovariance) -> None:
        self.traits, self._trait, self._covariance = (trait.name,), trait, covariance
        self.vectors = trait.columns.T / np.sqrt(len(trait.y))

    def test(self, variants: VariantBatch) -> dict[str, Array]:
        information, status = compute_residual_variance(variants.squares[:, 0], variants.products)
        beta, se = np.full((2, len(status)), np.nan)
        testable_rows = np.flatnonzero(~np.isnan(information))
        for row, columns in iter_augmented_predictors(self._trait.columns, variants, testable_rows):
            try:
                fit = replace(self._trait, columns=columns).fit(self._covariance)
            except DaskgenError:
                status[row] = VariantStatus.REFIT_FAILED
            else:
                beta[row], se[row] = fit.coefficients[-1], fit.errors[-1]
        results = (beta, se, compute_normal_neg_log10_p(beta / se), status)
        return {k: v[:, None] for k, v in zip((*self.outputs, "status"), results, strict=True)}
