"""Parsing of loci from locus and phenotype tables, or from genotype columns."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from daskgen.dataset.contigs import ContigKind, classify_contig, normalize_contig
from daskgen.errors import DaskgenError, format_examples
from daskgen.io.location import PathLike
from daskgen.io.tables.pedigree import LOCUS_COLUMNS, PHENOTYPE_COLUMNS, read_string_table
from daskgen.io.tables.samples import match_column
from daskgen.log import logger
from daskgen.pedigree.loci import GENOTYPE_PATTERN, UNTYPED_TOKENS, Locus
from daskgen.typing import Array


def read_loci(
    cells: pd.DataFrame,
    loci: PathLike | pd.DataFrame | None,
    phenotypes: PathLike | pd.DataFrame | None,
) -> tuple[dict[str, Locus], tuple[str, ...]]:
    """Return the loci and population names. If `loci` is None, each genotype column is a locus."""
    if loci is None:
        if phenotypes is not None:
            raise DaskgenError("phenotypes requires a locus table. Also pass loci (--loci).")
        candidates = (_infer_locus(str(name), column) for name, column in cells.items())
        return {locus.name: locus for locus in candidates if locus}, ("frequency",)
    table = read_string_table(loci, LOCUS_COLUMNS, 2)
    if "position" in table:
        raise DaskgenError(
            "Column 'position' of the locus table has no unit. Rename it to cM, Morgans or "
            "Basepairs."
        )
    if "chromosome" in table:
        table = table.assign(chromosome=_unify_chromosome_names(table["chromosome"]))
    populations = tuple(
        name for name in table.columns if name not in LOCUS_COLUMNS and table[name].any()
    )
    numeric_columns = [
        name for name in table.columns if name not in ("locus", "allele", "chromosome")
    ]
    table = table.assign(
        **{name: parse_nonnegative_column(table[name], "locus table") for name in numeric_columns}
    )
    for name in (name for name in populations if (table[name] > 1).any()):
        raise DaskgenError(
            f"Column {name!r} of the locus table is read as allele frequencies, which must be "
            f"between 0 and 1; got {table[name].max():g}. Correct or remove the column."
        )
    loci_by_name = {
        str(name): _parse_locus(str(name), rows, populations, cells)
        for name, rows in table.groupby("locus", sort=False)
    }
    if phenotypes is not None:
        for key, rows in read_string_table(phenotypes, PHENOTYPE_COLUMNS, 3).groupby(
            "locus", sort=False
        ):
            if (locus := match_column(loci_by_name, str(key))) is None:
                raise DaskgenError(
                    f"The phenotype table's locus {key!r} is not in the locus table."
                )
            loci_by_name[locus] = _add_phenotypes(loci_by_name[locus], rows)
    return loci_by_name, populations or ("frequency",)


def _unify_chromosome_names(chromosomes: pd.Series) -> list[str]:
    """Replace each chromosome name with its first spelling in the table."""
    first_spellings: dict[str, str] = {}
    names = [first_spellings.setdefault(normalize_contig(name), name) for name in chromosomes]
    if "23" in first_spellings and first_spellings.keys().isdisjoint({"X", "24"}):
        raise DaskgenError("Chromosome 23 of the locus table may be X. Write X, or autosome23.")
    return names


def parse_nonnegative_column(cells: pd.Series, source: str) -> Array:
    """Parse `cells` as nonnegative numbers with a decimal point or comma; NaN where empty."""
    values = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").to_numpy(float)
    if (invalid := (cells != "").to_numpy() & ~(np.isfinite(values) & (values >= 0))).any():
        raise DaskgenError(
            f"Column {cells.name!r} of the {source} must hold nonnegative numbers; got "
            f"{format_examples(cells[invalid].unique())}. Correct or remove the column."
        )
    return values


def _count_alleles(column: pd.Series) -> dict[str, int]:
    counts: dict[str, int] = {}
    for cell, count in column.value_counts().items():
        if match := GENOTYPE_PATTERN.fullmatch(str(cell)):
            for allele in match.groups():
                counts[allele] = counts.get(allele, 0) + count
    return counts


def _infer_locus(name: str, column: pd.Series) -> Locus | None:
    typed_cells = column[~column.isin(UNTYPED_TOKENS)]
    if not any(map(GENOTYPE_PATTERN.fullmatch, typed_cells.iloc[:20])):
        return None
    if invalid := [cell for cell in typed_cells.unique() if not GENOTYPE_PATTERN.fullmatch(cell)]:
        if typed_cells.isin(invalid).mean() <= 0.5:  # otherwise it is free text, such as comments
            logger.warning(
                f"Column {name!r} is not read as a marker: it has the invalid genotypes "
                f"{format_examples(invalid)}."
            )
        return None
    # 0/0 is a genotype if 0 also occurs with another allele, as in VCF; otherwise it is missing.
    counts = _count_alleles(typed_cells)
    counts = _count_alleles(column) if "0" in counts else counts
    counts.pop(".", None)
    if not counts:
        return None
    alleles = tuple(sorted(counts))
    frequencies = np.array([[counts[allele] for allele in alleles]])
    return Locus(name, alleles, frequencies / frequencies.sum())


def _parse_site(name: str, rows: pd.DataFrame) -> dict[str, Any]:
    """Return a locus's chromosome and positions, which any of its `rows` may specify."""
    site = {}
    for column in rows.columns.intersection(list(LOCUS_COLUMNS)).drop(["locus", "allele"]):
        values = list(dict.fromkeys(cell for cell in rows[column].dropna().tolist() if cell != ""))
        if len(values) > 1:
            raise DaskgenError(
                f"The rows of locus {name!r} differ in {column}: {format_examples(values)}. "
                "Specify one value."
            )
        if values:
            site[column] = values[0]
    return site


