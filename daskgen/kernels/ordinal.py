"""Derivatives of an ordinal likelihood, for any link function."""

from daskgen.kernels.jit import kernel
from daskgen.typing import Array


@kernel
def accumulate_ordinal_terms(
    y: Array,
    cdf_derivatives: tuple[Array, ...],
    out: Array,
    gradient: Array,
    cross_information: Array,
    information: Array,
) -> None:
    """Accumulate derivatives from the CDF and its two derivatives at thresholds y and y + 1.

    `out` gets each sample's probability, residual and weight. The zeroed `gradient`,
    `cross_information` and `information` get the thresholds' gradient, their information with each
    sample's predictor, and their own information.
    """
    cdf, density, density_derivative = cdf_derivatives
    for i, category in enumerate(y):
        probability = cdf[1, i] - cdf[0, i]
        inverse = 1 / probability
        lower_score, upper_score = density[0, i] * inverse, density[1, i] * inverse
        # The negative second derivatives in the two bounds of the sample's interval.
        lower_term, upper_term = (
            lower_score * lower_score + density_derivative[0, i] * inverse,
            upper_score * upper_score - density_derivative[1, i] * inverse,
        )
        mixed_term = -upper_score * lower_score
        out[0, i], out[1, i], out[2, i] = (
            probability,
            lower_score - upper_score,
            upper_term + lower_term + 2 * mixed_term,
        )
        cross_information[category, i], cross_information[category + 1, i] = (
            -lower_term - mixed_term,
            -upper_term - mixed_term,
        )
        gradient[category] -= lower_score
        gradient[category + 1] += upper_score
        information[category, category] += lower_term
        information[category + 1, category + 1] += upper_term
        information[category + 1, category] = information[category, category + 1] = (
            information[category, category + 1] + mixed_term
        )
