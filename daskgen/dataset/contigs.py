"""Contig names and kinds, species, human genome builds and pseudo-autosomal regions (PAR)."""

import re
from enum import IntEnum

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.labels import get_contig_ids, load_array
from daskgen.errors import DaskgenError, check_choice, format_examples
from daskgen.log import logger
from daskgen.typing import Array


class ContigKind(IntEnum):
    AUTOSOME = 0
    X = 1
    Y = 2
    PSEUDO_AUTOSOMAL = 3  # PLINK's XY, PAR1 and PAR2
    MITOCHONDRIAL = 4
    OTHER_SEX = 5  # Z and W


_CHR_PREFIX, _CONTIG_NUMBER = re.compile(r"^CHR_?(?=.)"), re.compile(r"0*([0-9]{1,4})")
_VERSIONED_ACCESSION = re.compile(r"(NC_[0-9]+)\.[0-9]+")
_SYNONYMS = {
    **{f"NC_{number:06}": str(number) for number in range(1, 23)},  # RefSeq's human accessions
    **dict.fromkeys(["NC_000023", "X-LINKED", "XLINKED"], "X"),
    "NC_000024": "Y",
    **dict.fromkeys(["NC_012920", "M", "MITO"], "MT"),
}
_SEX_CONTIG_KINDS = {
    "X": ContigKind.X,
    "Y": ContigKind.Y,
    "Z": ContigKind.OTHER_SEX,
    "W": ContigKind.OTHER_SEX,
}
_SPECIAL_CONTIG_KINDS = dict.fromkeys(["XY", "PAR", "PAR1", "PAR2"], ContigKind.PSEUDO_AUTOSOMAL)
_SPECIAL_CONTIG_KINDS |= {"MT": ContigKind.MITOCHONDRIAL}
_PLINK_ORDER = (ContigKind.X, ContigKind.Y, ContigKind.PSEUDO_AUTOSOMAL, ContigKind.MITOCHONDRIAL)

# PLINK numbers X, Y, XY and MT after a species' last autosome.
N_AUTOSOMES = {"human": 22, "cow": 29, "dog": 38, "horse": 31, "mouse": 19, "sheep": 26}
SPECIES = (*N_AUTOSOMES, "other")


def normalize_contig(name: str) -> str:
    """Return the canonical contig name: "1" for chr1, 01 or NC_000001.11, and "MT" for chrM."""
    name = _CHR_PREFIX.sub("", name.upper())
    if number := _CONTIG_NUMBER.fullmatch(name):
        return number[1]
    accession = _VERSIONED_ACCESSION.fullmatch(name)
    return _SYNONYMS.get(accession[1] if accession else name, name)


def normalize_contigs(names: Array | pd.Series) -> Array:
    """Return `normalize_contig` of each of `names`, as an object array."""
    codes, unique_names = pd.factorize(names, use_na_sentinel=False)
    return np.array([normalize_contig(str(name)) for name in unique_names], object)[codes]


def classify_contig(normalized_name: str) -> ContigKind:
    """Classify a contig by its normalized name.

    A scaffold such as X_RANDOM follows its chromosome.
    """
    return _SPECIAL_CONTIG_KINDS.get(normalized_name) or _SEX_CONTIG_KINDS.get(
        normalized_name.partition("_")[0], ContigKind.AUTOSOME
    )


def get_normalized_contigs(ds: xr.Dataset) -> Array:
    return normalize_contigs(get_contig_ids(ds))


def get_contig_numbers(ds: xr.Dataset) -> Array:
    """Return each contig's number, or 0 if its name is not numeric."""
    return np.array(
        [int(name) if _CONTIG_NUMBER.fullmatch(name) else 0 for name in get_normalized_contigs(ds)],
        int,
    )


def classify_contigs(ds: xr.Dataset, *, strict: bool = True) -> Array:
    """Return the `ContigKind` of each contig. The `species` attribute interprets numeric names."""
    kinds = np.array([classify_contig(name) for name in get_normalized_contigs(ds)], np.int8)
    names, numbers = get_contig_ids(ds), get_contig_numbers(ds)
    species = ds.attrs.get("species")
    if species is None and strict:
        is_ambiguous = (numbers >= 23) & (numbers <= 26)
        is_resolved = numbers.max(initial=0) > 26 or (kinds == ContigKind.X).any()
        if (
            not is_resolved
            and is_ambiguous.any()
            and is_ambiguous[load_array(ds["variant_contig"].data)].any()
        ):
            raise DaskgenError(
                f"Contigs {format_examples(names[is_ambiguous], 4)} are PLINK's codes for X, Y, XY "
                "and MT in humans, but autosomes in many other species. Set --species or "
                f"open_store(species=) to one of {', '.join(SPECIES)}."
            )
    elif species in N_AUTOSOMES:
        for number, kind in enumerate(_PLINK_ORDER, N_AUTOSOMES[species] + 1):
            kinds[numbers == number] = kind
    return kinds


