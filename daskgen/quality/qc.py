"""Quality control: mask low-quality calls, and filter samples and variants."""

from dataclasses import dataclass

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.contigs import ContigKind, classify_variants
from daskgen.dataset.genotypes import make_genotype_source, make_subset_source
from daskgen.dataset.labels import check_genotypes, load_array, to_string_array
from daskgen.dataset.ploidy import AlleleCounter, PloidyModel, compute_frequencies
from daskgen.dataset.select import select
from daskgen.dataset.sex import align_to_samples, get_reported_sex
from daskgen.engine.blocks import is_dosage_block
from daskgen.engine.counts import count_sample_genotypes
from daskgen.engine.result_columns import ResultColumns
from daskgen.errors import DaskgenError, check_range, format_examples
from daskgen.log import logger
from daskgen.quality.exclusions import ExclusionLog, build_exclusion_variables
from daskgen.quality.heterozygosity import MIN_SAMPLES, MIN_VARIANTS, PopulationStructure
from daskgen.quality.stats import (
    compute_call_rate,
    compute_imputation_r2,
    find_sex_mismatches,
    summarize_variants,
)
from daskgen.stats.exact_tests import (
    compute_fisher_neg_log10_p,
    compute_heterozygote_deficit,
    compute_hwe_neg_log10_p,
)
from daskgen.typing import Array

_MIN_CONTROLS = 50
_MIN_HARD_CALL_RATE = 0.9  # below this, thresholding dosages loses heterozygotes
_PREFILTER_CALL_RATE = 0.8
_COMMON_MAF = 0.05
_MIN_OUTLIER_DEVIATION = 0.1  # offspring of cousins and recently admixed samples are within this
_ANCESTRY_INFLATION = 1.5  # a few principal components capture only part of the structure
_TOLERANCE = 1e-7
_MIN_MEDIAN_VARIANTS = 20  # common variants needed to estimate the median heterozygote deficit
_MIN_CROSS_EXCESS = 0.1  # a median heterozygote excess above this is by design; a backcross has 1/3
_MAX_EQUILIBRIUM_CHI_SQUARE = 10.83  # p = 0.001


def compute_hwe_threshold(p: float, n: Array) -> Array:
    """Return the -log10 p threshold for `n` samples.

    It grows with n, as with plink2 --hwe P 0.001.
    """
    return (-np.log10(p) if p else np.inf) + 0.001 * n


@dataclass(frozen=True)
class _VariantMetrics:
    all_samples: AlleleCounter
    cases: AlleleCounter | None
    controls: AlleleCounter | None
    hwe_samples: AlleleCounter
    hwe_p: float

    def __call__(self, block: Array) -> ResultColumns:
        genotype_counts = self.all_samples.counter(block)
        alleles = self.all_samples.count_alleles(block, genotype_counts)
        columns = {
            "call_rate": compute_call_rate(genotype_counts, self.all_samples),
            "frequency": compute_frequencies(alleles)[:, 1],
            "mac": np.minimum(alleles[:, 0], alleles[:, 1]),
        }
        control_counts = self.controls.counter(block) if self.controls else genotype_counts
        if self.cases and self.controls:
            missing_cases, missing_controls = (
                np.rint(self.cases.counter(block)[:, 3]),
                np.rint(control_counts[:, 3]),
            )
            called_counts = (
                self.cases.counter.size - missing_cases,
                self.controls.counter.size - missing_controls,
            )
            columns["by_status"] = compute_fisher_neg_log10_p(
                missing_cases, called_counts[0], missing_controls, called_counts[1]
            )
        if is_dosage_block(block):
            columns["r2"] = compute_imputation_r2(block, genotype_counts, self.all_samples)
        else:
            counts = self.hwe_samples.count_diploid(
                block, genotype_counts if self.hwe_samples is self.all_samples else control_counts
            )
            columns |= self._test_hwe(counts, columns["call_rate"] >= _MIN_HARD_CALL_RATE)
            if self.hwe_samples is not self.all_samples:
                # A variant with a large effect on a common outcome distorts only the controls.
                pooled_counts = self.all_samples.count_diploid(block, genotype_counts)
                pooled_deficit = compute_heterozygote_deficit(pooled_counts)
                chi_square = pooled_counts[:, :3].sum(axis=1) * pooled_deficit**2
                columns["hwe"] *= chi_square > _MAX_EQUILIBRIUM_CHI_SQUARE
        return {name: values.astype(np.float32) for name, values in columns.items()}

    def _test_hwe(self, counts: Array, has_hard_calls: Array) -> ResultColumns:
        n, deficit = (
            counts[:, 0] + counts[:, 1] + counts[:, 2],
            compute_heterozygote_deficit(counts),
        )
        # The exact test can fail only where the chi-square statistic exceeds this bound.
        needs_exact_test = n * deficit**2 > compute_hwe_threshold(self.hwe_p, n) / 2
        neg_log10_p = np.zeros(len(n))
        neg_log10_p[needs_exact_test] = compute_hwe_neg_log10_p(counts[needs_exact_test])
        return {
            "hwe": neg_log10_p,
            "n_tested": n,
            "deficit": deficit,
            "has_hard_calls": has_hard_calls,
        }


