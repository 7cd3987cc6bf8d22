"""Models to and from checkpoints."""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

from helpers.convnet.classifier import Classifier
from helpers.convnet.features import with_new_head
from helpers.convnet.pretrained import (
    Dinov2,
    pretrained_resnet18,
    pretrained_timm,
    pretrained_vgg16,
)
from helpers.convnet.states import State, with_states
from helpers.convnet.wrapping import as_classifier
from helpers.convnet.zfnet import Architecture, ZFNet
from helpers.core.checkpoints import expand, load_tensors, save_tensors, shrink, weights_fingerprint
from helpers.core.device import pick_device, place
from helpers.core.paths import PathLike, shipped
from helpers.core.records import Record, load_record
from helpers.core.settings import as_tuples
from helpers.datasets.preprocessing import Preprocessing

PRETRAINED = {"vgg16": pretrained_vgg16, "resnet18": pretrained_resnet18, "dinov2": Dinov2}
HOW_TO_WRAP = (
    "Build its net in Python, call net.load_state_dict with the file's weights, "
    "and use helpers.wrap(net) as the model."
)


def _pretrained(model: PathLike) -> Callable[[], Classifier] | None:
    """What fetches the model, if it is someone else's."""
    if isinstance(model, str) and model.startswith("timm/") and not Path(model).exists():
        return partial(pretrained_timm, model)
    return PRETRAINED.get(model) if isinstance(model, str) else None


def checkpoint_path(model: PathLike) -> Path:
    """The file behind a shipped model's name, a run's folder or a checkpoint's path."""
    ours = model in ("zfnet", "zfnet-1k", "fcln", "fcln-flickr")
    path = shipped("data", "weights", str(model)) if ours else Path(model).expanduser()
    path = path / "model.safetensors" if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no model {str(model)!r}. Give 'zfnet-1k', 'zfnet', 'vgg16', 'resnet18', "
            "'timm/NAME', 'fcln', 'fcln-flickr', a checkpoint's path or a finished run's folder."
        )
    return path


def load_model(
    model: PathLike | nn.Module = "zfnet", device: str | torch.device | None = None
) -> Classifier:
    """A model in eval mode, on the best device.

    It is "zfnet", "zfnet-1k", "vgg16", "resnet18", "dinov2", "timm/NAME" or a checkpoint.
    A module is wrapped.
    """
    if isinstance(model, nn.Module):
        return as_classifier(model)
    device = pick_device(device)
    with torch.random.fork_rng([]):  # loading must not disturb a seeded experiment
        net = fetch() if (fetch := _pretrained(model)) else _read(checkpoint_path(model))
    return place(net, device).eval()


def save_model(model: Classifier, path: PathLike, bits: int = 16, up_to: str | None = None) -> None:
    """Write a checkpoint with 16- or 8-bit weights. With `up_to`, only the layers that far."""
    blueprint = getattr(model, "blueprint", {})
    if blueprint.get("model") == "zfnet":
        weights = (model.up_to(up_to) if up_to else model).state_dict()
    elif (
        (fetch := _pretrained(blueprint.get("model", "")))
        and blueprint.get("new_head")
        and not up_to
    ):
        weights = _head_weights(model)  # the frozen layers stay on the hub
        blueprint = blueprint | {"frozen": _frozen(model)}
        if blueprint["frozen"] != _frozen(with_new_head(fetch(), blueprint["up_to"], ["a"], "")):
            raise ValueError(
                "The net's own weights were changed, and a checkpoint leaves them out."
            )
    else:
        raise ValueError(
            "Only a ZFNet, or what `fit_classifier` makes of a model from `load_model`, can be "
            "saved. For a net of your own, use torch.save(model.state_dict(), path)."
        )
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


def _head_weights(model: Classifier) -> dict[str, torch.Tensor]:
    return dict(list(model.state_dict().items())[-2:])


def _frozen(model: Classifier) -> str:
    """The fingerprint of all that lies below a new head."""
    return weights_fingerprint(model[:-1])


def _read(path: Path) -> Classifier:
    try:
        tensors, header = load_tensors(path, "checkpoint")
    except ValueError as error:
        with path.open("rb") as file:
            pickled = file.read(3) in (b"\x80\x02\x8a", b"\x80\x04\x95") or zipfile.is_zipfile(path)
        if pickled:
            raise ValueError(
                f"{path} is from torch.save, and not a safetensors file. {HOW_TO_WRAP}"
            ) from None
        if "is not a See and Tell" in str(error):
            raise ValueError(f"{error} If it holds another net's weights: {HOW_TO_WRAP}") from None
        raise
    if header.get("model") == "fcln":
        raise ValueError(f"{path} is a captioner, not a classifier. load_captioner opens it.")
    try:
        name, classes, up_to = header["name"], header["class_names"], header["up_to"]
        mean_image = tensors.pop("mean_image", None)
        if fetch := _pretrained(header["model"]):
            model = with_new_head(fetch(), up_to, classes, name)
            if _frozen(model) != header["frozen"]:
                raise ValueError(
                    f"{path} was fitted to other {header['model']} weights than those here."
                )
            model.load_state_dict(model.state_dict() | expand(tensors))
            return model
        preprocessing = Preprocessing(**as_tuples(header["preprocessing"]), mean_image=mean_image)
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
    if _pretrained(model):
        raise FileNotFoundError(f"{model} was trained by others, so we have no log or snapshots.")
    return load_record(checkpoint_path(model).with_name("log.json"))


def load_snapshots(
    model: PathLike | nn.Module = "zfnet",
    device: str | None = None,
    states: Sequence[State] | Mapping[int, State] = (),
) -> dict[int, Classifier]:
    """By epoch: the convolutions as they were during training, and last the finished model.

    For a net of your own, give its `states`: state dicts or their files, in order or by epoch.
    """
    if states or isinstance(model, nn.Module):
        return with_states(load_model(model, device), states)
    last, final = load_log(model).settings["recipe"]["epochs"], checkpoint_path(model)
    found = {int(path.stem[6:]): path for path in sorted(final.parent.glob("epoch-*.safetensors"))}
    return {epoch: load_model(path, device) for epoch, path in (found | {last: final}).items()}
