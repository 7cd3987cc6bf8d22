"""Where files live."""

import os
from pathlib import Path

from platformdirs import user_cache_path, user_data_path

PathLike = str | os.PathLike[str]

UPLOAD_MEGABYTES = 100  # `seetell lab` lets this much through
PACKAGE = Path(__file__).resolve().parents[1]


def in_checkout() -> bool:
    """False in an installed wheel, which carries `notebooks/` and `data/` inside the package."""
    return not (PACKAGE / "notebooks").is_dir()


def shipped(*parts: str) -> Path:
    """A path under the course's own `data/` or `notebooks/`, in a wheel or in a checkout."""
    return (PACKAGE.parent if in_checkout() else PACKAGE).joinpath(*parts)


def data_root() -> Path:
    """The folder of downloaded data sets: $SEETELL_DATA, or a per-user folder."""
    return Path(os.environ.get("SEETELL_DATA") or user_data_path("see-and-tell")).expanduser()


def cache_root() -> Path:
    """The folder of things that can be recomputed: $SEETELL_CACHE, or a per-user folder."""
    return Path(os.environ.get("SEETELL_CACHE") or user_cache_path("see-and-tell")).expanduser()


def my_photos() -> Path:
    """Where uploads are kept: beside the notebook that is running."""
    return Path("my_photos")
