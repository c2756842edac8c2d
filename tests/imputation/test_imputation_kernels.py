"""Each imputation step, compared with a NumPy reference implementation."""

import numpy as np
import pytest

from daskgen.imputation import matrix_completion
from daskgen.imputation.panel import (
    RIDGE_PENALTY,
    TAPER_LENGTH,
    PanelWindow,
    RidgePredictor,
    estimate_calibration_slopes,
)
from daskgen.kernels.conditional_means import fill_conditional_means, invert_ridge
from daskgen.kernels.imputation import compute_hard_calls
from daskgen.kernels.li_stephens import compute_haplotype_weights, copy_alleles
from daskgen.kernels.packed import pack_bits


def pack_uint16(bits):
    """Pack rows of marker bits into 16-bit words."""
    return np.packbits(bits, axis=-1, bitorder="little").view(np.uint16)


@pytest.mark.parametrize("seed", range(3))
def test_haplotype_weights_32_haplotypes_match_exact_posterior(seed):
    rng = np.random.default_rng(seed)
    panel = rng.random((32, 48)) < 0.3
    codes = np.r_[panel[3, :20], panel[9, 20:]].astype(int) + panel[17]
    codes[rng.random(48) < 0.4] = 3
    switch = rng.uniform(0.01, 0.2, 49)
    transitions = np.column_stack([1 - switch, switch / 32]).astype(np.float32)
    calls = pack_uint16(np.array([[codes == 1, codes == 2, codes != 3]]))
    states, weights = compute_haplotype_weights(pack_uint16(panel).T.copy(), calls, transitions)

    pairs = panel.T[:, :, None] + panel.T[:, None].astype(int)
    emissions = np.where(codes[:, None, None] == 3, 1, 1e-3 ** np.abs(pairs - codes[:, None, None]))
    steps = [stay * np.eye(32) + jump for stay, jump in transitions]
    forward, backward = [emissions[0]], [np.ones((32, 32))]
    for m in range(1, 48):
        forward.append(steps[m] @ forward[-1] @ steps[m] * emissions[m])
        backward.insert(0, steps[48 - m] @ (backward[0] * emissions[48 - m]) @ steps[48 - m])
    posterior = (np.array(forward) * backward).sum(axis=2)[1::4]
    posterior /= posterior.sum(axis=1, keepdims=True)
    expected = np.take_along_axis(posterior, states[0].repeat(4, axis=0), axis=1)
    np.testing.assert_allclose(weights[0] / 25600, expected, atol=1e-4)

    alleles = rng.random((32, 20)) < 0.5
    words = pack_bits(alleles).astype(np.uint32).T.copy()
    identity_calibration = np.arange(201, dtype=np.uint8)[None], np.zeros(20, np.uint8)
    hundredths = copy_alleles(
        words, np.array([0, 20]), np.array([5]), states, weights, *identity_calibration
    )
    np.testing.assert_allclose(hundredths[:, 0], 200 * posterior[5] @ alleles, atol=0.6)


def test_haplotype_weights_find_true_pair_in_large_panel():
    panel = np.random.default_rng(0).random((3200, 160)) < 0.5
    codes = panel[1234].astype(int) + panel[3111]
    calls = pack_uint16(np.array([[codes == 1, codes == 2, codes != 3]]))
    transitions = np.tile(np.float32([0.99, 1e-5]), (161, 1))
    states, weights = compute_haplotype_weights(pack_uint16(panel).T.copy(), calls, transitions)
    is_true_haplotype = np.isin(states[0].repeat(4, axis=0), [1234, 3111])
    assert (weights[0] * is_true_haplotype).sum(axis=1).min() > 0.99 * 25600


@pytest.mark.parametrize("size", [1, 8, 21, 144])
@pytest.mark.parametrize("n", [10, 5000])
def test_ridge_inverse_matches_numpy(size, n):
    x = np.random.default_rng(0).normal(size=(size, n))
    expected = np.linalg.inv(x @ x.T + 0.003 * n * np.eye(size))
    np.testing.assert_allclose(n * invert_ridge(x @ x.T, 0.003 * n), n * expected, atol=1e-7)


@pytest.mark.parametrize("leave_one_out", [True, False])
@pytest.mark.parametrize("samples", [np.arange(30), np.arange(1, 30, 3)])
def test_conditional_means_match_leave_one_out_regression(samples, leave_one_out):
    rng = np.random.default_rng(0)
    missing = rng.random((30, 40)) < 0.2
    x = np.where(missing, 0, rng.normal(size=missing.shape)).astype(np.float32)
    x_float64, filled = x.astype(float), x.T.copy()
    products = x_float64.T @ x_float64 + 3 * np.eye(40)
    precision = np.linalg.inv(products)
    fill_conditional_means(
        precision, filled, missing.T.copy(), samples, leave_one_out=leave_one_out
    )
    for row, is_missing, actual in zip(
        x_float64[samples], missing[samples], filled.T[samples], strict=True
    ):
        loo_products = products - leave_one_out * np.outer(row, row)
        expected = loo_products[is_missing][:, ~is_missing] @ np.linalg.solve(
            loo_products[~is_missing][:, ~is_missing], row[~is_missing]
        )
        np.testing.assert_allclose(actual[is_missing], expected, atol=1e-5)


