"""Where the published data sets live, and how they arrive."""

import hashlib
import os
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock

from helpers.core.paths import PathLike, data_root
from helpers.datasets.downloads import download
from helpers.datasets.images import SUFFIXES


@dataclass(frozen=True)
class Source:
    folder: str  # below $SEETELL_DATA, laid out as torchvision does it
    url: str = ""  # none if it is had by registration only
    md5: str = ""
    inner: str = ""  # an archive within the archive
    size: int = 0  # in bytes, where no checksum is published. A zip's own CRCs check the rest
    more: tuple["Source", ...] = ()  # further archives for the same folder
    photos: int = 0  # how many the whole set has
    by_hand: str = ""  # what to do if there is no address


GENOME_PHOTOS = "https://cs.stanford.edu/people/rak248/VG_100K_2"
GENOME_TEXTS = "https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset"
# The addresses with checksums are those of torchvision 0.29.
SOURCES = {
    "imagenette": Source(
        "imagenette2",
        "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2.tgz",
        "fe2fc210e6bb7c5664d602c3cd71e612",
        photos=13_394,
    ),
    "caltech101": Source(
        "caltech101/101_ObjectCategories",
        "https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip",
        "3138e1922a9193bfa496528edbbc45d0",
        photos=9_144,
        inner="caltech-101/101_ObjectCategories.tar.gz",
    ),
    "caltech256": Source(
        "caltech256/256_ObjectCategories",
        "https://data.caltech.edu/records/nyy15-4j048/files/256_ObjectCategories.tar",
        "67b4f42ca05d46448c6bb8ecd2220f6d",
        photos=30_607,
    ),
    "voc2012": Source(
        "VOCdevkit/VOC2012",
        "https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar",
        "6cd6e144f989b92b3379bac3b3de84fd",
        photos=17_125,
    ),
    "imagenet": Source("imagenet", by_hand="Put its train/ and val/ in $SEETELL_DATA/imagenet"),
    "flickr-entities": Source(
        "flickr-entities",
        by_hand="Its photos come by request: put them, Annotations/, Sentences/, train.txt and "
        "val.txt in $SEETELL_DATA/flickr-entities",
    ),
    "visual-genome": Source(
        "visual-genome",
        f"{GENOME_TEXTS}/region_descriptions.json.zip",
        size=127_377_968,
        photos=108_077,
        more=(
            Source("", f"{GENOME_PHOTOS}/images.zip", size=9_731_705_982),
            Source("", f"{GENOME_PHOTOS}/images2.zip", size=5_471_658_058),
        ),
    ),
}


def locate(data: PathLike) -> tuple[Path, str]:
    """The folder and the name of a data set, given a published set's name or any folder."""
    name, folder = str(data), Path(data).expanduser()
    if name == "bundled":
        from helpers.datasets.bundled import bundled_photos

        return bundled_photos().root, bundled_photos().name
    if name not in SOURCES or folder.is_dir():
        return folder, folder.resolve().name
    folder = data_root() / SOURCES[name].folder
    if not _is_there(folder, SOURCES[name]):
        how = f"Run `seetell fetch {name}`" if SOURCES[name].url else SOURCES[name].by_hand
        raise FileNotFoundError(f"{name} is not in {folder}. {how}, or set SEETELL_DATA.")
    return folder, name


def fetch(source: Source, root: Path | None = None) -> Path:
    """Download, verify and unpack a set. Its folder appears only once it is complete."""
    root = root or data_root()
    target = root / source.folder
    if _is_there(target, source):
        return target
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".lock"):
        if _is_there(target, source):  # another process fetched it while we waited
            return target
        for leftover in root.glob(".unpacking-*"):  # of a process that was killed
            shutil.rmtree(leftover)
        for leftover in root.glob(".*.partial"):
            leftover.unlink()
        # What we download lies apart, so that we can delete it and keep what was put by hand.
        ours, parts = root / ".downloads" / target.name, []
        for part in (source, *source.more):
            by_hand = root / part.url.rpartition("/")[2]
            parts.append(archive := by_hand if by_hand.exists() else ours / by_hand.name)
            if not archive.exists():
                download(part.url, archive, partial(_check_whole, source=part), by_hand, bar=True)
            elif not _is_whole(archive, part):
                raise ValueError(
                    f"{archive} is not the publisher's whole file. Delete it and retry."
                )
        with tempfile.TemporaryDirectory(dir=root, prefix=".unpacking-") as scratch:
            # Several archives lie loose in the set's folder; a single one holds that folder.
            into = Path(scratch, source.folder if source.more else "")
            for archive in parts:
                print(f"Unpacking {archive.name}", file=sys.stderr)
                _unpack(archive, into)
            if source.inner:
                _unpack(into / source.inner, into)
            whole = Path(scratch, source.folder)
            target.parent.mkdir(exist_ok=True)
            if target.is_dir():  # an empty one
                target.rmdir()
            (whole if whole.is_dir() else Path(scratch, target.name)).rename(target)
        shutil.rmtree(ours, ignore_errors=True)
    return target


def _is_there(folder: Path, source: Source) -> bool:
    """Raises if only a part is, as after an unpacking by hand that was cut short."""
    if not (folder.is_dir() and any(folder.iterdir())):
        return False
    if source.photos:
        names = (name for *_, files in os.walk(folder, followlinks=True) for name in files)
        if (count := sum(name.lower().endswith(SUFFIXES) for name in names)) < source.photos:
            raise ValueError(
                f"{folder} holds {count:,} of the set's {source.photos:,} photos. Delete it and "
                "fetch the set again; or, to use it as it is, give its path in place of the name."
            )
    return True


def _is_whole(archive: Path, source: Source) -> bool:
    return _md5(archive) == source.md5 if source.md5 else archive.stat().st_size == source.size


def _check_whole(archive: Path, source: Source) -> None:
    if not _is_whole(archive, source):
        what = "MD5 hash" if source.md5 else "size"
        raise ValueError(f"the {what} of what came is not the publisher's.")


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "md5").hexdigest()


def _unpack(archive: Path, folder: Path) -> None:
    """Neither way lets a member land outside `folder`."""
    try:
        if archive.suffix == ".zip":
            shutil.unpack_archive(archive, folder)
        else:
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, shutil.ReadError) as error:
        raise ValueError(f"Could not unpack {archive} ({error}). Delete it and retry.") from None
