"""Read a user-supplied relationship matrix in any format, and select a model's samples from it."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from daskgen.batching import iter_slices
from daskgen.dataset.labels import load_array, to_string_array
from daskgen.dataset.samples import make_sample_index, match_rows, to_sample_table
from daskgen.dataset.store import open_store
from daskgen.engine.resources import get_local_workers
from daskgen.errors import DaskgenError, format_examples
from daskgen.io.formats import gcta
from daskgen.io.location import Location, PathLike, StorageOptions
from daskgen.kinship.eigendecomposition import GRM_MEMORY_HINT, RelationshipMatrix
from daskgen.typing import Array


def get_matrix_samples(result: xr.Dataset, variable: str, name: str) -> tuple[pd.Index, Array]:
    """Return the row IDs and the column index of each. Axis labels override `sample_id`."""
    values = result[variable]
    labels = [result.get(axis if axis in result.coords else "sample_id") for axis in values.dims]
    ids = [
        make_sample_index(to_string_array(load_array(label.data)), name)
        for label in labels
        if label is not None
    ]
    if len(ids) == 2 and values.shape == (len(ids[0]),) * 2 == (len(ids[1]),) * 2:
        columns = ids[1].get_indexer(ids[0])
        if (columns >= 0).all():
            return ids[0], columns
    raise DaskgenError(
        f"The {name} must have the same sample IDs on two axes; got the sizes "
        f"{dict(values.sizes)}. Select the same samples on both."
    )


def get_pair_samples(result: xr.Dataset, name: str) -> tuple[pd.Index, Array, Array]:
    """Return the sample IDs, and the indices into them of each pair's two samples."""
    if not {"sample_id", "pair_sample_0", "pair_sample_1"} <= set(result.variables):
        raise DaskgenError(
            f"The {name} must contain sample_id, pair_sample_0 and pair_sample_1; got "
            f"{format_examples(result.variables)}. Pass the complete Dataset."
        )
    ids = make_sample_index(to_string_array(load_array(result["sample_id"].data)), name)
    first_samples, second_samples = (
        load_array(result[f"pair_sample_{side}"].data) for side in (0, 1)
    )
    if np.maximum(first_samples, second_samples).max(initial=0) >= len(ids):
        raise DaskgenError(
            f"The pair indices of the {name} are out of range for its {len(ids):,} sample IDs. "
            "Pass the complete Dataset, or select along pairs instead of samples."
        )
    return ids, first_samples, second_samples


type GrmInput = xr.Dataset | xr.DataArray | pd.DataFrame | PathLike

_SCALE_FACTORS = {"stat_genomic_relationship": 1, "stat_kinship": 2}
_GCTA_SUFFIX = re.compile(r"\.grm(\.bin|\.N\.bin|\.sp|\.id)?$")
_FORMATS_HINT = (
    "Pass a result of grm, sparse_grm or pedigree.kinship, its Zarr directory, a GCTA prefix "
    "(.grm.id with .grm.bin or .grm.sp), or a square DataFrame labeled by sample ID."
)
_SYMMETRY_TOLERANCE = 1e-4  # relative to the largest diagonal entry
_BLOCK_ROWS = 128


