"""Manhattan plots and regional association plots."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm, ListedColormap

from daskgen.batching import iter_slices
from daskgen.dataset.alleles import match_variants
from daskgen.dataset.contigs import normalize_contig
from daskgen.dataset.labels import check_genotypes, load_array
from daskgen.dataset.select import build_mask, build_variant_table, format_display_names
from daskgen.errors import DaskgenError, check_range
from daskgen.plot.results import compute_max_score, load_trait_scores, require_variable
from daskgen.plot.style import (
    BLUE,
    GRAY,
    NEG_LOG10_P,
    PALETTE,
    SKY,
    VERMILION,
    annotate_empty,
    draw_points,
    prepare_axes,
)
from daskgen.popgen.ld import compute_lead_r2
from daskgen.typing import Array

# One point is drawn for each cell of this grid. A marker is about seven cells wide.
_GRID_COLUMNS, _GRID_ROWS = 1400, 420
_BLOCK_VARIANTS = 1 << 16
_CHARACTER_INCHES = 0.075


def manhattan(
    result: xr.Dataset,
    *,
    trait: str | None = None,
    threshold: float | None = 5e-8,
    n_labels: int = 5,
    max_y: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a Manhattan plot: -log10 p against genomic position.

    Parameters
    ----------
    result
        The result of `daskgen.gwas`.
    trait
        The trait to plot; required if `result` has several.
    threshold
        The significance threshold to mark, or None. Significant variants are highlighted.
    n_labels
        The number of significant peaks to label.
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
        If `trait` is unknown or ambiguous, or `threshold` is not a p-value.

    Examples
    --------
    >>> dg.plot.manhattan(hits, threshold=1e-5).get_title()
    'height'
    """
    trait, scores = load_trait_scores(result, trait)
    threshold_y = threshold_to_score(threshold)
    max_score = compute_max_score(scores, max_y)
    contig, position, names = (
        require_variable(result, name, "gwas").to_numpy()
        for name in ("variant_contig", "variant_position", "contig_id")
    )

    ax = prepare_axes(ax, (10, 3.6))
    ax.set_title(trait, parse_math=False)
    ax.set_ylabel(NEG_LOG10_P)
    if np.isnan(scores).all():
        ax.set_xticks([])
        annotate_empty(ax)
        return ax

    contig_indices, first, last = _find_contig_extents(contig, position, len(names))
    offset = np.zeros(len(names))
    offset[contig_indices] = _compute_contig_offsets(first, last)
    left, right = (offset[contig_indices] + first) / 1e6, (offset[contig_indices] + last) / 1e6
    margin = 0.01 * max(right[-1] - left[0], 1e-4)
    limits = (left[0] - margin, right[-1] + margin)
    y_limit = 1.12 * (
        max_score if threshold is None else max(max_score, min(threshold_y, max_y or threshold_y))
    )
    ax.set(xlim=limits, ylim=(0, y_limit))

    x = (offset[contig] + position) / 1e6
    visible_rows = _select_visible_variants(x, scores, limits, max_score, y_limit)
    x, scores = x[visible_rows], scores[visible_rows]
    y = np.minimum(scores, max_score)
    is_odd_contig = np.searchsorted(contig_indices, contig[visible_rows]) % 2 == 1
    is_significant, is_clipped = scores > threshold_y, scores > max_score
    for color, mask in (
        (BLUE, ~is_significant & ~is_odd_contig),
        (SKY, ~is_significant & is_odd_contig),
        (VERMILION, is_significant),
    ):
        draw_points(ax, x[mask & ~is_clipped], y[mask & ~is_clipped], color)
        draw_points(ax, x[mask & is_clipped], y[mask & is_clipped], color, "^", markersize=5.5)
    draw_threshold(ax, threshold_y)

    if len(contig_indices) == 1:
        ax.set_xlabel(f"Position on {names[contig_indices[0]]} (Mb)", parse_math=False)
        ax.ticklabel_format(axis="x", style="plain", useOffset=False)
    else:
        _label_contigs(ax, names[contig_indices], left, right)
    peaks = np.flatnonzero(is_significant)[np.argsort(-scores[is_significant], kind="stable")]
    peaks = peaks[_select_spaced_labels(ax, x[peaks], np.full(len(peaks), 14), n_labels)]
    for peak, label in zip(peaks, _format_variant_labels(result, visible_rows[peaks]), strict=True):
        label_peak(ax, label, x[peak], y[peak])
    return ax


def threshold_to_score(threshold: float | None) -> float:
    if threshold is not None and not 0 < threshold < 1:
        raise DaskgenError(f"threshold must be a p-value, such as 5e-8; got {threshold!r}.")
    return np.inf if threshold is None else -np.log10(threshold)


