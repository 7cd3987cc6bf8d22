"""Where the published data sets live, and how they arrive."""

import hashlib
import shutil
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from helpers.core.paths import PathLike, data_root


@dataclass(frozen=True)
class Source:
    folder: str  # below $SEETELL_DATA, laid out as torchvision does it
    url: str = ""  # none if it is had by registration only
    md5: str = ""
    inner: str = ""  # an archive within the archive


# Addresses and checksums are those of torchvision 0.29.
SOURCES = {
    "imagenette": Source(
        "imagenette2",
        "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2.tgz",
        "fe2fc210e6bb7c5664d602c3cd71e612",
    ),
    "caltech101": Source(
        "caltech101/101_ObjectCategories",
        "https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip",
        "3138e1922a9193bfa496528edbbc45d0",
        inner="caltech-101/101_ObjectCategories.tar.gz",
    ),
    "caltech256": Source(
        "caltech256/256_ObjectCategories",
        "https://data.caltech.edu/records/nyy15-4j048/files/256_ObjectCategories.tar",
        "67b4f42ca05d46448c6bb8ecd2220f6d",
    ),
    "voc2012": Source(
        "VOCdevkit/VOC2012",
        "https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar",
        "6cd6e144f989b92b3379bac3b3de84fd",
    ),
    "imagenet": Source("imagenet"),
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
    if not folder.is_dir():
        how = f"Run `seetell fetch {name}`" if SOURCES[name].url else "Put train/ and val/ there"
        raise FileNotFoundError(f"{name} is not in {folder}. {how}, or set SEETELL_DATA.")
    return folder, name


def fetch(source: Source) -> Path:
    """Download, verify and unpack a set. Its folder appears only once it is complete."""
    root = data_root()
    target = root / source.folder
    if target.is_dir():
        return target
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".lock"):
        if target.is_dir():  # another process fetched it while we waited
            return target
        archive = root / source.url.rpartition("/")[2]
        if not (by_hand := archive.exists()):
            _download(source, archive)
        elif _md5(archive) != source.md5:
            raise ValueError(f"{archive} is not the publisher's whole file. Delete it and retry.")
        print(f"Unpacking {archive.name}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=root, prefix=".unpacking-") as scratch:
            _unpack(archive, Path(scratch))
            if source.inner:
                _unpack(Path(scratch, source.inner), Path(scratch))
            whole = Path(scratch, source.folder)
            target.parent.mkdir(exist_ok=True)
            (whole if whole.is_dir() else Path(scratch, target.name)).rename(target)
        if not by_hand:
            archive.unlink()
    return target


def _download(source: Source, archive: Path) -> None:
    import pooch

    try:
        pooch.retrieve(
            source.url, f"md5:{source.md5}", archive.name, archive.parent, progressbar=True
        )
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"Could not download {source.url}: {error}\n"
            f"Try again, or fetch it elsewhere and save it as {archive}"
        ) from error


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "md5").hexdigest()


def _unpack(archive: Path, folder: Path) -> None:
    """Neither way lets a member land outside `folder`."""
    if archive.suffix == ".zip":
        shutil.unpack_archive(archive, folder)
        return
    try:
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
    except tarfile.TarError as error:
        raise ValueError(f"Could not unpack {archive.name}: {error}") from None
