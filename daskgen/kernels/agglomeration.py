"""Partition's priority queue of pairs, and its complete merge loop for the intraclass correlation.

A cluster has a slot, which a union inherits from its later member, and a rank: its position in
Partition's list. A pair belongs to its later member, whose row of `gram` holds their product. A row
never changes and its partners are only removed, so its pairs are tried in descending order, and the
last one tried identifies those that remain. A tournament tree keeps the best pair of all rows at
its root.
"""

import numpy as np

from daskgen.kernels.jit import inline, kernel
from daskgen.typing import Array

# `gram`, reals x slots, integers x slots, and the tournament tree of twice as many entries.
type PairQueue = tuple[Array, Array, Array, Array]
# Reals: 1 / the representative's norm, NaN once merged; its sum of squares; the best correlation.
SCALE, SQUARES, BEST_CORRELATION = range(3)
# Integers: the rank; the best partner's slot, and its rank when it was chosen.
RANK, PARTNER, PARTNER_RANK = range(3)
_ROUNDING_OFFSET = 6144.0  # rounds a correlation to 1e-12, so rounding errors break no tie


@inline
def _update_tree_node(queue: PairQueue, node: int) -> None:
    _, reals, integers, tree = queue
    a, b = tree[2 * node], tree[2 * node + 1]
    is_tie = reals[BEST_CORRELATION, a] == reals[BEST_CORRELATION, b]
    is_left_better = (
        integers[RANK, a] < integers[RANK, b]
        if is_tie
        else reals[BEST_CORRELATION, a] > reals[BEST_CORRELATION, b]
    )
    tree[node] = a if is_left_better else b


@kernel
def _advance_row(queue: PairQueue, slot: int) -> None:
    """Advance the row of `slot` to its next best pair."""
    gram, reals, integers, _ = queue
    n, rank, scale = len(gram), integers[RANK, slot], reals[SCALE, slot]
    last_correlation, last_rank = reals[BEST_CORRELATION, slot], integers[PARTNER_RANK, slot]
    best_correlation, partner, partner_rank = -np.inf, 0, 0
    for other_slot in range(min(rank, n) if scale == scale else 0):
        r = (
            gram[slot, other_slot] * reals[SCALE, other_slot] * scale + _ROUNDING_OFFSET
        ) - _ROUNDING_OFFSET
        if r >= best_correlation:
            other_rank = integers[RANK, other_slot]
            is_untried = other_rank < rank and (
                r < last_correlation or (r == last_correlation and other_rank > last_rank)
            )
            if is_untried and (r > best_correlation or other_rank < partner_rank):
                best_correlation, partner, partner_rank = r, other_slot, other_rank
    reals[BEST_CORRELATION, slot] = best_correlation
    integers[PARTNER, slot], integers[PARTNER_RANK, slot] = partner, partner_rank
    node = (n + slot) // 2
    while node:
        _update_tree_node(queue, node)
        node //= 2


@kernel
def initialize_queue(queue: PairQueue) -> None:
    """Find each column's best partner. The tree starts as zeros, and BEST_CORRELATION as -inf."""
    gram, reals, _, tree = queue
    for slot in range(len(gram)):
        tree[len(gram) + slot], reals[BEST_CORRELATION, slot] = slot, np.inf
        _advance_row(queue, slot)


@kernel
def pop_best_pair(queue: PairQueue) -> tuple[int, int]:
    """Return the earlier and later slots of the best untried pair and mark it tried; -1 if none."""
    _, reals, integers, tree = queue
    while reals[BEST_CORRELATION, tree[1]] > -np.inf:
        slot = tree[1]
        partner = integers[PARTNER, slot]
        is_current = integers[RANK, partner] == integers[PARTNER_RANK, slot]
        _advance_row(queue, slot)
        if is_current:
            return partner, slot
    return -1, -1


@kernel
def add_rows(queue: PairQueue, earlier_slot: int, later_slot: int) -> None:
    """Store the products of the sum of two clusters in `later_slot`."""
    gram, reals, integers, _ = queue
    a, b = integers[RANK, earlier_slot], integers[RANK, later_slot]
    reals[SQUARES, later_slot] += reals[SQUARES, earlier_slot] + 2 * gram[later_slot, earlier_slot]
    for other_slot in range(len(gram)):
        if reals[SCALE, other_slot] == reals[SCALE, other_slot]:
            other_rank = integers[RANK, other_slot]
            first = (
                gram[earlier_slot, other_slot] if other_rank < a else gram[other_slot, earlier_slot]
            )
            gram[later_slot, other_slot] = first + (
                gram[later_slot, other_slot] if other_rank < b else gram[other_slot, later_slot]
            )


@kernel
def join_clusters(queue: PairQueue, earlier_slot: int, later_slot: int, rank: int) -> None:
    """Append a union, whose products are in `later_slot`, to the list of clusters."""
    _, reals, integers, _ = queue
    squares = reals[SQUARES, later_slot]
    reals[SCALE, earlier_slot], integers[RANK, earlier_slot] = np.nan, -1
    reals[SCALE, later_slot] = 1 / np.sqrt(squares) if squares > 0 else np.nan
    reals[BEST_CORRELATION, later_slot], integers[RANK, later_slot] = np.inf, rank
    _advance_row(queue, earlier_slot)
    _advance_row(queue, later_slot)


@kernel
def merge_by_icc(
    queue: PairQueue,
    moments: Array,
    n_samples: int,
    threshold: float,
    tolerance: float,
    max_failures: int,
    merges: Array,
    information: Array,
) -> int:
    """Run the merge loop and return the number of merges. Each trial takes constant time.

    `moments` has each slot's size, the mean of its columns' means, and its sum of squares about
    that. Each merge writes its two slots to `merges`, and its ICC to `information`.
    """
    gram, reals, _, _ = queue
    count = n_failures = 0
    while n_failures <= max_failures:
        a, b = pop_best_pair(queue)
        if a < 0:
            break
        size, shift = moments[a, 0] + moments[b, 0], moments[a, 1] - moments[b, 1]
        total = moments[a, 2] + moments[b, 2]
        total += n_samples * shift**2 * moments[a, 0] * moments[b, 0] / size
        between_ss = (reals[SQUARES, a] + reals[SQUARES, b] + 2 * gram[b, a]) / size
        between_variance = between_ss / (n_samples - 1)
        within_variance = max(total - between_ss, 0.0) / (n_samples * (size - 1))
        icc = (between_variance - within_variance) / (
            between_variance + (size - 1) * within_variance
        )
        n_failures = 0 if icc >= threshold else n_failures + 1
        if icc >= threshold - tolerance:
            moments[b, 1] += shift * moments[a, 0] / size
            moments[b, 0], moments[b, 2] = size, total
            add_rows(queue, a, b)
            join_clusters(queue, a, b, len(gram) + count)
            merges[count, 0], merges[count, 1], information[count] = a, b, icc
            count += 1
    return count
