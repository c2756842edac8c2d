"""Commands that simulate genotypes and traits, and estimate power."""

from typing import TYPE_CHECKING, Any

import click

from daskgen.cli import options, outputs
from daskgen.cli.group import Section, main
from daskgen.errors import DaskgenError
from daskgen.log import logger
from daskgen.models.glm import LINKS, SINGLE_PREDICTOR_FAMILIES

if TYPE_CHECKING:
    import xarray as xr

    from daskgen.io.outputs import OutputLocation


def _parse_numeric_option(_: Any, __: Any, text: str | None) -> Any:
    """Parse a number, a comma-separated list, or a matrix with semicolons between rows."""
    if text is None:
        return None
    try:
        rows = [[float(cell) for cell in row.split(",")] for row in text.split(";")]
    except ValueError:
        raise click.BadParameter(f"must be comma-separated numbers; got {text!r}") from None
    return rows if len(rows) > 1 else rows[0] if len(rows[0]) > 1 else rows[0][0]


def _parse_named_values(_: Any, __: Any, texts: tuple[str, ...]) -> dict[str, Any] | None:
    pairs = [text.rpartition("=") for text in texts]
    if len({name for name, _, _ in pairs} - {""}) < len(pairs):
        raise click.BadParameter(f"must be NAME=NUMBER, with each name once; got {list(texts)}")
    return {name: _parse_numeric_option(None, None, value) for name, _, value in pairs} or None


def _add_model_options(command: options.CommandFunction) -> options.CommandFunction:
    """Add the trait model options of `simulate-trait` and `power`."""
    decorators = [
        click.option(
            "--family",
            type=click.Choice(SINGLE_PREDICTOR_FAMILIES),
            default="linear",
            help="Model family of the trait.",
        ),
        click.option(
            "--polygenic",
            callback=_parse_numeric_option,
            metavar="X",
            help="Polygenic fraction of the variance; for several traits, a matrix: '.4,.1;.1,.3'.",
        ),
        click.option(
            "--grm", metavar="PREFIX", help="GRM of --polygenic.  [default: from the genotypes]"
        ),
        click.option("--pedigree", metavar="FILE", help="Pedigree to use instead of --grm."),
        click.option("--covar-file", metavar="FILE", help="A table of covariates."),
        click.option(
            "--covar", multiple=True, metavar="C,D", help="Columns of --covar-file.  [default: all]"
        ),
        click.option("--prevalence", default=0.1, metavar="X", help="Logistic: fraction of cases."),
        click.option(
            "--link",
            type=click.Choice(LINKS),
            help="Logistic and ordinal: link function.  [default: logit]",
        ),
        click.option(
            "--mean", type=float, metavar="X", help="Trait mean at the average linear predictor."
        ),
        click.option(
            "--dispersion",
            type=float,
            metavar="X",
            help="Dispersion; for linear, the residual variance.",
        ),
        click.option(
            "--proportions",
            callback=_parse_numeric_option,
            metavar="X,Y",
            help="Ordinal: proportion of each category.",
        ),
        click.option(
            "--censoring", type=float, metavar="X", help="Cox: fraction censored.  [default: 0.5]"
        ),
        options.seed,
        options.prefix,
    ]
    return options.apply_options(command, decorators)


def _read_model_inputs(arguments: dict[str, Any]) -> None:
    """Replace the file options in `arguments` by the files' contents."""
    from daskgen.io.tables.samples import read_table

    path, columns = arguments.pop("covar_file"), options.split_names(arguments.pop("covar"))
    if columns and path is None:
        raise DaskgenError("--covar needs --covar-file, the table that has those columns.")
    arguments["covariates"] = None if path is None else read_table(path, columns=columns or None)
    if (pedigree := arguments.pop("pedigree")) is not None:
        from daskgen.pedigree.model import read

        if arguments["grm"] is not None:
            raise DaskgenError("Give --grm or --pedigree, not both.")
        arguments["grm"] = read(pedigree)


@main.declare_command(
    "simulate",
    section=Section.SIMULATION,
    summary="Simulate genotypes.",
    writes=outputs.Delegated(),
)
@click.option("-o", "--out", required=True, metavar="PATH", help="A store, or a VCF ending in .gz.")
@click.option(
    "--workload",
    type=click.Choice(["sequence", "array", "biobank"]),
    help="Preset for --samples, --variants and --kind.",
)
@click.option("--samples", default=1000, metavar="N", help="Number of samples.")
@click.option("--variants", default=10_000, metavar="N", help="Number of variants.")
@click.option(
    "--kind",
    type=click.Choice(["array", "sequence"]),
    default="array",
    help="Common variants, or mostly rare ones.",
)
@options.seed
@options.with_workers
def run_simulate(
    out: str,
    workload: str | None,
    samples: int,
    variants: int,
    kind: str,
    seed: int,
    overwrite: bool,
    **arguments: Any,
) -> None:
    """Simulate admixed samples with linkage disequilibrium."""
    from dataclasses import replace

    from daskgen import simulate

    cohort = (
        simulate.workload(workload) if workload else simulate.cohort(samples, variants, kind=kind)
    )
    cohort = replace(cohort, seed=seed)
    if out.endswith((".gz", ".bgz", ".vcf")):
        cohort.to_vcf(out, overwrite, **arguments)
    else:
        cohort.to_store(out, overwrite, **arguments)


