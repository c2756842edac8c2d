import numpy as np
import pandas as pd

from daskgen.dataset.alleles import match_variants
from reference import make_dataset


def test_match_variants_finds_swaps_and_flips_and_drops_ambiguous():
    stored = [["A", "C"]] * 5 + [["A", "T"], ["A", "AG"], ["A", "AG"]]
    ds = make_dataset(np.zeros((8, 1, 2), np.int8), ["chr1"])
    ds["variant_allele"] = (("variants", "alleles"), stored)
    alleles = ["a c", "C A", "T G", "G T", "A G", "A T", "A AG", "AG A"]
    query = pd.DataFrame([pair.split() for pair in alleles], columns=["ref", "alt"])
    query = query.assign(contig="1", position=range(1, 9))
    matches = match_variants(query, ds, across_strands=True)
    assert matches.row.tolist() == [0, 1, 2, 3, -1, -1, 6, -1]
    assert [
        np.flatnonzero(kind).tolist()
        for kind in (matches.swapped, matches.flipped, matches.ambiguous)
    ] == [[1, 3], [2, 3], [5]]
    matches = match_variants(query, ds, across_strands=False)
    assert matches.row.tolist() == [0, 1, -1, -1, -1, 5, 6, -1]


def test_match_variants_no_shared_position_or_allele_matches_nothing():
    ds = make_dataset(np.zeros((2, 1, 2), np.int8), ["1"])
    query = pd.DataFrame({"contig": "1", "position": [1, 99], "ref": "N", "alt": ["", "C"]})
    for rows in (query, query[1:], query[:0]):
        assert match_variants(rows, ds, across_strands=True).row.tolist() == [-1] * len(rows)
