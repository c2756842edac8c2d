import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from daskgen.dataset.variant_sets import resolve_variant_sets
from reference import make_dataset

DS = make_dataset(np.zeros((20, 3, 2), np.int8), contigs=("chr1", "chr2"))  # positions 1 to 20
GENES = {"A": [0, 1, 2], "B": [2, 11]}


def resolve_set_rows(sets, ds=DS):
    result = resolve_variant_sets(ds, sets)
    return {
        name: result.rows[result.set_indices == i].tolist() for i, name in enumerate(result.names)
    }


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "set\tvariant_id\nA\tv1\nA\tv0\nA\tv2\nB\tv2\nB\tv11\nB\tv11\nB\tv99\n"),
        ("a.csv", "My genes\n\nSNP;Gene\nv0;A\nv1;A\nv2;A\n;\nv2;B\n2:12:C:A;B\n"),
        ("a.SetID", "A v0\nA v1\nA v2\nB v2\nB v11\n"),
        ("a.annotations", "v0 A lof\nv1 A lof\nv2 A missense\nv2 B lof\nv11 B lof\n"),
        ("a.setlist", "A 1 1 v0,v1,v2\nB 1 3 v2,v11\n"),
        ("a.txt", "A 1 1 A C 1\nA 1 2 A C 2\nA 1 3 C A 1\nB 1 3 A C 1\nB 2 12 A C 1\nB 2 13 A G 1"),
        ("a.txt", "#chrom pos gene\n1 1 A\n1 2 A\n1 3 A\n1 3 B\n2 12 B\n"),
        ("a.bed", "track name=genes\n1\t0\t2\tA\n1\t1\t3\tA\nchr1\t2\t3\tB\n2\t11\t12\tB\n"),
        ("a.csv", "chr,start,end,gene\n1,1,3,A\n1,3,3,B\n2,12,12,B\n"),
    ],
)
def test_variant_sets_file_formats_are_equivalent(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert resolve_set_rows(tmp_path / name) == GENES


def test_variant_sets_accept_objects_and_stores(ingest_calls):
    ds = ingest_calls(DS.call_genotype.values, contigs=("1", "2"))
    ids = {name: [f"v{row}" for row in rows] for name, rows in GENES.items()}
    assert resolve_set_rows(ids, ds) == GENES
    assert resolve_set_rows(pd.Series(["A", "A", "B"], ["v0", "v1", "v7"]), ds) == {
        "A": [0, 1],
        "B": [7],
    }
    table = pd.DataFrame({"gene": "A", "variant_id": ["v3", "v1"], "weight": [3, 1]})
    assert resolve_variant_sets(ds, table).weights.tolist() == [1, 3]


def test_variant_sets_windows_stay_within_contigs():
    assert [len(rows) for rows in resolve_set_rows(4).values()] == [4, 4, 2, 4, 4, 2]
    assert list(resolve_set_rows("6/4")) == ["chr1:1-6", "chr1:5-10", "chr2:11-16", "chr2:15-20"]
    sliding = resolve_set_rows("8bp/4bp")
    assert list(sliding)[:4] == ["chr1:1-8", "chr1:5-12", "chr1:9-16", "chr2:5-12"]
    assert sliding["chr1:5-12"] == [4, 5, 6, 7, 8, 9] and sliding["chr2:5-12"] == [10, 11]


def test_variant_sets_empty_sets_are_logged(caplog):
    assert resolve_set_rows({"A": ["v0"], "gone": ["rs1"], "none": []}) == {
        "A": [0],
        "gone": [],
        "none": [],
    }
    assert "'gone', 'none'" in caplog.text


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({"A": ["rs1"]}, "Every set is empty.*'v0'.*'rs1'"),
        (pd.DataFrame({"a": [1]}), "needs the columns set and variant_id"),
        (pd.DataFrame({"chr": [1], "start": [5], "end": [2]}), "row 1: the interval ends"),
        (pd.DataFrame({"set": ["A"], "snp": ["v1"], "weight": ["x"]}), "the weight is 'x'"),
        ("10/20", "not a window"),
        (0, "not a window"),
        (2.5, "sets must be"),
        ("absent.tsv", "Cannot read"),
    ],
)
def test_variant_sets_invalid_input_raises(sets, message):
    with pytest.raises(dg.DaskgenError, match=message):
        resolve_variant_sets(DS, sets)
