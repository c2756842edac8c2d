"""Fit the regularization path on a working set of candidates, while workers screen the rest."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskgen.batching import iter_slices
from daskgen.dataset.genotypes import make_genotype_source
from daskgen.engine.resources import get_local_workers
from daskgen.engine.threaded_linalg import map_threaded
from daskgen.errors import DaskgenError
from daskgen.kernels.sparse import pad_rows
from daskgen.models.glm.score import NullFit
from daskgen.set_tests.collapsing import BATCH_SETS
from daskgen.set_tests.columns import SetColumns
from daskgen.set_tests.null_model import (
    estimate_null_bytes,
    get_diagonals,
    is_collinear,
    normalize_weights,
    scale_covariances,
)
from daskgen.set_tests.scan import SetScan
from daskgen.stats import penalized_reml as paths
from daskgen.stats.low_rank import LowRankFactors
from daskgen.stats.penalized_reml import NULL_SOLUTION, PathSolution, PenalizedReml, Penalty
from daskgen.typing import Array

_MIN_PENALTY_RATIO = 1e-3  # relative to the largest penalty
_MAX_PATH_COLUMNS = 20_000
_MEMORY_HINT = "lower max_sets or max_maf, or raise collapse_mac"
_SAMPLE_BLOCK_SIZE = 2048  # sized to stay in cache
_COARSE_BOUND_RANK = 128  # axes of the active sets that the coarse bound treats individually


@dataclass(frozen=True)
class SelectionPath:
    working_sets: Array  # the set index of each component
    strengths: Array
    states: list[PathSolution]
    refits: list[PathSolution]
    bic: Array

    @property
    def best_index(self) -> int:
        return int(self.bic.argmin())


class PathSearch:
    """Searches the regularization path. `fit` must have residuals of unit variance."""

    def __init__(self, scan: SetScan, fit: NullFit) -> None:
        self._scan, self._fit = scan, fit
        self._df = len(fit.residuals) - len(fit.columns)
        self._n_columns, self._working_sets = np.zeros(len(scan.sets), int), np.empty(0, int)

    def run(self, penalty_template: Penalty, n_penalties: int, max_sets: int) -> SelectionPath:
        gain_curves, df = self._compute_null_gains(), self._df
        if not (is_usable := self._n_columns > 0).any():
            raise DaskgenError(
                "No set has a variant that passes the masks and varies once covariates are fitted. "
                "Raise max_maf or max_missing."
            )
        sizes = paths.build_entry_grid(df)
        entry_penalties = (
            gain_curves / (df * sizes ** (2 if penalty_template.kind == "ridge" else 1))
        ).max(axis=1)
        max_strength = max(entry_penalties.max(), 1e-6)
        while (
            paths.compute_net_gains(
                gain_curves, replace(penalty_template, strength=max_strength), df
            ).max()
            > 0
        ):
            max_strength *= 1.05
        strengths = max_strength * np.geomspace(1, _MIN_PENALTY_RATIO, n_penalties)
        penalties = [replace(penalty_template, strength=strength) for strength in strengths]
        usable_sets = np.flatnonzero(is_usable)
        initial_sets = usable_sets[
            np.argsort(-entry_penalties[usable_sets], kind="stable")[: 3 * max_sets]
        ]
        model, states = self._extend_working_set(initial_sets, None), list[PathSolution]()
        costs = np.array(
            [-paths.compute_net_gains(np.zeros(1), penalty, df) for penalty in penalties]
        )
        while new_states := list(
            model.iter_path(penalties[len(states) :], max_sets, (states or [NULL_SOLUTION])[-1])
        ):
            new_costs, outside_sets = (
                costs[len(states) :][: len(new_states)],
                np.setdiff1d(usable_sets, self._working_sets),
            )
            violating_sets, n_valid = self._find_violating_sets(
                outside_sets, model, new_states, new_costs, max_sets
            )
            states += new_states[:n_valid]
            if len(violating_sets) == 0:
                break
            model = self._extend_working_set(violating_sets, model)
        refits_by_support = {
            active: model.refit(p) for active, p in {p.active: p for p in states}.items()
        }
        refits, cost = (
            [refits_by_support[state.active] for state in states],
            np.log(df * len(usable_sets)),
        )
        bic = np.array([cost * len(p.active) - 2 * p.log_likelihood for p in refits])
        return SelectionPath(
            self._working_sets, strengths[: len(states)], states, refits, bic - bic[0]
        )

    def _compute_null_gains(self) -> Array:
        """Return the gains under the null model (sets x trial sizes); record the column counts."""
        results = np.zeros((len(self._scan.sets), 1 + len(paths.build_entry_grid(self._df))))
        gains = _GainBounds(self._fit, [self._fit.residuals], self._fit.basis[:, :0], np.ones(1))
        self._scan.map_into(results, gains.compute_sizes_and_gains, "Sets", gains.task_bytes)
        self._n_columns = results[:, 0].astype(int)
        return results[:, 1:]

    def _screen_sets(
        self,
        outside_sets: Array,
        model: PenalizedReml,
        states: Sequence[PathSolution],
        costs: Array,
        min_screened: int,
    ) -> tuple[Array, Array]:
        """Return the sets that neither gain bound excludes, and a mask of sets x states."""
        candidate_mask = np.ones((len(outside_sets), len(states)), bool)
        residuals = [model.compute_residuals(state) for state in states]
        for n_axes in (_COARSE_BOUND_RANK, _MAX_PATH_COLUMNS):
            if len(outside_sets) <= min_screened:
                break
            gains = _GainBounds(self._fit, residuals, *model.bound_inverse(states, n_axes))
            check = partial(gains.can_exceed_costs, costs=costs)
            self._scan.take(outside_sets).map_into(
                candidate_mask, check, "Checking", gains.task_bytes
            )
            outside_sets, candidate_mask = (
                outside_sets[candidate_mask.any(axis=1)],
                candidate_mask[candidate_mask.any(axis=1)],
            )
        order = np.argsort(candidate_mask.argmax(axis=1), kind="stable")
        return outside_sets[order], candidate_mask[order]

    def _find_violating_sets(
        self,
        outside_sets: Array,
        model: PenalizedReml,
        states: Sequence[PathSolution],
        costs: Array,
        max_sets: int,
    ) -> tuple[Array, int]:
        """Return up to `max_sets` outside sets that would enter, and the number of valid states."""
        outside_sets, candidate_mask = self._screen_sets(
            outside_sets, model, states, costs, max_sets
        )
        is_violating, n_valid = np.zeros(len(outside_sets), bool), len(states)
        for batch in iter_slices(len(outside_sets), max_sets):
            if is_violating.sum() >= max_sets:
                return outside_sets[is_violating][:max_sets], min(
                    n_valid, int(candidate_mask[batch.start].argmax())
                )
            trial_model = self._build_model(outside_sets[batch], model)
            for index, state in enumerate(states):
                if len(
                    candidates := np.flatnonzero(
                        candidate_mask[batch, index] & ~is_violating[batch]
                    )
                ):
                    curves = trial_model.compute_gain_curves(
                        state, (len(model.factors) + candidates).tolist()
                    )
                    if len(entering_sets := candidates[(curves > costs[index]).any(axis=1)]):
                        is_violating[batch.start + entering_sets], n_valid = (
                            True,
                            min(n_valid, index),
                        )
        return outside_sets[is_violating][:max_sets], n_valid

    def _extend_working_set(
        self, new_sets: Array, previous_model: PenalizedReml | None
    ) -> PenalizedReml:
        """Add `new_sets` to the working set, and return its model."""
        if self._n_columns[np.r_[self._working_sets, new_sets]].sum() > _MAX_PATH_COLUMNS:
            raise DaskgenError(
                f"{self._describe_path(new_sets)} exceeds the limit of {_MAX_PATH_COLUMNS:,} "
                f"variants: {_MEMORY_HINT}."
            )
        model, self._working_sets = (
            self._build_model(new_sets, previous_model),
            np.r_[self._working_sets, new_sets],
        )
        return model

    def _describe_path(self, new_sets: Array) -> str:
        sizes = self._n_columns[np.r_[self._working_sets, new_sets]]
        return f"A path over {len(sizes):,} sets of {sizes.sum():,} variants"

    def _build_model(self, new_sets: Array, previous_model: PenalizedReml | None) -> PenalizedReml:
        """Return the model of the working set, which `previous_model` holds, plus `new_sets`."""
        n_columns = int(self._n_columns[np.r_[self._working_sets, new_sets]].sum())
        required_bytes = 8 * n_columns * (3 * self._df + n_columns)
        scan = self._scan.take(new_sets)
        workers = scan.workers.reserve_client_memory(
            required_bytes, self._describe_path(new_sets), _MEMORY_HINT
        )
        set_factors, reserved_bytes = (
            np.empty(len(new_sets), object),
            24 * self._df * self._n_columns[new_sets].max(),
        )
        compute_factors = partial(_compute_kernel_factors, basis=self._fit.basis)
        if workers.client is not None and make_genotype_source(scan.ds, scan.field).is_streaming:
            # The client needs the factors, which are far larger than their genotypes, so compute
            # them there if possible.
            client_workers = replace(get_local_workers(), memory=workers.client_memory)
            with suppress(DaskgenError):  # insufficient client memory: use the workers
                replace(scan, workers=client_workers).map_into(
                    set_factors, compute_factors, "Reading", int(reserved_bytes)
                )
        if any(factor is None for factor in set_factors):
            scan.map_into(set_factors, compute_factors, "Reading", int(reserved_bytes))
        previous_factors = None if previous_model is None else previous_model.factors
        parallel_map = partial(map_threaded, n_values=n_columns * self._df)
        return PenalizedReml(
            LowRankFactors(
                self._fit.residuals, set_factors.tolist(), previous_factors, parallel_map
            ),
            self._df,
        )


class _GainBounds:
    """Each set's log-likelihood gains at several path states, or upper bounds on them.

    A state has residuals and a noise variance, which with `absorbing` bounds its inverse
    covariance. Underestimating the information can only raise a gain.
    """

    def __init__(
        self, fit: NullFit, residuals: Sequence[Array], absorbing: Array, noise: Array
    ) -> None:
        self._weights, self._noise, self._n_fitted = fit.weights, noise, len(fit.columns)
        self._vectors = pad_rows(np.vstack([fit.basis.T, *residuals]).T)
        # float32 with a margin suffices for a bound, unless almost no information remains.
        is_coarse = np.einsum("ij,ij->j", absorbing, absorbing).max(initial=0) < 0.999
        self._dtype: type = np.float32 if is_coarse else np.float64
        self._margin = 1 + 1e-5 * is_coarse
        self._absorbing, n_vectors = absorbing, absorbing.shape[1] + self._vectors.shape[1]
        self.task_bytes = estimate_null_bytes(len(absorbing), n_vectors) + 2_000 * BATCH_SETS * len(
            noise
        )

    def _compute_gain_curves(self, columns: SetColumns) -> tuple[Array, Array]:
        """Return whether each set varies, and its gains, with its kernel's trace scaled to df."""
        products, gram = columns.compute_products_and_gram(self._vectors, self._weights)
        covariate_products, scores = np.split(products, [self._n_fitted], axis=2)
        residual_squares, df = (
            get_diagonals(gram) - np.vecdot(covariate_products, covariate_products),
            columns.n_samples - self._n_fitted,
        )
        weights = normalize_weights(
            columns.weights * ~is_collinear(residual_squares, get_diagonals(gram))
        )
        traces = np.vecdot(weights**2, residual_squares)
        weights *= np.sqrt(df / np.where(traces > 0, traces, 1))[:, None]
        scores, gram = (
            scores.mT[:, : len(self._noise)] * weights[:, None],
            gram - covariate_products @ covariate_products.mT,
        )
        if self._absorbing.size:
            absorbed = columns.multiply(self._absorbing, self._dtype) * self._margin
            gram -= absorbed @ absorbed.mT
        return traces > 0, paths.compute_gains(
            scale_covariances(gram, weights), scores, self._noise, df
        )

    def compute_sizes_and_gains(self, columns: SetColumns) -> Array:
        has_variance, curves = self._compute_gain_curves(columns)
        return np.column_stack([columns.size * has_variance, curves[:, 0]])

    def can_exceed_costs(self, columns: SetColumns, costs: Array) -> Array:
        """Return whether a gain bound exceeds `costs`, as sets x states."""
        return (self._compute_gain_curves(columns)[1] - costs).max(axis=2) > 0


def _compute_kernel_factors(columns: SetColumns, basis: Array) -> Array:
    """Return, per set, a minimal-rank factor of its scaled, covariate-adjusted kernel."""
    out = np.empty(len(columns), object)
    for index, set_columns in enumerate(columns):
        rows = set_columns.to_dense()
        covariate_products = rows @ basis
        for samples in iter_slices(len(basis), _SAMPLE_BLOCK_SIZE):
            rows[:, samples] -= covariate_products @ basis[samples].T
        gram = rows @ rows.T
        total_squares = gram.diagonal() + np.vecdot(covariate_products, covariate_products)
        weights = normalize_weights(
            set_columns.weights * ~is_collinear(gram.diagonal(), total_squares)
        )
        values, vectors = np.linalg.eigh(gram * weights * weights.T)
        scale = np.sqrt((len(basis) - basis.shape[1]) / values.sum())
        out[index] = scale * vectors[:, values > 1e-10 * values[-1]].T * weights @ rows
    return out
