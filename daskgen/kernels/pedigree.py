"""Pedigree kinship, and Mendel errors in packed genotypes."""

import numpy as np

from daskgen.kernels.jit import kernel
from daskgen.typing import Array


@kernel
def fill_kinship(individuals: Array, sources: Array, coefficients: Array, out: Array) -> None:
    """Fill `out` (groups x individuals x individuals, zeroed), writing only along rows.

    `individuals` lists each group's rows in topological order, which `sources` and `coefficients`
    follow. An individual inherits `coefficients[:2]` of its two sources' genes, and its
    self-kinship is `coefficients[2] + coefficients[3] * (the sources' kinship)`.
    """
    n_groups, size = individuals.shape
    for group in range(n_groups):
        order, source, coefficient, block = (
            individuals[group],
            sources[group],
            coefficients[group],
            out[group],
        )
        for position in range(size):
            row, first_row, second_row = (
                block[order[position]],
                block[source[position, 0]],
                block[source[position, 1]],
            )
            a, b = coefficient[position, 0], coefficient[position, 1]
            if a + b > 0:
                for j in range(size):
                    row[j] = a * first_row[j] + b * second_row[j]
            row[order[position]] = (
                coefficient[position, 2] + coefficient[position, 3] * first_row[source[position, 1]]
            )
            for later_position in range(position + 1, size):
                k = np.uint64(later_position)
                row[order[k]] = (
                    coefficient[k, 0] * row[source[k, 0]] + coefficient[k, 1] * row[source[k, 1]]
                )


@kernel
def count_mendel_errors(
    packed: Array,
    trios: Array,
    status_table: Array,
    codes: Array,
    variant_counts: Array,
    trio_counts: Array,
) -> None:
    """Count the checkable calls and the Mendel errors, in the two columns of both outputs.

    A trio is the sample indices of father, mother and child, and its offset in `status_table`,
    which has 1 (consistent) or 3 (error) for each checkable triple of codes. `codes` is scratch for
    a row of `packed` (bytes), and ends with a missing call that represents an absent parent.
    """
    for variant in range(len(packed)):
        row = packed[variant]
        for i in range(len(row)):
            for k in range(4):
                codes[np.uint64(4 * i + k)] = (row[i] >> 2 * k) & 3
        n_checked = n_errors = 0
        for t in range(len(trios)):
            triple = 16 * codes[trios[t, 0]] + 4 * codes[trios[t, 1]] + codes[trios[t, 2]]
            status = status_table[np.uint64(trios[t, 3] + triple)]
            trio_counts[t, 0] += status & 1
            trio_counts[t, 1] += status >> 1
            n_checked += status & 1
            n_errors += status >> 1
        variant_counts[variant, 0], variant_counts[variant, 1] = n_checked, n_errors