def draw_threshold(ax: Axes, score: float) -> None:
    if np.isfinite(score):
        ax.axhline(score, color="0.35", linewidth=0.7, linestyle=(0, (5, 4)))


def _find_contig_extents(
    contig: Array, position: Array, n_contigs: int
) -> tuple[Array, Array, Array]:
    """Return the indices of the nonempty contigs, and the first and last position of each."""
    starts = np.append(0, np.flatnonzero(contig[1:] != contig[:-1]) + 1)
    first, last = np.full(n_contigs, np.inf), np.full(n_contigs, -np.inf)
    np.minimum.at(first, contig[starts], np.minimum.reduceat(position, starts).astype(float))
    np.maximum.at(last, contig[starts], np.maximum.reduceat(position, starts).astype(float))
    contig_indices = np.flatnonzero(first <= last)
    return contig_indices, first[contig_indices], last[contig_indices]


def _compute_contig_offsets(first: Array, last: Array) -> Array:
    """Return the offsets that concatenate the contigs along the x axis, starting from zero."""
    lengths = last - first + 1
    padded_lengths = lengths + lengths.sum() * min(0.005, 0.12 / len(lengths))
    return first[0] + np.cumsum(padded_lengths) - padded_lengths - first


def _select_visible_variants(
    x: Array, scores: Array, limits: tuple[float, float], max_score: float, y_limit: float
) -> Array:
    """Return the row of the most significant variant in each occupied grid cell."""
    cell_maxima = np.full(_GRID_COLUMNS * _GRID_ROWS, -np.inf, dtype=scores.dtype)
    cell_rows = np.full(len(cell_maxima), -1)
    for block in iter_slices(len(x), _BLOCK_VARIANTS):
        rows = block.start + np.flatnonzero(~np.isnan(scores[block]))
        values = scores[rows]
        column = (x[rows] - limits[0]) * (_GRID_COLUMNS / (limits[1] - limits[0]))
        grid_row = values.clip(0, max_score) * (_GRID_ROWS / y_limit)
        cells = column.astype(np.intp) * _GRID_ROWS + grid_row.astype(np.intp)
        np.maximum.at(cell_maxima, cells, values)
        is_maximum = values == cell_maxima[cells]
        cell_rows[cells[is_maximum]] = rows[is_maximum]
    return cell_rows[cell_rows >= 0]


def _select_spaced_labels(ax: Axes, x: Array, n_characters: Array, limit: int) -> Array:
    """Greedily select up to `limit` labels, centered on `x`, that do not overlap."""
    inches = ax.bbox.width / ax.figure.dpi
    half_widths = n_characters * _CHARACTER_INCHES * np.ptp(ax.get_xlim()) / inches / 2
    selected: list[int] = []
    is_available = np.ones(len(x), dtype=bool)
    while is_available.any() and len(selected) < limit:
        selected.append(index := int(is_available.argmax()))
        is_available &= np.abs(x - x[index]) > half_widths + half_widths[index]
    return np.array(selected, dtype=np.intp)


def _label_contigs(ax: Axes, names: Array, left: Array, right: Array) -> None:
    """Label as many contigs as fit, longest first."""
    # Scaffolds keep their names as written.
    labels = [
        normalized if len(normalized := normalize_contig(name)) <= 4 else name
        for name in map(str, names)
    ]
    centers, lengths = (left + right) / 2, np.array([len(label) for label in labels])
    order = np.argsort(left - right, kind="stable")
    selected = np.sort(
        order[_select_spaced_labels(ax, centers[order], lengths[order] * 1.1 + 0.2, len(order))]
    )
    ax.set_xticks(centers[selected], [labels[i] for i in selected], parse_math=False, fontsize=8)
    ax.set_xlabel("Chromosome" if len(names) <= 100 else f"Contig ({len(names):,} in all)")


def _format_variant_labels(result: xr.Dataset, rows: Array) -> list[str]:
    """Return each variant's ID, or CONTIG:POSITION if it has none."""
    if not len(rows):
        return []
    peaks = result.isel(variants=rows)
    ids = peaks["variant_id"].to_numpy() if "variant_id" in peaks else [""] * len(rows)
    contigs = result["contig_id"].to_numpy()[peaks["variant_contig"].to_numpy()]
    return [
        f"{contig}:{position}" if name in ("", ".") else str(name)
        for name, contig, position in zip(
            ids, contigs, peaks["variant_position"].to_numpy(), strict=True
        )
    ]


