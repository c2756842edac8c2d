"""Every ID that ingest accepts is recovered from the files that daskgen writes."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import example, given, settings
from hypothesis import strategies as st

import daskgen as dg
from daskgen.dataset.output import (
    format_table,
    write_components,
    write_ids,
    write_spreadsheet_table,
)
from daskgen.errors import DaskgenError
from daskgen.io.formats import gcta
from daskgen.io.location import Location
from daskgen.io.tables.samples import read_ids, read_table
from daskgen.io.tables.weights import read_weights
from daskgen.prediction.output import write_scores
from daskgen.reduction.output import write_reduced

pytestmark = pytest.mark.slow

PLINK_IDS = ["#1", "id", "IID", "NA", "007", "1e5", "Lee,1", "a;1", '"lead', 'end"', "=x", "-1"]
PLINK_IDS += ["Zoë", "x;v0", "sep=,", "'a", ",", "sample"]
SPECIAL_IDS = [*PLINK_IDS, "Pat 1", '"a"', '""', "'=x", "# 1", "##1", "#", "#IID", "FID", "0"]
SPECIAL_IDS += ["\ufeffa", "a\u2028b", "rs1;rs2", "1:2:A:C,id", "rs1,", "PK\x03\x04", "a  b"]
id_text = st.one_of(
    st.sampled_from(SPECIAL_IDS),
    st.text("a1#\"',;= .:-", min_size=1, max_size=5),
    st.text(st.characters(codec="utf-8", exclude_characters="\0\t\r\n\x1f"), min_size=1),
).filter(lambda name: name == name.strip())
id_lists = st.lists(id_text, min_size=1, max_size=5, unique=True)
property_settings = settings(max_examples=100, deadline=None, derandomize=True)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("ids")


def write_cohort(path, sample_ids, variant_ids):
    calls = np.random.default_rng(0).choice(["0/0", "0/1", "1/1"], (len(variant_ids), 60))
    lines = ["##fileformat=VCFv4.2", "##contig=<ID=1>"]
    lines += ['##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">']
    columns = ["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT"]
    lines += ["\t".join([*columns, *sample_ids])]
    for index, name in enumerate(variant_ids):
        site = ["1", str(1000 * index + 1), name, "A", "C", ".", ".", ".", "GT"]
        lines.append("\t".join([*site, *calls[index, : len(sample_ids)]]))
    path.write_bytes("\n".join([*lines, ""]).encode())
    return path


@property_settings
@given(id_lists)
@example(SPECIAL_IDS)
def test_id_list_any_ids_round_trip(directory, ids):
    path = directory / "list.id"
    write_ids(ids, Location.from_path(path))
    assert read_ids(path) == ids
    assert read_ids(path, ids) == ids
    assert read_ids(path, ids[1:], is_variant_list=True) == ids


@property_settings
@given(id_lists.filter(lambda ids: ids[0] != "#IID" and not ids[0].startswith(("\ufeff", "PK"))))
@example(SPECIAL_IDS)
def test_id_list_without_header_matches_known_ids(directory, ids):
    path = directory / "typed.txt"
    path.write_bytes("".join(f"{name}\n" for name in ids).encode())
    assert read_ids(path, ids) == ids
    assert read_ids(path, iter(ids), is_variant_list=True) == ids


@property_settings
@given(id_lists)
@example(SPECIAL_IDS)
def test_sample_tables_any_ids_round_trip(directory, ids):
    prefix, values = Location.from_path(directory / "t"), np.arange(len(ids))[:, None] + 0.5
    result = xr.Dataset(
        {
            "sample_pca_projection": (("samples", "components"), values),
            "sample_pca_explained_variance": ("components", [1.0]),
            "sample_score": (("samples", "scores"), values),
            "reduced": (("samples", "groups"), values),
        },
        {
            "sample_id": ("samples", np.array(ids, object)),
            "scores": ["score"],
            "group_id": ("groups", ["group"]),
        },
        {"n_variants": 1, "n_fitted": 2},
    )
    write_components(result, prefix)
    write_scores(result, prefix)
    write_reduced(result, prefix)
    write_spreadsheet_table(
        pd.DataFrame({"IID": ids, "x": values[:, 0]}), prefix.with_suffix(".samples.tsv")
    )
    for suffix in ("eigenvec", "scores.tsv", "reduced.tsv", "samples.tsv"):
        table = read_table(directory / f"t.{suffix}")
        assert table.index.tolist() == read_ids(directory / f"t.{suffix}") == ids
        np.testing.assert_array_equal(table.drop(columns="FID", errors="ignore"), values)


@property_settings
@given(id_lists.filter(lambda ids: len(ids) >= 3))
@example(["NA", "0", '"a'])
def test_pedigree_table_any_ids_round_trip(directory, ids):
    columns = {"person": ids[:3], "father": ["", "", ids[0]], "mother": ["", "", ids[1]]}
    path = directory / "pedigree.tsv"
    path.write_bytes(format_table(pd.DataFrame(columns), "NA"))
    pedigree = dg.pedigree.read(path)
    assert pedigree.ids.tolist() == ids[:3]
    assert pedigree.parents.tolist() == [[-1, -1], [-1, -1], [0, 1]]


@settings(property_settings, max_examples=4)
@given(id_lists)
@example(SPECIAL_IDS)
def test_ingested_ids_round_trip_through_export_and_variant_table(
    tmp_path_factory, run_command, ids
):
    directory = tmp_path_factory.mktemp("export")
    ds = dg.ingest(write_cohort(directory / "in.vcf", ids, ids), directory / "in.vcz")
    run_command("stats", directory / "in.vcz", "-o", directory / "stats")
    assert read_ids(directory / "stats.samples.tsv") == ids
    assert read_ids(directory / "stats.variants.tsv") == ids
    table = pd.read_table(directory / "stats.variants.tsv", dtype=str, keep_default_na=False)
    assert len(table) == len(ids)
    for suffix in ("vcf", "bed"):
        path = directory / f"out.{suffix}"
        if suffix == "bed" and any(len(name.split()) > 1 for name in ids):
            with pytest.raises(DaskgenError, match="cannot hold"):
                dg.export(ds, path)
            continue
        dg.export(ds, path)
        exported = dg.ingest(path, directory / f"{suffix}.vcz")
        assert exported["sample_id"].values.tolist() == ids
        assert exported["variant_id"].values.tolist() == ids


def test_weights_table_special_ids_round_trip(tmp_path):
    table = pd.DataFrame({"variant_id": SPECIAL_IDS, "effect_allele": "A", "effect_weight": 0.5})
    (tmp_path / "weights.tsv").write_bytes(format_table(table, ""))
    [(variants, _)] = read_weights(tmp_path / "weights.tsv", None, None)
    assert variants["id"].tolist() == SPECIAL_IDS


def test_commands_special_ids_select_every_sample_and_variant(tmp_path, run_command):
    store, prefix = tmp_path / "in.vcz", tmp_path / "t"
    dg.ingest(write_cohort(tmp_path / "in.vcf", SPECIAL_IDS, SPECIAL_IDS), store)
    typed = tmp_path / "typed.txt"
    typed.write_bytes("\n".join(SPECIAL_IDS[:-1]).encode())
    run_command("stats", store, "--keep", typed, "--extract", typed, "-o", prefix)
    assert read_ids(f"{prefix}.samples.tsv") == SPECIAL_IDS[:-1]
    assert read_ids(f"{prefix}.variants.tsv") == SPECIAL_IDS[:-1]
    run_command("simulate-trait", store, "--n-causal", 2, "--heritability", 0.5, "-o", prefix)
    assert read_table(f"{prefix}.pheno.tsv").index.tolist() == SPECIAL_IDS


@pytest.mark.parametrize("first_id", ["IID", "fid", "#IID"])
def test_grm_id_first_id_like_header_round_trips(tmp_path, run_command, first_id):
    ids = list(dict.fromkeys([first_id, *SPECIAL_IDS]))
    dg.ingest(write_cohort(tmp_path / "in.vcf", ids, PLINK_IDS), tmp_path / "in.vcz")
    run_command("grm", tmp_path / "in.vcz", "-o", tmp_path / "t")
    assert gcta.read_grm_ids(Location.from_path(tmp_path / "t"))[1] == ids


@property_settings
@given(id_lists.filter(lambda ids: not ids[0].startswith("PK")))
@example(SPECIAL_IDS)
def test_read_ids_grm_id_any_ids_round_trip(directory, ids):
    gcta.write_dense_grm(Location.from_path(directory / "t"), ids, [], 1)
    assert read_ids(directory / "t.grm.id", ids) == ids


def test_extract_variant_tables_select_variants_without_ids(tmp_path, run_command):
    store, ids = tmp_path / "in.vcz", [".", "rs1", ".", "."]
    ds = dg.ingest(write_cohort(tmp_path / "in.vcf", PLINK_IDS, ids), store)
    run_command("stats", store, "--region", "1:1-2001", "-o", tmp_path / "t")
    dg.export(dg.select(ds, region="1:1-2001"), tmp_path / "t.bed")
    for name in ("t.variants.tsv", "t.bim"):
        selected = dg.select(ds, variants=read_ids(tmp_path / name, is_variant_list=True))
        assert selected["variant_position"].values.tolist() == [1, 1001, 2001]
    (tmp_path / "t.tsv").write_text("variant_id\teffect\n.\t1\n")
    with pytest.raises(DaskgenError, match="line 2: the variant ID is"):
        read_ids(tmp_path / "t.tsv", is_variant_list=True)


def test_plink_reads_id_list_and_eigenvec(tmp_path, run_command, plink2):
    vcf = write_cohort(tmp_path / "in.vcf", PLINK_IDS, PLINK_IDS)
    dg.export(dg.ingest(vcf, tmp_path / "in.vcz"), tmp_path / "in.bed")
    run_command("pca", tmp_path / "in.vcz", "-k", 2, "-o", tmp_path / "t")
    write_ids(PLINK_IDS[:-1], Location.from_path(tmp_path / "t.id"))
    inputs = [
        "--bfile",
        tmp_path / "in",
        "--keep",
        tmp_path / "t.id",
        "--extract",
        tmp_path / "t.id",
    ]
    outputs = ["--write-covar", "--write-snplist", "--out", tmp_path / "plink"]
    run_command(
        "simulate-trait",
        tmp_path / "in.vcz",
        "--n-causal",
        2,
        "--heritability",
        0.5,
        "-o",
        tmp_path / "t",
    )
    plink2(
        *inputs, "--pheno", tmp_path / "t.pheno.tsv", "--covar", tmp_path / "t.eigenvec", *outputs
    )
    assert (tmp_path / "plink.snplist").read_text().split() == PLINK_IDS[:-1]
    expected = read_table(tmp_path / "t.eigenvec")[["PC1", "PC2"]][:-1]
    pd.testing.assert_frame_equal(
        read_table(tmp_path / "plink.cov")[["PC1", "PC2"]], expected, rtol=1e-4
    )


@pytest.mark.parametrize("name", [" a", "a ", "a\rb", "a\x1fb", "a\0", ""])
def test_write_ids_unrepresentable_id_raises(tmp_path, name):
    with pytest.raises(DaskgenError, match="An ID in a text file cannot"):
        write_ids(["b", name], Location.from_path(tmp_path / "t.id"))
    assert not (tmp_path / "t.id").exists()


def test_write_ids_plain_ids_have_no_header(tmp_path):
    write_ids(["007", "rs1;rs2", "1:10:A:C,T"], Location.from_path(tmp_path / "t.id"))
    assert (tmp_path / "t.id").read_text() == "007\nrs1;rs2\n1:10:A:C,T\n"


def test_ingest_padded_sample_names_are_stripped(tmp_path):
    ds = dg.ingest(write_cohort(tmp_path / "in.vcf", [" a", "b ", "c"], ["v"]), tmp_path / "in.vcz")
    assert ds["sample_id"].values.tolist() == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a\nb\nsample\nc\n", {}, ["a", "b", "sample", "c"]),
        ("f id\nf b\n", {"known": ["id", "b"]}, ["id", "b"]),
        ("FID IID\nf b\n", {"known": ["IID", "b"]}, ["b"]),
        ('# cases\nid\nPat 1\nPat 2\n"Lee,1"\n', {"known": ["Pat 1"]}, ["Pat 1", "Pat 2", "Lee,1"]),
        ("a,\nb,\n", {}, ["a", "b"]),
        ("rs1,\nrs2,\n", {"is_variant_list": True}, ["rs1", "rs2"]),
        ("x;v0\nx;v1\n", {"known": ["v0"], "is_variant_list": True}, ["x;v0", "x;v1"]),
        ("1 rs1 0 10 A C\n", {"is_variant_list": True}, ["rs1"]),
    ],
)
def test_read_ids_ambiguous_lines_are_resolved(tmp_path, content, options, expected):
    (tmp_path / "list.txt").write_text(content)
    assert read_ids(tmp_path / "list.txt", **options) == expected


def test_read_table_fam_with_special_ids_keeps_every_row(tmp_path):
    (tmp_path / "t.fam").write_text("".join(f"f {name} 0 0 1 2\n" for name in PLINK_IDS))
    assert read_table(tmp_path / "t.fam").index.tolist() == PLINK_IDS
