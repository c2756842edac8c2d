"""PCA scatter plots, scree plots and biplots."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from daskgen.batching import ceil_div
from daskgen.dataset.labels import to_string_array
from daskgen.dataset.pca_scores import SCORES_VARIABLE
from daskgen.dataset.samples import make_sample_index, match_rows, take_rows, to_sample_table
from daskgen.dataset.select import build_variant_table, format_display_names
from daskgen.errors import DaskgenError, check_range
from daskgen.plot.results import require_variable
from daskgen.plot.style import (
    BLUE,
    GRAY,
    PALETTE,
    VERMILION,
    add_side_legend,
    draw_points,
    prepare_axes,
)
from daskgen.typing import Array

_GROUP_STYLES = list(product("o^sDvPX", PALETTE))
_LEGEND_ROWS = 18


def pca(
    result: xr.Dataset,
    *,
    x: int = 1,
    y: int = 2,
    color: pd.Series | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the samples on two principal components.

    Parameters
    ----------
    result
        The result of `daskgen.pca`.
    x, y
        The components, counted from 1.
    color
        Indexed by sample ID. Categories get a legend and numbers a color bar; samples without
        a value are gray.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DaskgenError
        If `x` or `y` is out of range, or `color` has too many categories.

    Examples
    --------
    >>> ax = dg.plot.pca(pcs, x=1, y=3, color=pheno["population"])
    """
    scores = require_variable(result, "sample_pca_projection", "pca").transpose(
        "samples", "components"
    )
    percent = compute_percent_explained(result)
    for option, component in (("x", x), ("y", y)):
        if not isinstance(component, int | np.integer) or not 1 <= component <= len(percent):
            raise DaskgenError(
                f"{option} must be a component from 1 to {len(percent)}; got {component!r}."
            )
    points = scores.to_numpy()[:, [x - 1, y - 1]]
    values = None if color is None else align_color_values(result, color)

    ax = prepare_axes(ax, (5, 4.5) if color is None else (6.2, 4.5))
    ax.set_xlabel(f"PC{x} ({percent[x - 1]:#.3g}% of variance)")
    ax.set_ylabel(f"PC{y} ({percent[y - 1]:#.3g}% of variance)")
    size = float(np.clip(28 / max(len(points), 1) ** 0.25, 1.5, 6))
    if values is None:
        draw_points(ax, points[:, 0], points[:, 1], BLUE, markersize=size, alpha=0.7)
        return ax
    has_value = values.notna().to_numpy()
    if not has_value.all():
        draw_points(
            ax, points[~has_value, 0], points[~has_value, 1], GRAY, markersize=size, zorder=0.5
        )
    if isinstance(values.dtype, pd.CategoricalDtype):
        _draw_groups(ax, points, values, size)
    else:
        _draw_gradient(ax, points[has_value], values[has_value], size)
    return ax


