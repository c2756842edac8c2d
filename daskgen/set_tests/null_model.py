"""Null models of set tests: the scores of each set's columns and their covariance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from dask.delayed import Delayed

from daskgen.dataset.variant_sets import VariantSets
from daskgen.engine.tasks import broadcast_value
from daskgen.kernels.sparse import pad_rows
from daskgen.log import logger
from daskgen.models.design import Design
from daskgen.models.glm.linear import fit_least_squares_nulls, fit_weighted_null
from daskgen.models.glm.logistic import fit_logistic_nulls
from daskgen.models.glm.residual_tails import (
    build_residual_distribution,
    compute_shape,
    is_non_normal,
)
from daskgen.models.glm.score import SADDLEPOINT_MIN_Z, NullFit
from daskgen.set_tests.collapsing import BATCH_COLUMNS
from daskgen.set_tests.columns import BLOCK_ELEMENTS, SetColumns, split_into_blocks
from daskgen.stats.pvalues import LOG_10, compute_normal_quantile
from daskgen.stats.saddlepoint import (
    BernoulliScoreDistribution,
    EmpiricalScoreDistribution,
    ScoreDistribution,
)
from daskgen.typing import Array

# Maps (fit, trait, fitted probabilities) to the score distribution; None means normal.
type ScoreDistributionFactory = Callable[[NullFit, Array, Any], ScoreDistribution] | None

_COLLINEARITY_TOLERANCE = 1e-8  # minimum fraction of a column's variance unexplained by covariates


@dataclass(frozen=True)
class ScoreMoments:
    """Unweighted score moments of each set's columns. Collinear columns have zero variance."""

    scores: Array
    covariance: Array
    gram: Array  # before any projection
    explained: Array  # sets x columns x covariates

    def take(self, set_mask: Array) -> ScoreMoments:
        return ScoreMoments(*(array[set_mask] for array in vars(self).values()))


def get_diagonals(matrices: Array) -> Array:
    return matrices.diagonal(axis1=1, axis2=2)


def scale_covariances(matrices: Array, factors: Array) -> Array:
    """Return each covariance matrix after multiplying its variables by `factors`."""
    return matrices * factors[:, None] * factors[:, :, None]


def compute_quadratic_forms(matrices: Array, vectors: Array) -> Array:
    """Return v'Av for each matrix A and vector v."""
    return (vectors[:, None] @ matrices @ vectors[:, :, None])[:, 0, 0]


def normalize_weights(weights: Array) -> Array:
    """Divide each row by its largest magnitude, so that squared weights do not underflow."""
    max_weights = np.abs(weights).max(axis=1, keepdims=True)
    return weights / np.where(max_weights > 0, max_weights, 1)


def is_collinear(residual_squares: Array, total_squares: Array) -> Array:
    """Return whether the covariates explain all of each column's sum of squares."""
    return residual_squares <= _COLLINEARITY_TOLERANCE * total_squares


def compute_deviates(log_p: Array) -> Array:
    """Return the |z| of two-sided p-values, bounded away from zero for use as a divisor."""
    return np.maximum(compute_normal_quantile(-log_p / LOG_10), 0.01)


class SetNull:
    """A null fit laid out for fast products with carrier lists.

    `mixed_covariance` maps a set's columns and fixed-effects covariance to the mixed model's.
    """

    def __init__(
        self,
        fit: NullFit,
        tails: ScoreDistribution | None,
        mixed_covariance: Callable[[SetColumns, Array], Array] | None = None,
    ) -> None:
        self.fit, self.tails = fit, tails
        self.is_empirical = isinstance(tails, EmpiricalScoreDistribution)
        self._mixed_covariance = mixed_covariance
        self._vectors = pad_rows(np.column_stack([fit.residuals, fit.compute_projection_vectors()]))

    @cached_property
    def sum_of_squares(self) -> float:
        """The weighted residual sum of squares of a quantitative trait."""
        return float(self.fit.residuals @ (self.fit.residuals / self.fit.weights))

    def compute_moments(self, columns: SetColumns) -> ScoreMoments:
        products, gram = columns.compute_products_and_gram(self._vectors, self.fit.weights)
        explained = products[:, :, 1 : 1 + len(self.fit.columns)]
        covariance = gram - explained @ explained.mT
        is_degenerate = is_collinear(get_diagonals(covariance), get_diagonals(gram))
        if self._mixed_covariance is not None:
            covariance = np.array(
                list(map(self._mixed_covariance, columns, covariance, strict=True))
            )
            is_degenerate |= get_diagonals(covariance) <= 0
        scores = products[:, :, 0]
        scores[is_degenerate], covariance[is_degenerate], covariance.mT[is_degenerate] = 0, 0, 0
        return ScoreMoments(scores, covariance * self.fit.dispersion, gram, explained)

    def compute_column_log_p(
        self, columns: SetColumns, moments: ScoreMoments, tail_mask: Array, z: Array
    ) -> Array:
        """Return the saddlepoint log p of the columns in `tail_mask`, given normal deviates `z`."""
        explained = moments.explained.reshape(z.size, -1)
        results = [
            self._compute_log_p(
                columns.to_dense(block_indices), explained[block_indices], z.ravel()[block_indices]
            )
            for block_indices in split_into_blocks(np.flatnonzero(tail_mask), columns.n_samples)
        ]
        return np.concatenate(results)

    def compute_sum_deviates(
        self, columns: SetColumns, moments: ScoreMoments, factors: Array
    ) -> Array:
        """Return, per set, the normal deviate with the p-value of its `factors`-weighted score sum.

        The deviate is zero where all factors are zero.
        """
        factors = normalize_weights(factors)
        variances = compute_quadratic_forms(moments.covariance, factors).clip(1e-300)
        z = np.abs(np.vecdot(factors, moments.scores)) / np.sqrt(variances)
        if self.tails is not None:
            for block_indices in split_into_blocks(
                np.flatnonzero(z > SADDLEPOINT_MIN_Z), columns.n_samples
            ):
                explained = (factors[block_indices, None] @ moments.explained[block_indices])[:, 0]
                g = columns.combine_columns(block_indices, factors[block_indices])
                z[block_indices] = compute_deviates(
                    self._compute_log_p(g, explained, z[block_indices])
                )
        return z

    def _compute_log_p(self, g: Array, explained: Array, z: Array) -> Array:
        """Return the saddlepoint log p, scaling scores to their variance given random effects."""
        assert self.tails is not None
        g = g - (explained[:, None] @ self.fit.basis.T)[:, 0]  # batch-independent rounding
        variances = np.vecdot(g * g, self.fit.weights)
        if self.is_empirical:  # the distribution is that of the whitened residuals
            g *= np.sqrt(self.fit.weights)
            variances *= self.sum_of_squares / (g.shape[1] - len(self.fit.columns))
        return self.tails.compute_log_p([g], z * np.sqrt(variances), variances)


