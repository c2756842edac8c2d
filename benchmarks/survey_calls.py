"""The survey's calls of the public functions and figures that have no command."""

from collections.abc import Callable
from functools import cached_property, partial
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

import daskgen as dg
from benchmarks.survey_files import make_file
from benchmarks.survey_shapes import (
    ANY_SHAPE,
    SHAPES,
    SIZES,
    Inputs,
    Shape,
    estimate_pairwise_cost,
    estimate_pass_cost,
)

# The public names that are most of a command's work, where the command has another name.
COMMAND_OF = {
    "king_pairs": "king",
    "ld_prune": "prune",
    "pc_relate_pairs": "pc-relate",
    "pedigree.Disease": "pedigree two-point",
    "pedigree.Pedigree": "pedigree read",
    "polygenic_score": "score",
    "simulate.Cohort": "simulate",
    "simulate.Trait": "simulate-trait",
    "simulate.cohort": "simulate",
    "simulate.power": "power",
    "simulate.trait": "simulate-trait",
    "write_ssf": "ssf",
}


class CallInputs:
    """The arguments of calls. Each is made once, and is not timed."""

    def __init__(self, data: Inputs) -> None:
        self.data, self.pedigree = data, data.directory / "pedigree.tsv"

    @cached_property
    def ds(self) -> xr.Dataset:
        return self.data.open()

    @cached_property
    def pheno(self) -> pd.DataFrame:
        return dg.read_table(self.data.directory / "pheno.tsv")

    @cached_property
    def hits(self) -> xr.Dataset:
        return dg.gwas(self.ds, self.pheno.exposure, family="linear")

    @cached_property
    def components(self) -> xr.Dataset:
        founders = make_file(self.data, "founders.id").read_text().split()
        return dg.pca(self.ds, 5, fit_on=founders)

    @cached_property
    def omics(self) -> xr.DataArray:
        return dg.simulate.omics(n_features=self.data.shape.n_variants // 10)

    @cached_property
    def partition(self) -> xr.Dataset:
        return dg.partition(self.omics, 0.6)

    @cached_property
    def part(self) -> xr.Dataset:
        return dg.select(self.ds, region="22")

    def compute_location_scores(self) -> xr.Dataset:
        typed, loci = (make_file(self.data, name) for name in ("typed.tsv", "loci.tsv"))
        disease = dg.pedigree.Disease("status", (0.01, 0.9, 0.9))
        return dg.pedigree.location_scores(dg.pedigree.read(typed, loci=loci), disease, ["m0"])


TimedCall = Callable[[], object]


class Call(NamedTuple):
    prepare: Callable[[CallInputs], TimedCall]  # gives what is timed
    work: Callable[[Shape], float] = estimate_pass_cost
    shapes: tuple[str, ...] = tuple(SHAPES)


def _build_figure_call(
    name: str, arguments: Callable[[CallInputs], list[Any]], shapes: tuple[str, ...] = ANY_SHAPE
) -> dict[str, Call]:
    """Build a call that draws figure `name` and saves it as PNG or HTML."""

    def render_figure(*values: Any) -> None:
        from matplotlib import pyplot

        figure = getattr(dg.plot, name)(*values)
        if hasattr(figure, "to_html"):
            figure.to_html()
        else:
            pyplot.savefig(BytesIO(), format="png")
            pyplot.close()

    return {
        f"plot.{name}": Call(
            lambda call_inputs: partial(render_figure, *arguments(call_inputs)), shapes=shapes
        )
    }


def _compute_products(ds: xr.Dataset) -> None:
    matrix = dg.GenotypeMatrix(ds, dg.Coding(scale=True))
    matrix @ (matrix.T @ np.random.default_rng(0).normal(size=(matrix.shape[0], 16)))


def _prepare_select(call_inputs: CallInputs) -> TimedCall:
    samples, variants = (
        call_inputs.data.read_lines(f"{kind}.id")[::2] for kind in ("samples", "variants")
    )
    return partial(dg.select, call_inputs.ds, samples=samples, variants=variants)


CALLS = {
    "open_store": Call(lambda g: partial(dg.open_store, g.data.directory / "cohort.vcz")),
    "select": Call(_prepare_select),
    "read_table": Call(
        lambda g: partial(dg.read_table, g.data.directory / "pheno.tsv"), shapes=SIZES
    ),
    "GenotypeMatrix": Call(lambda g: partial(_compute_products, g.ds)),
    "lanczos_svd": Call(lambda g: partial(dg.lanczos_svd, dg.GenotypeMatrix(g.ds), 5)),
    "variant_stats": Call(lambda g: partial(dg.variant_stats, g.ds)),
    "sample_stats": Call(lambda g: partial(dg.sample_stats, g.ds)),
    "exclusions": Call(lambda g: partial(dg.exclusions, dg.qc(g.ds, min_maf=0.1)), shapes=SIZES),
    "long_range_ld": Call(lambda g: partial(dg.long_range_ld, g.ds), shapes=SIZES),
    "assign_ancestry": Call(
        lambda g: partial(dg.assign_ancestry, g.components, g.pheno.population), shapes=SIZES
    ),
    "sparse_grm": Call(lambda g: partial(dg.sparse_grm, g.ds, 0.1), estimate_pairwise_cost, SIZES),
    "unrelated": Call(
        lambda g: partial(dg.unrelated, dg.pedigree.kinship(g.pedigree)), shapes=SIZES
    ),
    "read_features": Call(
        lambda g: partial(dg.read_features, make_file(g.data, "omics.tsv")), shapes=ANY_SHAPE
    ),
    "mapping_key": Call(lambda g: partial(dg.mapping_key, g.partition), shapes=ANY_SHAPE),
    "simulate.covariates": Call(
        lambda g: partial(dg.simulate.covariates, dg.simulate.cohort(*g.data.shape[:2])),
        shapes=SIZES,
    ),
    "simulate.omics": Call(
        lambda g: partial(dg.simulate.omics, n_features=g.data.shape.n_variants), shapes=ANY_SHAPE
    ),
    "simulate.workload": Call(lambda _: partial(dg.simulate.workload, "array"), shapes=ANY_SHAPE),
    **_build_figure_call("manhattan", lambda g: [g.hits], SIZES),
    **_build_figure_call("qq", lambda g: [g.hits], SIZES),
    **_build_figure_call("regional", lambda g: [g.hits, g.ds], tuple(SHAPES)),
    **_build_figure_call("pca", lambda g: [g.components], SIZES),
    **_build_figure_call("pca_3d", lambda g: [g.components], SIZES),
    **_build_figure_call("sample_network", lambda g: [g.components], SIZES),
    **_build_figure_call("scree", lambda g: [g.components]),
    **_build_figure_call("biplot", lambda g: [dg.lbf_pca(g.part, g.pheno.asthma, 3)]),
    **_build_figure_call("loss", lambda g: [dg.iht(g.part, g.pheno.height, family="linear")]),
    **_build_figure_call("accuracy_by_frequency", lambda g: [dg.imputation_accuracy(g.part)]),
    **_build_figure_call(
        "power", lambda g: [dg.simulate.power(g.ds, g.data.read_lines("instrument.id"), 0.2)]
    ),
    **_build_figure_call("kinship_comparison", lambda g: [dg.pedigree.compare(g.pedigree, g.part)]),
    **_build_figure_call("location_scores", lambda g: [g.compute_location_scores()]),
    **_build_figure_call("group_information", lambda g: [g.partition]),
    **_build_figure_call("group_sizes", lambda g: [g.partition]),
    **_build_figure_call(
        "partition_test", lambda g: [dg.partition_test(g.omics[:, :100], n_permutations=5)]
    ),
}
