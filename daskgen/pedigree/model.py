"""The Pedigree class, and its parsing and validation."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pandas as pd

from daskgen.dataset.samples import make_sample_index, match_rows
from daskgen.dataset.sex import FEMALE, MALE, UNKNOWN, parse_sex_codes
from daskgen.errors import DaskgenError, format_examples
from daskgen.io.location import PathLike
from daskgen.io.tables.layout import get_suffix
from daskgen.io.tables.pedigree import INDIVIDUAL_COLUMNS, read_string_table
from daskgen.io.tables.samples import match_column
from daskgen.io.tables.values import MISSING_TOKENS
from daskgen.log import logger
from daskgen.pedigree.loci import Locus
from daskgen.pedigree.locus_tables import parse_nonnegative_column, read_loci
from daskgen.typing import Array


class TooFewIndividualsError(DaskgenError):
    """The pedigree is valid, but has too few genotyped individuals for an analysis."""


@dataclass(frozen=True, eq=False, repr=False)
class Pedigree:
    """A validated pedigree from `read`: individuals in row order, then parents without a row.

    Attributes
    ----------
    ids
        Sample IDs: the individual's name, or FAMILY_PERSON where names repeat.
    family, person
        The family and individual names as written.
    parents
        The (individuals, 2) indices of the father and the mother, or -1 if unknown.
    sex
        1 male, 2 female, 0 unknown.
    twin
        The index of the first of an individual's identical twins; otherwise their own index.
    columns
        The table's other columns as strings, indexed by sample ID.
    loci, populations
        Each `Locus` by name, and the populations of its allele frequencies.
    """

    ids: Array
    family: Array
    person: Array
    parents: Array
    sex: Array
    twin: Array
    columns: pd.DataFrame
    loci: dict[str, Locus]
    populations: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return (
            f"Pedigree of {len(self):,} people ({self.is_founder.sum():,} founders) in "
            f"{len(set(self.family)):,} families, with {len(self.loci):,} loci"
        )

    @property
    def table(self) -> pd.DataFrame:
        """Family, person, father, mother, sex and twin set, and the other columns, by sample ID."""
        father, mother = np.append(self.ids, np.array([None]))[self.parents.T]
        is_twin = np.bincount(self.twin, minlength=len(self))[self.twin] > 1
        core_columns = {
            "family": self.family,
            "person": self.person,
            "father": father,
            "mother": mother,
            "sex": self.sex,
            "twin": np.where(is_twin, self.ids[self.twin], np.array(None)),
        }
        return pd.DataFrame(core_columns, self.columns.index).join(self.columns)

    @property
    def is_founder(self) -> Array:
        return self.parents.max(axis=1) < 0

    @cached_property
    def sources(self) -> Array:
        """The (individuals, 2) gene sources: the parents, or an earlier identical twin twice."""
        is_copy = self.twin != np.arange(len(self))
        return np.where(is_copy[:, None], self.twin[:, None], self.parents)

    @cached_property
    def depth(self) -> Array:
        """0 for founders; otherwise one more than the maximum depth of the sources."""
        depth = np.r_[np.full(len(self), -1), 0]
        pending, level = np.arange(len(self)), 0
        while len(pending):
            is_ready = (depth[self.sources[pending]] >= 0).all(axis=1)
            if not is_ready.any():
                raise self._build_cycle_error(pending[0], depth < 0)
            depth[pending[is_ready]] = level
            pending, level = pending[~is_ready], level + 1
        return depth[:-1]

    def _build_cycle_error(self, person: int, is_unresolved: Array) -> DaskgenError:
        path: dict[int, None] = {}
        while person not in path:
            path[person] = None
            person = next(source for source in self.sources[person] if is_unresolved[source])
        cycle = list(path)[list(path).index(person) :]
        description = ", child of ".join(repr(name) for name in self.person[[*cycle[:20], person]])
        return DaskgenError(
            f"{self.name(person)} is their own ancestor: {description}. Correct the parent IDs."
        )

    @cached_property
    def kindred(self) -> Array:
        """Each individual's connected component by descent or mating, as its lowest index."""
        child, side = np.nonzero(self.sources >= 0)
        edges, label = np.array([child, self.sources[child, side]]), np.arange(len(self))
        while (is_unmerged := label[edges[0]] != label[edges[1]]).any():
            edges = edges[:, is_unmerged]
            roots = label[edges]
            np.minimum.at(label, roots.max(axis=0), roots.min(axis=0))
            while (label != (parent_label := label[label])).any():
                label = parent_label
        return label

    @cached_property
    def ancestry(self) -> Array:
        """The (individuals, populations) fractions from the population columns; else uniform."""
        fractions = np.zeros((len(self), len(self.populations)))
        for index, name in enumerate(self.populations if len(self.populations) > 1 else ()):
            if (column := match_column(list(self.columns.columns), name)) is not None:
                fractions[:, index] = np.nan_to_num(
                    parse_nonnegative_column(self.columns[column], "pedigree")
                )
        fractions[~fractions.any(axis=1)] = 1
        return fractions / fractions.sum(axis=1, keepdims=True)

    @property
    def typed_loci(self) -> list[str]:
        """The loci that have a column."""
        columns = {name.casefold() for name in self.columns.columns}
        return [name for name in self.loci if name.casefold() in columns]

    def cells(self, name: str) -> Array:
        """Return column `name`, matched case-insensitively."""
        if (column := match_column(list(self.columns.columns), name)) is None:
            raise DaskgenError(
                f"The pedigree has no column {name!r}; it has "
                f"{format_examples(self.columns, 12) or 'none'}."
            )
        return self.columns[column].to_numpy(object)

    def name(self, *indices: int) -> str:
        """Name the individuals at `indices`, all of one family, as the start of a message."""
        names, family = format_examples(self.person[list(indices)], 12), self.family[indices[0]]
        return f"In family {family!r}, {names}" if family else f"In the pedigree, {names}"

    def places_of(self, samples: Array) -> Array:
        """Return the pedigree index of each ID in `samples`, or -1."""
        table = pd.DataFrame({"FID": self.family}, self.columns.index)
        return match_rows(make_sample_index(samples, "genotypes"), table, "pedigree")

    def samples_of(self, samples: Array) -> Array:
        """Return each individual's index in `samples`, or -1, followed by a sentinel -1."""
        pedigree_indices, sample_indices = (
            self.places_of(samples),
            np.full(len(self) + 1, -1),
        )
        sample_indices[pedigree_indices[pedigree_indices >= 0]] = np.flatnonzero(
            pedigree_indices >= 0
        )
        return sample_indices

    def check_sex_is_known(self, among: Array | bool = True) -> None:
        for person in np.flatnonzero((self.sex == 0) & among)[:1]:
            raise DaskgenError(
                f"{self.name(person)} has unknown sex, which X-linked analysis "
                "requires. Add it to the pedigree."
            )


