"""Widgets for one photo passing through a net (lessons 00-04)."""

from pathlib import Path
from typing import Any

import ipywidgets as ui
import torch
from torch import Tensor

from helpers.convnet.augment import augment
from helpers.convnet.classifier import Classifier
from helpers.convnet.recipe import COURSE_RECIPE, PAPER_RECIPE
from helpers.convnet.training import seeded
from helpers.datasets.folders import PhotoSet
from helpers.probes.deconvnet import METHODS, project_fields, strongest
from helpers.probes.fields import receptive_field
from helpers.probes.forward import activations
from helpers.probes.occlusion import Occlusion, occlusion
from helpers.show.network import best_answers, choices
from helpers.show.tiles import heat, mosaic, seen_by, stretch
from helpers.show.widgets.canvas import PhotoCanvas
from helpers.show.widgets.markup import bars, note, row, tile
from helpers.show.widgets.panel import LayerPicker, Panel, slider
from helpers.show.widgets.picker import PhotoPanel, PhotoPicker


class Classify(PhotoPanel):
    """A photo, the crop that the model sees, and its answer."""

    def __init__(self, model: Classifier, photos: PhotoSet, start: Path | None = None) -> None:
        self.start(self.subject(photos, start, model))

    def draw(self) -> str:
        model, x = self.current()
        photo, seen = tile(self.picker.photo, "the photo"), tile(seen_by(model, x), "the input")
        return row(photo, seen, bars(best_answers(model, x))) + note(choices(model))


class MapViewer(PhotoPanel):
    """One feature map. A click on the photo picks a unit and outlines its receptive field."""

    def __init__(self, model: Classifier, photos: PhotoSet, start: Path | None = None) -> None:
        self.canvas, self.where = PhotoCanvas(), LayerPicker(layer=2)
        self.reset = ui.Button(description="Strongest unit")
        self.start([*self.subject(photos, start, model), *self.controls(), self.reset], self.canvas)
        self.watch(self.canvas, "point")
        self.picker.observe(lambda _: setattr(self.canvas, "point", []), "value")
        self.reset.on_click(lambda _: setattr(self.canvas, "point", []))

    def controls(self) -> list[Any]:
        return self.where.controls

    def draw(self) -> str:
        model, x = self.current()
        layer, channel = self.where.choice(model)
        values, field = (
            activations(model, x, layer)[layer][0, channel],
            receptive_field(model, layer),
        )
        if self.canvas.point:
            position = field.nearest((self.canvas.point[1], self.canvas.point[0]), values.shape)
        else:
            position = strongest(values)
        box = field.box(position)
        self.canvas.show(seen_by(model, x), "The input. Click to choose a unit.")
        self.canvas.box = [box.left, box.top, box.width, box.height]
        title = f"{layer}, channel {channel}: dark is 0, yellow {values.max():.2f}"
        words = f"{model.name}: the unit at {position} sees the outlined {box.width} pixels and "
        words += f"gives {values[position]:.2f}."
        if not values.any():
            words = f"Channel {channel} is silent everywhere on this photo. Try another."
        more = self.more(model, x, layer, channel, position)
        return row(tile(heat(values, 0), title), more) + note(words)

    def more(
        self, model: Classifier, x: Tensor, layer: str, channel: int, at: tuple[int, int]
    ) -> str:
        return ""


class Projector(MapViewer):
    """`MapViewer`, with the chosen unit projected back to pixels."""

    def controls(self) -> list[Any]:
        self.method = ui.Dropdown(options=METHODS, description="method")
        return [*self.where.controls, self.method]

    def more(
        self, model: Classifier, x: Tensor, layer: str, channel: int, at: tuple[int, int]
    ) -> str:
        channels, positions = torch.tensor([channel]), torch.tensor([at])
        projection = project_fields(model, x, layer, channels, positions, self.method.value)[0]
        return tile(stretch(projection), f"{self.method.value}, over the outlined field")


class Augmenter(Panel):
    """What training makes of one photo, under either recipe."""

    def __init__(self, model: Classifier, photos: PhotoSet, start: Path | None = None) -> None:
        self.model, self.picker = model, PhotoPicker(photos, start)
        recipes = [("the paper's", PAPER_RECIPE), ("the course's", COURSE_RECIPE)]
        self.recipe, self.seed = (
            ui.Dropdown(options=recipes, description="recipe"),
            slider("draw", 0, 0, 20),
        )
        self.start([self.picker, self.recipe, self.seed])

    def draw(self) -> str:
        steps = self.model.preprocessing
        squares = steps.square(self.picker.photo).repeat(10, 1, 1, 1)
        with seeded(self.seed.value, squares.device):
            views = [
                seen_by(self.model, x[None]) for x in augment(squares, steps, self.recipe.value)
            ]
        return tile(mosaic(views, 5, 140, gap=4), "Ten random training views of one photo", 716)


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
