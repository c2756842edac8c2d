import numpy as np
import pandas as pd
import pytest

import daskgen as dg

ROWS = np.arange(600)


@pytest.mark.parametrize(
    ("is_listed", "is_in_grm"),
    [(ROWS % 4 > 0, ROWS % 4 > 0), (ROWS % 50 == 0, ROWS >= 0), (ROWS < 400, ROWS >= 0)],
    ids=["passed_qc", "candidates", "two_chromosomes"],
)
def test_gwas_mixed_extract_selects_grm_variants_only_if_genome_wide(
    is_listed, is_in_grm, ingest_calls, run_command, tmp_path
):
    rng = np.random.default_rng(0)
    calls = (rng.random((600, 150, 2)) < 0.3).astype(np.int8)
    calls[::4, :75, 0] = 1  # a batch effect in the variants that fail QC
    ds = ingest_calls(calls, contigs=("1", "2", "3"))
    y = calls[1::4].sum(axis=(0, 2)) / 8 + rng.normal(size=150) + (np.arange(150) < 75)
    trait = pd.Series(y, pd.Index(ds.sample_id.values, name="IID"), name="y")
    trait.to_csv(tmp_path / "pheno.tsv", sep="\t")
    (tmp_path / "list").write_text("\n".join(ds.variant_id.values[is_listed]))
    run_command(
        *("gwas", tmp_path / "cohort.vcz", "--pheno", tmp_path / "pheno.tsv", "--trait", "y"),
        *("--family", "linear", "--mixed", "--extract", tmp_path / "list", "--region", "2"),
        *("-o", tmp_path / "out"),
    )
    tested = dg.select(ds, variants=is_listed, region="2")
    expected = dg.gwas(tested, trait, family="linear", grm=dg.select(ds, variants=is_in_grm))
    actual = pd.read_table(tmp_path / "out.y.tsv")
    np.testing.assert_allclose(actual.beta, expected.variant_beta[:, 0], 1e-4, 1e-6)
