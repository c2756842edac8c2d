"""Polygenic scores, and the matching of weight tables to genotyped variants."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.alleles import (
    COMPLEMENT,
    STRANDS,
    VariantMatches,
    drop_variant_ids,
    find_variants_by_position,
    match_tables,
    normalize_variants,
)
from daskgen.dataset.genotypes import describe_source, get_source_field, make_subset_source
from daskgen.dataset.labels import (
    check_genotypes,
    get_sample_ids,
    make_provenance_attrs,
    make_string_variable,
)
from daskgen.dataset.select import build_mask, build_variant_table, format_variant_keys
from daskgen.dataset.sumstats import to_ssf_sites
from daskgen.engine.blocks import count_codes
from daskgen.engine.coding import Coding, compute_alt_frequency
from daskgen.engine.encoding import ProductAccumulator
from daskgen.engine.genotype_matrix import EncodedMatrix, Encoder
from daskgen.engine.resources import get_current_workers
from daskgen.engine.sources import iter_batches
from daskgen.engine.tasks import compute_tasks, create_task, sum_pairwise
from daskgen.errors import DaskgenError, check_choice, check_range, format_examples
from daskgen.io.memory_budget import check_memory, get_available_bytes
from daskgen.io.tables.weights import MATCHING_BYTES, read_weights
from daskgen.kernels.products import EXACT_LIMBS
from daskgen.log import logger, suppress_info_logs
from daskgen.typing import Array

_MIN_FREQUENCY_SAMPLES = 50  # to estimate allele frequencies, as in PLINK 2
_MATCH_BYTES, _WEIGHT_BYTES = 130, 40  # peak memory for each variant, and for each of its weights
_MAX_FLIPPED_FRACTION = 0.01  # above this, A/T and C/G variants are strand-ambiguous
_FULL_READ_FRACTION = 0.25  # if weights cover more of the variants, read all labels once


def match_weights(
    variants: pd.DataFrame, ds: xr.Dataset, strand: str
) -> tuple[VariantMatches, int]:
    """Match a batch of `read_weights` to `ds`. A match is `swapped` if its effect allele is REF.

    Also return the number of effect alleles without another allele that match only on the opposite
    strand.
    """
    query = normalize_variants(variants.rename(columns={"effect": "alt", "other": "ref"}))
    all_variants, n_variants = None, ds.sizes["variants"]
    if (
        len(query) > _FULL_READ_FRACTION * n_variants
        and n_variants * MATCHING_BYTES < get_available_bytes() / 2
    ):
        all_variants = build_variant_table(ds, np.ones(n_variants, bool))

    def find_variants(positions: pd.Series) -> pd.DataFrame:
        return (
            find_variants_by_position(drop_variant_ids(ds), positions)
            if all_variants is None
            else all_variants
        )

    has_position = query["position"] >= 0
    located_variants = query[has_position & (query["ref"] != "")]
    n_opposite_strand = 0
    if len(incomplete_variants := query[has_position & (query["ref"] == "")]):
        reference = normalize_variants(find_variants(incomplete_variants["position"]))
        completed_variants, n_opposite_strand = _complete_variants(
            incomplete_variants, reference, ["contig", "position"]
        )
        located_variants = pd.concat([located_variants, completed_variants])
    across_strands = strand != "same"
    matches = _match_by_position(located_variants, find_variants, across_strands, len(query))

    is_unmatched = (matches.row < 0) & (query["id"] != "")
    if is_unmatched.any() and "variant_id" in ds:
        ids = query["id"][is_unmatched]
        if all_variants is None:
            reference = build_variant_table(ds, build_mask(ds, "variants", ids, must_match=False))
        else:
            reference = all_variants
        if ids.str.contains(":", regex=False).any():
            reference = pd.concat([reference, reference.assign(id=format_variant_keys(reference))])
        id_matches, n_opposite_by_id = _complete_variants(
            query[is_unmatched], normalize_variants(reference), ["id"]
        )
        if all_variants is not None and len(id_matches) < len(ids):
            logger.info(
                f"{len(id_matches):,} of {len(ids):,} variants are found by ID. The genotypes have "
                f"IDs such as {format_examples(all_variants['id'][:4])}; the weights have "
                f"{format_examples(ids[:4])}."
            )
        located_variants = pd.concat(
            [located_variants.drop(id_matches.index, errors="ignore"), id_matches]
        )
        matches, n_opposite_strand = (
            _match_by_position(located_variants, find_variants, across_strands, len(query)),
            n_opposite_strand + n_opposite_by_id,
        )
    return matches, n_opposite_strand


def combine_matches(batches: list[tuple[VariantMatches, int]], strand: str) -> VariantMatches:
    """Concatenate results of `match_weights`, and keep or drop A/T and C/G variants in all."""
    fields = zip(*(vars(matches).values() for matches, _ in batches), strict=True)
    matches, n_opposite = (
        VariantMatches(*map(np.concatenate, fields)),
        sum(count for _, count in batches),
    )
    n_flipped, n_unambiguous = (
        matches.flipped.sum(),
        np.sum((matches.row >= 0) & ~matches.ambiguous),
    )
    if strand == "auto" and n_flipped + n_opposite <= _MAX_FLIPPED_FRACTION * (
        n_unambiguous + n_opposite
    ):
        return matches.accept_ambiguous()
    return matches.drop_ambiguous()


def _complete_variants(
    query: pd.DataFrame, reference: pd.DataFrame, keys: list[str]
) -> tuple[pd.DataFrame, int]:
    """Fill in positions and other alleles from `reference`, where exactly one variant matches.

    Also return the number of effect alleles without another allele that match only on the opposite
    strand.
    """
    query_alleles = query[keys].assign(
        effect=query["alt"], other=query["ref"], query_row=query.index
    )
    pairs = query_alleles.merge(reference, on=keys)
    if keys == ["id"]:  # a record that is stored twice is still one variant
        is_duplicate = pairs["query_row"].duplicated(keep=False)
        pairs = pairs[~pairs[is_duplicate].duplicated().reindex(pairs.index, fill_value=False)]
    effect, other_allele, ref, alt = (
        pairs[name].astype(str) for name in ("effect", "other", "ref", "alt")
    )

    def match_alleles(effect: pd.Series, other_allele: pd.Series) -> pd.Series:
        is_other_missing = other_allele == ""
        return (effect == alt) & (is_other_missing | (other_allele == ref)) | (effect == ref) & (
            is_other_missing | (other_allele == alt)
        )

    is_direct_match = match_alleles(effect, other_allele)
    is_unmatched = ~pairs["query_row"].isin(pairs["query_row"][is_direct_match])
    complemented = (
        x[is_unmatched].str.translate(COMPLEMENT).reindex(x.index) for x in (effect, other_allele)
    )
    is_opposite_strand = is_unmatched & match_alleles(*complemented)
    pairs["ref"] = other_allele.where(other_allele != "", ref.where(effect == alt, alt))
    pairs["alt"] = effect
    unique_matches = pairs[
        is_direct_match | is_opposite_strand & (other_allele != "")
    ].drop_duplicates("query_row", keep=False)
    return unique_matches.set_index("query_row")[query.columns], int(
        (is_opposite_strand & (other_allele == "")).sum()
    )


def _match_by_position(
    located_variants: pd.DataFrame,
    find_variants: Callable[[pd.Series], pd.DataFrame],
    across_strands: bool,
    n_variants: int,
) -> VariantMatches:
    """Return matches for `n_variants` rows; only those in `located_variants` are searched for."""

    def match_and_scatter(table: pd.DataFrame, is_swapped: bool) -> VariantMatches:
        columns: list[Array] = [np.full(n_variants, -1), *np.zeros((3, n_variants), bool)]
        if len(table):
            table_matches = match_tables(
                table, find_variants(table["position"]), across_strands=across_strands
            )
            values = (
                table_matches.row,
                table_matches.swapped ^ is_swapped,
                table_matches.flipped,
                table_matches.ambiguous,
            )
            for column, value in zip(columns, values, strict=True):
                column[table.index] = value
        return VariantMatches(*columns)

    matches = match_and_scatter(located_variants, False)
    # Weights do not say which allele of an indel is REF.
    is_indel = located_variants["ref"].str.len() != located_variants["alt"].str.len()
    unmatched_indels = located_variants[is_indel & (matches.row[located_variants.index] < 0)]
    overrides = match_and_scatter(
        unmatched_indels.rename(columns={"ref": "alt", "alt": "ref"}), True
    )
    pairs = zip(vars(matches).values(), vars(overrides).values(), strict=True)
    return VariantMatches(*(np.where(overrides.row >= 0, new, old) for old, new in pairs))


def polygenic_score(
    ds: xr.Dataset,
    weights: xr.Dataset | pd.DataFrame | str | os.PathLike[str],
    *,
    columns: str | Sequence[str] | None = None,
    odds_ratios: bool | None = None,
    strand: str = "auto",
    min_overlap: float = 0.2,
    frequencies: str = "auto",
    field: str = "auto",
) -> xr.Dataset:
    """Compute polygenic scores: each sample's weighted sum of effect allele counts.

    Variants are matched by position and alleles, or else by ID. A missing call is imputed with
    twice the allele frequency in `weights`, so that a score does not depend on the other samples.

    Parameters
    ----------
    ds
        Genotypes.
    weights
        A result of `iht` or `gwas`, or a DataFrame or file with an effect allele, a weight, and
        an ID or a chromosome and position. PGS Catalog scoring files, GWAS-SSF and PLINK's files
        are read as they are.
    columns
        The columns of weights, one for each score. By default the one with a standard name.
    odds_ratios
        Whether to take the weights' logarithms. By default, if the column is named as a ratio.
    strand
        "same": alleles match only as written. "unknown": they also match on the opposite strand,
        and A/T and C/G variants are excluded. "auto": like "unknown", but those are kept unless
        more than 1% of the other variants are on the opposite strand.
    min_overlap
        The minimum fraction of the weighted variants that must be usable.
    frequencies
        The source of the allele frequencies that impute missing calls. "auto": `weights`, and for
        variants that have none there, the samples of `ds` if there are at least 50. "samples":
        always the samples of `ds`, however few.
    field
        "DS" for dosages, "GT" for hard calls, or "auto": dosages if there are any.

    Returns
    -------
    A Dataset of `sample_score` (samples, scores), with `sample_id`. Its attributes count the
    variants that have a weight (`n_weights`): `n_used`, of which `n_swapped` have REF as the effect
    allele and `n_flipped` are on the other strand; and those excluded, `n_absent`, `n_ambiguous`,
    `n_repeated` and `n_uncalled`. `n_imputed_from_weights` and `n_imputed_from_samples` count the
    variants that have a missing call, by the source of their frequency.

    Raises
    ------
    DaskgenError
        If `weights` lacks a required column, its usable fraction is below `min_overlap`, or a
        missing call has no frequency to be imputed with.

    Examples
    --------
    >>> dg.polygenic_score(ds, hits)["sample_score"].shape
    (200, 1)
    """
    check_genotypes(ds)
    check_choice("strand", strand, STRANDS)
    check_choice("frequencies", frequencies, ("auto", "samples"))
    check_range("min_overlap", min_overlap, 0, 1)
    if "variant_allele" not in ds:
        raise DaskgenError("ds must contain variant_allele, because scoring matches alleles.")
    ids = get_sample_ids(ds)
    columns = [columns] if isinstance(columns, str) else columns
    matches, values, effect_frequency = _read_and_match(
        ds, weights, columns, odds_ratios, strand, frequencies == "auto"
    )
    is_duplicate = (matches.row >= 0) & pd.Series(matches.row).duplicated(keep=False).to_numpy()
    matched_indices = np.flatnonzero((matches.row >= 0) & ~is_duplicate)
    matched_indices = matched_indices[np.argsort(matches.row[matched_indices])]

    is_ref = matches.swapped[matched_indices]
    alt_frequency = np.abs(is_ref - effect_frequency[matched_indices])
    has_frequency = ~np.isnan(alt_frequency)

    used_indices = matched_indices
    if len(matched_indices):
        matrix = EncodedMatrix(
            make_subset_source(ds, matches.row[matched_indices], field),
            Coding(),
            get_current_workers(),
        )
        sample_frequency, missing_counts = matrix.map_batches(_summarize_calls).T
        alt_frequency = np.where(has_frequency, alt_frequency, sample_frequency)
        is_used = ~np.isnan(alt_frequency)
        used_indices = matched_indices[is_used]
    counts = {
        "n_weights": len(values),
        "n_used": len(used_indices),
        "n_swapped": matches.swapped[used_indices].sum(),
        "n_flipped": matches.flipped[used_indices].sum(),
        "n_absent": np.sum((matches.row < 0) & ~matches.ambiguous),
        "n_ambiguous": matches.ambiguous.sum(),
        "n_repeated": is_duplicate.sum(),
        "n_uncalled": len(matched_indices) - len(used_indices),
    }
    summary = (
        "{n_used:,} of {n_weights:,} weights can be used: {n_swapped:,} are for REF, and "
        "{n_flipped:,} on the other strand. Left out: {n_absent:,} absent or with other alleles, "
        "{n_ambiguous:,} A/T or C/G, {n_repeated:,} listed twice, {n_uncalled:,} without calls."
    ).format(**counts)
    if len(used_indices) < max(min_overlap * len(values), 1):
        raise DaskgenError(
            f"Only {summary} Check that both have the same genome build or the same IDs; to score "
            f"regardless, lower min_overlap (--min-overlap) from {min_overlap:g}."
        )
    has_missing = missing_counts > 0
    n_without_frequency = np.count_nonzero(has_missing & ~has_frequency)
    if frequencies == "auto" and n_without_frequency and len(ids) < _MIN_FREQUENCY_SAMPLES:
        raise DaskgenError(
            f"The missing calls at {n_without_frequency:,} variants cannot be imputed: the weights "
            "have no allele frequency for them, and estimating one takes "
            f"{_MIN_FREQUENCY_SAMPLES} samples; got {len(ids)}. Add a column "
            "effect_allele_frequency to the weights, or score the samples with a larger cohort. "
            'frequencies="samples" (--frequencies samples) scores them regardless, but those '
            "scores cannot be compared with any others."
        )
    logger.info(f"{summary} Scoring uses {describe_source(matrix.source)}, on {matrix.workers}.")
    counts["n_imputed_from_weights"] = np.count_nonzero(has_missing & has_frequency)
    counts["n_imputed_from_samples"] = np.count_nonzero(has_missing & ~has_frequency & is_used)
    if has_missing.any():
        logger.info(
            "Missing calls are imputed with the weights' allele frequencies at "
            "{n_imputed_from_weights:,} variants, and with the samples' at "
            "{n_imputed_from_samples:,}.".format(**counts)
        )

    effects = values.to_numpy()[matched_indices] * is_used[:, None]
    alt_effects = np.where(is_ref[:, None], -effects, effects)
    scores = _sum_effects(matrix, alt_effects, 2 * np.nan_to_num(alt_frequency))
    scores += 2 * effects[is_ref].sum(axis=0)
    return xr.Dataset(
        {"sample_score": (("samples", "scores"), scores)},
        {
            "sample_id": make_string_variable("samples", ids),
            "scores": make_string_variable("scores", [*values]),
        },
        make_provenance_attrs(
            "polygenic_score",
            strand=strand,
            frequencies=frequencies,
            field=get_source_field(matrix.source),
            **counts,
        ),
    )


def _summarize_calls(_: Array, counts: Array) -> Array:
    """Return each variant's ALT frequency and its number of missing calls."""
    return np.column_stack([compute_alt_frequency(counts), counts[:, 3]])


