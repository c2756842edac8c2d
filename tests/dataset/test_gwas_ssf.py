import hashlib
import os

import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import yaml
from hypothesis import given
from hypothesis import strategies as st

import daskgen as dg
from daskgen.dataset import output, streaming
from daskgen.dataset.output import write_spreadsheet_table
from daskgen.dataset.sumstats import read_association_batches, read_associations
from daskgen.io.location import Location
from reference import make_phenotypes

REQUIRED_COLUMNS = ["chromosome", "base_pair_location", "effect_allele", "other_allele", "beta"]
REQUIRED_COLUMNS += ["standard_error", "effect_allele_frequency", "neg_log_10_p_value"]


def make_gwas_result(rows):
    """Build a GWAS result from `rows` of contig, position, REF, ALT, ID and -log10 p."""
    contig, position, ref, alt, ids, score = zip(*rows, strict=True)
    codes, names = pd.factorize(np.array(contig, object))
    score = np.array(score, float)[:, None]
    statistics = {"beta": -score, "se": score * 0 + 0.5, "frequency": score * 0 + 0.25}
    variables = {
        "variant_contig": ("variants", codes),
        "contig_id": ("contigs", np.array(names, object)),
        "variant_position": ("variants", np.array(position)),
        "variant_id": ("variants", np.array(ids, object)),
        "variant_allele": (("variants", "alleles"), np.array([ref, alt], object).T),
    }
    for name, values in (statistics | {"neg_log10_p": score}).items():
        variables[f"variant_{name}"] = (("variants", "traits"), values)
    return xr.Dataset(variables, {"traits": ["t"]})


def read_ssf(file):
    with open(f"{file}-meta.yaml") as metadata:  # noqa: PTH123
        return pd.read_table(file, keep_default_na=False), yaml.safe_load(metadata)


HITS_TEXT = b"chromosome base_pair_location effect_allele other_allele p_value\n1 5 A C 0.01\n"
HITS_TEXT = HITS_TEXT.replace(b" ", b"\t")


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz", ".zst", ".zip"])
@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_read_associations_reads_compressed_files_and_urls(tmp_path, protocol, suffix):
    path = f"{protocol}{tmp_path}/hits.tsv{suffix}"
    with fsspec.open(path, "wb", compression="infer") as file:
        file.write(b"## a comment\n" + HITS_TEXT)
    hits = read_associations(path)
    assert hits.variant_position.values.tolist() == [5]
    assert hits.variant_neg_log10_p.values.tolist() == [[2]]
    with fsspec.open(path, "wb") as file:
        file.write(b"not\tcompressed\n")
    with pytest.raises(dg.DaskgenError, match="Cannot read" if suffix else "is not a table"):
        read_associations(path)


def test_read_association_batches_reads_a_pipe():
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(write_descriptor, "wb") as pipe:
        pipe.write(HITS_TEXT.replace(b"\n1\t", b"\n23\t"))
    with os.fdopen(read_descriptor):
        (hits,) = read_association_batches(f"/dev/fd/{read_descriptor}")
    assert hits.variant_position.values.tolist() == [5]


def test_write_ssf_counts_unrepresentable_variants(tmp_path):
    rows = [
        ("chr2", 5, "a", "TG", "rs1", 760.5),
        ("chr2", 0, "A", "C", ".", 1),
        ("chr2", 6, "A", "<DEL>", ".", 1),
        ("chr2", 7, "A", "*", ".", 1),
        ("chr2", 8, "N", "C", ".", 1),
        ("chr2", 9, "A", "C", ".", np.nan),
        ("chrX", 1, "A", "C", "rs2;rs3", 2),
        ("PAR2", 9, "A", "C", ".", 2),
        ("chrX_KI270880v1_alt", 1, "A", "C", ".", 2),
        ("GL000192.1", 1, "A", "C", ".", 2),
        ("Y", 1, "A", "C", ".", 2),
        ("chrM", 1, "A", "C", ".", 0),
    ]
    counts = dg.write_ssf(make_gwas_result(rows), tmp_path / "a").loc["t"]
    assert counts.drop("file").tolist() == [5, 2, 1, 3, 1]
    table, metadata = read_ssf(counts.file)
    assert list(table) == [*REQUIRED_COLUMNS, "rsid"]
    assert table.chromosome.tolist() == [2, 23, 23, 24, 25]
    assert table.iloc[0].tolist() == [2, 5, "TG", "A", -760.5, 0.5, 0.25, 760.5, "rs1"]
    assert set(table.rsid[1:]) == {"#NA"}
    assert metadata["genome_assembly"] is None and metadata["genotyping_technology"] is None
    assert metadata["samples"] == [{"sample_size": None, "sample_ancestry_category": None}]
    assert "analysis_software" not in metadata