type PedigreeLike = Pedigree | PathLike | pd.DataFrame

_UNKNOWN_PARENT_TOKENS = {
    *MISSING_TOKENS, "0", "0.0", "-9", "-1", "-", "?", "none", "None", "unknown", "Unknown"
}  # fmt: skip
_NO_TWIN_TOKENS = {"", "0", "0.0", "-9", "-", "dz", "no", "false", "none"}
_PARENT_SEXES = np.array([MALE, FEMALE], np.int8)


def read(
    path: PathLike | pd.DataFrame,
    *,
    loci: PathLike | pd.DataFrame | None = None,
    phenotypes: PathLike | pd.DataFrame | None = None,
) -> Pedigree:
    """Read and validate a pedigree, whose rows may be in any order.

    A parent without a row is added as a founder. If the father is female or the mother is male, the
    two are swapped.

    Parameters
    ----------
    path
        A PLINK .fam, a DataFrame, or a table with a header in any format that `read_table` accepts.
        Columns for the person, father and mother are required. The family, sex and twin set (a
        label that identical twins share) are optional. Other columns are kept.
    loci
        A table with one row per allele: Locus, Allele, and optionally Chromosome, Morgans (or cM,
        or FemaleMorgans and MaleMorgans), Basepairs, and a frequency column per population. By
        default, each column of genotypes such as 1/2 is an autosomal locus.
    phenotypes
        A table of Locus, Phenotype, Genotypes (such as "A/A,A/O") and optionally Penetrance.

    Returns
    -------
    Pedigree

    Raises
    ------
    DaskgenError
        If an individual is listed twice, is their own ancestor, or is both a father and a mother.

    Examples
    --------
    >>> import pandas as pd
    >>> trio = pd.DataFrame({"person": ["child"], "father": ["f"], "mother": ["m"]})
    >>> dg.pedigree.read(trio).ids.tolist()
    ['child', 'f', 'm']
    """
    cells = read_string_table(path, INDIVIDUAL_COLUMNS, 3)
    empty_column = np.full(len(cells), "", object)
    core_columns = {
        column_name: cells[column_name].to_numpy(object) if column_name in cells else empty_column
        for column_name in INDIVIDUAL_COLUMNS
    }
    family, person, parents, ids = _resolve_parents(core_columns)
    padding = (0, len(ids) - len(cells))
    is_plink = not isinstance(path, pd.DataFrame) and get_suffix(Path(path)) in (".fam", ".psam")
    sex = np.pad(parse_sex_codes(core_columns["sex"], is_plink=is_plink), padding)
    extra_columns = cells.drop(columns=list(INDIVIDUAL_COLUMNS), errors="ignore")
    columns = extra_columns.reindex(range(len(ids)), fill_value="")
    columns.index = pd.Index(ids, name="sample_id", dtype=object)
    locus_fields = read_loci(columns, loci, phenotypes)
    pedigree = Pedigree(
        ids, family, person, parents, sex, np.arange(len(ids)), columns, *locus_fields
    )
    pedigree.depth  # noqa: B018 (raises on a cycle)
    return _assign_twins(_assign_parent_roles(pedigree), core_columns["twin"])


