"""Slow, simple reference implementations of the package's algorithms, and test data generators."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy import optimize, special, stats

HEADER = "##fileformat=VCFv4.3\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO"


def make_random_calls(n_variants, n_samples, seed, missing=True):
    """Generate calls from three populations.

    They have rare, common and fixed alleles, and missing, half-missing and haploid calls.
    """
    rng = np.random.default_rng(seed)
    ancestral = rng.beta(0.35, 0.6, (n_variants, 1)).clip(1e-4, 1 - 1e-4)
    frequency = rng.beta(8 * ancestral, 8 * (1 - ancestral), (n_variants, 3))
    population = rng.choice(3, n_samples, p=[0.5, 0.3, 0.2])
    shape = n_variants, n_samples
    calls = (rng.random((*shape, 2)) < frequency[:, population, None]).astype(np.int8)
    if missing:
        rate = rng.choice([0, 0.02, 0.3, 1], (n_variants, 1), p=[0.4, 0.5, 0.09, 0.01])
        calls[rng.random(shape) < rate] = -1
        calls[rng.random((*shape, 2)) < rate[..., None] / 10] = -1
        calls[rng.random(shape) < rate / 10, 1] = -2
    return calls


def simulate_admixed_calls(n_variants, n_samples, fst, seed, n_populations=2):
    """Return Balding-Nichols calls, and the samples x populations ancestry fractions."""
    rng = np.random.default_rng(seed)
    ancestral, shape = rng.uniform(0.1, 0.9, (n_variants, 1)), (1 - fst) / fst
    frequency = rng.beta(ancestral * shape, (1 - ancestral) * shape, (n_variants, n_populations))
    fractions = rng.dirichlet(np.full(n_populations, 0.2), n_samples)
    calls = rng.random((n_variants, n_samples, 2)) < (frequency @ fractions.T)[..., None]
    return calls.astype(np.int8), fractions


def make_sample_ids(count):
    return [f"s{i}" for i in range(count)]


def make_dataset(calls, contigs=("1",)):
    """Build an in-memory Dataset of `calls`, with the variants divided evenly among `contigs`."""
    count = len(calls)
    return xr.Dataset(
        {
            "call_genotype": (("variants", "samples", "ploidy"), calls),
            "sample_id": ("samples", make_sample_ids(calls.shape[1])),
            "contig_id": ("contigs", list(contigs)),
            "variant_contig": ("variants", np.arange(count) * len(contigs) // count),
            "variant_position": ("variants", np.arange(count) + 1),
            "variant_id": ("variants", [f"v{i}" for i in range(count)]),
            "variant_allele": (("variants", "alleles"), [["A", "C"]] * count),
        }
    )


def format_vcf(calls, contigs=("1",), samples=None, phased=None, alts="C"):
    samples = samples or make_sample_ids(calls.shape[1])
    phased = np.broadcast_to(False if phased is None else phased, calls.shape[:2])
    lines = ["\t".join([HEADER, "FORMAT", *samples])]
    for i, (row, phase_flags) in enumerate(zip(calls.tolist(), phased.tolist(), strict=True)):
        columns = (
            "/|"[is_phased].join(
                "." if allele == -1 else str(allele) for allele in call if allele != -2
            )
            for call, is_phased in zip(row, phase_flags, strict=True)
        )
        contig = contigs[i * len(contigs) // len(calls)]
        lines.append("\t".join([contig, str(i + 1), f"v{i}", "A", alts, *"...", "GT", *columns]))
    return "\n".join(lines) + "\n"


def write_vcf(path, calls, **options):
    path.write_text(format_vcf(calls, **options))
    return path


def compute_dosages(calls):
    """Count non-REF alleles as a samples x variants matrix, with NaN where an allele is missing."""
    calls = np.where(calls == -2, calls[..., :1], calls)
    return np.where((calls == -1).any(axis=2), np.nan, (calls > 0).sum(axis=2)).T


def compute_column_means(x):
    call_counts = (~np.isnan(x)).sum(axis=0)
    return np.nansum(x, axis=0) / np.where(call_counts, call_counts, np.nan)


def impute_means(x):
    return np.where(np.isnan(x), compute_column_means(x), x)


def is_common(x, min_maf):
    p = compute_column_means(x) / 2
    return np.minimum(p, 1 - p) >= min_maf - 1e-12


def encode_calls(calls, model="additive", center=True, scale=False, min_maf=0.0):
    x = compute_dosages(calls)
    included = is_common(x, min_maf)
    if model != "additive":
        x = np.where(np.isnan(x), np.nan, x == 2 if model == "recessive" else x > 0)
    mean = compute_column_means(x)
    variance = mean * (1 - mean / 2) if model == "additive" else mean * (1 - mean)
    x = impute_means(x) - center * mean
    return np.where(included, x / np.sqrt(np.where(scale & (variance > 0), variance, 1)), 0)


def compute_reference_grm(calls, method="standard", min_maf=0.01):
    """Compute twice the kinship estimators of SnpArrays.jl."""
    x = compute_dosages(calls)
    x = impute_means(x[:, is_common(x, min_maf)])
    p, count = x.mean(axis=0) / 2, x.shape[1]
    if method == "standard":
        z = (x - 2 * p) / np.sqrt(np.where(p * (1 - p) > 0, 4 * p * (1 - p), 1))
        return 2 * z @ z.T / count
    if method == "robust":
        return 2 * (x - 2 * p) @ (x - 2 * p).T / (4 * p * (1 - p)).sum()
    c = (p**2 + (1 - p) ** 2).sum()
    return 2 * ((x - 1) @ (x - 1).T / 2 + count / 2 - c) / (count - c)


def fit_least_squares(x, y, covariates):
    """Return beta, its standard error and -log10 p for each variant."""
    rows = []
    for g in impute_means(x).T:
        design = np.column_stack([g, np.ones(len(y)), covariates])
        inverse, df = np.linalg.inv(design.T @ design), len(y) - design.shape[1]
        beta = inverse @ design.T @ y
        se = np.sqrt(((y - design @ beta) ** 2).sum() / df * inverse[0, 0])
        rows.append((beta[0], se, -np.log10(2 * stats.t.sf(abs(beta[0] / se), df))))
    return np.array(rows).T


def residualize_genotypes(g, mu, design):
    weight = mu * (1 - mu)
    return g - design @ np.linalg.solve(design.T * weight @ design, design.T @ (weight * g))


def compute_saddlepoint_p(g, mu, score):
    def compute_tail(s):
        def compute_gradient(t):
            return g @ (special.expit(special.logit(mu) + t * g) - mu) - s

        if compute_gradient(-200) * compute_gradient(200) > 0:
            return 0
        t = optimize.brentq(compute_gradient, -200, 200, xtol=1e-13)
        tilted = special.expit(special.logit(mu) + t * g)
        cgf = np.logaddexp(np.log1p(-mu), np.log(mu) + t * g).sum() - t * g @ mu
        w, v = np.sqrt(2 * (t * s - cgf)), abs(t) * np.sqrt(g**2 @ (tilted * (1 - tilted)))
        return stats.norm.sf(w + np.log(v / w) / w)

    return compute_tail(score) + compute_tail(-score)


def fit_firth_bfgs(design, y):
    """Fit Firth's regression by BFGS. Return the last coefficient, its SE and LRT statistic."""

    def compute_information(beta):
        mu = special.expit(design @ beta)
        return design.T * (mu * (1 - mu)) @ design

    def compute_loss(beta):
        eta = design @ beta
        return (
            np.logaddexp(0, eta).sum()
            - y @ eta
            - np.linalg.slogdet(compute_information(beta))[1] / 2
        )

    options = {"jac": "3-point", "options": {"gtol": 1e-7}}
    full = optimize.minimize(compute_loss, np.zeros(design.shape[1]), **options)
    null = optimize.minimize(lambda b: compute_loss(np.append(b, 0)), full.x[:-1] * 0, **options)
    return (
        full.x[-1],
        np.sqrt(np.linalg.inv(compute_information(full.x))[-1, -1]),
        2 * (null.fun - full.fun),
    )