def _parse_locus(
    name: str, rows: pd.DataFrame, populations: tuple[str, ...], cells: pd.DataFrame
) -> Locus:
    alleles = tuple(rows["allele"])
    if not name or "" in alleles or len(set(alleles)) < len(alleles):
        raise DaskgenError(
            f"Locus {name!r} has the alleles {format_examples(alleles, 12)}. The locus table needs "
            "one row per allele, with nonempty locus and allele names."
        )
    site = _parse_site(name, rows)
    chromosome = site.get("chromosome", "autosome")
    if classify_contig(normalize_contig(chromosome)) in (
        ContigKind.Y,
        ContigKind.MITOCHONDRIAL,
        ContigKind.OTHER_SEX,
    ):
        raise DaskgenError(f"Locus {name!r} must be on an autosome or X; got {chromosome!r}.")

    table_frequencies = (
        rows[list(populations)].to_numpy(float).T if populations else [[np.nan] * len(rows)]
    )
    frequencies = np.array(table_frequencies)
    for row in frequencies:
        is_missing = np.isnan(row)
        if is_missing.all():
            column = match_column(list(cells.columns), name)
            counts = {} if column is None else _count_alleles(cells[column])
            row[:] = [counts.get(allele, 0.5) for allele in alleles]
            continue
        row[is_missing] = max(1 - row[~is_missing].sum(), 0) / max(is_missing.sum(), 1)
        if not row.any():
            raise DaskgenError(f"All the frequencies of locus {name!r} are 0. Correct them.")
        if abs(row.sum() - 1) > 0.01:
            logger.info(f"The frequencies of {name} sum to {row.sum():.3g}, and are rescaled to 1.")
    frequencies /= frequencies.sum(axis=1, keepdims=True)

    sex_averaged = site.get("morgans", site.get("centimorgans", np.nan) / 100)
    male, female = site.get("male_morgans", sex_averaged), site.get("female_morgans", sex_averaged)
    morgans = (female if np.isnan(male) else male, male if np.isnan(female) else female)
    return Locus(name, alleles, frequencies, chromosome, morgans, site.get("basepairs", np.nan))


def _add_phenotypes(locus: Locus, rows: pd.DataFrame) -> Locus:
    penetrances = np.ones(len(rows))
    if "penetrance" in rows:
        penetrances = np.nan_to_num(
            parse_nonnegative_column(rows["penetrance"], "phenotype table"), nan=1
        )
    if penetrances.max() > 1:
        raise DaskgenError(
            f"Penetrances at {locus.name!r} must be between 0 and 1; got {penetrances.max():g}."
        )
    phenotypes = dict(locus.phenotypes)
    for name, genotype_list, penetrance in zip(
        rows["phenotype"], rows["genotypes"], penetrances, strict=True
    ):
        for cell in re.split(r"\s*[,;]\s*", genotype_list):
            if (genotype := locus.parse_genotype(cell)) is None:
                raise DaskgenError(
                    f"Phenotype {name!r} of locus {locus.name!r} lists the invalid genotype "
                    f"{cell!r}. Write comma-separated genotypes (A/B) of the alleles "
                    f"{format_examples(locus.alleles, 12)}."
                )
            phenotypes[name] = np.maximum(phenotypes.get(name, 0), penetrance * genotype)
    return replace(locus, phenotypes=phenotypes)
