"""Results that are worth keeping but can always be made again."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from helpers.core.checkpoints import load_tensors, save_tensors
from helpers.core.files import fingerprint
from helpers.core.paths import cache_root

Stored = tuple[dict[str, Tensor], dict[str, Any]]  # tensors, and JSON-like values


def cache_path(kind: str, key: Any) -> Path:
    """`key` must hold everything that the result depends on: weights, photos and settings."""
    return cache_root() / kind / f"{fingerprint(key)}.safetensors"


def recall(kind: str, key: Any) -> Stored | None:
    with suppress(FileNotFoundError, ValueError):  # a damaged entry is simply made again
        return load_tensors(cache_path(kind, key), "index")
    return None


def remember(kind: str, key: Any, stored: Stored) -> None:
    # Entries appear whole or not at all, so two processes can share the cache without a lock.
    save_tensors(cache_path(kind, key), "index", *stored)


def cached(kind: str, key: Any, compute: Callable[[], Stored]) -> Stored:
    if (stored := recall(kind, key)) is None:
        remember(kind, key, stored := compute())
    return stored
