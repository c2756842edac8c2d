"""Partition (Millstein et al., 2020), and Super Partition for large numbers of features."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.labels import make_provenance_attrs, to_string_array
from daskgen.dataset.results import ResultDestination
from daskgen.engine.resources import Workers, get_current_workers
from daskgen.engine.tasks import compute_tasks
from daskgen.errors import DaskgenError, check_range, format_examples
from daskgen.io.location import PathLike, StorageOptions
from daskgen.log import logger
from daskgen.reduction.features import BlockedFeatures
from daskgen.reduction.grouping import (
    build_fit_dataset,
    check_prefix,
    group_features,
    limit_grouping_threads,
)
from daskgen.reduction.mapping import add_reduced_table, reserve_result_memory
from daskgen.reduction.method import MetricLike, PartitionMethod
from daskgen.reduction.reducers import ReducerLike, split_by_label
from daskgen.typing import Array

DEFAULT_PREFIX = "reduced_var_"


def partition(
    data: Any,
    threshold: float,
    *,
    partitioner: str = "icc",
    correlation: str = "pearson",
    metric: MetricLike | None = None,
    reducer: ReducerLike | None = None,
    tolerance: float = 1e-4,
    niter: int | None = None,
    search: str = "binary",
    seed: int = 0,
    prefix: str = DEFAULT_PREFIX,
    out: PathLike | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Merge correlated features into variables that retain a minimum fraction of information.

    Parameters
    ----------
    data
        A samples x features table: a DataFrame, a NumPy, Dask or xarray array, genotypes, or the
        path of a genotype store or of a file for `read_features`. It is not standardized.
    threshold
        The minimum information that each group retains, from 0 to 1.
    partitioner
        "icc", "minr2", "pc1" and "stdmi" repeatedly merge the most correlated pair whose union
        passes that metric. "kmeans" searches for the fewest k-means clusters that all pass the
        intraclass correlation (ICC).
    correlation
        "pearson" or "spearman", used to order the pairs.
    metric
        Overrides the partitioner's metric: one of the first four names, or a function from a
        group's (samples, members) values to a number.
    reducer
        Overrides the partitioner's reducer: "mean", "pc1", or a function from a group's values to
        one number per sample.
    tolerance
        How far below `threshold` a union may be and still be merged.
    niter
        The maximum number of consecutive failed merges. The default is a fifth of the number of
        features, and at least 10.
    search, seed
        For "kmeans": "binary" or "linear" search over k, and the seed of the initial centers.
    prefix
        The name of a merged group is this prefix and a number.
    out, overwrite, storage_options
        A Zarr store to which the workers write the result, which is then returned lazily; whether
        to replace an existing one; and options for fsspec.

    Returns
    -------
    A Dataset of `reduced` (samples, groups); `feature_group`, `feature_weight` and `feature_mean`
    (features); and `group_information`, `group_size` and `group_offset` (groups). Unmerged features
    come first, with their values and names unchanged. A merged variable is its offset plus the
    weighted sum of its members, and has mean 0 and SD 1.

    Raises
    ------
    DaskgenError
        If `data` has missing, infinite or nonnumeric values, or exceeds the memory budget.

    References
    ----------
    Millstein et al. (2020). Partition: a surjective mapping approach for dimensionality reduction.
    Bioinformatics 36:676.

    Examples
    --------
    >>> fit = dg.partition(dg.simulate.omics(60, 40), 0.5)
    >>> int(fit.group_size.sum()), fit.sizes["groups"] < 40
    (40, True)
    """
    method = PartitionMethod.from_options(
        partitioner, metric, reducer, correlation, tolerance, niter, search, seed
    )
    destination = ResultDestination.from_options(out, overwrite, storage_options, inputs=[data])
    features = _prepare_features(data, threshold, method, prefix, storage_options)
    rows = np.arange(len(features.ids))
    features, workers = features.reserve_cache(get_current_workers())
    reserve_result_memory(workers, features, len(rows), destination)
    grouping_workers = limit_grouping_threads(
        workers, features, len(rows), method, "use super_partition"
    )
    features = features.cache_blocks(workers)
    fit = _fit_clusters(features, [rows], threshold, method, prefix, grouping_workers)
    fit.attrs = make_provenance_attrs("partition", threshold=threshold, **method.to_attrs())
    workers = reserve_result_memory(workers, features, fit.sizes["groups"], destination)
    return add_reduced_table(fit, features, rows, fit, method.reducer, destination, workers)


