"""Three layers with the chain rule done by hand. They keep less for it than autograd does, and
give each core its own few photos. Maps go in and out as N×C×H×W, with the channels last in memory.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import chain
from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from helpers.convnet.contrast import gains
from helpers.convnet.fast import winograd
from helpers.convnet.fast.cores import on_each_core, shares

CELLS = 600_000  # of maps at a time, so that they stay in the cache
TILES = 256  # to convolve at a time: more are no faster, and every core needs room for its own


def _pieces(batch: Tensor, most: int) -> list[slice]:
    """Of at most that many photos, or down to a quarter of that to keep every core busy."""
    return shares(len(batch), min(most, max(most // 4, ceil(len(batch) / torch.get_num_threads()))))


class PooledConvolution(Function):
    """Layer 1's convolution and its pool. The photos get no gradient."""

    @staticmethod
    def forward(ctx: Any, conv: Any, pool: Any, weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        shape = pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode

        def up(some: slice) -> tuple[Tensor, Tensor]:
            pooled, switches = F.max_pool2d_with_indices(maps := conv(x[some]), *shape)
            switches += maps[0, 0].numel() * torch.arange(len(maps)).view(-1, 1, 1, 1)
            return pooled, switches.int().transpose(1, 2).contiguous()  # n×h×K×w

        cells = conv.out_channels * x[0, 0].numel() // conv.stride[0] ** 2
        ctx.conv, ctx.pieces = conv, _pieces(x, CELLS // cells)
        pooled, switches = zip(*on_each_core(up, ctx.pieces, x), strict=True)
        ctx.save_for_backward(x, *switches)
        return torch.cat(pooled)

    @staticmethod
    def backward(ctx: Any, signal: Tensor) -> Any:  # type: ignore[override]
        """A filter's gradient is a weighted sum of the patches that won the pool: one in four."""
        (x, *switches), conv = ctx.saved_tensors, ctx.conv
        side, stride = conv.kernel_size[0], conv.stride[0]

        def down(n: int) -> Tensor:
            some = ctx.pieces[n]
            cells = F.pad(x[some].permute(0, 2, 3, 1), (0, 0, *conv.padding, *conv.padding))
            patches = cells.unfold(1, side, stride).unfold(2, side, stride).movedim(3, 5)
            # One sum for each row and filter, so that a row's patches are fetched once.
            sums = F.embedding_bag(
                switches[n].flatten(0, 2),
                patches.flatten(3).flatten(0, 2),
                mode="sum",
                per_sample_weights=signal[some].transpose(1, 2).flatten(0, 2),
            )
            return sums.view(-1, conv.out_channels, *patches.shape[3:]).sum(0)

        weight = reduce(Tensor.add_, on_each_core(down, range(len(switches)), x))
        return None, None, weight.permute(0, 3, 1, 2), signal.sum((0, 2, 3)), None


class Contrast(Function):
    """Contrast normalisation."""

    @staticmethod
    def forward(ctx: Any, norm: Any, x: Tensor) -> Tensor:
        out = torch.empty_like(x)

        def up(some: slice) -> tuple[Tensor, ...]:
            gain, energy, band = gains(x[some], norm)
            torch.mul(x[some], gain, out=out[some])
            return gain, energy, -2 * norm.beta * band.transpose(0, 1)

        ctx.pieces = _pieces(x, CELLS // x[0].numel())
        ctx.save_for_backward(x, *chain(*on_each_core(up, ctx.pieces, x)))
        return out

    @staticmethod
    def backward(ctx: Any, signal: Tensor) -> Any:  # type: ignore[override]
        x, *kept = ctx.saved_tensors
        out = torch.empty_like(x)

        def down(n: int) -> None:
            some, (gain, energy, band) = ctx.pieces[n], kept[3 * n : 3 * n + 3]
            direct = gain * signal[some]
            through_neighbours = F.conv2d((direct * x[some]).div_(energy), band)
            torch.addcmul(direct, x[some], through_neighbours, out=out[some])

        on_each_core(down, range(len(ctx.pieces)), x)
        return None, out


class Winograd(Function):
    """A 3×3 convolution of square maps, or a 5×5 one of stride 2, given its weights' `phases`."""

    @staticmethod
    def cells(conv: Any, x: Tensor) -> Tensor:
        return (winograd.phases(x) if conv.stride[0] == 2 else x).permute(0, 2, 3, 1)

    @staticmethod
    def forward(ctx: Any, conv: Any, weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        side, padding = ceil(x.shape[2] / conv.stride[0]), conv.padding[0]
        run = winograd.best_run(x.new_empty(len(x), side, side, 0))
        filters = winograd.transformed(weight, run)
        ctx.conv, ctx.pieces = conv, _pieces(x, TILES // ceil(side / run) ** 2)
        ctx.save_for_backward(x, *winograd.there_and_back(side, run, padding), *filters)
        out = x.new_empty(len(x), *[side + 2 * padding - 2] * 2, len(bias))

        def up(some: slice) -> None:
            sums = winograd.small_maps(Winograd.cells(conv, x[some]), filters, padding)
            torch.add(sums, bias, out=out[some])

        on_each_core(up, ctx.pieces, x)
        return out.permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, signal: Tensor) -> Any:  # type: ignore[override]
        """Every step is a matrix product, so the signal takes them backwards and transposed."""
        x, there, back, *filters = ctx.saved_tensors
        points, out = len(filters), torch.empty_like(x)
        to_weights = winograd.filter_matrix(points - 2).T.split(points, 1)

        def down(some: slice) -> Tensor:
            weight = x.new_zeros(9, filters[0][0].numel())
            values = winograd.to_values(Winograd.cells(ctx.conv, x[some]), there, there, points)
            signals = winograd.to_values(signal[some].permute(0, 2, 3, 1), back.T, back.T, points)

            def rows() -> Iterator[Tensor]:
                for v, s, matrices, row in zip(values, signals, filters, to_weights, strict=True):
                    weight.addmm_(row, (s.mT @ v).flatten(1))  # summed over tiles: points×K×C
                    yield s @ matrices.mT

            cells = winograd.from_values(rows(), there.T, there.T, len(x[some]))
            if ctx.conv.stride[0] == 2:  # each phase back in its place
                cells = cells.unflatten(3, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
            out[some] = cells[:, : x.shape[2], : x.shape[3]].permute(0, 3, 1, 2)
            return weight

        weight = reduce(Tensor.add_, on_each_core(down, ctx.pieces, x))
        weight = weight.view(3, 3, signal.shape[1], -1).permute(2, 3, 0, 1)
        return None, weight, signal.sum((0, 2, 3)), out
