"""Shared colors, axes setup and PNG output."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from daskgen.io.location import Location


@contextmanager
def open_png_figure(file: Location, size: tuple[float, float]) -> Iterator[Figure]:
    """Yield a figure of `size` in inches, and write it to `file` as PNG on exit."""
    figure = Figure(size, 150, layout="constrained")
    yield figure
    with file.open_write() as stream:
        figure.savefig(stream, format="png")


# The Okabe-Ito palette, which is distinguishable under common color vision deficiencies.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7", "#000000")
BLUE, VERMILION, SKY = PALETTE[0], PALETTE[3], PALETTE[4]
GRAY = "#BBBBBB"
NEG_LOG10_P = r"$-\log_{10}\,p$"


def prepare_axes(ax: Axes | None, size: tuple[float, float]) -> Axes:
    """Style and return `ax`, or the axes of a new figure of `size` in inches."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=size, dpi=150, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def draw_points(ax: Axes, x: Any, y: Any, color: str, marker: str = "o", **style: Any) -> None:
    """Draw markers as one artist, rasterized in vector formats if there are many."""
    style = {"markersize": 3.5, "markeredgewidth": 0, "rasterized": len(x) > 10_000} | style
    ax.plot(x, y, linestyle="none", marker=marker, color=color, **style)


def add_side_legend(
    ax: Axes, handles: Sequence[Artist], labels: Sequence[str], **style: Any
) -> None:
    """Add a legend to the right of `ax`, showing `labels` literally."""
    placeholders = ["-"] * len(labels)  # matplotlib drops a label that starts with "_"
    legend = ax.legend(
        handles, placeholders, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, **style
    )
    legend.get_title().set_parse_math(False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def annotate_empty(ax: Axes, reason: str = "No variant was tested") -> None:
    ax.text(0.5, 0.5, reason, ha="center", va="center", transform=ax.transAxes)
