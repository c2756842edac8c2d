"""A small end-to-end study of simulated data with known causal variants."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen import simulate
from daskgen.engine.checkpoint import hash_inputs
from daskgen.pipeline.checkpoints import StudyDirectory
from daskgen.pipeline.inputs import check_store_ownership, open_genotypes, run_with_recovery
from daskgen.pipeline.output import list_output_files
from daskgen.pipeline.study import study

_SIGNIFICANT_SCORE = -np.log10(5e-8)
_FAMILIES = {"height": "linear", "asthma": "logistic"}
_VCF_NAME, _PHENO_NAME = "cohort.vcf.gz", "cohort.pheno.tsv"


def run_demo(out: str, overwrite: bool = False) -> str:
    """Write a simulated cohort and its study to the directory `out`, and return a summary."""
    directory, key = StudyDirectory(out, overwrite), hash_inputs("demo")
    with directory.acquire_lock():
        directory.check_writable(
            [_VCF_NAME, _PHENO_NAME, *list_output_files(list(_FAMILIES), with_pedigree=False)]
        )
        check_store_ownership(directory)
        stale = [name for name in (_VCF_NAME, _PHENO_NAME) if not directory.is_generated(name, key)]
        directory.check_overwrite([name for name in stale if (directory.root / name).exists()])
        if _VCF_NAME in stale:
            directory.check_overwrite(directory.list_results())
        cohort = simulate.cohort(3000, 30_000, seed=1, related_fraction=0.04)
        vcf = directory.generate_file(_VCF_NAME, key, cohort.to_vcf)
        table = simulate.covariates(cohort, 7)
        simulated = run_with_recovery(
            directory,
            lambda: _simulate_traits(open_genotypes(vcf, directory, None, None, None), table),
        )
        values = {name: trait.values for name, trait in simulated.items()}
        columns = table[["age", "sex"]].assign(**values, population=cohort.samples["population"])
        pheno = directory.generate_file(
            _PHENO_NAME, key, lambda path: columns.to_csv(path, sep="\t")
        )

    result = study(
        vcf,
        pheno,
        traits=list(simulated),
        covariates=["age", "sex"],
        color="population",
        out=out,
        overwrite=overwrite,
    )
    report = pd.concat(
        [_compare_effects(trait.causal, result, name) for name, trait in simulated.items()]
    )
    n_detected = (report["-log10 p"] > _SIGNIFICANT_SCORE).sum()
    return (
        f"\n{report.to_string(index=False, float_format='%.2f')}\n\n"
        f"Found {n_detected} of {len(report)} planted variants at p < 5e-8.\n"
        f"Open {Path(out, 'report.html')} in a browser."
    )


def _simulate_traits(ds: xr.Dataset, covariates: pd.DataFrame) -> dict[str, Any]:
    return {
        name: simulate.trait(
            ds,
            family=family,
            n_causal=5,
            heritability=0.3,
            prevalence=0.3,
            covariates=covariates,
            seed=seed,
        )
        for seed, (name, family) in enumerate(_FAMILIES.items())
    }


def _compare_effects(causal: pd.DataFrame, result: xr.Dataset, trait: str) -> pd.DataFrame:
    names = {"variant_beta": "estimate", "variant_se": "se", "variant_neg_log10_p": "-log10 p"}
    hits = result.sel(traits=trait)
    estimates = pd.DataFrame({label: hits[name].values for name, label in names.items()})
    estimates["variant"] = hits["variant_id"].values
    true_effects = {
        "trait": trait,
        "variant": causal["variant_id"],
        "planted effect": causal["effect"],
    }
    return (
        pd.DataFrame(true_effects).reset_index(drop=True).merge(estimates, how="left", on="variant")
    )
