"""Five frontal animal faces among the bundled photos, with model-labelled landmarks."""

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from helpers.core.paths import shipped
from helpers.datasets.images import load_image

PARTS = ("right eye", "left eye", "nose")  # the animal's own right, which is on our left
LANDMARKS = {
    "pets/kitten-face.jpg": ((246, 162), (300, 160), (276, 195)),
    "pets/tabby-cat-face.jpg": ((171, 116), (319, 137), (262, 243)),
    "pets/black-dog-face.jpg": ((172, 149), (242, 152), (198, 247)),
    "mammals/calf-face.jpg": ((194, 125), (339, 123), (265, 160)),
    "mammals/gorilla-face.jpg": ((246, 131), (284, 131), (266, 178)),
}


@dataclass
class Face:
    name: str
    photo: Image.Image
    points: Sequence[tuple[float, float]]  # x, y of each of PARTS, in the photo's pixels


def bundled_faces() -> list[Face]:
    return [
        Face(file, load_image(shipped("data", "photos", file)), points)
        for file, points in LANDMARKS.items()
    ]
