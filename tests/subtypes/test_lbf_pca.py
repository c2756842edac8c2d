from functools import partial

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats

import daskgen as dg
from daskgen.io.tables.ontology import read_ontology
from daskgen.plot.pca_plot import biplot
from daskgen.stats.folded_mixture import compute_mixture_neg_log10_p
from daskgen.subtypes import decomposition, scheduling
from daskgen.subtypes import lbf_pca as components
from daskgen.subtypes.bayes_factors import LbfOptions
from daskgen.subtypes.lbf_pca import lbf_pca
from reference import (
    compute_dosages,
    make_dataset,
    make_phenotypes,
    make_sample_ids,
    simulate_admixed_calls,
)

TABLE = make_phenotypes(301)
STATUS = pd.Series(np.arange(301) % 3 == 0, make_sample_ids(301), name="ill")


def build_dataset_from_counts(counts):
    return make_dataset((np.array(counts)[..., None] > np.arange(2)).astype(np.int8))


def simulate_null_cohort(n_samples, n_variants, seed):
    rng = np.random.default_rng(seed)
    counts = rng.binomial(2, rng.uniform(0.2, 0.5, (n_variants, 1)), (n_variants, n_samples))
    return counts, pd.Series(np.arange(n_samples) % 2, make_sample_ids(n_samples), name="ill")


def compute_reference_factors(x, labels, missing="mean", min_maf=0.01):
    """Return samples x variants log Bayes factors, fitted on labels 0 and 1; NaN if excluded."""
    out, fitted = np.full(x.shape, np.nan), labels >= 0
    for j, column in enumerate(np.nan_to_num(x.T, nan=3)):
        called = column[fitted & (column < 3)]
        if len(called) == 0 or min(called.mean() / 2, 1 - called.mean() / 2) < min_maf - 1e-12:
            continue
        counted = fitted & ((column < 3) | (missing == "level"))
        for level in np.unique(column[counted]):
            f0, f1 = (
                ((column[group] == level).sum() + 1) / (group.sum() + 2)
                for group in (counted & (labels == 0), counted & (labels == 1))
            )
            out[column == level, j] = np.log(f1 / f0)
        if missing == "zero" and (column[fitted] == 3).any():
            out[column == 3, j] = 0
        out[np.isnan(out[:, j]), j] = np.nanmean(out[fitted, j])
    return out


def compute_reference_pca(factors, labels, k, scale=True, active=True, retained=None):
    """Return the scores of all samples, the variances, and the loadings with the marker's last."""
    fitted, (n0, n1) = labels >= 0, np.bincount(labels[labels >= 0])
    z = np.c_[np.nan_to_num(factors), np.where(labels == 1, np.log(n1 + 1), -np.log(n0 + 1))]
    z -= z[fitted].mean(axis=0)
    std = z[fitted].std(axis=0, ddof=1)
    z = np.where(std > 1e-9, z / std.clip(1e-9) ** scale, 0)
    z[~fitted, -1] = 0
    used = z[:, np.r_[np.ones(factors.shape[1], bool) if retained is None else retained, active]]
    u, s, v = np.linalg.svd(used[fitted], full_matrices=False)
    signs = np.sign(z[fitted, -1] @ u[:, :k])
    loadings = z[fitted].T @ u[:, :k] * signs / np.sqrt(fitted.sum() - 1)
    return used @ v[:k].T * signs, s[:k] ** 2 / (fitted.sum() - 1), loadings


