"""The survey's cohorts: a small one, and seven of one size that stress different code paths."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

import daskgen as dg
from benchmarks import imputed
from daskgen import simulate


class Shape(NamedTuple):
    n_samples: int
    n_variants: int
    missing_rate: float = 0.005


SHAPES = {
    "small": Shape(1_000, 10_000),
    "plain": Shape(5_000, 40_000),
    "wide": Shape(250, 800_000),
    "tall": Shape(50_000, 4_000),
    "missing": Shape(5_000, 40_000, 0.1),
    "dosages": Shape(5_000, 40_000, 0),
    "scattered": Shape(5_000, 40_000),  # a random half of the samples and variants of a larger one
    "foreign": Shape(5_000, 40_000),  # written by xarray, and so without packed genotypes
}
SIZES = ("small", "plain", "wide", "tall")  # for a job that does not depend on what the calls are
ANY_SHAPE = ("small", "plain")  # for one that does not depend on the shape either
_LABEL_COST = 2000  # reading a sample's or a variant's labels, and writing its line, in calls


def estimate_pass_cost(shape: Shape) -> float:
    return (shape.n_samples + _LABEL_COST) * (shape.n_variants + _LABEL_COST)


def estimate_pairwise_cost(shape: Shape) -> float:
    return (shape.n_samples + _LABEL_COST) * estimate_pass_cost(shape)


@dataclass(frozen=True)
class Inputs:
    """The inputs that commands may name: `genotypes` and the files in `directory`."""

    name: str
    directory: Path
    shape: Shape

    @property
    def genotypes(self) -> str:
        lists = f" --keep {self.directory}/samples.id --extract {self.directory}/variants.id"
        return f"{self.directory}/cohort.vcz" + lists * (self.name == "scattered")

    def read_lines(self, name: str) -> list[str]:
        return (self.directory / name).read_text().split()

    def open(self) -> xr.Dataset:
        ds = dg.open_store(self.directory / "cohort.vcz")
        if self.name != "scattered":
            return ds
        return dg.select(
            ds, samples=self.read_lines("samples.id"), variants=self.read_lines("variants.id")
        )


def prepare_inputs(name: str, scale: float, cache: Path) -> Inputs:
    """Write the shape's files, unless they are cached."""
    shape = SHAPES[name]
    if name != "small":
        sizes = (max(round(size * math.sqrt(scale)), 200) for size in shape[:2])
        shape = Shape(next(sizes), next(sizes), shape.missing_rate)
    data = Inputs(name, cache / f"survey-{scale:g}" / name, shape)
    if not (data.directory / "pheno.tsv").exists():
        data.directory.mkdir(parents=True, exist_ok=True)
        _write_inputs(data)
    return data


def _write_inputs(data: Inputs) -> None:
    shape, directory, factor = data.shape, data.directory, 1 + (data.name == "scattered")
    cohort = simulate.cohort(factor * shape[0], factor * shape[1], related_fraction=0.1, seed=7)
    cohort, store = replace(cohort, missing_rate=shape.missing_rate), directory / "cohort.vcz"
    if data.name == "dosages":
        imputed.write_store(cohort, store)
    elif data.name == "foreign":
        cohort.to_store(directory / "native.vcz", overwrite=True)
        native_ds = dg.open_store(directory / "native.vcz").chunk(variants=1000, samples=10_000)
        for name in ("variant_id", "variant_allele"):
            native_ds[name].load()  # xarray writes only text that is in memory
        native_ds.to_zarr(store, mode="w", zarr_format=2, consolidated=True)
    else:
        cohort.to_store(store, overwrite=True)
    ds, rng = dg.open_store(store), np.random.default_rng(0)
    if data.name == "scattered":
        ds = dg.select(
            ds, **{d: rng.permutation(ds.sizes[d]) % 2 == 0 for d in ("samples", "variants")}
        )
    for dim in ("sample", "variant"):
        (directory / f"{dim}s.id").write_text("\n".join(ds[f"{dim}_id"].values))
    ids = ds["variant_id"].values
    (directory / "typed.id").write_text("\n".join(ids[::5]))
    (directory / "instrument.id").write_text(ids[len(ids) // 2])
    pd.DataFrame({"ID": ids, "A1": ds["variant_allele"].values[:, 1]}).assign(
        weight=rng.normal(size=len(ids))
    ).to_csv(directory / "weights.tsv", sep="\t", index=False)
    samples = cohort.samples
    samples[["family", "father", "mother"]].to_csv(directory / "pedigree.tsv", sep="\t", na_rep="0")
    table = simulate.covariates(cohort, 7)
    table.assign(
        height=simulate.trait(ds, covariates=table, polygenic=0.3).values,
        asthma=simulate.trait(ds, family="logistic", covariates=table, prevalence=0.3).values,
        exposure=simulate.trait(ds, seed=1).values,
        population=samples["population"],
    ).to_csv(directory / "pheno.tsv", sep="\t", na_rep="NA")
