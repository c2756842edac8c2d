import numpy as np
import pytest

from daskgen.linalg.lanczos import find_leading_eigenpairs

SPECTRA = {
    "zero": np.zeros(0),
    "rank below block size": np.array([5.0, 3, 1]),
    "identity": np.ones(400),
    "wide range": np.r_[1e7, 1e4, np.linspace(2, 1, 398)],
    "needs restarts": np.linspace(1, 0.5, 400),
}


@pytest.mark.parametrize("name", SPECTRA)
def test_leading_eigenpairs_match_known_spectrum(name):
    spectrum = np.pad(SPECTRA[name], (0, 400 - len(SPECTRA[name])))
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(400, 400)))[0]
    matrix = basis * spectrum @ basis.T
    pairs = find_leading_eigenpairs(
        lambda vectors: matrix @ vectors, 400, 10, tolerance=1e-7, block_size=4, seed=0
    )
    rounding = 1e-12 * spectrum[0]
    np.testing.assert_allclose(pairs.values, spectrum[:10], rtol=1e-7, atol=rounding)
    np.testing.assert_allclose(pairs.vectors.T @ pairs.vectors, np.eye(10), atol=1e-10)
    errors = np.linalg.norm(matrix @ pairs.vectors - pairs.vectors * pairs.values, axis=0)
    assert (errors <= 1e-7 * spectrum[:10] + rounding).all()
