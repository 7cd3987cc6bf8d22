"""Faster forms of two stock layers. Each gives the values of the layer it is named after."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def contrast_norm(x: Tensor, norm: nn.LocalResponseNorm) -> Tensor:
    """x / (k + α · mean of x² over neighbouring maps)^β, for N×C×H×W.

    Summing neighbours is a 1×1 convolution with a banded matrix. PyTorch's own layer pads the
    maps and pools them in 3-D, which takes many times as long.
    """
    maps = x.shape[1]
    band = x.new_full((maps, maps), norm.alpha / norm.size)
    band = band.triu(-(norm.size // 2)).tril((norm.size - 1) // 2)
    energy = F.conv2d(x * x, band[:, :, None, None], x.new_full((maps,), norm.k))
    if norm.beta == 0.75:  # two square roots cost far less than one power
        root = energy.rsqrt()
        return x * (root * root.sqrt())
    return x * energy.pow(-norm.beta)


class ContrastNorm(nn.LocalResponseNorm):
    def forward(self, input: Tensor) -> Tensor:
        return contrast_norm(input, self)


def unpool(values: Tensor, switches: Tensor, size: Sequence[int]) -> Tensor:
    """Put each value back where its maximum was: N×C×h×w -> N×C×H×W, with `size` = (H, W).

    A switch is row·W + column. Overlapping windows can share one, and then their values add;
    `F.max_unpool2d` would keep only one of them.
    """
    count, maps = values.shape[:2]
    cells = values.new_zeros(count, size[0] * size[1], maps)  # channels last
    cells.scatter_add_(1, switches.flatten(2).mT, values.flatten(2).mT)
    return cells.view(count, size[0], size[1], maps).permute(0, 3, 1, 2)


class _PoolThenUnpool(torch.autograd.Function):
    """Max pooling whose gradient is `unpool`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, pool: nn.MaxPool2d) -> Tensor:
        pooled, ctx.switches = pool_with_switches(x, pool)
        ctx.size = x.shape[2:]
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return unpool(gradient, ctx.switches, ctx.size), None


def pool_with_switches(x: Tensor, pool: nn.MaxPool2d) -> tuple[Tensor, Tensor]:
    """The pooled maps, and where each maximum was. Of equal values the first wins."""
    return F.max_pool2d_with_indices(  # type: ignore[no-any-return]
        x, pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode
    )


class MaxPool(nn.MaxPool2d):
    def forward(self, input: Tensor) -> Tensor:
        # On a CPU, the stock layer's backward pass costs as much as all the convolutions'.
        if self.training and input.requires_grad and input.device.type == "cpu":
            return _PoolThenUnpool.apply(input, self)  # type: ignore[no-any-return]
        return super().forward(input)  # type: ignore[no-any-return]
