"""Linear classifiers for frozen features. Each chooses its own regularisation."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from torch import Tensor

Head = Literal["softmax", "svm"]
# scikit-learn's C: the larger, the weaker the penalty on the weights. The middle one is used
# when there is a single photo of each class, and so nothing to choose with.
STRENGTHS: dict[Head, tuple[float, ...]] = {"softmax": (3, 30, 300), "svm": (1, 10, 100)}

# With one or two photos a class, scikit-learn wonders whether we meant regression.
warnings.filterwarnings("ignore", "The number of unique classes", module="sklearn")


def every_third(labels: Tensor) -> Tensor:
    """A mask of the training photos that choose C: the 2nd, 5th, 8th, … of each class."""
    seen_so_far = torch.nn.functional.one_hot(labels).cumsum(0)
    return seen_so_far[torch.arange(len(labels)), labels] % 3 == 2


def _choose(head: Head, labels: Tensor, held: Tensor, predict: Callable[[float], Any]) -> float:
    """The C whose `predict(C)`, fitted without the `held` photos, gets most of them right."""
    strengths = STRENGTHS[head]
    if not held.any():
        return strengths[1]
    right: dict[float, int] = {}
    for c in (*strengths, 10 * strengths[-1], 100 * strengths[-1]):
        right[c] = int((predict(c) == labels[held].numpy()).sum())
        best = max(right, key=lambda tried: (right[tried], tried == strengths[1]))
        if c >= strengths[-1] and best != c:  # go past the usual three only while it helps
            break
    return best


def fit_softmax(
    features: Tensor, labels: Tensor, held: Tensor | None = None
) -> tuple[Tensor, Tensor, float]:
    """Weights (classes×D), biases and the chosen C, from training features (N×D) alone."""
    held = every_third(labels) if held is None else held
    mean = features.float().mean(0)
    centred = x = features.float() - mean
    if narrow := x.shape[1] > len(x):
        # N points span only N dimensions. The Cholesky factor of their dot products holds the
        # same points in N coordinates, so it gives the same classifier for far less work.
        products = torch.from_numpy(x.numpy() @ x.numpy().T).double()
        factor = torch.linalg.cholesky(products + 1e-5 * torch.eye(len(x)))
        x = factor.float().contiguous()
    # scikit-learn averages the loss, so its gradients shrink as classes are added.
    model = LogisticRegression(tol=2e-3 / len(labels.unique()), max_iter=500, warm_start=True)

    def predict(c: float) -> Any:
        model.set_params(C=c).fit(x[~held].numpy(), labels[~held].numpy())
        return model.predict(x[held].numpy())

    chosen = _choose("softmax", labels, held, predict)
    model.set_params(C=chosen, warm_start=False).fit(x.numpy(), labels.numpy())
    weight, bias = torch.tensor(model.coef_).float(), torch.tensor(model.intercept_).float()
    if len(weight) == 1:  # for two classes, it keeps only the difference of their logits
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    if narrow:
        weight = torch.linalg.solve_triangular(factor, weight.double(), upper=False, left=False)
        weight = weight.float() @ centred
    return weight, bias - weight @ mean, chosen


def classify(head: Head, train: Tensor, labels: Tensor, test: Tensor) -> tuple[Tensor, float]:
    """Fit on `train` (N×D). Returns the classes of `test` (M×D) and the chosen C."""
    if head == "softmax":
        weight, bias, chosen = fit_softmax(train, labels)
        return (test.float() @ weight.T + bias).argmax(1), chosen
    if head != "svm":
        raise ValueError(f"The classifier is 'softmax' or 'svm', not {head!r}.")
    # A linear SVM needs only dot products, so its cost does not grow with the layer's width.
    x, y, held = train.float().numpy(), labels.numpy(), every_third(labels)
    products, learn, judge = x @ x.T, (~held).numpy(), held.numpy()

    def predict(c: float) -> Any:
        model = SVC(C=c, kernel="precomputed").fit(products[np.ix_(learn, learn)], y[learn])
        return model.predict(products[np.ix_(judge, learn)])

    chosen = _choose("svm", labels, held, predict)
    model = SVC(C=chosen, kernel="precomputed").fit(products, y)
    return torch.from_numpy(model.predict(test.float().numpy() @ x.T)), chosen
