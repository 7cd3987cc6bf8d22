"""The Fully Convolutional Localization Network: a photo in, boxes with phrases out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from helpers.core.checkpoints import weights_fingerprint
from helpers.core.device import Precision, computing_in, device_of, working_dtype
from helpers.datasets.words import PADDING, Vocabulary
from helpers.densecap.backbone import STRIDE, Backbone, as_input, frame_size, vgg16_parts
from helpers.densecap.batches import Batch
from helpers.densecap.boxes import apply_offsets, clip, offsets_between, rescale, suppress
from helpers.densecap.configuration import COURSE, MOST_PROPOSALS, Configuration, Recipe
from helpers.densecap.edgeboxes import edge_boxes
from helpers.densecap.language import LanguageModel
from helpers.densecap.localization import ProposalHead, sample_regions
from helpers.densecap.losses import box_loss, confidence_loss, masked_mean
from helpers.densecap.meteor import SMALL_WORDS
from helpers.densecap.neck import Neck
from helpers.densecap.recognition import CourseRecognition, Recognition
from helpers.densecap.results import Regions
from helpers.probes.chain import evaluating


@dataclass
class Seen:
    """A photo after the convolutions. Any number of boxes can be read from it."""

    features: Tensor  # 1×C×rows×columns
    photo_size: tuple[int, int]

    @property
    def frame(self) -> tuple[int, int]:
        """The width and height at which the network saw it."""
        return self.features.shape[3] * STRIDE, self.features.shape[2] * STRIDE

    def in_photo(self, boxes: Tensor) -> Tensor:
        """From the frame's pixels to the photo's. Rounding must not carry a box past the edge."""
        return clip(rescale(boxes, self.frame, self.photo_size), boxes.new_tensor(self.photo_size))


class Found(NamedTuple):
    """Regions before they are put into words."""

    boxes: Tensor  # R×4, in the photo's pixels
    scores: Tensor  # R logits
    codes: Tensor  # R×D

    def take(self, index: Any) -> "Found":
        return Found(*(values[index] for values in self))


class FCLN(nn.Module):
    def __init__(
        self,
        vocabulary: Vocabulary,
        configuration: Configuration = COURSE,
        dropout: float = 0.5,
        pretrained: bool = True,
        name: str = "FCLN",
    ) -> None:
        super().__init__()
        self.vocabulary, self.configuration, self.name = vocabulary, configuration, name
        self.threshold = 0.0  # the logit above which a region is worth drawing
        self.domain = "no photos"  # what it was trained on
        convolutions, classifier = vgg16_parts(pretrained)
        self.backbone = Backbone(convolutions, configuration.taps)
        self.hub_fingerprint = weights_fingerprint(self.backbone) if pretrained else None
        channels, gist = configuration.neck or self.backbone.channels, configuration.gist
        self.neck = None
        self.proposer = None
        if configuration.proposal_source == "learned":
            self.proposer = ProposalHead(channels, configuration.anchor_sides)
        shape = channels, configuration.grid, configuration.code
        if configuration.neck:
            self.neck = Neck(self.backbone.channels, channels, gist, dropout)
            self.recognition: Recognition = CourseRecognition(*shape, dropout, gist)
        else:
            self.recognition = Recognition(*shape, dropout)
            if shape == (512, 7, 4096):
                self.recognition.start_from(classifier)
        self.language = LanguageModel(
            self.recognition.code, configuration.hidden, len(vocabulary), configuration.shortcut
        )

    def about(self) -> str:
        """What it was trained on, and what that mostly shows."""
        things = [word for word in self.vocabulary.words[2:] if word not in SMALL_WORDS][:8]
        return f"{self.domain} (commonest words: {', '.join(things)})"

    # The parts that training and use have in common.

    def features(self, inputs: Tensor, sizes: Tensor | None = None) -> Tensor:
        """N×C×rows×columns from pixels or from the backbone's features.

        `sizes` (N×2) is for a batch that is padded.
        """
        x = self.backbone(inputs) if inputs.shape[1] == 3 else inputs
        x = x.to(working_dtype(x.device))
        inside = torch.ones_like(x[:, :1], dtype=torch.bool)
        if sizes is not None:
            ys, xs = (torch.arange(n, device=x.device) * STRIDE for n in x.shape[2:])
            width, height = sizes[:, :, None, None, None].unbind(1)
            inside = (ys[:, None] < height) & (xs < width)
        return self.neck(x, inside) if self.neck else x * inside

    # Training.

    def forward(self, batch: Batch, recipe: Recipe) -> dict[str, Tensor]:
        """The five losses, and the pull of the proposals towards their anchors."""
        features = self.features(batch.inputs, batch.sizes)
        if self.proposer:
            proposals = self.proposer(features)
            boxes, logits = proposals.boxes, proposals.logits
        else:
            assert batch.proposals is not None
            boxes, logits = batch.proposals, torch.zeros_like(batch.luck)
        # A proposal is judged by its part within the photo, which is all that use will keep.
        visible = clip(boxes.detach(), batch.sizes)
        chosen = sample_regions(visible, logits, batch.luck, batch.boxes, batch.known, recipe)
        photo = torch.arange(len(boxes), device=boxes.device)[:, None]
        boxes, true_boxes = boxes[photo, chosen.which], batch.boxes[photo, chosen.truth]

        losses = {}
        if self.proposer:
            wanted = offsets_between(proposals.anchors[chosen.which], true_boxes)
            offsets = proposals.offsets[photo, chosen.which]
            losses["proposal confidence"] = confidence_loss(
                logits[photo, chosen.which], chosen, recipe
            )
            losses["proposal box"] = box_loss(offsets, wanted, chosen, recipe)
            pull = proposals.offsets.square().sum(2) * (batch.luck > 0)
            losses["pull"] = pull.sum(1).mean() / 2

        boxes = _within(boxes if recipe.box_gradient else boxes.detach(), batch.sizes)
        codes, logits, offsets = self.recognition(features, boxes, batch.sizes)
        losses["final confidence"] = confidence_loss(logits, chosen, recipe)
        losses["final box"] = box_loss(offsets, offsets_between(boxes, true_boxes), chosen, recipe)

        first = slice(recipe.captioned)  # the positives come first
        truth, positive = chosen.truth[:, first], chosen.positive[:, first, None]
        turn = torch.arange(truth.shape[1], device=truth.device) % batch.words.shape[2]
        words = batch.words[photo, truth, turn]  # N×captioned×T
        surprise = self.language.surprise(codes[:, first].flatten(0, 1), words.flatten(0, 1))
        losses["caption"] = masked_mean(surprise.view_as(words), positive & (words != PADDING))
        return losses

    # Use. Boxes are corners in the photo's own pixels from here on.

    @contextmanager
    def using(self, precision: Precision = "float32") -> Iterator[None]:
        """No gradients and no dropout, whatever mode the model is in."""
        with torch.no_grad(), evaluating(self), computing_in(precision, device_of(self)):
            yield

    def preprocess(self, photo: Image.Image) -> Tensor:
        """1×3×H×W, on the model's device."""
        frame = frame_size(getattr(photo, "size", (1, 1)), self.configuration.size)
        return as_input(photo, frame).to(device_of(self))

    def look(self, photo: Image.Image) -> Seen:
        return Seen(self.features(self.preprocess(photo)), photo.size)

    def propose(
        self, seen: Seen, count: int | None = None, nms: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """The best proposals after NMS: R×4 boxes and R logits."""
        count = self.configuration.proposals if count is None else count
        if not 1 <= count <= MOST_PROPOSALS:
            raise ValueError(f"proposals must be from 1 to {MOST_PROPOSALS:,}, not {count:,}.")
        if not self.proposer:
            raise ValueError(f"{self.name} was trained on EdgeBoxes, and proposes nothing itself.")
        _, _, (boxes,), (logits,) = self.proposer(seen.features)
        boxes = _within(boxes, boxes.new_tensor(seen.frame))
        kept = suppress(
            boxes, logits, self.configuration.proposal_nms if nms is None else nms, count
        )
        return seen.in_photo(boxes[kept]), logits[kept]

    def read(self, seen: Seen, boxes: Tensor, refine: bool = False) -> Found:
        """What the recognition network makes of R×4 boxes."""
        inner = rescale(boxes.to(seen.features.device), seen.photo_size, seen.frame)[None]
        frame = inner.new_tensor([seen.frame])
        parts = [self.recognition(seen.features, some, frame) for some in inner.split(500, dim=1)]
        (codes,), (logits,), offsets = (torch.cat(part, 1) for part in zip(*parts, strict=True))
        if refine:
            moved = _within(apply_offsets(inner, offsets), frame)[0]
            boxes = seen.in_photo(moved)
        return Found(boxes.to(codes.device), logits, codes)

    def detect(self, seen: Seen, boxes: Tensor, nms: float | None = None) -> Found:
        """Rescore and refine proposals, and keep those that survive the final NMS."""
        found = self.read(seen, boxes, refine=True)
        nms = self.configuration.final_nms if nms is None else nms
        return found.take(suppress(found.boxes, found.scores, nms))

    def say(self, found: Found, beam: int = 1) -> Regions:
        words, _ = self.language.decode(found.codes, self.configuration.max_words, beam)
        captions = [self.vocabulary.decode(row) for row in words.tolist()]
        return Regions(found.boxes.cpu(), found.scores.cpu(), captions)

    def candidates(self, photo: Image.Image, seen: Seen, count: int | None = None) -> Tensor:
        """The proposals of the kind that this model was trained on: R×4."""
        if self.proposer:
            return self.propose(seen, count)[0]
        return edge_boxes(photo)[0][:count]

    def caption(
        self,
        photo: Image.Image,
        proposals: int | None = None,
        beam: int = 1,
        precision: Precision = "float32",
    ) -> Regions:
        """Every region that survives NMS, best first. Only those are put into words."""
        with self.using(precision):
            seen = self.look(photo)
            return self.say(self.detect(seen, self.candidates(photo, seen, proposals)), beam)

    def caption_boxes(
        self, photo: Image.Image, boxes: Tensor | Sequence[Sequence[float]], beam: int = 1
    ) -> Regions:
        """A phrase for each of your own boxes (x1, y1, x2, y2), in their order."""
        given = torch.as_tensor(boxes, dtype=torch.float32)
        if given.dim() != 2 or given.shape[1] != 4 or not given.isfinite().all():
            raise ValueError("boxes must be rows of four numbers: x1, y1, x2, y2.")
        inside = clip(given, given.new_tensor(photo.size))
        if (inside[:, 2:] <= inside[:, :2]).any():
            raise ValueError(
                f"A box is empty or outside this {photo.width}×{photo.height} photo. "
                "Boxes are corners: x1, y1, x2, y2."
            )
        with self.using():
            return self.say(self.read(self.look(photo), inside), beam)


def _within(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clipped to their photos, but never to less than a pixel."""
    start = boxes[..., :2].clamp(min=0).minimum(sizes[..., None, :] - 1)
    return torch.cat([start, boxes[..., 2:].minimum(sizes[..., None, :]).maximum(start + 1)], -1)
