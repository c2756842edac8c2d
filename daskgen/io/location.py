"""Paths of files and directories on any fsspec file system."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem, make_path_posix

from daskgen.errors import DaskgenError

type PathLike = str | os.PathLike[str]
type StorageOptions = Mapping[str, Any] | None

_SECRET_NAME = re.compile("key|secret|token|pass|credential|auth|connection_string", re.IGNORECASE)
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]*@|\?[^/\s]*=[^\s'\"]*")


@dataclass(frozen=True, repr=False)
class Location:
    """A path or URL with its storage options. Its string form never contains credentials."""

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @classmethod
    def from_path(cls, path: PathLike, options: StorageOptions = None) -> Location:
        """Create a Location.

        Local paths become absolute, since workers may have another working directory.
        """
        url = os.fspath(path).removeprefix("file://")
        location = cls(
            url.rstrip("/") if "://" in url else make_path_posix(url), dict(options or {})
        )
        try:
            location.fs  # noqa: B018
        except (ImportError, ValueError, TypeError) as error:
            raise DaskgenError(f"Cannot reach {location}: {location.redact_error(error)}") from None
        return location

    def __repr__(self) -> str:
        return self.url if self.is_local else re.sub(r"(?<=://)[^/]*@|\?[^/]*=.*", "", self.url)

    def redact_error(self, error: Exception) -> str:
        """Return the message of `error` with credentials removed."""
        message = str(getattr(error, "strerror", None) or error).replace(self.url, str(self))
        for secret in sorted(_iter_secrets(self.options), key=len, reverse=True):
            message = message.replace(secret, "***")
        return _SECRET_IN_URL.sub("", message)

    def __truediv__(self, name: str) -> Location:
        return replace(self, url=f"{self.url}/{name}")

    def with_suffix(self, suffix: str) -> Location:
        """Return this path with `suffix` appended."""
        return replace(self, url=self.url + suffix)

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return Location(self.url.rpartition("/")[0] or "/", self.options)

    def resolve(self) -> Location:
        """Follow a local path's symbolic links."""
        return Location(os.path.realpath(self.url)) if self.is_local else self

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def fs(self) -> Any:
        if self.is_local:
            return LocalFileSystem()
        # Disable the listings cache: other processes write to the same directories.
        return fsspec.url_to_fs(self.url, **{"use_listings_cache": False, **self.options})[0]

    @contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise MissingFileError(f"Cannot {action} {self}: no such file or directory.") from None
        except Exception as error:
            # Remote file systems raise errors of their own libraries.
            if isinstance(error, DaskgenError) or (
                self.is_local and not isinstance(error, OSError)
            ):
                raise
            raise DaskgenError(f"Cannot {action} {self}: {self.redact_error(error)}.") from None

    def exists(self) -> bool:
        with self.translate_errors("reach"):
            return self.fs.exists(self.url)

    def has_entry(self) -> bool:
        """As `exists`, but true of a dangling link, and an invalid local path is an error."""
        if not self.is_local:
            return self.exists()
        with suppress(MissingFileError), self.translate_errors("write"):
            return bool(os.lstat((self.parent.resolve() / self.name).url))
        return False

    def is_directory(self) -> bool:
        with self.translate_errors("reach"):
            return self.fs.isdir(self.resolve().url)

    def is_file(self) -> bool:
        with self.translate_errors("reach"):
            return self.fs.isfile(self.url)

    def list_names(self) -> list[str]:
        """Return the names of the directory's entries, or none if it does not exist."""
        with suppress(MissingFileError), self.translate_errors("list"):
            marker = f"{self.fs._strip_protocol(self.url)}/"  # an object store's empty directory
            paths = self.fs.ls(self.url, detail=False)
            return [path.rstrip("/").rsplit("/")[-1] for path in paths if path != marker]
        return []

    def list_file_sizes(self) -> dict[str, int]:
        """Return the size of every file under the directory, by relative path."""
        return {name: size for name, (size, _) in self.list_signatures().items()}

    def list_signatures(self) -> dict[str, tuple[int, int]]:
        """Return the `read_signature` of every file under the directory, by relative path."""
        with self.translate_errors("list"):
            prefix_length = len(self.fs._strip_protocol(self.url)) + 1
            details = self.fs.find(self.url, detail=True)
        return {path[prefix_length:]: _compute_signature(details[path]) for path in sorted(details)}

    def glob(self) -> list[Location]:
        with self.translate_errors("list"):
            paths = self.fs.glob(self.url)
        return [
            replace(self, url=path if self.is_local else self.fs.unstrip_protocol(path))
            for path in paths
        ]

    def read_signature(self) -> tuple[int, int]:
        """Return the file's size and a version hash that changes when it is rewritten."""
        with self.translate_errors("read"):
            return _compute_signature(self.fs.info(self.url))

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        with self.translate_errors("read"):
            return self.fs.cat_file(self.url, start=start, end=stop)

    def read_files(self) -> dict[str, bytes]:
        """Return the contents of the directory's files by name, in one batch.

        Skip concurrently deleted files.
        """
        names = self.list_names()
        paths, unbounded = [(self / name).url for name in names], [None] * len(names)
        with self.translate_errors("read"):
            contents = self.fs.cat_ranges(paths, unbounded, unbounded) if names else []
        return {
            name: data
            for name, data in zip(names, contents, strict=True)
            if isinstance(data, bytes)
        }

    @contextmanager
    def open_read(self) -> Iterator[IO[bytes]]:
        with self.translate_errors("read"), self.fs.open(self.url, "rb") as file:
            yield file

    @contextmanager
    def open_write(self) -> Iterator[IO[bytes]]:
        """Open the file for an atomic write. For a local file, the parent directory must exist."""
        open_temporary = (
            self._open_local_temporary if self.is_local else self._open_remote_temporary
        )
        with self.translate_errors("write"), open_temporary() as file:
            yield file

    @contextmanager
    def _open_local_temporary(self) -> Iterator[IO[bytes]]:
        temporary_path = f"{self.url}.{uuid.uuid4().hex[:8]}.tmp"
        try:
            with self.fs.open(temporary_path, "wb") as file:
                yield file
            os.replace(temporary_path, self.url)  # noqa: PTH105
        except BaseException:
            with suppress(OSError):
                self.fs.rm_file(temporary_path)
            raise

    @contextmanager
    def _open_remote_temporary(self) -> Iterator[IO[bytes]]:
        file = self.fs.open(self.url, "wb", autocommit=False)
        try:
            with file:
                yield file
            file.commit()
        except BaseException:
            with suppress(Exception):
                file.discard()
            raise

    def write(self, data: bytes) -> None:
        if self.is_local:
            with self.open_write() as file:
                file.write(data)
        else:
            with self.translate_errors("write"):
                # one request; a temporary file takes three
                self.fs.pipe_file(self.url, bytes(data))

    def get_etag(self) -> str | None:
        """Return the version of an S3 object; None on other file systems, or if it is missing."""
        with suppress(MissingFileError), self.translate_errors("read"):
            return self.fs.info(self.url).get("ETag")
        return None

    def write_if_unchanged(self, data: bytes, etag: str | None) -> bool:
        """Write, and return True. On S3, return False instead if `get_etag` is no longer `etag`."""
        if not self.url.startswith(("s3://", "s3a://")):
            self.write(data)
            return True
        condition = {"mode": "create"} if etag is None else {"IfMatch": etag}
        try:
            with self.translate_errors("write"):
                self.fs.pipe_file(self.url, data, **condition)
        except DaskgenError:
            if self.get_etag() == etag:
                raise
            return self.read() == data  # a retried request conflicts with its own first attempt
        return True

    def make_directory(self) -> None:
        if self.is_local:
            with self.translate_errors("create"):
                self.fs.makedirs(self.url, exist_ok=True)

    def remove(self) -> None:
        """Delete the file or directory, if it exists."""
        with suppress(MissingFileError), self.translate_errors("remove"):
            self.fs.rm(self.url, recursive=True)

    def remove_directory(self, last_name: str) -> None:
        """Delete a directory, and its entry `last_name` last, so that a kill leaves that marker."""
        for name in self.list_names():
            if name != last_name:
                (self / name).remove()
        self.remove()

    def rename(self, target: Location) -> None:
        """Move a local file or directory to `target` atomically."""
        with target.translate_errors("create"):
            os.rename(self.url, target.url)  # noqa: PTH104

    def copy_files(self, names: list[str], target: Location) -> None:
        """Copy the files `names` under this directory to the same relative paths under `target`."""
        with target.translate_errors("write"):
            for name in names:
                self.fs.cp_file((self / name).url, (target / name).url)


def _iter_secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _iter_secrets(value)
        elif isinstance(value, str) and _SECRET_NAME.search(name):
            yield from value.split()  # a message may escape the white space


def _compute_signature(details: Mapping[str, Any]) -> tuple[int, int]:
    versions = (details.get(key) for key in ("ETag", "etag", "mtime", "created"))
    version = next((version for version in versions if version), None) or uuid.uuid4()
    digest = hashlib.blake2b(str(version).encode(), digest_size=7).digest()
    return details["size"], int.from_bytes(digest)


class MissingFileError(DaskgenError):
    """A file or directory does not exist."""
