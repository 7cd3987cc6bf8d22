"""Figures and widgets. They draw what the other packages compute."""

from helpers.show.ablation import ablation_plot, ablation_table, ensemble_table, fig5, frequencies
from helpers.show.boxes import draw_boxes, draw_grid, draw_regions
from helpers.show.captioning import (
    ap_grid,
    captions,
    draw_truth,
    failures,
    five_losses,
    hits,
    strip,
    table_one,
    table_two,
    train_captioner_live,
)
from helpers.show.diagrams import (
    architecture,
    deconvnet_diagram,
    fcln_diagram,
    localization_diagram,
)
from helpers.show.explain import probe_sheet
from helpers.show.features import fig2, fig4, nearness_curves, top_nine
from helpers.show.invariances import covered_faces, delta_table, invariance, recorded_deltas
from helpers.show.network import (
    answers,
    choices,
    feature_maps,
    fields,
    layer_table,
    numbers,
    projections,
)
from helpers.show.occlusion import fig6
from helpers.show.page import Picture, Table, images, lines
from helpers.show.tiles import filter_sheet, overlay, seen_by, stretch, to_image, to_pixels
from helpers.show.training import train_live, training_log
from helpers.show.transfer import confusion, learning_curve, per_layer, transfer_table

__all__ = [
    "Picture",
    "Table",
    "ablation_plot",
    "ablation_table",
    "answers",
    "ap_grid",
    "architecture",
    "captions",
    "choices",
    "confusion",
    "covered_faces",
    "deconvnet_diagram",
    "delta_table",
    "draw_boxes",
    "draw_grid",
    "draw_regions",
    "draw_truth",
    "ensemble_table",
    "failures",
    "fcln_diagram",
    "feature_maps",
    "fields",
    "fig2",
    "fig4",
    "fig5",
    "fig6",
    "filter_sheet",
    "five_losses",
    "frequencies",
    "hits",
    "images",
    "invariance",
    "layer_table",
    "learning_curve",
    "lines",
    "localization_diagram",
    "nearness_curves",
    "numbers",
    "overlay",
    "per_layer",
    "probe_sheet",
    "projections",
    "recorded_deltas",
    "seen_by",
    "stretch",
    "strip",
    "table_one",
    "table_two",
    "to_image",
    "to_pixels",
    "top_nine",
    "train_captioner_live",
    "train_live",
    "training_log",
    "transfer_table",
]
