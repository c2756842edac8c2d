"""One call of every analysis, from 301 samples' genotypes and a directory to a Dataset.

Each key of `ANALYSES` starts with the public name. A test fails if a public name has no entry.
"""

import numpy as np
import xarray as xr

import daskgen as dg
from reference import make_phenotypes, make_random_calls, write_vcf

TABLE = make_phenotypes(301)
# Families of two parents and two children.
FAMILIES = TABLE[[]].assign(
    father=[f"s{i - i % 4}" if i % 4 > 1 else None for i in range(301)],
    mother=[f"s{i - i % 4 + 1}" if i % 4 > 1 else None for i in range(301)],
)
DISEASE = dg.pedigree.Disease(TABLE.asthma, (0.1, 0.8, 0.8), 0.1)
COVARIATES = TABLE[["age", "sex"]]
NOT_ANALYSES = {
    "mapping_key",
    "read_features",
    "Coding",
    "DaskgenError",
    "__version__",
    "open_store",
    "plot",
    "read_table",
}


def compute_products(ds, _):
    x, rng = dg.GenotypeMatrix(ds, dg.Coding(scale=True)), np.random.default_rng(0)
    return xr.Dataset(
        {
            "times": ("samples", x @ rng.normal(size=600)),
            "transposed": ("variants", x.T @ rng.normal(size=301)),
            "counts": (("variants", "codes"), x.counts()),
        }
    )


def simulate_cohort(_, directory):
    cohort = dg.simulate.cohort(50, 300)
    cohort.to_vcf(directory / "a.vcf.gz")
    cohort.to_store(directory / "b.vcz")
    ds = dg.open_store(directory / "b.vcz")
    ds["from_vcf"] = dg.ingest(directory / "a.vcf.gz", directory / "a.vcz").call_genotype
    return ds.assign(trait=("samples", dg.simulate.trait(ds).values.values))


def round_trip_exports(ds, directory):
    dg.export(ds, directory / "a.bed")
    dg.export(dg.ingest(directory / "a.bed", directory / "a.vcz"), directory / "b.vcf.gz")
    return dg.ingest(directory / "b.vcf.gz", directory / "b.vcz")


