"""Checks for lessons 03-06."""

from collections import Counter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.exercises.checking import Function, Prediction


def _shared_switch() -> int:
    maps = F.pad(torch.full((1, 1, 1), 9.0), (2, 2, 2, 2)).requires_grad_()
    pooled = F.max_pool2d(maps, 3, 2)
    return int(torch.autograd.grad(pooled, maps, pooled.detach())[0].max())


def _through_relu(signal: Tensor, before: Tensor) -> Tensor:
    before = before.clone().requires_grad_()
    return torch.autograd.grad(before.relu(), before, signal)[0]


def _signal_and_filters(rng: Any) -> tuple[Tensor, Tensor]:
    maps = rng.randint(2, 5)
    return torch.randn(1, maps, 4, rng.randint(3, 6)), torch.randn(maps, 3, 3, 3)


def _drops(rng: Any) -> tuple[Tensor, int, int]:
    side = rng.randint(2, 5)
    return torch.rand(side, side), rng.randint(4, 6), rng.randint(1, 3)


def _spread(drops: Tensor, size: int, stride: int) -> Tensor:
    return F.conv_transpose2d(drops[None], torch.ones(1, 1, size, size), stride=stride)[0]


def _covered(x: Tensor, top: int, left: int, size: int) -> Tensor:
    hole = (left, x.shape[3] - left - size, top, x.shape[2] - top - size)
    return x * F.pad(torch.zeros(size, size), hole, value=1)


def _curve(rng: Any) -> tuple[list[int], list[float], float]:
    values = [round(min(1, n / 5 + rng.uniform(0, 0.6)), 2) for n in range(5)]
    return [1, 2, 5, 10, 20, 30], [*values, 1.0], 0.7


def _correlation(a: Tensor, b: Tensor) -> float:
    return float(np.corrcoef(a.numpy(), b.numpy())[0, 1])


CHECKS: dict[str, Function | Prediction] = {
    "shared-switch": Prediction(
        _shared_switch,
        "All four windows hold the centre, so four nines go back to it and add.",
        "Draw the 3×3 windows at stride 2. How many hold the centre, and what does each send back?",
    ),
    "guided-rule": Function(
        lambda rng: tuple(torch.randn(2, rng.randint(3, 6), 5)),
        lambda signal, before: _through_relu(signal, before).relu(),
        "A value passes only if it is positive itself and its unit was active on the way up.",
        {
            "That is the deconvnet's rule. It ignores the way up.": lambda signal, _: signal.relu(),
            "That is the gradient's rule. It lets negative values down.": _through_relu,
        },
    ),
    "transposed-filters": Function(
        _signal_and_filters,
        F.conv_transpose2d,
        "Swapping inputs with outputs is half of transposing. Stamp a lone 1 and see which way "
        "round the filter comes out.",
    ),
    "positions": Prediction(
        lambda: torch.zeros(224, 224).unfold(0, 32, 8).unfold(1, 32, 8)[..., 0, 0].numel(),
        "It is 25 each way. Halving the stride costs nearly four times as much.",
        "The square starts at 0, 8, 16, … and must fit. Count one direction, then square it.",
    ),
    "per-pixel": Function(
        _drops,
        lambda drops, *square: _spread(drops, *square) / _spread(torch.ones_like(drops), *square),
        "The picture's side is (rows − 1)·stride + size. Keep a sum and a count for each pixel.",
        {"That is the sum. Central pixels lie under more squares: divide by the count.": _spread},
    ),
    "cover": Function(
        lambda rng: (torch.randn(1, 3, 12, 15), rng.randint(0, 6), rng.randint(0, 9), 5),
        _covered,
        "Slices and `detach` share memory with their source, so the squares would pile up.",
    ),
    "index-size": Prediction(
        lambda: torch.zeros(128, 1000).topk(9).values.numel(),
        "Nine for each channel, however many photos have gone by.",
        "After each batch, all but the best nine of each channel are thrown away.",
    ),
    "purity": Function(
        lambda rng: (torch.randint(rng.randint(3, 6), (rng.randint(2, 8), 9)),),
        lambda labels: [Counter(row).most_common(1)[0][1] / len(row) for row in labels.tolist()],
        "For each row, count its commonest label, and divide by the row's length.",
        {"That is the commonest label itself, not its share.": lambda labels: labels.mode(1)[0]},
    ),
    "one-per-photo": Function(
        lambda rng: (torch.rand(9, 4, 4) + torch.rand(9, 1, 1), rng.randint(3, 5)),
        lambda maps, k: np.argsort([-float(one.max()) for one in maps])[:k].tolist(),
        "A strong cell has strong neighbours, so one photo takes every place. Reduce each photo "
        "to its peak first.",
    ),
    "doubled-filter": Prediction(
        lambda: _correlation(torch.arange(-4.0, 5).relu(), (2 * torch.arange(-4.0, 5)).relu()),
        "Correlation ignores scale, so it measures what a channel likes and not how loudly.",
        "relu(2z) = 2·relu(z). What does doubling one variable do to a correlation?",
    ),
    "settled": Function(
        _curve,
        lambda epochs, curve, level: next(
            e for n, e in enumerate(epochs) if min(curve[n:]) >= level
        ),
        "Look for the first epoch from which no later value is below the level.",
        {
            "That is where it first reaches the level, but it falls back afterwards.": (
                lambda epochs, curve, level: epochs[[v >= level for v in curve].index(True)]
            )
        },
    ),
    "correlation": Function(
        lambda rng: tuple(torch.randn(2, rng.randint(20, 50)).relu()),
        _correlation,
        "A correlation compares deviations from the mean.",
        {
            "That is a cosine. ReLU outputs are all positive, so even unrelated ones score well "
            "until their means are taken off.": lambda a, b: torch.cosine_similarity(a, b, dim=0)
        },
    ),
}
