"""Stochastic REML and generalized least squares from genotypes, without forming their GRMs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg

from daskgen.batching import iter_slices
from daskgen.dataset.genotypes import check_polymorphic, make_autosomal_matrix
from daskgen.dataset.select import select
from daskgen.engine.blas import limit_blas_threads
from daskgen.engine.coding import Coding
from daskgen.engine.resources import get_current_workers
from daskgen.engine.threaded_linalg import dot_columns
from daskgen.errors import check_range
from daskgen.kinship.grm_operator import ImplicitGrm
from daskgen.linalg.krylov import solve_conjugate_gradient
from daskgen.models.design import Design
from daskgen.models.glm.base import build_orthonormal_basis
from daskgen.models.lmm.lanczos_reml import (
    MAX_HERITABILITY,
    TRAITS_PER_BATCH,
    ProjectedGrm,
    SpectralQuadrature,
    SpectrumFit,
    draw_probes,
    estimate_lanczos_bytes,
    fit_spectrum,
)
from daskgen.stats.pcgc import LiabilityComponent
from daskgen.stats.reml.fit import VarianceComponentFit, fit_spectral
from daskgen.stats.reml.likelihood import LOG_2PI
from daskgen.stats.reml.optimize import ConeFace
from daskgen.typing import Array
from daskgen.variance.exact_reml import RemlJob, check_independent
from daskgen.variance.grm_components import GrmComponents

_GLS_TOLERANCE = 1e-3  # an inexact solution is still a valid instrument, so it adds no bias
_MAX_ITERATIONS = 20
_GAIN_TOLERANCE = 0.05  # a step of about 0.2 standard errors; the remaining error is far smaller
_FORM_TOLERANCE = 0.02  # the information's error is about its square
# With one trait, these fill whole tiles of the product kernel. Multi-GRM traces are noisier.
_SINGLE_GRM_PROBES, _MULTI_GRM_PROBES = 15, 31


def fit_effects(
    adjusted_grm: ProjectedGrm, sigma: Array, traits: Array, predictors: Array
) -> tuple[Array, Array]:
    """Return GLS coefficients and their covariance, given the genetic and residual `sigma`."""
    basis, triangle = np.linalg.qr(adjusted_grm.project(predictors))
    # The trait combinations in the columns of `rotation` are independent.
    mean_eigenvalue = adjusted_grm.trace / adjusted_grm.size
    h2, rotation = linalg.eigh(mean_eigenvalue * sigma[0], mean_eigenvalue * sigma[0] + sigma[1])
    h2 = h2.clip(0, MAX_HERITABILITY).repeat(len(triangle))
    solutions = solve_conjugate_gradient(
        lambda v, columns: (
            h2[columns] / mean_eigenvalue * adjusted_grm.matmul(v) + (1 - h2[columns]) * v
        ),
        lambda v, _: v,
        np.tile(basis, len(rotation)),
        np.full(len(h2), _GLS_TOLERANCE),
    )
    solutions = solutions.T.reshape(len(rotation), len(triangle), -1)
    covariances = np.linalg.inv(solutions @ basis)
    effects = covariances @ solutions @ (adjusted_grm.project(traits) @ rotation).T[:, :, None]
    to_predictors, to_traits = np.linalg.inv(triangle), np.linalg.inv(rotation)
    covariances = to_predictors @ (covariances + covariances.mT) / 2 @ to_predictors.T
    return (
        to_predictors @ effects[:, :, 0].T @ to_traits,
        np.einsum("ja,jb,jce->caeb", to_traits, to_traits, covariances),
    )


@dataclass(frozen=True)
class StochasticFit(VarianceComponentFit):
    """A fit whose `sigma_covariance` includes `monte_carlo_covariance`, the variance over seeds."""

    monte_carlo_covariance: Array

    def compute_monte_carlo_error(self, gradient: Array) -> Array:
        return replace(self, sigma_covariance=self.monte_carlo_covariance).compute_standard_error(
            gradient
        )


def fit_quadrature_nodes(
    spectrum: SpectralQuadrature, counts: Array, **options: Any
) -> VarianceComponentFit:
    """Run `fit_spectral` at the nodes of a Lanczos quadrature."""
    # Covariates are already projected out. Add a dummy row with its own covariate; REML drops it.
    values, traits = np.append(spectrum.values, 1), np.pad(spectrum.traits, ((0, 1), (0, 0)))
    covariate = np.eye(len(values), 1, 1 - len(values))
    return fit_spectral(values, traits, covariate, counts=np.append(counts, 1), **options)


class _GrmMixture:
    """A sum of GRMs weighted by `fractions`, scaled to a mean eigenvalue of 1."""

    def __init__(self, adjusted_grms: Sequence[ProjectedGrm], fractions: Array) -> None:
        self.basis, self.size = adjusted_grms[0].basis, adjusted_grms[0].size
        self.trace = float(self.size)
        self._weighted_grms = [
            (p, s * p.size / p.trace) for p, s in zip(adjusted_grms, fractions, strict=True) if s
        ]

    def matmul(self, vectors: Array) -> Array:
        return np.sum(
            [weight * adjusted_grm.matmul(vectors) for adjusted_grm, weight in self._weighted_grms],
            axis=0,
        )


def fit_components(
    adjusted_grms: Sequence[ProjectedGrm], trait: Array, *, n_probes: int, seed: int
) -> StochasticFit:
    """Fit one covariate-adjusted `trait` column under several GRMs, by average-information REML.

    Each iteration fully fits the current GRM mixture, then takes a Newton step in all components.
    Traces are estimated from `n_probes` probes.
    """
    size, probes = adjusted_grms[0].size, draw_probes(adjusted_grms[0].basis, n_probes, seed)
    variance = np.vdot(trait, trait) / size
    trait, units = (
        trait / np.sqrt(variance),
        np.array([*(p.trace / size for p in adjusted_grms), 1]),
    )
    probe_products = np.array(
        [component.matmul(probes) * (size / component.trace) for component in adjusted_grms]
    )
    fractions, n_iterations, converged = (
        np.full(len(adjusted_grms), 1 / len(adjusted_grms)),
        0,
        False,
    )
    while not converged and n_iterations < _MAX_ITERATIONS:
        mixture, n_iterations = _GrmMixture(adjusted_grms, fractions), n_iterations + 1
        fit = fit_spectrum(mixture, trait, n_probes=n_probes, seed=seed)
        spectrum, ratio = fit.spectrum, fit.ratios[0]
        variances = 1 + ratio * spectrum.values
        residual_variance = spectrum.traits[:, 0] ** 2 @ (1 / variances) / size
        sigma = residual_variance * np.append(ratio * fractions, 1)
        scores, information = _compute_derivatives(
            adjusted_grms, mixture, fit, fractions, probe_products, residual_variance
        )
        face = ConeFace(
            _expand_fit_dims(sigma), _expand_fit_dims(scores.mean(axis=0)), information[None]
        )
        step = face.compute_step()
        gain = float((step * face.score).sum())
        previous_sigma, sigma = sigma, np.maximum(sigma + face.to_matrices(step).ravel(), 0)
        converged = gain < _GAIN_TOLERANCE
        fractions = sigma[:-1] / sigma[:-1].sum() if sigma[:-1].any() else fractions

    values, axes = np.linalg.eigh(information)
    sampling_covariance = (axes / np.maximum(values, 1e-15 * values[-1])) @ axes.T
    scales, shape = variance / units, 2 * _expand_fit_dims(sigma).shape[1:]
    monte_carlo = sampling_covariance @ np.cov(scores.T) @ sampling_covariance / n_probes
    total_covariance, monte_carlo = (
        (component * np.outer(scales, scales)).reshape(1, *shape)
        for component in (sampling_covariance + monte_carlo, monte_carlo)
    )
    null_log_likelihood = -size / 2 * (LOG_2PI + 1 + np.log(variance))
    log_likelihood_gain = (
        gain - size * np.log(residual_variance) - np.log(variances) @ spectrum.counts
    ) / 2
    profile_fit = fit_quadrature_nodes(spectrum, spectrum.counts, interval=True)
    return StochasticFit(
        sigma=_expand_fit_dims(sigma * scales),
        sigma_covariance=total_covariance,
        score=_expand_fit_dims(
            (scores.mean(axis=0) - information @ (sigma - previous_sigma)) / scales
        ),
        coefficients=np.empty((1, 0, 1)),
        coefficient_covariance=np.empty((1, 0, 1, 0, 1)),
        log_likelihood=np.array([null_log_likelihood + log_likelihood_gain]),
        null_log_likelihood=np.array([null_log_likelihood]),
        at_boundary=np.array([sigma == 0]),
        converged=np.array([converged]),
        n_iterations=np.array([n_iterations]),
        ratio_interval=profile_fit.ratio_interval * (fractions / units[:-1]).sum(),
        monte_carlo_covariance=monte_carlo,
    )


def _expand_fit_dims(values: Array) -> Array:
    """Reshape per-component `values` to the dimensions of one fit of one trait."""
    return values[None, :, None, None]


def _compute_derivatives(
    adjusted_grms: Sequence[ProjectedGrm],
    mixture: _GrmMixture,
    fit: SpectrumFit,
    fractions: Array,
    probe_products: Array,
    residual_variance: float,
) -> tuple[Array, Array]:
    """Return each probe's score estimate, and the average information. The residual is last."""
    spectrum, ratio, solution = fit.spectrum, fit.ratios[0], fit.solve_traits()
    inverse = 1 / (1 + ratio * spectrum.values)
    traces = np.einsum("kip,ip->pk", probe_products, fit.solve_probes(ratio))
    # Quadrature estimates the mixture's trace far better: use it as a control variate.
    traces += (spectrum.probe_counts @ (inverse * spectrum.values) - traces @ fractions)[:, None]
    traces = np.c_[traces, spectrum.probe_counts @ inverse]
    derivatives = np.hstack(
        [*(p.matmul(solution) * (p.size / p.trace) for p in adjusted_grms), solution]
    )
    solutions = solve_conjugate_gradient(
        lambda vectors, _: vectors + ratio * mixture.matmul(vectors),
        lambda vectors, _: vectors,
        derivatives,
        _FORM_TOLERANCE * np.sqrt(dot_columns(derivatives, derivatives) / (1 + ratio)),
    )
    # This form has second-order error; `derivatives.T @ solutions` has that only on its diagonal.
    cross = derivatives.T @ solutions
    forms = cross + cross.T - solutions.T @ (solutions + ratio * mixture.matmul(solutions))
    scores = (solution[:, 0] @ derivatives / residual_variance - traces) / (2 * residual_variance)
    return scores, (forms + forms.T) / (4 * residual_variance**3)


