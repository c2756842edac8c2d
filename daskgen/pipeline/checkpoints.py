"""A study's output directory: its step checkpoints and the manifest of files it wrote."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from daskgen.dataset.labels import load_array, to_string_array
from daskgen.dataset.store import open_store
from daskgen.engine.checkpoint import hash_inputs
from daskgen.errors import DaskgenError, format_examples
from daskgen.io.location import Location, PathLike
from daskgen.io.outputs import check_not_input
from daskgen.log import logger
from daskgen.pipeline.integrity import is_intact_group

_WORK_DIRECTORY = ".daskgen-study"
# Only entries that match this pattern are ever removed from the work directory.
_CHECKPOINT_PATTERN = re.compile(r".+-[0-9a-f]{32}\..+")
_REPORT = "report.html"


class StudyDirectory:
    """Checkpoints each step under a hash of all its inputs, so that none can be stale.

    The record `files` maps each file that a study created to the digests that it may have, and
    `published` identifies the request that produced those files.
    """

    def __init__(self, out: PathLike, overwrite: bool = False) -> None:
        location = Location.from_path(out)
        if not location.is_local:
            raise DaskgenError(f"out must be a local directory; got {location}.")
        check_not_input([location / _WORK_DIRECTORY])
        (location / _WORK_DIRECTORY).make_directory()
        self.root, self.work_directory = Path(location.url), Path(location.url, _WORK_DIRECTORY)
        self.overwrite = overwrite
        self.ingest_key: str | None = None  # of the files that this run's store comes from
        self._step_paths: set[Path] = set()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DaskgenError(
                f"Cannot write {error.filename or self.root}: {error.strerror or error}."
            ) from None

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold an exclusive lock on the directory. It is released however the process exits."""
        import fcntl

        with self._translate_errors():
            file = (self.work_directory / "lock").open("a")
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DaskgenError(
                    f"Another study is running in {self.root}. Wait, or choose another directory."
                ) from None
            except OSError:
                pass  # the file system does not support locks
            yield

    def _get_record_paths(self, name: str) -> list[Path]:
        """A record proves which files are the study's and cannot be recomputed: keep a copy."""
        return [self.work_directory / f"{name}.json", self.work_directory / f"{name}.backup.json"]

    def read_state(self, name: str) -> Any:
        for index, path in enumerate(self._get_record_paths(name)):
            with suppress(OSError, ValueError):
                if isinstance(record := json.loads(path.read_text()), dict):
                    if index > 0:
                        self.write_state(name, record)
                    return record
        return None

    def write_state(self, name: str, value: Any) -> None:
        for path in self._get_record_paths(name):
            Location.from_path(path).write(json.dumps(value).encode())

    def run_step(self, name: str, inputs: Any, function: Callable[[], xr.Dataset]) -> xr.Dataset:
        """Return the small result of `function`, from a checkpoint if `inputs` are unchanged."""
        path = self._register_checkpoint(name, inputs, "npz")
        with suppress(Exception):  # a corrupt ZIP header can raise any type
            result = _read_checkpoint(path)
            logger.info(f"{name}: already done.")
            return result
        _write_checkpoint(function(), path)
        return _read_checkpoint(path)

    def run_large_step(
        self, name: str, inputs: Any, function: Callable[..., xr.Dataset]
    ) -> xr.Dataset:
        """Like `run_step`, for an analysis that takes `out=` and so can resume partway."""
        path = self._register_checkpoint(name, inputs, "zarr")
        if is_intact_group(path):
            logger.info(f"{name}: already done.")
            return open_store(path)
        Location.from_path(path).remove()
        return function(out=path, overwrite=True)

    def _register_checkpoint(self, name: str, inputs: Any, suffix: str) -> Path:
        self._step_paths.add(path := self.get_scratch_path(name, inputs, suffix))
        return path

    def get_scratch_path(self, name: str, inputs: Any, suffix: str) -> Path:
        """A path that `drop_unused_steps` removes, unless it is a checkpoint of this run."""
        return self.work_directory / f"{name.lower()}-{hash_inputs(name, inputs)}.{suffix}"

    def has_corrupt_step(self) -> bool:
        """Whether a Zarr checkpoint of this run has a lost or corrupt file."""
        groups = (path for path in self._step_paths if path.is_dir())
        return not all(map(is_intact_group, groups))

    def reset_steps(self) -> None:
        self._step_paths.clear()

    def drop_unused_steps(self) -> None:
        for path in self.work_directory.iterdir():
            if _CHECKPOINT_PATTERN.fullmatch(path.name) and path not in self._step_paths:
                Location.from_path(path).remove()

    def list_results(self) -> list[str]:
        """The names of the existing files that a study published."""
        written = self.read_state("files") or {}
        return [
            name for name, digests in written.items() if digests and _path_exists(self.root / name)
        ]

    def check_request(self, **keys: str | None) -> None:
        """Refuse to replace results that were published under other `keys`, unless `overwrite`."""
        published = self.read_state("published") or {}
        if any(published.get(name) != key for name, key in keys.items()):
            self.check_overwrite(self.list_results())

    def check_overwrite(self, names: list[str]) -> None:
        if names and not self.overwrite:
            raise DaskgenError(
                f"Results of other inputs, other options or another version of daskgen exist in "
                f"{self.root}: {format_examples(names)}. Choose another directory, or replace "
                "them with --overwrite (overwrite=True)."
            )

    def check_writable(self, names: Iterable[str]) -> None:
        """Raise if any of `names` exists and was not written by a study."""
        names, manifest = list(names), self.read_state("files") or {}
        check_not_input(
            Location.from_path(self.root / name) for name in [*names, *self.list_results()]
        )
        conflicts = [
            name for name in names if name not in manifest and _path_exists(self.root / name)
        ]
        if conflicts:
            raise DaskgenError(
                f"{self.root} holds {format_examples(conflicts)}, which the study would replace "
                "but did not write. Move it, or choose another directory."
            )

    def is_generated(self, name: str, key: str) -> bool:
        """Whether `name` is unchanged since `generate_file` wrote it under `key`."""
        record = (self.read_state("generated") or {}).get(name)
        return record == {"key": key, "digest": _hash_file(self.root / name)}

    def generate_file(self, name: str, key: str, write: Callable[[Path], None]) -> Path:
        """Have `write` create an input of the study, unless an earlier run did so under `key`."""
        target = self.root / name
        if self.is_generated(name, key):
            return target
        with self._open_staging_directory() as staging_directory:
            write(staging_directory / name)
            self.check_writable([name])
            self.write_state("files", (self.read_state("files") or {}) | {name: []})
            records = self.read_state("generated") or {}
            self._withdraw_file(name, [records.get(name, {}).get("digest")])
            records[name] = {"key": key, "digest": _hash_file(staging_directory / name)}
            self.write_state("generated", records)
            (staging_directory / name).replace(target)
        return target

    @contextmanager
    def _open_staging_directory(self) -> Iterator[Path]:
        path = self.get_scratch_path("Draft", None, "files")
        Location.from_path(path).remove()
        try:
            with self._translate_errors():
                path.mkdir()
                yield path
        finally:
            Location.from_path(path).remove()

    def _withdraw_file(self, name: str, digests: list[str]) -> None:
        """Delete the file if it has one of `digests`. Otherwise it was edited, and is renamed."""
        if not _path_exists(path := self.root / name):
            return
        if _hash_file(path) in digests:
            path.unlink()
        else:
            _back_up_edited_file(path)

    def publish(self, request: str, inputs: Any, write: Callable[[Path], None]) -> None:
        """Call `write` and publish its files, unless `request`, the steps and `inputs` match.

        The report is withdrawn first and published last, so it exists only beside all its tables.
        Tables of two runs never coexist. `inputs` must be built-in values: the hash of any other
        object depends on the name of its class.
        """
        key = hash_inputs(request, sorted(path.name for path in self._step_paths), inputs)
        previous = self.read_state("published") or {}
        if previous.get("key") == key and all(
            (self.root / name).exists() for name in previous["names"]
        ):
            logger.info("Report: already done.")
            return
        with self._open_staging_directory() as staging_directory:
            write(staging_directory)
            new_digests = {
                path.name: [_hash_file(path)] for path in sorted(staging_directory.iterdir())
            }
            self.check_writable(new_digests)
            manifest = self.read_state("files") or {}
            # Record the old and new digests, in case the process is killed between renames.
            merged = manifest | {
                name: [*manifest.get(name, []), *new_digests[name]] for name in new_digests
            }
            self.write_state("files", merged)
            record = {"request": request, "ingest": self.ingest_key}
            self.write_state("published", record)
            for name in sorted(self.list_results(), key=lambda name: name != _REPORT):
                self._withdraw_file(name, merged[name])
            for name in sorted(new_digests, key=lambda name: name == _REPORT):
                (staging_directory / name).replace(self.root / name)
            self.write_state(
                "files", {name: [] for name in manifest if not manifest[name]} | new_digests
            )
            self.write_state("published", record | {"key": key, "names": list(new_digests)})


