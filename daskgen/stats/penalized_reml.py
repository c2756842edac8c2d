"""Penalized REML for many low-rank variance components.

The covariance V is sum(s[j]**2 * Z[j].T @ Z[j]) + s[-1]**2 * I. The trait and the rows of each Z[j]
are orthogonal to the covariates, with a sum of squares of `df`. The objective is the negative
log-likelihood plus `df * sum(penalty(s[j]))`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from daskgen.errors import DaskgenError
from daskgen.kernels.likelihood_gains import fill_gains
from daskgen.stats.low_rank import ActiveFactorSet, LowRankFactors
from daskgen.typing import Array

PENALTIES = ("lasso", "mcp", "scad", "ridge")
_MIN_RESIDUAL_SD = 1e-3
_MIN_GAIN = 1e-4


@dataclass(frozen=True)
class Penalty:
    kind: str
    strength: float
    gamma: float

    def __call__(self, s: Array) -> tuple[Array, Array, Array]:
        """Return the penalty at `s` and its first two derivatives."""
        strength, gamma = self.strength, self.gamma
        if self.kind == "ridge":
            return strength * s * s, 2 * strength * s, np.full(len(s), 2 * strength)
        if self.kind == "lasso":
            return strength * s, np.full(len(s), strength), np.zeros(len(s))
        # The derivative tapers to zero at gamma * strength: from 0 for MCP, from strength for SCAD.
        start, taper_width = (0, gamma) if self.kind == "mcp" else (strength, gamma - 1)
        clipped = np.minimum(s, gamma * strength)
        excess = np.maximum(clipped - start, 0)
        is_tapering = (s > start) & (s < gamma * strength)
        return (
            strength * clipped - excess**2 / (2 * taper_width),
            strength - excess / taper_width,
            is_tapering / -taper_width,
        )


NO_PENALTY = Penalty("lasso", 0, 0)


@cache
def build_entry_grid(df: int) -> Array:
    """Return the values of s at which a component is tested for entry."""
    return np.geomspace(0.1 / np.sqrt(df), 2, 96)


def compute_gains(information: Array, scores: Array, residual_variance: Array, df: int) -> Array:
    """Compute a new component's log-likelihood gain at each grid value, with the others fixed.

    The result is components x solutions x grid. A component has one row of `scores` per solution,
    at which its `information` is divided by that solution's `residual_variance`.
    """
    variances = build_entry_grid(df) ** 2
    out = np.zeros((*scores.shape[:2], len(variances)))
    scratch = np.empty((3, max(len(variances), scores.shape[2])))
    fill_gains(information.copy(), scores.copy(), residual_variance, variances, scratch, out)
    return out


def compute_net_gains(gain_curves: Array, penalty: Penalty, df: int) -> Array:
    """Subtract the penalty and the minimum gain from rows of `compute_gains`."""
    return gain_curves - df * penalty(build_entry_grid(df))[0] - _MIN_GAIN


@dataclass(frozen=True)
class PathSolution:
    """The nonzero components and their s, followed by the residual's s."""

    active: tuple[int, ...]
    s: Array
    log_likelihood: float


NULL_SOLUTION = PathSolution((), np.ones(1), 0)


class _PenalizedState:
    """The model evaluated at one vector s."""

    def __init__(self, active_set: ActiveFactorSet, s: Array, df: int) -> None:
        self.active_set, self.s, self._df, self._residual_variance = active_set, s, df, s[-1] ** 2
        self.inverse = active_set.invert(s[:-1] / s[-1])
        self._quadratic_form = self.inverse.compute_quadratic_form() / self._residual_variance
        self.loss = (
            df * np.log(self._residual_variance) + self.inverse.log_det + self._quadratic_form
        ) / 2

    @cached_property
    def derivatives(self) -> tuple[Array, Array]:
        """The loss's gradient and Hessian in the variances, the residual's by homogeneity."""
        (inner, scores), sums, residual_variance = (
            self.inverse.compute_active_products(),
            self.active_set.membership,
            self._residual_variance,
        )

        def append_residual_term(parts: Array, total: Array | float) -> Array:
            """Append the residual's term; `total` is the variance-weighted sum of all terms."""
            return np.r_[parts, [(total - self.s[:-1] ** 2 @ parts) / residual_variance]]

        score_matrix = sums * scores / residual_variance
        traces = append_residual_term(sums @ inner.diagonal() / residual_variance, self._df)
        squares = append_residual_term(
            score_matrix @ scores / residual_variance, self._quadratic_form
        )
        hessian = score_matrix @ inner @ score_matrix.T / residual_variance
        hessian -= sums @ np.square(inner, out=inner) @ sums.T / (2 * residual_variance**2)
        totals = squares - traces / 2
        return (traces - squares) / 2, append_residual_term(
            append_residual_term(hessian, totals[:-1]).T, totals
        )

    def compute_gain_curves(self, indices: Sequence[int]) -> Array:
        """Apply `compute_gains` to the components at `indices`."""
        residual_variance, out = (
            np.array([self._residual_variance]),
            np.empty((len(indices), len(build_entry_grid(self._df)))),
        )
        for row, (information, scores) in zip(
            out, self.inverse.iter_factor_products(indices), strict=True
        ):
            row[:] = compute_gains(
                information[None],
                scores[None, None] / residual_variance,
                residual_variance,
                self._df,
            )[0, 0]
        return out


