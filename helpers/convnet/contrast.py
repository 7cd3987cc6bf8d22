"""Contrast normalisation: the values of `nn.LocalResponseNorm`, sooner."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import wrap_torch_function


def gains(x: Tensor, norm: nn.LocalResponseNorm) -> tuple[Tensor, Tensor, Tensor]:
    """For N×C×H×W: energy^−β; the energy, k + α · mean of x² over neighbouring maps; and the band.

    Summing neighbours is a 1×1 convolution with a banded matrix. PyTorch's own layer pads the
    maps and pools them in 3-D, which takes many times as long.
    """
    maps = x.shape[1]
    band = x.new_full((maps, maps), norm.alpha / norm.size)
    band = band.triu(-(norm.size // 2)).tril((norm.size - 1) // 2)[:, :, None, None]
    energy = F.conv2d(x * x, band, x.new_full((maps,), norm.k))
    if norm.beta == 0.75:  # two square roots cost far less than one power
        root = energy.rsqrt()
        return root * root.sqrt(), energy, band
    return energy.pow(-norm.beta), energy, band


@wrap_torch_function(lambda x, norm: (x,))  # so that the probes see it as one step
def contrast_norm(x: Tensor, norm: nn.LocalResponseNorm) -> Tensor:
    return x * gains(x, norm)[0]


class ContrastNorm(nn.LocalResponseNorm):
    def forward(self, input: Tensor) -> Tensor:
        return contrast_norm(input, self)
