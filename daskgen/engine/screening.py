"""One-pass search for the variants with the largest products with each of many vectors.

Tasks return only those variants, so no variants x vectors array is materialized.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from daskgen.engine.encoding import TransposedProduct
from daskgen.engine.genotype_matrix import EncodedMatrix, EncodedRange, Encoder
from daskgen.engine.tasks import broadcast_value, compute_tasks, create_task
from daskgen.typing import Array

_CANDIDATE_DTYPE = np.dtype(
    [("magnitude", "f4"), ("variant", "i8"), ("vector", "i8"), ("group", "i8")]
)


@dataclass(frozen=True)
class VariantQuota:
    """The number of variants to return for a vector.

    Each of `required_groups` gets its `per_group` variants in addition to `count`.
    """

    count: int
    per_group: int = 0
    required_groups: Sequence[int] = ()


def find_top_variants(
    matrix: EncodedMatrix,
    vectors: Array,
    quotas: Sequence[VariantQuota],
    weights: Array | None = None,
    groups: Array | None = None,
) -> list[Array]:
    """Return each vector's variants with the largest weight x |product|, in descending order.

    Vectors are rounded to 15 bits, and ties favor the first variant. Call
    `EncodedMatrix.cache_batches` first, with a coding that excludes no variant.
    """
    broadcast_vectors = broadcast_value(vectors)
    tasks = [
        create_task(
            _screen_range,
            range_task,
            broadcast_vectors,
            encoder=matrix.encoder,
            first_variant=variant_range.start,
            quotas=quotas,
            weights=None if weights is None else weights[variant_range.start : variant_range.stop],
            groups=None if groups is None else groups[variant_range.start : variant_range.stop],
        )
        for variant_range, range_task in matrix.list_cached_ranges()
    ]
    parts = compute_tasks(tasks, None, matrix.limit_workers(len(quotas)))
    candidates = _apply_quotas(np.concatenate(parts), quotas)
    return np.split(
        candidates["variant"], np.searchsorted(candidates["vector"], range(1, len(quotas)))
    )


def _screen_range(
    blocks: Iterable[Array] | EncodedRange,
    vectors: Array,
    encoder: Encoder,
    first_variant: int,
    quotas: Sequence[VariantQuota],
    weights: Array | None,
    groups: Array | None,
) -> Array:
    transposed_product, max_count = (
        TransposedProduct(vectors, 1),
        max(quota.count for quota in quotas),
    )
    candidates, start = np.empty(0, _CANDIDATE_DTYPE), 0
    thresholds = np.zeros(len(quotas), np.float32)  # smaller magnitudes cannot enter a quota
    for batch in (
        blocks.batches if isinstance(blocks, EncodedRange) else encoder.iter_encoded(blocks)
    ):
        products = transposed_product(batch)
        if weights is not None:
            products *= weights[start : start + len(batch), None]
        magnitudes = np.abs(products, dtype=np.float32)
        if groups is None and start == 0 and len(magnitudes) > max_count:
            thresholds = np.partition(magnitudes, -max_count, axis=0)[-max_count]
        rows, columns = np.divmod(np.flatnonzero(magnitudes >= thresholds), len(quotas))
        batch_candidates = np.zeros(len(rows), _CANDIDATE_DTYPE)
        batch_candidates["magnitude"], batch_candidates["vector"] = (
            magnitudes[rows, columns],
            columns,
        )
        batch_candidates["variant"] = first_variant + start + rows
        if groups is not None:
            batch_candidates["group"] = groups[start + rows]
        candidates, start = (
            _apply_quotas(np.concatenate([candidates, batch_candidates]), quotas),
            start + len(batch),
        )
        if groups is None:
            counts = np.bincount(candidates["vector"], minlength=len(quotas))
            is_full = counts == [quota.count for quota in quotas]
            thresholds[is_full] = candidates["magnitude"][np.cumsum(counts)[is_full] - 1]
    return candidates


def rank_within_keys(keys: Array) -> Array:
    """Count, for each key, the equal keys that precede it."""
    order = np.argsort(keys, kind="stable")
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks


def _apply_quotas(candidates: Array, quotas: Sequence[VariantQuota]) -> Array:
    """Select candidates, sorted by vector and magnitude. Subsets may be filtered first."""
    candidates = candidates[
        np.lexsort((candidates["variant"], -candidates["magnitude"], candidates["vector"]))
    ]
    counts, per_group = np.array([(quota.count, quota.per_group) for quota in quotas]).T
    if not per_group.any():
        return candidates[rank_within_keys(candidates["vector"]) < counts[candidates["vector"]]]
    keys = candidates["group"] * len(quotas) + candidates["vector"]
    is_within_group_quota = rank_within_keys(keys) < per_group[candidates["vector"]]
    candidates, keys = candidates[is_within_group_quota], keys[is_within_group_quota]
    required_keys = [
        group * len(quotas) + i for i, q in enumerate(quotas) for group in q.required_groups
    ]
    is_within_quota = rank_within_keys(candidates["vector"]) < counts[candidates["vector"]]
    return candidates[is_within_quota | np.isin(keys, required_keys)]
