"""Ordinal and multinomial likelihoods. Categories are numbered from 0."""

from functools import partial

import numpy as np
from scipy import special

from daskgen.kernels.ordinal import accumulate_ordinal_terms
from daskgen.kernels.regression import compute_weighted_gram
from daskgen.stats.glm import LikelihoodState, compute_linear_predictor
from daskgen.stats.sample_likelihoods import ResidualSampleLikelihood, SampleLikelihood
from daskgen.typing import Array

_OUTER_THRESHOLD = 1e15  # below the first category and above the last
_CdfDerivatives = tuple[Array, Array, Array]  # a CDF and its first two derivatives


def _evaluate_logistic_cdf(x: Array) -> _CdfDerivatives:
    """Evaluate in place where possible, so that a large cohort's arrays stay in cache."""
    cdf = np.clip(x, -100, 100)
    np.exp(np.negative(cdf, out=cdf), out=cdf)
    cdf += 1
    density_derivative = 1 - np.reciprocal(cdf, out=cdf)
    density = cdf * density_derivative
    density_derivative -= cdf
    return cdf, density, np.multiply(density_derivative, density, out=density_derivative)


def _evaluate_normal_cdf(x: Array) -> _CdfDerivatives:
    x = np.clip(x, -15, 15)
    density = np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    return special.ndtr(x), density, -x * density


def _evaluate_cloglog_cdf(x: Array) -> _CdfDerivatives:
    hazard = np.exp(np.clip(x, -100, 5))
    density = hazard * np.exp(-hazard)
    return -np.expm1(-hazard), density, density * (1 - hazard)


def _evaluate_cauchy_cdf(x: Array) -> _CdfDerivatives:
    density = 1 / (np.pi * (1 + x * x))
    return 0.5 + np.arctan(x) / np.pi, density, -2 * np.pi * x * density**2


_LINKS = {  # and their inverses
    "logit": (_evaluate_logistic_cdf, special.logit),
    "probit": (_evaluate_normal_cdf, special.ndtri),
    "cloglog": (_evaluate_cloglog_cdf, lambda p: np.log(-np.log1p(-p))),
    "cauchy": (_evaluate_cauchy_cdf, lambda p: np.tan(np.pi * (p - 0.5))),
}


