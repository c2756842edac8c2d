"""Write results in the text and binary formats that other genetics programs read."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, groupby
from numbers import Number
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from daskgen.batching import iter_slices
from daskgen.dataset.labels import get_contig_ids, load_array, to_string_array
from daskgen.dataset.select import build_variant_table, format_display_names
from daskgen.dataset.streaming import VariantBlock, map_variant_blocks
from daskgen.dataset.sumstats import SSF_COLUMNS, label_site_columns, to_ssf_sites
from daskgen.engine.resources import get_local_workers
from daskgen.engine.tasks import compute_tasks
from daskgen.io.formats import gcta
from daskgen.io.location import Location
from daskgen.io.tables.cell_escapes import check_ids, escape_cells, escape_ids
from daskgen.io.tables.samples import format_ids
from daskgen.io.tables.tsv import StringColumn, format_header, format_rows
from daskgen.log import logger
from daskgen.typing import Array

OutputColumns = dict[str, StringColumn | Array]
_BATCH_PAIR_COUNT = 1 << 18
MAX_OPEN_FILES = 16  # the number of traits in a result chunk

# Column names and order follow GWAS-SSF where it defines them.
_ASSOCIATION_COLUMNS = SSF_COLUMNS | {
    "variant_id": "variant_id",
    "variant_n": "n",
    "variant_status": "status",
    "variant_lrt_neg_log10_p": "lrt_neg_log_10_p_value",
    "variant_maternal_beta": "maternal_beta",
    "variant_maternal_se": "maternal_standard_error",
    "variant_maternal_neg_log10_p": "maternal_neg_log_10_p_value",
    "variant_interaction_beta": "interaction_beta",
    "variant_interaction_se": "interaction_standard_error",
    "variant_interaction_neg_log10_p": "interaction_neg_log_10_p_value",
    "variant_joint_neg_log10_p": "joint_neg_log_10_p_value",
}


def get_plink_id_columns(ids: Sequence[str]) -> dict[str, Sequence[str]]:
    """Return the ID columns, with FID 0 first if an ID starts with #, which PLINK rejects."""
    if any(name.startswith("#") for name in ids):
        return {"#FID": ["0"] * len(ids), "IID": ids}
    return {"#IID": ids}


def write_components(result: xr.Dataset, prefix: Location) -> None:
    """Write unit eigenvectors and the eigenvalues of the GRM in PLINK's format."""
    scores = result["sample_pca_projection"].values
    n_fitted = result.attrs.get("n_fitted", len(scores))  # projected samples use the fit's scale
    norms = np.sqrt(result["sample_pca_explained_variance"].values.clip(0) * (n_fitted - 1))
    names = [f"PC{i + 1}" for i in range(len(norms))]
    vectors = scores / np.where(norms > 0, norms, 1)
    ids = get_plink_id_columns(escape_ids(result["sample_id"].values.tolist()))
    rows = format_rows([*map(StringColumn.from_strings, ids.values()), *vectors.T])
    prefix.with_suffix(".eigenvec").write(format_header([*ids, *names]) + rows)
    prefix.with_suffix(".eigenval").write(format_rows([norms**2 / result.attrs["n_variants"]]))
    if "sample_pca_component" in result:

        def build_columns(block: VariantBlock) -> list[OutputColumns]:
            weights = zip(names, block["sample_pca_component"].T, strict=True)
            return [{"variant_id": block["variant_id"], **dict(weights)}]

        write_variant_tables(
            result, ["sample_pca_component"], build_columns, [prefix.with_suffix(".loadings.tsv")]
        )
    loadings_suffix = " and .loadings.tsv" * ("variants" in result.dims)
    logger.info(f"Wrote {prefix}.eigenvec and .eigenval{loadings_suffix}.")


def write_grm(result: xr.Dataset, prefix: Location) -> None:
    ids, values = result["sample_id"].values.tolist(), result["stat_genomic_relationship"].data
    if "pairs" in result.dims:
        rows, columns = (load_array(result[f"pair_sample_{side}"].data) for side in (0, 1))
        gcta.write_sparse_grm(prefix, ids, rows, columns, load_array(values))
    else:
        gcta.write_dense_grm(prefix, ids, _iter_lower_tiles(values), result.attrs["n_variants"])
    logger.info(
        f"Wrote {prefix}.grm.{'sp' if 'pairs' in result.dims else 'bin, .grm.N.bin'} and .grm.id."
    )


