import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import daskgen as dg
from daskgen.linalg.lanczos import find_leading_eigenpairs
from daskgen.popgen import pca
from reference import encode_calls, make_dataset, make_random_calls


def compute_exact_residuals(x, result):
    scores = result.sample_pca_projection.values
    values = (scores**2).sum(axis=0)
    return np.linalg.norm(x @ (x.T @ scores) - scores * values, axis=0) / values**1.5


@pytest.mark.parametrize("method", ["gram", "lanczos"])
@pytest.mark.parametrize(
    "options",
    [{"scale": True, "min_maf": 0.01}, {"coding": "carrier", "scale": False, "min_maf": 0}],
    ids=["default", "1000 Genomes example"],
)
@pytest.mark.slow
def test_pca_matches_svd(calls, backend, method, options):
    result = dg.pca(make_dataset(calls), 6, method=method, tolerance=1e-8, loadings=True, **options)
    x = encode_calls(
        calls, options.get("coding", "additive"), True, options["scale"], options["min_maf"]
    )
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    signs = np.sign((u[:, :6] ** 3).sum(axis=0))
    np.testing.assert_allclose(result.sample_pca_projection, u[:, :6] * s[:6] * signs, atol=1e-3)
    np.testing.assert_allclose(result.sample_pca_component, vt[:6].T * signs, atol=1e-5)
    np.testing.assert_allclose(result.sample_pca_explained_variance, s[:6] ** 2 / 300, 1e-6)
    np.testing.assert_allclose(
        result.sample_pca_explained_variance_ratio, s[:6] ** 2 / (s @ s), 1e-6
    )
    assert result.sample_pca_projection.sample_id.values[3] == "s3"


@pytest.mark.parametrize("low_precision", [False, True])
@pytest.mark.slow
def test_pca_lanczos_reported_residual_is_accurate(monkeypatch, low_precision):
    monkeypatch.setattr(pca, "LOW_PRECISION_MIN_GENOTYPES", 0 if low_precision else np.inf)
    calls = make_random_calls(3000, 900, seed=2)
    with dask.config.set({"daskgen.kernels": "fast"}):
        result = dg.pca(make_dataset(calls), method="lanczos")
    residuals = compute_exact_residuals(encode_calls(calls, scale=True, min_maf=0.01), result)
    assert 1e-5 < residuals.max() <= 1e-3
    np.testing.assert_allclose(result.sample_pca_residual, residuals, rtol=1e-3, atol=1e-7)


def test_lanczos_inaccurate_operator_falls_back_to_exact():
    rng = np.random.default_rng(0)
    values = np.linspace(1, 2, 400)[:, None] ** 4
    noisy = values * (1 + 0.05 * rng.random((400, 1)))
    rotation = np.linalg.qr(np.eye(400) + 0.002 * rng.normal(size=(400, 400)))[0]
    actual = find_leading_eigenpairs(
        lambda v: values * v,
        400,
        3,
        tolerance=1e-6,
        block_size=8,
        seed=0,
        low_precision_operator=lambda v: rotation @ (noisy * (rotation.T @ v)),
    )
    np.testing.assert_allclose(actual.values, values[:-4:-1, 0], 1e-9)


