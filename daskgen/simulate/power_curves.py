"""Power of a GWAS, as the fraction of simulated traits in which a variant is significant."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.labels import check_genotypes, make_provenance_attrs, make_string_variable
from daskgen.dataset.select import select
from daskgen.engine.resources import get_current_workers
from daskgen.errors import DaskgenError, check_range
from daskgen.log import logger, suppress_info_logs
from daskgen.models.design import Covariates
from daskgen.simulate.causal import load_named_variants
from daskgen.simulate.outcomes import OutcomeModel, as_finite_array
from daskgen.simulate.predictors import LinearPredictor, PredictorOptions, align_covariates
from daskgen.typing import Array

_MAX_TRAITS = 1_000_000
_SCAN_BYTES = 1 << 31
_CACHED_VALUES, _MIN_BATCH_TRAITS = 3_000_000, 32  # per scan, unless a GRM is shared
_Z_95 = 1.959964  # for 95% confidence intervals


def power(
    ds: xr.Dataset,
    variants: str | Sequence[str],
    effects: float | Sequence[float],
    *,
    family: str = "linear",
    alpha: float = 5e-8,
    sample_sizes: Sequence[int] | None = None,
    replicates: int = 200,
    covariates: Covariates = None,
    polygenic: float | None = None,
    grm: Any = None,
    prevalence: float = 0.1,
    link: str | None = None,
    mean: float | None = None,
    dispersion: float | None = None,
    proportions: Sequence[float] | None = None,
    censoring: float | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Estimate the power of `gwas` by simulation, for each variant, effect and sample size.

    Replicates are tested in batches, as the traits of one `gwas` call.

    Parameters
    ----------
    ds
        Genotypes.
    variants
        IDs or CONTIG:POSITION:REF:ALT keys. Traits are simulated separately for each.
    effects
        Effects per ALT allele on the linear predictor; for a linear trait, in standard deviations
        of the trait without the variant. Zero is always included, and gives the type I error rate.
    alpha
        The significance level.
    sample_sizes
        Sizes of random subsets, stratified by the variant's genotype; by default all samples.
    replicates
        The number of traits per variant, effect and sample size.
    covariates, polygenic, grm
        As for `trait`. The scan adjusts for the covariates, and uses the mixed model for linear and
        logistic traits with a polygenic term. That term excludes variants within 1 Mb of the tested
        ones.
    family, prevalence, link, mean, dispersion, proportions, censoring, seed
        As for `trait`.

    Returns
    -------
    A Dataset with `variant_id` and `variant_frequency`; `power` and its 95% Wilson confidence
    interval `power_low` to `power_high`, over (variants, effects, sample_sizes); and each
    replicate's `neg_log10_p`, which is NaN where the variant was too rare to test.

    Raises
    ------
    DaskgenError
        If a name does not match exactly one variant, or over 1,000,000 traits are requested.

    Examples
    --------
    >>> result = dg.simulate.power(ds, "v1", [0.5], alpha=0.01, replicates=20)
    >>> result.effects.values.tolist(), result.power.shape
    ([0.0, 0.5], (1, 2, 1))
    """
    outcome = OutcomeModel(family, prevalence, link, mean, dispersion, proportions, censoring)
    check_range("alpha", alpha, 1e-300, 1)
    check_range("replicates", replicates, 1, _MAX_TRAITS, integer=True)
    check_range("polygenic", polygenic or 0, 0, 1)
    check_genotypes(ds)
    names = np.ravel(np.array(variants, object)).tolist()
    betas, n_samples = (
        np.unique(np.append(as_finite_array("effects", effects), 0)),
        ds.sizes["samples"],
    )
    sizes = np.ravel(n_samples if sample_sizes is None else sample_sizes).tolist()
    for size in sizes or [None]:
        check_range("Each sample size", size, min(10, n_samples), n_samples, integer=True)
    sizes = sorted(set(sizes))
    shape = len(names), len(betas), len(sizes), replicates
    if np.prod(shape) > _MAX_TRAITS:
        raise DaskgenError(
            f"power simulates at most {_MAX_TRAITS:,} traits; got {np.prod(shape):,}. Use fewer "
            "replicates, variants, effects or sample_sizes."
        )
    rows, dosages = load_named_variants(ds, names)
    background = _exclude_tested_regions(ds if grm is None else grm, ds, rows) if polygenic else grm
    predictor_options = PredictorOptions(
        n_causal=0, polygenic=polygenic, grm=background, covariates=covariates
    )
    base = predictor_options.simulate_predictor(ds, outcome, replicates, seed)
    options: dict[str, Any] = {"link": link} if family == "ordinal" else {}
    if polygenic and family in ("linear", "logistic"):
        from daskgen.simulate.random_effects import as_relationship_matrix

        options = {"grm": ds if grm is None else as_relationship_matrix(grm), "seed": seed}

    logger.info(f"Testing {np.prod(shape):,} simulated {family} traits.")
    traits = _iter_traits(base, outcome, dosages, betas, sizes, seed)
    tested_ds, variant_indices = select(ds, variants=rows), np.searchsorted(np.unique(rows), rows)
    neg_log10_p = _scan_traits(tested_ds, traits, base.samples, covariates, family, options)
    neg_log10_p = neg_log10_p[
        variant_indices.repeat(neg_log10_p.shape[1] // len(rows)), np.arange(neg_log10_p.shape[1])
    ]
    neg_log10_p = neg_log10_p.reshape(len(names), len(sizes), len(betas), replicates).swapaxes(1, 2)
    _warn_on_invalid_tests(neg_log10_p, neg_log10_p[:, betas == 0])

    rate, wilson_term = (neg_log10_p > -np.log10(alpha)).mean(axis=-1), _Z_95**2 / replicates
    half_width = np.sqrt(wilson_term * rate * (1 - rate) + wilson_term**2 / 4)
    dims = "variants", "effects", "sample_sizes"
    arrays = {
        "power": (dims, rate),
        "power_low": (
            dims,
            np.clip((rate + wilson_term / 2 - half_width) / (1 + wilson_term), 0, rate),
        ),
        "power_high": (
            dims,
            np.clip((rate + wilson_term / 2 + half_width) / (1 + wilson_term), rate, 1),
        ),
        "neg_log10_p": ((*dims, "replicates"), neg_log10_p),
        "variant_id": make_string_variable("variants", names),
        "variant_frequency": ("variants", dosages.mean(axis=1) / 2),
    }
    outcome_options = {name: value for name, value in vars(outcome).items() if value is not None}
    attrs = make_provenance_attrs(
        "power",
        **outcome_options,
        alpha=alpha,
        polygenic=polygenic or 0,
        replicates=replicates,
        seed=seed,
    )
    return xr.Dataset(arrays, {"effects": betas, "sample_sizes": sizes}, attrs)


def _exclude_tested_regions(grm: Any, ds: xr.Dataset, rows: Array) -> Any:
    """If `grm` is genotypes, drop the variants near `rows`, which would add to their effects."""
    from daskgen.kinship.grm_input import is_genotypes
    from daskgen.kinship.proximal_variants import exclude_proximal_variants

    return exclude_proximal_variants(grm, ds, rows) if is_genotypes(grm) else grm


def _iter_traits(
    base: LinearPredictor,
    outcome: OutcomeModel,
    dosages: Array,
    betas: Array,
    sizes: list[int],
    seed: int,
) -> Iterator[Array]:
    """Yield each trait stacked on its events, if any. Effects share noise, for smooth curves."""
    order = base.rng.permutation(len(base.samples))
    for dosage, size in product(dosages, sizes):
        quantile_indices = ((np.arange(size) + 0.5) * len(order) / size).astype(np.intp)
        sample_indices = order[np.argsort(dosage[order], kind="stable")[quantile_indices]]
        effects = np.outer(betas, dosage[sample_indices] - dosage.mean())
        for replicate in _iter_replicates(base, outcome, sample_indices, effects, seed):
            columns = np.full((len(replicate), len(order)), np.nan)
            for column, (values,) in zip(columns, replicate, strict=True):
                column[sample_indices] = values
            yield columns


def _iter_replicates(
    base: LinearPredictor, outcome: OutcomeModel, sample_indices: Array, effects: Array, seed: int
) -> Iterator[Sequence[Array]]:
    """Yield values and optional events at `sample_indices`, per row of `effects` and replicate."""

    def draw_traits(effect: Array | float) -> list[Array]:
        predictor = base.values.take(sample_indices, axis=-1)
        predictor += effect
        rng = np.random.default_rng([seed, 4, len(sample_indices)])
        return [a for a in outcome.draw(predictor, base.noise_fraction, None, rng) if a is not None]

    if outcome.family == "linear":  # effects are additive, so one draw serves all
        yield from ([values + effect] for effect, values in product(effects, *draw_traits(0.0)))
    else:
        for effect in effects:
            yield from zip(*draw_traits(effect), strict=True)


def _scan_traits(
    ds: xr.Dataset,
    traits: Iterator[Array],
    samples: pd.Index,
    covariates: Covariates,
    family: str,
    options: Mapping[str, Any],
) -> Array:
    """Return the (variants, traits) array of -log10 p."""
    from daskgen.association.gwas import gwas

    n_columns = (
        1
        if covariates is None
        else 1 + pd.get_dummies(align_covariates(covariates, samples)).shape[1]
    )
    vector_count = 2 if family == "linear" else 2 * n_columns + 15
    available_bytes = min(get_current_workers().task_memory // 2, _SCAN_BYTES)
    batch_size, parts = max(available_bytes // (vector_count * (48 * len(samples) + 20_000)), 1), []
    if "grm" not in options:
        batch_size = min(batch_size, max(_CACHED_VALUES // len(samples), _MIN_BATCH_TRAITS))
    while batch := list(islice(traits, batch_size)):
        names = [f"simulated trait {number}" for number in range(len(batch))]
        values, *events = (
            pd.DataFrame(cells.T, samples, names, copy=False) for cells in np.stack(batch, axis=1)
        )
        gwas_options = {**options, **({"event": events[0]} if events else {})}
        with suppress_info_logs():  # gwas would log each of thousands of traits
            hits = gwas(ds, values, covariates, family=family, refit_below=0, **gwas_options)
        parts.append(hits["variant_neg_log10_p"].values)
    return np.hstack(parts)


def _warn_on_invalid_tests(neg_log10_p: Array, null: Array) -> None:
    if untested_fraction := np.isnan(neg_log10_p).mean():
        logger.warning(
            "The variant is too rare to test, or is collinear with the covariates, for "
            f"{untested_fraction:.0%} of the traits. These count as not significant."
        )
    type_i_error = (null > -np.log10(0.05)).mean(axis=-1).max()
    if type_i_error > 0.05 + 4 * np.sqrt(0.05 * 0.95 / null.shape[-1]):
        logger.warning(
            f"The type I error rate at p < 0.05 is up to {type_i_error:.0%}, so the test is "
            "inflated and power is overestimated. Adjust for ancestry, or use unrelated samples."
        )
