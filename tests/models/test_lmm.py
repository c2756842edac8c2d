"""The mixed-model scan and its options, compared with dense reference algebra."""

import logging

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import linalg, optimize, special, stats

import daskgen as dg
import reference
from daskgen.models.design import build_designs
from daskgen.models.lmm import dense, loco
from daskgen.models.lmm import exact as exact_lmm
from daskgen.models.lmm.exact import fit_with_user_grm

N, CONTIGS = 301, ("1", "2", "3")
IDS = np.array(reference.make_sample_ids(N), object)
NAMES = ("beta", "se", "neg_log10_p")


def label_matrix(matrix):
    return pd.DataFrame(matrix, IDS, IDS)


@pytest.fixture(scope="module")
def ds(calls):
    return reference.make_dataset(calls, CONTIGS)


@pytest.fixture(scope="module")
def kinship(calls):
    return reference.compute_reference_grm(calls)


@pytest.fixture(scope="module")
def families():
    sizes = [1] * 61 + [2] * 30 + [3] * 20 + [4] * 30
    order = np.random.default_rng(0).permutation(N)
    return linalg.block_diag(*((1 + np.eye(size)) / 2 for size in sizes))[order][:, order]


@pytest.fixture(scope="module")
def table(kinship, families):
    rng, table = np.random.default_rng(1), reference.make_phenotypes(N)
    genetic = np.linalg.cholesky(kinship + families) @ rng.normal(size=N)
    table["height"] += 6 * genetic + table.age / 5
    table["asthma"] = (rng.random(N) < special.expit(2 * genetic - 1)).astype(int)
    return table


def build_covariates(table, *extra):
    return np.column_stack([np.ones(len(table)), table.age, *extra])


def compute_projection(covariance, x):
    inverse = np.linalg.inv(covariance)
    return inverse - inverse @ x @ np.linalg.solve(x.T @ inverse @ x, x.T @ inverse)


def estimate_reml_tau(k, y, x):
    values, vectors = np.linalg.eigh(k)
    y, x = vectors.T @ y, vectors.T @ x

    def compute_deviance(log_tau):
        w = 1 / (1 + np.exp(log_tau) * values)
        information = x.T * w @ x
        r = y - x @ np.linalg.solve(information, x.T @ (w * y))
        df = len(y) - x.shape[1]
        return np.linalg.slogdet(information)[1] - np.log(w).sum() + df * np.log(w @ r**2)

    options = {"xatol": 1e-9}
    return np.exp(optimize.minimize_scalar(compute_deviance, bounds=(-12, 9), options=options).x)


def fit_gls(g, y, x, k, tau):
    root = np.linalg.inv(np.linalg.cholesky(np.eye(len(y)) + tau * k))
    basis = np.linalg.qr(root @ x)[0]
    g, y = (root @ v - basis @ (basis.T @ root @ v) for v in (g, np.asarray(y)))
    squares, df = (g**2).sum(axis=0), len(y) - x.shape[1] - 1
    beta = y @ g / squares
    se = np.sqrt(((y[:, None] - g * beta) ** 2).sum(axis=0) / df / squares)
    return beta, se, -np.log10(2 * stats.t.sf(abs(beta / se), df))


def fit_pql(k, y, x, tau, offset=0):
    predictor = np.zeros(len(y))
    for _ in range(12):
        mu = special.expit(predictor)
        weights = mu * (1 - mu)
        working, p = (
            predictor + (y - mu) / weights,
            compute_projection(np.diag(1 / weights) + tau * k, x),
        )
        predictor = working - p @ (working - offset) / weights
    return mu, p


def assert_matches_gls(hits, g, *model, tolerance=2e-4):
    tested = hits.variant_status.values[:, 0] == 0
    assert tested.mean() > 0.4
    for name, values in zip(NAMES, fit_gls(g[:, tested], *model), strict=True):
        actual = hits[f"variant_{name}"].values[tested, 0]
        np.testing.assert_allclose(actual, values, rtol=tolerance, atol=tolerance / 10)


def assert_same_statistics(first, second, tolerance=1e-4):
    for name in NAMES:
        actual, expected = first[f"variant_{name}"].values, second[f"variant_{name}"].values
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def matrix_to_pairs(matrix):
    rows, columns = np.nonzero(np.tril(matrix))
    pairs = {"pair_sample_0": rows, "pair_sample_1": columns}
    pairs["stat_kinship"] = matrix[rows, columns] / 2
    return xr.Dataset(
        {name: ("pairs", values) for name, values in pairs.items()}, {"sample_id": ("samples", IDS)}
    )


