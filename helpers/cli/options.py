"""Options that several commands share."""

import os
import time
from argparse import ArgumentParser, ArgumentTypeError
from dataclasses import fields, replace
from pathlib import Path
from typing import Any


def new_run_folder(kind: str) -> Path:
    """A place under ./runs/ that no other run has. It is made when something is written to it."""
    return Path("runs") / f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"


def overridden(settings: Any, given: dict[str, Any]) -> Any:
    """A dataclass of settings, with those that were given on the command line."""
    return replace(settings, **{f.name: given[f.name] for f in fields(settings) if f.name in given})


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_run_options(parser: ArgumentParser, precision: str = "fastest") -> None:
    parser.add_argument("--seed", type=int, default=0)
    add_device_options(parser, precision)
    add_note(parser)


def add_device_options(parser: ArgumentParser, precision: str = "fastest") -> None:
    parser.add_argument("--device", help="cuda, mps or cpu (default: the first that is present)")
    parser.add_argument(
        "--precision",
        choices=("fastest", "float32", "bfloat16"),
        default=precision,
        help=f"'fastest' is bfloat16 where the hardware has it (default: {precision})",
    )


def add_note(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--note", default="", help="for the record: how this copy differs from the publisher's"
    )
