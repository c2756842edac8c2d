"""Time `daskgen study` against the same steps in plink2, and compare the lead variants.

The exit status is 1 if the two disagree on a locus.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from dask.system import CPU_COUNT

from benchmarks.measure import (
    DASKGEN,
    DEFAULT_CACHE,
    Cost,
    measure_command,
    print_cells,
    print_header,
)
from benchmarks.workloads import Workload
from daskgen.pipeline.results import CLUMPING_OPTIONS, PRUNING_OPTIONS, SUGGESTIVE_P
from daskgen.popgen.ld import LONG_RANGE_LD_REGIONS

_MODES = {"linear": "qt-residualize", "logistic": "single-prec-cc cc-residualize"}
# -log10 p of a locus that both must find; nearer 5e-8 they may differ by chance
_STRONG_NEG_LOG10_P = 9
_N_COMPONENTS = 10


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.study", description=__doc__)
    add = parser.add_argument
    add("--plink2", default="plink2", metavar="PATH", help="a build with --clump")
    add("--cache", type=Path, default=DEFAULT_CACHE, help="where workloads are kept")
    add("--traits", nargs="+", choices=list(_MODES), default=list(_MODES))
    add("--threads", type=int, default=CPU_COUNT, help="for both sides (%(default)s)")
    add("--scale", type=float, default=1, help="shrink the workload, to try the harness: 0.01")
    return parser.parse_args()


def select_covariates(data: Workload) -> list[str]:
    """List the covariates without the simulated ancestry, which the study's PCs replace."""
    return [name for name in data.covariates.split(",") if not name.startswith("ancestry")]


def run_daskgen(data: Workload, trait: str, threads: int, out: Path) -> tuple[Cost, pd.DataFrame]:
    command = [DASKGEN, "study", data.store, "-o", out]
    command += [
        "--pheno",
        data.pheno,
        "--trait",
        trait,
        "--covar",
        ",".join(select_covariates(data)),
    ]
    cost = measure_command([*command, "--overwrite", "--threads", threads])
    loci = pd.read_table(out / f"loci.{trait}.tsv")
    return cost, loci[["variant_id", "neg_log_10_p_value", "members"]]


def run_plink2(
    data: Workload, trait: str, options: argparse.Namespace, out: Path
) -> tuple[dict[str, Cost], pd.DataFrame]:
    """Run the same steps in plink2, except the report and projection, which needs a second run."""
    out.mkdir()
    spans = [
        (c, int(a * 1e6), int(b * 1e6))
        for c, regions in LONG_RANGE_LD_REGIONS.items()
        for a, b in regions
    ]
    (out / "ld.txt").write_text("".join(f"{c} {a} {b}\n" for c, a, b in spans))
    shared = [options.plink2, "--pfile", str(data.pgen), "--threads", str(options.threads)]
    costs = {}

    def run_step(step: str, arguments: str) -> None:
        argv = [argument.format(out=out, pheno=data.pheno) for argument in arguments.split()]
        costs[step] = measure_command([*shared, *argv, "--out", str(out / step)])

    run_step(
        "qc", "--mind 0.05 --geno 0.05 --hwe 1e-6 0.001 keep-fewhet --write-snplist --write-samples"
    )
    passed, pruned = "--extract {out}/qc.snplist", "--extract {out}/prune.prune.in"
    run_step(
        "prune",
        f"{passed} --keep {{out}}/qc.id --exclude bed1 {{out}}/ld.txt "
        f"--maf {PRUNING_OPTIONS['min_maf']} "
        f"--indep-pairwise {PRUNING_OPTIONS['window_kb']}kb {PRUNING_OPTIONS['r2']}",
    )
    run_step("king", f"{pruned} --keep {{out}}/qc.id --king-cutoff 0.0884")
    unrelated = "--keep {out}/king.king.cutoff.in.id"
    run_step("pca", f"{pruned} {unrelated} --pca approx {_N_COMPONENTS} --seed 1")
    components = pd.read_table(out / "pca.eigenvec", index_col="#IID")
    table = pd.read_table(data.pheno, index_col="IID")[select_covariates(data)]
    components.join(table).to_csv(out / "covariates.tsv", sep="\t")
    run_step(
        "gwas",
        f"{passed} {unrelated} --glm {_MODES[trait]} hide-covar omit-ref log10 --mac 5 --1 "
        f"--pheno {{pheno}} --pheno-name {trait} --covar {{out}}/covariates.tsv "
        "--covar-variance-standardize",
    )
    hits = next(out.glob(f"gwas.{trait}.glm.*")).name
    run_step(
        "clump",
        f"{passed} {unrelated} --clump {{out}}/{hits} --clump-unphased --clump-log10 "
        f"--clump-p1 {SUGGESTIVE_P} --clump-p2 {CLUMPING_OPTIONS['p2']} "
        f"--clump-r2 {CLUMPING_OPTIONS['r2']} --clump-kb {CLUMPING_OPTIONS['window_kb']}",
    )
    columns, clumps = ["ID", "NEG_LOG10_P", "SP2"], out / "clump.clumps"
    return costs, pd.read_table(clumps)[columns] if clumps.exists() else pd.DataFrame(
        columns=columns
    )


def compare_loci(first: pd.DataFrame, second: pd.DataFrame) -> tuple[bool, str]:
    """Check that each strong lead is in a clump of the other table (lead, -log10 p, members)."""
    leads, strong_leads, clumped = [], [], []
    for table in (first, second):
        name, score, members = (table.iloc[:, i] for i in range(3))
        leads.append(set(name[score > -np.log10(5e-8)]))
        strong_leads.append(set(name[score > _STRONG_NEG_LOG10_P]))
        clumped.append({*name, *",".join(members).split(",")})
    agree = strong_leads[0] <= clumped[1] and strong_leads[1] <= clumped[0]
    summary = f"{len(leads[0])} and {len(leads[1])} loci, {len(leads[0] & leads[1])} with one lead"
    return agree, summary + ": DISAGREE" * (not agree)


def main() -> int:
    options = parse_options()
    data = Workload("array", 1, options.scale, options.cache, options.plink2)
    names = ["Trait", "daskgen, s", "GB", "plink2, s", "GB", "Ratio", "plink2's steps, s", "Leads"]
    print(f"daskgen reads {data.store}, and plink2 {data.pgen}.", file=sys.stderr)
    print_header(names)
    all_agree = True
    for trait in options.traits:
        with TemporaryDirectory(dir=options.cache) as scratch:
            run_daskgen(data, trait, options.threads, Path(scratch, "warm"))  # compiles the kernels
            cost, daskgen_loci = run_daskgen(data, trait, options.threads, Path(scratch, "daskgen"))
            costs, plink2_loci = run_plink2(data, trait, options, Path(scratch, "plink2"))
        seconds = sum(step.seconds for step in costs.values())
        peak = max(step.peak_bytes for step in costs.values())
        agree, summary = compare_loci(daskgen_loci, plink2_loci)
        all_agree &= agree
        figures = (cost.seconds, cost.peak_bytes / 1e9, seconds, peak / 1e9, seconds / cost.seconds)
        steps = ", ".join(f"{name} {step.seconds:.1f}" for name, step in costs.items())
        print_cells([trait, *(f"{figure:.1f}" for figure in figures), steps, summary])
    return int(not all_agree)


if __name__ == "__main__":
    sys.exit(main())
