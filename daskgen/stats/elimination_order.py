"""Heuristics for the order in which to eliminate variables from a product of tensors."""

import heapq
from collections.abc import Sequence
from functools import partial
from math import inf, log2, prod
from random import Random
from typing import NamedTuple

Scope = tuple[int, ...]

CASES = 0  # the variable that is never summed
_SHARED_COST = 1 / 16  # cost of work shared by all lanes, relative to per-lane work
# Multiplications per variable at which searching for another order breaks even.
_GREEDY_SEARCH_COST, _MIN_FILL_SEARCH_COST, _MAX_FILL_ORDERS = 2e4, 2e5, 8
_MAX_NEIGHBORS, _MAX_FILL_VARIABLES, _INFEASIBLE_BITS = 64, 4000, 40


class Contraction(NamedTuple):
    """The indices of two tensors, the variables of their product, and the variables summed out."""

    left: int
    right: int
    output_scope: Scope
    summed_scope: Scope


def find_cheapest_contractions(
    scopes: Sequence[Scope],
    has_lanes: Sequence[bool],
    sizes: Sequence[int],
    stage_assignments: Sequence[Sequence[int]],
    n_repeats: int,
    limit: float,
) -> tuple[list[Contraction], float]:
    """Return the cheapest of several orders, searching while `n_repeats` sums could amortize it.

    The list is empty if no order costs at most `limit`.
    """
    searches = [
        (_GREEDY_SEARCH_COST, partial(find_greedy_order, stages=stages))
        for stages in stage_assignments
    ]
    if len(sizes) <= _MAX_FILL_VARIABLES:
        searches += [
            (_MIN_FILL_SEARCH_COST * (1 + seed) ** 3, partial(find_min_fill_order, seed=seed))
            for seed in range(_MAX_FILL_ORDERS)
        ]
    best_steps: list[Contraction] = []
    for attempt, (search_cost, search) in enumerate(searches):
        if limit * n_repeats < search_cost * len(sizes) or (
            attempt > len(stage_assignments) + 1 and not best_steps
        ):
            break
        steps, cost = plan_contractions(scopes, has_lanes, sizes, search(scopes, sizes), limit)
        if cost <= limit:
            best_steps, limit = steps, cost
    return best_steps, limit


def find_greedy_order(
    scopes: Sequence[Scope], sizes: Sequence[int], stages: Sequence[int] | None = None
) -> list[int]:
    """Within each stage, repeatedly eliminate the variable that leaves the smallest tensor."""
    neighbors, size_of = _find_neighbors(scopes), sizes.__getitem__

    def compute_priority(variable: int) -> tuple[int, int, int]:
        # Past the neighbor limit all are infeasible, and thousands of sizes are slow to multiply.
        adjacent = neighbors[variable]
        size = (
            prod(map(size_of, adjacent)) // sizes[variable]
            if len(adjacent) < _MAX_NEIGHBORS
            else 1 << 64
        )
        return stages[variable] if stages else 0, size, variable

    priorities = {
        variable: compute_priority(variable) for variable in neighbors if variable != CASES
    }
    heap = sorted(priorities.values())
    order: list[int] = []
    while priorities:
        entry = heapq.heappop(heap)
        if priorities.get(variable := entry[2]) != entry:
            continue
        if entry[1] >= 1 << 64:  # infeasible, so the order is irrelevant
            return order + sorted(priorities)
        del priorities[variable]
        order.append(variable)
        adjacent = neighbors.pop(variable) - {variable}
        for neighbor in adjacent - {CASES}:
            neighbors[neighbor] |= adjacent
            neighbors[neighbor].discard(variable)
            priorities[neighbor] = compute_priority(neighbor)
            heapq.heappush(heap, priorities[neighbor])
    return order


