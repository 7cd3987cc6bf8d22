"""What every model of the course has in common."""

from collections import OrderedDict
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

from PIL import Image
from torch import Tensor, nn

from helpers.convnet.layers import depth_of
from helpers.core.checkpoints import weights_fingerprint
from helpers.core.device import device_of
from helpers.datasets.preprocessing import Preprocessing, check_photo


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
        self.blueprint: dict[str, Any] = {}  # what a checkpoint needs to build these layers again

    def identity(self, weights: str | None = None) -> list[Any]:
        """For cache keys: all that the outputs depend on. Pass the fingerprint if you have it."""
        mean = self.preprocessing.mean_image
        inputs = [self.preprocessing.header(), None if mean is None else mean.sum(0).tolist()]
        return [weights or weights_fingerprint(self), repr(self), inputs]

    def preprocess(self, photo: Image.Image) -> Tensor:
        """1×3×H×W, on the model's device."""
        check_photo(photo)
        steps = self.preprocessing
        return steps.inputs(steps.square(photo)[None], device_of(self))

    def class_number(self, label: int | str) -> int:
        """The place of a class among the logits, given its name or that place."""
        if isinstance(label, str) and label in self.class_names:
            return self.class_names.index(label)
        if not isinstance(label, str) and 0 <= label < len(self.class_names):
            return int(label)
        near = get_close_matches(str(label), self.class_names, 5, 0.3)
        raise ValueError(
            f"{self.name} has no class {label!r}. Nearest: {', '.join(near) or 'none'}."
        )

    @property
    def stages(self) -> dict[int, str]:
        """The paper's layer numbers, each with the name of its last ReLU: {1: "relu1", ...}."""
        return {int(name[4]): name for name in self._modules if name.startswith("relu")}

    @property
    def ends(self) -> dict[int, str]:
        """Like `stages`, but after each layer's pooling and normalisation: {1: "norm1", ...}."""
        kinds = ("relu", "pool", "norm")
        return {int(name[4]): name for name in self._modules if name.startswith(kinds)}

    def up_to(self, layer: str) -> nn.Sequential:
        """The layers as far as this one, sharing the model's weights."""
        return self[: depth_of(list(self.named_children()), layer)]

    def __getitem__(self, index: int | slice) -> Any:
        # A slice has lost its classes, so it is a plain Sequential.
        if isinstance(index, slice):
            part = nn.Sequential(OrderedDict(list(self.named_children())[index]))
            part.training = self.training
            return part
        return super().__getitem__(index)
