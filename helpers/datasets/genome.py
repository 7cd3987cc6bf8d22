"""Visual Genome's region descriptions, filtered as in the DenseCap paper."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ijson

from helpers.core.files import read_json
from helpers.datasets.images import find_photos
from helpers.datasets.regions import Region, RegionSet
from helpers.datasets.words import plain

DESCRIPTIONS, SPLITS = "region_descriptions.json", "densecap_splits.json"
LEAD_IN = re.compile(r"^(?:(?:there|this|these|here) (?:is|are)|theres|this seems to be) ")
MOST_WORDS = 10
USUAL_REGIONS = range(20, 51)


def read_visual_genome(root: Path, split: str = "train", every_photo: bool = False) -> RegionSet:
    """The photos of one split, without lead-ins ("there is") and phrases of over ten words.

    DenseCap's split file lists the photos that passed the paper's rule of 20 to 50 regions.
    Without that file the rule is applied here, and all that pass are "train". `every_photo`
    sets both aside.
    """
    listed = None
    if not every_photo and (root / SPLITS).is_file():
        try:
            listed = {int(number) for number in read_json(root / SPLITS)[split]}
        except (KeyError, TypeError):
            raise ValueError(f"{root / SPLITS} has no list of photos called {split!r}.") from None
    paths = {path.stem: path for path in find_photos(root)}
    regions = RegionSet("Visual Genome" + f" {split}" * (not every_photo), root)
    for number, described in _entries(root / DESCRIPTIONS):
        if listed is not None and number not in listed:
            regions.repairs[f"photos not in the {split} list of {SPLITS}"] += 1
            continue
        short = [region for region in described if len(region[1][0].split()) <= MOST_WORDS]
        if listed is None and not every_photo and len(short) not in USUAL_REGIONS:
            regions.repairs["photos with under 20 or over 50 regions"] += 1
            continue
        regions.repairs["phrases of over ten words"] += len(described) - len(short)
        regions.add(paths.get(str(number), root / f"{number}.jpg"), short)
    return regions


def _entries(path: Path) -> Iterator[tuple[int, list[Region]]]:
    """One photo at a time: the whole file as Python dictionaries would take over 4 GB."""
    place = 0
    try:
        with codecs.EncodedFile(path.open("rb"), "utf-8", "utf-8-sig") as file:
            reader = SimpleNamespace(read=file.read)  # ijson would go round the decoder otherwise
            for place, entry in enumerate(ijson.items(reader, "item", use_float=True), 1):  # noqa: B007
                # Releases of Visual Genome differ in this key, and in others that we do not need.
                number = entry["id" if "id" in entry else "image_id"]
                yield int(number), [_region(region) for region in entry["regions"]]
    except (ijson.JSONError, UnicodeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} is not whole JSON in UTF-8: {cause}") from None
    except KeyError as error:
        raise ValueError(f"Entry {place} of {path} lacks the key {error}.") from None
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Entry {place} of {path} has a box that is not numbers, or a phrase that is not "
            f"a text ({error})."
        ) from None


def _region(region: dict[str, Any]) -> Region:
    x, y, width, height = (float(region[key]) for key in ("x", "y", "width", "height"))
    return (x, y, width, height), [LEAD_IN.sub("", plain(region["phrase"]))]
