import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats

import daskgen as dg
from daskgen.popgen.ld import compute_lead_r2
from reference import compute_pairwise_r2, make_dataset, make_phenotypes, make_sample_ids


@pytest.fixture(scope="module")
def gwas_result(calls):
    return dg.gwas(make_dataset(calls), make_phenotypes(301).height, family="linear")


def simulate_pca_result(n_samples):
    rng, ids = np.random.default_rng(0), make_sample_ids(n_samples)
    group = rng.integers(3, size=n_samples)
    scores = rng.normal(size=(3, 10))[group] + rng.normal(0, 0.2, (n_samples, 10))
    variables = {
        "sample_pca_projection": (("samples", "components"), scores),
        "sample_pca_explained_variance_ratio": ("components", np.full(10, 0.01)),
        "sample_id": ("samples", ids),
    }
    return xr.Dataset(variables), pd.Series(np.array(list("abc"))[group], ids)


def test_regional_colors_by_r2_with_lead(calls, gwas_result):
    scores, ds = gwas_result.variant_neg_log10_p.values[:, 0], make_dataset(calls)
    lead = int(np.nanargmax(scores))
    r2 = compute_pairwise_r2(calls)[lead]
    np.testing.assert_allclose(compute_lead_r2(ds, lead, np.arange(600)), r2, atol=1e-9)
    modified_calls = calls.copy()
    duplicate_index, missing_index = np.setdiff1d(np.flatnonzero(~np.isnan(scores)), lead)[:2]
    modified_calls[duplicate_index] = calls[lead]
    subset = dg.select(make_dataset(modified_calls), variants=np.arange(600) != missing_index)
    ax = dg.plot.regional(gwas_result, subset, ax=Figure().subplots())
    rows = {line.get_color(): np.rint(np.multiply(line.get_xdata(), 1e6)) - 1 for line in ax.lines}
    assert [rows[c].tolist() for c in ("#7B3294", "#D55E00")] == [[lead], [duplicate_index]]
    assert missing_index in rows["#BBBBBB"]
    with pytest.raises(dg.DaskgenError, match="lack"):
        dg.plot.regional(gwas_result, subset, variant=f"v{missing_index}")


def test_qq_by_frequency_reports_lambda_per_bin(gwas_result):
    ax = dg.plot.qq(gwas_result, by_frequency=True, ax=Figure().subplots())
    scores, frequency = gwas_result.variant_neg_log10_p.values, gwas_result.variant_frequency.values
    common = scores[(np.abs(frequency - 0.5) <= 0.300001) & ~np.isnan(scores)]
    inflation = np.median(stats.chi2.isf(10.0**-common, 1)) / stats.chi2.isf(0.5, 1)
    assert ax.get_legend().get_texts()[-1].get_text().endswith(f"{inflation:.3f} ({len(common)})")


def test_sample_network_links_correlated_samples():
    pcs, group = simulate_pca_result(150)
    figure, scores = dg.plot.sample_network(pcs, color=group), pcs.sample_pca_projection.values
    correlation = np.corrcoef(scores / np.linalg.norm(scores, axis=0))
    assert f"their {np.tril(correlation > 0.85, -1).sum():,} links" in figure.layout.title.text
    links, *nodes, density = figure.data
    row = {
        (x, y): int(re.match(r"s(\d+)", label)[1])
        for trace in nodes
        for x, y, label in zip(trace.x, trace.y, trace.text, strict=True)
    }
    endpoints = [
        [row[end] for end in zip(links.x[i::3], links.y[i::3], strict=True)] for i in (0, 1)
    ]
    assert len(row) == 150 and correlation[*endpoints].min() > 0.85
    assert np.sum(density.y) * 0.02 == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("plot", [dg.plot.pca_3d, dg.plot.sample_network])
def test_interactive_plot_downsamples_and_escapes_labels(plot):
    pcs, group = simulate_pca_result(5000)
    group.iloc[7] = "<b>$x$"
    pcs["sample_id"] = "samples", ["<a href='x'>" + name for name in group.index]
    group = group.set_axis(pcs.sample_id.values).rename("<i>")
    figure = plot(pcs, color=group.iloc[1:], max_samples=200)
    labels = [label for trace in figure.data for label in trace.text or ()]
    assert len(labels) == 200 and "200 of 5,000" in figure.layout.title.text
    assert "&lt;a href='x'&gt;s7<br>&lt;b&gt;&#36;x&#36;" in labels
    names = [trace.name or "" for trace in figure.data]
    assert "<" not in "".join([*names, figure.layout.legend.title.text])
    plot(pcs, color=pd.Series(np.r_[np.nan, 1:5000], group.index), max_samples=50).to_json()
    plot(pcs.isel(samples=[0, 1]))
