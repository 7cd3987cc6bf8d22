"""A ZFNet's training pass for a CPU in float32: the same gradients, in less time and memory."""

from collections import OrderedDict
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.convnet.contrast import ContrastNorm, gains
from helpers.convnet.fast.winograd import Filters, best_run, phases, small_maps, transformed
from helpers.convnet.layers import is_customised
from helpers.core.device import working_dtype

PHOTOS = 8  # at a time through layer 1, whose maps take 5 MB a photo, and four times that above


class _Pool(torch.autograd.Function):
    """A max pool that remembers its switches, and lets go of its input."""

    @staticmethod
    def forward(ctx: Any, pool: Any, x: Tensor) -> Tensor:
        ctx.shape = [[n, n] for n in (pool.kernel_size, pool.stride, pool.padding, pool.dilation)]
        ctx.shape.append(pool.ceil_mode)
        pooled, switches = torch.ops.aten.max_pool2d_with_indices(x, *ctx.shape)
        ctx.save_for_backward(switches)
        ctx.blank = partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype)
        return pooled

    @staticmethod
    def backward(ctx: Any, signal: Tensor) -> Any:  # type: ignore[override]
        unpool = torch.ops.aten.max_pool2d_with_indices_backward
        return None, unpool(signal, ctx.blank(), *ctx.shape, *ctx.saved_tensors)


class _Contrast(torch.autograd.Function):
    """Contrast normalisation, with the chain rule done by hand: autograd's keeps five more maps."""

    @staticmethod
    def forward(ctx: Any, norm: Any, x: Tensor) -> Tensor:
        gain, energy, band = gains(x, norm)
        ctx.save_for_backward(x, gain, energy, -2 * norm.beta * band.transpose(0, 1))
        return x * gain

    @staticmethod
    def backward(ctx: Any, signal: Tensor) -> Any:  # type: ignore[override]
        x, gain, energy, band = ctx.saved_tensors
        direct = gain * signal
        return None, direct.addcmul_(x, F.conv2d((direct * x).div_(energy), band))


def _convolution(conv: Any) -> Any:
    """The layer as a function, by Winograd's method if it is, or can be made, a deep 3×3 one."""
    shape = conv.kernel_size[0], conv.stride[0], conv.padding[0]
    if shape not in ((3, 1, 1), (5, 2, 0)) or conv.in_channels * conv.stride[0] ** 2 < 128:
        return conv
    strided, filters = shape[1] == 2, dict[int, Filters]()
    weight = phases(conv.weight) if strided else conv.weight

    def convolve(x: Tensor) -> Tensor:
        x = (phases(x) if strided else x).permute(0, 2, 3, 1)
        if (run := best_run(x)) not in filters:
            filters[run] = transformed(weight, run)
        sums = small_maps(x, filters[run], shape[2])
        return (sums.contiguous() + conv.bias).permute(0, 3, 1, 2)

    return convolve


def suits(model: nn.Module, x: Tensor) -> bool:
    """Whether `quick` may stand in for the model's layers on this batch."""
    plain = x.is_cpu and x.dtype == working_dtype(x.device) == torch.float32
    plain = plain and x.shape[2] == x.shape[3] and torch.backends.mkl.is_available()
    return plain and not any(map(is_customised, model.modules()))


def quick(layer: nn.Module) -> Any:
    """The layer as a function, for one step of training."""
    if isinstance(layer, nn.Conv2d):
        return _convolution(layer)
    lean: Any = {nn.MaxPool2d: _Pool, ContrastNorm: _Contrast}.get(type(layer))
    return partial(lean.apply, layer) if lean else layer


class Faster(nn.Sequential):
    """The same layers and weights as the ZFNet, under the same names."""

    model: nn.Sequential

    def __init__(self, model: nn.Sequential) -> None:
        super().__init__(OrderedDict(model.named_children()))
        vars(self)["model"] = model  # not as a child, or each weight would have two names

    def train(self, mode: bool = True) -> Self:
        self.training = self.model.train(mode).training
        return self

    def forward(self, x: Tensor) -> Tensor:
        if list(self) != list(self.model) or not suits(self.model, x):
            return self.model(x)
        steps = [quick(layer) for layer in self]
        names = list(self._modules)
        for n in (n for n, name in enumerate(names) if name.startswith("pool")):
            steps[n - 1], steps[n] = steps[n], steps[n - 1]  # a quarter of the ReLU's work
        second, dense = names.index("conv2"), names.index("flatten")

        def through(x: Tensor, steps: list[Any]) -> Tensor:
            for step in steps:
                x = step(x)
            return x

        def maps(x: Tensor) -> Tensor:
            first = torch.cat([through(few, steps[:second]) for few in x.split(PHOTOS)])
            return through(first, steps[second:dense])

        return through(torch.cat([maps(some) for some in x.split(4 * PHOTOS)]), steps[dense:])
