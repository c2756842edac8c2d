"""Exact REML of traits and trait groups, with as few eigendecompositions as missingness allows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import linalg

from daskgen.batching import iter_slices
from daskgen.engine.blas import limit_blas_threads, use_all_blas_threads
from daskgen.engine.resources import get_current_workers, get_local_workers
from daskgen.engine.tasks import broadcast_value, compute_tasks, create_task, show_progress
from daskgen.errors import DaskgenError, format_examples
from daskgen.kinship.eigendecomposition import (
    MAX_ROTATED_COLUMNS,
    RelationshipMatrix,
)
from daskgen.log import logger
from daskgen.models.design import Design
from daskgen.stats.pcgc import LiabilityComponent
from daskgen.stats.reml.fit import (
    VarianceComponentFit,
    estimate_dense_bytes,
    fit_dense,
    fit_spectral,
)
from daskgen.stats.reml.intervals import compute_mixture_weights
from daskgen.typing import Array

_MIN_TRAIT_EIGENVALUE = 1e-5
_MAX_MISSING_FOR_REUSE = 500  # samples without the trait, for a fit to reuse an eigendecomposition
_BATCH_ELEMENTS = 1 << 22  # in arrays that hold a covariates x covariates matrix per fit
_MAX_BATCH = 512


@dataclass(frozen=True)
class RemlJob:
    """The fits that share one sample set."""

    design: Design
    traits: Array  # the index among all traits of each response column
    groups: list[Array]  # one array per group size: fits x response columns


def plan_jobs(
    designs: Sequence[Design], names: list[str], trait_groups: Sequence[Sequence[int]]
) -> list[RemlJob]:
    """Group `trait_groups` into jobs by their complete samples, omitting those with too few."""
    design_index = {name: i for i, design in enumerate(designs) for name in design.traits}
    by_designs: dict[frozenset[int], list[Sequence[int]]] = {}
    for group in trait_groups:
        by_designs.setdefault(frozenset(design_index[names[t]] for t in group), []).append(group)
    by_samples: dict[bytes, list[Sequence[int]]] = {}
    for design_indices, groups in by_designs.items():
        mask = np.all([designs[i].samples for i in design_indices], axis=0)
        by_samples.setdefault(mask.tobytes(), []).extend(groups)
    jobs = []
    for key, groups in by_samples.items():
        traits = np.unique([t for group in groups for t in group])
        designs_by_trait = {names[t]: designs[design_index[names[t]]] for t in traits}
        if design := _build_shared_design(
            designs_by_trait, np.frombuffer(key, bool), max(map(len, groups))
        ):
            sizes = sorted(set(map(len, groups)))
            by_size = [[group for group in groups if len(group) == size] for size in sizes]
            jobs.append(
                RemlJob(
                    design, traits, [traits.searchsorted(size_groups) for size_groups in by_size]
                )
            )
    return jobs


def _build_shared_design(
    designs_by_trait: dict[str, Design], mask: Array, size: int
) -> Design | None:
    smallest_design = min(designs_by_trait.values(), key=lambda design: len(design.response))
    columns = [
        d.response[mask[d.samples], d.traits.index(name)] for name, d in designs_by_trait.items()
    ]
    response, covariates = (
        np.column_stack(columns),
        smallest_design.covariates[mask[smallest_design.samples]],
    )
    names = smallest_design.columns
    if len(response) < covariates.shape[1] + size + 1 or not np.ptp(response, axis=0).all():
        return None
    if len(response) < len(smallest_design.response):  # a category may now be empty
        centered = covariates[:, 1:] - covariates[:, 1:].mean(axis=0)
        norms = np.linalg.norm(covariates[:, 1:], axis=0) + 1e-300
        column_indices = np.zeros(1, int)
        if centered.size:
            triangle, order = linalg.qr(centered / norms, mode="r", pivoting=True)
            column_indices = np.r_[0, 1 + np.sort(order[np.abs(triangle.diagonal()) > 1e-9])]
        covariates, names = covariates[:, column_indices], tuple(names[i] for i in column_indices)
    return Design(tuple(designs_by_trait), mask, response, covariates, names)


def check_independent(design: Design, groups: Array) -> None:
    """Raise if the traits of any group in `groups` are collinear given the covariates."""
    if groups.shape[1] == 1:
        return
    y, x = (values - values.mean(axis=0) for values in (design.response, design.covariates[:, 1:]))
    cross = x.T @ y
    covariance = y.T @ y - cross.T @ np.linalg.solve(x.T @ x, cross)
    correlation = covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    min_eigenvalues = np.linalg.eigvalsh(correlation[groups[:, :, None], groups[:, None]])[:, 0]
    if min_eigenvalues.min() < _MIN_TRAIT_EIGENVALUE:
        names = format_examples((design.traits[t] for t in groups[min_eigenvalues.argmin()]), 20)
        raise DaskgenError(
            f"Among {names}, one trait is a copy or a linear combination of the others, given the "
            "covariates. Remove it."
        )


class ExactRemlFitter:
    """Fits jobs under explicit GRMs of the samples in `sample_mask`; each job uses a subset."""

    def __init__(
        self, matrices: list[RelationshipMatrix], sample_mask: Array, reml: bool, algorithm: str
    ) -> None:
        self._matrices, self._sample_mask, self._reml = matrices, sample_mask, reml
        default = "fisher" if len(matrices) == 1 else "average"
        self.algorithm = default if algorithm == "auto" else algorithm
        self._options: dict[str, Any] = {"reml": reml, "algorithm": self.algorithm}

    def _get_design_mask(self, design: Design) -> Array:
        return design.samples[self._sample_mask]

    def compute_scales(self, design: Design) -> Array:
        """Return the variance in the design's samples per unit of each component."""
        scales = [matrix.compute_scale(self._get_design_mask(design)) for matrix in self._matrices]
        for matrix, scale in zip(self._matrices, scales, strict=True):
            if abs(scale) < 1e-6 * matrix.values.diagonal().max():
                raise DaskgenError(
                    f"The {matrix.name} is constant among the samples of {design.traits[0]!r}, so "
                    "its variance is not identifiable. Remove it from grm."
                )
        return np.array([*scales, 1])

    def build_liability_components(self, design: Design) -> list[LiabilityComponent]:
        """Return the matrices of the design's samples, for PCGC regression."""
        mask = self._get_design_mask(design)
        return [make_liability_component(m.select_samples(mask)) for m in self._matrices]

    def fit_jobs(
        self, jobs: Sequence[RemlJob]
    ) -> Iterator[tuple[RemlJob, Array, list[VarianceComponentFit]]]:
        """Yield each job, its scales and one fit per array in `job.groups`, in any order.

        Batched fits omit `coefficient_covariance`.
        """
        scales = {id(job): self.compute_scales(job.design) for job in jobs}
        for job in jobs:
            for columns in job.groups:
                check_independent(job.design, columns)
        job_fits = (
            self._fit_multiple_grms(jobs) if len(self._matrices) > 1 else self._fit_single_grm(jobs)
        )
        return ((job, scales[id(job)], fits) for job, fits in job_fits)

    def _fit_single_grm(
        self, jobs: Sequence[RemlJob]
    ) -> Iterator[tuple[RemlJob, list[VarianceComponentFit]]]:
        matrix, shared_jobs, separate_jobs = self._matrices[0], list[RemlJob](), list[RemlJob]()
        for job in jobs:
            (shared_jobs if self._can_reuse_decomposition(job) else separate_jobs).append(job)
        if not matrix.is_sparse:
            n_decompositions = len(separate_jobs) + bool(shared_jobs)
            repeat_note = f" {n_decompositions:,} times, as the traits have different samples" * (
                n_decompositions > 1
            )
            logger.info(
                f"Decomposing the {matrix.name} of {len(matrix.values):,} samples{repeat_note}."
            )
        rotations = self._iter_rotated_designs([job.design for job in shared_jobs])
        for job, (values, columns) in zip(shared_jobs, rotations, strict=True):
            rotated = values, *np.hsplit(columns, [len(job.design.traits)])
            yield job, [self._fit_batches(rotated, groups) for groups in job.groups]
        calls = [
            {"job": job, "mask": self._get_design_mask(job.design), **self._options}
            for job in separate_jobs
        ]
        n_bytes = 0 if matrix.is_sparse else 5 * matrix.values.nbytes
        yield from zip(
            separate_jobs,
            _run_factorizations(_fit_separate_job, matrix, calls, n_bytes),
            strict=True,
        )

    def _can_reuse_decomposition(self, job: RemlJob) -> bool:
        """Return whether `job` can reuse the shared eigendecomposition.

        Under REML, giving a sample its own indicator covariate is equivalent to dropping it.
        """
        mask = self._get_design_mask(job.design)
        n_missing = int((~mask).sum())
        n_columns = job.design.covariates.shape[1] + n_missing
        n_batches = sum(len(_split_batches(columns, n_columns)) for columns in job.groups)
        # A batch costs about 30 n n_columns^2 operations, and an eigendecomposition about 10 n^3.
        is_cheaper = (
            n_missing <= _MAX_MISSING_FOR_REUSE and 3 * n_batches * n_columns**2 < len(mask) ** 2
        )
        return not n_missing or (self._reml and is_cheaper and not self._matrices[0].is_sparse)

    def _iter_rotated_designs(self, designs: Sequence[Design]) -> Iterator[tuple[Array, Array]]:
        """Yield the eigenvalues, and each design's rotated traits, covariates and indicators."""
        matrix, n_samples = self._matrices[0], int(self._sample_mask.sum())
        column_counts = [len(d.traits + d.columns) + n_samples - len(d.response) for d in designs]
        filled_designs = (
            _fill_missing_rows(design, self._get_design_mask(design)) for design in designs
        )
        if sum(column_counts) > MAX_ROTATED_COLUMNS:
            spectrum = matrix.decompose()
            for filled_columns, missing_indices in filled_designs:
                with use_all_blas_threads(n_samples):
                    indicators = (
                        [spectrum.vectors[missing_indices].T] if len(missing_indices) else []
                    )
                    rotated = np.hstack([spectrum.rotate(filled_columns), *indicators])
                yield spectrum.eigenvalues, rotated
        elif designs:
            indices = np.arange(n_samples)[:, None]
            blocks = [
                block
                for filled_columns, missing_indices in filled_designs
                for block in (filled_columns, indices == missing_indices)
            ]
            values, rotated = matrix.rotate_columns(np.hstack(blocks))
            yield from (
                (values, rotated_design)
                for rotated_design in np.hsplit(rotated, np.cumsum(column_counts)[:-1])
            )

    def _fit_batches(self, rotated: tuple[Array, ...], groups: Array) -> VarianceComponentFit:
        if len(batches := _split_batches(groups, rotated[2].shape[1])) == 1:
            with limit_blas_threads():
                return fit_spectral(*rotated, groups=groups, interval=True, **self._options)
        inputs = broadcast_value(rotated)
        tasks = [
            create_task(_fit_batch, inputs, groups=batch, **self._options) for batch in batches
        ]
        return VarianceComponentFit.concatenate(compute_tasks(tasks, "Heritability"))

    def _fit_multiple_grms(
        self, jobs: Sequence[RemlJob]
    ) -> Iterator[tuple[RemlJob, list[VarianceComponentFit]]]:
        n, m = int(self._sample_mask.sum()), len(self._matrices)
        d = max(groups.shape[1] for job in jobs for groups in job.groups)
        n_bytes = estimate_dense_bytes(n, d, m) + 16 * m * n**2
        get_local_workers().reserve_client_memory(
            n_bytes,
            f"Fitting {m} GRMs to {n:,} samples{f' and {d} traits at once' * (d > 1)}",
            "use fewer samples, or one GRM",
        )
        matrices = [RelationshipMatrix(matrix.to_dense(), matrix.name) for matrix in self._matrices]
        calls = [
            {
                "design": job.design,
                "mask": self._get_design_mask(job.design),
                "group": group,
                **self._options,
            }
            for job in jobs
            for groups in job.groups
            for group in groups
        ]
        fits = iter(_run_factorizations(_fit_dense, matrices, calls, n_bytes))
        for job in jobs:
            yield (
                job,
                [
                    VarianceComponentFit.concatenate([next(fits) for _ in groups])
                    for groups in job.groups
                ],
            )


