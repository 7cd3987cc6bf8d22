"""The paper's transfer protocol (§5.2): a few photos of each class, scored over random folds."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from sklearn.metrics import average_precision_score
from torch import Tensor

from helpers.convnet.classifier import Classifier
from helpers.convnet.features import Features, extract, with_new_head
from helpers.convnet.heads import Head, classify, every_third, fit_softmax
from helpers.convnet.recipe import COURSE_RECIPE
from helpers.convnet.scoring import predict
from helpers.convnet.training import Trainer
from helpers.convnet.wrapping import as_classifier
from helpers.convnet.zfnet import COURSE
from helpers.core.checkpoints import weights_fingerprint
from helpers.core.device import Precision
from helpers.core.paths import PathLike
from helpers.datasets.decoding import decode
from helpers.datasets.folders import PhotoSet
from helpers.datasets.voc import voc_split

SCRATCH_NET = replace(COURSE, size=96)
SCRATCH_RECIPE = replace(COURSE_RECIPE, epochs=30, batch_size=32, learning_rate=0.02, held_out=0)


@dataclass(frozen=True)
class Protocol:
    per_class: int = 30  # training photos
    folds: int = 5
    test_per_class: int = 50  # at most
    seed: int = 0

    def __post_init__(self) -> None:
        if min(self.per_class, self.folds, self.test_per_class) < 1:
            raise ValueError("per_class, folds and test_per_class must be at least 1.")

    def splits(self, photos: PhotoSet) -> list[tuple[list[int], list[int]]]:
        """(training indices, test indices) for each fold. Every model gets the same ones."""
        folds = [photos.shuffled_classes(self.seed * 1000 + fold) for fold in range(self.folds)]
        counts = dict(zip(photos.class_names, map(len, folds[0]), strict=True))
        if few := [f"{name} ({n})" for name, n in counts.items() if n <= self.per_class]:
            raise ValueError(
                f"Training on {self.per_class} photos a class leaves none to test in: "
                f"{', '.join(few)}. Train on fewer, add photos, or move those classes away."
            )
        cut, end = self.per_class, self.per_class + self.test_per_class
        return [
            ([i for rows in fold for i in rows[:cut]], [i for rows in fold for i in rows[cut:end]])
            for fold in folds
        ]


@dataclass
class Score:
    folds: list[float]  # each one's mean of per-class accuracies, in percent
    confusion: Tensor  # true×answered, as shares of the true class, averaged over the folds
    strengths: list[float]  # the C that each fold chose
    layers: list[int] = field(default_factory=list)  # the layer that each fold used

    @property
    def mean(self) -> float:
        return statistics.mean(self.folds)

    @property
    def std(self) -> float:
        """The sample standard deviation over the folds; 0 if there is only one."""
        return statistics.stdev(self.folds) if len(self.folds) > 1 else 0.0

    def __repr__(self) -> str:
        return f"{self.mean:.1f} ± {self.std:.1f}%"

    def worst(self, class_names: Any, count: int = 8) -> list[dict[str, Any]]:
        """The least accurate classes, each with the class it is most often taken for."""
        share, other = self.confusion.clone().fill_diagonal_(-1).max(1)
        return [
            {
                "class": class_names[n],
                "accuracy": round(100 * self.confusion[n, n].item(), 1),
                "taken_for": class_names[other[n]],
                "share": round(100 * share[n].item(), 1),
            }
            for n in self.confusion.diag().argsort(stable=True)[:count].tolist()
        ]


def _run(
    photos: PhotoSet,
    protocol: Protocol,
    answer: Callable[[list[int], list[int]], tuple[Tensor, float | None]],
) -> Score:
    labels, classes = torch.tensor(photos.labels), len(photos.class_names)
    tables, strengths = [], []
    for train, test in protocol.splits(photos):
        answers, strength = answer(train, test)
        counts = torch.bincount(labels[test] * classes + answers, minlength=classes**2)
        counts = counts.view(classes, classes)
        tables.append(counts / counts.sum(1, keepdim=True))
        strengths += [] if strength is None else [strength]
    folds = [round(100 * table.diag().mean().item(), 2) for table in tables]
    return Score(folds, torch.stack(tables).mean(0), strengths)


def choose_layer(features: Features, train: Sequence[int], head: Head = "softmax") -> int:
    """The layer that does best on a third of the training photos. Ties go to the higher one."""
    rows, labels = torch.tensor(train), torch.tensor(features.photos.labels)
    held = every_third(labels[rows])
    if len(features.layers) == 1 or not held.any():
        return max(features.layers)
    learn, judge = rows[~held], rows[held]
    right = {
        n: int((classify(head, x[learn], labels[learn], x[judge])[0] == labels[judge]).sum())
        for n, x in features.layers.items()
    }
    return max(right, key=lambda n: (right[n], n))


def transfer(
    features: Features, protocol: Protocol, layer: int | None = None, head: Head = "softmax"
) -> Score:
    """Score a linear classifier on one layer's features. With none named, each fold chooses."""
    labels, used = torch.tensor(features.photos.labels), []

    def answer(train: list[int], test: list[int]) -> tuple[Tensor, float]:
        used.append(layer or choose_layer(features, train, head))
        x = features.layers[used[-1]]
        return classify(head, x[train], labels[train], x[test])

    return replace(_run(features.photos, protocol, answer), layers=used)


