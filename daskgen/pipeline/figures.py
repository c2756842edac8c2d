"""The report's figures: PNGs of size independent of the cohort, and two interactive plots."""

import base64
import io
import json
import warnings
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from daskgen import plot
from daskgen.batching import ceil_div
from daskgen.dataset.labels import load_array
from daskgen.dataset.select import select
from daskgen.pipeline.results import CLUMPING_OPTIONS, StudyResults, TraitScan
from daskgen.plot.style import BLUE, NEG_LOG10_P, VERMILION, draw_points, prepare_axes
from daskgen.typing import Array

_WIDTH, _DPI = 12, 130
_MAX_REGIONS = 4
_MAX_INTERACTIVE_SAMPLES = 5000, 1500


def _create_panels(height: float, *shape: int, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    return figure, figure.subplots(*shape, squeeze=False, **options).ravel()


def _encode_png(figure: Figure) -> str:
    with io.BytesIO() as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|.*constrained_layout")  # caused by user labels
        figure.savefig(file, format="png", dpi=_DPI)
        return base64.b64encode(file.getvalue()).decode()


def render_genome_plots(scan: TraitScan, significance: float) -> str:
    figure, (left, right) = _create_panels(3.9, 1, 2, width_ratios=[2.3, 1])
    plot.manhattan(scan.hits, threshold=significance, ax=left).set_title("")
    plot.qq(scan.hits, by_frequency=True, ax=right).set_title("")
    return _encode_png(figure)


def render_regional_plots(results: StudyResults, scan: TraitScan, n_loci: int) -> str | None:
    """Plot the top loci, except those within the window of a stronger one."""
    rows = zip(scan.loci.itertuples(), scan.find_stronger_neighbors(n_loci), strict=False)
    leads = [lead for lead, neighbor in rows if not neighbor][:_MAX_REGIONS]
    if not leads:
        return None
    n_rows, ds = ceil_div(len(leads), 2), select(results.tested, samples=scan.sample_mask)
    figure, panels = _create_panels(3.1 * n_rows, n_rows, min(len(leads), 2))
    options: dict[str, Any] = {
        "window_kb": CLUMPING_OPTIONS["window_kb"],
        "threshold": results.settings.significance,
    }
    for lead, ax in zip(leads, panels, strict=False):
        plot.regional(
            scan.hits, ds, variant=_find_lead_row(scan, lead), ax=ax, **options
        ).set_title("")
    for ax in panels[len(leads) :]:
        ax.remove()
    return _encode_png(figure)


def _find_lead_row(scan: TraitScan, lead: Any) -> int:
    """Find the row of `lead` by position and score, because IDs need not be unique."""
    is_at_position = load_array(scan.hits["variant_position"].data) == lead.base_pair_location
    return int(np.argmax(is_at_position & (scan.scores == lead.neg_log_10_p_value)))


def render_ancestry_plots(results: StudyResults) -> str | None:
    if (components := results.structure.components) is None:
        return None
    n_scatters = min(components.sizes["components"] // 2, 2)
    figure, panels = _create_panels(3.8, 1, n_scatters + 1)
    for i, ax in enumerate(panels[:-1]):
        plot.pca(components, x=2 * i + 1, y=2 * i + 2, color=results.color, ax=ax)
        if i < n_scatters - 1 and (legend := ax.get_legend()):
            legend.remove()
    plot.scree(components, ax=panels[-1])
    return _encode_png(figure)


def render_pedigree_plot(pairs: xr.Dataset) -> str:
    figure, (ax, unused_ax) = _create_panels(4.2, 1, 2)
    plot.kinship_comparison(pairs, ax=ax)
    unused_ax.remove()
    return _encode_png(figure)


def build_interactive_figures(results: StudyResults) -> dict[str, Any]:
    components, color = results.structure.components, results.color
    if components is None or components.sizes["components"] < 3:
        return {}
    figures = {
        "The first three principal components (drag to rotate)": plot.pca_3d(
            components, color=color, max_samples=_MAX_INTERACTIVE_SAMPLES[0]
        ),
        "Network of samples with correlated principal components": plot.sample_network(
            components, color=color, max_samples=_MAX_INTERACTIVE_SAMPLES[1]
        ),
    }
    return {name: json.loads(figure.to_json()) for name, figure in figures.items()}


def render_quality_plots(results: StudyResults) -> str:
    statistics = results.qc_result.statistics
    figure, panels = _create_panels(3.1, 1, 4)
    sample_ax, passed = prepare_axes(panels[0], (0, 0)), statistics["sample_passed"].values
    sample_ax.set(xlabel="Sample call rate", ylabel="Heterozygosity")
    if "sample_call_rate" in statistics:
        x, y = (statistics[f"sample_{name}"].values for name in ("call_rate", "heterozygosity"))
        for mask, color, label in ((passed, BLUE, "passed"), (~passed, VERMILION, "excluded")):
            draw_points(sample_ax, x[mask], y[mask], color, alpha=0.6, label=label)
        figure.legend(loc="outside upper right", ncols=2, frameon=False, markerscale=2)
        sample_ax.set_xlim(min(float(np.nanmin(x, initial=1)), 0.9) - 0.005, 1.005)
        sample_ax.locator_params(axis="x", nbins=4)
        sample_ax.ticklabel_format(useOffset=False)
    passed, rate = statistics["variant_passed"].values, statistics["variant_call_rate"].values
    min_rate = min(float(np.nanmin(rate, initial=1)), 0.9)
    _draw_histogram(panels[1], rate, passed, (min_rate, 1), "Variant call rate")
    _draw_histogram(
        panels[2], statistics["variant_maf"].values, passed, (0, 0.5), "Minor allele frequency"
    )
    hwe_scores = statistics["variant_hwe_neg_log10_p"].values
    _draw_histogram(
        panels[3], hwe_scores, passed, (0, 30), f"Hardy-Weinberg {NEG_LOG10_P}, up to 30"
    )
    return _encode_png(figure)


def _draw_histogram(
    ax: Axes, values: Array, passed: Array, span: tuple[float, float], label: str
) -> None:
    values = values.astype(float).clip(*span)
    all_counts, edges = np.histogram(values, 40, span)
    prepare_axes(ax, (0, 0)).set(xlabel=label, ylabel="Variants", yscale="log")
    ax.set_ylim(0.7, 1.5 * all_counts.max(initial=10))
    for mask, color in ((passed, BLUE), (~passed, VERMILION)):
        ax.stairs(np.histogram(values[mask], edges)[0], edges, color=color, fill=True, alpha=0.75)
    ax.yaxis.set_minor_locator(NullLocator())
