import pytest

import daskgen as dg
from fuzzing import TARGETS, make_workbook, run_case, write_file


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_fuzz_targets_raise_only_daskgen_error(target):
    assert False in {run_case(target, seed) for seed in range(40)}


@pytest.mark.parametrize("blank", ["\x1f", "\x85", "\u2028", "\f"])
def test_read_table_unusual_whitespace_line_is_skipped(tmp_path, blank):
    file = write_file(tmp_path / "a.txt", f"{blank}\nIID y\na 1\n{blank}\nb 2\n".encode())
    assert dg.read_table(file).y.to_dict() == {"a": 1, "b": 2}


@pytest.mark.parametrize(("offset", "value"), [(6, 148), (8, 1)])  # the version; encryption
def test_read_table_corrupt_workbook_raises(tmp_path, offset, value):
    data = bytearray(make_workbook())
    data[data.rindex(b"PK\x01\x02") + offset] = value
    with pytest.raises(dg.DaskgenError, match=r"a\.xlsx: the file is corrupt"):
        dg.read_table(write_file(tmp_path / "a.xlsx", data))


def test_read_table_only_indented_comments_raises(tmp_path):
    with pytest.raises(dg.DaskgenError, match="is empty"):
        dg.read_table(write_file(tmp_path / "a.txt", b" #a b\n #c d\n"))
