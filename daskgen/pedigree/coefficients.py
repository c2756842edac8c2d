"""Pedigree-based kinship, inbreeding and dominance coefficients."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr

from daskgen.batching import iter_slices
from daskgen.dataset.labels import make_provenance_attrs, make_string_variable
from daskgen.dataset.sex import MALE
from daskgen.engine.resources import get_current_workers
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.errors import DaskgenError
from daskgen.kernels.pedigree import fill_kinship
from daskgen.pedigree.dominance import compute_exact_delta7
from daskgen.pedigree.model import Pedigree, PedigreeLike, as_pedigree
from daskgen.typing import AnyVariable, Array

MEMORY_HINT = "use fewer individuals"
_AXES = ("samples_0", "samples_1")
_MAX_DEFAULT_DENSE_SIZE = 2000  # individuals
_TASK_CELLS = 1 << 22
_BYTES_PER_PAIR = 48  # peak, during concatenation and sorting


@dataclass(frozen=True, repr=False)
class KindredBatch:
    """Mutually unrelated kindreds of equal size. Arrays have leading axes (groups, individuals)."""

    members: Array  # ascending pedigree indices; the other fields index within the group
    order: Array  # topological order: sources first
    sources: Array  # 0 where unknown
    gene_weights: Array  # as for `fill_kinship`
    twin: Array
    depth: Array

    @classmethod
    def from_pedigree(cls, pedigree: Pedigree, members: Array, gene_weights: Array) -> KindredBatch:
        local_indices = np.zeros(len(pedigree) + 1, np.uint32)
        local_indices[members] = np.arange(members.shape[1])
        order = np.argsort(pedigree.depth[members], axis=1, kind="stable").astype(np.uint32)
        sources, twin = (
            local_indices[pedigree.sources[members]],
            local_indices[pedigree.twin[members]],
        )
        return cls(members, order, sources, gene_weights[members], twin, pedigree.depth[members])

    def compute_kinship(self) -> Array:
        out = np.zeros((*self.members.shape, self.members.shape[1]), np.float32)
        order_index = np.arange(len(out))[:, None], self.order
        fill_kinship(self.order, self.sources[order_index], self.gene_weights[order_index], out)
        return out

    def compute_delta7(
        self, kinship: Array, group: Array, i: Array, j: Array, memory: int
    ) -> Array:
        """Compute Delta7 from the parents' kinship, or by exact recursion if i or j is inbred."""
        i, j = self.twin[group, i], self.twin[group, j]
        first, second = self.sources[group, i], self.sources[group, j]
        parallel_term, crossed_term = (
            kinship[group, first[..., 0], second[..., side]]
            * kinship[group, first[..., 1], second[..., 1 - side]]
            for side in (0, 1)
        )
        has_parents = (self.gene_weights[group, i, 3] > 0) & (self.gene_weights[group, j, 3] > 0)
        inbreeding = 2 * kinship[group, i, i] - 1
        values = np.where(i == j, 1 - inbreeding, (parallel_term + crossed_term) * has_parents)
        # Self-kinship loses very small inbreeding to rounding, so use the parents' kinship.
        parent_kinship = kinship[np.arange(len(kinship))[:, None], *self.sources.transpose(2, 0, 1)]
        is_inbred = parent_kinship * self.gene_weights[..., 3] > 0
        needs_exact = (is_inbred[group, i] | is_inbred[group, j]) & (i != j)
        if needs_exact.any():
            needs_exact &= kinship[group, i, j] > 0
            group, i, j = (
                np.broadcast_to(indices, needs_exact.shape)[needs_exact]
                for indices in (group, i, j)
            )
            values[needs_exact] = compute_exact_delta7(
                *self._build_gene_graph(), kinship, (group, i, j), memory
            )
        return values

    def _build_gene_graph(self) -> tuple[Array, Array]:
        """Return each gene's sources and depth in the format of `compute_exact_delta7`."""
        is_copy = self.twin != np.arange(self.twin.shape[1])
        sides = np.where(is_copy[..., None, None], [[0], [1]], [0, 1])
        gene_sources = (2 * self.sources[..., None] + sides).astype(np.int32)
        depth = self.depth[..., None] * (self.gene_weights[..., :2] > 0)
        return gene_sources.reshape(len(depth), -1, 2), depth.reshape(len(depth), -1).astype(
            np.int32
        )


