"""The widget for training (lesson 02)."""

from pathlib import Path

import ipywidgets as ui

from helpers.convnet.augment import augment
from helpers.convnet.classifier import Classifier
from helpers.convnet.recipe import COURSE_RECIPE, PAPER_RECIPE
from helpers.core.device import seeded
from helpers.datasets.folders import PhotoSet
from helpers.show.tiles import mosaic, seen_by
from helpers.show.widgets.markup import tile
from helpers.show.widgets.panel import Panel, slider
from helpers.show.widgets.picker import PhotoPicker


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
