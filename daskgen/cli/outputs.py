"""Apply the output policy of `io.outputs` to commands, from what each declares.

A command's inputs are its arguments, and the options whose metavar has FILE, STORE or PREFIX.
Its outputs are --out, which `writes` describes, and the store of --zarr.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from daskgen.io.location import Location

# The ID list is last, because every reader requires it.
GRM_SUFFIXES = (".grm.bin", ".grm.N.bin", ".grm.sp", ".grm.id")
_INPUTS_KEY = "daskgen.inputs"


@dataclass(frozen=True)
class OptionalFile:
    """A file that is written only if `is_written(parameters)`; by default, with --plot.

    Otherwise an existing file is stale, and --overwrite deletes it, only if `can_be_stale` and
    the command's last file exists too.
    """

    suffix: str
    is_written: Callable[[dict[str, Any]], Any] = itemgetter("plot")
    can_be_stale: bool = True


class Files:
    """--out is a prefix. The command receives it as an `OutputLocation`, to write these through.

    Suffixes that depend on the data are added with `OutputLocation.declare_suffixes`. Writing an
    undeclared file is an error.
    """

    def __init__(self, *files: str | OptionalFile) -> None:
        self.files = files

    def get_suffixes(self, prefix: Location, parameters: dict[str, Any]) -> list[str]:
        """Return the suffixes of the files that this run writes or makes stale."""
        last = self.files[-1] if self.files else None
        is_rerun = isinstance(last, str) and os.path.lexists(prefix.with_suffix(last).url)
        return [
            file if isinstance(file, str) else file.suffix
            for file in self.files
            if isinstance(file, str)
            or file.is_written(parameters)
            or (is_rerun and file.can_be_stale)
        ]


class Store:
    """--out is a Zarr store. The command receives `overwrite`."""


@dataclass(frozen=True)
class Delegated:
    """The command passes --out to a public function that applies the policy itself.

    If the command reads data before that call, `get_paths` names the files to check first.
    """

    get_paths: Callable[[dict[str, Any]], Sequence[str]] | None = None


type Declaration = Files | Store | Delegated | None


class _InputPath(click.types.StringParamType):
    """Records the paths that a value may name, before any callback replaces the value."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = super().convert(value, param, ctx)
        if ctx is not None and param is not None:
            metavar = param.metavar or ""
            paths = [path.rpartition("=")[0] if metavar.endswith("=X") else path]
            if "PREFIX" in metavar:
                stems = {paths[0], *map(paths[0].removesuffix, (*GRM_SUFFIXES, ".grm"))}
                paths += [stem + suffix for stem in sorted(stems) for suffix in GRM_SUFFIXES]
            ctx.meta.setdefault(_INPUTS_KEY, []).extend(paths)
        return path


class DeclaredCommand(click.Command):
    """A command whose outputs are checked before it runs, and published after it succeeds."""

    def __init__(self, *arguments: Any, writes: Declaration, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.writes = writes
        names = {flag: str(param.name) for param in self.params for flag in param.opts}
        self._out_name, self._zarr_name = names.get("--out", ""), names.get("--zarr", "")
        if (writes is None) == bool(self._out_name):
            raise TypeError(f"{self.name} must have --out if and only if it declares writes.")
        for param in self.params:
            is_path = re.search("FILE|STORE|PREFIX", param.metavar or "")
            is_output = param.name in (self._out_name, self._zarr_name)
            if (is_path or isinstance(param, click.Argument)) and not is_output:
                param.type = _InputPath()
        if writes is not None:
            text = "Replace the output if it exists."
            index = 1 + [param.name for param in self.params].index(self._out_name)
            self.params.insert(index, click.Option(["--overwrite"], is_flag=True, help=text))

    def invoke(self, ctx: click.Context) -> Any:
        if self.writes is None:
            return super().invoke(ctx)
        from daskgen.io import outputs

        parameters, storage_options = ctx.params, ctx.params.get("storage_options")
        inputs = outputs.get_locations(ctx.meta.get(_INPUTS_KEY, ()), storage_options)
        # A value such as a PLINK prefix names no file, so an output may have that name.
        inputs = [path for path in inputs if not path.is_local or os.path.lexists(path.url)]
        with outputs.protect_inputs(inputs), ExitStack() as stack:
            store_name = self._out_name if isinstance(self.writes, Store) else self._zarr_name
            store = None
            if parameters.get(store_name) is not None:
                (store,) = outputs.get_locations([parameters[store_name]], storage_options)
                outputs.check_store_output(store, overwrite=parameters["overwrite"], inputs=())
            if isinstance(self.writes, Files):
                parameters[self._out_name] = self._open_files(self.writes, parameters, store, stack)
                if not self._zarr_name:
                    del parameters["overwrite"]
            elif isinstance(self.writes, Delegated) and self.writes.get_paths:
                paths = self.writes.get_paths(parameters)
                files = outputs.get_locations(paths, storage_options)
                outputs.check_file_outputs(files, overwrite=parameters["overwrite"])
            return super().invoke(ctx)

    def _open_files(
        self, files: Files, parameters: dict[str, Any], store: Location | None, stack: ExitStack
    ) -> Location:
        from daskgen.io import outputs

        prefix = outputs.parse_local_prefix(parameters[self._out_name])
        suffixes = files.get_suffixes(prefix, parameters)
        if store is not None:
            outputs.check_disjoint(store, [prefix.with_suffix(s) for s in suffixes or [".tsv"]])
        opened = outputs.open_outputs(prefix, suffixes, overwrite=parameters["overwrite"])
        return stack.enter_context(opened)


@contextmanager
def open_result_store(
    output: Location, zarr: str | None, is_large: bool, overwrite: bool
) -> Iterator[dict[str, Any]]:
    """Yield `out` and `overwrite`. A large job without --zarr gets a temporary store."""
    from daskgen.io.outputs import open_checkpoint_directory

    if zarr is not None or not is_large:
        yield {"out": zarr, "overwrite": overwrite}
        return
    with open_checkpoint_directory(output) as directory:
        yield {"out": (directory / "result").url, "overwrite": True}
