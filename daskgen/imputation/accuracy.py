"""Imputation accuracy, estimated by masking observed calls and imputing them."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.labels import get_variant_labels, make_provenance_attrs
from daskgen.dataset.select import select
from daskgen.engine.tasks import compute_tasks, create_task, sum_pairwise
from daskgen.errors import DaskgenError, check_range
from daskgen.imputation.impute import open_panel
from daskgen.imputation.output import estimate_r2
from daskgen.imputation.plan import ImputationPlan
from daskgen.imputation.tasks import ImputationTile, WindowModel, build_window_read_task
from daskgen.io.location import PathLike, StorageOptions
from daskgen.kernels.imputation import HET_THRESHOLD, HOM_THRESHOLD
from daskgen.kernels.packed import MISSING
from daskgen.typing import Array

MAF_EDGES = (0, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)


def imputation_accuracy(
    ds: xr.Dataset,
    *,
    reference: xr.Dataset | PathLike | None = None,
    fraction: float = 0.05,
    method: str = "auto",
    window_kb: float = 500,
    strand: str = "auto",
    seed: int = 0,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Estimate imputation accuracy by masking observed calls and imputing them as `impute` would.

    Parameters
    ----------
    ds, reference, method, window_kb, strand, storage_options
        As for `impute`. No store is written.
    fraction
        The fraction to mask: with a panel, of the shared variants (in all samples); without one, of
        the individual calls.
    seed
        The random seed of the mask and of the imputation.

    Returns
    -------
    A Dataset. For each variant with masked calls: their count `variant_n_masked`, the target's
    `variant_maf`, `variant_r2` between dosages and calls (NaN if the calls are constant), its
    estimate `variant_estimated_r2` (with a panel), the `variant_error_rate` of hard calls, and the
    `variant_baseline_error_rate` of mean imputation. Over MAF `bins` from `bin_maf_low` to
    `bin_maf_high`: `bin_n_variants`, and the means `bin_maf`, `bin_r2`, `bin_estimated_r2`,
    `bin_error_rate` and `bin_baseline_error_rate`.

    Raises
    ------
    DaskgenError
        If `fraction` masks no observed call, or for the same inputs as `impute`.

    Examples
    --------
    >>> accuracy = dg.imputation_accuracy(ds)
    >>> bool(accuracy.variant_error_rate.mean() < accuracy.variant_baseline_error_rate.mean())
    True
    """
    check_range("fraction", fraction, 1e-6, 0.99)
    panel = open_panel(reference, storage_options)
    plan = ImputationPlan(ds, panel, method, window_kb, strand, seed)
    sites = plan.sites[plan.sites.is_typed & (plan.sites.in_panel | (panel is None))]
    is_held_out = np.zeros(len(sites), bool)
    if panel is not None:
        count = max(round(fraction * len(sites)), 1)
        is_held_out[np.random.default_rng(seed).choice(len(sites), count, replace=False)] = True
    masked_rows, tasks = sites.target_row[is_held_out], []
    for window in plan.build_windows(sites):
        masked_window = window.mask_variants(masked_rows)
        calls = build_window_read_task(plan.source, window)
        model = plan.build_model_task(masked_window)
        parts = [
            create_task(
                _compare_masked_calls,
                calls,
                model,
                full_tile=full_tile,
                masked_tile=tile,
                fraction=fraction,
            )
            for full_tile, tile in zip(
                plan.build_tiles(window), plan.build_tiles(masked_window), strict=True
            )
        ]
        tasks.append(sum_pairwise(parts))
    sums = np.zeros((ds.sizes["variants"], 11))
    sums[sites.target_row] = np.concatenate(compute_tasks(tasks, "Imputing", plan.workers))
    is_masked = sums[:, 0] > 0
    if not is_masked.any():
        raise DaskgenError(
            f"fraction={fraction:g} masks no observed call. Increase it (--fraction)."
        )
    table = _compute_accuracy(sums[is_masked])
    if panel is None:  # the estimate applies only to untyped variants
        table["estimated_r2"] = np.nan
    variables = {f"variant_{name}": ("variants", table[name].to_numpy()) for name in table}
    variables |= {
        f"bin_{name}": ("bins", c.to_numpy()) for name, c in _summarize_by_maf(table).items()
    }
    labels = get_variant_labels(select(ds, variants=is_masked), lazy=False)
    attrs = make_provenance_attrs("imputation_accuracy", fraction=fraction, **plan.parameters)
    return xr.Dataset({**variables, **labels}, attrs=attrs)


