"""The widget that probes one word (lesson 16)."""

from pathlib import Path

import ipywidgets as ui

from helpers.datasets.folders import PhotoSet
from helpers.densecap.explain import PROBES, Word
from helpers.densecap.fcln import FCLN
from helpers.show.explain import draw_probe, draw_question
from helpers.show.widgets.captioning import CaptionPanel
from helpers.show.widgets.markup import row, tile


class Explainer(CaptionPanel):
    """Choose a region and one word of its caption, and see what each probe makes of it."""

    def __init__(self, model: FCLN, photos: PhotoSet, start: Path | None = None) -> None:
        self.model = model
        self.subject(photos, start, mode=None)
        self.region, self.word = ui.Dropdown(description="region"), ui.Dropdown(description="word")
        self.probe = ui.Dropdown(options=PROBES, value="guided", description="probe")
        self.begin([self.region, self.word, self.probe])

    def draw(self) -> str:
        shown = self.said().worth_showing(most=8)
        if "listed" not in self.memory:
            self.region.options = [(caption, n) for n, caption in enumerate(shown.captions)]
            self.region.value, self.memory["listed"] = 0, True
        phrase = shown.captions[self.region.value]
        if self.word.options != (words := tuple(dict.fromkeys(phrase.split()))):
            self.word.options, self.word.value = words, words[-1]
        box = shown.boxes[self.region.value].tolist()
        word = Word(self.model, self.photo, box, phrase, self.word.value)
        key = (self.region.value, word.word, self.probe.value)
        if key not in self.memory:
            self.memory[key] = word.picture(self.probe.value)
        with self.model.using():
            probability = word.log_odds(self.seen(self.model).maps).sigmoid()[0]
        question = tile(draw_question(word), f"“{phrase}”: p({word.word}) = {probability:.2f}", 340)
        return row(question, tile(draw_probe(word, self.memory[key]), self.probe.value, 340))
