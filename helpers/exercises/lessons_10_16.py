"""Checks for lessons 10-16."""

import math
import statistics
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.exercises.checking import Function, Prediction


def _two_boxes(rng: Any) -> tuple[list[int], ...]:
    starts = ([rng.randint(0, 14) for _ in range(2)] for _ in range(2))
    return tuple([x, y, x + rng.randint(1, 9), y + rng.randint(1, 9)] for x, y in starts)


def _pixels(a: list[int], b: list[int]) -> tuple[int, int, int]:
    """By counting: the pixels in both boxes, in either, and in the smallest box around both."""
    first, second = ({(x, y) for x in range(r[0], r[2]) for y in range(r[1], r[3])} for r in (a, b))
    xs, ys = zip(*(first | second), strict=True)
    return len(first & second), len(xs), (max(xs) - min(xs) + 1) * (max(ys) - min(ys) + 1)


def _iou(a: list[int], b: list[int]) -> float:
    both, either, _ = _pixels(a, b)
    return both / either


def _generalised_iou(a: list[int], b: list[int]) -> float:
    both, either, around = _pixels(a, b)
    return both / either - 1 + either / around


def _rivals(rng: Any) -> tuple[Tensor, Tensor]:
    count = rng.randint(3, 6)
    overlaps = torch.rand(count, count).triu(1)
    return torch.rand(count).sort(descending=True).values, overlaps + overlaps.T + torch.eye(count)


def _decayed(scores: Tensor, overlaps: Tensor) -> Tensor:
    return scores * (1 - overlaps.triu(1)).prod(0)


def _row_and_pixel(rng: Any) -> tuple[Tensor, float]:
    return torch.randn(8), round(rng.uniform(8, 110), 1)


def _nucleus(probabilities: Tensor, share: float) -> Tensor:
    likelier = (probabilities * (probabilities > probabilities[:, None])).sum(1)
    return F.normalize(probabilities * (likelier < share), p=1, dim=0)


def _padded_losses(rng: Any) -> tuple[Tensor, Tensor]:
    lengths = torch.randint(1, 5, (rng.randint(2, 5), 1))
    return torch.rand(len(lengths), 6), torch.randint(9, (len(lengths), 6)).where(
        torch.arange(6) < lengths, -1
    )


def _wins(first: Tensor, second: Tensor, draws: Tensor) -> float:
    return statistics.mean(sum(float(first[n] - second[n]) for n in draw) > 0 for draw in draws)


def _precisions(scores: Tensor, hits: Tensor) -> list[float]:
    return [float(hits[scores >= score].mean()) for score in sorted(scores, reverse=True)]


def _reciprocal_rank(scores: Tensor, sources: Tensor) -> float:
    orders = scores.argsort(dim=1, descending=True).tolist()
    return statistics.mean(
        1 / (o.index(s) + 1) for o, s in zip(orders, sources.tolist(), strict=True)
    )


def _map_and_box(rng: Any) -> tuple[Tensor, list[int]]:
    x, y = rng.randint(0, 4), rng.randint(0, 2)
    return torch.rand(7, 10), [x, y, x + rng.randint(2, 5), y + rng.randint(2, 4)]


def _focus(importance: Tensor, box: list[int]) -> Tensor:
    return importance[box[1] : box[3], box[0] : box[2]].mean() / importance.mean()


def _spearman(a: Tensor, b: Tensor) -> float:
    ranks = [(values < values[:, None]).sum(1).numpy() for values in (a, b)]
    return float(np.corrcoef(ranks[0], ranks[1])[0, 1])


