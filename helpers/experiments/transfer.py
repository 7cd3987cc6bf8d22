"""Whole tables of transfer scores. Each row is cached, so a stopped table goes on."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from helpers.convnet.features import extract, usual_layers
from helpers.convnet.heads import STRENGTHS, Head
from helpers.convnet.loading import load_model
from helpers.convnet.transfer import Protocol, Score, from_scratch, scratch_settings, transfer
from helpers.core.caches import recall, remember
from helpers.core.checkpoints import weights_fingerprint
from helpers.core.device import Precision, pick_device, precision_name
from helpers.datasets.folders import PhotoSet

SCRATCH_FOLDS = 2  # under --tables, because each fold is a training run


@dataclass(frozen=True)
class Cell:
    """One number of a table."""

    per_class: int
    layer: int | None = None  # chosen by each fold, on its training photos
    head: Head = "softmax"

    def candidates(self, usual: list[int]) -> list[int]:
        """The layers that a fold may use."""
        return [self.layer] if self.layer else usual


def paper_cells(model: str, largest: int) -> list[Cell]:
    """What Tables 3, 4 and 6 and Fig. 7 ask of a model, up to `largest` photos a class."""
    sizes = [n for n in (1, 2, 3, 5, 10, 15, 30, 45, 60) if n < largest] + [largest]
    if model == "scratch":
        return [Cell(n) for n in sizes if n >= min(15, largest)]
    if model == "dinov2":  # a transformer has no layers 1-7 to compare
        return [Cell(n) for n in sizes]
    by_layer = [Cell(largest, 5), *(Cell(largest, n, "svm") for n in (1, 2, 3, 4, 5, 7))]
    return [*(Cell(n, 7) for n in sizes), *by_layer, Cell(largest)]


def table_rows(
    model: str,
    photos: PhotoSet,
    cells: Sequence[Cell],
    protocol: Protocol,
    precision: Precision = "fastest",
    device: str | None = None,
) -> Iterator[dict[str, Any]]:
    """Score each cell for "scratch" or for anything that `load_model` takes."""
    replace(protocol, per_class=max(cell.per_class for cell in cells)).splits(photos)  # fail early
    key: list[Any] = [photos.version(), precision_name(precision, pick_device(device))]
    if model == "scratch":
        name, weights, features, usual = "ZFNet from scratch", "random", None, []
        key.append(scratch_settings())
    else:
        net = load_model(model, device)
        usual = usual_layers(net)
        needed = {n for cell in cells for n in cell.candidates(usual)}
        features = extract(net, photos, sorted(needed), precision)
        name, weights = net.name, weights_fingerprint(net)
        key += [net.identity(weights), STRENGTHS]
    for cell in cells:
        this = replace(protocol, per_class=cell.per_class)
        row_key = [key, photos.labels, asdict(cell), asdict(this)]
        if stored := recall("scores", row_key):
            score = Score(confusion=stored[0]["confusion"], **stored[1]["score"])
        else:
            if features is None:
                score = from_scratch(photos, this, precision, device)
            else:
                offered = {n: features.layers[n] for n in cell.candidates(usual)}
                score = transfer(replace(features, layers=offered), this, head=cell.head)
            numbers = {"folds": score.folds, "strengths": score.strengths, "layers": score.layers}
            remember("scores", row_key, ({"confusion": score.confusion}, {"score": numbers}))
        yield {
            "model": name,
            "weights": weights,
            "layer": cell.layer or ("chosen" if len(usual) > 1 else max(usual, default=None)),
            "classifier": cell.head,
            "per_class": cell.per_class,
            "mean": round(score.mean, 2),
            "std": round(score.std, 2),
            "folds": score.folds,
            "layers": score.layers,
            "strengths": score.strengths,
            "worst": score.worst(photos.class_names) if cell.layer is None else [],
        }
