"""Permutation p-values of loadings, from fits with shuffled labels."""

from functools import partial

import numpy as np

from daskgen.batching import iter_slices
from daskgen.engine.tasks import compute_tasks, create_task, show_progress
from daskgen.stats.folded_mixture import compute_mixture_neg_log10_p
from daskgen.subtypes.bayes_factors import UNKNOWN
from daskgen.subtypes.scheduling import FitFunction, FitScheduler
from daskgen.typing import Array

MIN_MIXTURE_PERMUTATIONS = 100
_MIN_EXCEEDANCES = 10  # with this many exceedances, the empirical p-value is accurate enough
_FITS_PER_TASK, _VALUES_PER_TASK = 16, 1 << 18
_STRATUM_SAMPLES = 20
BYTES_PER_STATISTIC = 400


def build_strata(labels: Array, predicted_status: Array) -> list[Array]:
    """Group the labeled samples' indices by quantiles of `predicted_status`, keeping ties together.

    Permuting within these strata preserves the association of the status with the covariates.
    """
    values = predicted_status.round(9)
    edges = np.sort(values)[_STRATUM_SAMPLES : 1 - _STRATUM_SAMPLES : _STRATUM_SAMPLES]
    codes = np.searchsorted(edges, values, "right")
    indices = np.flatnonzero(labels != UNKNOWN)[np.argsort(codes, kind="stable")]
    return np.split(indices, np.flatnonzero(np.diff(np.sort(codes))) + 1)


def compute_permutation_p(
    scheduler: FitScheduler,
    labels: Array,
    strata: list[Array],
    observed: Array,
    n_permutations: int,
    tolerance: float,
    seed: int,
) -> tuple[Array, Array]:
    """Return each statistic's two-sided -log10 p: empirical, and with mixture-extrapolated tails.

    Permutations run in rounds, after each of which only unresolved statistics keep null values.
    """
    magnitudes = np.abs(observed).ravel()
    exceedance_counts, unresolved_indices = (
        np.zeros(len(magnitudes), np.int64),
        np.arange(len(magnitudes)),
    )
    null_values, n_completed = np.empty((0, len(magnitudes)), np.float32), 0
    with show_progress("Permuting", n_permutations, "fit") as bar:
        while n_completed < n_permutations:
            round_size = max(
                min(n_completed, 2 * _FITS_PER_TASK * scheduler.concurrency), 2 * _MIN_EXCEEDANCES
            )
            permutation_indices = np.arange(
                n_completed, min(n_completed + round_size, n_permutations)
            )
            job = partial(
                _run_permutations,
                labels=labels,
                strata=strata,
                magnitudes=magnitudes,
                tolerance=tolerance,
                seed=seed,
            )
            jobs = [
                partial(job, permutation_indices=batch, unresolved_indices=unresolved_indices)
                for batch in np.array_split(
                    permutation_indices, min(2 * scheduler.concurrency, len(permutation_indices))
                )
            ]
            counts, values = zip(*scheduler.run(jobs, None), strict=True)
            exceedance_counts, n_completed = (
                sum(counts, exceedance_counts),
                n_completed + len(permutation_indices),
            )
            is_unresolved = exceedance_counts[unresolved_indices] < _MIN_EXCEEDANCES
            null_values, unresolved_indices = (
                np.vstack([null_block[:, is_unresolved] for null_block in (null_values, *values)]),
                unresolved_indices[is_unresolved],
            )
            if bar is not None:
                bar.update(len(permutation_indices))
    empirical_p = np.abs(np.log10((1 + exceedance_counts) / (1 + n_permutations)))
    mixture_p = empirical_p.copy()
    if n_permutations >= MIN_MIXTURE_PERMUTATIONS and len(unresolved_indices):
        tasks = [
            create_task(
                compute_mixture_neg_log10_p,
                null_draws=null_values[:, block].T,
                statistic=magnitudes[unresolved_indices[block]],
            )
            for block in iter_slices(len(unresolved_indices), _VALUES_PER_TASK // n_permutations)
        ]
        mixture_p[unresolved_indices] = np.concatenate(compute_tasks(tasks, "Fitting tails"))
    return empirical_p.reshape(observed.shape), mixture_p.reshape(observed.shape)


def _run_permutations(
    fit: FitFunction,
    permutation_indices: Array,
    labels: Array,
    strata: list[Array],
    magnitudes: Array,
    unresolved_indices: Array,
    tolerance: float,
    seed: int,
) -> tuple[Array, Array]:
    """Return each statistic's exceedance count, and the null values at `unresolved_indices`."""
    exceedance_counts, values = (
        np.zeros(len(magnitudes), np.int32),
        np.empty((len(permutation_indices), len(unresolved_indices)), "f4"),
    )
    permuted_labels, thresholds = labels.copy(), magnitudes * (1 - 1e-7) - 1e-12
    for permutation_index, row in zip(permutation_indices, values, strict=True):
        rng = np.random.default_rng([seed, 1, permutation_index])
        for stratum in strata:
            permuted_labels[stratum] = rng.permutation(labels[stratum])
        null_values = np.abs(
            fit(permuted_labels, tolerance=tolerance, loadings=True, project=False).statistics
        )
        exceedance_counts += null_values.ravel() >= thresholds
        row[:] = null_values.ravel()[unresolved_indices]
    return exceedance_counts, values
