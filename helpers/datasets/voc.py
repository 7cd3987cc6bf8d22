"""PASCAL VOC 2012's classification task, where a photo can show several classes."""

from pathlib import Path

import torch
from torch import Tensor

from helpers.core.paths import PathLike
from helpers.datasets.folders import PhotoSet


def is_voc(folder: PathLike) -> bool:
    return Path(folder, "ImageSets", "Main").is_dir()


def voc_split(folder: PathLike, split: str) -> tuple[PhotoSet, Tensor]:
    """The photos of "train" or "val", and photos×classes: 1 present, −1 absent, 0 difficult."""
    lists = sorted(Path(folder, "ImageSets", "Main").glob(f"[!.]*_{split}.txt"))
    if not lists:
        raise FileNotFoundError(f"{folder} has no ImageSets/Main/<class>_{split}.txt.")
    marks = [_read_list(path) for path in lists]
    ids = sorted(set().union(*marks))
    for path, listed in zip(lists, marks, strict=True):
        if missing := sorted(set(ids) - set(listed)):
            raise ValueError(f"{path} does not list {missing[0]}, which other classes' lists do.")
    root = Path(folder, "JPEGImages")
    paths = [root / f"{name}.jpg" for name in ids]
    if absent := [path for path in paths if not path.is_file()]:
        raise FileNotFoundError(f"{len(absent)} listed photo(s) are missing, such as {absent[0]}.")
    names = [path.stem.removesuffix(f"_{split}") for path in lists]
    present = torch.tensor([[listed[name] for listed in marks] for name in ids])
    return PhotoSet(f"VOC {split}", root, paths, class_names=names), present


def _read_list(path: Path) -> dict[str, int]:
    marks: dict[str, int] = {}
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), start=1):
        match line.split():
            case []:
                continue
            case [name, ("1" | "0" | "-1") as mark] if name not in marks:
                marks[name] = int(mark)
            case _:
                raise ValueError(f"{path}, line {number}: expected a new id, then 1, 0 or -1.")
    return marks
