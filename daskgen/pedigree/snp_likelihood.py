"""Batched SNP likelihoods that evaluate each distinct genotype pattern of a family group once."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd

from daskgen.kernels.packed import MISSING
from daskgen.pedigree.evidence import LocusEvidence, compute_family_log_likelihood
from daskgen.pedigree.families import FamilyGroup
from daskgen.pedigree.loci import Locus
from daskgen.pedigree.peeling import AlleleTable, LocusModel
from daskgen.typing import Array

# Indexed by the count of the second allele; the last entry is for a missing call.
SNP_PENETRANCES = np.array(
    [[[1.0, 0], [0, 0]], [[0, 1], [1, 0]], [[0, 0], [0, 1]], [[1, 1], [1, 1]]]
)
_MAX_ENUMERATED_FOUNDERS = 4  # untyped founders whose genotypes are enumerated
_CODES_PER_KEY = 16


@dataclass(frozen=True, repr=False)
class SnpBatch:
    """A batch of biallelic markers."""

    rows: Array  # indices among all markers
    packed: Array  # (bytes, markers), four samples per byte; the last row is all missing
    frequency: Array  # of the second allele
    x_linked: bool
    sample: Array  # sample index of each pedigree member; -1 if not genotyped
    is_haploid: Array  # per pedigree member: treat heterozygous calls as missing

    def take(self, markers: Array | slice) -> SnpBatch:
        return replace(
            self,
            rows=self.rows[markers],
            packed=self.packed[:, markers],
            frequency=self.frequency[markers],
        )

    def unpack_codes(self, individuals: Array) -> Array:
        """Return the genotype codes of `individuals`, with a trailing marker axis."""
        sample = self.sample[individuals]
        codes = self.packed[sample >> 2] >> (2 * (sample & 3)).astype(np.uint8)[..., None] & 3
        if self.x_linked:
            codes[(codes == 1) & self.is_haploid[individuals][..., None]] = MISSING
        return codes

    def build_evidence(self, index: int) -> LocusEvidence:
        codes = (
            self.take(slice(index, index + 1))
            .unpack_codes(np.arange(len(self.sample)))[:, 0]
            .astype(np.int8)
        )
        chromosome = "X" if self.x_linked else "autosome"
        locus = Locus(
            "", ("REF", "ALT"), stack_allele_frequencies(self.frequency[[index]]), chromosome
        )
        return LocusEvidence(
            locus, SNP_PENETRANCES[:MISSING], np.where(codes == MISSING, -1, codes)
        )


def stack_allele_frequencies(frequency: Array) -> Array:
    return np.column_stack([1 - frequency, frequency])


class GenotypePatterns:
    """The calls of a group of families with equal structure and the same typed members."""

    def __init__(self, snps: SnpBatch, group: FamilyGroup) -> None:
        self.snps, self.family = snps, group[0]
        self.is_typed = snps.sample[group[0].members] >= 0
        # (typed members, families, markers)
        self.codes = snps.unpack_codes(group.members.T[self.is_typed])

    def deduplicate_patterns(self, is_marker_specific: Array | bool) -> tuple[Array, Array, Array]:
        """Return the distinct patterns, a marker of each, and (families, markers) pattern indices.

        Where `is_marker_specific` (families, markers) is true, a pattern is not shared between
        markers.
        """
        shape = self.codes.shape[1:]
        key = np.broadcast_to(is_marker_specific * np.arange(1, shape[1] + 1), shape).ravel()
        codes = self.codes.reshape(len(self.codes), len(key))
        for start in range(0, max(len(codes), 1), _CODES_PER_KEY):
            word = np.zeros(len(key), np.uint32)
            for row in codes[start : start + _CODES_PER_KEY]:
                word <<= 2
                word |= row
            key, unique_keys = pd.factorize(key << 32 | word)
        example = np.empty(len(unique_keys), np.intp)
        example[key] = np.arange(len(key))
        return codes[:, example], example % shape[1], key.reshape(shape)

    def build_model(self, prior: AlleleTable) -> LocusModel:
        """Build a model with selector row 0 for `prior`, then one row per typed member."""
        rows = zip(self.is_typed.cumsum().tolist(), self.is_typed.tolist(), strict=True)
        observed = [
            AlleleTable(SNP_PENETRANCES, row) if is_typed else None for row, is_typed in rows
        ]
        return LocusModel([prior] * len(self.family.shape.parents), observed, self.snps.x_linked)

    def _evaluate_patterns(
        self,
        trait: LocusModel,
        untyped_founders: list[int],
        selectors: Array,
        thetas: Array,
        memory: int,
    ) -> Array:
        """Return (lanes, cases) log-likelihoods up to a constant.

        The last rows of `selectors` belong to `untyped_founders`.
        """
        shape, model = (
            self.family.shape,
            self.build_model(AlleleTable(stack_allele_frequencies(self.snps.frequency), 0)),
        )
        nodes = np.array(shape.nodes)[self.is_typed].tolist()
        typed_rows = {
            node: 1 + nodes.index(node) for node in shape.founders if nodes.count(node) == 1
        }
        enumerated_rows = {node: row for row, node in enumerate(untyped_founders, 1 + len(nodes))}
        is_complete = (selectors[list(typed_rows.values())] != MISSING).all(axis=0)
        log_values = np.empty((len(is_complete), len(thetas)))
        for lanes, called_founders in (
            (is_complete, typed_rows | enumerated_rows),
            (~is_complete, enumerated_rows),
        ):
            if lanes.any():
                models = [trait, replace(model, called_founders=called_founders)]
                log_values[lanes] = compute_family_log_likelihood(
                    self.family, models, memory, thetas, selectors[:, lanes]
                )
        return log_values

    def compute_log_ratios(
        self, trait: LocusModel, thetas: Array, memory: int
    ) -> tuple[Array, Array]:
        """Return (markers, cases) log-likelihood ratios to the first case, summed over families.

        Also return the (families, markers) mask of those excluded for Mendel errors. A typed
        founder's prior cancels, so patterns are shared across allele frequencies. If few founders
        are untyped, their genotypes are enumerated and weighted afterwards.
        """
        shape, frequency = self.family.shape, self.snps.frequency
        nodes = np.array(shape.nodes)[self.is_typed]
        untyped_founders = [node for node in shape.founders if node not in nodes]
        has_missing = (self.codes[np.isin(nodes, shape.founders)] == MISSING).any(axis=0)
        codes, marker, pattern = self.deduplicate_patterns(
            has_missing | (len(untyped_founders) > _MAX_ENUMERATED_FOUNDERS)
        )
        if len(untyped_founders) > _MAX_ENUMERATED_FOUNDERS:
            untyped_founders = []
        elif untyped_founders and len(marker) * 3 ** len(untyped_founders) > pattern.size:
            untyped_founders, (codes, marker, pattern) = [], self.deduplicate_patterns(True)

        founder_genotypes = np.array(
            list(product(range(3), repeat=len(untyped_founders))), np.uint8
        )
        selectors = np.vstack([marker, codes], dtype=np.int32).repeat(
            len(founder_genotypes), axis=1
        )
        selectors = np.vstack([selectors, np.tile(founder_genotypes.T, len(marker))])
        log_values = self._evaluate_patterns(trait, untyped_founders, selectors, thetas, memory)
        log_values = log_values.reshape(len(marker), len(founder_genotypes), len(thetas))
        is_inconsistent = np.isinf(log_values[:, :, 0].max(axis=1))
        log_values[is_inconsistent] = 0

        total = np.zeros((len(frequency), len(thetas)))
        if not untyped_founders:
            ratios = log_values[:, 0] - log_values[:, 0, :1]
            for family_patterns in pattern:
                total += ratios.take(family_patterns, axis=0)
            return total, is_inconsistent[pattern]
        # A male's X genotype is coded as homozygous, but has the prior of one allele.
        ploidy = np.array(
            [1 if shape.is_male[node] and trait.x_linked else 2 for node in untyped_founders]
        )
        n_second = founder_genotypes @ ploidy / 2
        n_first = ploidy.sum() - n_second
        weights = frequency[:, None] ** n_second * (1 - frequency[:, None]) ** n_first
        scale = np.maximum(log_values.max(axis=1), -1e300)
        likelihoods = np.exp(log_values - scale[:, None])
        for family_patterns in pattern:
            with np.errstate(divide="ignore"):
                total += (
                    np.log(np.einsum("mg,mgc->mc", weights, likelihoods[family_patterns]))
                    + scale[family_patterns]
                )
        return total - total[:, :1], is_inconsistent[pattern]
