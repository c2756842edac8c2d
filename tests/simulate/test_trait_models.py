import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import daskgen as dg
from daskgen import simulate
from daskgen.engine import genotype_matrix
from daskgen.plot import power_curves
from reference import compute_dosages, compute_reference_grm, make_dataset, make_sample_ids

N = 4000
CALLS = (np.random.default_rng(0).random((3, N, 2)) < [[[0.3]], [[0.1]], [[0.5]]]).astype(np.int8)
DS, X = make_dataset(CALLS), compute_dosages(CALLS)
AGE = pd.DataFrame({"age": np.random.default_rng(1).normal(50, 10, N)}, make_sample_ids(N))
DESIGN = np.c_[X[:, 0], AGE]
EFFECT_OPTIONS = {
    "effects": {"v0": 0.5},
    "covariates": AGE[::-1],
    "covariate_effects": {"age": -0.03},
}
FAMILY = pd.DataFrame(
    {
        "id": list("abcde"),
        "father": [None, None, "a", "a", "c"],
        "mother": [None, None, "b", "b", "d"],
    }
)
TWICE_KINSHIP = (
    np.array([[4, 0, 2, 2, 2], [0, 4, 2, 2, 2], [2, 2, 4, 2, 3], [2, 2, 2, 4, 3], [2, 2, 3, 3, 5]])
    / 4
)
LOG, LINKS = sm.families.links.Log(), sm.families.links


def assert_effects_recovered(effects, errors):
    assert (np.abs(effects - [0.5, -0.03]) < 3.5 * errors).all()
    assert errors[0] < 0.1


@pytest.mark.filterwarnings("ignore:.*link function")
@pytest.mark.parametrize(
    ("options", "model", "scale"),
    [
        ({"family": "linear", "dispersion": 2, "mean": 3}, sm.families.Gaussian(), 2),
        ({"link": "probit"}, sm.families.Binomial(LINKS.Probit()), 1),
        ({"link": "cloglog"}, sm.families.Binomial(LINKS.CLogLog()), 1),
        ({"link": "cauchy"}, sm.families.Binomial(LINKS.Cauchy()), 1),
        ({"family": "poisson", "mean": 3}, sm.families.Poisson(), 1),
        (
            {"family": "negative-binomial", "dispersion": 0.5},
            sm.families.NegativeBinomial(alpha=0.5),
            1,
        ),
        ({"family": "gamma", "dispersion": 0.3, "mean": 3}, sm.families.Gamma(LOG), 0.3),
        ({"family": "inverse-gaussian", "dispersion": 0.2}, sm.families.InverseGaussian(LOG), 0.2),
    ],
)
def test_trait_glm_effects_are_recovered(options, model, scale):
    values = simulate.trait(
        DS, **{"family": "logistic", "prevalence": 0.3} | options, **EFFECT_OPTIONS
    ).values
    fit = sm.GLM(values.to_numpy(), sm.add_constant(DESIGN - DESIGN.mean(axis=0)), model).fit()
    assert_effects_recovered(fit.params[1:], fit.bse[1:])
    assert fit.pearson_chi2 / N == pytest.approx(scale, rel=0.1)
    if "mean" in options:
        assert model.link.inverse(fit.params[0]) == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize(("link", "noise"), [("logit", "logit"), ("cloglog", stats.gumbel_l)])
def test_trait_ordinal_effects_are_recovered(link, noise):
    proportions = [0.6, 0.3, 0.1]
    values = simulate.trait(
        DS, family="ordinal", link=link, proportions=proportions, **EFFECT_OPTIONS
    ).values
    np.testing.assert_allclose(np.bincount(values) / N, proportions, atol=1e-3)
    model = OrderedModel(values.to_numpy(), DESIGN - DESIGN.mean(axis=0), distr=noise)
    fit = model.fit(method="newton", disp=False)
    assert_effects_recovered(fit.params[:2], fit.bse[:2])


