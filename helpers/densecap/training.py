"""The FCLN's training loop. `runs.py` adds snapshots, resuming and the log."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from helpers.convnet.training import seeded
from helpers.core.device import Precision, computing_in, pick_device
from helpers.core.runs import check_finite, epoch_seed
from helpers.core.together import ahead, averaged, my_share, rank_and_count, sharing_gradients
from helpers.datasets.images import load_image
from helpers.datasets.regions import Annotated, RegionSet
from helpers.datasets.words import Vocabulary
from helpers.densecap.backbone import FrozenFeatures, as_input
from helpers.densecap.batches import Batch, View, make_batch
from helpers.densecap.configuration import COURSE, COURSE_RECIPE, Configuration, Recipe
from helpers.densecap.edgeboxes import stored_edge_boxes
from helpers.densecap.fcln import FCLN, Seen
from helpers.densecap.losses import LOSSES, total_loss
from helpers.densecap.metric import Evaluation, evaluate
from helpers.densecap.results import Regions


class Trainer:
    """A new FCLN, its optimisers and its photos. Call `run_epoch` until `finished`."""

    def __init__(
        self,
        photos: RegionSet,
        configuration: Configuration = COURSE,
        recipe: Recipe = COURSE_RECIPE,
        seed: int = 0,
        precision: Precision = "fastest",
        device: str | None = None,
        pretrained: bool = True,
    ) -> None:
        self.photos, self.recipe, self.seed, self.precision = photos, recipe, seed, precision
        self.device = pick_device(device)
        self.history: list[dict[str, Any]] = []
        self.learn, self.held_out = photos.set_aside(int(recipe.held_out * len(photos)))
        vocabulary = Vocabulary.count(self.learn.phrases(), recipe.min_count)
        with seeded(seed, self.device):
            self.model = FCLN(vocabulary, configuration, recipe.dropout, pretrained)
        self.model.domain = photos.name
        self.model.to(self.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

        new = [p for p in self.model.parameters() if p.requires_grad]
        groups: Any = [
            {"params": [p for p in new if p.dim() > 1], "weight_decay": recipe.weight_decay},
            {"params": [p for p in new if p.dim() == 1], "weight_decay": 0.0},
        ]
        self.optimisers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, recipe.learning_rate, (0.9, 0.99), fused=True)
        ]
        self.cache, self.tuned = None, []
        if 0 <= recipe.finetune_after < recipe.epochs:
            self.tuned = list(self.model.backbone.parameters())[8:]  # all but four convolutions
            self.optimisers.append(
                torch.optim.SGD(self.tuned, recipe.learning_rate, 0.9, fused=True)
            )
        else:  # worth the disk only if later epochs will read them
            self.cache = FrozenFeatures(self.model.backbone, precision)
        if self.model.neck:
            self.model.neck.calibrate(torch.cat([self._cells(p) for p in self.learn.sample(32)]))
        self.shared = sharing_gradients(self.model, self.recipe.batch_size)

    def _cells(self, photo: Annotated) -> Tensor:
        """The backbone's features, one row for each cell."""
        inputs = self.read(View(photo, self.model.configuration.size)).to(self.device)
        if not self.cache:
            with self.model.using(self.precision):
                inputs = self.model.backbone(inputs.permute(2, 0, 1)[None])[0].permute(1, 2, 0)
        return inputs.flatten(0, 1)

    @property
    def finished(self) -> bool:
        return len(self.history) >= self.recipe.epochs

    @property
    def epoch_size(self) -> int:
        return len(self.learn)

    def settings(self) -> dict[str, Any]:
        return {
            "configuration": asdict(self.model.configuration),
            "recipe": asdict(self.recipe),
            "seed": self.seed,
            "photos": self.photos.describe()["fingerprint"],
        }

    def read(self, view: View) -> Tensor:
        """H×W×C: cached features while the CNN stays frozen, or else pixels."""
        if self.cache:
            return self.cache(view.photo.path, view.size, view.flip)
        x = as_input(load_image(view.photo.path), view.frame)[0].permute(1, 2, 0)
        return x.flip(1) if view.flip else x

    def batch(self, views: Sequence[View]) -> Batch:
        model = self.model
        return make_batch(views, self.read, model.vocabulary, model.configuration).to(self.device)

    def plan(self, epoch: int) -> list[list[View]]:
        """An epoch's batches. Photos of like shape go together, which leaves little padding."""
        draw, views = random.Random(f"{self.seed} {epoch}"), []
        for n, photo in enumerate(self.learn):
            share, flip = self.recipe.views[(n + epoch) % len(self.recipe.views)]
            size = round(share * self.model.configuration.size)
            views.append(View(photo, size, flip, draw.getrandbits(31)))
        draw.shuffle(views)
        views.sort(key=lambda view: view.frame)
        count = math.ceil(len(views) / self.recipe.batch_size)
        batches = [
            views[n * len(views) // count : (n + 1) * len(views) // count] for n in range(count)
        ]
        draw.shuffle(batches)
        return batches

    def step(self, batch: Batch, share: float = 1.0) -> Tensor:
        """One update. Returns the five losses, still on the device."""
        with computing_in(self.precision, self.device):
            losses = self.shared(batch, self.recipe)
        self.model.zero_grad()
        with computing_in("float32", self.device):  # no TF32 on the way back either
            (share * total_loss(losses, self.recipe)).backward()
        if self.recipe.max_gradient:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.max_gradient)
        for optimiser in self.optimisers:
            optimiser.step()
        nothing = torch.zeros((), device=self.device)  # a model on EdgeBoxes has only three
        return share * torch.stack([losses.get(name, nothing) for name in LOSSES]).detach()

    def run_epoch(self, after_step: Callable[[int], object] | None = None) -> dict[str, Any]:
        """Show every photo once, and add a line to `history`.

        `after_step` is called with the number of photos in each batch.
        """
        epoch, started = len(self.history), time.perf_counter()
        if self.finished:
            raise ValueError(f"All {self.recipe.epochs} epochs of the recipe have been run.")
        if self.tuned and epoch >= self.recipe.finetune_after and not self.tuned[0].requires_grad:
            for weight in self.tuned:
                weight.requires_grad_()
            del self.shared  # it knows only the weights that learnt so far
            self.shared = sharing_gradients(self.model, self.recipe.batch_size)
        plan, totals = self.plan(epoch), torch.zeros(len(LOSSES), device=self.device)
        batches = ahead(lambda views: self.batch(my_share(views)[0]), plan, self.device)
        self.model.train()
        with seeded(epoch_seed(self.seed, epoch, rank_and_count()[0]), self.device):
            for done, (views, batch) in enumerate(zip(plan, batches, strict=True)):
                rate = self.recipe.rate(epoch + (done + 0.5) / len(plan))
                for group in (g for optimiser in self.optimisers for g in optimiser.param_groups):
                    group["lr"] = rate
                totals += len(views) * self.step(batch, my_share(views)[1])
                if after_step:
                    after_step(len(views))
        self.model.eval()
        totals = averaged(totals) / len(self.learn)
        check_finite(totals, self.model, epoch)
        line: dict[str, Any] = {
            "epoch": epoch + 1,
            "losses": {name: round(x, 4) for name, x in zip(LOSSES, totals.tolist(), strict=True)},
            "learning_rate": float(f"{rate:.4g}"),
            "seconds": round(time.perf_counter() - started, 2),
        }
        if len(self.held_out):
            scored = self.evaluate(self.held_out)
            line["held_out"] = scored.summary() | {"threshold": scored.best_threshold()}
        self.history.append(line)
        return line

    def captions(self, photos: RegionSet, model: FCLN) -> Iterator[Regions]:
        """What `model.caption` says of each photo, from cached features where there are any."""
        for photo in photos:
            inputs = self.read(View(photo, model.configuration.size)).permute(2, 0, 1)[None]
            with model.using(self.precision):
                seen = Seen(model.features(inputs.to(self.device)), photo.size)
                boxes, _ = model.propose(seen) if model.proposer else stored_edge_boxes(photo.path)
                said = model.say(model.detect(seen, boxes))
            yield said

    def evaluate(self, photos: RegionSet, model: FCLN | None = None) -> Evaluation:
        """With the word score, which needs no Java."""
        return evaluate(self.captions(photos, model or self.model), photos)
