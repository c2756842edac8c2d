"""Single-variant genome-wide association tests."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
import xarray as xr

from daskgen.association.null_models import MixedNullFitter, NullFitter
from daskgen.association.scan import ScanSpec
from daskgen.association.scan_graph import ScanGraph, ScanModels
from daskgen.dataset.genotypes import describe_source, get_source_field, make_genotype_source
from daskgen.dataset.labels import (
    get_sample_ids,
    get_variant_labels,
    make_provenance_attrs,
    make_string_variable,
)
from daskgen.dataset.ploidy import X_CODING, PloidyModel
from daskgen.dataset.results import ResultDestination
from daskgen.engine.coding import Coding
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.errors import DaskgenError, check_choice, check_range, format_examples
from daskgen.io.location import PathLike, StorageOptions
from daskgen.log import logger
from daskgen.models.design import (
    Covariates,
    Design,
    Traits,
    add_sex_covariate,
    build_family_designs,
    get_trait_names,
)
from daskgen.models.glm import FAMILIES, LINKS, FamilyOptions
from daskgen.models.glm.registry import check_family_options

if TYPE_CHECKING:
    from daskgen.kinship.grm_input import GrmInput
    from daskgen.pedigree.model import PedigreeLike


def gwas(
    ds: xr.Dataset,
    traits: Traits,
    covariates: Covariates = None,
    *,
    family: str,
    grm: GrmInput | None = None,
    mixed_method: str = "auto",
    wald: bool = False,
    seed: int = 0,
    link: str | None = None,
    event: Traits | None = None,
    entry: Traits | None = None,
    offset: Traits | None = None,
    model: str = "additive",
    condition: str | Sequence[str] = (),
    interaction: str | None = None,
    robust: bool = True,
    inverse_normal: bool = False,
    pedigree: PedigreeLike | None = None,
    maternal: bool = False,
    sex: pd.Series | None = None,
    field: str = "auto",
    min_mac: int = 5,
    saddlepoint: bool = True,
    variance_weights: bool = True,
    refit_below: float = 1e-4,
    lazy: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Test every variant for association with every trait, in one pass over the genotypes.

    Each trait uses the samples in which it and all covariates are observed, regardless of the other
    traits. A missing call is imputed with the variant's mean in those samples. The effect allele is
    always ALT.

    Parameters
    ----------
    ds
        Genotypes.
    traits
        A Series or DataFrame indexed by sample ID.
    covariates
        A Series or DataFrame indexed by sample ID, a PCA result, or a list of these. Text and
        categorical columns become indicator variables. An intercept is always fitted.
    family
        "linear" uses least squares and the t test. The others use the score test: "logistic" for
        traits coded 0/1, 1/2, as booleans or as labels such as case/control; "poisson" and
        "negative-binomial" for counts; "gamma" and "inverse-gaussian" for positive measurements;
        "ordinal" for ordered categories; "cox" for times to an event; and "multinomial" for
        unordered categories. The last reports a trait TRAIT.CATEGORY for each category except the
        most frequent, all with the joint p-value.
    grm
        Fit a linear or logistic mixed model. With genotypes, such as `ds` itself, the test is
        leave-one-chromosome-out (LOCO). With a matrix, it is the exact test under that matrix: a
        result of `grm`, `sparse_grm` or `pedigree.kinship`, GCTA files, or a DataFrame indexed by
        sample ID.
    mixed_method
        For genotypes as `grm`: "dense" is exact; "implicit" forms no GRM and calibrates the score
        variances, except those of rare hits; "auto" is dense up to 4,000 samples.
    wald
        For a matrix as `grm`: re-estimate the variance components for each variant and report the
        Wald test, as GEMMA and GMMAT do. Slower; the logistic family is limited to 1,000 variants.
    seed
        The seed of the implicit method's random probe vectors.
    link
        The link function of the ordinal family: "logit" (default), "probit", "cloglog" or "cauchy".
    event, entry
        For the Cox family: the event indicator, coded as a binary trait, and the optional time of
        delayed entry. Each has one column, or one per trait.
    offset
        A term of the linear predictor with a fixed coefficient of 1, such as a log exposure.
    model
        The genetic model of the ALT allele: "additive", "dominant" or "recessive".
    condition
        Variants to add to the covariates: IDs, or CONTIG:POSITION:REF:ALT.
    interaction
        The name of a covariate whose interaction with each variant is also tested.
    robust
        For `interaction`: adjust for each covariate's product with the modifier, and use tests
        that are robust to the trait's distribution. False gives the textbook score tests.
    inverse_normal
        For the linear family: apply the rank-based inverse normal transform to each trait.
    pedigree, maternal
        Test the children of genotyped mothers, adjusting for their kinship: `variant_beta` given
        the mother's genotype, `variant_maternal_*` given the child's, `variant_interaction_*` for
        their product, and `variant_joint_neg_log10_p` for the last two. No variant is refitted.
    sex
        Reported sex by sample ID, as for `sex_check`; by default the stored or inferred sex. On X
        and Y, males are coded 0 or 2, and sex is added to the covariates if it is not among them.
    field
        "DS" for dosages, "GT" for hard calls, or "auto" for dosages if `ds` has them.
    min_mac
        The minimum minor allele count (MAC) among a trait's samples. In the dominant and recessive
        models, the minimum size of the smaller genotype group.
    saddlepoint
        Apply the saddlepoint approximation where abs(z) > 2: in score tests, and for a linear
        trait with non-normal residuals, except with `wald`. Without it, rare variants give false
        positives when cases are few or the trait is skewed.
    variance_weights
        For the linear family without `grm`: where the residual variance depends on the covariates,
        model it and use weighted least squares. `attrs` lists the traits that were corrected, in
        `weighted_traits` and `saddlepoint_traits`.
    refit_below
        For score tests: variants with a smaller p-value get their effect from a full fit, which
        for the logistic family is Firth regression. Other effects, except multinomial ones, are
        within 0.2 standard errors of that fit. With 0, every effect is the one-step estimate.
    lazy
        For a result that is read once: leave the labels in the store and, where that repeats no
        work, defer the tests until their values are computed. Compute all variables together.
    out
        A Zarr directory or URL for the workers to write. The result is then lazy, and an
        interrupted run resumes where it stopped.
    overwrite
        Replace an existing `out`.
    storage_options
        Options for fsspec, if `out` is a URL.

    Returns
    -------
    A Dataset with the variants' labels and, over (variants, traits):

    - `variant_beta`, `variant_se`: the effect of one ALT allele, on the scale of the linear
      predictor. Unless refitted, a score test's effect is the one-step estimate, with the standard
      error that matches its p-value;
    - `variant_neg_log10_p`: of the t test or the score test, refitted or not;
    - `variant_lrt_neg_log10_p` (not linear): of the likelihood-ratio test, below `refit_below`;
    - with `interaction`: `variant_interaction_beta`, `variant_interaction_se`,
      `variant_interaction_neg_log10_p`, and `variant_joint_neg_log10_p` for both terms together;
    - `variant_n`, `variant_frequency`: the number of called samples, and their ALT frequency;
    - `variant_status`: 0 tested, 1 refitted, 2 refit_failed, and the reasons for NaN:
      3 no_calls, 4 low_mac, 5 collinear (with the covariates).

    With `grm`, also over traits: `trait_tau`, the genetic variance (for the linear family, divided
    by the residual variance), and `trait_tau_monte_carlo_se`.

    Raises
    ------
    DaskgenError
        If an option does not apply to `family`, a trait or covariate is invalid, constant or
        collinear, too few samples remain, a null model does not converge, or `out` exists.

    References
    ----------
    Dey et al. (2017), Am J Hum Genet 101:37: the saddlepoint approximation.
    Chen et al. (2016), Am J Hum Genet 98:653: the logistic mixed model.
    Loh et al. (2015), Nat Genet 47:284: the calibrated LOCO test.

    Examples
    --------
    >>> result = dg.gwas(ds, pheno["asthma"], pcs, family="logistic")
    >>> result["variant_beta"].shape
    (1000, 1)
    >>> result.attrs["covariates"]
    'intercept, PC1, PC2, PC3, PC4'
    """
    options = FamilyOptions(
        family, link or "logit", saddlepoint, refit_below, interaction, robust, variance_weights
    )
    columns = {"event": event, "entry": entry, "offset": offset}
    extras = {name: table for name, table in columns.items() if table is not None}
    parameters = _validate_options(options, extras, link, model, min_mac, inverse_normal)
    covariate_sources = covariates if isinstance(covariates, list | tuple) else [covariates]
    destination = ResultDestination.from_options(
        out, overwrite, storage_options, inputs=[ds, grm, pedigree, *covariate_sources]
    )
    coding, ids = Coding(model), get_sample_ids(ds)
    matrix = EncodedMatrix(make_genotype_source(ds, field), coding, get_current_workers())

    fitter = NullFitter(options)
    if maternal or pedigree is not None:
        from daskgen.association.maternal import MaternalNullFitter

        fitter = MaternalNullFitter(pedigree, maternal, ids, options, grm is not None)
    if grm is not None:
        from daskgen.models.lmm.dispatch import MixedModelFitter, MixedOptions

        mixed_options = MixedOptions(mixed_method, wald, seed, field, storage_options)
        fitter = MixedNullFitter(MixedModelFitter(ds, grm, options, mixed_options), coding)
    elif wald or mixed_method != "auto":
        raise DaskgenError(
            f"wald and mixed_method are for a mixed model; got wald={wald} and "
            f"mixed_method={mixed_method!r} without grm. Pass grm= (--mixed, --grm)."
        )
    traits, variants = fitter.select_traits(traits), []
    if condition is not None and len(condition):
        from daskgen.models.conditioning import read_conditions

        condition_names = [condition] if isinstance(condition, str) else list(condition)
        variants = read_conditions(ds, condition_names, field, model)
    designs = build_family_designs(
        ids, traits, covariates, family, extras, variants, inverse_normal
    )
    ploidy = PloidyModel.from_dataset(ds, sex)
    models, model_attrs = _fit_null_models(fitter, designs, ploidy, matrix.shape[1])

    if refit_below and family != "linear" and FAMILIES[family].fits:
        logger.info("Effects are refitted where the one-step estimate is inaccurate.")
    graph = _build_scan(matrix, models, ploidy, get_trait_names(traits), family, coding, min_mac)
    attrs = make_provenance_attrs(
        "gwas",
        family=family,
        field=get_source_field(matrix.source),
        **parameters,
        **models.attrs,
        model=model,
        effect_allele="ALT",
        **model_attrs,
    )
    return _run_scan(ds, graph, attrs, lazy, destination, designs, fitter)


