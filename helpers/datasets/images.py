"""Reading a photo as a viewer would show it."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from pillow_heif import register_heif_opener

from helpers.core.paths import PathLike

MAX_PIXELS = 300_000_000
# Named one by one, because some of Pillow's other readers (EPS) run an outside program.
FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP", "GIF", "PPM")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".heic", ".heif", ".hif", ".avif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm"),
)
DRAWN = ".captions.jpg"  # how `seetell caption` names its drawings, which are not photos
UPRIGHT: dict[object, Image.Transpose] = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

register_heif_opener()
if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit would refuse a 200-megapixel phone
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class BadPhotoError(ValueError):
    """A file that cannot be read as a photo."""


def load_image(source: PathLike | BinaryIO) -> Image.Image:
    """An upright 8-bit sRGB image from a path or an open file. Transparency becomes white."""
    with _opened(source) as image:
        image.load()
        turn = _turn(image)
        return _to_rgb(image if turn is None else image.transpose(turn))


def photo_size(path: PathLike) -> tuple[int, int]:
    """The width and height that `load_image` would give, with its errors.

    A JPEG that ends as a whole one does is not decoded, which saves minutes on a large set.
    """
    with _opened(path) as image:
        with open(path, "rb") as file:
            file.seek(-2, os.SEEK_END)
            whole_jpeg = image.format == "JPEG" and file.read() == b"\xff\xd9"
        if not whole_jpeg:
            image.load()
        on_its_side = _turn(image) in [UPRIGHT[orientation] for orientation in (5, 6, 7, 8)]
        return (image.height, image.width) if on_its_side else image.size


def _turn(image: Image.Image) -> Image.Transpose | None:
    # Not `exif_transpose`, which rewrites the tags and fails on a single faulty one.
    try:
        return UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation))
    except (SyntaxError, ValueError, struct.error):  # a viewer shows the photo all the same
        return None


@contextmanager
def _opened(source: PathLike | BinaryIO) -> Iterator[Image.Image]:
    if isinstance(source, str | os.PathLike):
        name = source = os.path.expanduser(source)
    else:
        name = getattr(source, "name", "The upload")
    try:
        with Image.open(source, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        raise
    except Image.DecompressionBombError:
        raise BadPhotoError(f"{name} is over the limit of {MAX_PIXELS:,} pixels.") from None
    except UnidentifiedImageError:
        raise BadPhotoError(f"{name} is empty or is none of {', '.join(FORMATS)}.") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise BadPhotoError(f"{name} is damaged or cut short: {error}") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert(image.mode[:-1])
    if image.mode == "P":
        image = image.convert("RGB")
    if profile:  # phones save Display P3, and print shops CMYK
        with suppress(ImageCms.PyCMSError):  # viewers ignore a broken profile too
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")  # type: ignore[assignment]
    image = image.convert("RGB")
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.info.clear()
    return image


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep greys down; Pillow's `convert` would clip them to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), copy=True)
    # 32-bit files do not state their range, so it is the smallest usual one that fits.
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((top for top in ranges if values.max() <= top), values.max())
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def find_photos(folder: PathLike) -> list[Path]:
    """Every photo under a folder, sorted. Hidden files and stray ones are left out."""
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}.")
    found = []
    for path in sorted(filter(is_visible, folder.iterdir()), key=lambda path: path.name):
        if path.is_dir():
            if not folder.resolve().is_relative_to(path.resolve()):  # a link back up the tree
                found += find_photos(path)
        elif path.suffix.lower() in SUFFIXES and not path.name.endswith(DRAWN):
            found.append(path)
    return found


def is_visible(path: Path) -> bool:
    """False for what tools leave behind: `.DS_Store`, `.ipynb_checkpoints`, `__MACOSX`."""
    return not path.name.startswith(".") and path.name not in ("__MACOSX", "__pycache__", "@eaDir")
