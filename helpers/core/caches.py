"""Results that are worth keeping but can always be made again."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from helpers.core.checkpoints import load_tensors, save_tensors
from helpers.core.files import fingerprint
from helpers.core.paths import cache_root

Stored = tuple[dict[str, Tensor], dict[str, Any]]  # tensors, and JSON-like values

# Raise it with any change to how a photo is read or a cached result is computed.
COMPUTATION = 2


def cache_path(kind: str, key: Any) -> Path:
    """`key` must hold everything that the result depends on: weights, photos and settings."""
    return cache_root() / kind / f"{fingerprint(key)}-v{COMPUTATION}.safetensors"


def recall(kind: str, key: Any) -> Stored | None:
    with suppress(OSError, ValueError):  # a damaged entry is simply made again
        return load_tensors(cache_path(kind, key), "index")
    return None


def remember(kind: str, key: Any, stored: Stored) -> None:
    # Entries appear whole or not at all, so two processes can share the cache without a lock.
    path = cache_path(kind, key)
    try:
        save_tensors(path, "index", *stored)
    except OSError as error:
        # Windows will not replace an entry that another process has made and is reading.
        if not (isinstance(error, PermissionError) and os.path.isfile(path)):
            warn_of_no_cache(error)


def warn_of_no_cache(error: OSError) -> None:
    warnings.warn(
        f"Going on without the cache in {cache_root()} ({error.strerror}). "
        "Free some space there, or set SEETELL_CACHE to another folder.",
        stacklevel=1,
    )


def cached(kind: str, key: Any, compute: Callable[[], Stored]) -> Stored:
    if (stored := recall(kind, key)) is None:
        remember(kind, key, stored := compute())
    return stored
