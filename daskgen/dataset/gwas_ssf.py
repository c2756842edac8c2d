"""Write summary statistics in GWAS-SSF v1.1, the GWAS Catalog's format."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
import yaml

from daskgen.batching import iter_slices
from daskgen.dataset.contigs import (
    SPECIES,
    ContigKind,
    classify_contigs,
    get_contig_numbers,
    get_normalized_contigs,
)
from daskgen.dataset.labels import CONTIG_SHIFT, to_string_array
from daskgen.dataset.output import MAX_OPEN_FILES, OutputColumns, escape_file_name
from daskgen.dataset.streaming import map_variant_blocks
from daskgen.dataset.sumstats import SSF_COLUMNS, label_site_columns
from daskgen.errors import DaskgenError, check_choice, format_examples
from daskgen.io.location import Location, PathLike
from daskgen.io.outputs import open_outputs, parse_local_prefix
from daskgen.io.tables.tsv import StringColumn, format_header, format_rows
from daskgen.log import logger
from daskgen.typing import Array

# The export status of a variant. The first applicable reason is used.
_STATUSES = ("written", "other_contig", "no_position", "not_acgt", "not_tested")
_CHROMOSOME_CODES = {
    ContigKind.X: 23,
    ContigKind.PSEUDO_AUTOSOMAL: 23,
    ContigKind.Y: 24,
    ContigKind.MITOCHONDRIAL: 25,
}
_BASES, _RSID = re.compile("[ACGT]+"), re.compile("rs[0-9]+")
_SAMPLE_FIELDS = (
    "sample_size",
    "case_control_study",
    "case_count",
    "control_count",
    "sample_ancestry_category",
    "sample_ancestry",
    "ancestry_method",
)
_LIST_FIELDS = (
    "trait_description",
    "ontology_mapping",
    "genotyping_technology",
    "adjusted_covariates",
    *_SAMPLE_FIELDS[4:],
)
_MANDATORY_FIELDS = (
    "genome_assembly",
    "genotyping_technology",
    "sample_size",
    "sample_ancestry_category",
)
_GENERATED_FIELDS = ("data_file_name", "file_type", "data_file_md5sum", "is_sorted", "samples")


def write_ssf(
    hits: xr.Dataset | Iterator[xr.Dataset],
    prefix: PathLike,
    *,
    build: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    species: str | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write summary statistics in GWAS-SSF v1.1, the GWAS Catalog's format.

    Each trait gets PREFIX.TRAIT.ssf.tsv and PREFIX.TRAIT.ssf.tsv-meta.yaml. A mandatory metadata
    field that is neither in `hits` nor in `metadata` is written as null, and logged.

    Parameters
    ----------
    hits
        A result of `gwas`, or an iterator over consecutive batches of one trait's variants.
    prefix
        The prefix of the output paths.
    build
        The genome assembly, such as "GRCh38".
    metadata
        Additional fields, by their GWAS-SSF names, such as `genotyping_technology`,
        `sample_ancestry_category` and `sample_size`.
    species
        As for `open_store`: determines whether contigs 23 to 26 are PLINK's codes.
    overwrite
        Replace existing files, once the new ones are complete.

    Returns
    -------
    pandas.DataFrame
        One row per trait, with its `file`, the count of variants `written`, and the counts omitted:
        `other_contig` (not 1 to 22, X, Y or MT), `no_position`, `not_acgt` and `not_tested`.

    Raises
    ------
    DaskgenError
        If `hits` lacks a required statistic, or an output exists and `overwrite` is false.

    Examples
    --------
    >>> counts = dg.write_ssf(hits, "study", build="GRCh38")
    >>> counts.index.tolist()
    ['height']
    """
    later_batches: Iterator[xr.Dataset] = iter(())
    is_batched = isinstance(hits, Iterator)
    if not isinstance(hits, xr.Dataset) and is_batched:
        later_batches, hits = hits, next(hits, xr.Dataset())
    required = [*SSF_COLUMNS, "variant_allele", "variant_id"]
    if not isinstance(hits, xr.Dataset) or any(name not in hits for name in required):
        raise DaskgenError(
            "hits must be a result of gwas, with the alleles, effects, standard errors, "
            "frequencies and p-values that GWAS-SSF requires."
        )
    if species is not None:
        check_choice("species", species, SPECIES)
    hits = _prepare_batch(hits, species)
    if is_batched and hits.sizes["traits"] > 1:
        raise DaskgenError(f"Batches of hits must have one trait; got {hits.sizes['traits']}.")
    user_fields = validate_metadata(metadata) | ({"genome_assembly": build} if build else {})
    traits = to_string_array(hits["traits"].values).tolist()
    summaries: list[_SsfSummary] = []
    null_fields: dict[str, None] = {}
    with open_outputs(
        parse_local_prefix(prefix), get_ssf_suffixes(traits), overwrite=overwrite, inputs=[hits]
    ) as target:
        files = [target.with_suffix(suffix) for suffix in get_ssf_suffixes(traits)[len(traits) :]]
        for trait_slice in iter_slices(len(files), MAX_OPEN_FILES):
            batches = (_prepare_batch(batch, species) for batch in later_batches)
            summaries += _write_tables(
                chain([hits.isel(traits=trait_slice)], batches), files[trait_slice]
            )
        for i, (file, summary) in enumerate(zip(files, summaries, strict=True)):
            fields = _infer_metadata(hits.isel(traits=i)) | user_fields
            null_fields |= dict.fromkeys(name for name in _MANDATORY_FIELDS if fields[name] is None)
            _write_metadata(fields, file, summary)
    for summary in summaries:
        omitted = ", ".join(
            f"{count:,} {status}"
            for status, count in zip(_STATUSES[1:], summary.counts[1:], strict=True)
            if count
        )
        logger.info(
            f"Wrote {summary.counts[0]:,} variants as GWAS-SSF; omitted: {omitted or 'none'}."
        )
    if null_fields:
        logger.info(f"Before submitting, set the fields that are null: {', '.join(null_fields)}.")
    table = pd.DataFrame(
        [file_summary.counts for file_summary in summaries],
        pd.Index(traits, name="trait"),
        list(_STATUSES),
    )
    return table.assign(file=[file.url for file in files])


