"""The widget for occlusion (lesson 04)."""

from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import ipywidgets as ui
import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.convnet.classifier import Classifier
from helpers.datasets.folders import PhotoSet
from helpers.probes.fills import filling
from helpers.probes.occlusion import Occlusion, occlusion_steps, per_pixel
from helpers.show.network import choices
from helpers.show.tiles import overlay, seen_by
from helpers.show.widgets.canvas import PhotoCanvas
from helpers.show.widgets.markup import note, row, tile
from helpers.show.widgets.network import belief, likeliest
from helpers.show.widgets.panel import Drafts, slider
from helpers.show.widgets.picker import PhotoPanel

AT_ONCE = 8  # squares between two looks for a newer move: a quarter of a second on VGG-16


class Occluder(PhotoPanel):
    """Move the grey square or draw your own, and see the whole map for any class."""

    def __init__(self, model: Classifier, photos: PhotoSet, start: Path | None = None) -> None:
        size = model.preprocessing.size
        step = 10 if size >= 110 else 2
        side = 50 if size >= 110 else max(step, size // 8 * step)
        self.canvas = PhotoCanvas(mode="drag", box=[16, 16, side, side])
        self.side = slider("square", side, min(20, side), min(110, size // step * step), step)
        self.label = ui.Combobox(description="class", placeholder="type to search")
        self.label.continuous_update = False
        self.tool = ui.Dropdown(
            options=[("drag the square", "drag"), ("draw a box", "draw")], description="tool"
        )
        self.fill = ui.Dropdown(options=("mean", "blur", "black", "white"), description="fill")
        self._about: Any = None  # the photo and the model that the class was typed for
        controls = [self.label, self.side, self.fill, self.tool]
        self.start([*self.subject(photos, start, model), *controls], self.canvas)
        self.watch(self.canvas, "box")

    def draw(self) -> Drafts:
        model, x = self.current()
        if self._about != (about := (self.picker.value, model.name)):
            self._about, self.answer.value = about, ""  # or it would stand beside the new photo
            self.label.options, self.label.value = tuple(model.class_names), ""
        self.canvas.mode, side = self.tool.value, min(self.side.value, x.shape[2])
        if self.canvas.mode == "drag":
            corner = (min(n, x.shape[2] - side) for n in self.canvas.box[:2])
            self.canvas.box = [*corner, side, side]
        left, top, width, height = self.canvas.box
        square = ..., slice(top, top + height), slice(left, left + width)
        fill = self.fill.value
        covered, cover = x.clone(), self.once(fill, lambda: filling(model, x, fill))
        covered[square] = cover[square]
        # The canvas moves a flat square by itself. A blurred one has to be in the picture.
        flat = fill != "blur"
        self.canvas.fill = f"rgb{seen_by(model, cover).getpixel((0, 0))}" if flat else "none"
        words = "The input. Drag the square, or use the arrow keys."
        self.canvas.show(seen_by(model, x if flat else covered), words)

        now = self.once((fill, left, top, width, height), lambda: belief(model, covered))
        photo, answers, wanted = seen_by(model, x), likeliest(model, now), self.label.value.strip()

        def mapping(side: int, stride: int, draft: str) -> Generator[str, None, Occlusion]:
            # A map holds every class, so it is kept.
            steps = occlusion_steps(model, x, side, stride, fill=cover, at_once=AT_ONCE)
            return self.in_steps((fill, side, stride), steps, draft)

        def drawn(result: Occlusion, remark: str = "") -> str:
            label = model.class_number(wanted or int(result.clean_logits.argmax()))
            name, clean = model.class_names[label], result.clean_probabilities
            odds = per_pixel(_log_odds(result, label), result.size, result.stride)
            missing = (0, x.shape[3] - odds.shape[1], 0, x.shape[2] - odds.shape[0])  # no square
            picture = overlay(photo, F.pad(odds[None], missing, "replicate")[0])
            title = f"p({name}) with the square over each spot, on a log-odds scale: "
            title += f"dark {odds.min().sigmoid():.3g}, yellow {odds.max().sigmoid():.3g}"
            words = f"p({name}) is {clean[label]:.3g} on the clean photo and {now[label]:.3g} now. "
            return row(tile(picture, remark or title, 200), answers) + note(words + choices(model))

        stride, third = (x.shape[2] - side) // 9 or 1, x.shape[2] // 3 or 1
        draft = ""
        if (fill, side, stride) not in self.memory:
            if (fill, third, third) not in self.memory:
                yield (draft := row(tile(photo, "The map is on its way…", 200), answers))
            coarse = yield from mapping(third, third, draft)
            yield (draft := drawn(coarse, f"A coarse map, from squares of {third} pixels…"))
        return drawn((yield from mapping(side, stride, draft)))


def _log_odds(result: Occlusion, label: int) -> Tensor:
    """Unlike a probability, it shows changes near 0 and near 1: rows×columns."""
    exact = replace(result, logits=result.logits.double())
    return torch.logit(exact.probabilities[..., label].clamp(1e-300, 1 - 1e-15)).float()