def label_peak(ax: Axes, label: str, x: float, y: float) -> None:
    x_fraction = (x - ax.get_xlim()[0]) / np.ptp(ax.get_xlim())
    ax.annotate(
        label if len(label) <= 20 else label[:19] + "\N{HORIZONTAL ELLIPSIS}",
        (x, y),
        xytext=(0, 5),
        textcoords="offset points",
        ha="left" if x_fraction < 0.04 else "right" if x_fraction > 0.96 else "center",
        fontsize=8,
        parse_math=False,
    )


_R2_EDGES = np.linspace(0, 1, 6)
_R2_COLORS = [PALETTE[i] for i in (0, 4, 2, 1, 3)]
_PURPLE = "#7B3294"


def regional(
    result: xr.Dataset,
    ds: xr.Dataset,
    *,
    variant: str | int | None = None,
    window_kb: float = 250,
    trait: str | None = None,
    threshold: float | None = 5e-8,
    ax: Axes | None = None,
) -> Axes:
    """Draw a regional association plot, colored by LD (r²) with the lead variant.

    Parameters
    ----------
    result
        The result of `daskgen.gwas`.
    ds
        Genotypes for computing LD. Variants missing from them are gray.
    variant
        The lead: an ID, CONTIG:POSITION:REF:ALT, or a row of `result`. By default the strongest.
    window_kb
        The distance to plot on each side of the lead, in kilobases.
    trait, threshold, ax
        As for `manhattan`.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DaskgenError
        If the lead variant was not tested, or is not in `ds`.

    Examples
    --------
    >>> dg.plot.regional(hits, ds, window_kb=100).get_title()
    'height'
    """
    trait, scores = load_trait_scores(result, trait)
    check_genotypes(ds)
    check_range("window_kb", window_kb, 0.001, 3e6)
    threshold_y, lead = threshold_to_score(threshold), _find_lead_variant(result, scores, variant)
    contig, position = (
        load_array(require_variable(result, name, "gwas").data)
        for name in ("variant_contig", "variant_position")
    )
    center, window = int(position[lead]), window_kb * 1000
    in_window = (
        (contig == contig[lead]) & (position >= center - window) & (position <= center + window)
    )
    table = build_variant_table(result, in_window & ~np.isnan(scores))
    lead_index = int(np.searchsorted(table.index, lead))
    name = format_display_names(table).iloc[lead_index]
    rows = match_variants(table, ds, across_strands=False).row
    if rows[lead_index] < 0:
        raise DaskgenError(f"ds lacks the lead variant {name}. Use the genome build of result.")
    r2 = compute_lead_r2(ds, rows[lead_index], rows)

    max_score = compute_max_score(scores[table.index], None)
    x, y = table["position"].to_numpy() / 1e6, np.minimum(scores[table.index], max_score)
    ax = prepare_axes(ax, (7.5, 4))
    ax.set_title(trait, parse_math=False)
    ax.set_xlabel(f"Position on {table['contig'].iloc[lead_index]} (Mb)", parse_math=False)
    ax.set_ylabel(NEG_LOG10_P)
    ax.set_xlim(max(center - window, 0) / 1e6, (center + window) / 1e6)
    ax.set_ylim(0, 1.12 * (max_score if threshold is None else max(max_score, threshold_y)))
    ax.ticklabel_format(axis="x", style="plain", useOffset=False)
    draw_threshold(ax, threshold_y)
    r2_bins = np.where(np.isnan(r2), 0, 1 + np.digitize(r2, _R2_EDGES[1:-1]))
    r2_bins[lead_index] = -1
    for i, color in enumerate([GRAY, *_R2_COLORS]):
        draw_points(ax, x[r2_bins == i], y[r2_bins == i], color, markersize=5)
    draw_points(ax, x[[lead_index]], y[[lead_index]], _PURPLE, "D", markersize=7)
    label_peak(ax, name, x[lead_index], y[lead_index])
    scale = ScalarMappable(BoundaryNorm(_R2_EDGES, len(_R2_COLORS)), ListedColormap(_R2_COLORS))
    ax.figure.colorbar(scale, ax=ax, shrink=0.55, aspect=12, label="$r^2$ with the lead")
    return ax


def _find_lead_variant(result: xr.Dataset, scores: Array, variant: str | int | None) -> int:
    """Return the row of the most significant tested variant that matches `variant`."""
    is_match = True if variant is None else build_mask(result, "variants", variant)
    rows = np.flatnonzero(is_match & ~np.isnan(scores))
    if not len(rows):
        subject = "No variant was" if variant is None else f"variant={variant!r} was not"
        raise DaskgenError(f"{subject} tested, so there is no lead to plot around.")
    return int(rows[scores[rows].argmax()])