def test_lbf_pca_matches_worked_example():
    ds = build_dataset_from_counts([[0] * 2 + [1] * 8 + [2] * 2, [0] * 4 + [1] * 4 + [2] * 4])
    status = pd.Series([1] * 6 + [0] * 6, make_sample_ids(12))
    expected = {
        False: [0.43889, 0.64296, 0.77738, 1.88385, 2.27769, 4.13080],
        True: [1, 0.70711, 0.57735, 1, 0.81650, 1],
    }
    for scale, entries in expected.items():
        result = lbf_pca(ds, status, 3, scale=scale, r2=1)
        loadings = np.vstack([result.sample_pca_loading, result.marker_loading])
        np.testing.assert_allclose((loadings @ loadings.T)[np.triu_indices(3)], entries, atol=1e-5)
        assert result.sample_pca_explained_variance_ratio.sum() == pytest.approx(1)
    np.testing.assert_allclose(result.variant_projected_loading, [0.57735, 0.81650], atol=1e-5)
    jeffreys = lbf_pca(ds, status, 3, scale=False, prior=0.5, r2=1).sample_pca_loading.values
    assert jeffreys[0] @ jeffreys[1] == pytest.approx(1.286, abs=1e-3)


def test_bayes_factors_satisfy_symmetry_and_kl_identities():
    cases, controls = np.random.default_rng(0).integers(1, 50, (2, 20, 4)) * [1, 1, 1, 0]
    factors = LbfOptions().compute_level_factors(cases, controls)
    np.testing.assert_allclose(LbfOptions().compute_level_factors(controls, cases), -factors)
    swap = [2, 1, 0, 3]
    np.testing.assert_allclose(
        LbfOptions().compute_level_factors(cases[:, swap], controls[:, swap])[:, swap], factors
    )
    factors = LbfOptions(prior=1e-12).compute_level_factors(cases, controls)
    for sign, group, second in ((1, cases, controls), (-1, controls, cases)):
        mean = (factors * group).sum(axis=1) / group.sum(axis=1)
        np.testing.assert_allclose(sign * mean, stats.entropy(group[:, :3], second[:, :3], axis=1))


@pytest.mark.parametrize(
    ("execution_mode", "options"),
    [
        ("gram", {}),
        ("gram", {"scale": False, "missing": "zero", "marker": "passive"}),
        ("gram on workers", {"missing": "level"}),
        ("lanczos", {"scale": False}),
        ("lanczos on workers", {}),
    ],
)
def test_lbf_pca_fit_and_folds_match_reference(calls, execution_mode, options, monkeypatch):
    monkeypatch.setattr(
        decomposition, "MAX_GRAM_SAMPLES", 0 if "lanczos" in execution_mode else 1000
    )
    monkeypatch.setattr(scheduling, "MAX_GRAM_SAMPLES", decomposition.MAX_GRAM_SAMPLES)
    monkeypatch.setattr(
        scheduling, "MAX_SINGLE_TASK_GENOTYPES", 0 if "workers" in execution_mode else 1e9
    )
    calls = np.concatenate([calls[:170], calls[140:170]])  # the copies are pruned away
    with dask.config.set(
        {"daskgen.kernels": "fast" if "lanczos" in execution_mode else "portable"}
    ):
        result = lbf_pca(make_dataset(calls), STATUS[:20:-1], 2, folds=2, tolerance=1e-9, **options)
    labels = np.where(np.arange(301) > 20, STATUS, -1)
    x, missing = compute_dosages(calls), options.get("missing", "mean")
    retained = dg.ld_prune(make_dataset(calls[:, 21:])).values
    assert (result.variant_pruned_in == retained).all() and not retained[170:].any()
    assert not result.sample_pca_component[~retained].any()
    pca_options = options.get("scale", True), "marker" not in options, retained
    scores, variances, loadings = compute_reference_pca(
        compute_reference_factors(x, labels, missing), labels, 2, *pca_options
    )
    np.testing.assert_allclose(result.sample_pca_projection, scores, atol=1e-6)
    np.testing.assert_allclose(result.sample_pca_explained_variance, variances)
    actual = np.vstack([result.sample_pca_loading, result.marker_loading])
    np.testing.assert_allclose(actual, loadings, atol=1e-6)
    np.testing.assert_allclose(result.sample_pca_held_out[:21], scores[:21], atol=1e-6)

    out = result.sample_fold.values == 1
    labels[out] = -1
    scores = compute_reference_pca(
        compute_reference_factors(x, labels, missing), labels, 2, *pca_options
    )[0]
    sizes = (np.sort(np.abs(s[out])) for s in (result.sample_pca_held_out.values, scores))
    np.testing.assert_allclose(*sizes, atol=1e-5)


