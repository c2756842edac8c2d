"""Gene dropping at the loci of a locus table, or along chromosomes into a store."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.batching import iter_slices
from daskgen.dataset.genotypes import make_subset_source
from daskgen.dataset.labels import (
    check_genotypes,
    compute_genome_positions,
    make_provenance_attrs,
    make_string_variable,
)
from daskgen.dataset.select import build_variant_table
from daskgen.dataset.sex import MALE
from daskgen.dataset.store import open_store
from daskgen.dataset.store_builder import build_store
from daskgen.engine.coding import Coding, compute_alt_frequency
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.engine.sources import split_by_label
from daskgen.engine.tasks import broadcast_value, compute_tasks, create_task
from daskgen.errors import DaskgenError, check_range, format_examples
from daskgen.io.calls import CallPlanes
from daskgen.io.location import Location, PathLike, StorageOptions
from daskgen.io.outputs import check_store_output
from daskgen.io.records import GenotypeHeader, VariantRecords
from daskgen.log import logger
from daskgen.pedigree.evidence import LocusEvidence
from daskgen.pedigree.loci import (
    MORGANS_PER_BASE,
    Locus,
    apply_haldane_map,
    build_inheritance_masks,
    build_locus_labels,
    group_by_chromosome,
)
from daskgen.pedigree.meiosis import DescentGraph, draw_meiosis_indicators
from daskgen.pedigree.model import Pedigree, PedigreeLike, as_pedigree
from daskgen.typing import Array

_TASK_GENES = 1 << 18
_DIMS = ("replicates", "variants", "samples", "ploidy")
_N_CONTIGS, _CONTIG_BASES = 22, 160_000_000  # 35 Morgans in total, as in humans
_BLOCK_CALLS, _BLOCKS_PER_TASK = 1 << 21, 32
_MAX_STORE_ALLELES = 127

RowPartitions = list[Callable[[], Iterator[VariantRecords]]]


def drop_genes(
    pedigree: PedigreeLike,
    *,
    replicates: int = 1,
    keep_founders: bool = False,
    missing_rate: float = 0.0,
    seed: int = 0,
) -> xr.Dataset:
    """Simulate the pedigree's loci by gene dropping, with recombination.

    Parameters
    ----------
    pedigree
        A `Pedigree` with loci. Each founder allele is drawn from a population, chosen by the
        founder's ancestry fractions in the columns named after the populations.
    replicates
        The number of independent replicates.
    keep_founders
        Draw each founder's genotype conditional on their recorded phenotype or genotype.
    missing_rate
        The fraction of genotypes to set to missing.
    seed
        The random seed. The result does not depend on the workers.

    Returns
    -------
    A Dataset over (replicates, variants, samples, ploidy), with the paternal allele first and a
    male's X allele repeated: `call_genotype`, an index into `variant_allele` or -1;
    `call_founder_gene`, which is 2i or 2i + 1 for an allele that originates in sample i; and
    `call_population`, an index into `population_id`.

    Raises
    ------
    DaskgenError
        If the pedigree has no loci, or a founder's recorded data have zero probability.

    Examples
    --------
    >>> import pandas as pd
    >>> trio = pd.DataFrame({"person": ["child"], "father": ["f"], "mother": ["m"], "M": ["1/2"]})
    >>> dg.pedigree.drop_genes(trio, replicates=5).call_genotype.shape
    (5, 1, 3, 2)
    """
    check_range("replicates", replicates, 1, 1e9, integer=True)
    check_range("missing_rate", missing_rate, 0, 1)
    check_range("seed", seed, 0, 2**63, integer=True)
    pedigree = as_pedigree(pedigree)
    loci = list(pedigree.loci.values())
    if not loci:
        raise DaskgenError("The pedigree has no loci. Pass a locus table as loci (--loci).")
    description = f"{replicates:,} replicates of {len(loci):,} loci in {len(pedigree):,} samples"
    n_genes = 2 * len(pedigree)
    workers = get_current_workers().reserve_client_memory(
        16 * replicates * len(loci) * n_genes, description, "lower replicates"
    )
    typed_loci = pedigree.typed_loci if keep_founders else []
    broadcast = broadcast_value(
        (pedigree, {name: LocusEvidence.from_pedigree(pedigree, name) for name in typed_loci})
    )
    tasks = [
        create_task(
            _drop_replicates,
            broadcast,
            count=batch.stop - batch.start,
            seed=(seed, batch.start),
            missing_rate=missing_rate,
        )
        for batch in iter_slices(replicates, _TASK_GENES // n_genes)
    ]
    parts = zip(*compute_tasks(tasks, "Gene drops", workers), strict=True)
    names = ("call_genotype", "call_founder_gene", "call_population")
    variables = {
        name: xr.Variable(_DIMS, np.concatenate(arrays))
        for name, arrays in zip(names, parts, strict=True)
    }
    variables |= build_locus_labels(loci) | {
        "population_id": make_string_variable("populations", pedigree.populations)
    }
    parameters = {"keep_founders": int(keep_founders), "missing_rate": missing_rate, "seed": seed}
    labels = {"sample_id": make_string_variable("samples", pedigree.ids)}
    return xr.Dataset(variables, labels, make_provenance_attrs("pedigree.drop_genes", **parameters))


def _drop_replicates(
    inputs: tuple[Pedigree, dict[str, LocusEvidence]],
    count: int,
    seed: tuple[int, int],
    missing_rate: float,
) -> list[Array]:
    (pedigree, evidence), rng = inputs, np.random.default_rng(seed)
    loci, shape = list(pedigree.loci.values()), (len(pedigree), 2, count)
    out = [
        np.empty((count, len(loci), *shape[:2]), dtype) for dtype in (np.int16, np.int32, np.int16)
    ]
    for linked_indices in group_by_chromosome(loci):
        descent = DescentGraph.from_pedigree(pedigree, loci[linked_indices[0]].x_linked)
        thetas = apply_haldane_map(
            np.diff([loci[index].map_position for index in linked_indices], axis=0)
        )
        meiosis_indicators = np.zeros(shape, bool)
        for index, theta in zip(linked_indices, [np.full(2, 0.5), *thetas], strict=True):
            meiosis_indicators ^= rng.random(shape) < theta[:, None]
            labels = descent.trace_founder_genes(meiosis_indicators)
            founder_draws = _draw_founder_genes(
                pedigree, loci[index], evidence.get(loci[index].name), descent, rng, count
            )
            alleles, origins = (
                np.take_along_axis(values.reshape(-1, count), labels.reshape(-1, count), 0).reshape(
                    shape
                )
                for values in founder_draws
            )
            alleles = np.where(rng.random((shape[0], 1, count)) < missing_rate, -1, alleles)
            for output, values in zip(out, (alleles, labels, origins), strict=True):
                output[:, index] = values.transpose(2, 0, 1)
    return out


def _draw_founder_genes(
    pedigree: Pedigree,
    locus: Locus,
    evidence: LocusEvidence | None,
    descent: DescentGraph,
    rng: np.random.Generator,
    count: int,
) -> tuple[Array, Array]:
    """Draw alleles and populations, (individuals, 2, replicates), as if all were founders."""
    joint = pedigree.ancestry[:, :, None] * locus.frequencies  # (individuals, populations, alleles)
    prior, individuals = joint.sum(axis=1), np.arange(len(pedigree))
    alleles = _draw_categorical(prior[:, None, None], rng.random((len(prior), 2, count)))
    if evidence is not None:
        for founder in np.flatnonzero(pedigree.is_founder & (evidence.codes >= 0)).tolist():
            frequencies = prior[founder]
            probabilities = (
                np.diag(frequencies)
                if descent.is_hemizygous[founder]
                else np.outer(frequencies, frequencies)
            )
            probabilities = (probabilities * evidence.penetrances[evidence.codes[founder]]).ravel()
            if not probabilities.any():
                raise DaskgenError(
                    f"{pedigree.name(founder)} has data of zero probability at "
                    f"{locus.name}. Check the allele frequencies."
                )
            alleles[founder] = np.divmod(
                _draw_categorical(probabilities, rng.random(count)), len(frequencies)
            )
    return alleles, _draw_categorical(
        joint[individuals[:, None, None], :, alleles], rng.random(alleles.shape)
    )


def _draw_categorical(weights: Array, uniform: Array) -> Array:
    """Draw indices along the last axis of `weights`, which need not sum to 1."""
    cumulative = weights.cumsum(axis=-1)
    return (cumulative[..., :-1] <= (uniform * cumulative[..., -1])[..., None]).sum(axis=-1)


def drop_into_store(
    pedigree: PedigreeLike,
    variants: int | xr.Dataset | None,
    store: PathLike,
    *,
    missing_rate: float = 0.0,
    seed: int = 0,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Simulate phased genotypes for a pedigree into a store, with crossovers at 1 cM per Mb.

    Founders are drawn in Hardy-Weinberg and linkage equilibrium.

    Parameters
    ----------
    pedigree
        A `Pedigree`, or a path or DataFrame for `read`.
    variants
        A number of SNPs, spaced evenly over 22 autosomes of 160 cM with MAF from 5% to 50%; or
        genotypes, whose autosomal and X-linked variants are used with their allele frequencies; or
        None for the pedigree's loci, simulated as by `drop_genes`. A locus is one variant, even if
        multiallelic. Its position is its Basepairs, else 1 Mb per cM, else 0.
    store, overwrite, storage_options
        As for `ingest`.
    missing_rate
        The fraction of calls to set to missing.
    seed
        The random seed. The result does not depend on the workers.

    Returns
    -------
    The opened store. The paternal allele is first, and a male's X is haploid.

    Raises
    ------
    DaskgenError
        If `store` exists and `overwrite` is false, or a locus cannot be stored as a variant.

    Examples
    --------
    >>> import pandas as pd
    >>> trio = pd.DataFrame({"person": ["child"], "father": ["f"], "mother": ["m"]})
    >>> dg.pedigree.drop_into_store(trio, 100, "trio.vcz").call_genotype.shape
    (100, 3, 2)
    """
    check_range("missing_rate", missing_rate, 0, 1)
    check_range("seed", seed, 0, 2**63, integer=True)
    destination = Location.from_path(store, storage_options)
    check_store_output(destination, overwrite=overwrite, inputs=[pedigree, variants])
    pedigree = as_pedigree(pedigree)
    if variants is None:
        header, partitions = _partition_loci(pedigree, missing_rate, seed)
    else:
        header, partitions = _partition_snps(pedigree, variants, missing_rate, seed)
    if all(pedigree.family):
        header = replace(header, families=tuple(pedigree.family))
    header = replace(header, sexes=tuple(pedigree.sex.tolist()))
    build_store(
        store, header, partitions, split=False, overwrite=overwrite, storage_options=storage_options
    )
    return open_store(store, storage_options=storage_options)