def _compare_masked_calls(
    blocks: Iterable[Array],
    model: WindowModel | None,
    full_tile: ImputationTile,
    masked_tile: ImputationTile,
    fraction: float,
) -> Array:
    """Return, for each core variant, the sums that `_compute_accuracy` takes."""
    (truth, external_totals), window = full_tile.read_calls(blocks), masked_tile.window
    is_retained = window.sites.is_typed
    is_held_out = np.broadcast_to(~is_retained[:, None], truth.shape)
    if model is None:
        rng = np.random.default_rng([full_tile.seed, window.start, full_tile.samples.start, 1])
        is_held_out = rng.random(truth.shape, np.float32) < fraction
    hundredths = masked_tile.impute(
        np.where(is_held_out, MISSING, truth)[is_retained], external_totals[is_retained], model
    )
    is_called = truth[window.core] != MISSING
    truth, is_held_out = truth[window.core] * is_called, is_held_out[window.core] & is_called
    if model is None:
        means = np.sum(truth * ~is_held_out, axis=1) / np.sum(
            is_called & ~is_held_out, axis=1
        ).clip(1)
    else:
        means = model.means[window.core]
    row, _ = np.nonzero(is_held_out)
    calls, dosages = truth[is_held_out].astype(float), hundredths[is_held_out] / 100
    hard_calls = np.digitize(hundredths[is_held_out], [HET_THRESHOLD, HOM_THRESHOLD])
    summands = [None, calls, dosages, calls**2, dosages**2, calls * dosages]
    summands += [
        hard_calls != calls,
        np.rint(means)[row] != calls,
        masked_tile.select_slopes(model)[row],
    ]
    sums = [np.bincount(row, summand, len(truth)) for summand in summands]
    return np.column_stack([*sums, is_called.sum(axis=1), truth.sum(axis=1)])


def _compute_accuracy(sums: Array) -> pd.DataFrame:
    n, calls, dosages, call_squares, squares, products = sums.T[:6]
    n_errors, n_baseline_errors, slopes, n_called, total = sums.T[6:]
    call_ss, dosage_ss = call_squares - calls**2 / n, squares - dosages**2 / n
    r2 = (products - calls * dosages / n) ** 2 / (call_ss * dosage_ss).clip(1e-12)
    frequency = total / (2 * n_called)
    columns = {
        "n_masked": n.astype(np.int64),
        "maf": np.minimum(frequency, 1 - frequency),
        "r2": np.where(call_ss > 1e-9, r2.clip(0, 1) * (dosage_ss > 1e-9), np.nan),
        "estimated_r2": estimate_r2(dosages, squares, slopes / n, n),
        "error_rate": n_errors / n,
        "baseline_error_rate": n_baseline_errors / n,
    }
    return pd.DataFrame(columns)


def _summarize_by_maf(table: pd.DataFrame) -> pd.DataFrame:
    """Average `table` within MAF bins. The two r2 columns use only variants whose calls vary."""
    table = table.assign(estimated_r2=table["estimated_r2"].where(table["r2"].notna()))
    bin_indices = np.digitize(table["maf"], MAF_EDGES[1:-1])
    groups = table.drop(columns="n_masked").replace({"maf": {0: np.nan}}).groupby(bin_indices)
    means = groups.mean()
    low, high = (np.array(MAF_EDGES)[means.index + side] for side in (0, 1))
    bins = pd.DataFrame({"maf_low": low, "maf_high": high, "n_variants": groups.size()})
    return bins.join(means)
