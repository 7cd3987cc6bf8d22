"""A ZFNet's training pass for a CPU: the same gradients, in less time and memory."""

from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from helpers.convnet.contrast import ContrastNorm
from helpers.convnet.fast.gradients import Contrast, PooledConvolution, Winograd
from helpers.convnet.fast.winograd import phases
from helpers.convnet.layers import is_customised
from helpers.core.device import working_dtype

PHOTOS = 32  # at a time through layer 1, whose maps are the largest by far


def suits(model: nn.Module, x: Tensor) -> bool:
    """Whether `quick` may stand in for the model's layers on this batch."""
    plain = x.is_cpu and x.dtype == working_dtype(x.device) == torch.float32
    plain = plain and x.shape[2] == x.shape[3] and torch.backends.mkl.is_available()
    return plain and not x.requires_grad and not any(map(is_customised, model.modules()))


def _is_deep(conv: nn.Conv2d) -> bool:
    """Whether it is, or its `phases` are, a 3×3 layer on enough maps for Winograd's method."""
    shape = conv.kernel_size[0], conv.stride[0], conv.padding[0]
    return shape in ((3, 1, 1), (5, 2, 0)) and conv.in_channels * conv.stride[0] ** 2 >= 128


def quick(layers: dict[str, Any]) -> dict[str, Any]:
    """The layers as functions, for one step of training. Layer 1's convolution also pools."""
    steps = dict(layers)
    for name, layer in layers.items():
        if name == "conv1":
            pool, steps["pool1"] = steps["pool1"], nn.Identity()
            steps[name] = partial(PooledConvolution.apply, layer, pool, layer.weight, layer.bias)
        elif isinstance(layer, nn.Conv2d) and _is_deep(layer):
            weight = phases(layer.weight) if layer.stride[0] == 2 else layer.weight
            steps[name] = partial(Winograd.apply, layer, weight, layer.bias)
        elif isinstance(layer, ContrastNorm):
            steps[name] = partial(Contrast.apply, layer)
    return steps


def _through(x: Tensor, steps: Iterable[Any]) -> Tensor:
    for step in steps:
        x = step(x)
    return x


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
        changed = list(self) != list(self.model) or any(map(is_customised, self.model.modules()))
        if changed or not x.is_cpu:
            return self.model(x)
        steps = quick(self._modules) if suits(self.model, x) else dict(self.named_children())
        for n in "125":  # pooling first leaves a quarter of the ReLU's work
            steps[f"relu{n}"], steps[f"pool{n}"] = steps[f"pool{n}"], steps[f"relu{n}"]
        first = [steps.pop(name) for name in ("conv1", "relu1", "pool1", "norm1")]
        x = torch.cat([_through(few, first) for few in x.split(PHOTOS)])
        return _through(x, steps.values())
