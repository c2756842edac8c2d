"""Types and checks shared by the genotype readers."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from daskgen.errors import DaskgenError, InvalidInputError, format_examples
from daskgen.io.fields import VcfField
from daskgen.io.location import Location
from daskgen.io.records import GenotypeHeader
from daskgen.io.store.partition import RecordPartition
from daskgen.typing import Array

MAX_SAMPLES = 20_000_000
SEGMENT_CALLS = 1 << 20  # calls decoded per batch by readers that use bytes per call
MIN_PARTITION_CALLS = 1 << 25


@dataclass(frozen=True)
class ReadOptions:
    """The options for reading one input."""

    sample_order: Array | None  # the input's column for each of the store's samples
    fields: tuple[VcfField, ...]
    split: bool
    span_bytes: int


@dataclass(frozen=True)
class GenotypeInput:
    """A file or fileset whose header has been read."""

    files: list[Location]  # the genotype file is first
    header: GenotypeHeader
    make_partitions: Callable[[ReadOptions], Sequence[RecordPartition]]


def require_local_path(file: Location) -> str:
    if not file.is_local:
        raise DaskgenError(f"{file} must be on a file system: only VCF and BED are read from URLs.")
    return file.url


@contextmanager
def translate_library_errors(file: Location) -> Iterator[None]:
    """Convert a reader library's exceptions for a corrupt `file` to InvalidInputError."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, IndexError, OverflowError) as error:
        reason = error.args[0] if error.args and isinstance(error.args[0], bytes) else str(error)
        reason = reason.decode(errors="replace") if isinstance(reason, bytes) else reason
        raise InvalidInputError(
            f"{file} is corrupt or truncated ({reason.strip(' .' + chr(10))})."
        ) from None


def check_sample_ids(file: Location, samples: Sequence[str], hint: str = "") -> None:
    if len(samples) > MAX_SAMPLES:
        raise DaskgenError(f"{file} has {len(samples):,} samples; the limit is {MAX_SAMPLES:,}.")
    if "" in samples:
        raise DaskgenError(f"{file}: sample {samples.index('') + 1} has no name.")
    if len(set(samples)) < len(samples):
        duplicates = (name for name, count in Counter(samples).items() if count > 1)
        raise DaskgenError(
            f"{file} has duplicate sample IDs ({format_examples(duplicates)}). "
            f"Make them unique{hint}."
        )


def compute_sample_order(source: GenotypeInput, reference: GenotypeInput) -> Array | None:
    """Return the column of `source` for each sample of `reference`; None if the orders match."""
    source_ids, reference_ids = source.header.samples, reference.header.samples
    if source_ids == reference_ids:
        return None
    column_by_id = {name: i for i, name in enumerate(source_ids)}
    missing_ids = [name for name in reference_ids if name not in column_by_id]
    extra_ids = sorted(set(source_ids) - set(reference_ids))
    if missing_ids or extra_ids:
        raise DaskgenError(
            f"{source.files[0]} and {reference.files[0]} must hold the same samples, but share "
            f"{len(reference_ids) - len(missing_ids):,}. Only in the former: "
            f"{format_examples(extra_ids) or 'none'}; in the latter: "
            f"{format_examples(missing_ids) or 'none'}."
        )
    return np.array([column_by_id[name] for name in reference_ids])


def merge_headers(headers: Iterable[GenotypeHeader]) -> GenotypeHeader:
    """Return the first header, extended with the contigs, filters and fields of the others."""
    first_header, *other_headers = headers
    contigs, filters, fields = (
        dict(first_header.contigs),
        first_header.filters,
        dict.fromkeys(first_header.fields),
    )
    for header in other_headers:
        filters, fields = header.filters | filters, fields | dict.fromkeys(header.fields)
        for name, length in header.contigs.items():
            contigs[name] = contigs.get(name) or length
    return replace(first_header, contigs=contigs, filters=filters, fields=tuple(fields))
