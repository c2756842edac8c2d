"""Null fits of count, positive, ordinal and time-to-event traits."""

from collections.abc import Callable
from functools import partial

import numpy as np

from daskgen.errors import DaskgenError, format_examples
from daskgen.log import logger
from daskgen.models.design import Design
from daskgen.models.glm.base import FamilyOptions, build_predictors
from daskgen.models.glm.score import NullFit, TraitFit
from daskgen.stats.categorical import OrdinalLikelihood
from daskgen.stats.cox import CoxLikelihood
from daskgen.stats.families import (
    ExponentialFamily,
    LogLinearLikelihood,
    NegativeBinomialLikelihood,
)
from daskgen.stats.glm import (
    LikelihoodState,
    RegressionLikelihood,
    SinglePredictorLikelihood,
    compute_linear_predictor,
    maximize_likelihood,
    run_likelihood_ratio_test,
)
from daskgen.stats.saddlepoint import EmpiricalScoreDistribution, find_lattice_step
from daskgen.typing import Array

_LATTICE_MODE_FRACTION = 0.8  # scores are lattice-valued above this modal outcome fraction

# Maps (design, trait name, values, predictors, options) to the likelihood and its maximum.
TraitFitter = Callable[
    [Design, str, Array, Array, FamilyOptions], tuple[SinglePredictorLikelihood, LikelihoodState]
]


def fit_null(
    trait: str, model: RegressionLikelihood, columns: Array, start: Array
) -> LikelihoodState:
    state = maximize_likelihood(model, columns, start, 1e-12)
    if state is None or np.abs(state.residuals).max() < 1e-6:
        raise DaskgenError(
            f"The null model of {trait!r} on its covariates does not converge, possibly because of "
            "separation. Remove covariates that determine the trait, merge rare categories, and "
            "check the scale of any offset."
        )
    return state


def count_categories(design: Design, trait: str, y: Array) -> Array:
    """Return the sample count of each category; raise if one is empty."""
    levels = design.levels[trait]
    sizes = np.bincount(y.astype(np.intp), minlength=len(levels))
    if not sizes.all():
        raise DaskgenError(
            f"The category {format_examples(np.array(levels, object)[sizes == 0])} of {trait!r} is "
            f"empty among the {len(y):,} samples used. Remove it, or merge it with another."
        )
    counts = (f"{level} ({size:,})" for level, size in zip(levels, sizes, strict=True))
    logger.info(f"The categories of {trait} are {', '.join(counts)}.")
    return sizes


def _fit_traits(design: Design, options: FamilyOptions, fit: TraitFitter) -> list[TraitFit]:
    """Fit each trait with `fit`, and attach its empirical score distribution."""
    columns, fits = build_predictors(design.covariates), []
    for trait, y in zip(design.traits, design.response.T.copy(), strict=True):
        model, state = fit(design, trait, y, columns, options)
        weights, nuisance = _compute_information(model, columns, state)
        predictor = compute_linear_predictor(columns, state.parameters, design.offset)
        tails = EmpiricalScoreDistribution(
            state.residuals, predictor, step=_compute_residual_step(design, y, options)
        )
        refit = partial(run_likelihood_ratio_test, model=model, null_state=state)
        likelihood = model.build_sample_likelihood(columns, state)
        fields = trait, columns, state.residuals, weights, state.dispersion, nuisance
        augment = partial(_fit_augmented_null, trait, model, state.parameters)
        fits.append(
            TraitFit(*fields, tails=tails, refit=refit, likelihood=likelihood, augment=augment)
        )
    return fits


def _compute_information(
    model: RegressionLikelihood, columns: Array, state: LikelihoodState
) -> tuple[Array, tuple[Array, Array] | None]:
    """Return the `weights` and `nuisance` of a `NullFit`."""
    if not isinstance(model, OrdinalLikelihood):
        return state.weights, None
    weights, cross, nuisance = model.compute_expected_blocks(columns, state.parameters)
    return weights, (cross, nuisance) if len(nuisance) else None


