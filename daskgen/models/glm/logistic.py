"""The logistic null fit of a binary trait."""

from functools import partial

import numpy as np

from daskgen.errors import DaskgenError
from daskgen.models.design import Design
from daskgen.models.glm.base import FamilyOptions, build_predictors
from daskgen.models.glm.score import NullFit, TraitFit
from daskgen.stats.glm import compute_linear_predictor, maximize_likelihood
from daskgen.stats.logistic import LogisticLikelihood, fit_firth_null, run_firth_test
from daskgen.stats.saddlepoint import BernoulliScoreDistribution
from daskgen.stats.sample_likelihoods import FirthSampleLikelihood
from daskgen.typing import Array


def fit_logistic_nulls(design: Design, _: FamilyOptions | None = None) -> list[TraitFit]:
    columns, offset, fits = build_predictors(design.covariates), design.offset, []
    for trait, y in zip(design.traits, design.response.T.copy(), strict=True):
        start = np.zeros(len(columns))
        start[0] = np.log(y.mean() / (1 - y.mean()))
        state = maximize_likelihood(LogisticLikelihood(y, offset), columns, start, 1e-13)
        if state is None or np.abs(state.residuals).max() < 1e-4:
            raise DaskgenError(
                f"The covariates separate the cases of {trait!r} from the controls, so the "
                "logistic model has no finite estimate. Remove covariates that determine the "
                "status, or merge rare categories."
            )
        model = LogisticLikelihood(y, offset, firth=True)
        start = fit_firth_null(columns, model, state.parameters)
        refit, mu = partial(run_firth_test, model=model, start=start), y - state.residuals
        tails, weights = BernoulliScoreDistribution(mu), mu * (1 - mu)
        predictor = compute_linear_predictor(columns, start, offset)
        likelihood = FirthSampleLikelihood(y, predictor, columns)
        fields = trait, columns, state.residuals, weights
        augment = partial(_fit_augmented_null, trait, y, offset, state.parameters)
        fits.append(
            TraitFit(*fields, tails=tails, refit=refit, likelihood=likelihood, augment=augment)
        )
    return fits


def _fit_augmented_null(
    trait: str, y: Array, offset: Array | float, start: Array, columns: Array
) -> NullFit | None:
    state = maximize_likelihood(LogisticLikelihood(y, offset), columns, np.append(start, 0), 1e-8)
    if state is None:
        return None
    mu = y - state.residuals
    return NullFit(trait, columns, state.residuals, mu * (1 - mu))