def test_lbf_pca_combines_variables_with_genotypes(calls):
    rng, y = np.random.default_rng(1), STATUS.to_numpy()
    table = pd.DataFrame(index=STATUS.index).assign(
        a=rng.normal(y, 1 + y),
        b=rng.normal(y),
        c=rng.poisson(1 + y),
        d=rng.exponential(1 + y),
        e=rng.choice(["x", "y", "z"], 301),
    )
    pooled = np.sqrt(table.b.groupby(y).transform(lambda b: b - b.mean()).var(ddof=2))
    fits = {
        "a": lambda group: stats.norm(group.mean(), group.std()).logpdf,
        "b": lambda group: stats.norm(group.mean(), pooled).logpdf,
        "c": lambda group: stats.poisson((group.sum() + 1) / len(group)).logpmf,
        "d": lambda group: stats.expon(scale=group.mean()).logpdf,
    }
    columns = [f(table[c][y])(table[c]) - f(table[c][~y])(table[c]) for c, f in fits.items()]
    levels = np.c_[compute_dosages(calls[:30]), pd.factorize(table.e)[0]]
    factors = compute_reference_factors(levels, 1 * y)
    factors = np.column_stack([factors[:, :-1], *columns, factors[:, -1]])
    kinds = {"b": "pooled-normal", "c": "poisson", "d": "exponential"}
    ds = make_dataset(calls[:30])
    result = lbf_pca(ds, STATUS, 4, variables=table[::-1], distributions=kinds, scale=False, r2=1)
    scores, _, loadings = compute_reference_pca(factors, 1 * y, 4, scale=False)
    np.testing.assert_allclose(result.sample_pca_projection, scores, atol=1e-8)
    np.testing.assert_allclose(result.variable_loading, loadings[30:-1], atol=1e-8)


@pytest.mark.parametrize("aggregate", ["mean", "sum", "variance"])
def test_lbf_pca_aggregates_genes_and_terms(calls, aggregate, tmp_path):
    genes = {f"g{i}": np.arange(10 * i, 10 * i + 14) for i in range(9)}  # they overlap
    terms = {"t0": ["g0", "g1", "g5"], "t1": ["g1", "g2", "absent"], "t2": ["g8", "g7", "g3"]}
    bed = "".join(f"1\t{rows[0]}\t{rows[-1] + 1}\t{name}\n" for name, rows in genes.items())
    (tmp_path / "genes.bed").write_text(bed + "X\t0\t900\ton_x\n")
    (tmp_path / "terms.gmt").write_text(
        "".join("\t".join([name, "-", *group]) + "\n" for name, group in terms.items())
    )
    ds, labels = make_dataset(calls[:200], ("1", "X")), 1 * STATUS.to_numpy()
    factors = compute_reference_factors(compute_dosages(calls[:100]), labels)
    collapse = {"mean": np.nanmean, "sum": np.nansum, "variance": np.nanvar}
    lower = collapse["sum" if aggregate == "sum" else "mean"]
    by_gene = [collapse[aggregate](factors[:, rows], axis=1) for rows in genes.values()]
    by_term = [
        collapse[aggregate]([lower(factors[:, genes[g]], axis=1) for g in group if g in genes], 0)
        for group in terms.values()
    ]
    options = {"sets": tmp_path / "genes.bed", "aggregate": aggregate, "scale": False, "folds": 2}
    for ontology, names, columns in (
        (None, genes, by_gene),
        (tmp_path / "terms.gmt", terms, by_term),
    ):
        result = lbf_pca(ds, STATUS, 2, ontology=ontology, **options)
        scores, _, loadings = compute_reference_pca(np.transpose(columns), labels, 2, scale=False)
        assert result.set_id.values.tolist() == list(names)
        np.testing.assert_allclose(result.sample_pca_projection, scores, atol=1e-9)
        np.testing.assert_allclose(result.sample_pca_loading, loadings[:-1], atol=1e-9)


