"""LD clumping: group associated variants into loci around lead variants."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.alleles import match_variants
from daskgen.dataset.labels import (
    check_genotypes,
    compute_genome_positions,
    load_array,
    make_provenance_attrs,
    to_string_array,
)
from daskgen.dataset.ld_regions import plan_ld_regions
from daskgen.dataset.select import build_variant_table
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.errors import DaskgenError, check_range, format_examples
from daskgen.kernels import ld
from daskgen.log import logger
from daskgen.typing import Array


def clump(
    ds: xr.Dataset,
    hits: xr.Dataset,
    *,
    trait: str | None = None,
    p1: float = 1e-4,
    p2: float = 0.01,
    r2: float = 0.5,
    window_kb: float = 250,
) -> xr.Dataset:
    """Group associated variants into loci by LD clumping, as `plink2 --clump-unphased` does.

    In ascending order of p-value, each unassigned variant becomes the lead of a new clump, which
    absorbs the unassigned variants that are near it and in LD with it.

    Parameters
    ----------
    ds
        Genotypes in which to measure LD. They are matched to `hits` by position and alleles.
    hits
        A result of `gwas`.
    trait
        The trait to clump. Required if `hits` has several.
    p1, p2
        The maximum p-value of a lead variant, and of the other members of a clump.
    r2
        The minimum squared correlation of a member's hard calls with the lead's.
    window_kb
        Members lie less than this many kilobases from the lead.

    Returns
    -------
    A Dataset with the labels and statistics of the clumped `variants`, in the order of `hits`:
    `variant_clump` numbers the clumps from 0 for the most significant, `variant_is_lead` marks each
    lead variant, and `variant_r2` is the squared correlation with the lead.

    Raises
    ------
    DaskgenError
        If a threshold is out of range, `trait` is not in `hits`, or no hit matches `ds`.

    Examples
    --------
    >>> loci = dg.clump(ds, hits, p1=1e-3)
    >>> leads = loci.isel(variants=loci["variant_is_lead"].values)
    >>> bool((leads["variant_neg_log10_p"] >= 3).all())
    True
    """
    for name, value in {"p1": p1, "p2": p2, "r2": r2}.items():
        check_range(name, value, 1e-300, 1)
    check_range("window_kb", window_kb, 0, 3e6)
    check_genotypes(ds)
    hits = _select_trait(hits, trait)
    neg_log10_p = load_array(hits["variant_neg_log10_p"].data)[:, 0]
    candidates = _match_hits(ds, hits, neg_log10_p >= -np.log10(max(p1, p2)))
    candidates["neg_log10_p"] = neg_log10_p[candidates.index]
    candidates["position"] = compute_genome_positions(ds)[candidates["row"]]
    window = round(window_kb * 1000) - 1
    candidates = _select_near_leads(candidates.sort_values("row"), -np.log10(p1), window)

    candidates["lead"], candidates["r2"] = _compute_clumps(
        ds, candidates, -np.log10(p1), r2, window
    )
    candidates = candidates[candidates["lead"] >= 0].sort_index()
    is_lead = candidates["lead"] == candidates["row"]
    leads = candidates[is_lead].sort_values(["neg_log10_p", "row"], ascending=[False, True])["row"]
    logger.info(
        f"Found {len(leads):,} clumps with a lead p-value below {p1:g}, containing "
        f"{len(candidates):,} variants."
    )
    result = hits.isel(variants=candidates.index.to_numpy()).compute()
    result.attrs = hits.attrs | make_provenance_attrs(
        "clump", p1=p1, p2=p2, r2=r2, window_kb=window_kb
    )
    return result.assign(
        variant_clump=("variants", pd.Index(leads).get_indexer(pd.Index(candidates["lead"]))),
        variant_is_lead=("variants", is_lead.to_numpy()),
        variant_r2=("variants", candidates["r2"].to_numpy()),
    )


def _select_trait(hits: xr.Dataset, trait: str | None) -> xr.Dataset:
    if not isinstance(hits, xr.Dataset) or "variant_neg_log10_p" not in hits:
        raise DaskgenError("hits must be a result of gwas, with the variable variant_neg_log10_p.")
    names = to_string_array(hits["traits"].values).tolist()
    if trait not in names and (trait is not None or len(names) > 1):
        raise DaskgenError(f"Choose a trait among {format_examples(names, 10)}; got {trait!r}.")
    return hits.isel(traits=[0 if trait is None else names.index(trait)])


def _match_hits(ds: xr.Dataset, hits: xr.Dataset, hit_mask: Array) -> pd.DataFrame:
    """Return the row in `ds` of each hit in `hit_mask`, omitting hits that `ds` lacks."""
    table = build_variant_table(hits, hit_mask)
    table["row"] = match_variants(table, ds, across_strands=False).row
    if len(unmatched := table[table["row"] < 0]):
        position_examples = format_examples(
            unmatched["contig"] + ":" + unmatched["position"].astype(str)
        )
        message = (
            f"{len(unmatched):,} of {len(table):,} hits are not in the genotypes "
            f"({position_examples})."
        )
        if len(unmatched) == len(table):
            raise DaskgenError(f"{message} Check that ds and hits use the same build.")
        logger.warning(f"{message} They are not assigned to any clump.")
    return table.loc[table["row"] >= 0, ["row"]].drop_duplicates()


def _select_near_leads(
    candidates: pd.DataFrame, lead_threshold: float, window: int
) -> pd.DataFrame:
    positions = candidates["position"].to_numpy()
    leads = positions[candidates["neg_log10_p"] >= lead_threshold]
    window_start, window_stop = (
        np.searchsorted(leads, positions - window),
        np.searchsorted(leads, positions + window, "right"),
    )
    return candidates[
        (window_stop > window_start) | (candidates["neg_log10_p"] >= lead_threshold)
    ].copy()


def _compute_clumps(
    ds: xr.Dataset, candidates: pd.DataFrame, lead_threshold: float, r2: float, window: int
) -> tuple[Array, Array]:
    """Return each candidate's lead variant row (-1 if unclumped) and its r2 with that lead."""
    if candidates.empty:
        return np.empty(0, np.int64), np.empty(0)
    rows, positions = candidates["row"].to_numpy(), candidates["position"].to_numpy()
    source, variant_ranges, workers = plan_ld_regions(
        ds, rows, positions, window, "Clumping the largest region of hits"
    )
    options = {
        "n_samples": source.n_samples,
        "lead_threshold": lead_threshold,
        "r2": r2,
        "window": window,
    }
    tasks = [
        create_task(
            _clump_region,
            source.read_range(region),
            candidates=candidates.iloc[region.start : region.stop],
            **options,
        )
        for region in variant_ranges
    ]
    leads, correlations = zip(*compute_tasks(tasks, "Clumping", workers), strict=True)
    return np.concatenate(leads), np.concatenate(correlations)


def _clump_region(
    blocks: Iterable[Array],
    candidates: pd.DataFrame,
    n_samples: int,
    lead_threshold: float,
    r2: float,
    window: int,
) -> tuple[Array, Array]:
    planes = np.concatenate([ld.build_bit_planes(packed, n_samples) for packed in blocks])
    row, positions, neg_log10_p = (
        candidates[name].to_numpy() for name in ("row", "position", "neg_log10_p")
    )
    lead, correlation = np.full(len(candidates), -1), np.ones(len(candidates))
    for variant in np.argsort(-neg_log10_p, kind="stable")[
        : np.count_nonzero(neg_log10_p >= lead_threshold)
    ]:
        if lead[variant] < 0:
            lead[variant], correlation[variant] = row[variant], 1
            start, stop = np.searchsorted(positions, positions[variant] + [-window, window + 1])
            unassigned = start + np.flatnonzero(lead[start:stop] < 0)
            values = np.empty(len(unassigned))
            ld.compute_r2_values(planes, int(variant), unassigned, values)
            lead[unassigned[values >= r2]], correlation[unassigned] = row[variant], values
    return lead, correlation
