"""Type I error and power of the mixed-model scan in admixed families."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import daskgen as dg

N = 800


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Genotypes, and a liability that only the odd chromosomes, ancestry and noise affect."""
    design = dg.simulate.cohort(N, 6000, related_fraction=0.8, n_contigs=4, seed=3)
    store = tmp_path_factory.mktemp("families") / "cohort.vcz"
    design.to_store(store)
    ds, rng = dg.open_store(store), np.random.default_rng(0)
    is_null = ds.variant_contig.values % 2 == 1
    genetic = dg.GenotypeMatrix(ds, dg.Coding(scale=True)) @ (rng.normal(size=6000) * ~is_null)
    ancestry = design.samples.ancestry_1
    liability = genetic / genetic.std() + ancestry / ancestry.std() / 2 + rng.normal(size=N)
    return ds, liability.rename("y"), is_null


def extract_p_values(hits, is_null):
    p = 10 ** -hits.variant_neg_log10_p.values[is_null, 0]
    return p[~np.isnan(p)]


def compute_inflation(p):
    return special.chdtri(1, np.median(p)) / special.chdtri(1, 0.5)


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_lmm_structure_and_relatedness_do_not_inflate(cohort, family):
    ds, liability, is_null = cohort
    y = liability if family == "linear" else liability > liability.quantile(0.7)
    assert compute_inflation(extract_p_values(dg.gwas(ds, y, family=family), is_null)) > 1.6
    p = extract_p_values(dg.gwas(ds, y, family=family, grm=ds), is_null)
    assert 0.8 < compute_inflation(p) < 1.2
    assert (p < 0.01).mean() < 0.02


def test_lmm_imbalanced_cases_require_saddlepoint(cohort, caplog):
    ds, liability, _ = cohort
    cases, rng = liability > liability.quantile(0.99), np.random.default_rng(1)
    calls = (rng.random((4000, N, 2)) < rng.uniform(0.0005, 0.01, (4000, 1, 1))).astype(np.int8)
    rare = ds.isel(variants=slice(4000)).assign(call_genotype=(ds.call_genotype.dims, calls))
    options = {"family": "logistic", "grm": dg.grm(ds)}
    hits = dg.gwas(rare, cases, **options)
    normal = dg.gwas(rare, cases, **options, saddlepoint=False)
    corrected, uncorrected = (extract_p_values(result, slice(None)) for result in (hits, normal))
    assert (corrected < 1e-3).mean() < 1e-3 < (uncorrected < 1e-3).mean() / 2
    is_ultra_rare = calls.sum(axis=(1, 2)) < 5
    assert is_ultra_rare.any() and ((hits.variant_status[:, 0] == 4) == is_ultra_rare).all()
    assert "not a heritability" in caplog.text
    with pytest.raises(dg.DaskgenError, match=r"only 1.0% .*logistic"):
        dg.gwas(rare, cases, **options | {"family": "linear"})


def test_lmm_loco_preserves_power_and_effect(cohort):
    ds, liability, is_null = cohort
    x, rng = dg.GenotypeMatrix(ds, dg.Coding()), np.random.default_rng(2)
    row = np.flatnonzero(is_null & (x.counts()[:, 1] > N / 3))[0]
    y = liability + 0.6 * (x @ (np.arange(6000) == row))
    single_variant = dg.select(ds, variants=[row])
    loco_result, full_grm_result = (
        dg.gwas(single_variant, y, family="linear", grm=grm) for grm in (ds, dg.grm(ds))
    )
    assert loco_result.variant_neg_log10_p.item() > 1.1 * full_grm_result.variant_neg_log10_p.item()
    cases = pd.Series(rng.random(N) < special.expit(2 * (y - y.mean())), name="cases")
    hit = dg.gwas(single_variant, cases, family="logistic", grm=ds)
    wald = dg.gwas(single_variant, cases, family="logistic", grm=dg.grm(ds), wald=True)
    assert hit.variant_status.item() == 1
    assert hit.variant_beta.item() == pytest.approx(wald.variant_beta.item(), rel=0.1)
