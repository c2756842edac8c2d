"""Observed phenotypes at one locus, and their likelihood in each family."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from math import prod

import numpy as np
import pandas as pd
from dask.utils import format_bytes

from daskgen.dataset.samples import align_single_column, make_sample_index
from daskgen.errors import DaskgenError, check_range, format_examples
from daskgen.io.tables.pedigree import to_strings
from daskgen.io.tables.samples import match_column
from daskgen.log import logger
from daskgen.pedigree.families import FamilyGroup, PedigreeFamily
from daskgen.pedigree.loci import UNTYPED_TOKENS, Locus
from daskgen.pedigree.model import Pedigree
from daskgen.pedigree.peeling import (
    NO_INTERVALS,
    SINGLE_LANE,
    AlleleTable,
    LocusModel,
    compute_log_likelihood,
)
from daskgen.stats.variable_elimination import PlanTooLargeError
from daskgen.typing import Array

_STATUS_CODES = {
    **dict.fromkeys(["0", "false", "no", "control", "unaffected", "normal", "healthy", "u"], 0),
    **dict.fromkeys(["1", "true", "yes", "case", "affected", "a"], 1),
    **dict.fromkeys(["", "-9", "?", "unknown", "x"], -1),
}
_PLINK_STATUS_CODES = _STATUS_CODES | {"0": -1, "1": 0, "2": 1}
_MIN_LANES, _MAX_HAPLOTYPES = 3, 8
INCONSISTENCY_HINT = (
    "Correct or remove those entries, or check the parents, frequencies and penetrances."
)

FamilyGroups = Sequence[FamilyGroup]


@dataclass(frozen=True, eq=False)
class Disease:
    """A biallelic trait locus with a normal allele "+" and a disease allele "D".

    Parameters
    ----------
    status
        Affection status: a pedigree column's name, or a Series indexed by sample ID. Values are 1/2
        with 0 for unknown (as in a .fam), 0/1, booleans, or labels such as affected/unaffected.
    penetrances
        The probability of being affected with 0, 1 and 2 disease alleles: (0, 1, 1) is dominant and
        (0, 0, 1) is recessive. A hemizygous male carrier has the third.
    frequency
        The disease allele's frequency.
    x_linked
        Whether the locus is on X.

    Raises
    ------
    DaskgenError
        If `penetrances` is not three probabilities, or `frequency` is not between 0 and 1.

    Examples
    --------
    >>> dg.pedigree.Disease("status", penetrances=(0, 1, 1)).frequency
    0.001
    """

    status: str | pd.Series
    penetrances: Sequence[float]
    frequency: float = 0.001
    x_linked: bool = False

    def __post_init__(self) -> None:
        if np.shape(self.penetrances) != (3,):
            raise DaskgenError(
                "penetrances must be three probabilities, such as (0, 1, 1) for a dominant trait; "
                f"got {self.penetrances!r}."
            )
        for penetrance in self.penetrances:
            check_range("Each penetrance", penetrance, 0, 1)
        check_range("frequency", self.frequency, 1e-12, 1 - 1e-12)


@dataclass(frozen=True, repr=False)
class LocusEvidence:
    """Each individual's phenotype at a locus, as an index into `penetrances`, or -1 if unknown."""

    locus: Locus
    penetrances: Array  # phenotypes x alleles x alleles
    codes: Array
    mutation: Array | None = None

    @classmethod
    def from_pedigree(cls, pedigree: Pedigree, locus: str | Disease) -> LocusEvidence:
        if isinstance(locus, Disease):
            return cls._from_disease(pedigree, locus)
        if not isinstance(locus, str):
            raise DaskgenError(
                f"A locus must be a locus name or a Disease; got {type(locus).__name__}."
            )
        if (name := match_column(pedigree.loci, locus)) is None:
            raise DaskgenError(
                f"{locus!r} is not among the loci ({format_examples(pedigree.loci, 8) or 'none'}). "
                "Add it to the locus table, or specify its penetrances with Disease "
                "(--penetrances)."
            )
        definition, (codes, cells) = pedigree.loci[name], pd.factorize(pedigree.cells(name))
        tables = [definition.find_penetrance(cell) for cell in cells]
        for code, cell in enumerate(cells):
            if tables[code] is None and cell not in UNTYPED_TOKENS:
                raise DaskgenError(
                    f"{pedigree.name(int(np.argmax(codes == code)))} has {cell!r} at "
                    f"{name}, which is neither a listed phenotype nor a genotype (A/B) of the "
                    f"alleles {format_examples(definition.alleles, 12)}. Correct it, or add it to "
                    "the locus or phenotype table."
                )
        is_typed = np.array([table is not None for table in tables])
        penetrances = np.reshape(
            [t for t in tables if t is not None], (-1, *[len(definition.alleles)] * 2)
        )
        return cls(definition, penetrances, np.where(is_typed, is_typed.cumsum() - 1, -1)[codes])

    @classmethod
    def _from_disease(cls, pedigree: Pedigree, disease: Disease) -> LocusEvidence:
        affected = np.array(disease.penetrances, float)[[[0, 1], [1, 2]]]
        tables = {"unaffected": 1 - affected, "affected": affected}
        name = disease.status if isinstance(disease.status, str) else "the trait"
        frequencies = np.array([[1 - disease.frequency, disease.frequency]])
        chromosome = "X" if disease.x_linked else "autosome"
        locus = Locus(name, ("+", "D"), frequencies, chromosome, phenotypes=tables)
        return cls(locus, np.array(list(tables.values())), parse_status(pedigree, disease.status))

    def build_model(
        self, family: PedigreeFamily, trial_frequencies: Array | None = None, *, merge: bool = True
    ) -> LocusModel:
        """Build the model for `family`. Selector row 0 indexes `trial_frequencies`, if given.

        With `merge`, alleles that this family's phenotypes cannot distinguish are merged into one.
        """
        codes = self.codes[family.members]
        frequencies = self.locus.frequencies if trial_frequencies is None else trial_frequencies
        if merge and len(self.locus.alleles) > 2 and self.mutation is None:
            rows = self.penetrances[np.unique(codes[codes >= 0])].transpose(1, 0, 2)
            first_indices: dict[bytes, int] = {}
            representatives = [
                first_indices.setdefault(row.tobytes(), index) for index, row in enumerate(rows)
            ]
            frequencies = frequencies @ np.eye(len(rows))[representatives]
        # one population, as for a Disease: ignore ancestry
        if trial_frequencies is None and len(frequencies) == 1:
            priors = [AlleleTable(frequencies[0])] * len(family.ancestry)
        elif trial_frequencies is None:
            priors = [AlleleTable(prior) for prior in family.ancestry @ frequencies]
        else:
            priors = [AlleleTable(frequencies, 0)] * len(family.ancestry)
        observed = [
            None if code < 0 else AlleleTable(self.penetrances[code]) for code in codes.tolist()
        ]
        return LocusModel(priors, observed, self.locus.x_linked, self.mutation)

    def build_batched_model(self, group: FamilyGroup, first_row: int) -> tuple[LocusModel, Array]:
        """Return a model with one lane per family of `group`, and its selector rows."""
        tables = np.concatenate([self.penetrances, np.ones((1, *self.penetrances.shape[1:]))])
        codes = self.codes[np.ascontiguousarray(group.members.T)]
        is_observed = (codes >= 0).any(axis=1)
        observed = [
            AlleleTable(tables, first_row + index) if has_phenotype else None
            for index, has_phenotype in enumerate(is_observed)
        ]
        model = replace(self.build_model(group[0], merge=False), penetrances=observed)
        return model, codes % len(tables)

    def mask_individuals(self, individuals: Array) -> LocusEvidence:
        codes = self.codes.copy()
        codes[individuals] = -1
        return replace(self, codes=codes)

    def describe_inconsistency(self, family: PedigreeFamily, memory: int, name: str = "") -> str:
        """Describe a minimal set of members whose data give `family` zero likelihood."""
        remaining, conflicting_members = self, []
        for member in np.flatnonzero(self.codes[family.members] >= 0).tolist():
            candidate = remaining.mask_individuals(family.members[member])
            if np.isinf(
                compute_family_log_likelihood(family, [candidate.build_model(family)], memory)
            ).all():
                remaining = candidate
            else:
                conflicting_members.append(member)
        return (
            f"At {name or self.locus.name}, the data of {family.format_label(conflicting_members)} "
            "are inconsistent with Mendelian inheritance."
        )

    def find_inconsistent_families(self, groups: FamilyGroups, memory: int) -> list[PedigreeFamily]:
        """Return the families whose data at this locus have zero likelihood."""
        if self.penetrances.all():  # every genotype allows every phenotype
            return []
        values = compute_log_likelihoods(groups, [self], memory)[:, 0]
        return list(compress(chain.from_iterable(groups), np.isinf(values)))

    def check_consistency(self, groups: FamilyGroups, memory: int) -> None:
        for family in self.find_inconsistent_families(groups, memory):
            raise DaskgenError(
                f"{self.describe_inconsistency(family, memory)} {INCONSISTENCY_HINT}"
            )


