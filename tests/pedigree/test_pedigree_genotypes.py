"""Checks against genotypes, gene dropping and maternal effects."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import daskgen as dg
from pedigree_reference import make_nuclear_families, make_pedigree_table
from reference import compute_reference_grm, compute_reference_king, make_dataset


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Forty families of five, with 1,500 SNPs."""
    directory, table = tmp_path_factory.mktemp("families"), make_nuclear_families(40, 3)
    table.assign(status=[2, 1, 2, 1, 2] * 40).to_csv(directory / "families.csv", index=False)
    ds = dg.pedigree.drop_into_store(table, 1500, directory / "families.vcz")
    return table, ds, ds.call_genotype.values, directory


def test_compare_sample_swap_ranks_first(study):
    table, ds, *_ = study
    assert not dg.pedigree.compare(table, ds).pair_is_discordant.any()
    ids = ds.sample_id.values.copy()
    ids[[7, 103]] = ids[[103, 7]]
    swapped = ds.assign(sample_id=("samples", ids))
    for method in ("king", "mom"):
        result = dg.pedigree.compare(table, swapped, method=method)
        first = result.isel(pairs=slice(16))  # each has four false and four lost relatives
        assert (first.pair_sample_0.isin([7, 103]) | first.pair_sample_1.isin([7, 103])).all()
        assert set(np.argsort(result.sample_n_discordant.values)[-2:]) == {7, 103}
    errors = dg.pedigree.mendel_errors(table, swapped)
    assert set(errors.trio_child.values[errors.trio_mendel_errors > 0]) == set(ids[[7, 103]])


@pytest.mark.parametrize("method", ["king", "robust"])
def test_compare_tiled_matches_full_matrix(study, small_chunks, method):
    table, ds, calls, _ = study
    is_king = method == "king"
    observed = (
        compute_reference_king(calls[:300]).clip(0)
        if is_king
        else compute_reference_grm(calls[:300], method) / 2
    )
    pedigree_kinship = dg.pedigree.kinship(table).stat_kinship.values.astype(float)
    d = (np.arctanh(observed) - np.arctanh(pedigree_kinship))[np.tril_indices(200, -is_king)]
    result = dg.pedigree.compare(table, dg.select(ds, variants=slice(300)), method=method, top=50)
    expected = ((d - d.mean()) / d.std(ddof=1))[np.argsort(-np.abs(d))[:50]]
    np.testing.assert_allclose(result.stat_z[:50], expected, atol=1e-4)
    assert (result.stat_pedigree_kinship == 0.25).sum() == 40 * 9


def test_grm_variance_predicts_error(study):
    table, ds, calls, _ = study
    result, phi = (
        dg.pedigree.grm_variance(table, ds, window=16),
        dg.pedigree.kinship(table).stat_kinship.values,
    )
    centering = np.eye(200) - 1 / 200  # sample allele frequencies center a GRM this way
    centered = centering @ phi @ centering
    uncentered_error, centered_error = (
        (matrix**2).sum() + matrix.trace() ** 2 for matrix in (phi, centered)
    )
    np.testing.assert_allclose(result.squared_error * result.n_effective_variants, uncentered_error)
    error = ((compute_reference_grm(calls) / 2 - centered) ** 2).sum()
    np.testing.assert_allclose(centered_error / result.n_effective_variants, error, 0.05)
    tripled = make_dataset(calls[:500].repeat(3, axis=0)).assign(sample_id=ds.sample_id)
    np.testing.assert_allclose(
        dg.pedigree.grm_variance(table, tripled, window=16).n_effective_variants, 500, 0.05
    )


