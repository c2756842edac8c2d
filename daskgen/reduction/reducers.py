"""Reducers, which combine each group of features into one variable."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from daskgen.errors import DaskgenError
from daskgen.reduction.blocks import FeatureBlock, iter_block_slices, iter_centered_blocks
from daskgen.reduction.metrics import compute_smaller_gram, normalize_rows
from daskgen.typing import Array

type ReducerLike = str | Callable[[Array], Array]
REDUCERS = ("mean", "pc1")


def split_by_label(groups: Array) -> list[Array]:
    """Return the indices that have each label 0, 1, ... in `groups`."""
    return np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])


def sum_groups(values: Array, groups: Array, weights: Array, n_groups: int) -> Array:
    """Return the weighted sum of each group's rows."""
    shape = n_groups, len(groups)
    return sparse.csc_array((weights, groups, np.arange(len(groups) + 1)), shape) @ values


def compute_pc1_loadings(normalized: Array) -> Array:
    """Return the PC1 loadings, signed so that their sum, or else the first, is positive."""
    vector = np.linalg.eigh(compute_smaller_gram(normalized))[1][:, -1]
    loadings = vector if len(vector) == len(normalized) else normalized @ vector
    total = loadings.sum()
    return loadings if (total if abs(total) > 1e-9 else loadings[0]) >= 0 else -loadings


def call_reducer(reducer: Callable[[Array], Array], members: Array) -> Array:
    reduced = np.asarray(reducer(members.T))
    if reduced.shape != members.shape[1:] or reduced.dtype.kind not in "biuf":
        raise DaskgenError(
            f"reducer must return a number for each of the {members.shape[1]:,} samples; got "
            f"{reduced.dtype} of shape {reduced.shape}."
        )
    if not np.isfinite(reduced).all():
        raise DaskgenError("reducer returned a missing or infinite value.")
    return reduced.astype(np.float64)


def make_representative_function(
    values: Array, reducer: ReducerLike
) -> Callable[[list[int]], Array]:
    """Return a function from row indices to their unscaled reduced variable."""
    if callable(reducer):
        return lambda members: call_reducer(reducer, values[members])
    if reducer == "mean":
        return lambda members: values[members].sum(axis=0, dtype=np.longdouble).astype(float)
    normalized = normalize_rows(values)
    return lambda members: compute_pc1_loadings(normalized[members]) @ normalized[members]


def fit_weights(
    values: Array, means: Array, groups: Array, reducer: ReducerLike
) -> tuple[Array, Array]:
    """Return feature weights and group offsets that give each merged group mean 0 and SD 1."""
    is_merged, weights = np.bincount(groups) > 1, np.ones(len(groups))
    if callable(reducer):
        return np.where(is_merged[groups], np.nan, 1), np.where(is_merged, np.nan, 0)
    if reducer == "pc1":
        for rows in (rows for rows in split_by_label(groups) if len(rows) > 1):
            members = values[rows].astype(np.float64)
            weights[rows] = compute_pc1_loadings(normalize_rows(members)) / members.std(axis=1)
    squares = np.zeros(len(is_merged))
    for block in iter_centered_blocks(values, means):
        sums = sum_groups(block, groups, weights, len(is_merged))
        squares += np.vecdot(sums, sums)
    deviations = np.sqrt(squares / (values.shape[1] - 1))
    weights /= np.where(is_merged, np.where(deviations > 0, deviations, np.inf), 1)[groups]
    return weights, np.where(is_merged, -np.bincount(groups, weights * means), 0)


def reduce_features(
    values: FeatureBlock,
    groups: Array,
    weights: Array,
    offsets: Array,
    reducer: ReducerLike | None,
    dtype: Any,
) -> Array:
    """Return the reduced (groups, samples) array."""
    if len(groups) == len(offsets):  # nothing is merged
        return values[np.argsort(groups)].astype(dtype, copy=False)
    reduced = np.repeat(offsets[:, None], values.shape[1], axis=1)
    for part in iter_block_slices(*values.shape):
        group_ids, group_indices = np.unique(groups[part], return_inverse=True)
        reduced[group_ids] += sum_groups(values[part], group_indices, weights[part], len(group_ids))
    if callable(reducer):
        for group, rows in enumerate(split_by_label(groups)):
            if len(rows) > 1:
                reduced[group] = call_reducer(reducer, values[rows].astype(np.float64))
    return reduced.astype(dtype, copy=False)
