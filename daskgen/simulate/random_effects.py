"""Normal random effects with the covariance of genotypes, a pedigree or groups."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.batching import iter_slices
from daskgen.dataset.genotypes import check_polymorphic, make_autosomal_matrix
from daskgen.dataset.labels import get_sample_ids
from daskgen.dataset.samples import make_sample_index, match_rows, take_rows, to_sample_table
from daskgen.dataset.select import select
from daskgen.engine.coding import Coding
from daskgen.engine.encoding import ProductAccumulator
from daskgen.engine.genotype_matrix import Encoder, VariantTotals
from daskgen.engine.gram import GramBlock
from daskgen.engine.resources import get_current_workers
from daskgen.engine.sources import iter_batches
from daskgen.engine.tasks import compute_tasks, create_task, sum_pairwise
from daskgen.errors import DaskgenError, format_examples
from daskgen.kinship.grm_input import is_genotypes, open_user_grm
from daskgen.pedigree.coefficients import kinship
from daskgen.pedigree.model import Pedigree
from daskgen.typing import Array

_CODING = Coding(scale=True, min_maf=0.01)  # as in the standard GRM
_SEEDED_ROWS = 64  # variants per generator, so that weights do not depend on batching
_VECTORS_PER_PASS = 256


def as_relationship_matrix(source: Any) -> Any:
    """Convert a pedigree to its kinship; return any other `source` unchanged."""
    return kinship(source) if isinstance(source, Pedigree) else source


def list_sample_ids(source: Any) -> Array:
    if isinstance(source, Pedigree):
        return source.ids
    try:
        return open_user_grm(source).get_sample_ids()
    except DaskgenError as error:
        raise DaskgenError(
            f"ds must be genotypes, a result of pedigree.read, or a GRM. {error}"
        ) from None


def draw_random_effects(source: Any, samples: pd.Index, count: int, seed: tuple[int, ...]) -> Array:
    """Draw a (count, samples) array with covariance `source`, scaled to a mean variance of 1."""
    if is_genotypes(source):
        return _draw_from_genotypes(source, samples, count, seed)
    rng = np.random.default_rng(seed)
    if isinstance(source, pd.Series):
        rows = match_rows(samples, to_sample_table(source, "groups"), "groups")
        codes, names = pd.factorize(take_rows(source, rows))
        _check_complete(samples, codes, "group")
        return rng.standard_normal((count, len(names)))[:, codes]
    relationship = open_user_grm(as_relationship_matrix(source)).take(samples.to_numpy())
    spectrum = relationship.decompose()
    roots = np.sqrt(spectrum.eigenvalues / spectrum.eigenvalues.mean())[:, None]
    # The symmetric root does not depend on LAPACK's choice of eigenvectors.
    draws = rng.standard_normal((count, len(samples))).T
    return spectrum.unrotate(roots * spectrum.rotate(draws)).T


def _check_complete(samples: pd.Index, indices: Array, description: str) -> None:
    if (indices < 0).any():
        raise DaskgenError(
            f"The random effect has no {description} for the samples "
            f"{format_examples(samples[indices < 0])}."
        )


def _draw_from_genotypes(
    ds: xr.Dataset, samples: pd.Index, count: int, seed: tuple[int, ...]
) -> Array:
    """Sum independent normal effects of all variants, each drawn by the task that reads it."""
    ids = make_sample_index(get_sample_ids(ds), "genotypes")
    _check_complete(samples, ids.get_indexer(samples), "genotypes")
    ds = select(ds, samples=ids.isin(samples))
    matrix, _ = make_autosomal_matrix(
        ds, _CODING, get_current_workers(), "The polygenic term", "auto"
    )
    parts = []
    for vectors in iter_slices(count, _VECTORS_PER_PASS):
        vector_count = vectors.stop - vectors.start
        tasks = [
            create_task(
                _accumulate_polygenic,
                matrix.source.read_range(rows),
                start=rows.start,
                encoder=matrix.encoder,
                vector_count=vector_count,
                seed=(*seed, vectors.start),
            )
            for rows in matrix.split_ranges()
        ]
        sums = compute_tasks(
            [sum_pairwise(tasks)], "Simulating", matrix.limit_workers(vector_count)
        )[0]
        check_polymorphic(sums.totals, _CODING.min_maf)
        parts.append(sums.values.T / np.sqrt(sums.totals.sum_of_squares / len(samples)))
    return np.vstack(parts)[:, ids[ids.isin(samples)].get_indexer(samples)]


def _accumulate_polygenic(
    packed_blocks: Iterable[Array],
    start: int,
    encoder: Encoder,
    vector_count: int,
    seed: tuple[int, ...],
) -> GramBlock:
    sums, totals = ProductAccumulator(encoder.n_samples, vector_count, 2), VariantTotals()
    for packed in iter_batches(packed_blocks, encoder.batch_rows):
        blocks = range(start // _SEEDED_ROWS, (start + len(packed) - 1) // _SEEDED_ROWS + 1)
        draws = [
            np.random.default_rng([*seed, b]).normal(size=(_SEEDED_ROWS, vector_count))
            for b in blocks
        ]
        weights = np.vstack(draws)[start % _SEEDED_ROWS :][: len(packed)]
        for encoded_batch in encoder.iter_encoded([packed]):
            sums.add(encoded_batch, weights)
        totals = sum((batch_totals for *_, batch_totals in encoder.iter_included([packed])), totals)
        start += len(packed)
    return GramBlock(sums.compute_total(), totals)