def test_mendel_errors_all_chromosome_types_are_counted():
    table = make_pedigree_table("d 0 0 M", "m 0 0 F", "son d m M", "girl d m F", "half 0 m F")
    rows = {  # counts of ALT, and the errors of the three children
        "1": ([0, 2, 0, 1, 0], [1, 0, 1]),
        "2": ([-1, 1, 2, 0, -1], [0, 0, 0]),
        "3": ([0, 0, 1, -1, 1], [1, 0, 0]),
        "X": ([2, 0, 0, 0, 1], [0, 1, 0]),
        "Y": ([2, -1, 0, 0, -1], [1, 0, 0]),
        "MT": ([0, 2, 2, 0, 2], [0, 1, 0]),
    }
    counts, expected_errors = map(np.array, zip(*rows.values(), strict=True))
    calls = np.array([[0, 0], [0, 1], [1, 1], [-1, -1]], np.int8)[counts]
    ds = make_dataset(calls, list(rows)).assign(sample_id=("samples", table.person.tolist()))
    result = dg.pedigree.mendel_errors(table, ds)
    np.testing.assert_array_equal(result.variant_mendel_errors, expected_errors.sum(axis=1))
    np.testing.assert_array_equal(result.trio_mendel_errors, expected_errors.sum(axis=0))
    assert result.variant_mendel_checked.values.tolist() == [3, 2, 2, 3, 1, 3]
    assert result.sample_mendel_errors.values.tolist() == [5, 6, 3, 2, 1]


def test_two_point_locates_simulated_trait(study):
    table, ds, calls, _ = study
    row = 30 + np.abs(calls[30:45].mean(axis=(1, 2)) - 0.25).argmin()
    status = pd.Series(calls[row].any(axis=1), ds.sample_id.values)
    markers = dg.select(ds, variants=np.delete(np.arange(140), row))
    disease = dg.pedigree.Disease(status, (0, 1, 1), 0.25)
    result = dg.pedigree.two_point(table, disease, markers)
    best = result.isel(variants=result.variant_max_lod.argmax("variants"))
    assert best.variant_max_lod > 3 and abs(int(best.variant_id.item()[1:]) - row) < 10
    assert result.variant_max_lod[70:].max() < 3  # on the next chromosome


def test_drop_genes_recombines_by_sex_and_keeps_founders():
    table = make_pedigree_table("d 0 0 M", "m 0 0 F", "a d m M", "b d m M").assign(
        twin=[0, 0, 1, 1], A=["1/2", "2/2", "", ""]
    )
    rows = [("A", "1", 0, 0), ("B", "1", 0.1, 0.4), ("C", "X", 0, 0)]
    loci = pd.DataFrame(rows, columns=["Locus", "Chromosome", "MaleMorgans", "FemaleMorgans"])
    loci = loci.merge(pd.DataFrame({"Allele": [1, 2], "Frequency": [0.3, 0.7]}), how="cross")
    result = dg.pedigree.drop_genes(
        dg.pedigree.read(table, loci=loci), replicates=20_000, keep_founders=True
    )
    genes, calls = result.call_founder_gene.values, result.call_genotype.values
    thetas = (genes[:, 0, 2] != genes[:, 1, 2]).mean(axis=0)
    np.testing.assert_allclose(thetas, (1 - np.exp([-0.2, -0.8])) / 2, atol=0.01)
    assert (calls[:, 0, :2].sum(axis=2) == [1, 2]).all() and (
        calls[:, :, 2] == calls[:, :, 3]
    ).all()
    assert set(genes[:, 2, 2].ravel()) == {2, 3}  # a son's X is his mother's
    np.testing.assert_allclose(calls[:, 1].mean(), 0.7, atol=0.01)


def test_drop_into_store_follows_template_variants(tmp_path, monkeypatch):
    monkeypatch.setattr("daskgen.pedigree.gene_drop._BLOCK_CALLS", 1)
    calls = np.tile(np.array([0, 1], np.int8), (60, 4, 1))
    template = make_dataset(calls, ["1", "X"]).assign(
        variant_position=("variants", 3_000_000 + np.arange(60) * 10**6)
    )
    table = make_nuclear_families(1, 400)
    ds = dg.pedigree.drop_into_store(table, template, tmp_path / "a.vcz")
    assert dg.pedigree.mendel_errors(table, ds).variant_mendel_errors.sum() == 0
    calls = ds.call_genotype.values
    assert ((calls[30:, :, 1] == -2) == (table.sex == "M").to_numpy()).all()
    informative_rows = np.flatnonzero(calls[:30, 0].sum(axis=1) == 1)  # the father is heterozygous
    is_second = calls[informative_rows, 2:, 0] == calls[informative_rows, :1, 1]
    expected = (1 - np.exp(-0.02 * np.diff(informative_rows))).sum() / 2
    np.testing.assert_allclose(
        (is_second[1:] != is_second[:-1]).sum(axis=0).mean(), expected, atol=0.08
    )


