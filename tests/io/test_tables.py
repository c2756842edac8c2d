import gzip
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

import daskgen as dg
from daskgen.errors import DaskgenError
from daskgen.io.tables.ontology import read_ontology
from daskgen.io.tables.samples import read_ids, read_table
from daskgen.io.tables.variant_sets import read_sets

TABS = "IID\theight\tclinic\n007\t171.5\tharbour\nNA\tNA\tupland\n7\t-0.25\tNA\n"
EXPECTED = {"height": [171.5, None, -0.25], "clinic": ["harbour", "upland", None]}


@pytest.fixture
def write_table(tmp_path):
    def write_content(content, name="table.txt"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


def table_to_lists(table):
    return {name: [None if pd.isna(x) else x for x in column] for name, column in table.items()}


def format_single_column(cells):
    return "IID\tx\n" + "".join(f"s{i}\t{cell}\n" for i, cell in enumerate(cells))


TABLE_FORMATS = {
    "tabs": TABS,
    "commas": TABS.replace("\t", ","),
    "padded commas": TABS.replace("\t", " , "),
    "decimal commas": TABS.replace("\t", ";").replace(".", ","),
    "semicolons": TABS.replace("\t", ";"),
    "decimal commas and tabs": TABS.replace(".", ","),
    "spaces": TABS.replace("\t", "   ").replace("\n", " \n  "),
    "windows": "\ufeff" + TABS.replace("\n", "\r\n"),
    "carriage returns": TABS.replace("\n", "\r"),
    "gzip": gzip.compress(TABS.encode(), mtime=0),
    "empty rows": TABS.replace("\n", "\n\t\t\n\n"),
    "trailing separators": TABS.replace("\n", "\t\n"),
    "titles": "Sample list, second release\nExported\t2020\n\n" + TABS,
    "comments": "## made by hand\n# sample heights\n" + TABS + "# the end\n",
    "plink header": "#" + TABS,
    "spaced plink header": "# " + TABS.replace("\t", " "),
    "unusual ID name": "Heights\n" + TABS.replace("IID", "animal"),
    "unusual ID name in a comment": TABS.replace("IID", "#animal"),
    "two header rows": "Who\tDetails\t\n" + TABS.replace("IID", "animal"),
    "ID last": "height,clinic,Sample.ID\n171.5,harbour,007\n,upland,NA\n-.25,,7",
    "write.table": '"height" "clinic"\n"007" 171.5 "harbour"\n"NA" NA "upland"\n"7" -0.25 NA\n',
    "write.csv": '"","height","clinic"\n"007",171.5,"harbour"\n"NA",NA,"upland"\n"7",-0.25,NA\n',
    "row numbers": "id height clinic\n1 007 171.5 harbour\n2 NA NA upland\n3 7 -0.25 NA\n",
}


@pytest.mark.parametrize("content", TABLE_FORMATS.values(), ids=TABLE_FORMATS)
def test_read_table_all_formats_give_same_table(write_table, content):
    table = read_table(write_table(content))
    assert table.index.tolist() == ["007", "NA", "7"]
    assert table.index.name == "sample_id"
    assert table_to_lists(table) == EXPECTED
    assert table.dtypes.astype(str).tolist() == ["float64", "category"]


def test_read_table_parses_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the study"])
    sheet = book.create_sheet("data")
    for row in [["Heights"], [], ["IID", "height", "clinic"], [7, 171.5, "harbour"]]:
        sheet.append(row)
    sheet["A4"].number_format = "000"
    sheet.append(["NA", None, "upland"])
    sheet.append([7, -0.25])
    book.save(tmp_path / "table.xlsx")
    table = read_table(tmp_path / "table.xlsx")
    assert table.index.tolist() == ["007", "NA", "7"]
    assert table_to_lists(table) == EXPECTED


def test_read_table_parses_quoted_cells(write_table):
    table = read_table(write_table('id,note,x\na,"one, ""two""\nthree",1\nb,5\'10",2\n'))
    assert table_to_lists(table) == {"note": ['one, "two" three', "5'10\""], "x": [1, 2]}


@pytest.mark.parametrize(
    ("cells", "expected", "dtype"),
    [
        (["1", "null", ".", "#N/A", " NA ", "-"], [1, None, None, None, None, None], "float64"),
        (["None", "null", "Na", "N/A"], ["None", "null", "Na", None], "category"),
        (["TRUE", "false", "NA"], [True, False, None], "boolean"),
        (["TRUE", "FALSE"], [True, False], "boolean"),
        (["T", "F"], ["T", "F"], "category"),
        (["1,234.5", "\N{MINUS SIGN}2", "(3.5)"], [1234.5, -2, -3.5], "float64"),
        (["1_1", "1_2"], ["1_1", "1_2"], "category"),
        (["-12.5", "-9", "3.25"], [-12.5, -9, 3.25], "float64"),
    ],
)
def test_read_table_infers_column_types(write_table, cells, expected, dtype):
    table = read_table(write_table(format_single_column(cells)))
    assert table_to_lists(table) == {"x": expected}
    assert table["x"].dtype == dtype


def test_read_table_non_numeric_cell_warns_unless_declared_missing(write_table, caplog):
    path = write_table(format_single_column([1.5, 2.5, "refused", 4]))
    assert read_table(path)["x"].dtype == "category"
    assert "line 4: column 'x' is read as text because 'refused'" in caplog.text
    assert table_to_lists(read_table(path, missing="refused")) == {"x": [1.5, 2.5, None, 4]}


def test_read_table_not_missing_keeps_na_category(write_table):
    table = read_table(write_table(format_single_column(["EU", "NA"])), not_missing=["NA"])
    assert table_to_lists(table) == {"x": ["EU", "NA"]}


@pytest.mark.parametrize(
    "cells",
    [
        [170, -9, 165],
        [-1.5, "-9.0", 0.3],
        ["a", -9, "b"],
        [-8, -9, 40],
        [-10.5, -9, -8.2, *[-9] * 9],
    ],
)
def test_read_table_ambiguous_minus_nine_raises(write_table, cells):
    path = write_table(format_single_column(cells))
    with pytest.raises(DaskgenError, match=r"line 3: column 'x' holds -9"):
        read_table(path)
    assert pd.isna(read_table(path, missing=[-9])["x"].iloc[1])
    assert float(read_table(path, not_missing=["-9"])["x"].iloc[1]) == -9


def test_read_table_minus_nine_within_integer_range_is_kept(write_table):
    change = np.random.default_rng(1).normal(0, 10, 2000).round()
    assert -9 in change
    np.testing.assert_array_equal(
        read_table(write_table(format_single_column(change)))["x"], change
    )


def test_read_table_parses_fam(write_table):
    table = read_table(write_table("01 a 0 0 1 2\n01 b 0 0 0 -9\n01 c a b 2 0\n", "cohort.fam"))
    assert table.index.tolist() == ["a", "b", "c"]
    assert table_to_lists(table) == {
        "FID": ["01"] * 3,
        "PAT": ["0", "0", "a"],
        "MAT": ["0", "0", "b"],
        "SEX": [1, None, 2],
        "PHENO1": [2, None, None],
    }


def test_read_table_parses_headerless_eigenvec(write_table):
    table = read_table(write_table("f a 0.1 0.2\nf b -0.1 0.3\n", "plink.eigenvec"))
    assert table_to_lists(table) == {"FID": ["f", "f"], "PC1": [0.1, -0.1], "PC2": [0.2, 0.3]}


def test_read_table_repeated_iids_get_family_prefix(write_table):
    table = read_table(write_table("#fid iid x\n1 1 5\n1 2 6\n2 1 7\n"))
    assert table.index.tolist() == ["1_1", "1_2", "2_1"]
    assert table_to_lists(table) == {"FID": ["1", "1", "2"], "x": [5, 6, 7]}


def test_read_table_id_column_sets_index(write_table):
    path = write_table("id,tube,x\n1,01,5\n2,02,6\n")
    assert read_table(path, id_column="Tube").index.tolist() == ["01", "02"]
    with pytest.raises(DaskgenError, match="no column 'vial'; it has 'id', 'tube', 'x'"):
        read_table(path, id_column="vial")


def test_read_table_id_like_cell_is_not_header(write_table):
    table = read_table(write_table("name,role,age\na,participant,30\nb,relative,40\n"))
    assert table_to_lists(table) == {"role": ["participant", "relative"], "age": [30, 40]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("IID,x\n", "header but no rows"),
        (b"IID,x\na,\xe9\n", "line 2: this is not UTF-8"),
        (b"l\x1b\x01\x00\x00", "line 1: this is not UTF-8"),
        (gzip.compress(TABS.encode(), mtime=0)[:-9], "corrupt"),
        (b"PK\x03\x04 and no more", "corrupt"),
        ("IID,x\na,1\n\nb,2\na,3\n", "line 5: sample 'a' is also on line 2"),
        ("IID,x,x\na,1,2\n", "line 1: two columns are named 'x'"),
        ("IID x y\na 1 2\nb 1\nc 1 2\n", "line 3: found 2 cells where the table has 3"),
        ("IID,x\na,1\nb,1,5\nc,2\n", "line 3: found 3 cells"),
        ("IID x\na 1 2\nb 3 4\n", "line 2: found 3 cells"),
        ("IID,x\na,1\n,2\n", "line 3: the ID"),
        ("IID,,x\na,1,2\n", "line 2: column 2 holds '1' but has no name"),
        ('IID,x\na,"open\nb,2\nc,3\n', "line 2: a quotation mark"),
        ("f a 1.5\nf b 2.5\n", "line 1: expected a header"),
        ('"","x"\n"1",5\n"2",6\n', "row numbers"),
        (
            format_single_column(["1,200", "980"]),
            "line 2: '1,200' in column 'x' could be 1200 or 1.2",
        ),
        ("id;x;y\na;1,5;1.200\nb;2,5;980\n", "line 2: '1.200' in column 'y' could be"),
    ],
)
def test_read_table_invalid_content_raises(write_table, content, message):
    with pytest.raises(DaskgenError, match=rf"table\.txt.*{message}"):
        read_table(write_table(content))


