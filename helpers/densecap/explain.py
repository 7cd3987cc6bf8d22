"""The first paper's probes, turned on one word of one caption; and two tests of the probes."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from helpers.convnet.layers import chain, depth_of, stream
from helpers.core.device import Precision, seeded
from helpers.core.pausing import Steps, each_within, finished
from helpers.datasets.words import plain
from helpers.densecap.boxes import STRIDE, rescale
from helpers.densecap.fcln import FCLN
from helpers.probes.deconvnet import Method, run_up
from helpers.probes.occlusion import Occlusion, occlusion, occlusion_steps, per_pixel

PROBES = ("occlusion", "gradient", "guided", "deconvnet")
PATCH = 16  # probes are compared on patches of this side, which is about what occlusion resolves


def region_codes(model: FCLN, boxes: Tensor, maps: Tensor) -> Tensor:
    """What the language model gets of R×4 boxes in the frame: the backbone's N×C×h×w -> N×R×D."""
    sizes = STRIDE * boxes.new_tensor([(maps.shape[3], maps.shape[2])] * len(maps))
    boxes = boxes.expand(len(maps), -1, 4)
    codes = model.recognition(model.features(maps), boxes, sizes)[0]
    return model.word_codes(codes, maps, boxes, sizes)


# Most of a probe's work is in the backbone, and so can be done once for all the words of a photo.


def trace(model: FCLN, x: Tensor, method: Method) -> tuple[Tensor, Tensor]:
    """The input and the backbone's maps, with a way back between them that follows `method`."""
    with model.using(), torch.enable_grad():
        x, backbone = x.clone().requires_grad_(), model.backbone
        taps = stream(backbone.layers, x, backbone.taps, partial(run_up, method=method))
        return x, torch.cat([maps for _, maps in taps], dim=1)


def cover_pixels(
    model: FCLN,
    x: Tensor,
    boxes: Tensor,
    size: int,
    stride: int,
    precision: Precision = "fastest",
    at_once: int = 1024,
) -> Steps[Occlusion]:
    """The R boxes' codes under each square. They stand in place of logits: rows×columns×R×D."""
    layers, (tap, *higher) = model.backbone.layers, model.backbone.taps
    above = layers[depth_of(chain(layers), tap) :]

    def head(first: Tensor) -> Tensor:
        maps = [values for _, values in stream(above, first, higher)] if higher else []
        return region_codes(model, boxes, torch.cat([first, *maps], dim=1))

    size = min(size, *x.shape[2:])
    steps = occlusion_steps(layers, x, size, stride, tap, head, precision, at_once=at_once)
    return each_within(partial(model.using, precision), steps)


