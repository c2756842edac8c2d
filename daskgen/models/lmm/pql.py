"""The null fit under V = diag(1 / weights) + tau K, for any K that supports solves and products.

A binary trait is fitted by penalized quasi-likelihood (PQL), with tau from REML on the working
response (Chen et al., 2016). A quantitative trait has unit weights and a free dispersion.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy import special

from daskgen.errors import DaskgenError
from daskgen.models.design import Design
from daskgen.models.glm.base import build_predictors
from daskgen.models.glm.logistic import fit_logistic_nulls
from daskgen.stats.reml.scalar import search_variance_ratio
from daskgen.typing import Array

_MAX_ITERATIONS = 100
_MAX_STEP = 3.0  # on the scale of the linear predictor
_MAX_PREDICTOR = 25.0
_INITIAL_H2 = 0.3
_IDENTIFIABILITY_TOLERANCE = 1e-6  # fraction of tau's information left by the dispersion
MAX_H2_BY_BINARY = {False: 0.9999, True: 0.99}  # keyed by whether the trait is binary


class IndefiniteCovarianceError(DaskgenError):
    """V is not positive definite, because tau has amplified the rounding error in K."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "The GRM is not positive semidefinite, so the trait's covariance cannot be inverted. "
            "Give the genotypes as grm= (--mixed), or compute the GRM by the standard method."
        )


class CovarianceSolver(Protocol):
    """A factorization of V."""

    def solve(self, vectors: Array) -> Array:
        """Return `inv(V) @ vectors`, for samples x vectors."""

    def compute_trace(self) -> float:
        """Return the trace of `inv(V) @ K`."""


class GeneticCovariance(Protocol):
    """A relationship matrix K."""

    @property
    def scale(self) -> float:
        """The mean of the diagonal."""

    @property
    def tolerance(self) -> float:
        """The attainable convergence tolerance, in standard errors."""

    def multiply(self, vectors: Array) -> Array:
        """Return `K @ vectors`."""

    def build_solver(self, weights: Array, tau: float) -> CovarianceSolver: ...


@dataclass(frozen=True, repr=False)
class MixedFit:
    """A variant's score is `g @ residuals`, with the variance `dispersion * g @ project(g)`."""

    tau: float
    solver: CovarianceSolver
    explained: Array  # samples x covariates: P is inv(V) - explained @ explained.T
    residuals: Array  # P y
    coefficients: Array
    errors: Array  # of the coefficients, for a dispersion of 1
    dispersion: float = 1.0
    predictor: Array | None = None  # binary: the log odds, with the random effects

    @property
    def mu(self) -> Array | None:
        return None if self.predictor is None else special.expit(self.predictor)

    def project(self, vectors: Array) -> Array:
        """Return `P @ vectors`, for samples x vectors."""
        return self.solver.solve(vectors) - self.explained @ (self.explained.T @ vectors)


def make_convergence_error(trait: str) -> DaskgenError:
    return DaskgenError(
        f"The mixed model of {trait!r} does not converge, possibly because covariates or families "
        "separate its values. Remove covariates that determine the trait, or merge rare "
        "categories."
    )


def iterate_pql(
    trait: str,
    y: Array,
    predictor: Array,
    offset: Array | float,
    project: Callable[[Array, Array], Array],
    tolerance: float,
) -> Array:
    """Iterate PQL from the log odds `predictor` until every change is below `tolerance`.

    `project(working_response, weights)` returns `P @ working_response`, and may also update tau.
    """
    for _ in range(_MAX_ITERATIONS):
        mu = special.expit(predictor)
        weights = mu * (1 - mu)
        projected = project(predictor - offset + (y - mu) / weights, weights)
        step = (y - mu - projected) / weights
        # Under separation some log odds diverge without affecting the fit, so downweight them.
        max_change = np.abs(step * np.minimum(1e4 * weights, 1)).max()
        predictor = predictor + step / max(max_change / _MAX_STEP, 1)
        predictor = np.clip(predictor, -_MAX_PREDICTOR, _MAX_PREDICTOR)
        if max_change < tolerance:
            return predictor
    raise make_convergence_error(trait)


