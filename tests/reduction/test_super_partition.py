"""The minimum spanning tree, Genie clustering and Super Partition end to end."""

import dask
import numpy as np
import pandas as pd
import pytest
from scipy.cluster.hierarchy import linkage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import daskgen as dg
from daskgen.engine.tasks import compute_tasks
from daskgen.reduction import features
from daskgen.reduction.clusters import build_tree_task, cluster_by_genie


def build_spanning_tree(data):
    table = features.BlockedFeatures.from_data(data)
    return compute_tasks([build_tree_task(table, np.arange(len(table.ids)))])[0].edges


def build_edge_cases():
    generator = np.random.default_rng(0)
    noise = generator.normal(size=(37, 450))
    return {
        "blocks": dg.simulate.omics(50, 450).values,
        "ties": generator.integers(0, 2, (7, 450)),
        "too close for eight bits": noise[:, np.arange(450) % 3] + 1e-3 * noise,
        "too close for float32": noise[:, np.arange(450) % 3] + 1e-9 * noise,
        "far from zero": 1e9 + noise,
        "scales": noise * 10.0 ** generator.uniform(-30, 30, 450),
        "enormous": 1e95 * noise,
        "minute": 1e-95 * noise,
        "levels": noise + 1e7 * (np.arange(450) % 3),
        "only levels": np.tile(1e60 * noise[0], (37, 1)),
        "outliers": generator.standard_cauchy((37, 450)),
        "a line": np.tile(np.arange(450.0) ** 2, (3, 1)),
        "two": noise[:, :2],
    }


@pytest.mark.parametrize("block_features", [64, 120, 4096])
@pytest.mark.parametrize("case", build_edge_cases())
def test_spanning_tree_matches_single_linkage(case, block_features, backend, monkeypatch):
    monkeypatch.setattr(features, "BLOCK_FEATURES", block_features)
    x = build_edge_cases()[case]
    edges, points = build_spanning_tree(x), x.T.astype(float)
    np.testing.assert_allclose(np.sqrt(edges.weights), linkage(points)[:, 2], rtol=1e-12)
    lengths = ((points[edges.endpoints[:, 0]] - points[edges.endpoints[:, 1]]) ** 2).sum(axis=1)
    np.testing.assert_allclose(edges.weights, lengths, rtol=1e-12)
    graph = coo_array((np.ones(len(lengths)), tuple(edges.endpoints.T)), (len(points),) * 2)
    assert connected_components(graph)[0] == 1


def test_genie_matches_definition():
    endpoints = build_spanning_tree(dg.simulate.omics(20, 150)).endpoints
    labels, unused = np.arange(150), list(range(149))
    for count in range(150, 1, -1):
        np.testing.assert_array_equal(
            cluster_by_genie(endpoints, count), np.unique(labels, return_inverse=True)[1]
        )
        size, sizes = np.bincount(labels)[labels], np.unique(labels, return_counts=True)[1]
        is_even = np.abs(sizes[:, None] - sizes).sum() / 2 <= 0.05 * (count - 1) * 150
        edge = next(e for e in unused if is_even or size[endpoints[e]].min() == sizes.min())
        unused.remove(edge)
        low, high = sorted(labels[endpoints[edge]])
        labels[labels == high] = low


@pytest.mark.parametrize("name", ["sim_blocks__super150", "baxter_otu__super400"])
def test_genie_first_pass_matches_genieclust(name, shared_data):
    directory = shared_data / "partition"
    expected = pd.read_csv(directory / f"clusters__{name}.csv").genie_first_pass
    endpoints = build_spanning_tree(directory / f"{name.split('__')[0]}.csv.gz").endpoints
    np.testing.assert_array_equal(cluster_by_genie(endpoints, expected.max()) + 1, expected)


def test_super_partition_correlated_blocks_match_partition():
    table = dg.simulate.omics(200, 1500)
    fits = dg.partition(table, 0.6), dg.super_partition(table, 0.6, cluster_size=300)
    partition_groups, super_groups = (
        {tuple(rows) for rows in dg.mapping_key(fit).indices} for fit in fits
    )
    # the paper's agreement metric and reported value
    assert len(partition_groups & super_groups) / len(super_groups) > 0.969
    sizes = np.bincount(fits[1].feature_cluster)
    assert sizes[0] == sizes.max() <= 300 and len(partition_groups) < 1200


def test_super_partition_single_cluster_equals_partition():
    table = dg.simulate.omics(40, 90)
    assert (
        dg.super_partition(table, 0.5).drop_vars("feature_cluster").equals(dg.partition(table, 0.5))
    )


def test_super_partition_identical_features_respect_cluster_size():
    x = np.tile(np.arange(5.0)[:, None], 130)
    fit = dg.super_partition(x, 0.9, cluster_size=20)
    assert np.bincount(fit.feature_cluster).max() <= 20
    assert fit.sizes["groups"] == fit.feature_cluster.max() + 1


def test_super_partition_ties_independent_of_kernels_and_threads(monkeypatch):
    monkeypatch.setattr(features, "BLOCK_FEATURES", 64)
    x, fits = build_edge_cases()["ties"], []
    for settings in ({"num_workers": 3}, {"scheduler": "sync", "daskgen.kernels": "portable"}):
        with dask.config.set(settings):
            fits.append(dg.super_partition(x, 0.7, cluster_size=60))
    assert fits[0].identical(fits[1])


def test_super_partition_failed_kmeans_split_keeps_neighbors(monkeypatch):
    monkeypatch.setattr(
        "daskgen.reduction.clusters.cluster_by_kmeans", lambda x, *_: np.zeros(len(x), int)
    )
    generator = np.random.default_rng(0)
    x = np.tile(generator.normal(size=(30, 20)), 3) + generator.normal(0, 0.05, (30, 60))
    fit = dg.super_partition(x, 0.9, cluster_size=12)
    assert np.bincount(fit.feature_cluster).max() <= 12 and fit.sizes["groups"] <= 24
