"""The formats that `ingest` reads. A new format needs a reader module and an entry in FORMATS."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from daskgen.errors import DaskgenError

if TYPE_CHECKING:
    from daskgen.io.formats.base import GenotypeInput
    from daskgen.io.location import Location


@dataclass(frozen=True)
class FormatOptions:
    """Format-specific reader options."""

    sample_file: Location | None
    ref_is_last: bool


@dataclass(frozen=True)
class GenotypeFormat:
    name: str
    suffixes: tuple[str, ...]  # of the file that holds the genotypes
    open: Callable[[Location, FormatOptions], GenotypeInput]  # imports the reader lazily
    companion_suffixes: tuple[str, ...] = ()  # the other files of a fileset
    index_suffixes: tuple[str, ...] = ()  # ignored when a glob pattern matches them


def _open_vcf_or_bcf(file: Location, _: FormatOptions) -> GenotypeInput:
    prefix = file.read(0, 4096) if file.read_signature()[0] else b""
    with suppress(zlib.error):
        prefix = zlib.decompressobj(wbits=31).decompress(prefix, 3)
    if prefix.startswith(b"BCF"):
        from daskgen.io.formats.bcf import open_bcf

        return open_bcf(file)
    from daskgen.io.formats.vcf import open_vcf

    return open_vcf(file)


def _open_bed(file: Location, _: FormatOptions) -> GenotypeInput:
    from daskgen.io.formats.bed import open_bed

    return open_bed(file)


def _open_pgen(file: Location, _: FormatOptions) -> GenotypeInput:
    from daskgen.io.formats.pgen import open_pgen

    return open_pgen(file)


def _open_bgen(file: Location, options: FormatOptions) -> GenotypeInput:
    from daskgen.io.formats.bgen import open_bgen

    return open_bgen(file, options.sample_file, options.ref_is_last)


# The first entry is the default for unrecognized suffixes.
FORMATS = (
    GenotypeFormat(
        "VCF or BCF", (".vcf", ".bcf", ".gz"), _open_vcf_or_bcf, (), (".tbi", ".csi", ".gzi")
    ),
    GenotypeFormat("BED", (".bed",), _open_bed, (".bim", ".fam")),
    GenotypeFormat("PGEN", (".pgen",), _open_pgen, (".pvar", ".pvar.zst", ".psam"), (".pgi",)),
    GenotypeFormat("BGEN", (".bgen",), _open_bgen, (".sample",), (".bgi",)),
)
FILESETS = {
    file_format.suffixes[0]: file_format.companion_suffixes
    for file_format in FORMATS
    if file_format.companion_suffixes
}


def describe_formats() -> str:
    """Return the format names as an English list, for messages."""
    *leading_names, last_name = (
        name for file_format in FORMATS for name in file_format.name.split(" or ")
    )
    return f"{', '.join(leading_names)} or {last_name}"


def detect_format(files: Sequence[Location]) -> GenotypeFormat:
    """Return the format of `files`; raise if they have several."""
    first_files: dict[GenotypeFormat, Location] = {}
    for file in files:
        matches = (
            file_format for file_format in FORMATS[1:] if file.url.endswith(file_format.suffixes)
        )
        first_files.setdefault(next(matches, FORMATS[0]), file)
    if len(first_files) > 1:
        description = " and ".join(
            f"{file_format.name} ({file})" for file_format, file in first_files.items()
        )
        raise DaskgenError(f"The inputs must have one format, but include {description}.")
    return next(iter(first_files))
