"""sgkit's side of the benchmarks: ANALYSIS STORE OUT THREADS [PHENO TRAIT COVARIATES].

It needs a Python that has sgkit, and writes what daskgen's commands write. Dosages are float32,
in chunks that span the samples and have one BLAS thread each.
"""

import sys

import dask
import numpy as np
import pandas as pd
import sgkit  # type: ignore[import-not-found, import-untyped, unused-ignore]
import xarray as xr
from threadpoolctl import threadpool_limits

CHUNK_VARIANTS = {"pca": 2_000, "grm": 10_000, "gwas": 1_000}  # a GRM chunk costs a whole matrix
POWER_ITERATIONS = 3  # sgkit does not normalize between them, so many more exhaust float32


def run_pca(ds: xr.Dataset, out: str) -> None:
    ds["call_alternate_allele_count"] = ds.call_dosage
    result = sgkit.pca(
        ds, 10, algorithm="randomized", n_iter=POWER_ITERATIONS, check_missing=False, merge=False
    )
    scores = result.sample_pca_projection.values
    lengths = np.linalg.norm(scores, axis=0)
    names = [f"PC{number}" for number in range(1, 11)]
    pd.DataFrame(scores / lengths, columns=names).to_csv(f"{out}.eigenvec", sep="\t")
    np.savetxt(f"{out}.eigenval", lengths**2)


def run_grm(ds: xr.Dataset, out: str) -> None:
    """VanRaden's estimator is the standard one, given dosages rescaled to a frequency of 0.5."""
    frequency = ds.call_dosage.mean("samples") / 2
    ds["call_dosage"] = 1 + (ds.call_dosage / 2 - frequency) / (frequency * (1 - frequency)) ** 0.5
    ds["half"] = xr.full_like(frequency, 0.5)
    result = sgkit.genomic_relationship(ds, ancestral_frequency="half", merge=False)
    matrix = result.stat_genomic_relationship.values.astype(np.float32, copy=False)
    matrix[np.tri(len(matrix), dtype=bool)].tofile(f"{out}.grm.bin")


def run_gwas(ds: xr.Dataset, out: str, pheno: str, trait: str, covariates: str) -> None:
    table = pd.read_table(pheno, index_col="IID").loc[ds.sample_id.values]
    ds["trait"] = ("samples", table[trait].to_numpy(np.float32))
    ds["covariates"] = (("samples", "columns"), table[covariates.split(",")].to_numpy(np.float32))
    result = sgkit.gwas_linear_regression(
        ds, dosage="call_dosage", covariates="covariates", traits="trait", merge=False
    ).compute()
    p_values = result.variant_linreg_p_value.values[:, 0].astype(float)
    columns = {
        "variant_id": ds.variant_id.values,
        "beta": result.variant_linreg_beta.values[:, 0],
        "neg_log_10_p_value": -np.log10(p_values.clip(np.finfo(float).tiny)),
    }
    pd.DataFrame(columns).to_csv(f"{out}.{trait}.tsv", sep="\t", index=False)


def main(analysis: str, store: str, out: str, threads: str, *extra_arguments: str) -> None:
    ds = sgkit.load_dataset(store)
    calls = ds.call_genotype
    dosage = (calls[..., 0] + calls[..., 1]).chunk(variants=CHUNK_VARIANTS[analysis], samples=-1)
    ds["call_dosage"] = dosage.astype(np.float32)
    with dask.config.set(num_workers=int(threads)), threadpool_limits(1):
        if analysis == "gwas":
            run_gwas(ds, out, *extra_arguments)
        else:
            {"pca": run_pca, "grm": run_grm}[analysis](ds, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
