"""Jacquard's nine condensed identity coefficients, estimated by gene dropping."""

from itertools import product

import numpy as np
import xarray as xr

from daskgen.batching import iter_slices
from daskgen.dataset.labels import make_provenance_attrs, make_string_variable
from daskgen.engine.resources import get_current_workers
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.errors import check_range
from daskgen.pedigree.coefficients import (
    MEMORY_HINT,
    compute_gene_weights,
    compute_related_pairs,
    iter_kindred_batches,
)
from daskgen.pedigree.meiosis import DescentGraph
from daskgen.pedigree.model import PedigreeLike, as_pedigree
from daskgen.typing import Array

_TASK_PAIRS, _DROPS_PER_BATCH, _BLOCK_CELLS = 1 << 12, 1000, 1 << 18


def jacquard(pedigree: PedigreeLike, *, n_drops: int = 10_000, seed: int = 0) -> xr.Dataset:
    """Estimate Jacquard's nine condensed identity coefficients for each related pair.

    In state 1, all four alleles are identical by descent (IBD). In 2, both individuals are
    autozygous and share no allele. In 3 and 4, only the first is autozygous, and shares an allele
    (3) or none (4). States 5 and 6 mirror 3 and 4. In 7, 8 and 9, neither is autozygous, and they
    share two, one or no alleles.

    Parameters
    ----------
    pedigree
        A `Pedigree`, or a path or DataFrame for `read`.
    n_drops
        The number of gene drops. The standard error is at most ``0.5 / sqrt(n_drops)``.
    seed
        The random seed. The result does not depend on the workers.

    Returns
    -------
    The sparse result of `kinship`, with `stat_jacquard` (pairs, states). An unlisted pair is
    unrelated, so its two inbreeding coefficients determine states 2, 4, 6 and 9.

    Raises
    ------
    DaskgenError
        If the pedigree is invalid, or the result exceeds the memory budget.

    Examples
    --------
    >>> import pandas as pd
    >>> trio = pd.DataFrame({"person": ["child"], "father": ["f"], "mother": ["m"]})
    >>> dg.pedigree.jacquard(trio).stat_jacquard.sel(states=8).values.tolist()
    [0.0, 1.0, 0.0, 1.0, 0.0]
    """
    check_range("n_drops", n_drops, 1, 1e9, integer=True)
    check_range("seed", seed, 0, 2**63, integer=True)
    pedigree = as_pedigree(pedigree)
    pairs = compute_related_pairs(pedigree, compute_gene_weights(pedigree))
    pair_indices = np.column_stack([pairs["pair_sample_0"], pairs["pair_sample_1"]])
    description = f"Nine coefficients for each of {len(pair_indices):,} pairs"
    workers = get_current_workers().reserve_client_memory(
        200 * len(pair_indices), description, MEMORY_HINT
    )
    starts = np.searchsorted(pair_indices[:, 0], np.arange(len(pedigree) + 1))
    local_indices, tasks, rows = np.empty(len(pedigree), np.int32), [], []
    for members in iter_kindred_batches(pedigree, _TASK_PAIRS):
        individuals = members.ravel()
        local_indices[individuals] = np.arange(len(individuals))
        pair_rows = np.concatenate(
            [np.arange(starts[index], starts[index + 1]) for index in individuals]
        )
        descent = DescentGraph.from_pedigree(pedigree, False, individuals)
        # All tasks of a large family use the same seed, and so the same drops.
        for part in np.array_split(pair_rows, len(pair_rows) // (16 * _TASK_PAIRS) + 1):
            tasks.append(
                create_task(
                    _count_states,
                    pair_indices=local_indices[pair_indices[part]],
                    n_drops=n_drops,
                    descent=descent,
                    seed=(seed, individuals[0]),
                )
            )
            rows.append(part)
    workers = workers.limit_threads(
        30 * _DROPS_PER_BATCH * int(np.bincount(pedigree.kindred).max()), description
    )
    coefficients = np.empty((len(pair_indices), 9))
    coefficients[np.concatenate(rows)] = (
        np.concatenate(compute_tasks(tasks, "Gene drops", workers)) / n_drops
    )
    variables = {name: xr.Variable("pairs", values) for name, values in pairs.items()}
    variables["stat_jacquard"] = xr.Variable(("pairs", "states"), coefficients)
    variables["sample_inbreeding"] = xr.Variable(
        "samples", 2 * pairs["stat_kinship"][starts[1:] - 1] - 1
    )
    labels = {
        "sample_id": make_string_variable("samples", pedigree.ids),
        "states": np.arange(1, 10),
    }
    return xr.Dataset(
        variables, labels, make_provenance_attrs("pedigree.jacquard", n_drops=n_drops, seed=seed)
    )


def _classify_state(first_autozygous: int, second_autozygous: int, n_shared: int) -> int:
    """Return the 0-based Jacquard state. `n_shared` counts IBD matches in the four cross pairs."""
    if first_autozygous or second_autozygous:
        return (0 if first_autozygous and second_autozygous else 2 if first_autozygous else 4) + (
            n_shared == 0
        )
    return 8 - min(n_shared, 2)


_STATE_INDICATORS = np.eye(9, dtype=np.int64)[
    [_classify_state(*case) for case in product((0, 1), (0, 1), range(5))]
]


def _count_states(
    descent: DescentGraph, pair_indices: Array, n_drops: int, seed: tuple[int, int]
) -> Array:
    rng, counts = (
        np.random.default_rng(seed),
        np.zeros((len(pair_indices), len(_STATE_INDICATORS)), np.int64),
    )
    for drops in iter_slices(n_drops, _DROPS_PER_BATCH):
        shape = len(descent.depth), 2, drops.stop - drops.start
        genes = descent.trace_founder_genes(rng.integers(0, 2, shape, bool))
        genes = genes.astype(np.min_scalar_type(2 * len(genes)))
        is_autozygous = (genes[:, 0] == genes[:, 1]).view(np.uint8)
        for rows in iter_slices(len(pair_indices), _BLOCK_CELLS // shape[2]):
            first, second = pair_indices[rows].T
            matches = (genes[first, :, None] == genes[second, None]).view(np.uint8)
            case = (
                10 * is_autozygous[first]
                + 5 * is_autozygous[second]
                + matches.sum((1, 2), dtype=np.uint8)
            )
            cells = case + len(_STATE_INDICATORS) * np.arange(len(case))[:, None]
            case_counts = np.bincount(cells.ravel(), minlength=len(_STATE_INDICATORS) * len(case))
            counts[rows] += case_counts.reshape(len(case), -1)
    return counts @ _STATE_INDICATORS
