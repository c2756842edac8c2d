"""Interactive plotly figures after B. W. Lewis's 1000 Genomes example."""

import html
from collections.abc import Iterator
from itertools import cycle, product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.labels import to_string_array
from daskgen.errors import DaskgenError, check_range
from daskgen.plot.pca_plot import align_color_values, compute_percent_explained
from daskgen.plot.results import require_variable
from daskgen.plot.style import BLUE, GRAY, PALETTE, VERMILION
from daskgen.typing import Array

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_EDGES_PER_NODE = 4  # the strongest edge, plus random ones
_LAYOUT_STEPS, _REPELLING_NODES = 120, 96


def sample_edges(correlation: Array, adjacency: Array, rng: np.random.Generator) -> Array:
    """Return an (edges, 2) sample of a few edges per node, so that no node looks isolated."""
    priority = rng.random(adjacency.shape, np.float32)
    nodes = np.arange(len(adjacency))
    priority[nodes, np.where(adjacency, correlation, -2).argmax(axis=1)] = 2
    count = min(_EDGES_PER_NODE, len(nodes))
    neighbors = np.argpartition(priority * adjacency, -count, axis=1)[:, -count:]
    edges = np.column_stack([np.repeat(nodes, count), neighbors.ravel()])
    return np.unique(np.sort(edges[adjacency[*edges.T]], axis=1), axis=0)


def compute_force_layout(start: Array, edges: Array, rng: np.random.Generator) -> Array:
    """Run Fruchterman-Reingold in the complex plane; a random subset repels at each step."""
    n_nodes, endpoints = len(start), edges.T
    positions = start / max(start.std(), 1e-12) + rng.normal(0, 0.05, (n_nodes, 2)) @ [1, 1j]
    for max_step in np.geomspace(0.3, 0.004, _LAYOUT_STEPS):
        repelling = rng.permutation(positions)[:_REPELLING_NODES].astype(np.complex64)
        displacements = positions.astype(np.complex64)[:, None] - repelling
        force = (displacements / (displacements.real**2 + displacements.imag**2 + 0.01)).mean(
            axis=1
        ) - 0.6 * positions
        attraction = 0.8 * (positions[endpoints[1]] - positions[endpoints[0]])
        np.add.at(force, endpoints[0], attraction)
        np.add.at(force, endpoints[1], -attraction)
        positions += force * np.minimum(0.15, max_step / (np.abs(force) + 1e-12))
    return positions


# The marker symbols that plotly supports in both 2D and 3D.
_SYMBOLS = ("circle", "diamond", "square", "circle-open", "diamond-open", "square-open", "cross")
_NETWORK_COMPONENTS, _MAX_NODES = 10, 5000
_DENSITY_PAIRS, _DENSITY_BINS = 300_000, 100
_MIN_SHOWN_PER_GROUP = 20


def pca_3d(
    components: xr.Dataset, *, color: pd.Series | None = None, max_samples: int = 10_000
) -> Figure:
    """Plot the first three principal components in an interactive figure, which needs WebGL.

    Parameters
    ----------
    components
        The result of `daskgen.pca` or `daskgen.project`.
    color
        As for `pca`.
    max_samples
        The maximum number to draw: outliers, some of each group, and the rest at random.

    Returns
    -------
    plotly.graph_objects.Figure, whose `write_html` makes a page that works offline.

    Raises
    ------
    DaskgenError
        If there are fewer than three components.

    Examples
    --------
    >>> figure = dg.plot.pca_3d(pcs, color=pheno["population"])
    """
    check_range("max_samples", max_samples, 10, 1e9, integer=True)
    scores, ids, values = _load_scored_samples(components, color, 3)
    outermost = np.argsort(-np.linalg.norm(_normalize_columns(scores), axis=1))[
        : max_samples // 100
    ]
    shown_rows = _subsample_rows(len(ids), max_samples, values, outermost)
    size = float(np.clip(18 / len(shown_rows) ** 0.25, 1.8, 5))
    traces = [
        {"type": "scatter3d", **dict(zip("xyz", _as_float32(scores[rows].T), strict=True)), **style}
        for rows, style in _iter_marker_traces(shown_rows, ids, values, size)
    ]
    scene: dict[str, Any] = {
        f"{axis}axis": {"title": {"text": f"PC{i + 1} ({percent:#.3g}%)"}}
        for i, (axis, percent) in enumerate(
            zip("xyz", compute_percent_explained(components), strict=False)
        )
    }
    scene |= {"aspectmode": "cube", "camera": {"eye": {"x": 1.55, "y": 1.55, "z": 0.9}}}
    return _build_figure(traces, values, [_format_sample_count(shown_rows, ids)], scene=scene)


