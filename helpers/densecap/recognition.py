"""From a box on the feature grid to a region's code, confidence and final offsets."""

import torch
from torch import Tensor, nn

from helpers.densecap.boxes import centre_and_size
from helpers.densecap.neck import centred_relu
from helpers.densecap.sampler import sample


class Recognition(nn.Module):
    """The paper's: two linear layers make the code, and five numbers are read from it."""

    def __init__(self, channels: int, grid: int, width: int, dropout: float, more: int = 0) -> None:
        super().__init__()
        self.grid, self.code = grid, width + more
        self.fc6, self.fc7 = nn.Linear(channels * grid**2, width), nn.Linear(width, width)
        self.drop = nn.Dropout(dropout)
        self.output = nn.Linear(self.code, 5)
        for values in self.output.parameters():  # every final box starts as its proposal
            nn.init.zeros_(values)

    def blocks(self, features: Tensor, boxes: Tensor) -> Tensor:
        """N×R×(grid·grid·C). Channels go last, as they lie in memory."""
        return sample(features, boxes, self.grid).movedim(2, -1).flatten(2)

    def encode(self, features: Tensor, boxes: Tensor, sizes: Tensor) -> Tensor:
        return self.fc7(self.drop(self.fc6(self.blocks(features, boxes)).relu())).relu()

    def forward(self, features: Tensor, boxes: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        """Codes N×R×D, logits N×R and offsets N×R×4.

        features is N×C×rows×columns, boxes N×R×4, and sizes (N×2) the photos' widths and heights.
        """
        codes = self.drop(self.encode(features, boxes, sizes))
        numbers = self.output(codes).float()
        return codes, numbers[..., 0], numbers[..., 1:]

    @torch.no_grad()
    def start_from(self, vgg: nn.Module) -> None:
        """Take over VGG-16's own fc6 and fc7."""
        weights = vgg.state_dict()
        by_channel = weights["fc6.weight"].view(4096, 512, 49)
        weights["fc6.weight"] = by_channel.transpose(1, 2).reshape(4096, -1)
        self.load_state_dict(weights, strict=False, assign=True)


class CourseRecognition(Recognition):
    """It is also told where its box lies, and its code ends with the gist of what is inside.

    The grid is good for placing a box. A plain average learns words from far fewer examples.
    """

    def __init__(self, channels: int, grid: int, width: int, dropout: float, gist: int) -> None:
        super().__init__(channels, grid, width, dropout, gist)
        self.parts, self.place = [channels, gist], nn.Linear(6, width)

    def encode(self, features: Tensor, boxes: Tensor, sizes: Tensor) -> Tensor:
        layout, content = features.split(self.parts, dim=1)
        centre, size = centre_and_size(boxes)
        middle = torch.cat([centre - size / 3, centre + size / 3], dim=-1)
        gist = sample(content, middle, 3).mean((3, 4))
        centre, size = centre / sizes[:, None], size / sizes[:, None]
        where = torch.cat([4 * centre - 2, 4 * size - 2, size.clamp(min=0.01).log() + 1], dim=-1)
        hidden = centred_relu(self.fc6(self.blocks(layout, boxes)) + self.place(where))
        return torch.cat([centred_relu(self.fc7(self.drop(hidden))), centred_relu(gist)], dim=-1)