def _path_exists(path: Path) -> bool:
    try:
        return path.is_symlink() or path.exists()
    except OSError as error:
        raise DaskgenError(f"Cannot write {path}: {error.strerror}. Rename the trait.") from None


def _hash_file(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _back_up_edited_file(path: Path) -> None:
    names = (path.with_name(f"{path.name}.edited-{number}") for number in count(1))
    backup_path = next(name for name in names if not _path_exists(name))
    path.rename(backup_path)
    logger.warning(
        f"{path} was changed since the study wrote it. That version is now {backup_path.name}."
    )


def _write_checkpoint(result: xr.Dataset, path: Path) -> None:
    """Write `result` as NumPy arrays and JSON, so that reading it never needs pickle."""
    arrays: dict[str, Any] = {}
    index: dict[str, Any] = {"attrs": result.attrs, "coords": list(result.coords), "variables": {}}
    for name, variable in result.variables.items():
        values, entry = load_array(variable.data), {"dims": variable.dims, "attrs": variable.attrs}
        if values.dtype.kind in "OSUT":
            entry |= {"shape": values.shape, "text": to_string_array(values).ravel().tolist()}
        else:
            arrays[str(name)] = values
        index["variables"][name] = entry
    index_json = json.dumps(index, default=lambda value: value.tolist()).encode()
    with Location.from_path(path).open_write() as file:
        np.savez(file, _index=np.frombuffer(index_json, np.uint8), **arrays)


def _read_checkpoint(path: Path) -> xr.Dataset:
    variables = {}
    with path.open("rb") as file, np.load(file) as arrays:
        if member := arrays.zip.testzip():
            raise ValueError(f"{member} in {path} fails its CRC")
        index = json.loads(arrays["_index"].tobytes())
        for name, entry in index["variables"].items():
            is_text = "text" in entry
            data = (
                np.array(entry["text"], object).reshape(entry["shape"]) if is_text else arrays[name]
            )
            variables[name] = xr.Variable(tuple(entry["dims"]), data, entry["attrs"], fastpath=True)
    return xr.Dataset(variables, attrs=index["attrs"]).set_coords(index["coords"])
