"""Maximization of variance-component likelihoods by scoring, MM or EM, for many fits at once."""

from collections.abc import Callable
from dataclasses import fields

import numpy as np

from daskgen.stats.reml.likelihood import RemlState, VarianceLikelihood, build_symmetric_basis
from daskgen.typing import Array

ALGORITHMS = ("fisher", "average", "mm", "em")
RESIDUAL_FLOOR = 1e-6  # of a trait's variance
_SCORING_TOLERANCE, _MONOTONE_TOLERANCE = 1e-10, 1e-9  # log likelihood gain at convergence
_ROUNDING_TOLERANCE = 1e-4  # a step with a smaller predicted gain may fail through rounding alone
_MAX_SCORING_ITERATIONS, _MAX_MONOTONE_ITERATIONS, _MAX_HALVINGS = 200, 100, 20
_N_SECANTS = 3
Z_95 = 1.959964
_FIRST_NEWTON_ITERATION = 12  # scoring converges slowly on a flat likelihood


def maximize_variance_likelihood(
    model: VarianceLikelihood, sigma: Array, algorithm: str
) -> tuple[Array, Array, Array]:
    """Return the estimates, iteration counts and convergence flags, starting from `sigma`."""
    if algorithm in ("fisher", "average"):
        return _run_scoring(model, sigma.copy(), "expected" if algorithm == "fisher" else "average")
    sigma, n_updates = run_accelerated_updates(model, sigma.copy(), algorithm)
    # These updates never reach a boundary, and stall near one. Scoring confirms or finishes them.
    sigma, n_steps, converged = _run_scoring(model, sigma, "average")
    return sigma, n_updates + n_steps, converged


def _build_lower_bounds(sigma: Array) -> Array:
    return np.r_[np.zeros(sigma.shape[1] - 1), RESIDUAL_FLOOR][:, None]


def _map_eigenvalues(matrices: Array, function: Callable[[Array], Array]) -> Array:
    values, eigenvectors = np.linalg.eigh(matrices)
    return (eigenvectors * function(values)[..., None, :]) @ eigenvectors.mT


def _project_feasible(sigma: Array) -> Array:
    return _map_eigenvalues(sigma, lambda values: np.maximum(values, _build_lower_bounds(sigma)))


def _compute_matrix_sqrt(matrices: Array) -> Array:
    return _map_eigenvalues(matrices, lambda values: np.sqrt(values.clip(0)))


class ConeFace:
    """Each Sigma_i in its eigenbasis, and the axes along which its variance is at the lower bound.

    The search is Bertsekas's (1982) projected Newton method, on the semidefinite cone.
    """

    def __init__(self, sigma: Array, gradient: Array, information: Array) -> None:
        n_fits, m, d, _ = sigma.shape
        self._rows, self._columns = np.tril_indices(d)
        # Within a null space, the gradient determines the axes.
        perturbation = 1e-9 * gradient / (np.abs(gradient).max(axis=(2, 3), keepdims=True) + 1e-300)
        eigenvectors = np.linalg.eigh(sigma + perturbation)[1]
        self.directions = (
            eigenvectors[:, :, None] @ build_symmetric_basis(d) @ eigenvectors.mT[:, :, None]
        )
        self._information = self._rotate_information(information)
        self.score = np.einsum("fipab,fiab->fip", self.directions, gradient)
        self._is_diagonal = self._rows == self._columns
        self._slack = (
            ((sigma @ eigenvectors) * eigenvectors).sum(axis=2) - _build_lower_bounds(sigma)
        ).clip(0)
        self._diagonal_gradient = self.score[..., self._is_diagonal]
        curvature = np.einsum("fqq->fq", self._information).reshape(n_fits, m, -1)
        self.is_at_bound = (
            self._slack * curvature[..., self._is_diagonal] + self._diagonal_gradient < 0
        )

    def _rotate_information(self, information: Array) -> Array:
        jacobian = self.directions[..., self._rows, self._columns]
        blocks = information.reshape(jacobian.shape[:3] + jacobian.shape[1:3]).swapaxes(2, 3)
        blocks = jacobian[:, :, None] @ blocks @ jacobian.mT[:, None]
        return blocks.swapaxes(2, 3).reshape(information.shape)

    def compute_step(self, observed_information: Array | None = None) -> Array:
        """Return the step in the eigenbasis: to the bound if constrained, else the Newton step."""
        rows, columns, is_at_bound = self._rows, self._columns, self.is_at_bound
        is_free = ~(is_at_bound[..., rows] & is_at_bound[..., columns]).reshape(
            len(is_at_bound), -1
        )
        # Rotating a free axis toward a constrained one moves variance there, against the gradient.
        multipliers, slack = -2 * self._diagonal_gradient * is_at_bound, self._slack + 1e-12
        curvature = (
            multipliers[..., rows] / slack[..., columns]
            + multipliers[..., columns] / slack[..., rows]
        )
        system = (
            self._information
            if observed_information is None
            else self._rotate_information(observed_information)
        )
        system = system * (is_free[:, :, None] & is_free[:, None])
        diagonal = np.einsum("fqq->fq", system)
        diagonal += np.where(
            is_free, curvature.reshape(is_free.shape) + 1e-10 * diagonal + 1e-12, 1
        )
        if observed_information is not None:  # the observed information may be indefinite
            diagonal_sqrt = np.sqrt(np.abs(diagonal))
            scales = diagonal_sqrt[:, :, None] * diagonal_sqrt[:, None]
            system = scales * _map_eigenvalues(system / scales, lambda values: abs(values) + 1e-10)
        score = self.score.reshape(is_free.shape) * is_free
        step = np.linalg.solve(system, score[..., None]).reshape(self.score.shape)
        step[..., self._is_diagonal] -= self._slack * is_at_bound
        return step

    def to_matrices(self, step: Array) -> Array:
        return np.einsum("fip,fipab->fiab", step, self.directions)


