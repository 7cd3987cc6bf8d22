"""A few trained convolutions on the frozen ones: what a CPU can afford of fine-tuning."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def centred_relu(x: Tensor, dim: int = -1) -> Tensor:
    """A ReLU of the standardised values along `dim`, less its usual mean.

    When a layer's thousands of inputs are all positive, one step of Adam moves them all the same
    way and can switch a unit off for good.
    """
    return (F.layer_norm(x.movedim(dim, -1), [x.shape[dim]]).relu() - 0.4).movedim(-1, dim)


def _tamed(features: Tensor) -> Tensor:
    """A root, or VGG's few huge values would drown the rest. At 0 its slope would be infinite."""
    return features.add(0.01).sqrt()


class Neck(nn.Module):
    """N×C×H×W -> `width` maps for placing boxes, then `gist` maps for naming what is in them."""

    def __init__(self, channels: int, width: int, gist: int, dropout: float) -> None:
        super().__init__()
        self.mean: Tensor
        self.spread: Tensor
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("spread", torch.ones(channels, 1, 1))
        self.dropout = dropout / 2
        self.narrow, self.gist = nn.Conv2d(channels, width, 1), nn.Conv2d(channels, gist, 1)
        self.scene = nn.Linear(width, width)
        self.blocks = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def calibrate(self, cells: Tensor) -> None:
        """Note each channel's usual value and spread, from M×C cells of training photos."""
        spread, mean = torch.std_mean(_tamed(cells.float()), dim=0)
        self.mean.copy_(mean.view_as(self.mean))
        self.spread.copy_(spread.view_as(self.mean) + 0.05)

    def forward(self, features: Tensor, inside: Tensor) -> Tensor:
        """`inside` (N×1×H×W) is False for a batch's padding, which comes out as zeros."""
        scale = F.dropout(
            self.spread.reciprocal().expand(len(features), -1, 1, 1), self.dropout, self.training
        )
        standard = (_tamed(features) - self.mean.to(features)).mul_(scale.to(features))
        x = self.narrow(standard)
        # Every cell is told what the whole photo holds, which decides what is worth a mention.
        x = x + self.scene((centred_relu(x, 1) * inside).amax((2, 3)) - 1.5)[:, :, None, None]
        for block in self.blocks:
            x = x + block(centred_relu(x, 1) * inside)
        return torch.cat([centred_relu(x, 1), self.gist(standard)], dim=1) * inside
