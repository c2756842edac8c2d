"""Collect variance-component fits into the variables of a heritability result."""

from collections.abc import Callable
from enum import IntEnum
from itertools import combinations
from typing import Any

import numpy as np
import xarray as xr

from daskgen.errors import DaskgenError, format_examples
from daskgen.log import logger
from daskgen.stats.pvalues import compute_chi2_neg_log10_p
from daskgen.stats.reml.fit import VarianceComponentFit
from daskgen.stats.reml.intervals import compute_heritability_interval
from daskgen.typing import Array

_PAIR_DIMS = ("traits_0", "traits_1")
_MAX_FRACTION_SE = 100  # a variance fraction with a larger standard error is unidentified
_MIN_VARIANCE_FRACTION = 1e-8


class FitStatus(IntEnum):
    CONVERGED = 0
    BOUNDARY = 1
    NOT_CONVERGED = 2
    TOO_FEW_SAMPLES = 3


class HeritabilityEstimates:
    """Result arrays over all traits, and optionally trait pairs, filled in from the fits."""

    def __init__(self, traits: list[str], components: list[str], with_pairs: bool) -> None:
        self._traits, self._components = np.array(traits, object), np.array(components, object)
        shapes: dict[tuple[str, ...], list[str]] = {
            ("traits",): [
                *_add_se_names("heritability"),
                "heritability_lower",
                "heritability_upper",
                "heritability_monte_carlo_se",
                "heritability_neg_log10_p",
                "log_likelihood",
                "n_samples",
                "status",
            ],
            ("traits", "components"): _add_se_names("variance", "variance_share"),
        }
        if with_pairs:
            shapes[_PAIR_DIMS] = [
                *_add_se_names("genetic_correlation", "residual_correlation"),
                "genetic_correlation_monte_carlo_se",
                "pair_n_samples",
                "pair_status",
            ]
            shapes[*_PAIR_DIMS, "components"] = _add_se_names("covariance")
        self._dims = {name: dims for dims, names in shapes.items() for name in names}
        self._values: dict[str, Array] = {}
        self._univariate_heritability = np.full(len(traits), np.nan)
        for name, dims in self._dims.items():
            shape = [len(components if dim == "components" else traits) for dim in dims]
            fill_values = {"status": np.int8(FitStatus.TOO_FEW_SAMPLES), "n_samples": 0}
            self._values[name] = np.full(shape, fill_values.get(name.removeprefix("pair_"), np.nan))

    def _set_values(self, indices: Any, **values: Any) -> None:
        for name, value in values.items():
            self._values[name][indices] = value

    def add_traits(
        self, fit: VarianceComponentFit, traits: Array, scales: Array, n_samples: int
    ) -> None:
        """Record each trait's variances from `fit`, whose trait indices are `traits` (fits x d).

        A joint fit keeps the confidence interval and p-value of each trait's univariate fit.
        """
        m, d = fit.sigma.shape[1:3]
        sigma, sigma_se = _mask_unconverged(fit, fit.sigma), _mask_unconverged(fit, fit.sigma_se)
        for a in range(d):
            component_variances = sigma[:, :, a, a] * scales
            total = component_variances.sum(axis=1, keepdims=True)
            fractions, gradient = (
                component_variances / total,
                np.zeros((len(component_variances), m, m, d, d)),
            )
            gradient[..., a, a] = (np.eye(m) - fractions[:, :, None]) * scales / total[:, :, None]
            standard_errors = fit.compute_standard_error(gradient)
            self._check_identified(standard_errors, n_samples)
            h2 = fractions[:, :-1].sum(axis=1)
            lower, upper = (
                compute_heritability_interval(fit, scales, -gradient[:, -1, :, 0, 0])
                if d == 1
                else (self._values[f"heritability_{e}"][traits[:, a]] for e in ("lower", "upper"))
            )
            self._set_values(
                traits[:, a],
                heritability=h2,
                heritability_lower=np.minimum(lower, h2),
                heritability_upper=np.maximum(upper, h2),
                heritability_se=standard_errors[:, -1],
                heritability_monte_carlo_se=fit.compute_monte_carlo_error(gradient)[:, -1],
                variance=sigma[:, :, a, a],
                variance_se=sigma_se[:, :, a, a],
                variance_share=fractions,
                variance_share_se=standard_errors,
                log_likelihood=_mask_unconverged(fit, fit.log_likelihood),
                n_samples=n_samples,
                status=_compute_status(fit),
            )
        if d == 1:
            self._univariate_heritability[traits[:, 0]] = h2
            lrt_statistic = _mask_unconverged(
                fit, 2 * (fit.log_likelihood - fit.null_log_likelihood)
            )
            self._set_values(
                traits[:, 0], heritability_neg_log10_p=_compute_boundary_p(lrt_statistic, m - 1)
            )

    def _check_identified(self, standard_errors: Array, n_samples: int) -> None:
        if (is_unidentified := (standard_errors > _MAX_FRACTION_SE).any(axis=0)).any():
            raise DaskgenError(
                f"The components {format_examples(self._components[is_unidentified])} are not "
                f"identifiable in these {n_samples:,} samples. A sparse GRM or a pedigree needs "
                "phenotyped relatives, and no GRM may be a multiple of another or collinear with "
                "a covariate."
            )

    def add_pairs(
        self, fit: VarianceComponentFit, traits: Array, scales: Array, n_samples: int
    ) -> None:
        """Record the covariances. The genetic correlation is over the sum of genetic components."""
        sigma, sigma_se = _mask_unconverged(fit, fit.sigma), _mask_unconverged(fit, fit.sigma_se)
        is_residual = np.arange(len(scales)) == len(scales) - 1
        for a, b in combinations(range(traits.shape[1]), 2):
            values: dict[str, Any] = {
                "covariance": sigma[:, :, a, b],
                "covariance_se": sigma_se[:, :, a, b],
                "pair_n_samples": n_samples,
                "pair_status": _compute_status(fit),
            }
            for kind, component_mask in ("genetic", ~is_residual), ("residual", is_residual):
                estimates = compute_correlation(fit, scales, component_mask, a, b)
                values |= zip(_add_se_names(f"{kind}_correlation"), estimates[:2], strict=True)
                values.setdefault("genetic_correlation_monte_carlo_se", estimates[2])
            self._set_values((traits[:, a], traits[:, b]), **values)
            self._set_values((traits[:, b], traits[:, a]), **values)

    def _mask_undefined_correlations(self) -> None:
        """Set a correlation to NaN if either trait's univariate fit has no such variance.

        The multivariate maximum then has a singular covariance, whose correlation of 1 or -1 is
        an artifact of the constraint.
        """
        h2 = self._univariate_heritability
        for kind, fractions in ("genetic", h2), ("residual", 1 - h2):
            is_zero = fractions < _MIN_VARIANCE_FRACTION
            names = [name for name in self._values if name.startswith(f"{kind}_correlation")]
            self._set_values(is_zero[:, None] | is_zero, **dict.fromkeys(names, np.nan))

    def to_dataset(self, attrs: dict[str, Any]) -> xr.Dataset:
        """Return the labeled estimates, and warn of fits without an interior optimum."""
        values, traits = self._values, self._traits
        labels = {"traits": traits, "components": self._components}
        fractions = values["variance_share"]
        _log_status(
            values["status"],
            lambda t: traits[t] + "".join(f" ({c})" for c in self._components[fractions[t] < 1e-5]),
            "a variance of zero, or a perfect correlation",
        )
        if "pair_status" in values:
            diagonal, labels = (
                np.diag_indices(len(traits)),
                labels | dict.fromkeys(_PAIR_DIMS, traits),
            )
            self._set_values(
                diagonal,
                genetic_correlation=1,
                residual_correlation=1,
                covariance=values["variance"],
                covariance_se=values["variance_se"],
                pair_n_samples=values["n_samples"],
                pair_status=values["status"],
                **{name: 0 for name in values if "correlation" in name and name.endswith("_se")},
            )
            self._mask_undefined_correlations()
            _log_status(
                np.triu(values["pair_status"], 1),
                lambda a, b: f"{traits[a]} with {traits[b]}",
                "a correlation of 1 or -1, or one without variance",
            )
        variables = {n: xr.Variable(self._dims[n], v, fastpath=True) for n, v in values.items()}
        result = xr.Dataset(variables, labels, attrs)
        for name in {"status", "pair_status"} & set(values):
            result.variables[name].attrs = {
                "flag_values": [int(status) for status in FitStatus],
                "flag_meanings": " ".join(status.name.lower() for status in FitStatus),
            }
        return result


