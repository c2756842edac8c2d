"""The `study` function, which runs the whole pipeline."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.genotypes import GENOTYPE_FIELDS
from daskgen.dataset.gwas_ssf import validate_metadata
from daskgen.dataset.labels import get_sample_ids, make_provenance_attrs, make_string_variable
from daskgen.dataset.select import build_mask, build_region_mask, select
from daskgen.engine.checkpoint import hash_inputs
from daskgen.errors import DaskgenError, check_choice
from daskgen.io.location import PathLike, StorageOptions
from daskgen.io.outputs import get_locations, protect_inputs
from daskgen.kinship.king import SECOND_DEGREE
from daskgen.log import logger, suppress_info_logs
from daskgen.pedigree.model import PedigreeLike, as_pedigree
from daskgen.pipeline.checkpoints import StudyDirectory
from daskgen.pipeline.inputs import (
    GenotypesLike,
    fingerprint_genotypes,
    list_sources,
    open_genotypes,
    run_with_recovery,
)
from daskgen.pipeline.output import list_output_files, write_tables
from daskgen.pipeline.quality_control import resolve_qc_thresholds, run_qc
from daskgen.pipeline.report import build_summary_table, write_report
from daskgen.pipeline.results import (
    PedigreeChecks,
    StudyResults,
    StudySettings,
    StudyStructure,
    StudyWarnings,
)
from daskgen.pipeline.steps import check_pedigree, estimate_structure, get_pedigree_key, scan_traits
from daskgen.pipeline.traits import (
    ColumnLike,
    FamilySpec,
    StudyPhenotypes,
    align_tables,
    build_table_key,
    choose_families,
    read_columns,
)
from daskgen.plot.pca_plot import align_color_values
from daskgen.typing import Array

_COMMON_STATISTICS = ("beta", "se", "neg_log10_p", "frequency", "n")


def study(
    genotypes: GenotypesLike,
    pheno: PathLike | pd.DataFrame,
    *,
    traits: ColumnLike | Sequence[ColumnLike],
    out: PathLike,
    covariates: ColumnLike | Sequence[ColumnLike] = (),
    family: FamilySpec = None,
    event: ColumnLike | None = None,
    sex: ColumnLike | None = None,
    color: ColumnLike | None = None,
    n_components: int = 10,
    max_kinship: float = SECOND_DEGREE,
    mixed: bool | None = None,
    pedigree: PedigreeLike | None = None,
    min_mac: int = 5,
    significance: float = 5e-8,
    field: str = "auto",
    qc: Mapping[str, float] | None = None,
    subset: Callable[[xr.Dataset], xr.Dataset] | None = None,
    region: str | Iterable[str] | None = None,
    variants: Any = None,
    species: str | None = None,
    build: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Run ingest, QC, LD pruning, kinship, PCA, GWAS and clumping, and write an HTML report.

    A rerun resumes from its checkpoints. The PCA is fitted to unrelated samples. A trait
    whose samples include relatives gets a mixed model.

    Parameters
    ----------
    genotypes
        A Dataset, a store, or files that `ingest` reads.
    pheno
        A table indexed by sample ID, or a file that `read_table` reads.
    traits, covariates
        Columns of `pheno` by name, or pandas objects indexed by sample ID.
    out
        The local output directory. Files in it that no study wrote are never replaced.
    family
        As for `gwas`, but not "multinomial": one for all traits, or a mapping by trait. By default
        "linear" or "logistic", if a trait's values are unambiguous.
    event, sex, color
        One column each: the event indicator of the cox family; reported sex, for QC and GWAS;
        and the values that color the PCA plots.
    n_components
        The number of principal components to add to the covariates. A small cohort gets fewer.
    max_kinship
        Pairs with higher kinship are relatives. 0.5 skips the kinship step.
    mixed
        True always fits a mixed model. False tests each trait on a maximum unrelated set of its
        samples, as is always done for families other than linear and logistic.
    pedigree
        A `Pedigree`, or an input of `pedigree.read`, to check against the genotypes.
    min_mac, field
        As for `gwas`.
    significance
        A clump whose lead variant has a smaller p-value is reported as a locus.
    qc
        Thresholds of `qc`, such as ``{"min_maf": 0.01}``.
    subset
        A function that selects samples and variants before QC, and so for every step.
    region, variants
        Test only these variants. QC, kinship, PCA and the GRM still use the whole genome. As for
        `select`; `variants` may also be a function that returns a selector for the genotypes.
    species, build, storage_options
        As for `open_store`.
    metadata
        As for `write_ssf`.
    overwrite
        Replace the results in `out` that came from other inputs or options. Only the steps that
        depend on the change are repeated.

    Returns
    -------
    A Dataset of the selected variants and samples that pass QC, with the report's path in `attrs`:

    - `variant_beta`, `variant_se`, `variant_neg_log10_p`, `variant_frequency` and `variant_n`
      (variants, traits), as from `gwas`;
    - `trait_family`, `trait_is_mixed`, `trait_lambda` and `trait_n_loci` (traits);
    - `sample_used` (samples, traits);
    - the variables of `pca`, if there are components.

    Raises
    ------
    DaskgenError
        If a trait's family cannot be inferred, another study is running in `out`, or `out` has
        results of other inputs or options and `overwrite` is False.

    Examples
    --------
    >>> result = dg.study(ds, pheno, traits="height", covariates="age", n_components=0, out="study")
    >>> result["trait_family"].values.tolist(), result.attrs["report"].endswith("report.html")
    (['linear'], True)
    """
    check_choice("field", field, GENOTYPE_FIELDS)
    settings = StudySettings(
        n_components, max_kinship, mixed, min_mac, significance, field, resolve_qc_thresholds(qc)
    )
    parsed_pedigree = None if pedigree is None else as_pedigree(pedigree)
    fields = validate_metadata(metadata)
    column_specs = {
        "traits": traits,
        "covariates": covariates,
        "event": event,
        "sex": sex,
        "color": color,
    }
    tables = read_columns(pheno, column_specs)
    families = choose_families(tables["traits"], family)
    regions = region if region is None or isinstance(region, str) else list(region)
    sources = list_sources(genotypes)
    genotypes = genotypes if isinstance(genotypes, xr.Dataset) else sources

    def run_steps() -> StudyResults:
        notes = StudyWarnings()
        ds = open_genotypes(genotypes, directory, species, build, storage_options)
        ds = ds if subset is None else subset(ds)
        is_selected = _build_selection_mask(ds, regions, variants)
        ids = pd.Index(get_sample_ids(ds), name="sample_id")
        aligned_tables = {
            argument_name: align_tables(table_list, ids, argument_name)
            for argument_name, table_list in tables.items()
        }
        sexes, colors = (
            _extract_single_column(aligned_tables[argument_name], argument_name)
            for argument_name in ("sex", "color")
        )
        if colors is not None:
            align_color_values(ds, colors)  # fail early on colors that the plots reject
        phenotypes = StudyPhenotypes(
            aligned_tables["traits"],
            aligned_tables["covariates"],
            aligned_tables["event"],
            sexes,
            families,
        )
        phenotypes.validate(n_components)
        if parsed_pedigree is not None:
            parsed_pedigree.places_of(ids.to_numpy())  # fail early if no IDs match

        keys = fingerprint_genotypes(ds, directory.ingest_key)
        request = hash_inputs(
            keys.request,
            {
                argument_name: build_table_key(table)
                for argument_name, table in aligned_tables.items()
            },
            families,
            asdict(settings),
            fields,
            None if parsed_pedigree is None else get_pedigree_key(parsed_pedigree),
            is_selected.tobytes(),
        )
        directory.check_request(request=request)

        qc_result = run_qc(ds, keys.checkpoint, phenotypes, settings.qc, directory)
        is_tested = is_selected[qc_result.statistics["variant_passed"].values]
        if not is_tested.any():
            raise DaskgenError(
                f"None of the {is_selected.sum():,} selected variants passes QC. Widen region or "
                "variants (--region, --extract), or relax the thresholds of qc (--qc)."
            )
        tested = select(qc_result.passed, variants=is_tested)
        tested_key = hash_inputs(qc_result.key, is_tested.tobytes())
        structure, checks = StudyStructure(), PedigreeChecks()
        if n_components or max_kinship < 0.5 or mixed or parsed_pedigree is not None:
            structure = estimate_structure(
                qc_result.passed, qc_result.key, settings, directory, notes
            )
        if parsed_pedigree is not None:
            checks = check_pedigree(parsed_pedigree, qc_result, structure, directory, notes)
        scans = scan_traits(tested, tested_key, phenotypes, structure, settings, directory, notes)
        results = StudyResults(
            settings, ds, qc_result, tested, structure, checks, scans, colors, fields, notes
        )
        report_inputs = [list(notes), checks.remarks, [scan.reasons.tolist() for scan in scans]]
        directory.publish(request, report_inputs, partial(_write_outputs, results))
        return results

    inputs = get_locations(sources, storage_options) + get_locations([pheno, pedigree])
    with protect_inputs(inputs), (directory := StudyDirectory(out, overwrite)).acquire_lock():
        directory.check_writable(list_output_files(list(families), parsed_pedigree is not None))
        results = run_with_recovery(directory, run_steps)
        directory.drop_unused_steps()
    report = directory.root / "report.html"
    logger.info(
        f"\n{build_summary_table(results).to_string(index=False)}\n\nThe report is {report}."
    )
    return _build_result(results).assign_attrs(make_provenance_attrs("study", report=str(report)))


