"""Detect samples whose X genotypes are encoded with one allele, as `1` or the half call `1/.`."""

from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from daskgen.dataset.contigs import ContigKind, classify_variants
from daskgen.dataset.labels import load_array
from daskgen.dataset.select import select_calls
from daskgen.engine.sources import ArraySource, GenotypeSource, PatchedSource
from daskgen.typing import Array

_DIPLOID, _HAPLOID, _HALF_CALL = 1, 2, 4
_PROBE_VARIANTS = 64  # usually enough to determine every sample's encoding


def find_haploid_samples(ds: xr.Dataset, is_x: Array) -> Array:
    """Return a mask of the samples that have calls at the `is_x` variants, none of them diploid."""
    flags = _compute_call_flags(ds, is_x, stop_flags=_DIPLOID)
    return (flags > 0) & (flags & _DIPLOID == 0)


def patch_haploid_half_calls(ds: xr.Dataset, source: GenotypeSource) -> GenotypeSource:
    """Return `source` with samples that have only half calls on X made haploid on X and Y."""
    has_contigs = "contig_id" in ds or "contigs" in ds.attrs
    kinds = classify_variants(ds, strict=False) if has_contigs and ds.sizes["ploidy"] > 1 else None
    if kinds is None or not (kinds == ContigKind.X).any():
        return source
    samples = (
        _compute_call_flags(ds, kinds == ContigKind.X, stop_flags=_DIPLOID | _HAPLOID) == _HALF_CALL
    )
    if not samples.any():
        return source
    variants = (kinds == ContigKind.X) | (kinds == ContigKind.Y)
    subset = select_calls(ds, variants)
    calls = _to_dask_array(subset["call_genotype"].data)
    sample_mask = da.from_array(samples[None, :, None], (1, calls.chunks[1], 1))
    calls = da.map_blocks(
        _convert_to_haploid, calls, sample_mask, meta=calls._meta, chunks=calls.chunks
    )
    patch = ArraySource(calls, subset["call_DS"].data if source.has_dosages else None)
    return PatchedSource(source, patch, variants, samples)


def _to_dask_array(calls: Any) -> da.Array:
    if isinstance(calls, da.Array):
        return calls.rechunk({2: -1}, method="tasks")
    return da.from_array(calls, ("auto", -1, -1), name=False)


def _compute_call_flags(ds: xr.Dataset, variants: Array, stop_flags: int) -> Array:
    """Return each sample's call encodings as bit flags.

    Stop early if all samples have a `stop_flags` bit.
    """
    probe_rows = np.zeros_like(variants)
    probe_rows[np.flatnonzero(variants)[:_PROBE_VARIANTS]] = True
    for rows in (probe_rows, variants):
        calls = _to_dask_array(select_calls(ds, rows)["call_genotype"].data)
        chunks = ((1,) * calls.numblocks[0], calls.chunks[1])
        block_flags = calls.map_blocks(_compute_block_flags, drop_axis=2, chunks=chunks, dtype=bool)
        flags = load_array(
            da.reduction(block_flags, _reduce_flags, _reduce_flags, axis=0, dtype=np.uint8)
        )
        if (flags & stop_flags).all():
            break
    return flags


def _reduce_flags(flags: Array, axis: Any, keepdims: Any) -> Array:
    return np.bitwise_or.reduce(flags.astype(np.uint8), axis=axis, keepdims=keepdims)


def _compute_block_flags(calls: Array) -> Array:
    is_first_called = calls[:, :, 0] >= 0
    second_allele = calls[:, :, 1] if calls.shape[2] > 1 else np.int8(-2)
    is_padded, is_second_called = second_allele == -2, second_allele >= 0
    flags = _DIPLOID * (is_first_called & is_second_called).any(axis=0) + _HAPLOID * (
        is_first_called & is_padded
    ).any(axis=0)
    return (flags + _HALF_CALL * ((is_first_called != is_second_called) & ~is_padded).any(axis=0))[
        None
    ].astype(np.uint8)


def _convert_to_haploid(calls: Array, samples: Array) -> Array:
    calls, samples = calls.copy(), samples.ravel()
    first_allele, second_allele = calls[:, samples, 0], calls[:, samples, 1]
    is_diploid = (first_allele >= 0) & (second_allele >= 0)  # possible on Y
    calls[:, samples, 0] = np.where(first_allele >= 0, first_allele, np.maximum(second_allele, -1))
    calls[:, samples, 1] = np.where(is_diploid, second_allele, -2)
    return calls
