import numpy as np
import pandas as pd
import pytest
from scipy import integrate, linalg, stats

import daskgen as dg
from daskgen.stats.instrumental_variables import InstrumentEffects, compute_conditional_neg_log10_p
from daskgen.stats.reml.fit import fit_spectral
from daskgen.variance.mendelian_randomization import mendelian_randomisation

N = 300


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Genotypes, three instruments, and a confounded exposure with an effect of 0.5."""
    store = tmp_path_factory.mktemp("randomisation") / "a.vcz"
    dg.simulate.cohort(N, 600, missing_rate=0).to_store(store)
    ds, rng = dg.open_store(store), np.random.default_rng(0)
    counts = ds.call_genotype.values.sum(axis=2).T
    rows = np.sort(np.argsort(-counts.var(axis=0))[:30:10])
    table = pd.DataFrame(counts[:, rows], ds.sample_id.values, ds.variant_id.values[rows])
    names, confounder = table.columns.tolist(), rng.normal(size=N)
    table["x"] = counts[:, rows] @ [0.8, -0.6, 0.5] + confounder + rng.normal(size=N)
    table["y"] = 0.5 * table.x + 2 * confounder + rng.normal(size=N)
    return ds, table.assign(age=rng.normal(size=N)), names, store


def test_mr_ratio_matches_published_value():
    covariance = np.diag([0.789174, 0.326950]).reshape(1, 2, 1, 2) ** 2
    result = InstrumentEffects(np.array([[4.982087, 2.521490]]), covariance, 10**6)
    assert result.estimate_effect() == pytest.approx((1.975850, 0.404467), abs=1e-6)


def test_mr_unrelated_matches_liml_and_f_tests(study):
    ds, table, names, _ = study
    result = mendelian_randomisation(
        ds, table.y, table.x[::-1], names, table.age, grm=None, test="ar"
    )
    covariate_design, y = np.c_[np.ones(N), table.age], table[["y", "x"]].values
    reduced_residuals, full_residuals = (
        y - z @ np.linalg.lstsq(z, y)[0]
        for z in (covariate_design, np.c_[covariate_design, table[names]])
    )
    vector = linalg.eigh(
        reduced_residuals.T @ reduced_residuals, full_residuals.T @ full_residuals
    )[1][:, 0]
    assert result.effect.item() == pytest.approx(-vector[1] / vector[0], abs=1e-6)

    def compute_f_statistic(weights):
        return (
            (
                ((reduced_residuals @ weights) ** 2).sum() / ((full_residuals @ weights) ** 2).sum()
                - 1
            )
            * (N - 5)
            / 3
        )

    assert result.instrument_f.item() == pytest.approx(compute_f_statistic([0, 1]))
    p = stats.f.sf(compute_f_statistic([1, 0]), 3, N - 5)
    assert result.effect_neg_log10_p.item() == pytest.approx(-np.log10(p), rel=1e-4)
    for bound in (result.confidence_lower.item(), result.confidence_upper.item()):
        assert stats.f.sf(compute_f_statistic([1, -bound]), 3, N - 5) == pytest.approx(
            0.05, rel=1e-3
        )


def test_mr_mixed_model_matches_gls(study):
    ds, table, names, _ = study
    grm, rng = dg.grm(ds), np.random.default_rng(1)
    matrix = grm.stat_genomic_relationship.values.astype(float)
    genetic = np.linalg.cholesky(matrix + 1e-4 * np.eye(N)) @ rng.normal(size=(N, 2))
    traits = table[["y", "x"]] + 2 * genetic
    result = mendelian_randomisation(ds, traits.y, traits.x, names[0], grm=grm)
    sigma = dg.heritability(traits, grm, table[names[0]], correlations="joint").covariance.values
    omega = np.kron(sigma[..., 0], matrix) + np.kron(sigma[..., 1], np.eye(N))
    design = np.kron(np.eye(2), np.c_[np.ones(N), table[names[0]]])
    weighted = np.linalg.solve(omega, design)
    covariance = np.linalg.inv(design.T @ weighted)
    outcome_beta, exposure_beta = (covariance @ weighted.T @ traits.values.T.ravel())[1::2]
    gradient = np.array([0, 1 / exposure_beta, 0, -outcome_beta / exposure_beta**2])
    assert result.effect.item() == pytest.approx(outcome_beta / exposure_beta, rel=1e-4)
    assert result.effect_se.item() ** 2 == pytest.approx(gradient @ covariance @ gradient, rel=1e-4)
    assert result.beta_covariance.item() == pytest.approx(covariance[1, 3], rel=1e-4)


def test_mr_stochastic_matches_exact(study):
    ds, table, names, _ = study
    genetic = dg.simulate.trait(ds, n_causal=0, polygenic=0.9 * np.eye(2)).table.values
    traits = (table[["y", "x"]] + 1.5 * genetic).iloc[20:]
    reversed_ds = ds.isel(samples=slice(None, None, -1))
    exact, stochastic = (
        mendelian_randomisation(ds, traits.y, traits.x, names, table.age, grm=grm, method=method)
        for grm, method in ((ds, "exact"), (reversed_ds, "stochastic"))
    )
    assert (exact.method, stochastic.method) == ("exact", "stochastic")
    assert abs(stochastic.effect - exact.effect) < 0.05 * exact.effect_se
    for name in ("effect_se", "outcome_beta_se", "exposure_beta", "beta_covariance"):
        np.testing.assert_allclose(stochastic[name], exact[name], rtol=0.03)


def test_mr_grm_excludes_instrument_neighbors(study):
    ds, table, names, _ = study
    row = np.flatnonzero(ds.variant_id.values == names[0])
    neighbor_ds = ds.isel(variants=row).assign(variant_id=("variants", ["other"]))
    with pytest.raises(dg.DaskgenError, match="leaves none for a GRM"):
        mendelian_randomisation(ds, table.y, table.x, names[0], grm=neighbor_ds)


@pytest.mark.parametrize("k", [1, 4])
def test_mr_weak_instruments_confidence_set_covers_unlike_wald(k):
    rng, n, count = np.random.default_rng(0), 400, 300
    values = np.tile([2.5, 0.5, 0.5, 0.5], n // 4)
    z = rng.normal(size=(n, k)) * np.sqrt(values[:, None])
    confounder = rng.normal(size=(n, count)) * np.sqrt(values[:, None] + 1)
    x = confounder + 0.2 * rng.normal(size=(n, count))
    y = 0.5 * x + confounder + 0.2 * rng.normal(size=(n, count))
    fit = fit_spectral(values, np.c_[y, x], z, groups=np.arange(2 * count).reshape(2, -1).T)
    fits = zip(fit.coefficients, fit.coefficient_covariance, strict=True)
    result = [InstrumentEffects(*estimates, n - k) for estimates in fits]
    sets = [instruments.compute_confidence_set(0.95) for instruments in result]
    assert 0.92 < np.mean([((s[:, 0] < 0.5) & (s[:, 1] > 0.5)).any() for s in sets]) < 0.98
    assert np.mean([np.isinf(s).any() for s in sets]) > 0.9
    effects, errors = np.array([instruments.estimate_effect() for instruments in result[:20]]).T
    assert np.mean(abs(effects - 0.5) < 1.96 * errors) < 0.7


def test_mr_weak_or_inconsistent_instruments_warn(study, caplog):
    ds, table, names, _ = study
    weak = mendelian_randomisation(ds, table.y, table.x, table.age[:250], grm=None)
    assert "instruments are weak" in caplog.text and weak.confidence_lower[0] == -np.inf
    assert weak.n_samples == 250
    direct = (table.y + 5 * table[names[1]]).rename("y")
    result = mendelian_randomisation(ds, direct, table.x, names, grm=None, test="ar")
    assert result.sizes["intervals"] == 0 and "confidence set empty" in caplog.text


def test_mr_invalid_input_raises(study):
    ds, table, names, _ = study
    valid_options = {"outcome": table.y, "exposure": table.x, "instruments": names, "grm": None}
    for changes, message in [
        ({"instruments": ["absent"]}, "instrument 'absent', it must name exactly one"),
        ({"instruments": []}, "1 to 200 instruments"),
        ({"test": "wald"}, "test must be one of"),
        ({"instruments": [3]}, "as text"),
        ({"exposure": table.y}, "different names"),
        ({"exposure": table[["x", "age"]]}, "one exposure"),
        ({"exposure": (2 * table.y).rename("x")}, "a copy"),
        ({"grm": dg.grm(dg.select(ds, samples=slice(290)))}, "lacks 10 of the 300"),
        ({"grm": dg.select(ds, variants=names)}, "leaves none for a GRM"),
    ]:
        with pytest.raises(dg.DaskgenError, match=message):
            mendelian_randomisation(ds, **valid_options | changes)


def test_mr_command_excludes_instruments_from_grm(study, run_command, tmp_path):
    ds, table, names, store = study
    table.to_csv(tmp_path / "pheno.tsv", sep="\t", index_label="IID")
    common = ["mendelian-randomisation", store, "--pheno", tmp_path / "pheno.tsv", "--trait", "y"]
    common += ["--exposure", "x", "-o", tmp_path / "mr"]
    run_command(*common, "--instrument", names[0])
    contig, position = ds.variant_contig.values, ds.variant_position.values
    is_instrument = ds.variant_id.values == names[0]
    distant_ds = dg.select(
        ds,
        variants=(contig != contig[is_instrument])
        | (abs(position - position[is_instrument]) > 1e6),
    )
    expected = mendelian_randomisation(ds, table.y, table.x, names[0], grm=dg.grm(distant_ds))
    written = pd.read_table(tmp_path / "mr.effect.tsv").iloc[0]
    assert written.instrument_f == pytest.approx(expected.instrument_f.item(), rel=1e-5)
    assert written.confidence_set.startswith(f"[{expected.confidence_lower.item():.6g}, ")
    run_command(*common, "--score", ",".join(names), "--unrelated", "--test", "ar", "--overwrite")
    assert pd.read_table(tmp_path / "mr.instruments.tsv").instrument.tolist() == names
    assert "either --instrument" in run_command(*common, "--overwrite", fails=True)


def simulate_instrument_fits(effect, strength, count, k=20, n=500):
    """Fit `count` confounded trait pairs in sibships, with a non-Kronecker covariance."""
    rng, values = np.random.default_rng(0), np.tile([2.5, 0.5, 0.5, 0.5], n // 4)
    z = rng.normal(size=(n, k)) * values[:, None] ** np.linspace(-0.5, 1, k)
    confounder = rng.normal(size=(n, count)) * np.sqrt(values[:, None])
    x = strength * z.sum(axis=1, keepdims=True) + confounder + 0.5 * rng.normal(size=(n, count))
    y = effect * x + confounder + rng.normal(size=(n, count))
    fit = fit_spectral(values, np.c_[y, x], z, groups=np.arange(2 * count).reshape(2, -1).T)
    estimates = zip(fit.coefficients, fit.coefficient_covariance, strict=True)
    return [InstrumentEffects(*estimate, n - k) for estimate in estimates]


def test_mr_clr_with_20_instruments_has_wald_power():
    fits = simulate_instrument_fits(effect=0.22, strength=0.2, count=60)
    clr_count = sum(fit.compute_clr_neg_log10_p(0) > 1.301 for fit in fits)
    ar_count = sum(
        fit.compute_neg_log10_p(fit.compute_anderson_rubin(0), 20) > 1.301 for fit in fits
    )
    wald_count = sum(abs(np.divide(*fit.estimate_effect())) > 1.96 for fit in fits)
    assert clr_count >= wald_count - 3 and clr_count >= ar_count + 15


@pytest.mark.parametrize("strength", [0, 0.03, 0.2])
def test_mr_clr_is_calibrated_at_any_strength(strength):
    fits = simulate_instrument_fits(effect=0.5, strength=strength, count=500)
    assert 0.025 < np.mean([fit.compute_clr_neg_log10_p(0.5) > 1.301 for fit in fits]) < 0.075


@pytest.mark.parametrize("k", [2, 20, 200])
def test_mr_conditional_tail_has_chi_square_limits(k):
    for statistic in (0.5, 4, 300):
        for strength, df in (0, k), (1e9, 1):
            expected = -np.log10(stats.chi2.sf(statistic, df))
            actual = compute_conditional_neg_log10_p(statistic, strength, k)
            assert actual == pytest.approx(expected, rel=1e-4, abs=1e-9)


@pytest.mark.parametrize("is_weak", [False, True])
def test_mr_default_matches_moreira_test(study, is_weak):
    ds, table, names, _ = study
    noise = pd.DataFrame(np.random.default_rng(3).normal(size=(N, 3)), table.index, names)
    z = noise + 0.15 * table[names] if is_weak else table[names]
    result = mendelian_randomisation(ds, table.y, table.x, z, grm=None)
    y, z = (frame.values - frame.values.mean(axis=0) for frame in (table[["y", "x"]], z))
    explained = y.T @ z @ np.linalg.lstsq(z, y)[0]
    omega = (y.T @ y - explained) / (N - 4)
    minimum, maximum = linalg.eigvalsh(explained, omega)

    def compute_p(effect):
        weights = np.array([1, -effect])
        ar = weights @ explained @ weights / (weights @ omega @ weights)
        ratio = (N - 3.5) * np.log((N - 4 + ar) / (N - 4 + minimum))
        total = ratio + minimum + maximum - ar
        # The test accepts if chi2(1) / ratio + chi2(k - 1) / total < 1.
        return (
            1
            - integrate.quad(
                lambda q: stats.chi2.pdf(q, 2) * stats.chi2.cdf(ratio * (1 - q / total), 1),
                0,
                total,
            )[0]
        )

    assert result.test == "clr"
    assert 10 ** -result.effect_neg_log10_p.item() == pytest.approx(compute_p(0), rel=1e-3)
    lower, upper = result.confidence_lower.values, result.confidence_upper.values
    assert np.isinf(lower[0]) == np.isinf(upper[-1]) == is_weak
    for bound in filter(np.isfinite, np.r_[lower, upper]):
        assert compute_p(bound) == pytest.approx(0.05, rel=1e-4)
    for effect in np.linspace(-10, 10, 12):
        assert ((lower < effect) & (effect < upper)).any() == (compute_p(effect) > 0.05)
