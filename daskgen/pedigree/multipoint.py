"""Multipoint location scores of a trait along a marker map."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr
from dask.delayed import Delayed

from daskgen.batching import ceil_div, iter_slices
from daskgen.dataset.labels import make_provenance_attrs, make_string_variable
from daskgen.engine.tasks import broadcast_value, compute_tasks, create_task
from daskgen.errors import DaskgenError, check_range
from daskgen.pedigree.evidence import Disease, FamilyGroups, LocusEvidence, compute_log_likelihoods
from daskgen.pedigree.loci import MORGANS_PER_BASE, apply_haldane_map
from daskgen.pedigree.lod_scores import group_trait_families
from daskgen.pedigree.markers import MarkerScanResult, MarkerSet, MarkerSource
from daskgen.pedigree.model import PedigreeLike, as_pedigree
from daskgen.pedigree.snp_likelihood import SnpBatch
from daskgen.typing import Array

_MIN_MARKER_DISTANCE = 1e-4  # Morgans between the trait and a marker
_MIN_THETA = 1e-9  # allows recombination between markers at the same position
_INTERVALS_PER_TASK = 32


def location_scores(
    pedigree: PedigreeLike,
    trait: str | Disease,
    markers: MarkerSource = None,
    *,
    flanking: int = 1,
    points: int = 10,
    beyond_cm: float = 50.0,
    cm: Array | None = None,
    frequencies: Array | xr.Dataset | None = None,
) -> xr.Dataset:
    """Compute multipoint LOD scores for a trait locus at positions along a marker map.

    Markers are assumed to be in linkage equilibrium, so thin dense genotypes first.

    Parameters
    ----------
    pedigree, trait, markers, frequencies
        As for `two_point`. The markers need map positions.
    flanking
        The number of markers to use on each side. Near a chromosome's end, more are taken from the
        other side.
    points
        The number of evenly spaced positions per interval, at least 0.01 cM from its markers.
    beyond_cm
        The distance in cM to scan beyond each chromosome's outermost markers.
    cm
        For genotypes: each variant's genetic map position in cM. The default is 1 cM per Mb.

    Returns
    -------
    A Dataset over `locations` of `lod`, `chromosome`, `cm` (the mean of `cm_male` and `cm_female`),
    `left_marker` and `right_marker`; and the map, over `markers`.

    Raises
    ------
    DaskgenError
        If a marker has no map position, or map positions decrease along a chromosome.

    Examples
    --------
    >>> import pandas as pd
    >>> family = pd.DataFrame({"person": ["a", "b"], "father": "f", "mother": "m", "status": 2})
    >>> markers = dg.pedigree.drop_into_store(family, 100, "family.vcz").isel(variants=slice(3))
    >>> disease = dg.pedigree.Disease("status", (0, 0, 1))
    >>> dg.pedigree.location_scores(family, disease, markers, points=5).lod.shape
    (20,)
    """
    check_range("flanking", flanking, 1, 20, integer=True)
    check_range("points", points, 1, 1000, integer=True)
    check_range("beyond_cm", beyond_cm, 0, 1000)
    pedigree = as_pedigree(pedigree)
    evidence, marker_set = (
        LocusEvidence.from_pedigree(pedigree, trait),
        MarkerSet(pedigree, markers, frequencies, trait),
    )
    broadcast = broadcast_value(group_trait_families(evidence, marker_set))
    chromosomes, positions = _build_marker_map(marker_set, cm)
    x_linked, tasks, tables, mapped_rows = evidence.locus.x_linked, [], [], []
    for rows in _iter_chromosome_rows(marker_set, x_linked, chromosomes, positions):
        scan = _ChromosomeScan(
            evidence, positions[rows], flanking, points, beyond_cm / 100, marker_set.memory
        )
        intervals = range(len(rows) + 1) if beyond_cm else range(1, len(rows))
        batch_size = min(ceil_div(len(intervals), marker_set.workers.threads), _INTERVALS_PER_TASK)
        for batch in iter_slices(len(intervals), batch_size):
            first, last = (scan.find_flanking_markers(intervals[batch][end]) for end in (0, -1))
            flanking_rows = rows[first.start : last.stop]
            tasks.append(
                create_task(
                    scan.compute_scores,
                    _build_evidence_task(marker_set, x_linked, flanking_rows),
                    broadcast,
                    intervals=intervals[batch],
                    rows=flanking_rows,
                )
            )
        names = ["", *map(marker_set.format_name, rows), ""]
        tables += [
            (chromosomes[rows[0]], *names[i : i + 2], scan.compute_locations(i)) for i in intervals
        ]
        mapped_rows += rows.tolist()
    if not tasks:
        raise DaskgenError(
            "No chromosome has two markers, and beyond_cm is 0. Add markers or increase it."
        )
    scores, parts = zip(*compute_tasks(tasks, "Location scores", marker_set.workers), strict=True)
    marker_set.merge_results([part for item in parts for part in item])

    *texts, locations = zip(*tables, strict=True)
    male, female = 100 * np.concatenate(locations).T
    numeric_columns = {"lod": np.concatenate(scores), "cm": (male + female) / 2}
    numeric_columns |= {"cm_male": male, "cm_female": female}
    text_columns = zip(("chromosome", "left_marker", "right_marker"), texts, strict=True)
    variables = {name: xr.Variable("locations", values) for name, values in numeric_columns.items()}
    variables |= {
        name: make_string_variable("locations", np.repeat(np.array(item, object), points))
        for name, item in text_columns
    }
    variables |= {
        "marker_id": make_string_variable(
            "markers", list(map(marker_set.format_name, mapped_rows))
        ),
        "marker_chromosome": make_string_variable("markers", chromosomes[mapped_rows]),
        "marker_cm": xr.Variable("markers", 100 * positions[mapped_rows].mean(axis=1)),
    }
    parameters = {"trait": evidence.locus.name, "flanking": flanking, "points": points}
    return xr.Dataset(
        variables, attrs=make_provenance_attrs("pedigree.location_scores", **parameters)
    )


def _build_marker_map(markers: MarkerSet, cm: Array | None) -> tuple[Array, Array]:
    """Return each marker's chromosome, and its male and female positions in Morgans."""
    if markers.table_loci:
        if cm is not None:
            raise DaskgenError(
                "cm applies only to genotypes. For loci, put positions in the locus table."
            )
        loci = [item.locus for item in markers.table_loci]
        return np.array([item.chromosome for item in loci], object), np.array(
            [item.map_position for item in loci]
        )
    labels = {name: variable.values for name, variable in markers.labels.items()}
    morgans = labels["variant_position"] * MORGANS_PER_BASE if cm is None else np.asarray(cm) / 100
    if morgans.shape != (markers.count,):
        raise DaskgenError(
            f"cm must have shape ({markers.count},), one position per variant; got {morgans.shape}."
        )
    return labels["contig_id"][labels["variant_contig"]], np.column_stack([morgans, morgans])


