"""seetell train, for a ZFNet"""

from argparse import Namespace
from pathlib import Path
from typing import Any

from helpers.cli.options import overridden
from helpers.cli.survey import announce
from helpers.convnet.modern import MODERN_RECIPE, WIDE, ModernRecipe, ModernTrainer
from helpers.convnet.recipe import COURSE_RECIPE, PAPER_RECIPE
from helpers.convnet.runs import default_folder, train
from helpers.convnet.training import Trainer
from helpers.convnet.zfnet import ALEXNET, COURSE, PAPER
from helpers.core.distributed import is_rank_zero
from helpers.datasets.folders import photo_folder, train_and_val
from helpers.datasets.preprocessing import Fit
from helpers.datasets.sources import locate

NETS = {"course": COURSE, "paper": PAPER, "alexnet": ALEXNET, "wide": WIDE}
RECIPES = {"course": COURSE_RECIPE, "paper": PAPER_RECIPE, "modern": MODERN_RECIPE}
MANY_CLASSES = 100  # with more, the course recipe sits at chance for epochs


def run(options: Namespace, given: dict[str, Any]) -> None:
    photos, val = train_and_val(*locate(options.data))
    more = photo_folder(*locate(options.unlabelled)) if options.unlabelled else None
    announce(photos, val, more)
    modern = options.teacher or len(photos.class_names) > MANY_CLASSES
    recipe = RECIPES[options.recipe or ("modern" if modern else "course")]
    net, recipe = overridden(NETS[options.net], given), overridden(recipe, given)
    fit: Fit = options.fit or "crop"
    common = photos, net, recipe, fit, options.seed, options.precision, options.device
    if isinstance(recipe, ModernRecipe):
        trainer: Trainer = ModernTrainer(*common, options.teacher, more)
    elif options.teacher or options.unlabelled or options.blotches is not None:
        raise ValueError("--teacher, --unlabelled and --blotches need --recipe modern.")
    else:
        trainer = Trainer(*common)
    folder = options.out or default_folder(trainer)
    trainer.model.name = options.name or f"ZFNet {Path(folder).resolve().name}"
    if is_rank_zero():
        aside = len(trainer.held_out)
        print(f"{trainer.photos}, {aside} set aside. The run is in {folder}", flush=True)

    def report(line: dict[str, Any]) -> None:
        held_out = f", held-out top-1 {line['held_out']['top1']:.1f}%" if "held_out" in line else ""
        speed = len(trainer.rows) / max(line["seconds"], 0.01)
        print(
            f"epoch {line['epoch']}/{recipe.epochs}: loss {line['loss']:.3f}{held_out}, "
            f"{speed:.0f} photos/s",
            flush=True,
        )

    results = train(trainer, folder, val, report, options.command, options.note).results
    if is_rank_zero():
        for split in (split for split in ("train", "val") if split in results):
            print(f"{split}: top-1 {results[split]['top1']}%, top-5 {results[split]['top5']}%")
        print(f"Open it with load_model({str(folder)!r}).")
