import json
import logging
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
import yaml
from hypothesis import given
from hypothesis import strategies as st

import daskgen as dg
from daskgen.pipeline import figures
from daskgen.pipeline.checkpoints import StudyDirectory
from daskgen.pipeline.report import format_p_value
from daskgen.pipeline.traits import choose_families
from reference import write_vcf

pytestmark = pytest.mark.slow

BOLT = Path("/usr/share/doc/bolt-lmm/examples/examples.tar.xz")
SCRIPT = "</script><script>window.hacked=1</script>"
INJECTION_STRINGS = [
    SCRIPT,
    "=SUM(1,2)",
    '<img src=x onerror="window.hacked=1">',
    "{{7*7}}$x^$",
    "007",
]
TRAIT = "=<b id=hacked>../a</b> $x^$"
N = 120
IDS = INJECTION_STRINGS + [f"s{i}" for i in range(len(INJECTION_STRINGS), N)]
STEPS = {"Ingest", "QC", "Statistics", "Pruning", "Kinship", "PCA", "GWAS", "Clumping", "Report"}


def simulate_independent_calls(n_variants, n_samples, seed=0):
    rng = np.random.default_rng(seed)
    frequency = rng.uniform(0.2, 0.5, (n_variants, 1, 1))
    return (rng.random((n_variants, n_samples, 2)) < frequency).astype(np.int8)


