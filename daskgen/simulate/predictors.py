"""The linear predictor of a simulated trait: variants, covariates and random effects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.labels import check_genotypes, get_sample_ids
from daskgen.dataset.samples import make_sample_index, match_rows, take_columns
from daskgen.engine.resources import get_local_workers
from daskgen.errors import DaskgenError, check_range, format_examples
from daskgen.models.design import Covariates, to_covariate_tables
from daskgen.models.phenotypes import parse_covariate
from daskgen.simulate.causal import draw_common_variants, load_named_variants, name_variants
from daskgen.simulate.outcomes import OutcomeModel, as_finite_array
from daskgen.typing import Array

type EffectsLike = Mapping[str, float] | pd.Series | pd.DataFrame

COVARIATE_STREAM, _TRAIT_STREAM = (1, 1), (1, 2)  # independent streams for equal seeds
_COVARIATE_FRACTION = 0.1  # of the nongenetic variance
_BYTES_PER_VALUE = 64


@dataclass(frozen=True)
class LinearPredictor:
    samples: pd.Index
    values: Array  # (replicates, traits, samples); the fixed part is centered
    noise_fraction: Array  # for each trait
    correlation_root: Array | None  # square root of the residual correlation matrix
    causal: pd.DataFrame
    variances: Array
    rng: np.random.Generator  # continues the stream, for the residuals


@dataclass(frozen=True)
class PredictorOptions:
    """The options of `trait` that determine the linear predictor."""

    n_causal: int | None = None
    heritability: float = 0.2
    effects: EffectsLike | None = None
    polygenic: Any = None
    grm: Any = None
    components: Sequence[tuple[Any, Any]] = ()
    residual_correlation: Any = None
    covariates: Covariates = None
    covariate_effects: Mapping[str, float] | None = None

    def simulate_predictor(
        self, ds: Any, outcome: OutcomeModel, replicates: int, seed: int
    ) -> LinearPredictor:
        check_range("heritability", self.heritability, 0, 1 - 1e-9)
        check_range("replicates", replicates, 1, 1e9, integer=True)
        rng = make_rng(seed, _TRAIT_STREAM)
        has_genotypes = isinstance(ds, xr.Dataset) and "call_genotype" in ds
        n_causal, user_effects = self._resolve_n_causal(has_genotypes), self._parse_effects()
        sources, fractions = self._parse_random_terms(ds, has_genotypes)
        n_traits = self._infer_n_traits(fractions, user_effects)
        covariances = np.reshape(
            [f if f.ndim == 2 else np.diag(np.broadcast_to(f, n_traits)) for f in fractions],
            (-1, n_traits, n_traits),
        )
        nongenetic_fraction = (
            1 - self.heritability * (n_causal > 0) - covariances.sum(axis=0).diagonal()
        )
        if nongenetic_fraction.min() < 1e-9:
            raise DaskgenError(
                "The variance fractions of causal variants and random effects must sum to less "
                f"than 1; they sum to {1 - nongenetic_fraction.min():g}. Lower heritability or "
                "polygenic, or set n_causal=0."
            )
        has_covariate_fraction = self.covariates is not None and self.covariate_effects is None
        noise_fraction = nongenetic_fraction * (1 - _COVARIATE_FRACTION * has_covariate_fraction)
        scale, correlation_root = (
            outcome.compute_scale(noise_fraction),
            self._compute_correlation_root(n_traits),
        )
        samples = _build_sample_index(ds, has_genotypes)
        shape = replicates, n_traits, len(samples)
        description = f"Simulating {replicates * n_traits:,} traits of {len(samples):,} samples"
        get_local_workers().reserve_client_memory(
            _BYTES_PER_VALUE * int(np.prod(shape)), description, "lower replicates"
        )

        rows, dosages = np.empty(0, int), np.empty((0, len(samples)))
        if user_effects is not None:
            rows, dosages = load_named_variants(ds, user_effects.index)
            effects = np.broadcast_to(user_effects.to_numpy(float).T, (n_traits, len(rows)))
        else:
            if has_genotypes:
                rows, dosages = draw_common_variants(ds, n_causal, rng)
            signs = rng.choice([-1.0, 1.0], (n_traits, n_causal))
            effects = _scale_effects(dosages, signs, self.heritability * scale**2)
        fixed = effects @ dosages
        fixed += self._compute_covariate_term(
            samples, _COVARIATE_FRACTION * nongenetic_fraction * scale**2, rng
        )
        values = np.broadcast_to(fixed - fixed.mean(axis=1, keepdims=True), shape).copy()
        roots = [
            _compute_matrix_root("A variance fraction or matrix", matrix) for matrix in covariances
        ]
        for number, (source, root) in enumerate(zip(sources, roots, strict=True)):
            if root.any():
                from daskgen.simulate.random_effects import draw_random_effects

                draws = draw_random_effects(
                    source, samples, replicates * n_traits, (seed, 3, number)
                )
                values += (scale[:, None] * root) @ draws.reshape(shape)

        names = [f"effect_{i + 1}" for i in range(n_traits)] if n_traits > 1 else ["effect"]
        causal = pd.DataFrame(effects.T, pd.Index(rows, name="variant"), names)
        causal.insert(0, "frequency", dosages.mean(axis=1) / 2)
        if has_genotypes and "variant_id" in ds:
            causal.insert(0, "variant_id", name_variants(ds, rows))
        variances = covariances * np.outer(scale, scale)
        return LinearPredictor(
            samples, values, noise_fraction, correlation_root, causal, variances, rng
        )

    def _resolve_n_causal(self, has_genotypes: bool) -> int:
        if self.n_causal is not None:
            check_range("n_causal", self.n_causal, 0, 1e9, integer=True)
        if not has_genotypes and (self.n_causal or self.effects is not None):
            raise DaskgenError(
                "n_causal and effects need genotypes. Pass them as ds, and the pedigree as grm."
            )
        if self.n_causal and self.effects is not None:
            raise DaskgenError("Pass n_causal or effects, not both.")
        return (
            10 * (has_genotypes and self.effects is None)
            if self.n_causal is None
            else self.n_causal
        )

    def _parse_effects(self) -> pd.DataFrame | None:
        if self.effects is None:
            return None
        if not isinstance(self.effects, Mapping | pd.Series | pd.DataFrame):
            raise DaskgenError(
                f"effects must map variant IDs to numbers; got {type(self.effects).__name__}."
            )
        effects = pd.Series(self.effects) if isinstance(self.effects, Mapping) else self.effects
        as_finite_array("effects", effects.to_numpy())
        return pd.DataFrame(effects)

    def _parse_random_terms(self, ds: Any, has_genotypes: bool) -> tuple[list[Any], list[Array]]:
        polygenic = (
            self.heritability if self.polygenic is None and not has_genotypes else self.polygenic
        )
        if polygenic is None and self.grm is not None:
            raise DaskgenError("grm needs polygenic, the variance fraction that it explains.")
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in self.components):
            raise DaskgenError(
                "components must be a list of (relationship, variance fraction) pairs."
            )
        polygenic_terms = (
            [] if polygenic is None else [(ds if self.grm is None else self.grm, polygenic)]
        )
        terms = [*polygenic_terms, *self.components]
        return [source for source, _ in terms], [
            as_finite_array("A variance fraction", fraction) for _, fraction in terms
        ]

    def _infer_n_traits(self, fractions: list[Array], user_effects: pd.DataFrame | None) -> int:
        """Infer the trait count. Scalars apply to every trait; a scalar correlation implies two."""
        correlation = self.residual_correlation
        arrays = [
            *fractions,
            as_finite_array("residual_correlation", 0 if correlation is None else correlation),
        ]
        sizes = {size for array in arrays for size in array.shape}
        sizes |= (
            {user_effects.shape[1]}
            if user_effects is not None and user_effects.shape[1] > 1
            else set()
        )
        if len(sizes) > 1 or 0 in sizes or max(array.ndim for array in arrays) > 2:
            raise DaskgenError(
                "Matrices must be square, and agree on the number of traits; they imply "
                f"{' and '.join(map(str, sorted(sizes)))}."
            )
        return sizes.pop() if sizes else 1 + (correlation is not None)

    def _compute_correlation_root(self, n_traits: int) -> Array | None:
        if self.residual_correlation is None:
            return None
        matrix = as_finite_array("residual_correlation", self.residual_correlation)
        matrix = matrix if matrix.ndim else np.where(np.eye(n_traits), 1, matrix)
        if matrix.ndim != 2 or not np.allclose(matrix.diagonal(), 1):
            raise DaskgenError(
                "residual_correlation must be a number or a matrix with a unit diagonal; got "
                f"{matrix.tolist()}."
            )
        return _compute_matrix_root("residual_correlation", matrix)

    def _compute_covariate_term(
        self, samples: pd.Index, variance: Array, rng: np.random.Generator
    ) -> Array | float:
        table = None if self.covariates is None else align_covariates(self.covariates, samples)
        if self.covariate_effects is not None:
            names = list(self.covariate_effects.keys())
            numeric = pd.DataFrame() if table is None else table.select_dtypes(["number", "bool"])
            if unknown := [name for name in names if name not in numeric]:
                raise DaskgenError(f"covariates has no numeric column {format_examples(unknown)}.")
            effects = as_finite_array(
                "covariate_effects", [self.covariate_effects[n] for n in names]
            )
            return numeric[names].to_numpy(float) @ effects if names else 0.0
        if table is None:
            return 0.0
        columns = pd.get_dummies(table).to_numpy(float).T
        weights = rng.standard_normal((len(variance), len(columns)))
        return _scale_effects(columns, weights, variance) @ columns


def make_rng(seed: int, stream: tuple[int, int]) -> np.random.Generator:
    check_range("seed", seed, 0, 2**63, integer=True)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))


def _build_sample_index(ds: Any, has_genotypes: bool) -> pd.Index:
    if has_genotypes:
        check_genotypes(ds)
        return make_sample_index(get_sample_ids(ds), "genotypes").rename("sample_id")
    from daskgen.simulate.random_effects import list_sample_ids

    return make_sample_index(list_sample_ids(ds), "GRM").rename("sample_id")


def _compute_matrix_root(description: str, matrix: Array) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    if values[0] < -1e-9 or not np.allclose(matrix, matrix.T):
        raise DaskgenError(
            f"{description} must be symmetric and positive semidefinite; got "
            f"{matrix.squeeze().tolist()}."
        )
    return vectors * np.sqrt(values.clip(0)) @ vectors.T


def align_covariates(covariates: Covariates, samples: pd.Index) -> pd.DataFrame:
    """Validate `covariates` as `gwas` does, and return them in the order of `samples`."""
    columns = []
    for table in to_covariate_tables(covariates):
        rows = match_rows(samples, table, "covariates")
        columns += take_columns(table, rows)
    if not columns:
        raise DaskgenError("covariates has no columns. Add a column, or pass None.")
    is_incomplete = np.isnan([parse_covariate(column).values for column in columns]).sum(axis=0) > 0
    if is_incomplete.any():
        raise DaskgenError(
            "covariates has missing values for the samples "
            f"{format_examples(samples[is_incomplete])}."
        )
    return pd.concat(columns, axis=1)


def _scale_effects(predictors: Array, weights: Array, variance: Array) -> Array:
    """Convert each trait's `weights` of standardized `predictors` to effects of `variance`."""
    std = predictors.std(axis=1)
    effects = np.divide(weights, std, out=np.zeros_like(weights), where=std > 0)
    total = (effects @ predictors).var(axis=1)
    return effects * np.sqrt(variance / np.where(total > 0, total, 1))[:, None]
