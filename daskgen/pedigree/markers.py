"""Marker sets from pedigree columns or genotypes, and the tasks that scan them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from daskgen.batching import ceil_div, iter_slices
from daskgen.dataset.genotypes import make_subset_source
from daskgen.dataset.labels import check_genotypes, get_sample_ids, get_variant_labels
from daskgen.dataset.sex import MALE
from daskgen.engine.genotype_matrix import compute_row_bytes, split_variant_ranges
from daskgen.engine.resources import get_current_workers
from daskgen.engine.sources import ArraySource
from daskgen.engine.tasks import broadcast_value, compute_tasks, create_task
from daskgen.errors import DaskgenError
from daskgen.log import logger
from daskgen.pedigree.evidence import INCONSISTENCY_HINT, Disease, FamilyGroups, LocusEvidence
from daskgen.pedigree.families import PedigreeFamily, group_families
from daskgen.pedigree.loci import build_inheritance_masks, build_locus_labels
from daskgen.pedigree.model import Pedigree
from daskgen.pedigree.snp_likelihood import SnpBatch
from daskgen.pedigree.snp_sources import (
    BATCH_ROWS,
    PedigreeSnpSource,
    encode_as_snp,
    validate_frequencies,
)
from daskgen.typing import Array

MarkerSource = xr.Dataset | str | Sequence[str] | None
_TABLE_MARKERS_PER_TASK = 16
_CALLS_BY_CODE = np.array([[0, 0], [0, 1], [1, 1], [-1, -1]], np.int8)


class MarkerScanResult(NamedTuple):
    """One task's result for some markers and families. Results are summed over families."""

    rows: Array
    values: dict[str, Array]
    n_inconsistent: Array
    example: tuple[int, LocusEvidence, PedigreeFamily] | None  # an inconsistent family and its row