def _iter_chromosome_rows(
    markers: MarkerSet, x_linked: bool, names: Array, positions: Array
) -> Iterator[Array]:
    """Yield the marker rows, in map order, of each chromosome that the trait can be on."""
    if markers.table_loci:
        rows = np.flatnonzero([marker.locus.x_linked == x_linked for marker in markers.table_loci])
    else:
        rows = next(snps.rows for snps in markers.snps if snps.x_linked == x_linked)
    for row in rows[np.isnan(positions[rows, 0])][:1]:
        raise DaskgenError(
            f"Marker {markers.format_name(row)} has no map position. Add Morgans to the locus "
            "table."
        )
    for name in dict.fromkeys(names[rows]):
        chromosome_rows = rows[names[rows] == name]
        chromosome_rows = (
            chromosome_rows[np.argsort(positions[chromosome_rows].sum(axis=1), kind="stable")]
            if markers.table_loci
            else chromosome_rows
        )
        for row in chromosome_rows[1:][
            (np.diff(positions[chromosome_rows], axis=0) < 0).any(axis=1)
        ][:1]:
            raise DaskgenError(
                f"The map position decreases at {markers.format_name(row)}. Correct or sort the "
                "map."
            )
        yield chromosome_rows


def _build_evidence_task(markers: MarkerSet, x_linked: bool, rows: Array) -> Delayed:
    """Return a task that produces the evidence for the markers in `rows`."""
    if markers.table_loci:
        return broadcast_value([markers.table_loci[row] for row in rows])
    snps = next(item for item in markers.snps if item.x_linked == x_linked)
    first, last = np.searchsorted(snps.rows, rows[[0, -1]])
    return create_task(_extract_evidence, snps.build_read_task(range(first, last + 1)), rows=rows)


