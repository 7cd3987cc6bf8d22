"""seetell export"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import nbformat

from helpers.cli.classroom.editions import EDITIONS, contents, run_for_print
from helpers.cli.options import new_run_folder
from helpers.core.files import writing
from helpers.core.outputs import Output, check_outputs
from helpers.core.paths import lesson_paths, shipped


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("editions", nargs="*", metavar="EDITION", help=f"{', '.join(EDITIONS)} (default: all)")
    add("--out", metavar="FOLDER", help="each edition gets a new folder in it (default: ./runs/…)")
    add("--lessons", nargs="+", type=int, metavar="N", help="only these lessons")
    add("--run", action="store_true", dest="afresh", help="run them first; figures come as PDF too")


def run(options: Namespace) -> None:
    editions = list(dict.fromkeys(options.editions or EDITIONS))
    if unknown := [name for name in editions if name not in EDITIONS]:
        raise ValueError(f"There is no edition {unknown[0]!r}. There are: {', '.join(EDITIONS)}.")
    paths = {int(path.name[:2]): path for path in lesson_paths()}
    if not set(options.lessons or ()) <= set(paths):
        raise ValueError(f"The lessons are numbered 0 to {max(paths)}.")
    out = Path(options.out).expanduser() if options.out else new_run_folder("export")
    check_outputs(*(Output(out / name, "edition", folder=True) for name in editions))
    lessons = {paths[n].stem: nbformat.read(paths[n], 4) for n in options.lessons or paths}
    if options.afresh:
        lessons = {name: run_for_print(notebook) for name, notebook in lessons.items()}
    for edition in editions:
        files = dict(file for lesson in lessons.items() for file in EDITIONS[edition](*lesson))
        if edition != "student":  # whoever passes the pictures on must credit them
            files["photo-credits.csv"] = shipped("data", "photos", "credits.csv").read_bytes()
        if edition in ("site", "slides"):
            files["index.html"] = contents(lessons)
        for name, content in files.items():
            with writing(out / edition / name) as scratch:
                scratch.write_bytes(content.encode() if isinstance(content, str) else content)
        print(f"{edition}: {len(files)} files in {out / edition}")
