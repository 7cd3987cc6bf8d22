"""Running the exercise checks on handed-in notebooks. This executes the students' code."""

import csv
import json
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from helpers.core.files import read_json, writing
from helpers.core.paths import lesson_paths

CELL_SECONDS = 60
CALL = re.compile(r"""check\(\s*["'](.+?)["']""")
SHELL = re.compile(r"^\s*(!|%pip|%conda).*$", re.MULTILINE)  # must not change the teacher's set-up
# Verdicts go to a file as they come, so those before a crash still count.
RECORDER = """
import json as _json, helpers.exercises as _exercises
def _recording(name, answer, _check=_exercises.check):
    verdict = _check(name, answer)
    with open({path!r}, "a", encoding="utf-8") as file:
        print(_json.dumps([name, verdict.passed, verdict.message]), file=file)
    return verdict
_exercises.check = _recording
"""


def _code(path: Path) -> list[str]:
    try:
        cells = read_json(path)["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except (KeyError, TypeError):
        raise ValueError(f"{path.name} is not a notebook.") from None


def mark(path: Path) -> list[dict[str, str]]:
    """One row for each exercise of the lesson that this notebook is a copy of."""
    try:
        cells = _code(path)
    except (ValueError, OSError) as error:
        return [{"result": "unreadable", "message": str(error).replace(str(path), path.name)}]
    lessons = {lesson.stem: _code(lesson) for lesson in lesson_paths()}
    asked = {name: CALL.findall("\n".join(code)) for name, code in lessons.items()}
    tried = set(CALL.findall("\n".join(cells)))
    lesson = max(asked, key=lambda name: len(tried & set(asked[name])))
    if not tried & set(asked[lesson]):
        return [{"result": "unreadable", "message": "It holds no exercise of any lesson."}]

    # Of the lesson's own cells, only its imports and definitions can matter to an answer.
    given = lessons[lesson]
    own = [cell for cell in cells if cell not in given or CALL.search(cell) or _defines(cell)]
    verdicts, trouble = _run([given[0], *own])
    messages = [verdicts[name][1] if name in verdicts else why for name, why in trouble.items()]
    if any("NameError" in message for message in messages):  # it uses the lesson's data after all
        verdicts, trouble = _run(cells)
    rows = []
    for name in asked[lesson]:
        passed, message = verdicts.get(name, (None, trouble.get(name, "Its check is gone.")))
        result = {True: "passed", False: "failed", None: "not checked"}[passed]
        result = "not tried" if message == "Not tried yet." else result
        rows.append({"lesson": lesson, "exercise": name, "result": result, "message": message})
    return rows


def _defines(cell: str) -> bool:
    return cell.startswith(("def ", "class ", "import ", "from "))


def _run(cells: list[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Each check's last verdict; and for each that was called for, why it may not have come."""
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, ".verdicts")).touch()
        sources = [
            RECORDER.format(path=str(log)),
            *(SHELL.sub("", c) for c in cells if "google.colab" not in c),
        ]
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
        client = NotebookClient(
            notebook,
            timeout=CELL_SECONDS,
            interrupt_on_timeout=True,
            error_on_timeout={"ename": "KeyboardInterrupt", "evalue": "", "traceback": []},
            shutdown_kernel="immediate",  # a cell may ignore the interrupt
            allow_errors=True,
            store_widget_state=False,
        )
        with suppress(DeadKernelError, CellTimeoutError):
            client.execute(cwd=folder)
        lines = map(json.loads, log.read_text(encoding="utf-8").splitlines())
        verdicts = {name: (passed, message) for name, passed, message in lines}
    trouble: dict[str, str] = {}
    for cell in notebook.cells:
        errors = [f"{o.ename}: {o.evalue}" for o in cell.outputs if o.output_type == "error"]
        why = next((error for error in errors if "KeyboardInterrupt" not in error), None)
        why = why or f"Its check was not reached within {CELL_SECONDS} s, or Python crashed."
        trouble |= dict.fromkeys(CALL.findall(cell.source), why)
    return verdicts, trouble


def save_marks(rows: Iterable[dict[str, str]], path: Path) -> None:
    def as_text(value: str) -> str:  # or a spreadsheet would run a file called "=1+1.ipynb"
        return "'" + value if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    # With a byte-order mark, which tells Excel that it is UTF-8.
    with writing(path) as scratch, scratch.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, ["file", "lesson", "exercise", "result", "message"])
        writer.writeheader()
        writer.writerows({key: as_text(value) for key, value in row.items()} for row in rows)
