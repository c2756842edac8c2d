"""Genotype codings: the four values that represent codes 0, 1, 2 and missing at each variant."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from daskgen.engine.blocks import count_samples
from daskgen.errors import check_choice, check_range
from daskgen.typing import Array

# Maps genotype counts (variants x 4) to the codes' values. A row of NaN excludes the variant.
type CodingFunction = Callable[[Array], Array]

GENETIC_MODELS = {
    "additive": (0, 1, 2),
    "carrier": (0, 1, 1),
    "dominant": (0, 1, 1),
    "recessive": (0, 0, 1),
}


def count_called(counts: Array) -> Array:
    return count_samples(counts) - counts[:, 3]


def compute_alt_frequency(counts: Array) -> Array:
    """Compute the ALT allele frequency over called samples; NaN if there are none."""
    n_called = count_called(counts)
    return (counts[:, 1] + 2 * counts[:, 2]) / np.where(n_called > 0, 2 * n_called, np.nan)


def count_minor_alleles(counts: Array) -> Array:
    return counts[:, 1] + 2 * np.minimum(counts[:, 0], counts[:, 2])


@dataclass(frozen=True)
class Coding:
    """A genetic model and its standardization. Missing calls are mean-imputed.

    Parameters
    ----------
    model
        "additive" counts ALT alleles. "dominant" (or "carrier") codes one or two ALT alleles as 1,
        and "recessive" codes two as 1.
    center
        Subtract each variant's mean.
    scale
        Divide by the binomial standard deviation: sqrt(2p(1 - p)) for the additive model, and
        sqrt(f(1 - f)) for the others, where f is the fraction of samples coded 1.
    min_maf
        Exclude variants with a lower minor allele frequency (MAF). Variants without a call are
        always excluded.

    Raises
    ------
    DaskgenError
        If `model` is unknown, or `min_maf` is outside 0 to 0.5.

    Examples
    --------
    >>> standardized = dg.GenotypeMatrix(ds, dg.Coding(scale=True, min_maf=0.01))
    >>> standardized.shape == (ds.sizes["samples"], ds.sizes["variants"])
    True
    """

    model: str = "additive"
    center: bool = True
    scale: bool = False
    min_maf: float = 0.0

    def __post_init__(self) -> None:
        check_choice("coding", self.model, GENETIC_MODELS)
        check_range("min_maf", self.min_maf, 0, 0.5)

    def __call__(self, counts: Array) -> Array:
        levels, n_called = GENETIC_MODELS[self.model], count_called(counts)
        is_included = (n_called > 0) & (
            count_minor_alleles(counts) >= 2 * n_called * self.min_maf - 1e-9
        )
        mean = (levels[1] * counts[:, 1] + levels[2] * counts[:, 2]) / np.where(
            is_included, n_called, np.nan
        )
        factor = np.where(is_included, 1.0, np.nan)
        if self.scale:
            variance = mean * (1 - mean / levels[2])
            factor /= np.sqrt(np.where(variance > 0, variance, 1))
        center = mean if self.center else 0.0
        return np.column_stack([(value - center) * factor for value in (*levels, mean)])
