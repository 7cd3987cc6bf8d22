"""Knowing photos by their bytes, whatever they are called."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from helpers.core.caches import Stored, cached
from helpers.core.files import file_stat, file_version, fingerprint
from helpers.core.progress import progress

WORTH_CACHING = 1000  # files


def contents(paths: Sequence[Path]) -> list[str]:
    """A short hash of each file. A large set is read again only when sizes or times change."""

    def compute() -> Stored:
        hashes = []
        with progress(len(paths), "hashing") as bar:
            for path in paths:
                hashes.append(_hash(path))
                bar.update()
        return {}, {"hashes": hashes}

    if len(paths) < WORTH_CACHING:
        return [_hash(path) for path in paths]
    return list(cached("contents", [file_version(path) for path in paths], compute)[1]["hashes"])


def _hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:  # it is a copy of nothing, and is named when it is decoded
        return fingerprint(str(path))


def originals(paths: Sequence[Path]) -> list[int]:
    """For each file, the index of the first with the same bytes: its own, unless it is a copy."""
    sizes = [file_stat(path)[0] for path in paths]
    counts, first = Counter(sizes), list(range(len(paths)))
    suspects = [n for n, size in enumerate(sizes) if size and counts[size] > 1]
    seen: dict[str, int] = {}
    for n, content in zip(suspects, contents([paths[n] for n in suspects]), strict=True):
        first[n] = seen.setdefault(content, n)
    return first
