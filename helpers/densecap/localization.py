"""The localization layer: DenseCap §3.1.2; lesson 11.

It proposes a box for every anchor, chooses some to learn from, and cuts a block of features of
one size out of each, in a way that has a gradient with respect to the box.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.convnet.layers import run_layer
from helpers.core.device import mps_contiguous
from helpers.densecap.batches import Batch
from helpers.densecap.boxes import (
    STRIDE,
    anchor_shapes,
    anchors,
    apply_offsets,
    clip,
    iou,
    offsets_between,
    within,
)
from helpers.densecap.configuration import Recipe

Losses = dict[str, Tensor]


class Proposals(NamedTuple):
    """A = rows × columns × k for each of N photos, in that order."""

    anchors: Tensor  # A×4
    offsets: Tensor  # N×A×4
    boxes: Tensor  # N×A×4
    logits: Tensor  # N×A


class Sample(NamedTuple):
    """B regions for each of N photos, positives first. All are N×B."""

    which: Tensor  # among the proposals
    truth: Tensor  # the true box that each overlaps most
    overlap: Tensor  # its IoU with that box
    positive: Tensor
    used: Tensor  # False where a photo had too few candidates to fill its B places


class ProposalHead(nn.Module):
    """Convolutional anchors and box regression: a confidence and four offsets for each anchor."""

    def __init__(self, channels: int, anchor_sides: tuple[int, ...]) -> None:
        super().__init__()
        self.shapes: Tensor
        self.register_buffer("shapes", anchor_shapes(anchor_sides), persistent=False)
        self.hidden = nn.Conv2d(channels, 256, 3, padding=1)
        self.output = nn.Conv2d(256, 5 * len(self.shapes), 1)
        nn.init.normal_(self.hidden.weight, std=0.01)
        for values in self.output.parameters():  # every proposal starts as its anchor
            nn.init.zeros_(values)

    def forward(self, features: Tensor) -> Proposals:
        """From N×C×H×W."""
        features = features[:, : self.hidden.in_channels]  # the course's gist maps come after
        hidden = run_layer(self.hidden, mps_contiguous(features)).relu()
        maps = self.output(hidden).float()  # N×5k×H×W
        numbers = maps.permute(0, 2, 3, 1).reshape(len(maps), -1, 5)
        fixed, offsets = anchors(self.shapes, *maps.shape[2:]).view(-1, 4), numbers[..., 1:]
        return Proposals(fixed, offsets, apply_offsets(fixed, offsets), numbers[..., 0])

    def losses(
        self, features: Tensor, batch: Batch, recipe: Recipe
    ) -> tuple[Tensor, Sample, Losses]:
        """The sampled regions' boxes (N×B×4), what they are, and this stage's losses."""
        fixed, offsets, boxes, logits = self(features)
        boxes, chosen = choose(boxes, logits, batch, recipe)
        wanted = offsets_between(fixed[chosen.which], rows(batch.boxes, chosen.truth))
        return (
            boxes,
            chosen,
            {
                "proposal confidence": confidence_loss(rows(logits, chosen.which), chosen, recipe),
                "proposal box": box_loss(rows(offsets, chosen.which), wanted, chosen, recipe),
                # The release's penalty, which keeps the unsampled proposals near their anchors.
                "pull": (offsets.square().sum(2) * batch.proposal_mask).sum(1).mean() / 2,
            },
        )


def rows(values: Tensor, index: Tensor) -> Tensor:
    """Each photo's own choice of its values: N×A×… and N×B -> N×B×…."""
    return values[torch.arange(len(values), device=values.device)[:, None], index]


# Box sampling.


def choose(boxes: Tensor, logits: Tensor, batch: Batch, recipe: Recipe) -> tuple[Tensor, Sample]:
    """The boxes that the later stages learn from (N×B×4), out of all proposals (N×A×4)."""
    # A proposal is judged by its part within the photo, which is all that use will keep.
    visible = clip(boxes.detach(), batch.sizes)
    masks = batch.proposal_mask, batch.box_mask
    chosen = sample_regions(visible, logits, batch.boxes, recipe, batch.noise, masks)
    boxes = rows(boxes, chosen.which)
    return within(boxes if recipe.box_gradient else boxes.detach(), batch.sizes), chosen


