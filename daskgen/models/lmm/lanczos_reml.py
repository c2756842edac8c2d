"""REML under an implicit GRM, from a single block Lanczos iteration.

With the covariates projected out, a trait's covariance is a multiple of I + ratio A, and its
likelihood is a sum over A's eigenvalues. Lanczos quadrature replaces them by a few hundred nodes,
and random probes estimate each node's multiplicity.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from daskgen.engine.tasks import show_progress
from daskgen.engine.threaded_linalg import compute_crossproduct, dot_columns, subtract_product
from daskgen.errors import DaskgenError
from daskgen.kinship.grm_operator import ImplicitGrm
from daskgen.linalg.krylov import RitzPairs, iter_block_lanczos
from daskgen.linalg.orthonormal import orthonormalize_columns
from daskgen.stats.reml.scalar import search_variance_ratio
from daskgen.typing import Array

MAX_HERITABILITY = 0.99  # closer to 1 the equations are nearly singular
_H2_GRID = np.linspace(0, MAX_HERITABILITY, 33)
_RATIO_TOLERANCE = 1e-7  # in standard errors
_EIGENPAIR_TOLERANCE = 0.02  # relative residual below which an eigenpair has converged


def count_converged_eigenpairs(values: Array, errors: Array, weights: Array) -> int:
    """Count the converged leading eigenpairs, given residual norms `errors` and probe `weights`.

    A true eigenvector has a mean weight of 1; a mixture of clustered eigenvectors has more.
    """
    count = int(np.cumprod(errors < _EIGENPAIR_TOLERANCE * values).sum())
    expected = np.arange(1, count + 1)
    excess = weights[:, :count].mean(axis=0).cumsum() - expected
    return int(np.cumprod(excess < 6 * np.sqrt(2 * expected / len(weights))).sum())


def estimate_multiplicities(
    values: Array, weights: Array, n_converged: int, size: int, trace: float
) -> Array:
    """Estimate the number of eigenvalues that each node represents (probes x nodes).

    The first `n_converged` nodes count once. For the others, `weights` (a probe's squared inner
    products) are calibrated by regression to the exact `size` and `trace`. The remaining Monte
    Carlo error comes only from the part that is nonlinear in the eigenvalue.
    """
    counts, unconverged_weights = np.ones_like(weights), weights[:, n_converged:]
    if unconverged_weights.size:
        mean_eigenvalue = trace / size
        powers = np.stack(
            [np.ones(unconverged_weights.shape[1]), values[n_converged:] / mean_eigenvalue]
        )
        moment_errors = [
            size - n_converged,
            size - values[:n_converged].sum() / mean_eigenvalue,
        ] - unconverged_weights @ powers.T
        weighted_powers = powers * unconverged_weights.mean(axis=0)
        counts[:, n_converged:] = (
            unconverged_weights
            + moment_errors @ np.linalg.pinv(weighted_powers @ powers.T) @ weighted_powers
        )
    return counts


@dataclass(frozen=True)
class SpectralQuadrature:
    """Quadrature nodes, their multiplicities, and the traits in the nodes' eigenvectors."""

    values: Array
    probe_counts: Array  # probes x nodes: multiplicity estimates
    traits: Array  # nodes x traits

    @property
    def counts(self) -> Array:
        return self.probe_counts.mean(axis=0)

    @property
    def perturbed_counts(self) -> Array:
        """Per-probe multiplicities whose spread equals the Monte Carlo error of `counts`."""
        return self.counts + (self.probe_counts - self.counts) / np.sqrt(len(self.probe_counts))

    def estimate_ratio(
        self, trait: int, unit_residual_variance: bool = False, counts: Array | None = None
    ) -> float:
        """Estimate a trait's ratio of genetic to residual variance by REML.

        `unit_residual_variance` fixes the residual variance at 1.
        """
        squares, counts = self.traits[:, trait] ** 2, self.counts if counts is None else counts
        size, scale = counts.sum(), counts @ self.values / counts.sum()

        def compute_score(ratio: float) -> tuple[float, float]:
            precisions = 1 / (1 + ratio * self.values)
            gradients, terms = self.values * precisions, squares * precisions
            terms /= 1 if unit_residual_variance else terms.sum() / size
            explained, trace = terms @ gradients, counts @ gradients
            information = terms @ gradients**2 - (not unit_residual_variance) * explained**2 / size
            return (explained - trace) / 2, float(max(information / 2, 1e-12 * trace**2))

        # The likelihood can have several maxima, so a grid brackets the highest.
        variances = 1 + np.outer(_H2_GRID / (1 - _H2_GRID) / scale, self.values)
        data_term = (1 / variances) @ squares
        data_term = data_term if unit_residual_variance else size * np.log(data_term)
        best_index = np.argmin(np.log(variances) @ counts + data_term)
        low, h2, high = np.r_[-np.inf, _H2_GRID, np.inf][best_index : best_index + 3].tolist()
        ratio, _ = search_variance_ratio(
            compute_score,
            scale=scale,
            h2=h2,
            max_h2=MAX_HERITABILITY,
            tolerance=_RATIO_TOLERANCE,
            bracket=(low, high),
        )
        return float(ratio)

    def estimate_ratio_error(self, trait: int, unit_residual_variance: bool = False) -> float:
        """Estimate the Monte Carlo standard error of `estimate_ratio`."""
        return float(
            np.std(
                [
                    self.estimate_ratio(trait, unit_residual_variance, c)
                    for c in self.perturbed_counts
                ],
                ddof=1,
            )
        )