def scree(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Draw a scree plot: the percentage of variance explained by each principal component.

    Parameters
    ----------
    result
        The result of `daskgen.pca`.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DaskgenError
        If `result` is not from `pca`.

    Examples
    --------
    >>> dg.plot.scree(pcs).get_ylabel()
    'Variance explained (%)'
    """
    percent = compute_percent_explained(result)
    ax = prepare_axes(ax, (5, 3.5))
    ax.plot(np.arange(1, len(percent) + 1), percent, "o-", color=BLUE, markersize=4, clip_on=False)
    ax.xaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    ax.set_xlim(0.5, len(percent) + 0.5)
    ax.set_ylim(bottom=0)
    ax.set_xlabel("Principal component")
    ax.set_ylabel("Variance explained (%)")
    return ax


def compute_percent_explained(result: xr.Dataset) -> Array:
    return 100 * require_variable(result, "sample_pca_explained_variance_ratio", "pca").to_numpy()


def align_color_values(result: xr.Dataset, color: pd.Series) -> pd.Series:
    """Return `color` in sample order, as numbers or else as a categorical."""
    table = to_sample_table(color, "color values")
    if table.shape[1] != 1:
        raise DaskgenError(f"color must be one column; got {table.shape[1]}.")
    samples = make_sample_index(
        require_variable(result, "sample_id", "pca").to_numpy(), "PCA result"
    )
    column = color if isinstance(color, pd.Series) else table.iloc[:, 0]
    values = take_rows(column, match_rows(samples, table, "color values"))
    if values.dtype.kind in "iuf":
        return values
    values = values.astype("category").cat.remove_unused_categories()
    if (n_groups := len(values.cat.categories)) > len(_GROUP_STYLES):
        raise DaskgenError(
            f"color must have at most {len(_GROUP_STYLES)} categories; got {n_groups:,}. "
            "Merge some, or convert it to numbers."
        )
    return values


def _draw_groups(ax: Axes, points: Array, groups: pd.Series, size: float) -> None:
    codes = groups.cat.codes.to_numpy()
    entries = list(zip(map(str, groups.cat.categories), _GROUP_STYLES, strict=False))
    # Draw large groups first, so that they do not hide small ones.
    for code in np.argsort(-np.bincount(codes[codes >= 0]), kind="stable"):
        marker, color = _GROUP_STYLES[code]
        members = points[codes == code]
        draw_points(ax, members[:, 0], members[:, 1], color, marker, markersize=size, alpha=0.8)
    if (codes < 0).any():
        entries.append(("no value", ("o", GRAY)))
    add_side_legend(
        ax,
        [Line2D([], [], linestyle="none", marker=m, color=c) for _, (m, c) in entries],
        [label for label, _ in entries],
        title=None if groups.name is None else str(groups.name),
        ncols=ceil_div(len(entries), _LEGEND_ROWS),
        fontsize="small",
        alignment="left",
        handletextpad=0.1,
        columnspacing=0.5,
    )


def _draw_gradient(ax: Axes, points: Array, values: pd.Series, size: float) -> None:
    scatter = ax.scatter(
        points[:, 0],
        points[:, 1],
        c=values.to_numpy(dtype=float),
        s=size**2,
        cmap="viridis",
        linewidths=0,
        rasterized=len(points) > 10_000,
    )
    colorbar = ax.figure.colorbar(scatter, ax=ax, shrink=0.7)
    colorbar.set_label("" if values.name is None else str(values.name), parse_math=False)


_LABEL_HEIGHT = 0.04  # as a fraction of the axes


def biplot(
    result: xr.Dataset,
    *,
    x: int = 1,
    y: int | None = None,
    color: pd.Series | None = None,
    n_arrows: int = 8,
    axes: Sequence[Axes] | None = None,
) -> tuple[Axes, Axes]:
    """Plot the fitted scores with the largest loadings, and beside them the held-out scores.

    Judge the separation by the held-out scores: fitted scores separate even random labels.

    Parameters
    ----------
    result
        The result of `daskgen.lbf_pca`.
    x, y
        The components, counted from 1. By default `y` is the one on which the status has the
        largest loading or, if that is `x`, the first other one.
    color
        Indexed by sample ID, as for `pca`; by default the status.
    n_arrows
        The number of variants, sets or variables to draw as arrows. The status marker always
        has an arrow, on a separate scale.
    axes
        Two axes to draw on; by default a new figure.

    Returns
    -------
    The axes of the fitted scores, and those of the held-out scores.

    Raises
    ------
    DaskgenError
        If `result` is not from `lbf_pca`, or `axes` is not two axes.

    Examples
    --------
    >>> subtypes = dg.lbf_pca(ds, pheno["asthma"], n_components=2)
    >>> fitted_ax, held_out_ax = dg.plot.biplot(subtypes)
    """
    held_out = require_variable(result, "sample_pca_held_out", "lbf_pca")
    check_range("n_arrows", n_arrows, 0, 20, integer=True)
    if y is None:
        nearest = int(result["marker_loading"].to_numpy().argmax()) + 1
        y = nearest if nearest != x else 1 + (x == 1)
    if axes is None:
        from matplotlib import pyplot

        axes = pyplot.subplots(1, 2, figsize=(10.5, 4.8), dpi=150, layout="constrained")[1]
    if np.shape(np.array(axes, object)) != (2,):
        raise DaskgenError(f"axes must be two Axes (fitted and held-out scores); got {axes!r}.")
    if color is None:
        codes = result["sample_status"].to_numpy()
        groups = pd.Categorical.from_codes(codes, pd.Index(["control", "case"]))
        color = pd.Series(
            groups, to_string_array(result["sample_id"]), name=result.attrs.get("status")
        )
    left = pca(result, x=x, y=y, color=color, ax=axes[0])
    right = pca(result.assign({SCORES_VARIABLE: held_out}), x=x, y=y, color=color, ax=axes[1])
    if legend := left.get_legend():
        legend.remove()
    components = [x - 1, y - 1]
    left.set_title("Fitted to the labels, so no evidence", size="medium")
    auc = float(result["held_out_marker_auc"])
    right.set_title(f"Held out: AUC {auc:.2f}, from all components", size="medium")
    right.set(xlabel=f"PC{x}", ylabel=f"PC{y}")
    _draw_arrows(left, result, components, n_arrows)
    return left, right


def _select_top_loadings(
    result: xr.Dataset, components: list[int], count: int
) -> tuple[list[str], Array]:
    """Return the names and values of the `count` loadings with the largest norm in `components`."""
    loadings = result["sample_pca_loading"].to_numpy()[:, components]
    is_selected = np.zeros(len(loadings), bool)
    is_selected[np.argsort(-np.hypot(*loadings.T), kind="stable")[:count]] = True
    if "set_id" in result:
        names = to_string_array(result["set_id"])[is_selected]
    else:
        table = build_variant_table(result, is_selected)
        names = format_display_names(table).to_numpy()
    loadings = loadings[is_selected]
    if "variable_id" in result:
        names = np.r_[names, to_string_array(result["variable_id"])]
        loadings = np.r_[loadings, result["variable_loading"].to_numpy()[:, components]]
    order = np.argsort(-np.hypot(*loadings.T), kind="stable")[:count]
    return names[order].tolist(), loadings[order]


def _draw_arrows(ax: Axes, result: xr.Dataset, components: list[int], count: int) -> None:
    extent = np.nanmax(np.abs(result[SCORES_VARIABLE].to_numpy()[:, components])) or 1.0
    ax.set(xlim=(-1.15 * extent, 1.15 * extent), ylim=(-1.15 * extent, 1.15 * extent))
    names, loadings = _select_top_loadings(result, components, count)
    marker = result["marker_loading"].to_numpy()
    tips = np.vstack(
        [
            loadings * 0.7 * extent / (np.abs(loadings).max(initial=0) or 1),
            marker[components] * 0.85 * extent / (np.linalg.norm(marker) or 1),
        ]
    )
    names.append(str(result.attrs.get("status", "status")))
    label_ys = _separate_labels(tips, 2.3 * extent * _LABEL_HEIGHT)
    for index, (name, tip, label_y) in enumerate(zip(names, tips, label_ys, strict=True)):
        color = VERMILION if index == len(names) - 1 else "#333333"
        arrow = {"arrowstyle": "->", "color": color, "linewidth": 0.9, "shrinkA": 0, "shrinkB": 0}
        ax.annotate("", tip, (0, 0), arrowprops=arrow)
        side = 1 if tip[0] >= 0 else -1
        label_position = tip[0] + side * 0.05 * extent, label_y
        ax.plot([tip[0], label_position[0]], [tip[1], label_y], color=color, linewidth=0.3)
        label = ax.text(*label_position, name, color=color, size="x-small", parse_math=False)
        label.set(va="center", ha="left" if side > 0 else "right")


def _separate_labels(tips: Array, gap: float) -> Array:
    """Return label y coordinates that are at least `gap` apart on each side of the origin."""
    label_ys = tips[:, 1].copy()
    for side in (tips[:, 0] >= 0, tips[:, 0] < 0):
        order = np.flatnonzero(side)[np.argsort(label_ys[side], kind="stable")]
        steps = gap * np.arange(len(order))
        upper = np.maximum.accumulate(label_ys[order] - steps)
        lower = np.minimum.accumulate((label_ys[order] - steps)[::-1])[::-1]
        label_ys[order] = (upper + lower) / 2 + steps
    return label_ys
