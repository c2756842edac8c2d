"""Score tests of a variant x covariate interaction, alone and jointly with the variant."""

from dataclasses import replace
from typing import ClassVar, cast

import numpy as np

from daskgen.errors import DaskgenError
from daskgen.log import logger
from daskgen.models.design import Design
from daskgen.models.glm.base import (
    FamilyOptions,
    VariantBatch,
    build_orthonormal_basis,
    iter_augmented_predictors,
)
from daskgen.models.glm.score import SADDLEPOINT_MIN_Z, NullFit, TraitFit
from daskgen.stats.pvalues import (
    LOG_10,
    compute_chi2_neg_log10_p,
    compute_normal_neg_log10_p,
    compute_normal_quantile,
)
from daskgen.stats.saddlepoint import BernoulliScoreDistribution
from daskgen.typing import Array

_COLLINEARITY_TOLERANCE = 1e-6  # minimum unexplained fraction of a term's information
_STRONG_Z = 3.3  # a variant with a larger main effect joins the null model of its interaction
_MIN_REFIT_STATISTIC = 9.2  # the joint statistic at p = 0.01
_BIN_COUNT = 8  # quantile bins of the modifier, each with its own dispersion
_MODIFIER_POWERS = np.array([[0, 1], [1, 2]])  # in the products of the two terms


def add_modifier_products(design: Design, modifier_name: str) -> Design:
    """Return `design` with each covariate's product with the modifier, unless it is collinear.

    Otherwise a variant that correlates with a covariate inherits that covariate's interaction.
    """
    modifier, basis = (
        design.get_covariate(modifier_name),
        build_orthonormal_basis(design.covariates),
    )
    centered = design.covariates[:, 1:] - design.covariates[:, 1:].mean(axis=0)
    products = centered * (modifier - modifier.mean())[:, None]
    totals, indices = np.square(products).sum(axis=0), []
    residuals = products.T - (products.T @ basis) @ basis.T
    for index, residual in enumerate(residuals):
        if (square := residual @ residual) > _COLLINEARITY_TOLERANCE * totals[index]:
            indices.append(index)
            residuals[index + 1 :] -= np.outer(residuals[index + 1 :] @ residual / square, residual)
    if len(design.columns) + len(indices) + 2 >= len(modifier):
        raise DaskgenError(
            f"{len(modifier):,} samples are too few for {len(design.columns)} design columns and "
            f"their products with interaction={modifier_name!r}. Remove covariates, or pass "
            "robust=False (--no-robust)."
        )
    logger.info(f"Interaction tests adjust for {len(indices)} covariate x {modifier_name} terms.")
    return replace(
        design,
        covariates=np.hstack([design.covariates, products[:, indices]]),
        columns=(*design.columns, *(f"{design.columns[i + 1]}:{modifier_name}" for i in indices)),
    )