@main.declare_command(
    "simulate-trait",
    section=Section.SIMULATION,
    summary="Simulate traits.",
    writes=outputs.Files(".causal.tsv", ".pheno.tsv"),
)
@click.argument("store", required=False)
@click.option("--n-causal", type=int, metavar="N", help="Number of causal variants.  [default: 10]")
@click.option(
    "--heritability",
    default=0.2,
    metavar="X",
    help="Variance fraction of the causal variants, or of the pedigree.",
)
@click.option(
    "--effect",
    multiple=True,
    callback=_parse_named_values,
    metavar="ID=X",
    help="Effect of a variant. Repeatable.",
)
@click.option(
    "--covar-effect",
    multiple=True,
    callback=_parse_named_values,
    metavar="C=X",
    help="Effect of a covariate. Repeatable.",
)
@click.option(
    "--component",
    multiple=True,
    callback=_parse_named_values,
    metavar="PREFIX=X",
    help="An additional GRM and its variance fraction.",
)
@click.option(
    "--residual-correlation",
    callback=_parse_numeric_option,
    metavar="X",
    help="Residual correlation between traits.",
)
@click.option("--replicates", default=1, metavar="N", help="Number of replicates.")
@_add_model_options
@options.add_filter_options
@options.with_workers
def run_simulate_trait(
    store: str | None,
    effect: dict[str, Any] | None,
    covar_effect: dict[str, float] | None,
    component: dict[str, Any] | None,
    prefix: OutputLocation,
    storage_options: Any,
    **arguments: Any,
) -> None:
    """Simulate traits on a store, a pedigree or a GRM.

    Writes PREFIX.pheno.tsv, and the causal variants to PREFIX.causal.tsv.
    """
    import numpy as np
    import pandas as pd

    from daskgen.dataset.output import get_plink_id_columns, write_spreadsheet_table
    from daskgen.io.tables.cell_escapes import escape_ids
    from daskgen.io.tables.tsv import StringColumn, format_header, format_rows
    from daskgen.simulate.phenotypes import trait

    _read_model_inputs(arguments)
    filters = options.FilterOptions.pop_from(arguments)
    if store is not None:
        source = filters.open_filtered(store, storage_options)
    elif (source := arguments.pop("grm")) is None or filters:
        raise DaskgenError("Give a STORE; or, with no filters such as --keep, --pedigree or --grm.")
    if effect is not None:
        rows = [np.ravel(values) for values in effect.values()]
        arguments["effects"] = pd.DataFrame(rows, list(effect))
    components = list((component or {}).items())
    simulated = trait(source, covariate_effects=covar_effect, components=components, **arguments)

    table = pd.concat([simulated.table, simulated.events], axis=1)
    ids = get_plink_id_columns(escape_ids(table.index.tolist()))
    lines = format_rows(
        [
            *map(StringColumn.from_strings, ids.values()),
            *(column.to_numpy() for _, column in table.items()),
        ]
    )
    names = [*(name.removeprefix("#") for name in ids), *table.columns]
    prefix.with_suffix(".pheno.tsv").write(format_header(names) + lines)
    write_spreadsheet_table(simulated.causal, prefix.with_suffix(".causal.tsv"))
    logger.info(f"Wrote {prefix}.pheno.tsv and .causal.tsv.")


@main.declare_command(
    "power",
    section=Section.SIMULATION,
    summary="Estimate the power of a GWAS.",
    writes=outputs.Files(outputs.OptionalFile(".power.png"), ".power.tsv"),
)
@click.option("--variant", multiple=True, required=True, metavar="A,B", help="IDs of variants.")
@click.option(
    "--effects",
    required=True,
    callback=_parse_numeric_option,
    metavar="X,Y",
    help="Effect sizes per ALT allele.",
)
@click.option(
    "--sample-sizes",
    callback=_parse_numeric_option,
    metavar="N,M",
    help="Sample sizes.  [default: all samples]",
)
@click.option("--alpha", default=5e-8, metavar="P", help="Significance threshold.")
@click.option("--replicates", default=200, metavar="N", help="Number of replicates.")
@_add_model_options
@options.make_plot_option(".power.png")
@options.with_genotypes
def run_power(
    ds: xr.Dataset,
    variant: tuple[str, ...],
    sample_sizes: Any,
    plot: bool,
    prefix: OutputLocation,
    storage_options: Any,
    **arguments: Any,
) -> None:
    """Estimate the power of gwas by simulation. Writes PREFIX.power.tsv and PREFIX.power.png."""
    import numpy as np

    from daskgen.dataset.output import write_spreadsheet_table
    from daskgen.simulate.power_curves import power

    _read_model_inputs(arguments)
    if sample_sizes is not None:
        sample_sizes = [int(n) if n.is_integer() else n for n in np.ravel(sample_sizes).tolist()]
    result = power(ds, options.split_names(variant), sample_sizes=sample_sizes, **arguments)
    table = result.drop_dims("replicates").to_dataframe(["variants", "effects", "sample_sizes"])
    table = table.reset_index().rename(columns={"effects": "effect", "sample_sizes": "n"})
    names = ["variant_id", "variant_frequency", "effect", "n", "power", "power_low", "power_high"]
    write_spreadsheet_table(table[names], prefix.with_suffix(".power.tsv"))
    logger.info(f"Wrote {prefix}.power.tsv.")
    if not plot:
        return
    from daskgen.plot import power_curves
    from daskgen.plot.style import open_png_figure

    if result.sizes["variants"] * min(result["power"].shape[1:]) > power_curves.MAX_CURVES:
        logger.info(f"Skipping the plot: it would have more than {power_curves.MAX_CURVES} curves.")
        return
    with open_png_figure(prefix.with_suffix(".power.png"), (6.8, 3.8)) as figure:
        power_curves.power(result, ax=figure.subplots())