def test_drop_into_store_loci_match_drop_genes(tmp_path):
    rows = [("B", "2", 30), ("C", "X", 1), ("A", "2", 5), ("D", "autosome", None)]
    loci = pd.DataFrame(rows, columns=["Locus", "Chromosome", "cM"])
    loci = loci.merge(pd.DataFrame({"Allele": ["+", "120", "124"]}), how="cross")
    pedigree = dg.pedigree.read(make_nuclear_families(20, 3), loci=loci)
    ds = dg.pedigree.drop_into_store(pedigree, None, tmp_path / "a.vcz", seed=3)
    assert ds.variant_id.values.tolist() == ["A", "B", "C", "D"]
    assert ds.variant_position.values.tolist() == [5_000_001, 30_000_001, 1_000_001, 0]
    assert ds.variant_allele.values[0].tolist() == ["+", "120", "124"]
    expected = dg.pedigree.drop_genes(pedigree, seed=3).call_genotype.values[0, [2, 0, 1, 3]]
    expected[2, pedigree.sex == 1, 1] = -2
    np.testing.assert_array_equal(ds.call_genotype, expected)
    assert dg.pedigree.mendel_errors(pedigree, ds).variant_mendel_errors.sum() == 0


def test_gwas_maternal_matches_least_squares(study):
    table, ds, calls, _ = study
    ds, counts = dg.select(ds, variants=slice(30)), calls[:30].sum(axis=2)
    child, mother = counts[:, 2::5], counts[:, 1::5]
    y = np.random.default_rng(0).normal(size=40)
    trait = pd.Series(y, table.person[2::5].tolist())
    result = dg.gwas(ds, trait, family="linear", pedigree=table, maternal=True).squeeze()
    tested = np.flatnonzero(result.variant_interaction_beta.notnull())
    assert len(tested) > 10
    for row in tested[:5]:
        x = np.column_stack([np.ones(40), child[row], mother[row], child[row] * mother[row]])
        main, full = sm.OLS(y, x[:, :3]).fit(), sm.OLS(y, x).fit()
        actual = [result[f"variant_{term}beta"][row] for term in ("", "maternal_", "interaction_")]
        np.testing.assert_allclose(actual, [*main.params[1:], full.params[3]])
        np.testing.assert_allclose(
            result.variant_maternal_se[row], main.bse[2] * np.sqrt(y.var(ddof=1) / main.scale)
        )


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_gwas_maternal_siblings_are_calibrated(study, family):
    table, ds, calls, _ = study
    rng = np.random.default_rng(1)
    values = rng.normal(size=(40, 4)).repeat(5, axis=0) + 0.6 * rng.normal(size=(200, 4))
    values[:, 0] += 3 * (
        calls[:, 1::5].sum(axis=2)[row := calls.mean(axis=(1, 2)).argmax()] - 1
    ).repeat(5)
    traits = pd.DataFrame(
        values if family == "linear" else values > 0, table.person.tolist(), list("abcd")
    )
    result = dg.gwas(ds, traits, family=family, pedigree=table, maternal=True)
    assert result.variant_maternal_neg_log10_p[:, 0].argmax("variants") == row
    for term in ("", "maternal_", "interaction_"):
        p = 10 ** -result[f"variant_{term}neg_log10_p"].values[:, 1:]
        assert 0.8 < np.nanmean(stats.chi2.isf(p, 1)) < 1.2, term
    with pytest.raises(dg.DaskgenError, match="go together"):
        dg.gwas(ds, traits, family=family, maternal=True)


