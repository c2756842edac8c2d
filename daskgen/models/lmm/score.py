"""Score tests of a batch of variants against mixed null fits from any fitting method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from scipy import special

from daskgen.models.design import Design
from daskgen.models.glm.base import (
    FamilyOptions,
    NullModel,
    VariantBatch,
    build_orthonormal_basis,
    build_predictors,
    compute_residual_variance,
)
from daskgen.models.glm.linear import compute_trait_residuals, estimate_effects, run_t_test
from daskgen.models.glm.residual_tails import ResidualTails, find_non_normal_columns
from daskgen.models.glm.score import ScoreTest, TraitFit
from daskgen.models.lmm.pql import MixedFit
from daskgen.models.lmm.spectral import SpectralLinearTest, SpectralNulls
from daskgen.stats.glm import compute_linear_predictor
from daskgen.stats.logistic import LogisticLikelihood, fit_firth_null, run_firth_test
from daskgen.stats.saddlepoint import BernoulliScoreDistribution
from daskgen.stats.sample_likelihoods import FirthSampleLikelihood
from daskgen.typing import Array

_REFINE_THRESHOLD = 0.05
_MIN_INFORMATION_FRACTION = 1e-6  # remaining after the random effects are fitted


@dataclass(frozen=True, repr=False)
class MixedNull:
    """One trait's null fit, in the form that the scan uses. A variant's score is `g @ residuals`.

    The score variance is `ratio * (q - |g @ explained|^2)`, times the dispersion of a linear trait,
    estimated from `y @ residuals`. In the exact test, q is `quadratic(g)`. Otherwise q is the
    covariate-adjusted information in unrelated samples, and `ratio` calibrates it.
    """

    residuals: Array  # P y, for a P on the same scale as the variance
    explained: Array  # samples x any number of vectors
    ratio: float = 1.0
    mu: Array | None = None  # binary: the fitted probabilities, with the random effects
    quadratic: Callable[[VariantBatch | Array], Array] | None = None  # takes a batch or dense rows

    @classmethod
    def from_exact_fit(cls, fit: MixedFit) -> MixedNull:
        """Convert a fit with a dense or sparse solver, which provides a quadratic form."""
        solver: Any = fit.solver
        return cls(fit.residuals, fit.explained, mu=fit.mu, quadratic=solver.build_quadratic_form())

    def compute_variance(
        self, variants: VariantBatch, products: Array, information: Array
    ) -> Array:
        """Return the score variances.

        `products` is `g @ explained`, and `information` is NaN for a collinear variant.
        """
        quadratic_values = information if self.quadratic is None else self.quadratic(variants)
        variance = quadratic_values - np.einsum("ij,ij->i", products, products)
        return self.ratio * np.maximum(variance, _MIN_INFORMATION_FRACTION * information)

    def refine_variance(
        self,
        variance: Array,
        variants: VariantBatch,
        information: Array,
        predict_rows: Callable[[Array], Array],
    ) -> None:
        """Recompute `variance` for nearly collinear variants, minus `predict_rows(rows)`.

        The quadratic form is rounded, so their variance would otherwise be lost to cancellation.
        """
        rows = np.flatnonzero(information < _REFINE_THRESHOLD * variants.squares[:, 0])
        if self.quadratic is not None and len(rows):
            g = variants.unpack(rows) - predict_rows(rows)
            variance[rows] = self.quadratic(g) - np.square(g @ self.explained).sum(axis=1)


def build_mixed_tests(
    design: Design, nulls: Sequence[MixedNull] | SpectralNulls, options: FamilyOptions
) -> list[NullModel]:
    """Return the tests of the design's traits, from one null fit per trait."""
    if isinstance(nulls, SpectralNulls):
        return [SpectralLinearTest(design, nulls, options.saddlepoint)]
    if options.family == "linear":
        return [LinearMixedTest(design, nulls, options.saddlepoint)]
    columns, trait_nulls = (
        build_predictors(design.covariates),
        zip(design.response.T, nulls, strict=True),
    )
    return [
        LogisticMixedTest(trait, columns, y, null, options)
        for trait, (y, null) in zip(design.traits, trait_nulls, strict=True)
    ]


