"""Imputation tasks: fitting a panel window, and imputing a batch of samples in it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import xarray as xr
from dask.delayed import Delayed

from daskgen.dataset.labels import check_genotypes
from daskgen.engine.blocks import count_codes, slice_samples
from daskgen.engine.sources import GenotypeSource
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.errors import check_range
from daskgen.imputation import matrix_completion
from daskgen.imputation.chunk_reader import open_call_planes
from daskgen.imputation.panel import (
    TAPER_LENGTH,
    DosagePredictor,
    LiStephensPredictor,
    LowRankPredictor,
    PanelWindow,
    RidgePredictor,
    estimate_calibration_slopes,
)
from daskgen.imputation.sites import ImputationWindow
from daskgen.kernels.haplotype_matches import MAX_HAPLOTYPES
from daskgen.kernels.imputation import to_hundredths
from daskgen.kernels.packed import CODES_OF_BYTE, MISSING
from daskgen.typing import Array

_PREDICTORS: dict[str, Callable[[PanelWindow, Array], DosagePredictor]] = {
    "haplotypes": LiStephensPredictor,
    "regression": RidgePredictor,
    "als": LowRankPredictor,
}
_COMPLETERS: dict[str, Callable[..., Array]] = {
    "haplotypes": matrix_completion.fill_by_haplotypes,
    "regression": matrix_completion.REGRESSION_COMPLETER,
    "als": matrix_completion.ALS_COMPLETER,
}
_CALIBRATION_TUNING_SAMPLES = 32
_PHASE_CHECK_CALLS = 1 << 21
_NO_SHRINKAGE_DISTANCE = 0.05 * TAPER_LENGTH
_SWAPPED_CODES = np.array([2, 1, 0, MISSING], np.uint8)


@dataclass(frozen=True)
class WindowModel:
    """The fitted predictor and calibration of one panel window."""

    predict: DosagePredictor | None
    means: Array
    shrinkage_weights: Array  # retained fraction of a prediction's deviation from the mean
    slopes: Array  # see `estimate_calibration_slopes`


@dataclass(frozen=True)
class ImputationTile:
    """One window of variants for one batch of samples."""

    window: ImputationWindow
    samples: range
    n_samples: int
    method: str
    seed: int

    def read_calls(self, blocks: Iterable[Array] | None) -> tuple[Array, Array]:
        """Return the typed variants' codes, counting the panel's ALT, and their external totals.

        The totals are the sum and count of calls in the other batches. Imputing toward a batch's
        own mean would inflate test statistics if cases and controls are in different batches.
        """
        typed_sites, batch_size = self.window.sites[self.window.sites.is_typed], len(self.samples)
        if blocks is None:
            return np.empty((0, batch_size), np.uint8), np.empty((0, 2))
        parts = [
            (slice_samples(block, self.samples, self.n_samples), count_codes(block, self.n_samples))
            for block in blocks
        ]
        rows = typed_sites.target_row - typed_sites.target_row.min()
        packed, counts = (np.concatenate(part)[rows] for part in zip(*parts, strict=True))
        values = np.where(typed_sites.swapped[:, None], _SWAPPED_CODES, [0, 1, 2, MISSING])
        counts = (counts - count_codes(packed, batch_size))[:, :MISSING]
        external_totals = np.column_stack(
            [(counts * values[:, :MISSING]).sum(axis=1), counts.sum(axis=1)]
        )
        codes = CODES_OF_BYTE.take(packed.view(np.uint8), 0).reshape(len(packed), -1)[
            :, :batch_size
        ]
        codes[typed_sites.swapped] = _SWAPPED_CODES[codes[typed_sites.swapped]]
        return np.ascontiguousarray(codes), external_totals

    def impute(self, codes: Array, external_totals: Array, model: WindowModel | None) -> Array:
        """Return the core's dosages in hundredths."""
        sites = self.window.sites
        rng = np.random.default_rng([self.seed, self.window.start, self.samples.start])
        is_marker, missing = sites.in_panel[sites.is_typed], codes == MISSING
        is_target_only, dosages = ~is_marker, np.empty((len(sites), len(self.samples)), np.uint8)
        if model is not None:
            panel_dosages = _predict_dosages(model, codes[is_marker], rng)
            if len(panel_dosages) == len(sites):
                dosages = panel_dosages
            else:
                dosages[sites.in_panel] = panel_dosages
            rows = np.flatnonzero(sites.is_typed)[is_marker]
            dosages[rows] = np.where(missing[is_marker], dosages[rows], 100 * codes[is_marker])
        if missing[is_target_only].any():
            completer = _COMPLETERS[self.method]
            if self.method == "haplotypes" and is_marker.any():  # too few to justify phasing
                completer = matrix_completion.REGRESSION_COMPLETER
            filled = to_hundredths(
                codes, completer(codes, missing, rng, is_target_only, external_totals)
            )
        else:
            filled = 100 * codes
        dosages[~sites.in_panel] = filled[is_target_only]
        return dosages[self.window.core]

    def select_slopes(self, model: WindowModel | None) -> Array:
        """Return the calibration slopes of the core variants."""
        slopes = np.ones(len(self.window.sites), np.float32)
        if model is not None:
            slopes[self.window.sites.in_panel] = model.slopes
        return slopes[self.window.core]