def compute_correlation(
    fit: VarianceComponentFit, scales: Array, component_mask: Array, a: int, b: int
) -> tuple[Array, ...]:
    """Return the correlation of traits `a` and `b` in the sum of the masked components.

    Also return its total and Monte Carlo standard errors.
    """
    sigma, weights = _mask_unconverged(fit, fit.sigma), scales * component_mask
    covariance = np.einsum("i,fiab->fab", weights, sigma)
    variances = np.einsum("faa->fa", covariance)
    variances = np.where(
        variances > _MIN_VARIANCE_FRACTION * np.einsum("i,fiaa->fa", scales, sigma),
        variances,
        np.nan,
    )
    sd_product, partials = np.sqrt(variances[:, a] * variances[:, b]), np.zeros_like(covariance)
    correlation, partials[:, a, b] = covariance[:, a, b] / sd_product, 1 / sd_product
    partials[:, [a, b], [a, b]] = -correlation[:, None] / (2 * variances[:, [a, b]])
    gradient = weights[:, None, None] * partials[:, None, None]
    standard_errors = fit.compute_standard_error(gradient), fit.compute_monte_carlo_error(gradient)
    return correlation.clip(-1, 1), *(error[:, 0] for error in standard_errors)


def _add_se_names(*names: str) -> list[str]:
    return [name + suffix for name in names for suffix in ("", "_se")]


