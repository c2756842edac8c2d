"""Commands whose inputs or results need far more memory than their genotypes, and those inputs."""

import gzip
import zipfile
from collections.abc import Iterator
from compression import zstd
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import pandas as pd

import daskgen as dg

_VARIANT_COUNT = 2_000_000
_MEBIBYTE = 1 << 20
_VCF_COLUMNS = b"#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\tA\n"
_VCF_SIGNATURE = b"##fileformat=VCFv4.2\n"
_PHENOTYPES = "gwas {in}/small.vcz --trait y --family linear -o {out}/a --pheno {in}/"

# `{in}` is the directory of `write_inputs`, and `{out}` an output directory.
CASES = {
    "long ID": "stats {in}/small.vcz --exclude {in}/long.id -o {out}/a",
    "score by position": "score {in}/wide.vcz --weights {in}/hits.tsv -o {out}/a",
    "score by ID": "score {in}/wide.vcz --weights {in}/weights.tsv -o {out}/a",
    "clump 2 million": "clump {in}/wide.vcz --hits {in}/hits.tsv -o {out}/a",
    "ssf 2 million": "ssf --hits {in}/hits.tsv --trait y -o {out}/a",
    "king related": "king {in}/tall.vcz -o {out}/a",
    "pc-relate related": "pc-relate {in}/tall.vcz --pcs {in}/tall.eigenvec -o {out}/a",
    "sparse grm related": "grm {in}/tall.vcz --sparse 0.05 -o {out}/a",
    "bomb table": _PHENOTYPES + "bomb.tsv.gz",
    "bomb table rows": _PHENOTYPES + "rows.tsv.gz",
    "bomb workbook": _PHENOTYPES + "bomb.xlsx",
    "bomb hits": "clump {in}/small.vcz --hits {in}/bomb.tsv.gz -o {out}/a",
    "bomb weights": "score {in}/small.vcz --weights {in}/bomb.tsv.gz -o {out}/a",
    "bomb VCF line": "ingest {in}/line.vcf.gz -o {out}/a.vcz",
    "bomb VCF header": "ingest {in}/header.vcf.gz -o {out}/a.vcz",
    "bomb pvar": "ingest {in}/bomb.pgen -o {out}/a.vcz",
}


def write_inputs(directory: Path) -> None:
    """Write the files that `CASES` name, unless they are cached."""
    marker = directory / "complete"
    if marker.exists():
        return
    directory.mkdir(parents=True, exist_ok=True)
    shapes = {"small": (200, 2000), "wide": (40, _VARIANT_COUNT), "tall": (12_000, 50)}
    for name, shape in shapes.items():
        dg.simulate.cohort(*shape, seed=1).to_store(directory / f"{name}.vcz", overwrite=True)
    ids = ["x" * 2000, *(f"rs{index}" for index in range(200_000))]
    (directory / "long.id").write_text("\n".join(ids))
    _write_tables(directory)
    _write_bombs(directory)
    marker.touch()


def _write_tables(directory: Path) -> None:
    rng, ds = np.random.default_rng(0), dg.open_store(directory / "wide.vcz")
    alleles = ds["variant_allele"].values
    columns = {
        "chromosome": ds["contig_id"].values[ds["variant_contig"].values],
        "base_pair_location": ds["variant_position"].values,
        "effect_allele": alleles[:, 1],
        "other_allele": alleles[:, 0],
        "beta": rng.normal(size=_VARIANT_COUNT),
        "standard_error": 1,
        "effect_allele_frequency": 0.5,
        "neg_log_10_p_value": -np.log10(rng.random(_VARIANT_COUNT)),
        "variant_id": ds["variant_id"].values,
    }
    hits = pd.DataFrame(columns).round(4)
    hits.to_csv(directory / "hits.tsv", sep="\t", index=False)
    weights = hits[["variant_id", "effect_allele", "beta"]]
    weights.to_csv(directory / "weights.tsv", sep="\t", index=False)
    ids = dg.open_store(directory / "tall.vcz")["sample_id"].values
    components = pd.DataFrame({"#IID": ids, "PC1": rng.normal(size=len(ids))})
    components.to_csv(directory / "tall.eigenvec", sep="\t", index=False)


def _repeat_to_gibibyte(pattern: bytes) -> Iterator[bytes]:
    return repeat(pattern * (_MEBIBYTE // len(pattern)), 1100)


def _write_bombs(directory: Path) -> None:
    patterns = {
        "bomb.tsv.gz": (b"", b"A"),
        "rows.tsv.gz": (b"IID\ty\n", b"a\t1\n"),
        "line.vcf.gz": (_VCF_SIGNATURE + _VCF_COLUMNS, b"A"),
        "header.vcf.gz": (_VCF_SIGNATURE, b"##a=" + b"b" * 60 + b"\n"),
    }
    for name, (header, pattern) in patterns.items():
        first, *others = _repeat_to_gibibyte(pattern)
        members = gzip.compress(header + first) + gzip.compress(first) * len(others)
        (directory / name).write_bytes(members)
    (directory / "bomb.pgen").write_bytes(b"l\x1b\x02\x01\0\0\0\x01\0\0\0\0\0")
    (directory / "bomb.psam").write_text("#IID\nA\n")
    with zstd.open(directory / "bomb.pvar.zst", "wb") as stream:
        stream.writelines(_repeat_to_gibibyte(b"A"))
    pd.DataFrame({"IID": ["a"], "y": [1]}).to_excel(directory / "valid.xlsx", index=False)
    with (
        zipfile.ZipFile(directory / "valid.xlsx") as valid,
        zipfile.ZipFile(
            directory / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as bomb,
    ):
        for name in valid.namelist():
            start, tag, end = valid.read(name).partition(b"<t>")
            with bomb.open(name, "w") as member:
                padding = _repeat_to_gibibyte(b"A") if tag else ()
                member.writelines(chain([start, tag], padding, [end]))
