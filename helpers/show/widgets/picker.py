"""Choosing a photo, or uploading or taking one."""

from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakSet

import ipywidgets as ui
import traitlets
from PIL import Image
from torch import Tensor

from helpers.convnet.classifier import Classifier
from helpers.convnet.layers import activations
from helpers.convnet.wrapping import Wrapped
from helpers.core.paths import my_photos
from helpers.datasets.folders import PhotoSet
from helpers.datasets.images import find_photos, load_image
from helpers.probes.top import conv_stages
from helpers.show.widgets.panel import ModelPicker, Panel, alert
from helpers.show.widgets.upload import Uploader

MOST_LISTED = 500  # a menu of all ImageNet would stall the browser


def load_listed(path: Path) -> Image.Image:
    """A photo from a menu, which may be older than its folder."""
    if not path.exists():
        raise FileNotFoundError(f"{path} has been deleted or moved. Choose or upload another.")
    return load_image(path)


class PhotoPicker(ui.Box):
    """A menu of `my_photos/` and a set of photos, with Upload and Camera. `value` is a path."""

    value = traitlets.Any()
    _open: ClassVar[WeakSet["PhotoPicker"]] = WeakSet()

    def __init__(self, photos: PhotoSet, start: Path | None = None) -> None:
        listed = photos.sample(MOST_LISTED)
        self._given = dict(zip(listed.paths, listed.files, strict=True))
        start = start or listed.paths[0]
        self._given.setdefault(start, start.name)
        self.menu = ui.Dropdown(options=self._options(), value=start, description="photo")
        self.upload = Uploader(self._uploaded, my_photos(), self.in_use)
        self.message = ui.HTML()
        super().__init__([self.menu, self.upload, self.message], layout={"flex_flow": "row wrap"})
        self.value = start
        self._loaded: tuple[Path, Image.Image] | None = None
        self.menu.observe(self._chosen, "value")
        self._open.add(self)

    def _options(self) -> list[tuple[str, Path]]:
        mine = find_photos(my_photos()) if my_photos().is_dir() else []
        named = {path: path.as_posix() for path in mine} | self._given
        return [(name, path) for path, name in named.items()]

    def _chosen(self, _: Any) -> None:
        self.value, self.message.value = self.menu.value, ""

    def _uploaded(self, path: Path | Exception) -> None:
        if isinstance(path, Exception):
            self.message.value = alert(path)
            return
        self.relist_all()
        self.menu.value, self.message.value = path, ""

    @classmethod
    def in_use(cls) -> list[Path]:
        return [picker.value for picker in cls._open]

    @classmethod
    def relist_all(cls) -> None:
        for picker in cls._open:
            picker._relist()

    def _relist(self) -> None:
        self.menu.unobserve(self._chosen, "value")  # new options would reset the choice
        options = self._options()
        if all(path != self.value for _, path in options):  # its answer is still on show
            options.insert(0, (f"{self.value.as_posix()} (deleted)", self.value))
        self.menu.options = options
        self.menu.value = self.value
        self.menu.observe(self._chosen, "value")

    @property
    def photo(self) -> Image.Image:
        if self._loaded is None or self._loaded[0] != self.value:
            self._loaded = (self.value, load_listed(self.value))
        return self._loaded[1]


class PhotoPanel(Panel):
    """A panel about one photo and one model.

    A learner's own photo goes to VGG-16, the most accurate, until they pick a model.
    """

    def subject(self, photos: PhotoSet, start: Path | None, *models: Classifier) -> list[Any]:
        self.picker, self.models = PhotoPicker(photos, start), ModelPicker(*models)
        self._input: tuple[Any, Tensor] | None = None
        self._picked = any(isinstance(model, Wrapped) for model in models)  # they brought it
        self.models.observe(lambda _: setattr(self, "_picked", True), "value")
        return [self.picker, self.models]

    def current(self) -> tuple[Classifier, Tensor]:
        """The chosen model, and the chosen photo as its input."""
        if not self._picked and self.picker.value.parent == my_photos():
            self.models.value = "VGG-16"
        model, key = self.models.model, (self.picker.value, self.models.value)
        if self._input is None or self._input[0] != key:
            self._input, self.memory = (key, model.preprocess(self.picker.photo)), {}
        return model, self._input[1]

    def maps(self, layer: str) -> Tensor:
        """The chosen photo's, 1×C×h×w. One pass serves every layer and channel."""
        model, x = self.current()
        return self.once("maps", lambda: activations(model, x, *conv_stages(model)))[layer]
