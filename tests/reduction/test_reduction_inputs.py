"""Partition's input formats, input validation and commands."""

import sys

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import daskgen as dg
from daskgen.engine.resources import get_current_workers
from daskgen.engine.tasks import compute_tasks
from daskgen.reduction import features
from daskgen.reduction.clusters import build_tree_task

X = dg.simulate.omics(30, 12, seed=2).values.astype(float).round(3)
FRAME = pd.DataFrame(X, [f"s{i}" for i in range(30)], [f"g{j}" for j in range(12)])


def write_table(directory, kind):
    path = directory / f"table.{kind}"
    if kind == "csv":
        FRAME.to_csv(path)
    elif kind == "tsv.gz":
        FRAME.to_csv(path, sep="\t", index_label="tube")
    elif kind == "txt":
        FRAME.to_csv(path, sep=";", decimal=",", index_label="IID")
    elif kind == "parquet":
        FRAME.rename_axis("sample_id").reset_index().to_parquet(path)
    elif kind == "pq":
        FRAME.to_parquet(path)
    else:
        coords = {"who": FRAME.index.to_numpy(object), "gene": FRAME.columns.to_numpy(object)}
        xr.Dataset({"level": (("who", "gene"), X)}, coords).to_zarr(path, consolidated=False)
    return path


@pytest.mark.parametrize("kind", ["csv", "tsv.gz", "txt", "parquet", "pq", "zarr"])
def test_partition_file_input_matches_dataframe(kind, tmp_path):
    expected = dg.partition(FRAME, 0.4)
    assert expected.sizes["groups"] < 12 and expected.sample_id[1] == "s1"
    xr.testing.assert_allclose(dg.partition(write_table(tmp_path, kind), 0.4), expected)


def test_partition_without_ids_numbers_samples(tmp_path):
    zarr.save(str(tmp_path / "bare.zarr"), X)
    FRAME.to_csv(tmp_path / "bare.csv", index=False)
    expected = dg.partition(FRAME, 0.4).reduced.values
    for data in (X, da.from_array(X, (7, 5)), zarr.array(X), *tmp_path.iterdir()):
        fit = dg.partition(data, 0.4)
        np.testing.assert_allclose(fit.reduced, expected)
        assert fit.sample_id[0] == "1"


def test_partition_genotypes_are_mean_imputed(calls, ingest_calls, run_command, tmp_path):
    ds = dg.select(ingest_calls(calls[:80]), samples=slice(100))
    values = dg.GenotypeMatrix(ds).map(lambda block: block).T.astype(np.float32)
    fit = dg.super_partition(ds, 0.1, cluster_size=50)
    expected = dg.super_partition(values, 0.1, cluster_size=50)
    np.testing.assert_array_equal(fit.reduced, expected.reduced)
    assert fit.sizes["groups"] < 80
    assert dg.select(ds, variants=fit.feature_id.values[:3]).sizes["variants"] == 3
    run_command("partition", tmp_path / "cohort.vcz", "--threshold", 0.1, "-o", tmp_path / "a")
    assert len(dg.read_features(tmp_path / "a.reduced.tsv")) == 301


