"""One-sample Mendelian randomization, allowing for related samples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.labels import check_genotypes, get_sample_ids, make_provenance_attrs
from daskgen.dataset.samples import match_rows, take_columns
from daskgen.dataset.select import build_mask
from daskgen.errors import DaskgenError, check_choice, check_range, format_examples
from daskgen.io.location import StorageOptions
from daskgen.kinship.proximal_variants import exclude_proximal_variants
from daskgen.log import logger
from daskgen.models.conditioning import MAX_CONDITIONS, read_conditions
from daskgen.models.design import Covariates, Design, Traits, build_designs, split_columns
from daskgen.models.phenotypes import parse_numeric_variable
from daskgen.stats.instrumental_variables import InstrumentEffects
from daskgen.stats.pvalues import compute_normal_neg_log10_p
from daskgen.typing import Array
from daskgen.variance.dispatch import METHODS, select_fitter
from daskgen.variance.exact_reml import RemlJob, check_independent
from daskgen.variance.grm_components import GrmComponents, GrmInputs
from daskgen.variance.liability import compute_case_fractions, parse_numeric_or_binary_trait
from daskgen.variance.stochastic_reml import StochasticRemlFitter

TESTS = ("clr", "ar")
_WEAK_INSTRUMENT_F = 10  # Staiger and Stock's rule for the F statistic
_TRAIT_PAIR = np.array([[0, 1]])


def mendelian_randomisation(
    ds: xr.Dataset,
    outcome: Traits,
    exposure: Traits,
    instruments: str | Sequence[str] | Traits,
    covariates: Covariates = None,
    *,
    grm: GrmInputs | None,
    confidence: float = 0.95,
    test: str = "clr",
    method: str = "auto",
    field: str = "auto",
    seed: int = 0,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Estimate the causal effect of an exposure on an outcome, with variants as instruments.

    Both traits are regressed on the instruments in one mixed model, which gives the covariance of
    the two sets of estimates. The test and its confidence set remain valid with weak instruments.

    Parameters
    ----------
    ds
        Genotypes.
    outcome, exposure
        One trait each, indexed by sample ID. The samples that have both are used.
    instruments
        Variant IDs or CONTIG:POSITION:REF:ALT; missing calls are mean-imputed. Or a numeric table
        by sample ID, such as an allele score with weights from an independent cohort.
    covariates
        As for `gwas`.
    grm
        As for `heritability`. Genotypes give a GRM without the variants within 1 Mb of an
        instrument. None assumes that the samples are unrelated.
    confidence
        The level of the confidence set.
    test
        "clr", the conditional likelihood ratio test, or "ar", the Anderson-Rubin test, which loses
        power with each added instrument. They are identical for one instrument.
    method, seed
        As for `heritability`: above 4,000 samples, the GRM of genotypes is never formed.
    field
        "DS" for dosages, "GT" for hard calls, or "auto": dosages if there are any.
    storage_options
        Options for fsspec, if `grm` is a URL.

    Returns
    -------
    A Dataset of

    - `effect`, per unit of the exposure, and `effect_neg_log10_p`, against no effect;
    - `confidence_lower` and `confidence_upper` (intervals). Weak instruments can give infinite
      bounds and two intervals. With `test="ar"`, contradictory instruments give none;
    - `effect_se` and `wald_neg_log10_p`, which need strong instruments;
    - `instrument_f`, their strength, and `heterogeneity_neg_log10_p`, against one shared effect;
    - `outcome_beta` and `exposure_beta` (instruments), each with `_se`, and `beta_covariance`,
      all conditional on the other instruments and per ALT allele;
    - `n_samples`.

    Raises
    ------
    DaskgenError
        If an instrument is not found, the traits are collinear, or the model does not converge.

    References
    ----------
    Anderson and Rubin (1949), Ann Math Stat 20:46. Moreira (2003), Econometrica 71:1027.
    Kleibergen (2005), Econometrica 73:1103.

    Examples
    --------
    >>> lead = str(hits["variant_id"].values[np.nanargmax(hits["variant_neg_log10_p"].values)])
    >>> result = dg.mendelian_randomisation(ds, pheno["asthma"], pheno["height"], lead, grm=None)
    >>> result.sizes["instruments"]
    1
    """
    check_genotypes(ds)
    check_choice("method", method, METHODS)
    check_choice("test", test, TESTS)
    check_range("confidence", confidence, 0.5, 1 - 1e-12)
    ids = get_sample_ids(ds)
    table = _align_columns(ids, outcome, "outcome") + _align_columns(ids, exposure, "exposure")
    if len(table) != 2 or table[0].name == table[1].name:
        raise DaskgenError(
            "Pass one outcome and one exposure, with different names; got "
            f"{format_examples(column.name for column in table)}."
        )
    if isinstance(instruments, pd.Series | pd.DataFrame):
        variant_names, scores = [], _align_columns(ids, instruments, "instrument")
    else:
        variant_names, scores = _parse_instrument_names(instruments), []
    if not 1 <= (k := len(variant_names) + len(scores)) <= MAX_CONDITIONS:
        raise DaskgenError(
            f"Pass 1 to {MAX_CONDITIONS} instruments, or their allele score; got {k}."
        )
    variables = [
        parse_numeric_variable(score, "instrument") for score in scores
    ] or read_conditions(ds, variant_names, field, "additive", "use the instrument")
    traits = pd.concat(table, axis=1).set_axis(pd.Index(ids, name="sample_id"))
    traits = traits.where(
        pd.concat(table + scores, axis=1).notna().all(axis=1).set_axis(ids), axis=0
    )
    (design,) = build_designs(
        ids,
        traits,
        covariates,
        binary=False,
        parse_trait=parse_numeric_or_binary_trait,
        variants=variables,
    )
    for name in compute_case_fractions([design]):
        logger.info(f"{name!r} is binary and is fitted as a probability, not as log odds.")

    if grm is None:
        (coefficients, covariance), attrs = _fit_least_squares(design), dict[str, Any]()
    else:
        matrices = GrmComponents.open(grm, None, storage_options, ids[design.samples])
        matrices = _exclude_instrument_regions(matrices, ds, variant_names)
        coefficients, covariance, attrs = _fit_mixed_model(
            design, k, matrices, method=method, field=field, seed=seed
        )
    n_samples, n_columns = design.covariates.shape
    instrument_fit = InstrumentEffects(
        coefficients[-k:], covariance[-k:, :, -k:], n_samples - n_columns
    )
    names = dict(zip(("outcome", "exposure"), design.traits, strict=True))
    attrs |= names | {"confidence": confidence, "field": field, "mixed": grm is not None}
    attrs["test"] = test
    result = _build_result(instrument_fit, confidence, test).assign(n_samples=n_samples)
    labels = np.array([variable.name for variable in variables], object)
    return result.assign_coords(instruments=labels).assign_attrs(
        make_provenance_attrs("mendelian_randomisation", **attrs)
    )


