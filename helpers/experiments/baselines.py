"""What the FCLN is compared with: captioners of resized crops, and one that ignores the photo."""

import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from helpers.core.caches import Stored, cached
from helpers.core.checkpoints import weights_fingerprint
from helpers.core.device import computing_in, seeded
from helpers.core.files import file_version
from helpers.core.progress import progress
from helpers.core.settings import warm_cosine
from helpers.datasets.images import load_image
from helpers.datasets.preprocessing import Preprocessing, resized
from helpers.datasets.regions import Annotated, RegionSet
from helpers.datasets.words import PADDING, Vocabulary
from helpers.densecap.batches import encoded
from helpers.densecap.boxes import iou, nms, rescale
from helpers.densecap.frozen import FrozenFeatures
from helpers.densecap.language import LanguageModel
from helpers.densecap.results import Regions

CROP = 112  # half the paper's side, and near the size at which the course FCLN sees a region


class CropFeatures:
    """The FCLN's own frozen layers, run on each box as if it were a photo."""

    def __init__(self, frozen: FrozenFeatures) -> None:
        self.frozen, self.width = frozen, 4 * frozen.backbone.channels

    def compute(self, photo: Image.Image, boxes: Tensor) -> Tensor:
        """R×width: each crop's 7×7 cells, averaged to 2×2."""
        frozen, parts = self.frozen, [torch.zeros(0, self.width)]
        for start in range(0, len(boxes), 8):
            crops = [resized(photo, (CROP, CROP), box) for box in boxes[start : start + 8].tolist()]
            with torch.no_grad(), computing_in(frozen.precision, frozen.device):
                maps = frozen.backbone(
                    Preprocessing().normalise(torch.stack(crops).to(frozen.device))
                )
            parts.append(F.avg_pool2d(maps.float(), 4, 3).sqrt().flatten(1).cpu())
        return torch.cat(parts).half()

    def __call__(self, path: Path, boxes: Tensor) -> Tensor:
        def compute() -> Stored:
            return {"features": self.compute(load_image(path), boxes)}, {}

        key = [self.frozen.identity, file_version(path), CROP, boxes.tolist()]
        return cached("crop-features", key, compute)[0]["features"]


def whole(photo: Annotated) -> Tensor:
    """The box of the whole photo: 1×4."""
    return torch.tensor([[0.0, 0.0, *photo.size]])


class CropCaptioner(nn.Module):
    """Two linear layers and the FCLN's kind of LSTM. It sees nothing outside its crop."""

    def __init__(self, width: int, vocabulary: Vocabulary, max_words: int) -> None:
        super().__init__()
        self.vocabulary, self.max_words = vocabulary, max_words
        self.coder = nn.Sequential(
            *(nn.LayerNorm(width, elementwise_affine=False), nn.Linear(width, 512), nn.ReLU()),
            *(nn.Dropout(0.2), nn.Linear(512, 512), nn.ReLU(), nn.Dropout(0.2)),
        )
        self.language = LanguageModel(512, 256, len(vocabulary), shortcut=True)

    def forward(self, features: Tensor) -> Tensor:
        """Codes: R×width -> R×512."""
        return self.coder(features.to(self.language.output.weight))


def train_crop_captioner(
    crops: CropFeatures, photos: RegionSet, on_regions: bool, epochs: int = 3, min_count: int = 5
) -> CropCaptioner:
    """The Region RNN (true boxes and their phrases) or the Full image RNN (photos, sentences)."""
    said: Callable[[Annotated], list[tuple[str, ...]]] = lambda photo: (  # noqa: E731
        list(map(tuple, photo.phrases)) if on_regions else [tuple(photo.sentences)]
    )
    pairs = [
        (n, p) for n, ps in enumerate(ps for photo in photos for ps in said(photo)) for p in ps
    ]
    if not pairs:
        raise ValueError(f"{photos.name} has no sentences about whole photos.")
    vocabulary, device = Vocabulary.count((p for _, p in pairs), min_count), crops.frozen.device
    with seeded(0, device):
        model = CropCaptioner(crops.width, vocabulary, 7 if on_regions else 16).to(device)

    def fit() -> Stored:
        features = []
        with progress(len(photos), "cropping") as bar:
            for photo in photos:
                boxes = torch.from_numpy(photo.boxes) if on_regions else whole(photo)
                features.append(crops(photo.path, boxes))
                bar.update()
        _fit(model, torch.cat(features), pairs, epochs, crops.frozen)
        return model.state_dict(), {}

    key = [crops.frozen.identity, photos.describe(), photos.photo_set().version(), pairs, epochs]
    model.load_state_dict(cached("crop-captioners", [key, weights_fingerprint(model)], fit)[0])
    return model.eval()


def _fit(
    model: CropCaptioner,
    features: Tensor,
    pairs: list[tuple[int, str]],
    epochs: int,
    frozen: FrozenFeatures,
) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    with seeded(1, frozen.device), progress(epochs * len(pairs), "training", "captions") as bar:
        count = math.ceil(len(pairs) / 128)
        plan = [rows for _ in range(epochs) for rows in torch.randperm(len(pairs)).chunk(count)]
        for done, rows in enumerate(plan):
            optimiser.param_groups[0]["lr"] = 2e-3 * warm_cosine((done + 0.5) / len(plan))
            crops, phrases = zip(*(pairs[row] for row in rows.tolist()), strict=True)
            words = encoded(phrases, model.vocabulary, model.max_words).to(frozen.device)
            with computing_in(frozen.precision, frozen.device):
                nll = model.language.nll(model(features[list(crops)]), words)
            optimiser.zero_grad()
            (nll.sum() / (words != PADDING).sum()).backward()
            optimiser.step()
            bar.update(len(rows))


class Blind:
    """The same boxes and phrases for every photo: those that fit the training photos most often."""

    def __init__(self, photos: RegionSet) -> None:
        photos = photos.sample(3000)
        boxes = torch.cat([rescale(torch.from_numpy(p.boxes), p.size, (1, 1)) for p in photos])
        phrases = [said for photo in photos for said in photo.phrases]
        self.boxes = boxes[:: max(1, len(boxes) // 500)]  # as shares of a photo
        near = [(iou(box[None], boxes)[0] >= 0.5).nonzero()[:, 0].tolist() for box in self.boxes]
        self.scores = torch.tensor([len(rows) / len(photos) for rows in near]).log()
        tallies = (Counter(phrase for row in rows for phrase in phrases[row]) for rows in near)
        self.captions = [tally.most_common(1)[0][0] for tally in tallies]

    def caption(self, size: tuple[int, int], boxes: Tensor | None = None) -> Regions:
        """Its own boxes in a photo of this size, or its phrase for each of the given ones."""
        mine = Regions(rescale(self.boxes, (1, 1), size), self.scores, self.captions)
        if boxes is None:
            return mine.take(nms(mine.boxes, mine.scores, 0.3).tolist())
        nearest = mine.take(iou(boxes, mine.boxes).argmax(1).tolist())
        return Regions(boxes, nearest.scores, nearest.captions)
