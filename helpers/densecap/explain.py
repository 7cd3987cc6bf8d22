"""The first paper's probes, turned on one word of one caption; and two tests of the probes."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from helpers.convnet.layers import chain, depth_of, stream
from helpers.core.device import Precision, seeded
from helpers.datasets.words import plain
from helpers.densecap.boxes import rescale
from helpers.densecap.fcln import FCLN
from helpers.probes.deconvnet import Method, run_up
from helpers.probes.occlusion import occlusion, per_pixel

PROBES = ("occlusion", "gradient", "guided", "deconvnet")
PATCH = 16  # probes are compared on patches of this side, which is about what occlusion resolves


class Word:
    """The evidence for one word of a phrase, as a function of the photo's pixels.

    The box and the words before this one are held fixed.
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
        model, count, language = self.model, len(maps), self.model.language
        sizes = self.box.new_tensor([self.frame] * count)
        boxes = self.box.expand(count, 1, 4)
        codes = model.recognition(model.features(maps), boxes, sizes)[0]
        state = language.begin(model.word_codes(codes, maps, boxes, sizes)[:, 0])
        for number in self.numbers[:-1]:
            state = language.step(language.embed(number[None]), state)
        scores, word = language.next_word(state), self.numbers[-1:]
        return scores[:, word][:, 0] - scores.index_fill(1, word, -torch.inf).logsumexp(1)

    def _from_first_tap(self, first: Tensor) -> Tensor:
        """The log odds (N×1), from the maps of the lowest layer that the model reads."""
        layers, (tap, *higher) = self.model.backbone.layers, self.model.backbone.taps
        above = layers[depth_of(chain(layers), tap) :]
        maps = [values for _, values in stream(above, first, higher)] if higher else []
        return self.log_odds(torch.cat([first, *maps], dim=1))[:, None]

    def probability(self, xs: Tensor | None = None, precision: Precision = "float32") -> Tensor:
        """For N×3×H×W inputs, or for the photo itself."""
        with self.model.using(precision):
            inputs = (self.x if xs is None else xs).split(1)
            return (
                torch.cat([self.log_odds(self.model.backbone(x)) for x in inputs]).sigmoid().cpu()
            )

    def backwards(self, method: Method) -> Tensor:
        """3×H×W. The method's rule holds at VGG-16's ReLUs; above them it is the gradient."""
        with self.model.using(), torch.enable_grad():
            x = self.x.clone().requires_grad_()
            backbone = self.model.backbone
            taps = stream(backbone.layers, x, backbone.taps, partial(run_up, method=method))
            evidence = self.log_odds(torch.cat([maps for _, maps in taps], dim=1))
            return torch.autograd.grad(evidence, x)[0][0].cpu()

    def occluded(
        self, size: int = 48, stride: int = 32, precision: Precision = "fastest"
    ) -> Tensor:
        """H×W: how far the log odds fall, on average, when a square covers that pixel."""
        tap, size = self.model.backbone.taps[0], min(size, *self.frame)
        with self.model.using(precision):
            result = occlusion(
                self.model.backbone.layers,
                self.x,
                size,
                stride,
                tap,
                self._from_first_tap,
                precision,
            )
        drops = per_pixel((result.clean_logits - result.logits)[..., 0], size, stride)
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
    VGG-16's own classifier, which the course's `Namer` reads, stays as it is.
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
        with seeded(seed + n, word.x.device):
            for weight in (
                w.data for name, w in word.model.named_parameters() if name.startswith(parts)
            ):
                weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view(weight.shape))
        yield label, word