def get_ssf_suffixes(traits: Sequence[str]) -> list[str]:
    """Return the suffixes of the traits' metadata files, then those of their tables."""
    return [
        f".{escape_file_name(trait)}.ssf.tsv{end}" for end in ("-meta.yaml", "") for trait in traits
    ]


def _prepare_batch(hits: xr.Dataset, species: str | None) -> xr.Dataset:
    hits = hits if species is None else hits.assign_attrs(species=species)
    return hits if "traits" in hits.dims else hits.expand_dims("traits").transpose(..., "traits")


def validate_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `metadata` as YAML-native values; raise if it sets a generated field."""
    try:
        fields = yaml.safe_load(yaml.safe_dump(dict(metadata or {}), sort_keys=False))
    except yaml.YAMLError, TypeError, ValueError:
        raise DaskgenError(
            f"metadata must map names to strings, numbers or lists; got {metadata!r}."
        ) from None
    if reserved_names := [name for name in fields if name in _GENERATED_FIELDS]:
        raise DaskgenError(
            f"metadata must not set {format_examples(reserved_names, 5)}, which daskgen writes. "
            "Put sample fields, such as sample_size, at the top level."
        )
    return dict(fields)


def _infer_metadata(hits: xr.Dataset) -> dict[str, Any]:
    fields: dict[str, Any] = {"trait_description": str(hits["traits"].values)}
    fields |= dict.fromkeys(_MANDATORY_FIELDS) | {
        "coordinate_system": "1-based",
        "is_harmonised": False,
    }
    if "family" in hits.attrs:
        fields["case_control_study"] = hits.attrs["family"] == "logistic"
    if "daskgen_version" in hits.attrs:
        fields["analysis_software"] = f"daskgen {hits.attrs['daskgen_version']}"
    if covariates := hits.attrs.get("covariates", "").split(", ")[1:]:  # after the intercept
        fields["adjusted_covariates"] = covariates
    return fields


class _SsfSummary:
    """The status counts, MD5 digest and sort order of a table, accumulated while it is written."""

    def __init__(self) -> None:
        self.counts = np.zeros(len(_STATUSES), np.int64)
        self.digest = hashlib.md5(usedforsecurity=False)
        self.is_sorted, self._last_key = True, 0

    def add_block(self, part: _SsfBlock) -> None:
        self.counts += part.counts
        self.digest.update(part.lines)
        sort_keys = np.r_[self._last_key, part.sort_keys]
        self.is_sorted &= bool((np.diff(sort_keys) >= 0).all())
        self._last_key = sort_keys[-1]


@dataclass(frozen=True)
class _SsfBlock:
    lines: bytes
    counts: Array
    sort_keys: Array


def _write_metadata(fields: dict[str, Any], file: Location, summary: _SsfSummary) -> None:
    fields = {
        key: [value] if key in _LIST_FIELDS and isinstance(value, str) else value
        for key, value in fields.items()
    }
    samples = {name: fields.pop(name) for name in _SAMPLE_FIELDS if name in fields}
    fields |= {
        "samples": [samples],
        "data_file_name": file.url.rpartition("/")[2],
        "file_type": "GWAS-SSF v1.1",
        "data_file_md5sum": summary.digest.hexdigest(),
        "is_sorted": summary.is_sorted,
        "date_metadata_last_modified": date.today(),
    }
    file.with_suffix("-meta.yaml").write(yaml.safe_dump(fields, sort_keys=False).encode())


def _compute_chromosome_codes(hits: xr.Dataset) -> Array:
    """Return the GWAS-SSF chromosome number of each contig, or 0 if it has none."""
    contigs = zip(
        get_normalized_contigs(hits), classify_contigs(hits), get_contig_numbers(hits), strict=True
    )
    codes = [
        # a scaffold has none
        0 if "_" in name else _CHROMOSOME_CODES.get(kind, number * (number <= 22))
        for name, kind, number in contigs
    ]
    return np.array(codes, np.int64)


def _write_tables(batches: Iterator[xr.Dataset], files: Sequence[Location]) -> list[_SsfSummary]:
    with ExitStack() as stack:
        outputs = [stack.enter_context(file.open_write()) for file in files]
        summaries = [_SsfSummary() for _ in files]
        for index, hits in enumerate(batch for batch in batches if batch.sizes["variants"]):
            names = [*SSF_COLUMNS, *["variant_n"] * ("variant_n" in hits)]
            format_block = partial(
                _format_ssf_block, codes=_compute_chromosome_codes(hits), is_first_batch=index == 0
            )
            for parts in map_variant_blocks(hits, names, format_block):
                for output, summary, part in zip(outputs, summaries, parts, strict=True):
                    output.write(part.lines)
                    summary.add_block(part)
    return summaries


def _format_ssf_block(
    block: dict[str, Array], with_header: bool, codes: Array, is_first_batch: bool
) -> list[_SsfBlock]:
    chromosome, position = codes[block["variant_contig"]], block["variant_position"]
    alleles = block["variant_allele"]
    flat_codes, unique_alleles = pd.factorize(alleles[:, :2].ravel())
    bases = [
        allele.upper() if _BASES.fullmatch(allele.upper()) else "" for allele in unique_alleles
    ]
    allele_codes = flat_codes.reshape(-1, 2)
    is_unsupported = (np.array(bases, object) == "")[allele_codes].any(axis=1) | (
        alleles[:, 2:] != ""
    ).any(1)
    rsids = [name if _RSID.fullmatch(name) else "#NA" for name in block["variant_id"].tolist()]
    parts = []
    for trait in range(block["variant_beta"].shape[1]):
        values = {label: block[name][:, trait] for name, label in SSF_COLUMNS.items()}
        is_untested = ~np.isfinite(list(values.values())).all(axis=0)
        status = np.select(
            [chromosome == 0, position < 1, is_unsupported, is_untested], [1, 2, 3, 4]
        )
        rows = np.flatnonzero(status == 0)
        table: OutputColumns = {
            **label_site_columns(
                contig=chromosome[rows],
                position=position[rows],
                alt=StringColumn.from_strings(bases, allele_codes[rows, 1]),
                ref=StringColumn.from_strings(bases, allele_codes[rows, 0]),
            ),
            **{label: column[rows] for label, column in values.items()},
            "rsid": StringColumn.from_strings(rsids, rows),
        }
        if "variant_n" in block:
            count_codes, unique_counts = pd.factorize(
                block["variant_n"][rows, trait], use_na_sentinel=False
            )
            count_strings = ["#NA" if np.isnan(n) else f"{n:.0f}" for n in unique_counts.tolist()]
            table["n"] = StringColumn.from_strings(count_strings or [""], count_codes)
        header = format_header(list(table)) * (with_header and is_first_batch)
        lines = header + format_rows(list(table.values()))
        sort_keys = (chromosome[rows] << CONTIG_SHIFT) + position[rows]
        parts.append(_SsfBlock(lines, np.bincount(status, minlength=len(_STATUSES)), sort_keys))
    return parts
