"""Options shared by several commands."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from daskgen.errors import DaskgenError
from daskgen.log import logger

if TYPE_CHECKING:
    import xarray as xr

    from daskgen.typing import Array

CommandFunction = Callable[..., None]


def apply_options(command: CommandFunction, decorators: list[Any]) -> CommandFunction:
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def _parse_json_object(
    _: click.Context, __: click.Parameter, value: str | None
) -> dict[str, Any] | None:
    try:
        return None if value is None else dict(json.loads(value))
    except ValueError, TypeError:
        # The value is not quoted, because it may hold credentials.
        raise click.BadParameter('must be a JSON object, such as {"anon": true}') from None


def _read_metadata(_: click.Context, __: click.Parameter, path: str | None) -> Any:
    if path is None:
        return None
    import yaml

    from daskgen.io.location import Location

    try:
        fields = yaml.safe_load(Location.from_path(path).read())
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise DaskgenError(f"--metadata {path} is not valid YAML: {error}") from None
    if not isinstance(fields, dict):
        raise DaskgenError(f"--metadata {path} must be a YAML mapping such as `sample_size: 1000`.")
    return fields


def with_workers(command: CommandFunction) -> CommandFunction:
    """Add the resource options and run `command` under them. It receives `storage_options`."""

    @wraps(command)
    def run_command(
        threads: int | None, memory: str | None, scheduler: str, gpu: bool, **arguments: Any
    ) -> None:
        from daskgen.engine.resources import use_scheduler

        with use_scheduler(scheduler, threads, memory, gpu):
            command(**arguments)

    decorators = [
        click.option(
            "--threads",
            type=click.IntRange(1, 4096),
            metavar="N",
            help="Cores to use.  [default: all]",
        ),
        memory,
        click.option(
            "--scheduler",
            default="threads",
            metavar="WHICH",
            help="threads, processes, a Dask scheduler's address, or its scheduler file.",
        ),
        click.option("--gpu", is_flag=True, help="Run matrix products on each worker's GPU."),
        click.option(
            "--storage-options",
            callback=_parse_json_object,
            envvar="DASKGEN_STORAGE_OPTIONS",
            show_envvar=True,
            metavar="JSON",
            help="Options for fsspec, for URLs such as s3://.",
        ),
    ]
    return apply_options(run_command, decorators)


def with_genotypes(command: CommandFunction) -> CommandFunction:
    """Add STORE and the filter options. `command` receives the filtered genotypes as `ds`."""

    @wraps(command)
    def run_command(store: str, **arguments: Any) -> None:
        ds = FilterOptions.pop_from(arguments).open_filtered(store, arguments["storage_options"])
        command(ds=ds, **arguments)

    return with_workers(click.argument("store")(add_filter_options(run_command)))


def add_filter_options(command: CommandFunction) -> CommandFunction:
    """Add --species, --build and the options that `FilterOptions` holds."""
    decorators = [
        click.option("--keep", metavar="FILE", help="Use only the samples listed."),
        click.option("--remove", metavar="FILE", help="Exclude the samples listed."),
        click.option("--extract", metavar="FILE", help="Use only the variant IDs listed."),
        click.option("--exclude", metavar="FILE", help="Exclude the variant IDs listed."),
        click.option(
            "--region",
            multiple=True,
            metavar="CONTIG[:START-END]",
            help="Use only these variants. Repeatable.",
        ),
        species,
        build,
    ]
    return apply_options(command, decorators)


@dataclass(frozen=True)
class FilterOptions:
    """The values of the options that `add_filter_options` adds."""

    region: tuple[str, ...]
    id_files: dict[str, str | None]
    reference_options: dict[str, Any]

    @classmethod
    def pop_from(cls, arguments: dict[str, Any]) -> FilterOptions:
        """Pop the filter options from a command's `arguments`."""
        id_files = {name: arguments.pop(name) for name in ("keep", "remove", "extract", "exclude")}
        reference_options = {name: arguments.pop(name) for name in ("species", "build")}
        return cls(arguments.pop("region"), id_files, reference_options)

    def __bool__(self) -> bool:
        return bool(self.region) or any(self.id_files.values())

    def apply(self, ds: xr.Dataset) -> xr.Dataset:
        """Return the samples and variants of `ds` that the filters select."""
        from daskgen.dataset.select import select

        if not self:
            return ds
        masks: dict[str, Any] = {}
        for name, path in self.id_files.items():
            if path is not None:
                dim = "samples" if name in ("keep", "remove") else "variants"
                masks[dim] = masks.get(dim, True) & self.build_mask(ds, name)
        subset = select(ds, region=self.region or None, **masks)
        counts = (
            f"{subset.sizes[dim]:,} of {ds.sizes[dim]:,} {dim}" for dim in ("variants", "samples")
        )
        logger.info(f"The filters keep {' and '.join(counts)}.")
        return subset

    def build_mask(self, ds: xr.Dataset, name: str) -> Array:
        """Return the mask of the samples or variants of `ds` that pass the option `name`."""
        from daskgen.dataset.labels import get_sample_ids
        from daskgen.dataset.output import iter_variant_ids
        from daskgen.dataset.select import build_mask
        from daskgen.io.tables.samples import read_ids

        path = str(self.id_files[name])
        if name in ("keep", "remove"):
            dim, ids = "samples", read_ids(path, known=get_sample_ids(ds))
        else:
            dim, ids = "variants", read_ids(path, iter_variant_ids(ds), is_variant_list=True)
        # A --remove list that matches no sample has the wrong IDs.
        is_listed = build_mask(ds, dim, ids, must_match=name != "exclude")
        return is_listed if name in ("keep", "extract") else ~is_listed

    def apply_genome_wide(self, ds: xr.Dataset) -> xr.Dataset:
        """Return the genotypes for a GRM, kinship or PCA, which need the whole genome.

        --region never applies, and --extract applies only if its list is genome-wide.
        """
        from daskgen.dataset.select import select
        from daskgen.kinship.grm_variants import is_genome_wide
        from daskgen.models.lmm.loco import GRM_CODING, MIN_GRM_VARIANTS

        ds = FilterOptions((), self.id_files | {"extract": None}, {}).apply(ds)
        if (path := self.id_files["extract"]) is None:
            return ds
        is_listed = self.build_mask(ds, "extract")
        if is_genome_wide(ds, is_listed, GRM_CODING.min_maf, MIN_GRM_VARIANTS):
            logger.info(f"--extract {path} is genome-wide, so relatedness uses only its variants.")
            return select(ds, variants=is_listed)
        logger.info(
            f"--extract {path} is not genome-wide, so it selects only the tested variants. To omit "
            "variants from the estimate of relatedness, use --exclude."
        )
        return ds

    def build_table_mask(self, ids: Any, include: str, exclude: str, table_name: str) -> Array:
        """Return which of a table's `ids` pass the options named `include` and `exclude`."""
        import numpy as np
        import pandas as pd

        from daskgen.io.tables.samples import read_ids

        mask = np.ones(len(ids), bool)
        for name in (include, exclude):
            if (path := self.id_files[name]) is not None:
                is_listed = pd.Index(ids).isin(read_ids(path, ids))
                if not is_listed.any() and name != "exclude":
                    raise DaskgenError(
                        f"No ID in --{name} {path} is in {table_name}. Use the same IDs in both."
                    )
                mask &= is_listed == (name == include)
        return mask

    def open_filtered(self, store: str, storage_options: Any) -> xr.Dataset:
        from daskgen.dataset.store import open_store

        return self.apply(
            open_store(store, **self.reference_options, storage_options=storage_options)
        )