def test_pedigree_kinship_is_accepted_as_grm(study, run_command, tmp_path):
    table, ds, calls, directory = study
    rng, ds = np.random.default_rng(2), dg.select(ds, variants=slice(20))
    genetic = rng.normal(size=1500) @ calls.sum(axis=2)
    trait = pd.Series(genetic / genetic.std() + rng.normal(size=200), ds.sample_id.values, name="y")
    dense, sparse = (
        dg.pedigree.kinship(table[::-1], sparse=is_sparse) for is_sparse in (False, True)
    )
    doubled = pd.DataFrame(2 * dense.stat_kinship.values, *[dense.sample_id.values] * 2)
    estimates = [
        dg.heritability(trait, grm).heritability.item() for grm in (dense, sparse, doubled)
    ]
    np.testing.assert_allclose(estimates, estimates[0], 1e-4)
    assert 0.25 < estimates[0] < 0.75

    trait.rename_axis("IID").to_csv(tmp_path / "y.csv")
    run_command("pedigree", "kinship", directory / "families.csv", "-o", tmp_path / "k")
    scan = [
        "gwas",
        directory / "families.vcz",
        "--region",
        "1",
        "--pheno",
        tmp_path / "y.csv",
        "--trait",
        "y",
        "--family",
        "linear",
        "-o",
        tmp_path / "g",
    ]
    run_command(*scan, "--grm", tmp_path / "k")
    expected = dg.gwas(ds, trait, family="linear", grm=dense).variant_beta[:, 0]
    np.testing.assert_allclose(pd.read_table(tmp_path / "g.y.tsv").beta[:20], expected, atol=1e-3)
    run_command(*scan, "--pedigree", directory / "families.csv", "--maternal", "--overwrite")
    assert pd.read_table(tmp_path / "g.y.tsv").maternal_beta.notna().sum() > 50


def test_pedigree_commands_write_outputs(study, run_command, tmp_path):
    directory, out = study[3], tmp_path / "out"
    pedigree, store = directory / "families.csv", directory / "families.vcz"
    model = ["--trait", "status", "--penetrances", "0.05,0.9,0.9"]
    region_options = ["--store", store, "--region", "1:1-6000000"]
    for name, arguments, suffix, n_rows in [
        ("kinship", ["--delta7"], "kinship", 40 * 14),
        ("jacquard", ["--drops", 10], "jacquard", 40 * 14),
        ("compare", [store, "--top", 1, "--region", "1"], "comparison", None),
        ("grm-variance", [store], "variance", 1),
        ("mendel-errors", [store], "mendel.trios", 120),
        ("two-point", [*model, *region_options], "lod", 3),
        ("location-scores", [*model, *region_options], "location", 40),
        ("allele-frequencies", region_options, "frequencies", 6),
        ("gamete-competition", [*model[:2], *region_options], "gametes", 6),
        ("risk", [*model, "--person", "c0-1"], "risk", 3),
        ("likelihood", model, "likelihood", 40),
    ]:
        run_command("pedigree", name, pedigree, *arguments, "-o", out)
        assert len(pd.read_table(f"{out}.{suffix}.tsv")) in ((n_rows,) if n_rows else (360, 361)), (
            name
        )
    assert {file.name for file in tmp_path.glob("*.png")} == {
        "out.comparison.png",
        "out.location.png",
    }
    assert "200 people (80 founders) in 40 families" in run_command("pedigree", "read", pedigree)
    assert "Give --trait" in run_command(
        "pedigree", "two-point", pedigree, "-o", out, "--overwrite", fails=True
    )

    (tmp_path / "loci.csv").write_text("Locus,Allele,Frequency\nM,+,0.5\nM,-,0.5\n")
    loci = ["--loci", tmp_path / "loci.csv"]
    run_command("pedigree", "drop-genes", pedigree, *loci, "--replicates", 2, "-o", out)
    reloaded = dg.pedigree.read(f"{out}.pedigree.tsv")
    assert np.isfinite(dg.pedigree.likelihood(reloaded).log_likelihood).sum() == 80
    run_command("pedigree", "drop-into-store", pedigree, "--variants", 30, "-o", tmp_path / "a.vcz")
    assert dg.open_store(tmp_path / "a.vcz").call_genotype.shape == (30, 200, 2)
    run_command("pedigree", "drop-into-store", pedigree, *loci, "-o", tmp_path / "b.vcz")
    assert dg.open_store(tmp_path / "b.vcz").variant_allele.values.tolist() == [["+", "-"]]
