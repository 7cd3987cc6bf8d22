"""seetell bench"""

from argparse import ArgumentParser, Namespace
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np

from helpers.cli.bench.jobs import JOBS, first_cells, run_side
from helpers.cli.bench.timing import Side, Timing, has_vgg16, peak_flops
from helpers.cli.options import new_run_folder
from helpers.core.device import Precision, describe_hardware, has_bfloat16, pick_device
from helpers.core.outputs import check_outputs
from helpers.core.records import make_record, record_output
from helpers.datasets.bundled import bundled_photos

# How far an answer of length 1 may be from the peer's. The compiled peer is in bfloat16 itself.
TOLERANCE = {"float32": 0.02, "bfloat16": 0.15}


def add_arguments(parser: ArgumentParser) -> None:
    names = [*JOBS, "imports"]
    parser.add_argument("--jobs", nargs="+", choices=names, default=names)
    parser.add_argument("--large", action="store_true", help="also time ours at ten times the size")
    parser.add_argument("--out", help="the record's file (default: one under ./runs/)")


def _alone(job: str, side: Side) -> Timing:
    """A fresh process for each side, so that none inherits another's memory settings."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(run_side, job, side).result()


def _compare(job: str, peaks: dict[Precision, float], large: bool) -> dict[str, Any]:
    what, peer, _ = JOBS[job]
    theirs = _alone(job, Side(peer=True))
    row: dict[str, Any] = {"what": what, "peer": peer, "peer_setting": theirs.setting}
    row["peer_ms"] = round(1e3 * theirs.seconds, 3)
    print(f"{what}\n  {peer}: {row['peer_ms']:.2f} ms  {theirs.setting}", flush=True)
    for precision, peak in peaks.items():
        mine, difference = _alone(job, Side(False, precision)), None
        if mine.answer is not None:
            difference = float(np.linalg.norm(mine.answer - theirs.answer))
            if not difference <= TOLERANCE[precision]:
                raise ValueError(
                    f"{job}: our {precision} answer is {difference:.2g} from the peer's."
                )
        row[precision] = {
            "ms": round(1e3 * mine.seconds, 3),
            "ratio": round(theirs.seconds / mine.seconds, 2),
            "difference": difference,
            "share_of_peak": round(mine.flops / mine.seconds / peak, 2),
            "megabytes": mine.megabytes,
        }
        line = "{ms:.2f} ms, {ratio:.1f}×, {share_of_peak:.0%} of the peak, {megabytes} MB"
        print(f"  ours, {precision}: {line.format(**row[precision])}", flush=True)
    if large:
        mine = _alone(job, Side(False, precision, times=10))
        row["large"] = {
            "precision": precision,
            "ms": round(1e3 * mine.seconds, 3),
            "megabytes": mine.megabytes,
        }
        print(
            "  ten times the size, {precision}: {ms:.2f} ms, {megabytes} MB".format(**row["large"]),
            flush=True,
        )
    return row


def run(options: Namespace) -> None:
    out = options.out or new_run_folder("bench") / "bench.json"
    check_outputs(record_output(out, "bench"))
    device = pick_device()
    print(describe_hardware(device))
    precisions: list[Precision] = ["float32", "bfloat16"] if has_bfloat16(device) else ["float32"]
    peaks = {precision: peak_flops(precision) for precision in precisions}
    gigaflops = {precision: round(peak / 1e9) for precision, peak in peaks.items()}
    print(
        "Matrix-product peak:",
        ", ".join(f"{n:,} GFLOPS in {name}" for name, n in gigaflops.items()),
    )
    settings = {"peak_gigaflops": gigaflops, "vgg16": "trained" if has_vgg16() else "random"}
    record = make_record("bench", {}, settings, bundled_photos().describe(), options.command)
    for job in options.jobs:
        if job == "imports":
            record.results[job] = seconds = first_cells()
            print(
                f"a lesson's first cell: at most {max(seconds.values()):.1f} s over `import torch`"
            )
        else:
            record.results[job] = _compare(job, peaks, options.large)
        record.save(out)
    print(f"The record is {out}")