def test_trait_cox_effects_are_recovered():
    simulated = simulate.trait(DS, family="cox", censoring=0.7, dispersion=0.5, **EFFECT_OPTIONS)
    assert simulated.events.event.mean() == pytest.approx(0.3, abs=1e-3)
    fit = sm.PHReg(simulated.values.to_numpy(), DESIGN, simulated.events.event.to_numpy()).fit()
    assert_effects_recovered(fit.params, fit.bse)
    times = simulate.trait(DS, family="cox", n_causal=0, censoring=0, dispersion=0.5, mean=9).values
    assert stats.kstest(times, stats.weibull_min(2, scale=9).cdf).pvalue > 0.01


def test_trait_bivariate_pedigree_has_kronecker_covariance():
    genetic, households = (
        np.array([[0.5, -0.2], [-0.2, 0.3]]),
        pd.Series([1, 1, 1, 2, 2], list("abcde")),
    )
    options = {"components": [(households[::-1], [0.1, 0.3])], "residual_correlation": 0.5}
    simulated = simulate.trait(
        dg.pedigree.read(FAMILY), polygenic=genetic, replicates=20_000, **options
    )
    assert list(simulated.table)[:3] == ["trait_1_r1", "trait_2_r1", "trait_1_r2"]
    expected = (
        np.kron(genetic, TWICE_KINSHIP / 1.05)
        + np.kron(np.diag([0.1, 0.3]), np.equal.outer(*[households.to_numpy()] * 2))
        + np.kron([[0.4, 0.2], [0.2, 0.4]], np.eye(5))
    )
    draws = simulated.table.to_numpy().T.reshape(-1, 10)
    np.testing.assert_allclose(np.cov(draws.T), expected, atol=0.035)
    with pytest.raises(dg.DaskgenError, match=r"\.table"):
        _ = simulated.values


def test_trait_polygenic_covariance_equals_grm_for_any_batch_size(calls, backend, monkeypatch):
    calls, options = calls[:70, :30], {"n_causal": 0, "polygenic": 0.9}
    grm = compute_reference_grm(calls)
    expected = 0.9 * grm / grm.diagonal().mean() + 0.1 * np.eye(30)
    user_grm = pd.DataFrame(grm, make_sample_ids(30), make_sample_ids(30))[::-1]
    for source in (None, user_grm):
        table = simulate.trait(make_dataset(calls), grm=source, replicates=4000, **options).table
        np.testing.assert_allclose(np.cov(table), expected, atol=0.1, rtol=0.05)
    unbatched = simulate.trait(make_dataset(calls), **options).values
    monkeypatch.setattr(genotype_matrix, "MAX_BATCH_ROWS", 32)
    np.testing.assert_allclose(
        simulate.trait(make_dataset(calls), **options).values, unbatched, atol=1e-6
    )


def test_trait_mixed_poisson_has_reported_variance():
    pedigree = dg.pedigree.read(FAMILY[:4])
    simulated = simulate.trait(
        pedigree, family="poisson", heritability=0.5, mean=5, replicates=20_000
    )
    variance = simulated.variances.item()
    assert variance == pytest.approx(np.log(1.2))
    mean = 5 * np.exp(variance / 2)
    expected = mean**2 * np.expm1(variance * TWICE_KINSHIP[:4, :4]) + mean * np.eye(4)
    np.testing.assert_allclose(np.cov(simulated.table), expected, atol=0.4)


def test_trait_correlated_liabilities_have_expected_correlation():
    options = {"n_causal": 0, "prevalence": 0.5, "residual_correlation": 0.6}
    table = simulate.trait(DS, family="logistic", **options).table
    assert table.corr().iloc[0, 1] == pytest.approx(2 / np.pi * np.arcsin(0.6), abs=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effects": {"v9": 1, "v0": 1}}, "'v9' matches 0 variants"),
        ({"effects": {"v0": np.nan}}, "finite numbers"),
        ({"effects": {"v0": 1}, "n_causal": 2}, "not both"),
        ({"effects": {"v0": 99}, "family": "poisson"}, "log scale"),
        ({"polygenic": 0.8, "n_causal": 1}, "sum to 1"),
        ({"polygenic": -0.1}, "semidefinite"),
        ({"polygenic": [[0.1, 0.5], [0.5, 0.1]]}, "semidefinite"),
        ({"polygenic": [0.1] * 3, "residual_correlation": np.eye(2)}, "2 and 3"),
        ({"grm": FAMILY}, "needs polygenic"),
        ({"components": [(pd.Series([1], ["s0"]), 0.1)]}, "no group for the samples 's1'"),
        ({"family": "gamma", "residual_correlation": 0.1}, "no residual"),
        ({"family": "ordinal", "proportions": [0.5, 0.2]}, "sum to 1"),
        ({"censoring": 0.1}, "for cox, not for linear"),
        ({"covariate_effects": {"age": 1}}, "no numeric column 'age'"),
        ({"replicates": 10**9}, "lower replicates"),
    ],
)
def test_trait_invalid_model_raises(options, message):
    with pytest.raises(dg.DaskgenError, match=message):
        simulate.trait(DS, **{"n_causal": 0} | options)


