import numpy as np
import pytest
import zarr

import daskgen as dg
from daskgen.dataset.genotypes import make_genotype_source
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from reference import (
    compute_dosages,
    fit_least_squares,
    format_vcf,
    impute_means,
    make_dataset,
    make_phenotypes,
)

TABLE = make_phenotypes(301)


def make_dosage_vcf(calls, decimals):
    """Return VCF text with dosages, and the samples x variants values that analyses should read."""
    rng = np.random.default_rng(0)
    haploid, hard = calls[..., 1] == -2, compute_dosages(calls).T
    written = (np.nan_to_num(hard, nan=1) + rng.normal(0, 0.2, hard.shape)).clip(0, 2) / (
        1 + haploid
    )
    written = np.where(rng.random(hard.shape) < 0.1, np.nan, written.round(decimals))
    written[::5] = np.nan  # typed variants, with no DS in their FORMAT
    lines = format_vcf(calls).splitlines()
    for row in np.flatnonzero(np.arange(len(calls)) % 5):
        columns = lines[row + 2].split("\t")
        values = ["." if np.isnan(value) else repr(value) for value in written[row].tolist()]
        lines[row + 2] = "\t".join(
            [*columns[:8], "GT:DS", *map(":".join, zip(columns[9:], values, strict=True))]
        )
    observed = np.where(np.isnan(written), hard, written.astype(np.float32) * (1 + haploid))
    return "\n".join(lines) + "\n", observed.T


@pytest.fixture(params=[3, 4, 7], ids=["3 decimals", "4 decimals", "no cache"])
def store(request, calls, small_chunks, tmp_path):
    text, x = make_dosage_vcf(calls[:200], request.param)
    (tmp_path / "a.vcf").write_text(text)
    ds = dg.ingest(tmp_path / "a.vcf", tmp_path / "a.vcz")
    assert (tmp_path / "a.vcz" / "daskgen" / "dosages").exists() == (request.param < 7)
    return ds, x


def read_matrix(ds):
    return dg.GenotypeMatrix(ds).map(lambda block: block).T


def test_dosage_readers_return_same_values(store, tmp_path):
    ds, x = store
    np.testing.assert_allclose(read_matrix(ds), np.nan_to_num(impute_means(x)), atol=2e-7)
    np.testing.assert_array_equal(read_matrix(ds.compute()), read_matrix(ds))
    part = dg.select(ds, variants=slice(3, None, 2), samples=slice(50, 250))
    np.testing.assert_allclose(
        read_matrix(part), np.nan_to_num(impute_means(x[50:250, 3::2])), atol=2e-7
    )
    zeroed = ds.assign(call_DS=ds.call_DS.fillna(0) * 0)
    assert not read_matrix(dg.select(zeroed, variants=slice(1, None))).any()
    zarr.open_array(tmp_path / "a.vcz" / "call_DS", mode="r+")[70] = 0
    assert not read_matrix(dg.open_store(tmp_path / "a.vcz"))[:, 70].any()


@pytest.mark.slow
def test_analyses_use_and_log_dosages(store, calls, backend, caplog):
    ds, x = store
    hits = dg.gwas(ds, TABLE.height, TABLE.age, family="linear").isel(traits=0)
    tested = hits.variant_status.values == 0
    expected = fit_least_squares(x[:, tested], TABLE.height.values, TABLE.age.values)
    np.testing.assert_allclose(
        hits[["variant_beta", "variant_se"]].to_dataarray()[:, tested], expected[:2], 1e-5, 1e-6
    )
    np.testing.assert_array_equal(hits.variant_n, (~np.isnan(x)).sum(axis=0))

    filled = impute_means(x)
    p = filled.mean(axis=0) / 2
    z = ((filled - 2 * p) / np.sqrt(2 * p * (1 - p) + 1e-300))[:, np.minimum(p, 1 - p) >= 0.01]
    np.testing.assert_allclose(
        dg.grm(ds).stat_genomic_relationship, z @ z.T / z.shape[1], atol=2e-6
    )
    for method in ("gram", "lanczos"):
        result, s = dg.pca(ds, 2, method=method), np.linalg.svd(z)[1]
        np.testing.assert_allclose(
            result.sample_pca_explained_variance_ratio, s[:2] ** 2 / (s @ s), 1e-5
        )
    assert caplog.text.count("dosages (DS)") == 4 and result.attrs["field"] == "DS"
    assert dg.grm(ds, field="GT").equals(dg.grm(make_dataset(calls[:200])))


def test_gwas_integer_dosages_match_hard_calls(calls):
    ds = make_dataset(np.where(calls == -2, 0, calls))
    ds["call_DS"] = (("variants", "samples"), compute_dosages(ds.call_genotype.values).T)
    dosage_result, call_result = (
        dg.gwas(ds, TABLE.asthma, TABLE.age, family="logistic", field=f, refit_below=0.01)
        for f in ("DS", "GT")
    )
    for name in ("variant_beta", "variant_neg_log10_p", "variant_status"):
        np.testing.assert_allclose(dosage_result[name], call_result[name], rtol=1e-6, atol=1e-9)


def test_grm_missing_or_out_of_range_dosages_raise(calls):
    ds = make_dataset(calls)
    with pytest.raises(dg.DaskgenError, match="no dosages"):
        dg.grm(ds, field="DS")
    with pytest.raises(dg.DaskgenError, match="outside 0 to 2"):
        dg.grm(ds.assign(call_DS=(("variants", "samples"), np.full((600, 301), 2.5))))


@pytest.mark.parametrize("options", [{"scale": True, "min_maf": 0.2}, {"model": "recessive"}])
@pytest.mark.parametrize("n_missing", [0, 1])
def test_gram_product_low_precision_dosages_match_exact(calls, options, n_missing):
    rng = np.random.default_rng(0)
    values = 2 * rng.random((600, 301), np.float32) ** rng.uniform(0.1, 9, (600, 1)).astype("f4")
    values[5, :n_missing] = np.nan
    ds = make_dataset(calls).assign(call_DS=(("variants", "samples"), values))
    matrix = EncodedMatrix(make_genotype_source(ds), dg.Coding(**options), get_current_workers())
    vectors = rng.normal(size=(301, 3))
    exact = matrix.gram_matmul(vectors)
    assert abs(matrix.gram_matmul(vectors, 1) - exact).max() < 1e-5 * abs(exact).max()
