"""What the command line imports and leaves unmodified, checked in a fresh interpreter."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import daskgen as dg

NEW_COMMAND = """
from daskgen.cli.group import Section, main

@main.declare_command("greet", section=Section.STORES, summary="Print a greeting.", writes=None)
def run_greet():
    print("hello")
"""
RUN_THEN_CHECK = """
import gc, sys
from daskgen.cli import run
try:
    run()
except SystemExit as stop:
    assert stop.code == 0
{}
print("checked")
"""
NO_PATCHES = """
import dask.array, numpy
assert gc.isenabled() and gc.get_freeze_count() == 0
assert None not in sys.modules.values()
assert numpy.testing is sys.modules["numpy.testing"]
assert "numpy.sum" in dask.array.sum.__doc__
"""


def run_python(*arguments, cwd=None):
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=cwd)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("path", [(), ("gwas",), ("pedigree", "risk")])
def test_help_imports_no_array_library(path):
    code = RUN_THEN_CHECK.format("assert not {'numpy', 'dask', 'pandas'} & set(sys.modules)")
    assert run_python("-c", code, *path, "--help").endswith("checked\n")


def test_command_patches_nothing_and_returns(calls, ingest_calls, tmp_path):
    ingest_calls(calls)
    output = run_python("-c", RUN_THEN_CHECK.format(NO_PATCHES), "info", tmp_path / "cohort.vcz")
    assert "variants: 600" in output and output.endswith("checked\n")


def test_new_command_module_is_listed_and_runs(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(dg.__file__).parent, tmp_path / "daskgen", ignore=ignore)
    (tmp_path / "daskgen/cli/commands/greeting.py").write_text(NEW_COMMAND)
    sections = run_python("-m", "daskgen", "--help", cwd=tmp_path).split("\n\n")
    assert [text.partition(":")[0] for text in sections if "Print a greeting." in text] == [
        "Stores"
    ]
    assert run_python("-m", "daskgen", "greet", cwd=tmp_path) == "hello\n"
