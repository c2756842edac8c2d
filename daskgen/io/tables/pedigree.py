"""Read a pedigree, locus or phenotype table as strings."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from daskgen.errors import DaskgenError, format_examples
from daskgen.io.location import PathLike
from daskgen.io.tables.layout import (
    ROW_NAMES,
    SAMPLE_ID_NAMES,
    find_column,
    match_aliases,
    read_text_table,
)
from daskgen.io.tables.text import CELL_SEPARATOR
from daskgen.io.tables.values import MISSING_TOKENS

ColumnAliases = Mapping[str, tuple[str, ...]]

# Column aliases, normalized by `normalize_name`. The first column identifies the header line.
INDIVIDUAL_COLUMNS: ColumnAliases = {
    "person": ("iid", "person", "individual", *SAMPLE_ID_NAMES, "indid", "animal", "name"),
    "father": ("pat", "father", "fatherid", "paternalid", "dad", "dadid", "sire", "fa"),
    "mother": ("mat", "mother", "motherid", "maternalid", "mom", "momid", "mum", "dam", "mo"),
    "family": ("fid", "familyid", "family", "famid", "fam", "pedigree", "pedigreeid", "kindred"),
    "sex": ("sex", "gender"),
    "twin": ("twin", "twins", "twinset", "twinid", "mztwin", "mztwinid", "mz"),
}
LOCUS_COLUMNS: ColumnAliases = {
    "locus": ("locus", "marker"),
    "allele": ("allele",),
    "chromosome": ("chromosome", "chrom", "chr", "contig"),
    "basepairs": ("basepairs", "bp"),
    "position": ("position", "pos"),
    "morgans": ("morgans", "morgan"),
    "female_morgans": ("femalemorgans",),
    "male_morgans": ("malemorgans",),
    "centimorgans": ("centimorgans", "cm"),
}
PHENOTYPE_COLUMNS: ColumnAliases = {
    "locus": LOCUS_COLUMNS["locus"],
    "phenotype": ("phenotype",),
    "genotypes": ("genotypes", "genotype"),
    "penetrance": ("penetrance",),
}
_ID_COLUMNS = ("person", "father", "mother", "family")  # NA is a valid ID


def read_string_table(
    source: PathLike | pd.DataFrame, column_aliases: ColumnAliases, n_required: int
) -> pd.DataFrame:
    """Read a table as strings, with "" for missing, and give known columns their canonical names.

    The first `n_required` keys of `column_aliases` must be present.
    """
    key_column = next(iter(column_aliases))
    if isinstance(source, pd.DataFrame):
        table = _convert_frame_cells(source, key_column, column_aliases[key_column])
        source_name = "The table"
    elif isinstance(source, str) or hasattr(source, "__fspath__"):
        table = _read_file_cells(Path(source).expanduser(), column_aliases[key_column])
        source_name = str(source)
    else:
        raise DaskgenError(f"The table must be a path or a DataFrame; got {type(source).__name__}.")
    names = list(table.columns)
    matches, required_names = match_aliases(names, column_aliases), [*column_aliases][:n_required]
    for canonical_name in required_names:
        if canonical_name not in matches:
            raise DaskgenError(
                f"{source_name} has no column for the {canonical_name}; it has "
                f"{format_examples(names, 12)}. Add a header with the columns "
                f"{', '.join(required_names)}."
            )
    if table.empty:
        raise DaskgenError(f"{source_name} has a header but no rows.")
    renames = {name: canonical_name for canonical_name, name in matches.items()}
    table = table.drop(
        columns=[name for name in names if name in column_aliases and name not in renames]
    )
    is_value_column = [renames.get(name) not in _ID_COLUMNS for name in table.columns]
    return table.mask(table.isin(MISSING_TOKENS) & is_value_column, "").rename(columns=renames)


def _read_file_cells(path: Path, key_names: tuple[str, ...]) -> pd.DataFrame:
    layout = read_text_table(path, key_names)
    cells = [cell.strip() for row in layout.rows for cell in row.split(CELL_SEPARATOR)]
    n_columns = len(layout.names)
    column_indices = {
        name: index for index, name in enumerate(layout.names) if name not in ("", ROW_NAMES)
    }
    return pd.DataFrame(
        {name: cells[index::n_columns] for name, index in column_indices.items()}, dtype=object
    )


def _convert_frame_cells(frame: pd.DataFrame, key: str, key_names: tuple[str, ...]) -> pd.DataFrame:
    columns = {str(name): column for name, column in frame.items()}
    has_default_index = frame.index.name is None and frame.index.dtype.kind in "iu"
    if find_column(list(columns), key_names) is None and not has_default_index:
        columns[key] = frame.index.to_series()
    return pd.DataFrame(
        {name: to_strings(column) for name, column in columns.items()}, dtype=object
    )


def to_strings(column: pd.Series) -> list[str]:
    """Format `column` as text. Integers promoted to float by missing values lose their ".0"."""
    if set(map(type, cells := column.tolist())) == {str}:
        return list(map(str.strip, cells))
    return [
        "" if is_missing else str(cell).strip().removesuffix(".0" * isinstance(cell, float))
        for cell, is_missing in zip(cells, column.isna().tolist(), strict=True)
    ]
