"""The widget for occlusion (lesson 04)."""

from pathlib import Path
from typing import Any

import ipywidgets as ui

from helpers.convnet.classifier import Classifier
from helpers.datasets.folders import PhotoSet
from helpers.probes.occlusion import Occlusion, occlusion
from helpers.show.network import best_answers, choices
from helpers.show.tiles import heat, seen_by
from helpers.show.widgets.canvas import PhotoCanvas
from helpers.show.widgets.markup import bars, note, row, tile
from helpers.show.widgets.panel import slider
from helpers.show.widgets.picker import PhotoPanel


class Occluder(PhotoPanel):
    """Move the grey square or draw your own, and see the whole map for any class."""

    def __init__(self, model: Classifier, photos: PhotoSet, start: Path | None = None) -> None:
        self.canvas = PhotoCanvas(mode="drag", box=[16, 16, 50, 50], fill="rgb(124,116,104)")
        self.side = slider("square", 50, 20, min(110, model.preprocessing.size), 10)
        self.label = ui.Combobox(description="class", placeholder="type to search")
        self.label.continuous_update = False
        self.tool = ui.Dropdown(
            options=[("drag the square", "drag"), ("draw a box", "draw")], description="tool"
        )
        self._map: tuple[Any, Occlusion] | None = None
        self.start(
            [*self.subject(photos, start, model), self.label, self.side, self.tool], self.canvas
        )
        self.watch(self.canvas, "box")

    def draw(self) -> str:
        model, x = self.current()
        if self.label.options != tuple(model.class_names):
            self.label.options, self.label.value = tuple(model.class_names), ""
        self.canvas.mode, side = self.tool.value, self.side.value
        if self.canvas.mode == "drag":
            self.canvas.box = [
                *(min(n, x.shape[2] - side) for n in self.canvas.box[:2]),
                side,
                side,
            ]
        self.canvas.show(seen_by(model, x), "The input. Drag the square, or use the arrow keys.")
        key = (self.picker.value, model.name, side)
        if self._map is None or self._map[0] != key:  # it holds every class, so it is kept
            self._map = (key, occlusion(model, x, side, stride=(x.shape[2] - side) // 9 or 1))
        result, wanted = self._map[1], self.label.value.strip()
        label = model.class_number(wanted or int(result.clean_logits.argmax()))
        left, top, width, height = self.canvas.box
        covered = x.clone()
        covered[..., top : top + height, left : left + width] = 0
        values, name = result.probabilities[..., label], model.class_names[label]
        title = f"p({name}) for each place of the square: "
        title += f"dark {values.min():.3f}, yellow {values.max():.3f}"
        clean, now = result.clean_logits.softmax(0)[label], model(covered)[0].softmax(0)[label]
        words = f"p({name}) is {clean:.3f} on the clean photo and {now:.3f} now. {choices(model)}"
        return row(tile(heat(values), title, 200), bars(best_answers(model, covered))) + note(words)
