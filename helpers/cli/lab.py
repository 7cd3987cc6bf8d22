"""seetell lab"""

import os
import shutil
import signal
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from helpers.core.files import writing
from helpers.core.paths import in_checkout, lesson_paths, shipped

FIRST_LESSON = "00_start_here.ipynb"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", help="copy the lessons here and work on the copies; edits are kept"
    )
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.add_argument("--no-browser", action="store_true")
    parser.add_argument("--port", type=int)


def copy_lessons(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for lesson in lesson_paths():
        if not (folder / lesson.name).exists():
            with writing(folder / lesson.name) as scratch:
                shutil.copyfile(lesson, scratch)


def run(options: Namespace) -> int:
    folder = Path(options.folder or (shipped("notebooks") if in_checkout() else "see-and-tell"))
    copy_lessons(folder := folder.expanduser())
    print(f"The lessons are in {folder}", flush=True)
    if options.copy_only:
        return 0
    command = [sys.executable, "-m", "jupyterlab", FIRST_LESSON, "--ip=localhost"]
    command += [f"--LabApp.default_url=/lab/tree/{FIRST_LESSON}"]
    command += ["--no-browser"] * options.no_browser
    command += [f"--port={options.port}"] * bool(options.port)
    command += ["--allow-root"] * (hasattr(os, "geteuid") and os.geteuid() == 0)  # in a container
    with subprocess.Popen(command, cwd=folder) as server:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Jupyter answers Ctrl-C itself
        signal.signal(signal.SIGTERM, lambda *_: server.terminate())
        return server.wait()
