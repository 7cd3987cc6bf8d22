"""Run lessons and store their outputs: `make lessons`, or pass some notebooks' paths."""

import os
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from helpers.cli.classroom.copies import EDITION, edition_of

WIDGET = "application/vnd.jupyter.widget-view+json"


def save(path: Path) -> None:
    notebook, started = nbformat.read(path, 4), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:  # so that nobody's my_photos/ is shown
        client = NotebookClient(notebook, store_widget_state=False, record_timing=False)
        client.coalesce_streams = True
        client.execute(cwd=folder)
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        # A widget is dead without its kernel. Its line of text stays; a progress bar goes.
        cell.outputs = [
            output
            for output in cell.outputs
            if output.output_type != "display_data" or WIDGET not in output.data
        ]
        for output in cell.outputs:
            output.get("data", {}).pop(WIDGET, None)
            text = output.get("text") or output.get("data", {}).get("text/plain", "")
            if output.get("name") == "stderr" or re.search(r"(^|[\s'\"(])/\w+/\w+", text):
                sys.exit(f"{path.name} would store a warning or a path of this machine:\n{text}")
    notebook.metadata.language_info = {"name": "python"}
    notebook.metadata[EDITION] = edition_of([cell.source for cell in notebook.cells])
    nbformat.write(notebook, path)
    seconds, size = time.perf_counter() - started, path.stat().st_size
    print(f"{path.name}: {seconds:.0f} s, {size / 1e3:.0f} kB", flush=True)


if __name__ == "__main__":
    os.environ["SEETELL_SCALE"] = "bundled"  # the only photos that we may publish
    for name in sys.argv[1:]:
        save(Path(name))
