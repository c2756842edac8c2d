"""Write genotypes as VCF or as a PLINK 1 fileset."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.delayed import Delayed

from daskgen.batching import iter_slices
from daskgen.dataset.genotypes import make_genotype_source
from daskgen.dataset.labels import (
    check_genotypes,
    get_contig_ids,
    get_sample_ids,
    load_array,
    to_string_array,
)
from daskgen.dataset.stored_calls import PHASE_VARIABLE, make_call_readers
from daskgen.dataset.streaming import (
    VariantBlock,
    build_block_tasks,
    iter_results,
    map_variant_blocks,
)
from daskgen.engine.resources import get_local_workers
from daskgen.engine.tasks import create_task, show_progress
from daskgen.errors import DaskgenError, format_examples
from daskgen.io.calls import CallPlanes
from daskgen.io.fields import LIST_DIMS, VcfField
from daskgen.io.formats import bgzf
from daskgen.io.formats.bed import MAGIC
from daskgen.io.formats.vcf_writer import VcfWriter
from daskgen.io.location import Location, PathLike, StorageOptions
from daskgen.io.outputs import open_outputs
from daskgen.io.store.call_reader import CallChunkReader
from daskgen.io.tables.tsv import StringColumn, format_rows
from daskgen.kernels.bed import encode_bed_rows
from daskgen.log import logger
from daskgen.typing import Array
from daskgen.version import __version__

BED_TASK_CALLS = 1 << 26
VCF_TASK_VALUES = 1 << 21
_OPTIONAL_VARIABLES = ("variant_length", "variant_quality", "variant_filter", PHASE_VARIABLE)
_VCF_TYPES = {"i": "Integer", "u": "Integer", "f": "Float", "b": "Flag"}


def export(
    ds: xr.Dataset,
    path: PathLike,
    *,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write genotypes as VCF or as a PLINK 1 fileset, in bounded memory.

    Parameters
    ----------
    ds
        Genotypes.
    path
        The output file, ending in .vcf, .vcf.gz (BGZF) or .bed; a .bed also gets a .bim and a .fam.
        VCF keeps phase, dosages and the stored fields; BED keeps diploid, unphased hard calls.
    overwrite
        Replace existing files, once the new ones are complete.
    storage_options
        Options for fsspec, if `path` is a URL.

    Raises
    ------
    DaskgenError
        If the output exists and `overwrite` is false, or the format cannot represent an ID or a
        multi-allelic variant.

    Examples
    --------
    >>> dg.export(dg.select(ds, region="1"), "chr1.bed")
    >>> dg.ingest("chr1.bed", "chr1.vcz").sizes["samples"]
    200
    """
    check_genotypes(ds)
    target = Location.from_path(path, storage_options)
    is_bed = target.url.endswith(".bed")
    if not is_bed and not target.url.endswith((".vcf", ".vcf.gz", ".vcf.bgz")):
        raise DaskgenError(f"path must end in .vcf, .vcf.gz or .bed; got {target}.")
    if "variant_allele" not in ds:
        raise DaskgenError("ds lacks the variable variant_allele.")
    suffixes: tuple[str, ...] = (".bim", ".fam", ".bed") if is_bed else ("",)
    if target.url.endswith("gz"):
        suffixes = bgzf.OUTPUT_SUFFIXES
    stem = replace(target, url=target.url.removesuffix(suffixes[-1]))
    with open_outputs(stem, suffixes, overwrite=overwrite, inputs=[ds]) as prefix:
        if is_bed:
            _write_bed(ds, *map(prefix.with_suffix, (".bed", ".bim", ".fam")))
        else:
            _write_vcf(ds, prefix)
    n_variants, n_samples = ds["call_genotype"].shape[:2]
    logger.info(f"Wrote {n_variants:,} variants x {n_samples:,} samples to {target}.")


def _check_names(description: str, names: Any, forbidden: str, format_name: str) -> None:
    if re.search(forbidden, "".join(names)) or "" in names:
        invalid_names = (name for name in names if not name or re.search(forbidden, name))
        raise DaskgenError(
            f"{format_name} cannot hold the {description} {format_examples(invalid_names)}. "
            "Rename them."
        )


