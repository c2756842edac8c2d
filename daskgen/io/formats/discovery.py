"""Resolve user-supplied paths, prefixes and glob patterns to genotype files."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from daskgen.errors import DaskgenError, format_examples
from daskgen.io.formats.registry import FILESETS, FORMATS, describe_formats
from daskgen.io.location import Location, PathLike, StorageOptions

_SUFFIXES = tuple(suffix for entry in FORMATS for suffix in entry.suffixes)
_AUXILIARY_SUFFIXES = (
    ".idx",
    ".md5",
    ".log",
    *(end for f in FORMATS for end in f.index_suffixes + f.companion_suffixes),
)


def _make_natural_sort_key(name: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def _is_genotype_path(path: str) -> bool:
    return not path.endswith(_AUXILIARY_SUFFIXES)


def sort_shell_expansion(paths: Sequence[str]) -> list[str]:
    """Sort `paths` naturally if they are in a shell's glob order; otherwise keep their order."""
    paths = list(filter(_is_genotype_path, paths)) or list(paths)
    # Most locales sort without regard to case and punctuation.
    shell_orders = (
        sorted(paths),
        sorted(paths, key=lambda path: re.sub(r"[\W_]", "", path).lower()),
    )
    return sorted(paths, key=_make_natural_sort_key) if paths in shell_orders else paths


def _resolve_genotype_file(file: Location) -> Location:
    """Return the genotype file for a fileset's prefix or one of its companion files."""
    for suffix, companions in FILESETS.items():
        for companion in filter(file.url.endswith, companions):
            return replace(file, url=file.url.removesuffix(companion) + suffix)
    if file.url.endswith(_SUFFIXES) or file.is_file():
        return file
    candidates = [
        file.with_suffix(suffix) for suffix in FILESETS if file.with_suffix(suffix).exists()
    ]
    if len(candidates) > 1:
        raise DaskgenError(
            f"{file} is the prefix of {format_examples(candidates)}. Specify one file."
        )
    return candidates[0] if candidates else file


def find_inputs(inputs: PathLike | Iterable[PathLike], options: StorageOptions) -> list[Location]:
    """Return the files in the order of `inputs`. Glob matches sort naturally: chr2 before chr10."""
    files = []
    for path in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        file = Location.from_path(path, options)
        if glob.has_magic(file.url) and not file.exists():
            matches = [match for match in file.glob() if _is_genotype_path(match.url)]
            if not matches:
                raise DaskgenError(f"No file matches {file}.")
            files += sorted(matches, key=lambda match: _make_natural_sort_key(match.url))
        else:
            files.append(_resolve_genotype_file(file))
    if not files:
        raise DaskgenError(f"inputs must include at least one {describe_formats()} file.")
    stem_counts = Counter(re.sub(r"(\.vcf|\.bcf)?(\.b?gz)?$", "", str(file)) for file in files)
    if duplicates := [name for name, count in stem_counts.items() if count > 1]:
        raise DaskgenError(
            f"Input files are given twice, compressed or not: {format_examples(duplicates)}."
        )
    return files