@dataclass(frozen=True, repr=False)
class MixedTrait:
    """The response and predictors of one mixed null model."""

    name: str
    y: Array
    columns: Array  # predictors x samples
    offset: Array | float = 0.0
    predictor: Array | None = None  # binary: the initial log odds

    def fit_fixed_tau(self, covariance: GeneticCovariance, tau: float) -> MixedFit:
        """Fit the model with `tau` fixed."""
        if self.predictor is None:
            fit = self._fit_gls(covariance.build_solver(np.ones(len(self.y)), tau), tau, self.y)
            raw_residuals = self.y - fit.coefficients @ self.columns
            return replace(fit, dispersion=raw_residuals @ fit.residuals / self._df)
        latest_fit: list[MixedFit] = []

        def project(working_response: Array, weights: Array) -> Array:
            latest_fit.clear()
            latest_fit.append(
                self._fit_gls(covariance.build_solver(weights, tau), tau, working_response)
            )
            return latest_fit[0].residuals

        tolerance = 3 * covariance.tolerance
        predictor = iterate_pql(self.name, self.y, self.predictor, self.offset, project, tolerance)
        return replace(latest_fit[0], predictor=predictor)

    def fit(self, covariance: GeneticCovariance) -> MixedFit:
        """Fit the model at the REML estimate of tau."""
        trait, is_identifiable = self, None
        latest_fit: list[MixedFit] = []

        def compute_score(tau: float) -> tuple[float, float] | None:
            nonlocal trait, is_identifiable
            latest_fit.clear()  # its factor is as large as K
            try:
                latest_fit.append(fit := trait.fit_fixed_tau(covariance, tau))
            except IndefiniteCovarianceError:
                return None
            trait = replace(self, predictor=fit.predictor)
            score, information, has_information = self._compute_reml_score(covariance, fit)
            is_identifiable = has_information if is_identifiable is None else is_identifiable
            # If K is a multiple of the identity, an infinite score sends tau to zero.
            return score if is_identifiable else -np.inf, information

        _, converged = search_variance_ratio(
            compute_score,
            scale=covariance.scale,
            h2=_INITIAL_H2,
            max_h2=MAX_H2_BY_BINARY[self.predictor is not None],
            tolerance=covariance.tolerance,
        )
        if not converged:
            raise make_convergence_error(self.name)
        return latest_fit.pop()

    @property
    def _df(self) -> int:
        return len(self.y) - len(self.columns)

    def _fit_gls(self, solver: CovarianceSolver, tau: float, working_response: Array) -> MixedFit:
        columns = self.columns.T
        # Subtracting the OLS fit first reduces the solver's rounding error.
        ols_coefficients = np.linalg.lstsq(columns, working_response)[0]
        working_response = working_response - columns @ ols_coefficients
        solutions = solver.solve(np.column_stack([columns, working_response]))
        information = self.columns @ solutions[:, :-1]
        values, vectors = np.linalg.eigh((information + information.T) / 2)
        inverse_root = vectors / np.sqrt(np.maximum(values, 1e-15 * values[-1]))
        explained = solutions[:, :-1] @ inverse_root
        whitened_effects = explained.T @ working_response
        estimates = (
            ols_coefficients + inverse_root @ whitened_effects,
            np.linalg.norm(inverse_root, axis=1),
        )
        return MixedFit(
            tau, solver, explained, solutions[:, -1] - explained @ whitened_effects, *estimates
        )

    def _compute_reml_score(
        self, covariance: GeneticCovariance, fit: MixedFit
    ) -> tuple[float, float, bool]:
        """Return the REML score of tau, its average information, and its identifiability."""
        products = covariance.multiply(np.column_stack([fit.explained, fit.residuals]))
        trace = fit.solver.compute_trace() - np.vdot(fit.explained, products[:, :-1])
        genetic = products[:, -1]
        explained = genetic @ fit.residuals / fit.dispersion
        information = genetic @ fit.project(genetic[:, None])[:, 0] / fit.dispersion
        partial_information = information - (
            explained**2 / self._df if self.predictor is None else 0
        )
        min_information = max(1e-12 * trace**2, 1e-200)
        return (
            (explained - trace) / 2,
            max(partial_information / 2, min_information),
            partial_information > _IDENTIFIABILITY_TOLERANCE * information,
        )


def build_mixed_traits(design: Design, binary: bool) -> list[MixedTrait]:
    """Return a `MixedTrait` per trait. A binary trait starts from its fixed-effects fit."""
    columns, responses = build_predictors(design.covariates), design.response.T.copy()
    if not binary:
        return [
            MixedTrait(name, y, columns) for name, y in zip(design.traits, responses, strict=True)
        ]
    starts = (
        special.logit(y - f.residuals)
        for y, f in zip(responses, fit_logistic_nulls(design), strict=True)
    )
    return [
        MixedTrait(name, y, columns, design.offset, start.clip(-_MAX_PREDICTOR, _MAX_PREDICTOR))
        for name, y, start in zip(design.traits, responses, starts, strict=True)
    ]
