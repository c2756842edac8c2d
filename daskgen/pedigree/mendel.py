"""Detection of Mendel errors in trios and duos."""

from collections.abc import Iterable
from functools import cache
from itertools import product

import numpy as np
import xarray as xr

from daskgen.dataset.contigs import ContigKind
from daskgen.dataset.genotypes import make_genotype_source
from daskgen.dataset.labels import (
    LABEL_BYTES,
    get_sample_ids,
    get_variant_labels,
    make_provenance_attrs,
    make_string_variable,
)
from daskgen.dataset.select import get_variant_names
from daskgen.dataset.sex import FEMALE, MALE, UNKNOWN
from daskgen.engine.coding import Coding
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.engine.sources import split_by_label
from daskgen.engine.tasks import broadcast_value, compute_tasks, create_task
from daskgen.errors import format_examples
from daskgen.kernels.packed import MISSING, count_words
from daskgen.kernels.pedigree import count_mendel_errors
from daskgen.log import logger
from daskgen.pedigree.loci import load_contig_kinds
from daskgen.pedigree.model import PedigreeLike, TooFewIndividualsError, as_pedigree
from daskgen.typing import Array

_GAMETES = ({0}, {0, 1}, {1}, {0, 1})  # indexed by genotype code


def mendel_errors(pedigree: PedigreeLike, ds: xr.Dataset) -> xr.Dataset:
    """Count Mendel errors for each genotyped child with at least one genotyped parent.

    A son's X is checked against his mother's, his Y against his father's, and mitochondria against
    the mother's. A heterozygous call at a haploid site counts as missing.

    Parameters
    ----------
    pedigree
        A `Pedigree`, or a path or DataFrame for `read`.
    ds
        Genotypes. Hard calls are used.

    Returns
    -------
    A Dataset with the variants' labels, and

    - `variant_mendel_errors`, `variant_mendel_checked` (variants): the number of children with an
      error, and the number with a call and a called parent;
    - `trio_mendel_errors`, `trio_mendel_checked` (trios): the same counts per child, labeled by
      `trio_family`, `trio_child`, `trio_father` and `trio_mother` ("" if not genotyped);
    - `sample_mendel_errors` (samples): the number of errors that involve each sample.

    Raises
    ------
    DaskgenError
        If no genotyped child has a genotyped parent.

    Examples
    --------
    >>> import pandas as pd
    >>> trio = pd.DataFrame({"person": ["child"], "father": ["f"], "mother": ["m"]})
    >>> genotypes = dg.pedigree.drop_into_store(trio, 100, "trio.vcz")
    >>> dg.pedigree.mendel_errors(trio, genotypes).trio_mendel_errors.item()
    0
    """
    pedigree, source = as_pedigree(pedigree), make_genotype_source(ds)
    ids = get_sample_ids(ds)
    sample = pedigree.samples_of(ids)
    trios = sample[np.column_stack([pedigree.parents, np.arange(len(pedigree))])]
    children = np.flatnonzero((trios[:, 2] >= 0) & (trios[:, :2] >= 0).any(axis=1))
    if len(children) == 0:
        raise TooFewIndividualsError(
            "Mendel errors need a child and a parent who both have genotypes."
        )
    trios = trios[children]
    kinds = load_contig_kinds(ds)
    matrix = EncodedMatrix(source, Coding(), get_current_workers())
    description = f"A result for {source.n_variants:,} variants"
    matrix.reserve_client_memory(
        source.n_variants * (LABEL_BYTES + 16), description, "select fewer variants"
    )
    missing_index = 32 * count_words(len(ids))
    table = np.column_stack(
        [np.where(trios < 0, missing_index, trios), 64 * pedigree.sex[children].astype(int)]
    )
    broadcast = broadcast_value(np.ascontiguousarray(table, np.uint32))
    parts = [part for rows in matrix.split_ranges(2) for part in split_by_label(kinds, rows)]
    tasks = [
        create_task(
            _count_errors, source.read_range(rows), broadcast, kind=ContigKind(kinds[rows.start])
        )
        for rows in parts
    ]
    counts = compute_tasks(tasks, "Mendel errors", matrix.limit_workers(1))
    by_variant = np.concatenate([part for part, _ in counts])
    by_trio = np.sum([part for _, part in counts], axis=0)

    by_sample = np.zeros(len(ids) + 1, np.int64)
    np.add.at(by_sample, trios, by_trio[:, 1:])
    names = np.append(ids, "")[trios]
    variables = {
        "variant_mendel_errors": ("variants", by_variant[:, 1]),
        "variant_mendel_checked": ("variants", by_variant[:, 0]),
        "trio_mendel_errors": ("trios", by_trio[:, 1]),
        "trio_mendel_checked": ("trios", by_trio[:, 0]),
        "trio_family": make_string_variable("trios", pedigree.family[children]),
        "trio_child": make_string_variable("trios", names[:, 2]),
        "trio_father": make_string_variable("trios", names[:, 0]),
        "trio_mother": make_string_variable("trios", names[:, 1]),
        "sample_mendel_errors": ("samples", by_sample[:-1]),
    }
    logger.info(f"{by_trio[:, 1].sum():,} of {by_trio[:, 0].sum():,} calls are Mendel errors.")
    if by_trio[worst_trio := by_trio[:, 1].argmax(), 1]:
        is_worst = np.arange(len(by_variant)) == by_variant[:, 1].argmax()
        logger.info(
            f"{pedigree.name(children[worst_trio])} has the most errors "
            f"({by_trio[worst_trio, 1]:,}; parents: "
            f"{format_examples(filter(None, names[worst_trio, :2]))}). The variant with the most "
            f"errors is {get_variant_names(ds, is_worst)[0]}."
        )
    return xr.Dataset(
        variables | get_variant_labels(ds, lazy=False),
        {"sample_id": make_string_variable("samples", ids)},
        make_provenance_attrs("pedigree.mendel_errors"),
    )


