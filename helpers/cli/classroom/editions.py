"""The lessons in other forms, all made from the notebooks by nbconvert."""

import copy
import csv
import logging
import re
import tempfile
from collections.abc import Callable, Iterator
from html import escape
from io import StringIO
from pathlib import Path
from typing import Any

import nbformat
from bs4 import BeautifulSoup
from latex2mathml.converter import convert
from nbclient import NotebookClient
from nbconvert import HTMLExporter, SlidesExporter
from nbconvert.preprocessors import ClearOutputPreprocessor, ExtractOutputPreprocessor

Notebook = Any  # nbformat's nodes have no types
Files = Iterator[tuple[str, str | bytes]]  # each file's name and content

FORMULA = re.compile(r"\$\$(.+?)\$\$|\$(.+?)\$", re.DOTALL)
PAGE_LOOK = """<style>main { max-width: 1150px; margin: auto; } math { font-size: 1.1em; }
math[display=block] { margin: 1em 0; } img { max-width: 100%; height: auto; }</style>"""
SLIDE_LOOK = "<style>.reveal img { max-height: 560px; width: auto; }</style>"
QUIET = logging.Logger("export", logging.ERROR)  # nbconvert warns of alt text that we add later
AS_PDF = """
import io
from helpers.show import Picture
def _as_pdf(figure):
    figure.savefig(file := io.BytesIO(), format="pdf", dpi=300)
    return file.getvalue()
get_ipython().display_formatter.formatters["application/pdf"].for_type(Picture, _as_pdf);
"""


def without(notebook: Notebook, *tags: str) -> Notebook:
    notebook = copy.deepcopy(notebook)
    notebook.cells = [c for c in notebook.cells if not set(tags) & set(c.metadata.get("tags", ()))]
    return notebook


def student(name: str, notebook: Notebook) -> Files:
    """No solutions, and no outputs to give a prediction away."""
    blank, _ = ClearOutputPreprocessor().preprocess(without(notebook, "solution"), {})
    yield f"{name}.ipynb", nbformat.writes(blank)


def _finished(html: str, look: str, notebook: Notebook, scripts: bool) -> str:
    """With formulas as MathML, which a browser draws by itself, and links between the pages."""
    page = BeautifulSoup(html, "html.parser")
    for text in page.select(".jp-RenderedMarkdown"):
        for node in text.find_all(string=FORMULA):
            if not node.find_parent(["code", "pre"]):
                parts = FORMULA.split(str(node))  # in threes: text, block, inline
                forms: list[Callable[[str], str]] = [
                    escape,
                    lambda f: convert(f, display="block"),
                    convert,
                ]
                marked = "".join(forms[n % 3](part) for n, part in enumerate(parts) if part)
                node.replace_with(BeautifulSoup(marked, "html.parser"))
    outputs = (o.get("data", {}) for cell in notebook.cells for o in cell.get("outputs", ()))
    captions = [data["text/plain"] for data in outputs if any("image/" in kind for kind in data)]
    for image, caption in zip(page.select(".jp-RenderedImage img"), captions, strict=True):
        image["alt"] = caption
    for link in page.select("a[href$='.ipynb']"):
        link["href"] = str(link["href"]).removesuffix("ipynb") + "html"
    for script in page.select("script"):
        if "Reveal.initialize" in script.text:  # it redraws formulas only if there is a MathJax
            script.string = script.text.replace("if(MathJax.Hub", "if(window.MathJax?.Hub")
        elif not scripts or re.search("mathjax|mermaid", str(script), re.IGNORECASE):
            script.decompose()
    assert page.head and page.title
    page.title.string = title_of(notebook)
    page.head.append(BeautifulSoup(look, "html.parser"))
    return str(page)


def title_of(notebook: Notebook) -> str:
    return str(notebook.cells[0].source.partition("\n")[0].lstrip("# "))


def site(name: str, notebook: Notebook) -> Files:
    """One page that needs no network."""
    html, _ = HTMLExporter(
        exclude_input_prompt=True, exclude_output_prompt=True, log=QUIET
    ).from_notebook_node(notebook)
    yield f"{name}.html", _finished(html, PAGE_LOOK, notebook, scripts=False)


def contents(lessons: dict[str, Notebook]) -> str:
    links = (f'<li><a href="{name}.html">{escape(title_of(n))}</a>' for name, n in lessons.items())
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>See and Tell</title>'
        '<body style="font:18px/1.7 system-ui;max-width:40em;margin:2em auto"><h1>See and Tell</h1>'
        f'<ul>{"".join(links)}</ul><a href="photo-credits.csv">Photo credits</a>'
    )


def slides(name: str, notebook: Notebook) -> Files:
    """A slide for each figure, table and exercise under its heading. The prose becomes notes."""
    deck, cells, heading = without(notebook, "solution"), [], ""

    def add(kind: str, cell: Notebook) -> None:
        cell.metadata.slideshow = {"slide_type": kind}
        cells.append(cell)

    text = nbformat.v4.new_markdown_cell
    add("slide", text("\n\n".join(deck.cells[0].source.split("\n\n")[:2])))
    for cell in deck.cells[1:]:
        tags = cell.metadata.get("tags", ())
        if "exercise" in tags:
            add("slide", cell)
        elif "answer" in tags:
            add("-", text(f"```python\n{cell.source}\n```"))
        elif cell.cell_type == "markdown":
            for part in cell.source.split("\n\n"):
                if part.startswith("## "):
                    add("slide", text(heading := part))
                elif part.startswith(("$$", "|")):
                    add("slide", text(f"#{heading}\n\n{part}"))
                else:
                    add("notes", text(part))
        elif shown := [o for o in cell.outputs if set(o.get("data", ())) - {"text/plain"}]:
            cell.outputs = shown
            add("slide", text(f"#{heading}"))
            add("-", cell)
    deck.cells = cells
    exporter = SlidesExporter(
        exclude_input=True, exclude_output_prompt=True, log=QUIET, reveal_scroll=True
    )
    html, _ = exporter.from_notebook_node(deck)
    yield f"{name}.html", _finished(html, SLIDE_LOOK, notebook, scripts=True)


def run_for_print(notebook: Notebook) -> Notebook:
    """The lesson run afresh, with a PDF beside each figure."""
    notebook = copy.deepcopy(notebook)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(AS_PDF))
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, store_widget_state=False).execute(cwd=folder)
    del notebook.cells[0]
    return notebook


def figures(name: str, notebook: Notebook) -> Files:
    """Each figure as it is stored, and a table of their captions."""
    notebook, found = ExtractOutputPreprocessor().preprocess(
        copy.deepcopy(notebook), {"outputs": {}}
    )
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    pictures = [output for output in outputs if output.get("metadata", {}).get("filenames")]
    writer = csv.writer(captions := StringIO(), lineterminator="\n")
    writer.writerow(["file", "caption"])
    for n, output in enumerate(pictures, start=1):
        for stored in output.metadata.filenames.values():
            yield (file := f"{name}/{n:02}{Path(stored).suffix}"), found["outputs"][stored]
            writer.writerow([Path(file).name, output.data["text/plain"]])
    yield f"{name}/captions.csv", captions.getvalue().encode("utf-8-sig")  # the mark is for Excel


EDITIONS = {"student": student, "slides": slides, "site": site, "figures": figures}
