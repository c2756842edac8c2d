"""Single-marker maximum likelihood fits: founder allele frequencies and gamete competition."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from daskgen.dataset.labels import make_provenance_attrs
from daskgen.kernels.packed import MISSING
from daskgen.pedigree.evidence import (
    FamilyGroups,
    LocusEvidence,
    compute_family_log_likelihood,
    parse_status,
)
from daskgen.pedigree.families import PedigreeFamily
from daskgen.pedigree.markers import (
    MarkerScanResult,
    MarkerSet,
    MarkerSource,
    summarize_inconsistencies,
)
from daskgen.pedigree.model import PedigreeLike, as_pedigree
from daskgen.pedigree.peeling import AlleleTable, LocusModel
from daskgen.pedigree.snp_likelihood import GenotypePatterns, SnpBatch, stack_allele_frequencies
from daskgen.pedigree.snp_sources import MIN_ALLELE_FREQUENCY
from daskgen.stats.optimize import estimate_hessian, maximize_bounded, maximize_scalars
from daskgen.stats.pvalues import compute_chi2_neg_log10_p
from daskgen.typing import Array

# The largest log frequency ratio of two alleles.
_MAX_LOG_RATIO = float(np.log((1 - MIN_ALLELE_FREQUENCY) / MIN_ALLELE_FREQUENCY))
_MIN_INFORMATION = 1e-4


def allele_frequencies(pedigree: PedigreeLike, markers: MarkerSource = None) -> xr.Dataset:
    """Estimate founder allele frequencies by maximum likelihood, using all relatives.

    Founders are assumed to be one population in Hardy-Weinberg equilibrium.

    Parameters
    ----------
    pedigree, markers
        As for `two_point`. A locus may have dominant phenotypes.

    Returns
    -------
    A Dataset with the markers' labels, `variant_allele_frequency` (variants, alleles), which is at
    least about 1e-5, `variant_log_likelihood`, and `variant_n_inconsistent` as in `two_point`.

    Raises
    ------
    DaskgenError
        If there are no markers, or the pedigree's own columns have a Mendel error.

    Examples
    --------
    >>> import pandas as pd
    >>> trio = pd.DataFrame({"person": ["f", "m", "child"], "father": [0, 0, "f"]})
    >>> trio = trio.assign(mother=[0, 0, "m"], M=["1/2", "1/1", "1/2"])
    >>> dg.pedigree.allele_frequencies(trio).variant_allele_frequency.values.round(2).tolist()
    [[0.75, 0.25]]
    """
    marker_set = MarkerSet(as_pedigree(pedigree), markers)
    fit = _AlleleFrequencyFit(marker_set.n_alleles)
    groups = {
        x_linked: marker_set.build_groups(x_linked) for x_linked in marker_set.list_x_linked_flags()
    }
    values = marker_set.run_scan("Frequencies", groups, fit.analyze_snps, fit.analyze_locus)
    return marker_set.to_dataset(
        values, "alleles", make_provenance_attrs("pedigree.allele_frequencies")
    )


def gamete_competition(
    pedigree: PedigreeLike,
    status: str | pd.Series,
    markers: MarkerSource = None,
    *,
    frequencies: Array | xr.Dataset | None = None,
) -> xr.Dataset:
    """Test each marker for biased transmission of alleles to affected children.

    A parent with genotype k/l transmits k to an affected child with probability tau_k / (tau_k +
    tau_l). This extends the transmission disequilibrium test (TDT) to whole pedigrees, missing
    parents and multiallelic markers.

    Parameters
    ----------
    status
        Affection status, as for `Disease`.
    pedigree, markers, frequencies
        As for `two_point`.

    Returns
    -------
    A Dataset with the markers' labels; `variant_tau` and `variant_tau_se` (variants, alleles),
    which are 1 and 0 for the major allele; `variant_neg_log10_p` of the likelihood-ratio test, with
    (alleles - 1) degrees of freedom; `variant_log_likelihood`; and `variant_n_inconsistent` as in
    `two_point`.

    Raises
    ------
    DaskgenError
        If no individual is affected, or the pedigree's own columns have a Mendel error.

    References
    ----------
    Sinsheimer, Blangero and Lange (2000). Gamete-competition models. Am J Hum Genet 66:1168.

    Examples
    --------
    >>> import pandas as pd
    >>> family = pd.DataFrame({"person": list("fmabc"), "father": [0, 0, "f", "f", "f"]})
    >>> family = family.assign(mother=[0, 0, "m", "m", "m"], status=[1, 1, 2, 2, 2])
    >>> family["M"] = ["1/2", "1/1", "1/2", "1/2", "1/1"]
    >>> dg.pedigree.gamete_competition(family, "status").variant_tau.values.round(2).tolist()
    [[1.0, 2.0]]
    """
    pedigree = as_pedigree(pedigree)
    is_affected, marker_set = (
        parse_status(pedigree, status) == 1,
        MarkerSet(pedigree, markers, frequencies),
    )
    fit, codes = (
        _GameteCompetitionFit(marker_set.n_alleles, is_affected),
        np.where(is_affected, 1, -1),
    )
    groups = {
        x_linked: marker_set.build_groups(x_linked, codes)
        for x_linked in marker_set.list_x_linked_flags()
    }
    values = marker_set.run_scan("Gamete competition", groups, fit.analyze_snps, fit.analyze_locus)
    attrs = make_provenance_attrs("pedigree.gamete_competition", n_affected=is_affected.sum())
    return marker_set.to_dataset(values, "alleles", attrs)


class _SnpLikelihood:
    """Each SNP's log-likelihood in one parameter. A genotype pattern is evaluated once per SNP."""

    def __init__(
        self,
        snps: SnpBatch,
        groups: FamilyGroups,
        memory: int,
        model: Callable[[GenotypePatterns, Array, Array], LocusModel],
    ) -> None:
        self._memory, self._model, self.masks = memory, model, []
        self._groups: list[tuple[GenotypePatterns, Array, Array, Array]] = []
        self.null_log_likelihood, n_markers = np.zeros(len(snps.rows)), len(snps.rows)
        singletons, counts = None, np.zeros((MISSING, n_markers), np.int64)
        for group in groups:
            patterns = GenotypePatterns(snps, group)
            if group[0].is_singleton and not snps.x_linked:  # only the genotype counts matter
                singletons = patterns
                for code, count in enumerate(counts):
                    count += (singletons.codes[0] == code).sum(axis=0, dtype=np.int16)
                self.masks.append(np.zeros((0, n_markers), bool))
                continue
            codes, marker, pattern = patterns.deduplicate_patterns(True)
            is_consistent = self._add_patterns(
                patterns, codes, marker, np.bincount(pattern.ravel())
            )
            self.masks.append(~is_consistent[pattern])
        if singletons is not None:
            calls, marker = np.nonzero(counts)
            self._add_patterns(singletons, calls[None], marker, counts[calls, marker])

    def _add_patterns(
        self, patterns: GenotypePatterns, codes: Array, marker: Array, weights: Array
    ) -> Array:
        """Store the patterns that have no Mendel error, and return their mask."""
        all_markers = np.arange(len(self.null_log_likelihood))
        log_values = self._evaluate_patterns(
            patterns, codes, marker, all_markers, np.zeros((1, len(all_markers)))
        )[0]
        is_consistent = np.isfinite(log_values)
        self._groups.append(
            (patterns, codes[:, is_consistent], marker[is_consistent], weights[is_consistent])
        )
        self.null_log_likelihood += np.bincount(
            marker[is_consistent], (weights * log_values)[is_consistent], len(all_markers)
        )
        return is_consistent

    def _evaluate_patterns(
        self,
        patterns: GenotypePatterns,
        codes: Array,
        marker_indices: Array,
        markers: Array,
        points: Array,
    ) -> Array:
        """Return (trials, patterns) log-likelihoods. `marker_indices` indexes `markers`."""
        lanes = (marker_indices + len(markers) * np.arange(len(points))[:, None]).ravel()
        selectors = np.vstack([lanes, np.tile(codes, len(points))], dtype=np.int32)
        model = self._model(patterns, np.tile(markers, len(points)), points.ravel())
        log_values = compute_family_log_likelihood(
            patterns.family, [model], self._memory, selectors=selectors
        )
        return log_values.reshape(len(points), -1)

    def __call__(self, is_active: Array, points: Array) -> Array:
        total = np.zeros(points.shape)
        markers, active_indices = np.flatnonzero(is_active), is_active.cumsum() - 1
        for patterns, codes, marker, weights in self._groups:
            if (mask := is_active[marker]).any():
                marker_indices = active_indices[marker[mask]]
                log_values = (
                    self._evaluate_patterns(
                        patterns, codes[:, mask], marker_indices, markers, points
                    )
                    * weights[mask]
                )
                total += [np.bincount(marker_indices, trial, len(markers)) for trial in log_values]
        return total


