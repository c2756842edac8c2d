import dask
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import optimize, special, stats

import daskgen as dg
from daskgen import iht
from daskgen.engine import genotype_matrix
from daskgen.engine.coding import Coding
from daskgen.engine.resources import get_current_workers
from daskgen.engine.screening import VariantQuota, find_top_variants
from daskgen.engine.sources import resolve_source
from daskgen.prediction import columns, working_set
from daskgen.prediction.cross_validation import draw_folds
from reference import (
    compute_dosages,
    encode_calls,
    impute_means,
    make_dataset,
    make_sample_ids,
    simulate_admixed_calls,
)

N, M = 700, 400
IDS = make_sample_ids(N)
CAUSAL, EFFECTS = [17, 150, 151, 333], np.array([0.5, -0.45, 0.5, 0.4])


def make_calls():
    rng = np.random.default_rng(0)
    calls = (rng.random((M, N, 2)) < rng.uniform(0.1, 0.9, (M, 1, 1))).astype(np.int8)
    for row in (14, 15, 16, 18, 19):  # in LD with a causal variant
        calls[row] = np.where(rng.random((N, 2)) < 0.8, calls[17], calls[row])
    calls[rng.random((M, N)) < 0.01] = -1
    calls[3], calls[4], calls[5] = 0, -1, [0, 1]
    return calls


CALLS = make_calls()
DS, X = make_dataset(CALLS), np.nan_to_num(encode_calls(CALLS, scale=True))
AGE = pd.Series(np.random.default_rng(1).normal(50, 10, N), IDS, name="age")
ETA = X[:, CAUSAL] @ EFFECTS + 0.02 * (AGE.to_numpy() - 50)

# For each family: a factor on the effects, the inverse link, and the distribution at a mean.
FAMILIES = {
    "linear": (1, lambda eta: eta, lambda mu, spread: stats.norm(mu, np.sqrt(spread))),
    "logistic": (2, special.expit, lambda mu, _: stats.bernoulli(mu)),
    "poisson": (0.8, np.exp, lambda mu, _: stats.poisson(mu)),
    "negative-binomial": (1, np.exp, lambda mu, r: stats.nbinom(r, r / (r + mu))),
    "gamma": (1, np.exp, lambda mu, spread: stats.gamma(1 / spread, scale=mu * spread)),
    "inverse-gaussian": (
        0.6,
        np.exp,
        lambda mu, spread: stats.invgauss(mu * spread, 0, 1 / spread),
    ),
}


def simulate_trait(family="linear", seed=2, name="y"):
    factor, mean, distribution = FAMILIES[family]
    spread = 3 if family == "negative-binomial" else 0.4
    return pd.Series(
        distribution(mean(factor * ETA + 0.5), spread).rvs(random_state=seed), IDS, name=name
    )


def get_support(fit):
    return np.flatnonzero(fit.variant_beta.values).tolist()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_iht_causal_variants_get_maximum_likelihood_effects(family):
    y = simulate_trait(family)
    fit = iht(DS, y, AGE, family=family, k=range(8))
    assert get_support(fit) == CAUSAL and fit.converged and fit.cv_converged.all()

    _, mean, distribution = FAMILIES[family]
    dispersion = float(fit.get("size", fit.get("dispersion", 1)))
    design = np.column_stack([np.ones(N), AGE, impute_means(compute_dosages(CALLS[CAUSAL]))])
    estimates = np.r_[fit.covariate_beta, fit.variant_beta[CAUSAL]]

    def compute_log_likelihood(beta, dispersion=dispersion):
        model = distribution(mean(design @ beta), dispersion)
        return (model.logpmf if hasattr(model.dist, "pmf") else model.logpdf)(y).sum()

    assert fit.log_likelihood == pytest.approx(compute_log_likelihood(estimates), abs=1e-6)
    for step in 1e-4 * np.diag(1 / design.max(axis=0)):
        assert max(
            map(compute_log_likelihood, (estimates + step, estimates - step))
        ) < compute_log_likelihood(estimates)
    if "size" in fit:
        best = optimize.minimize_scalar(
            lambda r: -compute_log_likelihood(estimates, r), bounds=(1, 20)
        )
        assert dispersion == pytest.approx(best.x, rel=1e-3)


