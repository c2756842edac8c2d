import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse
from threadpoolctl import threadpool_info, threadpool_limits

import daskgen as dg
from daskgen.dataset.output import write_grm
from daskgen.engine.blas import use_all_blas_threads
from daskgen.io.location import Location
from daskgen.kinship import eigendecomposition
from daskgen.kinship.eigendecomposition import RelationshipMatrix
from daskgen.kinship.grm_input import open_user_grm

IDS = np.array([f"s{i}" for i in range(150)], object)


def label_matrix(values, ids=IDS):
    return pd.DataFrame(values, ids[: len(values)], ids[: len(values)])


def make_family_matrix(sizes, seed=0):
    """Build a block-diagonal matrix with one block per family, and permute its samples."""
    rng = np.random.default_rng(seed)
    roots = [rng.normal(size=(size, size + 2)) for size in sizes]
    full = sparse.block_diag([root @ root.T / root.shape[1] for root in roots]).toarray()
    order = rng.permutation(len(full))
    return full[np.ix_(order, order)]


def matrix_to_pairs(values, name="stat_genomic_relationship", diagonal=0):
    rows, columns = np.nonzero(np.tril(values, diagonal))
    data = {name: values[rows, columns], "pair_sample_0": rows, "pair_sample_1": columns}
    ids = {"sample_id": ("samples", IDS[: len(values)])}
    return xr.Dataset({key: ("pairs", column) for key, column in data.items()}, ids)


def test_grm_input_all_forms_give_same_matrix(calls, ingest_calls, small_chunks, tmp_path):
    ds = ingest_calls(calls)
    dense, lazy = dg.grm(ds), dg.grm(ds, out=tmp_path / "grm.zarr")
    pairs = dg.sparse_grm(ds, 0.1, out=tmp_path / "pairs.zarr")
    write_grm(dense, Location.from_path(tmp_path / "a"))
    write_grm(pairs, Location.from_path(tmp_path / "a"))
    full, ids = dense.stat_genomic_relationship, dense.sample_id.values
    rows = np.random.default_rng(0).permutation(len(ids))[:200]
    expected = full.values[np.ix_(rows, rows)]
    halved = dense.rename(stat_genomic_relationship="stat_kinship") / 2
    frame = pd.DataFrame(full.values, ids, ids).iloc[::-1]
    subset = dense.isel(samples_0=rows, samples_1=np.sort(rows))
    paths = [tmp_path / name for name in ("grm.zarr", "a", "a.grm.bin")]
    for source in [dense, lazy, full, halved, frame, subset, *paths]:
        np.testing.assert_allclose(
            open_user_grm(source).take(ids[rows]).values, expected, atol=1e-6
        )
    for source in [pairs, tmp_path / "pairs.zarr", tmp_path / "a.grm.sp"]:
        actual = open_user_grm(source).take(ids[rows]).values.toarray()
        np.testing.assert_allclose(actual, expected * (expected > 0.1), atol=1e-5)


def test_grm_input_kinship_without_diagonal_is_doubled_and_completed():
    pairs = matrix_to_pairs(np.array([[9, 0.25], [0.25, 9]]), "stat_kinship", -1)
    assert open_user_grm(pairs).take(IDS[:2]).values.toarray().tolist() == [[1, 0.5], [0.5, 1]]


@pytest.mark.parametrize(
    "id_text, requested_ids",
    [
        ("f\ta\ng\tb\n", ["b", "a"]),
        ("f\ta\ng\tb\n", ["g_b", "f_a"]),
        ("f a\r\ng a\r\n\r\n", ["g_a", "f_a"]),
        ("#IID\na\nb\n", ["b", "a"]),
    ],
)
def test_gcta_ids_match_with_or_without_family_id(tmp_path, id_text, requested_ids):
    (tmp_path / "k.grm.id").write_text(id_text)
    np.array([1, 0.5, 2], "<f4").tofile(tmp_path / "k.grm.bin")
    actual = open_user_grm(tmp_path / "k").take(np.array(requested_ids))
    assert actual.values.tolist() == [[2, 0.5], [0.5, 1]]


@pytest.mark.parametrize(
    "suffix, content, message",
    [
        (".grm.bin", "12345678", "truncated"),
        (".grm.sp", "0 0 1\n2 0 1\n", "got index 2"),
        (".grm.sp", "0 0 one\n", "two 0-based indices.*0 0 one"),
        (".grm.sp", "", "empty"),
        (".grm.sp", "0 0 1\n", "ends at sample 1"),
        (".grm.gz", "", "grm.bin: no such file"),
    ],
)
def test_gcta_corrupt_files_raise(tmp_path, suffix, content, message):
    (tmp_path / "k.grm.id").write_text("f a\nf b\n")
    (tmp_path / f"k{suffix}").write_text(content)
    with pytest.raises(dg.DaskgenError, match=message):
        open_user_grm(tmp_path / "k").take(np.array(["a", "b"]))


