"""Commands that run a complete study."""

from functools import partial
from typing import Any

import click

from daskgen.cli import options, outputs
from daskgen.cli.group import Section, main
from daskgen.errors import DaskgenError


def _parse_families(values: tuple[str, ...]) -> str | dict[str, str] | None:
    items = options.split_names(values)
    if len(items) == 1 and "=" not in items[0]:
        return items[0]
    if not all("=" in item for item in items):
        raise DaskgenError(
            "--family takes one family, or pairs such as A=linear,B=logistic; "
            f"got {','.join(items)!r}."
        )
    return dict(item.rsplit("=", 1) for item in items) or None


def _parse_thresholds(values: tuple[str, ...]) -> dict[str, float]:
    pairs = (item.partition("=") for item in options.split_names(values))
    try:
        return {name.replace("-", "_"): float(value) for name, _, value in pairs}
    except ValueError:
        raise DaskgenError(
            f"--qc takes pairs such as min_maf=0.01; got {','.join(values)!r}."
        ) from None


@main.declare_command(
    "demo",
    section=Section.STUDIES,
    summary="Simulate a cohort and run a study on it.",
    writes=outputs.Delegated(),
)
@click.option(
    "-o",
    "--out",
    "output_directory",
    default="daskgen-demo",
    metavar="DIRECTORY",
    help="Output directory.",
)
@options.with_workers
def run_demo_study(output_directory: str, overwrite: bool, **_: Any) -> None:
    """Simulate a cohort, run a study on it, and check that it finds the causal variants."""
    from daskgen.pipeline.demo import run_demo

    click.echo(run_demo(output_directory, overwrite))


@main.declare_command(
    "study",
    section=Section.STUDIES,
    summary="Run QC, PCA and GWAS, and write a report.",
    writes=outputs.Delegated(),
)
@click.argument("genotypes", nargs=-1, required=True, metavar="GENOTYPES...")
@options.add_phenotype_options
@click.option(
    "--family",
    multiple=True,
    metavar="F | A=F,B=G",
    help="Model family, as for gwas.  [default: linear or logistic, if unambiguous]",
)
@click.option("--event", metavar="COLUMN", help="Cox: event column (1 = event, 0 = censored).")
@click.option(
    "--sex", metavar="COLUMN|FILE", help="Reported sex (a column or a table), to check against X."
)
@click.option("--color", metavar="COLUMN", help="Column that colors the PCA plots.")
@click.option(
    "-k", "n_components", default=10, metavar="N", help="Principal components to adjust for."
)
@click.option(
    "--max-kinship", default=0.0884, metavar="X", help="Pairs with kinship above X are relatives."
)
@click.option(
    "--mixed/--no-mixed",
    default=None,
    help="Fit a mixed model, or exclude relatives.  [default: mixed, if there are relatives]",
)
@click.option("--pedigree", metavar="FILE", help="A pedigree to check against the genotypes.")
@click.option(
    "--min-mac", default=5, metavar="N", help="Minimum minor allele count (MAC) to test a variant."
)
@click.option("--significance", default=5e-8, metavar="P", help="Significance threshold for loci.")
@click.option(
    "--qc", multiple=True, metavar="NAME=X", help="Override a threshold of qc. Repeatable."
)
@options.field
@options.metadata
@click.option(
    "-o",
    "--out",
    required=True,
    metavar="DIRECTORY",
    help="Output directory. A rerun resumes in it.",
)
@options.add_filter_options
@options.with_workers
def run_study(genotypes: tuple[str, ...], **arguments: Any) -> None:
    """Run QC, LD pruning, kinship, PCA, GWAS and clumping. Writes DIRECTORY/report.html.

    GENOTYPES is a store, or files in a format that ingest reads.
    """
    from daskgen.cli.phenotypes import make_column_reader, pop_phenotypes, read_sex
    from daskgen.io.formats.discovery import sort_shell_expansion
    from daskgen.pipeline.study import study

    read_columns, filters = make_column_reader(arguments), options.FilterOptions.pop_from(arguments)
    traits, covariates = pop_phenotypes(arguments)
    arguments["sex"] = read_sex(arguments["sex"], read_columns)
    for argument_name in ("event", "color"):
        if (name := arguments[argument_name]) is not None:
            arguments[argument_name] = read_columns([name])
    result = study(
        sort_shell_expansion(genotypes),
        traits,
        traits=[traits],
        covariates=covariates,
        family=_parse_families(arguments.pop("family")),
        qc=_parse_thresholds(arguments.pop("qc")),
        subset=filters.apply_genome_wide,
        region=filters.region or None,
        variants=partial(filters.build_mask, name="extract")
        if filters.id_files["extract"]
        else None,
        **filters.reference_options,
        **arguments,
    )
    click.echo(result.attrs["report"])
