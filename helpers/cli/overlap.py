"""seetell overlap"""

from argparse import ArgumentParser, Namespace

import torch

from helpers.cli.options import add_note, new_run_folder
from helpers.cli.survey import announce
from helpers.core.outputs import check_outputs
from helpers.core.records import make_record, record_output
from helpers.datasets.folders import photo_folder
from helpers.datasets.sources import locate
from helpers.experiments.overlap import closest_pairs


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("first", help="the set that is tested on: a folder or a set's name")
    parser.add_argument("second", help="the set that was trained on")
    parser.add_argument("--out", help="the record's file (default: one under ./runs/)")
    add_note(parser)


def run(options: Namespace) -> None:
    out = options.out or new_run_folder("overlap") / "overlap.json"
    check_outputs(record_output(out, "overlap"))
    first, second = (photo_folder(*locate(data)) for data in (options.first, options.second))
    announce(first, second)
    pairs = closest_pairs(first, second)
    counts = torch.tensor([pair[0] for pair in pairs]).clamp(0, 1).histc(50, 0, 1).long().tolist()
    make_record(
        "overlap",
        {"closest": pairs[:50], "histogram": counts},
        {"against": second.describe(), "thumbnail": "32×32 grey"},
        first.describe(options.note),
        options.command,
        device="cpu",
    ).save(out)
    for correlation, ours, theirs in pairs[:10]:
        print(f"{correlation:.3f}  {ours}  {theirs}")
    print(f"Look at these pairs: plain backgrounds correlate too. The record is {out}")
