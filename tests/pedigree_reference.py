"""Small test pedigrees, and their kinship and likelihood by enumeration of inheritance vectors."""

from itertools import product

import numpy as np
import pandas as pd

COLUMNS = ["family", "person", "father", "mother", "sex"]


def make_pedigree_table(*rows):
    """Build a one-family table from rows such as "kid dad mum M"."""
    return pd.DataFrame([["F", *row.split()] for row in rows], columns=COLUMNS)


def make_nuclear_families(n_families, n_children):
    rows = []
    for f in range(n_families):
        rows += [(f"F{f}", f"d{f}", "0", "0", "M"), (f"F{f}", f"m{f}", "0", "0", "F")]
        rows += [(f"F{f}", f"c{f}-{k}", f"d{f}", f"m{f}", "MF"[k % 2]) for k in range(n_children)]
    return pd.DataFrame(rows, columns=COLUMNS)


def make_random_family(rng, n_founders, n_children):
    """Build a family with random mating, so that loops are common."""
    rows = [(f"p{i}", "0", "0", "MF"[i % 2]) for i in range(n_founders)]
    for i in range(n_founders, n_founders + n_children):
        parents = [
            rng.choice([row[0] for row in rows[-4:] + rows[:2] if row[3] == s]) for s in "MF"
        ]
        rows.append((f"p{i}", *map(str, parents), "MF"[rng.integers(2)]))
    return make_pedigree_table(*map(" ".join, rows))


def enumerate_inheritance(table, x_linked=False):
    """Return every inheritance vector, and the founder gene of every gene under each.

    Parents must precede children in `table`.
    """
    index_by_name = {name: index for index, name in enumerate(table.person)}
    bits = np.array(list(product((0, 1), repeat=2 * (table.father != "0").sum())))
    genes, choices = (
        np.tile(np.arange(2 * len(table)).reshape(-1, 2), (len(bits), 1, 1)),
        iter(bits.T),
    )
    for index, (father, mother, sex) in enumerate(
        zip(table.father, table.mother, table.sex, strict=True)
    ):
        for side, parent in enumerate((father, mother) if father != "0" else ()):
            genes[:, index, side] = np.choose(next(choices), genes[:, index_by_name[parent]].T)
        if x_linked and sex == "M":
            genes[:, index, 0] = genes[:, index, 1]
    return bits, genes


def compute_reference_kinship(table, x_linked=False):
    genes = enumerate_inheritance(table, x_linked)[1]
    return (genes[:, :, None, :, None] == genes[:, None, :, None]).mean((0, 3, 4))


def compute_reference_likelihood(table, loci, thetas=(), x_linked=False):
    """Compute the likelihood by enumeration.

    `loci` holds (allele frequencies, penetrances per individual); `thetas` holds (male, female)
    recombination fractions.
    """
    bits, genes = enumerate_inheritance(table, x_linked)
    founders = np.flatnonzero((table.father == "0").to_numpy().repeat(2))
    forward = np.full(len(bits), 1 / len(bits))
    for index, (frequencies, penetrances) in enumerate(loci):
        if index:
            theta = np.tile(thetas[index - 1], bits.shape[1] // 2)
            forward = np.where(bits[:, None] == bits, 1 - theta, theta).prod(axis=2) @ forward
        founder_alleles = np.array(list(product(range(len(frequencies)), repeat=len(founders))))
        alleles = founder_alleles[:, np.searchsorted(founders, genes)]
        probabilities = np.array(penetrances)[
            np.arange(len(table)), alleles[..., 0], alleles[..., 1]
        ]
        forward = forward * (
            np.array(frequencies)[founder_alleles].prod(axis=1) @ probabilities.prod(axis=2)
        )
    return forward.sum()
