"""The widget for choosing an architecture (lesson 08)."""

import torch

from helpers.convnet.zfnet import PAPER, Architecture, ZFNet
from helpers.show.network import layer_table
from helpers.show.widgets.markup import table
from helpers.show.widgets.panel import Panel, slider


class VariantBuilder(Panel):
    """Change the architecture, and see its shapes and costs. `architecture` holds the result."""

    def __init__(self, start: Architecture = PAPER) -> None:
        self.kernel, self.stride = (
            slider("kernel 1", start.conv1[0], 3, 15, 2),
            slider("stride 1", start.conv1[1], 1, 6),
        )
        self.stride2, self.size = (
            slider("stride 2", start.conv2[1], 1, 3),
            slider("input", start.size, 32, 320, 16),
        )
        self.maps = [
            slider(f"maps {n}", v, 0 if n in (3, 4) else 16, 1024, 16)
            for n, v in enumerate(start.maps, 1)
        ]
        self.units = [slider(f"units {n}", v, 0, 8192, 256) for n, v in enumerate(start.units, 6)]
        self.start([self.size, self.kernel, self.stride, self.stride2, *self.maps, *self.units])

    def draw(self) -> str:
        kernel, stride2 = self.kernel.value, self.stride2.value
        self.architecture = Architecture(
            tuple(control.value for control in self.maps),
            tuple(control.value for control in self.units),
            # These paddings give both of the paper's nets their sizes.
            (kernel, self.stride.value, (kernel - 3) // 4),
            (5, stride2, 2 if stride2 == 1 else 0),
            self.size.value,
        )
        with torch.device("meta"):  # shapes only: some variants would not fit in memory
            model = ZFNet(self.architecture, name="your variant, with 1,000 classes")
        return table(layer_table(model))
