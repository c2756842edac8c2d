"""Opening or ingesting a study's genotypes, and fingerprinting them."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import dask.array as da
import xarray as xr

from daskgen.dataset.genotypes import make_genotype_source
from daskgen.dataset.labels import check_genotypes, to_string_array
from daskgen.dataset.reference import make_reference_attrs
from daskgen.dataset.store import ingest, open_store
from daskgen.engine.checkpoint import hash_inputs
from daskgen.engine.sources import StoredSource
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.errors import DaskgenError
from daskgen.io.formats.discovery import find_inputs
from daskgen.io.formats.registry import FILESETS
from daskgen.io.location import Location, PathLike, StorageOptions
from daskgen.io.outputs import check_not_input
from daskgen.io.store.reader import get_identity_file
from daskgen.io.store.staging import check_only_zarr_entries
from daskgen.io.store.zarr_array import CorruptChunkError, read_json
from daskgen.log import logger
from daskgen.pipeline.checkpoints import StudyDirectory
from daskgen.pipeline.integrity import has_intact_metadata, is_intact_group
from daskgen.typing import Array

type GenotypesLike = xr.Dataset | PathLike | Iterable[PathLike]
STORE_NAME = "genotypes.vcz"


def open_genotypes(
    genotypes: GenotypesLike,
    directory: StudyDirectory,
    species: str | None,
    build: str | None,
    storage_options: StorageOptions,
) -> xr.Dataset:
    """Return `genotypes` as a Dataset, opening a store or ingesting files into `directory`."""
    reference = make_reference_attrs(species, build)
    if isinstance(genotypes, xr.Dataset):
        check_genotypes(genotypes)
        return genotypes.assign_attrs(reference)
    paths = list_sources(genotypes)
    options: dict[str, Any] = reference | {"storage_options": storage_options}
    # Paths are part of the fingerprints, so they are resolved to one spelling.
    if len(paths) == 1 and _is_store(source := Location.from_path(paths[0], storage_options)):
        return open_store(source.resolve().url, **options)
    files = find_inputs(paths, storage_options)
    key = hash_inputs([_collect_file_signatures(file) for file in files], reference)
    store = directory.root.resolve() / STORE_NAME
    check_not_input([Location.from_path(store)], files)
    check_store_ownership(directory)
    directory.check_request(ingest=key)
    directory.ingest_key, record = key, directory.read_state("ingest") or {}
    is_current = record.get("key") == key and record["store"] == _fingerprint_store(store)
    if is_current and has_intact_metadata(store):
        logger.info("Ingest: already done.")
        return open_store(store, **options)

    previous = _fingerprint_store(store) if _is_study_store(directory) else None
    if previous:
        check_only_zarr_entries(Location.from_path(store))
    # The store's ID is recorded before the store appears, so that a kill cannot orphan it.
    staged = directory.get_scratch_path("Ingest", key, "vcz")
    if not has_intact_metadata(staged):
        Location.from_path(staged).remove()
        ingest(paths, staged, **options)
    directory.write_state(
        "ingest", {"key": key, "store": _fingerprint_store(staged), "previous": previous}
    )
    if previous:
        _remove_store(directory)
    directory.check_writable([STORE_NAME])
    Location.from_path(staged).rename(Location.from_path(store))
    return open_store(store, **options)


def list_sources(genotypes: GenotypesLike) -> list[Any]:
    """Return a list of the paths in `genotypes`, or of the Dataset alone."""
    return [genotypes] if isinstance(genotypes, xr.Dataset | str | os.PathLike) else list(genotypes)


def run_with_recovery[Result](directory: StudyDirectory, run: Callable[[], Result]) -> Result:
    """Call `run`, and once more if it failed on a chunk that the study can recompute."""
    try:
        return run()
    except CorruptChunkError:
        is_ingested = directory.ingest_key is not None and _is_study_store(directory)
        if is_ingested and not is_intact_group(directory.root / STORE_NAME):
            _remove_store(directory)
        elif not directory.has_corrupt_step():
            raise
    logger.warning(f"A chunk in {directory.root} is lost or corrupt. Recomputing it.")
    directory.reset_steps()
    return run()


def check_store_ownership(directory: StudyDirectory) -> None:
    """Raise if the store's path exists and was not written by a study."""
    if not _is_study_store(directory):
        directory.check_writable([STORE_NAME])


def _is_study_store(directory: StudyDirectory) -> bool:
    record = directory.read_state("ingest") or {}
    identity = _fingerprint_store(directory.root / STORE_NAME)
    return identity is not None and identity in (record.get("store"), record.get("previous"))


def _remove_store(directory: StudyDirectory) -> None:
    """Rename it first: a half-deleted store could no longer be identified as the study's."""
    check_only_zarr_entries(store := Location.from_path(directory.root / STORE_NAME))
    removed = Location.from_path(directory.get_scratch_path("Removed", None, "vcz"))
    removed.remove()
    store.rename(removed)
    removed.remove()


def _fingerprint_store(store: Path) -> str | None:
    """Each ingest gives its store a new ID. The consolidated metadata holds a copy of it."""
    file = get_identity_file(Location.from_path(store))
    with suppress(DaskgenError):
        if "id" in read_json(file):
            return hash_inputs(file.read())
    with suppress(DaskgenError, KeyError):
        attrs = read_json(file.parent / ".zmetadata")["metadata"][".zattrs"]
        return hash_inputs(json.dumps(attrs, indent=1).encode())
    return None


def _is_store(location: Location) -> bool:
    return any((location / name).exists() for name in (".zgroup", "zarr.json"))


def _collect_file_signatures(file: Location) -> list[Any]:
    """Return the signatures of `file` and of its PLINK or BGEN companion files."""
    stem, dot, extension = file.url.rpartition(".")
    files = [
        file,
        *(replace(file, url=stem + suffix) for suffix in FILESETS.get(dot + extension, ())),
    ]
    return [(member.resolve().url, member.read_signature()) for member in files if member.exists()]


@dataclass(frozen=True)
class GenotypeKeys:
    """Fingerprints of the genotypes: for checkpoints, and for the user's request."""

    checkpoint: str
    request: str  # unchanged when the same files are ingested again


def fingerprint_genotypes(ds: xr.Dataset, ingest_key: str | None) -> GenotypeKeys:
    """Fingerprint all that a study reads. Calls not backed by a store get a new value each time."""
    digests = []
    for name in sorted(map(str, ds.variables)):
        if not name.startswith("call_") or name in ("call_DP", "call_GQ"):
            data = ds[name].data
            blocks = data.to_delayed().ravel() if isinstance(data, da.Array) else []
            digests += [name, *(create_task(_fingerprint_array, block) for block in blocks)]
            digests += [] if len(blocks) else [_fingerprint_array(data)]
    fields = sorted({"GT", "DS" if "call_DS" in ds else "GT"})
    sources = [make_genotype_source(ds, field) for field in fields]
    labels = list(compute_tasks(digests)), sorted(ds.attrs.items())
    key = hash_inputs([source.compute_fingerprint() for source in sources], *labels)
    if ingest_key and all(isinstance(source, StoredSource) for source in sources):
        return GenotypeKeys(key, hash_inputs(ingest_key, *labels))
    return GenotypeKeys(key, key)


def _fingerprint_array(values: Array) -> str:
    is_text = values.dtype.kind in "OSUT"
    return hash_inputs(
        values.shape, to_string_array(values).tolist() if is_text else values.tobytes()
    )
