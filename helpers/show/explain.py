"""Figures of what made a captioner say a word (lesson 16)."""

from collections.abc import Mapping

import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from helpers.densecap.explain import Word
from helpers.show.boxes import draw_boxes
from helpers.show.page import Picture, put
from helpers.show.tiles import seen_by, stretch


def draw_probe(word: Word, picture: Tensor) -> Image.Image:
    """A backward probe's 3×H×W around grey; or occlusion's H×W on the photo, red for evidence."""
    if picture.dim() == 3:
        return stretch(picture)
    shares = 0.5 + 0.5 * picture / picture.abs().max().clamp(min=1e-12)
    colours = Image.fromarray(colormaps["RdBu_r"](shares.numpy(), bytes=True)[..., :3])
    return Image.blend(seen_by(word.model, word.x).convert("L").convert("RGB"), colours, 0.72)


def draw_question(word: Word) -> Image.Image:
    return draw_boxes(seen_by(word.model, word.x), word.box, side=max(word.frame))


def probe_sheet(rows: Mapping[str, tuple[Word, Mapping[str, Tensor]]], caption: str) -> Picture:
    """For each word: its region, and then each of its named pictures."""
    columns = 1 + max(len(pictures) for _, pictures in rows.values())
    shapes = [min(word.frame[1] / word.frame[0], 1.1) for word, _ in rows.values()]
    heights = [11 / columns * shape + 0.3 for shape in shapes]
    figure = Picture(caption, 11, sum(heights))
    grid = figure.subplots(len(rows), columns, squeeze=False, height_ratios=heights)
    for axes, (title, (word, pictures)) in zip(grid, rows.items(), strict=True):
        put(axes[0], draw_question(word), title)
        for one, (name, picture) in zip(axes[1:], pictures.items(), strict=True):
            size = f" (±{torch.max(picture.abs()):.2g})" * (picture.dim() == 2)
            put(one, draw_probe(word, picture), name + size)
    return figure