@dataclass(frozen=True, repr=False)
class UserGrm:
    """A relationship matrix with known sample IDs, whose values may be read lazily."""

    name: str
    table: pd.DataFrame  # indexed by sample ID, with FID if the source has it
    read: Callable[[Array], Any]  # maps row indices to their square submatrix
    is_sparse: bool

    def get_sample_ids(self, reference_ids: pd.Index | None = None) -> Array:
        """Return the IDs; for GCTA files, FID_IID if only that form occurs in `reference_ids`."""
        ids = self.table.index
        if reference_ids is not None and "FID" in self.table and not ids.isin(reference_ids).any():
            combined_ids = pd.Index(self.table["FID"]) + "_" + ids
            ids = combined_ids if combined_ids.isin(reference_ids).any() else ids
        return ids.to_numpy(object)

    def find_rows(self, sample_id: Array) -> Array:
        """Return each sample's row, or -1. Log a partial overlap; raise if there is none."""
        return match_rows(make_sample_index(sample_id, "genotypes"), self.table, self.name)

    def check_samples(self, sample_id: Array, rows: Array) -> None:
        if len(missing_ids := np.asarray(sample_id)[rows < 0]):
            raise DaskgenError(
                f"The {self.name} lacks {len(missing_ids):,} of the {len(rows):,} samples to be "
                f"analyzed ({format_examples(missing_ids)}). Compute it for all samples, or "
                "exclude those."
            )

    def take(self, sample_id: Array, rows: Array | None = None) -> RelationshipMatrix:
        """Return the matrix of `sample_id`, in that order. Pass their `rows` if already known."""
        rows = self.find_rows(sample_id) if rows is None else rows
        self.check_samples(sample_id, rows)
        if not self.is_sparse:
            description = f"The {self.name} of {len(rows):,} samples"
            get_local_workers().reserve_client_memory(
                8 * len(rows) ** 2, description, GRM_MEMORY_HINT
            )
        matrix = RelationshipMatrix(self.read(rows), self.name)
        if len(invalid_ids := np.asarray(sample_id)[~np.isfinite(matrix.row_sums)]):
            raise DaskgenError(
                f"The {self.name} has missing or infinite values for "
                f"{format_examples(invalid_ids)}. Exclude samples without genotypes, or correct "
                "the matrix."
            )
        if matrix.values.diagonal().max() <= 0:
            raise DaskgenError(
                f"The {self.name} is not positive semidefinite: its diagonal has no positive "
                "value. Pass relationships, whose diagonal is near 1, instead of distances."
            )
        return matrix


def is_genotypes(source: object) -> bool:
    """Return whether `source` is a genotype Dataset, not a relationship matrix."""
    return isinstance(source, xr.Dataset) and "call_genotype" in source


def open_user_grm(
    source: GrmInput, name: str = "GRM", storage_options: StorageOptions = None
) -> UserGrm:
    """Open a user's matrix. `stat_kinship` is doubled; a DataFrame is used unscaled."""
    if isinstance(source, str | os.PathLike):
        return _from_path(source, name, storage_options)
    if isinstance(source, pd.DataFrame):
        return _from_table(source, name)
    if isinstance(source, xr.DataArray):
        source = source.to_dataset(name=source.name or next(iter(_SCALE_FACTORS)))
    if not isinstance(source, xr.Dataset):
        raise DaskgenError(
            f"The {name} is a {type(source).__name__}, which has no sample IDs. {_FORMATS_HINT}"
        )
    return _from_result(source, name)


def _make_id_table(ids: Any, name: str) -> pd.DataFrame:
    return pd.DataFrame(index=make_sample_index(ids, name))


def _from_path(path: PathLike, name: str, options: StorageOptions) -> UserGrm:
    location = Location.from_path(path, options)
    prefix = Location.from_path(_GCTA_SUFFIX.sub("", location.url), options)
    if any((location / marker).exists() for marker in (".zgroup", "zarr.json")):
        return _from_result(open_store(path, storage_options=options), name)
    prefix = location if location.with_suffix(".grm.id").exists() else prefix
    if not prefix.with_suffix(".grm.id").exists():
        raise DaskgenError(
            f"{location} is not a Zarr result, and {prefix}.grm.id does not exist. {_FORMATS_HINT}"
        )
    families, ids = gcta.read_grm_ids(prefix)
    if len(set(ids)) < len(ids):
        ids = [
            f"{family}_{individual_id}" for family, individual_id in zip(families, ids, strict=True)
        ]
    table = _make_id_table(np.array(ids, object), name).assign(FID=families)
    is_dense = location.url.endswith(".grm.bin")
    if not location.url.endswith((".grm.bin", ".grm.sp")):
        has_dense, has_sparse = (prefix.with_suffix(s).exists() for s in (".grm.bin", ".grm.sp"))
        if has_dense and has_sparse:
            gcta.check_same_matrix(prefix, len(ids))
        is_dense = has_dense or not has_sparse
    if is_dense:
        return UserGrm(name, table, partial(gcta.read_dense_grm, prefix, len(ids)), False)
    return _from_pairs(*gcta.read_sparse_grm(prefix, len(ids)), table, name)


