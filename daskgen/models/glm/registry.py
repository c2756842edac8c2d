"""The registry of trait families. A new one needs a null fit in this package and an entry here.

CLI help imports this module, so it refers to functions by name and imports none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from daskgen.errors import DaskgenError

type TraitKind = Literal["number", "status", "count", "positive", "grade", "category"]
_SHARED_OPTIONS = ("offset", "interaction")


@dataclass(frozen=True)
class GlmFamilySpec:
    """A family. Functions are "module:name" in this package, and take a design and options."""

    values: TraitKind  # the type of the trait's values
    fits: str | None  # returns a `NullFit` per trait; None if a variant has several effects
    tests: str | None = None  # returns the `NullModel`s; None for score tests of `fits`
    options: tuple[str, ...] = _SHARED_OPTIONS  # family-specific `gwas` options
    has_mixed_model: bool = False
    is_exponential: bool = True  # a univariate exponential family: see `stats.families`


_LOG_LINEAR_FITTER = "null_fit:fit_log_linear_nulls"
FAMILIES = {
    "linear": GlmFamilySpec(
        "number",
        "linear:fit_least_squares_nulls",
        "linear:build_least_squares_tests",
        (*_SHARED_OPTIONS, "inverse_normal"),
        has_mixed_model=True,
    ),
    "logistic": GlmFamilySpec("status", "logistic:fit_logistic_nulls", has_mixed_model=True),
    "poisson": GlmFamilySpec("count", _LOG_LINEAR_FITTER),
    "negative-binomial": GlmFamilySpec("count", _LOG_LINEAR_FITTER),
    "gamma": GlmFamilySpec("positive", _LOG_LINEAR_FITTER),
    "inverse-gaussian": GlmFamilySpec("positive", _LOG_LINEAR_FITTER),
    "ordinal": GlmFamilySpec(
        "grade",
        "null_fit:fit_ordinal_nulls",
        options=(*_SHARED_OPTIONS, "link"),
        is_exponential=False,
    ),
    "multinomial": GlmFamilySpec(
        "category", None, "multinomial:build_multinomial_tests", options=(), is_exponential=False
    ),
    "cox": GlmFamilySpec(
        "positive",
        "null_fit:fit_cox_nulls",
        options=(*_SHARED_OPTIONS, "event", "entry"),
        is_exponential=False,
    ),
}
# The families of `iht` and of maternal effects.
EXPONENTIAL_FAMILIES = tuple(name for name, spec in FAMILIES.items() if spec.is_exponential)
# The families with one linear predictor per sample: those of `simulate.trait` and `study`.
SINGLE_PREDICTOR_FAMILIES = tuple(name for name, spec in FAMILIES.items() if spec.fits)
LINKS = ("logit", "probit", "cloglog", "cauchy")


def check_family_options(family: str, specified_options: Sequence[str]) -> None:
    """Raise if `family` does not support a specified option, or a required option is missing."""
    supported_options = FAMILIES[family].options
    for name in specified_options:
        if name in supported_options:
            continue
        if name in _SHARED_OPTIONS:
            raise DaskgenError(f"The {family} family takes no {name}. Omit that option.")
        supporting_families = " or ".join(
            family_name for family_name, spec in FAMILIES.items() if name in spec.options
        )
        raise DaskgenError(f"{name} is for the {supporting_families} family, not {family}.")
    if "event" in supported_options and "event" not in specified_options:
        raise DaskgenError(
            f"The {family} family takes the time as its trait, and needs event= (--event): a "
            "column that is 1 where the time ended in an event and 0 where it was censored."
        )
