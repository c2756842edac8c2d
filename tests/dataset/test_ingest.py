import gzip
import json
import re

import deflate
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import daskgen as dg
from daskgen.dataset import ingest as ingestion
from daskgen.io.formats import vcf, vcf_text
from reference import (
    HEADER,
    format_vcf,
    make_random_calls,
    make_sample_ids,
    read_bcftools_records,
    read_store_records,
)

BGZF_EOF = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")
TWO_SAMPLES = HEADER + "\tFORMAT\ta\tb\n"


def compress_bgzf(text, block_size=65_280):
    blocks = []
    for start in range(0, len(text), block_size):
        part = text[start : start + block_size]
        body = deflate.deflate_compress(part)
        sizes = ((len(body) + 25, 2), (deflate.crc32(part), 4), (len(part), 4))
        size, crc, length = (value.to_bytes(byte_count, "little") for value, byte_count in sizes)
        blocks.append(BGZF_EOF[:16] + size + body + crc + length)
    return b"".join(blocks) + BGZF_EOF


@pytest.fixture
def ingest_text(tmp_path):
    def write_and_ingest(data, **options):
        path = tmp_path / "input.vcf"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return dg.ingest(path, tmp_path / "store.vcz", overwrite=True, **options)

    return write_and_ingest


@pytest.fixture
def small_spans(monkeypatch):
    monkeypatch.setattr(ingestion, "MIN_SPAN_BYTES", 150)
    monkeypatch.setattr(vcf_text, "_BATCH_BYTES", 700)
    monkeypatch.setattr(vcf_text, "_READ_BYTES", 100)
    monkeypatch.setattr(vcf, "_PLANE_BYTES", 200)


@given(
    seed=st.integers(0, 99),
    n_variants=st.integers(1, 140),
    n_samples=st.sampled_from([1, 2, 16, 17, 32, 33, 150]),
    compression=st.sampled_from(["plain", "gzip", 97, 1000, 65_280]),
    phased_fraction=st.sampled_from([0, 0.5, 0.99, 1]),
    line_ending=st.sampled_from(["\n", "\r\n"]),
)
def test_ingest_calls_round_trip(
    ingest_text,
    small_chunks,
    small_spans,
    seed,
    n_variants,
    n_samples,
    compression,
    phased_fraction,
    line_ending,
):
    calls = make_random_calls(n_variants, n_samples, seed)
    calls[0, 0] = 0
    phased = np.random.default_rng(seed).random(calls.shape[:2]) < phased_fraction
    text = (
        format_vcf(calls, contigs=("chr2", "HLA-A*01:01"), phased=phased)
        .replace("\n", line_ending)
        .encode()
    )
    ds = ingest_text(
        {"plain": text, "gzip": gzip.compress(text)}.get(compression)
        or compress_bgzf(text, compression)
    ).compute()
    np.testing.assert_array_equal(ds.call_genotype, calls)
    np.testing.assert_array_equal(ds.call_genotype_mask, calls < 0)
    np.testing.assert_array_equal(ds.call_genotype_phased, phased & (calls[..., 1] != -2))
    assert ds.variant_position.values.tolist() == list(range(1, n_variants + 1))
    assert ds.variant_id.values.tolist() == [f"v{i}" for i in range(n_variants)]


@given(st.integers(0, 99), st.integers(1, 4), st.sampled_from([2, 5, 300]), st.booleans())
@pytest.mark.slow
def test_ingest_any_ploidy_and_allele_count_round_trips(
    ingest_text, small_chunks, small_spans, seed, ploidy, n_alts, split
):
    rng = np.random.default_rng(seed)
    calls = rng.integers(-1, n_alts + 1, (3, 120, ploidy))
    calls[np.arange(ploidy) >= rng.integers(1, ploidy + 1, (3, 120, 1))] = -2
    calls[-1, -1] = 0
    alts = ["C" * (i + 1) for i in range(n_alts)]
    ds = ingest_text(format_vcf(calls, alts=",".join(alts)), split_multiallelics=split)
    alleles = [["A", *alts]] * 3
    if split:
        calls = [np.where(row < 0, row, row == alt + 1) for row in calls for alt in range(n_alts)]
        alleles = [["A", alt] for alt in alts] * 3
    np.testing.assert_array_equal(ds.call_genotype, calls)
    assert ds.variant_allele.values.tolist() == alleles