def test_read_terms_accepts_common_formats(tmp_path):
    for text in ("My terms\t\nt1\tg1\nt1\tg2\nt1\tg2\n", "Gene;Note;GO_ID\ng1;x;t1\n\ng2;y;t1\n"):
        (tmp_path / "terms.txt").write_text(text)
        pairs = read_ontology(tmp_path / "terms.txt", ["g1", "g2"])
        assert pairs.values.tolist() == [["t1", "g1"], ["t1", "g2"]]
    (tmp_path / "terms.txt").write_text("t1\tg1\tx\n")
    with pytest.raises(dg.DaskgenError, match="header that names term and gene"):
        read_ontology(tmp_path / "terms.txt", ["g1"])


def test_lbf_pca_random_labels_separate_only_in_sample():
    results = []
    for seed in range(12):
        counts, status = simulate_null_cohort(60, 600, seed)
        results.append(lbf_pca(build_dataset_from_counts(counts), status, 2))
    assert min(result.fitted_auc[0] for result in results) > 0.98
    assert abs(np.mean([result.held_out_auc[0] for result in results]) - 0.5) < 0.07
    assert abs(np.mean([result.held_out_marker_auc for result in results]) - 0.5) < 0.07


def test_lbf_pca_held_out_scores_ignore_fold_labels(monkeypatch):
    counts, status = simulate_null_cohort(80, 200, 0)
    fold = np.arange(80) // 20
    monkeypatch.setattr(components, "draw_folds", lambda *_: fold)
    ds, age = build_dataset_from_counts(counts), TABLE.age[:80]
    first, second = (
        lbf_pca(ds, labels, 3, variables=age, folds=4).isel(samples=fold == 0)
        for labels in (status, status.where(fold > 0, 1 - status))
    )
    np.testing.assert_allclose(first.sample_held_out_marker, second.sample_held_out_marker)
    sizes = (np.sort(np.abs(fit.sample_pca_held_out.values)) for fit in (first, second))
    np.testing.assert_allclose(*sizes)


def test_lbf_pca_component_sign_does_not_inflate_auc():
    """The full fit orients an ancestry component toward its chance association with status."""
    rng, auc_values = np.random.default_rng(0), []
    frequency = rng.uniform(0.1, 0.9, (2, 60)).repeat(20, axis=0).T
    ds = build_dataset_from_counts(rng.binomial(2, frequency))
    for _ in range(30):
        status = pd.Series(rng.permutation(40) < 8, make_sample_ids(40))
        auc_values.append(lbf_pca(ds, status, 1, folds=2, r2=1).held_out_auc[0])
    assert abs(np.mean(auc_values) - 0.5) < 0.055


def test_lbf_pca_ld_blocks_do_not_mask_subgroup():
    counts, status = simulate_null_cohort(160, 200, 1)
    subgroup = np.arange(160) % 4 == 1
    counts[:25, subgroup] = np.random.default_rng(2).binomial(2, 0.85, (25, 40))
    ds = build_dataset_from_counts(np.r_[counts, counts[-4:].repeat(40, axis=0)])
    assert lbf_pca(ds, status, 2, r2=1).held_out_marker_auc < 0.6
    held_out = lbf_pca(ds, status, 2).sample_pca_held_out.values[:, 0]
    assert np.greater.outer(held_out[subgroup], held_out[~subgroup]).mean() > 0.99


