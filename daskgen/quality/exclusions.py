"""The samples and variants that QC excluded, with reasons, on separate Dataset dimensions."""

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.labels import (
    VARIANT_LABELS,
    get_sample_ids,
    load_array,
    make_string_variable,
    to_string_array,
)
from daskgen.dataset.select import get_variant_names
from daskgen.errors import DaskgenError
from daskgen.typing import AnyVariable, Array

EXCLUSION_REASONS = (
    "passed",
    "call_rate",
    "heterozygosity",
    "sex_mismatch",
    "filter",
    "imputation_r2",
    "maf",
    "mac",
    "hardy_weinberg",
    "missingness_by_status",
)


class ExclusionLog:
    """For each sample or variant, the first filter that it failed and that filter's metric."""

    def __init__(self, kind: str, size: int) -> None:
        self.kind, self.reason = kind, np.zeros(size, np.int8)
        self.value = np.zeros(size, np.float32)

    @property
    def is_retained(self) -> Array:
        return self.reason == 0

    def exclude(self, reason: str, failed: Array, values: Array) -> None:
        newly_failed = failed & self.is_retained
        self.reason[newly_failed], self.value[newly_failed] = (
            EXCLUSION_REASONS.index(reason),
            values[newly_failed],
        )
        if newly_failed.any() and not self.is_retained.any():
            raise DaskgenError(
                f"No {self.kind} passes quality control: {self}. Relax the thresholds of those "
                "filters."
            )

    def __str__(self) -> str:
        counts = np.bincount(self.reason)
        reasons = ", ".join(
            f"{EXCLUSION_REASONS[i]} {n:,}" for i, n in enumerate(counts) if i and n
        )
        summary = f"{counts[0]:,} of {len(self.reason):,} {self.kind}s are kept"
        return summary + f" (dropped: {reasons})" * bool(reasons)

    def to_variables(self) -> dict[str, AnyVariable]:
        name, attrs = f"qc_{self.kind}", {"flag_meanings": " ".join(EXCLUSION_REASONS)}
        return {
            f"{name}_reason": xr.Variable(f"{name}s", self.reason, attrs),
            f"{name}_value": xr.Variable(f"{name}s", self.value),
        }


def build_exclusion_variables(
    ds: xr.Dataset, sample_log: ExclusionLog, variant_log: ExclusionLog
) -> dict[str, AnyVariable]:
    """Return the exclusion logs and the labels of `ds` as variables. Lazy labels remain lazy."""
    labels = {
        f"qc_{name}": xr.Variable(("qc_variants", *ds[name].dims[1:]), ds[name].data, fastpath=True)
        for name in VARIANT_LABELS
        if name in ds
    }
    labels["qc_sample_id"] = make_string_variable("qc_samples", get_sample_ids(ds))
    return labels | sample_log.to_variables() | variant_log.to_variables()


def get_input_names(qc_result: xr.Dataset, kind: str, mask: Array) -> list[str]:
    """Return the names of the samples or variants in `mask`, which indexes the input of `qc`."""
    if kind == "sample":
        return to_string_array(load_array(qc_result["qc_sample_id"].data))[mask].tolist()
    labels = {
        name: qc_result.variables[f"qc_{name}"]
        for name in VARIANT_LABELS
        if f"qc_{name}" in qc_result
    }
    labels |= {"contig_id": qc_result.variables["contig_id"]} if "contig_id" in qc_result else {}
    original = xr.Dataset(labels, attrs=qc_result.attrs).rename_dims(qc_variants="variants")
    return get_variant_names(original, mask) if mask.any() else []


def exclusions(passed: xr.Dataset) -> pd.DataFrame:
    """List the samples and variants that `qc` excluded, with the reason for each.

    Parameters
    ----------
    passed
        A result of `qc`, or a selection from it.

    Returns
    -------
    A table of `kind` ("sample" or "variant"), `id` (which `select` takes), `reason` (the first
    filter that it failed) and `value` (that filter's metric).

    Raises
    ------
    DaskgenError
        If `passed` is not a result of `qc`.

    Examples
    --------
    >>> list(dg.exclusions(dg.qc(ds, min_maf=0.1)).columns)
    ['kind', 'id', 'reason', 'value']
    """
    if not isinstance(passed, xr.Dataset) or "qc_variant_reason" not in passed:
        raise DaskgenError(
            f"passed must be a Dataset returned by qc; got a {type(passed).__name__} without "
            "qc_variant_reason."
        )
    tables = []
    for kind in ("sample", "variant"):
        reason, value = (
            load_array(passed[f"qc_{kind}_{name}"].data) for name in ("reason", "value")
        )
        is_excluded = reason > 0
        columns = {
            "kind": np.full(is_excluded.sum(), kind, object),
            "id": np.array(get_input_names(passed, kind, is_excluded), object),
            "reason": np.array(EXCLUSION_REASONS, object)[reason[is_excluded]],
            "value": value[is_excluded].astype(np.float64),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)
