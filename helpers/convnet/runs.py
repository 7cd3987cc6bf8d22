"""A training run on disk: snapshots, the log, and the state that it resumes from."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from helpers.convnet.loading import load_model, save_model
from helpers.convnet.scoring import predict, score
from helpers.convnet.training import Trainer
from helpers.core.checkpoints import load_tensors, save_tensors, weights_fingerprint
from helpers.core.device import describe_hardware, precision_name
from helpers.core.files import fingerprint
from helpers.core.paths import PathLike
from helpers.core.progress import progress
from helpers.core.records import Record, load_record
from helpers.datasets.decoding import decode
from helpers.datasets.folders import PhotoSet

SNAPSHOT_EPOCHS = (1, 2, 5, 10, 20, 30, 40, 64)  # those of the paper's Fig. 4


def identity(trainer: Trainer) -> dict[str, Any]:
    """Everything that makes two runs the same run."""
    settings = {
        "architecture": asdict(trainer.model.architecture),
        "recipe": asdict(trainer.recipe),
        "preprocessing": trainer.model.preprocessing.header(),
        "seed": trainer.seed,
        "photos": trainer.photos.describe()["fingerprint"],
    }
    return dict(json.loads(json.dumps(settings)))  # as it will come back from disk


def default_folder(trainer: Trainer) -> Path:
    """Named after the settings, so that the same command resumes and any other starts afresh."""
    return Path("runs") / f"{trainer.photos.name.split()[0]}-{fingerprint(identity(trainer))[:8]}"


def train(
    trainer: Trainer,
    folder: PathLike,
    val: PhotoSet | None = None,
    after_epoch: Callable[[dict[str, Any]], object] | None = None,
    command: str = "",
    note: str = "",
) -> Record:
    """Train to the end in `folder`, going on from whatever the same run left there.

    `val` is scored only after the last epoch, so it steers nothing.
    """
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    state, log, model = folder / "state.safetensors", folder / "log.json", trainer.model
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"Another process is training in {folder}.") from None
    with lock:
        if state.exists():
            _resume(trainer, state)
        elif any(not path.name.startswith(".") for path in folder.iterdir()):
            raise FileExistsError(f"{folder} is not empty and is no run. Choose another folder.")
        else:
            _save_state(trainer, state)
        name = model.name
        while not trainer.finished:
            epoch = len(trainer.history) + 1
            with progress(len(trainer.rows), f"epoch {epoch}/{trainer.recipe.epochs}") as bar:
                line = trainer.run_epoch(bar.update)
            if epoch in SNAPSHOT_EPOCHS:
                model.name = f"{name}, epoch {epoch}"
                save_model(model, folder / f"epoch-{epoch:03}.safetensors", bits=8, up_to="pool5")
                model.name = name
            _save_state(trainer, state)  # last, so that it vouches for the snapshot too
            if after_epoch:
                after_epoch(line)
        if not log.exists():
            save_model(model, folder / "model.safetensors")
        # Scored afresh even if it had finished, because `val` may have changed since.
        _report(trainer, folder, val, command, note).save(log)
    return load_record(log)


def _save_state(trainer: Trainer, path: Path) -> None:
    tensors = {}
    for name, weight in trainer.model.named_parameters():
        tensors[name] = weight.data
        if weight in trainer.optimiser.state:
            tensors[f"momentum.{name}"] = trainer.optimiser.state[weight]["momentum_buffer"]
    header = {"run": identity(trainer), "history": trainer.history}
    save_tensors(path, "training-state", tensors, header)


@torch.no_grad()
def _resume(trainer: Trainer, path: Path) -> None:
    tensors, header = load_tensors(path, "training-state")
    if differing := [
        key for key, value in identity(trainer).items() if header["run"][key] != value
    ]:
        raise FileExistsError(
            f"{path.parent} holds a run that differs in: {', '.join(differing)}. "
            "Repeat its settings to resume it, or choose another folder."
        )
    trainer.history = header["history"]
    trainer.optimiser.state.clear()
    for name, weight in trainer.model.named_parameters():
        weight.copy_(tensors[name])
        if trainer.history:
            # In the weight's own memory layout, which the fused optimiser takes for granted.
            momentum = torch.empty_like(weight).copy_(tensors[f"momentum.{name}"])
            trainer.optimiser.state[weight]["momentum_buffer"] = momentum


def _report(
    trainer: Trainer, folder: Path, val: PhotoSet | None, command: str, note: str
) -> Record:
    """Score the checkpoint as it was saved, not the float32 weights that only we have seen."""
    model = load_model(folder, trainer.device)
    seen = trainer.rows[:: max(1, len(trainer.rows) // 2000)]  # an even sample is enough
    answers = predict(model, trainer.squares, seen, precision=trainer.precision)
    results: dict[str, Any] = {
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "train": {**score(answers, trainer.labels[seen]), "photos": len(seen)},
    }
    if val:
        decoded = decode(val, model.preprocessing)
        answers = predict(model, decoded.squares)
        scores = score(answers, torch.tensor(decoded.photos.labels))
        results["val"] = {**scores, **decoded.photos.describe(note)}
    settings = identity(trainer) | {
        "precision": precision_name(trainer.precision, trainer.device),
        "held_out_photos": len(trainer.held_out),
    }
    return Record(
        "training",
        results | {"history": trainer.history},
        settings,
        trainer.photos.describe(note),
        describe_hardware(trainer.device),
        trainer.seed,
        {model.name: weights_fingerprint(model)},
        command,
    )
