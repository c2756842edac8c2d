"""Commands that fit variance components."""

from typing import TYPE_CHECKING, Any

import click

from daskgen.cli import options, outputs
from daskgen.cli.group import Section, main

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from daskgen.io.outputs import OutputLocation

_GRM_HELP = "The prefix of GCTA's files, or a Zarr result. Repeat it for several components."
_method_option = click.option(
    "--method",
    type=click.Choice(["auto", "exact", "stochastic"]),
    default="auto",
    help="exact builds the GRM of STORE; stochastic only multiplies by it.",
)


def _parse_prevalence(values: tuple[str, ...], traits: pd.DataFrame) -> Any:
    from daskgen.io.tables.samples import match_column

    items = [item.rpartition("=") for item in options.split_names(values)]
    try:
        prevalences = {
            match_column(traits.columns, name) or name: float(value) for name, _, value in items
        }
    except ValueError:
        prevalences = {}
    if len(prevalences) < len(items) or ("" in prevalences and len(prevalences) > 1):
        raise click.BadParameter(
            f"must be one fraction, or TRAIT=0.1,OTHER=0.02; got {','.join(values)!r}",
            None,
            None,
            "--prevalence",
        )
    return prevalences.get("", prevalences or None)


@main.declare_command(
    "heritability",
    section=Section.TRAIT_MODELS,
    summary="Estimate heritability and genetic correlation.",
    writes=outputs.Files(
        outputs.OptionalFile(".correlations.tsv", lambda p: p["correlations"] != "none"),
        ".components.tsv",
        ".heritability.tsv",
    ),
)
@click.argument("store", required=False)
@click.option("--grm", "paths", multiple=True, metavar="PREFIX", help=_GRM_HELP)
@options.add_phenotype_options
@click.option(
    "--correlations",
    type=click.Choice(["none", "pairs", "joint"]),
    default="none",
    help="Genetic correlations: from each pair of traits, or from one joint model.",
)
@click.option(
    "--prevalence",
    multiple=True,
    metavar="[TRAIT=]K",
    help="Disease prevalence, for heritability on the liability scale.",
)
@click.option(
    "--pcgc/--no-pcgc", default=True, help="Use PCGC regression if cases are oversampled."
)
@click.option("--reml/--ml", default=True, help="Restricted or full maximum likelihood.")
@click.option(
    "--algorithm",
    type=click.Choice(["auto", "fisher", "average", "mm", "em"]),
    default="auto",
    help="Optimizer of the likelihood.",
)
@_method_option
@click.option(
    "--probes", "n_probes", type=int, metavar="N", help="Stochastic: number of probe vectors."
)
@options.seed
@options.min_maf
@options.field
@options.prefix
@options.add_filter_options
@options.with_workers
def run_heritability(
    store: str | None,
    paths: tuple[str, ...],
    prefix: OutputLocation,
    **arguments: Any,
) -> None:
    """Estimate heritability from STORE or --grm. Writes PREFIX.heritability.tsv.

    The variances go to PREFIX.components.tsv, and any correlations to PREFIX.correlations.tsv.
    """
    from daskgen.cli.phenotypes import pop_phenotypes
    from daskgen.dataset.store import open_store
    from daskgen.variance.heritability import heritability
    from daskgen.variance.output import write_heritability

    if (store is None) == (not paths):
        raise click.UsageError("Give either a STORE of genotypes or --grm.")
    filters = options.FilterOptions.pop_from(arguments)
    traits, covariates = pop_phenotypes(arguments)
    arguments["prevalence"] = _parse_prevalence(arguments["prevalence"], traits)
    grm: Any = _name_components(paths)
    if store is not None:
        ds = open_store(
            store, **filters.reference_options, storage_options=arguments["storage_options"]
        )
        if "call_genotype" not in ds:
            raise click.UsageError(f"{store} has no genotypes. Give a matrix with --grm.")
        grm = filters.apply(ds)
    elif filters.region or filters.id_files["extract"] or filters.id_files["exclude"]:
        raise click.UsageError("A GRM has no variants to select. Give a STORE, or filter in grm.")
    else:
        traits = traits[filters.build_table_mask(traits.index, "keep", "remove", "--pheno")]
    write_heritability(heritability(traits, grm, covariates, **arguments), prefix)


def _name_components(paths: tuple[str, ...]) -> Any:
    """Return a single GRM path, or a mapping that names each of several components by its path."""
    return paths[0] if len(paths) == 1 else {path: path for path in paths}


@main.declare_command(
    "mendelian-randomisation",
    section=Section.TRAIT_MODELS,
    summary="Estimate the causal effect of an exposure.",
    writes=outputs.Files(".instruments.tsv", ".effect.tsv"),
)
@options.add_phenotype_options
@click.option(
    "--exposure", required=True, metavar="COLUMN", help="Exposure column; --trait is the outcome."
)
@click.option(
    "--instrument", multiple=True, metavar="ID,ID", help="Variants to use as instruments."
)
@click.option(
    "--score",
    multiple=True,
    metavar="C,D",
    help="Allele score columns of --pheno, instead of --instrument.",
)
@click.option(
    "--grm", "paths", multiple=True, metavar="PREFIX", help=f"{_GRM_HELP}  [default: STORE's]"
)
@click.option("--unrelated", is_flag=True, help="Fit no GRM.")
@click.option("--confidence", default=0.95, metavar="X", help="Level of the confidence interval.")
@click.option(
    "--test",
    type=click.Choice(["clr", "ar"]),
    default="clr",
    help="Conditional likelihood ratio, or Anderson-Rubin.",
)
@_method_option
@options.seed
@options.field
@options.prefix
@options.with_genotypes
def run_mendelian_randomization(
    ds: xr.Dataset,
    paths: tuple[str, ...],
    unrelated: bool,
    prefix: OutputLocation,
    **arguments: Any,
) -> None:
    """Estimate an exposure's causal effect. Writes PREFIX.effect.tsv and .instruments.tsv."""
    from daskgen.cli.phenotypes import make_column_reader, pop_phenotypes
    from daskgen.variance.mendelian_randomization import mendelian_randomisation
    from daskgen.variance.output import write_mendelian_randomization

    variants, scores = (
        options.split_names(arguments.pop(name)) for name in ("instrument", "score")
    )
    if bool(variants) == bool(scores):
        raise click.UsageError("Give either --instrument or --score.")
    if paths and unrelated:
        raise click.UsageError("Give either --grm or --unrelated.")
    read_columns = make_column_reader(arguments)
    outcome, covariates = pop_phenotypes(arguments)
    exposure = read_columns([arguments.pop("exposure")])
    instruments = variants or read_columns(scores)
    arguments["grm"] = None if unrelated else _name_components(paths) if paths else ds
    result = mendelian_randomisation(ds, outcome, exposure, instruments, covariates, **arguments)
    write_mendelian_randomization(result, prefix)
