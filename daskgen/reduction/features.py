"""Conversion of any input to tasks that yield validated (features, samples) blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.delayed import Delayed

from daskgen.batching import iter_slices
from daskgen.dataset.labels import check_genotypes, get_sample_ids, to_string_array
from daskgen.engine.resources import Workers
from daskgen.engine.tasks import create_task, persist_tasks
from daskgen.errors import DaskgenError, format_examples
from daskgen.io.location import StorageOptions
from daskgen.reduction.blocks import FeatureSelection, GenotypeFeatureBlock
from daskgen.reduction.tables import (
    extract_values_and_ids,
    is_genotype_store,
    read_features,
    validate_unique_ids,
)
from daskgen.typing import Array

BLOCK_FEATURES = 4096
_BLOCK_CELLS = 1 << 23
_MAX_MAGNITUDE = 1e100  # from its inverse to this, sums of squares cannot overflow or underflow
_MAX_CACHE_FRACTION = 0.3  # of worker memory; larger genotypes are streamed


@dataclass(frozen=True)
class BlockedFeatures:
    """Features in blocks of `block_size`, which depends only on the number of samples."""

    blocks: list[Delayed]
    block_size: int
    dtype: np.dtype[Any]
    sample_ids: Array
    ids: Array
    packed_bytes: int | None = None  # genotypes only
    is_streamed: bool = False  # each task reads the blocks that it uses

    @classmethod
    def from_data(
        cls, data: Any, storage_options: StorageOptions = None, means: pd.Series | None = None
    ) -> BlockedFeatures:
        """Wrap `data`. With a fit's `means` by feature ID, other features are ignored."""
        if isinstance(data, str | PathLike) and is_genotype_store(data, storage_options):
            from daskgen.dataset.store import open_store

            data = open_store(data, storage_options=storage_options)
        elif isinstance(data, str | PathLike):
            data = read_features(data, storage_options=storage_options)
        if isinstance(data, xr.Dataset) and "call_genotype" in data:
            return _wrap_genotypes(data, means)
        if isinstance(data, pd.DataFrame) and means is not None:
            data = data.loc[
                :, _match_fit_features(to_string_array(data.columns.to_flat_index()), means)
            ]
        values, samples, ids = extract_values_and_ids(data)
        if means is not None and not (is_requested := _match_fit_features(ids, means)).all():
            values, ids = values[:, is_requested], ids[is_requested]
        block_size = _choose_block_size(*values.shape)
        dtype = np.dtype(
            np.float32 if values.dtype.itemsize <= 2 or values.dtype == "f4" else float
        )
        column_slices = iter_slices(len(ids), block_size)
        if isinstance(values, da.Array):
            parts = values.rechunk((-1, block_size), method="tasks").to_delayed().ravel()
            blocks = [
                create_task(_validate_block, part, ids=ids[columns], dtype=dtype)
                for part, columns in zip(parts, column_slices, strict=True)
            ]
        else:
            blocks = [
                create_task(_validate_block, part=values[:, r], ids=ids[r], dtype=dtype)
                for r in column_slices
            ]
        return cls(blocks, block_size, dtype, samples, ids)

    @property
    def n_samples(self) -> int:
        return len(self.sample_ids)

    def reserve_cache(
        self, workers: Workers, *, rounded: bool = False
    ) -> tuple[BlockedFeatures, Workers]:
        """Reserve memory for `cache_blocks`, including an int8 copy of a table if `rounded`."""
        required_bytes = self.packed_bytes
        if required_bytes is None:
            required_bytes = self.n_samples * len(self.ids) * (self.dtype.itemsize + rounded)
        elif self.is_streamed and required_bytes > _MAX_CACHE_FRACTION * workers.memory:
            return self, workers
        features = replace(self, is_streamed=False)
        if workers.client is None:
            return features, workers.reserve_client_memory(
                required_bytes, "Caching the features", "use fewer features"
            )
        if required_bytes > workers.memory / 2:
            raise DaskgenError(
                f"The features need {required_bytes / 1e9:.1f}GB, over half of the workers' "
                "memory. Add workers, or use fewer features."
            )
        return features, replace(workers, memory=workers.memory - required_bytes)

    def cache_blocks(self, workers: Workers) -> BlockedFeatures:
        """Persist the blocks in worker memory, unless `reserve_cache` chose to stream them."""
        if self.is_streamed:
            return self
        blocks = self.blocks
        if self.packed_bytes is not None:
            blocks = [create_task(GenotypeFeatureBlock.load_into_memory, block) for block in blocks]
        return replace(self, blocks=persist_tasks(blocks, workers))

    def build_task(self, rows: Array, function: Callable[..., Any], /, **constants: Any) -> Delayed:
        """Return a task that calls `function` on the `FeatureSelection` of `rows`, in order."""
        block_indices, block = np.unique(rows // self.block_size, return_inverse=True)
        call = partial(function, **constants)
        blocks = (self.blocks[index] for index in block_indices)
        return create_task(
            _apply_to_selection, *blocks, call=call, block=block, row=rows % self.block_size
        )


def _apply_to_selection(
    *blocks: Any, call: Callable[[FeatureSelection], Any], block: Array, row: Array
) -> Any:
    return call(FeatureSelection(blocks, block, row))


def _match_fit_features(ids: Array, means: pd.Series) -> Array:
    if len(missing_ids := means.index[~means.index.isin(ids)]):
        raise DaskgenError(
            f"data lacks {len(missing_ids):,} of the fit's features: "
            f"{format_examples(missing_ids)}."
        )
    return pd.Index(ids).isin(means.index)


def _choose_block_size(n_samples: int, n_features: int) -> int:
    if n_samples < 1 or n_features < 1:
        raise DaskgenError(
            f"data must not be empty; got {n_samples:,} samples and {n_features:,} features."
        )
    return min(max(_BLOCK_CELLS // n_samples // 32, 8) * 32, BLOCK_FEATURES)


def _validate_block(part: Array, ids: Array, dtype: np.dtype[Any]) -> Array:
    values = np.ascontiguousarray(np.ma.filled(part.T.astype(dtype, copy=False), np.nan))
    magnitudes = np.maximum(-values.min(axis=1), values.max(axis=1)).astype(float)
    is_too_small = (magnitudes > 0) & (magnitudes < 1 / _MAX_MAGNITUDE)
    checks = {
        "has missing values. Impute them, or drop the feature or the samples": np.isnan(magnitudes),
        "holds an infinite or too large value. Replace it, or rescale": magnitudes
        >= _MAX_MAGNITUDE,
        f"holds only values under {1 / _MAX_MAGNITUDE:g}. Rescale": is_too_small,
    }
    for message, is_invalid in checks.items():
        if is_invalid.any():
            raise DaskgenError(f"Feature {format_examples(ids[is_invalid])} {message}.")
    return values


def _wrap_genotypes(ds: xr.Dataset, means: pd.Series | None) -> BlockedFeatures:
    """Wrap genotypes as features, naming variants by position and alleles."""
    from daskgen.dataset.genotypes import make_subset_source
    from daskgen.dataset.select import build_variant_table, format_variant_keys
    from daskgen.engine.sources import compute_block_row_bytes

    check_genotypes(ds)
    ids = to_string_array(
        format_variant_keys(build_variant_table(ds, np.ones(ds.sizes["variants"], bool)))
    )
    is_requested = None if means is None else _match_fit_features(ids, means)
    source, ids = (
        make_subset_source(ds, is_requested, "auto"),
        ids if is_requested is None else ids[is_requested],
    )
    n, count = source.n_samples, source.n_variants
    block_size = _choose_block_size(n, count)
    blocks = [
        create_task(
            GenotypeFeatureBlock,
            source.read_range(range(count)[rows]),
            shape=(len(ids[rows]), n),
            means=None if means is None else means[ids[rows]].to_numpy(),
        )
        for rows in iter_slices(count, block_size)
    ]
    labels = get_sample_ids(ds), validate_unique_ids(ids, "variant")
    size = count * compute_block_row_bytes(n, source.has_dosages)
    return BlockedFeatures(
        blocks, block_size, np.dtype(np.float32), *labels, size, source.is_streaming
    )
