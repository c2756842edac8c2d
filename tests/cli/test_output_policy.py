"""Every command obeys the output policy. Outputs are observed, not read from declarations."""

import os
import shutil
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pytest
from dask.callbacks import Callback

import daskgen as dg
from daskgen import cli
from daskgen.cli.group import Section, SectionedGroup
from daskgen.cli.outputs import Files
from reference import make_phenotypes, make_random_calls, make_sample_ids, write_vcf

STORE = "in/cohort.vcz --keep in/keep.id"
TRAIT = "--pheno in/pheno.tsv --trait height"
DISEASE = "in/family.tsv --trait status --penetrances 0.01,0.9,0.9"
FAMILY = "in/family.tsv --loci in/loci.tsv"
# The arguments of each command that has -o. Words that start with "in/" are its inputs.
ARGUMENTS = {
    "demo": "",
    "study": f"{STORE} {TRAIT} -k 2 --no-mixed",
    "ingest": "in/cohort.vcf",
    "export": STORE,
    "stats": STORE,
    "sex-check": "in/with_x.vcz",
    "qc": STORE,
    "impute": f"{STORE} --region 1:1-300",
    "imputation-accuracy": f"{STORE} --region 1:1-300",
    "prune": STORE,
    "pca": f"{STORE} -k 2 --loadings",
    "project": f"{STORE} --reference in/pca.zarr --labels in/pheno.tsv --label group",
    "ancestry-markers": f"{STORE} --labels in/pheno.tsv --label group -n 3",
    "king": STORE,
    "pc-relate": f"{STORE} --pcs in/fit.eigenvec",
    "grm": STORE,
    "gwas": f"{STORE} {TRAIT},age --family linear",
    "clump": f"{STORE} --hits in/fit.height.tsv",
    "ssf": "--hits in/fit.height.tsv --trait height --metadata in/metadata.yaml",
    "set-test": f"{STORE} {TRAIT},age --family linear --sets 100 --test burden",
    "select-sets": f"{STORE} {TRAIT} --sets 100 --n-penalties 3",
    "heritability": f"--grm in/fit.grm.bin {TRAIT},age --correlations pairs",
    "mendelian-randomisation": f"{STORE} {TRAIT} --exposure age --score score --unrelated",
    "iht": f"{STORE} {TRAIT} --family linear -k 1,2 --folds 2 --plot",
    "score": f"{STORE} --weights in/fit.height.tsv",
    "lbf-pca": f"{STORE} --pheno in/pheno.tsv --status status --variables age -k 2",
    "partition": "in/features.tsv --threshold 0.5 --plot",
    "super-partition": "in/features.tsv --threshold 0.5",
    "apply-partition": "in/features.tsv --fit in/fit.fit.json",
    "partition-test": "in/features.tsv --thresholds 0.5 --permutations 2",
    "simulate": "--samples 20 --variants 50",
    "simulate-trait": STORE,
    "power": f"{STORE} --variant {{variant}} --effects 0.5 --replicates 2",
    "pedigree kinship": "in/family.tsv",
    "pedigree jacquard": "in/family.tsv --drops 10",
    "pedigree compare": f"in/family.tsv {STORE}",
    "pedigree mendel-errors": f"in/family.tsv {STORE}",
    "pedigree grm-variance": f"in/family.tsv {STORE}",
    "pedigree two-point": f"{DISEASE} --loci in/loci.tsv",
    "pedigree location-scores": f"{DISEASE} --loci in/loci.tsv --points 2",
    "pedigree allele-frequencies": FAMILY,
    "pedigree gamete-competition": f"{FAMILY} --trait status",
    "pedigree risk": f"{DISEASE} --loci in/loci.tsv --person {make_sample_ids(3)[2]}",
    "pedigree likelihood": FAMILY,
    "pedigree drop-genes": FAMILY,
    "pedigree drop-into-store": "in/family.tsv --variants 20",
}
OUTPUT_NAMES = {"export": "a.bed"}
RESUMED_DIRECTORIES = ("demo", "study")  # a rerun resumes in these; tests/pipeline covers that


def list_commands(group, path=()):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from list_commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


COMMANDS = dict(list_commands(cli.main))