@pytest.mark.parametrize("analysis", ["partition", "super_partition"])
@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (FRAME.assign(g4=FRAME.g4.mask(FRAME.g4 > 0)), {}, "'g4' has missing values"),
        (FRAME.assign(g4=pd.array([None, 1] * 15, "Int64")), {}, "'g4' has missing values"),
        (np.ma.masked_equal(X, X[0, 1]), {}, "'x2'.* has missing values"),
        (FRAME.assign(g5=np.inf), {}, "'g5' holds an infinite"),
        (FRAME.assign(g5=FRAME.g5 * 1e-200), {}, "'g5' holds only values under"),
        (FRAME.T.rename_axis("probe"), {}, "features in rows .* its transpose"),
        (xr.Dataset(), {}, "0 variables of two dimensions"),
        (FRAME.assign(site="a"), {}, "'site' is not numeric"),
        (FRAME.rename(columns={"g2": "g1"}), {}, "More than one feature is named 'g1'"),
        (FRAME.rename(index={"s2": "s1"}), {}, "More than one sample is named 's1'"),
        (FRAME.rename(columns={"g2": "reduced_var_1"}), {}, "another prefix"),
        (FRAME[:2], {}, "needs 3 samples"),
        (FRAME[[]], {}, "0 features"),
        (X[0], {}, "two dimensions"),
        (X.astype(str), {}, "real numbers"),
        ("absent.csv", {}, "Cannot read absent.csv"),
        (X, {"threshold": 50}, "threshold must be a number between 0 and 1"),
        (X, {"threshold": np.nan}, "threshold must"),
        (X, {"partitioner": "best"}, "partitioner must be one of"),
        (X, {"niter": -1}, "niter must"),
        (X, {"metric": lambda x: x}, "must return one number"),
        (X, {"reducer": np.mean}, "a number for each of the 30 samples"),
    ],
)
def test_partition_invalid_input_raises(analysis, data, options, message):
    with pytest.raises(dg.DaskgenError, match=message):
        getattr(dg, analysis)(data, **{"threshold": 0.4} | options)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize(
    "table",
    [
        FRAME.T.rename_axis("Gene ID"),
        FRAME.T.set_axis(range(7157, 7169)).rename_axis("entrez_id"),
        FRAME.T.set_axis([f"cg{j:08}" for j in range(12)]),
        FRAME.T.set_axis([f"GSM{i}" for i in range(30)], axis=1).rename_axis("sample"),
    ],
)
def test_read_features_in_rows_transposes(table, kind, tmp_path):
    path = tmp_path / f"a.{kind}"
    getattr(table, f"to_{kind}")(path)
    with pytest.raises(dg.DaskgenError, match=r"features in rows .* --features-in-rows"):
        dg.partition(path, 0.4)
    fit = dg.partition(dg.read_features(path, features_in_rows=True), 0.4)
    np.testing.assert_allclose(fit.reduced, dg.partition(FRAME, 0.4).reduced)
    assert fit.feature_id.values.tolist() == list(map(str, table.index))
    assert fit.sample_id.values.tolist() == list(table)
    untransposed = dg.partition(dg.read_features(path, features_in_rows=False), 0.4)
    assert untransposed.sizes["features"] == 30


def test_read_features_total_row_raises(tmp_path):
    table = pd.concat([FRAME, FRAME.sum().to_frame("Total").T])
    for features_in_rows in (False, True):
        (table.T if features_in_rows else table).to_csv(tmp_path / "a.csv")
        with pytest.raises(dg.DaskgenError, match="'Total', which looks like a summary"):
            dg.read_features(tmp_path / "a.csv", features_in_rows=features_in_rows)


def test_read_features_finds_id_in_any_column(tmp_path):
    FRAME.T.assign(Symbol=list(FRAME)).to_csv(tmp_path / "a.csv", index=False)
    table = dg.read_features(tmp_path / "a.csv", features_in_rows=True)
    assert table.feature_id.values.tolist() == list(FRAME) and (table == X).all()


def test_apply_partition_ignores_extra_columns():
    fit = dg.partition(FRAME.astype(object), 0.4)
    for data in (FRAME.assign(site="a"), xr.DataArray(FRAME.assign(weight=np.nan))):
        np.testing.assert_allclose(dg.apply_partition(data, fit).reduced, fit.reduced)


def test_apply_partition_missing_call_uses_fitted_mean(calls, ingest_calls):
    ds = ingest_calls(calls[:60])
    fit = dg.partition(dg.select(ds, variants=slice(10, 50)), 0.1)
    new = dg.apply_partition(dg.select(ds, samples=slice(2)), fit)
    assert (calls[10:50, :2] < 0).any()
    np.testing.assert_allclose(new.reduced, fit.reduced[:2], atol=1e-5)


@pytest.mark.parametrize("cache_fraction", [0, 0.3])
def test_features_genotypes_stay_packed_or_are_reread(
    cache_fraction, calls, ingest_calls, monkeypatch
):
    monkeypatch.setattr(features, "BLOCK_FEATURES", 32)
    monkeypatch.setattr(features, "_MAX_CACHE_FRACTION", cache_fraction)
    ds = ingest_calls(calls[:150])
    values = dg.GenotypeMatrix(ds).map(lambda block: block).T.astype(np.float32)
    table, workers = features.BlockedFeatures.from_data(ds).reserve_cache(get_current_workers())
    table = table.cache_blocks(workers)
    rows, edges = np.arange(0, 150, 2), []
    assert sum(map(sys.getsizeof, compute_tasks(table.blocks))) < values.size * (
        0.05 + cache_fraction
    )
    for data in (table, features.BlockedFeatures.from_data(values)):
        edges.append(compute_tasks([build_tree_task(data, rows)])[0].edges.endpoints)
    np.testing.assert_array_equal(*edges)
    fits = [dg.super_partition(data, 0.1, cluster_size=30) for data in (ds, values)]
    np.testing.assert_array_equal(fits[0].reduced, fits[1].reduced)