def as_pedigree(pedigree: PedigreeLike) -> Pedigree:
    return pedigree if isinstance(pedigree, Pedigree) else read(pedigree)


def _resolve_parents(core_columns: dict[str, Array]) -> tuple[Array, Array, Array, Array]:
    """Return families, names, parent indices and sample IDs, with unlisted parents appended."""
    families, names = core_columns["family"].tolist(), core_columns["person"].tolist()
    if "" in names:
        raise DaskgenError(f"Row {names.index('') + 1} of the pedigree has an empty person ID.")
    index_by_key = {key: index for index, key in enumerate(zip(families, names, strict=True))}
    if len(index_by_key) < len(names):
        index = next(
            index
            for index, key in enumerate(zip(families, names, strict=True))
            if index_by_key[key] != index
        )
        context = f"family {families[index]!r}" if families[index] else "the pedigree"
        raise DaskgenError(
            f"In {context}, {names[index]!r} is listed twice. Keep one row per individual."
        )
    # If names are unique, a parent may be listed in another family.
    index_by_name = {name: index for index, name in enumerate(names)}
    n_rows, is_unique = len(names), len(index_by_name) == len(names)
    unknown_tokens = _UNKNOWN_PARENT_TOKENS - set(index_by_name)
    parent_names = set(core_columns["father"]) | set(core_columns["mother"])
    if (
        ambiguous := parent_names & _UNKNOWN_PARENT_TOKENS - unknown_tokens
    ) and not parent_names & unknown_tokens:
        raise DaskgenError(
            f"{format_examples(ambiguous)} is both an individual's ID and a code for an unknown "
            "parent. Rename the individual."
        )

    def find_parent(family: str, name: str) -> int:
        if name in unknown_tokens:
            return -1
        if name not in index_by_name and name.endswith(".0") and name[:-2].isdigit():
            name = name[:-2]  # pandas writes integers with missing values as floats
        if (family, name) not in index_by_key:
            if is_unique and name in index_by_name:
                return index_by_name[name]
            # The parent may be written as a sample ID, FAMILY_PERSON.
            if (short_key := (family, name.removeprefix(f"{family}_"))) in index_by_key:
                return index_by_key[short_key]
            index_by_key[family, name] = len(names)
            families.append(family)
            names.append(name)
        return index_by_key[family, name]

    parent_indices = [
        list(map(find_parent, core_columns["family"], core_columns[column_name], strict=True))
        for column_name in ("father", "mother")
    ]
    parents = np.full((len(names), 2), -1)
    parents[:n_rows] = np.transpose(parent_indices)
    family, person = np.array(families, object), np.array(names, object)
    if len(names) > n_rows:
        _check_spelling(family, person, n_rows)
        logger.info(
            f"Added {len(names) - n_rows:,} parents without a row as founders: "
            f"{format_examples(names[n_rows:])}."
        )
    if n_cross_family := ((family[parents] != family[:, None]) & (parents >= 0)).any(axis=1).sum():
        logger.info(
            f"{n_cross_family:,} individuals have a parent in another family; those families are "
            "joined."
        )
    needs_prefix = pd.Index(person).duplicated(keep=False) | (not is_unique)
    ids = person.copy()
    ids[needs_prefix] = family[needs_prefix] + "_" + person[needs_prefix]
    if (is_duplicate := pd.Index(ids).duplicated()).any():
        raise DaskgenError(
            f"Two individuals have the sample ID {format_examples(ids[is_duplicate])}. Rename one."
        )
    return family, person, parents, ids


