"""The implicit LOCO equations, against dense linear algebra on the same genotypes."""

from unittest.mock import Mock

import numpy as np
import pytest
from scipy.sparse.linalg import cg

from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.kinship.grm_operator import ImplicitGrm
from daskgen.models.lmm.implicit_loco import VECTORS_PER_PASS, LocoSystem
from daskgen.models.lmm.lanczos_reml import ProjectedGrm
from daskgen.models.lmm.loco import GRM_CODING, NO_LOCO_GROUP, LocoGenotypes
from reference import encode_calls, make_dataset

N_SAMPLES, N_EIGENVECTORS, TAU, TOLERANCE = 300, 15, 5.0, 0.01
BLOCK_SIZES = np.geomspace(1, 60, 30).astype(int)  # of identical variants, on each contig
CONTIG_INDICES = np.arange(3).repeat(BLOCK_SIZES.sum())
LOCO_GROUPS = np.array([0, 1, 2, NO_LOCO_GROUP])


@pytest.fixture(scope="module", params=["linear", "weighted"])
def equations(request):
    """The system, its operator, and the dense I + tau A of each of `LOCO_GROUPS`.

    Blocks of variants in strong LD give leading eigenvectors that are specific to one contig.
    """
    rng = np.random.default_rng(0)
    calls = (rng.random((len(BLOCK_SIZES), N_SAMPLES, 2)) < 0.4).astype(np.int8)
    calls = np.concatenate([rng.permuted(calls, axis=1).repeat(BLOCK_SIZES, 0) for _ in range(3)])
    weights = rng.uniform(0.05, 0.25, N_SAMPLES) if request.param == "weighted" else None
    covariates = np.c_[np.ones(N_SAMPLES), rng.normal(size=N_SAMPLES)]

    roots = np.ones((N_SAMPLES, 1)) if weights is None else np.sqrt(weights)[:, None]
    x = roots * encode_calls(calls, scale=True)
    x -= roots * covariates @ np.linalg.lstsq(roots * covariates, x)[0]
    masks = [group != CONTIG_INDICES for group in LOCO_GROUPS]
    grms = np.array([x[:, mask] @ x[:, mask].T / mask.sum() for mask in masks])
    values, vectors = (part[..., ::-1] for part in np.linalg.eigh(grms[-1]))

    genome = LocoGenotypes.from_dataset(make_dataset(calls, ("1", "2", "3")), "auto")
    matrix = EncodedMatrix(genome.build_source(), GRM_CODING, get_current_workers())
    grm = ImplicitGrm(matrix, genome.loco_groups, VECTORS_PER_PASS)
    system = LocoSystem(
        TAU,
        weights,
        retained_fractions=np.mean(masks, axis=1),
        bulk_mean=values[N_EIGENVECTORS:].mean(),
        values=values[:N_EIGENVECTORS],
        vectors=vectors[:, :N_EIGENVECTORS].copy(),
        bulk_edge=values[N_EIGENVECTORS],
    )
    return system, ProjectedGrm(grm, covariates, weights), np.eye(N_SAMPLES) + TAU * grms


@pytest.fixture
def targets(equations):
    return equations[1].project(np.random.default_rng(1).normal(size=(N_SAMPLES, 4)))


def test_loco_solve_matches_dense_solution(equations, targets):
    system, operator, covariances = equations
    actual = system.solve(operator, LOCO_GROUPS, targets, np.full(4, TOLERANCE))
    residuals = np.matvec(covariances, actual.T) - targets.T
    assert np.linalg.norm(residuals, axis=1).max() <= TOLERANCE


def test_loco_solve_needs_fewer_passes_than_textbook_deflation(equations, targets, monkeypatch):
    """Deflating the excluded contig's eigenvectors to the bulk mean creates tiny eigenvalues."""
    system, operator, covariances = equations
    monkeypatch.setattr(operator, "matmul", matmul := Mock(wraps=operator.matmul))
    system.solve(operator, LOCO_GROUPS[:1], targets[:, :1], np.array([TOLERANCE]))
    factors = (1 + TAU * system.bulk_mean) / (1 + TAU * system.values) - 1
    preconditioner, iterate = (
        np.eye(N_SAMPLES) + system.vectors * factors @ system.vectors.T,
        Mock(),
    )
    cg(covariances[0], targets[:, 0], rtol=0, atol=TOLERANCE, M=preconditioner, callback=iterate)
    assert matmul.call_count < 0.75 * iterate.call_count


def test_loco_variance_ratios_match_dense_quadratic_forms(equations, targets):
    system, operator, covariances = equations
    actual = system.compute_variance_ratios(operator, LOCO_GROUPS, targets)
    forms = np.vecdot(targets.T, np.matvec(np.linalg.inv(covariances), targets.T))
    np.testing.assert_allclose(actual, forms / np.vecdot(targets.T, targets.T), rtol=2e-3)