def _sum_log_likelihoods(
    groups: FamilyGroups, memory: int, model: Callable[[PedigreeFamily], LocusModel], n_trials: int
) -> Array:
    selectors, total = np.arange(n_trials, dtype=np.int32)[None], np.zeros(n_trials)
    for family in chain.from_iterable(groups):
        total += compute_family_log_likelihood(
            family, [model(family)], memory, selectors=selectors
        )[:, 0]
    return total


def _pad_alleles(values: Array, max_alleles: int) -> Array:
    padding = [(0, 0)] * (values.ndim - 1) + [(0, max_alleles - values.shape[-1])]
    return np.pad(values, padding, constant_values=np.nan)


@dataclass(frozen=True)
class _AlleleFrequencyFit:
    max_alleles: int

    @staticmethod
    def _build_model(patterns: GenotypePatterns, _: Array, logits: Array) -> LocusModel:
        prior = AlleleTable(stack_allele_frequencies(special.expit(logits)), 0)
        return patterns.build_model(prior)

    def analyze_snps(self, snps: SnpBatch, groups: FamilyGroups, memory: int) -> MarkerScanResult:
        likelihood = _SnpLikelihood(snps, groups, memory, self._build_model)
        logits, log_values, _ = maximize_scalars(
            likelihood, special.logit(snps.frequency), _MAX_LOG_RATIO
        )
        # A log-likelihood of 0 means that the variant has no calls.
        frequency = np.where(np.abs(log_values) > 1e-9, special.expit(logits), np.nan)
        values = {
            "allele_frequency": _pad_alleles(stack_allele_frequencies(frequency), self.max_alleles)
        }
        errors = summarize_inconsistencies(snps, groups, likelihood.masks)
        return MarkerScanResult(snps.rows, values | {"log_likelihood": log_values}, *errors)

    def analyze_locus(
        self, marker: LocusEvidence, groups: FamilyGroups, memory: int
    ) -> dict[str, Array]:
        def compute_objective(log_weights: Array) -> Array:
            trial_frequencies = special.softmax(log_weights, axis=1)
            return _sum_log_likelihoods(
                groups,
                memory,
                lambda family: marker.build_model(family, trial_frequencies),
                len(log_weights),
            )

        start = np.log(np.maximum(marker.locus.frequencies.mean(axis=0), 0.01))
        log_weights, value = maximize_bounded(compute_objective, start, -_MAX_LOG_RATIO, 0)
        frequencies = special.softmax(log_weights) if abs(value) > 1e-9 else log_weights * np.nan
        return {
            "allele_frequency": _pad_alleles(frequencies, self.max_alleles),
            "log_likelihood": np.array(value),
        }


