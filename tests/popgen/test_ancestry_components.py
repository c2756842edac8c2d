import numpy as np
import pytest

from daskgen.popgen.ancestry_components import find_ancestry_components
from reference import encode_calls, make_dataset, simulate_admixed_calls


def find_components(calls, covariates=None, contigs=("1",)):
    covariates = np.empty((calls.shape[1], 0)) if covariates is None else covariates
    ds = make_dataset(calls, contigs)
    return find_ancestry_components(ds, calls.mean(axis=(1, 2)), covariates, seed=0)


@pytest.mark.parametrize("n_populations", [1, 2, 4, 12])
def test_find_ancestry_components_spans_leading_singular_vectors(n_populations):
    calls, _ = simulate_admixed_calls(1500, 400, 0.15, 0, n_populations)
    components = find_components(calls)
    assert components.shape == (400, n_populations - 1)
    vectors = np.linalg.svd(np.nan_to_num(encode_calls(calls, scale=True)), full_matrices=False)[0]
    overlaps = vectors[:, : n_populations - 1].T @ components / np.sqrt(400)
    assert (np.linalg.norm(overlaps, axis=0) > 0.97).all()


def test_find_ancestry_components_omits_ancestry_in_covariates():
    calls, fractions = simulate_admixed_calls(1000, 300, 0.1, 1, 3)
    assert find_components(calls, fractions).shape[1] == 0
    components = find_components(calls, fractions[:, :1])
    assert components.shape[1] == 1
    np.testing.assert_allclose(fractions[:, 0] @ components, 0, atol=1e-6)


def test_find_ancestry_components_ignores_ld_and_few_variant_subgroups():
    calls, _ = simulate_admixed_calls(1000, 300, 0.01, 2, 1)
    calls[::25, :75] = np.random.default_rng(0).random((40, 75, 2)) < 0.95
    assert find_components(np.r_[calls, calls[-4:].repeat(100, axis=0)]).shape[1] == 0


def test_find_ancestry_components_too_few_autosomal_variants_finds_none():
    calls, _ = simulate_admixed_calls(500, 200, 0.1, 3)
    assert find_components(calls).shape[1] == 1
    assert find_components(calls, contigs=("X",)).shape[1] == 0
    assert find_components(calls[:99]).shape[1] == 0
