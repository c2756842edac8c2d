"""Per-variant and per-sample statistics, under sgkit's variable names."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.contigs import (
    ContigKind,
    classify_variants,
    find_autosomal_variants,
    infer_genome_build,
)
from daskgen.dataset.genotypes import make_genotype_source, make_subset_source
from daskgen.dataset.labels import (
    LABEL_BYTES,
    check_genotypes,
    get_sample_ids,
    get_variant_labels,
    make_provenance_attrs,
    make_string_variable,
    set_sample_coordinates,
)
from daskgen.dataset.ploidy import AlleleCounter, PloidyModel, compute_frequencies
from daskgen.dataset.sex import UNKNOWN, SexEvidence, get_reported_sex
from daskgen.engine.blocks import BlockSampleSelector, sum_squares
from daskgen.engine.coding import Coding, compute_alt_frequency, count_called
from daskgen.engine.counts import count_sample_genotypes
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.engine.result_columns import (
    ResultColumns,
    can_defer,
    concatenate_columns,
    concatenate_columns_lazily,
    split_cache_sized_ranges,
)
from daskgen.engine.sources import GenotypeSource, iter_batches
from daskgen.engine.tasks import broadcast_value, compute_tasks, create_task
from daskgen.errors import DaskgenError
from daskgen.kernels.packed import count_words
from daskgen.stats.exact_tests import compute_hwe_neg_log10_p
from daskgen.typing import Array

type BlockSummary = Callable[[Array], ResultColumns]


def summarize_variants(
    source: GenotypeSource,
    ploidy: PloidyModel,
    make_summary: Callable[[ContigKind], BlockSummary],
    row_bytes: int,
    lazy: bool = False,
) -> dict[str, Any]:
    """Concatenate the columns that `make_summary(kind)` computes for each block.

    `lazy` is supported only for hard calls.
    """
    matrix = EncodedMatrix(source, Coding(), get_current_workers())
    lazy = lazy and can_defer(matrix, 0)
    if not lazy:
        description = f"A table of {source.n_variants:,} variants"
        matrix.reserve_client_memory(
            source.n_variants * row_bytes, description, "take a contig at a time with --region"
        )
    variant_ranges = split_cache_sized_ranges(matrix, row_bytes) if lazy else matrix.split_ranges(4)
    segments = [segment for rows in variant_ranges for segment in ploidy.split_by_kind(rows)]
    broadcast_summaries = {
        kind: broadcast_value(make_summary(kind)) for kind in {kind for _, kind in segments}
    }
    batch_size = matrix.encoder.batch_rows
    tasks = [
        create_task(
            _summarize_range,
            source.read_range(rows),
            broadcast_summaries[kind],
            batch_rows=batch_size,
        )
        for rows, kind in segments
    ]
    if not lazy:
        return concatenate_columns(compute_tasks(tasks, "Counting", matrix.limit_workers(0)))
    template = make_summary(ContigKind.AUTOSOME)(
        np.zeros((1, count_words(source.n_samples)), np.int64)
    )
    return concatenate_columns_lazily(tasks, [rows for rows, _ in segments], template)


def _summarize_range(
    blocks: Iterable[Array], summary: BlockSummary, batch_rows: int
) -> ResultColumns:
    return concatenate_columns([summary(block) for block in iter_batches(blocks, batch_rows)])


def compute_imputation_r2(
    block: Array, genotype_counts: Array, allele_counter: AlleleCounter
) -> Array:
    """Return MaCH's r2: dosage variance over that of true genotypes with the same mean."""
    p, n_calls = compute_alt_frequency(genotype_counts), count_called(genotype_counts)
    centered = np.nan_to_num(np.column_stack([-2 * p, 1 - 2 * p, 2 - 2 * p, 0 * p]))
    sum_of_squares = sum_squares(
        BlockSampleSelector(allele_counter.counter.samples)(block), genotype_counts, centered
    )
    # doubled haploid calls have twice the variance
    haploid_fraction = allele_counter.haploid_counter.size / max(allele_counter.counter.size, 1)
    expected_variance = 2 * p * (1 - p) * n_calls * (1 + haploid_fraction)
    return sum_of_squares / np.where(expected_variance > 1e-9, expected_variance, np.nan)