def add_phenotype_options(command: CommandFunction) -> CommandFunction:
    """Add the trait and covariate options that `pop_phenotypes` reads."""
    decorators = [
        pheno,
        click.option(
            "--trait", multiple=True, required=True, metavar="A,B", help="Trait columns of --pheno."
        ),
        id_column,
        covar,
        covar_file,
        click.option(
            "--categorical",
            multiple=True,
            metavar="C,D",
            help="Numeric covariates to treat as categorical.",
        ),
        missing,
        not_missing,
    ]
    return apply_options(command, decorators)


def make_plot_option(
    suffix: str, default: bool = True
) -> Callable[[CommandFunction], CommandFunction]:
    return click.option("--plot/--no-plot", default=default, help=f"Draw PREFIX{suffix}.")


def parse_numbers(_: click.Context, __: click.Parameter, value: str | None) -> list[float] | None:
    """Parse comma-separated numbers; a click callback."""
    try:
        return None if value is None else [float(item) for item in value.split(",")]
    except ValueError:
        raise click.BadParameter(f"must be comma-separated numbers; got {value!r}") from None


def split_names(values: tuple[str, ...]) -> list[str]:
    """Return the distinct items of a repeatable option that takes comma-separated lists."""
    return list(
        dict.fromkeys(name.strip() for value in values for name in value.split(",") if name.strip())
    )


pheno = click.option(
    "--pheno", required=True, metavar="FILE", help="Phenotype table, with a header row."
)
id_column = click.option(
    "--id-column", metavar="NAME", help="Sample ID column of --pheno.  [default: IID, or the first]"
)
covar = click.option(
    "--covar", multiple=True, metavar="C,D", help="Covariate columns of --pheno or --covar-file."
)
covar_file = click.option(
    "--covar-file",
    multiple=True,
    metavar="FILE",
    help="A covariate table, such as an .eigenvec. All its columns are used unless --covar names "
    "some.",
)
missing = click.option(
    "--missing", multiple=True, metavar="TEXT", help="A value to read as missing, such as -9."
)
not_missing = click.option(
    "--not-missing", multiple=True, metavar="TEXT", help="A missing-value token to read as data."
)
sex = click.option(
    "--sex",
    metavar="COLUMN|FILE",
    help="Column of reported sex, or a table with a SEX column.  [default: stored, or inferred]",
)
seed = click.option("--seed", default=0, metavar="N", help="Random seed.")
species = click.option(
    "--species", metavar="NAME", help="Species; determines whether contigs 23 to 26 are autosomes."
)
build = click.option("--build", metavar="NAME", help="GRCh37 (hg19, b37) or GRCh38 (hg38).")
prefix = click.option(
    "-o", "--out", "prefix", required=True, metavar="PREFIX", help="Prefix of the output files."
)
memory = click.option(
    "--memory",
    metavar="SIZE",
    help="Memory budget, such as 8GB; per worker on a cluster.  [default: the system limit]",
)
min_maf = click.option(
    "--min-maf", default=0.01, metavar="X", help="Minimum minor allele frequency (MAF)."
)
field = click.option(
    "--field",
    type=click.Choice(["auto", "GT", "DS"]),
    default="auto",
    help="Hard calls or dosages; auto uses dosages if present.",
)
adjust_ancestry = click.option(
    "--adjust-ancestry/--no-adjust-ancestry",
    default=True,
    help="Add the significant principal components as covariates.",
)
zarr = click.option(
    "--zarr",
    metavar="STORE",
    help="Also save the result as Zarr. The workers write it, and an interrupted run resumes.",
)
components_used = click.option(
    "-k", "n_components", type=int, metavar="N", help="Principal components to use.  [default: all]"
)
metadata = click.option(
    "--metadata",
    metavar="FILE",
    callback=_read_metadata,
    help="GWAS-SSF's fields in YAML, such as genotyping_technology.",
)
