"""Fail unless every test under tests/ passed in at least one of the given JUnit reports."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree


def defined_tests(body: list[ast.stmt], scope: str) -> Iterator[str]:
    """The tests in a module or class, named as in a report but without parameters."""
    for node in body:
        if isinstance(node, ast.ClassDef) and node.name.startswith("Test"):
            yield from defined_tests(node.body, f"{scope}.{node.name}")
        elif isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
            yield f"{scope}::{node.name}"


def main(reports: list[str]) -> int:
    reported, passed = set(), set()
    for report in reports:
        for case in ElementTree.parse(report).iter("testcase"):
            if not case.get("classname"):  # a module skipped whole: its tests are found below
                continue
            name = f"{case.get('classname')}::{case.get('name')}"
            reported.add(name)
            if all(child.tag not in {"skipped", "failure", "error"} for child in case):
                passed.add(name)
    defined = {
        name
        for path in Path("tests").rglob("*.py")
        for name in defined_tests(
            ast.parse(path.read_bytes()).body, ".".join(path.with_suffix("").parts)
        )
    }
    never_ran = defined - {name.partition("[")[0] for name in reported}
    problems = [f"passed in no environment: {name}" for name in sorted(reported - passed)]
    problems += [f"never ran: {name}" for name in sorted(never_ran)]
    print(*problems, f"{len(passed)} passed, {len(problems)} failed", sep="\n")
    return 1 if problems or not passed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
