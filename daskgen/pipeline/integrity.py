"""Detect lost and corrupt files in the Zarr groups that a study wrote."""

import itertools
import json
from pathlib import Path

from daskgen.errors import DaskgenError
from daskgen.io.location import Location
from daskgen.io.store.reader import ZarrStore, get_identity_file
from daskgen.io.store.zarr_array import read_json


def has_intact_metadata(path: Path) -> bool:
    """Whether each metadata file has every entry of its copy in `.zmetadata`."""
    group = Location.from_path(path)
    try:
        consolidated = read_json(group / ".zmetadata").get("metadata", {})
        for name, expected in consolidated.items():
            actual = read_json(group / name)
            # Compared as JSON text, since NaN does not equal itself.
            if json.dumps({key: actual.get(key) for key in expected}) != json.dumps(expected):
                return False
        return bool(consolidated) and "arrays" in read_json(get_identity_file(group))
    except DaskgenError:
        return False


def is_intact_group(path: Path) -> bool:
    """Whether the metadata is intact, and every chunk exists and decodes."""
    if not has_intact_metadata(path):
        return False
    try:
        for array in ZarrStore.open(Location.from_path(path)).arrays.values():
            for index in itertools.product(*map(range, array.grid)):
                array.read_chunk(index)
    except DaskgenError:
        return False
    return True
