"""Select the number of variants by cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskgen.log import logger
from daskgen.prediction.working_set import IhtFold, WorkingSetSearch
from daskgen.typing import Array

DEFAULT_KS = range(21)
_MAX_DEFAULT_K = 160  # the default range doubles up to this, for as long as the loss falls


@dataclass(frozen=True)
class LossCurve:
    """The mean held-out loss at each k, and the standard error of its excess over the minimum."""

    ks: list[int]
    loss: Array
    standard_error: Array
    converged: Array

    @classmethod
    def from_losses(cls, ks: list[int], losses: Array, folds: Sequence[IhtFold]) -> LossCurve:
        loss = losses.mean(axis=1)
        standard_error = (losses - losses[loss.argmin()]).std(axis=1, ddof=1) / np.sqrt(
            losses.shape[1]
        )
        converged = [all(fold.fits[k].converged for fold in folds) for k in ks]
        return cls(ks, loss, standard_error, np.array(converged))

    @property
    def best_k(self) -> int:
        """The smallest k within one standard error of the minimum loss."""
        tolerance = 1e-10 * np.abs(self.loss).max()
        return self.ks[
            int(np.argmax(self.loss <= self.loss.min() + self.standard_error + tolerance))
        ]


def draw_folds(strata: Array, n_folds: int, seed: int) -> list[IhtFold]:
    """Return `n_folds` random folds of equal size, stratified by `strata`."""
    permutation = np.random.default_rng(seed).permutation(len(strata))
    fold_indices = np.empty(len(strata), int)
    fold_indices[np.lexsort((permutation, strata))] = np.arange(len(strata)) % n_folds
    return [IhtFold(fold_indices != fold) for fold in range(n_folds)]


def cross_validate(
    search: WorkingSetSearch, folds: list[IhtFold], ks: list[int], max_k: int
) -> LossCurve:
    """Compute the loss at `ks`, extending up to `max_k` while the best k is near the largest."""
    losses, next_ks, ks = [], ks, []
    while next_ks:
        search.fit(folds, next_ks)
        losses.append(search.compute_held_out_losses(folds, next_ks))
        ks = ks + next_ks
        curve = LossCurve.from_losses(ks, np.concatenate(losses), folds)
        step, last_k = max(ks[-1] // 10, 1), min(2 * ks[-1], max_k, _MAX_DEFAULT_K)
        next_ks = (
            list(range(ks[-1] + step, last_k + 1, step)) if curve.best_k >= 0.9 * ks[-1] else []
        )
    if curve.best_k == ks[-1]:
        logger.warning(
            f"The cross-validation loss is still decreasing at k = {ks[-1]}, the largest value "
            "tried. Try larger values of k."
        )
    return curve