MAX_REML_PASSES = 100
TRAITS_PER_BATCH = 17
_MIN_PASSES = 3
_TOLERANCE = 0.01  # for each solution's residual; the likelihood's error is its square
_MIN_CONVERGENCE_RATIO = 0.05  # so that standard errors are accurate at an estimate of zero


def estimate_lanczos_bytes(n_samples: int, block_size: int) -> int:
    """Estimate the peak client memory of `fit_spectrum` for `block_size` traits plus probes."""
    n_nodes = min(block_size * MAX_REML_PASSES, n_samples)
    return n_samples * (4 * n_nodes + 64 * block_size) + 32 * n_nodes**2


class ProjectedOperator(Protocol):
    """A positive semidefinite operator on the `size` dimensions orthogonal to `basis`."""

    basis: Array
    size: int

    @property
    def trace(self) -> float: ...

    def matmul(self, vectors: Array) -> Array: ...


class ProjectedGrm:
    """A = Q D K D Q, where D is diag(sqrt(weights)) and Q projects out the covariates.

    In these coordinates a mixed model's covariance is proportional to I + ratio A. `samples` are
    indices into the GRM's samples; by default all.
    """

    def __init__(
        self,
        grm: ImplicitGrm,
        covariates: Array,
        weights: Array | None = None,
        samples: Array | None = None,
    ) -> None:
        self.grm = grm
        has_all_samples = samples is None or np.array_equal(samples, np.arange(grm.n_samples))
        self._samples, self._is_weighted = None if has_all_samples else samples, weights is not None
        self.sqrt_weights = (
            np.ones((len(covariates), 1)) if weights is None else np.sqrt(weights)[:, None]
        )
        self.basis = orthonormalize_columns(covariates * self.sqrt_weights)
        self.size = len(covariates) - covariates.shape[1]

    def project(self, vectors: Array) -> Array:
        return subtract_product(vectors, self.basis, compute_crossproduct(self.basis, vectors))

    def _apply_weights(self, vectors: Array) -> Array:
        return vectors * self.sqrt_weights if self._is_weighted else vectors

    def _scatter_weighted(self, vectors: Array) -> Array:
        """Compute `D @ vectors`, scattered to all of the GRM's samples."""
        if self._samples is None:
            return self._apply_weights(vectors)
        scattered = np.zeros((self.grm.n_samples, vectors.shape[1]))
        scattered[self._samples] = self._apply_weights(vectors)
        return scattered

    def adjust_vectors(self, vectors: Array) -> Array:
        """Subset, weight and project `vectors` over all of the GRM's samples."""
        return self.project(
            self._apply_weights(vectors if self._samples is None else vectors[self._samples])
        )

    def matmul(self, vectors: Array, group_weights: Array | None = None) -> Array:
        """Compute `A @ vectors` like `ImplicitGrm.matmul`; `vectors` must be projected."""
        return self.adjust_vectors(self.grm.matmul(self._scatter_weighted(vectors), group_weights))

    def matmul_by_group(self, vectors: Array) -> list[Array]:
        group_products = self.grm.matmul_by_group(self._scatter_weighted(vectors))
        return [self.adjust_vectors(group_products.pop(0)) for _ in range(len(group_products))]

    @cached_property
    def _traces(self) -> Array:
        """The trace of D K D after projecting out each successive covariate."""
        full_trace = self.grm.compute_weighted_trace(
            self._scatter_weighted(self.sqrt_weights)[:, 0]
        )
        traces = (
            full_trace
            - self.grm.compute_quadratic_forms(self._scatter_weighted(self.basis)).cumsum()
        )
        if traces[-1] <= 1e-4 * full_trace:
            raise DaskgenError(
                "The genotypes do not vary among a trait's samples once the covariates are fitted. "
                "Use more variants or fewer covariates."
            )
        return traces

    @property
    def trace(self) -> float:
        return float(self._traces[-1])

    @property
    def mean_diagonal(self) -> float:
        """The mean diagonal after projecting out only the first covariate, the intercept."""
        return float(self._traces[0]) / len(self.basis)


