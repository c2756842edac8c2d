"""The steps of a study after QC: pruning, kinship, PCA, pedigree checks, GWAS and clumping."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from daskgen.association.clumping import clump
from daskgen.association.gwas import gwas
from daskgen.batching import ceil_div
from daskgen.dataset.contigs import ContigKind, classify_contigs
from daskgen.dataset.genotypes import make_genotype_source
from daskgen.dataset.labels import LABEL_BYTES, get_sample_ids, load_array
from daskgen.dataset.select import select
from daskgen.engine.checkpoint import hash_inputs
from daskgen.engine.coding import Coding, compute_alt_frequency
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.errors import DaskgenError, format_examples
from daskgen.io.store.zarr_array import CorruptChunkError
from daskgen.kinship.grm_variants import find_common_autosomal_variants
from daskgen.kinship.king import DUPLICATE, king_pairs
from daskgen.kinship.unrelated import unrelated
from daskgen.log import logger, suppress_info_logs
from daskgen.models.glm.registry import FAMILIES
from daskgen.models.lmm.loco import GRM_CODING, MIN_GRM_VARIANTS
from daskgen.pedigree.comparison import compare
from daskgen.pedigree.mendel import mendel_errors
from daskgen.pedigree.model import Pedigree, TooFewIndividualsError
from daskgen.pedigree.sampling_error import grm_variance
from daskgen.pipeline.checkpoints import StudyDirectory
from daskgen.pipeline.quality_control import (
    StudyQcResult,
    find_differential_missingness,
    mark_untested,
)
from daskgen.pipeline.results import (
    CLUMPING_OPTIONS,
    MIXED_MODEL_MAX_KINSHIP,
    PCA_TOLERANCE,
    PRUNING_OPTIONS,
    SUGGESTIVE_P,
    PedigreeChecks,
    StudySettings,
    StudyStructure,
    StudyWarnings,
    TraitScan,
    compute_lambda,
)
from daskgen.pipeline.traits import StudyPhenotypes, build_table_key
from daskgen.popgen.ld import ld_prune, long_range_ld
from daskgen.popgen.pca import pca
from daskgen.typing import Array


class _CheckError(DaskgenError):
    """A pedigree check cannot run on these data. The study continues without it."""


def get_pedigree_key(pedigree: Pedigree) -> list[Any]:
    """Return the pedigree as built-in values, for a fingerprint."""
    links = pedigree.ids, pedigree.family, pedigree.parents, pedigree.sex, pedigree.twin
    return [array.tolist() for array in links]


def _run_check(check: Callable[..., xr.Dataset], pedigree: Pedigree, ds: xr.Dataset) -> xr.Dataset:
    try:
        with suppress_info_logs():
            return check(pedigree, ds)
    except TooFewIndividualsError, CorruptChunkError:
        raise
    except DaskgenError as error:
        raise _CheckError(str(error)) from None


def check_pedigree(
    pedigree: Pedigree,
    qc_result: StudyQcResult,
    structure: StudyStructure,
    directory: StudyDirectory,
    notes: StudyWarnings,
) -> PedigreeChecks:
    inputs = [qc_result.key, get_pedigree_key(pedigree)]
    remarks = []

    def run_check(
        name: str, check: Callable[..., xr.Dataset], ds: xr.Dataset | None
    ) -> xr.Dataset | None:
        """Return the result of `check`, or None after recording why it could not run."""
        if ds is None:
            return None
        try:
            return directory.run_step(name, inputs, partial(_run_check, check, pedigree, ds))
        except TooFewIndividualsError as reason:
            remarks.append(f"One check does not apply to this pedigree. {reason}")
            logger.info(remarks[-1])
        except _CheckError as error:
            notes.add(f"The pedigree could not be checked in full. {error}")
        return None

    checks = PedigreeChecks(
        run_check("Pedigree kinship", compare, structure.pruned),
        run_check("Mendel errors", mendel_errors, qc_result.passed),
        run_check("Kinship error", grm_variance, structure.pruned),
        tuple(remarks),
    )
    if checks.pairs is not None and (count := int(checks.pairs["pair_is_discordant"].sum())):
        discordant_counts = pd.Series(
            checks.pairs["sample_n_discordant"], get_sample_ids(checks.pairs)
        )
        discordant_ids = (
            discordant_counts[discordant_counts > 0]
            .sort_values(ascending=False, kind="stable")
            .index
        )
        notes.add(
            f"{count:,} pairs have a genomic kinship that contradicts the pedigree. The samples in "
            f"most such pairs are {format_examples(discordant_ids)}. The pedigree may omit a "
            "relationship, or samples may be swapped and have the wrong phenotypes."
        )
    return checks


_SAMPLES_PER_COMPONENT, _CASES_PER_COMPONENT = 10, 3


def plan_scan(
    name: str,
    ids: pd.Index,
    phenotypes: StudyPhenotypes,
    structure: StudyStructure,
    mixed: bool | None,
    notes: StudyWarnings,
) -> TraitScan:
    """Select the samples, component count and model for trait `name`.

    A mixed model excludes only duplicates; any other model excludes relatives.
    """
    reasons = phenotypes.find_missing_reasons(name).loc[ids]
    status = phenotypes.encode_case_status(name)
    cases = None if status is None else status.loc[ids] == 1
    family, pairs = phenotypes.families[name], _select_pairs(structure, reasons == "")
    has_relatives = pairs is not None and bool(
        (pairs["stat_kinship"] <= MIXED_MODEL_MAX_KINSHIP).any()
    )
    is_mixed = has_relatives if mixed is None else mixed
    if is_mixed and (reason := _explain_no_mixed_model(family, structure)):
        if mixed:
            raise DaskgenError(f"--mixed (mixed=True) is not possible for {name}: {reason}.")
        notes.add(f"{name}: relatives are excluded instead of fitting a mixed model: {reason}.")
        is_mixed = False
    if pairs is not None and structure.max_kinship is not None:
        limit = max(structure.max_kinship, MIXED_MODEL_MAX_KINSHIP * is_mixed)
        with suppress_info_logs():
            is_retained = unrelated(pairs, limit, cases=cases)
        reasons[~is_retained.to_numpy()] = "duplicate" if is_mixed else "related"

    sample_mask = reasons == ""
    n_used = int(sample_mask.sum())
    n_cases = None if cases is None else int(cases[sample_mask].sum())
    n_available = 0 if structure.components is None else structure.components.sizes["components"]
    k = min(n_available, n_used // _SAMPLES_PER_COMPONENT)
    if n_cases is not None:
        k = min(k, min(n_cases, n_used - n_cases) // _CASES_PER_COMPONENT)
    if k < n_available:
        sample_description = f"{n_used:,} samples" + (
            "" if n_cases is None else f" with {n_cases:,} cases"
        )
        notes.add(
            f"{name}: only {k} of the {n_available} principal components are used as covariates, "
            f"because there are only {sample_description}."
        )
    return TraitScan(name, family, reasons, n_cases, k, is_mixed)


def _select_pairs(structure: StudyStructure, samples: pd.Series) -> xr.Dataset | None:
    if (pairs := structure.pairs) is None:
        return None
    first, second = (samples.to_numpy()[pairs[f"pair_sample_{i}"].values] for i in (0, 1))
    return pairs.isel(pairs=first & second)


def _explain_no_mixed_model(family: str, structure: StudyStructure) -> str | None:
    """Return why a mixed model would fail or not account for relatives, or None."""
    if not FAMILIES[family].has_mixed_model:
        return f"the {family} family has no mixed model"
    genotypes = structure.grm_genotypes
    variant_count = 0 if genotypes is None else genotypes.sizes["variants"]
    if genotypes is None or variant_count < MIN_GRM_VARIANTS:
        return f"{variant_count:,} common autosomal variants are fewer than {MIN_GRM_VARIANTS:,}"
    if len(set(load_array(genotypes["variant_contig"].data))) < 2:
        return "leave-one-chromosome-out (LOCO) needs at least two autosomes"
    return None


_FALSE_RELATIVE_RATE = 0.01  # tolerated fraction of samples with a spurious relative
_KINSHIP_OPTIONS: dict[str, Any] = {"method": "auto"}
_VARIANTS_PER_COMPONENT = 20
_MIN_RELIABLE_PCA_VARIANTS = 2000
_MAX_UNPRUNED_GRM_VARIANTS = 50_000


def estimate_structure(
    ds: xr.Dataset,
    key: str,
    settings: StudySettings,
    directory: StudyDirectory,
    notes: StudyWarnings,
) -> StudyStructure:
    """Prune for LD, find relatives, and fit principal components to the unrelated samples."""
    pruning = directory.run_step("Pruning", [key, PRUNING_OPTIONS], lambda: _prune_variants(ds))
    if not pruning["kept"].any():
        notes.add(
            "No common autosomal variant remains after LD pruning, so the tests are not adjusted "
            "for relatedness or ancestry."
        )
        return StudyStructure()
    pruned = select(ds, variants=pruning["kept"].values)
    key = hash_inputs(key, PRUNING_OPTIONS, _KINSHIP_OPTIONS)
    structure = StudyStructure(pruned, grm_genotypes=pruned)
    if structure.n_variants < MIN_GRM_VARIANTS and settings.mixed is not False:
        structure.grm_genotypes = _select_unpruned_variants(ds)
    threshold = _choose_kinship_threshold(pruning, ds.sizes["samples"], settings.max_kinship, notes)
    fit_on = np.ones(ds.sizes["samples"], bool)
    if threshold is not None:
        pairs = directory.run_large_step(
            "Kinship", [key, threshold], partial(king_pairs, pruned, threshold, **_KINSHIP_OPTIONS)
        )
        structure.max_kinship, structure.pairs = threshold, pairs.compute()
        fit_on = unrelated(structure.pairs, threshold).to_numpy()
    n_fitted = int(fit_on.sum())
    k = min(settings.n_components, n_fitted // 2, structure.n_variants // _VARIANTS_PER_COMPONENT)
    if k < settings.n_components:
        notes.add(
            f"{n_fitted:,} unrelated samples and {structure.n_variants:,} pruned variants support "
            f"only {k} principal components, not n_components={settings.n_components}."
        )
    if k:
        options: dict[str, Any] = {"field": "GT", "tolerance": PCA_TOLERANCE}
        fit_options: dict[str, Any] = (
            {} if fit_on.all() else {"fit_on": fit_on, "kinship": structure.pairs}
        )
        fit_pca = partial(pca, pruned, k, **fit_options, **options)
        structure.components = directory.run_step("PCA", [key, threshold, k, options], fit_pca)
        if structure.n_variants < _MIN_RELIABLE_PCA_VARIANTS:
            notes.add(
                f"The principal components use only {structure.n_variants:,} variants. They may "
                "miss population structure, and may absorb the effects of those variants."
            )
    return structure


def _prune_variants(ds: xr.Dataset) -> xr.Dataset:
    """Return the pruned variant mask, and the SE of KING's estimate for unrelated pairs."""
    mask = (classify_contigs(ds) == ContigKind.AUTOSOME)[load_array(ds["variant_contig"].data)]
    outside_long_range_ld = mask & ~long_range_ld(ds).values
    mask, error = outside_long_range_ld if outside_long_range_ld.any() else mask, np.nan
    if mask.any():
        mask[mask.copy()] = ld_prune(select(ds, variants=mask), **PRUNING_OPTIONS).values
    if mask.any():
        source = make_genotype_source(select(ds, variants=mask))
        het = EncodedMatrix(source, Coding(), get_current_workers()).map_batches(
            _compute_expected_heterozygosity
        )
        error = np.sqrt(3 * np.sum(het**2)) / (2 * np.sum(het))
    return xr.Dataset({"kept": ("variants", mask)}, attrs={"kinship_error": float(error)})


