"""Searching photos with a phrase: DenseCap §4.2; lesson 15.

Which region would most likely have been described so?
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from helpers.core.caches import Stored, cached
from helpers.core.checkpoints import weights_fingerprint
from helpers.core.device import Precision, device_of, precision_name
from helpers.core.files import file_version
from helpers.core.progress import progress
from helpers.datasets.decoding import report_unreadable
from helpers.datasets.folders import PhotoSet
from helpers.datasets.images import BadPhotoError, load_image
from helpers.datasets.words import SMALL_WORDS, Vocabulary, plain
from helpers.densecap.boxes import nesting
from helpers.densecap.fcln import FCLN, Found
from helpers.densecap.language import LanguageModel, State

REGIONS, REGION_NMS = 30, 0.5  # kept for each photo; a looser NMS keeps a shirt beside its wearer
MOST_QUERY_WORDS = 30
COUNTS = {"two": 2, "three": 3, "four": 4}
PLURALS = {
    "people": "person",
    "men": "man",
    "women": "woman",
    "children": "child",
    "sheep": "sheep",
}


@dataclass(frozen=True)
class Hit:
    path: Path
    box: list[float]  # x1, y1, x2, y2 in the photo's pixels
    score: float  # log(the region's confidence × the phrase's probability there)


def check_query(phrase: str, vocabulary: Vocabulary) -> None:
    words, unknown = plain(phrase).split(), vocabulary.unknown(phrase)
    if not 1 <= len(words) <= MOST_QUERY_WORDS:
        raise ValueError(f"A query has 1 to {MOST_QUERY_WORDS} words, not {len(words)}.")
    if unknown and set(words) <= SMALL_WORDS | set(unknown):  # nothing is left to look for
        raise ValueError(vocabulary.doubts(phrase))


def counted(phrase: str, vocabulary: Vocabulary) -> tuple[int, str]:
    """ "two brown dogs" -> 2 and "a brown dog". Any other kind of phrase is one of itself."""
    number, *words = plain(phrase).split() or [""]
    if number in COUNTS and words and not SMALL_WORDS & set(words[:-1]):
        last = words[-1]
        for single in (PLURALS.get(last), *(last[:-n] for n in (1, 2) if last.endswith("s"))):
            if single in vocabulary.numbers:
                words[-1] = single
                return COUNTS[number], " ".join(["an" if words[0][0] in "aeiou" else "a", *words])
    return 1, phrase


def searchable(model: FCLN, photo_path: Path, precision: Precision) -> Found:
    """The regions of one photo that a search looks at."""
    photo = load_image(photo_path)
    with model.using(precision):
        return model.detect(model.look(photo), nms=REGION_NMS).take(slice(REGIONS))


class RegionIndex:
    """Many photos' regions, each held as the state from which the LSTM would begin to speak."""

    @torch.no_grad()
    def __init__(
        self,
        language: LanguageModel,
        vocabulary: Vocabulary,
        photos: PhotoSet,
        regions: Sequence[Found],
    ) -> None:
        self.language, self.vocabulary, self.photos = language, vocabulary, photos
        device = device_of(language)
        counts = torch.tensor([len(found.boxes) for found in regions])
        self.owner = torch.arange(len(regions)).repeat_interleave(counts).to(device)
        self.boxes, logits, codes = (torch.cat(part) for part in zip(*regions, strict=True))
        self.prior = torch.nn.functional.logsigmoid(logits).to(device)
        parts = (language.begin(some.to(device).float()) for some in codes.split(2048))
        self.states, self.first_total = self._ready(parts)
        self.fresh = 0  # how many photos had to be looked at
        self.alike: Callable[[PhotoSet], RegionIndex] | None = None  # indexes others the same way

    def __repr__(self) -> str:
        return f"{len(self.boxes):,} regions in {self.photos}"

    def _ready(self, parts: Iterable[State]) -> tuple[State, Tensor]:
        """All the regions' states, and the log of the softmax's denominator for the next word,
        which is the same whatever that word is."""
        states: list[Any] = list(parts)
        totals = torch.cat([self.language.logits(some).logsumexp(1) for some in states])
        return states[0]._make(torch.cat(part) for part in zip(*states, strict=True)), totals

    @cached_property
    def _after_a(self) -> tuple[State, Tensor]:
        """Most queries begin with "a", which rules out no region. So that step is made once."""
        word = self.owner.new_tensor([self.vocabulary.numbers["a"]])
        parts = torch.arange(len(self.owner), device=word.device).split(2048)
        return self._ready(self.language.advance(word, self.states.take(rows)) for rows in parts)

    @torch.no_grad()
    def region_scores(self, phrase: str, top: int | None = None, ended: bool = True) -> Tensor:
        """log(confidence × p(phrase | region)) for every region. Unless `ended`, more may follow.

        Each word can only lower a score. So with `top`, a region is given up (and scores −∞) as
        soon as it falls behind that many photos; the `top` best photos come out the same.
        """
        language, words = self.language, self.vocabulary.encode(phrase)
        words = words if ended else words[:-1]
        states = self.states
        starts = self.prior + language.logit(states, words[0]) - self.first_total
        if len(words) > 1 and words[0] == self.vocabulary.numbers.get("a"):
            (states, total), words = self._after_a, words[1:]
            starts = starts + language.logit(states, words[0]) - total
        scores = torch.full_like(starts, -torch.inf)
        for rows in starts.argsort(descending=True).split(1024):
            floor = self._by_photo(scores).topk(top).values[-1] if top else -torch.inf
            totals, state = starts[rows], states.take(rows)
            for said, word in zip(words, words[1:], strict=False):
                if top:
                    alive = totals >= floor
                    rows, totals, state = rows[alive], totals[alive], state.take(alive)
                state = language.advance(rows.new_tensor([said]), state)
                totals = totals + language.next_word(state)[:, word]
            scores[rows] = totals
        return scores

    def _by_photo(self, scores: Tensor) -> Tensor:
        best = scores.new_full((len(self.photos),), -torch.inf)
        return best.scatter_reduce_(0, self.owner, scores, "amax")

    def ground(self, phrase: str, top: int | None = None) -> tuple[Tensor, Tensor]:
        """As in the paper: for each photo, the phrase's best score (P) and its box (P×4)."""
        return self._best(self.region_scores(phrase, top))

    def _best(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        best, owner = self._by_photo(scores).cpu(), self.owner.cpu()
        rows = torch.arange(len(scores)).where(scores.cpu() == best[owner], 0)
        return best, self.boxes[
            torch.zeros_like(best).long().scatter_reduce_(0, owner, rows, "amax")
        ]

    def search(self, phrase: str, top: int = 10) -> list[Hit]:
        """The best photos for a phrase, each with the region that it fits best.

        A query is shorter than a caption, so "a cat" need only be how one begins. And the model
        describes one thing at a time, so "two dogs" is "a dog" in two places.
        """
        count, phrase = counted(phrase, self.vocabulary)
        check_query(phrase, self.vocabulary)
        if top < 1:
            raise ValueError("top must be at least 1.")
        top, owner = min(top, len(self.photos)), self.owner.cpu()
        left = self.region_scores(phrase, top if count == 1 else None, ended=False)
        scores, boxes = latest = self._best(left)
        for _ in range(count - 1):  # a photo is as good as its last find; the box takes in all
            # A rival on the same thing is pushed far down, and not out: it may be all there is.
            left = left - 100 * (nesting(self.boxes, latest[1][owner]) > 0.3).to(left)
            scores, more = latest = self._best(left)
            boxes = torch.cat([boxes.minimum(more)[:, :2], boxes.maximum(more)[:, 2:]], dim=1)
        order = scores.argsort(descending=True, stable=True)[:top].tolist()
        return [Hit(self.photos.paths[n], boxes[n].tolist(), float(scores[n])) for n in order]


def identity(model: FCLN) -> list[Any]:
    """All that decides which regions a photo has, and their codes."""
    return [weights_fingerprint(model), asdict(model.configuration), REGIONS, REGION_NMS]


def scan(model: FCLN, photos: PhotoSet, precision: Precision) -> tuple[dict[int, Found], int]:
    """The regions of each photo that can be read, by its number; and how many were not cached."""
    settings = [*identity(model), precision_name(precision, device_of(model))]
    regions, problems, fresh = {}, [], []

    def compute(path: Path) -> Stored:
        boxes, scores, codes = searchable(model, path, precision)
        fresh.append(path)
        return {"boxes": boxes.cpu(), "scores": scores.cpu(), "codes": codes.half().cpu()}, {}

    with progress(len(photos), "indexing") as bar:
        for n, path in enumerate(photos.paths):
            try:
                key = [settings, file_version(path)]
                regions[n] = Found(**cached("region-codes", key, partial(compute, path))[0])
            except (BadPhotoError, OSError) as error:
                problems.append(str(error))
            bar.update()
    report_unreadable(photos, problems)
    return regions, len(fresh)


def index_photos(model: FCLN, photos: PhotoSet, precision: Precision = "fastest") -> RegionIndex:
    """Each photo's region codes are kept on disk, so only new or changed photos are looked at."""
    regions, fresh = scan(model, photos, precision)
    index = RegionIndex(
        model.language, model.vocabulary, photos.subset(regions), [*regions.values()]
    )
    index.fresh, index.alike = fresh, partial(index_photos, model, precision=precision)
    return index
