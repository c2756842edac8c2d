"""Fit the family named in the options, importing only the modules that it needs."""

from pkgutil import resolve_name
from typing import Any

from daskgen.models.design import Design
from daskgen.models.glm.base import FamilyOptions, NullModel
from daskgen.models.glm.registry import FAMILIES
from daskgen.models.glm.score import ScoreTest


def _call_by_name(function_name: str | None, design: Design, options: FamilyOptions) -> list[Any]:
    return resolve_name(f"{__package__}.{function_name}")(design, options) if function_name else []


def fit_traits(design: Design, options: FamilyOptions) -> list[Any]:
    """Return a `NullFit` per trait: a `TraitFit`, unless the family defines its own tests."""
    return _call_by_name(FAMILIES[options.family].fits, design, options)


def build_null_models(design: Design, options: FamilyOptions) -> list[NullModel]:
    """Return the tests of the design's traits, followed by any interaction tests."""
    family_tests = FAMILIES[options.family].tests
    fits = fit_traits(design, options) if not family_tests else []
    models = _call_by_name(family_tests, design, options) or [
        ScoreTest(fit, options) for fit in fits
    ]
    if options.interaction:
        from daskgen.models.glm.interaction import InteractionTest, add_modifier_products

        modifier = design.get_covariate(options.interaction)
        if options.robust:
            fits = fit_traits(add_modifier_products(design, options.interaction), options)
        elif family_tests:
            fits = fit_traits(design, options)
        models += [InteractionTest(fit, modifier, options) for fit in fits]
    return models
