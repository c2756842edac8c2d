"""Conversion of pedigree analysis results to DataFrames."""

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.errors import check_choice
from daskgen.pedigree.model import Pedigree

GENOTYPE_FORMS = ("unordered", "ordered", "founder-genes", "populations")
_PAIR_COLUMNS = {
    "stat_pedigree_kinship": "pedigree_kinship",
    "stat_kinship": "kinship",
    "stat_delta7": "delta7",
    "stat_z": "z",
    "pair_is_discordant": "discordant",
}


def build_pair_table(result: xr.Dataset) -> pd.DataFrame:
    """Return one row per pair of a `compare`, `jacquard` or sparse `kinship` result."""
    columns = {}
    for side in (0, 1):
        sample_indices = result[f"pair_sample_{side}"].values
        if "sample_family" in result:
            columns[f"family_{side + 1}"] = result["sample_family"].values[sample_indices]
        columns[f"sample_{side + 1}"] = result["sample_id"].values[sample_indices]
    columns |= {
        label: result[name].values for name, label in _PAIR_COLUMNS.items() if name in result
    }
    if "stat_jacquard" in result:
        columns |= {
            f"delta{state}": values
            for state, values in enumerate(result["stat_jacquard"].values.T, 1)
        }
    return pd.DataFrame(columns)


def build_comparison_table(result: xr.Dataset) -> pd.DataFrame:
    """Return the pairs of a `compare` result with their rank."""
    table = build_pair_table(result)
    return table.assign(rank=table.index + 1)[["rank", *table.columns]]


def build_trio_table(result: xr.Dataset) -> pd.DataFrame:
    """Return the trios of a `mendel_errors` result in descending order of error rate."""
    names = ("family", "child", "father", "mother", "mendel_errors", "mendel_checked")
    table = pd.DataFrame(
        {name.removeprefix("mendel_"): result[f"trio_{name}"].values for name in names}
    )
    table["rate"] = table["errors"] / table["checked"].where(table["checked"] > 0)
    return table.sort_values("rate", ascending=False, kind="stable")


def build_marker_table(result: xr.Dataset) -> pd.DataFrame:
    """Return one row per marker, or one per allele if `result` has a per-allele statistic."""
    columns, by_allele = {"marker": result["variant_id"].values}, {}
    if "variant_contig" in result:
        columns["chromosome"] = result["contig_id"].values[result["variant_contig"].values]
        columns["position"] = result["variant_position"].values
    for name, variable in result.data_vars.items():
        label = str(name).removeprefix("variant_")
        if variable.dims == ("variants", "alleles"):
            by_allele[label] = variable.values
        elif variable.dims == ("variants", "thetas"):
            scores = zip(result["thetas"].values, variable.values.T, strict=True)
            columns |= {f"lod_{theta:g}": values for theta, values in scores}
        elif variable.dims == ("variants",) and label not in ("id", "contig", "position"):
            columns[label] = variable.values
    table = pd.DataFrame(columns)
    if len(by_allele) == 1:
        return table
    cells = np.nonzero(by_allele["allele"] != "")
    values = {"allele": by_allele.pop("allele")[cells]} | {
        k: v[cells] for k, v in by_allele.items()
    }
    table, insert_index = (
        table.take(cells[0]).reset_index(drop=True),
        3 if "position" in columns else 1,
    )
    return pd.concat(
        [table.iloc[:, :insert_index], pd.DataFrame(values), table.iloc[:, insert_index:]], axis=1
    )


def dropped_table(pedigree: Pedigree, result: xr.Dataset, form: str = "unordered") -> pd.DataFrame:
    """Convert `drop_genes` replicates to one table for `read`, with numbered families."""
    check_choice("form", form, GENOTYPE_FORMS)
    n_replicates, source_table = result.sizes["replicates"], pedigree.table
    # Families joined by a parent get one name, because replicates repeat individuals' names.
    family = (
        pedigree.family[pedigree.kindred]
        if len(set(pedigree.person)) == len(source_table)
        else pedigree.family
    )
    unknown_parent = "" if "0" in pedigree.person else "0"
    father, mother = np.append(pedigree.person, unknown_parent)[pedigree.parents.T]
    individuals = source_table.assign(family=family, father=father, mother=mother)
    loci = result["variant_id"].values
    locus_names = {name.casefold() for name in loci}
    individuals = individuals.drop(
        columns=[name for name in pedigree.columns.columns if name.casefold() in locus_names]
    )
    table = pd.concat([individuals] * n_replicates, ignore_index=True)
    table["family"] += np.repeat(
        [f"-{replicate + 1}" for replicate in range(n_replicates)], len(individuals)
    )

    calls, columns = result["call_genotype"].values, {}
    for index, locus in enumerate(loci):
        labels, codes = result["variant_allele"].values[index], calls[:, index]
        if form == "founder-genes":
            labels = np.arange(1, 2 * len(pedigree) + 1).astype(str).astype(object)
            codes = result["call_founder_gene"].values[:, index]
        elif form == "populations":
            labels, codes = (
                result["population_id"].values,
                result["call_population"].values[:, index],
            )
        first, second = labels[(np.sort(codes) if form == "unordered" else codes).reshape(-1, 2).T]
        columns[locus] = np.where(calls[:, index, :, 0].ravel() < 0, "NA", first + "/" + second)
    return pd.concat([table, pd.DataFrame(columns)], axis=1)
