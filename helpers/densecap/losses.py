"""The FCLN's losses. Each is averaged within a photo, then over photos, so batches only add up."""

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.densecap.configuration import Recipe
from helpers.densecap.localization import Sample

LOSSES = ("proposal confidence", "proposal box", "final confidence", "final box", "caption")


def masked_mean(values: Tensor, counted: Tensor) -> Tensor:
    """N×… -> one number. A photo in which nothing is counted gives 0, not NaN."""
    totals = values.where(counted, 0).flatten(1).sum(1)
    return (totals / counted.flatten(1).sum(1).clamp(min=1)).mean()


def confidence_loss(logits: Tensor, chosen: Sample, recipe: Recipe) -> Tensor:
    """Binary logistic, over the N×B sampled regions."""
    # Graded: 0 up to an IoU of 0.3 and 1 from 0.9, so that NMS keeps the box that fits best.
    target = ((chosen.overlap - 0.3) / 0.6).clamp(0, 1) if recipe.graded else chosen.positive
    each = F.binary_cross_entropy_with_logits(logits, target.float(), reduction="none")
    return masked_mean(each, chosen.used)


def box_loss(offsets: Tensor, wanted: Tensor, chosen: Sample, recipe: Recipe) -> Tensor:
    """Smooth L1, over the positives' offsets (N×B×4)."""
    each = F.smooth_l1_loss(offsets, wanted, reduction="none", beta=recipe.box_knee)
    return masked_mean(each.mean(2), chosen.positive)


def total_loss(losses: dict[str, Tensor], recipe: Recipe) -> Tensor:
    weights = dict(zip(LOSSES, recipe.loss_weights, strict=True), pull=recipe.anchor_pull)
    return torch.stack([weights[name] * loss for name, loss in losses.items()]).sum()