def test_ingest_parses_fixed_columns_and_dosages(ingest_text, caplog):
    text = TWO_SAMPLES + (
        "1\t5\tré;x\tAT\tA\t1e2\tPASS\tSVEND=1\tGT\t0/1\t1/1\n"
        "1\t9\t.\tA\tC,<DEL>\t.\tq10;s50\tDP=3;END=20\tGT:DP:DS\t1/2:3:0.9,1.1\t0/0:.\n"
        "2\t0\tz\tA\t.\t-0.25\t.\t.\tDS\t.\t2e-2\n"
    )
    ds = ingest_text(text).compute()
    assert "1 multi-allelic records were split" in caplog.text
    assert ds.variant_id.values.tolist() == ["ré;x", ".", ".", "z"]
    assert ds.variant_id_mask.values.tolist() == [False, True, True, False]
    assert ds.variant_allele.values.tolist() == [["AT", "A"], ["A", "C"], ["A", "<DEL>"], ["A", ""]]
    assert ds.variant_length.values.tolist() == [2, 12, 12, 1]
    np.testing.assert_array_equal(ds.variant_quality, [100, np.nan, np.nan, -0.25])
    filters = [ds.filter_id.values[row].tolist() for row in ds.variant_filter.values]
    assert filters == [["PASS"], ["q10", "s50"], ["q10", "s50"], []]
    nan = np.nan
    np.testing.assert_allclose(ds.call_DS, [[nan, nan], [0.9, nan], [1.1, nan], [nan, 0.02]], 1e-6)
    np.testing.assert_allclose(ingest_text(text, split_multiallelics=False).call_DS[1, 0], 2)


@pytest.mark.parametrize("keys", ["GT:DS", "GT:DS:GP", "GT:DP:DS", "GT:GP:GP:DS", "GT:DP"])
@pytest.mark.parametrize(
    "unusual_dosages", [["0.50"], ["1.", ".5", "+1", "1e-1", ".", "0.123456", "0.1234567"]]
)
def test_ingest_parses_multiple_format_fields(
    ingest_text, small_chunks, small_spans, keys, unusual_dosages
):
    rng, calls = np.random.default_rng(0), make_random_calls(30, 37, seed=1)
    phased = (rng.random(calls.shape[:2]) < rng.choice([0, 0.9, 1], (30, 1))) & (calls[..., 1] > -2)
    texts = rng.choice(["0", "2", "0.9", "1.25", "0.003", *unusual_dosages], phased.shape)
    lines = format_vcf(calls, phased=phased).splitlines()
    for row, line in enumerate(lines[-30:]):
        cells = line.replace("\tGT\t", f"\t{keys}\t").split("\t")
        for i, dosage in enumerate(texts[row]):
            remainder = keys[2:].replace("DS", dosage).replace("DP", "7")
            cells[9 + i] += remainder.replace("GP", ",".join(["0.33"] * (1 + i % 3)))
        lines[row - 30] = "\t".join(cells)
    ds = ingest_text("\n".join([*lines, ""]))
    np.testing.assert_array_equal(ds.call_genotype, calls)
    np.testing.assert_array_equal(ds.call_genotype_phased, phased)
    if "DS" in keys:
        np.testing.assert_array_equal(ds.call_DS, np.where(texts == ".", "nan", texts).astype("f4"))


@pytest.mark.parametrize("dosage", ["0.5x", "0.?", "0/5", "0.5\r", "0.00000;", "é"])
def test_ingest_non_numeric_dosage_raises(ingest_text, dosage):
    with pytest.raises(dg.DaskgenError, match="column 1, has a DS that is not a number"):
        ingest_text(TWO_SAMPLES + f"1\t5\t.\tA\tC\t.\t.\t.\tGT:DS\t0/1:{dosage}\t0/0:0\n")


def test_ingest_records_larger_than_buffers_are_parsed(ingest_text, monkeypatch):
    monkeypatch.setattr(vcf, "_DOSAGE_BYTES", 1)
    ref = "A" * 5_000_000
    ds = ingest_text(TWO_SAMPLES + f"1\t5\t.\t{ref}\tC,G,T\t.\t.\t.\tGT:DS\t0/3:0,0,1\t0/0:0,0,0\n")
    assert ds.variant_allele.values[2].tolist() == [ref, "T"]
    assert ds.call_DS.values[:, 0].tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.replace("\n", "\t\r\n"),
        lambda text: text.rstrip(),
    ],
    ids=["byte-order mark", "empty lines", "trailing tabs", "no last line end"],
)
def test_ingest_tolerates_bom_and_whitespace(ingest_text, transform):
    calls = make_random_calls(5, 20, 0, missing=False)
    np.testing.assert_array_equal(ingest_text(transform(format_vcf(calls))).call_genotype, calls)


