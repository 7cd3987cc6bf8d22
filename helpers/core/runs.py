"""What both trainers need of a run's folder: one owner, and a state to resume from."""

import json
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from helpers.core.checkpoints import load_tensors, save_tensors, weights_fingerprint
from helpers.core.device import Precision, describe_hardware, precision_name
from helpers.core.files import fingerprint
from helpers.core.progress import progress
from helpers.core.records import Record
from helpers.core.together import by_leader, leads

Line = dict[str, Any]  # what one epoch adds to the history


class Resumable(Protocol):
    history: list[Line]
    seed: int
    device: torch.device
    precision: Precision

    @property
    def held_out(self) -> Sized: ...
    @property
    def model(self) -> nn.Module: ...
    @property
    def optimisers(self) -> Sequence[torch.optim.Optimizer]: ...
    @property
    def epoch_size(self) -> int: ...
    @property
    def finished(self) -> bool: ...
    def settings(self) -> dict[str, Any]: ...
    def run_epoch(self, after_step: Callable[[int], object] | None = None) -> Line: ...


def identity(trainer: Resumable) -> dict[str, Any]:
    """Everything that makes two runs the same run, as it will come back from disk."""
    return dict(json.loads(json.dumps(trainer.settings())))


def folder_for(trainer: Resumable, name: str) -> Path:
    """Named after the settings, so that the same command resumes and any other starts afresh."""
    return Path("runs") / f"{name}-{fingerprint(identity(trainer))[:8]}"


def epoch_seed(seed: int, epoch: int, rank: int = 0) -> int:
    """With a seed for each epoch, a resumed run draws what an unbroken one would have."""
    return seed * 100_003 + epoch + 1 + 1009 * rank


def check_finite(losses: Tensor, model: nn.Module, epoch: int) -> None:
    """Stop a run that has blown up, before it is saved over a good state."""
    if not all(values.isfinite().all() for values in (losses, *model.parameters())):
        raise FloatingPointError(
            f"The loss became NaN or infinite in epoch {epoch + 1}. Lower the learning rate."
        )


def run_record(
    kind: str,
    trainer: Resumable,
    saved: nn.Module,
    results: dict[str, Any],
    data: dict[str, Any],
    command: str,
    **settings: Any,
) -> Record:
    """A finished run's log: the `results` of its `saved` model, and how that was trained."""
    common = {
        "precision": precision_name(trainer.precision, trainer.device),
        "held_out_photos": len(trainer.held_out),
    }
    return Record(
        kind,
        results | {"history": trainer.history},
        identity(trainer) | common | settings,
        data,
        describe_hardware(trainer.device),
        trainer.seed,
        {str(saved.name): weights_fingerprint(saved)},
        command,
    )


@contextmanager
def trained(
    trainer: Resumable,
    folder: Path,
    snapshot: Callable[[int], object],
    after_epoch: Callable[[Line], object] | None = None,
) -> Iterator[None]:
    """Train to the end, going on from what the same run left. The block owns the folder."""
    state, run, due = folder / "state.safetensors", identity(trainer), 0.0

    def claim() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(folder / ".lock").acquire(timeout=0))
        except Timeout:
            raise FileExistsError(f"Another process is training in {folder}.") from None
        if not state.exists():
            if any(not path.name.startswith(".") for path in folder.iterdir()):
                raise FileExistsError(
                    f"{folder} is not empty and is no run. Choose another folder."
                )
            _save_state(trainer, run, state)
        for leftover in folder.glob(".*.partial"):  # of a save that was killed
            leftover.unlink()

    def keep() -> None:
        nonlocal due
        snapshot(len(trainer.history))
        if trainer.finished or time.monotonic() >= due:
            started = time.monotonic()
            _save_state(trainer, run, state)  # last, so that it vouches for the snapshot too
            # A large model on a few photos would otherwise spend most of its time saving.
            took = time.monotonic() - started
            due = time.monotonic() + 20 * took * (took > 1)

    with ExitStack() as held:
        by_leader(claim)
        _resume(trainer, run, state)
        while not trainer.finished:
            task = f"epoch {len(trainer.history) + 1}/{run['recipe']['epochs']}"
            with progress(trainer.epoch_size, task) as bar:
                line = trainer.run_epoch(bar.update)
            by_leader(keep)
            if after_epoch and leads():
                after_epoch(line)
        yield


def _learners(trainer: Resumable) -> Iterator[tuple[str, Tensor, dict[str, Tensor]]]:
    """Each weight that an optimiser moves: its name, itself, and the optimiser's notes on it."""
    names: dict[Tensor, str] = {weight: name for name, weight in trainer.model.named_parameters()}
    for optimiser in trainer.optimisers:
        for weight in (weight for group in optimiser.param_groups for weight in group["params"]):
            yield names[weight], weight, optimiser.state[weight]


NOTES = {"momentum": "momentum_buffer", "mean": "exp_avg", "square": "exp_avg_sq", "step": "step"}


def _save_state(trainer: Resumable, run: dict[str, Any], path: Path) -> None:
    tensors = {}
    for name, weight, notes in _learners(trainer):
        tensors[name] = weight.data
        tensors |= {f"{ours}.{name}": notes[key] for ours, key in NOTES.items() if key in notes}
    save_tensors(path, "training-state", tensors, {"run": run, "history": trainer.history})


@torch.no_grad()
def _resume(trainer: Resumable, run: dict[str, Any], path: Path) -> None:
    tensors, header = load_tensors(path, "training-state")
    if differing := [key for key, value in run.items() if header["run"].get(key) != value]:
        raise FileExistsError(
            f"{path.parent} holds a run that differs in: {', '.join(differing)}. "
            "Repeat its settings to resume it, or choose another folder."
        )
    trainer.history = header["history"]
    for name, weight, notes in _learners(trainer):
        weight.copy_(tensors[name])
        notes.clear()
        for ours, key in NOTES.items():
            if (note := tensors.get(f"{ours}.{name}")) is not None:
                # In the weight's own memory layout, which the fused optimisers take for granted.
                like = weight.new_empty(()) if key == "step" else torch.empty_like(weight)
                notes[key] = like.copy_(note)
