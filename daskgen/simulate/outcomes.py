"""Sampling of traits from a linear predictor, for each model family."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskgen.errors import DaskgenError, check_choice, check_range
from daskgen.models.glm import EXPONENTIAL_FAMILIES, FAMILIES, LINKS, SINGLE_PREDICTOR_FAMILIES
from daskgen.typing import Array

_LOG_LINEAR_FAMILIES = tuple(
    name for name in EXPONENTIAL_FAMILIES if FAMILIES[name].values in ("count", "positive")
)
# The residual variance of each link. The Cauchy has none, so it uses the logistic's.
_LINK_VARIANCES = {
    "logit": np.pi**2 / 3,
    "probit": 1.0,
    "cloglog": np.pi**2 / 6,
    "cauchy": np.pi**2 / 3,
}
_OPTION_FAMILIES = {
    "link": ("logistic", "ordinal"),
    "mean": ("linear", *_LOG_LINEAR_FAMILIES, "cox"),
    "dispersion": ("linear", "negative-binomial", "gamma", "inverse-gaussian", "cox"),
    "proportions": ("ordinal",),
    "censoring": ("cox",),
}
_MAX_LOG_MEAN = 30


@dataclass(frozen=True)
class OutcomeModel:
    """A family and its options; see `trait`. None selects the default."""

    family: str
    prevalence: float
    link: str | None
    mean: float | None
    dispersion: float | None
    proportions: Sequence[float] | None
    censoring: float | None

    def __post_init__(self) -> None:
        check_choice("family", self.family, SINGLE_PREDICTOR_FAMILIES)
        for name, families in _OPTION_FAMILIES.items():
            if getattr(self, name) is not None and self.family not in families:
                raise DaskgenError(f"{name} is for {', '.join(families)}, not for {self.family}.")
        check_choice("link", self.link or "logit", LINKS)
        check_range("prevalence", self.prevalence, 1e-9, 1 - 1e-9)
        for name, low, high in (
            ("mean", -1e100 if self.family == "linear" else 1e-9, 1e100),
            ("dispersion", 1e-9, 1e9 if self.family == "linear" else 10),
            ("censoring", 0, 0.999),
        ):
            if getattr(self, name) is not None:
                check_range(name, getattr(self, name), low, high)
        if self.proportions is not None:
            fractions = as_finite_array("proportions", self.proportions)
            if (
                fractions.ndim != 1
                or len(fractions) < 2
                or min(fractions) <= 0
                or abs(sum(fractions) - 1) > 0.02
            ):
                raise DaskgenError(
                    "proportions must be two or more positive fractions that sum to 1; got "
                    f"{self.proportions!r}."
                )

    def compute_scale(self, noise_fraction: Array) -> Array:
        """Return the predictor's scale, for a unit-variance liability with `noise_fraction`."""
        mean, dispersion = self.mean or 1.0, self.dispersion or 1.0
        if self.family == "linear":
            return np.sqrt((self.dispersion or noise_fraction) / noise_fraction)
        if self.family not in _LOG_LINEAR_FAMILIES:
            link = "cloglog" if self.family == "cox" else self.link or "logit"
            return np.sqrt(_LINK_VARIANCES[link] / noise_fraction)
        # The variance of the logarithm of a lognormal with the same coefficient of variation.
        squared_cv = {
            "poisson": 1 / mean,
            "negative-binomial": 1 / mean + dispersion,
            "gamma": dispersion,
            "inverse-gaussian": dispersion * mean,
        }
        return np.sqrt(np.log1p(squared_cv[self.family]) / noise_fraction)

    def draw(
        self,
        predictor: Array,
        noise_fraction: Array,
        correlation_root: Array | None,
        rng: np.random.Generator,
    ) -> tuple[Array, Array | None]:
        """Draw values and any event indicators, shaped (replicates, traits, samples).

        `predictor` is centered and has that shape.
        `correlation_root` is a square root of the traits' residual correlation matrix.
        """
        if self.family in _LOG_LINEAR_FAMILIES:
            if correlation_root is not None:
                raise DaskgenError(
                    f"A {self.family} trait has no residual to correlate. Add a Series to "
                    "components that assigns each sample to a separate group."
                )
            return self._draw_log_linear(self._apply_exp(predictor), rng), None
        if self.family == "linear":
            noise = rng.standard_normal(predictor.shape)
            noise_std = (np.sqrt(noise_fraction) * self.compute_scale(noise_fraction))[:, None]
            values = noise if correlation_root is None else correlation_root @ noise
            values *= noise_std
            values += predictor
            return np.add(values, self.mean or 0, out=values), None
        noise = self._draw_noise(predictor.shape, correlation_root, rng)
        if self.family == "cox":
            return self._censor_times(
                self._apply_exp((self.dispersion or 1) * (noise - predictor)), rng
            )
        if self.family == "logistic":
            # Only cloglog noise is skewed, so only it must be negated for P(case) = F(predictor).
            liability = predictor + (-noise if self.link == "cloglog" else noise)
            cumulative = np.array([1 - self.prevalence])
        else:
            fractions = (
                np.ones(4) if self.proportions is None else np.array(self.proportions, float)
            )
            liability, cumulative = predictor + noise, fractions.cumsum()[:-1] / fractions.sum()
        return (liability > np.quantile(liability, cumulative, -1, keepdims=True)).sum(axis=0), None

    def _draw_noise(
        self, shape: tuple[int, ...], correlation_root: Array | None, rng: np.random.Generator
    ) -> Array:
        """Draw from the link's distribution, with a Gaussian copula between traits."""
        from scipy import special

        link = "cloglog" if self.family == "cox" else self.link or "logit"
        if correlation_root is None and link == "logit":
            return rng.logistic(size=shape)
        z = (
            rng.standard_normal(shape)
            if correlation_root is None
            else correlation_root @ rng.normal(size=shape)
        )
        if link == "logit":
            return special.log_ndtr(z) - special.log_ndtr(-z)
        if link == "cloglog":
            return np.log(-special.log_ndtr(-z))
        return z if link == "probit" else np.tan(np.pi * (special.ndtr(z) - 0.5))

    def _apply_exp(self, predictor: Array) -> Array:
        log_means = predictor + np.log(self.mean or 1)
        if log_means.max() > _MAX_LOG_MEAN:
            raise DaskgenError(
                f"The trait would reach exp({log_means.max():.0f}). Effects on a {self.family} "
                "trait are on the log scale: reduce the effects or mean."
            )
        return np.exp(log_means.clip(-600))

    def _draw_log_linear(self, means: Array, rng: np.random.Generator) -> Array:
        dispersion = self.dispersion or 1.0
        if self.family == "inverse-gaussian":
            return rng.wald(means, 1 / dispersion)
        if self.family != "poisson":
            means = rng.gamma(1 / dispersion, means * dispersion)
        return means if self.family == "gamma" else rng.poisson(means)

    def _censor_times(self, times: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Censor `times` with a uniform follow-up, scaled to give the fraction `censoring`."""
        censoring = 0.5 if self.censoring is None else self.censoring
        if censoring == 0:
            return times, np.ones(times.shape, int)
        follow_up = 1 - rng.random(times.shape)
        follow_up *= np.quantile(times / follow_up, 1 - censoring, -1, keepdims=True)
        return np.minimum(times, follow_up), (times <= follow_up).astype(int)


def as_finite_array(option: str, values: object) -> Array:
    """Convert `values` to a finite float64 array. `option` names it in the error."""
    try:
        return np.asarray_chkfinite(values, np.float64)
    except TypeError, ValueError:
        raise DaskgenError(f"{option} must hold finite numbers only; got {values!r}.") from None
