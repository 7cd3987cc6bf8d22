"""Figures and widgets. They draw what the other packages compute."""

from helpers.densecap.backbone import as_picture
from helpers.show.boxes import draw_boxes, draw_grid, draw_regions
from helpers.show.changes import covered_faces, delta_table, invariance
from helpers.show.describing import (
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
    word_choices,
)
from helpers.show.explaining import probe_sheet
from helpers.show.learning import filter_sizes, train_live, training_log
from helpers.show.network import (
    answers,
    architecture,
    feature_maps,
    fields,
    layer_table,
    numbers,
    projections,
)
from helpers.show.occluding import dependence_table, fig6
from helpers.show.page import Picture, Table, images, lines
from helpers.show.scores import confusion, learning_curve, per_layer, transfer_table
from helpers.show.sheets import fig2, fig4, nearness_curves, recorded_nearness, top_nine
from helpers.show.tiles import filter_sheet, heat, seen_by, stretch, to_image, to_pixels
from helpers.show.variants import ablation_plot, ablation_table, ensemble_table, fig5, frequencies

__all__ = [
    "Picture",
    "Table",
    "ablation_plot",
    "ablation_table",
    "answers",
    "ap_grid",
    "architecture",
    "as_picture",
    "captions",
    "confusion",
    "covered_faces",
    "delta_table",
    "dependence_table",
    "draw_boxes",
    "draw_grid",
    "draw_regions",
    "draw_truth",
    "ensemble_table",
    "failures",
    "feature_maps",
    "fields",
    "fig2",
    "fig4",
    "fig5",
    "fig6",
    "filter_sheet",
    "filter_sizes",
    "five_losses",
    "frequencies",
    "heat",
    "hits",
    "images",
    "invariance",
    "layer_table",
    "learning_curve",
    "lines",
    "nearness_curves",
    "numbers",
    "per_layer",
    "probe_sheet",
    "projections",
    "recorded_nearness",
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
    "word_choices",
]