def test_ingest_files_sort_naturally_and_align_by_id(tmp_path, calls, run_command):
    order = np.random.default_rng(0).permutation(301)
    phased = calls[:50, :, 1] == 0
    multiallelic = np.where(calls[:50] == 1, 2, calls[:50])
    (tmp_path / "chr2.vcf").write_text(format_vcf(multiallelic, ["2"], phased=phased, alts="C,G"))
    shuffled = format_vcf(
        multiallelic[:, order], ["10"], [f"s{i}" for i in order], phased[:, order], "C,G"
    )
    (tmp_path / "chr10.vcf").write_text(shuffled)
    (tmp_path / "chr10.vcf.tbi").touch()
    dg.ingest(tmp_path / "chr*", tmp_path / "a.vcz", split_multiallelics=False)
    run_command(
        "ingest",
        *sorted(tmp_path.glob("chr*")),
        "-o",
        tmp_path / "b.vcz",
        "--no-split-multiallelics",
    )
    for ds in map(dg.open_store, (tmp_path / "a.vcz", tmp_path / "b.vcz")):
        assert ds.contig_id.values.tolist() == ["2", "10"]
        assert ds.sample_id.values.tolist() == make_sample_ids(301)
        np.testing.assert_array_equal(ds.call_genotype, np.r_[multiallelic, multiallelic])
        np.testing.assert_array_equal(ds.call_genotype_phased, np.r_[phased, phased])


def test_ingest_inconsistent_file_list_raises(tmp_path, calls):
    (tmp_path / "a.vcf").write_text(format_vcf(calls[:1, :2], samples=["x", "y"]))
    (tmp_path / "b.vcf").write_text(format_vcf(calls[:1, :2], samples=["x", "z"]))
    with pytest.raises(dg.DaskgenError, match=r"share 1\. Only in the former: 'z'; .* 'y'"):
        dg.ingest(tmp_path / "*.vcf", tmp_path / "s.vcz")
    with pytest.raises(dg.DaskgenError, match="given twice"):
        dg.ingest([tmp_path / "a.vcf"] * 2, tmp_path / "s.vcz")
    with pytest.raises(dg.DaskgenError, match="No file matches"):
        dg.ingest(tmp_path / "*.bcf", tmp_path / "s.vcz")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ("1\t77\t.\tA\tC\t.\t.\t.\tGT\t0/0\n", "1 of 2 samples"),
        ("1\t77\t.\tA\tC\t.\t.\t.\tGT\t0/0\t0/0\t0/0\n", "more columns"),
        ("1\t77\t.\tA\tC\t.\t.\t.\tGT\t0/0\t0/2\n", "'0/2', in sample column 2, names an allele"),
        ("1\t77\t.\tA\tC\t.\t.\t.\tGT\tA/C\t0/0\n", "not a genotype"),
        ("1\t77\t.\tA\tC\t.\t.\t.\tGT\t0/0\t0/", "not a genotype"),
        ("1\t77\t.\tA\tC\t.\t.\t.\tGT\t0/0\t0", "truncated"),
        ("1\t77\t.\tA\tC\t.\t.\t.\tGT\t\t0/0\n", "not a genotype"),
        ("1\t77\t.\tA\tC\t.\t.\t.\tDP:GT\t1:0/0\t1:0/0\n", "GT is not its first"),
        ("1\t77\t.\tA\tC\t.\t.\t.\tGT:DS\t0/0:x\t0/0:0\n", "DS"),
        ("1\t77\t.\tA\tC,\t.\t.\t.\tGT\t0/0\t0/0\n", "ALT"),
        ("1\t77\t.\tA\tC\thigh\t.\t.\tGT\t0/0\t0/0\n", "QUAL"),
        ("1\t77x\t.\tA\tC\t.\t.\t.\tGT\t0/0\t0/0\n", "POS"),
        ("1\t7700000000\t.\tA\tC\t.\t.\t.\tGT\t0/0\t0/0\n", "POS"),
        ("1 77 . A C . . . GT 0/0 0/0\n", "tab-separated"),
    ],
)
def test_ingest_invalid_record_raises_and_leaves_no_files(ingest_text, tmp_path, record, cause):
    with pytest.raises(dg.DaskgenError, match=rf"input\.vcf, .*record 1:77.*{cause}"):
        ingest_text(TWO_SAMPLES + "1\t5\t.\tA\tC\t.\t.\t.\tGT\t0/0\t0/1\n" + record)
    assert [path.name for path in tmp_path.iterdir()] == ["input.vcf"]