def _select_unpruned_variants(ds: xr.Dataset) -> xr.Dataset:
    """Return evenly spaced common variants, for a cohort whose long-range LD defeats pruning."""
    rows = np.flatnonzero(find_common_autosomal_variants(ds, GRM_CODING.min_maf))
    return select(ds, variants=rows[:: ceil_div(len(rows), _MAX_UNPRUNED_GRM_VARIANTS)])


def _compute_expected_heterozygosity(_: Array, counts: Array) -> Array:
    frequency = compute_alt_frequency(counts)
    return 2 * frequency * (1 - frequency)


def _choose_kinship_threshold(
    pruning: xr.Dataset, n_samples: int, requested: float, notes: StudyWarnings
) -> float | None:
    """Raise `requested` to the estimator's noise level, or return None to skip the kinship step."""
    if requested == 0.5:
        return None
    noise_threshold = float(
        -ndtri(_FALSE_RELATIVE_RATE / n_samples) * pruning.attrs["kinship_error"]
    )
    if noise_threshold <= requested:
        return requested
    cause = f"{int(pruning['kept'].sum()):,} pruned variants are too few to"
    if noise_threshold > DUPLICATE:
        notes.add(f"{cause} detect relatives. Undetected relatives may inflate the tests.")
        return None
    notes.add(
        f"{cause} distinguish max_kinship={requested:g} from chance. Only pairs with kinship "
        f"above {noise_threshold:.3f} are treated as relatives."
    )
    return round(noise_threshold, 3)