def make_liability_component(matrix: RelationshipMatrix) -> LiabilityComponent:
    values = matrix.values
    return LiabilityComponent(
        lambda vectors: values @ vectors.astype(values.dtype),
        values.diagonal().astype(np.float64),
        matrix.scale,
        values,
    )


def _run_factorizations(
    function: Callable[..., Any], matrices: Any, calls: list[dict[str, Any]], n_bytes: int
) -> list[Any]:
    """Run `calls` that each factorize a matrix, as tasks if a cluster has the memory.

    Otherwise run them serially with multithreaded BLAS: SciPy's LAPACK holds the GIL, and each
    thread would need memory for its own matrix.
    """
    if (
        len(calls) > 1
        and (workers := get_current_workers()).client
        and n_bytes <= workers.task_memory
    ):
        inputs = broadcast_value(matrices)
        return compute_tasks(
            [create_task(function, inputs, **call) for call in calls], "Heritability", workers
        )
    results = []
    with show_progress("Heritability" if len(calls) > 1 else None, len(calls), "fit") as bar:
        for call in calls:
            results.append(function(matrices, **call))
            if bar is not None:
                bar.update()
    return results


def _fill_missing_rows(design: Design, mask: Array) -> tuple[Array, Array]:
    """Return traits and covariates for all samples, and the indices of mean-imputed rows."""
    stacked, missing_indices = (
        np.hstack([design.response, design.covariates]),
        np.flatnonzero(~mask),
    )
    if not len(missing_indices):
        return stacked, missing_indices
    filled_columns = np.tile(stacked.mean(axis=0), (len(mask), 1))
    filled_columns[mask] = stacked
    return filled_columns, missing_indices


