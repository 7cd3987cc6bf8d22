"""What can be read off first-layer filters alone (Fig. 5)."""

import torch
from torch import Tensor

from helpers.convnet.training import filter_rms


def dead_filters(weight: Tensor, share: float = 0.25) -> Tensor:
    """A mask of the filters (F×C×k×k) whose RMS is under this share of the largest one's."""
    rms = filter_rms(weight)
    return rms < share * rms.max()


def spectra(weight: Tensor, bins: int = 64) -> tuple[Tensor, Tensor]:
    """The frequencies, in cycles a pixel (bins), and each filter's power (F×bins×bins)."""
    transformed = torch.fft.fft2(weight.detach().cpu().float(), s=(bins, bins))
    return torch.fft.fftfreq(bins), transformed.abs().square().sum(1)


def beyond_nyquist(weight: Tensor, stride: int) -> Tensor:
    """Each filter's share of power at frequencies too high for its stride to record.

    Sampling every `stride` pixels can tell waves apart only up to 1 / (2·stride) cycles a pixel.
    """
    frequencies, power = spectra(weight)
    too_high = frequencies.abs() > 1 / (2 * stride)
    folded = (power * (too_high[:, None] | too_high[None, :])).sum((1, 2))
    return folded / power.sum((1, 2)).clamp(min=1e-30)
