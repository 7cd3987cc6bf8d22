"""Training a ZFNet with what came after the paper, for many classes and few photos (lesson 02).

Batch norm, Muon and AdamW, small inputs first, CutMix, and a teacher if there is one. All of it is
scaffolding: the model that comes out is a plain `ZFNet`.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.convnet.augment import blotch, crop_inputs, jitter, random_crops
from helpers.convnet.fast.training import PHOTOS, quick, suits
from helpers.convnet.muon import Muon
from helpers.convnet.recipe import Recipe
from helpers.convnet.teacher import MIDDLE, Teacher, within
from helpers.convnet.training import Trainer
from helpers.convnet.zfnet import Architecture, ZFNet
from helpers.core.device import Precision, computing_in, pick_device, send, working_dtype
from helpers.core.settings import check_ranges
from helpers.datasets.decoding import decode
from helpers.datasets.folders import PhotoSet, imagenet_classes
from helpers.datasets.preprocessing import Fit

WIDE = Architecture(maps=(64, 128, 224, 224, 256), units=(768, 1024))  # 10 MB in 8 bits


@dataclass(frozen=True)
class ModernRecipe(Recipe):
    smallest: int = 128  # the input's side at first; it grows to the model's own
    mixed: float = 0.5  # the share of batches with CutMix, reached in the tenth epoch
    noise: float = 0.1  # added to every pixel, in units of the input's spread
    blotches: float = 0.6  # of colour, in the same units, after the first sixth of the epochs
    hints: tuple[float, ...] = (20.0, 2.0)  # the weights of the teacher's losses at layers 4 and 7

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(self, above_zero=(), shares=(), not_negative=("noise", "blotches"))


MODERN_RECIPE = ModernRecipe(
    batch_size=128,
    learning_rate=2e-3,
    schedule="cosine",
    initialisation="he",
    inputs="standardised",
    crops="random",
    dropout=0.1,
    max_rms=0,  # under batch norm, a filter's size means nothing
    weight_decay=0.1,
    colour_jitter=0.3,
)


class BatchNorm(nn.BatchNorm2d):
    """For maps or rows, and with a gain that is never negative, so it commutes with a max pool."""

    def forward(self, x: Tensor) -> Tensor:
        learning = self.training and x.numel() > x.shape[1]  # one value has no spread
        stats = self.running_mean, self.running_var
        return F.batch_norm(x, *stats, self.weight.abs(), self.bias, learning, eps=self.eps)


class Scaffold(nn.Module):
    """A ZFNet with batch norm before each ReLU, which takes inputs of any size."""

    def __init__(self, model: ZFNet, hints: int = 0) -> None:
        super().__init__()
        self.model, self.side = model, model.architecture.last_side()
        self.norms = nn.ModuleDict()
        for name, bias in model.named_parameters():
            if name.endswith(".bias") and name != "output.bias":
                bias.requires_grad_(False)  # batch norm would subtract it again
                self.norms[name.removesuffix(".bias")] = BatchNorm(len(bias))
        self.heads = nn.ModuleList()  # they translate layers 4 and 7 into the teacher's terms
        if hints:
            maps = model.state_dict()["conv5.weight"].shape[1]
            self.heads += (
                nn.Conv2d(maps, MIDDLE, 3, padding=1),
                nn.Linear(model[-1].in_features, hints),
            )

    def forward(self, x: Tensor) -> list[Tensor]:
        """The logits; then, with a teacher, guesses at its middle map and its last one's mean."""
        layers = dict(self.model.named_children())
        few = 8 if x.is_cpu else len(x)  # at a time through layer 1, to stay in a CPU's cache
        if suits(self.model, x):
            layers, few = quick(layers), PHOTOS
        for name, norm in self.norms.items():
            n = name[-1]
            if n == "5":
                fourth = x
            # The pool goes first, as the rest then has a quarter of the work.
            pool = layers.get(f"pool{n}", nn.Identity())
            pieces = x.split(few if n == "1" else len(x))
            x = torch.cat([pool(layers[name](some)) for some in pieces])
            x = norm(x).relu_()
            for after in (f"norm{n}", f"drop{n}"):
                x = layers[after](x) if after in layers else x
            if n == "5":  # a small input's maps are stretched to what layer 6 expects
                x = F.interpolate(x, self.side, mode="nearest-exact").flatten(1)
        guesses = [head(inputs) for head, inputs in zip(self.heads, (fourth, x), strict=False)]
        return [layers["output"](x), *guesses]

    @torch.no_grad()
    def folded(self) -> ZFNet:
        """Once it is fixed, batch norm is a gain and a shift, which the layer below can absorb."""
        plain = copy.deepcopy(self.model).requires_grad_().eval()
        norm: Any
        for name, norm in self.norms.items():
            layer: Any = plain.get_submodule(name)
            gain = norm.weight.abs() / (norm.running_var + norm.eps).sqrt()
            layer.weight.mul_(gain.view(-1, *[1] * (layer.weight.dim() - 1)))
            layer.bias.copy_(norm.bias + gain * (layer.bias - norm.running_mean))
        return plain


