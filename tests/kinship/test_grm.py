import dask.array as da
import numpy as np
import pytest
import xarray as xr

import daskgen as dg
from reference import compute_reference_grm, make_dataset


@pytest.mark.parametrize("min_maf", [0, 0.01, 0.2])
@pytest.mark.parametrize("method", ["standard", "robust", "mom"])
def test_grm_estimators_match_reference(calls, backend, method, min_maf):
    result = dg.grm(make_dataset(calls), method=method, min_maf=min_maf)
    expected = compute_reference_grm(calls, method, min_maf)
    error = abs(result.stat_genomic_relationship.values - expected)
    assert (error < 1e-6 * np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))).all()
    assert result.stat_genomic_relationship.sel(samples_0="s2", samples_1="s7") == pytest.approx(
        expected[2, 7], abs=1e-6
    )


def test_grm_relatives_have_expected_values(tmp_path):
    cohort = dg.simulate.cohort(400, 20_000, n_populations=1, related_fraction=0.2)
    cohort.to_store(tmp_path / "s.vcz")
    matrix = dg.grm(dg.open_store(tmp_path / "s.vcz")).stat_genomic_relationship.to_pandas()
    fathers = cohort.samples.father.dropna()
    assert np.mean([matrix.loc[pair] for pair in fathers.items()]) == pytest.approx(0.5, abs=0.03)
    assert np.diag(matrix).mean() == pytest.approx(1, abs=0.02)


def test_grm_out_writes_tiles(calls, small_chunks, ingest_calls, tmp_path):
    ds = ingest_calls(calls, contigs=("1", "X"))
    lazy = dg.grm(ds, out=tmp_path / "grm.zarr")
    matrix = lazy.stat_genomic_relationship
    assert isinstance(matrix.data, da.Array) and matrix.data.numblocks == (4, 4)
    np.testing.assert_allclose(matrix, compute_reference_grm(calls[:300]), atol=1e-6)
    xr.testing.assert_identical(lazy.compute(), dg.grm(ds))
    np.testing.assert_array_equal(
        xr.open_zarr(tmp_path / "grm.zarr").stat_genomic_relationship, matrix
    )
    with pytest.raises(dg.DaskgenError, match="exists"):
        dg.grm(ds, out=tmp_path / "grm.zarr")
    with pytest.raises(dg.DaskgenError, match="holds genotypes"):
        dg.grm(ds, out=tmp_path / "cohort.vcz", overwrite=True)


@pytest.mark.parametrize("out", [None, "pairs.zarr"])
@pytest.mark.parametrize("threshold", [0.1, 9])
def test_sparse_grm_matches_thresholded_dense(calls, small_chunks, tmp_path, out, threshold):
    result = dg.sparse_grm(make_dataset(calls), threshold, out=out and tmp_path / out)
    dense = compute_reference_grm(calls)
    rows, columns = np.nonzero(np.tril(dense > threshold) | np.eye(301, dtype=bool))
    np.testing.assert_array_equal(result.pair_sample_0, rows)
    np.testing.assert_array_equal(result.pair_sample_1, columns)
    np.testing.assert_allclose(result.stat_genomic_relationship, dense[rows, columns], atol=1e-6)