def super_partition(
    data: Any,
    threshold: float,
    *,
    cluster_size: int = 4000,
    clusters: pd.Series | None = None,
    partitioner: str = "icc",
    correlation: str = "pearson",
    metric: MetricLike | None = None,
    reducer: ReducerLike | None = None,
    tolerance: float = 1e-4,
    niter: int | None = None,
    search: str = "binary",
    seed: int = 0,
    prefix: str = DEFAULT_PREFIX,
    out: PathLike | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Cluster the features by proximity, and run `partition` on each cluster in parallel.

    Clusters come from the Genie algorithm on the exact Euclidean minimum spanning tree of the
    features. An oversized cluster is split by Genie again, or by k-means if a part would have fewer
    than 50 features.

    Parameters
    ----------
    data, threshold, partitioner, correlation, metric, reducer, tolerance, search
        As for `partition`.
    cluster_size
        The maximum number of features in a cluster.
    clusters
        Cluster labels indexed by feature ID, such as chromosomes, to use instead of Genie's.
    niter
        As for `partition`, within each cluster.
    seed
        The random seed of k-means.
    prefix, out, overwrite, storage_options
        As for `partition`.

    Returns
    -------
    The result of `partition`, with `feature_cluster` (features). Clusters are numbered from 0: the
    largest first, then in order of their first feature. Merged groups follow that order.

    Raises
    ------
    DaskgenError
        If `clusters` lacks a feature's label, or for the same inputs as `partition`.

    References
    ----------
    Gagolewski, Bartoszuk and Cena (2016). Genie: a new, fast, and outlier-resistant hierarchical
    clustering algorithm. Inf Sci 363:8.

    Examples
    --------
    >>> fit = dg.super_partition(dg.simulate.omics(60, 200), 0.5, cluster_size=100)
    >>> int(np.bincount(fit.feature_cluster).max()) <= 100
    True
    """
    from daskgen.reduction.clusters import cluster_features

    method = PartitionMethod.from_options(
        partitioner, metric, reducer, correlation, tolerance, niter, search, seed
    )
    check_range("cluster_size", cluster_size, 2, 1e9, integer=True)
    destination = ResultDestination.from_options(out, overwrite, storage_options, inputs=[data])
    features = _prepare_features(data, threshold, method, prefix, storage_options)
    count = len(features.ids)
    parts = None if clusters is None else _parse_user_clusters(clusters, features.ids)
    features, workers = features.reserve_cache(get_current_workers(), rounded=parts is None)
    reserve_result_memory(workers, features, count, destination)  # fail before the computation
    largest = min(cluster_size, count) if parts is None else max(map(len, parts))
    grouping_workers = limit_grouping_threads(
        workers, features, largest, method, "lower --cluster-size (cluster_size=)"
    )
    features = features.cache_blocks(workers)
    parts = sorted(
        parts or cluster_features(features, cluster_size, seed, workers), key=lambda r: r[0]
    )
    parts.insert(0, parts.pop(int(np.argmax(list(map(len, parts))))))
    fit = _fit_clusters(features, parts, threshold, method, prefix, grouping_workers)
    labels = np.empty(count, np.int64)
    labels[np.concatenate(parts)] = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    fit["feature_cluster"] = "features", labels
    parameters = {"threshold": threshold, "cluster_size": cluster_size, **method.to_attrs()}
    fit.attrs = make_provenance_attrs("super_partition", **parameters)
    workers = reserve_result_memory(workers, features, fit.sizes["groups"], destination)
    return add_reduced_table(
        fit, features, np.arange(count), fit, method.reducer, destination, workers
    )


def _prepare_features(
    data: Any,
    threshold: float,
    method: PartitionMethod,
    prefix: str,
    storage_options: StorageOptions,
) -> BlockedFeatures:
    check_range("threshold", threshold, 0, 1)  # before a large file is read
    features = BlockedFeatures.from_data(data, storage_options)
    method.check_inputs([threshold], features.n_samples)
    check_prefix(prefix, features.ids)
    logger.info(f"Partitioning {features.n_samples:,} samples x {len(features.ids):,} features.")
    return features


def _fit_clusters(
    features: BlockedFeatures,
    parts: list[Array],
    threshold: float,
    method: PartitionMethod,
    prefix: str,
    workers: Workers,
) -> xr.Dataset:
    tasks = [
        features.build_task(rows, group_features, threshold=threshold, method=method)
        for rows in parts
    ]
    groupings = compute_tasks(tasks, "Partition" if len(parts) > 1 else None, workers)
    return build_fit_dataset(features.ids, list(zip(parts, groupings, strict=True)), prefix)


def _parse_user_clusters(clusters: pd.Series, ids: Array) -> list[Array]:
    if not isinstance(clusters, pd.Series) or not clusters.index.astype(str).is_unique:
        raise DaskgenError(
            "clusters must be a pandas Series of labels indexed by unique feature IDs."
        )
    labels = pd.factorize(clusters.set_axis(to_string_array(clusters.index)).reindex(ids))[0]
    if (labels < 0).any():
        raise DaskgenError(f"clusters has no label for feature {format_examples(ids[labels < 0])}.")
    return split_by_label(labels)
