"""Locate daskgen and the peer programs, and read their versions."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import DASKGEN


class Tool(NamedTuple):
    command: list[str]
    version: str


def find_tools(plink2: str, pcaone: str, sgkit_python: str) -> dict[str, Tool]:
    """The programs that are installed, by the names that rows use."""
    bin_directory = Path(sys.executable).parent
    sgkit_script = str(Path(__file__).with_name("sgkit_side.py"))
    sgkit_version = "from importlib.metadata import version; print(version('sgkit'))"
    candidates = {
        "daskgen": ([DASKGEN], ["--version"]),
        "plink2": ([plink2], ["--version"]),
        "PCAone": ([pcaone], ["--help"]),
        "bio2zarr": ([str(bin_directory / "vcf2zarr")], ["--version"]),
        "sgkit": ([sgkit_python, sgkit_script], ["-c", sgkit_version]),
    }
    tools = {}
    for name, (command, query) in candidates.items():
        if shutil.which(command[0]):
            output = subprocess.run([command[0], *query], capture_output=True, text=True).stdout
            if version := re.search(r"\d+\.\d+[\w.+-]*( .*\d{4}\))?", output):
                tools[name] = Tool(command, version.group())
    return tools
