"""The benchmark definitions. To add one, add an entry to the table that `build_rows` returns."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import answers


class ToolCommand(NamedTuple):
    """A command, and how to read its answer from the output prefix.

    The arguments may name `{out}`, `{threads}`, and any attribute of the Workload `{data}`.
    """

    tool: str
    mode: str  # what the table shows after the tool's name
    arguments: str
    read_result: Callable[[Path], Any]
    divisor: int = 1  # a slow peer gets this many times fewer variants; its time is scaled up


class Row(NamedTuple):
    workload: str
    daskgen: ToolCommand
    compare: Callable[[Any, Any], answers.Agreement]
    peers: list[ToolCommand]
    shows_rate: bool = False  # daskgen's calls per second


_MIN_MAC = 5  # daskgen tests no rarer variant, so plink2 need not either


def _build_daskgen_command(arguments: str, read_result: Callable[[Path], Any]) -> ToolCommand:
    return ToolCommand("daskgen", "", arguments + " --overwrite --threads {threads}", read_result)


def _build_plink2_command(
    mode: str, extra_arguments: str, read_result: Callable[[Path], Any], divisor: int = 1
) -> ToolCommand:
    arguments = (
        f"{mode} {extra_arguments} --pfile {{data.pgen}} --threads {{threads}} --out {{out}}"
    )
    return ToolCommand("plink2", mode, arguments, read_result, divisor)


def _build_glm_command(family: str, modifiers: str = "", divisor: int = 1) -> ToolCommand:
    extra_arguments = (
        f"hide-covar omit-ref log10 --mac {_MIN_MAC} --1 --pheno {{data.pheno}} --pheno-name "
        f"{family} --covar {{data.pheno}} --covar-name {{data.covariates}}"
    )
    if "cc-residualize" in modifiers:  # its null fit fails without this
        extra_arguments += " --covar-variance-standardize"
    return _build_plink2_command(
        f"--glm {modifiers}".strip(), extra_arguments, answers.read_plink2_scan, divisor
    )


def _build_scan_row(workload: str, family: str, peers: list[ToolCommand]) -> Row:
    arguments = (
        f"gwas {{data.store}} --pheno {{data.pheno}} --trait {family} --family {family} "
        "--covar {data.covariates} -o {out}"
    )
    return Row(
        workload, _build_daskgen_command(arguments, answers.read_scan), answers.compare_scans, peers
    )


def _build_pca_row(workload: str, options: str, peers: list[ToolCommand]) -> Row:
    daskgen = _build_daskgen_command(
        f"pca {{data.store}} -k 10 {options} -o {{out}}", answers.read_components
    )
    return Row(workload, daskgen, answers.compare_components, peers)


def _build_grm_row(workload: str, peers: list[ToolCommand]) -> Row:
    daskgen = _build_daskgen_command("grm {data.store} -o {out}", answers.read_triangle)
    return Row(workload, daskgen, answers.compare_triangles, peers)


def _build_sgkit_command(
    analysis: str, read_result: Callable[[Path], Any], extra_arguments: str = ""
) -> ToolCommand:
    return ToolCommand(
        "sgkit",
        analysis,
        f"{analysis} {{data.store}} {{out}} {{threads}} {extra_arguments}",
        read_result,
    )


def build_rows(plink2: str) -> dict[str, Row]:
    """Every row by name. `plink2` is needed to read that program's own format."""
    make_pgen = ToolCommand(
        "plink2",
        "--vcf --make-pgen",
        "--vcf {data.vcf} --make-pgen --threads {threads} --out {out}",
        partial(answers.read_pgen_counts, plink2=plink2),
    )
    bio2zarr = ToolCommand(
        "bio2zarr",
        "convert",
        "convert {data.indexed_vcf} {out}.vcz --no-progress --worker-processes {threads}",
        answers.read_store_counts,
        divisor=10,
    )
    ingest = _build_daskgen_command("ingest {data.vcf} -o {out}.vcz", answers.read_store_counts)
    ingest_bed = _build_daskgen_command("ingest {data.bed} -o {out}.vcz", answers.read_store_counts)
    bed_to_pgen = make_pgen._replace(
        mode="--bfile --make-pgen",
        arguments="--bfile {data.bed} --make-pgen --threads {threads} --out {out}",
    )
    king = _build_daskgen_command("king {data.store} -o {out}", answers.read_kinship)
    king_table = _build_plink2_command(
        "--make-king-table",
        f"--king-table-filter {answers.KINSHIP_THRESHOLD}",
        answers.read_kinship,
    )
    prune = _build_daskgen_command("prune {data.store} -o {out}.prune.in", answers.read_pruned_ids)
    pairwise = _build_plink2_command("--indep-pairwise 500kb 0.2", "", answers.read_pruned_ids)
    stats = _build_daskgen_command(
        "stats {data.store} --only variants -o {out}", answers.read_frequencies
    )
    counts = _build_plink2_command(
        "--freq --hardy --missing", "variant-only", answers.read_plink2_frequencies
    )
    sgkit_pca = _build_sgkit_command("pca", answers.read_components)
    covariance = _build_plink2_command(
        "--make-rel cov meanimpute", "square bin", answers.compute_rel_components
    )
    approx = _build_plink2_command("--pca approx", "10 --seed 1", answers.read_components)
    pcaone = ToolCommand(
        "PCAone", "", "-b {data.bed} -k 10 -n {threads} -o {out}", answers.read_pcaone_components
    )
    make_rel = _build_plink2_command(
        "--make-rel meanimpute", "triangle bin4", partial(answers.read_triangle, suffix="rel.bin")
    )
    sgkit_scan = _build_sgkit_command(
        "gwas", answers.read_scan, "{data.pheno} linear {data.covariates}"
    )
    linear = [_build_glm_command("linear"), _build_glm_command("linear", "qt-residualize")]
    logistic_modes = ["single-prec-cc", "single-prec-cc cc-residualize"]
    return {
        "ingest": Row("sequence", ingest, answers.compare_counts, [make_pgen, bio2zarr]),
        "ingest-bed": Row("array", ingest_bed, answers.compare_counts, [bed_to_pgen], True),
        "stats": Row("sequence", stats, answers.compare_frequencies, [counts]),
        "king": Row("array", king, answers.compare_kinship, [king_table]),
        "prune": Row("array", prune, answers.compare_pruned, [pairwise]),
        "pca-gram": _build_pca_row(
            "sequence", "--method gram --no-scale --min-maf 0", [covariance]
        ),
        "pca": _build_pca_row("array", "", [approx, pcaone]),
        "grm": _build_grm_row("array", [make_rel]),
        "linear": _build_scan_row("array", "linear", linear),
        "linear-dosage": _build_scan_row("array-dosage", "linear", linear),
        "logistic": _build_scan_row(
            "array", "logistic", [_build_glm_command("logistic", m) for m in logistic_modes]
        ),
        "linear-sequence": _build_scan_row("sequence", "linear", linear),
        "logistic-sequence": _build_scan_row(
            "sequence", "logistic", [_build_glm_command("logistic", m) for m in logistic_modes]
        ),
        "pca-sgkit": _build_pca_row("array-complete", "", [sgkit_pca]),
        "pca-sgkit-loose": _build_pca_row("array-complete", "--tolerance 0.1", [sgkit_pca]),
        "grm-sgkit": _build_grm_row(
            "array-complete", [_build_sgkit_command("grm", answers.read_triangle)]
        ),
        "linear-sgkit": _build_scan_row("array-complete", "linear", [sgkit_scan]),
    }
