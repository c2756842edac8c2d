"""The survey's commands, ordered so that each job's inputs are written by earlier jobs."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.survey_files import make_file
from benchmarks.survey_shapes import (
    ANY_SHAPE,
    SHAPES,
    SIZES,
    Inputs,
    Shape,
    estimate_pairwise_cost,
    estimate_pass_cost,
)


class Job(NamedTuple):
    """`{ds}` is the genotypes, `{in}` their directory and `{out}` the outputs of earlier jobs."""

    arguments: str
    work: Callable[[Shape], float] = estimate_pass_cost
    shapes: tuple[str, ...] = tuple(SHAPES)


_PHENO = "--pheno {in}/pheno.tsv --covar age,sex,ancestry_1,ancestry_2,ancestry_3"
_LINEAR, _LOGISTIC = (
    f"{_PHENO} --trait {trait} --family {family}"
    for trait, family in (("height", "linear"), ("asthma", "logistic"))
)
_FAMILY_TRAITS = "--pheno {in}/traits.tsv --covar age,sex,ancestry_1,ancestry_2,ancestry_3"
_LOG_LINK_FAMILIES = ("poisson", "negative-binomial", "gamma", "inverse-gaussian")
_SIZE = "--samples {samples} --variants {variants}"
_MARKERS = "{in}/status.tsv --store {ds}"
_DISEASE = "--trait asthma --penetrances 0.1,0.8,0.8 --frequency 0.1"
_LOCI = "{in}/typed.tsv --loci {in}/loci.tsv"
_DOMINANT = "--trait status --penetrances 0.01,0.9,0.9"
JOBS = {
    "info": Job("info {ds}"),
    "export BED": Job("export {ds} -o {out}/a.bed"),
    "export VCF": Job("export {ds} -o {out}/a.vcf.gz"),
    "ingest BED": Job("ingest {out}/a.bed -o {out}/bed.vcz"),
    "ingest VCF": Job("ingest {out}/a.vcf.gz -o {out}/vcf.vcz"),
    **{
        f"ingest {name.upper()}": Job(f"ingest {{in}}/part.{name} -o {{out}}/{name}.vcz")
        for name in ("bcf", "pgen", "bgen")
    },
    "stats": Job("stats {ds} -o {out}/a"),
    "sex-check": Job("sex-check {ds} --species mouse -o {out}/a"),  # whose X is contig 20
    "qc": Job("qc {ds} --min-sample-call-rate 0.8 --min-variant-call-rate 0.8 -o {out}/a"),
    "prune": Job("prune {ds} -o {out}/pruned.id"),
    "pca": Job("pca {ds} -k 5 --zarr {out}/pca.zarr -o {out}/a"),
    "project": Job("project {ds} --reference {out}/pca.zarr -o {out}/projected"),
    "king": Job("king {ds} -o {out}/a", estimate_pairwise_cost),
    "pca fit-on": Job("pca {ds} -k 5 --fit-on {in}/founders.id -o {out}/founders"),
    "pc-relate": Job(
        "pc-relate {ds} --pcs {out}/founders.eigenvec -o {out}/adjusted", estimate_pairwise_cost
    ),
    "grm": Job("grm {ds} -o {out}/a", estimate_pairwise_cost),
    "gwas linear": Job(f"gwas {{ds}} {_LINEAR} -o {{out}}/a"),
    "gwas logistic": Job(f"gwas {{ds}} {_LOGISTIC} -o {{out}}/a"),
    **{
        f"gwas {name}": Job(
            f"gwas {{ds}} {_FAMILY_TRAITS} --trait {name} --family {name} -o {{out}}/a"
        )
        for name in (*_LOG_LINK_FAMILIES, "ordinal", "multinomial")
    },
    "gwas cox": Job(
        f"gwas {{ds}} {_FAMILY_TRAITS} --trait cox --event event --family cox -o {{out}}/a"
    ),
    "gwas mixed": Job(f"gwas {{ds}} {_LINEAR} --mixed -o {{out}}/mixed"),
    "gwas mixed logistic": Job(f"gwas {{ds}} {_LOGISTIC} --mixed -o {{out}}/mixed"),
    "gwas exact": Job(
        f"gwas {{ds}} {_LINEAR} --grm {{out}}/a -o {{out}}/exact", estimate_pairwise_cost
    ),
    "clump": Job("clump {ds} --hits {out}/a.height.tsv -o {out}/a"),
    "ssf": Job("ssf --hits {out}/a.height.tsv --trait height -o {out}/a"),
    "iht": Job(f"iht {{ds}} {_LINEAR} -o {{out}}/a"),
    **{
        f"iht {name}": Job(
            f"iht {{ds}} {_FAMILY_TRAITS} --trait {name} --family {name} -k 10 -o {{out}}/a"
        )
        for name in ("logistic", *_LOG_LINK_FAMILIES)
    },
    "score": Job("score {ds} --weights {in}/weights.tsv -o {out}/a"),
    "heritability": Job(f"heritability {{ds}} {_PHENO} --trait height -o {{out}}/a"),
    "mendelian-randomisation": Job(
        f"mendelian-randomisation {{ds}} {_PHENO} --trait height --exposure exposure "
        "--instrument {instrument} --grm {out}/a -o {out}/a",
        estimate_pairwise_cost,
    ),
    "set-test": Job(f"set-test {{ds}} {_LOGISTIC} --sets 30 -o {{out}}/a"),
    "select-sets": Job(f"select-sets {{ds}} {_PHENO} --trait height --sets 30 -o {{out}}/a"),
    "impute": Job("impute {ds} -o {out}/filled.vcz"),
    "impute panel": Job(
        "impute {out}/bed.vcz --extract {in}/typed.id --reference {out}/vcf.vcz -o {out}/panel.vcz"
    ),
    "imputation-accuracy": Job("imputation-accuracy {ds} --region 22 -o {out}/a"),
    "export part": Job("export {ds} --region 22 -o {out}/part.bed"),
    "ingest part": Job("ingest {out}/part.bed -o {out}/part.vcz"),
    "super-partition": Job("super-partition {out}/part.vcz --threshold 0.6 -o {out}/a"),
    "apply-partition": Job("apply-partition {out}/part.vcz --fit {out}/a.fit.json -o {out}/b"),
    "partition": Job("partition {in}/omics.tsv --threshold 0.6 -o {out}/omics", shapes=ANY_SHAPE),
    "partition-test": Job(
        "partition-test {in}/omics.tsv --permutations 5 -o {out}/omics", shapes=ANY_SHAPE
    ),
    "lbf-pca": Job("lbf-pca {ds} --pheno {in}/pheno.tsv --status asthma -k 3 -o {out}/lbf"),
    "ancestry-markers": Job(
        "ancestry-markers {ds} --labels {in}/pheno.tsv --label population -o {out}/a"
    ),
    "simulate": Job(f"simulate {_SIZE} -o {{out}}/simulated.vcz", shapes=SIZES),
    "simulate VCF": Job(f"simulate {_SIZE} -o {{out}}/simulated.vcf.gz", shapes=SIZES),
    "simulate-trait": Job("simulate-trait {ds} --polygenic 0.3 -o {out}/a"),
    "power": Job("power {ds} --variant {instrument} --effects 0.1,0.2 -o {out}/a"),
    "pedigree read": Job(f"pedigree read {_LOCI}", shapes=ANY_SHAPE),
    "pedigree jacquard": Job("pedigree jacquard {in}/typed.tsv -o {out}/a", shapes=ANY_SHAPE),
    "pedigree kinship": Job("pedigree kinship {in}/pedigree.tsv -o {out}/families"),
    "pedigree compare": Job(
        "pedigree compare {in}/pedigree.tsv {ds} -o {out}/a", estimate_pairwise_cost
    ),
    "pedigree mendel-errors": Job("pedigree mendel-errors {in}/pedigree.tsv {ds} -o {out}/a"),
    "pedigree grm-variance": Job("pedigree grm-variance {in}/pedigree.tsv {ds} -o {out}/a"),
    "pedigree two-point": Job(f"pedigree two-point {_MARKERS} {_DISEASE} -o {{out}}/a"),
    "pedigree location-scores": Job(
        f"pedigree location-scores {_LOCI} {_DOMINANT} -o {{out}}/a", shapes=ANY_SHAPE
    ),
    "pedigree allele-frequencies": Job(f"pedigree allele-frequencies {_MARKERS} -o {{out}}/a"),
    "pedigree gamete-competition": Job(
        f"pedigree gamete-competition {_MARKERS} --region 1 --trait asthma -o {{out}}/a"
    ),
    "pedigree likelihood": Job(f"pedigree likelihood {_LOCI} -o {{out}}/a", shapes=ANY_SHAPE),
    "pedigree risk": Job(
        f"pedigree risk {_LOCI} {_DOMINANT} --person F0-1_c1 -o {{out}}/a", shapes=ANY_SHAPE
    ),
    "pedigree drop-genes": Job(
        f"pedigree drop-genes {_LOCI} --replicates 20 -o {{out}}/a", shapes=ANY_SHAPE
    ),
    "pedigree drop-into-store": Job(
        "pedigree drop-into-store {in}/pedigree.tsv --store {ds} -o {out}/dropped.vcz"
    ),
    "demo": Job("demo -o {out}/demo", shapes=("small",)),
    "study": Job(
        "study {ds} --pheno {in}/pheno.tsv --trait height --qc min_sample_call_rate=0.8,"
        "min_variant_call_rate=0.8 -o {out}/study",
        estimate_pairwise_cost,
    ),
}


def build_arguments(job: Job, data: Inputs, out: Path) -> list[str]:
    """Return the command's arguments, creating any input file they name that is not cached."""
    for argument in job.arguments.split():
        if argument.startswith("{in}/"):
            make_file(data, argument.removeprefix("{in}/"))
    instrument = (data.directory / "instrument.id").read_text()
    names = {"ds": data.genotypes, "in": data.directory, "out": out, "instrument": instrument}
    names |= {"samples": data.shape.n_samples, "variants": data.shape.n_variants}
    arguments = job.arguments.format_map(names).split()
    return arguments + ["--overwrite"] * ("-o" in arguments)  # jobs share output prefixes