def _classify_trio(kind: ContigKind, sex: int, father: int, mother: int, child: int) -> int:
    """Return 0 if the child's call cannot be checked, 1 if it is consistent and 3 if it is not."""
    if kind == ContigKind.X and sex == UNKNOWN:
        return min(
            _classify_trio(kind, assumed_sex, father, mother, child)
            for assumed_sex in (MALE, FEMALE)
        )
    if kind == ContigKind.OTHER_SEX or (kind == ContigKind.Y and sex != MALE):
        return 0
    if kind in (ContigKind.X, ContigKind.Y) and father == 1:
        father = MISSING
    if kind in (ContigKind.Y, ContigKind.MITOCHONDRIAL) or (kind == ContigKind.X and sex == MALE):
        parent = father if kind == ContigKind.Y else mother
        if MISSING in (parent, child) or child == 1:
            return 0
        return 1 if child // 2 in _GAMETES[parent] else 3
    if child == MISSING or father == mother == MISSING:
        return 0
    return 1 if child in map(sum, product(_GAMETES[father], _GAMETES[mother])) else 3


@cache
def _build_error_table(kind: ContigKind) -> Array:
    cases = product(range(3), range(4), range(4), range(4))
    return np.array([_classify_trio(kind, *case) for case in cases], np.uint8)


def _count_errors(blocks: Iterable[Array], trios: Array, kind: ContigKind) -> tuple[Array, Array]:
    by_variant, by_trio = [], np.zeros((len(trios), 2), np.int64)
    for block in blocks:
        packed = np.require(block, requirements=["C", "W"]).view(np.uint8)
        codes = np.full(4 * packed.shape[1] + 1, MISSING, np.uint8)
        by_variant.append(np.empty((len(packed), 2), np.int32))
        count_mendel_errors(packed, trios, _build_error_table(kind), codes, by_variant[-1], by_trio)
    return np.concatenate(by_variant), by_trio