def _fit_augmented_null(
    trait: str, model: RegressionLikelihood, start: Array, columns: Array
) -> NullFit | None:
    state = maximize_likelihood(model, columns, np.append(start, 0), 1e-8)
    if state is None:
        return None
    weights, nuisance = _compute_information(model, columns, state)
    return NullFit(trait, columns, state.residuals, weights, state.dispersion, nuisance)


def _compute_residual_step(design: Design, y: Array, options: FamilyOptions) -> float:
    """Return the lattice step of the residuals of a nearly binary trait, otherwise 0."""
    if "event" in design.extras:  # events differ in their times
        return float(np.mean(design.extras["event"] == 0) > _LATTICE_MODE_FRACTION)
    step = find_lattice_step(y, _LATTICE_MODE_FRACTION)
    return step / y.mean() if ExponentialFamily(options.family).has_dispersion else float(step > 0)


def _make_initial_coefficients(columns: Array, intercept: float) -> Array:
    return np.append(intercept, np.zeros(len(columns) - 1))


def _fit_log_linear(
    design: Design, trait: str, y: Array, columns: Array, options: FamilyOptions
) -> tuple[SinglePredictorLikelihood, LikelihoodState]:
    is_count = not ExponentialFamily(options.family).has_dispersion
    y = y if is_count else y / y.mean()  # rescaling changes only the intercept
    model = LogLinearLikelihood("poisson" if is_count else "gamma", y, design.offset)
    start = np.log(y.mean()) - np.logaddexp.reduce(design.offset + np.zeros(len(y)))
    state = fit_null(
        trait, model, columns, _make_initial_coefficients(columns, start + np.log(len(y)))
    )
    if options.family == "inverse-gaussian":  # not concave, so start from the gamma fit
        model = LogLinearLikelihood(options.family, y, design.offset)
        state = fit_null(trait, model, columns, state.parameters)
    if options.family == "negative-binomial":
        excess_variance = state.residuals @ state.residuals - y.sum()
        if excess_variance > 0.01 * y.sum():
            overdispersed_model = NegativeBinomialLikelihood(y, design.offset)
            start = np.append(
                np.log(state.weights @ state.weights / excess_variance), state.parameters
            )
            return overdispersed_model, fit_null(trait, overdispersed_model, columns, start)
        logger.info(f"{trait} is not overdispersed, so it is fitted as Poisson.")
    return model, state


def _fit_ordinal(
    design: Design, trait: str, y: Array, columns: Array, options: FamilyOptions
) -> tuple[SinglePredictorLikelihood, LikelihoodState]:
    count_categories(design, trait, y)
    model = OrdinalLikelihood(y, design.offset, options.link)
    thresholds, intercept = model.compute_initial_parameters()
    start = np.append(thresholds, _make_initial_coefficients(columns, intercept))
    return model, fit_null(trait, model, columns, start)


def _fit_cox(
    design: Design, trait: str, time: Array, columns: Array, _: FamilyOptions
) -> tuple[SinglePredictorLikelihood, LikelihoodState]:
    event, entry = design.extras["event"], design.extras.get("entry", np.zeros(len(time)))
    if n_invalid := np.count_nonzero(entry >= time):
        raise DaskgenError(
            f"The time {trait!r} is not after the entry time for {n_invalid:,} samples. Measure "
            "both from one origin, such as birth, or set those times to missing."
        )
    if not event.any():
        raise DaskgenError(f"No sample used for {trait!r} has an event. Check the event's coding.")
    logger.info(f"{trait}: {event.sum():,.0f} events, {len(time) - event.sum():,.0f} censored.")
    model = CoxLikelihood(time, event, entry, design.offset)
    return model, fit_null(trait, model, columns, np.zeros(len(columns)))


fit_log_linear_nulls = partial(_fit_traits, fit=_fit_log_linear)
fit_ordinal_nulls = partial(_fit_traits, fit=_fit_ordinal)
fit_cox_nulls = partial(_fit_traits, fit=_fit_cox)
