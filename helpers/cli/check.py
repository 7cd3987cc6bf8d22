"""seetell check"""

import platform
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from importlib.metadata import version

from helpers import load_image, load_model, project
from helpers.convnet.pretrained import local_weights
from helpers.core.device import describe_hardware, pick_device, precision_name
from helpers.core.paths import cache_root
from helpers.datasets.bundled import bundled_photos


def add_arguments(parser: ArgumentParser) -> None:
    """It has none."""


def _device() -> str:
    device = pick_device()
    return f"{describe_hardware(device)}; trains in {precision_name('fastest', device)}"


def _model() -> str:
    model = load_model("zfnet")
    x = model.preprocess(load_image(bundled_photos().find("church-worms")))
    answer = model.class_names[model(x).argmax()]
    if answer != "church" or not project(model, x, "conv5", 0).any():
        raise ValueError(f"it calls a church {answer!r}, or its deconvnet gives nothing")
    return "recognises a church"


def _cache() -> str:
    cache_root().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_root()):
        return "can be written to"


CHECKS: dict[str, Callable[[], object]] = {
    "Python": platform.python_version,
    "widgets": lambda: ", ".join(f"{n} {version(n)}" for n in ("ipywidgets", "anywidget")),
    "device": _device,
    "photos": bundled_photos,
    "course ZFNet": _model,
    "cache": _cache,
    "VGG-16": lambda: "downloaded" if local_weights("vgg16") else "downloads on first use (553 MB)",
}


def run(options: Namespace | None = None) -> int:
    """Print one line for each check, and return how many failed."""
    failures = 0
    for name, check in CHECKS.items():
        try:
            print(f"pass  {name:13} {check()}")
        except Exception as error:  # whatever it is, the learner should see the other lines too
            print(f"FAIL  {name:13} {error}")
            failures += 1
    return failures
