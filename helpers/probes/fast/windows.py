"""Recomputing only the part of each map that a small change to the input can reach.

This is the idea of Krypton (Nakandala, Kumar & Papakonstantinou, SIGMOD 2019). Maps are held
channels last here, so that one cell is one run of memory and cutting windows out is cheap.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.convnet.fast.winograd import best_run, pays, phases, prepared, small_maps
from helpers.convnet.layers import run_layer
from helpers.core.device import send
from helpers.probes.fields import Reach


@dataclass
class Windows:
    """P changed copies of one map. Copy p equals the clean map outside its window."""

    values: Tensor  # P×h×w×C
    corners: Tensor  # P×2: where each window begins. It lies wholly inside the map
    # P×2 each: the cells that really changed. The windows, being of one size, may hold more.
    first: Tensor
    last: Tensor

    def over(self, clean: Tensor) -> Tensor:
        """The whole maps: H×W×C -> P×C×H×W."""
        if self.values.shape[1:3] == clean.shape[:2]:
            return self.values.permute(0, 3, 1, 2)
        maps = clean.repeat(len(self.values), 1, 1, 1)
        paste(maps, self.values, self.corners)
        return maps.permute(0, 3, 1, 2)

    def within(self, clean: Tensor, corners: Tensor, size: list[int], fill: float = 0) -> Tensor:
        """Other windows of the same changed maps: P×h×w×C."""
        if list(self.values.shape[1:3]) == size and torch.equal(corners, self.corners):
            return self.values
        values = cut(clean, corners, size, fill)
        paste(values, self.values, self.corners - corners)
        return values


def _cells(corners: Tensor, size: Sequence[int], shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Each window cell's row·W + column in an H×W map, and whether it is in the map: P×h×w."""
    rows = (corners[:, :1] + torch.arange(size[0]))[:, :, None]
    columns = (corners[:, 1:] + torch.arange(size[1]))[:, None, :]
    inside = ((rows >= 0) & (rows < shape[0])) & ((columns >= 0) & (columns < shape[1]))
    return rows * shape[1] + columns, inside


def cut(clean: Tensor, corners: Tensor, size: Sequence[int], fill: float = 0) -> Tensor:
    """Windows of one map, with `fill` beyond its edges: H×W×C -> P×h×w×C."""
    cells, inside = _cells(corners, size, clean.shape)
    windows = clean.flatten(0, 1).index_select(0, send((cells * inside).flatten(), clean.device))
    if not inside.all():
        windows.index_fill_(0, send((~inside).flatten().nonzero()[:, 0], clean.device), fill)
    return windows.view(*cells.shape, -1)


def paste(onto: Tensor, values: Tensor, corners: Tensor, add: bool = False) -> None:
    """Write or add P×h×w×C into P×H×W×C at `corners`. What overhangs is dropped."""
    (height, width), (rows, columns) = onto.shape[1:3], values.shape[1:3]
    if not onto.is_cpu:
        return _paste_at_once(onto, values, corners, add)
    # A CPU copies slices faster than it follows indices.
    for p, (top, left) in enumerate(corners.tolist()):
        target = onto[p, max(top, 0) : max(top + rows, 0), max(left, 0) : max(left + columns, 0)]
        source = values[
            p, max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)
        ]
        target.add_(source) if add else target.copy_(source)


def _paste_at_once(onto: Tensor, values: Tensor, corners: Tensor, add: bool) -> None:
    """`paste` in two kernels, for GPUs."""
    cells, inside = _cells(corners, values.shape[1:3], onto.shape[1:])
    cells = cells + onto.shape[1] * onto.shape[2] * torch.arange(len(cells)).view(-1, 1, 1)
    targets, sources = send(
        torch.stack([cells[inside], inside.flatten().nonzero()[:, 0]]), onto.device
    )
    rows, flat = values.flatten(0, 2)[sources].to(onto.dtype), onto.view(-1, onto.shape[3])
    flat.index_add_(0, targets, rows) if add else flat.index_copy_(0, targets, rows)