def test_lbf_pca_low_precision_matches_exact(monkeypatch):
    counts, status = simulate_null_cohort(200, 300, 1)
    counts[:60, 1::4] = np.random.default_rng(2).binomial(2, 0.8, (60, 50))
    run_lbf_pca = partial(
        lbf_pca, build_dataset_from_counts(counts), status, 1, folds=2, permutations=4
    )
    exact = run_lbf_pca()
    monkeypatch.setattr(decomposition, "MAX_GRAM_SAMPLES", 0)
    with dask.config.set({"daskgen.kernels": "fast"}):
        approximate = run_lbf_pca()
    np.testing.assert_allclose(
        approximate.sample_pca_held_out, exact.sample_pca_held_out, atol=0.05
    )
    name = "variant_projected_neg_log10_p"
    assert (approximate[name] == exact[name]).mean() > 0.95


def test_lbf_pca_null_p_values_are_uniform():
    counts, status = simulate_null_cohort(60, 400, 0)
    result = lbf_pca(build_dataset_from_counts(counts), status, 2, permutations=119)
    for name in ("variant_projected_neg_log10_p", "variant_loading_neg_log10_p"):
        p = 10 ** -result[name].values.ravel()
        assert stats.kstest(p, "uniform").statistic < 0.08
        assert 0.02 < (p <= 0.05 + 1e-9).mean() < 0.08
    assert result.variant_projected_mixture_neg_log10_p.max() < 6


def test_lbf_pca_detects_simulated_subgroup():
    counts, status = simulate_null_cohort(160, 300, 1)
    subgroup = np.arange(160) % 4 == 1  # half of the cases
    counts[:30, subgroup] = np.random.default_rng(2).binomial(2, 0.85, (30, 40))
    result = lbf_pca(build_dataset_from_counts(counts), status, 2, permutations=100)
    held_out = result.sample_pca_held_out.values[:, 0]
    assert held_out[subgroup].min() > held_out[~subgroup].max()
    assert set(np.argsort(-result.sample_pca_loading.values[:, 0])[:30]) == set(range(30))
    counted = result.variant_projected_neg_log10_p.values
    assert (counted[:30] > 1.3).mean() > 0.9 and (counted[30:] > 1.3).mean() < 0.1
    assert result.variant_projected_mixture_neg_log10_p.max() > counted.max() == np.log10(101)


@pytest.mark.parametrize("max_gram_samples", [0, 1000])
def test_lbf_pca_covariates_match_least_squares_reference(calls, max_gram_samples, monkeypatch):
    monkeypatch.setattr(decomposition, "MAX_GRAM_SAMPLES", max_gram_samples)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"dose": rng.normal(STATUS), "site": rng.choice([*"abc"], 301)}, STATUS.index
    )
    table.iloc[-1, 0] = np.nan
    result = lbf_pca(
        make_dataset(calls[:90]),
        STATUS[21:],
        2,
        covariates=table[::-1],
        r2=1,
        folds=2,
        tolerance=1e-9,
    )
    labels = np.where((np.arange(301) > 20) & table.dose.notna(), STATUS, -1)
    is_fitted = labels >= 0
    factors = np.c_[compute_reference_factors(compute_dosages(calls[:90]), labels), labels]
    factors = factors[:, np.std(factors[is_fitted], axis=0) > 1e-9]
    z = factors / factors[is_fitted].std(axis=0, ddof=1)
    design = pd.get_dummies(table).to_numpy(float)
    z -= design @ np.linalg.lstsq(design[is_fitted], z[is_fitted])[0]
    z[:, -1] *= is_fitted / z[is_fitted, -1].std(ddof=1)
    _, s, v = np.linalg.svd(z[is_fitted], full_matrices=False)
    np.testing.assert_allclose(
        result.sample_pca_projection, z @ v[:2].T * np.sign(v[:2, -1]), atol=1e-5
    )
    np.testing.assert_allclose(result.sample_pca_explained_variance_ratio, s[:2] ** 2 / (s @ s))
    assert np.isnan(result.sample_pca_held_out[-1]).all()
    assert np.isfinite(biplot(result, axes=Figure().subplots(1, 2))[0].get_xlim()).all()


