"""The widget that probes one word (lesson 16)."""

from pathlib import Path

import ipywidgets as ui
from torch import Tensor

from helpers.datasets.folders import PhotoSet
from helpers.densecap.explain import PROBES, Word, cover_cells, cover_pixels, region_codes, trace
from helpers.densecap.fcln import FCLN
from helpers.show.explain import draw_probe, draw_question
from helpers.show.widgets.captioning import CaptionPanel
from helpers.show.widgets.markup import note, row, tile
from helpers.show.widgets.panel import Drafts

SQUARES = {"large": (96, 64), "small (slower)": (48, 32)}  # size and stride
AT_ONCE = 2  # squares between two looks for a newer move: a fifth of a second


class Explainer(CaptionPanel):
    """Choose a region and one word of its caption, and see what each probe makes of it."""

    def __init__(self, model: FCLN, photos: PhotoSet, start: Path | None = None) -> None:
        self.model = model
        self.subject(photos, start, mode=None)
        self.region, self.word = ui.Dropdown(description="region"), ui.Dropdown(description="word")
        self.probe = ui.Dropdown(options=PROBES, value="guided", description="probe")
        self.squares = ui.Dropdown(options=SQUARES, description="squares")
        self.begin([self.region, self.word, self.probe, self.squares])

    def on_photo(self) -> None:
        self.traced: dict[str, tuple[Tensor, Tensor]] = {}  # only the last, as each is large
        self.shown = self.said().worth_showing(most=8)
        self.region.options = [
            (f"{n + 1}. {said}", n) for n, said in enumerate(self.shown.captions)
        ]
        self.region.value = 0

    def draw(self) -> Drafts:
        model, seen, probe = self.model, self.seen(self.model), self.probe.value
        n, boxes = self.region.value, seen.in_frame(self.shown.boxes)
        phrase, self.squares.disabled = self.shown.captions[n], probe != "occlusion"
        if self.word.options != (words := tuple(dict.fromkeys(phrase.split()))):
            self.word.options, self.word.value = words, words[-1]
        word = Word(model, self.photo, self.shown.boxes[n].tolist(), phrase, self.word.value)
        with model.using():
            codes = self.once("codes", lambda: region_codes(model, boxes, seen.maps))
            probability = word.from_codes(codes[:, n]).sigmoid()[0]
        question = tile(draw_question(word), f"“{phrase}”: p({word.word}) = {probability:.2f}", 340)

        def beside(picture: Tensor, title: str) -> str:
            return row(question, tile(draw_probe(word, picture), title, 340))

        if probe != "occlusion":
            if (key := (n, word.word, probe)) not in self.memory:
                if probe not in self.traced:
                    yield row(question, note(f"Preparing the way back for {probe}…"))
                    self.traced = {probe: trace(model, word.x, probe)}
                yield row(question, note(f"Running {probe} back to the pixels…"))
            return beside(self.once(key, lambda: word.back_along(*self.traced[probe])), probe)

        # For all regions at once, so that no other word or region needs the backbone.
        if (squares := self.squares.value) not in self.memory:
            size, stride = squares
            steps = cover_pixels(model, word.x, boxes, size, stride, at_once=AT_ONCE)
            sketch = cover_cells(model, seen.maps, word.box[None], *SQUARES["large"])
            yield (draft := beside(word.drops(sketch), "a sketch, from hiding features"))
            yield from self.in_steps(squares, steps, draft)
        title = "occlusion: red where hiding makes the word less likely"
        return beside(word.drops(self.memory[squares], n), title)