def estimate_null_bytes(n_samples: int, n_vectors: int) -> int:
    """Estimate a task's memory for a null model, excluding the sets' carrier lists."""
    return 16 * (n_samples + 2 * BATCH_COLUMNS) * (n_vectors + 8) + 48 * BLOCK_ELEMENTS


class SetNullFitter:
    """Fits a trait in unrelated samples. Subclasses for relatives fit each LOCO group."""

    def __init__(self, family: str, variance_weights: bool = False) -> None:
        self.is_binary, self._variance_weights = family == "logistic", variance_weights
        self._is_weighted = False

    @property
    def attrs(self) -> dict[str, Any]:
        return {"related": 0, "variance_weights": int(self._is_weighted)}

    def assign_loco_groups(self, sets: VariantSets) -> Array:
        return np.zeros(len(sets), int)

    def estimate_task_bytes(self, design: Design) -> int:
        return estimate_null_bytes(*design.covariates.shape)

    def fit_linear_null(self, design: Design) -> NullFit:
        """Return the fixed-effects fit of a quantitative trait."""
        if self._variance_weights:
            return fit_weighted_null(design)
        return fit_least_squares_nulls(design)[0]

    def fit(
        self, design: Design, loco_groups: Sequence[int], tails: ScoreDistributionFactory
    ) -> dict[int, Delayed]:
        """Return a task for the `SetNull` of each of `loco_groups`."""
        y = design.response[:, 0]
        fit = fit_logistic_nulls(design)[0] if self.is_binary else self.fit_linear_null(design)
        if not self.is_binary and np.ptp(fit.weights) > 0 and not self._is_weighted:
            self._is_weighted = True
            logger.info(
                f"Using inverse-variance weights (unequal residual variance) for {fit.trait!r}."
            )
        null = SetNull(fit, tails and tails(fit, y, y - fit.residuals))
        return dict.fromkeys(loco_groups, broadcast_value(null))


def _describe_non_normality(fit: NullFit) -> str | None:
    """Describe the residuals if they are clearly non-normal; otherwise return None."""
    skewness, kurtosis = compute_shape(fit.residuals / np.sqrt(fit.weights))
    if not is_non_normal(skewness, kurtosis, len(fit.residuals)):
        return None
    return (
        f"The residuals of {fit.trait!r} are not normal (skewness {skewness:.1f}, excess kurtosis "
        f"{kurtosis:.1f})"
    )


def warn_if_non_normal(fit: NullFit, method: str) -> None:
    if description := _describe_non_normality(fit):
        logger.warning(
            f"{description}, but {method} assumes normality. Use inverse_normal (--inverse-normal)."
        )


def select_score_distribution(design: Design, fitter: SetNullFitter) -> ScoreDistributionFactory:
    """Select the score distribution. With few carriers, scores are normal only if residuals are."""
    if fitter.is_binary:
        return _build_bernoulli_scores
    if (description := _describe_non_normality(fitter.fit_linear_null(design))) is None:
        return None
    logger.info(
        f"{description}, so p-values use the empirical residual distribution. inverse_normal "
        "(--inverse-normal) may have more power."
    )
    return _build_empirical_scores


def _build_bernoulli_scores(_: NullFit, __: Array, mu: Array) -> ScoreDistribution:
    return BernoulliScoreDistribution(mu)


def _build_empirical_scores(fit: NullFit, y: Array, _: Array | None) -> ScoreDistribution:
    is_weighted = np.ptp(fit.weights) > 0
    predictor = fit.weights if is_weighted else fit.basis @ (y @ fit.basis) / y.std()
    return build_residual_distribution(fit.residuals / np.sqrt(fit.weights), y, predictor)