class StochasticRemlFitter:
    """Like `ExactRemlFitter`, for components that are all genotypes, which stay on the workers."""

    def __init__(
        self,
        matrices: GrmComponents,
        sample_mask: Array,
        jobs: Sequence[RemlJob],
        *,
        min_maf: float,
        field: str,
        n_probes: int | None,
        seed: int,
    ) -> None:
        is_single_grm = len(matrices.sources) == 1
        default = _SINGLE_GRM_PROBES if is_single_grm else _MULTI_GRM_PROBES
        self.n_probes = default if n_probes is None else n_probes
        check_range("n_probes", self.n_probes, 2, 200, integer=True)
        check_range("seed", seed, 0, 2**63, integer=True)
        self.algorithm, self._seed, self._sample_mask = (
            "fisher" if is_single_grm else "average",
            seed,
            sample_mask,
        )
        block_size = self.n_probes + max(
            _count_traits_per_batch(job.design, job.groups) if is_single_grm else 1 for job in jobs
        )
        n_samples = int(sample_mask.sum())
        required_bytes = estimate_lanczos_bytes(
            n_samples, block_size
        ) + 16 * n_samples * block_size * len(matrices.sources)
        workers = get_current_workers().reserve_client_memory(
            required_bytes, f"REML for {n_samples:,} samples", "fit fewer traits at once"
        )
        n_variants = sum(ds.sizes["variants"] for ds in matrices.genotypes)
        self._grms: list[tuple[ImplicitGrm, Array]] = []
        for name, ds, rows in zip(matrices.names, matrices.genotypes, matrices.rows, strict=False):
            indices, coding = np.sort(rows[sample_mask]), Coding(scale=True, min_maf=min_maf)
            sample_ds, title = select(ds, samples=indices), f"The {name} component"
            matrix, _ = make_autosomal_matrix(sample_ds, coding, workers, title, field)
            groups = np.zeros(matrix.shape[1], np.int8)
            grm = ImplicitGrm(matrix, groups, block_size, ds.sizes["variants"] / n_variants)
            check_polymorphic(grm.totals, min_maf)
            self._grms.append((grm, indices.searchsorted(rows[sample_mask])))
        self._cached_grms: tuple[Design | None, list[ProjectedGrm]] = None, []

    def _get_adjusted_grms(self, design: Design) -> list[ProjectedGrm]:
        if self._cached_grms[0] is not design:
            mask, covariates = (
                design.samples[self._sample_mask],
                build_orthonormal_basis(design.covariates),
            )
            adjusted_grms = [
                ProjectedGrm(grm, covariates, samples=sample_indices[mask])
                for grm, sample_indices in self._grms
            ]
            self._cached_grms = design, adjusted_grms
        return self._cached_grms[1]

    def fit_jobs(
        self, jobs: Sequence[RemlJob]
    ) -> Iterator[tuple[RemlJob, Array, list[VarianceComponentFit]]]:
        """Fit `jobs` serially, because each genotype pass already uses every worker."""
        for job in jobs:
            scales = [*(grm.mean_diagonal for grm in self._get_adjusted_grms(job.design)), 1]
            yield job, np.array(scales), self.fit(job.design, job.groups)

    def build_liability_components(self, design: Design) -> list[LiabilityComponent]:
        """Return the GRMs of the design's samples, for PCGC regression."""
        mask, adjusted_grms = design.samples[self._sample_mask], self._get_adjusted_grms(design)
        return [
            LiabilityComponent(
                partial(_multiply_submatrix, grm, sample_indices[mask]),
                grm.compute_diagonal()[sample_indices[mask]],
                adjusted_grm.mean_diagonal,
            )
            for (grm, sample_indices), adjusted_grm in zip(self._grms, adjusted_grms, strict=True)
        ]

    def estimate_effects(
        self, design: Design, sigma: Array, n_predictors: int
    ) -> tuple[Array, Array]:
        """Return the last `n_predictors` covariates' coefficients and covariance, under one GRM."""
        grm, sample_indices = self._grms[0]
        covariate_basis, mask = (
            build_orthonormal_basis(design.covariates[:, :-n_predictors]),
            design.samples[self._sample_mask],
        )
        with limit_blas_threads():
            adjusted_grm = ProjectedGrm(grm, covariate_basis, samples=sample_indices[mask])
            return fit_effects(
                adjusted_grm, sigma, design.response, design.covariates[:, -n_predictors:]
            )

    def fit(self, design: Design, groups: Sequence[Array]) -> list[VarianceComponentFit]:
        """Return one fit per array in `groups`, without coefficients."""
        for columns in groups:
            check_independent(design, columns)
        adjusted_grms = self._get_adjusted_grms(design)
        options: dict[str, Any] = {"n_probes": self.n_probes, "seed": self._seed}
        traits = adjusted_grms[0].project(design.response - design.response.mean(axis=0))
        with limit_blas_threads():
            if len(adjusted_grms) > 1:
                return [
                    StochasticFit.concatenate(
                        [fit_components(adjusted_grms, traits[:, c], **options) for c in groups[0]]
                    )
                ]
            batch_size = _count_traits_per_batch(design, groups)
            if batch_size == len(design.traits):
                spectrum = fit_spectrum(adjusted_grms[0], traits, **options).spectrum
                return [_fit_with_probe_error(spectrum, columns) for columns in groups]
            batches = (
                traits[:, groups[0][rows, 0]] for rows in iter_slices(len(groups[0]), batch_size)
            )
            fits = [
                _fit_with_probe_error(
                    fit_spectrum(adjusted_grms[0], trait_batch, **options).spectrum, None
                )
                for trait_batch in batches
            ]
            return [StochasticFit.concatenate(fits)]


