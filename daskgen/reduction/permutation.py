"""A permutation test of how much Partition merges when features are independent."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from daskgen.dataset.labels import make_provenance_attrs
from daskgen.engine.resources import get_current_workers
from daskgen.engine.tasks import compute_tasks
from daskgen.errors import DaskgenError, check_range
from daskgen.reduction.blocks import FeatureSelection
from daskgen.reduction.features import BlockedFeatures
from daskgen.reduction.grouping import iter_merged_groups, limit_grouping_threads
from daskgen.reduction.method import PartitionMethod
from daskgen.typing import Array

SUMMARIES = ("min_information", "n_merged_groups", "n_merged_features")
_OPTIONS = ("partitioner", "correlation", "metric", "reducer", "tolerance", "niter", "search")


def partition_test(
    data: Any,
    thresholds: float | Iterable[float] = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6),
    *,
    n_permutations: int = 100,
    seed: int = 0,
    **options: Any,
) -> xr.Dataset:
    """Compare `partition` on the data with replicates in which each feature is permuted.

    Parameters
    ----------
    data
        As for `partition`.
    thresholds
        The information thresholds. All use the same permutations.
    n_permutations, seed
        The number of permuted replicates, and their random seed.
    **options
        The grouping options of `partition`, such as `partitioner` and `niter`.

    Returns
    -------
    A Dataset of `min_information`, `n_merged_groups` and `n_merged_features` (thresholds). Each
    also appears with the prefix `permuted_` (thresholds, permutations) and, as the mean over
    permutations, `expected_`.

    Raises
    ------
    DaskgenError
        If an option is unknown, or for the same inputs as `partition`.

    Examples
    --------
    >>> result = dg.partition_test(dg.simulate.omics(60, 40), [0.3, 0.6], n_permutations=5)
    >>> result.permuted_n_merged_groups.shape
    (2, 5)
    """
    if unknown := set(options) - set(_OPTIONS):
        raise DaskgenError(f"partition_test takes {', '.join(_OPTIONS)}; got {min(unknown)}.")
    method = PartitionMethod.from_options(**options, seed=seed)
    levels: list[Any] = [thresholds]
    if isinstance(thresholds, Iterable) and not isinstance(thresholds, str):
        levels = list(thresholds)
    check_range("The number of thresholds", len(levels), 1, 1000)
    check_range("n_permutations", n_permutations, 1, 1e5, integer=True)
    features = BlockedFeatures.from_data(data)
    method.check_inputs(levels, features.n_samples)
    count = len(features.ids)
    features, workers = features.reserve_cache(get_current_workers())
    workers = limit_grouping_threads(
        workers, features, count, method, "use fewer features", n_gram_copies=3
    )
    features, rows = features.cache_blocks(workers), np.arange(count)
    tasks = [
        features.build_task(
            rows, _summarize_permutation, permutation=permutation, thresholds=levels, method=method
        )
        for permutation in range(n_permutations + 1)
    ]
    summaries = np.transpose(compute_tasks(tasks, "Permutations", workers))
    variables: dict[str, Any] = {}
    for name, table in zip(SUMMARIES, summaries, strict=True):
        table = table.astype(int) if name.startswith("n_") else table
        variables[name] = "thresholds", table[:, 0]
        variables[f"expected_{name}"] = "thresholds", table[:, 1:].mean(axis=1)
        variables[f"permuted_{name}"] = ("thresholds", "permutations"), table[:, 1:]
    attrs = make_provenance_attrs(
        "partition_test", n_permutations=n_permutations, **method.to_attrs()
    )
    return xr.Dataset(variables, {"thresholds": levels}, attrs)


def _summarize_permutation(
    selection: FeatureSelection, permutation: int, thresholds: list[float], method: PartitionMethod
) -> Array:
    """Return a (thresholds, `SUMMARIES`) array. `permutation` 0 is the original data."""
    values = selection[:]  # indexing copies the values
    if permutation:
        np.random.default_rng([method.seed, permutation]).permuted(values, axis=1, out=values)
    rows = [
        (min((x for _, x in merged), default=1), len(merged), sum(len(rows) for rows, _ in merged))
        for merged in iter_merged_groups(values, thresholds, method)
    ]
    return np.array(rows, float)
