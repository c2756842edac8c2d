"""Fit the null models of a scan, per sample set, LOCO group and chromosome type."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.delayed import Delayed

from daskgen.association.retest import HitRetest
from daskgen.association.scan import ModelGroups
from daskgen.association.scan_graph import ScanModels
from daskgen.dataset.contigs import ContigKind
from daskgen.dataset.ploidy import PloidyModel
from daskgen.engine.blas import limit_blas_threads
from daskgen.engine.coding import Coding
from daskgen.engine.tasks import broadcast_value, create_task
from daskgen.errors import format_examples
from daskgen.kernels.saddlepoint import SERIES_ORDER
from daskgen.log import logger
from daskgen.models.design import Design, Traits
from daskgen.models.glm import FAMILIES, FamilyOptions, NullModel, build_null_models
from daskgen.models.glm.linear import LeastSquaresTest
from daskgen.typing import Array

if TYPE_CHECKING:
    from daskgen.models.lmm.dispatch import MixedModelFitter

type DesignPairs = Sequence[tuple[Design, Design]]  # each design, and its counterpart for X and Y


def find_sex_linked_variants(ploidy: PloidyModel, n_variants: int) -> Array:
    if ploidy.kinds is None:
        return np.zeros(n_variants, bool)
    return (ploidy.kinds == ContigKind.X) | (ploidy.kinds == ContigKind.Y)


def fit_model_groups(
    designs: DesignPairs, fit_design: Callable[[Design], Sequence[Any]]
) -> dict[int, ModelGroups]:
    """Apply `fit_design` to each design. Key 0 is for the autosomes, and key 1 for X and Y."""
    with limit_blas_threads():
        autosomal_groups = [(design.samples, fit_design(design)) for design, _ in designs]
        sex_adjusted_groups = [
            group if sex_design is design else (sex_design.samples, fit_design(sex_design))
            for (design, sex_design), group in zip(designs, autosomal_groups, strict=True)
        ]
    return {0: autosomal_groups, 1: sex_adjusted_groups}


class NullFitter:
    """Fits the null models of a scan of unrelated samples. Subclasses allow for relatedness."""

    def __init__(self, options: FamilyOptions) -> None:
        self._options = options

    def select_traits(self, traits: Traits) -> Traits:
        """Return the rows of `traits` that this model can use."""
        return traits

    def fit(self, designs: DesignPairs, ploidy: PloidyModel, n_variants: int) -> ScanModels:
        """Fit every design, and assign each variant to a group of models."""
        groups = fit_model_groups(designs, partial(build_null_models, options=self._options))
        linear_tests = _get_linear_tests([*groups[0], *groups[1]])
        result_names = {}
        if FAMILIES[self._options.family].values == "category":
            result_names = {
                trait: model.traits
                for (design, _), (_, models) in zip(designs, groups[0], strict=True)
                for trait, model in zip(design.traits, models, strict=True)
            }
        return ScanModels(
            {key: broadcast_value(value) for key, value in groups.items()},
            find_sex_linked_variants(ploidy, n_variants).view(np.int8),
            tuple(dict.fromkeys(name for model in groups[0][0][1] for name in model.outputs)),
            sum(_count_vectors(design, self._options) for design, _ in designs)
            + max(map(_count_correction_vectors, groups.values())),
            are_fitted=True,
            result_names=result_names,
            attrs=_report_linear_corrections(
                [test.traits[0] for test in linear_tests if test.weights is not None],
                [test.traits[i] for test in linear_tests for i in test.tails.distributions],
            ),
        )

    def compute_fingerprint(self, designs: Sequence[Design]) -> str:
        """Return a fingerprint of any inputs other than `designs`, for resuming a scan."""
        return ""


class MixedNullFitter(NullFitter):
    """Fits mixed null models. A variant's key is twice its LOCO group, plus one on X and Y."""

    def __init__(self, mixed: MixedModelFitter, coding: Coding) -> None:
        self._mixed, self._coding = mixed, coding

    def compute_fingerprint(self, designs: Sequence[Design]) -> str:
        return self._mixed.compute_fingerprint(designs)

    def fit(self, designs: DesignPairs, ploidy: PloidyModel, n_variants: int) -> ScanModels:
        mixed, coding = self._mixed, self._coding
        is_sex_linked = find_sex_linked_variants(ploidy, n_variants)
        group_keys = 2 * mixed.loco_groups + is_sex_linked
        keys, tasks_by_design = np.unique(group_keys).tolist(), []
        # cached so that designs share one mask
        get_variant_mask = cache(lambda selected_keys: np.isin(group_keys, selected_keys))
        for design, sex_design in designs:
            tasks_by_key: dict[int, Delayed] = {}
            is_sex_adjusted = {key: bool(key % 2) and sex_design is not design for key in keys}
            for fitted_design, sex_adjusted in ((design, False), (sex_design, True)):
                if selected_keys := [key for key in keys if is_sex_adjusted[key] == sex_adjusted]:
                    with limit_blas_threads():
                        tasks = mixed.fit(fitted_design, get_variant_mask(tuple(selected_keys)))
                    tasks_by_key |= {key: tasks[key // 2] for key in selected_keys}
            tasks_by_design.append(tasks_by_key)
        masks = broadcast_value([design.samples for design, _ in designs])
        groups = {
            key: create_task(
                _pair_masks_with_models,
                masks,
                *(tasks_by_key[key] for tasks_by_key in tasks_by_design),
            )
            for key in keys
        }
        vector_count = sum(
            len(design.traits) * (3 * len(design.columns) + 20) for design, _ in designs
        )
        non_normal = [
            trait
            for pair in designs
            for design in pair
            for trait in mixed.find_saddlepoint_traits(design)
        ]
        retest = HitRetest(
            partial(mixed.retest_hits, coding=coding), is_sex_linked | (coding.model != "additive")
        )
        return ScanModels(
            groups,
            group_keys,
            mixed.outputs,
            vector_count,
            retest if mixed.is_calibrated else None,
            attrs=mixed.attrs | _report_linear_corrections([], non_normal),
            trait_values=mixed.variance_components,
        )


def _get_linear_tests(groups: ModelGroups) -> list[LeastSquaresTest]:
    return [test for _, tests in groups for test in tests if isinstance(test, LeastSquaresTest)]


def _report_linear_corrections(weighted: list[str], non_normal: list[str]) -> dict[str, str]:
    """Log which linear traits are weighted or use the saddlepoint, and return them as `attrs`."""
    corrections = {
        ("weighted_traits", "inverse-variance weights (unequal residual variance)"): weighted,
        ("saddlepoint_traits", "saddlepoint p-values (non-normal residuals)"): non_normal,
    }
    applied = {key: list(dict.fromkeys(traits)) for key, traits in corrections.items() if traits}
    if applied:
        parts = (f"{text} for {format_examples(traits)}" for (_, text), traits in applied.items())
        logger.info(f"Using {'; '.join(parts)}.")
    return {name: ", ".join(traits) for (name, _), traits in applied.items()}


def _count_correction_vectors(groups: ModelGroups) -> int:
    """Return the number of sample-length vectors that weights and residual cumulants add."""
    return sum(
        (SERIES_ORDER + 2) * len(test.tails.distributions)
        + (test.weights is not None) * (test.vectors.shape[1] + 1)
        for test in _get_linear_tests(groups)
    )


def _pair_masks_with_models(masks: Sequence[Array], *models: Sequence[NullModel]) -> ModelGroups:
    return list(zip(masks, models, strict=True))


def _count_vectors(design: Design, options: FamilyOptions) -> int:
    """Return the number of sample-length vectors that the tests of `design` hold in memory."""
    n_traits, n_columns = len(design.traits), len(design.columns)
    n_levels = max(map(len, design.levels.values()), default=0)
    vectors_per_trait = 1 if options.family == "linear" else 2 * (n_columns + n_levels) + 5
    if FAMILIES[options.family].values == "category":
        vectors_per_trait *= n_levels * (n_levels - 1) // 2
    if options.interaction:
        vectors_per_trait += 18 * n_columns + 2 * n_levels + 15
    return n_traits * vectors_per_trait + n_columns
