"""seetell bench"""

import os
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from typing import Any, TypeVar

import numpy as np
import torch

from helpers.cli.bench.jobs import GROUPS, JOBS, run_side, run_solo
from helpers.cli.bench.timing import Side, has_vgg16, peak_flops
from helpers.cli.options import new_run_folder
from helpers.core.device import Precision, describe_hardware, has_bfloat16, pick_device
from helpers.core.outputs import check_outputs
from helpers.core.records import Record, make_record, record_output
from helpers.datasets.bundled import bundled_photos

T = TypeVar("T")
AVX2 = {  # each library reads its own, once, so they bind only in a new process
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
# How far an answer of length 1 may be from the peer's. The compiled peer is in bfloat16 itself.
TOLERANCE = {"float32": 0.02, "bfloat16": 0.15}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    words = f"groups ({', '.join(GROUPS)}; default: quick) or jobs ({', '.join(GROUPS['all'])})"
    add("names", nargs="*", type=_jobs_called, metavar="NAME", help=words)
    add("--jobs", nargs="+", type=_jobs_called, default=[], metavar="NAME", help="the same")
    add(
        "--avx2",
        action="store_true",
        help="hold both sides to the CPU and AVX2, as on most laptops",
    )
    add("--large", action="store_true", help="beside a peer, also time ours at ten times the size")
    add("--out", help="the record's file (default: one under ./runs/)")


def _jobs_called(name: str) -> list[str]:
    if (job := name.replace("vgg16", "vgg")) not in (*GROUPS, *GROUPS["all"]):
        known = ", ".join([*GROUPS, *GROUPS["all"]])
        raise ArgumentTypeError(f"there is no job or group {name!r}. Choose from: {known}")
    return GROUPS.get(job, [job])


def _alone(work: Callable[..., T], *arguments: Any) -> T:
    """In a fresh process, so that no job or side inherits another's memory settings."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def _compare(job: str, peaks: dict[Precision, float], large: bool) -> dict[str, Any]:
    what, peer, _ = JOBS[job]
    theirs = _alone(run_side, job, Side(peer=True))
    row: dict[str, Any] = {"what": what, "peer": peer, "peer_setting": theirs.setting}
    row["peer_ms"] = round(1e3 * theirs.seconds, 3)
    print(f"  {what}\n  {peer}: {row['peer_ms']:.2f} ms  {theirs.setting}", flush=True)
    for precision, peak in peaks.items():
        mine, difference = _alone(run_side, job, Side(False, precision)), None
        if mine.answer is not None:
            difference = float(np.linalg.norm(mine.answer - theirs.answer))
            if not difference <= TOLERANCE[precision]:
                raise ValueError(f"Our {precision} answer is {difference:.2g} from the peer's.")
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
        mine = _alone(run_side, job, Side(False, precision, times=10))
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


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def run(options: Namespace) -> int:
    out = options.out or new_run_folder("bench") / "bench.json"
    check_outputs(record_output(out, "bench"))
    if options.avx2 and not torch.cpu._is_avx2_supported():
        raise ValueError("This CPU has no AVX2. Leave --avx2 out.")
    asked = [*options.names, *options.jobs] or [GROUPS["quick"]]
    jobs = list(dict.fromkeys(job for some in asked for job in some))
    with _environment(AVX2 | {"SEETELL_DEVICE": "cpu"} if options.avx2 else {}):
        record = _new_record(options.command)
        peaks = _peaks(record) if set(jobs) & set(JOBS) else {}
        for job in jobs:
            print(job, flush=True)
            started = time.perf_counter()
            try:
                peered = job in JOBS
                found = _compare(job, peaks, options.large) if peered else _alone(run_solo, job)
                record.results[job] = found
            except (OSError, ValueError, ImportError, RuntimeError) as error:  # the rest may work
                record.results[job] = {"failed": type(error).__name__}  # its words may hold paths
                print(f"  FAILED: {error}", flush=True)
            record.settings["job_seconds"][job] = round(time.perf_counter() - started)
            record.save(out)
    print(f"The record is {out}")
    return int(any("failed" in found for found in record.results.values()))


def _new_record(command: str) -> Record:
    caps = {name: os.environ[name] for name in AVX2 if name in os.environ}
    print(describe_hardware(pick_device()), *map("=".join, caps.items()), sep=", ")
    settings = {"caps": caps, "vgg16": "trained" if has_vgg16() else "random", "job_seconds": {}}
    return make_record("bench", {}, settings, bundled_photos().describe(), command)


def _peaks(record: Record) -> dict[Precision, float]:
    reduced = has_bfloat16(pick_device())
    precisions: list[Precision] = ["float32", "bfloat16"] if reduced else ["float32"]
    peaks = {precision: _alone(peak_flops, precision) for precision in precisions}
    record.settings["peak_gigaflops"] = gigaflops = {p: round(n / 1e9) for p, n in peaks.items()}
    print("Peak:", ", ".join(f"{n:,} GFLOPS in {name}" for name, n in gigaflops.items()))
    return peaks
