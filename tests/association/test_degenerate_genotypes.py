"""On genotypes without information, an analysis returns a result or raises DaskgenError."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from analyses import ANALYSES, COVARIATES, TABLE
from reference import write_vcf

pytestmark = pytest.mark.slow

SHAPE = 600, 301, 2
CALLS = {
    "heterozygous": np.broadcast_to(np.int8([0, 1]), SHAPE),
    "homozygous_ref": np.zeros(SHAPE, np.int8),
    "homozygous_alt": np.ones(SHAPE, np.int8),
    "missing": np.full(SHAPE, -1, np.int8),
    "one_variant": np.random.default_rng(0).integers(2, size=(1, *SHAPE[1:]), dtype=np.int8),
}
MANY_TRAITS = pd.DataFrame(np.random.default_rng(0).normal(size=(301, 16)), TABLE.index)
# The first four read no genotypes; the last multiplies by a vector of 600 variants.
EXCLUDED = {"ingest", "simulate", "pedigree jacquard", "pedigree kinship", "GenotypeMatrix"}


def ingest_calls(name, directory):
    vcf = write_vcf(directory / f"{name}.vcf", CALLS[name], contigs=("1", "2", "3"))
    return dg.ingest(vcf, directory / f"{name}.vcz")


@pytest.mark.parametrize("genotypes", CALLS)
def test_no_analysis_raises_another_error(genotypes, tmp_path):
    ds, result_count = ingest_calls(genotypes, tmp_path), 0
    for name in sorted(set(ANALYSES) - EXCLUDED):
        (directory := tmp_path / name).mkdir()
        with suppress(dg.DaskgenError):
            ANALYSES[name](ds, directory).compute()
            result_count += 1
    assert result_count > 20


def test_mixed_models_refuse_heterozygous_calls(tmp_path):
    ds = ingest_calls("heterozygous", tmp_path)
    for traits, family, method in (
        (TABLE.height, "linear", "dense"),
        (MANY_TRAITS.add_prefix("trait"), "linear", "dense"),
        (TABLE.asthma, "logistic", "dense"),
        (TABLE.height, "linear", "implicit"),
    ):
        with pytest.raises(dg.DaskgenError, match="do not vary"):
            dg.gwas(ds, traits, COVARIATES, family=family, grm=ds, mixed_method=method)
    with pytest.raises(dg.DaskgenError, match="do not vary"):
        dg.set_test(ds, TABLE.height, 60, COVARIATES, family="linear", grm=ds)
