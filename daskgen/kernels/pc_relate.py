"""Genotype residuals from individual-specific allele frequencies, for PC-Relate."""

import numpy as np

from daskgen.kernels.jit import kernel
from daskgen.typing import Array


@kernel
def fill_residuals(observed: Array, expected: Array, min_maf: float, out: Array) -> None:
    """Fill `out` with residuals and binomial SDs; 0 if `observed` is NaN or MAF <= `min_maf`."""
    for k in range(len(expected)):
        for i in range(expected.shape[1]):
            frequency, residual = expected[k, i], observed[k, i] - expected[k, i]
            is_included = (frequency > min_maf) & (frequency < 1 - min_maf) & (residual == residual)
            out[0, k, i] = residual if is_included else 0.0
            out[1, k, i] = np.sqrt(np.float32(frequency * (1 - frequency) if is_included else 0.0))
