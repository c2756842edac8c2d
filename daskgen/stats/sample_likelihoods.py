"""Each sample's log-likelihood as a function of a shift in its null linear predictor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from daskgen.kernels.regression import compute_weighted_gram
from daskgen.typing import Array

_DIFFERENCE_STEP = 1e-4


class SampleTerms(NamedTuple):
    residuals: Array  # the first derivatives
    weights: Array  # minus the second derivatives
    weight_slopes: Array | None  # the derivatives of `weights`, if Firth's penalty applies


class SampleLikelihood(Protocol):
    @property
    def boundaries(self) -> Array:
        """-1 or 1 for a sample whose maximum is at that infinite shift, otherwise 0."""

    def compute_terms(self, samples: Array, shifts: Array) -> SampleTerms:
        """Return the derivatives for the sample indices `samples`, at their `shifts`."""


@dataclass(frozen=True)
class ResidualSampleLikelihood:
    """A likelihood defined by its gradient, `compute_residuals(samples, predictor)`."""

    compute_residuals: Callable[[Array, Array], Array]
    predictor: Array
    boundaries: Array

    def compute_terms(self, samples: Array, shifts: Array) -> SampleTerms:
        predictor = self.predictor[samples] + shifts
        residuals = self.compute_residuals(samples, predictor)
        differences = residuals - self.compute_residuals(samples, predictor + _DIFFERENCE_STEP)
        return SampleTerms(residuals, differences / _DIFFERENCE_STEP, None)


class FirthSampleLikelihood:
    """The logistic likelihood, with Firth's penalty of the covariates to first order.

    `predictor` is that of the penalized fit of `y` on `columns`, which is predictors x samples.
    """

    def __init__(self, y: Array, predictor: Array, columns: Array) -> None:
        self._y, self._inverse_odds = y, np.exp(-predictor)
        information = compute_weighted_gram(columns, 0.25 / np.cosh(predictor / 2) ** 2)
        self._predictor_variances = np.einsum(
            "ij,ij->j", np.linalg.pinv(information, hermitian=True) @ columns, columns
        )
        self.boundaries = np.zeros(len(y), np.int8)  # the penalized maximum is always finite

    def compute_terms(self, samples: Array, shifts: Array) -> SampleTerms:
        mu = 1 / (1 + self._inverse_odds[samples] * np.exp(-shifts))
        weights = mu * (1 - mu)
        slopes = weights * (1 - 2 * mu)
        residuals = self._y[samples] - mu + self._predictor_variances[samples] * slopes / 2
        return SampleTerms(residuals, weights, slopes)
