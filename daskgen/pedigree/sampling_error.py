"""The expected sampling variance of a GRM around the pedigree kinship."""

from collections.abc import Iterable

import numpy as np
import xarray as xr

from daskgen.dataset.genotypes import check_polymorphic, make_autosomal_matrix
from daskgen.dataset.labels import check_genotypes, get_sample_ids, make_provenance_attrs
from daskgen.dataset.select import select
from daskgen.engine.blocks import BlockSampleSelector, count_codes, unpack_block
from daskgen.engine.coding import Coding
from daskgen.engine.genotype_matrix import VariantTotals, split_variant_ranges
from daskgen.engine.resources import get_current_workers
from daskgen.engine.sources import iter_batches
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.errors import check_range
from daskgen.pedigree.coefficients import compute_subset_kinship
from daskgen.pedigree.model import PedigreeLike, TooFewIndividualsError, as_pedigree
from daskgen.typing import Array

_MIN_UNRELATED, _MAX_UNRELATED = 10, 1000


def grm_variance(
    pedigree: PedigreeLike, ds: xr.Dataset, *, min_maf: float = 0.01, window: int = 256
) -> xr.Dataset:
    """Estimate the expected squared error of half the standard GRM, summed over its entries.

    The error is ``|R|^2 / K^2 * (|Phi|^2 + trace(Phi)^2)`` (equation 3 of Zhou et al.), where R is
    the correlation matrix of the K variants, Phi the pedigree kinship of the genotyped individuals,
    and ``| |`` the Frobenius norm.

    Parameters
    ----------
    pedigree
        A `Pedigree`, or a path or DataFrame for `read`.
    ds
        Genotypes.
    min_maf
        As for `grm`.
    window
        Variants more than this many rows apart are assumed uncorrelated. For closer pairs, r2 is
        estimated without bias in up to 1,000 unrelated individuals.

    Returns
    -------
    A Dataset of scalars: `squared_error`, its root mean per pair `kinship_se`, and
    `n_effective_variants`, which is ``K^2 / |R|^2``. K is the attribute `n_variants`.

    Raises
    ------
    DaskgenError
        If fewer than 10 unrelated individuals are genotyped, or no variant passes `min_maf`.

    References
    ----------
    Zhou et al. (2020). OpenMendel: a cooperative programming project for statistical genetics. Hum
    Genet 139:61.

    Examples
    --------
    >>> import pandas as pd
    >>> founders = pd.DataFrame({"person": ds.sample_id.values, "father": 0, "mother": 0})
    >>> list(dg.pedigree.grm_variance(founders, ds))
    ['squared_error', 'kinship_se', 'n_effective_variants']
    """
    check_genotypes(ds)
    check_range("window", window, 1, 4096, integer=True)
    pedigree = as_pedigree(pedigree)
    pedigree_indices = pedigree.places_of(get_sample_ids(ds))
    individuals = pedigree_indices[pedigree_indices >= 0]
    rows, columns, kinship = compute_subset_kinship(pedigree, individuals)
    # Exclude the deeper individual of each related pair.
    depth, is_self = pedigree.depth[individuals], rows == columns
    is_unrelated = np.ones(len(individuals), bool)
    is_unrelated[np.where(depth[rows] >= depth[columns], rows, columns)[~is_self]] = False
    is_unrelated &= is_unrelated.cumsum() <= _MAX_UNRELATED
    if is_unrelated.sum() < _MIN_UNRELATED:
        raise TooFewIndividualsError(
            f"Estimating LD needs {_MIN_UNRELATED} unrelated genotyped individuals; the pedigree "
            f"has {is_unrelated.sum()}. Add more families."
        )

    coding, pedigree_ds = Coding(min_maf=min_maf), select(ds, samples=pedigree_indices >= 0)
    matrix, _ = make_autosomal_matrix(
        pedigree_ds, coding, get_current_workers(), "The GRM's variance", "GT"
    )
    workers = matrix.workers.limit_threads(
        matrix.estimate_task_bytes(0) + 40 * window * (window + _MAX_UNRELATED),
        f"A window of {window:,}",
    )
    tasks = []
    for variant_range in split_variant_ranges(
        matrix.source, workers, window, len(matrix.split_ranges(2))
    ):
        extended_range = range(
            variant_range.start, min(variant_range.stop + window, matrix.shape[1])
        )
        tasks.append(
            create_task(
                _sum_squared_correlations,
                matrix.source.read_range(extended_range),
                n_core_variants=len(variant_range),
                coding=coding,
                unrelated=is_unrelated,
                window=window,
            )
        )
    n_variants, off_diagonal = np.sum(compute_tasks(tasks, "LD", workers), axis=0)
    check_polymorphic(VariantTotals(n_variants, n_variants, n_variants), min_maf)

    n_effective = n_variants**2 / (n_variants + 2 * max(off_diagonal, 0))
    kinship = kinship.astype(np.float64)
    error = (kinship**2 @ (2 - is_self) + kinship[is_self].sum() ** 2) / n_effective
    variables = {
        "squared_error": error,
        "kinship_se": np.sqrt(error) / len(individuals),
        "n_effective_variants": n_effective,
    }
    parameters = {"min_maf": min_maf, "window": window, "n_variants": int(n_variants)}
    return xr.Dataset(variables, attrs=make_provenance_attrs("pedigree.grm_variance", **parameters))


def _sum_squared_correlations(
    blocks: Iterable[Array], coding: Coding, unrelated: Array, window: int, n_core_variants: int
) -> tuple[int, float]:
    """Return the count of usable variants among the first `n_core_variants`, and their total r2.

    Each is correlated with the `window` variants that follow it.
    """
    subset, n_used, total = BlockSampleSelector(unrelated), 0, 0.0
    previous = np.empty((0, subset.size))

    def sum_unbiased_r2(first: Array, second: Array, in_window: Array) -> float:
        r = first @ second.T  # 0 where either is constant
        r *= in_window
        r2, n_pairs = np.vdot(r, r), np.count_nonzero(in_window[first.any(1)] & second.any(1))
        return float(r2 - (n_pairs - r2) / (subset.size - 2))

    for batch_index, packed in enumerate(iter_batches(blocks, window)):
        is_used = ~np.isnan(coding(count_codes(packed, len(unrelated)))[:, 0])
        packed = subset(packed)
        counts = count_codes(packed, subset.size)
        values = np.nan_to_num(Coding()(counts)) * is_used[:, None]
        norms = np.sqrt((counts * values**2).sum(axis=1, keepdims=True))
        normalized = unpack_block(packed, values / np.where(norms > 0, norms, 1), subset.size)
        total += sum_unbiased_r2(
            previous, normalized, np.tri(len(previous), len(normalized), dtype=bool)
        )
        if batch_index * window < n_core_variants:
            total += sum_unbiased_r2(
                normalized, normalized, np.tri(len(normalized), k=-1, dtype=bool)
            )
            n_used += int(is_used.sum())
        previous = normalized
    return n_used, total