class OrdinalLikelihood:
    """P(y <= j) = F(threshold j - predictor). The first threshold is 0; the rest are parameters."""

    def __init__(self, y: Array, offset: Array | float, link: str) -> None:
        self._y, self._offset, self._link = y.astype(np.intp), offset, link
        self._bound_indices = np.array([self._y, self._y + 1])

    def compute_initial_parameters(self) -> tuple[Array, float]:
        """Return the free thresholds and the intercept of the model without other predictors."""
        thresholds = _LINKS[self._link][1](np.bincount(self._y).cumsum()[:-1] / len(self._y))
        return thresholds[1:] - thresholds[0], -thresholds[0]

    def _unpack_parameters(self, columns: Array, parameters: Array) -> tuple[Array, Array]:
        thresholds = np.concatenate(
            [[-_OUTER_THRESHOLD, 0], parameters[: -len(columns)], [_OUTER_THRESHOLD]]
        )
        return thresholds, compute_linear_predictor(columns, parameters, self._offset)

    def __call__(self, columns: Array, parameters: Array) -> LikelihoodState:
        thresholds, predictor = self._unpack_parameters(columns, parameters)
        bounds = thresholds.take(self._bound_indices)
        bounds -= predictor
        probability, residuals, weights = sample_terms = np.empty((3, len(predictor)))
        threshold_gradient, cross_information, threshold_information = (
            np.zeros((len(thresholds), *s)) for s in ((), predictor.shape, thresholds.shape)
        )
        accumulate_ordinal_terms(
            self._y,
            _LINKS[self._link][0](bounds),
            sample_terms,
            threshold_gradient,
            cross_information,
            threshold_information,
        )
        free_slice = slice(2, -1)
        information = _assemble_information(
            columns,
            weights,
            cross_information[free_slice],
            threshold_information[free_slice, free_slice],
        )
        objective = np.log(probability, out=probability).sum()
        expected_information = partial(self._compute_expected_information, columns, parameters)
        # Only Cauchy's likelihood is not concave.
        if (
            self._link == "cauchy"
            and objective > -np.inf
            and np.linalg.eigvalsh(information)[0] < 0
        ):
            information = expected_information()
        gradient = np.concatenate([threshold_gradient[free_slice], np.dot(columns, residuals)])
        return LikelihoodState(
            parameters,
            objective,
            gradient,
            information,
            residuals,
            weights,
            expected_information,
        )

    def build_sample_likelihood(self, columns: Array, state: LikelihoodState) -> SampleLikelihood:
        thresholds, predictor = self._unpack_parameters(columns, state.parameters)
        boundaries = (self._y == self._y.max()).astype(np.int8) - (self._y == 0)
        residuals = partial(self._compute_sample_residuals, thresholds)
        return ResidualSampleLikelihood(residuals, predictor, boundaries)

    def _compute_sample_residuals(
        self, thresholds: Array, samples: Array, predictor: Array
    ) -> Array:
        bounds = thresholds.take(self._bound_indices[:, samples]) - predictor
        cdf, density, _ = _LINKS[self._link][0](bounds)
        return (density[0] - density[1]) / (cdf[1] - cdf[0])

    def _compute_expected_information(self, columns: Array, parameters: Array) -> Array:
        return _assemble_information(columns, *self.compute_expected_blocks(columns, parameters))

    def compute_expected_blocks(
        self, columns: Array, parameters: Array
    ) -> tuple[Array, Array, Array]:
        """Return the expected information in blocks: predictors, cross terms and thresholds."""
        thresholds, predictor = self._unpack_parameters(columns, parameters)
        cdf, density = np.zeros((2, len(thresholds), len(predictor)))
        cdf[1:-1], density[1:-1], _ = _LINKS[self._link][0](thresholds[1:-1, None] - predictor)
        cdf[-1], free_density, density_differences = 1, density[2:-1], density[:-1] - density[1:]
        inverse = 1 / np.maximum(np.diff(cdf, axis=0), 1e-15)
        residuals = density_differences * inverse
        off_diagonal = -np.einsum("ij,ij,ij->i", free_density[:-1], free_density[1:], inverse[2:-1])
        threshold_information = np.diag(
            np.einsum("ij,ij,ij->i", free_density, free_density, inverse[1:-1] + inverse[2:])
        )
        indices = np.arange(len(off_diagonal))
        threshold_information[indices, indices + 1] = threshold_information[
            indices + 1, indices
        ] = off_diagonal
        weights = np.einsum("ij,ij->j", density_differences, residuals)
        return weights, free_density * (residuals[1:-1] - residuals[2:]), threshold_information


def _assemble_information(
    columns: Array, weights: Array, cross_information: Array, threshold_information: Array
) -> Array:
    # Unlike `@`, `dot` releases the GIL for so small a result.
    cross_block = np.array([np.dot(columns, row) for row in cross_information]).reshape(
        -1, len(columns)
    )
    return np.block(
        [
            [threshold_information, cross_block],
            [cross_block.T, compute_weighted_gram(columns, weights)],
        ]
    )


class MultinomialLikelihood:
    """Each category's log odds against category 0 is linear, with separate coefficients.

    A state's residuals are categories x samples, and its weights `pairs` of categories x samples.
    """

    def __init__(self, y: Array) -> None:
        self.indicators = 1.0 * (np.arange(1, y.max() + 1)[:, None] == y)
        self.pairs = np.triu_indices(len(self.indicators))

    def __call__(self, columns: Array, parameters: Array) -> LikelihoodState:
        size = len(self.indicators)
        predictors = np.array([row @ columns for row in parameters.reshape(size, -1)])
        objective = np.vdot(self.indicators, predictors)
        probability = np.exp(predictors, out=predictors)
        total = 1 + probability.sum(axis=0)
        probability /= total
        objective -= np.log(total, out=total).sum()
        residuals, weights = (
            self.indicators - probability,
            np.empty((len(self.pairs[0]), len(total))),
        )
        blocks = np.empty((size, len(columns), size, len(columns)))
        for a, b, row in zip(*self.pairs, weights, strict=True):
            np.multiply(
                probability[a], np.subtract(1.0 * (a == b), probability[b], out=row), out=row
            )
            blocks[a, :, b] = blocks[b, :, a] = compute_weighted_gram(columns, row)
        gradient = np.concatenate([np.dot(columns, row) for row in residuals])
        information = blocks.reshape(len(parameters), -1)
        return LikelihoodState(parameters, objective, gradient, information, residuals, weights)