ANALYSES = {
    "partition": lambda ds, _: dg.partition(ds, 0.1),
    "super_partition": lambda ds, _: dg.super_partition(ds, 0.1, cluster_size=150),
    "apply_partition": lambda ds, _: dg.apply_partition(
        ds, dg.partition(dg.select(ds, samples=slice(200)), 0.1)
    ),
    "partition_test": lambda ds, _: dg.partition_test(ds, [0.15, 0.3], n_permutations=2),
    "export": round_trip_exports,
    "ingest": lambda _, out: dg.ingest(
        write_vcf(out / "a.vcf", make_random_calls(90, 40, 0)), out / "a.vcz"
    ),
    "simulate": simulate_cohort,
    "pedigree compare": lambda ds, _: dg.pedigree.compare(FAMILIES, ds, top=20),
    "pedigree mendel_errors": lambda ds, _: dg.pedigree.mendel_errors(FAMILIES, ds),
    "pedigree grm_variance": lambda ds, _: dg.pedigree.grm_variance(FAMILIES, ds, window=50),
    "pedigree jacquard": lambda *_: dg.pedigree.jacquard(FAMILIES, n_drops=50),
    "pedigree two_point": lambda ds, _: dg.pedigree.two_point(FAMILIES, DISEASE, ds),
    "pedigree location_scores": lambda ds, _: dg.pedigree.location_scores(
        FAMILIES, DISEASE, dg.select(ds, variants=slice(3)), points=2
    ),
    "pedigree allele_frequencies": lambda ds, _: dg.pedigree.allele_frequencies(
        FAMILIES, dg.select(ds, variants=slice(20))
    ),
    "pedigree drop_into_store": lambda ds, out: dg.pedigree.drop_into_store(
        FAMILIES, ds, out / "a.vcz"
    ),
    "pedigree kinship": lambda *_: dg.pedigree.kinship(FAMILIES, sparse=True),
    "info": lambda ds, _: xr.Dataset.from_dataframe(dg.info(ds)),
    "select": lambda ds, _: dg.select(ds, variants=["v7", "v300"], region="2", samples=[4, 200]),
    "GenotypeMatrix": compute_products,
    "lanczos_svd": lambda ds, _: dg.lanczos_svd(ds.call_genotype[:, :, 0], 2),
    "pca gram": lambda ds, _: dg.pca(ds, 3, method="gram", scale=False, loadings=True).drop_vars(
        "sample_pca_residual"
    ),
    "pca lanczos": lambda ds, _: dg.pca(ds, 3, method="lanczos"),
    "pca fit_on": lambda ds, _: dg.pca(ds, 2, fit_on=slice(200)).drop_vars("sample_pca_residual"),
    "project": lambda ds, out: dg.project(
        ds, dg.pca(dg.select(ds, samples=slice(200)), 2, out=out / "fit.zarr")
    ),
    "assign_ancestry": lambda ds, _: xr.Dataset(dg.assign_ancestry(dg.pca(ds, 2), TABLE.sex)),
    "long_range_ld": lambda ds, _: dg.long_range_ld(ds).to_dataset(),
    "pc_relate": lambda ds, out: dg.pc_relate(ds, dg.pca(ds, 2), out=out / "kinship.zarr"),
    "pc_relate_pairs": lambda ds, _: dg.pc_relate_pairs(ds, dg.pca(ds, 2), 0.1),
    "variant_stats": lambda ds, _: dg.variant_stats(ds),
    "ancestry_markers": lambda ds, _: dg.ancestry_markers(ds, TABLE.sex, 9, r2=0.01),
    "lbf_pca": lambda ds, _: dg.lbf_pca(ds, TABLE.asthma[9:], 2, variables=TABLE.age, folds=2),
    "lbf_pca sets": lambda ds, _: dg.lbf_pca(ds, TABLE.asthma, 2, sets=20, folds=2, permutations=3),
    "simulate polygenic": lambda ds, _: xr.Dataset(
        dg.simulate.trait(ds, polygenic=[0.3, 0.5]).table
    ),
    "simulate power": lambda ds, _: dg.simulate.power(ds, ["v1", "v2"], 0.3, replicates=4),
    "sample_stats": lambda ds, _: dg.sample_stats(ds),
    "sex_check": lambda ds, _: dg.sex_check(
        ds.assign(contig_id=("contigs", ["X"] * ds.sizes["contigs"]))
    ),
    "qc": lambda ds, _: dg.qc(ds, min_maf=0.01),
    "exclusions": lambda ds, _: xr.Dataset.from_dataframe(dg.exclusions(dg.qc(ds))),
    "impute": lambda ds, out: dg.impute(ds, out / "a.vcz"),
    "impute reference": lambda ds, out: dg.impute(
        dg.select(ds, variants=slice(0, None, 3)),
        out / "a.vcz",
        reference=ds.assign(call_genotype_phased=ds.call_genotype_phased | True),
    ),
    "imputation_accuracy": lambda ds, _: dg.imputation_accuracy(ds, reference=ds, method="als"),
    "ld_prune": lambda ds, _: dg.ld_prune(ds, r2=0.03).to_dataset(),
    "king": lambda ds, _: dg.king(ds),
    "king_pairs": lambda ds, out: dg.king_pairs(ds, out=out / "king.zarr"),
    "unrelated": lambda ds, _: xr.Dataset.from_dataframe(dg.unrelated(dg.king(ds), 0.1).to_frame()),
    "clump": lambda ds, _: dg.clump(
        ds, dg.gwas(ds, TABLE.height, family="linear"), p1=0.05, p2=0.5, r2=0.02
    ),
    "grm": lambda ds, _: dg.grm(ds),
    "grm out": lambda ds, out: dg.grm(ds, method="mom", out=out / "grm.zarr"),
    "sparse_grm": lambda ds, out: dg.sparse_grm(ds, 0.1, out=out / "pairs.zarr"),
    "iht": lambda ds, _: dg.iht(ds, TABLE.height, COVARIATES, family="linear", k=[3, 4], folds=2),
    "heritability": lambda ds, _: dg.heritability(
        TABLE[["height", "age"]], ds, TABLE.sex, correlations="pairs"
    ),
    "heritability stochastic": lambda ds, _: dg.heritability(TABLE.height, ds, method="stochastic"),
    "heritability tasks": lambda ds, _: dg.heritability(
        TABLE[["height", "age"]].assign(age=TABLE.age[50:]), ds, reml=False, correlations="pairs"
    ),
    "mendelian_randomisation stochastic": lambda ds, _: dg.mendelian_randomisation(
        ds, TABLE.height, TABLE.age, TABLE.sex, grm=ds, method="stochastic"
    ),
    "mendelian_randomisation": lambda ds, _: dg.mendelian_randomisation(
        ds, TABLE.height, TABLE.age, "v1", grm=dg.grm(ds)
    ),
    "polygenic_score": lambda ds, _: dg.polygenic_score(
        ds, dg.iht(ds, TABLE.asthma, family="logistic", k=3, min_maf=0.1)
    ),
    "set_test": lambda ds, _: dg.set_test(ds, TABLE.asthma, 60, COVARIATES, family="logistic"),
    "select_sets": lambda ds, _: dg.select_sets(ds, TABLE.height, 30, max_sets=3, n_penalties=20),
    "write_ssf": lambda ds, out: xr.Dataset(
        dg.write_ssf(dg.gwas(ds, TABLE.height, family="linear"), out / "a").drop(columns="file")
    ),
    "study": lambda ds, out: dg.study(
        ds, TABLE, traits="height", out=out, n_components=2, qc={"min_sample_call_rate": 0.5}
    ),
    "gwas linear": lambda ds, out: dg.gwas(
        ds, TABLE.height, COVARIATES, family="linear", out=out / "gwas.zarr"
    ),
    "gwas cox": lambda ds, out: dg.gwas(
        ds, TABLE.height, COVARIATES, family="cox", event=TABLE.asthma, out=out / "gwas.zarr"
    ),
    "gwas ordinal": lambda ds, _: dg.gwas(
        ds, TABLE.height // 10, COVARIATES, family="ordinal", model="dominant", refit_below=0.01
    ),
    "gwas gamma": lambda ds, _: dg.gwas(
        ds, TABLE.height, COVARIATES, family="gamma", condition="v1", interaction="age"
    ),
    "gwas mixed": lambda ds, out: dg.gwas(
        ds, TABLE.asthma, COVARIATES, family="logistic", grm=ds, out=out / "gwas.zarr"
    ),
    "gwas implicit": lambda ds, _: dg.gwas(
        ds, TABLE.height, COVARIATES, family="linear", grm=ds, mixed_method="implicit"
    ),
    "gwas given matrix": lambda ds, _: dg.gwas(
        ds, TABLE.height, COVARIATES, family="linear", grm=dg.grm(ds)
    ),
    "gwas multinomial": lambda ds, _: dg.gwas(
        ds, TABLE.asthma + TABLE.sex, TABLE.age, family="multinomial", refit_below=0.01
    ),
    "gwas logistic": lambda ds, _: dg.gwas(
        ds, TABLE.asthma, COVARIATES, family="logistic", refit_below=0.01
    ),
}
