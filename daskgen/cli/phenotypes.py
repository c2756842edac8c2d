"""Read the traits and covariates that a command's options name."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from daskgen.cli import options
from daskgen.errors import DaskgenError
from daskgen.io.tables.samples import match_column, read_table


def pop_phenotypes(arguments: dict[str, Any]) -> tuple[pd.DataFrame, list[pd.DataFrame]]:
    """Pop the phenotype options from `arguments`, and read the traits and covariates."""
    list_options = ("trait", "covar", "categorical")
    column_names: dict[str, Any] = {
        name: options.split_names(arguments.pop(name)) for name in list_options
    }
    table_options = ("pheno", "covar_file", "id_column", "missing", "not_missing")
    return read_phenotypes(**column_names, **{name: arguments.pop(name) for name in table_options})


def read_phenotypes(
    trait: list[str],
    covar: list[str],
    categorical: list[str],
    pheno: str,
    covar_file: Sequence[str],
    id_column: str | None,
    **missing_options: Any,
) -> tuple[pd.DataFrame, list[pd.DataFrame]]:
    """Return the traits and each table's covariates. --covar-file is searched before --pheno."""
    unresolved, tables = list(dict.fromkeys(covar + categorical)), []
    for path in covar_file:
        table = read_table(path, **missing_options)
        matched_names = [name for name in unresolved if match_column(table.columns, name)]
        unresolved = [name for name in unresolved if name not in matched_names]
        tables.append(
            _select_columns(table, matched_names) if set(matched_names) & set(covar) else table
        )
    pheno_table = read_table(
        pheno, columns=trait + unresolved, id_column=id_column, **missing_options
    )
    tables = [_select_columns(pheno_table, unresolved)] * bool(unresolved) + tables
    for i, table in enumerate(tables):
        categorical_columns = filter(
            None, (match_column(table.columns, name) for name in categorical)
        )
        tables[i] = table.astype(dict.fromkeys(categorical_columns, "category"))
    return _select_columns(pheno_table, trait), tables


def make_column_reader(arguments: dict[str, Any]) -> Callable[[list[str]], pd.DataFrame]:
    """Bind `read_columns` to a command's --pheno. Call this before `pop_phenotypes`."""
    table_options = {
        name: arguments[name] for name in ("pheno", "id_column", "missing", "not_missing")
    }
    return partial(read_columns, **table_options)


def read_columns(
    names: list[str], pheno: str, id_column: str | None, **missing_options: Any
) -> pd.DataFrame:
    """Read additional columns of --pheno, such as an offset."""
    return _select_columns(
        read_table(pheno, columns=names, id_column=id_column, **missing_options), names
    )


def read_sex(
    column_or_path: str | None, read_column: Callable[[list[str]], pd.DataFrame] | None = None
) -> Any:
    """Read --sex as a column of the command's table, if it has one, or else as a file."""
    if column_or_path is None:
        return None
    path = Path(column_or_path).expanduser()
    is_file = path.exists() and not path.is_dir()
    if read_column is not None:
        try:
            return read_column([column_or_path])
        except DaskgenError as error:
            if not is_file:
                raise DaskgenError(f"--sex takes a column or a file. {error}") from None
    if not is_file:
        raise DaskgenError(
            f"--sex {column_or_path}: no such file. This command has no --pheno, so --sex takes a "
            "table with a SEX column, as in --sex pheno.tsv."
        )
    try:
        return read_columns(["sex"], column_or_path, None)
    except DaskgenError:
        with suppress(DaskgenError):
            return read_columns(["gender"], column_or_path, None)
        raise


def _select_columns(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Select the columns `names`, and FID for matching IDs."""
    matches = (match_column(table.columns, name) for name in [*names, "FID"])
    return table[list(dict.fromkeys(filter(None, matches)))]
