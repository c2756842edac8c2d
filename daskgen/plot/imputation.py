"""A plot of imputation accuracy by minor allele frequency."""

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from daskgen.plot.results import require_variable
from daskgen.plot.style import BLUE, GRAY, VERMILION, draw_points, prepare_axes


def accuracy_by_frequency(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Plot measured and estimated imputation r² against minor allele frequency (MAF).

    Parameters
    ----------
    result
        The result of `daskgen.imputation_accuracy`.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DaskgenError
        If `result` is not from `imputation_accuracy`.

    Examples
    --------
    >>> accuracy = dg.imputation_accuracy(dg.select(ds, variants=slice(100)))
    >>> ax = dg.plot.accuracy_by_frequency(accuracy)
    """
    r2 = require_variable(result, "bin_r2", "imputation_accuracy")
    ax = prepare_axes(ax, (5, 3.5))
    ax.set_xscale("log", nonpositive="mask")
    ax.set_xlim(float(result["variant_maf"].where(result["variant_maf"] > 0, 0.01).min()) / 2, 0.6)
    draw_points(ax, result["variant_maf"], result["variant_r2"], GRAY, markersize=2)
    ax.plot(result["bin_maf"], r2, "o-", color=BLUE, markersize=4, label="Measured")
    if (estimate := result["bin_estimated_r2"]).notnull().any():
        ax.plot(result["bin_maf"], estimate, "--", color=VERMILION, label="Estimated")
    ax.xaxis.set_major_formatter(FuncFormatter(lambda maf, _: f"{100 * maf:g}%"))
    ax.set(xlabel="Minor allele frequency", ylabel="$r^2$ of masked calls", ylim=(-0.02, 1.02))
    ax.legend(frameon=False, loc="lower right")
    return ax
