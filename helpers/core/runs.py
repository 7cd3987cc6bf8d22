"""What both trainers need of a run's folder: one owner, and a state to resume from."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from helpers.core.checkpoints import load_tensors, save_tensors
from helpers.core.distributed import is_rank_zero, on_rank_zero, unwrap
from helpers.core.files import fingerprint
from helpers.core.progress import progress
from helpers.core.records import Record, make_record
from helpers.core.training import BaseTrainer, Line


def identity(trainer: BaseTrainer) -> dict[str, Any]:
    """Everything that makes two runs the same run, as it will come back from disk."""
    return dict(json.loads(json.dumps(trainer.settings())))


def folder_for(trainer: BaseTrainer, name: str) -> Path:
    """Named after the settings, so that the same command resumes and any other starts afresh."""
    return Path("runs") / f"{name}-{fingerprint(identity(trainer))[:8]}"


def run_record(
    kind: str,
    trainer: BaseTrainer,
    saved: nn.Module,
    results: dict[str, Any],
    data: dict[str, Any],
    command: str,
    **settings: Any,
) -> Record:
    """A finished run's log: the `results` of its `saved` model, and how that was trained."""
    return make_record(
        kind,
        results | {"history": trainer.history},
        identity(trainer) | {"held_out_photos": len(trainer.held_out)} | settings,
        data,
        command,
        {str(saved.name): saved},
        trainer.device,
        trainer.precision,
        trainer.seed,
    )


@contextmanager
def trained(
    trainer: BaseTrainer,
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
        on_rank_zero(claim)
        _resume(trainer, run, state)
        while not trainer.finished:
            task = f"epoch {len(trainer.history) + 1}/{run['recipe']['epochs']}"
            with progress(trainer.epoch_size, task) as bar:
                line = trainer.run_epoch(bar.update)
            on_rank_zero(keep)
            if after_epoch and is_rank_zero():
                after_epoch(line)
        yield


def _learners(trainer: BaseTrainer) -> Iterator[tuple[str, Tensor, dict[str, Tensor]]]:
    """Each weight that an optimiser moves: its name, itself, and the optimiser's notes on it."""
    names: dict[Tensor, str] = {
        weight: name for name, weight in unwrap(trainer.ddp).named_parameters()
    }
    for optimiser in trainer.optimisers:
        for weight in (weight for group in optimiser.param_groups for weight in group["params"]):
            yield names[weight], weight, optimiser.state[weight]


def _buffers(trainer: BaseTrainer) -> dict[str, Tensor]:
    """What is learnt without an optimiser, such as batch norm's running means."""
    return dict(unwrap(trainer.ddp).named_buffers())


NOTES = {"momentum": "momentum_buffer", "mean": "exp_avg", "square": "exp_avg_sq", "step": "step"}


def _save_state(trainer: BaseTrainer, run: dict[str, Any], path: Path) -> None:
    tensors = _buffers(trainer)
    for name, weight, notes in _learners(trainer):
        tensors[name] = weight.data
        tensors |= {f"{ours}.{name}": notes[key] for ours, key in NOTES.items() if key in notes}
    save_tensors(path, "training-state", tensors, {"run": run, "history": trainer.history})


@torch.no_grad()
def _resume(trainer: BaseTrainer, run: dict[str, Any], path: Path) -> None:
    tensors, header = load_tensors(path, "training-state")
    if differing := [key for key, value in run.items() if header["run"].get(key) != value]:
        raise FileExistsError(
            f"{path.parent} holds a run that differs in: {', '.join(differing)}. "
            "Repeat its settings to resume it, or choose another folder."
        )
    trainer.history = header["history"]
    for name, buffer in _buffers(trainer).items():
        buffer.copy_(tensors.get(name, buffer))
    for name, weight, notes in _learners(trainer):
        weight.copy_(tensors[name])
        notes.clear()
        for ours, key in NOTES.items():
            if (note := tensors.get(f"{ours}.{name}")) is not None:
                # In the weight's own memory layout, which the fused optimisers take for granted.
                like = weight.new_empty(()) if key == "step" else torch.empty_like(weight)
                notes[key] = like.copy_(note)
