"""From a photo of any shape to a network's input, and back."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from helpers.core.device import mps_contiguous, send

Fit = Literal["crop", "squash"]


def resized(photo: Image.Image, size: tuple[int, int], box: Any = None) -> Tensor:
    """The photo, or its part within x1, y1, x2, y2, at (width, height): H×W×3, uint8."""
    photo = photo if photo.mode == "RGB" else photo.convert("RGB")
    return torch.from_numpy(np.array(photo.resize(size, Image.Resampling.BILINEAR, box)))


def check_photo(photo: object) -> None:
    if not isinstance(photo, Image.Image):
        raise TypeError(f"A model takes what load_image returns, not {type(photo)}.")


@dataclass(frozen=True)
class Preprocessing:
    """Make the photo a `resize`-pixel square, keep the central `size`, subtract the mean."""

    size: int = 224
    resize: int = 256
    fit: Fit = "crop"  # cut the long side's ends off, or squash it
    mean: tuple[float, ...] = (123.675, 116.28, 103.53)  # ImageNet's, in 0-255 units
    std: tuple[float, ...] = (58.395, 57.12, 57.375)
    # The paper's one mean per pixel (resize×resize×3, uint8). It takes the place of `mean`.
    mean_image: Tensor | None = field(default=None, repr=False, compare=False)

    @property
    def margin(self) -> int:
        return (self.resize - self.size) // 2

    def square(self, photo: Image.Image) -> Tensor:
        """resize×resize×3, uint8."""
        box = None
        if self.fit == "crop":
            # The geometry of torchvision's Resize and CenterCrop, without making the long side.
            spans = []
            for side in photo.size:
                scaled = int(self.resize * side / min(photo.size))
                start = round((scaled - self.size) / 2) - self.margin
                start = min(max(start, 0), scaled - self.resize)
                spans.append((start * side / scaled, (start + self.resize) * side / scaled))
            (left, right), (top, bottom) = spans
            box = (left, top, right, bottom)
        return resized(photo, (self.resize, self.resize), box)

    def centre(self, squares: Tensor) -> Tensor:
        """…×resize×resize×3 -> …×size×size×3."""
        middle = slice(self.margin, self.margin + self.size)
        return squares[..., middle, middle, :]

    def normalise(self, crops: Tensor, mean: Tensor | None = None) -> Tensor:
        """N×H×W×3 in 0-255 -> N×3×H×W, float32, channels last.

        `mean` is the mean image under these crops, when they are not the central ones.
        """
        width = crops.shape[-2]
        mean = self._mean(width) if mean is None else mean
        std = torch.tensor(self.std).expand(width, 3)
        # Rows are flattened because arithmetic over an innermost axis of 3 is slow.
        rows = crops.flatten(-2).to(torch.float32, copy=True)
        rows.sub_(send(mean.flatten(-2), rows.device)).div_(send(std.flatten(), rows.device))
        return mps_contiguous(rows.unflatten(-1, (-1, 3)).permute(0, 3, 1, 2))

    def inputs(self, squares: Tensor, device: torch.device | None = None) -> Tensor:
        """The central crops as a network's input: N×resize×resize×3 -> N×3×size×size."""
        return self.normalise(self.centre(squares).to(device))  # bytes are cheaper to send

    def restore(self, x: Tensor) -> Tensor:
        """An input (1×3×H×W) as the picture that it is: H×W×3, uint8."""
        pixels = x[0].detach().float().cpu().permute(1, 2, 0) * torch.tensor(self.std)
        return (pixels + self._mean(x.shape[3])).round().clamp(0, 255).byte()

    def header(self) -> dict[str, Any]:
        """Everything but the mean image, for a checkpoint's header."""
        return {name: getattr(self, name) for name in ("size", "resize", "fit", "mean", "std")}

    def _mean(self, width: int) -> Tensor:
        if self.mean_image is not None:
            return self.centre(self.mean_image)
        return torch.tensor(self.mean).expand(width, 3)
