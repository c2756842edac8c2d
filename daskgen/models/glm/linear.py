"""Least-squares tests of quantitative traits."""

from typing import ClassVar

import numpy as np

from daskgen.linalg.orthonormal import orthonormalize_columns
from daskgen.models.design import Design
from daskgen.models.glm.base import (
    FamilyOptions,
    VariantBatch,
    build_orthonormal_basis,
    build_predictors,
    compute_residual_variance,
)
from daskgen.models.glm.residual_tails import ResidualTails, find_non_normal_columns
from daskgen.models.glm.score import NullFit
from daskgen.models.glm.variance_function import fit_variance_weights
from daskgen.stats.pvalues import compute_student_neg_log10_p
from daskgen.typing import Array


def compute_trait_residuals(design: Design, basis: Array) -> Array:
    """Return the traits' residuals on `basis`, an orthonormal basis of the covariates."""
    centered = design.response - design.response.mean(axis=0)
    centered -= (centered.T @ basis @ basis.T).T  # each trait is contiguous
    return centered


def estimate_effects(
    scores: Array, variances: Array, trait_squares: Array, df: int
) -> tuple[Array, Array]:
    """Return (generalized) least-squares effects and standard errors.

    `trait_squares` is each trait's residual sum of squares under the null model.
    """
    beta = scores / variances
    residual_squares = np.maximum(trait_squares - beta * scores, 1e-15 * trait_squares)
    return beta, np.sqrt(residual_squares / (df * variances))


def run_t_test(beta: Array, se: Array, df: int, status: Array) -> dict[str, Array]:
    """Return the outputs of a linear `NullModel`, as variants x traits."""
    neg_log10_p = compute_student_neg_log10_p(beta / se, df)
    return {"beta": beta, "se": se, "neg_log10_p": neg_log10_p, "status": status[:, None]}


def fit_least_squares_nulls(design: Design, _: FamilyOptions | None = None) -> list[NullFit]:
    """Return the least-squares fit of each trait as a `NullFit`, for score tests."""
    columns = build_predictors(design.covariates)
    residuals = compute_trait_residuals(design, build_orthonormal_basis(design.covariates)).T
    df = columns.shape[1] - len(columns)
    return [
        NullFit(
            trait, columns, residual, np.ones(len(residual)), dispersion=residual @ residual / df
        )
        for trait, residual in zip(design.traits, residuals, strict=True)
    ]


def whiten_regression(residuals: Array, basis: Array, weights: Array) -> tuple[Array, Array]:
    """Return the residuals and orthonormal basis of the regression scaled by `sqrt(weights)`."""
    scale = np.sqrt(weights)[:, None]
    basis, residuals = orthonormalize_columns(basis * scale), residuals * scale
    return residuals - basis @ (basis.T @ residuals), basis


def fit_weighted_null(design: Design) -> NullFit:
    """Return the fit of a design's only trait, weighted if it is heteroscedastic."""
    (fit,) = fit_least_squares_nulls(design)
    basis, residuals = build_orthonormal_basis(design.covariates), fit.residuals[:, None]
    if (weights := fit_variance_weights(residuals, basis).get(0)) is None:
        return fit
    whitened = whiten_regression(residuals, basis, weights)[0][:, 0]
    dispersion = whitened @ whitened / (len(basis) - basis.shape[1])
    return NullFit(fit.trait, fit.columns, whitened * np.sqrt(weights), weights, dispersion)


def build_least_squares_tests(design: Design, options: FamilyOptions) -> list[LeastSquaresTest]:
    """Return one test for all homoscedastic traits, and a weighted test for each other trait."""
    basis = build_orthonormal_basis(design.covariates)
    residuals = compute_trait_residuals(design, basis)
    weights = fit_variance_weights(residuals, basis) if options.variance_weights else {}
    groups: list[tuple[list[int], Array | None]] = [([i], w) for i, w in weights.items()]
    if unweighted := [i for i in range(len(design.traits)) if i not in weights]:
        groups.insert(0, (unweighted, None))
    return [
        LeastSquaresTest(design, indices, residuals[:, indices], basis, w, options.saddlepoint)
        for indices, w in groups
    ]


class LeastSquaresTest:
    """The (weighted) least-squares t test of the traits of `design` at `indices`.

    With `saddlepoint`, a trait with non-normal residuals gets the saddlepoint p-value of their
    empirical distribution wherever the t tail is inaccurate.
    """

    outputs: ClassVar[tuple[str, ...]] = ("beta", "se", "neg_log10_p")
    n_limbs: ClassVar[int] = 3

    def __init__(
        self,
        design: Design,
        indices: list[int],
        residuals: Array,
        basis: Array,
        weights: Array | None,
        saddlepoint: bool,
    ) -> None:
        self.traits = tuple(design.traits[i] for i in indices)
        self.weights = None if weights is None else weights[:, None]
        self._df = len(basis) - basis.shape[1] - 1
        if weights is None:
            self.vectors = np.hstack([residuals, basis[:, 1:]])  # g is already centered
        else:
            residuals, basis = whiten_regression(residuals, basis, weights)
            self.vectors = np.hstack([residuals, basis]) * np.sqrt(weights)[:, None]
        self._squares = np.einsum("ij,ij->j", residuals, residuals)
        columns = find_non_normal_columns(residuals) if saddlepoint else []
        responses = {column: design.response[:, indices[column]] for column in columns}
        self.tails = ResidualTails(residuals, responses, weights, self._df)

    def test(self, variants: VariantBatch) -> dict[str, Array]:
        scores, explained = np.split(variants.products, [len(self.traits)], axis=1)
        variance, status = compute_residual_variance(variants.squares[:, 0], explained)
        beta, se = estimate_effects(scores, variance[:, None], self._squares, self._df)
        results = run_t_test(beta, se, self._df, status)
        projection = self.vectors[:, len(self.traits) :]
        self.tails.correct_results(results, variants, variance, explained, projection)
        return results
