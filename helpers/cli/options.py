"""Options that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_run_options(parser: ArgumentParser, precision: str = "fastest") -> None:
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", help="cuda, mps or cpu (default: the first that is present)")
    parser.add_argument(
        "--precision",
        choices=("fastest", "float32", "bfloat16"),
        default=precision,
        help=f"'fastest' is bfloat16 where the hardware has it (default: {precision})",
    )
    parser.add_argument(
        "--note", default="", help="for the record: how this copy differs from the publisher's"
    )