def simulate_stratified_cohort(n_samples, n_variants, seed):
    """Return calls and a status that depends only on ancestry."""
    calls, fractions = simulate_admixed_calls(n_variants, n_samples, 0.1, seed)
    is_case = np.random.default_rng([seed, 1]).random(n_samples) < 0.25 + 0.5 * fractions[:, 0]
    return calls, pd.Series(is_case, make_sample_ids(n_samples), name="ill")


@pytest.mark.parametrize("sets", [None, 5])
def test_lbf_pca_status_that_follows_ancestry_has_chance_auc(sets):
    auc_values = []
    for seed in range(4):
        calls, status = simulate_stratified_cohort(300, 500, seed)
        run_lbf_pca = partial(lbf_pca, make_dataset(calls), status, 2, sets=sets, folds=3)
        fits = run_lbf_pca(), run_lbf_pca(adjust_ancestry=False)
        assert [fit.attrs["n_ancestry_components"] for fit in fits] == [1, 0]
        auc_values.append([fit.held_out_marker_auc for fit in fits])
    adjusted_auc, unadjusted_auc = np.mean(auc_values, axis=0)
    assert abs(adjusted_auc - 0.5) < 0.05 and unadjusted_auc > 0.67


def test_lbf_pca_status_that_follows_ancestry_has_uniform_p_values():
    calls, status = simulate_stratified_cohort(200, 400, 0)
    result = lbf_pca(make_dataset(calls), status, 2, folds=2, permutations=59)
    p = 10**-result.variant_projected_neg_log10_p.values
    assert stats.kstest(p, "uniform").statistic < 0.1
    assert 0.02 < (p <= 0.05 + 1e-9).mean() < 0.08


def test_lbf_pca_ancestry_adjustment_keeps_subgroup():
    calls, status = simulate_stratified_cohort(300, 800, 0)
    rng = np.random.default_rng(2)
    subgroup = status.to_numpy() & (rng.random(300) < 0.5)
    rows = np.flatnonzero(calls.mean(axis=(1, 2)) < 0.5)[::8][:40]
    calls[np.ix_(rows, subgroup)] |= rng.random((40, subgroup.sum(), 2)) < 0.5
    result = lbf_pca(make_dataset(calls), status, 2)
    assert result.attrs["n_ancestry_components"] == 1
    held_out = result.sample_pca_held_out.values[:, 0]
    assert np.greater.outer(held_out[subgroup], held_out[~subgroup]).mean() > 0.98
    assert np.isin(np.argsort(-result.sample_pca_loading.values[:, 0])[:40], rows).mean() >= 0.9


def test_lbf_pca_command_reads_covariates(calls, ingest_calls, run_command, tmp_path):
    ds, table = ingest_calls(calls[:80]), TABLE.assign(site=np.arange(301) % 3)
    table.to_csv(tmp_path / "pheno.tsv", sep="\t", index_label="IID")
    table[["age"]].to_csv(tmp_path / "covar.tsv", sep="\t", index_label="IID")
    run_command(
        *("lbf-pca", tmp_path / "cohort.vcz", "--pheno", tmp_path / "pheno.tsv", "-k", 2),
        *("--status", "asthma", "--covar", "site", "--categorical", "site", "--no-plot"),
        *("--covar-file", tmp_path / "covar.tsv", "--no-adjust-ancestry", "-o", tmp_path / "a"),
    )
    result = lbf_pca(ds, table.asthma, 2, covariates=[table.site.astype("category"), table.age])
    scores = pd.read_table(tmp_path / "a.scores.tsv")
    np.testing.assert_allclose(scores.PC1, result.sample_pca_projection[:, 0], 1e-5)


