"""Box arithmetic, NMS, bilinear sampling and the choice of training regions."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from conftest import random_boxes, seeds
from torch.testing import assert_close
from torchvision.ops import roi_align

from helpers.densecap import boxes as B
from helpers.densecap.configuration import COURSE_RECIPE, PAPER, PAPER_RECIPE
from helpers.densecap.localization import ProposalHead, grid_lines, sample, sample_regions


def test_the_papers_twelve_anchors():
    shapes = B.anchor_shapes(PAPER.anchor_sides)
    listed = [(45, 90), (90, 45), (64, 64), (90, 180), (180, 90), (128, 128), (181, 362)]
    listed += [(362, 181), (256, 256), (362, 724), (724, 362), (512, 512)]
    assert_close(shapes, torch.tensor(listed).float(), atol=1.1, rtol=0)
    assert B.anchors(shapes, 3, 5)[1, 4, 2].tolist() == [72 - 32, 24 - 32, 72 + 32, 24 + 32]


def test_each_output_channel_moves_its_own_anchor():
    head = ProposalHead(4, (32,))
    head.output.bias.data[5 * 1 + 1] = 0.5  # t_x of the second shape
    found = head(torch.zeros(1, 4, 2, 3))
    moved = (found.boxes[0] - found.anchors).view(2, 3, 3, 4).detach()
    assert_close(moved[:, :, 1], torch.tensor([1.0, 0, 1, 0]).expand(2, 3, 4) * 16 * 2**0.5)
    assert moved[:, :, ::2].abs().max() < 1e-5


@seeds
def test_transforms_undo_each_other(seed):
    a, b = random_boxes(seed, 20), random_boxes(seed + 1, 20)
    assert_close(B.apply_offsets(a, B.offsets_between(a, b)), b)
    assert_close(B.to_corners(B.to_xywh(a)), a)
    assert_close(B.mirror(B.mirror(a, 200), 200), a)
    assert_close(B.rescale(B.rescale(a, (3, 7), (5, 2)), (5, 2), (3, 7)), a)
    assert_close(B.iou(*(B.rescale(B.mirror(x, 9), (3, 7), (5, 2)) for x in (a, b))), B.iou(a, b))


@seeds
def test_nms_that_stops_early_equals_the_plain_loop(seed):
    boxes, threshold, most = random_boxes(seed, 150).float(), 0.1 + seed % 8 / 10, 1 + seed % 12
    scores, overlaps, kept = torch.rand(150), B.iou(boxes, boxes), []
    for n in scores.argsort(descending=True).tolist():
        if (overlaps[n, kept] <= threshold).all():
            kept.append(n)
    assert B.nms(boxes, scores, threshold).tolist() == kept
    assert B.nms(boxes, scores, threshold, most).tolist() == kept[:most]


@seeds
def test_sampling_and_its_gradients_equal_grid_samples(seed):
    boxes = (random_boxes(seed, 6).view(2, 3, 4) - 30).requires_grad_()  # some lie outside
    features = torch.randn(2, 3, 5, 7, dtype=torch.float64, requires_grad=True)
    grid = 2 + seed % 6
    xs, ys = grid_lines(boxes, grid)
    points = torch.broadcast_tensors(xs[..., None, :] / (7 * 8) - 1, ys[..., None] / (5 * 8) - 1)
    theirs = F.grid_sample(features, torch.stack(points, -1).flatten(1, 2), align_corners=False)
    theirs, ours = theirs.unflatten(2, (3, grid)).transpose(1, 2), sample(features, boxes, grid)
    assert_close(ours, theirs)
    weights = torch.randn_like(ours)
    assert_close(*(torch.autograd.grad(x, (features, boxes), weights) for x in (ours, theirs)))


def test_gradients_reach_the_box_which_roi_align_denies():
    boxes = random_boxes(0, 2)[None].requires_grad_()
    features = torch.randn(1, 2, 6, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda f, b: sample(f, b, 3), (features, boxes))
    pooled = roi_align(features, [boxes[0]], 3, 1 / 16)
    assert torch.autograd.grad(pooled.sum(), boxes, allow_unused=True) == (None,)


@pytest.mark.parametrize("recipe", [PAPER_RECIPE, replace(COURSE_RECIPE, sampled=256)])
def test_the_training_sample(recipe):
    truth = torch.tensor([[[10.0, 10, 90, 90], [150, 150, 153, 153], [0, 0, 100, 100]]])
    known = torch.tensor([[True, True, False]])
    boxes = torch.cat([truth[0, :1] + torch.randn(400, 4), random_boxes(0, 600).float()])[None]
    masks = (torch.arange(1000) >= 50)[None], known
    chosen = sample_regions(boxes, torch.zeros(1, 1000), truth, recipe, masks=masks)
    index, positive = chosen.which[0], chosen.positive[0]
    assert len(index.unique()) == 256 and index.min() >= 50 and chosen.used.all()
    assert positive[:128].all() and not positive[128:].any() and chosen.truth.max() <= 1
    assert (chosen.overlap[0, 128:] < recipe.negative_iou).all()
    assert (chosen.overlap[0, :128] < recipe.positive_iou).sum() <= 1  # the tiny box's best


def test_a_box_that_nothing_fits_still_gets_a_positive_and_few_candidates_are_not_repeated():
    boxes = torch.tensor([[[0.0, 0, 50, 50], [0, 0, 55, 55], [200, 200, 220, 220], [0, 0, 60, 60]]])
    truth = torch.tensor([[[0.0, 0, 35, 35]]])
    chosen = sample_regions(boxes, torch.zeros(1, 4), truth, PAPER_RECIPE)
    assert chosen.which[chosen.positive].tolist() == [0]
    assert chosen.which[chosen.used].tolist() == [0, 2]
