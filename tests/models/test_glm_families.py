"""The families beyond linear and logistic, against statsmodels and published results."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import daskgen as dg
from daskgen.models.glm import VariantStatus
from daskgen.stats.pvalues import compute_chi2_neg_log10_p, compute_student_neg_log10_p
from daskgen.stats.saddlepoint import EmpiricalScoreDistribution
from reference import make_dataset, make_phenotypes

N = 600
RNG = np.random.default_rng(0)
TABLE = make_phenotypes(N)
COVARIATES = TABLE[["age", "sex"]]
X = RNG.binomial(2, [[0.3], [0.1], [0.5]], (3, N))
OFFSET = pd.Series(RNG.normal(0, 0.3, N), TABLE.index, name="exposure")
PREDICTOR = (0.02 * (TABLE.age - 50) + 0.3 * TABLE.sex + 0.25 * X[0] + OFFSET).values
NULL = sm.add_constant(COVARIATES.values)
LOG = sm.families.links.Log()


def make_genotypes(x):
    return make_dataset(np.stack([x > 0, x > 1], axis=2).astype(np.int8))


def run_gwas(y, x=X, **options):
    trait = pd.Series(y, TABLE.index, name="y")
    return dg.gwas(make_genotypes(x), trait, COVARIATES, **options).squeeze()


def assert_refit_matches(hits, row, beta, se, ratio, df=1, se_tolerance=2e-3):
    hit = hits.isel(variants=row)
    assert (hit.variant_status == VariantStatus.REFITTED).all()
    np.testing.assert_allclose(hit.variant_beta, beta, atol=2e-4)
    np.testing.assert_allclose(hit.variant_se, se, rtol=se_tolerance)
    np.testing.assert_allclose(10**-hit.variant_lrt_neg_log10_p, stats.chi2.sf(ratio, df), 2e-3)


@pytest.mark.parametrize(
    ("family", "reference_family", "sample_trait"),
    [
        ("poisson", sm.families.Poisson(), lambda rng, mu: rng.poisson(mu)),
        ("gamma", sm.families.Gamma(LOG), lambda rng, mu: rng.gamma(2, 500 * mu)),
        ("inverse-gaussian", sm.families.InverseGaussian(LOG), lambda rng, mu: rng.wald(mu, 4)),
    ],
)
def test_gwas_log_link_families_match_statsmodels(family, reference_family, sample_trait):
    y = sample_trait(np.random.default_rng(1), np.exp(PREDICTOR))

    def fit_reference(design):
        glm = sm.GLM(y, design, reference_family, offset=OFFSET.values).fit(tol=1e-12)
        weights = reference_family.weights(glm.mu)
        return glm, np.sum((glm.resid_working * weights) ** 2) / weights.sum() * N / glm.df_resid

    hits = run_gwas(y, family=family, offset=OFFSET, saddlepoint=False, refit_below=1)
    null, null_scale = fit_reference(NULL)
    for row, x in enumerate(X):
        statistic = null.score_test(x[:, None], observed=False)[0] * null.scale / null_scale
        p = 10 ** -hits.variant_neg_log10_p.values[row]
        assert p == pytest.approx(stats.chi2.sf(statistic, 1).item(), rel=1e-4)
        full, scale = fit_reference(np.c_[NULL, x])
        se = full.bse[-1] * np.sqrt(scale / full.scale)
        assert_refit_matches(
            hits, row, full.params[-1], se, (null.deviance - full.deviance) / scale
        )


def test_gwas_negative_binomial_matches_statsmodels():
    y = np.random.default_rng(1).negative_binomial(2, 2 / (2 + 3 * np.exp(PREDICTOR)))
    hits = run_gwas(y, family="negative-binomial", offset=OFFSET, saddlepoint=False, refit_below=1)

    def fit_reference(design):
        model = sm.NegativeBinomial(y, design, offset=OFFSET.values)
        alpha = model.fit(disp=0, maxiter=200).params[-1]
        return sm.GLM(y, design, sm.families.NegativeBinomial(alpha=alpha), OFFSET.values).fit()

    null = fit_reference(NULL)
    for row, x in enumerate(X):
        p = null.score_test(x[:, None], observed=False)[1].item()
        assert 10 ** -hits.variant_neg_log10_p.values[row] == pytest.approx(p, rel=1e-3)
        full = fit_reference(np.c_[NULL, x])
        assert_refit_matches(hits, row, full.params[-1], full.bse[-1], 2 * (full.llf - null.llf))


def test_gwas_negative_binomial_without_overdispersion_equals_poisson():
    y = np.random.default_rng(1).binomial(4, special.expit(PREDICTOR))
    assert run_gwas(y, family="negative-binomial").equals(run_gwas(y, family="poisson"))


@pytest.mark.parametrize(
    ("link", "noise"),
    [("probit", stats.norm), ("cloglog", stats.gumbel_l), ("cauchy", stats.cauchy)],
)
def test_gwas_ordinal_links_match_statsmodels(link, noise):
    y = np.digitize(PREDICTOR + noise.rvs(size=N, random_state=1), [-0.5, 0.2, 0.7, 1.3])
    hits = run_gwas(y, family="ordinal", link=link, refit_below=1)
    design = np.c_[(TABLE.age - 50) / 10, TABLE.sex, X[0]]
    null, full = (
        OrderedModel(y, design[:, :column_count], distr=noise).fit(method="bfgs", gtol=1e-6, disp=0)
        for column_count in (2, 3)
    )
    # statsmodels uses the observed information for the standard error; daskgen uses the expected.
    assert_refit_matches(
        hits, 0, full.params[2], full.bse[2], 2 * (full.llf - null.llf), se_tolerance=0.1
    )


def test_gwas_multinomial_matches_statsmodels():
    utility = np.outer(PREDICTOR, [0, 1, -1, 0.3]) + np.array([1.5, 0, 0, 0])
    y = (utility + np.random.default_rng(1).gumbel(size=(N, 4))).argmax(axis=1)
    labels = np.array(list("cabd"))[y]
    hits = run_gwas(labels, family="multinomial", saddlepoint=False, refit_below=1)
    assert list(hits.traits.values) == ["y.a", "y.b", "y.d"]
    null = sm.MNLogit(y, NULL).fit(disp=0)
    for row, x in enumerate(X):
        model, start = sm.MNLogit(y, np.c_[NULL, x]), np.r_[null.params, [[0, 0, 0]]].ravel("F")
        statistic = model.score(start) @ np.linalg.solve(-model.hessian(start), model.score(start))
        p = 10 ** -hits.variant_neg_log10_p[row]
        np.testing.assert_allclose(p, stats.chi2.sf(statistic, 3), rtol=1e-5)
        full = model.fit(disp=0)
        assert_refit_matches(
            hits, row, full.params[-1], full.bse[-1], 2 * (full.llf - null.llf), df=3
        )


@pytest.mark.parametrize("delayed", [False, True])
def test_gwas_cox_ties_and_delayed_entry_match_statsmodels(delayed):
    rng = np.random.default_rng(1)
    entry = rng.integers(0, 10, N) * delayed
    event_time, censoring_time = rng.exponential(20 * np.exp(-PREDICTOR)), rng.uniform(0, 30, N)
    time, event = (
        entry + np.ceil(np.minimum(event_time, censoring_time)),
        event_time < censoring_time,
    )
    columns = {"event": pd.Series(event, TABLE.index), "offset": OFFSET}
    if delayed:
        columns["entry"] = pd.Series(entry, TABLE.index)[::-1]
    hits = run_gwas(time, family="cox", saddlepoint=False, refit_below=1, **columns)

    def build_model(design):  # statsmodels counts a sample as at risk at the very time of its entry
        return sm.PHReg(time, design, event, entry + 0.5, offset=OFFSET.values, ties="efron")

    null = build_model(COVARIATES.values).fit()
    for row, x in enumerate(X):
        cox, start = build_model(np.c_[COVARIATES, x]), np.append(null.params, 0)
        statistic = cox.score(start) @ np.linalg.solve(-cox.hessian(start), cox.score(start))
        actual = stats.chi2.isf(10 ** -hits.variant_neg_log10_p.values[row], 1)
        assert 0.97 * statistic < actual <= statistic * (1 + 1e-6)
        full = cox.fit()
        assert_refit_matches(hits, row, full.params[-1], full.bse[-1], 2 * (full.llf - null.llf))


def test_gwas_ordinal_matches_published_results(shared_data):
    directory = shared_data / "openmendel" / "ordinal"
    table = pd.read_csv(directory / "covariate.txt")
    rows = np.fromfile(directory / "hapmap3.bed", np.uint8, 6 * 81, offset=3).reshape(6, 81, 1)
    codes = (rows >> np.array([0, 2, 4, 6]) & 3).reshape(6, 324)
    ds = make_dataset(np.array([[0, 0], [-1, -1], [0, 1], [1, 1]], np.int8)[codes])
    table.index = ds.sample_id.values

    def assert_matches_published(file, column, variable, tolerance, **options):
        hits = dg.gwas(ds, table.trait, table.sex, family="ordinal", saddlepoint=False, **options)
        assert (hits.variant_status[[0, 5]] == VariantStatus.LOW_MAC).all()
        actual, expected = hits[variable].values[1:5, 0], pd.read_csv(directory / file)[column][1:5]
        if column == "pval":
            np.testing.assert_allclose(10**-actual, expected, rtol=tolerance)
        else:
            np.testing.assert_allclose(actual, expected, atol=tolerance)

    for link in ("logit", "probit"):
        assert_matches_published(
            f"expected_score_{link}.csv", "pval", "variant_neg_log10_p", 5e-3, link=link
        )
    refits = "expected_lrt_logit.csv"
    assert_matches_published(refits, "pval", "variant_lrt_neg_log10_p", 1e-4, refit_below=1)
    assert_matches_published(refits, "effect", "variant_beta", 5e-4, refit_below=1)
    assert_matches_published(refits, "stder", "variant_se", 5e-4, refit_below=1)
    joint = "expected_score_snp_and_snp_x_sex.csv"
    assert_matches_published(
        joint, "pval", "variant_joint_neg_log10_p", 5e-3, interaction="sex", robust=False
    )


@pytest.mark.parametrize("frequency", [0.005, 0.3])
def test_empirical_scores_match_direct_saddlepoint(frequency):
    rng = np.random.default_rng(2)
    residuals, g = rng.gamma(0.5, size=400), rng.binomial(2, frequency, 400).astype(float)
    residuals, g = residuals - residuals.mean(), g - g.mean()
    variance = g @ g * residuals.var()
    levels, repeats = np.unique(g, return_counts=True)

    def compute_cgf(t):
        return repeats @ (special.logsumexp(np.outer(t * levels, residuals), axis=1) - np.log(400))

    def compute_tail(score):
        t = optimize.minimize_scalar(lambda t: compute_cgf(t) - t * score, bounds=(-200, 200)).x
        w = np.sqrt(2 * (t * score - compute_cgf(t)))
        v = (
            abs(t)
            * np.sqrt(
                max(compute_cgf(t + 1e-3) - 2 * compute_cgf(t) + compute_cgf(t - 1e-3), 1e-18)
            )
            / 1e-3
        )
        return stats.norm.sf(w + np.log(v / w) / w)

    scores = np.array([2.5, 4, 7]) * np.sqrt(variance)
    tails = EmpiricalScoreDistribution(residuals, np.zeros(400), step=0)
    actual = np.exp(tails.compute_log_p([np.tile(g, (3, 1))], scores, np.full(3, variance)))
    np.testing.assert_allclose(
        actual, [compute_tail(s) + compute_tail(-s) for s in scores], rtol=0.02
    )


def test_chi_square_and_t_tails_match_scipy():
    x = np.array([0, 1e-3, 0.7, 3, 7, 7.3, 20, 30])
    for df in range(1, 10):
        expected = -stats.chi2.logsf(x**2, df) / np.log(10)
        np.testing.assert_allclose(compute_chi2_neg_log10_p(x**2, df), expected, 1e-9, 1e-12)
    for df in (1000, 500_000):
        expected = -np.log10(2 * stats.t.sf(x, df))
        np.testing.assert_allclose(compute_student_neg_log10_p(-x, df), expected, 1e-9, 1e-12)


@pytest.fixture(scope="module")
def rare_variants():
    return make_genotypes(np.random.default_rng(3).binomial(2, 0.004, (3000, 2000)))


@pytest.mark.parametrize("family", ["poisson", "gamma", "ordinal", "multinomial", "cox"])
def test_gwas_rare_variants_skewed_null_traits_are_calibrated(rare_variants, family):
    rng, table = np.random.default_rng(4), make_phenotypes(2000)
    skewed = rng.gamma(0.5, np.exp(0.03 * (table.age.values[:, None] - 50)), (2000, 4))
    draws = {
        "poisson": rng.poisson(2 * skewed),
        "gamma": skewed,
        "cox": np.minimum(1 / skewed, 0.5),
    }
    traits = pd.DataFrame(draws.get(family, np.digitize(skewed, [2.5, 3.5])), table.index)
    options = {"event": traits < 0.5} if family == "cox" else {}
    hits = dg.gwas(rare_variants, traits, table.age, family=family, refit_below=0, **options)
    p = 10**-hits.variant_neg_log10_p.values
    assert 0.002 < np.mean(p < 0.01) < 0.013
    assert np.mean(p < 0.001) < 0.002


def test_gwas_poisson_failed_refit_keeps_score_test():
    y = np.random.default_rng(1).poisson(2, N) * (X[1] == 0)
    hits = run_gwas(y, family="poisson").isel(variants=1)
    assert hits.variant_status == VariantStatus.REFIT_FAILED
    assert hits.variant_neg_log10_p > 10
    assert hits.variant_beta < 0
    assert np.isnan(hits.variant_lrt_neg_log10_p)


@pytest.mark.parametrize(
    "family", ["poisson", "negative-binomial", "ordinal", "multinomial", "cox"]
)
def test_gwas_site_without_events_equals_exclusion(family):
    site = pd.Series(np.arange(N) < 30, TABLE.index, name="site")
    counts = np.random.default_rng(1).negative_binomial(1, 0.6, N).clip(max=4) * ~site
    options = {"family": family, "saddlepoint": False}
    y = counts.rename("y")
    if family == "cox":
        y, options["event"] = TABLE.height, counts > 0
    full, remainder = (
        dg.gwas(make_genotypes(X), y, site, **options),
        dg.gwas(make_genotypes(X), y[30:], **options),
    )
    np.testing.assert_allclose(full.variant_beta, remainder.variant_beta, atol=1e-4)


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
def test_gwas_two_categories_match_logistic(family):
    actual, expected = (
        run_gwas(TABLE.asthma, family=f, saddlepoint=False) for f in (family, "logistic")
    )
    np.testing.assert_allclose(actual.variant_neg_log10_p, expected.variant_neg_log10_p, atol=1e-5)


COUNTS = np.arange(N) % 4
EVENT = TABLE.asthma


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (COUNTS - 1, {"family": "poisson"}, "'y' must be a count, but is negative"),
        (COUNTS / 2, {"family": "negative-binomial"}, "'y' .* not an integer"),
        (COUNTS, {"family": "gamma"}, "'y' must be positive"),
        (COUNTS, {"family": "cox", "event": EVENT}, "'y' must be positive"),
        (COUNTS + 1, {"family": "cox"}, "needs event="),
        (COUNTS + 1, {"family": "cox", "event": 0 * EVENT}, "'y' has an event"),
        (COUNTS + 1, {"family": "cox", "event": EVENT, "entry": EVENT}, "'y' is not after"),
        (COUNTS + 1, {"family": "cox", "event": COVARIATES}, "2 columns for 1 traits"),
        (pd.Categorical(COUNTS, range(5)), {"family": "ordinal"}, "'4' of 'y' is empty"),
        (np.array(list("abcd"))[COUNTS], {"family": "ordinal"}, "'y' .* have no order"),
        (TABLE.height, {"family": "multinomial"}, "'y' has 600 categories"),
        (np.digitize(TABLE.age, [45, 55]), {"family": "ordinal"}, "'y' .* does not converge"),
        (np.digitize(TABLE.age, [45, 55]), {"family": "multinomial"}, "'y' .* does not converge"),
        (COUNTS, {"family": "poisson", "link": "probit"}, "link is for the ordinal"),
        (COUNTS, {"family": "multinomial", "offset": OFFSET}, "takes no offset"),
        (COUNTS, {"family": "poisson", "inverse_normal": True}, "for the linear"),
        (COUNTS, {"family": "linear", "interaction": "bmi"}, "one covariate .* 'bmi'"),
        (COUNTS, {"family": "linear", "condition": ["v1", "rs9"]}, "condition on 'rs9'"),
    ],
)
def test_gwas_invalid_family_input_raises(y, options, message):
    with pytest.raises(dg.DaskgenError, match=message):
        run_gwas(y, **options)
