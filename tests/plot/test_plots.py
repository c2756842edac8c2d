import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot
from scipy import stats
from scipy.spatial import KDTree

from daskgen import plot
from daskgen.errors import DaskgenError

matplotlib.use("agg")
MATHTEXT_LABEL = r"_cost $\nonsense$"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def pcs():
    return xr.Dataset(
        {
            "sample_pca_projection": (("samples", "components"), np.arange(12.0).reshape(4, 3)),
            "sample_pca_explained_variance_ratio": ("components", [0.25, 0.1, 0.05]),
            "sample_id": ("samples", list("abcd")),
        }
    )


def build_gwas_result(scores, contig=None, names=("chr1",), trait="height"):
    n = len(scores)
    return xr.Dataset(
        {
            "variant_neg_log10_p": (("variants", "traits"), np.asarray(scores)[:, None]),
            "variant_contig": ("variants", np.zeros(n, int) if contig is None else contig),
            "variant_position": ("variants", 1000 * np.arange(1, n + 1)),
            "variant_id": ("variants", [f"rs{i}" for i in range(n)]),
            "contig_id": ("contigs", list(names)),
        },
        {"traits": [trait]},
    )


def simulate_null_scores(n):
    return -np.log10(np.random.default_rng(0).random(n))


def get_points(ax, marker="o"):
    return np.vstack([line.get_xydata() for line in ax.lines if line.get_marker() == marker])


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def render_figure(ax):
    ax.figure.savefig(io.BytesIO(), format="png", dpi=40)


def test_pca_plot_joins_groups_by_id_and_keeps_labels_literal(pcs):
    groups = pd.Series({"d": "x", "b": MATHTEXT_LABEL, "a": "x"}, name=MATHTEXT_LABEL)
    ax = plot.pca(pcs, x=3, y=1, color=groups)
    plotted = [line.get_xydata().tolist() for line in ax.lines]
    assert plotted == [[[8, 6]], [[2, 0], [11, 9]], [[5, 3]]]
    assert get_texts(ax.get_legend().get_texts()) == [MATHTEXT_LABEL, "x", "no value"]
    assert ax.get_legend().legend_handles[0].get_color() == ax.lines[2].get_color()
    assert ax.get_xlabel() == "PC3 (5.00% of variance)"
    render_figure(ax)


def test_pca_plot_numeric_color_uses_provided_axes(pcs):
    _, ax = pyplot.subplots()
    assert (
        plot.pca(pcs, color=pd.Series([4, 3, 2, 1], list("dcba"), name=MATHTEXT_LABEL), ax=ax) is ax
    )
    assert ax.collections[0].get_array().tolist() == [1, 2, 3, 4]
    render_figure(ax)


def test_scree_plots_variance_percentages(pcs):
    np.testing.assert_allclose(get_points(plot.scree(pcs)), [[1, 25], [2, 10], [3, 5]])


def test_manhattan_downsampling_preserves_visible_points():
    scores = simulate_null_scores(200_000)
    scores[[7, 150_000, 9]] = 450, 20, np.nan
    ax = plot.manhattan(build_gwas_result(scores, trait=MATHTEXT_LABEL).chunk(variants=70_000))
    plotted = get_points(ax)
    assert len(plotted) < 20_000
    assert plotted[plotted[:, 1].argmax()].tolist() == [0.008, 450]
    all_points = np.column_stack([np.arange(1, 200_001) / 1000, scores])[~np.isnan(scores)]
    pixels, _ = KDTree(ax.transData.transform(plotted)).query(ax.transData.transform(all_points))
    assert pixels.max() < 1.5
    assert get_texts(ax.texts) == ["rs7", "rs150000"]
    render_figure(ax)


def test_manhattan_omits_unused_contigs():
    names = ["chr1", "chr2", MATHTEXT_LABEL, "chrUn"]
    ax = plot.manhattan(build_gwas_result([1.0, 2, 3, 4], np.array([2, 0, 2, 0]), names))
    assert get_texts(ax.get_xticklabels()) == ["1", MATHTEXT_LABEL]
    assert get_points(ax)[np.argsort(get_points(ax)[:, 0]), 1].tolist() == [2, 4, 1, 3]
    render_figure(ax)


def test_manhattan_scaffold_labels_do_not_overlap():
    names = [f"scaffold_{i}" for i in range(3000)]
    ax = plot.manhattan(build_gwas_result(simulate_null_scores(6000), np.arange(6000) // 2, names))
    ax.figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert len(boxes) > 3
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_qq_quantiles_lambda_and_band_match_definition():
    n = 50_000
    chi_square = 1.2 * np.random.default_rng(1).chisquare(1, n)
    scores = -stats.chi2.logsf(chi_square, 1) / np.log(10)
    ax = plot.qq(build_gwas_result(np.append(scores, np.nan), trait=MATHTEXT_LABEL))
    inflation = np.median(chi_square) / stats.chi2.median(1)
    assert ax.texts[0].get_text().endswith(f"= {inflation:.3f}\n50,000 variants")
    expected, observed = get_points(ax).T
    ranks = np.round(n * 10**-expected + 0.5).astype(int)
    np.testing.assert_array_equal(observed, np.sort(scores)[n - ranks])
    assert ranks[:100].tolist() == list(range(1, 101))
    band = ax.collections[0].get_paths()[0].vertices
    assert band[:, 1].max() == pytest.approx(-np.log10(1 - 0.975 ** (1 / n)))
    render_figure(ax)


@pytest.mark.parametrize("plot_function", [plot.manhattan, plot.qq])
class TestManhattanAndQQ:
    @pytest.mark.parametrize("n", [0, 3])
    def test_plot_no_tested_variants_shows_notice(self, plot_function, n):
        ax = plot_function(build_gwas_result(np.full(n, np.nan)))
        assert get_texts(ax.texts) == ["No variant was tested"]
        render_figure(ax)

    def test_plot_single_variant_draws_point(self, plot_function):
        assert get_points(plot_function(build_gwas_result([0.5])))[:, 1].tolist() == [0.5]

    def test_plot_values_above_max_y_are_triangles(self, plot_function):
        ax = plot_function(build_gwas_result([1, 900, np.inf, 2]), max_y=20)
        assert get_points(ax, "^")[:, 1].tolist() == [20, 20]

    def test_plot_trait_option_selects_trait(self, plot_function):
        two_traits = build_gwas_result([1.0]).drop_dims("traits").assign_coords(traits=["a", "b"])
        two_traits["variant_neg_log10_p"] = (("variants", "traits"), [[1.0, 2.0]])
        assert get_points(plot_function(two_traits, trait="b"))[0, 1] == 2
        assert plot_function(two_traits.sel(traits="b")).get_title() == "b"
        for trait in (None, "c"):
            with pytest.raises(DaskgenError, match="trait"):
                plot_function(two_traits, trait=trait)


def test_plot_invalid_input_raises(pcs):
    with pytest.raises(DaskgenError, match="from 1 to 3; got 0"):
        plot.pca(pcs, x=0)
    with pytest.raises(DaskgenError, match="never by position"):
        plot.pca(pcs, color=list("wxyz"))
    with pytest.raises(DaskgenError, match=r"result of gwas\(\)"):
        plot.manhattan(pcs)
    with pytest.raises(DaskgenError, match="must be a p-value"):
        plot.manhattan(build_gwas_result([1.0]), threshold=7.3)
    assert not pyplot.get_fignums()