class ModernTrainer(Trainer):
    """With a `teacher`, layers 4 and 7 imitate its maps, and `unlabelled` photos serve too.

    If the classes are ImageNet's, its answers also take the place of the labels.
    """

    def __init__(
        self,
        photos: PhotoSet,
        architecture: Architecture = WIDE,
        recipe: ModernRecipe = MODERN_RECIPE,
        fit: Fit = "crop",
        seed: int = 0,
        precision: Precision = "fastest",
        device: str | None = None,
        teacher: str | None = None,
        unlabelled: PhotoSet | None = None,
    ) -> None:
        if unlabelled and not teacher:
            raise ValueError("Only a teacher can make use of unlabelled photos.")
        self.teacher = Teacher(teacher, precision, pick_device(device)) if teacher else None
        sets = [decode(s, architecture.preprocessing(fit)) for s in (photos, unlabelled) if s]
        super().__init__(sets[0], architecture, recipe, fit, seed, precision, device)
        self.more = sets[1] if unlabelled else None
        self.maps: list[Tensor] = []
        if self.more:
            extra = len(self.labels) + torch.arange(len(self.more.photos))
            self.rows, self.epoch_size = torch.cat([self.rows, extra]), len(self.rows) + len(extra)
        if self.teacher:
            self.maps = self.teacher.maps(sets)
            sample = self.maps[0][:: 1 + self.epoch_size // 2000].float().mean((1, 2))
            self.centre, self.spread = (
                sample.mean(0).to(self.device),
                sample.var(0).mean().item() ** 0.5,
            )
            same = len(self.teacher.bias) == 1000 and self.model.class_names == imagenet_classes()
            self.answered = same

    def network(self) -> nn.Module:
        self.scaffold = Scaffold(self.model, len(self.teacher.basis) if self.teacher else 0)
        return self.scaffold

    def trained_model(self) -> ZFNet:
        return self.scaffold.folded()

    def new_optimisers(self, groups: list[dict[str, Any]]) -> list[torch.optim.Optimizer]:
        """Muon for layers 2 to 5. On the dense layers it would cost as much as the step itself."""
        filters = [weight for weight in self.model.parameters() if weight.dim() == 4][1:]
        groups[0]["params"] = [w for w in groups[0]["params"] if w not in set(filters)]
        with computing_in(self.precision, self.device):
            muon = Muon(filters, self.recipe.weight_decay, working_dtype(self.device))
        return [torch.optim.AdamW(groups, self.recipe.learning_rate, (0.9, 0.99), fused=True), muon]

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if not self.recipe.blotches:  # as runs stored by 0.4 have it
            del settings["recipe"]["blotches"]
        return settings | {
            "teacher": self.teacher and self.teacher.name,
            "unlabelled": self.more and self.more.photos.describe(),
        }

    def input_size(self) -> int:
        """It grows by 32 pixels at a time, and mostly late: the cost goes with its square."""
        full, done = self.model.architecture.size, (len(self.history) + 1) / self.recipe.epochs
        steps = max(full - self.recipe.smallest, 0) // 32
        return int(full - 32 * round(steps * (1 - done**2)))

    def batch(self, photos: Tensor) -> tuple[Tensor, ...]:
        """Squares, their labels as N×classes (zeros for none), and the teacher's maps."""
        photos = photos.sort().values  # the unlabelled come last
        rest = photos[photos >= len(self.labels)] - len(self.labels)
        squares, labels = super().batch(photos[: len(photos) - len(rest)])
        if self.more:
            squares = torch.cat([squares, send(self.more.squares[rest], self.device)])
        targets = torch.zeros(len(photos), len(self.model.class_names), device=self.device)
        targets[: len(labels)].scatter_(1, labels[:, None], 1)
        return squares, targets, *(send(maps[photos], self.device) for maps in self.maps)

    def augmented(self, batch: tuple[Tensor, ...]) -> tuple[Any, ...]:
        """Inputs and targets; then, with a teacher, its maps under each input."""
        (squares, targets, *maps), recipe = batch, self.recipe
        steps, side, size = self.model.preprocessing, self.scaffold.side, self.input_size()
        crops = random_crops(len(squares), steps.resize)
        x = jitter(crop_inputs(squares, crops, steps, size), steps, recipe.colour_jitter)
        x += recipe.noise * torch.randn_like(x[:1])  # so that speckle in a filter has a cost
        if recipe.blotches and len(self.history) >= recipe.epochs / 6:
            x = blotch(x, recipe.blotches)
        if self.teacher:
            shares = send(crops / steps.resize, self.device)
            middle = replace(self.model.architecture, size=size).middle_side()
            maps = [within(maps[0], shares, side), within(maps[1], shares, middle)]
            if self.answered:
                targets = self.teacher.answers(maps[0].mean((1, 2))).softmax(1)
        # CutMix pastes a piece of one photo on another. Until a net can overfit, it only slows it.
        if side > 1 and torch.rand(()) < recipe.mixed * min((len(self.history) + 1) / 10, 1):
            height, width = torch.randint(side // 2, side, (2,)).tolist()
            top, left = (int(torch.randint(side - n + 1, ())) for n in (height, width))
            for values in (x.permute(0, 2, 3, 1), *maps):
                scale = values.shape[1] / side
                y1, y2, x1, x2 = (round(scale * n) for n in (top, top + height, left, left + width))
                values[:, y1:y2, x1:x2] = values[:, y1:y2, x1:x2].roll(1, 0)
            targets = targets.lerp(targets.roll(1, 0), height * width / side**2)
        return x, targets, *maps

    def losses(self, batch: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        x, targets, *maps = batch
        logits, *guesses = self.ddp(x)
        loss = F.cross_entropy(logits.float(), targets)
        if self.teacher:
            wanted = maps[1].permute(0, 3, 1, 2), (maps[0].mean((1, 2)) - self.centre) / self.spread
            hints = sum(
                weight * F.mse_loss(guess.float(), truth)
                for guess, truth, weight in zip(guesses, wanted, self.recipe.hints, strict=True)
            )
            return loss + hints, loss[None]
        return loss, loss[None]
