"""Phenotype correlation-genotype correlation (PCGC) regression, for ascertained binary traits.

For standardized residuals z and i != j, E[z_i z_j] is approximately q_i q_j times the liability
covariance of samples i and j (Golan, Lander and Rosset, 2014).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize, sparse, special

from daskgen.typing import Array

N_PROBES = 64
_MAX_PREDICTOR = 8  # bounds the probit predictor if a covariate separates cases from controls


@dataclass(frozen=True)
class LiabilityComponent:
    """A relationship matrix, its GEMMA `scale`, and its dense or sparse `values` if they exist."""

    matmul: Callable[[Array], Array]
    diagonal: Array
    scale: float
    values: Any = None


@dataclass(frozen=True)
class PcgcEstimate:
    """An unconstrained liability-scale estimate. `se` includes `monte_carlo_se`."""

    heritability: float
    se: float
    monte_carlo_se: float


def _fit_thresholds(is_case: Array, basis: Array, prevalence: float) -> tuple[Array, Array]:
    """Fit the population's probit model to the ascertained sample, and return z and q."""
    offset = special.logit(is_case.mean()) - special.logit(prevalence)
    predictors, null_predictor = basis * np.sqrt(len(basis)), special.ndtri(prevalence)

    def compute_logits(coefficients: Array) -> tuple[Array, Array]:
        """Return the log odds in the sample, and their derivatives in the probit predictor."""
        eta = (null_predictor + predictors @ coefficients).clip(-_MAX_PREDICTOR, _MAX_PREDICTOR)
        log_case, log_control = special.log_ndtr(eta), special.log_ndtr(-eta)
        slopes = np.exp(-(eta**2) / 2 - log_case - log_control) / np.sqrt(2 * np.pi)
        return offset + log_case - log_control, slopes

    def compute_loss(coefficients: Array) -> tuple[float, Array]:
        logits, slopes = compute_logits(coefficients)
        scores = (special.expit(logits) - is_case) * slopes
        loss = np.mean(np.logaddexp(0, logits) - is_case * logits)
        return float(loss), scores @ predictors / len(basis)

    solution = optimize.minimize(compute_loss, np.zeros(basis.shape[1]), jac=True, method="BFGS")
    logits, slopes = compute_logits(solution.x)
    signs = np.where(is_case, 1, -1)
    return signs * np.exp(-signs * logits / 2), slopes / (2 * np.cosh(logits / 2))


def _sum_weighted_products(first: Any, second: Any, weights: Array) -> float:
    """Compute `weights @ (first * second) @ weights` without a dense temporary."""
    if sparse.issparse(first):
        return float(weights @ (first.multiply(second) @ weights))
    if sparse.issparse(second):
        return _sum_weighted_products(second, first, weights)
    return float(weights @ np.einsum("ij,ij,j->i", first, second, weights))


def fit_pcgc(
    components: Sequence[LiabilityComponent],
    is_case: Array,
    covariate_basis: Array,
    *,
    prevalence: float,
    seed: int,
) -> PcgcEstimate:
    """Estimate the components' total fraction of the covariate-adjusted liability variance.

    With B = diag(q) K diag(q) less its diagonal, and M the projection that fitting the covariates
    applies to z, the regressors are the matrices A = M B M. Random probes estimate the standard
    error, and the traces of their products for components without `values`.
    """
    z, q = _fit_thresholds(is_case, covariate_basis, prevalence)
    basis, column_q = np.linalg.qr(q[:, None] * covariate_basis)[0], q[:, None]
    scales = np.array([component.scale for component in components])

    def project(vectors: Array) -> Array:
        return vectors - basis @ (basis.T @ vectors)

    def multiply_components(vectors: Array) -> Array:
        """Compute each `B @ vectors`."""
        weighted = column_q * vectors
        products = [c.matmul(weighted) - c.diagonal[:, None] * weighted for c in components]
        return np.array(products) * column_q / scales[:, None, None]

    z = project(z)
    probes = project(np.random.default_rng(seed).choice([-1.0, 1.0], (len(z), N_PROBES)))
    products = multiply_components(np.c_[z, basis, probes])
    z_products, basis_products, probe_products = np.split(products, [1, -N_PROBES], axis=2)
    probe_products, basis_forms = project(probe_products), basis.T @ basis_products
    moments = z_products[:, :, 0] @ z + np.einsum("kcc->k", basis_forms)
    if any(component.values is None for component in components):
        probe_grams = np.einsum("kip,lip->pkl", probe_products, probe_products)
    else:
        unprojected_gram = [
            [
                _sum_weighted_products(a.values, b.values, q**2) - (a.diagonal * b.diagonal) @ q**4
                for a in components
            ]
            for b in components
        ] / np.outer(scales, scales)
        probe_grams = (
            unprojected_gram
            - 2 * np.einsum("kic,lic->kl", basis_products, basis_products)
            + np.einsum("kbc,lbc->kl", basis_forms, basis_forms)
        )[None]
    inverse_gram = np.linalg.pinv(probe_grams.mean(axis=0), 1e-12)
    fractions, weights = inverse_gram @ moments, inverse_gram.sum(axis=1)
    monte_carlo_variance = np.var(weights @ probe_grams @ fractions) / (N_PROBES - 1)

    # The estimate is z' W z plus a constant, so its variance is 2 tr(W V W V) for V = cov(z).
    feasible_fractions = fractions.clip(0) / max(fractions.clip(0).sum(), 1)
    w_probes = np.tensordot(weights, probe_products, 1)
    v_probes = probes + np.tensordot(feasible_fractions, probe_products, 1)
    w_products, v_products = np.split(project(multiply_components(np.c_[w_probes, v_probes])), 2, 2)
    vw_probes = w_probes + np.tensordot(feasible_fractions, w_products, 1)
    variance = 2 * np.vdot(vw_probes, np.tensordot(weights, v_products, 1)) / N_PROBES
    # For normal z, 4 h^4 / n of that comes from the variance of z^2, which case status fixes.
    variance -= min(4 * feasible_fractions.sum() ** 2 / len(z), variance / 2)
    return PcgcEstimate(
        float(fractions.sum()),
        float(np.sqrt(variance + monte_carlo_variance)),
        float(np.sqrt(monte_carlo_variance)),
    )
