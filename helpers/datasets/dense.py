"""The course's own dense labels, which are model-labelled, and the photos that they are of."""

import lzma
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock

from helpers.core.paths import data_root, shipped
from helpers.core.progress import progress
from helpers.datasets.downloads import download
from helpers.datasets.images import load_image, photo_size
from helpers.datasets.regions import RegionSet

GITHUB = "https://raw.githubusercontent.com"
# A photo's first folder below $SEETELL_DATA -> the address that the rest of its path follows.
HOMES = {
    "coco": "http://images.cocodataset.org",
    "imagenet-50": f"{GITHUB}/jerryzhao173985/Advanced-Vision-Image-Classification/"
    "aea5d033614122e43b0ca3e63c11f17269ba08c7/data",
    "imagenet-samples": f"{GITHUB}/EliSchwartz/imagenet-sample-images/"
    "22d0a5c9c5c76d13532da2d29ea7fa2e9e034387",
}
# name -> what figures call it, and its folders
DENSE_SETS = {
    "dense-labels": ("model-labelled COCO and ImageNet photos", tuple(HOMES)),
    "dense-coco": ("model-labelled COCO photos", ("coco",)),
}


@cache
def _lines(name: str) -> list[tuple[str, str, str]]:
    """Each photo's split, its file, and its regions as text."""
    text = lzma.decompress(shipped("data", "labels", "dense-labels.tsv.xz").read_bytes()).decode()
    rows = (line.split("\t") for line in text.splitlines())
    return [(s, file, said) for s, file, said in rows if file.split("/")[0] in DENSE_SETS[name][1]]


def read_dense(name: str, split: str) -> RegionSet:
    """Boxes are stored in percent, so they fit a photo of any size."""
    root, lines = data_root(), [line for line in _lines(name) if split in (line[0], "all")]
    if missing := [file for _, file, _ in lines if not (root / file).is_file()]:
        raise FileNotFoundError(
            f"{root} lacks {len(missing):,} photo(s) of {name}, such as {missing[0]}. "
            f"Run `seetell fetch {name}`, or set SEETELL_DATA."
        )
    regions = RegionSet(f"{DENSE_SETS[name][0]}, {split}", root)
    for _, file, said in lines:
        width, height = photo_size(root / file)
        if file.startswith("imagenet-50/") and width != height:
            raise ValueError(
                f"{root / file} is not the square crop that was labelled, so its boxes would not "
                f"fit. Move it away, and run `seetell fetch {name}`."
            )
        parts = [region.split(" ", 4) for region in said.split("; ")]
        boxes = np.array([part[:4] for part in parts], float) * ([width, height] * 2) / 100
        boxes[:, 2:] -= boxes[:, :2]
        regions.add(root / file, zip(boxes, ([part[4]] for part in parts), strict=True))
    return regions


def fetch_dense(name: str, root: Path) -> Path:
    """Download the labelled photos that are not there yet, one by one, as COCO's own API does."""

    def get(file: str) -> None:
        folder, _, rest = file.partition("/")
        if not (root / file).is_file():  # another process may have fetched it while we waited
            download(f"{HOMES[folder]}/{rest}", root / file, load_image, root / file)

    missing = [file for _, file, _ in _lines(name) if not (root / file).is_file()]
    if not missing:
        return root
    root.mkdir(parents=True, exist_ok=True)
    pool, lock = ThreadPoolExecutor(4), FileLock(root / ".lock")
    try:
        with lock, progress(len(missing), f"fetching {name}") as bar:
            for _ in pool.map(get, missing):
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)
    return root
