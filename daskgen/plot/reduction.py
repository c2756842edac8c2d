"""Plots of Partition results and of its permutation test."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from daskgen.errors import check_choice
from daskgen.plot.results import require_variable
from daskgen.plot.style import BLUE, GRAY, VERMILION, annotate_empty, prepare_axes

_SUMMARIES = {
    "min_information": "Least information",
    "n_merged_groups": "Merged groups",
    "n_merged_features": "Features in merged groups",
}


def group_information(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Plot a histogram of the information that merged groups retain, and mark the threshold.

    Parameters
    ----------
    result
        The result of `daskgen.partition` or `daskgen.super_partition`.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DaskgenError
        If `result` is not from `partition` or `super_partition`.

    Examples
    --------
    >>> fit = dg.partition(dg.select(ds, variants=slice(60)), 0.5)
    >>> ax = dg.plot.group_information(fit)
    """
    is_merged = require_variable(result, "group_size", "partition").values > 1
    information, threshold = (
        result["group_information"].values[is_merged],
        result.attrs["threshold"],
    )
    ax = _prepare_count_axes(ax, "Information kept", is_merged.any())
    span = information.min(initial=min(threshold, 0.99)), information.max(initial=1)
    ax.hist(information, 30, range=span, color=BLUE)
    ax.axvline(threshold, color=VERMILION, linestyle="--", label=f"Threshold {threshold:g}")
    ax.legend(frameon=False)
    return ax


def group_sizes(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Plot the number of merged groups of each size. The title counts the unmerged features.

    Parameters
    ----------
    result, ax
        As for `group_information`.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DaskgenError
        If `result` is not from `partition` or `super_partition`.

    Examples
    --------
    >>> fit = dg.partition(dg.select(ds, variants=slice(60)), 0.5)
    >>> ax = dg.plot.group_sizes(fit)
    """
    sizes = require_variable(result, "group_size", "partition").values
    merged, counts = np.unique(sizes[sizes > 1], return_counts=True)
    ax = _prepare_count_axes(ax, "Features in the group", len(merged) > 0)
    ax.bar(merged, counts, color=BLUE, edgecolor=BLUE, linewidth=0.5)
    if counts.max(initial=0) > 200:  # otherwise the few large groups are invisible
        ax.set_yscale("log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_title(f"{(sizes == 1).sum():,} of {sizes.sum():,} features stay unmerged")
    return ax


def _prepare_count_axes(ax: Axes | None, label: str, has_groups: bool | np.bool) -> Axes:
    ax = prepare_axes(ax, (5, 3.5))
    ax.set_xlabel(label)
    ax.set_ylabel("Merged groups")
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    if not has_groups:
        annotate_empty(ax, "Nothing was merged")
    return ax


def partition_test(
    result: xr.Dataset, summary: str = "n_merged_features", *, ax: Axes | None = None
) -> Axes:
    """Plot a summary against the threshold, for the observed and the permuted data.

    Parameters
    ----------
    result
        The result of `daskgen.partition_test`.
    summary
        "n_merged_features", "n_merged_groups" or "min_information".
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DaskgenError
        If `result` is not from `partition_test`, or `summary` is unknown.

    Examples
    --------
    >>> features = dg.select(ds, variants=slice(30))
    >>> result = dg.partition_test(features, thresholds=[0.3, 0.6], n_permutations=3)
    >>> ax = dg.plot.partition_test(result, "n_merged_groups")
    """
    check_choice("summary", summary, _SUMMARIES)
    permuted = require_variable(result, f"permuted_{summary}", "partition_test").sortby(
        "thresholds"
    )
    thresholds, mean = permuted["thresholds"].values, permuted.values.mean(axis=1)
    error_ranges = np.abs([mean - permuted.values.min(axis=1), permuted.values.max(axis=1) - mean])
    ax = prepare_axes(ax, (5, 3.5))
    ax.plot(thresholds, result[summary].sortby("thresholds"), "o-", color=BLUE, label="Observed")
    ax.errorbar(
        thresholds, mean, error_ranges, fmt="s-", color=GRAY, label="Shuffled: mean and range"
    )
    ax.set_xlabel("Threshold")
    ax.set_ylabel(_SUMMARIES[summary])
    ax.legend(frameon=False)
    return ax