@pytest.mark.parametrize("model", ["additive", "recessive"])
def test_lmm_linear_matches_gls(ds, calls, kinship, table, backend, model):
    shuffled = label_matrix(kinship).sample(frac=1, random_state=0)
    hits = dg.gwas(ds, table.height, table.age, family="linear", grm=shuffled, model=model)
    x, y = build_covariates(table), table.height.values
    assert hits.trait_tau.item() == pytest.approx(estimate_reml_tau(kinship, y, x), rel=1e-5)
    assert_matches_gls(
        hits, reference.encode_calls(calls, model), y, x, kinship, hits.trait_tau.item()
    )


@pytest.mark.parametrize("family, trait", [("linear", "height"), ("logistic", "asthma")])
def test_lmm_float32_matches_float64(ds, kinship, table, monkeypatch, family, trait):
    grm = label_matrix(kinship.astype(np.float32))
    exact = dg.gwas(ds, table[trait], table.age, family=family, grm=grm)
    monkeypatch.setattr(dense, "_FLOAT32_MIN_SAMPLES", 100)
    assert_same_statistics(
        dg.gwas(ds, table[trait], table.age, family=family, grm=grm), exact, 1e-3
    )


def test_lmm_logistic_matches_pql_score_test(ds, calls, kinship, table, backend):
    offset = table.sex.rename("shift") / 2
    options = {
        "family": "logistic",
        "grm": label_matrix(kinship),
        "offset": offset,
        "refit_below": 0,
    }
    hits = dg.gwas(ds, table.asthma, table.age, **options).squeeze("traits")
    x, y = build_covariates(table), table.asthma.values
    mu, p = fit_pql(kinship, y, x, hits.trait_tau.item(), offset.values)
    assert (y - mu) @ kinship @ (y - mu) == pytest.approx(np.vdot(p, kinship), rel=1e-5)
    tested = hits.variant_status.values == 0
    g = reference.encode_calls(calls)[:, tested]
    scores, variances = (y - mu) @ g, (g * (p @ g)).sum(axis=0)
    np.testing.assert_allclose(hits.variant_beta[tested], scores / variances, 2e-4, 1e-5)
    tail_rows = np.flatnonzero((scores**2 > 4 * variances) & (variances > 2))
    assert len(tail_rows) > 3
    for row in tail_rows:
        adjusted = reference.residualize_genotypes(g[:, row], mu, x)
        rescaled = scores[row] * np.sqrt(adjusted**2 @ (mu * (1 - mu)) / variances[row])
        expected = -np.log10(reference.compute_saddlepoint_p(adjusted, mu, rescaled))
        assert hits.variant_neg_log10_p.values[tested][row] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("family, trait", [("linear", "height"), ("logistic", "asthma")])
def test_lmm_sparse_kinship_matches_dense(ds, families, table, backend, family, trait):
    assert np.count_nonzero(families) < exact_lmm._MAX_SPARSE_DENSITY * N**2
    arguments = ds, table[trait], table.age
    hits = dg.gwas(*arguments, family=family, grm=matrix_to_pairs(families))
    assert hits.trait_tau.item() > 0.1 and hits.attrs["mixed_method"] == "sparse"
    assert_same_statistics(hits, dg.gwas(*arguments, family=family, grm=label_matrix(families)))


@pytest.mark.parametrize("max_density", [0, 1])
def test_lmm_thresholded_family_is_projected_to_psd(ds, families, table, monkeypatch, max_density):
    monkeypatch.setattr(exact_lmm, "_MAX_SPARSE_DENSITY", max_density)
    thresholded = families.copy()
    trio = np.flatnonzero(families[(families > 0).sum(axis=1).tolist().index(3)])
    thresholded[np.ix_(trio, trio)] = [[1, 0.9, 0.9], [0.9, 1, 0], [0.9, 0, 1]]
    values, vectors = np.linalg.eigh(thresholded)
    projected = label_matrix(vectors * values.clip(0) @ vectors.T)
    scans = (
        dg.gwas(ds, table.height, family="linear", grm=k)
        for k in (matrix_to_pairs(thresholded), projected)
    )
    assert_same_statistics(*scans)