@pytest.mark.parametrize(
    "source, message",
    [
        (np.eye(2), "no sample IDs"),
        ("absent", "absent.grm.id does not exist"),
        (pd.DataFrame(np.eye(2)), "row numbers"),
        (pd.DataFrame(np.eye(2), IDS[:2]), "same sample IDs"),
        (label_matrix(np.eye(1)), "lacks 1 of the 2 samples.*'s1'"),
        (label_matrix([[1, 0], [0.5, 1]]), "not symmetric"),
        (label_matrix([[1, 0], [0, np.nan]]), "missing or infinite values for 's1'"),
        (label_matrix([[1, 2], [2, 1]]), "not positive semidefinite"),
        (matrix_to_pairs(np.array([[1, 2], [2, 1]])), "not positive semidefinite"),
    ],
)
def test_grm_input_invalid_matrix_raises(source, message):
    for method in (RelationshipMatrix.decompose, RelationshipMatrix.to_dense):
        with pytest.raises(dg.DaskgenError, match=message):
            method(open_user_grm(source).take(IDS[:2]))


@pytest.mark.parametrize("form", ["double", "single", "sparse"])
def test_eigendecomposition_reconstructs_matrix(form, monkeypatch):
    monkeypatch.setattr(eigendecomposition, "MAX_FLOAT64_ORDER", 10 if form == "single" else 1000)
    values = make_family_matrix([1, 1, 1, 2, 2, 3, 7, 7, 30])
    source = matrix_to_pairs(values) if form == "sparse" else label_matrix(values)
    decomposition = open_user_grm(source).take(IDS[: len(values)]).decompose()
    assert sparse.issparse(decomposition.vectors) == (form == "sparse")
    rebuilt = decomposition.unrotate(
        decomposition.eigenvalues[:, None] * decomposition.rotate(np.eye(len(values)))
    )
    np.testing.assert_allclose(rebuilt, values, atol=1e-5 if form == "single" else 1e-12)
    # Rotation preserves the precision of a trait with a large mean.
    y, ones = np.random.default_rng(0).normal(size=len(values)), np.ones(len(values))
    shifted = decomposition.rotate(y + 1e6) - 1e6 * decomposition.rotate(ones)
    np.testing.assert_allclose(shifted, decomposition.rotate(y), atol=1e-5)


@pytest.mark.parametrize("order", [2, 64, 65, 66, 129, 300])
@pytest.mark.slow
def test_rotation_without_eigenvectors_preserves_quadratic_forms(order, monkeypatch):
    monkeypatch.setattr(eigendecomposition, "MAX_FLOAT64_ORDER", 1)
    rng = np.random.default_rng(order)
    root, columns = rng.normal(size=(order, order // 2)), rng.normal(size=(order, 3))
    sibs = np.kron(np.eye(order), np.eye(3) + 1)[:order, :order]
    for values in (root @ root.T / order, 1e-20 * sibs, np.eye(order)):
        eigenvalues, rotated = RelationshipMatrix(values).rotate_columns(columns)
        expected, unit = np.linalg.eigvalsh(values), values.max()
        np.testing.assert_allclose(np.sort(eigenvalues), expected, atol=1e-5 * unit)
        forms = columns.T @ np.linalg.solve(values / unit + np.eye(order), columns)
        actual = rotated.T / (eigenvalues / unit + 1) @ rotated
        np.testing.assert_allclose(actual, forms, atol=1e-5 * order)


def test_eigendecomposition_clips_negative_eigenvalues(caplog):
    values = np.eye(100)
    values[0, 1:7] = values[1:7, 0] = 0.5
    decomposition = open_user_grm(matrix_to_pairs(values)).take(IDS[:100]).decompose()
    assert decomposition.eigenvalues.min() == 0
    assert "down to -0.225" in caplog.text


def test_eigendecomposition_over_memory_budget_raises():
    with dask.config.set({"daskgen.memory": (300 << 20) + 200_000}):
        with pytest.raises(dg.DaskgenError, match=r"Decomposing 150 samples.*--memory"):
            open_user_grm(label_matrix(np.eye(150))).take(IDS).decompose()
        with pytest.raises(dg.DaskgenError, match="largest family has 150"):
            open_user_grm(matrix_to_pairs(make_family_matrix([150]))).take(IDS).decompose()


def test_eigendecomposition_large_matrix_uses_configured_threads():
    def get_blas_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(1), dask.config.set(num_workers=2):
        with use_all_blas_threads(10_000):
            assert 2 in get_blas_thread_counts()
        assert get_blas_thread_counts() == {1}