def cover_cells(model: FCLN, maps: Tensor, boxes: Tensor, size: int, stride: int) -> Occlusion:
    """A quick sketch of `cover_pixels`: it blanks the backbone's cells under each square."""
    size, stride = min(size // STRIDE, *maps.shape[2:]), stride // STRIDE
    head = partial(region_codes, model, boxes)
    with model.using():
        found = occlusion(nn.Sequential(nn.Identity()), maps, size, stride, "0", head)
    return replace(found, size=size * STRIDE, stride=stride * STRIDE)


class Word:
    """The evidence for one word of a phrase, as a function of the photo's pixels.

    The box and the words before this one are held fixed. All else follows the pixels, including a
    `Pointer`'s classes. The main subject's flag has no gradient, but a grey square can flip it.
    """

    def __init__(
        self, model: FCLN, photo: Image.Image, box: Sequence[float], phrase: str, word: str
    ) -> None:
        words = plain(phrase).split()
        if (word := plain(word)) not in words:
            raise ValueError(f"{word!r} is not a word of {phrase!r}.")
        if word not in model.vocabulary.numbers:
            raise ValueError(f"{model.name} does not know the word {word!r}.")
        self.model, self.phrase, self.word, self.x = model, phrase, word, model.preprocess(photo)
        self.frame = self.x.shape[3], self.x.shape[2]
        corners = torch.as_tensor(box, dtype=torch.float32, device=self.x.device)
        self.box = rescale(corners, photo.size, self.frame)
        self.numbers = self.box.new_tensor(model.vocabulary.encode(phrase)).long()
        self.numbers = self.numbers[: words.index(word) + 1]

    def log_odds(self, maps: Tensor) -> Tensor:
        """log(p / (1 − p)), which unlike p never saturates: the backbone's N×C×h×w -> N."""
        return self.from_codes(region_codes(self.model, self.box[None], maps)[:, 0])

    def from_codes(self, codes: Tensor) -> Tensor:
        """The log odds: N×D -> N."""
        language = self.model.language
        state = language.begin(codes)
        for number in self.numbers[:-1]:
            state = language.advance(number[None], state)
        scores, word = language.next_word(state), self.numbers[-1:]
        return scores[:, word][:, 0] - scores.index_fill(1, word, -torch.inf).logsumexp(1)

    def probability(self, xs: Tensor | None = None, precision: Precision = "float32") -> Tensor:
        """For N×3×H×W inputs, or for the photo itself."""
        with self.model.using(precision):
            # The convolutions are quickest on one photo at a time, and the dense layers on many.
            maps = [self.model.backbone(x) for x in (self.x if xs is None else xs).split(1)]
            odds = [self.log_odds(some) for some in torch.cat(maps).split(16)]
            return torch.cat(odds).sigmoid().cpu()

    def backwards(self, method: Method) -> Tensor:
        """3×H×W. The method's rule holds at the backbone's ReLUs; above them it is the gradient."""
        return self.back_along(*trace(self.model, self.x, method))

    def back_along(self, x: Tensor, maps: Tensor) -> Tensor:
        """3×H×W, from a `trace`, which can then serve another word."""
        with self.model.using(), torch.enable_grad():
            return torch.autograd.grad(self.log_odds(maps), x, retain_graph=True)[0][0].cpu()

    def occluded(
        self, size: int = 48, stride: int = 32, precision: Precision = "fastest"
    ) -> Tensor:
        """H×W: how far the log odds fall, on average, when a square covers that pixel."""
        steps = cover_pixels(self.model, self.x, self.box[None], size, stride, precision)
        return self.drops(finished(steps))

    def drops(self, covered: Occlusion, region: int = 0) -> Tensor:
        """H×W, from the codes of several boxes, of which this word's is number `region`."""
        codes = torch.cat([covered.clean_logits[None], covered.logits.flatten(0, 1)])
        with self.model.using():
            odds = self.from_codes(codes[:, region].to(self.x.device)).cpu()
        falls = (odds[0] - odds[1:]).view(covered.logits.shape[:2])
        drops = per_pixel(falls, covered.size, covered.stride)
        # A strip at the far edges may lie under no square. It takes its neighbours' values.
        missing = (0, self.frame[0] - drops.shape[1], 0, self.frame[1] - drops.shape[0])
        return F.pad(drops[None], missing, "replicate")[0]

    def picture(self, probe: str) -> Tensor:
        """Occlusion's H×W, or a backward probe's 3×H×W."""
        if probe not in PROBES:
            raise ValueError(f"The probe is one of {', '.join(PROBES)}, not {probe!r}.")
        return self.occluded() if probe == "occlusion" else self.backwards(probe)  # type: ignore[arg-type]


def by_patch(picture: Tensor) -> Tensor:
    """How much a probe's picture makes of each patch: H×W or 3×H×W -> H/16×W/16."""
    sizes = picture.abs().sum(0) if picture.dim() == 3 else picture
    return F.avg_pool2d(sizes[None], PATCH)[0]


def rank_correlation(a: Tensor, b: Tensor) -> float:
    """Spearman's, of two maps. A constant map resembles nothing: 0."""
    from scipy.stats import spearmanr  # it takes a second to load

    varies = a.max() > a.min() and b.max() > b.min()
    return float(spearmanr(a.flatten(), b.flatten()).statistic) if varies else 0.0


def edges(x: Tensor) -> Tensor:
    """A "probe" that never asks the model: the photo's own edges. 1×3×H×W -> 3×H×W."""
    return torch.hypot(*torch.gradient(x[0].cpu(), dim=(1, 2)))


def deletion_curve(
    word: Word, importance: Tensor, shares: Sequence[float], precision: Precision = "fastest"
) -> Tensor:
    """The word's probability once these shares of the patches are grey, most important first."""
    place = importance.flatten().argsort(descending=True, stable=True).argsort().view_as(importance)
    kept = torch.stack([place >= share * place.numel() for share in shares])
    masks = kept.repeat_interleave(PATCH, 1).repeat_interleave(PATCH, 2)
    return word.probability(word.x * masks[:, None].to(word.x.device), precision)


def scrambled(word: Word, seed: int = 0) -> Iterator[tuple[str, Word]]:
    """The same question, put to a copy of the model that is destroyed from the top down.

    Each stage's weights are shuffled, which keeps their sizes and loses all that they learnt.
    VGG-16's own classifier, which the course's `Namer` reads, stays as it is. A `Pointer`'s
    names go with the LSTM, or each class would still speak for its own noun.
    """
    stages = {
        "LSTM": ("language",),
        "recognition": ("recognition", "neck", "namer"),
        "block 5": ("backbone.layers.conv5",),
        "block 4": ("backbone.layers.conv4",),
        "blocks 1-3": tuple(f"backbone.layers.conv{block}" for block in (1, 2, 3)),
    }
    for n, (label, parts) in enumerate(stages.items()):
        word = copy.copy(word)
        word.model = copy.deepcopy(word.model)
        tensors = [*word.model.named_parameters(), *word.model.language.named_buffers("language")]
        with seeded(seed + n, word.x.device):
            for weight in (w.data for name, w in tensors if name.startswith(parts)):
                weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view(weight.shape))
        yield label, word