def _parse_instrument_names(instruments: str | Sequence[str]) -> list[str]:
    items = np.ravel(instruments).tolist()
    if invalid := [item for item in items if not isinstance(item, str)]:
        raise DaskgenError(
            "instruments must be variant IDs as text, or a table indexed by sample ID; got "
            f"{invalid[0]!r}."
        )
    return list(dict.fromkeys(items))


def _align_columns(ids: Array, table: Traits, argument_name: str) -> list[pd.Series]:
    column_tables, samples = split_columns(table, argument_name), pd.Index(ids)
    return [
        take_columns(column_table, match_rows(samples, column_table, argument_name))[0]
        for column_table in column_tables
    ]


def _exclude_instrument_regions(
    matrices: GrmComponents, ds: xr.Dataset, names: list[str]
) -> GrmComponents:
    """Drop variants near the instruments from genotype GRMs, which would absorb their effects."""
    if not names or not matrices.genotypes:
        return matrices
    is_instrument = build_mask(ds, "variants", names)
    sources = {
        key: exclude_proximal_variants(source, ds, is_instrument)
        if isinstance(source, xr.Dataset)
        else source
        for key, source in matrices.sources.items()
    }
    return replace(matrices, sources=sources)


def _fit_least_squares(design: Design) -> tuple[Array, Array]:
    check_independent(design, _TRAIT_PAIR)
    basis, triangle = np.linalg.qr(design.covariates)
    inverse_triangle, projected = np.linalg.inv(triangle), basis.T @ design.response
    residuals = design.response - basis @ projected
    sigma = residuals.T @ residuals / (len(basis) - len(inverse_triangle))
    return inverse_triangle @ projected, np.einsum(
        "ce,ab->caeb", inverse_triangle @ inverse_triangle.T, sigma
    )


