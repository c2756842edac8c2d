"""Burden, SKAT, SKAT-O, ACAT and exact variance-component tests of a batch of sets."""

from dataclasses import dataclass

import numpy as np

from daskgen.models.glm.score import SADDLEPOINT_MIN_Z
from daskgen.set_tests.columns import SetColumns
from daskgen.set_tests.null_model import (
    ScoreMoments,
    SetNull,
    compute_deviates,
    compute_quadratic_forms,
    get_diagonals,
    normalize_weights,
    scale_covariances,
)
from daskgen.stats.chi2_mixtures import combine_cauchy_log_p
from daskgen.stats.pvalues import LOG_10, compute_normal_neg_log10_p
from daskgen.stats.skat_o import compute_skat_o_log_p
from daskgen.stats.variance_tests import RotatedTrait, run_score_test, run_variance_lrt
from daskgen.typing import Array

EXACT_TESTS = ("score", "lrt", "rlrt")
# The outputs of each test, in addition to its p-value and the burden effect.
TESTS = {
    "skat-o": ("burden_neg_log10_p", "skat_neg_log10_p", "rho"),
    "skat": (),
    "burden": (),
    "acat": (),
    "acat-o": ("burden_neg_log10_p", "skat_neg_log10_p", "acat_neg_log10_p"),
    **dict.fromkeys(EXACT_TESTS, ("statistic",)),
}
_ZERO_TOLERANCE = 1e-10
_MAX_RELATIVE_WEIGHT = 1e30  # of a collinear column, relative to the other columns


def allocate_results(test: str, n_sets: int) -> Array:
    """Return one result record per set, initialized to the values of an untested set."""
    defaults = dict.fromkeys(["neg_log10_p", "beta", "se", *TESTS[test]], np.nan)
    defaults |= {"n_variants": 0, "n_collapsed": 0, "mac": 0.0}
    record = np.array(tuple(defaults.values()), [(n, type(d)) for n, d in defaults.items()])
    return np.full(n_sets, record)


def _decompose_scores(covariance: Array, scores: Array) -> tuple[Array, Array]:
    """Return the nonzero eigenvalues, and the squared standardized score along each eigenvector."""
    values, vectors = np.linalg.eigh(covariance)
    is_nonzero = values > _ZERO_TOLERANCE * max(values[-1], 0)
    return values[is_nonzero], (scores @ vectors[:, is_nonzero]) ** 2 / values[is_nonzero]


def _inflate_covariance(
    covariance: Array, target_variance: Array, variance: Array, mask: Array
) -> None:
    """Inflate `covariance` in place where `mask` is set and `variance` < `target_variance`."""
    factors = np.divide(target_variance, variance, out=np.ones(len(target_variance)), where=mask)
    covariance *= factors.clip(1)[:, None, None]


