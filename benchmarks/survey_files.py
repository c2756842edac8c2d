"""The inputs that only some of the survey's jobs need. Each is made on first use, and cached."""

import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import daskgen as dg
from benchmarks.families import draw_traits
from benchmarks.pedigree import draw_families
from benchmarks.survey_shapes import Inputs
from daskgen.pedigree.tables import dropped_table

_CONVERTERS = {
    ".bcf": "bcftools view {vcf} -Ob -o {out}.bcf",
    ".pgen": "plink2 --vcf {vcf} dosage=DS --make-pgen --out {out}",
    ".bgen": "plink2 --vcf {vcf} dosage=DS --export bgen-1.2 bits=8 ref-first --out {out}",
}


def make_file(data: Inputs, name: str) -> Path:
    """Create input `name` unless it is cached. It appears atomically, after its companion files."""
    path = data.directory / name
    if not path.exists():
        with TemporaryDirectory(dir=data.directory) as staging:
            _WRITERS[name](data, Path(staging, name))
            for file in sorted(Path(staging).iterdir(), key=lambda file: file.name == name):
                file.replace(data.directory / file.name)
    return path


def _read_table(data: Inputs, name: str) -> pd.DataFrame:
    return pd.read_table(data.directory / name, index_col=0)


def _write_traits(data: Inputs, path: Path) -> None:
    """One of each family, with ten causal variants."""
    table = _read_table(data, "pheno.tsv").dropna().rename(columns={"exposure": "linear"})
    draw_traits(table).assign(logistic=1 * (table.linear > 0.5)).to_csv(path, sep="\t")


def _write_founders(data: Inputs, path: Path) -> None:
    individuals = _read_table(data, "pedigree.tsv").loc[data.read_lines("samples.id")]
    path.write_text("\n".join(individuals.index[individuals.father == "0"]))


def _write_status(data: Inputs, path: Path) -> None:
    """The cohort's pedigree, with a trait."""
    individuals = _read_table(data, "pedigree.tsv").join(_read_table(data, "pheno.tsv").asthma)
    individuals.to_csv(path, sep="\t", na_rep="NA")


def _write_loci(_: Inputs, path: Path) -> None:
    """Five markers of four alleles, 10 cM apart."""
    rows = [(f"m{index}", allele, 1, 10 * index, 0.25) for index in range(5) for allele in "ABCD"]
    columns = ["locus", "allele", "chromosome", "cM", "frequency"]
    pd.DataFrame(rows, columns=columns).to_csv(path, sep="\t", index=False)


def _write_typed_pedigree(data: Inputs, path: Path) -> None:
    """A family of about six for every hundred samples, with genotypes at the loci."""
    families = draw_families(data.shape.n_samples // 100)
    pedigree = dg.pedigree.read(families, loci=make_file(data, "loci.tsv"))
    table = dropped_table(pedigree, dg.pedigree.drop_genes(pedigree, missing_rate=0.05))
    table.to_csv(path, sep="\t", index=False)


def _write_omics(data: Inputs, path: Path) -> None:
    table = dg.simulate.omics(n_features=data.shape.n_variants // 10)
    frame = pd.DataFrame(table.values, table.sample_id.values, table.feature_id.values)
    frame.to_csv(path, sep="\t", index_label="sample_id", float_format="%.4f")


def _write_converted(data: Inputs, path: Path) -> None:
    """The first contig, a twelfth of the cohort, as the format's own program writes it."""
    vcf = path.with_suffix(".vcf.gz")
    command = _CONVERTERS[path.suffix].format(vcf=vcf, out=path.with_suffix("")).split()
    if not shutil.which(command[0]):
        raise dg.DaskgenError(f"Making the input needs {command[0]}.")
    dg.export(dg.select(data.open(), region="1"), vcf)
    subprocess.run(command, check=True, capture_output=True)
    vcf.unlink()


_WRITERS: dict[str, Callable[[Inputs, Path], None]] = {
    "traits.tsv": _write_traits,
    "founders.id": _write_founders,
    "status.tsv": _write_status,
    "loci.tsv": _write_loci,
    "typed.tsv": _write_typed_pedigree,
    "omics.tsv": _write_omics,
    **{f"part{suffix}": _write_converted for suffix in _CONVERTERS},
}
