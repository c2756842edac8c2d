"""Test a range of variants against every null model, for any family."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from daskgen.dataset.contigs import ContigKind
from daskgen.dataset.ploidy import AlleleCounter, compute_frequencies
from daskgen.engine.blocks import BlockSampleSelector, count_codes, sum_squares, unpack_block
from daskgen.engine.coding import (
    GENETIC_MODELS,
    Coding,
    compute_alt_frequency,
    count_called,
    count_minor_alleles,
)
from daskgen.engine.encoding import TransposedProduct
from daskgen.engine.genotype_matrix import Encoder
from daskgen.engine.sources import iter_batches
from daskgen.models.glm import NullModel, VariantBatch, VariantStatus
from daskgen.models.glm.base import GenotypeBatch
from daskgen.typing import Array

ModelGroups = Sequence[tuple[Array, Sequence[NullModel]]]  # (sample mask, null models) pairs


@dataclass(frozen=True, repr=False)
class ScanSpec:
    """The settings shared by all variants of a scan."""

    sex: Array
    traits: Sequence[str]
    outputs: Sequence[str]  # output names of the null models
    min_mac: int
    coding: Coding
    tester: Any = None  # a class that replaces `_BatchTester`

    @property
    def dtypes(self) -> dict[str, Any]:
        outputs = dict.fromkeys(self.outputs, np.float64)
        return outputs | {"frequency": np.float64, "n": np.int32, "status": np.int8}

    @property
    def bytes_per_variant(self) -> int:
        return len(self.traits) * sum(np.dtype(dtype).itemsize for dtype in self.dtypes.values())


def scan_variant_range(
    blocks: Iterable[Array],
    scan: ScanSpec,
    *groups: ModelGroups,
    encoder: Encoder,
    segments: list[tuple[range, ContigKind, int]],
) -> dict[str, Array]:
    """Return each output as variants x traits. Each of `segments` holds an index into `groups`."""
    first_row = segments[0][0].start
    shape = segments[-1][0].stop - first_row, len(scan.traits)
    results = {
        name: np.full(shape, np.nan if dtype is np.float64 else 0, dtype)
        for name, dtype in scan.dtypes.items()
    }

    @lru_cache(2)
    def get_testers(kind: ContigKind, key: int) -> list[_BatchTester]:
        tester = scan.tester or _BatchTester
        return [tester(scan, kind, samples, models, encoder) for samples, models in groups[key]]

    pending_segments, row = deque(segments), first_row
    for batch in iter_batches(blocks, encoder.batch_rows):
        while len(batch):
            segment, kind, key = pending_segments[0]
            packed, batch = batch[: segment.stop - row], batch[segment.stop - row :]
            rows = slice(row - first_row, row - first_row + len(packed))
            for tester in get_testers(kind, key):
                tester.test(packed, {name: values[rows] for name, values in results.items()})
            if (row := row + len(packed)) == segment.stop:
                pending_segments.popleft()
    return results


def _count_minor_class(counts: Array, model: str) -> Array:
    """Return the MAC or, in the dominant and recessive models, the size of the smaller group."""
    if model == "additive":
        return count_minor_alleles(counts)
    coded_count = counts[:, :3] @ GENETIC_MODELS[model]
    return np.minimum(coded_count, count_called(counts) - coded_count)


def _to_slice(indices: Sequence[int]) -> slice | Array:
    """Return a slice if `indices` are consecutive, because slice assignment is much faster."""
    contiguous_range = range(indices[0], indices[0] + len(indices))
    return (
        slice(contiguous_range.start, contiguous_range.stop)
        if list(contiguous_range) == list(indices)
        else np.array(indices)
    )


class _BatchTester:
    """Tests the models of one sample set, with counts, means and filters computed in that set."""

    def __init__(
        self,
        scan: ScanSpec,
        kind: ContigKind,
        samples: Array,
        models: Sequence[NullModel],
        encoder: Encoder,
    ) -> None:
        self._ploidy = (
            None if kind == ContigKind.AUTOSOME else AlleleCounter(kind, scan.sex[samples])
        )
        self._subset, self._models = BlockSampleSelector(samples), models
        self._min_mac, self._coding, self._encoder = scan.min_mac, scan.coding, encoder
        trait_indices = {trait: i for i, trait in enumerate(scan.traits)}
        columns = [[trait_indices[trait] for trait in model.traits] for model in models]
        self._columns = [_to_slice(indices) for indices in columns]
        self._all_columns = _to_slice(sorted(set().union(*columns)))
        vectors = [model.vectors for model in models]
        self._edges = np.cumsum([matrix.shape[1] for matrix in vectors])[:-1]
        self._products = TransposedProduct(np.hstack(vectors), models[0].n_limbs)
        model_weights = [model.weights for model in models]
        weights = [matrix for matrix in model_weights if matrix is not None]
        self._weight_edges = np.cumsum(
            [0 if matrix is None else matrix.shape[1] for matrix in model_weights]
        )[:-1]
        self._weighted = (
            TransposedProduct(np.hstack(weights), models[0].n_limbs) if weights else None
        )

    def test(self, packed: Array, results: dict[str, Array]) -> None:
        packed, n_samples = self._subset(packed), self._subset.size
        counts = count_codes(packed, n_samples)
        call_counts, columns = count_called(counts), self._all_columns
        results["n"][:, columns] = call_counts[:, None]
        frequency, minor_counts = (
            compute_alt_frequency(counts),
            _count_minor_class(counts, self._coding.model),
        )
        if self._ploidy is not None:  # haploid male calls count one allele
            alleles = self._ploidy.count_alleles(packed, self._ploidy.counter(packed))
            frequency, minor_counts = (
                compute_frequencies(alleles)[:, 1],
                np.minimum(minor_counts, alleles.min(axis=1)),
            )
        results["frequency"][:, columns] = frequency[:, None]
        results["status"][:, columns] = np.where(
            call_counts, VariantStatus.LOW_MAC, VariantStatus.NO_CALLS
        )[:, None]
        rows = np.flatnonzero(minor_counts >= self._min_mac - 1e-9)
        if len(rows) == 0:
            return
        if len(rows) < len(packed):
            packed, counts = packed.take(rows, axis=0), counts.take(rows, axis=0)
        values = self._coding(counts)
        encoded_batch = self._encoder.encode_batch(packed, counts, values)
        weighted_squares = (
            self._weighted.multiply_squared(encoded_batch)
            if self._weighted
            else np.empty((len(rows), 0))
        )
        squares = np.split(weighted_squares, self._weight_edges, axis=1)
        products = np.split(self._products(encoded_batch), self._edges, axis=1)

        def unpack_rows(selected_rows: Array) -> Array:
            return unpack_block(packed[selected_rows], values[selected_rows], n_samples)

        for i, (model, trait_columns) in enumerate(zip(self._models, self._columns, strict=True)):
            model_squares = (
                squares[i] if squares[i].size else sum_squares(packed, counts, values)[:, None]
            )
            cells = rows if isinstance(trait_columns, slice) else rows[:, None], trait_columns
            variants = VariantBatch(
                products[i],
                model_squares,
                unpack_rows,
                GenotypeBatch(packed, values, encoded_batch),
            )
            for name, output in model.test(variants).items():
                results[name][cells] = output
