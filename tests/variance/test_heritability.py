import logging
import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import linalg, optimize, sparse

import daskgen as dg
from daskgen.kinship import eigendecomposition
from daskgen.stats.reml import optimize as variance_search
from daskgen.variance import dispatch, exact_reml
from daskgen.variance.heritability import heritability

N = 240
IDS = pd.Index([f"s{i}" for i in range(N)], name="IID")
RNG = np.random.default_rng(1)
ROOT = RNG.normal(size=(N, 100)) / 10
GRM = pd.DataFrame(ROOT @ ROOT.T, IDS, IDS)
SIBLING_GRM = pd.DataFrame(np.kron(np.eye(N // 4), np.eye(4) + 1) / 2, IDS, IDS)
MIXING = np.array([[1, 0.6, 0], [0, 0.8, 0], [0, 0, 1]])
TRAITS = pd.DataFrame(
    ROOT @ RNG.normal(size=(100, 3)) @ MIXING + RNG.normal(size=(N, 3)), IDS, list("abc")
)
COVARIATES = pd.DataFrame({"age": RNG.normal(size=N), "site": RNG.choice(list("xyz"), N)}, IDS)


def build_sibling_pairs(n_families):
    full = sparse.tril(sparse.kron(sparse.eye(n_families), (np.eye(4) + 1) / 4)).tocoo()
    columns = {"stat_kinship": full.data, "pair_sample_0": full.row, "pair_sample_1": full.col}
    ids = [f"s{i}" for i in range(4 * n_families)]
    return xr.Dataset(
        {k: ("pairs", v) for k, v in columns.items()}, {"sample_id": ("samples", ids)}
    )


def test_heritability_matches_published_gemma_mice(mice):
    np.testing.assert_allclose(mice.grm.iloc[0, :3], [0.3350590, -0.0227226, 0.0103535], atol=1e-7)
    single = heritability(mice.traits.CD8, mice.grm)
    assert single.heritability.item() == pytest.approx(0.608801, abs=2e-6)
    assert single.heritability_se.item() == pytest.approx(0.032774, abs=2e-6)
    assert single.n_samples.item() == 1410
    combined = heritability(mice.traits, mice.grm, correlations="joint")
    lower = [0, 1, 1], [0, 0, 1]
    estimates = [[1.39398, -0.226714, 2.08168], [0.348882, 0.0490525, 0.414433]]
    errors = [[0.156661, 0.136319, 0.235858], [0.0206226, 0.0166233, 0.0266869]]
    np.testing.assert_allclose(combined.covariance.values[lower].T, estimates, rtol=1e-4)
    np.testing.assert_allclose(combined.covariance_se.values[lower].T, errors, rtol=1e-4)


def test_heritability_bivariate_matches_gemma(mice, gemma, tmp_path):
    traits = mice.traits.dropna().iloc[::3]
    grm, covariate = mice.grm.loc[traits.index, traits.index], np.arange(len(traits)) % 5.0
    grm = grm.sub(grm.mean(), axis=0) - (grm.mean() - grm.mean().mean())  # as GEMMA centres it
    np.savetxt(tmp_path / "k", grm, "%.9g")
    np.savetxt(tmp_path / "p", traits)
    np.savetxt(tmp_path / "c", np.c_[np.ones(len(traits)), covariate])
    (tmp_path / "g").write_text("v,A,G," + ",".join(str(i % 3) for i in range(len(traits))) + "\n")
    files = [word for name in "gpkc" for word in (f"-{name}", tmp_path / name)]
    gemma(*files, "-n", 1, 2, "-lmm", 3, "-outdir", tmp_path, "-o", "out")
    text = (tmp_path / "out.log.txt").read_text()

    def parse_log_values(title, occurrence=0):
        block = re.findall(rf"## {re.escape(title)}[^\n]*\n([^#]*)", text)[occurrence]
        return np.array(block.split(), float)[[0, -2, -1]]

    covariates = pd.Series(covariate, traits.index)
    for occurrence, kind in enumerate(["REMLE", "MLE"]):
        actual = heritability(traits, grm, covariates, correlations="joint", reml=kind == "REMLE")
        for i, name in enumerate(["Vg", "Ve"]):
            lower = [0, 1, 1], [0, 0, 1], i
            expected = (
                parse_log_values(f"{kind} estimate for {name}"),
                parse_log_values(f"se({name})", occurrence),
            )
            np.testing.assert_allclose(actual.covariance.values[lower], expected[0], atol=2e-4)
            np.testing.assert_allclose(actual.covariance_se.values[lower], expected[1], rtol=1e-3)


def test_heritability_is_invariant_to_order_units_and_grm_scale(monkeypatch):
    expected = heritability(TRAITS, GRM, COVARIATES, correlations="pairs")
    monkeypatch.setattr(eigendecomposition, "MAX_FLOAT64_ORDER", 10)
    monkeypatch.setattr(exact_reml, "_MAX_BATCH", 2)
    traits = TRAITS.sample(frac=1, random_state=0) * [1e-6, 1, 1e6] + [0, 1e6, 0]
    actual = heritability(traits, 7 * GRM + 0.5, COVARIATES[::-1], correlations="pairs")
    for name in ("heritability", "genetic_correlation", "residual_correlation"):
        for key in (name, f"{name}_se"):
            np.testing.assert_allclose(actual[key], expected[key], atol=2e-5)
    assert expected.genetic_correlation.sel(traits_0="a", traits_1="b") > 0.3


@pytest.mark.parametrize("max_carried", [0, 200])
def test_heritability_missing_values_reuse_decomposition(max_carried, caplog, monkeypatch):
    monkeypatch.setattr(exact_reml, "MAX_ROTATED_COLUMNS", max_carried)
    traits = TRAITS.mask(np.random.default_rng(0).random((N, 3)) < 0.05)
    caplog.set_level(logging.INFO)
    actual = heritability(traits, GRM, COVARIATES, correlations="pairs")
    assert caplog.text.count("Decomposing the GRM of 240 samples.") == 1
    single = heritability(traits.b, GRM, COVARIATES)
    xr.testing.assert_allclose(actual.sel(traits=["b"])[list(single)], single, atol=1e-5)
    joint = heritability(traits[["a", "c"]], GRM, COVARIATES, correlations="joint")
    for name in ("genetic_correlation", "genetic_correlation_se", "pair_n_samples"):
        assert actual[name][0, 2].item() == pytest.approx(joint[name][0, 1].item(), abs=1e-5)


def test_heritability_pairs_handle_low_overlap_and_absent_category(caplog):
    site = COVARIATES.site
    traits = TRAITS.where(pd.DataFrame({"a": site != "x", "b": site != "y", "c": site == "x"}))
    covariates = COVARIATES.assign(site=site.mask((site == "x") & (COVARIATES.age > 0), "w"))
    actual = heritability(traits, GRM, covariates, correlations="pairs")
    assert "Too few samples have both traits, so there is no estimate: 'a with c'" in caplog.text
    joint = heritability(traits[["a", "b"]].dropna(), GRM, COVARIATES.age, correlations="joint")
    np.testing.assert_allclose(actual.covariance[0, 1], joint.covariance[0, 1], atol=1e-5)
    assert np.isnan(actual.genetic_correlation[0, 2])


def test_heritability_accepts_sparse_kinship_and_multiple_grms():
    shared = np.random.default_rng(0).normal(size=N // 4).repeat(4)
    trait = TRAITS.a + 0.6 * shared
    xr.testing.assert_allclose(
        heritability(trait, build_sibling_pairs(N // 4)), heritability(trait, SIBLING_GRM)
    )
    combined = heritability(
        trait, {"snps": GRM, "family": build_sibling_pairs(N // 4 + 9)}
    ).squeeze()
    assert combined.components.values.tolist() == ["snps", "family", "residual"]
    assert combined.heritability.item() == pytest.approx(combined.variance_share.values[:2].sum())
    # Combining the matrices at their estimated ratio gives the same maximum.
    merged = heritability(
        trait, combined.variance[0].item() * GRM + combined.variance[1].item() * SIBLING_GRM
    )
    for name in ("heritability", "log_likelihood"):
        assert merged[name].item() == pytest.approx(combined[name].item(), abs=1e-4)


def test_heritability_interval_and_test_are_calibrated():
    rng, n, count = np.random.default_rng(0), 2000, 300
    ids, pedigree = [f"s{i}" for i in range(n)], build_sibling_pairs(n // 4)
    genetic = rng.normal(size=(n // 4, count)).repeat(4, axis=0) + rng.normal(size=(n, count))
    noise = pd.DataFrame(rng.normal(size=(n, count)), ids).add_prefix("t")
    actual = heritability(noise + genetic / np.sqrt(2), pedigree)
    assert 0.92 < (abs(actual.heritability - 0.5) < 1.96 * actual.heritability_se).mean() < 0.98
    is_covered = (actual.heritability_lower < 0.5) & (actual.heritability_upper > 0.5)
    assert 0.92 < is_covered.mean() < 0.98
    assert 0.02 < (heritability(noise, pedigree).heritability_neg_log10_p > 1.301).mean() < 0.08


def test_heritability_joint_and_stochastic_report_profile_interval(ingest_calls, calls):
    bounds = ["heritability_lower", "heritability_upper"]
    single, joint = (heritability(TRAITS, GRM, correlations=kind) for kind in ("none", "joint"))
    xr.testing.assert_allclose(joint[bounds], single[bounds])

    ds = ingest_calls(calls)
    values = ds.call_genotype.values.clip(0).sum(axis=2).T
    trait = values @ RNG.normal(size=values.shape[1])
    trait = pd.Series(trait / trait.std() + RNG.normal(size=len(trait)), ds.sample_id.values)
    for grm in (ds, [dg.select(ds, variants=slice(i, None, 2)) for i in (0, 1)]):
        exact, stochastic = (heritability(trait, grm, method=m) for m in ("exact", "stochastic"))
        assert 0 < exact.heritability_lower < exact.heritability < exact.heritability_upper < 1
        difference = abs(stochastic[bounds] - exact[bounds]).to_dataarray().max()
        assert difference < 4 * stochastic.heritability_monte_carlo_se + 0.005


def test_heritability_multi_grm_interval_approximates_profile():
    trait = TRAITS.a + 0.6 * np.random.default_rng(0).normal(size=N // 4).repeat(4)
    actual = heritability(trait, [GRM, SIBLING_GRM]).squeeze()
    contrasts = linalg.null_space(np.ones((1, N)))
    y, parts = (
        contrasts.T @ trait.values,
        [contrasts.T @ k.values @ contrasts for k in (GRM, SIBLING_GRM)],
    )
    parts = [part * N / part.trace() for part in parts]

    def compute_deviance(split, h2):
        v = h2 * (split * parts[0] + (1 - split) * parts[1]) + (1 - h2) * np.eye(N - 1)
        return (N - 1) * np.log(y @ np.linalg.solve(v, y)) + np.linalg.slogdet(v)[1]

    best, *bounds = (
        optimize.minimize_scalar(compute_deviance, bounds=(0, 1), args=(actual[name].item(),)).fun
        for name in ("heritability", "heritability_lower", "heritability_upper")
    )
    np.testing.assert_allclose(np.sqrt(np.array(bounds) - best), 1.96, atol=0.1)


def test_heritability_binary_trait_reports_scale(caplog):
    traits = TRAITS[["a"]].assign(ill=np.where(TRAITS.b > TRAITS.b.median(), "case", "control"))
    observed = heritability(traits, GRM)
    assert observed.heritability_scale.values.tolist() == ["observed"] * 2
    assert "'ill' is on the observed (0/1) scale" in caplog.text and "prevalence" in caplog.text
    actual = heritability(traits, GRM, prevalence=0.01, pcgc=False)
    assert actual.heritability_scale.values.tolist() == ["observed", "liability"]
    factors = [1, (0.0099 / 0.0266521) ** 2 / 0.25]  # the normal density at its top 1%
    for name in ("heritability", "heritability_se"):
        np.testing.assert_allclose(actual[name], observed[name] * factors, rtol=1e-5)
        np.testing.assert_allclose(actual[f"observed_{name}"], observed[name])


def test_heritability_boundary_and_nonconvergence_are_reported(caplog, monkeypatch):
    flat = pd.Series(np.tile([1.0, -1, 2, -2], N // 4), IDS, name="flat")
    actual = heritability(TRAITS[["a"]].assign(flat=flat), SIBLING_GRM).sel(traits="flat")
    assert (actual.heritability, actual.heritability_neg_log10_p, actual.status) == (0, 0, 1)
    assert re.search(r"at a boundary.*'flat \(genetic\)'", caplog.text)
    monkeypatch.setattr(variance_search, "_MAX_SCORING_ITERATIONS", 1)
    actual = heritability(TRAITS[["a", "b"]], GRM, correlations="pairs")
    assert actual.heritability.isnull().all() and (actual.pair_status == 2).all()
    assert re.search("did not converge.*'a with b'", caplog.text)


@pytest.mark.parametrize("correlations", ["pairs", "joint"])
def test_heritability_zero_gives_missing_genetic_correlation(correlations):
    noise = pd.DataFrame(np.random.default_rng(2).normal(size=(N, 10)), IDS).add_prefix("t")
    null_trait = noise.loc[:, heritability(noise, GRM).heritability.values == 0].iloc[:, 0]
    actual = heritability(TRAITS[["a", "b"]].assign(z=null_trait), GRM, correlations=correlations)
    for name in ("genetic_correlation", "genetic_correlation_se"):
        assert actual[name][2].isnull().all() and actual[name][:, 2].isnull().all()
        assert actual[name][:2, :2].notnull().all()
    assert actual.residual_correlation.notnull().all()


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"grm": GRM - 0.3 * np.eye(N)}, "not positive semidefinite"),
        ({"grm": [SIBLING_GRM, GRM - 0.3 * np.eye(N)]}, "'genetic2' is not positive semidefinite"),
        ({"grm": GRM * 0 + np.eye(N)}, "'genetic', 'residual' are not identifiable"),
        ({"grm": GRM * 0 + 1}, "GRM is constant.*not identifiable"),
        (
            {"grm": [GRM, 2 * GRM], "traits": TRAITS.a},
            "'genetic1', 'genetic2' are not identifiable",
        ),
        ({"grm": []}, "1 to 50 matrices"),
        ({"traits": TRAITS.rename(index="x{}".format)}, "0 of 240.*IDs are compared as text"),
        ({"traits": TRAITS.a, "correlations": "pairs"}, "takes 2 to 1,000 traits"),
        ({"traits": TRAITS.assign(d=TRAITS.a * 2), "correlations": "pairs"}, "'a', 'd'.*a copy"),
        ({"prevalence": 0.1}, "one binary trait; got 0"),
        ({"prevalence": {"a": 0.1}}, "'a', which is not among"),
        ({"traits": TRAITS.a > 0, "prevalence": 10}, "prevalence must be a number between"),
        ({"method": "stochastic"}, "takes one set of genotypes"),
        ({"algorithm": "newton"}, "algorithm must be one of"),
    ],
)
def test_heritability_invalid_input_raises(changes, message):
    with pytest.raises(dg.DaskgenError, match=message):
        heritability(**{"traits": TRAITS, "grm": GRM} | changes)


def test_heritability_methods_and_command_inputs_agree(run_command, tmp_path, monkeypatch):
    store, pheno = tmp_path / "a.vcz", tmp_path / "pheno.tsv"
    dg.simulate.cohort(N, 400).to_store(store)
    ds = dg.open_store(store)
    grm, rng = dg.grm(ds), np.random.default_rng(0)
    values, vectors = np.linalg.eigh(grm.stat_genomic_relationship.values)
    genetic = vectors * np.sqrt(values.clip(0)) @ rng.normal(size=(N, 2)) @ MIXING[:2, :2]
    table = pd.DataFrame(genetic + rng.normal(size=(N, 2)), ds.sample_id.values, ["a", "=b"])
    exact = heritability(table, ds, correlations="pairs")
    xr.testing.assert_allclose(exact, heritability(table, grm, correlations="pairs"))
    monkeypatch.setattr(dispatch, "MAX_EXACT_SAMPLES", 100)
    stochastic = heritability(table, store, correlations="pairs")
    assert (exact.method, stochastic.method) == ("exact", "stochastic")
    for name in ("heritability", "genetic_correlation"):
        assert (
            abs(stochastic[name] - exact[name]) <= 4 * stochastic[f"{name}_monte_carlo_se"]
        ).all()

    table.assign(ill=1 + (table.a > 0)).to_csv(pheno, sep="\t", index_label="IID")
    run_command("grm", store, "-o", tmp_path / "k")
    common = ["heritability", "--pheno", pheno, "--trait", "a,=b,ill", "-o", tmp_path / "h"]
    for source in ([store, "--method", "exact"], ["--grm", tmp_path / "k"]):
        run_command(
            *common, *source, "--correlations", "pairs", "--prevalence", "ILL=0.2", "--overwrite"
        )
        written = pd.read_table(tmp_path / "h.heritability.tsv")
        np.testing.assert_allclose(written.heritability[:2], exact.heritability, atol=1e-5)
        assert written.trait.tolist() == ["a", "'=b", "ill"]
        assert written.heritability_scale[2] == "liability" and written.status[0] == "converged"
        pairs = pd.read_table(tmp_path / "h.correlations.tsv")
        np.testing.assert_allclose(
            pairs.genetic_correlation[0], exact.genetic_correlation[0, 1], 1e-4
        )
    (tmp_path / "out").write_text("\n".join(table.index[:40]))
    run_command(*common, *source, "--remove", tmp_path / "out", "--overwrite")
    assert pd.read_table(tmp_path / "h.heritability.tsv").n_samples[0] == N - 40
    assert "either a STORE" in run_command(*common, "--overwrite", fails=True)
    assert "one fraction" in run_command(
        *common, *source, "--prevalence", "5%", "--overwrite", fails=True
    )
    assert "no variants to select" in run_command(
        *common, *source, "--region", "1", "--overwrite", fails=True
    )
