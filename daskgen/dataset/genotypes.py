"""Build the genotype source and matrix of a Dataset."""

import xarray as xr

from daskgen.dataset.contigs import find_autosomal_variants
from daskgen.dataset.haploid_calls import patch_haploid_half_calls
from daskgen.dataset.labels import check_genotypes
from daskgen.dataset.select import select_calls
from daskgen.engine.coding import CodingFunction
from daskgen.engine.genotype_matrix import EncodedMatrix, VariantTotals
from daskgen.engine.resources import Workers
from daskgen.engine.sources import GenotypeSource, resolve_source
from daskgen.errors import DaskgenError, check_choice
from daskgen.log import logger
from daskgen.typing import Array

GENOTYPE_FIELDS = ("auto", "GT", "DS")


def make_genotype_source(ds: xr.Dataset, field: str = "GT") -> GenotypeSource:
    """Return a source of hard calls ("GT"), dosages ("DS"), or dosages if present ("auto").

    A sample that has only half calls on X, outside the pseudo-autosomal regions, is haploid there.
    """
    check_genotypes(ds)
    check_choice("field", field, GENOTYPE_FIELDS)
    if field == "GT" or (field == "auto" and "call_DS" not in ds):
        return patch_haploid_half_calls(ds, resolve_source(ds["call_genotype"].data))
    if "call_DS" not in ds or ds["call_DS"].dims[:2] != ("variants", "samples"):
        raise DaskgenError('field is "DS", but ds has no dosages (call_DS). Use field="GT".')
    return patch_haploid_half_calls(
        ds, resolve_source(ds["call_genotype"].data, ds["call_DS"].data)
    )


def make_subset_source(ds: xr.Dataset, variants: Array | None, field: str = "GT") -> GenotypeSource:
    """Return `make_genotype_source` for `variants`, a mask or row indices; None selects all."""
    return make_genotype_source(select_calls(ds, variants), field)


def get_source_field(source: GenotypeSource) -> str:
    return "DS" if source.has_dosages else "GT"


def describe_source(source: GenotypeSource) -> str:
    kind = "dosages (DS)" if source.has_dosages else "hard calls (GT)"
    return f"{kind} of {source.n_samples:,} samples x {source.n_variants:,} variants"


def make_autosomal_matrix(
    ds: xr.Dataset, coding: CodingFunction, workers: Workers, analysis: str, field: str
) -> tuple[EncodedMatrix, Array | None]:
    """Return the matrix of the autosomal variants, and their mask (None if all are autosomal)."""
    check_genotypes(ds)
    variant_mask = find_autosomal_variants(ds, analysis)
    source = make_subset_source(ds, variant_mask, field)
    logger.info(f"{analysis} uses {describe_source(source)}, on {workers}.")
    return EncodedMatrix(source, coding, workers), variant_mask


def check_polymorphic(totals: VariantTotals, min_maf: float) -> None:
    """Raise if no polymorphic variant passed `min_maf`."""
    if totals.heterozygosity == 0 or totals.sum_of_squares == 0:
        raise DaskgenError(
            f"No variant varies among these samples with a minor allele frequency of at least "
            f"{min_maf:g}. Lower min_maf (--min-maf), or select more variants and samples."
        )
