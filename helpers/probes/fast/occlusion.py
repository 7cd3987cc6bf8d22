"""Occlusion that redoes only the windows that each square reaches."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from helpers.convnet.layers import (
    Chain,
    chain,
    depth_of,
    is_customised,
    run_layer,
    stream,
)
from helpers.core.device import Precision, computing_in, evaluating, memory_format
from helpers.core.progress import progress
from helpers.probes.fast.windows import Windows, advance, cut, reached
from helpers.probes.fast.winograd import FullConvolution
from helpers.probes.fields import reach_of, reaches

NUMBERS_AT_ONCE = 16_000_000  # bounds the maps that are held for the layers above the windows


@torch.no_grad()
def occlude_by_windows(
    model: nn.Module,
    x: Tensor,
    grid: Tensor,
    size: int,
    stride: int,
    layer: str | None,
    head: Callable[[Tensor], Tensor] | None,
    precision: Precision,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Logits (rows×columns×K) and clean logits (K); then the same for `layer`'s summed maps.

    `grid` (rows×columns) numbers the squares.
    """
    layers = chain(model)
    depth = len(layers) if layer is None else depth_of(layers, layer)
    if head is not None:
        layers = [*layers[:depth], ("head", _Head(head))]
    # Windows go as far as the layers are local. The rest, known to us or not, see whole maps.
    local = next(n for n, step in enumerate([*layers, None]) if not (step and _is_local(step[1])))

    def finish(maps: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output for whole maps; and `layer`'s sums, if it is above the windows."""
        if layer is None or depth <= local:
            return _through(layers[local:], maps).float().cpu(), None
        maps = _through(layers[local:depth], maps)
        totals = _totals(maps)
        return _through(layers[depth:], maps).float().cpu(), totals

    with evaluating(layers[-1][1]), evaluating(model), computing_in(precision, x.device):
        clean = [x.contiguous(memory_format=memory_format(x.device))]
        for _, module in layers[:local]:
            in_place = getattr(module, "inplace", False)
            clean.append(run_layer(module, clean[-1].clone() if in_place else clean[-1]))
        clean_logits, clean_maps = finish(clean[-1].clone(memory_format=torch.contiguous_format))
        followed = depth if layer is not None and depth <= local else None
        if followed is not None:
            clean_maps = _totals(clean[followed])
        logits = clean_logits.new_empty(grid.shape[0] * grid.shape[1], *clean_logits.shape[1:])
        sums = None if clean_maps is None else clean_maps.repeat(len(logits), 1)
        cells = [maps[0].permute(1, 2, 0).contiguous() for maps in clean]

        # An unknown convolutional layer above can make maps of any size, so it gets few at once.
        dense = any(isinstance(module, nn.Flatten) for _, module in layers[local : local + 2])
        at_once = max(1, min(NUMBERS_AT_ONCE // cells[-1].numel(), 1024 if dense else 16))
        alike = _sorted_by_window(grid, layers[:local], cells, size, stride)
        full: dict[nn.Module, FullConvolution] = {}
        with progress(len(logits), "occluding", "squares") as bar:
            for blocks in _batches(alike, cells, size, at_once):
                wholes = []
                for block in blocks:
                    corners = (
                        torch.stack([block // grid.shape[1], block % grid.shape[1]], 1) * stride
                    )
                    windows, change = _occlude(layers[:local], cells, corners, size, followed, full)
                    wholes.append(windows.over(cells[-1]))
                    if sums is not None and change is not None:
                        sums[block] += change
                    bar.update(len(block))
                squares = torch.cat(blocks)
                logits[squares], totals = finish(torch.cat(wholes).contiguous())
                if sums is not None and totals is not None:
                    sums[squares] = totals

    logits = logits.unflatten(0, grid.shape)
    if sums is None or clean_maps is None:
        return logits, clean_logits[0], None, None
    return logits, clean_logits[0], sums.unflatten(0, grid.shape), clean_maps[0]


def _through(layers: Chain, x: Tensor) -> Tensor:
    return next(stream(layers, x, [layers[-1][0]]))[1] if layers else x


class _Head(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, maps: Tensor) -> Tensor:
        return self.function(maps)


def _is_local(layer: nn.Module) -> bool:
    return reach_of(layer) is not None and not is_customised(layer)


def _totals(maps: Tensor) -> Tensor:
    """N×C×… -> N×C."""
    return maps.float().reshape(*maps.shape[:2], -1).sum(2).cpu()


def _sorted_by_window(
    grid: Tensor, layers: Chain, cells: list[Tensor], size: int, stride: int
) -> Tensor:
    """The grid, with rows and columns reordered so that neighbours have windows of like size.

    A batch pays for its largest window, and those near any border are much smaller.
    """
    first = (stride * torch.arange(max(grid.shape)))[:, None].expand(-1, 2)
    last, cost = first + size - 1, torch.zeros(first.shape)
    for reach, maps in zip(reaches(layers), cells[1:], strict=True):
        first, last = reached(reach, first, last, torch.tensor(maps.shape[:2]))
        cost += (last - first + 1) / maps.shape[0]
    rows, columns = (cost[:count, a].argsort(stable=True) for a, count in enumerate(grid.shape))
    return grid[rows][:, columns]


def _batches(grid: Tensor, cells: list[Tensor], size: int, at_once: int) -> Iterator[list[Tensor]]:
    """Blocks of the grid, in lists of at most `at_once` squares."""
    share = min(1.0, 2 * size**2 / (cells[0].shape[0] * cells[0].shape[1]))
    numbers = share * max(maps.numel() for maps in cells)  # roughly, in the largest window
    room = 24_000_000 if cells[0].is_cpu else 200_000_000  # a CPU's cache, or a GPU's appetite
    side = max(1, math.isqrt(min(at_once, int(room / numbers), 169 if cells[0].is_cpu else 1024)))
    blocks: list[Tensor] = []
    for band in grid.tensor_split(math.ceil(grid.shape[0] / side)):
        for block in band.tensor_split(math.ceil(grid.shape[1] / side), dim=1):
            if sum(map(len, blocks)) + block.numel() > at_once:
                yield blocks
                blocks = []
            blocks.append(block.flatten())
    yield blocks


def _occlude(
    layers: Chain,
    cells: list[Tensor],
    corners: Tensor,
    size: int,
    followed: int | None,
    full: dict[nn.Module, FullConvolution],
) -> tuple[Windows, Tensor | None]:
    """The last layer's windows, and how much each sum changed after `followed` layers (P×C)."""
    squares = cells[0].new_zeros(len(corners), size, size, cells[0].shape[2])
    windows, change = Windows(squares, corners, corners, corners + size - 1), None
    for n, ((_, layer), reach) in enumerate(zip(layers, reaches(layers), strict=True), start=1):
        windows = advance(layer, reach, windows, cells[n - 1], cells[n], full)
        if n == followed:
            before = cut(cells[n], windows.corners, windows.values.shape[1:3])
            change = (windows.values.float() - before).sum((1, 2)).cpu()
    return windows, change
