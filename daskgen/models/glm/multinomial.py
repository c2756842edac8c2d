"""The joint score test of a multinomial trait."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from daskgen.models.design import Design
from daskgen.models.glm.base import (
    FamilyOptions,
    VariantBatch,
    VariantStatus,
    build_predictors,
    compute_residual_variance,
    iter_augmented_predictors,
)
from daskgen.models.glm.null_fit import count_categories, fit_null
from daskgen.models.glm.score import SADDLEPOINT_MIN_Z, NullFit, ScoreTest
from daskgen.stats.categorical import MultinomialLikelihood
from daskgen.stats.glm import fit_added_effects
from daskgen.stats.pvalues import compute_chi2_neg_log10_p, compute_normal_quantile
from daskgen.stats.saddlepoint import BernoulliScoreDistribution
from daskgen.typing import Array


def build_multinomial_tests(design: Design, options: FamilyOptions) -> list[MultinomialTest]:
    return [MultinomialTest(design, trait, options) for trait in design.traits]


class MultinomialTest:
    """Reports an effect and the joint p-value for each category except the most frequent."""

    outputs: ClassVar[tuple[str, ...]] = ScoreTest.outputs
    n_limbs: ClassVar[int] = 2

    def __init__(self, design: Design, trait: str, options: FamilyOptions) -> None:
        y = design.response[:, design.traits.index(trait)].astype(np.intp)
        sizes = count_categories(design, trait, y)
        non_reference_codes = np.delete(np.arange(len(sizes)), sizes.argmax())
        self.traits = tuple(f"{trait}.{design.levels[trait][code]}" for code in non_reference_codes)
        self._options, self._columns = options, build_predictors(design.covariates)
        self._model = MultinomialLikelihood(
            np.argsort(np.append(sizes.argmax(), non_reference_codes))[y]
        )
        start = np.zeros((len(non_reference_codes), len(self._columns)))
        start[:, 0] = np.log(sizes[non_reference_codes] / sizes.max())
        self._null = null = fit_null(trait, self._model, self._columns, start.ravel())
        self._whitener = np.linalg.inv(np.linalg.cholesky(null.information))
        self._pairs, self.weights = self._model.pairs, null.weights.T
        marginals = zip(null.residuals, null.weights[np.equal(*self._pairs)], strict=True)
        self._fits = [NullFit(trait, self._columns, *marginal) for marginal in marginals]
        self._tails = [
            BernoulliScoreDistribution(mu) for mu in self._model.indicators - null.residuals
        ]

    @property
    def vectors(self) -> Array:
        weighted = (self._columns.T * weights[:, None] for weights in self.weights.T)
        return np.hstack([self._null.residuals.T, *weighted])

    def test(self, variants: VariantBatch) -> dict[str, Array]:
        n, n_effects = len(variants.products), len(self.traits)
        pair_indices = np.zeros((n_effects, n_effects), np.intp)
        pair_indices[self._pairs] = pair_indices.T[self._pairs] = np.arange(len(self._pairs[0]))
        scores = variants.products[:, :n_effects].copy()
        cross = variants.products[:, n_effects:].reshape(n, -1, len(self._columns))[:, pair_indices]
        explained = cross.reshape(n, n_effects, -1) @ self._whitener.T
        squares = variants.squares[:, pair_indices]
        information = squares - explained @ explained.transpose(0, 2, 1)
        residual_variances = (
            compute_residual_variance(squares[:, a, a], explained[:, a])[0]
            for a in range(n_effects)
        )
        is_untestable = np.isnan(sum(residual_variances))
        information[is_untestable], scores[is_untestable] = np.eye(n_effects), np.nan
        status = np.where(is_untestable, VariantStatus.COLLINEAR, VariantStatus.TESTED)
        inverse = np.linalg.inv(information)
        beta, se = np.einsum("vab,vb->va", inverse, scores), np.sqrt(inverse.diagonal(0, 1, 2))
        se[is_untestable] = np.nan
        for a in range(n_effects if self._options.saddlepoint else 0):
            category_batch = replace(variants, products=cross[:, a, a], squares=squares[:, a, a])
            self._apply_saddlepoint(a, category_batch, scores[:, a], np.sqrt(information[:, a, a]))
        statistic = np.einsum("va,vab,vb->v", scores, inverse, scores)
        neg_log10_p, lrt_statistic = (
            compute_chi2_neg_log10_p(statistic, n_effects),
            np.full(n, np.nan),
        )

        start = np.pad(self._null.parameters.reshape(n_effects, -1), ((0, 0), (0, 1)))
        variant_indices = np.arange(start.size).reshape(n_effects, -1)[:, -1]
        hits = np.flatnonzero(10**-neg_log10_p < self._options.refit_below)
        for row, columns in iter_augmented_predictors(self._columns, variants, hits):
            refit = fit_added_effects(
                self._model, columns, self._null, start.ravel(), variant_indices
            )
            status[row] = VariantStatus.REFITTED if refit else VariantStatus.REFIT_FAILED
            beta[row], se[row], lrt_statistic[row] = refit or (beta[row], se[row], np.nan)
        joint_results = neg_log10_p, compute_chi2_neg_log10_p(lrt_statistic, n_effects), status
        results = beta, se, *(values[:, None] for values in joint_results)
        return dict(zip((*self.outputs, "status"), results, strict=True))

    def _apply_saddlepoint(
        self, category: int, variants: VariantBatch, scores: Array, score_sd: Array
    ) -> None:
        """Rescale the tail `scores` of `category` in place to match their saddlepoint p-values."""
        fit, z = self._fits[category], scores / score_sd
        tail_rows = np.flatnonzero(np.abs(z) > SADDLEPOINT_MIN_Z)
        explained = variants.products @ (self._columns @ fit.basis / len(fit.basis))
        variances = compute_residual_variance(variants.squares[tail_rows], explained[tail_rows])[0]
        projected_batch, marginal_scores = (
            replace(variants, products=explained),
            z[tail_rows] * np.sqrt(variances),
        )
        neg_log10_p = fit.compute_saddlepoint_p(
            self._tails[category], projected_batch, tail_rows, marginal_scores, variances
        )
        scores[tail_rows] = (
            np.copysign(compute_normal_quantile(neg_log10_p), z[tail_rows]) * score_sd[tail_rows]
        )
