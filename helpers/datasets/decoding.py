"""Decoding many photos: as a stream of batches, or once and for all into a cache."""

import errno
import shutil
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from helpers.core import caches
from helpers.core.checkpoints import load_tensors, save_tensors
from helpers.core.files import fingerprint, writing
from helpers.core.paths import cache_root
from helpers.core.progress import progress
from helpers.datasets.folders import PhotoSet
from helpers.datasets.images import BadPhotoError, load_image
from helpers.datasets.preprocessing import Preprocessing

MOST_IN_MEMORY = 2 * 10**9  # bytes of decoded photos, when the cache cannot take them


def stream_squares(
    photos: PhotoSet, preprocessing: Preprocessing, batch_size: int = 32, task: str = "reading"
) -> Iterator[tuple[list[int], Tensor]]:
    """Yield (indices into `photos`, N×resize×resize×3 uint8). Broken files are named, not fatal."""

    def read(index: int) -> Tensor | str:
        try:
            return preprocessing.square(load_image(photos.paths[index]))
        except (BadPhotoError, OSError) as error:
            return str(error)

    problems = []
    # Pillow lets go of the GIL, so threads are enough, and they work alike on every platform.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool, progress(len(photos), task) as bar:
        for start in range(0, len(photos), batch_size):
            indices = range(start, min(start + batch_size, len(photos)))
            results = dict(zip(indices, pool.map(read, indices), strict=True))
            problems += [result for result in results.values() if isinstance(result, str)]
            if good := {i: result for i, result in results.items() if isinstance(result, Tensor)}:
                yield list(good), torch.stack(list(good.values()))
            bar.update(len(indices))
    report_unreadable(photos, problems)


def report_unreadable(photos: PhotoSet, problems: list[str]) -> None:
    """One problem for each photo that was skipped: a warning, or an error if that is all."""
    if len(problems) == len(photos):
        raise ValueError(f"No photo of {photos.name} can be read. {' '.join(problems[:3])}")
    if problems:
        warn_of_skipped(problems)


def warn_of_skipped(problems: list[str]) -> None:
    listed = "\n  ".join(problems)
    warnings.warn(f"Skipped {len(problems)} unreadable file(s):\n  {listed}", stacklevel=3)


def readable(photos: PhotoSet, kept: list[int], warn: bool) -> PhotoSet:
    """The photos at `kept`. A result that comes from a cache `warn`s of the others again."""
    if warn and (skipped := sorted(set(range(len(photos))) - set(kept))):
        warn_of_skipped([str(photos.paths[index]) for index in skipped])
    return photos.subset(kept)


@dataclass
class Decoded:
    """Photos as squares of bytes. They are mapped from disk, so they need not fit in memory."""

    photos: PhotoSet
    squares: Tensor  # N×resize×resize×3, uint8. Copy one before you write to it

    def subset(self, indices: list[int]) -> "Decoded":
        return Decoded(self.photos.subset(indices), self.squares[indices])


def decode(photos: PhotoSet, preprocessing: Preprocessing) -> Decoded:
    """Decode the readable photos, or reuse what was decoded from these very files."""
    try:
        return _through_cache(photos, preprocessing)
    except OSError as error:
        side = preprocessing.resize
        if (needed := len(photos) * side * side * 3) > MOST_IN_MEMORY:
            raise OSError(
                f"Decoding {photos.name} needs {needed / 1e9:.1f} GB in {cache_root()} "
                f"({error.strerror}). Free some space, or set SEETELL_CACHE to a larger disk."
            ) from None
        caches.warn_of_no_cache(error)
    squares = torch.empty(len(photos), side, side, 3, dtype=torch.uint8)
    kept: list[int] = []
    for indices, batch in stream_squares(photos, preprocessing, 128, "decoding"):
        squares[len(kept) : len(kept) + len(batch)] = batch
        kept += indices
    return Decoded(photos.subset(kept), squares[: len(kept)])


def _through_cache(photos: PhotoSet, preprocessing: Preprocessing) -> Decoded:
    side = preprocessing.resize
    slot = fingerprint(
        str(photos.root.resolve()), photos.name, side, preprocessing.size, preprocessing.fit
    )
    pixels = cache_root() / "decoded" / f"{slot}-{photos.version()}-v{caches.COMPUTATION}.bytes"
    index = pixels.with_suffix(".safetensors")
    pixels.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(pixels.with_name(f".{slot}.lock")):  # a second process waits, then reuses it
        kept = []
        with suppress(FileNotFoundError, ValueError):  # a damaged entry is made again
            listed = load_tensors(index, "index")[0]["kept"].tolist()
            kept = listed if pixels.stat().st_size == len(listed) * side * side * 3 else []
        if not (cached := bool(kept)):
            for outdated in pixels.parent.glob(f"*{slot}-*"):  # gigabytes, if a photo was added
                with suppress(OSError):  # Windows refuses while another process has it open
                    outdated.unlink()
            kept = _write_squares(photos, preprocessing, pixels)
            save_tensors(index, "index", {"kept": torch.tensor(kept)}, {"kind": "decoded"})
    # Read-only, because the system refuses a writable mapping that is larger than memory.
    mapped = np.memmap(pixels, np.uint8, "r", shape=(len(kept), side, side, 3))
    with warnings.catch_warnings(action="ignore"):  # torch warns that it is read-only
        squares = torch.from_numpy(mapped)
    return Decoded(readable(photos, kept, warn=cached), squares)


def _write_squares(photos: PhotoSet, preprocessing: Preprocessing, path: Path) -> list[int]:
    """Returns the indices of the photos that could be read."""
    kept, needed = [], len(photos) * preprocessing.resize**2 * 3
    with writing(path) as scratch, scratch.open("wb") as file:
        if needed > shutil.disk_usage(scratch).free:
            raise OSError(errno.ENOSPC, "No space left on device")
        for indices, batch in stream_squares(photos, preprocessing, 128, "decoding"):
            file.write(batch.numpy().data)
            kept += indices
    return kept
