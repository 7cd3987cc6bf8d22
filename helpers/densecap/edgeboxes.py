"""Proposals that involve no learning, for the baselines: OpenCV's EdgeBoxes on Canny edges.

The paper's EdgeBoxes ran on a trained edge detector, which OpenCV does not ship.
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from helpers.core.caches import Stored, cached
from helpers.core.files import file_version
from helpers.datasets.images import load_image
from helpers.densecap.boxes import clip, rescale

SIDE = 160  # larger pictures took longer and found no more of Flickr's training boxes
MOST = 300


def edge_boxes(photo: Image.Image) -> tuple[Tensor, Tensor]:
    """Boxes (R×4 corners, in the photo's pixels) and their scores (R), best first."""
    try:
        import cv2
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "EdgeBoxes needs `pip install opencv-contrib-python-headless`."
        ) from None
    small = ImageOps.contain(photo, (SIDE, SIDE), Image.Resampling.BILINEAR)
    smooth = cv2.GaussianBlur(np.array(small), (0, 0), 1.2)
    slopes = np.stack([cv2.Sobel(smooth, cv2.CV_32F, *order) for order in ((1, 0), (0, 1))])
    steepest = np.hypot(*slopes).argmax(2)  # of the three colours
    dx, dy = np.take_along_axis(slopes, steepest[None, ..., None], 3)[..., 0]
    edges = (cv2.Canny(smooth, 40, 80, L2gradient=True) > 0) * np.minimum(np.hypot(dx, dy) / 200, 1)
    finder = cv2.ximgproc.createEdgeBoxes(maxBoxes=MOST, minBoxArea=200)
    found, scores = finder.getBoundingBoxes(edges.astype("f"), np.arctan2(dy, dx) % np.pi)
    if not len(found):  # a photo without edges
        return torch.tensor([[0.0, 0.0, *photo.size]]), torch.zeros(1)
    boxes = torch.tensor(np.array(found), dtype=torch.float32)
    boxes[:, :2] -= 1  # OpenCV keeps the MATLAB original's counting from 1
    boxes[:, 2:] += boxes[:, :2] + 1
    boxes = clip(rescale(boxes, small.size, photo.size), torch.tensor(photo.size))
    return boxes, torch.tensor(scores).flatten()


def stored_edge_boxes(path: Path) -> tuple[Tensor, Tensor]:
    def compute() -> Stored:
        return dict(zip(("boxes", "scores"), edge_boxes(load_image(path)), strict=True)), {}

    stored, _ = cached("edge-boxes", [file_version(path), SIDE, MOST], compute)
    return stored["boxes"], stored["scores"]