def kinship(
    pedigree: PedigreeLike,
    *,
    x_linked: bool = False,
    delta7: bool = False,
    sparse: bool | None = None,
) -> xr.Dataset:
    """Compute pedigree kinship: the probability that two random alleles are identical by descent.

    Founders are unrelated and not inbred. The result is accepted as `grm` by `heritability` and
    `gwas`.

    Parameters
    ----------
    pedigree
        A `Pedigree`, or a path or DataFrame for `read`.
    x_linked
        Compute X-linked kinship, for which males are hemizygous.
    delta7
        Also compute Jacquard's seventh coefficient, which weights dominance variance: the
        probability that a pair shares both alleles identical by descent (IBD) and neither is
        autozygous.
    sparse
        Return only the related pairs. The default is sparse if there are over 2,000 individuals and
        that form is smaller.

    Returns
    -------
    A float32 Dataset of `sample_inbreeding` (samples), `stat_kinship` and, if requested,
    `stat_delta7`. Dense statistics have dimensions (samples_0, samples_1). Sparse ones have the
    dimension `pairs`, with `pair_sample_0` and `pair_sample_1` as indices into `sample_id`; they
    hold the lower triangle, including the diagonal.

    Raises
    ------
    DaskgenError
        If both `x_linked` and `delta7` are set, or the result exceeds the memory budget.

    Examples
    --------
    >>> import pandas as pd
    >>> trio = pd.DataFrame({"person": ["child"], "father": ["f"], "mother": ["m"]})
    >>> dg.pedigree.kinship(trio).stat_kinship.values[0].tolist()
    [0.5, 0.25, 0.25]
    """
    pedigree = as_pedigree(pedigree)
    if x_linked and delta7:
        raise DaskgenError(
            "delta7 is defined for autosomes only; got delta7=True and x_linked=True."
        )
    gene_weights, n_individuals = compute_gene_weights(pedigree, x_linked), len(pedigree)
    if sparse is None:
        sizes = np.bincount(pedigree.kindred)
        sparse = bool(
            n_individuals > _MAX_DEFAULT_DENSE_SIZE
            and _BYTES_PER_PAIR * (sizes @ sizes) < 8 * n_individuals**2
        )
    labels = {"sample_id": make_string_variable("samples", pedigree.ids)}
    if sparse:
        pairs = compute_related_pairs(pedigree, gene_weights, delta7)
        variables = {name: xr.Variable("pairs", values) for name, values in pairs.items()}
        self_kinship = pairs["stat_kinship"][pairs["pair_sample_0"] == pairs["pair_sample_1"]]
    else:
        variables = _compute_dense_matrices(pedigree, gene_weights, delta7)
        labels |= {axis: make_string_variable(axis, pedigree.ids) for axis in _AXES}
        self_kinship = variables["stat_kinship"].values.diagonal()
    inbreeding = np.where(x_linked & (pedigree.sex == MALE), np.nan, 2 * self_kinship - 1)
    variables["sample_inbreeding"] = xr.Variable("samples", inbreeding)
    return xr.Dataset(
        variables, labels, make_provenance_attrs("pedigree.kinship", x_linked=int(x_linked))
    )


def compute_gene_weights(pedigree: Pedigree, x_linked: bool = False) -> Array:
    """Return the (individuals, 4) transmission weights that `fill_kinship` takes."""
    is_known = pedigree.sources >= 0
    gene_weights = np.c_[is_known, np.ones(len(pedigree)), is_known.all(axis=1)] / 2
    if x_linked:
        pedigree.check_sex_is_known()
        is_male = pedigree.sex == MALE
        gene_weights[is_male] *= [0, 2, 2, 0]
    gene_weights[pedigree.twin != np.arange(len(pedigree))] = [0.5, 0.5, 0, 1]
    return gene_weights.astype(np.float32)