def test_partition_out_writes_zarr_on_workers(monkeypatch, tmp_path):
    monkeypatch.setattr(features, "BLOCK_FEATURES", 3)
    monkeypatch.setattr("daskgen.reduction.mapping._BAND_CELLS", 1)
    expected = dg.partition(FRAME, 0.4)
    fit = dg.partition(FRAME, 0.4, out=tmp_path / "a.zarr")
    assert min(fit.reduced.data.numblocks) > 1
    xr.testing.assert_identical(fit.compute(), expected)
    new = dg.apply_partition(FRAME, fit, out=tmp_path / "b.zarr")
    np.testing.assert_array_equal(new.reduced, expected.reduced)
    reloaded = dg.read_features(tmp_path / "b.zarr")
    assert reloaded.feature_id.values.tolist() == expected.group_id.values.tolist()
    assert reloaded.sample_id.values.tolist() == list(FRAME.index)
    with pytest.raises(dg.DaskgenError, match="overwrite"):
        dg.super_partition(FRAME, 0.4, out=tmp_path / "a.zarr")


def test_partition_over_memory_budget_raises():
    with dask.config.set({"daskgen.memory": "1GB"}):
        with pytest.raises(dg.DaskgenError, match="or use super_partition"):
            dg.partition(np.zeros((3, 20_000)), 0.5)
        with pytest.raises(dg.DaskgenError, match="use fewer features"):
            dg.super_partition(da.zeros((50_000, 2000)), 0.5)
        with pytest.raises(dg.DaskgenError, match="out="):
            dg.super_partition(da.zeros((25_000, 2000)), 0.5)


@pytest.mark.parametrize(
    ("cell", "message"),
    [("NA", "'b' has missing"), ("low", "(such as 'low')"), ("-9", "'b' holds -9")],
)
def test_partition_command_invalid_cell_names_column(cell, message, run_command, tmp_path):
    (tmp_path / "a.csv").write_text(f"a,b\n1,2\n2,{cell}\n3,5\n4,4\n")
    arguments = "partition", tmp_path / "a.csv", "--threshold", 0.5, "-o", tmp_path / "a"
    assert message in run_command(*arguments, fails=True)


def test_partition_commands_match_api(run_command, tmp_path):
    table, out = write_table(tmp_path, "csv"), tmp_path / "a"
    fit = dg.super_partition(FRAME, 0.4, cluster_size=8)
    options = "--threshold", 0.4, "--cluster-size", 8, "--zarr", tmp_path / "a.zarr", "--plot"
    run_command("super-partition", table, *options, "-o", out)
    reduced = dg.read_table(tmp_path / "a.reduced.tsv")
    np.testing.assert_allclose(reduced, fit.reduced, rtol=1e-5)
    np.testing.assert_allclose(dg.open_store(tmp_path / "a.zarr").reduced, fit.reduced)
    key = pd.read_table(tmp_path / "a.key.tsv")
    assert key.mapping.str.split(";").tolist() == dg.mapping_key(fit).mapping.tolist()
    assert list(reduced) == key.variable.tolist() and (tmp_path / "a.png").stat().st_size

    (tmp_path / "two").write_text("s3\ns7\n")
    options = "--keep", tmp_path / "two", "-o", tmp_path / "b"
    run_command("apply-partition", table, "--fit", tmp_path / "a.fit.json", *options)
    np.testing.assert_allclose(dg.read_table(tmp_path / "b.reduced.tsv"), reduced.iloc[[3, 7]])
    assert "not a .fit" in run_command(
        "apply-partition", table, "--fit", table, *options, "--overwrite", fails=True
    )

    FRAME.T.to_csv(table)
    options = "--features-in-rows", "--thresholds"
    run_command("partition-test", table, *options, "0.2,0.4", "--permutations", 3, "-o", out)
    expected = dg.partition_test(FRAME, [0.2, 0.4], n_permutations=3)
    actual = pd.read_table(tmp_path / "a.test.tsv").n_merged_features
    assert actual.tolist() == expected.n_merged_features.values.tolist()
    assert len(pd.read_table(tmp_path / "a.permutations.tsv")) == 6
