"""Choosing a photo, or uploading one."""

import io
import re
from itertools import count
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakSet

import ipywidgets as ui
import traitlets
from PIL import Image
from torch import Tensor

from helpers.convnet.classifier import Classifier
from helpers.core.files import writing
from helpers.core.paths import UPLOAD_MEGABYTES, my_photos
from helpers.datasets.folders import PhotoSet
from helpers.datasets.images import SUFFIXES, find_photos, load_image
from helpers.show.widgets.panel import ModelPicker, Panel, alert

MOST_LISTED = 500  # a menu of all ImageNet would stall the browser


def keep_upload(name: str, content: bytes) -> Path:
    """Put a photo in `my_photos/`. It never replaces a different one of the same name."""
    file = io.BytesIO(content)
    file.name = name
    load_image(file)  # refuse what is no photo before anything is written
    plain = Path(re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", name).lstrip(". ") or "photo")
    suffix = plain.suffix if plain.suffix.lower() in SUFFIXES else ".jpg"  # so that it is listed
    paths = (my_photos() / f"{plain.stem[:60]}{f'-{n}' * (n > 1)}{suffix}" for n in count(1))
    path = next(path for path in paths if not path.exists() or path.read_bytes() == content)
    with writing(path) as scratch:
        scratch.write_bytes(content)
    return path


class PhotoPicker(ui.Box):
    """A menu of `my_photos/` and a set of photos, with an upload button. `value` is a path."""

    value = traitlets.Any()
    _open: ClassVar[WeakSet["PhotoPicker"]] = WeakSet()

    def __init__(self, photos: PhotoSet, start: Path | None = None) -> None:
        listed = photos.sample(MOST_LISTED)
        self._given = dict(zip(listed.paths, listed.files, strict=True))
        start = start or listed.paths[0]
        self._given.setdefault(start, start.name)
        self.menu = ui.Dropdown(options=self._options(), value=start, description="photo")
        self.upload = ui.FileUpload(
            accept=",".join(SUFFIXES),
            description=f"Upload, to {UPLOAD_MEGABYTES} MB",
            layout={"width": "190px"},
        )
        self.message = ui.HTML()
        super().__init__([self.menu, self.upload, self.message], layout={"flex_flow": "row wrap"})
        self.value = start
        self._loaded: tuple[Path, Image.Image] | None = None
        self.menu.observe(self._chosen, "value")
        self.upload.observe(self._uploaded, "value")
        self._open.add(self)

    def _options(self) -> list[tuple[str, Path]]:
        mine = find_photos(my_photos()) if my_photos().is_dir() else []
        named = {path: path.as_posix() for path in mine} | self._given
        return [(name, path) for path, name in named.items()]

    def _chosen(self, _: Any) -> None:
        self.value, self.message.value = self.menu.value, ""

    def _uploaded(self, _: Any) -> None:
        if not self.upload.value:
            return
        file, self.upload.value = self.upload.value[0], ()  # so the same file can be sent again
        try:
            path = keep_upload(file["name"], bytes(file["content"]))
        except (OSError, ValueError) as error:
            self.message.value = alert(error)
            return
        for picker in self._open:
            picker._relist()
        self.menu.value, self.message.value = path, ""

    def _relist(self) -> None:
        self.menu.unobserve(self._chosen, "value")  # new options would reset the choice
        self.menu.options = options = self._options()
        if any(path == self.value for _, path in options):
            self.menu.value = self.value
        self.menu.observe(self._chosen, "value")

    @property
    def photo(self) -> Image.Image:
        if self._loaded is None or self._loaded[0] != self.value:
            self._loaded = (self.value, load_image(self.value))
        return self._loaded[1]


class PhotoPanel(Panel):
    """A panel about one photo and one model.

    A learner's own photo goes to VGG-16, which knows 1,000 classes, until they pick a model.
    """

    def subject(self, photos: PhotoSet, start: Path | None, *models: Classifier) -> list[Any]:
        self.picker, self.models = PhotoPicker(photos, start), ModelPicker(*models)
        self._input: tuple[Any, Tensor] | None = None
        self._picked = False
        self.models.observe(lambda _: setattr(self, "_picked", True), "value")
        return [self.picker, self.models]

    def current(self) -> tuple[Classifier, Tensor]:
        """The chosen model, and the chosen photo as its input."""
        if not self._picked and self.picker.value.parent == my_photos():
            self.models.value = "VGG-16"
        model, key = self.models.model, (self.picker.value, self.models.value)
        if self._input is None or self._input[0] != key:
            self._input = (key, model.preprocess(self.picker.photo))
        return model, self._input[1]
