"""seetell ablate"""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from helpers.cli.options import add_run_options, positive
from helpers.cli.survey import announce
from helpers.convnet.recipe import COURSE_RECIPE, PAPER_RECIPE
from helpers.convnet.runs import run_of
from helpers.convnet.training import Trainer
from helpers.convnet.zfnet import Architecture
from helpers.core.files import fingerprint
from helpers.core.outputs import any_folder, check_outputs
from helpers.core.records import record_output
from helpers.datasets.folders import train_and_val
from helpers.datasets.sources import locate
from helpers.experiments.ablation import BASES, TABLE_2, ablate


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", help="a folder with train/ and val/, or a data set's name")
    parser.add_argument("--out", help="the record's file (default: beside the runs)")
    parser.add_argument("--epochs", type=positive, help="default: 25, or 70 with --full")
    parser.add_argument(
        "--size", type=positive, help="input side (default: 96, or 224 with --full)"
    )
    parser.add_argument("--seeds", type=positive, default=2, help="runs of each base net")
    parser.add_argument("--fit", choices=("crop", "squash"), default="crop", help="how to square")
    parser.add_argument("--full", action="store_true", help="the paper's widths and recipe")
    add_run_options(parser)


def run(options: Namespace) -> None:
    check_outputs(any_folder("runs"), record_output(options.out, "ablation"))
    photos, val = train_and_val(*locate(options.data))
    announce(photos, val)
    if val is None:
        raise ValueError(f"{options.data} needs a train/ of classes, and a val/ of other photos.")
    recipe = PAPER_RECIPE if options.full else replace(COURSE_RECIPE, epochs=25)
    recipe = replace(recipe, epochs=options.epochs or recipe.epochs)
    size = options.size or (224 if options.full else 96)

    def make_trainer(architecture: Architecture, seed: int) -> Trainer:
        net = replace(architecture if options.full else architecture.narrowed(), size=size)
        return Trainer(photos, net, recipe, options.fit, seed, options.precision, options.device)

    def report(row: dict[str, Any]) -> None:
        scores = f"top-1 {row['val']['top1']:.1f}%, ten crops {row['val_ten_crops']['top1']:.1f}%"
        print(f"{row['name']:28} seed {row['seed']}  {scores}", flush=True)

    mark = fingerprint(photos.describe(), repr(recipe), size, options.fit, options.seed)
    folder = Path("runs") / f"ablation-{mark[:8]}"
    first = run_of(make_trainer(TABLE_2[BASES[0]].architecture, options.seed))
    if not any(map(first.is_in, folder.glob("*"))):  # 0.2 named it after the settings alone
        folder = Path("runs") / f"ablation-{fingerprint(mark, first.identity)[:8]}"
    seeds = list(range(options.seed, options.seed + options.seeds))
    record = ablate(make_trainer, val, seeds, folder, report, options.note)
    record.command = options.command
    record.save(out := options.out or folder / f"ablation-{options.seeds}-seeds.json")
    print(f"The record is {out}")
