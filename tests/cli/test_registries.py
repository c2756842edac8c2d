"""The registries of model families and input formats."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from daskgen.io.formats import registry
from daskgen.models.glm import FAMILIES
from reference import make_phenotypes

TABLE = make_phenotypes(301)


EXPONENTIAL = ["linear", "logistic", "poisson", "negative-binomial", "gamma", "inverse-gaussian"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gwas", [*EXPONENTIAL, "ordinal", "multinomial", "cox"]),
        ("iht", EXPONENTIAL),
        ("simulate-trait", [*EXPONENTIAL, "ordinal", "cox"]),
    ],
)
def test_family_option_help_lists_supported_families(name, expected, run_command):
    (choices,) = re.findall(r"--family \[(.*?)\]", run_command(name, "--help"))
    assert sorted(choices.split("|")) == sorted(expected)


def test_family_registry_new_entry_is_usable(calls, ingest_calls, monkeypatch):
    monkeypatch.setitem(FAMILIES, "binary", FAMILIES["logistic"])
    ds = ingest_calls(calls)
    new, old = (dg.gwas(ds, TABLE.asthma, family=name) for name in ("binary", "logistic"))
    np.testing.assert_array_equal(new.variant_neg_log10_p, old.variant_neg_log10_p)


def test_format_registry_new_entry_is_usable(calls, ingest_calls, monkeypatch, tmp_path):
    ds, vcf, opened_urls = ingest_calls(calls), registry.FORMATS[0], []

    def open_text(file, reading):
        opened_urls.append(file.url)
        return vcf.open(file, reading)

    text_format = replace(vcf, name="TEXT", suffixes=(".text",), open=open_text)
    monkeypatch.setattr(registry, "FORMATS", (*registry.FORMATS, text_format))
    path = (tmp_path / "cohort.vcf").rename(tmp_path / "cohort.text")
    assert dg.ingest(path, tmp_path / "new.vcz").call_genotype.equals(ds.call_genotype)
    assert opened_urls == [str(path)]


def test_gwas_sex_column_joins_by_family_id(calls, ingest_calls, run_command, tmp_path):
    names = [f"f_{name}" for name in TABLE.index]
    ds = ingest_calls(calls, samples=names)
    table = TABLE.assign(FID="f", reported=1 + np.arange(301) % 2)
    table.rename_axis("IID").to_csv(tmp_path / "pheno.csv")
    run_command(
        *("gwas", tmp_path / "cohort.vcz", "--pheno", tmp_path / "pheno.csv", "--trait", "height"),
        *("--family", "linear", "--sex", "reported", "-o", tmp_path / "out"),
    )
    hits = dg.gwas(ds, TABLE.height.set_axis(names), family="linear").squeeze()
    written = pd.read_table(tmp_path / "out.height.tsv")
    np.testing.assert_allclose(written.beta, hits.variant_beta, 1e-4)
