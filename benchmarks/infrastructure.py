"""Time whole commands with each hand-written component, and with a library in its place.

A component is worth its code if the command takes at least 10% longer with the library. Each run
is a new process, in which the replacements are patched in before the command starts. This module
imports the libraries lazily, so that a run pays only for those that it uses.
"""

import argparse
import logging
import os
import pkgutil
import shutil
import statistics
import struct
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from benchmarks.measure import DEFAULT_CACHE, measure_command, print_cells, print_header

_MIN_GAIN = 0.1
_REPEAT_COUNT = 3
_BLOCK_SIGNATURE = bytes.fromhex("1f8b08040000000000ff060042430200")
_MARKER_VARIABLE = "DASKGEN_BENCHMARK_MARKER"  # a file that a replacement creates when called


@cache
def _record_call() -> None:
    Path(os.environ[_MARKER_VARIABLE]).touch()


def _find_bgzf_block(data: Any, size: int) -> int:
    return int(data[: min(size, 1 << 17)].tobytes().find(_BLOCK_SIGNATURE))


def _inflate_with_libdeflate(
    data: Any, offset: int, stop: int, size: int, text: Any, text_size: int, capacity: int, _: Any
) -> tuple[int, int, int, bool]:
    """Replace `inflate_blocks`. libdeflate verifies each block, so the returned CRC-32 is 0."""
    import deflate

    _record_call()
    while offset < stop and text_size < capacity and offset + 18 <= size:
        end = offset + struct.unpack_from("<H", data, offset + 16)[0] + 1
        if end > size:
            break
        if struct.unpack_from("<I", data, end - 4)[0]:  # not the end-of-file marker
            block = deflate.gzip_decompress(data.data[offset:end])
            text.data[text_size : text_size + len(block)] = block
            text_size += len(block)
        offset = end
    return offset, text_size, 0, False


def _write_calls_with_numcodecs(arrays: dict[str, Any], chunk: int, calls: Any) -> list[list[int]]:
    import numcodecs
    import numpy as np

    from daskgen.io.store.writer import _write_with_signature

    _record_call()
    alleles = calls.to_alleles()
    signatures: list[Any] = []
    for name, values in (
        ("call_genotype_phased", calls.unpack_phase()),
        ("call_genotype_mask", alleles < 0),
        ("call_genotype", alleles),
    ):
        array, signatures = arrays[name], []
        codec = numcodecs.get_codec(dict(array.encoding["compressor"]))
        for column in range(array.grid[1]):
            part = values[:, column * array.chunks[1] :][:, : array.chunks[1]]
            if part.shape != array.chunks:
                part = np.pad(part, [(0, n) for n in np.subtract(array.chunks, part.shape)])
            file = array.get_chunk_file((chunk, column, 0)[: array.ndim])
            data = codec.encode(np.ascontiguousarray(part, array.dtype))
            signatures.append(_write_with_signature(file, data))
    return signatures


@cache
def _open_zarr_array(url: str) -> Any:
    import zarr

    return zarr.open_array(url, mode="r", zarr_format=2)


def _read_chunk_with_zarr(array: Any, index: tuple[int, ...]) -> Any:
    _record_call()
    values = _open_zarr_array(array.directory.url).get_block_selection(index)
    return values.astype(array.dtype, copy=False)


def _format_rows_with_pandas(columns: list[Any]) -> bytes:
    import numpy as np
    import pandas as pd

    _record_call()
    arrays = (
        np.array(column.lines.decode().split("\n"), object)[np.asarray(column.codes)]
        if hasattr(column, "lines")
        else column
        for column in columns
    )
    table = pd.DataFrame(dict(enumerate(arrays)))
    text = table.to_csv(sep="\t", header=False, index=False, na_rep="NA", float_format="%.6g")
    return text.encode()


def _rotate_with_scipy(matrix: Any, columns: Any) -> tuple[Any, Any]:
    from scipy import linalg

    _record_call()
    eigenvalues, vectors = linalg.eigh(
        matrix.astype("f4").T, driver="evd", overwrite_a=True, check_finite=False
    )
    return eigenvalues.astype(float), (vectors.T @ columns.astype("f4")).astype(float)


