"""The timed jobs. Most have our side and a peer's, which must give the same answer."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path

from helpers.cli.bench.captioning import caption
from helpers.cli.bench.probes import occlude, project_sheet, resnet_sheet, scan
from helpers.cli.bench.processes import commands, first_cells, lesson
from helpers.cli.bench.sizes import exports, fine_tuning, search
from helpers.cli.bench.timing import Row, Side, Timing, has_vgg16, peak_megabytes
from helpers.cli.bench.training import train_epoch, train_step
from helpers.cli.bench.widgets import captioner_widgets, classifier_widgets
from helpers.core.paths import data_root, lesson_paths

OCCLUSION, DECONVOLUTION = "Captum Occlusion", "Captum NeuronDeconvolution"
SHEET, GUIDED = "one of a Fig. 2 sheet's 513 projections", "Captum NeuronGuidedBackprop"
HOOKS = "a hooked pass"
# name -> (what is timed, the peer, the function)
JOBS: dict[str, tuple[str, str, Callable[[Side], Timing]]] = {
    "train": ("one photo of an epoch, full ZFNet", "plain PyTorch", train_epoch),
    "step": ("one photo of a training step, full ZFNet", "torch.compile", train_step),
    "occlusion": ("one of 625 squares, full ZFNet", OCCLUSION, partial(occlude, "zfnet", 32, 8)),
    "occlusion-vgg": ("one of 169 squares, VGG-16", OCCLUSION, partial(occlude, "vgg16", 32, 16)),
    "projection": ("one projection, full ZFNet", DECONVOLUTION, partial(project_sheet, "zfnet")),
    "projection-vgg": ("one projection, VGG-16", DECONVOLUTION, partial(project_sheet, "vgg16")),
    "occlusion-resnet18": (
        "one of 625 squares, ResNet-18",
        OCCLUSION,
        partial(occlude, "resnet18", 32, 8),
    ),
    "occlusion-resnet50": (
        "one of 625 squares, ResNet-50",
        OCCLUSION,
        partial(occlude, "resnet50", 32, 8),
    ),
    "projection-resnet18": (f"{SHEET}, ResNet-18", GUIDED, partial(resnet_sheet, "resnet18")),
    "projection-resnet50": (f"{SHEET}, ResNet-50", GUIDED, partial(resnet_sheet, "resnet50")),
    "top": ("one photo of a top-9 scan, full ZFNet", HOOKS, partial(scan, "zfnet", "top")),
    "top-vgg": ("one photo of a top-9 scan, VGG-16", HOOKS, partial(scan, "vgg16", "top")),
    "features": ("one photo's features, full ZFNet", HOOKS, partial(scan, "zfnet", "features")),
    "features-vgg": ("one photo's features, VGG-16", HOOKS, partial(scan, "vgg16", "features")),
    "caption": ("one 720×540 photo, the paper's FCLN", "plain PyTorch", caption),
}

# The jobs with no peer. Each gives some named rows of figures.
Solo = Callable[[], Iterator[tuple[str, Row]]]
WIDGETS: dict[str, Solo] = {
    "widgets-zfnet": partial(classifier_widgets, "zfnet"),
    "widgets-vgg": partial(classifier_widgets, "vgg16"),
    "widgets-fcln": captioner_widgets,
}
LESSONS: dict[str, Solo] = {f"lesson-{p.name[:2]}": partial(lesson, p) for p in lesson_paths()}
SIZES: dict[str, Solo] = {
    "exports": partial(exports, 100),
    "exports-large": partial(exports, 10_000),
    "search": partial(search, 100),
    "search-large": partial(search, 2000),
    "fine-tuning": partial(fine_tuning, 8),
    "fine-tuning-large": partial(fine_tuning, 80),
}
SOLO = WIDGETS | SIZES | LESSONS | {"commands": commands, "imports": first_cells}
WITHOUT_VGG16 = ("widgets-zfnet", "exports", "exports-large", "imports")

QUICK = "occlusion top-vgg widgets-vgg widgets-fcln commands exports search"  # five minutes' worth
GROUPS = {
    "quick": QUICK.split(),
    "peers": [*JOBS],
    "widgets": [*WIDGETS],
    "sizes": [*SIZES],
    "lessons": [*LESSONS],
    "all": [*JOBS, *SOLO],
}


def run_side(job: str, side: Side) -> Timing:
    """What a worker process runs. The answer goes back as an array, which outlives it."""
    timing = JOBS[job][2](side)
    answer = None if timing.answer is None or side.times > 1 else timing.answer.numpy()
    return replace(timing, answer=answer, megabytes=timing.megabytes or peak_megabytes())


def run_solo(job: str) -> dict[str, Row]:
    """Likewise, in an empty folder and with an empty cache. It prints each row as it comes."""
    if job not in WITHOUT_VGG16 and not has_vgg16():  # or the download would be timed
        raise FileNotFoundError("It needs the pretrained nets. Run `seetell fetch` first.")
    rows, os.environ["SEETELL_DATA"] = {}, str(data_root().resolve())  # it may be relative
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, chdir(folder):
        os.environ["SEETELL_CACHE"] = str(Path(folder, "cache"))
        for what, row in SOLO[job]():
            rows[what] = row
            figures = (f"{name.replace('_', ' ')} {n:,}" for name, n in row.items())
            print(f"  {what}: {', '.join(figures)}", flush=True)
    return rows
