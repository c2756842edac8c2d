"""Partition's agglomerative loop, which merges the most correlated pair if the union passes."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache

import numpy as np

from daskgen.kernels import agglomeration as kernels
from daskgen.kernels.agglomeration import BEST_CORRELATION, RANK, SCALE, SQUARES, PairQueue
from daskgen.reduction.blocks import iter_centered_blocks
from daskgen.reduction.method import MergedGroups, PartitionMethod
from daskgen.reduction.metrics import normalize_rows
from daskgen.reduction.reducers import make_representative_function
from daskgen.typing import Array

_MIN_STRIP_ROWS = 128
_Merge = tuple[int, int, float]  # the earlier slot, the later one, and the union's information


def agglomerate_features(
    values: Array, thresholds: list[float], method: PartitionMethod, max_failures: int
) -> Iterator[MergedGroups]:
    """Yield the merged groups of the rows of `values` at each threshold. No row may be constant."""
    means = values.mean(axis=1, dtype=np.float64)
    is_additive = method.reducer == "mean" and method.correlation == "pearson"
    normalize = _normalize_ranks if method.correlation == "spearman" else normalize_rows
    vectors = values if is_additive else normalize(values)
    initial_queue = _build_queue(
        iter_centered_blocks(values, means) if is_additive else [vectors], len(values)
    )
    measure = cache(lambda: method.build_measure(values))
    scratch_gram = np.empty_like(initial_queue[0])  # never touched if there is one threshold
    for threshold_number, threshold in enumerate(thresholds, 1):
        queue = (
            initial_queue
            if threshold_number == len(thresholds)
            else _copy_queue(initial_queue, scratch_gram)
        )
        limits = float(threshold), float(method.tolerance), max_failures
        if method.needs_only_products:
            merges = _merge_by_icc(queue, means, values.shape[1], limits)
        elif is_additive:
            merges = _merge_by_metric(queue, measure(), None, *limits)
        else:
            update_slot = _make_slot_updater(
                queue,
                vectors.copy(),
                make_representative_function(values, method.reducer),
                normalize,
            )
            merges = _merge_by_metric(queue, measure(), update_slot, *limits)
        groups: dict[int, tuple[list[int], float]] = {}
        for a, b, information in merges:
            parts = [groups.pop(slot)[0] if slot in groups else [slot] for slot in (a, b)]
            groups[b] = parts[0] + parts[1], information
        yield list(groups.values())


def _normalize_ranks(values: Array) -> Array:
    """Apply `normalize_rows` to the ranks of `values`, averaging ties."""
    order = np.argsort(values)
    sorted_values, positions = np.take_along_axis(values, order, -1), np.arange(values.shape[-1])
    is_first = np.diff(sorted_values, prepend=-np.inf) > 0
    is_last = np.roll(is_first, -1, -1)[..., ::-1]
    tie_starts, tie_ends = (
        np.maximum.accumulate(positions * mask, -1) for mask in (is_first, is_last)
    )
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, tie_starts - tie_ends[..., ::-1], -1)
    return normalize_rows(ranks)


def _build_queue(blocks: Iterable[Array], count: int) -> PairQueue:
    gram, step = np.empty((count, count)), max(count // 10, _MIN_STRIP_ROWS)
    for index, vectors in enumerate(blocks):
        for start in range(0, count, step):  # only the lower triangle
            stop = start + step
            if index:
                gram[start:stop, :stop] += vectors[start:stop] @ vectors[:stop].T
            else:
                np.matmul(vectors[start:stop], vectors[:stop].T, out=gram[start:stop, :stop])
    reals, integers = np.empty((3, count)), np.zeros((3, count), np.int64)
    reals[SQUARES], reals[BEST_CORRELATION], integers[RANK] = (
        gram.diagonal(),
        -np.inf,
        np.arange(count),
    )
    reals[SCALE] = np.where(reals[SQUARES] > 0, reals[SQUARES], np.nan) ** -0.5
    queue = gram, reals, integers, np.zeros(2 * count, np.int64)
    kernels.initialize_queue(queue)
    return queue


def _copy_queue(queue: PairQueue, gram: Array) -> PairQueue:
    np.copyto(gram, queue[0])
    return gram, queue[1].copy(), queue[2].copy(), queue[3].copy()


def _merge_by_icc(
    queue: PairQueue, means: Array, n_samples: int, limits: tuple[float, float, int]
) -> list[_Merge]:
    moments = np.column_stack([np.ones(len(means)), means, queue[1][SQUARES]])
    slots, information = np.empty((len(means), 2), np.int64), np.empty(len(means))
    count = kernels.merge_by_icc(queue, moments, n_samples, *limits, slots, information)
    earlier, later = slots[:count].T.tolist()
    return list(zip(earlier, later, information[:count].tolist(), strict=True))


def _make_slot_updater(
    queue: PairQueue,
    vectors: Array,
    reduce_members: Callable[[list[int]], Array],
    normalize: Callable[[Array], Array],
) -> Callable[[int, list[int]], None]:
    """Return a function that recomputes a slot's dot products from its members' representative."""

    def update_slot(slot: int, members: list[int]) -> None:
        vectors[slot] = normalize(reduce_members(members))
        np.matmul(vectors, vectors[slot], out=queue[0][slot])
        queue[1][SQUARES, slot] = queue[0][slot, slot]

    return update_slot


def _merge_by_metric(
    queue: PairQueue,
    measure: Callable[[list[int]], float],
    update_slot: Callable[[int, list[int]], None] | None,
    threshold: float,
    tolerance: float,
    max_failures: int,
) -> list[_Merge]:
    """Run the loop for any metric. Without `update_slot`, a union's representative is the sum."""
    members = [[slot] for slot in range(len(queue[0]))]
    merges: list[_Merge] = []
    failures = 0
    while failures <= max_failures:
        a, b = kernels.pop_best_pair(queue)
        if a < 0:
            break
        union = members[a] + members[b]
        information = measure(union)
        failures = 0 if information >= threshold else failures + 1
        if information >= threshold - tolerance:
            members[a], members[b] = [], union
            if update_slot is None:
                kernels.add_rows(queue, a, b)
            else:
                update_slot(b, union)
            kernels.join_clusters(queue, a, b, len(members) + len(merges))
            merges.append((a, b, information))
    return merges