def _factorize_with_scipy(matrix: Any) -> bool:
    from scipy import linalg

    _record_call()
    (factorize,) = linalg.get_lapack_funcs(["potrf"], [matrix])
    return not factorize(matrix.T, overwrite_a=True)[1]


def _invert_with_scipy(factor: Any) -> None:
    from scipy import linalg

    (invert,) = linalg.get_lapack_funcs(["trtri"], [factor])
    invert(factor.T, overwrite_c=True)


@dataclass(frozen=True)
class Component:
    """A hand-written module, the command that depends on it most, and its replacements."""

    module: str
    library: str
    command: str  # file names are those of `_prepare_inputs`
    sample_count: int
    variant_count: int
    replacements: dict[str, Any]  # by the dotted name of the attribute
    min_sample_count: int = 0  # if set, --scale changes the samples instead of the variants

    def get_shape(self, scale: float) -> tuple[int, int]:
        if self.min_sample_count:
            sample_count = round(self.sample_count * scale ** (1 / 3))
            return max(sample_count, self.min_sample_count), self.variant_count
        return self.sample_count, max(round(self.variant_count * scale), 100)


_GWAS = "gwas cohort.vcz --pheno traits.tsv"
COMPONENTS = {
    "inflate": Component(
        "kernels/inflate",
        "libdeflate",
        "ingest cohort.vcf.gz",
        2_500,
        400_000,
        {
            "daskgen.kernels.inflate.inflate_blocks": _inflate_with_libdeflate,
            "daskgen.kernels.inflate.find_block": _find_bgzf_block,
            "daskgen.io.formats.vcf_text.deflate": SimpleNamespace(crc32=lambda _: 0),
        },
    ),
    "bit_planes": Component(
        "io/store/bit_planes",
        "numcodecs",
        "ingest cohort.bed",
        5_000,
        100_000,
        {"daskgen.io.store.writer._write_calls": _write_calls_with_numcodecs},
    ),
    "zarr_array": Component(
        "io/store/zarr_array",
        "zarr",
        f"{_GWAS} --trait height --family linear",
        10_000,
        200_000,
        {"daskgen.io.store.zarr_array.ZarrArray.read_chunk": _read_chunk_with_zarr},
    ),
    "text": Component(
        "kernels/text",
        "pandas",
        f"{_GWAS} --trait height --family linear",
        1_000,
        500_000,
        {"daskgen.dataset.output.format_rows": _format_rows_with_pandas},
    ),
    "band_eigen": Component(
        "linalg/band_eigen",
        "scipy.linalg.eigh",
        "heritability --grm cohort.grm.bin --pheno traits.tsv --trait height",
        4_000,
        5_000,
        {"daskgen.linalg.band_eigen.rotate_to_eigenbasis": _rotate_with_scipy},
        min_sample_count=2_100,  # smaller matrices go to SciPy anyway
    ),
    "cholesky": Component(
        "kernels/cholesky",
        "scipy.linalg.lapack",
        f"{_GWAS} --trait asthma --family logistic --mixed --mixed-method dense",
        2_000,
        5_000,
        {
            "daskgen.models.lmm.dense.factorize_cholesky": _factorize_with_scipy,
            "daskgen.models.lmm.dense.invert_triangular": _invert_with_scipy,
        },
        min_sample_count=200,
    ),
}


