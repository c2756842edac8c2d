"""The IHT likelihood: one trait of any family, or several Gaussian traits.

Families are evaluated per sample, because cross-validation needs each sample's deviance.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgen.stats.families import ExponentialFamily
from daskgen.typing import Array

_MIN_DISPERSION = 1e-13  # keeps a perfect fit finite; linear traits have unit variance here


@dataclass(frozen=True)
class IhtLikelihood:
    """A family and its observations `y`, as traits x samples."""

    family: ExponentialFamily
    y: Array
    original_sample_count: int = 0  # the real sample count, if `y` holds pseudo-samples

    @property
    def n_samples(self) -> int:
        return self.original_sample_count or self.y.shape[1]

    def select_samples(self, sample_mask: Array) -> IhtLikelihood:
        return replace(self, y=self.y.compress(sample_mask, axis=1))

    def evaluate(self, predictor: Array) -> IhtEvaluation:
        mu, n_traits, n_samples = self.family.compute_mean(predictor), len(self.y), self.n_samples
        if n_traits > 1:
            residuals = self.y - mu
            deviance = residuals @ residuals.T
        else:
            deviance = self.family.compute_deviance(self.y, mu).sum(keepdims=True)
        if not self.family.has_dispersion:
            return IhtEvaluation(self, mu, np.ones((1, 1)), -deviance.item() / 2)
        dispersion = deviance / n_samples + _MIN_DISPERSION * np.eye(n_traits)
        objective = -n_samples / 2 * np.linalg.slogdet(dispersion)[1]
        return IhtEvaluation(self, mu, np.linalg.inv(dispersion), objective)

    def compute_losses(self, predictor: Array, precision: Array) -> Array:
        """Return each sample's deviance; for several traits, -2 log-likelihood up to a constant."""
        mu = self.family.compute_mean(predictor)
        if len(mu) == 1:
            return self.family.compute_deviance(self.y, mu)[0]
        residuals = self.y - mu
        return (residuals * (precision @ residuals)).sum(axis=0) - np.linalg.slogdet(precision)[1]


@dataclass(frozen=True)
class IhtEvaluation:
    """The likelihood at one linear predictor. Its information is `precision` (x) X' diag(w) X."""

    likelihood: IhtLikelihood
    mu: Array
    precision: Array  # traits x traits: the inverse of the dispersion
    objective: float  # the log-likelihood, up to a constant

    @cached_property
    def _score_and_weights(self) -> tuple[Array, Array]:
        return self.likelihood.family.compute_score_and_weights(self.likelihood.y, self.mu)

    @cached_property
    def residuals(self) -> Array:
        """The gradient in the linear predictor."""
        return np.dot(self.precision, self._score_and_weights[0])

    @property
    def weights(self) -> Array:
        return self._score_and_weights[1]

    @property
    def is_separated(self) -> bool:
        """Whether all cases and controls are classified correctly, so that no maximum exists."""
        is_binary = self.likelihood.family.name == "logistic"
        return is_binary and bool(np.abs(self.likelihood.y - self.mu).max() < 0.5)

    @property
    def scales(self) -> Array:
        """A column vector that makes effects on different traits comparable."""
        return np.sqrt(self.precision.diagonal())[:, None]