def _sum_effects(matrix: EncodedMatrix, effects: Array, imputed_counts: Array) -> Array:
    """Return ALT allele counts times `effects`, with `imputed_counts` for the missing calls."""
    tasks = [
        create_task(
            _sum_range_effects,
            matrix.source.read_range(rows),
            effects=effects[rows.start : rows.stop],
            imputed_counts=imputed_counts[rows.start : rows.stop],
            encoder=matrix.encoder,
        )
        for rows in matrix.split_ranges()
    ]
    return compute_tasks([sum_pairwise(tasks)], None, matrix.limit_workers(effects.shape[1]))[0]


def _sum_range_effects(
    blocks: Iterable[Array], effects: Array, imputed_counts: Array, encoder: Encoder
) -> Array:
    sums, start = ProductAccumulator(encoder.n_samples, effects.shape[1], EXACT_LIMBS), 0
    for packed in iter_batches(blocks, encoder.batch_rows):
        rows = slice(start, start := start + len(packed))
        values = np.column_stack([np.tile([0, 1, 2], (len(packed), 1)), imputed_counts[rows]])
        batch = encoder.encode_batch(packed, count_codes(packed, encoder.n_samples), values)
        sums.add(batch, effects[rows])
    return sums.compute_total()


def build_weights_table(fit: xr.Dataset) -> pd.DataFrame:
    """Return the variants of `fit` with a nonzero effect, with PGS Catalog column names."""
    if not {"variant_beta", "variant_allele", "variant_position"} <= set(fit.variables):
        raise DaskgenError("A Dataset of weights must be a result of iht or gwas.")
    effects = np.nan_to_num(fit["variant_beta"].transpose("variants", ...).values)
    effects = effects.reshape(len(effects), -1)
    has_effect = effects.any(axis=1)
    table = to_ssf_sites(build_variant_table(fit, has_effect))
    if "variant_frequency" in fit:  # traits with different samples have different frequencies
        frequency = fit["variant_frequency"].transpose("variants", ...).values[has_effect]
        table["effect_allele_frequency"] = pd.DataFrame(frequency).mean(axis=1).to_numpy()
    traits = np.atleast_1d(fit["traits"].values).tolist() if "traits" in fit.coords else ["score"]
    return table.assign(
        **{f"effect_weight_{t}": effects[has_effect, i] for i, t in enumerate(traits)}
    )


