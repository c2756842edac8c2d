"""Kinship of inbred lines, which lack the heterozygous calls that scale KING-robust."""

from dataclasses import dataclass

import numpy as np

from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.gram import GramBlock
from daskgen.engine.gram_tiles import KingTile
from daskgen.typing import Array

MIN_INBREEDING = 0.7  # two generations of selfing give 0.75; ancestry alone gives far less


@dataclass(frozen=True)
class GenotypeMoments:
    """A cohort's inbreeding coefficient, and the mean variance of its ALT counts."""

    inbreeding: float
    variance: float

    @classmethod
    def from_matrix(cls, matrix: EncodedMatrix) -> GenotypeMoments:
        het, expected_het, variance, call_count = matrix.map_batches(_sum_moments).sum(axis=0)
        if expected_het == 0:
            return cls(0, np.nan)
        return cls(float(1 - het / expected_het), float(variance / call_count))


def _sum_moments(_: Array, counts: Array) -> Array:
    """Return one row of the sums, over all calls, that `GenotypeMoments` needs."""
    ref, het, alt = counts[:, :3].T.astype(np.float64)
    n = ref + het + alt
    expected_het = (2 * ref + het) * (2 * alt + het) / np.maximum(2 * n, 1)
    variance = (het * (ref + alt) + 4 * ref * alt) / np.maximum(n - 1, 1)
    return np.array([[het.sum(), expected_het.sum(), variance.sum(), n.sum()]])


class InbredTile(KingTile):
    """Accumulates squared distances, and the number of variants called in both samples."""

    def _finalize_tile(self) -> Array:
        sums = super()._finalize_tile()
        row_count, column_count = sums.shape[1:]
        counts = self._missing_counts[0][:, : 2 * column_count]
        call_counts = counts[:, ::2] + counts[:, 1::2]
        np.subtract(call_counts[-1], call_counts[:row_count], out=sums[1])
        return sums


def finalize_inbred_tile(tile: GramBlock, variance: float) -> GramBlock:
    distance, shared_counts = tile.values[:2]
    divisor = shared_counts.astype(np.float32) * np.float32(4 * variance)
    divisor[shared_counts == 0] = np.nan
    return GramBlock(0.5 - distance.astype(np.float32) / divisor, tile.totals)
