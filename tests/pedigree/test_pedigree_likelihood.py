import dask
import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from daskgen.pedigree import Disease
from pedigree_reference import (
    compute_reference_likelihood,
    make_nuclear_families,
    make_pedigree_table,
    make_random_family,
)
from reference import make_dataset, make_random_calls

DOMINANT = Disease("status", (0.02, 0.9, 0.95), 0.1)


@pytest.fixture
def read_example(shared_data):
    def read_pedigree(name):
        stem = f"{shared_data}/openmendel/pedigree/{name}_"
        has_phenotypes = "gamete" not in name and "frequencies_1" not in name
        phenotypes = stem + "phenotypeframe.txt" if has_phenotypes else None
        files = {"loci": stem + "locusframe.txt", "phenotypes": phenotypes}
        return dg.pedigree.read(stem + "pedigreeframe.txt", **files)

    return read_pedigree


def test_lod_scores_match_published(read_example, shared_data):
    pedigree, directory = (
        read_example("two_point/two-point_linkage"),
        shared_data / "openmendel/pedigree",
    )
    table = pd.read_csv(directory / "two_point/two-point_linkage_output_lod_table.txt")
    result = dg.pedigree.two_point(pedigree, "RADIN", maximize=True)
    np.testing.assert_allclose(result.variant_lod.values.ravel(), table.LodScore, atol=1e-10)
    fine = dg.pedigree.two_point(pedigree, "RADIN", thetas=np.arange(0.1, 0.25, 0.001))
    np.testing.assert_allclose(result.variant_theta_male, fine.variant_theta_male, atol=1e-3)
    by_sex = dg.pedigree.two_point(pedigree, "RADIN", "RH", by_sex=True)
    assert by_sex.variant_max_lod[0] > result.variant_max_lod[1] >= fine.variant_max_lod[1]

    table = pd.read_csv(directory / "location_scores/location_scores_output_table.txt")
    scores = dg.pedigree.location_scores(pedigree, "RADIN", beyond_cm=100)
    np.testing.assert_allclose(scores.lod, table.LodScore, atol=1e-8)
    np.testing.assert_allclose(scores.cm, table.XXCentiMorgans, atol=1e-10)


def test_allele_frequencies_match_published(read_example):
    first = dg.pedigree.allele_frequencies(
        read_example("allele_frequencies/estimate_frequencies_1"), "SNP1"
    )
    second = dg.pedigree.allele_frequencies(
        read_example("allele_frequencies/estimate_frequencies_2")
    )
    actual = [
        (r.variant_allele_frequency[0, 0], r.variant_log_likelihood[0]) for r in (first, second)
    ]
    np.testing.assert_allclose(actual, [(0.65986, -319.11062), (0.22871, -8.08193)], atol=1e-5)


def test_gamete_competition_matches_published(read_example):
    pedigree = read_example("gamete_competition/gamete_competition")
    result = dg.pedigree.gamete_competition(pedigree, "ACE", ["SNP1", "SNP7", "SNP6"])
    np.testing.assert_allclose(result.variant_tau[:2], [[1, 5.419178], [8.040621, 1]], rtol=1e-5)
    np.testing.assert_allclose(result.variant_tau_se[0], [0, 2.5991], atol=2e-4)
    np.testing.assert_allclose(10 ** -result.variant_neg_log10_p[:2], [2.8089e-5, 2.28436e-6], 1e-4)
    np.testing.assert_allclose(result.variant_log_likelihood[0], -310.67118, atol=1e-5)
    assert result.variant_log_likelihood[2] > -351.61301  # where the published search stalled


def test_risk_matches_published(read_example):
    first, second = (read_example(f"counseling/genetic_counseling_{k}") for k in (1, 2))
    risks = [dg.pedigree.risk(pedigree).risk.item() for pedigree in (first, second)]
    risks.append(dg.pedigree.risk(second, "MD", "Bottom_7").risk.sel(outcomes="Affected"))
    np.testing.assert_allclose(risks, [0.03892, 0.83986, 0.83986], atol=5e-6)


