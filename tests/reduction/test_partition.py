"""Partition against the R package's mapping keys, a reference implementation and its invariants."""

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy.stats import rankdata

import daskgen as dg
from daskgen.reduction.kmeans import cluster_by_kmeans

TABLE = dg.simulate.omics(60, 40, seed=2).astype(float)
X = TABLE.values


def compute_icc(x):
    (n, k), means = x.shape, x.mean(axis=1)
    between, within = k * means.var(ddof=1), x.var(axis=1).sum() * k / (n * (k - 1))
    return (between - within) / (between + (k - 1) * within)


def compute_min_r2(x):
    return (np.corrcoef(x.T, x.mean(axis=1))[-1, :-1] ** 2).min()


def compute_pc1_variance_ratio(x):
    return np.linalg.eigvalsh(np.corrcoef(x.T))[-1] / x.shape[1]


def compute_reference_partition(x, threshold, metric, reducer, transform=lambda v: v, niter=10):
    """Return the merged groups, rescanning every pair at every step."""
    groups, visited_pairs, failures = [(j,) for j in range(x.shape[1])], set(), 0
    while failures <= niter and len(groups) > 1:
        r = np.corrcoef([transform(reducer(x[:, list(g)])) for g in groups])
        pairs = [(-r[i, j].round(10), i, j) for i in range(len(r)) for j in range(i)]
        pairs = [pair for pair in pairs if (groups[pair[2]], groups[pair[1]]) not in visited_pairs]
        if not pairs:
            break
        _, i, j = min(pairs)
        a, b = groups[j], groups[i]
        visited_pairs.add((a, b))
        information = metric(x[:, list(a + b)])
        failures = 0 if information >= threshold else failures + 1
        if information >= threshold - 1e-4:
            groups = [g for g in groups if g not in (a, b)] + [a + b]
    return [sorted(g) for g in groups if len(g) > 1]


def get_merged_groups(fit):
    return [[i - 1 for i in rows] for rows in dg.mapping_key(fit).indices if len(rows) > 1]


def compute_row_mean(x):
    return x.mean(axis=1)


@pytest.fixture(scope="module")
def r_reference(shared_data):
    directory = shared_data / "partition"
    names = ("baxter_genus", "baxter_otu", "sim_blocks")
    return directory, {name: dg.read_features(directory / f"{name}.csv.gz") for name in names}


def test_partition_deterministic_keys_match_r_package(r_reference):
    directory, tables = r_reference
    count = 0
    for path in sorted((directory / "keys").glob("*.csv")):
        table, name, threshold = path.stem.split("__")
        if name in ("pc1", "kmeans"):  # these depend on LAPACK's signs and R's random numbers
            continue
        if name.startswith("super"):
            clusters = pd.read_csv(directory / f"clusters__{table}__{name[:8]}.csv", index_col=0)
            fit = dg.super_partition(
                tables[table], float(threshold), clusters=clusters.super_cluster
            )
        else:
            options = {"partitioner": name.split("_")[0]}
            options["correlation"] = "spearman" if "spearman" in name else "pearson"
            fit = dg.partition(tables[table], float(threshold), **options)
        key, expected = dg.mapping_key(fit), pd.read_csv(path)
        assert key.variable.tolist() == expected.variable.tolist(), path.name
        assert key.mapping.map(";".join).tolist() == expected.members.tolist(), path.name
        np.testing.assert_allclose(key.information, expected.information, rtol=0, atol=1e-10)
        count += 1
    assert count == 29


def test_partition_scores_match_r_package(r_reference):
    directory, tables = r_reference
    fit = dg.partition(tables["sim_blocks"], 0.6)
    expected = pd.read_csv(directory / "scores__sim_blocks__icc__0.6.csv.gz")
    np.testing.assert_allclose(fit.reduced[:, fit.group_size > 1], expected, atol=1e-8)

    fit = dg.partition(tables["sim_blocks"], 0.6, partitioner="pc1")
    group_indices = {
        ";".join(names): index for index, names in enumerate(dg.mapping_key(fit).mapping)
    }
    r_members = pd.read_csv(directory / "keys" / "sim_blocks__pc1__0.6.csv", index_col=0).members
    scores = pd.read_csv(directory / "scores__sim_blocks__pc1__0.6.csv.gz")
    common = [name for name in scores if r_members[name] in group_indices]
    assert len(common) > 20  # the signs of R's components change the other groups
    actual = fit.reduced.values[:, [group_indices[r_members[name]] for name in common]]
    np.testing.assert_allclose(np.abs(actual), scores[common].abs(), atol=1e-8)