@torch.no_grad()
def sample_regions(
    boxes: Tensor,
    logits: Tensor,
    true_boxes: Tensor,
    recipe: Recipe,
    noise: Tensor | None = None,
    masks: tuple[Tensor, Tensor] | None = None,
) -> Sample:
    """Up to B/2 positives, and negatives for the rest.

    boxes N×A×4 and logits N×A are the proposals, and true_boxes is N×G×4. `noise` (N×A, uniform)
    decides the draw. In a padded batch, `masks` (N×A and N×G) are False for the padding.
    No shape depends on the data, so a GPU never has to wait for Python.
    """
    real, annotated = masks or (logits.isfinite(), true_boxes[..., 0].isfinite())
    overlaps = iou(true_boxes, boxes) * annotated[:, :, None] * real[:, None]  # N×G×A
    overlap, truth = overlaps.max(1)
    best, champion = overlaps.max(2)  # even a true box that nothing fits gets one positive
    champions = torch.zeros_like(overlap).scatter_add_(1, champion, (best > 0).float())
    positive = real & ((overlap >= recipe.positive_iou) | (champions > 0))
    negative = real & ~positive & (overlap < recipe.negative_iou)

    # Taking the largest of log(weight) + Gumbel noise is a weighted draw without replacement.
    noise = torch.rand_like(logits) if noise is None else noise
    draw = -(-noise.clamp(min=1e-9).log()).log()
    if recipe.focused:  # the course's weights; the paper's are all equal
        rivals = torch.zeros_like(best).scatter_add_(1, truth, positive.float()).gather(1, truth)
        draw = draw + torch.where(positive, -rivals.log(), logits)
    count = min(recipe.sampled, boxes.shape[1])
    drawn = draw.where(positive, -torch.inf).topk(max(count // 2, 1)).indices
    positive = positive & torch.zeros_like(positive).scatter_(1, drawn, True)
    rank, index = (draw + 1000 * positive).where(positive | negative, -torch.inf).topk(count)
    chosen = (values.gather(1, index) for values in (truth, overlap, positive))
    return Sample(index, *chosen, rank.isfinite())  # type: ignore[call-arg]


# Bilinear interpolation, after Spatial Transformer Networks (Jaderberg et al., 2015).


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
    table = features.permute(0, 2, 3, 1).flatten(0, 2).to(weights.dtype)
    cells, weights = cells.reshape(-1, 4), weights.reshape(-1, 4)
    if table.is_mps or not channels:  # where the faster kernel may be missing
        points = (table[cells] * weights[..., None]).sum(1)
    else:
        points = F.embedding_bag(cells, table, per_sample_weights=weights, mode="sum")
    return mps_contiguous(points.view(*boxes.shape[:2], grid, grid, channels).movedim(-1, 2))


# The two kinds of loss on a box (§3.2). The recognition network has one of each too.


def masked_mean(values: Tensor, counted: Tensor) -> Tensor:
    """N×… -> the mean of each photo's own mean. One with nothing counted gives 0, not NaN."""
    totals = values.where(counted, 0).flatten(1).sum(1)
    return (totals / counted.flatten(1).sum(1).clamp(min=1)).mean()


def confidence_loss(logits: Tensor, chosen: Sample, recipe: Recipe) -> Tensor:
    """Binary logistic, over the N×B sampled regions."""
    target = chosen.positive.float()
    if recipe.graded:  # 0 up to an IoU of 0.3 and 1 from 0.9, so NMS keeps the box that fits best
        target = ((chosen.overlap - 0.3) / 0.6).clamp(0, 1)
    target = target * (1 - recipe.subject * (chosen.truth > 0))  # or the sky outranks the cat
    each = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return masked_mean(each, chosen.used)


def box_loss(offsets: Tensor, wanted: Tensor, chosen: Sample, recipe: Recipe) -> Tensor:
    """Smooth L1, over the positives' offsets (N×B×4)."""
    each = F.smooth_l1_loss(offsets, wanted, reduction="none", beta=recipe.box_knee)
    return masked_mean(each.mean(2), chosen.positive)