def _replace_rows(state: RemlState, rows: Array, source: RemlState, source_rows: Array) -> None:
    for name in (field.name for field in fields(RemlState)):
        if getattr(state, name).size:
            getattr(state, name)[rows] = getattr(source, name)[source_rows]


def _run_scoring(
    model: VarianceLikelihood, sigma: Array, information_type: str
) -> tuple[Array, Array, Array]:
    active, information_types = np.arange(len(sigma)), [information_type]
    state = model.evaluate(sigma, active, information_types)
    n_iterations, converged = np.zeros(len(active), int), np.zeros(len(active), bool)
    for iteration in range(_MAX_SCORING_ITERATIONS):
        if iteration == _FIRST_NEWTON_ITERATION:
            information_types = ["average", "expected"]
            state = model.evaluate(sigma, np.arange(len(sigma)), information_types)
        face = ConeFace(
            sigma[active], state.gradient[active], getattr(state, information_type)[active]
        )
        step = face.compute_step(state.observed[active] if len(information_types) > 1 else None)
        gain, step = (step * face.score).sum(axis=(1, 2)), face.to_matrices(step)
        is_done = gain < _SCORING_TOLERANCE
        converged[active[is_done]] = True
        sigma[active[is_done]] = _project_feasible(sigma[active[is_done]] + step[is_done])
        pending = np.flatnonzero(~is_done)
        for halving in range(_MAX_HALVINGS):
            if not len(pending):
                break
            fits, step_length = active[pending], 0.5**halving
            proposal = _project_feasible(sigma[fits] + step_length * step[pending])
            trial = model.evaluate(proposal, fits, information_types)
            improvement = trial.log_likelihood - state.log_likelihood[fits]
            is_better = improvement > 0.05 * step_length * gain[pending]
            sigma[fits[is_better]] = proposal[is_better]
            _replace_rows(state, fits[is_better], trial, is_better)
            pending = pending[~is_better]
            is_stalled = step_length * gain[pending] < 10 * _SCORING_TOLERANCE
            converged[active[pending[is_stalled]]] = gain[pending[is_stalled]] < _ROUNDING_TOLERANCE
            is_done[pending[is_stalled]] = True
            pending = pending[~is_stalled]
        converged[active[pending]], is_done[pending] = gain[pending] < _ROUNDING_TOLERANCE, True
        n_iterations[active] += 1
        if not len(active := active[~is_done]):
            break
    return sigma, n_iterations, converged


def compute_profile_likelihood(
    model: VarianceLikelihood, h2: Array, fits: Array, df: int
) -> tuple[Array, ...]:
    """Return one trait's optimal total variance, log likelihood and gradient at `h2`."""
    proportions = np.c_[h2, 1 - h2]
    state = model.evaluate(proportions[:, :, None, None], fits)
    quadratic, trace = state.quadratic[:, :, 0, 0], state.trace[:, :, 0, 0]
    total = (proportions * quadratic).sum(axis=1) / df
    log_likelihood = state.log_likelihood + df / 2 * (total - 1 - np.log(total))
    return total, log_likelihood, (quadratic / total[:, None] - trace) @ [0.5, -0.5]


