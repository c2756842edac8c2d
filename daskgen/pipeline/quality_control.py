"""A study's QC step, checkpointed as masks so that a rerun need not read the genotypes."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.contigs import ContigKind, classify_contigs
from daskgen.dataset.labels import get_sample_ids, load_array, make_string_variable
from daskgen.dataset.ploidy import PloidyModel
from daskgen.dataset.select import get_variant_names, select
from daskgen.engine.checkpoint import hash_inputs
from daskgen.errors import check_choice, check_range
from daskgen.log import suppress_info_logs
from daskgen.pipeline.checkpoints import StudyDirectory
from daskgen.pipeline.traits import StudyPhenotypes, build_table_key
from daskgen.quality.exclusions import exclusions
from daskgen.quality.qc import compute_variant_metrics, mask_calls, qc
from daskgen.quality.stats import sample_stats, variant_stats
from daskgen.typing import Array

MISSINGNESS_BY_STATUS = "missingness_by_status"
_QC_REVISION = 2  # part of the checkpoint key: increment it when the filters change meaning


def resolve_qc_thresholds(overrides: Mapping[str, float] | None) -> dict[str, Any]:
    """Return the default thresholds of `qc`, updated with `overrides`."""
    parameters = inspect.signature(qc).parameters.values()
    defaults = {p.name: p.default for p in parameters if isinstance(p.default, int | float)}
    for name in overrides or {}:
        check_choice("Each key of qc", name, defaults)
    thresholds = defaults | dict(overrides or {})
    check_range("missingness_p", thresholds["missingness_p"], 0, 1)
    return thresholds


@dataclass(frozen=True)
class StudyQcResult:
    passed: xr.Dataset
    key: str  # fingerprint of `passed`
    excluded: pd.DataFrame
    statistics: xr.Dataset  # of all input samples and variants


def run_qc(
    ds: xr.Dataset,
    key: str,
    phenotypes: StudyPhenotypes,
    thresholds: dict[str, Any],
    directory: StudyDirectory,
) -> StudyQcResult:
    """Run QC, testing Hardy-Weinberg equilibrium in the samples with no case status or event."""
    statuses = [
        s for name in phenotypes.families if (s := phenotypes.encode_case_status(name)) is not None
    ]
    if phenotypes.event.shape[1]:
        statuses.append(phenotypes.encode_event_status())
    cases = pd.concat(statuses, axis=1).max(axis=1).rename("case") if statuses else None
    options: dict[str, Any] = thresholds | {"missingness_p": 0}
    inputs = [key, build_table_key(cases), build_table_key(phenotypes.sex), options, _QC_REVISION]
    record = directory.run_step(
        "QC", inputs, lambda: _build_qc_record(qc(ds, cases=cases, sex=phenotypes.sex, **options))
    )
    statistics = directory.run_step(
        "Statistics", [key, inputs[2]], lambda: _compute_qc_statistics(ds, phenotypes.sex)
    )
    masks = {dim: record[f"{dim}_kept"].values for dim in ("samples", "variants")}
    call_thresholds = thresholds["min_dp"], thresholds["min_gq"]
    with suppress_info_logs():
        passed = select(mask_calls(ds, *call_thresholds), **masks)
    return StudyQcResult(
        passed,
        hash_inputs(key, call_thresholds, inputs[2], [mask.tobytes() for mask in masks.values()]),
        pd.DataFrame({name: record[name].values for name in ("kind", "id", "reason", "value")}),
        statistics.assign({f"{dim[:-1]}_passed": (dim, mask) for dim, mask in masks.items()}),
    )


def _build_qc_record(passed: xr.Dataset) -> xr.Dataset:
    table = exclusions(passed)
    variables = {
        name: make_string_variable("rows", table[name]) for name in ("kind", "id", "reason")
    }
    variables["value"] = xr.Variable("rows", table["value"].to_numpy())
    for dim in ("samples", "variants"):
        variables[f"{dim}_kept"] = xr.Variable(dim, passed[f"qc_{dim[:-1]}_reason"].values == 0)
    return xr.Dataset(variables)


def _compute_qc_statistics(ds: xr.Dataset, sex: pd.Series | None) -> xr.Dataset:
    samples = xr.Dataset({"sample_id": make_string_variable("samples", get_sample_ids(ds))})
    with suppress_info_logs():
        if (classify_contigs(ds) == ContigKind.AUTOSOME)[
            load_array(ds["variant_contig"].data)
        ].any():
            samples = sample_stats(ds)
        variants = variant_stats(ds, sex=sex)
    selected = {name: variants[name] for name in ("variant_call_rate", "variant_hwe_neg_log10_p")}
    selected["variant_maf"] = variants["variant_allele_frequency"].min("ref_alt", skipna=False)
    return samples.assign({name: values.astype(np.float32) for name, values in selected.items()})


def find_differential_missingness(
    ds: xr.Dataset, status: Array, sex: pd.Series | None, p: float
) -> xr.Dataset:
    """Return the `row`, `id` and -log10 p of variants whose call rate differs by `status`."""
    with suppress_info_logs():
        scores = compute_variant_metrics(
            ds, PloidyModel.from_dataset(ds, sex), ~np.isnan(status), status, 0
        )["by_status"]
    failed = scores > -np.log10(p)
    return xr.Dataset(
        {
            "row": ("rows", np.flatnonzero(failed)),
            "id": make_string_variable(
                "rows", get_variant_names(ds, failed) if failed.any() else []
            ),
            "value": ("rows", scores[failed]),
        }
    )


def mark_untested(hits: xr.Dataset, rows: Array) -> xr.Dataset:
    """Return one trait's `hits` with the variants at `rows` marked as untested."""
    if len(rows) == 0:
        return hits
    is_retained = xr.Variable("variants", ~np.isin(np.arange(hits.sizes["variants"]), rows))
    status = hits["variant_status"].variable
    meanings = [*status.attrs["flag_meanings"].split(), MISSINGNESS_BY_STATUS]
    status = status.where(is_retained, len(meanings) - 1)
    status.attrs = {"flag_values": list(range(len(meanings))), "flag_meanings": " ".join(meanings)}
    statistic_names = [
        name for name in map(str, hits.data_vars) if name.endswith(("beta", "_se", "log10_p"))
    ]
    masked = {name: hits[name].variable.where(is_retained) for name in statistic_names}
    return hits.assign(masked | {"variant_status": status})