@dataclass(frozen=True)
class SpectrumFit:
    """A converged Krylov space, and each trait's REML ratio of genetic to residual variance."""

    spectrum: SpectralQuadrature
    ratios: Array
    n_leading: int  # the number of converged eigenpairs
    _ritz: RitzPairs
    _probes: Array  # nodes x probes: coordinates in the Ritz vectors

    def solve_traits(self) -> Array:
        """Compute (I + ratio A)^-1 y for each trait."""
        variances = 1 + np.outer(self.spectrum.values, self.ratios)
        return self._ritz.combine_vectors(self.spectrum.traits / variances)

    def solve_probes(self, ratio: float) -> Array:
        return self._ritz.combine_vectors(
            self._probes / (1 + ratio * self.spectrum.values[:, None])
        )

    def compute_leading_eigenpairs(self, limit: int) -> tuple[Array, Array, float]:
        """Return up to `limit` converged eigenvalues, their vectors, and the next eigenvalue."""
        count, values = min(self.n_leading, limit), self.spectrum.values
        vectors = self._ritz.combine_vectors(np.eye(len(values), count))
        return values[:count], vectors, float(values[count:].max(initial=0))


def draw_probes(basis: Array, count: int, seed: int) -> Array:
    """Draw `count` Rademacher vectors and project out the orthonormal `basis`."""
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (count, len(basis))).T
    return signs - basis @ (basis.T @ signs)


def fit_spectrum(
    operator: ProjectedOperator,
    traits: Array,
    *,
    n_probes: int,
    seed: int,
    unit_residual_variance: bool = False,
) -> SpectrumFit:
    """Fit REML for each column of `traits`, which are weighted and orthogonal to the covariates.

    With `unit_residual_variance` the residual variance is fixed at 1, as for a working response.
    """
    n_traits, trace, size = traits.shape[1], operator.trace, operator.size
    start = np.hstack([traits, draw_probes(operator.basis, n_probes, seed)])
    norms = np.sqrt(dot_columns(start, start))
    ritz_iterates = iter_block_lanczos(
        operator.matmul, start / norms, operator.basis, MAX_REML_PASSES * len(norms)
    )
    with show_progress("REML", None, " passes") as bar:
        for n_passes, ritz in enumerate(ritz_iterates, 1):
            if bar is not None:
                bar.update()
            if n_passes < _MIN_PASSES and not ritz.is_complete:
                continue
            rotated_traits, probes = np.split(ritz.start_coordinates * norms, [n_traits], axis=1)
            weights, n_converged = probes.T**2, len(ritz.values)
            if not ritz.is_complete:
                n_converged = count_converged_eigenpairs(
                    ritz.values, np.linalg.norm(ritz.ritz_residuals, axis=0), weights
                )
            counts = estimate_multiplicities(ritz.values, weights, n_converged, size, trace)
            spectrum = SpectralQuadrature(ritz.values, counts, rotated_traits)
            ratios = np.array(
                [
                    spectrum.estimate_ratio(trait, unit_residual_variance)
                    for trait in range(n_traits)
                ]
            )
            shifts = np.r_[ratios, [ratios.max()] * n_probes].clip(
                _MIN_CONVERGENCE_RATIO * size / trace
            )
            residuals = shifts * (
                ritz.ritz_residuals @ (ritz.start_coordinates / (1 + np.outer(ritz.values, shifts)))
            )
            if dot_columns(residuals, residuals).max() <= _TOLERANCE**2:
                return SpectrumFit(spectrum, ratios, n_converged, ritz, probes)
    raise DaskgenError(
        f"REML did not converge in {MAX_REML_PASSES} passes, which happens when the genotypes "
        "explain nearly all of a trait. Check that the trait is not a polygenic score or a "
        "principal component."
    )
