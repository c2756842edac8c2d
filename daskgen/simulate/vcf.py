"""Output of a simulated cohort as a BGZF-compressed VCF."""

import shutil

import numpy as np

from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.errors import DaskgenError
from daskgen.io.formats import bgzf
from daskgen.io.formats.vcf_header import FIXED_COLUMNS
from daskgen.io.location import Location
from daskgen.io.outputs import open_outputs
from daskgen.kernels.packed import CODES_OF_BYTE
from daskgen.simulate.design import CohortDesign
from daskgen.simulate.genotypes import GenomeSegment, SimulatedBatch, split_genome
from daskgen.typing import Array

_TASK_CALLS = 2**26
_BATCH_BYTES = 2**19  # the text is 16 times larger


def write_vcf(design: CohortDesign, file: Location, overwrite: bool, level: int) -> None:
    """Write parts in parallel next to `file`, then concatenate them into it atomically."""
    if not file.url.endswith((".gz", ".bgz")):
        raise DaskgenError(f"path must end in .vcf.gz or .bgz, for BGZF compression; got '{file}'.")
    with open_outputs(file, bgzf.OUTPUT_SUFFIXES, overwrite=overwrite) as staged_file:
        parts_directory = staged_file.output_set.temporary_directory
        tasks = [
            create_task(
                _write_part, segment=segment, part=parts_directory / str(index), level=level
            )
            for index, segment in enumerate(split_genome(design, _TASK_CALLS))
        ]
        parts = compute_tasks(tasks, "Simulating")
        with staged_file.open_write() as output:
            output.write(bgzf.compress_bgzf(_format_header(design)))
            for part in parts:
                with part.open_read() as blocks:
                    shutil.copyfileobj(blocks, output)
                part.remove()
            output.write(bgzf.END_OF_FILE)


def _format_header(design: CohortDesign) -> bytes:
    lines = [
        "##fileformat=VCFv4.2",
        "##source=daskgen.simulate",
        *(f"##contig=<ID={contig.name},length={contig.length}>" for contig in design.contigs),
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">',
        "\t".join([*FIXED_COLUMNS, *design.sample_id]),
    ]
    return "".join(f"{line}\n" for line in lines).encode()


def _write_part(segment: GenomeSegment, part: Location, level: int) -> Location:
    with part.open_write() as output:
        for batch in segment.iter_batches(_BATCH_BYTES):
            output.write(bgzf.compress_bgzf(_format_records(batch), level))
    return part


def _format_records(batch: SimulatedBatch) -> bytes:
    fixed_columns = batch.contig.encode() + b"\t%d\t%b\t%b\t%b\t.\t.\t.\tGT"
    sites = (column.tolist() for column in (batch.position, batch.ids, batch.ref, batch.alt))
    fields = []
    for *site, calls in zip(*sites, _format_calls(batch), strict=True):
        fields += [fixed_columns % tuple(site), calls.data, b"\n"]
    return b"".join(fields)


def _format_calls(batch: SimulatedBatch) -> Array:
    """Format each call as four characters, starting with a tab."""
    separator = "|" if batch.phased else "/"
    calls = np.array([f"\t{code & 1}{separator}{code >> 1}" for code in range(4)], "S4")
    text = calls[CODES_OF_BYTE].take(batch.haplotypes.view(np.uint8), axis=0)
    text = text.reshape(len(text), -1)[:, : batch.n_samples]
    text[batch.missing] = f"\t.{separator}."
    return text
