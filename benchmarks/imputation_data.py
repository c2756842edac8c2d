"""Panels, targets and their truth for the imputation benchmark, as stores and as Beagle's files."""

import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xarray as xr

import daskgen as dg
from daskgen.typing import Array

SPACING = 3_000  # base pairs between simulated typed variants, as on an array of a million
_LABELS = ["contig_id", "variant_contig", "variant_position", "variant_allele", "sample_id"]


@dataclass(frozen=True)
class Case:
    """Each path is a prefix: of a store and of a file for Beagle."""

    name: str
    target: Path
    panel: Path | None
    truth: Path


def get_store_path(prefix: Path) -> Path:
    return prefix.with_name(prefix.name + ".vcz")


def get_vcf_path(prefix: Path) -> Path:
    return prefix.with_name(prefix.name + ".vcf.gz")


def convert_to_bref3(panel: Path) -> Path:
    """Beagle's own format for a panel."""
    file = panel.with_name(panel.name + ".bref3")
    if not file.exists():
        file.write_bytes(subprocess.check_output(["bref3", get_vcf_path(panel)]))
    return file


def save_dataset(ds: xr.Dataset, prefix: Path, *, phased: bool | None) -> Path:
    """Write a VCF and a store. `phased` sets every call's phase; None keeps the existing phase."""
    if not get_store_path(prefix).exists():
        calls, phase = ds.call_genotype.values, ds.get("call_genotype_phased")
        ds = ds[_LABELS].assign(
            call_genotype=ds.call_genotype.copy(data=np.sort(calls) if phased is False else calls),
            call_genotype_phased=(
                phase
                if phased is None
                else (ds.call_genotype.dims[:2], np.full(calls.shape[:2], phased))
            ),
        )
        dg.export(ds, get_vcf_path(prefix), overwrite=True)
        dg.ingest(get_vcf_path(prefix), get_store_path(prefix))
    return prefix


def _ingest_cached(file: Path, prefix: Path) -> xr.Dataset:
    return (
        dg.open_store(get_store_path(prefix))
        if get_store_path(prefix).exists()
        else dg.ingest(file, get_store_path(prefix))
    )


def compute_maf(ds: xr.Dataset) -> Array:
    frequency = ds.call_genotype.mean(["samples", "ploidy"]).values
    return np.minimum(frequency, 1 - frequency)


def _save_typed_subset(truth: xr.Dataset, is_candidate: Array, count: int, prefix: Path) -> Path:
    rows = np.random.default_rng(0).choice(np.flatnonzero(is_candidate), count, replace=False)
    return save_dataset(dg.select(truth, variants=rows), prefix, phased=False)


def simulate_case(directory: Path, n_panel: int, n_targets: int, length: int) -> Case:
    """The coalescent with recombination, in a population with a bottleneck and recent growth."""
    stem = f"simulated-{n_panel}-{n_targets}-{length}"
    case = Case(
        "simulated", *(directory / f"{stem}-{part}" for part in ("target", "panel", "truth"))
    )
    if get_store_path(case.target).exists():
        return case
    import msprime

    history = msprime.Demography()
    history.add_population(initial_size=200_000, growth_rate=0.01)
    history.add_population_parameters_change(400, initial_size=3_700, growth_rate=0)
    history.add_population_parameters_change(2_000, initial_size=14_000)
    trees = msprime.sim_ancestry(
        n_panel + n_targets,
        demography=history,
        sequence_length=length,
        recombination_rate=1e-8,
        model="smc_prime",
        random_seed=1,
    )
    trees = msprime.sim_mutations(trees, 1.25e-8, model="binary", random_seed=1)
    calls = np.array([variant.genotypes.astype(np.int8) for variant in trees.variants(copy=False)])
    ds = xr.Dataset(
        {
            "call_genotype": (("variants", "samples", "ploidy"), calls.reshape(len(calls), -1, 2)),
            "sample_id": ("samples", [f"S{i}" for i in range(n_panel + n_targets)]),
            "contig_id": ("contigs", ["1"]),
            "variant_contig": ("variants", np.zeros(len(calls), np.int8)),
            "variant_position": ("variants", trees.sites_position.astype(np.int32) + 1),
            "variant_allele": (("variants", "alleles"), np.tile(["A", "G"], (len(calls), 1))),
        }
    )
    maf = compute_maf(ds.isel(samples=slice(n_panel)))
    ds, maf = ds.isel(variants=maf > 0), maf[maf > 0]
    truth = ds.isel(samples=slice(n_panel, None))
    assert case.panel is not None
    save_dataset(ds.isel(samples=slice(n_panel)), case.panel, phased=True)
    save_dataset(truth, case.truth, phased=True)
    _save_typed_subset(truth, maf >= 0.05, length // SPACING, case.target)
    return case


def iter_shapeit4_cases(directory: Path, example: Path) -> Iterator[Case]:
    """203 Europeans, a panel of 300 others, and 3 Mb of chromosome 20."""
    panel, truth = directory / "shapeit4-panel", directory / "shapeit4-truth"
    reference = _ingest_cached(example / "reference.vcf.gz", directory / "shapeit4-reference")
    calls, maf = _ingest_cached(example / "unphased.vcf.gz", truth), compute_maf(reference)
    save_dataset(reference, panel, phased=True)
    scaffold = _ingest_cached(example / "scaffold.vcf.gz", directory / "shapeit4-supplied")
    yield Case(
        "scaffold",
        save_dataset(scaffold, directory / "shapeit4-scaffold", phased=None),
        panel,
        truth,
    )
    for name, is_candidate, count in (("common", maf >= 0.05, 600), ("random", maf >= 0, 2_500)):
        target = _save_typed_subset(calls, is_candidate, count, directory / f"shapeit4-{name}")
        yield Case(f"{count:,} {name}", target, panel, truth)


def iter_chr15_cases(directory: Path, data: Path) -> Iterator[Case]:
    """500 individuals of 1000 Genomes, a panel of the other 2,004, and 360 kb of chromosome 15."""
    ds = _ingest_cached(data / "1000g/all2504/hipster.vcf.bgz", directory / "all2504")
    ds = dg.select(ds, region="15:66190000-66560000")
    position = ds.variant_position.values
    is_snp = np.isin(ds.variant_allele.values, list("ACGT")).all(axis=1)
    is_unique_position = np.bincount(position - position[0])[position - position[0]] == 1
    ds = dg.select(ds, variants=is_snp & is_unique_position)
    is_target = np.random.default_rng(0).permutation(ds.sizes["samples"]) < 500
    reference, calls = dg.select(ds, samples=~is_target), dg.select(ds, samples=is_target)
    panel = save_dataset(reference, directory / "chr15-panel", phased=True)
    truth = save_dataset(calls, directory / "chr15-truth", phased=True)
    for count in (260, 72):  # as dense as the scaffold, and as the 600 common variants
        target = _save_typed_subset(
            calls, compute_maf(reference) >= 0.05, count, directory / f"chr15-{count}"
        )
        yield Case(f"chromosome 15, {count} common", target, panel, truth)


def build_sporadic_case(directory: Path, data: Path) -> Case:
    """100 simulated samples with 1% of their calls masked, and no panel."""
    files, truth = data / "openmendel/impute", directory / "sporadic-truth"
    _ingest_cached(files / "target.full.vcf.gz", truth)
    masked = _ingest_cached(
        files / "target.typedOnly.masked.vcf.gz", directory / "sporadic-supplied"
    )
    return Case("sporadic", save_dataset(masked, directory / "sporadic", phased=False), None, truth)