def compute_call_rate(genotype_counts: Array, allele_counter: AlleleCounter) -> Array:
    return (allele_counter.counter.size - genotype_counts[:, 3]) / (
        allele_counter.counter.size or np.nan
    )


def variant_stats(
    ds: xr.Dataset, *, sex: pd.Series | None = None, lazy: bool = False
) -> xr.Dataset:
    """Compute each variant's genotype counts, allele frequencies and exact Hardy-Weinberg test.

    Parameters
    ----------
    ds
        Genotypes.
    sex
        1/2, M/F or male/female, indexed by sample ID. The default is `sample_sex` in `ds`; where
        both are unknown, sex is inferred from the genotypes. Males have one allele on X and Y.
    lazy
        As for `gwas`: for a result that is read once.

    Returns
    -------
    A Dataset with the variants' labels and:

    - `variant_n_called`, `variant_call_rate`, `variant_n_hom_ref`, `variant_n_het`,
      `variant_n_hom_alt`, `variant_n_non_ref`: a haploid call is homozygous; on Y, of males;
    - `variant_allele_count`, `variant_allele_frequency` (variants, ref_alt) and
      `variant_allele_total`;
    - `variant_hwe_p_value` and `variant_hwe_neg_log10_p`: on X, of females; NaN on Y and MT;
    - `variant_imputation_r2`, if there are dosages.

    Raises
    ------
    DaskgenError
        If `sex` is invalid, or the result exceeds the memory budget.

    References
    ----------
    Wigginton, Cutler and Abecasis (2005), Am J Hum Genet 76:887.

    Examples
    --------
    >>> dg.variant_stats(ds)["variant_allele_frequency"].shape
    (1000, 2)
    """
    source, ploidy = make_genotype_source(ds), PloidyModel.from_dataset(ds, sex)

    def bind_counter(compute: Callable[..., ResultColumns], kind: ContigKind) -> BlockSummary:
        return partial(compute, allele_counter=AlleleCounter(kind, ploidy.sex))

    columns = summarize_variants(
        source,
        ploidy,
        partial(bind_counter, _compute_call_statistics),
        110 + LABEL_BYTES * (not lazy),
        lazy,
    )
    if "call_DS" in ds:
        columns |= summarize_variants(
            make_genotype_source(ds, "DS"),
            ploidy,
            partial(bind_counter, _compute_dosage_statistics),
            16,
        )
    dims = ("variants", "ref_alt")
    variables = {
        f"variant_{name}": xr.Variable(dims[: values.ndim], values)
        for name, values in columns.items()
    }
    return xr.Dataset(
        variables | get_variant_labels(ds, lazy=lazy), attrs=make_provenance_attrs("variant_stats")
    )


def _build_genotype_columns(genotype_counts: Array) -> ResultColumns:
    ref, het, alt = np.ascontiguousarray(genotype_counts[:, :3].T, np.int32)
    names = ("n_called", "n_hom_ref", "n_het", "n_hom_alt", "n_non_ref")
    return dict(zip(names, (ref + het + alt, ref, het, alt, het + alt), strict=True))


def _compute_call_statistics(block: Array, allele_counter: AlleleCounter) -> ResultColumns:
    genotype_counts = allele_counter.counter(block)
    alleles = allele_counter.count_alleles(block, genotype_counts)
    neg_log10_p = compute_hwe_neg_log10_p(allele_counter.count_diploid(block, genotype_counts))
    return _build_genotype_columns(genotype_counts) | {
        "call_rate": compute_call_rate(genotype_counts, allele_counter),
        "allele_count": alleles,
        "allele_total": np.rint(alleles[:, 0] + alleles[:, 1]).astype(np.int32),
        "allele_frequency": compute_frequencies(alleles),
        "hwe_p_value": 10.0**-neg_log10_p,
        "hwe_neg_log10_p": neg_log10_p,
    }


