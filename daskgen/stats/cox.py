"""Cox's partial likelihood, with Efron's handling of ties and with delayed entry."""

import numpy as np

from daskgen.kernels.cox import compute_risk_sums
from daskgen.kernels.regression import compute_weighted_gram
from daskgen.stats.families import ExponentialFamily
from daskgen.stats.glm import LikelihoodState, compute_linear_predictor
from daskgen.stats.sample_likelihoods import SampleLikelihood
from daskgen.typing import Array


class CoxLikelihood:
    """A sample is at risk after `entry` and up to `time`. The first column must be all ones.

    A state's residuals are the martingale residuals, and its weights the expected event counts.
    """

    def __init__(self, time: Array, event: Array, entry: Array, offset: Array | float) -> None:
        times, n_tied = np.unique(time[event > 0], return_counts=True)
        self._risk_intervals = np.searchsorted(times, [entry, time], side="right").astype(np.uint32)
        events = np.flatnonzero(event)
        self._events = events[np.argsort(time[events], kind="stable")].astype(np.uint32)
        self._starts = np.cumsum(n_tied) - n_tied
        tie_ranks = np.arange(len(events)) - np.repeat(self._starts, n_tied)
        self._fractions = tie_ranks / np.repeat(n_tied, n_tied)
        self._event, self._offset, self._n_tied = event, offset, n_tied

    def __call__(self, columns: Array, parameters: Array) -> LikelihoodState:
        predictor = compute_linear_predictor(columns, parameters, self._offset)
        risk, sums = np.exp(predictor), np.empty((len(columns), len(self._events)))
        scratch = np.empty((2, len(self._starts) + 1))
        compute_risk_sums(
            columns, risk, self._risk_intervals, self._events, self._fractions, scratch, sums
        )
        hazard_increments = 1 / sums[0]
        hazard = np.append(0, np.add.reduceat(hazard_increments, self._starts).cumsum())
        exposure = hazard[self._risk_intervals[1]] - hazard[self._risk_intervals[0]]
        tie_corrections = np.add.reduceat(hazard_increments * self._fractions, self._starts)
        exposure[self._events] -= np.repeat(tie_corrections, self._n_tied)
        weights = risk * exposure
        residuals = self._event - weights
        information = compute_weighted_gram(columns, weights) - compute_weighted_gram(
            sums, hazard_increments**2
        )
        information[0, 0] += 1  # the intercept is not identified, so it is held fixed
        objective = self._event @ predictor + np.log(hazard_increments).sum()
        return LikelihoodState(
            parameters, objective, columns @ residuals, information, residuals, weights
        )

    def build_sample_likelihood(self, columns: Array, state: LikelihoodState) -> SampleLikelihood:
        """With the baseline hazard fixed, the event indicators have a Poisson likelihood."""
        predictor = np.log(np.maximum(state.weights, 1e-100))
        return ExponentialFamily("poisson").build_sample_likelihood(self._event, predictor)
