"""seetell train"""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace

from helpers.cli import train_fcln, train_zfnet
from helpers.cli.options import add_run_options, positive
from helpers.cli.survey import means_regions
from helpers.core.distributed import process_group
from helpers.core.outputs import any_folder, check_outputs
from helpers.core.runs import run_output

SHARED = {
    "epochs": int,
    "batch_size": int,
    "learning_rate": float,
    "weight_decay": float,
    "dropout": float,
    "held_out": float,
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", help="a folder of classes or of described regions, or a set's name")
    add("--out", help="the run's folder (default: one under ./runs/)")
    add("--name", help="what figures call this model (default: its folder's name)")
    nets = [*train_zfnet.NETS, *train_fcln.NETS]
    add("--net", choices=nets, help="default: the course ZFNet, or fcln for a folder of regions")
    words = "default: an FCLN's own; for a ZFNet course, or modern with a teacher or 101+ classes"
    add("--recipe", choices=sorted({*train_zfnet.RECIPES, *train_fcln.RECIPES}), help=words)
    add("--size", type=positive, help="the input's side in pixels; for an FCLN, its longer side")
    for name, kind in SHARED.items():
        values = [getattr(side.RECIPES["course"], name) for side in (train_zfnet, train_fcln)]
        words = f"in the course recipe: {values[0]} for a ZFNet, {values[1]} for an FCLN"
        add(f"--{name.replace('_', '-')}", type=kind, help=words)
    add_run_options(parser)

    add = parser.add_argument_group("for a ZFNet").add_argument
    zfnet = [
        add("--maps", type=int, nargs=5, metavar="N", help="widths of layers 1-5"),
        add("--units", type=int, nargs=2, metavar="N", help="widths of layers 6-7"),
        add("--fit", choices=("crop", "squash"), help="how to square a photo (default: crop)"),
        add("--max-rms", type=float, help="filters are scaled back to this (default: 0.1)"),
        add("--teacher", metavar="NAME", help="learn from this too: timm/resnet18.a1_in1k, say"),
        add("--unlabelled", metavar="FOLDER", help="more photos, for the teacher to speak of"),
        add("--blotches", type=float, help="the modern recipe's colour noise (default: 0.6)"),
    ]
    add = parser.add_argument_group("for an FCLN").add_argument
    fcln = [
        add("--from", dest="start", metavar="MODEL", help="teach this captioner your things: fcln"),
        add("--split", choices=("train", "all"), help="'all' takes every photo, unfiltered"),
        add("--min-count", type=positive, help="rarer words become <UNK> (course 4, paper 15)"),
        add("--finetune-after", type=int, metavar="EPOCHS", help="unfreeze the CNN; -1 is never"),
        add("--proposals", dest="proposal_source", choices=("learned", "edgeboxes")),
        add(
            "--box-gradient",
            action=BooleanOptionalAction,
            help="through the sampler (default: on in the paper recipe)",
        ),
    ]
    parser.set_defaults(only={"a ZFNet": zfnet, "an FCLN": fcln})


def run(options: Namespace) -> None:
    if options.start is not None:
        train_fcln.check_from(options)
        options.net = "fcln"
    if not options.net:
        options.net = "fcln" if means_regions(options.data) else "course"
    given = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in vars(options).items()
        if value is not None
    }
    side, other = (train_fcln, "a ZFNet") if "fcln" in options.net else (train_zfnet, "an FCLN")
    if stray := [flag.option_strings[0] for flag in options.only[other] if flag.dest in given]:
        raise ValueError(f"{stray[0]} is for {other}, and --net is {options.net}.")
    if options.recipe and options.recipe not in side.RECIPES:
        raise ValueError(f"--recipe {options.recipe} is for {other}, and --net is {options.net}.")
    check_outputs(run_output(options.out) if options.out else any_folder("runs"))
    with process_group(options.device) as options.device:
        side.run(options, given)
