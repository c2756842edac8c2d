"""Cross-validated scores, from fits that exclude each sample's label."""

import numpy as np
import pandas as pd

from daskgen.popgen.ancestry_components import compute_covariate_basis, residualize_columns
from daskgen.subtypes.bayes_factors import CASE, CONTROL, UNKNOWN
from daskgen.subtypes.decomposition import LbfFit
from daskgen.typing import Array


def draw_folds(labels: Array, n_folds: int, seed: int) -> Array:
    """Return each sample's fold, stratified by status; -1 for unlabeled samples."""
    rng, folds = np.random.default_rng([seed, 0]), np.full(len(labels), -1, np.int32)
    groups = [rng.permutation(np.flatnonzero(labels == group)) for group in (CASE, CONTROL)]
    order = np.concatenate(groups)
    folds[order] = np.arange(len(order)) % n_folds
    return folds


def compute_held_out_scores(
    full_fit: LbfFit, fold_fits: list[LbfFit], labels: Array, folds: Array, covariates: Array
) -> tuple[Array, Array]:
    """Return scores (samples x components, then the predicted marker) and each column's AUC.

    Scores take the signs of `full_fit`, so that folds can be plotted together. That fit used every
    label, so the AUC keeps each fold's own signs and compares only within folds.

    A fit's coefficients on `covariates` absorb the overfit of its factors, which leaves held-out
    scores correlated with them, so they are regressed out of the pooled scores again.
    """
    is_labeled = labels != UNKNOWN
    scores, unaligned_scores = np.zeros((2, len(labels), len(full_fit.values) + 1))
    if full_fit.projected_scores is not None:
        scores[~is_labeled] = np.column_stack(
            [
                full_fit.projected_scores,
                full_fit.projected_scores @ _compute_marker_coefficients(full_fit),
            ]
        )
    for fold, fit in enumerate(fold_fits):
        assert fit.projected_scores is not None
        in_fold = folds == fold
        fold_scores = fit.projected_scores[in_fold[in_fold | ~is_labeled]]
        permutation = _match_components(fit.vectors.T @ full_fit.vectors[~in_fold[is_labeled]])
        predicted_marker = fold_scores @ _compute_marker_coefficients(fit)
        scores[in_fold] = np.column_stack([fold_scores @ permutation, predicted_marker])
        unaligned_scores[in_fold] = np.column_stack(
            [fold_scores @ np.abs(permutation), predicted_marker]
        )
    basis, unlabeled_coordinates = compute_covariate_basis(covariates, is_labeled)
    scores[~is_labeled] -= unlabeled_coordinates @ (basis.T @ scores[is_labeled])
    for values in (scores, unaligned_scores):
        values[is_labeled] = residualize_columns(values[is_labeled], basis)
    aucs = [
        compute_auc(unaligned_scores[folds == fold], labels[folds == fold])
        for fold in range(len(fold_fits))
    ]
    return scores, np.mean(aucs, axis=0)


def _compute_marker_coefficients(fit: LbfFit) -> Array:
    """Return the coefficients of the regression of the marker on the scores."""
    return fit.marker * np.sqrt((len(fit.vectors) - 1) / fit.values.clip(1e-300))


def _match_components(overlap: Array) -> Array:
    """Return the signed permutation that best aligns a fold's components with the full fit's.

    A rotation would align them better, but would leak label information from the full fit.
    """
    permutation, magnitudes = np.zeros(overlap.shape), np.abs(overlap)
    for _ in overlap:
        row, column = np.unravel_index(magnitudes.argmax(), magnitudes.shape)
        permutation[row, column] = np.sign(overlap[row, column])
        magnitudes[row] = magnitudes[:, column] = -1
    return permutation


def compute_auc(scores: Array, labels: Array) -> Array:
    """Return each column's ROC AUC: the probability that a case scores above a control."""
    is_labeled = labels != UNKNOWN
    ranks = (
        pd.DataFrame((scores[is_labeled] / (np.abs(scores).max() or 1)).round(10)).rank().to_numpy()
    )
    is_case = labels[is_labeled] == CASE
    return (ranks[is_case].mean(axis=0) - (is_case.sum() + 1) / 2) / (~is_case).sum()
