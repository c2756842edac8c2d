"""The tail of a linear score whose residuals are not normal."""

from collections.abc import Iterator, Mapping

import numpy as np

from daskgen.batching import iter_slices
from daskgen.models.glm.base import VariantBatch
from daskgen.models.glm.score import SADDLEPOINT_MIN_Z
from daskgen.stats.pvalues import LOG_10, compute_normal_quantile
from daskgen.stats.saddlepoint import EmpiricalScoreDistribution, find_lattice_step
from daskgen.typing import Array

_BLOCK_ELEMENTS = 1 << 17
_JARQUE_BERA_THRESHOLD = 25.0
_MAX_LOG_P_ERROR = 0.1  # of the t tail, as estimated from the Edgeworth series


def compute_shape(residuals: Array) -> tuple[Array, Array]:
    """Return the skewness and excess kurtosis of each column of centered `residuals`."""
    squares = np.square(residuals)
    variance = squares.mean(axis=0)
    third, fourth = (np.vecdot(squares.T, x.T) / len(x) for x in (residuals, squares))
    return third / variance**1.5, fourth / variance**2 - 3


def is_non_normal(skewness: Array, kurtosis: Array, n_samples: int) -> Array:
    """Return whether the Jarque-Bera test clearly rejects normality."""
    return n_samples * (skewness**2 / 6 + kurtosis**2 / 24) >= _JARQUE_BERA_THRESHOLD


def find_non_normal_columns(residuals: Array) -> list[int]:
    """Return the indices of the columns of centered `residuals` that are clearly not normal."""
    return np.flatnonzero(is_non_normal(*compute_shape(residuals), len(residuals))).tolist()


def _is_t_tail_inaccurate(
    z: Array, carrier_counts: Array, skewness: Array, kurtosis: Array
) -> Array:
    """Return whether the leading Edgeworth terms change the two-sided log p of `z` noticeably.

    A score is about a sum of `carrier_counts` residuals, so its squared skewness and its excess
    kurtosis are at most about the residuals' divided by that count.
    """
    squares = z * z
    third_hermite, fifth_hermite = z * (squares - 3), z * (squares * (squares - 10) + 15)
    error = np.abs(z * kurtosis * third_hermite) / 24 + np.abs(z * fifth_hermite) * skewness**2 / 72
    return error > _MAX_LOG_P_ERROR * carrier_counts


def build_residual_distribution(
    residuals: Array, y: Array, predictor: Array
) -> EmpiricalScoreDistribution:
    """Return the score distribution of trait `y` from `residuals`, in strata of `predictor`."""
    return EmpiricalScoreDistribution(residuals, predictor, step=find_lattice_step(y, 0.5))


class ResidualTails:
    """Saddlepoint p-values for the traits whose whitened `residuals` are not normal.

    `responses` maps the column of each such trait to its values. `df` is that of the t test.
    """

    def __init__(
        self, residuals: Array, responses: Mapping[int, Array], weights: Array | None, df: int
    ) -> None:
        self._df, self._weights, self._n_samples = df, weights, len(residuals)
        self._max_weight = 1.0 if weights is None else weights.max()
        self._shapes = {i: compute_shape(residuals[:, i]) for i in responses}
        self._variances = {i: residuals[:, i] @ residuals[:, i] / (df + 1) for i in responses}
        predictor = np.ones(len(residuals)) if weights is None else weights
        self.distributions = {
            i: build_residual_distribution(residuals[:, i], y, predictor)
            for i, y in responses.items()
        }

    def correct_results(
        self,
        results: dict[str, Array],
        variants: VariantBatch,
        information: Array,
        explained: Array,
        projection: Array,
    ) -> None:
        """Replace the inaccurate p-values of a t test in place, and match the standard errors.

        `explained` is `g @ projection`, for the covariates' orthonormal basis times the weights,
        and `information` is the weighted sum of squares of g that they leave.
        """
        for i, distribution in self.distributions.items():
            beta, se = results["beta"][:, i], results["se"][:, i]
            t = beta / se
            rows = np.flatnonzero(np.abs(t) > SADDLEPOINT_MIN_Z)
            z = t[rows] * np.sqrt((self._df + 1) / (self._df + t[rows] ** 2))  # of the score
            is_inaccurate = _is_t_tail_inaccurate(
                z, information[rows] / self._max_weight, *self._shapes[i]
            )
            if not is_inaccurate.any():
                continue
            rows, z = rows[is_inaccurate], z[is_inaccurate]
            blocks = self._iter_adjusted_genotypes(variants, rows, explained, projection)
            variances = information[rows] * self._variances[i]
            log_p = distribution.compute_log_p(blocks, z * np.sqrt(variances), variances)
            results["neg_log10_p"][rows, i] = neg_log10_p = -log_p / LOG_10
            se[rows] = np.abs(beta[rows]) / np.maximum(compute_normal_quantile(neg_log10_p), 0.01)

    def _iter_adjusted_genotypes(
        self, variants: VariantBatch, rows: Array, explained: Array, projection: Array
    ) -> Iterator[Array]:
        """Yield blocks of the whitened genotypes of `rows`, residualized on the covariates."""
        for batch in iter_slices(len(rows), max(_BLOCK_ELEMENTS // self._n_samples, 1)):
            g, fitted = variants.unpack(rows[batch]), explained[rows[batch]] @ projection.T
            if self._weights is None:
                yield np.subtract(g, fitted, out=fitted)
            else:
                yield (g * self._weights - fitted) / np.sqrt(self._weights)
