"""Running layers for a probe: the values that calling them gives, sooner."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.convnet.contrast import contrast_norm
from helpers.probes.chain import Chain, chain, depth_of, evaluating, is_customised


def run_layer(layer: nn.Module, x: Tensor) -> Tensor:
    if is_customised(layer):
        return layer(x)
    if type(layer) is nn.LocalResponseNorm and x.dim() == 4:
        return contrast_norm(x, layer)
    if type(layer) is nn.Linear and len(x) > 8 and suits_onednn(x):
        # PyTorch gives float32 products to MKL, which on AMD chips is half as fast as oneDNN.
        return F.linear(x.to_mkldnn(), layer.weight, layer.bias).to_dense()
    return layer(x)


def suits_onednn(x: Tensor) -> bool:
    plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return plain and x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def run_layers(layers: Chain, x: Tensor) -> Tensor:
    for _, layer in layers:
        x = run_layer(layer, x)
    return x


@torch.no_grad()
def activations(model: nn.Module, x: Tensor, *names: str) -> dict[str, Tensor]:
    """The outputs of the named layers for a batch (N×3×H×W), in one pass that stops early."""
    layers = chain(model)
    depths = {name: depth_of(layers, name) for name in names}
    found, done = {}, 0
    with evaluating(model):
        for name in sorted(depths, key=depths.__getitem__):
            part = layers[done : depths[name]]
            if any(getattr(layer, "inplace", False) for _, layer in part[:2]):
                x = x.clone()  # it would overwrite what we have just kept
            found[name] = x = run_layers(part, x)
            done = depths[name]
    return {name: found[name] for name in names}
