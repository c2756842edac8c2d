import gzip

import numpy as np
import pytest

from daskgen.io.fields import VcfField
from daskgen.io.formats import bgzf
from daskgen.io.formats.vcf_writer import VcfWriter


@pytest.mark.parametrize("edge_value", [None, np.nan, 1e-4, 9.9999, 10, -0.5, 1 / 3, 1e-6, 1.00001])
@pytest.mark.parametrize("n_alleles", [10, 11])
def test_vcf_writer_matches_python_formatting(edge_value, n_alleles):
    rng = np.random.default_rng(0)
    calls = rng.integers(-1, n_alleles, (3, 70, 2), np.int8)
    phased = rng.random((3, 70)) < 0.5
    values = rng.integers(0, 20_001, (3, 70)) // [[1], [100], [10_000]] / [[1e4], [100], [1]]
    values = values.astype(np.float32)
    values[2, -1] = edge_value or 0
    arrays = {
        "variant_contig": np.zeros(3, int),
        "variant_position": np.arange(3),
        "variant_id": np.full(3, "", object),
        "variant_allele": np.array([["A", "C"]] * 3, object),
        "call_genotype": calls,
        "call_genotype_phased": phased,
        "call_DS": values,
    }
    fields = () if edge_value is None else (VcfField("FORMAT", "DS", "A", "Float", ""),)
    lines = VcfWriter({"1": None}, {}, fields).format_batch(arrays).decode().splitlines()
    cells = [cell for line in lines for cell in line.split("\t")[9:]]
    expected = [
        (f"{a}{'/|'[is_phased]}{b}".replace("-1", ".") + f":{x:.6g}" * len(fields)).replace(
            "nan", "."
        )
        for (a, b), is_phased, x in zip(
            calls.reshape(-1, 2), phased.ravel().tolist(), values.ravel().tolist(), strict=True
        )
    ]
    assert cells == expected


def test_bgzf_incompressible_data_fastest_level_round_trips():
    noise = np.random.default_rng(0).bytes(3 * bgzf.BLOCK_BYTES)
    assert gzip.decompress(bgzf.compress_bgzf(noise, bgzf.FASTEST_LEVEL)) == noise
