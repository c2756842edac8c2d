from functools import partial

import numpy as np
import pytest
from scipy import linalg

import daskgen as dg
from daskgen.stats.low_rank import ActiveFactorSet, LowRankFactors
from daskgen.stats.penalized_reml import (
    PathSolution,
    PenalizedReml,
    Penalty,
    build_entry_grid,
    compute_gains,
)
from reference import make_dataset, make_phenotypes

N, SIZE = 200, 5
RNG = np.random.default_rng(0)
CALLS = (RNG.random((30 * SIZE, N, 2)) < 0.2).astype(np.int8)
CALLS[:4] = CALLS[15:19]  # the first set is in strong LD with the fourth
G = CALLS.sum(axis=2).reshape(30, SIZE, N)
TABLE = make_phenotypes(N)
Y = TABLE.height + sum([3, -4, 2, -3, 6] @ G[j] for j in (3, 11, 20))
UNIFORM_WEIGHT_OPTIONS = {"maf_weights": (1, 1), "n_penalties": 25}

CONTRASTS = linalg.null_space(np.c_[np.ones(N), TABLE.age].T)
KERNELS = np.array([z.T @ z * (N - 2) / (z * z).sum() for z in G @ CONTRASTS])


def build_component_model(y, factors, df):
    return PenalizedReml(LowRankFactors(np.asarray(y / np.sqrt(np.mean(y * y))), list(factors)), df)


def apply_mm_step(variances, residual, penalty_gradient):
    """Apply one MM step with dense matrices. `penalty_gradient` is the penalty's derivative."""
    scale = (Y @ CONTRASTS) @ (Y @ CONTRASTS) / (N - 2)
    used = variances > 0
    kernels, old = np.r_[KERNELS[used], [np.eye(N - 2)]], np.r_[variances[used], residual] / scale
    inverse = np.linalg.inv(np.tensordot(old, kernels, 1))
    solved, s = inverse @ (Y @ CONTRASTS) / np.sqrt(scale), np.sqrt(old[:-1])
    traces = (kernels * inverse).sum(axis=(1, 2)) + np.r_[(N - 2) * penalty_gradient(s) / s, 0]
    return scale * old * np.sqrt(kernels @ solved @ solved / traces)


@pytest.mark.parametrize(
    ("penalty", "penalty_gradient"),
    [
        ("lasso", lambda s, t: t),
        ("ridge", lambda s, t: 2 * t * s),
        ("mcp", lambda s, t: (t - s / 3).clip(0)),
        ("scad", lambda s, t: ((3.7 * t - s) / 2.7).clip(0, t)),
    ],
)
def test_select_sets_path_is_mm_fixed_point(penalty, penalty_gradient):
    result = dg.select_sets(
        make_dataset(CALLS),
        Y,
        SIZE,
        TABLE.age,
        penalty=penalty,
        max_sets=8,
        **UNIFORM_WEIGHT_OPTIONS,
    )
    assert result.path_n_sets[0] == 0 and 3 <= result.path_n_sets[-1] <= 8
    for i in range(1, result.sizes["penalties"], 3):
        state = result.isel(penalties=i)
        variances, residual = state.path_variance.values, state.path_residual_variance.item()
        new = apply_mm_step(
            variances, residual, partial(penalty_gradient, t=state.path_penalty.item())
        )
        np.testing.assert_allclose(new, np.r_[variances[variances > 0], residual], rtol=1e-3)
    assert np.flatnonzero(result.set_selected).tolist() == [3, 11, 20]
    variances, residual = result.set_variance.values, result.attrs["residual_variance"]
    expected = np.r_[variances[variances > 0], residual]
    np.testing.assert_allclose(apply_mm_step(variances, residual, lambda s: 0), expected, rtol=1e-4)


def test_select_sets_finds_set_outside_working_set():
    """Twenty copies of one set fill the working set, and add no likelihood once one is selected."""
    sets = {f"copy{i}": [f"v{v}" for v in range(15, 20)] for i in range(20)}
    sets["other"] = [f"v{v}" for v in range(55, 60)]
    trait = TABLE.height + [9, -9, 9, -9, 9] @ G[3] + [4, -4, 4, -4, 4] @ G[11]
    result = dg.select_sets(make_dataset(CALLS), trait, sets, max_sets=3, **UNIFORM_WEIGHT_OPTIONS)
    assert result.set_selected.sum() == 2 and result.set_selected[-1]


@pytest.mark.parametrize("penalty", ["lasso", "mcp"])
def test_select_sets_path_matches_full_search(penalty):
    """Copies of two sets fill the working set. A third has a gain only until the second enters."""
    calls = CALLS.copy()
    calls[25:30, :170] = calls[55:60, :170]
    g = calls.sum(axis=2).reshape(30, SIZE, N)
    members = [3] * 6 + [11] * 6 + [5, 7, 20, 25]
    sets = {f"set{i}": [f"v{5 * j + v}" for v in range(5)] for i, j in enumerate(members)}
    y = TABLE.height + 5 * g[3].sum(axis=0) + [4, -4, 4, -4, 4] @ (g[11] + 0.6 * g[5] + 0.7 * g[20])
    result = dg.select_sets(
        make_dataset(calls),
        y,
        sets,
        TABLE.age,
        penalty=penalty,
        max_sets=3,
        **UNIFORM_WEIGHT_OPTIONS,
    )
    factors = [z * np.sqrt((N - 2) / (z * z).sum()) for z in g[members] @ CONTRASTS]
    z = y @ CONTRASTS
    penalties = [Penalty(penalty, strength, 3) for strength in result.path_penalty.values]
    states = list(build_component_model(z, factors, N - 2).iter_path(penalties, 3))
    expected = np.array([state.log_likelihood for state in states])
    np.testing.assert_allclose(result.path_log_likelihood, expected - expected[0], atol=1e-2)


