"""The paper's Table 1 (dense captioning) and Table 2 (retrieval), for models that we train."""

import random
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from helpers.core.device import Precision, computing_in, synchronize
from helpers.core.progress import progress
from helpers.datasets.images import load_image
from helpers.datasets.regions import Annotated, RegionSet
from helpers.densecap.boxes import frame_size, iou, nms
from helpers.densecap.configuration import FLICKR_RECIPE
from helpers.densecap.edgeboxes import edge_boxes, stored_edge_boxes
from helpers.densecap.fcln import FCLN, Found, Seen
from helpers.densecap.frozen import FrozenFeatures
from helpers.densecap.meteor import Scorer
from helpers.densecap.metric import evaluate, merge_truth
from helpers.densecap.results import Regions
from helpers.densecap.retrieval import RegionIndex, index_photos
from helpers.experiments.baselines import (
    Blind,
    CropCaptioner,
    CropFeatures,
    train_crop_captioner,
    whole,
)

BLIND = "Ignores the photo"
SEARCHED_EDGEBOXES, QUERY_PHRASES = 100, 4  # both are the paper's


class Contest:
    """An FCLN and the baselines, which learn from the photos that "fcln-flickr" learns from."""

    def __init__(self, fcln: FCLN, train: RegionSet, precision: Precision = "fastest") -> None:
        self.fcln, self.precision = fcln, precision
        self.learn, _ = train.set_aside(int(FLICKR_RECIPE.held_out * len(train)))
        self.crops = CropFeatures(FrozenFeatures(fcln.backbone, precision))
        self.shares_backbone: dict[FCLN, bool] = {}
        least = FLICKR_RECIPE.min_count
        self.rnns = {"Region RNN": train_crop_captioner(self.crops, self.learn, True, 3, least)}
        if any(photo.sentences for photo in train):  # Visual Genome has none
            full = train_crop_captioner(self.crops, self.learn, False, 3, least)
            self.rnns = {"Full image RNN": full} | self.rnns

    def look(self, model: FCLN, photo: Annotated) -> Seen:
        if model not in self.shares_backbone:
            theirs = FrozenFeatures(model.backbone, self.precision).identity
            self.shares_backbone[model] = theirs == self.crops.frozen.identity
        maps, frame = None, frame_size(photo.size, model.configuration.size)
        if self.shares_backbone[model]:
            maps = self.crops.frozen(photo.path, frame).permute(2, 0, 1)[None]
        return model.look(load_image(photo.path), maps)

    def table_one(self, photos: RegionSet, score: Scorer, others: dict[str, FCLN]) -> list[Any]:
        """Every model on EdgeBoxes, on the FCLN's learned proposals, and on the true boxes."""
        fclns, blind = others | {"FCLN": self.fcln}, Blind(self.learn)
        said: dict[tuple[str, str], list[Regions]] = defaultdict(list)
        with progress(len(photos), "captioning") as bar, self.fcln.using(self.precision):
            for photo in photos:
                seen = {name: self.look(model, photo) for name, model in fclns.items()}
                true_boxes = merge_truth(torch.from_numpy(photo.boxes), photo.phrases)[0]
                sources: dict[str, Any] = {
                    "edgeboxes": stored_edge_boxes(photo.path),
                    "learned": [part.cpu() for part in self.fcln.propose(seen["FCLN"])],
                    "true": (true_boxes, None),
                }
                for source, (boxes, scores) in sources.items():
                    # A model that cannot rescore boxes keeps the proposals' own ranking.
                    kept = slice(None) if scores is None else nms(boxes, scores, 0.3)
                    ranks = None if scores is None else scores[kept]
                    guess = blind.caption(photo.size, None if source == "learned" else boxes[kept])
                    said[BLIND, source].append(guess)
                    features = self.crops(photo.path, boxes[kept])
                    for name, rnn in self.rnns.items():
                        said[name, source].append(_say(rnn, rnn(features), boxes[kept], ranks))
                    for name, model in fclns.items():
                        if scores is None:
                            regions = _say(model, model.read(seen[name], boxes).codes, boxes, None)
                        else:
                            regions = model.describe(seen[name], boxes)
                        said[name, source].append(regions)
                bar.update()
        rows: dict[str, dict[str, Any]] = defaultdict(dict)
        for (name, source), each_photo in said.items():
            summary = evaluate(each_photo, photos, score).summary(draws=200)
            rows[name][source] = {key: value for key, value in summary.items() if key != "grid"}
        times = self.times(photos.sample(8), fclns)
        return [{"model": name, **row, "ms": times.get(name)} for name, row in rows.items()]

    def times(self, photos: RegionSet, fclns: dict[str, FCLN]) -> dict[str, dict[str, int]]:
        """Median milliseconds for a photo, with nothing cached. Only survivors are described."""
        laps: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

        def lap(name: str, part: str, work: Callable[..., Any], *arguments: Any) -> Any:
            synchronize(self.crops.frozen.device)  # or earlier work would count too
            started, result = time.perf_counter(), work(*arguments)
            synchronize(self.crops.frozen.device)
            laps[name][part].append(time.perf_counter() - started)
            return result

        with self.fcln.using(self.precision):
            for photo in (load_image(each.path) for each in photos):
                for name, rnn in self.rnns.items():
                    boxes, scores = lap(name, "proposals", edge_boxes, photo)
                    boxes = boxes[nms(boxes, scores, 0.3)]
                    codes = rnn(lap(name, "cnn", self.crops.compute, photo, boxes))
                    lap(name, "rnn", _say, rnn, codes, boxes, None)
                for name, model in fclns.items():
                    seen = lap(name, "cnn", model.look, photo)
                    boxes, _ = lap(name, "proposals", model.propose, seen)
                    found = lap(name, "recognition", model.detect, seen, boxes)
                    lap(name, "rnn", model.say, found)
        return {
            name: {part: round(1000 * float(np.median(values))) for part, values in parts.items()}
            for name, parts in laps.items()
        }

    def table_two(self, photos: RegionSet) -> list[dict[str, Any]]:
        """Finding a photo among these from four of its phrases, and placing each phrase in it."""

        def crop_index(rnn: CropCaptioner, boxes_of: Callable[[Annotated], Tensor]) -> RegionIndex:
            regions = []
            with torch.no_grad(), computing_in(self.precision, self.crops.frozen.device):
                for photo in photos:
                    codes = rnn(self.crops(photo.path, boxes := boxes_of(photo)))
                    regions.append(Found(boxes, torch.zeros(len(boxes)), codes))
            return RegionIndex(rnn.language, rnn.vocabulary, photos.photo_set(), regions)

        def edges(photo: Annotated) -> Tensor:
            return stored_edge_boxes(photo.path)[0][:SEARCHED_EDGEBOXES]

        indexes = {}
        if full := self.rnns.get("Full image RNN"):
            indexes["Full image RNN"] = crop_index(full, whole)
            indexes["EB + Full image RNN"] = crop_index(full, edges)
        indexes["Region RNN"] = crop_index(self.rnns["Region RNN"], edges)
        indexes["FCLN"] = index_photos(self.fcln, photos.photo_set(), self.precision)
        rows = [{"model": "Chance", **chance(photos, [edges(photo) for photo in photos])}]
        with computing_in(self.precision, self.crops.frozen.device):
            return rows + [{"model": name, **retrieve(ix, photos)} for name, ix in indexes.items()]


