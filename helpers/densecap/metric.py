"""The dense-captioning mAP: DenseCap §4.1; lesson 14.

A region counts when both its box and its phrase are near enough.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from helpers.datasets.regions import Annotated
from helpers.densecap.boxes import iou
from helpers.densecap.meteor import Scorer, word_score
from helpers.densecap.results import Regions

IOU_LEVELS = (0.3, 0.4, 0.5, 0.6, 0.7)
LANGUAGE_LEVELS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.25)
KINDS = ("right", "wrong words", "loose box", "duplicate", "nothing annotated there")
LANGUAGE_ONLY_REGIONS = 5  # the paper does not say which regions it averages; we take the best


def merge_truth(boxes: Tensor, phrases: Sequence[Sequence[str]]) -> tuple[Tensor, list[list[str]]]:
    """Boxes that overlap at IoU ≥ 0.7 become their mean, which keeps all their phrases."""
    near = torch.cat([iou(some, boxes) >= 0.7 for some in boxes.split(256)]).fill_diagonal_(True)
    neighbours, left = near.sum(1), torch.ones(len(boxes), dtype=torch.bool)
    merged, references = [], []
    while left.any():
        group = near[(neighbours * left).argmax()] & left
        merged.append(boxes[group].mean(0))
        references.append([phrase for n in group.nonzero() for phrase in phrases[n]])
        left &= ~group
        neighbours -= near[group].sum(0)
    return (torch.stack(merged) if merged else boxes), references


@dataclass
class Matches:
    """One photo's R detections by falling score, each beside the true box it overlaps most."""

    found: Regions
    true_boxes: Tensor  # G×4, merged
    references: list[list[str]]
    truth: np.ndarray  # R: which true box, or -1 if it touches none
    overlap: np.ndarray  # R
    first: np.ndarray  # R: whether it is the first to claim that box
    language: np.ndarray  # R: its caption against that box's references; 0 unless `first`
    anywhere: float  # the best regions' captions against all the photo's references

    def kinds(self, overlap: float = 0.5, language: float = 0.15) -> list[str]:
        """What became of each detection: one of `KINDS`."""
        fits = self.first & (self.overlap >= overlap - 1e-9)
        near = self.overlap >= min(overlap, 0.3)
        tests = [fits & (self.language > language), fits, near & self.first, near]
        return np.select(tests, KINDS[:4], KINDS[4]).tolist()


def match(found: Regions, photo: Annotated, score: Scorer = word_score) -> Matches:
    """Matching comes before any threshold: a poor detection still uses up its true box."""
    true_boxes, references = merge_truth(torch.from_numpy(photo.boxes), photo.phrases)
    found = found.best_first()
    # Column 0 stands for no box at all, and wins when every overlap is zero.
    overlaps = np.pad(iou(found.boxes.double(), true_boxes.double()).numpy(), ((0, 0), (1, 0)))
    truth, first = overlaps.argmax(1) - 1, np.zeros(len(found), bool)
    first[np.unique(truth, return_index=True)[1]] = True
    first &= truth >= 0
    language = np.zeros(len(found))
    language[first] = [score(found.captions[n], references[truth[n]]) for n in first.nonzero()[0]]
    pool = sorted({phrase for said in references for phrase in said})
    best = [score(caption, pool) for caption in found.captions[:LANGUAGE_ONLY_REGIONS]]
    anywhere = float(np.mean(best or [0]))
    return Matches(found, true_boxes, references, truth, overlaps.max(1), first, language, anywhere)


def precision_and_recall(hits: np.ndarray, truths: float, weights: Any = 1) -> tuple[Any, Any]:
    """After each detection in turn. `hits` is …×R, by falling score."""
    right = np.cumsum(hits * weights, axis=-1)
    return right / np.cumsum(np.ones(hits.shape[-1]) * weights), right / max(truths, 1)


def average_precision(hits: np.ndarray, truths: float, weights: Any = 1) -> float:
    """The mean, at recalls 0, 0.01 … 1, of the best precision at that recall or beyond."""
    precision, recall = precision_and_recall(hits, truths, weights)
    best_beyond = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
    return float(best_beyond[np.searchsorted(recall, np.arange(101) / 100 - 1e-9)].mean())


