"""The three scales of a lesson, and the photos that each one means."""

import os
import random
from pathlib import Path

from helpers.core.paths import PathLike
from helpers.datasets.bundled import bundled_photos
from helpers.datasets.folders import PhotoSet, photo_folder, train_and_val
from helpers.datasets.sources import locate

SETS = {
    "laptop": {"look": "imagenette", "train": "imagenette", "transfer": "caltech101"},
    "paper": {"look": "imagenet", "train": "imagenet", "transfer": "caltech256"},
}


def default_scale() -> str:
    """$SEETELL_SCALE, or "bundled"."""
    return os.environ.get("SEETELL_SCALE") or "bundled"


def lesson_photos(scale: str, folder: PathLike | None = None, purpose: str = "look") -> PhotoSet:
    """`folder` if it is given, else this scale's photos to "look" at, "train" or "transfer" to."""
    if scale != "bundled" and scale not in SETS:
        raise ValueError(f"The scale is 'bundled', 'laptop' or 'paper', not {scale!r}.")
    if folder is not None:
        return photo_folder(folder) if purpose == "look" else train_and_val(folder)[0]
    if scale == "bundled":
        return bundled_photos()
    train, val = train_and_val(*locate(SETS[scale][purpose]))
    return val if val and purpose == "look" else train


def example(photos: PhotoSet, stem: str) -> Path:
    """The photo that a lesson's text is about or, in another set, an announced stand-in."""
    try:
        return photos.find(stem)
    except FileNotFoundError:
        path = random.Random(stem).choice(photos.paths)
        print(f"{photos.name} has no {stem}, so this uses {path.name}.")
        return path
