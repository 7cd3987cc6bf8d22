"""A frozen net's activations as features: extracted once, then cached."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.convnet.classifier import Classifier
from helpers.convnet.hooks import as_rows
from helpers.convnet.layers import activations, stream
from helpers.convnet.tape import blank_input
from helpers.convnet.wrapping import Trunk, Wrapped, as_classifier, wrap
from helpers.core.caches import recall, remember
from helpers.core.checkpoints import weights_fingerprint
from helpers.core.device import Precision, computing_in, device_of, evaluating, precision_name
from helpers.datasets.decoding import readable, stream_squares
from helpers.datasets.folders import PhotoSet
from helpers.datasets.preprocessing import Preprocessing

LARGEST_MAP = 6  # unpooled, VGG-16's first layer would take 28 GB for Caltech-101


class UnitLength(nn.Module):
    """Scale each row to length 1, so that one regularisation strength suits every layer."""

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x.float())


def whole_photo(steps: Preprocessing) -> Preprocessing:
    """Squash all of the photo into the input. A central crop would behead a giraffe."""
    mean = None if steps.mean_image is None else steps.centre(steps.mean_image)
    return replace(steps, resize=steps.size, fit="squash", mean_image=mean)


def readout(output: Tensor) -> dict[str, nn.Module]:
    """The layers that turn outputs like this one into features: N×C×h×w or N×D -> N×D."""
    layers: dict[str, nn.Module] = {}
    if output.dim() == 4 and (side := output.shape[2]) > LARGEST_MAP:
        stride = side // LARGEST_MAP  # a plain pool: MPS has no uneven adaptive one
        layers["shrink"] = nn.MaxPool2d(side - (LARGEST_MAP - 1) * stride, stride)
    if output.dim() > 2:
        layers["flatten"] = nn.Flatten()
    return layers | {"unit_length": UnitLength()}


@torch.no_grad()
def with_new_head(
    model: Classifier, layer: str, class_names: Sequence[str], name: str
) -> Classifier:
    """The model as far as `layer` (sharing its weights), then an untrained softmax."""
    output = activations(model, blank_input(model), layer)[layer]
    top, steps = readout(output), whole_photo(model.preprocessing)
    width = nn.Sequential(*top.values())(output).shape[1]
    top["output"] = nn.Linear(width, len(class_names), device="meta").to_empty(device=output.device)
    for weight in top["output"].parameters():
        weight.zero_()
    if isinstance(model, Wrapped):
        last = next(number for number, stage in model.stages.items() if stage == layer)
        stages = {number: stage for number, stage in model.stages.items() if number <= last}
        net = Trunk(model, layer, nn.Sequential(OrderedDict(top)))
        new = wrap(net, steps, class_names, stages, name)
    else:
        new = Classifier(
            dict(model.up_to(layer).named_children()) | top, class_names, steps, name
        ).eval()
    new.blueprint = model.blueprint | {"up_to": layer, "new_head": True}
    return new


@dataclass
class Features:
    photos: PhotoSet  # those that could be read
    layers: dict[int, Tensor]  # layer number -> N×D, float16, each row of length 1
    weights: str  # the quick fingerprint of the model that made them

    def subset(self, indices: Iterable[int]) -> "Features":
        rows = list(indices)
        layers = {n: values[rows] for n, values in self.layers.items()}
        return Features(self.photos.subset(rows), layers, self.weights)


def usual_layers(model: Classifier) -> list[int]:
    """The two that can be best (Table 6): the last convolutional layer, and the top one."""
    return sorted({max(model.conv_stages or model.ends), max(model.ends)})


def extract(
    model: Classifier,
    photos: PhotoSet,
    layers: Sequence[int] = (),
    precision: Precision = "fastest",
) -> Features:
    """Features after each of these layers (by default, the usual ones), in one pass."""
    model = as_classifier(model)
    layers = list(layers) or usual_layers(model)
    if unknown := [n for n in layers if n not in model.ends]:
        raise ValueError(f"{model.name} has layers {list(model.ends)}, and no layer {unknown[0]}.")
    weights = weights_fingerprint(model, quick=True)
    key = [model.identity(weights), photos.version(), precision_name(precision, device_of(model))]
    stored = {n: found[0] for n in layers if (found := recall("features", [key, n]))}
    if missing := [n for n in layers if n not in stored]:
        for n, tensors in _extract(model, photos, missing, precision).items():
            remember("features", [key, n], (tensors, {}))
            stored[n] = tensors
    kept = readable(photos, stored[layers[0]]["kept"].tolist(), warn=not missing)
    return Features(kept, {n: stored[n]["features"] for n in layers}, weights)


@torch.no_grad()
def _extract(
    model: Classifier, photos: PhotoSet, layers: list[int], precision: Precision
) -> dict[int, dict[str, Tensor]]:
    steps, device = whole_photo(model.preprocessing), device_of(model)
    wanted = {model.ends[n]: n for n in layers}
    found: dict[int, Tensor] = {}
    kept: list[int] = []
    with evaluating(model), computing_in(precision, device):
        for indices, squares in stream_squares(photos, steps, 16, f"{model.name} features"):
            x = steps.normalise(squares.to(device))
            for name, output in stream(model, x, wanted):
                output = output if output.dim() > 1 else as_rows(output, len(x))
                rows = nn.Sequential(*readout(output).values())(output)
                if not kept:
                    found[wanted[name]] = torch.empty(len(photos), rows.shape[1], dtype=torch.half)
                found[wanted[name]][len(kept) : len(kept) + len(rows)] = rows
            kept += indices
    return {
        n: {"features": rows[: len(kept)], "kept": torch.tensor(kept)} for n, rows in found.items()
    }
