"""Assign ancestry labels from labeled samples to all samples, using principal components."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import fdtrc, gammaln, softmax

from daskgen.dataset.labels import load_array, make_provenance_attrs
from daskgen.dataset.pca_scores import FITTED_VARIABLE, build_score_table
from daskgen.dataset.samples import match_rows, take_rows, to_sample_table
from daskgen.errors import DaskgenError, check_range, format_examples
from daskgen.log import logger
from daskgen.popgen.projection import ADDED_VARIANCE_VARIABLE
from daskgen.typing import Array

UNASSIGNED = "unassigned"
_MIN_GROUP_SIZE, _MAX_GROUPS = 5, 200
_OUTLIER_P = 1e-6  # tail probability below which a sample is an outlier


def assign_ancestry(
    components: xr.Dataset | pd.DataFrame,
    labels: pd.Series | pd.DataFrame,
    *,
    reference: xr.Dataset | pd.DataFrame | None = None,
    n_components: int | None = None,
    min_probability: float = 0.9,
) -> pd.DataFrame:
    """Assign each sample to a labeled population, using its principal component scores.

    Each group is modeled as a multivariate t distribution, with equal prior probabilities. Labeled
    samples are classified too, which reveals wrong labels.

    Parameters
    ----------
    components
        A result of `pca` or `project`, or a table of scores.
    labels
        Groups of five or more samples, indexed by sample ID.
    reference
        The result that `components` were projected on, if the labeled samples are there.
    n_components
        The number of leading components to use; by default all.
    min_probability
        A sample whose posterior probability is below this for every group is "unassigned". So is an
        outlier, whose tail probability in its most likely group is below 1e-6.

    Returns
    -------
    A DataFrame indexed by sample ID, of `ancestry`; `nearest`, the most likely group;
    `probability`, the posterior probability of `nearest`; and `is_outlier`.

    Raises
    ------
    DaskgenError
        If `labels` has no group of five samples with scores, or `reference` has a different number
        of components.

    Examples
    --------
    >>> list(dg.assign_ancestry(pcs, pheno["population"]).columns)
    ['ancestry', 'nearest', 'probability', 'is_outlier']
    """
    check_range("min_probability", min_probability, 0, 1)
    table = build_score_table(components, n_components)
    reference_scores = (
        table if reference is None else build_score_table(reference, n_components)
    ).dropna()
    if reference_scores.shape[1] != table.shape[1]:
        raise DaskgenError(
            f"components has {table.shape[1]} components and reference has "
            f"{reference_scores.shape[1]}. Pass the reference that the samples were projected on."
        )
    groups = _group_scores_by_label(reference_scores, labels)
    added_variance, is_projected = np.zeros(table.shape[1]), np.zeros(len(table), bool)
    if isinstance(components, xr.Dataset) and ADDED_VARIANCE_VARIABLE in components:
        added_variance = load_array(components[ADDED_VARIANCE_VARIABLE].data)[: len(added_variance)]
        is_projected = ~load_array(components[FITTED_VARIABLE].data)

    points, group_scores = np.nan_to_num(table.to_numpy()), _remove_outliers(list(groups.values()))
    log_density, tail_probability = np.empty((2, len(points), len(groups)))
    for rows, extra_variance in (
        (is_projected, added_variance),
        (~is_projected, 0 * added_variance),
    ):
        log_density[rows], tail_probability[rows] = _evaluate_t_densities(
            points[rows], group_scores, extra_variance
        )
    best_group, has_scores = log_density.argmax(axis=1), table.notna().all(axis=1).to_numpy()
    probability = np.where(has_scores, softmax(log_density, axis=1).max(axis=1), np.nan)
    is_outlier = has_scores & (
        tail_probability[np.arange(len(best_group)), best_group] < _OUTLIER_P
    )
    nearest = np.where(has_scores, np.array(list(groups), object)[best_group], UNASSIGNED)
    ancestry = np.where((probability >= min_probability) & ~is_outlier, nearest, UNASSIGNED)
    columns = {"ancestry": ancestry, "nearest": nearest, "probability": probability}
    result = pd.DataFrame(columns | {"is_outlier": is_outlier}, table.index)
    result.attrs.update(
        make_provenance_attrs(
            "assign_ancestry", n_components=len(added_variance), min_probability=min_probability
        )
    )
    counts = result["ancestry"].value_counts().items()
    logger.info(f"Ancestry: {', '.join(f'{count:,} {name}' for name, count in counts)}.")
    return result


def align_labels(samples: pd.Index, labels: object) -> pd.Series:
    """Return the single column of `labels`, which may be FID, in the order of `samples`."""
    table = to_sample_table(labels, "labels")
    columns = [column for name, column in table.items() if name != "FID" or table.shape[1] == 1]
    if len(columns) != 1:
        raise DaskgenError(f"labels must be one column; got {len(columns)}.")
    return take_rows(columns[0], match_rows(samples, table, "labels"))


def _group_scores_by_label(
    reference_scores: pd.DataFrame, labels: pd.Series | pd.DataFrame
) -> dict[str, Array]:
    """Return the scores of each group's members."""
    try:
        names = align_labels(reference_scores.index, labels).dropna().astype(str)
    except DaskgenError as error:
        raise DaskgenError(
            f"{error} If a reference's samples are labeled, pass reference=."
        ) from None
    counts = names[names != UNASSIGNED].value_counts().sort_index()
    large_groups = counts.index[counts >= _MIN_GROUP_SIZE]
    if not 1 <= len(large_groups) <= _MAX_GROUPS:
        raise DaskgenError(
            f"labels must have from 1 to {_MAX_GROUPS} groups of {_MIN_GROUP_SIZE} or more "
            f"samples; got {len(large_groups):,} among {format_examples(counts.index)}. Pass a "
            "column of populations."
        )
    if len(small_groups := counts.index.difference(large_groups)):
        logger.warning(
            f"Groups of fewer than {_MIN_GROUP_SIZE} samples are excluded: "
            f"{format_examples(small_groups)}."
        )
    return {name: reference_scores.to_numpy()[names.index[names == name]] for name in large_groups}