def take_snapshot(root):
    paths = (path for path in Path(root).rglob("*") if not path.is_dir())
    return {str(path): (path.lstat().st_ino, path.read_bytes()) for path in paths}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory, run_command):
    root, ids, rng = (
        tmp_path_factory.mktemp("inputs"),
        make_sample_ids(90),
        np.random.default_rng(7),
    )
    calls = make_random_calls(300, 90, seed=1, missing=False)
    write_vcf(root / "cohort.vcf", calls, contigs=("1", "2"))
    write_vcf(root / "with_x.vcf", calls, contigs=("1", "X"))
    dg.ingest(root / "with_x.vcf", root / "with_x.vcz", build="GRCh38")
    store = root / "cohort.vcz"
    dg.ingest(root / "cohort.vcf", store)
    (root / "keep.id").write_text("\n".join(ids))
    (root / "metadata.yaml").write_text("sample_size: 90")
    table = make_phenotypes(90).assign(group=["a", "b"] * 45, status=[0, 1, 1] * 30)
    table.assign(score=table.age + rng.normal(0, table.age.std(), 90)).to_csv(
        root / "pheno.tsv", sep="\t"
    )
    features = rng.normal(size=(90, 2)).repeat(3, 1) + rng.normal(0, 0.3, (90, 6))
    frame = pd.DataFrame(features, pd.Index(ids, name="IID"), list("uvwxyz"))
    frame.to_csv(root / "features.tsv", sep="\t")
    rows = ["id father mother sex status m1 m2"]
    for father, mother, child in np.reshape(ids, (-1, 3))[:6]:
        rows += [f"{father} 0 0 1 1 1/2 1/2", f"{mother} 0 0 2 0 1/1 2/2"]
        rows += [f"{child} {father} {mother} 1 1 1/2 1/2"]
    (root / "family.tsv").write_text("\n".join(rows).replace(" ", "\t"))
    rows = ["locus allele frequency chromosome cm"]
    rows += [f"m{index} {allele} 0.5 1 {10 * index}" for index in (1, 2) for allele in (1, 2)]
    (root / "loci.tsv").write_text("\n".join(rows).replace(" ", "\t"))
    trait = ("--pheno", root / "pheno.tsv", "--trait", "height", "--family", "linear")
    run_command("pca", store, "-k", 2, "--zarr", root / "pca.zarr", "-o", root / "fit")
    run_command("gwas", store, *trait, "-o", root / "fit")
    run_command("grm", store, "-o", root / "fit")
    run_command("partition", root / "features.tsv", "--threshold", 0.5, "-o", root / "fit")
    return root


def assert_refused(command, arguments, message):
    """The command fails with `message`, runs no Dask graph, and changes no file."""
    snapshot, graphs = take_snapshot("."), []
    with Callback(start=graphs.append):
        assert message in command(*arguments, fails=True)
    assert not graphs
    assert take_snapshot(".") == snapshot


def replace_word(arguments, old, new):
    return [str(new) if word == old else word for word in arguments]


def assert_inputs_protected(command, arguments, output):
    """Make `output` be or contain each input in turn, under several spellings."""
    arguments, saved_output = [*arguments, "--overwrite"], Path("saved")
    for source in (word for word in arguments if word.startswith("in/")):
        if output.is_file():
            output.rename(saved_output)
        moved = output / Path(source).name if output.is_dir() else output
        shutil.move(source, moved)
        Path(source).symlink_to(moved.absolute())
        for spelling in (source, moved, moved.absolute(), f"in/../{moved}"):
            assert_refused(command, replace_word(arguments, source, spelling), "the input")
        Path(source).unlink()
        shutil.move(moved, source)
        if saved_output.exists():
            saved_output.rename(output)