def sample_network(
    components: xr.Dataset,
    *,
    threshold: float = 0.85,
    color: pd.Series | None = None,
    max_samples: int = 3000,
) -> Figure:
    """Plot the network of samples with correlated components, and the density of the correlations.

    The correlation is Pearson's, over the first ten components as unit vectors.

    Parameters
    ----------
    components
        The result of `daskgen.pca` or `daskgen.project`.
    threshold
        Samples are linked above this correlation. A few links of each sample are drawn.
    color
        As for `pca`.
    max_samples
        The maximum number to draw, up to 5,000: some of each group, and the rest at random.

    Returns
    -------
    plotly.graph_objects.Figure, whose `write_html` makes a page that works offline.

    Raises
    ------
    DaskgenError
        If there are fewer than three components.

    Examples
    --------
    >>> figure = dg.plot.sample_network(pcs, color=pheno["population"])
    """
    check_range("threshold", threshold, -1, 1)
    check_range("max_samples", max_samples, 10, _MAX_NODES, integer=True)
    scores, ids, values = _load_scored_samples(components, color, _NETWORK_COMPONENTS)
    vectors, rng = _normalize_columns(scores), np.random.default_rng(0)
    profiles = _normalize_columns(vectors.T - vectors.mean(axis=1)).T.astype(np.float32)
    shown_rows = _subsample_rows(len(ids), max_samples, values, np.empty(0, int))
    correlation = profiles[shown_rows] @ profiles[shown_rows].T
    adjacency = correlation > threshold
    np.fill_diagonal(adjacency, False)
    edges = sample_edges(correlation, adjacency, rng)
    positions = np.zeros(len(ids), complex)
    positions[shown_rows] = compute_force_layout(vectors[shown_rows, :2] @ [1, 1j], edges, rng)

    path = np.column_stack(
        [positions[shown_rows][edges], np.full(len(edges), complex(np.nan, np.nan))]
    )
    links = {"mode": "lines", "line": {"color": "rgba(120,120,120,0.25)", "width": 0.5}}
    traces = [
        _build_scatter_trace(path.ravel()) | links | {"hoverinfo": "skip", "showlegend": False}
    ]
    traces += [
        _build_scatter_trace(positions[rows]) | style
        for rows, style in _iter_marker_traces(shown_rows, ids, values, 5)
    ]
    if len(shown_rows) == len(ids):
        pairs, pair_description = correlation[np.tri(len(ids), k=-1, dtype=bool)], "all pairs"
    else:
        first = rng.integers(len(ids), size=_DENSITY_PAIRS)
        second = (first + rng.integers(1, len(ids), _DENSITY_PAIRS)) % len(ids)
        pairs = np.einsum("ij,ij->i", profiles[first], profiles[second])
        pair_description = f"{_DENSITY_PAIRS:,} random pairs"
    notes = [
        _format_sample_count(shown_rows, ids),
        f"{len(edges):,} of their {adjacency.sum() // 2:,} links are drawn: "
        f"correlations above {threshold:g} over {scores.shape[1]} components.",
    ]
    return _build_figure(
        [*traces, _build_density_trace(pairs)],
        values,
        notes,
        height=760,
        xaxis={"visible": False},
        yaxis={"visible": False, "domain": [0.22, 1], "scaleanchor": "x"},
        xaxis2={
            "anchor": "y2",
            "range": [-1, 1],
            "title": {"text": f"Correlation, in {pair_description}"},
        },
        yaxis2={"anchor": "x2", "domain": [0, 0.17], "title": {"text": "Density"}},
        shapes=[
            {"type": "line", "xref": "x2", "x0": threshold, "x1": threshold}
            | {"yref": "y2 domain", "y0": 0, "y1": 1, "line": {"color": VERMILION, "dash": "dash"}}
        ],
    )


def _load_scored_samples(
    components: xr.Dataset, color: pd.Series | None, k: int
) -> tuple[Array, Array, pd.Series | None]:
    """Return the first `k` scores, IDs and color values of the samples with finite scores."""
    scores = require_variable(components, "sample_pca_projection", "pca").transpose(
        "samples", "components"
    )
    if scores.shape[1] < 3:
        raise DaskgenError(f"components must have at least 3 components; got {scores.shape[1]}.")
    points = scores[:, :k].to_numpy()
    has_scores = np.isfinite(points).all(axis=1)
    if has_scores.sum() < 2:
        raise DaskgenError(
            f"components must have scores for at least 2 samples; got {has_scores.sum()}."
        )
    values = None if color is None else align_color_values(components, color)[has_scores]
    return (
        points[has_scores],
        to_string_array(require_variable(components, "sample_id", "pca"))[has_scores],
        values,
    )