CHECKS: dict[str, Function | Prediction] = {
    "anchor-count": Prediction(
        lambda: 12 * F.max_pool2d(torch.zeros(1, 544, 720), 16).numel(),
        "That is twelve at each of 45×34 cells, to find a few dozen regions.",
        "There is one cell for every 16 pixels each way, and twelve anchors at each.",
    ),
    "giou": Function(
        _two_boxes,
        _generalised_iou,
        "Take the IoU, less the share of the enclosing box that neither box covers.",
        {"That is the plain IoU, which is 0 for all boxes that do not touch.": _iou},
    ),
    "overlap": Function(
        _two_boxes,
        lambda a, b: _pixels(a, b)[0],
        "Boxes that miss each other have a negative shared width or height, which must be 0.",
    ),
    "between": Prediction(
        lambda: float(np.interp(3.25, [3, 4], [2, 10])),
        "The nearer cell counts three times as much. The slope there is 8 for each cell moved.",
        "Each cell's weight is 1 less its distance from the point.",
    ),
    "soft-nms": Function(
        _rivals,
        _decayed,
        "Multiply each score by (1 − IoU) once for every box that comes before it.",
        {
            "A box is weakened only by better ones, not by worse.": lambda scores, overlaps: (
                scores * (1 - overlaps).fill_diagonal_(1).prod(0)
            )
        },
    ),
    "cell-centres": Function(
        _row_and_pixel,
        lambda row, pixel: np.interp(pixel, 8 + 16 * np.arange(len(row)), row.numpy()),
        "Cell 0 covers pixels 0 to 16, so its value belongs at pixel 8.",
    ),
    "caption-probability": Prediction(
        lambda: math.prod([0.9, 0.5, 0.4, 0.8]),
        "Every word makes a caption less probable, so short captions have an advantage.",
        "Multiply the probabilities of all the steps, and do not forget END.",
    ),
    "nucleus": Function(
        lambda rng: ((2 * torch.randn(rng.randint(5, 9))).softmax(0), rng.choice([0.5, 0.8, 0.9])),
        _nucleus,
        "Keep words, likeliest first, until they reach the share. Divide by their total.",
        {
            "Those are the right words. Now scale them to add up to 1.": lambda p, share: (
                p * (_nucleus(p, share) > 0)
            )
        },
    ),
    "teacher-forcing": Function(
        lambda rng: ([*rng.sample(range(2, 50), rng.randint(2, 5)), 0],),
        lambda words: np.roll(words, 1).tolist(),
        "The step that predicts a word must be given the word before it. START (0) is first.",
    ),
    "first-caption-loss": Prediction(
        lambda: float(F.cross_entropy(torch.zeros(1, 2000), torch.tensor([7]))),
        "It is ln 2000. A first loss far from that means a bug.",
        "Each word then has a probability of 1/2000, and the loss is −ln of that.",
    ),
    "smooth-l1": Function(
        lambda rng: (1.5 * torch.randn(6), rng.choice([0.1, 0.5, 2.0])),
        lambda d, knee: F.smooth_l1_loss(d, torch.zeros_like(d), reduction="none", beta=knee),
        "At |d| = knee the parabola and the line must have the same value and the same slope.",
        {
            "That is the Huber loss, whose line has the slope `knee`.": lambda d, knee: (
                F.huber_loss(d, torch.zeros_like(d), reduction="none", delta=knee)
            )
        },
    ),
    "padding": Function(
        _padded_losses,
        lambda losses, words: losses[words != -1].mean(),
        "Padding must stay out of the count as well as the sum. Word 0 is END, a real word.",
    ),
    "two-of-three": Prediction(
        lambda: (51 * 1 + 50 * 2 / 3) / 101,
        "Precision is 1 up to a recall of one half, and two thirds beyond it.",
        "Work out the precision at each of the two right detections. Each covers half the recall.",
    ),
    "paired-wins": Function(
        lambda rng: (torch.rand(8), torch.rand(8), torch.randint(8, (rng.randint(9, 30), 8))),
        _wins,
        "Index both models' scores with the same draw, and compare the two means.",
    ),
    "ranked-precision": Function(
        lambda rng: (torch.rand(6), torch.tensor(rng.sample([0.0, 1.0] * 3, 6))),
        _precisions,
        "The most confident detection comes first, and `argsort` sorts upwards by default.",
    ),
    "chance": Prediction(
        lambda: float((torch.randperm(247) < 10).float().mean()),
        "With the paper's 1,000 photos it would be 0.01, so recalls depend on the pool.",
        "The right photo is as likely to be in any place as in any other.",
    ),
    "reciprocal-rank": Function(
        lambda rng: (torch.randn(5, 9), torch.randint(9, (5,))),
        _reciprocal_rank,
        "A photo's rank is the number of photos that score at least as well, itself included.",
        {"That ranks the lowest score first.": lambda s, sources: _reciprocal_rank(-s, sources)},
    ),
    "photo-score": Function(
        lambda rng: (-5 * torch.rand(4, rng.randint(5, 8)),),
        lambda scores: statistics.mean(max(row) for row in scores.tolist()),
        "Each phrase may choose its own region: take the best region first, and the mean after.",
    ),
    "log-odds": Prediction(
        lambda: float(-torch.tensor([0.99, 0.9]).logit().diff()),
        "About as much as from 0.5 to 0.08, though the probability hardly moved.",
        "The odds are 99 to 1 before and 9 to 1 after. Take natural logarithms.",
    ),
    "focus": Function(
        _map_and_box,
        _focus,
        "Rows are y and columns x. Divide the share of the total by the share of the area.",
        {
            "That is the share inside the box, which favours a large box.": lambda m, b: (
                m[b[1] : b[3], b[0] : b[2]].sum() / m.sum()
            )
        },
    ),
    "ranks": Function(
        lambda rng: tuple(torch.randn(2, rng.randint(8, 20))),
        _spearman,
        "`argsort` says which item is in each place. A rank says which place each item is in.",
    ),
}
