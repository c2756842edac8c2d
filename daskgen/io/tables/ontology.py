"""Read the gene memberships of ontology terms."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from statistics import mode

import pandas as pd

from daskgen.errors import DaskgenError, format_examples
from daskgen.io.tables.layout import (
    TableHead,
    TableHeader,
    find_column,
    get_suffix,
    read_text_table,
)
from daskgen.io.tables.text import make_line_error, read_lines
from daskgen.io.tables.values import index_to_column

_TERM_COLUMNS = (
    "term",
    "termid",
    "goid",
    "go",
    "pathway",
    "pathwayid",
    "geneset",
    "gsname",
    "ontology",
)
_GENE_COLUMNS = ("gene", "geneid", "genename", "genesymbol", "symbol", "set", "setid")


def read_ontology(
    source: Path | pd.DataFrame | Mapping[str, Iterable[str]], genes: Collection[str]
) -> pd.DataFrame:
    """Return the distinct (term, gene) pairs.

    The gene column is the one that best matches `genes`.
    """
    table = _read_source(source).dropna(how="all").astype(object).fillna("").astype(str)
    if table.empty:
        raise DaskgenError("The ontology has no rows.")
    names, known_genes = list(table.columns), set(genes)
    match_counts = {name: table[name].isin(known_genes).sum() for name in names}
    if not any(match_counts.values()):
        raise DaskgenError(
            "The ontology names none of the sets, which have names such as "
            f"{format_examples(genes)}; it has {format_examples(table.to_numpy()[:2].ravel(), 4)}. "
            "Use the same names."
        )
    gene_column = max(names, key=match_counts.__getitem__)
    names.remove(gene_column)
    term_column = names[0] if len(names) == 1 else find_column(names, _TERM_COLUMNS)
    if term_column is None:
        raise DaskgenError(
            "The ontology needs the columns term and gene; it has "
            f"{format_examples(table.columns, 20)}."
        )
    pairs = pd.DataFrame({"term": table[term_column], "gene": table[gene_column]})
    return pairs[(pairs != "").all(axis=1)].drop_duplicates()


def _infer_header(head: TableHead) -> TableHeader:
    if (width := mode(reversed(head.count_used_cells().values()))) != 2:
        raise make_line_error(
            head.path,
            head.first_row + 1,
            f"found {width} cells. An ontology has two columns, or a header that names term and "
            "gene.",
        )
    return TableHeader(head.separator, ["column 1", "column 2"], head.first_row)


def _read_source(source: Path | pd.DataFrame | Mapping[str, Iterable[str]]) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return index_to_column(source)
    if isinstance(source, Mapping):
        memberships = [
            (term, [members] if isinstance(members, str) else list(members))
            for term, members in source.items()
        ]
    elif not isinstance(source, Path):
        raise DaskgenError(
            "ontology must be a file, a DataFrame, or a mapping from terms to the names of sets; "
            f"got {type(source).__name__}."
        )
    elif get_suffix(source) == ".gmt":  # a term, its description, then its genes
        rows = (line.split("\t") for line in read_lines(source, lambda _: False))
        memberships = [(row[0], [cell.strip() for cell in row[2:]]) for row in rows]
    else:
        layout = read_text_table(
            source, (*_TERM_COLUMNS, *_GENE_COLUMNS), infer_header=_infer_header
        )
        return pd.DataFrame(
            {name: layout.get_column(index) for index, name in enumerate(layout.names)}
        )
    return pd.DataFrame(
        [(term_name, gene) for term_name, members in memberships for gene in members],
        columns=["term", "gene"],
    )