def _mask_unconverged(fit: VarianceComponentFit, values: Array) -> Array:
    return np.where(fit.converged, values.T, np.nan).T


def _compute_status(fit: VarianceComponentFit) -> Array:
    return np.where(fit.converged, fit.at_boundary.any(axis=1), FitStatus.NOT_CONVERGED)


def _compute_boundary_p(lrt_statistic: Array, n_matrices: int) -> Array:
    """Return -log10 p under a 50:50 chi-square mixture: asymptotic for one GRM, else a bound."""
    lower_df_p = (
        compute_chi2_neg_log10_p(lrt_statistic, n_matrices - 1) if n_matrices > 1 else np.inf
    )
    full_df_p = compute_chi2_neg_log10_p(lrt_statistic, n_matrices)
    return np.where(
        lrt_statistic < 1e-6, 0, full_df_p - np.log10((1 + 10.0 ** (full_df_p - lower_df_p)) / 2)
    )


def _log_status(status: Array, describe: Callable[..., str], boundary: str) -> None:
    messages = {
        FitStatus.BOUNDARY: (
            f"The estimate is at a boundary ({boundary}), so standard errors are approximate"
        ),
        FitStatus.NOT_CONVERGED: (
            "The fit did not converge, so there is no estimate (try another algorithm)"
        ),
        FitStatus.TOO_FEW_SAMPLES: "Too few samples have both traits, so there is no estimate",
    }
    for code, message in messages.items():
        indices = np.argwhere(status == code)
        if fit_examples := format_examples((describe(*index) for index in indices), 5):
            logger.warning(f"{message}: {fit_examples}.")
