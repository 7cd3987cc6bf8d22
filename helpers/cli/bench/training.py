"""Training the full ZFNet, beside plain and compiled PyTorch."""

import os
import tempfile
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from helpers.cli.bench.timing import (
    Side,
    Timing,
    ours,
    some_photos,
    stock,
    timed,
    unit,
    worker_counts,
)
from helpers.convnet.recipe import PAPER_RECIPE
from helpers.convnet.training import Trainer, renormalise
from helpers.convnet.zfnet import PAPER, ZFNet
from helpers.core.device import has_bfloat16, pick_device
from helpers.datasets.bundled import bundled_photos
from helpers.datasets.folders import PhotoSet, class_folder

RECIPE = replace(PAPER_RECIPE, held_out=0, schedule="cosine")


def multiplied(photos: PhotoSet, times: int, folder: Path) -> PhotoSet:
    """Copies that differ in a last byte, since a trainer leaves out exact ones."""
    if times == 1:
        return photos
    for path, n in product(photos.paths, range(times)):
        copy = folder / path.parent.name / f"{n}-{path.name}"
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(path.read_bytes() + bytes([n]))
    return class_folder(folder)


def train_epoch(side: Side) -> Timing:
    """From JPEG files at the paper's batch size, from the second epoch on."""
    photos, device = bundled_photos(), pick_device()
    if not side.peer:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            os.environ["SEETELL_CACHE"] = str(Path(scratch, "cache"))
            photos = multiplied(photos, side.times, Path(scratch, "photos"))
            trainer = Trainer(photos, PAPER, RECIPE, precision=side.precision)
            return replace(ours(side, trainer.run_epoch, len(trainer.labels)), answer=None)
    from torchvision import datasets, transforms

    steps = [transforms.Resize(256), transforms.RandomCrop(224), transforms.RandomHorizontalFlip()]
    folder = datasets.ImageFolder(photos.root, transforms.Compose([*steps, transforms.ToTensor()]))
    net = stock(ZFNet(PAPER, photos.class_names)).to(device)
    optimiser = torch.optim.SGD(net.parameters(), 0.01, 0.9)

    def epoch(workers: int) -> None:
        for x, labels in torch.utils.data.DataLoader(folder, 128, True, num_workers=workers):
            optimiser.zero_grad()
            F.cross_entropy(net(x.to(device)), labels.to(device)).backward()
            optimiser.step()
            renormalise(net)

    epoch(0)
    seconds, workers = min((timed(partial(epoch, n), 1)[0], n) for n in worker_counts())
    return Timing(seconds / len(photos), setting=f"{workers} workers")


def train_step(side: Side) -> Timing:
    """One batch of 128 that is already on the device. The answer is the last layer's gradient."""
    recipe = replace(
        RECIPE, dropout=0, initialisation="he", inputs="standardised", learning_rate=1e-6
    )
    trainer = Trainer(some_photos(128), PAPER, recipe, precision=side.precision)
    x = trainer.model.preprocessing.inputs(trainer.squares, trainer.device)
    labels, last = trainer.labels.to(trainer.device), trainer.model[-1].weight
    if not side.peer:
        timing = ours(
            side,
            lambda: [trainer.step((x, labels)) for _ in range(side.times)],
            128 * side.times,
            3,
        )
        return replace(timing, answer=unit(last.grad))
    net = stock(trainer.model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.SGD(net.parameters(), recipe.learning_rate, 0.9, fused=True)
    compiled: Any = torch.compile(net)

    def step() -> None:
        with torch.autocast(x.device.type, torch.bfloat16, bfloat16):
            loss = F.cross_entropy(compiled(x), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        renormalise(net)

    bfloat16 = has_bfloat16(x.device)
    return Timing(timed(step, 4)[0] / 128, unit(last.grad), "bfloat16" if bfloat16 else "float32")
