"""Every function that interprets contig names accepts the same aliases."""

import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from daskgen.dataset.alleles import match_variants
from daskgen.dataset.contigs import ContigKind, classify_contigs, normalize_contig
from daskgen.dataset.gwas_ssf import _compute_chromosome_codes
from daskgen.dataset.select import build_variant_table
from daskgen.models.lmm.loco import LocoGenotypes
from reference import make_dataset, make_random_calls

CANONICAL_NAMES = ["6", "7", "X", "Y", "MT"]
ALIASES = [
    CANONICAL_NAMES,
    ["chr6", "chr7", "chrX", "chrY", "chrM"],
    ["CHR_06", "07", "X-linked", "chr_y", "mito"],
    ["NC_000006.12", "nc_000007.14", "NC_000023.11", "NC_000024.10", "NC_012920.1"],
]


def make_genotypes(names):
    ds = make_dataset(make_random_calls(5, 8, 0), names)
    return ds.assign(variant_position=("variants", np.full(5, 30_000_000)))


@pytest.mark.parametrize("names", ALIASES)
def test_contig_aliases_in_genotypes_are_equivalent(names):
    ds, canonical = make_genotypes(names), make_genotypes(CANONICAL_NAMES)
    assert classify_contigs(ds).tolist() == [
        0,
        0,
        ContigKind.X,
        ContigKind.Y,
        ContigKind.MITOCHONDRIAL,
    ]
    assert _compute_chromosome_codes(ds).tolist() == [6, 7, 23, 24, 25]
    assert dg.long_range_ld(ds).values.tolist() == [True, False, False, False, False]
    loco_groups = LocoGenotypes.from_dataset(canonical, "GT").assign_loco_groups(ds)
    assert loco_groups.tolist() == [0, 1, -1, -1, -1]
    for name, alias in zip(CANONICAL_NAMES, names, strict=True):
        assert dg.select(ds, region=name).sizes == dg.select(canonical, region=f"{alias}:1-").sizes
    table = build_variant_table(ds, np.ones(5, bool))
    assert match_variants(table, canonical, across_strands=False).row.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("names", ALIASES)
def test_contig_aliases_in_pedigree_loci_are_equivalent(names):
    def read_pedigree(*chromosomes):
        rows = [
            (f"m{index}", a, chromosome, index)
            for index, chromosome in enumerate(chromosomes)
            for a in "12"
        ]
        individuals = pd.DataFrame({"IID": list("fmab"), "PAT": list("00ff"), "MAT": list("00mm")})
        calls = ["1/2", "1/1", "1/2", "1/1"]
        loci = pd.DataFrame(rows, columns=["locus", "allele", "chromosome", "cM"])
        return dg.pedigree.read(individuals.assign(m0=calls, m1=calls), loci=loci)

    mixed, linked, unlinked = (
        dg.pedigree.likelihood(read_pedigree("6", second_contig)).log_likelihood.item()
        for second_contig in (names[0], "6", "7")
    )
    assert mixed == linked > unlinked
    assert read_pedigree(names[2]).loci["m0"].x_linked
    for name in names[3:]:
        with pytest.raises(dg.DaskgenError, match="on an autosome or X"):
            read_pedigree(name)


def test_contig_non_aliases_remain_distinct():
    names = ["1", "1_random", "10", "0", "chr", "X", "X_random", "PAR1", "PAR2", "NC_000067.7"]
    assert len(set(map(normalize_contig, names))) == len(names)
    ds = make_genotypes(["1_random", "chrX_random", "2L", "Z", "PAR1"])
    assert _compute_chromosome_codes(ds).tolist() == [0, 0, 0, 0, 23]
