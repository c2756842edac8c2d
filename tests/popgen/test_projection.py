import numpy as np
import pandas as pd
import pytest
import xarray as xr

import daskgen as dg
from reference import compute_dosages, make_dataset, make_sample_ids

SCORES = "sample_pca_projection"


def simulate_populations(n_variants, sizes, drift, seed=0):
    rng = np.random.default_rng(seed)
    frequency = rng.uniform(0.2, 0.8, (n_variants, 1))
    frequency = frequency + rng.normal(0, drift, (n_variants, len(sizes)))
    group = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    calls = rng.random((n_variants, len(group), 2)) < frequency[:, group, None]
    return calls.astype(np.int8), group


@pytest.fixture(scope="module")
def panel():
    """Calls of 300 samples, their populations, and a fit to the first 120."""
    calls, group = simulate_populations(3000, [120, 100, 80], 0.06)
    return calls, group, dg.pca(make_dataset(calls[:, :120]), 5, loadings=True)


def compute_slopes(scores, expected):
    return (scores * expected).sum(axis=0) / (expected**2).sum(axis=0)


def test_project_held_out_scores_match_fitted_scale(panel):
    calls, group, fit = panel
    result = dg.project(make_dataset(calls), fit)
    scores = result[SCORES].values
    assert fit.sample_pca_shrinkage[1] < 0.7  # the shrinkage correction is non-trivial
    np.testing.assert_array_equal(scores[:120], fit[SCORES])
    np.testing.assert_array_equal(result.sample_pca_fitted, np.arange(300) < 120)
    centers = pd.DataFrame(scores[:120, :2]).groupby(group[:120]).mean().values
    np.testing.assert_allclose(compute_slopes(scores[120:, :2], centers[group[120:]]), 1, atol=0.08)
    np.testing.assert_allclose(scores[120:].std(axis=0) / scores[:120].std(axis=0), 1, atol=0.25)
    np.testing.assert_allclose(dg.pca(make_dataset(calls), 5, fit_on=slice(120))[SCORES], scores)


@pytest.mark.parametrize("field", ["GT", "DS"])
def test_project_scores_match_definition(calls, backend, small_chunks, field):
    fit = dg.pca(make_dataset(calls[:, :200]), 3, loadings=True)
    x, new = compute_dosages(calls[:, 200:]).T, make_dataset(calls[:, 200:])
    new["sample_id"] = "samples", make_sample_ids(301)[200:]
    per_call = np.where(calls[:, 200:, 1] == -2, x / 2, x)
    new["call_DS"] = ("variants", "samples"), per_call.astype(np.float32)
    mean, weights = fit.variant_pca_mean.values[:, None], fit.sample_pca_component.values
    coded = (x - mean) / np.sqrt(np.maximum(mean * (1 - mean / 2), 1e-9))
    expected = np.nan_to_num(coded).T @ weights / (~np.isnan(x).T @ weights**2)
    scores = dg.project(new, fit, field=field)[SCORES] * fit.sample_pca_shrinkage
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_project_missing_data_does_not_shrink_scores(panel):
    calls, _, fit = panel
    full_scores, calls = dg.project(make_dataset(calls), fit)[SCORES].values, calls.copy()
    calls[np.random.default_rng(1).random(calls.shape[:2]) < 0.3] = -1
    calls[:, -1] = -1
    result = dg.project(dg.select(make_dataset(calls), variants=slice(0, None, 2)), fit)
    scores = result[SCORES].values
    np.testing.assert_allclose(compute_slopes(scores[120:-1], full_scores[120:-1])[:2], 1, atol=0.1)
    assert np.isnan(scores[-1]).all() and result.sample_pca_fitted.sum() == 120


@pytest.mark.parametrize("pass_kinship", [False, True])
def test_project_relatives_are_not_overcorrected(panel, pass_kinship):
    calls = panel[0][:, :120]
    children = np.stack([calls[:, :40, 0], calls[:, 40:80, 1]], axis=2)
    ds = make_dataset(np.concatenate([calls, children, calls[:, :5]], axis=1))
    kinship = dg.king_pairs(ds.isel(samples=slice(None, None, -1))) if pass_kinship else None
    scores = dg.pca(ds, 5, fit_on=slice(120), kinship=kinship)[SCORES].values
    np.testing.assert_allclose(scores[160:], scores[:5], atol=1e-5)
    midparent = (scores[:40] + scores[40:80]) / 2
    np.testing.assert_allclose(compute_slopes(scores[120:160], midparent), 1, atol=0.45)


def test_project_different_sample_with_fitted_id_is_projected(panel):
    calls, _, fit = panel
    result = dg.project(make_dataset(calls[:, 120:]), fit)
    assert not result.sample_pca_fitted.any()