def _iter_lower_tiles(matrix: Array | da.Array) -> Iterator[tuple[int, int, Array]]:
    if not isinstance(matrix, da.Array):
        yield 0, 0, matrix
        return
    tiles, tile_size = matrix.to_delayed(), int(matrix.chunksize[0])
    for i, j in np.transpose(np.tril_indices(len(tiles))).tolist():
        yield (
            i * tile_size,
            j * tile_size,
            compute_tasks([tiles[i, j]], None, get_local_workers())[0],
        )


def write_ids(ids: Sequence[str], file: Location) -> None:
    file.write(format_ids(ids))
    logger.info(f"Wrote {file}.")


def write_spreadsheet_table(table: pd.DataFrame, file: Location) -> None:
    """Write `table` as TSV.

    Text that a spreadsheet would evaluate as a formula gets a leading apostrophe.
    """
    parts: list[Sequence[str]] = []  # the rows of each text column or run of float columns
    for name, column in table.items():
        if name == "IID":
            check_ids(list(map(str, column.tolist())))
    columns = (column for _, column in table.items())
    for are_floats, column_group in groupby(columns, lambda column: column.dtype.kind == "f"):
        if are_floats:
            formatted = format_rows(
                [column.to_numpy(float, na_value=np.nan) for column in column_group]
            )
            parts.append(formatted.decode().splitlines())
        else:
            parts += [
                _escape_cells(np.where(series.isna(), "NA", series.astype(object)).tolist())
                for series in column_group
            ]
    rows = chain([_escape_cells(table.columns.tolist())], zip(*parts, strict=True))
    file.write("\n".join([*map("\t".join, rows), ""]).encode())


def _escape_cells(values: list[Any]) -> Sequence[str]:
    """Convert `values` to strings, quoting where required and escaping spreadsheet formulas."""
    cells = list(map(str, values))
    escaped = escape_cells(cells, guard_formulas=True)
    if escaped is cells:
        return cells
    triples = zip(values, cells, escaped, strict=True)
    return [raw if isinstance(value, Number) else cell for value, raw, cell in triples]


def format_table(table: pd.DataFrame, missing_token: str) -> bytes:
    """Format a table that programs read: floats to nine digits, and text by `escape_ids`."""
    columns = []
    for _, column in table.items():
        is_float = column.dtype.kind == "f"
        cells = list(map("{:.9g}".format if is_float else str, column.tolist()))
        for row in np.flatnonzero(column.isna()):
            cells[row] = missing_token
        if not is_float:
            distinct = list(set(cells) - {""})
            escaped = dict(zip(distinct, escape_ids(distinct), strict=True))
            cells = [escaped.get(cell, "") for cell in cells]
        columns.append(cells)
    rows = "".join("\t".join(row) + "\n" for row in zip(*columns, strict=True))
    return format_header(list(map(str, table.columns))) + rows.encode()


def write_kinship(pairs: xr.Dataset, prefix: Location) -> None:
    """Write sample pairs with the column names of PLINK's .kin0 format."""
    ids = escape_ids(pairs["sample_id"].values.tolist())
    with prefix.with_suffix(".kin0").open_write() as file:
        file.write(format_header(["#IID1", "IID2", "KINSHIP"]))
        for rows in iter_slices(pairs.sizes["pairs"], _BATCH_PAIR_COUNT):
            batch = pairs.isel(pairs=rows)
            samples = (
                StringColumn.from_strings(ids, batch[f"pair_sample_{side}"].values)
                for side in (0, 1)
            )
            file.write(format_rows([*samples, batch["stat_kinship"].values]))
    logger.info(f"Wrote {prefix}.kin0.")