def _read_and_match(
    ds: xr.Dataset,
    weights: object,
    columns: Sequence[str] | None,
    odds_ratios: bool | None,
    strand: str,
    read_frequencies: bool,
) -> tuple[VariantMatches, pd.DataFrame, Array]:
    """Return the matches in `ds`, weights and effect allele frequencies of the nonzero weights."""
    if isinstance(weights, xr.Dataset):
        weights = build_weights_table(weights)
        columns = columns and [f"effect_weight_{name}" for name in columns]
    elif isinstance(weights, str | os.PathLike):
        weights = Path(weights).expanduser()
    if not isinstance(weights, pd.DataFrame | Path):
        raise DaskgenError(
            "weights must be a result of iht or gwas, a DataFrame or a path; got a "
            f"{type(weights).__name__}."
        )
    matches: list[tuple[VariantMatches, int]] = []
    tables, frequencies = [], []
    missing_count = required_bytes = 0
    for variants, values in read_weights(weights, columns, odds_ratios, read_frequencies):
        frequency = variants.pop("frequency").to_numpy()
        missing_count += values.isna().all(axis=1).sum()
        values = values.fillna(0.0)
        rows = np.flatnonzero(values.to_numpy().any(axis=1))
        required_bytes += len(rows) * (_MATCH_BYTES + _WEIGHT_BYTES * values.shape[1])
        # Beyond the budget, rows are only counted, so that the error names a sufficient one.
        if len(rows) and required_bytes <= get_available_bytes():
            with suppress_info_logs() if matches else nullcontext():
                matches.append(
                    match_weights(variants.iloc[rows].reset_index(drop=True), ds, strand)
                )
            tables.append(values.iloc[rows])
            frequencies.append(frequency[rows])
    check_memory(required_bytes, "Scoring", "split the weights by chromosome and add the scores")
    if missing_count:
        logger.info(f"{missing_count:,} variants have no weight, and are skipped.")
    if not tables:
        raise DaskgenError(f"Every weight in {format_examples(values)} is zero or missing.")
    return (
        combine_matches(matches, strand),
        pd.concat(tables, ignore_index=True),
        np.concatenate(frequencies),
    )