def _check_spelling(family: Array, person: Array, n_rows: int) -> None:
    """Raise if an unlisted parent matches a listed ID up to case, leading zeros or Unicode form."""
    keys = [
        (family_name, normalize("NFKC", name).casefold().lstrip("0"))
        for family_name, name in zip(family, person, strict=True)
    ]
    names_by_key = dict(zip(keys[:n_rows], person[:n_rows], strict=True))
    for key, name in zip(keys[n_rows:], person[n_rows:], strict=True):
        if key in names_by_key:
            raise DaskgenError(
                f"The parent {name!r} has no row, but {names_by_key[key]!r} has one. Use the same "
                "spelling, or add a row for the parent."
            )


def _assign_parent_roles(pedigree: Pedigree) -> Pedigree:
    """Order parents as (father, mother) by their sex, and infer unknown sexes from that order."""
    parents, sex = pedigree.parents.copy(), np.append(pedigree.sex, np.int8(UNKNOWN))
    pending, n_unchanged, n_swapped = np.flatnonzero(~pedigree.is_founder), 0, 0
    while len(pending):
        sexes = sex[parents[pending]]
        is_determined, is_swapped = sexes.any(axis=1), (sexes == _PARENT_SEXES[::-1]).any(axis=1)
        if not is_determined.any():  # use the order of the other rows, if it is consistent
            is_determined, is_swapped = (
                ~is_determined,
                np.full(len(pending), n_swapped > 0 and n_unchanged == 0),
            )
        rows, swapped_rows = pending[is_determined], pending[is_swapped]
        parents[swapped_rows] = parents[swapped_rows, ::-1]
        n_unchanged, n_swapped = (
            n_unchanged + len(rows) - len(swapped_rows),
            n_swapped + len(swapped_rows),
        )
        for side, role_sex in enumerate(_PARENT_SEXES):
            parent_indices = parents[rows, side]
            sex[parent_indices[(parent_indices >= 0) & (sex[parent_indices] == UNKNOWN)]] = role_sex
        pending = pending[~is_determined]
    for child, side in np.argwhere((sex[parents] != _PARENT_SEXES) & (parents >= 0))[:1]:
        raise _build_role_error(pedigree, child, parents[child, side], sex)
    if n_swapped:
        logger.info(
            f"Swapped the father and mother of {n_swapped:,} individuals to match their sex."
        )
    return replace(pedigree, parents=parents, sex=sex[:-1])


def _build_role_error(pedigree: Pedigree, child: int, parent: int, sex: Array) -> DaskgenError:
    father, mother = pedigree.parents[child]
    if father == mother or (pedigree.parents == parent).any(axis=0).all():
        children_by_role = [pedigree.person[pedigree.parents[:, side] == parent] for side in (0, 1)]
        return DaskgenError(
            f"{pedigree.name(parent)} is both the father of "
            f"{format_examples(children_by_role[0])} and the mother of "
            f"{format_examples(children_by_role[1])}. Correct those rows."
        )
    return DaskgenError(
        f"{pedigree.name(father, mother)} are the parents of "
        f"{pedigree.person[child]!r}, and both are {'male' if sex[parent] == MALE else 'female'}. "
        "Correct the sex or the parents."
    )


def _assign_twins(pedigree: Pedigree, labels: Array) -> Pedigree:
    twin, sex = pedigree.twin.copy(), pedigree.sex.copy()
    first_indices: dict[tuple[str, str], int] = {}
    for index in np.flatnonzero(labels != "").tolist():
        if labels[index].lower() not in _NO_TWIN_TOKENS:
            first = twin[index] = first_indices.setdefault(
                (pedigree.family[index], labels[index]), index
            )
            if {sex[index], sex[first]} == {MALE, FEMALE} or (
                pedigree.parents[index] != pedigree.parents[first]
            ).any():
                raise DaskgenError(
                    f"{pedigree.name(first, index)} are marked as identical twins "
                    f"({labels[index]!r}), but differ in parents or sex. Use a distinct label for "
                    "each twin set."
                )
            sex[first] = sex[first] or sex[index]
    set_sizes = np.bincount(twin)
    if singletons := [index for index in first_indices.values() if set_sizes[index] == 1]:
        logger.info(f"{pedigree.name(singletons[0])} has a unique twin label, which is ignored.")
    return replace(pedigree, twin=twin, sex=sex[twin])