def test_read_table_missing_file_raises(tmp_path):
    with pytest.raises(DaskgenError, match=r"absent\.tsv: No such file"):
        read_table(tmp_path / "absent.tsv")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("007\r\nNA\r\n\r\n007\r\n", ["007", "NA"]),
        ("id1\nid2\nid3", ["id1", "id2", "id3"]),
        ("only", ["only"]),
        ("#IID\na\nb\n", ["a", "b"]),
        ("#IID\n", []),
        ("# relatives\nSNP\nrs1\n", ["rs1"]),
        ("f a\nf\tb\n", ["a", "b"]),
        ("FID,IID\nf,a\ng,a\n", ["f_a", "g_a"]),
        ("age\tsample\n40\ta\n", ["a"]),
        ("1:10:A:C,T\n1:20:G:A,C\n", ["1:10:A:C,T", "1:20:G:A,C"]),
        ("rs1;rs2\n", ["rs1;rs2"]),
    ],
)
def test_read_ids_parses_all_formats(write_table, content, expected):
    assert read_ids(write_table(content)) == expected


@pytest.mark.parametrize(
    ("content", "message"), [("a,b,c\n", "line 1: found 3 cells"), ("a\nf b\nc\n", "line 2")]
)
def test_read_ids_ambiguous_list_raises(write_table, content, message):
    with pytest.raises(DaskgenError, match=message):
        read_ids(write_table(content))