def build_dataset(calls, contig="1"):
    n_variants, n_samples, _ = calls.shape
    variables = {
        "call_genotype": (("variants", "samples", "ploidy"), calls),
        "sample_id": ("samples", [f"s{i}" for i in range(n_samples)]),
        "contig_id": ("contigs", [contig]),
        "variant_contig": ("variants", np.zeros(n_variants, int)),
        "variant_position": ("variants", 10**7 + 10**4 * np.arange(n_variants)),
        "variant_allele": (("variants", "alleles"), [["A", "C"]] * n_variants),
    }
    return xr.Dataset(variables)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Sample 0 is a child of 1 and 2; 3 and 4 are twins; 5 has many missing calls."""
    calls, rng = simulate_independent_calls(2000, N), np.random.default_rng(1)
    calls[:, 0] = calls[:, [1, 2], 0]
    calls[:, 4] = calls[:, 3]
    calls[::5, 5] = -1
    table = pd.DataFrame({"age": rng.normal(size=N)}, pd.Index(IDS, name="IID"))
    table[TRAIT] = 2 * calls[77].sum(axis=1) + rng.normal(size=N)
    table["ill"] = [1, np.nan, np.nan, 0, 1, *(np.arange(N - 5) % 2)]
    table["group"] = np.resize(INJECTION_STRINGS[:3], N)
    table.loc["s9", "age"] = np.nan
    directory = tmp_path_factory.mktemp("cohort")
    return write_vcf(directory / "a.vcf", calls, samples=IDS, contigs=("1", "2")), table, calls


@pytest.fixture(scope="module")
def completed_study(cohort, tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    options = {"covariates": "age", "color": "group", "n_components": 3, "mixed": False}
    pedigree = pd.DataFrame({"IID": IDS, "PAT": "0", "MAT": "0", "SEX": 0}).assign(FID="f")
    pedigree.loc[0, ["PAT", "MAT"]] = IDS[1], "s9"  # the mother is sample 2
    result = dg.study(*cohort[:2], traits=[TRAIT, "ill"], out=out, pedigree=pedigree, **options)
    return result, out


def test_study_selects_maximum_unrelated_set_per_trait(completed_study, run_command):
    result, out = completed_study
    unused = ~result.sample_used.to_pandas().set_axis(result.sample_id.values)
    assert set(unused.index[unused["ill"]]) == {IDS[1], IDS[2], IDS[3], "s9"}  # 4 is the case
    assert set(unused.index[unused[TRAIT]]) - set(IDS[3:5]) == {IDS[0], "s9"}
    assert result.sample_pca_fitted.sum() == N - 3
    exclusions = pd.read_table(out / "exclusions.tsv", dtype=str).fillna({"trait": ""})
    reasons = exclusions[exclusions.trait.isin(["", "ill"])].set_index("id").reason
    assert reasons.to_dict() == {
        "s5": "call_rate",
        f"'{IDS[1]}": "missing_trait",
        IDS[2]: "missing_trait",
        IDS[3]: "related",
        "s9": "missing_covariate",
    }
    assert f"'{TRAIT}" in set(exclusions.trait)
    assert (out / "used.ill.id").read_text().splitlines() == ["#IID", *unused.index[~unused["ill"]]]
    assert f"samples: {N - 5}" in run_command(
        "info", out / "genotypes.vcz", "--keep", out / "used.ill.id"
    )
    samples = yaml.safe_load((out / "summary.ill.ssf.tsv-meta.yaml").read_text())["samples"][0]
    assert (samples["sample_size"], samples["case_count"], samples["control_count"]) == (
        115,
        59,
        56,
    )


def test_study_effect_matches_least_squares(completed_study, cohort):
    result, (_, table, calls) = completed_study[0].sel(traits=TRAIT), cohort
    used = result.sample_used.values
    rows = table.index.get_indexer(result.sample_id.values[used])
    columns = [
        calls[77, rows].sum(axis=1),
        table.age.iloc[rows],
        result.sample_pca_projection[used],
    ]
    fit = sm.OLS(table[TRAIT].values[rows], sm.add_constant(np.column_stack(columns))).fit()
    lead = result.isel(variants=int(result.variant_neg_log10_p.argmax("variants")))
    assert lead.variant_id == "v77" and result.trait_n_loci == 1
    np.testing.assert_allclose(
        [lead.variant_beta, lead.variant_se], [fit.params[1], fit.bse[1]], 1e-5
    )


def test_study_wrong_parent_is_reported(completed_study, cohort):
    out, calls = completed_study[1], cohort[2].sum(axis=2)
    pairs = pd.read_table(out / "pedigree.pairs.tsv").head(3)
    reported_pairs = {
        frozenset(row) & {IDS[0], *IDS[2:5], "s9"} for row in pairs.to_numpy().tolist()
    }
    assert reported_pairs == set(map(frozenset, [IDS[3:5], [IDS[0], IDS[2]], [IDS[0], "s9"]]))
    child, parents = calls[:, 0], calls[:, [1, 9]]
    is_mendel_error = (child < (parents == 2).sum(axis=1)) | (child > (parents > 0).sum(axis=1))
    assert pd.read_table(out / "pedigree.trios.tsv").errors.tolist() == [is_mendel_error.sum()]
    assert (
        "3 pairs have a genomic kinship that contradicts the pedigree"
        in (out / "report.html").read_text()
    )


@pytest.fixture(scope="module")
def siblings():
    """Fifty pairs of full siblings, a duplicate of the first, and a trait that families share."""
    rng, parents = np.random.default_rng(4), simulate_independent_calls(6000, 100)
    haplotype_indices = rng.integers(2, size=(6000, 100, 2))
    parent_indices = np.arange(100)[:, None] // 2 * 2 + np.arange(2)
    calls = parents[np.arange(6000)[:, None, None], parent_indices, haplotype_indices]
    ds = build_dataset(np.concatenate([calls, calls[:, :1]], axis=1))
    ds = ds.drop_vars("contig_id").assign(contig_id=("contigs", ["1", "4", "9"]))
    ds["variant_contig"] = "variants", np.arange(6000) // 2000
    ds["variant_position"] = "variants", 10**7 + 10**6 * (np.arange(6000) % 2000)
    y = np.repeat(rng.normal(size=51), 2)[:101] + rng.normal(size=101)
    return ds, pd.DataFrame({"y": y, "count": rng.poisson(3, 101)}, ds.sample_id.values)


def test_study_related_samples_use_mixed_model_if_supported(siblings, tmp_path, stub_report):
    ds, table = siblings
    options = {"family": {"count": "poisson"}, "n_components": 0, "species": "other"}
    result = dg.study(ds, table, traits=["y", "count"], out=tmp_path, **options)
    assert result.trait_is_mixed.values.tolist() == [True, False]
    assert result.sample_used.sum("samples").values.tolist() == [100, 50]
    assert "the poisson family has no mixed model" in (tmp_path / "report.html").read_text()
    exclusions = pd.read_table(tmp_path / "exclusions.tsv")
    assert exclusions.reason[exclusions.trait == "y"].tolist() == ["duplicate"]
    y = table.y[result.sample_used.values[:, 0]]
    direct = dg.gwas(ds.assign_attrs(species="other"), y, family="linear", grm=ds)
    np.testing.assert_allclose(result.variant_beta[:, 0], direct.variant_beta[:, 0], atol=1e-6)


def test_study_pedigree_without_trios_does_not_warn(siblings, tmp_path, monkeypatch):
    for name in ("render_genome_plots", "render_quality_plots", "render_pedigree_plot"):
        monkeypatch.setattr(figures, name, lambda *_: "")
    ds = dg.select(siblings[0], samples=slice(100)).assign_attrs(species="other")
    couples = pd.Series(np.arange(100) // 2).astype(str)
    pedigree = pd.DataFrame({"IID": ds.sample_id, "PAT": "f" + couples, "MAT": "m" + couples})
    options = {"n_components": 0, "mixed": False}
    dg.study(ds, siblings[1], traits="y", pedigree=pedigree, out=tmp_path, **options)
    page = (tmp_path / "report.html").read_text()
    assert "<p>One check does not apply to this pedigree. Mendel errors need" in page
    assert 'class="note"' not in page


def test_study_x_scan_uses_reported_sex(tmp_path, stub_report):
    """Five variants are too few to infer sex."""
    calls, is_male = simulate_independent_calls(5, 200), np.arange(200) % 2 == 0
    calls[:, is_male, 1] = calls[:, is_male, 0]
    ds = build_dataset(calls, "X").assign_attrs(build="GRCh38")
    y = 3 * is_male + np.random.default_rng(0).normal(size=200)
    table = pd.DataFrame({"y": y, "sex": 2 - is_male}, ds.sample_id.values)
    options = {"n_components": 0, "max_kinship": 0.5}
    result = dg.study(ds, table, traits="y", sex="sex", out=tmp_path, **options)
    for counts, se in zip(calls.sum(axis=2), result.variant_se[:, 0], strict=True):
        fit = sm.OLS(y, np.column_stack([counts, is_male, np.ones(200)])).fit()
        assert float(se) == pytest.approx(fit.bse[0], 1e-4)


def test_study_mixed_with_too_few_variants_raises(siblings, tmp_path):
    ds, table = siblings
    with pytest.raises(dg.DaskgenError, match="fewer than 5,000"):
        dg.study(dg.select(ds, region="1"), table, traits="y", mixed=True, out=tmp_path)


def test_report_loads_offline_and_escapes_names(completed_study, browser):
    from selenium.webdriver.support.wait import WebDriverWait

    page = (completed_study[1] / "report.html").as_uri()
    browser.get("about:blank")
    browser.get_log("performance")
    browser.get(page)
    run_script = browser.execute_script
    WebDriverWait(browser, 60).until(
        lambda _: run_script("return document.querySelectorAll('[data-drawn]').length") == 2
    )
    assert (
        run_script("return [...document.images].filter(image => image.naturalWidth > 1000).length")
        == 6
    )
    assert run_script("return document.querySelectorAll('.live canvas').length") > 0
    assert not run_script("return document.querySelector('.no-webgl')")
    run_script(
        "Plotly.Fx.hover(document.querySelectorAll('.live')[1], [{curveNumber: 1, pointNumber: 0}])"
    )
    assert SCRIPT in run_script("return document.querySelector('.hovertext').textContent")
    texts = run_script(
        "return [...document.querySelectorAll('h2, td')].map(node => node.textContent)"
    )
    assert {TRAIT, "v77", *INJECTION_STRINGS} <= set(texts)
    assert run_script("return window.hacked") is None
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requested_urls = {
        e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"
    }
    assert {url for url in requested_urls if not url.startswith(("data:", "chrome:"))} == {page}

    # The Content Security Policy blocks even files in the report's directory.
    blocked = browser.execute_async_script(
        "addEventListener('securitypolicyviolation', e => arguments[0](e.effectiveDirective));"
        "fetch('./exclusions.tsv').catch(() => {});"
    )
    assert blocked == "connect-src"


def test_study_rerun_repeats_only_changed_steps(cohort, tmp_path, caplog, stub_report):
    vcf, table, calls = cohort
    vcf = write_vcf(tmp_path / "a.vcf", calls[:400], samples=IDS)

    def rerun_study(table=table, **options):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            result = dg.study(
                vcf,
                table,
                traits=TRAIT,
                out=tmp_path,
                overwrite=True,
                **{"n_components": 2} | options,
            )
        cached_steps = {
            line.partition(":")[0] for line in caplog.messages if "already done" in line
        }
        return STEPS - cached_steps, result

    steps, first = rerun_study()
    assert steps == STEPS
    steps, second = rerun_study()
    assert steps == set()
    xr.testing.assert_identical(first, second)
    scan = {"GWAS", "Clumping", "Report"}
    assert rerun_study(table.assign(**{TRAIT: -table[TRAIT]}))[0] == scan
    assert rerun_study(n_components=1)[0] == {"PCA", *scan}
    assert rerun_study(qc={"min_maf": 0.3})[0] == STEPS - {"Ingest", "Statistics"}
    (tmp_path / "relatives.tsv").unlink()
    (tmp_path / "samples.tsv").write_text("my notes")
    next((tmp_path / ".daskgen-study").glob("pca-*")).write_text("cut sh")
    assert rerun_study(qc={"min_maf": 0.3})[0] == {"PCA", "Report"}
    assert (tmp_path / "samples.tsv.edited-1").read_text() == "my notes"
    write_vcf(vcf, calls[400:800], samples=IDS)
    assert rerun_study(qc={"min_maf": 0.3})[0] == STEPS
    assert len(list((tmp_path / ".daskgen-study").glob("gwas-*"))) == 1


@pytest.mark.parametrize("name", ["report.html", "gwas.ill.tsv", "genotypes.vcz"])
def test_study_unrelated_output_file_is_not_overwritten(name, cohort, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(dg.DaskgenError, match=f"holds '{name}'"):
        dg.study(*cohort[:2], traits="ill", out=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_study_locked_directory_raises(cohort, tmp_path):
    with (
        StudyDirectory(tmp_path).acquire_lock(),
        pytest.raises(dg.DaskgenError, match="Another study"),
    ):
        dg.study(*cohort[:2], traits="ill", out=tmp_path)


@pytest.mark.parametrize(
    ("n_variants", "n_samples", "contig", "note"),
    [
        (1, 30, "1", "too few to detect relatives"),
        (300, 6, "1", "only 0 of the 1 principal components"),
        (40, 30, "X", "No common autosomal variant"),
    ],
)
def test_study_degenerate_cohort_writes_report(n_variants, n_samples, contig, note, tmp_path):
    ds = build_dataset(simulate_independent_calls(n_variants, n_samples), contig)
    table = pd.DataFrame({"y": np.sin(np.arange(n_samples))}, ds.sample_id.values)
    result = dg.study(
        ds, table, traits="y", family="linear", out=tmp_path, build="GRCh38", min_mac=7
    )
    assert result.sample_used.all() and result.trait_n_loci == 0
    assert note in (tmp_path / "report.html").read_text()


def test_study_few_variants_raises_kinship_threshold(tmp_path, stub_report):
    calls = simulate_independent_calls(200, 300)
    calls[:, 1] = calls[:, 0]
    ds = build_dataset(calls)
    assert dg.king_pairs(ds, 0.0884).sizes["pairs"] > 300
    table = pd.DataFrame({"y": np.sin(np.arange(300))}, ds.sample_id.values)
    used = dg.study(ds, table, traits="y", out=tmp_path, n_components=0).sample_used.values
    assert used[:2].sum() == 1 and used.sum() > 292
    assert "from chance" in (tmp_path / "report.html").read_text()


def test_study_differential_missingness_excludes_variant_per_trait(tmp_path, stub_report):
    calls, rng = simulate_independent_calls(30, 400), np.random.default_rng(2)
    calls[3, :18] = -1
    ds = build_dataset(calls)
    columns = {"ill": np.arange(400) < 40, "y": rng.normal(size=400), "time": rng.random(400)}
    table = pd.DataFrame(columns, ds.sample_id.values)
    options = {"family": {"time": "cox"}, "event": "ill", "qc": {"min_sample_call_rate": 0}}
    result = dg.study(ds, table, traits=list(table), out=tmp_path, max_kinship=0.5, **options)
    assert np.argwhere(np.isnan(result.variant_beta.values)).tolist() == [[3, 0]]
    assert pd.read_table(tmp_path / "gwas.ill.tsv").status[3] == "missingness_by_status"
    assert pd.read_table(tmp_path / "exclusions.tsv").trait.tolist() == ["ill"]


def test_study_uses_dosages_and_masks_low_quality_calls(tmp_path, stub_report):
    calls, rng = simulate_independent_calls(30, 100), np.random.default_rng(3)
    dosages = (0.95 * calls.sum(axis=2) + 0.1 * rng.random((30, 100))).astype(np.float32)
    quality, dims = np.full((30, 100), 60), ("variants", "samples")
    quality[4, :3] = 1
    ds = build_dataset(calls).assign(call_DS=(dims, dosages), call_GQ=(dims, quality))
    table = pd.DataFrame({"y": rng.normal(size=100)}, ds.sample_id.values)
    result = dg.study(ds, table, traits="y", out=tmp_path, n_components=0, max_kinship=0.5)
    assert result.variant_n[3:5, 0].values.tolist() == [100, 97]
    expected_beta = np.polyfit(dosages[0], table.y, 1)[0]
    np.testing.assert_allclose(result.variant_beta[0, 0], expected_beta, rtol=1e-4)


@pytest.mark.parametrize(
    ("values", "family"),
    [
        ([0, 1, np.nan], "logistic"),
        (["Case", "Control"], "logistic"),
        ([True, False], "logistic"),
        (np.arange(150, 190), "linear"),
        (np.arange(40) / 7, "linear"),
        ([1, 2], None),
        ([0, 1, 2], None),
        (np.arange(40), None),
        (["a", "b"], None),
        ([np.nan], None),
    ],
)
def test_choose_families_infers_only_unambiguous_family(values, family):
    table = pd.DataFrame({"y": values})
    if family:
        assert choose_families([table], None) == {"y": family}
    else:
        with pytest.raises(dg.DaskgenError, match="family"):
            choose_families([table], None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--family multinomial", "family must be one of"),
        ("--family x=linear", "not among the traits"),
        ("--family linear,logistic", "pairs such as"),
        ("--family cox", "--event"),
        ("--qc maf=0.1", "min_maf"),
        ("--qc min_maf", "pairs such as"),
        ("--max-kinship 2", "max_kinship"),
        ("--covar ill", "both a trait and a covariate"),
        ("--covar PC1", "-k 0"),
        ("--color nothing", "nothing"),
    ],
)
def test_study_command_invalid_option_fails_before_qc(
    options, message, completed_study, cohort, run_command, tmp_path, caplog
):
    cohort[1][["ill"]].assign(PC1=1).to_csv(pheno := tmp_path / "p.tsv", sep="\t")
    base_arguments = [
        "study",
        completed_study[1] / "genotypes.vcz",
        "--pheno",
        pheno,
        "--trait",
        "ill",
    ]
    output = run_command(*base_arguments, *options.split(), "-o", tmp_path, fails=True)
    assert message in output and "Quality control" not in caplog.text


@given(st.floats(0, 300))
def test_format_p_value_keeps_two_digits(score):
    assert float(format_p_value(score)) == pytest.approx(10**-score, rel=0.05, abs=0)
    assert format_p_value(759.526) == "3.0e-760"


def test_study_1000_genomes_is_calibrated(shared_data, run_command, tmp_path):
    data = shared_data / "1000g" / "phase3_subset"
    options = "--trait outcome,status --covar sex --sex sex --color Population --build GRCh37"
    run_command(
        "study", data / "*.vcf.gz", "--pheno", data / "annot.tsv", *options.split(), "-o", tmp_path
    )
    assert 4e6 < (tmp_path / "report.html").stat().st_size < 8e6
    pairs = pd.read_table(tmp_path / "relatives.tsv")
    population = pd.read_table(data / "annot.tsv", index_col=0).Population
    assert 8 <= len(pairs) <= 20
    assert (population[pairs.sample_1].values == population[pairs.sample_2].values).all()
    for trait in ("outcome", "status"):  # simulated without genetic effects
        table = pd.read_table(tmp_path / f"summary.{trait}.ssf.tsv")
        assert set(table.chromosome) == set(range(1, 24)) and table.neg_log_10_p_value.max() < 6
        assert table.n.min() > 1100  # the men count on X
        common = table.neg_log_10_p_value[table.effect_allele_frequency.between(0.05, 0.95)]
        assert 0.46 < 10 ** -common.median() < 0.54


def test_study_bolt_example_matches_bolt_lmm(run_command, tmp_path):
    if not BOLT.exists():
        pytest.skip("Debian's bolt-lmm-example is not installed")
    with tarfile.open(BOLT) as archive:
        for member in archive:
            if member.name.endswith((".bed", ".bim", ".fam", "2.covars", "example.stats")):
                (tmp_path / Path(member.name).name).write_bytes(archive.extractfile(member).read())
    data, out = tmp_path / "EUR_subset", tmp_path / "out"
    (tmp_path / "remove").write_text("1 HG00096\n")
    options = [
        "--trait",
        "PHENO",
        "--covar",
        "QCOV1,QCOV2,CAT_COV",
        "--remove",
        tmp_path / "remove",
    ]
    run_command(
        "study", data, "--pheno", f"{data}.pheno2.covars", *options, "--missing=-9", "-o", out
    )
    assert "missing covariate" in (out / "report.html").read_text()
    actual, expected = (
        pd.read_table(out / "gwas.PHENO.tsv"),
        pd.read_table(tmp_path / "example.stats"),
    )
    merged = actual.merge(expected, left_on="variant_id", right_on="SNP").dropna(subset="beta")
    assert len(merged) > 5000 and (merged.effect_allele == merged.ALLELE1).all()
    assert np.corrcoef(merged.beta / merged.standard_error, merged.BETA / merged.SE)[0, 1] > 0.9
    assert (
        merged.SNP[merged.neg_log_10_p_value.idxmax()] == merged.SNP[merged.P_BOLT_LMM_INF.idxmin()]
    )
