"""Quadratic forms in genotypes, with a triangular factor or a sparse list of sample pairs."""

from dataclasses import replace

import numpy as np

from daskgen.kernels.jit import fastmath_kernel
from daskgen.kernels.products import SampleVectors
from daskgen.typing import Array

_TWO, _THREE = np.uint32(2), np.uint32(3)


class TriangularPanel:
    """The nonzero part of some rows of a lower triangular matrix, each rounded to 15 bits."""

    def __init__(self, rows: Array) -> None:
        width, self.n_samples = rows.shape
        self.vectors = SampleVectors(rows.T, 1)
        limbs = self.vectors.limbs
        self.digits = np.ascontiguousarray(limbs.digits[: self.n_samples, :width])
        self.scales, self.sums = limbs.scales[:width], self.vectors.rounded.sum(axis=0)
        self.vectors.limbs = replace(limbs, digits=np.empty(0))
        self.vectors.rounded = np.empty((0, width))


@fastmath_kernel
def add_squares(
    products: Array,
    dense_index: Array,
    steps: Array,
    base: Array,
    starts: Array,
    entries: Array,
    deltas: Array,
    digits: Array,
    scales: Array,
    sums: Array,
    sparse_sums: Array,
    out: Array,
) -> None:
    """Add |panel @ g|^2 to out[variant], given the panel's `products` with the variants' levels."""
    width = len(scales)
    for k in range(len(base)):
        for j in range(width):
            sparse_sums[j] = 0
        for entry in entries[starts[k] : starts[k + 1]]:
            if entry >> _TWO >= len(digits):
                break
            row, value = digits[entry >> _TWO], np.float32(deltas[k, entry & _THREE])
            for j in range(width):
                sparse_sums[j] += value * np.float32(row[j])
        total = 0.0
        if dense_index[k] < 0:
            for j in range(width):
                total += (sparse_sums[j] * scales[j] + base[k] * sums[j]) ** 2
        else:
            column, step = np.uint64(dense_index[k]), steps[dense_index[k]]
            for j in range(width):
                total += (
                    sparse_sums[j] * scales[j] + base[k] * sums[j] + step * products[j, column]
                ) ** 2
        out[k] += total


@fastmath_kernel
def add_pair_products(g: Array, first: Array, second: Array, weights: Array, out: Array) -> None:
    """Add to out[variant] the sum over pairs of weight * g[variant, first] * g[variant, second]."""
    for k in range(len(g)):
        row, total = g[k], 0.0
        for pair in range(len(weights)):
            total += weights[pair] * row[first[pair]] * row[second[pair]]
        out[k] += total
