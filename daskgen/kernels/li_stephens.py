"""The diploid Li and Stephens (2003) model over selected haplotypes, summed over phase.

A state is a pair of haplotypes, and the state probabilities form a symmetric 32 x 32 matrix.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from daskgen.batching import ceil_div
from daskgen.kernels.haplotype_matches import BLOCK_MARKERS, N_STATES, HaplotypeMatcher, phase_calls
from daskgen.kernels.jit import kernel
from daskgen.kernels.packed import MISSING, pack_bits
from daskgen.kernels.products import allocate_aligned
from daskgen.kernels.simd import (
    I1,
    I16,
    I32,
    I64,
    build_constant,
    call_intrinsic,
    define_intrinsic,
    emit_load,
    emit_splat,
    emit_store,
)
from daskgen.typing import Array

WEIGHT_STRIDE = 4  # markers between the checkpoints at which weights are computed
SEGMENT_VARIANTS = 32  # variants in a word of `copy_alleles`
WEIGHT_SHIFT = 7
_WEIGHT_SUM = 200 << WEIGHT_SHIFT  # so that a shift gives a dosage in hundredths
_F32 = ir.FloatType()
_ROW, _WORDS, _BITS = (ir.VectorType(kind, N_STATES) for kind in (_F32, I16, I1))
_ERROR_RATE = 1e-3
_EMISSIONS = np.array(  # of each code, given the copied pair's count of ALT
    [
        [1, _ERROR_RATE, _ERROR_RATE**2],
        [_ERROR_RATE, 1, _ERROR_RATE],
        [_ERROR_RATE**2, _ERROR_RATE, 1],
        [1, 1, 1],
    ],
    np.float32,
)
_N_ROUNDS = 2


def _emit_advance_marker(
    builder: Any,
    source: Any,
    target: Any,
    scratch: Any,
    words: Any,
    bit: Any,
    emission: Any,
    stay_probability: Any,
    switch_probability: Any,
    forward: Any = None,
) -> None:
    add, mul = (partial(op, flags=("fast",)) for op in (builder.fadd, builder.fmul))
    broadcast, size = partial(emit_splat, builder, lanes=N_STATES), 4 * N_STATES

    def divide_by_sum(numerator: float, row: Any) -> Any:
        total = call_intrinsic(
            builder, f"llvm.vector.reduce.fadd.v{N_STATES}f32", _F32, _F32(0), row
        )
        total.fastmath.add("fast")
        return builder.fdiv(_F32(numerator), total)

    sums = emit_load(builder, scratch, 3 * size, _ROW)
    normalized_stay = mul(stay_probability, divide_by_sum(1, sums))
    switch_terms = add(
        mul(sums, broadcast(mul(normalized_stay, switch_probability))),
        broadcast(mul(mul(switch_probability, switch_probability), _F32(0.5))),
    )
    emit_store(builder, scratch, 2 * size, switch_terms)
    shifted = builder.lshr(emit_load(builder, words, 0, _WORDS), broadcast(builder.trunc(bit, I16)))
    is_alt = builder.trunc(shifted, _BITS)
    emissions = [broadcast(emit_load(builder, emission, 4 * count, _F32)) for count in range(3)]
    for first_allele in range(2):
        emit_store(
            builder,
            scratch,
            first_allele * size,
            builder.select(is_alt, emissions[first_allele + 1], emissions[first_allele]),
        )

    alts, no_switch = (
        builder.zext(builder.bitcast(is_alt, I32), I64),
        broadcast(mul(normalized_stay, stay_probability)),
    )
    sums = weights = build_constant(_F32, [0.0] * N_STATES)
    for i in range(N_STATES):
        inflow = add(switch_terms, broadcast(emit_load(builder, scratch, 2 * size + 4 * i, _F32)))
        row = add(mul(emit_load(builder, source, i * size, _ROW), no_switch), inflow)
        if forward is not None:
            weights = add(weights, mul(row, emit_load(builder, forward, i * size, _ROW)))
        allele = builder.and_(builder.lshr(alts, I64(i)), I64(1))
        row = mul(row, emit_load(builder, scratch, builder.mul(allele, I64(size)), _ROW))
        emit_store(builder, target, i * size, row)
        sums = add(sums, row)
    emit_store(builder, scratch, 3 * size, sums)
    if forward is not None:
        emit_store(
            builder, scratch, 0, mul(weights, broadcast(divide_by_sum(_WEIGHT_SUM, weights)))
        )


def _emit_sum_alleles(builder: Any, words: Any, states: Any, weights: Any, out: Any) -> None:
    zero = build_constant(I16, [0] * SEGMENT_VARIANTS)
    total = build_constant(I16, [1 << (WEIGHT_SHIFT - 1)] * SEGMENT_VARIANTS)
    for k in range(N_STATES):
        byte_offset = builder.mul(builder.zext(emit_load(builder, states, 4 * k, I32), I64), I64(4))
        is_alt = builder.bitcast(emit_load(builder, words, byte_offset, I32), _BITS)
        weight = emit_splat(builder, emit_load(builder, weights, 2 * k, I16), SEGMENT_VARIANTS)
        total = builder.add(total, builder.select(is_alt, weight, zero))
    emit_store(
        builder, out, 0, builder.lshr(total, build_constant(I16, [WEIGHT_SHIFT] * SEGMENT_VARIANTS))
    )


# advance_marker(source, target, scratch, words, bit, emission, stay, switch) steps one marker.
# scratch[3] holds the row sums. If `forward` is also passed, scratch[0] gets the states' weights.
advance_marker = define_intrinsic(types.void, _emit_advance_marker)
# sum_alleles(words, states, weights, out) gives a sample's dosages in a segment, in hundredths.
sum_alleles = define_intrinsic(types.void, _emit_sum_alleles)


@kernel
def _run_forward_backward(
    words: Array,
    calls: Array,
    states: Array,
    transitions: Array,
    state_words: Array,
    forward_probabilities: Array,
    scratch: Array,
    weights: Array,
    guides: Array,
) -> None:
    """Run both passes. Each block's highest-weight haplotype becomes its guide."""
    n_markers, pairs = BLOCK_MARKERS * len(words), forward_probabilities[-1]
    for b in range(len(words)):
        for k in range(N_STATES):
            state_words[b, k] = words[b, states[b, k]]
    for is_backward in range(2):
        pairs[:], scratch[3], source = 1, N_STATES, pairs
        for step in range(n_markers):
            m = n_markers - 1 - step if is_backward else step
            b, bit = m // BLOCK_MARKERS, m % BLOCK_MARKERS
            if step and step % BLOCK_MARKERS == 0:  # a new state is reachable only by a switch
                for k in range(N_STATES):
                    if states[b, k] != states[b + 2 * is_backward - 1, k]:
                        for j in range(N_STATES):
                            pairs[k, j] = pairs[j, k] = 0
            code = (calls[0, b] >> bit & 1) + 2 * (calls[1, b] >> bit & 1)
            emission = _EMISSIONS[code if calls[2, b] >> bit & 1 else 3]
            stay_probability, switch_probability = (
                transitions[m + is_backward, 0],
                transitions[m + is_backward, 1],
            )
            is_checkpoint, checkpoint = m % WEIGHT_STRIDE == 1, m // WEIGHT_STRIDE
            if is_backward and is_checkpoint:
                advance_marker(
                    pairs,
                    pairs,
                    scratch,
                    state_words[b],
                    bit,
                    emission,
                    stay_probability,
                    switch_probability,
                    forward_probabilities[checkpoint],
                )
                for k in range(N_STATES):
                    weights[checkpoint, k] = scratch[0, k] + np.float32(0.5)
            else:
                target = forward_probabilities[checkpoint] if is_checkpoint else pairs
                advance_marker(
                    source,
                    target,
                    scratch,
                    state_words[b],
                    bit,
                    emission,
                    stay_probability,
                    switch_probability,
                )
                source = target
    for b in range(len(words)):
        best_key = 0
        for k in range(N_STATES):
            total = 0
            for checkpoint in range(BLOCK_MARKERS // WEIGHT_STRIDE):
                total += weights[BLOCK_MARKERS // WEIGHT_STRIDE * b + checkpoint, k]
            best_key = max(best_key, total * N_STATES + k)
        guides[b] = states[b, best_key % N_STATES]


class LiStephensModel:
    """The model for one sample at a time, over the reference `words` (blocks x haplotypes)."""

    def __init__(self, words: Array, transitions: Array) -> None:
        self._words, self._transitions, self._matcher = words, transitions, HaplotypeMatcher(words)
        self._haplotype_pair = np.empty((2, len(words)), np.uint16)
        self._scratch = (
            np.empty((len(words), N_STATES), np.uint16),
            allocate_aligned(
                (len(words) * BLOCK_MARKERS // WEIGHT_STRIDE + 1, N_STATES, N_STATES), np.float32
            ),
            allocate_aligned((4, N_STATES), np.float32),
        )

    def __call__(self, calls: Array, states: Array, weights: Array, n_rounds: int) -> Array:
        """Fill `states` and `weights`, and return the sample's two phased haplotypes."""
        words, guides, haplotype_pair = (
            self._words,
            self._matcher.find_initial_guides(calls),
            self._haplotype_pair,
        )
        phase_calls(words, guides, calls[0], calls[1], haplotype_pair)
        for _ in range(n_rounds):
            self._matcher.select_states(calls, haplotype_pair, states)
            _run_forward_backward(
                words, calls, states, self._transitions, *self._scratch, weights, guides
            )
            phase_calls(words, guides, calls[0], calls[1], haplotype_pair)
        return haplotype_pair


def pack_call_words(codes: Array) -> Array:
    """Pack `codes` (markers x samples) as samples x 3 x blocks: het, homozygous ALT, called."""
    by_sample = np.ascontiguousarray(codes.T)
    planes = np.stack([by_sample == 1, by_sample == 2, by_sample != MISSING], axis=1)
    return pack_bits(planes).view(np.uint16)[:, :, : ceil_div(len(codes), BLOCK_MARKERS)].copy()


def compute_haplotype_weights(
    words: Array, calls: Array, transitions: Array
) -> tuple[Array, Array]:
    """Return each sample's haplotypes per block, and their weights at marker 1 of every stride.

    `calls` comes from `pack_call_words`. `transitions` has the probabilities of staying and of
    switching to a given state, before each marker and after the last.
    """
    states = np.empty((len(calls), len(words), N_STATES), np.int32)
    weights = np.empty(
        (len(calls), len(words) * BLOCK_MARKERS // WEIGHT_STRIDE, N_STATES), np.uint16
    )
    model = LiStephensModel(words, transitions)
    for sample_calls, sample_states, sample_weights in zip(calls, states, weights, strict=True):
        model(sample_calls, sample_states, sample_weights, _N_ROUNDS)
    return states, weights


def copy_alleles(
    words: Array,
    edges: Array,
    checkpoints: Array,
    states: Array,
    weights: Array,
    calibration_tables: Array,
    table_indices: Array,
) -> Array:
    """Compute dosages in hundredths (variants x samples) from one word per segment and haplotype.

    Each variant's dosages are mapped through `calibration_tables[table_indices[variant]]`.
    """
    out, tile = (
        np.empty((edges[-1], len(states)), np.uint8),
        np.empty((128, SEGMENT_VARIANTS), np.uint16),
    )
    _copy_alleles(
        words, edges, checkpoints, states, weights, calibration_tables, table_indices, tile, out
    )
    return out


@kernel
def _copy_alleles(
    words: Array,
    edges: Array,
    checkpoints: Array,
    states: Array,
    weights: Array,
    calibration_tables: Array,
    table_indices: Array,
    tile: Array,
    out: Array,
) -> None:
    for first_sample in range(0, len(states), len(tile)):
        count = min(len(tile), len(states) - first_sample)
        for segment, checkpoint in enumerate(checkpoints):
            block = checkpoint * WEIGHT_STRIDE // BLOCK_MARKERS
            for i in range(count):
                sample = first_sample + i
                sum_alleles(
                    words[segment], states[sample, block], weights[sample, checkpoint], tile[i]
                )
            for lane in range(edges[segment + 1] - edges[segment]):
                variant = edges[segment] + lane
                row, table = out[variant, first_sample:], calibration_tables[table_indices[variant]]
                for i in range(count):
                    row[i] = table[tile[i, lane]]
