"""Validate the status and other variables, and align them with the genotyped samples."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from daskgen.dataset.samples import match_rows, take_columns, to_sample_table
from daskgen.errors import DaskgenError, check_choice, format_examples
from daskgen.log import logger
from daskgen.models.design import Covariates, to_covariate_tables
from daskgen.models.phenotypes import (
    parse_binary_trait,
    parse_covariate,
    parse_numeric_variable,
    parse_variable,
)
from daskgen.subtypes.bayes_factors import CASE, CONTROL, DISTRIBUTIONS, UNKNOWN
from daskgen.typing import Array

_MAX_TEXT_LEVELS = 10  # for text that is mostly numeric or mostly unique


@dataclass(frozen=True, repr=False)
class LbfVariable:
    """A non-genetic variable. Categories are coded from 0, and NaN is missing."""

    name: str
    distribution: str
    values: Array


def _align_columns(samples: pd.Index, values: object, source: str) -> list[pd.Series]:
    if isinstance(values, pd.Series) and values.name is None:
        values = values.rename(source)
    table = to_sample_table(values, source).rename(columns=str)
    if not table.columns.is_unique:
        duplicates = table.columns[table.columns.duplicated()]
        raise DaskgenError(
            f"{source} has duplicate column names: {format_examples(duplicates)}. Pass each column "
            "once."
        )
    rows = match_rows(samples, table, source)
    return take_columns(table, rows)


def read_covariates(samples: pd.Index, covariates: Covariates) -> tuple[list[str], Array, Array]:
    """Return the names, the samples x columns matrix, and the mask of samples with every value.

    A categorical covariate has an indicator per level. Incomplete samples get the column means.
    """
    variables = [
        parse_covariate(column)
        for table in to_covariate_tables(covariates)
        for column in _align_columns(samples, table, "covariates")
    ]
    blocks, is_complete = [np.empty((len(samples), 0))], np.ones(len(samples), bool)
    for variable in variables:
        values = variable.values[:, None]
        blocks.append(values == np.arange(len(variable.levels)) if variable.levels else values)
        is_complete &= ~np.isnan(variable.values)
    names, matrix = [variable.name for variable in variables], np.hstack(blocks)
    if not is_complete.any():
        raise DaskgenError(
            f"No genotyped sample has all of the covariates {format_examples(names)}. Remove those "
            "that are mostly missing."
        )
    matrix[~is_complete] = matrix[is_complete].mean(axis=0)
    if names:
        logger.info(
            f"Covariates: {format_examples(names, 12)}. They are incomplete for "
            f"{np.count_nonzero(~is_complete):,} samples, which get no scores."
        )
    return names, matrix, is_complete


def read_status(
    samples: pd.Index, status: object, folds: int, sample_mask: Array
) -> tuple[str, Array]:
    """Return the name of the status column, and the labels; UNKNOWN outside `sample_mask`."""
    columns = _align_columns(samples, status, "status")
    if len(columns) != 1:
        raise DaskgenError(f"status must be one column; got {len(columns)}.")
    variable, coding = parse_binary_trait(columns[0])
    labels = np.nan_to_num(variable.values, nan=UNKNOWN).astype(np.int8)
    labels[~sample_mask] = UNKNOWN
    sizes = [np.count_nonzero(labels == group) for group in (CASE, CONTROL)]
    group_description = f"{sizes[0]:,} cases and {sizes[1]:,} controls ({coding})"
    if min(sizes) == 0:
        raise DaskgenError(
            f"The status {variable.name!r} must have two groups among the genotyped samples; got "
            f"{group_description}. Check its coding."
        )
    if min(sizes) < folds:
        raise DaskgenError(
            f"The status {variable.name!r} has {group_description}, but each of the {folds} folds "
            "needs a case and a control. Add samples, or lower folds."
        )
    logger.info(f"{variable.name}: {group_description}.")
    return variable.name, labels


def read_variables(
    samples: pd.Index,
    variables: object,
    distributions: Mapping[str, str],
    status: str,
    labels: Array,
) -> list[LbfVariable]:
    columns = [] if variables is None else _align_columns(samples, variables, "variables")
    names = [column.name for column in columns]
    if not isinstance(distributions, Mapping):
        raise DaskgenError(
            "distributions must be a mapping from variable names to distributions; got "
            f"{distributions!r}."
        )
    if unknown_names := [name for name in distributions if name not in names]:
        raise DaskgenError(
            "distributions has keys that are not columns of variables: "
            f"{format_examples(unknown_names)}."
        )
    if status in names:
        raise DaskgenError(f"{status!r} is the status. Remove it from the variables.")
    lbf_variables = [
        _parse_lbf_variable(column, distributions.get(str(column.name))) for column in columns
    ]
    for variable in lbf_variables:
        for group, name in ((CASE, "cases"), (CONTROL, "controls")):
            if np.isfinite(variable.values[labels == group]).sum() < 2:
                raise DaskgenError(
                    f"The variable {variable.name!r} has fewer than two values among the {name}, "
                    "so the groups cannot be compared. Remove it from variables."
                )
    if lbf_variables:
        descriptions = (f"{v.name} ({v.distribution})" for v in lbf_variables)
        logger.info(f"Variables: {format_examples(descriptions, 12)}.")
    return lbf_variables


def _parse_lbf_variable(column: pd.Series, distribution: str | None) -> LbfVariable:
    variable = parse_variable(column, "variable")
    name, values, is_observed = variable.name, variable.values, ~np.isnan(variable.values)
    unique_values, codes = np.unique(values[is_observed], return_inverse=True)
    if distribution is None:
        distribution = "categorical" if variable.levels or len(unique_values) <= 2 else "normal"
        if variable.levels and len(unique_values) > _MAX_TEXT_LEVELS:
            is_numeric = pd.to_numeric(pd.Series(variable.levels), errors="coerce").notna()
            if 0.5 < is_numeric.mean() < 1 or len(unique_values) > len(codes) / 2:
                levels = (variable.levels[i] for i in np.argsort(is_numeric, kind="stable"))
                raise DaskgenError(
                    f"The variable {name!r} is text with {len(unique_values):,} values, such as "
                    f"{format_examples(levels)}. Correct the non-numeric values, remove the "
                    "variable, or declare it categorical in distributions."
                )
    check_choice(f"The distribution of {name!r}", distribution, DISTRIBUTIONS)
    if distribution == "categorical":
        values = np.full(len(values), np.nan)
        values[is_observed] = codes
        return LbfVariable(name, distribution, values)
    parse_numeric_variable(column, "variable")
    violations = {
        "poisson": ("counts", (unique_values < 0) | (unique_values % 1 > 0)),
        "exponential": ("positive numbers", unique_values <= 0),
    }
    if distribution in violations and violations[distribution][1].any():
        requirement, is_invalid = violations[distribution]
        raise DaskgenError(
            f"The {distribution} variable {name!r} must hold {requirement}; got "
            f"{format_examples(unique_values[is_invalid])}. Correct them, or choose another "
            "distribution."
        )
    return LbfVariable(name, distribution, values)
