"""The deconvnet, from one activation back to its pixels: Zeiler & Fergus §2.1; lesson 03.

On the way down, each layer unpools, rectifies and applies its filters transposed. A pool's
gradient already is unpooling (shared switches add), and a convolution's is its transposed
filters, without the bias. So autograd does the walking, and we change the two other rules:

    method      through a ReLU, keep what is…     contrast normalisation
    deconvnet   positive on the way down          skipped
    masked      positive on the way up            skipped      (the paper's footnote 1)
    guided      both                              skipped      (Springenberg et al., 2015)
    gradient    positive on the way up            differentiated

The first three start from the activation's value, and the gradient from 1.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from helpers.convnet.contrast import contrast_norm
from helpers.convnet.layers import Chain, chain, depth_of, one_input
from helpers.core.device import Precision, computing_in, device_of, evaluating
from helpers.probes.fields import Pair

Method = Literal["deconvnet", "masked", "guided", "gradient"]
METHODS: tuple[Method, ...] = get_args(Method)


class _RectifyBothWays(torch.autograd.Function):
    """A ReLU on the way up, and a ReLU of the reconstruction on the way down."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.relu()

    @staticmethod
    def backward(ctx: Any, reconstruction: Tensor) -> Tensor:  # type: ignore[override]
        return reconstruction.relu()


class _NormaliseOnTheWayUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: nn.LocalResponseNorm) -> Tensor:
        return contrast_norm(x, norm)

    @staticmethod
    def backward(ctx: Any, reconstruction: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return reconstruction, None


def run_up(layer: nn.Module, x: Tensor, method: Method) -> Any:
    """Run one layer, so that the way back down follows `method`."""
    if isinstance(layer, nn.ReLU):
        x = x if method == "deconvnet" else x.relu()  # a stock ReLU remembers its forward mask
        return _RectifyBothWays.apply(x) if method in ("deconvnet", "guided") else x
    if isinstance(layer, nn.LocalResponseNorm):
        skip = method != "gradient"
        return _NormaliseOnTheWayUp.apply(x, layer) if skip else contrast_norm(x, layer)
    if method != "gradient" and any(isinstance(part, nn.ReLU) for part in layer.modules()):
        raise ValueError(f"The {method} method needs {type(layer).__name__} as an nn.Sequential.")
    return layer(x.clone() if getattr(layer, "inplace", False) else x)


@contextmanager
def tracing(model: nn.Module, layer: str, method: Method, precision: Precision) -> Iterator[Chain]:
    if method not in METHODS:
        raise ValueError(f"method is one of {', '.join(METHODS)}, not {method!r}.")
    layers = chain(model)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        evaluating(model),
        computing_in(precision, device_of(model)),
    ):
        yield layers[: depth_of(layers, layer)]


def run_down(kept: Tensor, x: Tensor, method: Method) -> Tensor:
    start = torch.ones_like(kept) if method == "gradient" else kept.detach()
    return torch.autograd.grad(kept, x, start)[0]


def strongest(feature_map: Tensor) -> Pair:
    """The (row, column) of an H×W map's largest value."""
    return divmod(int(feature_map.argmax()), feature_map.shape[1])


def project(
    model: nn.Module,
    x: Tensor,
    layer: str,
    channel: int,
    position: Pair | None = None,
    method: Method = "deconvnet",
    precision: Precision = "float32",
) -> Tensor:
    """One activation in pixel space: 1×3×H×W -> 3×H×W, not rescaled.

    `position` is (row, column), the channel's strongest by default; dense layers have none.
    An activation of zero gives zeros.
    """
    with tracing(model, layer, method, precision) as layers:
        x = maps = one_input(model, x).requires_grad_()
        for _, module in layers:
            maps = run_up(module, maps, method)
        if not 0 <= channel < maps.shape[1]:
            raise ValueError(f"{layer} has channels 0 to {maps.shape[1] - 1}, not {channel}.")
        kept = maps[0, channel]
        if position is not None:
            check_positions(torch.tensor([tuple(position)]), tuple(kept.shape), layer)
        if kept.dim():
            row, column = strongest(kept) if position is None else position
            kept = kept[row, column]
        return run_down(kept, x, method)[0]


def check_positions(positions: Tensor, shape: tuple[int, ...], layer: str) -> None:
    if len(shape) != 2:
        raise ValueError(f"{layer} has no positions. Leave `position` out.")
    if positions.shape[1] != 2 or ((positions < 0) | (positions >= torch.tensor(shape))).any():
        raise ValueError(f"A position in {layer} is (row, column) within {shape[0]}×{shape[1]}.")
