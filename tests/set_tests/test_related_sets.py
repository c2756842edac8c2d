"""Set tests with a leave-one-chromosome-out (LOCO) GRM computed from genotypes."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import daskgen as dg
from daskgen.stats.chi2_mixtures import compute_mixture_log_p
from reference import make_dataset, make_phenotypes

N, RNG = 160, np.random.default_rng(0)
PARENTS = RNG.random((1200, N // 4, 2, 2)) < RNG.uniform(0.05, 0.5, (1200, 1, 1, 1))
CALLS = np.where(
    RNG.random((1200, N, 2)) < 0.5, *np.moveaxis(PARENTS[:, np.arange(N) // 4], -1, 0)
).astype(np.int8)
DS, G, TABLE = make_dataset(CALLS, contigs=("1", "2", "3")), CALLS.sum(axis=2), make_phenotypes(N)
STANDARDIZED = (G - G.mean(axis=1, keepdims=True)) / np.sqrt(
    G.mean(axis=1, keepdims=True) * (1 - G.mean(axis=1, keepdims=True) / 2)
)
Y = pd.Series(RNG.normal(size=1200) @ STANDARDIZED / 30 + RNG.normal(size=N), TABLE.index, name="y")


def test_set_test_loco_matches_dense_inverse():
    rows = {"second": np.r_[500:510], "first": np.r_[3:9], "both": np.r_[20:24, 900:904]}
    sets = {name: [f"v{row}" for row in set_rows] for name, set_rows in rows.items()}
    options = {"family": "linear", "grm": DS}
    tau = dg.gwas(DS.isel(variants=[0]), Y, TABLE.age, **options).trait_tau.item()
    result = dg.set_test(DS, Y, sets, TABLE.age, maf_weights=(1, 1), collapse_mac=0, **options)
    assert tau > 0.2 and result.attrs["leave_one_out"]
    design = np.c_[np.ones(N), TABLE.age]
    for i, (set_rows, excluded_contig) in enumerate(zip(rows.values(), (1, 0, None), strict=True)):
        z = STANDARDIZED[(np.arange(1200) // 400 != excluded_contig) & (G.mean(axis=1) >= 0.02)]
        inverse = np.linalg.inv(np.eye(N) + tau * z.T @ z / len(z))
        solved = inverse @ design
        p = inverse - solved @ np.linalg.solve(design.T @ solved, solved.T)
        g = np.where(G[set_rows].mean(axis=1, keepdims=True) > 1, 2 - G[set_rows], G[set_rows])
        scores, covariance = g @ p @ Y.values, g @ p @ g.T * (Y @ p @ Y) / (N - 2)
        burden = stats.chi2.sf(scores.sum() ** 2 / covariance.sum(), 1)
        skat = np.exp(compute_mixture_log_p(np.linalg.eigvalsh(covariance), scores @ scores)[0])
        assert 10 ** -result.set_burden_neg_log10_p[i].item() == pytest.approx(burden, 1e-3)
        assert 10 ** -result.set_skat_neg_log10_p[i].item() == pytest.approx(skat, 1e-3)


@pytest.mark.parametrize("method", ["dense", "implicit"])
@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_set_test_single_variant_matches_gwas(family, method):
    """The GRM's samples are in another order, and one sample has no trait."""
    tested, trait = DS.isel(variants=slice(0, None, 20)), (Y if family == "linear" else Y > 0)[1:]
    options = {"family": family, "grm": DS.isel(samples=slice(None, None, -1)), "seed": 3}
    single = dg.gwas(tested, trait, TABLE.age, mixed_method=method, **options).squeeze()
    result = dg.set_test(tested, trait, 1, TABLE.age, test="burden", mixed_method=method, **options)
    assert result.attrs["mixed_method"] == method
    if family == "linear":
        np.testing.assert_allclose(abs(result.set_beta), abs(single.variant_beta), rtol=1e-3)
    else:
        np.testing.assert_allclose(result.set_neg_log10_p, single.variant_neg_log10_p, rtol=1e-3)


def test_set_test_loco_single_autosome_raises():
    with pytest.raises(dg.DaskgenError, match="only one autosome"):
        dg.set_test(DS, Y, 50, family="linear", grm=DS.isel(variants=slice(400)))


def test_set_test_command_mixed_matches_api(ingest_calls, run_command, tmp_path):
    ds = ingest_calls(CALLS, contigs=("1", "2", "3"))
    Y.to_csv(tmp_path / "y.tsv", sep="\t", index_label="IID")
    run_command(
        *("set-test", tmp_path / "cohort.vcz", "--pheno", tmp_path / "y.tsv", "--trait", "y"),
        *("--family", "linear", "--sets", 100, "--region", 2, "--mixed", "-o", tmp_path / "out"),
    )
    expected = dg.set_test(dg.select(ds, region="2"), Y, 100, family="linear", grm=ds)
    written = pd.read_table(tmp_path / "out.y.sets.tsv")
    np.testing.assert_allclose(written.neg_log_10_p_value, expected.set_neg_log10_p, rtol=1e-4)