class InteractionTest:
    """Tests the terms g and g * modifier against one null fit.

    The robust tests use the larger of two sandwich variances. The one from squared residuals holds
    under any heteroscedasticity, but fails for a skewed trait with few carriers. The one from model
    weights, rescaled within bins of the modifier, covers that case.

    A binary trait's variance follows from its mean, so its tests use the model's variance and the
    saddlepoint approximation. The joint statistic is then the sum of the squared normal quantiles
    of the variant, and of the interaction given the variant.
    """

    outputs: ClassVar[tuple[str, ...]] = (
        "interaction_beta",
        "interaction_se",
        "interaction_neg_log10_p",
        "joint_neg_log10_p",
    )
    n_limbs: ClassVar[int] = 2

    def __init__(self, fit: NullFit, modifier: Array, options: FamilyOptions) -> None:
        robust = options.robust
        self._is_binary = robust and options.family == "logistic" and options.saddlepoint
        self.traits, self._fit, self._modifier_sd = (fit.trait,), fit, modifier.std()
        self._modifier = ((modifier - modifier.mean()) / self._modifier_sd)[:, None]
        _, value_indices, value_counts = np.unique(
            modifier, return_inverse=True, return_counts=True
        )
        self._bin_indices = (
            (value_counts.cumsum() - value_counts / 2) * _BIN_COUNT / len(modifier)
        ).astype(np.intp)[value_indices]
        self._augment = fit.augment if robust and isinstance(fit, TraitFit) else None
        self._variances = [
            v[:, None] for v in self._estimate_variances(fit) if robust and not self._is_binary
        ]
        self._sandwich_grams = [fit.basis.T @ (v * fit.basis) for v in self._variances]

    def _estimate_variances(self, fit: NullFit) -> list[Array]:
        """Return each estimate of the variances of the residuals of `fit`."""
        observed, expected = (
            np.bincount(self._bin_indices, v)[self._bin_indices]
            for v in (fit.residuals**2, fit.weights)
        )
        return [fit.residuals**2, fit.weights * observed / np.maximum(expected, 1e-300)]

    @property
    def weights(self) -> Array:
        powers = self._modifier ** np.arange(3)
        return np.hstack([v * powers for v in (self._fit.weights[:, None], *self._variances)])

    @property
    def vectors(self) -> Array:
        fit = self._fit
        sandwiches = (v * fit.basis for v in self._variances)
        main_vectors = np.column_stack(
            [fit.residuals, *sandwiches, fit.compute_projection_vectors()]
        )
        return np.hstack([main_vectors, main_vectors * self._modifier])

    def test(self, variants: VariantBatch) -> dict[str, Array]:
        n, n_predictors = len(variants.products), len(self._fit.columns)
        edges = 1 + n_predictors * np.arange(len(self._variances) + 1)
        scores, *crosses, explained = np.split(variants.products.reshape(n, 2, -1), edges, axis=2)
        squares = variants.squares.reshape(n, -1, 3)[:, :, _MODIFIER_POWERS]
        information = squares[:, 0] - explained @ explained.transpose(0, 2, 1)
        fitted, covariances = explained[:, :, :n_predictors], []
        for k, (cross, sandwich_gram) in enumerate(
            zip(crosses, self._sandwich_grams, strict=True), 1
        ):
            half_correction = (cross - fitted @ sandwich_gram / 2) @ fitted.transpose(0, 2, 1)
            covariances.append(squares[:, k] - half_correction - half_correction.transpose(0, 2, 1))
        main_information = _mask_negligible(information[:, 0, 0], squares[:, 0, 0, 0])
        coefficient = information[:, 0, 1] / main_information
        partial_information = _mask_negligible(
            information[:, 1, 1] - coefficient**2 * main_information, squares[:, 0, 1, 1]
        )

        # With the interaction made orthogonal to the variant, (u, v) have covariance (a, b; b, c).
        u = scores[:, 0, 0]
        v = scores[:, 1, 0] - coefficient * u
        variance, joint_statistic = np.zeros(n), np.full(n, np.inf)
        for covariance in covariances or [information * self._fit.dispersion]:
            a, b = covariance[:, 0, 0], covariance[:, 0, 1] - coefficient * covariance[:, 0, 0]
            c = covariance[:, 1, 1] - coefficient * (covariance[:, 0, 1] + b)
            determinant = _mask_negligible(a * c - b * b, np.abs(a * c))
            variance = np.maximum(variance, c)
            joint_statistic = np.fmin(
                joint_statistic, (c * u * u - 2 * b * u * v + a * v * v) / determinant
            )
        beta, se = (
            v / partial_information / self._modifier_sd,
            np.sqrt(_mask_negligible(variance, 0)) / partial_information / self._modifier_sd,
        )
        joint_statistic = np.where(
            np.isnan(se) | np.isinf(joint_statistic), np.nan, joint_statistic
        )
        main_z = np.abs(u) / np.sqrt(main_information * self._fit.dispersion)
        is_strong = main_z > _STRONG_Z
        if self._is_binary:
            z = np.column_stack([main_z, np.abs(beta / se)])
            terms = (
                np.column_stack([u, v]),
                np.column_stack([main_information, partial_information]),
            )
            self._apply_saddlepoint(variants, z, *terms, fitted, coefficient)
            main_z, se = (
                z[:, 0],
                np.where(
                    np.abs(beta / se) > SADDLEPOINT_MIN_Z,
                    np.abs(beta) / np.maximum(z[:, 1], 0.01),
                    se,
                ),
            )
            # With few cases among the carriers, the two scores are dependent in their tails.
            is_strong = (main_z > _STRONG_Z) | (
                (main_z > SADDLEPOINT_MIN_Z) & (np.square(z).sum(axis=1) > _MIN_REFIT_STATISTIC)
            )
        if self._augment:
            rows = np.flatnonzero(is_strong & ~np.isnan(se))
            for row, columns in iter_augmented_predictors(self._fit.columns, variants, rows):
                if fit := self._augment(columns):
                    beta[row], se[row] = self._test_given_variant(fit, squares[row, 0, 1, 1])
        if self._is_binary:
            joint_statistic = np.where(
                np.isnan(joint_statistic), np.nan, main_z**2 + np.nan_to_num(beta / se) ** 2
            )
        results = (
            beta,
            se,
            compute_normal_neg_log10_p(beta / se),
            compute_chi2_neg_log10_p(joint_statistic, 2),
        )
        return {name: values[:, None] for name, values in zip(self.outputs, results, strict=True)}

    def _apply_saddlepoint(
        self,
        variants: VariantBatch,
        z: Array,
        scores: Array,
        variances: Array,
        fitted: Array,
        coefficient: Array,
    ) -> None:
        """Replace the large values of `z`, variants x terms, by their saddlepoint equivalents.

        `fitted` has each term's coefficients on the basis, and `coefficient` is the second term's
        on the first.
        """
        fit = cast("TraitFit", self._fit)

        def adjust_term(row: int, term: int) -> Array:
            g = variants.unpack(np.array([row]))
            if not term:
                return g - fit.basis @ fitted[row, 0]
            coefficients = fitted[row, 1] - coefficient[row] * fitted[row, 0]
            return g * (self._modifier.T - coefficient[row]) - fit.basis @ coefficients

        cells = np.nonzero(z > SADDLEPOINT_MIN_Z)
        log_p = fit.tails.compute_log_p(
            map(adjust_term, *cells, strict=True), scores[cells], variances[cells]
        )
        z[cells] = compute_normal_quantile(-log_p / LOG_10)

    def _test_given_variant(self, fit: NullFit, null_square: float) -> tuple[float, float]:
        """Return the interaction's effect and standard error; `fit` ends with the variant.

        `null_square` is the term's weighted sum of squares before that fit.
        """
        term = fit.columns[-1] * self._modifier[:, 0]
        explained = term @ fit.compute_projection_vectors()
        information = fit.weights @ term**2 - explained @ explained
        if not information > _COLLINEARITY_TOLERANCE * null_square:
            return np.nan, np.nan
        adjusted = term - fit.basis @ explained[: len(fit.columns)]
        score, scale = adjusted @ fit.residuals, information * self._modifier_sd
        if not self._is_binary:
            variance = max(adjusted**2 @ v for v in self._estimate_variances(fit))
        elif score**2 <= SADDLEPOINT_MIN_Z**2 * information:
            variance = information
        else:
            mu = np.where(fit.residuals > 0, 1 - fit.residuals, -fit.residuals)
            log_p = BernoulliScoreDistribution(mu).compute_log_p(
                [adjusted[None]], np.array([score]), np.array([information])
            )
            variance = (score / max(compute_normal_quantile(-log_p / LOG_10)[0], 0.01)) ** 2
        return score / scale, np.sqrt(variance) / scale


def _mask_negligible(values: Array, total: Array | float) -> Array:
    """Return `values`, with NaN where they are negligible relative to `total`."""
    return np.where(values > _COLLINEARITY_TOLERANCE * total, values, np.nan)
