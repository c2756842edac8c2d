"""Two-sided exact tests on counts, as -log10 p, which does not underflow."""

from functools import lru_cache

import numpy as np

from daskgen.kernels.fisher_exact import compute_log_p_values, fill_log_gamma
from daskgen.typing import Array


@lru_cache(maxsize=4)
def _build_log_gamma_table(bits: int) -> Array:
    table = np.zeros(1 << bits)
    fill_log_gamma(table)
    return table


def compute_fisher_neg_log10_p(a: Array, b: Array, c: Array, d: Array) -> Array:
    """Apply Fisher's exact test to the tables [[a, b], [c, d]]."""
    tables, out = np.column_stack([a, b, c, d]).astype(np.float64), np.empty(len(a))
    max_total = int(np.max(a + b + c + d, initial=0))
    compute_log_p_values(tables, _build_log_gamma_table((2 * max_total + 8).bit_length()), out)
    return np.abs(out) / np.log(10)


def compute_hwe_neg_log10_p(counts: Array) -> Array:
    """Test HWE for rows that start with the counts of 0, 1 and 2 ALT alleles; NaN if all are zero.

    By Legendre's duplication formula, h! / 2^h is proportional to (h/2)! ((h-1)/2)!. So the test of
    Wigginton and colleagues (2005) is Fisher's, with the h heterozygotes split between two cells.
    """
    ref, het, alt = counts[:, :3].T
    neg_log10_p = compute_fisher_neg_log10_p(ref, het / 2, (het - 1) / 2, alt)
    return np.where(ref + het + alt > 0, neg_log10_p, np.nan)


def compute_heterozygote_deficit(counts: Array) -> Array:
    """Compute 1 - observed / expected heterozygotes per row; zero if none is expected."""
    ref, het, alt = counts[:, :3].T.astype(np.float64)
    expected = (2 * ref + het) * (2 * alt + het) / np.maximum(2 * (ref + het + alt), 1)
    return 1 - np.divide(het, expected, out=np.ones(len(het)), where=expected > 0)
