"""A study's report: one self-contained HTML page with no network access."""

import base64
import hashlib
import platform
from collections.abc import Mapping
from datetime import date
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from daskgen.io.location import Location
from daskgen.kinship.king import DUPLICATE, FIRST_DEGREE, SECOND_DEGREE
from daskgen.pedigree.tables import build_comparison_table, build_trio_table
from daskgen.pipeline import figures
from daskgen.pipeline.output import (
    PEDIGREE_FILES,
    STUDY_FILES,
    TRAIT_FILES,
    build_relatives_table,
    collect_exclusions,
)
from daskgen.pipeline.results import (
    CLUMPING_OPTIONS,
    PRUNING_OPTIONS,
    SUGGESTIVE_P,
    PedigreeChecks,
    StudyResults,
    TraitScan,
    compute_lambda,
)
from daskgen.version import __version__

_MAX_ROWS, _MAX_SECTIONS, _MAX_EXAMPLES = 20, 12, 3
_LIBRARIES = ("numpy", "scipy", "pandas", "xarray", "dask", "numba", "zarr", "matplotlib", "plotly")
_REASON_LABELS = {
    "duplicate": "duplicate or identical twin of a sample that was tested",
    "filter": "failed a FILTER",
    "hardy_weinberg": "Hardy-Weinberg, beyond what ancestry explains",
    "imputation_r2": "imputation quality",
    "mac": "minor allele count",
    "maf": "minor allele frequency",
    "missingness_by_status": "call rate differs between cases and controls",
    "related": "related to a sample that was tested",
}
_PLOT_SCRIPT = """
for (const box of document.querySelectorAll(".live")) {
  const figure = JSON.parse(box.querySelector("script").textContent);
  const config = {responsive: true, displaylogo: false, scrollZoom: false};
  Plotly.newPlot(box, figure.data, figure.layout, {...config, showSendToCloud: false})
    .then(() => { box.dataset.drawn = "yes"; });
}
"""


def write_report(results: StudyResults, ssf: pd.DataFrame, staging_directory: Path) -> None:
    interactive = figures.build_interactive_figures(results)
    scripts = []
    if interactive:
        from plotly.offline import get_plotlyjs

        scripts = [get_plotlyjs(), _PLOT_SCRIPT]
    ranked_scans = sorted(results.scans, key=lambda scan: -np.nanmax(scan.scores, initial=0))
    reported_scans = (
        results.scans if len(results.scans) <= _MAX_SECTIONS else ranked_scans[:_MAX_SECTIONS]
    )
    names = [scan.name for scan in results.scans]
    files = STUDY_FILES | PEDIGREE_FILES
    trait_files = {name.format("TRAIT"): description for name, description in TRAIT_FILES.items()}
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = resources.files("daskgen.pipeline").joinpath("report.html").read_text("utf-8")
    page = environment.from_string(template).render(
        title=", ".join(names) if len(names) <= 4 else f"{len(names):,} traits",
        today=date.today(),
        policy=_build_security_policy(scripts),
        scripts=scripts,
        significance=f"{results.settings.significance:g}".replace("e-0", "e-"),
        min_mac=results.settings.min_mac,
        tiles=_build_summary_tiles(results),
        summary=build_summary_table(results),
        notes=results.notes[:_MAX_ROWS],
        other_notes=results.notes[_MAX_ROWS:],
        traits=[_build_trait_section(results, scan) for scan in reported_scans],
        n_undrawn=len(names) - len(reported_scans),
        ancestry=figures.render_ancestry_plots(results),
        interactive=interactive,
        quality=figures.render_quality_plots(results),
        exclusions=_summarize_exclusions(results, [scan.name for scan in reported_scans]),
        ssf=_format_ssf_counts(ssf.loc[[scan.name for scan in reported_scans]]),
        files={name: text for name, text in files.items() if (staging_directory / name).exists()}
        | trait_files,
        pedigree=_build_pedigree_sections(results.pedigree),
        settings=_format_settings(results),
        **_build_structure_context(results),
    )
    Location.from_path(staging_directory / "report.html").write(page.encode())


def _build_security_policy(scripts: list[str]) -> str:
    """Return a Content-Security-Policy that allows only `scripts` and no network requests."""
    digests = (base64.b64encode(hashlib.sha256(code.encode()).digest()) for code in scripts)
    script_sources = " ".join(f"'sha256-{digest.decode()}'" for digest in digests) or "'none'"
    return (
        f"default-src 'none'; script-src {script_sources}; style-src 'unsafe-inline'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'"
    )


