"""Select a maximum set of mutually unrelated samples."""

import heapq

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.labels import load_array
from daskgen.dataset.samples import align_single_column
from daskgen.errors import DaskgenError, check_range, format_examples
from daskgen.io.memory_budget import check_memory
from daskgen.kinship.dense_components import solve_dense_components
from daskgen.kinship.grm_input import get_matrix_samples, get_pair_samples
from daskgen.kinship.king import KINSHIP_VARIABLE, SECOND_DEGREE
from daskgen.log import logger
from daskgen.typing import Array

MAX_EXACT_COMPONENT_SIZE = 60  # samples per connected component, after simplicial reduction
_ARRAY_BYTES, _SET_BYTES = 40, 300  # for each pair: in a sparse matrix; in Python sets


def unrelated(
    kinship: xr.Dataset,
    threshold: float = SECOND_DEGREE,
    *,
    cases: pd.Series | None = None,
) -> pd.Series:
    """Select a maximum set of samples in which no pair's kinship exceeds `threshold`.

    The set is optimal, except in connected components of more than 60 relatives, where samples with
    the fewest relatives are selected greedily.

    Parameters
    ----------
    kinship
        A result of `king`, `king_pairs` or `pc_relate`.
    threshold
        By default, no relatives of the second degree or closer remain.
    cases
        Booleans by sample ID. Ties in size are broken in favor of the set with the most cases.

    Returns
    -------
    Booleans by sample ID, which `select` takes as `samples`.

    Raises
    ------
    DaskgenError
        If `kinship` is not a kinship result, or lists only pairs above a higher threshold.

    Examples
    --------
    >>> is_unrelated = dg.unrelated(dg.king_pairs(ds))
    >>> dg.king_pairs(dg.select(ds, samples=is_unrelated), 0.0884).sizes["pairs"]
    0
    """
    check_range("threshold", threshold, 0, 0.5)
    ids, first_samples, second_samples = _find_related_pairs(kinship, threshold)
    is_case = np.zeros(len(ids), bool)
    if cases is not None:
        status = align_single_column(ids, cases, "cases").astype(object)
        if not status.dropna().isin([0, 1]).all():
            raise DaskgenError(
                "cases must hold booleans, or 0 and 1; got "
                f"{format_examples(status.dropna().unique())}."
            )
        is_case = status.isin([1]).to_numpy()
    description, hint = f"Choosing among {len(first_samples):,} related pairs", "raise the cutoff"
    held_bytes = kinship[KINSHIP_VARIABLE].nbytes * (3 if "pairs" in kinship.dims else 0)
    check_memory(held_bytes + _ARRAY_BYTES * len(first_samples), description, hint)
    weights = len(ids) + 1 + is_case
    is_dense, is_selected = solve_dense_components(first_samples, second_samples, weights)
    is_sparse = ~is_dense[first_samples]
    check_memory(held_bytes + _SET_BYTES * int(is_sparse.sum()), description, hint)
    relatives: dict[int, set[int]] = {}
    for a, b in zip(
        first_samples[is_sparse].tolist(), second_samples[is_sparse].tolist(), strict=True
    ):
        relatives.setdefault(a, set()).add(b)
        relatives.setdefault(b, set()).add(a)
    is_selected |= ~is_dense
    is_selected[list(relatives)] = False
    is_selected[_find_max_independent_set(relatives, weights.tolist())] = True
    logger.info(
        f"{len(first_samples):,} pairs have a kinship above {threshold:g}. Excluding "
        f"{(~is_selected).sum():,} of {len(ids):,} samples leaves no related pair."
    )
    return pd.Series(is_selected, ids.rename("sample_id"), name="unrelated")


