"""Ancestry-informative markers: variants whose frequencies differ most between populations."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import xlogy

from daskgen.dataset.contigs import ContigKind
from daskgen.dataset.genotypes import make_genotype_source
from daskgen.dataset.labels import (
    LABEL_BYTES,
    compute_genome_positions,
    get_sample_ids,
    get_variant_labels,
    make_provenance_attrs,
    make_string_variable,
)
from daskgen.dataset.ld_regions import plan_ld_regions
from daskgen.dataset.ploidy import AlleleCounter, PloidyModel
from daskgen.dataset.samples import make_sample_index
from daskgen.dataset.select import build_variant_table
from daskgen.dataset.sumstats import to_ssf_sites
from daskgen.engine.coding import Coding
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.engine.sources import iter_batches
from daskgen.engine.tasks import broadcast_value, compute_tasks, create_task
from daskgen.errors import DaskgenError, check_range, format_examples
from daskgen.kernels import ld
from daskgen.log import logger
from daskgen.popgen.ancestry import UNASSIGNED, align_labels
from daskgen.stats import marker_panels
from daskgen.stats.pvalues import compute_chi2_neg_log10_p
from daskgen.typing import Array

_MAX_POPULATIONS = 100
_CACHED_BYTES = 1 << 19  # genotype batch size; all populations are counted while it is in cache


def ancestry_markers(
    ds: xr.Dataset,
    labels: pd.Series | pd.DataFrame,
    n_markers: int = 100,
    *,
    balance: bool = True,
    r2: float | None = None,
    window_kb: float = 500,
    min_maf: float = 0.01,
    sex: pd.Series | None = None,
) -> xr.Dataset:
    """Rank variants by their frequency differences between populations, and select a panel.

    Parameters
    ----------
    ds
        Genotypes. Hard calls are used.
    labels
        Populations, indexed by sample ID. Samples without one, or "unassigned", are not counted.
    n_markers
        The number of markers to select.
    balance
        Select markers that distinguish every pair of populations. Otherwise select the top ranks,
        which mostly distinguish the most divergent population.
    r2, window_kb
        LD pruning: skip a variant whose squared correlation with a retained, higher-ranked variant
        within the window exceeds `r2`.
    min_maf
        Variants with a lower minor allele frequency, over all populations, are not tested.
    sex
        As for `gwas`. On X and Y a male counts one allele.

    Returns
    -------
    A Dataset with the variants' labels, `population_id`, `population_size`, and

    - `variant_is_marker`: the selected markers, as a mask for `select`;
    - `variant_lrt`, `variant_neg_log10_p`: the likelihood-ratio statistic and its chi-square
      p-value, with one degree of freedom fewer than the populations with a call. NaN if not tested;
    - `variant_rank`: by the statistic, from 1; 0 if not tested;
    - `variant_frequency` (variants, populations): of ALT.

    Raises
    ------
    DaskgenError
        If `labels` has fewer than 2 or more than 100 populations, or no variant can be tested.

    Examples
    --------
    >>> markers = dg.ancestry_markers(ds, pheno["population"], n_markers=20)
    >>> int(markers["variant_is_marker"].sum())
    20
    """
    check_range("n_markers", n_markers, 1, 1e9, integer=True)
    check_range("r2", 0 if r2 is None else r2, 0, 1)
    check_range("window_kb", window_kb, 0, 3e6)
    matrix = EncodedMatrix(make_genotype_source(ds), Coding(min_maf=min_maf), get_current_workers())
    names, codes = _encode_populations(get_sample_ids(ds), labels)
    positions = None if r2 is None else compute_genome_positions(ds)
    description = f"A result for {matrix.shape[1]:,} variants in {len(names)} populations"
    result_bytes = matrix.shape[1] * (LABEL_BYTES + 48 * len(names) + 64)
    matrix.reserve_client_memory(
        result_bytes, description, "take a chromosome at a time (--region)"
    )

    ploidy = PloidyModel.from_dataset(ds, sex)
    broadcast_samples = broadcast_value((codes, ploidy.sex))
    tasks = [
        create_task(
            _test_variants,
            matrix.source.read_range(segment),
            broadcast_samples,
            kind=kind,
            min_maf=min_maf,
        )
        for rows in matrix.split_ranges(4)
        for segment, kind in ploidy.split_by_kind(rows)
    ]
    table = np.concatenate(compute_tasks(tasks, "Markers", matrix.limit_workers(0)))
    statistic = table[:, 0]
    order = np.argsort(-statistic.round(8), kind="stable")[: np.isfinite(statistic).sum()]
    if len(order) == 0:
        raise DaskgenError(
            f"No variant has calls in two populations and a minor allele frequency of {min_maf:g} "
            "or more. Lower min_maf (--min-maf), or select more variants."
        )
    rank, is_marker = np.zeros(len(table), np.int64), np.zeros(len(table), bool)
    rank[order] = np.arange(len(order)) + 1
    sizes, n_candidates = np.bincount(codes[codes >= 0]), n_markers
    if balance:
        order = order[
            marker_panels.rank_by_best_pair(
                marker_panels.compute_angles(table[order, 2:], sizes), n_markers
            )
        ]
        n_candidates = marker_panels.compute_pool_size(len(names), n_markers)
    if r2 is not None and positions is not None:
        order = _prune_ranked_variants(
            ds, order, positions, n_candidates, float(r2), round(window_kb * 1000)
        )
    if balance:
        candidate_angles = marker_panels.compute_angles(table[order[:n_candidates], 2:], sizes)
        order = order[marker_panels.select_balanced_panel(candidate_angles, n_markers)]
    is_marker[order[:n_markers]] = True
    logger.info(
        f"Chose {is_marker.sum():,} markers of {len(names)} populations, on {matrix.workers}."
    )
    if len(order) < n_markers:
        logger.warning(f"n_markers is {n_markers:,}, but only {len(order):,} variants qualify.")

    variables = {
        "variant_is_marker": ("variants", is_marker),
        "variant_rank": ("variants", rank),
        "variant_lrt": ("variants", statistic),
        "variant_neg_log10_p": ("variants", table[:, 1]),
        "variant_frequency": (("variants", "populations"), table[:, 2:]),
        "population_id": make_string_variable("populations", names),
        "population_size": ("populations", sizes),
    }
    pruning = {} if r2 is None else {"r2": r2, "window_kb": window_kb}
    attrs = make_provenance_attrs(
        "ancestry_markers", n_markers=n_markers, balance=int(balance), min_maf=min_maf, **pruning
    )
    return xr.Dataset(variables | get_variant_labels(ds, lazy=False), attrs=attrs)


def build_marker_table(result: xr.Dataset) -> pd.DataFrame:
    """Return one row per selected marker, ordered by rank."""
    is_marker = result["variant_is_marker"].values
    table = to_ssf_sites(build_variant_table(result, is_marker))
    for name in ("rank", "lrt", "neg_log10_p"):
        table[name] = result[f"variant_{name}"].values[is_marker]
    columns = [f"frequency_{name}" for name in result["population_id"].values]
    frequencies = pd.DataFrame(result["variant_frequency"].values[is_marker], table.index, columns)
    return table.join(frequencies).sort_values("rank")


def _encode_populations(ids: Array, labels: object) -> tuple[Array, Array]:
    """Return the population names, and each sample's index into them (-1 if unlabeled)."""
    column = align_labels(make_sample_index(ids, "genotypes"), labels)
    label_strings = column.astype(object).convert_dtypes().astype(str)
    codes, names = pd.factorize(
        label_strings.where(column.notna() & (label_strings != UNASSIGNED)), sort=True
    )
    if not 2 <= len(names) <= min(_MAX_POPULATIONS, np.count_nonzero(codes >= 0) / 2):
        raise DaskgenError(
            f"labels must have from 2 to {_MAX_POPULATIONS} populations, with at least 2 genotyped "
            f"samples on average; got {len(names):,} ({format_examples(names)}). Pass a column of "
            "populations."
        )
    return names.to_numpy(object), codes.astype(np.int16)