def _rotate_design(
    matrix: RelationshipMatrix, response: Array, covariates: Array
) -> tuple[Array, ...]:
    values, rotated = matrix.rotate_columns(np.hstack([response, covariates]))
    return values, *np.hsplit(rotated, [response.shape[1]])


def _fit_separate_job(
    matrix: RelationshipMatrix, job: RemlJob, mask: Array, **options: Any
) -> list[VarianceComponentFit]:
    rotated = _rotate_design(
        matrix.select_samples(mask), job.design.response, job.design.covariates
    )
    batches = (_split_batches(groups, job.design.covariates.shape[1]) for groups in job.groups)
    return [
        VarianceComponentFit.concatenate([_fit_batch(rotated, b, **options) for b in group_batches])
        for group_batches in batches
    ]


def _fit_dense(
    matrices: list[RelationshipMatrix], design: Design, mask: Array, group: Array, **options: Any
) -> VarianceComponentFit:
    components = [matrix.select_samples(mask).values for matrix in matrices]
    arrays = design.response[:, group], design.covariates
    with use_all_blas_threads(arrays[0].size):
        fit = fit_dense(components, *arrays, groups=np.arange(len(group))[None], **options)
    if len(group) > 1 or not fit.converged[0]:
        return fit
    weights = compute_mixture_weights(fit.sigma[:, :-1, 0, 0])[0].tolist()
    mixture = RelationshipMatrix(
        sum(w * values for w, values in zip(weights, components, strict=True))
    )
    profile_fit = fit_spectral(
        *_rotate_design(mixture, *arrays), reml=options["reml"], interval=True
    )
    return replace(fit, ratio_interval=profile_fit.ratio_interval)


def _split_batches(groups: Array, n_covariates: int) -> list[Array]:
    size = np.clip(_BATCH_ELEMENTS // (n_covariates * groups.shape[1]) ** 2, 1, _MAX_BATCH)
    return [groups[rows] for rows in iter_slices(len(groups), size)]


def _fit_batch(rotated: tuple[Array, ...], groups: Array, **options: Any) -> VarianceComponentFit:
    values, response, covariates = rotated
    columns = np.unique(groups)
    options |= {"groups": columns.searchsorted(groups), "interval": True}
    fit = fit_spectral(values, response[:, columns], covariates, **options)
    return replace(fit, coefficient_covariance=np.empty(0))  # the largest array