@pytest.mark.parametrize("is_phased", [True, False])
def test_panel_regression_matches_ridge(is_phased):
    rng = np.random.default_rng(0)
    bits, position = rng.random((60, 202)) < 0.4, np.sort(rng.integers(10**6, size=60))
    markers, codes = np.arange(0, 60, 3), rng.integers(3, size=(20, 9), dtype=np.uint8)
    planes = np.stack([pack_bits(bits), pack_bits(bits & False)], axis=1)
    panel = PanelWindow.from_planes(planes, 101, is_phased, position, markers, rng)
    values = bits if is_phased else bits.reshape(60, -1, 2).sum(axis=2) / np.sqrt(2)
    covariance = np.cov(values, bias=True) * np.exp(
        -np.abs(position[:, None] - position) / TAPER_LENGTH
    )
    means = 2 * bits.mean(axis=1, keepdims=True)
    system = covariance[markers][:, markers] + RIDGE_PENALTY * np.eye(20)
    expected = means + covariance[:, markers] @ np.linalg.solve(system, codes - means[markers])
    np.testing.assert_allclose(
        RidgePredictor(panel, codes)(codes, rng), 100 * expected.clip(0, 2), atol=0.51
    )


def test_als_completes_low_rank_matrix_and_selects_rank():
    rng = np.random.default_rng(0)
    truth = 1 + rng.normal(size=(90, 5)) @ rng.normal(size=(5, 120)) / 8
    values, missing = truth + rng.normal(0, 0.05, truth.shape), rng.random(truth.shape) < 0.2
    assert matrix_completion.ALS_COMPLETER.select_setting(values, missing, rng) == 6
    filled = matrix_completion.ALS_COMPLETER(values, missing, rng, np.ones(90, bool))
    assert np.std((filled - truth)[missing]) < 0.05  # the noise


@pytest.mark.parametrize("n_samples", [1, 32, 333])
def test_best_guess_calls_round_dosages(n_samples):
    hundredths = np.random.default_rng(0).integers(201, size=(7, n_samples), dtype=np.uint8)
    plane, sums = compute_hard_calls(hundredths)
    calls = np.stack([np.rint(hundredths / 100) == 2, np.rint(hundredths / 100) > 0], axis=2)
    np.testing.assert_array_equal(plane, pack_bits(calls.reshape(7, -1)))
    np.testing.assert_allclose(
        sums.T, [(hundredths / 100).sum(axis=1), ((hundredths / 100) ** 2).sum(axis=1)]
    )


def test_calibration_slope_half_wrong_predictions_is_one_half():
    """Each variant is present in half of its marker's carriers, but is predicted in all of them."""
    rng = np.random.default_rng(0)
    markers = rng.random((400, 2002)) < 0.003
    bits = np.vstack([markers, markers & (rng.random(markers.shape) < 0.5)])
    planes = np.stack([pack_bits(bits), pack_bits(bits & False)], axis=1)
    panel = PanelWindow.from_planes(planes, 1001, True, np.arange(800), np.arange(400), rng)
    slopes = estimate_calibration_slopes(
        panel, lambda *_: lambda codes, _: np.tile(100 * codes, (2, 1)), None, rng
    )
    assert np.median(slopes[400:]) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("n_samples", [2, 100, 300])
def test_window_completion_matches_leave_one_out_regression(n_samples):
    rng = np.random.default_rng(0)
    calls = rng.integers(3, size=(15, n_samples))[rng.integers(15, size=143)]  # nearly singular
    missing = np.zeros(calls.shape, bool)
    missing[70, 0] = True
    centered = matrix_completion.center_calls(calls, missing)[0]
    other_samples, is_observed = centered[:, 1:].astype(float), ~missing[:, 0]
    covariance = other_samples @ other_samples.T / n_samples + 0.003 * np.eye(143)
    expected = covariance[70, is_observed] @ np.linalg.solve(
        covariance[is_observed][:, is_observed], centered[is_observed, 0]
    )
    (filled,) = matrix_completion.fill_by_regression(centered, missing, np.array([0]), [0.003], rng)
    assert filled[70, 0] == pytest.approx(expected, abs=1e-3)