class MarkerSet:
    """The `variants` of a result. Those outside the autosomes and X are listed but not analyzed."""

    def __init__(
        self,
        pedigree: Pedigree,
        markers: MarkerSource,
        frequencies: Array | xr.Dataset | None = None,
        trait: str | Disease | None = None,
    ) -> None:
        self.pedigree, self.workers = pedigree, get_current_workers()
        self.snps: list[PedigreeSnpSource] = []
        self.table_loci: list[LocusEvidence] = []  # all markers; empty for genotypes
        self._non_snp_rows: list[int] = []  # indices into table_loci
        if isinstance(markers, xr.Dataset):
            self._read_genotypes(markers, frequencies)
        elif frequencies is not None:
            raise DaskgenError(
                "frequencies applies only to genotypes. For loci, put them in the locus table."
            )
        elif markers is not None and not np.iterable(markers):
            raise DaskgenError(
                f"markers must be genotypes or locus names; got {type(markers).__name__}."
            )
        else:
            self._read_table(markers, trait.lower() if isinstance(trait, str) else None)
        self.count = len(self.labels["variant_id"])
        self.n_alleles = max(self.labels["variant_allele"].shape[1], 2)

    @property
    def memory(self) -> int:
        """The memory budget in bytes for the tensors of one likelihood."""
        return self.workers.task_memory // 2

    def _read_genotypes(self, ds: xr.Dataset, frequencies: Array | xr.Dataset | None) -> None:
        check_genotypes(ds)
        count, is_male = ds.sizes["variants"], self.pedigree.sex == MALE
        self.workers = self.workers.reserve_client_memory(
            400 * count, f"A result for {count:,} variants", "select fewer variants"
        )
        self.labels = get_variant_labels(ds, lazy=False)
        sample = self.pedigree.samples_of(get_sample_ids(ds))
        self.is_typed = sample[:-1] >= 0
        user_frequencies = None if frequencies is None else validate_frequencies(frequencies, count)
        for x_linked, mask in zip((False, True), build_inheritance_masks(ds), strict=True):
            if mask.any():
                source = make_subset_source(ds, None if mask.all() else mask)
                frequency = None if user_frequencies is None else user_frequencies[mask]
                self.snps.append(
                    PedigreeSnpSource(
                        np.flatnonzero(mask), source, x_linked, frequency, sample[:-1], is_male
                    )
                )

    def _read_table(self, names: str | Sequence[str] | None, trait: str | None) -> None:
        pedigree = self.pedigree
        if names is None:
            names = [name for name in pedigree.typed_loci if name.lower() != trait]
        self.table_loci = [
            LocusEvidence.from_pedigree(pedigree, name)
            for name in ([names] if isinstance(names, str) else names)
        ]
        if not self.table_loci:
            raise DaskgenError(
                "There are no markers. Pass genotypes as markers (--store), or add a pedigree "
                "column of genotypes such as 1/2 for each marker."
            )
        loci = [item.locus for item in self.table_loci]
        self.labels = build_locus_labels(loci)
        self.is_typed = np.any([item.codes >= 0 for item in self.table_loci], axis=0)
        codes = [encode_as_snp(item) for item in self.table_loci]
        self._non_snp_rows = [row for row, item in enumerate(codes) if item is None]
        sample = np.where(self.is_typed, np.arange(len(pedigree)), -1)
        for x_linked in (False, True):
            rows = [
                r
                for r, item in enumerate(codes)
                if item is not None and loci[r].x_linked == x_linked
            ]
            if rows:
                source = ArraySource(_CALLS_BY_CODE[np.array([codes[row] for row in rows])])
                frequency = np.array([loci[row].frequencies[0, 1] for row in rows])
                is_haploid = np.zeros(len(pedigree), bool)
                self.snps.append(
                    PedigreeSnpSource(
                        np.array(rows), source, x_linked, frequency, sample, is_haploid
                    )
                )

    def build_groups(self, x_linked: bool, codes: Array | None = None) -> FamilyGroups:
        """Group families of equal structure with the same typed members and trait `codes`."""
        codes = np.full(len(self.pedigree), -1) if codes is None else codes
        rank = 2 * codes + self.is_typed
        groups = group_families(self.pedigree, self.is_typed | (codes >= 0), x_linked, rank)
        return [group for group in groups if self.is_typed[group.members[0]].any()]

    def list_x_linked_flags(self) -> set[bool]:
        """Return the `x_linked` values present: False for autosomal markers, True for X-linked."""
        return {item.x_linked for item in self.snps} | {
            item.locus.x_linked for item in self.table_loci
        }

    def run_scan(
        self,
        label: str,
        groups: dict[bool, FamilyGroups],
        analyze_snps: Callable[[SnpBatch, FamilyGroups, int], MarkerScanResult],
        analyze_locus: Callable[[LocusEvidence, FamilyGroups, int], dict[str, Array]],
        *,
        is_additive: bool = False,
    ) -> dict[str, Array]:
        """Analyze the markers whose `x_linked` is a key of `groups`.

        If `is_additive`, results sum over families, so families are also split between tasks.
        """
        tasks, threads = [], self.workers.threads
        for x_linked, family_groups in groups.items():
            # Each part reads every marker, so split the families only if markers are few.
            n_rows = sum(len(snps.rows) for snps in self.snps if snps.x_linked == x_linked)
            target_parts = ceil_div(2 * threads, max(n_rows // (2 * BATCH_ROWS), 1))
            n_parts = max(min(target_parts, len(family_groups)), 1) if is_additive else 1
            for broadcast in (
                broadcast_value(list(family_groups[start::n_parts])) for start in range(n_parts)
            ):
                for snps in (snps for snps in self.snps if snps.x_linked == x_linked):
                    n_ranges = max(
                        ceil_div(2 * threads, n_parts), len(snps.rows) // (2 * BATCH_ROWS)
                    )
                    self.workers = self.workers.limit_threads(
                        snps.source.read_buffer_bytes + compute_row_bytes(snps.source),
                        "Reading the markers",
                    )
                    tasks += [
                        create_task(
                            _scan_snps,
                            snps.build_read_task(rows),
                            broadcast,
                            function=analyze_snps,
                            memory=self.memory,
                        )
                        for rows in split_variant_ranges(snps.source, self.workers, 1, n_ranges)
                    ]
                rows = [
                    row
                    for row in self._non_snp_rows
                    if self.table_loci[row].locus.x_linked == x_linked
                ]
                batch_size = min(len(rows) // (2 * threads), _TABLE_MARKERS_PER_TASK)
                for batch in iter_slices(len(rows), batch_size):
                    loci = {row: self.table_loci[row] for row in rows[batch]}
                    tasks.append(
                        create_task(
                            _scan_loci,
                            broadcast,
                            loci=loci,
                            function=analyze_locus,
                            memory=self.memory,
                        )
                    )
        return self.merge_results(
            [part for parts in compute_tasks(tasks, label, self.workers) for part in parts]
        )

    def merge_results(self, parts: Sequence[MarkerScanResult]) -> dict[str, Array]:
        """Sum `parts` per marker (NaN where there is no result), and report Mendel errors."""
        merged: dict[str, Array] = {}
        n_inconsistent, is_done = np.zeros(self.count, np.int32), np.zeros(self.count, bool)
        for part in parts:
            n_inconsistent[part.rows] += part.n_inconsistent
            is_done[part.rows] = True
            for name, values in part.values.items():
                if name not in merged:
                    merged[name] = np.zeros((self.count, *values.shape[1:]))
                merged[name][part.rows] += values
        for values in merged.values():
            values[~is_done] = np.nan
        if inconsistencies := [part.example for part in parts if part.example]:
            row, evidence, family = min(
                inconsistencies, key=lambda item: (item[0], item[2].members[0])
            )
            message = evidence.describe_inconsistency(family, self.memory, self.format_name(row))
            if self.table_loci:
                raise DaskgenError(f"{message} {INCONSISTENCY_HINT}")
            logger.warning(
                f"{message} Inconsistent families are excluded at those variants "
                f"({n_inconsistent.sum():,} exclusions in total). See `pedigree.mendel_errors`."
            )
        return merged | {"n_inconsistent": n_inconsistent}

    def format_name(self, row: int) -> str:
        name, labels = str(self.labels["variant_id"].values[row]), self.labels
        if name != "." or self.table_loci:
            return name
        contig = labels["contig_id"].values[labels["variant_contig"].values[row]]
        return f"{contig}:{labels['variant_position'].values[row]}"

    def to_dataset(self, values: dict[str, Array], axis: str, attrs: dict[str, Any]) -> xr.Dataset:
        variables = {f"variant_{k}": (("variants", axis)[: v.ndim], v) for k, v in values.items()}
        return xr.Dataset(variables | self.labels, attrs=attrs)


def summarize_inconsistencies(
    snps: SnpBatch, groups: FamilyGroups, masks: Sequence[Array]
) -> tuple[Array, tuple[int, LocusEvidence, PedigreeFamily] | None]:
    """Return the count per marker and one example, from each group's (families, markers) mask."""
    counts = sum(
        (mask.sum(axis=0, dtype=np.int32) for mask in masks), np.zeros(len(snps.rows), np.int32)
    )
    for index in np.flatnonzero(counts)[:1]:
        families = (
            group[f]
            for group, mask in zip(groups, masks, strict=True)
            for f in np.flatnonzero(mask[:, index]).tolist()
        )
        return counts, (int(snps.rows[index]), snps.build_evidence(index), next(families))
    return counts, None


def _scan_snps(
    snp_batches: Iterable[SnpBatch],
    groups: FamilyGroups,
    function: Callable[[SnpBatch, FamilyGroups, int], MarkerScanResult],
    memory: int,
) -> list[MarkerScanResult]:
    return [function(snps, groups, memory) for snps in snp_batches]


def _scan_loci(
    groups: FamilyGroups,
    loci: dict[int, LocusEvidence],
    function: Callable[[LocusEvidence, FamilyGroups, int], dict[str, Array]],
    memory: int,
) -> list[MarkerScanResult]:
    parts = []
    for row, evidence in loci.items():
        evidence.check_consistency(groups, memory)
        values = {
            name: np.array([value]) for name, value in function(evidence, groups, memory).items()
        }
        parts.append(MarkerScanResult(np.array([row]), values, np.zeros(1, np.int32), None))
    return parts
