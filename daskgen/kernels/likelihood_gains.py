"""A variance component's gain in a normal log-likelihood, from its information and scores.

A tridiagonal form gives the gain at any variance, at a fifth of the cost of eigenvectors.
"""

import math

from daskgen.kernels.jit import fastmath_kernel
from daskgen.typing import Array


@fastmath_kernel
def _reduce_to_tridiagonal(matrix: Array, scores: Array, update: Array) -> None:
    """Tridiagonalize the lower triangle by reflections, also applied to the rows of `scores`."""
    for pivot_row in range(len(matrix) - 1, 1, -1):
        reflector, square = matrix[pivot_row], 0.0
        for j in range(pivot_row):
            square += reflector[j] * reflector[j]
            update[j] = 0
        if square < 1e-200:
            continue
        signed_norm = -math.copysign(math.sqrt(square), reflector[pivot_row - 1])
        scale = 1 / (square - signed_norm * reflector[pivot_row - 1])
        reflector[pivot_row - 1] -= signed_norm
        for i in range(pivot_row):
            row, scaled_entry, total = matrix[i], scale * reflector[i], 0.0
            for j in range(i):
                total += row[j] * reflector[j]
                update[j] += row[j] * scaled_entry
            update[i] += scale * total + row[i] * scaled_entry
        projection = 0.0
        for j in range(pivot_row):
            projection += update[j] * reflector[j]
        for j in range(pivot_row):
            update[j] -= projection * scale / 2 * reflector[j]
        for i in range(pivot_row):
            row, a, b = matrix[i], reflector[i], update[i]
            for j in range(i + 1):
                row[j] -= a * update[j] + b * reflector[j]
        for i in range(len(scores)):
            row, total = scores[i], 0.0
            for j in range(pivot_row):
                total += row[j] * reflector[j]
            for j in range(pivot_row):
                row[j] -= scale * total * reflector[j]
        reflector[pivot_row - 1] = signed_norm


@fastmath_kernel
def fill_gains(
    information: Array,
    scores: Array,
    residual_variance: Array,
    variances: Array,
    scratch: Array,
    out: Array,
) -> None:
    """Add (u' (A + I / v)^-1 u - log det(I + v A)) / 2 to out[component, point, v].

    u is scores[component, point], and A is information[component] / residual_variance[point]. Both
    are overwritten. `scratch` has three rows, as long as `variances` and as u.
    """
    inverse, solution, product = scratch[0], scratch[1], scratch[2]
    for component in range(len(out)):
        matrix = information[component]
        _reduce_to_tridiagonal(matrix, scores[component], solution)
        for point in range(len(residual_variance)):
            gains, precision = out[component, point], 1 / residual_variance[point]
            for k in range(len(variances)):
                inverse[k], solution[k], product[k] = 0, 0, 1
            for i in range(len(matrix)):
                score, diagonal = scores[component, point, i], matrix[i, i] * precision
                subdiagonal = matrix[i, i - 1] * precision if i else 0.0
                for k in range(len(variances)):
                    v = variances[k]
                    factor = v * subdiagonal * inverse[k]
                    pivot = max(1 + v * (diagonal - factor * subdiagonal), 1.0)
                    inverse[k], solution[k] = 1 / pivot, score - factor * solution[k]
                    gains[k] += v / 2 * solution[k] * solution[k] * inverse[k]
                    product[k] *= pivot
                if i % 16 == 15 or i == len(matrix) - 1:  # before the product overflows
                    for k in range(len(variances)):
                        gains[k] -= math.log(product[k]) / 2
                        product[k] = 1
