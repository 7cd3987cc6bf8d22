"""What both trainers need of a run's folder: one owner, and a state to resume from."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from helpers.core.checkpoints import load_header, load_tensors, save_tensors
from helpers.core.device import precision_name
from helpers.core.distributed import is_rank_zero, on_rank_zero, unwrap
from helpers.core.files import fingerprint
from helpers.core.outputs import Output, check_outputs
from helpers.core.paths import PathLike
from helpers.core.progress import progress
from helpers.core.records import Record, load_record, make_record
from helpers.core.training import BaseTrainer, Line

STATE = "state.safetensors"
# Raise it when the same settings come to train another model. Earlier runs then start afresh.
TRAINING = 1


class Run:
    """What makes two runs the same run. It is noted once, because photos may go mid-run."""

    def __init__(self, trainer: BaseTrainer, contents: list[str]) -> None:
        """`contents` has a fingerprint of the bytes of each set of photos that it uses."""
        self.trainer = trainer
        self.settings = dict(json.loads(json.dumps(trainer.settings())))  # as they come from disk
        self.identity = self.settings | {
            "photo_contents": contents,
            "precision": precision_name(trainer.precision, trainer.device),
            "computation": TRAINING,
        }

    def differences(self, folder: Path) -> list[str]:
        """How the run in `folder` differs from this one."""
        stored = load_header(folder / STATE, "training-state")["run"]
        if "computation" not in stored:  # 0.2 noted only the settings, and at the end the precision
            assumed = {key: self.identity[key] for key in ("photo_contents", "precision")}
            with suppress(FileNotFoundError, ValueError):
                assumed["precision"] = load_record(folder / "log.json").settings["precision"]
            stored = stored | assumed | {"computation": 1}
        return [key for key in self.identity | stored if stored.get(key) != self.identity.get(key)]

    def is_in(self, folder: Path) -> bool:
        return (folder / STATE).is_file() and not self.differences(folder)

    def folder(self, name: str) -> Path:
        """Under ./runs/, so that the same command resumes and any other starts afresh."""
        usual, second = (
            Path("runs") / f"{name}-{fingerprint(these)[:8]}"
            for these in (self.settings, self.identity)
        )
        taken = (usual / STATE).exists() and not self.is_in(usual)
        return second if taken or second.exists() else usual

    def record(
        self,
        kind: str,
        saved: nn.Module,
        results: dict[str, Any],
        data: dict[str, Any],
        command: str,
        **settings: Any,
    ) -> Record:
        """The finished run's log: the `results` of its `saved` model, and how that was trained."""
        trainer = self.trainer
        _check_finite(results)
        return make_record(
            kind,
            results | {"history": trainer.history},
            self.identity | {"held_out_photos": len(trainer.held_out)} | settings,
            data,
            command,
            {str(saved.name): saved},
            trainer.device,
            trainer.precision,
            trainer.seed,
        )


def run_output(folder: PathLike) -> Output:
    def is_run_or_empty(path: Path) -> bool:
        return (path / STATE).exists() or all(p.name.startswith(".") for p in path.iterdir())

    return Output(folder, "run", is_run_or_empty, folder=True)


def is_complete(folder: Path) -> bool:
    """Whether the log is there and the model whole. Both can be made again from the state."""
    with suppress(FileNotFoundError, ValueError):
        load_header(folder / "model.safetensors", "checkpoint")
        return (folder / "log.json").exists()
    return False


def _check_finite(scores: dict[str, Any]) -> None:
    """Weights can be finite and yet so large that the model's answers are not."""
    try:
        json.dumps(scores, allow_nan=False)
    except ValueError:
        raise FloatingPointError(
            "The model's answers became NaN or infinite. Lower the learning rate."
        ) from None


@contextmanager
def trained(
    run: Run,
    folder: Path,
    snapshot: Callable[[int], object],
    after_epoch: Callable[[Line], object] | None = None,
) -> Iterator[None]:
    """Train to the end, going on from what the same run left. The block owns the folder."""
    trainer, state, due = run.trainer, folder / STATE, 0.0

    def claim() -> None:
        check_outputs(run_output(folder))
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(folder / ".lock").acquire(timeout=0))
        except Timeout:
            raise FileExistsError(f"Another process is training in {folder}.") from None
        if not state.exists():
            _save_state(run, state)
        if differing := ", ".join(run.differences(folder)):
            raise FileExistsError(
                f"{folder} holds a run that differs in: {differing}. "
                "Repeat its settings and restore its photos to resume it, or choose another folder."
            )
        for leftover in folder.glob(".*.partial"):  # of a save that was killed
            leftover.unlink()

    def keep() -> None:
        nonlocal due
        _check_finite(trainer.history[-1])
        snapshot(len(trainer.history))
        if trainer.finished or time.monotonic() >= due:
            started = time.monotonic()
            _save_state(run, state)  # last, so that it vouches for the snapshot too
            # A large model on a few photos would otherwise spend most of its time saving.
            took = time.monotonic() - started
            due = time.monotonic() + 20 * took * (took > 1)

    def adopt() -> None:  # a run of 0.2 is tied to the photos' contents from now on
        if load_header(state, "training-state")["run"] != run.identity:
            _save_state(run, state)

    with ExitStack() as held:
        on_rank_zero(claim)
        _resume(trainer, state)
        on_rank_zero(adopt)
        while not trainer.finished:
            task = f"epoch {len(trainer.history) + 1}/{trainer.recipe.epochs}"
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


def _save_state(run: Run, path: Path) -> None:
    trainer = run.trainer
    tensors = _buffers(trainer)
    for name, weight, notes in _learners(trainer):
        tensors[name] = weight.data
        tensors |= {f"{ours}.{name}": notes[key] for ours, key in NOTES.items() if key in notes}
    save_tensors(path, "training-state", tensors, {"run": run.identity, "history": trainer.history})


@torch.no_grad()
def _resume(trainer: BaseTrainer, path: Path) -> None:
    tensors, header = load_tensors(path, "training-state")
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
