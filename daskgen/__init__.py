"""Statistical genetics in Python, on Dask."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from daskgen.errors import DaskgenError
from daskgen.version import __version__

if TYPE_CHECKING:
    from daskgen import plot, simulate
    from daskgen.association.single_variant import gwas
    from daskgen.cohort.dataset import ingest, open_store
    from daskgen.cohort.operator import GenotypeMatrix
    from daskgen.cohort.selection import select
    from daskgen.cohort.summary import info
    from daskgen.engine.coding import Coding
    from daskgen.io.tables import read_table
    from daskgen.kinship.relationship import grm, sparse_grm
    from daskgen.structure.components import pca
    from daskgen.structure.svd import lanczos_svd

# Each name is imported on first use, so that a command loads only what it needs.
_MODULES = {
    "Coding": "engine.coding",
    "GenotypeMatrix": "cohort.operator",
    "grm": "kinship.relationship",
    "gwas": "association.single_variant",
    "info": "cohort.summary",
    "ingest": "cohort.dataset",
    "lanczos_svd": "structure.svd",
    "open_store": "cohort.dataset",
    "pca": "structure.components",
    "plot": "plot",
    "read_table": "io.tables",
    "select": "cohort.selection",
    "simulate": "simulate",
    "sparse_grm": "kinship.relationship",
}

__all__ = [
    "Coding",
    "DaskgenError",
    "GenotypeMatrix",
    "__version__",
    "grm",
    "gwas",
    "info",
    "ingest",
    "lanczos_svd",
    "open_store",
    "pca",
    "plot",
    "read_table",
    "select",
    "simulate",
    "sparse_grm",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'daskgen' has no attribute {name!r}")
    module = import_module(f"daskgen.{_MODULES[name]}")
    return module if name == _MODULES[name] else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