def _test_variants(
    blocks: Iterable[Array], samples: tuple[Array, Array], kind: ContigKind, min_maf: float
) -> Array:
    """Return, per variant, the LRT statistic, its -log10 p and each population's ALT frequency."""
    codes, sex = samples
    groups = [AlleleCounter(kind, sex, codes == code) for code in range(codes.max() + 1)]
    batch_results = []
    for packed in iter_batches(blocks, max(4 * _CACHED_BYTES // len(codes), 128)):
        alleles = np.stack(
            [group.count_alleles(packed, group.counter(packed)) for group in groups], 2
        )
        batch_results.append(_compute_lrt(alleles[:, 0], alleles[:, 1], min_maf))
    return np.concatenate(batch_results)


def _compute_lrt(ref: Array, alt: Array, min_maf: float) -> Array:
    def compute_log_likelihood(ref: Array, alt: Array) -> Array:
        return xlogy(ref, ref) + xlogy(alt, alt) - xlogy(ref + alt, ref + alt)

    all_ref, all_alt, allele_totals = ref.sum(axis=1), alt.sum(axis=1), ref + alt
    minor, df = np.minimum(all_ref, all_alt), np.count_nonzero(allele_totals, axis=1) - 1
    is_tested = (df > 0) & (minor > 0) & (minor >= min_maf * (all_ref + all_alt) - 1e-9)
    ratio = 2 * (
        compute_log_likelihood(ref, alt).sum(axis=1) - compute_log_likelihood(all_ref, all_alt)
    )
    statistic, neg_log10_p = np.where(is_tested, ratio.clip(0), np.nan), np.full(len(ref), np.nan)
    for count in np.unique(df[is_tested]):
        rows = is_tested & (df == count)
        neg_log10_p[rows] = compute_chi2_neg_log10_p(statistic[rows], int(count))
    return np.column_stack(
        [statistic, neg_log10_p, alt / np.where(allele_totals > 0, allele_totals, np.nan)]
    )


def _prune_ranked_variants(
    ds: xr.Dataset, order: Array, positions: Array, min_count: int, r2: float, window: int
) -> Array:
    """Return the rows of `order` that LD pruning retains, stopping once there are `min_count`."""
    n_read = 4 * min_count
    while True:
        top_rows = order[:n_read]
        ranks = np.argsort(top_rows)
        sorted_positions = positions[top_rows[ranks]]
        source, variant_ranges, workers = plan_ld_regions(
            ds, top_rows, sorted_positions, window, "Pruning the largest region of markers"
        )
        options = {"n_samples": source.n_samples, "r2": r2, "window": window}
        tasks = [
            create_task(
                _prune_by_rank,
                source.read_range(rows),
                positions=sorted_positions[rows],
                rank=ranks[rows],
                **options,
            )
            for rows in variant_ranges
        ]
        retained_rows = top_rows[
            np.sort(ranks[np.concatenate(compute_tasks(tasks, None, workers))])
        ]
        if len(retained_rows) >= min_count or n_read >= len(order):
            return retained_rows
        n_read *= 4


def _prune_by_rank(
    blocks: Iterable[Array], positions: Array, rank: Array, n_samples: int, r2: float, window: int
) -> Array:
    planes = np.concatenate([ld.build_bit_planes(packed, n_samples) for packed in blocks])
    is_retained = np.zeros(len(positions), bool)
    for variant in np.argsort(rank):
        start, stop = np.searchsorted(positions, positions[variant] + [-window, window + 1])
        neighbors = start + np.flatnonzero(is_retained[start:stop])
        correlations = np.empty(len(neighbors))
        ld.compute_r2_values(planes, int(variant), neighbors, correlations)
        is_retained[variant] = not (correlations > r2).any()
    return is_retained
