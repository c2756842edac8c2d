"""Score tests of the child's genotype, the mother's genotype and their interaction.

Siblings share the maternal genotype and have correlated traits, so the score variance includes the
residual covariance of relatives, estimated by moments from kinship and a shared-mother indicator.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from daskgen.association.null_models import (
    DesignPairs,
    NullFitter,
    find_sex_linked_variants,
    fit_model_groups,
)
from daskgen.association.scan import ScanSpec
from daskgen.association.scan_graph import ScanModels
from daskgen.batching import iter_slices
from daskgen.dataset.contigs import ContigKind
from daskgen.dataset.ploidy import AlleleCounter, PloidyModel
from daskgen.dataset.samples import make_sample_index, match_rows, to_sample_table
from daskgen.engine.blocks import BlockSampleSelector, count_codes, unpack_block
from daskgen.engine.checkpoint import hash_inputs
from daskgen.engine.coding import compute_alt_frequency, count_called, count_minor_alleles
from daskgen.engine.genotype_matrix import Encoder
from daskgen.engine.tasks import broadcast_value
from daskgen.errors import DaskgenError
from daskgen.log import logger
from daskgen.models.design import Design, Traits
from daskgen.models.glm import FAMILIES, FamilyOptions, VariantStatus, fit_traits
from daskgen.models.glm.score import SADDLEPOINT_MIN_Z, NullFit, TraitFit
from daskgen.pedigree.coefficients import compute_subset_kinship
from daskgen.pedigree.model import PedigreeLike, as_pedigree
from daskgen.stats.pvalues import (
    LOG_10,
    compute_chi2_neg_log10_p,
    compute_normal_neg_log10_p,
    compute_normal_quantile,
)
from daskgen.typing import Array

_TERM_PREFIXES = ("", "maternal_", "interaction_")
OUTPUTS = (
    *(term + name for term in _TERM_PREFIXES for name in ("beta", "se", "neg_log10_p")),
    "joint_neg_log10_p",
)
_MIN_KINSHIP, _MAX_CORRELATION = 0.01, 0.95
_COLLINEARITY_TOLERANCE = 1e-6  # minimum unexplained fraction of a term's information
_BLOCK_ELEMENTS = 1 << 16


@dataclass(frozen=True, repr=False)
class MaternalModel:
    """The null model of one trait in children with genotyped mothers."""

    fit: NullFit
    mothers: Array  # sample index of each child's mother
    covariance: sparse.csr_array  # residual covariance, strictly lower triangle
    saddlepoint: bool

    def test(self, terms: Array, can_interact: Array) -> dict[str, Array]:
        """Test `terms`, of shape variants x (child, mother, product) x children, overwriting it."""
        fit, flat_terms = self.fit, terms.reshape(-1, terms.shape[2])
        total_information = np.einsum("vtn,vtn,n->vt", terms, terms, fit.weights)
        flat_terms -= (flat_terms * fit.weights) @ fit.basis @ fit.basis.T
        information = (terms * fit.weights) @ terms.transpose(0, 2, 1)
        half_covariance = (self.covariance @ flat_terms.T).T.reshape(terms.shape) @ terms.transpose(
            0, 2, 1
        )

        # Each contrast adjusts a term for the others. The product term enters only its own test.
        contrasts = np.tile(np.eye(3), (len(terms), 1, 1))
        has_variance = (
            information.diagonal(axis1=1, axis2=2) > _COLLINEARITY_TOLERANCE * total_information
        )
        for term, other_terms in enumerate(([1], [0], [0, 1])):
            other_information = (
                information[:, other_terms][:, :, other_terms] * has_variance[:, other_terms, None]
            )
            coefficients = (
                np.linalg.pinv(other_information, _COLLINEARITY_TOLERANCE)
                @ information[:, other_terms, term, None]
            )
            contrasts[:, term, other_terms] = -coefficients[..., 0]
        transposed = contrasts.transpose(0, 2, 1)
        partial_information = (contrasts @ information @ transposed).diagonal(axis1=1, axis2=2)
        partial_information = np.where(
            (partial_information > _COLLINEARITY_TOLERANCE * total_information) & has_variance,
            partial_information,
            np.nan,
        )
        partial_information[~can_interact, 2] = np.nan
        score_covariance = (
            contrasts
            @ (fit.dispersion * information + half_covariance + half_covariance.transpose(0, 2, 1))
            @ transposed
        )
        min_variance = (1 - _MAX_CORRELATION) * fit.dispersion * partial_information
        deviations = np.sqrt(np.maximum(score_covariance.diagonal(axis1=1, axis2=2), min_variance))
        scores = (contrasts @ (terms @ fit.residuals)[..., None])[..., 0]
        z = scores / deviations
        neg_log10_p = compute_normal_neg_log10_p(z)
        if self.saddlepoint and isinstance(fit, TraitFit):
            tail_indices = np.nonzero(np.abs(z) > SADDLEPOINT_MIN_Z)
            if len(tail_indices[0]):
                adjusted_terms = np.einsum(
                    "kt,ktn->kn", contrasts[tail_indices], terms[tail_indices[0]]
                )
                variances = fit.dispersion * partial_information[tail_indices]
                neg_log10_p[tail_indices] = (
                    -fit.tails.compute_log_p(
                        [adjusted_terms], z[tail_indices] * np.sqrt(variances), variances
                    )
                    / LOG_10
                )
                corrected_z = np.maximum(compute_normal_quantile(neg_log10_p[tail_indices]), 0.01)
                deviations[tail_indices] = np.abs(scores[tail_indices]) / corrected_z
                z[tail_indices] = np.copysign(corrected_z, z[tail_indices])

        r = np.clip(score_covariance[:, 1, 2] / (deviations[:, 1] * deviations[:, 2]), -0.99, 0.99)
        joint_statistic = (z[:, 1] ** 2 - 2 * r * z[:, 1] * z[:, 2] + z[:, 2] ** 2) / (1 - r**2)
        term_results = np.stack(
            [scores / partial_information, deviations / partial_information, neg_log10_p], axis=2
        ).reshape(len(z), -1)
        status = np.where(
            np.isnan(partial_information[:, 0]), VariantStatus.COLLINEAR, VariantStatus.TESTED
        )
        outputs = zip(
            OUTPUTS, (*term_results.T, compute_chi2_neg_log10_p(joint_statistic, 2)), strict=True
        )
        return dict(outputs) | {"status": status}


class MaternalTester:
    """Replaces the default batch tester for models that also need the maternal genotypes."""

    def __init__(
        self,
        scan: ScanSpec,
        kind: ContigKind,
        samples: Array,
        models: Sequence[MaternalModel],
        _: Encoder,
    ) -> None:
        self._scan, self._models, self._children = scan, models, BlockSampleSelector(samples)
        self._ploidy = (
            None if kind == ContigKind.AUTOSOME else AlleleCounter(kind, scan.sex[samples])
        )
        is_mother = np.zeros(len(samples), bool)
        is_mother[models[0].mothers] = True
        self._mothers, self._mother_indices = (
            BlockSampleSelector(is_mother),
            (is_mother.cumsum() - 1)[models[0].mothers],
        )

    def test(self, packed: Array, results: dict[str, Array]) -> None:
        subsets, scan = (self._children, self._mothers), self._scan
        blocks = [subset(packed) for subset in subsets]
        counts = [
            count_codes(block, subset.size) for block, subset in zip(blocks, subsets, strict=True)
        ]
        columns = [scan.traits.index(model.fit.trait) for model in self._models]
        call_counts = count_called(counts[0])
        frequency = (
            compute_alt_frequency(counts[0])
            if self._ploidy is None
            else self._ploidy.compute_alt_frequency(blocks[0])
        )
        results["n"][:, columns] = call_counts[:, None]
        results["frequency"][:, columns] = frequency[:, None]
        results["status"][:, columns] = np.where(
            call_counts, VariantStatus.LOW_MAC, VariantStatus.NO_CALLS
        )[:, None]
        rows = np.flatnonzero(np.minimum(*map(count_minor_alleles, counts)) >= scan.min_mac - 1e-9)
        block_size = max(_BLOCK_ELEMENTS // self._children.size, 4)
        for block_rows in (rows[batch] for batch in iter_slices(len(rows), block_size)):
            child, mother = (
                unpack_block(block[block_rows], scan.coding(code_counts[block_rows]), subset.size)
                for block, code_counts, subset in zip(blocks, counts, subsets, strict=True)
            )
            mother = mother.take(self._mother_indices, axis=1)
            terms = np.stack([child, mother, child * mother], axis=1)
            minor_sign = np.where(frequency[block_rows, None] > 0.5, -1, 1)
            n_joint_carriers = np.count_nonzero(
                (minor_sign * child > 0) & (minor_sign * mother > 0), axis=1
            )
            for model, column in zip(self._models, columns, strict=True):
                for name, values in model.test(
                    terms.copy(), n_joint_carriers >= scan.min_mac
                ).items():
                    results[name][block_rows, column] = values


class MaternalNullFitter(NullFitter):
    """Maps each genotyped sample to its genotyped mother, and fits the maternal null models."""

    def __init__(
        self,
        pedigree: PedigreeLike | None,
        maternal: bool,
        ids: Array,
        options: FamilyOptions,
        is_mixed: bool,
    ) -> None:
        if pedigree is None or not maternal:
            raise DaskgenError(
                "pedigree= and maternal=True (--pedigree, --maternal) go together: pass both or "
                "neither. For a mixed model, pass the kinship matrix of the pedigree as grm."
            )
        if is_mixed or options.interaction or not FAMILIES[options.family].is_exponential:
            raise DaskgenError(
                "Maternal effects take no interaction, no ordinal, multinomial or Cox trait, and "
                f"no grm (the pedigree models relatedness); got family={options.family!r}, "
                f"interaction={options.interaction!r} and {'a' if is_mixed else 'no'} grm."
            )
        self._pedigree, self._ids, self._options = as_pedigree(pedigree), ids, options
        sample = self._pedigree.samples_of(ids)
        individuals = np.flatnonzero(sample >= 0)
        self._individual, self._mother = np.full((2, len(ids)), -1)
        self._individual[sample[individuals]] = individuals
        self._mother[sample[individuals]] = sample[self._pedigree.parents[individuals, 1]]
        if (self._mother < 0).all():
            raise DaskgenError(
                "Maternal effects need children and mothers who both have genotypes."
            )
        logger.info(
            f"{(self._mother >= 0).sum():,} samples have a genotyped mother, and can be tested."
        )

    def compute_fingerprint(self, designs: Sequence[Design]) -> str:
        return hash_inputs(self._individual, self._pedigree.sources, self._mother)

    def select_traits(self, traits: Traits) -> Traits:
        """Return the rows of `traits` for samples whose mother is genotyped."""
        table = to_sample_table(traits, "traits")
        rows = match_rows(make_sample_index(self._ids, "genotypes"), table, "traits")
        if not (is_selected := (rows >= 0) & (self._mother >= 0)).any():
            raise DaskgenError("No sample in traits has a mother with genotypes.")
        return traits.iloc[rows[is_selected]]

    def fit(self, designs: DesignPairs, ploidy: PloidyModel, n_variants: int) -> ScanModels:
        groups = fit_model_groups(designs, self._fit_design)
        return ScanModels(
            {key: broadcast_value(value) for key, value in groups.items()},
            find_sex_linked_variants(ploidy, n_variants).view(np.int8),
            OUTPUTS,
            100 + sum(len(design.traits) * (2 * len(design.columns) + 5) for _, design in designs),
            tester=MaternalTester,
            attrs={"maternal": 1},
        )

    def _fit_design(self, design: Design) -> list[MaternalModel]:
        fits = fit_traits(design, self._options)
        mothers = self._mother[design.samples]
        rows, columns, kinship = compute_subset_kinship(
            self._pedigree, self._individual[design.samples]
        )
        is_used = (rows != columns) & (kinship >= _MIN_KINSHIP)
        rows, columns = rows[is_used], columns[is_used]
        features = np.column_stack([2.0 * kinship[is_used], mothers[rows] == mothers[columns]])
        models = []
        for fit in fits:
            scale = fit.dispersion * np.sqrt(fit.weights[rows] * fit.weights[columns])
            products = fit.residuals[rows] * fit.residuals[columns]
            coefficients = np.linalg.lstsq(features * scale[:, None], products)[0]
            values = scale * np.clip(features @ coefficients, 0, _MAX_CORRELATION)
            covariance = sparse.csr_array((values, (rows, columns)), (len(mothers),) * 2)
            models.append(MaternalModel(fit, mothers, covariance, self._options.saddlepoint))
        return models
