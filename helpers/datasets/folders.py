"""Sets of photo files, and folders that hold one subfolder for each class."""

import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from helpers.core.files import file_stat, file_version, fingerprint
from helpers.core.paths import PathLike, shipped
from helpers.datasets.images import find_photos, is_visible

# Imagenette's folders are WordNet ids, and sorting them gives the order of the classes.
IMAGENETTE = {
    "n01440764": "tench",
    "n02102040": "English springer",
    "n02979186": "cassette player",
    "n03000684": "chain saw",
    "n03028079": "church",
    "n03394916": "French horn",
    "n03417042": "garbage truck",
    "n03425413": "gas pump",
    "n03445777": "golf ball",
    "n03888257": "parachute",
}


@dataclass(frozen=True)
class PhotoSet:
    """Photo files under `root`. `labels` is empty when they have no classes."""

    name: str
    root: Path
    paths: Sequence[Path]
    labels: Sequence[int] = ()
    class_names: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        classes = f" in {len(self.class_names)} classes" if self.labels else ""
        return f"{self.name}: {len(self):,} photos{classes}"

    @property
    def files(self) -> list[str]:
        """Names below `root`, the same on every machine."""
        return [path.relative_to(self.root).as_posix() for path in self.paths]

    def find(self, stem: str) -> Path:
        """The photo with this name, less its suffix."""
        if found := [path for path in self.paths if path.stem == stem]:
            return found[0]
        raise FileNotFoundError(f"There is no photo called {stem!r} in {self.name}.")

    def subset(self, indices: Iterable[int]) -> "PhotoSet":
        indices = list(indices)
        labels = [self.labels[i] for i in indices] if self.labels else []
        return replace(self, paths=[self.paths[i] for i in indices], labels=labels)

    def sample(self, most: int, seed: int = 0) -> "PhotoSet":
        """At most `most` photos, drawn at random. The name says so if any were left out."""
        if len(self) <= most:
            return self
        drawn = self.subset(sorted(random.Random(seed).sample(range(len(self)), most)))
        return replace(drawn, name=f"a sample of {self.name}")

    def shuffled_classes(self, seed: int) -> list[list[int]]:
        """For each class, the indices of its photos in a seeded random order."""
        classes: list[list[int]] = [[] for _ in self.class_names]
        for index in random.Random(seed).sample(range(len(self)), len(self)):
            classes[self.labels[index]].append(index)
        return classes

    def describe(self, note: str = "") -> dict[str, Any]:
        """For records. `note` says how this copy differs from the publisher's."""
        sizes = [file_stat(path).st_size for path in self.paths]
        mark = fingerprint(self.files, sizes, list(self.labels))
        return {"name": self.name, "photos": len(self), "fingerprint": mark, "note": note}

    def version(self) -> str:
        """For caches: changes when any file is edited, moved, added or removed."""
        return fingerprint([file_version(path) for path in self.paths])


def photo_folder(folder: PathLike, name: str | None = None) -> PhotoSet:
    """All photos under a folder, without classes."""
    root = Path(folder).expanduser()
    if not (paths := find_photos(root)):
        raise ValueError(f"There are no photos in {root}.")
    return PhotoSet(name or root.resolve().name, root, paths)


def class_folder(folder: PathLike, name: str | None = None) -> PhotoSet:
    """Photos labelled by the subfolder they are in. Classes are in the folders' sorted order."""
    root = Path(folder).expanduser()
    classes = {name: find_photos(root / name) for name in _subfolders(root)}
    if classes.get("runs") == []:  # our own output, when a command is run inside the folder
        del classes["runs"]
    names = list(classes)
    if empty := [name for name, paths in classes.items() if not paths]:
        raise ValueError(f"These class folders of {root} hold no photos: {', '.join(empty)}.")
    if len(classes) < 2:
        raise ValueError(f"{root} needs one subfolder of photos for each class, and two at least.")
    return PhotoSet(
        name or root.resolve().name,
        root,
        [path for paths in classes.values() for path in paths],
        [label for label, paths in enumerate(classes.values()) for _ in paths],
        _readable_names(names),
    )


def imagenet_classes() -> list[str]:
    """The 1,000 names, in the order of the logits."""
    # A copy of torchvision's list, because importing torchvision adds seconds to every lesson.
    return shipped("data", "imagenet-classes.txt").read_text(encoding="utf-8").splitlines()


def _readable_names(folders: list[str]) -> list[str]:
    """Words in place of WordNet ids, for Imagenette's folders and for all of ImageNet's."""
    if set(folders) <= set(IMAGENETTE):
        return [IMAGENETTE[folder] for folder in folders]
    all_ids = len(folders) == 1000 and all(re.fullmatch(r"n\d{8}", name) for name in folders)
    is_imagenet = all_ids and (folders[0], folders[-1]) == ("n01440764", "n15075141")
    return imagenet_classes() if is_imagenet else folders


def train_and_val(folder: PathLike, name: str | None = None) -> tuple[PhotoSet, PhotoSet | None]:
    """A class folder; or the `train/` inside it, with its `val/`, `valid/` or `test/` if any."""
    root = Path(folder).expanduser()
    name = name or root.resolve().name
    parts = {part.lower(): part for part in _subfolders(root)}
    training = parts.get("train") or parts.get("training")
    if not training or not _subfolders(root / training):  # a class may be called "train"
        return class_folder(root, name), None
    train = class_folder(root / training, f"{name} {training}")
    held = [parts[part] for part in ("val", "valid", "validation", "test") if part in parts]
    if not held or not _subfolders(root / held[0]):  # a competition's test/ has no labels
        return train, None
    val = class_folder(root / held[0], f"{name} {held[0]}")
    if differing := ", ".join(sorted(set(train.class_names) ^ set(val.class_names))):
        raise ValueError(f"Not in both {training}/ and {held[0]}/ of {root}: {differing}.")
    return train, val


def _subfolders(root: Path) -> list[str]:
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder {root}.")
    return sorted(path.name for path in root.iterdir() if path.is_dir() and is_visible(path))
