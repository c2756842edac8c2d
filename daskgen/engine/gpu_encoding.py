"""The GPU encoding of a batch of calls.

    value[variant, sample] = center[variant] + sum over planes of weight[variant] * plane[code]

The center is the value of a heterozygous call. Three planes represent any coding, and an additive
coding without missing calls needs only the first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from daskgen.engine.blocks import count_samples
from daskgen.engine.resources import Workers
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.kernels import gpu
from daskgen.kernels.gpu import GpuArray, run_on_gpu
from daskgen.kernels.gpu_factors import (
    CodePlane,
    DigitVectors,
    expand_calls,
    to_sample_major,
    upload_variant_major,
)
from daskgen.typing import Array

SIGNED_PLANE: CodePlane = (-1, 0, 1, 0)
HOMOZYGOUS_PLANE: CodePlane = (1, 0, 1, 0)
MISSING_PLANE: CodePlane = (0, 0, 0, 1)
DIGITS_PER_LIMB = 2


def query_gpu_task_memory(workers: Workers) -> int:
    """Return the GPU bytes available to one task. A GPU may serve one task per core of its host."""
    return compute_tasks(
        [create_task(_compute_gpu_bytes_per_thread, threads=workers.threads)], None, workers
    )[0]


def _compute_gpu_bytes_per_thread(threads: int) -> int:
    return int(0.9 * gpu.query_memory()[0]) // min(threads, CPU_COUNT)


@dataclass(frozen=True)
class PlaneDecomposition:
    """A batch's values, as centers plus weighted planes."""

    centers: Array
    planes: list[CodePlane]
    weights: Array  # planes x variants
    means: Array  # of the values
    plane_means: Array  # planes x variants

    @classmethod
    def from_values(cls, counts: Array, values: Array) -> PlaneDecomposition:
        zero, one, two, missing = values.T
        weights = {SIGNED_PLANE: (two - zero) / 2}
        excess = (two + zero) / 2 - one
        if (np.abs(excess) > 1e-14 * np.abs(values[:, :3]).max(axis=1)).any():
            weights[HOMOZYGOUS_PLANE] = excess
        if ((missing != one) & (counts[:, 3] > 0)).any():
            weights[MISSING_PLANE] = missing - one
        planes, code_frequencies = list(weights), counts / count_samples(counts)
        means = np.einsum("ij,ij->i", code_frequencies, values)
        return cls(
            one, planes, np.array(list(weights.values())), means, planes @ code_frequencies.T
        )


class GpuBatch:
    """The GPU counterpart of `EncodedBatch`. Its calls are cached on a GPU under half full."""

    def __init__(self, packed: Array, counts: Array, values: Array) -> None:
        self.packed, self.counts, self.values = packed, counts, np.nan_to_num(values)
        self._device_cache: dict[str, GpuArray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuBatch, (self.packed, self.counts, self.values)

    def __len__(self) -> int:
        return len(self.packed)

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + 4 * self.values.nbytes

    @cached_property
    def decomposition(self) -> PlaneDecomposition:
        return PlaneDecomposition.from_values(self.counts, self.values)

    def load_variant_major(self) -> GpuArray:
        return self._load_cached("by_variant", lambda: upload_variant_major(self.packed))

    def load_sample_major(self) -> GpuArray:
        return self._load_cached("by_sample", lambda: to_sample_major(self.load_variant_major()))

    def _load_cached(self, layout: str, load: Callable[[], GpuArray]) -> GpuArray:
        if layout in self._device_cache:
            return self._device_cache[layout]
        calls, (free_bytes, total_bytes) = load(), gpu.query_memory()
        if 2 * free_bytes > total_bytes:
            gpu.synchronize_stream()  # another stream may read the cached array
            self._device_cache[layout] = calls
        return calls


class GpuTransposedProduct:
    """Computes `X.T @ vectors`. Planes are centered, so rounding adds no multiple of a mean."""

    def __init__(self, vectors: Array, sums: Array, n_limbs: int) -> None:
        columns, ones = np.ascontiguousarray(vectors.T)[None], np.ones((1, len(vectors)))
        self._vectors, self._sums = (
            DigitVectors.from_matrices(columns, DIGITS_PER_LIMB * n_limbs, ones),
            sums,
        )

    def __call__(self, batch: GpuBatch, decomposition: PlaneDecomposition) -> Array:
        products = self._multiply_planes(batch, decomposition)
        products -= decomposition.plane_means[:, :, None] * self._vectors.sums
        return np.einsum("pv,pvw->vw", decomposition.weights, products) + np.outer(
            decomposition.means, self._sums
        )

    @run_on_gpu
    def _multiply_planes(self, batch: GpuBatch, decomposition: PlaneDecomposition) -> Array:
        calls = batch.load_variant_major()
        products = gpu.load_cupy().zeros((*decomposition.weights.shape, len(self._sums)))
        for plane, total in zip(decomposition.planes, products, strict=True):
            self._vectors.add_products([expand_calls(calls, plane)], total)
        return gpu.load_cupy().asnumpy(products)


class GpuProductAccumulator:
    """Accumulates `X @ vectors` over batches, using centered planes."""

    def __init__(self, n_samples: int, n_vectors: int, n_limbs: int) -> None:
        self._n_digits, self._means = DIGITS_PER_LIMB * n_limbs, np.zeros(n_vectors)
        self._sums = gpu.allocate_zeros((n_samples, n_vectors))

    def add(self, batch: GpuBatch, vectors: Array) -> None:
        decomposition, columns = batch.decomposition, np.ascontiguousarray(vectors.T)
        weighted_vectors = DigitVectors.from_matrices(
            decomposition.weights[:, None] * columns, self._n_digits, decomposition.plane_means
        )
        self._means += columns @ decomposition.means - weighted_vectors.sums
        self._accumulate_products(batch, weighted_vectors)

    @run_on_gpu
    def _accumulate_products(self, batch: GpuBatch, weighted_vectors: DigitVectors) -> None:
        calls = batch.load_sample_major()
        weighted_vectors.add_products(
            (expand_calls(calls, plane) for plane in batch.decomposition.planes), self._sums
        )

    def compute_total(self) -> Array:
        return gpu.copy_to_host(self._sums) + self._means
