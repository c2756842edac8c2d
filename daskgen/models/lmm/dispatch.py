"""Select the fitting method for the `grm` argument, fit the null models and log the estimates."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from dask.delayed import Delayed

from daskgen.dataset.labels import check_genotypes, get_sample_ids
from daskgen.engine.checkpoint import hash_inputs
from daskgen.engine.coding import Coding
from daskgen.engine.tasks import broadcast_value, create_task
from daskgen.errors import DaskgenError, check_choice, check_range, format_examples
from daskgen.io.location import StorageOptions
from daskgen.kinship.eigendecomposition import RelationshipMatrix
from daskgen.kinship.grm_input import GrmInput, is_genotypes, open_user_grm
from daskgen.log import logger
from daskgen.models.design import Design
from daskgen.models.glm import FAMILIES, FamilyOptions, NullModel
from daskgen.models.glm.base import build_orthonormal_basis
from daskgen.models.glm.linear import compute_trait_residuals
from daskgen.models.glm.residual_tails import find_non_normal_columns
from daskgen.models.lmm.exact_variance import CalibratedFits
from daskgen.models.lmm.implicit import fit_implicit_nulls
from daskgen.models.lmm.loco import NO_LOCO_GROUP, LocoGenotypes, MixedNullFits
from daskgen.models.lmm.pql import MAX_H2_BY_BINARY, build_mixed_traits
from daskgen.models.lmm.score import build_mixed_tests
from daskgen.models.lmm.spectral import LinearWaldTest, SpectralNulls
from daskgen.models.lmm.wald import LogisticWaldTest
from daskgen.typing import Array

METHODS = ("auto", "dense", "implicit")
MAX_DENSE_SAMPLES = 4000  # the exact method is cubic in the sample count
_MIN_CASE_FRACTION = 0.1  # below this, a linear model of a binary trait gives false positives
_MAX_LOGISTIC_WALD_VARIANTS = 1000
_MAX_LOGGED = 5


@dataclass(frozen=True)
class MixedOptions:
    method: str
    wald: bool
    seed: int
    field: str
    storage_options: StorageOptions


class MixedModelFitter:
    """Fits designs under one GRM source, and records their variance components."""

    def __init__(
        self, ds: xr.Dataset, grm: GrmInput, options: FamilyOptions, mixed: MixedOptions
    ) -> None:
        _check_options(options, mixed, is_genotypes(grm), ds.sizes["variants"])
        self._options, self._mixed_options, self._ids = options, mixed, get_sample_ids(ds)
        self._binary = options.family == "logistic"
        self._components: dict[str, tuple[float, float]] = {}
        self._methods: set[str] = set()
        self._grm_genotypes: LocoGenotypes | None = None
        self._calibrated: list[tuple[CalibratedFits, Array]] = []  # with variant masks
        if isinstance(grm, xr.Dataset) and is_genotypes(grm):
            check_genotypes(grm)
            self._grm_genotypes = LocoGenotypes.from_dataset(grm, mixed.field)
            self.loco_groups = self._grm_genotypes.assign_loco_groups(ds)
        else:
            self._user_grm = open_user_grm(grm, storage_options=mixed.storage_options)
            self._rows = self._user_grm.find_rows(self._ids)
            self.loco_groups = np.full(ds.sizes["variants"], NO_LOCO_GROUP, np.int8)

    @property
    def outputs(self) -> tuple[str, ...]:
        return LinearWaldTest.outputs + ("lrt_neg_log10_p",) * (
            self._binary and not self._mixed_options.wald
        )

    @property
    def attrs(self) -> dict[str, Any]:
        attrs: dict[str, Any] = {"mixed_method": ", ".join(sorted(self._methods))}
        attrs |= {
            "leave_one_out": int(self._grm_genotypes is not None),
            "wald": int(self._mixed_options.wald),
        }
        return attrs | ({"seed": self._mixed_options.seed} if "implicit" in self._methods else {})

    @property
    def variance_components(self) -> pd.DataFrame:
        """The estimate of tau and its Monte Carlo error, indexed by trait."""
        columns = ["trait_tau", "trait_tau_monte_carlo_se"]
        return pd.DataFrame.from_dict(self._components, "index", float, columns)

    def find_saddlepoint_traits(self, design: Design) -> list[str]:
        """Return the linear traits of `design` whose tests use the residual saddlepoint."""
        if self._binary or self._mixed_options.wald or not self._options.saddlepoint:
            return []
        residuals = compute_trait_residuals(design, build_orthonormal_basis(design.covariates))
        return [design.traits[column] for column in find_non_normal_columns(residuals)]

    def compute_fingerprint(self, designs: Sequence[Design]) -> str:
        """Return a fingerprint of the GRM source, so that a scan cannot resume with another."""
        if self._grm_genotypes is not None:
            return hash_inputs(
                self._grm_genotypes.build_source().compute_fingerprint(),
                self._grm_genotypes.loco_groups,
                self.loco_groups,
            )
        return hash_inputs([hash_inputs(self._select_grm(design).values) for design in designs])

    def fit(self, design: Design, variant_mask: Array) -> dict[int, Delayed]:
        """Return a task for the design's tests, per LOCO group in `variant_mask`."""
        if not self._binary:
            _check_balance(design)
        if self._mixed_options.wald:
            return {NO_LOCO_GROUP: broadcast_value(self._build_wald_tests(design))}
        broadcast_design, loco_groups = (
            broadcast_value(design),
            np.unique(self.loco_groups[variant_mask]).tolist(),
        )
        return {
            loco_group: create_task(
                build_mixed_tests, broadcast_design, nulls, options=self._options
            )
            for loco_group, nulls in self.fit_nulls(design, loco_groups, variant_mask).items()
        }

    def fit_nulls(
        self, design: Design, loco_groups: Sequence[int], variant_mask: Array | None = None
    ) -> dict[int, Delayed]:
        """Return a task for the null fits per LOCO group; save `variant_mask` for retests."""
        if self._grm_genotypes is None:
            from daskgen.models.lmm.exact import fit_exact_nulls

            self._methods.add("sparse" if self._user_grm.is_sparse else "dense")
            null_fits = fit_exact_nulls(self._select_grm(design), design, binary=self._binary)
        else:
            null_fits, calibrated = self._fit_loco(self._grm_genotypes, design, loco_groups)
            if calibrated is not None and variant_mask is not None:
                self._calibrated.append((calibrated, variant_mask))
        self._record_components(design, null_fits)
        return {
            f: n if isinstance(n, Delayed) else broadcast_value(n)
            for f, n in null_fits.nulls.items()
        }

    @property
    def is_calibrated(self) -> bool:
        """Whether some variances are calibrated approximations, so that rare hits need a retest."""
        return bool(self._calibrated)

    def retest_hits(
        self, rows: Array, packed: Array, masks_by_trait: Mapping[str, Array], coding: Coding
    ) -> Iterator[tuple[int, str, dict[str, Array]]]:
        """Retest hits with exact variances. With `coding` bound, this is `HitRetest.run`."""
        for fits, variant_mask in self._calibrated:
            retest_mask = np.column_stack(
                [masks_by_trait[trait] & variant_mask[rows] for trait in fits.design.traits]
            )
            for index, trait, results in fits.retest_hits(
                packed, self.loco_groups[rows], retest_mask, coding, self._options
            ):
                yield rows[index], trait, results

    def _select_grm(self, design: Design) -> RelationshipMatrix:
        return self._user_grm.take(self._ids[design.samples], self._rows[design.samples])

    def _fit_loco(
        self, genome: LocoGenotypes, design: Design, loco_groups: Sequence[int]
    ) -> tuple[MixedNullFits, CalibratedFits | None]:
        ids, method = self._ids[design.samples], self._mixed_options.method
        if len(missing_ids := ids[~pd.Index(ids).isin(get_sample_ids(genome.ds))]):
            raise DaskgenError(
                f"The genotypes for the GRM lack {len(missing_ids):,} of the {len(ids):,} samples "
                f"to be analyzed ({format_examples(missing_ids)}). Add those samples to grm, or "
                "remove them from traits."
            )
        if method == "auto":
            method = "dense" if len(ids) <= MAX_DENSE_SAMPLES else "implicit"
        self._methods.add(method)
        logger.info(
            "Fitting the leave-one-chromosome-out (LOCO) mixed model of "
            f"{format_examples(design.traits)} by the {method} method, on "
            f"{len(genome.loco_groups):,} variants before excluding those with MAF below 1%."
        )
        if method == "dense":
            from daskgen.models.lmm.dense_loco import fit_dense_nulls

            return fit_dense_nulls(
                genome.select_samples(ids), design, loco_groups, binary=self._binary
            ), None
        seed = self._mixed_options.seed
        return fit_implicit_nulls(
            genome.select_samples(ids), design, loco_groups, binary=self._binary, seed=seed
        )

    def _build_wald_tests(self, design: Design) -> list[NullModel]:
        matrix = self._select_grm(design)
        self._methods.add("sparse" if matrix.is_sparse else "dense")
        if self._binary:
            from daskgen.models.lmm.exact import build_covariance

            covariance, traits = (
                build_covariance(matrix, 1),
                build_mixed_traits(design, binary=True),
            )
            taus = [trait.fit(covariance).tau for trait in traits]
            self._record_components(design, MixedNullFits({}, taus, covariance.scale))
            return [LogisticWaldTest(trait, covariance) for trait in traits]
        spectrum = matrix.decompose()
        taus = SpectralNulls.fit(design, spectrum).taus.tolist()
        self._record_components(design, MixedNullFits({}, taus, spectrum.eigenvalues.mean()))
        return [LinearWaldTest(design, spectrum)]

    def _record_components(self, design: Design, null_fits: MixedNullFits) -> None:
        errors = (
            np.zeros(len(null_fits.tau))
            if null_fits.monte_carlo_se is None
            else null_fits.monte_carlo_se
        )
        for trait, y, tau, error in zip(
            design.traits, design.response.T, null_fits.tau, errors, strict=True
        ):
            if trait in self._components:  # its second, sex-adjusted model for X
                continue
            self._components[trait] = tau, error
            h2 = tau * null_fits.scale / (1 + tau * null_fits.scale)
            if tau == 0:
                log_zero_variance(trait)
            elif h2 > MAX_H2_BY_BINARY[self._binary] - 1e-6:
                logger.warning(
                    f"{trait}: the genetic variance is at its upper boundary, leaving almost no "
                    "residual variance. Check for duplicate samples."
                )
            elif len(self._components) <= _MAX_LOGGED:
                logger.info(f"{trait}: {self._format_tau(y, tau, error)}.")

    def _format_tau(self, y: Array, tau: float, error: float) -> str:
        value = f"{tau:.4g}" + (f" (Monte Carlo error {error:.2g})" if error else "")
        if self._binary:
            return f"tau is {value}, a variance of log odds and not a heritability"
        scale = ", on the observed scale" if len(np.unique(y)) == 2 else ""
        return f"tau, the ratio of genetic to residual variance, is {value}{scale}"