def _extract_evidence(snp_batches: Iterable[SnpBatch], rows: Array) -> list[LocusEvidence]:
    return [
        snps.build_evidence(int(index))
        for snps in snp_batches
        for index in np.flatnonzero(np.isin(snps.rows, rows))
    ]


@dataclass(frozen=True, repr=False)
class _ChromosomeScan:
    """Location scores on one chromosome. Interval i immediately precedes marker i."""

    trait: LocusEvidence
    positions: Array
    flanking: int
    points: int
    margin: float
    memory: int

    def find_flanking_markers(self, interval: int) -> range:
        first = max(min(interval - self.flanking, len(self.positions) - 2 * self.flanking), 0)
        return range(len(self.positions))[first : first + 2 * self.flanking]

    def compute_locations(self, interval: int) -> Array:
        """Return the trait positions in `interval`, of shape (points, 2 sexes)."""
        is_first, is_last = interval == 0, interval == len(self.positions)
        left = self.positions[0] - self.margin if is_first else self.positions[interval - 1]
        right = self.positions[-1] + self.margin if is_last else self.positions[interval]
        gap = np.minimum(_MIN_MARKER_DISTANCE, (right - left) / 3)
        if self.points == 1:
            return (left + right)[None] / 2
        return np.linspace(left + gap * (not is_first), right - gap * (not is_last), self.points)

    def compute_scores(
        self, loci: list[LocusEvidence], groups: FamilyGroups, intervals: range, rows: Array
    ) -> tuple[Array, list[MarkerScanResult]]:
        """Return the LOD scores in `intervals`, and the Mendel errors at their right markers."""
        first, parts, loci = self.find_flanking_markers(intervals[0]).start, [], list(loci)
        for index, marker in enumerate(loci):
            if inconsistent := marker.find_inconsistent_families(groups, self.memory):
                loci[index] = marker.mask_individuals(
                    np.concatenate([family.members for family in inconsistent])
                )
                count = np.array([len(inconsistent) * (first + index in intervals)], np.int32)
                parts.append(
                    MarkerScanResult(
                        rows[[index]], {}, count, (rows[index], marker, inconsistent[0])
                    )
                )
        trait_log_likelihood, scores = (
            compute_log_likelihoods(groups, [self.trait], self.memory),
            [],
        )
        for interval in intervals:
            flanking_range, locations = (
                self.find_flanking_markers(interval),
                self.compute_locations(interval),
            )
            markers, trait_index = (
                [loci[row - first] for row in flanking_range],
                interval - flanking_range.start,
            )
            positions = np.tile(self.positions[flanking_range], (self.points, 1, 1))
            unlinked = trait_log_likelihood + compute_log_likelihoods(
                groups, markers, self.memory, _compute_thetas(positions[:1])
            )
            linked_loci = [*markers[:trait_index], self.trait, *markers[trait_index:]]
            thetas = _compute_thetas(np.insert(positions, trait_index, locations, axis=1))
            scores.append(
                (compute_log_likelihoods(groups, linked_loci, self.memory, thetas) - unlinked).sum(
                    axis=0
                )
            )
        return np.concatenate(scores) / np.log(10), parts


def _compute_thetas(positions: Array) -> Array:
    return np.maximum(apply_haldane_map(np.diff(positions, axis=1)), _MIN_THETA)
