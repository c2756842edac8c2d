"""Family likelihoods, and genetic risks as likelihood ratios."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import xarray as xr

from daskgen.dataset.labels import make_provenance_attrs, make_string_variable
from daskgen.dataset.sex import MALE
from daskgen.engine.resources import get_current_workers
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.errors import DaskgenError, check_range, format_examples
from daskgen.pedigree.evidence import Disease, FamilyGroups, LocusEvidence, compute_log_likelihoods
from daskgen.pedigree.families import group_families
from daskgen.pedigree.loci import apply_haldane_map, group_by_chromosome
from daskgen.pedigree.model import Pedigree, PedigreeLike, as_pedigree
from daskgen.typing import Array

LociLike = Sequence[str | Disease] | str | Disease | None


def likelihood(pedigree: PedigreeLike, loci: LociLike = None) -> xr.Dataset:
    """Compute each family's log-likelihood. Mapped loci on the same chromosome are linked.

    Parameters
    ----------
    pedigree
        A `Pedigree`, or a path or DataFrame for `read`.
    loci
        Names of the pedigree's loci, or a `Disease`. By default, all loci that have a column.

    Returns
    -------
    A Dataset of `log_likelihood` and `family_id` (families). Families joined by a parent are
    reported under the first one's name.

    Raises
    ------
    DaskgenError
        If there are no loci, a family's data have zero likelihood, or a family is too complex to
        evaluate.

    Examples
    --------
    >>> import pandas as pd
    >>> trio = pd.DataFrame({"person": ["child"], "father": ["f"], "mother": ["m"], "M": ["1/2"]})
    >>> round(dg.pedigree.likelihood(trio).log_likelihood.item(), 3)
    -0.693
    """
    pedigree = as_pedigree(pedigree)
    evidence = _build_evidence(pedigree, loci)
    log_values = _compute_family_log_likelihoods(pedigree, evidence)
    variables = {
        "log_likelihood": xr.Variable("families", list(log_values.values())),
        "family_id": make_string_variable("families", list(log_values)),
    }
    names = ", ".join(item.locus.name for item in evidence)
    return xr.Dataset(variables, attrs=make_provenance_attrs("pedigree.likelihood", loci=names))


def risk(
    pedigree: PedigreeLike,
    trait: str | Disease | None = None,
    person: str | None = None,
    *,
    markers: Sequence[str] | None = None,
    mutation: tuple[float, float] = (0.0, 0.0),
) -> xr.Dataset:
    """Compute an individual's genotype and phenotype probabilities, given the family's data.

    For an unborn child, add a row with no phenotype. Without `person`, the pedigree must hold two
    copies of a family, with and without the phenotype of interest, and the risk is the ratio of
    their likelihoods.

    Parameters
    ----------
    pedigree
        A `Pedigree`, or a path or DataFrame for `read`.
    trait
        The name of one of the pedigree's loci, or a `Disease`.
    person
        A sample ID: the individual's name, or FAMILY_PERSON where names repeat.
    markers
        The other loci to use; by default, all. Only those linked to the trait affect the risk.
    mutation
        The male and female probabilities, per gamete, that the trait's most frequent allele mutates
        to its rarest.

    Returns
    -------
    A Dataset of `risk` over `outcomes`: genotypes, then phenotypes if the individual has none.

    Raises
    ------
    DaskgenError
        If `person` is not in the pedigree, or the family's data have zero likelihood.

    Examples
    --------
    >>> import pandas as pd
    >>> family = pd.DataFrame({"person": ["a", "b"], "father": "f", "mother": "m"})
    >>> recessive = dg.pedigree.Disease(pd.Series({"a": True, "b": False}), (0, 0, 1))
    >>> round(dg.pedigree.risk(family, recessive, "b").risk.sel(outcomes="+/D").item(), 2)
    0.67
    """
    pedigree = as_pedigree(pedigree)
    if np.shape(mutation) != (2,):
        raise DaskgenError(f"mutation must be a (male, female) pair of rates; got {mutation!r}.")
    if trait is None and (person is not None or any(mutation)):
        raise DaskgenError("trait (--trait) is required with person or mutation.")
    trait_evidence = (
        []
        if trait is None
        else [_add_mutation(LocusEvidence.from_pedigree(pedigree, trait), mutation)]
    )
    marker_evidence = _build_evidence(pedigree, markers, required=not trait_evidence)
    loci = trait_evidence + [
        marker
        for marker in marker_evidence
        if not trait_evidence or marker.locus.name != trait_evidence[0].locus.name
    ]
    risks = (
        _compute_likelihood_ratio(pedigree, loci)
        if person is None
        else _compute_individual_risks(pedigree, str(person), loci)
    )
    attrs = make_provenance_attrs(
        "pedigree.risk",
        trait=trait_evidence[0].locus.name if trait_evidence else "",
        person="" if person is None else str(person),
        mutation=[float(rate) for rate in mutation],
    )
    outcomes = {"outcomes": make_string_variable("outcomes", list(risks))}
    return xr.Dataset({"risk": ("outcomes", list(risks.values()))}, outcomes, attrs)


def _build_evidence(
    pedigree: Pedigree, loci: LociLike, required: bool = True
) -> list[LocusEvidence]:
    loci = (
        pedigree.typed_loci if loci is None else [loci] if isinstance(loci, str | Disease) else loci
    )
    if required and not loci:
        raise DaskgenError("The pedigree has no loci. Pass a locus table (--loci) or a Disease.")
    return [LocusEvidence.from_pedigree(pedigree, locus) for locus in loci]


def _add_mutation(trait: LocusEvidence, rates: tuple[float, float]) -> LocusEvidence:
    for rate in rates:
        check_range("Each mutation rate", rate, 0, 1)
    if not any(rates):
        return trait
    order = np.argsort(-trait.locus.frequencies.mean(axis=0), kind="stable")
    transitions = np.tile(np.eye(len(order)), (2, 1, 1))
    transitions[:, order[0], order[0]] -= rates
    transitions[:, order[0], order[-1]] += rates
    return replace(trait, mutation=transitions)


def _group_linked_loci(loci: Sequence[LocusEvidence]) -> list[list[LocusEvidence]]:
    return [
        [loci[index] for index in indices]
        for indices in group_by_chromosome([item.locus for item in loci])
    ]


def _compute_linked_log_likelihoods(
    groups: FamilyGroups, linked_loci: Sequence[LocusEvidence], memory: int, check: bool
) -> Array:
    thetas = apply_haldane_map(np.diff([[item.locus.map_position for item in linked_loci]], axis=1))
    log_values = compute_log_likelihoods(groups, linked_loci, memory, thetas)[:, 0]
    if check and np.isinf(log_values).any():
        for item in linked_loci:
            item.check_consistency(groups, memory)
        family = list(chain.from_iterable(groups))[np.isinf(log_values).argmax()]
        raise DaskgenError(
            f"In {family.format_label()}, "
            f"{format_examples([item.locus.name for item in linked_loci], 8)} recombine at a map "
            "distance of 0. Correct their positions."
        )
    return log_values


def _compute_family_log_likelihoods(
    pedigree: Pedigree, loci: Sequence[LocusEvidence], exempt_family: str | None = None
) -> dict[str, float]:
    """Return log-likelihoods by family name. Only `exempt_family` may have zero likelihood."""
    workers, tasks, names = get_current_workers(), [], []
    for linked_loci in _group_linked_loci(loci):
        has_data = np.any([item.codes >= 0 for item in linked_loci], axis=0)
        rank = None if exempt_family is None else pedigree.family == exempt_family
        for group in group_families(pedigree, has_data, linked_loci[0].locus.x_linked, rank):
            tasks.append(
                create_task(
                    _compute_linked_log_likelihoods,
                    groups=[group],
                    linked_loci=linked_loci,
                    memory=workers.task_memory // 2,
                    check=group[0].name != exempt_family,
                )
            )
            names += group.name.tolist()
    log_values = dict.fromkeys(pedigree.family, 0.0)
    for name, value in zip(
        names, chain.from_iterable(compute_tasks(tasks, "Likelihood", workers)), strict=True
    ):
        log_values[name] += value
    return log_values


def _compute_likelihood_ratio(
    pedigree: Pedigree, loci: Sequence[LocusEvidence]
) -> dict[str, float]:
    names = list(dict.fromkeys(pedigree.family))
    if len(names) != 2:
        raise DaskgenError(
            "Without person (--person), the pedigree must hold two copies of one family, the "
            f"first with the phenotype of interest and the second without; got {len(names):,} "
            "families."
        )
    log_numerator, log_denominator = _compute_family_log_likelihoods(
        pedigree, loci, exempt_family=names[0]
    ).values()
    if log_numerator > log_denominator + 1e-9:
        raise DaskgenError(
            f"Family {names[0]!r} has a higher likelihood than {names[1]!r}, so it cannot be that "
            "family with more data. Put the copy with the phenotype of interest first, or pass "
            "person (--person)."
        )
    return {f"{names[0]} given {names[1]}": float(np.exp(log_numerator - log_denominator))}


def _compute_individual_risks(
    pedigree: Pedigree, person: str, loci: Sequence[LocusEvidence]
) -> dict[str, float]:
    if person not in pedigree.ids:
        raise DaskgenError(
            f"person {person!r} is not in the pedigree, whose IDs are "
            f"{format_examples(pedigree.ids)}."
        )
    index, trait, linked_loci = (
        int(np.argmax(pedigree.ids == person)),
        loci[0],
        _group_linked_loci(loci)[0],
    )
    locus, memory = trait.locus, get_current_workers().task_memory // 2
    has_data = np.any([item.codes >= 0 for item in linked_loci], axis=0)
    has_data[index] = True
    groups = group_families(
        pedigree, has_data & (pedigree.kindred == pedigree.kindred[index]), locus.x_linked
    )
    log_marginal = _compute_linked_log_likelihoods(groups, linked_loci, memory, check=True)[0]

    is_hemizygous, identity = (
        locus.x_linked and pedigree.sex[index] == MALE,
        np.eye(len(locus.alleles)),
    )
    observed_penetrance = 1 if trait.codes[index] < 0 else trait.penetrances[trait.codes[index]]
    codes = trait.codes.copy()
    codes[index] = len(trait.penetrances)
    pairs = [
        (a, b)
        for a, b in zip(*np.triu_indices(len(identity)), strict=True)
        if a == b or not is_hemizygous
    ]
    tasks = []
    for a, b in pairs:
        genotype = np.maximum(
            np.outer(identity[a], identity[b]), np.outer(identity[b], identity[a])
        )
        tables = np.concatenate([trait.penetrances, [genotype * observed_penetrance]])
        conditioned_loci = [
            replace(item, penetrances=tables, codes=codes) if item is trait else item
            for item in linked_loci
        ]
        tasks.append(
            create_task(
                _compute_linked_log_likelihoods,
                groups=groups,
                linked_loci=conditioned_loci,
                memory=memory,
                check=False,
            )
        )
    probabilities = np.exp(np.concatenate(compute_tasks(tasks)) - log_marginal)
    names = [
        locus.alleles[a] if is_hemizygous else f"{locus.alleles[a]}/{locus.alleles[b]}"
        for a, b in pairs
    ]
    risks = dict(zip(names, probabilities.tolist(), strict=True))
    for name, table in locus.phenotypes.items() if trait.codes[index] < 0 else ():
        label = f"phenotype {name}" if name in risks else name
        risks[label] = float(probabilities @ [table[pair] for pair in pairs])
    return risks