def _find_related_pairs(kinship: xr.Dataset, threshold: float) -> tuple[pd.Index, Array, Array]:
    """Return the IDs, and the sample indices of each pair with kinship above `threshold`."""
    if not isinstance(kinship, xr.Dataset) or KINSHIP_VARIABLE not in kinship:
        raise DaskgenError(
            "kinship must be a result of king, king_pairs or pc_relate, which contains "
            f"{KINSHIP_VARIABLE}."
        )
    is_related = load_array(kinship[KINSHIP_VARIABLE].data > threshold)
    if "pairs" not in kinship.dims:
        ids, columns = get_matrix_samples(kinship, KINSHIP_VARIABLE, "kinship")
        first_samples, second_samples = np.nonzero(is_related)
        second_samples = columns.argsort()[second_samples]
        is_lower = first_samples > second_samples
        return ids, first_samples[is_lower], second_samples[is_lower]
    if threshold < kinship.attrs.get("threshold", threshold):
        raise DaskgenError(
            f"kinship lists only pairs above {kinship.attrs['threshold']:g}, but threshold is "
            f"{threshold:g}. Recompute the pairs with that threshold."
        )
    ids, first_samples, second_samples = get_pair_samples(kinship, "kinship")
    is_related &= first_samples != second_samples
    return ids, first_samples[is_related], second_samples[is_related]


def _find_max_independent_set(relatives: dict[int, set[int]], weights: list[int]) -> list[int]:
    """Return a maximum-weight independent set. Mutates `relatives`."""
    selected = _select_simplicial_nodes(relatives, weights)
    for component in _find_connected_components(relatives):
        subgraph = {individual: relatives[individual] for individual in component}
        if len(component) > MAX_EXACT_COMPONENT_SIZE:
            selected += _select_greedily(subgraph, weights)
            continue
        # Branch: exclude either the individual of highest degree or all of their relatives.
        pivot = max(sorted(component), key=lambda individual: len(subgraph[individual]))
        branches = [
            _find_max_independent_set(_build_subgraph(subgraph, {pivot}), weights),
            [
                pivot,
                *_find_max_independent_set(
                    _build_subgraph(subgraph, {pivot, *subgraph[pivot]}), weights
                ),
            ],
        ]
        selected += max(
            branches, key=lambda individuals: sum(weights[individual] for individual in individuals)
        )
    return selected


def _build_subgraph(relatives: dict[int, set[int]], removed_nodes: set[int]) -> dict[int, set[int]]:
    return {
        individual: neighbors - removed_nodes
        for individual, neighbors in relatives.items()
        if individual not in removed_nodes
    }


def _remove_neighborhood(relatives: dict[int, set[int]], individual: int) -> set[int]:
    """Remove `individual` and their relatives; return the individuals who lost a relative."""
    removed_nodes, affected_nodes = {individual, *relatives[individual]}, set()
    for node in removed_nodes:
        affected_nodes |= relatives.pop(node) - removed_nodes
    for neighbor in affected_nodes:
        relatives[neighbor] -= removed_nodes
    return affected_nodes


def _select_simplicial_nodes(relatives: dict[int, set[int]], weights: list[int]) -> list[int]:
    """Select and remove each individual of maximal weight whose relatives form a clique."""
    selected, stack = [], sorted(relatives, reverse=True)
    while stack:
        individual = stack.pop()
        neighbors = relatives.get(individual)
        if neighbors is not None and all(
            weights[neighbor] <= weights[individual] and len(neighbors - relatives[neighbor]) == 1
            for neighbor in neighbors
        ):
            selected.append(individual)
            stack += sorted(_remove_neighborhood(relatives, individual), reverse=True)
    return selected


def _find_connected_components(relatives: dict[int, set[int]]) -> list[set[int]]:
    components: list[set[int]] = []
    visited: set[int] = set()
    for individual in sorted(relatives):
        component, frontier = set(), {individual} - visited
        while frontier:
            component |= frontier
            frontier = set().union(*(relatives[neighbor] for neighbor in frontier)) - component
        visited |= component
        components += [component] * bool(component)
    return components


def _select_greedily(relatives: dict[int, set[int]], weights: list[int]) -> list[int]:
    """Repeatedly select the individual with the fewest relatives."""
    selected, queue = (
        [],
        sorted((len(neighbors), -weights[p], p) for p, neighbors in relatives.items()),
    )
    while queue:
        degree, _, individual = heapq.heappop(queue)
        if individual in relatives and degree == len(relatives[individual]):
            selected.append(individual)
            for neighbor in _remove_neighborhood(relatives, individual):
                heapq.heappush(queue, (len(relatives[neighbor]), -weights[neighbor], neighbor))
    return selected
