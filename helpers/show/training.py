"""Figures of training (lesson 02)."""

from collections.abc import Callable, Sequence
from typing import Any

from IPython.display import display

from helpers.convnet.training import Trainer
from helpers.core.records import Record
from helpers.core.training import BaseTrainer
from helpers.show.page import Picture, draw_lines


def _curves(history: Sequence[dict[str, Any]], epochs: int, caption: str) -> Picture:
    figure = Picture(caption, 11, 2.9)
    loss, accuracy, rate = figure.subplots(1, 3)
    x = [line["epoch"] for line in history]
    losses = {"training batches": [line["loss"] for line in history]}
    if "held_out" in history[0]:
        losses["held out"] = [line["held_out"]["loss"] for line in history]
        top1 = [line["held_out"]["top1"] for line in history]
        draw_lines(accuracy, x, {"": top1}, "epoch", "held-out top-1 (%)")
    draw_lines(loss, x, losses, "epoch", "cross-entropy")
    draw_lines(rate, x, {"": [line["learning_rate"] for line in history]}, "epoch", "learning rate")
    for axes in figure.axes:
        axes.set_xlim(0, epochs + 1)
    return figure


def training_log(log: Record) -> Picture:
    """The curves of a finished run."""
    history = log.results["history"]
    return _curves(history, len(history), f"{log.provenance()}.")


def train_live(trainer: Trainer, redraw_seconds: float = 2) -> None:
    """Train to the end, redrawing the curves as it goes."""
    caption = f"Live: a new ZFNet on {len(trainer.rows):,} of {trainer.photos.name}, "
    caption += f"with {len(trainer.held_out):,} more held out."
    epochs = trainer.recipe.epochs
    redraw_while_training(
        trainer, lambda: _curves(trainer.history, epochs, caption), redraw_seconds
    )


def redraw_while_training(
    trainer: BaseTrainer, draw: Callable[[], Picture], seconds: float
) -> None:
    handle, waited = None, seconds
    while not trainer.finished:
        waited += trainer.run_epoch()["seconds"]
        if waited >= seconds or trainer.finished:  # drawing can take longer than an epoch
            figure, waited = draw(), 0
            if handle is None:
                handle = display(figure, display_id=True)
            else:
                handle.update(figure)