@pytest.mark.parametrize("size", [1, 2, 3, 40])
def test_gains_match_eigendecomposition(size):
    rng, noise = np.random.default_rng(size), np.array([1, 1e-3])
    root = rng.normal(size=(2, size, 25))
    root[1, size // 2] = 0
    information, scores = root @ root.mT, rng.normal(size=(2, 2, 25)) @ root.mT
    values, vectors = np.linalg.eigh(information)
    inflation = 1 + values[:, None, :, None] / noise[:, None, None] * build_entry_grid(50) ** 2
    terms = (scores @ vectors)[..., None] ** 2 * build_entry_grid(50) ** 2 / inflation - np.log(
        inflation
    )
    np.testing.assert_allclose(
        compute_gains(information, scores, noise, 50), terms.sum(2) / 2, atol=1e-6
    )


@pytest.mark.parametrize("n", [10, 40])  # fewer samples than rows, and more
def test_low_rank_inverse_matches_dense(n):
    rng, ratios = np.random.default_rng(n), np.array([0.3, 2, 1e-3])
    y, z = rng.normal(size=n), rng.normal(size=(4, 5, n))
    span = ActiveFactorSet(
        LowRankFactors(y, list(z[2:]), LowRankFactors(y, list(z[:2]))), (3, 0, 2)
    )
    rows, actual = np.vstack(z[[3, 0, 2]]), span.invert(ratios)
    inverse = np.linalg.inv(np.eye(n) + rows.T * np.repeat(ratios**2, 5) @ rows)
    assert actual.log_det == pytest.approx(-np.linalg.slogdet(inverse)[1])
    np.testing.assert_allclose(actual.compute_residuals(), inverse @ y)
    for block, (inner, scores) in (
        (rows, actual.compute_active_products()),
        (z[1], *actual.iter_factor_products([1])),
    ):
        np.testing.assert_allclose(
            np.c_[inner, scores], block @ inverse @ np.c_[block.T, y], atol=1e-7
        )
    for max_rank in (3, 99):
        vectors, factor = span.bound_inverse(ratios, max_rank)
        gaps = np.linalg.eigvalsh(inverse - (np.eye(n) - vectors @ vectors.T) / factor)
        assert gaps[0] > -1e-9 and (gaps[-1] < 1e-9) == (max_rank == 99)


def test_component_path_full_rank_completes():
    rng = np.random.default_rng(1)
    y, factors = rng.normal(size=30), rng.normal(size=(12, 10, 30))
    factors *= np.sqrt(30 / (factors**2).sum(axis=(1, 2), keepdims=True))
    penalties = [Penalty("mcp", strength, 3) for strength in np.geomspace(1, 1e-4, 20)]
    states = list(build_component_model(y, factors, 30).iter_path(penalties, 12))
    assert len(states) == 20 and states[-1].log_likelihood > states[0].log_likelihood


def test_select_sets_invalid_input_raises():
    with pytest.raises(dg.DaskgenError, match="gamma is for"):
        dg.select_sets(make_dataset(CALLS), Y, SIZE, gamma=3)
    with pytest.raises(dg.DaskgenError, match="No set has a variant"):
        dg.select_sets(make_dataset(CALLS), Y, SIZE, max_maf=0.001)


def test_refit_distant_start_converges():
    """The trait lies along a set's least weighted variants, so the optimum is large and flat."""
    rng = np.random.default_rng(2)
    g = rng.normal(size=(2, 12, 4000))
    y = 0.15 * g[0].sum(axis=0) + 0.1 * g[1].sum(axis=0) + rng.normal(size=4000)
    g[0, 2:] *= 1e-4
    factors = g * np.sqrt(4000 / (g**2).sum(axis=(1, 2), keepdims=True))
    model = build_component_model(y, factors, 4000)
    state = model.refit(PathSolution((0, 1), np.array([100, 0.01, 1]), np.nan))
    expected = np.array([0.15 * np.sqrt(2) / 1e-4, 0.1 * np.sqrt(12), 1]) / y.std()
    np.testing.assert_allclose(state.s, expected, rtol=0.2)


def test_select_sets_default_weights_detect_common_variants():
    rng = np.random.default_rng(3)
    calls = (rng.random((20, 2000, 2)) < np.tile([0.02, 0.4, 0.4, 0.4, 0.4], 4)[:, None, None]) * 1
    genetic = [1, 0.4, -0.4, 0.4, -0.4] @ calls[5:10].sum(axis=2)
    trait = make_phenotypes(2000).height * 0 + genetic + rng.normal(size=2000)
    result = dg.select_sets(make_dataset(calls.astype(np.int8)), trait, 5, n_penalties=10)
    assert np.flatnonzero(result.set_selected).tolist() == [1]
    assert 0.5 < result.set_variance[1] / genetic.var() < 2.5