def test_lmm_loco_matches_reference(ds, calls, kinship, table):
    hits = dg.gwas(ds, table.height, table.age, family="linear", grm=ds)
    cases = dg.gwas(ds, table.asthma, table.age, family="logistic", grm=ds, refit_below=0)
    x, y, g = build_covariates(table), table.height.values, reference.encode_calls(calls)
    assert hits.trait_tau.item() == pytest.approx(estimate_reml_tau(kinship, y, x), rel=1e-4)
    for contig in range(3):
        in_contig = ds.variant_contig.values == contig
        loco_grm = reference.compute_reference_grm(calls[~in_contig])
        assert_matches_gls(
            hits.isel(variants=in_contig), g[:, in_contig], y, x, loco_grm, hits.trait_tau.item()
        )
        mu, p = fit_pql(loco_grm, table.asthma.values, x, cases.trait_tau.item())
        in_contig &= cases.variant_status.values[:, 0] == 0
        beta = (
            (table.asthma.values - mu)
            @ g[:, in_contig]
            / (g[:, in_contig] * (p @ g[:, in_contig])).sum(axis=0)
        )
        np.testing.assert_allclose(cases.variant_beta[in_contig, 0], beta, 2e-4, 1e-5)


def test_lmm_grm_genotypes_join_by_sample_and_contig(ds, table):
    full = dg.gwas(ds, table.height, family="linear", grm=ds)
    grm_genotypes = ds.isel(samples=np.random.default_rng(0).permutation(N))
    grm_genotypes["contig_id"] = ("contigs", ["chr1", "chr2", "NC_000003.12"])
    part = dg.gwas(dg.select(ds, region="3"), table.height, family="linear", grm=grm_genotypes)
    assert_same_statistics(part, full.isel(variants=slice(400, None)))


def test_loco_scaffolds_share_groups(calls):
    loco_groups = loco.LocoGenotypes.from_dataset(
        reference.make_dataset(calls, [f"s{i}" for i in range(150)]), "auto"
    ).loco_groups
    assert loco_groups.max() == loco.MAX_LOCO_GROUPS - 1
    assert (loco_groups.reshape(150, 4) == loco_groups[::4, None]).all()


def test_lmm_trait_is_independent_of_other_traits(ds, table, tmp_path):
    traits = table[["height"]].assign(
        subset=table.height[40:] ** 2, shifted=table.height + table.sex
    )
    joint_result = dg.gwas(ds, traits, table.age, family="linear", grm=ds, out=tmp_path / "a")
    for name in ("subset", "shifted"):
        single_result = dg.gwas(ds, traits[name], table.age, family="linear", grm=ds)
        assert_same_statistics(joint_result.sel(traits=[name]), single_result)
        assert joint_result.trait_tau.sel(traits=name).values == pytest.approx(
            single_result.trait_tau.item()
        )


@pytest.mark.parametrize("use_loco", [False, True])
def test_lmm_shared_decomposition_matches_separate_fits(ds, kinship, table, use_loco):
    noise = np.random.default_rng(0).normal(0, np.geomspace(1, 200, 16), (N, 16))
    traits = pd.DataFrame(noise, table.index).add(table.height, axis=0).add_prefix("y")
    options = {"family": "linear", "grm": ds if use_loco else label_matrix(kinship)}
    joint_result = dg.gwas(ds, traits, table.age, **options)
    subset_result = dg.gwas(ds, traits.iloc[:, 1::7], table.age, **options)
    assert_same_statistics(joint_result.isel(traits=slice(1, None, 7)), subset_result)


def test_lmm_large_cohort_selects_implicit_method(ds, table, monkeypatch):
    exact = dg.gwas(ds, table.height, family="linear", grm=ds)
    monkeypatch.setattr("daskgen.models.lmm.dispatch.MAX_DENSE_SAMPLES", N - 1)
    hits = dg.gwas(ds, table.height, family="linear", grm=ds)
    assert (exact.attrs["mixed_method"], hits.attrs["mixed_method"]) == ("dense", "implicit")
    assert abs(hits.trait_tau - exact.trait_tau) < 4 * hits.trait_tau_monte_carlo_se
    assert xr.corr(hits.variant_neg_log10_p, exact.variant_neg_log10_p) > 0.97


