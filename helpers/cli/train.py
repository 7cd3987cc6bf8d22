"""seetell train"""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from helpers.cli.options import add_run_options, positive
from helpers.convnet.recipe import COURSE_RECIPE, PAPER_RECIPE
from helpers.convnet.runs import default_folder, train
from helpers.convnet.training import Trainer
from helpers.convnet.zfnet import ALEXNET, COURSE, PAPER
from helpers.datasets.folders import train_and_val
from helpers.datasets.sources import locate

NETS = {"course": COURSE, "paper": PAPER, "alexnet": ALEXNET}
RECIPES = {"course": COURSE_RECIPE, "paper": PAPER_RECIPE}
RECIPE_OPTIONS = {
    "epochs": int,
    "batch_size": int,
    "learning_rate": float,
    "weight_decay": float,
    "dropout": float,
    "max_rms": float,
    "held_out": float,
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data", help="a folder of classes, one with train/ and val/, or a set's name"
    )
    parser.add_argument("--out", help="the run's folder (default: one under ./runs/)")
    parser.add_argument("--name", help="what figures call this model (default: its folder's name)")
    parser.add_argument("--net", choices=NETS, default="course")
    parser.add_argument("--maps", type=int, nargs=5, metavar="N", help="widths of layers 1-5")
    parser.add_argument("--units", type=int, nargs=2, metavar="N", help="widths of layers 6-7")
    parser.add_argument("--size", type=positive, help="the input's side in pixels (default: 224)")
    parser.add_argument("--fit", choices=("crop", "squash"), default="crop", help="how to square")
    parser.add_argument("--recipe", choices=RECIPES, default="course")
    for name, kind in RECIPE_OPTIONS.items():
        defaults = ", ".join(f"{key} {getattr(recipe, name)}" for key, recipe in RECIPES.items())
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=f"default: {defaults}")
    add_run_options(parser)


def run(options: Namespace) -> None:
    given: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in vars(options).items()
        if value is not None
    }
    net = replace(
        NETS[options.net], **{k: given[k] for k in ("maps", "units", "size") if k in given}
    )
    recipe = replace(RECIPES[options.recipe], **{k: given[k] for k in RECIPE_OPTIONS if k in given})
    photos, val = train_and_val(*locate(options.data))
    trainer = Trainer(
        photos, net, recipe, options.fit, options.seed, options.precision, options.device
    )
    folder = options.out or default_folder(trainer)
    trainer.model.name = options.name or f"ZFNet {Path(folder).resolve().name}"
    print(
        f"{trainer.photos}, {len(trainer.held_out)} set aside. The run is in {folder}", flush=True
    )

    def report(line: dict[str, Any]) -> None:
        held_out = f", held-out top-1 {line['held_out']['top1']:.1f}%" if "held_out" in line else ""
        speed = len(trainer.rows) / max(line["seconds"], 0.01)
        print(
            f"epoch {line['epoch']}/{recipe.epochs}: loss {line['loss']:.3f}{held_out}, "
            f"{speed:.0f} photos/s",
            flush=True,
        )

    results = train(trainer, folder, val, report, options.command, options.note).results
    for split in ("train", "val"):
        if split in results:
            print(f"{split}: top-1 {results[split]['top1']}%, top-5 {results[split]['top5']}%")
    print(f"Open it with load_model({str(folder)!r}).")
