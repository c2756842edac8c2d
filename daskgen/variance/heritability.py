"""Heritability and genetic correlations, from GRMs or from genotypes."""

from itertools import combinations
from typing import Any

import numpy as np
import xarray as xr

from daskgen.dataset.labels import make_provenance_attrs
from daskgen.errors import DaskgenError, check_choice
from daskgen.io.location import StorageOptions
from daskgen.models.design import Covariates, Traits, build_designs, get_trait_names
from daskgen.stats.pcgc import PcgcEstimate
from daskgen.stats.reml.optimize import ALGORITHMS
from daskgen.variance.dispatch import METHODS, select_fitter
from daskgen.variance.estimates import HeritabilityEstimates
from daskgen.variance.exact_reml import plan_jobs
from daskgen.variance.grm_components import GrmComponents, GrmInputs
from daskgen.variance.liability import (
    Prevalence,
    compute_case_fractions,
    convert_to_liability_scale,
    fit_ascertained_traits,
    parse_numeric_or_binary_trait,
    parse_prevalences,
)

CORRELATIONS = ("none", "pairs", "joint")
_MAX_TRAITS = {"pairs": 1000, "joint": 20}


def heritability(
    traits: Traits,
    grm: GrmInputs,
    covariates: Covariates = None,
    *,
    correlations: str = "none",
    prevalence: Prevalence = None,
    pcgc: bool = True,
    reml: bool = True,
    algorithm: str = "auto",
    method: str = "auto",
    min_maf: float = 0.01,
    field: str = "auto",
    n_probes: int | None = None,
    seed: int = 0,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Estimate heritability and genetic correlations with a variance-component model.

    Heritability is the fraction of the covariate-adjusted variance that the GRMs explain. It does
    not depend on the scale of a GRM: it is GEMMA's PVE.

    Parameters
    ----------
    traits, covariates
        As for `gwas`. A trait uses the samples that have it, every covariate and every GRM.
    grm
        Genotypes; a result of `grm`, `sparse_grm` or `pedigree.kinship`, or its Zarr directory; the
        prefix of GCTA's files; or a square DataFrame labeled by sample ID. A list or a dict of
        these fits a component for each.
    correlations
        "pairs" also fits every pair of traits, on the samples that have both. "joint" fits all the
        traits in one model, on the samples that have them all.
    prevalence
        The population prevalence of a binary trait, or a dict of these by trait. It converts that
        trait's heritability to the liability scale.
    pcgc
        Estimate that heritability by PCGC regression if the case fraction exceeds 1.5 times the
        prevalence, where REML is biased downward. False always converts the REML estimate.
    reml
        False gives maximum likelihood, which is biased by the covariates.
    algorithm
        "fisher" or "average" (scoring with the expected or the average information), "mm" or
        "em". They reach the same maximum. "auto" is "fisher" for one GRM, else "average".
    method
        With genotypes, "exact" builds their GRM and "stochastic" never forms it. "auto" is exact
        up to 4,000 samples, and for models that the stochastic method does not support.
    min_maf, field
        With genotypes, as for `grm`.
    n_probes, seed
        The number and the seed of the stochastic method's random probe vectors.
    storage_options
        Options for fsspec, if `grm` is a URL.

    Returns
    -------
    A Dataset. Each estimate has its standard error, under its name with `_se`.

    - Over `traits`: `heritability`, its 95% confidence interval from `heritability_lower` to
      `heritability_upper`, `heritability_scale`, `heritability_neg_log10_p` (against zero),
      `heritability_monte_carlo_se`, `log_likelihood`, `n_samples` and `status`; with a prevalence,
      also `observed_heritability` and `heritability_pcgc`, which is true where PCGC was used.
    - Over `traits` and `components`, of which the last is the residual: `variance`, the
      multiplier of each matrix, and `variance_share`.
    - With `correlations`, over `traits_0` and `traits_1`: `genetic_correlation`,
      `residual_correlation`, `covariance` (by component), `pair_n_samples` and `pair_status`.

    Raises
    ------
    DaskgenError
        If a GRM is not positive semidefinite, the components are not identifiable, or jointly
        fitted traits are collinear.

    References
    ----------
    Zhou, Hu, Zhou and Lange (2019), J Comput Graph Stat 28:350 (MM algorithms). Lee et al. (2011),
    Am J Hum Genet 88:294 (liability scale). Golan, Lander and Rosset (2014), PNAS 111:E5272 (PCGC).

    Examples
    --------
    >>> result = dg.heritability(pheno["height"], ds)
    >>> result["components"].values.tolist()
    ['genetic', 'residual']
    """
    check_choice("correlations", correlations, CORRELATIONS)
    check_choice("algorithm", algorithm, ("auto", *ALGORITHMS))
    check_choice("method", method, METHODS)
    names = get_trait_names(traits)
    if not 2 <= len(names) <= _MAX_TRAITS.get(correlations, 0) and correlations != "none":
        raise DaskgenError(
            f'correlations="{correlations}" takes 2 to {_MAX_TRAITS[correlations]:,} traits; got '
            f"{len(names):,}."
        )
    matrices = GrmComponents.open(grm, traits.index.astype(str), storage_options)
    designs = build_designs(
        matrices.sample_id,
        traits,
        covariates,
        binary=False,
        parse_trait=parse_numeric_or_binary_trait,
    )

    indices, is_joint = range(len(names)), correlations == "joint"
    trait_groups: list[tuple[int, ...]] = (
        [tuple(indices)] if is_joint else [(index,) for index in indices]
    )
    trait_groups += combinations(indices, 2) if correlations == "pairs" else []
    if not (jobs := plan_jobs(designs, names, trait_groups)):
        raise DaskgenError('Too few samples have all of the traits. Use correlations="pairs".')
    if is_joint:  # add univariate fits on the same samples, for intervals and p-values
        jobs[0].groups.insert(0, np.arange(len(names))[:, None])
    fractions_by_trait = compute_case_fractions([jobs[0].design] if is_joint else designs)
    prevalence = parse_prevalences(prevalence, fractions_by_trait)

    options: dict[str, Any] = {"reml": reml, "algorithm": algorithm, "n_probes": n_probes}
    fitter, attrs = select_fitter(
        matrices, jobs, method, min_maf=min_maf, field=field, seed=seed, **options
    )
    attrs["correlations"] = correlations
    estimates = HeritabilityEstimates(names, matrices.names, correlations != "none")
    pcgc_estimates: dict[str, PcgcEstimate] = {}
    for job, scales, fits in fitter.fit_jobs(jobs):
        n_samples = len(job.design.response)
        if pcgc and job.groups[0].shape[1] == 1:
            job_names = [names[index] for index in job.traits[job.groups[0][:, 0]]]
            job_prevalence = {name: prevalence[name] for name in job_names if name in prevalence}
            pcgc_estimates |= fit_ascertained_traits(
                job.design, job_prevalence, fitter.build_liability_components, seed
            )
        for columns, fit in zip(job.groups, fits, strict=True):
            if is_joint or columns.shape[1] == 1:
                estimates.add_traits(fit, job.traits[columns], scales, n_samples)
            if columns.shape[1] > 1:
                estimates.add_pairs(fit, job.traits[columns], scales, n_samples)
    return convert_to_liability_scale(
        estimates.to_dataset(make_provenance_attrs("heritability", **attrs)),
        fractions_by_trait,
        prevalence,
        pcgc_estimates,
    )