def from_scratch(
    photos: PhotoSet,
    protocol: Protocol,
    precision: Precision = "fastest",
    device: str | None = None,
) -> Score:
    """The control: a small ZFNet with random weights, trained on each fold's few photos."""
    decoded = decode(photos, SCRATCH_NET.preprocessing("squash"))

    def answer(train: list[int], test: list[int]) -> tuple[Tensor, None]:
        few = decoded.subset(train)
        trainer = Trainer(
            few, SCRATCH_NET, SCRATCH_RECIPE, "squash", protocol.seed, precision, device
        )
        while not trainer.finished:
            trainer.run_epoch()
        return predict(trainer.model, decoded.squares, torch.tensor(test)).argmax(1), None

    return _run(decoded.photos, protocol, answer)


def scratch_settings() -> dict[str, Any]:
    return {"architecture": asdict(SCRATCH_NET), "recipe": asdict(SCRATCH_RECIPE)}


@torch.no_grad()
def fit_classifier(
    model: Classifier,
    photos: PhotoSet | Features,
    layer: int | None = None,
    precision: Precision = "fastest",
) -> Classifier:
    """A model for your own classes: `model`, frozen, with a softmax fitted to all of `photos`.

    If you have their features from `extract`, give those instead.
    """
    model = as_classifier(model)
    if isinstance(photos, PhotoSet):
        features = extract(model, photos, [layer] if layer else [], precision)
    elif photos.weights != weights_fingerprint(model, quick=True):
        raise ValueError(f"These features were not made by {model.name} with its present weights.")
    elif layer and layer not in photos.layers:
        raise ValueError(f"These features are of layers {list(photos.layers)}, and not {layer}.")
    else:
        features = replace(photos, layers={layer: photos.layers[layer]}) if layer else photos
    photos = features.photos
    if empty := [c for n, c in enumerate(photos.class_names) if n not in features.photos.labels]:
        raise ValueError(f"No photo can be read in: {', '.join(empty)}.")
    layer = choose_layer(features, range(len(features.photos)))
    weight, bias, _ = fit_softmax(features.layers[layer], torch.tensor(features.photos.labels))
    name = f"{model.name} with a new head"
    new = with_new_head(model, model.ends[layer], photos.class_names, name)
    *_, output = new.modules()
    output.load_state_dict({"weight": weight, "bias": bias})
    return new


def transfer_to_voc(
    model: Classifier, folder: PathLike, precision: Precision = "fastest"
) -> dict[str, float]:
    """Table 5's set-up: average precision (%) by class, fitted on train and scored on val.

    A softmax allows one class a photo, so a photo is shown once for each class that it holds.
    """

    def read(split: str) -> tuple[Tensor, Tensor, list[str]]:
        photos, marks = voc_split(folder, split)
        features = extract(model, photos, [max(model.ends)], precision)
        row = {path: n for n, path in enumerate(photos.paths)}
        marks = marks[[row[path] for path in features.photos.paths]]
        if none := [c for n, c in enumerate(photos.class_names) if not (marks[:, n] == 1).any()]:
            raise ValueError(f"VOC's {split} split has no photo of: {', '.join(none)}.")
        return features.layers[max(model.ends)].float(), marks, list(photos.class_names)

    (x, marks, names), (test, truth, test_names) = read("train"), read("val")
    if names != test_names:
        raise ValueError("VOC's train and val lists name different classes.")
    rows, labels = (marks == 1).nonzero().T
    weight, bias, _ = fit_softmax(x[rows], labels, held=rows % 3 == 2)  # held out by photo
    scores = (test @ weight.T + bias).softmax(1)
    judged = truth != 0  # VOC leaves its "difficult" cases out of the score
    return {
        name: 100 * average_precision_score(truth[judged[:, n], n] == 1, scores[judged[:, n], n])
        for n, name in enumerate(names)
    }