def _partition_loci(
    pedigree: Pedigree, missing_rate: float, seed: int
) -> tuple[GenotypeHeader, RowPartitions]:
    loci = list(pedigree.loci.values())
    for locus in loci:
        if len(locus.alleles) > _MAX_STORE_ALLELES or re.search(r"[,\s]", "".join(locus.alleles)):
            raise DaskgenError(
                f"A store supports up to {_MAX_STORE_ALLELES} alleles, without commas or spaces in "
                f"their names; locus {locus.name!r} has {format_examples(locus.alleles)}. Rename "
                "or merge them."
            )
    calls = drop_genes(pedigree, missing_rate=missing_rate, seed=seed)["call_genotype"].values[0]
    calls[np.ix_([locus.x_linked for locus in loci], pedigree.sex == MALE, [1])] = -2
    sites = pd.DataFrame(
        map(_build_site_record, loci), columns=["contig", "position", "id", "ref", "alt"]
    )
    if sites["position"].max() >= 2**31:
        raise DaskgenError(
            "A locus position must be below 2**31 (2,147 Mb or cM); got "
            f"{sites['position'].max():,}. Check the map."
        )
    chromosomes = [
        contig_sites.sort_values("position")
        for _, contig_sites in sites.groupby("contig", sort=False)
    ]
    partitions: RowPartitions = [
        partial(iter, [_build_rows(contig_sites, calls[contig_sites.index].astype(np.int8))])
        for contig_sites in chromosomes
    ]
    # In a human store, some X positions would be treated as pseudoautosomal.
    attrs = {"species": "other"}
    return GenotypeHeader(
        tuple(pedigree.ids), dict.fromkeys(sites["contig"]), attrs=attrs
    ), partitions


