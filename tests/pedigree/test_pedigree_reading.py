import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from pedigree_reference import make_nuclear_families, make_pedigree_table

TRIO = ("dad 0 0 M", "mum 0 0 F", "kid dad mum F")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.fam", "F kid dad mum 2 -9\nF dad 0 0 1 -9\nF mum 0 0 2 -9\n"),
        ("a.csv", "Pedigree,Person,Mother,Father,Sex\nF,kid,mum,dad,female\n"),
        ("a.csv", "Study 1\n\nFAMILY;ID;MOTHER;FATHER;SEX\nF;kid;dad;mum;f\n;;;;\nF;dad;;;m\n"),
        ("a.psam", "#FID\tIID\tPAT\tMAT\tSEX\r\nF\tmum\tNA\tNA\tNA\r\nF\tkid\tdad\tmum\t2\r\n"),
    ],
)
def test_read_all_formats_give_same_trio(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    table = dg.pedigree.read(tmp_path / name).table
    assert table.loc["kid", ["family", "father", "mother"]].tolist() == ["F", "dad", "mum"]
    assert table.sex.to_dict() == {"dad": 1, "mum": 2, "kid": 2}


def test_read_repeated_names_get_family_prefix():
    two_families = pd.concat(
        [make_pedigree_table(*TRIO), make_pedigree_table(*TRIO).assign(family="G")]
    )
    pedigree = dg.pedigree.read(two_families)
    assert pedigree.table.father["G_kid"] == "G_dad"
    np.testing.assert_array_equal(dg.pedigree.read(pedigree.table).parents, pedigree.parents)
    assert pedigree.places_of(np.array(["G_kid", "other"], object)).tolist() == [5, -1]


def test_read_float_ids_match_integer_ids(tmp_path):
    table = pd.DataFrame({"id": [1, 2, 3], "sire": [None, None, 1], "dam": [None, None, 2]})
    table.to_csv(tmp_path / "a.csv", index=False)
    for source in (table, tmp_path / "a.csv"):
        assert dg.pedigree.read(source).parents.tolist() == [[-1, -1], [-1, -1], [0, 1]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (("a b m M", "b a m M"), "family 'F', 'a' is their own ancestor: 'a', child of 'b', child"),
        (("a a m M",), "'a' is their own ancestor"),
        ((*TRIO, "kid dad mum M"), "family 'F', 'kid' is listed twice"),
        (("a x x M",), "family 'F', 'x' is both the father of 'a' and the mother of 'a'"),
        (
            ("a x y M", "b z x M", "c z y M"),
            "family 'F', .* is both the father of .* the mother of",
        ),
        (("x 0 0 M", "y 0 0 M", "a x y M"), "'x', 'y' are the parents of 'a', and both are male"),
        (("a 0 0 0", "b 0 0 1"), "Sex is coded 0/1"),
        (("007 0 0 M", "b 7 0 M"), "parent '7' has no row, but '007' has one"),
        (("0 0 0 M", "b 0 0 M"), "'0' is both an individual's ID and a code for an unknown parent"),
    ],
)
def test_read_impossible_pedigree_raises(rows, message):
    with pytest.raises(dg.DaskgenError, match=message):
        dg.pedigree.read(make_pedigree_table(*rows))


def test_read_invalid_twins_columns_and_loci_raise():
    family = make_nuclear_families(1, 2)
    with pytest.raises(dg.DaskgenError, match="'c0-0', 'c0-1' are marked as identical twins"):
        dg.pedigree.read(family.assign(twin=[0, 0, 1, 1]))
    with pytest.raises(dg.DaskgenError, match="no column for the mother"):
        dg.pedigree.read(family.drop(columns="mother"))
    loci = pd.DataFrame({"Locus": "M", "Allele": ["1", "2"], "Frequency": ["0.5", "half"]})
    with pytest.raises(dg.DaskgenError, match=r"'Frequency' of the locus table .* 'half'"):
        dg.pedigree.read(family, loci=loci)
    typed = family.assign(M=["1/2", "1/3", "", ""])
    with pytest.raises(dg.DaskgenError, match="family 'F0', 'm0' has '1/3' at M"):
        dg.pedigree.likelihood(dg.pedigree.read(typed, loci=loci.assign(Frequency=0.5)))


def test_read_1000_genomes_keeps_all_individuals(shared_data):
    pedigree = dg.pedigree.read(shared_data / "1000g/samples/20130606_g1k.ped")
    assert len(pedigree) == 3501 and (pedigree.parents >= 0).all(axis=1).sum() == 641
    assert pedigree.table.father["HG00702"] == "HG00656"  # who is listed in another family
    assert dg.pedigree.kinship(pedigree).stat_kinship.dims == ("pairs",)


def test_read_skips_preamble(shared_data):
    table = dg.pedigree.read(shared_data / "field-cases/pedigree-with-preamble.txt").table
    assert table.loc["zed"].tolist() == ["K7", "zed", "wil", "xia", 1, "yan"]


def test_kinship_import_does_not_load_scipy_optimize():
    code = "import sys, daskgen; daskgen.pedigree.kinship; print('scipy.optimize' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_read_locus_ignores_case_and_takes_position_from_any_row():
    individuals = pd.DataFrame(
        {"person": ["a", "b"], "father": 0, "mother": 0, "m": ["1/1", "1/2"]}
    )
    loci = pd.DataFrame({"Locus": "M", "Allele": [1, 2], "Chr": [None, "7"], "cM": [None, 20]})
    phenotype_table = pd.DataFrame(
        {"Locus": ["m", "M"], "Phenotype": ["p", "q"], "Genotypes": "1/1"}
    )
    locus = dg.pedigree.read(individuals, loci=loci, phenotypes=phenotype_table).loci["M"]
    assert locus.frequencies.tolist() == [[0.75, 0.25]] and list(locus.phenotypes) == ["p", "q"]
    assert (locus.chromosome, locus.morgans) == ("7", (0.2, 0.2))
    with pytest.raises(dg.DaskgenError, match="rows of locus 'M' differ in centimorgans"):
        dg.pedigree.read(individuals, loci=loci.assign(cM=[10, 20]))
