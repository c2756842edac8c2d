"""Options that select a mixed model and its GRM."""

from typing import TYPE_CHECKING, Any

import click

from daskgen.cli import options
from daskgen.errors import DaskgenError

if TYPE_CHECKING:
    import xarray as xr


def add_mixed_model_options(command: options.CommandFunction) -> options.CommandFunction:
    """Add --mixed-method and the options that `pop_grm` reads."""
    decorators = [
        click.option(
            "--mixed",
            is_flag=True,
            help="Fit a LOCO mixed model. Its GRM uses the whole genome, whatever the --region.",
        ),
        click.option(
            "--grm-store", metavar="STORE", help="Like --mixed, with the GRM from this store."
        ),
        click.option(
            "--grm",
            metavar="PREFIX",
            help="Fit a mixed model with a precomputed GRM (GCTA files or Zarr).",
        ),
        click.option(
            "--mixed-method",
            type=click.Choice(["auto", "dense", "implicit"]),
            default="auto",
            help="dense forms the GRM; implicit only multiplies by it; auto chooses by size.",
        ),
    ]
    return options.apply_options(command, decorators)


def pop_grm(arguments: dict[str, Any]) -> xr.Dataset | str | None:
    """Pop the mixed-model options from `arguments`; return a GRM path, genotypes or None."""
    from daskgen.dataset.store import open_store

    grm_path, store, is_mixed = (arguments.pop(name) for name in ("grm", "grm_store", "mixed"))
    if grm_path is not None and store is not None:
        raise DaskgenError("Give either --grm (a matrix) or --grm-store (genotypes), not both.")
    if grm_path is not None or not (is_mixed or store):
        return grm_path
    parameters = click.get_current_context().params
    store_options = {name: parameters[name] for name in ("species", "build", "storage_options")}
    ds = open_store(store or parameters["store"], **store_options)
    if "call_genotype" not in ds:
        raise DaskgenError(f"--grm-store {store} has no genotypes. For a matrix, use --grm.")
    # The --extract list names variants of STORE, which --grm-store need not share.
    id_files = {
        "exclude": parameters["exclude"],
        "extract": None if store else parameters["extract"],
    }
    return options.FilterOptions((), id_files, {}).apply_genome_wide(ds)
