"""Figures and tables of transfer (lesson 09)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from helpers.core.records import Record
from helpers.show.page import COLOURS, MARKERS, Picture, Table, style

# The paper's scores, by the number of classes in the full set.
PAPER_TABLES: dict[int, dict[str, dict[int, str]]] = {
    102: {
        "from scratch": {15: "22.8 ± 1.5", 30: "46.5 ± 1.7"},
        "pretrained": {15: "83.8 ± 0.5", 30: "86.5 ± 0.5"},
    },
    257: {
        "from scratch": {15: "9.0 ± 1.4", 30: "22.5 ± 0.7", 45: "31.2 ± 0.5", 60: "38.8 ± 1.4"},
        "pretrained": {15: "65.7 ± 0.2", 30: "70.6 ± 0.2", 45: "72.7 ± 0.4", 60: "74.2 ± 0.3"},
    },
}
TABLE_6_ROWS = (*(("svm", n) for n in (1, 2, 3, 4, 5, 7)), ("softmax", 5), ("softmax", 7))
PAPER_TABLE_6 = {
    102: (44.8, 66.2, 72.3, 76.6, 86.2, 85.5, 82.9, 85.4),
    257: (24.6, 39.6, 46.0, 51.3, 65.6, 71.7, 65.7, 72.6),
}
Row = dict[str, Any]


def _rows(records: Sequence[Record], models: Sequence[str]) -> list[Row]:
    """Of records with one protocol: every row, or those of `models` in that order."""
    protocols = {
        (r.data["name"], r.settings["classes"], r.settings["test_per_class"]) for r in records
    }
    if len(protocols) != 1:
        raise ValueError("These records are not of one data set and one --test-per-class.")
    rows = [row for record in records for row in record.results["rows"]]
    names = [name for record in records for name in {r["model"] for r in record.results["rows"]}]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two of these records have a model called {twice[0]}.")
    if missing := [name for name in models if name not in names]:
        raise ValueError(f"There is no {missing[0]} here, only {', '.join(sorted(names))}.")
    return [row for name in models for row in rows if row["model"] == name] or rows


def _paper_key(record: Record) -> int:
    is_caltech = "caltech" in record.data["name"].lower()
    return record.settings["classes"] if is_caltech else 0


def _top_rows(rows: Sequence[Row]) -> dict[str, dict[int, Row]]:
    """Model -> photos a class -> the softmax on its top layer, or on a layer that it chose."""
    found: dict[str, dict[int, Row]] = {}
    for row in rows:
        if row["classifier"] == "softmax" and row["layer"] not in range(1, 7):
            name = row["model"] + ", layer chosen" * (row["layer"] == "chosen")
            found.setdefault(name, {})[row["per_class"]] = row
    return {name: dict(sorted(by_size.items())) for name, by_size in found.items()}


def _cell(row: Row | None) -> str:
    return f"{row['mean']:.1f} ± {row['std']:.1f}" if row else ""


def _caption(records: Sequence[Record]) -> str:
    sources = " and ".join(dict.fromkeys(record.source() for record in records))
    return f"Recorded on {sources}, {records[0].settings['classes']} classes."


def transfer_table(record: Record, *more: Record, models: Sequence[str] = ()) -> Table:
    """Table 3 or 4, of every model in the records or of those named."""
    records = (record, *more)
    found, key, remark = _top_rows(_rows(records, models)), _paper_key(record), ""
    sizes = sorted({size for rows in found.values() for size in rows if size >= 15})
    rows = [
        [model, len(next(iter(by_size.values()))["folds"]), *(_cell(by_size.get(n)) for n in sizes)]
        for model, by_size in found.items()
    ]
    if key not in (0, 257) and "256" in record.data["name"]:
        key, remark = 257, ", on all 257 classes"
    for name, scores in PAPER_TABLES.get(key, {}).items():
        rows.append([f"the paper's, {name}{remark}", "", *(scores.get(n, "") for n in sizes)])
    header = ("model", "folds", *(f"{n} a class" for n in sizes))
    return Table(header, rows, f"Mean per-class accuracy (%) ± deviation. {_caption(records)}")


def per_layer(record: Record, *more: Record, models: Sequence[str] = ()) -> Table:
    """Table 6."""
    records = (record, *more)
    rows = _rows(records, models)
    size = max(row["per_class"] for row in rows)
    rows = [row for row in rows if row["per_class"] == size]
    found = {(row["model"], row["classifier"], row["layer"]): row for row in rows}
    models = list(dict.fromkeys(row["model"] for row in rows if row["classifier"] == "svm"))
    paper = PAPER_TABLE_6.get(_paper_key(record))
    lines = [
        [
            head,
            layer,
            *(_cell(found.get((m, head, layer))) for m in models),
            *([paper[n]] if paper else []),
        ]
        for n, (head, layer) in enumerate(TABLE_6_ROWS)
    ]
    header = ["classifier", "layer", *models] + ["the paper's"] * bool(paper)
    return Table(
        header, lines, f"Mean per-class accuracy (%) at {size} a class. {_caption(records)}"
    )


def learning_curve(record: Record, *more: Record, models: Sequence[str] = ()) -> Picture:
    """Accuracy against the number of training photos, as in Fig. 7."""
    records = (record, *more)
    found = _top_rows(_rows(records, models))
    caption = f"An analogue of Fig. 7; bars are deviations over folds. {_caption(records)}"
    figure = Picture(caption, 8, 3.8)
    axes = figure.subplots()
    for n, (model, rows) in enumerate(found.items()):
        means, spreads = ([row[key] for row in rows.values()] for key in ("mean", "std"))
        axes.errorbar(
            list(rows), means, spreads, color=COLOURS[n % 8], marker=MARKERS[n % 8], label=model
        )
    if paper := PAPER_TABLES.get(_paper_key(record), {}).get("pretrained"):
        means = [float(score.split()[0]) for score in paper.values()]
        # Hollow stars, as one of our points may lie behind.
        axes.plot(list(paper), means, "k*--", markersize=17, fillstyle="none", label="the paper's")
    axes.set(ylim=(0, 101), xlim=(0, None))
    figure.legend(frameon=False, loc="outside right upper")
    style(axes, "training photos a class", "mean per-class accuracy (%)")
    return figure


def confusion(shares: Tensor, class_names: Sequence[str], caption: str, most: int = 12) -> Picture:
    """Where the worst classes' photos go. `shares` is true×answered, each row summing to 1."""
    worst = shares.diag().argsort(stable=True)[:most].tolist()
    mistaken_for = shares.clone().fill_diagonal_(-1).argmax(1)[worst].tolist()
    columns = list(dict.fromkeys(worst + mistaken_for))
    values = 100 * shares[worst][:, columns]
    figure = Picture(caption, max(7, 2.5 + 0.42 * len(columns)), 1.8 + 0.3 * len(worst))
    axes = figure.subplots()
    axes.pcolormesh(values, cmap="Blues", vmin=0, vmax=100)
    for row, column in (values >= 0.5).nonzero().tolist():
        colour = "white" if values[row, column] > 55 else "black"
        text = f"{values[row, column]:.0f}"
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, fontsize=9)
    names = [class_names[n] for n in columns]
    axes.set_xticks(torch.arange(len(columns)) + 0.5, names, rotation=45, ha="right")
    axes.set_yticks(torch.arange(len(worst)) + 0.5, names[: len(worst)])
    axes.set(xlabel="answer (% of the true class's photos)", ylabel="true class, worst first")
    axes.invert_yaxis()
    return figure
