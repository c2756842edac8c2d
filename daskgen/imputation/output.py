"""Assembly of store chunks from imputed dosages and observed calls."""

from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from daskgen.dataset.labels import get_contig_ids, get_sample_ids, load_array, to_string_array
from daskgen.imputation.chunk_reader import (
    ALLELES_COLUMN,
    FILTER_COLUMN,
    ID_COLUMN,
    LENGTH_COLUMN,
    LOW_PLANE,
    NEGATIVE_PLANE,
    PHASED_PLANE,
    QUALITY_COLUMN,
)
from daskgen.imputation.ploidy import ImputedPloidy
from daskgen.imputation.sites import ImputationSites
from daskgen.io.calls import CallPlanes
from daskgen.io.fields import VcfField
from daskgen.io.location import Location
from daskgen.io.records import GenotypeHeader, VariantRecords
from daskgen.io.store.layout import StoreLayout
from daskgen.io.store.partition import PartitionSummary
from daskgen.io.store.writer import ChunkSummary, write_variants
from daskgen.io.store.zarr_array import CACHE_ENCODING, ZarrArray
from daskgen.kernels.dosages import SCALES
from daskgen.kernels.imputation import compute_hard_calls, count_bits
from daskgen.kernels.packed import LOW_BITS, pack_bits
from daskgen.typing import Array

_DIMS = ("variants", "samples")
IMPUTED_FIELD = VcfField("INFO", "IMP", "0", "Flag", "Imputed: no call was observed")
R2_FIELD = VcfField("INFO", "R2", "1", "Float", "Estimated squared correlation with the truth")


@dataclass(frozen=True)
class ScratchDosages:
    """Temporary arrays of a window's dosages, in hundredths, and its calibration slopes."""

    hundredths: ZarrArray
    slopes: ZarrArray

    @classmethod
    def create(
        cls, directory: Location, shape: tuple[int, int], chunks: tuple[int, int]
    ) -> ScratchDosages:
        hundredths = ZarrArray(
            directory / "units", _DIMS, shape, chunks, np.dtype("u1"), CACHE_ENCODING
        )
        slopes = ZarrArray(
            directory / "slopes", _DIMS[:1], shape[:1], shape[:1], np.dtype("f4"), CACHE_ENCODING
        )
        for array in (hundredths, slopes):
            array.directory.make_directory()
        return cls(hundredths, slopes)


def plan_store_layout(directory: Location, header: GenotypeHeader, n_variants: int) -> StoreLayout:
    summary = PartitionSummary(
        n_rows=n_variants,
        index=0,
        labels=[],
        max_ploidy=2,
        max_alleles=2,
        has_dosages=True,
        dosage_scales=[SCALES[0]],
        n_multiallelic=0,
        field_widths={},
    )
    return StoreLayout.from_summaries(directory, header, [summary])


def build_header(ds: xr.Dataset, panel: xr.Dataset | None, contigs: list[str]) -> GenotypeHeader:
    """Build a header from the target's samples and filters, and either input's genome metadata."""

    def load_labels(source: xr.Dataset, name: str) -> list[str]:
        return to_string_array(load_array(source[name].data)).tolist() if name in source else []

    lengths: dict[str, int] = {}
    attrs: dict[str, str] = {}
    for source in [ds] if panel is None else [ds, panel]:
        attrs |= {name: source.attrs[name] for name in ("species", "build") if name in source.attrs}
        if "contig_length" in source:
            pairs = zip(
                get_contig_ids(source),
                load_array(source["contig_length"].data).tolist(),
                strict=True,
            )
            lengths |= {name: length for name, length in pairs if length > 0}
    filters = load_labels(ds, "filter_id")
    return GenotypeHeader(
        tuple(get_sample_ids(ds)),
        {name: lengths.get(name) for name in contigs},
        dict(zip(filters, load_labels(ds, "filter_description") or filters, strict=True)),
        attrs=attrs,
        fields=(IMPUTED_FIELD, R2_FIELD),
        families=tuple(load_labels(ds, "sample_family_id")),
        sexes=tuple(load_array(ds["sample_sex"].data).tolist()) if "sample_sex" in ds else (),
    )


def estimate_r2(
    sums: Array, squares: Array, slopes: Array, n: Array | int, n_haploid: Array | int = 0
) -> Array:
    """Estimate r2 as dosage variance over expected genotype variance (Li et al., 2010).

    The ratio is multiplied by the calibration `slopes` of true calls on dosages.
    """
    mean = sums / n
    variance, expected = squares / n - mean**2, mean * (1 - mean / 2) * (1 + n_haploid / n)
    return np.where(variance > 1e-12, slopes * variance / expected.clip(1e-12), 0).clip(0, 1)


