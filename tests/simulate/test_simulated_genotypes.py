import numpy as np
import pytest

from daskgen import simulate
from daskgen.errors import DaskgenError
from daskgen.simulate.genotypes import split_genome


def generate_calls(cohort, n_calls=2**30, max_bytes=2**23):
    """Return alleles shaped (variants, samples, 2), with -1 for missing, and the variant labels."""
    calls, labels = [], []
    for segment in split_genome(cohort, n_calls):
        for chunk in segment.iter_batches(max_bytes):
            bits = np.unpackbits(chunk.haplotypes.view(np.uint8), axis=1, bitorder="little")
            assert not bits[:, 2 * cohort.n_samples :].any()
            alleles = bits[:, : 2 * cohort.n_samples].astype(np.int8).reshape(len(bits), -1, 2)
            alleles[chunk.missing] = -1
            calls.append(alleles)
            labels += zip(chunk.position, chunk.ids, chunk.ref, chunk.alt, strict=True)
    return np.concatenate(calls), labels


def generate_standardized_dosages(cohort):
    dosages = generate_calls(cohort)[0].sum(axis=2, dtype=np.float32)
    dosages = dosages[abs(dosages.mean(axis=1) - 1) < 0.9]
    dosages -= dosages.mean(axis=1, keepdims=True)
    return dosages / dosages.std(axis=1, keepdims=True)


def test_cohort_sequence_has_expected_frequency_spectrum():
    cohort = simulate.cohort(2504, 10_000, kind="sequence")
    calls, _ = generate_calls(cohort)
    assert calls.min() == 0
    alt_count = calls.sum(axis=(1, 2))
    minor_count = np.minimum(alt_count, 5008 - alt_count)
    minor = calls ^ (alt_count > 2504)[:, None, None]
    carriers = minor[..., 0] | minor[..., 1]
    assert minor_count.min() == 1
    assert (minor_count == 1).mean() == pytest.approx(0.5, abs=0.02)
    assert (minor_count > 0.05 * 5008).mean() == pytest.approx(0.1, abs=0.01)
    assert (carriers.sum(axis=1) <= 100).mean() == pytest.approx(0.87, abs=0.015)
    assert 0.01 < (alt_count > 2504).mean() < 0.04

    rare = carriers[(minor_count >= 10) & (minor_count <= 50)]
    population = cohort.samples["population"].to_numpy()
    by_population = np.array([rare[:, population == name].sum(axis=1) for name in set(population)])
    assert (by_population.max(axis=0) / rare.sum(axis=1)).mean() == pytest.approx(0.92, abs=0.02)


def test_cohort_array_has_expected_frequency_spectrum():
    calls, _ = generate_calls(simulate.cohort(1001, 4000))
    assert (calls == -1).mean() == pytest.approx(0.005, rel=0.03)
    assert (calls[..., 0] <= calls[..., 1]).all()
    frequency = (calls == 1).sum(axis=(1, 2)) / (calls >= 0).sum(axis=(1, 2))
    quantiles = np.quantile(np.minimum(frequency, 1 - frequency), [0, 0.25, 0.5, 0.75, 1])
    np.testing.assert_allclose(quantiles, [0.02, 0.14, 0.26, 0.38, 0.5], atol=0.015)
    assert quantiles[0] > 0.018


def test_cohort_ld_decays_with_distance():
    x = generate_standardized_dosages(
        simulate.cohort(1000, 4000, missing_rate=0, n_populations=1, n_contigs=1)
    )
    r2 = [((x[lag:] * x[:-lag]).mean(axis=1) ** 2).mean() for lag in (1, 16, 32, 100)]
    assert r2[0] > 0.15
    assert r2[0] > 1.5 * r2[1] > 3 * r2[2] > 0.05
    assert r2[3] == pytest.approx(1 / 1000, rel=0.2)


@pytest.mark.parametrize(("kind", "n_variants"), [("array", 12_000), ("sequence", 80_000)])
@pytest.mark.slow
def test_cohort_top_five_pcs_capture_ancestry(kind, n_variants):
    cohort = simulate.cohort(600, n_variants, kind=kind, missing_rate=0)
    x = generate_standardized_dosages(cohort)
    values, vectors = np.linalg.eigh(x.T @ x)
    assert values[-5] > 1.5 * values[-6]
    assert values[-6] < 1.15 * values[-10]
    ancestry = cohort.samples.filter(like="ancestry").to_numpy()
    np.testing.assert_allclose(ancestry.sum(axis=1), 1)
    ancestry = ancestry - ancestry.mean(axis=0)
    assert ((vectors[:, -5:].T @ ancestry) ** 2).sum() > 0.8 * (ancestry**2).sum()


def test_cohort_children_inherit_parental_haplotypes():
    cohort = simulate.cohort(203, 20_000, kind="sequence", related_fraction=0.4)
    calls, _ = generate_calls(cohort)
    samples = cohort.samples
    children = samples.dropna()
    assert samples["family"].value_counts().value_counts().to_dict() == {1: 123, 4: 20}
    child_calls = calls[:, samples.index.get_indexer(children.index)]
    for haplotype, parent in enumerate(["father", "mother"]):
        parent_calls = calls[:, samples.index.get_indexer(children[parent])]
        matches = parent_calls == child_calls[..., haplotype, None]
        assert matches.any(axis=2).all()
        transmitted_first = matches[..., 0][parent_calls.sum(axis=2) == 1]
        assert transmitted_first.mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("kind", ["array", "sequence"])
def test_cohort_calls_depend_on_seed_not_chunking(kind):
    options = {"kind": kind, "missing_rate": 0.02, "n_contigs": 2, "related_fraction": 0.2}
    calls, labels = generate_calls(simulate.cohort(75, 5000, **options))
    chunked_calls, chunked_labels = generate_calls(
        simulate.cohort(75, 5000, **options), 1, max_bytes=1000
    )
    np.testing.assert_array_equal(calls, chunked_calls)
    assert labels == chunked_labels
    assert (calls != generate_calls(simulate.cohort(75, 5000, seed=1, **options))[0]).mean() > 0.05


@pytest.mark.parametrize("kind", ["array", "sequence"])
@pytest.mark.parametrize(("n_samples", "n_variants"), [(2, 1), (4, 300), (32, 5)])
def test_cohort_minimal_sizes_have_expected_shape(kind, n_samples, n_variants):
    calls, labels = generate_calls(
        simulate.cohort(n_samples, n_variants, kind=kind, related_fraction=1)
    )
    assert calls.shape == (n_variants, n_samples, 2)
    assert [label[1] for label in labels] == [b"v%d" % (n + 1) for n in range(n_variants)]


def test_workload_presets_have_expected_sizes():
    cohorts = [simulate.workload(name) for name in ("sequence", "array", "biobank")]
    assert [(c.n_samples, c.n_variants, c.missing_rate) for c in cohorts] == [
        (2504, 2_000_000, 0),
        (10_000, 100_000, 0.005),
        (200_000, 50_000, 0.005),
    ]
    with pytest.raises(DaskgenError, match="sequence, array, biobank"):
        simulate.workload("exome")


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("n_samples", 1),
        ("n_variants", 1e3),
        ("kind", "exome"),
        ("seed", -1),
        ("missing_rate", 1),
        ("n_populations", 0),
        ("n_contigs", 23),
        ("related_fraction", 1.5),
    ],
)
def test_cohort_invalid_option_raises(option, value):
    with pytest.raises(DaskgenError, match=f"{option} must be"):
        simulate.cohort(**{"n_samples": 10, "n_variants": 10, option: value})
