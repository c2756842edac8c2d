"""Run the manual's examples, each page in a temporary directory of simulated files.

Every Python block runs, and every shell block that starts with `daskgen`.
"""

import argparse
import contextlib
import logging
import os
import re
import shutil
import subprocess
import sys
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pysam.bcftools

import daskgen as dg
from daskgen import simulate

DOCS = Path(__file__).resolve().parent
SKIPPED_PAGES = {"gpu.md", "s3.md"}  # they need a GPU, and a server
CODE_BLOCK_PATTERN = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
STORE_WRITE_PATTERN = re.compile(r'(-o |, "|to_store\(")cohort\.vcz')
# Files that `write_inputs` prepares, by the command with which a page writes them itself.
PREPARED_FILES = {
    r"daskgen prune .*-o pruned\.txt": ["pruned.txt"],
    r"daskgen pca .*-o study\b": ["study.eigenvec", "study.eigenval"],
    r"daskgen king .*-o study\b": ["study.kin0", "study.unrelated.id"],
    r"daskgen gwas .*--trait \S*asthma.*-o study\b": ["study.asthma.tsv"],
}
PREAMBLE = """
import daskgen as dg
ds, pheno = dg.open_store("cohort.vcz"), dg.read_table("pheno.tsv")
"""


def write_genotypes(cohort: simulate.Cohort, is_male: np.ndarray) -> None:
    """Stores and VCFs of the cohort, whose last contig becomes X, and a BCF with fields."""
    cohort.to_store("autosomes.vcz")
    ds = dg.open_store("autosomes.vcz").compute()
    calls, on_x = ds["call_genotype"].values, ds["variant_contig"].values == 5
    calls[..., 1] = np.where(on_x[:, None] & is_male, calls[..., 0], calls[..., 1])
    ds["contig_id"].values[5] = "X"
    ds["variant_position"].values[on_x] += 3_000_000  # past the pseudo-autosomal region
    for contig in ds["contig_id"].values:
        dg.export(dg.select(ds.drop_vars("contig_length"), region=contig), f"chr{contig}.vcf.gz")
    dg.ingest("chr*.vcf.gz", "cohort.vcz")
    for name in ("other.vcz", "panel.vcz"):
        shutil.copytree("cohort.vcz", name)

    subset = ds.isel(variants=slice(20))
    depth = (("variants", "samples"), np.full((20, len(is_male)), 30))
    fields = dict.fromkeys(("call_DP", "call_GQ", "call_AD"), depth)
    dg.export(subset.assign(fields | {"variant_R2": ("variants", np.ones(20))}), "fields.vcf")
    pysam.bcftools.view("-Ob", "-o", "cohort.bcf", "fields.vcf", catch_stdout=False)


def write_inputs() -> dict[str, Any]:
    """Write the pages' input files to the working directory, and return the results they assume."""
    cohort = simulate.cohort(500, 6000, n_contigs=6, related_fraction=0.2, seed=1)
    samples, pheno = cohort.samples, simulate.covariates(cohort, 2)
    write_genotypes(cohort, pheno["sex"].to_numpy() == 1)
    ds = dg.open_store("cohort.vcz")

    rng = np.random.default_rng(1)
    pheno = pheno.assign(
        height=170 + 7 * simulate.trait(ds, n_causal=3, heritability=0.5).values,
        asthma=simulate.trait(ds, family="logistic", n_causal=3, prevalence=0.3).values,
        population=samples["population"],
        batch=rng.integers(3, size=len(samples)),
        died=rng.integers(2, size=len(samples)),
        age_at_entry=lambda table: table["age"],
        age_at_exit=lambda table: table["age"] + rng.exponential(10, len(table)),
    )
    pheno.assign(sex=np.where(pheno["sex"], "male", "female")).to_csv("pheno.tsv", sep="\t")
    pheno[["population"]].to_csv("panel.tsv", sep="\t")
    Path("cases.txt").write_text("\n".join(pheno.index[pheno["asthma"] == 1]))
    features = pd.DataFrame(np.asarray(simulate.omics(100, 200))).add_prefix("gene")
    features = features.set_axis([f"s{i}" for i in features.index]).rename_axis("IID")
    features[:80].to_csv("genes.csv")
    features[80:].to_csv("new.csv")
    features.T.rename_axis("site").to_csv("sites.tsv", sep="\t")
    status = 1 + pheno["asthma"].astype(int)
    parents = samples[["father", "mother"]].fillna("0").assign(sex=0, trait=status).reset_index()
    parents.set_axis([1] * len(samples)).to_csv("families.fam", sep=" ", header=False)
    Path("study.yaml").write_text("sample_size: 500")
    run_shell(
        """
        daskgen prune cohort.vcz -o pruned.txt
        daskgen pca cohort.vcz --extract pruned.txt -o study
        daskgen king cohort.vcz -o study
        daskgen gwas cohort.vcz --pheno pheno.tsv --trait asthma --family logistic -o study
        """
    )
    pruned = dg.select(ds, variants=dg.ld_prune(ds))
    pcs = dg.pca(pruned)
    hits = dg.gwas(ds, pheno["height"], pcs, family="linear")
    return {"pcs": pcs, "hits": hits}


def run_shell(code: str) -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.run(
        ["bash", "-ec", code], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    if process.returncode:
        raise RuntimeError(f"{code}\n{process.stderr}")


def run_page(page: Path, language: str, inputs: Path, results: dict[str, Any]) -> int:
    """Run the page's blocks in one language, and count them."""
    blocks = [
        code
        for kind, code in CODE_BLOCK_PATTERN.findall(page.read_text())
        if kind == language and (kind == "python" or code.startswith("daskgen"))
    ]
    with TemporaryDirectory() as directory, contextlib.chdir(directory):
        shutil.copytree(inputs, directory, dirs_exist_ok=True)
        names = dict(results)
        exec(PREAMBLE, names)
        for pattern, file_names in PREPARED_FILES.items():
            if re.search(pattern, "".join(blocks).replace("\\\n", "")):
                for file_name in file_names:
                    Path(file_name).unlink()
        for code in blocks:
            if STORE_WRITE_PATTERN.search(code):
                shutil.rmtree("cohort.vcz")
            if language == "sh":
                run_shell(code)
            else:
                with contextlib.redirect_stdout(None):
                    exec(compile(code, f"an example in {page.name}", "exec"), names)
        plt.close("all")
    return len(blocks)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    all_pages = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
    parser.add_argument("pages", nargs="*", type=Path, default=all_pages)
    pages = [page.resolve() for page in parser.parse_args().pages if page.name not in SKIPPED_PAGES]
    logging.getLogger("daskgen").setLevel(logging.ERROR)
    plt.switch_backend("agg")
    failed = False
    with TemporaryDirectory() as inputs:
        with contextlib.chdir(inputs):
            results = write_inputs()
        for page in pages:
            for language in ("python", "sh"):
                try:
                    if count := run_page(page, language, Path(inputs), results):
                        print(f"{page.name}: {count} in {language}", flush=True)
                except Exception:
                    print(f"{page.name} FAILED:\n{traceback.format_exc(-2)}", flush=True)
                    failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main())