@pytest.mark.parametrize(("species", "codes"), [("human", [23, 24, 23, 25]), ("cow", [])])
def test_write_ssf_plink_codes_depend_on_species(species, codes, tmp_path):
    hits = make_gwas_result([(str(code), 1, "A", "C", ".", 1) for code in (23, 24, 25, 26)])
    with pytest.raises(dg.DaskgenError, match="species"):
        dg.write_ssf(hits, tmp_path / "a")
    file = dg.write_ssf(hits, tmp_path / "a", species=species).file["t"]
    assert read_ssf(file)[0].chromosome.tolist() == codes


@given(st.lists(st.tuples(st.integers(1, 2), st.integers(1, 3)), min_size=1, max_size=3))
def test_write_ssf_order_and_checksum_hold_across_blocks(tmp_path, monkeypatch, loci):
    monkeypatch.setattr(streaming, "_BLOCK_CELLS", 1)
    hits = make_gwas_result([(str(c), p, "A", "C", ".", 1) for c, p in loci for _ in range(256)])
    metadata = read_ssf(dg.write_ssf(hits, tmp_path / "a", overwrite=True).file["t"])[1]
    assert metadata["is_sorted"] == (loci == sorted(loci))
    content = (tmp_path / metadata["data_file_name"]).read_bytes()
    assert metadata["data_file_md5sum"] == hashlib.md5(content).hexdigest()


def test_ssf_command_matches_function(calls, ingest_calls, run_command, tmp_path, caplog):
    table = make_phenotypes(301)
    hits = dg.gwas(ingest_calls(calls), table.asthma.rename("a: b"), table.age, family="logistic")
    user_metadata = {"genotyping_technology": "Exome sequencing", "sample_size": 301}
    file = dg.write_ssf(hits, tmp_path / "a", build="GRCh38", metadata=user_metadata).file["a: b"]
    written, metadata = read_ssf(file)
    tested = np.isfinite(hits.variant_beta.values[:, 0])
    np.testing.assert_allclose(written.beta, hits.variant_beta[tested, 0], rtol=1e-5)
    np.testing.assert_array_equal(written.n, hits.variant_n[tested, 0])
    assert metadata["trait_description"] == ["a: b"] and metadata["adjusted_covariates"] == ["age"]
    assert metadata["genotyping_technology"] == ["Exome sequencing"]
    assert metadata["samples"][0]["case_control_study"] is True

    output.write_associations(hits, Location.from_path(tmp_path / "g"))
    (tmp_path / "metadata.yaml").write_text(yaml.safe_dump(user_metadata))
    options = ["--hits", tmp_path / "g.a%3A%20b.tsv", "--trait", "t", "-o", tmp_path / "b"]
    run_command("ssf", *options, "--build", "GRCh38", "--metadata", tmp_path / "metadata.yaml")
    assert "null: sample_ancestry_category." in caplog.text
    pd.testing.assert_frame_equal(read_ssf(tmp_path / "b.t.ssf.tsv")[0], written)
    (tmp_path / "metadata.yaml").write_text("- a")
    assert "metadata" in run_command(
        "ssf", *options, "--metadata", tmp_path / "metadata.yaml", "--overwrite", fails=True
    )


def test_spreadsheet_table_escapes_formulas(tmp_path):
    cells = ["=1+1", " +A1", "-2", "@SUM(A1)", '"=1"', "007", "a=b"]
    write_spreadsheet_table(
        pd.DataFrame({"=id": cells, "beta": -1.5}), Location.from_path(tmp_path / "t")
    )
    table = pd.read_table(tmp_path / "t", dtype=str)
    assert table["'=id"].tolist() == [f"'{cell}" for cell in cells[:4]] + cells[4:]
    assert set(table.beta) == {"-1.5"}


def test_spreadsheet_table_allows_duplicate_column_names(tmp_path):
    table = pd.DataFrame([["=a", 1.23456789e-305, np.nan, 7]] * 2, [0, 0], ["IID"] * 4)
    write_spreadsheet_table(table, Location.from_path(tmp_path / "t"))
    assert (tmp_path / "t").read_text().splitlines()[1:] == ["'=a\t1.23457e-305\tNA\t7"] * 2