def compute_variant_metrics(
    ds: xr.Dataset, ploidy: PloidyModel, samples: Array, status: Array | None, hwe_p: float
) -> ResultColumns:
    """Compute the filter metrics from dosages if present; HWE uses hard calls.

    `status` is 1, 0 or NaN.
    """

    def make_metrics(kind: ContigKind) -> _VariantMetrics:
        all_samples = AlleleCounter(kind, ploidy.sex, samples)
        if status is None:
            return _VariantMetrics(all_samples, None, None, all_samples, hwe_p)
        cases, controls = (
            AlleleCounter(kind, ploidy.sex, samples & (status == code)) for code in (1, 0)
        )
        hwe_samples = controls if controls.counter.size >= _MIN_CONTROLS else all_samples
        return _VariantMetrics(all_samples, cases, controls, hwe_samples, hwe_p)

    columns = summarize_variants(make_genotype_source(ds), ploidy, make_metrics, 100)
    if "call_DS" in ds:
        columns["hwe"] *= columns["has_hard_calls"]
        columns |= summarize_variants(make_genotype_source(ds, "DS"), ploidy, make_metrics, 100)
    return columns


def mask_calls(ds: xr.Dataset, min_dp: float, min_gq: float) -> xr.Dataset:
    """Lazily set calls below `min_dp` or `min_gq` to missing.

    Calls without the field are unchanged. On X and Y the depth threshold is halved.
    """
    thresholds = {"call_DP": min_dp, "call_GQ": min_gq}
    thresholds = {
        name: threshold for name, threshold in thresholds.items() if threshold and name in ds
    }
    if not thresholds:
        return ds
    rules = " or ".join(f"{name[5:]} below {threshold:g}" for name, threshold in thresholds.items())
    logger.info(f"Calls with {rules} count as missing.")
    calls, kinds = da.asarray(ds["call_genotype"].data), classify_variants(ds)
    inputs = []
    for name, threshold in thresholds.items():
        variant_thresholds = np.full(len(calls), threshold, np.float32)
        if name == "call_DP" and kinds is not None:
            variant_thresholds[(kinds == ContigKind.X) | (kinds == ContigKind.Y)] /= 2
        inputs += [
            da.asarray(ds[name].data),
            "vs",
            da.from_array(variant_thresholds, calls.chunks[:1]),
            "v",
        ]
    is_masked = da.blockwise(_is_low_quality, "vs", *inputs, meta=np.empty((0, 0), bool))
    masked_variables = {}
    for name, fill in (("call_genotype", -1), ("call_genotype_mask", True), ("call_DS", np.nan)):
        if name in ds:
            data, axes = da.asarray(ds[name].data), "vsp"[: ds[name].ndim]
            data = da.blockwise(
                _fill_masked, axes, data, axes, is_masked, "vs", fill=fill, meta=data._meta
            )
            masked_variables[name] = ds.variables[name].copy(data=data)
    return ds.assign(masked_variables)


