"""Commands that create, describe and export stores."""

from typing import TYPE_CHECKING, Any

import click

from daskgen.cli import options, outputs
from daskgen.cli.group import Section, main
from daskgen.io.formats.registry import FILESETS, describe_formats

if TYPE_CHECKING:
    import xarray as xr

_INGEST_HELP = f"""Convert {describe_formats()} files into a store.

Each INPUT is a file, a PLINK fileset's prefix, or a quoted pattern. Files that the shell
sorted as text are put in natural order, with chr2 before chr10.
"""


@main.declare_command(
    "ingest",
    section=Section.STORES,
    summary="Convert genotype files into a store.",
    help=_INGEST_HELP,
    writes=outputs.Store(),
)
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@click.option("-o", "--out", "store", required=True, metavar="STORE", help="The store to write.")
@click.option(
    "--split-multiallelics/--no-split-multiallelics",
    default=True,
    help="Give each ALT its own row.",
)
@click.option(
    "--fields", multiple=True, metavar="A,B", help="Other fields to keep, such as DP,INFO/R2."
)
@options.species
@options.build
@click.option("--sample-file", metavar="FILE", help="BGEN's .sample file, if it has another name.")
@click.option(
    "--bgen-ref",
    type=click.Choice(["first", "last"]),
    default="first",
    help="Which allele of a BGEN variant is REF.",
)
@options.with_workers
def run_ingest(inputs: tuple[str, ...], fields: tuple[str, ...], **arguments: Any) -> None:
    from daskgen.dataset.ingest import ingest_files
    from daskgen.io.formats.discovery import sort_shell_expansion

    ingest_files(sort_shell_expansion(inputs), fields=options.split_names(fields), **arguments)


@main.declare_command("info", section=Section.STORES, summary="Describe a store.", writes=None)
@options.with_genotypes
def run_info(ds: xr.Dataset, **_: Any) -> None:
    """Describe a store: its size, fields and contigs."""
    from daskgen.dataset.store import info

    table = info(ds)
    for name, value in table.attrs.items():
        click.echo(f"{name}: {value if isinstance(value, int) else ', '.join(value)}")
    click.echo("\n" + table.to_csv(sep="\t"), nl=False)


def _get_export_paths(parameters: dict[str, Any]) -> list[str]:
    path = parameters["path"]
    companions = FILESETS[".bed"] if path.endswith(".bed") else ()
    return [path, *(path.removesuffix(".bed") + suffix for suffix in companions)]


@main.declare_command(
    "export",
    section=Section.STORES,
    summary="Write genotypes as VCF or PLINK BED.",
    writes=outputs.Delegated(get_paths=_get_export_paths),
)
@click.option(
    "-o", "--out", "path", required=True, metavar="FILE", help="Ends in .vcf, .vcf.gz or .bed."
)
@options.with_genotypes
def run_export(ds: xr.Dataset, path: str, **arguments: Any) -> None:
    """Write genotypes as VCF, or as a PLINK 1 fileset."""
    from daskgen.dataset.export import export

    export(ds, path, **arguments)