def run_command(name: str, use_library: bool, arguments: list[str]) -> None:
    """Run `daskgen` in this process. The same daskgen modules are imported first either way."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as `daskgen` does, before NumPy loads
    for target, replacement in COMPONENTS[name].replacements.items():
        owner_name, _, attribute = target.rpartition(".")
        owner = pkgutil.resolve_name(owner_name)
        original = getattr(owner, attribute)
        setattr(owner, attribute, replacement if use_library else original)
    sys.argv = ["daskgen", *arguments]
    pkgutil.resolve_name("daskgen.cli:run")()


def _prepare_inputs(command: str, shape: tuple[int, int], directory: Path) -> list[str]:
    """Write the files that `command` names in `directory`, and return its arguments."""
    import pandas as pd

    import daskgen as dg
    from daskgen.dataset.output import write_grm
    from daskgen.io.location import Location

    is_vcf = "cohort.vcf.gz" in command
    cohort = dg.simulate.cohort(*shape, kind="sequence" if is_vcf else "array", seed=1)
    if is_vcf:
        cohort.to_vcf(directory / "cohort.vcf.gz", level=6)  # bgzip's default
    else:
        cohort.to_store(directory / "cohort.vcz")
        ds = dg.open_store(directory / "cohort.vcz")
    if "cohort.bed" in command:
        dg.export(ds, directory / "cohort.bed")
    if "cohort.grm.bin" in command:
        write_grm(dg.grm(ds), Location.from_path(directory / "cohort"))
    if "traits.tsv" in command:
        height = dg.simulate.trait(ds, n_causal=100, heritability=0.5).values
        traits = pd.DataFrame({"height": height, "asthma": 1 * (height > height.median())})
        traits.rename_axis("IID").to_csv(directory / "traits.tsv", sep="\t")
    return [str(directory / word) if "." in word else word for word in command.split()]


def _check_same_outputs(expected_directory: Path, actual_directory: Path) -> None:
    """Raise AssertionError unless the stores are equal and the tables agree to rounding."""
    import pandas as pd

    import daskgen as dg

    expected_paths = sorted(expected_directory.iterdir())
    assert expected_paths, f"{expected_directory} is empty"
    for expected in expected_paths:
        actual = actual_directory / expected.name
        if expected.is_dir():
            assert dg.open_store(actual).equals(dg.open_store(expected)), f"{actual} differs"
        else:
            pd.testing.assert_frame_equal(
                pd.read_table(actual), pd.read_table(expected), rtol=1e-3, atol=1e-5
            )


def _measure_component(
    name: str, shape: tuple[int, int], repeat_count: int, directory: Path
) -> list[float]:
    """Return the median seconds with the hand-written component and with the library."""
    arguments = _prepare_inputs(COMPONENTS[name].command, shape, directory)
    os.environ[_MARKER_VARIABLE] = str(marker := directory / "replacement-called")

    def measure_seconds(variant: str) -> float:
        shutil.rmtree(output_directory := directory / variant, ignore_errors=True)
        output_directory.mkdir()
        launcher = [sys.executable, "-m", "benchmarks.infrastructure", "--run", name, variant]
        return measure_command([*launcher, *arguments, "-o", f"{output_directory}/out"]).seconds

    measure_seconds("daskgen")  # compiles the kernels
    seconds = [[*map(measure_seconds, ("daskgen", "library"))] for _ in range(repeat_count)]
    assert marker.exists(), f"The command did not call the replacement of {name}"
    _check_same_outputs(directory / "daskgen", directory / "library")
    return list(map(statistics.median, zip(*seconds, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.infrastructure", description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies each command's work")
    parser.add_argument("--rows", nargs="+", choices=COMPONENTS, default=list(COMPONENTS))
    parser.add_argument("--repeats", type=int, default=_REPEAT_COUNT)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="for temporary files")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    options.cache.mkdir(parents=True, exist_ok=True)
    names = ["Component", "Library", "Command", "Samples x variants", "Hand-written, s"]
    print_header([*names, "Library, s", "Gain", f"At least {_MIN_GAIN:.0%}"])
    for name in options.rows:
        component = COMPONENTS[name]
        shape = component.get_shape(options.scale)
        with TemporaryDirectory(dir=options.cache) as directory:
            seconds = _measure_component(name, shape, options.repeats, Path(directory))
        gain = seconds[1] / seconds[0] - 1
        print_cells(
            [
                f"`{component.module}`",
                component.library,
                f"`{component.command}`",
                f"{shape[0]:,} x {shape[1]:,}",
                *(f"{value:.2f}" for value in seconds),
                f"{gain:+.0%}",
                "yes" if gain >= _MIN_GAIN else "no",
            ]
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--run", component_name, variant_name, *command_arguments]:
            run_command(component_name, variant_name == "library", command_arguments)
        case _:
            main()