def fit_reference_iht(x, y, k):
    """Run the published IHT algorithm on all columns at once."""
    y, beta = y - y.mean(), np.zeros(x.shape[1])
    active = np.argsort(-np.abs(y @ x))[:k]
    for _ in range(200):
        gradient = (y - x @ beta) @ x
        change = x[:, active] @ gradient[active]
        beta += gradient * (gradient[active] @ gradient[active]) / (change @ change)
        active = np.argsort(-np.abs(beta))[:k]
        beta[np.setdiff1d(np.arange(len(beta)), active)] = 0
        if np.abs((y - x @ beta) @ x[:, active]).max() < 1e-6:
            break
    return beta


@pytest.mark.parametrize("debias", [True, False])
def test_iht_matches_reference(backend, debias):
    y = simulate_trait()
    fit = iht(DS, y, family="linear", k=4, debias=debias)
    np.testing.assert_allclose(
        fit.variant_beta_standardised, fit_reference_iht(X, y.to_numpy(), 4), atol=1e-5
    )


@pytest.mark.parametrize("seed", range(3))
def test_iht_solution_is_optimal_outside_working_set(seed):
    y = simulate_trait(seed=seed)
    beta = iht(DS, y, family="linear", k=12).variant_beta_standardised.values
    gradient = (y - y.mean() - X @ beta) @ X
    best = np.abs(gradient).argmax()
    assert np.count_nonzero(beta) == 12 and np.abs(gradient[beta != 0]).max() < 1e-3

    def compute_rss(columns):
        return np.linalg.lstsq(X[:, columns], y - y.mean(), rcond=None)[1].item()

    selected = list(np.flatnonzero(beta))
    reduced_support = min(
        ([i for i in selected if i != dropped] for dropped in selected), key=compute_rss
    )
    assert compute_rss([*reduced_support, best]) > compute_rss(selected)
    remaining = [i for i in selected if i not in range(14, 20)]
    if len(remaining) == 11:  # the best of the variants in LD was taken
        assert min(range(14, 20), key=lambda i: compute_rss([*remaining, i])) in selected


def test_iht_cv_loss_uses_held_out_samples_and_shared_passes(monkeypatch):
    passes, y = [], 10 * simulate_trait()
    monkeypatch.setattr(
        working_set, "find_top_variants", lambda *a: passes.append(1) or find_top_variants(*a)
    )
    fit = iht(DS, y, family="linear")
    assert fit.k == 4 and fit.cv_k.values.tolist() == list(range(21)) and len(passes) < 20
    design, errors = np.column_stack([np.ones(N), X[:, CAUSAL]]), np.empty(N)
    for fold in draw_folds(np.zeros(N), 5, 0):
        beta = np.linalg.lstsq(design[fold.training_mask], y[fold.training_mask], rcond=None)[0]
        errors[~fold.training_mask] = (y - design @ beta)[~fold.training_mask]
    assert fit.cv_loss.sel(cv_k=4) == pytest.approx(np.mean(errors**2), rel=1e-6)
    ax = dg.plot.loss(fit, ax=Figure().add_subplot())
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), fit.cv_loss)


def test_iht_cv_selects_zero_or_over_twenty_variants():
    noise = pd.Series(np.random.default_rng(5).normal(size=N), IDS)
    assert get_support(iht(DS, noise, family="linear", k=range(5))) == []
    polygenic_fit = iht(DS, X[:, 100:126].sum(axis=1) + noise, family="linear", folds=2)
    assert get_support(polygenic_fit) == list(range(100, 126))