def _from_table(frame: pd.DataFrame, name: str) -> UserGrm:
    ids = make_sample_index(to_sample_table(frame, name).index, name)
    columns = make_sample_index(frame.columns, name).get_indexer(ids)
    if len(ids) != frame.shape[1] or (columns < 0).any():
        raise DaskgenError(
            f"The {name} must have the same sample IDs for rows and columns; it has rows "
            f"{format_examples(ids)} and columns {format_examples(frame.columns)}."
        )
    values = frame.to_numpy()
    if values.dtype.kind not in "iufb":
        raise DaskgenError(
            f"The {name} must be numeric; got dtype {values.dtype}. Convert it with .astype(float)."
        )
    return UserGrm(
        name, _make_id_table(ids, name), partial(_read_submatrix, values, columns, 1, name), False
    )


def _from_result(result: xr.Dataset, name: str) -> UserGrm:
    variable = next((key for key in _SCALE_FACTORS if key in result), None)
    if variable is None:
        raise DaskgenError(
            f"The {name} contains neither {' nor '.join(_SCALE_FACTORS)}. {_FORMATS_HINT}"
        )
    values, factor = result[variable], _SCALE_FACTORS[variable]
    if "pairs" in values.dims:
        ids, first_samples, second_samples = get_pair_samples(result, name)
        return _from_pairs(
            first_samples,
            second_samples,
            factor * load_array(values.data),
            _make_id_table(ids, name),
            name,
        )
    ids, columns = get_matrix_samples(result, variable, name)
    return UserGrm(
        name,
        _make_id_table(ids, name),
        partial(_read_submatrix, values.data, columns, factor, name),
        False,
    )


def _read_submatrix(data: Any, columns: Array, factor: int, name: str, rows: Array) -> Array:
    """Return the square submatrix at `rows` of a NumPy or Dask array; raise if it is asymmetric."""
    columns = columns[rows]
    if not isinstance(data, np.ndarray):
        data = load_array(data[np.sort(rows)][:, np.sort(columns)])
        rows, columns = rows.argsort().argsort(), columns.argsort().argsort()
    is_full_matrix = np.array_equal(rows, np.arange(len(data))) and np.array_equal(rows, columns)
    values = data if is_full_matrix else data[np.ix_(rows, columns)]
    values = values if values.dtype == np.float32 else values.astype(np.float64, copy=False)
    tolerance = _SYMMETRY_TOLERANCE * np.abs(values.diagonal()).max()
    for block in iter_slices(len(values), _BLOCK_ROWS):
        if np.abs(values[block, block.start :] - values[block.start :, block].T).max() > tolerance:
            raise DaskgenError(f"The {name} is not symmetric. Fill in both of its triangles.")
    return values if factor == 1 else factor * values


def _from_pairs(
    first_samples: Array, second_samples: Array, values: Array, table: pd.DataFrame, name: str
) -> UserGrm:
    """Build a sparse matrix from pairs in either or both orders. The diagonal defaults to 1."""
    n_samples = len(table)
    pair_keys = np.maximum(first_samples, second_samples).astype(np.int64) * n_samples + np.minimum(
        first_samples, second_samples
    )
    pair_keys, first_indices = np.unique(pair_keys, return_index=True)
    (rows, columns), values = (
        np.divmod(pair_keys, n_samples),
        values[first_indices].astype(np.float64),
    )
    diagonal, is_diagonal = np.ones(n_samples), rows == columns
    diagonal[rows[is_diagonal]] = values[is_diagonal]
    lower = sparse.csr_array((np.where(is_diagonal, 0, values), (rows, columns)), (n_samples,) * 2)
    matrix = sparse.csr_array(lower + lower.T + sparse.diags_array(diagonal))
    matrix.eliminate_zeros()
    return UserGrm(name, table, partial(_take_sparse_submatrix, matrix), True)


def _take_sparse_submatrix(matrix: Any, rows: Array) -> Any:
    return matrix[rows][:, rows]