class Evaluation:
    """All photos' detections in one ranking."""

    def __init__(self, matches: Iterable[Matches]) -> None:
        self.matches = list(matches)
        if not self.matches:
            raise ValueError("There are no photos to score.")
        self.truths = np.array([len(each.true_boxes) for each in self.matches])
        scores = np.concatenate([each.found.scores.numpy() for each in self.matches])
        order = np.argsort(-scores, kind="stable")
        self.scores = scores[order]
        self.photo = np.repeat(range(len(self.truths)), [len(m.found) for m in self.matches])[order]
        self.overlap, self.first, self.language = (
            np.concatenate([getattr(each, name) for each in self.matches])[order]
            for name in ("overlap", "first", "language")
        )

    def hits(self, overlap: float, language: float = -1) -> np.ndarray:
        """IoU must reach its level, and the language score must pass its own."""
        return self.first & (self.overlap >= overlap - 1e-9) & (self.language > language)

    def average_precision(self, overlap: float, language: float = -1) -> float:
        """In percent. The default language level of −1 judges the boxes alone."""
        return 100 * average_precision(self.hits(overlap, language), self.truths.sum())

    def grid(self, languages: Sequence[float] = LANGUAGE_LEVELS, counts: Any = None) -> np.ndarray:
        """AP in percent for each IoU level and language level. `counts` repeats each photo."""
        counts = np.ones(len(self.truths)) if counts is None else counts
        drawn = counts[self.photo] > 0
        truths, weights = counts @ self.truths, counts[self.photo][drawn]
        return 100 * np.array(
            [
                [average_precision(self.hits(o, m)[drawn], truths, weights) for m in languages]
                for o in IOU_LEVELS
            ]
        )

    def resampled(self, draws: int = 200) -> np.ndarray:
        """The mAP of sets of photos drawn with replacement: the same sets for every model."""
        photos = len(self.truths)
        counts = np.random.default_rng(0).multinomial(photos, [1 / photos] * photos, draws)
        return np.array([self.grid(counts=row).mean() for row in counts])

    def best_threshold(self) -> float:
        """The logit at which boxes that fit (IoU ≥ 0.5) and share a word have the best F1."""
        precision, recall = precision_and_recall(self.hits(0.5, 0), self.truths.sum())
        f1 = precision * recall / np.maximum(precision + recall, 1e-9)
        return round(float(self.scores[f1.argmax()]), 3) if f1.any() else 0.0

    def summary(self, draws: int = 0) -> dict[str, Any]:
        """With `draws`, also a 95% interval for the mAP."""
        grid = self.grid()
        results = {
            "map": round(float(grid.mean()), 2),
            "localisation": round(float(self.grid([-1]).mean()), 2),
            "language": round(float(np.mean([each.anywhere for each in self.matches])), 4),
        }
        if not draws:
            return results
        interval = np.percentile(self.resampled(draws), [2.5, 97.5]).round(2).tolist()
        return results | {"interval": interval, "grid": grid.round(2).tolist()}


def evaluate(
    found: Iterable[Regions], photos: Iterable[Annotated], score: Scorer = word_score
) -> Evaluation:
    """Score what a captioner said of each of these photos."""
    return Evaluation(match(said, photo, score) for said, photo in zip(found, photos, strict=True))


def agreement(one: Evaluation, other: Evaluation) -> dict[str, float]:
    """How far a second language score, on the same detections, agrees with the first."""
    a, b = one.language[one.first], other.language[other.first]
    same = np.equal(*(np.greater.outer(scores, LANGUAGE_LEVELS) for scores in (a, b)))
    correlation = torch.corrcoef(torch.tensor(np.stack([a, b])))[0, 1] if len(a) > 1 else torch.nan
    return {
        "captions": len(a),
        "correlation": round(float(np.nan_to_num(float(correlation))), 3),
        "same_verdict": round(float(same.sum() / max(same.size, 1)), 3),
        "map": other.summary()["map"],
    }
