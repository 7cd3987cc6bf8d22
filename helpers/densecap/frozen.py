"""A frozen backbone's maps, kept on disk so that only the first epochs pay for VGG-16."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from helpers.core.caches import recall, remember
from helpers.core.checkpoints import weights_fingerprint
from helpers.core.device import Precision, computing_in, device_of, precision_name
from helpers.core.files import file_version
from helpers.core.paths import cache_root
from helpers.datasets.images import load_image
from helpers.datasets.preprocessing import Preprocessing, resized

KEEP_FREE = 2 * 10**9  # bytes of disk that cached features leave alone


def view_input(path: Path, frame: tuple[int, int], flip: bool = False) -> Tensor:
    """A photo as VGG-16's input at this (width, height), with channels last: H×W×3."""
    pixels = resized(load_image(path), frame)
    return Preprocessing().normalise((pixels.flip(1) if flip else pixels)[None])[0].permute(1, 2, 0)


class FrozenFeatures:
    """A backbone's maps for photo files, each computed once and then read from the cache."""

    def __init__(self, backbone: Any, precision: Precision = "fastest") -> None:
        self.backbone, self.precision, self.device = backbone, precision, device_of(backbone)
        weights = weights_fingerprint(backbone)
        self.identity = [weights, backbone.taps, precision_name(precision, self.device)]

    def key(self, path: Path, frame: tuple[int, int], flip: bool) -> list[object]:
        return [self.identity, file_version(path), frame, flip]

    def __call__(self, path: Path, frame: tuple[int, int], flip: bool = False) -> Tensor:
        """H/16×W/16×C in float16, on the CPU."""
        if stored := recall("region-features", key := self.key(path, frame, flip)):
            return stored[0]["features"]
        x = view_input(path, frame, flip).permute(2, 0, 1)[None].to(self.device)
        with torch.no_grad(), computing_in(self.precision, self.device):
            maps: Tensor = self.backbone(x)[0].permute(1, 2, 0).half().cpu()
        with suppress(OSError):  # without a cache, every epoch computes them
            cache_root().mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(cache_root()).free > KEEP_FREE:  # Visual Genome's take 160 GB
                remember("region-features", key, ({"features": maps}, {}))
        return maps
