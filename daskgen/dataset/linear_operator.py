"""The genotype matrix as a SciPy LinearOperator."""

from collections.abc import Callable
from functools import partial

import numpy as np
import xarray as xr
from scipy.sparse.linalg import LinearOperator

from daskgen.batching import iter_slices
from daskgen.dataset.genotypes import make_genotype_source
from daskgen.engine.blocks import unpack_block
from daskgen.engine.coding import Coding, CodingFunction
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.gram import TiledGram
from daskgen.engine.resources import get_current_workers
from daskgen.engine.tasks import compute_tasks
from daskgen.errors import DaskgenError
from daskgen.typing import Array


class GenotypeMatrix(LinearOperator):  # type: ignore[misc]
    """The coded genotype matrix, samples x variants, as a matrix-free SciPy LinearOperator.

    `X @ V` and `X.T @ U` each take one pass over the genotypes, on the current Dask scheduler,
    for any number of vectors. They agree with float64 to about 1e-13 of the largest entry.

    Parameters
    ----------
    ds
        Genotypes. Every variant is a column, including those on sex chromosomes.
    coding
        A `Coding`, or a function from counts of the codes 0, 1, 2 and missing (variants x 4) to
        the values of those codes. A row of NaN makes that variant zero. The default is the
        count of ALT alleles, with missing calls mean-imputed.
    field
        "DS" for dosages, "GT" for hard calls, or "auto": dosages if there are any. A dosage's
        value is interpolated linearly between those of the adjacent codes.

    Raises
    ------
    DaskgenError
        If `ds` lacks the requested `field`.

    Examples
    --------
    >>> matrix = dg.GenotypeMatrix(ds)
    >>> matrix.shape
    (200, 1000)
    >>> (matrix.T @ np.ones((200, 3))).shape
    (1000, 3)
    """

    def __init__(
        self, ds: xr.Dataset, coding: CodingFunction | None = None, *, field: str = "auto"
    ) -> None:
        self._source, self.coding = make_genotype_source(ds, field), coding or Coding(center=False)
        super().__init__(np.float64, (self._source.n_samples, self._source.n_variants))

    @property
    def _matrix(self) -> EncodedMatrix:
        return EncodedMatrix(self._source, self.coding, get_current_workers())

    def _matmat(self, vectors: Array) -> Array:
        return self._matrix.matmul(_validate_vectors(vectors, self.shape[1]))

    def _rmatmat(self, vectors: Array) -> Array:
        return self._matrix.transposed_matmul(_validate_vectors(vectors, self.shape[0]))

    def _rmatvec(self, vector: Array) -> Array:
        return self._rmatmat(vector)

    def gram_times(self, vectors: Array) -> Array:
        """Return `X @ (X.T @ vectors)`, in one pass."""
        return self._matrix.gram_matmul(_validate_vectors(vectors, self.shape[0])).reshape(
            np.shape(vectors)
        )

    def counts(self) -> Array:
        """Return each variant's counts of calls with 0, 1 and 2 ALT alleles, and missing calls."""
        return self._matrix.map_batches(_get_counts)

    def gram(self, rows: slice = slice(None), columns: slice = slice(None)) -> Array:
        """Return `X[rows] @ X[columns].T`, within 1e-6 of the diagonal of `X @ X.T`."""
        tiles = TiledGram(self._matrix)
        sample_indices = [np.arange(self.shape[0])[selection] for selection in (rows, columns)]
        out = np.empty([len(samples) for samples in sample_indices])
        tile_indices = [
            (i, j)
            for i in np.unique(sample_indices[0] // tiles.edge)
            for j in np.unique(sample_indices[1] // tiles.edge)
        ]
        for (i, j), tile in zip(
            tile_indices,
            compute_tasks(list(map(tiles.create_tile_task, tile_indices)), None, tiles.workers),
            strict=True,
        ):
            tile_masks = sample_indices[0] // tiles.edge == i, sample_indices[1] // tiles.edge == j
            local_indices = (
                samples[mask] % tiles.edge
                for samples, mask in zip(sample_indices, tile_masks, strict=True)
            )
            out[np.ix_(*tile_masks)] = tile.values[np.ix_(*local_indices)]
        return out

    def map(self, function: Callable[[Array], Array]) -> Array:
        """Call `function` on blocks of values (variants x samples), and concatenate the results."""
        options = {"function": function, "coding": self.coding, "n_samples": self.shape[0]}
        return self._matrix.map_batches(partial(_apply_to_values, **options))


def _validate_vectors(vectors: Array, length: int) -> Array:
    vectors = np.asarray(vectors)
    if len(vectors) != length or np.iscomplexobj(vectors) or not np.isfinite(vectors).all():
        raise DaskgenError(
            f"vectors must have {length:,} rows of finite real numbers; got {vectors.dtype} values "
            f"of shape {vectors.shape}."
        )
    return vectors.astype(np.float64).reshape(length, -1)


def _get_counts(_: Array, counts: Array) -> Array:
    return counts


def _apply_to_values(
    packed: Array,
    counts: Array,
    function: Callable[[Array], Array],
    coding: CodingFunction,
    n_samples: int,
) -> Array:
    values, blocks = np.nan_to_num(coding(counts)), iter_slices(len(packed), (1 << 20) // n_samples)
    return np.concatenate(
        [function(unpack_block(packed[block], values[block], n_samples)) for block in blocks]
    )
