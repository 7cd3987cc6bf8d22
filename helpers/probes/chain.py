"""A model as the plain list of its layers, which is how the probes walk through it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

from helpers.convnet.contrast import ContrastNorm
from helpers.core.device import device_of

Chain = list[tuple[str, nn.Module]]
Pair = tuple[int, int]

# Layers that treat each position on its own (in eval mode).
POINTWISE = (
    *(nn.ReLU, nn.LeakyReLU, nn.ReLU6, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
    *(nn.LocalResponseNorm, ContrastNorm, nn.Dropout, nn.Dropout2d, nn.Identity),
)


def chain(model: nn.Module, prefix: str = "") -> Chain:
    """(name, layer) in running order. A module with a `forward` of its own stays in one piece."""
    kind = type(model)
    from_torchvision = kind.__module__ in ("torchvision.models.vgg", "torchvision.models.alexnet")
    if is_customised(model) or not (kind.forward is nn.Sequential.forward or from_torchvision):
        return [(prefix.removesuffix("."), model)]
    layers: Chain = []
    for name, child in model._modules.items():  # `named_children` would skip a reused layer
        if from_torchvision and name == "classifier":
            layers.append((f"{prefix}flatten", nn.Flatten()))  # their `forward` does this itself
        if child is not None:
            layers += chain(child, f"{prefix}{name}.")
    return layers


def is_customised(layer: nn.Module) -> bool:
    """Whether a hook or a patched `forward` may have changed what the layer's class does."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks) or "forward" in vars(layer)


def depth_of(layers: Chain, layer: str) -> int:
    """How many layers have run once `layer`, which may be a container, is done."""
    inside = [n for n, (name, _) in enumerate(layers, 1) if f"{name}.".startswith(f"{layer}.")]
    if not inside:
        names = ", ".join(name for name, _ in layers if name)
        raise ValueError(
            f"There is no layer {layer!r} to probe. "
            + (f"Choose from: {names}." if names else "Write the model as an nn.Sequential.")
        )
    return inside[-1]


@dataclass(frozen=True)
class Reach:
    """Output cell i reads `extent` input cells from i·stride − padding. Each is (down, across)."""

    extent: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)


def reach_of(layer: nn.Module) -> Reach | None:
    """None if we cannot tell which inputs an output reads."""
    if type(layer) in POINTWISE or (type(layer) is nn.BatchNorm2d and layer.track_running_stats):
        return Reach()
    if type(layer) not in (nn.Conv2d, nn.MaxPool2d):
        return None
    assert isinstance(layer, nn.Conv2d | nn.MaxPool2d)
    if isinstance(layer, nn.Conv2d) and layer.padding_mode != "zeros":
        return None
    kernel, dilation = _pair(layer.kernel_size), _pair(layer.dilation)
    extent = (dilation[0] * (kernel[0] - 1) + 1, dilation[1] * (kernel[1] - 1) + 1)
    if layer.padding == "same":
        padding = ((extent[0] - 1) // 2, (extent[1] - 1) // 2)
    else:
        padding = (0, 0) if isinstance(layer.padding, str) else _pair(layer.padding)
    return Reach(extent, _pair(layer.stride), padding)


def _pair(value: int | tuple[int, ...]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch dropout off for the block, then leave every layer as it was."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def one_input(model: nn.Module, x: Tensor) -> Tensor:
    """Check that `x` is one input, and return a copy on the model's device."""
    if not isinstance(x, Tensor) or x.dim() != 4 or len(x) != 1 or not x.is_floating_point():
        found = f"{tuple(x.shape)} {x.dtype}" if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(
            f"x must be a 1×3×H×W float tensor, as from model.preprocess, not {found}."
        )
    if not x.isfinite().all():
        raise ValueError("x holds NaN or infinite values.")
    return x.detach().to(device_of(model), copy=True)
