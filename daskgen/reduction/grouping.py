"""The task that partitions one set of features, and the assembly of its results."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr

from daskgen.engine.resources import Workers
from daskgen.errors import DaskgenError, format_examples
from daskgen.log import logger
from daskgen.reduction.agglomeration import agglomerate_features
from daskgen.reduction.blocks import FeatureBlock
from daskgen.reduction.features import BlockedFeatures
from daskgen.reduction.kmeans import search_kmeans
from daskgen.reduction.method import MergedGroups, PartitionMethod
from daskgen.reduction.reducers import fit_weights
from daskgen.reduction.tables import build_id_coordinates
from daskgen.typing import Array

_MAX_SCRATCH_BYTES = 100 << 20


@dataclass(frozen=True, repr=False)
class FeatureGrouping:
    """The groups of one feature set: unmerged features in input order, then merged groups."""

    groups: Array  # of each feature
    weights: Array  # of each feature
    means: Array  # of each feature
    offsets: Array
    information: Array  # of the merged groups


def iter_merged_groups(
    values: Array, thresholds: list[float], method: PartitionMethod
) -> Iterator[MergedGroups]:
    """Yield the merged groups at each threshold. Constant rows are never merged."""
    varying = np.flatnonzero(values.min(axis=1) < values.max(axis=1)).tolist()
    if len(varying) < 2:
        yield from ([] for _ in thresholds)
        return
    partitioner = search_kmeans if method.partitioner == "kmeans" else agglomerate_features
    rows = values if len(varying) == len(values) else values[varying]
    rows = rows if method.needs_only_products else rows.astype(np.float64, copy=False)
    for merged in partitioner(rows, thresholds, method, method.resolve_max_failures(len(values))):
        yield [
            ([varying[index] for index in members], information) for members, information in merged
        ]


def group_features(
    block: FeatureBlock, threshold: float, method: PartitionMethod
) -> FeatureGrouping:
    values = block[:]
    (merged,) = iter_merged_groups(values, [threshold], method)
    order = np.arange(len(values))
    for number, (members, _) in enumerate(merged, len(values)):
        order[members] = number
    groups = np.unique(order, return_inverse=True)[1]
    means = values.mean(axis=1, dtype=np.float64)
    weights, offsets = fit_weights(values, means, groups, method.reducer)
    information = np.array([information for _, information in merged])
    return FeatureGrouping(groups, weights, means, offsets, information)


def limit_grouping_threads(
    workers: Workers,
    features: BlockedFeatures,
    size: int,
    method: PartitionMethod,
    hint: str,
    n_gram_copies: int = 1,
) -> Workers:
    """Limit `workers` to the threads that can each hold the Gram matrix of `size` features."""
    n_gram_copies = 3 if method.partitioner == "kmeans" else n_gram_copies
    bytes_per_cell = 2 * features.dtype.itemsize + (0 if method.needs_only_products else 48)
    cells = size * features.n_samples
    required_bytes = (
        8 * n_gram_copies * size**2 + bytes_per_cell * cells + min(24 * cells, _MAX_SCRATCH_BYTES)
    )
    return workers.limit_threads(required_bytes, f"Grouping {size:,} features", hint)


def check_prefix(prefix: str, ids: Array) -> None:
    """Raise if any of `ids` could collide with a merged group's name."""
    if not isinstance(prefix, str):
        raise DaskgenError(f"prefix must be a string; got {prefix!r}.")
    if conflicts := [
        name for name in ids if name.startswith(prefix) and name[len(prefix) :].isdigit()
    ]:
        raise DaskgenError(
            f"Column {format_examples(conflicts)} conflicts with the names of merged groups for "
            f"prefix={prefix!r}. Choose another prefix (--name-prefix)."
        )


def build_fit_dataset(
    ids: Array, parts: list[tuple[Array, FeatureGrouping]], prefix: str
) -> xr.Dataset:
    """Combine groupings of disjoint rows: unmerged features in input order, then merged groups."""
    count = len(ids)
    order, (weights, means), next_key = np.empty(count, np.int64), np.empty((2, count)), count
    for rows, part in parts:
        n_unmerged = len(part.offsets) - len(part.information)
        order[rows] = np.where(part.groups < n_unmerged, rows, next_key + part.groups - n_unmerged)
        weights[rows], means[rows], next_key = (
            part.weights,
            part.means,
            next_key + len(part.information),
        )
    keys, groups, sizes = np.unique(order, return_inverse=True, return_counts=True)
    offsets = np.empty(len(keys))
    for rows, part in parts:
        offsets[groups[rows]] = part.offsets[part.groups]
    unmerged = ids[keys[keys < count]]
    names = np.array([*unmerged, *(f"{prefix}{i + 1}" for i in range(next_key - count))], object)
    information = np.concatenate([np.ones(len(unmerged)), *(part.information for _, part in parts)])
    logger.info(
        f"Reduced {count:,} features to {len(keys):,}, of which {next_key - count:,} are merged."
    )
    variables = {
        "feature_group": ("features", groups),
        "feature_weight": ("features", weights),
        "feature_mean": ("features", means),
        "group_information": ("groups", information),
        "group_size": ("groups", sizes),
        "group_offset": ("groups", offsets),
    }
    return xr.Dataset(variables, build_id_coordinates(feature=ids, group=names))
