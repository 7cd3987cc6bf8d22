"""seetell caption"""

import math
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from PIL import Image

from helpers.cli.options import add_device_options, new_run_folder, positive
from helpers.cli.survey import announce
from helpers.core.files import writing
from helpers.core.outputs import Output, any_folder, check_outputs
from helpers.core.progress import progress
from helpers.datasets.decoding import warn_of_skipped
from helpers.datasets.folders import photo_folder
from helpers.datasets.images import DRAWN, BadPhotoError, load_image
from helpers.densecap.loading import load_captioner
from helpers.densecap.results import Regions, results_output, save_results

DRAWN_SIDE = 720


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("photos", nargs="+", metavar="PHOTO_OR_FOLDER")
    add("--out", help="default: results.json in a new folder under ./runs/, with drawn photos")
    add("--draw", metavar="FOLDER", help="write each photo there with its boxes and phrases")
    add("--html", metavar="FILE", help="write one page that holds all the drawn photos")
    add("--model", default="fcln", help="fcln (default), a checkpoint or a run's folder")
    add("--regions", type=positive, default=12, help="draw at most this many (default: 12)")
    add("--threshold", type=float, help="draw confidences from this, 0 to 1 (default: the model's)")
    add("--proposals", type=positive, help="how many boxes to consider (default: the model's)")
    add("--beam", type=positive, default=1, help="1 (default) is greedy decoding")
    add_device_options(parser, precision="float32")


def named_photos(places: list[str]) -> dict[str, Path]:
    """Each photo by its name below the folder given, or by as much more as tells it apart."""
    found: dict[Path, str] = {}
    for place in (Path(place).expanduser() for place in places):
        if place.is_dir():
            announce(photos := photo_folder(place))
            found |= {
                p.absolute(): name for p, name in zip(photos.paths, photos.files, strict=True)
            }
        elif os.path.lexists(place):
            found[place.absolute()] = place.name
        else:
            raise FileNotFoundError(f"There is no photo or folder {place}.")
    for _ in range(max(len(path.parts) for path in found)):
        if len(set(found.values())) == len(found):
            break
        depths = {path: name.count("/") + 2 for path, name in found.items()}
        found = {path: "/".join(path.parts[1:][-depths[path] :]) for path in found}
    return {name: path for path, name in found.items()}


def run(options: Namespace) -> None:
    photos = named_photos(options.photos)
    if options.threshold is not None and not 0 <= options.threshold < 1:
        raise ValueError(f"--threshold is a confidence from 0 to below 1, not {options.threshold}.")
    if not options.out:
        options.out = (folder := new_run_folder("caption")) / "results.json"
        options.draw = options.draw or (None if options.html else folder)
    _check_outputs(options, photos)
    model = load_captioner(options.model, options.device)
    threshold = model.threshold
    if (share := options.threshold) is not None:
        threshold = math.log(share / (1 - share)) if share else -math.inf

    results, figures, problems = {}, [], []
    try:
        with progress(len(photos), "captioning") as bar:
            for name, path in photos.items():
                try:
                    photo = load_image(path)
                except (BadPhotoError, OSError) as error:
                    problems.append(str(error))
                    continue
                results[name] = model.caption(
                    photo, options.proposals, options.beam, options.precision
                )
                shown = results[name].worth_showing(threshold, options.regions)
                bar.write(f"{name}: {'; '.join(shown.captions) or 'no region is confident enough'}")
                if options.draw or options.html:
                    figures.append(_draw(name, photo, shown, options))
                bar.update()
    finally:  # an hour's captions are worth keeping after Ctrl-C too, but not over a whole file
        finished = len(results) + len(problems) == len(photos)
        if results and (finished or not Path(options.out).expanduser().exists()):
            settings = {"model": model.name, "proposals": options.proposals, "beam": options.beam}
            save_results(options.out, results, settings | {"threshold": model.threshold})
    if not results:
        raise ValueError(" ".join(problems[:3]))
    if problems:
        warn_of_skipped(problems)
    if options.html:
        from helpers.show.gallery import page

        with writing(options.html) as scratch:
            about = f"By {model.name}, which was trained on {model.about()}."
            scratch.write_text(
                page(figures, about, options.regions), encoding="utf-8", errors="replace"
            )
    print(
        "Wrote", ", ".join(str(path) for path in (options.out, options.draw, options.html) if path)
    )


def _draw(name: str, photo: Image.Image, shown: Regions, options: Namespace) -> str:
    """Write the drawn photo if that was asked for, and return its part of the page."""
    from helpers.show.boxes import draw_regions
    from helpers.show.gallery import figure

    if options.draw:
        with writing(Path(options.draw, name + DRAWN)) as scratch:
            draw_regions(photo, shown, DRAWN_SIDE).save(scratch, "JPEG", quality=90)
    return figure(name, photo, shown, DRAWN_SIDE) if options.html else ""


def _check_outputs(options: Namespace, photos: dict[str, Path]) -> None:
    def is_page(path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(8000)
        return b"<title>Dense captions</title>" in start

    # A drawing is known as ours by its name.
    drawings = [Path(options.draw, name + DRAWN) for name in photos if options.draw]
    check_outputs(
        results_output(options.out),
        Output(options.html or None, "page of captions", is_page),
        any_folder(options.draw),
        *(Output(path, "drawing", Path.is_file) for path in drawings),
    )
    if options.html and Path(options.html).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--html takes a name that ends in .html, not {options.html}.")
