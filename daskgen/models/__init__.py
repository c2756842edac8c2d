"""Null models of traits: design matrices, generalized linear models and mixed models.

Every analysis of a trait starts from its `design.Design`. A null model then has these parts:

- mean: the family's fit of the covariates and offset (`glm.registry`, `glm.fit_traits`);
- variance: the weights and dispersion of a `glm.score.NullFit`, which for a linear trait
  come from `glm.variance_function`;
- relatedness: none, or a `lmm.score.MixedNull` that adjusts each score's variance;
- tail: the t or normal distribution, or the saddlepoint of `glm.score.TraitFit.tails` or
  `glm.residual_tails`;
- effect: the one-step estimate where it is accurate, otherwise a refit (`glm.effects`).

A scan sees only the `glm.base.NullModel` protocol, which combines the parts into a test.
"""
