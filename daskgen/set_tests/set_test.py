"""Test variant sets, such as genes, against a trait."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.genotypes import get_source_field, make_genotype_source
from daskgen.dataset.labels import make_provenance_attrs, make_string_variable
from daskgen.dataset.ploidy import PloidyModel
from daskgen.dataset.variant_sets import SetsLike, resolve_variant_sets
from daskgen.engine.blas import limit_blas_threads
from daskgen.engine.resources import get_current_workers
from daskgen.engine.tasks import create_task
from daskgen.errors import DaskgenError, check_choice, check_range, format_examples
from daskgen.log import logger
from daskgen.models.design import Covariates, Traits
from daskgen.models.glm.linear import fit_least_squares_nulls
from daskgen.set_tests import inputs
from daskgen.set_tests.null_model import (
    SetNullFitter,
    select_score_distribution,
    warn_if_non_normal,
)
from daskgen.set_tests.scan import SetScan
from daskgen.set_tests.skat import EXACT_TESTS, TESTS, SetTester, allocate_results
from daskgen.typing import AnyVariable, Array

if TYPE_CHECKING:
    from daskgen.kinship.grm_input import GrmInput, UserGrm

DEFAULT_RHO = (0, 0.01, 0.04, 0.09, 0.25, 0.5, 1)
STATUSES = ("tested", "empty", "masked", "collinear")
_RESULT_BYTES = 1_000  # for each set


def set_test(
    ds: xr.Dataset,
    trait: Traits,
    sets: SetsLike,
    covariates: Covariates = None,
    *,
    family: str,
    test: str = "skat-o",
    grm: GrmInput | UserGrm | None = None,
    mixed_method: str = "auto",
    max_maf: float | Sequence[float] = 0.5,
    annotations: str | Sequence[str] = (),
    maf_weights: tuple[float, float] | None = None,
    collapse_mac: float = 10,
    max_missing: float = 0.15,
    rho: float | Sequence[float] | None = None,
    approximate: bool = False,
    saddlepoint: bool = True,
    variance_weights: bool = True,
    inverse_normal: bool = False,
    sex: pd.Series | None = None,
    field: str = "auto",
    seed: int = 0,
) -> xr.Dataset:
    """Test each variant set for association with a trait: burden, SKAT, SKAT-O, ACAT and others.

    Variants are coded as minor allele counts in the analyzed samples; missing calls are
    mean-imputed.

    Parameters
    ----------
    ds
        Genotypes.
    trait
        A Series indexed by sample ID.
    sets
        A file or DataFrame of `set` and `variant_id`, perhaps with `weight` and `annotation`; a
        .bed file; a mapping from names to variant IDs; or windows, such as ``50`` variants,
        ``"20kb"`` or, with a step, ``"20kb/10kb"``.
    covariates
        As for `gwas`.
    family
        "linear" or "logistic".
    test
        "burden": one effect for all variants. "skat": effects of either sign. "skat-o": the optimal
        combination of the two. "acat": the Cauchy combination of single-variant p-values. "acat-o":
        that of burden, SKAT and ACAT. "score", "lrt", "rlrt": finite-sample exact tests of the
        set's variance component, for a normal trait of unrelated samples.
    grm, mixed_method
        For related samples, as for `gwas`: a matrix, or genotypes. With genotypes, the GRM leaves
        out the set's chromosome (LOCO), and a large cohort's GRM is never formed.
    max_maf
        Use only variants with at most this minor allele frequency. Several give a row each.
    annotations
        Masks on the table's `annotation`, such as ``["lof", "lof+missense"]``; a row each.
    maf_weights
        The shape parameters of the Beta density of MAF that weights a variant. By default (1, 25),
        or flat, (1, 1), if the table has weights. The two weights are multiplied.
    collapse_mac
        A set's variants with at most this minor allele count are collapsed to their weighted sum.
    max_missing
        Exclude variants with a larger fraction of missing calls.
    rho
        SKAT-O: the correlations between effects to try, from 0 (SKAT) to 1 (burden).
    approximate
        SKAT-O: use the moment approximations of R's SKAT, to reproduce its values.
    saddlepoint
        Use saddlepoint p-values for a binary trait, and for a clearly non-normal quantitative one.
        Without them, few cases or a skewed trait give false positives.
    variance_weights
        As for `gwas`. The exact tests are never weighted.
    inverse_normal, sex, field
        As for `gwas`.
    seed
        For the null draws of "lrt" and "rlrt", and for the implicit mixed method.

    Returns
    -------
    A Dataset over `sets`, with a row for each set, annotation mask and `max_maf`:

    - `set_id`, `set_contig`, `set_start`, `set_end`, `set_max_maf`, and any `set_annotation`;
    - `set_neg_log10_p`;
    - `set_beta`, `set_se`: the burden's effect, for one minor allele of the largest weight;
    - `set_n_variants`, `set_n_collapsed`, `set_mac`: the variants used, and their minor alleles;
    - `set_status`: 0 tested, and the reasons for NaN: 1 empty, 2 masked (no variant passes),
      3 collinear (with the covariates);
    - SKAT-O and ACAT-O: their parts, `set_burden_neg_log10_p`, `set_skat_neg_log10_p`, and
      `set_rho` (the best) or `set_acat_neg_log10_p`; exact tests: `set_statistic`.

    Raises
    ------
    DaskgenError
        If every set is empty, a set exceeds 5,000 variants after collapsing, or `test` does not
        support the family or options.

    References
    ----------
    Wu et al. (2011), Am J Hum Genet 89:82 (SKAT). Lee et al. (2012), Am J Hum Genet 91:224
    (SKAT-O). Liu et al. (2019), Am J Hum Genet 104:410 (ACAT).

    Examples
    --------
    >>> genes = {"first": ds["variant_id"].values[:20], "second": ds["variant_id"].values[20:50]}
    >>> dg.set_test(ds, pheno["height"], genes, family="linear")["set_id"].values.tolist()
    ['first', 'second']
    """
    check_choice("family", family, ("linear", "logistic"))
    check_choice("test", test, TESTS)
    check_range("seed", seed, 0, 2**63, integer=True)
    if test in EXACT_TESTS and (family != "linear" or grm is not None):
        raise DaskgenError(
            f"The exact test {test!r} is for the linear family and unrelated samples. For a binary "
            "trait or with a GRM, use skat or skat-o."
        )
    if test != "skat-o" and (rho is not None or approximate):
        raise DaskgenError(f"rho and approximate are for the test skat-o; got test={test!r}.")
    check_choice("mixed_method", mixed_method, ("auto", "dense", "implicit"))
    if grm is None and mixed_method != "auto":
        raise DaskgenError(
            f"mixed_method is for a mixed model; got {mixed_method!r} without grm. Pass genotypes "
            "as grm= (--mixed)."
        )
    rho_grid = _parse_numbers(
        "rho", (DEFAULT_RHO if test == "skat-o" else 0) if rho is None else rho, 1
    )
    maf_limits = _parse_numbers("max_maf", max_maf, 0.5)
    masks = [annotations] if isinstance(annotations, str) else list(annotations)
    source = make_genotype_source(ds, field)
    resolved_sets = resolve_variant_sets(ds, sets)
    column_options = inputs.build_column_options(
        resolved_sets, maf_weights, collapse_mac, max_missing
    )
    masked_sets = inputs.apply_annotation_masks(resolved_sets, masks) if masks else resolved_sets
    masked_sets = masked_sets.take(np.repeat(np.arange(len(masked_sets)), len(maf_limits)))
    workers = get_current_workers().reserve_client_memory(
        _RESULT_BYTES * len(masked_sets),
        f"A result for {len(masked_sets):,} sets",
        "test fewer at a time",
    )

    design = inputs.build_single_trait_design(ds, trait, covariates, family, inverse_normal)
    ploidy, tails = PloidyModel.from_dataset(ds, sex), None
    fitter = SetNullFitter(family, variance_weights and test not in EXACT_TESTS)
    if grm is not None:
        from daskgen.set_tests.mixed_null_model import build_mixed_fitter

        fitter = build_mixed_fitter(ds, grm, family, method=mixed_method, seed=seed, field=field)
    is_sex_adjusted, sex_design = inputs.find_sex_adjusted_sets(ds, masked_sets, design, ploidy)
    keys, testers = 2 * fitter.assign_loco_groups(masked_sets) + is_sex_adjusted, {}
    options = {"test": test, "rho": rho_grid, "approximate": approximate, "seed": seed}
    with limit_blas_threads():
        if test in EXACT_TESTS:
            warn_if_non_normal(fit_least_squares_nulls(design)[0], "an exact test")
        elif saddlepoint:
            tails = select_score_distribution(design, fitter)
        for sex_flag, fitted_design in enumerate((design, sex_design)):
            if loco_groups := np.unique(
                keys[(is_sex_adjusted == sex_flag) & (masked_sets.sizes > 0)] // 2
            ).tolist():
                for loco_group, null in fitter.fit(fitted_design, loco_groups, tails).items():
                    testers[2 * loco_group + sex_flag] = create_task(SetTester, null, **options)
    noun = "set" if len(resolved_sets) == 1 else "sets"
    logger.info(f"Testing {len(resolved_sets):,} {noun} by {test}, on {workers}.")
    row_maf_limits = np.resize(maf_limits, len(masked_sets))
    scan = SetScan(
        ds, field, masked_sets, row_maf_limits, design.samples, ploidy, column_options, workers
    )
    records = allocate_results(test, len(masked_sets))
    scan.map_into_by_key(records, testers, keys, "Set tests", fitter.estimate_task_bytes(design))

    labels = inputs.build_set_labels(ds, resolved_sets)
    set_indices = np.repeat(np.arange(len(resolved_sets)), len(masked_sets) // len(resolved_sets))
    variables = {name: label[set_indices] for name, label in labels.items()}
    if masks:
        mask_labels = np.repeat(np.array(masks, object), len(maf_limits))
        variables["set_annotation"] = make_string_variable(
            "sets", np.resize(mask_labels, len(masked_sets))
        )
    variables["set_max_maf"] = xr.Variable("sets", row_maf_limits)
    variables |= _build_result_variables(
        records, resolved_sets.sizes[set_indices] == 0, masked_sets.names
    )
    attrs = make_provenance_attrs(
        "set_test",
        **inputs.build_scan_attrs(design, column_options, get_source_field(source), inverse_normal),
        family=family,
        test=test,
        **({"rho": rho_grid.tolist(), "approximate": int(approximate)} if test == "skat-o" else {}),
        saddlepoint=int(tails is not None),
        **({"seed": seed} if test in ("lrt", "rlrt") else {}),
    )
    return xr.Dataset(variables, attrs=attrs | fitter.attrs).set_coords("set_id")


def _parse_numbers(option_name: str, argument: Any, max_value: float) -> Array:
    """Return the number or numbers in `argument`, validated, unique and ascending."""
    values = list(argument) if np.ndim(argument) == 1 else [argument]
    for value in values or [argument]:
        check_range(option_name, value, 0, max_value)
    return np.unique(np.array(values, np.float64))


def _build_result_variables(
    records: Array, is_empty: Array, names: Array
) -> dict[str, AnyVariable]:
    values = {name: records[name].copy() for name in records.dtype.fields or ()}
    causes = [is_empty, values["n_variants"] == 0, np.isnan(values["neg_log10_p"])]
    status = np.select(causes, [1, 2, 3]).astype(np.int8)
    reasons = {
        2: "no variant that varies and passes the masks",
        3: ("only variants collinear with the covariates"),
    }
    for code, reason in reasons.items():
        if count := np.count_nonzero(status == code):
            set_examples = format_examples(dict.fromkeys(names[status == code]), 5)
            logger.warning(f"{count:,} of the {len(status):,} tests have {reason}: {set_examples}.")
    flags = {"flag_values": list(range(len(STATUSES))), "flag_meanings": " ".join(STATUSES)}
    variables = {f"set_{name}": xr.Variable("sets", column) for name, column in values.items()}
    return variables | {"set_status": xr.Variable("sets", status, flags)}
