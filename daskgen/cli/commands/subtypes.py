"""The command that finds subgroups of cases."""

from typing import TYPE_CHECKING, Any

import click

from daskgen.cli import options, outputs
from daskgen.cli.group import Section, main
from daskgen.errors import DaskgenError

if TYPE_CHECKING:
    import xarray as xr

    from daskgen.io.outputs import OutputLocation

_DISTRIBUTIONS = {
    "categorical": "Variables that are categories, or such covariates if also in --covar.",
    "pooled-normal": "Normal variables with one variance for both groups.",
    "poisson": "Variables that are counts.",
    "exponential": "Variables that are waiting times.",
}


def _has_variables(parameters: dict[str, Any]) -> bool:
    names_by_kind, _ = _split_declared_names(parameters)
    return bool(parameters["variables"]) or any(names_by_kind.values())


def _split_declared_names(parameters: dict[str, Any]) -> tuple[dict[str, list[str]], list[str]]:
    """Return the variables of each distribution, and the --categorical names in --covar."""
    names_by_kind = {
        kind: options.split_names(parameters[kind.replace("-", "_")]) for kind in _DISTRIBUTIONS
    }
    covariate_names = {name.lower() for name in options.split_names(parameters["covar"])}
    names = names_by_kind["categorical"]
    names_by_kind["categorical"] = [name for name in names if name.lower() not in covariate_names]
    return names_by_kind, [name for name in names if name.lower() in covariate_names]


def _add_distribution_options(command: options.CommandFunction) -> options.CommandFunction:
    for name, help_text in reversed(_DISTRIBUTIONS.items()):
        command = click.option(f"--{name}", multiple=True, metavar="C,D", help=help_text)(command)
    return command


@main.declare_command(
    "lbf-pca",
    section=Section.TRAIT_MODELS,
    order=1,
    summary="Find subgroups of cases.",
    writes=outputs.Files(
        outputs.OptionalFile(".biplot.png"),
        outputs.OptionalFile(".variables.tsv", _has_variables),
        ".loadings.tsv",
        ".components.tsv",
        ".scores.tsv",
    ),
)
@options.pheno
@click.option(
    "--status", "--trait", required=True, metavar="NAME", help="Case-control column of --pheno."
)
@options.id_column
@options.covar
@options.covar_file
@options.adjust_ancestry
@options.missing
@options.not_missing
@click.option(
    "--variables",
    multiple=True,
    metavar="C,D",
    help="Additional columns: numbers are modeled as normal, text as categorical.",
)
@_add_distribution_options
@click.option("-k", "n_components", default=10, metavar="N", help="Number of principal components.")
@click.option("--sets", metavar="FILE", help="Genes: a membership table, BED, or windows as 20kb.")
@click.option("--ontology", metavar="FILE", help="Terms: a table of term and gene, or a .gmt.")
@click.option(
    "--aggregate",
    type=click.Choice(["mean", "sum", "variance"]),
    default="mean",
    help="How a set's log Bayes factors are combined.",
)
@click.option("--scale/--no-scale", default=True, help="Decompose correlations, or covariances.")
@click.option(
    "--marker",
    type=click.Choice(["active", "passive"]),
    default="active",
    help="Whether the status helps to shape the components.",
)
@click.option("--prior", default=1.0, metavar="X", help="Pseudocount added to each level.")
@click.option(
    "--missing-as",
    type=click.Choice(["mean", "zero", "level"]),
    default="mean",
    help="Log Bayes factor of a missing call or value.",
)
@options.min_maf
@click.option("--r2", default=0.2, metavar="X", help="LD pruning threshold; 1 disables pruning.")
@click.option("--window-kb", default=500.0, metavar="KB", help="LD window, in kilobases.")
@click.option(
    "--folds", default=5, metavar="N", help="Cross-validation folds for the held-out scores."
)
@click.option(
    "--permutations", default=0, metavar="N", help="Permutations for the p-values of loadings."
)
@click.option("--tolerance", default=1e-3, metavar="X", help="Convergence tolerance, as for pca.")
@options.seed
@options.make_plot_option(".biplot.png")
@options.prefix
@options.with_genotypes
def run_lbf_pca(
    ds: xr.Dataset,
    status: str,
    missing_as: str,
    plot: bool,
    prefix: OutputLocation,
    storage_options: Any,
    **arguments: Any,
) -> None:
    """Find subgroups of cases by PCA of log Bayes factors.

    Writes PREFIX.scores.tsv, .components.tsv and .loadings.tsv. The fitted scores separate even
    random labels: judge by the held-out ones.
    """
    from daskgen.cli.phenotypes import read_columns, read_phenotypes
    from daskgen.io.tables.samples import match_column
    from daskgen.subtypes.lbf_pca import lbf_pca
    from daskgen.subtypes.output import write_subtypes

    table_options = {
        name: arguments.pop(name) for name in ("pheno", "id_column", "missing", "not_missing")
    }
    names_by_kind, categorical_covariates = _split_declared_names(arguments)
    for kind in _DISTRIBUTIONS:
        del arguments[kind.replace("-", "_")]
    covariate_names = options.split_names(arguments.pop("covar"))
    status_table, arguments["covariates"] = read_phenotypes(
        [status],
        covariate_names,
        categorical_covariates,
        covar_file=arguments.pop("covar_file"),
        **table_options,
    )
    declared = [(name, kind) for kind, names in names_by_kind.items() for name in names]
    if names := [*options.split_names(arguments.pop("variables")), *(name for name, _ in declared)]:
        arguments["variables"] = variables = read_columns(
            list(dict.fromkeys(names)), **table_options
        )
        arguments["distributions"] = {
            match_column(variables.columns, variable_name): kind for variable_name, kind in declared
        }
        if len(arguments["distributions"]) < len(declared):
            raise DaskgenError(
                f"A variable is given two distributions: {declared}. Name each once."
            )
    result = lbf_pca(ds, status_table, missing=missing_as, **arguments)
    write_subtypes(result, prefix)
    if plot and result.sizes["components"] > 1:
        from daskgen.plot.pca_plot import biplot
        from daskgen.plot.style import open_png_figure

        with open_png_figure(prefix.with_suffix(".biplot.png"), (10.5, 4.8)) as figure:
            biplot(result, axes=list(figure.subplots(1, 2)))
