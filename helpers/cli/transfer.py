"""seetell transfer"""

import csv
import io
import json
import statistics
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from helpers.cli.options import add_run_options, new_run_folder, positive
from helpers.cli.survey import announce
from helpers.convnet.loading import load_model, save_model
from helpers.convnet.transfer import Protocol, fit_classifier, scratch_settings, transfer_to_voc
from helpers.core.checkpoints import weights_fingerprint
from helpers.core.files import writing
from helpers.core.outputs import Output, any_folder, check_outputs
from helpers.core.records import load_record, make_record, record_output
from helpers.datasets.folders import PhotoSet, training_photos
from helpers.datasets.sources import locate
from helpers.datasets.voc import is_voc, voc_split
from helpers.experiments.transfer import SCRATCH_FOLDS, Cell, paper_cells, table_rows

Rows = list[dict[str, Any]]
IN_TABLES = ("zfnet", "zfnet-1k", "vgg16", "dinov2", "scratch")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="+", help="folders of classes, or caltech101, caltech256, voc2012, bundled")
    add("--model", nargs="+", help="vgg16 (default), zfnet, zfnet-1k, dinov2, scratch or a path")
    add("--per-class", nargs="+", type=positive, help="training photos a class (default: 30)")
    add(
        "--layers",
        nargs="+",
        type=positive,
        default=[None],
        help="default: each fold chooses 5 or 7",
    )
    add("--classifier", nargs="+", choices=("softmax", "svm"), default=["softmax"])
    add("--folds", type=positive, default=5)
    add("--test-per-class", type=positive, default=50, help="at most this many (default: 50)")
    add("--tables", action="store_true", help="all of the paper's Tables 3-6 and Fig. 7")
    add("--save", metavar="FILE", help="also fit a softmax to every photo, and save that model")
    add("--json", action="store_true", help="print JSON: the last row, and all of them in 'rows'")
    add("--out", metavar="FOLDER", help="for the records and CSV (default: one under ./runs/)")
    add_run_options(parser)


def run(options: Namespace) -> None:
    if not options.model:
        options.model = list(IN_TABLES) if options.tables else ["vgg16"]
    if "dinov2" in options.model and not find_spec("transformers"):  # say so before the long wait
        raise ValueError("DINOv2 needs `pip install transformers`. Or name the others in --model.")
    sets = [locate(data) for data in options.data]
    if options.save:
        _check_saving(options, [folder for folder, _ in sets])
    out = Path(options.out) if options.out else new_run_folder("transfer")
    stems = [out / f"transfer-{name.replace(' ', '-')}" for _, name in sets]
    check_outputs(
        any_folder(out),
        *(record_output(f"{stem}.json", "transfer") for stem in stems),
        *(Output(f"{stem}.csv", "unedited table", _is_unedited) for stem in stems),
        Output(options.save, "classifier"),
    )
    read = [voc_split(f, "val")[0] if is_voc(f) else training_photos(f, name) for f, name in sets]
    announce(*read)
    rows: Rows = []
    for (folder, name), photos, stem in zip(sets, read, stems, strict=True):
        found = _voc_rows(folder, options) if is_voc(folder) else _class_rows(photos, options)
        _write(found, photos, stem, options)
        rows += [{"data": name, **row} for row in found]
    print(f"Records and CSV are in {out}", file=sys.stderr)
    if options.save:
        model = load_model(options.model[0], options.device)
        save_model(
            fit_classifier(model, photos, options.layers[-1], options.precision), options.save
        )
        print(f"Open the classifier with load_model({options.save!r}).", file=sys.stderr)
    if options.json:
        print(json.dumps({**rows[-1], "rows": rows}))


def _check_saving(options: Namespace, folders: list[Path]) -> None:
    if len(folders) > 1 or is_voc(folders[0]) or len(options.model) > 1:
        raise ValueError("--save takes one folder of classes and one model.")
    if options.model[0] in ("scratch", "dinov2"):
        raise ValueError("--save takes zfnet, zfnet-1k, vgg16 or a checkpoint as the model.")


def _say(line: str, options: Namespace) -> None:
    print(line, file=sys.stderr if options.json else sys.stdout, flush=True)


def _class_rows(photos: PhotoSet, options: Namespace) -> Rows:
    sizes = options.per_class or [60 if options.tables and "256" in photos.name else 30]
    _say(f"{photos}. Mean per-class accuracy ± standard deviation over folds:", options)
    rows: Rows = []
    for model in options.model:
        taken = {row["model"] for row in rows}
        protocol = Protocol(1, options.folds, options.test_per_class, options.seed)
        if options.tables:
            cells = paper_cells(model, max(sizes))
            if model == "scratch":
                protocol = replace(protocol, folds=min(protocol.folds, SCRATCH_FOLDS))
        elif model == "scratch":
            cells = [Cell(size) for size in sizes]
        else:
            cells = [Cell(*cell) for cell in product(sizes, options.layers, options.classifier)]
        for row in table_rows(model, photos, cells, protocol, options.precision, options.device):
            if row["model"] in taken:  # two checkpoints of one name
                row["model"] += f" ({len(taken) + 1})"
            rows.append(row)
            how = f", {row['classifier']} (layer {row['layer']})" if row["layer"] else ""
            scores = f"{row['mean']:.1f} ± {row['std']:.1f}%"
            _say(f"  {row['model']}{how}, {row['per_class']} a class: {scores}", options)
    return rows


def _voc_rows(folder: Path, options: Namespace) -> Rows:
    rows = []
    for name in (name for name in options.model if name != "scratch"):
        model = load_model(name, options.device)
        scores = {
            c: round(ap, 2) for c, ap in transfer_to_voc(model, folder, options.precision).items()
        }
        mean = round(statistics.mean(scores.values()), 2)
        rows.append(
            {"model": model.name, "weights": weights_fingerprint(model), "mean": mean} | scores
        )
        _say(f"{model.name} on VOC val: mean average precision {mean}%", options)
    if not rows:
        raise ValueError("VOC has no from-scratch control. Name a pretrained model.")
    return rows


def _write(rows: Rows, photos: PhotoSet, stem: Path, options: Namespace) -> None:
    settings = {
        "classes": len(photos.class_names),
        "test_per_class": options.test_per_class,
    } | ({"scratch": scratch_settings()} if "scratch" in options.model else {})
    make_record(
        "transfer",
        {"rows": rows},
        settings,
        photos.describe(options.note),
        options.command,
        {row["model"]: row["weights"] for row in rows},
        options.device,
        options.precision,
        options.seed,
    ).save(f"{stem}.json")
    with writing(f"{stem}.csv") as scratch:
        scratch.write_bytes(_csv(rows))


def _csv(rows: Rows) -> bytes:
    flat = [
        {key: value for key, value in row.items() if not isinstance(value, list)}
        | {f"fold_{n}": value for n, value in enumerate(row.get("folds", []), start=1)}
        for row in rows
    ]
    columns = list({key: None for row in flat for key in row})
    writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(flat)
    return text.getvalue().encode()


def _is_unedited(table: Path) -> bool:
    """A CSV is ours to replace only while the record beside it holds all that it says."""
    return table.read_bytes() == _csv(load_record(table.with_suffix(".json")).results["rows"])