def compute_h2_interval(
    model: VarianceLikelihood, sigma: Array, max_log_likelihood: Array, df: int
) -> Array:
    """Return the 95% likelihood-ratio interval of h2 (fits x 2), for one trait and one matrix.

    Uses bracketed Newton steps on the statistic's square root, which is nearly linear.
    """
    fits = np.arange(len(sigma)).repeat(2)
    inner = (sigma[:, 0] / sigma.sum(axis=1)).ravel()[fits]
    outer = np.tile([0, 1 - RESIDUAL_FLOOR], len(sigma))
    # A quadrature of the likelihood can rise again far from its maximum, so test the midpoint
    # first.
    midpoint = (inner + outer) / 2
    is_rejected = (
        2 * (max_log_likelihood[fits] - compute_profile_likelihood(model, midpoint, fits, df)[1])
        > Z_95**2
    )
    h2, active = np.where(is_rejected, midpoint, outer), np.arange(len(fits))
    for _ in range(_MAX_SCORING_ITERATIONS):
        _, log_likelihood, gradient = compute_profile_likelihood(
            model, h2[active], fits[active], df
        )
        sqrt_statistic, previous_h2 = (
            np.sqrt(2 * (max_log_likelihood[fits[active]] - log_likelihood).clip(0)),
            h2[active],
        )
        is_accepted = sqrt_statistic < Z_95
        inner[active[is_accepted]], outer[active[~is_accepted]] = (
            previous_h2[is_accepted],
            previous_h2[~is_accepted],
        )
        newton_h2 = previous_h2 + (sqrt_statistic - Z_95) * sqrt_statistic / np.where(
            gradient == 0, np.nan, gradient
        )
        is_bracketed = (newton_h2 - inner[active]) * (newton_h2 - outer[active]) < 0
        h2[active] = np.where(is_bracketed, newton_h2, (inner[active] + outer[active]) / 2)
        is_done = (abs(sqrt_statistic - Z_95) < 1e-3) & is_bracketed
        if not len(active := active[~is_done & (abs(outer[active] - inner[active]) > 1e-7)]):
            break
    return h2.reshape(-1, 2)


def _apply_mm_update(model: VarianceLikelihood, sigma: Array, state: RemlState) -> Array:
    """Solve S M S = Sigma A Sigma for S (Zhou, Hu, Zhou and Lange, 2019)."""
    root = _compute_matrix_sqrt(state.trace) + 1e-12 * np.eye(sigma.shape[2])
    inverse = np.linalg.inv(root)
    return inverse @ _compute_matrix_sqrt(root @ sigma @ state.quadratic @ sigma @ root) @ inverse


def _apply_em_update(model: VarianceLikelihood, sigma: Array, state: RemlState) -> Array:
    return sigma + 2 * sigma @ state.gradient @ sigma / model.ranks[:, None, None]


def run_accelerated_updates(
    model: VarianceLikelihood, sigma: Array, algorithm: str
) -> tuple[Array, Array]:
    """Take quasi-Newton steps (Zhou, Alexander and Lange, 2011) on each sqrt(Sigma_i)."""
    active, update = (
        np.arange(len(sigma)),
        _apply_mm_update if algorithm == "mm" else _apply_em_update,
    )
    state, n_iterations = model.evaluate(sigma, active), np.zeros(len(active), int)
    secants = np.zeros((len(sigma), 2, min(_N_SECANTS, sigma[0].size), sigma[0].size))
    for iteration in range(_MAX_MONOTONE_ITERATIONS):
        first_update = _project_feasible(update(model, sigma[active], state))
        second_update = _project_feasible(
            update(model, first_update, model.evaluate(first_update, active))
        )
        roots = _compute_matrix_sqrt(
            np.stack([sigma[active], first_update, second_update], axis=1)
        ).reshape(len(active), 3, -1)
        secants[active, :, iteration % secants.shape[2]] = differences = np.diff(roots, axis=1)
        u, v = secants[active, 0], secants[active, 1]
        weights = np.linalg.pinv(u @ (u - v).mT, 1e-13) @ (u @ differences[:, 0, :, None])
        extrapolated = (roots[:, 1] + (weights.mT @ v)[:, 0]).reshape(second_update.shape)
        extrapolated = _project_feasible(extrapolated @ extrapolated.mT)
        previous_log_likelihood, state, trial = (
            state.log_likelihood,
            model.evaluate(second_update, active),
            model.evaluate(extrapolated, active),
        )
        is_better = trial.log_likelihood > state.log_likelihood
        _replace_rows(state, is_better, trial, is_better)
        sigma[active] = np.where(is_better[:, None, None, None], extrapolated, second_update)
        n_iterations[active] += 1
        is_improving = state.log_likelihood - previous_log_likelihood >= _MONOTONE_TOLERANCE
        state = RemlState(*(a[is_improving] if a.size else a for a in vars(state).values()))
        if not len(active := active[is_improving]):
            break
    return sigma, n_iterations
