"""A ZFNet's run on disk: its snapshots, its checkpoint and its log."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from helpers.convnet.classifier import Classifier
from helpers.convnet.loading import load_model, save_model
from helpers.convnet.modern import ModernTrainer
from helpers.convnet.scoring import predict, score
from helpers.convnet.training import Trainer
from helpers.core.distributed import on_rank_zero
from helpers.core.paths import PathLike
from helpers.core.records import Record, load_record
from helpers.core.runs import Run, is_complete, trained
from helpers.datasets.decoding import decode
from helpers.datasets.folders import PhotoSet

SNAPSHOT_EPOCHS = (1, 2, 5, 10, 20, 30, 40, 64)  # those of the paper's Fig. 4


def run_of(trainer: Trainer) -> Run:
    more = [trainer.more.photos] if isinstance(trainer, ModernTrainer) and trainer.more else []
    return Run(trainer, [photos.content() for photos in (trainer.photos, *more)])


def default_folder(trainer: Trainer) -> Path:
    return run_of(trainer).folder(trainer.photos.name.split()[0])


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
    folder, run, data = Path(folder).expanduser(), run_of(trainer), trainer.photos.describe(note)

    def snapshot(epoch: int) -> None:
        if epoch in SNAPSHOT_EPOCHS:
            model = trainer.trained_model()
            name, model.name = model.name, f"{model.name}, epoch {epoch}"
            try:
                save_model(model, folder / f"epoch-{epoch:03}.safetensors", bits=8, up_to="pool5")
            finally:
                model.name = name

    def finish() -> None:
        if not is_complete(folder):
            save_model(trainer.trained_model(), folder / "model.safetensors")
        # Scored afresh even if it had finished, because `val` may have changed since.
        model = load_model(folder, trainer.device)
        results = _scores(trainer, model, val, note)
        run.record("training", model, results, data, command).save(folder / "log.json")

    with trained(run, folder, snapshot, after_epoch):
        on_rank_zero(finish)
    return load_record(folder / "log.json")


def _scores(trainer: Trainer, model: Classifier, val: PhotoSet | None, note: str) -> dict[str, Any]:
    """Score the checkpoint as it was saved, not the float32 weights that only we have seen."""
    labelled = trainer.rows[trainer.rows < len(trainer.labels)]
    seen = labelled[:: max(1, len(labelled) // 2000)]  # an even sample is enough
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
    return results
