"""Bilinear sampling: a fixed-size block of features for any box, with gradients to the box."""

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.densecap.backbone import STRIDE


def grid_lines(boxes: Tensor, grid: int) -> tuple[Tensor, Tensor]:
    """The x and the y of `grid` even steps from edge to edge of each box: …×4 -> two of …×grid."""
    steps = torch.linspace(0, 1, grid, device=boxes.device, dtype=boxes.dtype)
    x1, y1, x2, y2 = boxes[..., None].unbind(-2)
    return x1 + steps * (x2 - x1), y1 + steps * (y2 - y1)


def _neighbours(pixels: Tensor, cells: int, stride: float) -> tuple[Tensor, Tensor]:
    """The cell on either side of each position, and its weight κ. Both are …×2."""
    position = pixels / stride - 0.5  # cell 0's centre is half a cell in
    before = position.detach().floor()
    share = position - before  # the only way by which the gradient reaches the box
    index, weight = torch.stack([before, before + 1], -1), torch.stack([1 - share, share], -1)
    return index.long().clamp(0, cells - 1), weight * ((index >= 0) & (index < cells))


def sample(features: Tensor, boxes: Tensor, grid: int = 7, stride: float = STRIDE) -> Tensor:
    """N×C×H×W features and N×R×4 boxes -> N×R×C×grid×grid. Beyond the map all is zero."""
    photos, channels, height, width = features.shape
    xs, ys = grid_lines(boxes, grid)
    (rows, down), (columns, across) = (
        _neighbours(ys, height, stride),
        _neighbours(xs, width, stride),
    )
    rows = rows + height * torch.arange(photos, device=rows.device).view(-1, 1, 1, 1)
    # Each point is a weighted sum of four rows of a table of cells: N×R×grid×grid×2×2.
    cells = rows[..., :, None, :, None] * width + columns[..., None, :, None, :]
    weights = down[..., :, None, :, None] * across[..., None, :, None, :]
    table = features.permute(0, 2, 3, 1).reshape(-1, channels).to(weights.dtype)
    cells, weights = cells.reshape(-1, 4), weights.reshape(-1, 4)
    if table.is_mps:  # older releases of torch lack the faster kernel there
        points = (table[cells] * weights[..., None]).sum(1)
    else:
        points = F.embedding_bag(cells, table, per_sample_weights=weights, mode="sum")
    return points.view(*boxes.shape[:2], grid, grid, channels).movedim(-1, 2)
