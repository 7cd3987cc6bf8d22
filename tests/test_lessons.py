"""The notebooks as documents, and their exercises. nbval runs the lessons themselves."""

import os
import re

import nbformat
import pytest
import torch

from helpers.cli.classroom.copies import EDITION, edition_of
from helpers.core.paths import shipped
from helpers.exercises import EXERCISES, check
from helpers.exercises.checking import UNTRIED, Function

LESSONS = {
    path.stem: nbformat.read(path, 4)
    for path in sorted(shipped("notebooks").glob("[0-9][0-9]_*[a-z].ipynb"))
}
FOUND = {
    re.search(r'check\(\s*"(.+?)"', cells[n + 1].source)[1]: cells[n : n + 3]
    for cells in (lesson.cells for lesson in LESSONS.values())
    for n, cell in enumerate(cells)
    if cell.metadata.get("tags") == ["exercise"]
}

as_published = pytest.mark.skipif(not os.environ.get("CI"), reason="a learner may have edited them")


def verdict(answer_cell, solution=""):
    *definitions, call = answer_cell.source.splitlines()
    scope = {"torch": torch, "F": torch.nn.functional, "check": check}
    exec("\n".join([*definitions, solution]), scope)
    return eval(call, scope)


def test_every_check_belongs_to_one_exercise():
    assert sorted(FOUND) == sorted(EXERCISES) and len(FOUND) >= 3 * len(LESSONS)


@pytest.mark.parametrize("name", FOUND)
def test_the_solution_passes(name):
    prompt, answer, solution = FOUND[name]
    assert (answer.metadata.tags, solution.metadata.tags) == (["answer"], ["solution"])
    assert re.search(r"\(\d+ min\)", prompt.source) and "<summary>Hint" in prompt.source
    assert verdict(answer, re.search(r"(?s)```python\n(.*?)```", solution.source)[1])


@as_published
@pytest.mark.parametrize("name", FOUND)
def test_the_stub_does_not(name):
    prompt, answer, _ = FOUND[name]
    assert not verdict(answer)
    assert (verdict(answer) == UNTRIED) == ("Find the bug" not in prompt.source)


@pytest.mark.parametrize("name", EXERCISES)
def test_typical_mistakes_are_named(name):
    exercise = EXERCISES[name]
    if isinstance(exercise, Function):
        for why, slip in exercise.slips.items():
            assert why in check(name, slip).message
        assert "raised ZeroDivisionError" in check(name, lambda *_: 1 / 0).message
        assert not check(name, lambda *_: "a word")
    else:
        assert exercise.advice in check(name, exercise.truth() * 1.1 + 0.01).message
        assert "one number" in check(name, "many").message


@as_published
@pytest.mark.parametrize("name", LESSONS)
def test_a_lesson_is_stored_whole_and_its_links_lead_somewhere(name):
    cells = LESSONS[name].cells
    code = [cell for cell in cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert LESSONS[name].metadata[EDITION] == edition_of([cell.source for cell in cells])
    assert sum("SCALE = default_scale()" in cell.source for cell in code) == 1
    kinds = [kind for cell in code for output in cell.outputs for kind in output.get("data", {})]
    assert sum(kind.startswith("image/") for kind in kinds) >= 3
    links = re.findall(r"\]\((\w+)\.ipynb\)", " ".join(cell.source for cell in cells))
    assert links and set(links) <= set(LESSONS)
