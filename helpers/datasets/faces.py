"""Frontal faces with model-labelled landmarks: five bundled animals, and five Imagewoof dogs."""

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from helpers.core.paths import shipped
from helpers.datasets.folders import PhotoSet
from helpers.datasets.images import load_image

PARTS = ("right eye", "left eye", "nose")  # the animal's own right, which is on our left
LANDMARKS = {
    "pets/kitten-face.jpg": ((246, 162), (300, 160), (276, 195)),
    "pets/tabby-cat-face.jpg": ((171, 116), (319, 137), (262, 243)),
    "pets/black-dog-face.jpg": ((172, 149), (242, 152), (198, 247)),
    "mammals/calf-face.jpg": ((194, 125), (339, 123), (265, 160)),
    "mammals/gorilla-face.jpg": ((246, 131), (284, 131), (266, 178)),
}
DOGS = {  # in percent of the photo, as Imagewoof comes in three sizes
    "ILSVRC2012_val_00036191": ((33.8, 27.0), (53.2, 28.2), (39.5, 41.2)),
    "n02099601_10150": ((35.2, 40.8), (55.5, 42.8), (43.2, 58.8)),
    "n02115641_10941": ((34.2, 36.8), (50.8, 37.0), (42.0, 58.0)),
    "n02089973_2890": ((42.0, 42.2), (60.8, 39.8), (55.2, 61.5)),
    "n02111889_5440": ((49.5, 30.0), (65.2, 30.5), (55.2, 44.2)),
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


def dog_faces(imagewoof: PhotoSet) -> list[Face]:
    faces = []
    for stem, points in DOGS.items():
        photo = load_image(imagewoof.find(stem))
        across, down = photo.width / 100, photo.height / 100
        faces.append(Face(stem, photo, [(across * x, down * y) for x, y in points]))
    return faces
