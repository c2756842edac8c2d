import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from reference import compute_column_means, compute_dosages, impute_means, make_dataset


def compute_reference_pc_relate(calls, scores, fitted):
    x = compute_dosages(calls)
    x = x[:, (compute_column_means(x) > 0) & (compute_column_means(x) < 2)]
    design = np.column_stack([np.ones(len(scores)), scores])
    mu = design @ np.linalg.lstsq(design[fitted], impute_means(x)[fitted])[0] / 2
    included = (mu > 0.01) & (mu < 0.99) & ~np.isnan(x)
    residual, deviation = np.where(included, x / 2 - mu, 0), np.sqrt(included * mu * (1 - mu))
    return residual @ residual.T / (deviation @ deviation.T)


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.slow
def test_pc_relate_matches_reference(calls, backend, tiled, request):
    if tiled:
        request.getfixturevalue("small_chunks")
    ds = make_dataset(calls)
    pcs = dg.pca(ds, 2, fit_on=slice(250))
    expected = compute_reference_pc_relate(calls, pcs.sample_pca_projection.values, slice(250))
    shuffled = pcs.isel(samples=slice(None, None, -1))
    np.testing.assert_allclose(dg.pc_relate(ds, shuffled).stat_kinship, expected, atol=1e-5)
    pairs = dg.pc_relate_pairs(ds, pcs, 0.08)[["pair_sample_0", "pair_sample_1"]]
    np.testing.assert_array_equal(pairs.to_dataarray(), np.nonzero(np.tril(expected > 0.08, -1)))


def test_pc_relate_command_admixed_cohort_finds_families(run_command, tmp_path):
    cohort, store = dg.simulate.cohort(300, 20_000, related_fraction=0.2), tmp_path / "a.vcz"
    cohort.to_store(store)
    prefix, unrelated = tmp_path / "a", ["--fit-on", tmp_path / "a.unrelated.id"]
    run_command("king", store, "-o", prefix)
    run_command("pca", store, "-o", prefix)
    naive = run_command(
        "pc-relate",
        store,
        "--pcs",
        tmp_path / "a.eigenvec",
        "-o",
        prefix,
        "--overwrite",
        fails=True,
    )
    assert "capture families" in naive
    run_command("pca", store, "-k", 5, *unrelated, "-o", prefix, "--overwrite")
    run_command(
        "pc-relate",
        store,
        "--pcs",
        tmp_path / "a.eigenvec",
        *unrelated,
        "-o",
        prefix,
        "--overwrite",
    )
    kinship = pd.read_table(tmp_path / "a.kin0", index_col=[0, 1]).KINSHIP
    fathers = cohort.samples.father.dropna()
    assert kinship[list(fathers.items())].mean() == pytest.approx(0.25, abs=0.02)
    assert (kinship > 0.0884).sum() == 5 * len(fathers) // 2


def test_pc_relate_samples_without_components_raise(calls):
    ds = make_dataset(calls)
    with pytest.raises(dg.DaskgenError, match="no scores for 1 of the"):
        dg.pc_relate(ds, dg.pca(dg.select(ds, samples=slice(300)), 2))