def _compute_dosage_statistics(block: Array, allele_counter: AlleleCounter) -> ResultColumns:
    return {
        "imputation_r2": compute_imputation_r2(block, allele_counter.counter(block), allele_counter)
    }


def sample_stats(ds: xr.Dataset) -> xr.Dataset:
    """Compute each sample's genotype counts, call rate and inbreeding from autosomal hard calls.

    Returns
    -------
    A Dataset of `sample_n_called`, `sample_call_rate`, `sample_n_hom_ref`, `sample_n_het`,
    `sample_n_hom_alt`, `sample_n_non_ref`, `sample_heterozygosity` (a fraction of its calls) and
    `sample_inbreeding`: 1 - observed / expected heterozygotes, at the whole cohort's frequencies.

    Raises
    ------
    DaskgenError
        If `ds` has no autosomal variant.

    Examples
    --------
    >>> dg.sample_stats(ds)["sample_call_rate"].shape
    (200,)
    """
    check_genotypes(ds)
    counts = count_sample_genotypes(
        make_subset_source(ds, find_autosomal_variants(ds, "Counting by sample"))
    )
    columns = _build_genotype_columns(counts.codes)
    n_calls = np.where(columns["n_called"] > 0, columns["n_called"], np.nan)
    columns |= {"call_rate": counts.call_rate, "heterozygosity": columns["n_het"] / n_calls}
    return _build_sample_dataset(ds, columns | {"inbreeding": counts.inbreeding}, "sample_stats")


def sex_check(ds: xr.Dataset, *, sex: pd.Series | None = None) -> xr.Dataset:
    """Infer each sample's sex from X and Y, outside the pseudo-autosomal regions.

    Parameters
    ----------
    ds, sex
        As for `variant_stats`.

    Returns
    -------
    A Dataset of `sample_inferred_sex` and `sample_reported_sex` (1 male, 2 female, 0 unknown),
    `sample_sex_mismatch` (both are known, and differ), `sample_x_inbreeding`, `sample_x_haploid`
    (its X is written with one allele) and `sample_y_call_rate`.

    Raises
    ------
    DaskgenError
        If `ds` has no variant on X outside the pseudo-autosomal regions.

    Examples
    --------
    >>> on_x = ds.assign(contig_id=("contigs", np.array(["1", "X"], object)))
    >>> dg.sex_check(on_x)["sample_inferred_sex"].shape
    (200,)
    """
    check_genotypes(ds)
    kinds, reported_codes = classify_variants(ds), get_reported_sex(ds, sex)
    if kinds is None or not (kinds == ContigKind.X).any():
        raise DaskgenError(
            "A sex check needs variants on X outside the pseudo-autosomal regions; ds has none. "
            "Check the contig names and the genome build (--build)."
        )
    evidence = SexEvidence.from_dataset(ds, kinds)
    columns = {
        "inferred_sex": evidence.sex,
        "reported_sex": reported_codes,
        "sex_mismatch": find_sex_mismatches(evidence.sex, reported_codes),
        "x_inbreeding": evidence.x_inbreeding,
        "x_haploid": evidence.haploid,
        "y_call_rate": evidence.y_call_rate,
    }
    return _build_sample_dataset(
        ds, columns, "sex_check", build=infer_genome_build(ds) or "unknown"
    )


def find_sex_mismatches(inferred: Array, reported: Array) -> Array:
    return (inferred != reported) & (inferred != UNKNOWN) & (reported != UNKNOWN)


def _build_sample_dataset(
    ds: xr.Dataset, columns: ResultColumns, analysis: str, **attrs: str
) -> xr.Dataset:
    variables = {
        f"sample_{name}": xr.Variable("samples", values) for name, values in columns.items()
    }
    variables["sample_id"] = make_string_variable("samples", get_sample_ids(ds))
    return set_sample_coordinates(
        xr.Dataset(variables, attrs=make_provenance_attrs(analysis, **attrs))
    )
