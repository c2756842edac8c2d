"""Validate a trait or covariate column and convert it to numeric codes."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from daskgen.errors import DaskgenError, format_examples
from daskgen.typing import Array

_STATUS_CODINGS = (  # (control, case)
    ("0", "1"),
    ("1", "2"),
    ("false", "true"),
    ("control", "case"),
    ("no", "yes"),
    ("unaffected", "affected"),
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MEASUREMENT = re.compile(r"[<>]? ?[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?( \S+|%)?", re.IGNORECASE)
MAX_CATEGORY_COUNT = 10


@dataclass(frozen=True)
class SampleVariable:
    """One float per sample, NaN if missing. If `levels` is set, the values are indices into it."""

    name: str
    values: Array
    levels: tuple[str, ...] | None = None


def parse_variable(column: pd.Series, argument_name: str) -> SampleVariable:
    """Parse `column` as numeric or categorical."""
    name = str(column.name)
    if column.dtype == object:
        column = column.convert_dtypes()
    if column.dtype.kind in "iuf" or column.isna().all():
        values = column.to_numpy(dtype=np.float64, na_value=np.nan)
        if n_infinite := np.isinf(values).sum():
            raise DaskgenError(
                f"The {argument_name} {name!r} is infinite for {n_infinite:,} of the samples. "
                "Correct those values or make them missing."
            )
        return SampleVariable(name, values)
    kind = pd.api.types.infer_dtype(column)
    if kind not in ("categorical", "string", "boolean"):
        raise DaskgenError(
            f"The {argument_name} {name!r} holds {kind} values, such as "
            f"{format_examples(column.dropna())}. Convert it to numbers or to categories."
        )
    categories = pd.Categorical(column).remove_unused_categories()
    codes = np.where(categories.codes < 0, np.nan, categories.codes)
    return SampleVariable(name, codes, tuple(map(_format_level, categories.categories)))


def _format_level(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def parse_covariate(column: pd.Series) -> SampleVariable:
    """Parse a covariate, rejecting measurements that non-numeric entries have made categorical."""
    covariate = parse_variable(column, "covariate")
    levels = covariate.levels or ()
    n_measurements = sum(bool(_MEASUREMENT.fullmatch(level)) for level in levels)
    if n_measurements > max(MAX_CATEGORY_COUNT, len(levels) / 2) and not all(
        map(str.isdigit, levels)
    ):
        raise DaskgenError(
            f"The covariate {covariate.name!r} looks numeric but is text, and would be fitted as "
            f"{len(levels):,} categories. {_format_numeric_hint(levels)}"
        )
    return covariate


def parse_quantitative_trait(column: pd.Series) -> SampleVariable:
    """Parse the trait of a linear model."""
    trait = parse_variable(column, "trait")
    if trait.levels is not None and not set(trait.levels) <= {"False", "True"}:
        raise DaskgenError(
            f"The trait {trait.name!r} is text or categories, and a linear model needs numbers. "
            f"{_format_numeric_hint(trait.levels)} For cases and controls, use the logistic family."
        )
    return SampleVariable(trait.name, trait.values)


def parse_numeric_variable(column: pd.Series, argument_name: str) -> SampleVariable:
    variable = parse_variable(column, argument_name)
    if variable.levels is not None:
        raise DaskgenError(
            f"The {argument_name} {variable.name!r} is text or categories, and must be numbers. "
            f"{_format_numeric_hint(variable.levels)}"
        )
    return variable


def parse_count_trait(column: pd.Series) -> SampleVariable:
    trait = parse_numeric_variable(column, "trait")
    _reject_invalid_values(trait, trait.values < 0, "a count, but is negative")
    _reject_invalid_values(trait, trait.values % 1 > 0, "a count, but is not an integer")
    return trait


def parse_positive_trait(column: pd.Series) -> SampleVariable:
    trait = parse_numeric_variable(column, "trait")
    _reject_invalid_values(trait, trait.values <= 0, "positive, but is zero or negative")
    return trait


def _reject_invalid_values(trait: SampleVariable, is_invalid: Array, requirement: str) -> None:
    if is_invalid.any():
        examples = map(_format_level, np.unique(trait.values[is_invalid]).tolist())
        raise DaskgenError(
            f"The trait {trait.name!r} must be {requirement} for {is_invalid.sum():,} samples "
            f"({format_examples(examples)}). Correct those values, set them to missing, or choose "
            "another family."
        )


def parse_categorical_trait(column: pd.Series, ordered: bool, max_levels: int) -> SampleVariable:
    """Parse a categorical trait. Only numbers and an ordered Categorical count as ordered."""
    trait = parse_variable(column, "trait")
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    categories = pd.Categorical(column if trait.levels is not None else trait.values)
    levels = tuple(map(_format_level, categories.categories))
    has_order = categories.categories.dtype.kind in "iufb" or (
        is_categorical and categories.ordered
    )
    if ordered and levels and not has_order:
        raise DaskgenError(
            f"The categories of {trait.name!r} ({format_examples(levels)}) have no order. Code "
            "them as numbers or as an ordered Categorical, or use the multinomial family."
        )
    if len(levels) > max_levels:
        raise DaskgenError(
            f"The trait {trait.name!r} has {len(levels):,} categories, and this family allows at "
            f"most {max_levels}. Merge categories, or use the linear family for a quantitative "
            "trait."
        )
    return SampleVariable(
        trait.name, np.where(categories.codes < 0, np.nan, categories.codes), levels
    )


def _format_numeric_hint(levels: tuple[str, ...]) -> str:
    if non_numeric_levels := [level for level in levels if not _NUMBER.fullmatch(level)]:
        return (
            f"Correct the non-numeric values ({format_examples(non_numeric_levels)}), or declare "
            "them missing (missing= in read_table, --missing in a command)."
        )
    return "Convert it with .astype(float)."


def parse_binary_trait(column: pd.Series) -> tuple[SampleVariable, str]:
    """Return the trait coded 0 for controls and 1 for cases, and a description of its coding."""
    trait = parse_variable(column, "trait")
    is_observed = ~np.isnan(trait.values)
    unique_values, positions = np.unique(trait.values[is_observed], return_inverse=True)
    labels = trait.levels or tuple(map(_format_level, unique_values.tolist()))
    normalized_labels = [label.strip().lower() for label in labels]
    for control, case in _STATUS_CODINGS:
        if set(normalized_labels) <= {control, case}:
            status = np.full(len(is_observed), np.nan)
            status[is_observed] = np.array(
                [normalized_label == case for normalized_label in normalized_labels]
            )[positions]
            return SampleVariable(trait.name, status), f"{case} = case, {control} = control"
    hint = (
        "If 0 means missing, as in PLINK, make it missing; if these are three groups, recode them."
        if set(normalized_labels) == {"0", "1", "2"}
        else "Recode it, or use the linear family for a quantitative trait."
    )
    raise DaskgenError(
        f"The binary trait {trait.name!r} has the values {format_examples(labels, 6)}; expected "
        f"one of {', '.join(map('/'.join, _STATUS_CODINGS))}. {hint}"
    )