def _validate_options(
    options: FamilyOptions,
    extras: Mapping[str, Traits],
    link: str | None,
    model: str,
    min_mac: int,
    inverse_normal: bool,
) -> dict[str, Any]:
    """Check the options of `gwas`, and return those that the result's `attrs` record."""
    check_choice("family", options.family, FAMILIES)
    check_range("min_mac", min_mac, 1, 1e9)
    check_range("refit_below", options.refit_below, 0, 1)
    check_choice("model", model, ("additive", "dominant", "recessive"))
    check_choice("link", options.link, LINKS)
    family_options = {
        "link": link,
        "interaction": options.interaction,
        "inverse_normal": int(inverse_normal),
    }
    family_options = {name: value for name, value in family_options.items() if value}
    check_family_options(options.family, [*extras, *family_options])
    score_options = {"saddlepoint": int(options.saddlepoint), "refit_below": options.refit_below}
    return {
        "min_mac": min_mac,
        **(score_options if options.family != "linear" else {}),
        **family_options,
        **({"robust": int(options.robust)} if options.interaction else {}),
        **{name: ", ".join(get_trait_names(table)) for name, table in extras.items()},
    }


def _fit_null_models(
    fitter: NullFitter, designs: Sequence[Design], ploidy: PloidyModel, n_variants: int
) -> tuple[ScanModels, dict[str, str]]:
    """Fit `designs`, adjusting for sex on X and Y. Also return the covariates as `attrs`."""
    design_pairs = [(design, add_sex_covariate(design, ploidy)) for design in designs]
    attrs = {"x_coding": X_CODING} if ploidy.has_x else {}
    attrs["covariates"] = ", ".join(dict.fromkeys(name for d in designs for name in d.columns))
    if any(sex_design is not design for design, sex_design in design_pairs):
        logger.info(f"On X and Y, sex is added to the covariates, with {X_CODING}.")
        attrs["x_covariate"] = "male"
    return fitter.fit(design_pairs, ploidy, n_variants), attrs