def _say(
    model: FCLN | CropCaptioner, codes: Tensor, boxes: Tensor, scores: Tensor | None
) -> Regions:
    """True boxes have no confidence, so their captions' probabilities rank them."""
    most = model.configuration.max_words if isinstance(model, FCLN) else model.max_words
    words, likelihood = model.language.decode(codes, most)
    captions = [model.vocabulary.decode(row) for row in words.tolist()]
    return Regions(boxes, likelihood.cpu() if scores is None else scores, captions)


def queries(photos: RegionSet, most: int = 100) -> list[tuple[int, list[tuple[str, Tensor]]]]:
    """A photo's number, with one phrase and the true box for each of four of its regions."""
    draw = random.Random(0)
    rich = [n for n, photo in enumerate(photos) if len(photo.boxes) >= QUERY_PHRASES]
    if not rich:
        raise ValueError(f"No photo of {photos.name} has {QUERY_PHRASES} regions to ask for.")
    found = []
    for n in sorted(draw.sample(rich, min(most, len(rich)))):
        regions = draw.sample(range(len(photos[n].boxes)), QUERY_PHRASES)
        boxes = torch.from_numpy(photos[n].boxes)
        found.append((n, [(draw.choice(photos[n].phrases[r]), boxes[r]) for r in regions]))
    return found


def retrieve(index: RegionIndex, photos: RegionSet) -> dict[str, Any]:
    """Table 2's measures. Photos are ranked by the mean log score of the four phrases."""
    ranks, overlaps, asked = [], [], queries(photos)
    known: dict[str, tuple[Tensor, Tensor]] = {}
    with progress(len(asked), "searching", "queries") as bar:
        for n, phrases in asked:
            known |= {phrase: index.ground(phrase) for phrase, _ in phrases if phrase not in known}
            totals = torch.stack([known[phrase][0] for phrase, _ in phrases]).mean(0)
            ranks.append(int((totals >= totals[n]).sum()))  # a tie counts against us
            overlaps += [
                float(iou(known[phrase][1][n, None], box[None])) for phrase, box in phrases
            ]
            bar.update()
    resampled = np.random.default_rng(0).choice(ranks, (1000, len(ranks)))
    interval = np.percentile((resampled <= 10).mean(1), [2.5, 97.5]).round(2).tolist()
    return _measures(ranks, overlaps) | {"R@10 interval": interval, "queries": len(asked)}


def chance(photos: RegionSet, boxes: list[Tensor]) -> dict[str, Any]:
    """A random order of the photos, and a random one of each photo's `boxes`."""
    pairs = ((n, box) for n, phrases in queries(photos) for _, box in phrases)
    overlaps = torch.cat([iou(boxes[n], box[None])[:, 0] for n, box in pairs])
    return _measures(range(1, len(photos) + 1), overlaps)


def _measures(ranks: Any, overlaps: Any) -> dict[str, Any]:
    ranks, overlaps = np.asarray(ranks), np.asarray(overlaps)
    found = {f"R@{k}": (ranks <= k).mean() for k in (1, 5, 10)} | {"median rank": np.median(ranks)}
    found |= {f"IoU@{level}": (overlaps > level).mean() for level in (0.1, 0.3, 0.5)}
    return {k: round(float(v), 3) for k, v in (found | {"median IoU": np.median(overlaps)}).items()}
