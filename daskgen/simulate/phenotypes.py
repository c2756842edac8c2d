"""Simulated covariates, and traits with known causal variants."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from daskgen.errors import DaskgenError, check_range
from daskgen.models.design import Covariates
from daskgen.simulate.cohorts import Cohort
from daskgen.simulate.outcomes import OutcomeModel
from daskgen.simulate.predictors import COVARIATE_STREAM, EffectsLike, PredictorOptions, make_rng
from daskgen.typing import Array


@dataclass(frozen=True)
class Trait:
    """Simulated traits and their true effects.

    Attributes
    ----------
    table
        Indexed by sample ID, with a column per trait and replicate: `trait`, or `trait_1`,
        `trait_2`, ..., with the suffix `_r1`, `_r2`, ... if there are several replicates.
    causal
        The causal variants, indexed by row in the genotypes: `variant_id` (if the genotypes have
        that variable; CONTIG:POSITION:REF:ALT for a missing or ambiguous ID), ALT `frequency`, and
        `effect` per ALT allele on the linear predictor (`effect_1`, ... for several traits).
    variances
        The (components, traits, traits) covariances on the linear predictor, for the polygenic term
        and each further component.
    events
        For the cox family, like `table` with `event` in place of `trait`: 1, or 0 if censored.
    """

    table: pd.DataFrame
    causal: pd.DataFrame
    variances: Array
    events: pd.DataFrame | None = None

    @property
    def values(self) -> pd.Series:
        """The only column of `table`. Cases are 1 and controls 0."""
        if self.table.shape[1] > 1:
            raise DaskgenError(
                f"values needs a single trait and replicate; got {self.table.shape[1]} columns. "
                "Use .table."
            )
        return self.table.iloc[:, 0]


def covariates(cohort: Cohort, n: int = 12, seed: int = 0) -> pd.DataFrame:
    """Simulate numeric covariates, including the ancestry fractions that confound a GWAS.

    Parameters
    ----------
    cohort
        The simulated cohort.
    n
        The number of columns, taken in this order: `age`, `sex` (0 or 1), every ancestry fraction
        but the last (`ancestry_1`, ...), then standard normal `measure_1`, ...
    seed
        The random seed of every column except ancestry.

    Returns
    -------
    pandas.DataFrame
        Indexed by sample ID.

    Raises
    ------
    DaskgenError
        If `n` is not a positive integer.

    Examples
    --------
    >>> list(dg.simulate.covariates(dg.simulate.cohort(50, 300), 3))
    ['age', 'sex', 'ancestry_1']
    """
    check_range("n", n, 1, 1e6, integer=True)
    rng = make_rng(seed, COVARIATE_STREAM)
    table = cohort.samples.filter(like="ancestry_").iloc[:, :-1].copy()
    table.insert(0, "age", rng.integers(40, 70, len(table)))
    table.insert(1, "sex", rng.integers(0, 2, len(table)))
    measures = rng.standard_normal((max(0, n - table.shape[1]), len(table)))
    names = [f"measure_{index + 1}" for index in range(len(measures))]
    return table.join(pd.DataFrame(measures.T, table.index, names)).iloc[:, :n]


def trait(
    ds: Any,
    *,
    family: str = "linear",
    n_causal: int | None = None,
    heritability: float = 0.2,
    effects: EffectsLike | None = None,
    polygenic: Any = None,
    grm: Any = None,
    components: Sequence[tuple[Any, Any]] = (),
    residual_correlation: Any = None,
    covariates: Covariates = None,
    covariate_effects: Mapping[str, float] | None = None,
    prevalence: float = 0.1,
    link: str | None = None,
    mean: float | None = None,
    dispersion: float | None = None,
    proportions: Sequence[float] | None = None,
    censoring: float | None = None,
    replicates: int = 1,
    seed: int = 0,
) -> Trait:
    """Simulate traits from variants, covariates and random effects, under a model of `gwas`.

    Variance fractions refer to the trait, or to its liability: the linear predictor plus the
    family's residual. `effects` and `covariate_effects` add to that variance.

    Parameters
    ----------
    ds
        Genotypes, a result of `pedigree.read`, or a GRM.
    family
        "linear" (with a variance of about 1), "logistic", "poisson", "negative-binomial", "gamma",
        "inverse-gaussian", "ordinal", or "cox" (Weibull times with censoring).
    n_causal
        The number of causal variants, drawn from those with a MAF of at least 5%; it may be 0. The
        default is 10 if there are genotypes and no `effects`.
    heritability
        The variance fraction of the causal variants, split equally. Without genotypes, it is the
        default of `polygenic`.
    effects
        Instead of `n_causal`: effects per ALT allele on the linear predictor, by variant ID. A
        DataFrame has one column per trait.
    polygenic
        The variance fraction of a normal random effect whose covariance is the GRM. For several
        traits, a covariance matrix of fractions.
    grm
        The GRM for `polygenic`: a matrix as for `gwas`, a pedigree, or genotypes. The default is
        `ds`; then every autosomal variant with a MAF of at least 1% has a normal effect, and no GRM
        is formed.
    components
        Further random effects, as (`grm`, `polygenic`) pairs. The first item may also be a Series
        of groups, such as households, whose members share an effect.
    residual_correlation
        The correlation between the traits' residuals: a number or a matrix.
    covariates
        As for `gwas`. Together they explain a tenth of the nongenetic variance.
    covariate_effects
        Instead of that tenth: effects on the linear predictor, by numeric column name.
    prevalence
        Logistic: the fraction of cases.
    link
        Logistic and ordinal: "logit" (the default), "probit", "cloglog" or "cauchy".
    mean
        The mean (for cox, the Weibull scale) at the average linear predictor; by default 0 for
        linear, and otherwise 1.
    dispersion
        Linear: the residual variance. Negative binomial and gamma: the reciprocal of the size or
        shape. Inverse Gaussian: the variance over the mean cubed. Cox: the reciprocal of the
        Weibull shape. The default is 1, except for linear.
    proportions
        Ordinal: the fractions of categories 0, 1, ...; by default four equal ones.
    censoring
        Cox: the fraction of censored times; by default 0.5.
    replicates
        The number of draws of the random effects and residuals. Fixed effects are shared.
    seed
        The random seed of the causal variants, effects and residuals.

    Returns
    -------
    Trait
        The trait's `values` (or a `table` of several), and the `causal` variants.

    Raises
    ------
    DaskgenError
        If the variance fractions sum to 1 or more, or an option does not apply to `family`.

    Examples
    --------
    >>> simulated = dg.simulate.trait(ds, family="logistic", n_causal=3, prevalence=0.3)
    >>> int(simulated.values.sum()), len(simulated.causal)
    (60, 3)
    """
    outcome = OutcomeModel(family, prevalence, link, mean, dispersion, proportions, censoring)
    options = PredictorOptions(
        n_causal=n_causal,
        heritability=heritability,
        effects=effects,
        polygenic=polygenic,
        grm=grm,
        components=components,
        residual_correlation=residual_correlation,
        covariates=covariates,
        covariate_effects=covariate_effects,
    )
    predictor = options.simulate_predictor(ds, outcome, replicates, seed)
    values, events = outcome.draw(
        predictor.values, predictor.noise_fraction, predictor.correlation_root, predictor.rng
    )

    def build_table(name: str, cells: Array) -> pd.DataFrame:
        traits = (
            [f"{name}_{i + 1}" for i in range(cells.shape[1])] if cells.shape[1] > 1 else [name]
        )
        suffixes = [f"_r{i + 1}" for i in range(replicates)] if replicates > 1 else [""]
        names = [trait_name + suffix for suffix in suffixes for trait_name in traits]
        return pd.DataFrame(cells.reshape(len(names), -1).T, predictor.samples, names)

    tables = build_table("trait", values), None if events is None else build_table("event", events)
    return Trait(tables[0], predictor.causal, predictor.variances, tables[1])
