"""The exponential families, and the regression likelihoods of those with a log link."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special

from daskgen.kernels.regression import compute_weighted_gram
from daskgen.stats.glm import LikelihoodState, compute_linear_predictor, maximize_likelihood
from daskgen.stats.sample_likelihoods import ResidualSampleLikelihood, SampleLikelihood
from daskgen.typing import Array

_MAX_LOG_MEAN = 30.0
_MAX_LOG_SIZE = 20.0


@dataclass(frozen=True)
class ExponentialFamily:
    """A link, variance function and deviance. The link is the identity, logit or logarithm."""

    name: str
    size: float = 1.0  # of a negative binomial

    @property
    def has_dispersion(self) -> bool:
        return self.name in ("linear", "gamma", "inverse-gaussian")

    def apply_link(self, mu: Array) -> Array:
        if self.name == "linear":
            return mu
        return np.log(mu / (1 - mu) if self.name == "logistic" else mu)

    def compute_mean(self, predictor: Array) -> Array:
        if self.name == "linear":
            return predictor
        exp_predictor = np.exp(np.clip(predictor, -_MAX_LOG_MEAN, _MAX_LOG_MEAN))
        return exp_predictor / (1 + exp_predictor) if self.name == "logistic" else exp_predictor

    def compute_mean_over_variance(self, mu: Array) -> Array:
        """Return mu / V(mu), for the negative binomial, gamma or inverse Gaussian family."""
        if self.name == "negative-binomial":
            return self.size / (self.size + mu)
        return 1 / (mu if self.name == "gamma" else mu * mu)

    def compute_score_and_weights(self, y: Array, mu: Array) -> tuple[Array, Array]:
        """Return the gradient in the linear predictor, shaped like `y`, and the sample weights."""
        if self.name == "linear":
            return y - mu, np.ones(y.shape[-1])
        if self.name == "logistic":
            return y - mu, (mu * (1 - mu)).ravel()
        if self.name == "poisson":
            return y - mu, mu.ravel()
        factor = self.compute_mean_over_variance(mu)
        return (y - mu) * factor, (mu * factor).ravel()

    def compute_log_likelihood(self, y: Array, mu: Array, log_mu: Array) -> float:
        """Return minus half the total deviance, up to a constant, without computing logarithms."""
        if self.name == "poisson":
            return y @ log_mu - mu.sum()
        if self.name == "gamma":
            return -(y / mu + log_mu).sum()
        return ((1 - y / mu / 2) / mu).sum()  # inverse Gaussian

    def compute_deviance(self, y: Array, mu: Array) -> Array:
        if self.name == "linear":
            return (y - mu) ** 2
        if self.name == "logistic":
            return -2 * np.log(np.abs(1 - y - mu))
        if self.name == "inverse-gaussian":
            return (y / mu - 1) ** 2 / y
        if self.name == "gamma":
            return 2 * (y / mu - 1 - np.log(y / mu))
        log_ratio_term = y * np.log(np.maximum(y, 1) / mu)
        if self.name == "poisson":
            return 2 * (log_ratio_term - y + mu)
        return 2 * (log_ratio_term - (y + self.size) * np.log1p((y - mu) / (mu + self.size)))

    def build_sample_likelihood(self, y: Array, predictor: Array) -> SampleLikelihood:
        """Return the likelihoods of the samples' values `y`, for a family with a log link."""
        residuals = partial(self._compute_sample_residuals, y)
        return ResidualSampleLikelihood(residuals, predictor, -(y == 0).astype(np.int8))

    def _compute_sample_residuals(self, y: Array, samples: Array, predictor: Array) -> Array:
        return self.compute_score_and_weights(y[samples], np.exp(predictor))[0]

    def estimate_size(self, y: Array, mu: Array) -> float:
        """Return the maximum likelihood negative binomial size of one trait with means `mu`."""
        model, constant = NegativeBinomialLikelihood(y[0], np.log(mu[0])), np.ones_like(y)
        state = maximize_likelihood(model, constant, np.array([np.log(self.size), 0]), 1e-7)
        return np.nan if state is None else float(np.exp(state.parameters[0]))


class LogLinearLikelihood:
    """The Poisson, gamma or inverse Gaussian likelihood, with an estimated dispersion."""

    def __init__(self, family: str, y: Array, offset: Array | float) -> None:
        self._family, self._y, self._offset = ExponentialFamily(family), y, offset

    def __call__(self, columns: Array, parameters: Array) -> LikelihoodState:
        predictor = compute_linear_predictor(columns, parameters, self._offset)
        y, mu = self._y, np.exp(predictor)
        residuals, weights = self._family.compute_score_and_weights(y, mu)
        return LikelihoodState(
            parameters,
            self._family.compute_log_likelihood(y, mu, predictor),
            columns @ residuals,
            compute_weighted_gram(columns, weights),
            residuals,
            weights,
            dispersion=residuals @ residuals / weights.mean() / (len(y) - len(columns)),
        )

    def build_sample_likelihood(self, columns: Array, state: LikelihoodState) -> SampleLikelihood:
        predictor = compute_linear_predictor(columns, state.parameters, self._offset)
        return self._family.build_sample_likelihood(self._y, predictor)


class NegativeBinomialLikelihood:
    """The variance is mean + mean ** 2 / size. The first parameter is the log of the size."""

    def __init__(self, y: Array, offset: Array | float) -> None:
        self._y, self._offset = y, offset
        self._counts, self._multiplicities = np.unique(y[y > 0], return_counts=True)

    def __call__(self, columns: Array, parameters: Array) -> LikelihoodState:
        predictor = compute_linear_predictor(columns, parameters, self._offset)
        log_size = min(parameters[0], _MAX_LOG_SIZE)
        y, mu, size = self._y, np.exp(predictor), np.exp(log_size)
        probability = ExponentialFamily("negative-binomial", size).compute_mean_over_variance(mu)
        log_variance_ratio = np.log1p(mu / size)
        residuals, weights = (y - mu) * probability, mu * probability
        counts, multiplicities = self._counts, self._multiplicities
        objective = y @ predictor - (y + size) @ log_variance_ratio
        objective -= multiplicities @ (special.betaln(counts, size) + counts * log_size)

        size_gradient = multiplicities @ (special.digamma(counts + size) - special.digamma(size))
        size_gradient = size * (size_gradient - log_variance_ratio.sum()) - residuals.sum()
        size_curvature = (
            size**2 * multiplicities @ (special.zeta(2, counts + size) - special.zeta(2, size))
        )
        size_curvature += weights.sum() + residuals @ probability + size_gradient
        # The size is orthogonal to the coefficients. Its floor keeps a step within one log unit.
        information = np.zeros((len(parameters), len(parameters)))
        information[0, 0] = max(-size_curvature, abs(size_gradient), 1e-3)
        information[1:, 1:] = compute_weighted_gram(columns, weights)
        gradient = np.append(size_gradient, columns @ residuals)
        return LikelihoodState(parameters, objective, gradient, information, residuals, weights)

    def build_sample_likelihood(self, columns: Array, state: LikelihoodState) -> SampleLikelihood:
        size = np.exp(min(state.parameters[0], _MAX_LOG_SIZE))
        predictor = compute_linear_predictor(columns, state.parameters, self._offset)
        family = ExponentialFamily("negative-binomial", size)
        return family.build_sample_likelihood(self._y, predictor)