def _write_bed(ds: xr.Dataset, bed: Location, bim: Location, fam: Location) -> None:
    source, contigs = make_genotype_source(ds), get_contig_ids(ds).tolist()
    workers = get_local_workers().limit_threads(
        source.read_buffer_bytes + 2 * BED_TASK_CALLS, "Exporting"
    )
    task_rows, rows = BED_TASK_CALLS // source.n_samples + 1, range(source.n_variants)
    if "call_DS" in ds:
        logger.info("BED holds only the hard calls. Export to VCF to keep the dosages.")
    with (
        bed.open_write() as bed_stream,
        bim.open_write() as bim_stream,
        fam.open_write() as fam_stream,
    ):
        fam_stream.write(_format_fam(ds))
        bim_stream.writelines(
            map_variant_blocks(ds, [], lambda block, _: _format_bim(block, contigs))
        )
        tasks = [
            create_task(
                _encode_bed_rows, source.read_range(rows[batch]), n_samples=source.n_samples
            )
            for batch in iter_slices(len(rows), task_rows)
        ]
        bed_stream.write(MAGIC)
        with show_progress("Exporting", len(tasks)) as progress_bar:
            for data in iter_results(tasks, workers, 2 * workers.threads):
                bed_stream.write(data)
                if progress_bar is not None:
                    progress_bar.update()


def _encode_bed_rows(blocks: Iterator[Array], n_samples: int) -> bytes:
    return b"".join(encode_bed_rows(block, n_samples) for block in blocks)


def _format_fam(ds: xr.Dataset) -> bytes:
    ids = get_sample_ids(ds).tolist()
    families, zeros = ["0"] * len(ids), np.zeros(len(ids), int)
    if "sample_family_id" in ds:
        families = to_string_array(load_array(ds["sample_family_id"].data)).tolist()
        pairs = zip(families, ids, strict=True)
        individual_ids = [
            name.removeprefix(f"{fid}_") for fid, name in pairs if name.startswith(f"{fid}_")
        ]
        # ingest joined FID_IID, and would again
        if len(set(individual_ids)) < len(individual_ids) == len(ids):
            ids = individual_ids
    _check_names("sample IDs", [*ids, *families], r"\s", "A .fam file")
    sex = load_array(ds["sample_sex"].data) if "sample_sex" in ds else zeros
    sex = (sex == 1) + 2 * (sex == 2)
    return format_rows(
        [
            StringColumn.from_strings(families),
            StringColumn.from_strings(ids),
            zeros,
            zeros,
            sex,
            zeros - 9,
        ]
    )


def _format_bim(block: dict[str, Array], contigs: list[str]) -> bytes:
    alleles, position = block["variant_allele"], block["variant_position"]
    if (is_multiallelic := (alleles[:, 2:] != "").any(axis=1)).any():
        row = is_multiallelic.argmax()
        raise DaskgenError(
            f"BED allows two alleles, but {contigs[block['variant_contig'][row]]}:{position[row]} "
            "has more. Export to VCF, or ingest again with multi-allelic records split."
        )
    ids, refs, alts = (
        [cell or "." for cell in column.tolist()]
        for column in (block["variant_id"], *alleles.T[:2])
    )
    _check_names("names", [*contigs, *ids, *refs, *alts], r"\s", "A .bim file")
    contig, zeros = (
        StringColumn.from_strings(contigs, block["variant_contig"]),
        np.zeros(len(ids), int),
    )
    return format_rows(
        [
            contig,
            StringColumn.from_strings(ids),
            zeros,
            position,
            StringColumn.from_strings(alts),
            StringColumn.from_strings(refs),
        ]
    )


def _iter_vcf_fields(ds: xr.Dataset) -> Iterator[VcfField]:
    """Yield a VCF field for each variable with a `number` attribute or a capitalized key."""
    number_by_dim = {dim: number for number, dim in LIST_DIMS.items()}
    for name, values in ds.data_vars.items():
        axis, _, key = str(name).partition("_")
        dims = {"variant": ("variants",), "call": ("variants", "samples")}.get(axis)
        if not dims or values.dims[: len(dims)] != dims or values.ndim > len(dims) + 1:
            continue
        if not (key[:1].isupper() or "number" in values.attrs):
            continue
        vcf_type = _VCF_TYPES.get(values.dtype.kind, "String")
        if axis == "call" and vcf_type not in ("Integer", "Float"):
            logger.info(f"{name} is omitted: only numeric FORMAT fields are exported.")
            continue
        number = number_by_dim.get(str(values.dims[-1]), ".") if values.ndim > len(dims) else "1"
        number = "0" if vcf_type == "Flag" else "A" if name == "call_DS" else number
        description = str(values.attrs.get("description", key))
        category = "FORMAT" if axis == "call" else "INFO"
        yield VcfField(
            category, key, str(values.attrs.get("number", number)), vcf_type, description
        )