def _predict_dosages(model: WindowModel, codes: Array, rng: np.random.Generator) -> Array:
    if model.predict is None:
        dosages = np.zeros((len(model.means), codes.shape[1]), np.uint8)
    else:
        dosages = model.predict(codes, rng)
    for row in np.flatnonzero(model.shrinkage_weights < 1):
        shrinkage_weight = model.shrinkage_weights[row]
        dosages[row] = np.rint(
            shrinkage_weight * dosages[row] + (1 - shrinkage_weight) * 100 * model.means[row]
        )
    return dosages


def _fit_window_model(
    planes: Array,
    blocks: Iterable[Array] | None,
    tuning_tile: ImputationTile,
    n_samples: int,
    is_phased: bool,
    max_distance: float,
    calibrate: bool,
) -> WindowModel:
    window = tuning_tile.window.sites
    sites, codes = (
        window[window.in_panel],
        tuning_tile.read_calls(blocks)[0][window.in_panel[window.is_typed]],
    )
    markers = np.flatnonzero(sites.is_typed)
    rng = np.random.default_rng([tuning_tile.seed, tuning_tile.window.start])
    panel = PanelWindow.from_planes(planes, n_samples, is_phased, sites.position, markers, rng)
    marker_positions = np.r_[-np.inf, panel.position[markers], np.inf]
    next_indices = np.searchsorted(marker_positions, panel.position)
    distance = np.minimum(
        marker_positions[next_indices] - panel.position,
        panel.position - marker_positions[next_indices - 1],
    )
    shrinkage_weight = np.exp(-(distance - _NO_SHRINKAGE_DISTANCE).clip(0) / TAPER_LENGTH) * (
        distance <= max_distance
    )
    fit, slopes = _PREDICTORS[tuning_tile.method], np.ones(len(sites))
    if len(markers) and calibrate:
        slopes = estimate_calibration_slopes(
            panel, fit, codes[:, :_CALIBRATION_TUNING_SAMPLES], rng
        )
    return WindowModel(
        fit(panel, codes) if len(markers) else None, 2 * panel.frequency, shrinkage_weight, slopes
    )


def _is_phased(panel: xr.Dataset) -> bool:
    """Return whether 95% or more of the heterozygous calls at both ends of `panel` are phased."""
    if panel.sizes["ploidy"] == 1 or "call_genotype_phased" not in panel:
        return panel.sizes["ploidy"] == 1
    count = _PHASE_CHECK_CALLS // min(panel.sizes["samples"], 256)
    end_slices = (slice(count), slice(-count, None))

    def read_ends(name: str) -> Array:
        return np.concatenate(compute_tasks([panel[name].data[rows, :256] for rows in end_slices]))

    phased = read_ends("call_genotype_phased")
    if phased.all() or not phased.any():
        return bool(phased.all())
    calls = read_ends("call_genotype")
    is_heterozygous = (calls[..., 0] + calls[..., 1] == 1) & (calls[..., 0] >= 0)
    return bool(np.sum(is_heterozygous & ~phased) <= 0.05 * is_heterozygous.sum())


class ReferencePanel:
    """A validated reference panel, and a factory for the tasks that fit its windows."""

    def __init__(self, ds: xr.Dataset, window_kb: float) -> None:
        check_genotypes(ds)
        self.ds, self.n_samples, self._max_distance = ds, ds.sizes["samples"], 1000 * window_kb
        check_range("The panel's sample count", self.n_samples, 1, MAX_HAPLOTYPES // 2)
        self.is_phased, self.planes = _is_phased(ds), open_call_planes(ds, phase=False)

    def build_model_task(
        self, tuning_tile: ImputationTile, calls: Delayed | None, *, calibrate: bool
    ) -> Delayed | None:
        """Return a task that fits the window of `tuning_tile`, tuning on its samples."""
        sites = tuning_tile.window.sites[tuning_tile.window.sites.in_panel]
        if len(sites) == 0:
            return None
        return create_task(
            _fit_window_model,
            self.planes.take_rows(sites.panel_row),
            calls,
            tuning_tile=tuning_tile,
            n_samples=self.n_samples,
            is_phased=self.is_phased,
            max_distance=self._max_distance,
            calibrate=calibrate,
        )


def build_window_read_task(source: GenotypeSource, window: ImputationWindow) -> Delayed | None:
    """Return a task that produces the blocks for `ImputationTile.read_calls`."""
    rows = window.sites.target_row[window.sites.is_typed]
    return source.read_range(range(int(rows.min()), int(rows.max()) + 1)) if len(rows) else None