def _remove_outliers(group_scores: list[Array]) -> list[Array]:
    """Drop outlying members, since a few wrong labels would inflate a group's covariance."""
    inliers = []
    for group in group_scores:
        distances = np.linalg.norm(group - np.median(group, axis=0), axis=1)
        inliers.append(group[distances <= 5 * np.quantile(distances, 0.75)])
    return inliers


def _evaluate_t_densities(
    points: Array, group_scores: list[Array], added_variance: Array
) -> tuple[Array, Array]:
    """Return the log density and the tail probability, each as points x groups."""
    k = points.shape[1]
    scatters = [(c := group - group.mean(axis=0)).T @ c for group in group_scores]
    # Shrink small groups toward the median variances, which are robust to a broad admixed group.
    median_variances = np.median([group.var(axis=0, ddof=1) for group in group_scores], axis=0)
    median_variances += 1e-9 * (median_variances.max() or 1)
    log_density, tail_probability = np.empty((2, len(points), len(group_scores)))
    for i, (group, scatter) in enumerate(zip(group_scores, scatters, strict=True)):
        df = len(group)
        covariance = (scatter + k * np.diag(median_variances)) / df * (1 + 1 / len(group))
        cholesky_factor = np.linalg.cholesky(covariance + np.diag(added_variance))
        distance = np.square((points - group.mean(axis=0)) @ np.linalg.inv(cholesky_factor).T).sum(
            axis=1
        )
        constant = gammaln((df + k) / 2) - gammaln(df / 2) - k / 2 * np.log(df)
        constant -= np.log(cholesky_factor.diagonal()).sum()
        log_density[:, i] = constant - (df + k) / 2 * np.log1p(distance / df)
        tail_probability[:, i] = fdtrc(k, df, distance / k)
    return log_density, tail_probability