def _build_site_record(locus: Locus) -> tuple[str, int, str, str, str]:
    map_position = np.nan_to_num(1 + locus.map_position.mean() / MORGANS_PER_BASE)
    position = round(map_position if np.isnan(locus.basepairs) else locus.basepairs)
    contig = "X" if locus.x_linked else "_".join(locus.chromosome.split())
    name = "_".join(locus.name.split())
    return contig, position, name, locus.alleles[0], ",".join(locus.alleles[1:]) or "N"


def _partition_snps(
    pedigree: Pedigree, variants: int | xr.Dataset, missing_rate: float, seed: int
) -> tuple[GenotypeHeader, RowPartitions]:
    sites = (
        _extract_sites(variants)
        if isinstance(variants, xr.Dataset)
        else _generate_uniform_sites(variants, seed)
    )
    contig, names = pd.factorize(sites["contig"])
    lengths = sites["position"].groupby(contig).max().to_numpy() * MORGANS_PER_BASE
    descents = {x: DescentGraph.from_pedigree(pedigree, x) for x in set(sites["x_linked"].tolist())}
    size = max(_BLOCK_CALLS // len(pedigree), 8)
    partitions: RowPartitions = []
    for rows in split_by_label(2 * contig + sites["x_linked"].to_numpy(), range(len(sites))):
        contig_index = contig[rows.start]
        chromosome = _ChromosomeSimulator(
            descents[sites["x_linked"].iloc[rows.start]],
            (seed, contig_index),
            lengths[contig_index],
            missing_rate,
        )
        for start in rows[:: size * _BLOCKS_PER_TASK]:
            part = sites.iloc[start : min(start + size * _BLOCKS_PER_TASK, rows.stop)]
            partitions.append(partial(chromosome.iter_rows, part, size))
    source_attrs = variants.attrs if isinstance(variants, xr.Dataset) else {}
    attrs = {key: source_attrs[key] for key in ("species", "build") if source_attrs.get(key)}
    return GenotypeHeader(tuple(pedigree.ids), dict.fromkeys(names), attrs=attrs), partitions


def _generate_uniform_sites(count: int, seed: int) -> pd.DataFrame:
    check_range("variants", count, 1, 1e8, integer=True)
    contig, position = np.divmod(
        np.arange(count) * (_N_CONTIGS * _CONTIG_BASES // count), _CONTIG_BASES
    )
    columns = {
        "contig": (contig + 1).astype(str),
        "position": position + 1,
        "id": [f"v{index + 1}" for index in range(count)],
        "frequency": np.random.default_rng(seed).uniform(0.05, 0.5, count),
    }
    return pd.DataFrame(columns).assign(ref="A", alt="C", x_linked=False)


def _extract_sites(ds: xr.Dataset) -> pd.DataFrame:
    check_genotypes(ds)
    compute_genome_positions(ds)  # raises if the variants are unsorted
    is_autosomal, is_x_linked = build_inheritance_masks(ds)
    mask = is_autosomal | is_x_linked
    if not mask.all():
        logger.info(f"Gene dropping skips {(~mask).sum():,} variants outside the autosomes and X.")
    matrix = EncodedMatrix(make_subset_source(ds, mask), Coding(), get_current_workers())
    sites = build_variant_table(ds, mask).reset_index(drop=True)
    sites["alt"] = [alts.partition(",")[0] or "N" for alts in sites["alt"].tolist()]
    return sites.assign(
        frequency=matrix.map_batches(_compute_alt_frequency, "Frequencies"),
        x_linked=is_x_linked[mask],
    )


def _compute_alt_frequency(_: Array, counts: Array) -> Array:
    return np.nan_to_num(compute_alt_frequency(counts))


@dataclass(frozen=True, repr=False)
class _ChromosomeSimulator:
    descent: DescentGraph
    seed: tuple[int, int]
    morgans: float
    missing_rate: float

    def iter_rows(self, sites: pd.DataFrame, size: int) -> Iterator[VariantRecords]:
        return (self._simulate_block(sites.iloc[rows]) for rows in iter_slices(len(sites), size))

    def _simulate_block(self, sites: pd.DataFrame) -> VariantRecords:
        count, n_individuals = len(sites), len(self.descent.depth)
        morgans = np.outer(sites["position"], [MORGANS_PER_BASE] * 2)
        meiosis_indicators = draw_meiosis_indicators(
            (*self.seed, 1), n_individuals, morgans, np.full(2, self.morgans)
        )
        rng = np.random.default_rng([*self.seed, 2, sites.index[0]])
        genes, is_founder_gene = (
            np.zeros(meiosis_indicators.shape, np.int8),
            self.descent.sources < 0,
        )
        genes[is_founder_gene] = (
            rng.random((is_founder_gene.sum(), count)) < sites["frequency"].to_numpy()
        )
        alleles = np.ascontiguousarray(
            self.descent.transmit_genes(genes, meiosis_indicators).transpose(2, 0, 1)
        )
        if self.missing_rate:
            alleles[rng.random((count, n_individuals), np.float32) < self.missing_rate] = -1
        alleles[:, self.descent.is_hemizygous, 1] = -2
        return _build_rows(sites, alleles)


def _build_rows(sites: pd.DataFrame, alleles: Array) -> VariantRecords:
    contigs, ids, names = (
        [cell.encode() for cell in column.tolist()]
        for column in (sites["contig"], sites["id"], sites["ref"] + "," + sites["alt"])
    )
    rows = VariantRecords.from_sites(contigs, sites["position"].to_numpy(), ids, names)
    return replace(rows, calls=CallPlanes.from_alleles(alleles, alleles[:, :, 1] >= 0))