def assert_never_mixed(command, arguments, outputs, monkeypatch):
    """At every rename of an overwrite, where a kill could land, old and new files never coexist."""
    old_inodes = {path: path.stat().st_ino for path in outputs}
    states, rename = [], os.rename

    def record_rename(*paths):
        rename(*paths)
        states.append({p.stat().st_ino == old_inodes[p] for p in outputs if p.exists()})

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", record_rename)
        command(*arguments, "--overwrite")
    assert states[0] == {True} and states[-1] == {False}
    assert {True, False} not in states


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.slow
def test_command_obeys_output_policy(name, input_directory, run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(input_directory, "in")
    if not any("--out" in parameter.opts for parameter in COMMANDS[name].params):
        snapshot = take_snapshot(".")
        source = {"info": "in/cohort.vcz", "pedigree read": "in/family.tsv"}[name]
        run_command(*name.split(), source)
        assert take_snapshot(".") == snapshot
        return
    output = f"out/{OUTPUT_NAMES.get(name, 'a')}"
    hits = pd.read_table("in/fit.height.tsv")
    variant = hits.variant_id[(hits.effect_allele_frequency - 0.5).abs().idxmin()]
    arguments = [*name.split(), *ARGUMENTS[name].format(variant=variant).split(), "-o", output]
    if name in RESUMED_DIRECTORIES:
        Path(output).mkdir(parents=True)
        Path(output, "report.html").write_text("notes")
        assert_refused_directory(run_command, arguments, output)
        return

    foreign_paths = [f"{output}.tmp", f"{output}.daskgen-result", f"out/.daskgen-tmp-{'0' * 32}"]
    for path in map(Path, foreign_paths):
        path.mkdir(parents=True)
        (path / "notes").write_text("notes")
    snapshot, entries = take_snapshot("."), set(Path("out").iterdir())
    run_command(*arguments)
    outputs = sorted(set(Path("out").iterdir()) - entries)
    assert outputs and all(path.name.startswith("a") for path in outputs)
    assert take_snapshot(".").items() >= snapshot.items()

    if len(outputs) > 1:
        assert_never_mixed(run_command, arguments, outputs, monkeypatch)
    assert set(Path("out").iterdir()) == entries | set(outputs)
    for path in outputs:  # any one of them is enough for a refusal
        hidden = [other.rename(other.name) for other in outputs if other != path]
        assert_refused(run_command, arguments, "--overwrite")
        for other in hidden:
            other.rename("out" / other)
    assert_inputs_protected(run_command, arguments, outputs[-1])
    if outputs[0].is_dir():
        outputs[0].rename(f"{output}.partial")
        assert_refused(run_command, [*arguments, "--overwrite"], "did not stage")
    if "in/cohort.vcz" in arguments:
        inside = replace_word(arguments, output, f"in/cohort.vcz/{Path(output).name}")
        assert_refused(run_command, [*inside, "--overwrite"], "is inside the input")


def assert_refused_directory(command, arguments, output):
    assert "report.html" in command(*arguments, fails=True)
    assert Path(output, "report.html").read_text() == "notes"


def test_listing_rejects_undeclared_command():
    with pytest.raises(TypeError, match="must be defined with"):
        SectionedGroup("group").register(click.Command("new"), Section.STORES)


def test_every_text_option_has_metavar():
    """The metavar is what marks an option as an input."""
    for name, command in COMMANDS.items():
        options = (p for p in command.params if isinstance(p, click.Option))
        assert all(p.metavar for p in options if p.type is click.STRING), name


@pytest.mark.parametrize(
    ("arguments", "suffix"),
    [
        ("pca in/cohort.vcz -k 2 --fit-on in/keep.id", ".loadings.tsv"),
        ("project in/cohort.vcz --reference in/pca.zarr", ".ancestry.tsv"),
        (f"heritability --grm in/fit.grm.bin {TRAIT}", ".correlations.tsv"),
        (f"iht in/cohort.vcz {TRAIT} --family linear -k 1", ".loss.tsv"),
        ("lbf-pca in/cohort.vcz --pheno in/pheno.tsv --status status --no-plot", ".variables.tsv"),
    ],
)
def test_optional_file_is_stale_only_if_main_output_exists(
    arguments, suffix, input_directory, run_command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("in").symlink_to(input_directory)
    (path := Path(f"out{suffix}")).write_text("notes")
    run_command(*arguments.split(), "-o", "out", "--overwrite")
    assert path.read_text() == "notes"
    run_command(*arguments.split(), "-o", "out", "--overwrite")
    assert not path.exists()


def test_ingest_store_may_share_name_with_plink_prefix(input_directory, run_command, tmp_path):
    run_command("export", input_directory / "cohort.vcz", "-o", tmp_path / "cohort.bed")
    run_command("ingest", tmp_path / "cohort", "-o", tmp_path / "cohort")
    assert dg.open_store(tmp_path / "cohort").sizes["variants"] == 300


def test_commands_share_suffixes_only_as_documented():
    writers = {}
    for name, command in COMMANDS.items():
        for file in command.writes.files if isinstance(command.writes, Files) else ():
            writers.setdefault(getattr(file, "suffix", file), set()).add(name)
    assert {" / ".join(sorted(names)) for names in writers.values() if len(names) > 1} == {
        "apply-partition / partition / super-partition",
        "grm / pedigree kinship",
        "heritability / lbf-pca",
        "king / pc-relate",
        "lbf-pca / pca",
        "lbf-pca / score",
        "partition / partition-test / super-partition",
        "partition / super-partition",
        "pca / project",
    }
