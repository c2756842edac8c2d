"""Aggregate the log Bayes factors of variants into genes, and of genes into ontology terms."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from daskgen.batching import iter_slices
from daskgen.dataset.labels import to_string_array
from daskgen.dataset.variant_sets import SetsLike, resolve_variant_sets
from daskgen.engine.blocks import slice_samples, unpack_block
from daskgen.engine.counts import MaskedCodeCounter
from daskgen.errors import DaskgenError
from daskgen.io.tables.ontology import read_ontology
from daskgen.log import logger
from daskgen.subtypes.bayes_factors import CASE, CONTROL, LbfOptions
from daskgen.subtypes.partitions import DensePartition
from daskgen.typing import Array

type Ontology = str | PathLike[str] | pd.DataFrame | Mapping[str, Iterable[str]]

_BLOCK_ELEMENTS = 1 << 19


@dataclass(frozen=True, repr=False)
class SetHierarchy:
    """Sparse membership matrices: genes x variants, then optionally terms x genes."""

    levels: list[Any]
    aggregate: str

    @property
    def n_sets(self) -> int:
        return int(self.levels[-1].shape[0])

    def iter_chunks(self, n_chunks: int) -> Iterator[tuple[Array, SetHierarchy]]:
        """Yield the variant rows and the hierarchy of each of `n_chunks` of top-level sets."""
        for members in np.array_split(np.arange(self.n_sets), min(n_chunks, self.n_sets)):
            levels: list[Any] = []
            for level in reversed(self.levels):
                membership = level[members]
                members = np.unique(membership.indices)
                levels.insert(0, membership[:, members])
            yield members, SetHierarchy(levels, self.aggregate)

    def collapse(self, factors: Array, is_included: Array) -> Array:
        """Aggregate `factors` (variants x samples, zero unless `is_included`) to sets x samples."""
        for level in self.levels:
            sizes = level @ is_included
            inverse_sizes = 1 / sizes.clip(1)[:, None]
            sums = level @ factors
            if self.aggregate == "variance" and level is self.levels[-1]:
                return level @ factors**2 * inverse_sizes - (sums * inverse_sizes) ** 2
            factors, is_included = (
                sums if self.aggregate == "sum" else sums * inverse_sizes,
                1.0 * (sizes > 0),
            )
        return factors


def build_hierarchy(
    ds: xr.Dataset,
    sets: SetsLike,
    ontology: Ontology | None,
    aggregate: str,
    variant_mask: Array | None,
) -> tuple[Array, SetHierarchy]:
    """Return the names and hierarchy of the top-level sets with a variant in `variant_mask`."""
    resolved_sets = resolve_variant_sets(ds, sets)
    ones = (
        np.ones(len(resolved_sets.rows))
        if variant_mask is None
        else 1.0 * variant_mask[resolved_sets.rows]
    )
    shape = len(resolved_sets), ds.sizes["variants"]
    levels = [sparse.csr_array((ones, resolved_sets.rows, resolved_sets.starts), shape, copy=True)]
    levels[0].eliminate_zeros()
    names, sizes = resolved_sets.names, levels[0].sum(axis=1)
    if ontology is not None:
        source = Path(ontology).expanduser() if isinstance(ontology, str | PathLike) else ontology
        pairs = read_ontology(source, names)
        codes, terms = pd.factorize(pairs["term"])
        genes = pd.Index(names).get_indexer(pd.Index(pairs["gene"]))
        indices = codes[genes >= 0], genes[genes >= 0]
        levels.append(
            sparse.csr_array((np.ones(len(indices[0])), indices), (len(terms), len(names)))
        )
        logger.info(
            f"The ontology terms contain {len(np.unique(indices[1])):,} of the {len(names):,} sets."
        )
        names, sizes = to_string_array(terms), levels[1] @ sizes
    nonempty_sets = np.flatnonzero(sizes)
    if len(nonempty_sets) == 0:
        raise DaskgenError("No set or term has an autosomal variant. Check sets and ontology.")
    if len(nonempty_sets) < len(names):
        logger.info(
            f"{len(names) - len(nonempty_sets):,} sets or terms without an autosomal variant are "
            "excluded."
        )
    return names[nonempty_sets], SetHierarchy([*levels[:-1], levels[-1][nonempty_sets]], aggregate)


def build_set_partition(
    blocks: Iterable[Array], labels: Array, lbf_options: LbfOptions, hierarchy: SetHierarchy
) -> DensePartition:
    """Return the sets' columns, unpacking their variants one block of samples at a time."""
    packed, samples = np.concatenate(list(blocks)), range(len(labels))
    tables = lbf_options.compute_genotype_factors(
        MaskedCodeCounter(labels == CASE)(packed), MaskedCodeCounter(labels == CONTROL)(packed)
    )
    is_included, tables = 1.0 * ~np.isnan(tables[:, 0]), np.nan_to_num(tables)
    factors = np.empty((hierarchy.n_sets, len(samples)))
    block_size = 32 * max(_BLOCK_ELEMENTS // (32 * len(packed)), 1)
    for columns in iter_slices(len(samples), block_size):
        sample_range = samples[columns]
        values = unpack_block(
            slice_samples(packed, sample_range, len(samples)), tables, len(sample_range)
        )
        factors[:, columns] = hierarchy.collapse(values, is_included)
    return DensePartition.from_factors(factors, labels, lbf_options)
