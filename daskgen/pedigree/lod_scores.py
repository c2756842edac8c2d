"""Two-point linkage analysis of a trait against each marker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import xarray as xr

from daskgen.dataset.labels import make_provenance_attrs
from daskgen.errors import DaskgenError, check_range
from daskgen.pedigree.evidence import Disease, FamilyGroups, LocusEvidence, compute_log_likelihoods
from daskgen.pedigree.markers import (
    MarkerScanResult,
    MarkerSet,
    MarkerSource,
    summarize_inconsistencies,
)
from daskgen.pedigree.model import PedigreeLike, as_pedigree
from daskgen.pedigree.snp_likelihood import GenotypePatterns, SnpBatch
from daskgen.stats.optimize import maximize_bounded
from daskgen.typing import Array

THETAS = (0.5, 0.4, 0.3, 0.2, 0.15, 0.1, 0.05, 0.01, 0.001)
_MIN_THETA = 1e-5
_MIN_LOD_TO_MAXIMIZE = 1.0  # applies to the variants of a store


def two_point(
    pedigree: PedigreeLike,
    trait: str | Disease,
    markers: MarkerSource = None,
    *,
    thetas: Sequence[float] = THETAS,
    maximize: bool = False,
    by_sex: bool = False,
    frequencies: Array | xr.Dataset | None = None,
) -> xr.Dataset:
    """Compute two-point LOD scores, log10(L(theta) / L(1/2)), between a trait and each marker.

    Parameters
    ----------
    pedigree
        A `Pedigree`, or a path or DataFrame for `read`.
    trait
        The name of one of the pedigree's loci, or a `Disease`.
    markers
        Genotypes, or names of the pedigree's loci; by default, all loci except the trait. An
        X-linked trait is scored against X-linked markers, and an autosomal trait against autosomal
        ones.
    thetas
        The recombination fractions to evaluate.
    maximize
        Also maximize over theta from 1e-5 to 1/2. For genotypes, this applies only to variants with
        a LOD score of at least 1.
    by_sex
        Maximize over separate male and female recombination fractions.
    frequencies
        For genotypes: each variant's ALT frequency, or a result of `allele_frequencies`. The
        default is the frequency in all samples. It matters only where a founder has no call.

    Returns
    -------
    A Dataset with the markers' labels, `variant_lod` (variants, thetas), `variant_max_lod`, and its
    `variant_theta_male` and `variant_theta_female`. `variant_n_inconsistent` counts the families
    excluded for a Mendel error in genotypes.

    Raises
    ------
    DaskgenError
        If the pedigree's own columns have a Mendel error, or no family has both trait and marker
        data.

    Examples
    --------
    >>> import pandas as pd
    >>> family = pd.DataFrame({"person": ["f", "m", "a", "b"], "father": [0, 0, "f", "f"]})
    >>> family = family.assign(mother=[0, 0, "m", "m"], status=[2, 1, 2, 1])
    >>> family["M"] = ["1/2", "1/1", "1/2", "1/1"]
    >>> result = dg.pedigree.two_point(family, dg.pedigree.Disease("status", (0, 1, 1)))
    >>> round(result.variant_max_lod.item(), 2)
    0.3
    """
    grid = np.atleast_1d(thetas)
    for theta in grid.tolist() or [None]:
        check_range("theta", theta, 0, 0.5)
    pedigree = as_pedigree(pedigree)
    evidence, marker_set = (
        LocusEvidence.from_pedigree(pedigree, trait),
        MarkerSet(pedigree, markers, frequencies, trait),
    )
    groups = group_trait_families(evidence, marker_set)
    min_lod = (
        np.inf
        if not (maximize or by_sex)
        else -np.inf
        if marker_set.table_loci
        else _MIN_LOD_TO_MAXIMIZE
    )
    scan = _TwoPointScan(evidence, grid.astype(float), min_lod, by_sex)
    values = marker_set.run_scan(
        "Linkage",
        {evidence.locus.x_linked: groups},
        scan.analyze_snps,
        scan.analyze_locus,
        is_additive=min_lod == np.inf,
    )
    if min_lod == np.inf:
        values |= scan.find_grid_maximum(values["lod"])
    attrs = make_provenance_attrs(
        "pedigree.two_point",
        trait=evidence.locus.name,
        n_families=sum(map(len, groups)),
        maximize=int(maximize or by_sex),
        by_sex=int(by_sex),
    )
    return marker_set.to_dataset(values, "thetas", attrs).assign_coords(thetas=scan.grid)


def group_trait_families(trait: LocusEvidence, markers: MarkerSet) -> FamilyGroups:
    """Return the family groups for linkage, after checking them against the trait model."""
    x_linked = trait.locus.x_linked
    if x_linked not in markers.list_x_linked_flags():
        raise DaskgenError(
            f"The trait is {'X-linked' if x_linked else 'autosomal'}, but none of the markers is. "
            "Pass other markers, or change x_linked (--x-linked)."
        )
    groups = markers.build_groups(x_linked, trait.codes)
    if not any((trait.codes[group[0].members] >= 0).any() for group in groups):
        raise DaskgenError(
            "No family has both trait and marker data. Check that the sample IDs match."
        )
    trait.check_consistency([group.take_first() for group in groups], markers.memory)
    return groups


def _build_theta_cases(thetas: Array) -> Array:
    """Convert `thetas`, (points, 2 sexes) or (points, 1), to one-interval cases, unlinked first."""
    return np.vstack([[0.5, 0.5], np.broadcast_to(thetas, (len(thetas), 2))])[:, None]


@dataclass(frozen=True, repr=False)
class _TwoPointScan:
    trait: LocusEvidence
    grid: Array
    min_lod_to_maximize: float
    by_sex: bool

    def find_grid_maximum(self, lod: Array) -> dict[str, Array]:
        max_lod = lod.max(axis=-1)
        # Scores equal to within rounding error are ties; the first theta wins.
        theta = self.grid[(lod >= max_lod[..., None] - 1e-9).argmax(axis=-1)] + 0 * np.sign(max_lod)
        return {"max_lod": max_lod, "theta_male": theta, "theta_female": theta.copy()}

    def _maximize_lod(self, compute_lod: Callable[[Array], Array]) -> dict[str, float]:
        starts = np.array(list(product(THETAS, repeat=1 + self.by_sex)))
        start = np.log(starts[(compute_lod(starts).round(9)).argmax()])
        bounds = np.log(_MIN_THETA), np.log(0.5)
        point, lod = maximize_bounded(
            lambda log_thetas: compute_lod(np.exp(log_thetas)), start, *bounds
        )
        return {"max_lod": lod, "theta_male": np.exp(point[0]), "theta_female": np.exp(point[-1])}

    def _compute_snp_lods(
        self, snps: SnpBatch, groups: FamilyGroups, memory: int, thetas: Array
    ) -> tuple[Array, list[Array]]:
        cases, is_linked = _build_theta_cases(thetas), (thetas != 0.5).any(axis=1)
        lod, masks = np.zeros((len(snps.rows), len(thetas))), []
        for group in groups:
            if group[0].is_singleton and not snps.x_linked:  # no meiosis, so no Mendel error
                masks.append(np.zeros((0, len(lod)), bool))
                continue
            model, distinct_cases = self.trait.build_model(group[0]), cases[np.r_[True, is_linked]]
            ratios, is_inconsistent = GenotypePatterns(snps, group).compute_log_ratios(
                model, distinct_cases, memory
            )
            lod[:, is_linked] += ratios[:, 1:] / np.log(10)
            masks.append(is_inconsistent)
        return lod, masks

    def _compute_single_lod(
        self, snp: SnpBatch, groups: FamilyGroups, memory: int, thetas: Array
    ) -> Array:
        return self._compute_snp_lods(snp, groups, memory, thetas)[0][0]

    def analyze_snps(self, snps: SnpBatch, groups: FamilyGroups, memory: int) -> MarkerScanResult:
        lod, masks = self._compute_snp_lods(snps, groups, memory, self.grid[:, None])
        values = {"lod": lod} | (
            self.find_grid_maximum(lod) if self.min_lod_to_maximize < np.inf else {}
        )
        for index in np.flatnonzero(lod.max(axis=1) >= self.min_lod_to_maximize):
            compute_lod = partial(
                self._compute_single_lod, snps.take(slice(index, index + 1)), groups, memory
            )
            for name, value in self._maximize_lod(compute_lod).items():
                values[name][index] = value
        return MarkerScanResult(snps.rows, values, *summarize_inconsistencies(snps, groups, masks))

    def analyze_locus(
        self, marker: LocusEvidence, groups: FamilyGroups, memory: int
    ) -> dict[str, Array]:
        def compute_lod(thetas: Array) -> Array:
            log_values = compute_log_likelihoods(
                groups, [self.trait, marker], memory, _build_theta_cases(thetas)
            )
            return (log_values[:, 1:] - log_values[:, :1]).sum(axis=0) / np.log(10)

        optimum = self._maximize_lod(compute_lod) if self.min_lod_to_maximize < np.inf else {}
        return {"lod": compute_lod(self.grid[:, None])} | {
            k: np.array(v) for k, v in optimum.items()
        }
