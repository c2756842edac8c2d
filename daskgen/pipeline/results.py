"""The settings and results of a study."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.labels import load_array
from daskgen.dataset.output import build_clump_table, escape_file_name
from daskgen.errors import check_range
from daskgen.log import logger
from daskgen.pipeline.quality_control import StudyQcResult
from daskgen.plot.qq_plot import compute_inflation_factor
from daskgen.typing import Array

# Fixed settings: LD pruning for kinship and PCA, and clumping of associations into loci.
PRUNING_OPTIONS = {"r2": 0.2, "window_kb": 500, "min_maf": 0.05}
CLUMPING_OPTIONS = {"p2": 0.01, "r2": 0.1, "window_kb": 500}
SUGGESTIVE_P = 1e-5
PCA_TOLERANCE = 1e-2
# Above this kinship a mixed model keeps one sample of a pair. Siblings in a closed population can
# exceed KING's usual 0.354, whereas duplicates with 2% discordant calls are near 0.485.
MIXED_MODEL_MAX_KINSHIP = 0.45


def compute_lambda(scores: Array) -> float:
    tested = np.sort(scores[~np.isnan(scores)])
    return compute_inflation_factor(tested) if len(tested) else np.nan


@dataclass(frozen=True)
class StudySettings:
    n_components: int
    max_kinship: float
    mixed: bool | None
    min_mac: int
    significance: float
    field: str
    qc: dict[str, Any]

    def __post_init__(self) -> None:
        check_range("n_components", self.n_components, 0, 100, integer=True)
        check_range("max_kinship", self.max_kinship, 0.02, 0.5)
        check_range("min_mac", self.min_mac, 1, 1e9)
        check_range("significance", self.significance, 1e-300, 0.01)


class StudyWarnings(list[str]):
    """Warnings that are logged immediately and repeated in the report."""

    def add(self, note: str) -> None:
        logger.warning(note)
        self.append(note)


@dataclass
class StudyStructure:
    """Kinship and principal components of the samples that pass QC."""

    pruned: xr.Dataset | None = None
    grm_genotypes: xr.Dataset | None = None  # `pruned`, or denser variants if those are too few
    max_kinship: float | None = None  # the threshold applied
    pairs: xr.Dataset | None = None
    components: xr.Dataset | None = None

    @property
    def n_variants(self) -> int:
        return 0 if self.pruned is None else self.pruned.sizes["variants"]


@dataclass(frozen=True)
class PedigreeChecks:
    """Results of `pedigree.compare`, `mendel_errors` and `grm_variance`; None if unavailable."""

    pairs: xr.Dataset | None = None
    errors: xr.Dataset | None = None
    variance: xr.Dataset | None = None
    remarks: tuple[str, ...] = ()  # checks skipped for too few genotyped individuals


@dataclass
class TraitScan:
    """The samples, model and results of one trait's GWAS."""

    name: str
    family: str
    reasons: pd.Series  # why each sample that passed QC is excluded; "" if it is used
    n_cases: int | None
    n_components: int
    is_mixed: bool
    differential_missingness: xr.Dataset | None = None  # variants whose call rate differs by status
    hits: xr.Dataset = field(init=False)
    clumps: xr.Dataset = field(init=False)

    @property
    def sample_mask(self) -> Array:
        return (self.reasons == "").to_numpy()

    @property
    def stem(self) -> str:
        return escape_file_name(self.name)

    @property
    def model(self) -> str:
        return f"{self.family}, mixed" if self.is_mixed else self.family

    @cached_property
    def scores(self) -> Array:
        return load_array(self.hits["variant_neg_log10_p"].data)[:, 0]

    @cached_property
    def inflation(self) -> float:
        return compute_lambda(self.scores)

    @cached_property
    def common_scores(self) -> Array:
        """The -log10 p of the tested variants with MAF >= 5%."""
        frequency = load_array(self.hits["variant_frequency"].data)[:, 0]
        return self.scores[(np.abs(frequency - 0.5) <= 0.45) & ~np.isnan(self.scores)]

    @cached_property
    def loci(self) -> pd.DataFrame:
        return build_clump_table(self.clumps)

    def find_stronger_neighbors(self, count: int) -> list[str]:
        """Return, for the top `count` leads, the ID of a stronger lead in the window, or ''."""
        leads, names = self.loci.head(count), []
        contig, position = leads["chromosome"].to_numpy(), leads["base_pair_location"].to_numpy()
        for i in range(len(leads)):
            in_window = np.abs(position[:i] - position[i]) <= 1000 * CLUMPING_OPTIONS["window_kb"]
            neighbor_indices = np.flatnonzero(in_window & (contig[:i] == contig[i]))
            names.append(
                leads["variant_id"].iloc[neighbor_indices[0]] if len(neighbor_indices) else ""
            )
        return names

    def count_loci(self, p: float) -> int:
        return int((self.loci["neg_log_10_p_value"] > -np.log10(p)).sum())


@dataclass
class StudyResults:
    settings: StudySettings
    input_ds: xr.Dataset
    qc_result: StudyQcResult
    tested: xr.Dataset  # the selected variants that pass QC
    structure: StudyStructure
    pedigree: PedigreeChecks
    scans: list[TraitScan]
    color: pd.Series | None
    metadata: dict[str, Any]
    notes: StudyWarnings