def find_autosomal_variants(ds: xr.Dataset, analysis: str) -> Array | None:
    """Return a mask of the autosomal variants, or None if all variants are autosomal."""
    is_non_autosome = classify_contigs(ds) != ContigKind.AUTOSOME
    if not is_non_autosome.any():
        return None
    contig = load_array(ds["variant_contig"].data)
    is_excluded = is_non_autosome[contig]
    if not is_excluded.any():
        return None
    excluded_contigs = ", ".join(get_contig_ids(ds)[np.unique(contig[is_excluded])][:8])
    if is_excluded.all():
        raise DaskgenError(
            f"{analysis} uses autosomes, but all the variants are on {excluded_contigs}."
        )
    logger.info(
        f"{analysis} excludes {is_excluded.sum():,} non-autosomal variants ({excluded_contigs})."
    )
    return ~is_excluded


# GRCh37 has no sequence on X before 60,001, so both builds can start at 10,001.
_PAR_REGIONS = {
    "GRCh37": {
        ContigKind.X: ((10_001, 2_699_520), (154_931_044, 155_260_560)),
        ContigKind.Y: ((10_001, 2_649_520), (59_034_050, 59_363_566)),
    },
    "GRCh38": {
        ContigKind.X: ((10_001, 2_781_479), (155_701_383, 156_030_895)),
        ContigKind.Y: ((10_001, 2_781_479), (56_887_903, 57_217_415)),
    },
}
# The lengths of chromosomes X and 1.
_CONTIG_LENGTHS = {"GRCh37": (155_270_560, 249_250_621), "GRCh38": (156_040_895, 248_956_422)}
_REFERENCE_PATTERNS = {
    "GRCh37": r"grch37|hg19|hs37|[\W_][bv]37",
    "GRCh38": r"grch38|hg38|hs38|assembly38",
}


def infer_genome_build(ds: xr.Dataset) -> str | None:
    """Return the `build` attribute, or infer it from contig lengths or the VCF reference line."""
    if (build := ds.attrs.get("build")) is not None:
        check_choice("build", build, _PAR_REGIONS)
        return str(build)
    lengths = load_array(ds["contig_length"].data) if "contig_length" in ds else np.empty(0)
    meta = ds.attrs.get("vcf_meta_information", ())
    reference = " ".join(f" {value}" for key, value in meta if key in ("reference", "assembly"))
    candidates = [
        name
        for name, build_lengths in _CONTIG_LENGTHS.items()
        if np.isin(build_lengths, lengths).any()
    ] or [
        name for name, pattern in _REFERENCE_PATTERNS.items() if re.search(pattern, reference, re.I)
    ]
    return candidates[0] if len(candidates) == 1 else None


def classify_variants(ds: xr.Dataset, *, strict: bool = True) -> Array | None:
    """Return each variant's `ContigKind`, distinguishing the PAR; None if all are autosomal.

    Unless `strict`, ambiguous contigs count as autosomes, and a variant in the PAR of either build
    counts as pseudo-autosomal.
    """
    kind_by_contig = classify_contigs(ds, strict=strict)
    if (
        not kind_by_contig.any()
        or not (kinds := kind_by_contig[load_array(ds["variant_contig"].data)]).any()
    ):
        return None
    rows = np.flatnonzero((kinds == ContigKind.X) | (kinds == ContigKind.Y))
    has_par_contig = (kinds == ContigKind.PSEUDO_AUTOSOMAL).any()
    if len(rows) == 0 or ds.attrs.get("species", "human") != "human":
        return kinds
    position, build = load_array(ds["variant_position"].data)[rows], infer_genome_build(ds)
    if build is None and has_par_contig:
        return kinds
    if build is None and position.max() > _CONTIG_LENGTHS["GRCh37"][0]:
        build = "GRCh38"
    par_masks = [
        _is_in_par(name, kinds[rows], position) for name in ([build] if build else _PAR_REGIONS)
    ]
    if strict and (is_ambiguous := par_masks[0] != par_masks[-1]).any():
        raise DaskgenError(
            f"Whether {is_ambiguous.sum():,} variants on X or Y are pseudo-autosomal depends on "
            "the genome build, which is unknown. Set --build or open_store(build=) to "
            f"{' or '.join(_PAR_REGIONS)}. If the samples are not human, set --species."
        )
    kinds[rows[par_masks[0] | par_masks[-1]]] = ContigKind.PSEUDO_AUTOSOMAL
    return kinds


def _is_in_par(build: str, kinds: Array, position: Array) -> Array:
    is_inside = np.zeros(len(kinds), bool)
    for kind, regions in _PAR_REGIONS[build].items():
        for start, end in regions:
            is_inside |= (kinds == kind) & (position >= start) & (position <= end)
    return is_inside