def _compute_dense_matrices(
    pedigree: Pedigree, gene_weights: Array, delta7: bool
) -> dict[str, AnyVariable]:
    """Compute the dense matrices on the client, which is faster than transferring them."""
    all_indices = np.arange(len(pedigree))
    description = f"A matrix of {len(pedigree):,} x {len(pedigree):,} individuals"
    n_bytes = 4 * (1 + delta7) * len(pedigree) ** 2
    workers = get_current_workers().reserve_client_memory(n_bytes, description, MEMORY_HINT)
    group = KindredBatch.from_pedigree(pedigree, all_indices[None], gene_weights)
    values = group.compute_kinship()
    matrices = {"stat_kinship": xr.Variable(_AXES, values[0])}
    if delta7:
        delta7_matrix = np.empty_like(values[0])
        for rows in np.array_split(all_indices, len(all_indices) ** 2 // _TASK_CELLS + 1):
            delta7_matrix[rows] = group.compute_delta7(
                values, np.array(0), rows[:, None], all_indices, workers.task_memory
            )
        matrices["stat_delta7"] = xr.Variable(_AXES, delta7_matrix)
    return matrices


def iter_kindred_batches(pedigree: Pedigree, max_pairs: int) -> Iterator[Array]:
    """Yield (groups, individuals) arrays of equal-sized kindreds, about `max_pairs` pairs each."""
    sizes = np.bincount(pedigree.kindred)[pedigree.kindred]
    order = np.lexsort((pedigree.kindred, sizes))
    for members in np.split(order, np.flatnonzero(np.diff(sizes[order])) + 1):
        size = sizes[members[0]]
        groups = members.reshape(-1, size)
        yield from (groups[rows] for rows in iter_slices(len(groups), max_pairs // size**2))


def compute_related_pairs(
    pedigree: Pedigree, gene_weights: Array, delta7: bool = False, mask: Array | None = None
) -> dict[str, Array]:
    """Compute the columns of a sparse kinship result for the individuals in `mask`."""
    mask = np.ones(len(pedigree), bool) if mask is None else mask
    sizes, selected_counts = np.bincount(pedigree.kindred), np.bincount(pedigree.kindred, mask)
    description, n_pairs = (
        f"The kinship of a family of {sizes.max():,} individuals",
        int(selected_counts @ selected_counts) // 2,
    )
    workers = get_current_workers().reserve_client_memory(
        _BYTES_PER_PAIR * n_pairs, description, MEMORY_HINT
    )
    workers = workers.limit_threads(6 * int(sizes.max()) ** 2, description)
    tasks = [
        create_task(
            _compute_batch_pairs,
            groups=KindredBatch.from_pedigree(pedigree, members, gene_weights),
            mask=mask[members],
            delta7=delta7,
            memory=workers.task_memory,
        )
        for members in iter_kindred_batches(pedigree, _TASK_CELLS)
    ]
    return _concatenate_pairs(compute_tasks(tasks, "Kinship", workers))


def compute_subset_kinship(pedigree: Pedigree, individuals: Array) -> tuple[Array, Array, Array]:
    """Return the related pairs as indices into `individuals` (larger first), and their kinship."""
    sample = np.full(len(pedigree), -1)
    sample[individuals] = np.arange(len(individuals))
    pairs = compute_related_pairs(pedigree, compute_gene_weights(pedigree), mask=sample >= 0)
    first, second = sample[pairs["pair_sample_0"]], sample[pairs["pair_sample_1"]]
    return np.maximum(first, second), np.minimum(first, second), pairs["stat_kinship"]


def _concatenate_pairs(parts: list[dict[str, Array]]) -> dict[str, Array]:
    """Concatenate `parts` in order of first sample. Each is sorted; no two share a first sample."""
    pairs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.argsort(pairs["pair_sample_0"], kind="stable")
    return {name: values[order] for name, values in pairs.items()}


def _compute_batch_pairs(
    groups: KindredBatch, delta7: bool, mask: Array, memory: int
) -> dict[str, Array]:
    values = groups.compute_kinship()
    is_included = values > 0
    is_included &= np.tri(values.shape[1], dtype=bool)
    is_included &= mask[:, :, None]
    is_included &= mask[:, None]
    group, i, j = np.nonzero(is_included)
    members = groups.members.astype(np.int32)
    pairs = {"pair_sample_0": members[group, i], "pair_sample_1": members[group, j]}
    pairs["stat_kinship"] = values[is_included]
    return pairs | (
        {"stat_delta7": groups.compute_delta7(values, group, i, j, memory)} if delta7 else {}
    )