def _build_summary_tiles(results: StudyResults) -> list[tuple[str, str]]:
    n_loci = sum(scan.count_loci(results.settings.significance) for scan in results.scans)
    tiles = [(f"{n_loci:,}", "locus" if n_loci == 1 else "loci")]
    for dim in ("samples", "variants"):
        n_passed, n_input = results.qc_result.passed.sizes[dim], results.input_ds.sizes[dim]
        tiles.append((f"{n_passed:,}", f"of {n_input:,} {dim} pass QC"))
    pairs = results.structure.pairs
    return [*tiles, ("?" if pairs is None else f"{pairs.sizes['pairs']:,}", "pairs of relatives")]


def build_summary_table(results: StudyResults) -> pd.DataFrame:
    rows = [
        {
            "Trait": scan.name,
            "Model": scan.model,
            "Samples": f"{scan.sample_mask.sum():,}",
            "Cases": "-" if scan.n_cases is None else f"{scan.n_cases:,}",
            "Variants tested": f"{np.count_nonzero(~np.isnan(scan.scores)):,}",
            "Loci": f"{scan.count_loci(results.settings.significance):,}",
            "Smallest p": format_p_value(np.fmax.reduce(scan.scores)),
            "Lambda": f"{scan.inflation:.3f}".replace("nan", "-"),
            "Lambda, MAF 5%+": f"{compute_lambda(scan.common_scores):.3f}".replace("nan", "-"),
        }
        for scan in results.scans
    ]
    return pd.DataFrame(rows)


def format_p_value(score: float) -> str:
    """Format a p-value from `score`, its -log10, even if the p-value would underflow."""
    if not np.isfinite(score):
        return "-" if np.isnan(score) else "0"
    if score < 3:
        return f"{10**-score:.2g}"
    mantissa, carry = f"{10 ** (np.ceil(score) - score):.1e}".split("e")
    return f"{mantissa}e{int(carry) - np.ceil(score):.0f}"


def _build_trait_section(results: StudyResults, scan: TraitScan) -> dict[str, Any]:
    n_loci = scan.count_loci(results.settings.significance)
    loci = scan.loci.head(min(n_loci or 5, _MAX_ROWS))
    rows = [
        {
            "Lead variant": _truncate_text(lead["variant_id"])
            + f" (near {_truncate_text(neighbor)})" * bool(neighbor),
            "Position": f"{lead['chromosome']}:{lead['base_pair_location']:,}",
            "REF / ALT": " / ".join(
                _truncate_text(lead[name]) for name in ("other_allele", "effect_allele")
            ),
            "ALT frequency": f"{lead['effect_allele_frequency']:.3g}",
            "Beta": f"{lead['beta']:.3g}",
            "SE": f"{lead['standard_error']:.2g}",
            **({} if scan.n_cases is None else {"Odds ratio": f"{np.exp(lead['beta']):.3g}"}),
            "p": format_p_value(lead["neg_log_10_p_value"]),
            "In clump": f"{lead['n_variants']:,}",
        }
        for lead, neighbor in zip(
            loci.to_dict("records"), scan.find_stronger_neighbors(len(loci)), strict=True
        )
    ]
    return {
        "name": scan.name,
        "n_loci": n_loci,
        "loci": pd.DataFrame(rows),
        "file": f"loci.{scan.stem}.tsv",
        "covariates": _truncate_text(scan.hits.attrs["covariates"], 600),
        "genome": figures.render_genome_plots(scan, results.settings.significance),
        "regions": figures.render_regional_plots(results, scan, len(loci)),
    }


def _truncate_text(text: str, limit: int = 40) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "\N{HORIZONTAL ELLIPSIS}"


def _build_structure_context(results: StudyResults) -> dict[str, Any]:
    structure, pairs, pca = results.structure, build_relatives_table(results), ""
    if (components := structure.components) is not None:
        n_fitted, n_samples = components.attrs["n_fitted"], components.sizes["samples"]
        pca = (
            f"{components.sizes['components']} components were fitted to {n_fitted:,} samples at "
            f"{components.attrs['n_variants']:,} pruned variants outside long-range LD."
        )
        pca += f" The other {n_samples - n_fitted:,} were projected." * (n_samples > n_fitted)
    kinship = "Kinship was not estimated, so no relatives were excluded."
    if structure.pairs is not None:
        estimator = "GRM-based" if structure.pairs.attrs["method"] == "inbred" else "KING-robust"
        kinship = (
            f"{len(pairs):,} pairs have a {estimator} kinship above {structure.max_kinship:.3g}, "
            f"at {structure.n_variants:,} pruned variants. A mixed model keeps relatives, and "
            "excludes one sample of each duplicate pair. Any other model is fitted to a maximum "
            "unrelated set of the trait's samples, with cases preferred."
        )
    degree = np.searchsorted([SECOND_DEGREE, FIRST_DEGREE, DUPLICATE], pairs["kinship"])
    names = ["More distant", "Second degree", "First degree", "Duplicates or identical twins"]
    degrees = pd.DataFrame({"Relationship": names, "Pairs": np.bincount(degree, minlength=4)})
    closest = pairs.head(_MAX_ROWS).set_axis(["Sample", "Relative", "Kinship"], axis=1)
    closest["Kinship"] = closest["Kinship"].map("{:.3f}".format)
    degrees = degrees[degrees["Pairs"] > 0][::-1]
    return {"pca": pca, "kinship": kinship, "degrees": degrees, "relatives": closest}


