"""Read each tool's results from its output prefix, and compare daskgen's with a peer's."""

import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse.linalg import eigsh

from daskgen.dataset.store import open_store
from daskgen.typing import Array

N_COMPONENTS = 10
KINSHIP_THRESHOLD = 0.0442
_N_COMPARED_COMPONENTS = 5  # later components lie in the noise, where approximate solvers differ


class Agreement(NamedTuple):
    acceptable: bool | np.bool
    description: str


class Components(NamedTuple):
    values: Array
    vectors: Array


def read_store_counts(out: Path) -> Array:
    """Each variant's number of ALT alleles."""
    return (open_store(f"{out}.vcz").call_genotype > 0).sum(["samples", "ploidy"]).values


def read_pgen_counts(out: Path, plink2: str) -> Array:
    command = [plink2, "--silent", "--pfile", str(out), "--freq", "counts", "--out", str(out)]
    subprocess.run(command, check=True)
    return pd.read_table(f"{out}.acount")["ALT_CTS"].to_numpy()


def compare_counts(actual: Array, expected: Array) -> Agreement:
    equal = np.array_equal(actual, expected)
    return Agreement(equal, f"allele counts {'equal' if equal else 'unequal'}")


def read_frequencies(out: Path) -> Array:
    return pd.read_table(f"{out}.variants.tsv")["effect_allele_frequency"].to_numpy()


def read_plink2_frequencies(out: Path) -> Array:
    return pd.read_table(f"{out}.afreq")["ALT_FREQS"].to_numpy()


def compare_frequencies(actual: Array, expected: Array) -> Agreement:
    error = abs(actual - expected).max()
    return Agreement(error < 1e-5, f"frequencies within {error:.1e}")


def read_components(out: Path) -> Components:
    vectors = pd.read_table(f"{out}.eigenvec").filter(regex=r"^PC\d+$")
    return Components(np.loadtxt(f"{out}.eigenval"), vectors.to_numpy())


def read_pcaone_components(out: Path) -> Components:
    return Components(np.loadtxt(f"{out}.eigvals"), np.loadtxt(f"{out}.eigvecs"))


def compute_rel_components(out: Path) -> Components:
    """Compute the leading components of plink2's square matrix. This step is not timed."""
    matrix = np.fromfile(f"{out}.rel.bin")
    values, vectors = eigsh(matrix.reshape(round(matrix.size**0.5), -1), N_COMPONENTS)
    return Components(values[::-1], vectors[:, ::-1])


def compare_components(actual: Components, expected: Components) -> Agreement:
    """Eigenvalues are taken relative to the first, since programs scale them differently."""
    cosine = abs((actual.vectors * expected.vectors).sum(axis=0))[:_N_COMPARED_COMPONENTS].min()
    errors = abs((expected.values / expected.values[0]) / (actual.values / actual.values[0]) - 1)
    return Agreement(
        cosine > 0.99 and errors[:_N_COMPARED_COMPONENTS].max() < 0.01,
        f"PC1-{_N_COMPARED_COMPONENTS} cosine {cosine:.5f}; "
        f"all eigenvalues within {errors.max():.1e}",
    )


def read_triangle(out: Path, suffix: str = "grm.bin") -> Array:
    """The lower triangle of a relationship matrix."""
    return np.fromfile(f"{out}.{suffix}", np.float32)


def compare_triangles(actual: Array, expected: Array) -> Agreement:
    error = abs(actual - expected).max()
    return Agreement(error < 1e-4, f"largest difference {error:.1e}")


def read_scan(out: Path) -> pd.Series:
    """-log10 p by variant ID, with the sign of the effect."""
    return _read_signed_scores(out, ".*.tsv", "variant_id", ["beta"], "neg_log_10_p_value")


def read_plink2_scan(out: Path) -> pd.Series:
    return _read_signed_scores(out, ".*.glm.*", "ID", ["T_STAT", "Z_STAT"], "NEG_LOG10_P")


def _read_signed_scores(
    out: Path, pattern: str, ids: str, signs: list[str], score: str
) -> pd.Series:
    (path,) = out.parent.glob(out.name + pattern)
    table = pd.read_table(path, usecols=lambda name: name in (ids, *signs, score), index_col=ids)
    return (table[score] * np.sign(table.filter(items=signs).iloc[:, 0])).dropna()


def compare_scans(actual: pd.Series, expected: pd.Series) -> Agreement:
    """Compare by correlation, as plink2 drops missing calls and uses a logistic Wald test."""
    correlation = actual.corr(expected)
    return Agreement(
        correlation > 0.9,
        f"signed -log10 p, r = {correlation:.5f}; {len(actual):,} and {len(expected):,} tested",
    )


def read_kinship(out: Path) -> pd.Series:
    """Read kinship coefficients, indexed by unordered pair of sample IDs."""
    table = pd.read_table(f"{out}.kin0", dtype=str).rename(columns={"#IID1": "IID1"})
    pairs = [" ".join(sorted(pair)) for pair in zip(table["IID1"], table["IID2"], strict=True)]
    return pd.Series(table["KINSHIP"].to_numpy(float), pairs)


def compare_kinship(actual: pd.Series, expected: pd.Series) -> Agreement:
    """A pair that one side leaves out must lie at the threshold."""
    errors = actual.sub(expected, fill_value=KINSHIP_THRESHOLD).abs().to_numpy()
    error = errors.max(initial=0)
    return Agreement(
        error < 1e-5, f"{len(actual):,} and {len(expected):,} pairs, within {error:.1e}"
    )


def read_pruned_ids(out: Path) -> set[str]:
    return set(Path(f"{out}.prune.in").read_text().split())


def compare_pruned(actual: set[str], expected: set[str]) -> Agreement:
    """Require `actual` to be nearly as large as `expected`; many sets meet the r2 threshold."""
    return Agreement(
        len(actual) > 0.9 * len(expected),
        f"{len(actual):,} and {len(expected):,} kept, {len(actual & expected):,} by both",
    )
