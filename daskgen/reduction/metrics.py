"""Metrics of the information that one variable retains from a group of features.

Each factory takes (features, samples) values and returns a function of a list of row indices.
"""

from collections.abc import Callable
from numbers import Real

import numpy as np

from daskgen.errors import DaskgenError
from daskgen.typing import Array

type InformationMeasure = Callable[[list[int]], float]


def normalize_rows(values: Array) -> Array:
    """Center each row and scale it to unit norm. Constant rows become zero."""
    centered = values - values.mean(axis=-1, keepdims=True)
    norms = np.sqrt(np.vecdot(centered, centered))[..., None]
    varies = values.min(axis=-1, keepdims=True) < values.max(axis=-1, keepdims=True)
    return centered / np.where(varies & (norms > 0), norms, np.inf)


def compute_smaller_gram(rows: Array) -> Array:
    return rows @ rows.T if len(rows) <= rows.shape[1] else rows.T @ rows


def make_icc_measure(values: Array) -> InformationMeasure:
    """Build the single-measure one-way intraclass correlation, ICC(1)."""

    def measure(members: list[int]) -> float:
        columns = values[members]
        (k, n), means = columns.shape, columns.mean(axis=0)
        ms_between, ms_within = (
            k * means.var(ddof=1),
            ((columns - means) ** 2).sum() / (n * (k - 1)),
        )
        return (ms_between - ms_within) / (ms_between + (k - 1) * ms_within)

    return measure


def make_min_r2_measure(values: Array) -> InformationMeasure:
    """Build the minimum squared correlation between a member and the members' mean."""
    centered = values - values.mean(axis=1, keepdims=True)
    norms = np.sqrt(np.vecdot(centered, centered))

    def measure(members: list[int]) -> float:
        columns = centered[members]
        total = columns.sum(axis=0)
        norm = np.sqrt(total @ total)
        return (np.abs(columns @ total / norms[members]).min() / norm) ** 2 if norm else 0.0

    return measure


def make_pc1_measure(values: Array) -> InformationMeasure:
    """Build the fraction of variance explained by the standardized members' first component."""
    normalized = normalize_rows(values)
    return lambda members: (
        np.linalg.eigvalsh(compute_smaller_gram(normalized[members]))[-1] / len(members)
    )


def count_bins(n_samples: int) -> int:
    """Truncate the floating-point cube root, so that 64 samples give 3 bins and 65 give 4."""
    return max(int(n_samples ** (1 / 3)), 1)


def make_stdmi_measure(values: Array) -> InformationMeasure:
    """Build the mutual information of the binned members and mean, divided by joint entropy."""
    from scipy.special import digamma

    n = values.shape[1]
    steps = np.arange(1, count_bins(n))
    cuts = steps * (n // count_bins(n)) - (steps > n % count_bins(n))

    def discretize_rows(rows: Array) -> Array:  # equal-frequency bins
        return (rows[..., None, :] > np.sort(rows)[..., cuts, None]).sum(axis=-2, dtype=np.uint64)

    def estimate_entropy(codes: Array) -> float:  # shrinkage (Hausser and Strimmer, 2009)
        codes = np.sort(codes)
        edges = np.flatnonzero(np.concatenate(([True], codes[1:] != codes[:-1], [True])))
        counts = edges[1:] - edges[:-1]
        m, squares = len(counts), int(counts @ counts)
        numerator, denominator = m * (n * n - squares), (n - 1) * (squares * m - n * n)
        if numerator >= denominator:
            return np.log(m)
        counts = counts + numerator * n / ((denominator - numerator) * m)
        total = counts.sum()
        return counts @ (digamma(total + 1) - digamma(counts + 1)) / total

    # Hash each pattern of bins to a random 64-bit sum; collisions are negligible.
    keys = np.random.default_rng(0).integers(1 << 64, size=len(values) + 1, dtype=np.uint64) | 1
    hashes = discretize_rows(values) * keys[1:, None]

    def measure(members: list[int]) -> float:
        patterns = hashes[members].sum(axis=0)
        mean = discretize_rows(
            values[members].sum(axis=0, dtype=np.longdouble).astype(float) / len(members)
        )
        joint = estimate_entropy(patterns + mean * keys[0])
        return (
            max(estimate_entropy(patterns) + estimate_entropy(mean) - joint, 0) / joint
            if joint
            else 0.0
        )

    return measure


def wrap_custom_metric(metric: Callable[[Array], float], values: Array) -> InformationMeasure:
    def measure(members: list[int]) -> float:
        value = metric(values[members].T)
        if not isinstance(value, Real):
            raise DaskgenError(f"metric must return one number; got {type(value).__name__}.")
        return float(value)

    return measure


METRICS = {
    "icc": make_icc_measure,
    "minr2": make_min_r2_measure,
    "pc1": make_pc1_measure,
    "stdmi": make_stdmi_measure,
}
