"""The bits of HTML that widgets answer with. Much faster than a figure, and all text is escaped."""

from collections.abc import Iterable
from html import escape

from PIL import Image

from helpers.show.page import Table
from helpers.show.tiles import data_uri


def tile(image: Image.Image, title: str, width: int = 224) -> str:
    width = max(min(width, 480 * image.width // image.height), 120)  # fits a laptop's screen
    blocks = "image-rendering:pixelated" if 2 * image.width <= width else ""
    return (
        f'<figure style="margin:0;width:{width}px;max-width:100%">'
        f'<img src="{data_uri(image)}" alt="{escape(title)}" style="width:100%;{blocks}">'
        f'<figcaption style="line-height:1.3">{escape(title)}</figcaption></figure>'
    )


def bars(values: Iterable[tuple[str, float]], full: float = 1) -> str:
    rows = "".join(
        f'<tr><td style="text-align:right">{escape(name)}</td><td style="width:90px">'
        f'<div style="height:11px;background:#0072B2;width:{min(100, 100 * value / full):.0f}%">'
        f"</div></td><td>{value:.2f}</td></tr>"
        for name, value in values
    )
    return f'<table style="line-height:1.4">{rows}</table>'


def row(*parts: str) -> str:
    look = "display:flex;flex-wrap:wrap;gap:12px;align-items:flex-start"
    return f'<div style="{look}">{"".join(parts)}</div>'


def note(text: str) -> str:
    return f'<p style="line-height:1.4;margin:4px 0;max-width:640px">{escape(text)}</p>'


def table(values: Table) -> str:
    """With the look that JupyterLab gives a table under a cell."""
    return f'<div class="jp-RenderedHTMLCommon">{values._repr_html_()}</div>'