class PenalizedReml:
    """A trait and its candidate variance components."""

    def __init__(self, factors: LowRankFactors, df: int) -> None:
        self.factors, self._df = factors, df
        self._last_state = _PenalizedState(ActiveFactorSet(factors, ()), NULL_SOLUTION.s, df)

    def iter_path(
        self, penalties: Sequence[Penalty], max_active: int, solution: PathSolution = NULL_SOLUTION
    ) -> Iterator[PathSolution]:
        """Yield a warm-started solution per penalty, up to `max_active` active components."""
        gain_curves = None
        for penalty in penalties:
            while True:
                if solution.active or gain_curves is None:
                    solution = self.refit(solution, penalty)
                    inactive = [j for j in range(len(self.factors)) if j not in solution.active]
                    gain_curves = self.compute_gain_curves(solution, inactive)
                net_gains = compute_net_gains(gain_curves, penalty, self._df)
                if not net_gains.max(initial=0) > 0:
                    break
                if len(solution.active) == max_active:
                    return
                entering_index, grid_index = np.unravel_index(net_gains.argmax(), net_gains.shape)
                s = np.r_[solution.s[:-1], build_entry_grid(self._df)[grid_index], solution.s[-1]]
                solution, gain_curves = (
                    PathSolution((*solution.active, inactive[entering_index]), s, np.nan),
                    None,
                )
            yield solution

    def refit(self, start: PathSolution, penalty: Penalty = NO_PENALTY) -> PathSolution:
        """Run Newton's method with step halving. A component that reaches zero is dropped."""
        state = self._evaluate_state(start.active, start.s)
        for _ in range(200):
            active, s, loss, (gradient, hessian) = (
                state.active_set.indices,
                state.s,
                state.loss,
                state.derivatives,
            )
            penalty_values, penalty_gradient, penalty_curvature = (
                self._df * np.r_[part, 0] for part in penalty(s[:-1])
            )
            hessian = 4 * s * s[:, None] * hessian + np.diag(2 * gradient + penalty_curvature)
            gradient = 2 * s * gradient + penalty_gradient
            if s[-1] <= _MIN_RESIDUAL_SD and gradient[-1] > 0:
                gradient[-1] = hessian[-1, :-1] = hessian[:-1, -1] = 0
            scale = np.maximum(s, 1)  # the loss flattens as s grows, and the floor must not bind
            values, vectors = np.linalg.eigh(hessian * scale * scale[:, None])
            step = -scale * (vectors @ (scale * gradient @ vectors / np.abs(values).clip(1e-3)))
            if -step @ gradient < 1e-8:
                return PathSolution(active, s, -loss)
            for _ in range(40):
                trial = np.clip(s + step, s / 16, s * 4)  # an overshoot must not drop a component
                trial[-1] = max(trial[-1], s[-1] / 4, _MIN_RESIDUAL_SD)
                is_retained = trial[:-1] > 1e-3 / np.sqrt(self._df)
                retained = tuple(
                    j for j, is_active in zip(active, is_retained, strict=True) if is_active
                )
                trial = trial[np.r_[is_retained, True]]
                state = self._evaluate_state(retained, trial)
                if (
                    state.loss + self._df * penalty(trial[:-1])[0].sum()
                    < loss + penalty_values.sum()
                ):
                    break
                step /= 2
            else:
                return PathSolution(active, s, -loss)
        raise DaskgenError(
            "The variance components do not converge, as when the sets can explain the whole "
            "trait. Lower max_sets."
        )

    def compute_gain_curves(self, solution: PathSolution, indices: Sequence[int]) -> Array:
        """Apply `compute_gains` to the inactive components at `indices`."""
        return self._evaluate_state(solution.active, solution.s).compute_gain_curves(indices)

    def compute_residuals(self, solution: PathSolution) -> Array:
        """Compute V^-1 y."""
        return (
            self._evaluate_state(solution.active, solution.s).inverse.compute_residuals()
            / solution.s[-1] ** 2
        )

    def bound_inverse(
        self, solutions: Sequence[PathSolution], max_rank: int
    ) -> tuple[Array, Array]:
        """Return up to `max_rank` vectors E and a c per solution: (I - EE') / c <= V^-1."""
        ratios = np.zeros(len(self.factors))
        for solution in solutions:
            np.maximum.at(ratios, np.array(solution.active, int), solution.s[:-1] / solution.s[-1])
        active = np.flatnonzero(ratios)
        vectors, factor = ActiveFactorSet(self.factors, active.tolist()).bound_inverse(
            ratios[active], max_rank
        )
        return vectors, factor * np.array([solution.s[-1] ** 2 for solution in solutions])

    def _evaluate_state(self, active: tuple[int, ...], s: Array) -> _PenalizedState:
        """Evaluate the model. The last state is cached, because the next fit starts from it."""
        if self._last_state.active_set.indices != active:
            self._last_state = _PenalizedState(ActiveFactorSet(self.factors, active), s, self._df)
        elif not np.array_equal(self._last_state.s, s):
            self._last_state = _PenalizedState(self._last_state.active_set, s, self._df)
        return self._last_state