@pytest.mark.parametrize(
    ("options", "reference_functions"),
    [
        ({}, (compute_icc, compute_row_mean)),
        ({"correlation": "spearman"}, (compute_icc, compute_row_mean, rankdata)),
        ({"partitioner": "minr2"}, (compute_min_r2, compute_row_mean)),
        ({"metric": "pc1"}, (compute_pc1_variance_ratio, compute_row_mean)),
        ({"metric": compute_min_r2}, (compute_min_r2, compute_row_mean)),
        (
            {"reducer": lambda x: np.median(x, axis=1)},
            (compute_icc, lambda x: np.median(x, axis=1)),
        ),
    ],
)
def test_partition_matches_reference(options, reference_functions):
    expected = compute_reference_partition(X, 0.45, *reference_functions)
    assert len(expected) > 2 and get_merged_groups(dg.partition(X, 0.45, **options)) == expected


def test_partition_ties_follow_feature_order():
    a, b = np.array([1.0, -1, 1, -1]), np.array([1.0, 1, -1, -1])
    assert get_merged_groups(dg.partition(np.column_stack([a, b, b, a]), 0.9)) == [[1, 2], [0, 3]]
    assert get_merged_groups(dg.partition(np.column_stack([a, b, b, a, b]), 0.9)) == [
        [0, 3],
        [1, 2, 4],
    ]


@pytest.mark.parametrize("n_samples", [3, 5])
def test_partition_spearman_ties_survive_rounding(n_samples):
    fit = dg.partition(X[:n_samples], 0.5, correlation="spearman")
    assert get_merged_groups(fit) == compute_reference_partition(
        X[:n_samples], 0.5, compute_icc, compute_row_mean, rankdata
    )


@pytest.mark.parametrize("scale", [1e-95, 1e95])
@pytest.mark.parametrize("partitioner", ["icc", "minr2", "pc1"])
def test_partition_is_scale_invariant(partitioner, scale):
    fits = [dg.partition(X * s, 0.5, partitioner=partitioner) for s in (1, scale)]
    assert get_merged_groups(fits[0]) == get_merged_groups(fits[1])
    np.testing.assert_allclose(fits[0].reduced[:, -1], fits[1].reduced[:, -1])


def test_partition_blocked_samples_match_reference(monkeypatch):
    monkeypatch.setattr("daskgen.reduction.blocks._SLICE_CELLS", 1)
    x = dg.simulate.omics(600, 20, seed=2).values.astype(float)
    fit = dg.partition(x, 0.45)
    assert get_merged_groups(fit) == compute_reference_partition(
        x, 0.45, compute_icc, compute_row_mean
    )
    mean = compute_row_mean(x[:, get_merged_groups(fit)[-1]])
    np.testing.assert_allclose(fit.reduced[:, -1], (mean - mean.mean()) / mean.std(ddof=1))


@pytest.mark.parametrize("k", [2, 9, 30])
def test_kmeans_matches_lloyd(k):
    centers = X.T[np.random.default_rng(1).permutation(40)[:k]]
    for _ in range(10):
        labels = ((X.T[:, None] - centers) ** 2).sum(axis=2).argmin(axis=1)
        for label in set(labels):
            centers[label] = X.T[labels == label].mean(axis=0)
    np.testing.assert_array_equal(
        cluster_by_kmeans(X.T, k, 1), np.unique(labels, return_inverse=True)[1]
    )


def test_partition_large_niter_tries_every_pair():
    assert get_merged_groups(dg.partition(X, 0.3, niter=10**6)) == compute_reference_partition(
        X, 0.3, compute_icc, compute_row_mean, niter=10**6
    )


@given(
    seed=st.integers(0, 1000),
    threshold=st.floats(0, 1),
    partitioner=st.sampled_from(["icc", "minr2", "pc1", "stdmi", "kmeans"]),
    cluster_size=st.sampled_from([7, 100]),
)
def test_super_partition_groups_are_disjoint_and_meet_threshold(
    seed, threshold, partitioner, cluster_size
):
    x = dg.simulate.omics(30, 24, seed=seed).values.astype(float)
    x[:, 3], x[:, 9], x[:, 5], x[:, 7] = 0.1, 0.1, x[:, 4], -x[:, 6]
    fit = dg.super_partition(x, threshold, partitioner=partitioner, cluster_size=cluster_size)
    key = dg.mapping_key(fit)
    assert sorted(key.indices.explode()) == list(range(1, 25))
    assert (fit.group_size.values[fit.feature_group.values[[3, 9]]] == 1).all()
    assert key.information.min() >= threshold - 1e-4
    metric = {
        "icc": compute_icc,
        "kmeans": compute_icc,
        "minr2": compute_min_r2,
        "pc1": compute_pc1_variance_ratio,
    }.get(partitioner)
    for rows, information, column in zip(
        key.indices, key.information, fit.reduced.values.T, strict=True
    ):
        members = x[:, np.array(rows) - 1]
        if len(rows) == 1:
            assert information == 1 and (column == members[:, 0]).all()
        elif members.sum(axis=1).any():
            assert column.mean() == pytest.approx(0) and column.std(ddof=1) == pytest.approx(1)
            assert metric is None or information == pytest.approx(metric(members))