def _build_scan(
    matrix: EncodedMatrix,
    models: ScanModels,
    ploidy: PloidyModel,
    traits: Sequence[str],
    family: str,
    coding: Coding,
    min_mac: int,
) -> ScanGraph:
    """Return the scan of `matrix` against `models`, with its results in the order of `traits`."""
    names = [name for trait in traits for name in models.result_names.get(trait, [trait])]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise DaskgenError(
            f"Two traits would have the same name in the result: {format_examples(duplicates)}. "
            "Rename one."
        )
    is_additive = coding.model == "additive"
    mac_unit = "minor alleles" if is_additive else f"samples in each {coding.model} group"
    logger.info(
        f"Testing {describe_source(matrix.source)} for {len(traits):,} {family} "
        f"trait{'s' * (len(traits) > 1)}, on {matrix.workers}. The effect allele is ALT; "
        f"a variant needs {min_mac} {mac_unit}."
    )
    scan = ScanSpec(ploidy.sex, names, models.outputs, min_mac, coding, models.tester)
    return ScanGraph(matrix, scan, models, ploidy)


def _run_scan(
    ds: xr.Dataset,
    graph: ScanGraph,
    attrs: dict[str, Any],
    lazy: bool,
    destination: ResultDestination | None,
    designs: Sequence[Design],
    fitter: NullFitter,
) -> xr.Dataset:
    """Return the labeled results, computed in memory or written to `destination`."""
    matrix, ploidy, names = graph.matrix, graph.ploidy, graph.scan.traits
    labels = {"traits": make_string_variable("traits", names)} | {
        str(name): xr.Variable("traits", values.loc[list(names)].to_numpy(copy=True))
        for name, values in graph.models.trait_values.items()
    }
    if destination is None:
        results = graph.build_lazy_results() if lazy else graph.compute_results()
        return xr.Dataset(results | get_variant_labels(ds, lazy=lazy) | labels, attrs=attrs)
    matrix.workers = matrix.limit_workers(graph.models.vector_count)
    inputs = matrix.source.compute_fingerprint(), designs, names, ploidy.sex, ploidy.kinds, attrs
    job = destination.start_job(matrix.workers, *inputs, fitter.compute_fingerprint(designs))
    return graph.write_zarr(job, get_variant_labels(ds, lazy=True) | labels, attrs)
