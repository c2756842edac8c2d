"""Resumable jobs, which write a Zarr group in steps and skip the steps already completed."""

import hashlib
import pickle
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

from dask.delayed import Delayed

from daskgen.batching import iter_slices
from daskgen.engine.resources import Workers
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.errors import DaskgenError
from daskgen.io.location import Location
from daskgen.io.outputs import check_store_output
from daskgen.io.store.staging import StagingArea
from daskgen.io.store.zarr_array import ZarrArray
from daskgen.log import logger
from daskgen.version import __version__

_FILES_PER_COPY = 64


def hash_inputs(*inputs: Any) -> str:
    """Compute a digest of a job's inputs and options and of the package version."""
    digest = hashlib.blake2b(digest_size=16)
    pickler = pickle.Pickler(_HashWriter(digest.update), protocol=5)
    pickler.fast = True  # disable the memo, which distinguishes equal from identical objects
    pickler.dump((__version__, inputs))
    return digest.hexdigest()


class _HashWriter:
    def __init__(self, update: Callable[[Any], None]) -> None:
        self.write = lambda data: update(bytes(data))


class ResumableJob:
    """The checkpointed steps that write one Zarr group."""

    def __init__(self, destination: Location, name: str, overwrite: bool, workers: Workers) -> None:
        # resolve symlinks, to stage on the target's file system
        destination = destination.resolve()
        check_store_output(destination, overwrite=overwrite, inputs=())
        self.stage = StagingArea.claim(destination, name)
        self.overwrite, self.workers = overwrite, workers
        self._completed_steps = self.stage.read_completed_steps()

    def record_choice(self, name: str, choice: Any) -> Any:
        """Record `choice`, such as a tile size, or return the one from an earlier attempt."""
        if name not in self._completed_steps:
            self._completed_steps[name] = self.stage.run_step(name, lambda: choice)
        return self._completed_steps[name]

    def create_step(
        self, name: str, function: Callable[..., Any], *inputs: Any, **constants: Any
    ) -> Delayed:
        """Create a checkpointed task for a function that writes its own output and returns JSON."""
        return create_task(
            partial(self.stage.run_step, name, partial(function, **constants)), *inputs
        )

    def run_steps(self, steps: Mapping[str, Callable[[str], Delayed]], label: str) -> list[Any]:
        """Return the results of `steps`. Each incomplete one is built from its name and run."""
        pending = [name for name in steps if name not in self._completed_steps]
        if len(pending) < len(steps):
            logger.info(
                "%s: resuming, with %d of %d steps done.",
                label,
                len(steps) - len(pending),
                len(steps),
            )
        results = compute_tasks([steps[name](name) for name in pending], label, self.workers)
        self._completed_steps.update(zip(pending, results, strict=True))
        return [self._completed_steps[name] for name in steps]

    def publish(self, arrays: Iterable[ZarrArray]) -> None:
        """Check that `arrays` have all their chunks, then move the group to its destination."""
        for array in arrays:
            names = array.directory.list_names()
            for name in filter(lambda name: name.endswith(".tmp"), names):
                (array.directory / name).remove()
            if sum(name.replace(".", "").isdecimal() for name in names) != array.n_chunks:
                self.abort(array.directory)
        self.stage.publish(self.overwrite, self._copy_files)

    def abort(self, corrupt_location: Location) -> NoReturn:
        """Discard all steps and raise DaskgenError, as a completed step's output is corrupt."""
        self.stage.check_ownership()
        self.stage.discard()
        raise DaskgenError(
            f"The checkpoint in {corrupt_location} is corrupt. Run the command again."
        )

    def _copy_files(self, names: list[str]) -> None:
        copy_tasks = [
            create_task(self.stage.copy_to_destination, names=names[batch])
            for batch in iter_slices(len(names), _FILES_PER_COPY)
        ]
        compute_tasks(copy_tasks, "Publishing", self.workers)
