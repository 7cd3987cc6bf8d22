"""The training loop. `runs.py` adds snapshots, resuming and the log."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.convnet.augment import augment
from helpers.convnet.recipe import COURSE_RECIPE, Recipe
from helpers.convnet.scoring import predict, score
from helpers.convnet.zfnet import COURSE, Architecture, ZFNet, initialise
from helpers.core.device import Precision, computing_in, pick_device, send
from helpers.core.runs import check_finite, epoch_seed
from helpers.core.together import ahead, averaged, my_share, rank_and_count, sharing_gradients
from helpers.datasets.decoding import Decoded, decode
from helpers.datasets.folders import PhotoSet
from helpers.datasets.preprocessing import Fit


def filter_rms(weight: Tensor) -> Tensor:
    """The root mean square of each filter: F×C×k×k -> F."""
    return torch.linalg.vector_norm(weight.detach(), dim=(1, 2, 3)) / weight[0].numel() ** 0.5


@torch.no_grad()
def renormalise(model: nn.Module, max_rms: float = 0.1) -> None:
    """Scale each convolution filter whose RMS is above the limit back to it (§3)."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.mul_((max_rms / filter_rms(layer.weight)).clamp(max=1).view(-1, 1, 1, 1))


def centre(weight: Tensor) -> None:
    """Make each unit's weights (or their gradients) sum to zero, in place.

    What comes out of a ReLU is all positive, so its mean swamps the gradient. A unit whose
    weights sum to zero ignores that mean, and learns the pattern on top of it much sooner.
    """
    weight.sub_(weight.mean(tuple(range(1, weight.dim())), keepdim=True))


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the block's random numbers, and leave the caller's as they were."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


