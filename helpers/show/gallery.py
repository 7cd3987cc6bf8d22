"""Captioned photos as one HTML page that needs no other file."""

from collections.abc import Iterable
from html import escape

from PIL import Image

from helpers.densecap.results import Regions
from helpers.show.boxes import NOTHING
from helpers.show.tiles import data_uri

LOOK = """
body { font: 16px/1.4 system-ui, sans-serif; margin: 2em; color-scheme: light dark; }
figure { display: inline-block; vertical-align: top; margin: 0 1em 2em 0; max-width: 720px; }
img { max-width: 100%; }
"""


def figure(name: str, picture: Image.Image, regions: Regions) -> str:
    """One drawn photo. Its phrases are repeated as text, for searching and for screen readers."""
    said = escape("; ".join(regions.captions) or NOTHING)
    return (
        f'<figure><img src="{data_uri(picture)}" alt="{said}">'
        f"<figcaption><b>{escape(name)}</b>: {said}</figcaption></figure>"
    )


def page(figures: Iterable[str], about: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Dense captions</title>'
        f"<style>{LOOK}</style><h1>Dense captions</h1><p>{escape(about)}</p>"
        f"{''.join(figures)}</html>\n"
    )