def _build_pedigree_sections(checks: PedigreeChecks) -> list[dict[str, Any]]:
    """Return a paragraph for each check, with an optional figure and table."""

    def build_section(text: str, table: pd.DataFrame, image: str | None = None) -> dict[str, Any]:
        rows = table.head(_MAX_ROWS // 2).map(lambda x: f"{x:.3g}" if isinstance(x, float) else x)
        return {"text": text, "table": rows, "image": image}

    sections = []
    if (pairs := checks.pairs) is not None:
        text = (
            f"Of {pairs.attrs['n_pairs']:,} pairs, {int(pairs['pair_is_discordant'].sum()):,} have "
            f"genomic and pedigree kinship that differ by over {pairs.attrs['tolerance']:.3g}."
        )
        if checks.variance is not None:
            error = float(checks.variance["kinship_se"])
            text += f" A GRM of these variants has a standard error of {error:.2g} in kinship."
        sections.append(
            build_section(text, build_comparison_table(pairs), figures.render_pedigree_plot(pairs))
        )
    if (errors := checks.errors) is not None:
        n_errors, n_checked = (
            int(errors[f"trio_mendel_{name}"].sum()) for name in ("errors", "checked")
        )
        text = f"{n_errors:,} of the {n_checked:,} calls of children are Mendel errors."
        sections.append(build_section(text, build_trio_table(errors)))
    return sections + [build_section(remark, pd.DataFrame()) for remark in checks.remarks]


def _summarize_exclusions(results: StudyResults, traits: list[str]) -> pd.DataFrame:
    table = collect_exclusions(results)
    groups = table[table["trait"].isin(["", *traits])].groupby(
        ["trait", "kind", "reason"], sort=False, observed=True
    )
    rows = [
        {
            "Excluded from": trait or "every trait",
            "Type": f"{kind}s",
            "Reason": _REASON_LABELS.get(str(reason), str(reason).replace("_", " ")),
            "Count": f"{len(group):,}",
            "Examples": ", ".join(map(_truncate_text, group["id"].head(_MAX_EXAMPLES))),
        }
        for (trait, kind, reason), group in groups
    ]
    return pd.DataFrame(rows)


def _format_ssf_counts(counts: pd.DataFrame) -> pd.DataFrame:
    names = {
        "written": "Written",
        "not_tested": "Not tested",
        "not_acgt": "Allele other than A, C, G, T",
        "other_contig": "Not on 1-22, X, Y, MT",
        "no_position": "No position",
    }
    table = counts[list(names)].rename(columns=names).map("{:,}".format)
    return table.rename_axis("Trait").reset_index()


def _format_settings(results: StudyResults) -> dict[str, str]:
    settings, structure, attrs = results.settings, results.structure, results.input_ds.attrs
    tests = {scan.model: scan.hits.attrs for scan in results.scans}
    versions = (f"{name} {metadata.version(name)}" for name in _LIBRARIES)
    return {
        "Genotypes": _format_mapping(
            {name: attrs.get(name, "not given") for name in ("species", "build")}
        ),
        "QC": _format_mapping(settings.qc),
        "Pruning": _format_mapping(PRUNING_OPTIONS),
        "Kinship": _format_mapping(
            {"max_kinship": settings.max_kinship, "applied": structure.max_kinship}
        ),
        "PCA": "none"
        if structure.components is None
        else _format_mapping(structure.components.attrs),
        **{f"GWAS, {family}": _format_mapping(test) for family, test in tests.items()},
        "Clumping": _format_mapping(
            {"p1": max(SUGGESTIVE_P, settings.significance)} | CLUMPING_OPTIONS
        ),
        "Versions": ", ".join(
            [f"daskgen {__version__}", f"Python {platform.python_version()}", *versions]
        ),
    }


def _format_mapping(values: Mapping[Any, Any]) -> str:
    return ", ".join(
        f"{name} = {value:.3g}" if isinstance(value, float) else f"{name} = {value}"
        for name, value in values.items()
        if name not in ("analysis", "daskgen_version", "covariates", "family")
    )
