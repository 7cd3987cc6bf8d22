"""What every model of the course has in common."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor, nn

from helpers.core.device import device_of
from helpers.datasets.preprocessing import Preprocessing


class Classifier(nn.Sequential):
    """A chain of named layers that knows its classes and how its input is prepared."""

    def __init__(
        self,
        layers: dict[str, nn.Module],
        class_names: Sequence[str],
        preprocessing: Preprocessing,
        name: str,
    ) -> None:
        super().__init__(OrderedDict(layers))
        self.class_names = list(class_names)
        self.preprocessing = preprocessing
        self.name = name  # for captions and records

    def preprocess(self, photo: Image.Image) -> Tensor:
        """1×3×H×W, on the model's device."""
        if not isinstance(photo, Image.Image):
            raise TypeError(f"preprocess takes what load_image returns, not {type(photo)}.")
        steps = self.preprocessing
        return steps.normalise(steps.centre(steps.square(photo))[None].to(device_of(self)))

    @property
    def stages(self) -> dict[int, str]:
        """The paper's layer numbers, each with the name of its last ReLU: {1: "relu1", ...}."""
        return {int(name[4]): name for name in self._modules if name.startswith("relu")}

    def up_to(self, layer: str) -> nn.Sequential:
        """The layers as far as this one, sharing the model's weights."""
        names = list(self._modules)
        if layer not in names:
            raise ValueError(f"{self.name} has no layer {layer!r}. It has: {', '.join(names)}.")
        return self[: names.index(layer) + 1]  # type: ignore[no-any-return]

    def __getitem__(self, index: int | slice) -> Any:
        # A slice has lost its classes, so it is a plain Sequential.
        if isinstance(index, slice):
            part = nn.Sequential(OrderedDict(list(self.named_children())[index]))
            part.training = self.training
            return part
        return super().__getitem__(index)
