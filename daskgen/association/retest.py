"""Find the rare-variant hits of a scan and replace their results with exact-variance tests."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from daskgen.association.scan import ScanSpec
from daskgen.batching import iter_slices
from daskgen.engine.coding import GENETIC_MODELS
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.io.store.zarr_array import ZarrArray
from daskgen.log import logger
from daskgen.typing import Array

RETEST_P_THRESHOLD = 1e-5  # a true p of 5e-8 passes even if the variance is overestimated by 50%
MAX_RARE_CARRIERS = 200  # above this, calibration is within a few percent, even in families
_CONCLUSIVE_P = 1e-12
type _ResultUpdate = tuple[int, int, dict[str, Array]]  # (row, column, new results)


@dataclass(frozen=True, repr=False)
class HitRetest:
    # Maps (rows, packed genotypes, row mask per trait) to (row, trait, results) tuples.
    run: Callable[[Array, Array, Mapping[str, Array]], Iterable[tuple[int, str, dict[str, Array]]]]
    # Variants whose covariance among relatives differs from the GRM: common hits are retested too.
    is_atypical: Array


def retest_in_memory(
    results: dict[str, Array], matrix: EncodedMatrix, scan: ScanSpec, retest: HitRetest
) -> None:
    hits = _find_hits(results, slice(0, None), scan.coding.model, retest.is_atypical)
    for row, column, new_results in _iter_retest_results([hits], matrix, scan, retest):
        for name, value in new_results.items():
            results[name][row, column] = value.item()


def retest_in_zarr(
    arrays: dict[str, ZarrArray], matrix: EncodedMatrix, scan: ScanSpec, retest: HitRetest
) -> None:
    """Retest hits in place. After an interruption, a rerun finds the hits not yet rewritten."""
    chunk_length, model = arrays["n"].chunks[0], scan.coding.model
    searches = [
        create_task(
            _find_hits, results=arrays, rows=rows, model=model, is_atypical=retest.is_atypical[rows]
        )
        for rows in iter_slices(matrix.shape[1], chunk_length)
    ]
    by_chunk = defaultdict(list)
    for update in _iter_retest_results(
        compute_tasks(searches, None, matrix.workers), matrix, scan, retest
    ):
        by_chunk[update[0] // chunk_length].append(update)
    writes = [
        create_task(_rewrite_chunk, arrays=arrays, chunk=c, cells=chunk_updates)
        for c, chunk_updates in by_chunk.items()
    ]
    compute_tasks(writes, None, matrix.workers)


def _find_hits(
    results: Mapping[str, Array | ZarrArray], rows: slice, model: str, is_atypical: Array
) -> tuple[Array, Array]:
    """Return the rows to retest and, for each row, a mask over the traits."""
    neg_log10_p = results["neg_log10_p"][rows]
    is_hit = neg_log10_p > -np.log10(RETEST_P_THRESHOLD)
    if is_hit.any():
        p, levels = results["frequency"][rows][is_hit], np.array(GENETIC_MODELS[model])
        genotype_frequencies = np.column_stack([(1 - p) ** 2, 2 * p * (1 - p), p**2])
        variance = genotype_frequencies @ levels**2 - (genotype_frequencies @ levels) ** 2
        is_rare = results["n"][rows][is_hit] * variance < MAX_RARE_CARRIERS
        cells, is_borderline = is_hit.nonzero(), neg_log10_p[is_hit] < -np.log10(_CONCLUSIVE_P)
        is_hit[cells] = is_rare | (is_atypical[cells[0]] & is_borderline)
    hits = np.flatnonzero(is_hit.any(axis=1))
    return hits + rows.start, is_hit[hits]


def _iter_retest_results(
    hits: Sequence[tuple[Array, Array]], matrix: EncodedMatrix, scan: ScanSpec, retest: HitRetest
) -> Iterator[_ResultUpdate]:
    rows, retest_mask = map(np.concatenate, zip(*hits, strict=True))
    columns, count = {trait: column for column, trait in enumerate(scan.traits)}, 0
    for batch in iter_slices(len(rows), matrix.encoder.batch_rows):
        reads = [
            create_task(_read_row, matrix.source.read_range(range(row, row + 1)))
            for row in rows[batch]
        ]
        packed = np.concatenate(compute_tasks(reads, None, matrix.limit_workers(0)))
        by_trait = dict(zip(scan.traits, retest_mask[batch].T, strict=True))
        for row, trait, results in retest.run(rows[batch], packed, by_trait):
            count += 1
            yield row, columns[trait], results
    if count:
        logger.info(f"Retested {count:,} hits with exact variances.")


def _read_row(blocks: Iterable[Array]) -> Array:
    return np.concatenate(list(blocks))


def _rewrite_chunk(
    arrays: dict[str, ZarrArray], chunk: int, cells: Sequence[_ResultUpdate]
) -> None:
    chunk_length = arrays["n"].chunks[0]
    for name in sorted(cells[0][2], key=lambda name: name == "neg_log10_p"):  # last: it marks a hit
        values = arrays[name][chunk * chunk_length : (chunk + 1) * chunk_length].copy()
        for row, column, new_results in cells:
            values[row % chunk_length, column] = new_results[name].item()
        arrays[name].write(values, chunk)
