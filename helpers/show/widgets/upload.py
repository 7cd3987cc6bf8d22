"""Getting a learner's photo from the browser into `my_photos/`."""

import io
import re
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from helpers.core.files import writing
from helpers.core.paths import my_photos
from helpers.datasets.images import SUFFIXES, load_image

UPLOAD_MEGABYTES = 200


def keep_upload(name: str, content: bytes) -> Path:
    """Put a photo in `my_photos/`. It never replaces a different one of the same name."""
    file = io.BytesIO(content)
    file.name = name
    load_image(file)  # refuse what is no photo before anything is written
    plain = Path(re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", name).lstrip(". ") or "photo")
    suffix = plain.suffix if plain.suffix.lower() in SUFFIXES else ".jpg"  # so that it is listed
    paths = (my_photos() / f"{plain.stem[:50]}{f'-{n}' * (n > 1)}{suffix}" for n in count(1))
    path = next(path for path in paths if not path.exists() or path.read_bytes() == content)
    with writing(path) as scratch:
        scratch.write_bytes(content)
    return next(kept for kept in my_photos().iterdir() if kept.samefile(path))  # as it is spelt


class Uploader(anywidget.AnyWidget):
    """A button. `done` is given the kept photo's path, or the error that stopped it."""

    _esm = Path(__file__).with_name("upload.js").read_text(encoding="utf-8")
    accept = traitlets.Unicode(",".join(SUFFIXES)).tag(sync=True)
    limit = traitlets.Int(UPLOAD_MEGABYTES * 10**6).tag(sync=True)

    def __init__(self, done: Callable[[Path | Exception], object]) -> None:
        super().__init__()
        self.done, self.received = done, bytearray()
        self.on_msg(lambda _, piece, buffers: self.receive(piece, b"".join(buffers)))

    def receive(self, piece: dict[str, Any], content: bytes) -> None:
        name, size = piece["name"], piece["size"]
        try:
            if "error" in piece:
                raise OSError(f"The browser could not read {name}: {piece['error']}")
            if size > self.limit:
                raise ValueError(f"{name} is over the limit of {self.limit / 1e6:g} MB.")
            if piece["start"] not in (0, len(self.received)):
                raise OSError(f"Part of {name} was lost on the way. Try again.")
            self.received[piece["start"] :] = content
            if len(self.received) < size:
                return
            outcome: Path | Exception = keep_upload(name, bytes(self.received))
        except (OSError, ValueError) as error:
            outcome = error
        self.received = bytearray()
        self.done(outcome)
