"""From a photo to the grid of features that the rest of the FCLN reads."""

import shutil
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from helpers.convnet.pretrained import pretrained_vgg16, vgg16
from helpers.core.caches import Stored, recall, remember
from helpers.core.checkpoints import weights_fingerprint
from helpers.core.device import Precision, computing_in, device_of, precision_name
from helpers.core.paths import cache_root
from helpers.datasets.images import load_image
from helpers.datasets.preprocessing import Preprocessing

STRIDE = 16  # pixels for each cell of the grid: VGG-16 pools four times before conv5_3
KEEP_FREE = 2 * 10**9  # bytes of disk that cached features leave alone


def frame_size(photo_size: tuple[int, int], size: int) -> tuple[int, int]:
    """(width, height) with `size` as the longer side. Whole cells, so that no edge is lost."""
    width, height = (max(1, round(side * size / max(photo_size) / STRIDE)) for side in photo_size)
    return width * STRIDE, height * STRIDE


def as_input(photo: Image.Image, size: tuple[int, int], box: Sequence[float] = ()) -> Tensor:
    """The photo, or the part within x1, y1, x2, y2, at (width, height): 1×3×H×W for VGG-16."""
    if not isinstance(photo, Image.Image):
        raise TypeError(f"Give what load_image returns, not {type(photo)}.")
    photo = photo if photo.mode == "RGB" else photo.convert("RGB")
    part = (box[0], box[1], box[2], box[3]) if len(box) else None
    pixels = torch.from_numpy(np.array(photo.resize(size, Image.Resampling.BILINEAR, part)))
    x = (pixels - torch.tensor(Preprocessing.mean)) / torch.tensor(Preprocessing.std)
    return x[None].permute(0, 3, 1, 2)


def as_picture(x: Tensor) -> Image.Image:
    """An input (1×3×H×W) as a photo again."""
    pixels = x[0].detach().cpu().permute(1, 2, 0) * torch.tensor(Preprocessing.std)
    pixels = pixels + torch.tensor(Preprocessing.mean)
    return Image.fromarray(pixels.round().clamp(0, 255).byte().numpy())


class Backbone(nn.Module):
    """VGG-16 without its last pool. N×3×H×W -> N×C×H/16×W/16: the `taps`' maps, stacked."""

    def __init__(self, layers: nn.Sequential, taps: Sequence[str]) -> None:
        super().__init__()
        self.layers, self.taps = layers, tuple(taps)
        self.channels = 512 * len(taps)
        self.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        maps = []
        for name, layer in self.layers.named_children():
            x = x.relu_() if isinstance(layer, nn.ReLU) else layer(x)
            if name in self.taps:
                maps.append(x)
        return torch.cat(maps, dim=1)


def vgg16_parts(pretrained: bool = True) -> tuple[nn.Sequential, nn.Sequential]:
    """The convolutions up to relu5_3, and fc6 to drop7."""
    layers = list((pretrained_vgg16() if pretrained else vgg16()).named_children())
    cut = [name for name, _ in layers].index("pool5")
    if not pretrained:  # PyTorch's default would let the signal die out over 15 layers
        for _, layer in layers:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
    convolutions = nn.Sequential(OrderedDict(layers[:cut]))
    convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return convolutions, nn.Sequential(OrderedDict(layers[cut + 2 : -1]))


def file_version(path: Path) -> list[object]:
    """For cache keys: changes when the file is edited, replaced or moved."""
    stat = path.stat()
    return [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


class FrozenFeatures:
    """A backbone's features for photo files, each computed once and then read from the cache."""

    def __init__(self, backbone: Backbone, precision: Precision = "fastest") -> None:
        self.backbone, self.precision, self.device = backbone, precision, device_of(backbone)
        weights = weights_fingerprint(backbone)
        self.identity = [weights, backbone.taps, precision_name(precision, self.device)]

    def __call__(self, path: Path, size: int, flip: bool = False) -> Tensor:
        """H×W×C in float16, on the CPU."""

        def compute() -> Stored:
            photo = load_image(path)
            x = as_input(photo, frame_size(photo.size, size)).to(self.device)
            with torch.no_grad(), computing_in(self.precision, self.device):
                features = self.backbone(x.flip(3) if flip else x)
            return {"features": features[0].permute(1, 2, 0).half().cpu()}, {}

        key = [self.identity, file_version(path), size, flip]
        if (stored := recall("region-features", key)) is None:
            stored = compute()
            cache_root().mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(cache_root()).free > KEEP_FREE:  # Visual Genome's take 160 GB
                remember("region-features", key, stored)
        return stored[0]["features"]
