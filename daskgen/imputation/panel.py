"""Predictors that impute a target's calls from one window of a reference panel.

Markers are the variants typed in both. Their `codes` are (markers, samples), with 3 for missing.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from daskgen.batching import iter_slices
from daskgen.imputation.chunk_reader import LOW_PLANE, NEGATIVE_PLANE
from daskgen.imputation.matrix_completion import (
    center_calls,
    fit_blend_weight,
    fit_low_rank,
    iter_sliding_windows,
)
from daskgen.kernels.conditional_means import fill_conditional_means, invert_ridge
from daskgen.kernels.haplotype_matches import BLOCK_MARKERS, N_STATES
from daskgen.kernels.imputation import (
    blend_dosages,
    compute_tapered_covariance,
    count_bits,
    gather_words,
)
from daskgen.kernels.li_stephens import (
    SEGMENT_VARIANTS,
    WEIGHT_STRIDE,
    compute_haplotype_weights,
    copy_alleles,
    pack_call_words,
)
from daskgen.kernels.packed import MISSING
from daskgen.typing import Array

RIDGE_PENALTY = 1e-3
TAPER_LENGTH = 1e6  # base pairs over which panel covariances decay by a factor of e
_CORE_MARKERS = 32
_BLEND_MAF, _RARE_MAF = 0.01, 0.05
_MASK_STRIDE = 8  # one in this many tuning calls is masked
_RECOMBINATION_RATE = 4 * 200_000 * 1e-8  # 4 Ne r, for each base pair
_JUMP_GAIN = 10  # the states are preselected to match the sample
_RANKS = (8, 16, 32, 64, 96)
_PINV_RCOND = 0.02  # relative cutoff on the singular values of the panel's factor
_BLOCK_ROWS, _BLOCK_WORDS = 1024, 4096
_MAX_HOLDOUT_BYTES, _HOLDOUT_DIVISOR = 32, 8  # four samples per byte
_MAC_BIN_EDGES = (2, 3, 5, 9, 17, 33, 65, 129)
_CALIBRATION_PRIOR = 3  # pseudocount of correct dosages of 1 per MAC bin


@dataclass(frozen=True)
class PanelWindow:
    """A window of the reference panel as a bit plane of ALT alleles, two bits per sample."""

    plane: Array
    n_samples: int
    is_phased: bool
    position: Array
    markers: Array  # rows

    @classmethod
    def from_planes(
        cls,
        planes: Array,
        n_samples: int,
        is_phased: bool,
        position: Array,
        markers: Array,
        rng: np.random.Generator,
    ) -> PanelWindow:
        """Build a window, doubling haploid calls and drawing missing alleles at their frequency."""
        plane, batch_size = planes[:, LOW_PLANE].copy(), _BLOCK_WORDS // planes.shape[2] + 1
        incomplete = np.flatnonzero(planes[:, NEGATIVE_PLANE].any(axis=1))
        for rows in (incomplete[batch] for batch in iter_slices(len(incomplete), batch_size)):
            plane[rows] = _fill_missing_alleles(
                planes[rows, LOW_PLANE], planes[rows, NEGATIVE_PLANE], n_samples, rng
            )
        return cls(plane, n_samples, is_phased, position.astype(np.int64), markers)

    @cached_property
    def frequency(self) -> Array:
        return (count_bits(self.plane) / (2 * self.n_samples)).astype(np.float32)

    @property
    def maf(self) -> Array:
        return np.minimum(self.frequency, 1 - self.frequency)

    def list_spans(self) -> list[tuple[Array, slice]]:
        """Return pairs of consecutive variant rows and the slice of markers that predicts them."""
        edges = [0, *self.markers[_CORE_MARKERS::_CORE_MARKERS], len(self.plane)]
        spans = iter_sliding_windows(len(self.markers), _CORE_MARKERS)
        return [(np.arange(edges[i], edges[i + 1]), span) for i, (_, span) in enumerate(spans)]

    def compute_covariance(self, rows: Array, markers: Array) -> Array:
        """Compute allele covariances, tapered with distance (Wen and Stephens, 2010)."""
        out, taper_factors = np.empty((len(rows), len(markers))), self._taper_factors[markers]
        moments = (
            self.frequency,
            self._taper_factors,
            np.array([self.frequency[markers], taper_factors, 1 / taper_factors]),
        )
        inputs = self.plane, rows, self.plane[markers].T.copy(), 2 * self.n_samples, self.is_phased
        compute_tapered_covariance(*inputs, moments, np.empty(len(markers), np.int64), out)
        return out

    @cached_property
    def _taper_factors(self) -> Array:
        """Per-variant factors whose ratios are the covariance tapers."""
        middle = (self.position[0] + self.position[-1]) / 2
        return np.exp(((self.position - middle) / TAPER_LENGTH).clip(-700, 700))

    def unpack_genotypes(self, rows: Array) -> Array:
        bits = np.unpackbits(self.plane[rows].view(np.uint8), 1, 2 * self.n_samples, "little")
        return bits[:, ::2] + bits[:, 1::2]


def _fill_missing_alleles(
    low: Array, negative: Array, n_samples: int, rng: np.random.Generator
) -> Array:
    padding = negative & ~low
    missing: Array = negative & low
    low, missing = low | (low << 1) & padding, missing | (missing << 1) & padding
    plane: Array = low & ~missing
    frequency = count_bits(plane) / (2 * n_samples - count_bits(missing)).clip(1)
    row, word = np.nonzero(missing)
    bits: Array = np.unpackbits(missing[row, word].view(np.uint8), bitorder="little").view(bool)
    bit_indices = np.flatnonzero(bits)
    bits[bit_indices] = rng.random(len(bit_indices)) < frequency[row[bit_indices // 64]]
    plane[row, word] |= np.packbits(bits, bitorder="little").view(np.int64)
    return plane


class DosagePredictor(Protocol):
    """A predictor built from a panel and a few samples' codes, on which it tunes its settings."""

    def __call__(self, codes: Array, rng: np.random.Generator) -> Array:
        """Return (variants, samples) dosages in hundredths."""


