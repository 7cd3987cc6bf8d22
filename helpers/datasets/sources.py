"""Where the data sets live, and how they arrive."""

import os
import shutil
import tarfile
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from helpers.core.paths import PathLike, data_root


@dataclass(frozen=True)
class Source:
    folder: str  # under $SEETELL_DATA
    url: str
    md5: str
    megabytes: int
    inside: str  # the folder of the archive that becomes `folder`
    nested: str = ""  # an archive within the archive


SOURCES: dict[str, Source] = {
    "imagenette": Source("imagenette2", "", "", 0, ""),
}


def locate(data: PathLike) -> tuple[Path, str]:
    """The folder and the name of a data set, given either."""
    if str(data) in SOURCES:
        return data_root() / SOURCES[str(data)].folder, str(data)
    return Path(data), Path(data).resolve().name
