"""Linkage disequilibrium (LD): pruning, r2 with a lead variant, and long-range LD regions."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import xarray as xr

from daskgen.dataset.contigs import ContigKind, classify_contigs, get_contig_numbers
from daskgen.dataset.genotypes import make_genotype_source, make_subset_source
from daskgen.dataset.labels import (
    CONTIG_SHIFT,
    check_genotypes,
    compute_genome_positions,
    load_array,
    make_provenance_attrs,
)
from daskgen.dataset.ld_regions import split_at_gaps
from daskgen.engine.blocks import count_samples
from daskgen.engine.coding import Coding
from daskgen.engine.genotype_matrix import EncodedMatrix, Encoder
from daskgen.engine.resources import get_current_workers
from daskgen.engine.sources import iter_batches
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.errors import check_range
from daskgen.kernels import ld
from daskgen.kernels.packed import count_codes
from daskgen.log import logger
from daskgen.typing import Array

_MIN_TASK_VARIANTS = 1000  # small contigs share a task
# In Mb: the regions of Price et al. (2008) and 17q21, widened to cover GRCh37 and GRCh38.
LONG_RANGE_LD_REGIONS: dict[int, list[tuple[float, float]]] = {
    1: [(47.5, 52.5)],
    2: [(85.5, 101.5), (133.5, 138.5), (182, 190.5)],  # the second holds LCT
    3: [(47, 50.5), (83, 87), (88.5, 96.5)],
    5: [(44, 51.5), (97.5, 101.5), (128.5, 133), (135, 139.5)],
    6: [(25, 35), (56.5, 64.5), (139.5, 142.5)],  # the first holds the MHC
    7: [(55, 67.5)],
    8: [(7, 13), (42.5, 50), (110.5, 115)],  # the first holds the 8p23 inversion
    10: [(36.5, 44)],
    11: [(45.5, 57.5), (87.5, 91.5)],
    12: [(32.5, 42), (110.5, 114)],
    17: [(43, 47.5)],  # the 17q21 inversion
    20: [(32.5, 36.5)],
}


def compute_lead_r2(ds: xr.Dataset, lead: int, rows: Array) -> Array:
    """Return the hard-call r2 of `rows` with the variant at row `lead`; NaN for a row of -1."""

    def build_matrix(requested_rows: Array) -> EncodedMatrix:
        return EncodedMatrix(
            make_subset_source(ds, requested_rows), Coding(), get_current_workers()
        )

    unique_rows = np.unique(rows[rows >= 0])
    values = build_matrix(unique_rows).map_batches(
        partial(
            _correlate_with_lead, lead=build_matrix(np.array([lead])).map_batches(_to_bit_planes)
        )
    )
    return np.where(rows >= 0, values[np.searchsorted(unique_rows, rows)], np.nan)


def _to_bit_planes(packed: Array, counts: Array) -> Array:
    return ld.build_bit_planes(packed, count_samples(counts))


def _correlate_with_lead(packed: Array, counts: Array, lead: Array) -> Array:
    planes, out = np.concatenate([_to_bit_planes(packed, counts), lead]), np.empty(len(packed))
    ld.compute_r2_values(planes, len(packed), np.arange(len(packed)), out)
    return out


def long_range_ld(ds: xr.Dataset) -> xr.DataArray:
    """Flag the variants in known human regions of long-range linkage disequilibrium (LD).

    Unless excluded, such a region can dominate a principal component. No variant is flagged if the
    `species` attribute names another species, or if there are more than 22 numbered autosomes.

    Returns
    -------
    A boolean DataArray over `variants`, for `select(ds, variants=~long_range_ld(ds))`.

    Raises
    ------
    DaskgenError
        If `ds` is not a genotype Dataset.

    References
    ----------
    Price et al. (2008), Am J Hum Genet 83:132.

    Examples
    --------
    >>> dg.long_range_ld(ds).shape
    (1000,)
    """
    check_genotypes(ds)
    numbers = get_contig_numbers(ds)
    is_human = ds.attrs.get("species", "human") == "human"
    is_in_region = np.zeros(ds.sizes["variants"], bool)
    if is_human and numbers[classify_contigs(ds) == ContigKind.AUTOSOME].max(initial=0) <= 22:
        contig, position = (
            load_array(ds["variant_contig"].data),
            load_array(ds["variant_position"].data),
        )
        for number, spans in LONG_RANGE_LD_REGIONS.items():
            rows = np.flatnonzero((numbers == number)[contig])
            is_in_region[rows] = np.searchsorted(np.ravel(spans) * 1e6, position[rows], "right") % 2
    attrs = make_provenance_attrs("long_range_ld")
    return xr.DataArray(is_in_region, dims="variants", name="variant_long_range_ld", attrs=attrs)


def ld_prune(
    ds: xr.Dataset, *, r2: float = 0.2, window_kb: float = 500, min_maf: float = 0.01
) -> xr.DataArray:
    """Prune variants for linkage disequilibrium (LD), so that no pair in a window exceeds `r2`.

    In position order, a variant is retained unless it exceeds `r2` with one already retained. As in
    PLINK, r2 is the squared correlation of hard calls, over the samples called at both variants.

    Parameters
    ----------
    ds
        Genotypes, sorted by position within each contig.
    r2
        The maximum squared correlation between retained variants.
    window_kb
        The maximum distance between compared variants, in kilobases.
    min_maf
        Variants with a lower minor allele frequency, and monomorphic ones, are never retained.

    Returns
    -------
    Booleans over `variants`, which `select` takes.

    Raises
    ------
    DaskgenError
        If the variants are not sorted by position, or an option is out of range.

    Examples
    --------
    >>> pruned = dg.select(ds, variants=dg.ld_prune(ds, r2=0.1))
    >>> 0 < pruned.sizes["variants"] < ds.sizes["variants"]
    True
    """
    check_range("r2", r2, 0, 1)
    check_range("window_kb", window_kb, 0, 3e6)
    matrix = EncodedMatrix(make_genotype_source(ds), Coding(min_maf=min_maf), get_current_workers())
    is_retained = prune_matrix(matrix, compute_genome_positions(ds), r2, round(window_kb * 1000))
    logger.info(
        f"Pruning keeps {is_retained.sum():,} of {len(is_retained):,} variants, on "
        f"{matrix.workers}."
    )
    attrs = make_provenance_attrs("ld_prune", r2=r2, window_kb=window_kb, min_maf=min_maf)
    return xr.DataArray(is_retained, dims="variants", name="variant_pruned_in", attrs=attrs)


def prune_matrix(matrix: EncodedMatrix, positions: Array, r2: float, window: int) -> Array:
    """Return the mask of retained variants. `window` is in units of the genome `positions`."""
    options = {"encoder": matrix.encoder, "r2": float(r2), "window": window}
    tasks = [
        create_task(
            _prune_region,
            matrix.source.read_range(rows),
            positions=positions[rows.start : rows.stop],
            **options,
        )
        for rows in split_at_gaps(np.diff(positions >> CONTIG_SHIFT), _MIN_TASK_VARIANTS)
    ]
    return np.concatenate(compute_tasks(tasks, "Pruning", matrix.limit_workers(0)))


def _prune_region(
    blocks: Iterable[Array], positions: Array, encoder: Encoder, r2: float, window: int
) -> Array:
    is_retained, start = np.zeros(len(positions), bool), 0
    rows, planes = np.empty(0, np.int64), None  # retained variants still within the window
    for packed in iter_batches(blocks, encoder.batch_rows):
        counts = count_codes(packed, encoder.n_samples)
        is_polymorphic = (counts[:, :3] > 0).sum(axis=1) > 1
        eligible_rows = np.flatnonzero(is_polymorphic & ~np.isnan(encoder.coding(counts)[:, 0]))
        new_planes = ld.build_bit_planes(packed[eligible_rows], encoder.n_samples)
        n_retained, rows = len(rows), np.r_[rows, start + eligible_rows]
        planes, retained_indices = (
            new_planes if planes is None else np.r_[planes, new_planes],
            np.arange(len(rows)),
        )
        retained_indices = retained_indices[
            : ld.prune_variants(planes, positions[rows], n_retained, r2, window, retained_indices)
        ]
        is_retained[rows[retained_indices]], start = True, start + len(packed)
        retained_indices = retained_indices[
            positions[rows[retained_indices]] >= positions[start - 1] - window
        ]
        rows, planes = rows[retained_indices], planes[retained_indices]
    return is_retained