@pytest.mark.parametrize("seed", range(12))
def test_likelihood_linked_loci_matches_enumeration(seed):
    """Covers loops, X, arbitrary and zero penetrances, missing data and sex-specific maps."""
    rng, x_linked = np.random.default_rng(seed), seed % 3 == 0
    table, sizes = make_random_family(rng, 2 + seed % 2, 4 - seed % 2), [2, 3, 2][: 1 + seed // 4]
    map_positions = rng.uniform(0.01, 0.4, (len(sizes), 2)).cumsum(axis=0)
    columns, alleles, phenotypes, loci = {}, [], [], []
    for name, size, map_position in zip("ABC", sizes, map_positions, strict=False):
        frequencies, penetrances = (
            rng.dirichlet(np.ones(size)),
            np.triu(rng.random((6, size, size))),
        )
        penetrances[:, -1, 1:] = 0  # which leaves the first allele's homozygote possible
        penetrances = penetrances + np.triu(penetrances, 1).transpose(0, 2, 1)
        penetrances[untyped_index := rng.integers(6)] = 1
        columns[name] = ["" if index == untyped_index else f"y{index}" for index in range(6)]
        alleles += [
            (name, a, "X" if x_linked else "1", f, *map_position) for a, f in enumerate(frequencies)
        ]
        phenotypes += [
            (name, f"y{index}", f"{a}/{b}", p) for (index, a, b), p in np.ndenumerate(penetrances)
        ]
        loci.append((frequencies, penetrances))
    names = ["Locus", "Allele", "Chromosome", "Frequency", "MaleMorgans", "FemaleMorgans"]
    pedigree = dg.pedigree.read(
        table.assign(**columns).sample(frac=1, random_state=seed),
        loci=pd.DataFrame(alleles, columns=names),
        phenotypes=pd.DataFrame(
            phenotypes, columns=["Locus", "Phenotype", "Genotypes", "Penetrance"]
        ),
    )
    expected = compute_reference_likelihood(
        table, loci, (1 - np.exp(-2 * np.diff(map_positions, axis=0))) / 2, x_linked
    )
    np.testing.assert_allclose(
        dg.pedigree.likelihood(pedigree).log_likelihood, np.log(expected), 1e-12
    )


def simulate_microsatellites(table, n_untyped, n_alleles, chromosome="1", seed=0):
    """Return the pedigree, allele frequencies and calls of two markers 10 cM apart.

    The first `n_untyped` individuals have no genotypes in the pedigree.
    """
    frequencies = np.random.default_rng(seed).dirichlet(np.full(n_alleles, 5))
    rows = [(m, a, f, 10 * k) for k, m in enumerate("AB") for a, f in enumerate(frequencies, 1)]
    loci = pd.DataFrame(rows, columns=["Locus", "Allele", "Frequency", "cM"])
    loci["Chromosome"] = chromosome
    dropped = dg.pedigree.drop_genes(dg.pedigree.read(table, loci=loci), seed=seed)
    calls = dropped.call_genotype.values[0]
    cells = {
        name: [""] * n_untyped + [f"{a + 1}/{b + 1}" for a, b in marker_calls[n_untyped:]]
        for name, marker_calls in zip("AB", calls, strict=True)
    }
    return dg.pedigree.read(table.assign(**cells), loci=loci), frequencies, calls


@pytest.mark.parametrize("seed", range(8))
def test_likelihood_allele_lumping_and_elimination_match_enumeration(seed):
    table, x_linked = make_random_family(np.random.default_rng(seed), 2, 4), seed % 2 == 1
    n_untyped = 2 + seed % 3
    pedigree, frequencies, calls = simulate_microsatellites(
        table, n_untyped, 5, "1X"[x_linked], seed
    )
    observed = np.einsum("lpa,lpb->lpab", *np.eye(5)[calls.transpose(2, 0, 1)])
    observed = np.maximum(observed, observed.swapaxes(2, 3))
    observed[:, :n_untyped] = 1
    thetas = [[(1 - np.exp(-0.2)) / 2] * 2]
    expected = compute_reference_likelihood(
        table, [(frequencies, penetrances) for penetrances in observed], thetas, x_linked
    )
    np.testing.assert_allclose(dg.pedigree.likelihood(pedigree).log_likelihood, np.log(expected))


def test_location_scores_ten_alleles_are_independent_of_memory(monkeypatch):
    rows = ["a 0 0 M", "b 0 0 F"]
    rows += [row for k in range(3) for row in (f"s{k} a b M", f"w{k} 0 0 F")]
    rows += [f"g{k}{n} s{k} w{k} F" for k in range(3) for n in range(3)]
    table = make_pedigree_table(*rows).assign(
        status=np.random.default_rng(0).integers(1, 3, len(rows))
    )
    pedigree = simulate_microsatellites(table, 8, 10)[0]
    options = {"points": 2, "beyond_cm": 0}
    full = dg.pedigree.location_scores(pedigree, DOMINANT, **options).lod
    assert np.isfinite(full).all() and full.all()
    monkeypatch.setattr("daskgen.pedigree.markers.MarkerSet.memory", 1 << 20)
    sliced = dg.pedigree.location_scores(pedigree, DOMINANT, **options).lod
    np.testing.assert_allclose(sliced, full, atol=1e-11)


def simulate_typed_families(seed, n_copies, untyped=(), x_linked=False):
    """Return the pedigree, Dataset, table and calls of `n_copies` inbred families at 40 SNPs."""
    rng = np.random.default_rng(seed)
    family = make_pedigree_table("a 0 0 M", "b 0 0 F", "c a b M", "d a b F", "e c d F")
    family["status"] = [2, 1, 0, 2, 2]
    table = pd.concat([family.assign(family=f"F{k}") for k in range(n_copies)])
    calls = (rng.random((40, n_copies, 5, 2)) < 0.4).astype(np.int8)
    for index, parents in enumerate([(), (), (0, 1), (0, 1), (2, 3)]):
        for side, parent in enumerate(parents):
            calls[:, :, index, side] = rng.permuted(calls[:, :, parent], axis=2)[..., 0]
        if x_linked and family.sex[index] == "M":
            calls[:, :, index, 0] = calls[:, :, index, 1]
    calls[rng.random(calls.shape[:3]) < 0.05] = -1
    calls[:, :, list(untyped)] = -1
    pedigree = dg.pedigree.read(table)
    ids = (table.family + "_" + table.person).tolist()
    ds = make_dataset(calls.reshape(40, -1, 2), ["X" if x_linked else "1"]).assign(
        sample_id=("samples", ids)
    )
    return pedigree, ds.isel(samples=~np.isin(np.arange(len(ids)) % 5, untyped)), family, calls


@pytest.mark.parametrize("x_linked", [False, True])
@pytest.mark.parametrize("untyped", [(), (0,), (0, 1, 2)])
def test_two_point_matches_enumeration(untyped, x_linked):
    pedigree, ds, family, calls = simulate_typed_families(0, 12, untyped, x_linked)
    disease = Disease("status", DOMINANT.penetrances, 0.1, x_linked)
    frequency = np.linspace(0.01, 0.9, 40)
    result = dg.pedigree.two_point(pedigree, disease, ds, thetas=[0.1], frequencies=frequency)
    affected = np.array(disease.penetrances)[[[0, 1], [1, 2]]]
    trait = [0.9, 0.1], [[np.ones((2, 2)), 1 - affected, affected][code] for code in family.status]
    for row in (0, 39):
        lod = 0
        for counts in calls[row].sum(axis=2):
            observed = [(np.add.outer([0, 1], [0, 1]) == count) | (count < 0) for count in counts]
            loci = [trait, ([1 - frequency[row], frequency[row]], observed)]
            linked, unlinked = (
                compute_reference_likelihood(family, loci, [[t, t]], x_linked) for t in (0.1, 0.5)
            )
            lod += np.log10(linked / unlinked)
        np.testing.assert_allclose(result.variant_lod[row], lod, atol=1e-11)


def test_analyses_store_markers_match_table_columns():
    pedigree, ds, _, calls = simulate_typed_families(1, 8, (0,))
    cells = {
        f"v{v}": [f"{a}/{b}" if a >= 0 else "" for a, b in calls[v].reshape(-1, 2)]
        for v in range(3)
    }
    table = pedigree.table.assign(father=list("00aac") * 8, mother=list("00bbd") * 8, **cells)
    rows = [
        (name, a, f, 10 * v) for v, name in enumerate(cells) for a, f in enumerate([0.7, 0.3, 0])
    ]
    loci = pd.DataFrame(rows, columns=["Locus", "Allele", "Frequency", "cM"])
    marker_options = {"markers": ds.isel(variants=slice(3)), "frequencies": np.full(3, 0.3)}
    # An unobserved third allele selects the general multiallelic code path.
    for typed_pedigree in (dg.pedigree.read(table, loci=loci[loci.Allele < n]) for n in (2, 3)):
        first, second = (
            dg.pedigree.two_point(p, DOMINANT, by_sex=True, **o)
            for p, o in ((typed_pedigree, {}), (pedigree, marker_options))
        )
        np.testing.assert_allclose(first.variant_lod, second.variant_lod, atol=1e-11)
        first = dg.pedigree.location_scores(typed_pedigree, DOMINANT, points=2)
        second = dg.pedigree.location_scores(
            pedigree, DOMINANT, points=2, cm=[0, 10, 20], **marker_options
        )
        np.testing.assert_allclose(first.lod, second.lod, atol=1e-10)
        first, second = (
            dg.pedigree.allele_frequencies(typed_pedigree),
            dg.pedigree.allele_frequencies(pedigree, marker_options["markers"]),
        )
        np.testing.assert_allclose(
            first.variant_allele_frequency[:, :2], second.variant_allele_frequency, atol=1e-4
        )
        first, second = (
            dg.pedigree.gamete_competition(typed_pedigree, "status"),
            dg.pedigree.gamete_competition(pedigree, "status", **marker_options),
        )
        for name in ("variant_tau", "variant_tau_se"):
            np.testing.assert_allclose(first[name][:, :2], second[name], rtol=1e-3)


def test_gamete_competition_trios_match_tdt():
    children = ["A/A"] * 30 + ["A/B"] * 10
    cells = [cell for child in children for cell in ("A/B", "A/A", child)]
    result = dg.pedigree.gamete_competition(
        make_nuclear_families(40, 1).assign(M=cells, ill=[0, 0, 1] * 40), "ill"
    )
    np.testing.assert_allclose(result.variant_tau, [[1, 1 / 3]], rtol=1e-5)
    np.testing.assert_allclose(result.variant_tau_se[0, 1], np.sqrt(1 / 30 + 1 / 10) / 3, 1e-4)


def test_two_point_maximize_finds_recombination_fraction():
    """Two of twenty children are recombinant under the likelier phase."""
    cells = ["1/2", "1/1", *["1/2"] * 18, "1/1", "1/1"]
    table = make_nuclear_families(1, 20).assign(M=cells, status=[2, 1, *[2] * 20])
    result = dg.pedigree.two_point(table, Disease("status", (0, 1, 0)), thetas=[0.3], maximize=True)
    np.testing.assert_allclose(result.variant_theta_male, 0.1, 1e-4)
    np.testing.assert_allclose(result.variant_max_lod, np.log10(0.1**2 * 0.9**18 * 2**19))


def test_two_point_1000_children_does_not_underflow():
    """Half are recombinant under either phase, so each fraction's likelihood is known."""
    children = ["1/1", "1/2"] * 500
    table = make_nuclear_families(1, 1000).assign(
        M=["1/2", "1/1", *children], status=[2, 1, *[2] * 1000]
    )
    result = dg.pedigree.two_point(table, Disease("status", (0, 1, 0)), thetas=[0.3, 0.45, 0])
    expected = [500 * np.log10(4 * theta * (1 - theta)) for theta in (0.3, 0.45)]
    np.testing.assert_allclose(result.variant_lod[0], [*expected, -np.inf], 1e-10)


def test_risk_matches_textbook_values():
    table = make_pedigree_table("d 0 0 M", "m 0 0 F", "ill d m M", "sib d m F").assign(
        status=[1, 1, 2, 1]
    )
    recessive = dg.pedigree.risk(table, Disease("status", (0, 0, 1)), "sib").risk
    np.testing.assert_allclose(recessive, [1 / 3, 2 / 3, 0])
    # The mother of one boy with a lethal X-linked disease is a carrier two times in three.
    lethal = Disease("status", (0, 0, 1), 2e-6, x_linked=True)
    risks = dg.pedigree.risk(table, lethal, "m", mutation=(1e-6, 1e-6)).risk
    np.testing.assert_allclose(risks.sel(outcomes="+/D"), 2 / 3, 1e-4)


def test_likelihood_counts_twins_once_and_mixes_ancestry_frequencies():
    table = make_pedigree_table("d 0 0 M", "a d 0 F", "b d 0 F").assign(
        M=["1/1", "1/2", "1/2"], twin=[0, 1, 1]
    )
    loci = pd.DataFrame({"Locus": "M", "Allele": [1, 2], "North": [0.2, 0.8], "South": [0.6, 0.4]})
    pedigree = dg.pedigree.read(table.assign(North=[0.25, 1, 1], South=[0.75, 0, 0]), loci=loci)
    np.testing.assert_allclose(
        dg.pedigree.likelihood(pedigree).log_likelihood, np.log(0.5**2 * 0.8)
    )
    disease = Disease(pd.Series({"d": True}), (0, 0, 1), 0.1)  # which has no populations
    np.testing.assert_allclose(
        dg.pedigree.likelihood(pedigree, disease).log_likelihood, np.log(0.01)
    )


def test_unrelated_individuals_affect_only_allele_frequencies():
    calls = make_random_calls(6, 304, 0, missing=False)
    calls[:, 2], calls[:, 3], calls[:, 9] = calls[:, :2, 0], calls[:, :2, 1], -1
    ds = make_dataset(calls)
    ids = pd.Index(ds.sample_id.values)
    table = pd.DataFrame({"PAT": "0", "MAT": "0", "status": 2}, ids)
    table.loc[ids[2:4], ["PAT", "MAT"]] = ids[:2]
    fit, founders = dg.pedigree.allele_frequencies(table, ds), np.delete(calls, [2, 3, 9], axis=1)
    frequency = founders.mean(axis=(1, 2))
    np.testing.assert_allclose(fit.variant_allele_frequency[:, 1], frequency, atol=2e-5)
    for analysis, name in ((dg.pedigree.two_point, "lod"), (dg.pedigree.gamete_competition, "tau")):
        trait = DOMINANT if name == "lod" else "status"
        full_result, family_result = (
            analysis(pedigree_table, trait, ds, frequencies=frequency)[f"variant_{name}"]
            for pedigree_table in (table, table[:4])
        )
        np.testing.assert_allclose(1 / (1 + full_result), 1 / (1 + family_result), atol=1e-3)


def test_likelihood_mendelian_inconsistency_is_reported(caplog):
    table = make_nuclear_families(1, 3).assign(
        M=["1/1", "1/2", "1/1", "2/2", "1/2"], status=[2, 1, 2, 1, 2]
    )
    message = "At M, the data of 'd0', 'c0-1' in family 'F0' are inconsistent with Mendelian"
    for cells in (table, table.replace("1/2", "1/3").assign(M=["1/1", "2/3", "1/3", "2/2", "1/2"])):
        for analysis in (dg.pedigree.likelihood, dg.pedigree.allele_frequencies):
            with pytest.raises(dg.DaskgenError, match=message):
                analysis(cells)
        with pytest.raises(dg.DaskgenError, match=message):
            dg.pedigree.two_point(cells, DOMINANT)
    with pytest.raises(dg.DaskgenError, match=r"At status, .* 'd0', 'm0', 'c0-2' in family 'F0'"):
        dg.pedigree.two_point(table.assign(status=[1, 1, 1, 1, 2]), Disease("status", (0, 1, 1)))

    calls = np.array([[[0, 0], [0, 1], [0, 0], [1, 1], [0, 1]]], np.int8)
    ds = make_dataset(calls).assign(sample_id=("samples", table.person.tolist()))
    result = dg.pedigree.two_point(table, DOMINANT, ds)
    assert result.variant_n_inconsistent == 1 and not result.variant_lod.any()
    assert message.replace("At M", "At v0") in caplog.text


@pytest.mark.parametrize(
    ("n_children", "message"), [(16, "needs .* of memory"), (70, "would take too long")]
)
@pytest.mark.slow
def test_likelihood_too_large_raises(n_children, message):
    rng = np.random.default_rng(0)
    size = n_children // 2 - 1
    rows = [f"p{i} 0 0 {'MF'[i % 2]}" for i in range(2 * size)]
    mates = [
        (2 * i, 2 * j + 1)
        for i in range(size)
        for j in range(size)
        if size < 9 or rng.random() < 0.1
    ]
    table = make_pedigree_table(*rows, *(f"c{i}-{j} p{i} p{j} M" for i, j in mates))
    table["status"] = np.where(table.father == "0", 0, 2)
    table["M"] = np.where(table.father == "0", "", "1/2")
    with (
        dask.config.set({"daskgen.memory": "340MB"}),
        pytest.raises(dg.DaskgenError, match=f"family 'F' .* {message}"),
    ):
        dg.pedigree.two_point(table, DOMINANT)
