"""Reference-free imputation of the missing calls in a (variants, samples) matrix."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from daskgen.batching import iter_slices
from daskgen.kernels.conditional_means import fill_conditional_means, invert_ridge
from daskgen.kernels.imputation import count_bits
from daskgen.kernels.packed import MISSING, pack_bits
from daskgen.kernels.reference_free import impute_from_cohort
from daskgen.typing import Array

CORE_VARIANTS, FLANK_VARIANTS = 48, 48
_N_TRIALS = 3
_MASKED_CALLS, _MASKED_FRACTION = 600, 0.05  # maximum per trial
_BLEND_CALLS, _BLEND_FRACTION = 4000, 0.01  # maximum masked to fit the blend weight
_REFIT_MISSING_RATE = 0.01
_N_PHASING_CHAINS = 2  # each from a random start
_ALS_STEPS, _ALS_TOLERANCE = 30, 1e-3


def iter_sliding_windows(count: int, core: int = CORE_VARIANTS) -> Iterator[tuple[slice, slice]]:
    """Yield (core, span) slices covering `count` variants. The span is the core plus its flanks."""
    for rows in iter_slices(count, core):
        yield (
            rows,
            slice(max(rows.start - FLANK_VARIANTS, 0), min(rows.stop + FLANK_VARIANTS, count)),
        )


def center_calls(
    values: Array, missing: Array, external_totals: Array | int = 0
) -> tuple[Array, Array]:
    """Return the deviations from each variant's mean (zero where `missing`), and the means.

    `external_totals` holds the sum and count of each variant's calls in other samples.
    """
    is_called = ~missing
    centered = (values * is_called).astype(np.float32)
    sums = (
        np.column_stack([centered.sum(axis=1), count_bits(pack_bits(is_called))]) + external_totals
    )
    means = (sums[:, :1] / sums[:, 1:].clip(1)).astype(np.float32)
    centered -= means
    centered[missing] = 0
    return centered, means


def fill_by_regression(
    centered: Array,
    missing: Array,
    samples: Array,
    penalties: Sequence[float],
    _: np.random.Generator,
) -> Iterator[Array]:
    """Yield a filled matrix per penalty, by closed-form leave-one-out ridge regression.

    With few samples or many missing calls, mean imputation biases the first fit, so it is refitted.
    """
    size, n = centered.shape
    has_few_samples = n < 1.5 * size  # then leave-one-out cancellation needs float64
    start: Array = centered.astype(np.float64 if has_few_samples else np.float32, copy=False)
    needs_refit = has_few_samples or np.count_nonzero(missing) > _REFIT_MISSING_RATE * missing.size
    products = start @ start.T
    for penalty in penalties:
        z, precision = start.copy(), invert_ridge(products, n * penalty)
        if needs_refit:
            incomplete_samples = np.flatnonzero(missing.any(axis=0))
            fill_conditional_means(precision, z, missing, incomplete_samples, leave_one_out=True)
            precision = invert_ridge(z @ z.T, n * penalty)
        fill_conditional_means(precision, z, missing, samples, leave_one_out=True)
        yield z


def fit_low_rank(
    centered: Array, missing: Array, rank: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the filled matrix and a row basis, by ALS initialized with a randomized SVD.

    Each half step solves against an orthonormal factor, so it needs only a product and a QR.
    """
    z, rank = centered.copy(), min(rank, *centered.shape)
    sketch = z @ (z.T @ (z @ rng.standard_normal((z.shape[1], rank + 8), np.float32)))
    basis = np.linalg.svd(np.linalg.qr(sketch)[0].T @ z, full_matrices=False)[2][:rank]
    missing_indices = np.nonzero(missing)
    for _ in range(_ALS_STEPS):
        left = np.linalg.qr(z @ basis.T)[0]
        basis = left.T @ z
        previous, z[missing_indices] = z[missing_indices], (left @ basis)[missing_indices]
        if np.sum((z[missing_indices] - previous) ** 2) <= _ALS_TOLERANCE**2 * len(previous):
            break
    return z, basis


def fill_by_als(
    centered: Array, missing: Array, _: Array, ranks: Sequence[float], rng: np.random.Generator
) -> Iterator[Array]:
    return (fit_low_rank(centered, missing, int(rank), rng)[0] for rank in ranks)


