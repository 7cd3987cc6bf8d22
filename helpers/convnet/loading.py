"""Models to and from checkpoints."""

from collections.abc import Callable
from pathlib import Path

import torch

from helpers.convnet.classifier import Classifier
from helpers.convnet.features import with_new_head
from helpers.convnet.pretrained import Dinov2, pretrained_vgg16
from helpers.convnet.zfnet import Architecture, ZFNet
from helpers.core.checkpoints import expand, load_tensors, save_tensors, shrink, weights_fingerprint
from helpers.core.device import pick_device, place
from helpers.core.paths import PathLike, shipped
from helpers.core.records import Record, load_record
from helpers.core.settings import as_tuples
from helpers.datasets.preprocessing import Preprocessing

PRETRAINED: dict[PathLike, Callable[[], Classifier]] = {"vgg16": pretrained_vgg16, "dinov2": Dinov2}


def checkpoint_path(model: PathLike) -> Path:
    """The file behind a shipped model's name, a run's folder or a checkpoint's path."""
    ours = model in ("zfnet", "fcln", "fcln-flickr")
    path = shipped("data", "weights", str(model)) if ours else Path(model).expanduser()
    path = path / "model.safetensors" if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no model {str(model)!r}. Give 'zfnet', 'vgg16', 'fcln', 'fcln-flickr', "
            "a checkpoint's path or a finished run's folder."
        )
    return path


def load_model(model: PathLike = "zfnet", device: str | torch.device | None = None) -> Classifier:
    """The course's "zfnet", "vgg16", "dinov2" or a checkpoint: in eval mode, on the best device."""
    device = pick_device(device)
    with torch.random.fork_rng([]):  # loading must not disturb a seeded experiment
        net = PRETRAINED[model]() if model in PRETRAINED else _read(checkpoint_path(model))
    return place(net, device).eval()


def save_model(model: Classifier, path: PathLike, bits: int = 16, up_to: str | None = None) -> None:
    """Write a checkpoint with 16- or 8-bit weights. With `up_to`, only the layers that far."""
    blueprint = getattr(model, "blueprint", {})
    if blueprint.get("model") == "zfnet":
        weights = (model.up_to(up_to) if up_to else model).state_dict()
    elif blueprint.get("model") == "vgg16" and blueprint.get("new_head") and not up_to:
        weights = model[-1:].state_dict()  # the frozen half gigabyte stays on the hub
        blueprint = blueprint | {"frozen": weights_fingerprint(model[:-1])}
        if blueprint["frozen"] != weights_fingerprint(pretrained_vgg16().up_to(blueprint["up_to"])):
            raise ValueError("VGG-16's own weights were changed, and a checkpoint leaves them out.")
    else:
        raise ValueError("Only a ZFNet, or a model from `fit_classifier`, can be saved.")
    header = {
        "up_to": None,
        **blueprint,
        **({"up_to": up_to, "new_head": False} if up_to else {}),
        "name": model.name,
        "class_names": model.class_names,
        "preprocessing": model.preprocessing.header(),
    }
    tensors = shrink(weights, bits)
    if model.preprocessing.mean_image is not None:
        tensors["mean_image"] = model.preprocessing.mean_image
    save_tensors(path, "checkpoint", tensors, header)


def _read(path: Path) -> Classifier:
    tensors, header = load_tensors(path, "checkpoint")
    if header.get("model") == "fcln":
        raise ValueError(f"{path} is a captioner, not a classifier. load_captioner opens it.")
    try:
        name, classes, up_to = header["name"], header["class_names"], header["up_to"]
        mean_image = tensors.pop("mean_image", None)
        preprocessing = Preprocessing(**as_tuples(header["preprocessing"]), mean_image=mean_image)
        if header["model"] == "vgg16":
            model = pretrained_vgg16()
            if weights_fingerprint(model.up_to(up_to)) != header["frozen"]:
                raise ValueError(f"{path} was fitted to other VGG-16 weights than those here.")
            tensors = {**model.up_to(up_to).state_dict(), **tensors}
        else:
            architecture = Architecture(**as_tuples(header["architecture"]))
            model = ZFNet(architecture, classes or 1, preprocessing, name=name)
        if header.get("new_head"):
            model = with_new_head(model, up_to, classes, name)
        elif up_to:  # a snapshot: it can be probed, but it has no classes
            blueprint = model.blueprint | {"up_to": up_to}
            model = Classifier(dict(model.up_to(up_to).named_children()), [], preprocessing, name)
            model.blueprint = blueprint
        model.load_state_dict(expand(tensors), assign=True)
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} does not hold the model that it describes: {error}") from None
    return model


def load_log(model: PathLike = "zfnet") -> Record:
    """The record of the run that trained a model."""
    if model in PRETRAINED:
        raise FileNotFoundError(f"{model} was trained by others, so we have no log or snapshots.")
    return load_record(checkpoint_path(model).with_name("log.json"))


def load_snapshots(model: PathLike = "zfnet", device: str | None = None) -> dict[int, Classifier]:
    """By epoch: the convolutions as they were during training, and last the finished model."""
    last, final = load_log(model).settings["recipe"]["epochs"], checkpoint_path(model)
    found = {int(path.stem[6:]): path for path in sorted(final.parent.glob("epoch-*.safetensors"))}
    return {epoch: load_model(path, device) for epoch, path in (found | {last: final}).items()}