def _multiply_submatrix(grm: ImplicitGrm, indices: Array, vectors: Array) -> Array:
    """Multiply the GRM of the samples at `indices` by `vectors`."""
    scattered = np.zeros((grm.n_samples, vectors.shape[1]))
    scattered[indices] = vectors
    return grm.matmul(scattered)[indices]


def _count_traits_per_batch(design: Design, groups: Sequence[Array]) -> int:
    """Return the trait batch size. Jointly fitted traits must share one Krylov space."""
    n_traits = len(design.traits)
    return n_traits if groups[-1].shape[1] > 1 else min(n_traits, TRAITS_PER_BATCH)


def _fit_with_probe_error(spectrum: SpectralQuadrature, groups: Array | None) -> StochasticFit:
    """Fit at the quadrature nodes, and refit with each probe's counts for the Monte Carlo error."""
    fit = fit_quadrature_nodes(spectrum, spectrum.counts, groups=groups, interval=True)
    refits = [
        fit_quadrature_nodes(spectrum, counts, groups=groups)
        for counts in spectrum.perturbed_counts
    ]
    shifts = np.array([refit.sigma - fit.sigma for refit in refits])
    probe_covariance = np.einsum("piabc,pidef->iabcdef", shifts, shifts) / (len(refits) - 1)
    fit = replace(fit, sigma_covariance=fit.sigma_covariance + probe_covariance)
    return StochasticFit(**vars(fit), monte_carlo_covariance=probe_covariance)
