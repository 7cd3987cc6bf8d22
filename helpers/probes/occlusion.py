"""Occlusion, or sliding a grey square over the photo: Zeiler & Fergus §4.2, Fig. 6; lesson 04."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from helpers.convnet.hooks import probabilities
from helpers.convnet.layers import one_input
from helpers.core.device import Precision
from helpers.core.pausing import Steps, finished
from helpers.probes.fast.occlusion import occlude_by_windows
from helpers.probes.fills import Fill, filling

MAX_POSITIONS = 250_000  # stride 1 on a 500-pixel input


@torch.no_grad()
def plain_occlusion(
    model: Callable[[Tensor], Tensor], x: Tensor, size: int, stride: int, cover: Tensor | int = 0
) -> Tensor:
    """The paper's experiment, one whole pass for each square: 1×3×H×W -> rows×columns×classes."""
    rows = []
    for top in range(0, x.shape[2] - size + 1, stride):
        row = []
        for left in range(0, x.shape[3] - size + 1, stride):
            square = torch.zeros_like(x, dtype=torch.bool)
            square[..., top : top + size, left : left + size] = True
            row.append(model(torch.where(square, cover, x))[0])  # 0 is the mean colour
        rows.append(torch.stack(row))
    return torch.stack(rows)


@dataclass(frozen=True)
class Occlusion:
    """Square (i, j) covers `size` pixels each way from (i·stride, j·stride). All on the CPU."""

    logits: Tensor  # rows×columns×classes
    clean_logits: Tensor  # classes, with no square
    size: int
    stride: int
    maps: Tensor | None = None  # rows×columns×channels: each of `layer`'s maps, summed
    clean_maps: Tensor | None = None  # channels
    squashed: bool = False  # the net ends in a softmax or a sigmoid, so `logits` are its output

    @property
    def probabilities(self) -> Tensor:
        return probabilities(self.logits, self.squashed)

    @property
    def clean_probabilities(self) -> Tensor:
        return probabilities(self.clean_logits, self.squashed)


def occlusion(
    model: nn.Module,
    x: Tensor,
    size: int = 50,
    stride: int = 8,
    layer: str | None = None,
    head: Callable[[Tensor], Tensor] | None = None,
    precision: Precision = "float32",
    fill: Fill = "mean",
) -> Occlusion:
    """What `plain_occlusion` gives, many times sooner: most of each pass would repeat the last.

    With `layer`, its maps are followed too. With `head`, that function of a batch of `layer`'s
    output (N×C×h×w -> N×K) takes the place of everything above the layer.
    `fill` is "mean", "blur", a colour, or a tensor in the input's own units.
    """
    return finished(occlusion_steps(model, x, size, stride, layer, head, precision, fill))


def occlusion_steps(
    model: nn.Module,
    x: Tensor,
    size: int,
    stride: int,
    layer: str | None = None,
    head: Callable[[Tensor], Tensor] | None = None,
    precision: Precision = "float32",
    fill: Fill = "mean",
    at_once: int = 1024,
) -> Steps[Occlusion]:
    """`occlusion`, with a pause after every `at_once` squares or fewer."""
    x = one_input(model, x)
    grid, cover = _grid(x, size, stride), filling(model, x, fill)
    logits, clean, maps, clean_maps, squashed = yield from occlude_by_windows(
        model, x, cover, grid, size, stride, layer, head, precision, plain_occlusion, at_once
    )
    return Occlusion(logits, clean, size, stride, maps, clean_maps, squashed)


def per_pixel(values: Tensor, size: int, stride: int) -> Tensor:
    """Each pixel's mean over the squares that cover it: rows×columns -> H×W, as far as they go."""
    square = values.new_ones(1, 1, size, size)
    both = torch.stack([values, torch.ones_like(values)])[:, None]
    total, count = nn.functional.conv_transpose2d(both, square, stride=stride)[:, 0]
    return total / count


def _grid(x: Tensor, size: int, stride: int) -> Tensor:
    """The squares' numbers, rows×columns."""
    height, width = x.shape[2:]
    if size != int(size) or not 1 <= size <= min(height, width):
        raise ValueError(f"size must be a whole number from 1 to {min(height, width)}, not {size}.")
    if stride != int(stride) or stride < 1:
        raise ValueError(f"stride must be a whole number above 0, not {stride}.")
    rows, columns = (height - size) // stride + 1, (width - size) // stride + 1
    if rows * columns > MAX_POSITIONS:
        raise ValueError(
            f"{rows * columns:,} positions is over the limit, {MAX_POSITIONS:,}. Raise the stride."
        )
    return torch.arange(rows * columns).view(rows, columns)