class LinearMixedTest:
    """The generalized least squares t test at the null model's variance ratio."""

    outputs: ClassVar[tuple[str, ...]] = ("beta", "se", "neg_log10_p")
    n_limbs: ClassVar[int] = 2
    weights = None

    def __init__(self, design: Design, nulls: Sequence[MixedNull], saddlepoint: bool) -> None:
        self.traits, self._nulls = design.traits, nulls
        self._basis = build_orthonormal_basis(design.covariates)
        residuals = compute_trait_residuals(design, self._basis)
        self._squares = np.array([y @ n.residuals for y, n in zip(residuals.T, nulls, strict=True)])
        self._df = len(residuals) - self._basis.shape[1] - 1
        columns = find_non_normal_columns(residuals) if saddlepoint else []
        for column in columns:
            residuals[:, column] = nulls[column].residuals
        responses = {column: design.response[:, column] for column in columns}
        self._tails = ResidualTails(residuals, responses, None, self._df)

    @property
    def vectors(self) -> Array:
        nulls = self._nulls
        return np.column_stack(
            [*(null.residuals for null in nulls), self._basis, *(null.explained for null in nulls)]
        )

    def test(self, variants: VariantBatch) -> dict[str, Array]:
        column_counts = [len(self.traits), self._basis.shape[1]]
        column_counts += [null.explained.shape[1] for null in self._nulls[:-1]]
        scores, covariate_products, *products = np.split(
            variants.products, np.cumsum(column_counts), axis=1
        )
        information, status = compute_residual_variance(variants.squares[:, 0], covariate_products)
        variances = np.empty_like(scores)
        for null, null_products, variance in zip(self._nulls, products, variances.T, strict=True):
            variance[:] = null.compute_variance(variants, null_products, information)
            null.refine_variance(
                variance,
                variants,
                information,
                lambda rows: covariate_products[rows] @ self._basis.T,
            )
        beta, se = estimate_effects(scores, variances, self._squares, self._df)
        results = run_t_test(beta, se, self._df, status)
        self._tails.correct_results(results, variants, information, covariate_products, self._basis)
        return results


class LogisticMixedTest(ScoreTest):
    """The mixed-model score test of a binary trait.

    Outcomes are independent given the random effects, so the score is rescaled to that conditional
    variance before the saddlepoint approximation (Zhou et al., 2018).
    """

    def __init__(
        self, trait: str, columns: Array, y: Array, null: MixedNull, options: FamilyOptions
    ) -> None:
        self._null, mu = null, np.asarray(null.mu)
        tails = BernoulliScoreDistribution(mu)
        offset = special.logit(mu)  # refits hold the random effects fixed
        model = LogisticLikelihood(y, offset, firth=True)
        start = fit_firth_null(columns, model, np.zeros(len(columns)))
        refit = partial(run_firth_test, model=model, start=start)
        predictor = compute_linear_predictor(columns, start, offset)
        likelihood = FirthSampleLikelihood(y, predictor, columns)
        fields = trait, columns, null.residuals, mu * (1 - mu)
        fit = TraitFit(*fields, tails=tails, refit=refit, likelihood=likelihood)
        super().__init__(fit, options)

    @property
    def vectors(self) -> Array:
        return np.hstack([super().vectors, self._null.explained])

    def test(self, variants: VariantBatch) -> dict[str, Array]:
        fit, null = self._fit, self._null
        covariate_products, products = np.split(
            variants.products[:, 1:], [len(fit.columns)], axis=1
        )
        information, status = compute_residual_variance(variants.squares[:, 0], covariate_products)
        variance = null.compute_variance(variants, products, information)
        null.refine_variance(
            variance, variants, information, lambda rows: covariate_products[rows] @ fit.basis.T
        )
        return self._compute_results(variants, information, variance, status)