@pytest.mark.parametrize(
    "options", [{"k": 30}, {"k": 2, "groups": np.arange(M) // 9, "n_groups": 3}]
)
def test_iht_cross_product_fit_matches_sample_fit(options, monkeypatch):
    traits, fits = pd.DataFrame({"a": simulate_trait(), "b": 9 * simulate_trait(seed=3)}), []
    monkeypatch.setattr(columns, "_SAMPLE_BLOCK_SIZE", 256)
    for sample_threshold in (0, N):
        monkeypatch.setattr(working_set, "_PACKED_MIN_ASPECT_RATIO", sample_threshold)
        fits.append(iht(DS, traits, AGE, family="linear", **options))
    np.testing.assert_allclose(fits[0].variant_beta, fits[1].variant_beta, atol=1e-7)


def test_iht_packed_fit_matches_unpacked(monkeypatch):
    y, fits = pd.Series(np.random.default_rng(7).poisson(np.exp(0.3 * ETA)), IDS), []
    for sample_threshold in (0, N):
        monkeypatch.setattr(working_set, "_PACKED_MIN_ASPECT_RATIO", sample_threshold)
        fits.append(iht(DS, y, AGE, family="poisson", k=8))
    np.testing.assert_allclose(fits[0].variant_beta, fits[1].variant_beta, atol=1e-6)


def test_iht_negative_binomial_without_overdispersion_matches_poisson():
    y = pd.Series(np.random.default_rng(6).binomial(10, special.expit(0.5 * ETA)), IDS)
    fit, poisson = (iht(DS, y, family=name, k=4) for name in ("negative-binomial", "poisson"))
    assert fit.converged and abs(fit.log_likelihood - poisson.log_likelihood) < 0.01


def test_iht_noiseless_trait_recovers_support():
    fit = iht(DS, pd.Series(X[:, CAUSAL] @ EFFECTS, IDS), family="linear", k=range(7))
    assert get_support(fit) == CAUSAL and fit.converged


def test_iht_is_invariant_to_units_order_and_missing_traits():
    y = simulate_trait()
    incomplete_trait = y.mask(np.arange(N) % 7 == 0)
    fit = iht(DS, 1e9 * incomplete_trait[::-1] + 1e9, 1e-6 * AGE, family="linear", k=6)
    subset_fit = iht(dg.select(DS, samples=incomplete_trait.notna()), y, AGE, family="linear", k=6)
    np.testing.assert_allclose(fit.variant_beta / 1e9, subset_fit.variant_beta, atol=1e-6)


def test_iht_weights_and_groups_constrain_support():
    y = simulate_trait()
    weighted_fit = iht(DS, y, family="linear", k=4, weights=pd.Series({"v200": 1e3, "v333": 0}))
    assert get_support(weighted_fit) == [17, 150, 151, 200]
    assert get_support(iht(DS, y, family="linear", k=4, weights="maf")) == CAUSAL
    groups = np.arange(M) // 10
    assert get_support(iht(DS, y, family="linear", k=2, groups=groups, n_groups=1)) == [150, 151]
    selected_rows = get_support(iht(DS, y, family="linear", k=1, groups=groups, n_groups=4))
    assert len(set(groups[selected_rows])) == 4 and {17, 333} < set(selected_rows)
    cv_fit = iht(DS, y, family="linear", k=range(4), groups=groups, n_groups=3)
    assert cv_fit.k == 2 and set(CAUSAL) < set(get_support(cv_fit))


def test_iht_multivariate_is_scale_invariant():
    first = simulate_trait(name="a")
    second = 1e3 * (first - ETA + 0.3 * X[:, 60] + np.random.default_rng(3).normal(0, 0.5, N))
    traits = pd.DataFrame({"a": first, "b": second.mask(np.arange(N) < 5)})
    fit = iht(DS, traits, AGE, family="linear", k=range(8))
    assert [get_support(fit.sel(traits=name)) for name in "ab"] == [CAUSAL, [60]]
    assert fit.attrs["n_samples"] == N - 5


def test_iht_streamed_dosages_with_duplicates_match_calls(monkeypatch):
    y, calls = simulate_trait(), CALLS.copy()
    calls[399] = calls[333]
    expected = iht(DS, y, family="linear", k=4)
    ds = make_dataset(calls)
    ds["call_DS"] = ("variants", "samples"), compute_dosages(calls).T.astype(np.float32)
    ds["call_genotype"] = ds.call_genotype.clip(max=0)
    monkeypatch.setattr(
        genotype_matrix.EncodedMatrix,
        "estimate_task_bytes",
        lambda self, _: self.workers.task_memory,
    )
    fit = iht(ds, y, family="linear", k=range(6))
    np.testing.assert_allclose(fit.variant_beta, expected.variant_beta, atol=1e-6)


def test_screening_returns_largest_products(backend, monkeypatch):
    monkeypatch.setattr(genotype_matrix, "MAX_BATCH_ROWS", 32)
    rng, x = np.random.default_rng(4), X[:, 6:]
    vectors, weights, groups = rng.normal(size=(N, 2)), rng.random(M - 6), np.arange(M - 6) % 9
    genotypes = genotype_matrix.EncodedMatrix(
        resolve_source(CALLS[6:]), Coding(scale=True), get_current_workers()
    )
    genotypes.cache_batches(2)
    first, second = np.argsort(-np.abs(x.T @ vectors) * weights[:, None], axis=0).T
    actual = find_top_variants(genotypes, vectors, [VariantQuota(3), VariantQuota(40)], weights)
    assert [list(rows) for rows in actual] == [list(first[:3]), list(second[:40])]
    group_top_rows = list(pd.Series(first).groupby(groups[first]).head(1))
    quota = VariantQuota(2, 1, [groups[group_top_rows[-1]]])
    actual = find_top_variants(genotypes, vectors[:, :1], [quota], weights, groups)
    assert list(actual[0]) == [*group_top_rows[:2], group_top_rows[-1]]


CARRIER = pd.Series(X[:, 30] > 0, IDS, name="y")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "poisson", "trait": simulate_trait("poisson") - 1}, "'y'.*negative"),
        ({"family": "gamma", "trait": simulate_trait("poisson")}, "'y'.*(positive|zero)"),
        ({"family": "logistic", "trait": CARRIER}, "1:31:A:C.* separate .*'y'"),
        (
            {"family": "logistic", "trait": (AGE > 50).rename("y"), "covariates": AGE},
            "separate.*'y'",
        ),
        ({"family": "logistic", "trait": AGE.rank() < 4, "k": None}, "too few for 5 folds"),
        ({"family": "cox"}, "family must be"),
        ({"k": 398}, "too large for 'y': only 397 variants"),
        ({"trait": simulate_trait()[:9], "k": 8}, "only 9 samples"),
        ({"k": 2.5}, "whole number"),
        ({"k": []}, "whole number"),
        ({"weights": -np.ones(M)}, "finite, nonnegative"),
        ({"weights": np.zeros(M)}, "only 0 variants"),
        ({"weights": pd.Series({"rs1": 2})}, "No variant has an ID"),
        ({"groups": [1, 2], "n_groups": 1}, "each of the 400 variants"),
        ({"groups": np.arange(M)}, "together"),
        ({"trait": pd.DataFrame({"a": simulate_trait(), "b": 2 * simulate_trait()})}, "collinear"),
        (
            {"trait": pd.DataFrame({"a": CARRIER, "b": CARRIER}), "family": "logistic"},
            "Only linear",
        ),
    ],
)
def test_iht_invalid_input_raises(options, message):
    with pytest.raises(dg.DaskgenError, match=message):
        iht(DS, **{"trait": simulate_trait(), "family": "linear", "k": 1} | options)


