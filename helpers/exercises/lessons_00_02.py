"""Checks for lessons 00-02. Each reference goes another way than the lesson's solution."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.exercises.checking import Function, Prediction


def _field_by_gradient(layers: list[tuple[int, int]]) -> int:
    x = y = torch.ones(1, 1, 1000, requires_grad=True)
    for kernel, stride in layers:
        y = F.avg_pool1d(y, kernel, stride)
    return int(torch.autograd.grad(y[0, 0, 0], x)[0].nonzero()[:, 2].max()) + 1


def _after_sgd(weight: Tensor, gradients: Tensor, rate: float, momentum: float) -> Tensor:
    weight = weight.clone()
    optimiser = torch.optim.SGD([weight], rate, momentum)
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimiser.step()
    return weight


def _count_parameters(inputs: int, maps: int, kernel: int, bias: bool = True) -> int:
    layer = nn.Conv2d(inputs, maps, kernel, bias=bias, device="meta")
    return sum(weight.numel() for weight in layer.parameters())


def _filters(rng: Any) -> tuple[Tensor, float]:
    count = rng.randint(4, 9)
    return torch.randn(count, 3, 5, 5) * torch.linspace(0.02, 0.3, count).view(-1, 1, 1, 1), 0.1


CHECKS: dict[str, Function | Prediction] = {
    "least-confidence": Prediction(
        lambda: torch.zeros(10).softmax(0).max().item(),
        "The model cannot say 'none of these': its ten probabilities always add up to 1.",
        "Ten probabilities add up to 1. How small can the largest of them be?",
    ),
    "top-classes": Function(
        lambda rng: (torch.randn(rng.randint(6, 30)), rng.randint(2, 5)),
        lambda logits, k: logits.topk(k).indices.tolist(),
        "Return k class numbers, the likeliest first.",
        {
            "Those are the least likely classes: sort the other way.": (
                lambda logits, k: logits.topk(k, largest=False).indices
            ),
            "Those are the logits. We want their positions.": lambda logits, k: logits.topk(k)[0],
        },
    ),
    "softmax": Function(
        lambda rng: (torch.randn(rng.randint(2, 6), rng.randint(7, 12)),),
        lambda logits: logits.softmax(1),
        "Each row is one photo, and should add up to 1.",
        {"Its columns add up to 1, so photos compete instead of classes.": lambda z: z.softmax(0)},
    ),
    "stride-four": Prediction(
        lambda: F.conv2d(torch.zeros(1, 224, 224), torch.zeros(1, 1, 7, 7), None, 4, 1).shape[1],
        "Twice the stride gives half the side, and a quarter of the work.",
        "Pad both sides, take the kernel off, count whole strides, and add the first position.",
    ),
    "parameters": Function(
        lambda rng: (rng.randint(2, 9), rng.randint(10, 40), rng.choice((3, 5, 7))),
        _count_parameters,
        "Each filter spans every input map, and has one bias.",
        {"The biases are missing: one for each map.": partial(_count_parameters, bias=False)},
    ),
    "field-size": Function(
        lambda rng: (
            [(rng.choice((3, 5)), rng.choice((1, 2, 2))) for _ in range(rng.randint(2, 4))],
        ),
        _field_by_gradient,
        "A layer's own stride spaces its outputs, not the inputs under its kernel.",
    ),
    "first-loss": Prediction(
        lambda: F.cross_entropy(torch.zeros(1, 1000), torch.tensor([0])).item(),
        "That is ln 1000. A run that starts far above it has weights that are too large.",
        "Every class gets 1/1000, and the loss is minus the natural logarithm of that.",
    ),
    "momentum": Function(
        lambda rng: (
            torch.randn(4),
            torch.randn(rng.randint(3, 6), 4),
            0.1,
            rng.choice((0.5, 0.9)),
        ),
        _after_sgd,
        "Keep a velocity from step to step, and make a new weight instead of using -=.",
        {"That is SGD with no memory.": lambda w, g, rate, _: _after_sgd(w, g, rate, 0)},
    ),
    "clip-filters": Function(
        _filters,
        lambda weight, limit: weight.renorm(2, 0, limit * weight[0].numel() ** 0.5),
        "Only filters above the limit should change, each by its own factor.",
        {
            "Weak filters were scaled up to the limit too. It is a ceiling, not a target.": (
                lambda w, limit: F.normalize(w, dim=(1, 2, 3)) * limit * w[0].numel() ** 0.5  # type: ignore[arg-type]
            )
        },
    ),
}