def build_clump_table(clumps: xr.Dataset) -> pd.DataFrame:
    """Return one row per clump, most significant first: lead variant, span and other members."""
    variants = build_variant_table(clumps, np.ones(clumps.sizes["variants"], bool))
    variants["id"] = format_display_names(variants)
    variants["clump"], is_lead = clumps["variant_clump"].values, clumps["variant_is_lead"].values
    table = to_ssf_sites(variants)
    for name in ("variant_beta", "variant_se", "variant_frequency", "variant_neg_log10_p"):
        if name in clumps:
            table[_ASSOCIATION_COLUMNS[name]] = clumps[name].values[:, 0]
    table = table[is_lead].set_index(variants["clump"][is_lead]).sort_index()
    span = variants.groupby("clump")["position"].agg(start="min", end="max", n_variants="size")
    members = variants[~is_lead].groupby("clump")["id"].agg(",".join)
    return table.join(span).assign(members=members).fillna({"members": "."})


def write_clumps(clumps: xr.Dataset, prefix: Location) -> None:
    write_spreadsheet_table(build_clump_table(clumps), prefix.with_suffix(".clumps.tsv"))
    logger.info(f"Wrote {prefix}.clumps.tsv.")


def write_associations(result: xr.Dataset, prefix: Location) -> None:
    """Write one table of summary statistics per trait."""
    statuses = result["variant_status"].attrs["flag_meanings"].split()
    names = [name for name in _ASSOCIATION_COLUMNS if name in result and name != "variant_id"]

    def build_columns(block: VariantBlock) -> list[OutputColumns]:
        ids, tables = block["variant_id"], []
        for trait in range(block["variant_status"].shape[1]):
            table: OutputColumns = {name: block[name][:, trait] for name in names}
            table |= {
                "variant_id": ids,
                "variant_status": StringColumn.from_strings(
                    statuses, block["variant_status"][:, trait]
                ),
            }
            tables.append(
                {
                    label: table[name]
                    for name, label in _ASSOCIATION_COLUMNS.items()
                    if name in table
                }
            )
        return tables

    files = [
        prefix.with_suffix(f".{escape_file_name(trait)}.tsv") for trait in result["traits"].values
    ]
    for trait_slice in iter_slices(len(files), MAX_OPEN_FILES):
        trait_subset = result.isel(traits=trait_slice) if len(files) > MAX_OPEN_FILES else result
        write_variant_tables(
            trait_subset,
            names,
            build_columns,
            files[trait_slice],
            "GWAS" if trait_subset is result else None,
        )
    logger.info(f"Wrote {files[0]}{f' and {len(files) - 1} more' * (len(files) > 1)}.")


def escape_file_name(trait: str) -> str:
    """Percent-encode the characters of `trait` that are special in paths or glob patterns."""
    return re.sub(r"[^\w.+-]", lambda match: f"%{ord(match[0]):02X}", trait)


def write_variant_tables(
    result: xr.Dataset,
    names: Sequence[str],
    build_columns: Callable[[VariantBlock], list[OutputColumns]],
    files: Sequence[Location],
    label: str | None = None,
) -> None:
    """Write each variant's position, alleles and `build_columns` output to `files`."""
    format_block = partial(
        _format_block, contigs=get_contig_ids(result).tolist(), build_columns=build_columns
    )
    with ExitStack() as stack:
        outputs = [stack.enter_context(file.open_write()) for file in files]
        for texts in map_variant_blocks(
            result, names, format_block, as_string_columns=True, label=label
        ):
            for output, part in zip(outputs, texts, strict=True):
                output.write(part)


def _format_block(
    block: VariantBlock,
    with_header: bool,
    contigs: Sequence[str],
    build_columns: Callable[[VariantBlock], list[OutputColumns]],
) -> list[bytes]:
    site_columns: OutputColumns = label_site_columns(
        contig=StringColumn.from_strings(contigs, block["variant_contig"]),
        position=block["variant_position"],
        alt=block["variant_allele"][1],
        ref=block["variant_allele"][0],
    )
    tables = [
        {
            name: x.escape() if isinstance(x, StringColumn) else x
            for name, x in (site_columns | table).items()
        }
        for table in build_columns(block)
    ]
    return [
        format_header(list(full_table)) * with_header + format_rows(list(full_table.values()))
        for full_table in tables
    ]


def iter_variant_ids(ds: xr.Dataset) -> Iterator[str]:
    """Yield the variant IDs, loading one chunk at a time and only on demand."""
    if "variant_id" in ds:
        ids = ds["variant_id"].data
        for block in ids.blocks if isinstance(ids, da.Array) else [ids]:
            yield from to_string_array(load_array(block))
