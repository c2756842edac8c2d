"""The tables that a study writes next to its report."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from daskgen.dataset.gwas_ssf import write_ssf
from daskgen.dataset.labels import get_sample_ids
from daskgen.dataset.output import (
    escape_file_name,
    write_associations,
    write_components,
    write_ids,
    write_spreadsheet_table,
)
from daskgen.io.location import Location
from daskgen.pedigree.tables import build_comparison_table, build_trio_table
from daskgen.pipeline.quality_control import MISSINGNESS_BY_STATUS
from daskgen.pipeline.results import StudyResults, TraitScan

STUDY_FILES = {
    "report.html": "This report",
    "exclusions.tsv": "Every excluded sample and variant, with the reason",
    "samples.tsv": "Each sample's QC statistics",
    "relatives.tsv": "Pairs of relatives, with their kinship",
    "pca.eigenvec": "Principal components, in PLINK's format",
    "pca.eigenval": "Eigenvalues of the principal components",
}
PEDIGREE_FILES = {
    "pedigree.pairs.tsv": "Pedigree and genomic kinship of each pair, largest difference first",
    "pedigree.trios.tsv": "Each child's Mendel errors",
}
TRAIT_FILES = {
    "gwas.{}.tsv": "Effect, p-value and test status of every variant that passed QC",
    "loci.{}.tsv": "Every clump, with its members",
    "summary.{}.ssf.tsv": "GWAS-SSF v1.1, for the GWAS Catalog",
    "summary.{}.ssf.tsv-meta.yaml": "GWAS-SSF metadata. Fill in the null fields",
    "used.{}.id": "The samples tested, for --keep",
}


def list_output_files(traits: list[str], with_pedigree: bool) -> list[str]:
    trait_files = (name.format(escape_file_name(trait)) for trait in traits for name in TRAIT_FILES)
    return [*STUDY_FILES, *(PEDIGREE_FILES if with_pedigree else ()), *trait_files]


def collect_exclusions(results: StudyResults) -> pd.DataFrame:
    """Return the QC exclusions, which apply to every trait, followed by each trait's."""
    parts = [results.qc_result.excluded.assign(trait="")]
    for scan in results.scans:
        excluded = scan.reasons[~scan.sample_mask]
        rows = {
            "kind": "sample",
            "id": excluded.index,
            "reason": excluded.to_numpy(),
            "trait": scan.name,
        }
        parts.append(pd.DataFrame(rows | {"value": np.nan}))
        if scan.differential_missingness is not None:
            rows = {name: scan.differential_missingness[name].values for name in ("id", "value")}
            parts.append(
                pd.DataFrame(rows).assign(
                    kind="variant", reason=MISSINGNESS_BY_STATUS, trait=scan.name
                )
            )
    nonempty = [part for part in parts if len(part)] or parts[:1]
    return pd.concat(nonempty, ignore_index=True)[parts[0].columns]


def build_relatives_table(results: StudyResults) -> pd.DataFrame:
    """Return the pairs of relatives in descending order of kinship."""
    pairs = results.structure.pairs
    if pairs is None:
        return pd.DataFrame({"sample_1": [], "sample_2": [], "kinship": []})
    ids = get_sample_ids(pairs)
    table = pd.DataFrame({f"sample_{2 - i}": ids[pairs[f"pair_sample_{i}"].values] for i in (1, 0)})
    table["kinship"] = pairs["stat_kinship"].values
    return table.sort_values("kinship", ascending=False, kind="stable")


def write_tables(results: StudyResults, staging_directory: Path) -> pd.DataFrame:
    """Write all tables to `staging_directory`, and return the variant counts of `write_ssf`."""
    directory, statistics = Location.from_path(staging_directory), results.qc_result.statistics
    write_spreadsheet_table(collect_exclusions(results), directory / "exclusions.tsv")
    write_spreadsheet_table(build_relatives_table(results), directory / "relatives.tsv")
    samples = {"sample_id": get_sample_ids(statistics)} | {
        str(name).removeprefix("sample_"): values.values
        for name, values in statistics.data_vars.items()
        if values.dims == ("samples",) and name != "sample_id"
    }
    write_spreadsheet_table(pd.DataFrame(samples), directory / "samples.tsv")
    if results.structure.components is not None:
        write_components(results.structure.components, directory / "pca")
    if results.pedigree.pairs is not None:
        write_spreadsheet_table(
            build_comparison_table(results.pedigree.pairs), directory / "pedigree.pairs.tsv"
        )
    if results.pedigree.errors is not None:
        write_spreadsheet_table(
            build_trio_table(results.pedigree.errors), directory / "pedigree.trios.tsv"
        )
    counts = []
    for scan in results.scans:
        write_associations(scan.hits, directory / "gwas")
        write_spreadsheet_table(scan.loci, directory / f"loci.{scan.stem}.tsv")
        write_ids(scan.reasons.index[scan.sample_mask].tolist(), directory / f"used.{scan.stem}.id")
        reference: dict[str, Any] = {
            name: results.input_ds.attrs.get(name) for name in ("build", "species")
        }
        metadata = _count_samples(scan) | results.metadata
        counts.append(
            write_ssf(scan.hits, staging_directory / "summary", metadata=metadata, **reference)
        )
    return pd.concat(counts)


def _count_samples(scan: TraitScan) -> dict[str, Any]:
    size = int(scan.sample_mask.sum())
    if scan.n_cases is None:
        return {"sample_size": size}
    return {"sample_size": size, "case_count": scan.n_cases, "control_count": size - scan.n_cases}