def _fit_mixed_model(
    design: Design, n_instruments: int, matrices: GrmComponents, **options: Any
) -> tuple[Array, Array, dict[str, Any]]:
    """Return the coefficients (instruments last), their covariance, and provenance attributes."""
    design = replace(design, samples=np.ones(len(design.response), bool))
    jobs = [RemlJob(design, _TRAIT_PAIR[0], [_TRAIT_PAIR])]
    fitter, attrs = select_fitter(matrices, jobs, **options)
    ((_, _, (fit,)),) = fitter.fit_jobs(jobs)
    if not fit.converged[0]:
        raise DaskgenError(
            f"The mixed model of {format_examples(design.traits)} did not converge. Check them for "
            "outliers, or fit fewer GRMs."
        )
    if isinstance(fitter, StochasticRemlFitter):
        return *fitter.estimate_effects(design, fit.sigma[0], n_instruments), attrs
    return fit.coefficients[0], fit.coefficient_covariance[0], attrs


def _build_result(instrument_fit: InstrumentEffects, confidence: float, test: str) -> xr.Dataset:
    (effect, standard_error), k = instrument_fit.estimate_effect(), len(instrument_fit.effects)
    f_statistic = instrument_fit.compute_f_statistic()
    if test == "clr" and k > 1:
        logger.info(f"Testing {k} instruments by the conditional likelihood ratio.")
        neg_log10_p = instrument_fit.compute_clr_neg_log10_p(0)
        intervals = instrument_fit.compute_clr_confidence_set(confidence, effect)
    else:
        neg_log10_p = instrument_fit.compute_neg_log10_p(
            instrument_fit.compute_anderson_rubin(0), k
        )
        intervals = instrument_fit.compute_confidence_set(confidence)
    heterogeneity = (
        instrument_fit.compute_neg_log10_p(instrument_fit.compute_anderson_rubin(effect), k - 1)
        if k > 1
        else np.nan
    )
    if f_statistic < _WEAK_INSTRUMENT_F:
        logger.warning(
            f"The instruments are weak (F = {f_statistic:.3g}). The confidence set and its test "
            "remain valid; the estimate, its standard error and the Wald test do not."
        )
    if heterogeneity > -np.log10(1 - confidence):
        logger.warning(
            (
                f"The instruments disagree about the effect (p = {10**-heterogeneity:.2g}), which "
                "suggests pleiotropy. That invalidates the test of no effect"
            )
            + ("." if len(intervals) else ", and leaves the confidence set empty.")
        )
    instrument_covariances = np.einsum("kakb->abk", instrument_fit.covariance)
    by_instrument = {
        "outcome_beta": instrument_fit.effects[:, 0],
        "outcome_beta_se": np.sqrt(instrument_covariances[0, 0]),
        "exposure_beta": instrument_fit.effects[:, 1],
        "exposure_beta_se": np.sqrt(instrument_covariances[1, 1]),
        "beta_covariance": instrument_covariances[0, 1],
    }
    return xr.Dataset(
        {
            "effect": effect,
            "effect_se": standard_error,
            "effect_neg_log10_p": neg_log10_p,
            "confidence_lower": ("intervals", intervals[:, 0]),
            "confidence_upper": ("intervals", intervals[:, 1]),
            "wald_neg_log10_p": compute_normal_neg_log10_p(np.array(effect / standard_error)),
            "instrument_f": f_statistic,
            "heterogeneity_neg_log10_p": heterogeneity,
            **{name: ("instruments", values) for name, values in by_instrument.items()},
        }
    )