def test_trait_indefinite_or_incomplete_grm_raises():
    grm = pd.DataFrame([[1, 2], [2, 1]], ["s0", "s1"], ["s0", "s1"])
    with pytest.raises(dg.DaskgenError, match="not positive semidefinite"):
        simulate.trait(grm)
    with pytest.raises(dg.DaskgenError, match="lacks 3,998"):
        simulate.trait(DS, n_causal=0, polygenic=0.1, grm=grm)


def test_power_matches_noncentral_t_in_one_scan(monkeypatch):
    scans, gwas = [], dg.gwas
    target = "daskgen.association.gwas.gwas"
    monkeypatch.setattr(target, lambda *a, **k: scans.append(1) or gwas(*a, **k))
    ds = make_dataset(CALLS[:, :400])
    result = simulate.power(ds, ["v1", "v0"], 0.3, alpha=0.01, sample_sizes=[400, 200])
    noncentrality = np.sqrt(X[:400, [1, 0]].var(axis=0)[:, None, None] * [200, 400]) * [[0], [0.3]]
    critical_value = stats.t.isf(0.005, 398)
    expected = stats.nct.sf(critical_value, 398, noncentrality) + stats.nct.sf(
        critical_value, 398, -noncentrality
    )
    assert (
        abs(result.power - expected) < 3 * np.sqrt(expected * (1 - expected) / 200) + 0.02
    ).all()
    assert len(scans) == 1
    interval = stats.binomtest(round(200 * result.power.values[0, 1, 1]), 200).proportion_ci(
        method="wilson"
    )
    np.testing.assert_allclose(
        [result.power_low[0, 1, 1], result.power_high[0, 1, 1]], interval, 1e-5
    )
    ax = power_curves.power(result.sel(sample_sizes=400), ax=Figure().subplots())
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), result.power[1, :, 1])


@pytest.mark.parametrize("family", ["logistic", "negative-binomial", "ordinal", "cox"])
def test_power_nonlinear_families_detect_large_effect(family):
    options = {"family": family, "alpha": 1e-3, "replicates": 8, "prevalence": 0.4}
    result = simulate.power(make_dataset(CALLS[:, :300]), "v0", 1.5, covariates=AGE, **options)
    assert result.power.values.ravel().tolist() == [0, 1]


def test_power_related_samples_corrects_or_warns(caplog):
    ds = make_dataset(np.repeat(CALLS[:, :20], 6, axis=1))  # twenty lines of six clones
    grm = pd.DataFrame(
        np.kron(np.eye(20), np.ones((6, 6))), make_sample_ids(120), make_sample_ids(120)
    )
    options = {"alpha": 0.05, "polygenic": 0.7, "grm": grm, "replicates": 60}
    assert simulate.power(ds, "v0", 0, **options).power.item() < 0.15
    assert "inflated" not in caplog.text
    assert simulate.power(ds, "v0", 0, family="gamma", **options).power.item() > 0.15
    assert "inflated" in caplog.text


def test_power_polygenic_background_excludes_tested_variant(calls):
    linked = np.concatenate([CALLS[:1, :301].repeat(100, axis=0), calls[:100]])
    options = {"family": "gamma", "alpha": 0.05, "polygenic": 0.3, "replicates": 40}
    assert simulate.power(make_dataset(linked, ("1", "2")), "v0", 0, **options).power.item() < 0.25
    with pytest.raises(dg.DaskgenError, match="All variants are within 1 Mb"):
        simulate.power(make_dataset(linked), "v0", 0, **options)


