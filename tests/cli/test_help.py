"""The listing of commands in --help."""

import re

import pytest

from daskgen import cli

GROUPS = {(): cli.main, ("pedigree",): cli.main.commands["pedigree"]}


@pytest.mark.parametrize("path", GROUPS)
def test_help_lists_every_command_on_one_line(path, run_command):
    lines = [" ".join(line.split()) for line in run_command(*path, "--help").splitlines()]
    for name, command in GROUPS[path].commands.items():
        assert f"{name} {command.short_help}" in lines
        assert f" {name} [OPTIONS]" in run_command(*path, name, "--help")


def test_help_orders_sections_and_commands(run_command):
    output = run_command("--help")
    titles = re.findall(r"^(\S.*):$", output, re.M)
    assert titles[:4] == ["Options", "Whole studies", "Stores", "Quality and imputation"]
    assert len(titles) == len(set(titles))
    assert re.search(r"\n  stats .*\n  sex-check .*\n  qc .*\n  impute ", output)