def check_method(method: str, from_genotypes: bool) -> None:
    check_choice("mixed_method", method, METHODS)
    if method == "implicit" and not from_genotypes:
        raise DaskgenError(
            'mixed_method="implicit" needs genotypes as grm= (--mixed); got a matrix.'
        )


def log_zero_variance(trait: str) -> None:
    logger.info(
        f"{trait}: the genetic variance is at its boundary, zero, so the tests are those of "
        "unrelated samples."
    )


def _check_options(
    options: FamilyOptions, mixed: MixedOptions, from_genotypes: bool, n_variants: int
) -> None:
    check_range("seed", mixed.seed, 0, 2**63, integer=True)
    if not FAMILIES[options.family].has_mixed_model:
        raise DaskgenError(
            "The mixed model (grm=) is for the linear and logistic families; got "
            f"family={options.family!r}. Omit grm and select unrelated samples."
        )
    if options.interaction:
        raise DaskgenError(
            "The mixed model (grm=) takes no interaction; got "
            f"interaction={options.interaction!r}. Omit one of the two."
        )
    check_method(mixed.method, from_genotypes)
    if mixed.wald and from_genotypes:
        raise DaskgenError("wald needs a matrix as grm= (--grm); got genotypes.")
    if mixed.wald and options.family == "logistic" and n_variants > _MAX_LOGISTIC_WALD_VARIANTS:
        raise DaskgenError(
            'With family="logistic", wald fits a mixed model per variant and allows at most '
            f"{_MAX_LOGISTIC_WALD_VARIANTS:,} variants; got {n_variants:,}. Scan without wald, "
            "then select the hits."
        )


def _check_balance(design: Design) -> None:
    for trait, y in zip(design.traits, design.response.T, strict=True):
        is_high, is_low = y == y.max(), y == y.min()
        if (is_high | is_low).all() and (
            minority_fraction := min(is_high.mean(), is_low.mean())
        ) < _MIN_CASE_FRACTION:
            raise DaskgenError(
                f"The trait {trait!r} is binary, and only {minority_fraction:.1%} of the samples "
                "have the rarer value. A linear mixed model would give false positives: use "
                'family="logistic".'
            )