def test_pca_excludes_non_autosomal_variants(calls, caplog):
    contigs = ["1", "chrX", "23", "x", "XY", "chrM", "NC_012920.1", "Y", "chrY_random", "chr2"]
    result = dg.pca(make_dataset(calls, contigs), 2, loadings=True)
    is_autosomal = np.isin(np.arange(600) // 60, [0, 2, 9])
    autosomal_result = dg.pca(make_dataset(calls[is_autosomal]), 2, loadings=True)
    assert "excludes 420 non-autosomal variants (chrX, x, XY" in caplog.text
    np.testing.assert_allclose(result.sample_pca_projection, autosomal_result.sample_pca_projection)
    np.testing.assert_allclose(
        result.sample_pca_loading[is_autosomal], autosomal_result.sample_pca_loading
    )
    assert not result.sample_pca_loading[~is_autosomal].any()


@pytest.mark.parametrize("method", ["gram", "lanczos"])
@pytest.mark.parametrize("n_samples", [6, 400])
def test_pca_components_beyond_rank_are_zero(method, n_samples):
    calls = np.tile(make_random_calls(60, 3, 0, missing=False), (1, 200, 1))[:, :n_samples]
    result = dg.pca(make_dataset(calls), 5, method=method, loadings=True)
    ratio = result.sample_pca_explained_variance_ratio.values
    assert ratio[:2].sum() == pytest.approx(1) and ratio[2:].max() < 1e-12
    assert np.isfinite(result.sample_pca_component).all() and result.attrs["residual"] < 1e-3


def test_pca_auto_selects_method_by_shape():
    methods = [
        dg.pca(make_dataset(make_random_calls(300, n, 0)), 2).attrs["method"] for n in (200, 3000)
    ]
    assert methods == ["gram", "lanczos"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_components": 302}, "from 1 to 301"),
        ({"n_components": 2.5}, "whole number"),
        ({"method": "svd"}, "auto, gram, lanczos"),
        ({"coding": "x"}, "additive"),
        ({"min_maf": 5}, "between 0 and 0.5"),
        ({"tolerance": 0}, "tolerance"),
        ({"seed": -1}, "seed"),
        ({"min_maf": None}, "min_maf"),
    ],
)
def test_pca_invalid_options_raise(calls, options, message):
    with pytest.raises(dg.DaskgenError, match=message):
        dg.pca(make_dataset(calls), **options)


@pytest.mark.parametrize("analysis", [dg.pca, dg.grm])
def test_pca_and_grm_without_usable_variants_raise(calls, analysis):
    with pytest.raises(dg.DaskgenError, match="Lower min_maf"):
        analysis(make_dataset(np.zeros_like(calls)))
    with pytest.raises(dg.DaskgenError, match="all the variants are on X"):
        analysis(make_dataset(calls, ["X"]))


@pytest.mark.parametrize("shape", [(250, 700), (700, 250), (30, 20)])
@pytest.mark.parametrize(
    "convert_array",
    [
        np.asarray,
        scipy.sparse.csr_array,
        lambda x: da.from_array(x, (90, 110)),
        lambda x: da.from_array(x, (-1, 99)),
    ],
)
@pytest.mark.slow
def test_lanczos_svd_array_types_match_numpy(shape, convert_array):
    x = np.random.default_rng(0).integers(-3, 5, shape, dtype=np.int8)
    result = dg.lanczos_svd(convert_array(x), 4, tolerance=1e-8)
    u, s, vt = np.linalg.svd(x.astype(float), full_matrices=False)
    np.testing.assert_allclose(result.s, s[:4])
    reconstruction = (result.u * result.s).values @ result.v.values.T
    np.testing.assert_allclose(reconstruction, u[:, :4] * s[:4] @ vt[:4], atol=1e-5)


def test_lanczos_svd_accepts_genotypes_and_rejects_invalid_arrays(calls):
    result = dg.lanczos_svd(dg.GenotypeMatrix(make_dataset(calls), dg.Coding()), 3)
    np.testing.assert_allclose(result.s, np.linalg.svd(encode_calls(calls))[1][:3], 1e-4)
    with pytest.raises(dg.DaskgenError, match="NaN"):
        dg.lanczos_svd(da.full((9, 9), np.nan), 2)
    with pytest.raises(dg.DaskgenError, match="two-dimensional"):
        dg.lanczos_svd(np.ones(9), 2)


@pytest.mark.parametrize(
    ("contigs", "species", "n_used"),
    [
        (["1", "23", "chr26"], "human", 1),
        (["1", "23", "chr26"], "sheep", 3),
        (["1", "23", "38"], None, 3),
        (["1", "23", "39"], "dog", 2),
    ],
)
def test_pca_plink_contig_codes_depend_on_species(
    calls, ingest_calls, tmp_path, contigs, species, n_used
):
    ds = ingest_calls(calls, contigs=contigs)
    if contigs[-1] == "chr26":
        with pytest.raises(dg.DaskgenError, match=r"'23', 'chr26' are PLINK's codes.*--species"):
            dg.pca(ds)
    result = dg.pca(dg.open_store(tmp_path / "cohort.vcz", species=species), 2)
    assert result.sample_pca_projection.equals(
        dg.pca(make_dataset(calls[: 200 * n_used]), 2).sample_pca_projection
    )
