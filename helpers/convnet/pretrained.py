"""VGG-16 with torchvision's ImageNet weights, from the Hugging Face hub."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from helpers.convnet.classifier import Classifier
from helpers.core.paths import data_root, shipped
from helpers.datasets.preprocessing import Preprocessing

VGG16_REPOSITORY = "timm/vgg16.tv_in1k"
VGG16_BLOCKS = ((64,) * 2, (128,) * 2, (256,) * 3, (512,) * 3, (512,) * 3)


def hub_weights(repository: str, megabytes: int) -> Path:
    """A hub model's weights: from $SEETELL_DATA, the hub's cache, or an announced download."""
    by_hand = data_root() / "models" / f"{repository.split('/')[1]}.safetensors"
    if by_hand.is_file():
        return by_hand
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, "model.safetensors"), str):
        return Path(cached)
    print(f"Downloading {repository} ({megabytes} MB). This happens once.", file=sys.stderr)
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the hub client raises its HTTP library's errors and its own
        raise ConnectionError(
            f"Could not download {repository}: {error}\nTry again, or fetch "
            f"https://huggingface.co/{repository}/resolve/main/model.safetensors "
            f"elsewhere and save it as {by_hand}"
        ) from error


def imagenet_classes() -> list[str]:
    """The 1,000 names, in the order of the logits."""
    # A copy of torchvision's list, because importing torchvision adds seconds to every lesson.
    return shipped("data", "imagenet-classes.txt").read_text(encoding="utf-8").splitlines()


def vgg16() -> Classifier:
    """VGG-16's layers under their usual names (conv1_1 … conv5_3), with untrained weights."""
    layers: dict[str, nn.Module] = {}
    width = 3
    for block, widths in enumerate(VGG16_BLOCKS, start=1):
        for n, maps in enumerate(widths, start=1):
            layers[f"conv{block}_{n}"] = nn.Conv2d(width, maps, 3, padding=1)
            layers[f"relu{block}_{n}"] = nn.ReLU()
            width = maps
        layers[f"pool{block}"] = nn.MaxPool2d(2, 2)
    layers["flatten"] = nn.Flatten()
    for n, width in ((6, 512 * 7 * 7), (7, 4096)):
        layers[f"fc{n}"] = nn.Linear(width, 4096)
        layers[f"relu{n}"] = nn.ReLU()
        layers[f"drop{n}"] = nn.Dropout()
    layers["output"] = nn.Linear(4096, 1000)
    return Classifier(layers, imagenet_classes(), Preprocessing(), "VGG-16")


def pretrained_vgg16() -> Classifier:
    stored = load_file(hub_weights(VGG16_REPOSITORY, 553))
    with torch.device("meta"):  # 138 million random numbers would only be thrown away
        model = vgg16()
    convolutions = sorted({int(key.split(".")[1]) for key in stored if key.startswith("features")})
    theirs = [f"features.{n}" for n in convolutions]
    theirs += ["pre_logits.fc1", "pre_logits.fc2", "head.fc"]
    ours = [layer for layer in model if isinstance(layer, nn.Conv2d | nn.Linear)]
    for name, layer in zip(theirs, ours, strict=True):
        # The hub's copy stores fc6 and fc7 as convolutions.
        layer.weight = nn.Parameter(stored[f"{name}.weight"].view(layer.weight.shape))
        layer.bias = nn.Parameter(stored[f"{name}.bias"])
    return model
