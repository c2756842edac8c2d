"""Selection of the reference haplotypes with the longest matches to a sample's unphased calls.

Markers come in blocks of 16, with one 16-bit word per haplotype. A haplotype's cost at a block is
its mismatch count, which decays with each block since the mismatch.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from daskgen.kernels.jit import inline, kernel
from daskgen.kernels.simd import (
    I16,
    I32,
    I64,
    build_constant,
    call_intrinsic,
    define_intrinsic,
    emit_load,
    emit_splat,
    emit_store,
    popcount,
)
from daskgen.typing import Array

BLOCK_MARKERS = 16
N_STATES = 32  # haplotypes chosen in a block; a panel is padded to a multiple of this
MAX_HAPLOTYPES = N_STATES << 16
_WORDS, _KEYS = ir.VectorType(I16, N_STATES), ir.VectorType(I32, N_STATES)
_MISMATCH_COST, _MAX_COST = 1 << 10, 1 << 13
# Haplotypes are ranked against each of the sample's two haplotypes and against its homozygous
# calls, by their match on both sides of a block or on one. If a match ends inside a block, its
# neighbors' one-sided rankings hold the required haplotypes. The rankings are merged in this order:
# (calls, side, block offset).
_HOMOZYGOUS, _BOTH_SIDES, _LEFT, _RIGHT = 2, 0, 1, 2
_SIDES = ((_BOTH_SIDES, 0), (_LEFT, 0), (_RIGHT, 0), (_LEFT, -1), (_RIGHT, 1))
_MERGE_ORDER = np.array(
    [(half, *side) for side in _SIDES for half in range(2)]
    + [(_HOMOZYGOUS, _LEFT, 0), (_HOMOZYGOUS, _RIGHT, 0)]
)


def _splat_word(builder: Any, value: Any) -> Any:
    return emit_splat(
        builder, I16(value) if isinstance(value, int) else builder.trunc(value, I16), 32
    )


def _emit_select(builder: Any, comparison: str, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_unsigned(comparison, a, b), a, b)


def _emit_extend_costs(
    builder: Any,
    input_costs: Any,
    output_costs: Any,
    words: Any,
    count: Any,
    alleles: Any,
    known_mask: Any,
) -> None:
    with cgutils.for_range(builder, count) as loop:
        byte_offset = builder.mul(loop.index, I64(2 * N_STATES))
        mismatches = builder.xor(
            emit_load(builder, words, byte_offset, _WORDS), _splat_word(builder, alleles)
        )
        mismatches = builder.and_(mismatches, _splat_word(builder, known_mask))
        n_mismatches = call_intrinsic(builder, f"llvm.ctpop.v{N_STATES}i16", _WORDS, mismatches)
        cost = emit_load(builder, input_costs, byte_offset, _WORDS)
        cost = builder.sub(cost, builder.lshr(cost, _splat_word(builder, 2)))
        cost = builder.add(cost, builder.mul(n_mismatches, _splat_word(builder, _MISMATCH_COST)))
        emit_store(
            builder,
            output_costs,
            byte_offset,
            _emit_select(builder, "<", cost, _splat_word(builder, _MAX_COST)),
        )


def _emit_rank_haplotypes(builder: Any, left: Any, right: Any, count: Any, out: Any) -> None:
    min_cost = cgutils.alloca_once_value(builder, _splat_word(builder, -1))
    min_index = cgutils.alloca_once_value(builder, _splat_word(builder, 0))
    with cgutils.for_range(builder, count) as loop:
        byte_offset = builder.mul(loop.index, I64(2 * N_STATES))
        cost = builder.add(
            emit_load(builder, left, byte_offset, _WORDS),
            emit_load(builder, right, byte_offset, _WORDS),
        )
        is_less = builder.icmp_unsigned("<", cost, builder.load(min_cost))
        builder.store(_emit_select(builder, "<", cost, builder.load(min_cost)), min_cost)
        index = _splat_word(builder, loop.index)
        builder.store(builder.select(is_less, index, builder.load(min_index)), min_index)
    lanes, lane_bits = build_constant(I32, range(N_STATES)), build_constant(I32, [5] * N_STATES)
    keys, haplotypes = (
        builder.or_(builder.shl(builder.zext(builder.load(slot), _KEYS), lane_bits), lanes)
        for slot in (min_cost, min_index)
    )
    # Sort without a branch: a lane's rank is the number of smaller keys.
    for lane in map(I32, range(N_STATES)):
        key = emit_splat(builder, builder.extract_element(keys, lane), N_STATES)
        n_smaller = builder.ctpop(builder.bitcast(builder.icmp_unsigned("<", keys, key), I32))
        byte_offset = builder.mul(builder.zext(n_smaller, I64), I64(4))
        emit_store(builder, out, byte_offset, builder.extract_element(haplotypes, lane))


# extend_costs(input, output, words, n_vectors, alleles, known) updates the costs over one block.
extend_costs = define_intrinsic(types.void, _emit_extend_costs)
# rank_haplotypes(left, right, n_vectors, out) sorts each lane's best haplotype by left + right.
rank_haplotypes = define_intrinsic(types.void, _emit_rank_haplotypes)


@kernel
def _rank_matches(
    words: Array, alleles: Array, known_mask: Array, costs: Array, rankings: Array
) -> None:
    """Fill `rankings` (sides x blocks x N_STATES) with the best matches."""
    n_blocks, count = len(words), words.shape[1] // N_STATES
    backward_costs = costs[n_blocks + 1]
    costs[0] = backward_costs[:] = _MAX_COST // 2
    for b in range(n_blocks):
        extend_costs(costs[b], costs[b + 1], words[b], count, alleles[b], known_mask[b])
    for b in range(n_blocks - 1, -1, -1):
        extend_costs(backward_costs, backward_costs, words[b], count, alleles[b], known_mask[b])
        rank_haplotypes(costs[b + 1], backward_costs, count, rankings[_BOTH_SIDES, b])
        rank_haplotypes(costs[b + 1], costs[b + 1], count, rankings[_LEFT, b])
        rank_haplotypes(backward_costs, backward_costs, count, rankings[_RIGHT, b])


@kernel
def phase_calls(
    words: Array, guides: Array, hets: Array, alt_homs: Array, haplotype_pair: Array
) -> None:
    """Phase the heterozygous calls into a guide haplotype's alleles and their complement."""
    side = 0
    for b in range(len(words)):
        guide, previous_guide, votes = guides[b], guides[max(b - 1, 0)], 0
        for c in range(max(b - 1, 0), b + 1):
            mismatches = (words[c, guide] ^ words[c, previous_guide]) & hets[c]
            votes += 2 * popcount(mismatches) - popcount(hets[c])
        side ^= votes > 0  # the new guide follows the sample's other haplotype
        haplotype_pair[side, b] = alt_homs[b] | (hets[b] & words[b, guide])
        haplotype_pair[1 - side, b] = alt_homs[b] | (hets[b] & ~words[b, guide])