def test_iht_over_memory_budget_raises():
    with (
        dask.config.set({"daskgen.memory": "301MiB"}),
        pytest.raises(dg.DaskgenError, match="memory"),
    ):
        iht(DS, simulate_trait(), family="linear")


# MendelIHT's published fits. They count the allele that is REF here, so signs are reversed.
# It stops about 1e-5 short of the maximum.


def load_published_example(shared_data, name):
    directory = shared_data / "openmendel" / "iht"
    packed = np.fromfile(directory / f"{name}.bed", np.uint8, offset=3).reshape(10_000, -1, 1)
    codes = (packed >> np.uint8([0, 2, 4, 6]) & 3).reshape(10_000, -1)
    ds = make_dataset(np.int8([[1, 1], [-1, -1], [0, 1], [0, 0]]).take(codes, axis=0))

    def read_table(file, **options):
        return pd.read_csv(directory / file, header=None, **options).set_axis(make_sample_ids(1000))

    return ds, read_table


def assert_effects(fit, expected, tolerance):
    assert [row + 1 for row in get_support(fit)] == list(expected)
    effects = -fit.variant_beta_standardised.values[get_support(fit)]
    np.testing.assert_allclose(effects, list(expected.values()), atol=tolerance, rtol=0)


def compute_centered_intercept(fit):
    return fit.covariate_beta[0] + (2 * fit.variant_frequency * fit.variant_beta).sum("variants")