def _is_low_quality(*arrays: Array) -> Array:
    pairs = zip(arrays[::2], arrays[1::2], strict=True)
    return np.logical_or.reduce(
        [
            (field >= 0) & (field < variant_thresholds[:, None])
            for field, variant_thresholds in pairs
        ]
    )


def _fill_masked(values: Array, is_masked: Array, fill: float) -> Array:
    is_masked = is_masked if values.ndim == 2 else is_masked[..., None]
    if values.dtype.kind == "i":
        is_masked = is_masked & (values != -2)  # preserve padding, so haploid calls remain haploid
    return np.where(is_masked, values.dtype.type(fill), values)


def qc(
    ds: xr.Dataset,
    *,
    cases: pd.Series | None = None,
    sex: pd.Series | None = None,
    min_sample_call_rate: float = 0.95,
    heterozygosity_sd: float = 5,
    check_sex: bool = True,
    min_variant_call_rate: float = 0.95,
    min_maf: float = 0,
    min_mac: float = 0,
    hwe_p: float = 1e-6,
    missingness_p: float = 1e-5,
    min_r2: float = 0.3,
    pass_only: bool = True,
    min_dp: float = 10,
    min_gq: float = 20,
) -> xr.Dataset:
    """Apply quality control: mask low-quality calls, then filter samples and variants.

    Variants are prefiltered leniently before the sample filters, and strictly after them. A
    threshold of 0 disables its filter. Call rates and frequencies use dosages, if there are any.
    `exclusions` lists what was dropped.

    Parameters
    ----------
    ds
        Genotypes.
    cases
        Booleans indexed by sample ID. Hardy-Weinberg equilibrium (HWE) is then tested among the
        controls, and a variant is kept if the whole cohort is in equilibrium.
    sex
        As for `variant_stats`.
    min_sample_call_rate
        The minimum call rate of a sample, on the autosomes.
    heterozygosity_sd
        Drop samples whose ancestry-adjusted inbreeding coefficient deviates from the median by more
        than this many robust standard deviations, and by more than 0.1.
    check_sex
        Drop samples whose inferred sex contradicts the reported one.
    min_variant_call_rate, min_maf, min_mac
        The minimum call rate, minor allele frequency and minor allele count of a variant, among the
        samples that pass.
    hwe_p
        Drop variants whose exact HWE p-value is below `hwe_p * 10 ** (-n / 1000)` for n samples,
        unless the cohort's ancestry and inbreeding explain their heterozygote deficit, or they
        share a genome-wide excess, as in a backcross.
    missingness_p
        Drop variants whose call rate differs between cases and controls, by Fisher's test.
    min_r2
        The minimum imputation quality: `variant_R2` or `variant_DR2`, or else that of the dosages.
    pass_only
        Drop variants that failed a FILTER.
    min_dp, min_gq
        Calls with lower `call_DP` or `call_GQ` become missing. X and Y need half the depth.

    Returns
    -------
    The genotypes that pass, as `select` gives them, with the settings in `attrs`.

    Raises
    ------
    DaskgenError
        If a threshold is out of range, `cases` is not boolean, or no sample or variant passes.

    Examples
    --------
    >>> passed = dg.qc(ds, cases=pheno["asthma"] == 1, min_maf=0.05)
    >>> passed.attrs["qc_min_maf"]
    0.05
    """
    settings = {}
    for name, value, upper_bound in (
        ("min_sample_call_rate", min_sample_call_rate, 1),
        ("min_r2", min_r2, 1),
        ("hwe_p", hwe_p, 1),
        ("min_variant_call_rate", min_variant_call_rate, 1),
        ("missingness_p", missingness_p, 1),
        ("heterozygosity_sd", heterozygosity_sd, np.inf),
        ("min_mac", min_mac, np.inf),
        ("min_dp", min_dp, np.inf),
        ("min_gq", min_gq, np.inf),
        ("min_maf", min_maf, 0.5),
    ):
        check_range(name, value, 0, upper_bound)
        settings[name] = float(value)
    settings |= {"check_sex": int(check_sex), "pass_only": int(pass_only)}
    check_genotypes(ds)
    status = None if cases is None else _parse_case_status(ds, cases)
    ds = mask_calls(ds.drop_dims(["qc_samples", "qc_variants"], errors="ignore"), min_dp, min_gq)
    ploidy = PloidyModel.from_dataset(ds, sex)
    sample_log = ExclusionLog("sample", ds.sizes["samples"])
    variant_log = ExclusionLog("variant", ds.sizes["variants"])

    metrics = compute_variant_metrics(ds, ploidy, sample_log.is_retained, status, hwe_p)
    if pass_only:
        failed = _count_failed_filters(ds)
        variant_log.exclude("filter", failed > 0, failed)
    if (r2 := _get_imputation_r2(ds, metrics)) is not None:
        variant_log.exclude("imputation_r2", r2 < min_r2 - _TOLERANCE, r2)
    _drop_low_call_rate(
        variant_log, metrics["call_rate"], min(min_variant_call_rate, _PREFILTER_CALL_RATE)
    )

    is_autosomal = variant_log.is_retained & (
        True if ploidy.kinds is None else ploidy.kinds == ContigKind.AUTOSOME
    )
    if min_sample_call_rate and is_autosomal.any():
        sample_call_rate = count_sample_genotypes(
            make_subset_source(ds, is_autosomal, "auto")
        ).call_rate
        _drop_low_call_rate(sample_log, sample_call_rate, min_sample_call_rate)
    is_common = (
        is_autosomal & (_compute_maf(metrics) >= _COMMON_MAF) & (metrics["has_hard_calls"] > 0)
    )
    called_subset = select(ds, samples=sample_log.is_retained)
    structure = PopulationStructure.from_dataset(
        called_subset, is_common, metrics["frequency"].astype(np.float64)
    )
    if heterozygosity_sd:
        _drop_heterozygosity_outliers(sample_log, structure, heterozygosity_sd)
    if check_sex and ploidy.evidence:
        is_mismatch = find_sex_mismatches(ploidy.evidence.sex, get_reported_sex(ds, sex))
        sample_log.exclude("sex_mismatch", is_mismatch, ploidy.evidence.x_inbreeding)

    if not sample_log.is_retained.all():
        metrics = compute_variant_metrics(ds, ploidy, sample_log.is_retained, status, hwe_p)
    _drop_low_call_rate(variant_log, metrics["call_rate"], min_variant_call_rate)
    variant_log.exclude("maf", _compute_maf(metrics) < min_maf * (1 - 1e-5), _compute_maf(metrics))
    variant_log.exclude("mac", metrics["mac"] < min_mac, metrics["mac"])
    failed = _find_hwe_failures(
        called_subset, metrics, variant_log.is_retained, is_common, structure, hwe_p
    )
    variant_log.exclude("hardy_weinberg", failed, metrics["hwe"])
    if status is not None and missingness_p:
        neg_log10_p = metrics["by_status"]
        variant_log.exclude(
            "missingness_by_status", neg_log10_p > -np.log10(missingness_p), neg_log10_p
        )

    logger.info(f"Quality control: {sample_log}; {variant_log}.")
    filtered = select(ds, variants=variant_log.is_retained, samples=sample_log.is_retained)
    attrs = {f"qc_{name}": value for name, value in settings.items()}
    return filtered.assign(build_exclusion_variables(ds, sample_log, variant_log)).assign_attrs(
        attrs
    )


