"""Blocked, multithreaded linear algebra, compared with NumPy."""

import dask
import numpy as np
import pytest

from daskgen.engine import threaded_linalg
from daskgen.linalg.orthonormal import orthonormalize_columns


def test_threaded_products_match_numpy_for_any_thread_count():
    rng = np.random.default_rng(0)
    a, b, small = (rng.standard_normal(shape) for shape in ((20_001, 16), (20_001, 16), (16, 16)))
    results = []
    for threads in (1, 3):
        with dask.config.set(num_workers=threads):
            sums = (
                threaded_linalg.dot_columns(a, b),
                threaded_linalg.compute_crossproduct(a, b),
                threaded_linalg.compute_crossproduct(np.asfortranarray(a), b),
            )
            results.append(
                [
                    *sums,
                    threaded_linalg.matmul_threaded(a, small),
                    threaded_linalg.subtract_product(b, a, small),
                ]
            )
    expected = (a * b).sum(axis=0), a.T @ b, a.T @ b, a @ small, b - a @ small
    for serial, parallel, reference in zip(*results, expected, strict=True):
        assert np.array_equal(serial, parallel)
        assert np.abs(serial - reference).max() < 1e-10


@pytest.mark.parametrize("difference", [1, 0.05, 1e-7])
def test_orthonormalization_matches_qr(difference):
    columns = np.random.default_rng(0).standard_normal((300, 4))
    columns[:, 3] = columns[:, 1] + difference * columns[:, 3]
    columns *= [1, 1e9, 1e-9, 1]
    basis = orthonormalize_columns(columns)
    assert np.abs(basis.T @ basis - np.eye(4)).max() < 1e-12
    assert np.abs(np.abs(basis.T @ np.linalg.qr(columns)[0]) - np.eye(4)).max() < 1e-7
