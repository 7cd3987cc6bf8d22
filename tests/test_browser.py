"""`seetell lab` on localhost, and the photo widget under a real pointer in Chromium."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlparse

import nbformat
import pytest
from conftest import bundled
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from helpers.cli import main

CHROMIUM = os.environ.get("SEETELL_CHROMIUM") or shutil.which("chromium")
CELL = """
from helpers import load_model
from helpers.datasets.bundled import bundled_photos
from helpers.show import widgets

model, photos = load_model(), bundled_photos()
for kind in (widgets.Projector, widgets.Occluder):
    display(kind(model, photos, photos.find("church-worms")).add_class(kind.__name__))
"""


def test_copying_the_lessons_keeps_a_learners_edits():
    assert main(["lab", "mine", "--copy-only"]) == 0
    (first := Path("mine/00_start_here.ipynb")).write_text("my notes")
    assert main(["lab", "mine", "--copy-only"]) == 0
    assert first.read_text() == "my notes" and Path("mine/04_occlusion.ipynb").exists()


@pytest.fixture
def lab(tmp_path):
    """The address of a server whose first lesson is CELL, and its token."""
    Path("lessons").mkdir()
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, "lessons/00_start_here.ipynb")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    # So that the server looks for no news or updates on the internet.
    Path("jupyter").mkdir()
    Path("jupyter/jupyter_server_config.py").write_text(
        "c.LabApp.news_url = None\nc.LabApp.extension_manager = 'readonly'\n"
        "c.LabApp.check_for_updates_class = 'jupyterlab.NeverCheckForUpdate'\n"
    )
    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    private = os.environ | dict.fromkeys(names, str(tmp_path / "jupyter"))
    command = [sys.executable, "-m", "helpers", "lab", "lessons", "--no-browser", f"--port={port}"]
    with open("log", "w") as log, subprocess.Popen(command, env=private, stderr=log) as server:
        try:
            for _ in range(600):
                if found := re.search(
                    r"(http://localhost:\d+)\S*\?(token=\w+)", Path("log").read_text()
                ):
                    break
                time.sleep(0.1)
            assert found, Path("log").read_text()
            yield found[1], found[2]
        finally:
            server.terminate()


def at(canvas, x, y):
    """Where a pixel of the 224×224 input is on the screen."""
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    return box["x"] + box["width"] * x / 224, box["y"] + box["height"] * y / 224


def drag(page, canvas, start, end):
    page.mouse.move(*at(canvas, *start))
    page.mouse.down()
    page.mouse.move(*at(canvas, *end), steps=4)
    page.mouse.up()


def outline(canvas):
    return [int(canvas.locator("rect").get_attribute(key)) for key in ("x", "y", "width", "height")]


@pytest.mark.browser
@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="no chromium on PATH")
def test_click_drag_draw_and_upload_with_no_network(lab):
    address, token = lab
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page, outside = browser.new_page(viewport={"width": 1366, "height": 1500}), []
        page.route(
            lambda url: urlparse(url).hostname != "localhost",
            lambda route: (outside.append(route.request.url), route.abort()),
        )
        assert page.request.get(f"{address}/api/contents").status == 403
        page.goto(f"{address}/?{token}")
        expect(page.get_by_text(re.compile(r"\| Idle"))).to_be_visible()
        page.locator(".jp-Cell .cm-content").first.click()
        page.keyboard.press("Control+Enter")
        projector, occluder = page.locator(".Projector"), page.locator(".Occluder")
        expect(occluder).to_contain_text("on the clean photo")

        page.mouse.click(*at(projector.locator(".seetell-canvas"), 60, 140))
        expect(projector).to_contain_text("the unit at (16, 6)")
        page.keyboard.press("ArrowRight")
        expect(projector).to_contain_text("the unit at (16, 7)")

        canvas, words = occluder.locator(".seetell-canvas"), occluder.get_by_text("clean photo")
        before = words.inner_text()
        drag(page, canvas, (40, 40), (125, 105))
        expect(words).not_to_have_text(before)
        assert outline(canvas) == pytest.approx([100, 80, 50, 50], abs=1)

        before = words.inner_text()
        occluder.get_by_label("tool").select_option(label="draw a box")
        expect(canvas).to_have_css("cursor", "crosshair")
        drag(page, canvas, (200, 180), (20, 30))
        expect(words).not_to_have_text(before)
        assert outline(canvas) == pytest.approx([20, 30, 180, 150], abs=1)

        Path("empty.jpg").touch()
        bundled("koala").resize((2900, 2900), Image.Resampling.NEAREST).save("large.bmp")  # 25 MB
        for name, answer in (
            ("empty.jpg", "empty.jpg is empty"),
            ("large.bmp", "VGG-16: the unit"),
        ):
            with page.expect_file_chooser() as chooser:
                projector.get_by_role("button", name="Upload").click()
            chooser.value.set_files(name)
            expect(projector).to_contain_text(answer)
        expect(occluder.get_by_label("photo", exact=True)).to_contain_text("my_photos/large.bmp")
        page.screenshot(path="widgets.png")
        assert not outside