def _parse_case_status(ds: xr.Dataset, cases: pd.Series) -> Array:
    column = align_to_samples(ds, cases, "cases")
    if not set(column.dropna().unique()) <= {0, 1}:
        raise DaskgenError(
            "cases must hold booleans, such as `column == 2`; got "
            f"{format_examples(column.dropna().unique())}."
        )
    return column.astype("Float64").to_numpy(np.float64, na_value=np.nan)


def _compute_maf(metrics: ResultColumns) -> Array:
    return np.nan_to_num(np.minimum(metrics["frequency"], 1 - metrics["frequency"]))


def _count_failed_filters(ds: xr.Dataset) -> Array:
    """Return the number of FILTER entries that each variant failed."""
    counts = np.zeros(ds.sizes["variants"], np.int16)
    if "variant_filter" not in ds or "filter_id" not in ds:
        return counts
    is_failure = ~np.isin(to_string_array(load_array(ds["filter_id"].data)), ["PASS", "."])
    if not is_failure.any():
        return counts
    return load_array((ds["variant_filter"].data & is_failure).sum(axis=1, dtype=np.int16))


def _get_imputation_r2(ds: xr.Dataset, metrics: ResultColumns) -> Array | None:
    for name in ("variant_R2", "variant_DR2"):
        if name in ds and ds[name].dtype.kind == "f":
            with np.errstate(invalid="ignore"):  # the stored NaN is a signaling NaN
                stored_r2 = (
                    load_array(ds[name].data).astype(np.float64).reshape(ds.sizes["variants"], -1)
                )
            stored_r2 = np.fmax.reduce(stored_r2, axis=1)
            return np.where(np.isnan(stored_r2), metrics.get("r2", np.nan), stored_r2)
    return metrics.get("r2")


