"""A few annotated photos as padded tensors of one shape."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from helpers.core.device import send
from helpers.datasets.regions import Annotated
from helpers.datasets.words import END, PADDING, Vocabulary
from helpers.densecap.backbone import STRIDE, frame_size
from helpers.densecap.boxes import mirror, rescale
from helpers.densecap.configuration import Configuration
from helpers.densecap.edgeboxes import stored_edge_boxes

MIRRORED = {"left": "right", "right": "left"}
MOST_PHRASES = 4  # drawn for each true box; its positives share them out


@dataclass(frozen=True)
class View:
    """How one photo is shown in one step."""

    photo: Annotated
    size: int
    flip: bool = False
    seed: int = 0  # decides its phrases and its sample, whatever batch it lands in

    @property
    def frame(self) -> tuple[int, int]:
        return frame_size(self.photo.size, self.size)

    def place(self, boxes: Tensor) -> Tensor:
        """Boxes in the photo's pixels -> in this view's."""
        boxes = rescale(boxes, self.photo.size, self.frame)
        return mirror(boxes, self.frame[0]) if self.flip else boxes


@dataclass
class Batch:
    """N photos with at most G true boxes each."""

    inputs: Tensor  # N×3×H×W pixels, or the backbone's N×C×H/16×W/16 features
    sizes: Tensor  # N×2: each photo's width and height before padding
    boxes: Tensor  # N×G×4
    known: Tensor  # N×G: False for padding
    words: Tensor  # N×G×K×T: K phrases for each box
    luck: Tensor  # N×A: a random number for each proposal, and 0 for padding
    proposals: Tensor | None  # N×A×4, when they come from outside

    def to(self, device: torch.device) -> "Batch":
        parts = [getattr(self, part.name) for part in fields(self)]
        return Batch(*(part if part is None else send(part, device) for part in parts))  # type: ignore[arg-type]


def padded(tensors: Sequence[Tensor], fill: float = 0) -> Tensor:
    """Stack tensors of unequal shapes, each in the first corner of its place."""
    shape = [max(1, *sides) for sides in zip(*(tensor.shape for tensor in tensors), strict=True)]
    stack = tensors[0].new_full((len(tensors), *shape), fill)
    for place, tensor in zip(stack, tensors, strict=True):
        place[tuple(map(slice, tensor.shape))] = tensor
    return stack


def encoded(phrases: Sequence[str], vocabulary: Vocabulary, max_words: int) -> Tensor:
    """R×T word numbers. A phrase that is too long loses its last words and its END."""
    rows = [vocabulary.encode(phrase)[: max_words + 1] for phrase in phrases]
    longest = max(map(len, rows), default=len([END]))
    rows = [row + [PADDING] * (longest - len(row)) for row in rows]
    return torch.tensor(rows, dtype=torch.long).view(len(rows), longest)


def make_batch(
    views: Sequence[View],
    read: Callable[[View], Tensor],
    vocabulary: Vocabulary,
    configuration: Configuration,
) -> Batch:
    """`read` gives a view's pixels or features as H×W×C."""
    boxes, words, luck, proposals = [], [], [], []
    for view in views:
        boxes.append(view.place(torch.from_numpy(view.photo.boxes)))
        draw = random.Random(view.seed)
        said = [p for given in view.photo.phrases for p in draw.choices(given, k=MOST_PHRASES)]
        if view.flip:
            said = [" ".join(MIRRORED.get(word, word) for word in p.split()) for p in said]
        numbers = encoded(said, vocabulary, configuration.max_words)
        words.append(numbers.unflatten(0, (len(boxes[-1]), MOST_PHRASES)))
        width, height = view.frame
        shape = [height // STRIDE, width // STRIDE, 3 * len(configuration.anchor_sides)]
        if configuration.proposal_source == "edgeboxes":  # with the true ones, as in Fast R-CNN
            found = view.place(stored_edge_boxes(view.photo.path)[0])
            proposals.append(torch.cat([boxes[-1], found]))
            shape = [len(proposals[-1])]
        numbers = torch.rand(shape, generator=torch.Generator().manual_seed(view.seed))
        luck.append(numbers.clamp(min=1e-9))
    known = padded([torch.ones(len(given), dtype=torch.bool) for given in boxes])
    unit = torch.tensor([0.0, 0.0, 1.0, 1.0])  # padding has a size, or its offsets would be NaN
    return Batch(
        padded([read(view) for view in views]).permute(0, 3, 1, 2),
        torch.tensor([view.frame for view in views], dtype=torch.float32),
        padded([given - unit for given in boxes]) + unit,
        known,
        padded(words, PADDING),
        padded(luck).flatten(1),
        padded([given - unit for given in proposals]) + unit if proposals else None,
    )