def reached(reach: Reach, first: Tensor, last: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
    """The first and last outputs (P×2) that read a changed input, in a map of these sides."""
    extent, stride, padding = torch.tensor([reach.extent, reach.stride, reach.padding])
    last = ((last + padding) // stride).minimum(sides - 1)
    # If a stride skips every changed input, one output is redone anyway.
    return (-((extent - 1 - padding - first) // stride)).clamp(min=0).minimum(last), last


def padding_of(layer: nn.Module) -> float:
    return -torch.inf if isinstance(layer, nn.MaxPool2d) else 0  # it never wins a pool


def unpadded(layer: Any, x: Tensor) -> Tensor:
    """A convolution or a pool, on P×C×h×w windows that hold their own padding."""
    if isinstance(layer, nn.Conv2d):
        return F.conv2d(x, layer.weight, layer.bias, layer.stride, 0, layer.dilation, layer.groups)
    if isinstance(layer, nn.MaxPool2d):
        return F.max_pool2d(x, layer.kernel_size, layer.stride, 0, layer.dilation)
    return F.avg_pool2d(x, layer.kernel_size, layer.stride, 0, False, True, layer.divisor_override)


def join(layer: Callable[..., Tensor], inputs: list[Windows], before: list[Tensor]) -> Windows:
    """Carry windows through a layer that treats each position alone. It may join branches."""
    first, last, corners = inputs[0].first, inputs[0].last, inputs[0].corners
    size = list(inputs[0].values.shape[1:3])
    if len(inputs) > 1:
        first = torch.stack([now.first for now in inputs]).amin(0)
        last = torch.stack([now.last for now in inputs]).amax(0)
        size = (last - first + 1).amax(0).tolist()
        corners = first.minimum(torch.tensor(before[0].shape[:2]) - torch.tensor(size))
    parts = [now.within(clean, corners, size) for now, clean in zip(inputs, before, strict=True)]
    values = layer(*(part.permute(0, 3, 1, 2) for part in parts)).permute(0, 2, 3, 1)
    return Windows(values, corners, first, last)


def advance(layer: nn.Module, reach: Reach, now: Windows, before: Tensor, after: Tensor) -> Windows:
    """Carry windows through a convolution or a pool, given its clean input and output (H×W×C)."""
    extent, stride, padding = torch.tensor([reach.extent, reach.stride, reach.padding])
    sides = torch.tensor(after.shape[:2])
    first, last = reached(reach, now.first, now.last, sides)
    size = (last - first + 1).amax(0)
    corners = first.minimum(sides - size)

    if now.values.shape[1:3] == before.shape[:2]:  # the windows have grown to whole maps
        values = run_layer(layer, now.values.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return Windows(values, torch.zeros_like(first), first, last)

    if isinstance(layer, nn.Conv2d) and _worth_a_difference(layer, now.values):
        # A convolution is linear, so conv(changed) = conv(clean) + conv(changed − clean). The
        # difference is zero outside the window, and the zeros around it cost no arithmetic.
        change = now.values - cut(before, now.corners, now.values.shape[1:3])
        late = (now.corners + padding) % stride  # the filter must land where it does on the map
        if late.any():
            aligned = change.new_zeros(
                len(change), *(torch.tensor(change.shape[1:3]) + late.amax(0)), change.shape[3]
            )
            paste(aligned, change, late)
            change = aligned
        spread = full_convolution(layer, change)
        values = cut(after, corners, size.tolist())
        spread_corners = (now.corners + padding) // stride + (1 - extent) // stride
        paste(values, spread, spread_corners - corners, add=True)
        return Windows(values, corners, first, last)

    span = ((size - 1) * stride + extent).tolist()
    inputs = now.within(before, corners * stride - padding, span, padding_of(layer))
    values = unpadded(layer, inputs.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    return Windows(values, corners, first, last)


def full_convolution(conv: nn.Conv2d, windows: Tensor) -> Tensor:
    """A layer's filters on windows with zeros all round, and no bias: P×h×w×C -> P×h′×w′×K."""
    if pays(conv, windows):
        return small_maps(windows, prepared(conv.weight, best_run(windows)), 2)
    if pays(conv, windows, stride=2):
        cells = phases(windows.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return small_maps(cells, prepared(phases(conv.weight), best_run(cells)), 2)
    shape = zip(conv.dilation, conv.kernel_size, conv.stride, strict=True)
    padding = [math.ceil(d * (k - 1) / s) * s for d, k, s in shape]
    x, rest = windows.permute(0, 3, 1, 2), (conv.stride, padding, conv.dilation, conv.groups)
    return F.conv2d(x, conv.weight, None, *rest).permute(0, 2, 3, 1)


def _worth_a_difference(conv: nn.Conv2d, values: Tensor) -> bool:
    """It skips the window's rim, which pays when windows are small and cells are deep."""
    return conv.in_channels >= 32 and conv.kernel_size != (1, 1) and values.shape[1] <= 28
