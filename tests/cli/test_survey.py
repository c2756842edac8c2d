"""The benchmark survey covers every command, public name, family and format."""

import daskgen as dg
from benchmarks.survey_calls import CALLS, COMMAND_OF
from benchmarks.survey_jobs import JOBS
from daskgen import cli
from daskgen.io.formats.registry import describe_formats
from daskgen.models.glm import EXPONENTIAL_FAMILIES as IHT_FAMILIES
from daskgen.models.glm import FAMILIES

PACKAGES = ("pedigree", "plot", "simulate")
UNBENCHMARKED_NAMES = {"Coding", "DaskgenError", "__version__"}


def has_job(command, substring=""):
    lines = (job.arguments for job in JOBS.values())
    return any(line.startswith(f"{command} ") and substring in line for line in lines)


def test_survey_covers_every_command():
    subcommands = [f"pedigree {name}" for name in cli.main.commands["pedigree"].commands]
    assert [name for name in (*cli.main.commands, *subcommands) if not has_job(name)] == []


def test_survey_covers_every_public_name():
    names = set(dg.__all__) - UNBENCHMARKED_NAMES - set(PACKAGES)
    names |= {f"{package}.{name}" for package in PACKAGES for name in getattr(dg, package).__all__}
    assert set(CALLS) | set(COMMAND_OF) <= names
    commands = {name: name.replace(".", " ").replace("_", "-") for name in names} | COMMAND_OF
    assert [name for name in names - set(CALLS) if not has_job(commands[name])] == []


def test_survey_covers_every_family_and_format():
    for command, families in (("gwas", FAMILIES), ("iht", IHT_FAMILIES)):
        assert [name for name in families if not has_job(command, f"--family {name} ")] == []
    for name in describe_formats().replace(" or", ",").split(", "):
        assert has_job("ingest", f".{name.lower()}")