_MAX_LAMBDA = 1.1


def scan_traits(
    ds: xr.Dataset,
    key: str,
    phenotypes: StudyPhenotypes,
    structure: StudyStructure,
    settings: StudySettings,
    directory: StudyDirectory,
    notes: StudyWarnings,
) -> list[TraitScan]:
    """Test and clump every trait. Traits with the same model share one pass over the genotypes."""
    ids = pd.Index(get_sample_ids(ds), name="sample_id")
    scans = [
        plan_scan(name, ids, phenotypes, structure, settings.mixed, notes)
        for name in phenotypes.families
    ]
    groups: dict[tuple[str, int, bool], list[TraitScan]] = {}
    for scan in scans:
        groups.setdefault((scan.family, scan.n_components, scan.is_mixed), []).append(scan)
    for (family, k, is_mixed), group in groups.items():
        traits = pd.concat(
            [phenotypes.traits[scan.name].loc[ids].where(scan.sample_mask) for scan in group],
            axis=1,
        )
        covariates = phenotypes.covariates.loc[ids]
        if structure.components is not None:
            scores = structure.components["sample_pca_projection"].values
            covariates = covariates.assign(**{f"PC{i + 1}": scores[:, i] for i in range(k)})
        options: dict[str, Any] = {
            "family": family,
            "field": settings.field,
            "min_mac": settings.min_mac,
        }
        extras = {
            argument_name: table.loc[ids]
            for argument_name, table in phenotypes.build_family_arguments(family).items()
        }
        tables = [traits, covariates, phenotypes.sex, *extras.values()]
        grm = structure.grm_genotypes if is_mixed else None
        grm_size = None if grm is None else grm.sizes["variants"]
        inputs = hash_inputs(key, list(map(build_table_key, tables)), options, grm_size)
        run_gwas = partial(
            gwas, ds, traits, covariates, grm=grm, sex=phenotypes.sex, **extras, **options
        )
        hits = directory.run_large_step("GWAS", inputs, run_gwas)
        if (
            hits.nbytes + LABEL_BYTES * ds.sizes["variants"]
            < get_current_workers().client_memory / 8
        ):
            hits = hits.compute()
        for i, scan in enumerate(group):
            scan.hits = hits.isel(traits=[i])
            p, status = settings.qc["missingness_p"], phenotypes.encode_case_status(scan.name)
            if status is not None and p:
                status_codes = status.loc[ids].where(scan.sample_mask).to_numpy()
                test_missingness = partial(
                    find_differential_missingness, ds, status_codes, phenotypes.sex, p
                )
                scan.differential_missingness = directory.run_step(
                    "Missingness", [key, status_codes.tobytes(), p], test_missingness
                )
                scan.hits = mark_untested(scan.hits, scan.differential_missingness["row"].values)
            limits = CLUMPING_OPTIONS | {"p1": max(SUGGESTIVE_P, settings.significance)}
            find_clumps = partial(_clump_scan, ds, scan, limits)
            scan.clumps = directory.run_step(
                "Clumping", [inputs, scan.name, p, limits], find_clumps
            )
            _warn_on_scan(scan, notes)
    return scans


def _clump_scan(ds: xr.Dataset, scan: TraitScan, limits: dict[str, Any]) -> xr.Dataset:
    return clump(select(ds, samples=scan.sample_mask), scan.hits, **limits)


def _warn_on_scan(scan: TraitScan, notes: StudyWarnings) -> None:
    scores = scan.common_scores  # rare variants have discrete p-values, which bias the median
    inflation = compute_lambda(scores)
    if np.isnan(scan.scores).all():
        notes.add(f"{scan.name}: no variant could be tested. The status column gives the reason.")
    elif len(scores) and inflation > _MAX_LAMBDA + 7 / np.sqrt(len(scores)):  # 3 standard errors
        notes.add(
            f"{scan.name}: the genomic inflation factor (lambda) is {inflation:.2f} at common "
            "variants. Possible causes are polygenicity, and unadjusted ancestry, relatedness or "
            "batch effects."
        )
