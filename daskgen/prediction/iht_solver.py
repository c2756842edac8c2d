"""Iterative hard thresholding on in-memory columns.

Effects have shape traits x columns. The leading columns are covariates, which are never dropped.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from daskgen.engine.screening import rank_within_keys
from daskgen.prediction.columns import DenseColumns, PackedColumns, WeightedGramCache
from daskgen.prediction.likelihood import IhtEvaluation, IhtLikelihood
from daskgen.typing import Array

MAX_ITERATIONS = 500
_CONVERGENCE_TOLERANCE = 1e-9  # a smaller gain in the log-likelihood ends a fit
_MIN_SWAP_GAIN = 1e-3  # in log-likelihood
_MAX_HALVINGS = 12
_MAX_NEWTON_STEPS = 60
_MAX_PREDICTOR_STEP = 5.0  # not applied to linear traits
_WEIGHT_TOLERANCE = 0.05  # within this, the first step reuses the cached information
_RIDGE = 1e-11  # lets duplicate columns share an effect
_MAX_VARIANCE_INFLATION = 1e6  # relative to an effect's variance under unit weights


@dataclass(frozen=True)
class IhtState:
    effects: Array
    evaluation: IhtEvaluation
    is_refitted: bool = False


@dataclass(frozen=True)
class IhtProblem:
    """Maximum likelihood with `k` nonzero variant effects, or `k` in each of `n_groups` groups."""

    likelihood: IhtLikelihood
    gram_cache: WeightedGramCache
    n_fixed: int
    k: int
    weights: Array  # for each variant
    groups: Array | None = None  # for each variant
    n_groups: int = 0
    is_exhaustive: bool = False  # try swapping in any inactive variant, not only the steepest

    @property
    def columns(self) -> DenseColumns | PackedColumns:
        return self.gram_cache.columns

    def solve(self, start: Array, debias: bool) -> tuple[IhtState, bool]:
        """Iterate from `start`, and return the final state and whether it converged."""
        state, visited_supports = self.evaluate(start), set()
        if self.k == 0:
            state = self.refit(state, self._find_active_effects(start))
            return state, state.is_refitted
        for _ in range(MAX_ITERATIONS):
            gradient, active = (
                self.compute_gradient(state),
                self._find_active_effects(state.effects),
            )
            trial = self._take_step(state, gradient)
            if (self._find_active_effects(trial.effects) != active).any():
                state = trial
            elif not debias:
                if trial.evaluation.objective - state.evaluation.objective < _CONVERGENCE_TOLERANCE:
                    return trial, True
                state = trial
            elif not state.is_refitted:
                state = self.refit(trial, active)
                if not state.is_refitted:
                    break
            elif active.tobytes() in visited_supports or not (
                improved_state := self._try_swap(state, gradient)
            ):
                return state, True
            else:
                visited_supports.add(active.tobytes())  # with weights, swaps could cycle
                state = improved_state
        return state, False

    def evaluate(self, effects: Array) -> IhtState:
        return IhtState(effects, self.likelihood.evaluate(self._compute_predictor(effects)))

    def compute_gradient(self, state: IhtState) -> Array:
        return self.columns.compute_dot_products(state.evaluation.residuals)

    def _compute_predictor(self, effects: Array) -> Array:
        column_indices = np.flatnonzero(effects.any(axis=0))
        return self.columns.take(column_indices).combine_columns(effects[:, column_indices])

    def _find_active_effects(self, effects: Array) -> Array:
        active = effects != 0
        active[:, : self.n_fixed] = True
        return active

    def _compute_magnitudes(self, scaled_effects: Array) -> Array:
        """Return the ranking criterion, in float32 so that duplicate columns tie."""
        return np.abs(scaled_effects[:, self.n_fixed :] * self.weights).astype(np.float32)

    def _find_steepest_inactive(self, state: IhtState, gradient: Array) -> Array:
        """Return a mask of the zero effect with the steepest gradient, if there is one."""
        magnitudes = self._compute_magnitudes(
            gradient / state.evaluation.scales * (state.effects == 0)
        )
        mask = np.zeros(gradient.shape, bool)
        trait, variant = np.unravel_index(magnitudes.argmax(), magnitudes.shape)
        mask[trait, self.n_fixed + variant] = magnitudes[trait, variant] > 0
        return mask

    def _compute_step_size(self, state: IhtState, direction: Array) -> float:
        """Return the optimal step along `direction` under the quadratic approximation."""
        evaluation, change = state.evaluation, self._compute_predictor(direction)
        curvature = np.sum((change * evaluation.weights) @ change.T * evaluation.precision)
        step_size = np.sum((direction * evaluation.scales) ** 2) / max(curvature, 1e-300)
        return step_size * self._compute_damping(step_size * change)

    def _compute_damping(self, change: Array) -> float:
        if self.likelihood.family.name == "linear":
            return 1.0
        return _MAX_PREDICTOR_STEP / max(np.abs(change).max(), _MAX_PREDICTOR_STEP)

    def _iter_proposals(self, state: IhtState, gradient: Array) -> Iterator[Array]:
        direction = gradient / state.evaluation.scales**2
        active = self._find_active_effects(state.effects)
        restricted_direction = direction * (active | self._find_steepest_inactive(state, gradient))
        step_size = self._compute_step_size(state, restricted_direction)
        # Correlated entering variants overshoot together, so also try the best one alone.
        for halvings in range(_MAX_HALVINGS):
            for step in (direction, restricted_direction)[: 1 if halvings else 2]:
                updated_effects = state.effects + step_size / 2**halvings * step
                yield updated_effects * self._apply_threshold(
                    self._compute_magnitudes(updated_effects * state.evaluation.scales)
                )

    def _take_step(self, state: IhtState, gradient: Array) -> IhtState:
        """Take one thresholded gradient step that does not lower the likelihood."""
        for effects in self._iter_proposals(state, gradient):
            if state.is_refitted and ((effects != 0) == (state.effects != 0)).all():
                break
            trial = self.evaluate(effects)
            if trial.evaluation.objective > state.evaluation.objective:
                return trial
        return state

    def _apply_threshold(self, magnitudes: Array) -> Array:
        """Return the mask of effects that survive hard thresholding."""
        order = np.argsort(-magnitudes.ravel(), kind="stable")
        if self.groups is None:
            order = order[: self.k]
        else:
            order, groups, ranking = self._rank_groups(magnitudes)
            order = order[np.isin(groups, ranking[: self.n_groups])]
        mask = np.ones((len(magnitudes), len(self.columns)), bool)
        mask[:, self.n_fixed :] = np.bincount(order, minlength=magnitudes.size).reshape(
            magnitudes.shape
        )
        return mask

    def _rank_groups(self, magnitudes: Array) -> tuple[Array, Array, Array]:
        """Return each group's `k` largest effects, their groups, and the groups ranked by norm."""
        assert self.groups is not None
        order = np.argsort(-magnitudes.ravel(), kind="stable")
        groups = self.groups[order % magnitudes.shape[1]]
        is_top_k = rank_within_keys(groups) < self.k
        order, groups = order[is_top_k], groups[is_top_k]
        names, codes = np.unique(groups, return_inverse=True)
        group_norms = np.bincount(codes, magnitudes.ravel()[order].astype(float) ** 2)
        return order, groups, names[np.argsort(-group_norms, kind="stable")]

    def find_top_groups(self, state: IhtState) -> list[int]:
        """Return the `2 * n_groups` top-ranked groups: those in the fit and as many candidates."""
        if self.groups is None:
            return []
        evaluation = state.evaluation
        curvature = evaluation.scales**2 * evaluation.weights.mean() * self.likelihood.n_samples
        updated_effects = state.effects + self.compute_gradient(state) / curvature
        return self._rank_groups(self._compute_magnitudes(updated_effects * evaluation.scales))[2][
            : 2 * self.n_groups
        ].tolist()

    def compute_information(
        self, evaluation: IhtEvaluation, active: Array, tolerance: float = 0.0
    ) -> Array:
        """Return the information matrix of the effects in the mask `active`, in row-major order."""
        traits, indices = np.nonzero(active)
        column_indices, indices = np.unique(indices, return_inverse=True)
        gram = _add_ridge(
            self.gram_cache.compute_gram(evaluation.weights, column_indices, tolerance)
        )
        return gram[np.ix_(indices, indices)] * evaluation.precision[np.ix_(traits, traits)]

    def refit(self, state: IhtState, active: Array) -> IhtState:
        """Maximize the likelihood over the effects in the mask `active`, by Fisher scoring."""
        column_indices = np.flatnonzero(active.any(axis=0))
        columns, gain, information = self.columns.take(column_indices), np.inf, np.empty(0)
        for _ in range(_MAX_NEWTON_STEPS):
            evaluation, step, previous_gain = state.evaluation, np.zeros(active.shape), gain
            gradient = columns.compute_dot_products(evaluation.residuals)[active[:, column_indices]]
            if information.size:  # reuse the information while convergence is fast
                step[active] = np.linalg.solve(information, gradient)
            if not information.size or step[active] @ gradient > 0.01 * previous_gain:
                information = self.compute_information(
                    evaluation, active, 0 if information.size else _WEIGHT_TOLERANCE
                )
                step[active] = np.linalg.solve(information, gradient)
            gain = float(step[active] @ gradient)
            if gain < _CONVERGENCE_TOLERANCE:
                return IhtState(state.effects, evaluation, True)
            if gain > 0.01:
                step *= self._compute_damping(columns.combine_columns(step[:, column_indices]))
            for halvings in range(_MAX_HALVINGS):
                effects = state.effects + step / 2**halvings
                trial = self.likelihood.evaluate(
                    columns.combine_columns(effects[:, column_indices])
                )
                if trial.objective > evaluation.objective:
                    break
            else:  # the remaining gain is below rounding error, or the fit is perfect
                return IhtState(
                    state.effects,
                    evaluation,
                    gain < 1e-3 or bool(evaluation.precision.max() > 1e10),
                )
            state = IhtState(effects, trial)
        return IhtState(state.effects, state.evaluation, gain < 1e-5)

    def find_unbounded_effects(self, state: IhtState) -> Array:
        """Return a mask of the variants whose effects diverge, as under separation."""
        mask = np.zeros(len(self.columns), bool)
        if not self.likelihood.family.has_dispersion:
            active = self._find_active_effects(state.effects)
            evaluation = self.refit(state, active).evaluation
            gram = self.gram_cache.compute_gram(
                np.ones(self.likelihood.n_samples), np.flatnonzero(active[0])
            )
            unweighted_variances = np.linalg.inv(_add_ridge(gram)).diagonal()
            variances = np.linalg.inv(self.compute_information(evaluation, active)).diagonal()
            mask[active[0]] = evaluation.is_separated | (
                variances > _MAX_VARIANCE_INFLATION * unweighted_variances
            )
        return mask[self.n_fixed :]

    def _compute_information_blocks(
        self, evaluation: IhtEvaluation, active: Array, candidate_mask: Array
    ) -> tuple[Array, ...]:
        """Return the active block, the active x candidate block, and the candidate diagonal."""
        if not self.is_exhaustive:
            full_information, is_active = (
                self.compute_information(evaluation, active | candidate_mask),
                active[active | candidate_mask],
            )
            return (
                full_information[is_active][:, is_active],
                full_information[is_active][:, ~is_active],
                full_information.diagonal()[~is_active],
            )
        (traits, indices), (candidate_traits, candidate_indices) = (
            np.nonzero(active),
            np.nonzero(candidate_mask),
        )
        order = np.argsort(~active.any(axis=0), kind="stable")  # the active columns first
        rank, precision = np.argsort(order), evaluation.precision
        products = self.columns.take(order).compute_weighted_products(
            evaluation.weights, int(rank[indices].max()) + 1
        )
        cross = (
            products[rank[candidate_indices]][:, rank[indices]].T
            * precision[np.ix_(traits, candidate_traits)]
        )
        candidate_diagonal = (
            self.columns.compute_weighted_squares(evaluation.weights)[candidate_indices]
            * precision.diagonal()[candidate_traits]
        )
        return self.compute_information(evaluation, active), cross, candidate_diagonal

    def _try_swap(self, state: IhtState, gradient: Array) -> IhtState | None:
        """Swap an active variant for an inactive one, if the quadratic model and a refit both gain.

        Thresholding alone cannot replace a variant with a correlated one that fits better.
        """
        active = self._find_active_effects(state.effects)
        candidate_mask = (
            ~active if self.is_exhaustive else self._find_steepest_inactive(state, gradient)
        )
        if (
            self.groups is not None
            or not candidate_mask.any()
            or not active[:, self.n_fixed :].any()
        ):
            return None
        active_information, cross, candidate_diagonal = self._compute_information_blocks(
            state.evaluation, active, candidate_mask
        )
        inverse = np.linalg.inv(active_information)
        # One row per effect that may leave, and one column per effect that may enter.
        coefficients = inverse @ cross
        partial_information = np.maximum(
            candidate_diagonal - (cross * coefficients).sum(axis=0), 1e-6 * candidate_diagonal
        )
        entering_effects = gradient[candidate_mask] / partial_information
        gains = entering_effects * gradient[candidate_mask] / 2
        adjusted_effects = state.effects[active][:, None] - coefficients * entering_effects
        costs = (
            adjusted_effects**2
            / (inverse.diagonal()[:, None] + coefficients**2 / partial_information)
            / 2
        )
        squared_weights = np.r_[np.ones(self.n_fixed), self.weights**2] * np.ones(active.shape)
        ratios = squared_weights[active][:, None] / squared_weights[candidate_mask]
        net_gains = (gains - ratios * costs).astype(np.float32)
        net_gains[np.nonzero(active)[1] < self.n_fixed] = 0
        pair = leaving_index, entering_index = np.unravel_index(net_gains.argmax(), net_gains.shape)
        if net_gains[pair] < _MIN_SWAP_GAIN:
            return None
        effects, dropped_index = state.effects.copy(), np.flatnonzero(active)[leaving_index]
        effects.flat[dropped_index], active.flat[dropped_index] = 0, False
        active.flat[np.flatnonzero(candidate_mask)[entering_index]] = True
        trial = self.refit(self.evaluate(effects), active)
        # An entering variant with a larger weight may gain less than the leaving one loses.
        required_gain = (ratios[pair] - 1) * costs[pair] + _MIN_SWAP_GAIN
        gain = trial.evaluation.objective - state.evaluation.objective
        return trial if trial.is_refitted and gain > required_gain else None


def _add_ridge(gram: Array) -> Array:
    return gram + _RIDGE * gram.diagonal().max() * np.eye(len(gram))