@pytest.mark.parametrize(
    "compress", [gzip.compress, lambda text: compress_bgzf(text, 3000)], ids=["gzip", "bgzf"]
)
@pytest.mark.slow
def test_ingest_truncated_or_corrupt_file_raises(
    ingest_text, tmp_path, calls, small_spans, compress
):
    data = compress(format_vcf(calls[:60]).encode())
    flipped = [
        data[:offset] + bytes([data[offset] ^ 4]) + data[offset + 1 :]
        for offset in range(700, len(data) - 30, 53)
    ]
    error_count = 0
    for corrupt in [
        data[:length] for length in (5, 300, len(data) // 2, -len(BGZF_EOF), -1)
    ] + flipped:
        try:
            stored = ingest_text(corrupt).call_genotype.values
        except dg.DaskgenError as error:
            assert "input.vcf" in str(error)
            error_count += 1
        else:  # a byte that the format ignores
            assert len(corrupt) == len(data) and (stored == calls[:60]).all()
    assert error_count > 0.9 * len(flipped)


def test_ingest_truncated_between_records_raises(ingest_text, calls):
    with pytest.raises(dg.DaskgenError, match="after record 1:9: the file is truncated"):
        ingest_text(compress_bgzf(format_vcf(calls[:9]).encode()).removesuffix(BGZF_EOF))


def test_ingest_overwrite_is_explicit_and_atomic(tmp_path, calls, ingest_calls):
    old = ingest_calls(calls[:3])
    store, new_vcf = tmp_path / "cohort.vcz", tmp_path / "other.vcf"
    new_vcf.write_text(format_vcf(calls[:5])[:-9] + "\n")
    with pytest.raises(dg.DaskgenError, match="--overwrite"):
        dg.ingest(new_vcf, store)
    with pytest.raises(dg.DaskgenError, match="truncated"):
        dg.ingest(new_vcf, store, overwrite=True)
    np.testing.assert_array_equal(dg.open_store(store).call_genotype, calls[:3])
    new_vcf.write_text(format_vcf(calls[:5]))
    with pytest.raises(dg.DaskgenError, match="contains the input"):
        dg.ingest(new_vcf, tmp_path, overwrite=True)
    (tmp_path / "notes" / "draft").mkdir(parents=True)
    with pytest.raises(dg.DaskgenError, match="not a Zarr store"):
        dg.ingest(new_vcf, tmp_path / "notes", overwrite=True)
    with pytest.raises(dg.DaskgenError, match="is the input"):
        dg.ingest(new_vcf, new_vcf, overwrite=True)
    assert dg.ingest(new_vcf, store, overwrite=True).sizes["variants"] == 5
    with pytest.raises(dg.DaskgenError, match="replaced since it was opened"):
        dg.GenotypeMatrix(old).counts()


@pytest.mark.slow
def test_ingest_conformance_files_match_bcftools_or_raise(shared_data, bcftools, tmp_path):
    root, n_valid = shared_data / "vcf-conformance", 0
    for line in (root / "bcftools_results.tsv").read_text().splitlines()[1:]:
        name, verdict = line.split("\t")[:2]
        try:
            ds = dg.ingest(
                root / name, tmp_path / "s.vcz", overwrite=True, split_multiallelics=False
            )
        except dg.DaskgenError as error:
            assert "/failed/" in name and name in str(error)
            continue
        n_valid += "/failed/" not in name
        if verdict != "rejects":
            mixed_phase = re.compile(r"\|(?=.*/)|(?<=/.)\|")  # the store has one flag a call
            expected = read_bcftools_records(bcftools, root / name)
            expected = [(*r[:5], [mixed_phase.sub("/", call) for call in r[5]]) for r in expected]
            assert read_store_records(ds) == expected, name
        else:  # the defect must be in an unstored field, in a name, or outside the records
            assert re.search(r"chrom_00[03]|sample_003|header_001", name), name
    assert n_valid == 95


def test_ingest_field_cases_match_expected(shared_data, tmp_path):
    root = shared_data / "field-cases"
    cases = [
        case
        for case in json.loads((root / "cases.json").read_text())
        if re.search(r"\.(vcf|bcf|bed)", case["file"])
    ]
    assert len(cases) == 10
    for case in cases:
        expected, store = case["expect"], tmp_path / case["file"]
        if "error" in expected:
            with pytest.raises(dg.DaskgenError, match=expected["error"]):
                dg.ingest(root / case["file"], store)
            continue
        ds = dg.ingest(root / case["file"], store, split_multiallelics=False)
        assert expected == {
            "samples": ds.sample_id.values.tolist(),
            "positions": ds.variant_position.values.tolist(),
            "contigs": ds.contig_id.values[ds.variant_contig.values].tolist(),
            "genotypes": ds.call_genotype.values.tolist(),
        }
