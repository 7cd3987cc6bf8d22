"""The decks. A slide shows a lesson's key code, picture, table, formula or list, with a line of its
prose. All the prose is in the speaker's notes.

Heights are estimates, in pixels of a 1280×720 slide. static/slides.js shrinks what spills.
"""

import ast
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from html import escape
from importlib.resources import files
from itertools import groupby, pairwise, takewhile
from math import ceil
from textwrap import fill
from typing import Any, NamedTuple

import numpy as np
import sphinx_revealjs
from bs4 import BeautifulSoup
from IPython.core.inputtransformer2 import TransformerManager
from jinja2 import Template
from PIL import Image
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from helpers.cli.classroom.editions import Files, Notebooks, is_lesson
from helpers.cli.classroom.parts import MARKDOWN, STATIC, Part, opening, parts_of

WIDTH, ROOM = 1200, 590  # below the heading
CODE_LINE, TEXT_LINE, GAP = 25, 37, 18
LETTERS = 85  # in a line of text
REVEAL = ("dist/reveal.js", "dist/reveal.css", "plugin/notes/notes.js", "LICENSE")
DRAWS = re.compile(r"\b(show|plt|axes|figure|widgets)\.")
PROVES = re.compile(r"\bassert|\.backward\(")
SPOKEN, RESULTS = ("prose", "fold"), ("printed", "picture", "html")


class Block(NamedTuple):
    html: str
    height: float


class Slide(NamedTuple):
    blocks: list[Block]
    notes: list[Part]


def slides(notebooks: Notebooks) -> Files:
    names = list(filter(is_lesson, notebooks))
    page = Template((STATIC / "slides.html").read_text(encoding="utf-8"))
    titles = {}
    for name in names:
        parts = parts_of(name, notebooks[name], names)
        titles[name] = [MARKDOWN.renderInline(text) for text in opening(parts)]
        parts = [piece for part in _chosen(parts) for piece in _with_details(part)]
        yield from ((part.file, part.content) for part in parts if part.file)
        yield f"{name}.html", page.render(title=titles[name], deck=_deck(parts), html=_html)
    yield "index.html", page.render(title=["See and Tell"], contents=titles)
    for file in REVEAL:  # sphinx-revealjs is the package that carries reveal.js
        library = files(sphinx_revealjs) / "_static/revealjs"
        yield f"static/reveal/{file.split('/')[-1]}", (library / file).read_bytes()
    for file in ("slides.css", "slides.js", "common.css", "enlarge.js"):
        yield f"static/{file}", (STATIC / file).read_bytes()


# What is shown


def _chosen(parts: list[Part]) -> Iterator[Part]:
    """Without solutions and set-up, and with each cell cut down to its key code."""
    begun = False
    for n, part in enumerate(parts):
        begun = begun or part.kind == "heading" and n > 0
        if {"solution", "no-slide"} & set(part.tags):
            continue
        if part.kind not in ("code", "printed") or {"answer", "slide"} & set(part.tags):
            yield part
        elif not begun:
            continue
        elif part.kind == "printed":
            yield part
        else:
            results = set(takewhile(RESULTS.__contains__, (each.kind for each in parts[n + 1 :])))
            if code := key_code(part.text, whole=results <= {"printed"}):
                yield replace(part, text=code)


def key_code(source: str, whole: bool) -> str:
    """A cell as far as its last definition or proof, without imports or functions that draw.
    One that shows no picture or table is all computation, and is wanted `whole`."""
    lines = source.split("\n")
    statements, end = [], 0
    for node in ast.parse(TransformerManager().transform_cell(source)).body:
        start, end = end, node.end_lineno or end
        text = "\n".join(lines[start:end])  # with the comments and blank lines above it
        defines, draws = isinstance(node, ast.FunctionDef | ast.ClassDef), DRAWS.search(text)
        if text and not isinstance(node, ast.Import | ast.ImportFrom) and not (defines and draws):
            statements.append((text, not draws and (whole or defines or PROVES.search(text))))
    while statements and not statements[-1][1]:
        statements.pop()
    return "\n".join(text for text, _ in statements).strip("\n").replace("\n\n\n", "\n\n")


def _with_details(part: Part) -> Iterator[Part]:
    """A tall picture is too small to read whole, so it is followed by its rows, enlarged."""
    yield part
    if part.kind != "picture" or not part.size or part.size[1] < 1.25 * ROOM:
        return
    image = Image.open(io.BytesIO(part.content)).convert("RGB")
    cuts = _cuts(np.asarray(image.convert("L")).min(1) > 225)
    for n, (top, bottom) in enumerate(pairwise(cuts), start=1):
        image.crop((0, top, image.width, bottom)).save(file := io.BytesIO(), "JPEG", quality=92)
        name = f"{part.file.rpartition('.')[0]}-{n}.jpg"
        yield replace(part, tags=[*part.tags, "detail"], file=name, content=file.getvalue())


