"""Scan null traits, and print the ratio of observed to expected counts of small p-values.

python -m benchmarks.calibration [--figure qq.png] [--scale 0.1]
"""

import argparse
import logging
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from scipy.special import expit

import daskgen as dg
from benchmarks.measure import print_cells, print_header
from daskgen.batching import ceil_div
from daskgen.typing import Array

N_SAMPLES, N_VARIANTS, N_TRAITS = 10_000, 200_000, 10
LEVELS = (2, 3, 4, 5)  # -log10 p
MAC_BINS = {"5-19": (5, 20), "20-99": (20, 100), "100-999": (100, 1000), "1,000+": (1000, np.inf)}


class Case(NamedTuple):
    draw: Callable[[np.random.Generator, Array], Array]  # traits, from a linear predictor
    options: dict[str, Any]
    p: str = "variant_neg_log10_p"
    n_traits: int = N_TRAITS


def _draw_rare_binary(generator: np.random.Generator, predictor: Array) -> Array:
    return generator.random(predictor.shape) < expit(predictor - 4.85)


def _draw_overdispersed(generator: np.random.Generator, predictor: Array) -> Array:
    return generator.poisson(generator.gamma(0.5, np.exp(predictor)))


def _draw_ordinal(generator: np.random.Generator, predictor: Array) -> Array:
    return np.digitize(generator.logistic(predictor), [3.4, 4.2, 5.5])


def _draw_multinomial(generator: np.random.Generator, predictor: Array) -> Array:
    utility = predictor[..., None] * [0, 1, -0.5] + [0, -2, -4.6]
    return generator.gumbel(utility).argmax(axis=-1)


def _make_survival_sampler(rate: float) -> Callable[[np.random.Generator, Array], Array]:
    """Return a sampler of survival times, which are negative if censored."""

    def draw_times(generator: np.random.Generator, predictor: Array) -> Array:
        time = generator.exponential(np.exp(-predictor) / rate)
        end = generator.uniform(0.5, 1.5, time.shape)
        return np.where(time < end, time, -end)

    return draw_times


def _draw_heteroscedastic(generator: np.random.Generator, predictor: Array) -> Array:
    return generator.normal(predictor, np.exp(predictor / 2))


NO_SADDLEPOINT = {"saddlepoint": False}
AGE_INTERACTION = {"family": "linear", "interaction": "age"}
CASES = {
    "linear": Case(lambda generator, x: generator.normal(x), {"family": "linear"}, n_traits=40),
    "logistic, 1% cases": Case(_draw_rare_binary, {"family": "logistic"}),
    "logistic, no saddlepoint": Case(_draw_rare_binary, {"family": "logistic", **NO_SADDLEPOINT}),
    "Poisson, mean 0.02": Case(lambda rng, x: rng.poisson(np.exp(x - 4.2)), {"family": "poisson"}),
    "Poisson, overdispersed": Case(_draw_overdispersed, {"family": "poisson"}),
    "negative binomial": Case(_draw_overdispersed, {"family": "negative-binomial"}),
    "gamma": Case(lambda rng, x: rng.gamma(1, np.exp(x)), {"family": "gamma"}),
    "inverse Gaussian": Case(lambda rng, x: rng.wald(np.exp(x), 2), {"family": "inverse-gaussian"}),
    "ordinal, 96% lowest": Case(_draw_ordinal, {"family": "ordinal"}),
    "multinomial, 1% rarest": Case(_draw_multinomial, {"family": "multinomial"}, n_traits=5),
    "Cox, 1% events": Case(_make_survival_sampler(0.008), {"family": "cox"}),
    "Cox, 60% events": Case(_make_survival_sampler(1), {"family": "cox"}),
    "Cox, no saddlepoint": Case(_make_survival_sampler(0.008), {"family": "cox", **NO_SADDLEPOINT}),
    "interaction, heteroscedastic": Case(
        _draw_heteroscedastic, AGE_INTERACTION, "variant_interaction_neg_log10_p", 5
    ),
    "joint, 1% cases": Case(
        _draw_rare_binary,
        AGE_INTERACTION | {"family": "logistic", **NO_SADDLEPOINT},
        "variant_joint_neg_log10_p",
        5,
    ),
}


def _run_scan(case: Case, ds: xr.Dataset, covariates: pd.DataFrame) -> tuple[Array, Array]:
    """The ALT frequencies and the -log10 p, as variants x traits."""
    standardized = ((covariates - covariates.mean()) / covariates.std()).to_numpy()
    predictor = np.tile(standardized[:, :3] @ [[0.5], [0.3], [0.4]], case.n_traits)
    traits = pd.DataFrame(case.draw(np.random.default_rng(1), predictor), covariates.index)
    options: dict[str, Any] = case.options | {"refit_below": 0}
    if options["family"] == "cox":
        traits, options["event"] = traits.abs(), traits > 0
    hits = dg.gwas(ds, traits, covariates, **options)
    # The categories of a multinomial trait repeat its p.
    hits = hits.isel(traits=slice(None, None, hits.sizes["traits"] // case.n_traits))
    return hits.variant_frequency.values, hits[case.p].values


def _format_excess(neg_log10_p: Array) -> list[str]:
    counts = [np.count_nonzero(neg_log10_p > level) for level in LEVELS]
    expected = [len(neg_log10_p) / 10**level for level in LEVELS]
    return [
        f"{count / expected_count:.2f} ({count:,})"
        for count, expected_count in zip(counts, expected, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", type=Path, help="also save QQ plots here")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scale", type=float, default=1, help="of the number of variants")
    options = parser.parse_args()
    logging.getLogger("daskgen").setLevel(logging.WARNING)
    cohort = dg.simulate.cohort(N_SAMPLES, round(N_VARIANTS * options.scale), kind="sequence")
    covariates = dg.simulate.covariates(cohort, 7)
    n_rows = ceil_div(len(options.cases), 3)
    figure = Figure(figsize=(12, 4 * n_rows), layout="constrained")
    print_header(["Trait", "Minor alleles", "Tests", *(f"p < 1e-{level}" for level in LEVELS)])
    with TemporaryDirectory() as directory:
        cohort.to_store(Path(directory, "null.vcz"))
        ds = dg.open_store(Path(directory, "null.vcz"))
        for index, name in enumerate(options.cases, 1):
            frequency, values = _run_scan(CASES[name], ds, covariates)
            mac = np.rint(2 * N_SAMPLES * np.minimum(frequency, 1 - frequency))
            for label, (low, high) in MAC_BINS.items():
                tested = values[(mac >= low) & (mac < high) & ~np.isnan(values)]
                print_cells([name, label, f"{len(tested):,}", *_format_excess(tested)])
            pooled = {"variant_neg_log10_p": (("variants", "traits"), values.reshape(-1, 1))}
            dg.plot.qq(
                xr.Dataset(pooled, {"traits": [name]}), ax=figure.add_subplot(n_rows, 3, index)
            )
    if options.figure:
        figure.savefig(options.figure, dpi=80)


if __name__ == "__main__":
    main()
