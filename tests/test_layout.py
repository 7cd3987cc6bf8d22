"""The package as something to read: which way imports run, and the manual's reading path."""

import ast
import re
import subprocess
import sys

import pytest

import helpers
from helpers.core.paths import PACKAGE, shipped

ORDER = "core datasets convnet probes densecap experiments show exercises cli".split()


@pytest.mark.parametrize("folder", ORDER)
def test_imports_run_one_way(folder):
    trees = [ast.parse(path.read_bytes()) for path in (PACKAGE / folder).rglob("*.py")]
    modules = {n.module for tree in trees for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)}
    used = {module.split(".")[1] for module in modules if module.startswith("helpers.")}
    assert trees and used <= set(ORDER[: ORDER.index(folder) + 1])


def test_boxes_need_nothing_else_of_the_package():
    code = "import sys, helpers.densecap.boxes; print(*(m for m in sys.modules if 'helpers.' in m))"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert {m for m in loaded.split() if m.startswith("helpers.")} == {
        "helpers.densecap",
        "helpers.densecap.boxes",
    }


def test_each_file_of_the_reading_path_names_its_section_and_lesson():
    manual = shipped("docs", "package.md").read_text(encoding="utf-8")
    files = re.findall(r"^\| \d+ \| \[`(\S+\.py)`", manual, re.MULTILINE)
    assert len(files) >= 13
    for file in files:
        opening = ast.get_docstring(ast.parse((PACKAGE / file).read_bytes()))
        assert "§" in opening and re.search(r"[Ll]essons? \d\d", opening), file


def test_every_name_of_the_front_door_is_there():
    for name in helpers.__all__:
        assert getattr(helpers, name).__name__.endswith(name)
