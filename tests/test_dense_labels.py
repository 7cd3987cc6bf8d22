"""The shipped labels, and reading and fetching their photos."""

import threading
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from PIL import Image

from helpers import lesson_regions
from helpers.cli import main
from helpers.core.paths import data_root
from helpers.datasets import dense
from helpers.datasets.annotations import load_regions
from helpers.datasets.bundled import bundled_photos

LINES = [
    ("train", "coco/train2014/a.jpg", "10 20 50 100 a red bus; 0 0 100 20 the sky"),
    ("val", "coco/val2014/b.jpg", "0 0 50 50 a bus"),
    ("test", "imagenet-50/train/n01/c.JPEG", "25 25 75 75 a cat"),
]


def test_the_shipped_labels_are_whole_and_keep_their_splits():
    lines = dense._lines("dense-labels")
    assert len({Path(file).name for _, file, _ in lines}) == len(lines) >= 10_000
    counts = Counter((split, file.startswith("coco/val2014")) for split, file, _ in lines)
    assert counts["test", True] == counts["test", False] == 250
    assert counts["val", True] == counts["val", False] == 150
    for region in (region for _, _, said in lines for region in said.split("; ")):
        x1, y1, x2, y2 = map(int, region.split()[:4])
        assert 0 <= x1 < x2 <= 100 and 0 <= y1 < y2 <= 100 and region.split()[4:]
    assert len(load_regions("bundled")) == len(bundled_photos())


@pytest.fixture
def publisher(monkeypatch):
    """A server of our own with three photos, in place of the real labels and addresses."""
    for _, file, _ in LINES:
        Path("site", file).parent.mkdir(parents=True)
        Image.new("RGB", (200, 100 if "coco" in file else 200)).save(Path("site", file), "JPEG")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="site")
    ) as server:
        homes = {
            folder: f"http://127.0.0.1:{server.server_port}/{folder}" for folder in dense.HOMES
        }
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(dense, "HOMES", homes)
        monkeypatch.setattr(dense, "_lines", lambda name: LINES[: 2 if name == "dense-coco" else 3])
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield Path("site")
        server.shutdown()


def test_fetching_gets_only_what_is_missing_and_boxes_fit_any_size(publisher):
    with pytest.raises(FileNotFoundError, match="seetell fetch dense-coco"):
        lesson_regions("laptop")
    assert main(["fetch", "dense-coco"]) == 0 and not (data_root() / "imagenet-50").exists()
    (photo,) = lesson_regions("laptop", split="train")
    assert photo.boxes.tolist() == [[20, 20, 100, 100], [0, 0, 200, 20]]
    assert photo.phrases == [("a red bus",), ("the sky",)]
    (publisher / LINES[0][1]).unlink()
    assert main(["fetch", "dense-labels"]) == 0
    assert len(everything := load_regions("dense-labels", "all")) == 3
    assert "model-labelled" in everything.name


def test_what_is_not_the_labelled_photo_is_refused(publisher, capsys):
    (publisher / LINES[2][1]).write_text("<html>")
    assert main(["fetch", "dense-labels"]) == 1 and "Could not download" in capsys.readouterr().err
    assert not (crop := data_root() / LINES[2][1]).exists()
    Image.new("RGB", (500, 375)).save(crop, "JPEG")
    with pytest.raises(ValueError, match="not the square crop"):
        load_regions("dense-labels", "test")


def test_training_steers_by_val_and_never_sees_test(publisher, capsys):
    assert main(["fetch", "dense-labels"]) == 0
    assert main(["train", "dense-labels", "--size", "64", "--epochs", "1", "--min-count", "1"]) == 0
    assert "7 words, 1 photos set aside" in capsys.readouterr().out
