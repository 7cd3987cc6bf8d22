"""The one guard for everything that a command writes. It is asked before any work is done."""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from helpers.core.paths import PathLike


class Output(NamedTuple):
    path: PathLike | None  # None if it was not asked for
    kind: str  # for messages: "results.json"
    is_ours: Callable[[Path], object] | None = None  # of what is there. None: replace nothing
    folder: bool = False


def any_folder(path: PathLike | None) -> Output:
    """A folder whose files are guarded one by one."""
    return Output(path, "folder", Path.is_dir, folder=True)


def check_outputs(*outputs: Output) -> None:
    """Raise unless each can be written, and would replace only our own file of the same kind."""
    places = [(Path(each.path).expanduser(), each) for each in outputs if each.path is not None]
    for path, output in places:
        if os.path.lexists(path):
            _check_replacing(path, output)
    for folder in {path if output.folder else path.parent for path, output in places}:
        _check_writable(folder)

    def name(path: Path) -> Path:  # Macs and Windows ignore case
        return Path(os.path.realpath(path).casefold())

    taken = {name(path) for path, output in places if output.folder}
    taken |= {parent for path, _ in places for parent in name(path).parents}
    for path in (path for path, output in places if not output.folder):
        if name(path) in taken:
            raise FileExistsError(f"Two results of this command would both be {path}. Rename one.")
        taken.add(name(path))


def _check_replacing(path: Path, output: Output) -> None:
    if not (path.is_dir() if output.folder else path.is_file()):
        needed = "folder" if output.folder else "file"
        raise FileExistsError(f"{path} exists and is not a {needed}. Choose another name.")
    if not (output.folder or path.stat().st_size):  # as `mktemp` leaves it
        return
    if output.is_ours is None:
        raise FileExistsError(f"{path} exists and may hold someone's work. Choose another name.")
    if not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only. Choose another name.")
    with suppress(ValueError, FileNotFoundError):
        if output.is_ours(path):
            return
    raise FileExistsError(f"{path} exists and is no {output.kind} of ours. Choose another name.")


def _check_writable(folder: Path) -> None:
    """By trying, because permission bits say little on Windows and on network disks."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        (trial := nearest / f".{uuid.uuid4().hex}.trial").touch()
        trial.unlink()
    except OSError as error:
        why = error.strerror if nearest.is_dir() else "it is not a folder"
        raise OSError(f"Cannot write in {nearest.absolute()}: {why}.") from None
