"""How often a classifier is right."""

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.convnet.augment import crop_inputs, ten_crops
from helpers.convnet.classifier import Classifier
from helpers.core.device import Precision, computing_in, device_of, evaluating


@torch.no_grad()
def predict(
    model: Classifier,
    squares: Tensor,
    rows: Tensor | None = None,
    crops: int = 1,
    precision: Precision = "float32",
) -> Tensor:
    """Class probabilities (N×classes) of `squares[rows]`, averaged over 1 or 10 crops."""
    device = device_of(model)
    rows = torch.arange(len(squares)) if rows is None else rows
    answers = []
    with evaluating(model), computing_in(precision, device):
        for chunk in rows.split(32):
            batch = squares[chunk].to(device)
            views = (
                crop_inputs(batch, crop.expand(len(batch), 5), model.preprocessing)
                for crop in ten_crops(model.preprocessing)[:crops]
            )
            answers.append(torch.stack([model(x).float().softmax(1) for x in views]).mean(0))
    return torch.cat(answers).cpu()


def score(probabilities: Tensor, labels: Tensor) -> dict[str, float]:
    """Top-1 and top-5 accuracy in percent, and the cross-entropy."""
    hits = probabilities.argsort(dim=1, descending=True, stable=True) == labels[:, None]
    return {
        "top1": round(100 * hits[:, 0].float().mean().item(), 2),
        "top5": round(100 * hits[:, :5].any(1).float().mean().item(), 2),
        "loss": round(F.nll_loss(probabilities.clamp(min=1e-30).log(), labels).item(), 4),
    }
