"""Tables for spreadsheets, compared with pandas' writer."""

import numpy as np
import pandas as pd
import pytest

from daskgen.dataset.output import write_spreadsheet_table
from daskgen.io.location import Location


@pytest.mark.parametrize("n_rows", [0, 1, 4])
def test_spreadsheet_table_all_dtypes_match_pandas(tmp_path, n_rows):
    table = pd.DataFrame(
        {
            'a "name"': ["a\tb", 'say "x"', "two\nlines", ""],
            "x": [0.5, np.nan, -2.25, 1.5],
            "y": pd.array([None, 0.125, 3.5, 4.5], "Float64"),
            "count": [-1, 2**60 + 1, 0, 3],
            "some": pd.array([1, None, -3, 4], "Int64"),
            "flag": [True, False, True, False],
            "kind": pd.Categorical(["é", None, "a-b", "é"]),
            "mixed": np.array([-1, None, "NA", np.nan], object),
            "z": np.array([0.25, 0.5, 0.75, np.nan], np.float32),
        }
    )[:n_rows]
    write_spreadsheet_table(table, Location.from_path(tmp_path / "a.tsv"))
    expected = table.to_csv(sep="\t", index=False, na_rep="NA")
    assert (tmp_path / "a.tsv").read_bytes() == expected.encode()


def test_spreadsheet_table_formulas_remain_text(tmp_path):
    table = pd.DataFrame({"=a": ["+1", ' @"b"', "\t-c", "d=e"]})
    write_spreadsheet_table(table, Location.from_path(tmp_path / "a.tsv"))
    actual = pd.read_csv(tmp_path / "a.tsv", sep="\t")
    assert actual["'=a"].tolist() == ["'+1", '\' @"b"', "'\t-c", "d=e"]
