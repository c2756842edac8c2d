"""Variable elimination: sum a product of tensors over all its variables, without underflow.

One plan serves many *lanes*, which select among the values of some tensors, and many *cases*, the
values of the one variable that is not summed. Work common to all lanes is done once. A sum that
exceeds the memory limit is computed in slices, by conditioning on one variable at a time.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from daskgen.batching import ceil_div
from daskgen.kernels import elimination as kernels
from daskgen.stats.elimination_order import CASES, Contraction, Scope, find_cheapest_contractions
from daskgen.typing import Array

MAX_COST = 1e12  # multiplications, each for a whole chunk of lanes: about half an hour
_MAX_SLICES, _MAX_SLICED_COST = 4096, 3e10  # beyond these, ask for more memory
_TENSORS_PER_SCALING = 12  # so entries from 1e-12 up cannot underflow
_MIN_VECTORIZED_LANES = 4  # fewer lanes are faster one at a time


class TensorFactor(NamedTuple):
    """A tensor. Row `selection_row` of the selections, if set, indexes its first axis by lane."""

    scope: Scope
    values: Array
    selection_row: int = -1


class PlanTooLargeError(Exception):
    """The plan exceeds the memory limit with `n_bytes`, or the cost limit if that is None."""

    def __init__(self, n_bytes: int | None) -> None:
        super().__init__(n_bytes)
        self.n_bytes = n_bytes


@dataclass(frozen=True, repr=False)
class _EliminationPlan:
    """Offsets count values; for tensors with lanes, the values of one lane."""

    shared_steps: Array
    lane_steps: Array
    dims: Array
    loads: Array  # offset and size of each factor with lanes
    shared_size: int
    lane_size: int
    max_tensor_size: int
    cost: float
    slice_variable: int  # the variable that indexes the most tensor entries

    def estimate_bytes(self, width: int) -> int:
        return 8 * self.shared_size + 32 * self.max_tensor_size + 8 * width * self.lane_size


def compute_log_sum(
    factors: Sequence[TensorFactor],
    sizes: Sequence[int],
    selections: Array,
    stage_assignments: tuple[tuple[int, ...], ...],
    memory: int,
    n_slices: int = 1,
) -> Array:
    """Return the log sums as lanes x cases.

    `sizes` starts with the size of `CASES`, and `selections` is rows x lanes. Each of
    `stage_assignments` gives every variable a stage, which suggests an elimination order.
    `n_slices` is the number of sums like this one to compute.
    """
    n_lanes = selections.shape[1]
    scopes = tuple(tuple(v for v in f.scope if sizes[v] > 1 or v == CASES) for f in factors)
    has_lanes = tuple(factor.selection_row >= 0 for factor in factors)
    n_chunks = ceil_div(n_lanes, kernels.WIDTH)
    # Rounded to a power of 16, so that batches of about one size share a plan.
    n_repeats = 16 ** ((n_chunks * n_slices).bit_length() // 4)
    plan = _build_plan(scopes, has_lanes, tuple(sizes), stage_assignments, n_repeats)
    limit = MAX_COST if n_slices == 1 else _MAX_SLICED_COST
    if plan is None or (cost := plan.cost * n_chunks * n_slices) > limit:
        raise PlanTooLargeError(None)
    if plan.estimate_bytes(1) <= memory:
        return _execute_plan(plan, factors, sizes[CASES], selections, memory)

    variable = plan.slice_variable
    count = sizes[variable]
    if count == 1 or count * n_slices > _MAX_SLICES or cost > _MAX_SLICED_COST:
        raise PlanTooLargeError(plan.estimate_bytes(1))
    sliced_sizes = [*sizes[:variable], 1, *sizes[variable + 1 :]]
    slices = (
        [_slice_factor(factor, variable, value) for factor in factors] for value in range(count)
    )
    try:
        log_sums = [
            compute_log_sum(
                slice_factors, sliced_sizes, selections, stage_assignments, memory, n_slices * count
            )
            for slice_factors in slices
        ]
    except PlanTooLargeError:
        raise PlanTooLargeError(plan.estimate_bytes(1)) from None
    return np.hstack(log_sums) if variable == CASES else np.logaddexp.reduce(log_sums)


def _slice_factor(factor: TensorFactor, variable: int, value: int) -> TensorFactor:
    if variable not in factor.scope:
        return factor
    axis = factor.scope.index(variable) - len(factor.scope)
    return factor._replace(values=factor.values.take([value], axis))


def _execute_plan(
    plan: _EliminationPlan,
    factors: Sequence[TensorFactor],
    n_cases: int,
    selections: Array,
    memory: int,
) -> Array:
    n_lanes = selections.shape[1]
    is_vectorized = (
        n_lanes >= _MIN_VECTORIZED_LANES and plan.estimate_bytes(kernels.WIDTH) <= memory
    )
    width = kernels.WIDTH if is_vectorized else 1

    start = ceil_div(plan.shared_size, 8) * 8
    buffer = np.empty(start + width * plan.lane_size + 8)
    work = buffer[-buffer.ctypes.data // 8 % 8 :]  # starts on a cache line
    shared_values = [factor.values.ravel() for factor in factors if factor.selection_row < 0]
    values = np.concatenate([*shared_values, np.ones(1 + n_cases)])
    work[: len(values)] = values
    offsets, maxima = np.empty((4, plan.max_tensor_size), np.uint64), np.empty(width)
    scales = np.zeros((n_cases, 1))
    kernels.run_steps(plan.shared_steps, plan.dims, work, offsets, maxima, scales)
    if len(plan.lane_steps) == 0:
        with np.errstate(divide="ignore"):
            log_sums = np.log(work[plan.shared_steps[-1, kernels.OUT] :][:n_cases])
        return np.tile(log_sums + scales[:, 0], (n_lanes, 1))

    steps = plan.lane_steps.copy()
    steps[:, : kernels.RIGHT] = start + width * steps[:, : kernels.RIGHT]
    right_has_lanes = steps[:, kernels.RIGHT_HAS_LANES] > 0
    steps[right_has_lanes, kernels.RIGHT] = start + width * steps[right_has_lanes, kernels.RIGHT]
    lane_factors = [factor for factor in factors if factor.selection_row >= 0]
    table_offsets = np.cumsum([0, *(factor.values.size for factor in lane_factors[:-1])])
    load_offsets, rows = (
        start + width * plan.loads[:, 0],
        [factor.selection_row for factor in lane_factors],
    )
    loads = np.column_stack([load_offsets, plan.loads[:, 1], table_offsets, rows])
    tables = np.concatenate([factor.values.ravel() for factor in lane_factors], dtype=np.float64)
    out = np.zeros((ceil_div(n_lanes, width), n_cases, width))
    padded_selections = np.zeros((len(selections), len(out) * width), np.int32)
    padded_selections[:, :n_lanes] = selections
    kernels.eliminate_variables(
        steps, plan.dims, loads, tables, padded_selections, work, offsets, maxima, out
    )
    return (out + scales).transpose(0, 2, 1).reshape(-1, n_cases)[:n_lanes]


@lru_cache(maxsize=2048)
def _build_plan(
    scopes: tuple[Scope, ...],
    has_lanes: tuple[bool, ...],
    sizes: tuple[int, ...],
    stage_assignments: tuple[tuple[int, ...], ...],
    n_repeats: int,
) -> _EliminationPlan | None:
    scopes, has_lanes = (*scopes, (), (CASES,)), (*has_lanes, False, False)
    steps, cost = find_cheapest_contractions(
        scopes, has_lanes, sizes, stage_assignments, n_repeats, MAX_COST
    )
    return _allocate_tensors(list(scopes), list(has_lanes), sizes, steps, cost) if steps else None


def _allocate_tensors(
    scopes: list[Scope],
    lane_flags: list[bool],
    sizes: Sequence[int],
    steps: Sequence[Contraction],
    cost: float,
) -> _EliminationPlan:
    """Assign each tensor an offset, reusing the memory of consumed tensors."""
    ends, free_lists = [0, 0], dict[tuple[bool, int], list[int]]()

    def compute_size(scope: Scope) -> int:
        return prod(map(sizes.__getitem__, scope))

    def allocate_tensor(has_lanes: bool, count: int) -> int:
        if free_lists.get((has_lanes, count)):
            return free_lists[has_lanes, count].pop()
        ends[has_lanes] += count
        return ends[has_lanes] - count

    def compute_strides(scope: Scope) -> dict[int, int]:
        return {variable: compute_size(scope[axis + 1 :]) for axis, variable in enumerate(scope)}

    counts = [compute_size(scope) for scope in scopes]
    offsets = [allocate_tensor(*tensor) for tensor in zip(lane_flags, counts, strict=True)]
    loads = [(offsets[n], counts[n]) for n in range(len(scopes)) if lane_flags[n]]
    unscaled_depths, unit_tensor, max_tensor_size = [1] * len(scopes), len(scopes) - 2, 1
    rows: list[list[list[int]]] = [[], []]
    dims: list[tuple[int, int, int]] = []
    for left, right, output_scope, summed_scope in steps:
        has_lanes, first_dim = lane_flags[left], len(dims)
        left_strides, right_strides = compute_strides(scopes[left]), compute_strides(scopes[right])
        dims += [
            (sizes[v], left_strides.get(v, 0), right_strides.get(v, 0))
            for v in (*output_scope, *summed_scope)
        ]
        scopes.append(output_scope)
        lane_flags.append(has_lanes)
        counts.append(compute_size(output_scope))
        offsets.append(allocate_tensor(has_lanes, counts[-1]))
        max_tensor_size = max(max_tensor_size, counts[-1], compute_size(summed_scope))
        depth = unscaled_depths[left] + unscaled_depths[right]
        is_scaled = depth >= _TENSORS_PER_SCALING
        unscaled_depths.append(1 if is_scaled else depth)
        slices = is_scaled * (sizes[CASES] if CASES in output_scope else 1)
        operands = [offsets[-1], offsets[left], offsets[right], lane_flags[right]]
        rows[has_lanes].append(
            [*operands, first_dim, first_dim + len(output_scope), len(dims), slices]
        )
        for operand in (left, right):
            # else every chunk of lanes reuses it
            if lane_flags[operand] == has_lanes and operand != unit_tensor:
                free_lists.setdefault((has_lanes, counts[operand]), []).append(offsets[operand])
    tables = (rows[0], 8), (rows[1], 8), (dims, 3), (loads, 2)
    shared_steps, lane_steps, all_dims, all_loads = (
        np.array(t, np.int64).reshape(-1, n) for t, n in tables
    )
    weights = Counter({CASES: 0})
    for scope, count in zip(scopes, counts, strict=True):
        if 8 * count >= max_tensor_size:
            weights.update({v: count for v in scope if sizes[v] > 1})
    slice_variable = weights.most_common(1)[0][0]
    return _EliminationPlan(
        shared_steps,
        lane_steps,
        all_dims,
        all_loads,
        ends[0],
        ends[1],
        max_tensor_size,
        cost,
        slice_variable,
    )


def clear_plan_cache() -> None:
    _build_plan.cache_clear()
