"""The GRM as an operator, and the Krylov methods that use it."""

import dask
import numpy as np
import pytest

from daskgen.engine.coding import Coding
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.engine.sources import resolve_source
from daskgen.errors import DaskgenError
from daskgen.kinship import grm_operator
from daskgen.kinship.grm_operator import ImplicitGrm
from daskgen.linalg import krylov
from reference import compute_dosages, encode_calls, is_common


@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_grm_operator_matches_dense_matrix(
    calls, backend, small_chunks, fits_in_memory, monkeypatch
):
    rng, calls = np.random.default_rng(0), calls[:200]
    groups = np.r_[[0] * 70, rng.integers(0, 3, 40), [2] * 90]  # some are out of order
    included = is_common(compute_dosages(calls), 0.01)
    x, variant_groups = encode_calls(calls, scale=True, min_maf=0.01)[:, included], groups[included]
    parts = (
        np.array([x[:, variant_groups == g] @ x[:, variant_groups == g].T for g in range(3)])
        / included.sum()
    )
    with dask.config.set(num_workers=2):
        matrix = EncodedMatrix(
            resolve_source(calls), Coding(scale=True, min_maf=0.01), get_current_workers()
        )
    monkeypatch.setattr(grm_operator, "LOW_PRECISION_MIN_GENOTYPES", 0)
    if not fits_in_memory:
        monkeypatch.setattr(
            EncodedMatrix, "estimate_task_bytes", lambda self, _: self.workers.memory // 2 - 20_000
        )
    grm = ImplicitGrm(matrix, groups, 4)
    vectors, group_weights, weights = rng.normal(size=(301, 4)), rng.random((3, 4)), rng.random(301)

    def assert_close(actual, expected):
        np.testing.assert_allclose(actual, expected, atol=3e-4 * np.abs(expected).max())

    assert_close(grm.matmul(vectors), parts.sum(axis=0) @ vectors)
    assert_close(
        grm.matmul(vectors, group_weights),
        np.einsum("gij,jv,gv->iv", parts, vectors, group_weights),
    )
    assert_close(grm.matmul_by_group(vectors), parts @ vectors)
    assert_close(
        grm.compute_quadratic_forms(vectors), np.einsum("iv,gij,jv->v", vectors, parts, vectors)
    )
    assert_close(grm.group_fractions, np.bincount(variant_groups) / len(variant_groups))
    for sample_weights in (weights, np.ones(301)):
        assert grm.compute_weighted_trace(sample_weights) == pytest.approx(
            sample_weights @ parts.sum(axis=0).diagonal()
        )
    indices = np.array([0, 1, len(variant_groups) - 2, len(variant_groups) - 1])
    columns, actual_groups = grm.read_variants(indices)
    assert_close(columns, x[:, indices])
    np.testing.assert_array_equal(actual_groups, variant_groups[indices])


def make_psd_matrix(size, rank, seed):
    rng = np.random.default_rng(seed)
    fixed = np.linalg.qr(rng.normal(size=(size, 2)))[0]
    x = rng.normal(size=(size, rank + 3))
    x -= fixed @ (fixed.T @ x)
    return x[:, 3:] @ x[:, 3:].T / rank, x[:, :3], fixed


@pytest.mark.parametrize(("size", "rank"), [(200, 400), (200, 5), (13, 30), (4, 9)])
def test_block_lanczos_solves_every_shift(size, rank):
    a, start, fixed = make_psd_matrix(size, rank, seed=size)
    start[:, 2] = start[:, 0]  # as for a repeated trait
    *_, ritz = krylov.iter_block_lanczos(lambda vectors: a @ vectors, start, fixed, 75)
    assert ritz.is_complete == (size < 75)
    for ratio in (0.0, 0.3, 3.0):
        solution = ritz.combine_vectors(ritz.start_coordinates / (1 + ratio * ritz.values[:, None]))
        expected = np.linalg.solve(np.eye(size) + ratio * a, start)
        np.testing.assert_allclose(solution, expected, atol=2e-4)


def test_block_lanczos_ritz_residuals_match_direct():
    a, start, fixed = make_psd_matrix(100, 80, seed=1)
    *_, ritz = krylov.iter_block_lanczos(lambda vectors: a @ vectors, start, fixed, 12)
    vectors = ritz.combine_vectors(np.eye(12))
    errors = np.linalg.norm(a @ vectors - vectors * ritz.values, axis=0)
    np.testing.assert_allclose(np.linalg.norm(ritz.ritz_residuals, axis=0), errors, rtol=1e-4)


def test_conjugate_gradients_converges_per_column(monkeypatch):
    a, targets, _ = make_psd_matrix(100, 80, seed=2)
    ratios, tolerances, vector_counts = np.array([0.1, 1, 10]), np.array([1e-2, 1e-9, 1e-5]), []

    def apply_operator(vectors, columns):
        vector_counts.append(len(columns))
        return vectors + ratios[columns] * (a @ vectors)

    solution = krylov.solve_conjugate_gradient(
        apply_operator, lambda vectors, _: vectors, targets, tolerances
    )
    assert sorted(set(vector_counts)) == [1, 2, 3]
    assert (
        np.linalg.norm(apply_operator(solution, [0, 1, 2]) - targets, axis=0) <= tolerances
    ).all()
    monkeypatch.setattr(krylov, "MAX_SOLVER_PASSES", 3)
    with pytest.raises(DaskgenError, match="not solved in 3 passes"):
        krylov.solve_conjugate_gradient(
            apply_operator, lambda vectors, _: vectors, targets, tolerances
        )