def test_folded_mixture_fits_heavy_tail():
    rng = np.random.default_rng(0)
    null = rng.normal(size=(2, 4000)) * [[1], [1]] * np.where(rng.random(4000) < 0.2, [[1], [3]], 1)
    expected = -np.log10([2 * stats.norm.sf(4), 0.4 * stats.norm.sf(4)])
    np.testing.assert_allclose(
        compute_mixture_neg_log10_p(null, np.array([4, 12])), expected, atol=0.4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"status": STATUS & False}, "'ill' must have two groups.*0 cases"),
        ({"status": TABLE.age}, "'age' has the values"),
        ({"status": STATUS[:9]}, "3 cases.*lower folds"),
        ({"status": STATUS.to_numpy()}, "indexed by sample ID"),
        ({"variables": TABLE[["age", "age"]]}, "duplicate column names: 'age'"),
        ({"variables": STATUS}, "'ill' is the status"),
        ({"variables": TABLE.age.where(STATUS)}, "'age' has fewer than two.*controls"),
        ({"variables": TABLE.height.astype(str).where(STATUS.cumsum() > 1, "?")}, r"text.*'\?'"),
        ({"variables": TABLE.height, "distributions": {"height": "poisson"}}, "'height' must"),
        ({"variables": TABLE.age, "distributions": {"age": "beta"}}, "distribution of 'age'"),
        ({"distributions": {"age": "normal"}}, "not columns of variables"),
        ({"ontology": {"t": ["g"]}}, "require sets"),
        ({"sets": 10, "ontology": {"t": ["g"]}}, "names none of the sets"),
        ({"n_components": 52, "r2": 1}, "from 1 to 51"),
        ({"min_maf": 0.5}, "No variant"),
        ({"covariates": 2.0 * STATUS}, "covariates determine the status 'ill'"),
        ({"covariates": TABLE.age * np.nan}, "No genotyped sample has all"),
        ({"prior": 0}, "prior must"),
        ({"r2": 2}, "r2 must"),
    ],
)
def test_lbf_pca_invalid_input_raises(calls, options, message):
    with pytest.raises(dg.DaskgenError, match=message):
        lbf_pca(make_dataset(calls[:50]), **{"status": STATUS, "n_components": 2} | options)


def test_lbf_pca_command_and_biplot_match_api(calls, ingest_calls, run_command, tmp_path):
    ds, table = ingest_calls(calls[:80]), TABLE.rename(columns={"age": "$age$"})
    table.to_csv(tmp_path / "pheno.tsv", sep="\t", index_label="IID")
    common = "lbf-pca", tmp_path / "cohort.vcz", "--pheno", tmp_path / "pheno.tsv", "-k", 2
    common += "--status", "Asthma", "-o", tmp_path / "a"
    run_command(*common, "--pooled-normal", "$AGE$", "--permutations", 9)
    options = {"variables": table["$age$"], "distributions": {"$age$": "pooled-normal"}}
    result = lbf_pca(ds, table.asthma, 2, permutations=9, **options)
    scores, loadings = (pd.read_table(tmp_path / f"a.{n}.tsv") for n in ("scores", "loadings"))
    np.testing.assert_allclose(scores.PC2_held_out, result.sample_pca_held_out[:, 1], 1e-5)
    np.testing.assert_allclose(loadings.PC1, result.sample_pca_loading[:, 0], 1e-5)
    expected = result.variant_projected_neg_log10_p
    np.testing.assert_allclose(loadings.projected_neg_log10_p, expected, 1e-5)
    assert (tmp_path / "a.biplot.png").read_bytes().startswith(b"\x89PNG")
    run_command(*common, "--sets", 10, "--no-plot", "--overwrite")
    assert len(pd.read_table(tmp_path / "a.loadings.tsv")) == 8

    left, right = biplot(result, n_arrows=3, axes=Figure().subplots(1, 2))
    assert sum(bool(text.get_text()) for text in left.texts) == 4
    drawn = np.sort(np.concatenate([line.get_xdata() for line in right.lines]))
    np.testing.assert_allclose(drawn, np.sort(result.sample_pca_held_out[:, 0]))
    with pytest.raises(dg.DaskgenError, match="lbf_pca"):
        biplot(xr.Dataset())
