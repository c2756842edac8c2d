"""The mixed scan against the published results of GEMMA, GMMAT and SAIGE."""

import numpy as np
import pandas as pd
import pytest

import daskgen as dg
import reference
from daskgen.association.scan import ScanSpec, scan_variant_range
from daskgen.dataset.contigs import ContigKind
from daskgen.dataset.genotypes import make_genotype_source
from daskgen.engine.genotype_matrix import Encoder
from daskgen.kinship.eigendecomposition import RelationshipMatrix
from daskgen.models.design import build_designs
from daskgen.models.glm import FamilyOptions
from daskgen.models.lmm.exact import build_covariance
from daskgen.models.lmm.pql import MixedTrait
from daskgen.models.lmm.score import MixedNull, build_mixed_tests

GEMMA = pd.DataFrame(
    [
        (-7.788665e-02, 6.193502e-02, 2.087616e-01),
        (-6.654282e-02, 6.210234e-02, 2.841271e-01),
        (-5.344241e-02, 5.377464e-02, 3.204804e-01),
        (-6.770154e-02, 6.209267e-02, 2.757541e-01),
        (-5.659089e-02, 7.175374e-02, 4.304306e-01),
    ],
    ["rs3683945", "rs3707673", "rs6269442", "rs6336442", "rs13475700"],
)


def extract_estimates(hits):
    hits = hits.squeeze("traits")
    return np.c_[hits.variant_beta, hits.variant_se, 10**-hits.variant_neg_log10_p]


@pytest.mark.slow
def test_lmm_mice_match_gemma(mice):
    # The published results come from the BIMBAM file, whose dosages the PLINK file lacks.
    ds = dg.select(mice.dosages, variants=list(GEMMA.index))
    for wald, tolerance in [(True, 2e-5), (False, 2e-3)]:
        hits = dg.gwas(ds, mice.traits.CD8, family="linear", grm=mice.grm, wald=wald)
        np.testing.assert_allclose(extract_estimates(hits), GEMMA, tolerance)


@pytest.fixture(scope="module")
def gmmat(shared_data, tmp_path_factory):
    directory = shared_data / "association" / "gmmat"
    ds = dg.ingest(directory / "geno.bed", tmp_path_factory.mktemp("gmmat") / "geno.vcz")
    table = dg.read_table(directory / "pheno.txt")
    return ds, table, pd.read_table(directory / "GRM.txt.bz2").rename_axis("id")


def test_lmm_null_model_matches_gmmat(gmmat):
    _, table, grm = gmmat
    columns = np.array([np.ones(400), table.age, table.sex], float)
    trait = MixedTrait("disease", table.disease.to_numpy(float), columns, predictor=np.zeros(400))
    fit = trait.fit(build_covariance(RelationshipMatrix(grm.values), 1))
    assert fit.tau == pytest.approx(0.3377331, rel=2e-5)
    np.testing.assert_allclose(fit.coefficients, [0.472081189, -0.006818634, -0.086444746], 2e-5)


def test_lmm_score_and_wald_match_gmmat(gmmat):
    ds, table, grm = gmmat
    arguments, options = (table.disease, table[["age", "sex"]]), {"family": "logistic", "grm": grm}
    beta, se, p = extract_estimates(dg.gwas(ds, *arguments, **options))[:5].T
    # GMMAT counts the allele that is REF here.
    np.testing.assert_allclose(-beta / se**2, [-1.985, 3.51032, 0.5334, 3.11494, -4.00135], 3e-5)
    np.testing.assert_allclose(se**-2, [4.55635, 46.3328, 30.6023, 40.5128, 42.2757], 5e-5)
    np.testing.assert_allclose(p, [0.352406, 0.60606, 0.923185, 0.624567, 0.538287], 3e-5)
    wald_result = dg.gwas(
        dg.select(ds, variants=["SNP10", "SNP25"]), *arguments, **options, wald=True
    )
    published = [[0.1397665, 0.1740090, 0.4218510], [0.0292076, 0.1934447, 0.8799861]]
    np.testing.assert_allclose(np.abs(extract_estimates(wald_result)), published, 1e-4)


def test_lmm_saddlepoint_matches_saige(shared_data):
    directory = shared_data / "association" / "saige"
    null = pd.read_csv(directory / "null_model_fitted.csv", index_col="IID")
    table = dg.read_table(directory / "Prev_0.1_nfam_1000.pheno_positive_pheno.txt")
    vcf = pd.read_table(directory / "nfam_1000_MAF0.2_nMarker1_nseed200.vcf.gz", skiprows=6)
    calls = np.array([[call[:3:2] for call in vcf.loc[0, null.index]]]).view("U1").astype(np.int8)
    ds = reference.make_dataset(calls.reshape(1, -1, 2))
    (design,) = build_designs(null.index.values, null.y, table[["x1", "x2"]], binary=True)
    fitted = MixedNull((null.y - null.mu).values, np.empty((1000, 0)), 0.9001834, null.mu.values)
    for saddlepoint, p in [(False, 1.165381e-07), (True, 2.9706e-07)]:
        options = FamilyOptions("logistic", "logit", saddlepoint, 0, None, True)
        models = build_mixed_tests(design, [fitted], options)
        result = scan_variant_range(
            make_genotype_source(ds).read_range(range(1)).compute(),
            ScanSpec(np.zeros(1000), ["y"], models[0].outputs, 5, dg.Coding()),
            [(design.samples, models)],
            encoder=Encoder(dg.Coding(), 1000, False, 32),
            segments=[(range(1), ContigKind.AUTOSOME, 0)],
        )
        assert result["beta"].item() == pytest.approx(1.1510004, rel=1e-5)
        assert 10 ** -result["neg_log10_p"].item() == pytest.approx(p, rel=1e-3)