def test_lmm_condition_on_near_duplicate_matches_gls(calls, kinship, table, backend):
    calls = calls.copy()
    calls[0] = np.random.default_rng(0).integers(0, 2, (N, 2))
    calls[1], calls[1, 0, 0] = calls[0], 1 - calls[0, 0, 0]
    ds, g = reference.make_dataset(calls), reference.encode_calls(calls)
    options = {"family": "linear", "grm": label_matrix(kinship), "condition": "v0"}
    hits = dg.gwas(ds, table.height, table.age, **options)
    assert hits.variant_status.values[:2, 0].tolist() == [5, 0]
    assert_matches_gls(
        hits, g, table.height, build_covariates(table, g[:, 0]), kinship, hits.trait_tau.item()
    )


@pytest.mark.parametrize("is_sparse", [False, True])
def test_lmm_dosages_match_gls(calls, families, table, is_sparse):
    g = (reference.compute_dosages(calls) + np.random.default_rng(0).uniform(0, 2, (N, 600))) / 2
    ds = reference.make_dataset(calls.clip(-1)).assign(
        call_DS=(("variants", "samples"), g.T.astype(np.float32))
    )
    grm = matrix_to_pairs(families) if is_sparse else label_matrix(families)
    hits = dg.gwas(ds, table.height, table.age, family="linear", grm=grm)
    model = table.height, build_covariates(table), families, hits.trait_tau.item()
    assert_matches_gls(hits, reference.impute_means(g), *model)


def test_lmm_chrx_uses_full_grm_and_sex(calls, table):
    calls, male = calls.copy(), table.sex.values == 1
    calls[400:, :, 1] = np.where(male, -2, calls[400:, :, 1].clip(-1))
    ds = reference.make_dataset(calls, ("1", "2", "X")).assign_attrs(species="mouse")
    y = table.height + 5 * table.sex
    hits = dg.gwas(ds, y, table.age, family="linear", grm=ds).isel(variants=slice(400, None))
    assert hits.attrs["x_covariate"] == "male"
    k, x = reference.compute_reference_grm(calls[:400]), build_covariates(table, male)
    assert_matches_gls(
        hits, reference.encode_calls(calls[400:]), y, x, k, estimate_reml_tau(k, y.values, x)
    )


def test_lmm_wald_estimates_tau_per_variant(ds, calls, kinship, table):
    hits = dg.gwas(
        ds, table.height, table.age, family="linear", grm=label_matrix(kinship), wald=True
    )
    x, y, g = build_covariates(table), table.height.values, reference.encode_calls(calls)
    assert hits.trait_tau.item() == pytest.approx(estimate_reml_tau(kinship, y, x), rel=1e-4)
    for row in np.argsort(-hits.variant_neg_log10_p.values[:, 0])[:4]:
        tau = estimate_reml_tau(kinship, y, np.c_[x, g[:, row]])
        assert_matches_gls(
            hits.isel(variants=[row]), g[:, [row]], y, x, kinship, tau, tolerance=2e-5
        )


def test_lmm_tau_matches_heritability(ds, kinship, table):
    hits = dg.gwas(ds, table.height, table.age, family="linear", grm=label_matrix(kinship))
    genetic, residual = dg.heritability(table.height, label_matrix(kinship), table.age).variance[0]
    assert hits.trait_tau.item() == pytest.approx(float(genetic / residual), rel=1e-4)


def test_lmm_fit_projection_matches_reference(kinship, table):
    (design,) = build_designs(IDS, table.height, table.age, binary=False)
    (fit,) = fit_with_user_grm(design, IDS, label_matrix(kinship), binary=False)
    p = compute_projection(np.eye(N) + fit.tau * kinship, design.covariates)
    np.testing.assert_allclose(fit.project(np.eye(N)), p, atol=1e-10)
    assert fit.dispersion == pytest.approx(table.height @ p @ table.height / (N - 2))


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_lmm_zero_tau_warns_and_matches_fixed_effects_scan(ds, families, family, caplog):
    first = pd.Series(families.astype(bool).argmax(axis=1), IDS)
    discordant_trait = (first.groupby(first).cumcount() % 2).rename("unlike")
    with caplog.at_level(logging.INFO, "daskgen"):
        hits = dg.gwas(
            ds, discordant_trait, family=family, grm=label_matrix(families), refit_below=0.02
        )
    assert hits.trait_tau.item() == 0 and "at its boundary" in caplog.text
    assert_same_statistics(
        hits, dg.gwas(ds, discordant_trait, family=family, refit_below=0.02), 5e-4
    )


def test_lmm_identity_grm_gives_zero_tau(ds, table):
    assert dg.gwas(ds, table.height, family="linear", grm=matrix_to_pairs(np.eye(N))).trait_tau == 0


