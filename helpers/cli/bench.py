"""seetell bench"""

from argparse import ArgumentParser, Namespace
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

from helpers.bench.jobs import JOBS, run_side
from helpers.cli.options import new_run_folder
from helpers.core.device import describe_hardware, pick_device, precision_name
from helpers.core.records import Record
from helpers.datasets.bundled import bundled_photos


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--out", help="the record's file (default: one under ./runs/)")


def run(options: Namespace) -> None:
    device = pick_device()
    results: dict[str, dict[str, object]] = {}
    print(hardware := describe_hardware(device))
    for job in options.jobs:
        # A fresh process for each side, so that neither inherits the other's memory settings.
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            ours, answer, _ = pool.submit(run_side, job, False).result()
            theirs, expected, setting = pool.submit(run_side, job, True).result()
        difference = None
        if answer is not None:
            answer = answer[tuple(map(slice, expected.shape))]
            difference = float(np.linalg.norm(answer - expected))
            if difference > 0.02:
                raise ValueError(f"{job}: our answer is {difference:.2g} away from the peer's.")
        what, peer, _ = JOBS[job]
        results[job] = {"ours_ms": 1e3 * ours, "peer_ms": 1e3 * theirs, "difference": difference}
        results[job] |= {"what": what, "peer": peer, "peer_setting": setting}
        print(
            f"{what}: {1e3 * ours:.2f} ms; {peer} {1e3 * theirs:.2f} ms; {theirs / ours:.1f}×",
            flush=True,
        )
    settings = {"training_precision": precision_name("fastest", device)}
    data = bundled_photos().describe()
    record = Record("bench", results, settings, data, hardware, command=options.command)
    record.save(options.out or new_run_folder("bench") / "bench.json")
