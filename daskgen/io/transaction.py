"""Write several files of one directory, and publish them together. `io.outputs` is the caller."""

import fcntl
import json
import os
import re
import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from daskgen.errors import DaskgenError
from daskgen.io.location import Location
from daskgen.log import logger

_TEMPORARY_NAME = re.compile(r"\.daskgen-tmp-[0-9a-f]{32}")
_LOCK, _JOURNAL = "daskgen-lock", "journal.json"


def _make_temporary_name() -> str:
    return f".daskgen-tmp-{uuid.uuid4().hex}"


def _get_version(path: Path) -> list[int] | None:
    """Return a key that identifies a file and its contents across renames."""
    with suppress(FileNotFoundError):
        status = path.lstat()
        return [status.st_ino, status.st_size, status.st_mtime_ns]
    return None


class LocalTransaction:
    """Stages files in a temporary directory beside their destinations.

    That directory holds `new/` and `old/` versions of the files, a journal while they are being
    renamed, and a lock file with the host and the file names. The kernel releases the lock however
    the process ends, so a later transaction can tell an abandoned directory from one in use.
    """

    def __init__(self, directory: Location) -> None:
        self._directory = directory.resolve()
        self.temporary_directory = self._directory / _make_temporary_name()
        self._root = Path(self.temporary_directory.url)
        self._lock: IO[str] | None = None

    def recover(self, files: list[Location]) -> None:
        """Roll back and remove what killed runs left. Raise if a live run reserved `files`."""
        names = {file.name for file in files}
        for name in filter(_TEMPORARY_NAME.fullmatch, self._directory.list_names()):
            if name != self._root.name:
                with suppress(OSError, ValueError, KeyError, TypeError):  # not provably daskgen's
                    _recover_directory(self._root.with_name(name), names)

    def reserve(self, files: list[Location]) -> None:
        with self._directory.translate_errors("write in"):
            if self._lock is None:
                self._root.mkdir(parents=True)
                self._lock = (self._root / _LOCK).open("w")
                with suppress(OSError):  # without lock support, nothing is recovered either
                    fcntl.flock(self._lock, fcntl.LOCK_EX)
                (self._root / "new").mkdir()
                (self._root / "old").mkdir()
            self._lock.seek(0)
            json.dump({"host": socket.gethostname(), "names": [f.name for f in files]}, self._lock)
            self._lock.flush()
        self.recover(files)  # of two runs that start together, at least one sees the other

    @contextmanager
    def open_file(self, file: Location) -> Iterator[IO[bytes]]:
        with (self._root / "new" / file.name).open("wb") as stream:
            yield stream

    def commit(self, files: list[Location]) -> None:
        """Withdraw every old file before publishing a new one, so that the two never mix."""
        root, directory = self._root, self._root.parent
        versions = {file.name: _get_version(root / "new" / file.name) for file in files}
        (self.temporary_directory / _JOURNAL).write(json.dumps(versions).encode())
        with self._directory.translate_errors("write in"):
            for name in reversed(versions):
                with suppress(FileNotFoundError):
                    (directory / name).rename(root / "old" / name)
            for name, version in versions.items():
                if version is not None:
                    with suppress(OSError):  # no old file, or a file system without modes
                        shutil.copymode(root / "old" / name, root / "new" / name)
                    (root / "new" / name).rename(directory / name)
                elif os.path.lexists(root / "old" / name):
                    logger.info(f"Removed {directory / name}, a part of the replaced output.")
            (root / _JOURNAL).unlink()

    def close(self) -> None:
        with suppress(OSError, DaskgenError):  # a later run recovers what is left
            _remove_temporary_directory(self._root)
        if self._lock is not None:
            with suppress(OSError):
                self._lock.close()


def _recover_directory(root: Path, names: set[str]) -> None:
    with (root / _LOCK).open("r+") as lock:
        owner = json.load(lock)
        shared_names = names & set(owner["names"])
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if shared_names:
                raise DaskgenError(
                    f"Another run is writing {root.parent / min(shared_names)}. Wait for it, or "
                    "choose another output path."
                ) from None
            return
        if (root / _JOURNAL).exists():  # a rollback changes files, which must not be inputs
            can_remove = names >= set(owner["names"])
        else:  # some network file systems do not show one host's locks to another
            can_remove = bool(shared_names) or owner["host"] == socket.gethostname()
        if can_remove:
            with suppress(DaskgenError):
                _remove_temporary_directory(root)


def _remove_temporary_directory(root: Path) -> None:
    if (root / _JOURNAL).exists():
        _roll_back(root)
    # After the rename, tasks that are still running cannot add files.
    renamed = root.rename(root.with_name(_make_temporary_name()))
    Location(str(renamed)).remove_directory(last_name=_LOCK)


def _roll_back(root: Path) -> None:
    """Undo an interrupted commit, unless its files have been changed since."""
    versions, directory = json.loads((root / _JOURNAL).read_text()), root.parent
    for name, version in reversed(versions.items()):
        if version is not None and _get_version(directory / name) == version:
            (directory / name).unlink()
    withdrawn = [name for name in versions if os.path.lexists(root / "old" / name)]
    if not any(os.path.lexists(directory / name) for name in withdrawn):
        for name in withdrawn:
            (root / "old" / name).rename(directory / name)
    (root / _JOURNAL).unlink()


class RemoteTransaction:
    """Uploads objects, and completes the uploads only when all have been written."""

    def __init__(self, directory: Location) -> None:
        self.temporary_directory = directory / _make_temporary_name()
        self._uploads: dict[str, Any] = {}

    def recover(self, files: list[Location]) -> None:
        """An incomplete upload is not an object, so there is nothing to roll back."""

    def reserve(self, files: list[Location]) -> None:
        """An object store has no locks."""

    @contextmanager
    def open_file(self, file: Location) -> Iterator[IO[bytes]]:
        self._uploads[file.url] = file.fs.open(file.url, "wb", autocommit=False)
        with self._uploads[file.url] as stream:
            yield stream

    def commit(self, files: list[Location]) -> None:
        if len(files) > 1:  # a single object is replaced atomically
            for file in reversed(files):
                file.remove()
        for file in files:
            if file.url in self._uploads:
                with file.translate_errors("write"):
                    self._uploads[file.url].commit()
                del self._uploads[file.url]

    def close(self) -> None:
        with suppress(Exception), ExitStack() as cleanup:
            cleanup.callback(self.temporary_directory.remove)
            for upload in self._uploads.values():
                cleanup.callback(upload.discard)
