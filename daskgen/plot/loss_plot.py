"""The loss curve of a cross-validated IHT fit."""

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from daskgen.errors import DaskgenError
from daskgen.plot.results import require_variable
from daskgen.plot.style import BLUE, VERMILION, prepare_axes


def loss(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Plot the cross-validation loss against the model size k, and mark the selected k.

    Error bars show the standard error of the difference from the minimum loss.

    Parameters
    ----------
    result
        A cross-validated result of `daskgen.iht`.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DaskgenError
        If `result` was not cross-validated.

    Examples
    --------
    >>> fit = dg.iht(ds, pheno["height"], family="linear", k=[1, 3], folds=2)
    >>> ax = dg.plot.loss(fit)
    """
    selected_k = int(require_variable(result, "k", "iht"))
    if "cv_loss" not in result:
        raise DaskgenError("result has no cv_loss. Run iht without k, or with several values of k.")
    ks, losses, errors = (result[name].to_numpy() for name in ("cv_k", "cv_loss", "cv_loss_se"))
    ax = prepare_axes(ax, (5, 3.5))
    ax.errorbar(ks, losses, errors, fmt="o-", color=BLUE, markersize=4, elinewidth=0.8)
    ax.axvline(selected_k, color=VERMILION, linestyle="--", linewidth=1, label=f"k = {selected_k}")
    ax.legend(frameon=False)
    ax.xaxis.set_major_locator(MaxNLocator(12, integer=True, steps=[1, 2, 5, 10]))
    ax.set_title(result.attrs.get("trait", ""), parse_math=False)
    ax.set_xlabel("Effects in each group, k" if "n_groups" in result.attrs else "Effects, k")
    ax.set_ylabel("Mean held-out deviance")
    return ax
