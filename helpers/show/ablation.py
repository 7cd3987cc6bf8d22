"""Figures and tables that compare architectures (lesson 08)."""

from collections.abc import Mapping
from typing import Any

import torch

from helpers.core.records import Record
from helpers.experiments.ablation import BASES, TABLE_2
from helpers.probes.filters import dead_filters, spectra
from helpers.probes.top import Index
from helpers.show.page import COLOURS, Picture, Table, put, style
from helpers.show.tiles import filter_sheet, mosaic, stretch

# Table 1, val top-1 and top-5 error, for the ensembles nearest to ours.
PAPER_ENSEMBLES = ("38.1 / 16.4 (5 original nets)", "36.7 / 15.3 (5 nets)", "36.0 / 14.7 (6 nets)")


def fig5(indexes: Mapping[str, Index], source: str) -> Picture:
    """Each net's first-layer filters, above the strongest projections of its second layer."""
    last = list(indexes.values())[-1]
    caption = f"Filters, on one scale within each net: {source}. Projections are live: the first "
    caption += f"48 channels' strongest activations in {last.photos.name}."
    figure = Picture(caption, 11, 8.6)
    for column, (name, index) in zip(
        figure.subplots(2, len(indexes), squeeze=False).T, indexes.items(), strict=True
    ):
        weight = index.model[0].weight
        dead = int(dead_filters(weight).sum())
        title = f"{name}, layer 1: {dead} of {len(weight)} filters dead"
        put(column[0], filter_sheet(weight, 8, shared_scale=True), title)
        gallery = index.gallery("relu2", range(48), k=1)
        tiles = [stretch(projections[0]) for projections in gallery.projections]
        put(column[1], mosaic(tiles, 8, 108, gap=6), f"{name}, layer 2")
    return figure


def frequencies(convolutions: Mapping[str, torch.nn.Conv2d], source: str) -> Picture:
    """Each living filter's power, by the higher of its vertical and horizontal frequency."""
    caption = f"{source}. Grey: one filter each. Power right of the dashed line is aliased."
    figure = Picture(caption, 11, 3.2)
    grid = figure.subplots(1, len(convolutions), sharey=True, squeeze=False)[0]
    for axes, (name, conv) in zip(grid, convolutions.items(), strict=True):
        steps, power = spectra(conv.weight[~dead_filters(conv.weight)])
        ring = (torch.maximum(steps.abs()[:, None], steps.abs()) * len(steps)).round().long()
        rings = torch.zeros(len(power), int(ring.max()) + 1).index_add(
            1, ring.flatten(), power.flatten(1)
        )
        shares, x = (
            100 * rings / rings.sum(1, keepdim=True),
            torch.arange(rings.shape[1]) / len(steps),
        )
        axes.plot(x, shares.T, color="grey", alpha=0.35, lw=0.8)
        axes.plot(x, shares.mean(0), color=COLOURS[0], lw=2.5, label="mean")
        stride = conv.stride[0]
        axes.axvline(0.5 / stride, color=COLOURS[1], ls="--", label=f"limit at stride {stride}")
        axes.set_title(name, fontsize=10)
        axes.legend(frameon=False)
        style(axes, "frequency (cycles a pixel)", "share of the filter's power (%)")
    return figure


def _runs(record: Record, name: str) -> list[dict[str, Any]]:
    return [row for row in record.results["rows"] if row["name"] == name]


def _errors(*scores: dict[str, float]) -> str:
    return " / ".join(f"{100 - score[k]:.1f}" for score in scores for k in ("top1", "top5"))


def _schedule(record: Record) -> str:
    size, epochs = record.settings["preprocessing"]["size"], record.settings["recipe"]["epochs"]
    return f"Ours is recorded: {epochs} epochs at {size} px on {record.source()}."


def ablation_table(record: Record) -> Table:
    """Table 2, with a row for each run."""
    header = ["variant", "seed", "parameters", "ours: train top-1", "val top-1 / top-5"]
    header += ["ten crops", "paper: train top-1", "val top-1 / top-5"]
    rows = [
        (
            name,
            run["seed"],
            f"{run['parameters']:,}",
            f"{100 - run['train']['top1']:.1f}",
            _errors(run["val"]),
            _errors(run["val_ten_crops"]),
            variant.paper[0],
            f"{variant.paper[1]} / {variant.paper[2]}",
        )
        for name, variant in TABLE_2.items()
        for run in _runs(record, name)
    ]
    return Table(header, rows, f"Error in percent. {_schedule(record)} The paper's is on ImageNet.")


def ablation_plot(record: Record) -> Picture:
    """How much each change moves the val error, ours and the paper's."""
    caption = f"{_schedule(record)} Each change is against the mean of its base net's runs, which "
    figure = Picture(caption + "are shown too: their spread is noise.", 10, 4)
    ours, theirs = figure.subplots(1, 2, sharey=True)
    for place, (name, variant) in enumerate(TABLE_2.items()):
        base = next(base for base in BASES if name.startswith(base))
        level = torch.tensor([run["val"]["top1"] for run in _runs(record, base)]).mean().item()
        changes = [level - run["val"]["top1"] for run in _runs(record, name)]
        colour = COLOURS[BASES.index(base)]
        ours.plot(changes, [-place] * len(changes), "o", color=colour)
        theirs.plot(variant.paper[1] - TABLE_2[base].paper[1], -place, "s", color=colour)
    ours.set_yticks(range(0, -len(TABLE_2), -1), TABLE_2)
    for axes, title in ((ours, "ours"), (theirs, "the paper's, on ImageNet")):
        axes.axvline(0, color="black", lw=0.8)
        axes.locator_params("x", nbins=5)
        axes.set_title(title, fontsize=10)
        style(axes, "change in val top-1 error (points)")
    return figure


def ensemble_table(record: Record) -> Table:
    """Table 1: nets that average their ten-crop probabilities."""
    rows = []
    for ensemble, paper in zip(record.results["ensembles"], PAPER_ENSEMBLES, strict=True):
        alone = [run["val_ten_crops"] for name in ensemble["of"] for run in _runs(record, name)]
        best = max(alone, key=lambda score: score["top1"])
        together = _errors(ensemble["val_ten_crops"])
        rows.append((" + ".join(ensemble["of"]), ensemble["nets"], _errors(best), together, paper))
    header = ("runs of", "nets", "ours: best alone", "ours: together", "paper, on ImageNet")
    return Table(
        header,
        rows,
        f"Val top-1 / top-5 error in percent; ours with ten crops. {_schedule(record)}",
    )
