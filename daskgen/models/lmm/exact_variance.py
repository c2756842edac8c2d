"""Retest rare hits of the implicit scan with exact variances.

A calibrated variance is that of a typical variant. With few carriers the variance depends on their
relatedness, so it is computed exactly for potentially significant variants.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskgen.batching import iter_slices
from daskgen.engine.blocks import BlockSampleSelector, count_codes, unpack_block
from daskgen.engine.coding import Coding
from daskgen.engine.encoding import EncodedBatch, EncodingPlan
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.kinship.grm_operator import ImplicitGrm
from daskgen.models.design import Design
from daskgen.models.glm.base import (
    FamilyOptions,
    GenotypeBatch,
    VariantBatch,
    build_orthonormal_basis,
)
from daskgen.models.lmm.implicit_loco import VECTORS_PER_PASS, LocoSystem
from daskgen.models.lmm.lanczos_reml import ProjectedGrm
from daskgen.models.lmm.loco import GRM_CODING, LocoGenotypes
from daskgen.models.lmm.score import MixedNull, build_mixed_tests
from daskgen.typing import Array


@dataclass(frozen=True, repr=False)
class CalibratedFits:
    """A design's implicit fits. They hold no genotypes, which frees worker memory for the scan."""

    genome: LocoGenotypes
    design: Design
    equations: Sequence[LocoSystem]  # for each trait
    nulls: Mapping[int, Sequence[MixedNull]]

    def retest_hits(
        self,
        packed: Array,
        loco_groups: Array,
        retest_mask: Array,
        coding: Coding,
        options: FamilyOptions,
    ) -> Iterator[tuple[int, str, dict[str, Array]]]:
        """Yield (row, trait, results) for each true entry of `retest_mask`, variants x traits."""
        retest_mask = retest_mask & [equations.tau > 0 for equations in self.equations]
        if not retest_mask.any():
            return
        design, subset = self.design, BlockSampleSelector(self.design.samples)
        matrix = EncodedMatrix(self.genome.build_source(), GRM_CODING, get_current_workers())
        reserved_bytes = subset.size * (
            120 * VECTORS_PER_PASS + 80 * len(self.nulls) * len(design.traits)
        )
        matrix.reserve_client_memory(
            packed.nbytes + reserved_bytes, "Solving for rare hits", "scan fewer traits at once"
        )
        grm = ImplicitGrm(matrix, self.genome.loco_groups, VECTORS_PER_PASS)
        for trait in np.flatnonzero(retest_mask.any(axis=0)).tolist():
            equations, trait_rows = self.equations[trait], np.flatnonzero(retest_mask[:, trait])
            adjusted_grm = ProjectedGrm(
                grm, build_orthonormal_basis(design.covariates), equations.weights
            )
            for rows in (trait_rows[s] for s in iter_slices(len(trait_rows), VECTORS_PER_PASS)):
                block = subset(packed[rows])
                g = unpack_block(block, coding(count_codes(block, subset.size)), subset.size)
                ratios = equations.compute_variance_ratios(
                    adjusted_grm, loco_groups[rows], adjusted_grm.adjust_vectors(g.T)
                )
                for row, calls, ratio in zip(rows, block, ratios, strict=True):
                    null = self.nulls[loco_groups[row]][trait]
                    null = replace(null, explained=null.explained[:, :0], ratio=ratio)
                    results = self._test_variant(trait, null, calls[None], coding, options)
                    yield int(row), design.traits[trait], results

    def _test_variant(
        self, trait: int, null: MixedNull, packed: Array, coding: Coding, options: FamilyOptions
    ) -> dict[str, Array]:
        design, n_samples = self.design, len(null.residuals)
        trait_design = replace(
            design, traits=(design.traits[trait],), response=design.response[:, [trait]]
        )
        (model,), counts = (
            build_mixed_tests(trait_design, [null], options),
            count_codes(packed, n_samples),
        )
        values = coding(counts)
        g = unpack_block(packed, values, n_samples)
        squares = g**2 @ (np.ones((n_samples, 1)) if model.weights is None else model.weights)
        genotypes = GenotypeBatch(
            packed,
            values,
            EncodedBatch.from_packed(
                EncodingPlan.from_values(counts, values, False), packed, counts
            ),
        )
        return model.test(VariantBatch(g @ model.vectors, squares, g.__getitem__, genotypes))
