"""The mapping from features to reduced variables, and its application to new samples."""

import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.batching import iter_slices
from daskgen.dataset.labels import make_provenance_attrs, to_string_array
from daskgen.dataset.results import ResultDestination, ResultWriter
from daskgen.engine.resources import Workers, get_current_workers
from daskgen.engine.tasks import compute_tasks
from daskgen.errors import DaskgenError
from daskgen.io.location import PathLike, StorageOptions
from daskgen.io.store.zarr_array import ZarrArray
from daskgen.reduction.blocks import FeatureBlock
from daskgen.reduction.features import BlockedFeatures
from daskgen.reduction.reducers import ReducerLike, reduce_features, split_by_label
from daskgen.reduction.tables import build_id_coordinates
from daskgen.typing import Array

_MAPPING_VARIABLES = (
    "feature_id",
    "feature_group",
    "feature_weight",
    "feature_mean",
    "group_id",
    "group_offset",
)
_BAND_CELLS = 1 << 24  # per row of chunks, so that a few samples can be read cheaply


def mapping_key(fit: xr.Dataset) -> pd.DataFrame:
    """List each reduced variable's features, in the format of the R package `partition`.

    Parameters
    ----------
    fit
        A result of `partition` or `super_partition`.

    Returns
    -------
    A DataFrame of `variable`, `mapping` (a list of feature IDs), `information` and `indices`
    (1-based column numbers). For `super_partition`, it also has `cluster`.

    Raises
    ------
    DaskgenError
        If `fit` is not a complete result of `partition` or `super_partition`.

    Examples
    --------
    >>> list(dg.mapping_key(dg.partition(dg.simulate.omics(60, 40), 0.5)))
    ['variable', 'mapping', 'information', 'indices']
    """
    _check_fit(fit, *_MAPPING_VARIABLES, "group_information")
    members, ids = split_by_label(fit["feature_group"].values), fit["feature_id"].values
    key = {
        "variable": fit["group_id"].values,
        "mapping": [ids[rows].tolist() for rows in members],
        "information": fit["group_information"].values,
        "indices": [(rows + 1).tolist() for rows in members],
    }
    if "feature_cluster" in fit:
        key["cluster"] = fit["feature_cluster"].values[[rows[0] for rows in members]]
    return pd.DataFrame(key)


