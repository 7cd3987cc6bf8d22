"""Checks for lessons 07-09."""

import statistics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.exercises.checking import Function, Prediction


def _step_of_layer_5() -> int:
    from helpers.convnet.zfnet import COURSE, ZFNet
    from helpers.probes.fields import receptive_field

    with torch.device("meta"):
        return receptive_field(ZFNet(COURSE), "relu5").step[0]


def _peak_distance(clean: Tensor, moved: Tensor) -> Tensor:
    before, after = (F.adaptive_max_pool2d(maps, 1) for maps in (clean, moved))
    return torch.dist(before, after) / before.norm()


def _apparent_period() -> int:
    samples = torch.cos(2 * torch.pi * torch.arange(0, 400, 4) / 5)
    return 400 // int(torch.fft.rfft(samples).abs().argmax())


def _spread_of_mean(accuracy: float, photos: int) -> float:
    right = round(accuracy * photos / 100)
    return statistics.pstdev([100] * right + [0] * (photos - right)) / photos**0.5


def _labelled(rng: Any) -> tuple[Tensor, Tensor, Tensor]:
    classes = rng.randint(3, 5)
    labels = torch.cat([torch.arange(classes).repeat(2), torch.randint(classes, (12,))])
    return torch.randn(len(labels), 6), labels, torch.randn(15, 6)


def _nearest_centroid(train: Tensor, labels: Tensor, test: Tensor) -> Any:
    from sklearn.neighbors import NearestCentroid

    return NearestCentroid().fit(train.numpy(), labels.numpy()).predict(test.numpy())


def _answers(rng: Any) -> tuple[Tensor, Tensor]:
    labels = torch.cat([torch.arange(4), torch.zeros(rng.randint(10, 20)).long()])
    return torch.randint(4, labels.shape), labels


def _balanced_accuracy(answers: Tensor, labels: Tensor) -> float:
    from sklearn.metrics import balanced_accuracy_score

    return 100 * float(balanced_accuracy_score(labels, answers))


CHECKS: dict[str, Function | Prediction] = {
    "one-cell": Prediction(
        _step_of_layer_5,
        "Away from the borders, that shift moves the maps and changes no value.",
        "Multiply the strides of every convolution and pool below relu5.",
    ),
    "peak-distance": Function(
        lambda rng: tuple(torch.rand(2, rng.randint(3, 8), 5, 5)),
        _peak_distance,
        "Reduce each map to its maximum, and divide the distance by the clean peaks' length.",
        {
            "That compares whole maps, so it still sees position.": (
                lambda clean, moved: torch.dist(clean, moved) / clean.norm()
            )
        },
    ),
    "delta": Function(
        lambda rng: (torch.randint(-1, 2, (rng.randint(3, 6), 40)),),
        lambda signs: F.pdist(signs.float(), p=0).mean() / signs.shape[1],
        "Average over pairs of different faces.",
        {
            "Each face was also compared with itself, and those zeros pull Δ down.": (
                lambda signs: torch.cdist(signs.float(), signs.float(), p=0).mean() / signs.shape[1]
            )
        },
    ),
    "alias": Prediction(
        _apparent_period,
        "Fine stripes come out as broad ones that are not in the photo.",
        "Each sample lands one pixel earlier in the wave. How many pixels until the phase returns?",
    ),
    "standard-error": Function(
        lambda rng: (rng.randint(55, 95), 100 * rng.randint(1, 40)),
        _spread_of_mean,
        "One photo's score has variance p(1 − p), with p from 0 to 1. A mean of n has 1/n of it.",
        {"That is a share. Give it in points.": lambda *a: _spread_of_mean(*a) / 100},
    ),
    "ensemble": Function(
        lambda rng: (torch.randn(rng.randint(2, 5), 12, 10).softmax(2),),
        lambda probabilities: torch.einsum("nic->ic", probabilities).max(1).indices,
        "Class numbers are names, so their mean is meaningless. Average before choosing.",
    ),
    "always-airplanes": Prediction(
        lambda: 100 * F.one_hot(torch.zeros(102).long(), 102).diag().float().mean().item(),
        "One class is always right and 101 never are, however many airplanes there are.",
        "Work out each class's own accuracy in percent, then average the 102 of them.",
    ),
    "nearest-mean": Function(
        _labelled,
        _nearest_centroid,
        "Average each class's rows, then give each test row the class of the nearest average.",
        {
            "That is the nearest training photo, not the nearest class mean.": (
                lambda train, labels, test: labels[torch.cdist(test, train).argmin(1)]
            )
        },
    ),
    "per-class-accuracy": Function(
        _answers,
        _balanced_accuracy,
        "Score each true class on its own, then average the classes.",
        {
            "That gives every photo one vote, so the largest class decides.": (
                lambda answers, labels: 100 * (answers == labels).float().mean()
            )
        },
    ),
}