def make_phenotypes(n_samples, seed=0):
    rng = np.random.default_rng(seed)
    columns = {
        "age": rng.normal(50, 10, n_samples),
        "sex": rng.integers(0, 2, n_samples),
        "height": rng.normal(170, 8, n_samples),
        "asthma": (rng.random(n_samples) < 0.3).astype(int),
    }
    return pd.DataFrame(columns, index=pd.Index(make_sample_ids(n_samples), name="IID"))


def read_bcftools_records(bcftools, path, split=False):
    """Return the fixed columns and each sample's GT of `path`, as bcftools prints them."""
    text = bcftools("norm", "-m-", "--force", path) if split else bcftools("view", path)
    records = []
    for line in text.splitlines():
        if not line.startswith("#"):
            columns = line.split("\t")
            has_genotypes = len(columns) > 8 and columns[8].split(":")[0] == "GT"
            calls = [c.split(":")[0] if has_genotypes else "./." for c in columns[9:]]
            records.append((*columns[:5], calls))
    return records


def read_store_records(ds):
    """Return the records of `ds` in the format of `read_bcftools_records`."""
    ds = ds.compute()
    records = []
    for contig, position, name, alleles, row, phased in zip(
        ds.contig_id.values[ds.variant_contig.values],
        ds.variant_position.values,
        ds.variant_id.values,
        ds.variant_allele.values,
        ds.call_genotype.values,
        ds.call_genotype_phased.values,
        strict=True,
    ):
        unique_calls, codes = np.unique(np.column_stack([row, phased]), axis=0, return_inverse=True)
        genotype_strings = [
            "/|"[call[-1]].join("." if a == -1 else str(a) for a in call[:-1] if a != -2)
            for call in unique_calls
        ]
        alts = ",".join(filter(None, alleles[1:])) or "."
        records.append(
            (contig, str(position), name, alleles[0], alts, [genotype_strings[c] for c in codes])
        )
    return records


def compute_reference_king(calls):
    x = compute_dosages(calls)
    is_called = ~np.isnan(x)
    hets = (x == 1).astype(float) @ is_called.T
    distance = np.array([np.nansum((row - x) ** 2, axis=1) for row in x])
    min_hets = np.minimum(hets, hets.T)
    return 0.5 - distance / (4 * np.where(min_hets > 0, min_hets, np.nan))


def compute_pairwise_r2(calls):
    return pd.DataFrame(compute_dosages(calls)).corr().values ** 2