@pytest.mark.parametrize("ids", [[".", ".", "."], ["rs1", "rs1", "."]])
def test_trait_missing_or_shared_ids_names_causal_variants_by_position(ids):
    ds = DS.assign(variant_id=("variants", ids))
    positions, alleles = DS.variant_position.values, DS.variant_allele.values
    keys = [f"1:{positions[row]}:{':'.join(alleles[row])}" for row in (2, 0)]
    causal = simulate.trait(ds, effects=dict.fromkeys(keys, 0.1)).causal
    assert causal.index.tolist() == [2, 0] and causal.variant_id.tolist() == keys
    drawn = simulate.trait(ds, n_causal=1).causal
    selected = dg.select(ds, variants=drawn.variant_id.tolist())
    assert selected.variant_position.values.tolist() == positions[drawn.index].tolist()


def test_trait_effects_apply_to_dosages():
    ds = DS.assign(call_DS=(("variants", "samples"), np.float32(0.5 + X.T / 2)))
    simulated = simulate.trait(ds, effects={"v0": 1}, dispersion=0.01)
    assert dg.gwas(ds, simulated.values, family="linear").variant_beta[0] == pytest.approx(
        1, abs=0.02
    )


def test_trait_accepts_gwas_covariate_inputs():
    scores = (("samples", "components"), X[:, 1:2])
    pcs = xr.Dataset({"sample_pca_projection": scores, "sample_id": DS.sample_id})
    options = {"n_causal": 0, "covariate_effects": {"age": 1, "PC1": 2}, "dispersion": 1e-9}
    values = simulate.trait(DS, covariates=[AGE[::-1], pcs], **options).values
    assert np.ptp(values - AGE.age - 2 * X[:, 1]) < 1e-3
    assert simulate.power(DS, "v0", 1, covariates=pcs, replicates=2).power.max() == 1
    with pytest.raises(dg.DaskgenError, match="'age' is infinite"):
        simulate.trait(DS, n_causal=0, covariates=AGE * np.inf)


def test_simulate_commands_match_api(ingest_calls, run_command, tmp_path):
    ds, store, out = ingest_calls(CALLS[:, :200]), tmp_path / "cohort.vcz", ("-o", tmp_path / "a")
    run_command(
        "simulate-trait", store, "--family", "cox", "--effect", "v2=0.4", "--polygenic", 0.2, *out
    )
    simulated = simulate.trait(ds, family="cox", effects={"v2": 0.4}, polygenic=0.2)
    table = dg.read_table(tmp_path / "a.pheno.tsv")
    np.testing.assert_allclose(table.astype(float), simulated.table.join(simulated.events), 1e-5)
    assert pd.read_table(tmp_path / "a.causal.tsv").effect.tolist() == [0.4]

    FAMILY.to_csv(tmp_path / "family.csv", index=False)
    run_command(
        "simulate-trait",
        "--pedigree",
        tmp_path / "family.csv",
        "--polygenic",
        ".5,.1;.1,.3",
        *out,
        "--overwrite",
    )
    simulated = simulate.trait(dg.pedigree.read(FAMILY), polygenic=[[0.5, 0.1], [0.1, 0.3]])
    np.testing.assert_allclose(dg.read_table(tmp_path / "a.pheno.tsv"), simulated.table, 1e-5)
    assert "Give a STORE" in run_command("simulate-trait", *out, "--overwrite", fails=True)

    options = "--effects", "0.5,1", "--sample-sizes", "100,200", "--replicates", 20
    run_command("power", store, "--variant", "v0", *options, *out)
    result = simulate.power(ds, "v0", [0.5, 1], sample_sizes=[100, 200], replicates=20)
    np.testing.assert_allclose(
        pd.read_table(tmp_path / "a.power.tsv").power, np.ravel(result.power)
    )
    assert (tmp_path / "a.power.png").read_bytes().startswith(b"\x89PNG")
