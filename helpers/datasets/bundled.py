"""The openly licensed photos that come with the course."""

import csv
from functools import cache

from helpers.core.paths import shipped
from helpers.datasets.folders import PhotoSet, class_folder


def bundled_photos() -> PhotoSet:
    """All of them, labelled by category."""
    return class_folder(shipped("data", "photos"), "the bundled photos")


@cache
def credits() -> dict[str, dict[str, str]]:
    """By file ("birds/heron.jpg"): shows, author, source, licence and imagenette_class."""
    with shipped("data", "photos", "credits.csv").open(encoding="utf-8", newline="") as file:
        return {row["file"]: row for row in csv.DictReader(file)}
