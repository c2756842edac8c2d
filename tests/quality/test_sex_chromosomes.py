import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from daskgen.dataset.contigs import ContigKind, classify_variants
from daskgen.dataset.genotypes import make_genotype_source
from daskgen.dataset.ploidy import AlleleCounter, PloidyModel
from daskgen.engine.sources import StoredSource
from daskgen.io.store.packing import pack_calls
from reference import compute_dosages, make_dataset, make_sample_ids, write_vcf

MALE = np.arange(120) % 3 == 0
SEX = pd.Series(np.where(MALE, "M", "F"), make_sample_ids(120), name="sex")
CONTIGS = ("1", "X", "Y")


def simulate_calls(male_encoding):
    """Simulate 150 variants per contig; `male_encoding` sets males' second allele on X and Y."""
    calls = (np.random.default_rng(0).random((450, 120, 2)) < 0.3).astype(np.int8)
    second = {"doubled": calls[150:, MALE, 0], "haploid": -2, "half": -1}[male_encoding]
    calls[150:, MALE, 1] = second
    calls[300:, ~MALE] = -1
    return calls


@pytest.mark.parametrize("male_encoding", ["doubled", "haploid", "half"])
def test_male_encodings_give_identical_results(male_encoding, ingest_calls, small_chunks):
    ds, truth = (
        ingest_calls(simulate_calls(male_encoding), contigs=CONTIGS),
        simulate_calls("haploid"),
    )
    stats = dg.variant_stats(ds)
    np.testing.assert_array_equal(stats.variant_allele_count[:, 1], (truth == 1).sum(axis=(1, 2)))
    np.testing.assert_array_equal(stats.variant_allele_total, (truth >= 0).sum(axis=(1, 2)))
    assert (stats.variant_call_rate == 1).all() and stats.variant_hwe_p_value[300:].isnull().all()
    female_stats = dg.variant_stats(make_dataset(truth[150:300, ~MALE]))
    np.testing.assert_allclose(stats.variant_hwe_p_value[150:300], female_stats.variant_hwe_p_value)
    np.testing.assert_array_equal(dg.sex_check(ds).sample_inferred_sex, 2 - MALE)
    assert dg.exclusions(dg.qc(ds, sex=SEX)).empty

    vector = np.random.default_rng(0).normal(size=120)
    products = (dg.GenotypeMatrix(dg.select(ds, region=["1", "X"])).T @ vector).ravel()
    # males are coded 0/2
    np.testing.assert_allclose(products, vector @ compute_dosages(truth[:300]), atol=1e-6)


def test_allele_frequencies_match_plink(plink2, tmp_path):
    calls = simulate_calls("doubled")
    calls[160:170, 0] = 0, 1
    vcf, out = write_vcf(tmp_path / "a.vcf", calls, contigs=CONTIGS), tmp_path / "a"
    SEX.rename("SEX").rename_axis("#IID").to_csv(f"{out}.psam", sep="\t")
    plink2("--vcf", vcf, "--psam", f"{out}.psam", "--freq", "--threads", 1, "--out", out)
    actual = dg.variant_stats(make_dataset(calls, CONTIGS), sex=SEX).variant_allele_frequency[:, 1]
    np.testing.assert_allclose(actual, pd.read_table(f"{out}.afreq").ALT_FREQS, atol=1e-5)


def test_half_calls_outside_male_xy_stay_missing(ingest_calls):
    calls = simulate_calls("half")
    calls[0, 0, 1] = calls[150:250, 1, 1] = -1
    ds = ingest_calls(calls, contigs=CONTIGS)
    assert dg.variant_stats(ds).variant_n_called[[0, 150, 250]].values.tolist() == [119, 119, 120]
    assert (
        make_genotype_source(ds).compute_fingerprint()
        == make_genotype_source(ds).compute_fingerprint()
    )
    assert isinstance(make_genotype_source(dg.select(ds, region="1")), StoredSource)


def test_male_half_calls_have_haploid_dosages():
    calls = simulate_calls("half")[:300]
    ds = make_dataset(calls, CONTIGS[:2])
    ds["call_DS"] = ("variants", "samples"), (calls == 1).sum(axis=2, dtype=np.float32)
    sums = dg.GenotypeMatrix(ds, field="DS").T @ np.ones(120)
    np.testing.assert_allclose(sums, compute_dosages(simulate_calls("haploid")[:300]).sum(axis=0))


def test_sex_check_excludes_mismatch_and_leaves_ambiguous_unknown():
    calls, sex = simulate_calls("doubled"), np.where(MALE, 1, 2)
    calls[300:, 2], sex[:2], sex[3] = 0, (2, 1), 0
    ds = make_dataset(calls, CONTIGS).assign(sample_sex=("samples", sex))
    assert dg.sex_check(ds).sample_inferred_sex[:4].values.tolist() == [1, 2, 0, 1]
    assert dg.exclusions(dg.qc(ds))[["id", "reason"]].values.tolist() == [
        ["s0", "sex_mismatch"],
        ["s1", "sex_mismatch"],
    ]


def test_sex_check_single_locus_infers_no_males():
    calls = np.repeat(simulate_calls("doubled")[:1], 100, axis=0)
    assert not (dg.sex_check(make_dataset(calls, ["X"])).sample_inferred_sex == 1).any()


def test_pseudoautosomal_regions_depend_on_build():
    ds = make_dataset(np.zeros((4, 2, 2), np.int8), ["chrX"])
    ds["variant_position"] = "variants", [100_000, 2_700_000, 50_000_000, 155_000_000]

    def find_pseudoautosomal_rows(genotypes):
        return np.flatnonzero(classify_variants(genotypes) == ContigKind.PSEUDO_AUTOSOMAL).tolist()

    assert find_pseudoautosomal_rows(ds.assign_attrs(build="GRCh37")) == [0, 3]
    assert find_pseudoautosomal_rows(ds.assign(contig_length=("contigs", [156_040_895]))) == [0, 1]
    assert find_pseudoautosomal_rows(
        ds.assign_attrs(vcf_meta_information=[["reference", "/a/hg38.fa"]])
    ) == [0, 1]
    assert find_pseudoautosomal_rows(ds.assign_attrs(species="dog")) == []
    assert find_pseudoautosomal_rows(dg.select(ds, variants=[0, 2])) == [0]
    with pytest.raises(dg.DaskgenError, match="--build"):
        dg.variant_stats(ds)


def test_ploidy_provides_segments_frequencies_and_sex_column():
    calls = simulate_calls("haploid")
    ploidy, all_samples = PloidyModel.from_dataset(make_dataset(calls, CONTIGS)), np.ones(120, bool)
    assert ploidy.split_by_kind(range(100, 200)) == [
        (range(100, 150), 0),
        (range(150, 200), ContigKind.X),
    ]
    actual = AlleleCounter(ContigKind.X, ploidy.sex).compute_alt_frequency(
        pack_calls(calls[150:300])
    )
    np.testing.assert_allclose(actual, (calls[150:300] == 1).sum(axis=(1, 2)) / 200)
    design = np.column_stack([all_samples, 2.0 - MALE])
    assert ploidy.has_x and ploidy.make_sex_covariate(all_samples, design) is None
    assert ploidy.make_sex_covariate(MALE, design[MALE, :1]) is None
    np.testing.assert_array_equal(ploidy.make_sex_covariate(all_samples, design[:, :1]), MALE)