@inline
def _merge_rankings(rankings: Array, marks: Array, states: Array) -> None:
    """Merge `rankings` round-robin. A haplotype in consecutive blocks keeps its state index."""
    selected = rankings[-1, 0, 0]
    marks[:] = 0
    for b in range(len(states)):
        count = cursor = 0
        while count < N_STATES:
            calls, side, offset = _MERGE_ORDER[cursor % len(_MERGE_ORDER)]
            block = min(max(b + offset, 0), len(states) - 1)
            haplotype = selected[count] = rankings[calls, side, block, cursor // len(_MERGE_ORDER)]
            count += marks[haplotype] != b + 1
            marks[haplotype], cursor = b + 1, cursor + 1
        for k in range(N_STATES):
            states[b, k] = -1
            if b and marks[states[b - 1, k]] == b + 1:
                states[b, k] = states[b - 1, k]
                marks[states[b, k]] = 0
        cursor = 0
        for k in range(N_STATES):
            while states[b, k] < 0:
                states[b, k] = selected[cursor] if marks[selected[cursor]] else -1
                cursor += 1


class HaplotypeMatcher:
    """Selects states for one sample at a time, from `words` (blocks x haplotypes)."""

    def __init__(self, words: Array) -> None:
        n_blocks, n_haplotypes = words.shape
        self._words, self._marks = words, np.empty(n_haplotypes, np.int32)
        self._costs = np.empty((n_blocks + 2, n_haplotypes), np.uint16)
        self._rankings = np.empty((4, 3, n_blocks, N_STATES), np.int32)  # the last is scratch

    def find_initial_guides(self, calls: Array) -> Array:
        """Find an initial guide haplotype for each block, from the homozygous calls alone."""
        hets, alt_homs, called = calls
        _rank_matches(
            self._words, alt_homs, called & ~hets, self._costs, self._rankings[_HOMOZYGOUS]
        )
        return self._rankings[_HOMOZYGOUS, _BOTH_SIDES, :, 0].copy()

    def select_states(self, calls: Array, haplotype_pair: Array, states: Array) -> None:
        """Fill `states` (blocks x N_STATES) for a sample's `calls` from `pack_call_words`."""
        _select_states(
            self._words, calls[2], haplotype_pair, self._costs, self._rankings, self._marks, states
        )


@kernel
def _select_states(
    words: Array,
    called: Array,
    haplotype_pair: Array,
    costs: Array,
    rankings: Array,
    marks: Array,
    states: Array,
) -> None:
    for side in range(2):
        _rank_matches(words, haplotype_pair[side], called, costs, rankings[side])
    _merge_rankings(rankings, marks, states)