@pytest.mark.parametrize("search", ["binary", "linear"])
def test_partition_kmeans_recovers_correlated_blocks(search):
    generator = np.random.default_rng(0)
    x = np.repeat(generator.normal(size=(50, 3)), 10, axis=1) + generator.normal(0, 0.1, (50, 30))
    fit = dg.partition(x, 0.9, partitioner="kmeans", search=search)
    assert fit.sizes["groups"] < 12
    assert all(len({j // 10 for j in rows}) == 1 for rows in get_merged_groups(fit))
    assert (np.diff(fit.group_information[fit.group_size > 1]) >= 0).all()


def test_partition_is_shift_invariant():
    assert get_merged_groups(dg.partition(X + 1e7, 0.4)) == get_merged_groups(dg.partition(X, 0.4))


@pytest.mark.parametrize("partitioner", ["icc", "pc1"])
def test_apply_partition_uses_fitted_scale(partitioner, monkeypatch):
    fit = dg.partition(TABLE, 0.5, partitioner=partitioner)
    monkeypatch.setattr("daskgen.reduction.features.BLOCK_FEATURES", 7)
    new = dg.apply_partition(TABLE[5:6, ::-1], fit)
    np.testing.assert_allclose(new.reduced, fit.reduced[5:6])
    assert new.sample_id.values.tolist() == ["S6"] and (new.group_id == fit.group_id).all()
    with pytest.raises(dg.DaskgenError, match=r"lacks 1 of .* 'f1'"):
        dg.apply_partition(TABLE[:, 1:], fit)


def test_apply_partition_requires_custom_reducer():
    def compute_row_max(x):
        return x.max(axis=1)

    fit = dg.partition(X, 0.5, reducer=compute_row_max)
    np.testing.assert_array_equal(
        fit.reduced[:, -1], compute_row_max(X[:, get_merged_groups(fit)[-1]])
    )
    np.testing.assert_array_equal(
        dg.apply_partition(X, fit, reducer=compute_row_max).reduced, fit.reduced
    )
    with pytest.raises(dg.DaskgenError, match="reducer="):
        dg.apply_partition(X, fit)


def test_permutation_test_high_threshold_merges_nothing():
    test = dg.partition_test(X, [0.05, 0.6], n_permutations=8, niter=50)
    for index, threshold in enumerate([0.05, 0.6]):
        fit = dg.partition(X, threshold, niter=50)
        assert test.n_merged_groups[index] == len(get_merged_groups(fit))
        assert test.n_merged_features[index] == sum(map(len, get_merged_groups(fit))) > 0
        assert test.min_information[index] == pytest.approx(fit.group_information.min())
    assert test.expected_n_merged_groups[0] > 0 and test.expected_n_merged_groups[1] == 0
    assert len(set(test.permuted_min_information.values[0])) == 8
    with dask.config.set(scheduler="sync"):
        assert test.identical(dg.partition_test(X, [0.05, 0.6], n_permutations=8, niter=50))
    line = dg.plot.partition_test(test, ax=Figure().add_subplot()).lines[0]
    assert list(line.get_ydata()) == list(test.n_merged_features)


@pytest.mark.parametrize("threshold", [0.5, 1])
@pytest.mark.parametrize("plot", ["group_information", "group_sizes"])
def test_group_plots_count_merged_groups(plot, threshold):
    fit = dg.partition(X, threshold)
    ax = getattr(dg.plot, plot)(fit, ax=Figure().add_subplot())
    assert sum(bar.get_height() for bar in ax.patches) == len(get_merged_groups(fit))


def test_partition_low_threshold_warns(caplog):
    dg.partition(X, 0.2, partitioner="stdmi")
    assert "may merge unrelated" in caplog.text