class RidgePredictor:
    """Closed-form ridge regression of each variant on the surrounding markers."""

    def __init__(self, panel: PanelWindow, tuning_codes: Array, min_maf: float = 0) -> None:
        self._means, self._markers = 2 * panel.frequency, panel.markers
        passes_maf = panel.maf >= min_maf
        self._fits = []
        for rows, span in panel.list_spans():
            rows, markers = rows[passes_maf[rows]], panel.markers[span]
            covariance = panel.compute_covariance(np.concatenate([markers, rows]), markers)
            precision = invert_ridge(covariance[: len(markers)], RIDGE_PENALTY)
            coefficients = (covariance[len(markers) :] @ precision).astype(np.float32)
            self._fits.append((rows, span, precision, coefficients))

    def __call__(self, codes: Array, rng: np.random.Generator) -> Array:
        hundredths = np.zeros((len(self._means), codes.shape[1]), np.uint8)
        self.blend_into(hundredths, codes, 1.0)
        return hundredths

    def blend_into(self, hundredths: Array, codes: Array, weight: float) -> None:
        missing = codes == MISSING
        centered = np.where(missing, 0, codes - self._means[self._markers, None])
        for rows, span, precision, coefficients in self._fits:
            x, incomplete = centered[span].copy(), np.flatnonzero(missing[span].any(axis=0))
            if len(incomplete):
                fill_conditional_means(precision, x, missing[span], incomplete, leave_one_out=False)
            for part in iter_slices(len(rows), _BLOCK_ROWS):
                blend_dosages(
                    hundredths, rows[part], coefficients[part] @ x, self._means[rows[part]], weight
                )


