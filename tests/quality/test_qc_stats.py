from fractions import Fraction
from math import comb, log10

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import daskgen as dg
from daskgen.stats.exact_tests import compute_fisher_neg_log10_p, compute_hwe_neg_log10_p
from reference import compute_dosages, make_dataset, write_vcf


def compute_exact_hwe_neg_log10_p(ref, het, alt):
    n, n_alt = ref + het + alt, het + 2 * alt
    configuration_counts = {
        h: comb(n, h) * comb(n - h, (n_alt - h) // 2) * 2**h
        for h in range(n_alt % 2, min(n_alt, 2 * n - n_alt) + 1, 2)
    }
    p = Fraction(
        sum(w for w in configuration_counts.values() if w <= configuration_counts[het]),
        sum(configuration_counts.values()),
    )
    return log10(p.denominator) - log10(p.numerator)


@given(st.tuples(*[st.integers(0, 3) | st.integers(0, 150)] * 3).filter(sum))
def test_hwe_matches_exact_enumeration(counts):
    actual = compute_hwe_neg_log10_p(np.array([counts]))[0]
    assert actual == pytest.approx(compute_exact_hwe_neg_log10_p(*counts), abs=1e-8)


def test_hwe_large_counts_are_accurate():
    counts = np.array([[499_500, 0, 500], [125_500, 249_000, 125_500], [0, 0, 0]])
    extreme, moderate, undefined = compute_hwe_neg_log10_p(counts)
    assert (
        extreme == pytest.approx(compute_exact_hwe_neg_log10_p(*counts[0].tolist()))
        and extreme > 1000
    )
    assert 10**-moderate == pytest.approx(stats.chi2.sf(8, 1), rel=0.02) and np.isnan(undefined)


@given(st.tuples(*[st.integers(0, 3) | st.integers(0, 300)] * 4))
def test_fisher_matches_scipy(cells):
    expected = stats.fisher_exact(np.reshape(cells, (2, 2))).pvalue
    assert 10 ** -compute_fisher_neg_log10_p(*np.array(cells)[:, None])[0] == pytest.approx(
        expected, 1e-6
    )


def test_stats_match_numpy(calls, ingest_calls, small_chunks):
    x, ds = compute_dosages(calls), ingest_calls(calls)
    for actual, axis, kind in (
        (dg.variant_stats(ds), 0, "variant"),
        (dg.sample_stats(ds), 1, "sample"),
    ):
        for code, name in enumerate(["n_hom_ref", "n_het", "n_hom_alt"]):
            np.testing.assert_array_equal(actual[f"{kind}_{name}"], (x == code).sum(axis))
        np.testing.assert_allclose(actual[f"{kind}_call_rate"], (x >= 0).mean(axis))


def test_stats_match_plink(calls, plink2, run_command, tmp_path):
    vcf, out = write_vcf(tmp_path / "a.vcf", calls), tmp_path / "a"
    reports = ("--freq", "--hardy", "--missing", "--het")
    plink2("--vcf", vcf, "--vcf-half-call", "m", *reports, "--threads", 1, "--out", out)
    run_command("ingest", vcf, "-o", tmp_path / "a.vcz")
    run_command("stats", tmp_path / "a.vcz", "-o", out)
    for name in ("variants", "samples"):
        run_command("stats", tmp_path / "a.vcz", "--only", name, "-o", tmp_path / name)
        (single_path,) = tmp_path.glob(f"{name}.*")
        assert single_path.read_bytes() == (tmp_path / f"a.{name}.tsv").read_bytes()
    variants, samples = (pd.read_table(f"{out}.{name}.tsv") for name in ("variants", "samples"))
    for actual, suffix, column in [
        (variants.effect_allele_frequency, "afreq", "ALT_FREQS"),
        (1 - variants.call_rate, "vmiss", "F_MISS"),
        (1 - samples.call_rate, "smiss", "F_MISS"),
        (samples.inbreeding, "het", "F"),
    ]:
        np.testing.assert_allclose(actual, pd.read_table(f"{out}.{suffix}")[column], atol=1e-5)
    expected = pd.read_table(f"{out}.hardy").P
    np.testing.assert_allclose(
        10 ** -variants.hwe_neg_log_10_p_value.fillna(0), expected, rtol=1e-3
    )


@pytest.mark.services
def test_stats_match_sgkit(calls):
    sgkit = pytest.importorskip("sgkit")
    from sgkit.stats.hwe import hardy_weinberg_p_value

    complete_calls = np.where((calls[:80] < 0).any(axis=2, keepdims=True), -1, calls[:80])
    actual = dg.variant_stats(make_dataset(complete_calls))
    assert set(actual) - set(vars(sgkit.variables)) <= {"variant_hwe_neg_log10_p"}
    counts = zip(
        *(actual[f"variant_n_{n}"].values for n in ("het", "hom_ref", "hom_alt")), strict=True
    )
    expected = [hardy_weinberg_p_value(*map(int, row)) for row in counts]
    np.testing.assert_allclose(actual.variant_hwe_p_value, expected, rtol=1e-6)
