"""Newton's method and likelihood-ratio tests for any regression likelihood."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from daskgen.stats.sample_likelihoods import SampleLikelihood
from daskgen.typing import Array

_MAX_ITERATIONS, _MAX_HALVINGS = 100, 30
_MAX_STEP = 5.0  # on the scale of the linear predictor
_MAX_PREDICTOR = 100.0
_SEPARATION_VARIANCE_RATIO = 1e4  # variance inflation that marks a diverging coefficient


@dataclass(frozen=True)
class NewtonState:
    """A model evaluated at `parameters`: any auxiliary ones, then the predictors' coefficients."""

    parameters: Array
    objective: float  # the log-likelihood, with any penalty
    gradient: Array
    information: Array  # minus the Hessian, or an approximation to it
    residuals: Array  # the log-likelihood's gradient in each sample's linear predictor
    dispersion: float = field(default=1.0, kw_only=True)


@dataclass(frozen=True)
class LikelihoodState(NewtonState):
    """A state that also provides what score tests and standard errors need."""

    weights: Array  # the information about each sample's linear predictor
    expected_information: Callable[[], Array] | None = None  # for standard errors, if different


class RegressionLikelihood(Protocol):
    def __call__(self, columns: Array, parameters: Array) -> LikelihoodState:
        """Evaluate the model. `columns` is predictors x samples, and the first is constant."""


class SinglePredictorLikelihood(RegressionLikelihood, Protocol):
    def build_sample_likelihood(self, columns: Array, state: LikelihoodState) -> SampleLikelihood:
        """Return the samples' likelihoods around `state`, with any auxiliary parameters fixed."""


def compute_linear_predictor(columns: Array, parameters: Array, offset: Array | float) -> Array:
    predictor = parameters[-len(columns) :] @ columns + offset
    return np.clip(predictor, -_MAX_PREDICTOR, _MAX_PREDICTOR, out=predictor)


def compute_newton_step(state: NewtonState, n_free: int | None = None) -> Array:
    """Return the Newton step in the first `n_free` parameters, with zeros for the others."""
    step, free = np.zeros(len(state.gradient)), slice(n_free)
    step[free] = np.linalg.solve(state.information[free, free], state.gradient[free])
    return step


def maximize_likelihood[State: NewtonState](
    model: Callable[[Array, Array], State],
    columns: Array,
    start: State | Array,
    tolerance: float,
    n_free: int | None = None,
) -> State | None:
    """Run Newton's method with step halving from `start`; return None if it does not converge.

    Only the first `n_free` parameters change. Iteration stops when the next step would add less
    than `tolerance` to twice the log-likelihood.
    """
    with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
        state = model(columns, start) if isinstance(start, np.ndarray) else start
        for _ in range(_MAX_ITERATIONS):
            step = compute_newton_step(state, n_free)
            gain = abs(step @ state.gradient) / state.dispersion
            if gain < tolerance:
                return state
            shift = step[-len(columns) :] @ columns
            step *= _MAX_STEP / max(shift.max(), -shift.min(), _MAX_STEP)
            for _ in range(_MAX_HALVINGS):
                trial = model(columns, state.parameters + step)
                if trial.objective >= state.objective - 1e-12 * abs(state.objective):
                    break
                step /= 2
            else:
                return state if gain < 1e-5 else None  # a gain this small is below rounding error
            # Where a covariate separates some samples, their residuals only approach zero.
            if gain < 1e-7 and np.abs(trial.residuals - state.residuals).max() < 1e-11:
                return trial
            state = trial
    return None


def fit_added_effects(
    model: RegressionLikelihood,
    columns: Array,
    null_state: LikelihoodState,
    start: Array,
    added_indices: Array,
) -> tuple[Array, Array, float] | None:
    """Return the parameters at `added_indices`, their standard errors, and the LRT statistic.

    `start` is the null parameters with zeros at `added_indices`. None if there is no finite
    maximum.
    """
    initial_state = model(columns, start)
    full_state = maximize_likelihood(model, columns, initial_state, 1e-9)
    if full_state is None:
        return None
    information = (
        full_state.expected_information()
        if full_state.expected_information
        else full_state.information
    )
    try:
        initial_variances, variances = (
            np.linalg.inv(m).diagonal()[added_indices]
            for m in (initial_state.information, information)
        )
    except np.linalg.LinAlgError:
        return None
    if not ((variances > 0) & (variances < _SEPARATION_VARIANCE_RATIO * initial_variances)).all():
        return None
    statistic = max(2 * (full_state.objective - null_state.objective) / full_state.dispersion, 0)
    return (
        full_state.parameters[added_indices],
        np.sqrt(variances * full_state.dispersion),
        statistic,
    )


def run_likelihood_ratio_test(
    columns: Array, model: RegressionLikelihood, null_state: LikelihoodState
) -> tuple[float, float, float] | None:
    """Apply `fit_added_effects` to the last predictor."""
    result = fit_added_effects(
        model, columns, null_state, np.append(null_state.parameters, 0), np.array([-1])
    )
    return result and (result[0][0], result[1][0], result[2])