@dataclass(frozen=True, repr=False)
class SetTester:
    """Returns a result record per set. Sets collinear with the covariates remain untested."""

    null: SetNull
    test: str
    rho: Array
    approximate: bool
    seed: int

    def __call__(self, columns: SetColumns) -> Array:
        out, moments = allocate_results(self.test, len(columns)), self.null.compute_moments(columns)
        for name in ("n_variants", "n_collapsed", "mac"):
            out[name] = getattr(columns, name)
        has_variance = get_diagonals(moments.covariance).sum(axis=1) > 0
        if not has_variance.all():
            columns, moments = columns.take(has_variance), moments.take(has_variance)
        if has_variance.any():
            for name, values in self._compute_results(columns, moments).items():
                if name in (out.dtype.names or ()):
                    out[name][has_variance] = values
        return out

    def _compute_results(self, columns: SetColumns, moments: ScoreMoments) -> dict[str, Array]:
        null, raw_weights, variances = self.null, columns.weights, get_diagonals(moments.covariance)
        weights, scale = (
            normalize_weights(raw_weights * (variances > 0)),
            np.abs(raw_weights * (variances > 0)).max(1),
        )
        scores, covariance = (
            weights * moments.scores,
            scale_covariances(moments.covariance, weights),
        )

        burden, normal_variance = scores.sum(axis=1), covariance.sum(axis=(1, 2))
        normal_variance[
            normal_variance <= _ZERO_TOLERANCE * get_diagonals(covariance).sum(axis=1)
        ] = np.nan
        z = null.compute_sum_deviates(columns, moments, weights * (normal_variance > 0)[:, None])
        variance = np.where(z > 1e-6, (burden / z.clip(1e-6)) ** 2, normal_variance)
        # The effect is that of one allele of the largest weight.
        effect_scale = (
            np.abs(raw_weights).max(axis=1) / scale * null.fit.dispersion / normal_variance
        )
        results = {"beta": burden * effect_scale, "se": np.sqrt(variance) * effect_scale}
        results["burden_neg_log10_p"] = compute_normal_neg_log10_p(z)
        if self.test == "burden":
            return results | {"neg_log10_p": results["burden_neg_log10_p"]}
        if self.test in EXACT_TESTS:
            grams = scale_covariances(
                moments.gram,
                (raw_weights / scale[:, None]).clip(-_MAX_RELATIVE_WEIGHT, _MAX_RELATIVE_WEIGHT),
            )
            statistic, log_p = np.transpose(
                list(map(self._run_exact_test, scores, covariance, grams, strict=True))
            )
            statistic *= scale**2 if self.test == "score" else 1
            return results | {"statistic": statistic, "neg_log10_p": np.abs(log_p) / LOG_10}

        statistics = moments.scores / np.sqrt(np.where(variances > 0, variances, 1))
        column_log_p = -LOG_10 * compute_normal_neg_log10_p(statistics)
        if null.tails is not None:
            # Rescale the variances to match the saddlepoint p-values (Zhao et al., 2020).
            if (tail_mask := np.abs(statistics) > SADDLEPOINT_MIN_Z).any():
                column_log_p[tail_mask] = null.compute_column_log_p(
                    columns, moments, tail_mask, statistics
                )
                sd_ratios = np.ones(statistics.shape)
                sd_ratios[tail_mask] = np.abs(statistics[tail_mask]) / compute_deviates(
                    column_log_p[tail_mask]
                )
                covariance = scale_covariances(covariance, sd_ratios)
            _inflate_covariance(covariance, variance, covariance.sum(axis=(1, 2)), z > 0)
            if null.is_empirical:  # one outlier may carry several variants
                sum_z = null.compute_sum_deviates(columns, moments, weights * scores)
                target_variance = (np.vecdot(scores, scores) / sum_z.clip(1e-300)) ** 2
                _inflate_covariance(
                    covariance,
                    target_variance,
                    compute_quadratic_forms(covariance, scores),
                    sum_z > 0,
                )

        if self.test in ("acat", "acat-o"):
            acat_weights = weights**2 * columns.allele_variances
            results["acat_neg_log10_p"] = -combine_cauchy_log_p(column_log_p, acat_weights) / LOG_10
            if self.test == "acat":
                return results | {"neg_log10_p": results["acat_neg_log10_p"]}
        log_p, statistics = compute_skat_o_log_p(scores, covariance, self.rho, self.approximate)
        skat = (
            compute_skat_o_log_p(scores, covariance, np.zeros(1))[0]
            if self.rho[0]
            else statistics[:, 0]
        )
        # one column: all rho tie
        is_best = statistics <= statistics.min(axis=1, keepdims=True) + 1e-9
        results |= {"skat_neg_log10_p": -skat / LOG_10, "rho": self.rho[is_best.argmax(axis=1)]}
        if self.test == "acat-o":
            component_results = np.column_stack([results[name] for name in TESTS["acat-o"]])
            log_p = combine_cauchy_log_p(
                -LOG_10 * component_results, np.ones(component_results.shape)
            )
        return results | {"neg_log10_p": np.abs(log_p) / LOG_10}

    def _run_exact_test(self, scores: Array, covariance: Array, gram: Array) -> tuple[float, float]:
        """Return one set's statistic and log p."""
        null = self.null
        n_columns, n_samples = null.fit.columns.shape
        values, squares = _decompose_scores(covariance / null.fit.dispersion, scores)
        df = n_samples - n_columns - len(values)
        residual_squares = max(null.sum_of_squares - squares.sum(), 1e-15 * null.sum_of_squares) * (
            df > 0
        )
        trait = RotatedTrait(values, squares, residual_squares, df)
        if self.test == "score":
            return run_score_test(trait)
        unrestricted = (
            (n_samples, _decompose_scores(gram, scores)[0]) if self.test == "lrt" else None
        )
        return run_variance_lrt(trait, self.seed, unrestricted)