def test_read_table_field_cases_match_expected(shared_data):
    directory = shared_data / "field-cases"
    cases = json.loads((directory / "cases.json").read_text())
    cases = [case for case in cases if "values" in case["expect"]]
    assert cases
    for case in cases:
        table = read_table(directory / case["file"]).drop(columns="FID", errors="ignore")
        assert table_to_lists(table.T) == {
            sample: [row[name] for name in table]
            for sample, row in case["expect"]["values"].items()
        }


def test_read_table_unicode_forms_are_one_category(write_table):
    table = read_table(write_table(format_single_column(["Zo\u00eb", "Zoe\u0308", "#NA", "na"])))
    assert table_to_lists(table) == {"x": ["Zo\u00eb", "Zo\u00eb", None, None]}


def test_read_pedigree_parent_in_other_unicode_form_raises(write_table):
    with pytest.raises(DaskgenError, match="has no row, but"):
        dg.pedigree.read(write_table("person,father,mother\nZo\u00eb,0,0\nkid,dad,Zoe\u0308\n"))


def test_read_sets_incomplete_header_raises(write_table):
    with pytest.raises(DaskgenError, match=r"line 1: expected the columns .* got 'set', 'weight'"):
        read_sets(write_table("set,weight\nG1,0.5\nG2,1.5\n"))


@pytest.mark.parametrize(
    "header", ["", "#chrom\tstart\tend\tname\n", "# chr\tstart\tend\tgene\n", "track name=x\n"]
)
def test_read_sets_bed_comments_are_skipped(write_table, header):
    table = read_sets(write_table(f"{header}1\t0\t10\tA\n#1\t5\t20\tB\n2\t9\t30\tC\n", "genes.bed"))
    assert table[["set", "start", "end"]].to_numpy().tolist() == [["A", 1, 10], ["C", 10, 30]]


def test_read_terms_comma_separated_go_terms_without_header(write_table):
    terms = read_ontology(write_table("GO:0001,A\nGO:0002,B\n"), ["A", "B"])
    assert table_to_lists(terms) == {"term": ["GO:0001", "GO:0002"], "gene": ["A", "B"]}
