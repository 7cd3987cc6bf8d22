"""A model as the plain list of its layers, and the one way to run it as far as some of them."""

from collections.abc import Callable, Collection, Iterator
from math import gcd

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.convnet.contrast import contrast_norm
from helpers.convnet.fast import sparse
from helpers.convnet.fast.winograd import convolution, is_narrow
from helpers.convnet.hooks import OUTPUT, hooked
from helpers.core.device import device_of, evaluating, mps_contiguous, suits_onednn

Chain = list[tuple[str, nn.Module]]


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


def is_chain(model: nn.Module) -> bool:
    """Whether the model is nothing but PyTorch's own layers and ours, one after another."""
    return all(
        type(layer).__module__.startswith(("torch.nn.modules", "helpers.")) and not layer._modules
        for _, layer in chain(model)
    ) and bool(model._modules)


def is_customised(layer: nn.Module) -> bool:
    """Whether a hook or a patched `forward` may have changed what the layer's class does."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks) or "forward" in vars(layer)


def depth_of(layers: Chain, layer: str) -> int:
    """How many layers have run once `layer`, which may be a container, is done."""
    if layer == OUTPUT:
        return len(layers)
    inside = [n for n, (name, _) in enumerate(layers, 1) if f"{name}.".startswith(f"{layer}.")]
    if not inside:
        names = ", ".join(name for name, _ in layers if name)
        raise ValueError(f"There is no layer {layer!r} to stop at. Choose from: {names}.")
    return inside[-1]


def run_layer(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)`, sooner."""
    if is_customised(layer):
        return layer(x)
    if type(layer) is nn.LocalResponseNorm and x.dim() == 4:
        return contrast_norm(x, layer)
    if type(layer) is nn.Conv2d:
        return convolution(layer, x)
    return linear(x, layer.weight, layer.bias) if type(layer) is nn.Linear else layer(x)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.shape[:-1].numel()
    if rows <= 8 or not suits_onednn(x):
        return F.linear(x, weight, bias)
    if rows > 100 and is_narrow():
        if sparse.pays(flat := x.reshape(rows, -1)):
            sums = sparse.product(flat, weight)
        else:  # a block of units for each core, so that none waits for another
            blocks = weight.unflatten(0, (gcd(len(weight), torch.get_num_threads()), -1)).mT
            sums = torch.bmm(flat.expand(len(blocks), -1, -1), blocks).transpose(0, 1)
        sums = sums.reshape(*x.shape[:-1], -1)
        return sums if bias is None else sums.add_(bias)
    # PyTorch gives float32 products to MKL, which is slower on few rows, or on AMD's AVX-512.
    return F.linear(x.to_mkldnn(), weight, bias).to_dense()


def stream(
    model: nn.Module | Chain,
    x: Tensor,
    names: Collection[str],
    run: Callable[[nn.Module, Tensor], Tensor] = run_layer,
) -> Iterator[tuple[str, Tensor]]:
    """Yield the named layers' outputs for a batch in turn, and go no further than the last.

    Neither `x` nor an output is ever overwritten. `run` may put its own rule in a layer's place.
    """
    if isinstance(model, nn.Module) and not is_chain(model):
        yield from hooked(model, mps_contiguous(x), names).items()
        return
    layers = model if isinstance(model, list) else chain(model)
    depths = {name: depth_of(layers, name) for name in names}
    steps = [layer for _, layer in layers[: max(depths.values())]]
    kinds = [
        None if is_customised(layer) or run is not run_layer else type(layer) for layer in steps
    ]
    x = mps_contiguous(x)
    ours = False  # whether x was made here and is needed by nobody else
    for n in range(len(steps)):
        wanted = [name for name, depth in depths.items() if depth == n + 1]
        if kinds[n : n + 2] == [nn.ReLU, nn.MaxPool2d] and not wanted:
            # The two give the same in either order, and pooled maps are smaller.
            steps[n : n + 2], kinds[n : n + 2] = [steps[n + 1], steps[n]], [nn.MaxPool2d, nn.ReLU]
        if kinds[n] is nn.ReLU and ours:
            x = x.relu_()
        else:
            x = run(steps[n], x.clone() if getattr(steps[n], "inplace", False) else x)
        ours = kinds[n] in (nn.Conv2d, nn.Linear, nn.MaxPool2d) and not wanted
        yield from ((name, x) for name in wanted)


def output_of(model: nn.Module, x: Tensor, layer: str) -> Tensor:
    """One layer's output, with every layer below it run as it is written."""
    return dict(stream(model, x, [layer], nn.Module.__call__))[layer]


@torch.no_grad()
def activations(model: nn.Module, x: Tensor, *names: str) -> dict[str, Tensor]:
    """The outputs of the named layers for a batch (N×3×H×W), with dropout off."""
    with evaluating(model):
        found = dict(stream(model, x, names))
    return {name: found[name] for name in names}


def one_input(model: nn.Module, x: Tensor) -> Tensor:
    """Check that `x` is one input, and return a copy on the model's device."""
    if not isinstance(x, Tensor) or x.dim() != 4 or len(x) != 1 or not x.is_floating_point():
        found = f"{tuple(x.shape)} {x.dtype}" if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(
            f"x must be a 1×3×H×W float tensor, as from model.preprocess, not {found}."
        )
    if not x.isfinite().all():
        raise ValueError("x holds NaN or infinite values.")
    return mps_contiguous(x.detach().to(device_of(model), copy=True))
