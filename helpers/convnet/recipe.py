"""How a net is trained: the paper's recipe, and the course's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from helpers.core.settings import check_ranges, warm_cosine


@dataclass(frozen=True)
class Recipe:
    """The defaults are §3 of the paper."""

    epochs: int = 70
    batch_size: int = 128
    learning_rate: float = 0.01
    momentum: float = 0.9
    schedule: Literal["plateau", "cosine"] = "plateau"
    initialisation: Literal["paper", "he"] = "paper"
    inputs: Literal["mean-image", "standardised"] = "mean-image"
    crops: Literal["ten", "random"] = "ten"
    dropout: float = 0.5
    max_rms: float = 0.1  # filters are scaled back to this; 0 leaves them alone
    held_out: float = 0.05  # the share of each class that is set aside to steer by
    # The paper has none of the rest.
    weight_decay: float = 0.0
    colour_jitter: float = 0.0
    label_smoothing: float = 0.0
    max_gradient: float = 0.0  # the gradient's length is capped at this; 0 leaves it alone
    centred: bool = False  # keep each hidden unit's weights summing to zero, above layer 1

    def __post_init__(self) -> None:
        check_ranges(
            self,
            above_zero=("epochs", "batch_size", "learning_rate"),
            shares=("momentum", "dropout", "held_out", "colour_jitter", "label_smoothing"),
            not_negative=("max_rms", "weight_decay", "max_gradient"),
        )

    def rate(self, epoch: float, held_out_losses: Sequence[float] = ()) -> float:
        """The learning rate at a fractional `epoch`, given each finished epoch's held-out loss."""
        if self.schedule == "cosine":
            return self.learning_rate * warm_cosine(epoch / self.epochs)
        # The authors lowered it by hand. Our rule: a tenth after five epochs with no new best.
        rate, best, stalled = self.learning_rate, math.inf, 0
        for loss in held_out_losses:
            best, stalled = (loss, 0) if loss < best else (best, stalled + 1)
            if stalled == 5:
                rate, stalled = rate / 10, 0
        return rate


PAPER_RECIPE = Recipe()
COURSE_RECIPE = Recipe(
    batch_size=64,
    learning_rate=0.03,
    schedule="cosine",
    initialisation="he",
    inputs="standardised",
    crops="random",
    weight_decay=1e-3,
    colour_jitter=0.3,
    label_smoothing=0.1,
    max_gradient=3.0,
    centred=True,
    dropout=0.3,
)