def _normalize_columns(matrix: Array) -> Array:
    norms = np.linalg.norm(matrix, axis=0)
    return matrix / np.where(norms > 0, norms, 1)


def _subsample_rows(
    n_samples: int, limit: int, values: pd.Series | None, priority_rows: Array
) -> Array:
    """Return up to `limit` rows, preferring `priority_rows` and some of every group."""
    order = np.random.default_rng(0).permutation(n_samples)
    rank = np.full(n_samples, _MIN_SHOWN_PER_GROUP)
    if values is not None and isinstance(values.dtype, pd.CategoricalDtype):
        codes = values.cat.codes.iloc[order].reset_index(drop=True)
        rank[order] = codes.groupby(codes).cumcount().clip(upper=_MIN_SHOWN_PER_GROUP)
    rank[priority_rows] = -1
    return np.sort(order[np.argsort(rank[order], kind="stable")[:limit]])


def _iter_marker_traces(
    shown_rows: Array, ids: Array, values: pd.Series | None, size: float
) -> Iterator[tuple[Array, dict[str, Any]]]:
    """Yield the rows and style of each marker trace."""

    def build_trace(rows: Array, name: str | None, **marker: Any) -> tuple[Array, dict[str, Any]]:
        labels = [_escape_text(sample) for sample in ids[rows]]
        if values is not None:
            color_values = values.iloc[rows].astype(object).fillna("no value")
            labels = [
                f"{a}<br>{_escape_text(b)}" for a, b in zip(labels, color_values, strict=True)
            ]
        style = {"mode": "markers", "text": labels, "hoverinfo": "text", "showlegend": bool(name)}
        return rows, style | {"name": _escape_text(name or ""), "marker": {"size": size, **marker}}

    if values is None:
        yield build_trace(shown_rows, None, color=BLUE)
        return
    has_value = values.notna().to_numpy()[shown_rows]
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes, styles = values.cat.codes.to_numpy()[shown_rows], cycle(product(_SYMBOLS, PALETTE))
        for code, name in enumerate(values.cat.categories):
            symbol, color = next(styles)
            yield build_trace(shown_rows[codes == code], str(name), color=color, symbol=symbol)
    else:
        numbers = values.iloc[shown_rows[has_value]].to_numpy(float)
        colorbar = {"title": {"text": _format_title(values)}, "len": 0.6}
        yield build_trace(
            shown_rows[has_value], None, color=numbers, colorscale="Viridis", colorbar=colorbar
        )
    if not has_value.all():
        yield build_trace(shown_rows[~has_value], "no value", color=GRAY)


def _escape_text(value: object) -> str:
    """Escape `value` so that plotly does not parse it as HTML or TeX."""
    return html.escape(str(value), quote=False).replace("$", "&#36;")


def _format_title(values: pd.Series) -> str:
    return "" if values.name is None else _escape_text(values.name)


def _as_float32(values: Array) -> Array:
    return np.ascontiguousarray(values, np.float32)


def _build_scatter_trace(points: Array) -> dict[str, Any]:
    return {"type": "scatter", "x": _as_float32(points.real), "y": _as_float32(points.imag)}


def _build_density_trace(correlations: Array) -> dict[str, Any]:
    density, edges = np.histogram(correlations.clip(-1, 1), _DENSITY_BINS, (-1, 1), density=True)
    style = {"mode": "lines", "fill": "tozeroy", "line": {"color": BLUE}, "showlegend": False}
    curve = _build_scatter_trace((edges[:-1] + edges[1:]) / 2 + 1j * density)
    return curve | style | {"xaxis": "x2", "yaxis": "y2", "name": "density", "hoverinfo": "x+y"}


def _format_sample_count(shown_rows: Array, ids: Array) -> str:
    if len(shown_rows) == len(ids):
        return f"{len(ids):,} samples."
    return f"Thinned to {len(shown_rows):,} of {len(ids):,} samples."


def _build_figure(
    traces: list[dict[str, Any]], values: pd.Series | None, notes: list[str], **layout: Any
) -> Figure:
    from plotly.graph_objects import Figure

    legend: dict[str, Any] = {"itemsizing": "constant"}
    if values is not None and isinstance(values.dtype, pd.CategoricalDtype):
        legend["title"] = {"text": _format_title(values)}
    default_layout = {
        "template": "none",
        "height": 620,
        "margin": {"l": 55, "r": 15, "t": 60, "b": 50},
        "title": {"text": "<br>".join(notes), "font": {"size": 13}, "x": 0.02},
        "legend": legend,
        "hovermode": "closest",
    }
    return Figure(traces, default_layout | layout)