def test_iht_univariate_matches_mendeliht(shared_data):
    ds, table = load_published_example(shared_data, "normal")
    sex = table("covariates.txt")[1]
    sex = (sex - sex.mean()) / sex.std()
    a = iht(ds, table("normal.fam", sep="\t")[5], sex, family="linear")
    effects = {3137: 0.424376, 4246: 0.52343, 4717: 0.922857, 6290: -0.677832, 7755: -0.542983}
    assert_effects(a, effects | {8375: -0.792813, 9415: -2.17998}, 2e-5)
    assert a.log_likelihood == pytest.approx(-1397.8807416752, abs=1e-6)
    assert a.variance_explained == pytest.approx(0.8343751445, abs=1e-5)
    assert [compute_centered_intercept(a), a.covariate_beta[1]] == pytest.approx(
        [1.65223, 0.749865], abs=1e-5
    )

    b = iht(ds, table("phenotypes.txt")[0], sex, family="linear", k=8)
    effects = {3136: -0.118964, 3137: 0.422123, 4246: 0.521803, 4717: 0.928709, 6290: -0.673318}
    assert_effects(b, effects | {7755: -0.544042, 8375: -0.788316, 9415: -2.17957}, 2e-5)
    assert b.log_likelihood == pytest.approx(-1390.300359, abs=1e-6)


def test_iht_multivariate_matches_mendeliht(shared_data):
    ds, table = load_published_example(shared_data, "multivariate")
    c = iht(ds, table("multivariate.phen"), family="linear", k=10)
    first = {134: -0.412059, 442: -1.22405, 450: -1.5129, 1891: -1.45489, 2557: 0.780163}
    assert_effects(c.isel(traits=0), first | {3243: -0.833766}, 4e-4)
    second = {1014: -0.381763, 1570: 0.183475, 5214: 0.346505, 9385: -0.18681}
    assert_effects(c.isel(traits=1), second, 4e-4)
    assert c.log_likelihood + 1000 * np.log(2 * np.pi) == pytest.approx(-1171.8681, abs=4e-4)
    covariance = [[0.907309, -0.131274], [-0.131274, 1.57327]]
    np.testing.assert_allclose(c.residual_covariance, covariance, atol=4e-4)
    np.testing.assert_allclose(c.variance_explained, [0.88824, 0.17972], atol=4e-4)
    np.testing.assert_allclose(compute_centered_intercept(c), [-0.14915, 0.812977], atol=4e-4)


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_iht_trait_that_follows_ancestry_selects_only_causal_variants(family):
    calls, fractions = simulate_admixed_calls(1000, N, 0.1, 0)
    ds, rng = make_dataset(calls), np.random.default_rng(1)
    x = np.nan_to_num(encode_calls(calls, scale=True))
    factor, mean, distribution = FAMILIES[family]

    def fit_trait(effect, **options):
        eta = 2 * fractions[:, 0] - 1 + effect * x[:, [100, 500]].sum(axis=1)
        y = pd.Series(distribution(mean(factor * eta), 1).rvs(random_state=rng), IDS, name="y")
        return iht(ds, y, family=family, k=range(6), **options)

    assert len(get_support(fit_trait(0, adjust_ancestry=False))) >= 3
    assert get_support(fit_trait(0)) == []
    fit = fit_trait(0.4)
    assert get_support(fit) == [100, 500]
    assert fit.covariates.values.tolist() == ["intercept", "ancestry_PC1"]
    assert fit.attrs["n_ancestry_components"] == 1


def test_iht_without_population_structure_is_not_adjusted():
    fit, unadjusted_fit = (
        iht(DS, simulate_trait(), AGE, family="linear", k=4, adjust_ancestry=adjust)
        for adjust in (True, False)
    )
    assert fit.equals(unadjusted_fit) and fit.attrs["n_ancestry_components"] == 0