def _build_selection_mask(ds: xr.Dataset, regions: str | list[str] | None, variants: Any) -> Array:
    mask = np.ones(ds.sizes["variants"], bool)
    if regions is not None:
        mask &= build_region_mask(ds, regions)
    if variants is not None:
        mask &= build_mask(ds, "variants", variants(ds) if callable(variants) else variants)
    if not mask.any():
        raise DaskgenError(
            f"region and variants (--region, --extract) select none of the {len(mask):,} variants."
        )
    return mask


def _extract_single_column(table: pd.DataFrame, argument_name: str) -> pd.Series | None:
    if table.shape[1] > 1:
        raise DaskgenError(f"{argument_name} must be one column; got {table.shape[1]}.")
    return table.iloc[:, 0] if table.shape[1] else None


def _write_outputs(results: StudyResults, staging_directory: Path) -> None:
    with suppress_info_logs():
        write_report(results, write_tables(results, staging_directory), staging_directory)


def _build_result(results: StudyResults) -> xr.Dataset:
    scans, first_hits = results.scans, results.scans[0].hits
    variables = {name: v for name, v in first_hits.variables.items() if "traits" not in v.dims}
    for name in (f"variant_{name}" for name in _COMMON_STATISTICS):
        variables[name] = xr.Variable.concat(
            [scan.hits.variables[name] for scan in scans], "traits"
        )
    if results.structure.components is not None:
        variables |= results.structure.components.variables
    n_loci = [scan.count_loci(results.settings.significance) for scan in scans]
    variables |= {
        "traits": make_string_variable("traits", [scan.name for scan in scans]),
        "trait_family": make_string_variable("traits", [scan.family for scan in scans]),
        "trait_is_mixed": xr.Variable("traits", [scan.is_mixed for scan in scans]),
        "trait_lambda": xr.Variable("traits", [scan.inflation for scan in scans]),
        "trait_n_loci": xr.Variable("traits", n_loci),
        "sample_id": make_string_variable("samples", scans[0].reasons.index),
        "sample_used": xr.Variable(
            ("samples", "traits"), np.column_stack([s.sample_mask for s in scans])
        ),
    }
    return xr.Dataset(variables).set_coords("sample_id")
