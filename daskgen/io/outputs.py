"""The output policy of every command and function that writes.

- An existing output is refused before any work, unless `overwrite` is set.
- An input is never replaced or deleted, even with `overwrite`.
- A temporary directory is removed only if its contents prove that daskgen created it.
- The files of one output are published together.

Files go through `open_outputs`. Zarr stores go through `check_store_output` and `store.staging`.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from daskgen.errors import DaskgenError, format_examples
from daskgen.io.location import Location, PathLike, StorageOptions
from daskgen.io.store.staging import check_destination, check_literal_url, is_zarr_group
from daskgen.io.transaction import LocalTransaction, RemoteTransaction

_CHECKPOINT_MARKER = "daskgen-checkpoint"
_protected_inputs: ContextVar[tuple[Location, ...]] = ContextVar("protected_inputs", default=())


def get_locations(values: Iterable[Any], storage_options: StorageOptions = None) -> list[Location]:
    """Return the locations of `values`: paths, and the source stores of xarray objects."""
    locations: list[Location] = []
    for value in values:
        if isinstance(value, Location):
            locations.append(value)
        elif isinstance(value, str | os.PathLike):
            locations.append(Location.from_path(value, storage_options))
        elif hasattr(type(value), "encoding"):
            parts = [value, *getattr(value, "variables", {}).values()]
            sources = {part.encoding.get("source") for part in parts} - {None}
            locations += map(Location, sources)
    return locations


@contextmanager
def protect_inputs(inputs: Iterable[Location]) -> Iterator[None]:
    """Add `inputs` to every output check in this context, however deeply it is nested."""
    with _protected_inputs.set((*_protected_inputs.get(), *inputs)):
        yield


def check_not_input(outputs: Iterable[Location], inputs: Iterable[Any] = ()) -> None:
    """Raise if an output is an input, contains one, or is inside an input store."""
    sources = [*_protected_inputs.get(), *get_locations(inputs)]
    ancestries = [(source, _get_file_key(source), _get_ancestor_keys(source)) for source in sources]
    for output in outputs:
        identity, ancestors = _get_file_key(output), _get_ancestor_keys(output)
        for source, source_identity, source_ancestors in ancestries:
            if source_identity == identity:
                relation = "is"
            elif identity in source_ancestors:
                relation = "contains"
            elif source_identity in ancestors and is_zarr_group(
                Location(source.url, source.options or output.options)
            ):
                relation = "is inside"
            else:
                continue
            raise DaskgenError(
                f"The output {output} {relation} the input {source}. An input is never modified, "
                "even with --overwrite. Choose another output path."
            )


def check_disjoint(store: Location, files: Iterable[Location]) -> None:
    """Raise if publishing the output `store` would replace any of `files`."""
    identities = {_get_file_key(store), _get_file_key(store.resolve().with_suffix(".partial"))}
    for file in files:
        if identities & {_get_file_key(file), *_get_ancestor_keys(file)}:
            raise DaskgenError(f"The outputs {file} and {store} overlap. Choose separate paths.")


def _get_file_key(location: Location) -> object:
    """Return a key that is equal for all spellings of a path, including symbolic and hard links."""
    if not location.is_local:
        return str(location)
    path = Path(os.path.realpath(location.url))
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return path


def _get_ancestor_keys(location: Location) -> set[object]:
    if not location.is_local:
        parts = str(location).split("/")
        return {"/".join(parts[:count]) for count in range(3, len(parts))}
    # A symbolic link has two sets of ancestors: its own and its target's.
    parent = Path(os.path.realpath(location.parent.url))
    directories = {parent, *parent.parents, *Path(os.path.realpath(location.url)).parents}
    return {_get_file_key(Location(str(directory))) for directory in directories}


def check_file_outputs(
    files: Iterable[Location], *, overwrite: bool, inputs: Iterable[Any] = ()
) -> None:
    """Raise unless the policy allows all of `files` to be written."""
    files = list(files)
    check_not_input(files, inputs)
    for file in files:
        check_literal_url(file)
    existing = [file for file in files if file.has_entry()]
    if directories := [file for file in existing if file.is_directory()]:
        raise DaskgenError(
            f"{directories[0]} exists and is a directory, not a file. Choose another output path."
        )
    for path in (Path(file.url) for file in existing if file.is_local):
        if path.is_symlink():
            raise DaskgenError(
                f"{path} exists and is a symbolic link. Write to its target, "
                f"{os.path.realpath(path)}, or choose another output path."
            )
        if not path.is_file():
            raise DaskgenError(
                f"{path} exists and is not a regular file. Choose another output path."
            )
    if existing and not overwrite:
        others = (
            f", as do {format_examples((f.name for f in existing[1:]), 6)}" if existing[1:] else ""
        )
        raise DaskgenError(
            f"{existing[0]} exists{others}. Choose another name, or replace the output with "
            "--overwrite (overwrite=True)."
        )


def check_store_output(store: Location, *, overwrite: bool, inputs: Iterable[Any]) -> None:
    """Raise unless the policy allows a Zarr group to be staged and published at `store`."""
    store = store.resolve()
    check_not_input([store, store.with_suffix(".partial")], inputs)
    check_destination(store, overwrite)


class OutputSet:
    """Files in one directory that are published together, in the order of their declaration."""

    def __init__(self, directory: Location, overwrite: bool, inputs: Iterable[Any]) -> None:
        self._overwrite, self._inputs = overwrite, get_locations(inputs)
        self._transaction = (LocalTransaction if directory.is_local else RemoteTransaction)(
            directory
        )
        self._files: dict[str, Location] = {}

    @property
    def temporary_directory(self) -> Location:
        """A directory for intermediate files, which is removed when the set is closed."""
        return self._transaction.temporary_directory

    def declare_files(self, files: Iterable[Location]) -> None:
        """Check and reserve `files`. One that is then not written is stale, and is deleted."""
        self._files |= {file.url: Location(file.url, file.options) for file in files}
        check_not_input(self._files.values(), self._inputs)
        self._transaction.recover(list(self._files.values()))
        self._check_files()
        self._transaction.reserve(list(self._files.values()))

    def bind_location(self, location: Location) -> OutputLocation:
        """Return a file or prefix whose `write` and `open_write` go through this set."""
        return OutputLocation(location.url, location.options, output_set=self)

    def open_file(self, file: Location) -> AbstractContextManager[IO[bytes]]:
        if file.url not in self._files:
            raise RuntimeError(f"{file} was not declared as an output.")
        return self._transaction.open_file(self._files[file.url])

    def _check_files(self) -> None:
        check_file_outputs(self._files.values(), overwrite=self._overwrite, inputs=self._inputs)

    def commit(self) -> None:
        # Another program may have created one since. Some remote systems list our own uploads.
        if self.temporary_directory.is_local:
            self._check_files()
        self._transaction.commit(list(self._files.values()))

    def close(self) -> None:
        self._transaction.close()


@dataclass(frozen=True, repr=False)
class OutputLocation(Location):
    """A location whose writes are deferred until its `output_set` is committed."""

    output_set: OutputSet = field(kw_only=True, compare=False)

    @contextmanager
    def open_write(self) -> Iterator[IO[bytes]]:
        with self.translate_errors("write"), self.output_set.open_file(self) as stream:
            yield stream

    def write(self, data: bytes) -> None:
        with self.open_write() as stream:
            stream.write(data)

    def declare_suffixes(self, suffixes: Iterable[str]) -> None:
        self.output_set.declare_files(map(self.with_suffix, suffixes))


@contextmanager
def open_outputs(
    prefix: Location, suffixes: Iterable[str], *, overwrite: bool, inputs: Iterable[Any] = ()
) -> Iterator[OutputLocation]:
    """Check the files `prefix` + suffix, and publish them if the block ends without an error.

    Write them through the yielded prefix. The last suffix is published last and withdrawn first,
    so it should be that of a file which readers require.
    """
    output_set = OutputSet(prefix.parent, overwrite, inputs)
    try:
        bound_prefix = output_set.bind_location(prefix)
        bound_prefix.declare_suffixes(suffixes)
        yield bound_prefix
        output_set.commit()
    finally:
        output_set.close()


def parse_local_prefix(prefix: PathLike) -> Location:
    location = Location.from_path(prefix)
    if not location.is_local or os.fspath(prefix).rpartition("/")[2] in ("", ".", ".."):
        raise DaskgenError(
            f"prefix (-o) must be a local path prefix, such as results/study; got {location}."
        )
    return location


@contextmanager
def open_checkpoint_directory(output: Location) -> Iterator[Location]:
    """Yield a directory for resumable work on `output`. It is kept unless the block succeeds."""
    directory = Location(output.url + ".daskgen-checkpoint")
    check_not_input([directory])
    names = directory.list_names()
    if names and _CHECKPOINT_MARKER not in names:
        raise DaskgenError(
            f"{directory} is needed for checkpoints, but daskgen did not create it. Move it, or "
            "choose another output path."
        )
    (directory / _CHECKPOINT_MARKER).make_directory()
    yield directory
    directory.remove_directory(last_name=_CHECKPOINT_MARKER)