@dataclass(frozen=True)
class MatrixCompleter:
    """A function that fills samples of a window, and its candidate penalties or ranks."""

    fill: Callable[[Array, Array, Array, Sequence[float], np.random.Generator], Iterator[Array]]
    settings: tuple[float, ...]

    def select_setting(self, values: Array, missing: Array, rng: np.random.Generator) -> float:
        """Return the setting with the least squared error on masked calls in a few windows."""
        spans, errors = list(iter_sliding_windows(len(values))), np.zeros(len(self.settings))
        for trial in rng.permutation(len(spans))[:_N_TRIALS]:
            rows = spans[trial][1]
            fraction = min(_MASKED_FRACTION, _MASKED_CALLS / values[rows].size)
            masked = (rng.random(values[rows].shape) < fraction) & ~missing[rows]
            unknown, masked_indices = (
                missing[rows] | masked,
                np.divmod(np.flatnonzero(masked), masked.shape[1]),
            )
            centered, means = center_calls(values[rows], unknown)
            fills = self.fill(centered, unknown, np.unique(masked_indices[1]), self.settings, rng)
            for i, filled in enumerate(fills):
                dosages = (filled[masked_indices] + means[masked_indices[0], 0]).clip(0, 2)
                errors[i] += np.sum((dosages - values[rows][masked_indices]) ** 2)
        return self.settings[int(errors.argmin())]

    def __call__(
        self,
        values: Array,
        missing: Array,
        rng: np.random.Generator,
        is_requested: Array,
        external_totals: Array | int = 0,
    ) -> Array:
        """Return dosages for `values`, imputed at least in the rows where `is_requested`."""
        centered, means = center_calls(values, missing, external_totals)
        out, setting = np.empty_like(centered), self.select_setting(values, missing, rng)
        for core, span in iter_sliding_windows(len(values)):
            filled, samples = (
                centered[span],
                np.flatnonzero(missing[core][is_requested[core]].any(axis=0)),
            )
            if len(samples):
                (filled,) = self.fill(filled, missing[span], samples, [setting], rng)
            dosages = filled[core.start - span.start : core.stop - span.start] + means[core]
            dosages.clip(0, 2, out=out[core])
        return out


REGRESSION_COMPLETER = MatrixCompleter(fill_by_regression, (0.003, 0.02, 0.1, 1))
ALS_COMPLETER = MatrixCompleter(fill_by_als, (2, 6, 12, 24, 48))


def fit_blend_weight(copying_dosages: Array, regression_dosages: Array, truth: Array) -> float:
    """Return the regression's least-squares weight on masked calls, shrunk slightly toward 1/2."""
    difference = regression_dosages - copying_dosages
    return float(
        np.clip(
            (difference @ (truth - copying_dosages) + 0.5) / (difference @ difference + 1), 0, 1
        )
    )


def fill_by_haplotypes(
    codes: Array,
    missing: Array,
    rng: np.random.Generator,
    is_requested: Array,
    external_totals: Array | int = 0,
) -> Array:
    """Blend `REGRESSION_COMPLETER` with Li-Stephens copying from the samples' own haplotypes."""
    has_calls = ~missing.all(axis=0)
    if has_calls.sum() < 2:
        return REGRESSION_COMPLETER(codes, missing, rng, is_requested, external_totals)
    fraction = min(_BLEND_FRACTION, _BLEND_CALLS / codes.size)
    masked = (rng.random(codes.shape, np.float32) < fraction) & ~missing
    unknown = missing | masked
    regression_dosages = REGRESSION_COMPLETER(codes, unknown, rng, is_requested, external_totals)
    known_codes, copying_dosages = (
        np.where(unknown, MISSING, codes)[:, has_calls],
        regression_dosages.copy(),
    )
    hard_calls = np.where(unknown, np.rint(regression_dosages).astype(np.uint8), codes)[
        :, has_calls
    ]
    copying_dosages[:, has_calls] = (
        sum(impute_from_cohort(known_codes, hard_calls, rng) for _ in range(_N_PHASING_CHAINS))
        / _N_PHASING_CHAINS
    )
    fraction = fit_blend_weight(copying_dosages[masked], regression_dosages[masked], codes[masked])
    # At a low call rate the copied alleles are mostly imputed, so downweight them.
    call_rate = 1 - missing[:, has_calls].mean(axis=1, keepdims=True, dtype=np.float32)
    return regression_dosages + (1 - fraction) * call_rate**2 * (
        copying_dosages - regression_dosages
    )
