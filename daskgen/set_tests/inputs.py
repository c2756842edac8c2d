"""Argument handling shared by set tests and set selection."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.association.null_models import find_sex_linked_variants
from daskgen.dataset.labels import get_contig_ids, get_sample_ids, load_array, make_string_variable
from daskgen.dataset.ploidy import PloidyModel
from daskgen.dataset.variant_sets import VariantSets
from daskgen.errors import DaskgenError, format_examples
from daskgen.log import logger
from daskgen.models.design import (
    Covariates,
    Design,
    Traits,
    add_sex_covariate,
    build_family_designs,
    get_trait_names,
)
from daskgen.set_tests.collapsing import ColumnOptions
from daskgen.typing import AnyVariable, Array

_BETA_WEIGHTS, _FLAT_WEIGHTS = (1, 25), (1, 1)


def build_single_trait_design(
    ds: xr.Dataset, trait: Traits, covariates: Covariates, family: str, inverse_normal: bool
) -> Design:
    if len(names := get_trait_names(trait)) > 1:
        raise DaskgenError(f"Pass one trait at a time, as a Series; got {format_examples(names)}.")
    if inverse_normal and family != "linear":
        raise DaskgenError(f"inverse_normal is for the linear family; got family={family!r}.")
    return build_family_designs(
        get_sample_ids(ds), trait, covariates, family, {}, (), inverse_normal
    )[0]


def find_sex_adjusted_sets(
    ds: xr.Dataset, sets: VariantSets, design: Design, ploidy: PloidyModel
) -> tuple[Array, Design]:
    """Return a mask of the sets on X or Y that need sex as a covariate, and that design."""
    is_sex_linked = find_sex_linked_variants(ploidy, ds.sizes["variants"])[sets.rows]
    is_sex_adjusted = sets.reduce_by_set(np.maximum, is_sex_linked, 0) > 0
    if not is_sex_adjusted.any() or (sex_design := add_sex_covariate(design, ploidy)) is design:
        return np.zeros(len(sets), bool), design
    logger.info("For sets on X and Y, sex is added to the covariates, and males are coded 0 or 2.")
    return is_sex_adjusted, sex_design


def build_column_options(
    sets: VariantSets, maf_weights: Any, collapse_mac: float, max_missing: float
) -> ColumnOptions:
    if maf_weights is None:
        maf_weights = _BETA_WEIGHTS if sets.weights is None else _FLAT_WEIGHTS
    return ColumnOptions(maf_weights, collapse_mac, max_missing)


def apply_annotation_masks(sets: VariantSets, masks: Sequence[str]) -> VariantSets:
    """Return each set under each of `masks`, such as "lof+missense", ordered by set then mask."""
    if sets.annotations is None:
        raise DaskgenError("annotations needs a table of sets with the column annotation.")
    codes, annotation_names = pd.factorize(pd.Series(sets.annotations).astype(str).str.casefold())
    is_in_mask = np.zeros((len(masks), len(annotation_names)), bool)
    for row, mask in zip(is_in_mask, masks, strict=True):
        labels = [label.strip().casefold() for label in str(mask).split("+")]
        if unknown_labels := [label for label in labels if label not in annotation_names]:
            raise DaskgenError(
                f"No variant of the sets is annotated {format_examples(unknown_labels)}; the "
                f"annotations are {format_examples(annotation_names, 20)}. Join the annotations of "
                "one mask with +."
            )
        row[:] = annotation_names.isin(labels)
    mask_indices, members = np.nonzero(is_in_mask[:, codes])
    set_indices = sets.set_indices[members] * len(masks) + mask_indices
    order = np.argsort(set_indices, kind="stable")
    starts = np.searchsorted(set_indices[order], np.arange(len(sets) * len(masks) + 1))
    weights = None if sets.weights is None else sets.weights[members[order]]
    return VariantSets(
        np.repeat(sets.names, len(masks)), starts, sets.rows[members[order]], weights
    )


def build_set_labels(ds: xr.Dataset, sets: VariantSets) -> dict[str, AnyVariable]:
    """Return each set's name and span; "." and 0 for a set on several contigs."""
    contig, position = (
        load_array(ds[f"variant_{n}"].data)[sets.rows] for n in ("contig", "position")
    )
    set_contigs = sets.find_common_value(contig, -1)
    return {
        "set_id": make_string_variable("sets", sets.names),
        "set_contig": make_string_variable(
            "sets", np.where(set_contigs >= 0, get_contig_ids(ds)[set_contigs], ".")
        ),
        "set_start": xr.Variable(
            "sets", sets.reduce_by_set(np.minimum, position, 0) * (set_contigs >= 0)
        ),
        "set_end": xr.Variable(
            "sets", sets.reduce_by_set(np.maximum, position, 0) * (set_contigs >= 0)
        ),
    }


def build_scan_attrs(
    design: Design, options: ColumnOptions, field: str, inverse_normal: bool
) -> dict[str, Any]:
    """Return the provenance attributes common to all set results."""
    return {
        "trait": design.traits[0],
        "n_samples": len(design.response),
        "field": field,
        "covariates": ", ".join(design.columns),
        **vars(options),
        "maf_weights": [float(shape) for shape in options.maf_weights],
        "inverse_normal": int(inverse_normal),
    }
