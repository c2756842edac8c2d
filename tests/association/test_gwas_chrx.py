import numpy as np
import pytest

import daskgen as dg
from reference import compute_dosages, fit_least_squares, make_dataset, make_phenotypes

TABLE = make_phenotypes(300)
MALE = TABLE.sex.values == 1
SEX_DEPENDENT_HEIGHT = TABLE.height + 12 * MALE


def make_genotypes(second_male_allele):
    """Return 100 autosomal and 100 X variants, with ALT commoner in males, and the true calls."""
    rng = np.random.default_rng(0)
    calls = (rng.random((200, 300, 2)) < np.where(MALE, 0.6, 0.2)[:, None]).astype(np.int8)
    calls[-1] = 0
    calls[-1, np.flatnonzero(MALE)[:3]] = 1
    calls[100:, MALE, 1] = -2
    written = calls.copy()
    written[100:, MALE, 1] = (
        calls[100:, MALE, 0] if second_male_allele is None else second_male_allele
    )
    ds = make_dataset(written, ["1", "X"])
    return ds.assign(variant_position=ds.variant_position * 500_000), calls


@pytest.mark.parametrize("second_male_allele", [-2, -1, None], ids=["haploid", "half", "doubled"])
def test_gwas_chrx_adjusts_for_sex_and_counts_by_ploidy(second_male_allele, small_chunks, tmp_path):
    ds, calls = make_genotypes(second_male_allele)
    hits = (
        dg.gwas(ds, SEX_DEPENDENT_HEIGHT, family="linear", out=tmp_path / "hits")
        .compute()
        .isel(traits=0)
    )
    x, y = compute_dosages(calls), SEX_DEPENDENT_HEIGHT.values
    np.testing.assert_allclose(
        hits.variant_beta[:100], fit_least_squares(x[:, :100], y, np.empty((300, 0)))[0]
    )
    np.testing.assert_allclose(
        hits.variant_beta[100:-1], fit_least_squares(x[:, 100:-1], y, MALE)[0]
    )
    assert hits.variant_neg_log10_p[100:].max() < 3.5 < hits.variant_neg_log10_p[:100].median()
    np.testing.assert_allclose(
        hits.variant_frequency, (calls == 1).sum((1, 2)) / (calls >= 0).sum((1, 2))
    )
    assert hits.variant_status[-1] == 4  # three alleles, though they are coded as six
    assert (hits.attrs["x_covariate"], hits.attrs["x_coding"][:9]) == ("male", "males 0/2")


def test_gwas_chrx_sex_is_fitted_once_and_rejected_as_trait():
    ds, _ = make_genotypes(-2)
    explicit_sex = dg.gwas(ds, TABLE.asthma, TABLE.sex, family="logistic")
    implicit_sex = dg.gwas(ds, TABLE.asthma, family="logistic")
    assert "x_covariate" not in explicit_sex.attrs
    np.testing.assert_allclose(
        explicit_sex.variant_beta[100:], implicit_sex.variant_beta[100:], atol=1e-7
    )
    with pytest.raises(dg.DaskgenError, match="'sex' is constant within each sex"):
        dg.gwas(ds, TABLE.sex, family="logistic")
