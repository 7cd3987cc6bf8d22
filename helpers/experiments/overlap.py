"""Photos that two sets share, found by normalised correlation as in §5.2."""

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.datasets.decoding import stream_squares
from helpers.datasets.folders import PhotoSet
from helpers.datasets.preprocessing import Preprocessing

# Squashed, so that a copy matches whatever its size or shape. A cropped or mirrored one does not.
THUMBNAIL = Preprocessing(size=32, resize=32, fit="squash")


def signatures(squares: Tensor) -> Tensor:
    """Grey thumbnails with mean 0 and length 1 (N×S×S×3 -> N×S²): dot products are correlations."""
    grey = squares.float().mean(3).flatten(1)
    return F.normalize(grey - grey.mean(1, keepdim=True))


def closest_pairs(first: PhotoSet, second: PhotoSet) -> list[tuple[float, str, str]]:
    """(correlation, file of `first`, its best match in `second`), the most alike first."""
    batches = [(n, signatures(squares)) for n, squares in stream_squares(first, THUMBNAIL, 512)]
    wanted = torch.cat([rows for _, rows in batches])
    best, where = torch.full((len(wanted),), -2.0), torch.zeros(len(wanted), dtype=torch.long)
    for indices, squares in stream_squares(second, THUMBNAIL, 512):  # it may be all of ImageNet
        correlation, column = (wanted @ signatures(squares).T).max(1)
        where = torch.where(correlation > best, torch.tensor(indices)[column], where)
        best = best.maximum(correlation)
    ours, theirs = first.files, second.files
    kept = [index for indices, _ in batches for index in indices]
    found = zip(best.tolist(), kept, where.tolist(), strict=True)
    return sorted(((round(r, 4), ours[i], theirs[j]) for r, i, j in found), reverse=True)
