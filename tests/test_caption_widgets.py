"""What the captioner's widgets show, and how little they recompute."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import bundled
from test_widgets import changes, jpeg, upload
from torch.testing import assert_close

from helpers import show
from helpers.core.pausing import finished
from helpers.datasets.folders import photo_folder
from helpers.datasets.words import UNKNOWN
from helpers.densecap.explain import Word, cover_cells, cover_pixels, trace
from helpers.densecap.retrieval import index_photos
from helpers.show import widgets
from helpers.show.boxes import INKS
from helpers.show.explain import draw_probe


@pytest.fixture
def photos(described):
    return photo_folder(described)


@pytest.fixture
def small(fcln, monkeypatch):
    """The captioner on photos of 128 pixels. `passes` counts the runs of its backbone."""
    monkeypatch.setattr(fcln, "configuration", replace(fcln.configuration, size=128, proposals=30))
    monkeypatch.setattr(fcln, "passes", [], raising=False)
    with fcln.backbone.register_forward_hook(lambda *_: fcln.passes.append(1)):
        yield fcln


@pytest.mark.parametrize("top", [0, 8, 150])
def test_no_label_hides_a_small_box(top):
    boxes = [[100, top + 24, 400, 300], [104, top, 128, top + 20]]
    photo = bundled("cow").resize((480, 320))
    plain, labelled = (
        np.array(show.draw_boxes(photo, boxes, labels).crop([108, top + 2, 127, top + 19]))
        for labels in ([], ["a large thing", "small"])
    )
    assert (plain == labelled).all()


def test_each_step_of_the_regions_slider_shows_one_more_and_yours_alone_is_yellow(small, photos):
    panel = widgets.Captioner(small, photos)
    assert panel.count.value == len(small.caption(panel.photo).worth_showing(small.threshold))
    confident = panel.count.value
    for count in range(panel.count.max + 1):
        panel.count.value = count
        lines = re.findall(r'<li [^>]*--ink:(#\w+)">([^<]*)', panel.answer.value)
        assert len(lines) == count + 1 and lines[0][1].startswith("Your box")
        assert [ink == INKS[0] for ink, _ in lines] == [True] + [False] * count
        assert ("doubtful" in panel.answer.value) == (count > confident) or count > 12


def test_a_photo_is_looked_at_once_and_never_stands_beside_an_old_answer(small, photos):
    panel, answers = widgets.Captioner(small, photos), []
    first = panel.answer.value
    panel.answer.observe(lambda change: answers.append((change.new, len(small.passes))), "value")
    changes(panel, (panel.picker.menu, "index", 1), (panel.canvas, "box", [5, 5, 60, 40]))
    changes(panel, (panel.picker.menu, "index", 0))
    assert answers[0] == ("", 1) and answers[-1] == (first, 2)
    shutil.copyfile(photos.paths[2], photos.paths[1])
    changes(panel, (panel.picker.menu, "index", 1))
    assert len(small.passes) == 3


def test_the_stepper_never_says_unk(small, photos, monkeypatch):
    bias = small.language.output.bias.detach().clone()
    bias[UNKNOWN] += 100
    monkeypatch.setitem(small.language.output._parameters, "bias", torch.nn.Parameter(bias))
    panel = widgets.WordByWord(small, photos)
    assert "UNK" not in panel.answer.value
    changes(panel, (panel.opening, "value", "a qqqq"))
    assert "UNK" not in panel.answer.value and "left out" in panel.answer.value


def test_search_takes_uploads_and_names_an_unknown_word(small, photos):
    panel = widgets.Searcher(index_photos(small, photos.subset([0])), "a black dgo")
    assert "does not know &#x27;dgo&#x27;" in panel.answer.value
    assert "uploads" not in panel.answer.value and panel.picker in panel.children[0].children
    upload(panel.picker, "mine.jpg", jpeg("cow"))
    changes(panel, (panel.phrase, "value", "a dog"))
    assert "mine.jpg" in panel.answer.value and len(small.passes) == 2
    assert "mine.jpg" in widgets.Searcher(panel.index).answer.value
    own = widgets.Searcher(index_photos(small, photo_folder("my_photos")))
    assert own.answer.value.count("<img") == 1
    upload(own.picker, "later.jpg", jpeg("pig"))
    assert own.answer.value.count("<img") == 2
    Path("my_photos/later.jpg").unlink()
    Path("my_photos/mine.jpg").write_text("ruined")
    changes(panel, (panel.phrase, "value", "a cow"))
    assert "can be read" in panel.answer.value and photos.paths[0].name in panel.answer.value


def test_the_explainer_sketches_first_and_occludes_a_photo_once(small, photos, monkeypatch):
    calls, answers = [], []
    for name, work in (("cover_pixels", cover_pixels), ("trace", trace)):
        counted = lambda *a, name=name, work=work, **k: (calls.append(name), work(*a, **k))[1]  # noqa: E731
        monkeypatch.setattr(widgets.explain, name, counted)
    monkeypatch.setattr(small.vocabulary, "decode", lambda _: "a man")
    panel = widgets.Explainer(small, photos, photos.find("pool-players"))
    names = [name for name, _ in panel.region.options]
    assert len(set(names)) == len(names) > 1
    changes(panel, (panel.word, "index", 0), (panel.region, "index", 1))
    panel.answer.observe(lambda change: answers.append(change.new), "value")
    changes(panel, (panel.probe, "value", "occlusion"))
    *drafts, last = ["sketch" in answer for answer in answers]
    assert len(drafts) > 1 and all(drafts) and not last
    changes(panel, (panel.word, "index", 1), (panel.region, "index", 0))
    assert calls == ["trace", "cover_pixels"] and len(small.passes) == 1


def test_shared_work_gives_each_word_its_own_picture(small):
    photo = bundled("pool-players")
    words = [
        Word(small, photo, box, "a man", "man") for box in ([0, 0, 99, 99], [90, 40, 300, 200])
    ]
    x, boxes = words[0].x, torch.stack([word.box for word in words])
    covered, traced = (
        finished(cover_pixels(small, x, boxes, 64, 64, "float32")),
        trace(small, x, "guided"),
    )
    for n, word in enumerate(words):
        assert_close(word.drops(covered, n), word.occluded(64, 64, "float32"), atol=1e-3, rtol=0)
        assert_close(word.back_along(*traced), word.backwards("guided"))
    maps = traced[1].detach()
    blanked = maps.clone()
    blanked[..., :4, :4] = 0
    with small.using():
        fall = word.log_odds(maps) - word.log_odds(blanked)
    assert_close(
        word.drops(cover_cells(small, maps, boxes, 64, 64), 1)[9, 9], fall[0], atol=1e-3, rtol=0
    )

    height, width = x.shape[2:]
    key = np.array(draw_probe(word, word.drops(covered, 1)))[height + 8].astype(int)
    assert key[0, 2] > key[0, 0] + 40 and key[width - 1, 0] > key[width - 1, 2] + 40  # blue to red