def plan_contractions(
    scopes: Sequence[Scope],
    has_lanes: Sequence[bool],
    sizes: Sequence[int],
    order: Sequence[int],
    limit: float,
) -> tuple[list[Contraction], float]:
    """Return the contractions for `order` and their multiplication count, stopping above `limit`.

    The last two `scopes` must be those of the scalar 1 and of a vector of ones over the cases.
    """
    tensors, lane_flags = [frozenset(scope) for scope in scopes], list(has_lanes)
    tensors_by_variable: dict[int, set[int]] = {}
    for index, scope in enumerate(scopes[:-2]):
        for variable in scope:
            tensors_by_variable.setdefault(variable, set()).add(index)
    unit_tensor, steps, cost = len(scopes) - 2, list[Contraction](), 0.0
    shared_cost = _SHARED_COST if any(has_lanes) else 1
    reduced_tensors = [index for index, scope in enumerate(scopes[:-2]) if set(scope) <= {CASES}]

    def compute_size(scope: frozenset[int]) -> int:
        return prod(map(sizes.__getitem__, scope))

    def contract_pair(left: int, right: int) -> int:
        nonlocal cost
        union, pair = tensors[left] | tensors[right], {left, right}
        for variable in union:
            tensors_by_variable.get(variable, set()).difference_update(pair)
        output_scope = frozenset(v for v in union if v == CASES or tensors_by_variable[v])
        for variable in output_scope - {CASES}:
            tensors_by_variable[variable].add(len(tensors))
        tensors.append(output_scope)
        lane_flags.append(lane_flags[left] or lane_flags[right])
        cost += (compute_size(union) + compute_size(output_scope)) * (
            1 if lane_flags[-1] else shared_cost
        )
        left, right = (left, right) if lane_flags[left] else (right, left)
        steps.append(
            Contraction(
                left, right, tuple(sorted(output_scope)), tuple(sorted(union - output_scope))
            )
        )
        return len(tensors) - 1

    for variable in order:
        bucket = sorted(
            tensors_by_variable[variable],
            key=lambda n: (lane_flags[n], compute_size(tensors[n]), n),
        )
        if not bucket:
            continue
        result = bucket[0]
        for operand in bucket[1:] or [unit_tensor]:
            result = contract_pair(result, operand)
            if cost > limit:
                return steps, cost
        if tensors[result] <= {CASES}:
            reduced_tensors.append(result)
    result = unit_tensor + 1
    for operand in sorted(reduced_tensors, key=lane_flags.__getitem__) or [unit_tensor]:
        result = contract_pair(result, operand)
    return steps, cost


def find_min_fill_order(scopes: Sequence[Scope], sizes: Sequence[int], seed: int) -> list[int]:
    """Repeatedly eliminate the variable with the least fill-in, weighted by the variables' sizes.

    This is slower than `find_greedy_order`, and its order is often far cheaper. A nonzero `seed`
    perturbs the weights.
    """
    neighbors, rng = _find_neighbors(scopes), Random(seed)
    neighbors = {
        variable: candidate - {CASES, variable}
        for variable, candidate in neighbors.items()
        if variable != CASES
    }
    bits = [log2(size) for size in sizes]
    jitter = [rng.uniform(1, 1.5) if seed else 1 for _ in sizes]

    def compute_priority(variable: int) -> tuple[float, float, int]:
        adjacent = neighbors[variable]
        if len(adjacent) >= _MAX_NEIGHBORS:
            return inf, inf, variable
        fill = sum(
            bits[a] * (sum(map(bits.__getitem__, adjacent - neighbors[a])) - bits[a])
            for a in adjacent
        )
        return round(fill * jitter[variable], 6), sum(map(bits.__getitem__, adjacent)), variable

    priorities = {variable: compute_priority(variable) for variable in neighbors}
    order: list[int] = []
    while priorities:
        fill, n_bits, variable = min(priorities.values())
        if n_bits > _INFEASIBLE_BITS:
            return order + sorted(priorities)
        del priorities[variable]
        order.append(variable)
        adjacent = neighbors.pop(variable)
        for neighbor in adjacent:
            neighbors[neighbor] |= adjacent
            neighbors[neighbor] -= {variable, neighbor}
        second_neighbors = (
            set().union(*map(neighbors.__getitem__, adjacent)) - adjacent if fill else ()
        )
        for neighbor in (
            *adjacent,
            *(
                candidate
                for candidate in second_neighbors
                if len(neighbors[candidate] & adjacent) > 1
            ),
        ):
            priorities[neighbor] = compute_priority(neighbor)
    return order


def _find_neighbors(scopes: Sequence[Scope]) -> dict[int, set[int]]:
    """Map each variable to those that share a tensor with it, including itself."""
    neighbors: dict[int, set[int]] = {}
    for scope in scopes:
        for variable in scope:
            neighbors.setdefault(variable, set()).update(scope)
    return neighbors