def _write_vcf(ds: xr.Dataset, file: Location) -> None:
    def load_labels(name: str, default: Any) -> list[Any]:
        return load_array(ds[name].data).tolist() if name in ds else default

    samples, contigs = get_sample_ids(ds).tolist(), get_contig_ids(ds).tolist()
    _check_names("sample IDs", samples, "[\t\r\n]", "VCF")
    _check_names("contigs", contigs, r"[\s,]", "VCF")
    lengths = [n if n > 0 else None for n in load_labels("contig_length", [0] * len(contigs))]
    filters = to_string_array(load_labels("filter_id", [])).tolist()
    descriptions = to_string_array(load_labels("filter_description", filters)).tolist()
    writer = VcfWriter(
        dict(zip(contigs, lengths, strict=True)),
        dict(zip(filters, descriptions, strict=True)),
        tuple(_iter_vcf_fields(ds)),
    )
    names = ["call_genotype", *_OPTIONAL_VARIABLES, *(field.array_name for field in writer.fields)]
    values_per_row = sum(ds[name].size for name in names if name in ds) // ds.sizes["variants"]
    task_rows = min(VCF_TASK_VALUES // values_per_row + 1, 1 << 13)
    calls = ds["call_genotype"].data
    edges = [*range(0, len(calls), 32 * task_rows), len(calls)]
    if isinstance(calls, da.Array):
        edges = np.unique(np.cumsum([0, *calls.chunks[0]])).tolist()
    max_block_rows = int(np.diff(edges).max())
    block_bytes = (
        max_block_rows * sum(ds[name].nbytes for name in names if name in ds) // len(calls)
    )
    workers = get_local_workers().reserve_client_memory(
        3 * block_bytes, "Exporting", "export to BED"
    )
    workers = workers.limit_threads(50 * task_rows * values_per_row, "Exporting")
    is_compressed = file.url.endswith("gz")
    encode: Callable[[bytes], bytes] = _compress_lines if is_compressed else bytes
    with (
        file.open_write() as stream,
        show_progress("Exporting", len(calls), "variant") as progress_bar,
    ):
        stream.write(encode(writer.format_header(samples, f"daskgen-{__version__}")))
        for block in iter_results(_build_vcf_block_tasks(ds, names, edges), workers, 1):
            ids = [name or "." for name in block["variant_id"]]
            _check_names("variant IDs", ids, "[\t\r\n]", "VCF")
            parts = (_slice_block(block, rows) for rows in iter_slices(len(ids), task_rows))
            tasks = [
                create_task(_encode_vcf_rows, writer=writer, arrays=part, encode=encode)
                for part in parts
            ]
            stream.writelines(
                iter_results(tasks, workers, (8 if is_compressed else 2) * workers.threads)
            )
            if progress_bar is not None:
                progress_bar.update(len(ids))
        stream.write(bgzf.END_OF_FILE * is_compressed)


def _build_vcf_block_tasks(ds: xr.Dataset, names: list[str], edges: list[int]) -> list[Delayed]:
    """Build one task per block. Stored calls remain `CallPlanes` until they are formatted."""
    if not (readers := make_call_readers(ds)):
        return build_block_tasks(ds, names, edges)
    block_tasks = build_block_tasks(
        ds, [name for name in names if name not in ("call_genotype", PHASE_VARIABLE)], edges
    )
    return [
        create_task(_attach_calls, block, read_calls=read_calls)
        for block, read_calls in zip(block_tasks, readers, strict=True)
    ]


def _attach_calls(block: VariantBlock, read_calls: CallChunkReader) -> VariantBlock:
    return block | {"call_genotype": read_calls()}


def _slice_block(block: VariantBlock, rows: slice) -> VariantBlock:
    return {
        name: values.take(rows) if isinstance(values, CallPlanes) else values[rows]
        for name, values in block.items()
    }


def _compress_lines(lines: bytes) -> bytes:
    return bgzf.compress_bgzf(lines, bgzf.FASTEST_LEVEL)


def _encode_vcf_rows(
    writer: VcfWriter, arrays: VariantBlock, encode: Callable[[bytes], bytes]
) -> bytes:
    if isinstance(calls := arrays["call_genotype"], CallPlanes):
        arrays = arrays | {
            "call_genotype": calls.to_alleles(),
            PHASE_VARIABLE: calls.unpack_phase(),
        }
    return encode(writer.format_batch(arrays))
