"""Crops, flips and colour changes, a batch at a time on the training device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.convnet.recipe import Recipe
from helpers.core.device import mps_contiguous, send
from helpers.datasets.preprocessing import Preprocessing

HUES = torch.tensor([[1, -2, 1], [1, 0, -1]]) / 6**0.5  # green to magenta; blue to orange, weaker


def ten_crops(preprocessing: Preprocessing) -> Tensor:
    """The paper's crops: centre and corners, then their mirror images.

    10×5, each row (left, top, width, height, mirrored).
    """
    size, middle = preprocessing.size, preprocessing.margin
    far = preprocessing.resize - size
    corners = [(middle, middle), (0, 0), (far, 0), (0, far), (far, far)]
    return torch.tensor([(*corner, size, size, mirror) for mirror in (0, 1) for corner in corners])


def random_crops(count: int, side: int) -> Tensor:
    """count×5 like `ten_crops`: 20-100% of the square's area, up to 3:2 wide or tall."""
    area = torch.empty(count, 1).uniform_(0.2, 1)
    stretch = 1.5 ** torch.empty(count, 1).uniform_(-1, 1)
    sizes = (side * (area * torch.cat([stretch, 1 / stretch], 1)).sqrt()).clamp(max=side).long()
    corners = (torch.rand(count, 2) * (side - sizes + 1)).long()
    return torch.cat([corners, sizes, torch.randint(2, (count, 1))], 1)


def cut(squares: Tensor, crops: Tensor, size: int) -> Tensor:
    """Cut one crop from each square and resize it: N×S×S×3 uint8 -> N×size×size×3."""
    if squares.device.type != "cpu":
        return cut_by_sampling(squares, crops, size)
    # A CPU resizes bytes one photo at a time several times faster than it samples a batch.
    out = squares.new_empty(len(squares), size, size, 3)
    for n, (left, top, width, height, mirrored) in enumerate(crops.tolist()):
        piece = squares[n : n + 1, top : top + height, left : left + width].permute(0, 3, 1, 2)
        piece = F.interpolate(piece, (size, size), mode="bilinear")
        out[n] = (piece.flip(3) if mirrored else piece)[0].permute(1, 2, 0)
    return out


def cut_by_sampling(squares: Tensor, crops: Tensor, size: int) -> Tensor:
    """`cut` in a single kernel, for GPUs."""
    crops = send(crops.float(), squares.device)
    corner, extent, mirrored = crops[:, :2, None], crops[:, 2:4, None], crops[:, 4:]
    steps = (torch.arange(size, device=squares.device) + 0.5) / size
    centres = corner + (steps * extent).clamp(min=0.5).minimum(extent - 0.5)  # N×2×size
    xs, ys = (2 * centres / squares.shape[1] - 1).unbind(1)
    xs = torch.where(mirrored > 0, xs.flip(1), xs)
    grid = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), dim=3)
    pieces = F.grid_sample(squares.permute(0, 3, 1, 2).float(), grid, align_corners=False)
    return pieces.permute(0, 2, 3, 1)


def crop_inputs(
    squares: Tensor, crops: Tensor, preprocessing: Preprocessing, size: int = 0
) -> Tensor:
    """The network's input for these crops: N×S×S×3 uint8 -> N×3×size×size."""
    mean, size = preprocessing.mean_image, size or preprocessing.size
    if mean is not None:
        mean = cut(send(mean, squares.device).expand_as(squares), crops, size)
    return preprocessing.normalise(cut(squares, crops, size), mean)


def augment(squares: Tensor, preprocessing: Preprocessing, recipe: Recipe) -> Tensor:
    """A fresh random view of each photo: N×S×S×3 uint8 -> N×3×size×size."""
    count = len(squares)
    if recipe.crops == "ten":
        crops = ten_crops(preprocessing)[torch.randint(10, (count,))]
    else:
        crops = random_crops(count, preprocessing.resize)
    return jitter(crop_inputs(squares, crops, preprocessing), preprocessing, recipe.colour_jitter)


def jitter(x: Tensor, preprocessing: Preprocessing, amount: float) -> Tensor:
    """Change each input's contrast and brightness at random, in place."""
    if amount:
        contrast, brightness = send(amount * (2 * torch.rand(2, len(x)) - 1), x.device)
        brightness = brightness * 64 / preprocessing.std[0]  # in the input's own units
        x.mul_(1 + contrast.view(-1, 1, 1, 1)).add_(brightness.view(-1, 1, 1, 1))
    return x


def blotch(x: Tensor, amount: float) -> Tensor:
    """Add small blotches of colour, in place: faint on some inputs and strong on others.

    Photos hardly vary from green to magenta, so a net can grow very sensitive to that at no cost,
    and its projections get fringes in those colours. Blotches give it a cost.
    """
    hues = send(HUES, x.device)
    cells = torch.randn(1, *(side // 4 for side in x.shape[2:]), 2, device=x.device) @ hues
    blotches = F.interpolate(
        mps_contiguous(cells.permute(0, 3, 1, 2)), x.shape[2:], mode="bilinear"
    )
    return x.addcmul_(2 * amount * torch.rand(len(x), 1, 1, 1, device=x.device), blotches)
