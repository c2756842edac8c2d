"""Build a Zarr group beside its destination, resumably, and publish it whole.

`<destination>.partial/` holds a directory named by the job's fingerprint, and the ID of the
writer that owns it. The latest writer to start is the owner; an earlier one stops at its next
step. So a killed writer leaves no lock behind, and two never publish over each other. On S3
the claim is a conditional write, so exactly one of two simultaneous claims succeeds.
"""

import json
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from daskgen.errors import DaskgenError, format_examples
from daskgen.io.location import Location, MissingFileError

GROUP_MARKER = ".zgroup"  # a group opens only once this exists
_METADATA_FILES = (".zattrs", ".zmetadata", GROUP_MARKER)
_WRITER = re.compile(rb"[0-9a-f]{32}")
_JOB_NAME = re.compile("[0-9a-f]{32}")
_OWNER_TEMPORARY_NAME = re.compile(r"owner\.[0-9a-f]{8}\.tmp")
_PUBLISHING_NAME = re.compile("publishing|replaced-[0-9a-f]{32}")


def is_zarr_group(location: Location) -> bool:
    return any((location / name).exists() for name in (GROUP_MARKER, "zarr.json"))


def _partition_entries(root: Location) -> tuple[list[str], list[str]]:
    """Return the entries of `root` that a `StagingArea` wrote, and the remaining entries."""
    names, has_owner = root.list_names(), False
    if "owner" in names:
        with suppress(MissingFileError):
            owner = root / "owner"
            has_owner = owner.is_file() and bool(_WRITER.fullmatch(owner.read(0, 33)))

    def is_staged(name: str) -> bool:
        if name == "owner" or _PUBLISHING_NAME.fullmatch(name):
            return has_owner
        if _JOB_NAME.fullmatch(name):
            return set((root / name).list_names()) <= {"group", "scratch", "receipts"}
        return bool(_OWNER_TEMPORARY_NAME.fullmatch(name))

    staged = list(filter(is_staged, names))
    return staged, [name for name in names if name not in staged]


def check_literal_url(destination: Location) -> None:
    if not destination.is_local and set("*?[") & set(str(destination)):  # fsspec would expand them
        raise DaskgenError(f"An output's URL cannot contain *, ? or [; got {destination}.")


def check_only_zarr_entries(store: Location) -> None:
    """Raise if replacing `store` would delete anything but Zarr metadata, arrays and groups."""
    foreign_names = [
        name
        for name in store.list_names()
        if name not in (*_METADATA_FILES, "zarr.json", ".DS_Store")
        and not any((store / name / file).exists() for file in (".zarray", ".zattrs"))
        and not is_zarr_group(store / name)
    ]
    if foreign_names:
        raise DaskgenError(
            f"Replacing {store} would delete {format_examples(sorted(foreign_names))}, which is "
            "not part of a Zarr store. Move that, or choose another output path."
        )


def check_destination(destination: Location, overwrite: bool) -> None:
    """Raise if `destination` exists, unless it is a store and `overwrite` is true."""
    check_literal_url(destination)
    root = destination.with_suffix(".partial")
    staged_names, foreign_names = _partition_entries(root)
    if foreign_names:
        raise DaskgenError(
            f"{destination} is staged in {root}, which holds {format_examples(foreign_names)} that "
            "daskgen did not stage. Move that, or choose another output path."
        )
    names = destination.list_names()
    if not names:
        return
    if GROUP_MARKER not in names and "zarr.json" not in names:
        if "publishing" in staged_names:  # an interrupted copy to an object store
            return
        raise DaskgenError(f"{destination} exists and is not a Zarr store. Choose another name.")
    if not overwrite:
        raise DaskgenError(
            f"{destination} exists. Choose another name, or replace it with --overwrite "
            "(overwrite=True)."
        )
    check_only_zarr_entries(destination)


@dataclass(frozen=True)
class StagingArea:
    """One writer's ownership of the staging directory of a destination."""

    destination: Location
    fingerprint: str
    writer_id: str

    @classmethod
    def claim(cls, destination: Location, fingerprint: str) -> StagingArea:
        """Take ownership of the partial output with this `fingerprint`; delete any other."""
        stage = cls(destination, fingerprint, uuid.uuid4().hex)
        stage.root.make_directory()
        owner = stage.root / "owner"
        if not owner.write_if_unchanged(stage.writer_id.encode(), owner.get_etag()):
            stage._raise_superseded()
        for name in _partition_entries(stage.root)[0]:
            if _JOB_NAME.fullmatch(name) and name != fingerprint:
                (stage.root / name).remove()
        for directory in (stage.group, stage.scratch, stage.completion_markers):
            directory.make_directory()
        return stage

    @property
    def root(self) -> Location:
        return self.destination.with_suffix(".partial")

    @property
    def group(self) -> Location:
        """The Zarr group that will be published."""
        return self.root / self.fingerprint / "group"

    @property
    def scratch(self) -> Location:
        return self.root / self.fingerprint / "scratch"

    @property
    def completion_markers(self) -> Location:
        """The directory with one file per completed step, which holds the step's result."""
        return self.root / self.fingerprint / "receipts"

    def is_owned(self) -> bool:
        with suppress(MissingFileError):
            return (self.root / "owner").read().decode() == self.writer_id
        return False

    def _raise_superseded(self) -> NoReturn:
        raise DaskgenError(
            f"Another run has started to write {self.destination}, so this one stops."
        )

    def check_ownership(self) -> None:
        if self.is_owned():
            return
        if self.root.exists():
            self._raise_superseded()
        raise DaskgenError(
            f"A worker cannot see {self.root}. Either another run has written {self.destination}, "
            "or that is not on a file system or object store that every worker shares."
        )

    def run_step(self, name: str, step: Callable[..., Any], *inputs: Any) -> Any:
        """Run `step`, whose result must be JSON-serializable, and write its completion marker."""
        self.check_ownership()
        try:
            result = step(*inputs)
        finally:
            self.check_ownership()
        (self.completion_markers / name).write(json.dumps(result).encode())
        return result

    def read_completed_steps(self) -> dict[str, Any]:
        """Return the results of previously completed steps, by name."""
        results = {}
        for name, completion_marker in self.completion_markers.read_files().items():
            with suppress(ValueError):
                results[name] = json.loads(completion_marker)
        return results

    def copy_to_destination(self, names: list[str]) -> None:
        for name in names:
            self.check_ownership()
            self.group.copy_files([name], self.destination)

    def publish(self, overwrite: bool, copy_all: Callable[[list[str]], None]) -> None:
        """Move the group to the destination.

        On object stores, `copy_all` runs `copy_to_destination`.
        """
        self.check_ownership()
        check_destination(self.destination, overwrite)
        self.scratch.remove()
        if self.destination.is_local:
            self.completion_markers.remove()
            backup = self.root / f"replaced-{self.writer_id}"
            if self.destination.exists():
                self.destination.rename(backup)
            self.group.rename(self.destination)
        else:
            (self.root / "publishing").write(b"")
            (self.destination / GROUP_MARKER).remove()
            self.destination.remove()
            copy_all([name for name in self.group.list_file_sizes() if name not in _METADATA_FILES])
            self.copy_to_destination(list(_METADATA_FILES))
            (self.root / "publishing").remove()
        self.discard()

    def discard(self) -> None:
        if not self.is_owned():
            return
        for name in sorted(_partition_entries(self.root)[0], key=lambda name: name == "owner"):
            (self.root / name).remove()
        if self.root.is_local:
            with suppress(OSError):  # something else has been put there
                Path(self.root.url).rmdir()
