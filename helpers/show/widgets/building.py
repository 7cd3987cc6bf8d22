"""Widgets that make a model (lessons 08 and 09)."""

from pathlib import Path

import ipywidgets as ui
import torch

from helpers.convnet.classifier import Classifier
from helpers.convnet.zfnet import PAPER, Architecture, ZFNet
from helpers.datasets.folders import PhotoSet, train_and_val
from helpers.show.network import best_answers, choices, layer_table
from helpers.show.tiles import seen_by
from helpers.show.widgets.markup import bars, note, row, table, tile
from helpers.show.widgets.panel import Panel, slider
from helpers.show.widgets.picker import PhotoPicker


class VariantBuilder(Panel):
    """Change the architecture, and see its shapes and costs. `architecture` holds the result."""

    def __init__(self, start: Architecture = PAPER) -> None:
        self.kernel, self.stride = (
            slider("kernel 1", start.conv1[0], 3, 15, 2),
            slider("stride 1", start.conv1[1], 1, 6),
        )
        self.stride2, self.size = (
            slider("stride 2", start.conv2[1], 1, 3),
            slider("input", start.size, 32, 320, 16),
        )
        self.maps = [
            slider(f"maps {n}", v, 0 if n in (3, 4) else 16, 1024, 16)
            for n, v in enumerate(start.maps, 1)
        ]
        self.units = [slider(f"units {n}", v, 0, 8192, 256) for n, v in enumerate(start.units, 6)]
        self.start([self.size, self.kernel, self.stride, self.stride2, *self.maps, *self.units])

    def draw(self) -> str:
        kernel, stride2 = self.kernel.value, self.stride2.value
        self.architecture = Architecture(
            tuple(control.value for control in self.maps),
            tuple(control.value for control in self.units),
            # These paddings give both of the paper's nets their sizes.
            (kernel, self.stride.value, (kernel - 3) // 4),
            (5, stride2, 2 if stride2 == 1 else 0),
            self.size.value,
        )
        with torch.device("meta"):  # shapes only: some variants would not fit in memory
            model = ZFNet(self.architecture, name="your variant, with 1,000 classes")
        return table(layer_table(model))


class OwnClasses(Panel):
    """Fit a classifier to a folder of classes and try it. `classifier` holds the result."""

    def __init__(self, model: Classifier, classes: PhotoSet, start: Path | None = None) -> None:
        self.model, self.classes, self.picker = model, classes, PhotoPicker(classes, start)
        self.folder = ui.Text(description="folder", placeholder="one subfolder for each class")
        self.folder.continuous_update = False
        self._fitted: str | None = None
        self.start([self.folder, self.picker])

    def draw(self) -> str:
        from helpers.convnet.transfer import fit_classifier  # scikit-learn is slow to import

        if self._fitted != (folder := self.folder.value.strip().strip('"')):
            self.used = train_and_val(folder)[0] if folder else self.classes
            self.classifier, self._fitted = fit_classifier(self.model, self.used), folder
        x = self.classifier.preprocess(self.picker.photo)
        words = f"Fitted to {self.used}. {choices(self.classifier)}"
        if self.picker.value in self.used.paths:
            words += " It was fitted to this very photo, so upload another for a fair test."
        picture = tile(seen_by(self.classifier, x), "the input")
        return row(picture, bars(best_answers(self.classifier, x))) + note(words)
