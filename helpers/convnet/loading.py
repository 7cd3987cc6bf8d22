"""Models to and from checkpoints."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from helpers.convnet.classifier import Classifier
from helpers.convnet.pretrained import pretrained_vgg16
from helpers.convnet.zfnet import Architecture, ZFNet
from helpers.core.checkpoints import expand, load_tensors, save_tensors, shrink
from helpers.core.device import keep_freed_memory, pick_device
from helpers.core.paths import PathLike, shipped
from helpers.datasets.preprocessing import Preprocessing


def checkpoint_path(model: PathLike) -> Path:
    """The file behind "zfnet", a run's folder or a checkpoint's path."""
    path = shipped("data", "weights", "zfnet") if model == "zfnet" else Path(model).expanduser()
    path = path / "model.safetensors" if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no model {str(model)!r}. Give 'zfnet', 'vgg16', a checkpoint's path "
            "or a finished run's folder."
        )
    return path


def load_model(model: PathLike = "zfnet", device: str | torch.device | None = None) -> Classifier:
    """The course's "zfnet", "vgg16", or a checkpoint: in eval mode, on the best device."""
    keep_freed_memory()
    net = pretrained_vgg16() if model == "vgg16" else _read(checkpoint_path(model))
    return net.to(pick_device(device), memory_format=torch.channels_last).eval()  # type: ignore[call-overload,no-any-return]


def save_model(model: Classifier, path: PathLike, bits: int = 16, up_to: str | None = None) -> None:
    """Write a checkpoint with 16- or 8-bit weights. With `up_to`, only the layers that far."""
    header: dict[str, Any] = {
        "name": model.name,
        "class_names": model.class_names,
        "preprocessing": model.preprocessing.header(),
        "up_to": up_to,
    }
    if not isinstance(model, ZFNet):
        raise TypeError(f"Only a ZFNet can be saved, not {type(model).__name__}.")
    header |= {"model": "zfnet", "architecture": asdict(model.architecture)}
    tensors = shrink((model.up_to(up_to) if up_to else model).state_dict(), bits)
    if model.preprocessing.mean_image is not None:
        tensors["mean_image"] = model.preprocessing.mean_image
    save_tensors(path, "checkpoint", tensors, header)


def _read(path: Path) -> Classifier:
    tensors, header = load_tensors(path, "checkpoint")
    try:
        mean_image = tensors.pop("mean_image", None)
        preprocessing = Preprocessing(**_tuples(header["preprocessing"]), mean_image=mean_image)
        architecture = Architecture(**_tuples(header["architecture"]))
        with torch.random.fork_rng([]):  # loading must not disturb a seeded experiment
            model: Classifier = ZFNet(
                architecture, header["class_names"], preprocessing, name=header["name"]
            )
        if header["up_to"]:  # a snapshot: it can be probed, but it has no classes
            layers: dict[str, nn.Module] = dict(model.up_to(header["up_to"]).named_children())
            model = Classifier(layers, [], preprocessing, header["name"])
        model.load_state_dict(expand(tensors))
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} does not hold the model that it describes: {error}") from None
    return model


def _tuples(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has only lists."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}


def load_snapshots(model: PathLike = "zfnet") -> dict[int, Classifier]:
    """The convolutions as they were during training, by epoch."""
    folder = None if model == "vgg16" else checkpoint_path(model).parent
    paths = sorted(folder.glob("epoch-*.safetensors")) if folder else []
    if not paths:
        raise FileNotFoundError(f"{model} has no snapshots. `seetell train` saves them in its run.")
    return {int(path.stem.removeprefix("epoch-")): load_model(path) for path in paths}
