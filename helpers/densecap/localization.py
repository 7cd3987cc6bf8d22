"""The localization layer's other parts: proposing boxes, and choosing some to learn from."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from helpers.densecap.boxes import anchor_shapes, anchors, apply_offsets, iou
from helpers.densecap.configuration import Recipe


class Proposals(NamedTuple):
    """A = rows × columns × k for each of N photos, in that order."""

    anchors: Tensor  # A×4
    offsets: Tensor  # N×A×4
    boxes: Tensor  # N×A×4
    logits: Tensor  # N×A


class ProposalHead(nn.Module):
    """A confidence and four offsets for each of k anchors at every cell."""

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
        maps = self.output(self.hidden(features).relu()).float()  # N×5k×H×W
        numbers = maps.permute(0, 2, 3, 1).reshape(len(maps), -1, 5)
        fixed, offsets = anchors(self.shapes, *maps.shape[2:]).view(-1, 4), numbers[..., 1:]
        return Proposals(fixed, offsets, apply_offsets(fixed, offsets), numbers[..., 0])


class Sample(NamedTuple):
    """B regions for each of N photos, positives first. All are N×B."""

    which: Tensor  # among the proposals
    truth: Tensor  # the true box that each overlaps most
    overlap: Tensor  # its IoU with that box
    positive: Tensor
    used: Tensor  # False where a photo had too few candidates to fill its B places


@torch.no_grad()
def sample_regions(
    boxes: Tensor, logits: Tensor, luck: Tensor, true_boxes: Tensor, known: Tensor, recipe: Recipe
) -> Sample:
    """Up to B/2 positives, and negatives for the rest.

    boxes N×A×4 and logits N×A are the proposals; true_boxes is N×G×4, and `known` (N×G) is False
    for padding. `luck` (N×A) holds a random number in (0, 1) for each proposal and 0 for padding.
    No shape depends on the data, so a GPU never has to wait for Python.
    """
    real = luck > 0
    overlaps = iou(true_boxes, boxes) * known[:, :, None] * real[:, None]  # N×G×A
    overlap, truth = overlaps.max(1)
    best, champion = overlaps.max(2)  # even a true box that nothing fits gets one positive
    champions = torch.zeros_like(overlap).scatter_add_(1, champion, (best > 0).float())
    positive = real & ((overlap >= recipe.positive_iou) | (champions > 0))
    negative = real & ~positive & (overlap < recipe.negative_iou)

    # Taking the largest of log(weight) + Gumbel noise is a weighted draw without replacement.
    draw = -(-luck.log()).log()
    if recipe.focused:
        rivals = torch.zeros_like(best).scatter_add_(1, truth, positive.float()).gather(1, truth)
        draw = draw + torch.where(positive, -rivals.log(), logits)
    count = min(recipe.sampled, boxes.shape[1])
    lucky = draw.where(positive, -torch.inf).topk(max(count // 2, 1)).indices
    positive = positive & torch.zeros_like(positive).scatter_(1, lucky, True)
    rank, index = (draw + 1000 * positive).where(positive | negative, -torch.inf).topk(count)
    chosen = (values.gather(1, index) for values in (truth, overlap, positive))
    return Sample(index, *chosen, rank.isfinite())  # type: ignore[call-arg]