def _drop_low_call_rate(exclusion_log: ExclusionLog, rate: Array, min_rate: float) -> None:
    rate = np.nan_to_num(rate)
    exclusion_log.exclude("call_rate", rate < min_rate - _TOLERANCE, rate)


def _drop_heterozygosity_outliers(
    sample_log: ExclusionLog, structure: PopulationStructure | None, n_sd: float
) -> None:
    if structure is None:
        logger.info(
            f"Heterozygosity is not checked: the check needs at least {MIN_SAMPLES} samples and "
            f"{MIN_VARIANTS} common autosomal variants."
        )
        return
    is_fitted = sample_log.is_retained
    failed, values = np.zeros(len(is_fitted), bool), np.zeros(len(is_fitted))
    failed[is_fitted] = structure.find_outliers(n_sd, _MIN_OUTLIER_DEVIATION)
    values[is_fitted] = structure.adjusted_inbreeding
    sample_log.exclude("heterozygosity", failed, values)


def _find_hwe_failures(
    ds: xr.Dataset,
    metrics: ResultColumns,
    is_retained: Array,
    is_common: Array,
    structure: PopulationStructure | None,
    p: float,
) -> Array:
    """Return the variants that fail HWE, except those that structure or a cross explains."""
    n, deficit = metrics["n_tested"], metrics["deficit"]
    failed = is_retained & (metrics["hwe"] > compute_hwe_threshold(p, n))
    median_deficit = np.median(deficit[is_common]) if is_common.sum() >= _MIN_MEDIAN_VARIANTS else 0

    def is_significant(residual: Array, variants: Array) -> Array:
        # n F^2 is chi-square, and exp(-chi-square / 2) bounds its p.
        neg_log10_p = n[variants] * np.maximum(residual, 0) ** 2 / (2 * np.log(10))
        return neg_log10_p > compute_hwe_threshold(p, n[variants]) - 1

    has_deficit, has_excess = failed & (deficit > 0), failed & (deficit < 0)
    if has_excess.any() and median_deficit < -_MIN_CROSS_EXCESS:
        logger.info(
            f"Common variants have a median heterozygote excess of {-median_deficit:.0%}, as in a "
            "cross. The Hardy-Weinberg filter tests only the excess beyond that."
        )
        failed[has_excess] = is_significant(median_deficit - deficit[has_excess], has_excess)
    if has_deficit.any():
        ancestry_deficit = (
            _ANCESTRY_INFLATION * structure.estimate_het_deficit(ds, has_deficit)
            if structure
            else 0
        )
        residual_deficit = deficit[has_deficit] - max(median_deficit, 0) - ancestry_deficit
        failed[has_deficit] = is_significant(residual_deficit, has_deficit)
    return failed
