"""Plots of pedigree checks and linkage results."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from daskgen.plot.results import require_variable
from daskgen.plot.style import BLUE, GRAY, VERMILION, draw_points, prepare_axes

_MAX_MARKER_LABELS = 15


def kinship_comparison(result: xr.Dataset, *, n_labels: int = 5, ax: Axes | None = None) -> Axes:
    """Plot each pair's genomic kinship against its pedigree kinship.

    Parameters
    ----------
    result
        The result of `pedigree.compare`.
    n_labels
        The number of discordant pairs to label.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DaskgenError
        If `result` is not from `pedigree.compare`.

    Examples
    --------
    >>> import pandas as pd
    >>> trio = pd.DataFrame({"person": ["S3"], "father": ["S1"], "mother": ["S2"]})
    >>> ax = dg.plot.kinship_comparison(dg.pedigree.compare(trio, ds))
    """
    require_variable(result, "pair_is_discordant", "pedigree.compare")
    ax = prepare_axes(ax, (5.5, 4.5))
    expected, observed = result["stat_pedigree_kinship"].values, result["stat_kinship"].values
    is_discordant, tolerance = result["pair_is_discordant"].values, result.attrs["tolerance"]
    limits = np.array([0, expected.max(initial=0.3)])
    ax.fill_between(
        limits, limits - tolerance, limits + tolerance, color=GRAY, alpha=0.25, linewidth=0
    )
    ax.plot(limits, limits, color=GRAY, linewidth=1)
    draw_points(
        ax, expected[~is_discordant], observed[~is_discordant], BLUE, label="as expected", alpha=0.6
    )
    draw_points(
        ax, expected[is_discordant], observed[is_discordant], VERMILION, "D", label="discordant"
    )
    ids, labeled_pairs = result["sample_id"].values, np.flatnonzero(is_discordant)[:n_labels]
    for rank, pair in enumerate(labeled_pairs[np.argsort(observed[labeled_pairs])]):
        samples = [ids[result[f"pair_sample_{side}"].values[pair]] for side in (0, 1)]
        ax.annotate(
            " and ".join(samples),
            (expected[pair], observed[pair]),
            (18, 10 * rank),
            textcoords="offset points",
            arrowprops={"arrowstyle": "-", "color": GRAY, "linewidth": 0.5},
            fontsize="x-small",
            parse_math=False,
        )
    ax.set(xlabel="Kinship from the pedigree", ylabel="Kinship from genotypes")
    ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def location_scores(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Plot the multipoint LOD score along the genetic map, with a line at LOD 3.

    Parameters
    ----------
    result
        The result of `pedigree.location_scores`.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DaskgenError
        If `result` is not from `pedigree.location_scores`.

    Examples
    --------
    >>> import pandas as pd
    >>> family = pd.DataFrame({"person": ["a", "b"], "father": "f", "mother": "m", "status": 2})
    >>> markers = dg.pedigree.drop_into_store(family, 100, "family.vcz").isel(variants=slice(3))
    >>> disease = dg.pedigree.Disease("status", (0, 0, 1))
    >>> ax = dg.plot.location_scores(dg.pedigree.location_scores(family, disease, markers))
    """
    require_variable(result, "marker_cm", "pedigree.location_scores")
    ax = prepare_axes(ax, (7, 3.5))
    lod, position, chromosome = (result[name].values for name in ("lod", "cm", "chromosome"))
    names, marker_positions = result["marker_id"].values, result["marker_cm"].values.copy()
    min_lod, end, midpoints = max(lod.min(), -4), None, {}
    for name in dict.fromkeys(chromosome):
        mask = chromosome == name
        shift = 0 if end is None else end + 10 - position[mask].min()
        ax.plot(position[mask] + shift, np.maximum(lod[mask], min_lod - 10), color=BLUE)
        marker_positions[result["marker_chromosome"].values == name] += shift
        end, midpoints[name] = position[mask].max() + shift, position[mask].mean() + shift
    ax.axhline(3, color=VERMILION, linewidth=0.8, linestyle="--")
    ax.axhline(0, color=GRAY, linewidth=0.8)
    ax.set(ylabel="LOD score", ylim=(min(min_lod, 0) - 0.2, 1.08 * max(lod.max(), 3)))
    ax.set_xlabel("Position (cM)" if len(midpoints) == 1 else "Chromosome")
    if len(midpoints) > 1:
        ax.set_xticks(list(midpoints.values()), list(midpoints), parse_math=False)
    if len(names) <= _MAX_MARKER_LABELS:
        ax.secondary_xaxis("top").set_xticks(
            marker_positions, names, fontsize="small", parse_math=False
        )
    return ax