def write_chunk(
    layout: StoreLayout,
    planes: Array | None,
    panel_labels: Array | None,
    target_labels: Array | None,
    *,
    chunk: int,
    sites: ImputationSites,
    ploidy: ImputedPloidy,
    plane_row: Array,
    dosage_slices: list[tuple[ScratchDosages, slice]],
) -> ChunkSummary:
    """Write one chunk of the store.

    `planes[plane_row]` holds each variant's observed calls or, if untyped, those that give its
    ploidy.
    """
    hundredths = np.concatenate([scratch.hundredths[rows] for scratch, rows in dosage_slices])
    slopes = np.concatenate([scratch.slopes[rows] for scratch, rows in dosage_slices])
    n_samples = hundredths.shape[1]
    low, sums = compute_hard_calls(hundredths)
    padding, observed = np.zeros((2, *low.shape), np.int64)
    if planes is not None:
        typed_planes = planes[plane_row[sites.is_typed]]
        padding = (planes[:, NEGATIVE_PLANE] & ~planes[:, LOW_PLANE])[plane_row] * (plane_row >= 0)[
            :, None
        ]
        observed[sites.is_typed] = _mask_complete_calls(typed_planes, n_samples)
    calls = ploidy.apply_ploidy(
        CallPlanes(n_samples, 2, low, None, False), hundredths, padding, observed
    )
    if planes is not None:
        calls = _restore_observed_calls(calls, typed_planes, observed[sites.is_typed], sites)
    n_observed = count_bits(observed) // 2
    n_haploid = count_bits(ploidy.compute_haploid_mask(padding))
    r2 = estimate_r2(sums[:, 0], sums[:, 1], slopes, n_samples, n_haploid)
    fields = {
        IMPUTED_FIELD.array_name: n_observed == 0,
        R2_FIELD.array_name: (r2 + (1 - r2) * n_observed / n_samples).round(4).astype("f4"),
    }
    rows = replace(
        _build_labeled_rows(sites, list(layout.contigs), panel_labels, target_labels),
        calls=calls,
        dosages=_convert_dosages(hundredths, calls),
        fields={name: values[:, None] for name, values in fields.items()},
    )
    return write_variants(layout, chunk, [rows])


def _convert_dosages(hundredths: Array, calls: CallPlanes) -> Array:
    """Return `hundredths` unchanged, or float dosages with NaN if some calls remain missing."""
    if calls.negative is None or not (missing := calls.negative & calls.low).any():
        return hundredths
    is_missing = np.unpackbits(missing.view(np.uint8), 1, 2 * calls.n_samples, "little")[:, ::2]
    return np.where(is_missing, np.nan, hundredths / (100 + 100 * calls.find_haploid())).astype(
        np.float32
    )


def _mask_complete_calls(planes: Array, n_samples: int) -> Array:
    """Return a mask with both bits set for each call that has no missing allele."""
    missing: Array = planes[:, LOW_PLANE] & planes[:, NEGATIVE_PLANE]
    missing = (missing | missing >> 1) & LOW_BITS
    return pack_bits(np.ones(2 * n_samples, bool)) & ~(missing | missing << 1)


def _restore_observed_calls(
    calls: CallPlanes, planes: Array, observed: Array, sites: ImputationSites
) -> CallPlanes:
    """Overwrite `calls` with the typed variants' complete observed calls and their phase."""
    is_typed, low, negative = sites.is_typed, planes[:, LOW_PLANE], planes[:, NEGATIVE_PLANE]
    low = np.where(sites.swapped[is_typed, None], low ^ ~negative, low)
    calls.low[is_typed] = low & observed | calls.low[is_typed] & ~observed
    if planes.shape[1] > PHASED_PLANE and (phase := planes[:, PHASED_PLANE] & observed).any():
        bits = np.unpackbits(phase.view(np.uint8), axis=1, bitorder="little")[:, ::2]
        phased = np.zeros((len(sites), 4 * phase.shape[1]), np.uint8)
        phased[is_typed] = np.packbits(bits, axis=1, bitorder="little")
        calls = replace(calls, phased=phased)
    return calls


def _build_labeled_rows(
    sites: ImputationSites, contigs: list[str], panel: Array | None, target: Array | None
) -> VariantRecords:
    """Take alleles and IDs from `panel`, else from `target`, which supplies QUAL and FILTER."""
    labels = np.empty((len(sites), 5), object)
    if panel is not None:
        labels[sites.in_panel] = panel
    if target is not None:
        merged, is_target_only = labels[sites.is_typed], ~sites.in_panel[sites.is_typed]
        merged[is_target_only], merged[:, QUALITY_COLUMN:] = (
            target[is_target_only],
            target[:, QUALITY_COLUMN:],
        )
        merged[:, ID_COLUMN] = np.where(
            merged[:, ID_COLUMN] == ".", target[:, ID_COLUMN], merged[:, ID_COLUMN]
        )
        labels[sites.is_typed] = merged
    ids, alleles, filters = (
        "\n".join(labels[:, column]).encode().split(b"\n")
        for column in (ID_COLUMN, ALLELES_COLUMN, FILTER_COLUMN)
    )
    names = np.array([name.encode() for name in contigs], object)[sites.contig].tolist()
    return replace(
        VariantRecords.from_sites(names, sites.position, ids, alleles, filters),
        length=labels[:, LENGTH_COLUMN].astype(np.int32),
        quality=labels[:, QUALITY_COLUMN].astype(np.float32),
    )
