"""Commands for variant sets, such as genes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from daskgen.cli import options, outputs
from daskgen.cli.group import Section, main
from daskgen.cli.mixed_options import add_mixed_model_options, pop_grm

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from daskgen.io.outputs import OutputLocation

_TESTS = ("skat-o", "skat", "burden", "acat", "acat-o", "score", "lrt", "rlrt")


def _add_set_options(command: options.CommandFunction) -> options.CommandFunction:
    """Add the options that define the sets and the trait's model."""
    decorators = [
        options.sex,
        click.option(
            "--inverse-normal", is_flag=True, help="Apply the rank-based inverse normal transform."
        ),
        click.option(
            "--max-missing", default=0.15, metavar="X", help="Maximum missing rate of a variant."
        ),
        click.option(
            "--collapse-mac",
            default=10,
            metavar="N",
            help="Collapse the variants with a minor allele count of at most N into one.",
        ),
        click.option(
            "--maf-weights",
            callback=options.parse_numbers,
            metavar="A,B",
            help="Beta weights.  [default: 1,25; flat if the table has weights, or in "
            "select-sets with --max-maf above 0.05]",
        ),
        click.option(
            "--sets",
            required=True,
            metavar="FILE|WINDOW",
            help="A table of set and variant_id, a .bed file, or windows: 50, 20kb, 20kb/10kb.",
        ),
    ]
    return options.apply_options(command, decorators[::-1])


def _iter_traits(
    arguments: dict[str, Any], prefix: OutputLocation, *suffixes: str
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Declare each trait's files, and return their stem with its table. Updates `arguments`."""
    from daskgen.cli.phenotypes import make_column_reader, pop_phenotypes, read_sex
    from daskgen.dataset.output import escape_file_name
    from daskgen.models.design import get_trait_names, split_columns

    read_columns = make_column_reader(arguments)
    traits, arguments["covariates"] = pop_phenotypes(arguments)
    arguments["sex"] = read_sex(arguments["sex"], read_columns)
    stems = [f".{escape_file_name(name)}" for name in get_trait_names(traits)]
    prefix.declare_suffixes(stem + suffix for stem in stems for suffix in suffixes)
    return zip(stems, split_columns(traits, "trait"), strict=True)


@main.declare_command(
    "set-test",
    section=Section.ASSOCIATION,
    summary="Test genes or windows.",
    writes=outputs.Files(),
)
@options.add_phenotype_options
@click.option(
    "--family",
    type=click.Choice(["linear", "logistic"]),
    required=True,
    help="Model family of the trait.",
)
@click.option("--test", type=click.Choice(_TESTS), default="skat-o", help="The test of each set.")
@_add_set_options
@add_mixed_model_options
@click.option(
    "--max-maf",
    default="0.5",
    callback=options.parse_numbers,
    metavar="X,Y",
    help="Maximum MAF of each frequency mask.",
)
@click.option(
    "--annotations", multiple=True, metavar="A,A+B", help="Masks on the table's annotation."
)
@click.option(
    "--rho", callback=options.parse_numbers, metavar="X,Y", help="SKAT-O: the correlations to try."
)
@click.option("--approximate", is_flag=True, help="SKAT-O: approximate as R's SKAT does.")
@click.option(
    "--saddlepoint/--no-saddlepoint",
    default=True,
    help="Use the saddlepoint approximation for a binary or skewed trait.",
)
@click.option(
    "--variance-weights/--no-variance-weights",
    default=True,
    help="Linear: weight samples if the residual variance depends on the covariates.",
)
@click.option(
    "--seed", default=0, metavar="N", help="Random seed of lrt, rlrt and the implicit method."
)
@options.field
@options.prefix
@options.with_genotypes
def run_set_test(
    ds: xr.Dataset, prefix: OutputLocation, storage_options: Any, **arguments: Any
) -> None:
    """Test genes or windows. Writes PREFIX.TRAIT.sets.tsv."""
    from daskgen.set_tests.output import write_set_tests
    from daskgen.set_tests.set_test import set_test

    traits = _iter_traits(arguments, prefix, ".sets.tsv")
    arguments["grm"] = pop_grm(arguments)
    if isinstance(arguments["grm"], str):
        from daskgen.kinship.grm_input import open_user_grm

        arguments["grm"] = open_user_grm(arguments["grm"], storage_options=storage_options)
    arguments["annotations"] = options.split_names(arguments["annotations"])
    for suffix, trait in traits:
        write_set_tests(set_test(ds, trait, **arguments), prefix.with_suffix(suffix))


@main.declare_command(
    "select-sets",
    section=Section.ASSOCIATION,
    summary="Select genes or windows jointly.",
    writes=outputs.Files(),
)
@options.add_phenotype_options
@_add_set_options
@click.option(
    "--penalty",
    type=click.Choice(["lasso", "mcp", "scad", "ridge"]),
    default="lasso",
    help="Penalty on each set's variance component.",
)
@click.option(
    "--gamma", type=float, metavar="X", help="Concavity of MCP and SCAD.  [default: 3 and 3.7]"
)
@click.option("--max-sets", default=20, metavar="N", help="Maximum number of sets on the path.")
@click.option("--n-penalties", default=100, metavar="N", help="Number of penalties on the path.")
@click.option("--max-maf", default=0.5, metavar="X", help="Maximum minor allele frequency (MAF).")
@options.field
@options.prefix
@options.with_genotypes
def run_select_sets(
    ds: xr.Dataset, prefix: OutputLocation, storage_options: Any, **arguments: Any
) -> None:
    """Select sets jointly. Writes PREFIX.TRAIT.selection.tsv and .path.tsv."""
    from daskgen.set_tests.output import write_selection
    from daskgen.set_tests.set_selection import select_sets

    for suffix, trait in _iter_traits(arguments, prefix, ".path.tsv", ".selection.tsv"):
        write_selection(select_sets(ds, trait, **arguments), prefix.with_suffix(suffix))
