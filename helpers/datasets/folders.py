"""Sets of photo files, and folders that hold one subfolder for each class."""

import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from helpers.core.files import file_stat, file_version, fingerprint
from helpers.core.paths import PathLike, shipped
from helpers.datasets.contents import contents, originals
from helpers.datasets.images import walk
from helpers.datasets.layouts import Split, classes_in, layout, loose_photos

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
    left_out: Sequence[str] = field(default=(), compare=False)  # what else its folder holds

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
        """For each class, the indices of its photos in a seeded random order.

        Of a photo's copies only the first is there, so no split of these can see it on both sides.
        """
        first = originals(self.paths)
        classes: list[list[int]] = [[] for _ in self.class_names]
        for index in random.Random(seed).sample(range(len(self)), len(self)):
            if first[index] == index:
                classes[self.labels[index]].append(index)
        return classes

    def describe(self, note: str = "") -> dict[str, Any]:
        """For records. `note` says how this copy differs from the publisher's."""
        sizes = [file_stat(path)[0] for path in self.paths]
        mark = fingerprint(self.files, sizes, list(self.labels))
        return {"name": self.name, "photos": len(self), "fingerprint": mark, "note": note}

    def content(self) -> str:
        """For runs: changes when any photo's bytes do, and not when the folder is copied."""
        return fingerprint(contents(self.paths))

    def version(self) -> str:
        """For caches: changes when any file is edited, moved, added or removed."""
        return fingerprint([file_version(path) for path in self.paths])


def photo_folder(folder: PathLike, name: str | None = None) -> PhotoSet:
    """All photos under a folder, without classes."""
    root = Path(folder).expanduser()
    (paths,), left_out = walk([root])
    if not paths:
        raise ValueError(f"There are no photos in {root}." + "".join(f"\n  {s}" for s in left_out))
    return PhotoSet(name or root.resolve().name, root, paths, left_out=left_out)


def class_folder(folder: PathLike, name: str | None = None) -> PhotoSet:
    """Photos labelled by the subfolder they are in. Classes are in the folders' sorted order."""
    root = Path(folder).expanduser()
    return _labelled(name or root.resolve().name, classes_in(root))


def _labelled(name: str, split: Split) -> PhotoSet:
    root, folders = split.root, split.classes
    classes, left_out = walk(list(folders.values()))
    if empty := [name for name, paths in zip(folders, classes, strict=True) if not paths]:
        raise ValueError(f"These class folders of {root} hold no photos: {', '.join(empty)}.")
    if len(classes) < 2:
        raise ValueError(f"{root} needs one subfolder of photos for each class, and two at least.")
    return PhotoSet(
        f"{name} {split.name}" if split.name else name,
        root,
        [path for paths in classes for path in paths],
        [label for label, paths in enumerate(classes) for _ in paths],
        _readable_names(list(folders)),
        loose_photos(root) + left_out,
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


def class_splits(folder: PathLike, name: str | None = None) -> tuple[PhotoSet, PhotoSet | None]:
    """A folder of classes; or its training split, and its held-out one if that has classes."""
    root = Path(folder).expanduser()
    name, (splits, unused) = name or root.resolve().name, layout(root)
    train, *held = (_labelled(name, split) for split in splits)
    return _leaving_out(train, unused), (held[0] if held else None)


def _leaving_out(photos: PhotoSet, lines: list[str]) -> PhotoSet:
    return replace(photos, left_out=[*photos.left_out, *lines])


def training_photos(folder: PathLike, name: str | None = None) -> PhotoSet:
    """For work that makes its own splits."""
    train, val = class_splits(folder, name)
    return _leaving_out(train, [f"{val}, which this does not use"] if val else [])


def train_and_val(folder: PathLike, name: str | None = None) -> tuple[PhotoSet, PhotoSet | None]:
    """`class_splits`, for scoring: no photo of the second is a copy of one of the first."""
    train, val = class_splits(folder, name)
    if val is None:
        return train, None
    first = originals([*train.paths, *val.paths])[len(train) :]
    unseen = val.subset(n for n, original in enumerate(first) if original >= len(train))
    if copies := len(val) - len(unseen):
        train = _leaving_out(
            train, [f"{copies:,} photo(s) of {val.name} that are also in training"]
        )
    return train, (unseen or None)