@pytest.mark.parametrize("noise", [0.03, 0.3, 3])
def test_lmm_tau_matches_reml_at_any_heritability(ds, kinship, table, noise):
    rng, (values, vectors) = np.random.default_rng(2), np.linalg.eigh(kinship)
    y = vectors @ (np.sqrt(values.clip(0) + noise**2) * rng.normal(size=N))
    hits = dg.gwas(ds, pd.Series(y, IDS), table.age, family="linear", grm=label_matrix(kinship))
    tau = estimate_reml_tau(kinship, y, build_covariates(table))
    assert 1 / (1 + hits.trait_tau.item()) == pytest.approx(1 / (1 + tau), rel=1e-4, abs=3e-5)


def test_lmm_noiseless_trait_warns_of_boundary(ds, calls, caplog):
    k = reference.compute_reference_grm(calls[:200]).astype(np.float32)
    y = pd.Series(k @ np.random.default_rng(0).normal(size=N), IDS)
    hits = dg.gwas(ds, y, family="linear", grm=label_matrix(k))
    assert "upper boundary" in caplog.text
    assert np.isfinite(hits.variant_se.values[hits.variant_status == 0]).all()


def test_lmm_invalid_input_raises(ds, kinship, table):
    grm, rare = label_matrix(kinship), (table.height > table.height.quantile(0.97)).rename("rare")
    cases = {
        "not positive semidefinite": {"grm": grm - 0.5 * np.eye(N)},
        "GRM lacks 1 of the 301": {"grm": grm.iloc[1:, 1:]},
        "GRM lack 1 of the 301": {"grm": ds.isel(samples=slice(1, None))},
        "only one autosome": {"grm": dg.select(ds, region="2")},
        "no sample IDs": {"grm": kinship},
        "linear and logistic families": {"family": "gamma"},
        "no interaction": {"interaction": "age"},
        "needs genotypes": {"mixed_method": "implicit"},
        "mixed_method must be": {"mixed_method": "quick"},
        "wald needs a matrix": {"grm": ds, "wald": True},
        "for a mixed model": {"grm": None, "wald": True},
        'use family="logistic"': {"traits": rare},
        "separate the cases": {"traits": table.age.gt(50).rename("old"), "family": "logistic"},
    }
    defaults = {"traits": table.height, "covariates": table.age, "family": "linear", "grm": grm}
    for message, options in cases.items():
        with pytest.raises(dg.DaskgenError, match=message):
            dg.gwas(ds, **defaults | options)
    with dask.config.set({"daskgen.memory": "302MiB"}), pytest.raises(dg.DaskgenError, match="imp"):
        dg.gwas(ds, **defaults | {"grm": ds})


def test_lmm_nonconvergence_raises(ds, kinship, table, monkeypatch):
    monkeypatch.setattr("daskgen.stats.reml.scalar._MAX_ITERATIONS", 2)
    with pytest.raises(dg.DaskgenError, match="'height' does not converge"):
        dg.gwas(ds, table.height, family="linear", grm=label_matrix(kinship))


def test_gwas_command_mixed_options_match_function(
    ingest_calls, calls, table, run_command, tmp_path
):
    ds = ingest_calls(calls, contigs=CONTIGS)
    table.to_csv(tmp_path / "pheno.tsv", sep="\t")
    store, out = tmp_path / "cohort.vcz", tmp_path / "out"
    scan = ["gwas", store, "--pheno", tmp_path / "pheno.tsv", "--trait", "height", "-o", out]
    scan += ["--family", "linear", "--region", "2"]
    run_command("grm", store, "-o", out)
    for options, grm in [
        (["--mixed"], ds),
        (["--grm-store", store, "--zarr", tmp_path / "kept"], ds),
        (["--grm", out], dg.grm(ds)),
    ]:
        run_command(*scan, *options, "--overwrite")
        hits = dg.gwas(dg.select(ds, region="2"), table.height, family="linear", grm=grm)
        written = pd.read_table(f"{out}.height.tsv").standard_error
        np.testing.assert_allclose(written, hits.variant_se[:, 0], 1e-4)
    assert "not both" in run_command(
        *scan, "--grm", out, "--grm-store", store, "--overwrite", fails=True
    )
    assert "none.grm.id does not exist" in run_command(
        *scan, "--grm", tmp_path / "none", "--overwrite", fails=True
    )
