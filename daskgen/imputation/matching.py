"""Matching of target variants to a reference panel, including strand resolution."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.batching import ceil_div
from daskgen.dataset.alleles import VariantMatches, match_variants
from daskgen.dataset.contigs import get_normalized_contigs
from daskgen.dataset.genotypes import make_genotype_source
from daskgen.dataset.labels import CONTIG_SHIFT, get_contig_ids
from daskgen.dataset.select import build_variant_table, select
from daskgen.engine.resources import Workers
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.errors import DaskgenError, format_examples
from daskgen.imputation.sites import (
    WINDOW_TYPED_VARIANTS,
    ImputationSites,
    iter_windows,
    read_sites,
)
from daskgen.imputation.tasks import (
    ImputationTile,
    ReferencePanel,
    WindowModel,
    build_window_read_task,
)
from daskgen.kernels.packed import MISSING
from daskgen.log import logger
from daskgen.typing import Array

_STRAND_CHECK_SAMPLES = 256  # evenly spaced in the target
_MIN_STRAND_SLOPE, _MIN_STRAND_SCORE = 0.3, 4
_BUILD_HINT = "Lift one over to the other's build."


def check_strand_agreement(
    ds: xr.Dataset,
    reference: ReferencePanel,
    matched_sites: ImputationSites,
    is_ambiguous: Array,
    workers: Workers,
) -> Array:
    """Return whether each A/T or C/G variant agrees with its prediction from frequency and LD."""
    step = ceil_div(ds.sizes["samples"], _STRAND_CHECK_SAMPLES)
    source = make_genotype_source(select(ds, samples=slice(None, None, step)))
    ambiguous_rows, tasks = matched_sites.target_row[is_ambiguous], []
    for window in iter_windows(matched_sites, WINDOW_TYPED_VARIANTS):
        full_tile = ImputationTile(
            window, range(source.n_samples), source.n_samples, "regression", 0
        )
        calls, masked_tile = (
            build_window_read_task(source, window),
            replace(full_tile, window=window.mask_variants(ambiguous_rows)),
        )
        model = reference.build_model_task(masked_tile, calls, calibrate=False)
        tasks.append(
            create_task(
                _test_window_strands, calls, model, full_tile=full_tile, masked_tile=masked_tile
            )
        )
    return np.concatenate(compute_tasks(tasks, "Checking strands", workers))


def _test_window_strands(
    blocks: Iterable[Array],
    model: WindowModel,
    full_tile: ImputationTile,
    masked_tile: ImputationTile,
) -> Array:
    """Regress (predicted dosage - 1) on (call - 1), which a strand flip would negate.

    The slope is near 1 or -1 if the variant is rare or well tagged, and otherwise near 0.
    """
    (codes, external_totals), is_unambiguous = (
        full_tile.read_calls(blocks),
        masked_tile.window.sites.is_typed,
    )
    core = full_tile.window.core
    predicted = (
        masked_tile.impute(codes[is_unambiguous], external_totals[is_unambiguous], model)[
            ~is_unambiguous[core]
        ]
        / 100
        - 1
    )
    calls = np.where(codes == MISSING, 0, codes - 1.0)[core][~is_unambiguous[core]]
    threshold = np.maximum(_MIN_STRAND_SLOPE * np.sum(calls**2, axis=1), _MIN_STRAND_SCORE)
    return np.sum(calls * predicted, axis=1) >= threshold


def merge_sites(
    ds: xr.Dataset, reference: ReferencePanel, strand: str, workers: Workers
) -> tuple[ImputationSites, list[str], dict[str, int]]:
    """Return the union of panel and target variants, their contig names, and match counts."""
    panel = reference.ds
    builds = [source.attrs.get("build") for source in (ds, panel)]
    if None not in builds and builds[0] != builds[1]:
        raise DaskgenError(
            f"The target's genome build is {builds[0]} and the panel's is {builds[1]}. "
            f"{_BUILD_HINT}"
        )
    target, panel_sites = read_sites(ds, "The target"), read_sites(panel, "The panel")
    names, normalized_names = get_contig_ids(panel).tolist(), get_normalized_contigs(panel)
    codes = {
        normalized_names[code]: code
        for code in [*range(len(names)), *np.unique(panel_sites.contig).tolist()]
    }
    target_contigs = get_normalized_contigs(ds)
    for name, key in zip(get_contig_ids(ds), target_contigs, strict=True):
        if codes.setdefault(key, len(names)) == len(names):
            names.append(name)
    recoded = np.array([codes[key] for key in target_contigs], np.int32)
    target = replace(target, contig=recoded[target.contig])
    # Contigs keep the order of the panel's variants; target-only contigs come last.
    order = pd.unique(np.r_[panel_sites.contig, target.contig])
    rank = np.zeros(len(names), np.int64)
    rank[order] = np.arange(len(order))
    target_keys, panel_keys = (
        (rank[s.contig] << CONTIG_SHIFT) + s.position for s in (target, panel_sites)
    )

    query = build_variant_table(ds, np.ones(len(target), bool))
    matches = match_variants(query, panel, across_strands=strand != "same")
    _check_overlap(matches, target_keys, panel_keys, [names[code] for code in order])
    if strand == "auto" and matches.ambiguous.any():
        rows = np.flatnonzero(matches.ambiguous)
        unflipped_matches = match_variants(query.iloc[rows], panel, across_strands=False)
        matches.row[rows], matches.swapped[rows] = unflipped_matches.row, unflipped_matches.swapped
        matched_sites = _link_target_rows(panel_sites, matches)
        matched_sites = matched_sites[matched_sites.is_typed]
        is_ambiguous = matches.ambiguous[matched_sites.target_row]
        is_same_strand = check_strand_agreement(ds, reference, matched_sites, is_ambiguous, workers)
        matches.ambiguous[matched_sites.target_row[is_ambiguous][is_same_strand]] = False
        matches.row[matches.ambiguous], matches.swapped[matches.ambiguous] = -1, False
    if not (matches.row >= 0).any():
        raise DaskgenError(
            "All variants shared with the panel are strand-ambiguous (A/T or C/G). If both are on "
            "the same strand, pass strand='same' (--strand same)."
        )
    matched_sites = _link_target_rows(panel_sites, matches)
    matched = matched_sites.target_row[matched_sites.is_typed]
    is_target_only = ~matches.ambiguous
    is_target_only[matched] = False
    target_only = np.flatnonzero(is_target_only)
    target_only = target_only[np.argsort(target_keys[target_only], kind="stable")]
    insert_indices = np.searchsorted(panel_keys, target_keys[target_only], side="right")
    columns = zip(vars(matched_sites).values(), vars(target[target_only]).values(), strict=True)
    logger.info(f"{matches}; {len(target_only):,} are typed only in the target.")
    counts = {
        "n_matched": len(matched),
        "n_swapped": int(matches.swapped[matched].sum()),
        "n_flipped": int(matches.flipped[matched].sum()),
        "n_ambiguous": int(matches.ambiguous.sum()),
        "n_target_only": len(target_only),
    }
    return ImputationSites(*(np.insert(a, insert_indices, b) for a, b in columns)), names, counts


def _link_target_rows(panel_sites: ImputationSites, matches: VariantMatches) -> ImputationSites:
    """Return `panel_sites` with the row of the first matching target variant for each."""
    matched = np.flatnonzero(matches.row >= 0)
    rows, first = np.unique(matches.row[matched], return_index=True)
    target_rows, swapped = np.full(len(panel_sites), -1, np.int32), np.zeros(len(panel_sites), bool)
    target_rows[rows], swapped[rows] = matched[first], matches.swapped[matched[first]]
    return ImputationSites(
        panel_sites.contig, panel_sites.position, panel_sites.target_row, target_rows, swapped
    )


def _check_overlap(
    matches: VariantMatches, target_keys: Array, panel_keys: Array, contigs: list[str]
) -> None:
    """Raise if no variants match, or so few that the genome builds probably differ."""
    target_keys, n_matched = np.sort(target_keys), np.sum((matches.row >= 0) | matches.ambiguous)
    n_coincident = np.sum(
        panel_keys[np.searchsorted(panel_keys, target_keys).clip(max=len(panel_keys) - 1)]
        == target_keys
    )
    n_possible = min(
        _count_within_span(target_keys, panel_keys), _count_within_span(panel_keys, target_keys)
    )
    if n_matched < 0.1 * n_possible or n_matched < 0.5 * n_coincident:
        raise DaskgenError(
            f"The panel appears to use another genome build: {n_matched:,} variants match, out of "
            f"{n_possible:,} in the overlapping range and {n_coincident:,} at equal positions. "
            f"{_BUILD_HINT}"
        )
    if n_matched == 0:
        span = 1 << CONTIG_SHIFT
        ranges = [
            format_examples(
                f"{contigs[part[0] >> CONTIG_SHIFT]}:{part[0] % span}-{part[-1] % span}"
                for part in np.split(keys, np.flatnonzero(np.diff(keys >> CONTIG_SHIFT)) + 1)
            )
            for keys in (target_keys, panel_keys)
        ]
        raise DaskgenError(
            f"The target and the panel have no shared variants: they cover {ranges[0]} and "
            f"{ranges[1]}. Pass a reference with the same region, genome build and contig names."
        )


def _count_within_span(keys: Array, reference_keys: Array) -> int:
    """Count the `keys` between the first and last of `reference_keys` on the same contig."""
    next_indices = np.searchsorted(reference_keys, keys)
    is_inside = (next_indices > 0) & (next_indices < len(reference_keys))
    next_indices = next_indices[is_inside]
    contigs = reference_keys[[next_indices - 1, next_indices]] >> CONTIG_SHIFT
    return int(np.sum(contigs[0] == contigs[1]))