def test_project_aligns_alleles_and_drops_ambiguous_variants(panel):
    calls, alleles = panel[0].copy(), np.array([["A", "C"]] * 3000)
    alleles[:100] = "A", "T"
    ds = make_dataset(calls).assign(variant_allele=(("variants", "alleles"), alleles.copy()))
    fit = dg.pca(dg.select(ds, samples=slice(120)), 2, loadings=True)
    assert dg.project(ds, fit).attrs["n_matched"] == 3000
    expected = dg.project(dg.select(ds, variants=slice(100, None)), fit)
    alleles[100:300], alleles[300:600], alleles[600:650] = ("C", "A"), ("T", "G"), ("G", "T")
    for rows in (slice(0, 300), slice(600, 650)):
        calls[rows] = 1 - calls[rows]
    recoded_ds = make_dataset(calls, ["chr1"]).assign(
        variant_allele=(("variants", "alleles"), alleles)
    )
    result = dg.project(recoded_ds.isel(variants=slice(None, None, -1)), fit)
    np.testing.assert_allclose(result[SCORES], expected[SCORES], atol=1e-8)
    counts = [result.attrs[f"n_{name}"] for name in ("swapped", "flipped", "ambiguous")]
    assert counts == [250, 350, 100]


def test_project_incompatible_input_raises(panel):
    ds, fit = make_dataset(panel[0]), panel[2]
    with pytest.raises(dg.DaskgenError, match="another build"):
        dg.project(ds.assign(variant_position=ds.variant_position + 10**6), fit)
    with pytest.raises(dg.DaskgenError, match=r"too little.*10\.0%"):
        dg.project(dg.select(ds, variants=slice(300)), fit)
    with pytest.raises(dg.DaskgenError, match="loadings=True"):
        dg.project(ds, fit.drop_dims("variants"))


def test_long_range_ld_covers_both_human_builds_only():
    region_positions = [(6, 28.4), (6, 33.5), (8, 7.2), (8, 12.5), (17, 43.6), (17, 46.7)]
    contig, megabases = np.transpose([*region_positions, (6, 20), (4, 30)])
    ds = make_dataset(np.zeros((8, 2, 2), np.int8), [f"chr{i}" for i in range(1, 23)])
    ds["variant_contig"] = "variants", contig.astype(int) - 1
    ds["variant_position"] = "variants", (megabases * 1e6).astype(int)
    assert dg.long_range_ld(ds).values.tolist() == [True] * 6 + [False] * 2
    assert not dg.long_range_ld(ds.assign_attrs(species="mouse")).any()
    cattle = ds.drop_vars("contig_id").assign(contig_id=("contigs", list(map(str, range(1, 30)))))
    assert not dg.long_range_ld(cattle).any()


def test_assign_ancestry_outliers_and_admixed_are_unassigned():
    points = np.random.default_rng(0).normal(size=(303, 2))
    points[:300, 0] += np.repeat([0, 6, 40], 100)
    points[300:] = points[:200].mean(axis=0), (20, 30), (np.nan, np.nan)
    ids = make_sample_ids(303)
    truth = pd.Series(np.repeat(["a", "b", "c"], 100), ids[:300])
    labels = truth.copy()
    labels["s0"] = "c"
    pcs = xr.Dataset({SCORES: (("samples", "components"), points), "sample_id": ("samples", ids)})
    result = dg.assign_ancestry(pcs, labels[::-1])
    assert (result.ancestry[:300] == truth).mean() > 0.98 and result.ancestry["s0"] == "a"
    assert (result.ancestry[300:] == "unassigned").all()
    assert result.is_outlier[300:].tolist() == [False, True, False]
    with pytest.raises(dg.DaskgenError, match="groups of 5"):
        dg.assign_ancestry(pcs, pd.Series(ids, ids))


def test_project_command_assigns_1000_genomes_ancestry(shared_data, run_command, tmp_path):
    directory, store = shared_data / "1000g" / "example", tmp_path / "all.vcz"
    dg.ingest(directory / "1kg_example.vcf.gz", store)
    table = directory / "1kg_example_samples.tsv"
    truth = dg.read_table(table).super_population.astype(str)
    (tmp_path / "panel").write_text("\n".join(truth.index[::2]))
    output_options = ["--zarr", tmp_path / "fit.zarr", "-o", tmp_path / "fit"]
    run_command("pca", store, "--fit-on", tmp_path / "panel", *output_options)
    options = [store, "--reference", tmp_path / "fit.zarr", "-o", tmp_path / "new"]
    assert "--label" in run_command("project", *options, "--labels", table, fails=True)
    run_command("project", *options, "--labels", table, "--label", "super_population")
    fitted, new = (dg.read_table(tmp_path / f"{name}.eigenvec") for name in ("fit", "new"))
    np.testing.assert_allclose(new, fitted, atol=1e-6)
    np.testing.assert_allclose((fitted[::2] ** 2).sum(), 1, atol=1e-4)
    assert len(dg.read_table(tmp_path / "new.ancestry.tsv")) == len(truth)

    fit = dg.open_store(tmp_path / "fit.zarr")
    for known_labels in (truth[::2], truth[::2][truth[::2] != "EAS"]):
        actual = dg.assign_ancestry(fit, known_labels).ancestry[1::2]
        expected = truth[1::2].where(truth[1::2].isin(known_labels), "unassigned")
        assert (actual == expected).mean() > 0.95
        assert ((actual != expected) & (actual != "unassigned")).mean() < 0.015
