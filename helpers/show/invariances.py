"""Figures of invariance and correspondence (lesson 07)."""

from collections.abc import Mapping

from helpers.convnet.classifier import Classifier
from helpers.core.progress import progress
from helpers.core.records import Record
from helpers.probes.correspondence import Aligned, cover
from helpers.probes.invariance import SWEEPS, Responder
from helpers.show.network import choices
from helpers.show.page import COLOURS, Picture, Table, draw_lines, put
from helpers.show.tiles import mosaic, seen_by

AXES = {"shift": "shift down (px)", "scale": "scale", "turn": "turn (degrees)"}
PAPER_DELTA = {  # Table 1 of the arXiv version: layers 5 and 7
    "right eye": ("0.067 ± 0.007", "0.069 ± 0.015"),
    "left eye": ("0.069 ± 0.007", "0.068 ± 0.013"),
    "nose": ("0.079 ± 0.017", "0.069 ± 0.011"),
    "random": ("0.107 ± 0.017", "0.073 ± 0.014"),
}


def invariance(responders: Mapping[str, Responder]) -> Picture:
    """arXiv Fig. 5: a row for each change, and a curve for each photo."""
    model = next(iter(responders.values())).model
    caption = f"Live. Distances are in units of the clean features' length. {choices(model)}"
    figure = Picture(caption, 10.5, 8.6)
    strip, plots = figure.subfigures(2, 1, squeeze=False, height_ratios=(1.7, 6.9))[:, 0]
    panels = strip.subplots(1, len(responders), squeeze=False)[0]
    for n, (name, one) in enumerate(responders.items()):
        put(panels[n], seen_by(model, one.x), f"{name}\n({model.class_names[one.label]})")
        panels[n].title.set_color(COLOURS[n % len(COLOURS)])
    top = f"layer {max(model.stages)} distance"
    measures = {
        "low": f"layer {min(model.stages)} distance",
        "high": top,
        "probability": "p(class)",
    }
    grid = plots.subplots(3, 3)
    for row, (change, amounts) in zip(grid, SWEEPS.items(), strict=True):
        responses = {name: one.sweep(change) for name, one in progress(responders.items(), change)}
        for axes, (measure, label) in zip(row, measures.items(), strict=True):
            series = {name: getattr(response, measure) for name, response in responses.items()}
            draw_lines(axes, amounts, series, AXES[change], label)
            axes.set_ylim(0, 1.03 if measure == "probability" else max(1.5, axes.get_ylim()[1]))
            axes.legend().set_visible(False)
    plots.legend(
        *grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False
    )
    return figure


def covered_faces(
    model: Classifier, faces: Aligned, parts: tuple[str, ...], size: int = 40
) -> Picture:
    """arXiv Fig. 8: the aligned faces, and each part covered."""
    rows = {"aligned": faces.xs}
    rows |= {part: cover(faces.xs, faces.points[:, n], size) for n, part in enumerate(parts)}
    caption = (
        f"Live: the inputs that {model.name} is given. The bundled landmarks are model-labelled."
    )
    figure = Picture(caption, 11, 2.8)
    for axes, (title, xs) in zip(figure.subplots(2, 2).flat, rows.items(), strict=True):
        put(axes, mosaic([seen_by(model, x[None]) for x in xs], len(xs), 224, gap=6), title)
    return figure


def delta_table(
    model: Classifier, deltas: Mapping[str, Mapping[int, tuple[float, float]]]
) -> Table:
    """What `correspondence` gives, beside the paper's."""
    layers = next(iter(deltas.values()))
    header = ("covered", *(f"ours, layer {n}" for n in layers), "paper, layer 5", "paper, layer 7")
    rows = [
        (what, *(f"{m:.3f} ± {s:.3f}" for m, s in row.values()), *PAPER_DELTA.get(what, ("", "")))
        for what, row in deltas.items()
    ]
    caption = f"Δ ± its spread over pairs of faces. Ours is live, with {model.name}. "
    return Table(header, rows, caption + "The paper's is from its own net and five dogs.")


def recorded_deltas(record: Record) -> Table:
    """What `seetell probe correspondence` wrote: a row for each net and layer, and the paper's."""
    covered = list(next(iter(record.results.values())))
    rows = []
    for n, layer in enumerate(next(iter(record.results.values()))["nose"]):
        for name, deltas in record.results.items():
            cells = ("{:.3f} ± {:.3f}".format(*deltas[what][layer]) for what in covered)
            rows.append((name, layer, *cells))
        theirs = (PAPER_DELTA.get(what, ("", ""))[n] for what in covered)
        rows.append(("the paper's net and dogs", ("5", "7")[n], *theirs))
    caption = f"Δ ± its spread over pairs of five dogs. {record.provenance()}."
    return Table(("net", "layer", *covered), rows, caption)