class Trainer:
    """A new ZFNet, its optimiser and its photos. Call `run_epoch` until `finished`."""

    def __init__(
        self,
        photos: PhotoSet | Decoded,
        architecture: Architecture = COURSE,
        recipe: Recipe = COURSE_RECIPE,
        fit: Fit = "crop",
        seed: int = 0,
        precision: Precision = "fastest",
        device: str | None = None,
    ) -> None:
        self.recipe, self.seed, self.precision = recipe, seed, precision
        self.device = pick_device(device)
        self.history: list[dict[str, Any]] = []

        preprocessing = architecture.preprocessing(fit)
        decoded = photos if isinstance(photos, Decoded) else decode(photos, preprocessing)
        self.photos, self.squares = decoded.photos, decoded.squares
        self._nearest = self.squares
        if len(set(self.photos.labels)) < 2:
            raise ValueError(f"{self.photos.name} needs readable photos of two classes at least.")
        self.labels = torch.tensor(self.photos.labels)
        self.rows, self.held_out = self._split()
        if recipe.inputs == "mean-image":
            total = sum(self.squares[chunk].sum(0) for chunk in self.rows.split(64))
            mean_image = torch.div(total, len(self.rows)).round().byte()
            preprocessing = replace(preprocessing, mean_image=mean_image, std=(1.0, 1.0, 1.0))

        with seeded(seed, self.device):
            self.model = ZFNet(architecture, self.photos.class_names, preprocessing, recipe.dropout)
            initialise(self.model, recipe.initialisation)
        self.model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        weights = [p for p in self.model.parameters() if p.dim() > 1]
        biases = [p for p in self.model.parameters() if p.dim() == 1]
        self.centred = weights[1:-1] if recipe.centred else []
        for weight in self.centred:
            centre(weight.data)
        groups: Any = [{"params": weights, "weight_decay": recipe.weight_decay}, {"params": biases}]
        self.optimiser = torch.optim.SGD(groups, recipe.learning_rate, recipe.momentum, fused=True)
        self.optimisers = [self.optimiser]
        self.shared = sharing_gradients(self.model, recipe.batch_size)

    def _split(self) -> tuple[Tensor, Tensor]:
        """Rows to learn from, and rows set aside. Every seed sets the same ones aside."""
        learn, aside = [], []
        for rows in self.photos.shuffled_classes(seed=0):
            count = min(math.ceil(self.recipe.held_out * len(rows)), len(rows) - 1)
            aside += rows[:count]
            learn += rows[count:]
        if not aside and self.recipe.schedule == "plateau":
            raise ValueError("The plateau schedule needs held-out photos, and there are none.")
        return torch.tensor(sorted(learn)), torch.tensor(sorted(aside))

    @property
    def finished(self) -> bool:
        return len(self.history) >= self.recipe.epochs

    @property
    def epoch_size(self) -> int:
        return len(self.rows)

    def settings(self) -> dict[str, Any]:
        return {
            "architecture": asdict(self.model.architecture),
            "recipe": asdict(self.recipe),
            "preprocessing": self.model.preprocessing.header(),
            "seed": self.seed,
            "photos": self.photos.describe()["fingerprint"],
        }

    def step(self, x: Tensor, labels: Tensor, share: float = 1.0) -> Tensor:
        """One step of SGD on a batch (N×3×H×W). Returns the loss, still on the device."""
        with computing_in(self.precision, self.device):
            logits = self.shared(x)
        loss = F.cross_entropy(logits.float(), labels, label_smoothing=self.recipe.label_smoothing)
        loss = share * loss  # not 1 only when several processes divide a batch unevenly
        self.optimiser.zero_grad()
        with computing_in("float32", self.device):  # no TF32 on the way back either
            loss.backward()
        for weight in self.centred:
            assert weight.grad is not None
            centre(weight.grad)
        if self.recipe.max_gradient:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.max_gradient)
        self.optimiser.step()
        if self.recipe.max_rms:
            renormalise(self.model, self.recipe.max_rms)
        return loss.detach()

    def _move_photos(self) -> None:
        """Photos that fit in a third of a GPU's free memory stay there."""
        on_cuda = self.device.type == "cuda"
        if on_cuda and 3 * self.squares.nbytes < torch.cuda.mem_get_info(self.device)[0]:
            self._nearest = self._nearest.to(self.device)

    def _load(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Photos and labels on the device. Bytes are a quarter of the cost of floats to send."""
        squares = self._nearest.index_select(0, send(rows, self._nearest.device))
        return send(squares, self.device), send(self.labels[rows], self.device)

    def run_epoch(self, after_step: Callable[[int], object] | None = None) -> dict[str, Any]:
        """Show every photo once, and add a line to `history`.

        `after_step` is called with the number of photos in each batch.
        """
        epoch, started = len(self.history), time.perf_counter()
        if self.finished:
            raise ValueError(f"All {self.recipe.epochs} epochs of the recipe have been run.")
        earlier = [line["held_out"]["loss"] for line in self.history if "held_out" in line]
        total = torch.zeros((), device=self.device)
        self._move_photos()
        self.model.train()
        with seeded(epoch_seed(self.seed, epoch), self.device):
            order = self.rows[torch.randperm(len(self.rows))]
            # Batches of nearly equal size: a last one of two or three photos jolts the weights.
            batches = order.tensor_split(math.ceil(len(order) / self.recipe.batch_size))
            if rank := rank_and_count()[0]:  # the same order, but its own crops and dropout
                torch.manual_seed(epoch_seed(self.seed, epoch, rank))
            loaded = ahead(lambda rows: self._load(my_share(rows)[0]), batches, self.device)
            for done, (rows, (squares, labels)) in enumerate(zip(batches, loaded, strict=True)):
                rate = self.recipe.rate(epoch + (done + 0.5) / len(batches), earlier)
                for group in self.optimiser.param_groups:
                    group["lr"] = rate
                x = augment(squares, self.model.preprocessing, self.recipe)
                total += len(rows) * self.step(x, labels, my_share(rows)[1])
                if after_step:
                    after_step(len(rows))
        self.model.eval()
        total = averaged(total)
        check_finite(total, self.model, epoch)
        line: dict[str, Any] = {
            "epoch": epoch + 1,
            "loss": round(total.item() / len(order), 4),
            "learning_rate": float(f"{rate:.4g}"),
            "seconds": round(time.perf_counter() - started, 2),
            "largest_rms": round(filter_rms(self.model[0].weight).max().item(), 4),
        }
        if len(self.held_out):
            answers = predict(self.model, self.squares, self.held_out, precision=self.precision)
            line["held_out"] = score(answers, self.labels[self.held_out])
        self.history.append(line)
        return line
