"""Exact Delta7, the probability of sharing both genes IBD, for pairs with an inbred individual.

Two gene pairs are traced up the pedigree, youngest gene first, as in the recursion for generalized
kinship coefficients (Karigl, 1981; Weeks and Lange, 1988). Each pair must coalesce, and the two
pairs must stay distinct. All pairs of individuals advance together, so a common state is stored
once.
"""

import numpy as np
import pandas as pd

from daskgen.errors import DaskgenError
from daskgen.typing import Array

_MAX_STATES, _MAX_ACTIVE_STATES = 30_000_000, 2_000_000
_BYTES_PER_STEP, _BYTES_PER_STATE = 10, 250  # per visited state, per active state


def compute_exact_delta7(
    gene_sources: Array,
    depth: Array,
    kinship: Array,
    pairs: tuple[Array, Array, Array],
    memory: int,
) -> Array:
    """Compute Delta7 for `pairs` of (group, i, j). Individual i has genes 2i and 2i + 1.

    `gene_sources` is (groups, genes, 2): the two genes that each gene can be a copy of. `depth` is
    (groups, genes): 0 for a founder gene, and otherwise greater than the depth of its sources.
    """
    (group, i, j), n_genes = pairs, depth.shape[1]
    _check_state_limit(len(depth) * n_genes**4 < 2**63 and _BYTES_PER_STATE * len(i) <= memory)
    pairings = [[2 * i, 2 * j + k, 2 * i + 1, 2 * j + 1 - k] for k in (0, 1)]
    group, genes = np.tile(group, 2), np.hstack(pairings, dtype=np.int32)
    steps, n_states = [], 0
    while True:
        state_indices, group, genes = _deduplicate_states(group, genes, kinship)
        steps.append(state_indices.reshape(2, -1))
        n_states += len(group)
        n_bytes = _BYTES_PER_STEP * n_states + _BYTES_PER_STATE * len(group)
        _check_state_limit(
            n_states <= _MAX_STATES and len(group) <= _MAX_ACTIVE_STATES and n_bytes <= memory
        )
        depths = depth[group, genes]
        if not depths.any():
            break
        youngest = genes[depths.argmax(axis=0), np.arange(len(group))]
        is_moved = (genes == youngest) & (depths == depths.max())
        genes = np.hstack(
            [np.where(is_moved, source, genes) for source in gene_sources[group, youngest].T]
        )
        group = np.tile(group, 2)
    probabilities = ((genes[0] == genes[1]) & (genes[2] == genes[3])).astype(np.float64)
    for state_indices in reversed(steps):
        probabilities = np.append(probabilities, 0)[state_indices].mean(axis=0)
    return 2 * probabilities  # the two initial pairings are mutually exclusive


def _deduplicate_states(group: Array, genes: Array, kinship: Array) -> tuple[Array, Array, Array]:
    """Return each state's index among the distinct feasible states (or -1), and those states."""
    a, c = np.minimum(genes[::2], genes[1::2])
    b, d = np.maximum(genes[::2], genes[1::2])
    is_feasible = (a != c) & (a != d) & (b != c) & (b != d)
    is_feasible &= (kinship[group, a >> 1, b >> 1] > 0) & (kinship[group, c >> 1, d >> 1] > 0)
    genes = np.where(a < c, [a, b, c, d], [c, d, a, b])[:, is_feasible]
    shape = len(kinship), *[2 * kinship.shape[1]] * 4
    state_indices = np.full(len(group), -1, np.int32)
    state_indices[is_feasible], keys = pd.factorize(
        np.ravel_multi_index((group[is_feasible], *genes), shape)
    )
    states = np.array(np.unravel_index(keys, shape), np.int32)
    return state_indices, states[0], states[1:]


def _check_state_limit(is_within_limit: bool) -> None:
    if not is_within_limit:
        raise DaskgenError(
            "Exact delta7 exceeds the state or memory limit: the inbred individuals have too many "
            "lines of descent. Use jacquard, which estimates it by gene dropping."
        )
