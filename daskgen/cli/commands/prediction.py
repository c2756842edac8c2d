"""Commands for sparse regression and polygenic scores."""

from typing import TYPE_CHECKING, Any

import click

from daskgen.cli import options, outputs
from daskgen.cli.group import Section, main
from daskgen.models.glm import EXPONENTIAL_FAMILIES

if TYPE_CHECKING:
    import xarray as xr

    from daskgen.io.outputs import OutputLocation


def _parse_model_sizes(
    _: click.Context, __: click.Parameter, value: str | None
) -> list[int] | None:
    if value is None:
        return None
    try:
        spans = [[int(end) for end in part.split("-", 1)] for part in value.split(",")]
        if not any(span[0] > span[-1] for span in spans):
            return [k for span in spans for k in range(span[0], span[-1] + 1)[:10_000]]
    except ValueError:
        pass
    raise click.BadParameter(
        f"must be a number (10), range (1-20) or list (5,10,20); got {value!r}"
    )


@main.declare_command(
    "iht",
    section=Section.TRAIT_MODELS,
    order=1,
    summary="Fit a sparse regression on all variants.",
    writes=outputs.Files(
        outputs.OptionalFile(".loss.png"),
        outputs.OptionalFile(".loss.tsv", lambda p: p["k"] is None or len(p["k"]) > 1),
        ".fit.tsv",
        ".weights.tsv",
    ),
)
@options.add_phenotype_options
@click.option(
    "--family",
    type=click.Choice(EXPONENTIAL_FAMILIES),
    required=True,
    help="Model family of the trait.",
)
@click.option(
    "-k",
    "--k",
    callback=_parse_model_sizes,
    metavar="N|A-B|A,B",
    help="Model size, or several sizes to cross-validate.  [default: 0-20, more if needed]",
)
@click.option("--folds", default=5, metavar="N", help="Number of cross-validation folds.")
@click.option("--weights", metavar="FILE|maf", help="A table of variant_id and weight.")
@click.option("--groups", metavar="FILE", help="A table of variant_id and group.")
@click.option(
    "--n-groups", type=int, metavar="N", help="Number of groups to select, with k effects each."
)
@click.option(
    "--debias/--no-debias", default=True, help="Refit once the selected variants are stable."
)
@options.adjust_ancestry
@options.make_plot_option(".loss.png", default=False)
@options.seed
@options.min_maf
@options.field
@options.prefix
@options.with_genotypes
def run_iht(
    ds: xr.Dataset, prefix: OutputLocation, plot: bool, storage_options: Any, **arguments: Any
) -> None:
    """Fit a sparse regression on all variants. Writes PREFIX.weights.tsv, .fit.tsv and .loss.tsv.

    Several traits are fitted jointly. `score` reads the weights.
    """
    from daskgen.cli.phenotypes import pop_phenotypes
    from daskgen.io.tables.weights import read_annotation
    from daskgen.prediction.iht import iht
    from daskgen.prediction.output import write_fit

    if plot and arguments["k"] is not None and len(set(arguments["k"])) == 1:
        raise click.UsageError("--plot needs cross-validation: omit -k, or give several sizes.")
    traits, covariates = pop_phenotypes(arguments)
    if arguments["weights"] not in (None, "maf"):
        arguments["weights"] = read_annotation(arguments["weights"], "weight")
    if arguments["groups"] is not None:
        arguments["groups"] = read_annotation(arguments["groups"], "group")
    fit = iht(ds, traits, covariates, **arguments)
    write_fit(fit, prefix)
    if plot:
        from daskgen.plot import loss
        from daskgen.plot.style import open_png_figure

        with open_png_figure(prefix.with_suffix(".loss.png"), (5, 3.5)) as figure:
            loss(fit, ax=figure.add_subplot())


@main.declare_command(
    "score",
    section=Section.TRAIT_MODELS,
    order=1,
    summary="Compute polygenic scores.",
    writes=outputs.Files(".scores.tsv"),
)
@click.option(
    "--weights",
    required=True,
    metavar="FILE",
    help="Output of iht, a PGS Catalog file, summary statistics, or ID, allele and weight.",
)
@click.option("--columns", multiple=True, metavar="A,B", help="Weight columns, one for each score.")
@click.option(
    "--odds-ratios/--no-odds-ratios",
    default=None,
    help="Take the weights' logarithms.  [default: if their column is named as a ratio]",
)
@click.option(
    "--strand",
    type=click.Choice(["auto", "same", "unknown"]),
    default="auto",
    help="auto drops A/T and C/G variants if other alleles are found on the other strand.",
)
@click.option(
    "--min-overlap",
    default=0.2,
    metavar="X",
    help="Minimum fraction of weights matched to a variant.",
)
@click.option(
    "--frequencies",
    type=click.Choice(["auto", "samples"]),
    default="auto",
    help="Allele frequencies that impute missing calls; auto prefers those of the weights.",
)
@options.field
@options.prefix
@options.with_genotypes
def run_score(
    ds: xr.Dataset,
    prefix: OutputLocation,
    columns: tuple[str, ...],
    storage_options: Any,
    **arguments: Any,
) -> None:
    """Compute polygenic scores. Writes PREFIX.scores.tsv."""
    from daskgen.prediction.output import write_scores
    from daskgen.prediction.polygenic_score import polygenic_score

    write_scores(
        polygenic_score(ds, columns=options.split_names(columns) or None, **arguments), prefix
    )
