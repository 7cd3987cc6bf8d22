"""Figures of occlusion (lesson 04)."""

import textwrap
from collections.abc import Mapping
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch, Rectangle

from helpers.probes.dependence import Dependence
from helpers.probes.top import Index
from helpers.show.network import choices
from helpers.show.page import COLOURS, Picture, put
from helpers.show.tiles import mosaic, seen_by, stretch


def fig6(rows: Mapping[str, Dependence], index: Index) -> Picture:
    """The five columns of Fig. 6. `index` supplies the map's winners from other photos."""
    first = next(iter(rows.values()))
    caption = (
        f"Live: {first.model.name}, a square of {first.result.size} pixels at stride "
        f"{first.result.stride}. In (a) the square is where it hurts the class most, and the "
        "dashed "
        "outline where it hurts the map most. In (c) this photo is framed, and the others are the "
        f"map's strongest in {index.photos.name}. {choices(first.model)}"
    )
    figure = Picture(caption, 11.5, 2.85 * len(rows))
    grid = figure.subplots(len(rows), 5, squeeze=False)
    for (a, b, c, d, e), (name, row) in zip(grid, rows.items(), strict=True):
        size, stride, (height, width) = row.result.size, row.result.stride, row.x.shape[2:]
        put(a, seen_by(row.model, row.x), f"(a) {name}")
        grey: dict[str, Any] = {"color": "grey", "alpha": 0.75}
        dashed: dict[str, Any] = {"fill": False, "color": "yellow", "ls": "--", "lw": 1.5}
        for values, look in ((row.probability, grey), (row.activity, dashed)):
            y, x = row.centre_of_lowest(values)
            a.add_patch(Rectangle((x - size / 2, y - size / 2), size, size, **look))

        # Each cell sits under the middle of its square, so that the maps line up with the photo.
        edge = (size - stride) / 2
        bottom, right = (edge + stride * count for count in row.activity.shape)
        place = {"extent": (edge, right, bottom, edge), "interpolation": "nearest"}
        label = textwrap.shorten(row.model.class_names[row.label], 24, placeholder="…")
        for axes, values, title in (
            (b, row.activity, f"(b) {row.layer}, map {row.channel}, summed"),
            (d, row.probability, f"(d) p({label})"),
        ):
            scale = axes.inset_axes((0.1, 0, 0.8, 0.05))
            figure.colorbar(put(axes, values, title, **place), scale, orientation="horizontal")
            scale.tick_params(labelsize=8)
            scale.ticklabel_format(useOffset=False)
            scale.locator_params(nbins=3)
        _projections(c, row, index)
        _winners(e, row, place)
        for axes in (b, d, e):
            axes.set(xlim=(0, width), ylim=(height, 0))
    return figure


def _projections(axes: Axes, row: Dependence, index: Index) -> None:
    own = row.peak
    gallery = index.gallery(row.layer, [row.channel], k=4)
    # This photo may be among the winners itself.
    pairs = zip(gallery.projections[0], gallery.patches[0], strict=True)
    others = [tile for tile, patch in pairs if not torch.equal(patch, own.patches[0, 0])]
    tiles = [stretch(tile, 110) for tile in [own.projections[0, 0], *others[:3]]]
    put(axes, mosaic(tiles, 2, 160, gap=4), f"(c) its projections ({own.method})")
    axes.add_patch(Rectangle((1, 1), 158, 158, fill=False, color="black", lw=2))


def _winners(axes: Axes, row: Dependence, place: dict[str, Any]) -> None:
    winners = row.result.logits.argmax(2)
    labels, counts = winners.unique(return_counts=True)
    shown = labels[counts.argsort(descending=True, stable=True)][:4].tolist()
    cells = torch.full_like(winners, len(shown))
    for n, label in enumerate(shown):
        cells[winners == label] = n
    colours = [*COLOURS[: len(shown)], "lightgrey"]
    put(
        axes,
        cells,
        "(e) winning class",
        cmap=ListedColormap(colours),
        vmin=0,
        vmax=len(shown),
        **place,
    )
    names = [row.model.class_names[label][:16] for label in shown] + ["other"] * (len(labels) > 4)
    handles = [
        Patch(color=colour, label=name) for colour, name in zip(colours, names, strict=False)
    ]
    axes.legend(
        handles=handles,
        loc="upper center",
        bbox_to_anchor=(0.5, 0.1),
        ncols=2,
        frameon=False,
        fontsize=8,
        handlelength=0.8,
        columnspacing=0.6,
    )
