"""A design standardized for IHT, and the conversion of its fit back to the original units."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import betaln, gammaln

from daskgen.errors import DaskgenError, format_examples
from daskgen.models.design import Design
from daskgen.prediction.columns import DenseColumns, WeightedGramCache
from daskgen.prediction.iht_solver import IhtProblem, IhtState
from daskgen.prediction.likelihood import IhtLikelihood
from daskgen.stats.families import ExponentialFamily
from daskgen.typing import Array


@dataclass(frozen=True)
class IhtModel:
    """Standardized traits and orthogonal covariates, so that one step size suits all of them."""

    design: Design
    likelihood: IhtLikelihood
    covariates: Array  # columns x samples, each of unit variance but the first, which is ones
    triangular_factor: Array  # the design's covariates are covariates.T @ triangular_factor
    centers: Array  # for each trait
    scales: Array

    @classmethod
    def from_design(cls, design: Design, family: str) -> IhtModel:
        y = np.ascontiguousarray(design.response.T)
        centers, scales = np.zeros(len(y)), np.ones(len(y))
        if family == "linear":
            centers, scales = y.mean(axis=1), y.std(axis=1)
        elif family in ("gamma", "inverse-gaussian"):
            scales = y.mean(axis=1)
        basis, triangular_factor = np.linalg.qr(design.covariates)
        factors = np.sign(triangular_factor.diagonal())[:, None] * np.sqrt(y.shape[1])
        y = (y - centers[:, None]) / scales[:, None]
        covariates = np.ascontiguousarray(basis.T * factors)
        return cls(
            design,
            IhtLikelihood(ExponentialFamily(family), y),
            covariates,
            triangular_factor / factors,
            centers,
            scales,
        )

    @property
    def family(self) -> str:
        return self.likelihood.family.name

    @property
    def loss_scale(self) -> float:
        """The factor that converts a single trait's deviance to the original units."""
        power = {"linear": 2, "inverse-gaussian": -1}.get(self.family, 0)
        return float(self.scales[0]) ** power if len(self.scales) == 1 else 1.0

    def assign_strata(self, n_folds: int) -> Array:
        """Return strata that distribute cases, or nonzero counts, evenly over the folds."""
        y = self.likelihood.y[0]
        strata = np.zeros(len(y), int) if self.likelihood.family.has_dispersion else 1 * (y > 0)
        sizes = np.bincount(strata)
        if (min_class_size := sizes.min() if self.family == "logistic" else sizes[-1]) < n_folds:
            raise DaskgenError(
                f"{format_examples(self.design.traits)} has a class of only {min_class_size} "
                f"samples, too few for {n_folds} folds. Lower folds, or pass a single k."
            )
        return strata

    def fit_null(self) -> IhtModel:
        """Validate the covariate-only fit, and estimate any negative binomial size from it."""
        y, names = self.likelihood.y, format_examples(self.design.traits)
        residuals = y - (y @ self.covariates.T) @ self.covariates / y.shape[1]
        if len(y) > 1 and np.linalg.eigvalsh(np.corrcoef(residuals))[0] < 1e-9:
            raise DaskgenError(f"The traits {names} are collinear. Remove one of them.")
        start = np.zeros((len(y), len(self.covariates)))
        start[:, 0] = self.likelihood.family.apply_link(y.mean(axis=1))
        products = WeightedGramCache(DenseColumns(self.covariates))
        problem = IhtProblem(self.likelihood, products, len(self.covariates), 0, np.empty(0))
        state, converged = problem.solve(start, debias=True)
        if state.evaluation.is_separated:
            raise DaskgenError(
                f"The covariates separate the cases of {names} from its controls. Remove the "
                "covariate that was derived from it. If ancestry components separate them, the "
                "status is a population label: pass adjust_ancestry=False (--no-adjust-ancestry)."
            )
        if not converged:
            raise DaskgenError(
                f"The {self.family} model of {names} does not converge with the covariates alone. "
                "Look for extreme values, or remove covariates."
            )
        return self.update_size(state.evaluation.mu)

    def update_size(self, mu: Array) -> IhtModel:
        """Return the model with the negative binomial size fitted at `mu`; `self` if unchanged."""
        family = self.likelihood.family
        if self.family != "negative-binomial":
            return self
        if np.isnan(size := family.estimate_size(self.likelihood.y, mu)):
            raise DaskgenError(
                f"The negative binomial's size does not converge for {self.design.traits[0]!r}. "
                "Look for extreme values, or use the poisson family."
            )
        if abs(size / family.size - 1) < 1e-4:
            return self
        return replace(self, likelihood=replace(self.likelihood, family=replace(family, size=size)))

    def summarize_fit(self, state: IhtState, columns: Array, frequency: Array) -> dict[str, Any]:
        """Return the result variables of a fit, with effects only for its selected variants."""
        n_fixed, y, is_linear = len(self.covariates), self.likelihood.y, self.family == "linear"
        genetic_predictor = state.effects[:, n_fixed:] @ columns[n_fixed:] + state.effects[:, :1]
        variance_explained = self.likelihood.family.compute_mean(genetic_predictor).var(
            axis=1
        ) / y.var(axis=1)
        effects = state.effects.T * (self.scales if is_linear else 1)
        per_allele = effects[n_fixed:] / np.sqrt(2 * frequency * (1 - frequency))[:, None]
        covariate_effects = np.linalg.solve(self.triangular_factor, effects[:n_fixed])
        covariate_effects[0] += (
            self.centers if is_linear else np.log(self.scales)
        ) - 2 * frequency @ per_allele
        return {
            "variant_beta": per_allele,
            "variant_beta_standardised": effects[n_fixed:],
            "covariate_beta": (("covariates", "traits"), covariate_effects),
            "variance_explained": ("traits", variance_explained),
            **self._compute_fit_statistics(state),
        }

    def _compute_fit_statistics(self, state: IhtState) -> dict[str, Any]:
        """Return the full log-likelihood, with constants, and the dispersion parameters."""
        y, evaluation, family = self.design.response[:, 0], state.evaluation, self.likelihood.family
        mu, n_traits = evaluation.mu[0] * self.scales[0], len(self.scales)
        dispersion = self.loss_scale / evaluation.precision[0, 0]
        gaussian_constant = -len(y) * (
            n_traits / 2 * (np.log(2 * np.pi) + 1) + np.log(self.scales).sum()
        )
        if n_traits > 1:
            covariance = np.linalg.inv(evaluation.precision) * np.outer(self.scales, self.scales)
            statistics = {"residual_covariance": (("traits", "traits_1"), covariance)}
            return statistics | {"log_likelihood": evaluation.objective + gaussian_constant}
        if self.family in ("linear", "inverse-gaussian"):
            log_likelihood = evaluation.objective + gaussian_constant
            if self.family == "inverse-gaussian":
                log_likelihood -= 1.5 * np.log(self.likelihood.y).sum()
            return {"dispersion": dispersion, "log_likelihood": log_likelihood}
        if self.family == "gamma":
            ratio, shape = y / mu / dispersion, 1 / dispersion
            log_likelihood = np.sum(shape * np.log(ratio) - ratio - np.log(y) - gammaln(shape))
            return {"dispersion": dispersion, "log_likelihood": log_likelihood}
        if self.family == "logistic":
            return {"log_likelihood": evaluation.objective}
        if self.family == "poisson":
            return {"log_likelihood": np.sum(y * np.log(mu) - mu - gammaln(y + 1))}
        size = family.size
        log_binomial = -betaln(size, y + 1) - np.log(y + size)
        log_likelihood = np.sum(
            log_binomial - size * np.log1p(mu / size) + y * np.log(mu / (mu + size))
        )
        return {"size": size, "log_likelihood": log_likelihood}