@dataclass(frozen=True, repr=False)
class _GameteCompetitionFit:
    max_alleles: int
    is_affected: Array

    def _add_transmission_bias(
        self, model: LocusModel, family: PedigreeFamily, transmission_probs: Array
    ) -> LocusModel:
        nodes = np.array(family.shape.nodes)[self.is_affected[family.members]]
        return replace(
            model, bias=AlleleTable(transmission_probs, 0), biased_nodes=frozenset(nodes.tolist())
        )

    def _build_model(
        self, patterns: GenotypePatterns, markers: Array, log_ratios: Array
    ) -> LocusModel:
        prior = AlleleTable(stack_allele_frequencies(patterns.snps.frequency[markers]), 0)
        transmission_probs = np.full((len(log_ratios), 2, 2), 0.5)
        transmission_probs[:, 1, 0] = special.expit(log_ratios)
        transmission_probs[:, 0, 1] = 1 - transmission_probs[:, 1, 0]
        return self._add_transmission_bias(
            patterns.build_model(prior), patterns.family, transmission_probs
        )

    def _build_results(
        self, log_taus: Array, standard_errors: Array, log_values: Array, null_log_values: Array
    ) -> dict[str, Array]:
        taus, df = np.exp(log_taus), log_taus.shape[-1] - 1
        return {
            "tau": _pad_alleles(taus, self.max_alleles),
            "tau_se": _pad_alleles(taus * standard_errors, self.max_alleles),
            "neg_log10_p": compute_chi2_neg_log10_p(2 * (log_values - null_log_values), max(df, 1)),
            "log_likelihood": log_values,
        }

    def analyze_snps(self, snps: SnpBatch, groups: FamilyGroups, memory: int) -> MarkerScanResult:
        likelihood = _SnpLikelihood(snps, groups, memory, self._build_model)
        ratios, log_values, second_derivative = maximize_scalars(
            likelihood, np.zeros(len(snps.rows)), _MAX_LOG_RATIO
        )
        signs = np.where(snps.frequency[:, None] > 0.5, [-1, 0], [0, 1])
        standard_errors = (
            np.where(-second_derivative > _MIN_INFORMATION, -second_derivative, np.nan)[:, None]
            ** -0.5
        )
        values = self._build_results(
            ratios[:, None] * signs,
            np.where(signs, standard_errors, 0),
            log_values,
            likelihood.null_log_likelihood,
        )
        return MarkerScanResult(
            snps.rows, values, *summarize_inconsistencies(snps, groups, likelihood.masks)
        )

    def analyze_locus(
        self, marker: LocusEvidence, groups: FamilyGroups, memory: int
    ) -> dict[str, Array]:
        major_allele = marker.locus.frequencies.mean(axis=0).argmax()
        n_free = len(marker.locus.alleles) - 1

        def compute_objective(parameters: Array) -> Array:
            log_taus = np.insert(parameters, major_allele, 0, axis=1)
            transmission_probs = special.expit(log_taus[:, :, None] - log_taus[:, None])

            def build_family_model(family: PedigreeFamily) -> LocusModel:
                return self._add_transmission_bias(
                    marker.build_model(family, merge=False), family, transmission_probs
                )

            return _sum_log_likelihoods(groups, memory, build_family_model, len(parameters))

        point, standard_errors = np.zeros(n_free), np.full(n_free, np.nan)
        value = null_value = compute_objective(point[None])[0]
        if n_free:
            point, value = maximize_bounded(
                compute_objective, point, -_MAX_LOG_RATIO, _MAX_LOG_RATIO
            )
            information = -estimate_hessian(compute_objective, point)
            is_informative = information.diagonal() > _MIN_INFORMATION
            variances = np.linalg.pinv(
                information[np.ix_(is_informative, is_informative)]
            ).diagonal()
            standard_errors[is_informative] = np.sqrt(np.where(variances > 0, variances, np.nan))
        log_taus, errors = (np.insert(x, major_allele, 0) for x in (point, standard_errors))
        return self._build_results(log_taus, errors, np.array(value), null_value)
