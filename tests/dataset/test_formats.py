"""Ingest of BCF, BED, PGEN and BGEN, selection of fields, and export."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from bgen import BgenWriter

import daskgen as dg
from daskgen.dataset import export
from daskgen.dataset import ingest as ingestion
from daskgen.dataset.samples import match_rows
from daskgen.io.formats import base, bcf, bed, bgen
from daskgen.io.location import Location
from reference import (
    compute_dosages,
    make_dataset,
    make_phenotypes,
    make_random_calls,
    read_bcftools_records,
    read_store_records,
    write_vcf,
)

NAMES = ["c.vcf", "c.bcf", "b.bed", "p.pgen", "z.pgen", "g.bgen"]
HEADER_LINES = """##contig=<ID=1>
##contig=<ID=2>
##FORMAT=<ID=GT,Number=1,Type=String,Description="Call">
"""
FIELDS = """##fileformat=VCFv4.2
##contig=<ID=1>
##FILTER=<ID=low,Description="Low">
##INFO=<ID=DP,Number=1,Type=Integer,Description="Depth">
##INFO=<ID=R2,Number=A,Type=Float,Description="Quality">
##INFO=<ID=DB,Number=0,Type=Flag,Description="Known">
##INFO=<ID=ANN,Number=.,Type=String,Description="Effects">
##INFO=<ID=END,Number=1,Type=Integer,Description="End">
##FORMAT=<ID=GT,Number=1,Type=String,Description="Call">
##FORMAT=<ID=DS,Number=A,Type=Float,Description="Dosage">
##FORMAT=<ID=DP,Number=1,Type=Integer,Description="Depth">
##FORMAT=<ID=AD,Number=R,Type=Integer,Description="Depths">
##FORMAT=<ID=PL,Number=G,Type=Integer,Description="Likelihoods">
##FORMAT=<ID=FT,Number=1,Type=String,Description="Filter">
#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b
1 5 x A C 30.5 PASS DP=1234567;R2=0.25;DB GT:DS:DP:AD:PL:FT 0|1:0.9:7:3,4:9,0,8:ok ./.
1 6 y A C,G . low R2=0.5,.;ANN=p,q GT:DS:AD:PL 1/2:1,0.75:1,2,3:1,2,3,4,5,6 2:0,1:4,.,6:7,8,9
1 7 . A <DEL> . . END=90 GT:DP 0/0:. 1/1:2
""".replace(" ", "\t")
REQUESTED_FIELDS = ["DP", "INFO/R2", "DB", "ANN", "AD", "FORMAT/PL"]


def ingest_file(path, **options):
    return dg.ingest(path, f"{path}.vcz", overwrite=True, **options)


@pytest.fixture
def small_partitions(monkeypatch, small_chunks):
    monkeypatch.setattr(base, "MIN_PARTITION_CALLS", 7000)
    monkeypatch.setattr(base, "SEGMENT_CALLS", 3000)
    monkeypatch.setattr(bed, "SPAN_ROWS", 70)
    monkeypatch.setattr(bgen, "SAMPLES_PER_TASK", 30)
    monkeypatch.setattr(export, "BED_TASK_CALLS", 5000)
    monkeypatch.setattr(export, "VCF_TASK_VALUES", 9000)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory, bcftools, plink2):
    """Diploid calls, and a directory that contains them in every format."""
    directory, calls = tmp_path_factory.mktemp("formats"), make_random_calls(200, 131, seed=3)
    calls[(calls < 0).any(axis=2)] = -1
    calls.sort(axis=2)
    vcf = write_vcf(directory / "c.vcf", calls, contigs=("1", "2"))
    vcf.write_text(vcf.read_text().replace("#CHROM", HEADER_LINES + "#CHROM"))
    bcftools("view", "-Ob", "-o", directory / "c.bcf", vcf)
    for name, action in {
        "b": "--make-bed",
        "p": "--make-pgen",
        "z": "--make-pgen vzs",
        "g": "--export bgen-1.2 ref-first id-paste=iid bits=8",
        "last": "--export bgen-1.3",
    }.items():
        plink2("--vcf", vcf, *action.split(), "--out", directory / name)
    return calls, directory


@pytest.fixture
def cohort_copy(cohort, tmp_path):
    return shutil.copytree(cohort[1], tmp_path / "c", ignore=shutil.ignore_patterns("*.vcz"))


def test_ingest_all_formats_give_same_results(cohort, small_partitions):
    calls, directory = cohort
    trait, scans = make_phenotypes(131).height, []
    for name in [*NAMES, "last.bgen"]:
        ds = ingest_file(directory / name, bgen_ref="last" if name == "last.bgen" else "first")
        np.testing.assert_array_equal(ds.call_genotype, calls, name)
        np.testing.assert_array_equal(ds.call_genotype_mask, calls < 0, name)
        assert ds.variant_allele.values.tolist() == [["A", "C"]] * 200
        assert ("call_DS" in ds) == name.endswith("bgen")
        scans.append(dg.gwas(ds, trait, family="linear"))
        xr.testing.assert_allclose(scans[0], scans[-1], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [*NAMES[1:], "z.pvar.zst", "b.bim", "p.pvar", "p.psam"])
def test_ingest_truncated_file_raises(cohort_copy, name):
    data = (cohort_copy / name).read_bytes()
    for size in (len(data) - 30, len(data) // 2, 10, 0):
        (cohort_copy / name).write_bytes(data[:size])
        with pytest.raises(dg.DaskgenError, match=rf"/{name[0]}\."):
            dg.ingest(cohort_copy / re.sub(r"\.p.*", ".pgen", name), cohort_copy / "s.vcz")
        assert not (cohort_copy / "s.vcz").exists()


def test_ingest_invalid_format_options_raise(cohort_copy):
    for names, options, message in [
        (["b.bed", "p.pgen"], {}, "one format, but include BED"),
        (["b"], {"fields": ["DP"]}, "no field 'DP'"),
        (["b"], {"bgen_ref": "last"}, "are for BGEN"),
        (["b"], {"build": "hg18"}, "GRCh37, GRCh38"),
        (["g.bgen"], {"sample_file": cohort_copy / "b.fam"}, "second line"),
    ]:
        with pytest.raises(dg.DaskgenError, match=message):
            dg.ingest([cohort_copy / name for name in names], cohort_copy / "s.vcz", **options)
    lines = (cohort_copy / "g.sample").read_text().splitlines(keepends=True)
    (cohort_copy / "g.sample").write_text("".join(lines[:2] + lines[:1:-1]))
    with pytest.raises(dg.DaskgenError, match="in its order"):
        ingest_file(cohort_copy / "g.bgen", sample_file=cohort_copy / "g.sample")
    (cohort_copy / "g.sample").unlink()
    assert ingest_file(cohort_copy / "g.bgen").sample_id.values[1] == "s1"


def test_ingest_filesets_join_by_sample_id(cohort, tmp_path, run_command, small_partitions):
    ds = make_dataset(cohort[0])
    dg.export(ds.isel(variants=slice(90)), tmp_path / "chr2.bed")
    dg.export(
        ds.isel(variants=slice(90, None), samples=slice(None, None, -1)), tmp_path / "chr10.bed"
    )
    run_command("ingest", *sorted(tmp_path.iterdir()), "-o", tmp_path / "s.vcz", "--build", "hg38")
    joined = dg.open_store(tmp_path / "s.vcz", species="dog")
    np.testing.assert_array_equal(joined.call_genotype, cohort[0])
    assert (joined.attrs["build"], joined.attrs["species"]) == ("GRCh38", "dog")


def test_ingest_plink_parses_ids_sex_and_irregular_variants(tmp_path):
    fam = "f\t01\t0\t0\t1\t-9\ng\t01\t0\t0\t2\t-9\ng\t2\t0\t0\t0\t-9\n"
    (tmp_path / "a.fam").write_text(fam)
    (tmp_path / "a.bim").write_bytes(b"\xef\xbb\xbf1 x -9 -9 0 A\r\n \r\n 23\ty 0 1e+05 T GG")
    (tmp_path / "a.bed").write_bytes(bed.MAGIC + bytes([0b11111111, 0b01_01_10_00]))
    ds = ingest_file(tmp_path / "a")
    assert ds.sample_id.values.tolist() == ["f_01", "g_01", "g_2"]
    assert ds.sample_sex.values.tolist() == [1, 2, 0]
    assert read_store_records(ds) == [
        ("1", "0", "x", "A", ".", ["0/0"] * 3),
        ("23", "100000", "y", "GG", "T", ["1/1", "0/1", "./."]),
    ]
    dg.export(ds, tmp_path / "b.bed")
    assert (tmp_path / "b.fam").read_text() == fam


def test_ingest_pgen_preserves_phase_alleles_and_info(tmp_path, plink2, small_partitions):
    calls = np.random.default_rng(0).integers(0, 3, (90, 131, 2))
    calls[:80] %= 2
    vcf = write_vcf(tmp_path / "a.vcf", calls, phased=True, alts="C,G")
    info = '##contig=<ID=1>\n##INFO=<ID=R2,Number=A,Type=Float,Description="">\n#CHROM'
    vcf.write_text(vcf.read_text().replace("#CHROM", info).replace(".\tGT", "R2=0.5,1\tGT"))
    plink2("--vcf", vcf, "--make-pgen", "--out", tmp_path / "a")
    for split in (True, False):
        ds = ingest_file(tmp_path / "a", split_multiallelics=split, fields=["R2"])
        assert read_store_records(ds) == read_store_records(
            ingest_file(vcf, split_multiallelics=split)
        )
        assert ds.variant_R2.values.ravel().tolist() == [0.5, 1] * 90


def test_ingest_pgen_and_bgen_preserve_dosages(cohort, tmp_path, plink2):
    truth = np.random.default_rng(1).uniform(0, 2, (200, 131)).astype(np.float32)
    truth[np.isnan(compute_dosages(cohort[0]).reshape(200, 131)) & (truth > 1)] = np.nan
    ds = make_dataset(np.full_like(cohort[0], -1)).assign(call_DS=(("variants", "samples"), truth))
    dg.export(ds, tmp_path / "a.vcf")
    plink2("--vcf", tmp_path / "a.vcf", "dosage=DS", "--make-pgen", "--out", tmp_path / "a")
    plink2("--pfile", tmp_path / "a", "--export", "bgen-1.2", "ref-first", "--out", tmp_path / "a")
    stores = [ingest_file(tmp_path / name) for name in ("a.pgen", "a.bgen")]
    for store in stores:
        np.testing.assert_allclose(store.call_DS, truth, atol=1e-4)
    is_unambiguous = abs(abs(truth - np.rint(truth)) - 0.1) > 1e-3
    np.testing.assert_array_equal(*(store.call_genotype.values[is_unambiguous] for store in stores))


def test_ingest_bgen_reads_haploid_phased_and_multiallelic(tmp_path):
    path, nan = tmp_path / "a.bgen", np.nan
    with BgenWriter(path, 3, samples=["a", "b", "c"]) as out:
        mixed = np.array([2, 1, 2], np.uint8)
        rows = [[0, 0, 1], [0.2, 0.8, nan], [nan, nan, nan]]
        out.add_variant("v", "x", "0X", 1, ["A", "C"], np.array(rows), ploidy=mixed)
        rows = [[0, 1, 1, 0], [0, 1, nan, nan], [1, 0, 0, 1]]
        out.add_variant("y", ".", "X", 2, ["A", "C"], np.array(rows), ploidy=mixed, phased=True)
        out.add_variant("v", "z", "X", 3, ["A", "C", "G"], np.eye(6)[[2, 3, 4]])
    ds = ingest_file(path, split_multiallelics=False)
    assert read_store_records(ds) == [
        ("X", "1", "x", "A", "C", ["1/1", ".", "./."]),
        ("X", "2", "y", "A", "C", ["1|0", "1", "0|1"]),
        ("X", "3", "z", "A", "C,G", ["1/1", "0/2", "1/2"]),
    ]
    np.testing.assert_allclose(ds.call_DS, [[2, 0.8, nan], [1, 1, 1], [2, 1, 2]], atol=1e-6)
    assert (tmp_path / "a.bgen.vcz/daskgen/dosages").exists()


def test_ingest_indexed_bcf_is_partitioned(tmp_path, bcftools, monkeypatch):
    calls = np.random.default_rng(0).integers(0, 2, (900, 131, 2))
    contigs = tuple(map(str, range(1, 10)))
    dg.export(make_dataset(calls, contigs), tmp_path / "a.vcf")
    bcftools("view", "-Ob", "-o", tmp_path / "a.bcf", tmp_path / "a.vcf")
    bcftools("index", tmp_path / "a.bcf")
    monkeypatch.setattr(ingestion, "MIN_SPAN_BYTES", 100)
    assert len(bcf._find_split_offsets(Location.from_path(tmp_path / "a.bcf"), 100)) > 1
    np.testing.assert_array_equal(ingest_file(tmp_path / "a.bcf").call_genotype, calls)


@pytest.mark.parametrize("suffix", ["vcf", "bcf"])
def test_fields_split_and_export_match_bcftools(tmp_path, bcftools, run_command, suffix):
    (tmp_path / "a.vcf").write_text(FIELDS)
    bcftools("view", "-Ou", "-o", tmp_path / "a.bcf", tmp_path / "a.vcf")
    ds = ingest_file(tmp_path / f"a.{suffix}", fields=[*REQUESTED_FIELDS, "FT"])
    assert ds.call_DP.values.tolist() == [[7, -1], [-1, -1], [-1, -1], [-1, 2]]
    assert ds.call_AD.dims[2] == "alleles" and ds.variant_R2.dims[1] == "alt_alleles"
    assert ds.call_PL.values[2].tolist() == [[1, 4, 6], [7, 9, -2]]
    assert ds.call_FT.values[0].tolist() == ["ok", "."]
    assert ds.variant_R2.values.view(np.int32)[2, 0] == 0x7F800001
    query = "%POS %ID %ALT %QUAL %FILTER %END %INFO/DP %R2 %DB %ANN[ %GT %DP %AD %PL]\n"
    bcftools("norm", "-m-", "-o", tmp_path / "split.vcf", tmp_path / "a.vcf")
    for split, truth in ((True, "split.vcf"), (False, "a.vcf")):
        ingest_file(tmp_path / f"a.{suffix}", fields=REQUESTED_FIELDS, split_multiallelics=split)
        run_command(
            "export", tmp_path / f"a.{suffix}.vcz", "-o", tmp_path / "b.vcf.gz", "--overwrite"
        )
        actual, expected = (
            bcftools("query", "-f", query, tmp_path / n) for n in ("b.vcf.gz", truth)
        )
        assert actual == expected


def test_ingest_invalid_fields_raise(tmp_path):
    for old, new, field, message in [
        ("", "", "GQ", "no field 'GQ'.*INFO/DP.*FORMAT/AD"),
        (":7:", ":7.5:", "DP", "1:5, FORMAT/DP has a value that is not of Type=Integer"),
        ("R2=0.25", "R2=high", "R2", "1:5, INFO/R2"),
        ("3,4:", "3,4,5:", "AD", "more values than Number=R"),
        ("ID=DB", "ID=id", "id", "cannot be stored"),
    ]:
        (tmp_path / "a.vcf").write_text(FIELDS.replace(old, new))
        with pytest.raises(dg.DaskgenError, match=message):
            ingest_file(tmp_path / "a.vcf", fields=[field])


def test_export_round_trips(
    cohort, calls, ingest_calls, tmp_path, bcftools, plink2, small_partitions
):
    phased = np.random.default_rng(0).random((150, 301)) < 0.5
    part = dg.select(
        ingest_calls(calls[:150], phased=phased), variants=slice(9, 140), samples=slice(3, 200)
    )
    dg.export(part, tmp_path / "a.vcf.gz")
    bcftools("index", tmp_path / "a.vcf.gz")
    assert read_bcftools_records(bcftools, tmp_path / "a.vcf.gz") == read_store_records(part)
    dg.export(part, tmp_path / "actual.bed")
    plink2(
        "--vcf",
        tmp_path / "a.vcf.gz",
        "--vcf-half-call",
        "m",
        "--make-bed",
        "--out",
        tmp_path / "b",
    )
    for suffix in ("bed", "bim", "fam"):
        assert (tmp_path / f"actual.{suffix}").read_bytes() == (
            tmp_path / f"b.{suffix}"
        ).read_bytes()


def test_export_invalid_input_raises_and_leaves_no_files(cohort, tmp_path):
    ds = make_dataset(cohort[0][:2, :2])
    (tmp_path / "a.fam").write_text("existing")
    triallelic = ds.assign(variant_allele=(("variants", "three"), [["A", "C", "G"]] * 2))
    for genotypes, name, message in [
        (ds, "a.bed", "a.fam exists"),
        (ds, "a.pgen", "must end in"),
        (triallelic, "b.bed", "1:1 has more"),
        (ds.assign(sample_id=("samples", ["a b", "c"])), "b.bed", "'a b'"),
        (ds.assign(sample_id=("samples", ["a\tb", "c"])), "b.vcf", "cannot hold"),
    ]:
        with pytest.raises(dg.DaskgenError, match=message):
            dg.export(genotypes, tmp_path / name)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["existing"]


def test_ingest_published_filesets_match_plink2(shared_data, tmp_path, plink2):
    for path in sorted((shared_data / "vcf-conformance").rglob("*.bed")):
        ds = dg.ingest(path, tmp_path / "s.vcz", overwrite=True)
        plink2("--bfile", path.with_suffix(""), "--export", "vcf", "--out", tmp_path / "a")
        assert read_store_records(ds) == read_store_records(ingest_file(tmp_path / "a.vcf"))
    example = shared_data / "association/regenie/example"
    from_bed = dg.ingest(f"{example}.bed", tmp_path / "a.vcz")
    from_bgen = dg.ingest(f"{example}.bgen", tmp_path / "b.vcz", bgen_ref="last")
    for name in ("call_genotype", "variant_allele"):
        np.testing.assert_array_equal(from_bed[name], from_bgen[name])


def test_sample_ids_match_with_or_without_family_id(tmp_path):
    ds = make_dataset(np.zeros((1, 2, 2), int)).assign(sample_family_id=("samples", ["f", "g"]))
    assert dg.select(ds, samples=["g_s1"]).sample_id.values.tolist() == ["s1"]
    (tmp_path / "t.tsv").write_text("FID IID x\ng s1 1\nf s0 2\nf other 3\ng other 4\n")
    table = dg.read_table(tmp_path / "t.tsv")
    assert match_rows(pd.Index(["s0", "s1"]), table, "table").tolist() == [1, 0]
    with pytest.raises(dg.DaskgenError, match="'other'"):
        match_rows(pd.Index(["s0", "other"]), table, "table")


def test_ingest_dense_calls_across_blocks_round_trip(tmp_path):
    rng = np.random.default_rng(0)
    calls = np.sort(rng.integers(0, 2, (2200, 2048, 2), np.int8), axis=2)
    calls[rng.random((2200, 2048)) < 0.002] = -1
    dg.export(make_dataset(calls), tmp_path / "a.bed")
    dg.export(ds := ingest_file(tmp_path / "a.bed"), tmp_path / "b.bed")
    assert (tmp_path / "a.bed").read_bytes() == (tmp_path / "b.bed").read_bytes()
    assert np.array_equal(ds.call_genotype, calls)
    assert np.array_equal(ds.call_genotype_mask, calls < 0)
