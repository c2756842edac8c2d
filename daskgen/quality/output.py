"""Write statistics and QC results as text."""

import xarray as xr

from daskgen.dataset.labels import load_array
from daskgen.dataset.output import (
    OutputColumns,
    write_ids,
    write_spreadsheet_table,
    write_variant_tables,
)
from daskgen.dataset.streaming import VariantBlock
from daskgen.io.location import Location
from daskgen.log import logger
from daskgen.quality.exclusions import exclusions, get_input_names

_VARIANT_COLUMNS = {
    "variant_allele_frequency": "effect_allele_frequency",
    "variant_allele_total": "allele_total",
    "variant_call_rate": "call_rate",
    "variant_n_hom_ref": "n_hom_ref",
    "variant_n_het": "n_het",
    "variant_n_hom_alt": "n_hom_alt",
    "variant_hwe_neg_log10_p": "hwe_neg_log_10_p_value",
    "variant_imputation_r2": "imputation_r2",
}


def write_variant_table(stats: xr.Dataset, file: Location) -> None:
    names = [name for name in _VARIANT_COLUMNS if name in stats]

    def build_columns(block: VariantBlock) -> list[OutputColumns]:
        alt_columns = {
            _VARIANT_COLUMNS[variable]: block[variable].reshape(len(block[variable]), -1)[:, -1]
            for variable in names
        }
        return [{"variant_id": block["variant_id"], **alt_columns}]

    write_variant_tables(stats, names, build_columns, [file], "Counting")
    logger.info(f"Wrote {file}.")


def write_sample_table(stats: xr.Dataset, file: Location) -> None:
    table = stats.to_dataframe().rename(columns=lambda name: name.removeprefix("sample_"))
    table.insert(0, "IID", table.pop("id"))
    write_spreadsheet_table(table, file)


def write_qc(qc_result: xr.Dataset, prefix: Location) -> None:
    """Write the ID lists for --keep and --extract, and the table of exclusions."""
    for kind in ("sample", "variant"):
        is_retained = load_array(qc_result[f"qc_{kind}_reason"].data) == 0
        write_ids(get_input_names(qc_result, kind, is_retained), prefix.with_suffix(f".{kind}s.id"))
    write_spreadsheet_table(exclusions(qc_result), prefix.with_suffix(".exclusions.tsv"))