def apply_partition(
    data: Any,
    fit: xr.Dataset,
    *,
    reducer: Callable[[Array], Array] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Reduce new samples with the groups, weights and scale of a fit.

    Parameters
    ----------
    data
        As for `partition`. Features are matched by name, in any order; extra features are ignored.
        A missing call is imputed as the variant's mean in the fit.
    fit
        A result of `partition` or `super_partition`.
    reducer
        The fit's custom reducer function, if it had one. It is called on the new values.
    out, overwrite, storage_options
        As for `partition`.

    Returns
    -------
    A Dataset of `reduced` (samples, groups).

    Raises
    ------
    DaskgenError
        If `data` lacks one of the fit's features, or `reducer` does not match the fit.

    Examples
    --------
    >>> table = dg.simulate.omics(60, 40)
    >>> fit = dg.partition(table[:50], 0.5)
    >>> dg.apply_partition(table[50:], fit).sizes["samples"]
    10
    """
    _check_fit(fit, *_MAPPING_VARIABLES)
    fit = fit[list(_MAPPING_VARIABLES)].compute()
    if np.isnan(fit["feature_weight"].values).any() != callable(reducer):
        raise DaskgenError(
            "Pass a function as reducer if and only if fit was made with a custom reducer; got "
            f"reducer={reducer!r}."
        )
    destination = ResultDestination.from_options(
        out, overwrite, storage_options, inputs=[data, fit]
    )
    means = pd.Series(fit["feature_mean"].values, to_string_array(fit["feature_id"].values))
    features = BlockedFeatures.from_data(data, storage_options, means)
    rows = pd.Index(features.ids).get_indexer(means.index)
    workers = reserve_result_memory(
        get_current_workers(), features, fit.sizes["groups"], destination
    )
    features, workers = features.reserve_cache(workers)
    coords = build_id_coordinates(group=to_string_array(fit["group_id"].values))
    labels = xr.Dataset(coords=coords, attrs=make_provenance_attrs("apply_partition"))
    return add_reduced_table(
        labels, features.cache_blocks(workers), rows, fit, reducer, destination, workers
    )


def reserve_result_memory(
    workers: Workers,
    features: BlockedFeatures,
    n_groups: int,
    destination: ResultDestination | None,
) -> Workers:
    """Reserve client memory for the reduced table, unless it is written to `destination`."""
    size = 0 if destination else features.n_samples * n_groups * features.dtype.itemsize
    return workers.reserve_client_memory(size, "The result", "write it to Zarr with out= (--zarr)")


def add_reduced_table(
    labels: xr.Dataset,
    features: BlockedFeatures,
    rows: Array,
    fit: xr.Dataset,
    reducer: ReducerLike | None,
    destination: ResultDestination | None,
    workers: Workers,
) -> xr.Dataset:
    """Add the reduced table to `labels`. `rows` is each fit feature's index in `features`."""
    groups, weights = fit["feature_group"].values, fit["feature_weight"].values
    offsets, block_size, n = fit["group_offset"].values, features.block_size, features.n_samples
    workers = workers.limit_threads(32 * n * min(block_size, len(rows)), f"Reducing {n:,} samples")
    labels = labels.assign_coords(build_id_coordinates(sample=features.sample_ids))
    batches = [batch[np.argsort(rows[batch])] for batch in split_by_label(groups // block_size)]

    mappings = [
        {
            "groups": groups[batch] - offset,
            "weights": weights[batch],
            "offsets": offsets[offset : offset + block_size],
        }
        | {"reducer": reducer, "dtype": features.dtype}
        for offset, batch in zip(range(0, len(offsets), block_size), batches, strict=True)
    ]
    if destination is None:
        reduced, step = np.empty((len(offsets), n), features.dtype), 4 * workers.threads
        tasks = [
            features.build_task(rows[r], reduce_features, **m)
            for r, m in zip(batches, mappings, strict=True)
        ]
        for task_slice in iter_slices(len(tasks), step):  # avoids two copies of the result
            for offset, part in enumerate(
                compute_tasks(tasks[task_slice], None, workers), task_slice.start
            ):
                reduced[offset * block_size : (offset + 1) * block_size] = part
        return labels.assign(reduced=(("samples", "groups"), reduced.T))
    writer = ResultWriter(destination.start_job(workers, uuid.uuid4().hex))
    sizes, chunks = (
        {"samples": n, "groups": len(offsets)},
        (max(_BAND_CELLS // len(offsets), 16), block_size),
    )
    array = writer.declare_array("reduced", sizes, chunks, features.dtype)
    tasks = [
        features.build_task(
            rows[batch], _write_reduced_chunks, array=array, column=offset, **mapping
        )
        for offset, (batch, mapping) in enumerate(zip(batches, mappings, strict=True))
    ]
    compute_tasks(tasks, "Writing", workers)
    variables = {str(name): variable for name, variable in labels.variables.items()}
    return writer.publish(variables, labels.attrs).set_coords(list(labels.coords))


def _write_reduced_chunks(
    values: FeatureBlock, array: ZarrArray, column: int, **mapping: Any
) -> None:
    reduced = reduce_features(values, **mapping).T
    for chunk_row, rows in enumerate(iter_slices(len(reduced), array.chunks[0])):
        array.write_chunk((chunk_row, column), reduced[rows])


def _check_fit(fit: Any, *names: str) -> None:
    if not isinstance(fit, xr.Dataset) or not all(name in fit for name in names):
        raise DaskgenError("fit must be the result of partition() or super_partition().")
    if not np.array_equal(np.unique(fit["feature_group"]), np.arange(fit.sizes["groups"])):
        raise DaskgenError(
            "fit must keep all its groups and features. Subset the result instead of fit."
        )
