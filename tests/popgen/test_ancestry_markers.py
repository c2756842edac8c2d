import numpy as np
import pandas as pd
import pytest
from scipy import stats

import daskgen as dg
from daskgen.popgen.ancestry_markers import ancestry_markers
from reference import compute_dosages, make_dataset, make_sample_ids

LABELS = pd.Series(np.array(["A", "B", "C", None])[np.arange(301) % 4], make_sample_ids(301))


def run_g_test(x, labels, ploidy=2):
    alleles = pd.DataFrame({"alt": x * ploidy / 2, "ref": (2 - x) * ploidy / 2})
    table = alleles.groupby(labels.to_numpy()).sum()
    return stats.chi2_contingency(table, correction=False, lambda_="log-likelihood")


def test_ancestry_markers_statistic_matches_g_test(calls):
    result = ancestry_markers(make_dataset(calls[:100]), LABELS[::-1], 5, balance=False)
    x = compute_dosages(calls[:100])
    frequency = pd.DataFrame(x)[LABELS.notna().to_numpy()].mean() / 2
    tested = frequency.between(0.01, 0.99).to_numpy()
    np.testing.assert_array_equal(result.variant_rank > 0, tested)
    expected = [run_g_test(column, LABELS) for column in x.T[tested]]
    np.testing.assert_allclose(result.variant_lrt[tested], [e.statistic for e in expected], 1e-7)
    np.testing.assert_allclose(
        10 ** -result.variant_neg_log10_p[tested], [e.pvalue for e in expected]
    )
    means = pd.DataFrame(x).groupby(LABELS.to_numpy()).mean().T / 2
    np.testing.assert_allclose(result.variant_frequency, means)
    best = result.variant_lrt.to_series().nlargest(5).index
    assert set(np.flatnonzero(result.variant_is_marker)) == set(best)


def test_ancestry_markers_male_x_counts_one_allele():
    calls = np.random.default_rng(0).integers(0, 2, (20, 301, 2), np.int8)
    is_male = np.arange(301) < 140
    calls[10:, is_male, 1] = -2
    sex = pd.Series(np.where(is_male, "male", "female"), LABELS.index)
    ds = make_dataset(calls, ("1", "X")).assign_attrs(build="GRCh38")
    actual, x = ancestry_markers(ds, LABELS, 3, sex=sex).variant_lrt, compute_dosages(calls)
    assert actual[3] == pytest.approx(run_g_test(x[:, 3], LABELS).statistic)
    assert actual[15] == pytest.approx(run_g_test(x[:, 15], LABELS, 2 - is_male).statistic)


def test_ancestry_markers_prune_in_rank_order(calls):
    calls = np.repeat(calls[:40], 12, axis=0)  # forces more than one read of candidates
    calls[np.random.default_rng(0).random(calls.shape) < 0.01] = 0
    result = ancestry_markers(
        make_dataset(calls), LABELS, 10, balance=False, r2=0.3, window_kb=0.02
    )
    r2, ranks, retained = (
        pd.DataFrame(compute_dosages(calls)).corr() ** 2,
        result.variant_rank.values,
        [],
    )
    for row in np.argsort(ranks)[(ranks == 0).sum() :]:
        retained += [row] * (not any(abs(row - k) <= 20 and r2[row][k] > 0.3 for k in retained))
    assert set(np.flatnonzero(result.variant_is_marker)) == set(retained[:10])
    assert ranks[retained[9]] > 40


def test_ancestry_markers_balance_separates_close_populations():
    frequency = np.repeat([[0.9, 0.1, 0.1, 0.5], [0.5, 0.7, 0.3, 0.5]], 30, axis=0)
    draws = np.random.default_rng(0).random((60, 301, 2))
    ds = make_dataset((draws < frequency[:, np.arange(301) % 4, None]).astype(np.int8))
    balanced, ranked = (ancestry_markers(ds, LABELS, 20, balance=b) for b in (True, False))
    assert ranked.variant_is_marker[30:].sum() == 0
    assert 10 < balanced.variant_is_marker[30:].sum() < balanced.variant_is_marker.sum() == 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": LABELS[LABELS == "A"]}, "from 2 to 100.*got 1 "),
        ({"labels": pd.Series(np.arange(301.0), LABELS.index)}, "column of populations"),
        ({"labels": pd.DataFrame({"a": LABELS, "b": LABELS})}, "one column"),
        ({"r2": 2}, "r2 must"),
        ({"n_markers": 0}, "n_markers must"),
        ({"min_maf": 0.5}, "No variant"),
    ],
)
def test_ancestry_markers_invalid_input_raises(calls, options, message):
    with pytest.raises(dg.DaskgenError, match=message):
        ancestry_markers(make_dataset(calls[:9]), **{"labels": LABELS} | options)


def test_ancestry_markers_classify_held_out_genomes(shared_data, run_command, tmp_path):
    directory, store = shared_data / "1000g" / "example", tmp_path / "a.vcz"
    ds = dg.ingest(directory / "1kg_example.vcf.gz", store)
    groups = dg.read_table(directory / "1kg_example_samples.tsv")["super_population"]
    groups = groups.loc[ds.sample_id.values].astype(str)
    groups[::2].to_csv(tmp_path / "train.tsv", sep="\t")
    options = "--labels", tmp_path / "train.tsv", "-n", 50, "--r2", 0.2, "-o", tmp_path / "a"
    run_command("ancestry-markers", store, *options)
    assert pd.read_table(tmp_path / "a.markers.tsv").lrt.is_monotonic_decreasing

    def compute_error_rate(variants):
        x = pd.DataFrame(compute_dosages(dg.select(ds, variants=variants).call_genotype.values))
        assert x.shape[1] == 50
        training_groups = x[::2].groupby(groups[::2].to_numpy())
        p = (training_groups.sum() + 1) / (2 * training_groups.count() + 2)
        likelihood = x[1::2] @ np.log(p).T + (2 - x[1::2]) @ np.log(1 - p).T
        return (likelihood.idxmax(axis=1).to_numpy() != groups[1::2].to_numpy()).mean()

    panel_error_rate = compute_error_rate((tmp_path / "a.markers.id").read_text().split())
    rng = np.random.default_rng(0)
    random_error_rate = np.mean(
        [compute_error_rate(rng.choice(3068, 50, replace=False)) for _ in range(3)]
    )
    assert panel_error_rate < 0.6 * random_error_rate
