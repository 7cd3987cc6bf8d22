"""The `seetell` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import io
import shlex
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

COMMANDS = {
    "lab": "open the lessons in JupyterLab",
    "check": "check that this machine can run the course, or mark handed-in notebooks",
    "fetch": "download data sets and pretrained weights",
    "train": "train a ZFNet on a folder of classes, or an FCLN on described regions",
    "probe": "run one of the first paper's probes on a folder of photos",
    "ablate": "train the twelve variants of the paper's Table 2",
    "transfer": "fit a classifier on frozen features and score it",
    "overlap": "find photos that two sets share",
    "caption": "find regions in photos and describe them",
    "evaluate": "score a dense captioner, or a results.json",
    "search": "find the photos in a folder that fit a phrase",
    "export": "make a student edition, slides, a site or figure files",
    "bench": "time the package beside its peers",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows pipes in cp1252, which lacks "ř"
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser("seetell", description="See and Tell: how convnets see.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:  # the others' imports would only slow this one down
            module = import_module(f"helpers.cli.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    options.command = shlex.join(["seetell", *map(_without_folders, arguments)])
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"seetell: {message}", file=sys.stderr)
            return options.run(options) or 0
    except (OSError, ValueError, FloatingPointError, ModuleNotFoundError) as error:
        print(f"seetell: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        resumes = arguments[0] in ("train", "ablate", "transfer", "search")
        print("\nseetell: stopped." + " The same command goes on." * resumes, file=sys.stderr)
        return 130


def _without_folders(argument: str) -> str:
    """Records get shared, and an absolute path would give away its owner's name."""
    flag, equals, value = argument.partition("=") if argument[:2] == "--" else ("", "", argument)
    return flag + equals + Path(value).name if Path(value).is_absolute() else argument