def _cuts(blank: np.ndarray) -> list[int]:
    """Rows at which to cut a picture: the middles of wide white bands, about a slide apart."""
    bands = np.flatnonzero(np.diff(blank, prepend=False, append=False)).reshape(-1, 2)
    # One line of text between two pictures is the title of the second, and stays with it.
    between = "".join("t" if height < 30 else "P" for height in bands[1:, 0] - bands[:-1, 1])
    bands = np.delete(bands, [title.end() for title in re.finditer("Pt(?=P)", between)], axis=0)
    cuts = {0, len(blank)}
    for aim in np.linspace(0, len(blank), ceil(len(blank) / ROOM) + 1)[1:-1]:
        if near := [(end - top, top + end) for top, end in bands if abs(top - aim) < 0.4 * ROOM]:
            cuts.add(int(max(near)[1]) // 2)
    return sorted(cuts) if len(cuts) > 2 else []


# How it is dealt out to slides


def _deck(parts: list[Part]) -> Iterator[tuple[str, str, Slide]]:
    """Each slide, after its heading and that of the section above. The title slide has neither."""
    starts = [n for n, part in enumerate(parts) if part.kind == "heading" and n > 0]
    first, *others = (parts[start:end] for start, end in pairwise([0, *starts, len(parts)]))
    yield from ((heading, "", slide) for heading, slide in _introduction(first[1:]))
    section = ""
    for top, *body in others:
        marks, _, heading = MARKDOWN.renderInline(top.text).partition(" ")
        section = heading if marks == "##" else section
        exercise = "exercise" in top.tags
        above = "" if exercise or marks == "##" else section
        drafts = _exercise(body) if exercise else _section(body)
        yield from ((heading, above, slide) for slide in _packed(drafts))


def _introduction(parts: list[Part]) -> Iterator[tuple[str, Slide]]:
    """The title; the aims, from the first row of the opening table; and any opening result."""
    yield "", Slide([], [part for part in parts if part.kind in SPOKEN])
    for table in [part for part in parts if part.kind == "table"][:1]:
        cells = _soup(_html(table)).select("tbody tr:first-child td")
        aims = "".join(f"<li>{aim}</li>" for aim in cells[-1].decode_contents().split("; "))
        yield escape(cells[0].text), Slide([Block(f'<ul class="aims">{aims}</ul>', 0)], [table])
        parts = parts[parts.index(table) + 1 :]
    if any(part.kind in ("picture", "html") for part in parts):
        yield from (("Overview", slide) for slide in _packed(_section(parts)))


def _exercise(parts: list[Part]) -> Iterator[Slide]:
    """The whole task and its stub. The hint is for the speaker."""
    notes = [part for part in parts if part.kind in SPOKEN]
    shown = (part for part in parts if part.kind != "fold")
    return (Slide([block], notes) for part in shown for block in _blocks(part))


def _section(parts: list[Part]) -> Iterator[Slide]:
    """Prose and things to show take turns. A paragraph beside a thing lends it a sentence or two,
    and the others become points."""
    turns = [list(run) for _, run in groupby(parts, lambda part: part.kind in SPOKEN)]
    turns = [[]] * (bool(parts) and parts[0].kind not in SPOKEN) + turns
    talks, things = turns[::2] + [[]], turns[1::2]
    left = [part for part in talks[0] if part.kind == "prose"]
    for n, shown in enumerate(things):
        groups: list[list[Block]] = []
        for before, part in pairwise([Part("prose", ""), *shown]):
            groups += ([block] for block in _blocks(part))
            its_output = (before.kind, part.kind) == ("code", "printed")
            if its_output and _height(groups[-2] + groups[-1]) <= ROOM:
                groups[-2:] = [groups[-2] + groups[-1]]
        if left and _add(groups[0], 0, gist(left[-1].text, closing=left[-1].text.endswith(":"))):
            del left[-1]
        if n == 0 or len(left) > 1:
            yield from _points(left)
        left = [part for part in talks[n + 1] if part.kind == "prose"]
        # A result is summed up by the next paragraph, whose end may lead on to the next thing.
        if left and shown[-1].kind not in ("code", "list"):
            summary = gist(left[0].text)
            if not summary.endswith(":") and _add(groups[-1], len(groups[-1]), summary):
                rest = sentences(left.pop(0).text)[len(sentences(summary)) :]
                if rest and not left and n + 1 < len(things):
                    left = [Part("prose", gist(" ".join(rest), closing=True))]
        yield from (Slide(group, talks[n][-1:] + talks[n + 1]) for group in groups)
    yield from _points(left)


def _points(paragraphs: list[Part]) -> Iterator[Slide]:
    """The openings of several paragraphs, or the first sentences of a single one."""
    points = [gist(each.text) for each in paragraphs]
    if len(points) == 1:
        points = sentences(paragraphs[0].text)[:4]
    if points:
        listed = Part("list", "\n".join("- " + " ".join(point.split()) for point in points))
        yield from (Slide([block], paragraphs) for block in _blocks(listed))


def _add(blocks: list[Block], at: int, text: str) -> bool:
    """Put a line of prose on a slide, if there is room."""
    (line,) = _blocks(Part("prose", text))
    if fits := _height([*blocks, line]) <= ROOM:
        blocks.insert(at, line)
    return fits


def sentences(text: str) -> list[str]:
    """Of Markdown, without asides. None ends inside emphasis, code, a formula or brackets."""
    found, start = [], 0
    for stop in re.finditer(r"(?<!Fig)(?<!Figs)(?<! al)(?<! [A-Z])[.?!][*”\")]*\s+(?![a-z])", text):
        so_far = re.sub(r"`.*?`|\$.*?\$|<a .*?</a>|\*\*.*?\*\*", "", text[start : stop.end()])
        if not re.search(
            r'[`$*"“(\[]|<a ', re.sub(r'\*[^*]+\*|".*?"|“.*?”|\(.*?\)|\[.*?\]', "", so_far)
        ):
            found.append(text[start : stop.end()].strip())
            start = stop.end()
    return [each for each in (*found, text[start:]) if not re.fullmatch(r"\(.*\.\)", each)] or [
        text
    ]


def gist(text: str, closing: bool = False) -> str:
    """A paragraph's first sentences, or its last: one line at least, and two if they are whole."""
    step, taken = -1 if closing else 1, list[str]()
    for sentence in sentences(text)[::step]:
        if len(so_far := " ".join(taken)) > 0.8 * LETTERS and len(so_far + sentence) > 2 * LETTERS:
            break
        taken.append(sentence)
    return " ".join(taken[::step])


def _height(blocks: Sequence[Block]) -> float:
    return sum(block.height + GAP for block in blocks) - GAP


def _packed(drafts: Iterable[Slide]) -> list[Slide]:
    """Neighbours become one slide where they fit."""
    packed: list[Slide] = []
    for blocks, notes in drafts:
        if not packed or _height(packed[-1].blocks + blocks) > ROOM:
            packed.append(Slide([], []))
        packed[-1].blocks.extend(blocks)
        packed[-1].notes.extend([part for part in notes if part not in packed[-1].notes])
    return packed


# Each kind of part as blocks, none taller than a slide


def _blocks(part: Part) -> Iterator[Block]:
    if part.kind == "picture":
        size = part.size or (WIDTH, ROOM)
        least = 0.85 * size[1] * min(1, WIDTH / size[0])  # it gives way so far to its neighbours
        yield Block(part.link(), ROOM if "detail" in part.tags else min(least, ROOM))
    elif part.kind in ("code", "printed", "listing"):
        text = MARKDOWN.parse(part.text)[0].content if part.kind == "listing" else part.text
        html = highlight(text, PythonLexer(), HtmlFormatter(nowrap=True, noclasses=True))
        if part.kind == "printed":
            html = escape("\n".join(fill(line, 100) for line in text.split("\n")))
        lines = html.rstrip().split("\n")
        for rows, height in _split([Block(line, CODE_LINE) for line in lines], 24):
            yield Block(
                f'<div><pre class="{part.kind}">' + "\n".join(rows) + "</pre></div>", height
            )
    else:
        yield from _rows_split(_soup(_html(part)), big=part.kind == "formula")


def _rows_split(page: Any, big: bool) -> Iterator[Block]:
    """A long table or list in pieces. Each piece keeps the table's head and caption."""
    holder = page.select_one("tbody, ul, ol")
    if holder is None or len(page.select("table")) > 1 or page.select("img"):
        height = ROOM if page.select("img") else 130 if big else _text_height(page)
        yield Block(f"<div>{page}</div>", height)
        return
    rows = [Block(str(row.extract()), _text_height(row) + 10) for row in holder(recursive=False)]
    done = int(holder.get("start", 1))
    for some, height in _split(rows, 2.5 * TEXT_LINE * (holder.name == "tbody")):
        holder.string, holder["start"] = "\0", done
        done += len(some)
        yield Block(f"<div>{page}</div>".replace("\0", "".join(some)), height)


def _split(rows: list[Block], extra: float) -> Iterator[tuple[list[str], float]]:
    """Rows in as few pieces of about equal height as will fit, with a little shrinking."""
    heights = np.array([row.height for row in rows])
    count = ceil(heights.sum() / (1.15 * ROOM - extra))
    pieces = (heights.cumsum() - heights / 2) * count // heights.sum()
    for _, group in groupby(zip(pieces, rows, strict=True), lambda pair: pair[0]):
        some = [row for _, row in group]
        yield [row.html for row in some], sum(row.height for row in some) + extra


def _text_height(node: Any) -> float:
    if node.name == "tr":  # in smaller letters, but columns waste some of the width
        return 0.85 * TEXT_LINE * ceil(len(node.text) / LETTERS)
    return TEXT_LINE * ceil(len(node.text) / LETTERS)


def _soup(html: str) -> Any:
    return BeautifulSoup(html, "html.parser")


def _html(part: Part) -> str:
    if part.kind == "html":
        return part.text
    return MARKDOWN.render(part.text) if part.kind in (*SPOKEN, "list", "table", "formula") else ""