def parse_status(pedigree: Pedigree, status: str | pd.Series) -> Array:
    """Return a code for each individual: 1 affected, 0 unaffected or -1 unknown."""
    if isinstance(status, str):
        cells = pedigree.cells(status).tolist()
    else:
        cells = to_strings(
            align_single_column(make_sample_index(pedigree.ids, "pedigree"), status, "status")
        )
    tokens = [cell.lower().removesuffix(".0") for cell in cells]
    status_codes = _PLINK_STATUS_CODES if "2" in tokens else _STATUS_CODES
    if invalid_tokens := sorted(set(tokens) - set(status_codes)):
        raise DaskgenError(
            "status must be 1/2, 0/1, true/false or affected/unaffected; got "
            f"{format_examples(invalid_tokens)}."
        )
    codes = np.array([status_codes[token] for token in tokens])
    if not (codes == 1).any():
        raise DaskgenError(
            "status marks no individual as affected. Check the column and its coding."
        )
    logger.info(f"Status: {(codes == 1).sum():,} affected, {(codes == 0).sum():,} unaffected.")
    return codes


def compute_log_likelihoods(
    groups: FamilyGroups, loci: Sequence[LocusEvidence], memory: int, thetas: Array = NO_INTERVALS
) -> Array:
    """Return (families, cases) log-likelihoods of linked `loci`.

    Families of equal structure are evaluated in one batch if there are few haplotypes.
    """
    n_haplotypes = prod(len(item.locus.alleles) for item in loci)
    values = [np.empty((0, len(thetas)))]
    for group in groups:
        if len(group) >= _MIN_LANES and n_haplotypes <= _MAX_HAPLOTYPES:
            size = len(group[0].members)
            models, rows = zip(
                *(item.build_batched_model(group, index * size) for index, item in enumerate(loci)),
                strict=True,
            )
            values.append(
                compute_family_log_likelihood(group[0], models, memory, thetas, np.vstack(rows))
            )
            continue
        for family in group:
            models = tuple(item.build_model(family) for item in loci)
            values.append(compute_family_log_likelihood(family, models, memory, thetas))
    return np.concatenate(values)


def compute_family_log_likelihood(
    family: PedigreeFamily,
    models: Sequence[LocusModel],
    memory: int,
    thetas: Array = NO_INTERVALS,
    selectors: Array = SINGLE_LANE,
) -> Array:
    """Call `compute_log_likelihood`; raise DaskgenError if it exceeds the time or memory limit."""
    try:
        return compute_log_likelihood(family.shape, models, memory, thetas, selectors)
    except PlanTooLargeError as error:
        reason = "would take too long"
        if error.n_bytes is not None:
            reason = (
                f"needs {format_bytes(error.n_bytes)} of memory, but {format_bytes(memory)} is "
                "available per task (see --memory and --threads)"
            )
        raise DaskgenError(
            f"The likelihood of {family.format_label()} ({len(family.members):,} individuals, "
            f"{len(models)} {'loci' if len(models) > 1 else 'locus'}) {reason}. Use fewer loci or "
            "alleles, or split the family at its loops."
        ) from None
