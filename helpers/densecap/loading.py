"""Captioners to and from checkpoints. What is VGG-16's own stays on the hub."""

from pathlib import Path

import torch

from helpers.convnet.loading import checkpoint_path
from helpers.core.checkpoints import expand, load_tensors, save_tensors, shrink, weights_fingerprint
from helpers.core.device import place
from helpers.core.paths import PathLike
from helpers.core.settings import as_tuples, to_json
from helpers.datasets.words import Vocabulary
from helpers.densecap.configuration import Configuration
from helpers.densecap.course import new_captioner
from helpers.densecap.fcln import FCLN


def save_captioner(model: FCLN, path: PathLike, bits: int = 16) -> None:
    """Write a checkpoint with 16- or 8-bit weights. It holds the CNN only if that has changed."""
    frozen = weights_fingerprint(model.backbone) == model.hub_fingerprint
    weights = model.state_dict()
    if frozen:
        weights = {name: w for name, w in weights.items() if not name.startswith("backbone.")}
    header = {
        "model": "fcln",
        "name": model.name,
        "configuration": to_json(model.configuration),
        "words": model.vocabulary.words[2:],
        "threshold": model.threshold,
        "domain": model.domain,
        "frozen": model.hub_fingerprint if frozen else None,
    }
    save_tensors(path, "checkpoint", shrink(weights, bits), header)


def load_captioner(model: PathLike = "fcln", device: str | torch.device | None = None) -> FCLN:
    """Our "fcln" or "fcln-flickr", a checkpoint or a run: in eval mode, on the best device."""
    if str(model) in ("vgg16", "dinov2"):
        raise ValueError(f"{model} is not a captioner. Give 'fcln' or a checkpoint of one.")
    net = read_captioner(checkpoint_path(model))
    return place(net, device).eval()


def read_captioner(path: Path) -> FCLN:
    tensors, header = load_tensors(path, "checkpoint")
    if header.get("model") != "fcln":
        raise ValueError(f"{path} is a classifier, not a captioner. load_model opens it.")
    try:
        configuration = Configuration(**as_tuples(header["configuration"]))
        words, frozen = Vocabulary(header["words"]), header["frozen"]
        with torch.random.fork_rng([]):  # loading must not disturb a seeded experiment
            model = new_captioner(
                words, configuration, pretrained=bool(frozen), name=header["name"]
            )
        if frozen:
            if frozen != model.hub_fingerprint:
                raise ValueError(f"{path} was trained on other VGG-16 weights than those here.")
            tensors |= model.backbone.state_dict(prefix="backbone.")
        model.load_state_dict(expand(tensors), assign=True)
        model.threshold, model.domain = header["threshold"], header["domain"]
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} does not hold the model that it describes: {error}") from None
    return model