class LowRankPredictor:
    """Joint matrix completion of the panel and the target samples.

    The sample factor is fitted on the markers; one more half step gives the other variants' factor.
    """

    def __init__(self, panel: PanelWindow, tuning_codes: Array) -> None:
        """Select the rank with the least squared error on masked markers."""
        self._panel, rng = panel, np.random.default_rng(0)
        spans, errors = panel.list_spans(), np.zeros(len(_RANKS))
        for _, span in spans[:: len(spans) // 3 + 1]:
            markers, codes = panel.markers[span], tuning_codes[span]
            is_masked = np.arange(len(markers)) % _MASK_STRIDE == 1
            truth = codes[is_masked] - 2 * panel.frequency[markers[is_masked], None]
            for i, rank in enumerate(_RANKS):
                inverse, factor = self._fit_factors(
                    markers[~is_masked], codes[~is_masked], rank, rng
                )
                error = panel.unpack_genotypes(markers[is_masked]) @ inverse @ factor - truth
                errors[i] += np.sum(error[codes[is_masked] != MISSING] ** 2)
        self._rank = _RANKS[int(errors.argmin())]

    def _fit_factors(
        self, markers: Array, codes: Array, rank: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return the pseudoinverse of the panel's factor, and the target samples' factor."""
        stacked, n = (
            np.hstack([self._panel.unpack_genotypes(markers), codes]),
            self._panel.n_samples,
        )
        basis = fit_low_rank(
            center_calls(stacked, stacked == MISSING)[0], stacked == MISSING, rank, rng
        )[1]
        basis -= basis[:, :n].mean(axis=1, keepdims=True)
        return np.linalg.pinv(basis[:, :n], _PINV_RCOND), basis[:, n:]

    def __call__(self, codes: Array, rng: np.random.Generator) -> Array:
        panel, means = self._panel, 2 * self._panel.frequency
        hundredths = np.zeros((len(means), codes.shape[1]), np.uint8)
        for rows, span in panel.list_spans():
            inverse, factor = self._fit_factors(panel.markers[span], codes[span], self._rank, rng)
            for part in np.array_split(rows, len(rows) // _BLOCK_ROWS + 1):
                blend_dosages(
                    hundredths,
                    part,
                    panel.unpack_genotypes(part) @ inverse @ factor,
                    means[part],
                    1.0,
                )
        return hundredths


class LiStephensPredictor:
    """Diploid Li-Stephens copying from the best-matching haplotypes, blended with ridge."""

    def __init__(self, panel: PanelWindow, tuning_codes: Array) -> None:
        markers, position, n = panel.markers, panel.position, 2 * panel.n_samples
        blocks = np.r_[0 : len(markers) : BLOCK_MARKERS, len(markers)]
        self._marker_words = _pack_haplotype_words(panel, markers, blocks).astype(np.uint16)
        gaps = np.zeros(BLOCK_MARKERS * (len(blocks) - 1) + 1)
        gaps[1 : len(markers)] = np.diff(position[markers])
        switch = np.maximum(-np.expm1(-_RECOMBINATION_RATE / n * gaps), 1e-5)
        jump = np.maximum(switch / max(n / _JUMP_GAIN, N_STATES), 1e-7)
        self._transitions = np.column_stack([1 - switch, jump]).astype(np.float32)

        # Each variant uses the haplotype weights of the nearest grid position.
        grid_positions = position[
            markers[np.minimum(np.arange(0, len(markers), WEIGHT_STRIDE) + 1, len(markers) - 1)]
        ]
        grid_indices = np.searchsorted((grid_positions[1:] + grid_positions[:-1]) / 2, position)
        rows = np.arange(len(position))
        starts = np.flatnonzero(
            (rows - np.searchsorted(grid_indices, grid_indices)) % SEGMENT_VARIANTS == 0
        )
        self._edges, self._grid_indices = np.r_[starts, len(rows)], grid_indices[starts]
        self._words, self._curves = (
            _pack_haplotype_words(panel, rows, self._edges),
            _build_calibration_curves(panel),
        )
        self._regression = RidgePredictor(panel, tuning_codes, _BLEND_MAF)
        self._blend_weight = self._fit_blend_weight(markers, tuning_codes)

    def _fit_blend_weight(self, markers: Array, tuning_codes: Array) -> float:
        is_masked = np.indices(tuning_codes.shape).sum(axis=0) % _MASK_STRIDE == 0
        codes = np.where(is_masked, MISSING, tuning_codes)
        is_masked &= tuning_codes != MISSING
        hundredths = self._copy_haplotypes(codes)
        copying_dosages = hundredths[markers][is_masked] / 100
        self._regression.blend_into(hundredths, codes, 1.0)
        return fit_blend_weight(
            copying_dosages, hundredths[markers][is_masked] / 100, tuning_codes[is_masked]
        )

    def __call__(self, codes: Array, rng: np.random.Generator) -> Array:
        hundredths = self._copy_haplotypes(codes)
        self._regression.blend_into(hundredths, codes, self._blend_weight)
        return hundredths

    def _copy_haplotypes(self, codes: Array) -> Array:
        states, weights = compute_haplotype_weights(
            self._marker_words, pack_call_words(codes), self._transitions
        )
        return copy_alleles(
            self._words, self._edges, self._grid_indices, states, weights, *self._curves
        )


def _build_calibration_curves(panel: PanelWindow) -> tuple[Array, Array]:
    """Return curves from copied to expected dosage in hundredths, and each variant's curve index.

    A rare allele is young, so a haplotype that only resembles its carriers seldom has it. Uncertain
    dosages are shrunk, more so with fewer carriers; certain ones are unchanged. The shape follows
    the mean true call at each copied dosage, in SHAPEIT4's example data and in coalescent
    simulations.
    """
    percent = np.rint(85 * (2 * panel.n_samples * panel.maf).clip(1) ** -0.37) * (
        panel.maf < _RARE_MAF
    )
    shrinkage, dosage_grid = np.arange(100)[:, None] / 100, np.arange(201)
    shrunk = np.rint(
        (1 - shrinkage) * dosage_grid + shrinkage * 100 * (dosage_grid / 100) ** 5
    ).clip(1)
    curves = np.where((dosage_grid > 0) & (dosage_grid < 100), shrunk, dosage_grid).astype(np.uint8)
    curve_indices = percent + len(curves) * (panel.frequency > 0.5)  # then REF is the rare allele
    return np.vstack([curves, 200 - curves[:, ::-1]]), curve_indices.astype(np.uint8)


def _pack_haplotype_words(panel: PanelWindow, rows: Array, edges: Array) -> Array:
    """Return padded (row segments, haplotypes) words, shuffled to break ties at random."""
    n = 2 * panel.n_samples
    words = np.zeros((len(edges) - 1, n + -n % N_STATES), np.uint32)
    gather_words(panel.plane, rows, edges, np.random.default_rng(0).permutation(n), words)
    words[:, n:] = words[:, np.arange(-n % N_STATES) % n]
    return words


def estimate_calibration_slopes(
    panel: PanelWindow,
    fit: Callable[[PanelWindow, Array], DosagePredictor],
    tuning_codes: Array,
    rng: np.random.Generator,
) -> Array:
    """Estimate each variant's slope of true calls on dosages, within its MAC bin.

    The slope comes from imputing held-out panel samples. It is 1 if dosages are expectations, which
    the usual r2 estimate assumes.
    """
    n_bytes = panel.n_samples // 4
    count = min(_MAX_HOLDOUT_BYTES, n_bytes // _HOLDOUT_DIVISOR)
    if count == 0:
        return np.ones(len(panel.plane))
    is_held_out = np.zeros(8 * panel.plane.shape[1], bool)
    is_held_out[np.arange(count) * n_bytes // count] = True
    training_panel = _subset_samples(panel, ~is_held_out, panel.n_samples - 4 * count)
    calls = _subset_samples(panel, is_held_out, 4 * count).unpack_genotypes(
        np.arange(len(panel.plane))
    )
    hundredths = fit(training_panel, tuning_codes)(calls[panel.markers], rng)

    mean, n = 2 * training_panel.frequency.astype(float), calls.shape[1]
    dosage_sum, call_sum = hundredths.sum(axis=1) / 100, calls.sum(axis=1)
    squares, products = (
        np.einsum("ij,ij->i", hundredths, x, dtype=np.int32) for x in (hundredths, calls)
    )
    variance = squares / 100**2 - 2 * mean * dosage_sum + n * mean**2
    covariance = products / 100 - mean * (dosage_sum + call_sum) + n * mean**2
    variance[panel.markers] = covariance[panel.markers] = 0
    sums = [
        np.bincount(_assign_mac_bins(training_panel), x, len(_MAC_BIN_EDGES) + 1)
        for x in (covariance, variance)
    ]
    return ((sums[0] + _CALIBRATION_PRIOR) / (sums[1] + _CALIBRATION_PRIOR)).clip(0)[
        _assign_mac_bins(panel)
    ]


def _subset_samples(panel: PanelWindow, byte_mask: Array, n_samples: int) -> PanelWindow:
    selected_bytes = panel.plane.view(np.uint8).compress(byte_mask, axis=1)
    plane = np.pad(selected_bytes, ((0, 0), (0, -selected_bytes.shape[1] % 8))).view(np.int64)
    return replace(panel, plane=plane, n_samples=n_samples)


def _assign_mac_bins(panel: PanelWindow) -> Array:
    return np.digitize(np.rint(2 * panel.n_samples * panel.maf), _MAC_BIN_EDGES)
