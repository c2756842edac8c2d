"""Ingest genotype files of any supported format."""

from collections.abc import Iterable
from dataclasses import replace

from daskgen.dataset.reference import make_reference_attrs
from daskgen.dataset.store_builder import build_store
from daskgen.engine.checkpoint import hash_inputs
from daskgen.errors import DaskgenError, check_choice
from daskgen.io.formats.base import GenotypeInput, ReadOptions, compute_sample_order, merge_headers
from daskgen.io.formats.discovery import find_inputs
from daskgen.io.formats.registry import FormatOptions, detect_format
from daskgen.io.formats.vcf_fields import select_fields
from daskgen.io.location import Location, PathLike, StorageOptions
from daskgen.io.outputs import check_not_input, check_store_output
from daskgen.log import logger

MIN_SPAN_BYTES, MAX_SPAN_BYTES = 1 << 21, 1 << 27


def ingest_files(
    inputs: PathLike | Iterable[PathLike],
    store: PathLike,
    *,
    split_multiallelics: bool = True,
    fields: Iterable[str] = (),
    overwrite: bool = False,
    species: str | None = None,
    build: str | None = None,
    sample_file: PathLike | None = None,
    bgen_ref: str = "first",
    storage_options: StorageOptions = None,
) -> None:
    """Run `ingest` without opening the resulting store."""
    attrs = make_reference_attrs(species, build)
    check_choice("bgen_ref", bgen_ref, ("first", "last"))
    files = find_inputs(inputs, storage_options)
    file_format = detect_format(files)
    format_name = file_format.name
    if format_name != "BGEN" and (sample_file is not None or bgen_ref != "first"):
        raise DaskgenError(
            f"--sample-file and --bgen-ref are for BGEN, but the input is {format_name}."
        )
    destination = Location.from_path(store, storage_options)
    check_store_output(destination, overwrite=overwrite, inputs=files)
    sample_path = None if sample_file is None else Location.from_path(sample_file, storage_options)
    sources: list[GenotypeInput] = []
    sample_orders = []
    for file in files:
        source = file_format.open(file, FormatOptions(sample_path, bgen_ref == "last"))
        check_not_input([destination], source.files)  # a companion file may be a link into it
        sample_orders.append(compute_sample_order(source, sources[0]) if sources else None)
        if sources:  # only the first input's sample list is retained
            source = replace(source, header=replace(source.header, samples=(), families=()))
        sources.append(source)
    header = merge_headers(source.header for source in sources)
    header = replace(header, fields=select_fields(fields, header.fields), attrs=attrs)
    if format_name == "BGEN":
        logger.info(f"Each variant's {bgen_ref} allele is taken as REF; see --bgen-ref.")

    signatures = [(file.url, file.read_signature()) for source in sources for file in source.files]
    total_bytes = sum(size for _, (size, _) in signatures)
    span_bytes = min(max(total_bytes // 64, MIN_SPAN_BYTES), MAX_SPAN_BYTES)
    partitions = [
        partition
        for source, order in zip(sources, sample_orders, strict=True)
        for partition in source.make_partitions(
            ReadOptions(order, header.fields, split_multiallelics, span_bytes)
        )
    ]
    settings = (split_multiallelics, header.fields, bgen_ref, span_bytes, len(partitions))
    build_store(
        store,
        header,
        partitions,
        overwrite=overwrite,
        split=split_multiallelics,
        fingerprint=hash_inputs(signatures, settings),
        storage_options=storage_options,
    )
