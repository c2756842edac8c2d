"""Power curves against effect size or sample size."""

from itertools import product

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from daskgen.errors import DaskgenError, check_choice
from daskgen.plot.results import require_variable
from daskgen.plot.style import GRAY, PALETTE, add_side_legend, prepare_axes

_STYLES = list(product(("-", "--", ":", "-."), PALETTE))
MAX_CURVES = len(_STYLES)
_AXES = {"effects": "Effect per ALT allele", "sample_sizes": "Samples"}


def power(result: xr.Dataset, *, x: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot power curves, with 95% confidence intervals, against effect size or sample size.

    Parameters
    ----------
    result
        The result of `daskgen.simulate.power`.
    x
        "effects" or "sample_sizes"; by default the one with more values.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DaskgenError
        If `result` has more than 28 curves.

    Examples
    --------
    >>> variant = hits["variant_id"].values[0]
    >>> curves = dg.simulate.power(ds, [variant], effects=[0.5, 1], replicates=10)
    >>> dg.plot.power(curves).get_xlabel()
    'Effect per ALT allele'
    """
    require_variable(result, "power_low", "simulate.power")
    for dim in ("variants", *_AXES):  # the caller may have selected one value
        result = result if dim in result.dims else result.expand_dims(dim)
    x = x or max(_AXES, key=result.sizes.__getitem__)
    check_choice("x", x, _AXES)
    (other_dim,) = set(_AXES) - {x}
    curves = list(product(range(result.sizes["variants"]), range(result.sizes[other_dim])))
    if len(curves) > MAX_CURVES:
        raise DaskgenError(
            f"result must have at most {MAX_CURVES} curves; got {len(curves):,}. Select a subset."
        )
    ax, labels, lines = prepare_axes(ax, (6.8, 3.8)), [], []
    for (variant, index), (line_style, color) in zip(curves, _STYLES, strict=False):
        curve = result.isel({"variants": variant, other_dim: index})
        name, frequency = (np.ravel(curve[f"variant_{key}"])[0] for key in ("id", "frequency"))
        value = curve[other_dim].item()
        value_label = f"effect {value:g}" if other_dim == "effects" else f"{value:,} samples"
        labels.append(f"{name} (ALT {frequency:.2g}), {value_label}")
        lines += ax.plot(curve[x], curve["power"], f"o{line_style}", color=color, markersize=3)
        ax.fill_between(curve[x], curve["power_low"], curve["power_high"], fc=color, alpha=0.15)
    ax.axhline(0.8, color=GRAY, linewidth=0.8, zorder=0)
    add_side_legend(ax, lines, labels, fontsize="x-small")
    alpha = result.attrs.get("alpha")
    ax.set(xlabel=_AXES[x], ylabel=f"Power at p < {alpha:g}" if alpha else "Power")
    ax.set_ylim(-0.02, 1.02)
    return ax
