"""Reported sex, and sex inferred from X and Y genotypes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.contigs import ContigKind
from daskgen.dataset.genotypes import make_subset_source
from daskgen.dataset.haploid_calls import find_haploid_samples
from daskgen.dataset.labels import get_sample_ids, load_array, to_string_array
from daskgen.dataset.samples import align_single_column, make_sample_index
from daskgen.engine.counts import count_sample_genotypes
from daskgen.errors import DaskgenError, format_examples
from daskgen.typing import Array

UNKNOWN, MALE, FEMALE = 0, 1, 2
MIN_MALE_F, MAX_FEMALE_F = 0.8, 0.6
_MIN_EXPECTED_HETS = 10
_MIN_SPAN_BP = 20_000_000
_SEX_CODES = {
    **dict.fromkeys(["1", "m", "male"], MALE),
    **dict.fromkeys(["2", "f", "female"], FEMALE),
    **dict.fromkeys(["0", "-1", "-9", "", ".", "na", "nan", "u", "unknown"], UNKNOWN),
}


def align_to_samples(ds: xr.Dataset, values: object, source: str) -> pd.Series:
    """Return `align_single_column` in the order of the samples of `ds`."""
    return align_single_column(make_sample_index(get_sample_ids(ds), "genotypes"), values, source)


def get_reported_sex(ds: xr.Dataset, sex: pd.Series | None = None) -> Array:
    """Return 1 (male), 2 (female) or 0 (unknown) from `sex` by ID, or else from `sample_sex`."""
    if sex is None and "sample_sex" not in ds:
        return np.zeros(ds.sizes["samples"], np.int8)
    column = load_array(ds["sample_sex"].data) if sex is None else align_to_samples(ds, sex, "sex")
    return parse_sex_codes(column, is_plink=sex is None)


def parse_sex_codes(column: Array | pd.Series, *, is_plink: bool) -> Array:
    """Convert `column` to sex codes. A 0/1 coding is ambiguous and raises, unless `is_plink`."""
    codes, levels = pd.factorize(column)
    tokens = [token.strip().lower().removesuffix(".0") for token in to_string_array(levels)]
    if invalid_tokens := [token for token in tokens if token not in _SEX_CODES]:
        raise DaskgenError(
            f"Sex must be 1/2, M/F or male/female; got {format_examples(invalid_tokens)}."
        )
    if not is_plink and set(tokens) == {"0", "1"}:
        raise DaskgenError("Sex is coded 0/1, which does not say who is male. Use 1/2 or M/F.")
    return np.array([*(_SEX_CODES[token] for token in tokens), UNKNOWN], np.int8)[codes]


@dataclass(frozen=True)
class SexEvidence:
    """Per-sample sex statistics from X and Y outside the pseudo-autosomal regions."""

    haploid: Array
    x_inbreeding: Array
    y_call_rate: Array
    sex: Array

    @classmethod
    def from_dataset(cls, ds: xr.Dataset, kinds: Array) -> SexEvidence:
        n_samples, is_x, is_y = ds.sizes["samples"], kinds == ContigKind.X, kinds == ContigKind.Y
        inbreeding, y_call_rate = np.full((2, n_samples), np.nan)
        haploid, sex = np.zeros(n_samples, bool), np.zeros(n_samples, np.int8)
        if is_x.any():
            counts = count_sample_genotypes(make_subset_source(ds, is_x))
            haploid, inbreeding = find_haploid_samples(ds, is_x), counts.inbreeding
            reliable_inbreeding = np.where(
                counts.expected_het >= _MIN_EXPECTED_HETS, inbreeding, np.nan
            )
            sex[(reliable_inbreeding < MAX_FEMALE_F) & (counts.codes[:, 1] > 0)] = FEMALE
            if not _is_single_locus(
                load_array(ds["variant_position"].data)[is_x], reliable_inbreeding
            ):
                sex[reliable_inbreeding > MIN_MALE_F] = MALE
            sex[haploid] = MALE
        if is_y.any():
            y_call_rate = count_sample_genotypes(make_subset_source(ds, is_y)).call_rate
            for code, is_consistent in ((MALE, y_call_rate > 0.25), (FEMALE, y_call_rate < 0.75)):
                # If most samples of one sex disagree, the Y calls are unreliable and are ignored.
                if (is_consistent & (sex == code)).sum() > (sex == code).sum() / 2:
                    sex[(sex == code) & ~is_consistent] = UNKNOWN
        return cls(haploid, inbreeding, y_call_rate, sex)


def _is_single_locus(position: Array, inbreeding: Array) -> bool:
    """Detect a short region: many females are homozygous, and the rest overly heterozygous."""
    non_male_inbreeding = inbreeding[inbreeding <= MIN_MALE_F]
    return bool(
        np.ptp(position) < _MIN_SPAN_BP
        and len(non_male_inbreeding)
        and non_male_inbreeding.mean() < -0.05
    )
