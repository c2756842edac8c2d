"""Select exact REML or stochastic REML, which never forms a GRM."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskgen.engine.resources import get_local_workers
from daskgen.errors import DaskgenError
from daskgen.variance.exact_reml import ExactRemlFitter, RemlJob
from daskgen.variance.grm_components import GrmComponents
from daskgen.variance.stochastic_reml import StochasticRemlFitter

METHODS = ("auto", "exact", "stochastic")
MAX_EXACT_SAMPLES = 4000  # with genotypes, the stochastic method is faster above this


def select_fitter(
    matrices: GrmComponents,
    jobs: Sequence[RemlJob],
    method: str,
    *,
    field: str,
    seed: int,
    reml: bool = True,
    algorithm: str = "auto",
    min_maf: float = 0.01,
    n_probes: int | None = None,
) -> tuple[ExactRemlFitter | StochasticRemlFitter, dict[str, Any]]:
    """Return the fitter and its provenance attributes."""
    sample_mask, n_genotype_sets = (
        np.any([job.design.samples for job in jobs], axis=0),
        len(matrices.genotypes),
    )
    is_univariate = all(groups.shape[1] == 1 for job in jobs for groups in job.groups)
    supports_stochastic = n_genotype_sets == len(matrices.sources) and (
        n_genotype_sets == 1 or is_univariate
    )
    supports_stochastic &= reml and algorithm == "auto"
    if method == "stochastic" and not supports_stochastic:
        raise DaskgenError(
            'method="stochastic" takes one set of genotypes as grm (or several, for traits fitted '
            'separately), with reml=True and algorithm="auto". Use method="exact" for this model.'
        )
    if method == "auto":
        n = int(sample_mask.sum())
        # A float32 GRM, and at most three float64 matrices to decompose it.
        is_large = n > MAX_EXACT_SAMPLES or 28 * n**2 > get_local_workers().client_memory
        method = "stochastic" if supports_stochastic and is_large else "exact"
    grm_options: dict[str, Any] = {"min_maf": min_maf, "field": field}
    attrs = {"method": method, "reml": reml} | (grm_options if n_genotype_sets else {})
    if method == "exact":
        exact_fitter = ExactRemlFitter(
            matrices.take(sample_mask, **grm_options), sample_mask, reml, algorithm
        )
        return exact_fitter, attrs | {"algorithm": exact_fitter.algorithm}
    fitter = StochasticRemlFitter(
        matrices, sample_mask, jobs, n_probes=n_probes, seed=seed, **grm_options
    )
    return fitter, attrs | {
        "algorithm": fitter.algorithm,
        "seed": seed,
        "n_probes": fitter.n_probes,
    }
