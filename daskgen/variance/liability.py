"""Detect binary traits, and estimate their heritability on the liability scale."""

from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from daskgen.errors import DaskgenError, check_range, format_examples
from daskgen.log import logger
from daskgen.models.design import Design
from daskgen.models.glm.base import build_orthonormal_basis
from daskgen.models.phenotypes import SampleVariable, parse_binary_trait, parse_quantitative_trait
from daskgen.stats.pcgc import LiabilityComponent, PcgcEstimate, fit_pcgc
from daskgen.stats.reml.optimize import Z_95

type Prevalence = float | Mapping[str, float] | None
_MIN_CASE_ENRICHMENT = 1.5  # case fraction over prevalence, above which PCGC replaces REML


def parse_numeric_or_binary_trait(column: pd.Series) -> SampleVariable:
    """Parse a quantitative trait, or a binary one in any coding of the logistic family."""
    if column.dtype.kind == "f":
        trait = parse_quantitative_trait(column)
        if len(set(trait.values[~np.isnan(trait.values)][:50].tolist())) > 2:
            return trait
    with suppress(DaskgenError):
        return parse_binary_trait(column)[0]
    return parse_quantitative_trait(column)


def compute_case_fractions(designs: list[Design]) -> dict[str, float]:
    """Return, for each two-valued trait, the fraction of samples with the higher value."""
    fractions: dict[str, float] = {}
    for design in designs:
        for name, values in zip(design.traits, design.response.T, strict=True):
            if len(set(values[:50].tolist())) <= 2 and len(np.unique(values)) == 2:
                fractions[name] = np.mean(values == values.max())
    return fractions


def parse_prevalences(
    prevalence: Prevalence, case_fractions: Mapping[str, float]
) -> dict[str, float]:
    """Validate `prevalence` against the binary traits, and return it by trait name."""
    if prevalence is None:
        return {}
    if isinstance(prevalence, Mapping | pd.Series):
        prevalence_by_trait = {str(name): value for name, value in prevalence.items()}
    elif len(case_fractions) == 1:
        prevalence_by_trait = dict.fromkeys(case_fractions, prevalence)
    else:
        raise DaskgenError(
            f"prevalence={prevalence!r} needs exactly one binary trait; got {len(case_fractions)}. "
            "Pass a dict such as {'asthma': 0.1} (--prevalence asthma=0.1), or omit prevalence."
        )
    if unknown_traits := [name for name in prevalence_by_trait if name not in case_fractions]:
        raise DaskgenError(
            f"prevalence names {format_examples(unknown_traits)}, which is not among the binary "
            f"traits ({format_examples(case_fractions) or 'none'}). Check its name and its coding."
        )
    for value in prevalence_by_trait.values():
        check_range("prevalence", value, 1e-9, 1 - 1e-9)
    return prevalence_by_trait


def fit_ascertained_traits(
    design: Design,
    prevalence: Mapping[str, float],
    build_components: Callable[[Design], list[LiabilityComponent]],
    seed: int,
) -> dict[str, PcgcEstimate]:
    """Fit by PCGC regression those traits of `design` whose cases are oversampled."""
    case_masks = {
        name: is_case
        for name, values in zip(design.traits, design.response.T, strict=True)
        if name in prevalence
        and (is_case := values == values.max()).mean() > _MIN_CASE_ENRICHMENT * prevalence[name]
    }
    if not case_masks:
        return {}
    logger.info(f"Cases are oversampled: fitting {format_examples(case_masks)} by PCGC regression.")
    components, basis = build_components(design), build_orthonormal_basis(design.covariates)
    return {
        name: fit_pcgc(components, is_case, basis, prevalence=prevalence[name], seed=seed)
        for name, is_case in case_masks.items()
    }


def convert_to_liability_scale(
    result: xr.Dataset,
    case_fractions: Mapping[str, float],
    prevalence: Mapping[str, float],
    pcgc_estimates: Mapping[str, PcgcEstimate],
) -> xr.Dataset:
    """Insert `pcgc_estimates`, and convert the other traits as Lee et al. (2011) do."""
    traits = result["traits"].values.tolist()
    if observed_traits := [name for name in case_fractions if name not in prevalence]:
        logger.warning(
            f"The heritability of {format_examples(observed_traits)} is on the observed (0/1) "
            "scale, which depends on the case fraction. For the liability scale, pass the "
            "population prevalence (--prevalence)."
        )
    scale = np.array(["liability" if name in prevalence else "observed" for name in traits], object)
    result["heritability_scale"] = xr.Variable("traits", scale, fastpath=True)
    if not prevalence:
        return result
    k, p = (
        np.array([mapping.get(t, np.nan) for t in traits])
        for mapping in (prevalence, case_fractions)
    )
    density = np.exp(-(special.ndtri(k) ** 2) / 2) / np.sqrt(2 * np.pi)
    factor = np.where(np.isnan(k), 1, (k * (1 - k) / density) ** 2 / (p * (1 - p)))
    variable_names = [
        f"heritability{suffix}" for suffix in ("", "_se", "_lower", "_upper", "_monte_carlo_se")
    ]
    result = result.assign(
        {name: result[name] * factor for name in variable_names}
        | {f"observed_{name}": result[name] for name in variable_names[:2]}
    )
    result["prevalence"] = "traits", k
    result["heritability_pcgc"] = "traits", np.array([name in pcgc_estimates for name in traits])
    for name, fit in pcgc_estimates.items():
        h2, lower, upper = np.clip(fit.heritability + Z_95 * fit.se * np.array([0, -1, 1]), 0, 1)
        values = h2, fit.se, lower, upper, fit.monte_carlo_se
        for variable_name, value in zip(variable_names, values, strict=True):
            result[variable_name].values[traits.index(name)] = value
        if h2 == 0 and "traits_0" in result.dims:
            for suffix in ("", "_se", "_monte_carlo_se"):
                correlations = result[f"genetic_correlation{suffix}"].values
                correlations[traits.index(name)] = correlations[:, traits.index(name)] = np.nan
    if len(out_of_range_traits := result["traits"].values[result["heritability"].values > 1]):
        logger.warning(
            f"The liability-scale heritability of {format_examples(out_of_range_traits)} exceeds "
            "1. The conversion is biased upward among close relatives; also check the prevalence."
        )
    return result
