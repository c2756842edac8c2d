"""The quantile-quantile (QQ) plot of p-values."""

from itertools import pairwise

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from scipy.special import betaincinv, ndtri

from daskgen.plot.results import compute_max_score, load_trait_scores, load_trait_values
from daskgen.plot.style import BLUE, NEG_LOG10_P, PALETTE, annotate_empty, draw_points, prepare_axes
from daskgen.stats.pvalues import compute_normal_quantile
from daskgen.typing import Array

_GRID_STEPS = 2000  # per axis; much finer than a marker
_MAF_EDGES = (0, 0.1, 1, 5, 20, 50)  # percent
_MAF_COLORS = [PALETTE[i] for i in (5, 3, 1, 2, 0)]
_LAMBDA = "\N{GREEK SMALL LETTER LAMDA}"


def qq(
    result: xr.Dataset,
    *,
    trait: str | None = None,
    by_frequency: bool = False,
    max_y: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a QQ plot of observed against expected -log10 p, with the genomic inflation factor.

    The band holds 95% of each order statistic of independent null p-values. Lambda is the
    chi-square (1 df) of the median p-value over that expected under the null.

    Parameters
    ----------
    result
        The result of `daskgen.gwas`.
    trait
        The trait to plot; required if `result` has several.
    by_frequency
        Draw a curve, with its lambda, for each bin of minor allele frequency. The band is still
        that of all the variants.
    max_y
        Clip -log10 p at this value. Clipped points are drawn as triangles.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DaskgenError
        If `trait` is unknown or ambiguous.

    References
    ----------
    Devlin and Roeder (1999). Genomic control for association studies. Biometrics 55:997.

    Examples
    --------
    >>> dg.plot.qq(hits, by_frequency=True).get_title()
    'height'
    """
    trait, scores = load_trait_scores(result, trait)
    max_score = compute_max_score(scores, max_y)
    ax = prepare_axes(ax, (4.5, 4.5))
    ax.set_title(trait, parse_math=False)
    ax.set_xlabel(f"Expected {NEG_LOG10_P}")
    ax.set_ylabel(f"Observed {NEG_LOG10_P}")
    sorted_scores = scores[~np.isnan(scores)]
    sorted_scores.sort()  # vectorized in NumPy 2: as fast as a histogram, and exact
    n_tested = len(sorted_scores)
    if not n_tested:
        annotate_empty(ax)
        return ax

    ranks = _sample_log_ranks(n_tested, 200)
    expected = _compute_expected_scores(ranks, n_tested)
    low, high = (-np.log10(betaincinv(ranks, n_tested + 1 - ranks, q)) for q in (0.975, 0.025))
    ax.fill_between(expected, low, high, color="0.88", linewidth=0)
    ax.plot([0, expected[0]], [0, expected[0]], color="0.35", linewidth=0.8)

    ax.set(
        xlim=(0, 1.05 * expected[0]), ylim=(0, 1.05 * max(max_score, min(high[0], max_y or np.inf)))
    )
    if not by_frequency:
        _draw_quantiles(ax, sorted_scores, max_score, BLUE)
        summary = (
            f"{_LAMBDA} = {compute_inflation_factor(sorted_scores):.3f}\n{n_tested:,} variants"
        )
        ax.text(0.04, 0.97, summary, va="top", linespacing=1.4, transform=ax.transAxes)
        return ax

    frequency = load_trait_values(result, "variant_frequency", trait)[1]
    # Rounding keeps a frequency on an edge in one bin, whichever allele is ALT.
    percent = np.round(100 * np.minimum(frequency, 1 - frequency), 4)
    bins = np.where(np.isnan(scores + percent), -1, np.digitize(percent, _MAF_EDGES[1:-1]))
    handles = []
    for i, (low_maf, high_maf) in enumerate(pairwise(_MAF_EDGES)):
        if len(members := np.sort(scores[bins == i])):
            _draw_quantiles(ax, members, max_score, _MAF_COLORS[i])
            label = (
                f"{low_maf:g}-{high_maf:g}%: {_LAMBDA} = {compute_inflation_factor(members):.3f}"
            )
            label += f" ({len(members):,})"
            handles.append(Line2D([], [], ls="none", marker="o", c=_MAF_COLORS[i], label=label))
    ax.legend(
        handles=handles,
        title=f"MAF (variants). All: {_LAMBDA} = {compute_inflation_factor(sorted_scores):.3f}",
        loc="upper left",
        frameon=False,
        fontsize="small",
        title_fontsize="small",
        alignment="left",
        handletextpad=0.1,
    )
    return ax


def _draw_quantiles(ax: Axes, sorted_scores: Array, max_score: float, color: str) -> None:
    n_tested = len(sorted_scores)
    score_grid = np.linspace(0, max_score, _GRID_STEPS, dtype=sorted_scores.dtype)
    grid_ranks = n_tested - np.searchsorted(sorted_scores, score_grid)
    ranks = np.union1d(_sample_log_ranks(n_tested, _GRID_STEPS), grid_ranks.clip(1))
    expected, observed = _compute_expected_scores(ranks, n_tested), sorted_scores[n_tested - ranks]
    is_clipped = observed > max_score
    draw_points(ax, expected[~is_clipped], observed[~is_clipped], color)
    draw_points(
        ax, expected[is_clipped], np.full(is_clipped.sum(), max_score), color, "^", markersize=5.5
    )


def _sample_log_ranks(n_tested: int, count: int) -> Array:
    """Return about `count` ranks from 1 to `n_tested`, evenly spaced on the expected axis."""
    return np.unique(np.geomspace(1, n_tested, count).round().astype(np.int64))


def _compute_expected_scores(ranks: Array, n_tested: int) -> Array:
    return -np.log10((ranks - 0.5) / n_tested)


def compute_inflation_factor(sorted_scores: Array) -> float:
    median_scores = sorted_scores[[(len(sorted_scores) - 1) // 2, len(sorted_scores) // 2]].astype(
        float
    )
    chi_square = compute_normal_quantile(median_scores) ** 2
    return float(chi_square.mean() / ndtri(0.25) ** 2)
