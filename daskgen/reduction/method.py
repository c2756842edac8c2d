"""Options that control how features are grouped."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskgen.errors import DaskgenError, check_choice, check_range
from daskgen.log import logger
from daskgen.reduction.metrics import METRICS, InformationMeasure, count_bins, wrap_custom_metric
from daskgen.reduction.reducers import REDUCERS, ReducerLike
from daskgen.typing import Array

type MetricLike = str | Callable[[Array], float]
# (member rows, information) for each merged group, in output order.
type MergedGroups = list[tuple[list[int], float]]
PARTITIONERS = (*METRICS, "kmeans")


@dataclass(frozen=True)
class PartitionMethod:
    """A partitioner and its overrides. See `partition` for the fields."""

    partitioner: str
    metric: MetricLike
    reducer: ReducerLike
    correlation: str
    tolerance: float
    niter: int | None
    search: str
    seed: int

    @classmethod
    def from_options(
        cls,
        partitioner: str = "icc",
        metric: MetricLike | None = None,
        reducer: ReducerLike | None = None,
        correlation: str = "pearson",
        tolerance: float = 1e-4,
        niter: int | None = None,
        search: str = "binary",
        seed: int = 0,
    ) -> PartitionMethod:
        check_choice("partitioner", partitioner, PARTITIONERS)
        if metric is None:
            metric = "icc" if partitioner == "kmeans" else partitioner
        if reducer is None:
            reducer = "pc1" if partitioner == "pc1" else "mean"
        if not callable(metric):
            check_choice("metric, unless a function,", metric, METRICS)
        if not callable(reducer):
            check_choice("reducer, unless a function,", reducer, REDUCERS)
        check_choice("correlation", correlation, ("pearson", "spearman"))
        check_choice("search", search, ("binary", "linear"))
        check_range("tolerance", tolerance, 0, 1)
        check_range("niter", 0 if niter is None else niter, 0, 1e18, integer=True)
        check_range("seed", seed, 0, 2**63, integer=True)
        if partitioner == "kmeans" and correlation != "pearson":
            raise DaskgenError(
                "partitioner='kmeans' uses Euclidean distance and takes no correlation; got "
                f"{correlation!r}."
            )
        return cls(partitioner, metric, reducer, correlation, tolerance, niter, search, seed)

    def check_inputs(self, thresholds: list[float], n_samples: int) -> None:
        for threshold in thresholds:
            check_range("threshold", threshold, 0, 1)
        min_samples = 8 if self.metric == "stdmi" else 3  # eight give two bins
        if n_samples < min_samples:
            raise DaskgenError(
                f"Grouping features needs {min_samples} samples or more; got {n_samples}."
            )
        null_information = np.log(count_bins(n_samples)) / np.log(n_samples)
        if self.metric == "stdmi" and min(thresholds) <= null_information:
            logger.warning(
                f"With {n_samples:,} samples, a large group's standardized mutual information is "
                f"about {null_information:.2f}, so threshold={min(thresholds):g} may merge "
                "unrelated features. Increase it."
            )

    @property
    def needs_only_products(self) -> bool:
        """Whether the merge loop needs only the features' cross-products."""
        parts = self.metric, self.reducer, self.correlation
        return self.partitioner != "kmeans" and parts == ("icc", "mean", "pearson")

    def build_measure(self, values: Array) -> InformationMeasure:
        return (
            wrap_custom_metric(self.metric, values)
            if callable(self.metric)
            else METRICS[self.metric](values)
        )

    def resolve_max_failures(self, n_features: int) -> int:
        return max(10, round(0.2 * n_features)) if self.niter is None else int(self.niter)

    def to_attrs(self) -> dict[str, Any]:
        """Return the options as attributes for a result."""
        options = {name: value for name, value in vars(self).items() if value is not None}
        return {name: "custom" if callable(value) else value for name, value in options.items()}
