"""The epoch loop that trains both networks: Zeiler & Fergus §3, DenseCap §3.3; lessons 02 and 13.

A subclass says what a batch is and what its losses are. The rest is the same for both papers:
shuffle, load, forward, backward, clip, step, and a line for the history.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized
from typing import Any

import torch
from torch import Tensor, nn

from helpers.core.device import (
    Precision,
    computing_in,
    keep_freed_memory,
    pick_device,
    prefetch,
    seeded,
)
from helpers.core.distributed import all_reduce_mean, rank_and_world_size, shard

Line = dict[str, Any]  # what one epoch adds to the history


class BaseTrainer(ABC):
    """Call `run_epoch` until `finished`."""

    model: nn.Module
    ddp: nn.Module  # all that learns; under torchrun, its `backward` averages the gradients
    optimisers: list[torch.optim.Optimizer]
    held_out: Sized  # the photos that are set aside to steer by
    epoch_size: int  # the number of the others

    def __init__(self, recipe: Any, seed: int, precision: Precision, device: str | None) -> None:
        keep_freed_memory()  # before any thread decodes a photo
        self.recipe, self.seed, self.precision = recipe, seed, precision
        self.device = pick_device(device)
        self.history: list[Line] = []

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Everything that makes two runs the same run."""

    @abstractmethod
    def plan(self, epoch: int) -> Sequence[Any]:
        """Which photos go into each of the epoch's batches."""

    @abstractmethod
    def batch(self, photos: Any) -> Any:
        """Load one. On CUDA this runs in a prefetching thread, so it draws no random numbers."""

    @abstractmethod
    def losses(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The number to minimise, and a vector of the numbers to log."""

    @abstractmethod
    def summary(self, losses: list[float]) -> Line:
        """The epoch's mean losses by name, and its scores on the held-out photos."""

    def augmented(self, batch: Any) -> Any:
        return batch

    def rate(self, epoch: float) -> float:
        """The learning rate at a fractional epoch."""
        return float(self.recipe.rate(epoch))

    def update(self) -> None:
        """Move the weights down their gradients."""
        if self.recipe.max_gradient:
            nn.utils.clip_grad_norm_(self.ddp.parameters(), self.recipe.max_gradient)
        for optimiser in self.optimisers:
            optimiser.step()

    def step(self, batch: Any, share: float = 1.0) -> Tensor:
        """One update. Returns the losses, still on the device, so that a GPU need not wait.

        `share` is not 1 only when several processes divide a batch unevenly.
        """
        with computing_in(self.precision, self.device):
            total, logged = self.losses(batch)
        self.ddp.zero_grad()
        with computing_in("float32", self.device):  # no TF32 on the way back either
            (share * total).backward()
        self.update()
        return share * logged.detach()

    @property
    def finished(self) -> bool:
        return bool(len(self.history) >= self.recipe.epochs)

    def run_epoch(self, after_step: Callable[[int], object] | None = None) -> Line:
        """Show every photo once, and add a line to `history`.

        `after_step` is called with the number of photos in each batch.
        """
        epoch, started = len(self.history), time.perf_counter()
        if self.finished:
            raise ValueError(f"All {self.recipe.epochs} epochs of the recipe have been run.")
        # With a seed for each epoch, a resumed run draws what an unbroken one would have.
        seed, totals = self.seed * 100_003 + epoch + 1, torch.zeros((), device=self.device)
        with seeded(seed, self.device):
            plan = self.plan(epoch)
            if rank := rank_and_world_size()[0]:  # the same plan, but its own crops and dropout
                torch.manual_seed(seed + 1009 * rank)
            batches = prefetch(lambda photos: self.batch(shard(photos)[0]), plan, self.device)
            self.ddp.train()
            for done, (photos, batch) in enumerate(zip(plan, batches, strict=True)):
                rate = self.rate(epoch + (done + 0.5) / len(plan))
                for group in (g for optimiser in self.optimisers for g in optimiser.param_groups):
                    group["lr"] = rate
                totals = totals + len(photos) * self.step(self.augmented(batch), shard(photos)[1])
                if after_step:
                    after_step(len(photos))
        self.ddp.eval()

        means, seconds = all_reduce_mean(totals) / self.epoch_size, time.perf_counter() - started
        # Stop a run that has blown up, before it is saved over a good state.
        # One NaN or infinity spoils a sum, which makes no copy of the weights.
        if not all(values.sum().isfinite() for values in (means, *self.ddp.parameters())):
            raise FloatingPointError(
                f"The loss became NaN or infinite in epoch {epoch + 1}. Lower the learning rate."
            )
        line = {
            "epoch": epoch + 1,
            "learning_rate": float(f"{rate:.4g}"),
            "seconds": round(seconds, 2),
        } | self.summary([round(loss, 4) for loss in means.tolist()])
        self.history.append(line)
        return line


def decay_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """What learns, as an optimiser's groups: weights decay, and biases do not."""
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    return [
        {"params": [w for w in learning if w.dim() > 1], "weight_decay": weight_decay},
        {"params": [w for w in learning if w.dim() <= 1], "weight_decay": 0.0},
    ]
